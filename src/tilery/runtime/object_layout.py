"""The layouts of CPython's and NumPy's objects that the fast-call path reads directly."""

from __future__ import annotations

import ctypes
import enum
import functools
import sys

import numpy as np

from tilery.runtime.dlpack import get_capsule_pointer

#: A `PyObject` is a reference count and a type. Free-threaded and tracing builds have more.
OBJECT_HEAD_BYTES, TYPE_OFFSET = 16, 8
#: Bits of `ArrayField.FLAGS`.
ALIGNED_FLAG, WRITEABLE_FLAG = 0x100, 0x400
#: The value of `NPY_ABI_VERSION` for which `ArrayField` and `NumpyFunction` hold.
NUMPY_ABI_VERSION = 0x02000000


class ArrayField(enum.IntEnum):
    """The words of a `PyArrayObject_fields` that follow its head."""

    DATA = 0
    RANK = 1
    SHAPE = 2
    STRIDES = 3
    DTYPE = 5
    FLAGS = 6


class NumpyFunction(enum.IntEnum):
    """Indices in the table of NumPy's C API."""

    GET_ABI_VERSION = 0
    NEW_FROM_DESCR = 94
    EQUIV_TYPES = 182
    SET_BASE_OBJECT = 282


@functools.cache
def get_numpy_api() -> int | None:
    """Return the address of NumPy's C API table, or None if any layout is not the expected one."""
    capsule = getattr(sys.modules.get("numpy._core._multiarray_umath"), "_ARRAY_API", None)
    if capsule is None or not _has_expected_object_layout():
        return None
    table: int = get_capsule_pointer(capsule, None)
    address = _read_word(table + 8 * NumpyFunction.GET_ABI_VERSION)
    abi_version = ctypes.PYFUNCTYPE(ctypes.c_uint)(address)()
    return table if abi_version == NUMPY_ABI_VERSION and _has_expected_array_layout() else None


def _read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _has_expected_object_layout() -> bool:
    return (
        sys.implementation.name == "cpython"
        and "t" not in sys.abiflags
        and object.__basicsize__ == OBJECT_HEAD_BYTES
        and _read_word(id(None) + TYPE_OFFSET) == id(type(None))
    )


def _has_expected_array_layout() -> bool:
    """Compare a sample array's fields with its attributes. Pointers are dereferenced last."""
    if np.ndarray.__basicsize__ < OBJECT_HEAD_BYTES + 8 * (max(ArrayField) + 1):
        return False
    array = np.empty((3, 5), np.int16)
    fields = {field: _read_word(id(array) + OBJECT_HEAD_BYTES + 8 * field) for field in ArrayField}
    flags = ALIGNED_FLAG | WRITEABLE_FLAG

    def read_pair(field: ArrayField) -> tuple[int, int]:
        return _read_word(fields[field]), _read_word(fields[field] + 8)

    return (
        fields[ArrayField.DATA] == array.ctypes.data
        and fields[ArrayField.RANK] & 0xFFFFFFFF == array.ndim
        and fields[ArrayField.DTYPE] == id(array.dtype)
        and fields[ArrayField.FLAGS] & flags == flags
        and read_pair(ArrayField.SHAPE) == array.shape
        and read_pair(ArrayField.STRIDES) == array.strides
    )
