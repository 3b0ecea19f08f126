"""Resizing and sampling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilery.base import FLOAT32, FLOAT64, INT64
from tilery.frontends.common import count_elements, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.layers import get_conv_attrs, reshape_to_channels
from tilery.frontends.onnx.converters.shapes import Ints
from tilery.graph import Operand
from tilery.ir import Expr, ExprLike, Var, apply, find, get_constant_int
from tilery.ops.common import check, check_choice, normalize_axes
from tilery.ops.elementwise import cast_scalar
from tilery.tensor.evaluate import evaluate


def _fold_constant(value: Expr) -> Any:
    return value if find(value, Var) else evaluate(value, {}).item()


def _scale_sizes(g: Graph, sizes: Sequence[Expr], scales: Sequence[ExprLike]) -> list[Expr]:
    """Return floor(size * scale) for each axis, multiplying in float32 as ONNX Runtime does.

    An integer or power-of-two scale multiplies exactly, so the size stays an integer expression.
    """
    results = []
    for size, scale in zip(sizes, scales, strict=True):
        if not isinstance(scale, Expr):
            check(0 < scale < np.inf, f"scales must be positive, not {scale}.")
            numerator, denominator = scale.as_integer_ratio()
            is_exact = min(numerator, denominator) == 1 and 2**-32 < scale < 2**32
            if is_exact and get_constant_int(size) is None:
                results.append(size * numerator // denominator)
                continue
        scaled = size.astype(FLOAT32) * cast_scalar(scale, FLOAT32)
        results += g.bind_sizes([_fold_constant(scaled.astype(INT64))])
    return results


def _drop_if_empty(x: Operand | None) -> Operand | None:
    """Return None for an empty tensor, which represents an omitted input."""
    return None if x is None or count_elements(x) == 0 else x


@converter("Upsample")
def convert_upsample(
    g: Graph,
    x: Operand,
    scales_input: Operand | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Operand:
    factors = scales if scales_input is None else g.get_elements(scales_input)
    check(len(factors) == get_rank(x), f"Got {len(factors)} scales for rank {get_rank(x)}.")
    return g.call(
        "resize",
        x,
        axes=list(range(get_rank(x))),
        size=_scale_sizes(g, get_shape(x), factors),
        scales=factors,
        method=mode.replace("bilinear", "linear"),
        coordinate_transformation_mode="asymmetric",
        rounding_method="ceil_if_downsampling",
        convention="onnx",
    )


@converter("Resize")
def convert_resize(
    g: Graph,
    x: Operand,
    roi: Operand | None = None,
    scales: Operand | None = None,
    sizes: Operand | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Operand:
    if g.opset < 11:
        return convert_upsample(g, x, roi, mode=mode)
    check_choice(mode, ("nearest", "linear", "cubic"), "mode")
    policy = keep_aspect_ratio_policy
    check_choice(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    axes, scales, sizes = (
        normalize_axes(axes, get_rank(x)),
        _drop_if_empty(scales),
        _drop_if_empty(sizes),
    )
    check((scales is None) != (sizes is None), "Exactly one of scales and sizes must be set.")
    input_sizes = [get_shape(x)[axis] for axis in axes]
    factors = g.get_elements(scales) if scales else None
    output_sizes = g.get_sizes(sizes) if sizes else _scale_sizes(g, input_sizes, factors or [])
    if sizes and policy != "stretch":
        ratios = (a.astype(FLOAT32) / b for a, b in zip(output_sizes, input_sizes, strict=True))
        ratio = reduce(lambda a, b: apply("min" if policy == "not_larger" else "max", a, b), ratios)
        factors = [_fold_constant(ratio)] * len(axes)
        scaled = [(ratio * size).astype(FLOAT64) + 0.5 for size in input_sizes]
        output_sizes = g.bind_sizes([_fold_constant(size.astype(INT64)) for size in scaled])
    is_crop = coordinate_transformation_mode == "tf_crop_and_resize"
    return g.call(
        "resize",
        x,
        axes=axes,
        size=output_sizes,
        scales=factors,
        roi=g.get_elements(roi) if is_crop and roi else None,
        method=mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        rounding_method=nearest_mode,
        cubic_alpha=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias),
        extrapolation_value=extrapolation_value,
        convention="onnx",
    )


@converter("GridSample")
def convert_grid_sample(
    g: Graph,
    x: Operand,
    grid: Operand,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Operand:
    method = f"bi{mode}" if mode in ("linear", "cubic") else mode
    attrs = {"method": method, "padding_mode": padding_mode, "align_corners": bool(align_corners)}
    return g.call("image.grid_sample", x, grid, round_before_padding=mode == "nearest", **attrs)


@converter("RoiAlign")
def convert_roi_align(
    g: Graph,
    *operands: Operand,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Operand:
    transform = coordinate_transformation_mode
    check_choice(transform, ("half_pixel", "output_half_pixel"), "coordinate_transformation_mode")
    return g.call(
        "vision.align_boxes",
        *operands,
        pooled_size=(output_height, output_width),
        spatial_scale=spatial_scale,
        sample_ratio=sampling_ratio,
        aligned=g.opset >= 16 and transform == "half_pixel",
        mode=mode,
    )


@converter("MaxRoiPool")
def convert_max_roi_pool(
    g: Graph, x: Operand, rois: Operand, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Operand:
    return g.call("vision.roi_pool", x, rois, pooled_size=pooled_shape, spatial_scale=spatial_scale)


@converter("DeformConv")
def convert_deform_conv(
    g: Graph,
    x: Operand,
    w: Operand,
    offset: Operand,
    b: Operand | None = None,
    mask: Operand | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Operand:
    attrs = get_conv_attrs(x, w, **window) | {"groups": group, "offset_groups": offset_group}
    y = g.call("deform_conv", x, w, offset, mask, **attrs)
    return y if b is None else g.call("add", y, reshape_to_channels(g, b, y))


@converter("Col2Im")
def convert_col2im(
    g: Graph,
    x: Operand,
    image_shape: Operand,
    block_shape: Operand,
    *,
    dilations: Ints = (1,),
    pads: Ints = (0,),
    strides: Ints = (1,),
) -> Operand:
    sizes = {"size": g.get_sizes(image_shape), "kernel": g.get_sizes(block_shape)}
    return g.call("col2im", x, strides=strides, padding=pads, dilation=dilations, **sizes)
