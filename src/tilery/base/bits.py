"""Integers of fewer than 8 bits, as weight files pack them in bytes."""

import numpy as np


def unpack_bits(packed: np.ndarray, bits: int, stride: int = 1) -> np.ndarray:
    """Split the bytes along the last axis of `packed` into `bits`-wide uint8 fields.

    The fields of one byte, low-order first, are `stride` apart in the result. `bits` must divide
    8, and `stride` the length of the axis.
    """
    *outer_shape, length = packed.shape
    runs = packed.reshape(*outer_shape, length // stride, stride)
    fields = np.empty((*runs.shape[:-1], 8 // bits, stride), np.uint8)
    for index in range(8 // bits):
        np.bitwise_and(runs >> index * bits, (1 << bits) - 1, out=fields[..., index, :])
    return fields.reshape(*outer_shape, length * (8 // bits))


def pack_bits(fields: np.ndarray, bits: int) -> np.ndarray:
    """Return the bytes from which `unpack_bits` returns the flat uint8 `fields`, and padding."""
    count = 8 // bits
    packed = np.zeros(-(-fields.size // count), np.uint8)
    for index in range(count):
        column = fields[index::count]
        packed[: column.size] |= column << index * bits
    return packed
