"""Replacing every tile call by the function that its variant returns."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilery.arith import is_index
from tilery.base import IRError, Target
from tilery.ir import IRModule, compute_fingerprint
from tilery.lower.dispatch import DispatchContext, Report, dispatch_with_report
from tilery.lower.tiles_fusion import TileFusion
from tilery.lower.tiles_inline import VariantInstance
from tilery.tensor import Bind, Block, Body, Buffer, For, If, Invoke, PrimFunc, Stmt, TileCall
from tilery.tensor.access import get_bodies, make_size_analyzer, map_bodies
from tilery.tensor.tiles import isolate_operands

_MAX_DISPATCH_DEPTH = 24


def lower_tiles(
    module: IRModule,
    target: Target,
    precision: str = "float32",
    constants: Mapping[Buffer, np.ndarray] | None = None,
) -> tuple[IRModule, list[Report]]:
    """Return `module` without tile calls, and the report of each dispatch.

    A variant's function is inlined, unless it has the attribute "noinline": then it is added to the
    module, once, under its attribute "name". So is a shared microkernel, which also calls no other
    function of the module, and so can be compiled separately.
    """
    context = DispatchContext(target, in_loop=False, precision=precision, constants=constants or {})
    lowering = _TileLowering(dict(module.functions), context)
    for name, func in module.functions.items():
        if isinstance(func, PrimFunc):
            lowering.functions[name] = lowering.lower_function(name, func)
    return module.replace(functions=lowering.functions), lowering.reports


@functools.lru_cache(64)
def get_microkernel_symbol(func: PrimFunc) -> str:
    """Return a symbol that identifies the shared microkernel `func` in any process."""
    return f"{func.attrs['name']}.{compute_fingerprint(func)}"


def has_tile_calls(body: Body) -> bool:
    return any(
        isinstance(s, TileCall) or any(map(has_tile_calls, get_bodies(s).values())) for s in body
    )


class _TileLowering:
    def __init__(self, functions: dict[str, Any], context: DispatchContext) -> None:
        self.functions, self.context = functions, context
        self.reports: list[Report] = []
        #: The names of the functions that were added, by object and by fingerprint.
        self.names: dict[PrimFunc | str, str] = {}
        self.depth = 0

    def lower_function(self, name: str, func: PrimFunc) -> PrimFunc:
        if not has_tile_calls(func.body):
            return func
        first, fusion = len(self.reports), TileFusion(func)
        context = replace(self.context, analyzer=make_size_analyzer(func.params))
        body = fusion.remove_dead_buffers(self.lower_body(func.body, context, fusion))
        for report in self.reports[first:]:
            report.function = report.function or name
        return func.replace(body=body)

    def lower_body(self, body: Body, context: DispatchContext, fusion: TileFusion) -> Body:
        lowered: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, TileCall):
                copies, call = isolate_operands(stmt, context.analyzer)
                lowered += self.lower_body(copies, context, fusion)
                lowered += self.lower_call(call, context, fusion)
            elif isinstance(stmt, Bind) and stmt.var.dtype.kind == "int" and is_index(stmt.value):
                context.analyzer.bind(stmt.var, stmt.value, stmt.value)
                lowered.append(stmt)
            else:
                has_calls = any(map(has_tile_calls, get_bodies(stmt).values()))
                lowered.append(self.lower_compound(stmt, context, fusion) if has_calls else stmt)
        return fusion.fuse_loops(lowered, context.analyzer)

    def lower_compound(self, stmt: Stmt, context: DispatchContext, fusion: TileFusion) -> Stmt:
        analyzer = context.analyzer
        if isinstance(stmt, If) and is_index(stmt.condition):
            arms = []
            for holds, arm in ((True, stmt.then), (False, stmt.otherwise)):
                with analyzer.assume_condition(stmt.condition, holds):
                    arms.append(self.lower_body(arm, context, fusion))
            return If(stmt.condition, *arms)
        if isinstance(stmt, For):
            last = stmt.start + stmt.extent - 1
            analyzer.bind(stmt.var, *(x if is_index(x) else None for x in (stmt.start, last)))
            context = replace(context, in_loop=True)
            if stmt.thread is not None:
                context = replace(context, launch={**context.launch, stmt.thread: stmt.extent})
        for axis in stmt.axes if isinstance(stmt, Block) else ():
            if is_index(axis.value):
                analyzer.bind(axis.var, axis.value, axis.value)
        return map_bodies(stmt, lambda inner: self.lower_body(inner, context, fusion))

    def lower_call(self, call: TileCall, context: DispatchContext, fusion: TileFusion) -> Body:
        if self.depth >= _MAX_DISPATCH_DEPTH:
            raise IRError(f"Variants of Tx.{call.op} nest over {_MAX_DISPATCH_DEPTH} levels deep.")
        is_same_scope = call.scope == context.scope
        call_context = context if is_same_scope else replace(context, scope=call.scope)
        func, report = dispatch_with_report(call, call_context)
        self.reports.append(report)
        assert report.chosen is not None
        instance = VariantInstance(func, call, context.analyzer, report.chosen.name)
        self.depth += 1
        try:
            if instance.is_outlined:
                closed, args = instance.create_closure()
                return (*instance.checks, Invoke(self.add_function(closed, call), args))
            body = instance.inline_body()
            fusion.add_candidates(func, body)
            body = self.lower_body(body, context, fusion) if has_tile_calls(body) else body
            return (*instance.checks, *body)
        finally:
            self.depth -= 1

    def add_function(self, func: PrimFunc, call: TileCall) -> str:
        if func not in self.names:
            key = (
                get_microkernel_symbol(func)
                if func.attrs.get("routine")
                else compute_fingerprint(func)
            )
            if key not in self.names:
                stem = func.attrs.get("name", call.op)
                names = (f"{stem}_{count}" if count else stem for count in itertools.count())
                name = next(name for name in names if name not in self.functions)
                self.functions[name] = None
                self.functions[name] = self.lower_function(name, func)
                self.names[key] = name
            self.names[func] = self.names[key]
        return self.names[func]
