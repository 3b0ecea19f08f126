"""Pooling of any rank, channels first."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilery.arith import product, simplify_size
from tilery.base import INT32
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, apply, ceildiv, const, get_constant_int, if_then_else, minimum
from tilery.ops.common import (
    Ints,
    Sizes,
    all_of,
    check,
    check_choice,
    check_float,
    replace_axes,
    widen,
    widen_dtype,
)
from tilery.ops.elementwise import astype
from tilery.ops.window import (
    SPATIAL_LAYOUTS,
    Window,
    check_image_rank,
    convert_layout,
    expand_per_axis,
)
from tilery.tensor import ravel
from tilery.tensor.compute import Index, Tensor, compute, get_identity, reduce

#: A window of up to this many taps is not clipped to an axis of dynamic size.
_SMALL_WINDOW = 16
#: The cost, in taps, of storing an intermediate element and loading it again.
_PASS_COST = 2


def _make_window(x: Tensor, pool_size: Ints, *geometry: Any) -> Window:
    check_image_rank(x)
    return Window(x.shape[2:], expand_per_axis(pool_size, x.ndim - 2, "pool_size"), *geometry)


def _reduce_windows(
    window: Window, reduce_op: str, x: Tensor, term: Callable[[Index, Index], Expr], fill: Expr
) -> Tensor:
    """Reduce `term(i, index)` over each data `index` that the window at `i` covers.

    A window may be much larger than the data, as in global pooling. It then starts at its first
    in-bounds tap, and has no more taps than fit in the data.
    """
    extents, clipped = list(window.kernel), []
    for axis in window.padded:
        limit = simplify_size(ceildiv(window.sizes[axis], window.dilation[axis]))
        if get_constant_int(extents[axis], 0) > get_constant_int(limit, _SMALL_WINDOW):
            extents[axis] = minimum(extents[axis], limit)
            clipped.append(axis)

    def get_element(i: Index, k: Index) -> Expr:
        taps = replace_axes(k, clipped, [k[a] + window.count_skipped(a, i[2 + a]) for a in clipped])
        index = window.get_data_index(i[2:], taps)
        inside = window.is_inside(index) & all_of(taps[a] < window.kernel[a] for a in clipped)
        return if_then_else(inside, term(i, index), fill)

    return reduce(reduce_op, x.shape[:2] + window.shape, extents, get_element)


def _is_separable_faster(window: Window) -> bool:
    """Return whether windows overlap enough that pooling one axis at a time is faster."""
    taps = [max(get_constant_int(size, 1), 1) for size in window.kernel]
    steps = (math.prod(window.strides[axis + 1 :]) for axis in range(len(taps)))
    by_axis = sum((count + _PASS_COST) * step for count, step in zip(taps, steps))
    return min(taps) > 1 and by_axis < math.prod(taps) + _PASS_COST


def _apply_pool(reduce_op: str, x: Tensor, window: Window) -> Tensor:
    if _is_separable_faster(window):
        for axis in range(len(window.sizes)):
            x = _apply_pool(reduce_op, x, window.restrict_to_axis(axis, x.shape[2:]))
        return x
    fill = get_identity(reduce_op, widen_dtype(x.dtype))
    return _reduce_windows(window, reduce_op, x, lambda i, index: widen(x[i[:2] + index]), fill)


def _register_pool(name: str, pool: Callable[[Tensor, Window], Tensor]) -> Callable[..., Tensor]:
    @operator(name)
    def define_operator(
        x: Tensor,
        *,
        pool_size: Ints,
        strides: Ints = 1,
        padding: ExprLike | Sizes = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        return pool(x, _make_window(x, pool_size, strides, padding, dilation, ceil_mode))

    return define_operator


def _find_max_indices(x: Tensor, window: Window) -> Tensor:
    """Return the row-major index, within its channel, of each window's first maximum."""
    best, last = _apply_pool("max", x, window), product(window.sizes) - 1

    def get_candidate(i: Index, index: Index) -> Expr:
        value = widen(x[i[:2] + index])
        hit = value.equal(best[i]) | apply("ne", value, value)
        return apply("select", hit, ravel(index, window.sizes), last)

    return _reduce_windows(window, "min", x, get_candidate, last)


max_pool = _register_pool("max_pool", lambda x, w: astype(_apply_pool("max", x, w), dtype=x.dtype))
_register_pool("sum_pool", lambda x, w: astype(_apply_pool("add", x, w), dtype=x.dtype))
_register_pool("max_pool_indices", _find_max_indices)


