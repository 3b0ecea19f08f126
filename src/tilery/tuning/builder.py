"""Builders: from modules to artifacts that `tilery.load` opens."""

from __future__ import annotations

import abc
import atexit
import contextlib
import functools
import gc
import os
import queue
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from tilery.base import ArgumentError, PrecisionPolicy, Target, format_suggestion
from tilery.driver.compilation.build import build_artifact
from tilery.driver.compilation.sources import import_module
from tilery.driver.models.model import CompiledModel
from tilery.graph import Constant, Function
from tilery.ir import IRModule, substitute
from tilery.runtime.dlpack import as_numpy
from tilery.runtime.host import get_thread_count
from tilery.tuning import serialization
from tilery.tuning.workers import Worker, WorkerError


@dataclass(frozen=True)
class BuilderInput:
    """A function or a module, and the tensors to bind as constants to a graph's named inputs.

    A build should be abandoned at `deadline`, which is a value of `time.monotonic()`.
    """

    mod: Any
    target: Target
    params: Mapping[str, Any] | None = None
    _: KW_ONLY
    precision: str = "float32"
    deadline: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", Target.create(self.target))
        PrecisionPolicy.create(self.precision)


@dataclass(frozen=True)
class BuilderResult:
    artifact_path: str | None = None
    error_msg: str | None = None

    def __post_init__(self) -> None:
        if (self.artifact_path is None) == (self.error_msg is None):
            raise ArgumentError("A BuilderResult has exactly one of artifact_path and error_msg.")


class Closeable:
    """An owner of processes or files, which `close` or the end of a `with` releases."""

    def close(self) -> None:
        """Release the resources. Later use acquires them again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Builder(Closeable, abc.ABC):
    @abc.abstractmethod
    def build(self, inputs: Sequence[BuilderInput]) -> list[BuilderResult]:
        """Return one result for each input, in order. A failed build has an `error_msg`."""

    def discard(self, result: BuilderResult) -> None:
        """Delete the artifact of `result`, which is no longer needed."""

    @staticmethod
    def create(kind: str = "local", *args: Any, **options: Any) -> Builder:
        """Return a builder of the `kind` "local" or "dask", created with the other arguments."""
        return get_class(BUILDER_CLASSES, "builder", kind)(*args, **options)


#: The class for each `kind` of `Builder.create`. The package's `__init__` adds the entries.
BUILDER_CLASSES: dict[str, type[Builder]] = {}


def get_class[C](classes: Mapping[str, C], role: str, kind: object) -> C:
    if not isinstance(kind, str) or kind not in classes:
        hint = format_suggestion(str(kind), classes)
        raise ArgumentError(f"Unknown {role} kind {kind!r}.{hint} Known: {', '.join(classes)}.")
    return classes[kind]


def check_duration(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not 0 < value < 1e9:
        raise ArgumentError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def _remove_directory(path: str, owner_process_id: int) -> None:
    """Remove `path`, unless this is a forked child, whose parent still uses it."""
    if os.getpid() == owner_process_id:
        shutil.rmtree(path, ignore_errors=True)


class DirectoryBuilder(Builder):
    """A builder that stores artifacts in a temporary directory until `close` or process exit."""

    _directory: str | None = None

    @property
    def directory(self) -> str:
        if self._directory is None:
            self._directory = tempfile.mkdtemp(prefix="tilery-tuning-")
            self._remove = functools.partial(_remove_directory, self._directory, os.getpid())
            atexit.register(self._remove)
        return self._directory

    def discard(self, result: BuilderResult) -> None:
        path = result.artifact_path
        if path and self._directory and path.startswith(self._directory):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def close(self) -> None:
        if self._directory is not None:
            self._remove()
            atexit.unregister(self._remove)
            self._directory = None


class LocalBuilder(DirectoryBuilder):
    """Builds in `max_workers` processes, which are reused.

    `f_build(mod, target, params)` builds, and `f_export(built)` writes the result and returns its
    path. `initializer()` runs once in each process.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        timeout_sec: float = 30.0,
        f_build: Callable[[Any, Target, Mapping[str, Any] | None], Any] | None = None,
        f_export: Callable[[Any], str] | None = None,
        initializer: Callable[[], object] | None = None,
    ) -> None:
        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise ArgumentError(f"max_workers must be a positive integer, not {max_workers!r}.")
        self.max_workers = max_workers or get_thread_count(None)
        self.timeout_sec = check_duration("timeout_sec", timeout_sec)
        self._hooks = f_build, f_export, initializer
        self._workers: list[Worker] = []
        self._registry_state: object = None

    def start(self) -> None:
        """Start the workers ahead of their first build."""
        if self._registry_state != (state := serialization.get_registry_state()):
            self._stop_workers()
            packed = serialization.serialize_hooks(*self._hooks)
            setup = functools.partial(initialize_worker, packed)
            self._workers = [Worker(self.directory, setup) for _ in range(self.max_workers)]
            self._registry_state = state
        self._workers[0].start()

    def build(self, inputs: Sequence[BuilderInput]) -> list[BuilderResult]:
        self.start()
        idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in reversed(self._workers):
            idle.put(worker)

        def build_item(item: BuilderInput) -> BuilderResult:
            worker = idle.get()
            try:
                return build_in_worker(worker, item, self.timeout_sec)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(self.max_workers)
        try:
            return list(threads.map(build_item, inputs))
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            self._stop_workers()
            raise
        finally:
            threads.shutdown()

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.close()
        self._workers, self._registry_state = [], None

    def close(self) -> None:
        self._stop_workers()
        super().close()


