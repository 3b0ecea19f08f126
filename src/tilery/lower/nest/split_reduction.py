"""Splitting a long reduction into partial reductions that can run in parallel."""

from __future__ import annotations

from tilery.ir import Expr, Var, fold, substitute
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest
from tilery.tensor import Buffer
from tilery.tensor.compute import get_identity


def split_reduction(
    nest: LoopNest,
    axis_count: int,
    chunk: tuple[Var, Expr],
    chunk_length: Expr,
    clamped_length: Expr | None = None,
) -> tuple[LoopNest, LoopNest]:
    """Return a nest with a partial result for each chunk, and a nest that reduces those.

    The first `axis_count` reduction axes are flattened and split. `chunk` is the new axis. A chunk
    has `clamped_length` iterations if that is given; otherwise iterations past the end are masked.
    """
    assert nest.reduce_op and nest.reduce_body is not None and nest.accumulator is not None
    split_axes, chunks = nest.reduce_axes[:axis_count], IterationDomain.from_pairs([chunk])
    offset = Var("offset")
    index = chunk[0] * chunk_length + offset
    body = substitute(nest.reduce_body, split_axes.unravel(index))
    if clamped_length is None:
        neutral, clamped_length = get_identity(nest.reduce_op, body.dtype), chunk_length
        body = fold("if_then_else", index < split_axes.size, body, neutral)
    axes, accumulator = nest.axes + chunks, nest.accumulator
    reduce_axes = IterationDomain((offset,), (clamped_length,)) + nest.reduce_axes[axis_count:]
    buffer = Buffer("partial_results", axes.extents, accumulator.dtype)
    partial = LoopNest(buffer, axes, accumulator, nest.reduce_op, reduce_axes, body, accumulator)
    return partial, nest.replace(reduce_axes=chunks, reduce_body=partial.destination)
