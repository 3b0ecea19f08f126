"""Serialization of programs, with their weights, to zip archives."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tilery.base import ArgumentError, DType, TileryError
from tilery.base.files import replace_atomically
from tilery.graph import Function
from tilery.ir import IRModule
from tilery.script.parser.metadata import decode_array
from tilery.script.parser.text import parse
from tilery.script.printer import script
from tilery.tensor import PrimFunc

VERSION = 1
_INDEX, _SCRIPT = "tilery.json", "module.py"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def save(program: IRModule | Function | PrimFunc, path: str | os.PathLike[str]) -> None:
    """Write `program` to a zip archive: its script, an index, and each large constant."""
    if not isinstance(program, IRModule | Function | PrimFunc):
        raise ArgumentError(f"Expected a module or a function, not a {type(program).__name__}.")
    arrays: list[np.ndarray] = []
    text = script(program, metadata=arrays)
    index = {"version": VERSION, "constants": [[DType(a.dtype), a.shape] for a in arrays]}
    try:
        target = Path(os.path.realpath(path))
        with replace_atomically(target) as partial, zipfile.ZipFile(partial, "x") as archive:
            archive.writestr(_INDEX, json.dumps(index))
            archive.writestr(_SCRIPT, text)
            for position, array in enumerate(arrays):
                with archive.open(f"constants/{position}", "w", force_zip64=True) as entry:
                    entry.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}.") from None


def load(path: str | os.PathLike[str]) -> Any:
    """Read a program from an archive that `save` wrote, or from a script file."""
    try:
        with open(path, "rb") as file:
            is_archive = file.read(4) == b"PK\3\4"
        if is_archive:
            return _load_archive(path)
        return parse(Path(path).read_text("utf-8"), filename=os.fspath(path))
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text: {error.reason}.") from None


def _load_archive(path: str | os.PathLike[str]) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["version"] != VERSION:
                actual = f"version {index['version']} of the format"
                raise ArgumentError(f"{path} has {actual}, and this Tilery reads {VERSION}.")
            arrays = [
                decode_array(archive.read(f"constants/{position}"), dtype, shape)
                for position, (dtype, shape) in enumerate(index["constants"])
            ]
            text = archive.read(_SCRIPT).decode()
    except TileryError:
        raise
    except (*_ZIP_ERRORS, LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"{path} is damaged, or is not a saved program: {error}") from None
    return parse(text, metadata=arrays, filename=f"{path}/{_SCRIPT}")
