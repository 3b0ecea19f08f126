"""Access to the `DLTensor` of any tensor, without importing its library."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.base import ArgumentError, DType
from tilery.runtime import abi
from tilery.runtime.rules import get_contiguous_strides

#: What a library raises for a tensor that DLPack cannot describe.
CONVERSION_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)
#: In a `DLManagedTensorVersioned`, the byte offsets of the flags and of the tensor.
_FLAGS_OFFSET, _TENSOR_OFFSET = 24, 32
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED, _UNVERSIONED = b"dltensor_versioned", b"dltensor"

_CAPSULE_ARGS = (ctypes.py_object, ctypes.c_char_p)
get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE_ARGS)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_ARGS)(("PyCapsule_IsValid", ctypes.pythonapi))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int64),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(tensor: Any, writable: bool = False) -> Any:
    """Return a DLPack `tensor` as an array, never a copy if `writable`. Other values pass."""
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack__"):
        return tensor
    if is_torch(tensor):
        torch, tensor = sys.modules["torch"], tensor.detach().resolve_neg()
        if dtype := _find_extension_dtype(tensor.dtype):
            return np.from_dlpack(tensor.view(getattr(torch, f"int{dtype.bits}"))).view(dtype.numpy)
    return np.from_dlpack(tensor, copy=False if writable else None)


def as_torch(array: np.ndarray) -> Any:
    """Return `array` as a torch tensor, unless PyTorch lacks its dtype."""
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == 1 or (dtype := _find_extension_dtype(array.dtype)) is None:
        return torch.from_numpy(array)
    if dtype.is_sub_byte:
        return array
    return torch.from_numpy(array.view(f"int{dtype.bits}")).view(getattr(torch, dtype))


def _find_extension_dtype(library_dtype: object) -> DType | None:
    """Return the `DType` of a NumPy or PyTorch dtype, if ml_dtypes defines it."""
    with contextlib.suppress(ArgumentError):
        return dtype if (dtype := DType(library_dtype)).needs_ml_dtypes else None
    return None


def borrow_tensor(tensor: Any, writable: bool = False) -> tuple[object, int]:
    """Return an owner, and the address of a `DLTensor` that is valid while the owner is alive.

    Raises one of `CONVERSION_ERRORS`.
    """
    if isinstance(tensor, np.ndarray):
        if writable and not tensor.flags.writeable:
            raise BufferError("it is read-only, but the function writes to it")
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0))
        except BufferError:
            if (dtype := _find_extension_dtype(tensor.dtype)) is None:
                raise BufferError(
                    f"DLPack cannot describe an array of {tensor.dtype} with byte strides "
                    f"{tensor.strides}"
                ) from None
            owner, address = borrow_tensor(tensor.view(f"uint{dtype.bits}"))
            DLTensor.from_address(address).dtype = abi.encode_dtype(dtype)
            return owner, address
        return capsule, get_capsule_pointer(capsule, _VERSIONED) + _TENSOR_OFFSET
    if is_torch(tensor):
        if tensor.is_neg():
            raise BufferError("its negation is pending; call resolve_neg() on it")
        capsule = sys.modules["torch"].to_dlpack(tensor)
    elif not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}")
    else:
        capsule = _export_capsule(tensor, writable)
    if not _has_name(capsule, _VERSIONED):
        return capsule, get_capsule_pointer(capsule, _UNVERSIONED)
    address = get_capsule_pointer(capsule, _VERSIONED)
    flags = ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value
    if writable and flags & _READ_ONLY:
        raise BufferError("it is read-only, but the function writes to it")
    if writable and flags & _IS_COPIED:
        raise BufferError("its __dlpack__ returns a copy, but the function writes to it")
    return capsule, address + _TENSOR_OFFSET


def _export_capsule(tensor: Any, writable: bool) -> Any:
    """Call `__dlpack__`. By the protocol, a producer raises TypeError for an unknown keyword."""
    if writable:
        with contextlib.suppress(TypeError):
            return tensor.__dlpack__(max_version=(1, 0), copy=False)
    try:
        return tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        return tensor.__dlpack__()


def increment_versions(written_values: Iterable[object]) -> None:
    """Tell autograd that the torch tensors among `written_values` were modified in place."""
    if tensors := list(filter(is_torch, written_values)):
        sys.modules["torch"].autograd.graph.increment_version(tensors)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's metadata. Strides are in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str

    @staticmethod
    def from_tensor(tensor: object) -> TensorInfo:
        _owner, address = borrow_tensor(tensor)
        raw = DLTensor.from_address(address)
        shape = tuple(raw.shape[: raw.rank])
        strides = tuple(raw.strides[: raw.rank] if raw.strides else get_contiguous_strides(shape))
        dtype, device = abi.decode_dtype(raw.dtype), abi.decode_device(raw.device)
        return TensorInfo(shape, strides, dtype, device)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return (
            f"shape {list(self.shape)}, strides {list(self.strides)}, "
            f"dtype {self.dtype}, device {self.device}"
        )
