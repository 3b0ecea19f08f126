"""Building and timing on a `dask.distributed` cluster. Artifacts are transferred as bytes.

A cluster worker runs each job in a subprocess, so that a faulty candidate cannot crash the
worker.
"""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import os
import pickle
import queue
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tilery.base import Target, TileryError
from tilery.tuning import serialization
from tilery.tuning.builder import (
    BuilderInput,
    BuilderResult,
    DirectoryBuilder,
    build_in_worker,
    check_duration,
    initialize_worker,
)
from tilery.tuning.runner import LocalRunner, Runner, RunnerInput, RunnerResult
from tilery.tuning.workers import Worker

_POLL_SECONDS, _CONNECT_SECONDS = 0.2, 10
#: Added to a job's timeout, for queueing and for starting a process.
_GRACE_SECONDS = 60
_MAX_ATTEMPTS = 3


class _Connection:
    """A dask client, and a token that identifies our state on its workers."""

    def __init__(self, cluster: Any) -> None:
        try:
            import distributed
        except ImportError:
            raise TileryError("A cluster needs dask: pip install 'tilery[cluster]'.") from None
        self._cluster = cluster
        self._client_class: Any = distributed.Client
        self._client: Any = None
        self.token = uuid.uuid4().hex
        self.client  # noqa: B018  # Report a wrong address early.

    @property
    def client(self) -> Any:
        if isinstance(self._cluster, self._client_class):
            self._client = self._cluster
        elif self._client is None:
            try:
                self._client = self._client_class(
                    self._cluster, timeout=_CONNECT_SECONDS, set_as_default=False
                )
            except (OSError, ValueError, TypeError) as error:
                raise TileryError(f"Cannot reach the cluster {self._cluster!r}: {error}") from None
        return self._client

    def get_workers(self) -> dict[str, Any]:
        return dict(self.client.scheduler_info(n_workers=-1)["workers"])

    def close(self) -> None:
        if self._client is not None and self._client.status == "running":
            self._client.run(_release_client_state, self.token, on_error="ignore")
            if self._client is not self._cluster:
                self._client.close()
        self._client = None


def _to_timeout(deadline: float | None) -> float | None:
    """Convert a deadline to the seconds until it, since machines do not share a clock."""
    return None if deadline is None else deadline - time.monotonic()


def _to_deadline(remaining: float | None) -> float | None:
    return None if remaining is None else time.monotonic() + remaining


class DaskBuilder(DirectoryBuilder):
    """A builder on `cluster`: a scheduler's address or a `Client`. See also `LocalBuilder`."""

    def __init__(
        self,
        cluster: Any,
        timeout_sec: float = 30.0,
        f_build: Callable[[Any, Target, Mapping[str, Any] | None], Any] | None = None,
        f_export: Callable[[Any], str] | None = None,
        initializer: Callable[[], object] | None = None,
    ) -> None:
        self.timeout_sec = check_duration("timeout_sec", timeout_sec)
        self._connection, self._hooks = _Connection(cluster), (f_build, f_export, initializer)
        self._registry_state: object = None

    @property
    def max_workers(self) -> int:
        return sum(worker["nthreads"] for worker in self._connection.get_workers().values()) or 1

    def build(self, inputs: Sequence[BuilderInput]) -> list[BuilderResult]:
        if self._registry_state != (state := serialization.get_registry_state()):
            self._packed, self._registry_state = serialization.serialize_hooks(*self._hooks), state
        client, token = self._connection.client, self._connection.token
        submit = functools.partial(client.submit, _build_remotely, token, self._packed, pure=False)
        futures = [
            submit(pickle.dumps(x), self.timeout_sec, _to_timeout(x.deadline)) for x in inputs
        ]
        try:
            return [self._wait_for_result(future, x.deadline) for future, x in zip(futures, inputs)]
        finally:
            client.cancel(futures)

    def _wait_for_result(self, future: Any, deadline: float | None) -> BuilderResult:
        """Wait for `future`. The scheduler reassigns the jobs of a worker that dies."""
        timeout = self.timeout_sec + _GRACE_SECONDS
        remaining = _to_timeout(deadline)
        try:
            built = future.result(
                timeout if remaining is None else max(min(remaining, timeout), 0.01)
            )
        except TimeoutError:
            return BuilderResult(error_msg="It timed out on the cluster.")
        except (Exception, CancelledError) as error:
            return BuilderResult(error_msg=f"{type(error).__name__}: {error}")
        if isinstance(built, str):
            return BuilderResult(error_msg=built)
        descriptor, path = tempfile.mkstemp(dir=self.directory)
        with open(descriptor, "wb") as file:
            file.write(built)
        return BuilderResult(path)

    def close(self) -> None:
        self._connection.close()
        super().close()


