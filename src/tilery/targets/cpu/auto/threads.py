"""The fallback's parallelization of independent loops, and of tile calls on whole tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.arith import Analyzer, is_index, is_same_size
from tilery.ir import Expr, Prim, Var, ceildiv, const, find, get_constant_int, maximum, minimum
from tilery.ir.expr import FLOAT_FUNCTIONS
from tilery.lower.nest.independent_loops import (
    collapse_loops,
    collect_independent_loops,
    get_trip_count,
)
from tilery.tensor import (
    Bind,
    Block,
    Body,
    For,
    If,
    Invoke,
    Range,
    Region,
    Stmt,
    Store,
    TileCall,
    While,
    loop,
)
from tilery.tensor.access import get_bodies, map_bodies, uses
from tilery.tensor.formula import build_formula, get_nonunit_axes, map_broadcast_axes
from tilery.tensor.independence import find_carried_dependence

#: The number of scalar operations that amortize one task.
_MIN_TASK_WORK = 1 << 14
#: The estimate of an extent that is unknown before its loop runs.
_TYPICAL_EXTENT = 64


def _is_small(body: Body, limit: int = 2 * _MIN_TASK_WORK) -> bool:
    return (work := get_constant_int(_estimate_work(body))) is not None and work < limit


def _create_task_loop(count: Expr, cost: Expr, multiple: int = 1) -> tuple[Body, For, Range]:
    """Return the bindings, an empty parallel loop and one task's range, for `count` iterations."""
    analyzer, task = Analyzer(), Var("task")
    size = analyzer.simplify(maximum(_MIN_TASK_WORK // maximum(cost * multiple, 1), 1) * multiple)
    chunk = size if get_constant_int(size) is not None else Var("chunk")
    length = const(1) if get_constant_int(chunk) == 1 else minimum(chunk, count - task * chunk)
    binds = (Bind(chunk, size),) if isinstance(chunk, Var) else ()
    return binds, loop(task, ceildiv(count, chunk), (), "parallel"), Range(task * chunk, length)


def parallelize_rows(calls: Sequence[TileCall]) -> Body:
    """Return adjacent `calls` as one parallel loop over blocks of their rows, if that is legal."""
    formulas = [build_formula(call) for call in calls]
    if not all(f.extents and is_same_size(f.extents[0], formulas[0].extents[0]) for f in formulas):
        return tuple(calls)
    inner = ((*f.extents[1:], *f.reduce_extents, const(_estimate_cost(f.value))) for f in formulas)
    count = formulas[0].extents[0]
    cost = sum((math.prod(sizes, start=const(1)) for sizes in inner), const(0))
    if not is_index(count * cost) or _is_small(tuple(calls)):
        return tuple(calls)
    is_vector = get_constant_int(cost) is not None and len(formulas[0].extents) == 1
    binds, tasks, rows = _create_task_loop(count, cost, _TYPICAL_EXTENT if is_vector else 1)

    def slice_rows(call: TileCall, operand: Region | Expr) -> Region | Expr:
        if not isinstance(operand, Region):
            return operand
        dst, ranges = call.operands[0], list(operand.ranges)
        assert isinstance(dst, Region)
        if "axes" in call.config and operand is not dst:
            row_axes = [
                axis for axis in get_nonunit_axes(operand) if axis not in call.config["axes"]
            ][:1]
        else:
            pairs = map_broadcast_axes(operand, dst).items()
            row_axes = [axis for axis, dst_axis in pairs if dst_axis == get_nonunit_axes(dst)[0]]
        for axis in row_axes:
            ranges[axis] = Range(ranges[axis].start + rows.start, rows.extent)
        return Region(operand.buffer, tuple(ranges))

    body = (c.replace(operands=tuple(slice_rows(c, x) for x in c.operands)) for c in calls)
    parallel_loop = tasks.replace(body=tuple(body))
    return tuple(calls) if find_carried_dependence(parallel_loop) else (*binds, parallel_loop)


def mark_parallel(body: Body, outer: Sequence[For] = ()) -> Body:
    """Parallelize the outermost independent loops of each nest that has no parallel loop."""

    def visit_statement(stmt: Stmt) -> Body:
        if isinstance(stmt, For):
            if stmt.kind == "parallel":
                return (_annotate_grain(stmt, _estimate_work(stmt.body, [stmt.var])),)
            if _is_small((stmt,)):
                return (stmt,)
            is_serial = not any(x.kind == "parallel" for x in find(stmt.body, For))
            if is_serial and (loops := collect_independent_loops(stmt, outer, _can_collapse)):
                return _emit_collapsed_loop(loops)
            if stmt.kind == "vectorized":
                return (stmt,)
        inner = (*outer, stmt) if isinstance(stmt, For) else outer
        return (map_bodies(stmt, lambda part: mark_parallel(part, inner)),)

    return tuple(new for stmt in body for new in visit_statement(stmt))


def _can_collapse(loops: list[For], inner: For) -> bool:
    """Return whether `inner` joins `loops` in one parallel loop, to give it enough iterations."""
    if not (is_index(inner.start) and is_index(inner.extent)):
        return False
    if not loops:
        return inner.kind in ("serial", "vectorized")
    if inner.kind != "serial" or loops[-1].kind != "serial":
        return False
    if math.prod(get_constant_int(x.extent, 1) for x in loops) >= _TYPICAL_EXTENT:
        return False
    return not (_is_small((inner,), _MIN_TASK_WORK // 8) or _is_small(inner.body, _TYPICAL_EXTENT))


def _emit_collapsed_loop(loops: list[For]) -> Body:
    """Emit one parallel loop for all of `loops`. A vectorized loop is split into chunks."""
    last, flat_index = loops[-1], Var("flat_index")
    extents = [get_trip_count(x) for x in loops]
    count = math.prod(extents, start=const(1))
    body = collapse_loops(loops, extents, flat_index) + last.body
    collapsed = last.replace(var=flat_index, start=const(0), extent=count, body=body)
    cost = _estimate_work(last.body, [x.var for x in loops])
    if last.kind != "vectorized":
        return (_annotate_grain(collapsed.replace(kind="parallel"), cost),)
    binds, tasks, chunk = _create_task_loop(count, cost, _TYPICAL_EXTENT)
    vector_loop = collapsed.replace(start=chunk.start, extent=chunk.extent)
    return *binds, tasks.replace(body=(vector_loop,))


def _annotate_grain(parallel_loop: For, cost: Expr) -> For:
    """Annotate `parallel_loop` with the number of iterations that amortize a thread."""
    grain = Analyzer().simplify(ceildiv(_MIN_TASK_WORK, maximum(cost, 1)))
    return parallel_loop.replace(annotations={"grain": grain} | parallel_loop.annotations)


def _estimate_work(body: Body, unknown: Sequence[Var] = ()) -> Expr:
    """Estimate the scalar operations of `body`, without using the `unknown` variables."""
    work, inner = const(0), list(unknown)

    def estimate_trip_count(extent: Expr) -> Expr:
        if not is_index(extent):
            return const(_TYPICAL_EXTENT)
        if not uses(extent, inner):
            return maximum(extent.astype("int64"), 0)
        upper_bound = Analyzer().bounds(extent)[1]
        return const(_TYPICAL_EXTENT if math.isinf(upper_bound) else max(upper_bound, 0))

    for stmt in body:
        if isinstance(stmt, For):
            work += estimate_trip_count(stmt.extent) * _estimate_work(stmt.body, [*inner, stmt.var])
        elif isinstance(stmt, Block):
            work += _estimate_work(stmt.body, [*inner, *(axis.var for axis in stmt.axes)])
        elif isinstance(stmt, If | While):
            work += _estimate_work(sum(get_bodies(stmt).values(), ()), inner)
        elif isinstance(stmt, TileCall):
            f = build_formula(stmt)
            extents = map(estimate_trip_count, f.extents + f.reduce_extents)
            work += math.prod(extents, start=const(_estimate_cost(f.value)))
        elif isinstance(stmt, Invoke):
            work += _MIN_TASK_WORK
        elif isinstance(stmt, Store | Bind):
            work += _estimate_cost(stmt.value) - isinstance(stmt, Bind)
            inner += [stmt.var] if isinstance(stmt, Bind) else []
    return work


def _estimate_cost(value: Expr) -> int:
    slow_ops = (*FLOAT_FUNCTIONS, "pow", "div")
    return 1 + 4 * sum(item.op in slow_ops for item in find(value, Prim) if item.dtype.is_float)
