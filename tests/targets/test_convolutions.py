"""Each convolution strategy meets the float32 error bound, against PyTorch in float64."""

import numpy as np
import onnx
import pytest
import torch

import tilery

f32 = np.float32
PADDED, DILATED = {"pads": [1] * 4}, {"pads": [3, 0, 3, 0], "dilations": [3, 2]}


def compile_conv(weights, shape, precision="float32", **attributes):
    helper, dtype = onnx.helper, onnx.TensorProto.FLOAT
    x, y = (helper.make_tensor_value_info(n, dtype, s) for n, s in (("x", shape), ("y", None)))
    node = helper.make_node("Conv", ["x", "w"], ["y"], **attributes)
    graph = helper.make_graph(
        [node], "conv", [x], [y], [onnx.numpy_helper.from_array(weights, "w")]
    )
    return tilery.compile(helper.make_model(graph), precision=precision)


def compute_reference(x, weights, pads=0, strides=1, dilations=1, group=1):
    convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    padding = pads and pads[: x.ndim - 2]
    operands = (torch.from_numpy(np.float64(operand)) for operand in (x, weights))
    return convolve(*operands, None, strides, padding, dilations, group).numpy()


def check_error_bound(actual, x, weights, **attributes):
    """Compare each channel's error with the largest sum of magnitudes in an aligned 4 × 4 tile."""
    expected, magnitudes = (
        compute_reference(x, weights, **attributes),
        compute_reference(abs(x), abs(weights), **attributes),
    )
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    magnitudes = np.where(finite, magnitudes, 0)
    for axis in range(2, x.ndim):
        dilation, indices = (
            attributes.get("dilations", [1] * 3)[axis - 2],
            np.arange(magnitudes.shape[axis]),
        )
        tiles = indices // (4 * dilation) * dilation + indices % dilation
        largest = [magnitudes.compress(tiles == tile, axis).max(axis) for tile in tiles]
        magnitudes = np.stack(largest, axis)
    bound = max(1e-5, weights[0].size * 2.0**-24) * magnitudes
    assert (np.abs(actual[finite] - expected[finite]) <= bound[finite]).all()


def uses_winograd(model):
    return "Tx.gemm(result" in str(model.explain())


def generate_ill_conditioned_images(random, shape):
    def make_image_with_outlier(value):
        x = random.standard_normal(shape, f32)
        x[tuple(random.integers(shape))] = value
        return x

    yield from map(make_image_with_outlier, (0, 1e8, 1e8, 1e36, np.inf, -np.inf, np.nan))
    yield from (make_image_with_outlier(0) * f32(scale) for scale in (0, 1e30, 1e-30))
    yield np.maximum(make_image_with_outlier(0) - 1, 0)
    yield make_image_with_outlier(0) + 1000
    yield make_image_with_outlier(0) * f32(10.0 ** random.integers(-5, 6, (shape[1], 1, 1)))
    yield f32(make_image_with_outlier(99) > 50)


@pytest.mark.parametrize(
    ("declared", "shapes", "columns", "attributes"),
    [
        (["n", 32, "h", "w"], [(2, 32, 13, 9), (1, 32, 1, 1), (1, 32, 30, 33)], 40, PADDED),
        ([1, 100, 15, 16], [(1, 100, 15, 16)], 128, {}),
        ([1, 32, "h", 41], [(1, 32, 29, 41), (1, 32, 2, 41)], 32, DILATED),
    ],
)
def test_winograd_meets_the_error_bound(declared, shapes, columns, attributes):
    random = np.random.default_rng(0)
    weights = random.standard_normal((columns, declared[1], 3, 3), f32) / 20
    model = compile_conv(weights, declared, **attributes)
    assert uses_winograd(model)
    for shape in shapes:
        for x in generate_ill_conditioned_images(random, shape):
            check_error_bound(model(x), x, weights, **attributes)


