"""Resizing and sampling against ONNX Runtime, with scales that are not exact in binary."""

import itertools
import random

import numpy as np
import onnx
import pytest

import tilery

SCALES = [1 / 3, 2 / 3, 0.1, 0.3, 0.6, 0.7, 0.9, 1, 1.1, 1.2, 4 / 3, 1.7, 2, 2.1, 7 / 3, 3, 10 / 3]
TRANSFORMS = [
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
]
NEAREST_MODES = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
#: For each mode, the ranks and resized axes that ONNX Runtime implements.
LAYOUTS = {
    "nearest": [(1, [0]), (2, [0, 1]), (3, [2]), (4, [2, 3]), (4, [1, 2]), (5, [2, 3, 4])],
    "linear": [(2, [0, 1]), (3, [1, 2]), (4, [2, 3]), (4, [1, 2]), (5, [2, 3, 4])],
    "cubic": [(2, [0, 1]), (4, [2, 3])],
}


def make_data(shape, dtype, seed=0):
    generator = np.random.default_rng(seed)
    if dtype == "float32":
        return generator.standard_normal(shape, np.float32)
    return generator.integers(-128 if dtype == "int8" else 0, 128, shape).astype(dtype)


def make_random_case(seed, one_node):
    """Return a model of one Resize or Upsample node, and its inputs."""
    rng = random.Random(seed)
    opset = rng.choice([7, 9, 10, 10, 11, 13, 18, 19, 19, 19, 19, 19])
    mode = rng.choice(["nearest", "nearest", "linear", "linear", "cubic"][: 4 + (opset > 10)])
    rank, axes = rng.choice(LAYOUTS[mode])
    options = {"mode": mode, "opset": opset, "symbolic": rng.random() < 0.4}
    antialias = opset >= 18 and mode != "nearest" and rng.random() < 0.4
    # ONNX Runtime's antialiasing clips negative int8 results to 0.
    dtypes = ["float32", "uint8"] if antialias else ["float32", "uint8", "int8", "int32"]
    dtype = "float32" if mode == "cubic" and not antialias else rng.choice(["float32", *dtypes])
    shape, scales = [rng.randint(1, 3) for _ in range(rank)], np.ones(rank, np.float32)
    long_axis = rng.choice(axes)
    for axis in axes:
        scales[axis] = rng.choice([scale for scale in SCALES if scale >= 1 or opset >= 10])
        size = rng.randint(1, rng.choice([8, 60, 600]) if axis == long_axis else 8)
        shape[axis] = max(size, int(np.ceil(1.01 / scales[axis])))
    x = make_data(shape, dtype, seed)
    # The rounding of ONNX Runtime's 8-bit NHWC kernel applies only if the layout is evident.
    is_nhwc_integer = (rank, axes, mode) == (4, [1, 2], "linear") and dtype != "float32"
    options["symbolic"] &= not is_nhwc_integer
    is_constant = is_nhwc_integer or rng.random() < 0.6

    def as_operand(array):
        return [array] if is_constant else array

    if opset == 7:
        return one_node("Upsample", x, scales=scales.tolist(), **options)
    if opset <= 10:
        return one_node("Upsample" if opset == 9 else "Resize", x, as_operand(scales), **options)
    transform = rng.choice([x for x in TRANSFORMS if opset >= 19 or x != "half_pixel_symmetric"])
    options["coordinate_transformation_mode"] = transform
    if antialias:
        options["antialias"] = 1
    if mode == "nearest":
        options["nearest_mode"] = rng.choice(NEAREST_MODES)
    elif mode == "cubic" or antialias:
        options |= {
            "exclude_outside": rng.randint(0, 1),
            "cubic_coeff_a": rng.choice([-0.5, -0.75]),
        }
    sizes = np.int64(np.float32(shape) * scales)
    roi = np.float32([[0] * rank, [1] * rank])
    use_sizes = rng.random() < 0.4
    keeps_aspect = use_sizes and opset >= 18 and transform != TRANSFORMS[-1] and rng.random() < 0.3
    if transform == "tf_crop_and_resize":
        options["extrapolation_value"] = 7.0
        for axis in axes:
            if sizes[axis] != shape[axis]:  # Otherwise ONNX Runtime ignores the roi.
                roi[:, axis] = rng.choice([-0.2, 0, 0.1, 1 / 3]), rng.choice([0.7, 0.9, 1, 1.1])
        if antialias:  # ONNX Runtime's antialiasing does not always extrapolate.
            roi = roi.clip(0, 1)
    if keeps_aspect or (opset >= 18 and rng.random() < 0.3):
        options["axes"], scales, sizes, roi = axes, scales[axes], sizes[axes], roi[:, axes]
    if keeps_aspect:
        options["keep_aspect_ratio_policy"] = rng.choice(["not_larger", "not_smaller"])
    operands = [[np.float32([])], as_operand(sizes)] if use_sizes else [as_operand(scales)]
    return one_node("Resize", x, as_operand(roi.ravel()), *operands, **options)


