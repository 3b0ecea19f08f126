"""Compile time grows linearly with the depth and the width of a model.

Growth is measured in Python function calls and lines of LLVM IR, never in wall-clock time.
"""

import cProfile
import os
import pickle
from unittest import mock

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

import tilery
from tilery.arith import define_size_function, is_same_size, simplify_size
from tilery.base import Target
from tilery.codegen.emitter import emit_llvm
from tilery.codegen.entry.functions import add_entries
from tilery.driver.compilation.pipeline import lower_module
from tilery.driver.compilation.sources import import_module
from tilery.ir import SizeFunction, Var, find, get_constant_int, maximum, minimum, substitute
from tilery.ir.recursion import raise_recursion_limit
from tilery.tensor.evaluate import evaluate

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "minus_one": [-1],
    "to_end": [2**63 - 1],
    "pads": [0, 0, 1, 0, 0, 1],
    "pairs": [1, -1, 2],
    "double": np.float32([1, 1, 2]),
    "enlarge": np.float32([1, 1, 1.25]),
    "shrink": np.float32([1, 1, 0.75]),
    "filters": np.random.default_rng(0).uniform(-0.4, 0.4, (2, 2, 3)).astype(np.float32),
    "merge_filters": np.random.default_rng(1).uniform(-0.4, 0.4, (2, 4, 3)).astype(np.float32),
}
#: One layer of each chain, from $x to $y. `#` stands for the index of the layer.
LAYERS = {
    "crop": "a# = Slice($x, one, minus_one, two) $y = Neg(a#)",
    "residual": "a# = Slice($x, one, minus_one, two) b# = Conv($x, filters) $y = Add(a#, b#)",
    "difference": "a# = Slice($x, one, to_end, two) b# = Slice($x, zero, minus_one, two)"
    " $y = Max(a#, b#)",
    "strided_slice": "a# = Slice($x, zero, to_end, two, two) $y = Concat <axis = 2> (a#, a#)",
    "reversed_slice": "a# = Slice($x, minus_one, zero, two, minus_one) $y = Neg(a#)",
    "trim": "a#, b# = Split <axis = 2, num_outputs = 2> ($x) c# = Slice(a#, one, to_end, two)"
    " $y = Concat <axis = 2> (b#, c#)",
    "pad_and_crop": "a# = Pad($x, pads) b# = Slice(a#, two, minus_one, two) $y = Neg(b#)",
    "pool": "a# = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> ($x)"
    " $y = Resize(a#, , double)",
    "resize": "a# = Resize($x, , enlarge) $y = Resize(a#, , shrink)",
    "split": "a#, b# = Split <axis = 2, num_outputs = 2> ($x) $y = Concat <axis = 2> (b#, b#)",
    "broadcast": "a# = Slice($x, one, minus_one, two) $y = Add(a#, other)",
    "reshape": "a# = Reshape($x, pairs) b# = Transpose <perm = [0, 2, 1]> (a#) $y = Neg(b#)",
    "self_reference": "a# = Add($x, $x) $y = Tanh(a#)",
}
WIDE_GRAPHS = ("concat", "sum", "inputs_and_outputs", "consumers", "split")


def parse_graph(inputs, outputs, body):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} m ({inputs}) => ({outputs}) {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input}
    for name in sorted(used & CONSTANTS.keys()):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(CONSTANTS[name]), name))
    return model


def build_chain(kind, depth):
    if kind == "unet":
        return build_unet(depth)
    body = " ".join(
        LAYERS[kind].replace("$x", f"v{i}").replace("$y", f"v{i + 1}").replace("#", str(i))
        for i in range(depth)
    )
    other = ", float[1, 2, other_length] other" if kind == "broadcast" else ""
    return parse_graph(f"float[1, 2, length] v0{other}", f"v{depth}", body)


def build_unet(depth):
    """Build a U-Net of unpadded convolutions, which crops the center of each skip connection."""
    down = "s# = Conv(v#, filters) v$ = MaxPool <kernel_shape = [2], strides = [2]> (s#)"
    up = """r# = Resize(u$, , double) h# = Shape <start = 2> (r#) g# = Shape <start = 2> (s#)
        e# = Sub(g#, h#) f# = Div(e#, two) j# = Add(f#, h#) k# = Slice(s#, f#, j#, two)
        c# = Concat <axis = 1> (k#, r#) u# = Conv(c#, merge_filters)"""
    layers = [(down, i) for i in range(depth)] + [("u$ = Neg(v$)", depth - 1)]
    layers += [(up, i) for i in reversed(range(depth))]
    body = " ".join(text.replace("#", str(i)).replace("$", str(i + 1)) for text, i in layers)
    return parse_graph("float[1, 2, length] v0", "u0", body)


