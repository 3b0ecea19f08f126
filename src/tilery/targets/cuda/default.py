"""The GPU fallback scheduler: a kernel for each part of a function that has no thread binding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from tilery.arith import Analyzer, is_index, product
from tilery.base import IRError
from tilery.ir import (
    Expr,
    Node,
    Var,
    ceildiv,
    const,
    find,
    get_constant_int,
    maximum,
    minimum,
    rewrite,
    substitute,
    walk,
)
from tilery.lower.nest.analysis import collect_symbols
from tilery.lower.nest.independent_loops import (
    collapse_loops,
    collect_independent_loops,
    get_trip_count,
)
from tilery.targets.cuda.threads import emit_grid, is_bound
from tilery.tensor import (
    Alloc,
    Assert,
    Axis,
    Bind,
    Body,
    Buffer,
    Declare,
    Evaluate,
    For,
    If,
    Invoke,
    Jump,
    Load,
    Stmt,
    Store,
    While,
    loop,
    store,
)
from tilery.tensor.access import get_bodies, has_early_exit, has_effects, map_bodies

_BLOCK_SIZE, _MAX_THREAD_COUNT = 128, 1 << 20
#: The limits for a buffer in local memory, and for all threads' copies of the larger buffers.
_MAX_LOCAL_BYTES, _MAX_SCRATCH_BYTES = 4 << 10, 256 << 20


def wrap_in_kernels(body: Body, is_graph: bool) -> Body:
    """Return `body` with every store in a kernel, except a graph function's stores on the host."""
    accesses_memory = any(isinstance(item, Load | Store) for item in walk(body, into_symbols=False))
    if is_graph or not accesses_memory or _has_launches(body, ()):
        return _emit_host_code(body, (), is_graph)
    return _emit_kernel([], body)


def _emit_host_code(body: Body, outer: Sequence[For], is_graph: bool) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if is_bound(stmt) or isinstance(stmt, Alloc | Assert | Bind | Declare | Invoke | Jump):
            result.append(stmt)
        elif loops := _collect_kernel_loops(stmt, outer):
            result += _emit_kernel(loops, loops[-1].body)
        elif is_graph and isinstance(stmt, Evaluate | Store):
            result.append(stmt)
        elif get_bodies(stmt) and (is_graph or has_early_exit(stmt) or _runs_on_host(stmt, outer)):
            inner = [*outer, stmt] if isinstance(stmt, For) else outer
            serial = stmt.replace(kind="serial") if isinstance(stmt, For) else stmt
            emit_inner = partial(_emit_host_code, outer=inner, is_graph=is_graph)
            result.append(map_bodies(serial, emit_inner))
        else:
            result += _emit_kernel([], (stmt,))
    return tuple(result)


def _has_launches(body: Body, outer: Sequence[For]) -> bool:
    return any(_runs_on_host(stmt, outer) or _collect_kernel_loops(stmt, outer) for stmt in body)


def _runs_on_host(stmt: Stmt, outer: Sequence[For]) -> bool:
    """Return whether the host runs `stmt` to launch kernels in it, without waiting for data."""
    if _launches_kernels(stmt):
        return True
    inner = [*outer, stmt] if isinstance(stmt, For) else outer
    children = [child for body in get_bodies(stmt).values() for child in body]
    simple = [child for child in children if not get_bodies(child)]
    is_nonblocking = isinstance(stmt, If) or not find(simple, Load) + find(simple, Store)
    return is_nonblocking and not isinstance(stmt, While) and _has_launches(tuple(children), inner)


def _collect_kernel_loops(stmt: Stmt, outer: Sequence[For]) -> list[For]:
    """Return the perfectly nested loops from `stmt` on that can become one kernel."""

    def can_append(_: list[For], inner: For) -> bool:
        return not _launches_kernels(inner)

    return collect_independent_loops(stmt, outer, can_append, _is_declared_independent)


def _launches_kernels(stmt: Stmt) -> bool:
    return any(is_bound(item) or isinstance(item, Invoke) for item in walk(stmt, False))


def _is_declared_independent(source: For) -> bool:
    """Return whether the loop's kind rules out a dependence. A vectorized one may still reduce."""
    local_buffers = {alloc.buffer for alloc in find(source, Alloc)}
    stores = (x for x in find(source, Store) if x.buffer not in local_buffers)
    is_elementwise = all(source.var in collect_symbols(x.indices) for x in stores)
    return source.kind == "parallel" or (source.kind == "vectorized" and is_elementwise)


def _emit_kernel(loops: Sequence[For], body: Body) -> Body:
    """Emit a grid-stride loop over `loops`. Each large buffer gets a row for each thread."""
    count, workers, worker = Var("count"), Var("workers"), Var("worker")
    scratch: list[Buffer] = []

    def rewrite_allocation(item: Node) -> Body | None:
        if not isinstance(item, Alloc) or item.buffer.scope == "static":
            return None
        buffer = item.buffer
        size = get_constant_int(product(buffer.shape))
        if size is None or size * buffer.dtype.itemsize > _MAX_LOCAL_BYTES:
            limit = _get_max_size(buffer, (*loops, *body))
            scratch.append(Buffer(buffer.name, (workers, maximum(limit, 1)), buffer.dtype))
            return (Declare(buffer, scratch[-1][worker, 0].address()),)
        starts_at_zero = buffer.scope == "worker" and not buffer.shape
        return (item, store(buffer[()], 0)) if starts_at_zero else None

    body = rewrite(body, rewrite_allocation)
    row_bytes = sum((x.shape[1] * x.dtype.itemsize for x in scratch), const(1))
    limit = minimum(_MAX_THREAD_COUNT, maximum(_MAX_SCRATCH_BYTES // row_bytes, 1))
    sizes = [Bind(Var("extent"), get_trip_count(x)) for x in loops]
    extents, step = [size.var for size in sizes], Var("step")
    binds = collapse_loops(loops, extents, step * workers + worker)

    def emit_body(block: Var, thread: Var) -> Body:
        iterations = loop(step, ceildiv(count - worker, workers), (*binds, *body))
        return Bind(worker, block * _BLOCK_SIZE + thread), If(worker < workers, (iterations,))

    return (
        *sizes,
        Bind(count, math.prod(extents, start=const(1))),
        Bind(workers, minimum(count, limit)),
        *map(Alloc, scratch),
        emit_grid(ceildiv(workers, _BLOCK_SIZE), _BLOCK_SIZE if loops else 1, emit_body),
    )


def _get_max_size(buffer: Buffer, kernel: Body) -> Expr:
    """Return an upper bound on the elements of `buffer`, in terms known before `kernel` runs."""
    analyzer, inner = Analyzer(sizes=True), set[Node]()
    values: dict[Var, Expr] = {}
    for item in walk(kernel, into_symbols=False):
        if isinstance(item, Bind | Axis) and is_index(item.value):
            values[item.var] = substitute(item.value, values)
        elif isinstance(item, Bind | Axis | For):
            inner.add(item.var)
            if isinstance(item, For) and is_index(item.start + item.extent):
                analyzer.bind_range(item.var, *substitute((item.extent, item.start), values))
    sizes = []
    for size in substitute(buffer.shape, values):
        if not inner.isdisjoint(collect_symbols(size)) or find(size, Load) or has_effects(size):
            if math.isinf(high := analyzer.bounds(size)[1]) or buffer.strides:
                raise IRError(f"On a GPU, {buffer.name!r} needs a size bound at launch time.")
            size = const(high)
        sizes.append(size)
    if strides := substitute(buffer.strides or (), values):
        return sum((size * stride for size, stride in zip(sizes, strides)), const(0))
    return product(sizes)
