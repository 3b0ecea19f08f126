"""Block-quantized weights and narrow element types, against ONNX Runtime and NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization import matmul_nbits_quantizer as nbits

import tilery
from tilery import TileryError
from tilery.frontends.onnx import import_onnx
from tilery.graph import Constant
from tilery.ir import find
from tilery.tensor.quantized import QuantizedWeight

MICROSOFT = "com.microsoft"
FLOAT8_TYPES = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def make_floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def make_codes(shape, type_name):
    """Return random finite elements of the type `type_name`."""
    dtype = np.dtype(getattr(ml_dtypes, type_name, type_name))
    bits = (ml_dtypes.finfo if "float" in type_name else ml_dtypes.iinfo)(dtype).bits
    values = np.arange(1 << bits, dtype=np.uint8).view(dtype)
    return np.random.default_rng(shape).choice(values[np.isfinite(np.float32(values))], shape)


def collect_constants(model):
    return [x.data for x in find(import_onnx(model)["main"], Constant)]


def collect_quantized_weights(model):
    return [x for x in collect_constants(model) if isinstance(x, QuantizedWeight)]


def quantize_model(model, **options):
    config = nbits.DefaultWeightOnlyQuantConfig(**{"block_size": 32} | options)
    quantizer = nbits.MatMulNBitsQuantizer(model, bits=config.bits, algo_config=config)
    quantizer.process()
    return quantizer.model.model


def assert_matmul_close(actual, expected):
    """Allow the rounding of the result's dtype, relative to the largest element."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    tolerance = 2**-10 if expected.dtype == np.float16 else 2e-6
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("bits", "is_symmetric", "dtype", "k", "quant_format"),
    [
        (4, False, np.float32, 70, QuantFormat.QOperator),
        (4, True, np.float16, 64, QuantFormat.QOperator),
        (2, False, np.float32, 150, QuantFormat.QOperator),
        (2, True, np.float32, 64, QuantFormat.QOperator),
        (8, False, np.float16, 70, QuantFormat.QOperator),
        (8, True, np.float32, 70, QuantFormat.QOperator),
        (4, False, np.float32, 70, QuantFormat.QDQ),
        (4, True, np.float16, 64, QuantFormat.QDQ),
    ],
)
def test_quantized_matmul(run, one_node, onnxruntime, bits, is_symmetric, dtype, k, quant_format):
    operands = make_floats(2, 3, k, dtype=dtype), [make_floats(k, 21, dtype=dtype)]
    model, feeds = one_node("MatMul", *operands, symbolic=True)
    model = quantize_model(model, bits=bits, is_symmetric=is_symmetric, quant_format=quant_format)
    (weight,) = collect_quantized_weights(model)
    assert (weight.bits, weight.group_size, weight.scales.dtype) == (bits, 32, dtype)
    assert (weight.zero_points is None) == is_symmetric
    assert_matmul_close(*run(model, feeds), *onnxruntime(model, feeds))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_hqq_float_zero_points(run, one_node, onnxruntime):
    pytest.importorskip("torch")
    model, feeds = one_node("MatMul", make_floats(3, 64), [make_floats(64, 21)])
    config = nbits.HQQWeightOnlyQuantConfig(block_size=32)
    quantizer = nbits.MatMulNBitsQuantizer(model, algo_config=config)
    quantizer.process()
    model = quantizer.model.model
    assert_matmul_close(*run(model, feeds), *onnxruntime(model, feeds))


@pytest.fixture
def make_matmul_nbits(one_node):
    def make_model(replacements=None, **attributes):
        inputs = {
            "A": make_floats(3, 40),
            "B": [make_codes((5, 3, 8), "uint8")],
            "scales": [make_floats(5, 3)],
            "zero_points": None,
            "g_idx": None,
            "bias": [make_floats(5)],
        } | (replacements or {})
        attributes = {"K": 40, "N": 5, "block_size": 16, "domain": MICROSOFT} | attributes
        return one_node("MatMulNBits", *inputs.values(), **attributes)

    return make_model


