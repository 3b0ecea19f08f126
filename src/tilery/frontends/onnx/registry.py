"""The registry of converters, each of which translates one ONNX operator to graph IR."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilery.graph.registry import import_modules

#: The attributes of a sliding window, which a converter can take together as `**window`.
_WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.convert)

    @functools.cached_property
    def attributes(self) -> frozenset[str]:
        parameters = self.signature.parameters.values()
        has_window = any(p.kind is p.VAR_KEYWORD and p.name == "window" for p in parameters)
        names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        return frozenset([*names, *_WINDOW_ATTRIBUTES] if has_window else names)


_CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter[Convert: Callable[..., Any]](
    *op_types: str, domain: str = ""
) -> Callable[[Convert], Convert]:
    """Register the decorated function for nodes of `op_types`, replacing any earlier one.

    It takes a `Graph`, then the node's inputs (None for an omitted one), then the attributes as
    keyword-only parameters: a node with any other attribute is rejected. It returns an operand, or
    a tuple of them.
    """

    def register(convert: Convert) -> Convert:
        if not convert.__module__.startswith("tilery."):
            get_converters()  # Load the built-in converters first, so they cannot replace this one.
        for op_type in op_types:
            _CONVERTERS[normalize_domain(domain), op_type] = Converter(convert)
        return convert

    return register


@functools.cache
def get_converters() -> Mapping[tuple[str, str], Converter]:
    """Return all converters, by domain and operator."""
    import_modules("tilery.frontends.onnx.converters")
    return _CONVERTERS


def normalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
