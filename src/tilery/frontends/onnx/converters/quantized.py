"""Quantization, and quantized matmuls and convolutions. Integer accumulation is exact."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilery.base import FLOAT32, UINT8, DType
from tilery.frontends.common import count_elements, get_dtype, get_rank, get_shape, slice_axis
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.casts import emit_cast
from tilery.frontends.onnx.converters.layers import get_conv_attrs, reshape_to_channels
from tilery.frontends.onnx.loading import decode_dtype
from tilery.frontends.onnx.weights import record_quantized_weight
from tilery.graph import Constant, Operand
from tilery.ir import get_constant_int
from tilery.ops.common import check, normalize_axis, widen_dtype

MICROSOFT_DOMAIN = "com.microsoft"


def expand_params(g: Graph, values: Operand, x: Operand, axis: int, block_size: int = 0) -> Operand:
    """Reshape per-tensor, per-axis or per-block scales or zero points to broadcast against `x`."""
    if count_elements(values) == 1:
        return g.reshape(values)
    axis = normalize_axis(axis, get_rank(x))
    if not block_size:
        rank = get_rank(values)
        check(rank == 1, f"A per-axis scale or zero point must have rank 1, not {rank}.")
        return g.reshape(values, get_shape(x)[axis], *[1] * (get_rank(x) - 1 - axis))
    repeated = g.call("repeat", values, repeats=block_size, axis=axis)
    return slice_axis(g.call, repeated, axis, 0, get_shape(x)[axis])


def _is_zero(x: Operand | None) -> bool:
    return x is None or (isinstance(x, Constant) and not x.array.any())


def subtract_zero_point(g: Graph, x: Operand, zero: Operand | None) -> Operand:
    """Return `x - zero` in the narrowest dtype that holds the difference."""
    check(get_dtype(x).is_integer, f"Expected integers, but got {get_dtype(x)}.")
    if zero is None or _is_zero(zero):
        return x
    return g.call("subtract_zero_point", x, zero)


def round_and_saturate(g: Graph, x: Operand, zero: Operand | None, dtype: str) -> Operand:
    """Round `x`, add its zero point, and cast it to `dtype`. A cast from a float saturates."""
    if DType(dtype).bits <= 16 and get_dtype(x).bits <= 32:
        zero = None if _is_zero(zero) else zero
        return g.call("quantize", x, g.make_scalar(1, x), zero, out_dtype=dtype)
    rounded = g.cast(g.call("round", x), widen_dtype(get_dtype(x)))
    if zero is not None and not _is_zero(zero):
        rounded = g.call("add", rounded, g.cast(zero, get_dtype(rounded)))
    return g.cast(rounded, dtype)


@converter("QuantizeLinear")
def convert_quantize_linear(
    g: Graph,
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Operand:
    dtype = decode_dtype(output_dtype) if output_dtype else get_dtype(zero) if zero else UINT8
    compute_dtype = decode_dtype(precision) if precision else get_dtype(scale)
    if compute_dtype.is_narrow or not compute_dtype.is_float:
        compute_dtype = decode_dtype(1)
    _check_params_shapes(x, {"y_scale": scale, "y_zero_point": zero}, axis, block_size)
    x, scale = g.cast(x, compute_dtype), expand_params(g, scale, x, axis, block_size)
    zero = zero and expand_params(g, zero, x, axis, block_size)
    if compute_dtype is FLOAT32 and dtype.is_integer and dtype.bits <= 16:
        return g.call("quantize", x, g.cast(scale, FLOAT32), zero, out_dtype=dtype)
    ratio = g.call("divide", x, g.cast(scale, compute_dtype))
    if not dtype.is_float:
        return round_and_saturate(g, ratio, zero, dtype)
    if zero is not None and not _is_zero(zero):
        ratio = g.call("add", ratio, g.cast(zero, compute_dtype))
    return emit_cast(g, ratio, dtype, saturate)


def _check_params_shapes(
    x: Operand, params: dict[str, Operand | None], axis: int, block_size: int
) -> None:
    """Check the shapes of the named scale and zero point of `x`, as far as they are static."""
    for name, values in params.items():
        if values is None or count_elements(values) in (None, 1):
            continue
        axis, shape = normalize_axis(axis, get_rank(x)), list(map(get_constant_int, get_shape(x)))
        expected = [size := shape[axis]]
        if block_size:
            expected = [*shape[:axis], size and -(-size // block_size), *shape[axis + 1 :]]
        actual = list(map(get_constant_int, get_shape(values)))
        message = f"{name} has the shape {actual}, expected {expected} for axis {axis}."
        check(None in expected or actual == expected, message)


@converter("DequantizeLinear")
def convert_dequantize_linear(
    g: Graph,
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Operand:
    source, dtype = get_dtype(x), decode_dtype(output_dtype) if output_dtype else get_dtype(scale)
    check(not dtype.is_narrow, f"The result cannot be {dtype}: set output_dtype to a wider float.")
    if zero is not None:
        check(get_dtype(zero) is source, f"x_zero_point must be {source}, not {get_dtype(zero)}.")
    _check_params_shapes(x, {"x_scale": scale, "x_zero_point": zero}, axis, block_size)
    expanded_zero = zero and expand_params(g, zero, x, axis, block_size)
    expanded_zero = None if _is_zero(zero) else expanded_zero
    expanded_scale = expand_params(g, scale, x, axis, block_size)
    if source.is_narrow and source.is_float:
        if expanded_zero is not None:
            x = g.call("subtract", g.cast(x, "float32"), g.cast(expanded_zero, "float32"))
        operands = (g.cast(y, widen_dtype(dtype)) for y in (x, expanded_scale))
        return g.cast(g.call("multiply", *operands), dtype)
    result = g.call("dequantize", x, expanded_scale, expanded_zero, out_dtype=dtype)
    # Other 8-bit weights are left to `convert_to_integer_ops`.
    if (source.is_narrow or (block_size and source.bits == 8)) and widen_dtype(dtype) == "float32":
        record_quantized_weight(g, result, (x, scale, zero), axis, block_size, source.value_bits)
    return result


def _is_non_negative(g: Graph, x: Operand | None, depth: int = 4) -> bool:
    """Return whether `x` is known to have no negative element, as after a ReLU or a clip."""
    if isinstance(x, Constant):
        return bool((np.asarray(x.data) >= 0).all())
    if not (depth and (call := g.builder.get_producer(x))):
        return False
    operands = (_is_non_negative(g, operand, depth - 1) for operand in call.args)
    match call.op:
        case "maximum":
            return any(operands)
        case "minimum" | "max_pool" | "mean" | "reshape" | "permute_dims":
            return all(operands)
    return call.op == "nn.relu"


@converter("DynamicQuantizeLinear")
def convert_dynamic_quantize_linear(g: Graph, x: Operand) -> tuple[Operand, ...]:
    """Follow ONNX's function body, except that an all-zero `x` does not divide by zero."""
    zero, is_non_negative = g.make_scalar(0, x), _is_non_negative(g, x)
    # Row by row first, which runs in parallel and fuses with a rowwise producer such as a norm.
    rows = {op: g.call(op, x, axis=[-1]) if get_rank(x) > 1 else x for op in ("min", "max")}
    low = zero if is_non_negative else g.call("minimum", g.call("min", rows["min"]), zero)
    span = g.call("subtract", g.call("maximum", g.call("max", rows["max"]), zero), low)
    step = g.call("divide", span, g.make_scalar(255, x))
    scale = g.call("where", g.call("equal", span, zero), g.make_scalar(1, x), step)
    offset = zero if is_non_negative else g.call("negative", g.call("divide", low, scale))
    zero_point = round_and_saturate(g, offset, None, "uint8")
    y = g.call("quantize", x, scale, zero_point, out_dtype="uint8")
    return y, scale, zero_point


