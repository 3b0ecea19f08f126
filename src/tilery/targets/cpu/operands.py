"""Packing the operands of a contraction for a `gemm` variant, and applying its epilogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilery.arith import simplify_size
from tilery.base import FLOAT32
from tilery.ir import (
    Expr,
    ExprLike,
    Var,
    as_expr,
    ceildiv,
    const,
    get_constant_int,
    rewrite,
    substitute,
)
from tilery.lower.kernels import Contraction, strip_float32_cast
from tilery.lower.nest.analysis import estimate_size, get_strides
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.im2col import emit_run_copies
from tilery.targets.cpu.loops import CpuMapping
from tilery.targets.cpu.transpose import emit_transpose
from tilery.tensor import Body, Buffer, Load, ravel
from tilery.tensor.gemm_format import GemmFormat

#: The bytes of computed rows that are packed in one call.
_GATHERED_BYTES = 4096


def round_up(size: Expr, multiple: ExprLike) -> Expr:
    return ceildiv(size, multiple) * multiple


def _emit_assignment(
    destination: Load, value: Expr, axes: IterationDomain, outer: IterationDomain
) -> Body:
    """Emit `destination = value` for all of `axes`."""
    return CpuMapping(
        LoopNest(destination.buffer, axes, value), destination, axes, outer
    ).emit_serial()


@dataclass(frozen=True)
class Operands:
    """The operands of the prepared contraction `op`. A `rule` rewrites the accesses of a row."""

    op: Contraction

    @property
    def format(self) -> GemmFormat:
        return self.op.format

    @property
    def nr(self) -> int:
        return self.format.tile_shape[1]

    @property
    def has_bytes(self) -> bool:
        return self.op.lhs.dtype.itemsize == 1

    @property
    def stored_rhs(self) -> Expr:
        """The rhs before it is widened to float32, which packing does by itself."""
        return strip_float32_cast(self.op.rhs) if self.format.packs_rhs else self.op.rhs

    @property
    def padded_n(self) -> Expr:
        return simplify_size(round_up(self.op.n_axes.size, self.nr))

    def describe_lhs(self, m: Expr, scope: str = "worker") -> dict[str, Any]:
        """Return the arguments of `T.alloc_buffer` for `m` packed rows."""
        layout = self.format.lhs_layout(k := self.op.k_axes.size)
        return {"shape": (m, k), "dtype": self.op.lhs.dtype, "scope": scope, "layout": layout}

    def describe_rhs(self, n: ExprLike, scope: str = "global") -> dict[str, Any]:
        """Return the arguments of `T.alloc_buffer` for `n` packed columns."""
        layout = self.format.rhs_layout(k := self.op.k_axes.size)
        return {"shape": (k, n), "dtype": self.op.rhs.dtype, "scope": scope, "layout": layout}

    def bind_indices[Tree](self, root: Tree, batch: Expr, row: ExprLike, column: ExprLike) -> Tree:
        """Return `root` with the batch, M and N axes replaced by the given flat indices."""
        indices = self.op.batch_axes.unravel(batch) | self.op.m_axes.unravel(as_expr(row))
        return substitute(root, indices | self.op.n_axes.unravel(as_expr(column)))

    def get_base_address(self, load: Any, batch: Expr, row: ExprLike, column: ExprLike) -> Expr:
        """Return the address of the operand `load` at the given indices and the start of K."""
        first = substitute(load, self.op.k_axes.unravel(const(0)))
        return T.address_of(self.bind_indices(first, batch, row, column))

    @T.inline
    def pack_rows(self, packed: Buffer, batch: Expr, start: Expr, count: Expr) -> None:
        """Pack `count` rows of the lhs, from `start` on."""
        op, shape = self.op, (count, self.op.k_axes.size)
        strides = get_strides(op.lhs, (op.m_axes, op.k_axes), op.batch_axes)
        if strides and get_constant_int(strides[1]) == 1:
            address = self.get_base_address(op.lhs, batch, start, 0)
            source = T.decl_buffer(shape, op.lhs.dtype, data=address, strides=strides)
            Tx.permute_layout(packed[0:count, :], source[:, :])
        else:
            runs = self._find_contiguous_rows()
            if runs:
                transposed = T.alloc_buffer(shape)
                self._transpose_rows(transposed, batch, start, *runs)
                Tx.permute_layout(packed[0:count, :], transposed[:, :])
            elif self.has_bytes:  # Rows of bytes are too short to amortize a call of the packer.
                mr = self.format.tile_shape[0]
                step = mr * max(_GATHERED_BYTES // (mr * max(estimate_size(shape[1]), 1)), 1)
                rows = T.alloc_buffer((step, shape[1]), op.lhs.dtype)
                for block in T.serial(T.ceildiv(count, step)):
                    first, length = T.meta_var(block * step), T.min(step, count - block * step)
                    for row in T.serial(length):
                        self.compute_row(rows, row, batch, start + first + row)
                    Tx.permute_layout(packed[first : first + length, :], rows[0:length, :])
            else:
                for row in T.serial(count):
                    self.pack_row(packed, row, batch, start + row)

    def _find_contiguous_rows(self) -> tuple[Expr, ...]:
        """Return the length of the runs in which M is contiguous, and the stride of K; or ()."""
        op = self.op
        for outer in range(len(op.m_axes.variables)) if op.lhs.dtype is FLOAT32 else ():
            run = op.m_axes[outer:]
            strides = get_strides(op.lhs, (run, op.k_axes), op.batch_axes + op.m_axes[:outer])
            if strides and get_constant_int(strides[0]) == 1 and estimate_size(run.size) >= 8:
                return run.size, strides[1]
        return ()

    @T.inline
    def _transpose_rows(
        self, result: Buffer, batch: Expr, start: Expr, run_length: Expr, k_stride: Expr
    ) -> None:
        count, k = result.shape
        for run in T.serial(start // run_length, T.ceildiv(start + count, run_length)):
            row = T.max(start, run * run_length)
            shape = T.min(start + count, (run + 1) * run_length) - row, k
            address = self.get_base_address(self.op.lhs, batch, row, 0)
            source = T.decl_buffer(shape, data=address, strides=(1, k_stride))
            destination = T.decl_buffer(shape, data=result[row - start, 0].address())
            emit_transpose(destination, source, const(0), k)

    @T.inline
    def pack_row(
        self, packed: Buffer, index: Expr, batch: Expr, row: Expr, rule: Any = None
    ) -> None:
        """Pack `row` of the lhs as row `index` of `packed`."""
        op, value = self.op, T.meta_var(rewrite(self.op.lhs, rule))
        strides = get_strides(value, (op.k_axes,), op.batch_axes + op.m_axes)
        if strides and get_constant_int(strides[0]) == 1:
            address = self.get_base_address(value, batch, row, 0)
            source = T.decl_buffer((1, op.k_axes.size), value.dtype, data=address)
        else:
            source = T.alloc_buffer((1, op.k_axes.size), value.dtype)
            self.compute_row(source, const(0), batch, row, rule)
        Tx.permute_layout(packed[index : index + 1, :], source[:, :])

    def compute_row(
        self, matrix: Buffer, index: Expr, batch: Expr, row: Expr, rule: Any = None
    ) -> Body:
        """Write `row` of the lhs to row `index` of the row-major `matrix`."""
        op, placeholder = self.op, Var("index")
        element = matrix[placeholder, ravel(op.k_axes.variables, op.k_axes.extents)]
        outer = op.batch_axes + op.m_axes
        body = _emit_assignment(element, value := rewrite(op.lhs, rule), op.k_axes, outer)
        if self.has_bytes:
            body = emit_run_copies(element, value, op.k_axes, outer, body)
        return substitute(self.bind_indices(body, batch, row, 0), {placeholder: index})

    @T.inline
    def pack_panel(self, packed: Buffer, index: Expr, batch: Expr, start: Expr) -> None:
        """Pack the rhs panel that starts at column `start` to column `index` of `packed`."""
        op, k, rhs = self.op, T.meta_var(self.op.k_axes.size), T.meta_var(self.stored_rhs)
        count = T.min(self.nr, op.n_axes.size - start)
        strides = get_strides(rhs, (op.k_axes, op.n_axes), op.batch_axes)
        if strides:
            address = self.get_base_address(rhs, batch, 0, start)
            source = T.decl_buffer((k, count), rhs.dtype, data=address, strides=strides)
        else:
            source = T.alloc_buffer((k, self.nr), op.rhs.dtype)
            self._gather_panel(source, batch, start, count)
        Tx.permute_layout(packed[:, index : index + count], source[:, 0:count])

    def _gather_panel(self, matrix: Buffer, batch: Expr, start: Expr, count: Expr) -> Body:
        op, column, placeholder = self.op, Var("column"), Var("start")
        value = substitute(op.rhs, op.n_axes.unravel(placeholder + column))
        element = matrix[ravel(op.k_axes.variables, op.k_axes.extents), column]
        outer = op.batch_axes + IterationDomain((placeholder,), (op.n_axes.size,))
        axes = op.k_axes + IterationDomain((column,), (count,))
        body = _emit_assignment(element, value, axes, outer)
        return substitute(body, op.batch_axes.unravel(batch) | {placeholder: start})

    def emit_epilogue(
        self, accumulator: Expr, batch: Expr, row: Expr, column: Expr, rule: Any = None
    ) -> Any:
        """Emit the store of one element of the result, whose sum over K is `accumulator`."""
        value = substitute(self.op.value, {self.op.accumulator: accumulator})
        statement = T.store(rewrite(self.op.destination, rule), value)
        return self.bind_indices(statement, batch, row, column)

    @T.inline
    def apply_epilogue(
        self, accumulators: Buffer, index: Expr, batch: Expr, row: Expr, rule: Any = None
    ) -> None:
        """Apply the epilogue to all of `row`, whose sums are in row `index` of `accumulators`."""
        for column in T.vectorized(self.op.n_axes.size):
            self.emit_epilogue(accumulators[index, column], batch, row, column, rule)
