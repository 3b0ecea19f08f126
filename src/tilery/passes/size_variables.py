"""Variables for derived sizes, such as an image's height after a strided convolution.

A kernel that has `n` where the graph has `(h + 31) // 32` compiles faster, serves every resolution
of a network, and is not scheduled for the single pixel that a typical `h` would leave.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilery.arith import Analyzer
from tilery.base import INT64
from tilery.ir import (
    Expr,
    Node,
    Prim,
    SizeFunction,
    Var,
    find,
    is_size_call,
    maximum,
    rewrite,
    substitute,
)
from tilery.lower.nest.analysis import TYPICAL_SIZE

_OPAQUE_OPS = ("floordiv", "min", "max", "call_size")


class SizeNames:
    """Assigns one variable to each quotient, minimum or maximum of sizes, in canonical form."""

    def __init__(self) -> None:
        self._analyzer = Analyzer(sizes=True)
        self._names: dict[Expr, Var] = {}
        self._definitions: dict[Var, Expr] = {}
        #: Each size call of unknown sign, by the variables for its positive and negative parts.
        self._signed_calls: dict[tuple[Expr, ...], Expr] = {}

    def name_sizes[Tree](self, root: Tree, shapes: Sequence[Sequence[Expr]]) -> Tree:
        """Return `root`, and its buffers, with variables for the derived sizes in `shapes`."""
        sizes = set(find(shapes, Var))

        def replace_size(name: Callable[[Expr], Var | None], item: Node) -> Expr | None:
            if not (isinstance(item, Expr) and _is_opaque(item)):
                return None
            if not all(var in sizes or var in self._definitions for var in find(item, Var)):
                return None
            if is_size_call(item):
                return self._name_call(item)
            return name(self._analyzer.simplify(item))

        rewrite(shapes, partial(replace_size, self._name_size))
        return rewrite(root, partial(replace_size, self._names.get)) if self._names else root

    def name_calls[Tree](self, root: Tree) -> Tree:
        """Return `root`, all of whose variables are sizes, with variables for its size calls."""
        return rewrite(root, lambda item: self._name_call(item) if is_size_call(item) else None)

    def bind_constant(self, value: Expr) -> Var:
        """Return a new variable that stands for the non-negative constant `value`."""
        self._definitions[variable := Var("offset")] = value
        return variable

    def expand_names[Tree](self, root: Tree) -> Tree:
        """Return `root` in terms of the graph's own variables."""

        def join_parts(item: Node) -> Expr | None:
            if isinstance(item, Prim) and item.op == "sub":
                return self._signed_calls.get(item.args)
            return None

        if self._signed_calls:
            root = rewrite(root, join_parts)
        return substitute(root, self._definitions)

    def get_variables(self, sizes: Sequence[Expr]) -> list[Var]:
        """Return the variables that `expand_names` replaced by `sizes`."""
        names = {definition: var for var, definition in self._definitions.items()}
        return [size if isinstance(size, Var) else names[size] for size in sizes]

    def _name_call(self, call: Expr) -> Expr | None:
        """Name every size call, or each kernel would repeat all the arithmetic behind it."""
        if self._analyzer.bounds(call)[0] >= 0:
            return self._name_size(self._analyzer.simplify(call))
        parts = [self._analyzer.simplify(maximum(part, 0)) for part in (call, -call)]
        is_new = parts[1] not in self._names
        positive, negative = map(self._name_size, parts)
        if positive is None or negative is None:
            return None
        if is_new:  # In this form, a sum that contains both parts simplifies to the call again.
            self._definitions[negative] = self.expand_names(positive - call)
        self._signed_calls[positive, negative] = call
        return positive - negative

    def _name_size(self, size: Expr) -> Var | None:
        """Return the variable for `size`, if it is non-negative and may reach the typical size."""
        low, high = self._analyzer.bounds(size)
        is_large = high >= TYPICAL_SIZE or bool(find(size, SizeFunction))
        if size not in self._names and _is_opaque(size) and low >= 0 and is_large:
            self._names[size] = Var("size")
            self._definitions[self._names[size]] = self.expand_names(size)
        return self._names.get(size)


def _is_opaque(item: Expr) -> bool:
    return isinstance(item, Prim) and item.dtype is INT64 and item.op in _OPAQUE_OPS
