"""Algebraic simplification and the elimination of common subexpressions."""

import numpy as np
import pytest

from tilery.graph.interpreter import interpret
from tilery.passes.simplify import simplify_module

from .graphs import (
    SPECIAL,
    build_module,
    count_operations,
    f32,
    sample_normal,
    simplify_and_check,
)


def test_cse_distinguishes_signed_zeros():
    def build_graph(b, x):
        numbers = (0.0, 0.0, -0.0)
        clipped = [b.call("clip", x, min=-1.0, max=number) for number in numbers]
        return clipped + [b.call("copysign", x, f32(number)) for number in numbers]

    assert simplify_and_check(build_graph, SPECIAL, signs=True) == {"clip": 2, "copysign": 2}


@pytest.mark.parametrize("exponent", [1, 2, 3, -1, 0.5, -0.5])
def test_small_powers_keep_special_values(exponent):
    module = simplify_module(build_module(lambda b, x: b.call("power", x, f32(exponent)), SPECIAL))
    assert "power" not in count_operations(module)
    with np.errstate(all="ignore"):
        expected = np.array([np.float_power(x, [exponent, exponent])[0] for x in SPECIAL.tolist()])
    actual = interpret(module)(SPECIAL)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == actual]), np.signbit(expected[actual == actual])
    )


@pytest.mark.parametrize(
    ("op", "number", "dropped"),
    [
        ("add", -0.0, True),
        ("add", 0.0, False),
        ("subtract", 0.0, True),
        ("subtract", -0.0, False),
        ("multiply", 1.0, True),
        ("multiply", 0.0, False),
        ("divide", 1.0, True),
    ],
)
def test_only_identity_operands_are_dropped(op, number, dropped):
    remaining = simplify_and_check(
        lambda b, x: b.call(op, x, f32([number] * 10)), SPECIAL[None], signs=True
    )
    assert remaining == ({} if dropped else {op: 1})


def test_identity_operand_that_broadcasts_is_not_dropped():
    assert simplify_and_check(lambda b, x: b.call("multiply", x, f32([[1], [1]])), SPECIAL) == {
        "multiply": 1
    }


def test_layout_operators_collapse():
    def build_graph(b, x):
        n = x.type.shape[0]
        x = b.call("permute_dims", b.call("permute_dims", x, axes=[1, 2, 0]), axes=[2, 0, 1])
        x = b.call("astype", b.call("broadcast_to", x, shape=[n, 3, 3]), dtype="float32")
        x = b.call("strided_slice", x, axes=[0], begin=[0], end=[2**63 - 1])
        x = b.call("strided_slice", x, axes=[1], begin=[-1], end=[-4], strides=[-1])
        return b.call("reshape", b.call("expand_dims", b.call("flatten", x), axis=0), shape=[n, 9])

    assert simplify_and_check(build_graph, sample_normal(2, 3, 3)) == {
        "strided_slice": 1,
        "reshape": 1,
    }