def build_wide_graph(kind, width):
    def repeat_text(text, separator=", "):
        return separator.join(text.replace("#", str(index)) for index in range(width))

    inputs = repeat_text("float[n, 4] x#")
    match kind:
        case "concat":
            return parse_graph(inputs, "y", f"y = Concat <axis = 0> ({repeat_text('x#')})")
        case "sum":
            return parse_graph(inputs, "y", f"y = Sum({repeat_text('x#')})")
        case "inputs_and_outputs":
            return parse_graph(inputs, repeat_text("y#"), repeat_text("y# = Neg(x#)", " "))
        case "consumers":
            body = repeat_text("a# = LeakyRelu <alpha = 0.#1> (x)", " ")
            return parse_graph(
                "float[n, 4] x", "y", f"{body} y = Concat <axis = 1> ({repeat_text('a#')})"
            )
    body = f"{repeat_text('y#')} = Split <num_outputs = {width}> (x)"
    return parse_graph(f"float[{width}, n] x", repeat_text("y#"), body)


def measure_cost(source):
    """Return the number of function calls up to LLVM IR, and the lengths of the texts."""
    target = Target.create("cpu")
    # Measure what a user's compile does, which does not verify after every pass.
    environment = mock.patch.dict(os.environ, TILERY_VERIFY_PASSES="0")
    with environment, raise_recursion_limit(), cProfile.Profile() as profile:
        module = import_module(source, None)
        lowered = lower_module(module, target, "float32")
        llvm = emit_llvm(add_entries(lowered.module, lowered.signatures), target)
        script = module.script()
    call_count = sum(entry.callcount for entry in profile.getstats())
    return np.array([call_count, len(llvm), len(script), len(str(lowered.signatures[0]))])


def assert_linear_growth(build, size, factor):
    """Allow twice the linear cost, since the first layers of a chain have the simplest sizes."""
    measure_cost(build(1))  # Imports and caches are not part of the growth.
    small, large = measure_cost(build(size)), measure_cost(build(size * factor))
    assert (large <= 2 * factor * small).all(), (small, large)