def build_in_worker(worker: Worker, item: BuilderInput, timeout: float) -> BuilderResult:
    try:
        path = worker.call(_build_and_export, item, timeout=timeout, deadline=item.deadline)
        return BuilderResult(path)
    except WorkerError as failure:
        return BuilderResult(error_msg=str(failure))


_hooks: list[Any] = []


def initialize_worker(packed: bytes) -> None:
    """Prepare a worker from the result of `serialization.pack(f_build, f_export, initializer)`."""
    *_hooks[:], initializer = serialization.deserialize_hooks(packed)
    if initializer:
        initializer()
    gc.freeze()  # The imported modules need not be scanned for cycles repeatedly.


def _build_and_export(item: BuilderInput) -> str:
    f_build, f_export = _hooks
    if f_build:
        built = f_build(item.mod, item.target, item.params)
    else:
        module = _bind_constants(item.mod, item.params or {})
        built = build_artifact(module, item.target, item.precision)
    path = os.fspath((f_export or _export_artifact)(built))
    if not os.path.isfile(path):
        raise WorkerError(f"f_export returned {path!r}, which is not a file.")
    return str(path)


def _export_artifact(built: Any) -> str:
    artifact = built._artifact if isinstance(built, CompiledModel) else built
    descriptor, path = tempfile.mkstemp(".tilery")
    with open(descriptor, "wb") as file:
        artifact.write(file)
    return path


def _bind_constants(source: Any, params: Mapping[str, Any]) -> IRModule:
    """Return the module of `source`, with the graph inputs in `params` bound as constants."""
    module = import_module(source)
    graphs = [name for name, f in module.functions.items() if isinstance(f, Function)]
    if not params or not graphs:
        return module
    name = "main" if "main" in graphs else graphs[0]
    input_names = [param.name for param in module[name].params]
    for key in params.keys() - input_names:
        raise ArgumentError(
            f"params: {name} has no input {key!r}.{format_suggestion(key, input_names)}"
        )
    arrays = {key: np.asarray(as_numpy(value)) for key, value in params.items()}
    module = import_module(module, {key: array.shape for key, array in arrays.items()})
    function = module[name]
    constants = {p: Constant(arrays[p.name]) for p in function.params if p.name in arrays}
    for param, constant in constants.items():
        if (expected := getattr(param.type, "dtype", None)) != constant.type.dtype:
            raise ArgumentError(f"params: {param.name!r} is {constant.type.dtype}, not {expected}.")
    remaining = tuple(param for param in function.params if param not in constants)
    bound = function.replace(params=remaining, body=substitute(function.body, constants))
    return module.with_functions({name: bound})
