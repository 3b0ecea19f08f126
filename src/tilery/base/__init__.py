"""Errors, element types and targets."""

import tilery.base.fork  # noqa: F401  Its hooks must be registered before any slow import.
from tilery.base.dtype import BOOL, FLOAT32, FLOAT64, HANDLE, INT32, INT64, UINT8, DType
from tilery.base.errors import ArgumentError, IRError, TileryError, format_suggestion
from tilery.base.precision import PrecisionPolicy
from tilery.base.target import Target

__all__ = [
    "BOOL",
    "FLOAT32",
    "FLOAT64",
    "HANDLE",
    "INT32",
    "INT64",
    "UINT8",
    "ArgumentError",
    "DType",
    "IRError",
    "PrecisionPolicy",
    "Target",
    "TileryError",
    "format_suggestion",
]
