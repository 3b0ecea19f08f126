"""The matmul template: a multistage pipeline of tiles in shared memory, then the epilogue.

Operands are expressions, so a convolution is an implicit GEMM that gathers its tiles on load.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilery.arith import simplify_size
from tilery.base import FLOAT32, DType, Target
from tilery.ir import Expr, Var, ceildiv, get_constant_int, substitute
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.kernels import Contraction
from tilery.lower.nest.loop_nest import LoopNest
from tilery.script import tirx as T
from tilery.script.tirx import cuda
from tilery.script.tirx import tile as Tx
from tilery.targets.cuda.loops import GpuMapping, emit_nest_kernels
from tilery.targets.cuda.packed_gemv import emit_packed_gemv
from tilery.targets.cuda.packed_weights import PACKED_VARIANT
from tilery.targets.cuda.stages import (
    GlobalOperand,
    MultistageBuffer,
    allocate_shared_storage,
    can_fail,
    choose_operand_dtype,
    create_simt_layout,
    create_staging_buffer,
    emit_epilogue,
    strip_widening_cast,
)
from tilery.targets.cuda.threads import ThreadGroup, emit_grid
from tilery.tensor import Alloc, Body, Buffer, If, Stmt, ravel
from tilery.tensor.layouts import Spread

#: The tile count that occupies most SMs of a large GPU, and the largest M that runs as a GEMV.
_MIN_TILE_COUNT, _MAX_GEMV_M = 96, 4


@dataclass(frozen=True)
class Tiling:
    """A thread block's tile. `grid` counts warps for tensor cores, and threads for SIMT."""

    tile_m: int
    tile_n: int
    stages: int
    grid: tuple[int, int]
    wgmma: bool = False


