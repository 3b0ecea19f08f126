"""Data movement operators: views, slices, concatenation and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from tilery.arith import Analyzer, is_same_size, product, simplify_size
from tilery.graph import operator
from tilery.ir import (
    Expr,
    ExprLike,
    Var,
    as_expr,
    ceildiv,
    const,
    find,
    get_constant_int,
    if_then_else,
    maximum,
    minimum,
    select,
)
from tilery.ops.broadcasting import broadcast_index, broadcast_shape, broadcast_tensor
from tilery.ops.common import (
    Axes,
    Sizes,
    all_of,
    check,
    check_choice,
    check_equal,
    check_rank,
    check_shape,
    get_common_dtype,
    make_zero_index,
    normalize_axes,
    normalize_axis,
    replace_axes,
    replace_axis,
)
from tilery.ops.elementwise import cast_scalar, clamp
from tilery.tensor import ravel, unravel
from tilery.tensor.compute import Index, Tensor, materialize, require

#: The largest value that can be read as a size. A slice bound of at least this means "to the end".
MAX_SIZE = (1 << 40) - 1
#: A concatenation of more inputs becomes a tree of groups, which bounds the size of each kernel.
_MAX_CONCAT_INPUTS, _CONCAT_GROUP_SIZE = 64, 16


def make_view(x: Tensor, shape: Sizes, map_index: Callable[[Index], Sizes]) -> Tensor:
    """Return the tensor whose element at `i` is `x[map_index(i)]`."""
    return Tensor(shape, lambda i: x[map_index(i)], x.dtype, x.label)


def check_sizes(shape: Sizes) -> Index:
    """Return the simplified sizes of `shape`, and require that none is negative."""
    sizes = tuple(map(simplify_size, shape))
    for size in sizes:
        if (known := get_constant_int(size)) is None or known < 0:
            require(size >= 0, "A size cannot be {}.", size)
    return sizes


def _infer_size(old: Index, known: list[Expr]) -> Expr:
    """Return the product of `old` divided by the product of `known`."""
    remaining, divisors = list(old), []
    check(0 not in map(get_constant_int, known), "shape cannot contain both -1 and 0.")
    for size in known:
        match = next((i for i, other in enumerate(remaining) if is_same_size(size, other)), None)
        if match is None:
            divisors.append(size)
        else:
            del remaining[match]
    return simplify_size(product(remaining) // product(divisors))


def _match_axis_groups(old: Index, new: Index) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that have equal products. Axes of size 1 are skipped."""
    before, after = ([a for a, n in enumerate(s) if get_constant_int(n) != 1] for s in (old, new))
    runs = []
    while before and after:
        lengths = itertools.product(range(1, len(before) + 1), range(1, len(after) + 1))
        for m, n in sorted(lengths, key=sum):
            if is_same_size(_count_elements(old, before[:m]), _count_elements(new, after[:n])):
                break
        runs.append((before[:m], after[:n]))
        before, after = before[m:], after[n:]
    return runs


def _count_elements(shape: Index, axes: list[int]) -> ExprLike:
    return math.prod(shape[axis] for axis in axes)


@operator("reshape")
def reshape(x: Tensor, *, shape: Sizes) -> Tensor:
    """Reshape `x`. One size may be -1, and is then inferred."""
    free = [axis for axis, size in enumerate(shape) if get_constant_int(size) == -1]
    check(len(free) <= 1, f"Only one size can be -1, not {len(free)}.")
    new = check_sizes([size for size in shape if get_constant_int(size) != -1])
    if free:
        new = (*new[: free[0]], _infer_size(x.shape, list(new)), *new[free[0] :])
    check_equal(product(x.shape), product(new), "The numbers of elements before and after")
    runs = [] if 0 in map(get_constant_int, x.shape + new) else _match_axis_groups(x.shape, new)

    def map_index(i: Index) -> Index:
        index = make_zero_index(x.ndim)
        for before, after in runs:
            flat = ravel([i[a] for a in after], [new[a] for a in after])
            index = replace_axes(index, before, unravel(flat, [x.shape[a] for a in before]))
        return index

    return make_view(x, new, map_index)


