"""GGUF's quantized block types. Each is a record layout and a function that unpacks its fields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.base.bits import unpack_bits

if TYPE_CHECKING:
    from tilery.tensor.quantized import QuantizedWeight

#: Array fields of a `QuantizedWeight`, by name. Each has one row per block.
_Fields = dict[str, np.ndarray]
_Unpacker = Callable[..., _Fields]
_HALF = "<f2"
_IQ4_CODEBOOK = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
#: How many bytes are unpacked at a time, so that the intermediate arrays stay in cache.
_DECODED_BYTES = 1 << 18


@dataclass(frozen=True)
class BlockType:
    """`unpack` takes each field of `layout` by name, as an array with one row per block."""

    bits: int
    codebook: tuple[int, ...]
    layout: np.dtype
    unpack: _Unpacker

    def decode_rows(self, rows: np.ndarray) -> QuantizedWeight:
        """Return the K × N transpose of the matrix whose N `rows` are given as bytes."""
        from tilery.tensor.quantized import QuantizedWeight

        def decode_chunk(chunk: np.ndarray) -> QuantizedWeight:
            blocks = chunk.reshape(-1).view(self.layout)
            unpacked = self.unpack(**{name: blocks[name] for name in self.layout.names or ()})
            fields: dict[str, Any] = {k: x.reshape(len(chunk), -1).T for k, x in unpacked.items()}
            fields |= {"bits": self.bits, "codebook": self.codebook, "zero_points": None}
            group_size = fields["data"].size // fields["scales"].size
            return QuantizedWeight(**fields, group_size=group_size).pack_data()

        step = max(_DECODED_BYTES // rows.shape[1], 1)
        chunks = [decode_chunk(rows[start : start + step]) for start in range(0, len(rows), step)]
        # This also copies the fields that are views, which would keep all of `rows` in memory.
        return QuantizedWeight.concatenate_columns(chunks)


BLOCK_TYPES: dict[str, BlockType] = {}


def _define_type(
    name: str, bits: int, codebook: tuple[int, ...] = (), **fields: int | str
) -> Callable[[_Unpacker], _Unpacker]:
    """Register a type whose `fields`, in storage order, are byte counts or scalar dtypes."""
    layout = np.dtype(
        [(key, "u1", x) if isinstance(x, int) else (key, x, (1,)) for key, x in fields.items()]
    )

    def register_unpacker(unpack: _Unpacker) -> _Unpacker:
        BLOCK_TYPES[name] = BlockType(bits, codebook, layout, unpack)
        return unpack

    return register_unpacker


def _subtract_midpoint(values: np.ndarray, bits: int) -> np.ndarray:
    return values.view(np.int8) - np.int8(1 << (bits - 1))


def _create_superblock_fields(
    scales: np.ndarray, minimums: np.ndarray, scale: np.ndarray, minimum: np.ndarray
) -> _Fields:
    """Return the fields for a group's weights `data * scales * scale - minimums * minimum`."""
    fields = {"scales": scales.view(np.int8), "offsets": minimums.view(np.int8)}
    return fields | {"scale_factors": scale, "offset_factors": -minimum}


def _unpack_k_parameters(multipliers: np.ndarray, **factors: np.ndarray) -> _Fields:
    """Return the 8 scales and 8 offsets of Q4_K or Q5_K, from 6-bit `multipliers` in 12 bytes.

    The first 8 bytes hold groups 0 to 3 (4 scales, then 4 offsets), and above them the high 2 bits
    of groups 4 to 7, whose low 4 bits are in the last 4 bytes.
    """
    first = multipliers[:, :8]
    second = unpack_bits(multipliers[:, 8:], 4, 4) | (first >> 6) << 4
    values = np.concatenate([(first & 63).reshape(-1, 2, 4), second.reshape(-1, 2, 4)], axis=2)
    return _create_superblock_fields(values[:, 0], values[:, 1], **factors)


@_define_type("Q4_0", 4, scale=_HALF, low=16)
def _unpack_q4_0(scale: np.ndarray, low: np.ndarray) -> _Fields:
    return {"data": _subtract_midpoint(unpack_bits(low, 4, 16), 4), "scales": scale}


