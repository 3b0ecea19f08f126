"""The compilation cache on disk. Any failure to use it counts as a cache miss."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tilery.base import ArgumentError
from tilery.base.files import TEMPORARY_SUFFIX, replace_atomically
from tilery.base.threads import run_in_thread

DEFAULT_MEGABYTES = 8192
_SUFFIX = ".entry"
#: A partial file that is unmodified for this long was left by a process that has exited.
_ABANDONED_SECONDS = 600
#: `RuntimeError` is raised for a user with no home directory, as in some containers.
_ACCESS_ERRORS = OSError, RuntimeError
_MIN_BACKGROUND_BYTES = 16 << 20

type Writer = Callable[[io.BufferedWriter], object]

#: By key, a function that waits for the thread that writes the entry.
_pending_stores: dict[str, Callable[[], None]] = {}
os.register_at_fork(after_in_child=_pending_stores.clear)


def get_directory() -> Path:
    """Return this user's subdirectory of `TILERY_CACHE_DIR`, or of the platform's default."""
    if not (root := os.environ.get("TILERY_CACHE_DIR")):
        import platformdirs

        root = platformdirs.user_cache_dir("tilery")
    return Path(root).expanduser() / f"user-{os.geteuid()}"


def get_max_bytes() -> int:
    megabytes = os.environ.get("TILERY_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise ArgumentError(f"TILERY_CACHE_MB must be a non-negative integer, not {megabytes!r}.")
    return int(megabytes) << 20


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user can write the file. Entries hold code that will be run."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def load_entry[V](key: str, read: Callable[[io.BufferedReader], V | None]) -> V | None:
    if wait_for_store := _pending_stores.get(key):
        wait_for_store()
    with contextlib.suppress(*_ACCESS_ERRORS):
        path = get_directory() / f"{key}{_SUFFIX}"
        if get_max_bytes() and _is_private(path.parent.lstat()):
            with path.open("rb") as file:
                if _is_private(os.fstat(file.fileno())):
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())
                    return read(file)
    return None


def store_entry(key: str, write: Writer, size: int) -> None:
    """Store an entry of about `size` bytes, evicting the least recently used ones as needed.

    A large entry is written by a thread, which `load_entry` and the interpreter's exit wait for.
    """
    if size < _MIN_BACKGROUND_BYTES:
        return store_entries({key: write}, size)
    with contextlib.suppress(*_ACCESS_ERRORS):
        arguments = get_directory(), get_max_bytes(), {key: write}, size
        _pending_stores[key] = run_in_thread(_write_entries, *arguments)


def wait_for_stores() -> None:
    """Wait until the entries that this process is storing are written."""
    for key, wait_for_store in list(_pending_stores.items()):
        try:
            wait_for_store()
        finally:
            _pending_stores.pop(key, None)


def store_entries(writers: Mapping[str, Writer], size: int) -> None:
    """Store one entry per key, of about `size` bytes in total, with one scan for eviction."""
    with contextlib.suppress(*_ACCESS_ERRORS):
        _write_entries(get_directory(), get_max_bytes(), writers, size)


def _write_entries(
    directory: Path, max_bytes: int, writers: Mapping[str, Writer], size: int
) -> None:
    with contextlib.suppress(*_ACCESS_ERRORS):
        if writers and size < max_bytes:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(directory.lstat()):
                _evict_entries(directory, max_bytes - size)
                opener = functools.partial(os.open, mode=0o600)
                for key, write in writers.items():
                    with replace_atomically(directory / f"{key}{_SUFFIX}") as temporary_path:
                        with open(temporary_path, "xb", opener=opener) as file:
                            write(file)


def _evict_entries(directory: Path, max_bytes: int) -> None:
    entries = []
    for item in os.scandir(directory):
        with contextlib.suppress(OSError):  # Another process may be evicting entries too.
            status = item.stat()
            if item.name.endswith(_SUFFIX):
                entries.append((status.st_mtime_ns, status.st_size, item.path))
            elif (
                item.name.endswith(TEMPORARY_SUFFIX)
                and time.time() - status.st_mtime > _ABANDONED_SECONDS
            ):
                os.unlink(item.path)
    total_bytes = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total_bytes <= max_bytes:
            break
        total_bytes -= size
        with contextlib.suppress(OSError):
            os.unlink(path)
