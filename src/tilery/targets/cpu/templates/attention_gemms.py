"""The two GEMMs of online attention in float32, and their operands.

Keys and values are in the plain `PanelFormat`, whose panels have no header, so that a range of keys
is a panel too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilery.base import FLOAT32, INT32
from tilery.ir import Expr, ExprLike, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.gemm.tile import pad_k
from tilery.targets.cpu.operands import Operands, round_up
from tilery.targets.cpu.templates.attention import pack_whole_rhs
from tilery.targets.cpu.templates.attention_tiles import TiledGemm, add_squares, reduce_rows
from tilery.tensor import Alloc, Body, Buffer, Declare, Load

#: Is added to each squared norm, which then bounds the squares that underflow too.
MIN_SQUARED_NORM = 1e-30


class WorkerBuffers:
    """The buffers that a thread keeps for all its tasks."""

    def __init__(self) -> None:
        self.statements: Body = ()

    def add_buffer(self, name: str, *shape: ExprLike, dtype: str = FLOAT32) -> Buffer:
        buffer = Buffer.create(name, shape, dtype, scope="worker")
        self.statements += (Alloc(buffer),)
        return buffer

    def add_panels(self, name: str, operands: Operands) -> tuple[Buffer, Buffer]:
        """Return the whole packed rhs, and a view of it by panel, step of K and column."""
        packed = Buffer.create(name, **operands.describe_rhs(operands.padded_n, "worker"))
        shape = operands.padded_n // operands.nr, pad_k(packed.shape[0]), operands.nr
        view = Buffer.create(name, shape, FLOAT32)
        self.statements += Alloc(packed), Declare(view, packed.address())
        return packed, view


@dataclass(frozen=True)
class KeyBlock:
    """The keys from `first` on, for `row_count` queries."""

    first: Expr
    row_count: Expr
    #: Maps a tile of rows to the number of keys that it takes, which never falls with the tile.
    get_length: Callable[[Expr], Expr]
    #: By row and key: the dot products, then the scores, and then the terms.
    scores: Buffer
    #: By row: what rescales the results of the earlier blocks.
    factors: Buffer


def view_panels(panels: Buffer, panel: ExprLike, word: ExprLike) -> Buffer:
    """Return `panels` from `panel` and `word` on. In a macro, assign the result to a name."""
    return T.decl_buffer(panels.shape, panels.dtype, data=panels[panel, word, 0].address())


@T.inline
def measure_peak(peak: Load, packed: Buffer, count: ExprLike) -> None:
    """Set `peak` to the largest magnitude among the first `count` floats of `packed`, or NaN."""
    words, bits = T.decl_buffer((count,), INT32, data=packed.address()), T.alloc_buffer((), INT32)
    bits[()] = 0
    for index in T.vectorized(count):
        bits[()] = T.max(bits[()], words[index] & 0x7FFFFFFF)
    T.store(peak, T.reinterpret(FLOAT32, bits[()]))


class Float32Gemms:
    """The GEMMs of up to `mc` queries. With `measures_operands`, the norms and the peak are set."""

    #: By key: what `multiply_values` expects the terms to be multiplied by; or None.
    term_weights: Buffer | None = None

    def __init__(
        self, qk: Operands, pv: Operands, format: PanelFormat, mc: int, measures_operands: bool
    ) -> None:
        self.qk, self.pv, self.format, self.measures_operands = qk, pv, format, measures_operands
        self.buffers = buffers = WorkerBuffers()
        self.packed_keys, self.keys = buffers.add_panels("keys", qk)
        self.packed_values, self.values = buffers.add_panels("values", pv)
        self.queries = buffers.add_buffer("queries", mc, T.max(self.keys.shape[1], 16))
        self.outputs = buffers.add_buffer("outputs", mc, pv.padded_n)
        #: The size of a buffer with one element per row.
        self.padded_mc = round_up(T.int64(mc), format.lanes)
        #: One vector per row, which `reduce_rows` turns into `reduced`.
        self.partials = buffers.add_buffer("partials", self.padded_mc, format.lanes)
        self.reduced = buffers.add_buffer("reduced", self.padded_mc)
        # The largest norms of a query and of a key, and a bound of the values. Each may be NaN.
        names = "query_norm", "key_norm", "value_peak"
        self.query_norm, self.key_norm, self.value_peak = (buffers.add_buffer(x)[()] for x in names)

    @property
    def product_bound(self) -> Expr:
        return self.query_norm * self.key_norm * 1.01

    @T.inline
    def pack_head(self, batch: Expr) -> None:
        pack_whole_rhs(self.qk, self.packed_keys, batch)
        pack_whole_rhs(self.pv, self.packed_values, batch)
        if self.measures_operands:
            columns, squares = ramp(0, 1, self.format.nr), T.alloc_buffer((2, self.format.nr))
            squares[1, columns] = MIN_SQUARED_NORM
            for panel in T.serial(self.keys.shape[0]):
                squares[0, columns] = MIN_SQUARED_NORM
                for k in T.serial(self.keys.shape[1]):
                    x = T.bind(self.keys[panel, k, columns])
                    squares[0, columns] = T.fma(x, x, squares[0, columns])
                squares[1, columns] = T.max(squares[1, columns], squares[0, columns])
            T.store(self.key_norm, T.sqrt(T.vector_reduce("max", squares[1, columns])))
            measure_peak(self.value_peak, self.values, math.prod(self.values.shape))

    @T.inline
    def pack_queries(self, batch: Expr, start: Expr, count: Expr) -> None:
        queries, width, lanes = self.queries, T.meta_var(self.queries.shape[1]), self.format.lanes
        for row in T.serial(count):
            queries[row, ramp(width - 16, 1, 16)] = 0.0
            self.qk.compute_row(queries, row, batch, start + row)
        for row, step in T.grid(round_up(count, self.format.mr) - count, width // 16):
            queries[count + row, ramp(step * 16, 1, 16)] = 0.0
        if self.measures_operands:
            for row in T.serial(count):
                span, squares = ramp(0, 1, lanes), T.alloc_buffer((lanes,))
                squares[span] = MIN_SQUARED_NORM
                for step in T.serial(width // 16):
                    squares[span] = add_squares(squares[span], queries[row, ramp(step * 16, 1, 16)])
                self.partials[row, span] = squares[span]
            reduce_rows(self.reduced, self.partials, count)
            measure_peak(self.query_norm, self.reduced, count)
            T.store(self.query_norm, T.sqrt(self.query_norm))

    @T.inline
    def emit_key_tiles(
        self, gemm: TiledGemm, block: KeyBlock, convert: Callable[[Expr], Expr]
    ) -> None:
        """Store `convert` of each sum in the scores. `gemm` starts at the block's first key."""
        nr, tile_count = self.format.nr, T.ceildiv(block.row_count, self.format.mr)
        word_count = T.meta_var(T.ceildiv(self.qk.op.k_axes.size, gemm.format.k_per_word))

        @T.inline
        def store_products(row: Expr, columns: Expr, sums: Expr) -> None:
            block.scores[row, columns] = convert(sums)

        for panel, tile in T.grid(T.ceildiv(block.get_length(tile_count - 1), nr), tile_count):
            if panel * nr < block.get_length(tile):
                gemm.multiply_tile(tile, panel, word_count, store_products)

    @T.inline
    def emit_value_tiles(
        self, gemm: TiledGemm, block: KeyBlock, convert: Callable[[Expr, Expr, Expr], Expr]
    ) -> None:
        """Rescale the outputs, and add `convert(row, columns, sums)` to them."""
        outputs, k_per_word = self.outputs, gemm.format.k_per_word

        @T.inline
        def add_products(row: Expr, columns: Expr, sums: Expr) -> None:
            products = T.meta_var(convert(row, columns, sums))
            outputs[row, columns] = T.fma(outputs[row, columns], block.factors[row], products)

        for panel, tile in T.grid(self.values.shape[0], T.ceildiv(block.row_count, self.format.mr)):
            length = T.meta_var(block.get_length(tile))
            word_count = T.meta_var(
                length if k_per_word == 1 else round_up(length, self.format.nr) // 2
            )
            gemm.multiply_tile(tile, panel, word_count, add_products)

    @T.inline
    def multiply_keys(self, block: KeyBlock) -> None:
        keys = view_panels(self.keys, block.first // self.format.nr, 0)
        self.emit_key_tiles(TiledGemm(self.format, self.queries, keys), block, lambda sums: sums)

    @T.inline
    def multiply_values(self, block: KeyBlock) -> None:
        """Add the block's products to the outputs.

        With `term_weights`, `partials` must hold the sums of the squares of the terms.
        """
        values = view_panels(self.values, 0, block.first)
        gemm = TiledGemm(self.format, block.scores, values)
        self.emit_value_tiles(gemm, block, lambda row, columns, sums: sums)
