"""The state through which a long native call runs Python's signal handlers."""

from __future__ import annotations

import ctypes
import os
import threading

from tilery.runtime.abi import SignalState

#: Native code appends the exception that a handler raised, and then fails the call.
_exceptions: list[BaseException] = []
_state = (ctypes.c_uint64 * len(SignalState))()
_state[SignalState.THREAD_ID] = threading.main_thread().ident or 0
_state[SignalState.EXCEPTIONS] = id(_exceptions)
#: The last argument of an entry.
SIGNAL_STATE_ADDRESS = ctypes.addressof(_state)


def pop_handler_exception() -> BaseException | None:
    """Return the exception with which a signal handler interrupted the latest call."""
    exception = _exceptions[-1] if _exceptions else None
    _exceptions.clear()
    return exception


def _update_main_thread() -> None:
    """Record the forking thread as the main thread of the child process."""
    _state[SignalState.THREAD_ID] = threading.get_ident()


os.register_at_fork(after_in_child=_update_main_thread)
