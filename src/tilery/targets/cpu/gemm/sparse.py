"""The GEMM path for sparse activations, such as a ReLU's, which skips the zeros of the lhs.

After its words, an lhs panel has int64s for each row: first the number of nonzero words, and then a
nonzero mask for each kc block of 64 words. A row takes one block of several rhs panels at once, and
visits only the set bits. That is exact where the weights are finite.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

from tilery.base import BOOL, INT32, INT64, UINT8
from tilery.ir import Expr, ceildiv, const, ramp
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.storage import CHUNK
from tilery.targets.cpu.gemm.tile import (
    Accumulators,
    Headers,
    declare_opaque_view,
    declare_view,
    pad_k,
    widen_chunks,
)
from tilery.targets.cpu.native import make_opaque
from tilery.tensor import Buffer

if TYPE_CHECKING:
    from tilery.targets.cpu.gemm.panels import PanelFormat

MASK_BITS = 64
_BLOCK_CHUNKS = MASK_BITS // CHUNK


def _declare_masks(format: PanelFormat, panel: Buffer, k: Expr) -> Buffer:
    """Return the masks by block, counted from 1, and row. In a macro, assign them to a name."""
    return T.decl_buffer((1, format.mr), INT64, data=panel[format.get_masks_offset(k)].address())


def _get_nonzero_bits(format: PanelFormat, words: Expr) -> Expr:
    is_nonzero = ~T.reinterpret(INT32, words).equal(0)
    if "avx" in format.target.features and format.target.is_x86:
        signs = T.reinterpret("float32", T.select(is_nonzero, T.int32(-1), T.int32(0)))
        return T.call_llvm_intrin(INT32, "llvm.x86.avx.movmsk.ps.256", signs)
    return T.vector_reduce("add", is_nonzero.astype(INT32) << ramp(T.int32(0), 1, CHUNK))


@T.inline
def store_row_masks(format: PanelFormat, panel: Buffer, row: Expr, k: Expr) -> None:
    """Store the masks of a packed row. If its first block has no zeros, it counts as dense."""
    masks = _declare_masks(format, panel, k)
    chunk_count = pad_k(k) // (CHUNK * format.k_per_word)
    masks[0, row] = 0
    for block in T.serial(ceildiv(chunk_count, _BLOCK_CHUNKS)):
        count = T.min(_BLOCK_CHUNKS, chunk_count - block * _BLOCK_CHUNKS)
        mask = T.alloc_buffer((), INT64)
        if (block > 0) & masks[1, row].equal(-1):
            mask[()] = ~(T.int64(-1) << count * CHUNK)
        else:
            mask[()] = 0
            for index in T.serial(count):
                chunk = T.meta_var((block * _BLOCK_CHUNKS + index) * format.mr + row)
                offset = format.lhs_data_offset + chunk * CHUNK
                bits = T.meta_var(_get_nonzero_bits(format, panel[ramp(offset, 1, CHUNK)]))
                mask[()] |= bits.astype(INT64) << index * CHUNK
        masks[block + 1, row] = mask[()]
        masks[0, row] += T.popcount(mask[()])


@T.inline
def check_sparsity(format: PanelFormat, lhs: Buffer, is_sparse: Buffer) -> None:
    """Set `is_sparse` to whether skipping the zeros of `lhs` is both valid and faster."""
    m, k = lhs.shape
    max_density_percent = 72 - 12 * bool(format.pair_sums_field) - 14 * (format.lanes == 16)
    nonzero_count = T.alloc_buffer((), INT64)
    nonzero_count[()], is_sparse[()] = 0, True
    for i in T.serial(ceildiv(m, format.mr)):
        panel = declare_view(lhs[i * format.mr, 0])
        masks, row_count = _declare_masks(format, panel, k), T.min(format.mr, m - i * format.mr)
        is_sparse[()] &= format.are_rows_finite(Headers(format, panel, panel), row_count - 1)
        for row in T.serial(row_count):
            nonzero_count[()] += masks[0, row]
    is_sparse[()] &= nonzero_count[()] * (100 * format.k_per_word) < m * k * max_density_percent


def are_panels_finite(format: PanelFormat, panels: list[Buffer]) -> Expr:
    tests = (format.is_panel_finite(Headers(format, panel, panel)) for panel in panels)
    return functools.reduce(operator.and_, tests, const(True, BOOL))


@T.inline
def multiply_nonzeros(
    format: PanelFormat, result: Buffer, lhs: Buffer, panels: list[Buffer], column_start: Expr
) -> None:
    """Compute the columns from `column_start` on, whose rhs is in `panels`."""
    (m, k), mr, dtype, lhs_offset = lhs.shape, format.mr, format.word_dtype, format.lhs_data_offset
    block_bytes = _BLOCK_CHUNKS * format.storage.chunk_bytes
    chunk_count = pad_k(k) // (CHUNK * format.k_per_word)
    block_count = ceildiv(chunk_count, _BLOCK_CHUNKS)
    # Each row prefetches its share of the next blocks; after the last, those of the next panels.
    lines_per_row = ceildiv(ceildiv(block_bytes, CACHE_LINE), T.max(m, 1))
    panel_bytes = format.rhs_layout(k).record
    for block in T.serial(block_count):
        starts = [declare_view(panel[format.rhs_data_offset], UINT8) for panel in panels]
        stored = [declare_opaque_view(format, x[block * block_bytes], UINT8) for x in starts]
        to_next_panels = T.meta_var(len(panels) * panel_bytes - block * block_bytes)
        distance = T.select(block + 1 < block_count, block_bytes, to_next_panels)
        if format.storage.is_narrow:
            scratch = T.alloc_buffer((len(panels), MASK_BITS * format.nr), dtype)
            b = [declare_view(scratch[j, 0], dtype) for j in T.static_range(len(panels))]
            count = T.meta_var(T.min(_BLOCK_CHUNKS, chunk_count - block * _BLOCK_CHUNKS))
            for wide, panel, narrow in zip(b, panels, stored):
                widen_chunks(format, wide, panel, narrow, count)
        else:
            b = [declare_view(x[0], dtype) for x in stored]
        for i in T.serial(ceildiv(m, mr)):
            lhs_panel = declare_opaque_view(format, lhs[i * mr, 0])
            masks = _declare_masks(format, lhs_panel, k)
            block_start = T.meta_var(lhs_panel[lhs_offset + block * MASK_BITS * mr])
            words = declare_opaque_view(format, block_start, dtype)
            next_panel = declare_view(lhs[(i + 1) * mr, 0])
            for panel_row in T.serial(T.min(mr, m - i * mr)):
                row = i * mr + panel_row
                for line in T.serial(lines_per_row):
                    offset = T.meta_var(distance + (row * lines_per_row + line) * CACHE_LINE)
                    for x in stored:
                        T.prefetch(x[offset].address(), 2)
                next_offset = T.meta_var(lhs_offset + (block * mr + panel_row) * MASK_BITS)
                for word in T.static_range(0, MASK_BITS, CACHE_LINE // 4):
                    T.prefetch(next_panel[next_offset + word].address())
                a = declare_view(words[panel_row * CHUNK], dtype)
                c = declare_view(result[row, column_start], dtype)
                lhs_header = declare_view(lhs_panel[panel_row * format.lhs_header_words])
                headers = [Headers(format, lhs_header, panel) for panel in panels]
                ends = block > 0, block + 1 >= block_count
                _multiply_row(headers, c, a, b, masks[block + 1, panel_row], *ends)


@T.inline
def _multiply_row(
    headers: list[Headers], c: Buffer, a: Buffer, b: list[Buffer], mask: Expr, *ends: Expr
) -> None:
    """Multiply one block of a row. Each row of the accumulators is one rhs panel."""
    format = headers[0].format
    accumulators, nr, lanes = Accumulators(format, len(b)), format.nr, format.lanes
    accumulators.allocate_zeroed()
    values, pending = accumulators.get_set(), T.alloc_buffer((), INT64)
    pending[()] = mask
    while ~pending[()].equal(0):
        k = T.call_llvm_intrin(INT64, "llvm.cttz.i64", pending[()], T.bool(True))
        pending[()] &= pending[()] - 1
        word = T.broadcast(a[k + (k & -CHUNK) * (format.mr - 1)], lanes)
        offset = make_opaque(k * (nr * 4), format.target)
        for j, v in accumulators.positions:
            rhs_row = declare_view(declare_view(b[j][0], UINT8)[offset], format.word_dtype)
            span = T.meta_var(accumulators.spans[v])
            T.store(values[j][v], format.multiply_add(word, rhs_row[span], values[j][v]))
    outputs = [c[ramp(j * nr + v * lanes, 1, lanes)] for j, v in accumulators.positions]
    accumulators.store_block(
        outputs, lambda j, v, value: format.finalize_result(headers[j], 0, v, value), *ends
    )
