"""Cumulative operators, scatters, sorting, and operators with data-dependent output sizes."""

from __future__ import annotations

from tilery.arith import product
from tilery.frontends.common import get_dtype, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.shapes import Ints
from tilery.graph import Operand, constant
from tilery.ir import ExprLike
from tilery.ops.common import check, check_choice, normalize_axis, replace_axis


def _register_cumulative(op_type: str) -> None:
    @converter(op_type)
    def convert_cumulative(
        g: Graph, x: Operand, axis: Operand, *, exclusive: int = 0, reverse: int = 0
    ) -> Operand:
        (axis_index,) = g.get_static_ints(axis, "The axis")
        options = {"exclusive": bool(exclusive), "reverse": bool(reverse)}
        return g.call(op_type.lower(), x, axis=axis_index, **options)


_register_cumulative("CumSum")
_register_cumulative("CumProd")


def _emit_scatter(
    g: Graph, op: str, operands: tuple[Operand, ...], reduction: str, **attrs: int
) -> Operand:
    check_choice(reduction, ("none", "add", "mul", "max", "min", "mean"), "reduction")
    if reduction != "mean":
        return g.call(op, *operands, reduction=reduction.replace("none", "update"), **attrs)
    data, indices, updates = operands
    wide = "float64" if get_dtype(data).is_float else f"{get_dtype(data).kind}64"
    widened = g.cast(data, wide), g.cast(updates, wide)
    accumulated, count = (
        g.call(op, first, indices, others, reduction="add", **attrs)
        for first, others in (widened, [g.call("ones_like", x) for x in widened])
    )
    mean = g.call("divide" if get_dtype(data).is_float else "floor_divide", accumulated, count)
    return g.cast(mean, get_dtype(data))


@converter("Scatter", "ScatterElements")
def convert_scatter_elements(
    g: Graph, *operands: Operand, axis: int = 0, reduction: str = "none"
) -> Operand:
    return _emit_scatter(g, "scatter_elements", operands, reduction, axis=axis)


@converter("ScatterND")
def convert_scatter_nd(g: Graph, *operands: Operand, reduction: str = "none") -> Operand:
    return _emit_scatter(g, "scatter_nd", operands, reduction)


@converter("TensorScatter")
def convert_tensor_scatter(
    g: Graph,
    cache: Operand,
    update: Operand,
    starts: Operand | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Operand:
    check_choice(mode, ("linear", "circular"), "mode")
    starts = starts or g.call("zeros", shape=get_shape(cache)[:1], dtype="int64")
    return g.call("cache_update", cache, update, starts, axis=axis, circular=mode == "circular")


@converter("MaxUnpool")
def convert_max_unpool(
    g: Graph,
    x: Operand,
    indices: Operand,
    output_shape: Operand | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Operand:
    count = len(kernel_shape)
    pads, strides = pads or [0] * 2 * count, strides or [1] * count
    axes = zip(get_shape(x)[2:], strides, kernel_shape, pads[:count], pads[count:], strict=True)
    spatial = [(n - 1) * s + k - before - after for n, s, k, before, after in axes]
    sizes = [*get_shape(x)[:2], *spatial]
    sizes = sizes if output_shape is None else g.get_sizes(output_shape)
    empty = g.call("zeros", shape=[product(sizes)], dtype=str(get_dtype(x)))
    flat = g.call("scatter_elements", empty, g.call("flatten", indices), g.call("flatten", x))
    return g.reshape(flat, *sizes)


@converter("TopK")
def convert_top_k(
    g: Graph,
    x: Operand,
    count: Operand | None = None,
    *,
    axis: int = -1,
    k: ExprLike = 1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Operand, ...]:
    """Return sorted results, which `sorted` = 0 allows too."""
    (k,) = [k] if count is None else g.get_sizes(count)
    return g.call_tuple("topk", x, k=k, axis=axis, largest=bool(largest), dtype="int64")


def _find_nonzero_indices(g: Graph, x: Operand) -> Operand:
    mask = g.cast(x, "bool")
    (count,) = g.read_sizes(g.call("sum", g.cast(mask, "int64")))
    return g.call("nonzero_positions", mask, count=count)


@converter("NonZero")
def convert_non_zero(g: Graph, x: Operand) -> Operand:
    positions = _find_nonzero_indices(g, x)
    if get_rank(x) == 0:
        return g.call("zeros", shape=[0, *get_shape(positions)], dtype="int64")
    return g.call("stack", g.call_tuple("coordinates", positions, shape=get_shape(x)))


@converter("Compress")
def convert_compress(
    g: Graph, x: Operand, condition: Operand, *, axis: int | None = None
) -> Operand:
    check(get_rank(condition) == 1, f"condition must have rank 1, not {get_rank(condition)}.")
    return g.call("take", x, _find_nonzero_indices(g, condition), axis=axis)


@converter("Unique")
def convert_unique(
    g: Graph, x: Operand, *, axis: int | None = None, sorted: int = 1
) -> tuple[Operand, ...]:
    x = g.call("flatten", x) if axis is None else x
    axis = normalize_axis(axis or 0, get_rank(x))
    length, others = get_shape(x)[axis], replace_axis(range(get_rank(x)), axis)
    rows = g.reshape(g.permute(x, axis, *others), length, product(replace_axis(get_shape(x), axis)))
    order, is_new = g.call_tuple("group_rows", rows)
    starts = _find_nonzero_indices(g, is_new)
    bounds = g.call("concat", [starts, g.from_sizes([length])])
    ends = g.call("strided_slice", bounds, axes=[0], begin=[1], end=get_shape(bounds))
    first, counts = g.call("take", order, starts), g.call("subtract", ends, starts)
    group = g.call("subtract", g.call("cumsum", is_new, dtype="int64"), constant(1, "int64"))
    if not sorted:
        by_first = g.call("argsort", first, dtype="int64")
        first, counts = g.call("take", first, by_first), g.call("take", counts, by_first)
        group = g.call("take", _invert_permutation(g, by_first), group)
    inverse = g.call("take", group, _invert_permutation(g, order))
    return g.call("take", x, first, axis=axis), first, inverse, counts


def _invert_permutation(g: Graph, order: Operand) -> Operand:
    return g.call("scatter_elements", order, order, g.call("arange", start=get_shape(order)[0]))


@converter("NonMaxSuppression")
def convert_non_max_suppression(
    g: Graph,
    boxes: Operand,
    scores: Operand,
    max_boxes: Operand | None = None,
    iou_threshold: Operand | None = None,
    score_threshold: Operand | None = None,
    *,
    center_point_box: int = 0,
) -> Operand:
    max_boxes = max_boxes or constant(0, "int64")
    limits = max_boxes, iou_threshold or g.make_scalar(0, scores), score_threshold
    scalars = (limit and g.reshape(limit) for limit in limits)
    selected = g.call("vision.suppress", boxes, scores, *scalars, centered=bool(center_point_box))
    positions = _find_nonzero_indices(g, selected)
    box = g.call("subtract", g.call("take", selected, positions), constant(1, "int64"))
    batch_index, class_index, _ = g.call_tuple("coordinates", positions, shape=get_shape(selected))
    return g.call("stack", [batch_index, class_index, box], axis=1)


@converter("Det")
def convert_det(g: Graph, x: Operand) -> Operand:
    return g.call("det", x)
