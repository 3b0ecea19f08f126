"""Helpers for operators that are written as loops."""

from __future__ import annotations

from collections.abc import Callable

from tilery.arith import product
from tilery.ir import ExprLike, Var
from tilery.ops.movement import reshape
from tilery.tensor import Body, Buffer, loop, store, unravel
from tilery.tensor.compute import Index, Tensor


def reshape_around(x: Tensor, axis: int) -> Tensor:
    """Reshape `x` to [the axes before `axis`, `axis`, the axes after it]."""
    before, after = product(x.shape[:axis]), product(x.shape[axis + 1 :])
    return reshape(x, shape=[before, x.shape[axis], after])


def emit_fill(target: Buffer, element: Callable[[Index], ExprLike]) -> Body:
    """Emit a parallel loop that stores `element(index)` at every index of `target`."""
    if not target.shape:
        return (store(target[()], element(())),)
    row, column = Var("row"), Var("column")
    index = (*unravel(row, target.shape[:-1]), column)
    inner = loop(column, target.shape[-1], (store(target[index], element(index)),), "vectorized")
    return (loop(row, product(target.shape[:-1]), (inner,), "parallel"),)
