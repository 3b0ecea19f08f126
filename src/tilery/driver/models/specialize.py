"""ONNX models compiled at the call: an input decides a rank or an axis, or overrides a weight."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from tilery.base import ArgumentError, Target
from tilery.base.fork import ForkSafeLock
from tilery.driver.compilation.artifacts import compile_artifact
from tilery.driver.inspection.explain import Explanation
from tilery.driver.inspection.profile import Profile
from tilery.driver.models.model import CompiledModel
from tilery.frontends.onnx import NeedsInputs, import_onnx
from tilery.frontends.onnx.inputs import get_declared_signature, list_optional_inputs
from tilery.frontends.onnx.loading import ModelFile
from tilery.ir.recursion import call_with_recursion_retry
from tilery.runtime.arguments import bind_arguments
from tilery.runtime.artifact import Artifact
from tilery.runtime.dlpack import CONVERSION_ERRORS, as_numpy
from tilery.runtime.rules import create_call_error, format_argument_prefix
from tilery.runtime.signature import Signature

#: The capacity of each model's LRU cache of specializations.
MAX_CACHED_MODELS = 16
_cache_lock = ForkSafeLock(blocks_fork=True)


class SpecializingModel(CompiledModel):
    """A model that compiles each specialization on demand. Export it through `specialize`."""

    def __init__(
        self,
        source: Any,
        shapes: Mapping[str, Any] | None,
        error: Any,
        target: Target,
        precision: str,
        threads: int,
        database: str | os.PathLike[str] | None,
    ) -> None:
        """Create the model. `error` is the importer's `NeedsInputs` exception, or None."""
        self.target, self.precision, self._threads = target, precision, threads
        self._database = database and os.path.abspath(database)
        self._file, self._shapes = ModelFile(source, detached=True), dict(shapes or {})
        self._signature = get_declared_signature(self._file.proto.graph)
        #: The names of the inputs that have an initializer, as an ordered set.
        self.optional_inputs = dict.fromkeys(list_optional_inputs(self._file.proto.graph))
        self._name, self._reason = "main", str(error)
        #: The inputs whose values, and those whose shapes, distinguish the specializations.
        self._specialized_inputs = (error.values, error.shapes) if error else ((), ())
        self._cached_models: dict[object, CompiledModel] = {}

    def specialize(self, /, **values: Any) -> CompiledModel:
        """Return the model in which the inputs named in `values` are constants."""
        return self._build({}, values)

    @property
    def external_files(self) -> list[str]:
        return list(self._file.external)

    def _build(
        self, shapes: dict[str, Any], values: dict[str, Any], overridden: Collection[str] = ()
    ) -> CompiledModel:
        def build_artifact() -> Artifact:
            module = import_onnx(self._file, self._shapes | shapes, values, overridden=overridden)
            return compile_artifact(module, self.target, self.precision, database=self._database)

        artifact = call_with_recursion_retry(build_artifact)
        return CompiledModel(artifact, self.precision, self._threads)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        model, arguments = self._select_model(args, named)
        return model(**arguments)

    def profile(self, /, *args: Any, **named: Any) -> Profile:
        model, arguments = self._select_model(args, named)
        return model.profile(**arguments)

    def _select_model(
        self, args: Any, named: dict[str, Any]
    ) -> tuple[CompiledModel, dict[str, Any]]:
        """Return the specialization for these arguments, and the arguments that it still takes."""
        names = [parameter.name for parameter in self.inputs]
        out = {"out": named.pop("out")} if "out" in named and "out" not in names else {}
        overrides = {name: named.pop(name) for name in list(named) if name in self.optional_inputs}
        for name, value in zip(self.optional_inputs, args[len(names) :]):
            if name in overrides:
                raise create_call_error(f"The input {name!r} was given twice.")
            overrides[name] = value
        if len(args) <= len(names) + len(self.optional_inputs):
            args = args[: len(names)]
        inputs = dict(zip(names, bind_arguments(self._signature, args, named))) | overrides
        while True:
            by_value, by_shape = self._specialized_inputs
            values = {name: inputs[name] for name in by_value if name in inputs}
            shapes = {name: _get_shape(name, inputs[name]) for name in by_shape if name in inputs}
            try:
                model = self._get_or_build_model(shapes, values, frozenset(overrides))
            except NeedsInputs as error:
                if {*error.values} <= {*by_value} and {*error.shapes} <= {*by_shape}:
                    raise
                self._specialized_inputs = (*by_value, *error.values), (*by_shape, *error.shapes)
            else:
                return model, {name: x for name, x in inputs.items() if name not in values} | out

    def _get_or_build_model(
        self, shapes: dict[str, Any], values: dict[str, Any], overridden: frozenset[str]
    ) -> CompiledModel:
        arrays = ((name, _to_array(name, value)) for name, value in values.items())
        contents = tuple((name, x.dtype, x.shape, x.tobytes()) for name, x in arrays)
        key = contents, tuple(shapes.items()), overridden
        model = self._cached_models.get(key) or self._build(shapes, values, overridden)
        with _cache_lock:
            self._cached_models.pop(key, None)
            self._cached_models[key] = model
            if len(self._cached_models) > MAX_CACHED_MODELS:
                del self._cached_models[next(iter(self._cached_models))]
        return model

    def __getitem__(self, name: str) -> Self:
        if name != "main":
            raise ArgumentError(f"The model has no function {name!r}, only 'main'.")
        return self

    @property
    def functions(self) -> tuple[str, ...]:
        return ("main",)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def signature(self) -> Signature:
        return self._signature

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self._file.main_initializers.values())

    def explain(self) -> Explanation:
        self._raise_unspecialized("explain")

    def source(self, kind: str = "llvm") -> str:
        self._raise_unspecialized("show")

    def export(
        self, path: str | os.PathLike[str], header: str | os.PathLike[str] | None = None
    ) -> None:
        self._raise_unspecialized("export")

    def _raise_unspecialized(self, action: str) -> NoReturn:
        raise ArgumentError(
            f"There is no single program to {action}. {self._reason} Give a value with "
            "model.specialize(name=value), and a shape with compile(shapes=...) or --pin."
        )


def _get_shape(name: str, value: Any) -> tuple[int, ...]:
    """Return the shape of `value`. Its `shape` attribute also works for a GPU tensor."""
    return tuple(value.shape if hasattr(value, "shape") else _to_array(name, value).shape)


def _to_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(as_numpy(value))
    except CONVERSION_ERRORS as error:
        raise create_call_error(f"{format_argument_prefix(name)}{error}") from None
