"""Simulation of the instructions of `T.cuda`, following the PTX ISA manual."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.base import DType
from tilery.ir import Expr, Prim, Text
from tilery.targets.cuda.simulator.memory import IN_FLIGHT, Fault, Memory
from tilery.targets.cuda.simulator.threads import LaneEvaluator, Threads, View
from tilery.tensor import Load
from tilery.tensor.layouts import WARP_SIZE

HALF_WORD, WORD = DType("uint16"), DType("uint32")
FLOAT_TYPES = {"bf16": DType("bfloat16"), "f16": DType("float16")}
#: The PTX manual's groupID and threadID_in_group of each lane.
GROUP_ID, THREAD_IN_GROUP = np.divmod(np.arange(WARP_SIZE), 4)


@dataclass
class PendingAccess:
    """Elements that are in flight until their `threads` wait for their commit `groups`."""

    memory: Memory
    itemsize: int
    indices: np.ndarray
    threads: np.ndarray
    groups: np.ndarray
    #: The row of `Memory.history`: 0 for a write, 2 for a read.
    row: int = 0

    def set_time(self, time: int, mask: Any = ...) -> None:
        slots = self.memory.get_slots(self.indices[mask], self.itemsize)
        self.memory.history[self.row][slots] = time


class CommitGroups:
    """Asynchronous operations of one kind, which each thread commits and waits for in order."""

    def __init__(self, count: int) -> None:
        self.committed = np.zeros(count, np.int64)
        self.pending: list[PendingAccess] = []

    def add_access(
        self, memory: Memory, itemsize: int, indices: Any, threads: Any, row: int = 0
    ) -> None:
        threads = np.broadcast_to(threads, indices.shape)
        groups = self.committed[threads]
        self.pending.append(PendingAccess(memory, itemsize, indices, threads, groups, row))

    def wait_for_groups(self, active: np.ndarray, max_pending: int, time: int) -> None:
        for access in self.pending:
            is_due = access.groups < self.committed[access.threads] - max_pending
            complete = active[access.threads] & is_due
            access.set_time(time, complete)
            access.indices, access.threads = access.indices[~complete], access.threads[~complete]
            access.groups = access.groups[~complete]
        self.pending = [access for access in self.pending if access.indices.size]
        for access in self.pending:  # A later operation may be on the same elements.
            access.set_time(IN_FLIGHT)


class Instructions:
    """The sm_80 instructions. `PATTERNS` maps an instruction's text to the method that runs it."""

    PATTERNS: tuple[tuple[str, str], ...] = (
        (r"bar\.sync 0;", "sync_block"),
        (r"bar\.warp\.sync -1;", "sync_warp"),
        (r"shfl\.sync\.bfly\.b32 \$0, \$1, (\d+), 31, -1;", "shuffle_xor"),
        (r"ex2\.approx\.ftz\.f32 \$0, \$1;", "compute_exp2"),
        (r"cp\.async\.c[ag]\.shared\.global \[\$0\], \[\$1\], (\d+), \$2;", "copy_async"),
        (r"cp\.async\.commit_group;", "commit_copies"),
        (r"cp\.async\.wait_group (\d+);", "wait_for_copies"),
        (r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans|)\.shared\.b16 .*", "load_matrices"),
        (r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.b?f16\.f32 .*", "run_mma"),
    )

    def __init__(self, threads: Threads) -> None:
        self.threads, self.sync = threads, threads.sync
        self.copies = CommitGroups(len(threads.ranks))

    def __call__(self, lanes: LaneEvaluator, expr: Prim) -> Any:
        if expr.op != "inline_asm":
            return self.run_atomic(lanes, expr)
        text = expr.args[0].value if isinstance(expr.args[0], Text) else ""
        for pattern, method in self.PATTERNS:
            if match := re.fullmatch(pattern, text):
                result = getattr(self, method)(lanes, *expr.args[2:], *match.groups())
                return np.int32(0) if result is None else result
        raise Fault("unknown instruction", f"the simulator does not implement {text!r}")

    def check_convergence(
        self, lanes: LaneEvaluator, size: int, required: np.ndarray, kind: str
    ) -> None:
        """Raise a `kind` fault if only some `required` threads of a group are active."""
        active = lanes.active.reshape(-1, size)
        if (missing := active.any(1, keepdims=True) & required.reshape(-1, size) & ~active).any():
            raise Fault(
                kind,
                "this thread is inactive while others of its group execute it",
                np.argmax(missing),
            )

    def check_full_warps(self, lanes: LaneEvaluator, size: int = WARP_SIZE) -> None:
        if self.sync.block_size % size:
            raise Fault("partly active warp", f"the block size must be a multiple of {size}")
        self.check_convergence(lanes, size, np.ones_like(lanes.active), "partly active warp")

    def evaluate_per_thread(self, lanes: LaneEvaluator, expr: Expr) -> np.ndarray:
        """Return the value of `expr` with one element per thread, even if it is uniform."""
        value = lanes(expr)
        return np.broadcast_to(value, np.broadcast_shapes(value.shape, lanes.active.shape))

    def resolve_pointer(
        self, lanes: LaneEvaluator, address: Expr, dtype: DType, size: int, kind: str
    ) -> View:
        """Return a view of `size` aligned bytes at `address`, bounded by its buffer."""
        value, name = self.evaluate_per_thread(lanes, address), "an address"
        available: Any = size
        if isinstance(address, Prim) and isinstance(load := address.args[0], Load):
            source = self.threads.views[load.buffer]
            index, name = lanes(load.indices[0]), source.name
            if source.size is not None:
                available = np.where(index < 0, 0, (source.size - index) * source.dtype.itemsize)
            view = View(name, source.memory, value.astype(np.int64), dtype, 0, source.is_writable)
        else:
            view = lanes.create_view(name, value, dtype)
        view.size = np.broadcast_to(available // dtype.itemsize, value.shape)
        if lanes.active.any() and view.memory.kind != kind:
            text = f"{name!r} must be in {kind} memory, not {view.memory.kind}"
            raise Fault("wrong memory", text, np.argmax(lanes.active))
        if (failed := lanes.active & (view.address % size > 0)).any():
            text = f"{name!r} is not aligned to {size} bytes"
            raise Fault("misaligned access", text, np.argmax(failed))
        return view

    def sync_block(self, lanes: LaneEvaluator) -> None:
        sync = self.sync
        self.check_convergence(lanes, sync.block_size, self.threads.alive, "divergent barrier")
        sync.block_synced[lanes.active] = sync.warp_synced[lanes.active] = sync.advance_clock()
        sync.published[lanes.active] = sync.fenced[lanes.active]

    def sync_warp(self, lanes: LaneEvaluator) -> None:
        self.check_convergence(lanes, WARP_SIZE, self.threads.alive, "divergent barrier")
        self.sync.warp_synced[lanes.active] = self.sync.advance_clock()

    def shuffle_xor(self, lanes: LaneEvaluator, value: Expr, mask: str) -> Any:
        self.check_full_warps(lanes)
        return self.evaluate_per_thread(lanes, value)[self.threads.ranks ^ int(mask)]

    def compute_exp2(self, lanes: LaneEvaluator, value: Expr) -> Any:
        exact = np.exp2(lanes(value))
        return np.where(exact < 2.0**-126, np.float32(0), exact)

    def copy_async(
        self, lanes: LaneEvaluator, destination: Expr, source: Expr, source_size: Expr, size: str
    ) -> None:
        """Copy `source_size` bytes and zero-fill up to `size`. For 0, `source` is ignored."""
        words = np.arange(int(size) // 4)[:, None]
        count = self.evaluate_per_thread(lanes, source_size)
        reads = lanes.active & (count > 0)
        source_view = self.resolve_pointer(
            lanes.with_mask(reads), source, WORD, int(size), "global"
        )
        value = lanes.load_elements(source_view, words, reads & (4 * words < count))
        view = self.resolve_pointer(lanes, destination, WORD, int(size), "shared")
        indices, threads = lanes.store_elements(view, words, lanes.active, value, IN_FLIGHT)
        self.copies.add_access(view.memory, 4, indices, threads)

    def commit_copies(self, lanes: LaneEvaluator) -> None:
        self.copies.committed += lanes.active

    def wait_for_copies(self, lanes: LaneEvaluator, max_pending: str) -> None:
        self.copies.wait_for_groups(lanes.active, int(max_pending), self.sync.now)

    def load_matrices(self, lanes: LaneEvaluator, address: Expr, transposed: str) -> Any:
        """Run `ldmatrix`. Lane 8·m + r addresses row r of matrix m, which four lanes receive."""
        self.check_full_warps(lanes)
        rows = self.resolve_pointer(lanes, address, HALF_WORD, 16, "shared")
        elements = lanes.load_elements(rows, np.arange(8)[:, None], lanes.active)
        matrices = elements.T.reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposed else matrices
        pairs = np.ascontiguousarray(matrices).view(np.int32)
        return pairs.swapaxes(0, 1).reshape(4, -1)

    def run_mma(self, lanes: LaneEvaluator, a: Expr, b: Expr, c: Expr, kind: str) -> Any:
        self.check_full_warps(lanes)
        a_frag, b_frag = (self.unpack_halves(lanes, x, kind) for x in (a, b))
        i = np.arange(8)[:, None]
        warps = len(a_frag)
        lhs, rhs = np.empty((warps, 16, 16)), np.empty((warps, 16, 8))
        lhs[:, GROUP_ID + 8 * (i >> 1 & 1), 2 * THREAD_IN_GROUP + (i & 1) + 8 * (i >= 4)] = a_frag
        i = i[:4]
        rhs[:, 2 * THREAD_IN_GROUP + (i & 1) + 8 * (i >= 2), GROUP_ID] = b_frag
        result = (lhs @ rhs)[:, GROUP_ID + 8 * (i >= 2), 2 * THREAD_IN_GROUP + (i & 1)]
        return (lanes(c) + result.swapaxes(0, 1).reshape(4, -1)).astype(np.float32)

    def unpack_halves(self, lanes: LaneEvaluator, registers: Expr, kind: str) -> np.ndarray:
        """Return the 16-bit elements of `registers`, low half first, as [warp, element, lane]."""
        words = np.ascontiguousarray(self.evaluate_per_thread(lanes, registers).T)
        elements = words.view(FLOAT_TYPES[kind].numpy).astype(np.float32)
        return elements.reshape(-1, WARP_SIZE, elements.shape[1]).swapaxes(1, 2)

    def run_atomic(self, lanes: LaneEvaluator, expr: Prim) -> Any:
        """Apply an atomic operation in thread order. Atomic operations never race."""
        dtype = expr.args[-1].dtype if expr.args[1:] else expr.dtype
        view = lanes.create_view("an address", self.evaluate_per_thread(lanes, expr.args[0]), dtype)
        _, indices, threads = lanes.locate_elements(view, np.int64(0), lanes.active)
        slots = view.memory.get_slots(indices, dtype.itemsize)
        if expr.op == "atomic_store":
            view.memory.history[0][slots] = 0
        view.memory.record_read(slots, threads, self.sync, False)
        data, old = view.memory.data.view(dtype.numpy), np.zeros(len(lanes.active), dtype.numpy)
        operand = self.evaluate_per_thread(lanes, expr.args[-1])
        for index, thread in zip(indices, threads):
            old[thread] = data[index]
            if expr.op == "atomic_add":
                data[index] = operand[thread] + old[thread]
            elif expr.op != "atomic_load":
                data[index] = operand[thread]
        return old
