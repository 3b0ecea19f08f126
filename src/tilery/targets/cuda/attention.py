"""The FlashAttention template, which uses an online softmax instead of storing the score matrix.

The stages between the two matmuls must be a softmax, with any score modification. Otherwise the
matmuls and the stages run as separate kernels.
"""

from __future__ import annotations

import math

from tilery.base import FLOAT32, DType
from tilery.ir import Expr, Var, ceildiv, const, get_constant_int, minimum, select, substitute
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.kernels import Attention
from tilery.lower.nest.analysis import collect_symbols
from tilery.lower.softmax import Softmax, find_softmax
from tilery.script import tirx as T
from tilery.script.tirx import cuda
from tilery.script.tirx import tile as Tx
from tilery.targets.cuda.loops import emit_rowwise_kernel
from tilery.targets.cuda.matmul import emit_matmul_kernels
from tilery.targets.cuda.stages import (
    GlobalOperand,
    MultistageBuffer,
    allocate_shared_storage,
    can_fail,
    choose_operand_dtype,
    create_simt_layout,
    create_staging_buffer,
    emit_epilogue,
)
from tilery.targets.cuda.threads import ThreadGroup, emit_grid
from tilery.tensor import Alloc, Body, Stmt
from tilery.tensor.layouts import Spread, Swizzled

_THREAD_COUNT, _MAX_HEAD_DIM = 128, 128


def emit_attention_kernels(kernel: Attention, context: CompileContext, choices: Choices) -> Body:
    first, second = kernel.first, kernel.second
    head_dims = [get_constant_int(size, 0) for size in (first.k_axes.size, second.n_axes.size)]
    is_supported = all(0 < head_dim <= _MAX_HEAD_DIM for head_dim in head_dims)
    is_supported &= first.accumulator.dtype is second.accumulator.dtype is FLOAT32
    if is_supported and not can_fail(kernel) and (softmax := find_softmax(kernel)):
        dtype = choose_operand_dtype(context.policy, first.lhs, first.rhs, second.rhs)
        return (_FlashAttention(kernel, softmax, dtype, *head_dims).emit_kernel(),)
    middle = kernel.middle
    intermediates = [first.buffer, *(b for b in middle.private if b in collect_symbols(second))]
    middle = middle.replace(private=tuple(b for b in middle.private if b not in intermediates))
    return (
        *map(Alloc, intermediates),
        *emit_matmul_kernels(first, context, choices),
        *(emit_rowwise_kernel(middle) if middle.nests else ()),
        *emit_matmul_kernels(second, context, choices),
    )


def _fast_exp(x: Expr) -> Expr:
    return cuda.exp2(x * math.log2(math.e))


