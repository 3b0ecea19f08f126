"""Restrictions on script text. Unlike a live function, it can reach only the dialects and IR."""

from __future__ import annotations

import ast
import functools
from types import FunctionType, ModuleType
from typing import Any

from tilery.base import DType, IRError
from tilery.ir import Expr, Node
from tilery.script.parser.values import GlobalVar

#: The maximum nesting depth in text. Each operator of a chain is a level.
MAX_NESTING = 200
_MAX_BITS = 1024

#: The expressions that only a live function may hold.
LIVE_ONLY = (ast.Lambda, ast.JoinedStr, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_ATTRIBUTES = frozenset(("shape", "strides", "dtype", "astype", "equal", "data", "bits", "lanes"))


class Namespace:
    """An object all of whose public attributes text may use."""

    __slots__ = ()


def is_dialect(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.startswith("tilery.script.")
    return isinstance(value, Namespace)


@functools.cache
def _get_exported_names(dialect: ModuleType) -> frozenset[str]:
    return frozenset(dir(dialect))


def check_attribute(base: Any, name: str) -> None:
    if isinstance(base, ModuleType) and is_dialect(base):
        allowed = name[0] != "_" and (name not in vars(base) or name in _get_exported_names(base))
    elif isinstance(base, Namespace):
        allowed = name[0] != "_" or isinstance(getattr(base, name), GlobalVar)
    else:
        allowed = name in _ATTRIBUTES and isinstance(base, Node | DType)
    if not allowed:
        raise IRError(f"Text cannot use the attribute {name!r} of a {type(base).__name__}.")


def check_call(args: list[Any]) -> None:
    for arg in args:
        if type(arg) is FunctionType:
            raise IRError("Text cannot pass a function as an argument.")


def check_arithmetic(op: ast.AST, lhs: Any, rhs: Any) -> None:
    """Reject arithmetic that could exhaust memory, such as `[0] * 10**10`."""
    if not isinstance(op, ast.operator) or isinstance(lhs, Expr) or isinstance(rhs, Expr):
        return
    if not (isinstance(lhs, int | float) and isinstance(rhs, int | float)):
        kinds = f"a {type(lhs).__name__} and a {type(rhs).__name__}"
        raise IRError(f"Text cannot do arithmetic on {kinds}.")
    if isinstance(lhs, int) and isinstance(rhs, int):
        bits = lhs.bit_length()
        sizes = {ast.Pow: bits * rhs, ast.LShift: bits + rhs}
        if sizes.get(type(op), bits + rhs.bit_length()) > _MAX_BITS:
            raise IRError(f"This integer would have more than {_MAX_BITS} bits.")
