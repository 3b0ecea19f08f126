"""The float32 panel format of the register-tiled GEMM, which is also the base of the others.

Operands consist of 32-bit words, each one or two steps of K. An lhs panel holds `mr` rows,
interleaved in chunks of `CHUNK` words. An rhs panel holds `nr` columns, interleaved word by word.
Both are padded with zeros to a K that is a multiple of 16, and may start with a header.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tilery.base import FLOAT32, UINT8, DType, PrecisionPolicy, Target
from tilery.ir import Expr, ExprLike, ceildiv, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm import microkernel, packing
from tilery.targets.cpu.gemm.sparse import MASK_BITS
from tilery.targets.cpu.gemm.storage import (
    CHUNK,
    BFloat16Storage,
    Float16Storage,
    Storage,
    is_representable,
)
from tilery.targets.cpu.gemm.tile import (
    Chunk,
    Headers,
    Tile,
    declare_view,
    pad_k,
    visit_vectors,
    widen_chunks,
)
from tilery.targets.cpu.native import has_assembler
from tilery.tensor import Body, Buffer, Packed, PrimFunc
from tilery.tensor.gemm_format import GemmFormat

#: Widening costs a little, so float32 weights are narrowed only where bandwidth may be the limit.
_MIN_NARROWED_SIZE, _MAX_NARROWED_M = 1 << 16, 64
#: The error model of `AddPipeFormat` holds up to this kc. Half of a kc has whole quantized blocks.
MAX_KC, _KC_MULTIPLE = 384, 64
#: (rows, vectors), by the bits of a vector and the number of registers.
REGISTER_TILES = {(512, 32): (12, 2), (256, 16): (6, 2), (128, 32): (5, 4), (128, 16): (4, 2)}


def _choose_kc(target: Target, nr: int) -> int:
    """Leave a quarter of the L1 cache to the lhs panels that stream past a kc block."""
    return min(max(target.l1_bytes * 3 // 4 // (4 * nr) // _KC_MULTIPLE, 1) * _KC_MULTIPLE, MAX_KC)


@dataclass(frozen=True)
class PanelFormat(GemmFormat):
    target: Target
    #: The rows and columns of a register tile.
    mr: int
    nr: int
    lanes: int
    #: The maximum words of K in a kc block.
    kc: int
    storage_type: type[Storage] = Storage

    variant: ClassVar[str] = "panels"
    word_dtype: ClassVar[DType] = FLOAT32
    k_per_word: ClassVar[int] = 1
    #: The chunks that are stored together, and so are never split between kc blocks.
    chunks_per_block: ClassVar[int] = 1
    #: Per row of an lhs panel, and per column of an rhs panel.
    lhs_header_words: ClassVar[int] = 0
    rhs_header_words: ClassVar[int] = 0
    skips_zeros: ClassVar[bool] = False
    #: Whether any register tile and kc work. A subclass with a microkernel of its own may not.
    is_tunable: ClassVar[bool] = True
    #: The header field with the correction terms of the Winograd inner product; 0 if it is unused.
    pair_sums_field: ClassVar[int] = 0
    register_tiles: ClassVar = REGISTER_TILES
    narrow_storages: ClassVar[tuple[type[Storage], ...]] = BFloat16Storage, Float16Storage

    @classmethod
    def create(cls, target: Target) -> Self:
        mr, vector_count = cls.register_tiles[target.vector_bits, target.vector_registers]
        lanes = target.vector_bits // 32
        nr = vector_count * lanes
        return cls(target, mr, nr, lanes, _choose_kc(target, nr))

    def __str__(self) -> str:
        default = self.create(self.target)
        is_tuned = (self.tile_shape, self.kc) != (default.tile_shape, default.kc)
        return (
            f"{self.variant}:{self.storage_type.name}" + f":{self.tile_name}x{self.kc}" * is_tuned
        )

    @property
    def tile_name(self) -> str:
        return f"{self.mr}x{self.nr}"

    def list_tuning_options(self) -> dict[str, list[Any]]:
        """Offer register tiles with about as many accumulators as the default, and kc."""
        if not self.is_tunable:
            return {}
        count = self.mr * self.vector_count
        shapes = [(self.mr + extra, self.nr) for extra in (0, -1, 1)]
        shapes += [(count // vectors, vectors * self.lanes) for vectors in (2, 3, 4)]
        tiles = [f"{mr}x{nr}" for mr, nr in shapes if mr > 2]
        return {"register_tile": tiles, "kc": [self.kc, 64, 128, 192, 256, MAX_KC]}

    def apply_tuning_options(self, **options: Any) -> Self:
        mr, nr = map(int, options.get("register_tile", self.tile_name).split("x"))
        return replace(self, mr=mr, nr=nr, kc=options.get("kc", self.kc))

    def list_specializations(self) -> list[Self]:
        return [replace(self, storage_type=storage) for storage in self.narrow_storages]

    def specialize(self, weights: Any, policy: PrecisionPolicy, m: int) -> Self:
        if weights.size < _MIN_NARROWED_SIZE or (weights.itemsize != 2 and m > _MAX_NARROWED_M):
            return self
        formats = self.list_specializations()[: None if self.target.converts_float16 else 1]
        return next((x for x in formats if is_representable(x.storage.name, weights)), self)

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.mr, self.nr

    @property
    def storage(self) -> Storage:
        return self.storage_type(self.nr, self.lanes, self.word_dtype)

    @property
    def vector_count(self) -> int:
        return self.nr // self.lanes

    @property
    def lhs_data_offset(self) -> int:
        """The words of an lhs panel's header."""
        return -(-self.lhs_header_words * self.mr // 16) * 16

    @property
    def rhs_data_offset(self) -> int:
        return self.rhs_header_words * self.nr

    def get_masks_offset(self, k: Expr) -> Expr:
        """Return the words of an lhs panel before its nonzero masks."""
        return pad_k(k) // self.k_per_word * self.mr + self.lhs_data_offset

    def lhs_layout(self, k: Expr) -> Packed:
        words = self.get_masks_offset(k)
        if self.skips_zeros:
            words += pad_k((ceildiv(pad_k(k), MASK_BITS * self.k_per_word) + 1) * self.mr * 2)
        format = replace(self, storage_type=Storage)  # All storages share one lhs packer.
        return Packed(format, 0, self.mr, words * 4)

    def rhs_layout(self, k: Expr) -> Packed:
        size = pad_k(k) // (self.k_per_word * CHUNK) * self.storage.chunk_bytes
        return Packed(self, 1, self.nr, size + self.rhs_data_offset * 4)

    # Packing

    def pack_lhs(self, dtype: DType, row_offset: ExprLike) -> PrimFunc:
        return packing.emit_lhs_packer(self, dtype, row_offset)

    def pack_rhs(self, dtype: DType, source_dtype: DType) -> PrimFunc:
        return packing.emit_rhs_packer(self, dtype, source_dtype)

    @T.inline
    def store_words(self, panel: Buffer, row: Expr, k: Expr, words: Expr) -> None:
        """Store the words for 16 steps of `row`, from step `k` on."""
        floats = T.reinterpret(FLOAT32, words)
        for start in T.static_range(0, words.dtype.lanes, CHUNK):
            offset = self.lhs_data_offset + (k // self.k_per_word + start) * self.mr + row * CHUNK
            panel[ramp(offset, 1, CHUNK)] = T.shuffle(floats, floats, range(start, start + CHUNK))

    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> Body:
        """Pack `k` elements of `source` as `row` of `panel`. Rows are packed in order."""
        return visit_vectors(source, k, functools.partial(self.store_words, panel, row))

    def prepare_panel(self, header: Buffer, values: Buffer) -> Body:
        """Fill the header of an rhs panel, and scale its float32 `values` for storage."""
        return ()

    @T.inline
    def store_panel(self, header: Buffer, stored: Buffer, values: Buffer) -> None:
        """Store the float32 `values` of an rhs panel in the bytes `stored`, after its `header`."""
        length, storage = CHUNK * self.k_per_word, self.storage
        for index in T.serial(pad_k(values.shape[0]) // length):
            chunk = declare_view(stored[index * storage.chunk_bytes], UINT8)
            rows = T.decl_buffer((length, self.nr), data=values[index * length, 0].address())
            storage.store_chunk(chunk, rows)

    def scale_widened(self, headers: Headers, vector: int, words: Expr) -> Expr:
        """Apply to the `words` of a narrow storage any scale that `prepare_panel` left out."""
        return words

    # Multiplying

    def emit_microkernel(self, dtype: DType, lhs_dtype: DType, rhs_dtype: DType) -> PrimFunc:
        return microkernel.emit_microkernel(self, dtype, lhs_dtype, rhs_dtype)

    def emit_gemm(self, result: Buffer, lhs: Buffer, rhs: Buffer) -> Body:
        return microkernel.emit_gemm(self, result, lhs, rhs)

    def widen_block(
        self, result: Buffer, header: Buffer, stored: Buffer, start: Expr, chunk_count: Expr
    ) -> Body:
        """Widen `chunk_count` chunks of a panel, from chunk `start` on, which is at `stored`."""
        return widen_chunks(self, result, header, stored, chunk_count)

    def multiply_add(self, a: Expr, b: Expr, accumulator: Expr) -> Expr:
        return T.fma(a, b, accumulator)

    def multiply_add_in_place(self, a: Expr, b: Expr, accumulator: Expr) -> Expr:
        """Keep `accumulator` in its register. LLVM would move it to a free one, and then spill."""
        is_avx2 = self.lanes * 32 == self.target.vector_bits == 256
        if is_avx2 and "fma" in self.target.features and has_assembler(self.target):
            asm = "vfmadd231ps $1, $2, $0", "=x,x,x,0,~{memory}"
            return T.inline_asm(accumulator.dtype, *asm, a, b, accumulator)
        return self.multiply_add(a, b, accumulator)

    def add_words(self, a: Expr, b: Expr) -> Expr:
        return a + b

    @T.inline
    def multiply_chunk(self, chunk: Chunk) -> None:
        in_place = self.word_dtype.is_integer and len(chunk.accumulators.rows) > 1
        multiply_add = self.multiply_add_in_place if in_place else self.multiply_add
        for k in T.static_range(chunk.length):
            b = [T.bind(chunk.load_rhs(k, vector)) for vector in T.static_range(self.vector_count)]
            for row, accumulators in enumerate(chunk.accumulators.get_set(k)):
                a = chunk.load_lhs(row, k)
                for accumulator, words in zip(accumulators, b):
                    T.store(accumulator, multiply_add(a, words, accumulator))

    def uses_winograd(self, row: int, vector: int, pair: int) -> bool:
        """Select two thirds of a tile where registers allow. Half needs no temporaries."""
        return row % 3 < 2 if self.lanes == 16 else (vector + pair) % 2 == 1

    @T.inline
    def multiply_pairs(self, chunk: Chunk) -> None:
        """Use a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁, without the last two terms."""
        vectors, multiply_add = T.static_range(self.vector_count), self.multiply_add_in_place
        for pair in T.static_range(chunk.length // 2):
            b = [[T.bind(chunk.load_rhs(2 * pair + k, v)) for k in (0, 1)] for v in vectors]
            for row, c in enumerate(chunk.accumulators.get_set(pair)):
                a = [T.bind(chunk.load_lhs(row, 2 * pair + k)) for k in (0, 1)]
                for v in [v for v in vectors if not self.uses_winograd(row, v, pair)]:
                    T.store(c[v], multiply_add(a[1], b[v][1], multiply_add(a[0], b[v][0], c[v])))
                for v in [v for v in vectors if self.uses_winograd(row, v, pair)]:
                    cross_sums = self.add_words(a[0], b[v][1]), self.add_words(a[1], b[v][0])
                    T.store(c[v], multiply_add(*cross_sums, c[v]))

    def finalize_pairs(self, headers: Headers, row: int, vector: int, value: Expr) -> Expr:
        """Subtract Σa₀a₁ and Σb₀b₁, which the headers hold for the even and for the odd pairs."""
        for parity in (0, 1):
            if self.uses_winograd(row, vector, parity):
                field = self.pair_sums_field + parity
                terms = headers.load_row(row, field), headers.load_columns(vector, field)
                lhs_term, rhs_term = (T.reinterpret(self.word_dtype, term) for term in terms)
                value = value - (lhs_term + rhs_term)
        return self.finalize_result(headers, row, vector, value)

    def unscale_row(self, headers: Headers, row: int, value: Expr) -> Expr:
        """Undo in a sum any scale that `pack_row` applied to `row`."""
        return value

    def finalize_result(self, headers: Headers, row: int, vector: int, value: Expr) -> Expr:
        return value

    def are_rows_finite(self, headers: Headers, last_row: Expr | int) -> Expr | bool:
        """Return whether `multiply_chunk` is valid up to `last_row`, given a finite rhs panel."""
        return True

    def is_panel_finite(self, headers: Headers) -> Expr | bool:
        """Return True, without checking, if the format is valid for any rhs panel."""
        return True

    def is_finite(self, headers: Headers, last_row: Expr | int = 0) -> Expr | bool:
        return self.are_rows_finite(headers, last_row) & self.is_panel_finite(headers)

    def list_tiles(self, headers: Headers, row_count: Expr) -> list[Tile]:
        """Return the candidates for `row_count` rows. The first that fits takes the first rows."""
        counts = dict.fromkeys(count for count in (self.mr, 8, 5, 4, 2, 1) if count <= self.mr)
        return [Tile(count, self.multiply_chunk, self.finalize_result) for count in counts]

    def list_winograd_tiles(self, condition: Expr | bool = True) -> list[Tile]:
        counts = dict.fromkeys(count for count in (self.mr, 6, 4, 3) if count <= self.mr)
        return [Tile(n, self.multiply_pairs, self.finalize_pairs, condition) for n in counts]


class SparseFormat(PanelFormat):
    """Float32 with nonzero masks. An rhs panel's header is 0, or NaN if the panel is not finite."""

    variant, rhs_header_words, skips_zeros = "sparse", 1, True

    @T.inline
    def prepare_panel(self, header: Buffer, values: Buffer) -> None:
        columns = ramp(0, 1, self.nr)
        probes = T.alloc_buffer((self.nr,))
        probes[columns] = 0.0
        for k in T.serial(values.shape[0]):
            probes[columns] += values[k, columns] * 0.0
        header[0, columns] = T.vector_reduce("add", probes[columns])

    def is_panel_finite(self, headers: Headers) -> Expr:
        return headers.rhs[0].equal(0.0)
