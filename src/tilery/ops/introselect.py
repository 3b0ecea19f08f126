"""Top-k by introselect and introsort, which orders ties as PyTorch's CPU kernel does on Linux.

That order follows from the pivots and thresholds of libstdc++'s `nth_element`, `sort` and
`partial_sort`, so those are fixed here.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilery.base import INT64
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, Var, apply, const
from tilery.ops.sorting import Heap, select_top
from tilery.script import tirx as T
from tilery.tensor import Buffer, Load, store
from tilery.tensor.compute import Tensor, program

#: The maximum lengths of the ranges that selection and sorting leave to insertion sort.
_SELECT_THRESHOLD, _SORT_THRESHOLD = 3, 16
#: A heap is used from the start if a row has at least this many elements for each one selected.
_MIN_HEAP_RATIO = 64
_MAX_DEPTH = 128


def _get_depth_limit(length: Expr) -> Expr:
    """Return 2 * floor(log2(length))."""
    return (63 - apply("clz", length)) * 2


@dataclass(frozen=True)
class _Row:
    """One row of `indices`, a permutation that is reordered by ascending `keys`."""

    indices: Buffer
    keys: Tensor
    row: Var

    def get_slot(self, position: ExprLike) -> Load:
        return self.indices[self.row, position]

    def get_key(self, position: ExprLike) -> Expr:
        return self.keys[self.row, self.get_slot(position), 0]

    def make_heap(self, start: Expr) -> Heap:
        return Heap(
            lambda position: self.get_slot(start + position),
            lambda item, _: self.keys[self.row, item, 0],
            high_index_last=None,
        )

    @T.inline
    def swap_slots(self, a: Expr, b: Expr) -> None:
        item = T.bind(self.get_slot(a))
        store(self.get_slot(a), self.get_slot(b))
        store(self.get_slot(b), item)

    @T.inline
    def partition_range(self, cut: Buffer, start: Expr, end: Expr) -> None:
        """Partition around a median of three, and set `cut` to the start of the upper part."""
        a, b, c = start + 1, start + (end - start) // 2, end - 1
        x, y, z = T.bind(self.get_key(a)), T.bind(self.get_key(b)), T.bind(self.get_key(c))
        if_ascending = T.select(y < z, b, T.select(x < z, c, a))
        otherwise = T.select(x < z, a, T.select(y < z, c, b))
        self.swap_slots(start, T.bind(T.select(x < y, if_ascending, otherwise)))
        pivot, upper = T.bind(self.get_key(start)), T.alloc_local((), INT64)
        cut[()] = start
        upper[()] = end
        while cut[()] < upper[()]:
            cut[()] += 1
            while self.get_key(cut[()]) < pivot:
                cut[()] += 1
            upper[()] -= 1
            while pivot < self.get_key(upper[()]):
                upper[()] -= 1
            if cut[()] < upper[()]:
                self.swap_slots(cut[()], upper[()])

    @T.inline
    def sort_by_insertion(self, start: Expr, end: Expr) -> None:
        for unsorted in T.serial(start + 1, end):
            for step in T.serial(unsorted - start):
                if self.get_key(unsorted - step - 1) <= self.get_key(unsorted - step):
                    break
                self.swap_slots(unsorted - step - 1, unsorted - step)

    @T.inline
    def select_by_heap(self, start: Expr, middle: Expr, end: Expr) -> None:
        """Make [start, middle) a max-heap of the least keys in [start, end)."""
        heap = self.make_heap(start)
        heap.heapify(middle - start)
        for position in T.serial(middle, end):
            if self.get_key(position) < self.get_key(start):
                item = T.bind(self.get_slot(position))
                store(self.get_slot(position), self.get_slot(start))
                heap.sift_down(item, 0, middle - start)

    @T.inline
    def sort_heap(self, start: Expr, end: Expr) -> None:
        for step in T.serial(end - start):
            self.make_heap(start).pop_root(end - start - 1 - step)

    @T.inline
    def select_nth(self, nth: Expr, length: Expr) -> None:
        """Move the key of rank `nth` to that position, with no greater key before it."""
        lower, upper, cut = (T.alloc_local((), INT64) for _ in range(3))
        lower[()] = 0
        upper[()] = length
        for _ in T.serial(_get_depth_limit(length)):
            if upper[()] - lower[()] <= _SELECT_THRESHOLD:
                break
            self.partition_range(cut, T.bind(lower[()]), T.bind(upper[()]))
            if cut[()] <= nth:
                lower[()] = cut[()]
            else:
                upper[()] = cut[()]
        start, end = T.bind(lower[()]), T.bind(upper[()])
        if end - start <= _SELECT_THRESHOLD:
            self.sort_by_insertion(start, end)
        else:
            self.select_by_heap(start, nth + 1, end)
            self.swap_slots(start, nth)

    @T.inline
    def partition_prefix(self, length: Expr) -> None:
        """Reorder [0, length) so that insertion sort moves no key by `_SORT_THRESHOLD` or more."""
        stack = T.alloc_buffer((_MAX_DEPTH, 2), INT64)  # The end and depth limit of each range.
        top, lower, cut = (T.alloc_local((), INT64) for _ in range(3))
        top[()] = 0
        lower[()] = 0
        stack[0, 0] = length
        stack[0, 1] = _get_depth_limit(length)
        while top[()] >= 0:
            start = T.bind(lower[()])
            end, depth_limit = T.bind(stack[top[()], 0]), T.bind(stack[top[()], 1])
            if (end - start > _SORT_THRESHOLD) & (depth_limit > 0):
                self.partition_range(cut, start, end)
                stack[top[()], 1] = depth_limit - 1
                top[()] += 1
                stack[top[()], 0] = cut[()]
                stack[top[()], 1] = depth_limit - 1
            else:
                if end - start > _SORT_THRESHOLD:
                    self.make_heap(start).heapify(end - start)
                    self.sort_heap(start, end)
                lower[()] = end
                top[()] -= 1


@T.inline
def _select_rows(out: Buffer, indices: Buffer, keys: Tensor, is_sorted: bool) -> None:
    (row_count, count), length, zero = out.shape, indices.shape[1], const(0)
    for row in T.parallel(row_count):
        for position in T.serial(length):
            indices[row, position] = position
        if count > 0:
            items = _Row(indices, keys, row)
            if count * _MIN_HEAP_RATIO <= length:
                items.select_by_heap(zero, count, length)
                items.sort_heap(zero, count)
            else:
                items.select_nth(count - 1, length)
                if is_sorted:
                    if count - 1 > _SORT_THRESHOLD:
                        items.partition_prefix(count - 1)
                    items.sort_by_insertion(zero, count - 1)
        for position in T.serial(count):
            out[row, position] = indices[row, position]


@operator("topk_introselect")
def topk_introselect(
    data: Tensor, *, k: ExprLike, axis: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the values and int64 indices of `topk`, with ties in PyTorch's order."""

    def select_indices(keys: Tensor, count: ExprLike) -> Tensor:
        types = [([keys.shape[0], count], INT64), (keys.shape[:2], INT64)]
        return program(types, lambda out, scratch: _select_rows(out, scratch, keys, is_sorted))[0]

    return select_top(data, k, axis, largest, select_indices)
