"""Dependence analysis: proving that the iterations of a loop are independent.

Two accesses overlap where the differences of their indices are all zero. Each such equation is
delinearized, like the digits of a mixed-radix number, until it implies that both accesses are in
the same iteration. Distinct buffers are assumed not to alias.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tilery.arith import Analyzer
from tilery.base import INT64
from tilery.ir import (
    Const,
    Expr,
    Node,
    Prim,
    Var,
    ceildiv,
    const,
    find,
    get_constant_int,
    structural_equal,
    substitute,
)
from tilery.tensor.access import (
    Access,
    bind_loops,
    collect_accesses,
    has_early_exit,
    has_effects,
    make_size_analyzer,
    match_reduction,
    uses,
)
from tilery.tensor.buffer import Buffer, Load
from tilery.tensor.stmt import Alloc, Body, For, Store

#: A coefficient and its symbolic factors.
type _Term = tuple[int, tuple[Expr, ...]]


def find_carried_dependence(
    loop: For, outer: Sequence[For] = (), reductions: bool = False
) -> str | None:
    """Describe a dependence that prevents running `loop` in parallel, or return None.

    `outer` are the enclosing loops. `reductions` permits those that a vectorized loop may
    contain.
    """
    if reason := find_unknown_effects(loop.body):
        return reason
    all_accesses = collect_accesses((loop,))
    allocated = (alloc.buffer for alloc in find(loop.body, Alloc))
    private = {buffer for buffer in allocated if buffer.scope not in ("static", "worker")}
    for buffer in dict.fromkeys(access.buffer for access in all_accesses if access.is_write):
        group = [access for access in all_accesses if access.buffer is buffer]
        if buffer in private or (reductions and _is_reduction(group)):
            continue
        if 0 in map(get_constant_int, buffer.strides or ()):
            return f"the strides of {buffer.name!r} may map two elements to one address"
        if pair := find_conflict(all_accesses, buffer, loop.var, outer):
            verb = "write" if all(access.is_write for access in pair) else "read"
            return f"an iteration may {verb} a part of {buffer.name!r} that another writes"
    return None


def find_unknown_effects(body: Body) -> str | None:
    """Describe an effect of `body` that its accesses do not capture, or return None."""
    if has_effects(body):
        return "it uses addresses or calls, whose effects are unknown"
    return "it may exit early" if any(map(has_early_exit, body)) else None


def find_conflict(
    all_accesses: Sequence[Access], buffer: Buffer, var: Var, outer: Sequence[For] = ()
) -> tuple[Access, Access] | None:
    """Return two accesses of `buffer`, not both reads, that may overlap when `var` differs."""
    written = list(dict.fromkeys(access.buffer for access in all_accesses if access.is_write))
    group = _deduplicate([_widen_access(a, written) for a in all_accesses if a.buffer is buffer])
    group, digits = _split_fused(group, var, outer)
    for index, a in enumerate(group):
        for b in group[index:]:
            if (a.is_write or b.is_write) and any(may_overlap(a, b, x, outer) for x in digits):
                return a, b
    return None


def _split_fused(
    group: list[Access], var: Var, outer: Sequence[For]
) -> tuple[list[Access], list[Var]]:
    """Split the loop of `var` back into the loops that it was fused from, if any.

    Proofs about those are much faster than proofs about quotients and remainders.
    """
    fused = next((loop for a in group for loop in a.loops if loop.var is var), None)
    if fused is None or get_constant_int(fused.start) != 0 or var.dtype is not INT64:
        return group, [var]
    expressions = [(a.indices, a.conditions) for a in group]
    divisions = [x for x in find(expressions, Prim) if x.op in ("floordiv", "floormod")]
    divisions = [x for x in divisions if x.args[0] is var]
    size, extent = next((x.args[1] for x in divisions if x.op == "floormod"), var), fused.extent
    if isinstance(extent, Prim) and extent.op == "mul" and structural_equal(extent.args[1], size):
        count = extent.args[0]
    elif get_constant_int(size, 0) > 1 and get_constant_int(extent) is not None:
        count = ceildiv(extent, size)
    else:
        return group, [var]
    if not bind_loops(make_size_analyzer([group[0].buffer]), outer).can_prove(size >= 0):
        return group, [var]
    high, low = Var(var.name), Var(var.name)
    values: dict[Node, Node] = {buffer: buffer for buffer in find(expressions, Buffer)}
    values[var] = high * size + low
    for prim in divisions:
        if structural_equal(prim.args[1], size):
            values[prim] = high if prim.op == "floordiv" else low

    def split_access(access: Access) -> Access:
        loops: list[For] = []
        for loop in access.loops:
            split_loops = [For(high, loop.start, count, ()), For(low, loop.start, size, ())]
            loops += split_loops if loop.var is var else [substitute(loop.replace(body=()), values)]
        indices, conditions = substitute((access.indices, access.conditions), values)
        return replace(access, indices=indices, loops=tuple(loops), conditions=conditions)

    group, digits = _split_fused(list(map(split_access, group)), high, outer)
    return group, [*digits, low]


def _is_reduction(group: list[Access]) -> bool:
    """Return whether all accesses are updates of one element with one reduce_op."""
    updates = [a.stmt for a in group if isinstance(a.stmt, Store) and a.stmt.buffer is a.buffer]
    reduce_ops = {(match_reduction(update) or [None])[0] for update in updates}
    return (
        len(updates) == len(group)
        and len(reduce_ops) == 1
        and None not in reduce_ops
        and not any(uses(a.indices, [loop.var for loop in a.loops]) for a in group)
        and not any(find(a.indices, Load) for a in group)
        and all(structural_equal(a.indices, group[0].indices) for a in group)
    )


def _widen_access(access: Access, written: list[Buffer]) -> Access:
    """Overapproximate `access`: an index that loads from `written` may have any value."""
    bounds = [(x.start, x.extent) for x in access.loops]
    if not uses((access.indices, access.conditions, bounds), written):
        return access
    loops = [x for x in access.loops if not uses((x.start, x.extent), written)]
    unknown = [*written, *(x.var for x in access.loops if x not in loops)]
    indices = list(access.indices)
    for axis, size in enumerate(access.buffer.shape):
        if uses(indices[axis], unknown):
            loops.append(For(Var("any"), const(0), size, ()))
            indices[axis] = loops[-1].var
    conditions = tuple(c for c in access.conditions if not uses(c, unknown))
    return replace(access, indices=tuple(indices), loops=tuple(loops), conditions=conditions)


def _deduplicate(group: list[Access]) -> list[Access]:
    """Keep one of each set of accesses to the same elements, preferring a write."""
    result: list[Access] = []
    for access in sorted(group, key=lambda a: not a.is_write):
        if not any(
            [x.var for x in access.loops] == [x.var for x in other.loops]
            and structural_equal(access.indices, other.indices)
            and structural_equal(access.conditions[: len(other.conditions)], other.conditions)
            for other in result
        ):
            result.append(access)
    return result


def may_overlap(a: Access, b: Access, var: Var | None = None, outer: Sequence[For] = ()) -> bool:
    """Return whether `a` and `b` may access one element while their loop variable `var` differs.

    Each access ranges independently over its `loops`; the variables of `outer` are fixed. Without
    `var`, return whether they may access one element at all.
    """
    b_vars = {header.var: Var(header.var.name, header.var.dtype) for header in b.loops}
    buffers = {buffer: buffer for buffer in find((b.indices, b.conditions), Buffer)}
    headers = tuple(header.replace(body=()) for header in b.loops)
    loops, indices, conditions = substitute((headers, b.indices, b.conditions), buffers | b_vars)
    analyzer = bind_loops(make_size_analyzer([a.buffer]), [*outer, *a.loops, *loops])
    with ExitStack() as stack:
        for condition in (*a.conditions, *conditions):
            stack.enter_context(analyzer.assume_condition(condition))
        differences = [x.astype("int64") - y.astype("int64") for x, y in zip(a.indices, indices)]
        solver = _Solver(analyzer, set(b_vars.values()))
        distance = var - b_vars[var] if var is not None and var in b_vars else None
        zeros = []
        for zero in solver.derive_zeros(differences):
            if distance is not None and solver.is_multiple(zero, distance):
                return False
            zeros.append(zero)
        if any(analyzer.can_prove_unequal(zero, 0) for zero in zeros):
            return False
        if var is None or distance is None:
            return True
        zeros = [zero for zero in zeros if uses(zero, b_vars.values())]
        loop = next(header for header in a.loops if header.var is var)
        for lower, upper in ((var + 1, loop.start + loop.extent - 1), (loop.start, var - 1)):
            analyzer.bind(b_vars[var], lower, upper)
            if not any(analyzer.can_prove_unequal(zero, 0) for zero in zeros):
                return True
    return False


class _Solver:
    """Derives equations from expressions that are zero. `b_vars` belong to the second access."""

    def __init__(self, analyzer: Analyzer, b_vars: set[Var]) -> None:
        self.analyzer, self.b_vars = analyzer, b_vars

    def is_multiple(self, value: Expr, divisor: Expr) -> bool:
        terms = _collect_terms(value)
        return len(terms) == 2 and any(
            self.analyzer.can_prove_equal(value, divisor * n) for n, _ in terms
        )

    def derive_zeros(self, zeros: list[Expr]) -> Iterator[Expr]:
        """Yield `zeros`, and the expressions that are zero if they are."""
        pending = list(zeros)
        known: list[Expr] = []
        remainders: list[tuple[Prim, Prim]] = []
        while pending:
            known.append(zero := self.analyzer.simplify(pending.pop()))
            yield zero
            terms = _collect_terms(zero)
            if digits := self._split_digits(terms):
                pending += digits
            elif pair := self._match_equal_remainders(terms):
                remainders.append(pair)
            # Integers with equal remainders and equal quotients are equal.
            for x, y in [] if pending else list(remainders):
                if self._is_implied(x.args[0] // x.args[1] - y.args[0] // y.args[1], known):
                    remainders.remove((x, y))
                    pending.append(x.args[0] - y.args[0])

    def _is_implied(self, value: Expr, zeros: list[Expr]) -> bool:
        """Return whether `value` is zero if all `zeros` are."""
        value, equal = self.analyzer.simplify(value), self.analyzer.can_prove_equal
        if get_constant_int(value) == 0 or any(equal(value, z) or equal(value, -z) for z in zeros):
            return True
        digits = self._split_digits(_collect_terms(value))
        return bool(digits) and all(self._is_implied(digit, zeros) for digit in digits)

    def _match_equal_remainders(self, terms: list[_Term]) -> tuple[Prim, Prim] | None:
        """Return (x, y) if `terms` state x = y for two remainders with one divisor."""
        if len(terms) != 2 or terms[0][0] != -terms[1][0] or any(len(f) != 1 for _, f in terms):
            return None
        x, y = (factors[0] for _, factors in terms)
        if isinstance(x, Prim) and isinstance(y, Prim) and x.op == y.op == "floormod":
            return (x, y) if structural_equal(x.args[1], y.args[1]) else None
        return None

    def _split_digits(self, terms: list[_Term]) -> list[Expr]:
        """Return [high, low] if `terms` sum to base·high + low with |low| < base."""
        bases: list[_Term] = []
        for coefficient, factors in terms:
            if uses(factors, self.b_vars):
                base = abs(coefficient), tuple(f for f in factors if not uses(f, self.b_vars))
                if base != (1, ()) and base not in bases:
                    bases.append(base)
        for coefficient, factors in sorted(bases, key=lambda b: (len(b[1]), b[0]), reverse=True):
            high: list[_Term] = []
            low: list[_Term] = []
            for n, others in terms:
                rest = _divide_by(others, factors)
                if n % coefficient or rest is None:
                    low.append((n, others))
                else:
                    high.append((n // coefficient, rest))
            size, prove = _sum_terms([(coefficient, factors)]), self.analyzer.can_prove
            a_low = _sum_terms([term for term in low if not uses(term[1], self.b_vars)])
            b_low = a_low - _sum_terms(low)
            if (prove(a_low - b_low < size) and prove(b_low - a_low < size)) or all(
                prove((side >= 0) & (side < size)) for side in (a_low, b_low)
            ):
                return [_sum_terms(high), _sum_terms(low)]
        return []


def _divide_by(factors: tuple[Expr, ...], divisor: tuple[Expr, ...]) -> tuple[Expr, ...] | None:
    rest = list(factors)
    for factor in divisor:
        equal = next((other for other in rest if structural_equal(other, factor)), None)
        if equal is None:
            return None
        rest.remove(equal)
    return tuple(rest)


def _collect_terms(value: Expr, sign: int = 1) -> list[_Term]:
    if isinstance(value, Const):
        return [(sign * int(value.value), ())] if value.value else []
    if isinstance(value, Prim) and value.dtype == "int64":
        if value.op in ("add", "sub"):
            rhs_sign = -sign if value.op == "sub" else sign
            return _collect_terms(value.args[0], sign) + _collect_terms(value.args[1], rhs_sign)
        if value.op == "mul":
            lhs, rhs = _collect_terms(value.args[0], sign), _collect_terms(value.args[1])
            return [(m * n, x + y) for m, x in lhs for n, y in rhs]
    return [(sign, (value,))]


def _sum_terms(terms: Sequence[_Term]) -> Expr:
    return sum((math.prod(factors, start=const(n)) for n, factors in terms), const(0))
