"""The 8-bit GEMM on weights with integer scales, such as K-quants, for x86 without VNNI.

The `vpmaddwd` that widens an int16 sum also multiplies it by its scale. If 128 activations share a
scale too, their sums are added as integers and converted to float32 once.
"""

from __future__ import annotations

from typing import Any

from tilery.base import FLOAT32, INT32
from tilery.ir import Expr
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.block_products import Int16SumProducts, select_products
from tilery.targets.cpu.gemm.block_storage import StoredBlock, choose_encoding
from tilery.targets.cpu.gemm.blocks import Vectors
from tilery.targets.cpu.gemm.blocks_int8 import ExpandedWeights, Int8BlockFormat, StoredWeights
from tilery.targets.cpu.gemm.dot_product import dot_int16_pairs
from tilery.targets.cpu.gemm.tile import declare_view
from tilery.tensor import Buffer, Load
from tilery.tensor.packed_integers import BLOCK
from tilery.tensor.quantized import QuantizedWeight


class _IntegerScaleWeights(StoredWeights):
    def load_scales(self, group: int, vector: int) -> Expr:
        """Return the bits of words that have the integer scale in both halves."""
        scales = self.block.load_parameter("scales", group, vector)
        return T.reinterpret(FLOAT32, scales & 0xFFFF | scales << 16)


class SuperblockFormat(Int8BlockFormat):
    """An expanded block has integer scales, and ends with the factors of those."""

    variant, blocks_per_scale = "superblocks", 4

    def can_pack(self, weight: QuantizedWeight) -> bool:
        encoding = choose_encoding(weight, self.target)
        if not (encoding and encoding.has_factors) or len(weight) % (self.blocks_per_scale * BLOCK):
            return False
        return isinstance(select_products(self.target, encoding), Int16SumProducts)

    @property
    def expanded_words(self) -> int:
        return super().expanded_words + self.nr

    def _load_factors(self, words: Buffer, vector: int) -> Load:
        return ExpandedWeights(self, words).load_row(self.expanded_words // self.nr - 1, vector)

    @T.inline
    def expand_block(self, words: Buffer, block: StoredBlock) -> None:
        ExpandedWeights(self, words).store(_IntegerScaleWeights(self.products, block))
        for vector in T.static_range(self.vector_count):
            T.store(self._load_factors(words, vector), block.load_factors("scale_factors", vector))

    @T.inline
    def _add_sums(self, totals: Vectors, lhs: Buffer, weights: ExpandedWeights) -> None:
        """Add the integer sums of a block to `totals`, times their integer scales."""
        vectors = T.static_range(self.vector_count)
        for index in T.static_range(self.sum_count):
            tile = T.alloc_buffer((len(totals), self.nr), INT32)
            sums, group = self.list_vectors(tile), self.get_group(index)
            self.compute_sum(sums, lhs, weights, index)
            scales = [T.bind(weights.load_scales(group, v)) for v in vectors]
            for row_totals, row_sums in zip(totals, sums):
                for total, x, scale in zip(row_totals, row_sums, scales):
                    T.store(total, self.pin_vector(total + dot_int16_pairs(x, scale)))

    @T.inline
    def _add_biases(self, values: Vectors, lhs: Buffer, weights: ExpandedWeights) -> None:
        for group in T.static_range(self.storage.groups_per_block * self.has_biases):
            biases = [
                T.bind(weights.load_biases(group, v)) for v in T.static_range(self.vector_count)
            ]
            for row, row_values in enumerate(values):
                row_sum = self.broadcast_field(lhs, row, self.group_sums_field + group)
                for value, bias in zip(row_values, biases):
                    T.store(value, T.fma(bias, row_sum, value))

    @T.inline
    def _visit_blocks(self, visit: Any, tile: Vectors, lhs: Buffer, words: Buffer) -> None:
        for index in T.static_range(self.blocks_per_scale):
            block_lhs = declare_view(lhs[index * self.mr * self.lhs_block_words])
            block_words = declare_view(words[index * self.expanded_words])
            visit(tile, block_lhs, ExpandedWeights(self, block_words))

    @T.inline
    def multiply_expanded(self, outputs: Vectors, lhs: Buffer, words: Buffer) -> None:
        integers = T.alloc_buffer((len(outputs), self.nr), INT32)
        floats = T.alloc_buffer((len(outputs), self.nr))
        totals, values = self.list_vectors(integers), self.list_vectors(floats)
        for total in [total for row_totals in totals for total in row_totals]:
            T.store(total, 0)
        self._visit_blocks(self._add_sums, totals, lhs, words)
        factors = [T.bind(self._load_factors(words, v)) for v in T.static_range(self.vector_count)]
        for row, row_values in enumerate(values):
            row_scale = self.broadcast_field(lhs, row, self.scale_field)
            for value, total, factor, output in zip(row_values, totals[row], factors, outputs[row]):
                T.store(value, T.fma(total.astype(FLOAT32), factor * row_scale, output))
        self._visit_blocks(self._add_biases, values, lhs, words)
        for row_outputs, row_values in zip(outputs, values):
            for output, value in zip(row_outputs, row_values):
                T.store(output, value)