def assert_matches_onnxruntime(source, model, **sizes):
    random, feeds = np.random.default_rng(0), {}
    for value in source.graph.input:
        dims = value.type.tensor_type.shape.dim
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in dims]
        feeds[value.name] = random.standard_normal(shape, np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(source.SerializeToString(), options).run(None, feeds)
    actual = model(*feeds.values())
    for result, reference in zip(actual if len(expected) > 1 else [actual], expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-4, atol=1e-4, strict=True)


def mark_slow_except(kinds, *fast_kinds):
    return [pytest.param(k, marks=() if k in fast_kinds else pytest.mark.slow) for k in kinds]


@pytest.mark.parametrize("kind", mark_slow_except([*LAYERS, "unet"], "difference"))
def test_cost_of_a_chain_is_linear_at_ten_times_the_depth(kind):
    assert_linear_growth(lambda depth: build_chain(kind, depth), 10, 10)


@pytest.mark.parametrize("kind", mark_slow_except(WIDE_GRAPHS, "concat"))
def test_cost_of_a_wide_graph_is_linear(kind):
    assert_linear_growth(lambda width: build_wide_graph(kind, width), 40, 8)


@pytest.mark.parametrize("kind", mark_slow_except([*LAYERS, "unet"], "residual", "split"))
def test_chain_matches_onnxruntime(kind):
    source = build_chain(kind, 5 if kind == "unet" else 16)
    model = tilery.compile(source)
    assert len(model.explain()) < 50_000
    assert len(str(model.outputs)) < 1000
    for length in (400, 515):
        assert_matches_onnxruntime(source, model, length=length, other_length=1)


@pytest.mark.parametrize("kind", mark_slow_except(WIDE_GRAPHS, "concat", "inputs_and_outputs"))
def test_wide_graph_matches_onnxruntime(kind):
    source = build_wide_graph(kind, 81)
    assert_matches_onnxruntime(source, tilery.compile(source), n=3)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_outputs_of_a_wide_split_share_a_kernel(target):
    program = tilery.parse(
        '@R.function\ndef main(x: R.Tensor(("n", 240), "float32")):\n'
        "    return R.split(R.exp(x), 40, axis=1)"
    )
    model = tilery.compile(program, target)
    assert model.source("llvm").count("\ndefine ") < 30
    x = np.random.default_rng(0).random((3, 240), np.float32)
    run = model if target == "cpu" else tilery.interpret(program, target)
    np.testing.assert_allclose(run(x), np.split(np.exp(x), 40, axis=1), rtol=1e-6)


def test_long_signature_names_the_invalid_argument():
    model = tilery.compile(build_wide_graph("inputs_and_outputs", 12))
    inputs = [np.full((3, 4), index, np.float32) for index in range(12)]
    outputs = [np.empty_like(x) for x in inputs]
    model(*inputs, out=outputs)
    np.testing.assert_array_equal(outputs, np.negative(inputs))
    wrong_size = r"wrong size of dimension 0 \(n\): expected 3, got 2"
    with pytest.raises(tilery.TileryError, match=f"'y11': {wrong_size}"):
        model(*inputs, out=[*outputs[:11], outputs[11][:2]])
    with pytest.raises(tilery.TileryError, match=f"'x11': {wrong_size}"):
        model(*inputs[:11], inputs[11][:2])
    with pytest.raises(tilery.TileryError, match="'x11': wrong dtype: expected float32, got int32"):
        model(*inputs[:11], inputs[11].astype(np.int32))


def test_repeated_crops_keep_a_closed_formula():
    assert tilery.compile(build_chain("crop", 24)).outputs[0].shape[2] == "max(length - 48, 0)"


def test_size_functions_can_be_printed_pickled_specialized_and_interpreted():
    source = build_chain("trim", 12)
    module = import_module(source, None)
    assert find(module, SizeFunction)
    tilery.assert_structural_equal(tilery.parse(module.script()), module)
    tilery.assert_structural_equal(pickle.loads(pickle.dumps(module)), module)
    assert_matches_onnxruntime(source, tilery.interpret(module), length=301)
    specialized = tilery.compile(module, shapes={"length": 301})
    assert specialized.outputs[0].shape == (1, 2, 289)
    assert_matches_onnxruntime(source, specialized, length=301)


def test_outlined_sizes_keep_their_value_and_equality():
    def apply_steps(size, step_count, lesser, greater, canonicalize):
        for index in range(step_count):
            size = canonicalize(greater(size - lesser(size // 3, index), 0) + size % 2)
        return size

    n = Var("n")
    first, second = (apply_steps(n, 20, minimum, maximum, simplify_size) for _ in range(2))
    assert is_same_size(first, second)
    assert not is_same_size(first, apply_steps(n, 19, minimum, maximum, simplify_size))
    for value in (0, 7, 5000):
        expected = apply_steps(value, 20, min, max, int)
        assert evaluate(first, {n: value}) == expected
        assert (
            get_constant_int(simplify_size(substitute(first, {n: tilery.ir.const(value)})))
            == expected
        )


def test_a_size_function_rejects_free_variables():
    with pytest.raises(tilery.TileryError, match="each variable"):
        define_size_function([Var("n")], Var("m") + 1)


def test_script_with_repeated_reversed_slices():
    layer = "x = R.strided_slice(x, axes=[0], begin=[-1], end=[0], strides=[-1])"
    lines = ['@R.function\ndef main(x: R.Tensor(("n",), "float32")):', *[layer] * 20, "return x"]
    model = tilery.compile(tilery.parse("\n    ".join(lines)))
    for length in (3, 50):
        x = expected = np.arange(length, dtype=np.float32)
        for _ in range(20):
            expected = expected[-1:0:-1]
        np.testing.assert_array_equal(model(x), expected)


@pytest.mark.slow
def test_exported_residual_blocks_and_stack_match_pytorch():
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Conv1d(2, 2, 3) for _ in range(24))

        def forward(self, x, rows):
            for layer in self.layers:
                x = x[..., 1:-1] + layer(x).tanh()
            return x, torch.stack([row.sin() for row in rows.unbind()], 1)

    network, inputs = Network(), (torch.randn(1, 2, 100), torch.randn(100, 3))
    shapes = {2: torch.export.Dim.AUTO}, None
    model = tilery.compile(torch.export.export(network, inputs, dynamic_shapes=shapes))
    inputs = torch.randn(1, 2, 77), inputs[1]
    torch.testing.assert_close(model(*inputs), network(*inputs), rtol=1e-4, atol=1e-4)