@operator("avg_pool")
def avg_pool(
    x: Tensor,
    *,
    pool_size: Ints,
    strides: Ints = 1,
    padding: ExprLike | Sizes = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """Average each window. Taps that `ceil_mode` adds beyond the padding are never counted."""
    check_float(x)
    window = _make_window(x, pool_size, strides, padding, dilation, ceil_mode)
    pooled = _apply_pool("add", x, window)

    def count_taps(axis: int, output: Expr) -> Expr:
        kernel, gap = window.kernel[axis], window.dilation[axis]
        if axis not in window.padded or (count_include_pad and not ceil_mode):
            return kernel
        start = output * window.strides[axis] - window.before[axis]
        if count_include_pad:
            return minimum(ceildiv(window.sizes[axis] + window.after[axis] - start, gap), kernel)
        last = minimum(ceildiv(window.sizes[axis] - start, gap), kernel)
        return last - window.count_skipped(axis, output)

    def get_element(i: Index) -> Expr:
        # Through int32, which unlike int64 has a vector conversion on every target.
        counts = (count_taps(axis, output) for axis, output in enumerate(i[2:]))
        first, *others = (count.astype(INT32).astype(pooled.dtype) for count in counts)
        return (pooled[i] / math.prod(others, start=first)).astype(x.dtype)

    return compute(pooled.shape, get_element)


@operator("adaptive_pool")
def adaptive_pool(x: Tensor, *, output_size: Sizes, mode: str = "avg") -> Tensor:
    """Pool the last axes into `output_size` near-equal bins, with `mode` "avg" or "max"."""
    check_float(x)
    check_choice(mode, ("avg", "max"), "mode")
    check(len(output_size) <= x.ndim, f"output_size must have at most {x.ndim} values.")
    outer = x.ndim - len(output_size)
    bins = list(zip(x.shape[outer:], output_size))
    even = [get_constant_int(n) == 1 or get_constant_int(s % n) == 0 for s, n in bins]
    extents = [s // n if fits else ceildiv(s, n) + 1 for (s, n), fits in zip(bins, even)]
    reduce_op = "add" if mode == "avg" else "max"

    def get_ranges(i: Index) -> list[tuple[Expr, Expr]]:
        return [
            (j * extent, extent) if fits else (j * s // n, ceildiv((j + 1) * s, n) - j * s // n)
            for j, (s, n), fits, extent in zip(i[outer:], bins, even, extents)
        ]

    def get_term(i: Index, k: Index) -> Expr:
        value = widen(x[*i[:outer], *(start + j for (start, _), j in zip(get_ranges(i), k))])
        inside = all_of(j < n for (_, n), j, fits in zip(get_ranges(i), k, even) if not fits)
        return if_then_else(inside, value, get_identity(reduce_op, value.dtype))

    def get_element(i: Index) -> Expr:
        count = math.prod((length for _, length in get_ranges(i)), start=const(1))
        value = pooled[i] / count.astype(pooled.dtype) if mode == "avg" else pooled[i]
        return value.astype(x.dtype)

    pooled = reduce(reduce_op, (*x.shape[:outer], *output_size), extents, get_term)
    return compute(pooled.shape, get_element)


def _register_rank(rank: int, letters: str) -> None:
    image = f"NC{letters}"

    def register_kind(kind: str, includes_pad: bool) -> None:
        @operator(f"nn.{kind}_pool{rank}d")
        def define_operator(
            data: Tensor,
            *,
            pool_size: Ints = (1,) * rank,
            strides: Ints = (1,) * rank,
            padding: ExprLike | Sizes = (0,) * 2 * rank,
            dilation: Ints = (1,) * rank,
            ceil_mode: bool = False,
            count_include_pad: bool = includes_pad,
            layout: str = image,
            out_layout: str | None = None,
        ) -> Tensor:
            pool = partial(avg_pool, count_include_pad=count_include_pad)
            result = (pool if kind == "avg" else max_pool)(
                convert_layout(data, layout, image),
                pool_size=pool_size,
                strides=strides,
                padding=padding,
                dilation=dilation,
                ceil_mode=ceil_mode,
            )
            return convert_layout(result, image, out_layout or layout)

    register_kind("max", False)
    register_kind("avg", rank != 2)  # Relax's defaults differ by rank.

    @operator(f"nn.adaptive_avg_pool{rank}d")
    def define_adaptive(
        data: Tensor,
        *,
        output_size: Ints | None = None,
        layout: str = image,
        out_layout: str | None = None,
    ) -> Tensor:
        x = convert_layout(data, layout, image)
        sizes = (
            x.shape[2:]
            if output_size is None
            else expand_per_axis(output_size, rank, "output_size")
        )
        return convert_layout(adaptive_pool(x, output_size=sizes), image, out_layout or layout)


for _letters in SPATIAL_LAYOUTS:
    _register_rank(len(_letters), _letters)
