"""Seeded combinations of attributes and sizes, most of which ONNX's node tests do not reach."""

import numpy as np
import pytest

import tilery

CASE_BUILDERS = {}
f32, i64 = np.float32, np.int64


class Sampler:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def choose(self, *choices):
        return choices[self.random.integers(len(choices))]

    def randint(self, low, high, count=None):
        return self.random.integers(low, high + 1, count).tolist()

    def normal(self, *shape, dtype=f32):
        return np.asarray(self.random.standard_normal(shape), dtype)

    def integers(self, low, high, shape, dtype=i64):
        return np.asarray(self.random.integers(low, high + 1, shape), dtype)

    def choose_binding(self, array):
        """Return `array` as a run-time input or, in a list, as a constant."""
        return self.choose(np.asarray(array), [array])


def register_case(build):
    CASE_BUILDERS[build.__name__.removeprefix("make_")] = build
    return build


def draw_window(d, rank):
    kernel = d.randint(1, 4, rank)
    options = {"strides": d.randint(1, 3, rank), "dilations": d.randint(1, 2, rank)}
    return kernel, options | {"pads": [d.randint(0, k - 1) for k in kernel * 2]}


@register_case
def make_conv(d, node):
    rank, groups = d.randint(1, 3), d.choose(1, 1, 2, 5)
    (kernel, options), inputs, outputs = draw_window(d, rank), d.choose(1, 3, 8), d.choose(1, 2, 19)
    if d.choose(0, 0, 1):
        options = {"strides": options["strides"], "auto_pad": d.choose("SAME_UPPER", "SAME_LOWER")}
    x = d.normal(d.randint(1, 2), inputs * groups, *d.randint(7, 11, rank))
    w, b = d.normal(outputs * groups, inputs, *kernel), d.normal(outputs * groups)
    return node("Conv", x, d.choose_binding(w), d.choose([b], None), group=groups, **options)


@register_case
def make_conv_transpose(d, node):
    rank, groups = d.randint(1, 2), d.choose(1, 1, 3)
    (kernel, options), inputs, outputs = draw_window(d, rank), d.choose(1, 4), d.choose(1, 5)
    options["output_padding"] = [d.randint(0, stride - 1) for stride in options["strides"]]
    x = d.normal(d.randint(1, 2), inputs * groups, *d.randint(5, 8, rank))
    w, b = d.normal(inputs * groups, outputs, *kernel), d.normal(outputs * groups)
    return node("ConvTranspose", x, d.choose_binding(w), [b], group=groups, **options)


@register_case
def make_pool(d, node):
    rank, op = d.randint(1, 3), d.choose("MaxPool", "AveragePool", "LpPool")
    kernel, options = draw_window(d, rank)
    options |= {"kernel_shape": kernel, "ceil_mode": d.choose(0, 1)}
    if op == "AveragePool":
        options["count_include_pad"] = d.choose(0, 1)
    elif op == "MaxPool":
        options |= {"outputs": d.choose(1, 2), "storage_order": d.choose(0, 1)}
    return node(op, d.normal(2, d.choose(1, 9), *d.randint(8, 12, rank)), opset=22, **options)


@register_case
def make_overlapping_pool(d, node):
    rank, op = d.randint(2, 3), d.choose("MaxPool", "AveragePool")
    kernel = d.randint(4, 6, rank)
    options = {"kernel_shape": kernel, "pads": [d.randint(0, k - 1) for k in kernel * 2]}
    options |= {"strides": [2, *[1] * (rank - 1)], "ceil_mode": d.choose(0, 1)}
    return node(op, d.normal(2, 3, *d.randint(6, 12, rank)), opset=22, **options)


@register_case
def make_wide_cumsum(d, node):
    options = {"exclusive": d.choose(0, 1), "reverse": d.choose(0, 1)}
    return node("CumSum", d.normal(2, 5, 3, d.choose(86, 200)), [i64(1)], **options)


@register_case
def make_resize(d, node):
    mode, x = d.choose("nearest", "linear", "cubic"), d.normal(1, 3, *d.randint(3, 9, 2))
    transform = d.choose("half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners")
    options = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        options["nearest_mode"] = d.choose(
            "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
        )
    if mode != "nearest" and d.choose(0, 1):
        sizes = i64([1, 3, *d.randint(2, 20, 2)])
        return node("Resize", x, None, None, d.choose_binding(sizes), **options)
    scales = f32([1, 1, d.choose(0.5, 2, 4), d.choose(0.5, 1, 2)])
    return node("Resize", x, None, d.choose_binding(scales), **options)


