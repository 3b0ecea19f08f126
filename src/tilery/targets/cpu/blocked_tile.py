"""Register tiles in cache blocks, for a long K whose operands are not packed.

They serve GEMMs too small to amortize packing, dtypes without a packed format, and reductions that
reuse their loads as a GEMM does, such as pairwise distances.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tilery.arith import is_index
from tilery.base import BOOL, INT32, DType, Target
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Var,
    apply,
    ceildiv,
    const,
    find,
    get_constant_int,
    if_then_else,
    maximum,
    reinterpret,
    rewrite,
    select,
    structural_equal,
    substitute,
)
from tilery.lower.nest.analysis import (
    collect_index_guards,
    collect_loads,
    collect_symbols,
    get_exact_stride,
    get_flat_offset,
)
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, Reduction
from tilery.lower.summation import BLOCK_LENGTH, MAX_PLAIN_DOT_LENGTH, flush_accumulator
from tilery.runtime.memory import CACHE_LINE
from tilery.schedule.program import join_conditions, split_conjunction
from tilery.script import tirx as T
from tilery.targets.cpu.register_tile import unroll_and_jam
from tilery.targets.cpu.split_k import SplitK
from tilery.targets.cpu.transpose import emit_transpose
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Load,
    Range,
    Stmt,
    loop,
    store,
)
from tilery.tensor.access import refresh_variables
from tilery.tensor.compute import get_identity

#: The multiply-adds that amortize waking another thread, and those that amortize claiming a task.
MIN_WORK_PER_THREAD, _MIN_TASK_WORK = 1 << 17, 1 << 20
#: The size of an rhs that stays in the nearest caches, and the number of tiles in an mc block.
_MAX_CACHED_BYTES, _MAX_TILES_PER_BLOCK = 48 << 10, 64
#: The most rows, and bytes in a row, of a block of the rhs: if it is read in place, if it is
#: copied, and if the lhs is copied too.
_IN_PLACE_BLOCK, _COPIED_BLOCK, _BLOCK_WITH_LHS_COPY = (384, 512), (1024, 512), (256, 1024)
_MAX_NC_BYTES = 4096
#: A small M reads the rhs only once, so its blocks are wide and have few rows, because hardware
#: prefetchers track a limited number of streams: for up to two tiles of M, and for more.
_STREAMING_BLOCKS = (12, _MAX_NC_BYTES), (32, _MAX_NC_BYTES // 2)
#: Split-K gives each task at least this many terms, and stops at this many tasks.
_MIN_SPLIT_K, _MAX_SPLIT_TASKS = 2048, 64
MIN_DEEP_K = 2 * _MIN_SPLIT_K
#: The distance at which a copy prefetches, in rows; and the row length of a copy of the lhs.
_PREFETCH_DISTANCE, _LHS_COPY_WIDTH = 12, 8
#: A placeholder for the part of a column index that does not cross a panel of the copied rhs.
_LANE = Var("lane")


@dataclass(frozen=True)
class _Matrix:
    """The equal `loads` of one operand, as a matrix by K and by M or N."""

    loads: Sequence[Load]
    variables: tuple[Var, Var]
    strides: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.loads[0].dtype

    def view_block(self, batch: dict[Var, Expr], ranges: Sequence[Range]) -> Declare:
        origin = batch | {var: span.start for var, span in zip(self.variables, ranges)}
        view = Buffer("source", tuple(x.extent for x in ranges), self.dtype, strides=self.strides)
        return Declare(view, substitute(self.loads[0], origin).address())

    def redirect_loads(
        self,
        tile: BlockedTile,
        block: Declare,
        ranges: Sequence[Range],
        copy: Buffer,
        is_copied: Expr,
    ) -> tuple[Body, BlockedTile]:
        """Return `block`, a view of it or of its `copy`, and a tile that reads that view."""
        source = block.buffer
        _, row_count, width = copy.shape
        strides = (
            select(is_copied, row_count * width, width),
            select(is_copied, width, self.strides[0]),
        )
        view = copy.replace(name="view", scope="global", strides=(*strides, const(1)))
        row, column = (var - span.start for var, span in zip(self.variables, ranges))
        if get_constant_int(copy.shape[0]) == 1:
            element = view[0, row, column]
        else:
            element = view[(column - _LANE) // width, row, (column - _LANE) % width + _LANE]
        body = substitute(tile.reduction.body, dict.fromkeys(self.loads, element))
        declaration = Declare(view, select(is_copied, copy.address(), source.address()))
        return (block, declaration), replace(tile, reduction=replace(tile.reduction, body=body))


@dataclass(frozen=True)
class _Blocking:
    """The sizes of a `BlockedTile`'s tiles and blocks. A task has up to `k_blocks` blocks."""

    mr: int
    nr: int
    native_lanes: int
    mc_tiles: Expr
    nc: Expr
    kc: Expr
    k_blocks: Expr
    copies_rhs: Expr
    split_k: SplitK

    @property
    def panel_width(self) -> int:
        """The columns in a tile of one row, and in a panel of the copied rhs."""
        return 4 * self.native_lanes


