"""Parallel hashing of large files and arrays, in fixed-size chunks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import xxhash

from tilery.runtime.host import map_in_threads

_CHUNK_SIZE = 8 << 20
#: A block is small enough to be hashed while it is still in the CPU cache.
_BLOCK_SIZE = 256 << 10


def hash_memory(data: memoryview) -> bytes:
    return _hash_chunks(len(data), lambda start, end: data[start:end])


def hash_file_range(
    descriptor: int, offset: int, length: int, out: memoryview | None = None
) -> bytes:
    """Return the `hash_memory` of a range of an open file, and read it to `out` if given."""
    local = threading.local()

    def read_block(start: int, end: int) -> memoryview:
        if out is None and not hasattr(local, "buffer"):
            local.buffer = memoryview(bytearray(min(length, _BLOCK_SIZE)))
        block = local.buffer[: end - start] if out is None else out[start:end]
        return block[: os.preadv(descriptor, [block], offset + start)]

    return _hash_chunks(length, read_block)


def _hash_chunks(length: int, read_block: Callable[[int, int], memoryview]) -> bytes:
    def hash_chunk(offset: int) -> bytes:
        digest = xxhash.xxh3_128()
        for start in range(offset, min(offset + _CHUNK_SIZE, length), _BLOCK_SIZE):
            digest.update(read_block(start, min(start + _BLOCK_SIZE, length)))
        return digest.digest()

    starts = range(0, length, _CHUNK_SIZE)
    if len(starts) <= 1:
        return hash_chunk(0)
    return xxhash.xxh3_128_digest(b"".join(map_in_threads(hash_chunk, starts)))
