"""Canonical forms of size expressions, whose variables are never negative."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from tilery.arith.analyzer import Analyzer
from tilery.base import INT64, IRError
from tilery.ir import (
    Const,
    Expr,
    ExprLike,
    Node,
    Prim,
    SizeFunction,
    Var,
    as_expr,
    compute_fingerprint,
    const,
    find,
    get_constant_int,
    is_size_call,
    structural_equal,
    substitute,
    walk,
)
from tilery.ir.expr import TYPED_BY_OPERANDS

#: The maximum node count of the tree form of a nonlinear subexpression before it is outlined.
MAX_INLINE_NODES = 64
#: The same limit for a polynomial. It is higher, since outlining one loses its divisibility.
MAX_POLYNOMIAL_NODES = 3 * MAX_INLINE_NODES
_POLYNOMIAL_OPS = ("add", "sub", "mul", "neg")
_PURE_OPS = frozenset((*TYPED_BY_OPERANDS, "cast", "reinterpret", "call_size"))


def simplify_size(size: ExprLike) -> Expr:
    """Return the canonical form of `size`, with large subexpressions outlined."""
    if isinstance(size, (Var, Const)) and size.dtype is INT64:
        return size
    return _canonicalize_size(size) if isinstance(size, Expr) else const(int(size))


@functools.lru_cache(1024)
def _canonicalize_size(size: Expr) -> Expr:
    """Return the same node if `size` is canonical, so that the next lookup is a cache hit."""
    result = Analyzer(sizes=True).simplify(size)
    if (outlined := _outline_subexpressions(result)) is not result:
        result = Analyzer(sizes=True).simplify(outlined)
    return size if structural_equal(result, size) else result


def _outline_subexpressions(size: Expr) -> Expr:
    """Replace the subexpressions that exceed their node limit with calls, bottom-up."""
    visited: dict[Expr, tuple[Expr, int]] = {}

    def visit(expr: Expr) -> tuple[Expr, int]:
        if type(expr) is not Prim:
            return expr, 1
        if expr not in visited:
            args, counts = zip(*map(visit, expr.args)) if expr.args else ((), ())
            result = expr if args == expr.args else Prim(expr.op, args, expr.dtype)
            is_plain_call = is_size_call(expr) and max(counts) == 1
            node_count = 1 if is_plain_call else 1 + sum(counts)
            limit = MAX_POLYNOMIAL_NODES if expr.op in _POLYNOMIAL_OPS else MAX_INLINE_NODES
            if node_count > limit and expr.dtype is INT64 and all(map(_is_pure, walk(result))):
                variables = find(result, Var)
                result, node_count = define_size_function(variables, result)(*variables), 1
            visited[expr] = result, node_count
        return visited[expr]

    return visit(size)[0]


def _is_pure(item: Node) -> bool:
    if isinstance(item, Prim):
        return item.op in _PURE_OPS and item.dtype.lanes == 1
    return isinstance(item, Var | Const | SizeFunction)


def define_size_function(params: Sequence[Var], body: ExprLike) -> SizeFunction:
    """Create the function that maps the sizes `params` to `body`, a pure int64 expression."""
    if not isinstance(params, Sequence) or not all(isinstance(param, Var) for param in params):
        raise IRError("The parameters of a size function must be a sequence of variables.")
    body = as_expr(body)
    renamed = {param: Var(f"p{index}", param.dtype) for index, param in enumerate(params)}
    if len(renamed) < len(params) or any(var not in renamed for var in find(body, Var)):
        raise IRError("A size function must list each variable of its body once as a parameter.")
    if body.dtype is not INT64 or not all(map(_is_pure, walk(body))):
        raise IRError("The body of a size function must be an int64 expression without effects.")
    formals, body = tuple(renamed.values()), substitute(body, renamed)
    analyzer = Analyzer(sizes=True)
    low, high = analyzer.bounds(body)
    if low < 0 and analyzer.can_prove(body >= 0):
        low = 0
    return SizeFunction(compute_fingerprint((formals, body)), formals, body, (low, high))


def is_same_size(a: ExprLike, b: ExprLike) -> bool:
    """Return whether two sizes are provably equal."""
    if a is b:
        return True
    if (x := get_constant_int(a)) is not None and (y := get_constant_int(b)) is not None:
        return x == y
    if isinstance(a, Var | Const) and isinstance(b, Var | Const):
        return False
    if Analyzer(sizes=True).can_prove_equal(a, b):
        return True
    if not any(isinstance(item, SizeFunction) for item in walk((a, b), into_symbols=False)):
        return False
    # One operand may contain a subexpression that was outlined from the other.
    return Analyzer(sizes=True).can_prove_equal(simplify_size(a), simplify_size(b))


def is_same_shape(a: Sequence[ExprLike], b: Sequence[ExprLike]) -> bool:
    return len(a) == len(b) and all(map(is_same_size, a, b))


def product(sizes: Iterable[ExprLike]) -> Expr:
    """Return the canonical product of `sizes`."""
    return _multiply_sizes(get_shape_key(sizes))


def get_shape_key(sizes: Iterable[ExprLike]) -> tuple[ExprLike, ...]:
    """Return `sizes` with int64 constants as integers, which compare by value and not identity."""
    return tuple([x.value if type(x) is Const and x.dtype is INT64 else x for x in sizes])


@functools.lru_cache(1024)
def _multiply_sizes(sizes: tuple[ExprLike, ...]) -> Expr:
    return simplify_size(math.prod(sizes, start=const(1)))