def assert_matches(actual, expected, antialias=False):
    """Compare integers exactly, unless antialiasing weights that round differently decide a tie."""
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, 0, 1e-5, strict=True)
    else:
        np.testing.assert_allclose(np.int64(actual), np.int64(expected), 0, int(antialias))
        assert actual.dtype == expected.dtype and np.mean(actual != expected) < 0.03


def check_random_cases(seeds, run_model, one_node, onnxruntime):
    for seed in seeds:
        model, feeds = make_random_case(seed, one_node)
        antialias = any(x.name == "antialias" for x in model.graph.node[0].attribute)
        try:
            assert_matches(run_model(model, feeds)[0], onnxruntime(model, feeds)[0], antialias)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {onnx.printer.to_text(model)}")
            raise


def test_random_resizes_match_onnxruntime(interpreted, one_node, onnxruntime):
    check_random_cases(range(100), interpreted, one_node, onnxruntime)


def test_compiled_random_resizes_match_onnxruntime(compiled, one_node, onnxruntime):
    check_random_cases(range(100, 105), compiled, one_node, onnxruntime)


@pytest.mark.slow
def test_many_compiled_random_resizes_match_onnxruntime(compiled, one_node, onnxruntime):
    check_random_cases(range(105, 400), compiled, one_node, onnxruntime)


@pytest.mark.parametrize(
    ("opset", "options"),
    [
        (10, {}),
        (19, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
        (19, {"nearest_mode": "round_prefer_ceil"}),
    ],
)
def test_one_program_selects_onnxruntime_pixels_at_every_size_and_scale(
    opset, options, one_node, onnxruntime
):
    operands = [np.float32([1])] if opset == 10 else [None, np.float32([1])]
    model, feeds = one_node(
        "Resize", np.float32([0]), *operands, opset=opset, symbolic=True, **options
    )
    resize = tilery.compile(model)
    for size, scale in itertools.product([4, 5, 30, 601], SCALES):
        inputs = dict(zip(feeds, [np.arange(size, dtype=np.float32), np.float32([scale])]))
        np.testing.assert_array_equal(resize(**inputs), onnxruntime(model, inputs)[0], strict=True)


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 0.999])
def test_dynamic_output_size_matches_onnxruntime(scale, one_node, onnxruntime):
    model, _ = one_node("Resize", np.float32([0]), None, [np.float32([scale])], symbolic=True)
    resize = tilery.compile(model)
    for size in (3, 10, 30, 20001, 99001):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(resize(x), onnxruntime(model, {"in0": x})[0], strict=True)


def test_crop_applies_where_the_size_is_unchanged(run, one_node):
    options = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    x, roi = np.float32([[0, 4, 8]]), np.float32([0, 0.5, 1, 1])
    (y,) = run(*one_node("Resize", x, [roi], None, [np.int64([1, 3])], **options))
    assert y.tolist() == [[4, 6, 8]]


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_nearest_grid_sample_breaks_ties_as_onnxruntime(
    padding_mode, align_corners, run, one_node, onnxruntime
):
    size = 37
    pixels = np.arange(-3 * size, 4 * size, 0.5)
    columns = 2 * pixels / (size - 1) - 1 if align_corners else (2 * pixels + 1) / size - 1
    grid = np.float32(np.stack([columns, columns[::-1]], -1))[None, None]
    options = {"mode": "nearest", "padding_mode": padding_mode, "align_corners": align_corners}
    case = one_node("GridSample", make_data((1, 1, size, size), "float32"), grid, **options)
    np.testing.assert_array_equal(run(*case)[0], onnxruntime(*case)[0])


@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align_with_inexact_scale_keeps_boundary_samples(
    opset, compiled, one_node, onnxruntime
):
    corners = np.sort(np.random.default_rng(0).integers(-6, 110, (2000, 2, 2)), 1)
    operands = make_data((1, 1, 40, 50), "float32"), np.float32(corners.reshape(-1, 4) * 1.5)
    options = {"spatial_scale": 1 / 3, "sampling_ratio": 3, "output_height": 7, "output_width": 3}
    case = one_node("RoiAlign", *operands, np.zeros(2000, np.int64), opset=opset, **options)
    assert_matches(compiled(*case)[0], onnxruntime(*case)[0])
