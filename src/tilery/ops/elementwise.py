"""Elementwise operators: unary and binary math, casts and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tilery.base import BOOL, FLOAT64, DType
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, apply, as_expr, const, maximum, minimum, reinterpret, select
from tilery.ops.broadcasting import broadcast_tensor, map_elements
from tilery.ops.common import check, check_rank, get_common_dtype, normalize_axis, widen
from tilery.tensor.compute import Tensor

Formula = Callable[..., Expr]
FLOATS, BITS = ("float",), ("int", "uint", "bool")
INTEGERS, NUMBERS, ANY = ("int", "uint"), ("float", "int", "uint"), ("float", *BITS)


def apply_formula(formula: Formula, kinds: tuple[str, ...], *operands: Tensor) -> Tensor:
    """Apply `formula` to operands of one dtype of `kinds`. 16-bit floats are rounded once."""
    dtype = get_common_dtype(*operands)
    check(dtype.kind in kinds, f"Operands of {dtype} are not supported.")

    def get_element(*values: Expr) -> Expr:
        result = formula(*map(widen, values))
        return result if result.dtype is BOOL else result.astype(dtype)

    return map_elements(get_element, *operands)


def _register_unary(name: str, kinds: tuple[str, ...], formula: Formula) -> None:
    operator(name)(lambda x: apply_formula(formula, kinds, x))


def _register_binary(name: str, kinds: tuple[str, ...], formula: Formula) -> None:
    operator(name)(lambda x1, x2: apply_formula(formula, kinds, x1, x2))


def _apply_logical(op: str, *values: Expr) -> Expr:
    return apply(op, *(value.astype(BOOL) for value in values))


def _apply_rounding(op: str, x: Expr) -> Expr:
    return apply(op, x) if x.dtype.is_float else x


def _compute_sign(x: Expr) -> Expr:
    positive = select(x > 0, const(1, x.dtype), x)
    return positive if x.dtype.kind == "uint" else select(x < 0, const(-1, x.dtype), positive)


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def log_add_exp(a: Expr, b: Expr) -> Expr:
    gap = select(a.equal(b), const(0, a.dtype), apply("abs", a - b))  # Infinities may be equal.
    return maximum(a, b) + apply("log1p", apply("exp", -gap))


def _compute_gelu_tanh(x: Expr) -> Expr:
    twice = 2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 is sigmoid(2u).
    return x * apply("sigmoid", x * (x * x * (0.044715 * twice) + twice))


def elu(x: Expr, alpha: float) -> Expr:
    return select(x < 0, apply("expm1", x) * alpha, x)


def leaky_relu(x: Expr, slope: ExprLike) -> Expr:
    return select(x < 0, x * slope, x)


def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return clamp(x * alpha + beta, 0, 1)


def clamp(x: Expr, low: ExprLike, high: ExprLike) -> Expr:
    return minimum(maximum(x, low), high)


for _op in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh"),
):
    _register_unary(_op, FLOATS, partial(apply, _op))
for _op in ("isnan", "isinf", "isfinite"):
    _register_unary(_op, ANY, partial(apply, _op))
for _op in ("floor", "ceil", "trunc"):
    _register_unary(_op, NUMBERS, partial(_apply_rounding, _op))
_register_unary("round", NUMBERS, partial(_apply_rounding, "nearbyint"))
_register_unary("abs", NUMBERS, partial(apply, "abs"))
_register_unary("negative", NUMBERS, partial(apply, "neg"))
_register_unary("sign", NUMBERS, _compute_sign)
_register_unary("square", NUMBERS, lambda x: x * x)
_register_unary("rsqrt", FLOATS, lambda x: 1 / apply("sqrt", x))
_register_unary("reciprocal", FLOATS, lambda x: 1 / x)
_register_unary("bitwise_not", BITS, partial(apply, "not"))
_register_unary("logical_not", ANY, partial(_apply_logical, "not"))
_register_unary("nn.relu", NUMBERS, lambda x: maximum(x, 0))
_register_unary("nn.relu6", NUMBERS, lambda x: clamp(x, 0, 6))
_register_unary("nn.silu", FLOATS, lambda x: x * apply("sigmoid", x))
_register_unary("nn.gelu", FLOATS, lambda x: x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1))
_register_unary("nn.gelu_tanh", FLOATS, _compute_gelu_tanh)
_register_unary("nn.selu", FLOATS, lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805)

_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"}
_DIVISIONS = {"floor_divide": "floordiv", "mod": "mod", "floor_mod": "floormod"}
for _name, _op in (_ARITHMETIC | _DIVISIONS).items():
    _register_binary(_name, NUMBERS, partial(apply, _op))
_ORDERINGS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_EQUALITIES, _EXTREMA = {"equal": "eq", "not_equal": "ne"}, {"maximum": "max", "minimum": "min"}
for _name, _op in (_ORDERINGS | _EQUALITIES | _EXTREMA).items():
    _register_binary(_name, ANY, partial(apply, _op))
for _op in ("and", "or", "xor"):
    _register_binary(f"bitwise_{_op}", BITS, partial(apply, _op))
    _register_binary(f"logical_{_op}", ANY, partial(_apply_logical, _op))
_register_binary("left_shift", INTEGERS, partial(apply, "shift_left"))
_register_binary("right_shift", INTEGERS, partial(apply, "shift_right"))
_register_binary("atan2", FLOATS, partial(apply, "atan2"))
_register_binary("copysign", FLOATS, partial(apply, "copysign"))
_register_binary("log_add_exp", FLOATS, log_add_exp)


@operator("astype")
def astype(x: Tensor, *, dtype: str) -> Tensor:
    target = DType(dtype)
    if target is x.dtype:
        return x
    return Tensor(x.shape, lambda i: x[i].astype(target), target, x.label)


@operator("bitcast")
def bitcast(x: Tensor, *, dtype: str) -> Tensor:
    """Reinterpret the bits of `x` as `dtype`, which must have the same width."""
    target = DType(dtype)
    check(target.value_bits == x.dtype.value_bits, f"{x.dtype} and {target} differ in width.")

    def get_element(value: Expr) -> Expr:
        bits = value.astype("uint8") if value.dtype is BOOL else value
        return bits.astype(BOOL) if target is BOOL else reinterpret(bits, target)

    return map_elements(get_element, x)


@operator("where")
def where(condition: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    check(condition.dtype is BOOL, f"The condition must be bool, not {condition.dtype}.")
    get_common_dtype(x1, x2)
    return map_elements(select, condition, x1, x2)


@operator("clip")
def clip(x: Tensor, *, min: ExprLike, max: ExprLike) -> Tensor:
    def cast_bound(value: ExprLike, dtype: DType) -> Expr:
        if isinstance(value, Expr):
            return value.astype(dtype)
        return const(sorted((*dtype.limits, value))[1] if dtype.is_integer else value, dtype)

    return apply_formula(
        lambda v: clamp(v, cast_bound(min, v.dtype), cast_bound(max, v.dtype)), NUMBERS, x
    )


@operator("ewise_fma")
def ewise_fma(x1: Tensor, x2: Tensor, x3: Tensor) -> Tensor:
    return apply_formula(lambda a, b, c: a * b + c, NUMBERS, x1, x2, x3)


@operator("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    fill_value = astype(value, dtype=x.dtype)
    return where(broadcast_tensor(mask, x.shape), broadcast_tensor(fill_value, x.shape), x)


@operator("nn.leakyrelu")
def leakyrelu(data: Tensor, *, alpha: float = 0.01) -> Tensor:
    return apply_formula(lambda x: leaky_relu(x, alpha), FLOATS, data)


@operator("nn.elu")
def elu_(data: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply_formula(lambda x: elu(x, alpha), FLOATS, data)


@operator("nn.hard_sigmoid")
def hard_sigmoid_(data: Tensor, *, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
    return apply_formula(lambda x: hard_sigmoid(x, alpha, beta), FLOATS, data)


@operator("nn.softplus")
def softplus_(data: Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    def compute_value(x: Expr) -> Expr:
        scaled = x if beta == 1 else x * beta
        smooth = softplus(scaled) if beta == 1 else softplus(scaled) / beta
        return select(scaled > threshold, x, smooth)

    return apply_formula(compute_value, FLOATS, data)


@operator("nn.prelu")
def prelu(data: Tensor, alpha: Tensor, *, axis: int = 1) -> Tensor:
    check_rank(alpha, 1, "alpha")
    axis = normalize_axis(axis, data.ndim)
    slope = broadcast_tensor(alpha, [data.shape[axis]])
    slopes = Tensor(data.shape, lambda i: slope[i[axis]], alpha.dtype)
    return apply_formula(leaky_relu, NUMBERS, data, slopes)


def cast_scalar(value: ExprLike, dtype: DType) -> Expr:
    """Cast an attribute, which is a number or a size expression, to `dtype`."""
    return as_expr(value, FLOAT64 if isinstance(value, float) else dtype).astype(dtype)
