"""Read and write sets of statements, and related queries."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from tilery.arith import Analyzer
from tilery.base import BOOL
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Var,
    const,
    find,
    fold,
    get_constant_int,
    structural_equal,
    substitute,
    walk,
)
from tilery.ir.expr import TYPED_BY_OPERANDS
from tilery.tensor.buffer import Buffer, Load, Region
from tilery.tensor.stmt import (
    Alloc,
    Assert,
    Bind,
    Block,
    Body,
    Declare,
    Evaluate,
    For,
    If,
    Invoke,
    Jump,
    Stmt,
    Store,
    TileCall,
    While,
    loop,
)

#: The operations without side effects, other than a failed check.
_PURE_OPS = frozenset(TYPED_BY_OPERANDS) | {
    *("cast", "reinterpret", "broadcast", "ramp", "shuffle", "vector_reduce", "checked"),
    "call_size",
}


def uses(root: object, variables: Iterable[Node]) -> bool:
    """Return whether `root` refers to any of `variables`, which may include buffers."""
    symbols = set(variables)
    return bool(symbols) and any(item in symbols for item in walk(root, into_symbols=False))


def get_bodies(stmt: Stmt) -> dict[str, Body]:
    """Return the bodies directly within `stmt`, keyed by field name."""
    if isinstance(stmt, For | While):
        return {"body": stmt.body}
    if isinstance(stmt, If):
        return {"then": stmt.then, "otherwise": stmt.otherwise}
    return {"init": stmt.init, "body": stmt.body} if isinstance(stmt, Block) else {}


def map_bodies(stmt: Stmt, transform: Callable[[Body], Body]) -> Stmt:
    old = get_bodies(stmt)
    new = {name: transform(body) for name, body in old.items()}
    return stmt if new == old else stmt.replace(**new)


def has_early_exit(stmt: Stmt, kinds: Sequence[str] = ("return", "break", "continue")) -> bool:
    """Return whether a jump of one of `kinds` transfers control out of `stmt`."""
    if isinstance(stmt, Jump):
        return stmt.kind in kinds
    kinds = [kind for kind in kinds if kind == "return" or not isinstance(stmt, For | While)]
    return any(has_early_exit(inner, kinds) for body in get_bodies(stmt).values() for inner in body)


def has_effects(root: object) -> bool:
    """Return whether `root` uses addresses or calls, whose memory effects are unknown."""
    return any(
        isinstance(item, Declare) or (isinstance(item, Prim) and item.op not in _PURE_OPS)
        for item in walk(root, into_symbols=False)
    )


def collect_data_scalars(params: Collection[Buffer | Var], bindings: Collection[Bind]) -> set[Var]:
    """Return the scalar parameters that are not sizes, and the variables derived from data."""
    sizes = set(find([param for param in params if isinstance(param, Buffer)], Var))
    scalars = {param for param in params if isinstance(param, Var)} - sizes
    for binding in bindings:
        nodes = walk(binding.value, into_symbols=False)
        if any(isinstance(item, Load) or item in scalars for item in nodes):
            scalars.add(binding.var)
    return scalars


def get_init_condition(block: Block) -> Expr:
    """Return the condition, on the axes of `block`, under which its `init` runs."""
    tests = (axis.var.equal(axis.start) for axis in block.axes if axis.kind == "reduce")
    return functools.reduce(operator.and_, tests, const(True, BOOL))


def get_nonempty_condition(body: Body) -> Expr:
    """Return the condition that every loop around a block's `init` in `body` is non-empty."""
    loops = [x for x in find(body, For) if any(block.init for block in find(x, Block))]
    return functools.reduce(operator.and_, (x.extent > 0 for x in loops), const(True, BOOL))


def match_reduction(update: Store) -> tuple[str, Expr] | None:
    """Return (reduce_op, reduce_body) if `update` is `x[c] = reduce_op(x[c], reduce_body)`.

    `reduce_body` must not read `x`.
    """
    element, value = Load(update.buffer, update.indices, update.mask), update.value
    if not isinstance(value, Prim):
        return None
    reduce_op = "add" if value.op in ("sub", "fma") else value.op

    def collect_terms(expr: Expr) -> list[Expr] | None:
        """Return the terms that `expr` accumulates into the element."""
        if not isinstance(expr, Prim):
            return [] if structural_equal(expr, element) else None
        splits = [expr.args, expr.args[::-1]] if expr.op == reduce_op else []
        if reduce_op == "add" and expr.op in ("sub", "fma"):
            a, b = expr.args[:2]
            splits = [(a, -b) if expr.op == "sub" else (expr.args[2], a * b)]
        for old, term in splits:
            if not uses(term, [update.buffer]) and (terms := collect_terms(old)) is not None:
                return [*terms, term]
        return None

    if reduce_op not in ("add", "mul", "min", "max") or not (terms := collect_terms(value)):
        return None
    return reduce_op, functools.reduce(functools.partial(fold, reduce_op), terms)


