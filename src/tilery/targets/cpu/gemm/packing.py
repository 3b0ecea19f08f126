"""The functions that pack GEMM operands into a `PanelFormat`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from tilery.base import FLOAT32, UINT8, DType
from tilery.ir import Expr, ExprLike, Var, ceildiv, ramp
from tilery.lower.dispatch import fail
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.sparse import store_row_masks
from tilery.targets.cpu.gemm.tile import create_shared_function, declare_view, pad_k
from tilery.targets.cpu.transpose import emit_transpose
from tilery.tensor import Buffer, PrimFunc

if TYPE_CHECKING:
    from tilery.targets.cpu.gemm.panels import PanelFormat


@functools.lru_cache(32)
def emit_lhs_packer(format: PanelFormat, dtype: DType, row_offset: ExprLike) -> PrimFunc:
    shape = Var("m"), Var("k")
    packed = Buffer("packed", shape, dtype, layout=format.lhs_layout(shape[1]))
    source = Buffer.create("source", shape, dtype, strides=(Var("row_stride"), 1))
    body = _pack_lhs(format, packed, source, row_offset)
    return create_shared_function(f"pack_lhs_{format.variant}", (packed, source), body)


@T.inline
def _pack_lhs(format: PanelFormat, packed: Buffer, source: Buffer, row_offset: ExprLike) -> None:
    for row in T.serial(source.shape[0]):
        panel = declare_view(packed[row + row_offset, 0])
        source_row = declare_view(source[row, 0], source.dtype)
        format.pack_row(panel, (row + row_offset) % format.mr, source_row, source.shape[1])
        if format.skips_zeros:
            store_row_masks(format, panel, (row + row_offset) % format.mr, source.shape[1])


@functools.cache
def emit_rhs_packer(format: PanelFormat, dtype: DType, source_dtype: DType) -> PrimFunc:
    if format.weight_format:
        fail(f"the format {format!r} is only for constant weights")
    shape = Var("k"), Var("n")
    packed = Buffer("packed", shape, dtype, layout=format.rhs_layout(shape[0]))
    source = Buffer("source", shape, source_dtype, strides=(Var("k_stride"), Var("n_stride")))
    body = _pack_rhs(format, packed, source)
    return create_shared_function(f"pack_rhs_{format.variant}", (packed, source), body)


@T.inline
def _pack_rhs(format: PanelFormat, packed: Buffer, source: Buffer) -> None:
    (k, n), nr, storage = source.shape, format.nr, format.storage
    in_place = format.word_dtype is FLOAT32 and not storage.is_narrow
    for panel in T.serial(ceildiv(n, nr)):
        header = T.decl_buffer((format.rhs_header_words, nr), data=packed[0, panel * nr].address())
        stored = declare_view(header[format.rhs_header_words, 0], UINT8)
        scratch = stored if in_place else T.alloc_buffer((pad_k(k), nr))
        values = T.decl_buffer((k, nr), data=scratch.address())
        gather_panel(values, source, panel * nr, T.bind(T.min(n - panel * nr, nr)), nr)
        format.prepare_panel(header, values)
        if not in_place:
            format.store_panel(header, stored, values)


@T.inline
def gather_panel(values: Buffer, source: Buffer, start: Expr, count: Expr, nr: int) -> None:
    """Copy `count` columns of `source` to `values` as float32, and pad both axes with zeros."""
    row_count, columns = source.shape[0], ramp(0, 1, nr)
    for k in T.serial(T.select(count < nr, 0, row_count), pad_k(row_count)):
        values[k, columns] = 0.0
    if source.get_strides()[1].equal(1) & count.equal(nr):
        for k in T.serial(row_count):
            row = declare_view(source[k, start], source.dtype)
            values[k, columns] = row[columns]
    elif source.get_strides()[1].equal(1) & (source.dtype is FLOAT32):
        for k in T.serial(row_count):
            row = declare_view(source[k, start])
            values[k, columns] = T.load(row[columns], columns < count)
    else:
        emit_transpose(values, source, start, count)
