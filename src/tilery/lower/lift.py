"""Lifting plain loops and blocks to stages, where that preserves their semantics.

Each store becomes a stage that defines a new version of its whole buffer. A buffer allocated inside
loops gets an axis for each of them. This distributes the loops over the stores, which is legal if
the iterations of a loop access disjoint slices of every buffer that the loop writes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass

from tilery.arith import Analyzer, is_index, is_same_size
from tilery.base import BOOL
from tilery.ir import (
    Expr,
    Node,
    Var,
    const,
    find,
    fold,
    get_constant_int,
    if_then_else,
    maximum,
    rewrite,
    structural_equal,
    substitute,
)
from tilery.lower.bounds import check_bounds
from tilery.tensor import (
    Alloc,
    Bind,
    Block,
    Body,
    Buffer,
    For,
    If,
    Load,
    PrimFunc,
    Stmt,
    Store,
    store,
)
from tilery.tensor.access import has_effects, make_size_analyzer, match_reduction, uses
from tilery.tensor.compute import Stage, get_identity


class _UnliftableError(Exception):
    pass


def lift_to_stages(func: PrimFunc) -> list[Stage] | None:
    """Return the stages of `func` in order, or None. Exactly one of them writes each buffer.

    A stage may read the parameter that it writes, at the element that it writes; then no other
    stage reads that parameter. An empty reduction yields its block's `init`, whereas the loops
    leave the output unwritten. An index that needs a run-time check contains it.
    """
    outputs = [param for param in func.params if isinstance(param, Buffer)]
    return lift_statements(check_bounds(func).body, outputs, make_size_analyzer(func.params))


def lift_statements(
    body: Body, live_buffers: Collection[Buffer], analyzer: Analyzer
) -> list[Stage] | None:
    """Lift statements whose accesses are in bounds. The buffers in `live_buffers` outlive them."""
    if has_effects(body) or any(buffer.layout for buffer in find(body, Buffer)):
        return None
    try:
        collector = _UpdateCollector(analyzer)
        collector.visit_body(body, (), const(True, BOOL))
        _check_distribution(collector.updates)
        return _build_stages(collector.updates, live_buffers)
    except _UnliftableError:
        return None


@dataclass(frozen=True, eq=False)
class _Update:
    """A store at each point of `loops` where `guard` holds. The init of a reduction `block` has
    more `enclosing_loops` than that."""

    store: Store
    guard: Expr
    loops: tuple[For, ...]
    enclosing_loops: tuple[For, ...]
    block: Block | None


class _UpdateCollector:
    """A visitor that lists the stores, in terms of new loop variables that start at 0."""

    def __init__(self, analyzer: Analyzer) -> None:
        self.analyzer = analyzer
        self.updates: list[_Update] = []
        self.values: dict[Node, Node] = {}
        #: For a buffer allocated in loops: its expansion for all iterations, and their variables.
        self.expanded: dict[Buffer, tuple[Buffer, tuple[Expr, ...]]] = {}
        self.block: Block | None = None

    def rewrite_expression(self, root: Expr) -> Expr:
        def rewrite_load(item: Node) -> Node | None:
            if isinstance(item, Load):
                if item.mask is not None or item.dtype.lanes > 1:
                    raise _UnliftableError
                buffer, prefix = self.expanded.get(item.buffer, (item.buffer, ()))
                return Load(buffer, prefix + tuple(map(self.simplify_index, item.indices)))
            return None

        unchanged = {buffer: buffer for buffer in find(root, Buffer)}
        return rewrite(root, rewrite_load, unchanged | self.values)

    def simplify_index(self, index: Expr) -> Expr:
        """Return `index` in canonical form, without the casts of int32 loop variables."""
        return (
            self.analyzer.simplify(self.analyzer.widen_index(index)) if is_index(index) else index
        )

    def visit_body(self, body: Body, loops: tuple[For, ...], guard: Expr) -> None:
        for position, stmt in enumerate(body):
            match stmt := _convert_branch_to_select(stmt):
                case Store(mask=None):
                    self.visit_store(stmt, loops, loops, guard)
                case Bind() if stmt.var.dtype.lanes == 1:
                    value = self.rewrite_expression(stmt.value)
                    if uses(value, self.collect_written_buffers(body[position:])):
                        slot = Buffer(stmt.var.name, (), stmt.var.dtype)
                        self.visit_body((Alloc(slot), store(slot[()], stmt.value)), loops, guard)
                        value = self.rewrite_expression(slot[()])
                    self.values[stmt.var] = value
                case Alloc(buffer=buffer) if buffer.scope not in ("static", "worker"):
                    shape = tuple(self.rewrite_extent(size, loops) for size in buffer.shape)
                    shape = tuple(x.extent for x in loops) + shape
                    expanded = Buffer(buffer.name, shape, buffer.dtype)
                    self.expanded[buffer] = expanded, tuple(x.var for x in loops)
                case For(kind="serial"):
                    self.visit_loop(stmt, loops, guard)
                case If():
                    condition = self.rewrite_invariant(stmt.condition, stmt)
                    self.visit_body(stmt.then, loops, if_then_else(guard, condition, False))
                    self.visit_body(stmt.otherwise, loops, if_then_else(guard, ~condition, False))
                case Block():
                    where = const(True, BOOL) if stmt.where is None else stmt.where
                    where = self.rewrite_invariant(where, stmt)
                    self.visit_block(stmt, loops, if_then_else(guard, where, False))
                case _:
                    raise _UnliftableError

    def collect_written_buffers(self, root: object) -> list[Buffer]:
        return [self.expanded.get(s.buffer, (s.buffer,))[0] for s in find(root, Store)]

    def rewrite_invariant(self, value: Expr, scope: Stmt) -> Expr:
        if uses(resolved := self.rewrite_expression(value), self.collect_written_buffers(scope)):
            raise _UnliftableError
        return resolved

    def rewrite_extent(self, size: Expr, loops: tuple[For, ...]) -> Expr:
        size = self.rewrite_expression(size)
        if not is_index(size) or uses(size, [x.var for x in loops]):
            raise _UnliftableError
        return self.analyzer.simplify(maximum(size, 0))

    def visit_loop(self, loop: For, loops: tuple[For, ...], guard: Expr) -> None:
        var, extent = Var(loop.var.name), self.rewrite_extent(loop.extent, loops)
        start = self.rewrite_invariant(loop.start, loop)
        if get_constant_int(extent) != 1:
            self.analyzer.bind_range(var, extent)
            start, loops = start + var, (*loops, For(var, const(0), extent, ()))
        self.values[loop.var] = start.astype(loop.var.dtype)
        self.visit_body(loop.body, loops, guard)

    def visit_block(self, block: Block, loops: tuple[For, ...], guard: Expr) -> None:
        outer_block, self.block = self.block, block
        spatial = list(loops)
        for axis in block.axes:
            self.values[axis.var] = value = self.rewrite_invariant(axis.value, block)
            if axis.kind == "reduce" and block.init:
                offset = self.simplify_index(value - self.rewrite_expression(axis.start))
                if get_constant_int(offset) != 0 and not any(offset is x.var for x in loops):
                    raise _UnliftableError
                spatial = [x for x in spatial if x.var is not offset]
        for stmt in block.init:
            if not isinstance(stmt, Store):
                raise _UnliftableError
            self.visit_store(stmt, tuple(spatial), loops, guard)
        self.visit_body(block.body, loops, guard)
        self.block = outer_block

    def visit_store(
        self, stmt: Store, loops: tuple[For, ...], enclosing_loops: tuple[For, ...], guard: Expr
    ) -> None:
        element = self.rewrite_expression(Load(stmt.buffer, stmt.indices, stmt.mask))
        assert isinstance(element, Load)
        resolved = store(element, self.rewrite_expression(stmt.value))
        if uses((resolved, guard), [x.var for x in enclosing_loops if x not in loops]):
            raise _UnliftableError
        self.updates.append(_Update(resolved, guard, loops, enclosing_loops, self.block))


def _convert_branch_to_select(stmt: Stmt) -> Stmt:
    """Convert a branch between two stores to one element into one store of an `if_then_else`."""
    if isinstance(stmt, If) and len(stmt.then) == len(stmt.otherwise) == 1:
        a, b = _convert_branch_to_select(stmt.then[0]), _convert_branch_to_select(stmt.otherwise[0])
        if isinstance(a, Store) and isinstance(b, Store):
            is_same_element = structural_equal(a.replace(value=b.value), b)
            if is_same_element and not uses((a.value, b.value), [a.buffer]):
                return a.replace(value=if_then_else(stmt.condition, a.value, b.value))
    return stmt


def _check_distribution(updates: list[_Update]) -> None:
    accesses = [list[Store | Load]((u.store, *find((u.store, u.guard), Load))) for u in updates]
    for writer in updates:
        indices = writer.store.indices
        for other, elements in zip(updates, accesses):
            shared = [loop for loop in writer.enclosing_loops if loop in other.enclosing_loops]
            for element in (x for x in elements if x.buffer is writer.store.buffer):
                for loop in shared:
                    if loop.var in indices:
                        is_disjoint = element.indices[indices.index(loop.var)] is loop.var
                    else:
                        is_init = loop not in other.loops or loop not in writer.loops
                        is_disjoint = other is writer or (is_init and other.block is writer.block)
                        is_disjoint &= structural_equal(element.indices, indices)
                    if not is_disjoint:
                        raise _UnliftableError


def _build_stages(updates: list[_Update], live_buffers: Collection[Buffer]) -> list[Stage]:
    stages: dict[Buffer, Stage] = {}
    latest: dict[Buffer, Buffer] = {}
    for update in updates:
        buffer, element = update.store.buffer, Load(update.store.buffer, update.store.indices)
        axes = _get_store_axes(update)
        if update.loops != update.enclosing_loops and buffer in latest:
            raise _UnliftableError
        inner = [loop for loop in update.loops if loop.var not in axes]
        previous = stages.get(latest.get(buffer, buffer))
        version = Buffer(buffer.name, buffer.shape, buffer.dtype)
        use_latest = functools.partial(_use_latest_versions, buffer, previous, latest, live_buffers)
        if not inner:
            value = use_latest(if_then_else(update.guard, update.store.value, element))
        elif reduction := match_reduction(update.store):
            op, neutral = reduction[0], get_identity(reduction[0], buffer.dtype)
            term = use_latest(if_then_else(update.guard, reduction[1], neutral))
            ranges = tuple(x.var for x in inner), tuple(x.extent for x in inner)
            stages[version] = Stage(version, axes, term, op, *ranges)
            if structural_equal(old := use_latest(element), neutral):
                latest[buffer] = version
                continue
            value, version = fold(op, old, version[axes]), version.replace()
        else:
            raise _UnliftableError
        stages[version], latest[buffer] = Stage(version, axes, value), version
    results = {version: buffer for buffer, version in latest.items() if buffer in live_buffers}
    return _finalize_stages(stages, results)


def _use_latest_versions(
    buffer: Buffer,
    previous: Stage | None,
    latest: dict[Buffer, Buffer],
    live_buffers: Collection[Buffer],
    value: Expr,
) -> Expr:
    """Return `value` reading the latest versions, with that of `buffer` inlined if pointwise."""

    def rewrite_load(item: Node) -> Node | None:
        if not isinstance(item, Load):
            return None
        if item.buffer is buffer and previous and previous.reduce_op is None:
            return substitute(previous.value, dict(zip(previous.axes, item.indices)))
        if item.buffer not in latest and item.buffer not in live_buffers:
            raise _UnliftableError
        return item.replace(buffer=latest.get(item.buffer, item.buffer))

    return rewrite(value, rewrite_load)


def _get_store_axes(update: _Update) -> tuple[Var, ...]:
    """Return the variable along each axis of a store that covers its buffer exactly once."""
    extents, axes = {loop.var: loop.extent for loop in update.loops}, []
    for index, size in zip(update.store.indices, update.store.buffer.shape):
        if get_constant_int(index) == 0 and get_constant_int(size) == 1:
            axes.append(Var("unit"))
        elif isinstance(index, Var) and index in extents and is_same_size(extents.pop(index), size):
            axes.append(index)
        else:
            raise _UnliftableError
    return tuple(axes)


def _finalize_stages(stages: dict[Buffer, Stage], results: dict[Buffer, Buffer]) -> list[Stage]:
    """Return the stages that `results` need, with fresh variables and the original buffers."""
    needed, live_stages = set(results), []
    for version, stage in reversed(stages.items()):
        if version in needed:
            needed.update(load.buffer for load in find(stage.value, Load))
            live_stages.append(stage)
    for version, buffer in results.items():
        writer = stages[version]
        for stage in live_stages if buffer in needed else ():
            for load in find(stage.value, Load):
                pairs = zip(load.indices, writer.axes, buffer.shape)
                is_same_element = all(i is axis or get_constant_int(n) == 1 for i, axis, n in pairs)
                is_in_place = stage is writer and writer.reduce_op is None and is_same_element
                if load.buffer is version or (load.buffer is buffer and not is_in_place):
                    raise _UnliftableError
    return [
        substitute(stage, results | {var: var.replace() for var in stage.axes + stage.reduce_axes})
        for stage in reversed(live_stages)
    ]
