"""Gathering a convolution window that consists of short contiguous runs, as in a first layer."""

from __future__ import annotations

import functools
import operator

from tilery.base import BOOL
from tilery.ir import Expr, Prim, const, get_constant_int, ramp, substitute
from tilery.lower.nest.analysis import collect_symbols, get_strides
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.schedule.program import split_conjunction
from tilery.script import tirx as T
from tilery.tensor import Body, If, Load

#: From this many bytes on, a vector loop over the innermost axis is as fast.
_MIN_VECTOR_BYTES = 32
_MAX_RUN_COUNT, _MAX_GUARD_COUNT = 64, 64


def _require_all_taps(condition: Expr, k_axes: IterationDomain) -> Expr | None:
    """Return whether `condition` holds on all of `k_axes`, or None if that takes many tests."""
    tests: list[Expr] = []
    for term in split_conjunction(condition):
        taps = k_axes.drop_axes({*k_axes.variables} - collect_symbols(term))
        if (count := get_constant_int(taps.size, 0)) + len(tests) > _MAX_GUARD_COUNT:
            return None
        tests += [substitute(term, taps.unravel(const(tap))) for tap in range(count)]
    return functools.reduce(operator.and_, tests, const(True, BOOL))


@T.inline
def _copy_run(destination: Load, source: Load, length: int) -> None:
    """Copy with vectors whose length is a power of two. The last overlaps the one before."""
    lanes = min(1 << length.bit_length() - 1, _MIN_VECTOR_BYTES)
    target = T.decl_buffer((length,), source.dtype, data=destination.address())
    origin = T.decl_buffer((length,), source.dtype, data=source.address())
    for start in T.static_range(0, length, lanes):
        span = T.meta_var(ramp(min(start, length - lanes), 1, lanes))
        target[span] = origin[span]


def emit_run_copies(
    destination: Load, value: Expr, k_axes: IterationDomain, outer: IterationDomain, general: Body
) -> Body:
    """Emit `destination = value` on `k_axes` as copies of runs, where no tap is in the padding.

    `general` does the same in all cases. `destination` is contiguous along `k_axes`.
    """
    condition, source = const(True, BOOL), value
    if isinstance(value, Prim) and value.op == "if_then_else":
        condition, source = value.args[:2]
    if not (
        isinstance(source, Load) and len(k_axes.variables) > 1 and get_constant_int(k_axes.size)
    ):
        return general
    if get_constant_int(k_axes[-1:].size, 0) * source.dtype.itemsize >= _MIN_VECTOR_BYTES:
        return general
    for split in range(len(k_axes.variables)):
        runs, run = k_axes[:split], k_axes[split:]
        strides = get_strides(source, (run,), outer + runs)
        if strides and get_constant_int(strides[0]) == 1:
            break
    else:
        return general
    run_count, is_inside = get_constant_int(runs.size, 0), _require_all_taps(condition, k_axes)
    if run_count > _MAX_RUN_COUNT or is_inside is None:
        return general
    length = get_constant_int(run.size, 0)
    copies: Body = ()
    for index in range(run_count):
        accesses = substitute((destination, source), k_axes.unravel(const(index * length)))
        copies += _copy_run(*accesses, length)
    return (If(is_inside, copies, general),)
