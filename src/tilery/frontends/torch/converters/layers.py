"""Matrix multiplication, attention, normalization, convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilery.arith import is_same_shape, is_same_size, product
from tilery.base import BOOL, FLOAT64, IRError
from tilery.frontends.common import get_dtype, get_out_dtype, get_rank, get_shape, split_padding
from tilery.frontends.torch.converters.elementwise import apply_scale
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Operand
from tilery.ir import apply, get_constant_int
from tilery.ops.common import check


@converter("matmul mv dot")
def convert_matmul(g: Context, x: Operand, y: Operand) -> Operand:
    return g("matmul", x, y)


def _undo_flatten(g: Context, x: Operand) -> Operand:
    """Return `x` as it was before PyTorch flattened its leading axes for a matmul.

    The importer reshapes the result to PyTorch's shape, and the view that follows cancels that.
    """
    view, inner_rank = g.importer.builder.get_producer(x, "reshape"), get_rank(x) - 1
    if view is None or (source := view.args[0]) is None or get_rank(source) <= get_rank(x):
        return x
    leading, last = get_shape(source)[:-inner_rank], get_shape(source)[-inner_rank:]
    return source if is_same_shape([product(leading), *last], get_shape(x)) else x


@converter("mm.default")
def convert_mm(g: Context, x: Operand, y: Operand) -> Operand:
    return g("matmul", _undo_flatten(g, x), y)


@converter("bmm.default")
def convert_bmm(g: Context, x: Operand, y: Operand) -> Operand:
    lhs, rhs = _undo_flatten(g, x), _undo_flatten(g, y)
    is_same_batch = is_same_shape(get_shape(lhs)[:-2], get_shape(rhs)[:-2])
    return g("matmul", lhs, rhs) if is_same_batch else g("matmul", x, y)


@converter("linear")
def convert_linear(g: Context, x: Operand, weight: Operand, bias: Operand | None) -> Operand:
    result = g("matmul", x, g("permute_dims", weight), out_dtype=bias and get_out_dtype(g.dtype))
    return result if bias is None else g.call_math("add", result, bias)


@converter("addmm.default baddbmm.default addmv")
def convert_addmm(
    g: Context, bias: Operand, x: Operand, y: Operand, *, beta: Any, alpha: Any
) -> Operand:
    """Ignore `bias`, even a NaN in it, if `beta` is 0."""
    x = _undo_flatten(g, x) if (get_rank(bias), get_rank(x), get_rank(y)) == (1, 2, 2) else x
    result: Operand = apply_scale(g, g("matmul", x, y, out_dtype=get_out_dtype(g.dtype)), alpha)
    return result if beta == 0 else g.call_math("add", result, apply_scale(g, bias, beta))


@converter("einsum")
def convert_einsum(g: Context, equation: str, tensors: list[Operand], *, path: Any) -> Operand:
    return g("einsum", [g.to_tensor(x, g.dtype) for x in tensors], subscripts=equation)


def _expand_heads(g: Context, x: Operand, query: Operand) -> Operand:
    """Repeat each key or value head for the query heads that share it."""
    if is_same_size(get_shape(query)[-3], get_shape(x)[-3]):
        return x
    return g("repeat", x, repeats=get_shape(query)[-3] // get_shape(x)[-3], axis=-3)


def _compute_attention(
    g: Context,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    dropout: float,
    causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
) -> tuple[Operand, Operand]:
    """Return the output and the masked scores. A fully masked row of the output is zero."""
    check(not dropout, f"Attention with dropout_p={dropout} is random.")

    def prepare_heads(x: Operand) -> Operand:
        return _expand_heads(g, g.to_tensor(x), query) if enable_gqa else g.to_tensor(x)

    rank = get_rank(key)
    keys = g("permute_dims", prepare_heads(key), axes=[*range(rank - 2), rank - 1, rank - 2])
    if scale is None:
        head_dim = get_shape(query)[-1]
        static_dim = get_constant_int(head_dim)
        scale = static_dim**-0.5 if static_dim else 1 / apply("sqrt", head_dim.astype(FLOAT64))
    scores = apply_scale(g, g.call_math("matmul", query, keys), scale)
    if mask is not None:
        if get_dtype(mask) is BOOL:
            mask = g("where", mask, g.to_tensor(0), g.to_tensor(-math.inf))
        scores = g.call_math("add", scores, mask)
    if causal:
        rows, columns = (g("arange", start=size) for size in get_shape(scores)[-2:])
        is_visible = g("less_equal", columns, g("expand_dims", rows, axis=1))
        scores = g("where", is_visible, scores, g.to_tensor(-math.inf))
    return g("matmul", g("nn.safe_softmax", scores), prepare_heads(value)), scores


@converter("scaled_dot_product_attention")
def convert_attention(g: Context, *args: Any, **options: Any) -> Operand:
    return _compute_attention(g, *args, **options)[0]


@converter("_scaled_dot_product_flash_attention_for_cpu")
def convert_flash_attention(
    g: Context, query: Operand, key: Operand, value: Operand, *options: Any, **named: Any
) -> list[Operand | None]:
    """Return the output, and the log-sum-exp of each row's scores: 0 if it is fully masked."""
    operands: Any = query, key, value, named["attn_mask"], *options
    output, scores = _compute_attention(g, *operands, scale=named["scale"], enable_gqa=True)
    if not g.is_used(1):
        return [output, None]
    log_sum_exp = g("logsumexp", scores, axis=-1)
    is_masked = g.call_math("equal", log_sum_exp, -math.inf)
    return [output, g("where", is_masked, g.to_tensor(0), log_sum_exp)]


