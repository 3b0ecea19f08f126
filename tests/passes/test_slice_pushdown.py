"""Pushing slices toward the inputs."""

import pytest

from tilery.graph import (
    constant,
)
from tilery.passes.simplify import simplify_module

from .graphs import (
    assert_same_results,
    build_module,
    emit_attention,
    emit_formula,
    f32,
    get_shapes,
    make_layer_norm,
    sample_normal,
)

FIRST_TOKEN = {"axes": [1], "begin": [0], "end": [1]}


@pytest.mark.parametrize(
    "pick",
    [
        lambda b, y: b.call("strided_slice", y, **FIRST_TOKEN),
        lambda b, y: b.call("take", y, constant(-1), axis=1),
        lambda b, y: b.call("take", y, constant([-2]), axis=-2),
    ],
)
def test_only_the_token_that_is_read_is_computed(pick):
    def build_graph(b, x):
        y = b.call("add", emit_attention(b, x), x)
        hidden = ("nn.gelu", ("matmul", make_layer_norm(y), f32(sample_normal(4, 4))))
        return pick(b, emit_formula(b, ("+", ("+", hidden, y), f32(sample_normal(6, 1)))))

    after = simplify_module(before := build_module(build_graph, sample_normal(2, 6, 4)))
    assert get_shapes(after, "matmul") == [(1, 4), (6, 8), (1, 6), (1, 4), (1, 4)]
    assert_same_results(before, after, sample_normal(2, 6, 4))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: ("nn.softmax", x, {"axis": 1}),
        lambda x: ("tril", x),
        lambda x: ("flip", x, {"axis": 1}),
        lambda x: ("cumsum", x, {"axis": 1}),
        lambda x: ("matmul", x, x),
        lambda x: ("expand", x, {"shape": [1, 4, 4]}),
        lambda x: ("conv", x, f32(sample_normal(4, 1, 1)), {"groups": 4}),
    ],
)
def test_slice_is_not_pushed_through_an_operator_on_its_axis(formula):
    def build_graph(b, x):
        return emit_formula(b, ("strided_slice", formula(b.call("exp", x)), FIRST_TOKEN))

    after = simplify_module(before := build_module(build_graph, sample_normal(2, 4, 4)))
    assert get_shapes(after, "exp") == [(4, 4)]
    assert_same_results(before, after, sample_normal(2, 4, 4))
