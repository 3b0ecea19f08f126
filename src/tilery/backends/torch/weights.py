"""Detecting that a weight has changed since it was compiled.

PyTorch's version counters miss writes through `.data`, NumPy, DLPack, raw addresses and other
processes. So each call compares checksums of the weights' bytes, and skips only the blocks that
`page_tracking` proves to be unmodified. The weights themselves are only ever read.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from xxhash import xxh3_128, xxh3_128_digest

from tilery.backends.torch.page_tracking import PageRange, poll_tokens, track_pages
from tilery.base import ArgumentError
from tilery.base.threads import run_in_thread
from tilery.frontends.torch.importer import get_span_size

#: Below this size, a checksum is faster than a page scan.
_MIN_TRACKED_BYTES = 32 << 10
#: Adjacent weights share one scan up to this size, which bounds the checksums after a write.
_MAX_MERGED_BYTES = 8 << 20
_MIN_BYTES_PER_THREAD = 4 << 20

get_address = torch.Tensor.const_data_ptr


def copy_weight(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy of `weight` that has the same strides and the same bytes between elements."""
    size = _check_allocated(weight)
    copy = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="cpu")
    ctypes.memmove(copy.data_ptr(), get_address(weight), size)
    torch._C._set_neg(copy, weight.is_neg())
    return copy


class _Block(NamedTuple):
    """A part of a weight at its current address. It holds no reference to the weight."""

    address: int
    memory: memoryview
    weight_index: int
    #: The checksum of the same part of the compiled copy.
    checksum: bytes


@dataclass(slots=True)
class _TrackedGroup:
    """Blocks that are stored in one range of pages."""

    pages: PageRange
    blocks: list[_Block]
    #: The token that `pages` had just before all checksums last matched.
    token: object | None = None


class WeightChangeDetector:
    """Compares weights with the copies that were compiled, of which it keeps only checksums."""

    def __init__(
        self, weights: Sequence[torch.Tensor], copies: Sequence[torch.Tensor], thread_count: int
    ) -> None:
        self._thread_count = thread_count
        #: For each weight, the offset, size and checksum of each block.
        self._layouts = [
            [
                (offset, size, _compute_checksum(_view_memory(get_address(copy) + offset, size)))
                for offset, size in _split_span(get_span_size(copy))
            ]
            for copy in copies
        ]
        self._addresses: list[int] = []
        self._groups: list[_TrackedGroup] = []
        self._untracked_blocks: list[_Block] = []
        self._update_addresses(weights)
        # Start tracking now, so that compile time counts as unmodified time.
        poll_tokens([group.pages for group in self._groups])

    def find_changed_indices(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """Return the indices of the `weights` whose bytes differ from those of their copies."""
        self._update_addresses(weights)
        if not self._groups:
            return self._compare_checksums(self._untracked_blocks)
        tokens = poll_tokens([group.pages for group in self._groups])
        unproven = [
            (group, token)
            for group, token in zip(self._groups, tokens)
            if token is None or token is not group.token
        ]
        blocks = [block for group, _ in unproven for block in group.blocks]
        if changed := self._compare_checksums(blocks + self._untracked_blocks):
            return changed
        for group, token in unproven:
            # A GPU writes to pinned memory without a page fault.
            if token and not any(weights[b.weight_index].is_pinned() for b in group.blocks):
                group.token = token
        return changed

    def _update_addresses(self, weights: Sequence[torch.Tensor]) -> None:
        """Locate the blocks again if any of `weights` has moved."""
        addresses = list(map(get_address, weights))
        if addresses == self._addresses:
            return
        for weight in weights:
            _check_allocated(weight)
        blocks = [
            _Block(base + offset, _view_memory(base + offset, size), index, checksum)
            for index, (base, layout) in enumerate(zip(addresses, self._layouts))
            for offset, size, checksum in layout
        ]
        groups: list[_TrackedGroup] = []
        untracked: list[_Block] = []
        for start, end, run in _find_contiguous_runs(blocks):
            # The partial pages at either end also hold other data, which may change all the time.
            start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            pages = track_pages(start, end) if end - start >= _MIN_TRACKED_BYTES else None
            inner: list[_Block] = []
            for block in run:
                is_inner = start <= block.address and block.address + len(block.memory) <= end
                (inner if pages and is_inner else untracked).append(block)
            if pages:
                groups.append(_TrackedGroup(pages, inner))
        self._groups, self._untracked_blocks, self._addresses = groups, untracked, addresses

    def _compare_checksums(self, blocks: list[_Block]) -> set[int]:
        """Return the weight indices of the `blocks` whose checksums differ."""
        byte_count = sum([len(block.memory) for block in blocks])
        thread_count = min(self._thread_count, byte_count // _MIN_BYTES_PER_THREAD)
        if thread_count <= 1:
            return _find_mismatches(blocks)
        remaining = iter(blocks)  # Each thread takes the next block when it has finished one.
        joins = [run_in_thread(_find_mismatches, remaining) for _ in range(thread_count - 1)]
        try:
            changed = _find_mismatches(remaining)
        finally:  # The caller may free the weights as soon as this returns.
            others = [join() for join in joins]
        return changed.union(*others)


def _find_mismatches(blocks: Iterable[_Block]) -> set[int]:
    return {index for _, memory, index, checksum in blocks if _compute_checksum(memory) != checksum}


def _split_span(size: int) -> list[tuple[int, int]]:
    """Return the offset and size of each block of a weight that spans `size` bytes.

    A page's length at each end is a block of its own, so that at any address the middle block is
    stored in pages that hold no other data.
    """
    edge = mmap.PAGESIZE
    if size < _MIN_TRACKED_BYTES + 2 * edge:
        return [(0, size)] if size else []
    return [(0, edge), (edge, size - 2 * edge), (size - edge, edge)]


def _find_contiguous_runs(blocks: list[_Block]) -> Iterator[tuple[int, int, list[_Block]]]:
    """Yield the start address, end address and blocks of each run of memory without gaps."""
    run: list[_Block] = []
    start = end = 0
    for block in sorted(blocks, key=lambda block: block.address):
        is_full = end - start > _MAX_MERGED_BYTES and block.weight_index != run[-1].weight_index
        if run and (block.address > end or is_full):
            yield start, end, run
            run = []
        if not run:
            start = end = block.address
        run.append(block)
        end = max(end, block.address + len(block.memory))
    if run:
        yield start, end, run


def _compute_checksum(memory: memoryview) -> bytes:
    if len(memory) < _MIN_TRACKED_BYTES:
        return xxh3_128_digest(memory)
    hasher = xxh3_128()
    hasher.update(memory)  # This releases the GIL.
    return hasher.digest()


def _view_memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


def _check_allocated(weight: torch.Tensor) -> int:
    """Return the span size of `weight`, after checking that its storage holds that many bytes."""
    size, storage_size = get_span_size(weight), weight.untyped_storage().nbytes()
    if size and weight.storage_offset() * weight.element_size() + size > storage_size:
        raise ArgumentError(
            f"A weight of shape {list(weight.shape)} has a storage of only {storage_size} bytes."
        )
    return size