@pytest.mark.parametrize("size", [21, 22, 40])
@pytest.mark.parametrize("small_tap", [0, 1e-3])
def test_winograd_meets_the_error_bound_where_inputs_meet_only_small_taps(size, small_tap):
    """Two channels have filters with a few large taps, and an image with a bright region."""
    random = np.random.default_rng(size)
    weights = random.standard_normal((32, 32, 3, 3), f32)
    is_large = random.random((32, 1, 3, 3)) < random.choice([0.1, 0.5, 0.9], (32, 1, 1, 1))
    weights[:, :2] *= np.where(is_large | (np.arange(9).reshape(3, 3) == 8), 1, f32(small_tap))
    model = compile_conv(weights, [1, 32, size, size], **PADDED)
    assert uses_winograd(model)
    for _ in range(40):
        x = f32(random.choice([0, 1e-4, 1e-2]) * random.random((1, 32, size, size)))
        rows, columns = (slice(*np.sort(random.integers(0, size + 1, 2))) for _ in range(2))
        x[0, :2, rows, columns] += random.uniform(128, 255, x[0, :2, rows, columns].shape)
        check_error_bound(model(x), x, weights, **PADDED)


def test_sparse_filters_are_computed_directly():
    shift = np.zeros((32, 32, 3, 3), f32)
    shift[:, :, 0, 2] = np.eye(32)
    model = compile_conv(shift, [1, 32, 24, 24], pads=[1] * 4)
    assert not uses_winograd(model)
    x = f32(10 ** np.random.default_rng(1).uniform(-9, 9, (1, 32, 24, 24)))
    np.testing.assert_array_equal(model(x), compute_reference(x, shift, pads=[1] * 4))


@pytest.mark.parametrize("outlier_factor", [1, 1000])
def test_fast_winograd_is_more_accurate_than_bfloat16(outlier_factor):
    random = np.random.default_rng(2)
    weights, x = (
        random.standard_normal((64, 64, 3, 3), f32),
        random.standard_normal((1, 64, 28, 28), f32),
    )
    x[:, 7::32] *= outlier_factor
    weights[:, 7::32] /= outlier_factor
    x[..., :8, :8] *= random.random((8, 8)) < 0.02  # These tiles are computed directly.
    model, expected = compile_conv(weights, x.shape, "fast"), compute_reference(x, weights)
    rounded = compute_reference(
        *(torch.from_numpy(v).bfloat16().float().numpy() for v in (x, weights))
    )
    assert uses_winograd(model)
    assert np.linalg.norm(model(x) - expected) < np.linalg.norm(rounded - expected)


@pytest.mark.parametrize(
    ("filters", "channels", "attributes"),
    [
        ((20, 1, 3, 3), 20, {"group": 20, "pads": [1] * 4}),
        ((12, 1, 5, 5), 6, {"group": 6, "pads": [2] * 4, "strides": [2, 2]}),
        ((24, 8, 3, 3), 24, {"group": 3, "pads": [1] * 4}),
        ((37, 3, 7, 7), 3, {"pads": [3] * 4, "strides": [2, 2]}),
        ((48, 20, 3, 3), 20, {"pads": [2] * 4, "dilations": [2, 2]}),
        ((40, 24, 7), 24, {"pads": [3, 3]}),
        ((70, 67, 1, 1), 67, {}),
    ],
)
def test_other_convolutions_on_any_size(filters, channels, attributes):
    random = np.random.default_rng(3)
    weights, rank = random.standard_normal(filters, f32), len(filters) - 2
    model = compile_conv(weights, ["n", channels, "h", "w"][: rank + 2], **attributes)
    for extents in [(1, 1), (3, 2), (9, 17), (23, 8), (70, 5)]:
        x = random.standard_normal((2, channels, *extents[:rank]), f32)
        x.flat[x.size // 2] = np.inf
        check_error_bound(model(x), x, weights, **attributes)


@pytest.mark.parametrize(
    ("filters", "shape", "attributes"),
    [
        ((3, 17, 3, 3), (2, 17, 5, 37), PADDED),
        ((13, 2, 5, 3), (1, 2, 9, 75), {"pads": [2, 1, 2, 1], "strides": [1, 3]}),
        ((7, 2, 2, 2), (1, 2, 4, 99), {"strides": [2, 3]}),
        ((10, 3, 3, 3), (1, 6, 9, 44), DILATED | {"group": 2}),
        ((64, 33, 9), (1, 33, 1111), {"pads": [8, 8], "dilations": [2]}),
    ],
)
def test_direct_convolution_to_a_channels_first_result(filters, shape, attributes):
    random = np.random.default_rng(4)
    weights, x = random.standard_normal(filters, f32), random.standard_normal(shape, f32)
    x.flat[x.size // 2] = np.inf
    model = compile_conv(weights, shape, **attributes)
    assert str(model.explain()).endswith("strategy direct_conv")
    check_error_bound(model(x), x, weights, **attributes)
