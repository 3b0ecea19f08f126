"""Cache keys: hashes of everything that determines the compiler's output."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import xxhash
from llvmlite import binding as llvm

from tilery.base import Target
from tilery.runtime.hashing import hash_file_range


def compute_key(*components: object) -> str:
    text = json.dumps(
        [_hash_source(), _get_toolchain_versions(), *components], default=to_json_value
    )
    return xxhash.xxh3_128_hexdigest(text.encode())


def to_json_value(value: object) -> object:
    """Return a JSON-serializable form of a target or a NumPy `value`."""
    if isinstance(value, Target):
        caches = value.l1_bytes, value.l2_bytes
        return value.kind, value.model, value.triple, sorted(value.features), *caches
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be part of a key.")


def hash_file(path: str | os.PathLike[str]) -> str:
    if not os.path.isfile(path):  # A pipe or a device may never end.
        raise FileNotFoundError(path)
    with open(path, "rb") as file:
        return hash_file_range(file.fileno(), 0, os.fstat(file.fileno()).st_size).hex()


def get_package_version(name: str) -> str:
    """Return the version of the package `name`: the imported one, or else the installed one."""
    return str(getattr(sys.modules.get(name), "__version__", None) or _find_version(name))


@functools.cache
def _find_version(name: str) -> str:
    """Read the version from the name of the package's `.dist-info` directory.

    Importing the package, or even `importlib.metadata`, would take much of a warm start.
    """
    pattern = re.compile(rf"{name}-(.+)\.dist-info")
    for directory in sys.path:
        with contextlib.suppress(OSError):
            entries = os.listdir(directory or ".")
            versions = [match[1] for match in map(pattern.fullmatch, entries) if match]
            if len(versions) == 1:
                return versions[0]
            if versions or name in entries:
                break
    return str(importlib.import_module(name).__version__)


def _get_toolchain_versions() -> list[object]:
    """Return the versions of Python, of LLVM, and of the packages that compute constants."""
    packages = map(get_package_version, ("tilery", "llvmlite", "numpy", "ml_dtypes"))
    return [sys.implementation.cache_tag, llvm.llvm_version_info, *packages]


@functools.cache
def _hash_source() -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def is_customized() -> bool:
    """Return whether this process changed the backends, variants, operators or ONNX converters.

    The dependencies of a user's function are unknown, so only its output can be part of a key.
    """
    dispatcher = sys.modules.get("tilery.lower.dispatch")
    if dispatcher and dispatcher.is_customized():
        return True
    functions = []
    if registry := sys.modules.get("tilery.graph.registry"):
        functions += [operator.define for operator in registry.get_operators().values()]
    if registry := sys.modules.get("tilery.frontends.onnx.registry"):
        functions += [converter.convert for converter in registry.get_converters().values()]
    return not all(function.__module__.startswith("tilery.") for function in functions)
