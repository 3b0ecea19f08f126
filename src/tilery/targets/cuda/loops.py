"""The GPU mapping of a canonical loop nest: coalesced vectors, and reductions across threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from tilery.arith import Analyzer, product
from tilery.ir import (
    Expr,
    ExprLike,
    Var,
    apply,
    ceildiv,
    const,
    find,
    fold,
    get_constant_int,
    substitute,
)
from tilery.lower.nest.analysis import CanonicalNest, collect_symbols, estimate_size
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, RowwiseKernel
from tilery.lower.nest.split_reduction import split_reduction
from tilery.lower.rows import allocate_rows, get_private_buffers, map_row
from tilery.script import tirx as T
from tilery.script.tirx import cuda
from tilery.targets.cuda.threads import ThreadGroup, emit_grid
from tilery.tensor import Alloc, Body, Buffer, For, If, Load, Stmt, loop, store
from tilery.tensor.layouts import WARP_SIZE

_BLOCK_SIZE, _MAX_BLOCK_SIZE, _MAX_SHARED_ROW_BYTES = 256, 512, 32 << 10
#: The number of threads that fill a large GPU, and of partial results in a split reduction.
_SATURATING_THREAD_COUNT, _CHUNK_COUNT = 1 << 16, 256


def emit_vector_loop(var: Var, count: int, body: Body) -> Stmt:
    """Emit a loop that is one vector of `count` lanes."""
    return For(var, const(0), const(count), body, "vectorized", None, {"lanes": count})


def emit_short_loop(var: Var, count: ExprLike, body: Body, max_unroll: int = 4) -> Stmt:
    can_unroll = get_constant_int(count, math.inf) <= max_unroll
    return loop(var, count, body, "unroll" if can_unroll else "serial")


def _round_to_power_of_two(size: int, low: int, high: int) -> int:
    """Round `size` up to a power of two, and clamp it to the range from `low` to `high`."""
    return max(low, min(high, 1 << max(size - 1, 0).bit_length()))


def emit_butterfly_reduction(accumulator: Load, op: str, masks: Iterable[int]) -> Body:
    """Reduce `accumulator` over the lanes that differ in `masks`. All get the same bits."""
    values = (apply(op, accumulator, cuda.shuffle_xor(accumulator, mask)) for mask in masks)
    return tuple(store(accumulator, value) for value in values)


@T.inline
def emit_all_reduce(accumulator: Load, op: str, group: ThreadGroup) -> None:
    """Reduce `accumulator` over `group`, which is part of a warp or a whole block."""
    emit_butterfly_reduction(
        accumulator, op, [1 << bit for bit in range(5) if 1 << bit < group.size]
    )
    if group.size > WARP_SIZE:
        warp_results = T.alloc_shared((group.size // WARP_SIZE,), accumulator.dtype)
        if (group.thread_rank % WARP_SIZE).equal(0):
            warp_results[group.thread_rank // WARP_SIZE] = accumulator
        cuda.cta_sync()
        T.store(accumulator, warp_results[0])
        for warp in T.unroll(1, group.size // WARP_SIZE):
            T.store(accumulator, apply(op, accumulator, warp_results[warp]))
        cuda.cta_sync()


class GpuMapping(CanonicalNest):
    """A nest as tasks, of which adjacent ones access adjacent memory.

    A task is a vector of `width` elements for one thread; or, if `is_cooperative`, one reduction
    for a thread group.
    """

    @property
    def is_cooperative(self) -> bool:
        is_scalar = bool(self.reduce_axes.variables) and not self.axes.variables
        return is_scalar or self.vector_axis in self.reduce_axes.variables

    @cached_property
    def width(self) -> int:
        if self.reduction and not self.is_cooperative:
            return 1
        axes = self.reduce_axes if self.is_cooperative else self.axes
        sizes = [x.dtype.itemsize for x in self.accesses if self.vector_axis in collect_symbols(x)]
        width = min(8, 16 // max(sizes, default=4))
        extent = axes.move_innermost(self.vector_axis)[-1:].size
        is_divisible = Analyzer(sizes=True).divisible(extent, width)
        return width if is_divisible or len(axes.variables) == 1 else 1

    @cached_property
    def task_count(self) -> Expr:
        size = self.axes.move_innermost(self.vector_axis).size
        return size if self.is_cooperative else ceildiv(size, self.width)

    def _emit_vector(self, axes: IterationDomain, index: Expr, body: Body, lane: Var) -> Stmt:
        """Emit `body` for the vector `index` of `axes`, if that is within range."""
        width, size = self.width, axes.size
        if Analyzer(sizes=True).divisible(axes[-1:].size, width) and axes.variables:
            vectors = axes[:-1] + IterationDomain(axes.variables[-1:], (axes.extents[-1] // width,))
            values = vectors.unravel(index)
            values[axes.variables[-1]] = values[axes.variables[-1]] * width + lane
            return If(
                index < vectors.size, (emit_vector_loop(lane, width, substitute(body, values)),)
            )
        body = substitute(body, axes.unravel(index * width + lane))
        tail = loop(lane, size - index * width, body)
        return If((index + 1) * width <= size, (emit_vector_loop(lane, width, body),), (tail,))

    def _emit_task(self, index: Expr, group: ThreadGroup) -> Body:
        """Emit one task. All of `group` must execute it, even if `index` is past the last task."""
        reduction, lane = self.reduction, Var("lane")
        axes, k_axes = (x.move_innermost(self.vector_axis) for x in (self.axes, self.reduce_axes))
        if reduction is None:
            return (self._emit_vector(axes, index, (store(self.destination, self.value),), lane),)
        width, is_in_range = self.width, index < self.task_count
        accumulators = reduction.create_accumulators(width, scope="local")
        init = (
            Alloc(accumulators),
            emit_vector_loop(lane, width, (reduction.emit_init(accumulators[lane]),)),
        )
        epilogue = reduction.emit_epilogue(result := accumulators[0])
        if not self.is_cooperative:
            updates = k_axes.emit_loops((reduction.emit_update(result),))
            return (self._emit_vector(axes, index, (*init, *updates, epilogue), Var("lane")),)
        step, step_count = Var("step"), ceildiv(ceildiv(k_axes.size, width), group.size)
        updates = (reduction.emit_update(accumulators[lane]),)
        updates = (self._emit_vector(k_axes, step * group.size + group.thread_rank, updates, lane),)
        body = (
            *init,
            If(is_in_range, (emit_short_loop(step, step_count, updates),)),
            *(store(result, fold(reduction.op, result, accumulators[n])) for n in range(1, width)),
            *emit_all_reduce(result, reduction.op, group),
            If(is_in_range & group.thread_rank.equal(0), (epilogue,)),
        )
        return substitute(body, axes.unravel(index))

    def emit_for_group(self, group: ThreadGroup) -> Body:
        """Emit all tasks, distributed over the threads of `group`."""
        size, step = 1, Var("step")
        if self.is_cooperative and group.size % WARP_SIZE == 0:
            uses_block = get_constant_int(self.task_count) == 1 and group.size == group.block_size
            size = group.size if uses_block else WARP_SIZE
        rank, group_count = group.thread_rank, group.size // size
        subgroup = ThreadGroup(rank % size if size < group.size else rank, size, group.block_size)
        index = step * group_count + rank // size if group_count > 1 else step
        body = self._emit_task(index, subgroup)
        return (emit_short_loop(step, ceildiv(self.task_count, group_count), body),)

    def emit_kernel(self) -> Stmt:
        vector_count = _estimate_gpu_size(self.reduce_axes.size) // self.width
        return emit_task_grid(self.task_count, vector_count * self.is_cooperative, self._emit_task)


def emit_task_grid(
    task_count: Expr, vector_count: int, emit_task: Callable[[Expr, ThreadGroup], Body]
) -> Stmt:
    """Emit a kernel with a thread group for each task, whose threads share `vector_count` loads."""
    max_size = _SATURATING_THREAD_COUNT // max(1, _estimate_gpu_size(task_count))
    max_size = _round_to_power_of_two(max_size, WARP_SIZE, _MAX_BLOCK_SIZE)
    group_size = _round_to_power_of_two(vector_count // 2, 1, max_size)
    block_size = group_size if group_size > WARP_SIZE else _BLOCK_SIZE

    def emit_body(block: Var, thread: Var) -> Body:
        index = block * (block_size // group_size) + thread // group_size
        return emit_task(index, ThreadGroup(thread % group_size, group_size, block_size))

    return emit_grid(ceildiv(task_count, block_size // group_size), block_size, emit_body)


def _estimate_gpu_size(size: Expr) -> int:
    """Return `estimate_size`, but larger for a dynamic size, as GPUs are used for large tensors."""
    return estimate_size(size) * (8 if get_constant_int(size) is None else 1)


def emit_nest_kernels(nest: LoopNest) -> Body:
    """Emit one kernel; or two, for a long reduction whose few outputs would leave the GPU idle."""
    k_axes = nest.reduce_axes
    output_count, k = estimate_size(nest.axes.size), get_constant_int(k_axes.size)
    is_long = output_count == 1 if k is None else k >= 1 << 15
    if not nest.reduce_op or output_count > 64 or not is_long:
        return (GpuMapping(nest, nest.destination, nest.axes).emit_kernel(),)
    chunk, length = (Var("chunk"), const(_CHUNK_COUNT)), ceildiv(k_axes.size, _CHUNK_COUNT)
    nests = split_reduction(nest, len(k_axes.variables), chunk, length)
    return Alloc(nests[0].buffer), *(
        GpuMapping(x, x.destination, x.axes).emit_kernel() for x in nests
    )


def emit_rowwise_kernel(kernel: RowwiseKernel) -> Body:
    """Emit a block for each row, with the private buffers that fit in shared memory."""
    shared_counts, free_bytes = {}, _MAX_SHARED_ROW_BYTES * 3 // 2
    for buffer, count in get_private_buffers(kernel).items():
        size = get_constant_int(product([*buffer.shape[count:], buffer.dtype.itemsize]))
        if size is not None and size <= min(free_bytes, _MAX_SHARED_ROW_BYTES):
            shared_counts[buffer], free_bytes = count, free_bytes - size
    allocations, redirect_load = allocate_rows(shared_counts)
    shared = {buffer: buffer.replace(scope="shared") for buffer in find(allocations, Buffer)}
    max_length = max(map(_estimate_gpu_size, kernel.row_lengths))
    block_size = _round_to_power_of_two(max_length // 8, WARP_SIZE, _MAX_BLOCK_SIZE)

    def emit_body(row: Var, thread: Var) -> Body:
        body = allocations
        for mapping, outer_values in map_row(kernel, row, redirect_load, GpuMapping):
            tasks = mapping.emit_for_group(ThreadGroup(thread, block_size, block_size))
            body += (*substitute(tasks, outer_values), cuda.cta_sync())
        return substitute(body[:-1], shared)

    global_buffers = (buffer for buffer in kernel.private if buffer not in shared_counts)
    return *map(Alloc, global_buffers), emit_grid(kernel.row_count, block_size, emit_body)
