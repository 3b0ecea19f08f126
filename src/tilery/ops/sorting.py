"""Radix sort and heap-based top-k selection.

Both are stable, and NaN is the greatest value.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilery.arith import is_same_size
from tilery.base import BOOL, INT32, INT64
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, apply, const, get_constant_int, reinterpret, select
from tilery.ops.common import check_choice, check_rank, normalize_axis, replace_axis, widen
from tilery.ops.elementwise import astype
from tilery.ops.loops import reshape_around
from tilery.ops.movement import check_sizes, make_view, reshape
from tilery.script import tirx as T
from tilery.tensor import Buffer, Load, store
from tilery.tensor.compute import Index, Tensor, compute, materialize, program, reduce, require

#: A function from keys [rows, length, 1] and a count to the smallest keys' indices [rows, count].
Selector = Callable[[Tensor, ExprLike], Tensor]
#: The bits per radix digit, and the minimum key count that amortizes the histogram.
_RADIX_BITS, _MIN_RADIX_KEYS = 8, 64


def to_sort_key(value: Expr) -> Expr:
    """Return a signed integer that has the same order as `value`."""
    dtype = INT64 if value.dtype.bits == 64 else INT32
    lowest, highest = dtype.limits
    if value.dtype.is_float:
        bits = reinterpret(widen(value), dtype)
        ordered = select(bits < 0, const(lowest, dtype) - bits, bits)
        return select(apply("isnan", widen(value)), const(highest, dtype), ordered)
    is_shifted = value.dtype.kind == "uint" and value.dtype.bits >= 32
    return value.astype(dtype) ^ const(lowest, dtype) if is_shifted else value.astype(dtype)


@dataclass(frozen=True)
class Heap:
    """A max-heap of item indices, stored in `slot(0)`, `slot(1)`, ….

    Items are ordered by `key(item, j)` for j below `width`, and then by index. If
    `high_index_last` is None, each of two items with equal keys compares as the later one.
    """

    slot: Callable[[ExprLike], Load]
    key: Callable[[Expr, ExprLike], Expr]
    width: ExprLike = 1
    high_index_last: bool | None = True

    @T.inline
    def compare_items(self, later: Buffer, a: Expr, b: Expr) -> None:
        """Set `later` to whether `a` comes after `b`."""
        tie = {True: a > b, False: a < b, None: const(True, BOOL)}[self.high_index_last]
        if get_constant_int(self.width) == 1:
            x, y = self.key(a, 0), self.key(b, 0)
            later[()] = (x > y) | x.equal(y) & tie
        else:
            later[()] = tie
            for j in T.serial(self.width):
                if not self.key(a, j).equal(self.key(b, j)):
                    later[()] = self.key(a, j) > self.key(b, j)
                    break

    @T.inline
    def sift_down(self, item: Expr, start: ExprLike, size: ExprLike) -> None:
        """Insert `item` at the slot `start`, and sift it down."""
        hole, later = T.alloc_local((), INT64), T.alloc_local((), BOOL)
        hole[()] = start
        while hole[()] * 2 + 1 < size:
            left = hole[()] * 2 + 1
            right = T.min(left + 1, size - 1)
            self.compare_items(later, T.bind(self.slot(right)), T.bind(self.slot(left)))
            child = T.select(later[()], right, left)
            below = self.slot(child)
            self.compare_items(later, below, item)
            if not later[()]:
                break
            store(self.slot(hole[()]), below)
            hole[()] = child
        store(self.slot(hole[()]), item)

    @T.inline
    def heapify(self, size: Expr) -> None:
        for step in T.serial(size // 2):
            start = size // 2 - 1 - step
            self.sift_down(T.bind(self.slot(start)), start, size)

    @T.inline
    def pop_root(self, last: Expr) -> None:
        """Move the root to the heap's final slot, `last`, and restore the heap before it."""
        item = T.bind(self.slot(last))
        store(self.slot(last), self.slot(0))
        if last > 0:
            self.sift_down(item, 0, last)


@T.inline
def _emit_heap_select(out: Buffer, keys: Tensor, row: Expr) -> None:
    _, length, width = keys.shape
    count = out.shape[1]
    heap = Heap(lambda slot: out[row, slot], lambda item, j: keys[row, item, j], width)
    heap.heapify(count)
    if not is_same_size(count, length) and count > 0:  # Keys then have a width of 1.
        threshold = T.alloc_local((), keys.dtype)
        threshold[()] = keys[row, out[row, 0], 0]
        for item in T.serial(count, length):
            if keys[row, item, 0] < threshold[()]:
                heap.sift_down(item, 0, count)
                threshold[()] = keys[row, out[row, 0], 0]
    for step in T.serial(count):
        heap.pop_root(count - 1 - step)


def _get_digit(key: Expr, shift: Expr) -> Expr:
    """Return the digit at `shift`, with the sign bit flipped so that negative keys sort first."""
    flipped = (key ^ const(key.dtype.limits[0], key.dtype)).astype(INT64)
    return flipped >> shift & (1 << _RADIX_BITS) - 1


