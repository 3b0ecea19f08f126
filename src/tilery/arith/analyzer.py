"""Simplification and range analysis of index expressions, through their canonical form."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from tilery.arith import polynomial as poly
from tilery.arith.atoms import Atom, AtomTable, Interval
from tilery.arith.division import divide, recombine
from tilery.arith.polynomial import Monomial, Poly
from tilery.base import BOOL, INT32, INT64
from tilery.ir import (
    Const,
    Expr,
    ExprLike,
    Node,
    Prim,
    SizeFunction,
    Var,
    const,
    expand_size_call,
    fold,
    get_constant_int,
    is_size_call,
    substitute,
    walk,
)
from tilery.ir.equality import ValueNumbering
from tilery.ir.expr import COMPARISONS
from tilery.ir.sizes import get_size_function

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_POLYNOMIAL_OPS = ("add", "sub", "mul", "neg", "floordiv", "floormod", "div", "mod", "min", "max")
_INDEX_OPS = frozenset((*_POLYNOMIAL_OPS, *COMPARISONS, "select", "cast", "call_size"))
_INDEX_TYPES = (INT64, INT32, BOOL)
_MAX_CHAIN_TERMS = 16


class Analyzer:
    """Analyzes sizes and indices: integers that neither overflow nor divide by zero.

    With `sizes`, an unbound variable is assumed to be a size, and so non-negative.
    """

    def __init__(self, sizes: bool = False) -> None:
        self._sizes = sizes
        self._atoms, self._numbering = AtomTable(), ValueNumbering()
        self._polys: dict[Expr, Poly] = {}
        #: Caches the expression of each atom and partial sum, so that results share subtrees.
        self._expressions: dict[Hashable, Expr] = {}
        self._values: dict[Expr, Poly] = {}
        self._version = 0

    def bind(self, var: Var, lower: ExprLike | None, upper: ExprLike | None = None) -> None:
        """Record inclusive bounds of `var`. None stands for an unknown bound."""
        low, high = (None if bound is None else self._to_poly(bound) for bound in (lower, upper))
        self._set_bounds(var, low, high)

    def _set_bounds(self, var: Var, low: Poly | None, high: Poly | None) -> None:
        if self._values.pop(var, None) is not None or var in self._atoms.ids:
            self._invalidate_caches()
        self._atoms.set_bounds(self._intern_leaf(var), low, high)

    def bind_range(self, var: Var, extent: ExprLike, start: ExprLike = 0) -> None:
        if type(start) is int and isinstance(extent, Expr) and extent.dtype is INT64:
            last = poly.add_int(self._to_poly(extent), start - 1)  # This builds no expression.
            self._set_bounds(var, poly.from_int(start), last)
        else:
            self.bind(var, start, start + extent - 1)

    def define(self, var: Var, value: ExprLike) -> None:
        """Record that `var` equals `value`, which replaces it in simplified expressions."""
        self._values[var] = self._to_poly(value)
        self._invalidate_caches()

    def _invalidate_caches(self) -> None:
        self._polys.clear()
        self._expressions.clear()
        self._version += 1

    @contextmanager
    def assume_condition(self, condition: Expr, holds: bool = True) -> Iterator[None]:
        """Assume, within a `with` statement, that `condition` has the value `holds`."""
        facts, forms, version = self._atoms.facts, self._polys, self._version
        self._atoms.facts, self._polys = facts + self._as_facts(condition, holds)[0], {}
        try:
            yield
        finally:
            self._atoms.facts, self._polys = facts, forms if version == self._version else {}

    def simplify(self, value: ExprLike, truncating: bool = False) -> Expr:
        """Return an integer as a canonical int64 expression, or a condition partially evaluated.

        With `truncating`, divisions of non-negative operands become the cheaper "div" and "mod".
        """
        if isinstance(value, Expr) and value.dtype is BOOL:
            return self._simplify_condition(value, truncating)
        return self._to_expr(self._to_poly(value), truncating)

    def bounds(self, value: ExprLike) -> Interval:
        """Return the inclusive bounds of `value`, as integers or infinities."""
        return self._atoms.get_interval(self._to_poly(value))

    def can_prove(self, condition: Expr) -> bool:
        """Return whether `condition` provably holds."""
        return get_constant_int(self.simplify(condition)) == 1

    def can_prove_equal(self, a: ExprLike, b: ExprLike) -> bool:
        return a is b or not self._subtract(a, b)

    def _subtract(self, a: ExprLike, b: ExprLike) -> Poly:
        return recombine(self._atoms, poly.add(self._to_poly(a), self._to_poly(b), -1))

    def can_prove_unequal(self, a: ExprLike, b: ExprLike) -> bool:
        """Return whether `a` is provably less than `b`, or provably greater."""
        x, y = self._to_poly(a), self._to_poly(b)
        return self._atoms.is_less(x, y) or self._atoms.is_less(y, x)

    def divisible(self, value: ExprLike, by: ExprLike) -> bool:
        """Return whether `value` is provably a multiple of `by`."""
        return not divide(self._atoms, self._to_poly(value), self._to_poly(by))[1]

    def match_linear(self, value: ExprLike, var: Var) -> tuple[Expr, Expr] | None:
        """Return (stride, base), both free of `var`, such that `value` is stride·var + base."""
        stride, base = poly.split_by(self._to_poly(value), ((self._intern_leaf(var),), 1))
        if self._depends_on(stride, var) or self._depends_on(base, var):
            return None
        return self._to_expr(stride, False), self._to_expr(base, False)

    def widen_index(self, index: Expr) -> Expr:
        """Convert index arithmetic, or a comparison of it, to int64 where no value changes."""

        @functools.cache
        def widen_node(expr: Expr) -> Expr:
            if is_size_call(expr):
                return expr
            if isinstance(expr, Prim) and expr.dtype.is_integer and expr.op == "cast":
                if (source := expr.args[0]).dtype.is_integer:
                    if not self._may_wrap(expr, [self._to_poly(widen_node(source))]):
                        return widen_node(source)
            elif isinstance(expr, Prim) and (expr.dtype.is_integer or expr.op in COMPARISONS):
                args = [widen_node(arg) for arg in expr.args]
                if not self._may_wrap(expr, map(self._to_poly, args)):
                    return fold(expr.op, *args)
            return expr.astype(INT64) if expr.dtype.is_integer else expr

        if is_index(index):
            return widen_node(index)
        return index.astype(INT64) if index.dtype.is_integer else index

    def _may_wrap(self, value: Prim, operands: Iterable[Poly]) -> bool:
        """Return whether a 32-bit multiply or cast has an unbounded operand, as a hash does."""
        if value.dtype.bits != 32 or value.op not in ("mul", "cast"):
            return False
        return any(self._atoms.get_interval(operand)[0] == -math.inf for operand in operands)

    def _depends_on(self, p: Poly, var: Var) -> bool:
        pending, visited = [p], set[int]()
        while pending:
            atom_ids = {atom_id for monomial in pending.pop() for atom_id in monomial} - visited
            visited |= atom_ids
            for atom in map(self._atoms.entries.__getitem__, atom_ids):
                leaf = atom.leaf
                if leaf is var or (leaf is not None and var in walk(leaf, into_symbols=False)):
                    return True
                pending += atom.operands
        return False

    def _intern_leaf(self, leaf: Expr) -> int:
        key = leaf if type(leaf) is Var else self._numbering.get_label(leaf)
        if key in self._atoms.ids:
            return self._atoms.ids[key]
        is_nonnegative = leaf.dtype.kind != "int" or (self._sizes and isinstance(leaf, Var))
        atom = Atom("leaf", leaf=leaf, lower={} if is_nonnegative else None)
        return self._atoms.add_atom(key, atom)

    def _to_poly(self, value: ExprLike) -> Poly:
        if type(value) is Const:
            return poly.from_int(int(value.value))
        if not isinstance(value, Expr):
            return poly.from_int(int(value))
        form = self._polys.get(value)
        if form is None:
            form = self._convert_prim(value) if type(value) is Prim else self._values.get(value)
            if form is None or poly.is_too_large(form):
                form = {(self._intern_leaf(self._inline_definitions(value)),): 1}
            self._polys[value] = form
        return form

    def _inline_definitions(self, leaf: Expr) -> Expr:
        """Return `leaf` with each defined variable replaced by its value."""
        if not self._values or leaf.is_symbol:
            return leaf
        symbols = [item for item in walk(leaf, into_symbols=False) if item.is_symbol]
        values: dict[Node, Node] = {symbol: symbol for symbol in symbols}
        for var in (x for x in symbols if isinstance(x, Var) and x in self._values):
            values[var] = self.simplify(var).astype(var.dtype)
        return substitute(leaf, values)

    def _convert_prim(self, value: Prim) -> Poly | None:
        op, atoms = value.op, self._atoms
        if value.dtype.kind != "int" or value.dtype.bits < 32:
            return None
        if op == "cast" and value.args[0].dtype is BOOL:
            return self._convert_rounding(value.args[0])
        if op == "cast":
            source = value.args[0].dtype
            widens = source.kind == "int" and source.bits <= value.dtype.bits
            return self._to_poly(value.args[0]) if widens else None
        if op in ("select", "if_then_else"):
            taken = get_constant_int(self._simplify_condition(value.args[0], False))
            return None if taken is None else self._to_poly(value.args[1 if taken else 2])
        if op == "call_size":
            return self._convert_size_call(value)
        if op not in _POLYNOMIAL_OPS:
            return None
        if op == "neg":
            return poly.add({}, self._to_poly(value.args[0]), -1)
        a, b = self._to_poly(value.args[0]), self._to_poly(value.args[1])
        if op in ("add", "sub"):
            return recombine(atoms, poly.add(a, b, 1 if op == "add" else -1))
        if op == "mul":
            return None if self._may_wrap(value, (a, b)) else poly.multiply(a, b)
        if op in ("min", "max"):
            return self._convert_extremum(op, a, b)
        if op in ("div", "mod") and not (atoms.is_nonnegative(a) and atoms.is_nonnegative(b)):
            return None
        return divide(atoms, a, b)[op.endswith("mod")]

    def _convert_extremum(self, op: str, a: Poly, b: Poly) -> Poly:
        """Return the polynomial of min(a, b) or max(a, b), without dominated operands."""
        atoms, sign = self._atoms, 1 if op == "max" else -1

        def dominates(p: Poly, q: Poly) -> bool:
            return atoms.is_nonnegative(poly.add(p, q, -1) if sign > 0 else poly.add(q, p, -1))

        for p, q in ((b, a), (a, b))[::sign]:
            if dominates(p, q):
                return p
        for nested, other in ((a, b), (b, a)):  # max(max(n - 2, 0) - 2, 0) is max(n - 4, 0).
            offset = nested.get((), 0)
            if operands := atoms.match_atom(poly.add_int(nested, -offset), op):
                for remaining, dropped in (operands, operands[::-1]):
                    if dominates(other, poly.add_int(dropped, offset)):
                        return self._convert_extremum(op, poly.add_int(remaining, offset), other)
        return atoms.make_atom(op, *sorted((a, b), key=poly.to_key, reverse=True))

    def _convert_rounding(self, test: Expr) -> Poly | None:
        """Return the polynomial of `a % b != 0`, the correction term of an exact `ceildiv`."""
        match test:
            case Prim("ne", (Prim("floormod", (dividend, divisor), dtype), Const(0))):
                if dtype is INT32 or (dtype is INT64 and self.bounds(dividend)[0] >= 0):
                    a, b = self._to_poly(dividend), self._to_poly(divisor)
                    if self._atoms.get_interval(b)[0] > 0:
                        ceiling = divide(self._atoms, poly.add_int(poly.add(a, b), -1), b)[0]
                        return poly.add(ceiling, divide(self._atoms, a, b)[0], -1)
        return None

    def _convert_size_call(self, call: Prim) -> Poly:
        """Evaluate a call whose arguments are constant. Any other call is a bounded leaf."""
        function, args = (get_size_function(call), [self._to_poly(arg) for arg in call.args[1:]])
        is_integer = all(param.dtype.kind == "int" for param in function.params)
        values = [value for arg in args if (value := poly.to_int(arg)) is not None]
        if args and is_integer and len(values) == len(args):
            result = expand_size_call(function(*values), _get_call_cache(*values), self.simplify)
            return self._to_poly(result)
        atom_id = self._intern_leaf(self._inline_definitions(call))
        is_bounded = is_integer and all(self._atoms.get_interval(arg)[0] >= 0 for arg in args)
        bounds = [
            poly.from_int(int(bound)) if is_bounded and math.isfinite(bound) else None
            for bound in function.bounds
        ]
        if bounds != [self._atoms.entries[atom_id].lower, self._atoms.entries[atom_id].upper]:
            self._atoms.set_bounds(atom_id, *bounds)
        return {(atom_id,): 1}

    def _as_facts(self, condition: Expr, holds: bool) -> tuple[list[Poly], bool]:
        """Return polynomials that are non-negative if `condition` has the value `holds`.

        The second result says whether the converse is also true.
        """
        if not isinstance(condition, Prim) or condition.dtype is not BOOL:
            return [], False
        op, args = condition.op, condition.args
        if op == "not":
            return self._as_facts(args[0], not holds)
        if op == ("and" if holds else "or"):
            (lhs, is_lhs_exact), (rhs, is_rhs_exact) = (self._as_facts(arg, holds) for arg in args)
            return lhs + rhs, is_lhs_exact and is_rhs_exact
        if op not in COMPARISONS or args[0].dtype.kind != "int":
            return [], False
        op = op if holds else _NEGATED[op]
        difference = self._subtract(*args)
        negated = poly.add({}, difference, -1)
        if op in ("eq", "ne"):
            return ([difference, negated], True) if op == "eq" else ([], False)
        return [poly.add_int(difference if op[0] == "g" else negated, -(op[1] == "t"))], True

    def _simplify_condition(self, value: Expr, truncating: bool) -> Expr:
        if not isinstance(value, Prim):
            return self._inline_definitions(value)
        if value.op in ("and", "or", "not"):
            args = [self._simplify_condition(arg, truncating) for arg in value.args]
            absorbing = int(value.op == "or")
            if value.op != "not" and absorbing in map(get_constant_int, args):
                return const(absorbing, BOOL)
            return fold(value.op, *args)
        if value.op not in COMPARISONS or value.args[0].dtype.kind != "int":
            return self._inline_definitions(value)
        for holds in (True, False):
            facts, is_exact = self._as_facts(value, holds)
            if is_exact and all(map(self._atoms.is_nonnegative, facts)):
                return const(holds, BOOL)
        if value.op in ("eq", "ne") and self.can_prove_unequal(*value.args):
            return const(value.op == "ne", BOOL)
        return fold(value.op, *(self._to_expr(self._to_poly(x), truncating) for x in value.args))

    def _to_expr(self, p: Poly, truncating: bool) -> Expr:
        """Return `p` as a sum with older atoms first, so that loop invariants form one subtree."""
        if len(p) > _MAX_CHAIN_TERMS:  # A balanced tree bounds the recursion depth of passes.
            terms = sorted(p.items())
            halves = terms[: len(p) // 2], terms[len(p) // 2 :]
            return Prim("add", tuple(self._to_expr(dict(h), truncating) for h in halves), INT64)
        result: Expr | None = None
        for monomial in sorted(p, key=lambda monomial: (not monomial, monomial[::-1])):
            key = result, monomial, p[monomial], truncating
            if key not in self._expressions:
                self._expressions[key] = self._add_term(*key)
            result = self._expressions[key]
        return const(0) if result is None else result

    def _add_term(
        self, prefix: Expr | None, monomial: Monomial, coeff: int, truncating: bool
    ) -> Expr:
        """Return `prefix + coefficient * monomial`, or the term alone if `prefix` is None."""
        scale = coeff if prefix is None else abs(coeff)
        term: Expr | None = None
        for atom_id in monomial:
            factor = self._atom_to_expr(atom_id, truncating)
            term = factor if term is None else Prim("mul", (term, factor), INT64)
        if term is None:
            term = const(scale)
        elif scale != 1:
            term = Prim("mul", (term, const(scale)), INT64)
        op = "add" if coeff > 0 else "sub"
        return term if prefix is None else Prim(op, (prefix, term), INT64)

    def _atom_to_expr(self, atom_id: int, truncating: bool) -> Expr:
        atom = self._atoms.entries[atom_id]
        if atom.leaf is not None:
            return atom.leaf.astype(INT64)
        if (atom_id, truncating) not in self._expressions:
            op = atom.op
            if truncating and all(self._atoms.get_interval(p)[0] >= 0 for p in atom.operands):
                op = op.removeprefix("floor")
            operands = tuple(self._to_expr(p, truncating) for p in atom.operands)
            self._expressions[atom_id, truncating] = Prim(op, operands, INT64)
        return self._expressions[atom_id, truncating]


@functools.lru_cache(16)
def _get_call_cache(*args: int) -> dict[Hashable, Expr]:
    """Return the memoized expansions of size calls with the arguments `args`.

    Size estimates and specialization evaluate every size of a model at the same arguments.
    """
    return {}


def is_index(value: Expr) -> bool:
    """Return whether `value` is integer arithmetic or logic on variables and small constants.

    Such a value reads no memory, so it may be moved, and is assumed not to overflow.
    """
    return all(map(_is_index_node, walk(value, into_symbols=False)))


def _is_index_node(node: Node) -> bool:
    if type(node) is Prim:
        is_logic = node.dtype is BOOL and node.op in ("and", "or", "not")
        return is_logic or (node.op in _INDEX_OPS and node.dtype in _INDEX_TYPES)
    if type(node) is Const:
        return node.dtype in _INDEX_TYPES and abs(node.value) < 1 << 30
    return node.dtype in _INDEX_TYPES if type(node) is Var else type(node) is SizeFunction
