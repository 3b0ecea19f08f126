"""Matrix multiplication, convolution, pooling and normalization."""

from __future__ import annotations

from collections.abc import Sequence
from operator import mul
from typing import Any

from tilery.arith import product, simplify_size
from tilery.frontends.common import get_dtype, get_out_dtype, get_rank, get_shape, split_padding
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.reductions import emit_lp_norm
from tilery.frontends.onnx.converters.shapes import Ints
from tilery.frontends.onnx.loading import decode_dtype
from tilery.frontends.onnx.weights import find_quantized_weight
from tilery.graph import Operand
from tilery.ir import ExprLike, ceildiv, get_constant_int, maximum
from tilery.ops.common import check, check_choice, normalize_axis, widen_dtype

type Attrs = dict[str, Any]
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _emit_matmul(g: Graph, a: Operand, b: Operand, out_dtype: str | None = None) -> Operand:
    """Emit a matmul, on a `QuantizedWeight` if `b` has one recorded."""
    weight = find_quantized_weight(g, b)
    if weight is None or get_dtype(a) != get_dtype(b):
        return g.call("matmul", a, b, out_dtype=out_dtype)
    return g.cast(g.call("matmul", g.cast(a, "float32"), weight), out_dtype or get_dtype(a))


@converter("MatMul")
def convert_matmul(g: Graph, a: Operand, b: Operand) -> Operand:
    return _emit_matmul(g, a, b)


@converter("Einsum")
def convert_einsum(g: Graph, *operands: Operand, equation: str) -> Operand:
    return g.call("einsum", operands, subscripts=equation)