@T.inline
def _emit_radix_sort(out: Buffer, scratch: Buffer, keys: Tensor, row: Expr) -> None:
    """Emit an LSD radix sort, which skips the digits in which all keys agree."""
    _, length, width = keys.shape
    offsets, differing = T.alloc_buffer(1 << _RADIX_BITS, INT64), T.alloc_local((), keys.dtype)
    for step in T.serial(width):
        j = width - 1 - step
        differing[()] = 0
        for item in T.serial(length):
            differing[()] = differing[()] | keys[row, item, j] ^ keys[row, 0, j]
        for radix_pass in T.serial(keys.dtype.bits // _RADIX_BITS):
            shift = radix_pass * _RADIX_BITS
            if differing[()].astype(INT64) >> shift & (1 << _RADIX_BITS) - 1 > 0:
                for value in T.vectorized(1 << _RADIX_BITS):
                    offsets[value] = 0
                for item in T.serial(length):
                    digit = T.bind(_get_digit(keys[row, item, j], shift))
                    offsets[digit] += 1
                    scratch[row, item] = out[row, item]
                for value in T.serial(1, 1 << _RADIX_BITS):
                    offsets[value] += offsets[value - 1]
                for back in T.serial(length):
                    item = T.bind(scratch[row, length - 1 - back])
                    digit = T.bind(_get_digit(keys[row, item, j], shift))
                    offset = T.bind(offsets[digit] - 1)
                    offsets[digit] = offset
                    out[row, offset] = item


@T.inline
def _emit_rows(out: Buffer, scratch: Buffer | None, keys: Tensor) -> None:
    rows, count = out.shape
    for row in T.parallel(rows):
        for item in T.serial(count):
            out[row, item] = item
        if scratch is not None and count >= _MIN_RADIX_KEYS:
            _emit_radix_sort(out, scratch, keys, row)
        else:
            _emit_heap_select(out, keys, row)


def _select_smallest(keys: Tensor, count: ExprLike) -> Tensor:
    """Return the indices of the `count` smallest items in each row of [rows, length, width]."""
    result = ([keys.shape[0], count], INT64)
    if is_same_size(count, keys.shape[1]):
        return program([result, result], lambda out, scratch: _emit_rows(out, scratch, keys))[0]
    return program([result], lambda out: _emit_rows(out, None, keys))[0]


def _sort_indices(
    data: Tensor,
    axis: int,
    count: ExprLike,
    descending: bool,
    select_indices: Selector = _select_smallest,
) -> Tensor:
    """Return the indices along `axis` of the first `count` elements in sorted order."""
    x = reshape_around(data, axis)
    outer, length, inner = x.shape

    def get_key(i: Index) -> Expr:
        value = to_sort_key(x[i[0], i[2], i[1]])
        return ~value if descending else value

    keys = materialize(compute([outer, inner, length], get_key))
    order = select_indices(reshape(keys, shape=[outer * inner, length, 1]), count)
    indices = make_view(order, [outer, count, inner], lambda i: (i[0] * inner + i[2], i[1]))
    return reshape(indices, shape=replace_axis(data.shape, axis, count))


def _gather_along(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    return make_view(data, indices.shape, lambda i: replace_axis(i, axis, indices[i]))


@operator("argsort")
def argsort(
    data: Tensor, *, axis: int = -1, descending: bool = False, dtype: str = "int32"
) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    return astype(_sort_indices(data, axis, data.shape[axis], descending), dtype=dtype)


@operator("sort")
def sort(x: Tensor, *, axis: int = -1, descending: bool = False) -> Tensor:
    indices = argsort(x, axis=axis, descending=descending, dtype=INT64)
    return _gather_along(x, indices, normalize_axis(axis, x.ndim))


def select_top(
    data: Tensor, k: ExprLike, axis: int, largest: bool, select_indices: Selector
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest or smallest values along `axis`, and their int64 indices."""
    axis, (count,) = normalize_axis(axis, data.ndim), check_sizes([k])
    require(count <= data.shape[axis], "Cannot take the top {} of {}.", count, data.shape[axis])
    indices = _sort_indices(data, axis, count, largest, select_indices)
    return _gather_along(data, indices, axis), indices


@operator("topk")
def topk(
    data: Tensor,
    *,
    k: ExprLike = 1,
    axis: int = -1,
    ret_type: str = "both",
    largest: bool = True,
    dtype: str = "int32",
) -> Tensor | tuple[Tensor, Tensor]:
    check_choice(ret_type, ("both", "values", "indices"), "ret_type")
    values, indices = select_top(data, k, axis, largest, _select_smallest)
    indices = astype(indices, dtype=dtype)
    return (values, indices) if ret_type == "both" else values if ret_type == "values" else indices


@operator("group_rows")
def group_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the permutation that sorts the rows of `x`, and flags for each new distinct row."""
    check_rank(x, 2, "x")
    length, width = x.shape
    keys = materialize(compute([1, length, width], lambda i: to_sort_key(x[i[1:]])))
    order = _select_smallest(keys, length)

    def compare_rows(i: Index, k: Index) -> Expr:
        this, last = (keys[0, order[0, row], k[0]] for row in (i[0], T.max(i[0] - 1, 0)))
        return apply("ne", this, last).astype(INT32)

    changes = reduce("max", [length], [width], compare_rows)
    starts = compute([length], lambda i: i[0].equal(0) | (changes[i] > 0))
    return reshape(order, shape=[length]), starts
