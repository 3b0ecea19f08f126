"""Register tiles by unroll-and-jam, for reductions whose operands are not packed.

`unroll_and_jam` generates every tile from the scalar statements of a `Reduction`. A planner chooses
the tile's shape and the loops around it: `WindowTile` here, for short windows such as depthwise and
few-channel convolutions and pooling; and `BlockedTile` and `DotTile` for a long K.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilery.arith import Analyzer, is_index
from tilery.base import BOOL, Target
from tilery.ir import (
    Expr,
    Prim,
    Var,
    ceildiv,
    compute_fingerprint,
    const,
    find,
    get_constant_int,
    minimum,
    substitute,
)
from tilery.ir.expr import FLOAT_FUNCTIONS
from tilery.lower.choices import Choices
from tilery.lower.nest.analysis import (
    collect_index_guards,
    collect_loads,
    collect_symbols,
    estimate_size,
    get_exact_stride,
    get_flat_offset,
    get_stride_along,
)
from tilery.lower.nest.loop_nest import IterationDomain, Reduction
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.loops import CpuMapping, emit_tasks
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Evaluate,
    For,
    If,
    Load,
    Stmt,
    store,
)

MIN_WINDOW_MR, _MAX_WINDOW_MR, _MAX_UNROLLED_TAPS, _WINDOW_NC = 4, 8, 8, 512


def unroll_and_jam(
    body: Body,
    iterations: Sequence[Mapping[Any, Expr]],
    intern_condition: Callable[[Expr], Expr] = lambda condition: condition,
) -> Body:
    """Return one copy of `body` for each substitution in `iterations`, fused by statement.

    All copies share each loop, whose range must not vary. They share an `If` where its condition
    is the same node after `intern_condition`, which hoists the guard out of the tile.
    """
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For):
            result += [stmt.replace(body=unroll_and_jam(stmt.body, iterations, intern_condition))]
        elif isinstance(stmt, If):
            groups: dict[Expr, list[Mapping[Any, Expr]]] = {}
            for values in iterations:
                condition = intern_condition(substitute(stmt.condition, values))
                groups.setdefault(condition, []).append(values)
            for condition, group in groups.items():
                jam = partial(unroll_and_jam, iterations=group, intern_condition=intern_condition)
                result.append(If(condition, jam(stmt.then), jam(stmt.otherwise)))
        else:
            result += [substitute(stmt, values) for values in iterations]
    return tuple(result)


def emit_tile_epilogue(
    reduction: Reduction,
    vector_axis: Var,
    axis: Var,
    accumulator: Load,
    rows: Sequence[Mapping[Var, Expr]],
    first_new_row: Expr,
) -> Body:
    """Emit the stores of the `rows` along `axis`, from `first_new_row` on; as a loop if long."""
    stride = get_stride_along(reduction.destination, vector_axis, Analyzer(sizes=True))
    if stride == 1 and not any(x.op in FLOAT_FUNCTIONS for x in find(reduction.epilogue, Prim)):
        epilogue = If(axis >= first_new_row, (reduction.emit_epilogue(accumulator),))
        return unroll_and_jam((epilogue,), rows)
    spilled, start = accumulator.buffer.replace(name="spilled"), rows[0][axis]
    body = (reduction.emit_epilogue(spilled[axis - start]),)
    return (
        Alloc(spilled),
        *unroll_and_jam((store(spilled[accumulator.indices], accumulator),), rows),
        For(axis, first_new_row, start + len(rows) - first_new_row, body),
    )


def _get_structural_key(value: Expr) -> object:
    return compute_fingerprint(value), *find(value, Var), *find(value, Buffer)


@dataclass(frozen=True)
class WindowTile:
    """`mr` adjacent outputs along `axis`, each a vector of `lane_count` lanes.

    They share their loads of the filter, and those of the data where their windows overlap.
    """

    mapping: CpuMapping
    reduction: Reduction
    axis: Var
    mr: int
    lane_count: int
    #: The number of outer reduction axes that remain loops. The others are unrolled.
    loop_count: int

    @staticmethod
    def find_tile(mapping: CpuMapping, target: Target) -> WindowTile | None:
        """Return None if no axis reuses a load, or if a guard varies along the vector axis."""
        reduction, vector_axis = mapping.reduction, mapping.vector_axis
        if not reduction or vector_axis is None or not mapping.vectorizes_outputs:
            return None
        k_axes, symbols = reduction.axes, map(collect_symbols, collect_loads(reduction.body))
        operands = [used for used in symbols if not used.isdisjoint(k_axes.variables)]
        candidates = [
            (var, estimate_size(extent))
            for var, extent in mapping.axes.drop_axes([vector_axis]).get_pairs()
            if estimate_size(extent) >= MIN_WINDOW_MR and any(var not in x for x in operands)
        ]
        conditions = [guard.args[0] for guard in collect_index_guards(reduction.body)]
        if not candidates or vector_axis in collect_symbols(conditions):
            return None
        sizes = (get_constant_int(k_axes[n:].size, math.inf) for n in itertools.count())
        loop_count = next(n for n, size in enumerate(sizes) if size <= _MAX_UNROLLED_TAPS)
        tap_count = max(get_constant_int(k_axes[loop_count:].size, 1), 1)
        (axis, m), n = candidates[-1], mapping.axes.get_extent(vector_axis)
        register_count = target.vector_registers - 1
        native_lanes = target.vector_bits // max(32, reduction.dtype.bits)
        can_double = 2 * (6 + tap_count) <= register_count and estimate_size(n) >= 2 * native_lanes
        max_mr = min(_MAX_WINDOW_MR, register_count // (1 + can_double) - tap_count, m)
        mr = min(range(MIN_WINDOW_MR, max_mr + 1), key=lambda mr: -(-m // mr) * (mr + 2))
        lanes = min(native_lanes * (1 + can_double), max(get_constant_int(n, 2 * native_lanes), 1))
        return WindowTile(mapping, reduction, axis, mr, lanes, loop_count)

    @property
    def extent(self) -> Expr:
        return self.mapping.axes.get_extent(self.axis)

    def emit_loops(self, target: Target, choices: Choices) -> Body:
        """Emit a task for each row of tiles. The last row overlaps, which needs `extent >= mr`."""
        reduction, mr, vector_axis = self.reduction, self.mr, self.mapping.vector_axis
        assert vector_axis is not None
        tile, start, row = Var("tile"), Var("row_start"), Var("row")
        axes, chunk = self.mapping.split_vector_axis(_WINDOW_NC)
        tiles = tile, ceildiv(self.extent, mr)
        pairs = (tiles if pair[0] is self.axis else pair for pair in axes.get_pairs())
        accumulator = reduction.create_accumulators(mr)[row]
        rows = [{row: const(n), self.axis: start + n} for n in range(mr)]
        updates = self._emit_prefetches(collect_loads(reduction.body), start, target)
        updates += self._emit_updates(accumulator, rows, start)
        body: Body = (
            *self._emit_prefetches([reduction.destination], start, target),
            Alloc(accumulator.buffer),
            *unroll_and_jam((reduction.emit_init(accumulator),), rows),
            *reduction.axes[: self.loop_count].emit_loops(updates),
            *emit_tile_epilogue(reduction, vector_axis, self.axis, accumulator, rows, tile * mr),
        )
        body = (
            Bind(start, minimum(tile * mr, self.extent - mr)),
            self.mapping.emit_vector_loop(chunk, body, lanes=self.lane_count),
        )
        work = reduction.axes.size * mr * get_constant_int(chunk.extent, 256) // 2
        return emit_tasks(IterationDomain.from_pairs(pairs), body, work, choices)

    def _emit_prefetches(self, accesses: Sequence[Load], start: Var, target: Target) -> Body:
        """Prefetch the next tile's pixels in order, as the vector loop visits this tile's channels.

        That loop takes a vector from each pixel in turn, which hardware prefetchers do not follow.
        It pays only for tensors that are far larger than L2.
        """
        mapping, channel, taps = self.mapping, self.mapping.vector_axis, self.reduction.axes
        assert channel is not None
        channel_count, result = get_constant_int(mapping.axes.get_extent(channel), 0), []
        origin = {self.axis: start + self.mr, channel: const(0)}
        origin |= taps[self.loop_count :].unravel(const(0))
        for access in (x for x in accesses if all(map(is_index, x.indices))):
            itemsize, element_count = (
                access.dtype.itemsize,
                math.prod(map(estimate_size, access.buffer.shape)),
            )
            if not channel_count or element_count * itemsize <= 4 * target.l2_bytes:
                continue
            strides = [get_exact_stride(access, x, mapping.analyzer) for x in (channel, self.axis)]
            pixel_count = self.mr * next(
                (n for n in (1, 2) if strides == [1, n * channel_count]), 0
            )
            *outer, last = substitute(access.indices, origin)
            for offset in range(0, pixel_count * self.lane_count, CACHE_LINE // itemsize):
                element = access.buffer[*outer, last + channel * pixel_count + offset]
                result.append(Evaluate(T.prefetch(element.address())))
        return tuple(result)

    def _emit_updates(self, accumulator: Load, rows: list[dict[Var, Expr]], start: Var) -> Body:
        """Emit the unrolled taps, so that updates with the same padding test share it."""
        reduction, term = self.reduction, self.reduction.body
        analyzer = (self.mapping.axes + reduction.axes[: self.loop_count]).create_analyzer()
        analyzer.bind(start, 0, self.extent - self.mr)
        interned: dict[object, Expr] = {}

        def intern_index(value: Expr) -> Expr:
            value = analyzer.simplify(value) if is_index(value) else value
            return interned.setdefault(_get_structural_key(value), value)

        condition, terms = const(True, BOOL), [term, term]
        for guard in collect_index_guards(term)[:1]:
            condition, terms = guard.args[0], [substitute(term, {guard: x}) for x in guard.args[1:]]
        operands = term.args if isinstance(term, Prim) and term.op == "mul" else ()
        weights = [x for x in operands if self.axis not in collect_symbols(x)]
        binds, taps, tap_axes = [], [], reduction.axes[self.loop_count :]
        for tap in range(get_constant_int(tap_axes.size, 0)):
            values = dict[Expr, Expr](tap_axes.unravel(const(tap)).items())
            registers = {weight: Var("weight", weight.dtype) for weight in weights}
            binds += [Bind(var, substitute(weight, values)) for weight, var in registers.items()]
            taps.append(values | registers)
        # Updates that load the same data are adjacent, so that it occupies one register briefly.
        loads = [load for load in collect_loads(terms[0]) if self.axis in collect_symbols(load)]
        offset = get_flat_offset(loads[0]) if loads else const(0)
        by_offset: dict[Expr, list[dict[Any, Expr]]] = {}
        for row, values in itertools.product(rows, taps):
            values = values | row
            by_offset.setdefault(intern_index(substitute(offset, values)), []).append(values)
        update = If(condition, *((reduction.emit_update(accumulator, x),) for x in terms))
        iterations = list(itertools.chain(*by_offset.values()))
        return *binds, *unroll_and_jam((update,), iterations, intern_index)
