"""Rescaling the K axis of a GEMM, so that fixed-point operands survive outlier channels.

Rounding a row a and a column b to integers errs in proportion to ‖a‖·‖b‖, while bfloat16 errs in
proportion to √Σa²b². The two differ without limit if a is large where b is small. So row k of the
rhs is divided by its norm, and element k of each lhs row is multiplied by it. All rows of the rhs
then have equal norms, and over the columns Σa²b² averages ‖a‖²·‖b‖² / K for every a.

The norms are taken after the columns are normalized, so that one large column does not decide them:

    peak[k] = max |b[k, n]|      size[n] = Σ |b[k, n]| / peak[k]      norm[k] = ‖b[k, n] / size[n]‖₂

Non-finite elements count as 0. A kernel computes this at run time. For constant weights NumPy does,
in place and in cache-sized chunks, which is several times faster than evaluating the same stages.
"""

from __future__ import annotations

import numpy as np

from tilery.base import FLOAT32, PrecisionPolicy
from tilery.ir import Expr, apply, maximum, select, substitute
from tilery.lower.kernels import Contraction
from tilery.tensor import Buffer, Load, ravel
from tilery.tensor.compute import Index, Stage, Trace, compute, materialize, reduce

#: The largest K for which 16-bit integers then err less than bfloat16 does.
MAX_K = 15000
#: Keeps reciprocals finite.
_TINY = 1e-30
_CHUNK_ELEMENTS = 1 << 18


def index_channel(scales: Buffer, contraction: Contraction) -> Load:
    """Return the element of `scales`, by batch and K, at the loop variables of `contraction`."""
    domains = contraction.batch_axes, contraction.k_axes
    return scales[tuple(ravel(x.variables, x.extents) for x in domains)]


def invert_scales(scales: np.ndarray) -> np.ndarray:
    """Return the reciprocals of `scales`, with 0 for the scale of a row of zeros."""
    return np.where(scales > 0, 1 / np.maximum(scales, _TINY), 0)


def compute_row_norms(matrix: np.ndarray) -> np.ndarray:
    """Return `norm` for a constant matrix, in passes over chunks that stay in cache."""
    step = max(1, _CHUNK_ELEMENTS // len(matrix))

    def get_magnitudes(start: int) -> np.ndarray:
        chunk = np.abs(matrix[:, start : start + step].astype(np.float32, copy=False))
        return chunk if np.isfinite(chunk.max()) else np.where(np.isfinite(chunk), chunk, 0)

    starts = range(0, matrix.shape[1], step)
    peaks, squares = np.full(len(matrix), _TINY, np.float32), np.zeros(len(matrix), np.float32)
    for start in starts:
        np.maximum(peaks, get_magnitudes(start).max(axis=1), out=peaks)
    for start in starts:
        chunk = get_magnitudes(start)
        chunk /= peaks[:, None]
        chunk /= np.maximum(chunk.sum(axis=0), _TINY)
        squares += np.einsum("kn,kn->k", chunk, chunk)
    return np.where(squares > 0, np.maximum(peaks * np.sqrt(squares), _TINY), 0)


def equilibrate_weights(
    matrices: np.ndarray, policy: PrecisionPolicy
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the rescaled `matrices`, by K, batch and N, and the lhs scales, by batch and K.

    Return None if the rows are even enough as they are.
    """
    k, batch_count, _ = matrices.shape
    norms = np.stack([compute_row_norms(matrices[:, batch]) for batch in range(batch_count)])
    energies = np.square(norms, dtype=np.float64)
    # Quantized weights share a scale among a group of rows, which leaves a small row few bits.
    min_energy_ratio = 0.5 if policy.weight_format else 2 * k / MAX_K
    if (energies >= min_energy_ratio * energies.mean(axis=1, keepdims=True)).all():
        return None
    dtype = np.dtype(np.float32)
    if matrices.dtype.name == "bfloat16" and (policy.weight_format or 2 * k <= MAX_K):
        # Powers of two keep the copy at 16 bits, and cost at most half of the slack.
        dtype, norms = matrices.dtype, _round_to_powers_of_two(norms, policy)
    inverses = invert_scales(norms).T[:, :, None]
    scaled = np.empty_like(matrices, dtype)
    with np.errstate(invalid="ignore"):
        np.multiply(matrices, inverses, out=scaled, dtype=np.float32, casting="unsafe")
    return scaled, norms


def _round_to_powers_of_two(norms: np.ndarray, policy: PrecisionPolicy) -> np.ndarray:
    """Round relative to the median, so that typical rows all keep the same scale.

    Quantized rows are rounded toward it: two scales among similar rows would cost each one bit.
    """
    is_nonzero = norms > 0
    exponents = np.log2(np.where(is_nonzero, norms, 1))
    median = np.median(exponents[is_nonzero])
    steps = (np.trunc if policy.weight_format else np.round)(exponents - median)
    return np.where(is_nonzero, np.exp2(steps + np.round(median)), 0).astype(np.float32)


def equilibrate_operands(
    contraction: Contraction,
) -> tuple[list[Stage], tuple[Buffer, ...], Contraction]:
    """Return stages that compute the scales, their two outputs, and `contraction` using those."""
    batch, k, n = contraction.batch_axes, contraction.k_axes, contraction.n_axes
    by_row, by_column = (batch.size, k.size), (batch.size, n.size)

    def get_magnitude(batch_index: Expr, row: Expr, column: Expr) -> Expr:
        indices = batch.unravel(batch_index) | k.unravel(row) | n.unravel(column)
        magnitude = apply("abs", substitute(contraction.rhs, indices).astype(FLOAT32))
        return select(magnitude < np.inf, magnitude, 0.0)

    def get_ratio(batch_index: Expr, row: Expr, column: Expr) -> Expr:
        return get_magnitude(batch_index, row, column) * inverse_peaks[batch_index, row]

    def get_square(i: Index, j: Index) -> Expr:
        normalized = get_ratio(*i, *j) * inverse_sizes[i[0], *j]
        return normalized * normalized

    def get_norm(i: Index) -> Expr:
        norm = maximum(apply("sqrt", squares[i]) / inverse_peaks[i], _TINY)
        return select(squares[i] > 0, norm, 0.0)

    with Trace() as trace:
        peaks = reduce("max", by_row, [n.size], lambda i, j: get_magnitude(*i, *j))
        inverse_peaks = materialize(compute(by_row, lambda i: 1 / maximum(peaks[i], _TINY)))
        sizes = reduce("add", by_column, [k.size], lambda i, j: get_ratio(i[0], j[0], i[1]))
        inverse_sizes = materialize(compute(by_column, lambda i: 1 / maximum(sizes[i], _TINY)))
        squares = reduce("add", by_row, [n.size], get_square)
        norms, inverses = (Buffer(name, by_row, FLOAT32) for name in ("norms", "inverses"))
        materialize(compute(by_row, get_norm), norms)
        materialize(compute(by_row, lambda i: select(norms[i] > 0, 1 / norms[i], 0.0)), inverses)
    lhs = contraction.lhs * index_channel(norms, contraction)
    rhs = contraction.rhs * index_channel(inverses, contraction)
    stages = [stage for stage in trace.stages if isinstance(stage, Stage)]
    return stages, (norms, inverses), contraction.replace(lhs=lhs, rhs=rhs)
