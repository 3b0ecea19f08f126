"""The thread pool.

One pool serves a whole process, and `pool_state` divides its workers between concurrent callers. A
parallel loop is split into one range of iterations per thread. Each thread claims chunks from its
own range and then steals from the others, so the caller never waits for a thread that is asleep or
was never scheduled. Idle threads spin briefly, and then sleep.
"""

from __future__ import annotations

from typing import Any

from tilery.base import HANDLE, INT32, INT64, Target
from tilery.codegen.entry.frame import call_int32, call_int64, create_c_function, view_words
from tilery.ir import Expr, ExprLike
from tilery.script import tirx as T
from tilery.targets.cpu.native import has_assembler
from tilery.targets.cpu.pool_state import (
    LINE_WORDS,
    MAX_THREADS,
    Slot,
    State,
    call_pthread,
    create_state_functions,
    expire_demands,
    get_slot,
    get_state,
    load_atomic,
    reset_for_process,
    unlock_slot,
)
from tilery.tensor import Buffer, Load, PrimFunc

_SPIN_NANOSECONDS = 300_000
_SPINS_BEFORE_POLLING = 1 << 16
#: A caller that is alone lets its demand expire once in this many loops, a power of two.
_LOOPS_PER_EXPIRY = 256

# Words of a job. From _RANGES on, each thread has a cache line with its next iteration and its end.
_FUNCTION, _CONTEXT, _CLOSURE, _THREADS, _CHUNK, _FAILED = range(6)
_RANGES = LINE_WORDS
_JOB_BYTES = 8 * (_RANGES + LINE_WORDS * MAX_THREADS)
# A task function passes a *ticket* on to `tilery_claim`. A worker's is its assignment, plus its
# index shifted by _WORKER_SHIFT. A caller's is _CALLER, or 0 outside the pool.
_WORKER_SHIFT, _CALLER = 32, -MAX_THREADS


@T.inline
def _prefetch_for_write(element: Load, target: Target) -> None:
    """Start to take a cache line from another core, which an atomic operation would wait for."""
    if has_assembler(target):
        assembly = "prefetchw ($1)" if target.is_x86 else "prfm pstl1keep, [$1]"
        T.inline_asm(INT32, assembly, "=r,r", element.address())


@T.inline
def _claim_chunk(address: Expr, ticket: Expr, claimed: Expr) -> Any:
    """Store the start and end of the next chunk at `claimed`, or return 0 to leave the job."""
    state = get_state()
    job = view_words(address)
    chunk = view_words(claimed)
    if ticket > 0:
        worker = ticket >> _WORKER_SHIFT
        assignment = load_atomic(state, worker + State.ASSIGNMENTS)
        if ~ticket.equal((worker << _WORKER_SHIFT) + assignment):
            return 0
    elif ticket.equal(_CALLER) & (load_atomic(state, State.SLOT_END) > 1):
        expire_demands(state)
    for step in T.serial(job[_THREADS]):
        owner = ticket % MAX_THREADS + step
        cursor = _RANGES + LINE_WORDS * T.select(
            owner < job[_THREADS], owner, owner - job[_THREADS]
        )
        if load_atomic(job, cursor) < job[cursor + 1]:
            first = T.atomic_add(job[cursor].address(), job[_CHUNK])
            if first < job[cursor + 1]:
                chunk[0] = first
                chunk[1] = T.min(first + job[_CHUNK], job[cursor + 1])
                return 1


def _run_job(job: Buffer, ticket: ExprLike) -> Expr:
    function, context, closure = (job[w].astype(HANDLE) for w in (_FUNCTION, _CONTEXT, _CLOSURE))
    return T.call_pointer(INT32, function, context, closure, job[0].address(), ticket)


@T.inline
def _pause_cpu(target: Target) -> None:
    if has_assembler(target):
        T.inline_asm(INT32, "pause" if target.is_x86 else "yield", "=r,~{memory}")


