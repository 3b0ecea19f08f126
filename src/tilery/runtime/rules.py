"""The checks on a tensor argument, and their error messages.

They are written once, over values that are either numbers (for the matcher, which evaluates them
immediately) or expressions (for a compiled entry, which emits native checks).
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from tilery.base import ArgumentError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class TensorDescriptor(Protocol):
    """The tensor to check. Its shape and strides are read only after its rank has matched."""

    @property
    def rank(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def device(self) -> Any: ...
    @property
    def shape(self) -> Sequence[Any]: ...
    @property
    def strides(self) -> Sequence[Any]: ...


class Checker(Protocol):
    def match(self, subject: str, expected: Any, actual: Any, exempt: Any = False) -> None:
        """Bind `expected` if it is an unbound symbol, or else compare it unless `exempt`."""


def apply_rules(
    checker: Checker,
    tensor: TensorDescriptor,
    shape: Sequence[Any],
    strides: Sequence[Any] | None,
    dtype: Any,
    device: Any,
) -> None:
    """Check each property of `tensor`. If `strides` is None, it must be contiguous."""
    checker.match("rank", len(shape), tensor.rank)
    checker.match("dtype", dtype, tensor.dtype)
    checker.match("device", device, tensor.device)
    sizes = tensor.shape
    for axis, expected in enumerate(shape):
        checker.match(f"size of dimension {axis}", expected, sizes[axis])
    # A stride that is never multiplied by anything but 0 may be anything.
    is_empty = math.prod(sizes) <= 0
    subject = "contiguous stride" if strides is None else "stride"
    declared = get_contiguous_strides(sizes) if strides is None else strides
    for axis, (expected, actual) in enumerate(zip(declared, tensor.strides)):
        checker.match(
            f"{subject} of dimension {axis}", expected, actual, (sizes[axis] <= 1) | is_empty
        )


def get_contiguous_strides(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def format_mismatch(subject: str, symbol: str | None, expected: object, actual: object) -> str:
    suffix = f" ({symbol})" if symbol else ""
    return f"wrong {subject}{suffix}: expected {expected}, got {actual}"


def format_argument_prefix(name: str) -> str:
    return f"Argument {name!r}: "


class CallError(ArgumentError):
    """A call that was rejected or failed. Its message ends with the call's source location."""

    #: The message without the source location.
    description = ""


def create_call_error(cause: str, tensor: object = None) -> CallError:
    """Return the error for `cause`, with the offending `tensor` and the user's call site."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    details = "" if tensor is None else f"\n  tensor: {tensor}"
    error = CallError(f"{cause}{details}\n  at {frame.f_code.co_filename}:{frame.f_lineno}")
    error.description = cause + details
    return error
