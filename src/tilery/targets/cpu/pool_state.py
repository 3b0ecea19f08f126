"""The thread pool's state, and the assignment of its workers to concurrent callers.

A caller locks the first free *slot* for each parallel loop. A slot's *demand* is the most threads
that its recent loops could use. Workers are dealt to the slots in turn, up to their demands, and so
that callers and workers together do not outnumber the CPUs. The other workers are parked.

An assignment only affects speed: a caller runs whatever no worker claims.
"""

from __future__ import annotations

import enum
from typing import Any

from tilery.base import HANDLE, INT32, INT64, Target
from tilery.codegen.entry.frame import call_int32, call_int64, create_c_function, view_words
from tilery.ir import Expr, ExprLike
from tilery.runtime.abi import CPU_QUOTA_SYMBOL
from tilery.script import tirx as T
from tilery.tensor import Buffer, PrimFunc

MAX_THREADS, MAX_SLOTS = 256, 64
#: Words that different threads write have cache lines of their own.
LINE_WORDS = 16
#: A demand expires after one to two of these without a loop that needs it.
_INTERVAL_NANOSECONDS = 500_000
_MADV_WIPEONFORK, _MAX_PAGE_BYTES = 18, 1 << 16


class State(enum.IntEnum):
    #: `SLOT_END` is 1 more than the index of the last slot with a demand.
    PROCESS, PROCESS_PAGE, SLOT_END, CPU_QUOTA = range(4)
    #: `DEADLINE` is the time from which `tilery_assign_workers` lets demands expire.
    DEADLINE, STARTED_WORKERS, RESET_LOCK = range(LINE_WORDS, LINE_WORDS + 3)
    #: Workers wait for a job, or if they are parked for an assignment.
    SLEEPERS, MUTEX, JOB_CONDITION, PARKED_CONDITION = range(32, 96, LINE_WORDS)
    #: For each worker, from 1 on: its slot's index × `MAX_THREADS` + its rank, or 0 if parked.
    ASSIGNMENTS = 96
    SLOTS = ASSIGNMENTS + MAX_THREADS


class Slot(enum.IntEnum):
    #: `LOCK` is 0, or the threads of the owner's loop. `PEAK` is their maximum in this interval.
    #: `TEAM_SIZE` counts the caller and the assigned workers.
    LOCK, OWNER_CONTEXT, PEAK, DEMAND, TEAM_SIZE = range(5)
    #: The epoch is odd while a job is open. The addresses arrive with it, to be prefetched.
    EPOCH, JOB, CLOSURE = range(LINE_WORDS, LINE_WORDS + 3)
    ACTIVE_WORKERS = 2 * LINE_WORDS
    WORD_COUNT = 3 * LINE_WORDS


def get_state() -> Buffer:
    return view_words(T.call_extern(HANDLE, "tilery_state"))


def get_slot(state: Buffer, index: Expr) -> Buffer:
    """Return the words of a slot. In a macro, assign the result to a name."""
    return view_words(state[index * Slot.WORD_COUNT + State.SLOTS].address())


def load_atomic(words: Buffer, index: ExprLike) -> Expr:
    return T.atomic_load(INT64, words[index].address())


def call_pthread(name: str, state: Buffer, *words: State) -> Expr:
    return call_int32(f"pthread_{name}", *(state[word].address() for word in words))


@T.inline
def _get_state_address() -> Any:
    state = T.alloc_buffer((State.SLOTS + MAX_SLOTS * Slot.WORD_COUNT,), INT64, scope="static")
    return T.address_of(state)


@T.inline
def _set_cpu_quota(cpu_count: Expr) -> None:
    state = get_state()
    T.atomic_store(state[State.CPU_QUOTA].address(), cpu_count)


