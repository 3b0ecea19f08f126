"""Prefix sums and products, and the indices of nonzero elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from tilery.arith import is_index, product
from tilery.base import BOOL, FLOAT64, INT64, DType
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, as_expr, ceildiv, const, find, fold, get_constant_int, ramp
from tilery.ops.common import Sizes, check, check_integer, normalize_axis, widen_dtype
from tilery.ops.elementwise import astype
from tilery.ops.loops import reshape_around
from tilery.ops.movement import check_sizes, flatten
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.tensor import Body, Buffer, Evaluate, Load, Stmt, store
from tilery.tensor.compute import Index, Tensor, compute, get_identity, materialize, program

#: The number of adjacent scans that one thread runs in vector lanes.
_BLOCK_WIDTH = 256
#: The number of terms of one row that are summed in a vector.
LANES = 8
#: The elements that amortize waking a thread, and the rows that a block prefetches ahead.
_MIN_WORK_PER_THREAD, _PREFETCH_DISTANCE = 4096, 4


def _shift_lanes(vector: Expr, count: int) -> Expr:
    """Return `vector` moved up by `count` lanes, with zeros in the lowest ones."""
    zeros = T.broadcast(const(0, vector.dtype.scalar), LANES)
    return T.shuffle(zeros, vector, list(range(LANES - count, 2 * LANES - count)))


@T.inline
def emit_vector_sums(
    length: Expr,
    acc: Buffer,
    get_term: Callable[[Expr], Expr],
    emit_output: Callable[[Expr, Expr], Stmt],
    exclusive: bool,
) -> None:
    """Emit the prefix sums of the whole vectors in `length` terms, which continue `acc[0]`."""
    terms, carry = (T.alloc_local(LANES, acc.dtype) for _ in T.static_range(2))
    lanes = ramp(0, 1, LANES)
    carry[lanes] = T.broadcast(acc[0], LANES)
    for vector in T.serial(length // LANES):
        for lane in T.vectorized(LANES):
            terms[lane] = get_term(vector * LANES + lane).astype(acc.dtype)
        for step in T.static_range(LANES.bit_length() - 1):
            terms[lanes] = terms[lanes] + _shift_lanes(terms[lanes], 1 << step)
        sums = T.bind(terms[lanes])
        terms[lanes] = carry[lanes] + (_shift_lanes(sums, 1) if exclusive else sums)
        carry[lanes] = carry[lanes] + T.shuffle(sums, sums, [LANES - 1] * LANES)
        for lane in T.vectorized(LANES):
            emit_output(vector * LANES + lane, terms[lane])
    acc[0] = carry[0]


@T.inline
def _emit_scan(out: Tensor, x: Tensor, op: str, exclusive: bool, reverse: bool) -> None:
    """Emit a scan along the middle of three axes. `out` is a view of a buffer.

    Floats accumulate in float64, as in PyTorch.
    """
    outer, length, inner = x.shape
    dtype = FLOAT64 if x.dtype.is_float else x.dtype
    start, blocks = get_identity(op, dtype), ceildiv(inner, _BLOCK_WIDTH)
    is_row = get_constant_int(inner) == 1
    # Another order of additions would be visible in float64, as in sums that are not monotonic.
    uses_vectors = is_row and op == "add" and x.dtype is not FLOAT64
    grain = _MIN_WORK_PER_THREAD // T.max(length * T.min(inner, _BLOCK_WIDTH), 1)
    for task in T.parallel(outer * blocks, annotations={"grain": grain}):
        row, column = task // blocks, task % blocks * _BLOCK_WIDTH
        width = T.min(_BLOCK_WIDTH, inner - column) if get_constant_int(blocks) != 1 else inner
        acc = T.alloc_local(min(max(get_constant_int(inner, _BLOCK_WIDTH), 1), _BLOCK_WIDTH), dtype)
        column_loop = T.unroll if is_row else T.vectorized
        for j in column_loop(width):
            acc[j] = start
        scan = _Scan(out, x, row, reverse)
        if uses_vectors:
            emit_vector_sums(length, acc, scan.get_term, scan.emit_output, exclusive)
        for step in T.serial(length // LANES * LANES if uses_vectors else 0, length):
            if get_constant_int(blocks) != 1:  # Hardware prefetchers miss such short runs.
                for line in T.serial(T.ceildiv(width * x.dtype.itemsize, CACHE_LINE) + 1):
                    offset = T.meta_var(line * CACHE_LINE // x.dtype.itemsize)
                    scan.emit_prefetches(step + _PREFETCH_DISTANCE, column + offset)
            for j in column_loop(width):
                before = T.bind(acc[j])
                acc[j] = fold(op, acc[j], scan.get_term(step, column + j))
                scan.emit_output(step, before if exclusive else acc[j], column + j)


@dataclass(frozen=True)
class _Scan:
    """The elements of `out` and `x` in one `row` of their first axis, by step and column."""

    out: Tensor
    x: Tensor
    row: Expr
    reverse: bool

    def get_index(self, step: Expr, column: ExprLike) -> Index:
        return self.row, self.x.shape[1] - 1 - step if self.reverse else step, as_expr(column)

    def get_term(self, step: Expr, column: ExprLike = 0) -> Expr:
        return self.x[self.get_index(step, column)]

    def emit_output(self, step: Expr, value: Expr, column: ExprLike = 0) -> Stmt:
        return store(cast(Load, self.out[self.get_index(step, column)]), value)

    def emit_prefetches(self, step: Expr, column: Expr) -> Body:
        loads = find([tensor[self.get_index(step, column)] for tensor in (self.x, self.out)], Load)
        return tuple(
            Evaluate(T.prefetch(x.address())) for x in loads if all(map(is_index, x.indices))
        )


def _register_scan(name: str, reduce_op: str) -> None:
    @operator(name)
    def define_operator(
        data: Tensor,
        *,
        axis: int | None = None,
        dtype: str | None = None,
        exclusive: bool = False,
        reverse: bool = False,
    ) -> Tensor:
        result, source = DType(dtype or data.dtype), flatten(data) if axis is None else data
        check(result is not BOOL, f"{name} does not accept bool.")
        dim, work = normalize_axis(axis or 0, source.ndim), widen_dtype(result)
        x = reshape_around(astype(source, dtype=work), dim)

        def emit_body(out: Buffer) -> Body:
            return _emit_scan(
                reshape_around(Tensor.from_buffer(out), dim), x, reduce_op, exclusive, reverse
            )

        return astype(program([(source.shape, work)], emit_body)[0], dtype=result)


_register_scan("cumsum", "add")
_register_scan("cumprod", "mul")


@T.inline
def _emit_compaction(out: Buffer, mask: Tensor, count: Expr) -> None:
    cursor = T.alloc_local((), INT64)
    cursor[()] = 0
    for i in T.serial(mask.shape[0]):
        out[T.min(cursor[()], count)] = i  # Branchless: overwritten unless the cursor advances.
        cursor[()] += mask[i].astype(BOOL).astype(INT64)
    T.Assert(cursor[()].equal(count), "{} elements are not zero, not {}.", cursor[()], count)


@operator("nonzero_positions")
def nonzero_positions(x: Tensor, *, count: ExprLike) -> Tensor:
    """Return the row-major offsets of the nonzero elements, of which there are `count`."""
    (size,), mask = check_sizes([count]), flatten(materialize(x))
    (offsets,) = program([([size + 1], INT64)], lambda out: _emit_compaction(out, mask, size))
    return Tensor([size], offsets.__getitem__, INT64)


@operator("coordinates")
def coordinates(positions: Tensor, *, shape: Sizes) -> tuple[Tensor, ...]:
    """Unravel the row-major offsets `positions` into one index tensor per axis of `shape`."""
    check_integer(positions)
    sizes = check_sizes(shape)

    def get_coordinate(axis: int, i: Index) -> Expr:
        quotient = fold("div", positions[i].astype(INT64), product(sizes[axis + 1 :]))
        return fold("mod", quotient, sizes[axis]) if axis else quotient

    return tuple(compute(positions.shape, partial(get_coordinate, a)) for a in range(len(sizes)))
