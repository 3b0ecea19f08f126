"""Model kernels on shapes with partial tiles, compared with NumPy in float64 or PyTorch."""

import numpy as np
import pytest
import torch

import tilery
from tilery.base import Target
from tilery.driver.compilation.pipeline import lower_module
from tilery.ir import IRModule
from tilery.script import relax as R

WGMMA = "cuda:sm_90a+wgmma"


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def round_to_bfloat16(x):
    return torch.from_numpy(x).bfloat16().double().numpy()


def force_tile(function, target, precision, tile):
    """Return a module in which every matmul uses the tiling `tile`."""
    module = IRModule({"main": function})
    choices = lower_module(module, Target.create(target), precision).choices
    assert any(tile in kernel.offered.get("tile", ((), ()))[1] for kernel in choices.values())
    return module.replace(attrs={"choices": {key: {"tile": tile} for key in choices}})


@pytest.mark.parametrize(
    ("precision", "hopper_target", "tile"),
    [
        *(("float32", None, tile) for tile in ("128x128", "64x64", "32x32")),
        *(("fast", None, tile) for tile in ("128x128", "64x64", "32x32")),
        *(("fast", WGMMA, tile) for tile in ("128x256", "128x128", "64x64")),
    ],
)
def test_every_tiling_with_weights_and_an_epilogue(precision, hopper_target, tile, gpu, normal):
    k = 100 if precision == "float32" else 332
    weights, bias = normal(k, 140), normal(140)

    @R.function
    def main(x: R.Tensor(("n", k), "float32")):
        return R.nn.relu(R.matmul(x, R.const(weights)) + R.const(bias))

    run = gpu(
        force_tile(main, hopper_target or "cuda:sm_80", precision, tile), precision, hopper_target
    )
    x = normal(131, k)
    convert = np.float64 if precision == "float32" else round_to_bfloat16
    np.testing.assert_allclose(
        run(x), np.maximum(convert(x) @ convert(weights) + bias, 0), atol=2e-4
    )
    assert run(x[:0]).shape == (0, 140)


@pytest.mark.parametrize(
    ("dtype", "hopper_target"), [("float32", None), ("bfloat16", None), ("float16", WGMMA)]
)
@pytest.mark.parametrize("transposed", ["", "ab"])
def test_matmul_of_transposed_inputs(transposed, dtype, hopper_target, gpu, graph, normal):
    m, k, n = 40, 72 if dtype == "float32" else 328, 56
    shapes = {"a": (m, k), "b": (k, n)}
    shapes |= {name: shapes[name][::-1] for name in transposed}
    a, b = (f"R.permute_dims({name})" if name in transposed else name for name in "ab")
    function = graph(f'R.matmul({a}, {b}, out_dtype="float32")', dtype, **shapes)
    inputs = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    lhs, rhs = (np.float64(x.T if name in transposed else x) for name, x in inputs.items())
    np.testing.assert_allclose(
        gpu(function, hopper_target=hopper_target)(**inputs), lhs @ rhs, atol=2e-4
    )


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_batched_matmul_with_dynamic_shapes(precision, gpu, graph, normal):
    run = gpu(graph("R.matmul(a, b)", a=("s", "m", "k"), b=("s", "k", "n")), precision)
    convert = np.float64 if precision == "float32" else round_to_bfloat16
    for s, m, k, n in [(2, 33, 67, 35), (1, 1, 1, 1), (3, 5, 0, 7), (2, 3, 45, 6)]:
        a, b = normal(s, m, k), normal(s, k, n)
        np.testing.assert_allclose(run(a, b), convert(a) @ convert(b), atol=1e-4)


def test_float32_is_never_rounded_for_the_tensor_cores(graph):
    function = graph("R.matmul(a, b)", a=(64, 64), b=(64, 64))
    for target in ("cuda:sm_90a", WGMMA):
        assert "mma" not in tilery.compile(function, target).source("ptx")
    assert "mma.sync" in (ptx := tilery.compile(function, "cuda:sm_90a", "fast").source("ptx"))
    assert "wgmma" not in ptx and "cp.async.bulk" not in ptx


def test_gemv_with_constant_weights(gpu, normal):
    weights = normal(301, 77)

    @R.function
    def main(x: R.Tensor((1, 301), "float32")):
        return R.matmul(x, R.const(weights))

    x = normal(1, 301)
    np.testing.assert_allclose(gpu(main)(x), np.float64(x) @ weights, atol=1e-4)


def compute_attention(q, k, v, causal=False, bias=None):
    q, k, v = (torch.from_numpy(np.float64(x)).transpose(1, 2) for x in (q, k, v))
    mask = None if bias is None else torch.from_numpy(np.float64(bias))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, mask, is_causal=causal, enable_gqa=True).transpose(1, 2).numpy()


def uses_online_softmax(function):
    return "ex2.approx" in tilery.compile(function, "cuda:sm_80").source("ptx")


@pytest.mark.parametrize(
    ("dtype", "precision", "width", "tolerance"),
    [
        ("float32", "float32", 20, 1e-5),
        ("float32", "fast", 32, 2e-2),
        ("bfloat16", "float32", 64, 2e-2),
        mark_slow("float16", "float32", 80, 2e-3),
    ],
)
def test_causal_grouped_query_attention(dtype, precision, width, tolerance, gpu, graph, normal):
    keys = (1, "m", 1, width)
    call = 'R.nn.attention(q, k, v, causal_mask="TopLeft")'
    function = graph(call, dtype, q=(1, "n", 2, width), k=keys, v=keys)
    assert uses_online_softmax(function)
    run = gpu(function, precision)
    for n, m in [(70, 67), (1, 1)]:
        q, k, v = (normal(1, *size, width, dtype=dtype) for size in [(n, 2), (m, 1), (m, 1)])
        np.testing.assert_allclose(
            np.float64(run(q, k, v)), compute_attention(q, k, v, True), atol=tolerance
        )
    assert not np.float64(run(q, k[:, :0], v[:, :0])).any()


