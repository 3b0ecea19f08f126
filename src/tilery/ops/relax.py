"""Operators of Relax that only scripts use."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.arith import product
from tilery.base import INT64
from tilery.graph import operator
from tilery.ir import Expr, select
from tilery.ops.broadcasting import broadcast_tensor
from tilery.ops.common import (
    Axes,
    Sizes,
    check,
    check_choice,
    check_float,
    check_rank,
    check_shape,
    get_common_dtype,
    normalize_axes,
    widen,
)
from tilery.ops.creation import make_filled, sizes_to_tensor
from tilery.ops.movement import check_sizes, flatten, make_view, narrow_axis, reshape, squeeze
from tilery.ops.sorting import argsort, sort
from tilery.tensor.compute import Index, Tensor, compute, reduce, require


@operator("nn.dropout")
def dropout(data: Tensor, *, rate: float = 0.5) -> tuple[Tensor, Tensor]:
    """Return `data` unchanged and a mask of ones, as in inference."""
    return data, make_filled(data.shape, 1, data.dtype)


@operator("size")
def size(expr: Tensor) -> Tensor:
    return make_filled((), product(expr.shape), INT64)


@operator("shape_to_tensor")
def shape_to_tensor(*, expr: Sizes) -> Tensor:
    return sizes_to_tensor(sizes=expr)


@operator("meshgrid")
def meshgrid(tensors: Sequence[Tensor], *, indexing: str = "ij") -> tuple[Tensor, ...]:
    check_choice(indexing, ("ij", "xy"), "indexing")
    ranks = [x.ndim for x in tensors]
    check(max(ranks, default=0) <= 1, f"The operands must have rank 0 or 1, not {ranks}.")
    vectors, axes = [flatten(x) for x in tensors], list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].shape[0] for axis in axes]

    def broadcast_vector(vector: Tensor, axis: int) -> Tensor:
        return make_view(vector, shape, lambda i: [i[axis]])

    return tuple(map(broadcast_vector, vectors, axes))


@operator("collapse_sum_to")
def collapse_sum_to(data: Tensor, *, shape: Sizes) -> Tensor:
    """Sum over the axes along which `shape` broadcasts to the shape of `data`."""
    target = check_sizes(shape)
    broadcast_tensor(make_filled(target, 0, data.dtype), data.shape)
    extra = data.ndim - len(target)
    inner = (select(n.equal(1), size, 1) for n, size in zip(target, data.shape[extra:]))
    extents = [*data.shape[:extra], *inner]

    def get_term(i: Index, k: Index) -> Expr:
        return widen(data[(*k[:extra], *(a + b for a, b in zip(i, k[extra:])))])

    result = reduce("add", target, extents, get_term)
    return compute(target, lambda i: result[i].astype(data.dtype))


@operator("collapse_sum_like")
def collapse_sum_like(data: Tensor, collapse_target: Tensor) -> Tensor:
    return collapse_sum_to(data, shape=collapse_target.shape)


@operator("median")
def median(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor | tuple[Tensor, ...]:
    """Return the lower median, and its index if `axis` is set."""
    axes = normalize_axes(axis, x.ndim)
    check(axis is None or len(axes) == 1, f"axis must be one axis or None, not {axis}.")
    data, dim = (flatten(x), 0) if axis is None else (x, axes[0])
    require(data.shape[dim] > 0, "There is no median of an empty axis.")
    middle = (data.shape[dim] - 1) // 2
    if axis is None:
        return reshape(narrow_axis(sort(data), 0, middle, 1), shape=[1] * (x.ndim * keepdims))
    both = sort(data, axis=dim), argsort(data, axis=dim, dtype=INT64)
    picked = (narrow_axis(item, dim, middle, 1) for item in both)
    return tuple(item if keepdims else squeeze(item, axis=dim) for item in picked)


@operator("bucketize")
def bucketize(
    input_tensor: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """Count the `boundaries` below each element, or with `right` those not above it."""
    check_rank(boundaries, 1, "boundaries")

    def get_term(i: Index, k: Index) -> Expr:
        value, bound = input_tensor[i], boundaries[k]
        is_before = value < bound if right else value <= bound
        return (~is_before).astype("int32" if out_int32 else INT64)

    return reduce("add", input_tensor.shape, boundaries.shape, get_term)


@operator("nn.cross_entropy_with_logits")
def cross_entropy_with_logits(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return −Σ predictions · labels, divided by the batch size if the rank exceeds 1."""
    check_float(predictions)
    check_shape(labels, predictions.shape, "labels")
    dtype, shape = get_common_dtype(predictions, labels), predictions.shape
    result = reduce("add", (), shape, lambda _, k: widen(predictions[k]) * widen(labels[k]))
    count = shape[0] if len(shape) > 1 else 1
    return compute((), lambda i: (-result[i] / count).astype(dtype))
