"""Quantized weights in device memory, and the expression that expands one element in registers.

Every array is stored as [N / 4, rows, 4], so one vector load serves four adjacent columns. The
integers are made unsigned and split into bit planes whose widths are powers of two, as 6 = 4 + 2.
A 32-bit word of a plane holds consecutive rows of one column.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.base import FLOAT32
from tilery.ir import Expr, const, reinterpret, select
from tilery.tensor import Buffer, Load
from tilery.tensor.quantized import SUPERBLOCK_SIZE, QuantizedWeight

#: The `variant` of a contraction whose rhs is the expression of a `PackedWeight`.
PACKED_VARIANT = "packed"
#: The number of interleaved columns.
COLUMN_COUNT = 4
_WORD_BITS, _PLANE_WIDTHS, _MAX_CODEBOOK_SIZE = 32, (16, 8, 4, 2, 1), 16
#: 2²³ in float32. An integer in its mantissa needs no conversion instruction.
_FLOAT_BITS, _FLOAT_VALUE = 0x4B000000, 1 << 23
#: How many integers are packed at a time, which bounds the intermediate arrays.
_CHUNK_SIZE = 1 << 20


def _load_element(buffer: Buffer, row: Expr | int, column: Expr) -> Load:
    return buffer[column // COLUMN_COUNT, row, column % COLUMN_COUNT]


@dataclass(frozen=True)
class PackedWeight:
    #: The bit planes by their widths, least significant first.
    planes: dict[int, Buffer]
    #: What is added to an integer, or to a codebook entry, to make it unsigned.
    bias: int
    codebook: tuple[int, ...]
    group_size: int
    #: By the name of its `QuantizedWeight` field, each array that is present.
    parameters: dict[str, Buffer]
    #: The integer zero point of all groups, or 0 if `parameters` has the zero points.
    uniform_zero_point: int

    def _load_code(self, k: Expr, n: Expr) -> Expr:
        fields, position = [], 0
        for width, plane in self.planes.items():
            count = _WORD_BITS // width
            shift = (k.astype("uint32") & count - 1) * width
            field = _load_element(plane, k // count, n) >> shift & (1 << width) - 1
            fields.append(field << position if position else field)
            position += width
        code: Expr = functools.reduce(operator.or_, fields)
        if not self.codebook:
            return code
        table = bytes(entry + self.bias for entry in self.codebook).ljust(_MAX_CODEBOOK_SIZE, b"\0")
        low, high = (const(int(word), "uint64") for word in np.frombuffer(table, "<u8"))
        shift = ((code & 7) * 8).astype("uint64")
        return (select(code < 8, low, high) >> shift).astype("uint32") & 255

    def decode_element(self, k: Expr, n: Expr) -> Expr:
        """Return the float32 element at row `k` and column `n`."""

        def load_parameter(name: str, row: Expr | int) -> Expr:
            return _load_element(self.parameters[name], row, n).astype(FLOAT32)

        def load_group_parameter(name: str, factors_name: str = "") -> Expr:
            value = load_parameter(name, k // self.group_size)
            if factors_name in self.parameters:
                return value * load_parameter(factors_name, k // SUPERBLOCK_SIZE)
            return value

        biased = reinterpret(self._load_code(k, n) | _FLOAT_BITS, FLOAT32)
        value = biased - float(_FLOAT_VALUE + self.bias + self.uniform_zero_point)
        if "zero_points" in self.parameters:
            value = value - load_group_parameter("zero_points")
        value = value * load_group_parameter("scales", "scale_factors")
        if "offsets" in self.parameters:
            value = value + load_group_parameter("offsets", "offset_factors")
        if "channel_scales" in self.parameters:
            value = value * load_parameter("channel_scales", 0)
        return value


def _pack_plane(data: np.ndarray, bias: int, position: int, width: int) -> np.ndarray:
    """Return the words of the `width` bits at `position` of `data + bias`, by row and column."""
    (k, n), count = data.shape, _WORD_BITS // width
    words, step = np.zeros((-(-k // count), n), np.uint32), max(_CHUNK_SIZE // k, 1)
    for start in range(0, n, step):
        codes = (data[:, start : start + step].astype(np.int32) + bias).view(np.uint32)
        for index in range(count):
            fields = codes[index::count] >> position & (1 << width) - 1
            words[: len(fields), start : start + step] |= fields << index * width
    return words


def can_pack_weight(weight: QuantizedWeight) -> bool:
    return weight.size > 0 and weight.data.itemsize <= 2


def pack_weight(weight: QuantizedWeight, constants: dict[Buffer, Any]) -> PackedWeight:
    """Add the arrays of `weight` to `constants`, in their device layout."""

    def add_constant(name: str, matrix: np.ndarray) -> Buffer:
        padded = np.pad(np.atleast_2d(matrix), [(0, 0), (0, -matrix.shape[-1] % COLUMN_COUNT)])
        array = padded.reshape(len(padded), -1, COLUMN_COUNT).transpose(1, 0, 2)
        constants[buffer := Buffer.create(name, array.shape, array.dtype.name)] = array
        return buffer

    if len(weight.codebook) > _MAX_CODEBOOK_SIZE:
        weight = weight.apply_codebook()
    data = np.asarray(weight.data)
    low, high = int(data.min()), int(data.max())
    bias = max(-low, 1 << weight.bits - 1) if low < 0 else 0
    bits, planes, position = max(weight.bits, (high + bias).bit_length()), {}, 0
    for width in (width for width in _PLANE_WIDTHS if bits & width):
        planes[width] = add_constant("words", _pack_plane(data, bias, position, width))
        position += width
    arrays, zero_point = weight.column_parameters, 0
    if (zeros := weight.zero_points) is not None and (zeros == zeros.flat[0]).all():
        if zeros.flat[0] in range(-(1 << 16), 1 << 16):  # Then its sum with 2²³ is exact.
            zero_point = int(arrays.pop("zero_points").flat[0])
    parameters = {name: add_constant(name, array) for name, array in arrays.items()}
    bias = 128 if weight.codebook else bias
    return PackedWeight(planes, bias, weight.codebook, weight.group_size, parameters, zero_point)
