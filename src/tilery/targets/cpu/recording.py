"""A replacement for the thread pool that runs parallel loops on one thread and times each chunk.

A graph function that is linked against these functions takes a *log* as its `timings`. Each of the
pool's ranges runs in its own call of the task function, so it repeats whatever a thread prepares
for itself, such as a packed lhs block. The ranges run last to first, so that none profits from
what the one before it prefetched.
"""

from __future__ import annotations

import enum
from typing import Any

from tilery.base import HANDLE, INT32, INT64
from tilery.codegen.entry.frame import call_int64, create_c_function, view_words, with_attrs
from tilery.ir import Expr, ExprLike, IRModule
from tilery.script import tirx as T
from tilery.targets.cpu.pool import choose_chunk_length, choose_loop_threads


class LogField(enum.IntEnum):
    #: The number of events so far, including those beyond `CAPACITY`, which are dropped.
    LENGTH = 0
    CAPACITY = 1
    #: Whether each chunk has a call of its own, as if a thread had stolen it.
    ISOLATES_CHUNKS = 2
    #: From here on, three words for each event: its `Event`, its value and its time.
    EVENTS = 3


class Event(enum.IntEnum):
    #: The end of the kernel call whose index is the value; -1 is the start of the function.
    KERNEL = 0
    #: The start of a parallel loop, with its number of threads.
    LOOP = 1
    #: The end of a chunk, with the rank of the thread that owns it.
    CHUNK = 2


#: The context's word for profiling, which holds the log's address outside parallel loops.
_CONTEXT_LOG = 7
_LOG, _START, _NEXT, _END, _CHUNK, _JOB_WORDS = range(6)


@T.inline
def _append_event(address: Expr, event: Event, value: ExprLike) -> None:
    log = view_words(address)
    if address > 0:
        index = T.bind(log[LogField.LENGTH])
        if index < log[LogField.CAPACITY]:
            for offset, word in enumerate((int(event), value, call_int64("tilery_now"))):
                log[3 * index + (LogField.EVENTS + offset)] = word
        log[LogField.LENGTH] = index + 1


@T.inline
def _record_kernel(context: Expr, log: Expr, call_index: Expr) -> None:
    context_words = view_words(context)
    context_words[_CONTEXT_LOG] = log.astype(INT64)
    _append_event(log.astype(INT64), Event.KERNEL, call_index)


@T.inline
def _claim_chunk(address: Expr, rank: Expr, claimed: Expr) -> Any:
    job = view_words(address)
    chunk = view_words(claimed)
    if job[_NEXT] > job[_START]:
        _append_event(T.bind(job[_LOG]), Event.CHUNK, rank)
    if job[_NEXT] < job[_END]:
        chunk[0] = job[_NEXT]
        chunk[1] = T.min(job[_NEXT] + job[_CHUNK], job[_END])
        job[_NEXT] = chunk[1]
        return 1


@T.inline
def _record_loop(context: Expr, function: Expr, closure: Expr, count: Expr, grain: Expr) -> Any:
    context_words = view_words(context)
    address = T.bind(context_words[_CONTEXT_LOG])
    log = view_words(address)
    threads = T.max(choose_loop_threads(context_words[0], count, grain), 1)
    job = T.alloc_buffer((_JOB_WORDS,), INT64)
    job[_LOG] = address
    job[_CHUNK] = T.select(threads > 1, choose_chunk_length(count, threads, grain), count)
    is_isolated = T.if_then_else(address > 0, log[LogField.ISOLATES_CHUNKS], 0) > 0
    context_words[_CONTEXT_LOG] = 0  # A nested loop is part of its chunk.
    _append_event(address, Event.LOOP, threads)
    for step in T.serial(threads):
        rank = threads - 1 - step
        end = count * (rank + 1) // threads
        job[_NEXT] = count * rank // threads
        while job[_NEXT] < end:
            job[_START] = job[_NEXT]
            job[_END] = T.select(is_isolated, T.min(job[_NEXT] + job[_CHUNK], end), end)
            if T.call_pointer(INT32, function, context, closure, job[0].address(), rank) > 0:
                return 1
    context_words[_CONTEXT_LOG] = address


def create_recording_module() -> IRModule:
    """Return the functions, each named "record." and then the support function that it replaces."""
    launch = (HANDLE, HANDLE, HANDLE, INT64, INT64)
    functions = {
        "record.tilery_tick": create_c_function(_record_kernel, (HANDLE, HANDLE, INT64), INT32),
        "record.tilery_claim": create_c_function(_claim_chunk, (HANDLE, INT64, HANDLE), INT32),
        "record.tilery_parallel": create_c_function(_record_loop, launch, INT32),
    }
    return IRModule(with_attrs(functions, export=True))
