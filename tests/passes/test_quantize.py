"""`precision="int4"`: the pass that quantizes float weights, and the interfaces that run it."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import tilery
from tilery.base import PrecisionPolicy
from tilery.base.precision import WeightFormat
from tilery.driver.compilation.pipeline import lower_module
from tilery.graph import Builder, Constant, TupleValue, parameter
from tilery.ir import IRModule, Var, find
from tilery.passes.quantize import quantize_weights
from tilery.passes.simplify import simplify_module
from tilery.targets.cpu.quantizer import quantize_matrix
from tilery.tuning.tasks import extract_tasks

INT4 = WeightFormat(4, 32)
#: Bounds the relative error of a matmul on normal weights. Rounding by the peak gives 0.086.
MAX_ERROR = 0.1


def sample_normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def compute_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def build_module(emit_body, k=128, dtype="float32"):
    x, builder = parameter("x", (Var("m"), k), dtype), Builder()
    return IRModule({"main": builder.function([x], emit_body(builder.call, x))})


def build_matmul(weight):
    emit_body = lambda call, x: call("matmul", x, Constant(weight))  # noqa: E731
    return build_module(emit_body, weight.shape[-2], weight.dtype.name)


def list_quantized(module):
    """Return the bits and the column count of each quantized weight after the graph passes."""
    module = simplify_module(quantize_weights(module, PrecisionPolicy.create("int4")))
    weights = [constant.quantized for constant in find(module, Constant)]
    return [(weight.bits, weight.shape[1]) for weight in weights if weight is not None]


def quantize_unscaled(matrix, format=INT4):
    return quantize_matrix(matrix, np.ones(len(matrix)), format)[0]


@pytest.mark.parametrize("bits", [4, 6])
def test_scale_search_beats_rounding_by_the_peak(bits):
    matrix, limit = sample_normal(256, 48), 2 ** (bits - 1)
    groups = matrix.reshape(-1, 32, 48)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -limit
    rounded = np.clip(np.rint(groups / scales), -limit, limit - 1) * scales
    weight = quantize_unscaled(matrix, WeightFormat(bits, 32))
    assert (weight.data.min(), weight.data.max()) == (-limit, limit - 1)
    assert (weight.scales == weight.scales.astype(np.float16)).all()
    actual, baseline = (
        (np.abs(groups) * (x.reshape(groups.shape) - groups) ** 2).sum()
        for x in (weight.dequantize(), rounded)
    )
    assert actual < 0.9 * baseline


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_quantizer_is_independent_of_dtype_and_strides(dtype):
    matrix = sample_normal(77, 37, dtype=dtype)
    expected = quantize_unscaled(np.float32(matrix)).dequantize()
    assert compute_error(expected, np.float64(matrix)) < MAX_ERROR
    for source in (matrix, np.asfortranarray(matrix), matrix[::-1].copy()[::-1]):
        np.testing.assert_array_equal(quantize_unscaled(source).dequantize(), expected)


def test_quantizer_keeps_the_range_of_float32():
    matrix = sample_normal(64, 5) * np.float32([0, 1e-30, 1e-9, 1e9, 1e37])
    actual = quantize_unscaled(matrix).dequantize()
    assert not actual[:, 0].any()
    assert all(compute_error(actual[:, n], np.float64(matrix[:, n])) < 0.12 for n in range(1, 5))


@pytest.mark.parametrize(
    ("k", "n", "dtype"),
    [(256, 256, np.float32), (100, 70, np.float16), (128, 64, ml_dtypes.bfloat16)],
)
def test_matmul_takes_4_bits_per_weight(k, n, dtype):
    weight = (sample_normal(k, n) * np.where(np.arange(n), 0.02, 1e-5)).astype(dtype)
    model = tilery.compile(build_matmul(weight), precision="int4")
    assert model.weight_bytes <= -(-k // 32) * -(-n // 64) * 64 * 18 + 4 * k + 64
    for m in (1, 40):
        actual = model(x := sample_normal(m, k, seed=1, dtype=dtype))
        assert actual.dtype == dtype
        assert compute_error(actual, np.float64(x) @ np.float64(weight)) < MAX_ERROR


def test_small_rows_survive_outlier_activations():
    factors = np.where(np.arange(128) % 16, 1, 1e3).astype(np.float32)
    weight, x = sample_normal(128, 64) / factors[:, None], sample_normal(9, 128, seed=1) * factors
    actual = tilery.compile(build_matmul(weight), precision="int4")(x)
    assert compute_error(actual, np.float64(x) @ weight) < MAX_ERROR


def test_siblings_are_merged_and_the_output_layer_has_6_bits():
    gate, up, head = (sample_normal(128, n, seed=n) / 8 for n in (128, 128, 40))

    def emit_body(call, x):
        hidden = call("multiply", *(call("linear", x, Constant(w.T)) for w in (gate, up[::-1])))
        return call("matmul", hidden, Constant(head))

    module, x = build_module(emit_body), sample_normal(9, 128, seed=1)
    assert list_quantized(module) == [(4, 256), (6, 40)]
    actual = tilery.compile(module, precision="int4")(x)
    assert compute_error(actual, (x @ gate * (x @ up[::-1])) @ head) < 1.5 * MAX_ERROR


NORMAL_WEIGHT = sample_normal(128, 256, seed=2)
EXTREME_WEIGHTS = {
    **{f"times {x}": NORMAL_WEIGHT * np.float32(x) for x in (1e-36, 1e-20, 1e15, 1e25)},
    **{f"outlier {x}": np.where(np.eye(128, 256, 255), x, NORMAL_WEIGHT) for x in (1e12, 1e25)},
    "dominant rows": np.where(np.arange(128)[:, None] % 8, 1e-4, 1) * NORMAL_WEIGHT,
    "dominant column": np.where(
        np.arange(256), np.where(np.arange(128)[:, None] % 8, 1e-10, 1e-6), 1
    )
    * NORMAL_WEIGHT,
}


@pytest.mark.parametrize("name", EXTREME_WEIGHTS)
def test_extreme_weight_keeps_its_error_and_that_of_its_sibling(name):
    weights = np.float32(EXTREME_WEIGHTS[name]), sample_normal(128, 32)

    def emit_body(call, x):
        return TupleValue(tuple(call("matmul", x, Constant(weight)) for weight in weights))

    x = sample_normal(40, 128, seed=1)
    results = tilery.compile(build_module(emit_body), precision="int4")(x)
    for actual, weight in zip(results, weights, strict=True):
        assert compute_error(actual, np.float64(x) @ np.float64(weight)) < MAX_ERROR
    assert compute_error(results[1], np.float64(x) @ weights[1]) > 0.03  # It still has 4 bits.


def test_quantizer_reports_the_error_of_the_unscaled_matrix():
    matrix, factors = sample_normal(77, 37), np.linspace(0.5, 4, 77, dtype=np.float32)
    weight, error = quantize_matrix(matrix, factors, INT4)
    expected = compute_error(weight.dequantize() / factors[:, None], np.float64(matrix))
    assert error == pytest.approx(expected, rel=1e-5)


def test_shared_weight_is_quantized_once():
    weight = Constant(sample_normal(128, 128))

    def emit_body(call, x):
        return TupleValue(tuple(call("matmul", y, weight) for y in (x, call("exp", x))))

    assert list_quantized(build_module(emit_body)) == [(4, 128)]


@pytest.mark.parametrize(
    "weight",
    [
        sample_normal(16, 64),
        sample_normal(128, 3),
        sample_normal(2, 128, 64),
        sample_normal(128, 64, dtype=np.float64),
        np.where(np.eye(128, 64, 63), np.inf, sample_normal(128, 64)),
        np.where(np.eye(128, 64, 63), np.nan, sample_normal(128, 64)),
        sample_normal(128, 64) * 1e-36,
        sample_normal(128, 64) * 1e36,
    ],
    ids=["small K", "small N", "batched", "float64", "infinity", "NaN", "tiny", "huge"],
)
def test_other_weights_are_as_under_int8(weight):
    module, x = build_matmul(weight), sample_normal(3, weight.shape[-2], dtype=weight.dtype)
    results = (tilery.compile(module, precision=name)(x) for name in ("int4", "int8"))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("precision", ["fast", "int8"])
@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1, 1e36), (1e36, 1), (1e-30, 1e36)])
def test_huge_operands_with_a_finite_product(x_scale, weight_scale, precision):
    x, weight = sample_normal(3, 128) * x_scale, sample_normal(128, 64) * weight_scale
    expected = np.float64(x) @ np.float64(weight)
    result = tilery.compile(build_matmul(weight), precision=precision)(x)
    assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("dtype", "scale_shape", "attributes"),
    [
        (np.int8, (64,), "axis = 1"),
        (ml_dtypes.float8_e4m3fn, (64,), "axis = 1"),
        (ml_dtypes.int4, (128, 2), "axis = 1, block_size = 32"),
        (ml_dtypes.int4, (4, 64), "axis = 0, block_size = 32"),
    ],
)
def test_quantized_weights_are_not_quantized_again(dtype, scale_shape, attributes):
    source = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        linear (float[m, 128] x) => (y) {{
            weight = DequantizeLinear <{attributes}> (codes, scales)
            y = MatMul(x, weight)
        }}""")
    codes = (3 * sample_normal(128, 64)).clip(-8, 7).astype(dtype)
    for name, array in (("codes", codes), ("scales", sample_normal(*scale_shape))):
        source.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    x = sample_normal(3, 128, seed=1)
    results = (tilery.compile(source, precision=name)(x) for name in ("int4", "int8"))
    np.testing.assert_array_equal(*results)


def test_pytorch_interfaces():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(128, 64).eval(), torch.randn(2, 3, 128)
    exported = tilery.compile(torch.export.export(layer, (x,)), precision="int4")
    compiled = torch.compile(layer, backend="tilery", options={"precision": "int4"})
    with torch.no_grad():
        for run in (exported, compiled):
            assert 0.03 < compute_error(run(x).numpy(), layer(x).numpy()) < MAX_ERROR


def test_tuning_records_match_the_quantized_kernels():
    module, target = build_matmul(sample_normal(128, 64)), tilery.Target.create("cpu")
    tasks = extract_tasks(module, target, "int4", {"m": 8}, lambda _: None)
    assert (
        tasks
        and {task.key for task in tasks} <= lower_module(module, target, "int4").choices.keys()
    )


def test_cuda_compiles_the_quantized_weight():
    model = tilery.compile(build_matmul(sample_normal(128, 64)), "cuda:sm_90a", "int4")
    assert ".entry" in model.source("ptx")
