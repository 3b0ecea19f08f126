"""A GEMM that runs above the FMA peak, on cores whose vector adders are otherwise idle.

Winograd's inner product  a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁  trades a multiplication
for two additions. The sums of a₀a₁ and of b₀b₁ are computed while packing. Part of each register
tile uses it and the rest uses plain FMAs, in the ratio that fills all pipes.

Its error follows ‖a‖·‖b‖, while the documented bound is relative to Σ|a||b|. So rows and columns
are scaled by powers of two to equal norms, and it is used only where Σ|a||b| provably covers that
error. For any λ,

    Σ|a||b| ≥ λ·‖a‖₁ − ‖a‖₂·‖max(λ − |b|, 0)‖₂

That is weak for a row with outliers, so it is also tried on the row with its magnitudes clipped.

The error has two parts. Rounding the sums a₀ + b₁ and a₁ + b₀ costs a constant times ‖a‖·‖b‖. And
an accumulator carries the running sums of a₀a₁ and b₀b₁, its *drift*, so that each instruction may
err by 2⁻²⁴ of that. Packing measures the drift of each row and column. It is large for operands
that are periodic or of one sign, whose roundings do not cancel. Tiles that fail the test use
plain FMAs on the same operands.
"""

from __future__ import annotations

import math
from typing import ClassVar

from tilery.base import FLOAT32, INT32
from tilery.ir import Expr, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.panels import MAX_KC, REGISTER_TILES, PanelFormat
from tilery.targets.cpu.gemm.storage import CHUNK
from tilery.targets.cpu.gemm.tile import Chunk, Headers, Tile, get_row_vectors, visit_vectors
from tilery.tensor import Buffer, Load

#: The error apart from drift, relative to ‖a‖·‖b‖.
_CROSS_SUM_ERROR = 4e-7
_MIN_DENSITY = 0.2
#: The candidate values of λ, relative to a column's root mean square.
_LEVELS = (0.1, 0.2, 0.4, 0.65)
#: A row below this density is clipped to so many times its mean magnitude, for the last λ.
_MAX_CLIPPED_DENSITY, _CLIPPING_LEVEL = 0.7, 2.0
#: A typical ‖max(λ − |b|, 0)‖₂ / ‖b‖₂ for that λ. Any excess is added to a column's threshold.
_TYPICAL_SHORTFALL = 0.3
#: Norms within this many binades of 1 are scaled up to 2^_NORM_EXPONENT, so nothing underflows.
_NORM_EXPONENT = 20
#: The density of a row, and the density threshold of an rhs panel, that is huge, infinite or NaN.
#: Such a row or panel must not be multiplied by an operand that was scaled up.
_NON_FINITE_ROW, _NON_FINITE_PANEL = -1.0, 3.0
_UNREACHABLE_THRESHOLD = 2.0

# The header fields: the inverse scale; the minimum density ‖a‖₁ / (√K·‖a‖₂) of an lhs panel's rows
# up to this one, or an rhs panel's threshold, its λ and its margin threshold; Σx₀x₁ over the even
# and the odd pairs; the maximum drift error of the rows up to this one, or a column's scale; and
# their minimum margin: the bound for the clipped row and a typical column, less its drift error.
_INVERSE_SCALE, _DENSITY, _PAIR_SUMS, _DRIFT, _SCALE, _MARGIN = 0, 1, 2, 4, 4, 5


def _get_error_bound(k: Expr) -> Expr:
    """Return the documented bound, relative to Σ|a||b|."""
    return T.max(k.astype(FLOAT32) * 2.0**-24, 1e-5)


def _sum_by_parity(pairs: Expr) -> Expr:
    """Return the sum over the even pairs in lanes 0 and 1, and over the odd pairs in 2 and 3."""
    half = T.shuffle(pairs, pairs, range(8)) + T.shuffle(pairs, pairs, range(8, 16))
    return T.shuffle(half, half, range(4)) + T.shuffle(half, half, range(4, 8))


