"""Memory planning for intermediate tensors: arenas, and slots for the results of nested bodies."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from tilery.arith import product, simplify_size
from tilery.base import HANDLE, INT32, INT64, UINT8, DType
from tilery.ir import Expr, Var, ceildiv, const, find, intrinsic, maximum, minimum, walk
from tilery.lower.nest.analysis import estimate_size
from tilery.tensor import Alloc, Bind, Body, Buffer, Declare, Evaluate, Stmt, store

_ALIGNMENT = 128


def get_base_address(buffer: Buffer) -> Expr:
    return buffer[(0,) * len(buffer.shape)].address()


class TensorSlot:
    """Words that hold the address and the sizes of a tensor, which a nested body allocates."""

    def __init__(self, rank: int) -> None:
        self.words = Buffer.create("slot", (1 + rank,), INT64)
        self.address = self.words[0].astype(HANDLE)
        self.sizes = [self.words[1 + axis] for axis in range(rank)]

    def emit_allocation(self, shape: tuple[Expr, ...], dtype: DType) -> list[Stmt]:
        buffer = Buffer("result", shape, dtype)
        address = get_base_address(buffer)
        return [Alloc(buffer), store(self.words[0], address), *self.store_shape(shape)]

    def store_shape(self, shape: tuple[Expr, ...]) -> list[Stmt]:
        return list(map(store, self.sizes, shape))


class LoopSlot(TensorSlot):
    """A slot whose tensor outlives a loop iteration, at whose end the scratch stack is released.

    It reserves two levels of that stack before the loop, and alternates between them, so that the
    previous tensor can still be read. They are freed with the rest, also after a failed check.
    """

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self._marks = Buffer.create("marks", (2,), INT64)
        self._count = Buffer.create("count", (), INT64)

    def reserve_levels(self) -> list[Stmt]:
        body: list[Stmt] = list(map(Alloc, (self.words, self._marks, self._count)))
        for level in range(2):
            body += [store(self._marks[level], _get_mark()), *self._push_block(const(0), UINT8)]
        return body

    def emit_allocation(self, shape: tuple[Expr, ...], dtype: DType) -> list[Stmt]:
        top, spare, marks = Var("top"), Var("spare"), self._marks
        return [
            Bind(top, _get_mark()),
            Bind(spare, marks[1]),
            store(marks[1], marks[0]),
            store(marks[0], spare),
            _release_to_mark(spare),
            *self._push_block(product(shape), dtype),
            _release_to_mark(top),
            *self.store_shape(shape),
        ]

    def _push_block(self, count: Expr, dtype: DType) -> list[Stmt]:
        """Allocate `count` items. An opaque count keeps them out of the stack frame."""
        buffer = Buffer("result", (unknown := Var("count"),), dtype)
        hidden = [store(self._count[()], count), Bind(unknown, self._count[()])]
        return [*hidden, Alloc(buffer), store(self.words[0], get_base_address(buffer))]


def _get_mark() -> Expr:
    return intrinsic("call_extern", INT64, "tilery_mark")


def _release_to_mark(mark: Expr) -> Stmt:
    return Evaluate(intrinsic("call_extern", INT32, "tilery_release", mark))


@dataclass(eq=False)
class _Allocation:
    """A range of an arena that tensors reuse. It is as large as the largest of them."""

    size: Expr
    estimate: int
    offset: Var = field(default_factory=lambda: Var("offset"))


@dataclass
class _Arena:
    """Allocations whose sizes are known at the statement `index`, where the arena is allocated."""

    index: int
    allocations: list[_Allocation] = field(default_factory=list)
    free: list[_Allocation] = field(default_factory=list)
    memory: Buffer = field(default_factory=lambda: Buffer("arena", (Var("bytes"),), UINT8))

    def acquire_allocation(self, size: Expr) -> _Allocation:
        """Return the best-fitting free allocation; of equals, the most recently used one."""
        estimate = estimate_size(size)
        if not self.free:
            self.allocations.append(_Allocation(size, estimate))
            return self.allocations[-1]
        candidates = reversed(self.free)
        allocation = min(
            candidates, key=lambda x: (x.estimate < estimate, abs(x.estimate - estimate))
        )
        self.free.remove(allocation)
        allocation.size = simplify_size(maximum(allocation.size, size))
        allocation.estimate = max(allocation.estimate, estimate)
        return allocation

    def emit_statements(self) -> list[Stmt]:
        body: list[Stmt] = []
        end = const(0)
        for allocation in self.allocations:
            # The minimum prevents both the inlining of the offset and overflow of huge sizes.
            body.append(Bind(allocation.offset, minimum(end, 1 << 60)))
            end = allocation.offset + ceildiv(maximum(allocation.size, 0), _ALIGNMENT) * _ALIGNMENT
        (byte_count,) = self.memory.shape
        assert isinstance(byte_count, Var)
        return [*body, Bind(byte_count, end), Alloc(self.memory)]


def plan_memory(body: Body) -> Body:
    """Replace the allocations of scope "arena" in `body` itself, not those in nested bodies.

    A data-dependent size starts a new arena, since it is unknown when the previous is allocated.
    """
    owners: dict[Buffer, Buffer] = {}
    last_use: dict[Buffer, int] = {}
    for index, stmt in enumerate(body):
        if isinstance(stmt, Alloc) and stmt.buffer.scope == "arena":
            owners[stmt.buffer] = stmt.buffer
        used = [owners[x] for x in walk(stmt, False) if isinstance(x, Buffer) and x in owners]
        last_use.update(dict.fromkeys(used, index))
        if isinstance(stmt, Declare) and used:
            owners[stmt.buffer] = used[0]

    arenas: list[_Arena] = []
    defined: dict[Var, int] = {}
    ending: dict[int, list[tuple[_Arena, _Allocation]]] = defaultdict(list)
    planned: list[list[Stmt]] = []
    for index, stmt in enumerate(body):
        if isinstance(stmt, Bind):
            defined[stmt.var] = index
        if isinstance(stmt, Alloc) and stmt.buffer in owners:
            buffer = stmt.buffer
            defined_at = max((defined.get(var, -1) for var in find(buffer, Var)), default=-1)
            if not arenas or defined_at > arenas[-1].index:
                arenas.append(_Arena(index))
            byte_count = product([*buffer.shape, buffer.dtype.itemsize])
            allocation = arenas[-1].acquire_allocation(byte_count)
            ending[last_use[buffer]].append((arenas[-1], allocation))
            stmt = Declare(buffer, arenas[-1].memory[allocation.offset].address())
        planned.append([stmt])
        for arena, allocation in ending.pop(index, ()):
            arena.free.append(allocation)
    for arena in arenas:
        planned[arena.index][:0] = arena.emit_statements()
    return tuple(stmt for group in planned for stmt in group)
