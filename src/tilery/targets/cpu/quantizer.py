"""Quantizing a float matrix by groups at compile time, with kernels that run on this machine."""

from __future__ import annotations

import functools
import math

import numpy as np

from tilery.base import FLOAT32, FLOAT64, INT32, DType
from tilery.base.precision import WeightFormat
from tilery.ir import Expr, Var, ceildiv, ramp
from tilery.runtime.model import Model
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.packing import gather_panel
from tilery.targets.cpu.gemm.storage import round_to_low_bits
from tilery.targets.cpu.gemm.tile import pad_k
from tilery.targets.cpu.weights import compile_for_host
from tilery.tensor import Buffer, FunctionAttrs, PrimFunc
from tilery.tensor.quantized import QuantizedWeight

#: The columns that are quantized together, one per vector lane.
_LANES = 16
#: The candidates map a group's peak to the lowest integer plus one of these.
_PEAK_OFFSETS = (0.0, -0.3, 0.3, -0.6, 0.6, -1.0, 1.0)
_ATTRS: FunctionAttrs = {"trusted": True, "preserve_sum_order": True}


def compute_row_energies(matrix: np.ndarray) -> np.ndarray:
    """Return each row's sum of squares, after each finite column is scaled to a norm of 1."""
    sums = np.zeros((len(matrix), _LANES), np.float32)
    _compile_energy_kernel(DType(matrix.dtype))(np.require(matrix, requirements="A"), sums)
    energies: np.ndarray = sums.sum(1)
    return energies