def _emit_statistics(
    g: Context, x: Operand, axes: Sequence[int], epsilon: float, keepdims: bool
) -> list[Any]:
    """Emit the mean and reciprocal standard deviation of a native norm, if they are used."""
    if not (g.is_used(1) or g.is_used(2)):
        return [None, None]
    examples = (source.meta["val"] for source in g.node.all_input_nodes)
    if any(getattr(example, "dtype", None) not in (None, g.example.dtype) for example in examples):
        raise IRError("Its statistics are float32 in eager mode, but were traced in 16 bits.")
    variance = g.call_math("variance", x, axis=axes, keepdims=keepdims)
    inverse = g("rsqrt", g.call_math("add", variance, epsilon))
    return [g.call_math("mean", x, axis=axes, keepdims=keepdims), inverse]


@converter("layer_norm")
def convert_layer_norm(
    g: Context, x: Operand, shape: Any, weight: Any, bias: Any, epsilon: float, cudnn: bool = False
) -> Operand:
    return g("nn.layer_norm", x, weight, bias, axes=[*range(-len(shape), 0)], epsilon=epsilon)


@converter("native_layer_norm")
def convert_native_layer_norm(g: Context, x: Operand, shape: Any, *options: Any) -> list[Any]:
    statistics = _emit_statistics(g, x, [*range(-len(shape), 0)], options[-1], True)
    return [convert_layer_norm(g, x, shape, *options), *statistics]


@converter("rms_norm")
def convert_rms_norm(
    g: Context, x: Operand, shape: Any, weight: Any, epsilon: float | None
) -> Operand:
    if epsilon is None:
        epsilon = 2.0**-52 if g.dtype is FLOAT64 else 2.0**-23
    return g("nn.rms_norm", x, weight, axes=[*range(-len(shape), 0)], epsilon=epsilon)


@converter("group_norm")
def convert_group_norm(
    g: Context, x: Operand, groups: int, weight: Any, bias: Any, epsilon: float, cudnn: bool = False
) -> Operand:
    attrs = {"channel_axis": 1, "axes": [*range(2, get_rank(x))], "epsilon": epsilon}
    return g("nn.group_norm", x, weight, bias, num_groups=groups, **attrs)


