"""The GEMM on block-quantized weights whose activations are quantized too, by blocks of 32.

The products within a group are summed exactly, as integers. Scales, zero points and offsets are
applied to those sums in float32. A few rows expand the weights in registers, and more rows share
the expansion of a kc block.

For each block, an lhs panel has each row's quads, any multipliers, its scale, any initial sums, and
any sums of each group's dequantized activations.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tilery.base import FLOAT32, INT32, UINT8
from tilery.ir import Expr, ceildiv, ramp
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.block_products import (
    BlockProducts,
    QuantizedBlock,
    select_products,
    sum_squared_errors,
)
from tilery.targets.cpu.gemm.block_storage import StoredBlock
from tilery.targets.cpu.gemm.blocks import BlockFormat, Vectors
from tilery.targets.cpu.gemm.dot_product import dot_int16_pairs, pin_register
from tilery.targets.cpu.gemm.panels import REGISTER_TILES
from tilery.targets.cpu.gemm.tile import (
    declare_opaque_view,
    declare_view,
    split_vector,
    visit_row_tiles,
)
from tilery.targets.cpu.native import make_opaque
from tilery.tensor import Buffer, Load
from tilery.tensor.packed_integers import BLOCK, QUAD_COUNT

#: A block whose activations are all below this is treated as if its largest were this.
_MIN_PEAK = 1e-32
#: The ratio of the two scales that are compared. The second maps the peak to 125.
_SECOND_SCALE = 127 / 125
#: The registers hold the integer sums. The float32 accumulators are the result's elements.
_REGISTER_TILES = {(512, 32): (8, 2), (256, 16): (4, 2), (128, 32): (4, 4)}


@dataclass(frozen=True)
class StoredWeights:
    """The operands that a block of the rhs supplies, expanded in registers."""

    products: BlockProducts
    block: StoredBlock

    def load_words(self, quad: int, vector: int) -> Expr:
        return self.products.convert_quad(self.block.load_quad(quad, vector))

    def load_scales(self, group: int, vector: int) -> Expr:
        return self.block.load_scales(group, vector)

    def load_biases(self, group: int, vector: int) -> Expr:
        """Return the weights that `center` stands for."""
        block, center, encoding = self.block, self.products.center, self.products.encoding
        if encoding.zero_point == center:
            return block.load_offsets(group, vector)
        biases = (center - block.load_zero_points(group, vector)) * block.load_scales(group, vector)
        return biases + block.load_offsets(group, vector) if encoding.has_offsets else biases


@dataclass(frozen=True)
class ExpandedWeights:
    """The same operands in `words`: all quads, each group's scales, and each group's biases."""

    format: Int8BlockFormat
    words: Buffer

    def load_row(self, row: int, vector: int) -> Load:
        format = self.format
        return self.words[ramp(row * format.nr + vector * format.lanes, 1, format.lanes)]

    def load_words(self, quad: int, vector: int) -> Expr:
        return T.reinterpret(INT32, self.load_row(quad, vector))

    def load_scales(self, group: int, vector: int) -> Load:
        return self.load_row(QUAD_COUNT + group, vector)

    def load_biases(self, group: int, vector: int) -> Load:
        return self.load_scales(self.format.storage.groups_per_block + group, vector)

    @T.inline
    def store(self, source: StoredWeights) -> None:
        format, quads = self.format, T.static_range(QUAD_COUNT)
        for vector in T.static_range(format.vector_count):
            words = [T.bind(source.load_words(quad, vector)) for quad in quads]
            for group in T.static_range(format.storage.groups_per_block):
                T.store(self.load_scales(group, vector), source.load_scales(group, vector))
                if format.has_biases:
                    T.store(self.load_biases(group, vector), source.load_biases(group, vector))
            for quad in quads:
                T.store(self.load_row(quad, vector), T.reinterpret(FLOAT32, words[quad]))


type _Weights = StoredWeights | ExpandedWeights


@dataclass(frozen=True)
class _KcBlock:
    """`count` blocks from block `start` on. Tiles prefetch `step` bytes of the next for each."""

    expanded: Buffer
    start: Expr
    count: Expr
    prefetched: Buffer
    step: Expr


class Int8BlockFormat(BlockFormat):
    variant, max_streamed_m = "blocks_int8", 2
    register_tiles: ClassVar = REGISTER_TILES | _REGISTER_TILES
    #: The consecutive blocks of a row that share a scale. They are never split between kc blocks.
    blocks_per_scale: ClassVar[int] = 1

    @functools.cached_property
    def products(self) -> BlockProducts:
        return select_products(self.target, self.encoding, self.is_gemv)

    @functools.cache  # noqa: B019
    def list_specializations(self) -> list[Self]:
        formats = super().list_specializations()
        return formats + [gemv for format in formats if (gemv := format.gemv_format)]

    @property
    def gemv_format(self) -> Self | None:
        return replace(self, is_gemv=True) if self.products.multiplier_words else None

    @property
    def has_biases(self) -> bool:
        return self.encoding.has_offsets or self.encoding.zero_point != self.products.center

    @property
    def compares_scales(self) -> bool:
        """Whether to try two scales for each block, which lowers the error of 8 bits by 3%."""
        return self.blocks_per_scale == 1 and self.products.max_activation < 128

    @property
    def sum_count(self) -> int:
        """The integer sums of one row and one column in a block."""
        return QUAD_COUNT // self.products.quads_per_sum

    def get_group(self, index: int) -> int:
        """Return the group of a block that its sum `index` belongs to."""
        return index * self.storage.groups_per_block // self.sum_count

    @property
    def scale_field(self) -> int:
        return QUAD_COUNT * self.products.words_per_quad + self.products.multiplier_words

    @property
    def group_sums_field(self) -> int:
        return self.scale_field + 1 + self.products.has_initial_sums * self.sum_count

    @property
    def lhs_block_words(self) -> int:
        return self.group_sums_field + self.has_biases * self.storage.groups_per_block

    @property
    def lhs_format(self) -> Int8BlockFormat:
        return self

    @property
    def expanded_words(self) -> int:
        """The words of a block of `ExpandedWeights`."""
        parameter_rows = (1 + self.has_biases) * self.storage.groups_per_block
        return (QUAD_COUNT + parameter_rows) * self.nr

    @T.inline
    def _find_scale(self, fields: Buffer, blocks: list[Expr]) -> None:
        """Store the scale of `blocks`, which is NaN if one is not finite."""
        # As integers, magnitudes keep their order and NaN is the largest.
        products = self.products
        magnitudes = [T.reinterpret(INT32, products.measure(x)) & 0x7FFFFFFF for x in blocks]
        peak_bits = T.vector_reduce("max", functools.reduce(T.max, magnitudes))
        peak = T.max(T.reinterpret(FLOAT32, peak_bits), _MIN_PEAK)
        scale = peak / (products.max_activation / products.measure_factor)
        fields[self.scale_field] = T.select(peak_bits < 0x7F800000, scale, math.nan)

    @T.inline
    def _refine_scale(self, fields: Buffer, blocks: list[Expr]) -> None:
        """Switch to a slightly larger scale, if that happens to round the block better."""
        scale = T.bind(fields[self.scale_field])
        inverse = 1.0 / scale
        terms = split_vector(blocks[0], QUAD_COUNT)
        first = sum_squared_errors(terms, inverse)
        second = sum_squared_errors(terms, inverse * (1 / _SECOND_SCALE))
        is_better = T.vector_reduce("add", first - second * _SECOND_SCALE**2) > 0
        fields[self.scale_field] = scale * T.select(is_better, _SECOND_SCALE, 1.0)

    @T.inline
    def _quantize_blocks(self, fields: Buffer, blocks: list[Expr]) -> None:
        scale = T.bind(fields[self.scale_field])
        inverse = 1.0 / scale
        for index, x in enumerate(blocks):
            block = self.products.quantize(x, inverse)
            self._store_block(fields, index * self.mr * self.lhs_block_words, block, scale)

    @T.inline
    def _store_block(self, panel: Buffer, start: int, block: QuantizedBlock, scale: Expr) -> None:
        products, integers, words = self.products, T.bind(block.integers), T.bind(block.words)
        if block.multipliers is not None:
            multipliers = T.reinterpret(FLOAT32, block.multipliers)
            panel[ramp(start + QUAD_COUNT, 1, products.multiplier_words)] = multipliers
        panel[ramp(start, 1, words.dtype.lanes)] = T.reinterpret(FLOAT32, words)
        panel[start + self.scale_field] = scale
        for index in T.static_range(self.sum_count * products.has_initial_sums):
            word = products.compute_initial_sum(integers, index)
            panel[start + self.scale_field + 1 + index] = T.reinterpret(FLOAT32, word)
        length = BLOCK // self.storage.groups_per_block
        for group in T.static_range(self.storage.groups_per_block * self.has_biases):
            part = T.shuffle(integers, integers, range(group * length, (group + 1) * length))
            total = T.vector_reduce("add", part).astype(FLOAT32)
            panel[start + self.group_sums_field + group] = total * scale

    @T.inline
    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> None:
        """Run each step as a loop of its own, so that the latencies of blocks overlap."""
        count, stride = self.blocks_per_scale, self.mr * self.lhs_block_words
        refinements = [self._refine_scale] * self.compares_scales
        for run_step in (self._find_scale, *refinements, self._quantize_blocks):
            for index in T.serial(k // (count * BLOCK)):
                fields = declare_view(panel[index * count * stride + row * self.lhs_block_words])
                spans = [ramp((index * count + i) * BLOCK, 1, BLOCK) for i in T.static_range(count)]
                run_step(fields, [source[span] for span in spans])
            if k % BLOCK > 0:
                fields = declare_view(panel[k // BLOCK * stride + row * self.lhs_block_words])
                mask = ramp(T.int32(0), 1, BLOCK) < (k % BLOCK).astype(INT32)
                run_step(fields, [T.load(source[ramp(k // BLOCK * BLOCK, 1, BLOCK)], mask)])

    def broadcast_field(self, lhs: Buffer, row: int, field: int) -> Expr:
        """Broadcast a word as a float, which on Zen needs no vector pipe."""
        word = T.broadcast(lhs[row * self.lhs_block_words + field], self.lanes)
        return self.pin_vector(word)

    def pin_vector(self, vector: Expr) -> Expr:
        return pin_register(self.target, vector) if self.target.is_x86 else vector

    def _broadcast_word(self, lhs: Buffer, row: int, field: int) -> Expr:
        return T.reinterpret(INT32, self.broadcast_field(lhs, row, field))

    @T.inline
    def _multiply_step(
        self,
        sums: list[Load],
        load_word: Callable[[int], Expr],
        step: int,
        b: Sequence[Sequence[Expr]],
        is_first: bool,
    ) -> None:
        """Add `step` of a row to its `sums`. All products precede the additions, as is faster."""
        products = self.products
        a = [T.bind(load_word(word)) for word in products.list_step_words(step)]
        if products.is_fused:
            for total, weights in zip(sums, b):
                T.store(total, products.multiply_add(weights[0], a[0], total))
        else:
            terms = [T.bind(self.pin_vector(products.multiply(x, a))) for x in b]
            if products.multiplier_words:
                multipliers = T.bind(load_word(QUAD_COUNT + step))
                terms = [T.bind(self.pin_vector(dot_int16_pairs(x, multipliers))) for x in terms]
            for total, term in zip(sums, terms):
                T.store(total, term if is_first else self.pin_vector(products.add(total, term)))

    @T.inline
    def compute_sum(self, sums: Vectors, lhs: Buffer, weights: _Weights, index: int) -> None:
        """Compute integer sum `index` of a block, before it is widened."""
        products, vectors = self.products, T.static_range(self.vector_count)
        step_count = T.meta_var(products.quads_per_sum // len(products.get_step_quads(0)))
        steps = T.static_range(index * step_count, (index + 1) * step_count)
        for total in [total for row_sums in sums for total in row_sums]:
            T.store(total, 0)
        for step in steps:
            quads = products.get_step_quads(step)
            b = [[T.bind(weights.load_words(quad, v)) for quad in quads] for v in vectors]
            for row, row_sums in enumerate(sums):
                load_word = functools.partial(self._broadcast_word, lhs, row)
                if step == steps[0] and products.has_initial_sums:
                    initial = load_word(self.scale_field + 1 + index)
                    for total in row_sums:
                        T.store(total, initial)
                is_first = step == steps[0] and not products.has_initial_sums
                self._multiply_step(row_sums, load_word, step, b, is_first)

    @T.inline
    def _multiply_sum(self, outputs: Vectors, lhs: Buffer, weights: _Weights, index: int) -> None:
        """Add integer sum `index` of a block, scaled, to `outputs`."""
        products, vectors = self.products, T.static_range(self.vector_count)
        group = self.get_group(index)
        tile = T.alloc_buffer((len(outputs), self.nr), INT32)
        sums = self.list_vectors(tile)
        self.compute_sum(sums, lhs, weights, index)
        scales = [T.bind(weights.load_scales(group, v)) for v in vectors]
        adds_biases = self.has_biases and (index == 0 or self.get_group(index - 1) < group)
        biases = [T.bind(weights.load_biases(group, v)) for v in vectors if adds_biases]
        for row, c in enumerate(outputs):
            row_scale = self.broadcast_field(lhs, row, self.scale_field)
            if adds_biases:
                row_sum = self.broadcast_field(lhs, row, self.group_sums_field + group)
            for v in vectors:
                widened = products.widen(sums[row][v]).astype(FLOAT32)
                scaled = T.fma(widened, scales[v] * row_scale, c[v])
                T.store(c[v], T.fma(biases[v], row_sum, scaled) if adds_biases else scaled)

    @T.inline
    def _multiply_weights(self, outputs: Vectors, lhs: Buffer, weights: _Weights) -> None:
        for index in T.static_range(self.sum_count):
            self._multiply_sum(outputs, lhs, weights, index)

    def multiply_block(self, outputs: Vectors, lhs: Buffer, block: StoredBlock) -> Any:
        return self._multiply_weights(outputs, lhs, StoredWeights(self.products, block))

    def expand_block(self, words: Buffer, block: StoredBlock) -> Any:
        return ExpandedWeights(self, words).store(StoredWeights(self.products, block))

    def multiply_expanded(self, outputs: Vectors, lhs: Buffer, words: Buffer) -> Any:
        """Add the products of `blocks_per_scale` blocks to `outputs`."""
        return self._multiply_weights(outputs, lhs, ExpandedWeights(self, words))

    @property
    def _prefetch_count(self) -> int:
        """The prefetches per tile and block: enough for four tiles to fetch the next kc block."""
        return -(-self.storage.block_bytes // (4 * CACHE_LINE))

    @T.inline
    def _multiply_tile(
        self, result: Buffer, lhs: Buffer, kc: _KcBlock, column: Expr, row: Expr, row_count: int
    ) -> None:
        """Add `kc` to `row_count` rows of `result`, from `row` on, which are in one lhs panel."""
        mr, lhs_words = self.mr, self.lhs_block_words
        lhs_panel = declare_view(lhs[row, 0])
        a = declare_opaque_view(self, lhs_panel[(kc.start * mr + row % mr) * lhs_words])
        ahead = declare_opaque_view(self, kc.prefetched[row // mr * kc.count * kc.step], UINT8)
        c = self.declare_tile(result, row, column, row_count)
        outputs = self.list_vectors(c)
        if kc.start.equal(0):
            for output in [output for row_outputs in outputs for output in row_outputs]:
                T.store(output, 0.0)
        for run in T.serial(kc.count // self.blocks_per_scale):
            index = run * self.blocks_per_scale
            for line in T.static_range(self._prefetch_count * self.blocks_per_scale):
                T.prefetch(ahead[index * kc.step + line * CACHE_LINE].address(), 2)
            block = declare_view(a[index * (mr * lhs_words)])
            words = declare_view(kc.expanded[index * self.expanded_words])
            self.multiply_expanded(outputs, block, words)

    @T.inline
    def multiply_panels(self, result: Buffer, lhs: Buffer, rhs: Buffer) -> None:
        """Expand kc blocks that fill half of the L1 cache, and stream the rows past each.

        Each kc block of the lhs is reused for all panels, as the whole lhs may exceed the L2 cache.
        """
        (m, n), mr = result.shape, self.mr
        block_bytes = self.storage.block_bytes
        multiple = self.blocks_per_scale
        max_length = max(self.target.l1_bytes // (8 * self.expanded_words * multiple), 1) * multiple
        block_count = ceildiv(lhs.shape[1], BLOCK)
        kc_count = T.max(ceildiv(block_count, max_length), 1)
        length = ceildiv(block_count, kc_count * multiple) * multiple
        step = T.min(ceildiv(block_bytes, T.max(m // mr, 1)), self._prefetch_count * CACHE_LINE)
        expanded = T.alloc_buffer((max_length * self.expanded_words,))
        for kc_index, panel in T.grid(kc_count, n // self.nr):
            start, column = kc_index * length, panel * self.nr
            stored = declare_view(rhs[0, column], UINT8)
            count = make_opaque(T.min(length, block_count - start), self.target)
            for index in T.serial(count):
                words = declare_view(expanded[index * self.expanded_words])
                self.expand_block(words, self.get_block(stored, start + index))
            wraps = (column + self.nr).equal(n) & (kc_index + 1 < kc_count)
            next_panel = declare_view(rhs[0, T.select(wraps, 0, column + self.nr)], UINT8)
            is_last = (column + self.nr).equal(n) & ~wraps
            next_start = T.select(is_last, 0, T.select(wraps, start + count, start))
            prefetched = declare_view(next_panel[next_start * block_bytes], UINT8)
            kc = _KcBlock(expanded, start, count, prefetched, step)
            visit_row_tiles(m, mr, functools.partial(self._multiply_tile, result, lhs, kc, column))
