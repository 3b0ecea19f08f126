"""The GEMMs on block-quantized weights, against NumPy in float64."""

import dataclasses
import pickle
import re

import numpy as np
import pytest

import tilery
from tilery.base import Target
from tilery.driver.compilation.stages import lower_to_stage
from tilery.graph import Builder, Constant, parameter
from tilery.ir import Var
from tilery.targets.cpu.gemm import dot_product
from tilery.tensor.quantized import QuantizedWeight

HOST = Target.create("cpu")
ROW_COUNTS = (1, 2, 3, 4, 5, 7, 13, 31, 140)
#: By name, the arguments of `make_weight`.
ENCODINGS = {
    "4 bits, signed": {"bits": 4, "is_signed": True},
    "4 bits, zero points": {"bits": 4, "group_size": 128, "has_zero_points": True, "dtype": "f4"},
    "8 bits, signed": {"bits": 8, "is_signed": True},
    "6 bits, groups of 16": {"bits": 6, "group_size": 16, "is_signed": True, "dtype": "f4"},
    "5 bits, offsets": {"bits": 5, "has_offsets": True},
    "3 bits, groups of 48": {"bits": 3, "group_size": 48, "has_zero_points": True},
    "2 bits, both": {"bits": 2, "group_size": 16, "has_zero_points": True, "has_offsets": True},
    "5 bits, signed": {"bits": 5, "is_signed": True},
    "4 bits, factors": {"bits": 4, "has_offsets": True, "has_factors": True},
    "6 bits, factors": {"bits": 6, "group_size": 16, "is_signed": True, "has_factors": True},
    "4 bits, codebook": {"bits": 4, "has_codebook": True, "has_factors": True},
    "3 bits, codebook": {"bits": 3, "has_codebook": True},
    "7 bits, one group": {
        "bits": 7,
        "group_size": 4096,
        "is_signed": True,
        "has_zero_points": True,
    },
}
CASES = [
    pytest.param(options, id=name, marks=[pytest.mark.slow] * (index > 1))
    for index, (name, options) in enumerate(ENCODINGS.items())
]


