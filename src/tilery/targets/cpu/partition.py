"""Partitioning a GEMM into tasks of mc × nc, at run time, for the thread count of the call.

Splitting M makes several threads read the same weights. Splitting N makes several pack the same
lhs block, unless they pack it together first and pay for a barrier. A short search finds the
partition whose slowest thread has the lowest cost, in multiply-adds per step of K. It depends only
on the sizes and the thread count, and the pool gives each thread the same tasks in every call.

The search and the decoding of a task's index are in the support library, to keep kernels small.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilery.base import INT32, INT64
from tilery.codegen.entry.frame import call_int32, create_c_function, view_words
from tilery.ir import Expr, ExprLike, ceildiv, const, get_constant_int, maximum, minimum
from tilery.script import tirx as T
from tilery.targets.cpu.operands import Operands, round_up
from tilery.tensor import Alloc, Body, Buffer, Evaluate, PrimFunc

#: The multiply-adds that amortize waking another thread, and those that take as long as a barrier.
MIN_WORK_PER_THREAD, _BARRIER_WORK = 1 << 16, 1 << 17
#: Loading a weight takes as long as using it on this many rows.
_WEIGHT_LOAD_ROWS = 3
#: Reading a row that another core wrote takes as long as using it on this many columns.
_REMOTE_ROW_COLUMNS = 10
#: From this many tasks per thread on, narrower ones gain too little.
_MIN_BALANCED_TASKS = 8
#: The tasks of the first phase pack rows of a shared lhs. A partition may start at the second.
PACKING_PHASE, GEMM_PHASE, PHASE_COUNT = range(3)


class PlanField(enum.IntEnum):
    """The words of a plan. Those from `ROWS_PER_TASK` on are followed by the next phase's."""

    M, MC, MR, M_BLOCKS = range(4)
    ROWS_PER_TASK, TASKS_PER_BLOCK, TASK_COUNT, GRAIN = range(4, 12, PHASE_COUNT)
    #: nc, in units of `group_width`; and the rows of the shared lhs, or 0.
    GROUP_COUNT, SHARED_ROWS, FIRST_PHASE, WORD_COUNT = range(12, 16)


class Task(NamedTuple):
    #: 0 if its rows are packed already; else a number that only tasks with the same rows have.
    packing_key: Expr
    batch: Expr
    row_start: Expr
    row_count: Expr
    #: The index of its nc block.
    n_block: Expr
    #: The panel of `row_start` in a shared lhs, in which each mc block starts a panel.
    shared_panel: Expr


def choose_mc(m: Expr, max_blocks: Expr, mr: ExprLike) -> Expr:
    """Return the rows per block: whole register tiles, unless that unbalances a few blocks."""
    balanced = maximum(ceildiv(m, maximum(max_blocks, 1)), 1)
    rounded = round_up(balanced, mr)
    return T.select((max_blocks > 4) | ((rounded - balanced) * 25 <= balanced), rounded, balanced)


@dataclass(frozen=True)
class Partition:
    """The partition of the GEMM of `operands`. Its `plan` is valid after `emit_search`."""

    operands: Operands
    max_mc: int
    max_nc: ExprLike
    #: nc is a multiple of this number of columns, which is a multiple of nr.
    group_width: int
    #: Packing a row of the lhs takes as long as using it on this many columns.
    packing_columns: int
    plan: Buffer = field(
        default_factory=lambda: Buffer.create("plan", (int(PlanField.WORD_COUNT),), INT64)
    )

    @property
    def mr(self) -> int:
        """The fewest rows that are whole register tiles, and whole panels of the packed lhs."""
        format = self.operands.format
        layout = format.lhs_layout(self.operands.op.k_axes.size)
        return math.lcm(format.tile_shape[0], layout.group if layout else 1)

    def get_field(self, name: PlanField, phase: ExprLike = 0) -> Expr:
        return self.plan[phase + int(name)]

    def get_nc(self, group_count: Expr) -> Expr:
        """Return nc, given a variable that is bound to the plan's `GROUP_COUNT`."""
        is_static = isinstance(self.max_nc, int) and self.max_nc == self.group_width
        return const(self.group_width) if is_static else maximum(group_count, 1) * self.group_width

    def emit_search(self) -> Body:
        op, mr = self.operands.op, self.mr
        sizes = (axes.size for axes in (op.batch_axes, op.m_axes, op.n_axes, op.k_axes))
        limits = mr, self.max_mc, self.max_nc, self.group_width, self.packing_columns
        args = self.plan.address().astype(INT64), T.thread_count(), *sizes, *limits
        return Alloc(self.plan), Evaluate(call_int32("tilery_partition", *args))

    def emit_task(self, words: Buffer, phase: Expr, index: Expr) -> Body:
        """Write the `Task` for `index` in `phase` to `words`."""
        plan, result = (x.address().astype(INT64) for x in (self.plan, words))
        return (Evaluate(call_int32("tilery_locate_task", plan, phase, index, result)),)

    def create_task(self, words: Sequence[Expr]) -> Task:
        """Return the task in the variables `words`, with the bounds that simplify indices."""
        op, task = self.operands.op, Task(*words)
        task = task._replace(row_start=maximum(task.row_start, 0), n_block=maximum(task.n_block, 0))
        if not op.batch_axes.variables:
            task = task._replace(batch=const(0))
        if get_constant_int(op.m_axes.size) == 1:
            task = task._replace(row_start=const(0), row_count=const(1))
        return task


