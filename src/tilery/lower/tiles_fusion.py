"""Fusing the loops of adjacent elementwise tile calls, so that values stay in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.arith import Analyzer
from tilery.ir import Expr, Node, Var, find, rewrite, substitute, walk
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    Load,
    PrimFunc,
    Region,
    Stmt,
    Store,
)
from tilery.tensor.access import has_effects


class TileFusion:
    """The loop fusion state of one function.

    A variant opts in with the attribute "elementwise". Its body is then one perfect nest around
    stores, each of which writes a different element in every iteration. The nest may also reduce
    into a buffer of rank 0 that the body allocates and sets before it.
    """

    def __init__(self, func: PrimFunc) -> None:
        self.func = func
        self.nests: set[Stmt] = set()
        self.accumulators: set[Buffer] = set()
        self.forwarded: set[Buffer] = set()

    def add_candidates(self, variant: PrimFunc, inlined: Body) -> None:
        if variant.attrs.get("elementwise"):
            self.nests.update(stmt for stmt in inlined if isinstance(stmt, For))
            self.accumulators.update(stmt.buffer for stmt in inlined if isinstance(stmt, Alloc))

    def fuse_loops(self, body: Sequence[Stmt], analyzer: Analyzer) -> Body:
        """Return `body` with each candidate nest fused into the previous one, if legal."""
        fused: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For) and stmt in self.nests:
                index = len(fused) - 1
                while index >= 0 and self._can_hoist(fused[index]):
                    index -= 1
                if index >= 0 and isinstance(first := fused[index], For) and first in self.nests:
                    if merged := self._merge_nests(first, fused[index + 1 :], stmt, analyzer):
                        del fused[index]
                        self.nests.add(stmt := merged)
            fused.append(stmt)
        return tuple(fused)

    def _can_hoist(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Alloc | Bind) or self._is_accumulator_store(stmt)

    def _is_accumulator_store(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Store) and stmt.buffer in self.accumulators

    def _merge_nests(
        self, first: For, between: list[Stmt], second: For, analyzer: Analyzer
    ) -> For | None:
        (loops, before), (others, after) = _unpack_nest(first), _unpack_nest(second)
        if len(loops) != len(others) or not all(
            a.kind == b.kind
            and analyzer.can_prove_equal(a.start, b.start)
            and analyzer.can_prove_equal(a.extent, b.extent)
            for a, b in zip(loops, others)
        ):
            return None
        body = before + substitute(after, {b.var: a.var for a, b in zip(loops, others)})
        stored_indices = {stmt.buffer: stmt.indices for stmt in body if isinstance(stmt, Store)}
        accesses = [item for item in walk(body) if isinstance(item, Load | Store)]
        views = {declared.buffer for declared in find(self.func.body, Declare)}
        if views & {item.buffer for item in accesses} or has_effects(between):
            return None
        if any(x.buffer in stored_indices or x.buffer in views for x in find(between, Load)):
            return None
        for item in accesses:
            if not all(
                map(analyzer.can_prove_equal, item.indices, stored_indices.get(item.buffer, ()))
            ):
                return None
        merged = self._forward_stores(body)
        for loop in reversed(loops[1:]):
            merged = (loop.replace(body=merged),)
        return loops[0].replace(body=merged)

    def _forward_stores(self, body: Body) -> Body:
        """Forward stored values to later loads, and keep only the last store to each buffer."""
        values: dict[Buffer, Expr] = {}
        binds: list[Stmt] = []
        stores: dict[Buffer, Store] = {}
        for stmt in body:
            stmt = rewrite(stmt, lambda x: values.get(x.buffer) if isinstance(x, Load) else None)
            if isinstance(stmt, Store) and not self._is_accumulator_store(stmt):
                if not isinstance(stmt.value, Var):
                    binds.append(bind := Bind(Var(stmt.buffer.name, stmt.value.dtype), stmt.value))
                    stmt = stmt.replace(value=bind.var)
                values[stmt.buffer], stores[stmt.buffer] = stmt.value, stmt
            else:
                binds.append(stmt)
        self.forwarded.update(stores)
        return (*binds, *stores.values())

    def remove_dead_buffers(self, body: Body) -> Body:
        """Return `body` without the local buffers that forwarding has left unread."""
        if not self.forwarded:
            return body
        unread = self.forwarded & {alloc.buffer for alloc in find(body, Alloc)}
        unread -= {item.buffer for item in walk(body) if isinstance(item, Load | Region)}

        def remove_write(item: Node) -> tuple[()] | None:
            return () if isinstance(item, Alloc | Store) and item.buffer in unread else None

        return rewrite(body, remove_write) if unread else body


def _unpack_nest(root: For) -> tuple[list[For], Body]:
    loops = [root]
    while len(body := loops[-1].body) == 1 and isinstance(body[0], For):
        loops.append(body[0])
    return loops, body
