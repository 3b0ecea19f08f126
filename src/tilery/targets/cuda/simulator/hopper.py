"""Simulation of the Hopper instructions: TMA, mbarriers and `wgmma`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilery.base import DType
from tilery.ir import Expr, find
from tilery.runtime.cuda.image import TensorMap
from tilery.targets.cuda.simulator.instructions import (
    FLOAT_TYPES,
    GROUP_ID,
    HALF_WORD,
    THREAD_IN_GROUP,
    CommitGroups,
    Instructions,
    PendingAccess,
)
from tilery.targets.cuda.simulator.memory import IN_FLIGHT, Fault, Memory
from tilery.targets.cuda.simulator.threads import OFFSET_BITS, LaneEvaluator, Threads
from tilery.tensor import Load

_WARPGROUP_SIZE = 128
_MBARRIER_DTYPE = DType("uint64")
#: The swizzle width in bytes for each value of a matrix descriptor's top two bits.
_SWIZZLE_WIDTHS = {1: 128, 2: 64, 3: 32}


def _swizzle_offset(offset: Any, width: int) -> Any:
    return offset ^ (offset >> 3 & width - 16) if width else offset


@dataclass
class _MBarrier:
    """A phase completes when the pending `arrivals` and the pending `bytes` are both 0."""

    count: int
    arrivals: int
    init_time: int
    bytes: int = 0
    phase: int = 0
    #: The copies of this phase, and those of completed phases that no thread has waited for.
    copies: list[PendingAccess] = field(default_factory=list)
    completed: list[PendingAccess] = field(default_factory=list)

    def update_phase(self, arrivals: int, size: int) -> None:
        self.arrivals, self.bytes = self.arrivals - arrivals, self.bytes + size
        if self.arrivals == self.bytes == 0:
            self.phase, self.arrivals = self.phase + 1, self.count
            self.completed, self.copies = self.completed + self.copies, []


class HopperInstructions(Instructions):
    PATTERNS = (
        *Instructions.PATTERNS,
        (r"mov\.b32 \$0, \$1;", "get_shared_offset"),
        (r"mov\.f32 \$0, \$1;", "move_register"),
        (r"fence\.proxy\.async\.shared::cta;", "fence_proxy"),
        (r"mbarrier\.init\.shared::cta\.b64 \[\$0\], \$1;", "init_mbarrier"),
        (r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64 _, \[\$0\], \$1;", "expect_tx"),
        (r".* mbarrier\.try_wait\.parity\.shared::cta\.b64 p, \[\$1\], \$2; .*", "try_wait"),
        (r"cp\.async\.bulk\.tensor\.2d\.shared::cluster\.global\.tile\.mbarrier.*", "copy_box"),
        (r"wgmma\.fence\.sync\.aligned;", "fence_wgmma"),
        (r"wgmma\.mma_async\.\S*\.(b?f16) \{.*\}, \S+ \S+ 1, 1, 1, (\d), (\d);", "issue_wgmma"),
        (r"wgmma\.commit_group\.sync\.aligned;", "commit_wgmma"),
        (r"wgmma\.wait_group\.sync\.aligned (\d+);", "wait_for_wgmma"),
    )

    def __init__(self, threads: Threads, maps: list[TensorMap]) -> None:
        super().__init__(threads)
        self.maps = maps
        self.wgmma_groups = CommitGroups(len(threads.ranks))
        self.barriers: dict[tuple[int, int], _MBarrier] = {}

    def get_shared_offset(self, lanes: LaneEvaluator, address: Expr) -> Any:
        return (lanes(address) & (1 << OFFSET_BITS) - 1).astype(np.int32)

    def move_register(self, lanes: LaneEvaluator, value: Expr) -> Any:
        return lanes(value)

    def fence_proxy(self, lanes: LaneEvaluator) -> None:
        self.sync.fenced[lanes.active] = self.sync.advance_clock()

    def _get_barrier_keys(self, lanes: LaneEvaluator, address: Expr) -> dict[int, tuple[int, int]]:
        """Return the (block, address) of the mbarrier for each active thread."""
        addresses = self.resolve_pointer(lanes, address, _MBARRIER_DTYPE, 8, "shared").address
        active = np.flatnonzero(lanes.active).tolist()
        return {thread: (self.threads.block[thread], addresses[thread]) for thread in active}

    def _get_barrier(self, thread: int, key: tuple[int, int]) -> _MBarrier:
        if key not in self.barriers:
            raise Fault("uninitialised read", "this mbarrier is not initialized", thread)
        if self.barriers[key].init_time >= self.sync.block_synced[thread]:
            raise Fault("race", "no barrier follows the initialization of this mbarrier", thread)
        return self.barriers[key]

    def init_mbarrier(self, lanes: LaneEvaluator, address: Expr, count: Expr) -> None:
        for thread, key in self._get_barrier_keys(lanes, address).items():
            arrivals = int(self.evaluate_per_thread(lanes, count)[thread])
            self.barriers[key] = _MBarrier(arrivals, arrivals, self.sync.now)

    def expect_tx(self, lanes: LaneEvaluator, address: Expr, size: Expr) -> None:
        for thread, key in self._get_barrier_keys(lanes, address).items():
            byte_count = int(self.evaluate_per_thread(lanes, size)[thread])
            self._get_barrier(thread, key).update_phase(1, byte_count)

    def try_wait(self, lanes: LaneEvaluator, address: Expr, parity: Expr) -> Any:
        """Fail unless the phase is complete: threads run in lockstep, so none can arrive later."""
        kind = "wait by part of a block"
        self.check_convergence(lanes, self.sync.block_size, self.threads.alive, kind)
        parities = self.evaluate_per_thread(lanes, parity)
        waiters = {key: thread for thread, key in self._get_barrier_keys(lanes, address).items()}
        for key, thread in waiters.items():
            barrier = self._get_barrier(thread, key)
            if barrier.phase % 2 == parities[thread]:
                text = f"the phase lacks {barrier.arrivals} arrivals and {barrier.bytes} bytes"
                raise Fault("endless wait", text, thread)
            while barrier.completed:
                barrier.completed.pop().set_time(0)
        return np.int32(1)

    def copy_box(
        self, lanes: LaneEvaluator, target: Expr, tensor_map: Expr, x: Expr, y: Expr, barrier: Expr
    ) -> None:
        box = self.maps[int(lanes(tensor_map))]
        dtype = DType(f"uint{8 * box.itemsize}")
        view = self.resolve_pointer(lanes, target, dtype, 128, "shared")
        matrix = lanes.create_view("a tensor map", np.int64(box.address), dtype)
        row, column = np.indices((box.box_rows, box.box_columns))
        for thread, key in self._get_barrier_keys(lanes, barrier).items():
            rows = row + self.evaluate_per_thread(lanes, y)[thread]
            columns = column + self.evaluate_per_thread(lanes, x)[thread]
            inside = (rows >= 0) & (rows < box.rows) & (columns >= 0) & (columns < box.columns)
            value, issuer = np.zeros(row.shape, dtype.numpy), np.array([thread])
            source = (matrix.start + rows * box.row_stride + columns * box.itemsize)[inside]
            indices = self._get_indices(matrix.memory, source, box.itemsize, thread)
            slots = matrix.memory.get_slots(indices, box.itemsize)
            matrix.memory.record_read(slots, issuer, self.sync, True)
            value[inside] = matrix.memory.data.view(dtype.numpy)[indices]

            if view.size[thread] < row.size:
                raise Fault("out of bounds", f"the box does not fit in {view.name!r}", thread)
            offsets = view.start[thread] + (row * box.box_columns + column) * box.itemsize
            offsets = _swizzle_offset(offsets, box.swizzle)
            indices = self._get_indices(view.memory, offsets, box.itemsize, thread)
            slots = view.memory.get_slots(indices, box.itemsize)
            view.memory.record_write(slots, issuer, self.sync, IN_FLIGHT)
            view.memory.data.view(dtype.numpy)[indices] = value
            state = self._get_barrier(thread, key)
            state.copies.append(PendingAccess(view.memory, box.itemsize, indices, issuer, issuer))
            state.update_phase(0, -value.nbytes)

    def _get_indices(self, memory: Memory, offsets: np.ndarray, itemsize: int, thread: Any) -> Any:
        """Return the element indices of the byte `offsets` in the partition of `thread`."""
        if (failed := (offsets < 0) | (offsets + itemsize > memory.size)).any():
            failing = np.broadcast_to(thread, failed.shape)[failed][0]
            raise Fault("out of bounds", f"the access exceeds {memory.kind} memory", failing)
        return (offsets + (memory.base[thread] if np.ndim(memory.base) else 0)) // itemsize

    def fence_wgmma(self, lanes: LaneEvaluator) -> None:
        self.check_full_warps(lanes, _WARPGROUP_SIZE)
        for view in self.threads.views.values():
            view.memory.unfenced = False

    def _load_matrix(
        self, lanes: LaneEvaluator, descriptor: Expr, rows: int, transposed: str, kind: str
    ) -> Any:
        """Load [warpgroup, row, k] by a descriptor. The read is in flight until a wait."""
        words = self.evaluate_per_thread(lanes, descriptor).reshape(-1, _WARPGROUP_SIZE)
        words = words[lanes.active[::_WARPGROUP_SIZE]]
        first = np.flatnonzero(lanes.active)[::_WARPGROUP_SIZE, None, None]
        width = _SWIZZLE_WIDTHS.get(int(words[0, 0]) >> 62 & 3)
        if (words != words[:, :1]).any() or not width:
            raise Fault("bad descriptor", "it must be swizzled, and uniform across the warpgroup")
        start, leading, stride = ((words[:, :1, None] >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
        row, k = np.indices((rows, 16))
        if int(transposed):
            panel, within = np.divmod(2 * row, width)
            offsets = within + panel * leading + k % 8 * width + k // 8 * stride
        else:
            offsets = row % 8 * width + row // 8 * stride + 2 * k
        memory = next(m for m in self.threads.memories.values() if m.kind == "shared")
        indices = self._get_indices(memory, _swizzle_offset(start + offsets, width), 2, first)
        slots = memory.get_slots(indices, HALF_WORD.itemsize)
        for reader in (first, first + _WARPGROUP_SIZE - 1):
            memory.record_read(slots, reader, self.sync, True)
        times, writers = memory.history[0][slots], memory.history[1][slots] - self.sync.first_thread
        if ((times >= self.sync.start_time) & (times >= self.sync.published[writers])).any():
            raise Fault("missing fence", "its writer needs fence.proxy.async before the barrier")
        self.wgmma_groups.add_access(memory, 2, indices, first, row=2)
        self.wgmma_groups.pending[-1].set_time(IN_FLIGHT)
        return memory.data.view(FLOAT_TYPES[kind].numpy)[indices].astype(np.float64)

    def issue_wgmma(
        self,
        lanes: LaneEvaluator,
        accumulators: Expr,
        a: Expr,
        b: Expr,
        kind: str,
        *transposed: str,
    ) -> Any:
        """Start a `wgmma`. Register i has row 16·warp + group + 8·(i/2 mod 2) of tile i/4."""
        self.check_full_warps(lanes, _WARPGROUP_SIZE)
        loads = find(accumulators, Load)
        if len(loads) != 1 or (view := self.threads.views[loads[0].buffer]).memory.unfenced:
            raise Fault("missing fence", "its accumulators must be one load, after a wgmma.fence")
        count = accumulators.dtype.lanes
        lhs = self._load_matrix(lanes, a, 64, transposed[0], kind)
        rhs = self._load_matrix(lanes, b, 2 * count, transposed[1], kind)
        warp, i = np.arange(4)[:, None], np.arange(count)[:, None, None]
        rows = 16 * warp + GROUP_ID + 8 * (i >> 1 & 1)
        columns = 8 * (i >> 2) + 2 * THREAD_IN_GROUP + (i & 1)
        result = (lhs @ rhs.swapaxes(1, 2))[:, rows, columns].swapaxes(0, 1).reshape(count, -1)

        _, indices, threads = lanes.locate_elements(view, lanes(loads[0].indices[0]), lanes.active)
        for pending in self.wgmma_groups.pending:  # wgmma calls on the same registers run in order.
            if pending.memory is view.memory:
                pending.set_time(self.sync.now)
        value = lanes(accumulators).copy()
        view.memory.unfenced = False
        self.wgmma_groups.add_access(view.memory, 4, indices, threads)
        for pending in self.wgmma_groups.pending:
            pending.set_time(IN_FLIGHT)
        value[:, lanes.active] += result
        lanes.in_flight = True
        return value

    def commit_wgmma(self, lanes: LaneEvaluator) -> None:
        self.check_full_warps(lanes, _WARPGROUP_SIZE)
        self.wgmma_groups.committed += lanes.active

    def wait_for_wgmma(self, lanes: LaneEvaluator, max_pending: str) -> None:
        self.check_full_warps(lanes, _WARPGROUP_SIZE)
        self.wgmma_groups.wait_for_groups(lanes.active, int(max_pending), self.sync.now)
