"""The `com.microsoft` operators on 8-bit activations, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from tilery import TileryError
from tilery.frontends.onnx import import_onnx

MICROSOFT = "com.microsoft"


def make_integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape, dtype)


def make_floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_params(dtype, scale, zero_point):
    """Return a constant scale and zero point. `zero_point` is relative to the dtype's minimum."""
    return [np.float32(scale)], [dtype(np.iinfo(dtype).min + zero_point)]


def assert_equal_except_at_ties(actual, expected):
    """Allow another operation order to round under 1% of the elements to the adjacent integer."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    difference = np.abs(np.int32(actual) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.01


def create_cases(dtype):
    """Return the operator, the inputs and the attributes of each case, by its name."""
    x, other = make_integers(dtype, 2, 5, 9, 8), make_integers(dtype, 5, 1, 8)
    first, second = make_params(dtype, 0.0213, 120), make_params(dtype, 0.0377, 99)
    result, unit = make_params(dtype, 0.03119, 131), make_params(dtype, 1 / 256, 0)
    unary, binary = (x, *first, *result), (x, *first, other, *second, *result)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
    ceil = {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}
    return {
        "add": ("QLinearAdd", binary, {}),
        "mul": ("QLinearMul", binary, {}),
        "sigmoid": ("QLinearSigmoid", (x, *first, *unit), {}),
        "leaky relu": ("QLinearLeakyRelu", unary, {"alpha": 0.2}),
        "softmax": ("QLinearSoftmax", (x, *first, *unit), {"axis": 1}),
        "flattened softmax": ("QLinearSoftmax", (x, *first, *unit), {"axis": 2}),
        "pool": ("QLinearAveragePool", unary, window),
        "pool with padding": ("QLinearAveragePool", unary, window | {"count_include_pad": 1}),
        "pool nhwc": ("QLinearAveragePool", unary, window | {"channels_last": 1}),
        "pool ceil": ("QLinearAveragePool", unary, ceil),
        "pool ceil with padding": ("QLinearAveragePool", unary, ceil | {"count_include_pad": 1}),
        "pool same": (
            "QLinearAveragePool",
            unary,
            {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER"},
        ),
        "global pool": ("QLinearGlobalAveragePool", unary, {}),
        "global pool nhwc": ("QLinearGlobalAveragePool", unary, {"channels_last": 1}),
        "concat": ("QLinearConcat", (*result, x, *first, x[::-1].copy(), *result), {"axis": -2}),
        "where": ("QLinearWhere", (make_floats(9, 1) > 0, *binary), {}),
    }


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", create_cases(np.uint8))
def test_qlinear_operator(run, one_node, onnxruntime, name, dtype):
    op, inputs, attributes = create_cases(dtype)[name]
    model, feeds = one_node(op, *inputs, domain=MICROSOFT, symbolic=True, **attributes)
    if op == "QLinearSoftmax":
        opset = 11 if name == "flattened softmax" else 13
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    assert_equal_except_at_ties(*run(model, feeds), *onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["add", "leaky relu", "pool"])
def test_omitted_zero_points_are_zero(interpreted, one_node, onnxruntime, name):
    """ONNX Runtime gets explicit zeros, since its shape inference can abort without them."""
    op, inputs, attributes = create_cases(np.int8)[name]

    def create_model(zero_point):
        operands = [
            zero_point if i == len(inputs) - 1 or i % 3 == 2 else x for i, x in enumerate(inputs)
        ]
        return one_node(op, *operands, domain=MICROSOFT, **attributes)

    expected = onnxruntime(*create_model([np.int8(0)]))
    assert_equal_except_at_ties(*interpreted(*create_model(None)), *expected)


@pytest.mark.parametrize("is_requantized", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_qgemm(run, one_node, onnxruntime, is_requantized, is_transposed):
    a, b = make_integers(np.uint8, 7, 33), make_integers(np.uint8, 33, 19)
    a, b = (a.T.copy(), b.T.copy()) if is_transposed else (a, b)
    b_params = [np.abs(make_floats(19)) / 100], [make_integers(np.uint8, 19)]
    inputs = [a, *make_params(np.uint8, 0.02, 120), [b], *b_params]
    inputs.append([np.int32(make_integers(np.int16, 19))])
    inputs += make_params(np.uint8, 0.11, 128) if is_requantized else ()
    attributes = {"alpha": 0.7, "transA": int(is_transposed), "transB": int(is_transposed)}
    model, feeds = one_node("QGemm", *inputs, domain=MICROSOFT, **attributes)
    np.testing.assert_array_equal(*run(model, feeds), *onnxruntime(model, feeds), strict=True)


def test_qgemm_accumulates_exactly_above_the_float32_significand(compiled, one_node):
    a, b = make_integers(np.uint8, 1, 8191), make_integers(np.uint8, 8191, 16)
    total, params = np.int32(a) @ np.int32(b), make_params(np.uint8, 1, 0)
    assert total.min() > 1 << 26
    model, feeds = one_node("QGemm", a, *params, [b], *params, [3 - total], domain=MICROSOFT)
    np.testing.assert_array_equal(*compiled(model, feeds), np.full((1, 16), 3))


@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
@pytest.mark.parametrize("param_shape", [(), (19,)])
@pytest.mark.parametrize("has_optional_inputs", [False, True])
def test_integer_matmul_to_float(run, one_node, onnxruntime, op, param_shape, has_optional_inputs):
    b, b_scale = [make_integers(np.uint8, 33, 19)], [make_floats(*param_shape)]
    optional = [[make_integers(np.uint8, *param_shape)], [make_floats(19)]]
    inputs = [make_floats(2, 7, 33), b, b_scale]
    if op == "MatMulIntegerToFloat":
        a_scale, a_zero = make_params(np.uint8, 0.02, 120)
        inputs = [make_integers(np.uint8, 2, 7, 33), b, a_scale, b_scale]
        optional.insert(0, a_zero)
    model, feeds = one_node(op, *inputs, *optional * has_optional_inputs, domain=MICROSOFT)
    (actual,), (expected,) = run(model, feeds), onnxruntime(model, feeds)
    np.testing.assert_allclose(actual, expected, rtol=3e-7, atol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
@pytest.mark.parametrize("op", ["QuantizeLinear", "DequantizeLinear"])
def test_quantize_and_dequantize(run, one_node, onnxruntime, op, dtype):
    x = make_floats(3, 4, 5) if op == "QuantizeLinear" else make_integers(dtype, 3, 4, 5)
    params = [np.abs(make_floats(4)) / 100], [make_integers(dtype, 4)]
    model, feeds = one_node(op, x, *params, domain=MICROSOFT)
    np.testing.assert_array_equal(*run(model, feeds), *onnxruntime(model, feeds), strict=True)


def test_statically_quantized_model(run, parse, onnxruntime, tmp_path):
    model = parse("""main (float[8, 4, 6, 6] x) => (float[8, 30] y) {
        gate = Sigmoid (x)
        gated = Mul (x, gate)
        leaky = LeakyRelu (x)
        total = Add (gated, leaky)
        joined = Concat <axis = 1> (total, gate)
        pooled = AveragePool <kernel_shape = [3, 3]> (joined)
        mean = GlobalAveragePool (pooled)
        flat = Flatten (mean)
        logits = Gemm <transB = 1> (flat, weight, bias)
        y = Softmax (logits)
    }""")
    for name, shape in {"weight": (30, 8), "bias": (30,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(make_floats(*shape), name))
    feeds, path = {"x": make_floats(8, 4, 6, 6)}, tmp_path / "model.onnx"

    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    types = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
    quantization.quantize_static(model, path, Reader(), quantization.QuantFormat.QOperator, **types)
    model = onnx.load(path)
    assert sum(node.domain == MICROSOFT for node in model.graph.node) == 9
    (actual,), (expected,) = run(model, feeds), onnxruntime(model, feeds)
    assert_equal_except_at_ties(np.round(actual * 256), np.round(expected * 256))


def test_missing_scale_is_rejected(one_node):
    inputs = make_integers(np.uint8, 4), *make_params(np.uint8, 1, 0)
    with pytest.raises(TileryError, match=r"QLinearSigmoid node 'out0': Its inputs must be"):
        import_onnx(one_node("QLinearSigmoid", *inputs, domain=MICROSOFT)[0])
