"""Conversion of Python values to the arguments of an entry."""

from __future__ import annotations

import numbers
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilery.base import format_suggestion
from tilery.runtime.abi import Tag
from tilery.runtime.dlpack import is_torch
from tilery.runtime.rules import create_call_error
from tilery.runtime.signature import Parameter, Signature


def bind_arguments(
    signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Return one value per input of `signature`, from positional and keyword arguments."""
    names = [parameter.name for parameter in signature.inputs]
    remaining = names[len(args) :]
    if len(args) + len(kwargs) == len(names) and len(args) <= len(names):
        try:
            return [*args, *[kwargs[name] for name in remaining]]
        except KeyError:
            pass
    if len(args) > len(names):
        message = f"Expected {len(names)} arguments, got {len(args)}."
    elif (extra := next((name for name in kwargs if name not in remaining), None)) in names:
        message = f"The input {extra!r} was given twice."
    elif extra is not None:
        message = f"There is no input {extra!r}.{format_suggestion(extra, names)}"
    else:
        message = f"Missing inputs: {', '.join(repr(x) for x in remaining if x not in kwargs)}."
    raise create_call_error(f"{message}\n  function: {signature}")


def unpack_out(out: Any, output_count: int) -> list[Any]:
    """Return the `output_count` tensors that were passed as `out`."""
    tensors = list(out) if isinstance(out, tuple | list) else [out]
    if len(tensors) != output_count:
        raise create_call_error(f"out= needs {output_count} tensors, got {len(tensors)}.")
    return tensors


def encode_scalar(value: Any) -> tuple[int, int]:
    """Return `value` as the two words of a `TVMFFIAny`. The entry checks its type and range."""
    if isinstance(value, bool | np.bool_):
        return Tag.BOOL, int(value)
    if isinstance(value, numbers.Integral):
        if not -(1 << 63) <= (integer := operator.index(value)) < 1 << 64:
            raise ValueError(f"{value} does not fit in 64 bits")
        if integer < 1 << 63:
            return Tag.INT, integer
        return Tag.POINTER, integer - (1 << 64)  # The only tag for unsigned 64-bit values.
    if isinstance(value, numbers.Real):
        return Tag.FLOAT, struct.unpack("q", struct.pack("d", value))[0]
    raise TypeError(f"expected a number, got {type(value).__name__}")


def make_contiguous(value: Any, parameter: Parameter) -> Any:
    """Return `value` as a contiguous tensor. Only Python numbers and lists are cast."""
    if is_torch(value):
        return value.resolve_neg().contiguous()
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, value.dtype.newbyteorder("="), order="C")
    if isinstance(value, list | tuple | int | float):
        array = np.asarray(value)
        allowed_kinds = {"bool": "b", "float": "biuf"}.get(parameter.dtype.kind, "biu")
        if array.size and array.dtype.kind not in allowed_kinds:
            raise TypeError(f"cannot convert {array.dtype} values to {parameter.dtype}")
        converted = array.astype(parameter.dtype.numpy)
        if parameter.dtype.is_integer and not np.array_equal(array, converted):
            invalid = array[array != converted][0]
            raise ValueError(f"the value {invalid} does not fit in {parameter.dtype}")
        return converted
    if hasattr(value, "__dlpack__"):
        return np.asarray(np.from_dlpack(value), order="C")
    return value