def make_weight(
    bits,
    shape=(421, 75),
    group_size=32,
    dtype="f2",
    is_signed=False,
    has_zero_points=False,
    has_offsets=False,
    has_factors=False,
    has_codebook=False,
):
    random, groups = np.random.default_rng(bits), (-(-shape[0] // group_size), shape[1])
    low, integer = (-(2 ** (bits - 1)), np.int8) if is_signed else (0, np.uint8)
    data, zero_points = (random.integers(low, low + 2**bits, s, integer) for s in (shape, groups))
    data[:, 0], data[:, 1] = low, low + 2**bits - 1
    scales, offsets = (random.uniform(-1, 1, groups).astype(dtype) for _ in range(2))
    fields = {"scales": scales, "offsets": offsets} if has_offsets else {"scales": scales}
    for name in list(fields) if has_factors else ():
        fields[f"{name[:-1]}_factors"] = fields[name][:: 256 // group_size]
        fields[name] = random.integers(-128, 128, groups, np.int8)
    if has_codebook:
        fields["codebook"] = (-128, *random.integers(-128, 128, 2**bits - 2).tolist(), 127)
    fields |= {"zero_points": zero_points if has_zero_points else None, "bits": bits}
    return QuantizedWeight(data, group_size=group_size, **fields)


def to_float64(weight):
    zero_points, scales, offsets = (
        0 if x is None else np.float64(x)[np.arange(len(weight)) // weight.group_size]
        for x in (weight.zero_points, weight.scales, weight.offsets)
    )
    scale_factors, offset_factors = (
        1 if x is None else np.float64(x)[np.arange(len(weight)) // 256]
        for x in (weight.scale_factors, weight.offset_factors)
    )
    channel_scales = 1 if weight.channel_scales is None else weight.channel_scales
    data = np.float64(np.take(weight.codebook, weight.data) if weight.codebook else weight.data)
    matrix = (data - zero_points) * scales * scale_factors + offsets * offset_factors
    return matrix * channel_scales


def build_matmul(weight, m=None):
    x, builder = parameter("x", (m or Var("m"), len(weight)), "float32"), Builder()
    return builder.function([x], builder.call("matmul", x, Constant(weight)))


def make_rows(m, k):
    return np.random.default_rng(m).standard_normal((m, k), np.float32)


def check_error_bound(model, x, matrix):
    bound = max(1e-5, len(matrix) * 2.0**-24) * (np.abs(x) @ np.abs(matrix))
    assert (np.abs(model(x) - x @ matrix) <= bound).all()


def check_float32(weight, compile_model=tilery.compile, **options):
    model, matrix = compile_model(build_matmul(weight), **options), to_float64(weight)
    assert model.weight_bytes < weight.nbytes / 2
    identity = np.eye(len(weight), dtype=np.float32)
    for rows in (slice(None), slice(-1, None), slice(30, 34)):
        np.testing.assert_array_equal(model(identity[rows]), np.float32(matrix[rows]))
    for m in ROW_COUNTS:
        check_error_bound(model, make_rows(m, len(weight)), matrix)


def check_int8(weight, compile_model=tilery.compile, **options):
    """Check exact sums on activations that survive quantization, and the rounding of others."""
    model, matrix = (
        compile_model(build_matmul(weight), precision="int8", **options),
        to_float64(weight),
    )
    assert model.weight_bytes < weight.nbytes / 2
    k, random = len(weight), np.random.default_rng(0)
    length, limits = get_activation_format(weight, Target.create(options.get("target", "cpu")))
    for m in ROW_COUNTS:
        integers = (sample_bytes if limits or m <= 2 else sample_multiples)(random, m, k)
        steps = np.repeat(2.0 ** random.integers(-3, 3, (m, -(-k // length))), length, 1)[:, :k]
        check_error_bound(model, np.float32(integers * steps), matrix)
    x = make_rows(9, k)
    blocks = np.pad(np.float64(x), [(0, 0), (0, -k % length)]).reshape(-1, length)
    rounded = round_blocks(blocks, limits) if limits else round_with_multipliers(blocks)
    expected = rounded.reshape(len(x), -1)[:, :k] @ matrix
    np.testing.assert_allclose(model(x), expected, atol=1e-5 * np.abs(expected).max())


def get_activation_format(weight, target):
    """Return how many activations share a scale, and the integers that their peak may become.

    There are none if every four activations have a multiplier, as they do from three rows on.
    """
    if not dot_product.has_quad_dot_product(target):
        if weight.bits > 6 or weight.codebook:
            return 32, []
        if weight.scale_factors is not None and len(weight) % 128 == 0:
            return 128, [127]
    return 32, [127, 125]


def sample_bytes(random, m, k):
    integers = random.integers(-127, 128, (m, k))
    integers[:, ::32], integers[0], integers[-1] = 127, 127, -127  # These would saturate.
    return integers


def sample_multiples(random, m, k):
    """Return terms whose positive or negative ones add up to 126, times multipliers up to 256."""
    terms = random.multinomial(126, [0.25] * 4, (m, -(-k // 32), 8))
    terms[1::3] = np.where(np.arange(4) % 2, -1, 1) * (terms[1::3, ..., :1] * [1, 1, -1, -1])
    terms[1::3] += [0, 0, 126, -126]
    terms[:, -1] = 126, 0, 0, 0  # K may end within these terms.
    multipliers = random.choice([-1, 1], terms.shape[:3]) * random.integers(1, 257, terms.shape[:3])
    multipliers[..., 0] = 256
    return merge_terms(terms * multipliers[..., None]).reshape(m, -1)[:, :k]


def split_terms(blocks):
    """Group the activations i, i + 1, i + 8 and i + 9, which share an int16 sum."""
    return blocks.reshape(-1, 2, 2, 4, 2).swapaxes(2, 3).reshape(-1, 8, 4)


def merge_terms(terms):
    return terms.reshape(-1, 2, 4, 2, 2).swapaxes(2, 3).reshape(-1, 32)


def select_best_rounding(values, steps):
    candidates = np.round(values / steps) * steps
    best = np.square(candidates - values).sum(-1, keepdims=True).argmin(0)
    return np.take_along_axis(candidates, best[None], 0)[0]


def round_blocks(blocks, limits):
    peaks = np.abs(blocks).max(1, keepdims=True)
    return select_best_rounding(blocks, peaks / np.reshape(limits, (-1, 1, 1)))


def round_with_multipliers(blocks):
    terms = split_terms(blocks)
    sizes = np.maximum(terms.clip(min=0).sum(2), -terms.clip(max=0).sum(2))[..., None]
    units = sizes.max(1, keepdims=True) / 256
    minima = np.multiply.outer([1, 1.012, 1.024, 1.036], sizes / units)
    steps = np.maximum(np.round(minima + 0.499), 1) * units / 126
    return merge_terms(select_best_rounding(terms, steps))


def get_runnable_target(name):
    target = Target.create(f"cpu:{name}")
    if target.triple != HOST.triple or not target.features <= HOST.features:
        pytest.skip(f"this machine cannot run {name}")
    return target


@pytest.mark.parametrize("options", CASES)
def test_float32_computes_the_stored_values(options):
    check_float32(make_weight(**options))


@pytest.mark.skipif(
    not dot_product.has_int8_dot_product(HOST), reason="activations stay in float32"
)
@pytest.mark.parametrize("options", CASES)
def test_int8_is_exact_on_quantized_activations(options):
    check_int8(make_weight(**options))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3"])
def test_float32_on_narrower_vectors(name):
    for encoding in ("2 bits, both", "4 bits, codebook"):
        check_float32(make_weight(**ENCODINGS[encoding]), target=get_runnable_target(name))


@pytest.mark.parametrize(
    "encoding", ["4 bits, signed", pytest.param("4 bits, factors", marks=pytest.mark.slow)]
)
def test_add_pipe_tiles_keep_the_error_bound(encoding):
    weight, target = (
        make_weight(shape=(448, 100), **ENCODINGS[encoding]),
        get_runnable_target("znver3"),
    )
    check_float32(weight, target=target)
    model, matrix = tilery.compile(build_matmul(weight), target), to_float64(weight)
    assert "gemm_blocks_add_pipe" in model.source("asm")
    for m in (4, 12):
        x = make_rows(m, 448)
        x *= np.float32(np.logspace(-25, 25, m))[:, None]
        check_error_bound(model, x, matrix)
        x[0, 5], x[1, 447], x[2] = np.nan, np.inf, 0
        with np.errstate(invalid="ignore"):
            expected = (x[:3, :, None] * matrix).sum(1)
        np.testing.assert_array_equal(model(x)[:3], expected)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["4 bits, signed", "4 bits, codebook"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_few_rows_cover_all_streams_and_tasks(precision, encoding):
    weight = make_weight(shape=(512, 9000), **ENCODINGS[encoding])
    model = tilery.compile(build_matmul(weight), precision=precision)
    for m in (0, 1, 2):
        x = np.float32(np.random.default_rng(m).choice([-127, 127], (m, 512)))
        check_error_bound(model, x, to_float64(weight))


@pytest.mark.slow
@pytest.mark.parametrize("check_model", [check_float32, check_int8])
def test_several_kc_blocks(check_model):
    check_model(make_weight(4, (2300, 20), has_offsets=True, has_factors=True).pack_data())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bits"), [*(("x86-64-v3", bits) for bits in (4, 5, 6, 7, 8)), ("x86-64-v4", 8)]
)
def test_int8_does_not_saturate_without_vnni(name, bits):
    check_int8(make_weight(bits), target=get_runnable_target(name))


def test_multipliers_never_saturate_and_err_less_than_plain_bytes():
    weight = make_weight(8, (256, 16), is_signed=True)
    model = tilery.compile(build_matmul(weight), get_runnable_target("x86-64-v3"), "int8")
    matrix, x = to_float64(weight), make_rows(200, 256)
    plain = round_blocks(np.float64(x).reshape(-1, 32), [127]).reshape(x.shape)
    assert np.linalg.norm(model(x) - x @ matrix) < 0.9 * np.linalg.norm((plain - x) @ matrix)
    # The first two columns hold the extreme weights, and terms of one sign give the largest sums.
    for rows in (np.abs(x), -np.abs(x), np.ones_like(x), x * 1e-25, x * 1e30):
        errors = np.abs(model(rows) - np.float64(rows) @ matrix)
        assert (errors < 0.01 * (np.abs(np.float64(rows)) @ np.abs(matrix))).all()
    np.testing.assert_allclose(model(np.eye(256, dtype=np.float32)), matrix, rtol=1e-6)
    x[0, 70], x[1, 255], x[2] = np.nan, np.inf, 0
    np.testing.assert_array_equal(model(x)[:3], np.tile([[np.nan], [np.nan], [0]], 16))


@pytest.mark.slow
def test_gemv_on_8_bit_weights_has_12_bit_activations_and_round_trips():
    weight, target = make_weight(8, (256, 40), is_signed=True), get_runnable_target("x86-64-v3")
    module = lower_to_stage("kernels", build_matmul(weight), target, "int8", None, None)
    model, x = tilery.compile(pickle.loads(pickle.dumps(module)), target, "int8"), make_rows(2, 256)
    expected = round_blocks(np.float64(x).reshape(-1, 32), [2032]).reshape(2, -1) @ to_float64(
        weight
    )
    np.testing.assert_allclose(model(x), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("", ENCODINGS["4 bits, factors"]),
        ("", ENCODINGS["6 bits, factors"]),
        ("", {"bits": 5, "has_offsets": True}),
        ("", {"bits": 2, "group_size": 16, "has_offsets": True}),
        ("", {"bits": 6, "has_zero_points": True}),
        ("avx512f avx512bw", ENCODINGS["4 bits, factors"]),
    ],
)
def test_integer_scales_are_applied_to_integer_sums(features, options, emulate_x86):
    weight = make_weight(shape=(1408, 40), **options | {"has_factors": True})
    check_int8(weight, target=emulate_x86(*features.split()))


def test_superblocks_propagate_non_finite_activations():
    weight = make_weight(shape=(256, 16), **ENCODINGS["4 bits, factors"])
    model = tilery.compile(build_matmul(weight), get_runnable_target("x86-64-v3"), "int8")
    assert "gemm_superblocks" in model.source("asm")
    x = make_rows(5, 256)
    x[0, 70], x[1, 255], x[2] = np.nan, np.inf, 0
    result = model(x)
    np.testing.assert_array_equal(result[:3], np.tile([[np.nan], [np.nan], [0]], 16))
    assert np.isfinite(result[3:]).all()


@pytest.mark.slow
def test_int8_with_avx_vnni():
    target = get_runnable_target("x86-64-v3")
    if "avxvnni" not in HOST.features:
        pytest.skip("this machine has no AVX-VNNI")
    check_int8(
        make_weight(8), target=dataclasses.replace(target, features=target.features | {"avxvnni"})
    )


@pytest.mark.slow
def test_float32_with_avx512_tiles(emulate_x86):
    check_float32(make_weight(4, has_zero_points=True), target=emulate_x86("avx512f"))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["4 bits, zero points", "6 bits, factors", "8 bits, signed"])
@pytest.mark.parametrize("features", ["avxvnni", "avx512f avx512bw", "avx512f avx512bw avx512vnni"])
def test_int8_with_emulated_instructions(features, encoding, emulate_x86):
    check_int8(make_weight(**ENCODINGS[encoding]), target=emulate_x86(*features.split()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "instruction"), [("znver5", "vpdpbusd"), ("x86-64-v4", "vpmaddubsw")]
)
def test_avx512_targets_use_their_dot_product(name, instruction):
    for has_codebook, expected in ((False, instruction), (True, "vpshufb")):
        function = build_matmul(make_weight(4, has_codebook=has_codebook))
        model = tilery.compile(function, f"cpu:{name}", precision="int8")
        assert re.search(rf"{expected}\s.*zmm", model.source("asm"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "encoding"),
    [
        ("float32", "5 bits, offsets"),
        ("int8", "4 bits, zero points"),
        ("int8", "6 bits, factors"),
        ("int8", "8 bits, signed"),
        ("int8", "4 bits, codebook"),
    ],
)
def test_arm_under_qemu(precision, encoding, compile_for_qemu):
    check_model = check_int8 if precision == "int8" else check_float32
    check_model(make_weight(**ENCODINGS[encoding]), compile_for_qemu, target="cpu:neoverse-n1")


@pytest.mark.parametrize("precision", ["float32", "fast", "int8"])
def test_weight_bytes_and_non_finite_activations(precision):
    weight = make_weight(4, (256, 64), is_signed=True)
    model = tilery.compile(build_matmul(weight), precision=precision)
    assert model.weight_bytes == weight.size * 18 // 32
    for m in (4, 9):
        x = make_rows(m, 256)
        x[0, 5], x[1, 255], x[2] = np.nan, np.inf, 0
        with np.errstate(invalid="ignore"):
            result, expected = model(x), (x[:, :, None] * to_float64(weight)).sum(1)
        np.testing.assert_array_equal(np.isfinite(result), np.isfinite(expected))
        np.testing.assert_array_equal(result[2], 0)
        if precision != "int8":
            np.testing.assert_array_equal(result[:2], expected[:2])


def test_profile_counts_the_packed_bytes():
    weight = make_weight(4, (256, 64), is_signed=True)
    model = tilery.compile(build_matmul(weight))
    (kernel,) = model.profile(make_rows(1, 256)).kernels
    assert kernel.bytes == model.weight_bytes + 4 * (256 + 64)
    assert Constant(weight).stored_bytes == weight.size * 18 // 32


@pytest.mark.parametrize("m", [1, 300])
def test_static_row_count_and_column_major_data(m):
    weight = make_weight(4, (256, 64), is_signed=True)
    model = tilery.compile(build_matmul(weight.replace(data=np.asfortranarray(weight.data)), m))
    assert model.weight_bytes == weight.size * 18 // 32
    check_error_bound(model, make_rows(m, 256), to_float64(weight))


def test_reshaped_activations_keep_the_weight_packed():
    weight = make_weight(4, (256, 64), is_signed=True)
    x, builder = parameter("x", (4, m := Var("m"), 64), "float32"), Builder()
    rows = builder.call(
        "reshape", builder.call("permute_dims", x, axes=(1, 0, 2)), shape=(1, m, 256)
    )
    y = builder.call("reshape", builder.call("matmul", rows, Constant(weight)), shape=(m, 4, 16))
    model = tilery.compile(builder.function([x], builder.call("permute_dims", y, axes=(1, 0, 2))))
    assert model.weight_bytes == weight.size * 18 // 32

    def multiply_heads(rows):
        return model(rows.reshape(3, 4, 64).swapaxes(0, 1)).swapaxes(0, 1).reshape(3, 64)

    check_error_bound(multiply_heads, make_rows(3, 256), to_float64(weight))


def test_channel_scales_are_folded_into_the_scales():
    weight = make_weight(4, (256, 64), 128, has_zero_points=True)
    weight = weight.replace(channel_scales=np.linspace(0.1, 3, 64, dtype=np.float32))
    model = tilery.compile(build_matmul(weight))
    assert model.weight_bytes < weight.size
    check_error_bound(model, make_rows(6, 256), to_float64(weight))


@pytest.mark.parametrize("defect", ["group_size", "data", "zero_points", "channel_scales"])
def test_weight_without_an_encoding_is_dequantized(defect):
    weight = make_weight(4, (64, 32), 8 if defect == "group_size" else 32, has_offsets=True)
    changes = {
        "data": weight.data + 100,
        "zero_points": np.full(weight.scales.shape, -3, np.int32),
        "channel_scales": np.full(32, 2, np.float32),
        "group_size": 8,
    }
    weight = weight.replace(**{defect: changes[defect]})
    model = tilery.compile(build_matmul(weight))
    assert model.weight_bytes >= weight.nbytes
    check_error_bound(model, make_rows(6, 64), to_float64(weight))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_tuning_keeps_the_weight_packed(precision, tmp_path):
    weight, options = make_weight(4, (256, 256), is_signed=True), {"precision": precision}
    function, database = build_matmul(weight, 64), tmp_path / "tuning.db"
    tilery.tune(function, budget=8, database=database, **options)
    model = tilery.compile(function, database=database, **options)
    assert model.weight_bytes == tilery.compile(function, **options).weight_bytes < weight.size
