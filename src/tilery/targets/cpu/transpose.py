"""Matrix transposition in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.ir import Expr, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.tile import declare_view
from tilery.tensor import Buffer


@T.inline
def emit_transpose(result: Buffer, source: Buffer, start: Expr, count: Expr) -> None:
    """Copy `count` columns of `source`, from `start` on, to the start of the rows of `result`.

    Blocks of 8 × 8 go through registers where the source's columns are contiguous.
    """
    row_count = source.shape[0]
    blocks = T.select(source.get_strides()[0].equal(1), row_count // 8, 0)
    for group in T.serial(count // 8):
        tops = [source[0, start + group * 8 + column] for column in T.static_range(8)]
        columns = [declare_view(top, source.dtype) for top in tops]
        for block in T.serial(blocks):
            loaded = [
                T.bind(column[ramp(block * 8, 1, 8)].astype(result.dtype)) for column in columns
            ]
            for row, values in enumerate(_transpose_8x8(loaded)):
                result[block * 8 + row, ramp(group * 8, 1, 8)] = values
    for column in T.serial(count):
        for i in T.serial(T.select(column < count // 8 * 8, blocks * 8, 0), row_count):
            result[i, column] = source[i, start + column]


def _transpose_8x8(rows: Sequence[Expr]) -> Sequence[Expr]:
    """Swap the off-diagonal blocks of size 1, 2 and then 4."""
    for size in (1, 2, 4):
        low = [lane - size + 8 if lane & size else lane for lane in range(8)]
        high = [lane + 8 if lane & size else lane + size for lane in range(8)]
        rows = [
            T.shuffle(rows[row & ~size], rows[row | size], high if row & size else low)
            for row in range(8)
        ]
    return rows