@pytest.mark.parametrize(
    ("middle", "is_flash", "reference"),
    [
        ("R.nn.softmax({})", True, lambda s: s.softmax(-1)),
        ("R.nn.safe_softmax({})", True, lambda s: torch._safe_softmax(s, -1)),
        ("R.nn.safe_softmax({}, hide_nan=True)", True, lambda s: s.softmax(-1).nan_to_num()),
        ("R.nn.log_softmax(R.nn.relu({}))", False, lambda s: s.relu().log_softmax(-1)),
        ("R.sigmoid({})", False, torch.sigmoid),
    ],
)
def test_stages_between_two_matmuls_keep_their_semantics(
    middle, is_flash, reference, gpu, graph, normal
):
    weights = middle.format("R.matmul(q, k) + bias")
    shapes = {"q": (2, 37, 16), "k": (2, 16, 45), "v": (2, 45, 8), "bias": (37, 45)}
    function = graph(f"R.matmul({weights}, v)", **shapes)
    assert uses_online_softmax(function) == is_flash
    inputs = {name: normal(*shape) for name, shape in shapes.items()}
    bias = inputs["bias"]
    bias[0], bias[1, :40], bias[2, 3], bias[3, 40], bias[4] = -np.inf, -np.inf, np.nan, 1e4, -1e30
    q, k, v, bias = (torch.from_numpy(np.float64(x)) for x in inputs.values())
    expected = reference((q @ k + bias).float().double()) @ v
    np.testing.assert_allclose(gpu(function)(**inputs), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("call", "reference"),
    [
        ("R.nn.softmax(x)", lambda x: x.softmax(-1)),
        ("R.nn.softmax(x, axis=0)", lambda x: x.softmax(0)),
        ("R.variance(x + 1000.0, axis=1)", lambda x: x.var(1, correction=0)),
        ("R.max(x, axis=0)", lambda x: x.amax(0)),
        ("R.sum(x)", torch.sum),
        ("R.argmin(x, axis=1)", lambda x: x.argmin(1)),
        ("R.permute_dims(R.exp(x))", lambda x: x.exp().T),
        ("R.concat((x, -x), axis=1)", lambda x: torch.cat([x, -x], 1)),
    ],
)
def test_rowwise_kernels_and_reductions(call, reference, gpu, graph, normal):
    dynamic, static = gpu(graph(call, x=("m", "n"))), gpu(graph(call, x=("m", 520)))
    for run, shape in [(dynamic, (1, 1)), (dynamic, (7, 301)), (static, (3, 520))]:
        x = normal(*shape)
        np.testing.assert_allclose(run(x), reference(torch.from_numpy(x).double()), atol=1e-4)


@pytest.mark.parametrize(
    "call", ["R.take(table, ids, axis=0)", "R.matmul(R.take(table, ids, axis=0), table)"]
)
def test_out_of_bounds_index_raises_and_the_next_call_succeeds(call, gpu, graph, normal):
    run = gpu(graph(call, table=(16, 16), ids=(("n",), "int64")), "fast")
    table, ids = np.eye(16, dtype="float32"), np.array([3, -1, 0, 7, 7, 2])
    for _ in range(3):  # Later calls replay a CUDA graph.
        with pytest.raises(tilery.TileryError, match="index 99 from input 'ids'"):
            run(table, np.where(ids == 0, 99, ids))
        np.testing.assert_array_equal(run(table, ids), table[ids])


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, 48)
        self.layer = torch.nn.TransformerEncoderLayer(48, 2, 72, 0, "gelu", batch_first=True)

    def forward(self, ids):
        return self.layer(self.embed(ids))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), mark_slow("fast", 2e-2)])
def test_transformer_matches_pytorch(precision, tolerance, gpu):
    torch.manual_seed(0)
    network, dynamic = Network().eval(), torch.export.Dim.DYNAMIC
    example = (torch.zeros(2, 5, dtype=torch.int64),)
    run = gpu(torch.export.export(network, example, dynamic_shapes=[(dynamic,) * 2]), precision)
    for ids in (torch.randint(50, (2, 19)), torch.randint(50, (3, 35))):
        torch.testing.assert_close(run(ids), network(ids).detach(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("fast", 5e-3)])
def test_convolutional_network_matches_pytorch(precision, tolerance, gpu):
    torch.manual_seed(0)
    nn = torch.nn
    network = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 24, 3, groups=24)),
        *(nn.Conv2d(24, 20, 1, groups=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 10)),
    ).eval()
    x = torch.randn(2, 3, 27, 21)
    actual = gpu(torch.export.export(network, (x,)), precision)(x)
    torch.testing.assert_close(actual, network(x).detach(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("expression", "shape", "reference"),
    [
        ("R.sum(x, axis=0)", (6000, 80), lambda x: x.sum(0)),
        ("R.cumsum(x, axis=0)", (3000, 4), lambda x: x.cumsum(0)),
    ],
)
def test_long_accumulation_is_accurate(expression, shape, reference, gpu, graph):
    """One thread reduces each column. Naive summation would have a relative error above 3e-5."""
    x = np.full(shape, 0.1, "float32")
    actual = gpu(graph(expression, x=("n", shape[1])))(x)
    np.testing.assert_allclose(actual, reference(np.float64(x)), rtol=5e-6)
