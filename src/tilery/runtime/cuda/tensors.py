"""The tensors of a call: PyTorch CUDA tensors, which are used in place, and host arrays."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilery.base import DType
from tilery.runtime.arguments import make_contiguous
from tilery.runtime.dlpack import TensorInfo, as_numpy, borrow_tensor, is_torch
from tilery.runtime.rules import create_call_error, format_argument_prefix, format_mismatch
from tilery.runtime.signature import Parameter


def is_on_gpu(value: Any) -> bool:
    return is_torch(value) and bool(value.is_cuda)


class Tensor(NamedTuple):
    """`gpu` is the device index, or None for a host array. Strides are in elements."""

    value: Any
    gpu: int | None
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def from_value(value: Any, parameter: Parameter, may_copy: bool) -> Tensor:
        """Return the tensor for an argument, or raise one of `dlpack.CONVERSION_ERRORS`."""
        if hasattr(value, "__dlpack__") and not (isinstance(value, np.ndarray) or is_on_gpu(value)):
            if (device := TensorInfo.from_tensor(value).device) != "cpu":
                raise TypeError(
                    format_mismatch("device", None, "the CPU, or PyTorch's cuda", device)
                )
        if may_copy and not parameter.written:
            value = make_contiguous(value, parameter)
        if is_on_gpu(value):
            if value.is_neg():
                raise BufferError("its negation is pending; call resolve_neg() on it")
            layout = DType(value.dtype), tuple(value.shape), value.stride()
            return Tensor(value, value.device.index, value.data_ptr(), *layout)
        borrow_tensor(value, parameter.written)
        info, array = TensorInfo.from_tensor(value), as_numpy(value, parameter.written)
        return Tensor(array, None, array.ctypes.data, DType(info.dtype), info.shape, info.strides)

    def get_byte_range(self) -> tuple[int, int]:
        """Return the offset of its lowest byte from `address`, and the size of its range."""
        if 0 in self.shape:
            return 0, 0
        itemsize = self.dtype.itemsize
        offsets = [(n - 1) * stride * itemsize for n, stride in zip(self.shape, self.strides)]
        return sum(min(x, 0) for x in offsets), sum(map(abs, offsets)) + itemsize

    def get_host_bytes(self) -> np.ndarray:
        low, size = self.get_byte_range()
        data = (ctypes.c_char * size).from_address(self.address + low)
        return np.frombuffer(memoryview(data), np.uint8)

    def assign_elements(self, data: np.ndarray) -> None:
        """Set a host array's elements from `data`, a copy of its byte range, skipping gaps."""
        array, offset = self.value, -self.get_byte_range()[0]
        array[...] = np.ndarray(array.shape, array.dtype, data, offset, array.strides)


def find_gpu_tensor(
    tensors: Mapping[int, Tensor], parameters: Sequence[Parameter]
) -> Tensor | None:
    """Return the first tensor on a GPU, and check that no other is on a different one."""
    first = next((tensor for tensor in tensors.values() if tensor.gpu is not None), None)
    for index, tensor in tensors.items():
        if first and tensor.gpu not in (None, first.gpu):
            cause = format_mismatch("device", None, f"cuda:{first.gpu}", f"cuda:{tensor.gpu}")
            raise create_call_error(format_argument_prefix(parameters[index].name) + cause)
    return first


def find_aliased_inputs(tensors: Mapping[int, Tensor], parameters: Sequence[Parameter]) -> set[int]:
    """Return the indices of the read-only tensors that overlap a written one."""
    aliased = set()
    written = [index for index in tensors if parameters[index].written]
    for a, b in itertools.product(written, tensors):
        low, size = tensors[a].get_byte_range()
        other_low, other_size = tensors[b].get_byte_range()
        gap = tensors[b].address + other_low - tensors[a].address - low
        if a != b and tensors[a].gpu == tensors[b].gpu and size and -other_size < gap < size:
            if b in written:
                cause = f"it overlaps {parameters[b].name!r}, and both are written"
                raise create_call_error(format_argument_prefix(parameters[a].name) + cause)
            aliased.add(b)
    return aliased