def _compute_scale(squares: Expr) -> tuple[Expr, Expr]:
    """Return whether a sum of squares is in range, and the power of two that scales its vector."""
    in_range = (squares >= 4.0**-_NORM_EXPONENT) & (squares <= 4.0**_NORM_EXPONENT)
    binades = (T.reinterpret(INT32, squares) >> 23) - 126 >> 1
    scale = T.reinterpret(FLOAT32, _NORM_EXPONENT + 127 - binades << 23)
    return in_range, T.select(in_range, scale, 1.0)


@T.inline
def _bound_clipped_row(result: Load, row: Buffer, k: Expr, l1_norm: Expr, norm: Expr) -> None:
    """Store the bound on Σ|a||b| / (‖a‖·‖b‖) from the clipped `row`, for a typical column."""
    limit = l1_norm * (_CLIPPING_LEVEL / k.astype(FLOAT32))
    magnitudes, squares = (T.meta_var(x) for x in get_row_vectors(T.alloc_buffer((2, 16))))
    for accumulator in (magnitudes, squares):
        T.store(accumulator, 0.0)

    @T.inline
    def measure_vector(_: Expr, x: Expr) -> None:
        clipped = T.bind(T.select(T.abs(x) < limit, T.abs(x), limit))
        T.store(magnitudes, magnitudes + clipped)
        T.store(squares, T.fma(clipped, clipped, squares))

    visit_vectors(row, k, measure_vector)
    gain = T.vector_reduce("add", magnitudes) * (_LEVELS[-1] / T.sqrt(k.astype(FLOAT32)))
    loss = T.sqrt(T.vector_reduce("add", squares)) * _TYPICAL_SHORTFALL
    T.store(result, (gain - loss) / norm)


