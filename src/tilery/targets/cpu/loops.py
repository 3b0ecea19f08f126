"""The CPU mapping of a canonical loop nest: one vectorized axis, and one parallel loop."""

from __future__ import annotations

import functools
import math

from tilery.arith import Analyzer, simplify_size
from tilery.ir import (
    Expr,
    Prim,
    Var,
    ceildiv,
    const,
    find,
    get_constant_int,
    maximum,
    minimum,
    substitute,
)
from tilery.lower.choices import Choices
from tilery.lower.nest.analysis import (
    CanonicalNest,
    estimate_size,
    get_stride_along,
    simplify_indices,
)
from tilery.lower.nest.loop_nest import NO_AXES, IterationDomain, LoopNest
from tilery.lower.nest.partition_loops import split_at_guards
from tilery.lower.nest.split_reduction import split_reduction
from tilery.tensor import Alloc, Bind, Body, Buffer, Declare, For, Load, Range, loop, store
from tilery.tensor.access import refresh_variables

#: In elements: the work that amortizes waking a thread, and one task's chunk of a long row.
_MIN_WORK_PER_THREAD, _ROW_CHUNK_LENGTH = 8192, 4096
#: The number of accumulators with which a reduction over rows streams through each row.
STREAMING_BLOCK_WIDTH = 256
#: The number of terms in each partial result of a split reduction.
REDUCTION_CHUNK_LENGTH = 1 << 14


def emit_parallel_loop(var: Var, extent: Expr, body: Body, work: Expr, choices: Choices) -> Body:
    """Emit a parallel loop, each iteration of which processes about `work` elements."""
    min_work = choices.choose("grain", _MIN_WORK_PER_THREAD, [1024, 4096, 32768, 1 << 18])
    grain = Analyzer(sizes=True).simplify(ceildiv(min_work, maximum(work, 1)))
    return (For(var, const(0), extent, body, "parallel", None, {"grain": grain}),)


def emit_tasks(domain: IterationDomain, body: Body, work: Expr, choices: Choices) -> Body:
    """Emit one parallel loop over all axes of `domain`."""
    body = substitute(body, domain.unravel(task := Var("task")))
    return emit_parallel_loop(task, domain.size, body, work, choices)


