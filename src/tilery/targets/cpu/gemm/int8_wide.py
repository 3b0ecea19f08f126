"""The exact 8-bit GEMM for a small K or N on x86 without VNNI, on operands widened to int16.

There, testing and splitting the activations for `Int8DigitFormat` costs more than it saves.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from tilery.base import FLOAT32, INT32, UINT8, DType
from tilery.ir import Expr, ceildiv, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.dot_product import dot_int16_pairs, pin_register
from tilery.targets.cpu.gemm.int8 import CHUNK_BYTES, Int8Format, TileOperands, visit_chunks
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.gemm.tile import declare_view, pad_k
from tilery.tensor import Body, Buffer

#: The words of a row that one iteration of a tile's K loop reads.
_STEP_WORDS = 2


def _count_row_words(k: Expr) -> Expr:
    return ceildiv(k, CHUNK_BYTES) * (CHUNK_BYTES // 2)


@dataclass(frozen=True)
class Int8WideFormat(Int8Format):
    """A word holds two steps of K. An lhs panel is row-major, and no panel has a header."""

    has_offsets: bool = False

    variant, k_per_word = "int8_wide", 2
    lhs_header_words = rhs_header_words = 0

    def specialize_operands(self, lhs: DType, rhs: DType, has_zero_point: bool) -> Self:
        return self

    def count_plane_words(self, k: Expr) -> Expr:
        return _count_row_words(k) * self.mr

    def count_rhs_words(self, k: Expr) -> Expr:
        return pad_k(k) // self.k_per_word * self.nr

    @T.inline
    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> None:
        halves = declare_view(panel[row * _count_row_words(k)], "int16")
        row_bytes = declare_view(source[0], UINT8)

        @T.inline
        def store_chunk(index: Expr, x: Expr, _: Expr | None) -> None:
            span = T.meta_var(ramp(index * CHUNK_BYTES, 1, CHUNK_BYTES))
            halves[span] = T.reinterpret(source.dtype, x).astype("int16")

        visit_chunks(row_bytes, k, store_chunk)

    def store_panel(self, header: Buffer, stored: Buffer, values: Buffer) -> Body:
        return PanelFormat.store_panel(self, header, stored, values)

    @T.inline
    def multiply_tile(self, operands: TileOperands, row_count: int) -> None:
        target, row_words = self.target, _count_row_words(operands.k)
        rows, vectors = T.static_range(row_count), T.static_range(self.vector_count)
        accumulators = T.meta_var(self.create_accumulators(row_count))
        accumulators.allocate_zeroed()
        for step in T.serial(ceildiv(operands.k, self.k_per_word * _STEP_WORDS)):
            offset = T.meta_var(operands.row * row_words + step * _STEP_WORDS)
            # On Zen, a broadcast of a float needs no vector pipe.
            lhs = declare_view(operands.lhs_panel[offset], FLOAT32)
            rhs = declare_view(operands.rhs[step * (_STEP_WORDS * self.nr)], INT32)
            for word in T.static_range(_STEP_WORDS):
                b = [T.bind(self.load_rhs(rhs, word, v)) for v in vectors]
                for row, sums in enumerate(accumulators.get_set(word)):
                    a = pin_register(target, T.broadcast(lhs[row * row_words + word], self.lanes))
                    terms = [T.bind(pin_register(target, dot_int16_pairs(a, x))) for x in b]
                    for total, term in zip(sums, terms):
                        T.store(total, pin_register(target, total + term))
        self.store_tile(operands, [[accumulators.sum_sets(i, v) for v in vectors] for i in rows])
