"""Placing a block in new loops that cover a bounding box of its axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilery.arith import Analyzer
from tilery.ir import Expr, Var, const, get_constant_int
from tilery.schedule.program import Program, filter_unproved, join_conditions, wrap_in_loops
from tilery.tensor import Axis, Block, Body, For, Range, loop
from tilery.tensor.access import Access, bind_loops, uses
from tilery.tensor.footprint import infer_footprint

_CANDIDATE_EXTENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)


def compute_bounding_box(
    program: Program, group: Sequence[Access], outer: Sequence[For]
) -> tuple[Range, ...]:
    """Return the bounding box of the accesses `group` in one iteration of the loops `outer`."""
    return infer_footprint(group, program.create_analyzer(outer)).ranges


def find_invariant_extent(extent: Expr, outer: Sequence[For], analyzer: Analyzer) -> Expr | None:
    """Return an upper bound of `extent` that is invariant in `outer`, or None."""
    if not uses(extent, [outer_loop.var for outer_loop in outer]):
        return extent
    upper_bound = analyzer.bounds(extent)[1]
    for candidate in _CANDIDATE_EXTENTS:
        if candidate < upper_bound and analyzer.can_prove(extent <= candidate):
            return const(candidate)
    return const(upper_bound) if upper_bound < float("inf") else None


@dataclass(frozen=True)
class PlacedBlock:
    """A block in new loops."""

    loops: list[For]
    block: Block
    #: Whether the loops cover the full range of every axis.
    covers_domain: bool

    def with_conditions(self, conditions: Sequence[Expr]) -> PlacedBlock:
        existing = [] if self.block.where is None else [self.block.where]
        block = self.block.replace(where=join_conditions([*existing, *conditions]))
        return PlacedBlock(self.loops, block, self.covers_domain)

    @property
    def body(self) -> Body:
        return wrap_in_loops(self.loops, (self.block,))


def place_block(
    program: Program,
    block: Block,
    box: Mapping[Axis, Range],
    outer: Sequence[For],
    unit_loops: bool = False,
) -> PlacedBlock:
    """Return `block`, without its `where`, in loops over `box` clipped to its axes' ranges.

    An axis that `box` omits keeps its full range.
    """
    analyzer = program.create_analyzer(outer)
    loops, axes, conditions, covers_domain = [], [], [], True
    for index, axis in enumerate(block.axes):
        full = Range(axis.start, axis.extent)
        interval, end = box.get(axis, full), axis.start + axis.extent
        extent = find_invariant_extent(interval.extent, outer, analyzer)
        interval_end = interval.start + interval.extent
        if not filter_unproved(analyzer, [interval.start <= axis.start, interval_end >= end]):
            interval, extent = full, axis.extent
        start = axis.start if extent is None else interval.start
        extent = axis.extent if extent is None else extent
        covers_domain &= interval is full
        value = start
        if unit_loops or get_constant_int(extent) != 1:
            loops.append(loop(Var(f"ax{index}"), extent, ()))
            value += loops[-1].var
            bind_loops(analyzer, loops[-1:])
        limits = [value >= axis.start, value < end]
        limits += [value >= interval.start, value < interval.start + interval.extent]
        conditions += [] if interval is full else filter_unproved(analyzer, limits)
        axes.append(axis.replace(value=value))
    block = block.replace(axes=tuple(axes), where=join_conditions(conditions))
    return PlacedBlock(loops, block, covers_domain)