@dataclass(frozen=True)
class BlockedTile:
    """A reduction in cache blocks of register tiles, as in BLIS but without packing.

    Vectors run along the one axis in `n_axes`. The loads that vary along it are the rhs, which all
    `m_axes` reuse.
    """

    batch_axes: IterationDomain
    m_axes: IterationDomain
    n_axes: IterationDomain
    reduction: Reduction
    #: Whether the rhs is not contiguous along N, so that each block of it is transposed first.
    transposes_rhs: bool = False

    @staticmethod
    def find_tile(
        nest: LoopNest, destination: Load, may_transpose: bool = False
    ) -> BlockedTile | None:
        """Return None unless each load has stride 0 or 1 along some axis of at least 4 elements.

        With `may_transpose`, also accept an rhs matrix that is contiguous along K, as in A·Bᵀ.
        """
        if not nest.reduce_axes.variables or not (reduction := nest.get_reduction(destination)):
            return None
        analyzer = (nest.axes + reduction.axes).create_analyzer()
        axes, loads, transposing = nest.axes.drop_unit_axes(), collect_loads(reduction.body), None
        for var, extent in reversed(axes.get_pairs()):
            strides = {x: n for x in loads if (n := get_exact_stride(x, var, analyzer)) != 0}
            if strides and get_constant_int(extent, math.inf) >= 4:
                m_axes = axes.drop_axes(collect_symbols(tuple(strides)))
                # With one M axis, all rows of a tile share a guard's test of the other axes.
                m_axes = m_axes[-1:] if is_guarded(reduction.body) else m_axes
                batch_axes = nest.axes.drop_axes((var, *m_axes.variables))
                n_axes = IterationDomain((var,), (extent,))
                tile = BlockedTile(batch_axes, m_axes, n_axes, reduction)
                if set(strides.values()) == {1}:
                    return transposing or tile
                if may_transpose and not transposing and m_axes.variables and tile.rhs_matrix:
                    transposing = replace(tile, transposes_rhs=True)
        return transposing

    @property
    def has_inner_guard(self) -> bool:
        """Whether a guard remains in the innermost loop after all that can be are hoisted."""
        return len(collect_index_guards(self.shared_guards[1])) > len(self.row_guards)

    @cached_property
    def shared_guards(self) -> tuple[list[Expr], Expr]:
        """The conditions that all rows share, those invariant in N first; and the guarded term."""
        term = self.reduction.body
        if isinstance(term, Prim) and term.op == "if_then_else":
            test, value, otherwise = term.args
            is_shared = is_index(test) and collect_symbols(test).isdisjoint(self.m_axes.variables)
            if is_shared and structural_equal(
                otherwise, get_identity(self.reduction.op, term.dtype)
            ):
                groups: tuple[list[Expr], list[Expr]] = [], []
                for condition in split_conjunction(test):
                    groups[self.n_axes.variables[0] in collect_symbols(condition)].append(condition)
                return [x for x in map(join_conditions, groups) if x is not None], value
        return [], term

    @cached_property
    def row_guards(self) -> list[Prim]:
        """The guards that differ between rows, but are invariant in the innermost loop."""
        k_variables = self.reduction.axes.variables
        guards = collect_index_guards(self.shared_guards[1]) if len(k_variables) > 1 else []
        inner_variables = self.n_axes.variables + k_variables[-1:]
        return [x for x in guards if collect_symbols(x.args[0]).isdisjoint(inner_variables)]

    @cached_property
    def rhs_matrix(self) -> _Matrix | None:
        return self._find_matrix(self.n_axes)

    @cached_property
    def column_major_lhs(self) -> _Matrix | None:
        """The lhs if it is contiguous along M, so that each of its terms is in another line."""
        matrix = self._find_matrix(self.m_axes) if self.rhs_matrix else None
        return matrix if matrix and get_constant_int(matrix.strides[1]) == 1 else None

    def _get_block_limits(self) -> tuple[int, int]:
        if self.column_major_lhs:
            return _BLOCK_WITH_LHS_COPY
        if not self.rhs_matrix:
            return _IN_PLACE_BLOCK
        return _COPIED_BLOCK[0] * 4 // max(self.reduction.dtype.itemsize, 4), _COPIED_BLOCK[1]

    def _find_matrix(self, axes: IterationDomain) -> _Matrix | None:
        """Return the loads that vary along the one axis in `axes`, if they read one matrix."""
        k_axes, term = self.reduction.axes, self.reduction.body
        if len(k_axes.variables) != 1 or len(axes.variables) != 1 or is_guarded(term):
            return None
        k, var = (k_axes + axes).variables
        loads = [load for load in collect_loads(term) if var in collect_symbols(load)]
        if not (loads and all(map(is_index, loads[0].indices))):
            return None
        if not all(structural_equal(loads[0], other) for other in loads[1:]):
            return None
        analyzer = (self.batch_axes + axes + k_axes).create_analyzer()
        forms = [analyzer.match_linear(get_flat_offset(loads[0]), x) for x in (k, var)]
        strides = tuple(form[0] for form in forms if form)
        are_invariant = collect_symbols(strides).isdisjoint((*self.batch_axes.variables, k, var))
        return _Matrix(loads, (k, var), strides) if len(strides) == 2 and are_invariant else None

    @T.inline
    def emit_loops(self, target: Target) -> None:
        """Emit tasks of one mc × nc block each. If they are few, a long K is split among more."""
        dtype, k_axes = self.reduction.dtype, self.reduction.axes
        m, n, k = (T.meta_var(_get_size(x)) for x in (self.m_axes, self.n_axes, k_axes))
        native_lanes, (mr, vector_count) = target.vector_bits // dtype.bits, _get_tile_shape(target)
        mr, nr = min(mr, max(get_constant_int(m, mr), 1)), vector_count * native_lanes
        is_cached = k * n * dtype.itemsize <= _MAX_CACHED_BYTES
        # More rows can reread a streamed block, unless its rows map to the same sets of the cache.
        can_reread = T.meta_var((n * dtype.itemsize % 512 > 0) & bool(self.rhs_matrix))
        is_small_m = m <= T.select(can_reread & (not self.transposes_rhs), 8, 2) * mr
        copies_rhs = (~is_cached & ~is_small_m) | self.transposes_rhs
        threads, batches = T.thread_count(), T.meta_var(self.batch_axes.size)
        max_kc, max_bytes = self._get_block_limits()
        copied_kc = T.max(T.ceildiv(k, T.max(T.ceildiv(k, max_kc), 1)), 1)
        # With a small K, wide blocks keep threads from writing adjacent parts of the same rows.
        wide_bytes = T.meta_var(T.min(target.l2_bytes // 4 // copied_kc, _MAX_NC_BYTES))
        narrow_bytes = T.meta_var(T.min(target.l2_bytes // 2 // copied_kc, max_bytes))
        copied_bytes = T.meta_var(T.max(T.max(wide_bytes, narrow_bytes), 64))
        is_widest = is_cached | (m <= 2 * mr)
        min_kc, streamed_bytes = (T.select(is_widest, *x) for x in zip(*_STREAMING_BLOCKS))
        max_nc_bytes = T.meta_var(T.select(copies_rhs, copied_bytes, streamed_bytes))
        min_n_blocks, m_tiles = T.ceildiv(n * dtype.itemsize, max_nc_bytes), T.ceildiv(m, mr)
        min_m_blocks = T.ceildiv(m_tiles, _MAX_TILES_PER_BLOCK)
        streaming_kc = T.meta_var(T.max(min_kc, min_kc * 512 // T.max(n, 16)))
        max_terms = hide_size(T.select(is_cached, k, T.select(copies_rhs, copied_kc, streaming_kc)))
        kc = T.max(T.min(max_terms, MAX_PLAIN_DOT_LENGTH) // T.max(k_axes[1:].size, 1), 1)
        k_blocks = T.max(T.ceildiv(k_axes.extents[0], kc), 1)
        max_splits = T.meta_var(_MAX_SPLIT_TASKS // T.max(batches * min_n_blocks * min_m_blocks, 1))
        is_deep, min_k_splits = T.meta_var(k >= MIN_DEEP_K), T.meta_var(k // _MIN_SPLIT_K)
        split_blocks = T.meta_var(T.ceildiv(k_blocks, T.max(T.min(min_k_splits, max_splits), 1)))
        task_blocks = hide_size(T.select(is_deep, split_blocks, k_blocks))
        split_count = hide_size(T.select(is_deep, T.ceildiv(k_blocks, task_blocks), 1))
        splits = T.max(T.min(split_count, _MAX_SPLIT_TASKS), 1)
        balanced = T.meta_var(balance_load(min_n_blocks, batches * splits, threads))
        max_n_blocks = T.meta_var(T.max(T.select(is_small_m, balanced, min_n_blocks), 1))
        nc_tiles = hide_size(T.ceildiv(n, max_n_blocks * nr))
        nc = T.max(nc_tiles, 1) * nr
        n_blocks = T.ceildiv(n, nc)
        outer_count = T.meta_var(batches * splits * n_blocks)
        max_tiles = T.ceildiv(m_tiles, T.max(balance_load(min_m_blocks, outer_count, threads), 1))
        # With one block of K, small tasks reuse their thread's copy of the rhs, and balance better.
        min_tiles = T.meta_var(T.ceildiv(_MIN_TASK_WORK, T.max(mr * nc * k, 1)))
        task_tiles = hide_size(T.select(k_blocks.equal(1), T.min(max_tiles, min_tiles), max_tiles))
        mc_tiles = T.max(task_tiles, 1)
        m_blocks = T.ceildiv(m_tiles, mc_tiles)
        split_k = SplitK(self.reduction, (self.batch_axes, self.m_axes, self.n_axes), splits)
        sizes = _Blocking(mr, nr, native_lanes, mc_tiles, nc, kc, task_blocks, copies_rhs, split_k)
        grain = MIN_WORK_PER_THREAD // T.max(mc_tiles * max(mr, 4) * nc * k // splits, 1)
        split_k.emit_allocation()
        for task in T.parallel(outer_count * m_blocks, annotations={"grain": grain}):
            first_tile, strip = task % m_blocks * mc_tiles, task // m_blocks
            n_start, split = strip % n_blocks * nc, strip // n_blocks % splits
            batch = strip // (n_blocks * splits) if self.batch_axes.variables else const(0)
            tiles = Range(first_tile, T.bind(T.min(mc_tiles, m_tiles - first_tile)))
            columns = Range(n_start, T.bind(T.min(nc, n - n_start)))
            block_count = T.min(task_blocks, k_blocks - split * task_blocks)
            self._emit_task(sizes, strip, batch, split, tiles, columns, block_count)
        split_k.emit_reduction()

    @T.inline
    def _emit_task(
        self,
        sizes: _Blocking,
        strip: Expr,
        batch: Expr,
        split: Expr,
        tiles: Range,
        columns: Range,
        block_count: Expr,
    ) -> None:
        """Emit `block_count` blocks of K. Tasks with the same `strip` have the same rhs."""
        reduction, mr, m = self.reduction, sizes.mr, T.meta_var(_get_size(self.m_axes))
        split_k, mc = sizes.split_k, sizes.mc_tiles * mr
        is_float_sum = reduction.op == "add" and reduction.dtype.is_float
        needs_flush = T.select(sizes.k_blocks > BLOCK_LENGTH, 1, 0) if is_float_sum else const(0)
        # The rows from `mc` on are the second level of `_flush_partial_results`.
        partials = T.alloc_buffer((mc * (1 + needs_flush), sizes.nc), reduction.dtype)
        rhs = self.rhs_matrix if get_constant_int(sizes.copies_rhs) != 0 else None
        if rhs:
            width = sizes.panel_width
            shape = T.select(sizes.copies_rhs, T.ceildiv(sizes.nc, width), 0), sizes.kc, width
            copy = T.alloc_buffer(shape, rhs.dtype, scope="worker")
            copied_strip = T.alloc_buffer((), "int64", scope="worker")
        for k_block in T.serial(block_count):
            if needs_flush > 0:
                _flush_partial_results(partials, mc, k_block, block_count)
            k_start = (split * sizes.k_blocks + k_block) * sizes.kc
            k_range = Range(k_start, T.bind(T.min(sizes.kc, reduction.axes.extents[0] - k_start)))
            plan, ranges = self, (k_range, columns)
            if rhs:
                source = rhs.view_block(self.batch_axes.unravel(batch), ranges)
                declarations, plan = rhs.redirect_loads(
                    self, source, ranges, copy, sizes.copies_rhs
                )
                tuple(declarations)
                if sizes.copies_rhs & ((block_count > 1) | ~copied_strip[()].equal(strip + 1)):
                    copied_strip[()] = strip + 1
                    _emit_copy(copy, source.buffer, self.transposes_rhs)
            is_last = k_block.equal(block_count - 1) & split_k.count.equal(1)
            block = _Block(plan, batch, k_range, columns, k_block > 0, is_last)
            for tile in T.serial(tiles.extent):
                m_start = (tiles.start + tile) * mr
                # One or two rows take less time as single rows than as a whole tile.
                if mr > 1 and m - m_start > (2 if mr > 4 else 1):
                    self._emit_panel(sizes, block, m_start, partials, tile * mr)
                else:
                    for row in T.serial(m_start, T.min(m_start + mr, m)):
                        panel = _Panel(block, row, [row], partials, row - tiles.start * mr)
                        panel.emit_tiles(sizes.panel_width, columns.extent)
        if split_k.may_split and split_k.count > 1:
            for row in T.serial(T.min(tiles.extent * mr, m - tiles.start * mr)):
                for column in T.serial(columns.extent):
                    index = split, batch, tiles.start * mr + row, columns.start + column
                    T.store(split_k.partial_results[index], partials[row, column])

    @T.inline
    def _emit_panel(
        self, sizes: _Blocking, block: _Block, m_start: Expr, partials: Buffer, partials_row: Expr
    ) -> None:
        m, width = T.meta_var(_get_size(self.m_axes)), T.meta_var(block.n_range.extent)
        rows = [T.bind(T.min(m_start + row, m - 1)) for row in T.static_range(sizes.mr)]
        lhs, plan = self.column_major_lhs, block.plan
        if lhs and get_constant_int(sizes.copies_rhs) != 0:
            ranges = block.k_range, Range(m_start, const(_LHS_COPY_WIDTH))
            is_inside = T.meta_var((m_start + _LHS_COPY_WIDTH <= m) & (width > 2 * sizes.nr))
            is_copied = sizes.copies_rhs & is_inside & (sizes.kc <= _BLOCK_WITH_LHS_COPY[0])
            copy = T.alloc_buffer((1, _BLOCK_WITH_LHS_COPY[0], _LHS_COPY_WIDTH), lhs.dtype)
            source = lhs.view_block(self.batch_axes.unravel(block.batch), ranges)
            declarations, plan = lhs.redirect_loads(plan, source, ranges, copy, is_copied)
            tuple(declarations)
            if is_copied:
                _emit_copy(copy, source.buffer, False)
        panel = _Panel(replace(block, plan=plan), m_start, rows, partials, partials_row)
        # Where it is idempotent, the tail overlaps earlier vectors instead of being masked.
        epilogue = self.reduction.epilogue
        is_in_place = bool(collect_loads(epilogue.value, epilogue.buffer))
        lanes = max(min(get_constant_int(self.n_axes.size, sizes.nr), sizes.native_lanes), 1)
        is_whole_k = T.meta_var(sizes.k_blocks.equal(1) & sizes.split_k.count.equal(1))
        last_width = T.select(sizes.copies_rhs, (width - 1) % sizes.panel_width + 1, width)
        can_overlap = is_whole_k & (last_width >= lanes) & (not is_in_place)
        panel.emit_tiles(sizes.nr, width // sizes.nr * sizes.nr)
        panel.emit_tail(lanes, width // sizes.nr * sizes.nr, can_overlap)


@dataclass(frozen=True)
class _Block:
    """A task's columns, over one range of the outermost reduction axis."""

    plan: BlockedTile
    batch: Expr
    k_range: Range
    n_range: Range
    #: Whether an earlier block has left partial results, and whether this one completes them.
    has_partials: Expr
    is_last: Expr


@dataclass(frozen=True)
class _Panel:
    """One row of register tiles. Rows past M recompute the last row.

    The rows of `partials` from `partials_row` on carry its accumulators between blocks of K.
    """

    block: _Block
    m_start: Expr
    clamped_rows: Sequence[Expr]
    partials: Buffer
    partials_row: Expr

    @T.inline
    def emit_tiles(self, nr: int, width: Expr) -> None:
        """Emit tiles for the first `width` columns."""
        for column in T.vectorized(width, annotations={"lanes": nr}):
            self._emit_tile(column, self.block.is_last, const(0))

    @T.inline
    def emit_tail(self, lanes: int, start: Expr, can_overlap: Expr) -> None:
        """Emit tiles of one vector for the columns from `start` on.

        Masked stores are slow, so a partial vector goes through `partials` to a scalar epilogue.
        """
        block = self.block
        width, m = T.meta_var(block.n_range.extent), T.meta_var(_get_size(block.plan.m_axes))
        for vector in T.serial(T.ceildiv(width - start, lanes)):
            first = T.min(start + vector * lanes, T.select(can_overlap, width - lanes, width))
            is_partial = ~can_overlap & (first + lanes > width)
            for lane in T.vectorized(lanes, annotations={"lanes": lanes}):
                mask = partial(_mask_lanes, lane=lane, count=width - first, is_partial=is_partial)
                self._emit_tile(first + lane, block.is_last & ~is_partial, lane, mask)
            if block.is_last & is_partial:
                for column in T.serial(first, width):
                    for row in T.serial(T.min(len(self.clamped_rows), m - self.m_start)):
                        result = T.meta_var(self.partials[self.partials_row + row, column])
                        indices = self._get_indices(self.m_start + row, column)
                        substitute(block.plan.reduction.emit_epilogue(result), indices)

    def _get_indices(self, row: Expr, column: Expr) -> dict[Var, Expr]:
        block, plan = self.block, self.block.plan
        indices = plan.batch_axes.unravel(block.batch) | plan.m_axes.unravel(row)
        return indices | plan.n_axes.unravel(block.n_range.start + column)

    def _emit_tile(
        self, column: Expr, is_last: Expr, lane: Expr, mask: Callable[[For], Stmt] | None = None
    ) -> Body:
        block, reduction = self.block, self.block.plan.reduction
        row, m, partials_row, k = map(Var, ("row", "m", "partials_row", "k"))
        accumulator = reduction.create_accumulators(len(self.clamped_rows))[row]
        carried, indices = self.partials[partials_row, column], self._get_indices(m, column)
        indices[reduction.axes.variables[0]] = block.k_range.start + k
        indices[_LANE] = lane
        clamped = [{row: const(n), m: index} for n, index in enumerate(self.clamped_rows)]
        rows = [
            {row: const(n), m: self.m_start + n, partials_row: self.partials_row + n}
            for n in range(len(self.clamped_rows))
        ]
        k_loop = loop(k, block.k_range.extent, self._emit_updates(accumulator, indices, clamped))
        combine = store(accumulator, apply(reduction.op, accumulator, carried))
        epilogue: Stmt = substitute(reduction.emit_epilogue(accumulator), indices)
        epilogue = If(m < _get_size(block.plan.m_axes), (epilogue,))
        finish = (
            If(block.has_partials, (combine,)),
            If(is_last, (epilogue,), (store(carried, accumulator),)),
        )
        return (
            Alloc(accumulator.buffer),
            *unroll_and_jam((reduction.emit_init(accumulator),), rows),
            k_loop if mask is None else mask(k_loop),
            *unroll_and_jam(finish, rows),
        )

    def _emit_updates(
        self, accumulator: Load, indices: dict[Var, Expr], rows: list[dict[Var, Expr]]
    ) -> Body:
        """Emit the loops over the inner reduction axes, with the guards hoisted."""
        plan = self.block.plan
        reduction, guards, (conditions, term) = plan.reduction, plan.row_guards, plan.shared_guards
        inner_axes = reduction.axes[1:]

        def emit_innermost_loop(term: Expr) -> Body:
            body: Body = (reduction.emit_update(accumulator, term),)
            for condition in reversed(conditions):
                body = (If(condition, body),)
            for var, extent in inner_axes[-1:].get_pairs():
                kind = "unroll" if get_constant_int(extent, math.inf) <= 3 else "serial"
                body = (loop(var, extent, body, kind),)
            return unroll_and_jam(refresh_variables(substitute(body, indices)), rows)

        body = emit_innermost_loop(term)
        tests = (substitute(substitute(x.args[0], indices), row) for x in guards for row in rows)
        if (is_interior := join_conditions(tests)) is not None:
            unguarded_term = substitute(term, {guard: guard.args[1] for guard in guards})
            body = (If(is_interior, emit_innermost_loop(unguarded_term), body),)
        fresh = {var: var.replace() for var in inner_axes[:-1].variables}
        return substitute(inner_axes[:-1].emit_loops(body), fresh)


def _mask_lanes(root: For, lane: Var, count: Expr, is_partial: Expr) -> Stmt:
    """Return `root`, whose loads and checks are masked to `count` lanes if `is_partial`."""
    is_active = Var("is_active", BOOL)

    def guard_access(item: Node) -> Node | None:
        is_access = isinstance(item, Load) or (isinstance(item, Prim) and item.op == "checked")
        if is_access and isinstance(item, Expr) and lane in collect_symbols(item):
            return if_then_else(is_active, item, const(0, item.dtype))
        return None

    masked = Bind(is_active, lane.astype(INT32) < count.astype(INT32)), rewrite(root, guard_access)
    return If(is_partial, refresh_variables(masked), (root,))


@T.inline
def _flush_partial_results(
    partials: Buffer, row_count: Expr, k_block: Expr, k_blocks: Expr
) -> None:
    """Bound the rounding error across blocks of K, by the block method of `lower.summation`."""
    is_last = k_block.equal(k_blocks - 1)
    if is_last | (k_block % BLOCK_LENGTH).equal(0):
        for row in T.serial(row_count):
            for column in T.vectorized(partials.shape[1]):
                inner, outer = (T.meta_var(partials[i, column]) for i in (row, row_count + row))
                if k_block.equal(0):
                    T.store(outer, 0.0)
                elif is_last:
                    T.store(inner, inner + outer)
                else:
                    flush_accumulator(inner, outer)


@T.inline
def _emit_copy(panels: Buffer, source: Buffer, is_transposed: bool) -> None:
    """Copy the matrix `source` to `panels`, which has its columns in groups of equal width."""
    row_count, column_count = (T.meta_var(size) for size in source.shape)
    width, line_length = T.meta_var(panels.shape[2]), CACHE_LINE // source.dtype.itemsize
    if is_transposed and source.dtype.itemsize >= 4 and row_count >= 8:
        for panel in T.serial(T.ceildiv(column_count, width)):
            result = T.decl_buffer(panels.shape[1:], panels.dtype, panels[panel, 0, 0].address())
            emit_transpose(
                result, source, panel * width, T.min(width, column_count - panel * width)
            )
    else:
        for row in T.serial(row_count):
            if not is_transposed:
                for line in T.serial(T.ceildiv(column_count, line_length) + 1):
                    T.prefetch(source[row + _PREFETCH_DISTANCE, line * line_length].address())
            for column in T.vectorized(column_count):
                panels[column // width, row, column % width] = source[row, column]


def hide_size(size: Expr) -> Expr:
    """Hide how a dynamic block size is computed from the analyzer, whose proofs it slows."""
    return size if get_constant_int(size) is not None else reinterpret(size, size.dtype)


def is_guarded(term: Expr) -> bool:
    return any(item.op in ("if_then_else", "checked") for item in find(term, Prim))


def _get_size(domain: IterationDomain) -> Expr:
    """Return the number of iterations. The extents of a tile call may be negative."""
    return math.prod((maximum(extent, 0) for extent in domain.extents), start=const(1))


def balance_load(block_count: Expr, outer_count: Expr, thread_count: Expr) -> Expr:
    """Round `block_count` up, unless `block_count * outer_count` tasks already balance well."""
    task_count = block_count * outer_count
    is_balanced = (task_count >= 8 * thread_count) | (task_count % thread_count).equal(0)
    return select(is_balanced, block_count, ceildiv(block_count, thread_count) * thread_count)


def _get_tile_shape(target: Target) -> tuple[int, int]:
    """Return the number of rows in a register tile, and the number of vectors in each row."""
    if target.vector_registers == 16:
        return 6, 2
    return (8, 2) if target.vector_bits == 512 else (6, 4)
