"""The GEMV template for packed weights: a thread group for every four columns of a result row.

Adjacent threads load adjacent 16-byte vectors of words, and each lhs element serves four columns.
"""

from __future__ import annotations

from tilery.base import FLOAT32
from tilery.ir import Expr, Var, ceildiv, const, get_constant_int, substitute
from tilery.lower.kernels import Contraction
from tilery.lower.nest.analysis import simplify_indices
from tilery.lower.nest.loop_nest import IterationDomain, accumulate_term
from tilery.targets.cuda.loops import (
    emit_all_reduce,
    emit_short_loop,
    emit_task_grid,
    emit_vector_loop,
)
from tilery.targets.cuda.packed_weights import COLUMN_COUNT
from tilery.targets.cuda.threads import ThreadGroup
from tilery.tensor import Alloc, Body, Buffer, If, Stmt, store

#: The consecutive rows of K that a thread expands in one iteration: one word of a 4-bit plane.
_CHUNK_LENGTH = 8


def emit_packed_gemv(matmul: Contraction) -> Stmt:
    k_axes, n_axes, rows = matmul.k_axes, matmul.n_axes, matmul.batch_axes + matmul.m_axes
    k, n = (get_constant_int(axes.size, 0) for axes in (k_axes, n_axes))
    chunk_count, task_count = -(-k // _CHUNK_LENGTH), -(-n // COLUMN_COUNT) * rows.size
    panel, chunk, lane, step = map(Var, ("panel", "chunk", "lane", "step"))
    column = panel * COLUMN_COUNT + lane
    extents = -(-n // COLUMN_COUNT), chunk_count, COLUMN_COUNT
    domain = rows + IterationDomain((panel, chunk, lane), tuple(map(const, extents)))
    accumulators = Buffer.create("accumulators", (COLUMN_COUNT,), FLOAT32, scope="local")
    activations = Buffer.create("activations", (_CHUNK_LENGTH,), FLOAT32, scope="local")

    def emit_columns(stmt: Stmt) -> Stmt:
        return emit_vector_loop(lane, COLUMN_COUNT, (stmt,))

    def emit_chunk(length: int) -> Body:
        lhs = substitute(matmul.lhs, k_axes.unravel(chunk * _CHUNK_LENGTH + lane))
        body = [emit_vector_loop(lane, length, (store(activations[lane], lhs),))]
        for index in range(length):
            values = k_axes.unravel(chunk * _CHUNK_LENGTH + index) | n_axes.unravel(column)
            term = activations[index] * simplify_indices(substitute(matmul.rhs, values), domain)
            total = accumulate_term("add", accumulators[lane], term)
            body.append(emit_columns(store(accumulators[lane], total)))
        return tuple(body)

    def emit_task(index: Expr, group: ThreadGroup) -> Body:
        full_count, tail_length = divmod(k, _CHUNK_LENGTH)
        tail = (If(chunk.equal(full_count), emit_chunk(tail_length)),) if tail_length else ()
        update = If(chunk < full_count, emit_chunk(_CHUNK_LENGTH), tail)
        update = substitute(update, {chunk: step * group.size + group.thread_rank})
        values = n_axes.unravel(column) | {matmul.accumulator: accumulators[lane]}
        epilogue = If(column < n, (substitute(store(matmul.destination, matmul.value), values),))
        body = (
            *map(Alloc, (accumulators, activations)),
            emit_columns(store(accumulators[lane], const(0, FLOAT32))),
            If(
                index < task_count,
                (emit_short_loop(step, ceildiv(chunk_count, group.size), (update,)),),
            ),
            *(
                x
                for i in range(COLUMN_COUNT)
                for x in emit_all_reduce(accumulators[i], "add", group)
            ),
            If(
                (index < task_count) & group.thread_rank.equal(0),
                (emit_short_loop(lane, COLUMN_COUNT, (epilogue,)),),
            ),
        )
        return substitute(body, rows.unravel(index % rows.size) | {panel: index // rows.size})

    return emit_task_grid(task_count, chunk_count, emit_task)
