"""A compiled ONNX model, in which a call may override an input that has an initializer."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilery.base import ArgumentError
from tilery.driver.models.model import CompiledModel
from tilery.runtime.artifact import Artifact

if TYPE_CHECKING:
    from tilery.driver.inspection.profile import Profile
    from tilery.driver.models.specialize import SpecializingModel


class OnnxSource:
    """The inputs for recompiling a model. A file is not read until then."""

    def __init__(self, source: Any, shapes: Mapping[str, Any] | None, database: Any) -> None:
        self.shapes, self.database = copy.copy(shapes), database and os.path.abspath(database)
        self.created_ns = time.time_ns()
        #: A path, a private copy of a ModelProto, or None if no input has an initializer.
        self.model: Any = None
        if isinstance(source, str | os.PathLike):
            self.model = os.path.abspath(source)
            self.file_version = _get_file_version(self.model)
        else:
            from tilery.frontends.onnx.inputs import list_optional_inputs

            if list_optional_inputs(source.graph):
                self.model = copy.deepcopy(source)

    def find_changed_file(self, external_files: Sequence[str] = ()) -> str | None:
        """Return the model's file, or one of `external_files`, if it is not the compiled one."""
        if not isinstance(self.model, str):
            return None
        if _get_file_version(self.model) != self.file_version:
            return self.model
        paths = (os.path.join(os.path.dirname(self.model), name) for name in external_files)
        return next((path for path in paths if os.stat(path).st_mtime_ns > self.created_ns), None)


def _get_file_version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class OnnxModel(CompiledModel):
    """Runs the program in which all initializers are constants, unless a call overrides one."""

    def __init__(
        self, source: OnnxSource, artifact: Artifact, precision: str, threads: int
    ) -> None:
        super().__init__(artifact, precision, threads)
        self._source = source
        self._input_count = len(self.inputs)
        self._keywords = frozenset({"out", *(parameter.name for parameter in self.inputs)})
        self._overriding_model: SpecializingModel | None = None

    def _call_slow_path(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if model := self._find_overriding_model(args, kwargs):
            return model(*args, **kwargs)
        return super()._call_slow_path(args, kwargs)

    def profile(self, /, *args: Any, **named: Any) -> Profile:
        if model := self._find_overriding_model(args, named):
            return model.profile(*args, **named)
        return super().profile(*args, **named)

    def _find_overriding_model(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> SpecializingModel | None:
        """Return the model that takes optional inputs, if the call has more than required ones."""
        source = self._source
        if len(args) <= self._input_count and self._keywords.issuperset(named):
            return None
        if self._overriding_model is None and source.model is not None:
            from tilery.driver.models.specialize import SpecializingModel

            if not (changed := source.find_changed_file()):
                options = self.target, self.precision, self.threads, source.database
                model = SpecializingModel(source.model, source.shapes, None, *options)
                changed = source.find_changed_file(model.external_files)
            if changed:
                raise ArgumentError(
                    f"Got arguments other than the required inputs of {self.signature}. "
                    f"Overriding an input needs {changed!r}, which was changed or removed."
                )
            if model.optional_inputs:
                self._overriding_model = model
            else:
                source.model = None
        return self._overriding_model