@register_case
def make_old_resize(d, node):
    x, scales = d.normal(1, 2, 5, 6), f32([1, 1, d.choose(1.5, 2, 3), d.choose(1, 2.5)])
    op, opset = d.choose(("Upsample", 9), ("Resize", 10))
    return node(op, x, [scales], mode=d.choose("nearest", "linear"), opset=opset)


@register_case
def make_grid_sample(d, node):
    options = {"mode": d.choose("nearest", "linear", "cubic"), "align_corners": d.choose(0, 1)}
    modes = ("zeros", "border", "reflection") if options["mode"] != "cubic" else ("zeros",)
    x, grid = d.normal(2, 3, 5, 7), d.normal(2, 4, 9, 2)
    return node("GridSample", x, grid, padding_mode=d.choose(*modes), **options)


@register_case
def make_boxes(d, node):
    x, corners = d.normal(2, 11, 12, 14), np.sort(f32(d.random.uniform(-2, 16, (5, 2, 2))), 1)
    rois, images = corners.reshape(5, 4), d.integers(0, 1, 5)
    if d.choose(0, 1):
        rois = np.concatenate([f32(images[:, None]), rois], 1)
        return node("MaxRoiPool", x, rois, pooled_shape=[2, 4], spatial_scale=0.75)
    options = {"sampling_ratio": d.choose(0, 2), "output_height": 2, "output_width": 3}
    return node("RoiAlign", x, rois, images, opset=d.choose(10, 16), **options)


@register_case
def make_suppression(d, node):
    is_centered, count = d.choose(0, 1), d.choose(1, 40, 70)
    sides = f32(d.random.uniform(0, 4, (2, count, 4)))
    limits = i64([d.choose(3, 100)]), f32([0.3]), d.choose(f32([0.1]), None)
    scores = d.normal(2, 3, count)
    return node("NonMaxSuppression", sides, scores, *limits, center_point_box=is_centered)


@register_case
def make_slices(d, node):
    ends = [-(2**63), -9, -5, -2, -1, 0, 1, 3, 6, 9, 2**62]
    bounds = [i64([d.choose(*ends), d.choose(*ends)]) for _ in range(2)]
    steps, axes = i64([d.choose(1, 2, -1, -3), d.choose(1, 5, -2)]), i64(d.choose([0, 2], [-1, 1]))
    x = d.normal(*d.randint(1, 7, 3))
    return node("Slice", x, *map(d.choose_binding, bounds), [axes], d.choose_binding(steps))


