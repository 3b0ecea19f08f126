"""Image sampling at data-dependent coordinates, and conversion between images and patches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from tilery.arith import product
from tilery.base import INT64
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, apply, const, if_then_else, maximum, minimum, select
from tilery.ops.common import (
    Ints,
    Sizes,
    all_of,
    check,
    check_choice,
    check_float,
    check_rank,
    check_shape,
    get_common_dtype,
    get_group_size,
    normalize_axis,
    replace_axis,
    widen,
)
from tilery.ops.convolution import conv
from tilery.ops.elementwise import astype, clamp
from tilery.ops.movement import check_sizes, make_view, reshape
from tilery.ops.resize import get_cubic_weight, get_linear_weight
from tilery.ops.window import Window
from tilery.tensor import ravel, unravel
from tilery.tensor.compute import Index, Tensor, compute, materialize, reduce, require

#: The pixels around a coordinate on one axis, and their weights.
Taps = list[tuple[Expr, Expr]]


def _get_taps(x: Expr, method: str) -> Taps:
    x = clamp(x, -(2.0**30), 2.0**30)
    if method == "nearest":
        return [(apply("nearbyint", x).astype(INT64), const(1, x.dtype))]
    low = apply("floor", x)
    if method == "bilinear":
        return [(low.astype(INT64) + k, get_linear_weight(x - low - k)) for k in (0, 1)]
    return [(low.astype(INT64) + k, get_cubic_weight(x - low - k, -0.75)) for k in (-1, 0, 1, 2)]


def _make_sampler(
    x: Tensor, points: Sizes, taps: Callable[[Index], list[Taps]]
) -> Callable[[Index, Index], Expr]:
    """Return a function that samples `x` at a (batch, channel) and an index of `points`.

    The pixels and weights of each point are computed once for all channels.
    """
    sizes = x.shape[2:]
    require(product(sizes) > 0, "The images are empty.")
    flat = reshape(materialize(x), shape=[*x.shape[:2], product(sizes)])
    count = len(list(itertools.product(*taps((const(0),) * len(points)))))
    check(count <= 64, f"Interpolating from more than 64 pixels is not supported; got {count}.")

    def get_corner(i: Index, corner: int) -> tuple[Expr, Expr]:
        pixels, weights = zip(*list(itertools.product(*taps(i)))[corner])
        inside = all_of((index >= 0) & (index < size) for index, size in zip(pixels, sizes))
        return select(inside, ravel(pixels, sizes), -1), functools.reduce(Expr.__mul__, weights)

    def build_table(corner: int, field: int) -> Tensor:
        return materialize(compute(points, lambda i: get_corner(i, corner)[field]))

    tables = [(build_table(corner, 0), build_table(corner, 1)) for corner in range(count)]

    def sample_point(outer: Index, point: Index) -> Expr:
        terms = [
            select(index[point] >= 0, widen(flat[*outer, maximum(index[point], 0)]), 0)
            * weight[point]
            for index, weight in tables
        ]
        return sum(terms[1:], terms[0])

    return sample_point


def _reflect_coordinate(x: Expr, low: Expr, span: Expr) -> Expr:
    """Reflect `x` into [low, low + span]. Folding the absolute distance keeps it exact."""
    distance = apply("abs", x - low)
    folded = distance - apply("floor", distance / (span * 2)) * (span * 2)
    return select(span > 0, low + minimum(folded, span * 2 - folded), low)


@operator("image.grid_sample")
def grid_sample(
    data: Tensor,
    grid: Tensor,
    *,
    method: str = "bilinear",
    layout: str | None = None,
    padding_mode: str = "zeros",
    align_corners: bool = False,
    round_before_padding: bool = False,
) -> Tensor:
    """Sample at `grid`, [batch, *points, rank]: coordinates in [-1, 1], for the last axis first.

    In nearest mode, ONNX reflects the rounded coordinate, and PyTorch rounds the reflected one.
    """
    check_choice(method, ("nearest", "bilinear", "bicubic"), "method")
    check_choice(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    check(data.ndim > 2 and (layout or "NC").startswith("NC"), "Expected channels-first images.")
    check_float(grid)
    check_rank(grid, data.ndim, "grid")
    check_shape(grid, (data.shape[0], *grid.shape[1:-1], data.ndim - 2), "grid")

    def get_axis_taps(unit: Expr, size: Expr) -> Taps:
        length = size.astype(unit.dtype)
        low, span = const(0 if align_corners else -0.5, unit.dtype), length - int(align_corners)
        x = (unit + 1) / 2 * span + low

        def apply_padding(value: Expr) -> Expr:
            value = _reflect_coordinate(value, low, span) if padding_mode == "reflection" else value
            return value if padding_mode == "zeros" else clamp(value, 0, length - 1)

        if method == "bilinear" or (method == "nearest" and not round_before_padding):
            return _get_taps(apply_padding(x), method)
        taps = _get_taps(x, method)
        return [(apply_padding(p.astype(x.dtype)).astype(INT64), w) for p, w in taps]

    def get_taps(i: Index) -> list[Taps]:
        sizes = data.shape[2:]
        return [get_axis_taps(widen(grid[*i, len(sizes) - 1 - a]), n) for a, n in enumerate(sizes)]

    sample = _make_sampler(data, grid.shape[:-1], get_taps)
    shape = data.shape[:2] + grid.shape[1:-1]
    return compute(shape, lambda i: sample(i[:2], (i[0], *i[2:])).astype(data.dtype))


@operator("deform_conv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    *,
    strides: Ints = 1,
    padding: ExprLike | Sizes = 0,
    dilation: Ints = 1,
    groups: int = 1,
    offset_groups: int = 1,
) -> Tensor:
    """Convolve with each tap displaced by `offset` and scaled by `mask`, as in ONNX."""
    dtype = get_common_dtype(x, w, offset)
    check_rank(w, x.ndim, "The weight")
    window = Window(x.shape[2:], w.shape[2:], strides, padding, dilation)
    (batch, channels), count, rank = x.shape[:2], product(window.kernel), x.ndim - 2
    group_size = get_group_size(channels, offset_groups)
    check_shape(offset, (batch, count * (offset_groups * rank), *window.shape), "offset")
    if mask:
        check_shape(mask, (batch, count * offset_groups, *window.shape), "mask")

    def get_taps(i: Index) -> list[Taps]:
        bases = window.get_data_index(i[3:], unravel(i[2], window.kernel))
        moves = [widen(offset[i[0], (i[1] * count + i[2]) * rank + a, *i[3:]]) for a in range(rank)]
        return [_get_taps(move + base, "bilinear") for move, base in zip(moves, bases)]

    sample = _make_sampler(x, (batch, offset_groups, count, *window.shape), get_taps)

    def get_patch(i: Index) -> Expr:
        group = i[1] // group_size
        value = sample(i[:2], (i[0], group, *i[2:]))
        return value * widen(mask[i[0], group * count + i[2], *i[3:]]) if mask else value

    patches = materialize(compute((batch, channels, count, *window.shape), get_patch))
    columns = reshape(patches, shape=(batch, channels * count, *window.shape))
    filters = reshape(w, shape=(w.shape[0], w.shape[1] * count, *[1] * rank))
    return conv(columns, filters, groups=groups, out_dtype=dtype)


@operator("col2im")
def col2im(
    x: Tensor,
    *,
    size: Sizes,
    kernel: Sizes,
    strides: Ints = 1,
    padding: ExprLike | Sizes = 0,
    dilation: Ints = 1,
) -> Tensor:
    """Sum the patches in `x`, [batch, channels · taps, blocks], into images of `size`."""
    check_rank(x, 3, "The patches")
    window = Window(check_sizes(size), check_sizes(kernel), strides, padding, dilation)
    count = product(window.kernel)
    channels = x.shape[1] // count
    check_shape(x, (x.shape[0], channels * count, product(window.shape)), "the patches")

    def get_term(i: Index, k: Index) -> Expr:
        moved = [j + b - tap * d for j, b, tap, d in zip(i[2:], window.before, k, window.dilation)]
        blocks = [offset // stride for offset, stride in zip(moved, window.strides)]
        hit = all_of(
            (offset >= 0) & (block < n) & (block * stride).equal(offset)
            for offset, block, n, stride in zip(moved, blocks, window.shape, window.strides)
        )
        value = x[i[0], i[1] * count + ravel(k, window.kernel), ravel(blocks, window.shape)]
        return if_then_else(hit, widen(value), 0)

    images = reduce("add", (x.shape[0], channels, *window.sizes), window.kernel, get_term)
    return astype(images, dtype=x.dtype)


@operator("unfold")
def unfold(x: Tensor, *, axis: int, size: ExprLike, step: ExprLike) -> Tensor:
    """Split `axis` into frames that start `step` apart and have `size` elements each."""
    axis, (length, hop) = normalize_axis(axis, x.ndim), check_sizes([size, step])
    fits = (hop > 0) & (length <= x.shape[axis])
    require(fits, "Frames of {} every {} do not fit a size of {}.", length, hop, x.shape[axis])
    shape = replace_axis(x.shape, axis, (x.shape[axis] - length) // hop + 1, length)
    return make_view(x, shape, lambda i: (*i[:axis], i[axis] * hop + i[axis + 1], *i[axis + 2 :]))
