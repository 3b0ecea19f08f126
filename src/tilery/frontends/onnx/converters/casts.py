"""Conversions between element types."""

from __future__ import annotations

import math

from tilery.base import FLOAT64, INT32, DType
from tilery.base.narrow_floats import NARROW_FLOATS
from tilery.frontends.common import get_dtype
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.loading import decode_dtype
from tilery.graph import Operand
from tilery.ops.common import check_choice

#: A cast to float8_e8m0fnu rounds up from a mantissa of 1.5. These factors move that threshold.
_ROUND_MODE_FACTORS = {"up": math.nextafter(1.5, 0), "down": 0.75, "nearest": 1.0}


def _replace_outside(g: Graph, x: Operand, limits: tuple[float, float], fill: float) -> Operand:
    is_inside = g.call("equal", x, g.call("clip", x, min=limits[0], max=limits[1]))
    return g.call("where", is_inside, x, g.make_scalar(fill, x))


def emit_cast(g: Graph, x: Operand, dtype: DType, saturate: int, round_mode: str = "up") -> Operand:
    """Cast `x` with the attributes of ONNX's Cast, which concern only narrow floats."""
    check_choice(round_mode, _ROUND_MODE_FACTORS, "round_mode")
    source = get_dtype(x)
    if not dtype.is_narrow:
        return g.cast(x, dtype)
    if dtype.is_integer:
        if (
            source.is_float
        ):  # Out of range, the result is undefined, but ONNX's node tests expect 0.
            x = _replace_outside(g, g.cast(x, INT32), dtype.limits, 0)
        return g.cast(x, dtype)
    encoding = NARROW_FLOATS[dtype]
    lowest, highest = encoding.finite_limits
    if not encoding.is_signed:
        x = g.call("abs", g.cast(x, FLOAT64))
        x = x if saturate else _replace_outside(g, x, (lowest, highest), math.nan)
        x = g.call("multiply", x, g.make_scalar(_ROUND_MODE_FACTORS[round_mode], x))
    if saturate:
        x = g.call("clip", g.cast(x, get_dtype(x).exact_float_dtype), min=lowest, max=highest)
    return g.cast(x, dtype)


@converter("Cast")
def convert_cast(
    g: Graph, x: Operand, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    return emit_cast(g, x, decode_dtype(to), saturate, round_mode)


@converter("CastLike")
def convert_cast_like(
    g: Graph, x: Operand, like: Operand, *, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    return emit_cast(g, x, get_dtype(like), saturate, round_mode)


@converter("BitCast")
def convert_bit_cast(g: Graph, x: Operand, *, to: int) -> Operand:
    return g.call("bitcast", x, dtype=str(decode_dtype(to)))
