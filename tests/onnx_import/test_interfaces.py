"""Call-time specialization, the ONNX backend interface, and random operators."""

import math

import numpy as np
import onnx
import pytest
from onnx import helper

import tilery
import tilery.backends.onnx as backend
from tilery import TileryError
from tilery.driver.inspection.locate import find_first_differing_node
from tilery.driver.models import specialize

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
SUM = "m (float[n, 3, 4] x, int64[k] axes) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }"


def test_specialization_cache_evicts_least_recently_used(parse, monkeypatch):
    monkeypatch.setattr(specialize, "MAX_CACHED_MODELS", 2)
    model, built = tilery.compile(parse(SUM)), []
    build = model._build
    model._build = lambda *args: built.append(axes) or build(*args)
    for axes in [(0,), (1, 2), (0,), (2,), (0,), (1, 2)]:
        for x in (X, X[:1]):
            np.testing.assert_array_equal(model(x, np.int64(axes)), x.sum(axes))
    assert built == [(0,), (1, 2), (2,), (1, 2)]


def test_export_requires_specialization(parse, tmp_path):
    model = tilery.compile(parse(SUM))
    with pytest.raises(TileryError, match=r"value of the input 'axes'.*specialize"):
        model.export(tmp_path / "sum.so")
    model.specialize(axes=[1]).export(tmp_path / "sum.so")
    np.testing.assert_array_equal(tilery.load(tmp_path / "sum.so")(X), X.sum(1))
    with pytest.raises(TileryError, match="'axes' must be int64, not float32"):
        model(X, np.float32([1]))


def test_input_without_a_rank(parse):
    model = tilery.compile(parse("m (float[] x) => (y) { y = Transpose(x) }"))
    for x in (X, X[0]):
        np.testing.assert_array_equal(model(x), x.T)


def test_shapes_separates_dimensions_with_one_name(parse):
    model = parse("m (float[n] a, float[n] b) => (y) { y = Concat <axis = 0> (a, b) }")
    assert tilery.compile(model, shapes={"b": ["m"]})([1], [2, 3]).tolist() == [1, 2, 3]


def test_unsorted_nodes_are_accepted(parse, run):
    text = """m (float[2, 3, 4] x, bool c) => (y) {
        y = If(c) <then_branch = t () => (p) { p = Neg(q) q = Add(b, b) },
                   else_branch = e () => (r) { r = Neg(x) }>
        b = Add(a, x)
        a = Mul(x, x)
    }"""
    np.testing.assert_array_equal(
        run(parse(text), {"x": X, "c": np.array(True)})[0], -2 * (X * X + X)
    )


def test_backend_interface(parse):
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.is_compatible(parse(SUM))
    assert not backend.is_compatible(parse("m (float[2] x) => (y) { y = Unheard(x) }"))
    outputs = backend.run_model(parse(SUM), {"axes": np.int64([2]), "x": X})
    np.testing.assert_array_equal(outputs["y"], X.sum(2))
    (y,) = backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [X])
    np.testing.assert_array_equal(y, -X)


def test_first_mismatching_node_is_located(parse, tmp_path):
    text = "m (float[2, 3, 4] x) => (y) { a = Neg(x) b = Abs(a) c = Sqrt(b) d = Neg(c) y = Exp(d) }"
    onnx.save(parse(text), tmp_path / "m.onnx")
    reference = {"a": -X, "b": X, "c": X, "d": -X, "y": np.exp(-X)}

    def matches_reference(names, module, inputs):
        return np.allclose(tilery.compile(module)(**inputs), reference[names[0]])

    assert (
        find_first_differing_node(tmp_path / "m.onnx", {"x": X}, None, matches_reference)
        == "Sqrt node 'c'"
    )


def assert_distributed(samples, cdf):
    """Run a Kolmogorov-Smirnov test with a false-positive rate of about 1e-6."""
    count = samples.size
    statistic = np.abs(np.vectorize(cdf)(np.sort(samples, None)) - np.arange(count) / count).max()
    assert statistic < 2.7 / math.sqrt(count)


def test_random_operators_match_their_distributions_and_are_independent(parse):
    model = tilery.compile(
        parse("""m (float[n] x, float[1, 3] logits) => (u, v, g, b, c, d, mask) <bool yes = {1}> {
            u = RandomUniformLike <low = -1.0, high = 3.0, seed = 1.0> (x)
            v = RandomUniformLike <low = -1.0, high = 3.0, seed = 1.0> (x)
            g = RandomNormal <mean = 5.0, scale = 2.0, shape = [20000]> ()
            b = Bernoulli(x)
            c = Multinomial <sample_size = 20000> (logits)
            d, mask = Dropout(x, "", yes)
        }""")
    )
    inputs = np.full(20000, 0.25, "f"), np.log(np.float32([[1, 2, 7]]))
    u, v, g, b, c, d, mask = model(*inputs)
    assert_distributed(u, lambda x: (x + 1) / 4)
    assert_distributed(g, lambda x: (1 + math.erf((x - 5) / 2 / math.sqrt(2))) / 2)
    frequencies = [b.mean(), mask.mean(), *np.bincount(c[0]) / c.size]
    np.testing.assert_allclose(frequencies, [0.25, 0.5, 0.1, 0.2, 0.7], atol=0.02)
    np.testing.assert_array_equal(d, mask * 0.5)
    for other in (v, model(*inputs)[0], np.roll(u, 1)):
        assert abs(np.corrcoef(u, other)[0, 1]) < 0.04
