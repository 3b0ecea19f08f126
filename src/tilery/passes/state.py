"""In-place updates of a function's state.

A scatter means "copy, then write". Its kernel omits the copy and is marked "in_place": its result
must be initialized to its first argument. The caller copies only if that argument is still live.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilery.graph import Branch, CallKernel, Function, Loop, Value, collect_used_values
from tilery.ir import structural_equal
from tilery.lower.kernels import Kernel
from tilery.lower.nest.analysis import collect_loads, collect_symbols
from tilery.ops.loops import emit_fill
from tilery.tensor import Buffer
from tilery.tensor.compute import Program


def strip_initial_copy(kernel: Kernel) -> tuple[Buffer, Program] | None:
    """Return the buffer that `kernel` only copies to its result, and `kernel` without that copy."""
    if not isinstance(kernel, Program) or len(kernel.outputs) != 1:
        return None
    result, first, rest = kernel.outputs[0], kernel.body[:1], kernel.body[1:]
    for load in collect_loads(first)[:1]:
        source = load.buffer
        if structural_equal((source.shape, source.dtype), (result.shape, result.dtype)):
            is_copy = structural_equal(first, emit_fill(result, source.__getitem__))
            if is_copy and source not in collect_symbols(rest):
                return source, kernel.replace(body=rest)
    return None


def find_in_place_calls(graph: Function, functions: Mapping[str, Any]) -> set[Value]:
    """Return the values of the "in_place" calls that are the last use of a version of the state."""
    bindings = list(graph.body.iterate_bindings())
    #: The versions of the state that each value is, or holds.
    versions = {param: {param} for param in graph.state}
    last_use: dict[Value, int] = {}
    candidates: list[tuple[int, Value, Value]] = []
    for index, binding in enumerate(bindings):
        value, operation = binding.value, binding.operation
        used = [version for x in collect_used_values(operation) for version in versions.get(x, ())]
        last_use.update(dict.fromkeys(used, index))
        if isinstance(operation, CallKernel):
            if functions[operation.callee].attrs.get("in_place"):
                source = operation.args[0]
                source_versions = [*versions.get(source, ())] if isinstance(source, Value) else []
                if len(source_versions) == 1 and used.count(source_versions[0]) == 1:
                    versions[value] = {value}
                    candidates.append((index, value, source_versions[0]))
        elif not isinstance(operation, Branch | Loop):
            versions[value] = set(used)
    for value in collect_used_values(graph.body.result):
        last_use.update(dict.fromkeys(versions.get(value, ()), len(bindings)))
    return {value for index, value, source in candidates if last_use[source] == index}