_SIMT = (Tiling(128, 128, 2, (16, 16)), Tiling(64, 64, 3, (16, 16)), Tiling(32, 32, 4, (16, 8)))
_MMA = (Tiling(128, 128, 3, (4, 2)), Tiling(64, 64, 4, (2, 2)), Tiling(32, 32, 4, (2, 2)))
_WGMMA = tuple(Tiling(m, n, 4, (m // 16, 1), True) for m, n in ((128, 256), (128, 128), (64, 64)))


def emit_matmul_kernels(matmul: Contraction, context: CompileContext, choices: Choices) -> Body:
    """Emit a GEMV, or the largest tiling that fills the GPU. Dynamic shapes select on the host."""
    if matmul.accumulator.dtype is not FLOAT32:
        return (_emit_gemv(matmul, matmul.accumulator.dtype),)
    rhs = matmul.rhs if matmul.weights is None else matmul.weights[0, 0, 0]
    dtype = choose_operand_dtype(context.policy, matmul.lhs, rhs)
    emit_gemm = partial(_emit_tiled_gemm, matmul, context.target, dtype, choices)
    is_gemv = matmul.m_axes.size <= _MAX_GEMV_M
    return _emit_branch(is_gemv, lambda: (_emit_gemv(matmul, dtype),), emit_gemm)


def _emit_branch(condition: Expr, then: Callable[[], Body], otherwise: Callable[[], Body]) -> Body:
    if (known := get_constant_int(condition := simplify_size(condition))) is not None:
        return then() if known else otherwise()
    return (If(condition, then(), otherwise()),)


def _emit_tiled_gemm(matmul: Contraction, target: Target, dtype: DType, choices: Choices) -> Body:
    prologue: list[Stmt] = []
    for name, outer in (("lhs", matmul.m_axes), ("rhs", matmul.n_axes)):
        value, domain = getattr(matmul, name), matmul.batch_axes + outer + matmul.k_axes
        if can_fail(value):  # An exiting thread would leave its warp partly active.
            buffer = Buffer(name, domain.extents, dtype)
            copy = LoopNest(buffer, domain, strip_widening_cast(value).astype(dtype))
            prologue += [Alloc(copy.buffer), *emit_nest_kernels(copy)]
            matmul = matmul.replace(**{name: copy.destination.astype(value.dtype)})
    tilings = _SIMT if dtype is FLOAT32 else _WGMMA if "wgmma" in target.features else _MMA
    forced = choices.choose("tile", "auto", [f"{t.tile_m}x{t.tile_n}" for t in tilings])
    tilings = tuple(t for t in tilings if forced in ("auto", f"{t.tile_m}x{t.tile_n}"))

    def select_tiling(tiling: Tiling, *smaller: Tiling) -> Body:
        pipeline = _MultistageGemm(matmul, tiling, dtype)
        if not smaller:
            return pipeline.emit_kernel()
        m, n = matmul.m_axes.size, matmul.n_axes.size
        fills_tile = (2 * m > tiling.tile_m) & (2 * n > tiling.tile_n)
        is_suitable = fills_tile & (pipeline.block_count >= _MIN_TILE_COUNT)
        return _emit_branch(is_suitable, pipeline.emit_kernel, partial(select_tiling, *smaller))

    return (*prologue, *select_tiling(*tilings))


def _emit_gemv(matmul: Contraction, dtype: DType) -> Stmt:
    """Emit one cooperative reduction per output element."""
    if matmul.variant == PACKED_VARIANT:
        return emit_packed_gemv(matmul)
    batch, n, k, accumulator = matmul.batch_axes, matmul.n_axes, matmul.k_axes, matmul.accumulator
    rhs, axes = matmul.rhs, batch + n + matmul.m_axes
    if matmul.weights is not None:
        rhs = matmul.weights[tuple(ravel(x.variables, x.extents) for x in (batch, n, k))]
    a, b = (
        strip_widening_cast(x).astype(dtype).astype(accumulator.dtype) for x in (matmul.lhs, rhs)
    )
    source = LoopNest(matmul.buffer, axes, matmul.value, "add", k, a * b, accumulator)
    return GpuMapping(source, matmul.destination, axes).emit_kernel()


class _MultistageGemm:
    def __init__(self, matmul: Contraction, tiling: Tiling, dtype: DType) -> None:
        self.matmul, self.tiling, self.dtype = matmul, tiling, dtype
        self.tiles_m = ceildiv(matmul.m_axes.size, tiling.tile_m)
        self.tiles_n = ceildiv(matmul.n_axes.size, tiling.tile_n)
        self.block_count = matmul.batch_axes.size * self.tiles_m * self.tiles_n
        self.batch, self.tile_k = Var("batch"), 128 // dtype.itemsize

    def emit_kernel(self) -> Body:
        tiling, self.operands = self.tiling, []
        for is_lhs, size in ((True, tiling.tile_m), (False, tiling.tile_n)):
            source = GlobalOperand(self.matmul, is_lhs, self.batch)
            tma_view = source.declare_tma_view(self.dtype) if tiling.wgmma else None
            tile = (size, self.tile_k)
            self.operands += [MultistageBuffer(source, tiling.stages, tile, self.dtype, tma_view)]
        threads = tiling.grid[0] * tiling.grid[1] * (1 if self.dtype is FLOAT32 else 32)
        tma_views = [operand.tma_view for operand in self.operands if operand.tma_view]

        def emit_body(block: Var, thread: Var) -> Body:
            body = self.emit_block(block, ThreadGroup(thread, threads, threads), len(tma_views))
            return substitute(body, {self.batch: block // (self.tiles_m * self.tiles_n)})

        is_async = all(operand.loader.is_async for operand in self.operands)
        blocks_per_sm = 2 if is_async and self.dtype is not FLOAT32 and not tiling.wgmma else 1
        return (*tma_views, emit_grid(self.block_count, threads, emit_body, blocks_per_sm))

    def create_layout(self) -> Spread:
        shape = self.tiling.tile_m, self.tiling.tile_n, self.tiling.grid
        if self.dtype is FLOAT32:
            return create_simt_layout(*shape, self.operands[1].source.k_first)
        return Spread.for_mma(*shape)

    @T.inline
    def prefetch_tile(
        self, tile: Any, origin: Any, group: ThreadGroup, barriers: Buffer | None
    ) -> None:
        stage = T.meta_var(tile % self.tiling.stages)
        barrier = barriers and T.decl_buffer(
            (), "uint64", barriers[stage].address(), scope="shared"
        )
        for operand, outer in zip(self.operands, origin):
            operand.issue_load(stage, outer, tile * self.tile_k, group, barrier)
        cuda.cp_async_commit()

    @T.inline
    def emit_block(self, block: Var, group: ThreadGroup, tma_count: int) -> None:
        """Emit the main loop. A `wgmma` is in flight for one iteration, and occupies a stage."""
        matmul, tiling, (lhs, rhs) = self.matmul, self.tiling, self.operands
        stages, lookahead = tiling.stages, tiling.stages - 1 - tiling.wgmma
        row_start = T.meta_var(block // self.tiles_n % self.tiles_m * tiling.tile_m)
        column_start = T.meta_var(block % self.tiles_n * tiling.tile_n)
        staging = create_staging_buffer(tiling.tile_m, tiling.tile_n)
        allocate_shared_storage(self.operands, staging)
        [operand.allocate_registers(group) for operand in self.operands]
        acc = T.alloc_local((tiling.tile_m, tiling.tile_n), layout=self.create_layout())
        Tx.cta.zero(acc)
        barriers = T.alloc_shared((stages,), "uint64") if tma_count else None
        if barriers:
            if group.thread_rank < stages:
                cuda.mbarrier_init(barriers[group.thread_rank], tma_count)
            cuda.fence_proxy_async()
            cuda.cta_sync()
        for tile in T.serial(lookahead):
            self.prefetch_tile(tile, (row_start, column_start), group, barriers)
            [operand.complete_load(tile, group) for operand in self.operands]
        for tile in T.serial(ceildiv(matmul.k_axes.size, self.tile_k)):
            cuda.cp_async_wait(lookahead - 1)
            if tiling.wgmma and tma_count < 2:
                cuda.fence_proxy_async()
            cuda.cta_sync()
            self.prefetch_tile(tile + lookahead, (row_start, column_start), group, barriers)
            if barriers:
                while ~cuda.mbarrier_try_wait(barriers[tile % stages], tile // stages % 2):
                    pass
            a, b = lhs.buffer[tile % stages, :, :], rhs.buffer[tile % stages, :, :]
            trans_a, trans_b = lhs.source.k_first, rhs.source.k_first
            if tiling.wgmma:
                Tx.cta.gemm_async(acc, a, b, trans_a, trans_b, accum=True, dispatch="wgmma")
                cuda.wgmma_wait(1)
            else:
                Tx.cta.gemm(acc, a, b, transpose_A=trans_a, transpose_B=not trans_b, beta=1)
            [operand.complete_load((tile + lookahead) % stages, group) for operand in self.operands]
        cuda.cp_async_wait()
        if tiling.wgmma:
            cuda.wgmma_wait()
        cuda.cta_sync()
        Tx.cta.copy(staging[:, 0 : tiling.tile_n], acc)
        cuda.cta_sync()
        emit_epilogue(matmul, staging, (self.batch, row_start, column_start), group)
