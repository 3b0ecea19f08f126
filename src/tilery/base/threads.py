"""Background threads. `concurrent.futures` rejects tasks once the main thread has exited."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any


def run_in_thread[V](function: Callable[..., V], *args: Any) -> Callable[[], V]:
    """Start `function(*args)` in a thread, and return a function that waits for its result.

    The interpreter waits for the thread before it exits, even if a daemon thread started it.
    """
    results: list[V] = []
    errors: list[Exception] = []

    def run_function() -> None:
        try:
            results.append(function(*args))
        except Exception as error:
            errors.append(error)

    def wait_for_result() -> V:
        if thread.ident is not None:
            thread.join()
        if errors:
            raise errors[0]
        return results[0]

    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=(run_function,), daemon=False)
    try:
        thread.start()
    except RuntimeError:  # The system allows no more threads.
        run_function()
    return wait_for_result
