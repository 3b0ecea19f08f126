"""Decomposed float16 formulas whose intermediate values exceed the range of float16."""

import numpy as np
import pytest
from onnx import numpy_helper

FORMULAS = {
    "layer_norm": """mean = ReduceMean <axes = [-1]> (x)
        centered = Sub(x, mean)
        squared = Pow(centered, two)
        variance = ReduceMean <axes = [-1]> (squared)
        shifted = Add(variance, epsilon)
        deviation = Sqrt(shifted)
        y = Div(centered, deviation)""",
    "rms_norm": """squared = Mul(x, x)
        mean = ReduceMean <axes = [-1]> (squared)
        shifted = Add(mean, epsilon)
        root = Sqrt(shifted)
        inverse = Reciprocal(root)
        y = Mul(x, inverse)""",
    "l2_norm": """total = ReduceSumSquare <axes = [-1]> (x)
        root = Sqrt(total)
        norm = Max(root, epsilon)
        y = Div(x, norm)""",
    "softplus": """bounded = Min(x, twenty)
        exponential = Exp(bounded)
        shifted = Add(exponential, two)
        y = Log(shifted)""",
}


@pytest.mark.parametrize("name", FORMULAS)
def test_large_activation_does_not_overflow(name, run, parse, onnxruntime):
    model = parse(f"m (float16[2, 64] x) => (float16[2, 64] y) {{ {FORMULAS[name]} }}", 14)
    for key, value in {"two": 2, "twenty": 20, "epsilon": 1e-5}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(value, np.float16), key))
    x = np.random.default_rng(0).standard_normal((2, 64)).astype(np.float16)
    x[0, 5] = 300
    (actual,), (expected,) = run(model, {"x": x}), onnxruntime(model, {"x": x})
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, 2e-3, 1e-3, strict=True)
