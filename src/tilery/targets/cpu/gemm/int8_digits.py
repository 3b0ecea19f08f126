"""The exact 8-bit GEMM for x86 without VNNI, on `vpmaddubsw` with 16-bit partial sums.

A partial sum has 8 terms: two of each of the four words in a step of 16. It cannot saturate or
overflow while the 8 activations are small, as most of a real model's are. The packer splits the
others into the digits `16 * high + low`, each of which is small. A step in which any row of the
panel has a high digit runs a second time, for those digits.

Without offsets the activations are unsigned, and small means a sum of at most 256. With offsets
they are centered on their row's mean, and the weights are the unsigned operand. Then small means
that neither the positive nor the negative ones add up to more than 127.
"""

from __future__ import annotations

from typing import Self

from tilery.base import FLOAT32, INT32, UINT8, DType
from tilery.ir import Expr, ExprLike, ceildiv, get_constant_int, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.dot_product import dot_byte_pairs, dot_int16_pairs, pin_register
from tilery.targets.cpu.gemm.int8 import CHUNK_BYTES, Int8Format, TileOperands, visit_chunks
from tilery.targets.cpu.gemm.storage import round_to_low_bits
from tilery.targets.cpu.gemm.tile import declare_view
from tilery.tensor import Buffer

_STEP_WORDS, _STEP_BYTES, _DIGIT_BITS = 4, 16, 4
#: An lhs panel ends with 64-bit masks of the steps that have high digits.
_STEPS_PER_MASK = 64


