"""The CPython fast-call path: a generated built-in function that calls an entry directly."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilery.runtime import abi
from tilery.runtime.abi import FastCallField
from tilery.runtime.dlpack import get_capsule_pointer
from tilery.runtime.object_layout import get_numpy_api
from tilery.runtime.signals import SIGNAL_STATE_ADDRESS
from tilery.runtime.signature import Parameter

#: Takes the positional and keyword arguments. Returns the model's result, or else an int:
#: `abi.NOT_HANDLED` if nothing has run, or the address of an error message.
FastCall = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def skip_fast_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return abi.NOT_HANDLED


def _get_torch_exchange_api() -> int | None:
    """Return the address of PyTorch's `DLPackExchangeAPI`, if it has the functions to be called."""
    torch: Any = sys.modules.get("torch")
    capsule = getattr(getattr(torch, "Tensor", None), "__dlpack_c_exchange_api__", None)
    if capsule is None or not hasattr(torch._C, "_increment_version"):
        return None
    address: int = get_capsule_pointer(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(address).value != 1:  # DLPack's major version.
        return None
    return address if ctypes.c_uint64.from_address(address + 8 * abi.EXCHANGE_FROM_OBJECT) else None


def create_fast_call(
    address: int | None,
    entry: int,
    call_words: Any,
    requires_contiguous: bool,
    inputs: Sequence[Parameter],
    outputs: Sequence[Parameter],
) -> FastCall:
    """Bind the fast-call function at `address` to `entry` and to the initial `call_words`.

    The result handles no call if `address` is None, if the object layouts are unknown, or if a
    dtype has under 8 bits.
    """
    if address is None or (numpy_api := get_numpy_api()) is None:
        return skip_fast_call
    if any(p.dtype.is_sub_byte for p in (*inputs, *outputs)):  # It derives strides from the bits.
        return skip_fast_call
    objects: list[object] = []

    def retain_object(value: object) -> int:
        objects.append(value)
        return id(value)

    fields = {
        FastCallField.ENTRY: entry,
        FastCallField.INPUT_COUNT: len(inputs),
        FastCallField.OUTPUT_COUNT: len(outputs),
        FastCallField.CALL_WORDS: len(call_words),
        FastCallField.TOTAL_RANK: sum(len(parameter.shape or ()) for parameter in inputs),
        FastCallField.REQUIRES_CONTIGUOUS: requires_contiguous,
        FastCallField.SIGNAL_STATE: SIGNAL_STATE_ADDRESS,
        FastCallField.NONE: retain_object(None),
        FastCallField.FALSE: retain_object(False),
        FastCallField.INT_TYPE: retain_object(int),
        FastCallField.FLOAT_TYPE: retain_object(float),
        FastCallField.ARRAY_TYPE: retain_object(np.ndarray),
        FastCallField.NUMPY_API: numpy_api,
    }
    if exchange_api := _get_torch_exchange_api():
        torch = sys.modules["torch"]
        fields |= {
            FastCallField.TENSOR_TYPE: retain_object(torch.Tensor),
            FastCallField.PARAMETER_TYPE: retain_object(torch.nn.Parameter),
            FastCallField.IS_NEGATED: retain_object(torch.Tensor.is_neg),
            # `torch.autograd.graph.increment_version` without its Python frame.
            FastCallField.INCREMENT_VERSION: retain_object(torch._C._increment_version),
            FastCallField.EXCHANGE_API: exchange_api,
        }
    words = call_words[: FastCallField.ENTRY]
    words += [fields.get(field, 0) for field in FastCallField if field < FastCallField.PARAMETERS]
    for p in (*inputs, *outputs):
        rank, dtypes = -1, (0, 0)
        if p.shape is not None:
            rank, dtypes = len(p.shape), (abi.encode_dtype(p.dtype), retain_object(p.dtype.numpy))
        words += [retain_object(sys.intern(str(p.name))), rank, p.written, *dtypes]
    definition = _MethodDefinition(b"call", address, _METH_FASTCALL, None)
    state = struct.pack(f"{len(words)}q", *words), definition, objects
    function: FastCall = _new_function(ctypes.byref(definition), state, None)
    return function