@T.inline
def _get_process_id(target: Target) -> Any:
    """Return `getpid()`. That system call is slow, so a page that `fork` clears caches it."""
    state = get_state()
    if "linux" in target.triple:
        if load_atomic(state, State.PROCESS_PAGE).equal(0):
            address = call_int64("aligned_alloc", _MAX_PAGE_BYTES, _MAX_PAGE_BYTES)
            wipe = call_int32("madvise", address, _MAX_PAGE_BYTES, T.int32(_MADV_WIPEONFORK))
            # An emulator may accept any advice and ignore it.
            invalid = call_int32("madvise", address, _MAX_PAGE_BYTES, T.int32(-1))
            if (address > 0) & wipe.equal(0) & (invalid < 0):
                new_page = view_words(address)
                new_page[0] = 0
                T.atomic_store(state[State.PROCESS_PAGE].address(), address)
            else:
                T.atomic_store(state[State.PROCESS_PAGE].address(), -1)
        page_address = load_atomic(state, State.PROCESS_PAGE)
        if page_address > 0:
            page = view_words(page_address)
            if load_atomic(page, 0).equal(0):
                T.atomic_store(page[0].address(), call_int32("getpid").astype(INT64))
            return load_atomic(page, 0)
    return call_int32("getpid").astype(INT64)


@T.inline
def reset_for_process(state: Buffer) -> None:
    """Initialize `state` once in a process. A forked child has no workers, and may have locks."""
    process = call_int64("tilery_process")
    while ~load_atomic(state, State.PROCESS).equal(process):
        # The lock holds its owner's process id, so that a forked child finds it unlocked.
        if T.atomic_exchange(state[State.RESET_LOCK].address(), process).equal(process):
            call_int32("sched_yield")
        else:
            for word in (State.SLOT_END, State.STARTED_WORKERS, State.SLEEPERS):
                state[word] = 0
            for index in T.serial(MAX_SLOTS):
                slot = get_slot(state, index)
                for field in [x for x in Slot if x not in (Slot.JOB, Slot.WORD_COUNT)]:
                    slot[field] = 0
            call_int32("pthread_mutex_init", state[State.MUTEX].address(), T.handle(0))
            for condition in (State.JOB_CONDITION, State.PARKED_CONDITION):
                call_int32("pthread_cond_init", state[condition].address(), T.handle(0))
            T.atomic_store(state[State.PROCESS].address(), process)


@T.inline
def _lock_slot(context: Expr, threads: Expr) -> Any:
    """Return the index of the slot locked; or -1 if all are, or if the loop is nested in a job."""
    state = get_state()
    for index in T.serial(load_atomic(state, State.SLOT_END)):
        slot = get_slot(state, index)
        if load_atomic(slot, Slot.OWNER_CONTEXT).equal(context):
            return -1
    for index in T.serial(MAX_SLOTS):
        slot = get_slot(state, index)
        if load_atomic(slot, Slot.LOCK).equal(0):
            if T.atomic_exchange(slot[Slot.LOCK].address(), threads).equal(0):
                slot[Slot.OWNER_CONTEXT] = context
                slot[Slot.PEAK] = T.max(slot[Slot.PEAK], threads)
                if threads > load_atomic(slot, Slot.DEMAND):
                    call_int32("tilery_assign_workers")
                return index
    return -1


@T.inline
def unlock_slot(slot: Buffer) -> None:
    slot[Slot.OWNER_CONTEXT] = 0
    T.atomic_store(slot[Slot.LOCK].address(), 0)


@T.inline
def expire_demands(state: Buffer) -> None:
    if call_int64("tilery_now") > load_atomic(state, State.DEADLINE):
        call_int32("tilery_assign_workers")


@T.inline
def _update_demand(slot: Buffer, has_expired: Expr, is_peak_stale: Expr) -> None:
    demand = T.select(has_expired, 0, slot[Slot.DEMAND])
    peak = T.select(is_peak_stale, 0, load_atomic(slot, Slot.PEAK))
    if has_expired:
        slot[Slot.PEAK] = 0
    # Either a caller that has just locked the slot sees this demand, or its lock is seen below.
    if ~slot[Slot.DEMAND].equal(T.max(demand, peak)):
        T.atomic_store(slot[Slot.DEMAND].address(), T.max(demand, peak))
    slot[Slot.DEMAND] = T.max(slot[Slot.DEMAND], load_atomic(slot, Slot.LOCK))


