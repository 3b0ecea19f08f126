"""Finalizing a scheduled function: sinking allocations, compacting buffers, simplifying indices.

During scheduling a buffer keeps its full shape, so that its indices keep their meaning. Here each
allocation moves into the innermost loop that can privatize it, and shrinks to the region that one
iteration accesses.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilery.arith import is_index
from tilery.ir import Expr, Node, const, find, get_constant_int, rewrite
from tilery.schedule.bounding_boxes import compute_bounding_box, find_invariant_extent
from tilery.schedule.program import Program, join_conditions, split_conjunction
from tilery.tensor import (
    Alloc,
    Block,
    Body,
    Buffer,
    For,
    Invoke,
    Load,
    PrimFunc,
    Range,
    Region,
    Stmt,
    Store,
)
from tilery.tensor.access import collect_accesses, uses
from tilery.tensor.independence import find_conflict, find_unknown_effects


def finalize_function(program: Program) -> PrimFunc:
    func = program.func
    attrs = func.attrs | {"tirx.is_scheduled": True}  # The compiler keeps such loops unchanged.
    return PrimFunc(func.params, _finalize_body(program, func.body, []), attrs)


def _finalize_body(program: Program, body: Body, outer: list[For]) -> Body:
    for alloc in reversed([stmt for stmt in body if isinstance(stmt, Alloc)]):
        buffer = alloc.buffer
        is_dense = buffer.strides is None and buffer.layout is None
        if is_dense and program.find_allocation(buffer) and not uses(find(body, Invoke), [buffer]):
            sunk = _sink_allocation(body, alloc, outer)
            body = sunk or _compact_buffer(program, body, buffer, outer)
    return tuple(_finalize_statement(program, stmt, outer) for stmt in body)


def _sink_allocation(body: Body, alloc: Alloc, outer: Sequence[For]) -> Body | None:
    users = [stmt for stmt in body if stmt is not alloc and uses(stmt, [alloc.buffer])]
    if len(users) != 1 or not isinstance(user := users[0], For) or user.kind == "vectorized":
        return None
    if find_unknown_effects((user,)) or find_conflict(
        collect_accesses((user,)), alloc.buffer, user.var, outer
    ):
        return None
    new_loop = user.replace(body=(alloc, *user.body))
    return tuple(new_loop if stmt is user else stmt for stmt in body if stmt is not alloc)


def _compact_buffer(program: Program, body: Body, buffer: Buffer, outer: Sequence[For]) -> Body:
    group = [access for access in collect_accesses(body) if access.buffer is buffer]
    if not outer or not group:
        return body
    analyzer = program.create_analyzer(outer)
    box = [Range(const(0), size) for size in buffer.shape]
    intervals = compute_bounding_box(program, group, outer)
    for dimension, (interval, size) in enumerate(zip(intervals, buffer.shape)):
        extent = find_invariant_extent(interval.extent, outer, analyzer)
        if extent is not None and not analyzer.can_prove(extent >= size):
            if analyzer.can_prove(extent > 0):
                box[dimension] = Range(interval.start, extent)
    compact = buffer.replace(shape=tuple(interval.extent for interval in box))

    def rebase_index(index: Expr, interval: Range) -> Expr:
        is_unit = get_constant_int(interval.extent) == 1 and is_index(index)
        return const(0) if is_unit else index - interval.start

    def rebase_access(item: Node) -> Node | None:
        if isinstance(item, Load | Store) and item.buffer is compact:
            return item.replace(indices=tuple(map(rebase_index, item.indices, box)))
        if isinstance(item, Region) and item.buffer is compact:
            ranges = (Range(r.start - base.start, r.extent) for r, base in zip(item.ranges, box))
            return Region(compact, tuple(ranges))
        return None

    return rewrite(body, rebase_access, {buffer: compact})


def _finalize_statement(program: Program, stmt: Stmt, outer: list[For]) -> Stmt:
    if not isinstance(stmt, For | Block):
        return stmt
    analyzer = program.create_analyzer(outer)

    def simplify_index(value: Expr) -> Expr:
        return analyzer.simplify(value) if is_index(value) else value

    if isinstance(stmt, For):
        body = _finalize_body(program, stmt.body, [*outer, stmt])
        return stmt.replace(extent=simplify_index(stmt.extent), body=body)

    def simplify_range(item: Node) -> Node | None:
        if isinstance(item, Range):
            return Range(simplify_index(item.start), simplify_index(item.extent))
        return None

    axes = tuple(axis.replace(value=simplify_index(axis.value)) for axis in stmt.axes)
    where = join_conditions(map(simplify_index, split_conjunction(stmt.where)))
    body = tuple(_finalize_statement(program, inner, outer) for inner in stmt.body)
    return stmt.replace(axes=axes, where=where, body=rewrite(body, simplify_range))
