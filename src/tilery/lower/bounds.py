"""Run-time checks for the accesses of a user's function that cannot be proved in bounds.

A check is hoisted out of loops for as long as it stays exact: it fails only if some iteration would
be out of bounds. A check that cannot be hoisted is placed inside the index expression.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilery.arith import Analyzer, is_index
from tilery.base import BOOL, INT64
from tilery.ir import (
    Const,
    Expr,
    Node,
    Prim,
    SizeFunction,
    Var,
    checked,
    compute_fingerprint,
    const,
    escape_braces,
    find,
    get_constant_int,
    if_then_else,
    map_fields,
    map_nodes,
    maximum,
    minimum,
    select,
    substitute,
)
from tilery.lower.overflow import preserve_wraparound
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Invoke,
    Jump,
    Load,
    PrimFunc,
    Region,
    Stmt,
    Store,
    TileCall,
    While,
)
from tilery.tensor.access import collect_accesses, has_effects, make_size_analyzer, uses
from tilery.tensor.binding import solve_sizes
from tilery.tensor.formula import build_formula, get_mismatch_message
from tilery.tensor.verify import make_underlined_error

_DIVISIONS = ("div", "mod", "floordiv", "floormod")
_MONOTONIC = ("add", "sub", "mul", "neg", "min", "max", "div", "floordiv", "cast")
#: A hoisted check tests both endpoints of each loop, so their count may double per loop.
_MAX_ENDPOINTS = 16


def check_bounds(func: PrimFunc, functions: Mapping[str, Any] | None = None) -> PrimFunc:
    """Return `func` with run-time checks for the accesses that cannot be proved in bounds.

    The extents of tile calls, and of calls to `functions` (the module's, by name), are checked too.
    Raw addresses are not. Checks that depend only on sizes run first. An access that is always out
    of bounds raises `IRError` at compile time.
    """
    func = preserve_wraparound(func)
    body = _BoundsChecker(func, functions or {}).visit_body(func.body)
    if body is func.body:
        return func
    size_checks: list[Stmt] = []
    sizes = set(find(func.params, Var))
    for stmt in itertools.takewhile(lambda s: not find(s, Jump), body):
        if isinstance(stmt, Assert) and not find(stmt, Load) and sizes.issuperset(find(stmt, Var)):
            size_checks.append(stmt)
    return func.replace(body=(*size_checks, *(stmt for stmt in body if stmt not in size_checks)))


@dataclass
class _Loop:
    """An enclosing loop, with resolved bounds, and the checks hoisted out of it."""

    var: Var
    start: Expr
    extent: Expr
    #: The variables that its body binds, and whether no check may be hoisted out of it.
    varying: set[Var] = field(default_factory=set)
    is_barrier: bool = False
    hoisted: list[Assert] = field(default_factory=list)


class _BoundsChecker:
    def __init__(self, func: PrimFunc, functions: Mapping[str, Any]) -> None:
        self.func, self.functions = func, functions
        self.analyzer = make_size_analyzer(func.params)
        buffers = find(func, Buffer)
        written = {access.buffer for access in collect_accesses(func.body) if access.is_write}
        self.mutable_buffers = set(buffers) if has_effects(func.body) else written
        #: The values of the bound variables that do not depend on mutable memory.
        self.values: dict[Node, Node] = {buffer: buffer for buffer in buffers}
        #: The loops and conditions that enclose the current node, outermost first.
        self.enclosing: list[_Loop | Expr] = []
        self.opaque: dict[Var, Expr] = {}
        #: For a declared buffer, the buffer that it aliases, and its offset there in bytes.
        self.views: dict[Buffer, tuple[Buffer, Expr]] = {}
        #: The checks to run before the current statement.
        self.pending: list[Assert] = []

    def inline_values(self, value: Expr) -> Expr:
        return substitute(value, self.values)

    def is_stable(self, value: object) -> bool:
        return not has_effects(value) and not uses(value, self.mutable_buffers)

    def abstract_opaque(self, value: Expr) -> Expr:
        """Return `value` with a new variable for each node that the analyzer cannot model."""

        @functools.cache  # A subexpression may be shared.
        def visit_node(node: Expr) -> Expr:
            if isinstance(node, Var | Const | SizeFunction):
                return node
            if isinstance(node, Prim) and is_index(node.replace(args=())):
                args = tuple(map(visit_node, node.args))
                narrows = node.op == "cast" and args[0].dtype.value_bits > node.dtype.value_bits
                by_zero = node.op in _DIVISIONS and not self.analyzer.can_prove(args[1] > 0)
                # An operation among the args has passed this test already.
                leaves = [arg for arg in args if not isinstance(arg, Prim)]
                if not by_zero and not narrows and all(map(is_index, leaves)):
                    return node.replace(args=args)
            self.opaque[var := Var("opaque", node.dtype)] = node
            return var

        return visit_node(value)

    def can_prove(self, condition: Expr) -> bool:
        return self.analyzer.can_prove(self.abstract_opaque(condition))

    @contextmanager
    def assume_condition(self, condition: Expr) -> Iterator[None]:
        self.enclosing.append(condition := self.inline_values(condition))
        with self.analyzer.assume_condition(self.abstract_opaque(condition)):
            yield
        self.enclosing.pop()

    @contextmanager
    def enter_loop(self, loop: _Loop) -> Iterator[None]:
        self.enclosing.append(loop)
        extent = self.abstract_opaque(loop.extent)
        self.analyzer.bind_range(loop.var, extent, self.abstract_opaque(loop.start))
        is_nonempty = extent > 0
        for factor in _collect_factors(loop.extent):
            if self.can_prove(factor >= 0):  # A fused loop divides by these.
                is_nonempty &= self.abstract_opaque(factor) > 0
        with self.analyzer.assume_condition(is_nonempty):
            yield
        self.enclosing.pop()
        self.pending += loop.hoisted

    def visit_body(self, body: Body) -> Body:
        outer, seen = self.pending, set()
        result: list[Stmt] = []
        with ExitStack() as facts:
            for stmt in body:
                self.pending = []
                new = self.visit_statement(stmt)
                for check in self.pending:
                    stable = self.is_stable(check)
                    symbols = *find(check.condition, Var), *find(check, Buffer)
                    if (
                        key := (compute_fingerprint(check.condition), *symbols)
                    ) not in seen or not stable:
                        seen.add(key)
                        result.append(check)
                result.append(new)
                if isinstance(stmt, Assert):
                    condition = self.abstract_opaque(self.inline_values(stmt.condition))
                    facts.enter_context(self.analyzer.assume_condition(condition))
        self.pending = outer
        return body if tuple(result) == body else tuple(result)

    def bind_variable(self, var: Var, value: Expr) -> None:
        value = self.inline_values(value)
        self.values.pop(var, None)
        if self.is_stable(value) and var.dtype.kind != "float":
            self.values[var] = value
        for loop in self.enclosing:
            if isinstance(loop, _Loop):
                loop.varying.add(var)

    def visit_statement(self, stmt: Stmt) -> Stmt:
        fields: dict[str, Any] = {}
        match stmt:
            case For():
                start, extent = self.visit_expr((stmt.start, stmt.extent))
                bounds = self.inline_values(start), self.inline_values(extent)
                is_barrier = bool(find(stmt.body, Jump)) or not self.is_stable(bounds)
                self.values.pop(stmt.var, None)
                with self.enter_loop(_Loop(stmt.var, *bounds, is_barrier=is_barrier)):
                    fields = {"start": start, "extent": extent, "body": self.visit_body(stmt.body)}
            case While():
                with self.enter_loop(_Loop(Var("i"), const(0), Var("count"), is_barrier=True)):
                    condition = self.visit_expr(stmt.condition)
                    fields = {"condition": condition, "body": self.visit_body(stmt.body)}
            case If():
                fields["condition"] = condition = self.visit_expr(stmt.condition)
                for name, holds in (("then", condition), ("otherwise", ~condition)):
                    with self.assume_condition(holds):
                        fields[name] = self.visit_body(getattr(stmt, name))
            case Block():
                fields["where"] = where = self.visit_expr(stmt.where)
                with self.assume_condition(const(True, BOOL) if where is None else where):
                    fields |= self.visit_block(stmt)
            case _:
                return self.visit_leaf_statement(stmt)
        same = all(getattr(stmt, name) is value for name, value in fields.items())
        return stmt if same else stmt.replace(**fields)

    def visit_block(self, block: Block) -> dict[str, Any]:
        axes, is_first = self.visit_expr(block.axes), const(True, BOOL)
        loops = {x.var: x for x in self.enclosing if isinstance(x, _Loop)}
        for axis in axes:
            loop = loops.get(axis.value)
            at_start = loop is not None and self.analyzer.can_prove_equal(loop.start, axis.start)
            is_fixed = axis.kind == "reduce" and at_start
            self.bind_variable(axis.var, axis.start if is_fixed else axis.value)
            if axis.kind == "reduce" and not at_start:
                is_first &= axis.value.equal(axis.start)
        with self.assume_condition(is_first):
            init = self.visit_body(block.init)
        for axis in axes:
            self.bind_variable(axis.var, axis.value)
        return {"axes": axes, "init": init, "body": self.visit_body(block.body)}

    def visit_leaf_statement(self, stmt: Stmt) -> Stmt:
        stmt = self.visit_expr(stmt)
        match stmt:
            case Bind():
                self.bind_variable(stmt.var, stmt.value)
            case Alloc() | Declare():
                name = escape_braces(repr(stmt.buffer.name))
                strides = stmt.buffer.strides if isinstance(stmt, Alloc) else None
                for size in stmt.buffer.shape + (strides or ()):
                    self.add_check(size >= 0, f"{name} cannot have a size or stride of {{}}.", size)
                if isinstance(stmt, Declare):
                    self.check_view(stmt)
            case TileCall():
                for a, b in build_formula(stmt).must_match:
                    self.add_check(a.equal(b), get_mismatch_message(stmt), a, b)
            case Invoke() if isinstance(callee := self.functions.get(stmt.callee), PrimFunc):
                self.check_invoke(stmt, callee)
        return stmt

    def check_view(self, stmt: Declare) -> None:
        """Check that a buffer that aliases another is in bounds of that one."""
        address = self.inline_values(stmt.address)
        if not (isinstance(address, Prim) and address.op == "address_of"):
            return
        if not isinstance(first := address.args[0], Load) or not self.is_stable(first.indices):
            return
        owner, offset = self.views.get(first.buffer, (first.buffer, const(0)))
        for index, stride in zip(first.indices, first.buffer.get_strides()):
            offset += index.astype(INT64) * stride * first.dtype.itemsize
        self.views[stmt.buffer] = owner, offset
        (low, high), (owner_low, owner_high) = _get_byte_range(stmt.buffer), _get_byte_range(owner)
        fits = (offset + low >= owner_low) & (offset + high <= owner_high)
        for size in owner.shape:
            fits &= size > 0
        for size in stmt.buffer.shape:
            fits |= size.equal(0)
        prefix = escape_braces(f"{stmt.buffer.name!r} is out of bounds of {owner.name!r}")
        self.add_check(fits, prefix + ": it spans bytes {} to {}.", offset + low, offset + high)

    def check_invoke(self, stmt: Invoke, callee: PrimFunc) -> None:
        pairs: list[tuple[Expr, Expr]] = []
        constraints: list[tuple[str, Expr, Expr, Expr | bool]] = []
        for param, arg in zip(callee.params, stmt.args):
            if isinstance(param, Var) and isinstance(arg, Expr):
                pairs.insert(0, (param, arg))
            elif isinstance(param, Buffer) and isinstance(arg, Region):
                for dim, axis in enumerate(arg.get_axes(len(param.shape))):
                    size, stride = arg.shape[axis], arg.buffer.get_strides()[axis]
                    declared = param.shape[dim], param.get_strides()[dim]
                    pairs += zip(declared, (size, stride) if param.strides else (size,))
                    suffix = f"{dim} of {param.name!r}"
                    constraints.append((f"size {suffix}", declared[0], maximum(size, 0), False))
                    constraints.append((f"stride {suffix}", declared[1], stride, size <= 1))
        sizes = solve_sizes(pairs)
        for subject, pattern, actual, exempt in constraints:
            expected = substitute(pattern, sizes)
            message = escape_braces(f"{stmt.callee!r} needs {subject} to be ") + "{}, but it is {}."
            self.add_check(expected.equal(actual) | exempt, message, expected, actual)

    def add_check(self, condition: Expr, message: str, *details: Expr) -> None:
        if not self.can_prove(self.inline_values(condition)):
            self.pending.append(Assert(condition, message, tuple(x.astype(INT64) for x in details)))

    def visit_expr(self, root: Any) -> Any:
        visited: dict[Node, Node] = {}

        def visit_cached(item: Node) -> Node:
            if item not in visited and not (item.is_symbol or isinstance(item, Const)):
                visited[item] = self.visit_node(item, visit_cached)
            return visited.get(item, item)

        return map_nodes(root, visit_cached)

    def visit_node(self, item: Node, visit: Any) -> Node:
        if isinstance(item, Prim) and item.op == "address_of":
            return item.replace(args=(map_fields(item.args[0], visit),))
        if isinstance(item, Prim) and item.op == "if_then_else":
            args = [visit(item.args[0])]
            for holds, arm in ((args[0], item.args[1]), (~args[0], item.args[2])):
                with self.assume_condition(holds):
                    args.append(self.visit_expr(arm))
            return item if tuple(args) == item.args else item.replace(args=tuple(args))
        new = map_fields(item, visit)
        if isinstance(new, Load | Store):
            indices = tuple(self.check_index(new, axis, item) for axis in range(len(new.indices)))
            return new if indices == new.indices else new.replace(indices=indices)
        if isinstance(new, Region):
            self.check_region(new, item)
        return new

    def check_index(self, element: Load | Store, axis: int, node: Node) -> Expr:
        index, buffer = element.indices[axis], element.buffer
        size, message = buffer.shape[axis], _format_error(buffer, axis)
        endpoints = [index]
        if isinstance(index, Prim) and index.op == "ramp":
            endpoints = [index.args[0], index.args[0] + index.args[1] * (index.dtype.lanes - 1)]
        if element.mask is None and endpoints[0].dtype.lanes == 1:
            if self.prove_or_hoist(endpoints, size, message, node):
                return index
        in_bounds = self.build_condition(index, size)
        in_bounds = in_bounds if element.mask is None else in_bounds | ~element.mask
        if index.dtype.lanes == 1:
            return checked(index, in_bounds, message, index, size)
        message = escape_braces(f"An index is out of bounds for axis {axis} of {buffer.name!r}.")
        if isinstance(index, Prim) and index.op == "ramp":
            return index.replace(args=(checked(index.args[0], in_bounds, message), index.args[1]))
        return checked(index, in_bounds, message)

    def check_region(self, region: Region, node: Node) -> None:
        is_nonempty = const(True, BOOL)
        for extent in region.shape:
            if not self.can_prove(self.inline_values(extent) > 0):
                is_nonempty &= extent > 0
        for axis, (r, size) in enumerate(zip(region.ranges, region.buffer.shape)):
            is_single = get_constant_int(r.extent) == 1
            endpoints = [r.start] if is_single else [r.start, r.start + r.extent - 1]
            message = _format_error(region.buffer, axis)
            with self.assume_condition(is_nonempty):
                in_bounds = (endpoints[0] >= 0) & (endpoints[-1] < size)
                proved = self.can_prove(self.inline_values(in_bounds))
                is_handled = proved or self.prove_or_hoist(endpoints, size, message, node)
            if not is_handled:
                self.pending.append(self.build_assert(endpoints, size, [is_nonempty], message))

    def prove_or_hoist(self, endpoints: list[Expr], size: Expr, message: str, node: Node) -> bool:
        """Return whether `endpoints` were proved in [0, `size`), or their check was hoisted."""
        endpoints, size = [self.inline_values(end) for end in endpoints], self.inline_values(size)
        if all(self.can_prove(end >= 0) and self.can_prove(end < size) for end in endpoints):
            return True
        guards: list[Expr] = []
        last: tuple[_Loop, Assert] | None = None
        for outer in reversed(self.enclosing):
            if isinstance(outer, Expr):
                guards[:0] = [] if get_constant_int(outer) == 1 else [outer]
                continue
            operands = (endpoints, size, guards)
            if outer.is_barrier or not self.is_stable(operands) or uses(operands, outer.varying):
                break
            if any(guard.dtype.lanes > 1 for guard in guards) or uses((size, guards), [outer.var]):
                break
            if (extremes := self.get_extremes(endpoints, outer)) is None:
                break
            endpoints = extremes
            guards[:0] = [] if get_constant_int(outer.extent > 0) else [outer.extent > 0]
            last = outer, self.build_assert(endpoints, size, guards, message)
        else:
            values = map(self.abstract_opaque, (size, *endpoints))
            known = [get_constant_int(self.analyzer.simplify(x)) for x in values]
            if not guards and known[0] is not None and not find(self.func.body, Jump):
                for end in known[1:]:
                    if end is not None and not 0 <= end < known[0]:
                        raise make_underlined_error(message.format(end, known[0]), self.func, node)
        if last:
            last[0].hoisted.append(last[1])
        return last is not None

    def build_condition(self, index: Expr, size: Expr) -> Expr:
        """Return the in-bounds condition, and reject zero divisors, as later passes require."""
        wide = index.astype(INT64)
        holds = (wide >= 0) & (wide < size)
        for node in find(self.inline_values(index), Prim):
            if node.op in _DIVISIONS and is_index(node) and not self.can_prove(node.args[1] > 0):
                holds &= ~node.args[1].equal(0)
        return holds

    def build_assert(
        self, endpoints: list[Expr], size: Expr, guards: list[Expr], message: str
    ) -> Assert:
        holds, bad_index = self.build_condition(endpoints[0], size), endpoints[0].astype(INT64)
        for end in endpoints[1:]:
            bad_index = select(holds, end.astype(INT64), bad_index)
            holds &= self.build_condition(end, size)
        for guard in reversed(guards):
            holds = if_then_else(guard, holds, True)
        return Assert(holds, message, (bad_index, size.astype(INT64)))

    def get_extremes(self, endpoints: list[Expr], loop: _Loop) -> list[Expr] | None:
        """Return values that `endpoints` take in `loop`, including the minimum and maximum."""
        extremes: list[Expr] = []
        for end in endpoints:
            abstracted = self.abstract_opaque(end)
            hidden = [self.opaque[var] for var in find(abstracted, Var) if var in self.opaque]
            if uses(hidden, [loop.var]) or not _is_monotonic(abstracted, loop.var):
                return None
            limits = (loop.start, loop.start + loop.extent - 1) if uses(end, [loop.var]) else ()
            values = [substitute(end, {loop.var: limit.astype(loop.var.dtype)}) for limit in limits]
            extremes += values or [end]
        return extremes if len(extremes) <= _MAX_ENDPOINTS else None


def _collect_factors(size: Expr) -> list[Expr]:
    if isinstance(size, Prim) and size.op == "mul":
        return [factor for arg in size.args for factor in _collect_factors(arg) or [arg]]
    return []


def _is_monotonic(index: Expr, var: Var) -> bool:
    """Return whether `index` is monotonic in `var`, for any values of the other variables."""
    if not uses(index, [var]) or Analyzer().match_linear(index, var):
        return True
    if not isinstance(index, Prim) or index.op not in _MONOTONIC:
        return False
    varying_args = [arg for arg in index.args if uses(arg, [var])]
    divides = index.op.endswith("div") and varying_args[0] is not index.args[0]
    return len(varying_args) == 1 and not divides and _is_monotonic(varying_args[0], var)


def _get_byte_range(buffer: Buffer) -> tuple[Expr, Expr]:
    """Return the start and end of `buffer` in bytes, relative to its first element."""
    low, high = const(0), const(1)
    for size, stride in zip(buffer.shape, buffer.get_strides()):
        span = (size.astype(INT64) - 1) * stride
        low, high = low + minimum(span, 0), high + maximum(span, 0)
    return low * buffer.dtype.itemsize, high * buffer.dtype.itemsize


def _format_error(buffer: Buffer, axis: int) -> str:
    name = escape_braces(repr(buffer.name))
    return f"The index {{}} is out of bounds for axis {axis} of {name}, of size {{}}."