class AddPipeFormat(PanelFormat):
    variant, skips_zeros = "add_pipe", True
    lhs_header_words, rhs_header_words, pair_sums_field = 6, 5, _PAIR_SUMS
    register_tiles: ClassVar = REGISTER_TILES | {(512, 32): (9, 2), (256, 16): (5, 2)}

    def _get_drift_error(self, even: Expr, odd: Expr, norm: Expr, k: Expr) -> Expr:
        """Return the Σ|a||b| / (‖a‖·‖b‖) that covers the rounding errors of an operand's drift.

        `even` and `odd` are the mean magnitudes of its running sums over the even and the odd
        pairs, and `norm` is its norm, all after scaling.
        """
        # Instructions per step of K, times the drift of one accumulator: see `uses_winograd`.
        drift = 0.5 * (even + odd) if self.lanes == 16 else 0.75 * T.max(even, odd)
        error = drift * (T.min(k, MAX_KC).astype(FLOAT32) * 2.0**-24)
        min_other_norm = math.ldexp(math.sqrt(0.5), _NORM_EXPONENT)
        return error / (norm * min_other_norm * _get_error_bound(k))

    @T.inline
    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> None:
        statistics, drifts = T.alloc_buffer((3, 16)), T.alloc_buffer((4,))
        magnitudes, squares, pairs = (T.meta_var(x) for x in get_row_vectors(statistics))
        drift = T.meta_var(drifts[ramp(0, 1, 4)])
        for accumulator in (magnitudes, squares, pairs, drift):
            T.store(accumulator, 0.0)

        @T.inline
        def measure_vector(offset: Expr, loaded: Expr) -> None:
            x, swapped_lanes = T.bind(loaded), [lane ^ 1 for lane in T.static_range(16)]
            T.store(magnitudes, magnitudes + T.abs(x))
            T.store(squares, T.fma(x, x, squares))
            T.store(pairs, T.fma(x, T.shuffle(x, x, swapped_lanes), pairs))
            T.store(drift, drift + T.abs(_sum_by_parity(pairs)))

        visit_vectors(source, k, measure_vector)
        l1_norm, square = T.vector_reduce("add", magnitudes), T.vector_reduce("add", squares)
        in_range, scale = _compute_scale(square)
        measured = T.select(in_range, l1_norm / T.sqrt(square * k.astype(FLOAT32)), 0.0)
        finite_density = T.meta_var(T.select(l1_norm.equal(0.0), 1.0, measured))
        density = T.select(square < math.inf, finite_density, _NON_FINITE_ROW)
        to_mean = scale * scale / T.ceildiv(k, 16).astype(FLOAT32)
        even, odd = (drifts[lane] * to_mean for lane in (0, 2))
        error = T.select(in_range, self._get_drift_error(even, odd, T.sqrt(square) * scale, k), 0.0)
        header = row * self.lhs_header_words
        previous = header - self.lhs_header_words
        min_density = T.if_then_else(row > 0, panel[previous + _DENSITY], density)
        panel[header + _DENSITY] = T.select(min_density < density, min_density, density)
        max_error = T.meta_var(T.if_then_else(row > 0, panel[previous + _DRIFT], 0.0))
        panel[header + _DRIFT] = T.max(max_error, error)
        panel[header + _INVERSE_SCALE] = T.select(l1_norm.equal(0.0), 0.0, 1.0 / scale)
        T.store(drift, _sum_by_parity(pairs) * scale * scale)
        for parity in (0, 1):
            panel[header + _PAIR_SUMS + parity] = drifts[2 * parity]
        visit_vectors(source, k, lambda offset, x: self.store_words(panel, row, offset, x * scale))
        bound = T.meta_var(panel[header + _MARGIN])
        T.store(bound, _LEVELS[-1] * density - _TYPICAL_SHORTFALL)
        # A row with zeros, as after a ReLU, will probably take the sparse path.
        first_words = T.meta_var(panel[ramp(self.lhs_data_offset + row * CHUNK, 1, CHUNK)])
        if (density >= _MIN_DENSITY) & (density < _MAX_CLIPPED_DENSITY):
            if ~T.vector_reduce("or", first_words.equal(0.0)):
                _bound_clipped_row(bound, source, k, l1_norm, T.sqrt(square))
        margin = bound - error
        min_margin = T.if_then_else(row > 0, panel[previous + _MARGIN], margin)
        T.store(bound, T.select(min_margin < margin, min_margin, margin))

    @T.inline
    def prepare_panel(self, header: Buffer, values: Buffer) -> None:
        length, columns = values.shape[0], ramp(0, 1, self.nr)
        statistics = T.alloc_buffer((6 + len(_LEVELS), self.nr))
        vectors = get_row_vectors(statistics)
        for accumulator in vectors:
            T.store(accumulator, 0.0)
        l1_norms, squares = (T.meta_var(x) for x in vectors[:2])
        pair_sums, drifts, shortfalls = vectors[2:4], vectors[4:6], vectors[6:]
        for k in T.serial(length):
            T.store(l1_norms, l1_norms + T.abs(values[k, columns]))
            T.store(squares, T.fma(values[k, columns], values[k, columns], squares))
        in_range, scale = _compute_scale(squares)
        count = length.astype(FLOAT32)
        rms = T.sqrt(squares / count) * scale
        for k in T.serial(length):
            b = T.abs(values[k, columns] * scale)
            for level, shortfall in zip(_LEVELS, shortfalls):
                gap = T.max(level * rms - b, 0.0)
                T.store(shortfall, T.fma(gap, gap, shortfall))
        # Summed in blocks, since one long sum would err by more than the GEMM itself does.
        for block in T.serial(T.ceildiv(length, 128)):
            for parity, (pair_sum, drift) in enumerate(zip(pair_sums, drifts)):
                partial = T.alloc_buffer((self.nr,))
                partial[columns] = 0.0
                for quad in T.serial(block * 32, T.min(block * 32 + 32, T.ceildiv(length, 4))):
                    pair = [values[quad * 4 + 2 * parity + k, columns] * scale for k in (0, 1)]
                    partial[columns] = T.fma(*pair, partial[columns])
                    T.store(drift, drift + T.abs(pair_sum + partial[columns]))
                T.store(pair_sum, pair_sum + partial[columns])
        if not self.storage.is_narrow:
            for k in T.serial(length):
                values[k, columns] *= scale
        header[_SCALE, columns] = scale
        header[_INVERSE_SCALE, columns] = T.select(l1_norms.equal(0.0), 0.0, 1.0 / scale)
        for parity in (0, 1):
            header[_PAIR_SUMS + parity, columns] = pair_sums[parity]

        norm = rms * T.sqrt(count)
        even, odd = (drift / T.ceildiv(length, 4).astype(FLOAT32) for drift in drifts)
        cross_sum_error = _CROSS_SUM_ERROR / _get_error_bound(length)
        error = cross_sum_error + self._get_drift_error(even, odd, norm, length)
        if_finite = T.meta_var(T.select(l1_norms.equal(0.0), 0.0, _UNREACHABLE_THRESHOLD))
        out_of_range = T.select(squares < math.inf, if_finite, _NON_FINITE_PANEL)
        # The λ that admits the sparsest rows, given the drift of a random row.
        allowance = 0.5 / T.sqrt(count)
        best_threshold, best_level = (T.meta_var(header[_DENSITY, i]) for i in (0, 1))
        header[_DENSITY, 0], header[_DENSITY, 1] = _NON_FINITE_PANEL, 0.0
        for level, shortfall in zip(_LEVELS, shortfalls):
            measured = T.meta_var(T.min(error + T.sqrt(shortfall) / norm, _UNREACHABLE_THRESHOLD))
            thresholds = T.select(in_range, measured, out_of_range)
            threshold = T.max(T.vector_reduce("max", thresholds), _MIN_DENSITY * level)
            if (threshold + allowance) * best_level < (best_threshold + allowance) * level:
                header[_DENSITY, 0], header[_DENSITY, 1] = threshold, level
        excess = T.max(T.sqrt(shortfalls[-1]) / norm - _TYPICAL_SHORTFALL, 0.0)
        margins = T.select(in_range, T.min(error + excess, _UNREACHABLE_THRESHOLD), out_of_range)
        header[_DENSITY, 2] = T.vector_reduce("max", margins)

    def scale_widened(self, headers: Headers, vector: int, words: Expr) -> Expr:
        return words * headers.load_columns(vector, _SCALE)

    @T.inline
    def _multiply_unscaled(self, chunk: Chunk) -> None:
        for k in T.static_range(CHUNK):
            a = chunk.load_lhs(0, k) * chunk.headers.load_row(0, _INVERSE_SCALE)
            for vector, accumulator in enumerate(chunk.accumulators.get_set()[0]):
                b = chunk.load_rhs(k, vector) * chunk.headers.load_columns(vector, _INVERSE_SCALE)
                T.store(accumulator, T.fma(a, b, accumulator))

    def unscale_row(self, headers: Headers, row: int, value: Expr) -> Expr:
        return value * headers.load_row(row, _INVERSE_SCALE)

    def finalize_result(self, headers: Headers, row: int, vector: int, value: Expr) -> Expr:
        value = self.unscale_row(headers, row, value)
        return value * headers.load_columns(vector, _INVERSE_SCALE)

    def are_rows_finite(self, headers: Headers, last_row: Expr | int) -> Expr:
        return headers.load_row(last_row, _DENSITY) > _NON_FINITE_ROW

    def is_panel_finite(self, headers: Headers) -> Expr:
        return headers.rhs[_DENSITY * self.nr] < _NON_FINITE_PANEL

    def list_tiles(self, headers: Headers, row_count: Expr) -> list[Tile]:
        fields = _DENSITY, _DRIFT, _MARGIN
        density, drift, margin = (headers.load_row(row_count - 1, field) for field in fields)
        threshold, level, min_margin = (headers.rhs[_DENSITY * self.nr + i] for i in range(3))
        is_accurate = (level * density - drift >= threshold) | (margin > min_margin)
        finite = self.is_finite(headers, row_count - 1)
        return [
            *self.list_winograd_tiles(is_accurate),
            *(Tile(n, self.multiply_chunk, self.finalize_result, finite) for n in (self.mr, 2, 1)),
            Tile(1, self._multiply_unscaled, super().finalize_result),
        ]