@register_case
def make_ranges(d, node):
    start, step = d.choose(0, -5, 2**50 + 1), d.choose(1, 3, -2, 2**45)
    start, limit = np.asarray(start), start + d.randint(-3, 9) * step + d.choose(0, step // 2)
    return node("Range", start, d.choose_binding(limit), d.choose_binding(step))


@register_case
def make_pad(d, node):
    mode = d.choose("constant", "reflect", "edge", "wrap")
    widths = d.integers(-1 if mode in ("constant", "edge") else 0, 3, 6)
    x, fill = d.normal(*d.randint(4, 6, 3)), d.choose_binding(d.normal())
    return node("Pad", x, d.choose_binding(widths), fill, mode=mode)


@register_case
def make_reductions(d, node):
    kind = d.choose("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    x = d.normal(*(d.choose(1, 3, 17) for _ in range(3)), dtype=d.choose(f32, np.float64))
    axes = i64(d.choose([0], [-1], [0, 2], [1, 2], [0, 1, 2]))
    return node(f"Reduce{kind}", x, d.choose_binding(axes), keepdims=d.choose(0, 1))


@register_case
def make_extremes(d, node):
    x, axis = f32(d.integers(-4, 4, d.randint(1, 20, 3))), d.randint(-3, 2)
    if d.choose(0, 1):
        return node(d.choose("ArgMax", "ArgMin"), x, axis=axis, select_last_index=d.choose(0, 1))
    k = d.choose_binding(i64([d.randint(1, x.shape[axis])]))
    return node("TopK", d.choose(x, i64(x)), k, axis=axis, largest=d.choose(0, 1), outputs=2)


@register_case
def make_old_softmax(d, node):
    op, x = d.choose("Softmax", "LogSoftmax", "Hardmax"), d.normal(3, 4, 9)
    return node(op, x, opset=d.choose(11, 13), **d.choose({}, {"axis": 0}, {"axis": -2}))


@register_case
def make_cumsum(d, node):
    x = d.choose(f32, i64)(d.integers(-9, 9, d.randint(1, 19, 3)))
    flags = {"exclusive": d.choose(0, 1), "reverse": d.choose(0, 1)}
    return node("CumSum", x, d.choose_binding(i64(d.randint(-3, 2))), **flags)


@register_case
def make_data_dependent_sizes(d, node):
    x = f32(d.integers(0, d.choose(1, 3), d.randint(1, 6, 3)))
    match d.choose("NonZero", "Compress", "Unique", "Unique"):
        case "NonZero":
            return node("NonZero", x * d.choose(0, 1, 1))
        case "Compress":
            return node("Compress", x, d.normal(x.shape[1]) > 0, axis=1)
    return node("Unique", x, outputs=4, sorted=d.choose(0, 1), **d.choose({}, {"axis": 0}))


@register_case
def make_einsum(d, node):
    equation = d.choose("bij,bjk->bik", "ij,kj", "iij->j", "...j,jk,k->...", "bhi,bki->hkb", "i,j")
    sizes = dict(zip("bhijk.", d.randint(1, 9, 6)))
    terms = equation.split("->")[0].replace("...", "..").split(",")
    return node("Einsum", *(d.normal(*map(sizes.get, t)) for t in terms), equation=equation)


@register_case
def make_recurrent(d, node):
    op, gates = d.choose(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, size = d.choose("forward", "reverse", "bidirectional"), d.choose(3, 70)
    count, batch = 1 + (direction == "bidirectional"), d.choose(1, 4, 6)
    options = {"direction": direction, "hidden_size": size} | d.choose({}, {}, {"clip": 0.8})
    w, r = (d.normal(count, gates * size, n) / f32(n) ** 0.5 for n in (5, size))
    lengths = d.choose(None, d.integers(1, 4, batch, np.int32))
    rest = [[d.normal(count, 2 * gates * size)], lengths, d.normal(count, batch, size)]
    if op == "LSTM":
        rest += [d.normal(count, batch, size), d.choose(None, [d.normal(count, 3 * size)])]
    elif op == "GRU":
        options["linear_before_reset"] = d.choose(0, 1)
    else:
        options["activations"] = [d.choose("Tanh", "Relu", "Softsign") for _ in range(count)]
    return node(op, d.normal(4, batch, 5), [w], [r], *rest, outputs=2 + (op == "LSTM"), **options)


@register_case
def make_integer_matmul_conv(d, node):
    a, b = d.integers(0, 255, (2, 9, 300), np.uint8), d.integers(0, 255, (300, 21), np.uint8)
    if d.choose(0, 1):
        return node("MatMulInteger", a, [b], np.array(7, np.uint8), [b[0]])
    w = d.integers(0, 255, (4, 9, 3), np.uint8)
    return node("ConvInteger", a, [w], np.array(200, np.uint8), [np.uint8(3)], pads=[1, 2])


@register_case
def make_quantization(d, node):
    x, scale, zero = d.normal(3, 37), f32([0.01, 0.02, 0.5]), np.int8([-3, 0, 100])
    match d.choose(0, 1, 2):
        case 0:
            return node("QuantizeLinear", x, [scale], [zero], axis=0)
        case 1:
            return node("DequantizeLinear", np.int8(x * 30), [scale], [zero], axis=-2)
    return node("DynamicQuantizeLinear", x * d.choose(0, 1, 1), outputs=3)


@register_case
def make_norms(d, node):
    x, scale, bias = d.normal(2, 6, 5, 7), d.normal(6), d.normal(6)
    match d.choose(0, 1, 2, 3, 4):
        case 0:
            return node("InstanceNormalization", x, scale, bias)
        case 1:
            return node("BatchNormalization", x, [scale], [bias], [bias * 2], [scale**2])
        case 2:
            return node("LRN", x, size=3, alpha=0.5, beta=d.choose(0.75, 0.4))
        case 3:
            return node("GroupNormalization", x, [scale], bias, num_groups=d.choose(1, 3, 6))
    return node("LayerNormalization", x, d.normal(5, 7), d.normal(5, 7), axis=2, outputs=3)


def assert_close(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        assert (result.dtype, result.shape) == (reference.dtype, reference.shape)
        if reference.dtype.kind == "f":
            scale = np.abs(reference).max(initial=1)
            np.testing.assert_allclose(result, reference, rtol=1e-5, atol=1e-5 * scale)
        else:
            np.testing.assert_array_equal(result, reference)


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 6), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("name", CASE_BUILDERS)
def test_operator_matches_onnxruntime(name, seeds, compiled, one_node, onnxruntime):
    for seed in seeds:

        def make_node(*args, is_dynamic=seed % 2, **options):
            return one_node(*args, symbolic=is_dynamic, **options)

        model, feeds = CASE_BUILDERS[name](Sampler([seed, *name.encode()]), make_node)
        print(seed, model.graph.node[0], {key: x.shape for key, x in feeds.items()})
        assert_close(compiled(model, feeds), onnxruntime(model, feeds))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "length"), [(12, 17), (1200, 1200), (700, 1024), (521, 521)])
def test_fourier_transforms_match_numpy(size, length, compiled, one_node):
    x = Sampler(size).normal(2, size, 2)
    signal, count = x[..., 0] + 1j * x[..., 1], [i64(length)]
    for options, operand, expected in [
        ({}, x, np.fft.fft(signal, length)),
        ({"onesided": 1}, x[..., :1].copy(), np.fft.rfft(x[..., 0], length)),
        ({"onesided": 1, "inverse": 1}, x, np.fft.irfft(signal, length)),
    ]:
        components = [expected.real, expected.imag][: 1 + np.iscomplexobj(expected)]
        actual = compiled(*one_node("DFT", operand, count, **options))
        assert_close(actual, [f32(np.stack(components, -1))])


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "float64"])
def test_long_rows_sort_as_in_numpy(dtype, compiled, one_node):
    d = Sampler(0)
    x = (d.integers(-60, 60, (3, 200)) << d.integers(0, 1, (3, 200)) * 40).astype(dtype)
    if x.dtype.kind == "f":
        x[:, ::31] = np.nan, np.inf, -np.inf, -0.0, 0.0, 0.3, -0.3
    _, order = compiled(*one_node("TopK", x, [[200]], largest=0, outputs=2))
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    rows = d.integers(-2, 2, (200, 3)).astype(dtype)
    actual = compiled(*one_node("Unique", rows, axis=0, outputs=4, symbolic=True))
    assert_close(actual, np.unique(rows, True, True, True, axis=0))