@operator("flatten")
def flatten(x: Tensor) -> Tensor:
    return reshape(x, shape=[product(x.shape)])


@operator("nn.batch_flatten")
def batch_flatten(data: Tensor) -> Tensor:
    return reshape(data, shape=[product(data.shape[:1]), product(data.shape[1:])])


@operator("permute_dims")
def permute_dims(x: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axes(axes, x.ndim)
    check(len(order) == x.ndim, f"axes={axes} is not a permutation of {x.ndim} axes.")
    return make_view(x, [x.shape[axis] for axis in order], lambda i: replace_axes(i, order, i))


@operator("expand_dims")
def expand_dims(x: Tensor, *, axis: int | Sequence[int]) -> Tensor:
    rank = x.ndim + (1 if isinstance(axis, int) else len(axis))
    added = normalize_axes(axis, rank)
    retained = [a for a in range(rank) if a not in added]
    shape = replace_axes((const(1),) * rank, retained, x.shape)
    return make_view(x, shape, lambda i: [i[a] for a in retained])


@operator("squeeze")
def squeeze(x: Tensor, *, axis: Axes = None) -> Tensor:
    """Remove `axis`, or by default every axis of static size 1."""
    units = [a for a, size in enumerate(x.shape) if get_constant_int(size) == 1]
    dropped = units if axis is None else normalize_axes(axis, x.ndim)
    for a in dropped:
        require(x.shape[a].equal(1), f"Axis {a} has size {{}}, not 1.", x.shape[a])
    retained = [a for a in range(x.ndim) if a not in dropped]
    return make_view(
        x,
        [x.shape[a] for a in retained],
        lambda i: replace_axes(make_zero_index(x.ndim), retained, i),
    )


@operator("broadcast_to")
def broadcast_to(x: Tensor, *, shape: Sizes) -> Tensor:
    return broadcast_tensor(x, check_sizes(shape))


@operator("expand")
def expand(x: Tensor, *, shape: Sizes) -> Tensor:
    """Broadcast `x` and `shape` together, so that a 1 in `shape` is expanded too."""
    target = broadcast_shape(x.shape, check_sizes(shape))
    return make_view(x, target, broadcast_index(x.shape, target))


@operator("flip")
def flip(data: Tensor, *, axis: Axes) -> Tensor:
    axes, shape = normalize_axes(axis, data.ndim), data.shape
    return make_view(
        data, shape, lambda i: replace_axes(i, axes, [shape[a] - 1 - i[a] for a in axes])
    )


@operator("tile")
def tile(data: Tensor, *, repeats: ExprLike | Sizes) -> Tensor:
    counts = check_sizes(repeats if isinstance(repeats, Sequence) else [repeats])
    x = expand_dims(data, axis=range(len(counts) - data.ndim))
    counts = (const(1),) * (x.ndim - len(counts)) + counts
    tiled = [a for a, count in enumerate(counts) if get_constant_int(count) != 1]
    shape = [size * count for size, count in zip(x.shape, counts)]
    return make_view(x, shape, lambda i: replace_axes(i, tiled, [i[a] % x.shape[a] for a in tiled]))


@operator("repeat")
def repeat(data: Tensor, *, repeats: ExprLike, axis: int | None = None) -> Tensor:
    x = flatten(data) if axis is None else data
    a, (count,) = normalize_axis(axis or 0, x.ndim), check_sizes([repeats])
    shape = replace_axis(x.shape, a, x.shape[a] * count)
    return make_view(x, shape, lambda i: replace_axis(i, a, i[a] // count))


def get_slice_range(
    size: Expr, begin: ExprLike, end: ExprLike, step: ExprLike
) -> tuple[Expr, Expr]:
    """Return the first index and length of Python's `[begin:end:step]` on an axis of `size`."""
    sizes = Analyzer(sizes=True)
    for var in (variables := find(size, Var)):  # If 2n - 1 is a size, then n is at least 1.
        slope, base = map(get_constant_int, sizes.match_linear(size, var) or (var, var))
        if len(variables) == 1 and slope and slope > 0 and base is not None:
            sizes.bind(var, max(-(base // slope), 0))
    start, stop, stride = map(get_constant_int, (begin, end, step))
    if -MAX_SIZE < (start or 0) < 0 and (stop or 0) >= MAX_SIZE and stride == 1:
        count = sizes.simplify(minimum(size, -begin))  # The form that broadcasting matches.
        return sizes.simplify(size - count), count
    forward = sizes.simplify(as_expr(step) > 0)
    low = select(forward, 0, -1)

    def clamp_bound(bound: ExprLike) -> Expr:
        if abs(known := get_constant_int(bound, 0)) >= MAX_SIZE:
            return size + low if known > 0 else low
        index = as_expr(bound)
        return sizes.simplify(clamp(select(index < 0, index + size, index), low, size + low))

    first, last = clamp_bound(begin), clamp_bound(end)
    if start is not None and stop is not None and stride:
        # The count is clamped at 0, so each bound needs clamping on its outer side only. That
        # uses `size` less often, and lets repeated crops merge into one formula.
        lower_bound, upper_bound = (start, stop) if stride > 0 else (stop, start)
        lower, upper = (first, last) if stride > 0 else (last, first)
        lower = const(lower_bound) if 0 <= lower_bound < MAX_SIZE else lower
        upper = size + upper_bound if -MAX_SIZE < upper_bound < 0 else upper
        return first, sizes.simplify(maximum((upper - lower - 1) // abs(stride) + 1, 0))
    # Written so that no step, however large, overflows.
    count = select(forward, (last - first - 1) // step, (last - first + 1) // step) + 1
    return sizes.simplify(first), sizes.simplify(maximum(count, 0))


@operator("strided_slice")
def strided_slice(
    x: Tensor,
    *,
    axes: Sequence[int],
    begin: Sizes,
    end: Sizes,
    strides: Sizes | None = None,
    assume_inbound: bool = False,
) -> Tensor:
    """Slice as Python does. With `assume_inbound`, bounds are checked instead of clamped."""
    axes = normalize_axes(axes, x.ndim)
    steps = [1] * len(axes) if strides is None else [*map(_limit_step, strides)]
    lengths = [len(x) for x in (axes, begin, end, steps)]
    check(len(set(lengths)) == 1, f"axes, begin, end and strides differ in length: {lengths}.")
    firsts, counts = [], []
    for axis, start, stop, step in zip(axes, begin, end, steps):
        size = x.shape[axis]
        require(~as_expr(step).equal(0), "A slice cannot have a step of 0.")
        if assume_inbound and get_constant_int(step, 0) > 0:
            first, last = (
                size + b if get_constant_int(b, 0) < 0 else as_expr(b) for b in (start, stop)
            )
            inside = (first >= 0) & (first <= last) & (last <= size)
            require(inside, "The slice {}:{} is outside a size of {}.", first, last, size)
            count = ceildiv(last - first, step)
        else:
            first, count = get_slice_range(size, start, stop, step)
        firsts.append(first)
        counts.append(count)
    index_steps = [0 if abs(get_constant_int(step, 0)) == MAX_SIZE else step for step in steps]

    def map_index(i: Index) -> Index:
        return replace_axes(i, axes, [f + i[a] * s for a, f, s in zip(axes, firsts, index_steps)])

    return make_view(x, replace_axes(x.shape, axes, counts), map_index)


def _limit_step(step: ExprLike) -> ExprLike:
    """Clamp a constant step. Any step from `MAX_SIZE` on selects at most one element."""
    value = get_constant_int(step, 0)
    return step if abs(value) <= MAX_SIZE else MAX_SIZE if value > 0 else -MAX_SIZE


def narrow_axis(x: Tensor, axis: int, start: ExprLike, count: ExprLike) -> Tensor:
    """Return `count` elements of `axis` from `start`, which must be in bounds."""
    shape = replace_axis(x.shape, axis, as_expr(count))
    return make_view(x, shape, lambda i: replace_axis(i, axis, i[axis] + start))


@operator("split")
def split(x: Tensor, *, indices_or_sections: int | Sizes, axis: int = 0) -> tuple[Tensor, ...]:
    """Split into equal sections, of which the last may be shorter, or at the given indices."""
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(indices_or_sections, int):
        check(indices_or_sections > 0, f"Cannot split into {indices_or_sections} sections.")
        step = ceildiv(size, indices_or_sections)
        cuts = [minimum(step * section, size) for section in range(1, indices_or_sections)]
    else:
        cuts = list(map(as_expr, indices_or_sections))
    chunks = []
    for start, stop in itertools.pairwise([const(0), *cuts, size]):
        require(start <= stop, "Cannot split from {} to {} in a size of {}.", start, stop, size)
        chunks.append(narrow_axis(x, axis, start, stop - start))
    return tuple(chunks)


def _accumulate_offsets(lengths: Iterable[Expr]) -> list[Expr]:
    """Return the offset of each of the consecutive `lengths`, followed by their sum."""
    return list(itertools.accumulate(lengths, lambda a, b: simplify_size(a + b), initial=const(0)))


@operator("split_sizes")
def split_sizes(x: Tensor, *, sizes: Sizes, axis: int = 0) -> tuple[Tensor, ...]:
    """Split `x` into chunks of `sizes`."""
    axis, lengths = normalize_axis(axis, x.ndim), check_sizes(sizes)
    starts = _accumulate_offsets(lengths)
    check_equal(starts[-1], x.shape[axis], "The sum of the parts and the size of the axis")
    return tuple(narrow_axis(x, axis, start, length) for start, length in zip(starts, lengths))


@operator("concat")
def concat(tensors: Sequence[Tensor], *, axis: int = 0) -> Tensor:
    check(isinstance(tensors, Sequence) and tensors, "Expected a tuple of tensors.")
    dtype, first = get_common_dtype(*tensors), tensors[0]
    axis = normalize_axis(axis, first.ndim)
    for x in tensors:
        check_rank(x, first.ndim, "Every input")
        check_shape(x, replace_axis(first.shape, axis, x.shape[axis]), "an input")
    chunks = [x for x in tensors if get_constant_int(x.shape[axis]) != 0] or [first]
    while len(chunks) > _MAX_CONCAT_INPUTS:
        groups = itertools.batched(chunks, _CONCAT_GROUP_SIZE)
        chunks = [materialize(concat(group, axis=axis)) for group in groups]
    starts = _accumulate_offsets(x.shape[axis] for x in chunks)

    def get_element(i: Index, low: int = 0, high: int = len(chunks)) -> Expr:
        if high - low == 1:
            return chunks[low][replace_axis(i, axis, i[axis] - starts[low])]
        middle = (low + high) // 2
        before = i[axis] < starts[middle]
        if get_constant_int(before) is not None:
            return (
                get_element(i, low, middle)
                if get_constant_int(before)
                else get_element(i, middle, high)
            )
        return if_then_else(before, get_element(i, low, middle), get_element(i, middle, high))

    return Tensor(replace_axis(first.shape, axis, starts[-1]), get_element, dtype, first.label)


@operator("stack")
def stack(tensors: Sequence[Tensor], *, axis: int = 0) -> Tensor:
    return concat([expand_dims(x, axis=axis) for x in tensors], axis=axis)


def _reflect_index(index: Expr, size: Expr, widths: tuple[Expr, Expr]) -> Expr:
    if not all(Analyzer(sizes=True).can_prove(width < size) for width in widths):
        index = index % maximum(size * 2 - 2, 1)
    index = maximum(index, -index)
    return minimum(index, size * 2 - 2 - index)


@operator("nn.pad")
def pad(
    data: Tensor, *, pad_width: Sizes, pad_mode: str = "constant", pad_value: ExprLike = 0.0
) -> Tensor:
    """Pad each axis by a (before, after) pair of `pad_width`. Negative widths crop."""
    check_choice(pad_mode, ("constant", "reflect", "replicate", "circular"), "pad_mode")
    check(len(pad_width) == 2 * data.ndim, f"pad_width must have {2 * data.ndim} values.")
    for width in map(get_constant_int, pad_width):
        check(abs(width or 0) < MAX_SIZE, f"The pad width {width} exceeds the limit of 2**40 - 2.")
    widths = list(zip(map(as_expr, pad_width[::2]), map(as_expr, pad_width[1::2])))
    shape = check_sizes([n + before + after for n, (before, after) in zip(data.shape, widths)])
    padded = [a for a, pair in enumerate(widths) if any(get_constant_int(w) != 0 for w in pair)]
    if pad_mode == "constant":

        def get_element(i: Index) -> Expr:
            index = [j - before for j, (before, _) in zip(i, widths)]
            inside = all_of((index[a] >= 0) & (index[a] < data.shape[a]) for a in padded)
            return if_then_else(inside, data[index], cast_scalar(pad_value, data.dtype))

        return Tensor(shape, get_element, data.dtype, data.label)

    for a in padded:  # Crop first, so that cropped elements are not repeated.
        front, back = (maximum(-width, 0) for width in widths[a])
        data = narrow_axis(data, a, front, data.shape[a] - front - back)
        widths[a] = maximum(widths[a][0], 0), maximum(widths[a][1], 0)
        require((data.shape[a] > 0) | shape[a].equal(0), "An empty axis has nothing to repeat.")

    def map_index(j: Expr, axis: int) -> Expr:
        if axis not in padded:
            return j
        index, size = j - widths[axis][0], data.shape[axis]
        if pad_mode == "reflect":
            return _reflect_index(index, size, widths[axis])
        return index % size if pad_mode == "circular" else clamp(index, 0, size - 1)

    return make_view(data, shape, lambda i: list(map(map_index, i, range(data.ndim))))


@operator("nn.pixel_shuffle")
def pixel_shuffle(data: Tensor, *, upscale_factor: int) -> Tensor:
    check(data.ndim >= 3, f"data must have rank 3 or more, not {data.ndim}.")
    check(upscale_factor > 0, f"upscale_factor must be positive, not {upscale_factor}.")
    *outer, channels, height, width = data.shape
    r = upscale_factor
    require((channels % (r * r)).equal(0), "{} channels are not divisible by {}.", channels, r * r)
    return make_view(
        data,
        [*outer, channels // (r * r), height * r, width * r],
        lambda i: (*i[:-3], (i[-3] * r + i[-2] % r) * r + i[-1] % r, i[-2] // r, i[-1] // r),
    )


@operator("as_strided")
def as_strided(x: Tensor, *, shape: Sizes, strides: Sizes, offset: ExprLike = 0) -> Tensor:
    """Return a view whose `offset` and `strides` count elements of `x` in row-major order."""
    check(len(shape) == len(strides), f"Got {len(strides)} strides for {len(shape)} axes.")
    sizes, steps, (start,) = check_sizes(shape), check_sizes(strides), check_sizes([offset])

    def get_offset(index: Sequence[Expr]) -> Expr:
        return sum((i * step for i, step in zip(index, steps)), start)

    last, count = get_offset([size - 1 for size in sizes]), product(x.shape)
    require((last < count) | product(sizes).equal(0), "Offset {} exceeds {} elements.", last, count)
    return make_view(x, sizes, lambda i: unravel(get_offset(i), x.shape))


@operator("diagonal")
def diagonal(x: Tensor, *, offset: ExprLike = 0, axes: Sequence[int] = (0, 1)) -> Tensor:
    """Return the diagonal as the last axis. A positive `offset` shifts it along `axes[1]`."""
    pair = normalize_axes(axes, x.ndim)
    check(len(pair) == 2, f"axes must name two axes, not {axes}.")
    others = [axis for axis in range(x.ndim) if axis not in pair]
    starts = maximum(-as_expr(offset), 0), maximum(offset, 0)
    length = maximum(minimum(*(x.shape[a] - start for a, start in zip(pair, starts))), 0)

    def map_index(i: Index) -> Index:
        index = (*i[:-1], *(i[-1] + start for start in starts))
        return replace_axes(make_zero_index(x.ndim), [*others, *pair], index)

    return make_view(x, [*(x.shape[axis] for axis in others), length], map_index)
