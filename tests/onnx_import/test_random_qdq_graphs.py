"""Random QDQ graphs against ONNX Runtime. Scales are powers of two, so both results are exact."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, numpy_helper


class QdqGraph:
    """Builds a chain of layers, each of which reads a dequantized tensor of a known shape."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers, self.outputs = [], [], []

    def choose(self, *values):
        return values[self.random.integers(len(values))]

    def add_node(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def add_constant(self, array):
        tensor = numpy_helper.from_array(np.asarray(array), f"c{len(self.initializers)}")
        if self.random.random() < 0.2:
            return self.add_node("Constant", value=tensor)
        self.initializers.append(tensor)
        return tensor.name

    def make_integers(self, shape, dtype):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def make_params(self, dtype, exponent, shape=()):
        scale = np.float32(2.0 ** (exponent + self.random.integers(0, 2, shape)))
        limits = np.iinfo(dtype)
        centered = limits.max - 127 + self.random.integers(-90, 90, shape)
        zero_point = self.choose(0, limits.min, centered, centered)
        return scale, np.full(shape, zero_point, dtype)

    def add_quantize_pair(self, x):
        params = self.make_params(self.choose("uint8", "int8"), -5)
        quantized = self.add_node("QuantizeLinear", x, *params)
        result = self.add_node("DequantizeLinear", quantized, *params)
        self.outputs += self.choose([quantized], [result], [x], *[[]] * 12)
        return result

    def add_weights(self, shape, axis):
        dtype, axis = self.choose("int8", "uint8"), self.choose(axis, axis, axis, 1 - axis)
        scale, zero_point = self.make_params(dtype, -9, self.choose((), (shape[axis],)))
        floats = self.random.standard_normal(shape, np.float32) / 8
        if self.random.random() < 0.3:  # As quantization-aware training exports them.
            weights = self.add_node("QuantizeLinear", floats, scale, zero_point, axis=axis)
        else:
            offsets = zero_point.reshape(-1, *[1] * (len(shape) - 1 - axis))
            limits = np.iinfo(dtype)
            weights = (floats * 256 + offsets).clip(limits.min, limits.max).astype(dtype)
        return self.add_node("DequantizeLinear", weights, scale, zero_point, axis=axis)

    def add_bias(self, size):
        integers = np.int32(self.random.integers(-500, 500, size))
        return self.add_node("DequantizeLinear", integers, np.float32(2**-10))

    def add_conv(self, x, shape):
        batch, channels, *sizes = shape
        groups = self.choose(1, 1, 1, channels, 2 - channels % 2)
        count = groups * (self.choose(1, 3, 16, 21) if groups < 3 else self.choose(1, 1, 2))
        kernel, strides, dilations = ([self.choose(1, 1, n) for _ in sizes] for n in (3, 2, 2))
        spans = (np.array(kernel) - 1) * dilations + 1
        pads = self.random.integers(0, 3, (2, len(sizes))) * self.choose(0, 1)
        pads[1] = np.maximum(pads[1], spans - sizes - pads[0])
        weights = self.add_weights((count, channels // groups, *kernel), 0)
        window = {"strides": strides, "dilations": dilations, "pads": pads.ravel().tolist()}
        y = self.add_node("Conv", x, weights, self.add_bias(count), group=groups, **window)
        return y, (batch, count, *map(int, (sizes + pads.sum(0) - spans) // strides + 1))

    def add_matmul(self, x, shape):
        n = self.choose(1, 2, 3, 17, 32)
        y = self.add_node("MatMul", x, self.add_weights((shape[-1], n), 1))
        return self.add_node("Add", y, self.add_bias(n)), (*shape[:-1], n)

    def add_gemm(self, x, shape):
        n, is_transposed = self.choose(1, 3, 20), self.choose(0, 1)
        weights = self.add_weights((shape[1], n)[:: 1 - 2 * is_transposed], 1 - is_transposed)
        attributes = {"transA": self.choose(0, 1), "alpha": self.choose(1.0, 0.5, -2.0)}
        attributes |= {"transB": is_transposed, "beta": self.choose(1.0, 0.5)}
        x = self.add_node("Transpose", x) if attributes["transA"] else x
        return self.add_node("Gemm", x, weights, self.add_bias(n), **attributes), (shape[0], n)

    def add_residual(self, x, shape):
        y = self.add_quantize_pair(self.add_node("Neg", x))
        return self.add_node(self.choose("Add", "Sub", "Mul", "Max", "Min"), x, y), shape

    def add_transpose(self, x, shape):
        order = [0, *(1 + self.random.permutation(len(shape) - 1)).tolist()]
        return self.add_node("Transpose", x, perm=order), tuple(shape[axis] for axis in order)

    def add_pad(self, x, shape):
        pads = self.random.integers(0, 2, (2, len(shape))) * (np.arange(len(shape)) > 0)
        mode = self.choose("constant", "constant", "edge")
        y = self.add_node("Pad", x, pads.ravel(), mode=mode)
        return y, tuple(map(int, shape + pads.sum(0)))

    def add_concat(self, x, shape):
        y = self.add_node("Concat", x, self.add_quantize_pair(x), axis=1)
        return y, (shape[0], 2 * shape[1], *shape[2:])

    def add_slice(self, x, shape):
        y = self.add_node("Slice", x, *np.int64([[-1], [-1000], [-1], [-2]]))
        return y, (*shape[:-1], (shape[-1] + 1) // 2)

    def add_split(self, x, shape):
        first = self.add_node("Split", x, np.int64([shape[1] - 1, 1]), axis=1)
        self.nodes[-1].output.append(second := f"{first}_rest")
        return (first, (shape[0], shape[1] - 1, *shape[2:])) if shape[1] > 1 else (second, shape)

    def add_max_pool(self, x, shape):
        rank = len(shape) - 2
        return self.add_node("MaxPool", x, kernel_shape=[3] * rank, pads=[1, 1] * rank), shape

    def add_layer(self, x, shape):
        layers = [self.add_conv] * 5 + [self.add_max_pool] if shape[2:] else [self.add_gemm] * 3
        layers += [self.add_matmul] * 2 + [self.add_residual, self.add_transpose, self.add_pad]
        x, shape = self.choose(*layers, self.add_concat, self.add_slice, self.add_split)(x, shape)
        op, *operands = self.choose(["Identity"], ["Relu"], ["Clip", *np.float32([-1, 6])])
        return self.add_quantize_pair(self.add_node(op, x, *operands)), shape


def make_model(seed, layer_count=3):
    """Return a model and its feeds."""
    graph = QdqGraph(seed)
    sizes = [graph.choose(1, 5, 8) for _ in range(graph.choose(0, 1, 2, 2, 2, 3))]
    shape, dtype = (graph.choose(1, 3), graph.choose(1, 3, 16, 35), *sizes), "float32"
    declared = [graph.choose("batch", shape[0]), *shape[1:]]
    if graph.choose(False, True):
        data = graph.random.standard_normal(shape, dtype)
        x = graph.add_quantize_pair("x")
    else:
        data = graph.make_integers(shape, dtype := graph.choose("uint8", "int8"))
        x = graph.add_node("DequantizeLinear", "x", *graph.make_params(dtype, -5))
    for _ in range(layer_count):
        if graph.random.random() < 0.3:  # These need no quantize pair after them.
            x, shape = graph.choose(graph.add_pad, graph.add_split, graph.add_transpose)(x, shape)
        if graph.random.random() < 0.3:
            x = graph.add_node(graph.choose("Relu", "Abs"), x)
        x, shape = graph.add_layer(x, shape)
    info = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(data.dtype), declared)
    outputs = [ValueInfoProto(name=name) for name in dict.fromkeys([x, *graph.outputs])]
    proto = helper.make_graph(graph.nodes, "main", [info], outputs, graph.initializers)
    opsets = [helper.make_opsetid("", 21)]
    return helper.make_model(proto, opset_imports=opsets, ir_version=10), {"x": data}


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(30)]
)
def test_random_qdq_graph(seed, compiled, onnxruntime):
    model, feeds = make_model(seed)
    for actual, expected in zip(compiled(model, feeds), onnxruntime(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
