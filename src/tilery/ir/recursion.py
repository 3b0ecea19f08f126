"""The interpreter settings that deep or large programs need. All threads share those settings."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator

from tilery.base import IRError
from tilery.base.fork import ForkSafeLock

_RAISED_LIMIT = 8000
_BUILD_SWITCH_INTERVAL, _BUILD_GC_THRESHOLD = 5e-4, 400_000
_NESTING_MESSAGE = "The program nests too deeply: write a long sum as a loop, and end recursion."

_lock = ForkSafeLock(blocks_fork=True)
#: One entry for each active `raise_recursion_limit`. The last one to exit restores the limit.
_thread_ids: list[int] = []
_restore_limit = contextlib.ExitStack()
#: Whether an enclosing `call_with_recursion_retry` will handle a `RecursionError`.
_can_retry = contextvars.ContextVar("can_retry", default=False)


def _has_other_threads() -> bool:
    return len(sys._current_frames()) > 1


def call_with_recursion_retry[R](function: Callable[[], R]) -> R:
    """Call `function` so that other threads see a raised recursion limit only if it is needed.

    If there are such threads, the first attempt runs at the current limit, and a `RecursionError`
    repeats the call at the raised one. So `function` must be safe to call twice.
    """
    if not _can_retry.get() and sys.getrecursionlimit() < _RAISED_LIMIT and _has_other_threads():
        token = _can_retry.set(True)
        try:
            return function()
        except Exception as error:
            if not should_retry(error):
                raise
        finally:
            _can_retry.reset(token)
    with raise_recursion_limit():
        return function()


def should_retry(error: Exception) -> bool:
    """Return whether `error` must propagate, for `call_with_recursion_retry` to repeat the call."""
    return _can_retry.get() and any(isinstance(e, RecursionError) for e in (error, error.__cause__))


@contextlib.contextmanager
def raise_recursion_limit(error: Exception | None = None) -> Iterator[None]:
    """Raise the recursion limit temporarily, and raise `error` if that limit is exceeded.

    This does nothing in the first attempt of `call_with_recursion_retry`.
    """
    if _can_retry.get():
        yield
        return
    thread_id = threading.get_ident()
    with _lock:
        if not _thread_ids:
            _restore_limit.callback(sys.setrecursionlimit, limit := sys.getrecursionlimit())
            sys.setrecursionlimit(max(_RAISED_LIMIT, limit))
        _thread_ids.append(thread_id)
    try:
        yield
    except RecursionError:
        raise error or IRError(_NESTING_MESSAGE) from None
    finally:
        with _lock:
            _thread_ids.remove(thread_id)
            if not _thread_ids:
                _restore_limit.close()


def _remove_other_threads() -> None:
    """Count the threads that did not survive a fork as having exited."""
    _thread_ids[:] = [other for other in _thread_ids if other == threading.get_ident()]
    if not _thread_ids:
        _restore_limit.close()


os.register_at_fork(after_in_child=_remove_other_threads)


@contextlib.contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the cycle collector if there is no other thread. ASTs and Docs have no cycles."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled() and not _has_other_threads():
            stack.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def apply_build_settings() -> Iterator[None]:
    """If there is no other thread, hand over the GIL sooner and collect cycles less often.

    A build's threads need the GIL briefly, and most of the objects that it creates are acyclic.
    """
    with contextlib.ExitStack() as stack:
        if not _has_other_threads():
            stack.callback(sys.setswitchinterval, interval := sys.getswitchinterval())
            sys.setswitchinterval(min(interval, _BUILD_SWITCH_INTERVAL))
            if (threshold := gc.get_threshold()[0]) > 0:  # 0 disables collection.
                stack.callback(gc.set_threshold, threshold)
                gc.set_threshold(max(threshold, _BUILD_GC_THRESHOLD))
        yield
