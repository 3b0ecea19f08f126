"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import math
from functools import partial, reduce

from tilery.frontends.common import get_dtype
from tilery.frontends.onnx import Graph, converter
from tilery.graph import Operand
from tilery.graph.pattern import get_scalar_value
from tilery.ops.common import check_choice

_UNARY_OPERATORS = {
    name: name.lower()
    for name in (
        *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf"),
        *("Exp", "Expm1", "Floor", "IsNaN", "Log1p", "Reciprocal", "Round", "Sigmoid", "Sign"),
        *("Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
    )
} | {"Neg": "negative", "Not": "logical_not", "BitwiseNot": "bitwise_not", "Relu": "nn.relu"}
_BINARY_OPERATORS = {
    **{name: name.lower() for name in ("Add", "Equal", "Less", "Greater")},
    **{"Sub": "subtract", "Mul": "multiply", "Div": "divide"},
    **{"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_VARIADIC_OPERATORS = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _register_operator(op_type: str, op: str) -> None:
    if op_type in _UNARY_OPERATORS:
        converter(op_type)(lambda g, x: g.call(op, x))
    elif op_type in _BINARY_OPERATORS:
        converter(op_type)(lambda g, a, b: g.call(op, a, b))
    else:
        converter(op_type)(lambda g, *operands: reduce(partial(g.call, op), operands))


for _op_type, _op in (_UNARY_OPERATORS | _BINARY_OPERATORS | _VARIADIC_OPERATORS).items():
    _register_operator(_op_type, _op)


@converter("Mean")
def convert_mean(g: Graph, *operands: Operand) -> Operand:
    result = reduce(partial(g.call, "add"), operands)
    return g.call("divide", result, g.make_scalar(len(operands), result))


@converter("Log")
def convert_log(g: Graph, x: Operand) -> Operand:
    """Match a decomposed log-softmax, whose sum would round away the terms beside the maximum."""
    producer = g.builder.get_producer
    if (reduction := producer(x, "sum")) and (exp := producer(reduction.args[0], "exp")):
        shift = producer(exp.args[0], "subtract")
        if shift and (row_max := producer(shift.args[1], "max")):
            has_same_axes = row_max.attrs == reduction.attrs | {"keepdims": True}
            if row_max.args[0] is shift.args[0] and has_same_axes:
                return g.call("log_total_exp", exp.args[0], **reduction.attrs)
    return g.call("log", x)


@converter("Where")
def convert_where(g: Graph, condition: Operand, x: Operand, y: Operand) -> Operand:
    return g.call("where", condition, x, y)


@converter("Mod")
def convert_mod(g: Graph, a: Operand, b: Operand, *, fmod: int = 0) -> Operand:
    return g.call("mod" if fmod else "floor_mod", a, b)


@converter("BitShift")
def convert_bit_shift(g: Graph, x: Operand, y: Operand, *, direction: str) -> Operand:
    check_choice(direction, ("LEFT", "RIGHT"), "direction")
    return g.call(f"{direction.lower()}_shift", x, y)


@converter("Pow")
def convert_pow(g: Graph, x: Operand, y: Operand) -> Operand:
    """Cast a small integer exponent to the base's dtype, so that passes can expand the power."""
    if get_scalar_value(y) in (1, 2, 3):
        y = g.cast(y, get_dtype(x))
    if get_dtype(x) is get_dtype(y):
        return g.call("power", x, y)
    common = "float64" if get_dtype(y).is_float else "int64"
    if get_dtype(x).is_float:
        common = "float64" if "float64" in (get_dtype(x), get_dtype(y)) else "float32"
    result = g.call("power", g.cast_operand(x, common), g.cast_operand(y, common))
    return g.cast_result(result, get_dtype(x))


@converter("IsInf")
def convert_is_inf(
    g: Graph, x: Operand, *, detect_negative: int = 1, detect_positive: int = 1
) -> Operand:
    if detect_negative and detect_positive:
        return g.call("isinf", x)
    target = -math.inf if detect_negative else math.inf if detect_positive else math.nan
    return g.call("equal", x, g.make_scalar(target, x))


@converter("Clip")
def convert_clip(
    g: Graph,
    x: Operand,
    low: Operand | None = None,
    high: Operand | None = None,
    *,
    min: float = -3.4028234663852886e38,
    max: float = 3.4028234663852886e38,
) -> Operand:
    if g.opset < 11:
        return g.call("clip", x, min=min, max=max)
    for op, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else g.call(op, x, g.reshape(bound))
    return x


@converter("Gelu")
def convert_gelu(g: Graph, x: Operand, *, approximate: str = "none") -> Operand:
    check_choice(approximate, ("none", "tanh"), "approximate")
    return g.call("nn.gelu" if approximate == "none" else "nn.gelu_tanh", x)


@converter("LeakyRelu")
def convert_leaky_relu(g: Graph, x: Operand, *, alpha: float = 0.01) -> Operand:
    return g.call("nn.leakyrelu", x, alpha=alpha)


@converter("Softplus")
def convert_softplus(g: Graph, x: Operand) -> Operand:
    return g.call("nn.softplus", x, threshold=math.inf)


@converter("Elu")
def convert_elu(g: Graph, x: Operand, *, alpha: float = 1.0) -> Operand:
    return g.call("nn.elu", x, alpha=alpha)


@converter("HardSigmoid")
def convert_hard_sigmoid(g: Graph, x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    return g.call("nn.hard_sigmoid", x, alpha=alpha, beta=beta)


@converter("PRelu")
def convert_prelu(g: Graph, x: Operand, slope: Operand) -> Operand:
    return g.call("where", g.call("less", x, g.make_scalar(0, x)), g.call("multiply", x, slope), x)