def quantize_matrix(
    matrix: np.ndarray, row_factors: np.ndarray, format: WeightFormat
) -> tuple[QuantizedWeight, float]:
    """Return `matrix * row_factors[:, None]` as signed integers without zero points, and its error.

    Scales have the precision of float16. The error is relative to the Frobenius norm of `matrix`,
    after division by `row_factors`. It is NaN if that norm is zero or a scale is not finite.
    """
    (k, n), group_size = matrix.shape, format.group_size
    group_count, padded_n = -(-k // group_size), -(-n // _LANES) * _LANES
    factors = np.ones(group_count * group_size, np.float32)
    factors[:k] = row_factors
    columns = np.empty((padded_n, len(factors)), np.int8)
    scales = np.empty((group_count, padded_n), np.float32)
    kernel = _compile_quantizer(format, DType(matrix.dtype))
    words, squares = columns.view(np.int32).ravel(), np.empty((2, padded_n))
    kernel(np.require(matrix, requirements="A"), factors, words, scales, squares)
    squared_error, squared_norm = map(float, squares[:, :n].sum(1))
    error = math.sqrt(squared_error / squared_norm) if squared_norm else math.nan
    data = np.asfortranarray(columns[:n, :k].T)
    return QuantizedWeight(data, scales[:, :n], None, group_size, format.bits), error


def _declare_source(dtype: DType) -> Buffer:
    return Buffer("source", (Var("k"), Var("n")), dtype, strides=(Var("k_stride"), Var("n_stride")))


@functools.cache
def _compile_energy_kernel(dtype: DType) -> Model:
    source = _declare_source(dtype)
    params = source, Buffer.create("sums", (source.shape[0], _LANES), FLOAT32)
    return compile_for_host(main=PrimFunc(params, _add_energies(*params), _ATTRS))


@functools.cache
def _compile_quantizer(format: WeightFormat, dtype: DType) -> Model:
    padded_n = Var("padded_n")
    params = (
        _declare_source(dtype),
        Buffer("factors", (Var("padded_k"),), FLOAT32),
        Buffer("words", (Var("word_count"),), INT32),
        Buffer("scales", (Var("group_count"), padded_n), FLOAT32),
        Buffer.create("squares", (2, padded_n), FLOAT64),
    )
    return compile_for_host(main=PrimFunc(params, _quantize_panels(format, *params), _ATTRS))


@T.inline
def _add_energies(source: Buffer, sums: Buffer) -> None:
    (k, n), lanes = source.shape, ramp(0, 1, _LANES)
    scratch = T.alloc_buffer((pad_k(k), _LANES))
    values = T.decl_buffer((k, _LANES), data=scratch.address())
    peak, total = [T.alloc_buffer((_LANES,)) for _ in T.static_range(2)]
    for panel in T.serial(ceildiv(n, _LANES)):
        start = panel * _LANES
        gather_panel(values, source, start, T.bind(T.min(n - start, _LANES)), _LANES)
        peak[lanes] = 0.0
        total[lanes] = 0.0
        for row in T.serial(k):
            magnitude = T.bind(T.abs(values[row, lanes]))
            peak[lanes] = T.select(magnitude > peak[lanes], magnitude, peak[lanes])
        inverse_peak = T.bind(1.0 / peak[lanes])  # Keeps the squares in range.
        for row in T.serial(k):
            ratio = T.bind(values[row, lanes] * inverse_peak)
            values[row, lanes] = ratio * ratio
            total[lanes] += ratio * ratio
        inverse_total = T.bind(1.0 / total[lanes])
        for row in T.serial(k):
            sums[row, lanes] += T.select(
                inverse_total > 0.0, values[row, lanes] * inverse_total, 0.0
            )


def _round_to_range(x: Expr, bits: int) -> Expr:
    return T.min(T.max(T.nearbyint(x), -(2.0 ** (bits - 1))), 2.0 ** (bits - 1) - 1)


def _round_mantissa(x: Expr) -> Expr:
    """Round `x` to the 10 fraction bits of float16, but keep the exponent range of float32."""
    return T.reinterpret(FLOAT32, T.reinterpret(INT32, x) + 2**12 & -(2**13))


@T.inline
def _search_scales(best: Buffer, group: Buffer, bits: int) -> None:
    """Set `best` to each column's scale with the least squared error, weighted by |x|.

    Each candidate yields integers q, whose least-squares scale Σ|x|xq / Σ|x|q² reduces the error by
    (Σ|x|xq)² / Σ|x|q². The peak maps to the negative end of the range, which is the longer one.
    """
    lanes = ramp(0, 1, _LANES)
    peak, nans, xq, qq, best_gain = [T.alloc_buffer((_LANES,)) for _ in T.static_range(5)]
    for accumulator in (peak, nans, best_gain, best):
        accumulator[lanes] = 0.0
    for row in T.serial(group.shape[0]):
        value = T.bind(group[row, lanes])
        peak[lanes] = T.select(T.abs(value) > T.abs(peak[lanes]), value, peak[lanes])
        nans[lanes] += value * 0.0
    inverse_peak = T.bind(T.select(T.abs(peak[lanes]) > 1e-35, 1.0 / peak[lanes], 0.0))
    for offset in _PEAK_OFFSETS:
        xq[lanes] = 0.0
        qq[lanes] = 0.0
        for row in T.serial(group.shape[0]):
            x = T.bind(group[row, lanes] * inverse_peak)
            q = T.bind(_round_to_range(x * (offset - 2.0 ** (bits - 1)), bits))
            xq[lanes] += T.abs(x) * q * x
            qq[lanes] += T.abs(x) * q * q
        candidate = T.bind(xq[lanes] / qq[lanes])
        gain = T.bind(candidate * xq[lanes])
        best[lanes] = T.select(gain > best_gain[lanes], candidate, best[lanes])
        best_gain[lanes] = T.select(gain > best_gain[lanes], gain, best_gain[lanes])
    best[lanes] = _round_mantissa(best[lanes] * peak[lanes]) + nans[lanes]


@T.inline
def _quantize_panels(
    format: WeightFormat,
    source: Buffer,
    factors: Buffer,
    words: Buffer,
    scales: Buffer,
    squares: Buffer,
) -> None:
    """Fill `words` column by column, with 4 consecutive rows in the bytes of each word.

    Store each column's sums of squared errors and of squared values in the two rows of `squares`.
    """
    (k, n), padded_k, group_size = source.shape, factors.shape[0], format.group_size
    for panel in T.parallel(scales.shape[1] // _LANES):
        start, lanes = panel * _LANES, ramp(0, 1, _LANES)
        scratch = T.alloc_buffer((padded_k, _LANES))
        values = T.decl_buffer((k, _LANES), data=scratch.address())
        gather_panel(values, source, start, T.bind(T.min(n - start, _LANES)), _LANES)
        sums = T.alloc_buffer((2, _LANES), FLOAT64)
        for field in T.static_range(2):
            sums[field, lanes] = 0.0
        for index in T.serial(scales.shape[0]):
            row_start = index * group_size
            group = T.alloc_buffer((group_size, _LANES))
            for row in T.serial(group_size):
                scaled = scratch[row_start + row, lanes] * factors[row_start + row]
                group[row, lanes] = T.select(row_start + row < k, scaled, 0.0)
            best = T.decl_buffer((_LANES,), data=scales[index, start].address())
            _search_scales(best, group, format.bits)
            inverse = T.bind(T.select(T.abs(best[lanes]) > 0.0, 1.0 / best[lanes], 0.0))
            for row in T.serial(T.min(k - row_start, group_size)):
                rounded = _round_to_range(group[row, lanes] * inverse, format.bits) * best[lanes]
                restored = rounded * (1.0 / factors[row_start + row])
                value = T.bind(scratch[row_start + row, lanes])
                error = T.bind((restored - value).astype(FLOAT64))
                sums[0, lanes] += error * error
                sums[1, lanes] += value.astype(FLOAT64) * value.astype(FLOAT64)
            for quad in T.serial(group_size // 4):
                rows = [group[4 * quad + i, lanes] * inverse for i in T.static_range(4)]
                codes = [round_to_low_bits(_round_to_range(x, format.bits)) & 255 for x in rows]
                offset = (start * padded_k + row_start) // 4 + quad
                words[ramp(offset, padded_k // 4, _LANES)] = (
                    codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24
                )
        for field in T.static_range(2):
            squares[field, start + lanes] = sums[field, lanes]
