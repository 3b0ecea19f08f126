"""Resizing, one axis at a time, through small tables of source indices and weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilery.arith import simplify_size
from tilery.base import FLOAT32, FLOAT64, INT32, INT64, DType
from tilery.graph import operator
from tilery.ir import (
    Expr,
    ExprLike,
    Var,
    apply,
    const,
    find,
    get_constant_int,
    maximum,
    minimum,
    select,
)
from tilery.ops.common import (
    Sizes,
    all_of,
    check,
    check_choice,
    normalize_axes,
    replace_axes,
    replace_axis,
    widen_dtype,
)
from tilery.ops.elementwise import astype, cast_scalar, clamp
from tilery.ops.movement import check_sizes, make_view
from tilery.ops.resize_coordinates import (
    CONVENTIONS,
    ROUNDINGS,
    TRANSFORMS,
    ResizeAxis,
    ResizeOptions,
)
from tilery.ops.window import convert_layout
from tilery.tensor.compute import Index, Tensor, compute, materialize, reduce, require
from tilery.tensor.evaluate import evaluate

#: The fraction bits of fixed-point weights: in ONNX Runtime always, and in PyTorch at most.
_MAX_WEIGHT_BITS = 22
#: The fraction bits of a coordinate in ONNX Runtime's 8-bit NHWC bilinear kernel.
_NHWC_COORDINATE_BITS = 10


def get_linear_weight(distance: Expr) -> Expr:
    return maximum(1 - apply("abs", distance), 0)


def get_cubic_weight(distance: Expr, a: float) -> Expr:
    """Evaluate Keys' cubic convolution kernel with coefficient `a`."""
    t = apply("abs", distance)
    near, far = (t * (a + 2) - (a + 3)) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a
    return select(t <= 1, near, select(t < 2, far, 0))


def _get_lanczos_weight(distance: Expr) -> Expr:
    angle = distance * math.pi
    weight = apply("sin", angle) * apply("sin", angle / 3) * 3 / (angle * angle)
    return select(distance.equal(0), 1, select(apply("abs", distance) < 3, weight, 0))


@dataclass(frozen=True)
class _Filter:
    """An interpolation kernel that is zero from `radius` on."""

    get_weight: Callable[[Expr], Expr]
    radius: int
    exclude_outside: bool


@dataclass(frozen=True)
class _Taps:
    """The input pixels of each output pixel of one axis, as tables of [tap, output index]."""

    axis: ResizeAxis
    #: Not clamped to the input.
    indices: Tensor
    weights: Tensor


def _build_taps(axis: ResizeAxis, kernel: _Filter) -> _Taps:
    """Compute float64 weights. Antialiasing widens `kernel` by as much as the axis shrinks."""
    antialias = axis.options.antialias
    width = maximum(axis.get_step().astype(FLOAT64), 1) if antialias else const(1, FLOAT64)
    support = apply("ceil", width * kernel.radius).astype(INT64)
    if not find(support, Var):
        support = const(evaluate(support, {}).item())
    shape = [support * 2, axis.output_size]

    def get_coordinate(i: Index) -> Expr:
        return axis.get_coordinate(i[1]).astype(FLOAT64)

    def get_index(i: Index) -> Expr:
        return apply("floor", get_coordinate(i)).astype(INT64) + 1 - support + i[0]

    def get_weight(i: Index) -> Expr:
        index = get_index(i)
        weight = kernel.get_weight((index.astype(FLOAT64) - get_coordinate(i)) / width)
        is_inside = (index >= 0) & (index < axis.input_size)
        return select(is_inside, weight, 0) if kernel.exclude_outside else weight

    raw = weights = compute(shape, get_weight)
    if antialias or kernel.exclude_outside:
        norm = reduce("add", shape[1:], shape[:1], lambda i, k: raw[k + i])
        weights = compute(shape, lambda i: raw[i] / select(norm[i[1]].equal(0), 1, norm[i[1]]))
    return _Taps(axis, compute(shape, get_index), weights)


