"""The matmul template, on the `gemm` and `permute_layout` tile primitives."""

from __future__ import annotations

from typing import Any

from tilery.arith import Analyzer
from tilery.base import Target
from tilery.ir import Expr, const, get_constant_int
from tilery.lower.choices import Choices
from tilery.lower.layout import is_column_major
from tilery.lower.nest.analysis import estimate_size
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.operands import Operands, round_up
from tilery.targets.cpu.partition import (
    GEMM_PHASE,
    PHASE_COUNT,
    Partition,
    PlanField,
    Task,
)
from tilery.tensor import Buffer, Load

#: The weights in a task that streams them, above which the balance between threads would suffer.
_MAX_STREAMED_WEIGHTS = 1 << 19
#: From this many panels on, pairs of them are enough to balance the threads.
_MIN_WIDE_PANELS = 64


def _widen_streamed_nc(operands: Operands, nc: int) -> Any:
    """Return `nc`, or for a small M wide blocks: hardware prefetchers need long streams."""
    op, max_m = operands.op, operands.format.max_streamed_m
    if not max_m:
        return nc
    n = operands.padded_n
    count = round_up(T.ceildiv(op.k_axes.size * n, _MAX_STREAMED_WEIGHTS), T.thread_count())
    return T.select(op.m_axes.size <= max_m, round_up(T.ceildiv(n, count), operands.nr), nc)


