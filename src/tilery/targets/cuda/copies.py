"""Global-to-shared loads of the tiles of a matrix whose elements are arbitrary expressions."""

from __future__ import annotations

from collections.abc import Callable

from tilery.arith import Analyzer, is_index
from tilery.base import BOOL, DType
from tilery.ir import (
    Const,
    Expr,
    ExprLike,
    Prim,
    Var,
    as_expr,
    const,
    get_constant_int,
    if_then_else,
    ramp,
    substitute,
)
from tilery.lower.nest.analysis import (
    collect_loads,
    collect_symbols,
    get_flat_offset,
    get_stride_along,
    simplify_indices,
)
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.script.tirx import cuda
from tilery.targets.cuda.loops import emit_short_loop, emit_vector_loop
from tilery.targets.cuda.threads import ThreadGroup
from tilery.tensor import Alloc, Body, Buffer, If, Load, Stmt, store

#: A matrix, as a function from a row index and a column index to the element.
Matrix = Callable[[Expr, Expr], Expr]
#: The maximum number of elements that a thread stages in registers.
_MAX_STAGED_ELEMENTS = 32


def is_aligned_vector(load: Load, lane: Var, width: int, analyzer: Analyzer) -> bool:
    """Return whether `load` accesses one aligned vector as `lane` ranges over `width`."""
    linear = analyzer.match_linear(get_flat_offset(load), lane)
    return (
        linear is not None
        and get_constant_int(linear[0]) == 1
        and analyzer.divisible(linear[1], width)
    )


def _split_padding(value: Expr) -> tuple[Expr, Expr]:
    """Return (condition, element) such that `value` is element if condition holds, and else 0."""
    if isinstance(value, Prim) and value.op == "if_then_else" and is_index(value.args[0]):
        if isinstance(zero := value.args[2], Const) and str(zero.value) in ("0", "0.0"):
            condition, element = _split_padding(value.args[1])
            return value.args[0] & condition, element
    return const(True, BOOL), value


class TileLoader:
    """A loader of tiles of shape `tile` from a matrix of shape `sizes`, zero-filled out of bounds.

    Elements that are stored as `dtype` use `cp.async`. Others are staged in registers by
    `issue_load` and stored by `complete_load`, so that the work in between hides their latency.
    """

    def __init__(
        self,
        matrix: Matrix,
        sizes: tuple[Expr, Expr],
        tile: tuple[int, int],
        dtype: DType,
        outer_domain: IterationDomain,
    ) -> None:
        self.tile, self.dtype = tile, dtype
        self.row, self.vector, self.lane = Var("row"), Var("vector"), Var("lane")
        widths = [size // dtype.itemsize for size in (16, 8, 4) if size >= dtype.itemsize]
        widths = [w for w in widths if tile[1] % w == 0 and Analyzer().divisible(sizes[1], w)]
        self.is_async = any(self._set_width(matrix, sizes, width, outer_domain) for width in widths)
        if not self.is_async:
            self._set_width(matrix, sizes, widths[0] if widths else 1, outer_domain)
            analyzer = self.domain.create_analyzer()
            strides = {get_stride_along(x, self.lane, analyzer) for x in collect_loads(self.value)}
            if 1 not in strides and strides != {0}:  # The lanes may share a packed word.
                self._set_width(matrix, sizes, 1, outer_domain)
        self.staged: Buffer | None = None

    def _set_width(
        self, matrix: Matrix, sizes: tuple[Expr, Expr], width: int, outer_domain: IterationDomain
    ) -> bool:
        """Use vectors of `width` elements, and return whether each can be one `cp.async`."""
        self.width, vector_count = width, Analyzer(sizes=True).simplify(sizes[1] // width)
        extents = (sizes[0], vector_count, const(width))
        inner_domain = IterationDomain((self.row, self.vector, self.lane), extents)
        self.domain = outer_domain + inner_domain
        value = matrix(self.row, self.vector * width + self.lane)
        condition, self.value = _split_padding(simplify_indices(value, self.domain))
        analyzer = self.domain.create_analyzer()
        in_bounds = (self.row < sizes[0]) & (self.vector < vector_count)
        self.valid = in_bounds & analyzer.simplify(condition)
        if not isinstance(load := self.value, Load) or load.dtype is not self.dtype:
            return False
        is_global = all(map(is_index, load.indices)) and load.buffer.scope == "global"
        is_contiguous = width == 1 or is_aligned_vector(load, self.lane, width, analyzer)
        return is_global and is_contiguous and self.lane not in collect_symbols(self.valid)

    def allocate_registers(self, group: ThreadGroup) -> Body:
        """Allocate the staging registers, before any load. A large tile is not staged."""
        count = -(-self.tile[0] * self.tile[1] // self.width // group.size)
        if self.is_async or count * self.width > _MAX_STAGED_ELEMENTS or count > 8:
            return ()
        self.staged = Buffer.create("staged", (count, self.width), self.value.dtype, scope="local")
        return (Alloc(self.staged),)

    def _emit_vector_loop(
        self, group: ThreadGroup, max_unroll: int, emit: Callable[[Expr, Expr, Expr], Stmt]
    ) -> Body:
        """Emit `emit(step, row, vector)` for each of this thread's vectors of the tile."""
        vector_count, step = self.tile[1] // self.width, Var("step")
        slot, count = step * group.size + group.thread_rank, self.tile[0] * vector_count
        body: Body = (emit(step, slot // vector_count, slot % vector_count),)
        body = (If(slot < count, body),) if count % group.size else body
        return (emit_short_loop(step, -(-count // group.size), body, max_unroll),)

    def issue_load(
        self, destination: Matrix, row_start: ExprLike, column_start: ExprLike, group: ThreadGroup
    ) -> Body:
        """Start to load the tile at (`row_start`, `column_start`) into `destination`, in shared
        memory.

        `column_start` must be a multiple of the tile's width.
        """

        def emit_load(step: Expr, row: Expr, vector: Expr) -> Stmt:
            first_vector = as_expr(column_start) // self.width
            indices = {self.row: row_start + row, self.vector: first_vector + vector}
            value, valid = substitute((self.value, self.valid), indices)
            element = destination(row, vector * self.width + self.lane)
            assert isinstance(element, Load)
            if self.is_async:
                assert isinstance(value, Load)
                copy = cuda.cp_async(element, value, self.width * self.dtype.itemsize, valid)
                return substitute(copy, {self.lane: const(0)})
            value = if_then_else(valid, value, const(0, value.dtype))
            element = element if self.staged is None else self.staged[step, self.lane]
            return emit_vector_loop(self.lane, self.width, (store(element, value),))

        max_unroll = 8 if self.staged is not None or self.is_async else 2
        return self._emit_vector_loop(group, max_unroll, emit_load)

    def complete_load(self, destination: Matrix, group: ThreadGroup) -> Body:
        if (staged := self.staged) is None:
            return ()

        def emit_store(step: Expr, row: Expr, vector: Expr) -> Stmt:
            element = destination(row, ramp(vector * self.width, 1, self.width))
            assert isinstance(element, Load)
            return store(element, staged[step, ramp(0, 1, self.width)])

        return self._emit_vector_loop(group, 8, emit_store)
