"""The native functions that `codegen.interrupts` calls from long loops and recursion.

Each returns 1, with a message in the call's context, if the caller must fail.
"""

from __future__ import annotations

from typing import Any

from tilery.base import HANDLE, INT32, INT64
from tilery.codegen.entry.frame import (
    MESSAGE,
    SIGNAL_STATE,
    Frame,
    call_int32,
    call_int64,
    call_weak,
    create_c_function,
    create_c_functions,
    read_clock,
    view_words,
    with_attrs,
)
from tilery.ir import Expr
from tilery.runtime.abi import INTERRUPTED_MESSAGE, SignalState
from tilery.script import tirx as T
from tilery.tensor import PrimFunc

#: Taking the GIL from a busy thread costs a switch interval, which is 5 ms by default.
_SIGNAL_INTERVAL_NANOSECONDS = 100_000_000
#: `CLOCK_MONOTONIC_COARSE` on Linux, and `CLOCK_MONOTONIC` on macOS.
_COARSE_CLOCK = 6
#: The stack that remains for a function's frame, its callees and Python's signal handlers.
_STACK_RESERVE_BYTES = 512 << 10
_PTHREAD_ATTR_WORDS = 16


def create_polling_functions() -> dict[str, PrimFunc]:
    public = create_c_functions("tilery_", poll=_poll, poll_recursion=_poll_recursion)
    return with_attrs(public, export=True) | {
        "entry.read_clock": create_c_function(lambda: read_clock(_COARSE_CLOCK)),
        "entry.get_stack_limit": create_c_function(_get_stack_limit),
    }


def _record_error(context: Expr, message: str) -> Expr:
    return call_int32("tilery_fail", context.astype(HANDLE), message, *[T.int64(0)] * 4)


@T.inline
def _poll(context: Expr) -> Any:
    """Fail if another thread of the call has failed, or if a Python signal handler raises.

    Only Python's main thread runs handlers. A context with a `SignalState` starts a frame.
    """
    frame = view_words(context)
    if T.atomic_load(INT64, frame[MESSAGE].address()) > 0:
        return 1
    state = view_words(frame[SIGNAL_STATE])
    if frame[SIGNAL_STATE].equal(0) or not state[SignalState.THREAD_ID].equal(
        call_int64("pthread_self")
    ):
        return 0
    if frame[Frame.SIGNAL_DEADLINE] > 0:
        if call_int64("entry.read_clock") < frame[Frame.SIGNAL_DEADLINE]:
            return 0
        gil_state = call_weak("PyGILState_Ensure", returns=INT32)
        if call_weak("PyErr_CheckSignals", returns=INT32) < 0:
            exception = call_weak("PyErr_GetRaisedException")
            call_weak("PyList_Append", state[SignalState.EXCEPTIONS], exception)
            call_weak("Py_DecRef", exception)
            frame[Frame.IS_INTERRUPTED] = 1
            _record_error(context, INTERRUPTED_MESSAGE)
        call_weak("PyGILState_Release", gil_state)
    frame[Frame.SIGNAL_DEADLINE] = call_int64("entry.read_clock") + _SIGNAL_INTERVAL_NANOSECONDS
    return frame[Frame.IS_INTERRUPTED]


@T.inline
def _poll_recursion(context: Expr) -> Any:
    """Poll, and fail if the calling thread's stack is nearly exhausted."""
    marker = T.alloc_local((), INT64)
    if T.address_of(marker).astype(INT64) < call_int64("entry.get_stack_limit"):
        _record_error(context, "The recursion is too deep for the thread's stack.")
        return 1
    return call_int64("tilery_poll", context)


@T.inline
def _get_stack_limit() -> Any:
    """Return the lowest address that recursion may reach on the calling thread; 1 if unknown."""
    key_plus_one = T.alloc_buffer((), INT64, scope="static")
    if T.atomic_load(INT64, T.address_of(key_plus_one)).equal(0):
        new_key = T.alloc_local((), INT64)
        new_key[()] = 0
        if call_int32("pthread_key_create", T.address_of(new_key), T.handle(0)) > 0:
            return 1
        # If two threads race here, one key goes unused.
        T.atomic_store(T.address_of(key_plus_one), new_key[()] + 1)
    key = T.atomic_load(INT64, T.address_of(key_plus_one)) - 1
    limit, size = [T.alloc_local((), INT64) for _ in range(2)]
    limit[()] = call_int64("pthread_getspecific", key)
    if limit[()].equal(0):
        limit[()] = 1
        attributes = T.alloc_local((_PTHREAD_ATTR_WORDS,), INT64)
        address = T.address_of(attributes)
        if T.function_address("pthread_getattr_np").astype(INT64) > 0:
            if (
                call_weak("pthread_getattr_np", call_int64("pthread_self"), address, returns=INT32)
                < 1
            ):
                results = (T.address_of(limit), T.address_of(size))
                call_int32("pthread_attr_getstack", address, *results)
                call_int32("pthread_attr_destroy", address)
                limit[()] += T.min(size[()] // 2, _STACK_RESERVE_BYTES)
        call_int32("pthread_setspecific", key, limit[()])
    return limit[()]
