"""Inlining the calls between graph functions."""

from __future__ import annotations

import graphlib

from tilery.base import IRError
from tilery.graph import (
    Binding,
    Builder,
    CallFunction,
    Function,
    MatchCast,
    Operand,
    Value,
    rewrite_bindings,
)
from tilery.ir import IRModule, Node, Var, rewrite
from tilery.passes.traversal import walk_bindings

#: Inlining grows a module exponentially if each function calls the next one twice.
MAX_BINDINGS = 1_000_000


def inline_calls(module: IRModule) -> IRModule:
    """Replace each call of a graph function by its body.

    Arguments and results pass through a `MatchCast`, which defines and checks their sizes.
    """
    graphs = {name: f for name, f in module.functions.items() if isinstance(f, Function)}
    callees = {name: _list_callees(function, graphs) for name, function in graphs.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        cycle = " → ".join(map(repr, reversed(error.args[1])))
        raise IRError(f"Graph functions cannot be recursive: {cycle}.") from None
    callers = [name for name in order if callees[name]]
    if not callers:
        return module

    lengths: dict[str, int] = {}
    for name in order:
        binding_count = sum(1 for _ in walk_bindings(graphs[name].body))
        lengths[name] = binding_count + sum(lengths[callee] for callee in callees[name])
    if sum(lengths[name] for name in callers) > MAX_BINDINGS:
        raise IRError(
            f"With its calls inlined the module has over {MAX_BINDINGS} bindings, most of them "
            f"in {max(lengths, key=lengths.__getitem__)!r}."
        )

    def inline_call(builder: Builder, binding: Binding) -> Operand | None:
        call = binding.operation
        if not isinstance(call, CallFunction) or call.callee not in graphs:
            return None
        callee = rewrite(graphs[call.callee], _refresh_symbol)
        if len(call.args) != len(callee.params):
            count = len(callee.params)
            raise IRError(f"{call.callee!r} takes {count} arguments, but got {len(call.args)}.")
        for param, arg in zip(callee.params, call.args):
            builder.add_binding(Binding(param, MatchCast(arg)))
        for inner in callee.body.iterate_bindings():
            builder.add_binding(inner)
        return builder.add_binding(Binding(binding.value, MatchCast(callee.body.result)))

    for name in callers:
        graphs[name] = rewrite_bindings(graphs[name], inline_call)
    return module.with_functions(graphs)


def _list_callees(function: Function, graphs: dict[str, Function]) -> list[str]:
    calls = (binding.operation for binding in walk_bindings(function.body))
    return [c.callee for c in calls if isinstance(c, CallFunction) and c.callee in graphs]


def _refresh_symbol(item: Node) -> Node | None:
    return item.replace() if isinstance(item, Value | Var) else None