@T.inline
def _await_job(
    state: Buffer, slot: Buffer, worker: Expr, seen: tuple[Expr, Expr], target: Target
) -> None:
    """Wait until the epoch or the assignment differs from `seen`. Yielding lets others run."""
    words = slot[Slot.EPOCH].address(), state[worker + State.ASSIGNMENTS].address()
    start = call_int64("tilery_now")
    spins = T.alloc_buffer((), INT64)
    spins[()] = 0
    while _are_unchanged(words, seen):
        _pause_cpu(target)
        spins[()] += 1
        if (spins[()] & 255).equal(0):
            call_int32("sched_yield")
            if call_int64("tilery_now") - start > _SPIN_NANOSECONDS:
                call_pthread("mutex_lock", state, State.MUTEX)
                T.atomic_add(state[State.SLEEPERS].address(), 1)
                if _are_unchanged(words, seen):
                    call_pthread("cond_wait", state, State.JOB_CONDITION, State.MUTEX)
                call_pthread("mutex_unlock", state, State.MUTEX)
                break


def _are_unchanged(addresses: tuple[Expr, Expr], seen: tuple[Expr, Expr]) -> Expr:
    first, second = (T.atomic_load(INT64, x).equal(value) for x, value in zip(addresses, seen))
    return first & second


@T.inline
def _join_job(slot: Buffer, epoch: Expr, ticket: Expr, target: Target) -> None:
    """Work on the job of `epoch`, if it is still open. Its caller waits for active workers."""
    job = view_words(slot[Slot.JOB])
    closure = view_words(slot[Slot.CLOSURE])
    rank = ticket % MAX_THREADS
    for element in (job[0], closure[0], closure[8]):
        T.prefetch(element.address())
    _prefetch_for_write(job[_RANGES + LINE_WORDS * rank], target)
    T.atomic_add(slot[Slot.ACTIVE_WORKERS].address(), 1)
    if load_atomic(slot, Slot.EPOCH).equal(epoch):
        if rank < job[_THREADS]:
            if _run_job(job, ticket) > 0:
                T.atomic_store(job[_FAILED].address(), 1)
    T.atomic_add(slot[Slot.ACTIVE_WORKERS].address(), -1)


