"""Writing a model as a shared library."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilery
from tilery.base import TileryError
from tilery.base.files import TEMPORARY_SUFFIX, replace_atomically
from tilery.driver.exporting.c_header import emit_c_header, get_cpu_check_alias
from tilery.driver.exporting.cpu_check import emit_cpu_probes
from tilery.runtime import abi, library
from tilery.runtime.artifact import Artifact
from tilery.runtime.host import REPORTED_FEATURES

_WEIGHTS_SECTION = ".tilery_weights"
_DATA = f"""
.section {library.SECTION},"a"
.incbin "about.json"
.section {_WEIGHTS_SECTION},"a"
.balign 4096
.globl {abi.WEIGHTS_SYMBOL}
{abi.WEIGHTS_SYMBOL}:
.incbin "weights.bin"
.byte 0
.section .note.GNU-stack,""
"""
_FLAGS = (
    "-shared",
    # Each library binds to its own thread pool and weights, and outlives its threads.
    "-Wl,-Bsymbolic,-z,nodelete,-z,noexecstack",
    # After the code and its data, which must stay within relocation range of each other.
    f"-Wl,--section-start={_WEIGHTS_SECTION}=0x10000000",
    *("-lm", "-lpthread", "-ldl"),
)


def export_library(
    artifact: Artifact, path: str | os.PathLike[str], header: str | os.PathLike[str] | None
) -> None:
    target = artifact.target
    architecture = target.triple.split("-")[0]
    features = sorted(target.features & REPORTED_FEATURES.keys())
    metadata = {
        "format": library.FORMAT,
        "tilery": tilery.__version__,
        "target": str(target),
        "architecture": architecture,
        "features": features,
        "checks_cpu": True,
        "functions": list(map(dataclasses.asdict, artifact.signatures)),
    }
    images = artifact.code.images + artifact.support.images
    inputs = {f"{n}.o": image for n, image in enumerate(images)}
    inputs["data.s"] = (emit_cpu_probes(target) + _DATA).encode()
    included: dict[str, Any] = {
        "about.json": json.dumps(metadata).encode(),
        "weights.bin": artifact.weights.data,
    }
    alias = f"-Wl,--defsym={get_cpu_check_alias(artifact.signatures)}={abi.CHECK_CPU_SYMBOL}"
    linker = _find_linker(architecture)
    try:
        # Linking needs twice the library's size, which the default temporary directory may lack.
        with (
            replace_atomically(Path(path).absolute()) as temporary_path,
            _create_work_directory(temporary_path.parent) as directory,
        ):
            for name, content in (inputs | included).items():
                Path(directory, name).write_bytes(content)
            command = [*linker, "-o", str(temporary_path), *inputs, *_FLAGS, alias]
            environment = os.environ | {"TMPDIR": directory}
            process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
            if process.returncode:
                errors = process.stderr.decode(errors="replace").strip()
                raise TileryError(f"Cannot write {path}: {linker[0]} failed.\n{errors}")
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        if header is not None:
            with replace_atomically(Path(header).absolute()) as temporary_path:
                temporary_path.write_text(emit_c_header(Path(header).stem, artifact.signatures))
    except OSError as error:
        raise TileryError(f"Cannot write {error.filename}: {error.strerror}.") from None


@contextlib.contextmanager
def _create_work_directory(parent: Path) -> Iterator[str]:
    """Yield a temporary directory. A `TemporaryDirectory` is also removed when a fork exits."""
    directory = tempfile.mkdtemp(TEMPORARY_SUFFIX, ".", parent)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _find_linker(architecture: str) -> list[str]:
    default = "cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"
    program, *options = shlex.split(os.environ.get("TILERY_CC", "")) or [default]
    if not (path := shutil.which(program)):
        raise TileryError(
            f"Exporting for {architecture} needs a C compiler to link with, and {program!r} was "
            "not found. Install it, or name another in TILERY_CC."
        )
    return [os.path.abspath(path), *options]