def _apply_taps(data: Tensor, taps: _Taps, weights: Tensor) -> Tensor:
    """Return the weighted sums along one axis, in the dtype of `weights`."""
    axis, data, weights = taps.axis, materialize(data), materialize(weights)
    last = axis.input_size - 1
    indices = materialize(compute(weights.shape, lambda i: clamp(taps.indices[i], 0, last)))

    def get_term(i: Index, tap: ExprLike) -> Expr:
        value = data[replace_axis(i, axis.axis, indices[tap, i[axis.axis]])]
        return value.astype(weights.dtype) * weights[tap, i[axis.axis]]

    shape = replace_axis(data.shape, axis.axis, axis.output_size)
    tap_count = get_constant_int(weights.shape[0])
    if axis.options.antialias or tap_count is None:
        return reduce("add", shape, weights.shape[:1], lambda i, k: get_term(i, k[0]))
    return compute(shape, lambda i: _add_all([get_term(i, tap) for tap in range(tap_count)]))


def _add_all(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


def _resize_nearest(data: Tensor, axes: Sequence[ResizeAxis]) -> Tensor:
    def build_lookup(axis: ResizeAxis) -> Callable[[Expr], Expr]:
        if count := axis.get_repeat_count():
            return lambda index: index // count
        last = axis.input_size - 1
        table = compute([axis.output_size], lambda i: clamp(axis.get_nearest_index(i[0]), 0, last))
        return materialize(table).__getitem__

    lookups = {axis.axis: build_lookup(axis) for axis in axes}
    shape = replace_axes(data.shape, lookups, [axis.output_size for axis in axes])
    return make_view(
        data, shape, lambda i: replace_axes(i, lookups, [lookups[a](i[a]) for a in lookups])
    )


def _resize_in_floats(
    data: Tensor, axes: Sequence[ResizeAxis], kernel: _Filter, dtype: DType
) -> Tensor:
    """Interpolate along each of `axes` in that order, and return a tensor of `dtype`."""
    result = astype(data, dtype=dtype)
    for axis in axes:
        taps = _build_taps(axis, kernel)
        result = _apply_taps(result, taps, astype(taps.weights, dtype=dtype))
    return result


def _resize_in_fixed_point(
    data: Tensor, axis: ResizeAxis, kernel: _Filter, has_int16_weights: bool
) -> Tensor:
    """Interpolate integers along one axis with fixed-point weights, then round and saturate."""
    taps = _build_taps(axis, kernel)
    indices, weights, shape = taps.indices, materialize(taps.weights), taps.weights.shape

    def get_edge_term(i: Index, k: Index) -> Expr:
        index = clamp(indices[k[0], i[1]], 0, axis.input_size - 1)
        return select(index.equal(indices[i]), weights[k[0], i[1]], 0)

    # The weights of taps outside the input are added to the edge pixel's before rounding.
    merged = weights if kernel.exclude_outside else reduce("add", shape, shape[:1], get_edge_term)
    accumulator = INT32 if data.dtype.bits == 8 else INT64
    bits = compute((), lambda _: const(_MAX_WEIGHT_BITS, accumulator))
    if has_int16_weights:
        largest = reduce("max", (), shape, lambda _, k: merged[k])

        def fits_int16(_: Index, k: Index) -> Expr:
            return (largest[()] * (2 << k[0]).astype(FLOAT64) + 0.5 < 2**15).astype(accumulator)

        bits = reduce("add", (), [_MAX_WEIGHT_BITS], fits_int16)

    def quantize_weight(i: Index) -> Expr:
        weight = merged[i] * (1 << bits[()]).astype(FLOAT64)
        return select(weight < 0, weight - 0.5, weight + 0.5).astype(accumulator)

    result = _apply_taps(data, taps, compute(shape, quantize_weight))

    def round_sum(i: Index) -> Expr:
        rounded = (result[i] + (1 << bits[()] - 1)) >> bits[()]
        return clamp(rounded, *data.dtype.limits).astype(data.dtype)

    return compute(result.shape, round_sum)


def _resize_linear_truncating(data: Tensor, axes: Sequence[ResizeAxis]) -> Tensor:
    """Interpolate integers as ONNX Runtime does: sum over all corners in float32, and truncate.

    Truncation exposes the last bit of the sum, so the order of operations is ONNX Runtime's too.
    """
    resized = {axis.axis: axis for axis in axes if not axis.is_identity()}
    is_nhwc = data.ndim == 4 and 1 in resized and resized.keys() <= {1, 2}
    image_axes = (1, 2) if is_nhwc else range(data.ndim)[-(2 + data.ndim % 2) :]
    is_fixed_point = is_nhwc and data.dtype.bits == 8
    dtype = FLOAT64 if is_fixed_point else FLOAT32

    def build_tables(axis: int) -> tuple[Tensor, Tensor]:
        last = data.shape[axis] - 1

        def get_tap(i: Index) -> tuple[Expr, Expr]:
            x = resized[axis].get_coordinate(i[1]) if axis in resized else i[1].astype(FLOAT32)
            x = clamp(x, 0, last.astype(FLOAT32)).astype(dtype)
            if is_fixed_point:
                x = apply("floor", x * 2**_NHWC_COORDINATE_BITS) / 2**_NHWC_COORDINATE_BITS
            lower = clamp(x.astype(INT64), 0, last)
            weight = apply("abs", x - (lower + 1 - i[0]).astype(dtype))
            if axis in image_axes:
                weight = select(lower.equal(last), 0.5, weight)
            return minimum(lower + i[0], last), weight

        table_shape = [const(2), shape[axis]]
        indices = materialize(compute(table_shape, lambda i: get_tap(i)[0]))
        return indices, materialize(compute(table_shape, lambda i: get_tap(i)[1]))

    shape = replace_axes(data.shape, resized, [axis.output_size for axis in resized.values()])
    order, source = sorted({*resized, *image_axes}), materialize(data)
    tables = list(map(build_tables, order))

    def get_term(i: Index, corner: tuple[int, ...]) -> Expr:
        keys = [(tap, i[axis]) for tap, axis in zip(corner, order)]
        point = replace_axes(i, order, [indices[key] for (indices, _), key in zip(tables, keys)])
        value = source[point]
        factors = [weights[key] for (_, weights), key in zip(tables, keys)]
        return functools.reduce(Expr.__mul__, reversed(factors)) * value.astype(dtype)

    corners = list(itertools.product((0, 1), repeat=len(order)))
    result = compute(shape, lambda i: _add_all([get_term(i, corner) for corner in corners]))
    return astype(result, dtype=data.dtype)


def _interpolate_axes(
    data: Tensor, axes: Sequence[ResizeAxis], kernel: _Filter, convention: str
) -> Tensor:
    dtype, options = data.dtype, axes[0].options
    innermost_first = sorted(axes, key=lambda axis: -axis.axis)
    if dtype.is_float:
        # The innermost axis needs gathers, so it is resized while the tensor is smallest.
        decreases = (simplify_size(axis.input_size - axis.output_size) for axis in axes)
        shrinks = any(get_constant_int(decrease, 0) > 0 for decrease in decreases)
        order = innermost_first[::-1] if shrinks else innermost_first
        return astype(_resize_in_floats(data, order, kernel, widen_dtype(dtype)), dtype=dtype)
    if convention == "tvm":
        return astype(_resize_in_floats(data, innermost_first, kernel, FLOAT32), dtype=dtype)
    if convention != "exact" and dtype.is_integer and dtype.bits <= 32:
        if convention != "onnx" or options.antialias:
            for axis in innermost_first:
                data = _resize_in_fixed_point(data, axis, kernel, convention != "onnx")
            return data
        if options.method == "linear" and data.ndim <= 5:
            return _resize_linear_truncating(data, axes)
    result = _resize_in_floats(data, innermost_first, kernel, FLOAT64)
    return compute(result.shape, lambda i: apply("nearbyint", result[i]).astype(dtype))


@operator("resize")
def resize(
    data: Tensor,
    *,
    axes: Sequence[int],
    size: Sizes,
    scales: Sequence[ExprLike | None] | None = None,
    roi: Sequence[ExprLike] | None = None,
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "round_prefer_floor",
    cubic_alpha: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    extrapolation_value: float = 0.0,
    convention: str = "exact",
) -> Tensor:
    """Resize `axes` to `size`, with the attributes of ONNX's Resize.

    Coordinates follow `scales`, or else the ratios of the sizes. `roi` holds all starts, then all
    ends. `convention` names the framework whose rounding of coordinates and integers applies.
    """
    kernels = {
        "linear": _Filter(get_linear_weight, 1, exclude_outside),
        "cubic": _Filter(functools.partial(get_cubic_weight, a=cubic_alpha), 2, exclude_outside),
        "lanczos": _Filter(_get_lanczos_weight, 3, exclude_outside),
    }
    transform = coordinate_transformation_mode
    check_choice(method, ("nearest", *kernels), "method")
    check_choice(transform, TRANSFORMS, "coordinate_transformation_mode")
    check_choice(rounding_method, ROUNDINGS, "rounding_method")
    check_choice(convention, CONVENTIONS, "convention")
    axes, count = normalize_axes(axes, data.ndim), len(axes)
    scales, roi = scales or [None] * count, roi or [0] * count + [1] * count
    check(
        count == len(size) == len(scales) == len(roi) / 2,
        f"{count} axes need {count} sizes, {count} scales and {2 * count} roi values, "
        f"but got {len(size)}, {len(scales)} and {len(roi)}.",
    )
    sizes = tuple(data.shape[axis] for axis in axes), check_sizes(size)
    options = ResizeOptions(data.dtype, method, transform, rounding_method, antialias, *sizes)
    make_axis = functools.partial(CONVENTIONS[convention], options)
    all_axes = map(make_axis, axes, *sizes, scales, zip(roi, roi[count:]))
    if not (resized := [axis for axis in all_axes if not axis.is_identity()]):
        return data
    for axis in resized:
        require((axis.input_size > 0) | axis.output_size.equal(0), "An empty axis cannot grow.")
    if method == "nearest":
        result = _resize_nearest(data, resized)
    else:
        result = _interpolate_axes(data, resized, kernels[method], convention)
    if transform != "tf_crop_and_resize":
        return result

    def get_element(i: Index) -> Expr:
        bounds = [(axis.get_coordinate(i[axis.axis]), axis.input_size - 1) for axis in resized]
        is_inside = all_of((x >= 0) & (x <= last) for x, last in bounds)
        return select(is_inside, result[i], cast_scalar(extrapolation_value, data.dtype))

    return compute(result.shape, get_element)


def _register_relax_resize(rank: int, default_layout: str) -> None:
    @operator(f"image.resize{rank}d")
    def define_operator(
        data: Tensor,
        *,
        size: ExprLike | Sizes,
        roi: Sequence[float] | None = None,
        layout: str = default_layout,
        method: str = "linear",
        coordinate_transformation_mode: str = "half_pixel",
        rounding_method: str = "round",
        cubic_alpha: float = -0.75,
        cubic_exclude: int = 0,
        extrapolation_value: float = 0.0,
        out_dtype: str | None = None,
        convention: str = "exact",
    ) -> Tensor:
        result = resize(
            convert_layout(astype(data, dtype=out_dtype or data.dtype), layout, default_layout),
            axes=range(2, 2 + rank),
            size=size if isinstance(size, Sequence) else [size] * rank,
            roi=roi,
            method=method.removesuffix("_neighbor"),
            coordinate_transformation_mode=coordinate_transformation_mode,
            rounding_method=rounding_method or "floor",
            cubic_alpha=cubic_alpha,
            exclude_outside=bool(cubic_exclude) and method == "cubic",
            extrapolation_value=extrapolation_value,
            convention=convention,
        )
        return convert_layout(result, default_layout, layout)


_register_relax_resize(2, "NCHW")
_register_relax_resize(3, "NCDHW")
