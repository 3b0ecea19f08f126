"""Folding batch norms, scales and padding into convolutions and linear layers."""

import pytest

from tilery.graph import (
    Constant,
)
from tilery.ir import find
from tilery.passes.simplify import simplify_module

from .graphs import (
    assert_same_results,
    build_module,
    emit_batch_norm,
    f32,
    sample_normal,
    simplify_and_check,
)


@pytest.mark.parametrize(
    ("op", "weight", "groups"),
    [
        ("conv", (6, 4, 3, 3), 1),
        ("nn.conv2d", (6, 2, 3, 3), 2),
        ("conv_transpose", (4, 6, 2, 2), 1),
        ("conv_transpose", (4, 3, 2, 2), 2),
    ],
)
def test_batch_norm_and_scales_fold_into_a_convolution(op, weight, groups):
    def build_graph(b, x):
        y = b.call(op, x, f32(sample_normal(*weight)), groups=groups)
        y = emit_batch_norm(b, b.call("add", y, f32(sample_normal(6, 1, 1))))
        return b.call("divide", b.call("multiply", f32(sample_normal(1, 6, 1, 1)), y), f32(3))

    assert simplify_and_check(build_graph, sample_normal(2, 4, 6, 6)) == {
        op.replace("nn.conv2d", "conv"): 1,
        "add": 1,
    }


def test_batch_norm_folds_into_a_linear_layer():
    def build_graph(b, x):
        return emit_batch_norm(
            b, b.call("linear", x, f32(sample_normal(5, 4)), f32(sample_normal(5)))
        )

    assert simplify_and_check(build_graph, sample_normal(3, 4)) == {"matmul": 1, "add": 1}


@pytest.mark.parametrize(
    "after",
    [
        lambda b, y: [emit_batch_norm(b, y), y],
        lambda b, y: emit_batch_norm(b, y, training=True),
        lambda b, y: emit_batch_norm(b, y, axis=2),
        lambda b, y: emit_batch_norm(b, y, variance=0, epsilon=0.0),
        lambda b, y: b.call("multiply", y, f32(sample_normal(4))),
        lambda b, y: b.call("multiply", y, f32(3e38)),
        lambda b, y: b.call("multiply", y, f32(1e-44)),
        lambda b, y: b.call("divide", f32(sample_normal(4, 1)), y),
    ],
)
def test_scales_that_must_not_fold(after):
    weight = f32(sample_normal(4, 4, 1) * 4)
    before = build_module(lambda b, x: after(b, b.call("conv", x, weight)), sample_normal(2, 4, 4))
    assert weight in find(simplify_module(before), Constant)
    assert_same_results(before, simplify_module(before), sample_normal(2, 4, 4))


def test_unfolded_batch_norm_is_decomposed():
    remaining = simplify_and_check(
        lambda b, x: emit_batch_norm(b, b.call("exp", x)), sample_normal(2, 3, 4)
    )
    assert remaining == {"exp": 1, "subtract": 1, "multiply": 1, "add": 1}


@pytest.mark.parametrize(
    ("widths", "attrs", "folds"),
    [
        ([0, 0, 0, 0, 1, 2, 0, 3], {}, True),
        ([0, 0, 0, 0, -1, 2, 0, 3], {}, False),
        ([1, 0, 0, 0, 1, 1, 1, 1], {}, False),
        ([0, 0, 0, 0, 1, 1, 1, 1], {"pad_value": 1.0}, False),
        ([0, 0, 0, 0, 1, 1, 1, 1], {"pad_mode": "reflect"}, False),
    ],
)
def test_zero_padding_folds_into_a_convolution(widths, attrs, folds):
    def build_graph(b, x):
        padded = b.call("nn.pad", x, pad_width=widths, **attrs)
        return b.call("conv", padded, f32(sample_normal(3, 2, 3, 3)), strides=2, padding=[1, 0])

    assert ("nn.pad" not in simplify_and_check(build_graph, sample_normal(2, 2, 5, 6))) == folds