class DaskRunner(Runner):
    """Times on the machines whose CPU is the target's, through one worker on each."""

    def __init__(self, cluster: Any, timeout_sec: float = 30.0) -> None:
        self.timeout_sec = check_duration("timeout_sec", timeout_sec)
        self._connection = _Connection(cluster)
        self._hardware: dict[str, Target] = {}

    def _find_matching_workers(self, target: Target) -> list[str]:
        workers = self._connection.get_workers()
        if new := [address for address in workers if address not in self._hardware]:
            run = self._connection.client.run
            self._hardware |= run(Target.create, "cpu", workers=new, on_error="ignore")
        known = {address: self._hardware[address] for address in workers.keys() & self._hardware}
        by_host = {
            workers[address]["host"]: address
            for address in sorted(known, reverse=True)
            if matches_target(known[address], target)
        }
        if known and not by_host:
            available = ", ".join(sorted(set(map(str, known.values()))))
            raise TileryError(f"No worker of the cluster is a {target}, only: {available}.")
        return list(by_host.values())

    def run(self, inputs: Sequence[RunnerInput]) -> list[RunnerResult]:
        results: dict[int, RunnerResult] = {}
        for target in dict.fromkeys(item.workload.target for item in inputs):
            for _ in range(_MAX_ATTEMPTS):
                jobs: queue.SimpleQueue[tuple[int, RunnerInput]] = queue.SimpleQueue()
                for index, item in enumerate(inputs):
                    if item.workload.target == target and index not in results:
                        jobs.put((index, item))
                if jobs.empty():
                    break
                if not (addresses := self._find_matching_workers(target)):
                    time.sleep(1)  # A worker that died may be restarting.
                    continue
                stop = threading.Event()
                drain = functools.partial(self._drain_jobs, jobs, results, stop)
                with ThreadPoolExecutor(len(addresses)) as threads:
                    try:
                        list(threads.map(drain, addresses))
                    finally:
                        stop.set()
        lost = RunnerResult(error_msg="All cluster workers died before timing it.")
        return [results.get(index, lost) for index in range(len(inputs))]

    def _drain_jobs(
        self,
        jobs: queue.SimpleQueue[tuple[int, RunnerInput]],
        results: dict[int, RunnerResult],
        stop: threading.Event,
        address: str,
    ) -> None:
        """Run `jobs` one at a time on the worker at `address`, until none is left or it dies."""
        while not stop.is_set():
            try:
                index, item = jobs.get_nowait()
            except queue.Empty:
                return
            paths = item.artifact_path, item.workload.reference_path
            job = pickle.dumps((item, *(Path(path).read_bytes() for path in paths)))
            args = self._connection.token, job, self.timeout_sec, _to_timeout(item.deadline)
            submit = self._connection.client.submit
            future = submit(_run_remotely, *args, workers=[address], pure=False)
            end = time.monotonic() + self.timeout_sec + _GRACE_SECONDS
            end = min(item.deadline or end, end)
            while index not in results:
                try:
                    results[index] = future.result(_POLL_SECONDS)
                except TimeoutError:
                    if stop.is_set() or address not in self._connection.get_workers():
                        future.cancel()
                        return
                    if time.monotonic() > end:
                        future.cancel()
                        results[index] = RunnerResult(error_msg="It timed out on the cluster.")
                except (Exception, CancelledError) as error:
                    results[index] = RunnerResult(error_msg=f"{type(error).__name__}: {error}")

    def close(self) -> None:
        self._connection.close()


def matches_target(hardware: Target, target: Target) -> bool:
    """Return whether timings on `hardware` apply to `target`: its model, or a generic level."""
    same = hardware.model == target.model or target.model.startswith("x86-64")
    return same and target.features <= hardware.features


# What follows runs on the cluster's workers.


class _ClientState:
    """The processes and the files of one builder or runner."""

    def __init__(self) -> None:
        # A worker under a nanny is a daemon, and Python lets a daemon start no process.
        multiprocessing.current_process().daemon = False
        self.directory = tempfile.mkdtemp(prefix="tilery-tuning-")
        self.builders: dict[tuple[int, bytes], Worker] = {}
        self.runner: LocalRunner | None = None


_client_states: dict[str, _ClientState] = {}
_state_lock, _timing_lock = threading.Lock(), threading.Lock()


def _get_client_state(token: str) -> _ClientState:
    with _state_lock:
        return _client_states.get(token) or _client_states.setdefault(token, _ClientState())


def _build_remotely(
    token: str, packed: bytes, job: bytes, timeout: float, remaining: float | None
) -> bytes | str:
    state, key = _get_client_state(token), (threading.get_ident(), packed)
    setup = functools.partial(initialize_worker, packed)
    worker = state.builders.setdefault(key, Worker(state.directory, setup))
    item = dataclasses.replace(pickle.loads(job), deadline=_to_deadline(remaining))
    result = build_in_worker(worker, item, timeout)
    if result.artifact_path is None:
        return str(result.error_msg)
    data = Path(result.artifact_path).read_bytes()
    if result.artifact_path.startswith(state.directory):
        os.unlink(result.artifact_path)
    return data


def _run_remotely(token: str, job: bytes, timeout: float, remaining: float | None) -> RunnerResult:
    state, (item, *files) = _get_client_state(token), pickle.loads(job)
    with _timing_lock, tempfile.TemporaryDirectory(dir=state.directory) as directory:
        paths = [os.path.join(directory, name) for name in ("candidate", "reference")]
        for path, data in zip(paths, files):
            Path(path).write_bytes(data)
        workload = dataclasses.replace(item.workload, reference_path=paths[1])
        item = dataclasses.replace(
            item, artifact_path=paths[0], workload=workload, deadline=_to_deadline(remaining)
        )
        state.runner = state.runner or LocalRunner(timeout, state.directory)
        return state.runner.run([item])[0]


def _release_client_state(token: str) -> None:
    if state := _client_states.pop(token, None):
        for owner in (*state.builders.values(), state.runner):
            if owner:
                owner.close()
        shutil.rmtree(state.directory, ignore_errors=True)
