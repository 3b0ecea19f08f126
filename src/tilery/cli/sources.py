"""Loading and compiling a command's model file. Slow imports are deferred."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tilery
from tilery.base.errors import ArgumentError
from tilery.cli.options import parse_sizes
from tilery.cli.output import show_progress

if TYPE_CHECKING:
    from tilery.ir import IRModule

_SCRIPT_SUFFIXES, _TORCH_SUFFIX, LIBRARY_SUFFIX = (".py", ".zip"), ".pt2", ".so"


def read_source(path: Path) -> Any:
    """Return the `source` argument of `tilery.compile` for the file at `path`."""
    if (suffix := path.suffix.lower()) == LIBRARY_SUFFIX:
        raise ArgumentError(f"{path} is already compiled. Only `run` and `bench` take a library.")
    if suffix in _SCRIPT_SUFFIXES:
        from tilery.script import load

        return load(path)
    return _read_torch_program(path) if suffix == _TORCH_SUFFIX else path


def _read_torch_program(path: Path) -> IRModule:
    """Import a .pt2 file with flattened inputs and outputs, since .npz files cannot nest."""
    with path.open("rb") as file:
        try:
            import torch

            program = torch.export.load(file)
        except Exception as error:
            raise ArgumentError(f"PyTorch cannot load {path}: {error}") from None
    from tilery.frontends.torch import import_program

    return import_program(program)


@dataclass(frozen=True)
class ModelSpec:
    """A model file and its compile options. `static_sizes` has the values of `--pin`."""

    path: Path
    target: str
    precision: str
    static_sizes: list[str] | None
    database: Path | None
    function: str | None = None
    threads: int | None = None

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix.lower() not in (*_SCRIPT_SUFFIXES, _TORCH_SUFFIX)

    @property
    def shapes(self) -> dict[str, Any] | None:
        return parse_sizes(self.static_sizes) or None

    def compile_model(self) -> tilery.CompiledModel:
        options = self.target, self.precision, self.threads, self.shapes, self.database
        with show_progress(f"Compiling {self.path.name}"):
            model = tilery.compile(read_source(self.path), *options)
        return model[self.function] if self.function else model

    def load_model(self) -> tilery.Model:
        """Load the file if it is an exported library, or else compile it."""
        if self.path.suffix.lower() != LIBRARY_SUFFIX:
            return self.compile_model()
        if self.shapes or self.database or (self.target, self.precision) != ("cpu", "float32"):
            raise ArgumentError(
                f"{self.path} is already compiled: --target, --precision, --pin and --database "
                "cannot apply."
            )
        model = tilery.load(self.path, self.threads)
        return model[self.function] if self.function else model

    def lower_to_stage(self, stage: str) -> IRModule:
        from tilery.driver.compilation.stages import lower_to_stage

        options = self.target, self.precision, self.shapes, self.database
        return lower_to_stage(stage, read_source(self.path), *options)
