"""Runners: they check artifacts against the untuned kernel, and time them."""

from __future__ import annotations

import abc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilery.base import ArgumentError
from tilery.tuning import workload
from tilery.tuning.builder import Closeable, check_duration, get_class
from tilery.tuning.workers import Worker, WorkerError
from tilery.tuning.workload import Workload

#: A candidate that takes this many times as long as the untuned kernel times out.
_TIMEOUT_FACTOR = 100


@dataclass(frozen=True)
class RunnerInput:
    """An artifact to time for about `seconds`, or less if it is clearly slower than `best`.

    `best` has a time for each case of the workload. `deadline` is a `time.monotonic()`.
    `placement` seeds the tensors' offsets within a page. `alignment` has each tensor's address
    modulo the cache line size, inputs first; a tensor without an entry starts at a cache line.
    """

    artifact_path: str
    workload: Workload
    seconds: float = 0.02
    best: tuple[float, ...] | None = None
    deadline: float | None = None
    placement: int = 0
    alignment: tuple[int, ...] = ()


@dataclass(frozen=True)
class RunnerResult:
    """The seconds of one call in each case of the workload, or else why there are none."""

    run_secs: tuple[float, ...] | None = None
    error_msg: str | None = None

    def __post_init__(self) -> None:
        if (self.run_secs is None) == (self.error_msg is None):
            raise ArgumentError("A RunnerResult has exactly one of run_secs and error_msg.")


class Runner(Closeable, abc.ABC):
    @abc.abstractmethod
    def run(self, inputs: Sequence[RunnerInput]) -> list[RunnerResult]:
        """Return one result for each input, in order. A wrong output is reported as an error."""

    @staticmethod
    def create(kind: str = "local", *args: Any, **options: Any) -> Runner:
        """Return a runner of the `kind` "local" or "dask", created with the other arguments."""
        return get_class(RUNNER_CLASSES, "runner", kind)(*args, **options)


#: The class for each `kind` of `Runner.create`. The package's `__init__` adds the entries.
RUNNER_CLASSES: dict[str, type[Runner]] = {}


class LocalRunner(Runner):
    """Runs one artifact at a time, in a process that is replaced after any failure.

    That process removes the temporary directory `scratch_directory` if this one is killed.
    """

    def __init__(self, timeout_sec: float = 30.0, scratch_directory: str | None = None) -> None:
        self.timeout_sec = check_duration("timeout_sec", timeout_sec)
        self._worker = Worker(scratch_directory)
        #: For each workload, how long preparing it took.
        self._setup_seconds: dict[str, float] = {}

    def start(self) -> None:
        """Start the process ahead of its first run."""
        self._worker.start()

    def run(self, inputs: Sequence[RunnerInput]) -> list[RunnerResult]:
        try:
            return list(map(self._run_item, inputs))
        except BaseException:
            self.close()
            raise

    def _run_item(self, item: RunnerInput) -> RunnerResult:
        work, call, start = item.workload, self._worker.call, time.monotonic()
        try:
            timeout = self.timeout_sec
            untuned = call(workload.prepare_workload, work, timeout=timeout, deadline=item.deadline)
            # The pool may restart a process whose memory has grown, which then prepares again.
            self._setup_seconds.setdefault(work.key, time.monotonic() - start)
            time_limit = 1 + self._setup_seconds[work.key] + item.seconds
            timeout = min(timeout, time_limit + _TIMEOUT_FACTOR * untuned)
            job = work, item.artifact_path, item.seconds, item.best, item.placement, item.alignment
            times = call(workload.measure_candidate, *job, timeout=timeout, deadline=item.deadline)
        except WorkerError as failure:
            self.close()  # A wrong kernel may have written anywhere.
            return RunnerResult(error_msg=str(failure))
        return RunnerResult(tuple(times))

    def close(self) -> None:
        self._worker.close()
