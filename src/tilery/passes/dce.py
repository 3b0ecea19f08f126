"""Dead code elimination: removing bindings whose results nothing uses."""

from __future__ import annotations

from tilery.graph import (
    Binding,
    BindingBlock,
    Branch,
    CallFunction,
    Function,
    Loop,
    MatchCast,
    ReadSizes,
    Sequence,
    collect_used_values,
)
from tilery.ir import Node, Var, find, walk
from tilery.passes.traversal import create_function_pass, walk_bindings


@create_function_pass
def eliminate_dead_code(function: Function) -> Function:
    """Drop the bindings that no result depends on. A `MatchCast` stays, since it is a check."""
    defining = (ReadSizes, Branch, Loop, CallFunction)
    # Without a binding that defines sizes, there is no need to look into the types.
    follow_sizes = any(isinstance(b.operation, defining) for b in walk_bindings(function.body))
    parameters = set(find(function.params, Var))
    live: set[Node] = set()

    def mark_live(root: object) -> None:
        live.update(collect_used_values(root))
        if follow_sizes:
            live.update(item for item in walk(root) if isinstance(item, Var))

    def is_needed(binding: Binding) -> bool:
        if binding.value in live or isinstance(binding.operation, MatchCast):
            return True
        if not isinstance(binding.operation, defining):
            return False
        return any(var in live and var not in parameters for var in find(binding.value.type, Var))

    def prune_body(body: Sequence) -> Sequence:
        mark_live(body.result)
        blocks = []
        for block in reversed(body.blocks):
            bindings = []
            for binding in filter(is_needed, reversed(block.bindings)):
                if isinstance(old := binding.operation, Branch):
                    mark_live(old.condition)
                    branch = Branch(old.condition, prune_body(old.then), prune_body(old.otherwise))
                    binding = Binding(binding.value, branch)
                elif isinstance(old, Loop):
                    mark_live((old.initial, old.params))
                    binding = Binding(binding.value, old.replace(body=prune_body(old.body)))
                else:
                    mark_live(binding)
                bindings.append(binding)
            if bindings:
                blocks.append(BindingBlock(tuple(reversed(bindings)), block.dataflow))
        return Sequence(tuple(reversed(blocks)), body.result)

    return function.replace(body=prune_body(function.body))
