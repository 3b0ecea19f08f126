"""Splitting of a module into host code, for the CPU emitter, and flat device kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilery.arith import product
from tilery.base import HANDLE, INT64, IRError, Target
from tilery.ir import (
    Expr,
    ExprLike,
    IRModule,
    Prim,
    Var,
    const,
    escape_braces,
    find,
    intrinsic,
    map_fields,
    reinterpret,
)
from tilery.runtime.cuda.image import Kernel, Request
from tilery.targets.cuda.default import wrap_in_kernels
from tilery.targets.cuda.outline import CPU_ONLY, collect_messages, is_extern_call, outline_kernel
from tilery.targets.cuda.threads import emit_grid, is_bound
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Body,
    Buffer,
    Declare,
    Evaluate,
    For,
    Invoke,
    Load,
    PrimFunc,
    Stmt,
    Store,
    While,
    store,
)
from tilery.tensor.access import map_bodies
from tilery.tensor.verify import make_underlined_error

_STACK_REQUESTS = {"tilery_mark": Request.MARK, "tilery_release": Request.RELEASE}
_DEVICE_ONLY = ("inline_asm", "atomic_load", "atomic_store", "atomic_add", "atomic_exchange")


@dataclass(frozen=True)
class DeviceModule:
    """`functions[i]` is the flat function of `kernels[i]`."""

    host: IRModule
    functions: list[PrimFunc]
    kernels: list[Kernel]
    messages: list[str]


def split_host_device(module: IRModule, target: Target) -> DeviceModule:
    """Outline the kernels. Each host function gains a last parameter, the `serve` callback."""
    result = DeviceModule(IRModule({}, module.attrs), [], [], [])
    for name, function in module.functions.items():
        rewriter = _HostRewriter(name, function, result, target)
        result.host.functions[name] = rewriter.rewrite_function()
    result.messages.extend(dict.fromkeys(collect_messages(result.functions)))
    return result


def _to_word(value: Expr) -> Expr:
    """Return an int64 with the bits of the scalar `value` in its low bytes."""
    integer = reinterpret(value, f"int{value.dtype.bits}") if value.dtype.is_float else value
    return integer.astype(INT64)


class _HostRewriter:
    def __init__(self, name: str, source: PrimFunc, module: DeviceModule, target: Target) -> None:
        self.name, self.source, self.module, self.target = name, source, module, target
        self.serve, self.is_graph = Var("serve", HANDLE), bool(source.attrs.get("graph"))
        self.host_buffers = _find_host_buffers(source.body) if self.is_graph else set()
        self.views = {declare.buffer for declare in find(source.body, Declare)}
        self.pushes: set[Bind] = set()

    def emit_request(self, request: Request, a: ExprLike = 0, b: ExprLike = 0) -> Expr:
        return intrinsic("call_pointer", INT64, self.serve, int(request), a, b)

    def rewrite_function(self) -> PrimFunc:
        body = wrap_in_kernels(self.source.body, self.is_graph)
        body = self.scope_allocations(self.rewrite_body(body))
        return self.source.replace(params=(*self.source.params, self.serve), body=body)

    def scope_allocations(self, body: Body) -> Body:
        """Release the device memory of a function's or an iteration's `body` at its end."""
        if not any(item in self.pushes for item in find(body, Bind)):
            return body
        mark = Bind(Var("mark"), self.emit_request(Request.MARK))
        return (mark, *body, Evaluate(self.emit_request(Request.RELEASE, mark.var)))

    def rewrite_body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self.rewrite_statement(stmt))

    def rewrite_statement(self, stmt: Stmt) -> Body:
        if isinstance(stmt, For) and is_bound(stmt):
            return self.emit_launch(stmt)
        if isinstance(stmt, Store) and stmt.buffer not in self.host_buffers:
            return self.rewrite_statement(emit_grid(1, 1, lambda *_: (stmt,)))
        if isinstance(stmt, Alloc) and stmt.buffer not in self.host_buffers:
            return self.emit_allocation(stmt.buffer)
        if isinstance(stmt, Evaluate) and is_extern_call(stmt.value, "tilery_tick"):
            return ()
        stmt = map_fields(stmt, lambda x: x if isinstance(x, Stmt) else self.rewrite_expression(x))
        if isinstance(stmt, Invoke):
            return (stmt.replace(args=(*stmt.args, self.serve)),)
        if isinstance(stmt, For | While):
            return (stmt.replace(body=self.scope_allocations(self.rewrite_body(stmt.body))),)
        return (map_bodies(stmt, self.rewrite_body),)

    def rewrite_expression(self, item: Any) -> Any:
        """Return `item` with its loads from device memory replaced by `READ` requests."""
        if item.is_symbol:
            return item
        if isinstance(item, Prim):
            if item.op == "address_of":
                return item.replace(args=(map_fields(item.args[0], self.rewrite_expression),))
            for name, request in _STACK_REQUESTS.items():
                if is_extern_call(item, name):
                    return self.emit_request(request, *item.args[1:]).astype(item.dtype)
            if item.op in _DEVICE_ONLY or (item.op in CPU_ONLY and not self.is_graph):
                raise make_underlined_error(
                    f"GPU host code cannot use {item.op}.", self.source, item
                )
        item = map_fields(item, self.rewrite_expression)
        if not isinstance(item, Load) or item.buffer in self.host_buffers:
            return item
        if item.dtype.lanes > 1 or item.mask is not None:
            raise IRError(f"On a GPU, only a kernel can load vectors of {item.buffer.name!r}.")
        word = self.emit_request(Request.READ, item.address().astype(INT64), item.dtype.itemsize)
        if item.dtype.is_float:
            return reinterpret(word.astype(f"int{item.dtype.bits}"), item.dtype)
        return word.astype(item.dtype)

    def emit_allocation(self, buffer: Buffer) -> Body:
        if buffer.scope in ("shared", "static") or buffer.layout is not None:
            raise IRError(f"On a GPU, {buffer.name!r} must be allocated within a kernel's loops.")
        count = product(buffer.shape)
        if buffer.strides is not None:
            count = sum((n * stride for n, stride in zip(buffer.shape, buffer.strides)), const(1))
        address = Var("address")
        push = Bind(address, self.emit_request(Request.PUSH, count * buffer.dtype.itemsize))
        self.pushes.add(push)
        check = Assert(
            address > 0, f"Cannot allocate {escape_braces(repr(buffer.name))} on the GPU."
        )
        return push, check, Declare(buffer, address.astype(HANDLE))

    def emit_launch(self, root: For) -> Body:
        kernel_index = len(self.module.kernels)
        name = f"{self.name}_{kernel_index}"
        kernel, function, values = outline_kernel(root, name, self.source, self.views, self.target)
        self.module.kernels.append(kernel)
        self.module.functions.append(function)
        words = Buffer.create("launch", (len(values),), INT64)
        request = self.emit_request(Request.LAUNCH, kernel_index, words.address().astype(INT64))
        arguments = (self.rewrite_expression(_to_word(x)) for x in values)
        stores = (store(words[n], argument) for n, argument in enumerate(arguments))
        return Alloc(words), *stores, Assert(request > 0, "A launch failed.")


def _find_host_buffers(body: Body) -> set[Buffer]:
    """Return the buffers in which a graph function keeps sizes and addresses, on the host."""
    passed = {x.args[-1] for x in find(body, Prim) if x.op == "call_pointer"}
    addresses = [x for x in find(body, Prim) if x.op == "address_of" and x not in passed]
    used = {load.buffer for x in addresses if isinstance(load := x.args[0], Load)}
    used |= set(find((find(body, Invoke), find(body, For)), Buffer))
    return {alloc.buffer for alloc in find(body, Alloc)} - used
