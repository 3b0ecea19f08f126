"""Softmax and normalization. Statistics use two passes, in at least float32."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.graph import operator
from tilery.ir import Expr, apply, const, if_then_else, maximum, select
from tilery.ops.broadcasting import broadcast_tensor
from tilery.ops.common import (
    Axes,
    check,
    check_float,
    get_group_size,
    normalize_axes,
    normalize_axis,
    replace_axis,
    widen,
)
from tilery.ops.movement import make_view
from tilery.ops.reductions import RowReducer, Term
from tilery.tensor.compute import Index, Tensor, compute, materialize, reduce


def _compute_softmax(data: Tensor, axis: int, safe: bool, hide_nan: bool = False) -> Tensor:
    check_float(data)
    rows = RowReducer(data.shape, axis)
    row_max = shift = rows.reduce("max", lambda i: widen(data[i]))
    if safe and not hide_nan:
        shift = compute(rows.shape, lambda r: select(row_max[r].equal(-math.inf), 0, row_max[r]))
        shift = materialize(shift)

    def get_exp(i: Index) -> Expr:
        value = apply("exp", widen(data[i]) - shift[rows.get_row(i)])
        return select(apply("isfinite", row_max[rows.get_row(i)]), value, 0) if hide_nan else value

    exps = materialize(compute(data.shape, get_exp))
    row_sum = rows.reduce("add", exps.__getitem__)
    # The maximum contributes exp(0) = 1, so only a row of -inf has a sum below 0.5.
    inverse = compute(rows.shape, lambda r: 1 / (maximum(row_sum[r], 0.5) if safe else row_sum[r]))
    inverse = materialize(inverse)
    return compute(data.shape, lambda i: (exps[i] * inverse[rows.get_row(i)]).astype(data.dtype))


@operator("nn.softmax")
def softmax(data: Tensor, *, axis: int = -1) -> Tensor:
    return _compute_softmax(data, axis, safe=False)


@operator("nn.safe_softmax")
def safe_softmax(data: Tensor, *, axis: int = -1, hide_nan: bool = False) -> Tensor:
    """Compute softmax, but return zeros instead of NaN for a row that is all -inf.

    With `hide_nan`, a row that contains +inf or NaN returns zeros too.
    """
    return _compute_softmax(data, axis, safe=True, hide_nan=hide_nan)


@operator("log_total_exp")
def log_total_exp(shifted: Tensor, *, axis: Axes, keepdims: bool = False) -> Tensor:
    """Return log Σ exp of rows whose maximum is 0, through log1p to keep small terms."""
    check_float(shifted)
    rows = RowReducer(shifted.shape, axis)
    rest = rows.reduce(
        "add", lambda i: select((x := widen(shifted[i])).equal(0), 0, apply("exp", x))
    )
    max_count = rows.reduce("add", lambda i: widen(shifted[i]).equal(0).astype(rest.dtype))
    logs = materialize(compute(rows.shape, lambda r: apply("log1p", rest[r] + (max_count[r] - 1))))
    return rows.make_result(lambda r: logs[r].astype(shifted.dtype), keepdims)


@operator("nn.log_softmax")
def log_softmax(data: Tensor, *, axis: int = -1) -> Tensor:
    check_float(data)
    rows = RowReducer(data.shape, axis)
    row_max = rows.reduce("max", lambda i: widen(data[i]))
    shifted = compute(data.shape, lambda i: widen(data[i]) - row_max[rows.get_row(i)])
    logs = log_total_exp(shifted, axis=axis)
    return compute(data.shape, lambda i: (shifted[i] - logs[rows.get_row(i)]).astype(data.dtype))


def _compute_rsqrt(x: Tensor, epsilon: float) -> Tensor:
    return materialize(compute(x.shape, lambda i: 1 / apply("sqrt", widen(x[i]) + epsilon)))


def _standardize_rows(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    check_float(x)
    rows = RowReducer(x.shape, axes)
    mean = rows.compute_mean(lambda i: widen(x[i]))
    inverse = _compute_rsqrt(rows.compute_variance(x, mean), epsilon)
    return compute(x.shape, lambda i: (widen(x[i]) - mean[(r := rows.get_row(i))]) * inverse[r])


def _broadcast_along(values: Tensor, like: Tensor, axes: Sequence[int]) -> Tensor:
    """Broadcast `values`, which span `axes` of `like`, along its other axes."""
    expanded = broadcast_tensor(values, [like.shape[axis] for axis in axes])
    return make_view(expanded, like.shape, lambda i: [i[axis] for axis in axes])


def _apply_affine(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, axes: Axes, dtype: str
) -> Tensor:
    axes = normalize_axes(axes, x.ndim) if gamma or beta else ()
    scale, shift = (p and _broadcast_along(p, x, axes) for p in (gamma, beta))

    def get_element(i: Index) -> Expr:
        value = x[i] * scale[i].astype(x.dtype) if scale else x[i]
        return (value + shift[i].astype(x.dtype) if shift else value).astype(dtype)

    return compute(x.shape, get_element)


@operator("nn.layer_norm")
def layer_norm(
    data: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    x = _standardize_rows(data, axes, epsilon)
    return _apply_affine(x, gamma if scale else None, beta if center else None, axes, data.dtype)


@operator("nn.rms_norm")
def rms_norm(
    data: Tensor, weight: Tensor | None = None, *, axes: Axes = -1, epsilon: float = 1e-5
) -> Tensor:
    check_float(data)
    rows = RowReducer(data.shape, axes)
    inverse = _compute_rsqrt(rows.compute_mean(lambda i: (x := widen(data[i])) * x), epsilon)
    scaled = compute(data.shape, lambda i: widen(data[i]) * inverse[rows.get_row(i)])
    return _apply_affine(scaled, weight, None, axes, data.dtype)


@operator("nn.instance_norm")
def instance_norm(
    data: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    channel_axis: int,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    x = _standardize_rows(data, axes, epsilon)
    gamma, beta = gamma if scale else None, beta if center else None
    return _apply_affine(x, gamma, beta, channel_axis, data.dtype)


@operator("nn.group_norm")
def group_norm(
    data: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    num_groups: int,
    channel_axis: int,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Normalize each group of channels over those channels and `axes`."""
    channel = normalize_axis(channel_axis, data.ndim)
    check_float(data)
    rows, per_group = RowReducer(data.shape, axes), get_group_size(data.shape[channel], num_groups)
    check(channel in rows.outer_axes, f"axes cannot contain channel_axis ({channel}).")
    c = rows.outer_axes.index(channel)

    def compute_mean(term: Term) -> Tensor:
        """Return each channel's group mean, via per-channel sums that suit any layout."""
        partial = rows.reduce("add", term)
        shape = replace_axis(rows.shape, c, const(num_groups))
        group_sum = reduce(
            "add",
            shape,
            [per_group],
            lambda g, k: partial[replace_axis(g, c, g[c] * per_group + k[0])],
        )
        size = (rows.length * per_group).astype(group_sum.dtype)
        return compute(
            rows.shape, lambda r: group_sum[replace_axis(r, c, r[c] // per_group)] / size
        )

    mean = materialize(compute_mean(lambda i: widen(data[i])))
    centered = compute(data.shape, lambda i: widen(data[i]) - mean[rows.get_row(i)])
    inverse = _compute_rsqrt(compute_mean(lambda i: (x := centered[i]) * x), epsilon)
    x = compute(data.shape, lambda i: centered[i] * inverse[rows.get_row(i)])
    return _apply_affine(x, gamma if scale else None, beta if center else None, channel, data.dtype)


@operator("nn.batch_norm")
def batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    *,
    axis: int,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    momentum: float = 0.1,
    training: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result and the moving mean and variance, which only `training` updates."""
    check_float(data)
    axis = normalize_axis(axis, data.ndim)
    mean, variance = moving_mean, moving_var
    if training:
        rows = RowReducer(data.shape, replace_axis(range(data.ndim), axis))
        mean = rows.compute_mean(lambda i: widen(data[i]))
        variance = rows.compute_variance(data, mean)
        moving_mean = _update_average(moving_mean, mean, momentum)
        moving_var = _update_average(moving_var, variance, momentum)
    means = _broadcast_along(mean, data, [axis])
    inverse = _broadcast_along(_compute_rsqrt(variance, epsilon), data, [axis])
    x = compute(data.shape, lambda i: (widen(data[i]) - widen(means[i])) * inverse[i])
    result = _apply_affine(x, gamma if scale else None, beta if center else None, axis, data.dtype)
    return result, moving_mean, moving_var


def _update_average(old: Tensor, new: Tensor, momentum: float) -> Tensor:
    old = broadcast_tensor(old, new.shape)
    return compute(
        new.shape, lambda i: (widen(old[i]) * (1 - momentum) + new[i] * momentum).astype(old.dtype)
    )


@operator("nn.lrn")
def lrn(
    data: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    """Apply local response normalization over `size` adjacent channels."""
    check_float(data)
    check(data.ndim >= 2, f"data must have rank 2 or more, not {data.ndim}.")
    check(size > 0, f"size must be positive, not {size}.")

    def get_square(i: Index, k: Index) -> Expr:
        channel = i[1] + k[0] - (size - 1) // 2
        x = widen(data[replace_axis(i, 1, channel)])
        return if_then_else((channel >= 0) & (channel < data.shape[1]), x * x, 0)

    def get_element(i: Index) -> Expr:
        base = square_sum[i] * (alpha / size) + bias
        if beta == 0.75:  # The default, for which two square roots are faster than `pow`.
            divisor = (root := apply("sqrt", base)) * apply("sqrt", root)
        else:
            divisor = apply("pow", base, beta)
        return (widen(data[i]) / divisor).astype(data.dtype)

    square_sum = reduce("add", data.shape, [size], get_square)
    return compute(data.shape, get_element)