@T.inline
def _run_worker(worker: Expr, target: Target) -> None:
    """Serve the jobs of the assigned slot, and sleep while there is none."""
    state = get_state()
    while T.bool(True):
        assignment = load_atomic(state, worker + State.ASSIGNMENTS)
        if assignment > 0:
            slot = get_slot(state, assignment // MAX_THREADS)
            epoch = load_atomic(slot, Slot.EPOCH)
            if (epoch & 1) > 0:
                _join_job(slot, epoch, (worker << _WORKER_SHIFT) + assignment, target)
            _await_job(state, slot, worker, (epoch, assignment), target)
        else:
            call_pthread("mutex_lock", state, State.MUTEX)
            if load_atomic(state, worker + State.ASSIGNMENTS).equal(0):
                call_pthread("cond_wait", state, State.PARKED_CONDITION, State.MUTEX)
            call_pthread("mutex_unlock", state, State.MUTEX)


def choose_loop_threads(context_threads: Expr, count: Expr, grain: Expr) -> Expr:
    """Return the threads for `count` iterations, with at least `grain` of them per thread."""
    return T.min(T.min(context_threads, MAX_THREADS), count // T.max(grain, 1))


def choose_chunk_length(count: Expr, threads: Expr, grain: Expr) -> Expr:
    return T.max(T.ceildiv(count, threads * 32), grain // 4)


@T.inline
def _initialize_job(
    job: Buffer, task: tuple[Expr, ...], count: Expr, threads: ExprLike, team: ExprLike, chunk: Expr
) -> None:
    """Divide `count` iterations between the first `team` of `threads`. The others can steal."""
    for word, value in zip((_FUNCTION, _CONTEXT, _CLOSURE), task):
        job[word] = value.astype(INT64)
    job[_THREADS] = threads
    job[_CHUNK] = chunk
    job[_FAILED] = 0
    for rank in T.serial(threads):
        job[_RANGES + LINE_WORDS * rank] = count * T.min(rank, team) // team
        job[_RANGES + LINE_WORDS * rank + 1] = count * T.min(rank + 1, team) // team


@T.inline
def _open_job(state: Buffer, slot: Buffer, closure: Expr) -> None:
    slot[Slot.CLOSURE] = closure.astype(INT64)
    epoch = (slot[Slot.EPOCH] | 1) + 2
    T.atomic_store(slot[Slot.EPOCH].address(), epoch)
    if load_atomic(state, State.SLEEPERS) > 0:
        call_pthread("mutex_lock", state, State.MUTEX)
        T.atomic_store(state[State.SLEEPERS].address(), 0)
        call_pthread("cond_broadcast", state, State.JOB_CONDITION)
        call_pthread("mutex_unlock", state, State.MUTEX)
    if (epoch // 4 % _LOOPS_PER_EXPIRY).equal(0):
        expire_demands(state)


@T.inline
def _close_job(slot: Buffer, job: Buffer, context: Expr, target: Target) -> None:
    T.atomic_add(slot[Slot.EPOCH].address(), 1)
    spins = T.alloc_buffer((), INT64)
    spins[()] = 0
    while load_atomic(slot, Slot.ACTIVE_WORKERS) > 0:
        _pause_cpu(target)
        spins[()] += 1
        if (spins[()] & 1023).equal(0):
            call_int32("sched_yield")
            # A worker may be in a long loop, and only this thread can run signal handlers.
            if spins[()] > _SPINS_BEFORE_POLLING:
                if call_int64("tilery_poll", context.astype(INT64)) > 0:
                    T.atomic_store(job[_FAILED].address(), 1)


@T.inline
def _run_parallel(
    target: Target, context: Expr, function: Expr, closure: Expr, count: Expr, grain: Expr
) -> Any:
    """Run `count` iterations, with at least `grain` of them per thread."""
    state = get_state()
    context_words = view_words(context)
    task = (function, context, closure)
    threads = choose_loop_threads(context_words[0], count, grain)
    if threads > 1:
        reset_for_process(state)
        index = call_int64("tilery_lock_slot", context.astype(INT64), threads)
        if index >= 0:
            slot = get_slot(state, index)
            if slot[Slot.JOB].equal(0):
                slot[Slot.JOB] = call_int64("aligned_alloc", 8 * LINE_WORDS, _JOB_BYTES)
            if slot[Slot.JOB] > 0:
                job = view_words(slot[Slot.JOB])
                for line in T.serial(threads + 1):
                    _prefetch_for_write(job[LINE_WORDS * line], target)
                _prefetch_for_write(slot[Slot.EPOCH], target)
                team = T.max(T.min(load_atomic(slot, Slot.TEAM_SIZE), threads), 1)
                chunk = choose_chunk_length(count, threads, grain)
                _initialize_job(job, task, count, threads, team, chunk)
                _open_job(state, slot, closure)
                status = _run_job(job, _CALLER)
                _close_job(slot, job, context, target)
                failed = status | load_atomic(job, _FAILED).astype(INT32)
                unlock_slot(slot)
                return failed
            unlock_slot(slot)
    serial_job = T.alloc_buffer((_RANGES + LINE_WORDS,), INT64)
    _initialize_job(serial_job, task, count, 1, 1, T.max(count, 1))
    return _run_job(serial_job, 0)


def create_pool_functions(target: Target) -> dict[str, PrimFunc]:
    launch = (HANDLE, HANDLE, HANDLE, INT64, INT64)
    return create_state_functions(target) | {
        "tilery_claim": create_c_function(_claim_chunk, (HANDLE, INT64, HANDLE), INT32),
        "tilery_worker": create_c_function(
            lambda index: _run_worker(index, target), returns=HANDLE
        ),
        "tilery_parallel": create_c_function(
            lambda *args: _run_parallel(target, *args), launch, INT32
        ),
    }
