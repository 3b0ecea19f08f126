"""The conversion of QDQ graphs to integer operators, against NumPy and PyTorch in float64."""

import numpy as np
import pytest
import torch

import tilery
from tilery.graph import Builder, Call, Constant, constant, parameter
from tilery.ir import IRModule, Var, find
from tilery.passes.simplify import simplify_module

RANDOM = np.random.default_rng(0)


class Network:
    """Builds a graph, and evaluates it in float64 at the same time."""

    def __init__(self, data):
        self.builder, self.data = Builder(), data
        self.input = parameter("x", (Var("batch"), *data.shape[1:]), data.dtype.name)

    def dequantize(self, x, array, scale, zero_point, axis=-1):
        scale, zero_point = np.float32(scale), np.asarray(zero_point, array.dtype)
        params = Constant(np.asarray(scale)), Constant(zero_point)
        shape = (-1, *[1] * (array.ndim - 1 - axis % array.ndim))
        real = (np.float64(array) - zero_point.reshape(shape)) * scale.reshape(shape)
        return self.builder.call("dequantize", x, *params, axis=axis), real

    def create_weights(self, shape, dtype, axis, has_zero_points=False):
        limits, count = np.iinfo(dtype), shape[axis]
        array = RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)
        zero_points = RANDOM.integers(limits.min, limits.max, count) * has_zero_points
        scales = RANDOM.uniform(1e-3, 2e-3, count)
        return self.dequantize(Constant(array), array, scales, zero_points, axis)

    def quantize(self, x, real, zero_point, dtype):
        """Return the value, and its expected elements before they are rounded."""
        scale, limits = np.float32(np.abs(real).max() / 150), np.iinfo(dtype)
        params = constant(scale, "float32"), constant(zero_point, dtype)
        expected = (real / scale + zero_point).clip(limits.min, limits.max)
        return self.builder.call("quantize", x, *params, out_dtype=dtype), expected

    def check(self, result, expected):
        """Check that each element is a nearest integer, and return the simplified calls."""
        function = self.builder.function([self.input], result)
        np.testing.assert_allclose(tilery.compile(function)(self.data), expected, 0, 0.5 + 1e-3)
        return find(simplify_module(IRModule({"main": function}))["main"], Call)