def _reshape_row_params(g: Graph, values: Operand | None) -> Operand | None:
    if values is None or get_rank(values) != 1:
        return values
    is_scalar = count_elements(values) == 1
    return g.reshape(values) if is_scalar else g.reshape(values, *get_shape(values), 1)


def reshape_column_params(g: Graph, values: Operand | None) -> Operand | None:
    return g.reshape(values) if values and count_elements(values) == 1 else values


@converter("MatMulInteger")
def convert_matmul_integer(
    g: Graph, a: Operand, b: Operand, a_zero: Operand | None = None, b_zero: Operand | None = None
) -> Operand:
    lhs = subtract_zero_point(g, a, _reshape_row_params(g, a_zero))
    rhs = subtract_zero_point(g, b, reshape_column_params(g, b_zero))
    return g.call("matmul", lhs, rhs, out_dtype="int32")


def requantize_result(g: Graph, accumulator: Operand, scales: list[Any], zero: Operand) -> Operand:
    lhs, rhs, result = (g.cast(scale, "float32") for scale in scales)
    factor = g.call("divide", g.call("multiply", lhs, rhs), result)
    scaled = g.call("multiply", g.cast(accumulator, "float32"), factor)
    return round_and_saturate(g, scaled, zero, get_dtype(zero))


@converter("QLinearMatMul")
def convert_qlinear_matmul(g: Graph, *operands: Operand) -> Operand:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    scales = [_reshape_row_params(g, a_scale), reshape_column_params(g, b_scale)]
    scales.append(_reshape_row_params(g, y_scale))
    accumulator = convert_matmul_integer(g, a, b, a_zero, b_zero)
    return requantize_result(g, accumulator, scales, _reshape_row_params(g, y_zero) or y_zero)


@converter("ConvInteger")
def convert_conv_integer(
    g: Graph, x: Operand, w: Operand, *zero_points: Any, group: int = 1, **window: Any
) -> Operand:
    x_zero, w_zero, *_ = *zero_points, None, None
    attrs = get_conv_attrs(x, w, **window)
    data = subtract_zero_point(g, x, x_zero and g.reshape(x_zero))
    weight = subtract_zero_point(g, w, w_zero and expand_params(g, w_zero, w, 0))
    return g.call("conv", data, weight, groups=group, out_dtype="int32", **attrs)


@converter("QLinearConv")
def convert_qlinear_conv(g: Graph, *operands: Operand, group: int = 1, **window: Any) -> Operand:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = operands
    y = convert_conv_integer(g, x, w, x_zero, w_zero, group=group, **window)
    y = g.call("add", y, reshape_to_channels(g, bias[0], y)) if bias else y
    scales = [g.reshape(x_scale), reshape_to_channels(g, w_scale, y), g.reshape(y_scale)]
    return requantize_result(g, y, scales, g.reshape(y_zero))
