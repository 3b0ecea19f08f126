"""Size functions: named subexpressions that keep every size expression small.

Each crop or broadcast of a dynamic dimension uses the previous size several times, so the tree
form of a size grows exponentially with the depth of a model. `simplify_size` therefore outlines
large subexpressions: it replaces each with a "call_size" of a `SizeFunction`. Traversal, hashing
and substitution see only the call's arguments, so their cost does not depend on that depth.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import field
from typing import TypeGuard

from tilery.base import HANDLE, INT64, DType, IRError
from tilery.ir.expr import Const, Expr, ExprLike, Prim, Var, as_expr
from tilery.ir.node import node
from tilery.ir.traverse import substitute, walk


@node
class SizeFunction(Expr):
    """A pure int64 function. Create one with `tilery.arith.define_size_function`.

    `digest` is a hash of `params` and `body`, and stands for both in comparisons.
    `bounds` are inclusive bounds on the result, valid if no argument is negative.
    """

    digest: str
    params: tuple[Var, ...] = field(repr=False)
    body: Expr = field(repr=False)
    bounds: tuple[float, float] = field(repr=False)
    dtype: DType = HANDLE

    @property
    def name(self) -> str:
        return f"size_{self.digest[:8]}"

    def __call__(self, *args: ExprLike) -> Prim:
        if len(args) != len(self.params):
            raise IRError(f"{self.name} takes {len(self.params)} arguments, but got {len(args)}.")
        operands = (as_expr(arg).astype(param.dtype) for arg, param in zip(args, self.params))
        return Prim("call_size", (self, *operands), INT64)


SizeFunction.field_names, SizeFunction.child_fields = ("digest",), ()


def is_size_call(item: object) -> TypeGuard[Prim]:
    return type(item) is Prim and item.op == "call_size"


def get_size_function(call: Prim) -> SizeFunction:
    if not call.args or not isinstance(function := call.args[0], SizeFunction):
        raise IRError("The first operand of call_size must be a size function.")
    return function


def inline_size_call(call: Prim) -> Expr:
    """Return the body of the callee in terms of the arguments. Nested calls stay calls."""
    function = get_size_function(call)
    return substitute(function.body, dict(zip(function.params, call.args[1:], strict=True)))


def expand_size_call(
    call: Prim, results: MutableMapping[Hashable, Expr], finalize: Callable[[Expr], Expr]
) -> Expr:
    """Inline `call` and all its nested calls, each distinct one once, without recursion.

    `finalize` receives each call-free body, callees first, and returns the expression that
    replaces the call. `results` memoizes those expressions.
    """
    stack = [(call, inline_size_call(call))] if _get_key(call) not in results else []
    while stack:
        current, body = stack[-1]
        callees = {item: _get_key(item) for item in walk(body) if is_size_call(item)}
        pending = next((callee for callee, key in callees.items() if key not in results), None)
        if pending is not None:
            stack.append((pending, inline_size_call(pending)))
            continue
        replacements = {callee: results[key] for callee, key in callees.items()}
        results[_get_key(current)] = finalize(substitute(body, replacements))
        stack.pop()
    return results[_get_key(call)]


def _get_key(call: Prim) -> Hashable:
    args = [x.value if type(x) is Const else x for x in call.args[1:]]
    return get_size_function(call).digest, *args
