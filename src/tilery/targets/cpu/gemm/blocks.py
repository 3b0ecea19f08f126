"""The float32 GEMM on block-quantized weights, which stay packed in memory.

A few rows expand the weights in registers. More rows share the expansion of a kc block, and run the
register tiles of `PanelFormat` on it. Either way, each weight has the value that is stored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from tilery.base import FLOAT32, UINT8, PrecisionPolicy
from tilery.base.precision import WeightFormat
from tilery.ir import Expr, ceildiv, const, get_constant_int, ramp
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.gemm import microkernel
from tilery.targets.cpu.gemm.block_storage import (
    BlockEncoding,
    BlockStorage,
    StoredBlock,
    choose_encoding,
    list_encodings,
)
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.gemm.storage import CHUNK
from tilery.targets.cpu.gemm.tile import Accumulators, Headers, declare_view, pad_k
from tilery.tensor import Buffer, Load, Packed, Stmt
from tilery.tensor.packed_integers import BLOCK, QUAD_COUNT
from tilery.tensor.quantized import QuantizedWeight

#: How far prefetching runs ahead of the reads of the weights, in bytes.
_PREFETCH_DISTANCE = 512
#: A core reads memory a quarter faster from this many addresses at once than from one.
_STREAM_COUNT = 4

#: The vectors of a tile, by row.
type Vectors = list[list[Load]]
#: Maps a vector's index and its weights to those that are multiplied, by a power of two.
type Rescale = Callable[[int, Expr], Expr]


def _keep_scale(vector: int, weights: Expr) -> Expr:
    return weights


def _convert_byte(words: Expr, index: int, zero_points: Expr) -> Expr:
    """Return byte `index` of `words` minus `zero_points`, as float32 and exactly.

    The byte stays in the mantissa of a float whose exponent gives its lowest bit the value 1.
    """
    shift = index % 2 * 8
    mantissa = words >> index // 2 * 16 & 0xFF << shift
    biased = T.reinterpret(FLOAT32, mantissa | 127 + 23 - shift << 23)
    return biased - (zero_points + 2.0 ** (23 - shift))


@dataclass(frozen=True)
class BlockFormat(PanelFormat):
    encoding: BlockEncoding = field(default_factory=BlockEncoding)
    #: Whether this is another format's `gemv_format`.
    is_gemv: bool = False

    variant: ClassVar[str] = "blocks"
    chunks_per_block: ClassVar[int] = BLOCK // CHUNK
    max_streamed_m, is_tunable = 4, False

    def __str__(self) -> str:
        return f"{self.variant}:{self.encoding}" + ":gemv" * self.is_gemv

    @functools.cache  # noqa: B019
    def list_specializations(self) -> list[Self]:
        return [replace(self, encoding=encoding) for encoding in list_encodings()]

    def specialize(self, weights: Any, policy: PrecisionPolicy, m: int) -> Self:
        encoding = choose_encoding(weights, self.target)
        assert encoding is not None
        return replace(self, encoding=encoding)

    def can_pack(self, weight: QuantizedWeight) -> bool:
        return choose_encoding(weight, self.target) is not None

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat(self.encoding.bits, self.encoding.group_size)

    @property
    def lhs_block_words(self) -> int:
        """The words of one row in one block of an lhs panel."""
        return BLOCK

    @functools.cached_property
    def storage(self) -> BlockStorage:
        return BlockStorage(
            self.nr, self.lanes, self.word_dtype, self.encoding, 4 * self.rhs_data_offset
        )

    @property
    def lhs_format(self) -> BlockFormat:
        return replace(self, encoding=BlockEncoding())  # All encodings share one lhs packer.

    def lhs_layout(self, k: Expr) -> Packed:
        size = ceildiv(k, BLOCK) * (self.lhs_block_words * self.mr * 4)
        return Packed(self.lhs_format, 0, self.mr, size)

    def rhs_layout(self, k: Expr) -> Packed:
        storage = self.storage
        size = ceildiv(k, storage.record_length) * storage.record_bytes + storage.header_bytes
        return Packed(self, 1, self.nr, size)

    def pack_quantized_rhs(self, panels: np.ndarray, weight: QuantizedWeight) -> None:
        self.storage.store_weight(panels, weight)

    @T.inline
    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> None:
        PanelFormat.pack_row(self, panel, row, source, k)
        if pad_k(k) % BLOCK > 0:
            self.store_words(panel, row, pad_k(k), T.broadcast(const(0.0, FLOAT32), 16))

    def get_block(self, panel: Buffer, index: Expr) -> StoredBlock:
        return StoredBlock(self.storage, self.target, panel, index)

    @T.inline
    def _visit_weights(
        self, block: StoredBlock, visit: Any, rescale: Rescale = _keep_scale
    ) -> None:
        """Call `visit(k, vector, weights)` for each float32 vector of `block`."""
        group_count, vectors = self.storage.groups_per_block, T.static_range(self.vector_count)
        quad_count = QUAD_COUNT // group_count
        for group in T.static_range(group_count):
            scales = [T.bind(rescale(v, block.load_scales(group, v))) for v in vectors]
            zero_points = [T.bind(block.load_zero_points(group, v)) for v in vectors]
            if self.encoding.has_offsets:
                offsets = [T.bind(rescale(v, block.load_offsets(group, v))) for v in vectors]
            for quad in T.static_range(group * quad_count, (group + 1) * quad_count):
                words = [T.bind(block.load_quad(quad, v)) for v in vectors]
                for byte, v in [(byte, v) for byte in T.static_range(4) for v in vectors]:
                    integers = T.meta_var(_convert_byte(words[v], byte, zero_points[v]))
                    if self.encoding.has_offsets:
                        visit(4 * quad + byte, v, T.bind(T.fma(integers, scales[v], offsets[v])))
                    else:
                        visit(4 * quad + byte, v, T.bind(integers * scales[v]))

    @T.inline
    def widen_block(
        self, result: Buffer, header: Buffer, stored: Buffer, start: Expr, chunk_count: Expr
    ) -> None:
        panel = declare_view(header[0], UINT8)
        rescale = functools.partial(self.scale_widened, Headers(self, header, header))
        start_block, count = (x // self.chunks_per_block for x in (start, chunk_count))
        self.expand_blocks(result, panel, start_block, count, rescale)

    @T.inline
    def expand_blocks(
        self,
        result: Buffer,
        panel: Buffer,
        start: Expr,
        count: Expr,
        rescale: Rescale = _keep_scale,
    ) -> None:
        """Write `count` blocks of `panel`, from block `start` on, as float32 rows of `nr`."""
        for index in T.serial(count):
            words = declare_view(result[index * (BLOCK * self.nr)])
            store_weights = functools.partial(self._store_weights, words)
            self._visit_weights(self.get_block(panel, start + index), store_weights, rescale)

    def _store_weights(self, words: Buffer, k: int, vector: int, weights: Expr) -> Stmt:
        return T.store(words[ramp(k * self.nr + vector * self.lanes, 1, self.lanes)], weights)

    @T.inline
    def multiply_block(self, outputs: Vectors, lhs: Buffer, block: StoredBlock) -> None:
        """Add the products of `block` to `outputs`. `lhs` starts at their first row."""
        accumulators = Accumulators(self, len(outputs))
        accumulators.allocate_zeroed()

        @T.inline
        def multiply_vector(k: int, vector: int, weights: Expr) -> None:
            for row, c in enumerate(accumulators.get_set(k)):
                a = T.broadcast(lhs[(k // CHUNK * self.mr + row) * CHUNK + k % CHUNK], self.lanes)
                T.store(c[vector], T.fma(a, weights, c[vector]))

        self._visit_weights(block, multiply_vector)
        for row, v in accumulators.positions:
            T.store(outputs[row][v], outputs[row][v] + accumulators.sum_sets(row, v))

    @T.inline
    def _stream_panels(self, result: Buffer, lhs: Buffer, rhs: Buffer, m: int) -> None:
        """Compute all `m` rows in one pass over the weights, which are read as several streams."""
        rows, block_bytes = declare_view(lhs[0, 0]), self.storage.block_bytes
        panel_count = result.shape[1] // self.nr
        stream_length = ceildiv(panel_count, _STREAM_COUNT)
        for row in T.static_range(m):
            for column in T.vectorized(result.shape[1]):
                result[row, column] = 0.0
        for position in T.serial(stream_length):
            stream_count = ceildiv(panel_count - position, stream_length)
            for index in T.serial(ceildiv(lhs.shape[1], BLOCK)):
                a = declare_view(
                    rows[self.lhs_data_offset + index * (self.lhs_block_words * self.mr)]
                )
                for stream in T.serial(stream_count):
                    start = (stream * stream_length + position) * self.nr
                    panel = declare_view(rhs[0, start], UINT8)
                    ahead = declare_view(panel[index * block_bytes + _PREFETCH_DISTANCE], UINT8)
                    for line in T.static_range(0, block_bytes, CACHE_LINE):
                        T.prefetch(ahead[line].address())
                    c = self.declare_tile(result, const(0), start, m)
                    self.multiply_block(self.list_vectors(c), a, self.get_block(panel, index))
        for row in T.static_range(m if self.lhs_header_words else 0):
            for column in T.vectorized(result.shape[1]):
                result[row, column] = self.unscale_row(
                    Headers(self, rows, rows), row, result[row, column]
                )

    def declare_tile(self, result: Buffer, row: Expr, column: Expr, row_count: int) -> Buffer:
        """Return a view of one panel's columns. In a macro, assign the result to a name."""
        address, strides = result[row, column].address(), result.get_strides()
        return T.decl_buffer((row_count, self.nr), data=address, strides=strides)

    def list_vectors(self, tile: Buffer) -> Vectors:
        spans = [ramp(start, 1, self.lanes) for start in range(0, self.nr, self.lanes)]
        rows = range(get_constant_int(tile.shape[0], 0))
        return [[tile[row, span] for span in spans] for row in rows]

    @T.inline
    def multiply_panels(self, result: Buffer, lhs: Buffer, rhs: Buffer) -> None:
        """Compute `result`, expanding each kc block of a panel once for all rows."""
        chunk_count = ceildiv(lhs.shape[1], BLOCK) * self.chunks_per_block
        microkernel.multiply_panels(self, (result, lhs, rhs), const(0), chunk_count)

    @T.inline
    def emit_gemm(self, result: Buffer, lhs: Buffer, rhs: Buffer) -> None:
        m = result.shape[0]
        if not self.is_gemv and m > self.max_streamed_m:
            self.multiply_panels(result, lhs, rhs)
        for count in T.static_range(1, self.max_streamed_m + 1):
            if m.equal(count):
                self._stream_panels(result, lhs, rhs, count)
