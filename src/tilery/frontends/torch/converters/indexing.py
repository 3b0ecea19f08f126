"""Gathers, scatters, sorting, cumulative operators and data-dependent sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilery.arith import product
from tilery.base import BOOL, FLOAT32, FLOAT64, INT64, UINT8
from tilery.frontends.common import count_elements, get_dtype, get_rank, get_shape, slice_axis
from tilery.frontends.torch.converters.movement import MAX_INDEX, normalize_index
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Operand
from tilery.ir import get_constant_int
from tilery.ops.common import invert_permutation

Indices = Sequence[Operand | None]
#: PyTorch's names of scatter reductions → those of "scatter_elements".
_REDUCE_OPS = {
    "sum": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def _to_unsigned(g: Context, indices: Operand) -> Operand:
    """Cast `indices` to uint64, so that a negative index is an error instead of wrapping."""
    return g.to_tensor(g.to_tensor(indices, INT64), "uint64")


@converter("embedding")
def convert_embedding(
    g: Context, weight: Operand, indices: Operand, *for_gradients: Any
) -> Operand:
    return g("take", weight, _to_unsigned(g, indices), axis=0)


@converter("index_select")
def convert_index_select(g: Context, x: Operand, axis: int, indices: Operand) -> Operand:
    return g("take", g.ensure_1d(x), _to_unsigned(g, g.ensure_1d(indices)), axis=axis)


@converter("gather")
def convert_gather(
    g: Context, x: Operand, axis: int, indices: Operand, *, sparse_grad: bool
) -> Operand:
    if get_constant_int(product(g.shape)) == 0:  # Empty indices may have any rank and dtype.
        return g("zeros", shape=g.shape, dtype=g.dtype)
    return g("gather_elements", g.ensure_1d(x), _to_unsigned(g, g.ensure_1d(indices)), axis=axis)


def _find_nonzero_indices(g: Context, x: Operand) -> list[Operand]:
    """Return, for each axis, the indices of the nonzero elements of `x`."""
    mask = g.to_tensor(g.ensure_1d(x), BOOL)
    (count,) = g.importer.builder.read_sizes(g("sum", g.to_tensor(mask, INT64)))
    positions = g("nonzero_positions", mask, count=count)
    return g.unpack_tuple(g("coordinates", positions, shape=get_shape(mask)))


@converter("nonzero")
def convert_nonzero(g: Context, x: Operand) -> Operand:
    return slice_axis(g, g("stack", _find_nonzero_indices(g, x), axis=1), 1, 0, get_rank(x))


@converter("masked_select")
def convert_masked_select(g: Context, x: Operand, mask: Operand) -> Operand:
    shape = get_shape(g("where", mask, x, x))
    x, mask = (g("flatten", g("broadcast_to", y, shape=shape)) for y in (x, mask))
    return g("take", x, *_find_nonzero_indices(g, mask))


def _is_mask(index: Operand | None) -> bool:
    return index is not None and get_dtype(index) in (BOOL, UINT8)


def _plan_indexing(
    g: Context, x: Operand, indices: Indices
) -> tuple[list[int], list[Operand], list[int]]:
    """Return the permutation that moves the indexed axes of `x` first, their integer indices, and
    the permutation from the gathered axes to NumPy's advanced-indexing order.
    """
    expanded: list[Operand | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            spanned = get_shape(x)[len(expanded) : len(expanded) + get_rank(index)]
            expanded += _find_nonzero_indices(g, g.importer.ensure_shape(index, spanned))
        else:
            expanded.append(index)
    indexed = {axis: index for axis, index in enumerate(expanded) if index is not None}
    others = [axis for axis in range(get_rank(x)) if axis not in indexed]
    rank = max(map(get_rank, indexed.values()))
    before = min(indexed) if max(indexed) - min(indexed) == len(indexed) - 1 else 0
    result_order = list(range(rank, rank + len(others)))
    result_order[before:before] = range(rank)
    return [*indexed, *others], list(indexed.values()), result_order


@converter("index.Tensor _unsafe_index.Tensor")
def convert_index(g: Context, x: Operand, indices: Indices) -> Operand:
    order, tensors, result_order = _plan_indexing(g, x, indices)
    return g.permute(g("index_tensor", g.permute(x, order), tensors), result_order)


@converter("index_put _unsafe_index_put")
def convert_index_put(
    g: Context, x: Operand, indices: Indices, values: Operand, accumulate: bool
) -> Operand:
    values = g.to_tensor(values, g.dtype)
    *skipped, mask = indices
    if _is_mask(mask) and not any(skipped) and count_elements(values) == 1:
        assert mask is not None  # One value under one mask needs no data-dependent size.
        trailing = get_rank(x) - len(skipped) - get_rank(mask)
        mask = g("expand_dims", g.to_tensor(mask, BOOL), axis=[*range(-trailing, 0)])
        value = g("reshape", values, shape=[])
        if accumulate:
            value = g("logical_or" if g.dtype is BOOL else "add", x, value)
        return g("where", mask, value, x)
    order, tensors, result_order = _plan_indexing(g, x, indices)
    sizes = ((1,) * len(result_order) + get_shape(values))[get_rank(values) :]
    values = g.permute(g("reshape", values, shape=sizes), invert_permutation(result_order))
    result = g("index_put", g.permute(x, order), tensors, values, accumulate=accumulate)
    return g.permute(result, invert_permutation(order))


def _emit_scatter(
    g: Context, x: Operand, axis: int, indices: Operand, source: Any, reduction: str
) -> Operand:
    """Scatter `source`, which is a scalar or a tensor that may be larger than `indices`."""
    if count_elements(indices) == 0:
        return x
    indices, updates = g.ensure_1d(indices), g.to_tensor(source, get_dtype(x))
    for source_axis, size in enumerate(get_shape(indices)[: get_rank(updates)]):
        updates = slice_axis(g, updates, source_axis, 0, size)
    updates = g("broadcast_to", updates, shape=get_shape(indices))
    operands = g.ensure_1d(x), _to_unsigned(g, indices), updates
    reduction = _REDUCE_OPS.get(reduction, reduction)
    return g("scatter_elements", *operands, axis=axis, reduction=reduction)


def _count_indices(g: Context, indices: Operand, size: Any) -> Operand:
    """Return how often each index below `size` occurs in `indices`."""
    return _emit_scatter(g, g("zeros", shape=[size], dtype=INT64), 0, indices, 1, "add")


@converter("scatter")
def convert_scatter(g: Context, *args: Any, reduce: str = "update") -> Operand:
    x, axis, indices, source = args
    return _emit_scatter(g, x, axis, indices, source, reduce)


converter("scatter_add")(lambda g, *args: convert_scatter(g, *args, reduce="add"))


@converter("scatter_reduce")
def convert_scatter_reduce(
    g: Context,
    x: Operand,
    axis: int,
    indices: Operand,
    source: Operand,
    reduction: str,
    *,
    include_self: bool,
) -> Operand:
    if not include_self:
        min_value, max_value = g.dtype.limits
        identity = {"prod": 1, "amax": min_value, "amin": max_value}.get(reduction, 0)
        x = _emit_scatter(g, x, axis, indices, identity, "update")
    result = _emit_scatter(g, x, axis, indices, source, reduction)
    if reduction != "mean":
        return result
    counts = _emit_scatter(g, g("zeros_like", x, dtype=INT64), axis, indices, 1, "add")
    one = g.to_tensor(1, INT64)
    counts = g("add" if include_self else "maximum", counts, one)
    return g.call_math("divide" if g.dtype.is_float else "floor_divide", result, counts)


@converter("masked_scatter")
def convert_masked_scatter(g: Context, x: Operand, mask: Operand, source: Operand) -> Operand:
    mask = g("broadcast_to", mask, shape=g.shape)
    counts = g("reshape", g("cumsum", mask, dtype=INT64), shape=g.shape)
    # Element 0 is padding, for the indices before the first true element of the mask.
    values = g("nn.pad", g("flatten", source), pad_width=[1, 0], pad_value=0)
    return g("where", mask, g("take", values, counts, axis=0), x)


@converter("repeat_interleave.Tensor")
def convert_repeat_interleave(g: Context, counts: Operand, *, output_size: Any) -> Operand:
    """Repeat each index by its count, as a cumulative sum of markers at the ends of the runs."""
    counts, zero = g.to_tensor(counts, INT64), g.to_tensor(0, INT64)
    negatives = g("sum", g.to_tensor(g("less", counts, zero), INT64))
    counts = g("check", counts, g("equal", negatives, zero), message="repeats is negative.")
    (length,) = g.importer.builder.read_sizes(g("sum", counts))
    ends = _count_indices(g, g("cumsum", counts), length + 1)
    return slice_axis(g, g("cumsum", ends), 0, 0, length)


@converter("slice_scatter")
def convert_slice_scatter(
    g: Context, x: Operand, source: Operand, axis: int, start: Any, end: Any, step: Any
) -> Operand:
    bounds = {"start": 0 if start is None else start, "end": MAX_INDEX if end is None else end}
    return g("slice_scatter", x, g.to_tensor(source, g.dtype), axis=axis, step=step, **bounds)


@converter("select_scatter")
def convert_select_scatter(
    g: Context, x: Operand, source: Operand, axis: int, index: Any
) -> Operand:
    start = normalize_index(x, axis, index)
    source = g("expand_dims", source, axis=axis)
    return convert_slice_scatter(g, x, source, axis, start, start + 1, 1)


def _register_cumulative(op: str) -> None:
    @converter(op)
    def convert_cumulative(g: Context, x: Operand, axis: int, *, dtype: Any) -> Operand:
        return g(op, g.ensure_1d(x), axis=axis, dtype=g.dtype)


_register_cumulative("cumsum")
_register_cumulative("cumprod")


@converter("topk")
def convert_topk(
    g: Context, x: Operand, k: Any, axis: int, largest: bool, is_sorted: bool
) -> list[Operand]:
    """Order ties as PyTorch's CPU kernel does in integers and 16-bit floats, where they are common.

    PyTorch leaves that order unspecified, but it decides, say, which expert a router selects.
    """
    x, attrs = g.ensure_1d(x), {"k": k, "axis": axis, "largest": largest}
    if g.dtype in (FLOAT32, FLOAT64) or g.example.device.type != "cpu":
        return g.unpack_tuple(g("topk", x, dtype=INT64, **attrs))
    return g.unpack_tuple(g("topk_introselect", x, is_sorted=is_sorted, **attrs))


@converter("sort.default sort.stable")
def convert_sort(g: Context, x: Operand, *options: Any, **named: Any) -> list[Operand]:
    """Sort stably, whatever `stable` is."""
    axis, descending = options or (named["dim"], named["descending"])
    x = g.ensure_1d(x)
    results = g("topk", x, k=get_shape(x)[axis], axis=axis, largest=descending, dtype=INT64)
    return g.unpack_tuple(results)


@converter("_embedding_bag _embedding_bag_forward_only")
def convert_embedding_bag(
    g: Context, weight: Operand, indices: Operand, offsets: Operand, *options: Any
) -> Any:
    """Scatter each row to its bag, and padding or rows past the last offset to an extra bag."""
    _, mode, _, factors, _, padding = options
    (count, width), (length,) = g.shape, get_shape(indices)
    rows = g.to_tensor(convert_embedding(g, weight, indices))
    if factors is not None:
        rows = g.call_math("multiply", rows, g("expand_dims", factors, axis=1))
    starts = _count_indices(g, offsets, length + 1)
    bags = g("subtract", slice_axis(g, g("cumsum", starts), 0, 0, length), g.to_tensor(1, INT64))
    if padding >= 0:
        is_padding = g("equal", *g.promote_operands(indices, padding))
        bags = g("where", is_padding, g.to_tensor(count, INT64), bags)
    sizes = g("expand_dims", _count_indices(g, bags, count + 1), axis=1)
    targets = g("broadcast_to", g("expand_dims", bags, axis=1), shape=[length, width])
    identity = g.to_tensor(float("-inf") if mode == 2 else 0)
    start = g("broadcast_to", identity, shape=[count + 1, width])
    reduced = _emit_scatter(g, start, 0, targets, rows, "max" if mode == 2 else "add")
    reduced = g.call_math("divide", reduced, sizes) if mode == 1 else reduced
    reduced = g("where", g.to_tensor(sizes, BOOL), reduced, g.to_tensor(0))
    return [slice_axis(g, reduced, 0, 0, count), None, None, None]
