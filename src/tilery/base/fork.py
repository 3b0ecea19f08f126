"""Fork-safe locks, and delaying `os.fork` until the child can recover from every thread's state.

The child has only the forking thread. A lock that another thread holds is never released there,
and a module that another thread is importing stays locked and half initialized.
"""

from __future__ import annotations

import _imp
import contextlib
import os
import sys
import threading
import time
import warnings
import weakref
from types import FrameType
from typing import Any

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RETRY_SECONDS, _LOCK_TIMEOUT_SECONDS = 0.005, 0.2
#: An import may itself be waiting for the forking thread, so the wait for it is bounded.
_INTERPRETER_TIMEOUT_SECONDS = 30.0
#: Python has this lock from 3.14 on, and does not reset it in a child. It has no timeout.
_WARNINGS_LOCK = getattr(warnings, "_lock", None)

_instances: weakref.WeakValueDictionary[int, ForkSafeLock] = weakref.WeakValueDictionary()
#: For each forking thread, the locks that it holds.
_acquired: dict[int, contextlib.ExitStack] = {}


class ForkSafeLock:
    """A reentrant lock that no other thread holds in a forked child, or in an unpickled copy.

    With `blocks_fork`, `os.fork` waits for the lock, so the child sees no partial update of the
    state that it guards. Otherwise the child resets it, which suits a lock that is held for long.
    """

    def __init__(self, blocks_fork: bool = False) -> None:
        self.blocks_fork = blocks_fork
        self.lock: Any = threading.RLock()
        _instances[id(self)] = self

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkSafeLock, (self.blocks_fork,)


def _list_blocking_locks() -> list[Any]:
    """Return the locks that block a fork, with the one that llvmlite holds during each call."""
    # `valuerefs` copies atomically, and other threads may be creating locks.
    locks = [x.lock for ref in _instances.valuerefs() if (x := ref()) and x.blocks_fork]
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    return locks if library is None else [*locks, library._lock._lock]


def _may_hold_interpreter_lock(frame: FrameType | None) -> bool:
    """Return whether the stack that ends at `frame` is in `warnings`, or imports for Tilery."""
    is_importing = False
    while frame is not None:
        code, module_name = frame.f_code, frame.f_globals.get("__name__")
        if module_name in ("warnings", "_py_warnings") and _WARNINGS_LOCK is not None:
            return True
        is_importing |= code.co_filename == "<frozen importlib._bootstrap>"
        if code.co_filename.startswith(_PACKAGE_DIRECTORY):
            if is_importing or (code.co_name == "<module>" and module_name != "__main__"):
                return True
        frame = frame.f_back
    return False


def _try_acquire_locks(stack: contextlib.ExitStack, is_overdue: bool) -> bool:
    """Acquire each lock onto `stack`, and return False at the first that is not available."""
    _imp.acquire_lock()  # No import can start while this is held.
    stack.callback(_imp.release_lock)
    for lock in _list_blocking_locks():
        if not lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            return False
        stack.callback(lock.release)
    if is_overdue:
        return True
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    if any(map(_may_hold_interpreter_lock, frames.values())):
        return False
    if _WARNINGS_LOCK is not None:
        stack.enter_context(_WARNINGS_LOCK)
    return True


def _acquire_locks() -> None:
    """Acquire all locks or none, and retry, so that no lock order can deadlock."""
    deadline = time.monotonic() + _INTERPRETER_TIMEOUT_SECONDS
    while True:
        with contextlib.ExitStack() as stack:
            if _try_acquire_locks(stack, time.monotonic() > deadline):
                _acquired[threading.get_ident()] = stack.pop_all()
                return
        time.sleep(_RETRY_SECONDS)


def _release_locks() -> None:
    if stack := _acquired.pop(threading.get_ident(), None):
        stack.close()


def _reset_locks() -> None:
    _release_locks()
    for instance in _instances.values():
        if not instance.lock._is_owned():
            instance.lock._at_fork_reinit()


os.register_at_fork(
    before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_reset_locks
)
