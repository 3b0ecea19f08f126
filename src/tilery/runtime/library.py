"""Loading an exported library."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import os
import platform
import struct
from typing import Any, BinaryIO

from tilery.base import ArgumentError, Target, TileryError
from tilery.runtime import abi
from tilery.runtime.host import apply_cpu_quota, find_missing_features, get_thread_count
from tilery.runtime.model import Model, Program
from tilery.runtime.signature import Signature

FORMAT = 1
#: The ELF section that describes the library in JSON.
SECTION = ".tilery"

_FILE_HEADER = struct.Struct("<6s34xQ10xHHH")
_SECTION_HEADER = struct.Struct("<II16xQQ24x")
_ELF64, _NO_BITS = b"\x7fELF\x02\x01", 8
#: Each loaded library and its modification time, by device and inode.
#: None is ever unloaded, as its threads may be running its code.
_libraries: dict[tuple[int, int], tuple[ctypes.CDLL, int]] = {}


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Load the library at `path`, which `export` wrote, as a `Model`.

    `threads` is the thread count of each call: by default, as many as the CPU affinity and the
    container's quota allow. A truncated file, an unsupported format version, another architecture
    or a missing CPU feature raises a `TileryError`. The library is native code, so it must be
    trusted, and it stays loaded until the process exits.
    """
    return Model(_load_program(os.fspath(path), get_thread_count(threads)))


def _load_program(path: str, threads: int) -> Program:
    try:
        with open(path, "rb") as file:
            if file.peek().startswith(abi.ARTIFACT_MAGIC):
                return _load_artifact(file, threads)
            status = os.fstat(file.fileno())
            metadata = _read_metadata(file, status.st_size)
        _check_runnable(metadata)
        signatures = {data["name"]: Signature.from_json(data) for data in metadata["functions"]}
        library = _open_library(path, status)
        if metadata.get("checks_cpu"):
            check_cpu = ctypes.CFUNCTYPE(ctypes.c_char_p)((abi.CHECK_CPU_SYMBOL, library))
            if message := check_cpu():
                raise _create_cpu_error(metadata, message.decode().split()[-1].removesuffix("."))
    except (OSError, TileryError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TileryError(f"Cannot load {path}: {cause}.") from None
    except (ValueError, LookupError, TypeError):
        raise TileryError(f"Cannot load {path}: it is damaged.") from None

    def get_address(symbol: str) -> int:
        try:
            return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
        except AttributeError:
            raise KeyError(symbol) from None

    apply_cpu_quota(get_address)
    reload_call = _load_program, (os.path.abspath(path), threads)
    return Program(signatures, get_address, None, threads, reload_call=reload_call)


def _open_library(path: str, status: os.stat_result) -> ctypes.CDLL:
    if (identity := (status.st_dev, status.st_ino)) not in _libraries:
        # The dynamic loader caches libraries by path, so a replaced file needs a distinct path.
        directory, file_name = os.path.split(os.path.abspath(path))
        unique_path = f"{directory}/{'./' * len(_libraries)}{file_name}"
        _libraries[identity] = ctypes.CDLL(unique_path), status.st_mtime_ns
    library, mtime = _libraries[identity]
    if mtime != status.st_mtime_ns:
        raise TileryError(
            "it was written to while this process had it loaded, which corrupts its code. Restart, "
            "and replace a library by renaming a new file over it, as `mv` and `export` do"
        )
    return library


def _load_artifact(file: io.BufferedReader, threads: int) -> Program:
    """Load a tuning builder's artifact, which needs no linker to write but llvmlite to load."""
    from tilery.runtime.artifact import Artifact

    if not (artifact := Artifact.read(file)):
        raise TileryError("it is damaged, or from another version of Tilery")
    return artifact.load_program(threads)


def _read_metadata(file: BinaryIO, size: int) -> Any:
    """Parse `SECTION` without mapping `file`: reading a mapping past its end raises SIGBUS."""

    def read_range(start: int, length: int) -> bytes:
        if start + length > size:
            raise TileryError(f"it is truncated: it has {size} bytes of at least {start + length}")
        file.seek(start)
        return file.read(length)

    if not _ELF64.startswith(file.read(len(_ELF64))):
        raise TileryError("it is not a library that Tilery exported")
    header = read_range(0, _FILE_HEADER.size)
    _, table_offset, entry_size, count, names_index = _FILE_HEADER.unpack(header)
    if entry_size != _SECTION_HEADER.size:
        raise ValueError
    sections = list(_SECTION_HEADER.iter_unpack(read_range(table_offset, entry_size * count)))
    for _, kind, start, length in sections:
        if kind != _NO_BITS:
            read_range(start + length, 0)
    names = read_range(*sections[names_index][2:])
    for name, _, start, length in sections:
        if names.startswith(f"{SECTION}\0".encode(), name):
            return json.loads(read_range(start, length))
    raise TileryError("it is not a library that Tilery exported")


def _check_runnable(metadata: Any) -> None:
    if metadata["format"] != FORMAT:
        stored_format = f"{metadata['format']}, from Tilery {metadata.get('tilery')}"
        raise TileryError(f"it has format {stored_format}, and this version reads format {FORMAT}")
    if metadata["architecture"] != platform.machine():
        raise TileryError(f"it is for {metadata['architecture']}, and this is {platform.machine()}")
    if missing := find_missing_features(_get_reported_features(metadata)):
        raise _create_cpu_error(metadata, ", ".join(missing))


def _get_reported_features(metadata: Any) -> list[str]:
    """Return the features to look for in /proc/cpuinfo.

    A library that does not check the CPU itself may also use all that its target's name implies.
    """
    features = set(metadata["features"])
    if not metadata.get("checks_cpu"):
        with contextlib.suppress(ArgumentError):  # The name of a host need not be a known one.
            if features <= (named_features := Target.create(metadata["target"]).features):
                features |= named_features
    return sorted(features)


def _create_cpu_error(metadata: Any, missing: str) -> TileryError:
    return TileryError(
        f"it is for {metadata['target']}, and this CPU lacks {missing}. "
        "Export it for a target that this CPU can run, such as cpu:x86-64-v2"
    )
