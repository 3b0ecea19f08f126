"""Building small graphs, and comparing their results before and after the graph passes."""

import math
from collections import Counter

import numpy as np

from tilery.graph import (
    Builder,
    Call,
    TupleValue,
    constant,
    parameter,
)
from tilery.graph.interpreter import interpret
from tilery.ir import IRModule, Var
from tilery.passes.simplify import simplify_module
from tilery.passes.traversal import walk_bindings

SPECIAL = np.array([0.0, -0.0, 1, -1, 0.3, -2.5, 7, np.inf, -np.inf, np.nan], np.float32)


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def f32(value):
    return constant(value, "float32")


def build_module(build_graph, *inputs):
    """Return the module of `build_graph(builder, *params)`. Each input's first size is dynamic."""
    b, n = Builder(), Var("n")
    params = [parameter(f"x{i}", (n, *x.shape[1:]), x.dtype.name) for i, x in enumerate(inputs)]
    result = build_graph(b, *params)
    result = TupleValue(tuple(result)) if isinstance(result, list) else result
    return IRModule({"main": b.function(params, result)})


def count_operations(module):
    matches = (binding.operation for binding in walk_bindings(module["main"].body))
    return Counter(op.op if isinstance(op, Call) else type(op).__name__ for op in matches)


def assert_same_results(before, after, *inputs, signs=False):
    expected, actual = (interpret(module)(*inputs) for module in (before, after))
    for a, b in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5, strict=True)
        if signs:
            np.testing.assert_array_equal(np.signbit(a[a == a]), np.signbit(b[b == b]))


def simplify_and_check(build_graph, *inputs, signs=False):
    """Check that simplification preserves the results, and count the remaining operations."""
    before = build_module(build_graph, *inputs)
    after = simplify_module(before)
    assert_same_results(before, after, *inputs, signs=signs)
    return count_operations(after)


def emit_formula(b, formula):
    """Emit nested tuples as calls, with numbers as float32 constants."""
    if isinstance(formula, int | float):
        return f32(formula)
    if not isinstance(formula, tuple):
        return formula
    op, *args = formula
    attrs = args.pop() if isinstance(args[-1], dict) else {}
    name = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "power"}.get(op, op)
    return b.call(name, *(emit_formula(b, arg) for arg in args), **attrs)


ROWS = {"axis": [-1], "keepdims": True}
SLOPE = math.sqrt(2 / math.pi)


def make_tanh_gelu(x, cubic=0.044715):
    return (
        "*",
        ("*", 0.5, x),
        ("+", 1, ("tanh", ("*", SLOPE, ("+", x, ("*", cubic, ("**", x, 3)))))),
    )


def emit_batch_norm(b, x, axis=1, variance=None, **attrs):
    count = x.type.shape[axis].value
    gamma, beta, mean, variances = (sample_normal(count, seed=seed) for seed in range(4))
    variances = np.abs(variances) if variance is None else np.full(count, variance)
    statistics = map(f32, (gamma, beta, mean, variances))
    attrs = {"training": False} | attrs
    return b.get_item(b.call("nn.batch_norm", x, *statistics, axis=axis, **attrs), 0)


def get_shapes(module, op):
    """Return the result shapes of the calls of `op`, without their first, dynamic dimension."""
    matches = (
        b for b in walk_bindings(module["main"].body) if getattr(b.operation, "op", "") == op
    )
    return [tuple(size.value for size in b.value.type.shape[1:]) for b in matches]


def emit_attention(b, x):
    """Emit attention with the scales, the empty mask and the guard of PyTorch's exporter."""
    q, k, v = (("matmul", x, f32(sample_normal(4, 4, seed=seed))) for seed in range(3))
    scores = ("matmul", ("*", q, 0.7), ("*", ("permute_dims", k, {"axes": [0, 2, 1]}), 0.7))
    weights = emit_formula(b, ("nn.softmax", ("+", ("/", scores, 3), 0.0)))
    return emit_formula(b, ("matmul", ("where", ("isnan", weights), 0.0, weights), v))


def make_layer_norm(x, first=ROWS, second=ROWS):
    centered = ("-", x, ("mean", x, first))
    return ("/", centered, ("sqrt", ("+", ("mean", ("**", centered, 2), second), 1e-5)))