@converter("Gemm")
def convert_gemm(
    g: Graph,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    ranks = get_rank(a), get_rank(b)
    check(ranks[0] > 0 and ranks[1] == 2, f"A needs rank ≥ 1 and B rank 2, but got {ranks}.")
    dtype = get_dtype(a)
    is_scaled = alpha != 1 or (c is not None and beta != 1)
    compute_dtype = "float64" if is_scaled and not dtype.is_float else widen_dtype(dtype)

    def apply_scale(x: Operand, factor: float) -> Operand:
        x = g.cast(x, compute_dtype)
        return x if factor == 1 else g.call("multiply", x, g.make_scalar(factor, x))

    a = g.permute(a, *range(get_rank(a) - 2), -1, -2) if transA and get_rank(a) > 1 else a
    b = g.permute(b, 1, 0) if transB else b
    y = apply_scale(_emit_matmul(g, a, b, get_out_dtype(dtype)), alpha)
    if c is not None and beta != 0:
        y = g.call("add", y, apply_scale(c, beta))
    return g.cast(y, dtype)


def _get_window_attrs(
    x: Operand,
    kernel: Sequence[ExprLike],
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
) -> Attrs:
    """Return the operator attributes "strides", "dilation" and "padding"."""
    check_choice(auto_pad, _AUTO_PADS, "auto_pad")
    count = get_rank(x) - 2
    strides, dilations = strides or [1] * count, dilations or [1] * count
    padding: Sequence[ExprLike] = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
    is_valid = len(kernel) == len(strides) == len(dilations) == count and len(padding) == 2 * count
    check(is_valid, f"kernel_shape, strides, dilations and pads must cover {count} axes.")
    if auto_pad.startswith("SAME"):
        widths = [
            maximum((ceildiv(size, stride) - 1) * stride + (taps - 1) * dilation + 1 - size, 0)
            for size, taps, stride, dilation in zip(get_shape(x)[2:], kernel, strides, dilations)
        ]
        padding = split_padding(list(map(simplify_size, widths)), auto_pad == "SAME_UPPER")
    return {"strides": strides, "dilation": dilations, "padding": padding}


def get_conv_attrs(x: Operand, w: Operand, kernel_shape: Ints = (), **window: Any) -> Attrs:
    """Return the window attributes of a convolution, checking `kernel_shape` against `w`."""
    sizes = get_shape(w)[2:]
    is_valid = not kernel_shape or (
        len(kernel_shape) == len(sizes)
        and all(get_constant_int(a) in (None, b) for a, b in zip(sizes, kernel_shape))
    )
    check(is_valid, f"kernel_shape ({kernel_shape}) must be the spatial shape of the weight.")
    return _get_window_attrs(x, sizes, **window)


def reshape_to_channels(g: Graph, values: Operand, like: Operand) -> Operand:
    """Reshape a vector or a scalar to broadcast along the channel axis of `like`."""
    return g.reshape(values, product(get_shape(values)), *[1] * (get_rank(like) - 2))


def _emit_conv(
    g: Graph, op: str, x: Operand, w: Operand, b: Operand | None, **attrs: Any
) -> Operand:
    y = g.call(op, x, w, out_dtype=get_out_dtype(get_dtype(x)), **attrs)
    if b is not None:
        y = g.call("add", y, reshape_to_channels(g, g.cast(b, get_dtype(y)), y))
    return g.cast(y, get_dtype(x))


@converter("Conv")
def convert_conv(
    g: Graph, x: Operand, w: Operand, b: Operand | None = None, *, group: int = 1, **window: Any
) -> Operand:
    return _emit_conv(g, "conv", x, w, b, groups=group, **get_conv_attrs(x, w, **window))


@converter("ConvTranspose")
def convert_conv_transpose(
    g: Graph,
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Any,
) -> Operand:
    kernel, sizes, auto_pad = get_shape(w)[2:], get_shape(x)[2:], window.get("auto_pad", "NOTSET")
    attrs = get_conv_attrs(x, w, **window)
    extra, strides = output_padding or [0] * len(sizes), attrs["strides"]
    if output_shape or auto_pad.startswith("SAME"):
        targets = output_shape[-len(sizes) :] if output_shape else map(mul, sizes, strides)
        axes = zip(sizes, strides, kernel, attrs["dilation"], extra, targets, strict=True)
        widths = [(n - 1) * s + (k - 1) * d + 1 + e - out for n, s, k, d, e, out in axes]
        padding = split_padding([maximum(width, 0) for width in widths], auto_pad == "SAME_UPPER")
        for axis, width in enumerate(widths):  # An oversized output_shape extends the end.
            padding[len(sizes) + axis] -= maximum(-width, 0)
        attrs["padding"] = list(map(simplify_size, padding))
    return _emit_conv(g, "conv_transpose", x, w, b, output_padding=extra, groups=group, **attrs)


def get_pool_attrs(x: Operand, ceil_mode: int, kernel_shape: Ints = (), **window: Any) -> Attrs:
    check(kernel_shape, "The attribute 'kernel_shape' is required.")
    rounds_up = bool(ceil_mode) and window.get("auto_pad", "NOTSET") == "NOTSET"
    attrs = _get_window_attrs(x, kernel_shape, **window)
    return attrs | {"pool_size": kernel_shape, "ceil_mode": rounds_up}


@converter("MaxPool")
def convert_max_pool(
    g: Graph, x: Operand, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> tuple[Operand, ...]:
    options = get_pool_attrs(x, ceil_mode, **window)
    y = g.call("max_pool", x, **options)
    if not any(g.outputs[1:]):
        return (y,)
    indices = g.call("max_pool_indices", x, **options)
    offsets = g.call("arange", start=product(get_shape(x)[2:]))
    if storage_order:
        column_major = g.call("permute_dims", g.reshape(offsets, *reversed(get_shape(x)[2:])))
        indices = g.call("take", column_major, indices)
    planes = g.call("arange", start=product(get_shape(x)[:2]))
    planes = g.reshape(planes, *get_shape(x)[:2], *[1] * (get_rank(x) - 2))
    return y, g.call("add", g.call("multiply", planes, g.from_sizes(get_shape(offsets))), indices)


@converter("AveragePool")
def convert_average_pool(
    g: Graph, x: Operand, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Operand:
    options = get_pool_attrs(x, ceil_mode, **window)
    return g.call("avg_pool", x, count_include_pad=bool(count_include_pad), **options)


@converter("LpPool")
def convert_lp_pool(
    g: Graph, x: Operand, *, ceil_mode: int = 0, p: int = 2, **window: Any
) -> Operand:
    options = get_pool_attrs(x, ceil_mode, **window)
    return g.cast(emit_lp_norm(g, x, p, lambda y: g.call("sum_pool", y, **options)), get_dtype(x))


def _cast_to_stash_type(g: Graph, x: Operand, stash_type: int) -> Operand:
    """Cast `x` if `stash_type` is float64. Statistics are always computed in float32 at least."""
    return g.cast(x, "float64") if decode_dtype(stash_type) == "float64" else x


def _emit_affine_norm(
    g: Graph, op: str, x: Operand, factors: list[Operand], axis: int, epsilon: float
) -> Operand:
    axes = list(range(normalize_axis(axis, get_rank(x)), get_rank(x)))
    if all(get_rank(factor) <= len(axes) for factor in factors):
        return g.call(op, x, *factors, axes=axes, epsilon=epsilon)
    y = g.call(op, x, axes=axes, epsilon=epsilon)
    for combine, factor in zip(("multiply", "add"), factors):
        y = g.call(combine, y, g.cast(factor, get_dtype(y)))
    return y


@converter("LayerNormalization")
def convert_layer_normalization(
    g: Graph,
    x: Operand,
    *factors: Operand,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Operand, ...]:
    wide = _cast_to_stash_type(g, x, stash_type)
    y = _emit_affine_norm(g, "nn.layer_norm", wide, list(factors), axis, epsilon)
    y = g.cast(y, get_dtype(x))
    if not any(g.outputs[1:]):
        return (y,)
    wide = g.cast(wide, widen_dtype(get_dtype(wide)))
    attrs = {"axis": list(range(normalize_axis(axis, get_rank(x)), get_rank(x))), "keepdims": True}
    variance = g.call("add", g.call("variance", wide, **attrs), g.make_scalar(epsilon, wide))
    statistics = g.call("mean", wide, **attrs), g.call("rsqrt", variance)
    return y, *(g.cast(value, decode_dtype(stash_type)) for value in statistics)


@converter("RMSNormalization")
def convert_rms_normalization(
    g: Graph,
    x: Operand,
    scale: Operand,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    wide = _cast_to_stash_type(g, x, stash_type)
    y = _emit_affine_norm(g, "nn.rms_norm", wide, [scale], axis, epsilon)
    return g.cast(y, get_dtype(scale))


@converter("InstanceNormalization")
def convert_instance_normalization(
    g: Graph, x: Operand, scale: Operand, bias: Operand, *, epsilon: float = 1e-5
) -> Operand:
    axes = list(range(2, get_rank(x)))
    return g.call("nn.instance_norm", x, scale, bias, channel_axis=1, axes=axes, epsilon=epsilon)


@converter("GroupNormalization")
def convert_group_normalization(
    g: Graph,
    x: Operand,
    *factors: Operand,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    if g.opset < 21:  # The factors were per group, not per channel.
        factors = tuple(g.call("repeat", f, repeats=get_shape(x)[1] // num_groups) for f in factors)
    options = {"num_groups": num_groups, "channel_axis": 1, "axes": list(range(2, get_rank(x)))}
    wide = _cast_to_stash_type(g, x, stash_type)
    y = g.call("nn.group_norm", wide, *factors, epsilon=epsilon, **options)
    return g.cast(y, get_dtype(x))


@converter("BatchNormalization")
def convert_batch_normalization(
    g: Graph,
    x: Operand,
    *statistics: Operand,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Operand, ...]:
    sizes = get_shape(x)
    if not spatial or get_rank(x) == 1:  # Each element of a sample is a channel.
        x = g.reshape(x, sizes[0], product(sizes[1:]))
        statistics = tuple(g.call("flatten", values) for values in statistics)
    options = {"epsilon": epsilon, "momentum": 1 - momentum, "training": bool(training_mode)}
    y, *moving = g.call_tuple("nn.batch_norm", x, *statistics, axis=1, **options)
    y = y if get_rank(y) == len(sizes) else g.reshape(y, *sizes)
    return (y, *moving) if training_mode else (y,)


@converter("LRN")
def convert_lrn(
    g: Graph, x: Operand, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Operand:
    return g.call("nn.lrn", x, size=size, alpha=alpha, beta=beta, bias=bias)
