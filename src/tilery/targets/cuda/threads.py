"""Loops that are bound to blocks and threads, and groups of cooperating threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilery.ir import Expr, ExprLike, Var, as_expr, const, get_constant_int
from tilery.tensor import Body, For, Stmt
from tilery.tensor.layouts import WARP_SIZE

BLOCK_TAGS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_TAGS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
SCOPE_SIZES = {"thread": 1, "warp": WARP_SIZE, "wg": 4 * WARP_SIZE}


def create_bound_loop(var: Var, extent: ExprLike, body: Body, tag: str) -> For:
    return For(var, const(0), as_expr(extent), body, "thread_binding", tag)


def is_bound(stmt: object) -> bool:
    return isinstance(stmt, For) and stmt.thread in BLOCK_TAGS + THREAD_TAGS


def emit_grid(
    blocks: ExprLike, threads: int, emit_body: Callable[[Var, Var], Body], resident: int = 0
) -> Stmt:
    """Emit a kernel of `blocks` × `threads`, whose body is `emit_body(block, thread)`.

    `resident` is the minimum number of blocks per SM (`.minnctapersm`). When it is set, ptxas does
    not spill registers to raise occupancy further.
    """
    block, thread = Var("block"), Var("thread")
    inner = create_bound_loop(thread, threads, emit_body(block, thread), THREAD_TAGS[0])
    annotations = {"resident": resident} if resident else {}
    outer = create_bound_loop(block, blocks, (inner,), BLOCK_TAGS[0])
    return outer.replace(annotations=annotations)


def get_block_size(launch: Mapping[str, Expr]) -> int:
    """Return the number of threads per block, or 0 if it is dynamic."""
    return math.prod(get_constant_int(launch.get(tag, 1), 0) for tag in THREAD_TAGS)


@dataclass(frozen=True)
class ThreadGroup:
    """`size` consecutive threads of a block of `block_size`. This thread has `thread_rank`."""

    thread_rank: Expr
    size: int
    block_size: int

    @staticmethod
    def get_size(scope: str, launch: Mapping[str, Expr]) -> int:
        return SCOPE_SIZES.get(scope) or get_block_size(launch)

    @staticmethod
    def emit_in_scope(
        scope: str, launch: Mapping[str, Expr], emit: Callable[[ThreadGroup], Body]
    ) -> Body:
        """Emit `emit(group)` for each thread of `scope`. Loops with one tag share threads."""
        variables = {tag: Var("thread") for tag in THREAD_TAGS if tag in launch}
        rank = const(0)
        for tag, var in reversed(variables.items()):
            rank = rank * launch[tag] + var
        size, block = ThreadGroup.get_size(scope, launch), get_block_size(launch)
        body = emit(ThreadGroup(rank if size == block else rank % size, size, block))
        for tag, var in variables.items():
            body = (create_bound_loop(var, launch[tag], body, tag),)
        return body
