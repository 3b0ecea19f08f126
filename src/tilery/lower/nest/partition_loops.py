"""Removing index guards from inner loops, by partitioning the loops where a guard changes.

A guard is reduced to its margin, an integer that is non-negative where the guard holds.
`_solve_margin` converts that to a bound on a loop variable, at which a loop is split, peeled or
shortened.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from tilery.arith import Analyzer, is_index
from tilery.base import BOOL, INT64
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Var,
    ceildiv,
    const,
    find,
    get_constant_int,
    if_then_else,
    maximum,
    minimum,
    rewrite,
    substitute,
)
from tilery.lower.nest.analysis import collect_symbols
from tilery.schedule.program import (
    get_loops,
    get_perfect_nest,
    join_conditions,
    split_conjunction,
    walk_paths,
)
from tilery.tensor import Alloc, Axis, Bind, Block, Body, For, If, Load, PrimFunc, Stmt, Store
from tilery.tensor.access import bind_loops, make_size_analyzer, map_bodies, refresh_variables, uses
from tilery.tensor.footprint import infer_index_range

_MAX_TILE_LANES, _MAX_PARTITIONS = 64, 8
#: The most iterations that are peeled to remove a condition, which a mask could implement too.
_MAX_PEELED_ITERATIONS = 8


class _Bound(NamedTuple):
    """`var >= value` if `slope` is positive, and otherwise `var < value`."""

    slope: int
    value: Expr


def _is_range_check(guard: Expr) -> TypeGuard[Prim]:
    return isinstance(guard, Prim) and guard.op in ("lt", "ge") and is_index(guard)


def _get_margin(comparison: Prim) -> Expr:
    """Return an integer that is non-negative exactly where the inequality `comparison` holds."""
    lhs, rhs = comparison.args
    difference = rhs - lhs if comparison.op in ("lt", "le") else lhs - rhs
    return difference - 1 if comparison.op in ("lt", "gt") else difference


def _solve_margin(margin: Expr, var: Var, inner_loops: Sequence[For] = ()) -> _Bound | None:
    """Return the bound on `var` within which `margin >= 0` in all iterations of `inner_loops`."""
    analyzer = bind_loops(Analyzer(), inner_loops)
    if not (form := analyzer.match_linear(margin, var)) or not (slope := get_constant_int(form[0])):
        return None
    if not (offsets := infer_index_range(form[1], inner_loops, analyzer)) or not is_index(
        offsets[0]
    ):
        return None
    value = -offsets[0] if slope > 0 else offsets[0] + 1
    return _Bound(slope, value if abs(slope) == 1 else ceildiv(value, abs(slope)))


def split_at_guards(loop: For) -> Body:
    """Split `loop`, which starts at 0, at each constant `n` in `var < n` or `var >= n`.

    Such guards select the operands of a concatenation.
    """
    points = set()
    for guard in filter(_is_range_check, find(loop.body, Prim)):
        if collect_symbols(guard) == {loop.var}:
            bound = _solve_margin(_get_margin(guard), loop.var)
            if bound and bound.slope == (1 if guard.op == "ge" else -1):
                points.add(get_constant_int(bound.value, 0))
    ends = [minimum(loop.extent, point) for point in sorted(points) if point > 0]
    if not 0 < len(ends) < _MAX_PARTITIONS:
        return (loop,)
    ranges = zip([loop.start, *ends], [*ends, loop.extent])
    partitions = (loop.replace(start=start, extent=end - start) for start, end in ranges)
    return tuple(refresh_variables((partition,))[0] for partition in partitions)


def peel_boundaries(body: Body) -> Body:
    """Peel the first and last iterations of vectorized loops, to remove their clamps and guards."""

    def peel_statement(stmt: Stmt) -> Body:
        if not (isinstance(stmt, For) and stmt.kind == "vectorized"):
            return (map_bodies(stmt, peel_boundaries),)
        variables = [loop.var for loop in find(stmt, For)]
        can_peel = is_index(stmt.start + stmt.extent) and stmt.var.dtype is INT64
        can_peel &= len(set(variables)) == len(variables) and not stmt.annotations
        return _Interior(stmt).emit_loops() if can_peel and _may_be_long(stmt.extent) else (stmt,)

    return tuple(new for stmt in body for new in peel_statement(stmt))


def _may_be_long(iteration_count: Expr) -> bool:
    """Estimate, for speed only: this assumes that all variables are non-negative."""
    return Analyzer(sizes=True).bounds(iteration_count)[1] > _MAX_PEELED_ITERATIONS


class _Interior:
    """The iterations of `loop` from `start` to `end`, in which each clamp and guard is constant."""

    def __init__(self, loop: For) -> None:
        self.loop, self.inner_loops = loop, find(loop.body, For)
        self.loop_end = loop.start + maximum(loop.extent, 0)
        self.start, self.end = loop.start, self.loop_end
        self.bindings: dict[Node, Node] = {}

    def emit_loops(self) -> Body:
        loop = self.loop
        body = rewrite(loop.body, self._fold_guard)
        if self.start is loop.start and self.end is self.loop_end:
            return (loop,)
        start = minimum(self.start, self.loop_end)
        end = maximum(self.end, start)
        return (
            loop.replace(extent=start - loop.start, kind="serial"),
            loop.replace(start=start, extent=end - start, body=body),
            loop.replace(start=end, extent=self.loop_end - end, kind="serial"),
        )

    def _fold_guard(self, item: Node) -> Node | None:
        if isinstance(item, Bind):
            self.bindings[item.var] = substitute(item.value, self.bindings)
        if not (isinstance(item, Prim) and item.op in ("min", "max", "lt", "le", "gt", "ge")):
            return None
        if not is_index(item) or item.args[0].dtype is not INT64:
            return None
        a, b = substitute(item.args, self.bindings)
        if not is_index(a - b) or uses((a, b), [axis.var for axis in find(self.loop, Axis)]):
            return None
        if item.op in ("min", "max"):
            if uses(b, [self.loop.var]):
                a, b, item = b, a, item.replace(args=item.args[::-1])
            margin = b - a if item.op == "min" else a - b
            return item.args[0] if not uses(b, [self.loop.var]) and self._narrow(margin) else None
        margin = _get_margin(item.replace(args=(a, b)))
        for value, value_margin in ((True, margin), (False, -1 - margin)):
            if self._narrow(value_margin, can_mask=True):
                return const(value, BOOL)
        return None

    def _narrow(self, margin: Expr, can_mask: bool = False) -> bool:
        """Restrict the interior to where `margin >= 0`, and return whether that was done."""
        loop, bound = self.loop, _solve_margin(margin, self.loop.var, self.inner_loops)
        if not bound or abs(bound.slope) != 1 or uses(bound.value, [loop.var, *self.bindings]):
            return False
        prefix_length = bound.value - loop.start
        peeled_count = prefix_length if bound.slope > 0 else loop.extent - prefix_length
        if can_mask and _may_be_long(peeled_count):
            return False
        if bound.slope > 0:
            self.start = maximum(self.start, bound.value)
        else:
            self.end = minimum(self.end, bound.value)
        return True


def partition_loops(func: PrimFunc) -> PrimFunc:
    """Test each `where` that a schedule's splits left once per tile, instead of once per element.

    A loop over unrolled or vectorized tiles gets two bodies: one for full tiles, which has no
    guards and so can keep a tile in registers, and one for tails. Any other loop that contains only
    a guarded block gets a smaller extent.
    """
    return func.replace(body=_partition_body(func.body, make_size_analyzer(func.params), False))


def _partition_body(body: Body, analyzer: Analyzer, in_tail: bool) -> Body:
    return tuple(_partition_loop(s, analyzer, in_tail) if isinstance(s, For) else s for s in body)


def _partition_loop(loop: For, analyzer: Analyzer, in_tail: bool) -> Stmt:
    lane_count = get_constant_int(loop.extent, 0)
    if not _is_tile(loop):
        loop = _shorten_loop(loop, analyzer)
    elif loop.kind == "vectorized" and 1 < lane_count <= _MAX_TILE_LANES:
        # One vector, because a tile can stay in registers only if no loop indexes it.
        loop = loop.replace(annotations={"lanes": lane_count} | loop.annotations)
    bind_loops(analyzer, [loop])
    # Of perfectly nested loops, the innermost one over tiles tests for all of them.
    is_tested_inside = any(
        _collect_tile_guards(x, analyzer, x.var) for x in get_perfect_nest(loop)[1:]
    )
    if in_tail or is_tested_inside or not _collect_tile_guards(loop, analyzer, loop.var):
        return loop.replace(body=_partition_body(loop.body, analyzer, in_tail))
    guards = _collect_tile_guards(loop, analyzer)
    unguarded_blocks = {
        block: _remove_guards(block, [guard for owner, guard in guards if owner is block])
        for block, _ in guards
    }
    full_tile = _partition_body(substitute(loop.body, unguarded_blocks), analyzer, False)
    if (is_full := join_conditions(guards.values())) is None:
        return loop.replace(body=full_tile)
    tail = substitute(loop.body, _convert_guards_to_selects(loop.body, analyzer))
    return loop.replace(body=(If(is_full, full_tile, _partition_body(tail, analyzer, True)),))


def _convert_guards_to_selects(body: Body, analyzer: Analyzer) -> dict[Block, Block]:
    """Map each guarded store to a buffer that `body` allocates to a store that needs no mask."""
    local_buffers = {stmt.buffer for stmt in body if isinstance(stmt, Alloc)}
    replacements = {}
    for path in walk_paths(body):
        block = path[-1]
        if not isinstance(block, Block) or block.init or block.where is None:
            continue
        update, *others = block.body or (block,)
        if others or not isinstance(update, Store) or update.buffer not in local_buffers:
            continue
        values = {axis.var: axis.value for axis in block.axes}
        indices = substitute(update.indices, values)
        if update.mask is not None or not all(map(is_index, (*indices, *values.values()))):
            continue
        loops = get_loops(path)
        bind_loops(analyzer, loops)
        if not loops or any(loop.kind not in ("serial", "unroll") for loop in loops[:-1]):
            continue
        forms = (analyzer.match_linear(index, loops[-1].var) for index in indices)
        if loops[-1].kind != "vectorized" or not any(x and get_constant_int(x[0]) for x in forms):
            continue  # Inactive lanes must not store to the addresses of active ones.
        pairs = zip(indices, update.buffer.shape)
        if all(analyzer.can_prove((index >= 0) & (index < size)) for index, size in pairs):
            value = if_then_else(block.where, update.value, Load(update.buffer, update.indices))
            replacements[block] = block.replace(where=None, body=(update.replace(value=value),))
    return replacements


def _is_tile(loop: For) -> bool:
    return loop.kind in ("unroll", "vectorized") and get_constant_int(loop.extent) is not None


def _remove_guards(block: Block, guards: Sequence[Expr]) -> Block:
    return block.replace(
        where=join_conditions(g for g in split_conjunction(block.where) if g not in guards)
    )


def _collect_tile_guards(
    loop: For, analyzer: Analyzer, required_var: Var | None = None
) -> dict[tuple[Block, Expr], Expr]:
    """Map each guard that only tile loops vary within `loop` to its test for a full tile.

    With `required_var`, return only the guards that use it.
    """
    tests: dict[tuple[Block, Expr], Expr] = {}
    for path in walk_paths(loop.body) if not _is_tile(loop) else ():
        block, inner_loops = path[-1], get_loops(path)
        if not isinstance(block, Block) or len(inner_loops) < len(path) - 1:
            continue
        for guard in filter(_is_range_check, split_conjunction(block.where)):
            varying = [inner for inner in inner_loops if uses(guard, [inner.var])]
            is_required = required_var is None or uses(guard, [required_var])
            if not (varying and all(map(_is_tile, varying)) and is_required):
                continue
            if margins := infer_index_range(
                _get_margin(guard), varying, bind_loops(analyzer, varying)
            ):
                if get_constant_int(test := analyzer.simplify(margins[0] >= 0)) != 0:
                    tests[block, guard] = test
    return tests


def _shorten_loop(loop: For, analyzer: Analyzer) -> For:
    """Fold the upper bounds in the guard of the only block in `loop` into its extent."""
    loops = get_perfect_nest(loop)
    block, *others = loops[-1].body or (loop,)
    if others or not isinstance(block, Block) or get_constant_int(loop.start) != 0:
        return loop
    extent, removed = loop.extent, []
    for guard in filter(_is_range_check, split_conjunction(block.where)):
        if guard.op == "lt" and not uses(guard, [inner.var for inner in loops[1:]]):
            if (bound := _solve_margin(_get_margin(guard), loop.var)) and bound.slope < 0:
                extent = analyzer.simplify(minimum(extent, bound.value))
                removed.append(guard)
    if not removed:
        return loop
    body = substitute(loop.body, {block: _remove_guards(block, removed)})
    return loop.replace(extent=extent, body=body)