class CpuMapping(CanonicalNest):
    """A nest as loops in which the vector axis is innermost among `axes` or among `reduce_axes`."""

    @staticmethod
    def from_nest(nest: LoopNest) -> CpuMapping:
        """Map all of `nest`. A periodic last axis is split, which removes the modulo from it."""
        destination, axes = nest.destination, nest.axes
        if not nest.reduce_op and (period := _find_period(nest)):
            repetition, offset = Var("repetition"), Var("offset")
            values = {axes.variables[-1]: repetition * period + offset}
            extents = simplify_size(axes.extents[-1] // period), const(period)
            axes = axes[:-1] + IterationDomain((repetition, offset), extents)
            destination, value = substitute((destination, nest.value), values)
            nest = nest.replace(value=simplify_indices(value, axes))
        return CpuMapping(nest, destination, axes)

    @functools.cached_property
    def analyzer(self) -> Analyzer:
        return (self.axes + self.reduce_axes).create_analyzer()

    @property
    def vectorizes_outputs(self) -> bool:
        return self.vector_axis in self.axes.variables

    def emit_serial(self) -> Body:
        """Emit the nest for one thread."""
        return self._emit_loops(self.axes, self._emit_element())

    def emit_parallel(self, choices: Choices) -> Body:
        """Emit tasks for the outer axes, and for chunks of a long vector axis."""
        outer_axes, body = self.axes.drop_axes([self.vector_axis]), self._emit_element()
        k = self.reduce_axes.size
        if self.vector_axis is None or not self.vectorizes_outputs:
            return emit_tasks(outer_axes, body, k, choices)
        extent, inner_axes = self.axes.get_extent(self.vector_axis), self._find_transposed_axis()
        length = max(32, _ROW_CHUNK_LENGTH // max(1, estimate_size(k)) // 32 * 32)
        if inner_axes.variables:
            length = 16
        elif estimate_size(outer_axes.size) >= 16 or get_constant_int(extent, math.inf) <= length:
            body = split_at_guards(loop(self.vector_axis, extent, body, "vectorized"))
            return emit_tasks(outer_axes, body, k * extent, choices)
        tasks, chunk = self.split_vector_axis(length)
        body = inner_axes.emit_loops((self.emit_vector_loop(chunk, body),))
        work = k * length * inner_axes.size
        return emit_tasks(tasks.drop_axes(inner_axes.variables), body, work, choices)

    def emit_row_streaming(self, choices: Choices) -> Body:
        """Emit a reduction over the rows of a matrix that reads long contiguous runs of each."""
        reduction = self.reduction
        assert reduction and self.vector_axis is not None
        tasks, chunk = self.split_vector_axis(STREAMING_BLOCK_WIDTH)
        accumulators = reduction.create_accumulators(STREAMING_BLOCK_WIDTH)
        accumulator = accumulators[self.vector_axis - chunk.start]
        init, update, epilogue = (
            refresh_variables((self.emit_vector_loop(chunk, (emit(accumulator),)),))
            for emit in (reduction.emit_init, reduction.emit_update, reduction.emit_epilogue)
        )
        body = (Alloc(accumulators), *init, *self.reduce_axes.emit_loops(update), *epilogue)
        return emit_tasks(tasks, body, self.reduce_axes.size * STREAMING_BLOCK_WIDTH, choices)

    def split_vector_axis(self, length: int) -> tuple[IterationDomain, Range]:
        """Return the axes with chunks of `length` as the vector axis, and one chunk's range."""
        assert self.vector_axis is not None
        axes = self.axes.drop_axes([self.vector_axis])
        chunk, extent = Var("chunk"), self.axes.get_extent(self.vector_axis)
        if get_constant_int(chunk_count := ceildiv(extent, length)) == 1:
            return axes, Range(const(0), extent)
        axes += IterationDomain((chunk,), (chunk_count,))
        return axes, Range(chunk * length, minimum(length, extent - chunk * length))

    def emit_vector_loop(self, chunk: Range, body: Body, **annotations: int) -> For:
        assert self.vector_axis is not None
        var, start, extent = self.vector_axis, chunk.start, chunk.extent
        return For(var, start, extent, body, "vectorized", None, annotations)

    def _emit_element(self) -> Body:
        if self.reduction is None:
            return (store(self.destination, self.value),)
        can_unroll = get_constant_int(self.reduce_axes.size, math.inf) <= 9
        kind = "unroll" if can_unroll else "serial"
        return self.reduction.emit_element(lambda x: self._emit_loops(self.reduce_axes, x, kind))

    def _emit_loops(self, domain: IterationDomain, body: Body, kind: str = "serial") -> Body:
        for var, extent in reversed(domain.move_innermost(self.vector_axis).get_pairs()):
            if var is self.vector_axis:
                body = split_at_guards(loop(var, extent, body, "vectorized"))
            else:
                body = (loop(var, extent, body, kind),)
        return body

    def _find_transposed_axis(self) -> IterationDomain:
        """Return the contiguous axis of an access that has a large stride along the vector axis."""
        assert self.vector_axis is not None
        for access in [*self.accesses, self.destination]:
            stride = get_stride_along(access, self.vector_axis, self.analyzer)
            if stride is None or abs(stride) >= 16:
                for var, extent in self.axes.drop_axes([self.vector_axis]).get_pairs():
                    if get_stride_along(access, var, self.analyzer) == 1:
                        return IterationDomain((var,), (extent,))
        return NO_AXES


def _find_period(nest: LoopNest) -> int | None:
    """Return the period with which the last axis reloads elements, as in the operator `tile`."""
    for item in find(nest.value, Prim):
        if item.op == "floormod" and item.args[:1] == nest.axes.variables[-1:]:
            period, extent = get_constant_int(item.args[1], 0), nest.axes.extents[-1]
            if period >= 8 and get_constant_int(simplify_size(extent % period)) == 0:
                return period
    return None


def emit_split_reduction(nest: LoopNest, destination: Load) -> Body:
    """Emit a parallel reduction to one value, whose chunks do not depend on the thread count."""
    # Dynamic output dimensions are 1 here, which makes the strides of these views constants.
    ones = {size: const(1, size.dtype) for size in nest.axes.extents if isinstance(size, Var)}
    buffers, zeros = tuple(find(nest, Buffer)), dict.fromkeys(nest.axes.variables, const(0))
    roots = buffers, destination, nest.replace(axes=NO_AXES)
    views, destination, nest = substitute(roots, ones | zeros)
    chunk, length, clamped_length = Var("chunk"), Var("length"), Var("clamped_length")
    chunk_count = ceildiv(extent := nest.reduce_axes.extents[0], length)
    partial, final = split_reduction(nest, 1, (chunk, chunk_count), length, clamped_length)
    body = CpuMapping(partial, partial.destination, NO_AXES, partial.axes).emit_serial()
    body = (Bind(clamped_length, minimum(length, extent - chunk * length)), *body)
    return (
        *(Declare(view, x.address()) for x, view in zip(buffers, views) if view is not x),
        Bind(length, ceildiv(REDUCTION_CHUNK_LENGTH, maximum(nest.reduce_axes[1:].size, 1))),
        Alloc(partial.buffer),
        loop(chunk, chunk_count, body, "parallel"),
        *CpuMapping(final, destination, NO_AXES).emit_serial(),
    )
