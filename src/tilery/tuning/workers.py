"""A process that runs one call at a time, and is replaced when it hangs or dies."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

from loky import ProcessPoolExecutor

from tilery.base.fork import ForkSafeLock

#: The timeout in seconds for starting a process and importing the compiler.
_STARTUP_TIMEOUT = 120.0
#: Libraries whose idle threads would spin beside a kernel that is being timed.
_SINGLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class WorkerError(Exception):
    """A call raised an exception, timed out, or crashed its process."""


class Worker:
    """One process in its own pool, since a pool that loses a process fails all of its calls.

    The process is spawned on the first call. `directory` is its temporary directory, which it
    removes if its parent dies.
    """

    def __init__(
        self, directory: str | None = None, setup: Callable[[], object] | None = None
    ) -> None:
        self._directory, self._setup = directory, setup
        self._pool: Any = None
        self._lock, self._process_id = ForkSafeLock(), os.getpid()

    def _forget_inherited_pool(self) -> None:
        """Drop a pool of the parent process, whose threads a forked child does not have."""
        if self._process_id != os.getpid():
            self._pool, self._process_id = None, os.getpid()

    def start(self) -> Any:
        """Start the process if there is none, without waiting for it."""
        with self._lock:
            self._forget_inherited_pool()
            if self._pool is None:
                arguments = os.getpid(), self._directory, self._setup
                self._pool = ProcessPoolExecutor(
                    1,
                    initializer=_initialize_process,
                    initargs=arguments,
                    env=_SINGLE_THREAD_ENVIRONMENT,
                )
                self._ready = self._pool.submit(_call_and_convert_errors, int)
            return self._pool

    def call[R](
        self, function: Callable[..., R], *args: Any, timeout: float, deadline: float | None = None
    ) -> R:
        """Return `function(*args)`. `timeout` excludes startup. `deadline` is monotonic time."""

        def wait_for_result(future: Any, seconds: float) -> Any:
            if deadline is not None:
                seconds = min(seconds, max(deadline - time.monotonic(), 0))
            try:
                error = future.exception(seconds)
            except TimeoutError:
                self.close()
                raise WorkerError(f"It timed out after {seconds:.3g} s.") from None
            if isinstance(error, BrokenExecutor):
                self.close()
                codes = str(error).partition("exit codes of the workers are ")[2].split("\n")[0]
                raise WorkerError(f"The worker died{f' with {codes}' if codes else ''}.")
            if error is not None:
                kind = "" if isinstance(error, WorkerError) else f"{type(error).__name__}: "
                raise WorkerError(f"{kind}{error}")
            return future.result()

        if deadline is not None and time.monotonic() >= deadline:
            raise WorkerError("It timed out before it started.")
        for is_last in (False, True):
            pool = self.start()
            wait_for_result(self._ready, _STARTUP_TIMEOUT)
            try:
                future = pool.submit(_call_and_convert_errors, function, *args)
            except RuntimeError:  # It died while it was idle, so this call is retried.
                self.close()
                if is_last:
                    raise WorkerError("The worker died.") from None
            else:
                break
        result: R = wait_for_result(future, timeout)
        return result

    def close(self) -> None:
        with self._lock:
            self._forget_inherited_pool()
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(kill_workers=True)


_setup_error: list[BaseException] = []


def _initialize_process(
    parent: int, directory: str | None, setup: Callable[[], object] | None
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    tempfile.tempdir = directory
    threading.Thread(target=_exit_with_parent, args=(parent, directory), daemon=True).start()
    try:
        if setup:
            setup()
    except Exception as error:
        _setup_error.append(error)


def _exit_with_parent(parent: int, directory: str | None) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    if directory:
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


def _call_and_convert_errors[R](function: Callable[..., R], *args: Any) -> R:
    """Call `function`, and convert any exception to text, since not all can be pickled."""
    try:
        for error in _setup_error:
            raise WorkerError(f"The worker could not start: {type(error).__name__}: {error}")
        return function(*args)
    except WorkerError:
        raise
    except BaseException as error:
        raise WorkerError(f"{type(error).__name__}: {error}") from None
