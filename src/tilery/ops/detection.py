"""Object detection operators: non-maximum suppression, RoiAlign and RoiPool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilery.base import FLOAT32, INT64
from tilery.graph import operator
from tilery.ir import Expr, checked, escape_braces, maximum, minimum, select
from tilery.ops.common import (
    check,
    check_choice,
    check_float,
    check_rank,
    check_shape,
    widen,
    widen_dtype,
)
from tilery.ops.elementwise import astype, clamp
from tilery.ops.movement import permute_dims
from tilery.ops.sorting import Heap, to_sort_key
from tilery.script import tirx as T
from tilery.tensor import Body, Buffer
from tilery.tensor.compute import Index, Tensor, compute, materialize, program, require

#: The maximum number of samples along one side of a bin, so that a huge box cannot stall a call.
_MAX_SAMPLES = 1024


def _compute_iou(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Return the intersection over union of two boxes."""
    height, width = (maximum(minimum(a[j + 2], b[j + 2]) - maximum(a[j], b[j]), 0) for j in (0, 1))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    overlap = height * width
    return select(overlap > 0, overlap / (areas[0] + areas[1] - overlap), 0)


@T.inline
def _emit_nms(
    out: Buffer, corners: Tensor, scores: Tensor, limit: Expr, max_iou: Expr, min_score: Expr | None
) -> None:
    batch, classes, count = scores.shape
    for row in T.parallel(batch * classes):
        image, label = row // classes, row % classes
        queue, selected = T.alloc_buffer(count, INT64), T.alloc_buffer((4, count), FLOAT32)
        size, taken = T.alloc_local((), INT64), T.alloc_local((), INT64)
        size[()] = 0
        taken[()] = 0
        for box in T.serial(count):
            out[image, label, box] = 0
            if min_score is None or scores[image, label, box] > min_score:
                queue[size[()]] = box
                size[()] += 1
        heap = Heap(queue.__getitem__, lambda b, _: to_sort_key(scores[image, label, b]), 1, False)  # noqa: B023
        heap.heapify(T.bind(size[()]))
        while size[()] > 0 and taken[()] < limit:
            size[()] -= 1
            heap.pop_root(T.bind(size[()]))
            best = queue[size[()]]
            candidate = [T.bind(corners[image, best, j]) for j in range(4)]
            iou, slot = T.alloc_local((), FLOAT32), T.bind(taken[()])
            iou[()] = 0
            for other in T.vectorized(slot):
                other_box = [selected[j, other] for j in range(4)]
                iou[()] = T.max(iou[()], _compute_iou(candidate, other_box))
            if not iou[()] > max_iou:
                for j, corner in enumerate(candidate):
                    selected[j, slot] = corner
                out[image, label, slot] = best + 1
                taken[()] += 1


@operator("vision.suppress")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    max_count: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
    *,
    centered: bool = False,
) -> Tensor:
    """Apply non-maximum suppression to `boxes`, [batch, count, 4].

    `scores` is [batch, classes, count]. Each result row holds index + 1 for each selected box, best
    first, and then zeros. A box is two opposite corners, or its center and size if `centered`.
    """
    check_rank(scores, 3, "scores")
    check_shape(boxes, [scores.shape[0], scores.shape[2], 4], "boxes")

    def get_coordinate(i: Index) -> Expr:
        a, b = (boxes[i[0], i[1], i[2] % 2 + skip].astype(FLOAT32) for skip in (0, 2))
        a, b = (a - b / 2, a + b / 2) if centered else (a, b)
        return select(i[2] < 2, minimum(a, b), maximum(a, b))

    corners, ranked = materialize(compute(boxes.shape, get_coordinate)), materialize(scores)
    limits = (
        max_count[()],
        iou_threshold[()],
        None if score_threshold is None else score_threshold[()],
    )
    return program([(scores.shape, INT64)], lambda out: _emit_nms(out, corners, ranked, *limits))[0]


def _check_batch_index(value: Expr, label: str, batch: Expr) -> Expr:
    index = value.astype(INT64)
    message = f"The image number {{}} from {escape_braces(label)} is not below {{}}."
    return checked(index, (index >= 0) & (index < batch), message, index, batch)


def _get_bilinear_taps(x: Expr, size: Expr) -> list[tuple[Expr, Expr]]:
    """Return the two pixels around `x` and their weights, which are 0 outside the image."""
    end = size.astype(x.dtype)
    inside, clamped = ((x >= -1) & (x <= end)).astype(x.dtype), clamp(x, 0, end - 1)
    low = clamped.astype(INT64)
    fraction = clamped - low.astype(x.dtype)
    return [(low, (1 - fraction) * inside), (minimum(low + 1, size - 1), fraction * inside)]


