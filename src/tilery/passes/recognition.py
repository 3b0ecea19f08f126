"""Recognizing the norms and activations that an exporter decomposed."""

from __future__ import annotations

import math

from tilery.arith import is_same_shape, is_same_size
from tilery.graph import Builder, Call, Constant, Operand, TensorType, get_tensor_type
from tilery.graph.pattern import (
    Captures,
    Pattern,
    capture,
    get_scalar_value,
    match_call,
    match_scalar,
)
from tilery.ir import get_constant_int
from tilery.ops.common import normalize_axes
from tilery.passes.traversal import create_call_pass, get_operands, has_type

#: Exporters write constants such as √2 with seven or more digits.
_TOLERANCE = 2e-7


def _match_three_factors(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    """Return the pattern that multiplies `a`, `b` and `c` in any association."""
    groupings = [
        match_call("multiply", p, match_call("multiply", q, r))
        for p, q, r in ((a, b, c), (b, a, c))
    ]
    return groupings[0] | groupings[1] | match_call("multiply", c, match_call("multiply", a, b))


def _match_scaled(x: Pattern, factor: float) -> Pattern:
    times, over = match_scalar(factor, _TOLERANCE), match_scalar(1 / factor, _TOLERANCE)
    return match_call("multiply", x, times) | match_call("divide", x, over)


def _match_gelu(curve: Pattern) -> Pattern:
    gate = match_call("add", curve, match_scalar(1))
    halved = match_call("multiply", _X, match_call("divide", gate, match_scalar(2)))
    halved |= match_call("multiply", match_call("divide", _X, match_scalar(2)), gate)
    halved_last = match_call("divide", match_call("multiply", _X, gate), match_scalar(2))
    return _match_three_factors(_X, gate, match_scalar(0.5)) | halved | halved_last


_X = capture("x")
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), match_scalar(0.044715, _TOLERANCE)
_CUBE_TERM = _match_three_factors(match_call("square", _X), _X, _CUBIC) | _match_three_factors(
    match_call("multiply", _X, _CUBIC), _X, _X
)
_SQUARE_TERM = match_call("multiply", match_call("square", _X), _CUBIC) | _match_three_factors(
    _X, _X, _CUBIC
)
_INNER = _match_scaled(match_call("add", _X, _CUBE_TERM), _SLOPE)
_INNER |= _match_three_factors(
    _X, match_scalar(_SLOPE, _TOLERANCE), match_call("add", _SQUARE_TERM, match_scalar(1))
)
_ACTIVATIONS = {
    "nn.gelu": _match_gelu(match_call("erf", _match_scaled(_X, math.sqrt(0.5)))),
    "nn.gelu_tanh": _match_gelu(match_call("tanh", _INNER)),
    "nn.silu": match_call("multiply", _X, match_call("sigmoid", _X)),
}

_VARIANCE = match_call(
    "add", match_call("mean", match_call("square", _X), call="mean"), capture("epsilon", Constant)
)
_ROOT = match_call("sqrt", _VARIANCE)
_INVERSE = (
    match_call("rsqrt", _VARIANCE)
    | match_call("reciprocal", _ROOT)
    | match_call("divide", match_scalar(1), _ROOT)
)
_NORM = match_call("divide", _X, _ROOT) | match_call("multiply", _X, _INVERSE)
_CENTERED = match_call("subtract", _X, match_call("mean", _X, call="mean"))
_GROUP_NORM = match_call(
    "reshape", match_call("nn.instance_norm", match_call("reshape", _X), call="norm")
)


def _match_patterns(builder: Builder, call: Call, result: TensorType) -> Operand | None:
    """Replace the last call of a pattern. Dead code elimination removes the others later."""
    # A 16-bit float would round at different steps, and overflow at different values.
    if not result.dtype.is_float or result.dtype.bits < 32:
        return None
    for name, pattern in _ACTIVATIONS.items():
        for match in pattern.find_matches(builder, call):
            if has_type(match["x"], result):
                return builder.call(name, match["x"])
    for match in _NORM.find_matches(builder, call):
        if has_type(match["x"], result) and (norm := _emit_norm(builder, match)) is not None:
            return norm
    return None


def _match_group_norm(builder: Builder, call: Call, result: TensorType) -> Operand | None:
    """Replace an instance norm of flattened groups, which would gather channels-last data."""
    match = next(_GROUP_NORM.find_matches(builder, call), None)
    if not (match and has_type(match["x"], result) and len(result.shape) >= 3):
        return None
    norm = match["norm"]
    grouped, *factors = (get_tensor_type(x).shape for x in get_operands(norm))
    axes = [normalize_axes(norm.attrs[name], len(grouped)) for name in ("channel_axis", "axes")]
    if len(grouped) != 3 or [*axes[0], *axes[1]] != [1, 2]:
        return None
    groups, channels = (get_constant_int(shape[1], 0) for shape in (grouped, result.shape))
    if not (groups and channels) or channels % groups:
        return None
    has_vectors = all(is_same_shape(shape, grouped[1:2]) for shape in factors)
    if not (has_vectors and is_same_size(grouped[0], result.shape[0])):
        return None
    repeated = (x and builder.call("repeat", x, repeats=channels // groups) for x in norm.args[1:])
    options = {**norm.attrs, "channel_axis": 1, "axes": list(range(2, len(result.shape)))}
    return builder.call("nn.group_norm", match["x"], *repeated, num_groups=groups, **options)


recognize_patterns = create_call_pass(
    {"multiply": _match_patterns, "divide": _match_patterns, "reshape": _match_group_norm}
)


def _emit_norm(builder: Builder, match: Captures) -> Operand | None:
    """Emit an RMS norm, or a layer norm if its input has had its mean subtracted."""
    axes, epsilon = _get_row_axes(match["mean"]), get_scalar_value(match["epsilon"])
    if not axes or epsilon is None:
        return None
    for centered in _CENTERED.find_matches(builder, match["x"]):
        if _get_row_axes(centered["mean"]) == axes:
            return builder.call("nn.layer_norm", centered["x"], axes=axes, epsilon=epsilon)
    return builder.call("nn.rms_norm", match["x"], axes=axes, epsilon=epsilon)


def _get_row_axes(mean: Call) -> list[int]:
    """Return the axes of a mean with `keepdims`, and otherwise none."""
    rank = len(get_tensor_type(get_operands(mean)[0]).shape)
    return sorted(normalize_axes(mean.attrs["axis"], rank)) if mean.attrs["keepdims"] else []
