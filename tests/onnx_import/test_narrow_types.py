"""Narrow element types as the inputs, outputs and intermediate values of ONNX models."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import tilery

FLOAT8_TYPES = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
#: Every float16 value, which includes the ties of all narrow floats but float8e8m0.
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


def get_dtype(name):
    return helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))


def parse_round_trip(parse, name, attributes):
    text = f"""g (float[n] x) => (float[n] y) {{
        narrow = Cast <to = {getattr(TensorProto, name)}, {attributes}> (x)
        y = Cast <to = 1> (narrow)
    }}"""
    return parse(text, opset=24)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", FLOAT8_TYPES)
def test_cast_to_float8(run, parse, onnxruntime, name, saturate):
    model, feeds = parse_round_trip(parse, name, f"saturate = {saturate}"), {"x": HALVES}
    np.testing.assert_array_equal(*run(model, feeds), *ReferenceEvaluator(model).run(None, feeds))
    if saturate:  # Otherwise ONNX Runtime departs from the specification just above the maximum.
        np.testing.assert_array_equal(*run(model, feeds), *onnxruntime(model, feeds))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_cast_to_float8_e8m0(run, parse, onnxruntime, mode, saturate):
    model = parse_round_trip(parse, "FLOAT8E8M0", f'saturate = {saturate}, round_mode = "{mode}"')
    codes = np.arange(1, 1 << 10, dtype=np.uint32) << 21
    x = np.concatenate([codes - 1, codes, codes + 1, np.uint32([0])]).view(np.float32)
    (actual,) = run(model, {"x": x})
    in_range = (x >= 2.0**-127) & (x <= 2.0**127)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(actual[in_range], expected[in_range])
    # The reference evaluator departs from the specification's table for these.
    outside = x.clip(2.0**-127, 2.0**127) if saturate else np.full_like(x, np.nan)
    np.testing.assert_array_equal(actual[~in_range], outside[~in_range])
    feeds = {"x": np.abs(HALVES)}
    np.testing.assert_array_equal(*run(model, feeds), *onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["INT4", "UINT4", "INT2", "UINT2", "FLOAT4E2M1", "FLOAT6E3M2"])
def test_cast_to_sub_byte_type(run, one_node, name):
    model, feeds = one_node("Cast", HALVES, to=getattr(TensorProto, name), opset=25)
    (actual,) = run(model, feeds)
    assert actual.dtype == get_dtype(name)
    np.testing.assert_array_equal(np.float32(actual), np.float32(HALVES.astype(actual.dtype)))


@pytest.mark.parametrize("block_size", [0, 8])
@pytest.mark.parametrize("name", ["INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E5M2"])
def test_quantize_and_dequantize(run, parse, name, block_size):
    random, shape = np.random.default_rng(0), (6, 3) if block_size else (20,)
    model = parse(f"""g (float[6, 20] x, float{list(shape)} scale, {name.lower()}{list(shape)} zero)
        => (q, y) {{
            q = QuantizeLinear <axis = 1, block_size = {block_size}> (x, scale, zero)
            y = DequantizeLinear <axis = 1, block_size = {block_size}> (q, scale, zero)
        }}""")
    feeds = {
        "x": np.float32(random.standard_normal((6, 20)) * np.geomspace(0.1, 1e5, 20)),
        "scale": np.float32(random.uniform(0.5, 2, shape)),
        "zero": random.integers(0, 5 if "INT" in name else 1, shape).astype(get_dtype(name)),
    }
    for actual, expected in zip(run(model, feeds), ReferenceEvaluator(model).run(None, feeds)):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "float8e4m3fn"])
def test_qdq_matmul(compiled, parse, onnxruntime, name):
    text = """g (float[5, 64] x) => (float[5, 32] y) <float scale = {0.5}> {
        q = QuantizeLinear (x, scale, zero)
        a = DequantizeLinear (q, scale, zero)
        b = DequantizeLinear (weight, scale, zero)
        c = MatMul (a, b)
        r = QuantizeLinear (c, scale, zero)
        y = DequantizeLinear (r, scale, zero)
    }"""
    model, random = parse(text, opset=25), np.random.default_rng(0)
    code, zero = getattr(TensorProto, name.upper()), int("int" in name)
    weights = random.integers(0, 2, 64 * 32).tolist()
    model.graph.initializer.append(helper.make_tensor("zero", code, (), [zero]))
    model.graph.initializer.append(helper.make_tensor("weight", code, (64, 32), weights))
    feeds = {"x": np.float32(random.integers(-3, 4, (5, 64)) / 4)}
    np.testing.assert_array_equal(*compiled(model, feeds), *onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["INT4", "FLOAT8E4M3FNUZ", "FLOAT4E2M1"])
def test_movement_operators(run, parse, name):
    text = f"""g ({name.lower()}[n, 6] x, bool[6] mask) => (y) <
        int64[2] pads = {{1, 2}}, int64[3] indices = {{4, -1, 0}}, int64[1] flat = {{-1}},
        int64[1] start = {{1}}, int64[1] end = {{-1}}, int64[1] two = {{2}}
    > {{
        doubled = Concat <axis = 0> (x, x)
        first, second = Split <axis = 0, num_outputs = 2> (doubled)
        selected = Where (mask, first, second)
        transposed = Transpose (selected)
        gathered = Gather (transposed, indices)
        reshaped = Reshape (gathered, flat)
        sliced = Slice (reshaped, start, end)
        tiled = Tile (sliced, two)
        y = Pad (tiled, pads)
    }}"""
    x = np.random.default_rng(0).uniform(-6, 6, (5, 6)).astype(get_dtype(name))
    (actual,) = run(parse(text, opset=25), {"x": x, "mask": np.arange(6) < 2})
    expected = np.pad(np.tile(np.float32(x).T[[4, -1, 0]].ravel()[1:-1], 2), (1, 2))
    assert actual.dtype == x.dtype
    np.testing.assert_array_equal(np.float32(actual), expected)


@pytest.mark.parametrize("count", [1, 2, 7, 1500])
def test_float6_initializer(run, one_node, count):
    data = np.resize(np.arange(63, 0, -1, np.uint8), count).view(ml_dtypes.float6_e2m3fn)
    (actual,) = run(*one_node("Identity", [data], opset=25))
    assert (actual.dtype, actual.tobytes()) == (data.dtype, data.tobytes())


def test_unknown_round_mode_is_rejected(parse):
    with pytest.raises(tilery.TileryError, match="round_mode must be one of up, down, nearest"):
        tilery.compile(parse_round_trip(parse, "FLOAT8E8M0", 'round_mode = "even"'))
