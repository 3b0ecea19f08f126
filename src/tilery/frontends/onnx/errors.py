"""The errors of the ONNX importer."""

from __future__ import annotations

from collections.abc import Iterable

from tilery.base import TileryError


class OnnxError(TileryError):
    """A file is not a valid ONNX model, or the model uses an unsupported feature."""


class NeedsInputs(OnnxError):
    """A rank or an axis depends on the `values` or the `shapes` of some inputs."""

    def __init__(
        self, subject: str, values: Iterable[str] = (), shapes: Iterable[str] = ()
    ) -> None:
        self.values, self.shapes = tuple(values), tuple(shapes)
        dependencies = [f"the value of the input {name!r}" for name in self.values]
        dependencies += [f"the shape of the input {name!r}" for name in self.shapes]
        super().__init__(f"{subject} depends on {' and '.join(dependencies)}.")
