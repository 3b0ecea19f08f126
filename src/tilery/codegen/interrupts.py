"""Making long loops and recursion interruptible.

A polled loop adds the estimated work of each iteration to a counter, and calls `tilery_poll` when
the counter reaches `_POLL_WORK`. The compiler's own kernels are left unchanged, as are inner loops
over a tensor, which end within one pass over its memory.
"""

from __future__ import annotations

from collections.abc import Mapping

from tilery.base import HANDLE, INT64
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Var,
    const,
    find,
    get_constant_int,
    intrinsic,
    maximum,
    minimum,
    walk,
)
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Invoke,
    Jump,
    Load,
    PrimFunc,
    Stmt,
    Store,
    While,
    store,
)
from tilery.tensor.access import get_bodies, map_bodies, uses

#: Work is counted in iterations of an innermost loop.
_POLL_WORK, _CALL_WORK, _UNKNOWN_EXTENT = 1 << 16, 1 << 12, 16
#: A loop over a tensor is polled only if an iteration may have this much work.
_MIN_ITERATION_WORK = 1 << 10
_LIBRARY_ATTRIBUTES = ("takes_sizes", "trusted", "routine")
_WRAPPING_OPERATIONS = ("floormod", "mod", "and")


def insert_polls(name: str, function: PrimFunc, functions: Mapping[str, PrimFunc]) -> PrimFunc:
    """Return the flattened `function`, which is `functions[name]`, with its long loops polled."""
    attrs = function.attrs
    if attrs.get("abi") == "c" or any(map(attrs.get, _LIBRARY_ATTRIBUTES)):
        return function
    if attrs.get("graph"):
        return function.replace(body=_poll_graph_loops(function.body))
    inserter = _PollInserter(_collect_index_variables(function.body), "local")
    body = inserter.allocate_counter(inserter.visit_body(function.body, False))
    if _is_recursive(name, functions):
        body = (_return_on_failure("tilery_poll_recursion"), *body)
    return function.replace(body=body)


def _return_on_failure(callee: str) -> Stmt:
    status = intrinsic("call_extern", INT64, callee, intrinsic("context", HANDLE))
    return If(status > 0, (Jump("return", const(1)),))


def _poll_graph_loops(body: Body) -> Body:
    """Poll in every iteration of a graph's loop, since its kernels may take any time."""
    statements = []
    for stmt in body:
        stmt = map_bodies(stmt, _poll_graph_loops)
        if isinstance(stmt, While):
            stmt = stmt.replace(body=(_return_on_failure("tilery_poll"), *stmt.body))
        statements.append(stmt)
    return tuple(statements)


class _PollInserter:
    """Instruments the statements that one thread runs. `scope` is that of the thread's counter."""

    def __init__(self, index_variables: set[Node], scope: str) -> None:
        self.index_variables = index_variables
        self.counter, self.is_counter_used = Buffer("work", (const(1),), INT64, scope), False

    def allocate_counter(self, body: Body) -> Body:
        if not self.is_counter_used:
            return body
        if self.counter.scope == "worker":  # It is zeroed once, when a worker starts.
            return (Alloc(self.counter), *body)
        return (Alloc(self.counter), store(self.counter[0], 0), *body)

    def visit_body(self, body: Body, is_in_loop: bool) -> Body:
        return tuple(self._visit_statement(stmt, is_in_loop) for stmt in body)

    def _visit_statement(self, stmt: Stmt, is_in_loop: bool) -> Stmt:
        if isinstance(stmt, For) and stmt.kind == "parallel":
            worker = _PollInserter(self.index_variables, "worker")
            return stmt.replace(body=worker.allocate_counter(worker._visit_loop(stmt, is_in_loop)))
        if isinstance(stmt, For | While):
            return stmt.replace(body=self._visit_loop(stmt, is_in_loop))
        return map_bodies(stmt, lambda body: self.visit_body(body, is_in_loop))

    def _visit_loop(self, loop: For | While, is_in_loop: bool) -> Body:
        body = self.visit_body(loop.body, True)
        is_over_tensor = isinstance(loop, For) and loop.var in self.index_variables
        if is_over_tensor and is_in_loop:
            return body
        local_variables = {x.var for x in walk(loop.body) if isinstance(x, Bind | For)}
        work = _estimate_work(loop.body, local_variables)
        extent = get_constant_int(loop.extent) if isinstance(loop, For) else None
        if (static_work := get_constant_int(work)) is not None:
            is_short = extent is not None and extent * static_work < _POLL_WORK
            if is_short or (is_over_tensor and static_work < _MIN_ITERATION_WORK):
                return body
        self.is_counter_used, accumulated = True, self.counter[0]
        poll = (store(accumulated, 0), _return_on_failure("tilery_poll"))
        return (store(accumulated, accumulated + work), If(accumulated >= _POLL_WORK, poll), *body)


def _estimate_work(body: Body, local_variables: set[Var]) -> Expr:
    """Estimate the work of `body`, up to `_POLL_WORK`, without using `local_variables`."""
    accumulated = const(1)
    for stmt in body:
        for inner_body in get_bodies(stmt).values():
            work = _estimate_work(inner_body, local_variables)
            if isinstance(stmt, For) and not uses(stmt.extent, local_variables):
                work *= minimum(maximum(stmt.extent, 0), _POLL_WORK)
            elif isinstance(stmt, For | While):
                work *= _UNKNOWN_EXTENT
            accumulated += work
        if isinstance(stmt, Invoke):
            accumulated += _CALL_WORK
    return minimum(accumulated, _POLL_WORK)


def _collect_index_variables(body: Body) -> set[Node]:
    """Collect the variables that an address grows with, which the size of a tensor thus bounds."""
    pending: list[Expr] = []
    definitions: dict[Node, Expr] = {}
    for item in walk(body):
        if isinstance(item, Load | Store):
            pending += item.indices
        elif isinstance(item, Declare):
            pending.append(item.address)
        elif isinstance(item, Bind):
            definitions[item.var] = item.value
    visited: set[Node] = set()
    while pending:
        if (expr := pending.pop()) not in visited:
            visited.add(expr)
            if expr in definitions:
                pending.append(definitions[expr])
            elif isinstance(expr, Prim) and expr.op not in _WRAPPING_OPERATIONS:
                pending += expr.args
    return visited


def _is_recursive(name: str, functions: Mapping[str, PrimFunc]) -> bool:
    pending, reached = [name], set[str]()
    while pending:
        callees = {call.callee for call in find(functions[pending.pop()].body, Invoke)} - reached
        reached |= callees
        pending += callees
    return name in reached
