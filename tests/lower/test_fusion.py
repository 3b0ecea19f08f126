"""Which operators fuse into one kernel, and that fusion preserves the results."""

import numpy as np
import pytest

import tilery
from tilery.base import Target
from tilery.driver.compilation.pipeline import lower_module
from tilery.graph import Builder, Constant, TupleValue, parameter
from tilery.ir import IRModule, Var

random = np.random.default_rng(0)


def sample_normal(*shape):
    return random.standard_normal(shape, np.float32)


def get_fused_operators(function, *inputs):
    """Check `function` against the interpreter, and return the operators of each kernel."""
    actual, expected = (run(function)(*inputs) for run in (tilery.compile, tilery.interpret))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    calls = lower_module(IRModule({"main": function}), Target.create("cpu"), "float32").calls[
        "main"
    ]
    return [set(call.fused) for call in calls if call.fused]


@pytest.mark.parametrize("batch", [1, Var("batch")])
def test_matmul_fuses_its_epilogue_and_softmax_is_one_kernel(batch):
    x, b = parameter("x", (batch, 9, 40), "float32"), Builder()
    hidden = b.call(
        "add", b.call("matmul", x, Constant(sample_normal(40, 40))), Constant(sample_normal(40))
    )
    result = b.call("nn.softmax", b.call("add", b.call("nn.relu", hidden), x))
    kernels = get_fused_operators(b.function([x], result), sample_normal(1, 9, 40))
    assert kernels == [{"matmul", "add", "relu"}, {"softmax"}]


@pytest.mark.parametrize(("size", "length"), [(Var("length"), 61), (7, 7)])
def test_attention_is_one_kernel_and_keeps_its_mask(size, length):
    b = Builder()
    q, k, v = (parameter(name, (2, size, 3, 16), "float32") for name in "qkv")
    mask = parameter("mask", (2, 1, size, size), "float32")
    hidden = np.where(sample_normal(2, 1, length, length) > 1, np.float32("-inf"), 0)
    hidden[1, 0, 0] = -np.inf  # A row with nothing to attend to is NaN.
    by_head = b.call("permute_dims", b.call("nn.attention", q, k, v, mask), axes=(0, 2, 1, 3))
    function = b.function([q, k, v, mask], by_head)
    inputs = [sample_normal(2, length, 3, 16) for _ in "qkv"]
    assert len(get_fused_operators(function, *inputs, hidden)) == 1


def test_a_value_that_is_also_a_result_is_computed_once():
    x, b = parameter("x", (5, 40), "float32"), Builder()
    hidden = b.call("matmul", x, Constant(sample_normal(40, 40)))
    function = b.function([x], TupleValue((hidden, b.call("exp", hidden))))
    assert get_fused_operators(function, sample_normal(5, 40) / 9) == [{"matmul"}, {"exp"}]


def test_the_parts_of_a_concatenation_are_computed_in_place():
    shape, b = (Var("n"), 12), Builder()
    x, y = (parameter(name, shape, "float32") for name in "xy")
    parts = TupleValue((b.call("exp", x), b.call("multiply", x, y)))
    function = b.function([x, y], b.call("concat", parts, axis=1))
    assert get_fused_operators(function, sample_normal(5, 12), sample_normal(5, 12)) == [
        {"exp", "multiply", "concat"}
    ]
