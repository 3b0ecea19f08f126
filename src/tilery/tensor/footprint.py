"""Bounds inference: the ranges that indices cover over their loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilery.arith import Analyzer
from tilery.ir import Expr, Prim, const, find, fold, maximum, minimum
from tilery.tensor.access import Access, bind_loops, uses
from tilery.tensor.buffer import Load, Range, Region
from tilery.tensor.stmt import For


def infer_index_range(
    index: Expr, loops: Sequence[For], analyzer: Analyzer
) -> tuple[Expr, Expr] | None:
    """Return inclusive bounds of `index` over `loops` in terms of other variables, or None.

    `analyzer` must know the ranges of `loops`. The bounds hold if no loop is empty.
    """
    ends = [analyzer.simplify(index)] * 2
    for loop in reversed(loops):
        for side in (0, 1):
            if (end := _find_extremum(ends[side], loop, bool(side), analyzer)) is None:
                return None
            ends[side] = analyzer.simplify(end)
    return ends[0], ends[1]


def _find_extremum(value: Expr, loop: For, is_max: bool, analyzer: Analyzer) -> Expr | None:
    if not uses(value, [loop.var]):
        return value
    if form := analyzer.match_linear(value, loop.var):
        stride, base = form
        ends = [base + stride * loop.start, base + stride * (loop.start + loop.extent - 1)]
        if analyzer.can_prove(stride >= 0):
            return ends[is_max]
        return (maximum if is_max else minimum)(*ends)
    if not isinstance(value, Prim) or len(value.args) != 2:
        return None
    op, (a, b) = value.op, value.args
    if op == "mul" and uses(b, [loop.var]):
        a, b = b, a
    if op in ("add", "sub", "min", "max"):
        lhs = _find_extremum(a, loop, is_max, analyzer)
        rhs = _find_extremum(b, loop, is_max != (op == "sub"), analyzer)
        if lhs is None or rhs is None:
            is_bounded_by_either = op == ("min" if is_max else "max")
            return (rhs if lhs is None else lhs) if is_bounded_by_either else None
        return fold(op, lhs, rhs)
    if op not in ("mul", "floordiv", "floormod") or uses(b, [loop.var]):
        return None
    is_increasing = analyzer.can_prove(b >= 0)
    if op == "floormod":
        return (b - 1 if is_max else const(0)) if is_increasing else None
    lhs = _find_extremum(a, loop, is_max == is_increasing, analyzer)
    if lhs is None or not (is_increasing or analyzer.can_prove(b <= 0)):
        return None
    return fold(op, lhs, b)


def infer_footprint(group: Sequence[Access], analyzer: Analyzer) -> Region:
    """Return the bounding region of `group`, accesses of one buffer, over their `loops`.

    Conditions are ignored, so the region may exceed the buffer. The loops are bound in
    `analyzer`.
    """
    buffer, ranges = group[0].buffer, []
    for axis, size in enumerate(buffer.shape):
        ends = []
        for access in group:
            bind_loops(analyzer, access.loops)
            bounds = infer_index_range(access.indices[axis], access.loops, analyzer)
            ends.append((const(0), size - 1) if bounds is None or find(bounds, Load) else bounds)
        low, high = map(functools.reduce, (minimum, maximum), zip(*ends))
        ranges.append(Range(analyzer.simplify(low), analyzer.simplify(high - low + 1)))
    return Region(buffer, tuple(ranges))
