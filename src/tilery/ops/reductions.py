"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery.arith import product, simplify_size
from tilery.base import BOOL, INT32, INT64, UINT8
from tilery.graph import operator
from tilery.ir import Expr, apply, ceildiv, const, get_constant_int, maximum, minimum, select
from tilery.ops.common import (
    Axes,
    check,
    check_float,
    make_zero_index,
    normalize_axes,
    normalize_axis,
    replace_axes,
    widen,
)
from tilery.ops.movement import expand_dims, flatten
from tilery.tensor.compute import Index, Tensor, compute, materialize, reduce, require

Term = Callable[[Index], Expr]
#: Returns the element of a row at an index.
Element = Callable[[Index, Expr], Expr]

_ARG_BLOCK_LENGTH = 256


class RowReducer:
    """A shape viewed as rows that span `axes`. A statistic has one element per row."""

    def __init__(self, shape: Sequence[Expr], axes: Axes) -> None:
        self.rank = len(shape)
        self.axes = sorted(normalize_axes(axes, self.rank))
        self.outer_axes = [axis for axis in range(self.rank) if axis not in self.axes]
        self.shape, self.extents = self.get_row(shape), self.get_inner(shape)
        self.length = product(self.extents)

    def get_row(self, index: Sequence[Expr]) -> Index:
        return tuple(index[axis] for axis in self.outer_axes)

    def get_inner(self, index: Sequence[Expr]) -> Index:
        return tuple(index[axis] for axis in self.axes)

    def join_index(self, row: Sequence[Expr], inner: Sequence[Expr]) -> Index:
        return replace_axes(make_zero_index(self.rank), self.outer_axes + self.axes, (*row, *inner))

    def reduce(self, reduce_op: str, term: Term) -> Tensor:
        if not self.axes:
            return compute(self.shape, term)
        return reduce(reduce_op, self.shape, self.extents, lambda i, k: term(self.join_index(i, k)))

    def compute_mean(self, term: Term, correction: float = 0) -> Tensor:
        row_sum = self.reduce("add", term)
        count = self.length.astype(row_sum.dtype)
        count = maximum(count - correction, 0) if correction else count
        return materialize(compute(self.shape, lambda r: row_sum[r] / count))

    def compute_variance(self, x: Tensor, mean: Tensor, correction: float = 0) -> Tensor:
        def get_square(i: Index) -> Expr:
            deviation = widen(x[i]) - mean[self.get_row(i)]
            return deviation * deviation

        return self.compute_mean(get_square, correction)

    def make_result(self, element: Term, keepdims: bool) -> Tensor:
        result = compute(self.shape, element)
        return expand_dims(result, axis=self.axes) if keepdims else result


