"""The primitive operations on NumPy values. Callers silence NumPy's warnings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.base import BOOL, DType


def cast_values(x: Any, source: DType, target: DType) -> Any:
    if source.compute_dtype is not source:
        x = x.astype(source.compute_dtype.numpy)
    if target.is_narrow and target.is_float:
        x = x.astype(source.exact_float_dtype.numpy, copy=False)
    if not (source.is_float and target.is_integer):
        return x.astype(target.numpy, copy=False)
    lowest, highest = target.limits
    low, high = x <= float(lowest), x >= float(highest + 1)
    inside = np.where(low | high | np.isnan(x), 0, x).astype(target.numpy)
    scalar_type = target.numpy.type
    return np.where(low, scalar_type(lowest), np.where(high, scalar_type(highest), inside))


def _to_unsigned(x: Any) -> Any:
    return x.astype(f"uint{8 * x.itemsize}")


def _count_leading_zeros(x: Any) -> Any:
    smeared, width = _to_unsigned(x), 8 * x.itemsize
    for step in range(width.bit_length() - 1):
        smeared = smeared | smeared >> (1 << step)
    return width - np.bitwise_count(smeared)


def _compute_integer_power(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent`. A negative power truncates to 0 unless `base` is 1 or -1."""
    powers = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, powers)


def _compute_erf(x: Any) -> Any:
    values = map(math.erf, x.ravel().tolist())
    return np.fromiter(values, np.float64, x.size).reshape(x.shape)


def _clamp_number(x: Any, low: Any, high: Any) -> Any:
    raised = np.where(x > low, x, low)
    return np.where(raised < high, raised, high)


def _round_away(x: Any) -> Any:
    truncated = np.trunc(x)
    return truncated + np.copysign(np.abs(x - truncated) >= 0.5, x)


def _compute_sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


_UFUNC_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "mod": "fmod", "floormod": "mod"},
    **{"min": "minimum", "max": "maximum", "neg": "negative", "nearbyint": "rint"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"},
    **{"gt": "greater", "ge": "greater_equal", "not": "invert"},
    **{op: f"bitwise_{op}" for op in ("and", "or", "xor")},
    **{"shift_left": "left_shift", "shift_right": "right_shift", "floordiv": "floor_divide"},
}
_FLOAT_OPS: dict[str, Callable[..., Any]] = {
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "clamp": _clamp_number,
    "erf": _compute_erf,
    "round": _round_away,
    "sigmoid": _compute_sigmoid,
}
_INTEGER_OPS: dict[str, Callable[..., Any]] = {
    "div": lambda a, b: np.floor_divide(a - np.fmod(a, b), b),
    "fma": lambda a, b, c: a * b + c,
    "clamp": _clamp_number,
    "pow": _compute_integer_power,
    "popcount": lambda x: np.bitwise_count(_to_unsigned(x)),
    "clz": _count_leading_zeros,
}


def get_ufunc(op: str) -> Any:
    return getattr(np, _UFUNC_NAMES.get(op, op))


def apply_op(op: str, operands: list[Any], source: DType, result: DType) -> Any:
    """Apply `op` to operands of dtype `source`, in its `compute_dtype`, and round once."""
    if (wide := source.compute_dtype) is not source:
        operands = [x.astype(wide.numpy) for x in operands]
    elif source.scalar is BOOL and op in ("sub", "neg", "div", "floordiv", "mod", "floormod"):
        operands = [x.astype(np.uint8) for x in operands]
    function = (_FLOAT_OPS if source.is_float else _INTEGER_OPS).get(op) or get_ufunc(op)
    value = function(*operands)
    return value if value.dtype == result.numpy else value.astype(result.numpy)
