"""The register-level loops of online attention: its GEMM tile, and reductions of many rows.

Unlike the shared microkernels, the tile has a short K, a row-major lhs and its caller's epilogue.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from tilery.ir import Expr, get_constant_int, ramp
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.gemm.tile import Accumulators, Chunk, Headers, split_vector
from tilery.tensor import Buffer

#: How many words of K ahead a float32 rhs is prefetched. An int16 tile has no issue slots for that.
_PREFETCH_WORDS = 24

type Combine = Callable[[Expr, Expr], Expr]
#: Maps a row and a vector of columns to Σa₀a₁ + Σb₀b₁, the terms of the Winograd inner product.
type GetPairSums = Callable[[Expr, Expr], Expr]


def shorten_tile(format: PanelFormat) -> PanelFormat:
    """Return `format` with fewer rows where those still fill the pipes.

    With a short K, their stores overlap the next tile. They also pad short sequences less.
    """
    is_zen_avx2 = format.lanes == 8 and format.target.has_add_pipes
    return replace(format, mr=4 if is_zen_avx2 else min(format.mr, 8))


@dataclass(frozen=True)
class _RowMajorChunk(Chunk):
    first_row: Expr
    first_word: Expr
    length: ClassVar[int] = 4

    def load_lhs(self, row: int, k: int) -> Expr:
        word = self.lhs[self.first_row + row, self.first_word + k]
        return T.broadcast(word, self.headers.format.lanes)


@dataclass(frozen=True)
class TiledGemm:
    """A GEMM whose operands are padded to whole tiles, and with zeros to a multiple of 4 words."""

    format: PanelFormat
    #: By row and word; and by panel, word and column.
    lhs: Buffer
    rhs: Buffer
    #: If set, the format must use the Winograd inner product on the same accumulators in each pair.
    get_pair_sums: GetPairSums | None = None

    @T.inline
    def multiply_tile(
        self, tile: Expr, panel: Expr, word_count: Expr, store: Callable[[Expr, Expr, Expr], object]
    ) -> None:
        """Call `store(row, columns, sums)` for each vector of one tile of the result."""
        format, accumulators = self.format, Accumulators(self.format, self.format.mr)
        multiply = format.multiply_pairs if self.get_pair_sums else format.multiply_chunk
        top, headers = tile * format.mr, Headers(format, self.lhs, self.rhs)
        chunk_count = T.bind(T.ceildiv(word_count, _RowMajorChunk.length))
        prefetched = T.static_range(0, _RowMajorChunk.length * format.nr, CACHE_LINE // 4)
        accumulators.allocate_zeroed()
        # The static limit shows that the sums need no compensation.
        for index in T.serial(T.min(chunk_count, self.lhs.shape[1] // _RowMajorChunk.length)):
            first = T.meta_var(index * _RowMajorChunk.length)
            for offset in prefetched if format.word_dtype.is_float else ():
                T.prefetch(self.rhs[panel, first + _PREFETCH_WORDS, offset].address())
            load_rhs = functools.partial(self._load_rhs, panel, first)
            multiply(_RowMajorChunk(headers, self.lhs, load_rhs, accumulators, top, first))
        for row, vector in accumulators.positions:
            columns = ramp(panel * format.nr + vector * format.lanes, 1, format.lanes)
            sums = T.meta_var(accumulators.sum_sets(row, vector))
            if self.get_pair_sums and format.uses_winograd(row, vector, 0):
                store(top + row, columns, sums - self.get_pair_sums(top + row, columns))
            else:
                store(top + row, columns, sums)

    def _load_rhs(self, panel: Expr, first_word: Expr, k: int, vector: int) -> Expr:
        lanes = self.format.lanes
        return self.rhs[panel, first_word + k, ramp(vector * lanes, 1, lanes)]


def fold_vector(vector: Expr, lanes: int, combine: Combine = operator.add) -> Expr:
    """Combine the parts of `vector` that have `lanes` lanes each."""
    return functools.reduce(combine, split_vector(vector, lanes))


def add_squares(sums: Expr, vector: Expr) -> Expr:
    """Return `sums` plus the squares of `vector`, which may have several times its lanes."""
    parts = split_vector(vector, sums.dtype.lanes)
    return functools.reduce(lambda total, x: T.fma(x, x, total), parts, sums)


@T.inline
def reduce_rows(
    result: Buffer, partials: Buffer, row_count: Expr, combine: Combine = operator.add
) -> None:
    """Reduce each row of `partials`, which is one vector. Both are padded to whole vectors."""
    lanes = get_constant_int(partials.shape[1], 0)
    for group in T.serial(T.ceildiv(row_count, lanes)):
        rows = [partials[group * lanes + i, ramp(0, 1, lanes)] for i in T.static_range(lanes)]
        result[ramp(group * lanes, 1, lanes)] = _reduce_transposed([*rows], combine)


def _reduce_transposed(vectors: list[Expr], combine: Combine) -> Expr:
    """Return a vector whose lane i is the reduction of `vectors[i]`."""
    lanes = len(vectors)
    while len(vectors) > 1:
        size = lanes // len(vectors)
        kept = [lane + lanes if lane & size else lane for lane in range(lanes)]
        swapped = [index ^ size for index in kept]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [combine(T.shuffle(a, b, kept), T.shuffle(a, b, swapped)) for a, b in pairs]
    return vectors[0]
