"""Inputs that override an initializer of the same name."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tilery
import tilery.backends.onnx as backend

AFFINE = """m (float gain = {2}, float[n, 3] x, float[k] bias = {1}) => (y) {
    scaled = Mul(x, gain)
    y = Add(scaled, bias) }"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
GAIN, BIAS = np.array(5, np.float32), np.float32([1, 2, 3])


@pytest.fixture
def affine(parse):
    model = parse(AFFINE.replace("float[k]", "float[1]"))
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "k"
    return model


@pytest.fixture
def affine_path(affine, tmp_path):
    onnx.save(affine, tmp_path / "affine.onnx")
    return tmp_path / "affine.onnx"


@pytest.mark.parametrize("source", ["affine", "affine_path"])
def test_input_overrides_initializer_of_same_name(source, request, affine, onnxruntime):
    for _ in range(2):  # The second model comes from the cache.
        model = tilery.compile(request.getfixturevalue(source))
        assert [x.name for x in model.inputs] == ["x"]
        for overrides in ({}, {"gain": GAIN}, {"gain": np.array(-GAIN)}, {"bias": BIAS}, {}):
            (expected,) = onnxruntime(affine, {"x": X} | overrides)
            np.testing.assert_array_equal(model(x=X, **overrides), expected, strict=True)


def test_override_by_position_with_out_and_after_pickling(affine):
    model, out = tilery.compile(affine), np.empty_like(X)
    affine.graph.node[0].op_type = "Div"  # The model keeps its own copy.
    model(X, GAIN, bias=BIAS, out=out)
    np.testing.assert_array_equal(out, X * GAIN + BIAS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X, GAIN, BIAS), out)


def test_backend_accepts_overrides(affine):
    (y,) = backend.prepare(affine).run({"x": X, "gain": GAIN})
    np.testing.assert_array_equal(y, X * GAIN + 1)


def test_override_that_decides_an_axis(parse):
    text = (
        "m (float[2, 3] x, int64[1] axes = {0}) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }"
    )
    model = tilery.compile(parse(text))
    np.testing.assert_array_equal(model(X, axes=np.int64([1])), X.sum(1))
    np.testing.assert_array_equal(model(X), X.sum(0))


def test_override_in_a_model_that_is_compiled_at_the_call(parse):
    model = tilery.compile(
        parse("m (float[] x, float gain = {2}) => (y) { y = Mul(x, gain) }"),
    )
    np.testing.assert_array_equal(model(X, gain=GAIN), X * GAIN)
    np.testing.assert_array_equal(model(X), X * 2)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((X,), {"offset": GAIN}, "no input 'offset'"),
        ((X, GAIN), {"gain": GAIN}, "'gain' was given twice"),
        ((X, GAIN, BIAS, BIAS), {}, "got 4"),
        ((X,), {"gain": BIAS}, "'gain'"),
        ((), {"gain": GAIN}, "Missing inputs: 'x'"),
    ],
)
def test_invalid_override_names_the_input(args, named, message, affine):
    with pytest.raises(tilery.TileryError, match=message):
        tilery.compile(affine)(*args, **named)


def test_override_rejects_a_file_that_changed(affine, affine_path):
    model = tilery.compile(affine_path)
    affine.graph.node[0].op_type = "Div"
    onnx.save(affine, affine_path)
    with pytest.raises(tilery.TileryError, match="changed or removed"):
        model(X, gain=GAIN)
    np.testing.assert_array_equal(model(X), X * 2 + 1)


def test_warm_start_without_overrides_does_not_import_onnx(affine_path):
    tilery.compile(affine_path)
    program = (
        "import sys, numpy, tilery\n"
        "tilery.compile(sys.argv[1])(numpy.ones((2, 3), 'float32'))\n"
        "assert 'onnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, affine_path], check=True)