def _choose_nc(operands: Operands) -> int:
    """Prefer a divisor of N for 8-bit GEMMs, whose epilogue is slow on a dynamic width."""
    nr, n = operands.nr, get_constant_int(operands.op.n_axes.size, 0)
    nc = max(64, 4 * nr)
    if operands.has_bytes and n % nc:
        return next((x for x in range(nc * 3 // 2, nc // 2, -nr) if n % x == 0), nc)
    return nc


def _choose_group_width(operands: Operands, max_nc: int) -> int:
    """Return the columns that nc is a multiple of, which one iteration of the epilogue stores.

    Two panels hide latency and narrow to bytes faster. One balances a small N better.
    """
    nr, n = operands.nr, get_constant_int(operands.op.n_axes.size, 0)
    if 0 < n <= max_nc:
        return max_nc
    if not (operands.has_bytes or n >= _MIN_WIDE_PANELS * nr):
        return nr
    if max_nc % (2 * nr) == 0 and n % (2 * nr) == 0:
        return 2 * nr
    return max_nc if operands.has_bytes else nr


def _create_partition(operands: Operands, target: Target, choices: Choices) -> Partition:
    op, nr, k = operands.op, operands.nr, operands.op.k_axes.size
    # Weights that stay in cache can be read again for every few rows; the others cannot.
    is_cached = op.weights and estimate_size(k * op.n_axes.size) * 4 <= target.l2_bytes // 2
    cached_mc = max(24, min(96, target.l2_bytes // 16 // max(1, estimate_size(k))))
    default_mc = cached_mc if is_cached else 256 if op.weights is None else 128
    max_mc = choices.choose("rows", default_mc, [24, 48, 96, 128, 256, 512])
    max_nc = choices.choose("columns", _choose_nc(operands), [32, 64, 128, 256])
    max_nc = min(-(-max_nc // nr) * nr, max(get_constant_int(operands.padded_n, 1 << 30), nr))
    is_copy = isinstance(op.lhs, Load) and len(op.k_axes.variables) == 1
    group_width, packing_columns = _choose_group_width(operands, max_nc), nr * (1 if is_copy else 2)
    return Partition(
        operands, max_mc, _widen_streamed_nc(operands, max_nc), group_width, packing_columns
    )


@T.inline
def _apply_epilogue(
    partition: Partition, tile: Buffer, task: Task, column_start: Expr, width: Expr
) -> None:
    """Store the results of `task`, which are in the first `width` padded columns of `tile`."""
    operands, group_width = partition.operands, partition.group_width
    n, nc = T.meta_var(operands.op.n_axes.size), tile.shape[1]
    # A width that is static, or a known multiple, has longer vectors and no tail.
    annotations = {}
    if get_constant_int(n, group_width + 1) <= group_width:
        column_count = T.meta_var(n)
    elif not Analyzer(sizes=True).divisible(n, group_width):
        column_count = T.min(nc, n - column_start)
    elif get_constant_int(nc) == group_width:
        column_count = T.meta_var(nc)
    else:
        column_count = T.bind(width // group_width) * group_width
        annotations = {"multiple_of": group_width}
    if is_column_major(operands.op):
        for j in T.serial(column_count):
            for i in T.vectorized(task.row_count):
                operands.emit_epilogue(tile[i, j], task.batch, task.row_start + i, column_start + j)
    else:
        for i in T.serial(task.row_count):
            for j in T.vectorized(column_count, annotations=annotations):
                operands.emit_epilogue(tile[i, j], task.batch, task.row_start + i, column_start + j)


@T.inline
def emit_matmul(operands: Operands, target: Target, choices: Choices) -> None:
    """Emit tasks of mc × nc. A thread packs an mc block of the lhs once for all its nc blocks.

    If the partition shares the lhs, the loop first runs a phase whose tasks only pack rows of it.
    """
    op, nr, packs_rhs = operands.op, operands.nr, operands.format.packs_rhs
    batches, k = T.meta_var(op.batch_axes.size), T.meta_var(op.k_axes.size)
    padded_n = T.meta_var(operands.padded_n)
    gemv = op.format.gemv_format and Operands(op.replace(format=op.format.gemv_format))
    is_gemv = T.meta_var(op.m_axes.size <= op.format.max_streamed_m)
    partition = _create_partition(operands, target, choices)
    partition.emit_search()
    mc = T.max(T.bind(partition.get_field(PlanField.MC)), 1)
    group_count = T.bind(partition.get_field(PlanField.GROUP_COUNT))
    nc = T.meta_var(partition.get_nc(group_count))
    if op.weights is None:
        # With a few mc blocks, each task packs its nc block just before it uses it.
        has_many_blocks = partition.get_field(PlanField.M_BLOCKS) > 2
        prepacked = T.select(has_many_blocks, batches, 0) if packs_rhs else batches
        shared_rhs = T.alloc_buffer(**operands.describe_rhs(prepacked * padded_n))
        panels = padded_n // nr
        for panel in T.parallel(prepacked * panels, annotations={"grain": 512 // T.max(k, 1)}):
            column_start = panel % panels * nr
            operands.pack_panel(shared_rhs, panel * nr, panel // panels, column_start)

    shared_rows = T.bind(partition.get_field(PlanField.SHARED_ROWS))
    shared_lhs = T.alloc_buffer(**operands.describe_lhs(shared_rows, "global"))
    for phase in T.serial(T.bind(partition.get_field(PlanField.FIRST_PHASE)), PHASE_COUNT):
        task_count = T.bind(partition.get_field(PlanField.TASK_COUNT, phase))
        grain = T.bind(partition.get_field(PlanField.GRAIN, phase))
        for index in T.parallel(task_count, annotations={"grain": grain}):
            local_lhs = T.alloc_buffer(**operands.describe_lhs(mc))
            tile = T.alloc_buffer((mc, nc), op.accumulator.dtype, scope="worker")
            cached_key = T.alloc_buffer((), "int64", scope="worker")
            if op.weights is None and packs_rhs:
                local_rhs = T.alloc_buffer(**operands.describe_rhs(nc, "worker"))
            task_words = T.alloc_buffer((len(Task._fields),), "int64")
            partition.emit_task(task_words, phase, index)
            words = [T.bind(task_words[word]) for word in T.static_range(len(Task._fields))]
            task = partition.create_task(words)
            shared_address = shared_lhs[task.shared_panel * partition.mr, 0].address()
            lhs_address = T.select(shared_rows > 0, shared_address, local_lhs.address())
            lhs = T.decl_buffer(**operands.describe_lhs(mc), data=lhs_address)
            if gemv:
                gemv_lhs = T.alloc_buffer(**gemv.describe_lhs(const(op.format.max_streamed_m)))
            if task.packing_key > 0 and ~cached_key[()].equal(task.packing_key):
                cached_key[()] = task.packing_key
                if gemv and is_gemv:
                    gemv.pack_rows(gemv_lhs, task.batch, task.row_start, task.row_count)
                else:
                    operands.pack_rows(lhs, task.batch, task.row_start, task.row_count)
            if phase.equal(GEMM_PHASE):
                column_start = T.meta_var(task.n_block * nc)
                start = task.batch * padded_n + column_start
                width = T.bind(T.max(T.min(nc, padded_n - column_start), 0) // nr) * nr
                if op.weights is not None or not packs_rhs:
                    rhs = (op.weights or shared_rhs)[:, start : start + width]
                else:
                    for panel in T.serial(T.select(prepacked > 0, 0, width // nr)):
                        column = T.meta_var(column_start + panel * nr)
                        operands.pack_panel(local_rhs, panel * nr, task.batch, column)
                    addresses = shared_rhs[0, start].address(), local_rhs.address()
                    address = T.select(prepacked > 0, *addresses)
                    rhs = T.decl_buffer(**operands.describe_rhs(nc), data=address)[:, 0:width]
                rows = slice(0, task.row_count)
                if gemv and op.weights and is_gemv:
                    view = T.decl_buffer(
                        **gemv.describe_rhs(width), data=op.weights[0, start].address()
                    )
                    Tx.gemm(tile[rows, 0:width], gemv_lhs[rows, :], view[:, :])
                else:
                    Tx.gemm(tile[rows, 0:width], lhs[rows, :], rhs)
                _apply_epilogue(partition, tile, task, column_start, width)
