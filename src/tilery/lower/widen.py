"""Widening flat statements to run for all lanes of a vector at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import and_
from typing import NamedTuple

from tilery.arith import Analyzer, is_index
from tilery.base import BOOL
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Var,
    broadcast,
    const,
    find,
    fold,
    get_constant_int,
    if_then_else,
    intrinsic,
    ramp,
    rewrite,
    select,
    structural_equal,
    substitute,
)
from tilery.ir.expr import TYPED_BY_OPERANDS
from tilery.schedule.program import split_conjunction
from tilery.tensor import Alloc, Bind, Body, Buffer, Evaluate, For, If, Load, Stmt, Store, store
from tilery.tensor.compute import get_identity

#: For each kind of division, the operation that returns its quotient.
_QUOTIENTS = {"div": "div", "mod": "div", "floordiv": "floordiv", "floormod": "floordiv"}


class Unvectorizable(Exception):
    pass


class Reduction(NamedTuple):
    """`x[c] = x[c] ∘ term`. Two `terms` are multiplied, and then added."""

    reduce_op: str
    terms: tuple[Expr, ...]

    def apply_to(self, accumulator: Expr) -> Expr:
        if len(self.terms) == 2:
            return fold("fma", *self.terms, accumulator)
        return fold(self.reduce_op, accumulator, *self.terms)

    def store_reduced(self, element: Load, vector: Expr) -> Store:
        """Return the store that reduces the lanes of `vector` into `element`."""
        return store(element, fold(self.reduce_op, element, reduce_lanes(self.reduce_op, vector)))


def match_reduction(update: Store) -> Reduction | None:
    value, element = update.value, Load(update.buffer, update.indices)
    if isinstance(value, Prim) and value.op in ("add", "mul", "min", "max", "fma"):
        for i in (2,) if value.op == "fma" else (0, 1):
            if structural_equal(value.args[i], element):
                terms = value.args[:i] + value.args[i + 1 :]
                return Reduction("add" if value.op == "fma" else value.op, terms)
    return None


def reduce_lanes(reduce_op: str, vector: Expr) -> Expr:
    if vector.dtype.lanes == 1:
        return vector
    return intrinsic("vector_reduce", vector.dtype.scalar, reduce_op, vector)


def _and_mask(mask: Expr | None, condition: Expr) -> Expr:
    return condition if mask is None else mask & condition


class Widener:
    """Widens statements over all values of `lane`. Uniform values stay scalar.

    `mask` holds the active lanes. Unless `maybe_empty`, at least one lane is known to be active.
    """

    def __init__(self, lane: Var, lanes: int, analyzer: Analyzer, registers: set[Buffer]) -> None:
        self.lane, self.lanes, self.analyzer = lane, lanes, analyzer
        self.registers = registers
        self.variables: dict[Var, Expr] = {lane: ramp(0, 1, lanes)}
        #: Buffers allocated in the loop, and their replacements with one element per lane.
        self.private: dict[Buffer, Buffer] = {}

    def widen_body(self, body: Body, mask: Expr | None, maybe_empty: bool) -> Body:
        if self.lanes == 1:
            return substitute(body, {self.lane: const(0)})
        return tuple(new for stmt in body for new in self.widen_statement(stmt, mask, maybe_empty))

    def widen_statement(self, stmt: Stmt, mask: Expr | None, maybe_empty: bool) -> Body:
        match stmt:
            case Store(mask=None):
                result = self.widen_store(stmt, mask, maybe_empty)
                if stmt.buffer in self.private and len(parts := _split_vector(result)) > 1:
                    whole = Var("value", result.buffer.dtype.with_lanes(self.lanes))
                    stores = (store(x, _shuffle(whole, whole, lanes)) for x, lanes in parts)
                    return Bind(whole, broadcast(result.value, self.lanes)), *stores
                return (result,)
            case Bind():
                value = self.widen_expr(stmt.value, mask, maybe_empty)
                var = self.variables[stmt.var] = Var(stmt.var.name, value.dtype)
                return (Bind(var, value),)
            case Alloc(buffer=Buffer(shape=(size,))) if get_constant_int(size) is not None:
                wide = self.private[stmt.buffer] = stmt.buffer.replace(shape=(size * self.lanes,))
                return (Alloc(wide),)
            case For():
                extent = self.widen_expr(stmt.extent, mask, maybe_empty)
                if extent.dtype.lanes == 1:
                    body = self.widen_body(stmt.body, mask, maybe_empty)
                    return (stmt.replace(extent=extent, body=body),)
            case If():
                return self.widen_if(stmt, mask, maybe_empty)
            case Evaluate(value=Prim(op="prefetch")) if all(
                self.is_regular(x.indices[0]) for x in find(stmt, Load)
            ):  # A hint need not run for every lane.
                return (substitute(stmt, self.variables | {self.lane: const(0)}),)
        raise Unvectorizable

    def widen_if(self, stmt: If, mask: Expr | None, maybe_empty: bool) -> Body:
        test = self.widen_expr(stmt.condition, mask, maybe_empty)
        if test.dtype.lanes == 1:
            arms = (self.widen_body(arm, mask, maybe_empty) for arm in (stmt.then, stmt.otherwise))
            return (If(test, *arms),)
        taken = Var("taken", test.dtype)
        mixed = (
            Bind(taken, test),
            *self.widen_body(stmt.then, _and_mask(mask, taken), True),
            *self.widen_body(stmt.otherwise, _and_mask(mask, ~taken), True),
        )
        if mask is None and (all_true := self.require_all_lanes(stmt.condition)) is not None:
            return (If(all_true, self.widen_body(stmt.then, None, False), mixed),)
        return mixed

    def widen_store(self, stmt: Store, mask: Expr | None, maybe_empty: bool) -> Store:
        element = self.widen_access(Load(stmt.buffer, stmt.indices), mask, maybe_empty)
        if element.dtype.lanes > 1:
            value = self.widen_expr(stmt.value, mask, maybe_empty)
            if mask is not None and element.mask is None:
                value = select(mask, value, _load_in_parts(element))
            return store(element, value)
        reduction = match_reduction(stmt)
        if not reduction or stmt.buffer in find(reduction.terms, Buffer):
            raise Unvectorizable
        first, *others = (self.widen_expr(term, mask, maybe_empty) for term in reduction.terms)
        term = broadcast(first * others[0] if others else first, self.lanes)
        if mask is not None:
            term = select(mask, term, get_identity(reduction.reduce_op, term.dtype.scalar))
        return reduction.store_reduced(element, term)

    def widen_access(self, source: Load, mask: Expr | None, maybe_empty: bool) -> Load:
        """Return the elements of all lanes, or one element if the index is uniform."""
        if source.mask is not None:
            raise Unvectorizable
        (index,) = source.indices
        if source.buffer in self.registers:
            return source.buffer[ramp(0, 1, self.lanes)]
        if wide := self.private.get(source.buffer):
            slot = self.widen_expr(index, mask, maybe_empty)
            if slot.dtype.lanes > 1:
                raise Unvectorizable
            return wide[ramp(slot * self.lanes, 1, self.lanes)]
        offset = self.widen_index(index, mask, maybe_empty)
        if offset.dtype.lanes > 1:
            return Load(source.buffer, (offset,), mask)
        any_active = reduce_lanes("or", mask) if maybe_empty and mask is not None else None
        return Load(source.buffer, (offset,), any_active)

    def widen_load(self, source: Load, mask: Expr | None, maybe_empty: bool) -> Expr:
        """Widen a load, with contiguous vector loads where the elements are close together."""
        element = self.widen_access(source, mask, maybe_empty)
        if source.buffer in self.private:
            return _load_in_parts(element)
        buffer, (offset,) = element.buffer, element.indices
        linear = offset.args if isinstance(offset, Prim) and offset.op == "ramp" else None
        if offset.dtype.lanes == 1 or (linear and get_constant_int(linear[1]) == 1):
            return element
        if mask is not None:  # Inactive lanes read element 0, which avoids a branch per lane.
            any_active = reduce_lanes("or", mask) if maybe_empty else None
            element = Load(buffer, (select(mask, offset, 0),), any_active)
        if linear and get_constant_int(linear[1]) is None:  # A dimension may be broadcast.
            dense = Load(buffer, (ramp(linear[0], 1, self.lanes),), mask)
            return if_then_else(linear[1].equal(1), dense, element)
        if not self.is_regular(index := source.indices[0]):
            return element
        if mask is None and (offsets := self.get_lane_offsets(index)):
            base = self.widen_expr(self.fix_lane(index, 0), None, False)
            return _load_and_shuffle(buffer, base, offsets)
        if not linear and (linearized := self.linearize_index(index)):
            contiguous = self.widen_access(buffer[linearized[1]], mask, maybe_empty)
            return if_then_else(self.widen_expr(linearized[0], None, False), contiguous, element)
        return element

    def fix_lane(self, value: Expr, lane: int) -> Expr:
        return self.analyzer.simplify(substitute(value, {self.lane: const(lane)}), True)

    def fix_end_lanes(self, value: Expr) -> list[Expr]:
        return [self.fix_lane(value, 0), self.fix_lane(value, self.lanes - 1)]

    def is_regular(self, value: Expr) -> bool:
        """Return whether `value` is index arithmetic in which only the lane index varies."""
        others = (self.variables.get(var, var) for var in find(value, Var) if var is not self.lane)
        return is_index(value) and all(var.dtype.lanes == 1 for var in others)

    def get_lane_offsets(self, index: Expr) -> list[int] | None:
        """Return each lane's offset from lane 0, if all are constant and within two vectors."""
        first, offsets = self.fix_lane(index, 0), [0] * self.lanes
        for lane in reversed(range(1, self.lanes)):
            offset = get_constant_int(self.analyzer.simplify(self.fix_lane(index, lane) - first))
            offsets[lane] = offset or 0
            if offset is None or max(offsets) - min(offsets) >= 2 * self.lanes:
                return None
        return offsets

    def linearize_index(self, index: Expr) -> tuple[Expr, Expr] | None:
        """Return the condition that `index` neither wraps nor is clamped, and its value then."""
        tests: list[Expr] = []

        def linearize_node(item: Node) -> Expr | None:
            if not (isinstance(item, Prim) and item.op in (*_QUOTIENTS, "min", "max")):
                return None
            a, b = item.args
            linears = [self.analyzer.match_linear(x, self.lane) for x in item.args]
            strides = [get_constant_int(linear[0]) if linear else None for linear in linears]
            if strides[0] is None or strides[1] is None or not any(strides):
                return None
            if item.op not in _QUOTIENTS:
                a, b = (a, b) if strides[0] > strides[1] else (b, a)
                tests.extend(self.fix_end_lanes(a <= b if item.op == "min" else a >= b))
                return a
            if strides[1] or 0 < get_constant_int(b, 0) < self.lanes:
                return None
            first, last = self.fix_end_lanes(fold(_QUOTIENTS[item.op], a, b))
            tests.append(first.equal(last))
            return a - first * b if item.op.endswith("mod") else first

        contiguous = rewrite(index, linearize_node)
        linear = self.analyzer.match_linear(contiguous, self.lane)
        if not tests or not linear or get_constant_int(linear[0]) not in (0, 1):
            return None
        return functools.reduce(and_, tests), contiguous

    def require_all_lanes(self, condition: Expr) -> Expr | None:
        """Return a scalar test of whether the bounds in `condition` hold in every lane."""
        conditions = []
        for term in split_conjunction(condition):
            if not (isinstance(term, Prim) and self.is_regular(term)):
                return None
            if self.lane in find(term, Var) and not (
                term.op in ("lt", "le", "gt", "ge")
                and self.analyzer.match_linear(term.args[0] - term.args[1], self.lane)
            ):
                return None
            conditions += self.fix_end_lanes(term)
        if 0 in map(get_constant_int, conditions):
            return None
        return self.widen_expr(functools.reduce(and_, conditions), None, False)

    def widen_index(self, index: Expr, mask: Expr | None, maybe_empty: bool) -> Expr:
        if linear := self.analyzer.match_linear(index, self.lane):
            simplified = (self.analyzer.simplify(x, True) for x in linear)
            stride, base = (self.widen_expr(x, mask, maybe_empty) for x in simplified)
            if stride.dtype.lanes == base.dtype.lanes == 1:
                return base if get_constant_int(stride) == 0 else ramp(base, stride, self.lanes)
        return self.widen_expr(self.analyzer.simplify(index, True), mask, maybe_empty)

    def widen_expr(self, root: Expr, mask: Expr | None, maybe_empty: bool) -> Expr:
        visited: dict[Expr, Expr] = {}

        def visit_cached(expr: Expr) -> Expr:
            if isinstance(expr, Var):
                return self.variables.get(expr, expr)
            if expr not in visited:
                visited[expr] = widen_node(expr)
            return visited[expr]

        def widen_conditional(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
            test = visit_cached(condition)
            if (taken := get_constant_int(test)) is not None:
                return visit_cached(then if taken else otherwise)
            if test.dtype.lanes == 1:
                return if_then_else(test, visit_cached(then), visit_cached(otherwise))
            chosen = self.widen_expr(then, _and_mask(mask, test), True)
            mixed = select(test, chosen, self.widen_expr(otherwise, _and_mask(mask, ~test), True))
            all_true = self.require_all_lanes(condition) if mask is None else None
            return mixed if all_true is None else if_then_else(all_true, visit_cached(then), mixed)

        def widen_node(expr: Expr) -> Expr:
            if isinstance(expr, Load):
                return self.widen_load(expr, mask, maybe_empty)
            if not isinstance(expr, Prim):
                return expr
            if expr.op == "if_then_else":
                return widen_conditional(*expr.args)
            if expr.dtype is BOOL and is_index(expr):
                if not isinstance(known := self.analyzer.simplify(expr, True), Prim):
                    return visit_cached(known)
                expr = known
            args = [visit_cached(arg) for arg in expr.args]
            if expr.op == "checked":
                if mask is not None and (maybe_empty or args[1].dtype.lanes > 1):
                    args[1] = args[1] | ~mask
                return Prim(expr.op, tuple(args), args[0].dtype)
            if expr.op not in (*TYPED_BY_OPERANDS, "cast", "reinterpret", "thread_count"):
                raise Unvectorizable
            if all(arg.dtype.lanes == 1 for arg in args):
                return expr.replace(args=tuple(args))
            wide = tuple(broadcast(arg, self.lanes) for arg in args)
            return Prim(expr.op, wide, expr.dtype.with_lanes(self.lanes))

        return visit_cached(root)


def _shuffle(first: Expr, second: Expr, indices: Sequence[int]) -> Expr:
    return intrinsic("shuffle", first.dtype.with_lanes(len(indices)), first, second, *indices)


def _split_vector(access: Load | Store) -> list[tuple[Load, range]]:
    """Return the parts of a contiguous `access` whose lengths are powers of 2, and their lanes.

    LLVM scalarizes an accumulator of any other length, such as 24, across basic blocks.
    """
    (index,), parts, start = access.indices, [], 0
    lanes = index.dtype.lanes
    if lanes % 4 or not isinstance(index, Prim):
        return [(access.buffer[index], range(lanes))]
    while start < lanes:
        length = 1 << (lanes - start).bit_length() - 1
        part = access.buffer[ramp(index.args[0] + start, 1, length)]
        parts.append((part, range(start, start := start + length)))
    return parts


def _load_in_parts(element: Load) -> Expr:
    result: Expr
    (result, _), *others = _split_vector(element)
    for part, lanes in others:
        padded = _shuffle(part, part, [lane % len(lanes) for lane in range(lanes.start)])
        result = _shuffle(result, padded, range(lanes.stop))
    return result


def _load_and_shuffle(buffer: Buffer, base: Expr, offsets: Sequence[int]) -> Expr:
    """Return the elements at `offsets` from `base`, by two loads within their range."""
    low, high = min(offsets), max(offsets)
    width = min(len(offsets), high - low + 1)
    upper = high - width + 1
    first, second = (buffer[ramp(base + start, 1, width)] for start in (low, upper))
    indices = (i - low if i - low < width else i - upper + width for i in offsets)
    return _shuffle(first, second, list(indices))