def _sum_groups(x: Expr) -> Expr:
    """Return, in each int16, the sum of the 8 unsigned bytes of `x` in its partial sum."""
    sums = dot_byte_pairs(x, T.broadcast(T.int8(1), CHUNK_BYTES))
    for distance in (2, 4):
        sums = sums + T.shuffle(sums, sums, [lane ^ distance for lane in range(CHUNK_BYTES // 2)])
    return sums


class Int8DigitFormat(Int8Format):
    variant = "int8_digits"

    def specialize_operands(self, lhs: DType, rhs: DType, has_zero_point: bool) -> Self:
        return self if has_zero_point else super().specialize_operands(lhs, rhs, has_zero_point)

    @property
    def stored_dtypes(self) -> tuple[str, str]:
        return ("int8", "uint8") if self.has_offsets else ("uint8", "int8")

    @property
    def rhs_step_words(self) -> int:
        return _STEP_WORDS * self.nr

    def get_masks_offset(self, k: Expr) -> Expr:
        """Return the words of an lhs panel's header, its low digits and its high digits."""
        return self.lhs_data_offset + 2 * self.count_plane_words(k)

    def count_lhs_words(self, k: Expr) -> Expr:
        return self.get_masks_offset(k) + ceildiv(k, 8 * _STEPS_PER_MASK * _STEP_BYTES) * 16

    def choose_center(self, total: Expr, k: Expr) -> Expr:
        """Return the mean. It need not be exact, as the result is exact for any byte."""
        return round_to_low_bits(total.astype(FLOAT32) / k.astype(FLOAT32)) & 255

    def _is_large(self, x: Expr, center: Expr) -> Expr:
        """Return, for each pair of the bytes `x`, whether its partial sum could overflow."""
        if not self.has_offsets:
            return _sum_groups(x) > 256
        return (
            T.max(_sum_groups(T.max(x, center) - center), _sum_groups(T.max(x, center) - x)) > 127
        )

    def _get_step_offset(self, step: ExprLike, row: ExprLike) -> ExprLike:
        return self.lhs_data_offset + (step * self.mr + row) * _STEP_WORDS

    @T.inline
    def store_chunk(self, panel: Buffer, index: Expr, row: Expr, values: Expr) -> None:
        words = T.reinterpret(INT32, values)
        for half in (0, 1):
            span = T.meta_var(ramp(self._get_step_offset(2 * index + half, row), 1, _STEP_WORDS))
            panel[span] = T.shuffle(words, words, range(4 * half, 4 * half + _STEP_WORDS))

    @T.inline
    def store_row(
        self, panel: Buffer, row: Expr, source: Buffer, k: Expr, sign_bit: int, center: Expr
    ) -> None:
        masks = declare_view(panel[self.get_masks_offset(k)], "uint64")
        high_digits = declare_view(panel[self.count_plane_words(k)], INT32)
        if row.equal(0):
            for index in T.serial(ceildiv(k, _STEPS_PER_MASK * _STEP_BYTES)):
                masks[index] = 0

        @T.inline
        def store_digits(index: Expr, loaded: Expr, mask: Expr | None) -> None:
            unsigned = T.meta_var(loaded ^ sign_bit)
            x = T.bind(unsigned if mask is None else T.select(mask, unsigned, center))
            is_large = T.reinterpret(UINT8, -self._is_large(x, center).astype("int16"))
            digits = (x & 15) - (center & 15), (x >> _DIGIT_BITS) - (center >> _DIGIT_BITS)
            self.store_chunk(panel, index, row, T.select(is_large > 127, digits[0], x - center))
            self.store_chunk(high_digits, index, row, digits[1] & is_large)
            lanes = T.call_llvm_intrin("uint32", "llvm.x86.avx2.pmovmskb", is_large)
            steps = ((lanes & 0xFFFF) > 0).astype("uint64") + T.select(lanes > 0xFFFF, 2, 0)
            position = (2 * index % _STEPS_PER_MASK).astype("uint64")
            masks[2 * index // _STEPS_PER_MASK] |= steps.astype("uint64") << position

        visit_chunks(source, k, store_digits)

    @T.inline
    def _multiply_step(
        self, operands: TileOperands, digits: Buffer, step: Expr, factor: int
    ) -> None:
        """Add the products of `step` of the plane `digits`, times `factor`, to the result."""
        result, lanes, vectors = operands.result, self.lanes, T.static_range(self.vector_count)
        row_count = get_constant_int(result.shape[0], 0)
        lhs = declare_view(digits[self._get_step_offset(step, operands.row)], INT32)
        rhs = declare_view(operands.rhs[step * self.rhs_step_words], INT32)
        sums = T.alloc_buffer((row_count, 2 * self.nr), "int16")
        for quad in T.static_range(_STEP_WORDS):
            b = [T.bind(self.load_rhs(rhs, quad, v)) for v in vectors]
            for row in T.static_range(row_count):
                a = T.broadcast(lhs[row * _STEP_WORDS + quad], lanes)
                for v in vectors:
                    total = T.meta_var(sums[row, ramp(2 * v * lanes, 1, 2 * lanes)])
                    pairs = dot_byte_pairs(b[v], a) if self.has_offsets else dot_byte_pairs(a, b[v])
                    T.store(total, pin_register(self.target, total + pairs if quad else pairs))
                    if quad == _STEP_WORDS - 1:
                        factors = T.broadcast(T.int16(factor), 2 * lanes)
                        result[row, ramp(v * lanes, 1, lanes)] += dot_int16_pairs(total, factors)

    @T.inline
    def multiply_tile(self, operands: TileOperands, row_count: int) -> None:
        """Keep the int16 sums in registers, and the int32 sums in the result."""
        panel, k = operands.lhs_panel, operands.k
        self.store_tile(operands, [[0] * self.vector_count] * row_count)
        for step in T.serial(ceildiv(k, _STEP_BYTES)):
            self.prefetch_step(operands, step * self.rhs_step_words)
            self._multiply_step(operands, panel, step, 1)
        masks = declare_view(panel[self.get_masks_offset(k)], "uint64")
        high_digits = declare_view(panel[self.count_plane_words(k)], INT32)
        pending = T.alloc_buffer((), "uint64")
        for index in T.serial(ceildiv(k, _STEPS_PER_MASK * _STEP_BYTES)):
            pending[()] = masks[index]
            while pending[()] > 0:
                bit = T.call_llvm_intrin("int64", "llvm.cttz.i64", pending[()], True)
                pending[()] &= pending[()] - 1
                self._multiply_step(
                    operands, high_digits, index * _STEPS_PER_MASK + bit, 1 << _DIGIT_BITS
                )
