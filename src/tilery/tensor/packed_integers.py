"""Matrices of integers that take only their own bits.

A block is 32 rows of one column, as 8 quads of 4 consecutive rows. It has `bits` 32-bit words.
Byte j of those words holds row j of each quad, plus a bias that makes it unsigned, in the bit
fields of `list_fields`. So shifts and masks expand a quad to the 4 bytes of a word.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilery.ir import Node, node

#: The rows of a block, and its quads.
BLOCK, QUAD_COUNT = 32, 8
PACKED_BITS = range(2, 9)
#: How many integers are packed at a time, so that the intermediate arrays stay in cache.
_CHUNK_SIZE = 1 << 19


class Field(NamedTuple):
    """The bits `mask` of a quad, which are in `word` of its block, `shift` bits higher."""

    word: int
    shift: int
    mask: int


@functools.cache
def list_fields(bits: int) -> list[list[Field]]:
    """Return the fields of each quad. Only those that no word has room for are split."""
    quads: list[list[Field]] = []
    used_bits = [8 // bits * bits] * bits
    for index in range(bits):
        quads += [[Field(index, shift, _mask_bytes(bits))] for shift in range(0, 9 - bits, bits)]
    while len(quads) < QUAD_COUNT:
        quads.append([])
        position = 0
        for index in range(bits):
            if width := min(8 - used_bits[index], bits - position):
                mask = _mask_bytes(width) << position
                quads[-1].append(Field(index, used_bits[index] - position, mask))
                used_bits[index], position = used_bits[index] + width, position + width
    return quads


def _mask_bytes(width: int) -> int:
    return ((1 << width) - 1) * 0x01010101


def extract_quad(load_word: Callable[[int], Any], quad: int, bits: int) -> Any:
    """Return the 4 bytes of `quad` in a word. `load_word` returns uint32 arrays or expressions."""
    fields = (load_word(x.word) >> x.shift & x.mask for x in list_fields(bits)[quad])
    return functools.reduce(operator.or_, fields)


def get_bias(dtype: np.dtype, bits: int) -> int:
    """Return what is added to integers of `dtype` and `bits` to make them unsigned."""
    return 1 << bits - 1 if dtype.kind == "i" else 0


@node
class PackedIntegers(Node):
    """A matrix of int8 or uint8. `np.asarray` unpacks it."""

    #: The words of consecutive ranges of columns, by word of the block, column and block.
    chunks: tuple[np.ndarray, ...]
    row_count: int
    dtype: np.dtype
    ndim, itemsize = 2, 1

    @staticmethod
    def can_hold(matrix: np.ndarray, bits: int) -> bool:
        if bits not in PACKED_BITS or not matrix.size:
            return False
        bias = get_bias(matrix.dtype, bits)
        return -bias <= int(matrix.min()) and int(matrix.max()) + bias < 1 << bits

    @staticmethod
    def from_array(matrix: np.ndarray, bits: int) -> PackedIntegers:
        """Pack `matrix`, for which `can_hold` must be true."""
        (k, n), bias = matrix.shape, np.uint8(get_bias(matrix.dtype, bits))
        block_count, step = -(-k // BLOCK), max(_CHUNK_SIZE // k, 1)
        words = np.zeros((bits, n, block_count), np.uint32)
        for start in range(0, n, step):
            source = matrix[:, start : start + step].T
            columns = np.zeros((len(source), block_count * BLOCK), np.uint8)
            np.add(source.astype(np.uint8), bias, out=columns[:, :k])
            quads = columns.view(np.uint32).reshape(len(source), block_count, QUAD_COUNT)
            for values, fields in zip(quads.transpose(2, 0, 1).copy(), list_fields(bits)):
                for index, shift, mask in fields:
                    words[index, start : start + step] |= (values & mask) << shift
        return PackedIntegers((words,), k, np.dtype(f"{matrix.dtype.kind}1"))

    @staticmethod
    def concatenate_columns(matrices: Sequence[PackedIntegers]) -> PackedIntegers:
        """Return `matrices` side by side, without copying their words."""
        return matrices[0].replace(chunks=tuple(x for matrix in matrices for x in matrix.chunks))

    @property
    def bits(self) -> int:
        return len(self.chunks[0])

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, sum(chunk.shape[1] for chunk in self.chunks)

    def pad_columns(self, count: int) -> PackedIntegers:
        """Return this matrix with `count` more columns of zeros."""
        zeros = np.zeros((self.row_count, count), self.dtype)
        return self.concatenate_columns([self, self.from_array(zeros, self.bits)])

    def gather_words(self) -> np.ndarray:
        """Return all `chunks` as one."""
        return np.concatenate(self.chunks, 1) if len(self.chunks) > 1 else self.chunks[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        words = self.gather_words()
        quads = [extract_quad(words.__getitem__, quad, self.bits) for quad in range(QUAD_COUNT)]
        columns = np.ascontiguousarray(np.stack(quads, -1)).reshape(words.shape[1], -1)
        data = columns.view(np.uint8)[:, : self.row_count]
        data -= get_bias(self.dtype, self.bits)
        return np.asarray(data.view(self.dtype).T, dtype)
