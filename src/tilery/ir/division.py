"""Ceiling division, in terms of the primitive operations."""

from __future__ import annotations

from tilery.base import INT64
from tilery.ir.expr import Expr, ExprLike, Prim, as_expr, const, fold, get_constant_int
from tilery.ir.traverse import walk


def ceildiv(a: ExprLike, b: ExprLike) -> Expr:
    """Return `a / b` rounded up. Int64 operands without loads are assumed to be sizes."""
    operands = [x for x in (a, b) if isinstance(x, Expr)]
    dividend, divisor = map(get_constant_int, (a, b))
    if dividend is not None and divisor and all(x.dtype is INT64 for x in operands):
        return const(-(-dividend // divisor))
    result = (as_expr(a, operands[0].dtype if operands else None) + (b - 1)) // b
    nodes = walk(operands, into_symbols=False)
    is_size = result.dtype is INT64 and all(type(x) is Prim or not x.child_fields for x in nodes)
    if result.dtype.is_float or (is_size and 0 <= (divisor or 0) < 1 << 62):
        return result
    return ceildiv_exactly(a, b)


def ceildiv_exactly(a: ExprLike, b: ExprLike) -> Expr:
    """Return `a / b` rounded up, for any signs and without intermediate overflow."""
    quotient = fold("floordiv", a, b)
    return quotient + fold("ne", fold("floormod", a, b), 0).astype(quotient.dtype)
