"""ATen's operators through `torch.export`, against PyTorch itself."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim, export

import tilery
from tilery.frontends.torch import get_converters, import_program
from tilery.frontends.torch.registry import find_converter
from tilery.graph.verify import verify

aten = torch.ops.aten
NAN, INF = math.nan, math.inf


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


X, Y, IMAGE = make_noise(3, 4, 5), make_noise(4, 5), make_noise(2, 4, 7, 9)
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, 30, -30, INF, -INF, NAN])
INTS = torch.tensor([[7, -7, 0, 3], [-2, 5, -9, 2**40 + 1]])
INDICES = torch.tensor([[0, 2, 2], [1, 0, 3]])
MASK = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 0, 0, 0]]).bool()
UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 "
    "neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc isnan isinf "
    "isfinite logical_not nan_to_num"
)
ACTIVATIONS = "elu selu leaky_relu hardtanh relu6 hardsigmoid softplus logsigmoid softshrink"
MODES = ("constant", "reflect", "replicate", "circular")
SMOOTH = "gelu silu mish hardswish softsign glu"


def assign_copy(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def compute_attention(*args, **options):
    return F.scaled_dot_product_attention(*args, **options)


#: Name → a function and its inputs.
CASES = {
    "unary": (lambda x: [getattr(torch, name)(x) for name in UNARY.split()], SPECIAL),
    "activations": (lambda x: [getattr(F, name)(x) for name in ACTIVATIONS.split()], SPECIAL),
    "smooth activations": (
        lambda x: (
            [getattr(F, name)(x) for name in SMOOTH.split()]
            + [F.gelu(x, approximate="tanh"), F.prelu(x, x[0, :, 0, 0]), F.celu(x, 2.0)]
        ),
        IMAGE[..., :8] * 4,
    ),
    "binary": (
        lambda x, y: [
            op(x, y) for op in (torch.maximum, torch.fmin, torch.atan2, torch.pow, torch.le)
        ],
        SPECIAL[:, None],
        SPECIAL,
    ),
    "arithmetic": (
        lambda x, y: [
            torch.add(x, y, alpha=2),
            1 - x,
            torch.rsub(x, y, alpha=3),
            2 / x,
            2**x,
            x % y,
        ],
        X,
        Y,
    ),
    "division": (
        lambda x: [x / 2, x // -3, x % -3, x.fmod(-3), x.div(-3, rounding_mode="trunc"), x // 2.5],
        INTS,
    ),
    "bits": (lambda x: [x & 6, x | x.T[0, 0], x ^ 3, ~x, x << 2, x >> 1, x**2, x.sign()], INTS),
    "promotion": (
        lambda i, m: [
            i.int() + i[0, 0],
            i * 0.5,
            i > 2.5,
            m + m,
            m * m,
            m + 1,
            m.sum(),
            i.byte() - 9,
        ],
        INTS,
        MASK,
    ),
    "16-bit floats": (
        lambda x, y: [x * 1e-3 + 70000.0 * 0, y.softmax(0), y @ y.T, x + y],
        Y.half(),
        Y.bfloat16(),
    ),
    "selects": (
        lambda x, m: [x.where(m, 0), x.masked_fill(m, -INF), x.clamp(0.5, -0.5), x.clamp(max=x[0])],
        Y,
        MASK,
    ),
    "casts": (
        lambda x: [x.long(), x.bool(), x.double(), x.view(torch.int32), x.type_as(INTS)],
        X * 3,
    ),
    "creation": (
        lambda x: [
            *(torch.arange(x.shape[0]), torch.arange(1, 0, -0.3), torch.eye(3, 4), x.new_ones(2)),
            *(torch.full_like(x, 2), torch.linspace(0, 1, 5), torch.tensor([1, 2]), x.tril(-1)),
        ],
        X,
    ),
    "views": (
        lambda x: [
            *(
                x.view(-1, 2),
                x.permute(2, 0, 1).flatten(1),
                x[None, :, 1:-1, ::2],
                x[-1],
                x[..., 9:],
            ),
            *(x[:, :1].expand(-1, 3, -1), x.mT, x.flip(0, 2), x.roll(2, 1), x.narrow(2, -3, 2)),
        ],
        X,
    ),
    "concat and split": (
        lambda x, i: [
            *(
                torch.cat([x, x.new_zeros(0), x[:, :1]], 1),
                torch.stack([x, x], -1),
                x.repeat(2, 1, 1, 2),
            ),
            *(*x.split([1, 4], -1), *x.chunk(3, 2), *x.unbind(1), x.repeat_interleave(2, 1)),
            torch.cat([i, x[0, :, :4]]),
        ],
        X,
        INTS,
    ),
    "strides": (
        lambda x: [x.diagonal(1, 2, 1), x.unfold(1, 2, 2), (x * 2).as_strided((3, 4), (7, 2), 1)],
        X,
    ),
    "padding": (
        lambda x: (
            [F.pad(x, (2, -1, 0, 3), mode) for mode in MODES]
            + [F.pad(x, (1, 2, 3, 0), "circular"), F.pad(x, (1, 1), value=NAN)]
        ),
        IMAGE,
    ),
    "reductions": (
        lambda x: [
            *(x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.prod(1), x.amax((1, 2)), x.min()),
            *(*x.max(1), x.argmin(), x.argmax(0, True), x.var(1), x.std((0, 1), correction=0)),
            *(
                (x > 1).any(2),
                (x > -2).all(),
                x.logsumexp(1),
                x.norm(dim=1),
                x.norm(INF),
                x.norm(3),
            ),
        ],
        X,
    ),
    "rank 0": (
        lambda x: [x.sum(0), x.softmax(0), x.cumsum(0), *x.max(0), x.t(), x.flip(0)],
        X[0, 0, 0],
    ),
    "empty": (
        lambda x: [x.sum(1), x.mean(1), x @ x.T, x.softmax(1), torch.cat([x, x])],
        make_noise(3, 0),
    ),
    "distances": (lambda x, y: [torch.cdist(x, y, 1.5), F.pdist(y), F.normalize(x)], X, Y),
    "gathers": (
        lambda x, i: [
            F.embedding(i, x[0]),
            x.index_select(1, i[1]),
            x[0].gather(1, i),
            F.one_hot(i, 5),
            x.gather(0, i[:0]),
        ],
        X,
        INDICES,
    ),
    "advanced indices": (
        lambda x, i: [x[:, i - 4], x[i[0], :, i], x[..., i, i[0]], x[0, i, 1:], x[i[0], i]],
        X,
        INDICES,
    ),
    "masks": (
        lambda x, m: [
            *(x[:, m], m.nonzero(), x[0].masked_select(m), x[0].masked_scatter(m, x)),
            x.repeat_interleave(m.sum(1), 1),
        ],
        X,
        MASK,
    ),
    "assignments": (
        lambda x, i, m: [
            assign_copy(x, (slice(None), i[1]), x[0, :3]),
            assign_copy(x, (i[1, :2], slice(None), i[0, :2]), x[0, :, 0]),
            assign_copy(x, (slice(None), m), 2.0),
            assign_copy(x, (-1, slice(1, None, 2)), x[0, 0]),
            x.index_put((i[0],), x[0], accumulate=True),
            x.index_add(1, i[0], x[:, :3]),
        ],
        X,
        INDICES,
        MASK,
    ),
    "scatters": (
        lambda y, i: (
            [y.scatter(1, i[1:], y * 2), y.scatter(0, i, 7.0), y.scatter_add(1, i, y)]
            + [
                y.scatter_reduce(1, i, y.flip(0), reduction, include_self=include_self)
                for reduction in ("sum", "prod", "mean", "amax", "amin")
                for include_self in (True, False)
            ]
        ),
        Y,
        INDICES,
    ),
    "embedding bags": (
        lambda y, i: [
            F.embedding_bag(i.flatten(), y, torch.tensor([0, 2, 2]), mode=mode, padding_idx=1)
            for mode in ("sum", "mean", "max")
        ],
        Y,
        INDICES,
    ),
    "sorting": (
        lambda x, s: [*x.sort(1, True), *x.topk(2, 0, False), x.cumsum(1), *s.sort(stable=True)],
        X,
        SPECIAL,
    ),
    "searches": (
        lambda x, s: [
            *(torch.bucketize(s, torch.tensor([-1, 0, 0, 1, 2.5]), right=r) for r in (False, True)),
            torch.searchsorted(x, x.flip(1)[:, :2], sorter=x.argsort(), out_int32=True),
            *(
                *x.median(1),
                x.median(),
                s.median(),
                x.take(INDICES - 2),
                (x * 99).round(decimals=-1),
            ),
            x.diagonal_scatter(x[0, :3], 2),
            F.bilinear(x, x[:, :3], X.mT[..., :3], x[0, :3]),
        ],
        Y,
        SPECIAL,
    ),
    "matmuls": (
        lambda x, y: [
            *(x @ y.T, x @ y[0], F.linear(x, y, y[:, 0]), torch.einsum("bij,kj->bki", x, y)),
            torch.baddbmm(x[:, :, :1], x, x.mT, beta=2, alpha=0.5),
            torch.addmm(y[0, :4] * NAN, y, y.T, beta=0),
        ],
        X,
        Y,
    ),
    "attention": (
        lambda q, k, m: [
            compute_attention(q, k, k, m, enable_gqa=True),
            compute_attention(q, k, k, is_causal=True, scale=0.3, enable_gqa=True),
            compute_attention(q[:, :2], k, k[..., :3], m.log()),
        ],
        make_noise(2, 4, 4, 6),
        make_noise(2, 2, 5, 6),
        MASK,
    ),
    "norms": (
        lambda x, w: [
            *(F.layer_norm(x, (7, 9)), F.rms_norm(x, (9,), x[0, 0, 0]), F.group_norm(x, 2, w, -w)),
            *(F.batch_norm(x, w, w * w, None, w), F.batch_norm(x, None, None, w, w, True)),
            *(F.instance_norm(x, weight=w), x.log_softmax(1), F.local_response_norm(x, 2)),
            *aten._native_batch_norm_legit_no_training(x, w, w, w, w * w, 0.1, 1e-3),
            *aten.native_layer_norm(x, [9], None, None, 1e-3),
            *aten.native_group_norm(x, w, None, 2, 4, 63, 2, 1e-3),
        ],
        IMAGE + 3,
        make_noise(4),
    ),
    "convolutions": (
        lambda x, w: [
            F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 0), (1, 2), 2),
            F.conv2d(x[0, :2], w[..., :2], padding="same"),
            F.conv1d(x[:, :2, 0], w[:, :, 0], stride=2),
            F.conv3d(x[:, None], w[:, None], padding=1),
            F.conv_transpose2d(x, w, w[:, 0, 0, 0], 2, 1, (1, 0), 2),
        ],
        IMAGE,
        make_noise(4, 2, 3, 3),
    ),
    "pooling": (
        lambda x: [
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            *(
                F.max_pool1d(x[0], 2, dilation=2),
                F.max_pool3d(x, 2),
                F.avg_pool2d(x, 3, 2, 1, True, False),
            ),
            *(F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool1d(x[0], 3, padding=1)),
            *(
                F.adaptive_avg_pool2d(x, (3, 4)),
                F.adaptive_avg_pool2d(x, 1),
                F.adaptive_max_pool2d(x, 2),
            ),
        ],
        IMAGE,
    ),
    "resizing": (
        lambda x: (
            [
                F.interpolate(x, mode=mode, **size)
                for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
                for size in ({"scale_factor": 2.0}, {"scale_factor": (1.7, 0.6)}, {"size": (1, 21)})
            ]
            + [F.interpolate(x, (5, 11), mode="bilinear", align_corners=True)]
            + [
                F.interpolate(x, (3, 4), mode=mode, antialias=True)
                for mode in ("bilinear", "bicubic")
            ]
        ),
        IMAGE,
    ),
    "patches": (
        lambda x, grid: [
            F.grid_sample(x, grid, "bilinear", "reflection", False),
            F.fold(F.unfold(x, 3, padding=1, stride=2), (7, 9), 3, padding=1, stride=2),
            *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :6, :8], 2)),
        ],
        IMAGE,
        make_noise(2, 3, 5, 2),
    ),
}
#: The cases that are valid for any size of the first input's axis 0.
SYMBOLIC = (
    "views",
    "concat and split",
    "reductions",
    "creation",
    "matmuls",
    "pooling",
    "resizing",
    "padding",
)


class Lambda(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def interpret_program(program):
    module = import_program(program)
    verify(module)
    return tilery.interpret(module)


ENGINES = [interpret_program, pytest.param(tilery.compile, marks=pytest.mark.slow)]


def assert_same(actual, expected):
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        tolerance = {"rtol": 2e-5, "atol": 2e-5} if b.dtype is torch.float32 else {}
        torch.testing.assert_close(
            a, b, equal_nan=True, msg=f"Result {index}: {{}}".format, **tolerance
        )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", CASES)
def test_operators(name, engine):
    function, *inputs = CASES[name]
    assert_same(engine(export(Lambda(function), tuple(inputs)))(*inputs), function(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_operators_in_core_aten(name):
    function, *inputs = CASES[name]
    program = export(Lambda(function), tuple(inputs)).run_decompositions()
    assert_same(interpret_program(program)(*inputs), function(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", SYMBOLIC)
def test_operators_on_symbolic_sizes(name):
    function, x, *others = CASES[name]
    shapes = (({0: Dim.DYNAMIC}, *[None] * len(others)),)
    model = tilery.compile(export(Lambda(function), (x, *others), dynamic_shapes=shapes))
    for batch in (1, 5):
        x = make_noise(batch, *x.shape[1:])
        assert_same(model(x, *others), function(x, *others))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (torch.nn.GRU, {"batch_first": True, "bidirectional": True}),
        (torch.nn.RNN, {"nonlinearity": "relu", "bias": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_recurrent_layers(kind, options, engine):
    torch.manual_seed(0)
    layer = kind(5, 3, **options).eval().requires_grad_(False)
    leaves = torch.utils._pytree.tree_leaves
    assert_same(leaves(engine(export(layer, (X,)))(X)), leaves(layer(X)))


@pytest.mark.slow
def test_random_operators_have_their_distributions():
    def draw_samples(x):
        return torch.rand_like(x), torch.randn_like(x), torch.randperm(50), F.dropout(x, 0.25)

    ones = torch.ones(20_000)
    model = tilery.compile(export(Lambda(draw_samples), (ones,)))
    uniform, normal, order, dropped = model(ones)
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), dropped.mean()]
    assert moments == pytest.approx([0.5, 1 / 12, 0, 1, 1], abs=0.04)
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()
    assert not torch.equal(model(ones)[0], uniform)


def test_core_aten_is_covered():
    """Check every operator except gradients, FFTs, and size queries, which need no converter."""
    packets = (getattr(aten, name) for name in list(aten))
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    core = [op for op in overloads if torch.Tag.core in op.tags and not op._schema.is_mutable]
    missing = {str(op) for op in core if not find_converter(op)}
    assert len(core) > 180
    assert not [op for op in missing if not any(x in op for x in ("backward", "_fft", "sym_"))]


def test_every_converter_names_an_operator():
    for name in get_converters():
        namespace, _, rest = name.partition("::")
        op, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace), op)
        assert not overload or overload in packet.overloads(), name
