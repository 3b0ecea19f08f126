"""`torch.compile(backend="tilery")`, and kernels as custom operators."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilery
from tilery.backends.torch import custom_op
from tilery.script import tirx as T


def compile_function(function, **options):
    return torch.compile(function, backend="tilery", **options)


def create_network():
    return nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3)).eval()


@pytest.mark.slow
def test_backend_entry_point_needs_no_import(run_python):
    run_python(
        "import sys, torch\n"
        "f = torch.compile(lambda x: x * 2 + 1, backend='tilery')\n"
        "assert f(torch.ones(2)).tolist() == [3, 3] and 'tilery.driver.models.model' in sys.modules"
    )


def test_weights_are_constants_and_sizes_become_dynamic(compiled_models, log_messages):
    module = create_network()
    optimized = compile_function(module)
    for row_count in (4, 4, 7, 2, 33):
        x = torch.randn(row_count, 8)
        assert_close(optimized(x), module(x))
    assert [len(model.inputs) for model in compiled_models] == [1, 1]
    assert not log_messages


def test_integer_arguments(compiled_models):
    def function(x, n):
        return x[: x.shape[0] // 2] * n

    optimized = compile_function(function, dynamic=True)
    for row_count, n in [(4, 3), (9, -5), (6, 2**33)]:
        assert_close(optimized(torch.ones(row_count), n), function(torch.ones(row_count), n))
    assert compiled_models


@pytest.mark.parametrize("norm_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_fused_layers_of_pytorch_are_compiled(norm_first, log_messages):
    options = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options).eval()
    for parameter in layer.parameters():
        parameter.normal_(0, 0.5)
    x, padding = torch.randn(3, 5, 8), torch.arange(5) > torch.tensor([[4], [0], [2]])
    causal = torch.ones(5, 5).triu(1).bool() if norm_first else None

    def function(x):
        return layer(x, causal, padding), *layer.self_attn(x, x, x, padding, attn_mask=causal)

    assert_close(compile_function(function)(x), function(x))
    assert not log_messages


def test_unsupported_operators_fall_back_to_eager(compiled_models, log_messages):
    def function(x):
        y = (x.exp() + 1).t()
        return y.lgamma().t().reshape(-1) * 2 + torch.rand(1), torch.randn(2) + y.sum()

    x, optimized = torch.randn(3, 4), compile_function(function)
    results = [(torch.manual_seed(1), f(x))[1] for f in (optimized, function)]
    assert_close(*results)
    assert len(compiled_models) == 2
    (message,) = log_messages
    for word in ("aten.lgamma", "no converter", "random generator", "test_torch_backend.py:"):
        assert word in message


def test_compile_error_falls_back_to_eager(log_messages):
    optimized = compile_function(lambda x: x + 1, options={"threads": -1})
    assert [optimized(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert len(log_messages) == 1
    assert "threads" in log_messages[0]


def test_unknown_options_are_rejected():
    with pytest.raises(Exception, match="Did you mean 'precision'"):
        compile_function(lambda x: x + 1, options={"precison": "fast"})(torch.ones(1))
    with pytest.raises(Exception, match="Did you mean 'max-autotune'"):
        compile_function(lambda x: x + 2, mode="max-autotun")(torch.ones(1))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_mode_and_name_are_accepted(mode, compiled_models, log_messages):
    function = compile_function(lambda x: (x + 1).lgamma(), mode=mode, name="block")
    assert function(torch.ones(1)).item() == 0
    assert len(compiled_models) == 1
    assert "'block'" in log_messages[0]


def test_control_flow_is_compiled_and_follows_its_weights(compiled_models, log_messages):
    layer = nn.Linear(3, 3)

    def function(x):
        return torch.cond(x.sum() > 0, layer, torch.cos, (x,))

    optimized = compile_function(function)
    for sign in (1, -1, 1):
        x = torch.full((2, 3), float(sign))
        assert_close(optimized(x), function(x))
        layer.bias.data.add_(sign < 0)
    assert compiled_models
    assert not log_messages


@pytest.mark.parametrize("branch", [torch.lgamma, torch.rand_like])
def test_control_flow_with_an_unsupported_branch_stays_in_pytorch(
    branch, compiled_models, log_messages
):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: branch(x), torch.cos, (x,)) + 1

    x = torch.full((3,), 3.0)
    actual = (torch.manual_seed(1), compile_function(function)(x))[1]
    assert_close(actual, (torch.manual_seed(1), branch(x) + 1)[1])
    assert len(compiled_models) == 2
    (message,) = log_messages
    assert "cond" in message


@pytest.mark.parametrize("dynamic", [False, True])
def test_interpolate_selects_the_pixels_of_the_eager_kernels(
    dynamic, compiled_models, log_messages
):
    def function(x):
        resize = nn.functional.interpolate
        return (
            resize(x, scale_factor=(1.03, 2.03), mode="nearest"),
            resize(x, scale_factor=1.03, mode="bilinear"),
            resize(x, (5, 19), mode="nearest-exact"),
        )

    optimized = compile_function(function, dynamic=dynamic)
    for size in (11, 40) if dynamic else (11,):
        x = torch.randn(2, 4, size, size + 2).contiguous(memory_format=torch.channels_last)
        assert_close(optimized(x), function(x), check_stride=True)
    assert compiled_models
    assert not log_messages


def test_results_own_resizable_storage(compiled_models):
    def function(x):
        return x + 1, x.t() * 2, x.sum(), x.bfloat16(), x[:0] + 1

    x = torch.randn(3, 4)
    for actual, expected in zip(compile_function(function)(x), function(x), strict=True):
        assert actual._base is None
        assert_close(actual, expected, check_stride=True)
        assert actual.resize_(100).shape == (100,)
    assert len(compiled_models) == 1


def test_result_shapes_follow_dynamic_sizes(compiled_models, log_messages):
    def function(x, count):
        padded = nn.functional.pad(x, (0, 0, 0, -len(x) % 4))
        return x[1::3].t() * 2, x.repeat(2, count).flatten(), torch.ones(count // 2), padded

    optimized = compile_function(function, dynamic=True)
    for row_count, count in [(9, 4), (11, 7), (30, 5)]:
        x = torch.randn(row_count, 3)
        assert_close(optimized(x, count), function(x, count), check_stride=True)
    assert compiled_models
    assert not log_messages


def test_graph_that_requires_gradients_falls_back_to_eager(compiled_models, log_messages):
    module, x = nn.Linear(8, 3), torch.randn(4, 8)
    with torch.enable_grad():
        compile_function(module)(x).sum().backward()
    assert_close(module.weight.grad, x.sum(0).expand(3, 8))
    assert "needs gradients" in log_messages[0]
    assert not compiled_models


def test_results_have_the_strides_and_aliases_of_pytorch(compiled_models):
    def function(x, total):
        y = x.permute(2, 0, 1) * 2
        total += y.sum()
        return y, y[1:].transpose(0, 1), x[0]

    x, actual, expected = torch.randn(2, 3, 4), torch.zeros(()), torch.zeros(())
    results = compile_function(function)(x, actual)
    assert_close([*results, actual], [*function(x, expected), expected], check_stride=True)
    results[0].zero_()
    assert not results[1].any()
    assert results[2].data_ptr() == x.data_ptr()
    assert len(compiled_models) == 1


@pytest.fixture(scope="module")
def add_adjacent():
    n = T.int64()

    @T.prim_func
    def kernel(out: T.Buffer((n - 1,), "float32"), x: T.Buffer((n,), "float32"), scale: T.float32):
        for i in range(n - 1):
            out[i] = (x[i] + x[i + 1]) * scale

    return custom_op("tilery_tests::add_adjacent", kernel, outputs=["out"])


def test_kernel_as_a_custom_operator(add_adjacent, compiled_models, log_messages):
    x = torch.randn(12)[::2]
    expected = (x[1:] + x[:-1]) * 0.5
    assert_close(torch.ops.tilery_tests.add_adjacent(x, 0.5), expected)
    torch.library.opcheck(add_adjacent, (x, 0.5), test_utils=("test_schema", "test_faketensor"))
    optimized = compile_function(lambda x: add_adjacent(x + 0, 0.5).exp(), dynamic=True)
    assert_close(optimized(x), expected.exp())
    assert len(compiled_models) == 1
    assert not log_messages
    with pytest.raises(tilery.TileryError, match="float32"):
        add_adjacent(x.double(), 0.5)


def test_custom_operator_mutates_its_argument():
    @T.prim_func
    def count(total: T.Buffer((3,), "int64")):
        for i in range(3):
            total[i] += i

    op, total = custom_op("tilery_tests::count", count), torch.ones(3, dtype=torch.int64)
    op(total)
    assert compile_function(lambda x: (op(x), x * 2)[1])(total).tolist() == [2, 6, 10]
    assert total.tolist() == [1, 3, 5]
