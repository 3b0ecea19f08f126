"""How the words of an rhs panel are stored.

A chunk is `CHUNK` words along K for all columns of a panel. A narrow storage holds it in fewer
bytes, and is widened in registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilery.base import FLOAT32, INT32, DType
from tilery.base.dtype import ROUNDING_BIAS
from tilery.base.precision import INT8_WEIGHTS, WeightFormat
from tilery.ir import Expr, ramp
from tilery.script import tirx as T
from tilery.tensor import Buffer
from tilery.tensor.quantized import QuantizedWeight

CHUNK = 8


def round_to_low_bits(x: Expr) -> Expr:
    """Return an int32 whose low 16 bits are `x` rounded."""
    return T.reinterpret(INT32, x + ROUNDING_BIAS)


@dataclass(frozen=True)
class Storage:
    """Whole 32-bit words. Each `chunk` parameter is a view of the bytes from a chunk's start on."""

    nr: int
    lanes: int
    word_dtype: DType
    name: ClassVar[str] = "words"
    #: The bytes of one column of a chunk.
    column_bytes: ClassVar[int] = 4 * CHUNK
    weight_format: ClassVar[WeightFormat | None] = None

    @property
    def chunk_bytes(self) -> int:
        return self.column_bytes * self.nr

    @property
    def is_narrow(self) -> bool:
        return self.column_bytes < Storage.column_bytes

    def _load_bytes(self, chunk: Buffer, k: int, vector: int, itemsize: int) -> Expr:
        offset = (k * self.nr + vector * self.lanes) * itemsize
        return chunk[ramp(offset, 1, self.lanes * itemsize)]

    def load_words(self, chunk: Buffer, k: int, vector: int) -> Expr:
        return T.reinterpret(self.word_dtype, self._load_bytes(chunk, k, vector, 4))

    @T.inline
    def store_chunk(self, chunk: Buffer, values: Buffer) -> None:
        """Store `values`, which are float32 and already scaled, as pairs of int16."""
        columns = ramp(0, 1, self.nr)
        words = T.decl_buffer((CHUNK, self.nr), INT32, data=chunk[0].address())
        for k in T.serial(CHUNK):
            even, odd = (round_to_low_bits(values[2 * k + half, columns]) for half in (0, 1))
            words[k, columns] = even & 0xFFFF | odd << 16


class BFloat16Storage(Storage):
    """Two steps of K share a word, so that a shift or a mask widens either."""

    name, column_bytes = "bfloat16", 2 * CHUNK

    def load_words(self, chunk: Buffer, k: int, vector: int) -> Expr:
        pairs = T.reinterpret(INT32, self._load_bytes(chunk, k // 2, vector, 4))
        return T.reinterpret(FLOAT32, pairs & -0x10000 if k % 2 else pairs << 16)

    @T.inline
    def store_chunk(self, chunk: Buffer, values: Buffer) -> None:
        columns = ramp(0, 1, self.nr)
        words = T.decl_buffer((CHUNK // 2, self.nr), "uint32", data=chunk[0].address())
        for k in T.serial(CHUNK // 2):
            even, odd = (T.reinterpret("uint32", values[2 * k + half, columns]) for half in (0, 1))
            words[k, columns] = even >> 16 | odd


class Float16Storage(Storage):
    name, column_bytes = "float16", 2 * CHUNK

    def load_words(self, chunk: Buffer, k: int, vector: int) -> Expr:
        return T.reinterpret("float16", self._load_bytes(chunk, k, vector, 2)).astype(FLOAT32)

    @T.inline
    def store_chunk(self, chunk: Buffer, values: Buffer) -> None:
        columns = ramp(0, 1, self.nr)
        halves = T.decl_buffer((CHUNK, self.nr), "float16", data=chunk[0].address())
        for k in T.serial(CHUNK):
            halves[k, columns] = values[k, columns]


class Int8Storage(Storage):
    """A chunk is one quantization group: pairs of int8, and then a uint8 scale for each column."""

    name, column_bytes, weight_format = "int8", 2 * CHUNK + 1, INT8_WEIGHTS

    def load_words(self, chunk: Buffer, k: int, vector: int) -> Expr:
        scales = self.load_scales(chunk, vector)
        scale_pairs = T.reinterpret("int16", scales | scales << 16)
        pairs = T.reinterpret("int16", self.load_unscaled(chunk, k, vector))
        return T.reinterpret(INT32, pairs * scale_pairs)

    def load_scales(self, chunk: Buffer, vector: int) -> Expr:
        return self._load_bytes(chunk, 2 * CHUNK, vector, 1).astype(INT32)

    def load_unscaled(self, chunk: Buffer, k: int, vector: int) -> Expr:
        pairs = T.reinterpret("int8", self._load_bytes(chunk, k, vector, 2))
        return T.reinterpret(INT32, pairs.astype("int16"))

    def store_weight(self, panels: np.ndarray, weight: QuantizedWeight) -> None:
        """Write the chunks of `weight` to `panels`, which has one row of bytes per panel."""
        data = np.asarray(weight.data).view(np.uint8)
        nr, shape = self.nr, (len(panels), len(weight.scales))
        if extra := -len(data) % weight.group_size:
            data = np.pad(data, [(0, extra), (0, 0)])
        pairs = np.left_shift(data[1::2], 8, dtype=np.uint16, order="C")
        pairs |= data[0::2]
        chunks = panels.reshape(*shape, self.chunk_bytes)
        # With a panel's row as one element, NumPy copies several times faster.
        rows = pairs.view(f"V{2 * nr}").reshape(shape[1], CHUNK, len(panels))
        chunks[..., :-nr].view(rows.dtype)[...] = rows.transpose(2, 0, 1)
        chunks[..., -nr:].view(f"V{nr}")[..., 0] = weight.scales.view(f"V{nr}").T


def is_representable(dtype: str, matrix: np.ndarray) -> bool:
    """Return whether `dtype` holds `matrix` exactly. Most fail early, so blocks start small."""
    if matrix.dtype.name == dtype:
        return True
    rows, start = matrix.T if matrix.strides[0] < matrix.strides[1] else matrix, 0
    while len(block := rows[start : start + min(start + 1, 256)].astype(np.float32, copy=False)):
        with np.errstate(all="ignore"):
            is_bfloat16 = dtype == "bfloat16"
            errors = block.view(np.uint32) & 0xFFFF if is_bfloat16 else block.astype(dtype) != block
        if errors.any():
            return False
        start += len(block)
    return True
