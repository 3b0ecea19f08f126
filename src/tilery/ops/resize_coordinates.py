"""Source coordinates of a resize, in the arithmetic of each framework.

The frameworks share their formulas but round differently. One unit in the last place selects
another pixel in nearest mode, so each subclass keeps its framework's precision and operation order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilery.arith import is_same_size, simplify_size
from tilery.base import FLOAT32, FLOAT64, INT64, DType
from tilery.ir import Expr, ExprLike, apply, const, get_constant_int, maximum, select
from tilery.ops.common import all_of, widen_dtype
from tilery.ops.elementwise import cast_scalar

_CENTERED_TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
TRANSFORMS = (
    *_CENTERED_TRANSFORMS,
    *("align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
#: "ceil_if_downsampling" is floor for a scale of at least 1, as in ONNX opset 10.
ROUNDINGS = (
    *("floor", "ceil", "round", "round_prefer_floor", "round_prefer_ceil"),
    "ceil_if_downsampling",
)


@dataclass(frozen=True)
class ResizeOptions:
    """The settings that all axes of one resize share."""

    dtype: DType
    method: str
    transform: str
    rounding: str
    antialias: bool
    input_sizes: tuple[Expr, ...]
    output_sizes: tuple[Expr, ...]


@dataclass(frozen=True)
class ResizeAxis:
    """One resized axis. This base class evaluates the formulas of the ONNX standard in float64."""

    #: Whether the arithmetic is exact enough that every integer scale only repeats elements.
    repeats_at_any_integer_scale: ClassVar[bool] = True

    options: ResizeOptions
    axis: int
    input_size: Expr
    output_size: Expr
    #: None means output_size / input_size.
    scale: ExprLike | None
    roi: tuple[ExprLike, ExprLike]

    @property
    def coordinate_dtype(self) -> DType:
        return FLOAT64

    def cast(self, value: ExprLike) -> Expr:
        return cast_scalar(value, self.coordinate_dtype)

    def unscale_length(self, length: Expr) -> Expr:
        """Convert a length in output pixels to input pixels."""
        if self.scale is None:  # Multiplying first keeps ties exact.
            return length * self.cast(self.input_size) / self.cast(maximum(self.output_size, 1))
        return length / self.cast(self.scale)

    def get_step(self) -> Expr:
        """Return the distance between adjacent output pixels, in input pixels."""
        return self.unscale_length(self.cast(1))

    def get_coordinate(self, index: Expr) -> Expr:
        """Return the input coordinate of the output pixel at `index`."""
        x, input_size, output_size = map(self.cast, (index, self.input_size, self.output_size))
        match self.options.transform:
            case "asymmetric":
                return self.unscale_length(x)
            case "tf_half_pixel_for_nn":
                return self.unscale_length(x + 0.5)
            case "align_corners":
                return self.align_corners(x)
            case "half_pixel_symmetric":
                return self.center_symmetrically(x)
            case "pytorch_half_pixel":
                return select(self.output_size > 1, self.unscale_length(x + 0.5) - 0.5, 0)
            case "tf_crop_and_resize":
                (start, end), last = map(self.cast, self.roi), input_size - 1
                coordinate = start * last + x * (end - start) * last / (output_size - 1)
                return select(self.output_size > 1, coordinate, (start + end) * last / 2)
        return self.unscale_length(x + 0.5) - 0.5

    def align_corners(self, x: Expr) -> Expr:
        return x * self.cast(self.input_size - 1) / self.cast(maximum(self.output_size - 1, 1))

    def center_symmetrically(self, x: Expr) -> Expr:
        margin = self.cast(self.input_size) - self.unscale_length(self.cast(self.output_size))
        return self.unscale_length(x + 0.5) - 0.5 + margin / 2

    def get_nearest_index(self, index: Expr) -> Expr:
        """Return the input index that nearest mode reads for `index`, before clamping."""
        return self.round_coordinate(self.get_coordinate(index)).astype(INT64)

    def round_coordinate(self, x: Expr) -> Expr:
        match self.options.rounding:
            case "round":
                return apply("nearbyint", x)
            case "round_prefer_floor":
                return apply("ceil", x - 0.5)
            case "round_prefer_ceil":
                return apply("floor", x + 0.5)
            case "ceil_if_downsampling":
                is_downsampling = self.output_size < self.input_size
                return select(is_downsampling, apply("ceil", x), apply("floor", x))
        return apply(self.options.rounding, x)

    def is_cropped(self) -> bool:
        return self.options.transform == "tf_crop_and_resize" and self.roi != (0, 1)

    def has_unit_scale(self) -> bool:
        return is_same_size(self.input_size, self.output_size) and self.scale in (None, 1)

    def is_identity(self) -> bool:
        """Return whether the axis is known at compile time to be copied unchanged."""
        is_shifted = self.is_cropped() or self.options.transform == "tf_half_pixel_for_nn"
        return self.has_unit_scale() and not is_shifted

    def get_repeat_count(self) -> int | None:
        """Return the scale if nearest mode repeats each element that many times, else None."""
        count = get_constant_int(simplify_size(self.output_size // self.input_size))
        if not count or not is_same_size(self.input_size * count, self.output_size):
            return None
        if count.bit_count() > 1 and not self.repeats_at_any_integer_scale:
            return None
        transform, rounding = self.options.transform, self.options.rounding
        if rounding.startswith("round"):
            is_repeat = transform in _CENTERED_TRANSFORMS
        else:
            is_repeat = rounding != "ceil" and transform in ("asymmetric", "tf_half_pixel_for_nn")
        return count if is_repeat and self.scale in (None, count) else None

    def can_have_size_ratio(self, ratio: int) -> bool:
        """Return whether an explicit scale other than `ratio` can produce that ratio of sizes."""
        if self.scale is None:
            return False
        return isinstance(self.scale, Expr) or ratio < self.scale < ratio + 1


class OnnxAxis(ResizeAxis):
    """The arithmetic of ONNX Runtime's CPU kernels: a float32 division by a float32 scale."""

    coordinate_dtype = FLOAT32
    #: A fraction within this distance of 0.5 counts as a tie.
    TIE_TOLERANCE = 1e-6

    def get_scale(self) -> Expr:
        if self.scale is None:
            return self.cast(maximum(self.output_size, 1)) / self.cast(self.input_size)
        return self.cast(self.scale)

    def unscale_length(self, length: Expr) -> Expr:
        return length / self.get_scale()

    def center_symmetrically(self, x: Expr) -> Expr:
        input_size, scale = self.cast(self.input_size), self.get_scale()
        offset = input_size / 2 * (1 - self.cast(self.output_size) / (scale * input_size))
        x, offset, scale = (value.astype(FLOAT64) for value in (x, offset, scale))
        return self.cast(offset + (x + 0.5) / scale - 0.5)

    def get_coordinate(self, index: Expr) -> Expr:
        coordinate = select(self.is_copied(), self.cast(index), super().get_coordinate(index))
        if self.options.antialias:  # The filter is centered on coordinate + 0.5, in float32.
            return (coordinate + 0.5).astype(FLOAT64) - 0.5
        return coordinate

    def is_copied(self) -> Expr:
        """Return whether the axis is copied: its scale is 1, or the shape is unchanged.

        With antialiasing, an unchanged size of this axis suffices. A crop always applies.
        """
        if self.scale not in (None, 1) and not self.can_have_size_ratio(1):
            return const(False)
        options = self.options
        sizes = zip(options.input_sizes, options.output_sizes)
        is_copied = self.input_size.equal(self.output_size)
        if self.scale is not None and not options.antialias:
            is_copied = all_of(a.equal(b) for a, b in sizes) | self.get_scale().equal(1)
        if self.is_cropped():
            is_copied &= self.cast(self.roi[0]).equal(0) & self.cast(self.roi[1]).equal(1)
        return is_copied

    def is_identity(self) -> bool:
        is_copied = self.has_unit_scale() or get_constant_int(simplify_size(self.is_copied())) == 1
        return is_copied and not self.is_cropped()

    def round_coordinate(self, x: Expr) -> Expr:
        if not self.options.rounding.startswith("round_prefer"):
            return super().round_coordinate(x)
        lower = apply("floor", x)
        excess, prefers_ceil = x - lower - 0.5, self.options.rounding.endswith("ceil")
        rounds_up = excess >= -self.TIE_TOLERANCE if prefers_ceil else excess > self.TIE_TOLERANCE
        return select(rounds_up, lower + 1, lower)


