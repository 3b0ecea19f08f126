"""Preparing a user's tensor function for a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilery.arith import Analyzer
from tilery.base import IRError
from tilery.ir import Node, Var, find, get_constant_int, rewrite, walk
from tilery.lower.bounds import check_bounds
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.fusion import emit_fused_loops
from tilery.lower.lift import lift_to_stages
from tilery.lower.nest.analysis import collect_symbols
from tilery.lower.privatize import privatize_buffers
from tilery.lower.tiles_inline import VariantInstance
from tilery.targets.cuda.bound import legalize_thread_bindings
from tilery.targets.cuda.kernels import lower_kernel
from tilery.targets.cuda.threads import is_bound
from tilery.tensor import Assert, Body, If, Invoke, PrimFunc, Stmt, TileCall
from tilery.tensor.access import get_nonempty_condition, map_bodies
from tilery.tensor.tiles import defining_loops


def auto_schedule(
    func: PrimFunc, functions: Mapping[str, Any], context: CompileContext, choices: Choices
) -> PrimFunc:
    """Return `func` with bounds checks, and lowered as a model's kernels are if it lifts."""
    func = check_bounds(func.replace(body=_inline_calls(func.body, functions, ())), functions)
    body = _expand_unbound_calls(func.body)
    if any(map(is_bound, walk(body))):
        return func.replace(body=legalize_thread_bindings(body))
    sizes = set[Node](find(func.params, Var))
    checks = tuple(s for s in body if isinstance(s, Assert) and collect_symbols(s) <= sizes)
    rest = tuple(stmt for stmt in body if stmt not in checks)
    if not (stages := lift_to_stages(func.replace(body=rest))):
        return func.replace(body=privatize_buffers(body))
    outputs = [stage.buffer for stage in stages if stage.buffer in func.params]
    lowered = emit_fused_loops(
        stages, outputs, lambda kernel: lower_kernel(kernel, context, choices)
    )
    # A block's `init` does not run if its reduction is empty, but a stage always has a value.
    if not get_constant_int(is_nonempty := get_nonempty_condition(rest)):
        lowered = (If(is_nonempty, lowered, rest),)
    return func.replace(body=checks + lowered)


def _inline_calls(body: Body, functions: Mapping[str, Any], callers: Sequence[str]) -> Body:
    def inline_call(item: Node) -> Body | None:
        if not isinstance(item, Invoke):
            return None
        call = TileCall(item.callee, item.args)
        instance = VariantInstance(functions[item.callee], call, Analyzer(), item.callee)
        if instance.summary.returns or item.callee in callers:
            raise IRError(f"A GPU inlines {item.callee!r}, so it cannot return or call itself.")
        return (
            *instance.checks,
            *_inline_calls(instance.inline_body(), functions, (*callers, item.callee)),
        )

    return rewrite(body, inline_call)


def _expand_unbound_calls(body: Body) -> Body:
    """Replace each tile call outside any thread binding by its defining loops."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, TileCall):
            result += defining_loops(stmt)
        else:
            result.append(stmt if is_bound(stmt) else map_bodies(stmt, _expand_unbound_calls))
    return tuple(result)
