"""Whole exported programs: their sizes, structure, state and errors."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import tilery
from tilery.frontends.torch import UnsupportedError, import_program
from tilery.graph import Call
from tilery.ir import find
from tilery.passes.simplify import simplify_module


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def export_forward(function, *args, shapes=None, **named):
    module = type("Module", (nn.Module,), {"forward": staticmethod(function)})()
    return export(module, args, named, dynamic_shapes=shapes)


def test_dynamic_shapes_compile_once_without_decomposing_layers():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    exported = export(layer, (torch.randn(2, 3, 16),), dynamic_shapes=[{0: Dim("b"), 1: Dim("n")}])
    calls = Counter(call.op for call in find(simplify_module(import_program(exported)), Call))
    assert (calls["matmul"], calls["nn.layer_norm"], calls["nn.safe_softmax"]) == (6, 2, 1)
    model = tilery.compile(exported)
    assert model.inputs[0].shape == ("src_0", "src_1", 16)
    for x in (torch.randn(1, 1, 16), torch.randn(5, 19, 16)):
        assert_close(model(x), layer(x))
    assert isinstance(model(src=x.numpy()), np.ndarray)
    assert tilery.compile(exported, shapes={"src_0": 1}).inputs[0].shape == (1, "src_1", 16)


@pytest.mark.slow
def test_converter_registered_before_the_builtins_takes_precedence(run_python):
    run_python(
        "from tilery.frontends.torch import converter, get_converters\n"
        "custom = converter('gelu')(lambda g, x, approximate: x)\n"
        "assert get_converters()['aten::gelu'] is custom"
    )


def test_nested_arguments_and_results():
    def function(batch, scale, *, flip=False, extra=None):
        x = batch["a"] + batch["b"][1] * scale
        return {"x": x.flip(0) if flip else x, "rest": [extra, (x.shape[0], None, "text")]}

    batch = {"a": torch.randn(3), "b": [None, torch.randn(3)]}
    extra = torch.ones(2)
    model = tilery.compile(export_forward(function, batch, 2.0, flip=True, extra=extra))
    assert [x.name for x in model.inputs] == ["batch_a", "batch_b_1", "extra"]
    assert [x.name for x in model.outputs] == ["x", "rest_0"]
    expected = function(batch, 2.0, flip=True, extra=extra)
    for actual in (
        model(batch, 2.0, flip=True, extra=extra),
        model(extra=extra, batch=dict(reversed(batch.items()))),
        model(batch_a=batch["a"], batch_b_1=batch["b"][1], extra=extra),
    ):
        assert_close([actual["x"], actual["rest"][0]], [expected["x"], extra])
        assert actual["rest"][1] == (3, None, "text")
    for args, named, message in [
        ((batch, 3.0), {"extra": extra}, "exported with 2.0 in 'scale'"),
        ((batch,), {}, "'extra' is missing"),
        (({"a": extra},), {"extra": extra}, "'batch' is not nested"),
        ((batch,), {"extras": extra}, "Did you mean 'extra'"),
        ((batch,), {"batch": batch}, "given twice"),
    ]:
        with pytest.raises(tilery.TileryError, match=message):
            model(*args, **named)


class StatefulModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("cache", torch.zeros(4, 3))
        self.register_buffer("step", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, x, total):
        self.cache.index_copy_(0, self.step[None] % 4, x[:1])
        self.step += 1
        total[1:].add_(x.sum(0)[1:])
        return self.norm(x) + self.cache.sum(0) + self.norm.running_var


def test_mutated_buffers_and_inputs():
    module, actual, expected = StatefulModule(), torch.zeros(3), torch.zeros(3)
    model = tilery.compile(export(module, (torch.randn(5, 3), torch.zeros(3))))
    for _ in range(6):
        x = torch.randn(5, 3)
        assert_close([model(x, actual), actual], [module(x, expected), expected])
    assert model.state["b_step"] == 6
    with pytest.raises(tilery.TileryError, match="'total', which overlaps 'x'"):
        model(x, x[0])
    assert model.state["b_step"] == 6


def test_mutation_is_visible_through_every_view():
    def function(x):
        y = x * 2
        row, same = y[0], nn.functional.dropout(y, training=False)
        same.relu_()
        return row + 0, (x + 1).exp_().add_(1)

    x = torch.randn(2, 4)
    assert_close(tilery.interpret(import_program(export_forward(function, x)))(x), function(x))


def test_shape_guards_are_checked_after_saving():
    def function(x, y):
        return x.sum() + y.sum() if x.shape[0] % 3 == 0 else x.sum() - y.sum()

    shapes = [{0: Dim.AUTO}, {0: 2 * Dim("half", min=3, max=9) + 1}]
    file = io.BytesIO()
    torch.export.save(export_forward(function, torch.ones(6), torch.ones(7), shapes=shapes), file)
    model = tilery.compile(torch.export.load(file))
    assert model(torch.ones(9), torch.ones(19)) == 28
    for n, m, message in [(4, 7, "% 3"), (3, 8, "must have a size"), (3, 21, "≤ 9"), (3, 5, "≥ 3")]:
        with pytest.raises(tilery.TileryError, match=message):
            model(torch.ones(n), torch.ones(m))


def test_scalar_inputs_outputs_and_items():
    def function(x, n):
        shift, scale = x[0].long().item(), x[1].item()
        return torch.arange(n) * scale + shift, x[x > 0], x.shape[0] * n

    shapes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC]
    model = tilery.compile(export_forward(function, torch.ones(4), 3, shapes=shapes))
    for x, n in [(torch.tensor([-3.0, 0.5, 2]), 5), (torch.tensor([0.0, -1]), 2)]:
        assert_close(model(x, n), function(x, n))


def test_branches():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: (x.cos(), x + 1), lambda x: (-x, x * len(x)), [x])

    model = tilery.compile(export_forward(function, torch.ones(3)))
    for x in (torch.ones(3), -torch.ones(3)):
        assert_close(model(x), (x.cos(), x + 1) if x.sum() > 0 else (-x, x * 3))


def test_loops():
    def function(x, limit):
        return torch.while_loop(
            lambda count, y: y.sum() < limit,
            lambda count, y: (count + 1, y * 2),
            (torch.tensor(0), x),
        )

    model = tilery.compile(export_forward(function, torch.ones(3), torch.tensor(1.0)))
    for limit, count in [(1.0, 0), (100.0, 6)]:
        actual = model(torch.ones(3), torch.tensor(limit))
        assert_close(actual, (torch.tensor(count), torch.full([3], 2.0**count)))


@pytest.mark.parametrize("index", [-1, 4])
def test_out_of_range_embedding_index_raises(index):
    model = tilery.compile(export(nn.Embedding(4, 2), (torch.tensor([0]),)))
    with pytest.raises(tilery.TileryError, match=f"index {index} from input 'input'"):
        model(torch.tensor([index]))


def test_assertions_are_checked_at_run_time():
    def function(x):
        torch._assert_async(x.min() >= 0, "No {negative} numbers.")
        return x.sqrt()

    model = tilery.compile(export_forward(function, torch.ones(3)))
    assert_close(model(torch.full([3], 4.0)), torch.full([3], 2.0))
    with pytest.raises(tilery.TileryError, match=r"No \{negative\} numbers"):
        model(-torch.ones(3))


def test_all_unsupported_operators_are_listed_with_their_lines():
    def forward(x):
        return torch.linalg.cholesky(x).exp() + x.lgamma(), torch.fft.fft(x).abs()

    with pytest.raises(UnsupportedError) as caught:
        tilery.compile(export_forward(forward, torch.eye(2)))
    for word in ("cholesky", "lgamma", "fft", "test_torch_programs.py:"):
        assert word in str(caught.value)
    assert "aten.exp" not in str(caught.value)


def test_model_copies_its_weights():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    model, expected = tilery.compile(export(layer, (x,))), layer(x)
    layer.weight.zero_()
    assert_close(model(x), expected)


def test_attention_with_two_dynamic_lengths():
    def function(queries, keys):
        return nn.functional.scaled_dot_product_attention(queries, keys, keys)

    examples, shapes = (torch.ones(2, 3, 8), torch.ones(2, 5, 8)), [{1: Dim.DYNAMIC}] * 2
    model = tilery.compile(export_forward(function, *examples, shapes=shapes))
    for lengths in [(1, 70), (20, 3)]:
        inputs = [torch.randn(2, length, 8) for length in lengths]
        assert_close(model(*inputs), function(*inputs))


def test_guards_on_variable_arguments():
    def function(*rest):
        return rest[0] + rest[1] * rest[2]

    examples, shapes = [torch.randn(3) for _ in range(3)], [({0: Dim.DYNAMIC},) * 3]
    model = tilery.compile(export_forward(function, *examples, shapes=shapes))
    inputs = torch.randn(3, 5)
    assert_close(model(*inputs), function(*inputs))


def test_sequential_module_with_an_operator_that_needs_decomposition():
    """The argument of `nn.Sequential` is named `input`, which shadows a builtin."""
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4), nn.GLU(1)).eval()
    x = torch.randn(1, 2, 6, 6)
    assert_close(tilery.compile(export(module, (x,)))(input=x), module(x))


def test_program_without_tensor_arguments_returns_torch_tensors():
    def function():
        return torch.arange(3, dtype=torch.bfloat16)

    assert_close(tilery.compile(export_forward(function))(), function())


def test_slice_is_not_moved_above_the_item_that_defines_its_bounds():
    def function(x, index):
        return (x[:3] * x[3:].sigmoid())[index.item()]

    inputs = torch.randn(6), torch.tensor(2)
    assert_close(tilery.compile(export_forward(function, *inputs))(*inputs), function(*inputs))
