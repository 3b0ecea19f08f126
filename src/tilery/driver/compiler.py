"""`tilery.compile`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from tilery.base import PrecisionPolicy, Target, TileryError
from tilery.base.plugins import is_instance_of
from tilery.driver.compilation.artifacts import compile_artifact
from tilery.driver.models.model import CompiledModel
from tilery.driver.models.onnx_model import OnnxModel, OnnxSource
from tilery.runtime.host import get_thread_count


def compile(
    source: Any,
    target: Target | str = "cpu",
    precision: str = "float32",
    threads: int | None = None,
    shapes: Mapping[str, Any] | None = None,
    database: str | os.PathLike[str] | None = None,
) -> CompiledModel:
    """Compile `source` to native code.

    `source` is an ONNX path or `ModelProto`, a `torch.export.ExportedProgram`, an `IRModule`, a
    `PrimFunc` or a `Schedule`. `shapes` specializes dynamic dimensions: it maps the name of a
    dimension to a size, or that of an input to its shape. `database` is a tuning database that
    `tune` has written.
    """
    device, threads_used = Target.create(target), get_thread_count(threads)
    PrecisionPolicy.create(precision)
    create_model: Callable[..., CompiledModel] = CompiledModel
    if is_instance_of(source, "torch.export", "ExportedProgram"):
        from tilery.driver.models.torch_model import TorchModel
        from tilery.frontends.torch import import_with_convention
        from tilery.ir.recursion import call_with_recursion_retry

        import_source = functools.partial(import_with_convention, source)
        source, convention = call_with_recursion_retry(import_source)
        create_model = functools.partial(TorchModel, convention)
    elif isinstance(source, str | os.PathLike) or is_instance_of(source, "onnx", "ModelProto"):
        create_model = functools.partial(OnnxModel, OnnxSource(source, shapes, database))
    try:
        artifact = compile_artifact(source, device, precision, shapes, database)
    except TileryError as error:
        if not is_instance_of(error, "tilery.frontends.onnx", "NeedsInputs"):
            raise
        from tilery.driver.models.specialize import SpecializingModel

        return SpecializingModel(source, shapes, error, device, precision, threads_used, database)
    return create_model(artifact, precision, threads_used)
