"""Calls whose meaning in TVM differs from that of the registered operator of the same name.

The registered operators also serve ONNX and PyTorch. Each translator here expresses TVM's meaning
through them, so that the graph IR and its printed form have only one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tilery.arith import product
from tilery.graph import Operand, Value, get_tensor_type
from tilery.ir import Expr, get_constant_int


class Emit(Protocol):
    def __call__(self, op: str, /, *args: Any, **attrs: Any) -> Value:
        """Bind a call of the registered operator `op`."""


def _translate_clip(emit: Emit, x: Operand, *, min: Any, max: Any) -> Value:
    """Apply `max` first, as TVM does, so that `min` takes precedence if `min > max`."""
    if isinstance(min, Expr) or isinstance(max, Expr):
        lowest, highest = get_tensor_type(x).dtype.limits
        return emit("clip", emit("clip", x, min=lowest, max=max), min=min, max=highest)
    return emit("clip", x, min=min, max=min if min > max else max)


def _translate_reshape(emit: Emit, x: Operand, *, shape: Sequence[Any]) -> Value:
    """Replace a 0 with the same dimension of `x`, unless an empty `x` requires the 0."""
    sizes = get_tensor_type(x).shape
    copied = [
        sizes[axis] if get_constant_int(size) == 0 and axis < len(sizes) else size
        for axis, size in enumerate(shape)
    ]
    keeps_zeros = 0 in map(get_constant_int, sizes) and 0 not in map(get_constant_int, copied)
    return emit("reshape", x, shape=shape if keeps_zeros and -1 not in shape else copied)


def _translate_mean(emit: Emit, x: Operand, **attrs: Any) -> Value:
    """Sum integers in their own dtype, which may wrap, and then divide, as TVM does."""
    dtype, shape = get_tensor_type(x).dtype, get_tensor_type(x).shape
    if not dtype.is_integer or dtype.bits == 64:
        return emit("mean", x, **attrs)
    summed, axis = emit("astype", emit("sum", x, **attrs), dtype="int64"), attrs["axis"]
    axes = range(len(shape)) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    count = emit("sizes_to_tensor", sizes=[product(shape[a] for a in axes)], shape=())
    return emit("astype", emit("divide", summed, count), dtype=str(dtype))


def _translate_squeeze(emit: Emit, x: Operand, *, axis: Any) -> Value:
    """Skip a listed axis whose size is known not to be 1, as TVM does."""
    if axis is not None:
        shape = get_tensor_type(x).shape
        axes = range(-len(shape), len(shape))
        skipped = {a for a in axes if get_constant_int(shape[a]) not in (1, None)}
        axis = [a for a in (axis if isinstance(axis, Sequence) else [axis]) if a not in skipped]
    return emit("squeeze", x, axis=axis)


def _translate_topk(emit: Emit, data: Operand, *, k: Any, axis: int, **attrs: Any) -> Value:
    """Select the whole axis if `k` is below 1, as TVM does."""
    shape = get_tensor_type(data).shape
    if isinstance(k, int) and k < 1 and -len(shape) <= axis < len(shape):
        k = shape[axis]
    return emit("topk", data, k=k, axis=axis, **attrs)


def _translate_grid_sample(emit: Emit, data: Operand, grid: Operand, **attrs: Any) -> Value:
    """Read `grid` as [batch, rank, *points], as TVM does despite its documentation."""
    shape = get_tensor_type(grid).shape
    if len(shape) > 2 and get_constant_int(shape[1]) == len(shape) - 2:
        grid = emit("permute_dims", grid, axes=(0, *range(2, len(shape)), 1))
    return emit("image.grid_sample", data, grid, **attrs)


def _make_resize_translator(rank: int) -> Callable[..., Value]:
    def translate_resize(emit: Emit, data: Operand, *, roi: Any, **attrs: Any) -> Value:
        transform = attrs["coordinate_transformation_mode"]
        if not isinstance(roi, Sequence):
            roi = [roi or 0.0] * (2 * rank)
        elif rank == 3:  # TVM reads it in the order width, height, depth.
            roi = [*roi[:3][::-1], *roi[3:][::-1]]
        attrs["roi"] = roi if transform == "tf_crop_and_resize" else None
        if not attrs["rounding_method"]:
            attrs["rounding_method"] = "round" if transform == "align_corners" else "floor"
        return emit(f"image.resize{rank}d", data, **attrs)

    return translate_resize


#: Each takes the operands, and all attributes of the registered operator.
TRANSLATORS: dict[str, Callable[..., Value]] = {
    "clip": _translate_clip,
    "reshape": _translate_reshape,
    "mean": _translate_mean,
    "squeeze": _translate_squeeze,
    "topk": _translate_topk,
    "image.grid_sample": _translate_grid_sample,
    "image.resize2d": _make_resize_translator(2),
    "image.resize3d": _make_resize_translator(3),
}
#: The defaults in TVM that differ from those of the registered operator.
DEFAULTS: dict[str, dict[str, Any]] = {
    "image.resize2d": {"convention": "tvm"},
    "image.resize3d": {"convention": "tvm", "rounding_method": ""},
}