@dataclass(frozen=True, eq=False)
class Access:
    """A read or write of `buffer[indices]` by `stmt`, in each iteration of `loops` where all
    `conditions` hold. Block axes and bound variables are replaced by their values.

    `loops` are ordered outermost first. They are the program's own `For` nodes, unless their bounds
    needed a replacement. A region or a vector adds synthetic loops with empty bodies.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    is_write: bool
    stmt: Stmt
    loops: tuple[For, ...] = ()
    conditions: tuple[Expr, ...] = ()
    #: The innermost block around the access.
    block: Block | None = None


def collect_accesses(body: Body) -> list[Access]:
    """Return every access in `body` in program order, a statement's reads before its write.

    A buffer whose address is taken counts as read and written in full. An access through a
    `Declare` is listed under the declared buffer.
    """
    collector = _AccessCollector()
    collector.visit_body(body, _Context())
    return collector.accesses


@dataclass(frozen=True)
class _Context:
    loops: tuple[For, ...] = ()
    conditions: tuple[Expr, ...] = ()
    block: Block | None = None

    def with_condition(self, condition: Expr) -> _Context:
        return replace(self, conditions=(*self.conditions, condition))


class _AccessCollector:
    def __init__(self) -> None:
        self.accesses: list[Access] = []
        self.values: dict[Node, Node] = {}

    def inline_bindings(self, expr: Expr) -> Expr:
        if not self.values or isinstance(expr, Var):
            return self.values.get(expr, expr)  # type: ignore[return-value]
        return substitute(expr, {buffer: buffer for buffer in find(expr, Buffer)} | self.values)

    def visit_body(self, body: Body, context: _Context) -> None:
        for stmt in body:
            self.visit_statement(stmt, context)

    def visit_statement(self, stmt: Stmt, context: _Context) -> None:
        match stmt:
            case Store():
                self.record_reads((stmt.indices, stmt.value, stmt.mask), stmt, context)
                self.record_element(stmt.buffer, stmt.indices, True, stmt, context)
            case Bind():
                self.record_reads(stmt.value, stmt, context)
                self.values[stmt.var] = self.inline_bindings(stmt.value)
            case For():
                self.record_reads((stmt.start, stmt.extent), stmt, context)
                start, extent = self.inline_bindings(stmt.start), self.inline_bindings(stmt.extent)
                is_unchanged = start is stmt.start and extent is stmt.extent
                resolved = stmt if is_unchanged else stmt.replace(start=start, extent=extent)
                self.visit_body(stmt.body, replace(context, loops=(*context.loops, resolved)))
            case While():
                self.record_reads(stmt.condition, stmt, context)
                self.visit_body(stmt.body, context)
            case If():
                self.record_reads(stmt.condition, stmt, context)
                condition = self.inline_bindings(stmt.condition)
                self.visit_body(stmt.then, context.with_condition(condition))
                self.visit_body(stmt.otherwise, context.with_condition(~condition))
            case Block():
                context = replace(context, block=stmt)
                if stmt.where is not None:
                    self.record_reads(stmt.where, stmt, context)
                    context = context.with_condition(self.inline_bindings(stmt.where))
                for axis in stmt.axes:
                    self.record_reads(axis.value, stmt, context)
                    self.values[axis.var] = self.inline_bindings(axis.value)
                if stmt.init:
                    condition = self.inline_bindings(get_init_condition(stmt))
                    self.visit_body(stmt.init, context.with_condition(condition))
                self.visit_body(stmt.body, context)
            case TileCall():
                self.record_reads((stmt.operands, tuple(stmt.config.values())), stmt, context)
                reads_destination = stmt.config.get("accum") or bool(stmt.workspace)
                for operand in stmt.operands[0 if reads_destination else 1 :]:
                    self.record_region(operand, [False], stmt, context)
                for buffer in stmt.workspace.values():
                    self.record_region(buffer.as_region(), [False, True], stmt, context)
                self.record_region(stmt.operands[0], [True], stmt, context)
            case Invoke():
                self.record_reads(stmt.args, stmt, context)
                for arg in stmt.args:
                    self.record_region(arg, [False, True], stmt, context)
            case Alloc():
                self.record_reads(stmt.buffer.shape, stmt, context)
            case Declare():
                self.record_reads((stmt.address, stmt.buffer.shape), stmt, context)
            case Assert():
                self.record_reads((stmt.condition, stmt.details), stmt, context)
            case Evaluate() | Jump():
                self.record_reads(stmt.value, stmt, context)

    def record_reads(self, root: object, stmt: Stmt, context: _Context) -> None:
        visited: set[Node] = set()
        stack = [root]
        while stack:
            item = stack.pop()
            if isinstance(item, tuple):
                stack += reversed(item)
            elif isinstance(item, Region):
                stack += [(r.start, r.extent) for r in item.ranges]
            elif isinstance(item, Load | Prim) and item not in visited:
                visited.add(item)
                if isinstance(item, Load):
                    stack += [item.indices, item.mask]
                    self.record_element(item.buffer, item.indices, False, stmt, context)
                elif item.op == "address_of" and isinstance(load := item.args[0], Load):
                    stack.append(load.indices)
                    self.record_region(load.buffer.as_region(), [False, True], stmt, context)
                elif item.op == "if_then_else":
                    stack.append(item.args[0])
                    condition = self.inline_bindings(item.args[0])
                    self.record_reads(item.args[1], stmt, context.with_condition(condition))
                    self.record_reads(item.args[2], stmt, context.with_condition(~condition))
                else:
                    stack.append(item.args)

    def record_element(
        self, buffer: Buffer, indices: Sequence[Expr], is_write: bool, stmt: Stmt, context: _Context
    ) -> None:
        loops, resolved = context.loops, [self.inline_bindings(index) for index in indices]
        for axis, index in enumerate(resolved):
            if index.dtype.lanes > 1:
                lane, count = Var("lane"), buffer.shape[axis]
                resolved[axis] = lane
                if isinstance(index, Prim) and index.op == "ramp":
                    resolved[axis] = index.args[0] + index.args[1] * lane
                    count = const(index.dtype.lanes)
                loops = (*loops, loop(lane, count, ()))
        conditions, block = context.conditions, context.block
        self.accesses.append(
            Access(buffer, tuple(resolved), is_write, stmt, loops, conditions, block)
        )

    def record_region(
        self, region: Region | Expr, write_flags: list[bool], stmt: Stmt, context: _Context
    ) -> None:
        if isinstance(region, Region):
            loops, indices = list(context.loops), []
            for r in region.ranges:
                indices.append(r.start)
                if get_constant_int(r.extent) != 1:
                    loops.append(loop(Var("offset"), self.inline_bindings(r.extent), ()))
                    indices[-1] += loops[-1].var
            inner = replace(context, loops=tuple(loops))
            for is_write in write_flags:
                self.record_element(region.buffer, indices, is_write, stmt, inner)


def make_size_analyzer(params: Iterable[Buffer | Var]) -> Analyzer:
    """Return an analyzer that knows that the dimensions of buffer `params` are non-negative."""
    analyzer = Analyzer()
    sizes = [size for param in params if isinstance(param, Buffer) for size in param.shape]
    for size in sizes:
        for var in find(size, Var):
            if size is var:
                analyzer.bind(var, 0)
            elif linear := analyzer.match_linear(size, var):
                stride, base = map(get_constant_int, linear)
                if stride is not None and stride > 0 and base is not None:
                    analyzer.bind(var, -(base // stride))
    return analyzer


def bind_loops(analyzer: Analyzer, loops: Iterable[For]) -> Analyzer:
    """Bind the ranges of `loops`, ordered outermost first, and return `analyzer`."""
    for enclosing in loops:
        analyzer.bind_range(enclosing.var, enclosing.extent, enclosing.start)
    return analyzer


def refresh_variables(body: Body) -> Body:
    """Return a copy of `body` in which each variable and buffer that it defines is new."""
    fresh: dict[Node, Node] = {item.var: item.var.replace() for item in find(body, For)}
    fresh |= {item.var: item.var.replace() for item in find(body, Bind)}
    fresh |= {x.buffer: substitute(x.buffer, fresh).replace() for x in find(body, Alloc)}
    return substitute(body, fresh)
