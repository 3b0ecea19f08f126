"""The semantics of Python's operators when an operand may be an IR expression."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tilery.base import BOOL
from tilery.ir import Expr, Prim, as_expr, fold, get_constant_int, if_then_else, walk
from tilery.tensor import Load

_SCALARS = (Expr, int, float, np.number)
_SEQUENCES = (tuple, list)


def to_bool(value: Any) -> Expr:
    return as_expr(value).astype(BOOL)


_EFFECTFUL_OPS = {
    *("call_extern", "call_llvm_intrin", "call_pointer", "inline_asm", "checked"),
    *("atomic_load", "atomic_store", "atomic_add", "atomic_exchange"),
}


def needs_short_circuit(value: Expr) -> bool:
    """Return whether evaluating `value` may access memory out of bounds, or have a side effect."""
    return any(
        item.indices if type(item) is Load else type(item) is Prim and item.op in _EFFECTFUL_OPS
        for item in walk(value, into_symbols=False)
    )


def build_logical(op: str, first: Any, second: Any) -> Expr:
    """Build a run-time "and" or "or", which short-circuits wherever that can be observed."""
    lhs, rhs = to_bool(first), to_bool(second)
    if lhs.dtype is BOOL and rhs.dtype is BOOL and needs_short_circuit(rhs):
        return if_then_else(lhs, *((True, rhs) if op == "or" else (rhs, False)))
    return fold(op, lhs, rhs)


def _negate_value(value: Any) -> Any:
    return ~to_bool(value) if isinstance(value, Expr) else not value


def _make_operator(op: str, python_op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap an operator that `Expr` does not overload, or that Python would reflect."""

    def apply_operator(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, Expr) or isinstance(rhs, Expr):
            if isinstance(lhs, _SCALARS) and isinstance(rhs, _SCALARS):
                return fold(op, lhs, rhs)  # type: ignore[arg-type]
        return python_op(lhs, rhs)

    return apply_operator


def _contains_expression(value: Any) -> bool:
    if isinstance(value, (*_SEQUENCES, set)):
        return any(map(_contains_expression, value))
    return isinstance(value, Expr)


def _combine_conditions(op: str, tests: Iterable[Any]) -> Any:
    """Return the "and" or "or" of `tests`, as a Python bool if it is constant."""
    absorbing, dynamic = op == "or", []
    for test in tests:
        if (constant := get_constant_int(test)) is None:
            dynamic.append(test)
        elif constant == absorbing:
            return absorbing
    combine = functools.partial(build_logical, op)
    return functools.reduce(combine, dynamic) if dynamic else not absorbing


def _compare_equal(lhs: Any, rhs: Any) -> Any:
    """Compare sequences, such as shapes, by value. Python would compare expressions by identity."""
    are_sequences = isinstance(lhs, _SEQUENCES) and isinstance(rhs, _SEQUENCES)
    if not are_sequences or not _contains_expression((lhs, rhs)):
        return lhs == rhs
    tests = (a is b or _equal(a, b) for a, b in zip(lhs, rhs))
    return len(lhs) == len(rhs) and _combine_conditions("and", tests)


def _compare_unequal(lhs: Any, rhs: Any) -> Any:
    return _negate_value(_compare_equal(lhs, rhs)) if isinstance(lhs, _SEQUENCES) else lhs != rhs


def _is_in(item: Any, items: Any) -> Any:
    if isinstance(items, range) and isinstance(item, Expr) and item.dtype.is_integer and items:
        lower, upper = sorted((items[0], items[-1]))
        index = item.astype("int64")
        return (index >= lower) & (index <= upper) & ((index - lower) % abs(items.step)).equal(0)
    if isinstance(items, (*_SEQUENCES, set)) and _contains_expression((item, items)):
        return _combine_conditions("or", (item is other or _equal(item, other) for other in items))
    return item in items


_equal = _make_operator("eq", _compare_equal)

BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _make_operator("pow", operator.pow),
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: _equal,
    ast.NotEq: _make_operator("ne", _compare_unequal),
    ast.Lt: _make_operator("lt", operator.lt),
    ast.LtE: _make_operator("le", operator.le),
    ast.Gt: _make_operator("gt", operator.gt),
    ast.GtE: _make_operator("ge", operator.ge),
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: _is_in,
    ast.NotIn: lambda item, items: _negate_value(_is_in(item, items)),
}
UNARY: dict[type, Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: _negate_value,
}
