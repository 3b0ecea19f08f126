"""Lockstep execution of a flat kernel for a batch of blocks, with one array element per thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.base import DType, TileryError
from tilery.ir import Expr, Node, Prim, Text, Var
from tilery.runtime.cuda.image import Launch
from tilery.targets.cuda.outline import SPECIAL_REGISTERS
from tilery.targets.cuda.simulator.memory import IN_FLIGHT, Fault, Memory, SyncState
from tilery.targets.cuda.storage import STRIDED
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Body,
    Buffer,
    Declare,
    Evaluate,
    For,
    If,
    Jump,
    Load,
    Stmt,
    Store,
    While,
)
from tilery.tensor.evaluator import Evaluator

#: An address is a memory id followed by this many bits of offset.
OFFSET_BITS = 40


class SimulatorError(TileryError):
    """A kernel has undefined behavior on a GPU. `kind` names the fault."""

    kind = ""


class CheckFailed(Exception):
    """A runtime check of the kernel failed. The arguments are its message and details."""


@dataclass
class View:
    """A buffer at run time: `size` elements from the byte offset `start` of each thread's memory.

    If `size` is None, only the memory's extent bounds it.
    """

    name: str
    memory: Memory
    address: Any
    dtype: DType
    size: Any
    is_writable: bool = True

    @property
    def start(self) -> Any:
        return self.address - (self.address + (1 << OFFSET_BITS - 1) >> OFFSET_BITS << OFFSET_BITS)


class Threads:
    """The threads of some blocks of a launch. Each block is padded to whole warps."""

    run_instruction: Callable[[LaneEvaluator, Prim], Any]

    def __init__(
        self, launch: Launch, blocks: range, sync: SyncState, memories: dict[int, Memory]
    ) -> None:
        self.sync, self.memories = sync, dict(memories)
        self.ranks = np.arange(len(blocks) * sync.block_size)
        self.block, thread = np.divmod(self.ranks, sync.block_size)
        self.exists = thread < math.prod(launch.block)
        self.alive = self.exists.copy()
        coordinates = np.unravel_index(self.block + blocks.start, launch.grid[::-1])[::-1]
        coordinates += np.unravel_index(thread * self.exists, launch.block[::-1])[::-1]
        self.registers = dict(zip(SPECIAL_REGISTERS.values(), np.array(coordinates, np.int32)))
        self.variables: dict[Var, Any] = {}
        self.views: dict[Buffer, View] = {}
        #: The parameters that this launch only reads through, and the memory ids of static buffers.
        self.read_only: set[Expr] = set()
        self.statics: Mapping[Buffer, int] = {}
        self.memory_ids: dict[Buffer, int] = {}
        #: For each running loop, the masks of the threads that ran `break` and `continue`.
        self.loops: list[dict[str, Any]] = []
        #: The node that is being evaluated, which a fault's report underlines.
        self.current_node: Node

    def run_body(self, body: Body, active: np.ndarray) -> np.ndarray:
        """Run `body` for the `active` threads, and return those that reach its end."""
        for stmt in body:
            self.current_node = stmt
            if (remaining := self._run_statement(stmt, LaneEvaluator(self, active))) is not active:
                if not (active := remaining).any():
                    break
        return active

    def _run_statement(self, stmt: Stmt, lanes: LaneEvaluator) -> np.ndarray:
        active: np.ndarray = lanes.active
        match stmt:
            case Store():
                value, index = lanes(stmt.value), lanes(stmt.indices[0])
                mask = active if stmt.mask is None else active & lanes(stmt.mask)
                self.current_node = stmt
                time = IN_FLIGHT if lanes.in_flight else self.sync.now
                lanes.store_elements(self.views[stmt.buffer], index, mask, value, time)
            case Bind():
                self.variables[stmt.var] = lanes(stmt.value)
            case Alloc():
                self._allocate_buffer(stmt.buffer, lanes)
            case Declare(buffer=buffer):
                view = lanes.create_view(buffer.name, lanes(stmt.address), buffer.dtype)
                view.size = None if buffer.scope == STRIDED else lanes(buffer.shape[0])
                view.is_writable = stmt.address not in self.read_only
                self.views[buffer] = view
            case Evaluate():
                lanes(stmt.value)
            case Assert():
                lanes.check_condition(stmt.condition, stmt.message, stmt.details)
            case If():
                condition = lanes(stmt.condition)
                arms = (active & condition, stmt.then), (active & ~condition, stmt.otherwise)
                first, second = (self.run_body(arm, x) if arm and x.any() else x for x, arm in arms)
                return active if first is arms[0][0] and second is arms[1][0] else first | second
            case For() | While():
                return self._run_loop(stmt, active)
            case Jump(kind="return"):
                self.alive &= ~active
                return np.zeros_like(active)
            case Jump():
                self.loops[-1][stmt.kind] = self.loops[-1][stmt.kind] | active
                return np.zeros_like(active)
        return active

    def _run_loop(self, stmt: For | While, active: np.ndarray) -> np.ndarray:
        extent = LaneEvaluator(self, active)(stmt.extent) if isinstance(stmt, For) else 0
        self.loops.append(jumps := {"break": False})
        iteration, inside = 0, active
        while True:
            if isinstance(stmt, For):
                self.variables[stmt.var], inside = iteration, inside & (iteration < extent)
            else:
                inside = inside & LaneEvaluator(self, inside)(stmt.condition)
            if not inside.any():
                self.loops.pop()
                remaining: np.ndarray = active & self.alive
                return remaining
            jumps["continue"] = False
            inside, iteration = self.run_body(stmt.body, inside) | jumps["continue"], iteration + 1

    def _allocate_buffer(self, buffer: Buffer, lanes: LaneEvaluator) -> None:
        count = int(lanes(buffer.shape[0]))
        size, memory_id = count * buffer.dtype.itemsize, self.statics.get(buffer)
        if memory_id is None:
            memory_id = self.memory_ids.setdefault(buffer, max(self.memories, default=0) + 1)
            kind, unit, base = "local", buffer.dtype.itemsize, self.ranks
            if buffer.scope == "shared":
                kind, unit, base = "shared", 4, self.block
            self.memories[memory_id] = Memory(kind, size, unit, int(base[-1]) + 1, base)
        address = np.int64(memory_id << OFFSET_BITS)
        memory = self.memories[memory_id]
        self.views[buffer] = View(buffer.name, memory, address, buffer.dtype, count)


class LaneEvaluator(Evaluator):
    """An evaluator of the expressions of one statement for the `active` threads."""

    def __init__(self, threads: Threads, active: np.ndarray) -> None:
        super().__init__(threads.variables, {})
        self.threads, self.active, self.rank = threads, active, 1
        #: Whether the statement's value is asynchronous, and valid only after a wait.
        self.in_flight = False

    def _evaluate_pure(self, expr: Prim) -> Any:
        op, args = expr.op, expr.args
        if op == "checked" and isinstance(args[2], Text):
            self.check_condition(args[1], args[2].value, args[3:])
            return self(args[0])
        if op == "address_of" and isinstance(load := args[0], Load):
            view = self.threads.views[load.buffer]
            return (view.address + self(load.indices[0]) * view.dtype.itemsize).astype(np.uintp)
        if op == "call_llvm_intrin" and isinstance(args[0], Text):
            return self.threads.registers[args[0].value]
        if op == "inline_asm" or op.startswith("atomic_"):
            return self.threads.run_instruction(self, expr)
        return super()._evaluate_pure(expr)

    def check_condition(self, condition: Expr, message: str, details: Sequence[Expr]) -> None:
        if (failed := ~self(condition) & self.active).any():
            failed, *values = np.broadcast_arrays(failed, *map(self, details))
            raise CheckFailed(message, [int(value[failed][0]) for value in values])

    def _evaluate_load(self, load: Load) -> Any:
        mask = self.active if load.mask is None else self.active & self(load.mask)
        index = (self if load.mask is None else self.with_mask(mask))(load.indices[0])
        outer, self.threads.current_node = self.threads.current_node, load
        value = self.load_elements(self.threads.views[load.buffer], index, mask)
        self.threads.current_node = outer
        return value

    def create_view(self, name: str, address: Any, dtype: DType) -> View:
        """Return a view from `address` on, which is empty if `address` is not in any memory."""
        address = address.astype(np.int64)
        first = address if address.ndim == 0 else address[np.argmax(self.active) % len(address)]
        memory_id = int(first) + (1 << OFFSET_BITS - 1) >> OFFSET_BITS
        memory = self.threads.memories.get(memory_id) or Memory("global", 0)
        return View(name, memory, address, dtype, None)

    def locate_elements(
        self, view: View, index: Any, mask: Any
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the mask of accessed lanes (None for all), their indices and their threads."""
        size, memory = view.dtype.itemsize, view.memory
        if np.ndim(mask) > max(index.ndim, 1):  # A scalar within a vector's condition.
            mask = mask.any(axis=0)
        first, misalignment = divmod(view.start, size)
        end = memory.size // size - first
        end = end if view.size is None else np.minimum(end, view.size)
        begin = -first if view.size is None else np.maximum(-first, 0)
        outside = (index >= end) | (index < begin)
        threads = self.threads.ranks
        for failed, kind in ((outside, "out of bounds"), (misalignment > 0, "misaligned access")):
            if failed.any() and (failed := failed & mask).any():
                thread, bad_index = (
                    x[failed][0] for x in np.broadcast_arrays(threads, index, failed)[:2]
                )
                raise Fault(kind, f"{view.name!r} cannot be accessed at index {bad_index}", thread)
        indices = index + (first + memory.base // size + 0 * threads)
        if mask.all():
            return None, indices, threads
        mask, indices, threads = np.broadcast_arrays(mask, indices, threads)
        return mask, indices[mask], threads[mask]

    def load_elements(self, view: View, index: Any, active: Any) -> Any:
        mask, indices, threads = self.locate_elements(view, index, active)
        slots = view.memory.get_slots(indices, view.dtype.itemsize)
        view.memory.record_read(slots, threads, self.threads.sync, view.is_writable)
        view.memory.unfenced = True
        loaded = view.memory.data.view(view.dtype.numpy)[indices]
        if mask is None:
            return loaded
        value = np.zeros(mask.shape, loaded.dtype)
        value[mask] = loaded
        return value

    def store_elements(self, view: View, index: Any, active: Any, value: Any, time: int) -> Any:
        """Store `value`, and return the element indices and the threads that wrote them."""
        mask, indices, threads = self.locate_elements(view, index, active)
        slots = view.memory.get_slots(indices, view.dtype.itemsize)
        view.memory.record_write(slots, threads, self.threads.sync, time)
        view.memory.unfenced |= time != IN_FLIGHT
        value = value if mask is None else np.broadcast_to(value, mask.shape)[mask]
        view.memory.data.view(view.dtype.numpy)[indices] = value
        return indices, threads
