"""Specializing dynamic dimensions to constants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilery.arith import simplify_size
from tilery.base import INT64, ArgumentError, format_suggestion
from tilery.graph import TensorType
from tilery.ir import (
    Const,
    Expr,
    IRModule,
    Node,
    Prim,
    Var,
    const,
    find,
    fold,
    get_constant_int,
    is_size_call,
    rewrite,
    substitute,
)
from tilery.ir.expr import TYPED_BY_OPERANDS
from tilery.tensor import Buffer
from tilery.tensor.binding import solve_constant_sizes


def specialize_shapes(module: IRModule, shapes: Mapping[str, Any]) -> IRModule:
    """Specialize `module`. `shapes` maps a dimension's name to a size, or an input's to a shape."""
    inputs: list[tuple[str, tuple[Expr, ...]]] = []
    scalars: set[Var] = set()
    for function in module.functions.values():
        for param in function.params:
            if isinstance(param, Var):
                scalars.add(param)
            elif isinstance(kind := getattr(param, "type", param), Buffer | TensorType):
                inputs.append((param.name, kind.shape))
    sizes = [var for var in find(inputs, Var) if var not in scalars]
    pairs: list[tuple[str, Expr, Any]] = []
    for name, value in shapes.items():
        if hasattr(value, "__len__"):
            matches = [shape for input_name, shape in inputs if input_name == name]
            if any(len(shape) != len(value) for shape in matches):
                ranks = f"{len(matches[0])}, not {len(value)}"
                raise ArgumentError(f"shapes: {name!r} has rank {ranks}.")
        else:
            matches, value = [(var,) for var in sizes if var.name == name], (value,)
        if not matches:
            known = [*(name for name, _ in inputs), *(var.name for var in sizes)]
            raise ArgumentError(
                f"shapes: no input or size {name!r}.{format_suggestion(name, known)}"
            )
        pairs += [(name, *pair) for shape in matches for pair in zip(shape, value)]
    pairs = [pair for pair in pairs if pair[2] is not None]
    for name, _, number in pairs:
        if not hasattr(number, "__index__") or number < 0:
            raise ArgumentError(f"shapes: {number!r}, given for {name!r}, is not a size.")
    solved = solve_constant_sizes([(size, int(number)) for _, size, number in pairs], {})
    values = {var: const(solved[var], var.dtype) for var in sizes if var in solved}
    for name, size, number in pairs:
        known_size = get_constant_int(simplify_size(substitute(size, values)))
        if known_size not in (None, number):
            raise ArgumentError(f"shapes: {name!r} cannot have size {number}, only {known_size}.")
    return rewrite(module, _fold_size, values)


def _fold_size(item: Node) -> Node | None:
    """Fold a size expression whose operands are now constant."""
    if is_size_call(item) and not find(item, Var):
        return simplify_size(item)
    if isinstance(item, Prim) and item.dtype is INT64 and item.op in TYPED_BY_OPERANDS:
        if all(isinstance(arg, Const) for arg in item.args):
            return fold(item.op, *item.args)
    return None
