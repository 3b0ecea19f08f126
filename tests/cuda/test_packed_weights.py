"""Quantized weights stay packed in device memory, and the kernels expand them in registers."""

import gguf
import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import tilery
from tilery.graph import Builder, Constant, parameter
from tilery.ir import Var
from tilery.tensor.quantized import QuantizedWeight

WGMMA = "cuda:sm_90a+wgmma"
CODEBOOK = gguf.quants.IQ4_NL.kvalues


def create_weight(name, k, n):
    """Return a random weight in the format `name`, and the matrix that it encodes in float64."""
    random = np.random.default_rng(0)
    bits, group_size, low, extras = FORMATS[name]
    group_size, fields = group_size or k, {"zero_points": None}
    dtype = np.dtype(f"{'i' if low else 'u'}{-(-bits // 8)}")
    data = random.integers(low, low + 2**bits, (k, n), dtype)

    def sample_field(field, length, dtype, low=-1, high=1):
        fields[field] = random.uniform(low, high, (-(-k // length), n)).astype(dtype)
        return np.float64(fields[field])[np.arange(k) // length]

    matrix = np.float64(data)
    if "codebook" in extras:
        fields["codebook"], matrix = CODEBOOK, np.float64(CODEBOOK)[data]
    if "zero_points" in extras:
        matrix -= sample_field("zero_points", group_size, dtype, low, low + 2**bits)
    elif "float_zero_points" in extras:
        matrix -= sample_field("zero_points", group_size, "f4", 0, 2**bits)
    elif "uniform_zero_point" in extras:
        matrix -= sample_field("zero_points", group_size, dtype, 8, 8)
    if "factors" in extras:
        matrix *= sample_field("scales", group_size, "u1", 0, 64)
        matrix *= sample_field("scale_factors", 256, "f2")
        offsets = sample_field("offsets", group_size, "u1", 0, 64)
        matrix += offsets * sample_field("offset_factors", 256, "f2")
    else:
        matrix *= sample_field("scales", group_size, "f2" if bits < 8 else "f4")
    if "offsets" in extras:
        matrix += sample_field("offsets", group_size, ml_dtypes.bfloat16)
    if "channel_scales" in extras:
        matrix *= sample_field("channel_scales", k, "f4")
        fields["channel_scales"] = fields["channel_scales"][0]
    return QuantizedWeight(data, group_size=group_size, bits=bits, **fields), matrix


#: The bits, the group size (0 for all of K), the minimum integer, and the optional fields.
FORMATS = {
    "q4_0": (4, 32, -8, []),
    "q4_k": (4, 32, 0, ["factors"]),
    "q5_1": (5, 32, 0, ["offsets"]),
    "q6": (6, 16, -32, []),
    "q8_0": (8, 32, -128, []),
    "iq4_nl": (4, 32, 0, ["codebook"]),
    "awq": (4, 128, 0, ["zero_points"]),
    "symmetric": (4, 64, 0, ["uniform_zero_point"]),
    "hqq": (2, 16, 0, ["float_zero_points"]),
    "odd_groups": (3, 11, -4, ["zero_points"]),
    "per_channel": (7, 0, 0, ["channel_scales"]),
    "int12": (12, 32, -2048, []),
}


def build_matmul(weight, m=None, bias=None):
    x, builder = parameter("x", (m or Var("m"), len(weight)), "float32"), Builder()
    y = builder.call("matmul", x, Constant(weight))
    return builder.function([x], y if bias is None else builder.call("add", y, Constant(bias)))


def assert_product_close(actual, x, matrix, relative_bound=2**-20):
    assert (np.abs(actual - x @ matrix) <= relative_bound * (np.abs(x) @ np.abs(matrix))).all()


@pytest.mark.parametrize("m", [3, 9])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_gemv_and_gemm(name, m, gpu, normal):
    weight, matrix = create_weight(name, 288, 22)
    assert_product_close(gpu(build_matmul(weight, m))(x := normal(m, 288)), x, matrix)


@pytest.mark.parametrize(("k", "n"), [(37, 17), (102, 35), (2053, 16)])
def test_tails_dynamic_rows_and_an_epilogue(k, n, gpu, normal):
    (weight, matrix), bias = create_weight("q5_1", k, n), normal(n)
    run = gpu(build_matmul(weight, bias=bias))
    for m in (0, 1, 4, 5):
        ones = np.ones((m, 1))
        x = normal(m, k)
        assert_product_close(run(x), np.hstack([x, ones]), np.vstack([matrix, bias]))


@pytest.mark.parametrize("hopper_target", [None, WGMMA])
def test_tensor_cores_multiply_the_weights_rounded_to_bfloat16(hopper_target, gpu, normal):
    (weight, matrix), x = create_weight("awq", 200, 70), normal(33, 200)
    actual = gpu(build_matmul(weight, 33), "fast", hopper_target)(x)
    rounded = (np.float64(array.astype(ml_dtypes.bfloat16)) for array in (x, matrix))
    assert_product_close(actual, *rounded)


def test_integers_that_are_already_packed(gpu, normal):
    weight, matrix = create_weight("q6", 288, 22)
    assert_product_close(gpu(build_matmul(weight.pack_data(), 2))(x := normal(2, 288)), x, matrix)


def test_matmul_nbits_agrees_with_onnxruntime(gpu, normal):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        linear (float[2, m, 128] x) => (y) {
            y = com.microsoft.MatMulNBits <K = 128, N = 24, bits = 4, block_size = 32> (x, b, s, z)
        }""")
    for name, shape in {"b": (24, 4, 16), "z": (24, 2), "s": (24, 4)}.items():
        array = normal(*shape) if name == "s" else random.integers(0, 256, shape, np.uint8)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    run, session = gpu(model), onnxruntime.InferenceSession(model.SerializeToString())
    for x in (normal(2, 1, 128), normal(2, 7, 128)):
        np.testing.assert_allclose(run(x), session.run(None, {"x": x})[0], atol=2e-4)
    assert tilery.compile(model, "cuda:sm_80").weight_bytes < 128 * 24


@pytest.mark.parametrize(
    ("name", "bits_per_weight"),
    [("q4_0", 4.5), ("symmetric", 4.25), ("iq4_nl", 4.5), ("q4_k", 4.625), ("q6", 7), ("q5_1", 6)],
)
def test_weight_takes_its_own_bits(name, bits_per_weight):
    weight, _ = create_weight(name, 512, 256)
    model = tilery.compile(build_matmul(weight, 1), "cuda:sm_80")
    assert model.weight_bytes == weight.size * bits_per_weight / 8


def test_gemv_loads_16_byte_vectors(assemble):
    weight, _ = create_weight("q8_0", 4096, 256)
    ptx, _ = assemble(build_matmul(weight, 1), "cuda:sm_80")
    loads = [word for word in ptx.split() if word.startswith("ld.global")]
    loads.remove("ld.global.b64")  # Every kernel reads the error state.
    assert set(loads) == {"ld.global.v4.b32"}


@pytest.mark.parametrize(
    "name", ["q4_k", *(pytest.param(x, marks=pytest.mark.slow) for x in ("iq4_nl", "odd_groups"))]
)
@pytest.mark.parametrize(
    ("target", "precision"), [("cuda:sm_80", "float32"), ("cuda:sm_90a", "fast"), (WGMMA, "fast")]
)
def test_gemv_and_every_tiling_assemble_without_spills(name, target, precision, assemble):
    weight, _ = create_weight(name, 1024, 512)
    _, stacks = assemble(build_matmul(weight), target, precision)
    assert stacks == [0] * 4
