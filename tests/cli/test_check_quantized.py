"""`tilery check` passes rounding flips in a quantized model, and fails wrong results."""

import dataclasses
import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from typer.testing import CliRunner

from tilery.cli.commands import app
from tilery.cli.quantized import check
from tilery.cli.quantized.definitions import expand_quantized_operators
from tilery.cli.quantized.rounding import compare_rounding
from tilery.cli.sources import ModelSpec

ENGINES = ["interpreter", "onnxruntime"]
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'


def create_model(text, **initializers):
    model = onnx.parser.parse_model(HEADER + text)
    tensors = (numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    model.graph.initializer.extend(tensors)
    return model


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """Return the files that ONNX Runtime's quantizers make of one network, by format."""
    directory, rng = tmp_path_factory.mktemp("quantized"), np.random.default_rng(0)
    shapes = {"w1": (16, 8, 3, 3), "b1": (16,), "w2": (16, 16, 1, 1), "w3": (16, 24)}
    source = create_model(
        """network (float[1, 8, 16, 16] x) => (float[1, 16, 16, 24] y) {
            first = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
            activated = Relu(first)
            second = Conv(activated, w2)
            sum = Add(second, activated)
            y = MatMul(sum, w3)
        }""",
        **{name: rng.standard_normal(shape, "float32") / 4 for name, shape in shapes.items()},
    )
    for node in source.graph.node:
        node.name = node.output[0]
    onnx.save(source, source_path := directory / "source.onnx")

    class SampleReader(quantization.CalibrationDataReader):
        def __init__(self):
            self.samples = iter(rng.standard_normal((4, 1, 8, 16, 16), "float32"))

        def get_next(self):
            return next(({"x": sample} for sample in self.samples), None)

    paths = {name: directory / f"{name}.onnx" for name in ("QDQ", "QOperator", "dynamic")}
    quantization.quantize_dynamic(source_path, paths["dynamic"], per_channel=True)
    for name in ("QDQ", "QOperator"):
        quantization.quantize_static(
            *(source_path, paths[name], SampleReader(), quantization.QuantFormat[name]),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return paths


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Return a function that checks a file, with a compiler that computes `edit` of the model."""

    def run_command(path, engine, edit=None, is_trace_edited=True, as_json=True):
        if edit:
            edit(model := onnx.load(path))
            onnx.save(model, edited_path := tmp_path / "edited.onnx")

            def redirect_calls(owner, name):
                function = getattr(owner, name)

                def call_function(spec, *args):
                    return function(dataclasses.replace(spec, path=edited_path), *args)

                monkeypatch.setattr(owner, name, call_function)

            redirect_calls(ModelSpec, "compile_model")
            if is_trace_edited:
                redirect_calls(check, "trace_model")
        args = ["check", str(path), "--against", engine, *["--json"] * as_json]
        result = CliRunner().invoke(app, args, catch_exceptions=False)
        if not as_json:
            return result.stdout
        data = json.loads(result.stdout)
        assert result.exit_code == (0 if data["passed"] else 1)
        return data

    return run_command


def edit_initializer(name, update):
    def edit_model(model):
        tensor = next(x for x in model.graph.initializer if x.name == name)
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(update(array), array.dtype), name))

    return edit_model


def replace_input(model, old_name, nodes):
    """Make the last consumer of `old_name` read the result of `nodes`."""
    index = max(i for i, node in enumerate(model.graph.node) if old_name in node.input)
    consumer = model.graph.node[index]
    consumer.input[list(consumer.input).index(old_name)] = nodes[-1].output[0]
    for node in reversed(nodes):
        model.graph.node.insert(index, node)


def perturb_input(model):
    """Change the input by a fifth of the tolerance, as another summation order might."""
    factor = helper.make_node("Constant", [], ["factor"], value_float=1 + 2e-5)
    offset = helper.make_node("Constant", [], ["offset"], value_float=2e-5)
    scaled = helper.make_node("Mul", ["x", "factor"], ["scaled"])
    shifted = helper.make_node("Add", ["scaled", "offset"], ["shifted"])
    replace_input(model, "x", [factor, offset, scaled, shifted])


def truncate_second(model):
    nodes = [
        helper.make_node("Div", ["second", "second_scale"], ["steps"]),
        helper.make_node("Floor", ["steps"], ["whole_steps"]),
        helper.make_node("Mul", ["whole_steps", "second_scale"], ["truncated"]),
    ]
    replace_input(model, "second", nodes)


SHIFT_ZERO_POINT = edit_initializer("second_zero_point", lambda zero: zero + 1)
SCALE_ONE_CHANNEL = edit_initializer("w2_scale", lambda x: x * np.where(np.arange(16), 1, 1.005))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["QDQ", "QOperator", "dynamic"])
def test_rounding_flips_pass(run_check, model_paths, name, engine):
    result = run_check(model_paths[name], engine, perturb_input)
    report = result["quantization"]
    assert result["passed"] and result["errors"]["y"] > result["tolerance"]
    assert report["flip_count"] > 0 and report["max_tie_distance"] < 0.01


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "edit", "node"),
    [
        ("QDQ", SHIFT_ZERO_POINT, "second_QuantizeLinear"),
        ("QDQ", SCALE_ONE_CHANNEL, "second_QuantizeLinear"),
        ("QDQ", truncate_second, "second_QuantizeLinear"),
        ("QOperator", SCALE_ONE_CHANNEL, "second_quant"),
        ("dynamic", edit_initializer("w2_zero_point", lambda x: x + 1), "sum_QuantizeLinear"),
        ("dynamic", edit_initializer("w3_scale", lambda x: x * 1.001), None),
    ],
)
def test_wrong_results_fail(run_check, model_paths, name, edit, node, engine):
    def edit_model(model):
        perturb_input(model)
        edit(model)

    result = run_check(model_paths[name], engine, edit_model)
    assert not result["passed"] and result["quantization"]["failures"]
    assert repr(node) in str(result["first_difference"])


@pytest.mark.parametrize("name", ["QOperator", "dynamic"])
def test_rounding_flips_in_fused_code_pass(run_check, model_paths, name):
    result = run_check(model_paths[name], "interpreter", perturb_input, is_trace_edited=False)
    assert result["passed"] and result["quantization"]["sensitivity"]["y"] < 0.02


def test_wrong_result_in_fused_code_fails(run_check, model_paths):
    edit = edit_initializer("w2_scale", lambda x: x * np.where(np.arange(16), 1, 1.2))
    text = run_check(model_paths["QDQ"], "interpreter", edit, is_trace_edited=False, as_json=False)
    assert "Wrong in fused code: 'y'" in text and "NOT within" in text


def test_report_names_the_wrong_element(run_check, model_paths):
    text = run_check(model_paths["QDQ"], "onnxruntime", truncate_second, as_json=False)
    assert "Compared 5 quantized tensors" in text and "without its int8 kernels" in text
    assert "Wrong at the QuantizeLinear node 'second_QuantizeLinear': element[0, " in text


@pytest.mark.parametrize(
    "node",
    [
        "DynamicQuantizeMatMul(x, weights, scale)",
        "MatMulNBits <K = 32, N = 8, bits = 4, block_size = 32, accuracy_level = 4>"
        "(x, blocks, scales)",
    ],
)
def test_inexact_reference_kernels_pass(run_check, tmp_path, node):
    """ONNX Runtime saturates in the first on AVX2, and quantizes `x` in the second."""
    rng = np.random.default_rng(0)
    model = create_model(
        f"network (float[64, 32] x) => (y) {{ y = com.microsoft.{node} }}",
        weights=np.full((32, 8), 127, np.int8),
        scale=np.float32(0.1),
        blocks=rng.integers(0, 256, (8, 1, 16), np.uint8),
        scales=rng.random(8, "float32"),
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    assert run_check(path, "onnxruntime")["passed"]


def test_per_row_parameters_pass(run_check, tmp_path):
    rng = np.random.default_rng(0)
    model = create_model(
        """network (float[64, 96] x) => (y) {
            a = QuantizeLinear <axis = 0> (x, scales, zeros)
            y = QLinearMatMul(a, scales, zeros, b, one, zero, result_scales, zeros)
        }""",
        scales=(scales := rng.uniform(0.01, 0.02, 64).astype("float32")),
        result_scales=scales[::-1] * 500,
        zeros=rng.integers(-9, 9, 64, np.int8),
        b=rng.integers(-99, 99, (96, 64), np.int8),
        one=np.float32(1),
        zero=np.int8(0),
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    result = run_check(path, "interpreter", perturb_input)
    assert result["passed"] and result["quantization"]["tensor_count"] == 2


WINDOW = "kernel_shape = [3, 3], strides = [2, 2]"


@pytest.mark.parametrize(
    "node",
    [
        "QLinearConv <group = 2> (x, s, z, filters, scales, zeros, large, z, bias)",
        "QLinearMatMul(x, s, z, matrix, scales, zeros, large, z)",
        "com.microsoft.QGemm <alpha = 0.5, transB = 1> "
        "(matrix, s, z, matrix, scales, zeros, bias, large, z)",
        "com.microsoft.QGemm <transA = 1> (matrix, s, z, matrix, scales, zeros, , large, z)",
        "com.microsoft.QLinearAdd(x, s, z, matrix, t, z, large, z)",
        "com.microsoft.QLinearMul(x, s, z, matrix, t, z, t, z)",
        "com.microsoft.QLinearSigmoid(x, s, z, small, z)",
        "com.microsoft.QLinearLeakyRelu <alpha = 0.3> (x, s, z, t, z)",
        "com.microsoft.QLinearSoftmax <opset = 13, axis = 1> (x, s, z, small, z)",
        "com.microsoft.QLinearSoftmax <opset = 11, axis = 2> (x, s, z, small, z)",
        "com.microsoft.QLinearGlobalAveragePool <channels_last = 1> (x, s, z, small, z)",
        f"com.microsoft.QLinearAveragePool <{WINDOW}, pads = [1, 1, 1, 1]> (x, s, z, t, z)",
        f"com.microsoft.QLinearAveragePool <{WINDOW}, ceil_mode = 1, count_include_pad = 1> "
        "(x, s, z, t, z)",
        "com.microsoft.QLinearConcat <axis = 1> (t, z, x, s, z, x, t, z)",
        "com.microsoft.QLinearWhere(mask, x, s, z, matrix, t, z, large, z)",
    ],
)
def test_definitions_agree_with_onnxruntime_kernels(node):
    rng = np.random.default_rng(0)
    inputs = {"x": rng.integers(0, 256, (2, 4, 6, 6), np.uint8)}
    model = create_model(
        f"network (uint8[2, 4, 6, 6] x) => (y) {{ y = {node} }}",
        **{"s": np.float32(0.02), "t": np.float32(0.031), "z": np.uint8(120)},
        **{"small": np.float32(1 / 256), "large": np.float32(0.13)},
        filters=rng.integers(0, 256, (6, 2, 3, 3), np.uint8),
        matrix=rng.integers(0, 256, (6, 6), np.uint8),
        scales=rng.uniform(0.01, 0.02, 6).astype("float32"),
        zeros=np.full(6, 131, np.uint8),
        bias=rng.integers(-9000, 9000, 6, np.int32),
        mask=rng.random(6) < 0.5,
    )

    def run_model(names):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return dict(zip(names, session.run(None, inputs)))

    actual = run_model(["y"])
    model.graph.CopyFrom(expand_quantized_operators(model.graph, actual))
    quantize = model.graph.node[-1]
    assert len(np.unique(actual["y"])) > 5
    assert compare_rounding(quantize, actual, run_model(list(quantize.input)), 1e-6).passed


@pytest.mark.parametrize(
    ("integers", "scale", "zero", "description"),
    [
        ([0, 55, 57, 255], 1, 55, None),
        ([0, 56, 56, 255], 1, 55, None),
        ([0, 55, 58, 255], 1, 55, "element[2] is 58, expected 56.500"),
        ([1, 56, 57, 255], 1, 56, "the zero point is 56, expected 55.000"),
        ([0, 55, 56, 255], 1.001, 55, "the scale is 1.001, expected 1"),
    ],
)
def test_dynamic_quantization_is_compared_in_order(integers, scale, zero, description):
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero"])
    actual = {"y": np.uint8(integers), "scale": np.float32(scale), "zero": np.uint8(zero)}
    result = compare_rounding(node, actual, {"x": np.float32([-55, 0.5, 1.5, 200])}, 1e-4)
    assert (None if result.passed else result.description) == description


def test_blocked_scales_saturation_and_nan():
    node = helper.make_node("QuantizeLinear", ["x", "scale"], ["y"], axis=0, block_size=2)
    expected = {"x": np.float32([3, np.inf, np.nan, 8, -5]), "scale": np.float32([1, 2, 4])}
    assert compare_rounding(node, {"y": np.uint8([3, 255, 7, 4, 0])}, expected, 0).passed
    assert not compare_rounding(node, {"y": np.uint8([3, 255, 7, 8, 0])}, expected, 0).passed
