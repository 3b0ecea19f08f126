"""Privatization: a buffer for each iteration of a loop, which makes the iterations independent."""

from __future__ import annotations

from tilery.arith import Analyzer, is_index
from tilery.ir import Var, const, get_constant_int, structural_equal, substitute, walk
from tilery.tensor import Alloc, Body, Buffer, For, Invoke, Jump, While
from tilery.tensor.access import collect_accesses, map_bodies, uses


def privatize_buffers(body: Body) -> Body:
    """Move each buffer into the innermost loop whose iterations all overwrite it first."""
    for alloc in [stmt for stmt in body if isinstance(stmt, Alloc)]:
        buffer = alloc.buffer
        users = [s for s in body if s is not alloc and uses(s, [buffer])]
        if buffer.scope in ("static", "worker") or not is_index(sum(buffer.shape, const(0))):
            continue
        loops = [s for s in users if isinstance(s, For) and _is_written_first(s.body, buffer)]
        if users and loops == users and not uses([(s.start, s.extent) for s in loops], [buffer]):
            bodies = {s: substitute((alloc, *s.body), {buffer: buffer.replace()}) for s in loops}
            rest = (s for s in body if s is not alloc)
            body = tuple(s.replace(body=bodies[s]) if s in bodies else s for s in rest)
    return tuple(map_bodies(stmt, privatize_buffers) for stmt in body)


def _is_written_first(body: Body, buffer: Buffer) -> bool:
    """Return whether `body` writes all of `buffer` before it reads any element."""
    users = [stmt for stmt in body if uses(stmt, [buffer])]
    if all(isinstance(s, For) and _is_written_first(s.body, buffer) for s in users):
        return not any(uses((s.start, s.extent), [buffer]) for s in users if isinstance(s, For))
    write, *later = [access for access in collect_accesses((users[0],)) if access.buffer is buffer]
    if not write.is_write or write.conditions:
        return False
    if not all(structural_equal(access.indices, write.indices) for access in later):
        return False
    if any(isinstance(item, While | Jump | Invoke) for item in walk(users[0])):
        return False
    analyzer, loops = Analyzer(), {loop.var: loop for loop in write.loops}
    for index, size in zip(write.indices, buffer.shape):
        loop = loops.pop(index, None) if isinstance(index, Var) else None
        start, extent = (loop.start, loop.extent) if loop else (index, const(1))
        if get_constant_int(start) != 0 or not analyzer.can_prove_equal(extent, size):
            return False
    return not loops