def make_input(shape, dtype):
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def get_result_dtypes(calls):
    return [str(call.attrs["out_dtype"]) for call in calls if call.op in ("conv", "matmul")]


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 0), ("int8", -101)])
@pytest.mark.parametrize("groups", [1, 16])
def test_residual_block(dtype, zero_point, groups):
    net = Network(make_input((2, 16, 9, 11), dtype))
    call = net.builder.call
    x, real_x = net.dequantize(net.input, net.data, 0.03, zero_point)
    w, real_w = net.create_weights((16, 16 // groups, 3, 3), "int8", 0)
    bias = RANDOM.standard_normal((16, 1, 1)).astype("float32")
    y = call("add", call("conv", x, w, padding=1, groups=groups), Constant(bias))
    y = call("nn.relu", call("add", y, x))
    real = torch.conv2d(*map(torch.from_numpy, (real_x, real_w)), padding=1, groups=groups).numpy()
    calls = net.check(*net.quantize(y, np.maximum(real + bias + real_x, 0), zero_point, dtype))
    assert get_result_dtypes(calls) == ["int32"]


@pytest.mark.parametrize(("axis", "expected_dtype"), [(0, "int32"), (1, "None")])
def test_transposed_weights_need_scales_along_n(axis, expected_dtype):
    net = Network(make_input((5, 40), "uint8"))
    x, real_x = net.dequantize(net.input, net.data, 0.1, 77)
    w, real_w = net.create_weights((40, 40), "uint8", axis, has_zero_points=True)
    y = net.builder.call("matmul", x, net.builder.call("permute_dims", w))
    calls = net.check(*net.quantize(y, real_x @ real_w.T, 3, "int8"))
    assert get_result_dtypes(calls) == [expected_dtype]


def test_a_sum_that_could_overflow_int32_stays_in_float32():
    net = Network(np.full((1, 70000), 255, np.uint8))
    weights = np.full((70000, 4), 127, np.int8)
    x, real_x = net.dequantize(net.input, net.data, 0.01, 0)
    w, real_w = net.dequantize(Constant(weights), weights, 0.01, 0)
    net.check(*net.quantize(net.builder.call("matmul", x, w), real_x @ real_w, 0, "uint8"))


@pytest.mark.parametrize("scale", [0.25, -0.25])
def test_pooling_commutes_only_with_a_positive_scale(scale):
    net = Network(make_input((1, 4, 8, 8), "int8"))
    x, real = net.dequantize(net.input, net.data, scale, 5)
    y = net.builder.call("max_pool", x, pool_size=2, strides=2)
    y = net.builder.call("quantize", y, constant(scale, "float32"), constant(5, "int8"))
    calls = net.check(y, real.reshape(1, 4, 4, 2, 4, 2).max((3, 5)) / scale + 5)
    assert ("dequantize" in {call.op for call in calls}) == (scale < 0)


@pytest.mark.parametrize(("op", "factor"), [("multiply", 3.0), ("divide", 3.0), ("multiply", -3.0)])
def test_scalar_factors_are_folded_into_scales(op, factor):
    net = Network(make_input((3, 50), "uint8"))
    x, real = net.dequantize(net.input, net.data, 0.1, 128)
    y = net.builder.call(op, net.builder.call("nn.relu", x), constant(factor, "float32"))
    net.check(*net.quantize(y, getattr(np, op)(np.maximum(real, 0), factor), 0, "int8"))


def test_activations_are_stored_as_bytes_in_one_kernel_per_layer():
    net = Network(make_input((1, 32, 64, 64), "uint8"))
    value, params = net.input, (constant(0.37, "float32"), constant(-3, "int8"))
    x, _ = net.dequantize(value, net.data, 0.37, 9)
    for _ in range(3):
        y = net.builder.call("conv", x, net.create_weights((32, 32, 1, 1), "int8", 0)[0])
        y = net.builder.call("dequantize", net.builder.call("quantize", y, *params), *params)
        value = net.builder.call("quantize", net.builder.call("add", x, y), *params)
        x = net.builder.call("dequantize", value, *params)
    kernels = tilery.compile(net.builder.function([net.input], value)).profile(net.data).kernels
    assert sum(kernel.calls for kernel in kernels) == 3
    assert sum(kernel.bytes for kernel in kernels) < 3 * 2.1 * net.data.size


def test_a_convolution_on_the_shortcut_is_stored_as_bytes():
    net = Network(make_input((1, 32, 64, 64), "uint8"))
    call, params = net.builder.call, (constant(0.37, "float32"), constant(-3, "int8"))
    x, branches = net.dequantize(net.input, net.data, 0.37, 9)[0], []
    for _ in range(2):
        y = call("conv", x, net.create_weights((32, 32, 1, 1), "int8", 0)[0])
        branches.append(call("dequantize", call("quantize", y, *params), *params))
    function = net.builder.function([net.input], call("quantize", call("add", *branches), *params))
    kernels = tilery.compile(function).profile(net.data).kernels
    assert sum(kernel.bytes for kernel in kernels) < 5.1 * net.data.size


@pytest.mark.parametrize("run", [tilery.compile, tilery.interpret])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_quantize_rounds_ties_to_even_and_saturates(run, dtype):
    builder, limits = Builder(), np.iinfo(dtype)
    x = parameter("x", (Var("n"),), "float32")
    y = builder.call("quantize", x, constant(2, "float32"), constant(3, dtype), out_dtype=dtype)
    data = np.float32([*range(-9, 10), 1e9, -1e9, 3e38, np.inf, -np.inf, np.nan] * 3)
    expected = np.nan_to_num(np.rint(np.float64(data) / 2) + 3, nan=limits.min)
    result = run(builder.function([x], y))(data)
    np.testing.assert_array_equal(result, expected.clip(limits.min, limits.max))


@pytest.mark.parametrize(("fill", "expected_dtype"), [(0.0, "int32"), (1.0, "None")])
def test_zero_padding_is_applied_to_the_integers(fill, expected_dtype):
    net = Network(make_input((2, 3, 7, 8), "int8"))
    x, real_x = net.dequantize(net.input, net.data, 0.03, -20)
    w, real_w = net.create_weights((16, 3, 3, 3), "int8", 0)
    x = net.builder.call("nn.pad", x, pad_width=[0, 0, 0, 0, 0, 1, 2, 1], pad_value=fill)
    real_x = np.pad(real_x, [(0, 0), (0, 0), (0, 1), (2, 1)], constant_values=fill)
    real = torch.conv2d(*map(torch.from_numpy, (real_x, real_w))).numpy()
    calls = net.check(*net.quantize(net.builder.call("conv", x, w), real, 5, "int8"))
    assert get_result_dtypes(calls) == [expected_dtype]


def test_a_split_is_applied_to_the_integers():
    net = Network(make_input((5, 50), "uint8"))
    x, real_x = net.dequantize(net.input, net.data, 0.1, 77)
    w, real_w = net.create_weights((40, 20), "int8", 1)
    parts = net.builder.unpack_tuple(net.builder.call("split_sizes", x, sizes=[10, 40], axis=1))
    y = net.builder.call("matmul", parts[1], w)
    calls = net.check(*net.quantize(y, real_x[:, 10:] @ real_w, 3, "int8"))
    assert get_result_dtypes(calls) == ["int32"]


@pytest.mark.parametrize(
    ("shape", "axis", "expected_dtype"),
    [((4, 10, 20), 2, "int32"), ((40, 4, 5), 1, "int32"), ((20, 40), 0, "None")],
)
def test_reshaped_weights_need_scales_along_n(shape, axis, expected_dtype):
    net = Network(make_input((5, 40), "uint8"))
    x, real_x = net.dequantize(net.input, net.data, 0.1, 77)
    w, real_w = net.create_weights(shape, "uint8", axis, has_zero_points=True)
    y = net.builder.call("matmul", x, net.builder.call("reshape", w, shape=(40, 20)))
    calls = net.check(*net.quantize(y, real_x @ real_w.reshape(40, 20), 3, "int8"))
    assert get_result_dtypes(calls) == [expected_dtype]


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 77), ("int8", -20)])
def test_a_relu_is_applied_to_the_integers(dtype, zero_point):
    net = Network(make_input((5, 40), dtype))
    x, real_x = net.dequantize(net.input, net.data, 0.1, zero_point)
    w, real_w = net.create_weights((40, 20), "int8", 1)
    y = net.builder.call("matmul", net.builder.call("nn.relu", x), w)
    calls = net.check(*net.quantize(y, np.maximum(real_x, 0) @ real_w, 3, "int8"))
    assert get_result_dtypes(calls) == ["int32"]
