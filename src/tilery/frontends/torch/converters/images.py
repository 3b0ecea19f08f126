"""Resizing and sampling images."""

from __future__ import annotations

from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Operand


def _get_scales(rank: int, options: tuple[Any, ...]) -> list[Any]:
    """Return one scale or None per axis. Overloads take a list, or one argument per axis."""
    scales = options[0] if isinstance(options[0], list | tuple) else options
    scales = [None if isinstance(x, int | float) and x <= 0 else x for x in scales]
    return [*scales, *[None] * rank][:rank]


def _get_convention(g: Context) -> str:
    """Return the resize convention: PyTorch's kernel depends on the layout of the input."""
    example = g.node.args[0].meta["val"]  # type: ignore[union-attr]
    if example.ndim < 4 or statically_known_true(example.shape[1] <= 3):
        return "torch"
    expected_stride = 1
    for axis in (1, *range(example.ndim - 1, 1, -1), 0):
        size, stride = example.shape[axis], example.stride(axis)
        if not statically_known_true((size == 1) | (stride == expected_stride)):
            return "torch"
        expected_stride *= size
    return "torch_channels_last"


def _emit_resize(g: Context, x: Operand, rank: int, transform: str, **attrs: Any) -> Operand:
    attrs |= {"coordinate_transformation_mode": transform, "convention": _get_convention(g)}
    return g("resize", x, axes=[*range(-rank, 0)], size=g.shape[-rank:], **attrs)


def _register_nearest(name: str, rank: int, transform: str, rounding: str) -> None:
    @converter(name)
    def convert_nearest(g: Context, x: Operand, size: Any, *options: Any) -> Operand:
        attrs = {"method": "nearest", "rounding_method": rounding}
        return _emit_resize(g, x, rank, transform, scales=_get_scales(rank, options), **attrs)


def _register_interpolation(name: str, rank: int, method: str, antialias: bool = False) -> None:
    attrs = {"method": method, "antialias": antialias, "exclude_outside": antialias}
    attrs["cubic_alpha"] = -0.5 if antialias else -0.75

    @converter(name)
    def convert_interpolation(
        g: Context, x: Operand, size: Any, align_corners: bool, *options: Any
    ) -> Operand:
        if align_corners:
            return _emit_resize(g, x, rank, "align_corners", scales=None, **attrs)
        return _emit_resize(g, x, rank, "half_pixel", scales=_get_scales(rank, options), **attrs)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_nearest(f"upsample_nearest{_rank}d", _rank, "asymmetric", "floor")
    _register_nearest(f"_upsample_nearest_exact{_rank}d", _rank, "half_pixel", "round_prefer_ceil")
    _register_interpolation(f"upsample_{_linear}{_rank}d", _rank, "linear")
_register_interpolation("upsample_bicubic2d", 2, "cubic")
_register_interpolation("_upsample_bilinear2d_aa", 2, "linear", antialias=True)
_register_interpolation("_upsample_bicubic2d_aa", 2, "cubic", antialias=True)
_register_interpolation("_upsample_lanczos2d_aa", 2, "lanczos", antialias=True)


@converter("grid_sampler grid_sampler_2d grid_sampler_3d")
def convert_grid_sampler(
    g: Context, x: Operand, grid: Operand, mode: int, padding: int, align_corners: bool
) -> Operand:
    attrs = {"align_corners": align_corners, "method": ("bilinear", "nearest", "bicubic")[mode]}
    padding_mode = ("zeros", "border", "reflection")[padding]
    return g("image.grid_sample", x, grid, padding_mode=padding_mode, **attrs)