class TvmAxis(ResizeAxis):
    """The arithmetic of TVM's TOPI: a float32 multiplication by input_size / output_size."""

    coordinate_dtype = FLOAT32
    repeats_at_any_integer_scale = False
    #: Floor and ceil treat a coordinate within this distance of an integer as that integer.
    INTEGER_TOLERANCE = 1e-5

    def unscale_length(self, length: Expr) -> Expr:
        return length * (self.cast(self.input_size) / self.cast(self.output_size))

    def align_corners(self, x: Expr) -> Expr:
        return x * super().align_corners(self.cast(1))

    def round_coordinate(self, x: Expr) -> Expr:
        direction = {"floor": 1, "ceil": -1}.get(self.options.rounding)
        return super().round_coordinate(x + direction * self.INTEGER_TOLERANCE if direction else x)


class TorchAxis(ResizeAxis):
    """The arithmetic of PyTorch's CPU kernels: a multiplication by the reciprocal of the scale."""

    repeats_at_any_integer_scale = False
    #: Two-dimensional outputs up to this height + width use the channels-last kernels.
    MAX_SMALL_OUTPUT = 128

    @property
    def coordinate_dtype(self) -> DType:
        if self.options.dtype.is_float:
            return widen_dtype(self.options.dtype)
        return FLOAT32 if self.options.method == "nearest" else FLOAT64

    def get_step(self, dtype: DType | None = None) -> Expr:
        dtype = dtype or self.coordinate_dtype
        if self.options.transform == "align_corners":
            gap_count = self.output_size - 1
            step = (self.input_size - 1).astype(dtype) / gap_count.astype(dtype)
            return select(gap_count > 0, step, 0)
        if self.scale is None:
            return self.input_size.astype(dtype) / maximum(self.output_size, 1).astype(dtype)
        return (1 / cast_scalar(self.scale, FLOAT64)).astype(dtype)

    def get_coordinate(self, index: Expr) -> Expr:
        step, x = self.get_step(), self.cast(index)
        if self.options.antialias:
            coordinate = (step * (x + 0.5)).astype(FLOAT64) - 0.5
        elif self.options.transform in ("align_corners", "asymmetric"):
            coordinate = step * x
        else:
            # All kernels but the generic linear one round once, through a fused multiply-add.
            coordinate = self.cast(step.astype(FLOAT64) * (x + 0.5).astype(FLOAT64) - 0.5)
            if self.options.method == "linear":
                unfused = step * (x + 0.5) - 0.5
                coordinate = select(self.uses_channels_last_kernel(), coordinate, unfused)
        if self.copies_unchanged_size() and self.can_have_size_ratio(1):
            is_copied = self.input_size.equal(self.output_size)
            return select(is_copied, index.astype(coordinate.dtype), coordinate)
        return coordinate

    def copies_unchanged_size(self) -> bool:
        """Return whether the kernel ignores the scale of an axis whose size does not change."""
        options = self.options
        if options.method == "nearest":
            return False
        return options.method == "linear" or options.antialias or not options.dtype.is_float

    def is_identity(self) -> bool:
        is_copied = self.copies_unchanged_size() and is_same_size(self.input_size, self.output_size)
        return is_copied or self.has_unit_scale()

    def uses_channels_last_kernel(self) -> Expr:
        sizes = self.options.output_sizes
        return const(False) if len(sizes) != 2 else sizes[0] + sizes[1] <= self.MAX_SMALL_OUTPUT

    def get_nearest_index(self, index: Expr) -> Expr:
        """Return the index for "nearest" (asymmetric) or "nearest-exact" (half_pixel).

        The channels-last kernel rounds differently from the generic one. For "nearest" it also
        ignores the scale where the size stays or doubles.
        """
        offset = 0.0 if self.options.transform == "asymmetric" else 0.5
        generic = self.get_coordinate(index).astype(FLOAT64) + offset
        x = index.astype(FLOAT64) if offset else index.astype(FLOAT32).astype(FLOAT64)
        channels_last = (x + offset) * self.get_step(FLOAT32).astype(FLOAT64)
        generic, channels_last = (v.astype(FLOAT32).astype(INT64) for v in (generic, channels_last))
        for ratio in (1, 2):
            if not offset and self.can_have_size_ratio(ratio):
                has_ratio = self.output_size.equal(self.input_size * ratio)
                channels_last = select(has_ratio, index // ratio, channels_last)
        return select(self.uses_channels_last_kernel(), channels_last, generic)


class TorchChannelsLastAxis(TorchAxis):
    """PyTorch's arithmetic for a channels-last input with more than three channels."""

    def uses_channels_last_kernel(self) -> Expr:
        return const(True)


CONVENTIONS: dict[str, type[ResizeAxis]] = {
    "exact": ResizeAxis,
    "onnx": OnnxAxis,
    "tvm": TvmAxis,
    "torch": TorchAxis,
    "torch_channels_last": TorchChannelsLastAxis,
}
