"""The GEMV variants of `gemm`, and the recurrent step and decode attention that call them."""

import re

import numpy as np
import pytest

import tilery
from tilery.dispatch import DispatchContext, check_variant, choose_variant, tile_call
from tilery.graph import Builder, Constant, parameter
from tilery.ir import Var
from tilery.tensor import Buffer


def make_call(m, row_length, transposed, dtype="float32", rhs_dtype=None, **config):
    rhs_shape = Var("row_count"), row_length
    k, n = rhs_shape[::-1] if transposed else rhs_shape
    result, lhs = Buffer.create("C", (m, n), dtype), Buffer.create("A", (m, k), dtype)
    rhs = Buffer.create("B", rhs_shape, rhs_dtype or dtype)
    return tile_call("gemm", result, lhs, rhs, transpose_B=transposed, **config)


def collect_variants(model):
    return set(re.findall(r"(gemv\w*) +16 +chosen", str(model.explain())))


@pytest.mark.parametrize("transposed", [False, True])
def test_variant_matches_the_defining_loops(transposed):
    calls = [
        make_call(1, 64, transposed, "float64"),
        make_call(4, 72, transposed, rhs_dtype="float16", prefetch=4096),
        make_call(3, 7, transposed),
    ]
    assert check_variant("gemm", "gemv_transposed" if transposed else "gemv", calls) == 3


@pytest.mark.parametrize(
    ("m", "row_length", "config", "is_gemv"),
    [
        (4, 16, {"prefetch": 1024}, True),
        (4, 16, {}, False),
        (5, 16, {"prefetch": 1024}, False),
        (4, 512, {"prefetch": 1024}, False),
        (4, 16, {"prefetch": 1024, "beta": 1}, False),
        (4, 16, {"prefetch": 1024, "dtype": "int32"}, False),
        (4, 16, {"prefetch": 1024, "alpha": Var("alpha", tilery.base.FLOAT32)}, False),
    ],
)
def test_prefetch_hint_selects_gemv_for_small_tiles(m, row_length, config, is_gemv):
    variant, _ = choose_variant(make_call(m, row_length, False, **config), DispatchContext("cpu"))
    assert (variant.name == "gemv") == is_gemv


@pytest.mark.parametrize(
    ("size", "dtype", "target"),
    [
        (70, "float32", "cpu"),
        (1, "float64", "cpu"),
        (400, "float32", "cpu"),
        (5, "float32", "interpreter"),
        (5, "float32", "cuda:sm_80"),
    ],
)
def test_recurrent_step(size, dtype, target):
    """A batch of 6 takes one tile of four rows, and two of one row."""
    random, builder = np.random.default_rng(0), Builder()
    weights = (random.standard_normal((1, 1, size, size)) / size**0.5).astype(dtype)
    x, state = (random.standard_normal(s).astype(dtype) for s in [(3, 6, 1, 1, size), (1, 6, size)])
    params = [parameter("x", x.shape, dtype), parameter("state", state.shape, dtype)]
    panels = builder.call("recurrent_panels", Constant(weights))
    options = {"cell": "rnn", "reverse": [False], "activations": [["tanh"]]}
    results = builder.call("recurrence", params[0], panels, params[1], **options)
    function = builder.function(params, builder.unpack_tuple(results)[1])
    if target == "cpu":
        model = tilery.compile(function)
        assert collect_variants(model) == {"gemv"}
    else:
        model = tilery.interpret(function, None if target == "interpreter" else target)
    expected = np.float64(state)
    for inputs in x:
        expected = np.tanh(inputs[:, 0, 0] + expected @ weights[0, 0].T)
    np.testing.assert_allclose(model(x, state), expected, atol=1e-5)


@pytest.mark.parametrize(("m", "head_dim", "dtype"), [(6, 20, "float32"), (4, 128, "float16")])
def test_decode_attention(m, head_dim, dtype):
    cache = f'R.Tensor((2, "n", {head_dim}), "{dtype}")'
    function = tilery.parse(f"""
@R.function
def main(q: R.Tensor((2, {m}, {head_dim}), "float32"), k: {cache}, v: {cache}):
    scores = R.matmul(q, R.permute_dims(R.astype(k, "float32"), axes=[0, 2, 1]))
    return R.matmul(R.nn.softmax(scores), R.astype(v, "float32"))
""")
    model, random = tilery.compile(function), np.random.default_rng(1)
    assert collect_variants(model) == {"gemv", "gemv_transposed"}
    for length in (1, 64, 200):
        q = random.standard_normal((2, m, head_dim), np.float32) / 4
        k, v = random.standard_normal((2, 2, length, head_dim)).astype(dtype)
        exponentials = np.exp(np.float64(q) @ k.swapaxes(1, 2))
        expected = exponentials / exponentials.sum(-1, keepdims=True) @ v
        np.testing.assert_allclose(model(q, k, v), expected, atol=1e-5)
