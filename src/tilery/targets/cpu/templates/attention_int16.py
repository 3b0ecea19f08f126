"""The two GEMMs of online attention in 16-bit integers, for the precisions that allow rounding.

The absolute error of a score matters, so one scale serves all keys, and one a block of queries.
The error of a result matters relative to its terms. So each value row is divided by its norm, and
its probabilities are multiplied by it; then each vector along K is scaled to the same norm.

Each GEMM falls back to float32 by itself, where it could be less accurate than with bfloat16.
"""

from __future__ import annotations

import math
from functools import partial

from tilery.arith import Analyzer
from tilery.base import FLOAT32, INT32, Target
from tilery.ir import Expr, ExprLike, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.dot_product import has_int8_dot_product
from tilery.targets.cpu.gemm.integers import (
    MAX_MAGNITUDE,
    MAX_NORM,
    Int16Format,
    ScaledInt16AddPipeFormat,
)
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.gemm.storage import round_to_low_bits
from tilery.targets.cpu.gemm.tile import declare_view, split_vector
from tilery.targets.cpu.operands import Operands
from tilery.targets.cpu.templates.attention_gemms import (
    MIN_SQUARED_NORM,
    Float32Gemms,
    KeyBlock,
    measure_peak,
    view_panels,
)
from tilery.targets.cpu.templates.attention_tiles import (
    GetPairSums,
    TiledGemm,
    add_squares,
    reduce_rows,
    shorten_tile,
)
from tilery.tensor import Buffer, Load

#: The limit of a score's RMS error, which is that of rounding its probability to bfloat16.
_MAX_SCORE_ERROR = 1.66e-3
#: The range of the largest value in which the squares of the weighted terms are accurate.
_MIN_VALUE_PEAK, _MAX_VALUE_PEAK = 1e-6, 1e14
#: The queries and the keys that amortize the conversions.
_MIN_QUERIES, _MIN_KEYS = 64, 64
#: Each thread converts the heads that it works on, so it needs this many queries of its own.
_MIN_QUERIES_PER_THREAD = 48


def is_int16_profitable(qk: Operands, target: Target) -> Expr:
    """Return whether int16 is faster for the sizes of `qk`, given enough queries per thread."""
    has_instructions = target.is_x86 and has_int8_dot_product(target)
    is_large = (qk.op.m_axes.size >= _MIN_QUERIES) & (qk.op.n_axes.size >= _MIN_KEYS)
    return Analyzer(sizes=True).simplify(is_large & has_instructions)


def _interleave_halves(low: Expr, high: Expr) -> Expr:
    """Return words with the low 16 bits of `low` and the high 16 bits of `high`."""
    a, b = T.reinterpret("int16", low), T.reinterpret("int16", high)
    count = a.dtype.lanes
    return T.reinterpret(INT32, T.shuffle(a, b, [i + i % 2 * count for i in range(count)]))


def _round_pairs(first: Expr, second: Expr) -> Expr:
    return _interleave_halves(round_to_low_bits(first), round_to_low_bits(second) << 16)


