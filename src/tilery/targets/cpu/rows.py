"""The loops of a `RowwiseKernel`, such as a norm or a softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from tilery.arith import is_same_size
from tilery.base import FLOAT32
from tilery.codegen.math import exp_nonpositive
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Var,
    ceildiv,
    const,
    find,
    get_constant_int,
    minimum,
    rewrite,
    structural_equal,
    substitute,
)
from tilery.lower.choices import Choices
from tilery.lower.nest.analysis import collect_loads, estimate_size
from tilery.lower.nest.loop_nest import LoopNest, RowwiseKernel
from tilery.lower.rows import RewriteRule, allocate_rows, get_private_buffers, map_row
from tilery.targets.cpu.loops import CpuMapping, emit_parallel_loop
from tilery.tensor import Alloc, Body, Buffer, For, Load, Range, Stmt, Store, loop
from tilery.tensor.access import refresh_variables, uses

#: Rows up to this length are latency-bound, so each nest runs on a group of them in turn.
_MAX_SHORT_ROW_LENGTH, _GROUP_ROW_COUNT = 128, 8


def emit_rowwise_loops(kernel: RowwiseKernel, choices: Choices) -> Body:
    kernel = _specialize_exponentials(kernel)
    row, (allocations, redirect_load) = Var("row"), allocate_rows(get_private_buffers(kernel))
    body, work = emit_row(kernel, row, redirect_load), sum(kernel.row_lengths, const(0))
    length = max(get_constant_int(x, math.inf) for x in kernel.row_lengths)
    if length <= _MAX_SHORT_ROW_LENGTH and estimate_size(kernel.row_count) >= 4 * _GROUP_ROW_COUNT:
        group, group_count = Var("group"), ceildiv(kernel.row_count, _GROUP_ROW_COUNT)
        start = group * _GROUP_ROW_COUNT
        rows = Range(start, minimum(_GROUP_ROW_COUNT, kernel.row_count - start))
        body = _distribute_rows(body, find(allocations, Buffer), row, rows)
        return emit_parallel_loop(group, group_count, body, work * _GROUP_ROW_COUNT, choices)
    return emit_parallel_loop(row, kernel.row_count, allocations + body, work, choices)


def _distribute_rows(body: Body, private: Sequence[Buffer], row: Var, rows: Range) -> Body:
    """Return `body` as several loops over `rows`, with a copy of each `private` buffer per row."""
    index = Var("index")
    copies = {x: x.replace(shape=(const(_GROUP_ROW_COUNT), *x.shape)) for x in private}

    def redirect_access(item: Node) -> Node | None:
        if isinstance(item, Load | Store) and item.buffer in copies:
            return item.replace(buffer=copies[item.buffer], indices=(index, *item.indices))
        return None

    body, result, start = rewrite(body, redirect_access), list[Stmt](map(Alloc, copies.values())), 0
    for end in range(1, len(body) + 1):
        accumulators = [stmt.buffer for stmt in body[start:end] if isinstance(stmt, Alloc)]
        if not uses(body[end:], accumulators):
            part = substitute(body[start:end], {row: rows.start + index})
            result, start = [*result, *refresh_variables((loop(index, rows.extent, part),))], end
    return tuple(result)


def _specialize_exponentials(kernel: RowwiseKernel) -> RowwiseKernel:
    """Use a cheaper `exp` of an element minus its row's maximum, as in a softmax."""
    producers = {nest.buffer: nest for nest in kernel.nests}

    def is_nonpositive(value: Expr, reader: LoopNest) -> bool:
        if isinstance(value, Load) and (producer := producers.get(value.buffer)):
            return is_nonpositive(producer.value, producer)
        match value:
            case Prim(op="sub", args=(element, Load() as shift)) if shift.buffer in producers:
                source = producers[shift.buffer]
            case _:
                return False
        if source.reduce_op != "max" or source.value is not source.accumulator:
            return False
        k_axes, row = source.reduce_axes, dict(zip(source.axes.variables, shift.indices))
        return len(k_axes.variables) == 1 and any(
            structural_equal(element, substitute(source.reduce_body, row | k_axes.unravel(var)))
            for var, extent in (reader.axes + reader.reduce_axes).get_pairs()
            if is_same_size(extent, k_axes.size)
        )

    def replace_exp(nest: LoopNest, item: Node) -> Node | None:
        if isinstance(item, Prim) and item.op == "exp" and item.dtype is FLOAT32:
            if is_nonpositive(item.args[0], nest):
                return exp_nonpositive(item.args[0], keeps_nan=True)
        return None

    return kernel.replace(nests=tuple(rewrite(x, partial(replace_exp, x)) for x in kernel.nests))


def emit_row(kernel: RowwiseKernel, row: Expr, redirect_load: RewriteRule) -> Body:
    """Emit every nest of `kernel` on one row."""
    body: Body = ()
    for mapping, outer_values in map_row(kernel, row, redirect_load, CpuMapping):
        body += substitute(mapping.emit_serial(), outer_values)
    return fuse_reduction_loops(body)


def fuse_reduction_loops(body: Body) -> Body:
    """Fuse each vectorized reduction into the preceding loop: its producer, or a reduction."""
    result: list[Stmt] = []
    for stmt in body:
        match (*result[-3:], stmt):
            case (For() as producer, Alloc() as alloc, Store() as init, For() as consumer):
                accumulator = alloc.buffer
                if init.buffer is accumulator and (
                    fused := _fuse_pair(producer, consumer, accumulator)
                ):
                    result[-3:] = alloc, init, fused
                    continue
        match (*result[-4:], stmt):
            case (
                For() as first,
                Store() as epilogue,
                Alloc() as alloc,
                Store() as init,
                For() as second,
            ):
                written = [x.buffer for x in find((first, epilogue), Store)]
                is_independent = init.buffer is alloc.buffer and not uses(second, written)
                if is_independent and _are_same_vector_loops(first, second):
                    updates = substitute(second.body, {second.var: first.var})
                    result[-4:] = alloc, init, first.replace(body=first.body + updates), epilogue
                    continue
        result.append(stmt)
    return tuple(result)


def _are_same_vector_loops(first: For, second: For) -> bool:
    is_same = structural_equal((first.start, first.extent), (second.start, second.extent))
    return is_same and first.kind == second.kind == "vectorized"


def _fuse_pair(producer: For, consumer: For, accumulator: Buffer) -> For | None:
    if not _are_same_vector_loops(producer, consumer):
        return None
    match (*producer.body, *substitute(consumer.body, {consumer.var: producer.var})):
        case (Store() as write, Store() as update) if update.buffer is accumulator:
            reads = collect_loads(update, write.buffer)
            if reads and all(structural_equal(read.indices, write.indices) for read in reads):
                return producer.replace(body=(write, update))
    return None
