"""Attention with an online softmax and skipped keys, against PyTorch in float64."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch

import tilery
from tilery.graph import Builder, constant, parameter
from tilery.ir import Var

HEADS, HEAD_DIM, VALUE_DIM = 2, 24, 40
LOWEST = float(np.finfo(np.float32).min)


@functools.cache
def compile_attention(
    mask_dtype, mask_rank, softmax="nn.softmax", target="cpu", precision="float32"
):
    builder, m, n = Builder(), Var("m"), Var("n")
    shapes = (HEADS, m, HEAD_DIM), (HEADS, HEAD_DIM, n), (HEADS, n, VALUE_DIM)
    q, k, v = (parameter(name, shape, "float32") for name, shape in zip("qkv", shapes))
    mask, call = parameter("mask", (HEADS, m, n)[-mask_rank:], mask_dtype), builder.call
    scores = call("multiply", call("matmul", q, k), constant(0.25, "float32"))
    if mask_dtype == "bool":
        scores = call("where", mask, scores, constant(-np.inf, "float32"))
    else:
        scores = call("add", scores, mask)
    if softmax == "hide_nan":
        probabilities = call("nn.safe_softmax", scores, hide_nan=True)
    else:
        probabilities = call(softmax, scores)
    function = builder.function([q, k, v, mask], call("matmul", probabilities, v))
    model = tilery.compile(function, target, precision=precision, threads=2)
    assert "strategy online_attention" in str(model.explain())
    return model


def make_operands(m, n):
    random = np.random.default_rng([m, n])
    shapes = (HEADS, m, HEAD_DIM), (HEADS, HEAD_DIM, n), (HEADS, n, VALUE_DIM)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def make_masks(m, n):
    rows, keys = np.ogrid[n - m : n, :n]
    return {
        "causal": keys <= rows,
        "window": (keys <= rows) & (keys > rows - 70),
        "left padding": (keys <= rows) & (keys >= n // 2),
        "right padding": np.broadcast_to(keys < n // 3 + 1, (m, n)),
        "one far key": (abs(keys - rows) < 3) | ((rows == n - m // 2) & (keys == n // 7)),
    }


def compute_reference(q, k, v, mask, softmax="nn.softmax", operand_dtype=torch.float64):
    """Return attention in float64, with the operands of its two matmuls in `operand_dtype`."""
    q, k, v = (torch.tensor(x).to(operand_dtype).double() for x in (q, k, v))
    scores, mask = q @ k / 4, torch.tensor(mask)
    # A score vanishes beside the lowest float32, in float64 too.
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    probabilities = scores.softmax(-1)
    if softmax == "nn.safe_softmax":
        probabilities = probabilities.masked_fill(scores.isneginf().all(-1, True), 0)
    elif softmax == "hide_nan":
        probabilities = probabilities.nan_to_num(0)
    return (probabilities.to(operand_dtype).double() @ v).numpy()


def check_attention(q, k, v, mask, softmax="nn.softmax", target="cpu"):
    actual = compile_attention(mask.dtype.name, mask.ndim, softmax, target)(q, k, v, mask)
    np.testing.assert_allclose(actual, compute_reference(q, k, v, mask, softmax), 1e-5, 1e-5)


def check_fast_attention(q, k, v, mask, softmax="nn.softmax", target="cpu", columns=slice(None)):
    """Check that each head errs less than with bfloat16 operands. Return the largest error."""
    model = compile_attention(mask.dtype.name, mask.ndim, softmax, target, "fast")
    expected = compute_reference(q, k, v, mask, softmax)[..., columns]
    actual = model(q, k, v, mask)[..., columns]
    rounded = compute_reference(q, k, v, mask, softmax, torch.bfloat16)[..., columns]
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    expected, actual, rounded = (np.where(is_finite, x, 0) for x in (expected, actual, rounded))
    errors, limits, norms = (
        np.linalg.norm(x, axis=(1, 2)) for x in (actual - expected, rounded - expected, expected)
    )
    assert (errors <= limits).all(), (errors / norms, limits / norms)
    return (errors / np.maximum(norms, 1e-300)).max()


@pytest.mark.parametrize(("m", "n"), [(1, 1), (17, 17), (100, 131), (150, 1100), (20, 0), (0, 20)])
@pytest.mark.parametrize("hidden_score", [None, -np.inf, LOWEST])
def test_masks(m, n, hidden_score):
    for mask in make_masks(m, n).values():
        if hidden_score:
            mask = np.where(mask, 0, hidden_score).astype("float32")
        check_attention(*make_operands(m, n), mask)


@pytest.mark.parametrize(("start", "end"), [(0, 700), (0, 33), (560, 700), (300, 301), (0, 0)])
def test_padding_mask_that_all_rows_share(start, end):
    mask = np.full(700, LOWEST, np.float32)
    mask[start:end] = 0
    check_attention(*make_operands(70, 700), mask)


def test_rows_without_a_visible_key_are_zero_in_a_safe_softmax():
    mask = make_masks(600, 600)["left padding"]
    check_attention(*make_operands(600, 600), mask, "nn.safe_softmax")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("is_additive", [False, True])
def test_non_finite_elements_of_hidden_keys_propagate(value, operand, is_additive):
    operands, mask = make_operands(60, 200), make_masks(60, 200)["right padding"]
    operands[operand][0, -1, -1] = value
    check_attention(*operands, np.where(mask, 0, LOWEST).astype("float32") if is_additive else mask)


def test_a_large_product_overcomes_a_finite_mask():
    q, k, v = make_operands(60, 200)
    q[:, 7], k[:, :, 180] = 4, 500
    check_attention(q, k, v, np.where(make_masks(60, 200)["right padding"], 0, np.float32(-1e4)))


def test_the_maximum_may_rise_or_fall_between_blocks_of_keys():
    q, k, v = make_operands(30, 3000)
    bias = np.linspace(-40, 40, 30)[:, None] * np.linspace(0, 1, 3000)
    check_attention(q, k, v, bias.astype("float32"))


def test_heads_with_their_own_masks():
    masks = make_masks(100, 131)
    for pair in [("causal", "right padding"), ("right padding", "window")]:
        check_attention(*make_operands(100, 131), np.stack([masks[name] for name in pair]))


def test_a_shared_mask_is_measured_again_for_a_head_with_larger_products():
    q, k, v = make_operands(60, 200)
    q[1, :, 7], k[1, 7, 180] = 40, 2000
    check_attention(q, k, v, np.where(make_masks(60, 200)["right padding"], 0, np.float32(-1e4)))


def test_a_small_bias_on_one_key_is_not_skipped():
    bias = np.zeros((100, 131), np.float32)
    bias[57, 40], bias[99, 130] = 0.01, -0.01
    check_attention(*make_operands(100, 131), bias)


@pytest.mark.parametrize("softmax", ["nn.softmax", "nn.safe_softmax", "hide_nan"])
@pytest.mark.parametrize("check", [check_attention, check_fast_attention])
def test_non_finite_scores_keep_the_meaning_of_the_softmax(softmax, check):
    bias = np.zeros((70, 1100), np.float32)
    bias[0], bias[1, :1000], bias[2, 30:] = -np.inf, -np.inf, -np.inf
    for row, key in enumerate([0, 9, 700, 1099]):
        bias[10 + row, key], bias[20 + row, key] = np.nan, np.inf
    check(*make_operands(70, 1100), bias, softmax)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("head_dim", [3, 64])
def test_static_sizes_and_a_mask_per_batch(head_dim, is_causal):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q, k, v, is_causal=True) if is_causal else attend(q, k, v, mask)

    q, k, v = torch.randn(3, 2, 3, 67, head_dim, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(67) < torch.tensor([20, 60]).view(2, 1, 1, 1)
    actual = tilery.compile(torch.export.export(Model(), (q, k, v, mask)))(q, k, v, mask)
    expected = Model()(q.double(), k.double(), v.double(), mask)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("threads", [3, 16])
def test_float32_result_does_not_depend_on_the_blocks_of_a_thread_count(threads):
    builder, x = Builder(), parameter("x", (1, 131, HEADS, HEAD_DIM), "float32")
    function = builder.function([x], builder.call("nn.attention", x, x, x, causal_mask="TopLeft"))
    data = np.random.default_rng(0).standard_normal((1, 131, HEADS, HEAD_DIM), np.float32)
    actual, expected = (tilery.compile(function, threads=count)(data) for count in (threads, 1))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("m", "n"), [(17, 17), (64, 64), (101, 131), (150, 1100)])
def test_fast_attention_with_masks(m, n):
    for mask in make_masks(m, n).values():
        for hidden_score in (-np.inf, LOWEST):
            bias = np.where(mask, 0, hidden_score).astype("float32")
            error = check_fast_attention(*make_operands(m, n), bias)
            assert error > 1e-4 or m < 64 or "avx2" not in tilery.Target.create("cpu").features


@pytest.mark.parametrize("factor", [30, 1e3, 1e6])
def test_fast_attention_with_outlier_channels(factor):
    bias = np.zeros((80, 600), np.float32)
    for q_factor, k_factor in [(factor, 1 / factor), (1 / factor, factor), (1, min(factor, 1e3))]:
        q, k, v = make_operands(80, 600)
        q[:, :, 5] *= q_factor
        k[:, 5] *= k_factor
        check_fast_attention(q, k, v, bias)
    q, k, v = make_operands(80, 600)
    v[:, :, 0] *= factor
    check_fast_attention(q, k, v, bias)
    if factor < 100:
        check_fast_attention(q, k, v, bias, columns=slice(1, None))


@pytest.mark.parametrize("sink_score", [6, 10.5, 12, 20])
@pytest.mark.parametrize("sink_value", [0, 1e-3, 1])
def test_fast_attention_keeps_the_small_probabilities_beside_a_sink(sink_score, sink_value):
    (q, k, v), bias = make_operands(64, 512), np.zeros((64, 512), np.float32)
    v += 3
    v[:, 0] *= sink_value
    bias[:, 0] = sink_score
    check_fast_attention(q * 0.05, k, v, bias)


@pytest.mark.parametrize("value", [1e4, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("operand", [1, 2])
def test_fast_attention_with_extreme_hidden_keys(value, operand):
    operands, mask = make_operands(64, 200), make_masks(64, 200)["right padding"]
    operands[operand][0, -1, -1] = value
    check_fast_attention(*operands, np.where(mask, 0, LOWEST).astype("float32"))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-5, 1e12, 1e30])
def test_fast_attention_with_values_of_any_magnitude(scale):
    q, k, v = make_operands(64, 100)
    check_fast_attention(q, k, v * np.float32(scale), np.zeros((64, 100), np.float32))


@pytest.mark.parametrize("kind", ["tanh", "gain per row", "scalar gain"])
def test_fast_attention_with_scores_that_amplify_rounding_errors(kind):
    gains = np.full((100, 1) if kind == "gain per row" else (), 1e3, np.float32)
    arrays = [*make_operands(100, 100), gains]
    arrays[0], arrays[1] = 0.1 + arrays[0] / 1000, 0.1 + arrays[1] / 1000
    parameters = [parameter(name, x.shape, "float32") for name, x in zip("qkvg", arrays)]
    (q, k, v, gain), call = parameters, (builder := Builder()).call
    products = call("matmul", q, k)
    scores = call("multiply", call("tanh", products) if kind == "tanh" else products, gain)
    function = builder.function(parameters, call("matmul", call("nn.softmax", scores), v))
    actual = tilery.compile(function, precision="fast", threads=2)(*arrays)
    q, k, v = (torch.tensor(x).double() for x in arrays[:3])
    expected = (((q @ k).tanh() if kind == "tanh" else q @ k) * 1e3).softmax(-1) @ v
    assert np.linalg.norm(actual - expected.numpy()) < 1e-3 * expected.norm()


def test_fast_attention_does_not_overflow_on_equal_elements():
    q, k, v = (np.full_like(x, 0.7) for x in make_operands(64, 1024))
    check_fast_attention(q, -k, v, np.zeros((64, 1024), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "model"),
    [((), "x86-64-v3"), (("avx512f", "avx512bw", "avx512vnni"), "znver3")],
)
def test_tiles_of_other_x86_targets(emulate_x86, features, model):
    target = dataclasses.replace(emulate_x86(*features), model=model)
    for mask in make_masks(150, 1100).values():
        check_attention(*make_operands(150, 1100), mask, target=target)
        assert check_fast_attention(*make_operands(150, 1100), mask, target=target) > 1e-4


@pytest.mark.skipif(not tilery.Target.create("cpu").is_x86, reason="reads x86 assembly")
def test_accumulators_stay_in_registers_when_other_buffers_fill_the_frame():
    builder, x = Builder(), parameter("x", (1, 128, 12, 64), "float32")
    function = builder.function([x], builder.call("nn.attention", x, x, x))
    assembly = tilery.compile(function, "cpu:x86-64-v3", precision="fast").source("asm")
    assert "vpmaddwd" in assembly
    assert len(re.findall(r"vpaddd\s+-?\d*\(", assembly)) < 12


@pytest.mark.slow
def test_tiles_of_arm(compile_for_qemu):
    builder, x = Builder(), parameter("x", (Var("n"), HEAD_DIM), "float32")
    heads = builder.call("reshape", x, shape=(1, -1, 1, HEAD_DIM))
    result = builder.call("nn.attention", heads, heads, heads, scale=0.25, causal_mask="TopLeft")
    function = builder.function([x], builder.call("reshape", result, shape=(-1, HEAD_DIM)))
    data = make_operands(600, 1)[0][0]
    expected = compute_reference(data, data.T, data, make_masks(600, 600)["causal"])
    np.testing.assert_allclose(compile_for_qemu(function)(data), expected, 1e-5, 1e-5)
