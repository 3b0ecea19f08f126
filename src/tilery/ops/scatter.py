"""Scatter operators. Updates to the same element are applied in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery.arith import product
from tilery.base import BOOL, INT64
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, apply, as_expr, checked, escape_braces, if_then_else
from tilery.ops.broadcasting import broadcast_tensor
from tilery.ops.common import (
    check,
    check_choice,
    check_integer,
    check_rank,
    check_shape,
    get_common_dtype,
    load_index,
    normalize_axis,
    replace_axis,
    widen,
)
from tilery.ops.indexing import broadcast_indices, check_element_indices, get_index_depth
from tilery.ops.loops import emit_fill
from tilery.ops.movement import get_slice_range
from tilery.script import tirx as T
from tilery.tensor import Body, Buffer, Load, Stmt, store, unravel
from tilery.tensor.compute import Index, Tensor, compute, program, require

_REDUCTIONS = ("update", "add", "mul", "max", "min")


def _emit_update(element: Load, new: Expr, reduction: str) -> Stmt:
    if reduction == "update":
        return store(element, new)
    if new.dtype is BOOL:
        return store(element, apply("or" if reduction in ("add", "max") else "and", element, new))
    return store(element, apply(reduction, widen(element), widen(new)))


def _scatter_updates(
    data: Tensor, updates: Tensor, reduction: str, emit: Callable[..., Body], *args: object
) -> Tensor:
    """Return a copy of `data`, updated by the loops `emit(out, updates, reduction, *args)`."""
    check_choice(reduction, _REDUCTIONS, "reduction")

    def emit_body(out: Buffer) -> Body:
        return emit_fill(out, data.__getitem__) + emit(out, updates, reduction, *args)

    return program([(data.shape, get_common_dtype(data, updates))], emit_body)[0]


@T.inline
def _emit_element_updates(
    out: Buffer, updates: Tensor, reduction: str, indices: Tensor, axis: int
) -> None:
    outer = indices.shape[:axis]
    for row in T.parallel(product(outer)):
        for rest in T.grid(*indices.shape[axis:]):
            i = (*unravel(row, outer), *rest)
            index = load_index(indices, i, out.shape[axis])
            _emit_update(out[replace_axis(i, axis, index)], updates[i], reduction)


@operator("scatter_elements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "update"
) -> Tensor:
    dim = normalize_axis(axis, data.ndim)
    check_element_indices(data, indices, dim)
    check_shape(updates, indices.shape, "updates")
    return _scatter_updates(data, updates, reduction, _emit_element_updates, indices, dim)


@T.inline
def _emit_slice_updates(
    out: Buffer, updates: Tensor, reduction: str, lookup: Callable[[Index], list[Expr]], depth: int
) -> None:
    inner = out.shape[depth:]
    outer = updates.shape[: updates.ndim - len(inner)]
    for count in T.serial(product(outer)):
        i = unravel(count, outer)
        index = [T.bind(value) for value in lookup(i)]
        if inner:
            for row in T.serial(product(inner[:-1])):
                for column in T.vectorized(inner[-1]):
                    j = (*unravel(row, inner[:-1]), column)
                    _emit_update(out[(*index, *j)], updates[i + j], reduction)
        else:
            _emit_update(out[tuple(index)], updates[i], reduction)


@operator("scatter_nd")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "update"
) -> Tensor:
    depth = get_index_depth(data, indices)
    check_shape(updates, indices.shape[:-1] + data.shape[depth:], "updates")

    def load_indices(i: Index) -> list[Expr]:
        return [load_index(indices, (*i, axis), data.shape[axis]) for axis in range(depth)]

    return _scatter_updates(data, updates, reduction, _emit_slice_updates, load_indices, depth)


@operator("index_put")
def index_put(
    data: Tensor, indices: Sequence[Tensor], values: Tensor, *, accumulate: bool = False
) -> Tensor:
    """Compute NumPy's `data[indices] = values`, with one integer tensor per leading axis."""
    depth, reduction = len(indices), "add" if accumulate else "update"
    shape, lookup = broadcast_indices(data, indices)
    updates = broadcast_tensor(values, shape + data.shape[depth:])
    return _scatter_updates(data, updates, reduction, _emit_slice_updates, lookup, depth)


@operator("slice_scatter")
def slice_scatter(
    input_tensor: Tensor,
    src: Tensor,
    *,
    start: ExprLike,
    end: ExprLike,
    step: ExprLike = 1,
    axis: int = 0,
) -> Tensor:
    """Return `input_tensor` with the slice `start:end:step` replaced by `src`."""
    get_common_dtype(input_tensor, src)
    axis, shape = normalize_axis(axis, input_tensor.ndim), input_tensor.shape
    require(as_expr(step) > 0, "The step must be positive, not {}.", step)
    first, count = get_slice_range(shape[axis], start, end, step)
    check_shape(src, replace_axis(shape, axis, count), "src")

    def get_element(i: Index) -> Expr:
        offset = i[axis] - first
        inside = (offset >= 0) & (offset < count * step)
        inside = inside if step == 1 else inside & (offset % step).equal(0)
        return if_then_else(inside, src[replace_axis(i, axis, offset // step)], input_tensor[i])

    return compute(shape, get_element)


@operator("cache_update")
def cache_update(
    cache: Tensor, update: Tensor, starts: Tensor, *, axis: int, circular: bool = False
) -> Tensor:
    """Return the KV `cache` with `update` written along `axis`, from per-batch `starts`."""
    get_common_dtype(cache, update)
    check_integer(starts)
    axis = normalize_axis(axis, cache.ndim)
    check(axis > 0, "axis cannot be 0, which is the batch axis.")
    check_rank(update, cache.ndim, "update")
    size, length = cache.shape[axis], update.shape[axis]
    check_shape(update, replace_axis(cache.shape, axis, length), "update")
    check_shape(starts, cache.shape[:1], "starts")
    require(length <= size, "An update of {} does not fit a cache of {}.", length, size)
    message = (
        f"An update of {{}} from {{}}, as {escape_braces(starts.label)} asks, overruns the cache."
    )

    def get_element(i: Index) -> Expr:
        start = starts[i[0]].astype(INT64)
        if circular:
            offset = (i[axis] - start % size) % size
        else:
            fits = (start >= 0) & (start <= size - length)
            offset = i[axis] - checked(start, fits, message, length, start)
        inside = (offset >= 0) & (offset < length)
        return if_then_else(inside, update[replace_axis(i, axis, offset)], cache[i])

    return compute(cache.shape, get_element)