def test_softplus_has_float64_accuracy(run, one_node):
    x = np.float64([-30, 0, 21, 30, 800])
    np.testing.assert_allclose(run(*one_node("Softplus", x))[0], np.logaddexp(x, 0), rtol=1e-14)


@pytest.mark.parametrize("symbolic", [False, True])
def test_pool_window_larger_than_the_input(symbolic, compiled, one_node, onnxruntime):
    x = Sampler(0).normal(1, 3, 7, 5)
    window = {"kernel_shape": [20, 17], "pads": [18, 15, 19, 16], "strides": [2, 3]}
    for op, extra in [("AveragePool", {}), ("MaxPool", {"outputs": 2})]:
        model = one_node(op, x, symbolic=symbolic, **window, **extra)
        assert_close(compiled(*model), onnxruntime(*model))
    huge = {"kernel_shape": [1 << 20] * 2, "strides": [1 << 20] * 2, "ceil_mode": 1}
    model = one_node("AveragePool", x, symbolic=symbolic, **huge)
    assert_close(compiled(*model), [x.mean((2, 3), keepdims=True)])


def test_wide_lstm_parallelizes_each_step(one_node, onnxruntime):
    d, size = Sampler(0), 200
    weights = [d.normal(1, 4 * size, 3)], [d.normal(1, 4 * size, size) / 15]
    model, _ = one_node("LSTM", d.normal(1, 1, 3), *weights, hidden_size=size)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "batch"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    compiled = tilery.compile(model, threads=3)
    for batch in (1, 6, 13):
        feeds = {"in0": d.normal(5, batch, 3)}
        assert_close([compiled(**feeds)], onnxruntime(model, feeds))
