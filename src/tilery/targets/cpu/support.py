"""The run-time support library: threads, partitioning, scratch memory, a clock and errors."""

from __future__ import annotations

import functools

from tilery.base import HANDLE, INT32, INT64, Target
from tilery.codegen.entry.frame import (
    call_int32,
    call_int64,
    create_c_function,
    read_clock,
    view_words,
    with_attrs,
)
from tilery.ir import Expr, IRModule
from tilery.script import tirx as T
from tilery.targets.cpu.partition import create_partition_functions
from tilery.targets.cpu.pool import create_pool_functions
from tilery.targets.cpu.scratch import create_scratch_functions


@T.inline
def _record_error(context: Expr, message: Expr, a: Expr, b: Expr, c: Expr, d: Expr) -> None:
    """Record an error in `context`. If several threads fail, the first error is kept."""
    words = view_words(context)
    lock = T.alloc_buffer((), INT64, scope="static")
    # The lock holds its owner's process id, so that a forked child finds it unlocked.
    process_id = call_int32("getpid").astype(INT64)
    while T.atomic_exchange(T.address_of(lock), process_id).equal(process_id):
        call_int32("sched_yield")
    if words[1].equal(0):
        for index, value in enumerate((message, a, b, c, d)):
            words[1 + index] = value.astype(INT64)
    T.atomic_store(T.address_of(lock), 0)


@T.inline
def _record_time(context: Expr, timings: Expr, call_index: Expr) -> None:
    """Add the time since the last tick, in the context's last word, to `timings[call_index]`."""
    if ~timings.equal(0):
        words, durations = view_words(context), view_words(timings)
        now = call_int64("tilery_now")
        if call_index >= 0:
            durations[call_index] += now - words[7]
        words[7] = now


@functools.cache
def create_support_module(target: Target) -> IRModule:
    """Return the C functions, all named `tilery_…`, that generated code calls."""
    monotonic = 6 if "darwin" in target.triple else 1
    functions = {
        "tilery_now": create_c_function(lambda: read_clock(monotonic)),
        "tilery_tick": create_c_function(_record_time, (HANDLE, HANDLE, INT64), INT32),
        "tilery_fail": create_c_function(_record_error, (HANDLE, HANDLE, *[INT64] * 4), INT32),
    }
    functions |= create_pool_functions(target) | create_scratch_functions()
    functions |= create_partition_functions()
    return IRModule(with_attrs(functions, export=True))