@_define_type("Q4_1", 4, scale=_HALF, offset=_HALF, low=16)
def _unpack_q4_1(scale: np.ndarray, offset: np.ndarray, low: np.ndarray) -> _Fields:
    return {"data": unpack_bits(low, 4, 16), "scales": scale, "offsets": offset}


@_define_type("Q5_0", 5, scale=_HALF, high=4, low=16)
def _unpack_q5_0(scale: np.ndarray, high: np.ndarray, low: np.ndarray) -> _Fields:
    data = unpack_bits(low, 4, 16) | unpack_bits(high, 1, 1) << 4
    return {"data": _subtract_midpoint(data, 5), "scales": scale}


@_define_type("Q5_1", 5, scale=_HALF, offset=_HALF, high=4, low=16)
def _unpack_q5_1(
    scale: np.ndarray, offset: np.ndarray, high: np.ndarray, low: np.ndarray
) -> _Fields:
    data = unpack_bits(low, 4, 16) | unpack_bits(high, 1, 1) << 4
    return {"data": data, "scales": scale, "offsets": offset}


@_define_type("Q8_0", 8, scale=_HALF, data=32)
def _unpack_q8_0(scale: np.ndarray, data: np.ndarray) -> _Fields:
    return {"data": data.view(np.int8), "scales": scale}


@_define_type("Q2_K", 2, multipliers=16, low=64, scale=_HALF, minimum=_HALF)
def _unpack_q2_k(multipliers: np.ndarray, low: np.ndarray, **factors: np.ndarray) -> _Fields:
    parameters = _create_superblock_fields(multipliers & 15, multipliers >> 4, **factors)
    return {"data": unpack_bits(low, 2, 32), **parameters}


@_define_type("Q3_K", 3, high=32, low=64, multipliers=12, scale=_HALF)
def _unpack_q3_k(
    high: np.ndarray, low: np.ndarray, multipliers: np.ndarray, scale: np.ndarray
) -> _Fields:
    data = _subtract_midpoint(unpack_bits(low, 2, 32) | unpack_bits(high, 1, 32) << 2, 3)
    values = unpack_bits(multipliers[:, :8], 4, 8) | unpack_bits(multipliers[:, 8:], 2, 4) << 4
    return {"data": data, "scales": _subtract_midpoint(values, 6), "scale_factors": scale}


@_define_type("Q4_K", 4, scale=_HALF, minimum=_HALF, multipliers=12, low=128)
def _unpack_q4_k(low: np.ndarray, **parameters: np.ndarray) -> _Fields:
    return {"data": unpack_bits(low, 4, 32), **_unpack_k_parameters(**parameters)}


@_define_type("Q5_K", 5, scale=_HALF, minimum=_HALF, multipliers=12, high=32, low=128)
def _unpack_q5_k(high: np.ndarray, low: np.ndarray, **parameters: np.ndarray) -> _Fields:
    data = unpack_bits(low, 4, 32) | unpack_bits(high, 1, 32) << 4
    return {"data": data, **_unpack_k_parameters(**parameters)}


@_define_type("Q6_K", 6, low=128, high=64, multipliers=16, scale=_HALF)
def _unpack_q6_k(
    low: np.ndarray, high: np.ndarray, multipliers: np.ndarray, scale: np.ndarray
) -> _Fields:
    data = _subtract_midpoint(unpack_bits(low, 4, 64) | unpack_bits(high, 2, 32) << 4, 6)
    return {"data": data, "scales": multipliers.view(np.int8), "scale_factors": scale}


@_define_type("IQ4_NL", 4, _IQ4_CODEBOOK, scale=_HALF, indices=16)
def _unpack_iq4_nl(scale: np.ndarray, indices: np.ndarray) -> _Fields:
    return {"data": unpack_bits(indices, 4, 16), "scales": scale}


@_define_type("IQ4_XS", 4, _IQ4_CODEBOOK, scale=_HALF, multipliers=6, indices=128)
def _unpack_iq4_xs(scale: np.ndarray, multipliers: np.ndarray, indices: np.ndarray) -> _Fields:
    values = unpack_bits(multipliers[:, 2:], 4, 1) | unpack_bits(multipliers[:, :2], 2, 1) << 4
    data, scales = unpack_bits(indices, 4, 16), _subtract_midpoint(values, 6)
    return {"data": data, "scales": scales, "scale_factors": scale}
