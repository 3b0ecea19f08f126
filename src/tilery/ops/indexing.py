"""Gather operators. Negative indices wrap, and out-of-range indices raise an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery.arith import product
from tilery.base import INT64, UINT8
from tilery.graph import operator
from tilery.ir import (
    Expr,
    ExprLike,
    as_expr,
    ceildiv,
    checked,
    escape_braces,
    get_constant_int,
    select,
)
from tilery.ops.broadcasting import broadcast_shape, broadcast_tensor
from tilery.ops.common import (
    Sizes,
    check,
    check_choice,
    check_equal,
    check_integer,
    check_rank,
    check_shape,
    get_common_dtype,
    load_index,
    normalize_axis,
    replace_axis,
)
from tilery.ops.elementwise import clamp
from tilery.ops.movement import check_sizes, flatten, make_view
from tilery.tensor.compute import Index, Tensor, compute, require


@operator("take")
def take(x: Tensor, indices: Tensor, *, axis: int | None = None, mode: str = "fast") -> Tensor:
    """Gather along `axis`. An out-of-range index raises, unless `mode` is "wrap" or "clip"."""
    check_choice(mode, ("fast", "wrap", "clip"), "mode")
    check_integer(indices)
    x = flatten(x) if axis is None else x
    first = normalize_axis(axis or 0, x.ndim)
    last, size = first + indices.ndim, x.shape[first]
    if mode != "fast":
        require(size > 0, "Cannot take from an empty axis.")

    def map_index(i: Index) -> Index:
        if mode == "fast":
            index = load_index(indices, i[first:last], size)
        else:
            raw = indices[i[first:last]].astype(INT64)
            index = raw % size if mode == "wrap" else clamp(raw, 0, size - 1)
        return (*i[:first], index, *i[last:])

    return make_view(x, replace_axis(x.shape, first, *indices.shape), map_index)


@operator("take_packed")
def take_packed(
    packed: Tensor, indices: Tensor, *, shape: Sizes, bits: int, axis: int = 0
) -> Tensor:
    """Gather along `axis` from a table of `shape`, whose elements are unsigned `bits`-bit fields.

    The uint8 vector `packed` holds them in row-major order, from the low-order bits of each byte.
    """
    check(bits in (1, 2, 4, 8), f"bits must be 1, 2, 4 or 8, not {bits}.")
    check(packed.dtype is UINT8, f"packed must be uint8, not {packed.dtype}.")
    sizes, fields_per_byte = check_sizes(shape), 8 // bits
    check_shape(packed, [ceildiv(product(sizes), fields_per_byte)], "packed")

    def load_field(i: Index) -> Expr:
        offset = as_expr(sum(index * product(sizes[n + 1 :]) for n, index in enumerate(i)))
        shift = (offset % fields_per_byte * bits).astype(UINT8)
        return (packed[offset // fields_per_byte] >> shift) & ((1 << bits) - 1)

    return take(Tensor(sizes, load_field, UINT8, packed.label), indices, axis=axis)


def check_element_indices(data: Tensor, indices: Tensor, axis: int) -> None:
    check_integer(indices)
    check_rank(indices, data.ndim, "indices")
    for other, (used, size) in enumerate(zip(indices.shape, data.shape)):
        if other != axis:
            require(used <= size, f"Axis {other} has {{}} indices for {{}} elements.", used, size)


@operator("gather_elements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    check_element_indices(data, indices, axis)
    size, shape = data.shape[axis], indices.shape
    return make_view(data, shape, lambda i: replace_axis(i, axis, load_index(indices, i, size)))


def get_index_depth(data: Tensor, indices: Tensor, batch_dims: int = 0) -> int:
    """Return how many axes of `data`, after `batch_dims`, the last axis of `indices` indexes."""
    check_integer(indices)
    depth = get_constant_int(indices.shape[-1]) if indices.ndim > batch_dims >= 0 else None
    is_valid = depth is not None and batch_dims + depth <= data.ndim
    check(is_valid, f"The last size of indices must be static, at most {data.ndim - batch_dims}.")
    return depth or 0


@operator("gather_nd")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth, outer = get_index_depth(data, indices, batch_dims), indices.ndim - 1
    for size, other in zip(data.shape[:batch_dims], indices.shape):
        check_equal(size, other, "The batch sizes")

    def map_index(i: Index) -> Index:
        sizes = enumerate(data.shape[batch_dims : batch_dims + depth])
        picked = [load_index(indices, (*i[:outer], d), size) for d, size in sizes]
        return (*i[:batch_dims], *picked, *i[outer:])

    return make_view(data, indices.shape[:-1] + data.shape[batch_dims + depth :], map_index)


def broadcast_indices(
    data: Tensor, indices: Sequence[Tensor]
) -> tuple[Index, Callable[[Index], list[Expr]]]:
    """Return the broadcast shape of `indices`, and a map from its indices to their values."""
    check(0 < len(indices) <= data.ndim, f"Got {len(indices)} indices for rank {data.ndim}.")
    for index in indices:
        check_integer(index)
    shape = broadcast_shape(*(index.shape for index in indices))
    expanded = [broadcast_tensor(index, shape) for index in indices]
    return shape, lambda i: [load_index(x, i, size) for x, size in zip(expanded, data.shape)]


@operator("index_tensor")
def index_tensor(data: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Compute NumPy's `data[indices]`, with one integer tensor for each leading axis."""
    shape, lookup = broadcast_indices(data, indices)
    rank, slice_shape = len(shape), data.shape[len(indices) :]
    return make_view(data, shape + slice_shape, lambda i: (*lookup(i[:rank]), *i[rank:]))


@operator("one_hot")
def one_hot(
    indices: Tensor, on_value: Tensor, off_value: Tensor, *, depth: ExprLike, axis: int = -1
) -> Tensor:
    """Encode `indices` one-hot. An index outside [0, `depth`) selects only `off_value`."""
    check_integer(indices)
    get_common_dtype(on_value, off_value)
    axis = normalize_axis(axis, indices.ndim + 1)

    def get_element(i: Index) -> Expr:
        hot = indices[replace_axis(i, axis)].astype(INT64).equal(i[axis])
        return select(hot, on_value[()], off_value[()])

    shape = (*indices.shape[:axis], *check_sizes([depth]), *indices.shape[axis:])
    return compute(shape, get_element)


@operator("reverse_sequence")
def reverse_sequence(
    data: Tensor, seq_lengths: Tensor, *, seq_axis: int = 1, batch_axis: int = 0
) -> Tensor:
    time, batch = normalize_axis(seq_axis, data.ndim), normalize_axis(batch_axis, data.ndim)
    check(time != batch, f"seq_axis and batch_axis must differ, but are both {time}.")
    check_integer(seq_lengths)
    check_shape(seq_lengths, [data.shape[batch]], "seq_lengths")

    def map_index(i: Index) -> Index:
        length = load_sequence_length(seq_lengths, i[batch], data.shape[time])
        return replace_axis(i, time, select(i[time] < length, length - 1 - i[time], i[time]))

    return make_view(data, data.shape, map_index)


def load_sequence_length(lengths: Tensor, batch: Expr, limit: Expr) -> Expr:
    length = lengths[batch].astype(INT64)
    message = f"The length {{}} from {escape_braces(lengths.label)} is not from 0 to {{}}."
    return checked(length, (length >= 0) & (length <= limit), message, length, limit)
