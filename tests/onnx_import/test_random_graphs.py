"""Random graphs of broadcasts, views, matmuls and shared values, against ONNX's evaluator.

Each is compiled once, and run with several values of its symbolic sizes, 0 and 1 among them.
"""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tilery
from tilery.frontends.onnx import import_onnx

#: "m" is 1 or equal to "n" at run time, which the compiler cannot know.
SIZES = [{"n": 3, "m": 3, "k": 18}, {"n": 9, "m": 1, "k": 1}, {"n": 0, "m": 1, "k": 2}]


class RandomGraph:
    """A shape is a list of numbers and names. A name with a + or a * in it is a formula."""

    def __init__(self, seed):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.shapes = [], [], {}, {}
        self.add_operand([self.draw_size() for _ in range(self.rng.randint(1, 4))], is_input=True)
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(self.shapes) < 14:
            x = self.rng.choice(list(self.shapes)[-4:])
            if self.count_elements(self.shapes[x]) < 20_000:
                self.rng.choice(steps)(x, self.shapes[x])
            else:
                self.step_reduce(x, self.shapes[x])

    def draw_size(self):
        return self.rng.choice([1, 1, 2, 3, 4, 8, 17, "n", "n", "k"] * 4 + [0])

    def count_elements(self, shape):
        return np.prod([eval(str(size), {"n": 9, "m": 9, "k": 18}) for size in shape])

    def add_constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def add_operand(self, shape, is_input=False):
        if (
            not is_input
            and all(isinstance(size, int) for size in shape)
            and self.rng.random() < 0.6
        ):
            return self.add_constant(np.float32(self.data.uniform(-1, 1, shape)))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.shapes[name] = shape
        return name

    def add_node(self, op, inputs, shape=None, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = shape
        return name

    def draw_axis(self, shape):
        return self.rng.randrange(len(shape))

    def draw_broadcast_operand(self, shape):
        """Return a value that broadcasts to `shape`, usually an existing one."""
        earlier = [
            name
            for name, other in self.shapes.items()
            if len(other) <= len(shape)
            and all(a in (1, b) for a, b in zip(other[::-1], shape[::-1]))
        ]
        if self.rng.random() < 0.6:
            return self.rng.choice(earlier)
        sizes = [self.rng.choice([1, size, "m" if size == "n" else size]) for size in shape]
        return self.add_operand(sizes[self.rng.randint(0, len(shape)) :])

    def step_unary(self, x, shape):
        self.add_node(
            self.rng.choice(["Relu", "Tanh", "Neg", "Abs", "Identity", "Sin"]), [x], shape
        )

    def step_binary(self, x, shape):
        operands = self.rng.sample([x, self.draw_broadcast_operand(shape)], 2)
        self.add_node(self.rng.choice(["Add", "Sub", "Mul", "Max"]), operands, shape)

    step_binary_again = step_binary

    def step_where(self, x, shape):
        mask = self.add_node(
            "Less", [self.add_operand(shape[-1:], is_input=True), self.add_constant(np.float32(0))]
        )
        self.add_node("Where", [mask, x, self.draw_broadcast_operand(shape)], shape)

    def step_transpose(self, x, shape):
        if shape:
            order = self.rng.sample(range(len(shape)), len(shape))
            self.add_node("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def step_unsqueeze(self, x, shape):
        if len(shape) < 5:
            axis = self.rng.randint(0, len(shape))
            self.add_node(
                "Unsqueeze", [x, self.add_constant([axis])], [*shape[:axis], 1, *shape[axis:]]
            )

    def step_reshape(self, x, shape):
        """Swap or merge two adjacent sizes, through a Shape node."""
        if len(shape) > 1:
            a, sizes = self.draw_axis(shape[1:]), self.add_node("Shape", [x])
            dims = [
                self.add_node("Gather", [sizes, self.add_constant([i])]) for i in range(len(shape))
            ]
            pair, new = dims[a : a + 2][::-1], shape[a : a + 2][::-1]
            if self.rng.random() < 0.5:
                pair, new = [self.add_node("Mul", pair)], [self.format_size("({})*({})", *new)]
            target = self.add_node("Concat", [*dims[:a], *pair, *dims[a + 2 :]], axis=0)
            self.add_node("Reshape", [x, target], [*shape[:a], *new, *shape[a + 2 :]], allowzero=1)

    def format_size(self, text, *sizes):
        text = text.format(*sizes)
        return eval(text) if all(isinstance(size, int) for size in sizes) else text

    def replace_size(self, shape, axis, text, *others):
        return [*shape[:axis], self.format_size(text, shape[axis], *others), *shape[axis + 1 :]]

    def step_slice(self, x, shape):
        if shape:
            axis, step = self.draw_axis(shape), self.rng.choice([-1, 2, -2])
            ends = [0, 2**62] if step > 0 else [-1, -(2**62)]
            bounds = [self.add_constant([value]) for value in (*ends, axis, step)]
            self.add_node(
                "Slice", [x, *bounds], self.replace_size(shape, axis, "-(-({})//{})", abs(step))
            )

    def step_concat(self, x, shape):
        if shape:
            axis, size = self.draw_axis(shape), self.draw_size()
            other = self.add_operand([*shape[:axis], size, *shape[axis + 1 :]])
            result = self.replace_size(shape, axis, "({})*2+({})", size)
            self.add_node("Concat", [x, other, x], result, axis=axis)

    def step_pad(self, x, shape):
        if shape:
            axis = self.draw_axis(shape)
            inputs = [
                x,
                self.add_constant([1, 2]),
                self.add_constant(np.float32(0.5)),
                self.add_constant([axis]),
            ]
            self.add_node("Pad", inputs, self.replace_size(shape, axis, "({})+3"))

    def step_expand(self, x, shape):
        if len(shape) < 5:
            sizes = [3, *(2 if size == 1 else 1 for size in shape)]
            result = [3, *(2 if size == 1 else size for size in shape)]
            self.add_node("Expand", [x, self.add_constant(sizes)], result)

    def step_gather(self, x, shape):
        if shape and isinstance(size := shape[axis := self.draw_axis(shape)], int) and size:
            indices = self.add_constant(self.data.integers(-size, size, 5))
            self.add_node(
                "Gather", [x, indices], self.replace_size(shape, axis, "5+0*{}"), axis=axis
            )

    def step_reduce(self, x, shape):
        if shape:
            axis, keep = self.draw_axis(shape), self.rng.randint(0, 1)
            is_full = isinstance(shape[axis], int) and shape[axis]
            op = self.rng.choice(["ReduceMax", "ReduceMean"]) if is_full else "ReduceSum"
            result = [*shape[:axis], *[1] * keep, *shape[axis + 1 :]]
            self.add_node(op, [x, self.add_constant([axis])], result, keepdims=keep)

    def step_softmax(self, x, shape):
        if shape:
            self.add_node("Softmax", [x], shape, axis=self.rng.choice([-1, self.draw_axis(shape)]))

    def step_matmul(self, x, shape):
        if len(shape) > 1:
            columns = self.draw_size()
            other = self.add_operand([*shape[:-2][self.rng.randint(0, 3) :], shape[-1], columns])
            self.add_node("MatMul", [x, other], [*shape[:-1], columns])

    def step_gram(self, x, shape):
        if len(shape) > 1 and self.count_elements(shape[-2:-1]) < 60:
            *outer, a, b = range(len(shape))
            transposed = self.add_node("Transpose", [x], perm=[*outer, b, a])
            self.add_node("MatMul", [x, transposed], [*shape[:-1], shape[-2]])

    def build_model(self):
        inputs = [helper.make_tensor_value_info(x, 1, shape) for x, shape in self.inputs.items()]
        names = list(self.shapes)
        output_names = dict.fromkeys([*names[-2:], *self.rng.sample(names, 2)])
        outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])

    def make_feeds(self, sizes):
        return {
            name: np.asarray(
                self.data.uniform(-1, 1, [eval(str(n), dict(sizes)) for n in shape]), "f"
            )
            for name, shape in self.inputs.items()
        }


def check_graph(seed, prepare):
    graph = RandomGraph(seed)
    model = graph.build_model()
    run, reference = prepare(model), ReferenceEvaluator(model)
    for sizes in SIZES:
        feeds = graph.make_feeds(sizes)
        actual = run(**feeds)
        for result, expected in zip(actual, reference.run(None, feeds), strict=True):
            scale = np.abs(expected).max(initial=1)
            message = f"seed {seed}, {sizes}\n{onnx.printer.to_text(model.graph)}"
            np.testing.assert_allclose(
                result, expected, 0, 2e-4 * scale, err_msg=message, strict=True
            )


@pytest.mark.parametrize("seed", range(8))
def test_interpreted(seed):
    check_graph(seed, lambda model: tilery.interpret(import_onnx(model)))


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 80))]
)
def test_compiled(seed):
    check_graph(seed, tilery.compile)
