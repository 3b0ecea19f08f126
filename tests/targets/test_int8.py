"""The exact GEMMs and convolutions on 8-bit integers, against NumPy and PyTorch in 64 bits."""

import re

import numpy as np
import pytest
import torch

import tilery
from tilery.base import Target
from tilery.driver.compilation.stages import lower_to_stage
from tilery.graph import Builder, Constant, parameter
from tilery.ir import Var
from tilery.targets.cpu.gemm.dot_product import has_int8_dot_product

ROW_COUNTS = (1, 2, 3, 5, 7, 11, 16, 23, 131)
#: The dtype and the zero point of the lhs, and those of the rhs.
OPERANDS = [
    ("uint8", 0, "int8", 0),
    ("uint8", 131, "uint8", "per column"),
    ("int8", 0, "int8", 0),
    ("int8", -7, "uint8", 0),
]


def mark_slow_after(count, values):
    return [pytest.param(x, marks=[pytest.mark.slow] * (i >= count)) for i, x in enumerate(values)]


for_all_operands = pytest.mark.parametrize("operands", mark_slow_after(2, OPERANDS), ids=str)


def make_bytes(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def make_weights(k, n, dtype):
    """Include the columns that bring a partial sum closest to each of its limits."""
    weights, limits = make_bytes((k, n), dtype), np.iinfo(dtype)
    weights[:, 0], weights[:, 1] = limits.min, limits.max
    weights[:, 2] = np.where(np.arange(k) % 2, limits.min, limits.max)
    weights[:, 3] = np.where(np.arange(k) % 2, limits.max, limits.min)
    return weights


def make_activations(m, k, dtype):
    """Return rows of every spread, from those that need no high digits to those that need all."""
    random, limits = np.random.default_rng(m), np.iinfo(dtype)
    center = random.choice([limits.min, limits.min + 100, limits.max], (m, 1))
    spread = random.choice([0, 8, 30, 36, 64, 1000], (m, 1))
    x = center + random.standard_normal((m, k)) * spread
    x[::5] = center[::5] + random.integers(31, 34, x[::5].shape) * np.where(np.arange(k) % 2, 1, -1)
    x[1::5] = limits.min + random.integers(32, 34, x[1::5].shape)
    return x.clip(limits.min, limits.max).astype(dtype)


def make_outliers(k, dtype):
    """Return constant rows in which 1, 2 or 8 terms of a partial sum take each value in turn."""
    rows = np.zeros((3, 3, 256, k), np.uint8) + np.uint8([0, 100, 255])[:, None, None, None]
    for index, columns in enumerate([[0], [0, 1], [0, 1, 4, 5, 8, 9, 12, 13]]):
        for column in columns:
            rows[:, index, :, column : column + 1] = np.arange(256)[:, None]
    return (rows.reshape(-1, k) + np.int64(np.iinfo(dtype).min)).astype(dtype)


def subtract_zero_point(builder, x, zero_point, dtype):
    if not np.any(zero_point):
        return x
    return builder.call("subtract_zero_point", x, Constant(np.array(zero_point, dtype)))


def check_matmul(operands, k=555, n=75, compile_model=tilery.compile, **options):
    lhs_dtype, lhs_zero, rhs_dtype, rhs_zero = operands
    weights, builder = make_weights(k, n, rhs_dtype), Builder()
    rhs_zero = make_bytes(n, rhs_dtype) if rhs_zero else 0
    x = parameter("x", (Var("m"), k), lhs_dtype)
    lhs = subtract_zero_point(builder, x, lhs_zero, lhs_dtype)
    rhs = subtract_zero_point(builder, Constant(weights), rhs_zero, rhs_dtype)
    function = builder.function([x], builder.call("matmul", lhs, rhs, out_dtype="int32"))
    model = compile_model(function, **options)
    inputs = [make_activations(m, k, lhs_dtype) for m in ROW_COUNTS]
    for rows in [*inputs, make_outliers(k, lhs_dtype)]:
        expected = (np.int64(rows) - lhs_zero) @ (np.int64(weights) - rhs_zero)
        np.testing.assert_array_equal(model(rows), expected)
    return model


def get_variants(model):
    return set(re.findall(r"@[\w.]*gemm_(int\d+(?:_[a-z]+)?)", model.source("llvm")))


@for_all_operands
def test_matmul_is_exact(operands):
    model = check_matmul(operands)
    if has_int8_dot_product(Target.create("cpu")):
        assert {name[:4] for name in get_variants(model)} == {"int8"}


@for_all_operands
def test_small_k_is_exact(operands):
    check_matmul(operands, 27, 40)


@pytest.mark.slow
@pytest.mark.parametrize("k", [3, 4, 16, 17, 32, 33, 47, 48, 49, 512, 513, 4100])
def test_every_tail_of_k(k):
    for operands in OPERANDS[:2]:
        check_matmul(operands, k, 33)


@pytest.mark.slow
@for_all_operands
@pytest.mark.parametrize(
    ("features", "variant"),
    [
        ((), "int8_digits"),
        (("avxvnni",), "int8"),
        (("avx512f", "avx512bw"), "int8_digits"),
        (("avx512f", "avx512bw", "avx512vnni"), "int8"),
    ],
)
def test_x86_formats_with_emulated_instructions(operands, features, variant, emulate_x86):
    assert get_variants(check_matmul(operands, target=emulate_x86(*features))) == {variant}


@pytest.mark.slow
@pytest.mark.parametrize("features", [(), ("avx512f", "avx512bw")], ids=str)
@pytest.mark.parametrize(("k", "n"), [(24, 75), (555, 17)])
def test_small_operands_are_widened_without_vnni(k, n, features, emulate_x86):
    model = check_matmul(OPERANDS[1], k, n, target=emulate_x86(*features))
    assert get_variants(model) == {"int8_wide"}


@pytest.mark.slow
@for_all_operands
@pytest.mark.parametrize(
    ("cpu", "instruction"), [("neoverse-n1", "sdot"), ("neoverse-v1", "smmla")]
)
def test_arm_formats_under_qemu(operands, cpu, instruction, compile_for_qemu):
    model = check_matmul(operands, compile_model=compile_for_qemu, target=f"cpu:{cpu}")
    assert instruction in model.source("asm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "pattern"),
    [("znver5", r"vpdpbusd\s.*zmm"), ("x86-64-v4", r"vpmaddubsw\s.*zmm"), ("x86-64-v2", "pmaddwd")],
)
def test_x86_targets_use_their_instruction(cpu, pattern):
    x, builder = parameter("x", (64, 256), "uint8"), Builder()
    y = builder.call("matmul", x, Constant(make_weights(256, 64, "int8")), out_dtype="int32")
    assert re.search(pattern, tilery.compile(builder.function([x], y), f"cpu:{cpu}").source("asm"))


@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int8", "uint8")], ids=str)
def test_operands_that_arrive_at_run_time(dtypes):
    m, n, k, builder = Var("m"), Var("n"), Var("k"), Builder()
    a, b = parameter("a", (2, m, k), dtypes[0]), parameter("b", (2, k, n), dtypes[1])
    model = tilery.compile(
        builder.function([a, b], builder.call("matmul", a, b, out_dtype="int32"))
    )
    for m, n, k in [(1, 4, 1), (7, 33, 70), (300, 100, 129), (5, 8, 0), (0, 8, 5)]:
        lhs = np.stack([make_activations(m, k, dtypes[0])] * 2)
        rhs = np.stack([make_weights(k, n, dtypes[1]), make_bytes((k, n), dtypes[1], 1)])
        np.testing.assert_array_equal(model(lhs, rhs), np.int64(lhs) @ np.int64(rhs))


def test_weights_that_span_more_than_a_byte():
    x, builder = parameter("x", (9, 64), "uint8"), Builder()
    weights = np.random.default_rng(0).integers(-128, 129, (64, 48)).astype("int16")
    weights[:2, 5] = -128, 128
    y = builder.call("matmul", x, Constant(weights), out_dtype="int32")
    rows = make_activations(9, 64, "uint8")
    result = tilery.compile(builder.function([x], y))(rows)
    np.testing.assert_array_equal(result, np.int64(rows) @ weights)


#: The input channels, the shape of the filter, and the attributes of `conv`.
CONVOLUTIONS = {
    "stem": (3, (32, 3, 7, 7), {"strides": 2, "padding": 3}),
    "3x3": (32, (48, 32, 3, 3), {"padding": 1}),
    "depthwise": (40, (40, 1, 3, 3), {"padding": 1, "groups": 40}),
    "depthwise, stride 2": (24, (24, 1, 5, 5), {"strides": 2, "padding": 2, "groups": 24}),
    "depthwise, large sums": (8, (8, 1, 19, 19), {"padding": 9, "groups": 8}),
    "1x1, stride 2": (24, (20, 24, 1, 1), {"strides": 2}),
    "grouped and dilated": (32, (16, 16, 3, 3), {"padding": 2, "dilation": 2, "groups": 2}),
}


@pytest.mark.parametrize("zero_point", [pytest.param(0, marks=pytest.mark.slow), 200])
@pytest.mark.parametrize("name", mark_slow_after(3, CONVOLUTIONS))
def test_convolution_is_exact(name, zero_point):
    channels, shape, attrs = CONVOLUTIONS[name]
    weights, images = make_bytes(shape, "int8"), make_bytes((2, channels, 23, 29), "uint8")
    weights[0], images[0] = -127, 255
    x, builder = parameter("x", (Var("batch"), *images.shape[1:]), "uint8"), Builder()
    lhs = subtract_zero_point(builder, x, zero_point, "uint8")
    y = builder.call("conv", lhs, Constant(weights), out_dtype="int32", **attrs)
    options = {"stride" if key == "strides" else key: value for key, value in attrs.items()}
    operands = (torch.from_numpy(np.float64(x)) for x in (np.int64(images) - zero_point, weights))
    expected = torch.nn.functional.conv2d(*operands, **options)
    np.testing.assert_array_equal(tilery.compile(builder.function([x], y))(images), expected)


def test_the_kernels_of_a_first_layer_round_trip_and_stay_in_bounds():
    weights, images = make_bytes((16, 3, 3, 3), "int8"), make_bytes((1, 6, 7, 3), "uint8")
    x, builder = parameter("x", images.shape, "uint8"), Builder()
    lhs = subtract_zero_point(
        builder, builder.call("permute_dims", x, axes=[0, 3, 1, 2]), 9, "uint8"
    )
    y = builder.call("conv", lhs, Constant(weights), out_dtype="int32", padding=1)
    function, constants = builder.function([x], y), []
    module = lower_to_stage("kernels", function, "cpu", "float32", None, None)
    copy = tilery.parse(module.script(metadata=constants), metadata=constants)
    tilery.assert_structural_equal(copy, module)
    for run in (tilery.compile, tilery.interpret):
        np.testing.assert_array_equal(run(copy)(images), tilery.interpret(function)(images))


def test_a_zero_point_per_row_is_not_read_in_the_padding():
    weights, builder = make_weights(40, 16, "int8"), Builder()
    x, zero_points = parameter("x", (9, 40), "uint8"), parameter("zero_points", (9, 1), "uint8")
    lhs = builder.call("subtract_zero_point", x, zero_points)
    lhs = builder.call("nn.pad", lhs, pad_width=[2, 2, 0, 0], pad_value=0)
    y = builder.call("matmul", lhs, Constant(weights), out_dtype="int32")
    function = builder.function([x, zero_points], y)
    module = lower_to_stage("kernels", function, "cpu", "float32", None, None)
    rows, offsets = make_activations(9, 40, "uint8"), make_bytes((9, 1), "uint8")
    expected = np.pad(np.int64(rows) - offsets, [(2, 2), (0, 0)]) @ weights
    np.testing.assert_array_equal(tilery.interpret(module)(rows, offsets), expected)
