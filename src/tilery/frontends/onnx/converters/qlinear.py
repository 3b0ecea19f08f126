"""The `com.microsoft` operators on 8-bit activations. Integer accumulation is exact."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.arith import product
from tilery.frontends.common import get_dtype, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.layers import get_pool_attrs
from tilery.frontends.onnx.converters.quantized import (
    MICROSOFT_DOMAIN,
    convert_dequantize_linear,
    convert_dynamic_quantize_linear,
    convert_matmul_integer,
    convert_quantize_linear,
    requantize_result,
    reshape_column_params,
    round_and_saturate,
    subtract_zero_point,
)
from tilery.frontends.onnx.converters.reductions import emit_softmax
from tilery.frontends.onnx.loading import encode_dtype
from tilery.graph import Constant, Operand
from tilery.ops.common import check

#: A quantized tensor, its per-tensor scale, and its per-tensor zero point or None.
type Quantized = tuple[Operand, Operand, Operand | None]

converter("QuantizeLinear", domain=MICROSOFT_DOMAIN)(convert_quantize_linear)
converter("DequantizeLinear", domain=MICROSOFT_DOMAIN)(convert_dequantize_linear)


def _dequantize_tensor(g: Graph, x: Operand, scale: Operand, zero: Operand | None) -> Operand:
    return convert_dequantize_linear(g, x, g.reshape(scale), zero and g.reshape(zero))


def _quantize_like(
    g: Graph, x: Operand, scale: Operand, zero: Operand | None, like: Operand
) -> Operand:
    """Quantize `x` per tensor, to the dtype of `like`."""
    code = encode_dtype(get_dtype(like))
    return convert_quantize_linear(
        g, x, g.reshape(scale), zero and g.reshape(zero), output_dtype=code
    )


def _requantize_tensor(g: Graph, source: Quantized, scale: Operand, zero: Operand) -> Operand:
    """Return `source` under `scale` and `zero`, without arithmetic if it already has them."""
    x, *params = source
    if all(
        isinstance(old, Constant)
        and isinstance(new, Constant)
        and np.array_equal(old.data, new.data)
        for old, new in zip(params, (scale, zero))
    ):
        return x
    return _quantize_like(g, _dequantize_tensor(g, *source), scale, zero, x)


def _register_binary(op_type: str, op: str) -> None:
    @converter(op_type, domain=MICROSOFT_DOMAIN)
    def convert_binary(
        g: Graph,
        a: Operand,
        a_scale: Operand,
        a_zero: Operand | None,
        b: Operand,
        b_scale: Operand,
        b_zero: Operand | None,
        y_scale: Operand,
        y_zero: Operand | None = None,
    ) -> Operand:
        lhs = _dequantize_tensor(g, a, a_scale, a_zero)
        rhs = _dequantize_tensor(g, b, b_scale, b_zero)
        return _quantize_like(g, g.call(op, lhs, rhs), y_scale, y_zero, a)


_register_binary("QLinearAdd", "add")
_register_binary("QLinearMul", "multiply")


def _split_params(params: tuple[Operand | None, ...]) -> tuple[Any, ...]:
    """Return the scales and the zero points that follow the input of a unary operator."""
    is_valid = len(params) in (3, 4) and params[0] is not None and params[2] is not None
    check(is_valid, "Its inputs must be X, x_scale, x_zero_point, y_scale and y_zero_point.")
    return (*params, None)[:4]


def _emit_unary(
    g: Graph, x: Operand, params: tuple[Operand | None, ...], emit: Callable[[Operand], Operand]
) -> Operand:
    x_scale, x_zero, y_scale, y_zero = _split_params(params)
    return _quantize_like(g, emit(_dequantize_tensor(g, x, x_scale, x_zero)), y_scale, y_zero, x)


@converter("QLinearSigmoid", domain=MICROSOFT_DOMAIN)
def convert_qlinear_sigmoid(g: Graph, x: Operand, *params: Operand | None) -> Operand:
    return _emit_unary(g, x, params, lambda y: g.call("sigmoid", y))


@converter("QLinearLeakyRelu", domain=MICROSOFT_DOMAIN)
def convert_qlinear_leaky_relu(
    g: Graph, x: Operand, *params: Operand | None, alpha: float = 0.01
) -> Operand:
    return _emit_unary(g, x, params, lambda y: g.call("nn.leakyrelu", y, alpha=alpha))


@converter("QLinearSoftmax", domain=MICROSOFT_DOMAIN)
def convert_qlinear_softmax(
    g: Graph, x: Operand, *params: Operand | None, opset: int, axis: int = -1
) -> Operand:
    g.opset = opset  # It selects the standard Softmax whose meaning of `axis` applies.
    return _emit_unary(g, x, params, lambda y: emit_softmax(g, y, axis=axis))


def _emit_pool(
    g: Graph,
    x: Operand,
    params: tuple[Operand | None, ...],
    channels_last: int,
    emit_mean: Callable[[Operand], Operand],
) -> Operand:
    """Requantize `emit_mean` of the channels-first integers `x - x_zero_point`."""
    x_scale, x_zero, y_scale, y_zero = (p and g.reshape(p) for p in _split_params(params))
    rank = get_rank(x)
    check(rank > 2, f"X must have rank 3 or more, not {rank}.")
    x = g.permute(x, 0, rank - 1, *range(1, rank - 1)) if channels_last else x
    mean = emit_mean(subtract_zero_point(g, x, x_zero))
    scaled = g.call("multiply", mean, g.call("divide", x_scale, y_scale))
    y = round_and_saturate(g, scaled, y_zero, get_dtype(x))
    return g.permute(y, 0, *range(2, rank), 1) if channels_last else y


@converter("QLinearAveragePool", domain=MICROSOFT_DOMAIN)
def convert_qlinear_average_pool(
    g: Graph,
    x: Operand,
    *params: Operand | None,
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Any,
) -> Operand:
    """Sum in float32, which is exact for windows of up to 2¹⁶ elements.

    Unlike in AveragePool, `count_include_pad` also counts the padding that `ceil_mode` adds.
    """

    def emit_mean(centered: Operand) -> Operand:
        values, attrs = g.cast(centered, "float32"), get_pool_attrs(centered, ceil_mode, **window)
        if not count_include_pad:
            return g.call("avg_pool", values, count_include_pad=False, **attrs)
        window_size = g.make_scalar(math.prod(attrs["pool_size"]), values)
        return g.call("divide", g.call("sum_pool", values, **attrs), window_size)

    return _emit_pool(g, x, params, channels_last, emit_mean)


@converter("QLinearGlobalAveragePool", domain=MICROSOFT_DOMAIN)
def convert_qlinear_global_average_pool(
    g: Graph, x: Operand, *params: Operand | None, channels_last: int = 0
) -> Operand:
    def emit_mean(centered: Operand) -> Operand:
        axes = list(range(2, get_rank(x)))
        total = g.call("sum", g.cast(centered, "int32"), axis=axes, keepdims=True)
        count = g.from_sizes([product(get_shape(centered)[2:])], ())
        return g.call("divide", g.cast(total, "float32"), g.cast(count, "float32"))

    return _emit_pool(g, x, params, channels_last, emit_mean)


@converter("QLinearConcat", domain=MICROSOFT_DOMAIN)
def convert_qlinear_concat(
    g: Graph, y_scale: Operand, y_zero: Operand, *inputs: Operand, axis: int
) -> Operand:
    is_valid = inputs and len(inputs) % 3 == 0
    check(is_valid, f"Expected (tensor, scale, zero point) triples, but got {len(inputs)} inputs.")
    sources = zip(inputs[::3], inputs[1::3], inputs[2::3])
    return g.call("concat", [_requantize_tensor(g, x, y_scale, y_zero) for x in sources], axis=axis)


@converter("QLinearWhere", domain=MICROSOFT_DOMAIN)
def convert_qlinear_where(g: Graph, condition: Operand, *operands: Operand) -> Operand:
    x, x_scale, x_zero, y, y_scale, y_zero, z_scale, z_zero = operands
    sources = (x, x_scale, x_zero), (y, y_scale, y_zero)
    return g.call("where", condition, *(_requantize_tensor(g, s, z_scale, z_zero) for s in sources))


@converter("QGemm", domain=MICROSOFT_DOMAIN)
def convert_qgemm(
    g: Graph,
    a: Operand,
    a_scale: Operand,
    a_zero: Operand | None,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand | None = None,
    c: Operand | None = None,
    y_scale: Operand | None = None,
    y_zero: Operand | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    """Add `c` to the int32 accumulator. Without `y_scale`, the result is float32."""
    ranks = get_rank(a), get_rank(b)
    check(ranks == (2, 2), f"A and B must have rank 2, but got {ranks}.")
    is_valid = (y_scale is None) == (y_zero is None)
    check(is_valid, "y_scale and y_zero_point must be both present or both omitted.")
    a, b = g.permute(a, 1, 0) if transA else a, g.permute(b, 1, 0) if transB else b
    accumulator = convert_matmul_integer(g, a, b, a_zero and g.reshape(a_zero), b_zero)
    accumulator = accumulator if c is None else g.call("add", accumulator, c)
    a_scale = g.call("multiply", g.reshape(a_scale), g.make_scalar(alpha, a_scale))
    scales = [a_scale, reshape_column_params(g, b_scale)]
    if y_scale is None or y_zero is None:
        return g.call("multiply", g.cast(accumulator, "float32"), g.call("multiply", *scales))
    return requantize_result(g, accumulator, [*scales, g.reshape(y_scale)], g.reshape(y_zero))


@converter("MatMulIntegerToFloat", domain=MICROSOFT_DOMAIN)
def convert_matmul_integer_to_float(
    g: Graph,
    a: Operand,
    b: Operand,
    a_scale: Operand,
    b_scale: Operand,
    a_zero: Operand | None = None,
    b_zero: Operand | None = None,
    bias: Operand | None = None,
) -> Operand:
    """Broadcast both scales against the result, as the Mul that this operator fuses does."""
    accumulator = convert_matmul_integer(g, a, b, a_zero and g.reshape(a_zero), b_zero)
    scales = (reshape_column_params(g, g.cast(x, "float32")) for x in (a_scale, b_scale))
    y = g.call("multiply", g.cast(accumulator, "float32"), g.call("multiply", *scales))
    y = y if bias is None else g.call("add", y, g.cast(bias, "float32"))
    return g.cast(y, get_dtype(a_scale))


@converter("DynamicQuantizeMatMul", domain=MICROSOFT_DOMAIN)
def convert_dynamic_quantize_matmul(
    g: Graph,
    a: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand | None = None,
    bias: Operand | None = None,
) -> Operand:
    quantized, a_scale, a_zero = convert_dynamic_quantize_linear(g, a)
    return convert_matmul_integer_to_float(g, quantized, b, a_scale, b_scale, a_zero, b_zero, bias)
