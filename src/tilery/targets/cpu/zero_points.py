"""Recovering the bytes of an integer contraction whose operands have zero points subtracted."""

from __future__ import annotations

import numpy as np

from tilery.base.dtype import BYTE_DTYPES
from tilery.ir import Const, Expr, Prim, Var, const, find, if_then_else
from tilery.lower.nest.analysis import collect_symbols
from tilery.lower.nest.loop_nest import IterationDomain


def strip_widening(value: Expr) -> Expr:
    """Remove casts among integers wider than a byte, which keep a difference of two bytes."""
    while isinstance(value, Prim) and value.op == "cast" and value.args[0].dtype.is_integer:
        if value.dtype.kind != "int" or value.dtype.bits == 8:
            break
        value = value.args[0]
    return value


def split_zero_point(value: Expr, k_axes: IterationDomain) -> tuple[Expr, Expr | None] | None:
    """Return bytes and a zero point, or None for 0, whose difference is `value` along `k_axes`."""
    match value := strip_widening(value):
        case _ if value.dtype in BYTE_DTYPES:
            return value, None
        case Prim("sub", args) if value.dtype.kind == "int":
            data, zero_point = map(strip_widening, args)
            if data.dtype in BYTE_DTYPES and zero_point.dtype is data.dtype:
                is_invariant = collect_symbols(zero_point).isdisjoint(k_axes.variables)
                return (data, zero_point) if is_invariant else None
        case Prim("if_then_else", (is_inside, element, Const(0))):
            parts = split_zero_point(element, k_axes)
            # The zero point is read outside the guard, where a variable index may be out of bounds.
            if parts and not find(parts[1], Var):
                padding = const(0, parts[0].dtype) if parts[1] is None else parts[1]
                return if_then_else(is_inside, parts[0], padding), parts[1]
    return None


def narrow_weights(weights: np.ndarray) -> np.ndarray | None:
    """Return `weights`, as int8 if they fit; or None if a column spans over 256 values."""
    if weights.dtype == np.int8 or not weights.size:
        return weights
    low, high = (x.astype(np.int32) for x in (weights.min(0), weights.max(0)))
    if low.min() >= -128 and high.max() <= 127:
        return weights.astype(np.int8)
    return weights if (high - low).max() <= 255 else None
