"""Scheduling a user's tensor function for a CPU: by strategy if it lifts, or by the fallback."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, TypeGuard

from tilery.arith import is_index
from tilery.ir import Expr, Node, Prim, Var, find, get_constant_int, rewrite, substitute
from tilery.lower.bounds import check_bounds
from tilery.lower.choices import Choices, Decision
from tilery.lower.context import CompileContext
from tilery.lower.dispatch import DispatchContext, choose_variant
from tilery.lower.lift import lift_statements
from tilery.lower.nest.partition_loops import partition_loops, peel_boundaries
from tilery.lower.privatize import privatize_buffers
from tilery.targets.cpu.auto.reductions import reduces_rows
from tilery.targets.cpu.auto.scans import vectorize_scans
from tilery.targets.cpu.auto.threads import mark_parallel, parallelize_rows
from tilery.targets.cpu.auto.vectors import canonicalize_reduction, mark_vectorized
from tilery.targets.cpu.kernels import lower_stages
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Load,
    PrimFunc,
    Stmt,
    Store,
    TileCall,
)
from tilery.tensor.access import get_nonempty_condition, make_size_analyzer, uses
from tilery.tensor.compute import Stage
from tilery.tensor.primitives import PRIMITIVES
from tilery.tensor.tiles import defining_loops


def auto_schedule(
    function: PrimFunc, functions: Mapping[str, Any], context: CompileContext, choices: Choices
) -> PrimFunc:
    """Return `function` with bounds checks and, unless it has been scheduled, a schedule.

    `functions` are those of its module. Loops that the user marked keep their kind.
    """
    if function.attrs.get("takes_sizes") or function.attrs.get("routine"):
        # A generated kernel is already scheduled, and accesses the padding of its buffers.
        choices.decisions.append(Decision("as_written"))
        return function
    function = check_bounds(function, functions)
    if function.attrs.get("tirx.is_scheduled"):
        choices.decisions.append(Decision("user_schedule"))
        return partition_loops(rewrite(function, _canonicalize_vector_loop))
    if find(function.body, Declare):
        choices.decisions.append(Decision("as_written"))
        return function
    body = privatize_buffers(_inline_size_bindings(function.body))
    sizes = set(find(function.params, Var))
    checks = tuple(itertools.takewhile(lambda stmt: isinstance(stmt, Assert), body))
    allocs = [s for s in body if isinstance(s, Alloc) and sizes.issuperset(find(s, Var))]
    allocs = [alloc for alloc in allocs if not find(alloc, Load)]
    rest = [stmt for stmt in body[len(checks) :] if stmt not in allocs]
    body = _Scheduler(function, context, choices).schedule_body((*allocs, *rest))
    return function.replace(body=checks + peel_boundaries(body))


def _canonicalize_vector_loop(item: Node) -> Node | None:
    is_vectorized = isinstance(item, For) and item.kind == "vectorized"
    return rewrite(item, canonicalize_reduction) if is_vectorized else None


def _inline_size_bindings(body: Body) -> Body:
    """Inline the index expressions that `body` binds, so that equal sizes compare equal."""
    values: dict[Var, Expr] = {}
    for stmt in body:
        if isinstance(stmt, Bind) and is_index(stmt.value):
            values[stmt.var] = substitute(stmt.value, values)
    rest = tuple(s for s in body if not (isinstance(s, Bind) and s.var in values))
    return substitute(rest, values)


class _Scheduler:
    def __init__(self, function: PrimFunc, context: CompileContext, choices: Choices) -> None:
        self.function, self.context, self.choices = function, context, choices

    def schedule_body(self, body: Body) -> Body:
        """Lower the runs of statements that lift by strategy, and the others by the fallback."""
        result: list[Stmt] = []
        decisions = self.choices.decisions
        for liftable, group in itertools.groupby(body, self.is_liftable):
            run = tuple(group)
            for part in [run] if not liftable or self.lift_run(run, body) else [(s,) for s in run]:
                stages = self.lift_run(part, body) if liftable else None
                should_lift, decision_count = stages and _should_lift(part, stages), len(decisions)
                new = self.emit_stages(stages, part, body) if stages and should_lift else ()
                # A GEMM that is too small to pack stays a call, which the dispatcher explains.
                if not new or (find(part, TileCall) and not find(new, TileCall)):
                    new = self.parallelize_calls(mark_parallel(mark_vectorized(part)))
                    new = vectorize_scans(new)
                    decisions[decision_count:] = [Decision("fallback")] if find(part, For) else []
                result += new
        return tuple(result)

    def is_builtin_call(self, stmt: Stmt) -> TypeGuard[TileCall]:
        """Return whether `stmt` is a tile call that no user's variant takes, so may be split."""
        if not isinstance(stmt, TileCall) or stmt.dispatch is not None:
            return False
        target, policy = self.context.target, self.context.policy
        context = DispatchContext(target, stmt.scope, precision=policy.name)
        return choose_variant(stmt, context)[0].is_builtin

    def parallelize_calls(self, body: Body) -> Body:
        """Parallelize the tile calls outside any loop over their rows."""

        def has_rows(stmt: Stmt) -> bool:
            return self.is_builtin_call(stmt) and not _is_gemm(stmt) and not reduces_rows(stmt)

        result: list[Stmt] = []
        for can_split, run in itertools.groupby(body, has_rows):
            calls = tuple(run)
            result += parallelize_rows(find(calls, TileCall)) if can_split else calls
        return tuple(result)

    def is_liftable(self, stmt: Stmt) -> bool:
        """Return whether `stmt` lifts. A binding does not, as later statements may use it."""
        if isinstance(stmt, Alloc | Bind):
            return isinstance(stmt, Alloc)
        return self.lift_run((stmt,), ()) is not None

    def collect_live_buffers(self, run: Body, body: Body) -> list[Buffer]:
        """Return the buffers that exist before `run`, or are used after it."""
        others = [stmt for stmt in body if stmt not in run]
        local_buffers = {x.buffer for x in find(run, Alloc) if not uses(others, [x.buffer])}
        return [buffer for buffer in find(run, Buffer) if buffer not in local_buffers]

    def lift_run(self, run: Body, body: Body) -> list[Stage] | None:
        live_buffers = self.collect_live_buffers(run, body)
        statements = [s for s in run if not (isinstance(s, Alloc) and s.buffer in live_buffers)]
        plain = tuple(part for stmt in statements for part in self.expand_gemm(stmt))
        return lift_statements(plain, live_buffers, make_size_analyzer(self.function.params))

    def expand_gemm(self, stmt: Stmt) -> Body:
        """Expand a GEMM outside any loop to loops, so that a strategy packs and parallelizes it."""
        return defining_loops(stmt) if self.is_builtin_call(stmt) and _is_gemm(stmt) else (stmt,)

    def emit_stages(self, stages: list[Stage], run: Body, body: Body) -> Body:
        live_buffers = self.collect_live_buffers(run, body)
        allocs = [stmt for stmt in run if isinstance(stmt, Alloc) and stmt.buffer in live_buffers]
        outputs = [stage.buffer for stage in stages if stage.buffer in live_buffers]
        lowered = lower_stages(stages, outputs, self.context, self.choices)
        # A block's `init` does not run if its reduction is empty, but a stage always has a value.
        if get_constant_int(is_nonempty := get_nonempty_condition(run)) != 1:
            lowered = (If(is_nonempty, lowered, tuple(stmt for stmt in run if stmt not in allocs)),)
        return (*allocs, *lowered)


def _is_gemm(call: TileCall) -> bool:
    return PRIMITIVES[call.op].kind == "gemm"


def _should_lift(body: Body, stages: list[Stage]) -> bool:
    """Return whether lifting distributes no loop that the user fused, or exposes a GEMM."""
    if not find(body, For) and not find(body, TileCall):
        return False
    ranks = {sum(get_constant_int(size) != 1 for size in stage.buffer.shape) for stage in stages}
    local_buffers = {alloc.buffer for alloc in find(body, Alloc)} if len(ranks) == 1 else set()
    output_counts = (len({x.buffer for x in find(stmt, Store)} - local_buffers) for stmt in body)
    return all(count <= 1 for count in output_counts) or any(map(_is_contraction, stages))


def _is_contraction(stage: Stage) -> bool:
    """Return whether `stage` sums `a * b`, where each operand has an axis that the other lacks."""
    for term in find(stage.value, Prim) if stage.reduce_op == "add" else ():
        if term.op == "mul":
            a, b = (set(find(operand, Var)) & set(stage.axes) for operand in term.args)
            if a - b and b - a:
                return True
    return False
