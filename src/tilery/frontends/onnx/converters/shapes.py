"""Constants, shapes, and the operators that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.arith import product
from tilery.frontends.common import count_elements, get_dtype, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.loading import decode_dtype
from tilery.graph import Constant, Operand, constant
from tilery.ir import Expr, ceildiv, get_constant_int, maximum, minimum
from tilery.ops.common import (
    check,
    check_choice,
    invert_permutation,
    normalize_axes,
    normalize_axis,
    replace_axes,
    replace_axis,
)

Ints = Sequence[int]


@converter("Constant")
def convert_constant(
    g: Graph,
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Operand:
    values = value, sparse_value, value_float, value_floats, value_int, value_ints
    dtypes = None, None, "float32", "float32", "int64", "int64"
    present = [(data, dtype) for data, dtype in zip(values, dtypes) if data is not None]
    check(len(present) == 1, f"It must have one value attribute, not {len(present)}.")
    return constant(*present[0])


@converter("Identity")
def convert_identity(g: Graph, x: Any = None) -> Any:
    return x


@converter("Shape")
def convert_shape(g: Graph, x: Operand, *, start: int = 0, end: int | None = None) -> Operand:
    return g.from_sizes(get_shape(x)[start:end])


@converter("Size")
def convert_size(g: Graph, x: Operand) -> Operand:
    return g.from_sizes([product(get_shape(x))], ())


@converter("ConstantOfShape")
def convert_constant_of_shape(
    g: Graph, sizes: Operand, *, value: np.ndarray | None = None
) -> Operand:
    fill = constant(0, "float32") if value is None else Constant(value.reshape(()))
    return g.call("full", fill, shape=g.get_sizes(sizes))


@converter("Range")
def convert_range(
    g: Graph, start: Operand, limit: Operand, delta: Operand, *, stash_type: int = 1
) -> Operand:
    """Compute floats in float64, which is at least as precise as any `stash_type`."""
    bounds, dtype = [g.reshape(x) for x in (start, limit, delta)], get_dtype(start)
    if dtype.is_float or all(map(g.is_known, bounds)):
        first, last, step = map(g.get_scalar, bounds)
        return g.call("arange", start=first, end=last, step=step, dtype=str(dtype))
    (count,) = g.get_sizes(g.call("range_length", *bounds))
    steps = g.call("multiply", g.call("arange", start=count, dtype=str(dtype)), bounds[2])
    return g.call("add", steps, bounds[0])


@converter("EyeLike")
def convert_eye_like(g: Graph, x: Operand, *, dtype: int | None = None, k: int = 0) -> Operand:
    return g.call("eye_like", x, k=k, dtype=None if dtype is None else str(decode_dtype(dtype)))


@converter("Trilu")
def convert_trilu(g: Graph, x: Operand, k: Operand | None = None, *, upper: int = 1) -> Operand:
    return g.call("triu" if upper else "tril", x, k=0 if k is None else g.get_scalar(k))


@converter("Flatten")
def convert_flatten(g: Graph, x: Operand, *, axis: int = 1) -> Operand:
    check(abs(axis) <= get_rank(x), f"Axis {axis} is out of range for rank {get_rank(x)}.")
    return g.reshape(x, product(get_shape(x)[:axis]), product(get_shape(x)[axis:]))


def resolve_axes(g: Graph, axes_input: Operand | None, attribute: Ints | None) -> Ints | None:
    """Return the axes, which are an attribute in older opsets and an input in newer ones."""
    return attribute if axes_input is None else g.get_static_ints(axes_input, "The list of axes")


@converter("Squeeze")
def convert_squeeze(
    g: Graph, x: Operand, axes_input: Operand | None = None, *, axes: Ints | None = None
) -> Operand:
    if not (axes := resolve_axes(g, axes_input, axes)):
        sizes = g.evaluate_static(g.from_sizes(get_shape(x)), "The rank of the result")
        axes = [axis for axis, size in enumerate(sizes) if size == 1]
    return g.call("squeeze", x, axis=axes)


@converter("Unsqueeze")
def convert_unsqueeze(
    g: Graph, x: Operand, axes_input: Operand | None = None, *, axes: Ints = ()
) -> Operand:
    return g.call("expand_dims", x, axis=resolve_axes(g, axes_input, axes))


@converter("Transpose")
def convert_transpose(g: Graph, x: Operand, *, perm: Ints | None = None) -> Operand:
    axes = tuple(reversed(range(get_rank(x)))) if perm is None else perm
    return g.permute(x, *axes)


@converter("Expand")
def convert_expand(g: Graph, x: Operand, sizes: Operand) -> Operand:
    return g.call("expand", x, shape=g.get_sizes(sizes))


@converter("Tile")
def convert_tile(g: Graph, x: Operand, repeats: Operand) -> Operand:
    counts = g.get_sizes(repeats)
    check(len(counts) == get_rank(x), f"Got {len(counts)} repeats for rank {get_rank(x)}.")
    return g.call("tile", x, repeats=counts)


@converter("Concat")
def convert_concat(g: Graph, *inputs: Operand, axis: int) -> Operand:
    return g.call("concat", inputs, axis=axis)


def split_axis(g: Graph, x: Operand, axis: int, lengths: Sequence[Any]) -> tuple[Operand, ...]:
    return g.call_tuple("split_sizes", x, sizes=lengths, axis=axis)


@converter("Split")
def convert_split(
    g: Graph,
    x: Operand,
    split_input: Operand | None = None,
    *,
    axis: int = 0,
    split: Ints | None = None,
    num_outputs: int | None = None,
) -> tuple[Operand, ...]:
    count, size = len(g.outputs), get_shape(x)[normalize_axis(axis, get_rank(x))]
    lengths: Sequence[Any] | None = split if split_input is None else g.get_sizes(split_input)
    if num_outputs is not None:
        check(lengths is None, f"num_outputs ({num_outputs}) cannot be combined with split.")
        check(num_outputs == count, f"num_outputs is {num_outputs}, but it has {count} outputs.")
        step = ceildiv(size, count)
        lengths = [maximum(minimum(step, size - step * i), 0) for i in range(count)]
    lengths = lengths or [size // count] * count
    check(len(lengths) == count, f"It has {len(lengths)} lengths for {count} outputs.")
    return split_axis(g, x, axis, lengths)


@converter("Slice")
def convert_slice(
    g: Graph,
    x: Operand,
    starts_input: Operand | None = None,
    ends_input: Operand | None = None,
    axes_input: Operand | None = None,
    steps: Operand | None = None,
    *,
    starts: Ints = (),
    ends: Ints = (),
    axes: Ints | None = None,
) -> Operand:
    axes = resolve_axes(g, axes_input, axes)
    begin = list(starts) if starts_input is None else g.get_elements(starts_input)
    end = ends if ends_input is None else g.get_elements(ends_input)
    strides = [1] * len(begin) if steps is None else g.get_elements(steps)
    axes = normalize_axes(range(len(begin)) if axes is None else axes, get_rank(x))
    for i, (axis, start, step) in enumerate(zip(axes, begin, strides)):
        if isinstance(step, Expr) or (step <= 0 and get_constant_int(start, 0) < -1):
            # For a negative step, ONNX clamps a start to index 0, and Python to before it.
            begin[i] = maximum(start, -get_shape(x)[axis])
    return g.call("strided_slice", x, axes=axes, begin=begin, end=end, strides=strides)


_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@converter("Pad")
def convert_pad(
    g: Graph,
    x: Operand,
    pads_input: Operand | None = None,
    fill: Operand | None = None,
    axes_input: Operand | None = None,
    *,
    mode: str = "constant",
    pads: Ints = (),
    value: float = 0.0,
) -> Operand:
    check_choice(mode, _PAD_MODES, "mode")
    axes = normalize_axes(resolve_axes(g, axes_input, None), get_rank(x))
    widths = pads if pads_input is None else g.get_elements(pads_input)
    check(len(widths) == 2 * len(axes), f"Got {len(widths)} pads for {len(axes)} axes.")
    pairs = replace_axes([(0, 0)] * get_rank(x), axes, zip(widths, widths[len(axes) :]))
    options = {"pad_width": list(itertools.chain(*pairs)), "pad_mode": _PAD_MODES[mode]}
    if fill is None or mode != "constant" or count_elements(fill) == 0:
        return g.call("nn.pad", x, pad_value=value, **options)
    if isinstance(fill, Constant):
        return g.call("nn.pad", x, pad_value=g.get_scalar(fill), **options)
    inside = g.call("nn.pad", g.call("ones_like", x, dtype="bool"), **options)
    return g.call("where", inside, g.call("nn.pad", x, **options), g.reshape(fill))


def _get_block_layout(
    mode: str, channels: Expr, blocksize: int
) -> tuple[list[Any], tuple[int, ...]]:
    """Return the sizes that the channel axis splits into, and the permutation to spatial order."""
    check_choice(mode, ("DCR", "CRD"), "mode")
    check(blocksize > 0, f"blocksize must be positive, not {blocksize}.")
    if mode == "DCR":
        return [blocksize, blocksize, channels], (0, 3, 4, 1, 5, 2)
    return [channels, blocksize, blocksize], (0, 1, 4, 2, 5, 3)


@converter("DepthToSpace")
def convert_depth_to_space(g: Graph, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    n, c, h, w = get_shape(x)
    depth = c // (blocksize * blocksize)
    sizes, order = _get_block_layout(mode, depth, blocksize)
    blocks = g.permute(g.reshape(x, n, *sizes, h, w), *order)
    return g.reshape(blocks, n, depth, h * blocksize, w * blocksize)


@converter("SpaceToDepth")
def convert_space_to_depth(g: Graph, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    n, c, h, w = get_shape(x)
    _, order = _get_block_layout(mode, c, blocksize)
    blocks = g.reshape(x, n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    moved = g.permute(blocks, *invert_permutation(order))
    return g.reshape(moved, n, c * blocksize * blocksize, h // blocksize, w // blocksize)


@converter("Gather")
def convert_gather(g: Graph, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    size = get_constant_int(get_shape(x)[normalize_axis(axis, get_rank(x))])
    if isinstance(indices, Constant) and indices.data.size == 1 and get_dtype(indices).is_integer:
        if size is not None and -size <= (index := indices.array.item()) < size:
            start = index % size
            row = g.call("strided_slice", x, axes=[axis], begin=[start], end=[start + 1])
            return g.reshape(
                row, *replace_axis(get_shape(x), axis % get_rank(x), *get_shape(indices))
            )
    return g.call("take", x, indices, axis=axis)


@converter("GatherElements")
def convert_gather_elements(g: Graph, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    return g.call("gather_elements", x, indices, axis=axis)


@converter("GatherND")
def convert_gather_nd(g: Graph, x: Operand, indices: Operand, *, batch_dims: int = 0) -> Operand:
    g.get_static_size(get_shape(indices)[-1], "The rank of the result")
    return g.call("gather_nd", x, indices, batch_dims=batch_dims)


@converter("OneHot")
def convert_one_hot(
    g: Graph, indices: Operand, depth: Operand, values: Operand, *, axis: int = -1
) -> Operand:
    count = g.cast(g.reshape(depth), "int64")
    index = g.cast(indices, "int64")
    if g.opset >= 11:
        is_negative = g.call("less", index, g.make_scalar(0, index))
        index = g.call("where", is_negative, g.call("add", index, count), index)
    off, on = (g.reshape(x) for x in split_axis(g, values, 0, [1, 1]))
    return g.call("one_hot", index, on, off, depth=g.get_sizes(count)[0], axis=axis)


@converter("ReverseSequence")
def convert_reverse_sequence(
    g: Graph, x: Operand, lengths: Operand, *, batch_axis: int = 1, time_axis: int = 0
) -> Operand:
    return g.call("reverse_sequence", x, lengths, seq_axis=time_axis, batch_axis=batch_axis)
