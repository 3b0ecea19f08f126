"""Outlining the bodies of parallel loops into functions that the thread pool calls."""

from __future__ import annotations

from tilery.base import HANDLE, INT32, INT64, UINT8
from tilery.ir import Expr, Node, Var, as_expr, intrinsic, ramp, rewrite, walk
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Jump,
    PrimFunc,
    Stmt,
    While,
    loop,
    store,
)


def outline_parallel_loops(name: str, function: PrimFunc) -> dict[str, PrimFunc]:
    """Return the flat `function` without parallel loops, and a task function for each of them."""
    tasks: dict[str, PrimFunc] = {}

    def replace_loop(item: Node) -> Body | None:
        if not (isinstance(item, For) and item.kind == "parallel"):
            return None
        task = f"{name}.task{len(tasks)}"
        launch, tasks[task] = _outline_loop(item, task)
        return launch

    if any(isinstance(item, For) and item.kind == "parallel" for item in walk(function.body)):
        function = function.replace(body=rewrite(function.body, replace_loop))
    return tasks | {name: function}


def _collect_captures(source: For) -> list[Var | Buffer]:
    nodes = list(walk(source.body, into_symbols=False))
    defined: set[Node] = {source.var}
    defined.update(item.var for item in nodes if isinstance(item, Bind | For))
    defined.update(item.buffer for item in nodes if isinstance(item, Alloc | Declare))
    nodes += walk([item.buffer.shape for item in nodes if isinstance(item, Alloc)], False)
    return [x for x in dict.fromkeys(nodes) if isinstance(x, Var | Buffer) and x not in defined]


def _outline_loop(source: For, task: str) -> tuple[Body, PrimFunc]:
    captured = _collect_captures(source)
    values = [x if isinstance(x, Var) else x[0].address() for x in captured]
    slot_bytes = max([8, *(value.dtype.itemsize for value in values)])
    closure = Buffer.create("closure", [slot_bytes * len(values)], UINT8)
    address, job, ticket = Var("closure", HANDLE), Var("job", HANDLE), Var("ticket")
    launch: list[Stmt] = [Alloc(closure)]
    body: list[Stmt] = [Declare(closure, address)]
    for index, (item, value) in enumerate(zip(captured, values)):
        field = Buffer.create("field", [value.dtype.lanes], value.dtype.scalar)
        view = Declare(field, closure[index * slot_bytes].address())
        element = field[ramp(0, 1, value.dtype.lanes)]
        launch += [view, store(element, value)]
        body += [view, Bind(item, element) if isinstance(item, Var) else Declare(item, element)]

    worker_allocs = [s for s in source.body if isinstance(s, Alloc) and s.buffer.scope == "worker"]
    claimed = Buffer.create("claimed", [2], INT64)
    claim = intrinsic("call_extern", INT32, "tilery_claim", job, ticket, claimed[0].address())
    step, first = Var("step"), Var("first")
    statements = (stmt for stmt in source.body if stmt not in worker_allocs)
    iteration = (Bind(source.var, first + step), *statements)
    chunk = (Bind(first, claimed[0]), loop(step, claimed[1] - first, iteration))
    body += [*worker_allocs, Alloc(claimed), While(claim > 0, chunk)]

    grain: Expr = as_expr(source.annotations.get("grain", 1))
    arguments = intrinsic("function_address", HANDLE, task), closure[0].address(), source.extent
    context = intrinsic("context", HANDLE)
    status = intrinsic("call_extern", INT32, "tilery_parallel", context, *arguments, grain)
    launch.append(If(status > 0, (Jump("return", as_expr(1, INT32)),)))
    return tuple(launch), PrimFunc((address, job, ticket), tuple(body))
