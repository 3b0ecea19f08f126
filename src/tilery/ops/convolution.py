"""Convolutions of any rank, channels first."""

from __future__ import annotations

from tilery.graph import operator
from tilery.ir import Expr, ExprLike, ceildiv, const, get_constant_int, if_then_else
from tilery.ops.common import Ints, Sizes, all_of, check_equal, check_rank, get_group_size
from tilery.ops.linear import emit_contraction, get_result_dtype
from tilery.ops.movement import check_sizes, make_view
from tilery.ops.window import (
    SPATIAL_LAYOUTS,
    Window,
    check_image_rank,
    convert_layout,
    expand_per_axis,
    split_padding,
)
from tilery.tensor.compute import Index, Tensor

#: With fewer input channels, a padded copy of the data costs less than a bounds check per tap,
#: unless static sizes eliminate most checks.
_MIN_CHANNELS_FOR_CHECKS = 8


@operator("conv")
def conv(
    x: Tensor,
    w: Tensor,
    *,
    strides: Ints = 1,
    padding: ExprLike | Sizes = 0,
    dilation: Ints = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve with `w`, [outputs, inputs per group, *kernel]. `padding` is begins, then ends."""
    check_image_rank(x)
    check_rank(w, x.ndim, "The weight")
    batch, (outputs, inputs, *kernel) = x.shape[0], w.shape
    per_group, dtype = get_group_size(outputs, groups), get_result_dtype(x, w, out_dtype)
    check_equal(x.shape[1], inputs * groups, "The channels of the data and of the weight")
    window = Window(x.shape[2:], kernel, strides, padding, dilation)
    has_few_channels = groups == 1 and 0 < get_constant_int(inputs, 0) < _MIN_CHANNELS_FOR_CHECKS
    is_dynamic = None in map(get_constant_int, window.sizes)
    read = window.make_reader(x, from_copy=has_few_channels and is_dynamic and dtype.is_float)
    shape = (batch, outputs, *window.shape)
    if groups == 1:
        return emit_contraction(
            shape,
            (*kernel, inputs),
            lambda i, k: read((i[0], k[-1]), i[2:], k[:-1]),
            lambda i, k: w[i[1], k[-1], *k[:-1]],
            dtype,
        )
    if get_constant_int(inputs) == 1:
        return emit_contraction(
            shape,
            kernel,
            lambda i, k: read((i[0], i[1] // per_group), i[2:], k),
            lambda i, k: w[i[1], 0, *k],
            dtype,
        )
    grouped = emit_contraction(
        (batch, groups, per_group, *window.shape),
        (*kernel, inputs),
        lambda i, k: read((i[0], i[1] * inputs + k[-1]), i[3:], k[:-1]),
        lambda i, k: w[i[1] * per_group + i[2], k[-1], *k[:-1]],
        dtype,
    )
    return make_view(grouped, shape, lambda i: (i[0], i[1] // per_group, i[1] % per_group, *i[2:]))


@operator("conv_transpose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    *,
    strides: Ints = 1,
    padding: ExprLike | Sizes = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Compute a transposed convolution with `w`, [inputs, outputs per group, *kernel].

    `padding` crops the result. An output index is step·stride + phase, and each phase convolves a
    subset of the taps. The phases form the N axis of one matmul, so no inserted zero is multiplied.
    """
    check_image_rank(x)
    check_rank(w, x.ndim, "The weight")
    rank, (batch, _, *sizes), (channels, per_group, *kernel) = x.ndim - 2, x.shape, w.shape
    check_equal(x.shape[1], channels, "The channels of the data and of the weight")
    inputs, axes = get_group_size(channels, groups), range(rank)
    stride = expand_per_axis(strides, rank, "strides")
    gap = expand_per_axis(dilation, rank, "dilation")
    extra = expand_per_axis(output_padding, rank, "output_padding", minimum=0)
    before, after = split_padding(padding, rank)
    span = [(kernel[a] - 1) * gap[a] + 1 for a in axes]
    full = [(sizes[a] - 1) * stride[a] + span[a] + extra[a] for a in axes]
    shape = check_sizes([full[a] - before[a] - after[a] for a in axes])
    first = [before[a] // stride[a] for a in axes]
    steps = [ceildiv(shape[a] + before[a], stride[a]) - first[a] for a in axes]
    # Where the stride divides the dilation, only every `hop`-th step has a tap.
    hop = [gap[a] // stride[a] if gap[a] % stride[a] == 0 else 1 for a in axes]
    taps = [ceildiv(span[a], stride[a] * hop[a]) for a in axes]

    def load_data(i: Index, k: Index) -> Expr:
        index = [i[2 + a] + first[a] - k[a] * hop[a] for a in axes]
        extents = [(get_constant_int(taps[a]), get_constant_int(steps[a] - sizes[a])) for a in axes]
        checked = [a for a in axes if extents[a] != (1, 0)]
        checked += [a for a in axes if a not in checked and get_constant_int(first[a]) != 0]
        inside = all_of((index[a] >= 0) & (index[a] < sizes[a]) for a in checked)
        return if_then_else(inside, x[i[0], i[1] * inputs + k[-1], *index], 0)

    def load_weight(i: Index, k: Index) -> Expr:
        index = [k[a] * (hop[a] * stride[a]) + i[2 + rank + a] for a in axes]
        exists = all_of(
            (index[a] < span[a]) & (index[a] % gap[a]).equal(0)
            if gap[a] > 1
            else index[a] < span[a]
            for a in axes
            if stride[a] > 1 and (gap[a] > 1 or get_constant_int(span[a] % stride[a]) != 0)
        )
        tap = [index[a] // gap[a] for a in axes]
        return if_then_else(exists, w[i[1] * inputs + k[-1], i[-1], *tap], 0)

    dtype = get_result_dtype(x, w, out_dtype)
    phased_shape: Sizes = (batch, groups, *steps, *stride, per_group)
    phased = emit_contraction(phased_shape, (*taps, inputs), load_data, load_weight, dtype)

    def map_index(i: Index) -> Index:
        index = [i[2 + a] + before[a] for a in axes]
        step = [index[a] // stride[a] - first[a] for a in axes]
        group, channel = (const(0), i[1]) if groups == 1 else (i[1] // per_group, i[1] % per_group)
        return (i[0], group, *step, *(index[a] % stride[a] for a in axes), channel)

    return make_view(phased, (batch, per_group * groups, *shape), map_index)


def _register_rank(rank: int, letters: str) -> None:
    image = f"NC{letters}"

    @operator(f"nn.conv{rank}d")
    def define_conv(
        data: Tensor,
        weight: Tensor,
        *,
        strides: Ints = (1,) * rank,
        padding: ExprLike | Sizes = (0,) * 2 * rank,
        dilation: Ints = (1,) * rank,
        groups: int = 1,
        data_layout: str = image,
        kernel_layout: str = f"OI{letters}",
        out_layout: str | None = None,
        out_dtype: str | None = None,
    ) -> Tensor:
        result = conv(
            convert_layout(data, data_layout, image),
            convert_layout(weight, kernel_layout, f"OI{letters}"),
            strides=strides,
            padding=padding,
            dilation=dilation,
            groups=groups,
            out_dtype=out_dtype,
        )
        return convert_layout(result, image, out_layout or data_layout)

    @operator(f"nn.conv{rank}d_transpose")
    def define_conv_transpose(
        data: Tensor,
        weight: Tensor,
        *,
        strides: Ints = (1,) * rank,
        padding: ExprLike | Sizes = (0,) * 2 * rank,
        output_padding: Ints = (0,) * rank,
        dilation: Ints = (1,) * rank,
        groups: int = 1,
        data_layout: str = image,
        kernel_layout: str = f"IO{letters}",
        out_layout: str | None = None,
        out_dtype: str | None = None,
    ) -> Tensor:
        result = conv_transpose(
            convert_layout(data, data_layout, image),
            convert_layout(weight, kernel_layout, f"IO{letters}"),
            strides=strides,
            padding=padding,
            output_padding=output_padding,
            dilation=dilation,
            groups=groups,
            out_dtype=out_dtype,
        )
        return convert_layout(result, image, out_layout or data_layout)


for _letters in SPATIAL_LAYOUTS:
    _register_rank(len(_letters), _letters)