def _register_reduction(name: str, reduce_op: str) -> None:
    @operator(name)
    def define_operator(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        check(x.dtype is not BOOL or reduce_op in ("max", "min"), f"{name} does not accept bool.")
        rows = RowReducer(x.shape, axis)
        if x.dtype is BOOL:
            is_max = reduce_op == "max"  # max seeks any true element, and min any false one.
            flags = rows.reduce("max", lambda i: (x[i] if is_max else ~x[i]).astype(UINT8))
            is_true = (lambda r: flags[r] > 0) if is_max else (lambda r: flags[r].equal(0))
            return rows.make_result(is_true, keepdims)
        result = rows.reduce(reduce_op, lambda i: widen(x[i]))
        return rows.make_result(lambda r: result[r].astype(x.dtype), keepdims)


for _name, _reduce_op in {"sum": "add", "prod": "mul", "max": "max", "min": "min"}.items():
    _register_reduction(_name, _reduce_op)


@operator("mean")
def mean(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    rows = RowReducer(x.shape, axis)
    narrow = not x.dtype.is_float and x.dtype.bits < 64
    result = rows.compute_mean(lambda i: x[i].astype(INT64) if narrow else widen(x[i]))
    return rows.make_result(lambda r: result[r].astype(x.dtype), keepdims)


def _register_dispersion(name: str, epilogue: Callable[[Expr], Expr]) -> None:
    @operator(name)
    def define_operator(
        x: Tensor, *, axis: Axes = None, keepdims: bool = False, correction: float = 0
    ) -> Tensor:
        check_float(x)
        rows = RowReducer(x.shape, axis)
        result = rows.compute_variance(x, rows.compute_mean(lambda i: widen(x[i])), correction)
        return rows.make_result(lambda r: epilogue(result[r]).astype(x.dtype), keepdims)


_register_dispersion("variance", lambda v: v)
_register_dispersion("std", lambda v: apply("sqrt", v))


@operator("logsumexp")
def logsumexp(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    check_float(x)
    rows = RowReducer(x.shape, axis)
    row_max = rows.reduce("max", lambda i: widen(x[i]))
    shift = compute(rows.shape, lambda r: select(apply("isinf", row_max[r]), 0, row_max[r]))
    shift = materialize(shift)
    row_sum = rows.reduce("add", lambda i: apply("exp", widen(x[i]) - shift[rows.get_row(i)]))
    return rows.make_result(
        lambda r: (apply("log", row_sum[r]) + shift[r]).astype(x.dtype), keepdims
    )


def _find_extreme(
    shape: Sequence[Expr], length: Expr, get_value: Element, extremes: Tensor, last: bool
) -> Tensor:
    """Return the first or `last` index in each row whose value is NaN or equals its extreme."""
    is_short = get_constant_int(simplify_size(length < 1 << 31)) == 1
    dtype = INT32 if is_short else INT64  # It has twice as many lanes.

    def get_candidate(row: Index, k: Index) -> Expr:
        value = get_value(row, k[0])
        hit = value.equal(extremes[row])
        hit = hit | apply("isnan", value) if value.dtype.is_float else hit
        return select(hit, k[0].astype(dtype), (const(0) if last else length - 1).astype(dtype))

    indices = reduce("max" if last else "min", shape, [length], get_candidate)
    return compute(shape, lambda row: indices[row].astype(INT64))


def _find_extreme_by_blocks(
    shape: Sequence[Expr], length: Expr, get_value: Element, reduce_op: str, last: bool
) -> Tensor:
    """Read each long row once for the extremes of its blocks, and then search one block."""
    size = _ARG_BLOCK_LENGTH * (4 if get_constant_int(length, 0) >= 64 * _ARG_BLOCK_LENGTH else 1)
    block_count = ceildiv(length, size)

    def get_start(block: Expr) -> Expr:
        return minimum(block * size, length - size)  # The last block overlaps.

    by_block = reduce(
        reduce_op,
        (*shape, block_count),
        [size],
        lambda i, k: get_value(i[:-1], get_start(i[-1]) + k[0]),
    )
    extremes = reduce(reduce_op, shape, [block_count], lambda row, k: by_block[(*row, *k)])
    blocks = _find_extreme(shape, block_count, lambda row, k: by_block[(*row, k)], extremes, last)
    starts = materialize(compute(shape, lambda row: get_start(blocks[row])))
    offsets = _find_extreme(
        shape, const(size), lambda row, k: get_value(row, starts[row] + k), extremes, last
    )
    return compute(shape, lambda row: starts[row] + offsets[row])


def _register_arg_reduction(name: str, reduce_op: str) -> None:
    @operator(name)
    def define_operator(
        x: Tensor, *, axis: int | None = None, keepdims: bool = False, last: bool = False
    ) -> Tensor:
        """Return the first index of the extreme, or the `last`. NaN counts as the extreme."""
        flat = flatten(x) if axis is None else x
        dim = normalize_axis(axis or 0, flat.ndim)
        rows = RowReducer(flat.shape, dim)
        require(rows.length > 0, f"Cannot take the {name} of an empty axis.")

        def get_value(row: Index, k: Expr) -> Expr:
            value = flat[rows.join_index(row, [k])]
            return value.astype(UINT8) if x.dtype is BOOL else widen(value)

        is_innermost = get_constant_int(product(flat.shape[dim + 1 :])) == 1
        if is_innermost and get_constant_int(rows.length, 0) >= 3 * _ARG_BLOCK_LENGTH:
            indices = _find_extreme_by_blocks(rows.shape, rows.length, get_value, reduce_op, last)
        else:
            best = reduce(reduce_op, rows.shape, rows.extents, lambda r, k: get_value(r, k[0]))
            indices = _find_extreme(rows.shape, rows.length, get_value, best, last)
        if axis is None and keepdims:
            return expand_dims(indices, axis=range(x.ndim))
        return rows.make_result(indices.__getitem__, keepdims)


_register_arg_reduction("argmax", "max")
_register_arg_reduction("argmin", "min")
