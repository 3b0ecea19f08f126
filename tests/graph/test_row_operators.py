"""Operators along one axis, at lengths on both sides of their vector and block sizes."""

import numpy as np
import pytest
import torch

import tilery


def compile_expression(expression, shape, dtype="float32", run=tilery.compile):
    script = f'@R.function\ndef main(x: R.Tensor({shape!r}, "{dtype}")):\n    return {expression}'
    return run(tilery.parse(script))


def make_rows_with_ties(length, dtype):
    """Return rows whose extremes occur 0 to 3 times more, and as NaN or infinity in some."""
    random = np.random.default_rng(length)
    x = random.integers(10, 100, (40, length)).astype(dtype)
    specials = [np.nan, np.inf, -np.inf] if x.dtype.kind == "f" else []
    for index, row in enumerate(x[1:]):
        for value in [0, 120, *specials[index % 5 :]]:
            row[random.integers(length, size=index % 4)] = value
    x[0], x[-1, -1], x[-2, -1] = 7, 121, 1
    return x


@pytest.mark.parametrize(
    ("declared", "lengths", "dtype"),
    [
        (21, [21], "float32"),
        (1000, [1000], "float32"),
        (17000, [17000], "int8"),
        ("n", [1, 9, 257], "float64"),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_arg_reductions_find_the_first_or_last_extreme(declared, lengths, dtype, axis):
    expression = f"R.argmax(x, axis={axis}), R.argmin(x, axis={axis}, last=True)"
    model = compile_expression(expression, (40, declared)[:: 1 if axis else -1], dtype)
    for length in lengths:
        x = make_rows_with_ties(length, dtype)
        first_max, last_min = model(x if axis else x.T)
        np.testing.assert_array_equal(first_max, x.argmax(1), strict=True)
        np.testing.assert_array_equal(last_min, length - 1 - x[:, ::-1].argmin(1))


@pytest.mark.parametrize("run", [tilery.compile, tilery.interpret])
@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_cumsum_of_rows(run, dtype):
    expression = "R.cumsum(x, axis=1), R.cumsum(x, axis=1, exclusive=True, reverse=True)"
    model = compile_expression(expression, (3, "n"), dtype, run)
    for length in (0, 1, 7, 8, 9, 43):
        x = np.random.default_rng(length).integers(0, 100, (3, length)).astype(dtype)
        if dtype == "float32" and length > 20:
            x[0, 10], x[1, 12], x[1, 19], x[2, 16] = np.inf, np.inf, -np.inf, np.nan
        forward, backward = model(x)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(forward, x.cumsum(1, dtype))
            shifted = np.pad(x, [(0, 0), (0, 1)])[:, :0:-1]
            np.testing.assert_array_equal(backward, shifted.cumsum(1, dtype)[:, ::-1])


def test_cumsum_of_columns_in_several_blocks():
    x = np.random.default_rng(0).integers(0, 100, (9, 600)).astype("float32")
    model = compile_expression("R.cumsum(x, axis=0, reverse=True)", x.shape)
    np.testing.assert_array_equal(model(x), x[::-1].cumsum(0)[::-1])


@pytest.mark.parametrize("shape", [("m", 21), (37, 1000)])
def test_softmax_and_log_softmax_of_extreme_rows(shape):
    x = np.random.default_rng(0).normal(0, 9, (37, shape[1])).astype("float32")
    x[0, 3], x[1, 5], x[2], x[3, :9], x[4], x[5, 7] = np.nan, np.inf, -np.inf, -np.inf, 3e38, 200
    for name in ("softmax", "log_softmax"):
        actual = compile_expression(f"R.nn.{name}(x)", shape)(x)
        expected = getattr(torch.from_numpy(x).double(), name)(1)
        np.testing.assert_allclose(
            actual, expected, rtol=1e-5, atol=1e-37 if name == "softmax" else 1e-15
        )


def test_exp_of_a_difference_from_another_maximum_may_be_large():
    x = np.float32([[-99] * 8 + [-11.5] * 8, [0] * 8 + [-100] * 8])
    expression = "R.exp(R.split(x, 2, 1)[1] - R.max(R.split(x, 2, 1)[0], axis=1, keepdims=True))"
    expected = np.exp(np.float64(x[:, 8:] - x[:, :8]))
    np.testing.assert_allclose(compile_expression(expression, x.shape)(x), expected, 1e-6, 2e-45)
