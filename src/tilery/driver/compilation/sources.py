"""Importing each kind of source as a module."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import Any

from tilery.base import ArgumentError
from tilery.base.plugins import is_instance_of
from tilery.graph import Function, Value
from tilery.ir import IRModule, Var, compute_fingerprint, find, substitute, walk
from tilery.passes.specialization import specialize_shapes
from tilery.tensor import PrimFunc


def import_module(source: Any, shapes: Mapping[str, Any] | None = None) -> IRModule:
    if shapes is not None and not isinstance(shapes, Mapping):
        raise ArgumentError(f'shapes must be a dict such as {{"batch": 1}}, not {shapes!r}.')
    if isinstance(source, str | os.PathLike) or is_instance_of(source, "onnx", "ModelProto"):
        from tilery.frontends.onnx import import_onnx

        return import_onnx(source, shapes)
    if is_instance_of(source, "torch.export", "ExportedProgram"):
        from tilery.frontends.torch import import_program

        return import_program(source, shapes)
    if is_instance_of(source, "tilery.schedule", "Schedule"):
        source = source.mod
    if isinstance(source, PrimFunc | Function):
        source = IRModule({"main": source})
    if isinstance(source, IRModule) and len(source.functions) == 1:
        ((name, func),) = source.functions.items()
        if func.attrs.get("private"):  # A module's only function is its entry point.
            func = func.replace(attrs=func.attrs | {"private": False})
            source = source.with_functions({name: func})
    if not isinstance(source, IRModule):
        is_torch_module = is_instance_of(source, "torch.nn", "Module")
        hint = " Export it with torch.export.export." if is_torch_module else ""
        raise ArgumentError(
            f"Cannot compile a {type(source).__name__}.{hint} A source is an ONNX path or "
            "ModelProto, an ExportedProgram, an IRModule, a PrimFunc or a Schedule."
        )
    source = _name_dynamic_dimensions(source)
    return specialize_shapes(source, shapes) if shapes else source


def _name_dynamic_dimensions(module: IRModule) -> IRModule:
    """Name the dimensions created outside any function, as by `T.int64()`, for error messages."""
    sizes = find([function.params for function in module.functions.values()], Var)
    used_names = {size.name for size in sizes}
    names = (name for index in itertools.count() if (name := f"size{index}") not in used_names)
    return substitute(module, {v: Var(next(names), v.dtype) for v in sizes if not v.name})


def hash_module(module: IRModule) -> str:
    """Return a structural hash that includes names, since callers and error messages use them."""
    symbols = [item for item in walk(module) if item.is_symbol]
    names = [getattr(item, item.field_names[0]) for item in symbols]
    names += [item.sources for item in symbols if isinstance(item, Value)]
    return compute_fingerprint((module, names))
