"""`grid_sample` on 16-bit floats, with the rounding of PyTorch's CPU kernels.

Those kernels round after every operation, so they select other pixels than float32 arithmetic does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilery.base import INT64
from tilery.frontends.common import get_shape
from tilery.frontends.torch.converters.images import convert_grid_sampler
from tilery.frontends.torch.converters.movement import select_index
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Operand
from tilery.ir import Expr

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
#: Keys' kernel for a = -0.75, highest power first, at distances in [0, 1] and in [1, 2].
_INNER_CUBIC, _OUTER_CUBIC = (1.25, -2.25, 0, 1), (-0.75, 3.75, -6, 3)


class _Tap(NamedTuple):
    """An index along one spatial axis, which may be out of range, and its weight."""

    index_tensor: Operand
    weight: Any


class _Sampler:
    def __init__(self, g: Context, image: Operand, padding: int, align_corners: bool) -> None:
        self.g, self.image, self.padding, self.align_corners = g, image, padding, align_corners

    def call_op(self, op: str, *operands: Any) -> Operand:
        """Call `op` in the result's dtype."""
        return self.g(op, *(self.g.to_tensor(x, self.g.dtype) for x in operands))

    def sum_terms(self, terms: Iterable[Operand]) -> Operand:
        return functools.reduce(functools.partial(self.call_op, "add"), terms)

    def pad_coordinate(self, coordinate: Operand, size: Expr) -> Operand:
        apply = self.call_op
        if self.padding == _REFLECTION:
            low, period = (0, (size - 1) * 2) if self.align_corners else (-0.5, size * 2)
            distance = apply("abs", apply("subtract", coordinate, low))
            period_count = apply("trunc", apply("divide", distance, apply("maximum", period, 1)))
            phase = apply("subtract", distance, apply("multiply", period_count, period))
            reflected = apply("minimum", phase, apply("subtract", period, phase))
            coordinate = apply("add", reflected, low)
        if self.padding == _ZEROS:
            return coordinate
        return apply("minimum", apply("maximum", coordinate, 0), size - 1)

    def compute_taps(self, unit: Operand, size: Expr, mode: int) -> list[_Tap]:
        """Return the taps for coordinates `unit`, which run from -1 to 1 over `size` pixels."""
        g, apply = self.g, self.call_op
        half_extent = apply("multiply", size - int(self.align_corners), 0.5)
        coordinate = apply("multiply", apply("add", unit, 1), half_extent)
        coordinate = coordinate if self.align_corners else apply("subtract", coordinate, 0.5)
        if mode != _BICUBIC:
            coordinate = self.pad_coordinate(coordinate, size)
        if mode == _NEAREST:
            return [_Tap(g.to_tensor(apply("round", coordinate), INT64), 1)]
        floor = apply("floor", coordinate)
        fraction = apply("subtract", coordinate, floor)
        if mode == _BILINEAR:
            first = g.to_tensor(floor, INT64)
            second = g("add", first, g.to_tensor(1, INT64))
            return [_Tap(first, apply("subtract", 1, fraction)), _Tap(second, fraction)]
        taps = []
        for offset in (-1, 0, 1, 2):
            distance = apply("abs", apply("subtract", fraction, offset))
            weight: Any
            weight, *coefficients = _INNER_CUBIC if offset in (0, 1) else _OUTER_CUBIC
            for coefficient in coefficients:
                weight = apply("add", apply("multiply", weight, distance), coefficient)
            index = self.pad_coordinate(apply("add", floor, offset), size)
            taps.append(_Tap(g.to_tensor(index, INT64), weight))
        return taps

    def gather_pixels(self, taps: Sequence[_Tap]) -> Operand:
        """Return the pixels at one tap for each spatial axis, and 0 outside the image."""
        g, shape = self.g, get_shape(self.image)
        indices: list[Operand] = [
            g("expand_dims", g("arange", start=shape[axis]), axis=[*range(1, len(shape) - axis)])
            for axis in (0, 1)
        ]
        masks = []
        for tap, size in zip(taps, shape[2:], strict=True):
            indices.append(g("clip", tap.index_tensor, min=0, max=size - 1))
            masks.append(g("equal", indices[-1], tap.index_tensor))
        is_inside = functools.reduce(functools.partial(g, "logical_and"), masks)
        pixels = g("index_tensor", self.image, indices)
        return g("where", is_inside, pixels, g.to_tensor(0, g.dtype))

    def interpolate_jointly(self, taps_by_axis: Sequence[list[_Tap]]) -> Operand:
        """Sum the pixels, each times the product of its taps' weights."""
        multiply = functools.partial(self.call_op, "multiply")
        return self.sum_terms(
            functools.reduce(multiply, [*(t.weight for t in taps[::-1]), self.gather_pixels(taps)])
            for taps in itertools.product(*taps_by_axis)
        )

    def interpolate_by_axis(self, taps_by_axis: Sequence[list[_Tap]], *outer: _Tap) -> Operand:
        """Interpolate along the last axis first. `outer` has a tap for each enclosing axis."""
        if not taps_by_axis:
            return self.gather_pixels(outer)
        taps, *inner = taps_by_axis
        return self.sum_terms(
            self.call_op("multiply", tap.weight, self.interpolate_by_axis(inner, *outer, tap))
            for tap in taps
        )


@converter("grid_sampler.default grid_sampler_2d.default grid_sampler_3d.default")
def convert_grid_sample(
    g: Context, x: Operand, grid: Operand, mode: int, padding: int, align_corners: bool
) -> Operand:
    is_tricubic = mode == _BICUBIC and len(g.shape) == 5  # That kernel computes in float32.
    if g.dtype.bits > 16 or g.example.device.type != "cpu" or is_tricubic:
        return convert_grid_sampler(g, x, grid, mode, padding, align_corners)
    sampler, grid = _Sampler(g, x, padding, align_corners), g("expand_dims", grid, axis=1)
    taps_by_axis = [
        sampler.compute_taps(select_index(g, grid, -1, -1 - axis), size, mode)
        for axis, size in enumerate(get_shape(x)[2:])
    ]
    if mode == _BICUBIC:
        return sampler.interpolate_by_axis(taps_by_axis)
    return sampler.interpolate_jointly(taps_by_axis)
