"""Exact integer dot products of one group of a block, for each kind of instruction.

Both operands are vectors of 32-bit words. A step is one or two words, or quads, of each row
and of each column.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tilery.base import INT32, Target
from tilery.ir import Expr, const
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.block_storage import BlockEncoding
from tilery.targets.cpu.gemm.dot_product import (
    dot_byte_pairs,
    dot_int16_pairs,
    dot_quads,
    has_quad_dot_product,
)
from tilery.targets.cpu.gemm.storage import round_to_low_bits
from tilery.tensor.packed_integers import BLOCK, QUAD_COUNT

_SIGN_BITS = 0x80808080
#: Rounding four terms adds at most 2 to this, and 255 × 128 fits in int16.
_MAX_TERM_SUM = 126
_MAX_MULTIPLIER = 256
#: With the best of these, even Gaussian activations err 16% less than in blocks of 32 plain bytes.
_MULTIPLIER_FACTORS = 1.0, 1.012, 1.024, 1.036
#: Keeps a sum of eight float32 magnitudes finite.
_MEASURE_SCALE = 1 / 8


def _slice_lanes(vector: Expr, start: int, count: int) -> Expr:
    return T.shuffle(vector, vector, range(start, start + count))


def _add_all(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


def sum_squared_errors(terms: Iterable[Expr], factor: Expr) -> Expr:
    """Return, by lane, the sum of the squared errors of rounding each of `terms` × `factor`."""
    first, *others = (x * factor - T.nearbyint(x * factor) for x in terms)
    return functools.reduce(lambda total, x: T.fma(x, x, total), others, first * first)


def _add_halves(a: Expr, b: Expr) -> Expr:
    return T.reinterpret(INT32, T.reinterpret("uint16", a) + T.reinterpret("uint16", b))


@dataclass(frozen=True)
class QuantizedBlock:
    """A block of activations: its quads, its int32 multiples of the scale, and any multipliers."""

    words: Expr
    integers: Expr
    multipliers: Expr | None = None


@dataclass(frozen=True)
class BlockProducts:
    """Σ a × (w − `center`) for int8 activations and unsigned weights, by `vpdpbusd` or `sdot`."""

    target: Target
    encoding: BlockEncoding

    #: The largest `measure` of a block after scaling.
    max_activation: ClassVar[int] = 127
    measure_factor: ClassVar[float] = 1.0
    words_per_quad: ClassVar[int] = 1
    #: The words of multipliers in a block of the lhs: none, or one for each step.
    multiplier_words: ClassVar[int] = 0
    #: Whether the instruction is `multiply_add`, and not `multiply` followed by `add`.
    is_fused: ClassVar[bool] = True

    @property
    def has_signed_weights(self) -> bool:
        """Whether `convert_quad` subtracts `center`."""
        return not self.target.is_x86 and self.encoding.value_bits == 8

    @property
    def center(self) -> int:
        return 128 if self.has_signed_weights else self.encoding.zero_point or 0

    @property
    def has_initial_sums(self) -> bool:
        """Whether a sum starts from −`center` × Σ a, which the lhs stores."""
        return self.center > 0 and not self.has_signed_weights

    @property
    def quads_per_sum(self) -> int:
        return min(self.encoding.group_size, BLOCK) // 4

    def get_step_quads(self, step: int) -> tuple[int, ...]:
        return (step,)

    def list_step_words(self, step: int) -> list[int]:
        """Return the words of a block of the lhs that `step` reads."""
        count = self.words_per_quad
        return [quad * count + i for quad in self.get_step_quads(step) for i in range(count)]

    def measure(self, block: Expr) -> Expr:
        """Return the values whose largest magnitude, times `measure_factor`, decides the scale."""
        return block

    def quantize(self, block: Expr, inverse_scale: Expr) -> QuantizedBlock:
        integers = round_to_low_bits(block * inverse_scale) << 16 >> 16
        return QuantizedBlock(T.reinterpret(INT32, integers.astype("int8")), integers)

    def compute_initial_sum(self, integers: Expr, index: int) -> Expr:
        """Return the word that sum `index` of a block of activations starts from."""
        length = 4 * self.quads_per_sum
        return T.vector_reduce("add", _slice_lanes(integers, index * length, length)) * -self.center

    def convert_quad(self, quad: Expr) -> Expr:
        """Return the operand for a `quad` of unsigned bytes."""
        return T.reinterpret(INT32, quad ^ _SIGN_BITS if self.has_signed_weights else quad)

    def multiply(self, weights: Sequence[Expr], activations: Sequence[Expr]) -> Expr:
        """Return the two int16 sums of each word for the quads of a step."""
        products = (T.reinterpret(INT32, x) for x in map(dot_byte_pairs, weights, activations))
        return functools.reduce(_add_halves, products)

    def multiply_add(self, weights: Expr, activations: Expr, sums: Expr) -> Expr:
        return dot_quads(self.target, weights, activations, sums)

    def add(self, sums: Expr, products: Expr) -> Expr:
        return sums + products

    def widen(self, sums: Expr) -> Expr:
        """Return finished `sums` as int32."""
        return sums


class Int16SumProducts(BlockProducts):
    """`vpmaddubsw` on weights of up to 6 bits. The two halves of a word are separate sums.

    Those may wrap while they grow, but `center` keeps the finished ones within int16.
    """

    is_fused = False

    @property
    def center(self) -> int:
        return 1 << self.encoding.bits - 1 if self.encoding.bits > 4 else super().center

    @property
    def quads_per_sum(self) -> int:
        return min(super().quads_per_sum, 128 >> self.encoding.bits - 1)

    def compute_initial_sum(self, integers: Expr, index: int) -> Expr:
        pairs = T.reinterpret("int16", integers.astype("int8"))
        length = 2 * self.quads_per_sum
        sums = _slice_lanes((pairs << 8 >> 8) + (pairs >> 8), index * length, length)
        while (length := length // 2) > 1:
            sums = _slice_lanes(sums, 0, length) + _slice_lanes(sums, length, length)
        return T.reinterpret(INT32, sums * -self.center)

    def add(self, sums: Expr, products: Expr) -> Expr:
        return _add_halves(sums, products)

    def widen(self, sums: Expr) -> Expr:
        return dot_int16_pairs(sums, T.broadcast(const(0x10001, INT32), sums.dtype.lanes))


class MultiplierProducts(BlockProducts):
    """`vpmaddubsw` on weights of 7 or 8 bits, where full-range activations could saturate it.

    A step is two quads, so each int16 sum has four terms. Those four activations are scaled until
    their positive or their negative ones add up to `_MAX_TERM_SUM`. The `vpmaddwd` that widens the
    sum multiplies it by that scale, as an integer multiple of the block's.
    """

    max_activation, measure_factor = _MAX_TERM_SUM * _MAX_MULTIPLIER, 0.5 / _MEASURE_SCALE
    is_fused, multiplier_words = False, QUAD_COUNT // 2

    def get_step_quads(self, step: int) -> tuple[int, ...]:
        """Pair each quad with that of the next 8 activations, which is in the same lanes."""
        quad = step + step // 2 * 2
        return quad, quad + 2

    def _split_terms(self, block: Expr) -> list[Expr]:
        """Return the four terms of each int16 sum, as vectors with a lane for each sum."""
        return [T.shuffle(block, block, lanes) for lanes in self._list_term_lanes()]

    def _list_term_lanes(self) -> list[list[int]]:
        steps = [self.get_step_quads(step) for step in range(self.multiplier_words)]
        return [
            [4 * quads[term // 2] + half + term % 2 for quads in steps for half in (0, 2)]
            for term in range(4)
        ]

    def measure(self, block: Expr) -> Expr:
        """Return the larger of the positive and the negative part of each int16 sum."""
        terms = [term * _MEASURE_SCALE for term in self._split_terms(block)]
        return _add_all(map(T.abs, terms)) + T.abs(_add_all(terms))

    def _choose_multipliers(self, block: Expr, inverse_scale: Expr) -> Expr:
        """Return for each sum the one of a few admissible multipliers that rounds it best."""
        minima = self.measure(block) * (inverse_scale * (self.measure_factor / _MAX_TERM_SUM))
        terms, candidates = self._split_terms(block), []
        for factor in _MULTIPLIER_FACTORS:
            # This rounds up, but leaves the multiplier of the block's peak exact.
            multipliers = T.nearbyint(minima * factor + 0.499)
            multipliers = T.select(multipliers > 1.0, multipliers, 1.0)
            error = sum_squared_errors(terms, inverse_scale / multipliers)
            candidates.append((error * (multipliers * multipliers), multipliers))
        least_error, best = candidates[0]
        for error, multipliers in candidates[1:]:
            is_better = error < least_error
            best = T.select(is_better, multipliers, best)
            least_error = T.select(is_better, error, least_error)
        return best

    def quantize(self, block: Expr, inverse_scale: Expr) -> QuantizedBlock:
        multipliers = self._choose_multipliers(block, inverse_scale)
        inverses, integers = inverse_scale / multipliers, round_to_low_bits(multipliers) & 0xFFFF
        sums = {lane: i for lanes in self._list_term_lanes() for i, lane in enumerate(lanes)}
        lanes = [sums[lane] for lane in range(BLOCK)]
        stored = super().quantize(block, T.shuffle(inverses, inverses, lanes))
        multiples = stored.integers * T.shuffle(integers, integers, lanes)
        words = T.reinterpret(INT32, integers.astype("int16"))
        return QuantizedBlock(stored.words, multiples, words)


class Int16OperandProducts(BlockProducts):
    """`vpmaddwd` on activations of 12 bits, for a GEMV, which cannot amortize multipliers.

    A quad of the lhs is two words: its even and its odd elements.
    """

    max_activation, is_fused, words_per_quad = 16 * 127, False, 2

    def quantize(self, block: Expr, inverse_scale: Expr) -> QuantizedBlock:
        integers = super().quantize(block, inverse_scale).integers
        halves = integers.astype("int16")
        order = [start + index for start in range(0, BLOCK, 4) for index in (0, 2, 1, 3)]
        return QuantizedBlock(T.reinterpret(INT32, T.shuffle(halves, halves, order)), integers)

    def multiply(self, weights: Sequence[Expr], activations: Sequence[Expr]) -> Expr:
        pairs = T.reinterpret("uint16", weights[0])
        return _add_all(map(dot_int16_pairs, (pairs & 0xFF, pairs >> 8), activations))


def select_products(
    target: Target, encoding: BlockEncoding, is_gemv: bool = False
) -> BlockProducts:
    if has_quad_dot_product(target):
        return BlockProducts(target, encoding)
    if encoding.value_bits <= 6:
        return Int16SumProducts(target, encoding)
    return (Int16OperandProducts if is_gemv else MultiplierProducts)(target, encoding)
