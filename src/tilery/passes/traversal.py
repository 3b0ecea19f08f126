"""Helpers that the graph passes share."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from tilery.arith import is_same_shape
from tilery.graph import (
    Binding,
    Branch,
    Builder,
    Call,
    Constant,
    Function,
    Loop,
    Operand,
    Sequence,
    TensorType,
    Type,
    Value,
    collect_used_values,
    get_tensor_type,
    rewrite_bindings,
)
from tilery.ir import IRModule

type Pass = Callable[[IRModule], IRModule]
#: Takes a call and its result type, and returns the call's replacement, or None to keep it.
type CallRule = Callable[[Builder, Call, TensorType], Operand | None]


def create_function_pass(transform: Callable[[Function], Function]) -> Pass:
    """Return the pass that applies `transform` to every graph function of a module."""

    @functools.wraps(transform)
    def run_pass(module: IRModule) -> IRModule:
        graphs = {name: f for name, f in module.functions.items() if isinstance(f, Function)}
        return module.with_functions({name: transform(f) for name, f in graphs.items()})

    return run_pass


def create_call_pass(rules: Mapping[str, CallRule]) -> Pass:
    """Return the pass that rewrites each call with a tensor result by its operator's rule."""

    def apply_rule(builder: Builder, binding: Binding) -> Operand | None:
        call, result_type = binding.operation, binding.value.type
        if isinstance(call, Call) and call.op in rules and isinstance(result_type, TensorType):
            return rules[call.op](builder, call, result_type)
        return None

    return create_function_pass(lambda function: rewrite_bindings(function, apply_rule))


def walk_bindings(body: Sequence) -> Iterator[Binding]:
    """Yield the bindings of `body` in order, with those in a branch or loop before its own."""
    for binding in body.iterate_bindings():
        if isinstance(binding.operation, Branch):
            yield from walk_bindings(binding.operation.then)
            yield from walk_bindings(binding.operation.otherwise)
        elif isinstance(binding.operation, Loop):
            yield from walk_bindings(binding.operation.body)
        yield binding


def count_uses(function: Function) -> Counter[Value | Constant]:
    """Count the uses of each value, and the uses of each constant as the operand of a call."""
    uses = Counter[Value | Constant](collect_used_values(function.body))
    for binding in walk_bindings(function.body):
        if isinstance(binding.operation, Call):
            uses.update(arg for arg in binding.operation.args if isinstance(arg, Constant))
    return uses


def get_operands(call: Call) -> list[Operand]:
    """Return the operands of `call` that are not None."""
    return [arg for arg in call.args if arg is not None]


def has_type(x: Operand, expected: Type) -> bool:
    """Return whether `x` is a tensor that provably has the type `expected`."""
    actual = get_tensor_type(x)
    if not isinstance(expected, TensorType):
        return False
    return actual.dtype is expected.dtype and is_same_shape(actual.shape, expected.shape)
