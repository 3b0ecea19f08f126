"""Models from ONNX Runtime's 8-bit quantizers, against its unoptimized evaluation."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

import tilery

RANDOM = np.random.default_rng(0)
SHAPES = {"stem": (16, 3, 3, 3), "depthwise": (16, 1, 3, 3), "pointwise": (16, 16, 1, 1)}
SHAPES |= {"bias": (16,), "classifier": (16, 20)}
FEEDS = {"x": RANDOM.standard_normal((32, 3, 12, 12), np.float32)}


@pytest.fixture
def network(parse):
    model = parse("""main (float[batch, 3, 12, 12] x) => (float[batch, 20] y) {
        first = Conv <pads = [1, 1, 1, 1]> (x, stem, bias)
        positive = Relu (first)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (positive)
        filtered = Conv <pads = [1, 1, 1, 1], group = 16> (pooled, depthwise)
        low = Constant <value = float {-1}> ()
        high = Constant <value = float {6}> ()
        clipped = Clip (filtered, low, high)
        mixed = Conv (clipped, pointwise)
        total = Add (mixed, pooled)
        mean = GlobalAveragePool (total)
        flat = Flatten (mean)
        y = MatMul (flat, classifier)
    }""")
    for name, shape in SHAPES.items():
        weights = RANDOM.standard_normal(shape, np.float32) / 3
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def check_model(path, onnxruntime):
    """Allow a rounding flip to change a few images. Every convolution must be on integers."""
    model = tilery.compile(path)
    actual, (expected,) = model(**FEEDS), onnxruntime(onnx.load(path), FEEDS)
    errors = np.abs(actual - expected).max(1) / np.abs(expected).max()
    assert np.quantile(errors, 0.75) < 1e-5 and errors.max() < 0.02
    assert "gemm_int" in model.source("llvm") and "gemm_panels" not in model.source("llvm")


@pytest.mark.parametrize(
    "activation_type", ["QInt8", pytest.param("QUInt8", marks=pytest.mark.slow)]
)
def test_qdq_network(network, onnxruntime, tmp_path, activation_type):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([FEEDS])

        def get_next(self):
            return next(self.batches, None)

    options = {"activation_type": quantization.QuantType[activation_type], "per_channel": True}
    quantization.quantize_static(network, tmp_path / "model.onnx", Reader(), **options)
    check_model(tmp_path / "model.onnx", onnxruntime)


def test_dynamically_quantized_network(network, onnxruntime, tmp_path):
    """With uint8 weights, ONNX Runtime's kernels do not saturate."""
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(network, path, weight_type=quantization.QuantType.QUInt8)
    check_model(path, onnxruntime)


@pytest.mark.parametrize(
    ("op", "scale_count", "zero_dtype", "message"),
    [
        ("QuantizeLinear", 3, "uint8", r"y_scale has the shape \[3\], expected \[4\] for axis 1"),
        ("DequantizeLinear", 3, "uint8", r"x_scale has the shape \[3\], expected \[4\] for axis 1"),
        ("DequantizeLinear", 4, "uint16", "x_zero_point must be uint8, not uint16"),
    ],
)
def test_mismatched_parameters_are_named(one_node, op, scale_count, zero_dtype, message):
    x = np.zeros((2, 4), "float32" if op == "QuantizeLinear" else "uint8")
    model, _ = one_node(op, x, [np.ones(scale_count, "float32")], [np.ones(4, zero_dtype)])
    with pytest.raises(tilery.TileryError, match=message):
        tilery.compile(model)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes", "precision"),
    [
        ("int8", (), "axis = 1", "int8"),
        ("uint8", (64,), "axis = 1", "int4"),
        ("int8", (8, 64), "axis = 0, block_size = 32", "float32"),
    ],
)
def test_8_bit_weights_of_a_float_matmul_stay_packed(
    parse, onnxruntime, dtype, shape, attributes, precision
):
    """The rows of an identity matrix select the weights, at any precision of the activations."""
    source = parse(f"""main (float[m, 256] x) => (y) {{
        weights = DequantizeLinear <{attributes}> (codes, scales, zero_points)
        y = MatMul (x, weights)
    }}""")
    arrays = {"codes": (256, 64), "zero_points": shape}
    arrays = {name: RANDOM.integers(0, 256, size).astype(dtype) for name, size in arrays.items()}
    for name, array in (arrays | {"scales": np.float32(RANDOM.uniform(1, 2, shape))}).items():
        source.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    model, feeds = tilery.compile(source, precision=precision), {"x": np.eye(256, dtype="float32")}
    np.testing.assert_allclose(model(**feeds), onnxruntime(source, feeds)[0], atol=1e-3)
    assert model.weight_bytes < 1.5 * arrays["codes"].size
