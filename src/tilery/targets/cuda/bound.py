"""Legalization of user-bound thread loops, so that a GPU preserves their sequential semantics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilery.arith import is_index
from tilery.ir import Expr, Node, Prim, Var, find, get_constant_int, rewrite, substitute, walk
from tilery.lower.dispatch import DispatchError, format_call
from tilery.lower.nest.analysis import collect_symbols
from tilery.script.tirx import cuda
from tilery.targets.cuda.threads import SCOPE_SIZES, THREAD_TAGS, create_bound_loop, is_bound
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Body,
    Buffer,
    Declare,
    Evaluate,
    For,
    Load,
    Region,
    Stmt,
    Store,
    TileCall,
    While,
)
from tilery.tensor.access import map_bodies
from tilery.tensor.evaluator import Evaluator

_MAX_INLINED_INDEX_NODES = 64


def legalize_thread_bindings(body: Body) -> Body:
    """Return `body` with the allocation scopes, barriers and write guards that its kernels need."""
    views = {declare.buffer for declare in find(body, Declare) if declare.buffer.scope == "global"}

    def make_synchronous(item: Node) -> Node | None:
        """Copy views synchronously, since their alignment is unknown."""
        if isinstance(item, TileCall) and item.op == "copy_async" and item.dispatch is None:
            return item.replace(op="copy") if views & collect_symbols(item) else None
        return None

    return _legalize_kernels(rewrite(_inline_indices(body), make_synchronous))


def _inline_indices(body: Body) -> Body:
    """Inline index bindings at their uses, so that variants can prove alignment."""
    values: dict[Node, Any] = {}
    counts = Counter(bind.var for bind in find(body, Bind))
    for bind in (b for b in find(body, Bind) if counts[b.var] == 1 and is_index(b.value)):
        if len(list(walk(value := substitute(bind.value, values)))) < _MAX_INLINED_INDEX_NODES:
            values |= {bind.var: value, bind: ()}
    return substitute(body, values)


def _legalize_kernels(body: Body) -> Body:
    """Legalize each kernel, after sinking into it the shared and local buffers only it uses."""
    result = list(body)
    for alloc in (s for s in body if isinstance(s, Alloc) and s.buffer.scope != "global"):
        users = [s for s in result if s is not alloc and alloc.buffer in collect_symbols(s)]
        if len(users) == 1 and isinstance(kernel := users[0], For) and is_bound(kernel):
            result[result.index(kernel)] = kernel.replace(body=(alloc, *kernel.body))
            result.remove(alloc)
    return tuple(
        _legalize_kernel(s) if is_bound(s) else map_bodies(s, _legalize_kernels) for s in result
    )


def _is_thread_loop(stmt: object) -> bool:
    return isinstance(stmt, For) and stmt.thread in THREAD_TAGS


def _legalize_kernel(root: Stmt) -> Stmt:
    if thread_loops := list(filter(_is_thread_loop, find(root, For))):
        # A buffer that is allocated outside the thread loops is shared by the block.
        per_thread = set(find(thread_loops, Alloc))
        per_block = (alloc.buffer for alloc in find(root, Alloc) if alloc not in per_thread)
        shared = {b: b.replace(scope="shared") for b in per_block if b.scope == "global"}
        root = substitute(root, shared)
    tags = {loop.thread or "" for loop in find(root, For) if is_bound(loop)}
    (root,) = _guard_writes(_insert_barriers((root,), False), tags, {}, [])
    return root


def _insert_barriers(body: Body, has_siblings: bool) -> Body:
    """Put a barrier before and after each thread loop that is not the whole kernel."""
    has_siblings |= sum(not isinstance(stmt, Alloc | Assert | Bind | Declare) for stmt in body) > 1
    result: list[Stmt] = []
    for stmt in body:
        is_serial_loop = isinstance(stmt, For | While) and not is_bound(stmt)
        inner_has_siblings = (has_siblings or is_serial_loop) and not _is_thread_loop(stmt)
        new = map_bodies(stmt, partial(_insert_barriers, has_siblings=inner_has_siblings))
        needs_barriers = has_siblings and _is_thread_loop(stmt)
        result += (cuda.cta_sync(), new, cuda.cta_sync()) if needs_barriers else [new]
    return tuple(result)


def _get_output_buffers(stmt: Stmt) -> list[Buffer]:
    if isinstance(stmt, TileCall) and isinstance(result := stmt.operands[0], Region):
        return [result.buffer]
    if isinstance(stmt, Evaluate) and isinstance(call := stmt.value, Prim):
        return find(call.args[0], Buffer) if call.op.startswith("atomic_") else []
    return [stmt.buffer] if isinstance(stmt, Store) else []


def _guard_writes(
    body: Body, tags: set[str], enclosing: Mapping[str, For], conditions: list[Expr]
) -> Body:
    """Restrict a write outside the loops of one of the kernel's `tags` to index 0 of that tag.

    All or none of the threads of its scope must reach a tile call, which `conditions` decide.
    """
    result: list[Stmt] = []
    for stmt in body:
        missing = tags - enclosing.keys()
        if isinstance(stmt, TileCall) and stmt.scope != "thread":
            is_uniform = all(_is_uniform(x, enclosing, stmt.scope) for x in conditions)
            if not (is_uniform and missing.isdisjoint(THREAD_TAGS)):
                message = f"Only part of a {stmt.scope} may reach this call:\n{format_call(stmt)}"
                raise DispatchError(message)
        inner = dict(enclosing)
        if isinstance(stmt, For) and is_bound(stmt):
            inner[stmt.thread or ""] = stmt
        controls = [getattr(stmt, name, None) for name in ("condition", "extent", "where")]
        nested = conditions + [condition for condition in controls if condition is not None]
        guard = partial(_guard_writes, tags=tags, enclosing=inner, conditions=nested)
        stmt = map_bodies(stmt, guard)
        scopes = {buffer.scope for buffer in _get_output_buffers(stmt)}
        for tag in sorted(missing):
            if "global" in scopes or ("shared" in scopes and tag in THREAD_TAGS):
                stmt = create_bound_loop(Var("first"), 1, (stmt,), tag)
        result.append(stmt)
    return tuple(result)


def _is_uniform(value: Expr, threads: Mapping[str, For], scope: str) -> bool:
    """Return whether `value` is independent of the thread index within one `scope`."""
    loops = [threads[tag] for tag in reversed(THREAD_TAGS) if tag in threads]
    grid = {loop.var: range(max(get_constant_int(loop.extent, 1), 1)) for loop in loops}
    if collect_symbols(value).isdisjoint(grid):
        return True
    if not collect_symbols(value) <= grid.keys():
        operands = value.indices if isinstance(value, Load) else getattr(value, "args", ())
        return all(_is_uniform(operand, threads, scope) for operand in operands)
    values = np.broadcast_to(Evaluator({}, {}, grid)(value), [*map(len, grid.values())]).ravel()
    size = SCOPE_SIZES.get(scope, len(values))
    return bool((values == values[np.arange(len(values)) // size * size]).all())
