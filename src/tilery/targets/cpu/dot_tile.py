"""Register tiles of dot products, for a GEMM whose M or N is too small to fill a vector."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tilery.base import Target
from tilery.ir import Expr, Prim, Var, const, get_constant_int, minimum, substitute
from tilery.lower.nest.analysis import collect_loads, collect_symbols, get_exact_stride
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, Reduction
from tilery.lower.summation import MAX_PLAIN_DOT_LENGTH
from tilery.script import tirx as T
from tilery.targets.cpu.blocked_tile import MIN_WORK_PER_THREAD, balance_load, hide_size, is_guarded
from tilery.targets.cpu.register_tile import unroll_and_jam
from tilery.targets.cpu.split_k import SplitK
from tilery.tensor import Alloc, Body, Buffer, For, Load, store

#: The rows and columns of a register tile. Its accumulators and operands fill 16 registers.
_MR, _NR = 4, 3
#: The rows of a task that copies its rhs, and the rows and columns of any other task.
_COPYING_MC, _BLOCK_LENGTH = 256, 48
#: The bytes in a task's range of K: so that `_MR` rows stay in L1, or for one column, any number.
_KC_BYTES, _GEMV_KC_BYTES = 4096, 16384
#: The M that amortizes transposing the rhs.
_MIN_COPYING_M = 16
#: Placeholders for the indices along M, N and K within a block.
_I, _J, _P = map(Var, "ijp")


@dataclass(frozen=True)
class DotTile:
    """Σ `lhs * rhs` with vectors along K, along which `lhs` is contiguous.

    Each task reduces one block of K, so a long K is split among the threads.
    """

    batch_axes: IterationDomain
    m_axes: IterationDomain
    n_axes: IterationDomain
    reduction: Reduction
    lhs: Expr
    rhs: Expr
    #: Whether `rhs` is not contiguous along K, so that each task transposes its block first.
    copies_rhs: bool

    @staticmethod
    def find_tile(nest: LoopNest, destination: Load) -> DotTile | None:
        """Return None unless `nest` sums a product over one axis, and reuses an operand."""
        reduction, term = nest.get_reduction(destination), nest.reduce_body
        if not (reduction and reduction.op == "add" and len(reduction.axes.variables) == 1):
            return None
        if not (isinstance(term, Prim) and term.op == "mul") or is_guarded(term):
            return None
        analyzer, (k,) = (nest.axes + reduction.axes).create_analyzer(), reduction.axes.variables

        def is_contiguous(operand: Expr) -> bool:
            strides = {get_exact_stride(load, k, analyzer) for load in collect_loads(operand)}
            return strides - {0} == {1}

        lhs, rhs = sorted(term.args, key=is_contiguous, reverse=True)
        axes = nest.axes.drop_unit_axes()
        m_axes = axes.drop_axes(collect_symbols(rhs))
        n_axes = axes.drop_axes({*m_axes.variables, *collect_symbols(lhs)})
        if not (is_contiguous(lhs) and (shared := m_axes.variables + n_axes.variables)):
            return None
        batch_axes = nest.axes.drop_axes(shared)
        return DotTile(batch_axes, m_axes, n_axes, reduction, lhs, rhs, not is_contiguous(rhs))

    def is_profitable(self, target: Target) -> Expr:
        """Return whether M or N is under two vectors, and K amortizes reducing the lanes."""
        m, n, k = self.m_axes.size, self.n_axes.size, self.reduction.axes.size
        lanes, width = self._get_lane_count(target), n if self.copies_rhs else minimum(m, n)
        holds = (width < 2 * lanes) & (k >= 3 * lanes * width)
        if self.copies_rhs:
            holds &= (m >= _MIN_COPYING_M) | n.equal(1)
        # Any other tile would use one lane of its vectors, unless it is known to be that narrow.
        return holds if get_constant_int(n) is not None else holds | n.equal(1)

    def _get_lane_count(self, target: Target) -> int:
        return target.vector_bits // self.reduction.dtype.bits

    @T.inline
    def emit_loops(self, target: Target) -> None:
        """Emit tasks of one mc × nc × kc block each."""
        domains, reduction = (self.batch_axes, self.m_axes, self.n_axes), self.reduction
        batches, m, n, k = (T.meta_var(x.size) for x in (*domains, reduction.axes))
        lanes, is_gemv = self._get_lane_count(target), T.meta_var(m.equal(1) | n.equal(1))
        max_kc = T.select(is_gemv, _GEMV_KC_BYTES, _KC_BYTES) // max(reduction.dtype.itemsize, 4)
        k_blocks = T.max(T.ceildiv(k, max_kc), 1)
        balanced_kc = hide_size(T.ceildiv(k, k_blocks * lanes) * lanes)
        kc = T.max(T.min(balanced_kc, MAX_PLAIN_DOT_LENGTH), 0)
        nc, n_blocks = _BLOCK_LENGTH, T.ceildiv(n, _BLOCK_LENGTH)
        outer_count = T.meta_var(batches * k_blocks * n_blocks)
        min_m_blocks = T.ceildiv(m, _COPYING_MC if self.copies_rhs else _BLOCK_LENGTH)
        balanced = T.max(balance_load(min_m_blocks, outer_count, T.thread_count()), 1)
        mc_tiles = hide_size(T.ceildiv(m, balanced * _MR))
        mc = T.max(mc_tiles, 1) * _MR
        m_blocks, split_k = T.ceildiv(m, mc), SplitK(reduction, domains, k_blocks)
        split_k.emit_allocation()
        grain = MIN_WORK_PER_THREAD // T.max(T.min(mc, m) * T.min(nc, n) * (kc + 8 * lanes) * 2, 1)
        for task in T.parallel(outer_count * m_blocks, annotations={"grain": grain}):
            sums = T.alloc_buffer((_COPYING_MC + _MR, nc + _MR), reduction.dtype)
            m_start, n_start = task % m_blocks * mc, task // m_blocks % n_blocks * nc
            k_block = task // (m_blocks * n_blocks) % k_blocks
            batch = task // (m_blocks * n_blocks * k_blocks)
            row_count, width = T.min(mc, m - m_start), T.min(nc, n - n_start)
            length = T.min(kc, k - k_block * kc)
            indices = self.batch_axes.unravel(batch) | reduction.axes.unravel(k_block * kc + _P)
            indices |= self.m_axes.unravel(m_start + _I) | self.n_axes.unravel(n_start + _J)
            lhs, rhs = (T.meta_var(substitute(x, indices)) for x in (self.lhs, self.rhs))
            if self.copies_rhs:
                copy = T.alloc_buffer((width, T.ceildiv(kc, 16) * 16), rhs.dtype)
                for column in T.serial(width):
                    for index in T.vectorized(length):
                        copy[column, index] = substitute(rhs, {_J: column, _P: index})
            term = T.meta_var(lhs * (copy[_J, _P] if self.copies_rhs else rhs))
            block = _Block(reduction, term, (row_count, width, length), sums, lanes)
            if not self.copies_rhs and m.equal(1):
                for tile in T.serial(T.ceildiv(width, _MR)):
                    block.emit_tile(const(0), tile * _MR, 1, _MR)
            else:
                block.emit_tiles(get_constant_int(n, _NR))
            for column in T.serial(width):
                for row in T.serial(row_count):
                    if split_k.may_split and k_blocks > 1:
                        position = k_block, batch, m_start + row, n_start + column
                        T.store(split_k.partial_results[position], sums[row, column])
                    else:
                        values = {_I: row, _J: column, reduction.result: sums[row, column]}
                        substitute(substitute(reduction.epilogue, indices), values)
        split_k.emit_reduction()


@dataclass(frozen=True)
class _Block:
    """`sums[_I, _J]` = Σ `term` over `_P`."""

    reduction: Reduction
    term: Expr
    extents: tuple[Expr, Expr, Expr]
    #: It has room for whole tiles, whose rows and columns past `extents` repeat the last ones.
    sums: Buffer
    lane_count: int

    @T.inline
    def emit_tiles(self, static_n: int) -> None:
        """Emit tiles of up to `_NR` columns, and tiles of one for a single remaining column."""
        row_count, width, _ = self.extents
        for row in T.serial(T.ceildiv(row_count, _MR)):
            for column in T.serial(T.ceildiv(width, _NR)):
                if static_n > 1 and width - column * _NR > 1:
                    self.emit_tile(row * _MR, column * _NR, _MR, min(static_n, _NR))
                else:
                    self.emit_tile(row * _MR, column * _NR, _MR, 1)

    def emit_tile(self, row_start: Expr, column_start: Expr, mr: int, nr: int) -> Body:
        row_count, width, length = self.extents
        reduction, row, column, index = self.reduction, Var("row"), Var("column"), Var("k")
        accumulator = reduction.create_accumulators(mr, nr)[row, column]
        elements = [
            {row: const(r), _I: minimum(row_start + r, row_count - 1), _P: index}
            | {column: const(c), _J: minimum(column_start + c, width - 1)}
            for r, c in itertools.product(range(mr), range(nr))
        ]
        updates = unroll_and_jam((reduction.emit_update(accumulator, self.term),), elements)
        result = store(self.sums[row_start + row, column_start + column], accumulator)
        return (
            Alloc(accumulator.buffer),
            *unroll_and_jam((reduction.emit_init(accumulator),), elements),
            For(index, const(0), length, updates, "vectorized", None, {"lanes": self.lane_count}),
            *unroll_and_jam((result,), elements),
        )
