"""Attention with an online softmax over blocks of keys, which skips those that a mask hides.

A block's scores become its unnormalized probabilities, the terms, in place. Each result is divided
by its row's sum once at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tilery.base import BOOL, FLOAT32, INT32, INT64
from tilery.codegen.math import exp_nonpositive
from tilery.ir import Expr, apply, get_constant_int, ramp, substitute
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.softmax import Softmax
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.gemm.tile import declare_opaque_view
from tilery.targets.cpu.operands import Operands, round_up
from tilery.targets.cpu.templates import attention_masks as masks
from tilery.targets.cpu.templates.attention import choose_query_blocks
from tilery.targets.cpu.templates.attention_gemms import MIN_SQUARED_NORM, Float32Gemms, KeyBlock
from tilery.targets.cpu.templates.attention_int16 import Int16Gemms, is_int16_profitable
from tilery.targets.cpu.templates.attention_tiles import (
    add_squares,
    fold_vector,
    reduce_rows,
    shorten_tile,
)
from tilery.tensor import Body

#: Is added to the length of a row of scores, so that rows start in different cache sets.
_ROW_PADDING = 16


def _select_larger(a: Expr, b: Expr) -> Expr:
    """Return the maximum in one instruction, or `b` if either is NaN."""
    return T.select(a > b, a, b)


def _flag_nan(a: Expr, b: Expr) -> Expr:
    """Return a NaN with all bits set if either is NaN, and else 0, in one instruction."""
    is_nan = apply("isnan", a) | apply("isnan", b)
    return T.select(is_nan, T.reinterpret(FLOAT32, T.int32(-1)), 0.0)


class _OnlineSoftmax:
    """The running maxima and sums of a block of queries."""

    def __init__(self, softmax: Softmax, gemms: Float32Gemms, block_length: int) -> None:
        self.softmax, self.gemms, self.format = softmax, gemms, gemms.format
        self.block_length, add_buffer = block_length, gemms.buffers.add_buffer
        max_length = min(get_constant_int(gemms.qk.padded_n, block_length), block_length)
        self.scores = add_buffer("scores", gemms.outputs.shape[0], max_length + _ROW_PADDING)
        self.factors, self.maxima = (add_buffer(x, gemms.padded_mc) for x in ("factors", "maxima"))
        #: By row and lane: the sums of the terms.
        self.sums = add_buffer("sums", gemms.padded_mc, self.format.lanes)

    @T.inline
    def _compute_scores(
        self, block: KeyBlock, row: Expr, unmasked_end: Expr, get_score: Callable[[Expr], Expr]
    ) -> None:
        """Turn the dot products of `row` into scores, padded with -inf, and take their maxima."""
        (mr, nr), lanes, scores = self.format.tile_shape, self.format.lanes, self.scores
        columns, span, product = ramp(0, 1, nr), ramp(0, 1, lanes), self.softmax.product
        maxima, nan_bits = T.alloc_buffer((nr,)), T.alloc_buffer((lanes,), INT32)
        maxima[columns], nan_bits[span] = -math.inf, 0
        # LLVM would turn a select of the stored element into a masked store, which is slow on Zen.
        products = declare_opaque_view(self.format, scores[row, 0])
        length = T.bind(block.get_length(row // mr))

        @T.inline
        def apply_mask(panel: Expr, is_tail: bool) -> None:
            for lane in T.vectorized(nr, annotations={"lanes": nr}):
                j = T.meta_var(panel * nr + lane)
                score = T.meta_var(substitute(get_score(block.first + j), {product: products[j]}))
                is_key = T.meta_var(lane.astype(INT32) < (length % nr).astype(INT32))
                scores[row, j] = T.if_then_else(is_key, score, -math.inf) if is_tail else score

        @T.inline
        def update_maxima(panel: Expr) -> None:
            x = T.bind(scores[row, ramp(panel * nr, 1, nr)])
            maxima[columns] = _select_larger(maxima[columns], x)
            nan_bits[span] |= T.reinterpret(INT32, fold_vector(x, lanes, _flag_nan))

        if self.softmax.score is product:
            for panel in T.serial(length // nr):
                update_maxima(panel)
        else:
            unmasked_count = T.min(T.max(unmasked_end - block.first, 0), length) // nr
            for panel in T.serial(unmasked_count):
                update_maxima(panel)
            for panel in T.serial(unmasked_count, length // nr):
                apply_mask(panel, False)
                update_maxima(panel)
        if length % nr > 0:
            apply_mask(length // nr, True)
            update_maxima(length // nr)
        bits = T.reinterpret(INT32, fold_vector(maxima[columns], lanes, _select_larger))
        self.gemms.partials[row, span] = T.reinterpret(FLOAT32, bits | nan_bits[span])

    @T.inline
    def _compute_terms(self, block: KeyBlock, row: Expr) -> None:
        (mr, nr), lanes = self.format.tile_shape, self.format.lanes
        span, row_max = ramp(0, 1, lanes), T.bind(self.maxima[row])
        weights = self.gemms.term_weights
        sums, squares = T.alloc_buffer((lanes,)), T.alloc_buffer((lanes,))
        sums[span], squares[span] = 0.0, MIN_SQUARED_NORM
        length = T.bind(block.get_length(row // mr))
        for panel in T.serial(T.ceildiv(T.min(length, self.block_length), nr)):
            element = T.meta_var(self.scores[row, ramp(panel * nr, 1, nr)])
            terms = T.bind(exp_nonpositive(element - row_max, is_exact=weights is None))
            sums[span] += fold_vector(terms, lanes)
            if weights is None:
                T.store(element, terms)
            else:
                weighted = T.bind(terms * weights[ramp(block.first + panel * nr, 1, nr)])
                T.store(element, weighted)
                squares[span] = add_squares(squares[span], weighted)
        self.sums[row, span] = T.fma(self.sums[row, span], self.factors[row], sums[span])
        if weights is not None:
            self.gemms.partials[row, span] = squares[span]

    @T.inline
    def attend(self, keys: masks.KeyRange, batch: Expr, start: Expr, count: Expr) -> None:
        """Compute the state of `count` queries, from `start` on."""
        gemms, lanes, block_length = self.gemms, self.format.lanes, self.block_length
        for row in T.serial(round_up(count, self.format.mr)):
            self.maxima[row], self.sums[row, ramp(0, 1, lanes)] = -math.inf, 0.0
            for j in T.vectorized(gemms.outputs.shape[1]):
                gemms.outputs[row, j] = 0.0
        end = T.meta_var(keys.get_end((count - 1) // self.format.mr))
        for index in T.serial(keys.first // block_length, T.ceildiv(end, block_length)):
            first = T.bind(T.max(index * block_length, keys.first))
            max_length = (index + 1) * block_length - first
            get_length = partial(keys.count_keys, first, max_length)
            block = KeyBlock(first, count, get_length, self.scores, self.factors)
            gemms.multiply_keys(block)
            for row in T.serial(count):
                get_score = partial(self.softmax.bind_score, batch, start + row)
                self._compute_scores(block, row, keys.unmasked_end, get_score)
            reduce_rows(gemms.reduced, gemms.partials, count, T.max)
            for group in T.serial(T.ceildiv(count, lanes)):
                rows = ramp(group * lanes, 1, lanes)
                old_maxima = T.bind(self.maxima[rows])
                self.maxima[rows] = T.max(old_maxima, gemms.reduced[rows])
                self.factors[rows] = exp_nonpositive(old_maxima - self.maxima[rows])
            for row in T.serial(count):
                self._compute_terms(block, row)
            gemms.multiply_values(block)

    @T.inline
    def attend_visible(
        self, ranges: masks.KeyRangeCache, batch: Expr, block: Expr, count: Expr
    ) -> None:
        """Attend to the visible keys; or to all, if a row sees none, as they then all count."""
        key_count, skips_keys = T.meta_var(ranges.key_count), T.alloc_buffer((), BOOL)
        skips_keys[()] = (key_count > ranges.chunk_length) & (self.gemms.value_peak < math.inf)
        if skips_keys[()]:
            ranges.update_ranges(block, self.gemms.product_bound, batch, count)
        while T.bool(True):
            keys = ranges.select_range(block, T.bind(skips_keys[()]))
            self.attend(keys, batch, block * ranges.mc, count)
            if (keys.get_end(T.int64(0)) - keys.first).equal(key_count):
                break
            skips_keys[()], is_done = False, T.alloc_buffer((), BOOL)
            is_done[()] = True
            for row in T.serial(count):
                is_done[()] &= self.maxima[row] > masks.MIN_VISIBLE_SCORE
            if is_done[()]:
                break

    @T.inline
    def store_results(self, batch: Expr, start: Expr, count: Expr) -> None:
        softmax, pv = self.softmax, self.gemms.pv
        lanes, scales = self.format.lanes, self.gemms.reduced
        reduce_rows(scales, self.sums, count)
        for group in T.serial(T.ceildiv(count, lanes)):
            for lane in T.vectorized(lanes, annotations={"lanes": lanes}):
                row = T.meta_var(group * lanes + lane)
                # If a row's maximum is not finite, its terms were 0, but the graph's may be NaN.
                exponent = softmax.term(lambda x: x, self.maxima[row], self.maxima[row])
                inverse = substitute(softmax.scale, {softmax.row_sum: scales[row]})
                scale = T.select(apply("isnan", exponent), math.nan, inverse)
                scales[row] = T.select(pv.op.k_axes.size > 0, scale, 0.0)
        for row in T.serial(count):
            scale = scales[row]
            for j in T.vectorized(pv.op.n_axes.size):
                pv.emit_epilogue(self.gemms.outputs[row, j] * scale, batch, start + row, j)


def emit_online_attention(
    softmax: Softmax, qk: Operands, pv: Operands, context: CompileContext, choices: Choices
) -> Body:
    softmax, scale = softmax.extract_scale()
    qk = Operands(qk.op.replace(lhs=qk.op.lhs.astype(FLOAT32) * scale))
    is_profitable = get_constant_int(is_int16_profitable(qk, context.target))
    may_round = context.policy.rounds_operands and is_profitable != 0
    return _emit_tasks(softmax, qk, pv, may_round, choices)


@T.inline
def _emit_tasks(
    softmax: Softmax, qk: Operands, pv: Operands, may_round: bool, choices: Choices
) -> None:
    """Emit tasks of mc queries. A thread packs a head's keys and values once for all its tasks."""
    assert isinstance(qk.format, PanelFormat)
    format, has_mask = shorten_tile(qk.format), masks.has_mask(softmax)
    batches, m = T.meta_var(qk.op.batch_axes.size), T.meta_var(qk.op.m_axes.size)
    max_mc, mc, grain = choose_query_blocks(qk, pv, format.mr, choices)
    blocks = T.ceildiv(m, mc)
    # By default, a block's panel of values stays in the L1 cache. The error of int16 grows with it.
    default, longest = (512, 1024) if may_round else (256, 4096)
    block_length = choices.choose("keys", default, [128, 256, 512, 1024, longest])
    if may_round:
        slope = T.meta_var(softmax.get_max_slope())
        gemms: Float32Gemms = Int16Gemms(qk, pv, format, max_mc, block_length, slope)
    else:
        gemms = Float32Gemms(qk, pv, format, max_mc, measures_operands=has_mask)
    state = _OnlineSoftmax(softmax, gemms, block_length)
    ranges = masks.KeyRangeCache(softmax, gemms.buffers, format, mc, blocks) if has_mask else None
    cached_batch = gemms.buffers.add_buffer("cached_batch", dtype=INT64)
    for task in T.parallel(batches * blocks, annotations={"grain": grain}):
        gemms.buffers.statements  # noqa: B018
        batch, block = task // blocks, task % blocks
        start, count = block * mc, T.min(mc, m - block * mc)
        if ~cached_batch[()].equal(batch + 1):
            cached_batch[()] = batch + 1
            gemms.pack_head(batch)
        gemms.pack_queries(batch, start, count)
        if ranges:
            state.attend_visible(ranges, batch, block, count)
        else:
            keys = masks.KeyRange(T.int64(0), lambda _: qk.op.n_axes.size, T.int64(0))
            state.attend(keys, batch, start, count)
        state.store_results(batch, start, count)
