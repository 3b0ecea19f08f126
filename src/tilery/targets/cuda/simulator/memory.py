"""The simulator's memory, which records the thread and time of each element's last accesses.

Threads run in lockstep, so detection is deterministic: two accesses race unless one thread makes
both, or a barrier in which both threads participate separates them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilery.tensor.layouts import WARP_SIZE

#: The timestamps of no access, and of an asynchronous access that has not been waited for.
NEVER, IN_FLIGHT = -1, np.iinfo(np.int32).max


class Fault(Exception):
    """An invalid access or instruction. `thread` is the faulting thread, or None for all."""

    def __init__(self, kind: str, text: str, thread: Any = None) -> None:
        self.kind, self.text, self.thread = kind, text, thread


class SyncState:
    """The happens-before state of the threads of `blocks`, each of `block_size` threads."""

    def __init__(self, blocks: range, block_size: int, start_time: int, now: int) -> None:
        #: The first thread's index in the grid, the launch's start time, and the logical clock.
        self.first_thread, self.start_time, self.now = blocks.start * block_size, start_time, now
        self.block_size = block_size
        times = np.full((4, len(blocks) * block_size), NEVER, np.int32)
        #: Per thread, the time of the last block barrier; of the last block or warp barrier; of
        #: the last proxy fence; and of the last proxy fence that a block barrier has followed.
        self.block_synced, self.warp_synced, self.fenced, self.published = times

    def advance_clock(self) -> int:
        self.now += 1
        return self.now

    def is_ordered_after(
        self, threads: np.ndarray, others: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Return whether `threads` are ordered after the accesses of `others` at `times`."""
        ranks = threads + self.first_thread
        ordered: np.ndarray = (times < self.start_time) | ((others == ranks) & (times != IN_FLIGHT))
        for size, synced in ((self.block_size, self.block_synced), (WARP_SIZE, self.warp_synced)):
            if not ordered.all():
                ordered |= (times < synced[threads]) & (others // size == ranks // size)
        return ordered


class Memory:
    """Bytes, with an access history for each `unit` of them: the smallest access size so far.

    `kind` is "global", "shared" or "local". Each thread's partition starts at its `base`.
    """

    def __init__(self, kind: str, size: int, unit: int = 8, copies: int = 1, base: Any = 0) -> None:
        self.kind, self.size, self.unit = kind, size, unit
        stride = -(-size // 16) * 16
        self.data, self.base = np.zeros(stride * copies, np.uint8), base * stride
        #: Rows: the time and thread of the last write, the time of the last read, and the lowest
        #: and highest thread among the unordered reads.
        row_count = 1 if kind == "local" else 5
        self.history = np.full((row_count, len(self.data) // unit), NEVER, np.int32)
        #: Whether another instruction has accessed these registers since the last `wgmma.fence`.
        self.unfenced = True

    def get_slots(self, indices: np.ndarray, itemsize: int) -> np.ndarray:
        """Return the `history` columns of the elements at `indices`, along a new first axis."""
        if itemsize < self.unit:
            self.history, self.unit = np.repeat(self.history, self.unit // itemsize, 1), itemsize
        count = itemsize // self.unit
        return indices[None] if count == 1 else np.add.outer(np.arange(count), indices * count)

    def record_host_write(self, start: int, size: int) -> None:
        """Record that the host has written `size` bytes at `start`."""
        unit = min(self.unit, math.gcd(start, size, 8))
        self.get_slots(np.empty(0, np.int64), unit)
        self.history[0, start // unit : (start + size) // unit] = 0

    def record_read(
        self, slots: np.ndarray, threads: np.ndarray, sync: SyncState, is_writable: bool
    ) -> None:
        """Check and record that `threads` read `slots`. Races are tracked only if `is_writable`."""
        times = self.history[0][slots]
        _raise_if(times == NEVER, threads, "uninitialised read", "it was never written")
        _raise_if(times == IN_FLIGHT, threads, "read before a wait", "a write is in flight")
        if self.kind == "local" or not is_writable:
            return
        self._check_race(threads, self.history[1][slots], times, sync, "wrote")
        _, _, read_at, lowest, highest = self.history
        times = read_at[slots]
        low, high = (sync.is_ordered_after(threads, row[slots], times) for row in (lowest, highest))
        stale = slots[low & high]
        lowest[stale], highest[stale] = IN_FLIGHT, NEVER
        ranks = np.broadcast_to((threads + sync.first_thread).astype(np.int32), slots.shape).ravel()
        np.minimum.at(lowest, slots.ravel(), ranks)
        np.maximum.at(highest, slots.ravel(), ranks)
        read_at[slots] = np.maximum(times, sync.now)

    def record_write(
        self, slots: np.ndarray, threads: np.ndarray, sync: SyncState, time: int
    ) -> None:
        times = self.history[0][slots]
        if self.kind != "local":
            _raise_if(times == IN_FLIGHT, threads, "write before a wait", "a write is in flight")
            writers, read_at = self.history[1], self.history[2][slots]
            _raise_if(read_at == IN_FLIGHT, threads, "write before a wait", "a read is in flight")
            self._check_race(threads, writers[slots], times, sync, "wrote")
            for readers in self.history[3:]:
                self._check_race(threads, readers[slots], read_at, sync, "read")
            writers[slots] = threads + sync.first_thread
            conflict = writers[slots] != threads + sync.first_thread
            _raise_if(conflict, threads, "race", "another thread writes it in the same statement")
        self.history[0][slots] = time

    def _check_race(
        self, threads: np.ndarray, others: np.ndarray, times: np.ndarray, sync: SyncState, verb: str
    ) -> None:
        if (racing := ~sync.is_ordered_after(threads, others, times)).any():
            block, thread = divmod(int(others[racing][0]), sync.block_size)
            text = f"thread {thread} of block {block} {verb} it, with no barrier between them"
            _raise_if(racing, threads, "race", text)


def _raise_if(failed: np.ndarray, threads: np.ndarray, kind: str, text: str) -> None:
    if failed.any():
        raise Fault(kind, text, int(np.broadcast_to(threads, failed.shape)[failed][0]))
