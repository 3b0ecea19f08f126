"""Finding the first node of an ONNX model at which compiled code differs from a reference."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import GraphProto

from tilery.frontends.onnx import NeedsInputs, OnnxError, import_onnx
from tilery.frontends.onnx.functions import describe_node, iterate_nodes
from tilery.frontends.onnx.loading import ModelFile
from tilery.ir import IRModule

#: Whether the named tensors agree, given the module that computes them and the inputs it takes.
Comparator = Callable[[Sequence[str], IRModule, dict[str, Any]], bool]


def import_for_inputs(
    file: ModelFile,
    inputs: Mapping[str, Any],
    shapes: Mapping[str, Any] | None,
    outputs: Sequence[str] | None = None,
) -> tuple[IRModule, dict[str, Any]]:
    """Return the module specialized as `inputs` requires, and the inputs that it still takes."""
    static_shapes, values = dict(shapes or {}), dict[str, Any]()
    while True:
        try:
            module = import_onnx(file, static_shapes, values, outputs)
        except NeedsInputs as error:
            if {*error.values} <= values.keys() and {*error.shapes} <= static_shapes.keys():
                raise
            values |= {name: inputs[name] for name in error.values}
            static_shapes |= {name: inputs[name].shape for name in error.shapes}
        else:
            return module, {name: x for name, x in inputs.items() if name not in values}


def _list_live_values(graph: GraphProto, count: int) -> list[str]:
    """Return the outputs of the first `count` nodes that later nodes or the graph's outputs use."""
    used = {name for node in iterate_nodes(graph.node[count:]) for name in node.input}
    used |= {output.name for output in graph.output}
    return [name for node in graph.node[:count] for name in node.output if name and name in used]


def find_first_differing_node(
    path: str | os.PathLike[str],
    inputs: Mapping[str, Any],
    shapes: Mapping[str, Any] | None,
    agree: Comparator,
) -> str | None:
    """Bisect a model whose outputs differ. Each prefix is compiled as one module, with fusion."""
    file = ModelFile(path)
    graph = file.proto.graph
    counts = list(range(1, len(graph.node) + 1))
    description = None
    while counts:
        middle = len(counts) // 2
        names = _list_live_values(graph, counts[middle])
        try:
            module, remaining_inputs = import_for_inputs(file, inputs, shapes, names)
        except OnnxError:  # A sequence is live here, or no value is.
            del counts[middle]
            continue
        if agree(names, module, remaining_inputs):
            counts = counts[middle + 1 :]
        else:
            description, counts = describe_node(graph.node[counts[middle] - 1]), counts[:middle]
    return description
