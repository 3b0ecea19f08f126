"""Atomic file writes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_SUFFIX = ".partial"


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path next to `path`, and rename it to `path` if no exception is raised."""
    temporary_path = path.parent / f".{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
