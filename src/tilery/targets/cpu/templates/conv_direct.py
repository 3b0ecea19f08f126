"""Direct convolution to a channels-first result, with vectors along its rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilery.base import FLOAT32, Target
from tilery.ir import (
    Expr,
    Prim,
    Var,
    ceildiv,
    const,
    get_constant_int,
    minimum,
    substitute,
)
from tilery.lower.choices import Choices
from tilery.lower.nest.analysis import (
    collect_loads,
    collect_symbols,
    estimate_size,
    get_exact_stride,
)
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, Reduction
from tilery.lower.windows import find_window_steps
from tilery.targets.cpu.loops import emit_tasks
from tilery.targets.cpu.register_tile import emit_tile_epilogue, unroll_and_jam
from tilery.tensor import Alloc, Bind, Body, Buffer, For, Load, loop, store
from tilery.tensor.access import refresh_variables

_MIN_WIDTH, _MAX_CHUNK_LENGTH, _MAX_UNROLLED_TAPS, _MAX_STRIDE = 16, 512, 7, 8
#: The number of accumulators that hides the latency of an FMA.
_MIN_ACCUMULATORS = 10
#: The multiply-adds per element that amortize copying data that is not channels-first.
_MIN_REUSE_OF_GATHERS = 20


@dataclass(frozen=True)
class DirectConv:
    """Σ `data * weight`, where `data` is indexed by `stride * column + dilation * tap`.

    A task first copies the rows of `data` under one row of the output, with their padding and by
    phase of the stride. So its register tiles, of filters × vectors, need no guard or shuffle.
    """

    #: The axes of the output, other than `column` and `filters`.
    outer_axes: IterationDomain
    filters: IterationDomain
    column: Var
    width: Expr
    reduction: Reduction
    data: Expr
    weight: Expr
    #: Whether `data` is not contiguous along the row, as channels-last data is.
    gathers: bool
    tap: Var
    stride: int
    dilation: int

    @staticmethod
    def find_conv(nest: LoopNest, destination: Load) -> DirectConv | None:
        """Return None unless windows slide along the contiguous axis of the output."""
        reduction, term = nest.get_reduction(destination), nest.reduce_body
        if not (reduction and reduction.op == "add" and reduction.dtype is FLOAT32):
            return None
        k_size = get_constant_int(reduction.axes.size, 0)
        if not (isinstance(term, Prim) and term.op == "mul" and k_size):
            return None
        axes, analyzer = nest.axes.drop_unit_axes(), (nest.axes + reduction.axes).create_analyzer()
        columns = (x for x in axes.variables if get_exact_stride(destination, x, analyzer) == 1)
        if (column := next(columns, None)) is None:
            return None
        weight, data = sorted(term.args, key=lambda x: column in collect_symbols(x))
        filters, width = axes.drop_axes(collect_symbols(data)), axes.get_extent(column)
        if column in collect_symbols(weight) or estimate_size(width) < _MIN_WIDTH:
            return None
        strides = {get_exact_stride(load, column, analyzer) for load in collect_loads(data)}
        if len(filters.variables) != 1 or not get_constant_int(filters.size):
            return None
        for tap in reduction.axes.drop_unit_axes().variables:
            if (steps := find_window_steps(data, column, tap)) and min(steps) == 1:
                reuse = estimate_size(filters.size * reduction.axes.get_extent(tap)) // steps[0]
                gathers = strides - {0} != {steps[0]}
                if steps[0] <= _MAX_STRIDE and (not gathers or reuse >= _MIN_REUSE_OF_GATHERS):
                    outer_axes = nest.axes.drop_axes((column, *filters.variables))
                    operands = reduction, data, weight, gathers
                    return DirectConv(outer_axes, filters, column, width, *operands, tap, *steps)
        return None

    def _choose_tile(self, target: Target) -> tuple[int, int]:
        """Return the filters and the columns of the tile that leaves the fewest FMA slots idle."""
        filter_count, lanes = estimate_size(self.filters.size), target.vector_bits // 32
        row_vectors = -(-get_constant_int(self.width, _MAX_CHUNK_LENGTH) // lanes)

        def estimate_time(shape: tuple[int, int]) -> float:
            def time_tile(vectors: int) -> float:  # An unaligned load takes as long as 1.5 FMAs.
                return max(mr * vectors, mr + 1.5 * vectors, _MIN_ACCUMULATORS) + 0.5

            mr, vector_count = shape
            count, rest = divmod(row_vectors, vector_count)
            row_time = count * time_tile(vector_count) + (time_tile(rest) if rest else 0)
            return math.ceil(filter_count / mr) * row_time

        shapes = [
            (mr, vector_count)
            for mr in range(1, min(filter_count, 8) + 1)
            for vector_count in range(1, 9)
            if (mr + 1) * vector_count + 1 < target.vector_registers
        ]
        mr, vector_count = min(shapes, key=estimate_time)
        return mr, vector_count * lanes

    def emit_loops(self, target: Target, choices: Choices) -> Body:
        """Emit a task for each chunk of each row of the output."""
        (mr, nr), k_axes = self._choose_tile(target), self.reduction.axes
        rows, tap_count = k_axes.drop_axes([self.tap]), estimate_size(k_axes.get_extent(self.tap))
        phase_count, reach = min(self.stride, tap_count), (tap_count - 1) * self.dilation
        max_length = target.l2_bytes // 16 // (estimate_size(rows.size) * phase_count)
        length = max(min(max_length, _MAX_CHUNK_LENGTH) // nr, 1) * nr
        chunk, chunk_count = Var("chunk"), ceildiv(self.width, length)
        start, count = chunk * length, minimum(length, self.width - chunk * length)
        if get_constant_int(chunk_count) == 1:
            start, count, length = const(0), self.width, estimate_size(self.width)
        padded_length = -(-(length + reach // self.stride) // 16) * 16
        copy = Buffer.create("rows", (*rows.extents, phase_count, padded_length), FLOAT32)
        copies: Body = ()
        for phase in range(phase_count):
            index = Var("index")
            value = substitute(self.data, {self.column: start + index, self.tap: const(phase)})
            body: Body = (store(copy[*rows.variables, phase, index], value),)
            copies += (loop(index, count + (reach - phase) // self.stride, body, "vectorized"),)
        offset = self.tap * self.dilation
        element = copy[
            *rows.variables, offset % self.stride, self.column - start + offset // self.stride
        ]
        body = (
            Alloc(copy),
            *refresh_variables(rows.emit_loops(copies)),
            self._emit_tiles(element, mr, nr, start, count),
        )
        tasks = self.outer_axes + IterationDomain((chunk,), (chunk_count,))
        return emit_tasks(tasks, body, k_axes.size * self.filters.size * length // 8, choices)

    def _emit_tiles(self, element: Load, mr: int, nr: int, start: Expr, count: Expr) -> For:
        """Emit all tiles of a chunk. The last tile of filters overlaps the one before it."""
        reduction = replace(self.reduction, body=element * self.weight)
        (axis,), tile, first, row = self.filters.variables, Var("tile"), Var("first"), Var("row")
        accumulator = reduction.create_accumulators(mr)[row]
        rows = [{row: const(n), axis: first + n} for n in range(mr)]
        tap_count = reduction.axes.get_extent(self.tap)
        kind = "unroll" if estimate_size(tap_count) <= _MAX_UNROLLED_TAPS else "serial"
        updates = unroll_and_jam((reduction.emit_update(accumulator),), rows)
        body: Body = (
            Alloc(accumulator.buffer),
            *unroll_and_jam((reduction.emit_init(accumulator),), rows),
            *reduction.axes.drop_axes([self.tap]).emit_loops(
                (loop(self.tap, tap_count, updates, kind),)
            ),
            *emit_tile_epilogue(reduction, self.column, axis, accumulator, rows, tile * mr),
        )
        body = (
            Bind(first, minimum(tile * mr, self.filters.size - mr)),
            For(self.column, start, count, body, "vectorized", None, {"lanes": nr}),
        )
        return loop(tile, ceildiv(self.filters.size, mr), body)
