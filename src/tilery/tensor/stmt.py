"""Statements and tensor functions.

A body is a tuple of statements. `Bind`, `Alloc` and `Declare` are in scope until its end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any

from tilery.ir import Expr, ExprLike, Node, Var, as_expr, const, node
from tilery.tensor.attributes import FunctionAttrs
from tilery.tensor.buffer import Buffer, Load, Region

LOOP_KINDS = ("serial", "parallel", "vectorized", "unroll", "thread_binding")
EXECUTION_SCOPES = ("thread", "warp", "wg", "cta")


class Stmt(Node):
    __slots__ = ()


type Body = tuple[Stmt, ...]


@node
class Store(Stmt):
    """Write `value`, which has the type of a load at `indices`, where `mask` is true."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    mask: Expr | None = None


@node
class Bind(Stmt):
    var: Var
    value: Expr
    defining_fields = ("var",)


@node
class Alloc(Stmt):
    """Allocates uninitialized memory. With scope "static", it is zeroed once and persists."""

    buffer: Buffer
    defining_fields = ("buffer",)


@node
class Declare(Stmt):
    """Declares a buffer over existing memory at `address`."""

    buffer: Buffer
    address: Expr
    defining_fields = ("buffer",)


@node
class For(Stmt):
    """A loop of one of `LOOP_KINDS`; `thread` is the tag of a "thread_binding" one.

    The iterations of a parallel or vectorized loop are independent, except that a vectorized loop
    may reduce: `x[c] = x[c] + …` (or `*`, `min`, `max`) with `c` the same for all iterations.
    """

    var: Var
    start: Expr
    extent: Expr
    body: Body
    kind: str = "serial"
    thread: str | None = None
    annotations: dict[str, Any] = field(default_factory=dict)
    defining_fields = ("var",)
    is_scope = True


@node
class While(Stmt):
    condition: Expr
    body: Body


@node
class Jump(Stmt):
    """A "break", a "continue" or a "return", the last with a value if the function has one."""

    kind: str
    value: Expr | None = None


@node
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()


@node
class Evaluate(Stmt):
    value: Expr


@node
class Assert(Stmt):
    """Fails the call with `message.format(*details)`, for int64 details, unless `condition`."""

    condition: Expr
    message: str
    details: tuple[Expr, ...] = ()


@node
class Axis(Node):
    """A block's variable: of `kind` "spatial", "reduce", "scan" or "opaque", bound to `value`."""

    var: Var
    kind: str
    start: Expr
    extent: Expr
    value: Expr
    defining_fields = ("var",)


@node
class Block(Stmt):
    """The unit of scheduling. It runs if `where` holds; `init` runs at the start of a reduction.

    `reads` and `writes` are preserved as written, but no pass relies on them.
    """

    name: str
    axes: tuple[Axis, ...]
    body: Body
    init: Body = ()
    where: Expr | None = None
    reads: tuple[Region, ...] | None = None
    writes: tuple[Region, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    is_scope = True


@node
class TileCall(Stmt):
    """A tile primitive, such as "gemm". The destination is the first operand.

    `config` holds the primitive's own options, such as "transpose_B" or "axes".
    """

    op: str
    operands: tuple[Region | Expr, ...]
    config: dict[str, Any] = field(default_factory=dict)
    scope: str = "thread"
    workspace: dict[str, Buffer] = field(default_factory=dict)
    dispatch: str | None = None


@node
class Invoke(Stmt):
    """A call of the module's tensor function `callee`: a region for each buffer parameter."""

    callee: str
    args: tuple[Region | Expr, ...]


@node
class PrimFunc(Node):
    """A tensor function. Variables in its buffers' shapes and strides come from the arguments."""

    params: tuple[Buffer | Var, ...]
    body: Body
    attrs: FunctionAttrs = field(default_factory=lambda: FunctionAttrs())
    defining_fields = ("params", "attrs")
    is_scope = True


def store(element: Load, value: ExprLike) -> Store:
    """Return a store of `value`, converted if necessary, to the address of `element`."""
    converted = as_expr(value, element.dtype.scalar).astype(element.dtype)
    return Store(element.buffer, element.indices, converted, element.mask)


def loop(var: Var, extent: ExprLike, body: Body, kind: str = "serial") -> For:
    return For(var, const(0), as_expr(extent), body, kind)


def nest(variables: Sequence[Var], extents: Sequence[ExprLike], body: Body) -> Body:
    """Wrap `body` in serial loops over `variables`, the first outermost."""
    for var, extent in reversed(list(zip(variables, extents, strict=True))):
        body = (loop(var, extent, body),)
    return body