ROW_GROUPS = np.arange(40, dtype=np.int32) // 16
NBITS_VARIANTS = {
    "bias": {},
    "run-time bias": {"bias": make_floats(5)},
    "constant A": {"A": [make_floats(3, 40)]},
    "vector A": {"A": make_floats(40)},
    "flat": {"scales": [make_floats(15)], "zero_points": [make_codes((10,), "uint8")]},
    "fractional zero points": {"zero_points": [make_floats(5, 3) + 8]},
    "integral zero points": {"zero_points": [np.round(make_floats(5, 3) + 8)]},
    "empty B": {"B": [make_codes((0, 3, 8), "uint8")]},
    "sorted g_idx": {"g_idx": [ROW_GROUPS]},
    "shuffled g_idx": {"g_idx": [np.random.default_rng(0).permutation(ROW_GROUPS)]},
}


@pytest.mark.parametrize("variant", NBITS_VARIANTS)
def test_matmul_nbits_inputs(run, make_matmul_nbits, onnxruntime, variant):
    model, feeds = make_matmul_nbits(NBITS_VARIANTS[variant])
    assert_matmul_close(*run(model, feeds), *onnxruntime(model, feeds))


def test_g_idx_selects_packed_zero_points(run, make_matmul_nbits):
    """NumPy is the oracle, since ONNX Runtime 1.32 ignores packed zero points under `g_idx`."""

    def unpack_nibbles(packed):
        return np.float64(np.stack([packed % 16, packed // 16], -1).reshape(5, -1))

    groups, zeros = np.random.default_rng(0).permutation(ROW_GROUPS), make_codes((5, 2), "uint8")
    model, feeds = make_matmul_nbits({"zero_points": [zeros], "g_idx": [groups], "bias": None})
    data, scales = map(numpy_helper.to_array, model.graph.initializer[:2])
    weight = (unpack_nibbles(data)[:, :40] - unpack_nibbles(zeros)[:, groups]) * scales[:, groups]
    assert_matmul_close(*run(model, feeds), np.float32(feeds["in0"] @ weight.T))


def test_accuracy_level_keeps_float32(run, make_matmul_nbits, onnxruntime):
    expected = onnxruntime(*make_matmul_nbits(accuracy_level=1))
    assert_matmul_close(*run(*make_matmul_nbits(accuracy_level=4)), *expected)


@pytest.mark.parametrize(
    ("replacements", "attributes", "message"),
    [
        ({}, {"bits": 3}, "bits must be 2, 4 or 8, not 3"),
        ({}, {"block_size": 24}, "block_size must be a power of 2"),
        ({}, {"weight_prepacked": 1}, "weight_prepacked must be 0"),
        ({}, {"accuracy_level": 5}, "accuracy_level must be"),
        ({}, {"N": 4}, r"bias must have N \(4\) elements, not 5"),
        ({"bias": None}, {"N": 4}, r"B has the shape \(5, 3, 8\), expected 4 × 24"),
        ({}, {"K": 41}, "inner sizes"),
        ({"scales": [make_floats(3, 5)]}, {}, r"scales has the shape \(3, 5\)"),
        ({"zero_points": [make_codes((5, 3), "uint8")]}, {}, "zero_points has the shape"),
        ({"g_idx": [ROW_GROUPS * 0]}, {}, "g_idx must assign"),
        ({"B": make_codes((5, 3, 8), "uint8")}, {}, "input B must be static"),
    ],
)
def test_invalid_matmul_nbits_is_rejected(make_matmul_nbits, replacements, attributes, message):
    with pytest.raises(TileryError, match=f"MatMulNBits node 'out0'.*{message}"):
        import_onnx(make_matmul_nbits(replacements, **attributes)[0])


@pytest.mark.parametrize(
    ("is_symmetric", "dtype", "gather_axis", "quantize_axis"),
    [
        (False, np.float32, 0, 1),
        (True, np.float16, 0, 1),
        (False, np.float32, 0, 0),
        (True, np.float32, 1, 0),
    ],
)
def test_quantized_gather(
    run, one_node, onnxruntime, is_symmetric, dtype, gather_axis, quantize_axis
):
    indices, table = np.array([[0, 34, -1], [-35, 32, 7]]), make_floats(35, 71, dtype=dtype)
    model, feeds = one_node("Gather", [table], indices, axis=gather_axis)
    options = {"op_types_to_quantize": ("Gather",), "quant_axes": (("Gather", quantize_axis),)}
    model = quantize_model(model, is_symmetric=is_symmetric, **options)
    assert model.graph.node[0].op_type == "GatherBlockQuantized"
    np.testing.assert_array_equal(*run(model, feeds), *onnxruntime(model, feeds), strict=True)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_gather_from_uint8_table(run, one_node, onnxruntime, bits, has_zero_points):
    data, indices = make_codes((7, 2, 6 * bits), "uint8"), np.int32([6, -2, 0])
    zeros = [make_codes((7, 2, -(-3 * bits // 8)), "uint8")] if has_zero_points else None
    attributes = {"bits": bits, "block_size": 16, "quantize_axis": -1, "domain": MICROSOFT}
    inputs = [data], indices, [make_floats(7, 2, 3)], zeros
    model, feeds = one_node("GatherBlockQuantized", *inputs, **attributes)
    np.testing.assert_array_equal(*run(model, feeds), *onnxruntime(model, feeds), strict=True)


@pytest.mark.parametrize(
    ("type_name", "block_size", "scale_shape"),
    [("float8_e4m3fn", 0, (1, 1)), ("float8_e5m2", 0, (7, 1)), ("float4_e2m1fn", 16, (1, 3))],
)
def test_gather_from_float_table(run, one_node, type_name, block_size, scale_shape):
    data, scales, indices = make_codes((7, 35), type_name), make_floats(*scale_shape), [6, -2, 1]
    inputs = [data], np.array(indices), [scales]
    model, feeds = one_node(
        "GatherBlockQuantized", *inputs, block_size=block_size, domain=MICROSOFT
    )
    expected = np.float32(data) * np.repeat(scales, block_size or 35, axis=1)[:, :35]
    np.testing.assert_array_equal(*run(model, feeds), expected[indices], strict=True)


def test_gather_table_stays_packed_and_checks_indices(one_node, tmp_path):
    data, scales = make_codes((4096, 256), "int4"), make_floats(4096, 2)
    model, _ = one_node("GatherBlockQuantized", [data], np.array([1]), [scales], domain=MICROSOFT)
    compiled = tilery.compile(model)
    compiled.export(tmp_path / "table.tilery")
    assert (tmp_path / "table.tilery").stat().st_size < 0.7 * data.size
    with pytest.raises(TileryError, match="4096"):
        compiled(np.array([4096]))


def test_gather_scales_of_another_shape_are_rejected(one_node):
    inputs = [make_codes((8, 256), "int4")], np.array([1]), [make_floats(8, 3)]
    with pytest.raises(TileryError, match=r"scales has the shape \(8, 3\), expected \(8, 2\)"):
        import_onnx(one_node("GatherBlockQuantized", *inputs, domain=MICROSOFT)[0])


@pytest.mark.parametrize("type_name", ["int4", "uint4", "int2"])
@pytest.mark.parametrize(
    ("param_shape", "attributes", "transB", "is_quantized"),
    [
        ((3, 35), {"axis": 0, "block_size": 16}, 0, True),
        ((35, 3), {"axis": -1, "block_size": 16}, 1, True),
        ((35, 3), {"axis": 1, "block_size": 16}, 0, False),
        ((35,), {"axis": 1}, 0, True),
        ((35,), {"axis": 0}, 1, True),
        ((35,), {"axis": 0}, 0, False),
        ((), {}, 1, True),
    ],
)
def test_dequantized_gemm_weight(
    run, one_node, type_name, param_shape, attributes, transB, is_quantized
):
    """Square weights, so that only the values reveal a confused axis."""
    data, zeros = make_codes((35, 35), type_name), make_codes(param_shape, type_name)
    scales, x = make_floats(*param_shape), make_floats(4, 35)
    model, _ = one_node("DequantizeLinear", [data], [scales], [zeros], opset=25, **attributes)
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape))
    model.graph.node.append(
        helper.make_node("Gemm", ["x", "out0"], ["y"], alpha=2.0, transB=transB)
    )
    model.graph.output.add(name="y")

    def expand_params(values):
        if "block_size" in attributes:
            return np.repeat(np.float64(values), 16, attributes["axis"])[:35, :35]
        return np.float64(values)[:, None] if attributes.get("axis") == 0 else np.float64(values)

    weight = (np.float64(data) - expand_params(zeros)) * expand_params(scales)
    actual_weight, actual = run(model, {"x": x})
    np.testing.assert_array_equal(actual_weight, np.float32(weight), strict=True)
    assert_matmul_close(actual, np.float32(2 * x @ (weight.T if transB else weight)))
    assert len(collect_quantized_weights(model)) == is_quantized


def test_int8_qdq_weight_is_not_a_quantized_weight(one_node):
    model, _ = one_node("MatMul", make_floats(3, 64), [make_floats(64, 21)])
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(make_codes((64, 21), "int8"), "q"))
    model.graph.initializer.append(numpy_helper.from_array(make_floats(21), "scale"))
    model.graph.node.append(helper.make_node("DequantizeLinear", ["q", "scale"], ["in1"]))
    assert not collect_quantized_weights(model)


@pytest.mark.parametrize("storage", ["raw_data", "int32_data", "external", "Constant"])
@pytest.mark.parametrize(
    "type_name",
    ["int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float8_e8m0fnu", *FLOAT8_TYPES],
)
def test_cast_of_narrow_constant(one_node, tmp_path, storage, type_name):
    data, path = make_codes((41, 41), type_name), tmp_path / "model.onnx"
    model, _ = one_node("Cast", [data], to=TensorProto.FLOAT, opset=25)
    tensor = model.graph.initializer[0]
    if storage == "int32_data":
        tensor.int32_data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")
    elif storage == "Constant":
        model.graph.node.append(helper.make_node("Constant", [], ["in0"], value=tensor))
        del model.graph.initializer[:]
    onnx.save(model, path, save_as_external_data=storage == "external", size_threshold=0)
    actual = tilery.interpret(import_onnx(path))()
    np.testing.assert_array_equal(actual, np.float32(data), strict=True)


@pytest.mark.parametrize("type_name", FLOAT8_TYPES)
def test_dequantize_float8(run, one_node, onnxruntime, type_name):
    data = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, type_name)).reshape(16, 16)
    inputs = [data], make_floats(16), [np.zeros(16, data.dtype)]
    model, feeds = one_node("DequantizeLinear", *inputs)
    np.testing.assert_array_equal(*run(model, feeds), *onnxruntime(model, feeds), strict=True)


def test_dequantize_float4_with_exponent_scales(run, one_node):
    data = make_codes((3, 64), "float4_e2m1fn")
    scales = np.float32([[1, 2], [0.25, 8], [2**-20, 1]]).astype(ml_dtypes.float8_e8m0fnu)
    attributes = {"block_size": 32, "output_dtype": TensorProto.FLOAT}
    model, feeds = one_node("DequantizeLinear", [data], [scales], opset=25, **attributes)
    expected = np.float32(data) * np.repeat(np.float32(scales), 32, axis=1)
    np.testing.assert_array_equal(*run(model, feeds), expected, strict=True)


INT4, ONE = make_codes((2, 32), "int4"), [np.float32(1)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("DequantizeLinear", (INT4, [ml_dtypes.float8_e8m0fnu(1)]), {}, "set output_dtype"),
        ("DequantizeLinear", ([INT4], ONE, [np.int8(0)]), {}, "must be int4, not int8"),
        (
            "DequantizeLinear",
            ([INT4], [make_floats(2, 3)]),
            {"block_size": 16},
            r"x_scale has the shape \[2, 3\], expected \[2, 2\]",
        ),
    ],
)
def test_invalid_use_of_narrow_type_is_rejected(one_node, op, inputs, attributes, message):
    with pytest.raises(TileryError, match=message):
        import_onnx(one_node(op, *inputs, **attributes)[0])


def test_truncated_narrow_initializer_is_rejected(one_node):
    model, _ = one_node("Cast", [INT4], to=TensorProto.FLOAT)
    model.graph.initializer[0].raw_data = bytes(31)
    with pytest.raises(TileryError, match=r"'in0': 31 bytes do not match int4 of shape \[2, 32\]"):
        import_onnx(model)