@T.inline
def _search_plan(
    address: Expr,
    max_threads: Expr,
    batches: Expr,
    m: Expr,
    n: Expr,
    k: Expr,
    mr: Expr,
    max_mc: Expr,
    max_nc: Expr,
    group_width: Expr,
    packing_columns: Expr,
) -> None:
    """Try each number of mc blocks from the minimum on, up to one more for each thread."""
    plan = view_words(address)
    work = batches * maximum(m, 8) * n * k
    threads = maximum(minimum(max_threads, work // MIN_WORK_PER_THREAD), 1)
    min_blocks, groups = ceildiv(m, max_mc), maximum(ceildiv(n, group_width), 1)
    max_groups = maximum(ceildiv(max_nc, group_width), 1)
    min_cost = T.alloc_buffer((), INT64)
    for extra in T.serial(maximum(minimum(threads, m // maximum(mr, 4) - min_blocks + 1), 1)):
        mc = choose_mc(m, min_blocks + extra, mr)
        blocks = maximum(batches * ceildiv(m, mc), 1)
        # Narrow the tasks until they fill the last round, in which some threads would be idle.
        rounds = ceildiv(blocks * ceildiv(groups, max_groups), threads)
        narrowed = ceildiv(groups, maximum(rounds * threads // blocks, 1))
        group_count = T.select(rounds < _MIN_BALANCED_TASKS, narrowed, max_groups)
        gemm_cost = rounds * group_count * group_width * (mc + _WEIGHT_LOAD_ROWS)
        transfer_cost = T.select(blocks < threads, mc * _REMOTE_ROW_COLUMNS, 0)
        private_cost = ceildiv(blocks, threads) * mc * packing_columns
        packed_rows = round_up(ceildiv(mc, maximum(threads // blocks, 1)), mr)
        shared_cost = packed_rows * packing_columns + _BARRIER_WORK // maximum(k, 1)
        shares_lhs = (blocks < threads) & (shared_cost < private_cost)
        cost = gemm_cost + transfer_cost + T.select(shares_lhs, shared_cost, private_cost)
        if extra.equal(0) | (cost < min_cost[()]):
            min_cost[()] = cost
            plan[PlanField.MC], plan[PlanField.GROUP_COUNT] = mc, group_count
            plan[PlanField.ROWS_PER_TASK + PACKING_PHASE] = packed_rows
            plan[PlanField.FIRST_PHASE] = T.select(shares_lhs, PACKING_PHASE, GEMM_PHASE)
    _complete_plan(plan, batches, m, n, k, mr, group_width)


@T.inline
def _complete_plan(
    plan: Buffer, batches: Expr, m: Expr, n: Expr, k: Expr, mr: Expr, group_width: Expr
) -> None:
    mc, nc = T.bind(plan[PlanField.MC]), plan[PlanField.GROUP_COUNT] * group_width
    m_blocks, padded_mc = ceildiv(m, mc), round_up(mc, mr)
    plan[PlanField.M], plan[PlanField.M_BLOCKS] = m, m_blocks
    plan[PlanField.MR], plan[PlanField.ROWS_PER_TASK + GEMM_PHASE] = mr, mc
    shares_lhs = plan[PlanField.FIRST_PHASE].equal(PACKING_PHASE)
    plan[PlanField.SHARED_ROWS] = T.select(shares_lhs, batches * m_blocks * padded_mc, 0)
    counts = ceildiv(mc, plan[PlanField.ROWS_PER_TASK + PACKING_PHASE]), ceildiv(n, nc)
    grains = 1, MIN_WORK_PER_THREAD // maximum(k * nc * maximum(mc, 8), 1)
    for phase in T.static_range(PHASE_COUNT):
        plan[PlanField.TASKS_PER_BLOCK + phase] = counts[phase]
        plan[PlanField.TASK_COUNT + phase] = batches * m_blocks * counts[phase]
        plan[PlanField.GRAIN + phase] = grains[phase]


@T.inline
def _locate_task(plan_address: Expr, phase: Expr, index: Expr, result_address: Expr) -> None:
    plan = view_words(plan_address)
    result = view_words(result_address)
    tasks_per_block = plan[phase + PlanField.TASKS_PER_BLOCK]
    max_rows, mc = plan[phase + PlanField.ROWS_PER_TASK], plan[PlanField.MC]
    block, part = index // tasks_per_block, index % tasks_per_block
    offset = T.select(phase.equal(PACKING_PHASE), part * max_rows, 0)
    row_start = block % plan[PlanField.M_BLOCKS] * mc + offset
    row_count = minimum(minimum(mc - offset, plan[PlanField.M] - row_start), max_rows)
    shared_panel = block * ceildiv(mc, plan[PlanField.MR]) + offset // plan[PlanField.MR]
    packs_rows = phase.equal(plan[PlanField.FIRST_PHASE]) & (row_count > 0)
    key, batch = T.select(packs_rows, shared_panel + 1, 0), block // plan[PlanField.M_BLOCKS]
    for word, value in enumerate(Task(key, batch, row_start, row_count, part, shared_panel)):
        result[word] = value


def create_partition_functions() -> dict[str, PrimFunc]:
    return {
        "tilery_partition": create_c_function(_search_plan, returns=INT32),
        "tilery_locate_task": create_c_function(_locate_task, returns=INT32),
    }
