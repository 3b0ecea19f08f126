"""What the GEMM microkernels share: register tiles, accumulators, and reading packed panels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tilery.base import FLOAT32, UINT8
from tilery.ir import Expr, ceildiv, get_constant_int, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.storage import CHUNK
from tilery.targets.cpu.native import make_opaque
from tilery.tensor import Alloc, Body, Buffer, Load, PrimFunc

if TYPE_CHECKING:
    from tilery.targets.cpu.gemm.panels import PanelFormat

#: The independent accumulators that keep two FMA pipes busy.
MIN_ACCUMULATORS = 8


def pad_k(k: Expr) -> Expr:
    return ceildiv(k, 16) * 16


def create_shared_function(name: str, params: tuple[Buffer, ...], body: Body) -> PrimFunc:
    """Return a function that is compiled once for all models."""
    return PrimFunc(params, body, {"routine": True, "preserve_sum_order": True, "name": name})


def declare_view(element: Load, dtype: str = FLOAT32) -> Buffer:
    """Return the memory from `element` on. In a macro, assign the result to a name."""
    return T.decl_buffer((1,), dtype, data=element.address())


def declare_opaque_view(format: PanelFormat, element: Load, dtype: str = FLOAT32) -> Buffer:
    """Return a view whose address terms LLVM cannot see, and so does not keep live in loops."""
    return T.decl_buffer((1,), dtype, data=make_opaque(element.address(), format.target))


def split_vector(vector: Expr, lanes: int) -> list[Expr]:
    starts = range(0, vector.dtype.lanes, lanes)
    return [T.shuffle(vector, vector, range(start, start + lanes)) for start in starts]


def get_row_vectors(matrix: Buffer) -> list[Load]:
    """Return each row of `matrix`, which has a constant shape, as one vector."""
    row_count, lanes = (get_constant_int(size, 0) for size in matrix.shape)
    return [matrix[row, ramp(0, 1, lanes)] for row in range(row_count)]


@T.inline
def visit_vectors(row: Buffer, length: Expr, visit: Callable[[Expr, Expr], Any]) -> None:
    """Call `visit(k, values)` for every 16 elements of `row`, the last ones padded with zeros."""
    for step in T.serial(length // 16):
        visit(step * 16, row[ramp(step * 16, 1, 16)])
    if length % 16 > 0:
        tail = length // 16 * 16
        mask = ramp(T.int32(0), 1, 16) < (length % 16).astype("int32")
        visit(tail, T.load(row[ramp(tail, 1, 16)], mask))


@T.inline
def visit_row_tiles(m: Expr, mr: int, visit: Callable[[Expr, int], Any]) -> None:
    """Call `visit(row_start, row_count)` on whole register tiles, and then on powers of two."""
    for index in T.serial(m // mr):
        visit(index * mr, mr)
    for count in [count for count in (8, 4, 2, 1) if count < mr]:
        if m % mr % (2 * count) >= count:
            visit(m - m % mr % (2 * count), count)


@dataclass(frozen=True)
class Headers:
    """The headers of a tile's two panels. `lhs` starts at the tile's first row."""

    format: PanelFormat
    lhs: Buffer
    rhs: Buffer

    def load_row(self, row: int | Expr, field: int) -> Expr:
        return self.lhs[row * self.format.lhs_header_words + field]

    def load_columns(self, vector: int, field: int) -> Expr:
        nr, lanes = self.format.nr, self.format.lanes
        return self.rhs[ramp(field * nr + vector * lanes, 1, lanes)]


@dataclass(frozen=True)
class Chunk:
    """The operands of one iteration of a tile's K loop."""

    headers: Headers
    lhs: Buffer
    #: `load_rhs(k, vector)` is a vector of words.
    load_rhs: Callable[[int, int], Expr]
    accumulators: Accumulators
    #: The words of K.
    length: ClassVar[int] = CHUNK

    def load_lhs(self, row: int, k: int) -> Expr:
        return T.broadcast(self.lhs[row * CHUNK + k], self.headers.format.lanes)


#: Maps a row, a vector and their accumulator after all of K to the result.
type Finalize = Callable[[Headers, int, int, Expr], Expr]


@dataclass(frozen=True)
class Tile:
    """A register tile of `row_count` rows, which is valid where `condition` holds."""

    row_count: int
    multiply: Callable[[Chunk], Body]
    finalize: Finalize
    condition: Expr | bool = True


class Accumulators:
    """The accumulators of a tile. A short tile has several sets, which alternate along K."""

    def __init__(self, format: PanelFormat, row_count: int, min_count: int = MIN_ACCUMULATORS):
        self.format, self.rows, vectors = format, range(row_count), range(format.vector_count)
        self.set_count = max(1, min(4, min_count // (row_count * len(vectors))))
        shape = self.set_count, row_count, format.nr
        self.buffer = Buffer.create("accumulators", shape, format.word_dtype)
        self.spans = [ramp(vector * format.lanes, 1, format.lanes) for vector in vectors]
        self.positions = [(row, vector) for row in self.rows for vector in vectors]

    def get_set(self, k: int = 0) -> list[list[Load]]:
        """Return the accumulators for step `k`, by row and vector."""
        index = k % self.set_count
        return [[self.buffer[index, row, span] for span in self.spans] for row in self.rows]

    def sum_sets(self, row: int, vector: int) -> Expr:
        sets: list[Expr] = [self.buffer[k, row, self.spans[vector]] for k in range(self.set_count)]
        return functools.reduce(operator.add, sets)

    @T.inline
    def allocate_zeroed(self) -> None:
        Alloc(self.buffer)
        for row, vector in self.positions:
            for index in T.static_range(self.set_count):
                self.buffer[index, row, self.spans[vector]] = 0

    @T.inline
    def store_block(
        self, outputs: Sequence[Load], finalize: Any, has_partial: Expr, is_last: Expr
    ) -> None:
        """Add one block of K to `outputs`. The last goes through `finalize(row, vector, value)`."""
        values = [self.buffer[0, row, self.spans[vector]] for row, vector in self.positions]
        for value, position in zip(values, self.positions) if self.set_count > 1 else ():
            T.store(value, self.sum_sets(*position))
        if has_partial:
            for value, output in zip(values, outputs):
                T.store(value, value + output)
        if is_last:
            for value, position in zip(values, self.positions):
                T.store(value, T.reinterpret(self.format.word_dtype, finalize(*position, value)))
        for value, output in zip(values, outputs):
            T.store(output, value)


def load_stored_words(headers: Headers, chunk: Buffer, k: int, vector: int) -> Expr:
    format = headers.format
    words = format.storage.load_words(chunk, k, vector)
    return format.scale_widened(headers, vector, words) if format.storage.is_narrow else words


@T.inline
def widen_chunks(
    format: PanelFormat, result: Buffer, header: Buffer, stored: Buffer, chunk_count: Expr
) -> None:
    headers, lanes = Headers(format, header, header), format.lanes
    steps, vectors = T.static_range(CHUNK), T.static_range(format.vector_count)
    for index in T.serial(chunk_count):
        chunk = declare_view(stored[index * format.storage.chunk_bytes], UINT8)
        words = [T.bind(load_stored_words(headers, chunk, k, v)) for k in steps for v in vectors]
        for position, word in enumerate(words):
            result[ramp(index * (CHUNK * format.nr) + position * lanes, 1, lanes)] = word