@converter("native_group_norm")
def convert_native_group_norm(
    g: Context, x: Operand, weight: Any, bias: Any, *options: Any
) -> list[Any]:
    batch, channels, area, groups, epsilon = options
    rows = g("reshape", x, shape=[batch, groups, channels // groups * area])
    result = convert_group_norm(g, x, groups, weight, bias, epsilon)
    return [result, *_emit_statistics(g, rows, [2], epsilon, False)]


@converter("batch_norm")
def convert_batch_norm(g: Context, x: Operand, weight: Any, bias: Any, *options: Any) -> Operand:
    mean, variance, training, _, epsilon, *_ = options
    if training:
        check(mean is None, "With training=True it mutates running_mean and running_var.")
        axes = [0, *range(2, get_rank(x))]
        return g("nn.instance_norm", x, weight, bias, channel_axis=1, axes=axes, epsilon=epsilon)
    flags = {"scale": weight is not None, "center": bias is not None, "training": False}
    operands = (x, weight or mean, bias or mean, mean, variance)
    results = g("nn.batch_norm", *operands, axis=1, epsilon=epsilon, **flags)
    return g.importer.builder.get_item(results, 0)


@converter("_native_batch_norm_legit_no_training")
def convert_batch_norm_no_training(g: Context, *args: Any) -> list[Operand | None]:
    """Return the result and the saved statistics, which on a CPU are empty."""
    is_empty = g.node.meta["val"][1].numel() == 0
    saved = g("zeros", shape=[0], dtype=g.dtype) if is_empty else None
    return [convert_batch_norm(g, *args[:5], False, *args[5:]), saved, saved]


@converter("_native_batch_norm_legit.no_stats")
def convert_batch_norm_no_stats(g: Context, x: Operand, *args: Any) -> list[Any]:
    statistics = _emit_statistics(g, x, [0, *range(2, get_rank(x))], args[-1], False)
    return [convert_batch_norm(g, x, *args[:2], None, None, *args[2:]), *statistics]


def _ensure_batch_axis(g: Context, x: Operand, spatial: int) -> Operand:
    """Add the batch axis if it is omitted. The importer removes it from the result."""
    return x if get_rank(x) == spatial + 2 else g("expand_dims", x, axis=0)


@converter("convolution")
def convert_convolution(
    g: Context, x: Operand, weight: Operand, bias: Any, *geometry: Any
) -> Operand:
    strides, padding, dilation, transposed, extra, groups = geometry
    spatial = get_rank(weight) - 2
    attrs = {"strides": strides, "padding": padding, "dilation": dilation}
    check(get_constant_int(groups) is not None, "groups must be a constant, but is symbolic.")
    attrs |= {"groups": get_constant_int(groups), "out_dtype": bias and get_out_dtype(g.dtype)}
    if transposed:
        attrs["output_padding"] = extra
    x = _ensure_batch_axis(g, x, spatial)
    result = g("conv_transpose" if transposed else "conv", x, weight, **attrs)
    if bias is None:
        return result
    return g.call_math("add", result, g("expand_dims", bias, axis=[*range(1, spatial + 1)]))


@converter("conv1d conv2d conv3d")
def convert_conv(g: Context, x: Operand, weight: Operand, bias: Any, *geometry: Any) -> Operand:
    strides, padding, dilation, groups = geometry
    if isinstance(padding, str):
        kernel = get_shape(weight)[2:]
        dilations = list(dilation) * (len(kernel) // len(dilation))
        spans = [(k - 1) * d * int(padding == "same") for k, d in zip(kernel, dilations)]
        padding = split_padding(spans)
    return convert_convolution(g, x, weight, bias, strides, padding, dilation, False, None, groups)


@converter("conv_transpose1d conv_transpose2d conv_transpose3d")
def convert_conv_transpose(
    g: Context, x: Operand, weight: Operand, bias: Any, *geometry: Any
) -> Operand:
    strides, padding, extra, groups, dilation = geometry
    return convert_convolution(g, x, weight, bias, strides, padding, dilation, True, extra, groups)


def _register_pools(rank: int) -> None:
    def emit_pool(
        g: Context, op: str, x: Operand, size: Any, strides: Any, **attrs: Any
    ) -> Operand:
        x = _ensure_batch_axis(g, x, rank)
        return g(op, x, pool_size=size, strides=strides or size, **attrs)

    @converter(f"max_pool{rank}d")
    def convert_max_pool(g: Context, *args: Any, op: str = "max_pool") -> Operand:
        attrs = dict(zip(("padding", "dilation", "ceil_mode"), args[3:]))
        return emit_pool(g, op, *args[:3], **attrs)

    @converter(f"max_pool{rank}d_with_indices")
    def convert_max_pool_with_indices(g: Context, *args: Any) -> list[Operand | None]:
        y = convert_max_pool(g, *args)
        return [y, convert_max_pool(g, *args, op="max_pool_indices") if g.is_used(1) else None]

    @converter(f"avg_pool{rank}d")
    def convert_avg_pool(g: Context, x: Operand, size: Any, strides: Any, *options: Any) -> Operand:
        padding, ceil_mode, count_include_pad, divisor = (*options, None)[:4]
        attrs = {"padding": padding, "ceil_mode": ceil_mode}
        if divisor is None:
            attrs["count_include_pad"] = count_include_pad
            return emit_pool(g, "avg_pool", x, size, strides, **attrs)
        y = emit_pool(g, "sum_pool", g.to_tensor(x), size, strides, **attrs)
        return g.call_math("divide", y, divisor)

    @converter(f"adaptive_avg_pool{rank}d" + f" _adaptive_avg_pool{rank}d" * (rank > 1))
    def convert_adaptive_avg_pool(g: Context, x: Operand, _: Any) -> Operand:
        if is_same_size(product(g.shape[-rank:]), 1):
            return g("mean", x, axis=[*range(-rank, 0)], keepdims=True)
        return g("adaptive_pool", x, output_size=g.shape[-rank:])

    @converter(f"adaptive_max_pool{rank}d")
    def convert_adaptive_max_pool(g: Context, x: Operand, _: Any) -> list[Operand | None]:
        return [g("adaptive_pool", x, output_size=g.shape[-rank:], mode="max"), None]


for _rank in (1, 2, 3):
    _register_pools(_rank)