@T.inline
def _emit_roi_align(
    out: Buffer, x: Tensor, rois: Tensor, images: Tensor, ratio: int, aligned: bool, is_max: bool
) -> None:
    count, *bins, channels = out.shape
    for roi in T.parallel(count):
        image = _check_batch_index(images[roi], images.label, x.shape[0])
        # ONNX Runtime's order of operations decides whether a sample on the boundary is inside.
        offset = T.meta_var(0.5 if aligned else 0)
        starts = [T.bind(rois[roi, j] - offset) for j in (1, 0)]
        sides = [rois[roi, j] - offset - start for j, start in zip((3, 2), starts)]
        steps = [T.bind((s if aligned else T.max(s, 1)) / n) for s, n in zip(sides, bins)]
        grid = [T.bind(ratio if ratio > 0 else T.max(T.ceil(s).astype(INT64), 0)) for s in steps]
        T.Assert(T.max(*grid) <= _MAX_SAMPLES, "Box {} needs too many samples.", roi)
        scale = 1 / T.max(grid[0] * grid[1], 1).astype(x.dtype)
        for row, column in T.grid(*bins):
            for c in T.vectorized(channels):
                start = T.select(grid[0] * grid[1] > 0, -T.infinity(x.dtype), 0) if is_max else 0
                out[roi, row, column, c] = start
            for sample in T.grid(*grid):
                shifts = [(k.astype(x.dtype) + 0.5) * d / n for k, d, n in zip(sample, steps, grid)]
                point = [s + d * b + p for s, p, b, d in zip(starts, shifts, (row, column), steps)]
                taps = [
                    (T.bind(y), T.bind(z), T.bind(wy * wz))
                    for y, wy in _get_bilinear_taps(point[0], x.shape[1])
                    for z, wz in _get_bilinear_taps(point[1], x.shape[2])
                ]
                for c in T.vectorized(channels):
                    a, b, d, e = [x[image, y, z, c] * weight for y, z, weight in taps]
                    if is_max:
                        best = T.max(T.max(a, b), T.max(d, e))
                        out[roi, row, column, c] = T.max(out[roi, row, column, c], best)
                    else:
                        out[roi, row, column, c] += (a + b + d + e) * scale


def _pool_boxes(
    data: Tensor, count: Expr, pooled_size: tuple[int, int], emit: Callable[[Buffer, Tensor], Body]
) -> Tensor:
    """Run `emit(out, images)` in NHWC layout for `count` boxes, and return `out` as NCHW."""
    check_float(data)
    check_rank(data, 4, "data")
    is_valid = len(pooled_size) == 2 and min(pooled_size) > 0
    check(is_valid, f"pooled_size must be two positive sizes, not {pooled_size}.")
    require((data.shape[2] > 0) & (data.shape[3] > 0), "The images are empty.")
    x = materialize(permute_dims(astype(data, dtype=widen_dtype(data.dtype)), axes=(0, 2, 3, 1)))
    (pooled,) = program([([count, *pooled_size, x.shape[3]], x.dtype)], lambda out: emit(out, x))
    return astype(permute_dims(pooled, axes=(0, 3, 1, 2)), dtype=data.dtype)


@operator("vision.align_boxes")
def align_boxes(
    data: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    pooled_size: tuple[int, int],
    spatial_scale: float = 1.0,
    sample_ratio: int = 0,
    aligned: bool = True,
    mode: str = "avg",
) -> Tensor:
    """Compute ONNX's RoiAlign. A box is (left, top, right, bottom) in its entry of `images`."""
    check_choice(mode, ("avg", "max"), "mode")
    check_rank(images, 1, "images")
    check_shape(rois, [images.shape[0], 4], "rois")

    def emit_body(out: Buffer, x: Tensor) -> Body:
        boxes = compute(rois.shape, lambda i: rois[i].astype(x.dtype) * spatial_scale)
        return _emit_roi_align(out, x, boxes, images, sample_ratio, aligned, mode == "max")

    return _pool_boxes(data, rois.shape[0], pooled_size, emit_body)


def _get_bin_range(low: Expr, high: Expr, index: Expr, bins: Expr, size: Expr) -> tuple[Expr, Expr]:
    step = maximum(high - low + 1, 1) / bins
    first, last = T.floor(step * index) + low, T.ceil(step * (index + 1)) + low
    return clamp(first.astype(INT64), 0, size), clamp(last.astype(INT64), 0, size)


@T.inline
def _emit_roi_pool(out: Buffer, x: Tensor, rois: Tensor, scale: float) -> None:
    count, rows, columns, channels = out.shape
    for roi in T.parallel(count):
        image = _check_batch_index(rois[roi, 0], rois.label, x.shape[0])
        box = [T.bind(T.round_away(widen(rois[roi, j]) * scale)) for j in (1, 2, 3, 4)]
        for row, column in T.grid(rows, columns):
            top, bottom = _get_bin_range(box[1], box[3], row, rows, x.shape[1])
            left, right = _get_bin_range(box[0], box[2], column, columns, x.shape[2])
            start = T.select((top < bottom) & (left < right), -T.infinity(x.dtype), 0)
            for c in T.vectorized(channels):
                out[roi, row, column, c] = start
            for y in T.serial(top, bottom):
                for z in T.serial(left, right):
                    for c in T.vectorized(channels):
                        best = T.max(out[roi, row, column, c], x[image, y, z, c])
                        out[roi, row, column, c] = best


@operator("vision.roi_pool")
def roi_pool(
    data: Tensor,
    rois: Tensor,
    *,
    pooled_size: tuple[int, int],
    spatial_scale: float,
    layout: str = "NCHW",
) -> Tensor:
    """Return the maximum of each bin. A box is (image, left, top, right, bottom)."""
    check_choice(layout, ("NCHW",), "layout")
    check_rank(rois, 2, "rois")
    check_shape(rois, [rois.shape[0], 5], "rois")
    emit_body = partial(_emit_roi_pool, rois=rois, scale=spatial_scale)
    return _pool_boxes(data, rois.shape[0], pooled_size, emit_body)
