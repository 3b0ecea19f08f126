"""Inlining the calls of graph functions."""

import pytest

from tilery.base import IRError
from tilery.graph import (
    Builder,
    CallFunction,
    TensorType,
    TupleValue,
    parameter,
)
from tilery.ir import IRModule, Var, const, find
from tilery.passes.simplify import simplify_module

from .graphs import (
    assert_same_results,
    build_module,
    count_operations,
    sample_normal,
)


def build_doubler():
    b, x = Builder(), parameter("x", [Var("m"), 3], "float32")
    return b.function([x], TupleValue((b.call("concat", [x, x]), x)))


def test_calls_are_inlined_and_their_sizes_replaced():
    def build_graph(b, x):
        for _ in range(2):
            grown = TensorType((Var("rows"), const(3)), x.type.dtype)
            pair = b.emit(
                CallFunction("twice", (x,)), TupleValue((x, x)).type.replace(fields=(grown, x.type))
            )
            x = b.get_item(pair, 0)
        return b.call("reshape", x, shape=[3, x.type.shape[0]])

    before = build_module(build_graph, sample_normal(2, 3)).with_functions(
        {"twice": build_doubler()}
    )
    after = simplify_module(before)
    assert count_operations(after) == {"concat": 2, "reshape": 1}
    assert [var.name for var in find(after["main"], Var)] == ["n"]
    assert_same_results(before, after, sample_normal(5, 3))


def build_caller(callee, times=1):
    b, x = Builder(), parameter("x", [2], "float32")
    y = x
    for _ in range(times):
        y = b.emit(CallFunction(callee, (y,)), x.type)
    return b.function([x], y)


def test_recursion_is_rejected():
    with pytest.raises(IRError, match=r"recursive: .*'f' → 'g'"):
        simplify_module(IRModule({"f": build_caller("g"), "g": build_caller("f")}))


def test_exponential_inlining_is_rejected():
    functions = {f"f{i}": build_caller(f"f{i + 1}", 2) for i in range(60)} | {
        "f60": build_caller("", 0)
    }
    with pytest.raises(IRError, match="over 1000000 bindings"):
        simplify_module(IRModule(functions))
