"""Reading the files of a checkpoint."""

from __future__ import annotations

import importlib
import json
import os
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tilery.base import TileryError
from tilery.runtime.hashing import hash_file_range


class CheckpointError(TileryError):
    """A checkpoint is missing, damaged, or of a kind that is not supported."""


def import_dependency(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise TileryError(f"{error}. Language models need `pip install 'tilery[llm]'`.") from None


def is_gguf_path(source: str | os.PathLike[str]) -> bool:
    """Return whether `source` is to be read as GGUF. An existing file need not have that suffix."""
    path = Path(source).expanduser()
    return path.is_file() or (path.suffix == ".gguf" and not path.exists())


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not path.exists() else parse_json(read_bytes(path), path)


def parse_json(data: bytes, path: Path) -> dict[str, Any]:
    """Return the JSON object in `data`, which was read from `path`."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not contain a JSON object.")
    return value


class CheckpointFile:
    """It is read and never mapped, so that a concurrent write raises an error and not SIGBUS."""

    def __init__(self, path: Path) -> None:
        try:
            self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._get_version()
        self.size = self._version[0]

    def _get_version(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _check_unchanged(self, is_truncated: bool = False) -> None:
        if is_truncated or self._get_version() != self._version:
            raise CheckpointError(f"{self.path} changed while it was being loaded.")

    def compute_hash(self) -> str:
        """Hash the open file, which its path may no longer name."""
        digest = hash_file_range(self._descriptor, 0, self.size)
        self._check_unchanged()
        return digest.hex()

    def read_range(self, start: int, count: int) -> np.ndarray:
        data, filled = np.empty(count, np.uint8), 0
        while filled < count and (size := os.preadv(self._descriptor, [data.data[filled:]], start)):
            start, filled = start + size, filled + size
        self._check_unchanged(is_truncated=filled < count)
        return data
