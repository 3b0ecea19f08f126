"""Evaluation of expressions and stages with NumPy. This is also the constant folder."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilery.base import ArgumentError
from tilery.ir import Const, Expr, Node, Prim, Var, find, get_constant_int, rewrite
from tilery.tensor.buffer import Buffer, Load
from tilery.tensor.compute import Stage, get_identity
from tilery.tensor.evaluator import MAX_CHUNK_ELEMENTS, Evaluator, is_plain_index

_DIVISIONS = ("floordiv", "floormod", "div", "mod")


def evaluate(
    expr: Expr,
    variables: Mapping[Var, Any] | None = None,
    buffers: Mapping[Buffer, np.ndarray] | None = None,
) -> Any:
    """Return the value of `expr`. Variables may be arrays. A vector's lanes are its first axis."""
    evaluator = Evaluator(variables or {}, buffers or {})
    ranks = (np.ndim(x) - (v.dtype.lanes > 1) for v, x in evaluator.variables.items())
    evaluator.rank = max(ranks, default=0)
    with np.errstate(all="ignore"):
        return evaluator(expr)


def evaluate_shape(shape: Sequence[Expr], sizes: Mapping[Var, Any]) -> tuple[int, ...]:
    return tuple(int(s.value if isinstance(s, Const) else evaluate(s, sizes)) for s in shape)


def evaluate_stage(
    stage: Stage, buffers: Mapping[Buffer, np.ndarray], sizes: Mapping[Var, Any] | None = None
) -> np.ndarray:
    """Return the contents of `stage.buffer`, read-only.

    A stage that only moves elements returns a view of its source, if strides can express it.
    """
    sizes, dtype = sizes or {}, stage.buffer.dtype
    shape = evaluate_shape(stage.buffer.shape, sizes)
    extents = shape + evaluate_shape(stage.reduce_extents, sizes)
    if min(shape, default=0) < 0:
        raise ArgumentError(f"A tensor cannot have the shape {shape}.")
    if min(extents, default=1) <= 0:
        return np.broadcast_to(evaluate(get_identity(stage.reduce_op or "add", dtype)), shape)
    grid = dict(zip(stage.axes + stage.reduce_axes, map(range, extents)))
    reduce_axes = set(stage.reduce_axes)
    evaluator, value = _split_axes(Evaluator(sizes, buffers, grid), stage.value, reduce_axes)
    with np.errstate(all="ignore"):
        if stage.reduce_op is None:
            result = _evaluate_in_chunks(evaluator, value)
        else:
            result = evaluator.reduce_over(stage.reduce_op, value, list(reduce_axes))
        result = np.asarray(result, dtype.numpy)
    split_shape = [1 if var in reduce_axes else len(span) for var, span in evaluator.grid.items()]
    return np.broadcast_to(np.broadcast_to(result, split_shape).reshape(shape), shape)


def _evaluate_in_chunks(evaluator: Evaluator, value: Expr) -> Any:
    """Evaluate a pointwise `value` without materializing its intermediate arrays at full size."""
    grid, used = evaluator.grid, find(value, Var)
    shape = [len(span) if var in used else 1 for var, span in grid.items()]
    if isinstance(value, Load) and value.mask is None and grid:
        if (view := evaluator.get_view(value)) is not None:
            return view
    if math.prod(shape) <= MAX_CHUNK_ELEMENTS:
        return evaluator(value)
    result = np.empty(shape, value.dtype.numpy)
    splittable = (a for a, size in enumerate(shape) if size * MAX_CHUNK_ELEMENTS >= result.size)
    axis = next(splittable, shape.index(max(shape)))
    var, step = list(grid)[axis], max(1, shape[axis] * MAX_CHUNK_ELEMENTS // result.size)
    for start in range(0, shape[axis], step):
        chunk = evaluator.with_grid(grid | {var: grid[var][start : start + step]})
        result[(slice(None),) * axis + (slice(start, start + step),)] = chunk(value)
    return result


def _split_axes(evaluator: Evaluator, value: Expr, reduce_axes: set[Var]) -> tuple[Evaluator, Expr]:
    """Split each axis that an index divides evenly, so that gathers become strided reads.

    The two halves of a split axis in `reduce_axes` are added to that set.
    """

    def find_divisions(root: object) -> list[Prim]:
        return [prim for prim in find(root, Prim) if prim.op in _DIVISIONS]

    def simplify_load(item: Node) -> Node | None:
        if not isinstance(item, Load):
            return None
        indices = (analyzer.simplify(i) if is_plain_index(i) else i for i in item.indices)
        return item.replace(indices=tuple(indices))

    while find_divisions([load.indices for load in find(value, Load)]):
        grid, analyzer = evaluator.grid, evaluator.make_analyzer(value)
        value = rewrite(value, simplify_load, {buffer: buffer for buffer in find(value, Buffer)})
        for division in find_divisions(value):
            var, size = division.args[0], get_constant_int(division.args[1], 0)
            if isinstance(var, Var) and 1 < size < len(grid.get(var, ())):
                if len(grid[var]) % size == 0:
                    break
        else:
            break
        assert isinstance(var, Var)
        high, low = Var(var.name, var.dtype), Var(var.name, var.dtype)
        subaxes = {high: range(len(grid[var]) // size), low: range(size)}
        if var in reduce_axes:
            reduce_axes.update(subaxes)
        split_grid = [x for v in grid for x in (subaxes.items() if v is var else [(v, grid[v])])]
        evaluator = evaluator.with_grid(dict(split_grid))
        value = rewrite(value, replacements={var: high * size + low})
    return evaluator, value
