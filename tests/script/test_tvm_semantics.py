"""Calls whose meaning follows TVM. The expected values are those of Apache TVM 0.27."""

import numpy as np
import pytest

import tilery

RAMP = np.arange(4, dtype=np.float32)
VOLUME = RAMP.reshape(1, 1, 1, 1, 4)
NEAREST = 'method="nearest_neighbor"'


def parse_function(expression, x):
    parameter = f'x: R.Tensor({x.shape}, "{x.dtype}")'
    return tilery.parse(f"@R.function\ndef main({parameter}):\n    return {expression}")


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("R.clip(x, 2, 1)", RAMP, [2, 2, 2, 2]),
        ("R.clip(x, min=R.shape_of(x)[0], max=1)", RAMP, [4, 4, 4, 4]),
        ("R.reshape(x, (0, -1))", RAMP.reshape(2, 1, 2), [[0, 1], [2, 3]]),
        ("R.reshape(x, shape=R.shape([4, 0]))", RAMP.reshape(2, 1, 2), [[0], [1], [2], [3]]),
        ("R.mean(x, axis=1)", np.int8([[100, 100], [-4, -3]]), [-28, -3]),
        ("R.mean(x)", np.ones(300, np.uint8), 0),
        ("R.squeeze(x, axis=[0, 1])", RAMP[None], [0, 1, 2, 3]),
        ('R.topk(x, k=0, ret_type="values")', RAMP, [3, 2, 1, 0]),
        ("R.take(x, 1, axis=0)", RAMP, 1),
        (f"R.image.resize3d(x, (1, 1, 3), {NEAREST})", VOLUME, [[[[[0, 1, 2]]]]]),
        ("R.image.resize2d(x, (1, 3))", np.uint8([[[[0, 7]]]]), [[[[0, 3, 7]]]]),
        (
            "R.image.grid_sample(x, R.const([[[[1.0, -1.0, 1.0]], [[-1.0, 1.0, 1.0]]]]), "
            "align_corners=True)",
            RAMP.reshape(1, 1, 2, 2),
            [[[[1, 2, 3]]]],
        ),
    ],
)
def test_relax_operator_matches_tvm_and_round_trips(expression, x, expected):
    function = parse_function(expression, x)
    result = tilery.compile(function)(x)
    assert result.tolist() == expected and result.dtype == x.dtype
    tilery.assert_structural_equal(function, tilery.parse(function.script()))


@pytest.mark.parametrize(
    ("op", "arguments", "x", "expected"),
    [
        ("clip", "min=2, max=1", RAMP, [1, 1, 1, 1]),
        ("reshape", "shape=(0, 0)", np.zeros((0, 4), np.float32), np.zeros((0, 0))),
        ("mean", "axis=(0,)", np.int8([100, 100]), 100),
        ("topk", 'k=0, ret_type="values"', RAMP, []),
        ("image.resize3d", f"size=(1, 1, 3), {NEAREST}", VOLUME, [[[[[0, 2, 3]]]]]),
    ],
)
def test_printed_call_keeps_the_meaning_of_the_registered_operator(op, arguments, x, expected):
    text = parse_function(f'R.call("{op}", x, {arguments})', x).script()
    assert f" = R.{op}(x, {arguments})" in text
    result = tilery.interpret(tilery.parse(text))(x)
    np.testing.assert_array_equal(result, np.array(expected, x.dtype), strict=True)


def test_annotated_call_that_is_only_valid_in_tvm_has_its_meaning():
    function = tilery.parse("""
@R.function
def main(x: R.Tensor((2, 1, 2), "float32")) -> R.Tensor((2, 2), "float32"):
    y: R.Tensor((2, 2), "float32") = R.reshape(x, shape=(0, -1))
    return y
""")
    assert tilery.interpret(function)(RAMP.reshape(2, 1, 2)).tolist() == [[0, 1], [2, 3]]


def parse_gemm_async(arguments):
    parameters = ", ".join(f"{name}: T.Buffer((4, 4))" for name in "ABC")
    return tilery.parse(
        f"@T.prim_func\ndef f({parameters}):\n    Tx.gemm_async(C, A, B, {arguments})"
    )


@pytest.mark.parametrize(
    "arguments",
    ["None, None, True, False, True", "True, False, True", "SFA=None, transA=True, accum=True"],
)
def test_gemm_async_takes_positional_arguments_in_tvm_order(arguments):
    expected = parse_gemm_async("transA=True, accum=True")
    tilery.assert_structural_equal(parse_gemm_async(arguments), expected)


def test_gemm_async_rejects_block_scale_factors():
    with pytest.raises(tilery.TileryError, match="SFA and SFB must be None"):
        parse_gemm_async("A, B")
