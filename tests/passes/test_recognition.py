"""Recognizing decomposed norms and activations."""

import numpy as np
import pytest

from .graphs import (
    ROWS,
    SPECIAL,
    emit_formula,
    f32,
    make_layer_norm,
    make_tanh_gelu,
    sample_normal,
    simplify_and_check,
)


def make_fast_gelu(x):
    inner = ("*", ("*", x, 0.7978845608), ("+", 1, ("*", ("*", 0.044715, x), x)))
    return ("*", ("*", 0.5, x), ("+", 1, ("tanh", inner)))


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("nn.gelu", lambda x: ("*", ("*", x, ("+", ("erf", ("/", x, 2**0.5)), 1)), 0.5)),
        ("nn.gelu", lambda x: ("*", ("*", x, 0.5), ("+", 1, ("erf", ("*", x, 0.5**0.5))))),
        ("nn.gelu", lambda x: ("*", x, ("/", ("+", 1, ("erf", ("/", x, 2**0.5))), 2))),
        ("nn.gelu_tanh", make_tanh_gelu),
        ("nn.gelu_tanh", make_fast_gelu),
        ("nn.silu", lambda x: ("*", ("sigmoid", x), x)),
        ("nn.layer_norm", make_layer_norm),
        ("nn.rms_norm", lambda x: ("*", x, ("rsqrt", ("+", ("mean", ("*", x, x), ROWS), 1e-6)))),
        (
            "nn.rms_norm",
            lambda x: ("*", x, ("/", 1, ("sqrt", ("+", 1, ("mean", ("**", x, 2), ROWS))))),
        ),
    ],
)
def test_decomposed_functions_are_recognized(name, formula):
    x = np.concatenate([sample_normal(3, 10) * 3, SPECIAL[None], np.zeros((1, 10), np.float32)])
    assert simplify_and_check(lambda b, x: emit_formula(b, formula(x)), x) == {name: 1}


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: make_tanh_gelu(x, cubic=0.0447),
        lambda x: ("*", ("*", x, 0.5), ("+", 1, ("erf", ("*", ("negative", x), 0.5**0.5)))),
        lambda x: ("*", ("*", x, f32([[[0.5]]])), ("+", 1, ("erf", ("/", x, 2**0.5)))),
        lambda x: make_layer_norm(x, first={"axis": [0], "keepdims": True}),
        lambda x: make_layer_norm(x, second={"axis": [-1], "keepdims": False}),
    ],
)
def test_near_misses_are_not_recognized(formula):
    remaining = simplify_and_check(lambda b, x: emit_formula(b, formula(x)), sample_normal(4, 4))
    assert not remaining.keys() & {"nn.gelu", "nn.gelu_tanh", "nn.layer_norm"}


@pytest.mark.parametrize(
    ("grouped_shape", "result_shape", "is_group_norm"),
    [
        ((-1, 3, 40), (-1, 6, 4, 5), True),
        ((-1, 1, 120), (-1, 6, 4, 5), True),
        ((-1, 4, 30), (-1, 6, 4, 5), False),
        ((1, 3, -1), (-1, 6, 4, 5), False),
        ((-1, 3, 40), (-1, 6, 5, 4), False),
    ],
)
def test_instance_norm_of_flattened_groups(grouped_shape, result_shape, is_group_norm):
    def build_graph(b, x):
        gamma, beta = (f32(row) for row in sample_normal(2, grouped_shape[1]))
        grouped = b.call("reshape", x, shape=grouped_shape)
        norm = b.call("nn.instance_norm", grouped, gamma, beta, channel_axis=1, axes=[2])
        return b.call("reshape", norm, shape=result_shape)

    remaining = simplify_and_check(build_graph, sample_normal(2, 6, 4, 5) + 3)
    assert ("nn.group_norm" in remaining) == is_group_norm == ("nn.instance_norm" not in remaining)
