"""Computing the updates of an accumulator in a float64 copy.

The copy is used only if it still rounds to the accumulator's value, so other stores to the
accumulator stay correct.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tilery.base import BOOL, FLOAT64, UINT8
from tilery.ir import Expr, Prim, Var, apply, maximum, minimum, ramp, select
from tilery.lower.accumulators import LoopAnalysis, Update, get_first_lane
from tilery.tensor import Alloc, Bind, Body, Buffer, If, Load, Store, While, loop, store

#: How many updates of a scatter's element are plain additions; and the maximum elements per update,
#: beyond which a loop would spend its time clearing the counters.
_MAX_COUNT, _MAX_COUNTERS_PER_UPDATE = 255, 16

#: The prologue that initializes a copy, and the function that rewrites an update to use it.
type _Copy = tuple[Body, Callable[[Update], Body]]


def widen_updates(
    updates: Sequence[Update], analysis: LoopAnalysis
) -> tuple[Body, dict[Store, Body]]:
    """Return the prologue that initializes the copies, and a replacement for each widened store."""
    copies: dict[object, _Copy | None] = {}
    replacements = {}
    for update in (x for x in updates if not x.is_shared_by_threads):
        is_scatter = update.kind == "scatter"
        key = update.store.buffer if is_scatter else (update.key, *update.element_loops)
        if key not in copies:
            copies[key] = (_create_scatter_copy if is_scatter else _create_copy)(update, analysis)
        if copy := copies[key]:
            replacements[update.store] = copy[1](update)
    return tuple(stmt for copy in copies.values() if copy for stmt in copy[0]), replacements


def _create_copy(update: Update, analysis: LoopAnalysis) -> _Copy | None:
    if (copy := analysis.create_shadow_element(update, FLOAT64)) is None:
        return None
    return _allocate_filled(copy.buffer, math.nan), partial(_update_in_float64, copy=copy)


def _create_scatter_copy(update: Update, analysis: LoopAnalysis) -> _Copy | None:
    """Create a copy that each element starts to use only after `_MAX_COUNT` updates."""
    source, size = analysis.loop, update.store.buffer.shape[0]
    count = analysis.count_inner_iterations(update)
    if isinstance(source, While) or count is None or not analysis.can_allocate(size):
        return None
    update_count = source.extent * count
    is_used = (update_count > _MAX_COUNT) & (update_count * _MAX_COUNTERS_PER_UPDATE > size)
    allocated = size if analysis.max_elements else select(is_used, size, 0)
    counters = Buffer.create("counters", [allocated], UINT8, scope="local")
    copies = Buffer.create("shadow", [allocated], FLOAT64, scope="local")

    def rewrite_update(update: Update) -> Body:
        original, first = update.store, get_first_lane(update.store.indices[0])
        if first.dtype.lanes > 1:
            return (original,)
        # A masked vector may start outside its buffer.
        index = first if original.mask is None else minimum(maximum(first, 0), size - 1)
        counter, copy = counters[index], Load(copies, original.indices, original.mask)
        start_copy = If(counter.equal(_MAX_COUNT), (store(copy, math.nan),))
        counted = (store(counter, counter + 1), start_copy, original)
        by_count = If(counter < _MAX_COUNT, counted, _update_in_float64(update, copy))
        return (If(is_used, (by_count,), (original,)),)

    return (*_allocate_filled(counters, 0), Alloc(copies)), rewrite_update


def _allocate_filled(buffer: Buffer, value: float) -> Body:
    """Return statements that allocate `buffer` and fill it, by vectors as far as possible."""
    vector, index, lanes = Var("vector"), Var("index"), 16 // buffer.dtype.itemsize
    size, vector_count = buffer.shape[0], buffer.shape[0] // lanes
    return (
        Alloc(buffer),
        loop(vector, vector_count, (store(buffer[ramp(vector * lanes, 1, lanes)], value),)),
        loop(index, size % lanes, (store(buffer[vector_count * lanes + index], value),)),
    )


def _update_in_float64(update: Update, copy: Load) -> Body:
    def widen_expr(value: Expr) -> Expr:
        if value not in update.chain:
            return value if value.dtype.scalar is BOOL else value.astype(FLOAT64)
        if not isinstance(value, Prim):
            return select(copy.astype(value.dtype).equal(value), copy, value.astype(FLOAT64))
        args = [widen_expr(arg) for arg in value.args]
        return args[0] if value.op == "cast" else apply(value.op, *args)

    result, original = Var("result", copy.dtype), update.store
    copy = copy.replace(mask=original.mask)
    rounded = original.replace(value=result.astype(original.value.dtype))
    return Bind(result, widen_expr(original.value)), store(copy, result), rounded
