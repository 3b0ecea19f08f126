"""Views, concatenation and padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tilery.arith import is_same_size, product, simplify_size
from tilery.base import IRError
from tilery.frontends.common import get_rank, get_shape, slice_axis
from tilery.frontends.torch.importer import describe_node
from tilery.frontends.torch.registry import Context, converter
from tilery.frontends.torch.sizes import to_sympy
from tilery.graph import Operand
from tilery.ir import ExprLike, as_expr, const, get_constant_int, maximum, minimum, select
from tilery.ops.common import replace_axis
from tilery.ops.movement import get_slice_range

MAX_INDEX = 2**63 - 1


@converter(
    "view.default view_as _unsafe_view reshape reshape_as _reshape_alias flatten.using_ints "
    "unflatten.int squeeze unsqueeze view_copy.default squeeze_copy unsqueeze_copy"
)
def convert_reshape(g: Context, x: Operand, *_: Any) -> Operand:
    return g("reshape", x, shape=g.shape)


@converter("view.dtype view_copy.dtype")
def convert_bitcast(g: Context, x: Operand, _: Any) -> Operand:
    return g("bitcast", x, dtype=g.dtype)


@converter("expand expand_as expand_copy broadcast_to")
def convert_expand(g: Context, x: Operand, _: Any, *, implicit: bool = False) -> Operand:
    return g("broadcast_to", x, shape=g.shape)


@converter("prims::broadcast_in_dim")
def convert_broadcast_in_dim(g: Context, x: Operand, shape: Any, axes: Sequence[int]) -> Operand:
    added = [axis for axis in range(len(shape)) if axis not in axes]
    return g("broadcast_to", g("expand_dims", x, axis=added), shape=g.shape)


converter("permute permute_copy")(lambda g, x, axes: g.permute(x, axes))


@converter("transpose.int transpose_copy swapaxes swapdims t t_copy")
def convert_transpose(g: Context, x: Operand, first: int = 0, second: int = -1) -> Operand:
    if not (order := list(range(get_rank(x)))):
        return x
    order[first], order[second] = order[second], order[first]
    return g.permute(x, order)


def _bind_storage_offset(g: Context, axis: int, compute_start: Callable[[], ExprLike]) -> None:
    """Define the symbol that PyTorch creates for the storage offset of a view whose start along
    `axis` depends on data. The graph has assertions on it."""
    sizes, offset = g.importer.sizes, g.example.storage_offset()
    if not isinstance(offset, int) and sizes.find_unbound(to_sympy(offset)):
        source = g.node.all_input_nodes[0].meta["val"]
        distance = compute_start() * sizes[source.stride(axis)]
        sizes.bind_symbol(to_sympy(offset), sizes[source.storage_offset()] + distance)


@converter("slice.Tensor slice_copy")
def convert_slice(
    g: Context, x: Operand, axis: int, start: Any, end: Any, step: Any = 1
) -> Operand:
    begin, end = 0 if start is None else start, MAX_INDEX if end is None else end
    _bind_storage_offset(g, axis, lambda: get_slice_range(get_shape(x)[axis], begin, end, step)[0])
    return g("strided_slice", x, axes=[axis], begin=[begin], end=[end], strides=[step])


def normalize_index(x: Operand, axis: int, index: ExprLike) -> Any:
    """Wrap a negative `index`. One that is still negative stays out of range."""
    size = get_shape(x)[axis]
    wrapped = select(as_expr(index) < 0, index + size, index)
    is_dynamic = get_constant_int(index) is None
    return simplify_size(select(wrapped < 0, size, wrapped) if is_dynamic else wrapped)


def select_index(g: Context, x: Operand, axis: int, index: ExprLike) -> Operand:
    return g("squeeze", slice_axis(g, x, axis, normalize_index(x, axis, index), 1), axis=axis)


@converter("select.int select_copy")
def convert_select(g: Context, x: Operand, axis: int, index: ExprLike) -> Operand:
    _bind_storage_offset(g, axis, lambda: normalize_index(x, axis, index))
    return select_index(g, x, axis, index)


@converter("narrow.default narrow_copy")
def convert_narrow(g: Context, x: Operand, axis: int, start: ExprLike, length: ExprLike) -> Operand:
    first = simplify_size(select(as_expr(start) < 0, start + get_shape(x)[axis], start))
    g.importer.add_assertion(first >= 0, f"The start of {describe_node(g.node)} is out of range.")
    _bind_storage_offset(g, axis, lambda: first)
    return slice_axis(g, x, axis, first, length)


@converter("split split_with_sizes split_copy split_with_sizes_copy unsafe_split chunk")
def convert_split(g: Context, x: Operand, _: Any, axis: int) -> list[Operand]:
    sizes = [g.importer.sizes[example.shape[axis]] for example in g.node.meta["val"]]
    *starts, length = itertools.accumulate(sizes, initial=const(0))
    source = g.importer.ensure_shape(x, replace_axis(get_shape(x), axis % get_rank(x), length))
    return [slice_axis(g, source, axis, start, size) for start, size in zip(starts, sizes)]


@converter("unbind.int unbind_copy")
def convert_unbind(g: Context, x: Operand, axis: int) -> list[Operand]:
    return [select_index(g, x, axis, index) for index in range(len(g.node.meta["val"]))]


@converter("cat concat concatenate")
def convert_cat(g: Context, tensors: Sequence[Operand], axis: int) -> Operand:
    """Skip empty vectors, which PyTorch allows among tensors of any rank."""
    inputs = [x for x in tensors if get_rank(x) == len(g.shape)]
    return g("concat", [g.to_tensor(x, g.dtype) for x in inputs], axis=axis)


@converter("stack")
def convert_stack(g: Context, tensors: Sequence[Operand], axis: int) -> Operand:
    return g("stack", [g.to_tensor(x, g.dtype) for x in tensors], axis=axis)


@converter("flip prims::rev")
def convert_flip(g: Context, x: Operand, axes: Sequence[int]) -> Operand:
    return g("flip", g.ensure_1d(x), axis=axes)


@converter("repeat")
def convert_repeat(g: Context, x: Operand, repeats: Any) -> Operand:
    return g("tile", x, repeats=repeats)


@converter("repeat_interleave.self_int")
def convert_repeat_interleave(
    g: Context, x: Operand, count: Any, axis: Any, *, output_size: Any
) -> Operand:
    return g("repeat", g.ensure_1d(x), repeats=count, axis=axis)


@converter("pad")
def convert_pad(
    g: Context, x: Operand, widths: Sequence[Any], mode: str, value: Any = None
) -> Operand:
    """Pad `x` by `widths`, which start from the last axis."""
    pairs = [widths[i : i + 2] for i in range(0, len(widths), 2)]
    flat = [0, 0] * (get_rank(x) - len(pairs)) + [w for pair in reversed(pairs) for w in pair]
    if mode in ("reflect", "replicate") and any(get_constant_int(w, -1) < 0 for w in widths):
        # PyTorch pads first and crops afterwards.
        x = g("nn.pad", x, pad_width=[maximum(width, 0) for width in flat], pad_mode=mode)
        return g("nn.pad", x, pad_width=[minimum(width, 0) for width in flat])
    return g("nn.pad", x, pad_width=flat, pad_mode=mode, pad_value=0 if value is None else value)


converter("constant_pad_nd")(lambda g, x, pads, value: convert_pad(g, x, pads, "constant", value))
for _rank in (1, 2, 3):
    converter(f"reflection_pad{_rank}d")(lambda g, x, widths: convert_pad(g, x, widths, "reflect"))
    converter(f"replication_pad{_rank}d")(lambda g, x, pads: convert_pad(g, x, pads, "replicate"))


@converter("diagonal.default diagonal_copy")
def convert_diagonal(g: Context, x: Operand, offset: int, first: int, second: int) -> Operand:
    return g("diagonal", x, offset=offset, axes=[first, second])


@converter("unfold unfold_copy")
def convert_unfold(g: Context, x: Operand, axis: int, size: Any, step: Any) -> Operand:
    x = g.ensure_1d(x)
    inner = axis % get_rank(x) + 1
    order = [*replace_axis(range(get_rank(x) + 1), inner), inner]
    return g.permute(g("unfold", x, axis=axis, size=size, step=step), order)


@converter("col2im")
def convert_col2im(
    g: Context, x: Operand, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Operand:
    x = x if get_rank(x) == 3 else g("expand_dims", x, axis=0)
    geometry = {"kernel": kernel, "strides": stride, "padding": padding, "dilation": dilation}
    return g("col2im", x, size=size, **geometry)


@converter("pixel_shuffle")
def convert_pixel_shuffle(g: Context, x: Operand, factor: int) -> Operand:
    return g("nn.pixel_shuffle", x, upscale_factor=factor)


@converter("as_strided as_strided_copy")
def convert_as_strided(g: Context, x: Operand, shape: Any, strides: Any, offset: Any) -> Operand:
    """Apply `strides` to the storage that `x` had in PyTorch, which must be dense."""
    sizes, example = g.importer.sizes, g.node.all_input_nodes[0].meta["val"]
    steps = [sizes[stride] for stride in example.stride()]
    order: list[int] = []
    remaining = [axis for axis, size in enumerate(get_shape(x)) if get_constant_int(size) != 1]
    while remaining:
        inner = product(get_shape(x)[axis] for axis in order)
        if (axis := next((a for a in remaining if is_same_size(steps[a], inner)), None)) is None:
            raise IRError(f"Its input must be dense, but has strides {example.stride()}.")
        order.insert(0, axis)
        remaining.remove(axis)
    x = g.permute(x, [axis for axis in range(get_rank(x)) if axis not in order] + order)
    start = 0 if offset is None else offset - sizes[example.storage_offset()]
    return g("as_strided", x, shape=shape, strides=strides, offset=start)
