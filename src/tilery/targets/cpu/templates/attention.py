"""The attention template: two GEMMs and the stages between them, a block of queries at a time."""

from __future__ import annotations

from typing import Any

from tilery.ir import Expr, get_constant_int
from tilery.lower.choices import Choices
from tilery.lower.kernels import Attention
from tilery.lower.rows import allocate_rows, get_private_buffers
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.operands import Operands, round_up
from tilery.targets.cpu.partition import MIN_WORK_PER_THREAD
from tilery.targets.cpu.rows import emit_row, fuse_reduction_loops
from tilery.tensor import Body, Buffer

#: Below this, more blocks for idle threads gain little, as each thread packs the whole head.
_MIN_BLOCK_ROWS = 16


def allocate_row_buffers(kernel: Attention) -> tuple[Body, Any]:
    """Return one row of each intermediate buffer, and the rule that redirects accesses to it."""
    return allocate_rows(
        {kernel.first.buffer: kernel.outer_axis_count} | get_private_buffers(kernel.middle)
    )


@T.inline
def pack_whole_rhs(operands: Operands, packed: Buffer, batch: Expr) -> None:
    for panel in T.serial(operands.padded_n // operands.nr):
        operands.pack_panel(packed, panel * operands.nr, batch, panel * operands.nr)


def choose_query_blocks(
    qk: Operands, pv: Operands, mr: int, choices: Choices
) -> tuple[int, Expr, Expr]:
    """Return a limit of the queries in a block, their number, and the grain of the blocks' loop."""
    m, batches = qk.op.m_axes.size, T.max(qk.op.batch_axes.size, 1)
    max_rows = choices.choose("rows", 48, [12, 24, 96, 192])
    min_blocks, threads = T.max(T.ceildiv(m, max_rows), 1), T.thread_count()
    # Add blocks until they fill the last round, in which some threads would be idle.
    filling_blocks = round_up(batches * min_blocks, threads) // batches
    blocks = T.max(T.min(filling_blocks, m // _MIN_BLOCK_ROWS), min_blocks)
    mc = T.max(round_up(T.ceildiv(m, blocks), mr), 1)
    work = T.max(4 * mc * qk.op.n_axes.size * pv.op.n_axes.size, 1)
    max_mc = -(-max(min(max_rows, get_constant_int(m, max_rows)), 1) // mr) * mr
    return max_mc, mc, MIN_WORK_PER_THREAD // work


@T.inline
def emit_attention(kernel: Attention, qk: Operands, pv: Operands, choices: Choices) -> None:
    """Emit tasks of mc queries. A thread packs a head's keys and values once for all its tasks."""
    batches, m = T.meta_var(qk.op.batch_axes.size), T.meta_var(qk.op.m_axes.size)
    _, mc, grain = choose_query_blocks(qk, pv, qk.format.tile_shape[0], choices)
    blocks = T.ceildiv(m, mc)
    allocations, rule = allocate_row_buffers(kernel)
    for task in T.parallel(batches * blocks, annotations={"grain": grain}):
        queries = T.alloc_buffer(**qk.describe_lhs(mc))
        probabilities = T.alloc_buffer(**pv.describe_lhs(mc))
        keys = T.alloc_buffer(**qk.describe_rhs(qk.padded_n, "worker"))
        values = T.alloc_buffer(**pv.describe_rhs(pv.padded_n, "worker"))
        scores = T.alloc_buffer((mc, qk.padded_n), scope="worker")
        outputs = T.alloc_buffer((mc, pv.padded_n), scope="worker")
        cached_batch = T.alloc_buffer((), "int64", scope="worker")
        allocations  # noqa: B018
        batch, start = task // blocks, task % blocks * mc
        count = T.min(mc, m - start)
        if ~cached_batch[()].equal(batch + 1):
            cached_batch[()] = batch + 1
            pack_whole_rhs(qk, keys, batch)
            pack_whole_rhs(pv, values, batch)
        qk.pack_rows(queries, batch, start, count)
        Tx.gemm(scores[0:count, :], queries[0:count, :], keys[:, :])
        for row in T.serial(count):
            epilogue = qk.apply_epilogue(scores, row, batch, start + row, rule)
            fuse_reduction_loops(epilogue + emit_row(kernel.middle, batch * m + start + row, rule))
            pv.pack_row(probabilities, row, batch, start + row, rule)
        Tx.gemm(outputs[0:count, :], probabilities[0:count, :], values[:, :])
        for row in T.serial(count):
            pv.apply_epilogue(outputs, row, batch, start + row)
