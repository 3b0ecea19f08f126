"""The microkernel that multiplies operands in a `PanelFormat`.

A kc block of an rhs panel stays in the L1 cache while all rows stream past it, and meanwhile the
next block is prefetched. Weights are stored in the order of their use, so at the end of one GEMM
that is the start of the next. A GEMV reads four panels at once, for bandwidth.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilery.base import BOOL, UINT8, DType
from tilery.ir import Expr, Var, ceildiv, ramp
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.gemm import sparse
from tilery.targets.cpu.gemm.storage import CHUNK, Int8Storage
from tilery.targets.cpu.gemm.tile import (
    MIN_ACCUMULATORS,
    Accumulators,
    Chunk,
    Headers,
    Tile,
    create_shared_function,
    declare_opaque_view,
    declare_view,
    load_stored_words,
)
from tilery.targets.cpu.native import make_opaque
from tilery.tensor import Buffer, PrimFunc

if TYPE_CHECKING:
    from tilery.targets.cpu.gemm.panels import PanelFormat

_GEMV_STREAMS = 4


@functools.cache
def emit_microkernel(format: PanelFormat, *dtypes: DType) -> PrimFunc:
    """Return the function (result, lhs, rhs) of the three `dtypes`, for whole rhs panels."""
    m, n, k = Var("m"), Var("n"), Var("k")
    result = Buffer.create("result", (m, n), dtypes[0], strides=(Var("ldc"), 1))
    lhs = Buffer("lhs", (m, k), dtypes[1], layout=format.lhs_layout(k))
    rhs = Buffer("rhs", (k, n), dtypes[2], layout=format.rhs_layout(k))
    body = format.emit_gemm(result, lhs, rhs)
    return create_shared_function(f"gemm_{format.variant}", (result, lhs, rhs), body)


@dataclass(frozen=True)
class _Block:
    """The operands of a tile, from its first row and from the first chunk of the kc block on."""

    headers: Headers
    lhs: Buffer
    rhs: Buffer
    result: Buffer
    ldc: Expr
    chunk_count: Expr
    is_first: Expr
    is_last: Expr
    #: Where this tile starts to prefetch, and the bytes that it advances per chunk. If tiles are
    #: few, each prefetches several streams, `stream_stride` bytes apart; else that is 0.
    prefetched: Buffer
    prefetch_step: Expr
    stream_stride: Expr


def _count_prefetch_streams(format: PanelFormat) -> int:
    """Return the maximum per tile: enough that three tiles fetch a kc block between them."""
    return -(-format.storage.chunk_bytes // (3 * CACHE_LINE))


def _load_words(format: PanelFormat, chunk: Buffer, k: int, vector: int) -> Expr:
    return chunk[ramp(k * format.nr + vector * format.lanes, 1, format.lanes)]


@T.inline
def _emit_tile(format: PanelFormat, tile: Tile, block: _Block) -> None:
    """Sum the kc block from zero, and add it to the partial result of the blocks before it."""
    accumulators, dtype = Accumulators(format, tile.row_count), format.word_dtype
    accumulators.allocate_zeroed()
    for index in T.serial(block.chunk_count):
        offset = T.meta_var(index * block.prefetch_step)
        T.prefetch(block.prefetched[offset].address(), 2)
        if block.stream_stride > 0:
            for stream in T.static_range(1, _count_prefetch_streams(format)):
                T.prefetch(block.prefetched[offset + stream * block.stream_stride].address(), 2)
        lhs = declare_view(block.lhs[index * (CHUNK * format.mr)], dtype)
        rhs = declare_view(block.rhs[index * (CHUNK * format.nr)], dtype)
        load_rhs = functools.partial(_load_words, format, rhs)
        tile.multiply(Chunk(block.headers, lhs, load_rhs, accumulators))
    shape = tile.row_count, format.nr
    result = T.decl_buffer(shape, dtype, data=block.result[0].address(), strides=(block.ldc, 1))
    outputs = [result[row, accumulators.spans[vector]] for row, vector in accumulators.positions]
    finalize = functools.partial(tile.finalize, block.headers)
    accumulators.store_block(outputs, finalize, ~block.is_first, block.is_last)


@T.inline
def _select_tile(tiles: list[Tile], block: _Block, row_count: Expr, next_row: Buffer) -> None:
    """Run the first of `tiles` that fits in `row_count` rows, and advance `next_row`."""
    tile = tiles[0]
    if len(tiles) == 1 or (row_count >= tile.row_count) & tile.condition:
        _emit_tile(block.headers.format, tile, block)
        next_row[()] += tile.row_count
    else:
        _select_tile(tiles[1:], block, row_count, next_row)


@dataclass(frozen=True)
class _Blocking:
    """How K is split: into `block_count` kc blocks of `block_length` chunks, but for the last."""

    chunk_count: Expr
    block_count: Expr
    block_length: Expr
    #: The `prefetch_step` and the `stream_stride` of each `_Block`.
    step: Expr
    stride: Expr


def _declare_chunks(format: PanelFormat, rhs: Buffer, panel: Expr, chunk: Expr) -> Buffer:
    """Return the bytes of `panel` from `chunk` on. In a macro, assign the result to a name."""
    offset = 4 * format.rhs_data_offset + chunk * format.storage.chunk_bytes
    address = rhs[0, panel * format.nr].address().astype("int64") + offset
    return T.decl_buffer((1,), UINT8, data=address.astype("handle"))


@T.inline
def _multiply_block(
    format: PanelFormat,
    matrices: tuple[Buffer, ...],
    blocking: _Blocking,
    position: tuple[Expr, Expr],
    next_block: Buffer,
) -> None:
    """Multiply all rows by the kc block at `position`: a panel, and the index of a block in it."""
    (result, lhs, rhs), (panel, index) = matrices, position
    m, ldc, mr, nr = result.shape[0], result.get_strides()[0], format.mr, format.nr
    dtype, step, stride = format.word_dtype, blocking.step, blocking.stride
    start = index * blocking.block_length
    count = make_opaque(T.min(blocking.block_length, blocking.chunk_count - start), format.target)
    rhs_header, chunks = (
        declare_view(rhs[0, panel * nr]),
        _declare_chunks(format, rhs, panel, start),
    )
    stored = declare_opaque_view(format, chunks[0], UINT8)
    if format.storage.is_narrow:
        b = T.alloc_buffer((format.kc * nr,), dtype)
        format.widen_block(b, rhs_header, stored, start, count)
    else:
        b = declare_view(stored[0], dtype)
    next_row = T.alloc_buffer((), "int64")
    for i in T.serial(ceildiv(m, mr)):
        lhs_panel = declare_view(lhs[i * mr, 0])
        ahead = declare_opaque_view(format, next_block[count * i * step], UINT8)
        row_count = T.min(mr, m - i * mr)
        next_row[()] = 0
        while next_row[()] < row_count:
            row = T.bind(next_row[()])
            lhs_header = declare_opaque_view(format, lhs_panel[row * format.lhs_header_words])
            headers = Headers(format, lhs_header, declare_opaque_view(format, rhs_header[0]))
            offset = T.meta_var(format.lhs_data_offset + (start * mr + row) * CHUNK)
            a = declare_opaque_view(format, lhs_panel[offset], dtype)
            c = declare_opaque_view(format, result[i * mr + row, panel * nr], dtype)
            ends = index.equal(0), index.equal(blocking.block_count - 1)
            block = _Block(headers, a, b, c, ldc, count, *ends, ahead, step, stride)
            tiles = format.list_tiles(headers, row_count - row)
            _select_tile(tiles, block, row_count - row, next_row)


@T.inline
def multiply_panels(
    format: PanelFormat, matrices: tuple[Buffer, ...], first_panel: Expr, chunk_count: Expr
) -> None:
    """Compute the result, the first of `matrices`, from `first_panel` on, by register tiles.

    All panels use a group of kc blocks of the lhs, which fits in the L2 cache, before the next.
    """
    (m, n), target, rhs = matrices[0].shape, format.target, matrices[2]
    chunk_bytes, multiple = format.storage.chunk_bytes, format.chunks_per_block
    # With a small M, the next block arrives so soon that both must fit in the cache.
    limit = format.kc // CHUNK
    counts = ceildiv(chunk_count, limit // 2), ceildiv(chunk_count, limit)
    block_count = T.max(T.select(m < 24, *counts), 1)
    block_length = ceildiv(chunk_count // multiple, block_count) * multiple
    bytes_per_tile = ceildiv(chunk_bytes, T.max(m // format.mr, 1))
    streams = T.select(bytes_per_tile > CACHE_LINE, _count_prefetch_streams(format), 1)
    step = make_opaque(T.min(CACHE_LINE, ceildiv(bytes_per_tile, streams)), target)
    stride = make_opaque(T.select(streams > 1, block_length * chunk_bytes // streams, 0), target)
    blocking = _Blocking(chunk_count, block_count, block_length, step, stride)
    lhs_block_bytes = T.max(m * block_length * (4 * CHUNK), 1)
    group_length = T.max(target.l2_bytes * 7 // 8 // lhs_block_bytes, 1)
    last_panel = n // format.nr - 1
    for group in T.serial(ceildiv(block_count, group_length)):
        first, end = group * group_length, T.min((group + 1) * group_length, block_count)
        for panel in T.serial(first_panel, last_panel + 1):
            for index in T.serial(first, end):
                is_group_done = (index + 1).equal(end) & panel.equal(last_panel)
                wraps = is_group_done & (end < block_count)
                advances = (index + 1).equal(end) & ~wraps
                next_panel = T.select(wraps, first_panel, T.select(advances, panel + 1, panel))
                next_index = T.select(advances, T.select(is_group_done, 0, first), index + 1)
                next_block = _declare_chunks(format, rhs, next_panel, next_index * block_length)
                _multiply_block(format, matrices, blocking, (panel, index), next_block)


@T.inline
def _emit_gemv_chunk(
    headers: Headers, lhs: Buffer, chunk: Buffer, accumulators: Accumulators
) -> None:
    """Apply the scales of int8 to the chunk's sums, which saves half of the multiplications."""
    format, storage = headers.format, headers.format.storage
    if isinstance(storage, Int8Storage):
        unscaled = Accumulators(format, 1, 1)
        unscaled.allocate_zeroed()
        load_rhs = functools.partial(storage.load_unscaled, chunk)
        format.multiply_chunk(Chunk(headers, lhs, load_rhs, unscaled))
        for vector, c in enumerate(accumulators.get_set()[0]):
            T.store(c, c + unscaled.sum_sets(0, vector) * storage.load_scales(chunk, vector))
    else:
        load_rhs = functools.partial(load_stored_words, headers, chunk)
        format.multiply_chunk(Chunk(headers, lhs, load_rhs, accumulators))


