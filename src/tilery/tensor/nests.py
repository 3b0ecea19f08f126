"""The interpreter's fast path: running a perfect loop nest as a few array operations.

Legality is decided from the addresses that the nest actually accesses, not by the compiler's
analyses, for which the interpreter is the oracle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tilery.base import BOOL
from tilery.ir import Expr, Var, const, find, if_then_else, structural_equal, substitute, walk
from tilery.tensor.access import get_init_condition, has_effects, match_reduction
from tilery.tensor.buffer import Buffer, Load
from tilery.tensor.compute import get_identity
from tilery.tensor.evaluator import Evaluator, expand_to
from tilery.tensor.numpy_ops import apply_op
from tilery.tensor.stmt import Bind, Block, Body, For, If, Store

_MIN_ITERATIONS, _MAX_ITERATIONS = 4, 1 << 26


@dataclass
class PerfectNest:
    """Each iteration where `guard` holds runs `init`, under `init_condition`, and `stores`."""

    loops: list[For]
    guard: Expr
    stores: list[Store]
    init: list[Store]
    init_condition: Expr

    @staticmethod
    def from_loop(root: For) -> PerfectNest | None:
        """Match `root` as a nest that accesses each written buffer at only one index."""
        nest = PerfectNest([], const(True, BOOL), [], [], const(True, BOOL))
        values: dict[Var, Expr] = {}
        bound: list[Expr] = []
        body: Body = (root,)
        while body and not isinstance(head := body[0], Store):
            if isinstance(head, Bind):
                values[head.var], body = substitute(head.value, values), body[1:]
                bound.append(values[head.var])
            elif len(body) > 1 or nest.init:
                return None
            elif isinstance(head, For):
                start, extent = substitute((head.start, head.extent), values)
                if {loop.var for loop in nest.loops} & set(find((start, extent), Var)):
                    return None
                nest.loops.append(head.replace(start=start, extent=extent, body=()))
                body = head.body
            elif isinstance(head, If) and not head.otherwise:
                nest.add_guard(substitute(head.condition, values))
                body = head.then
            elif isinstance(head, Block) and all(isinstance(s, Store) for s in head.init):
                if head.where is not None:
                    nest.add_guard(substitute(head.where, values))
                values |= {axis.var: substitute(axis.value, values) for axis in head.axes}
                nest.init = find(substitute(head.init, values), Store)
                nest.init_condition, body = substitute(get_init_condition(head), values), head.body
            else:
                return None
        nest.stores = [substitute(stmt, values) for stmt in body if isinstance(stmt, Store)]
        has_only_stores = body and len(nest.stores) == len(body)
        return nest if has_only_stores and nest.is_vectorizable(bound) else None

    def add_guard(self, condition: Expr) -> None:
        self.guard = if_then_else(self.guard, condition, False)

    def is_vectorizable(self, bound: list[Expr]) -> bool:
        stores = self.init + self.stores
        written = {store.buffer: store.indices for store in stores}
        control = (self.loops, self.guard, self.init_condition, bound, list(written.values()))
        if written.keys() & set(find(control, Buffer)) or has_effects((control, stores)):
            return False
        for item in walk((control, stores)):
            if isinstance(item, Expr) and item.dtype.lanes > 1:
                return False
            if isinstance(item, Load | Store) and item.buffer in written:
                if item.mask is not None or not structural_equal(
                    item.indices, written[item.buffer]
                ):
                    return False
        return True

    def try_run(self, scalar: Evaluator) -> bool:
        """Run the nest and return True, or return False if its iterations may be dependent."""
        grid = {}
        for loop in self.loops:
            if loop is not self.loops[0] and find((loop.start, loop.extent), Load):
                return False
            start = int(scalar(loop.start))
            grid[loop.var] = range(start, start + int(scalar(loop.extent)))
        if math.prod(map(len, grid.values())) < _MIN_ITERATIONS or self._has_aliases(scalar):
            return False
        used = find([store.indices for store in self.stores], Var)
        reduce_axes = [var for var in grid if var not in used and len(grid[var]) > 1]
        spanned = (used, self.guard)
        if math.prod(len(grid[var]) for var in find(spanned, Var) if var in grid) > _MAX_ITERATIONS:
            return False
        evaluator = scalar.with_grid(grid)
        active = expand_to(evaluator(self.guard), [1] * len(grid))
        if reduce_axes:
            return self._try_reduce(evaluator, active, reduce_axes)
        shape = tuple(map(len, grid.values()))
        if not all(_is_injective(evaluator, x, active, shape) for x in self.init + self.stores):
            return False
        for store in self.init:
            masked = evaluator.with_grid(grid).with_mask(active & evaluator(self.init_condition))
            masked.write_elements(store.buffer, store.indices, masked(store.value))
        for store in self.stores:
            masked = evaluator.with_grid(grid).with_mask(active)
            masked.write_elements(store.buffer, store.indices, masked(store.value))
        return True

    def _has_aliases(self, scalar: Evaluator) -> bool:
        buffers = find((self.guard, self.init_condition, self.init, self.stores), Buffer)
        return any(
            other is not store.buffer
            and np.may_share_memory(scalar.get_array(other), scalar.get_array(store.buffer))
            for store in self.init + self.stores
            for other in buffers
        )

    def _try_reduce(self, evaluator: Evaluator, active: np.ndarray, reduce_axes: list[Var]) -> bool:
        update, grid = self.stores[0], evaluator.grid
        if len(self.stores) > 1 or (reduction := match_reduction(update)) is None:
            return False
        reduce_op, body = reduction
        axes = tuple(axis for axis, var in enumerate(grid) if var in reduce_axes)
        output_grid = grid | {var: grid[var][:1] for var in reduce_axes}
        written = np.asarray(active.any(axes, keepdims=True))
        if not _is_injective(evaluator, update, written, tuple(map(len, output_grid.values()))):
            return False
        if self.init:
            if any(store.buffer is not update.buffer for store in self.init):
                return False
            runs_init = evaluator.with_mask(active)(self.init_condition)
            is_first = np.bool_(True)
            for var in reduce_axes:
                is_first = is_first & (evaluator(var) == grid[var].start)
            if (runs_init & ~is_first).any():
                return False
            for store in self.init:
                masked = evaluator.with_grid(output_grid)
                masked = masked.with_mask(
                    masked(if_then_else(self.guard, self.init_condition, False))
                )
                masked.write_elements(store.buffer, store.indices, masked(store.value))
        if not active.all():
            body = if_then_else(self.guard, body, get_identity(reduce_op, body.dtype))
        masked = evaluator.with_grid(output_grid).with_mask(written)
        old = masked(Load(update.buffer, update.indices))
        reduced = evaluator.reduce_over(reduce_op, body, reduce_axes)
        result = apply_op(reduce_op, [old, reduced], body.dtype, body.dtype)
        masked.write_elements(update.buffer, update.indices, result)
        return True


def _is_injective(
    evaluator: Evaluator, store: Store, active: np.ndarray, shape: tuple[int, ...]
) -> bool:
    """Return whether the active points of a grid of `shape` all write different addresses."""
    if not active.any():
        return True
    array, inner = evaluator.get_array(store.buffer), evaluator.with_mask(active)
    offsets = np.zeros(shape, np.int64)
    for index, stride in zip(inner.evaluate_indices(store.buffer, store.indices), array.strides):
        offsets += index.astype(np.int64) * stride
    ordered = np.sort(offsets[np.broadcast_to(active, shape)], kind="stable")
    return bool((ordered[1:] != ordered[:-1]).all())