class _FlashAttention:
    """Each block keeps a tile of queries with their row_max, row_sum and output accumulators."""

    def __init__(self, kernel: Attention, softmax: Softmax, dtype: DType, *head_dims: int) -> None:
        self.first, self.second = kernel.first, kernel.second
        self.softmax, self.dtype = softmax, dtype
        self.batch = softmax.domain.variables[0]
        self.tile_size = size = 32 if dtype is FLOAT32 else 64
        key_dim, self.value_dim = (-(-dim // 16) * 16 for dim in head_dims)
        q, k = (GlobalOperand(self.first, is_lhs, self.batch) for is_lhs in (True, False))
        v = GlobalOperand(self.second, False, self.batch)
        self.queries = MultistageBuffer(q, 1, (size, key_dim), dtype)
        self.keys = MultistageBuffer(k, 2, (size, key_dim), dtype)
        self.values = MultistageBuffer(v, 2, (self.value_dim, size), dtype)

    def emit_kernel(self) -> Stmt:
        tiles_m = ceildiv(self.first.m_axes.size, self.tile_size)

        def emit_body(block: Var, thread: Var) -> Body:
            group = ThreadGroup(thread, _THREAD_COUNT, _THREAD_COUNT)
            body = self.emit_block(block % tiles_m * self.tile_size, group)
            return substitute(body, {self.batch: block // tiles_m})

        return emit_grid(self.first.batch_axes.size * tiles_m, _THREAD_COUNT, emit_body, resident=1)

    def create_layout(self, columns: int, rhs: MultistageBuffer) -> Spread:
        if self.dtype is FLOAT32:
            return create_simt_layout(self.tile_size, columns, (16, 8), rhs.source.k_first)
        return Spread.for_mma(self.tile_size, columns, (4, 1))

    def compute_score(self, dot: Expr, row: Expr, key: Expr) -> Expr:
        """Return the modified score, or -inf for a `key` past the end. Indices are clamped."""
        (_, *variables), (_, *sizes) = self.softmax.domain.variables, self.softmax.domain.extents
        values = {var: minimum(x, size - 1) for var, x, size in zip(variables, (row, key), sizes)}
        score = substitute(self.softmax.score, values | {self.first.accumulator: dot})
        return select(key < sizes[1], score, -math.inf)

    @T.inline
    def prefetch_kv(self, tile: Expr, group: ThreadGroup) -> None:
        self.keys.issue_load(tile % 2, tile * self.tile_size, 0, group)
        self.values.issue_load(tile % 2, 0, tile * self.tile_size, group)
        cuda.cp_async_commit()

    @T.inline
    def emit_block(self, row_start: Expr, group: ThreadGroup) -> None:
        size, operands = self.tile_size, [self.queries, self.keys, self.values]
        layout = self.create_layout(size, self.keys)
        staging = create_staging_buffer(size, self.value_dim)
        allocate_shared_storage(operands, staging)
        scores = T.alloc_local((size, size), layout=layout)
        output_layout = self.create_layout(self.value_dim, self.values)
        accumulators = T.alloc_local((size, self.value_dim), layout=output_layout)
        row_layout = Spread((layout.axes[0], ()))
        row_max, row_sum, rescale = [T.alloc_local((size, 1), layout=row_layout) for _ in range(3)]
        score_frag = T.decl_buffer(layout.registers, data=T.address_of(scores), scope="local")
        max_frag, sum_frag, rescale_frag = [
            T.decl_buffer(layout.registers[:1], data=T.address_of(x), scope="local")
            for x in (row_max, row_sum, rescale)
        ]
        if self.dtype is FLOAT32:
            probabilities = T.alloc_shared((size, size), layout=Swizzled(128))
        else:
            probabilities = T.alloc_local((size, size), self.dtype, layout=layout)
        Tx.cta.zero(accumulators)
        Tx.cta.zero(row_sum)
        Tx.cta.fill(row_max, -math.inf)
        self.queries.issue_load(0, row_start, 0, group)
        [operand.allocate_registers(group) for operand in operands[1:]]
        self.prefetch_kv(const(0), group)
        [operand.complete_load(0, group) for operand in operands[1:]]
        for tile in T.serial(ceildiv(self.first.n_axes.size, size)):
            cuda.cp_async_wait()
            cuda.cta_sync()
            self.prefetch_kv(tile + 1, group)
            transposed = [operand.source.k_first for operand in operands]
            q, k = self.queries.buffer[0, :, :], self.keys.buffer[tile % 2, :, :]
            Tx.cta.gemm(scores, q, k, transpose_A=transposed[0], transpose_B=not transposed[1])
            for i in T.unroll(layout.registers[0]):
                for j in T.unroll(layout.registers[1]):
                    row = T.meta_var(row_start + layout.get_element_index(0, group.thread_rank, i))
                    key = T.meta_var(
                        tile * size + layout.get_element_index(1, group.thread_rank, j)
                    )
                    score_frag[i, j] = self.compute_score(score_frag[i, j], row, key)
            Tx.cta.copy(rescale, row_max)
            Tx.cta.max(row_max, scores, accum=True)
            for i in T.unroll(layout.registers[0]):
                rescale_frag[i] = self.softmax.term(_fast_exp, rescale_frag[i], max_frag[i])
                sum_frag[i] *= rescale_frag[i]
                for j in T.unroll(layout.registers[1]):
                    score_frag[i, j] = self.softmax.term(_fast_exp, score_frag[i, j], max_frag[i])
            Tx.cta.sum(row_sum, scores, accum=True)
            Tx.cta.mul(accumulators, accumulators, rescale)
            Tx.cta.cast(probabilities, scores)
            if self.dtype is FLOAT32:
                cuda.warp_sync()
            v = self.values.buffer[tile % 2, :, :]
            Tx.cta.gemm(accumulators, probabilities, v, transpose_B=not transposed[2], beta=1)
            [operand.complete_load((tile + 1) % 2, group) for operand in operands[1:]]
        for i in T.unroll(layout.registers[0]):
            scale = substitute(self.softmax.scale, {self.softmax.row_sum: sum_frag[i]})
            rescale_frag[i] = select(self.first.n_axes.size > 0, scale, 0)
        cuda.cp_async_wait()
        cuda.cta_sync()
        Tx.cta.mul(staging[:, 0 : self.value_dim], accumulators, rescale)
        cuda.cta_sync()
        emit_epilogue(self.second, staging, (self.batch, row_start, const(0)), group)
