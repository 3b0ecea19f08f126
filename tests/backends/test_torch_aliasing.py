"""Mutation and aliasing through `torch.compile`, compared with eager PyTorch."""

import random

import pytest
import torch
from torch.testing import assert_close

import tilery
from tilery.backends.torch.aliasing import OverlapGuard


def add_then_multiply(a, b):
    a.add_(10)
    return a * b


def split_disjoint(base):
    return base[:5].clone(), base[5:10].clone()


ARGUMENT_LAYOUTS = [
    split_disjoint,
    lambda base: (base[:5], base[3:8]),
    lambda base: (base[4:9], base[:5]),
    lambda base: (base[:5], base[5:10]),
    lambda base: (base[:5], torch.from_numpy(base.numpy()[2:7])),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first_index", [0, 1, 3, 4])
def test_inputs_may_overlap_differently_than_when_traced(first_index, dynamic, log_messages):
    optimized = torch.compile(add_then_multiply, backend="tilery", dynamic=dynamic)
    for make_args in [ARGUMENT_LAYOUTS[first_index], *ARGUMENT_LAYOUTS]:
        actual_base, expected_base = torch.arange(12.0), torch.arange(12.0)
        assert_close(
            optimized(*make_args(actual_base)), add_then_multiply(*make_args(expected_base))
        )
        assert_close(actual_base, expected_base)
    assert log_messages
    assert all("overlaps" in line for line in log_messages)


def test_overlapping_inputs_may_differ_in_dtype():
    actual, expected = torch.arange(4), torch.arange(4)
    optimized = torch.compile(add_then_multiply, backend="tilery")
    assert_close(
        optimized(actual[:2], actual.view(torch.int32)[:2]),
        add_then_multiply(expected[:2], expected.view(torch.int32)[:2]),
    )


def test_interleaved_inputs_stay_compiled(compiled_models, log_messages):
    actual, expected = torch.arange(12.0), torch.arange(12.0)
    optimized = torch.compile(add_then_multiply, backend="tilery")
    optimized(torch.ones(12)[::2], torch.ones(12)[::2])
    assert_close(
        optimized(actual[::2], actual[1::2]), add_then_multiply(expected[::2], expected[1::2])
    )
    assert_close(actual, expected)
    assert len(compiled_models) == 1
    assert not log_messages


def test_mutated_input_may_alias_a_weight():
    def add_then_apply(layer, x):
        return layer(x.add_(1))

    actual_layer, expected_layer = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    expected_layer.load_state_dict(actual_layer.state_dict())
    optimized = torch.compile(add_then_apply, backend="tilery")
    optimized(actual_layer, torch.ones(4))
    assert_close(
        optimized(actual_layer, actual_layer.weight.data[1]),
        add_then_apply(expected_layer, expected_layer.weight.data[1]),
    )


def test_overlap_guard_agrees_with_enumerated_addresses():
    generator, base = random.Random(0), torch.arange(120)
    outcomes = set()
    for _ in range(300):
        graph, args = torch.fx.Graph(), []
        for index in range(4):
            shape = [generator.randrange(4) for _ in range(2)]
            strides = [generator.randrange(9) for _ in range(2)]
            args.append(base.as_strided(shape, strides, generator.randrange(30)))
            graph.placeholder(f"x{index}").meta["val"] = args[-1]
        graph.output(())
        guard = OverlapGuard(torch.fx.GraphModule({}, graph), {next(iter(graph.nodes))})
        mutated, *others = (set(x.flatten().tolist()) for x in args)
        expected = any(mutated & other for other in others)
        assert guard.has_overlap(args) == expected
        outcomes.add(expected)
    assert outcomes == {False, True}


def test_input_mutation_increments_the_autograd_version(compiled_models):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    with torch.enable_grad():
        loss = (weight * x).sum()
    torch.compile(lambda x: x.mul_(2).sum(), backend="tilery")(x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert len(compiled_models) == 1


def return_repeated(x):
    y = x + 1
    return y, y, x + 1, y.view(-1), y.expand(2, 3, 4)


ALIASING_FUNCTIONS = {
    "mutated input": lambda x: (x.add_(1), x[1], x * 1),
    "mutated view": lambda x: (x[1:].mul_(2), x.t()),
    "no-op conversions": lambda x: (x.contiguous(), x.float(), x.clone(), x + 0, x.detach()),
    "idle dropout": lambda x: (torch.dropout(x, 0.5, False), x.exp()),
    "repeated": return_repeated,
    "split": lambda x: (x * 2).chunk(2, 1),
    "constants": lambda x: (torch.zeros(3), torch.zeros(3), torch.tensor([1.0, 2.0]), x + 1),
    "metadata": lambda x: (x.t_(), x * 2),
}


@pytest.mark.parametrize("name", ALIASING_FUNCTIONS)
def test_writes_to_results_reach_the_same_tensors_as_in_eager(name):
    function = ALIASING_FUNCTIONS[name]

    def trace_writes(callee):
        x = torch.arange(12.0).view(3, 4)
        tensors, states = [x, *callee(x)], []
        for tensor in tensors:
            tensor[(0,) * tensor.ndim] += 100
            states.append([other.clone() for other in tensors])
        return states

    optimized = torch.compile(function, backend="tilery")
    for _ in range(2):
        assert_close(trace_writes(optimized), trace_writes(function))


class Doubler(torch.nn.Module):
    def forward(self, x):
        return x.mul_(2).sum()


def test_exported_program_increments_the_autograd_version():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    with torch.enable_grad():
        loss = (weight * x).sum()
    tilery.compile(torch.export.export(Doubler(), (torch.ones(3),)))(x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