@T.inline
def _assign_worker(state: Buffer, worker: Expr, assignment: ExprLike, has_changed: Buffer) -> None:
    """Store the assignment of `worker`, and start it if it is new."""
    word = T.meta_var(state[worker + State.ASSIGNMENTS])
    if ~word.equal(assignment):
        T.atomic_store(word.address(), assignment)
        has_changed[()] = True
    if worker > state[State.STARTED_WORKERS]:
        state[State.STARTED_WORKERS] = worker
        thread = T.alloc_buffer((), INT64)
        args = T.handle(0), T.function_address("tilery_worker"), worker.astype(HANDLE)
        if call_int32("pthread_create", T.address_of(thread), *args).equal(0):
            call_int32("pthread_detach", thread[()])


@T.inline
def _deal_workers(state: Buffer, caller_count: Expr, max_demand: Expr) -> None:
    cpu_count = T.if_then_else(caller_count > 1, call_int64("entry.count_cpus"), 1)
    quota = load_atomic(state, State.CPU_QUOTA)
    capacity = T.max(T.select(quota > 0, T.min(quota, cpu_count), cpu_count), max_demand)
    max_workers = T.min(capacity, MAX_THREADS) - caller_count
    worker_count, has_changed = T.alloc_buffer((), INT64), T.alloc_buffer((), "bool")
    worker_count[()], has_changed[()] = 0, False
    for rank, index in T.grid(max_demand, T.bind(state[State.SLOT_END])):
        slot = get_slot(state, index)
        if rank.equal(0):
            slot[Slot.TEAM_SIZE] = 1
        elif (rank < slot[Slot.DEMAND]) & (worker_count[()] < max_workers):
            worker_count[()] += 1
            slot[Slot.TEAM_SIZE] = rank + 1
            _assign_worker(state, T.bind(worker_count[()]), index * MAX_THREADS + rank, has_changed)
    for worker in T.serial(worker_count[()] + 1, state[State.STARTED_WORKERS] + 1):
        _assign_worker(state, worker, 0, has_changed)
    if has_changed[()]:
        for condition in (State.JOB_CONDITION, State.PARKED_CONDITION):
            call_pthread("cond_broadcast", state, condition)


@T.inline
def _assign_workers() -> None:
    state = get_state()
    call_pthread("mutex_lock", state, State.MUTEX)
    now = call_int64("tilery_now")
    delay = now - state[State.DEADLINE]
    if delay > 0:
        T.atomic_store(state[State.DEADLINE].address(), now + _INTERVAL_NANOSECONDS)
    caller_count, max_demand, slot_end = [T.alloc_buffer((), INT64) for _ in T.static_range(3)]
    caller_count[()], max_demand[()], slot_end[()] = 0, 0, 0
    for index in T.serial(MAX_SLOTS):
        slot = get_slot(state, index)
        # After a pause, only the first slot is likely to be used again.
        _update_demand(slot, delay > 0, (index > 0) & (delay > _INTERVAL_NANOSECONDS))
        if slot[Slot.DEMAND] > 0:
            caller_count[()] += 1
            max_demand[()], slot_end[()] = T.max(max_demand[()], slot[Slot.DEMAND]), index + 1
    T.atomic_store(state[State.SLOT_END].address(), slot_end[()])
    _deal_workers(state, T.bind(caller_count[()]), T.bind(max_demand[()]))
    call_pthread("mutex_unlock", state, State.MUTEX)


def create_state_functions(target: Target) -> dict[str, PrimFunc]:
    return {
        "tilery_state": create_c_function(_get_state_address, returns=HANDLE),
        "tilery_process": create_c_function(lambda: _get_process_id(target)),
        "tilery_lock_slot": create_c_function(_lock_slot),
        "tilery_assign_workers": create_c_function(_assign_workers, returns=INT32),
        CPU_QUOTA_SYMBOL: create_c_function(_set_cpu_quota, returns=INT32),
    }