@T.inline
def _emit_gemv(
    format: PanelFormat, result: Buffer, lhs: Buffer, panels: dict[Var, Headers], chunk_count: Expr
) -> None:
    streams = [Accumulators(format, 1, MIN_ACCUMULATORS // _GEMV_STREAMS) for _ in panels]
    for accumulators in streams:
        accumulators.allocate_zeroed()
    lhs_panel = declare_view(lhs[0, 0])
    for index in T.serial(chunk_count):
        offset = T.meta_var(format.lhs_data_offset + index * (CHUNK * format.mr))
        a = declare_view(lhs_panel[offset], format.word_dtype)
        for headers, accumulators in zip(panels.values(), streams):
            rhs_bytes = declare_view(headers.rhs[format.rhs_data_offset], UINT8)
            chunk = declare_view(rhs_bytes[index * format.storage.chunk_bytes], UINT8)
            _emit_gemv_chunk(headers, a, chunk, accumulators)
    for (panel, headers), accumulators in zip(panels.items(), streams):
        c = declare_view(result[0, panel * format.nr], result.dtype)
        for vector, span in enumerate(accumulators.spans):
            c[span] = format.finalize_result(headers, 0, vector, accumulators.sum_sets(0, vector))


@T.inline
def emit_gemm(format: PanelFormat, result: Buffer, lhs: Buffer, rhs: Buffer) -> None:
    """Run the GEMV or the sparse path while it applies, and register tiles for the other panels."""
    (m, n), nr, streams = result.shape, format.nr, T.static_range(_GEMV_STREAMS)
    panel_count = n // nr
    chunk_count = ceildiv(lhs.shape[1], CHUNK * format.k_per_word)
    cursor = T.alloc_buffer((), "int64")
    cursor[()] = 0
    if m.equal(1):
        stream_length = ceildiv(panel_count, _GEMV_STREAMS)
        row = declare_view(lhs[0, 0])
        while cursor[()] < stream_length:
            ids = [T.bind(T.min(cursor[()] + i * stream_length, panel_count - 1)) for i in streams]
            panels = {i: Headers(format, row, declare_view(rhs[0, i * nr])) for i in ids}
            if functools.reduce(operator.and_, map(format.is_finite, panels.values())):
                _emit_gemv(format, result, lhs, panels, chunk_count)
                cursor[()] += 1
            else:
                break
        if cursor[()].equal(stream_length):
            cursor[()] = panel_count
    elif format.skips_zeros:
        group, is_sparse = MIN_ACCUMULATORS // format.vector_count, T.alloc_buffer((), BOOL)
        sparse.check_sparsity(format, lhs, is_sparse)
        while is_sparse[()] & ((cursor[()] + group) * nr <= n):
            start = T.bind(cursor[()]) * nr
            rhs_panels = [declare_view(rhs[0, start + i * nr]) for i in T.static_range(group)]
            if ~sparse.are_panels_finite(format, rhs_panels):
                break
            sparse.multiply_nonzeros(format, result, lhs, rhs_panels, start)
            cursor[()] += group
    multiply_panels(format, (result, lhs, rhs), T.bind(cursor[()]), chunk_count)