class Int16Gemms(Float32Gemms):
    """`slope` bounds the derivative of a score by its dot product.

    Of each nr terms or value rows, a word pairs that of key i with that of key i + nr / 2.
    """

    term_weights: Buffer

    def __init__(
        self,
        qk: Operands,
        pv: Operands,
        format: PanelFormat,
        mc: int,
        block_length: int,
        slope: Expr | None,
    ) -> None:
        super().__init__(qk, pv, format, mc, measures_operands=True)
        self.block_length, self.slope, target = block_length, slope, format.target
        self.uses_winograd = target.has_add_pipes
        format_type = ScaledInt16AddPipeFormat if self.uses_winograd else Int16Format
        self.int16_format = shorten_tile(format_type.create(target))
        query_count = qk.op.batch_axes.size * qk.op.m_axes.size
        has_enough_queries = query_count >= T.thread_count() * _MIN_QUERIES_PER_THREAD
        self.is_profitable = is_int16_profitable(qk, target) & has_enough_queries
        add_buffer, width, nr = self.buffers.add_buffer, self.queries.shape[1], format.nr
        self.query_words = add_buffer("query_words", mc, width // 2, dtype=INT32)
        shape = self.keys.shape[0], self.keys.shape[1] // 2, nr
        self.key_words = add_buffer("key_words", *shape, dtype=INT32)
        shape = self.values.shape[0], qk.padded_n // 2, nr
        self.value_words = add_buffer("value_words", *shape, dtype=INT32)
        # The quantization steps. The values have one per block of keys and column.
        self.query_step, self.key_step = (add_buffer(x)[()] for x in ("query_step", "key_step"))
        block_count = T.ceildiv(qk.padded_n, block_length)
        self.value_steps = add_buffer("value_steps", block_count, pv.padded_n)
        self.term_steps = add_buffer("term_steps", self.padded_mc)
        self.term_weights = add_buffer("term_weights", qk.padded_n)
        # Σx₀x₁ of the Winograd inner product. For the values, these are prefix sums by panel.
        self.query_sums = add_buffer("query_sums", self.padded_mc, dtype=INT32)
        self.term_sums = add_buffer("term_sums", self.padded_mc, dtype=INT32)
        self.key_sums = add_buffer("key_sums", qk.padded_n, dtype=INT32)
        self.value_sums = add_buffer("value_sums", qk.padded_n // nr + 1, pv.padded_n, dtype=INT32)

    @property
    def _rounds_keys(self) -> Expr | bool:
        """Return whether a score's error is small. Each rounding has a variance of step² / 12."""
        if self.slope is None:
            return False
        errors = self.query_step * self.key_norm, self.key_step * self.query_norm
        error = T.sqrt(errors[0] * errors[0] + errors[1] * errors[1]) * 12**-0.5
        return self.is_profitable & (error * self.slope <= _MAX_SCORE_ERROR)

    @property
    def _rounds_values(self) -> Expr:
        is_in_range = (self.value_peak > _MIN_VALUE_PEAK) & (self.value_peak < _MAX_VALUE_PEAK)
        return self.is_profitable & is_in_range

    @T.inline
    def _choose_step(self, step: Load, operand: Buffer, count: ExprLike, norm: Expr) -> None:
        measure_peak(step, operand, count)
        T.store(step, T.max(step * (1 / MAX_MAGNITUDE), norm * (1 / MAX_NORM)))

    def _add_pair_products(self, sums: Expr, first: Expr, second: Expr) -> Expr:
        parts = zip(*(split_vector(x, self.format.lanes) for x in (first, second, sums)))
        low, high = (self.int16_format.multiply_add(*part) for part in parts)
        return T.shuffle(low, high, range(self.format.nr))

    def _add_neighbor_products(self, sums: Expr, words: Expr) -> Expr:
        """Add the product of each pair of adjacent `words` to both of their lanes."""
        swapped = T.shuffle(words, words, [lane ^ 1 for lane in range(words.dtype.lanes)])
        return self.int16_format.multiply_add(words, swapped, sums)

    @T.inline
    def pack_head(self, batch: Expr) -> None:
        Float32Gemms.pack_head(self, batch)
        if self.is_profitable:
            self._quantize_keys()
        if self._rounds_values:
            inverses = T.alloc_buffer(self.term_weights.shape)
            self._measure_value_rows(inverses)
            for panel in T.serial(self.values.shape[0]):
                self._quantize_values(panel, inverses)
        else:
            for key in T.vectorized(self.qk.padded_n):
                self.term_weights[key] = 1.0

    @T.inline
    def _quantize_keys(self) -> None:
        keys, nr, columns = self.keys, self.format.nr, ramp(0, 1, self.format.nr)
        self._choose_step(self.key_step, keys, math.prod(keys.shape), self.key_norm)
        scale = T.bind(1.0 / self.key_step)
        for panel in T.serial(keys.shape[0]):
            sums = T.alloc_buffer((nr,), INT32)
            sums[columns] = 0
            for pair in T.serial(keys.shape[1] // 4):
                rows = [keys[panel, 4 * pair + k, columns] * scale for k in T.static_range(4)]
                words = [T.bind(_round_pairs(*rows[k : k + 2])) for k in (0, 2)]
                for index, word in enumerate(words):
                    self.key_words[panel, 2 * pair + index, columns] = word
                if self.uses_winograd:
                    sums[columns] = self._add_pair_products(sums[columns], *words)
            self.key_sums[ramp(panel * nr, 1, nr)] = sums[columns]

    def _load_value_row(self, panel: Expr, key: Expr) -> Expr:
        """Return the row of `key` in `panel`, or the last row if `key` is in the padding."""
        last_key = self.qk.op.n_axes.size - 1
        return self.values[panel, T.min(key, last_key), ramp(0, 1, self.format.nr)]

    @T.inline
    def _measure_value_rows(self, inverses: Buffer) -> None:
        """Set `term_weights` to the norms of the rows, and `inverses` to their inverses."""
        lanes, span = self.format.lanes, ramp(0, 1, self.format.lanes)
        key_count, partials = T.meta_var(self.qk.padded_n), T.alloc_buffer((lanes, lanes))
        for group in T.serial(key_count // lanes):
            for row in T.serial(lanes):
                squares = T.alloc_buffer((lanes,))
                squares[span] = MIN_SQUARED_NORM
                for panel in T.serial(self.values.shape[0]):
                    x = T.bind(self._load_value_row(panel, group * lanes + row))
                    squares[span] = add_squares(squares[span], x)
                partials[row, span] = squares[span]
            keys, totals = ramp(group * lanes, 1, lanes), T.alloc_buffer((lanes,))
            reduce_rows(totals, partials, T.int64(lanes))
            norms = T.bind(T.sqrt(totals[span]))
            self.term_weights[keys], inverses[keys] = norms, 1.0 / norms

    def _normalize_row(self, panel: Expr, key: Expr, inverses: Buffer) -> Expr:
        return self._load_value_row(panel, key) * inverses[key]

    @T.inline
    def _quantize_values(self, panel: Expr, inverses: Buffer) -> None:
        lanes, nr, block_length = self.format.lanes, self.format.nr, self.block_length
        span, columns, sums = ramp(0, 1, nr), ramp(panel * nr, 1, nr), T.alloc_buffer((nr,), INT32)
        sums[span] = self.value_sums[0, columns] = 0
        for block in T.serial(self.value_steps.shape[0]):
            first = block * block_length
            length, squares = T.min(block_length, self.qk.padded_n - first), T.alloc_buffer((2, nr))
            squares[0, span] = squares[1, span] = MIN_SQUARED_NORM
            for pair in T.serial(length // 2):
                for i in (0, 1):
                    x = T.bind(self._normalize_row(panel, first + 2 * pair + i, inverses))
                    squares[i, span] = T.fma(x, x, squares[i, span])
            steps = T.bind(T.sqrt(squares[0, span] + squares[1, span]) * (1 / MAX_MAGNITUDE))
            self.value_steps[block, columns], scales = steps, T.bind(1.0 / steps)
            for group in T.serial(first // nr, (first + length) // nr):
                for pair in T.serial(lanes // 2):
                    keys = [group * nr + 2 * pair + i for i in (0, lanes, 1, lanes + 1)]
                    rows = [self._normalize_row(panel, key, inverses) * scales for key in keys]
                    words = [T.bind(_round_pairs(*rows[k : k + 2])) for k in (0, 2)]
                    for index, word in enumerate(words):
                        self.value_words[panel, group * lanes + 2 * pair + index, span] = word
                    if self.uses_winograd:
                        sums[span] = self._add_pair_products(sums[span], *words)
                self.value_sums[group + 1, columns] = sums[span]

    @T.inline
    def pack_queries(self, batch: Expr, start: Expr, count: Expr) -> None:
        Float32Gemms.pack_queries(self, batch, start, count)
        if self.is_profitable:
            width, lanes = T.meta_var(self.queries.shape[1]), self.format.lanes
            self._choose_step(self.query_step, self.queries, count * width, self.query_norm)
            scale, span = T.bind(1.0 / self.query_step), ramp(0, 1, lanes)
            partials = T.decl_buffer(self.partials.shape, INT32, data=self.partials.address())
            for row in T.serial(count):
                sums = T.alloc_buffer((lanes,), INT32)
                sums[span] = 0
                for step in T.serial(width // 16):
                    x = T.meta_var(self.queries[row, ramp(step * 16, 1, 16)] * scale)
                    words = T.bind(T.reinterpret(INT32, round_to_low_bits(x).astype("int16")))
                    self.query_words[row, ramp(step * 8, 1, 8)] = words
                    if self.uses_winograd:  # Any lanes beyond the 8 words add zeros.
                        padded = T.shuffle(words, words * 0, range(lanes))
                        sums[span] = self._add_neighbor_products(sums[span], padded)
                partials[row, span] = sums[span]
            if self.uses_winograd:
                self._reduce_pair_sums(self.query_sums, partials, count)

    @T.inline
    def _reduce_pair_sums(self, result: Buffer, partials: Buffer, row_count: Expr) -> None:
        """Sum the rows of `partials`, in which each product is twice."""
        lanes = self.format.lanes
        reduce_rows(result, partials, row_count)
        for group in T.serial(T.ceildiv(row_count, lanes)):
            result[ramp(group * lanes, 1, lanes)] >>= 1

    def _create_gemm(self, lhs: Buffer, rhs: Buffer, get_pair_sums: GetPairSums) -> TiledGemm:
        return TiledGemm(self.int16_format, lhs, rhs, get_pair_sums if self.uses_winograd else None)

    @T.inline
    def multiply_keys(self, block: KeyBlock) -> None:
        if self._rounds_keys:
            keys = view_panels(self.key_words, block.first // self.format.nr, 0)
            key_sums = declare_view(self.key_sums[block.first], INT32)
            gemm = self._create_gemm(
                self.query_words, keys, lambda row, j: self.query_sums[row] + key_sums[j]
            )
            step = T.bind(self.query_step * self.key_step)
            self.emit_key_tiles(gemm, block, lambda sums: sums.astype(FLOAT32) * step)
        else:
            Float32Gemms.multiply_keys(self, block)

    @T.inline
    def _quantize_terms(self, block: KeyBlock, words: Buffer) -> None:
        """Round the terms in place. The threshold varies, so that small terms keep their sum."""
        (mr, nr), lanes, steps = self.format.tile_shape, self.format.lanes, self.term_steps
        span = ramp(0, 1, lanes)
        reduce_rows(steps, self.partials, block.row_count)
        for group in T.serial(T.ceildiv(block.row_count, lanes)):
            rows = ramp(group * lanes, 1, lanes)
            steps[rows] = T.sqrt(steps[rows]) * (1 / MAX_MAGNITUDE)
            self.reduced[rows] = 1.0 / steps[rows]
        # From 2¹⁵ to 2¹⁶, bits 8 to 23 of a float32 are its integer part less 2¹⁵.
        offsets = T.bind((ramp(T.int32(0), 1, nr).astype(FLOAT32) + 0.5) * (1 / nr) + 2.0**15)
        partials = T.decl_buffer(self.partials.shape, INT32, data=self.partials.address())
        for row in T.serial(block.row_count):
            scale, row_sums = T.bind(self.reduced[row]), T.alloc_buffer((lanes,), INT32)
            row_sums[span] = 0
            for panel in T.serial(T.ceildiv(block.get_length(row // mr), nr)):
                x = T.bind(T.fma(block.scores[row, ramp(panel * nr, 1, nr)], scale, offsets))
                low, high = split_vector(T.reinterpret(INT32, x), lanes)
                pairs = T.bind(_interleave_halves(low >> 8, high << 8))
                words[row, ramp(panel * lanes, 1, lanes)] = pairs
                if self.uses_winograd:
                    row_sums[span] = self._add_neighbor_products(row_sums[span], pairs)
            partials[row, span] = row_sums[span]
        if self.uses_winograd:
            self._reduce_pair_sums(self.term_sums, partials, block.row_count)

    def _get_value_pair_sums(self, block: KeyBlock, row: Expr, columns: Expr) -> Expr:
        (mr, nr), sums = self.format.tile_shape, self.value_sums
        first = block.first // nr
        end = first + T.ceildiv(block.get_length(row // mr), nr)
        return self.term_sums[row] + (sums[end, columns] - sums[first, columns])

    def _scale_products(self, block: KeyBlock, row: Expr, columns: Expr, sums: Expr) -> Expr:
        value_steps = self.value_steps[block.first // self.block_length, columns]
        return sums.astype(FLOAT32) * value_steps * self.term_steps[row]

    @T.inline
    def multiply_values(self, block: KeyBlock) -> None:
        if self._rounds_values:
            words = T.decl_buffer(block.scores.shape, INT32, data=block.scores.address())
            values = view_panels(self.value_words, 0, block.first // 2)
            self._quantize_terms(block, words)
            gemm = self._create_gemm(words, values, partial(self._get_value_pair_sums, block))
            self.emit_value_tiles(gemm, block, partial(self._scale_products, block))
        else:
            Float32Gemms.multiply_values(self, block)
