"""The target-independent half of the fallback scheduler, for statements that cannot be lifted."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery.base import INT64
from tilery.ir import Expr, maximum
from tilery.schedule.program import get_perfect_nest
from tilery.tensor import Bind, Body, For, Stmt, unravel
from tilery.tensor.access import uses
from tilery.tensor.independence import find_carried_dependence


def collect_independent_loops(
    root: Stmt,
    outer_loops: Sequence[For],
    can_append: Callable[[list[For], For], bool],
    is_declared_independent: Callable[[For], bool] | None = None,
) -> list[For]:
    """Return the rectangular perfect nest from `root` on whose iterations may all run at once.

    The target's `can_append(loops, loop)` may end the nest earlier.
    """
    loops: list[For] = []
    for loop in get_perfect_nest(root) if isinstance(root, For) else ():
        if not can_append(loops, loop) or uses((loop.start, loop.extent), [x.var for x in loops]):
            break
        is_declared = is_declared_independent and is_declared_independent(loop)
        if not is_declared and find_carried_dependence(loop, (*outer_loops, *loops)):
            break
        loops.append(loop)
    return loops


def get_trip_count(loop: For) -> Expr:
    return maximum(loop.extent.astype(INT64), 0)


def collapse_loops(loops: Sequence[For], trip_counts: Sequence[Expr], flat_index: Expr) -> Body:
    """Bind the variables of `loops` to their values in the iteration `flat_index`."""
    pairs = zip(loops, unravel(flat_index, trip_counts))
    return tuple(Bind(x.var, (x.start + index).astype(x.var.dtype)) for x, index in pairs)
