"""Reshape targets in which a 0 or a -1 is computed, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tilery
from tilery.frontends.onnx import import_onnx
from tilery.graph import ReadSizes
from tilery.ir import find

PROLOGUE = """m (float[n, 4] x, float[k] other, int64[1] data) => (y)
    <int64[1] zero = {0}, int64[1] minus_one = {-1}, int64[1] two = {2}, int64[1] four = {4}> {
    n = Shape <end = 1> (x)
    k = Shape (other)
    is_large = Greater(n, two)
"""
#: Statements that define `size`, and the operands of the Concat that makes the target.
TARGETS = [
    ("size = Where(is_large, minus_one, n)", "size, four"),
    ("size = Where(is_large, zero, minus_one)", "size, two, two"),
    ("size = Sub(n, two)", "size, four"),
    ("size = Sub(k, two)", "size, minus_one"),
    ("size = Sub(k, two)", "two, size"),
    ("size = Div(n, two)", "size, minus_one"),
    ("size = Div(n, two)", "size, two, minus_one"),
    ("size = Div(n, two)", "size, two, four"),
    ("size = Mod(n, two)", "size, four"),
    ("size = Neg(k)", "size, size"),
    ("size = Identity(k)", "size, four"),
    ("size = Identity(k)", "n, size"),
    ("size = Sub(k, two)", "data, size"),
    ("size = Identity(data)", "size, minus_one"),
]


@pytest.mark.parametrize("allowzero", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("definition", "operands"), TARGETS)
def test_computed_zero_and_minus_one_match_onnxruntime(
    definition, operands, allowzero, parse, onnxruntime
):
    model = parse(f"""{PROLOGUE} {definition}
        target = Concat <axis = 0> ({operands})
        y = Reshape <allowzero = {allowzero}> (x, target) }}""")
    reshape = tilery.compile(model)
    for n, k, data in itertools.product(
        [1, 2, 3], [0, 1, 2, 4], [-1, 0, 2][: 3 if "data" in definition + operands else 1]
    ):
        x = np.arange(n * 4, dtype=np.float32).reshape(n, 4)
        feeds = {"x": x, "other": np.zeros(k, np.float32), "data": np.int64([data])}
        try:
            (expected,) = onnxruntime(model, feeds)
        except Exception:  # ONNX Runtime's errors share no other base class.
            with pytest.raises(tilery.TileryError):
                reshape(**feeds)
        else:
            np.testing.assert_array_equal(reshape(**feeds), expected, strict=True)


@pytest.mark.parametrize(
    ("definition", "operands"),
    [("size = Mul(n, two)", "two, size"), ("size = Div(n, two)", "size, two, four")],
)
def test_target_that_regroups_input_axes_stays_symbolic(definition, operands, parse):
    model = parse(f"""{PROLOGUE} {definition}
        target = Concat <axis = 0> ({operands})
        y = Reshape(x, target) }}""")
    assert not find(import_onnx(model), ReadSizes)
