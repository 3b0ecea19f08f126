"""The artifact of a source: from the cache, and from the compiler only after a miss."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilery.base import Target, TileryError
from tilery.base.threads import run_in_thread
from tilery.runtime import cache, keys
from tilery.runtime.artifact import Artifact
from tilery.runtime.memory import release_heap

if TYPE_CHECKING:
    from tilery.driver.database import BestRecords
    from tilery.ir import IRModule

#: Below this many bytes of weights, trimming the heap costs more time than it is worth.
_MIN_BYTES_TO_TRIM_HEAP = 1 << 20


def compile_artifact(
    source: Any, target: Target, precision: str, shapes: Any = None, database: Any = None
) -> Artifact:
    """Return the artifact of `source`. The parameters are those of `tilery.compile`."""
    records: BestRecords = {}
    if database is not None:
        from tilery.driver.database import Database

        records = Database(database, create=False).get_best_records(target, precision)
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        return _compile_file(Path(source), target, precision, shapes, records)
    from tilery.driver.compilation.sources import hash_module, import_module
    from tilery.ir.recursion import call_with_recursion_retry

    def compile_object() -> Artifact:
        modules = [import_module(source, shapes)]  # `pop` passes on the only reference.
        return build_cached(hash_module(modules[0]), modules.pop, target, precision, records)

    return call_with_recursion_retry(compile_object)


def build_cached(
    identity: object,
    make_module: Callable[[], IRModule],
    target: Target,
    precision: str,
    records: BestRecords | None = None,
) -> Artifact:
    """Return the artifact cached under the JSON value `identity`, or build `make_module()`."""
    key = (
        None
        if keys.is_customized()
        else keys.compute_key(identity, target, precision, records or {})
    )
    if key and (cached := cache.load_entry(key, Artifact.read)):
        return cached
    artifact = _build_module(make_module, target, precision, records)
    if key:
        cache.store_entry(key, artifact.write, artifact.size)
    return artifact


def _build_module(
    make_module: Callable[[], IRModule], target: Target, precision: str, records: BestRecords | None
) -> Artifact:
    from tilery.ir.recursion import apply_build_settings, call_with_recursion_retry

    def build_with_records() -> Artifact:
        from tilery.driver.compilation.build import build_artifact

        if not records:
            return build_artifact(make_module(), target, precision)
        from tilery.driver.compilation.tuning_records import apply_best_records

        module = make_module()
        # A variant may have changed since it was tuned. Any other error is raised again below.
        with contextlib.suppress(TileryError):
            return build_artifact(apply_best_records(module, records), target, precision)
        return build_artifact(module, target, precision)

    cache.wait_for_stores()  # Their threads would rule out the settings.
    with apply_build_settings():
        artifact = call_with_recursion_retry(build_with_records)
    if artifact.weights.size >= _MIN_BYTES_TO_TRIM_HEAP:
        release_heap()
    return artifact


def _compile_file(
    path: Path, target: Target, precision: str, shapes: Any, records: BestRecords
) -> Artifact:
    """Compile an ONNX file. A separate entry lists its external files, so a hit parses nothing."""

    @functools.cache
    def compute_artifact_key(*names: str) -> str:
        return keys.compute_key(key, [keys.hash_file(path.parent / name) for name in names])

    start_ns, key = time.time_ns(), None
    if not keys.is_customized() and cache.get_max_bytes():
        # The importer reports any file that cannot be read here.
        with contextlib.suppress(OSError, ValueError, TypeError):
            shapes_json = json.dumps(shapes, sort_keys=True, default=keys.to_json_value)
            source = keys.hash_file(path), path.suffix, keys.get_package_version("onnx")
            key = keys.compute_key(source, target, precision, shapes_json, records)
            if (names := cache.load_entry(key, json.load)) is not None:
                if cached := cache.load_entry(compute_artifact_key(*names), Artifact.read):
                    return cached

    external_files: list[str] = []
    pending_keys: list[Callable[[], str]] = []

    def import_file() -> IRModule:
        from tilery.driver.compilation.sources import import_module

        module = import_module(path, shapes)
        external_files[:] = sorted(set(module.attrs.get("external_files", ())))
        if key:  # The external files are hashed while the passes run.
            pending_keys.append(run_in_thread(compute_artifact_key, *external_files))
        return module

    artifact = _build_module(import_file, target, precision, records)
    if key:
        with contextlib.suppress(OSError):
            artifact_key = pending_keys[-1]()
            files = [path, *(path.parent / name for name in external_files)]
            # If a file changed meanwhile, its hash may not be that of what was compiled.
            if all(file.stat().st_ctime_ns <= start_ns for file in files):
                cache.store_entry(artifact_key, artifact.write, artifact.size)
                cache.store_entry(
                    key, lambda file: file.write(json.dumps(external_files).encode()), 0
                )
    return artifact
