"""Exact GEMMs on 8-bit integers, with dot products that accumulate in int32.

The instructions fix the signedness of each operand. A format that `has_offsets` stores each lhs
row and each rhs column less an offset, and adds back the terms that this removes:

    Σ a·b = Σ (a - a₀)(b - b₀) + b₀·Σ (a - a₀) + a₀·Σ b

That also admits an int16 rhs whose columns span at most 256 values, as bytes less a zero point do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tilery.base import INT32, UINT8, DType, PrecisionPolicy
from tilery.ir import Expr, ExprLike, ceildiv, const, ramp
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.dot_product import dot_quads, multiply_matrices, pin_register
from tilery.targets.cpu.gemm.panels import REGISTER_TILES, PanelFormat
from tilery.targets.cpu.gemm.storage import CHUNK, round_to_low_bits
from tilery.targets.cpu.gemm.tile import (
    Accumulators,
    Headers,
    declare_opaque_view,
    declare_view,
    visit_row_tiles,
)
from tilery.tensor import Buffer, Packed, Range

#: The steps of K in a chunk.
CHUNK_BYTES = 4 * CHUNK
# The header fields of a row, a₀ and Σ (a - a₀), and of a column, b₀ and Σ b.
_OFFSET, _SUM = 0, 1
#: This many consecutive tiles of rows prefetch the next nc block between them.
_PREFETCHING_TILES = 4


@dataclass(frozen=True)
class TileOperands:
    """The operands of a register tile, as views of words from its first row and column on."""

    headers: Headers
    lhs_panel: Buffer
    #: The index of the tile's first row in `lhs_panel`.
    row: Expr
    rhs: Buffer
    #: The view of a panel in the next nc block, from this tile's share of each step on.
    prefetched: Buffer
    result: Buffer
    k: Expr


@T.inline
def visit_chunks(row: Buffer, k: Expr, visit: Callable[[Expr, Expr, Expr | None], Any]) -> None:
    """Call `visit(index, bytes, mask)` on each chunk of `row`. A tail has zeros and a mask."""
    for index in T.serial(k // CHUNK_BYTES):
        visit(index, row[ramp(index * CHUNK_BYTES, 1, CHUNK_BYTES)], None)
    length = (k % CHUNK_BYTES).astype(INT32)
    if length > 0:  # Without AVX-512, a masked load of bytes would be scalar code.
        words = declare_view(row[k - k % CHUNK_BYTES], INT32)
        last_word = T.alloc_buffer((), INT32)
        last_word[()] = 0
        for i in T.serial(k % 4):
            last_word[()] = last_word[()] << 8 | row[k - 1 - i].astype(INT32)
        positions = T.meta_var(ramp(T.int32(0), 1, CHUNK))
        whole_words = T.load(words[ramp(0, 1, CHUNK)], positions < length // 4)
        tail = T.select(positions.equal(length // 4), last_word[()], whole_words)
        mask = ramp(T.int8(0), 1, CHUNK_BYTES) < length.astype("int8")
        visit(k // CHUNK_BYTES, T.reinterpret(UINT8, tail), mask)


def _pack_quad(values: Buffer, quad: Expr, offsets: Expr) -> Expr:
    """Return 4 rows of the float32 integers `values`, less `offsets`, as the bytes of words."""
    k, columns, parts = values.shape[0], ramp(0, 1, offsets.dtype.lanes), []
    for position in range(4):
        step = quad * 4 + position
        x = round_to_low_bits(values[T.min(step, k - 1), columns]) - offsets
        parts.append(T.select(step < k, x & 255, 0) << 8 * position)
    return functools.reduce(operator.or_, parts)


@dataclass(frozen=True)
class Int8Format(PanelFormat):
    """For `vpdpbusd` and `sdot`. A word holds four steps of K."""

    has_offsets: bool = True

    variant, word_dtype, k_per_word = "int8", INT32, 4
    lhs_header_words = rhs_header_words = 2
    is_tunable = False

    def __str__(self) -> str:
        return f"{self.variant}:{'offsets' if self.has_offsets else 'plain'}"

    def list_specializations(self) -> list[Self]:
        return [replace(self, has_offsets=False)]

    def specialize(self, weights: Any, policy: PrecisionPolicy, m: int) -> Self:
        return self

    def specialize_operands(self, lhs: DType, rhs: DType, has_zero_point: bool) -> Self:
        """Return the format for operands of these dtypes."""
        plain = replace(self, has_offsets=False)
        return plain if (lhs, rhs) == plain.stored_dtypes else self

    @property
    def stored_dtypes(self) -> tuple[str, str]:
        return "uint8" if self.target.is_x86 else "int8", "int8"

    def count_plane_words(self, k: Expr) -> Expr:
        """Return the words of an lhs panel that hold one byte for each element."""
        return ceildiv(k, CHUNK_BYTES) * (CHUNK * self.mr)

    def count_lhs_words(self, k: Expr) -> Expr:
        return self.lhs_data_offset + self.count_plane_words(k)

    def lhs_layout(self, k: Expr) -> Packed:
        return Packed(self, 0, self.mr, self.count_lhs_words(k) * 4)

    def count_rhs_words(self, k: Expr) -> Expr:
        return self.rhs_data_offset + ceildiv(k, CHUNK_BYTES) * (CHUNK * self.nr)

    def rhs_layout(self, k: Expr) -> Packed:
        return Packed(self, 1, self.nr, self.count_rhs_words(k) * 4)

    # Packing

    def _sum_bytes(self, x: Expr) -> Expr:
        """Return words that add up to the sum of the unsigned bytes `x`."""
        if self.target.is_x86:
            zeros = T.broadcast(T.uint8(0), CHUNK_BYTES)
            sums = T.call_llvm_intrin("int64x4", "llvm.x86.avx2.psad.bw", x, zeros)
            return T.reinterpret(INT32, sums)
        words = T.reinterpret(INT32, x)
        pairs = (words & 0x00FF00FF) + (words >> 8 & 0x00FF00FF)
        return (pairs & 0xFFFF) + (pairs >> 16)

    def choose_center(self, total: Expr, k: Expr) -> Expr:
        """Return what to subtract from a row of `k` unsigned bytes whose sum is `total`."""
        return const(128 if self.stored_dtypes[0] == "int8" else 0, INT32)

    @T.inline
    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> None:
        words, row_bytes = declare_view(panel[0], INT32), declare_view(source[0], UINT8)
        sign_bit = T.meta_var(128 if source.dtype == "int8" else 0)
        if self.has_offsets:
            sums, lanes = T.alloc_buffer((CHUNK,), INT32), ramp(0, 1, CHUNK)
            sums[lanes] = 0

            @T.inline
            def add_chunk(_: Expr, x: Expr, mask: Expr | None) -> None:
                sums[lanes] += self._sum_bytes(x ^ sign_bit)

            visit_chunks(row_bytes, k, add_chunk)
            padding = (ceildiv(k, CHUNK_BYTES) * CHUNK_BYTES - k).astype(INT32)
            total = T.vector_reduce("add", sums[lanes]) - padding * sign_bit
            center = T.bind(self.choose_center(total, k))
            words[row * self.lhs_header_words + _OFFSET] = center - sign_bit
            words[row * self.lhs_header_words + _SUM] = total - center * k.astype(INT32)
        else:
            center = T.bind(const(sign_bit, INT32))
        self.store_row(words, row, row_bytes, k, sign_bit, center.astype(UINT8))

    @T.inline
    def store_row(
        self, panel: Buffer, row: Expr, source: Buffer, k: Expr, sign_bit: int, center: Expr
    ) -> None:
        """Store the unsigned bytes `source ^ sign_bit`, less `center`."""

        @T.inline
        def store_chunk(index: Expr, x: Expr, _: Expr | None) -> None:
            self.store_chunk(panel, index, row, (x ^ sign_bit) - center)

        visit_chunks(source, k, store_chunk)

    def get_chunk_offset(self, index: ExprLike, row: ExprLike) -> ExprLike:
        """Return the word of an lhs panel at which chunk `index` of `row` starts."""
        return self.lhs_data_offset + (index * self.mr + row) * CHUNK

    @T.inline
    def store_chunk(self, panel: Buffer, index: Expr, row: Expr, values: Expr) -> None:
        panel[ramp(self.get_chunk_offset(index, row), 1, CHUNK)] = T.reinterpret(INT32, values)

    @T.inline
    def store_panel(self, header: Buffer, stored: Buffer, values: Buffer) -> None:
        k, columns, nr = values.shape[0], ramp(0, 1, self.nr), self.nr
        fields = T.decl_buffer(header.shape, INT32, data=header.address())
        fields[_OFFSET, columns] = 0
        if self.has_offsets:
            minima = T.alloc_buffer((nr,), INT32)
            minima[columns], fields[_SUM, columns] = 2**15, 0
            for step in T.serial(k):
                x = values[step, columns].astype(INT32)
                minima[columns] = T.min(minima[columns], x)
                fields[_SUM, columns] += x
            fields[_OFFSET, columns] = minima[columns] - DType(self.stored_dtypes[1]).limits[0]
        words = declare_view(stored[0], INT32)
        for pair in T.serial(ceildiv(k, CHUNK_BYTES) * (CHUNK // 2)):
            first, second = [
                T.bind(_pack_quad(values, 2 * pair + i, fields[_OFFSET, columns])) for i in (0, 1)
            ]
            words[ramp(pair * 2 * nr, 1, 2 * nr)] = T.shuffle(first, second, self.rhs_word_order)

    @property
    def rhs_word_order(self) -> list[int]:
        """The order in which the words of 8 steps of K are stored, counting columns first."""
        return list(range(2 * self.nr))

    # Multiplying

    @T.inline
    def store_tile(self, operands: TileOperands, sums: list[list[Any]]) -> None:
        """Store `sums`, by row and vector, plus the terms that the offsets have removed."""
        headers, vectors = operands.headers, T.static_range(self.vector_count)
        fields = (_OFFSET, _SUM) if self.has_offsets else ()
        columns = [[T.bind(headers.load_columns(v, field)) for field in fields] for v in vectors]
        for row, values in enumerate(sums):
            factors = [T.bind(headers.load_row(row, field)) for field in reversed(fields)]
            for v in vectors:
                total = T.meta_var(sum(map(operator.mul, columns[v], factors), values[v]))
                operands.result[row, ramp(v * self.lanes, 1, self.lanes)] = total

    @property
    def rhs_step_words(self) -> int:
        """The words of an rhs panel that one iteration of a tile's K loop reads."""
        return CHUNK * self.nr

    @T.inline
    def prefetch_step(self, operands: TileOperands, offset: Expr) -> None:
        for word in T.static_range(0, self.rhs_step_words // _PREFETCHING_TILES, CACHE_LINE // 4):
            T.prefetch(operands.prefetched[offset + word].address(), 2)

    def load_rhs(self, rhs: Buffer, quad: int, vector: int) -> Expr:
        return rhs[ramp(quad * self.nr + vector * self.lanes, 1, self.lanes)]

    def _load_lhs(self, lhs: Buffer, row: int, quad: int) -> Expr:
        if self.target.is_x86:
            return T.broadcast(lhs[row * CHUNK + quad], self.lanes)
        quads = lhs[ramp(row * CHUNK + quad // 4 * 4, 1, 4)]  # `sdot` takes a lane of a vector.
        return T.shuffle(quads, quads, [quad % 4] * 4)

    @T.inline
    def multiply_quads(self, accumulators: Accumulators, lhs: Buffer, rhs: Buffer) -> None:
        target = self.target
        for quad in T.static_range(CHUNK):
            b = [T.bind(self.load_rhs(rhs, quad, v)) for v in T.static_range(self.vector_count)]
            for row, sums in enumerate(accumulators.get_set(quad)):
                a = T.bind(self._load_lhs(lhs, row, quad))
                for total, words in zip(sums, b):
                    result = T.meta_var(dot_quads(target, a, words, total))
                    T.store(total, pin_register(target, result) if target.is_x86 else result)

    def create_accumulators(self, row_count: int) -> Accumulators:
        return Accumulators(self, row_count)

    def get_sums(self, accumulators: Accumulators, row: int, vector: int) -> Expr:
        return accumulators.sum_sets(row, vector)

    @T.inline
    def multiply_tile(self, operands: TileOperands, row_count: int) -> None:
        accumulators = T.meta_var(self.create_accumulators(row_count))
        accumulators.allocate_zeroed()
        for index in T.serial(ceildiv(operands.k, CHUNK_BYTES)):
            self.prefetch_step(operands, index * self.rhs_step_words)
            offset = T.meta_var(self.get_chunk_offset(index, operands.row))
            lhs = declare_view(operands.lhs_panel[offset], INT32)
            rhs = declare_view(operands.rhs[index * self.rhs_step_words], INT32)
            self.multiply_quads(accumulators, lhs, rhs)
        rows, vectors = T.static_range(row_count), T.static_range(self.vector_count)
        sums = [[self.get_sums(accumulators, row, v) for v in vectors] for row in rows]
        self.store_tile(operands, sums)

    @T.inline
    def _multiply_rows(
        self, matrices: tuple[Buffer, ...], panels: Range, start: Expr, row_count: int
    ) -> None:
        result, lhs, rhs = matrices
        row, share = start % self.mr, start // self.mr % _PREFETCHING_TILES
        lhs_panel = declare_opaque_view(self, lhs[start, 0], INT32)
        lhs_header = declare_view(lhs_panel[row * self.lhs_header_words], INT32)
        block_words = self.count_rhs_words(lhs.shape[1]) * panels.extent
        distance = block_words + share * (self.rhs_step_words // _PREFETCHING_TILES)
        for panel in T.serial(panels.start, panels.start + panels.extent):
            rhs_panel = declare_opaque_view(self, rhs[0, panel * self.nr], INT32)
            words = declare_view(rhs_panel[self.rhs_data_offset], INT32)
            prefetched = declare_opaque_view(self, words[distance], INT32)
            origin = declare_opaque_view(self, result[start, panel * self.nr], INT32)
            shape, strides = (row_count, self.nr), result.get_strides()
            tile = T.decl_buffer(shape, INT32, data=origin[0].address(), strides=strides)
            headers = Headers(self, lhs_header, rhs_panel)
            operands = TileOperands(headers, lhs_panel, row, words, prefetched, tile, lhs.shape[1])
            self.multiply_tile(operands, row_count)

    @T.inline
    def emit_gemm(self, result: Buffer, lhs: Buffer, rhs: Buffer) -> None:
        """Stream the rows past each nc block, which fills half of the L1 cache or is one panel."""
        (m, n), matrices = result.shape, (result, lhs, rhs)
        block_length = T.max(
            self.target.l1_bytes // 8 // T.max(self.count_rhs_words(lhs.shape[1]), 1), 1
        )
        for block in T.serial(ceildiv(n // self.nr, block_length)):
            first = block * block_length
            panels = Range(first, T.bind(T.min(block_length, n // self.nr - first)))
            visit_row_tiles(m, self.mr, functools.partial(self._multiply_rows, matrices, panels))


class Int8MatrixFormat(Int8Format):
    """For Arm's `smmla`. A vector holds 8 steps of K of two rows, or of two columns."""

    variant = "int8_matrix"
    register_tiles: ClassVar = REGISTER_TILES | {(128, 32): (6, 4)}

    @property
    def rhs_word_order(self) -> list[int]:
        return [half * self.nr + column for column in range(self.nr) for half in (0, 1)]

    @T.inline
    def store_chunk(self, panel: Buffer, index: Expr, row: Expr, values: Expr) -> None:
        words, start = T.reinterpret(INT32, values), self.get_chunk_offset(index, row // 2 * 2)
        for octet in T.static_range(CHUNK // 2):
            pair = T.meta_var(T.shuffle(words, words, [2 * octet, 2 * octet + 1]))
            panel[ramp(start + 4 * octet + row % 2 * 2, 1, 2)] = pair

    def create_accumulators(self, row_count: int) -> Accumulators:
        """Give each pair of rows two vectors per 4 columns. An odd `row_count` is padded."""
        return Accumulators(self, row_count + row_count % 2, 1)

    @T.inline
    def multiply_quads(self, accumulators: Accumulators, lhs: Buffer, rhs: Buffer) -> None:
        sums, rows = accumulators.get_set(), T.static_range(0, len(accumulators.rows), 2)
        for octet in T.static_range(CHUNK // 2):
            a = [T.bind(lhs[ramp(row * CHUNK + 4 * octet, 1, 4)]) for row in rows]
            for pair in T.static_range(self.nr // 2):
                b = T.bind(self.load_rhs(rhs, 2 * octet, pair))
                for total, words in zip([sums[row + pair % 2][pair // 2] for row in rows], a):
                    T.store(total, multiply_matrices(words, b, total))

    def get_sums(self, accumulators: Accumulators, row: int, vector: int) -> Expr:
        left, right = (accumulators.sum_sets(row // 2 * 2 + half, vector) for half in (0, 1))
        return T.shuffle(left, right, [row % 2 * 2 + lane for lane in (0, 1, 4, 5)])
