"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import math
from typing import Any

from tilery.arith import product
from tilery.base import BOOL
from tilery.frontends.common import get_dtype, get_rank, is_tensor
from tilery.frontends.torch.importer import describe_node
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Constant, Operand
from tilery.ir import Expr
from tilery.ops.common import check

_SAME_NAME = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor log log10 log1p "
    "log2 reciprocal rsqrt sigmoid sin sinh sqrt square tan tanh trunc atan2 copysign maximum "
    "minimum bitwise_and bitwise_or bitwise_xor bitwise_not"
)
_RENAMED = {
    "neg": "negative",
    "round.default": "round",
    "relu": "nn.relu",
    "relu6": "nn.relu6",
    "silu": "nn.silu",
    "selu": "nn.selu",
    "hardsigmoid": "nn.hard_sigmoid",
    "logaddexp": "log_add_exp",
    "max.other": "maximum",
    "min.other": "minimum",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__ bitwise_left_shift": "left_shift",
    "__rshift__ bitwise_right_shift": "right_shift",
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _promote_operand(g: Context, x: Any) -> Operand:
    """Round `x` to the result's dtype, as PyTorch's CPU kernels do, then widen it to compute."""
    return g.to_tensor(g.to_tensor(x, g.dtype))


def _promote_factor(g: Context, x: Any) -> Operand:
    """Promote the right operand of a multiplication or division. A scalar is not rounded."""
    return _promote_operand(g, x) if is_tensor(x) and get_rank(x) else g.to_tensor(x)


def _register_operator(names: str, op: str, prepare_operands: Any) -> None:
    converter(names)(lambda g, *args: g(op, *prepare_operands(g, args)))


for _names, _op in ({name: name for name in _SAME_NAME.split()} | _RENAMED).items():
    _register_operator(_names, _op, lambda g, args: (_promote_operand(g, arg) for arg in args))
for _names, _op in _COMPARISONS.items():
    _register_operator(_names, _op, lambda g, args: g.promote_operands(*args))
for _op in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _register_operator(_op, _op, lambda g, args: (g.to_tensor(arg, BOOL) for arg in args))
for _op in ("isnan", "isinf", "isfinite"):
    _register_operator(_op, _op, lambda g, args: args)


def apply_scale(g: Context, x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else emit_multiply(g, x, factor)


@converter("add")
def convert_add(g: Context, x: Any, y: Any, alpha: Any = 1) -> Operand:
    op = "logical_or" if g.dtype is BOOL else "add"
    return g(op, _promote_operand(g, x), apply_scale(g, _promote_operand(g, y), alpha))


@converter("sub")
def convert_sub(g: Context, x: Any, y: Any, alpha: Any = 1) -> Operand:
    return g("subtract", _promote_operand(g, x), apply_scale(g, _promote_operand(g, y), alpha))


@converter("rsub")
def convert_rsub(g: Context, x: Any, y: Any, alpha: Any = 1) -> Operand:
    return convert_sub(g, y, x, alpha)


def emit_multiply(g: Context, x: Any, y: Any) -> Operand:
    return g.call_math("logical_and" if g.dtype is BOOL else "multiply", x, y)


converter("mul")(lambda g, x, y: emit_multiply(g, _promote_operand(g, x), _promote_factor(g, y)))


def _emit_divide(g: Context, op: str, x: Any, y: Any) -> Operand:
    """Call the division `op`. An integer division by zero raises, as in PyTorch."""
    divisor = _promote_operand(g, y) if op in ("mod", "floor_mod") else _promote_factor(g, y)
    result = g(op, _promote_operand(g, x), divisor)
    if g.dtype.is_float:
        return result
    message = f"Integer division by zero in {describe_node(g.node)}."
    is_empty = product(g.shape).equal(0)
    if isinstance(y, Expr):
        g.importer.add_assertion(y.astype(g.dtype).astype(BOOL) | is_empty, message)
    elif not (isinstance(divisor, Constant) and divisor.array.all()):
        is_nonzero = g("logical_or", g.to_tensor(divisor, BOOL), g.to_tensor(is_empty, BOOL))
        g.importer.add_assertion(g("min", is_nonzero), message)
    return result


@converter("div true_divide prims::div")
def convert_div(g: Context, x: Any, y: Any, rounding_mode: str | None = None) -> Operand:
    quotient = _emit_divide(g, "floor_divide" if rounding_mode == "floor" else "divide", x, y)
    if rounding_mode != "trunc":
        return quotient
    return g("trunc", g.to_tensor(quotient, g.dtype) if is_tensor(y) and get_rank(y) else quotient)


converter("floor_divide")(lambda g, x, y: _emit_divide(g, "floor_divide", x, y))
converter("fmod")(lambda g, x, y: _emit_divide(g, "mod", x, y))
converter("remainder")(lambda g, x, y: _emit_divide(g, "floor_mod", x, y))


@converter("pow")
def convert_pow(g: Context, x: Any, exponent: Any) -> Operand:
    """Use a square root for a scalar `exponent` of ±0.5, as PyTorch does except in float16. It
    differs from `pow` at -0.0 and -inf."""
    if isinstance(exponent, float) and abs(exponent) == 0.5 and g.dtype != "float16":
        return g.call_math("sqrt" if exponent > 0 else "rsqrt", x)
    base = _promote_operand(g, x)
    exponent = _promote_operand(g, exponent) if is_tensor(exponent) else exponent
    return g.call_math("power", base, exponent)


@converter("sign sgn")
def convert_sign(g: Context, x: Operand) -> Operand:
    """Return the sign of `x`, which is 0 for NaN."""
    if g.dtype is BOOL:
        return x
    is_positive, is_negative = (g.call_math(op, x, 0) for op in ("greater", "less"))
    return g.call_math("subtract", is_positive, is_negative)


@converter("signbit prims::signbit")
def convert_signbit(g: Context, x: Operand) -> Operand:
    if get_dtype(x).is_float:
        x = g("bitcast", x, dtype=f"int{get_dtype(x).bits}")
    return g("less", x, g.to_tensor(0, get_dtype(x)))


@converter("fmax fmin")
def convert_fmax_fmin(g: Context, x: Operand, y: Operand) -> Operand:
    """Return NaN only if both operands are NaN."""
    extreme = g.call_math("maximum" if "fmax" in str(g.node.target) else "minimum", x, y)
    return convert_where(g, g("isnan", x), y, convert_where(g, g("isnan", y), x, extreme))


@converter("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def convert_where(g: Context, condition: Operand, x: Any, y: Any) -> Operand:
    return g("where", g.to_tensor(condition, BOOL), *(g.to_tensor(z, g.dtype) for z in (x, y)))


@converter("masked_fill")
def convert_masked_fill(g: Context, x: Operand, mask: Operand, value: Any) -> Operand:
    return convert_where(g, mask, value, x)


@converter("clamp clip hardtanh")
def convert_clamp(g: Context, x: Operand, low: Any, high: Any) -> Operand:
    for op, bound in (("maximum", low), ("minimum", high)):
        if isinstance(bound, int | float) and g.dtype.is_integer:  # A bound must not wrap around.
            bound = sorted((*g.dtype.limits, bound))[1]
        x = x if bound is None else g.call_math(op, x, bound)
    return x


converter("clamp_min")(lambda g, x, low: convert_clamp(g, x, low, None))
converter("clamp_max")(lambda g, x, high: convert_clamp(g, x, None, high))


@converter("gelu")
def convert_gelu(g: Context, x: Operand, *, approximate: str) -> Operand:
    return g("nn.gelu_tanh" if approximate == "tanh" else "nn.gelu", x)


@converter("leaky_relu")
def convert_leaky_relu(g: Context, x: Operand, slope: float | Expr) -> Operand:
    if isinstance(slope, Expr):
        return convert_where(g, g.call_math("greater", x, 0), x, emit_multiply(g, x, slope))
    return g("nn.leakyrelu", x, alpha=float(slope))


@converter("elu")
def convert_elu(g: Context, x: Operand, alpha: float, scale: float, input_scale: float) -> Operand:
    negative = apply_scale(g, g.call_math("expm1", apply_scale(g, x, input_scale)), alpha * scale)
    return convert_where(g, g.call_math("greater", x, 0), apply_scale(g, x, scale), negative)


@converter("hardswish")
def convert_hardswish(g: Context, x: Operand) -> Operand:
    return emit_multiply(g, x, g.call_math("nn.hard_sigmoid", x))


@converter("softplus")
def convert_softplus(
    g: Context, x: Operand, beta: float | Expr, threshold: float | Expr
) -> Operand:
    if isinstance(beta, Expr) or isinstance(threshold, Expr):
        scaled_x = emit_multiply(g, x, beta)
        smooth = g.call_math("divide", g("nn.softplus", scaled_x, threshold=math.inf), beta)
        return convert_where(g, g.call_math("greater", scaled_x, threshold), x, smooth)
    return g("nn.softplus", x, beta=float(beta), threshold=float(threshold))


@converter("mish")
def convert_mish(g: Context, x: Operand) -> Operand:
    return emit_multiply(g, x, g("tanh", g.call_math("nn.softplus", x, threshold=math.inf)))


@converter("prelu")
def convert_prelu(g: Context, x: Operand, weight: Operand) -> Operand:
    slopes = g("reshape", weight, shape=[-1] + [1] * (get_rank(x) - 2) if get_rank(x) > 1 else [])
    return convert_where(g, g.call_math("greater", x, 0), x, emit_multiply(g, x, slopes))


@converter("dropout feature_dropout alpha_dropout")
def convert_dropout(g: Context, x: Operand, p: float, train: bool) -> Operand:
    check(not (train and p), f"Dropout with p={p} and train=True is random.")
    return x


@converter(
    "to _to_copy type_as clone contiguous alias detach lift_fresh lift_fresh_copy positive "
    "resolve_conj resolve_neg prims::convert_element_type"
)
def convert_identity(g: Context, x: Any, *storage: Any, **options: Any) -> Operand:
    """Cast `x` to the result's dtype. The other arguments affect only its dtype and storage."""
    return g.to_tensor(x, g.dtype)
