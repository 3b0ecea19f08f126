"""Constant matrices for signal processing. A transform is a matmul with one of them."""

from __future__ import annotations

import math

from tilery.base import FLOAT64
from tilery.graph import operator
from tilery.ir import Expr, ExprLike, apply, maximum, select
from tilery.ops.elementwise import cast_scalar
from tilery.ops.movement import check_sizes
from tilery.tensor.compute import Index, Tensor, compute, materialize


@operator("fourier_basis")
def fourier_basis(
    *, rows: ExprLike, columns: ExprLike, period: ExprLike, inverse: bool, dtype: str
) -> Tensor:
    """Return [rows, 2, columns, 2]: at (j, k), the real 2 × 2 form of e^(∓2πi·jk/period)."""
    rows, columns, period = check_sizes([rows, columns, period])
    cycle = period * 4

    def get_sine(i: Index) -> Expr:  # sin(2π·i / cycle), exactly 0 at multiples of π.
        value = apply("sin", i[0].astype(FLOAT64) * (2 * math.pi) / cycle)
        return select((i[0] % (period * 2)).equal(0), 0, value).astype(dtype)

    sines = materialize(compute([cycle], get_sine))

    def get_element(i: Index) -> Expr:
        steps = i[0] * i[2] * (4 if inverse else -4)
        return sines[(steps + (i[1] - i[3] + 1) * period) % cycle]

    return compute([rows, 2, columns, 2], get_element)


@operator("mel_weights")
def mel_weights(
    *,
    bands: ExprLike,
    dft_length: ExprLike,
    sample_rate: ExprLike,
    low: ExprLike,
    high: ExprLike,
    dtype: str,
) -> Tensor:
    """Return the [frequencies, bands] triangular filter bank of ONNX's MelWeightMatrix."""
    count, length = check_sizes([bands, dft_length])
    first, last = (apply("log10", cast_scalar(hertz, FLOAT64) / 700 + 1) for hertz in (low, high))

    def get_edge(i: Index) -> Expr:
        hertz = (apply("pow", 10, (last - first) / (count + 2) * i[0] + first) - 1) * 700
        return apply("floor", hertz * (length + 1) / cast_scalar(sample_rate, FLOAT64))

    edges = materialize(compute([count + 2], get_edge))

    def get_element(i: Index) -> Expr:
        x, (left, peak, right) = i[0].astype(FLOAT64), (edges[i[1] + k] for k in range(3))
        slope = select(x < peak, (x - left) / (peak - left), (right - x) / (right - peak))
        return select(x.equal(peak), 1, maximum(slope, 0)).astype(dtype)

    return compute([length // 2 + 1, count], get_element)
