"""The interpreter's address space. Addresses are real, so that C functions can use them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilery.base import DType, IRError
from tilery.base.plugins import load_plugin

#: The functions of the CPU's support library that kernels call before dispatch.
_SUPPORT_FUNCTIONS = "tilery_partition", "tilery_locate_task"


class Memory:
    """Tracks the arrays whose address was taken, and confines declared buffers to them."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, int], np.ndarray] = {}
        #: Whether an address came from outside the program. If so, unknown ones are trusted.
        self.has_external_pointers = False
        #: The call's context, whose first word is the thread count.
        self.context = np.array([1, 0, 0, 0, 0, 0, 0, 0], np.int64)

    def get_address(self, array: np.ndarray, indices: Sequence[int] = ()) -> int:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._arrays.setdefault(byte_bounds(owner), owner)
        offset = sum(int(index) * stride for index, stride in zip(indices, array.strides))
        return array.ctypes.data + offset

    def declare_array(
        self, address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]
    ) -> np.ndarray:
        """Return the array at `address`, truncated along axis 0 at the end of the allocation."""
        shape, byte_strides = list(shape), [stride * dtype.itemsize for stride in strides]
        if min(shape, default=1) <= 0:
            return np.empty([max(size, 0) for size in shape], dtype.numpy)
        spans = [(size - 1) * byte_stride for size, byte_stride in zip(shape, byte_strides)]
        low = address + sum(min(r, 0) for r in spans)
        high = address + sum(max(r, 0) for r in spans) + dtype.itemsize
        enclosing = [bounds for bounds in self._arrays if bounds[0] <= low <= bounds[1]]
        owner = max(enclosing, key=lambda bounds: bounds[1], default=None)
        if owner is None and not (self.has_external_pointers and address):
            raise IRError(f"The address {address:#x} is in none of the program's buffers.")
        if owner is not None and high > owner[1]:
            if not shape or byte_strides[0] <= 0:
                raise IRError(f"A buffer at {address:#x} extends past the end of its allocation.")
            shape[0] += (owner[1] - high) // byte_strides[0]
            return self.declare_array(address, dtype, shape, strides)
        raw = (ctypes.c_char * (high - low)).from_address(low)
        view, offset = memoryview(raw), address - low
        array: np.ndarray = np.ndarray(shape, dtype.numpy, view, offset, byte_strides)
        array.flags.writeable = owner is None or self._arrays[owner].flags.writeable
        return array

    def call_extern(self, function: str | int, result: DType, args: Sequence[Any]) -> Any:
        """Call a C function of this process, by name or by address, with NumPy scalars."""
        if function in _SUPPORT_FUNCTIONS:
            function = load_plugin("cpu_objects").get_support_address(function)
        dtypes = [result.numpy, *(arg.dtype for arg in args)]
        prototype = ctypes.CFUNCTYPE(*map(np.ctypeslib.as_ctypes_type, dtypes))
        try:
            is_symbol = isinstance(function, str)
            callee = prototype((function, ctypes.CDLL(None)) if is_symbol else function)  # type: ignore[arg-type]
        except AttributeError:
            raise IRError(f"This process has no C function {function!r}.") from None
        self.has_external_pointers = self.has_external_pointers or result.kind == "handle"
        return result.numpy.type(callee(*(arg.item() for arg in args)))
