"""Computing short sums of integer products in float32, where they are exact."""

from __future__ import annotations

import math

import numpy as np

from tilery.base import FLOAT32, INT32
from tilery.ir import Expr, Node, Prim, Var, get_constant_int, rewrite, substitute
from tilery.lower.context import CompileContext
from tilery.lower.fusion import count_signed_bits
from tilery.lower.nest.loop_nest import LoopNest
from tilery.targets.cpu.zero_points import strip_widening
from tilery.tensor import Load

#: float32 holds every integer up to this magnitude.
_MAX_EXACT_SUM = 1 << 24


def convert_to_float_sum(nest: LoopNest, context: CompileContext) -> LoopNest:
    """Return `nest` on float32 if it is a filter with constant integer weights, and stays exact.

    An FMA then replaces a 32-bit multiplication and an addition, as in a depthwise convolution.
    """
    body, old = nest.reduce_body, nest.accumulator
    if not (nest.reduce_op == "add" and isinstance(body, Prim) and body.op == "mul"):
        return nest
    data, weights = body.args[0], strip_widening(body.args[1])
    if body.dtype is not INT32 or not isinstance(weights, Load):
        return nest
    if not isinstance(array := context.constants.get(weights.buffer), np.ndarray) or not array.size:
        return nest
    peak = max(-int(array.min()), int(array.max())) << count_signed_bits(data) - 1
    if peak * get_constant_int(nest.reduce_axes.size, math.inf) > _MAX_EXACT_SUM:
        return nest
    floats = weights.buffer.replace(dtype=FLOAT32)
    floats = context.derived_constants.setdefault((weights.buffer, FLOAT32), floats)
    context.constants[floats], accumulator = array.astype(np.float32), Var("accumulator", FLOAT32)

    def remove_cast(item: Node) -> Expr | None:
        if isinstance(item, Prim) and item.op == "cast" and item.dtype is FLOAT32:
            return accumulator if item.args[0] is old else None
        return None

    value = substitute(rewrite(nest.value, remove_cast), {old: accumulator.astype(INT32)})
    body = data.astype(FLOAT32) * floats[weights.indices]
    return nest.replace(value=value, reduce_body=body, accumulator=accumulator)
