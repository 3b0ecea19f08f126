"""The variants of a quantized ONNX graph that `tilery check` runs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tilery.frontends.onnx.functions import iterate_nodes, sort_topologically

_INTEGER_TYPES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


class GraphWriter:
    """Appends nodes, with generated output names, to a copy of `source` that has no nodes."""

    def __init__(self, source: GraphProto) -> None:
        self.graph = copy.deepcopy(source)
        del self.graph.node[:]
        self._names = {name for node in iterate_nodes(source.node) for name in node.output}
        self._names |= {x.name for x in (*source.input, *source.initializer)}

    def create_name(self) -> str:
        name = f"check_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def emit_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self.create_name()
        self.graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def emit_constant(self, value: np.ndarray | np.generic) -> str:
        return self.emit_node("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def add_input(self, name: str, value: np.ndarray) -> None:
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.graph.input.append(helper.make_tensor_value_info(name, code, value.shape))

    def set_outputs(self, names: Iterable[str]) -> None:
        del self.graph.output[:]
        self.graph.output.extend(ValueInfoProto(name=name) for name in dict.fromkeys(names))


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_input(node: NodeProto, index: int) -> str:
    """Return the name of an optional input, which is empty if the input is omitted."""
    return node.input[index] if index < len(node.input) else ""


def is_rounding_node(node: NodeProto) -> bool:
    """Return whether `node` rounds its result to a quantized type."""
    if node.op_type == "QGemm":
        return bool(get_input(node, 7))
    return node.op_type.startswith("QLinear") or node.op_type.endswith("QuantizeLinear")


def list_rounding_nodes(graph: GraphProto) -> list[NodeProto]:
    """Return, in topological order, the main graph's nodes that round to 8- or 16-bit integers."""
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    constants = (node for node in graph.node if node.op_type == "Constant")
    types |= {node.output[0]: node.attribute[0].t.data_type for node in constants}

    def has_integer_result(node: NodeProto) -> bool:
        if node.op_type != "QuantizeLinear":
            return True
        code = get_attributes(node).get("output_dtype") or types.get(get_input(node, 2))
        return not code or code in _INTEGER_TYPES

    return [
        x for x in sort_topologically(graph.node) if is_rounding_node(x) and has_integer_result(x)
    ]


def expose_quantized_tensors(source: GraphProto) -> GraphProto:
    """Return `source` with the results of its rounding nodes as additional outputs."""
    writer = GraphWriter(source)
    for node in copy.deepcopy(source).node:
        if node.op_type == "DynamicQuantizeMatMul":  # Its integers need a name.
            quantized, scale, zero = names = [writer.create_name() for _ in range(3)]
            quantize = helper.make_node("DynamicQuantizeLinear", node.input[:1], names, node.name)
            writer.graph.node.append(quantize)
            node.op_type = "MatMulIntegerToFloat"
            node.input[:] = [quantized, node.input[1], scale, node.input[2], zero, *node.input[3:]]
        elif node.op_type == "DynamicQuantizeLinear":
            node.output[:] = [name or writer.create_name() for name in [*node.output, "", ""][:3]]
        writer.graph.node.append(node)
    quantized_names = [name for node in list_rounding_nodes(writer.graph) for name in node.output]
    writer.set_outputs([x.name for x in source.output] + quantized_names)
    return writer.graph


def cut_at_quantized_tensors(
    source: GraphProto, quantized: Mapping[str, np.ndarray], output_names: Sequence[str]
) -> GraphProto:
    """Return `source` with the tensors in `quantized` as inputs, and without their producers."""
    writer = GraphWriter(source)
    writer.graph.node.extend(
        node for node in source.node if quantized.keys().isdisjoint(node.output)
    )
    for name, value in quantized.items():
        writer.add_input(name, value)
    writer.set_outputs(output_names)
    return writer.graph


def perturb_before_rounding(
    source: GraphProto, factors: Mapping[str, np.ndarray], output_names: Sequence[str]
) -> tuple[GraphProto, dict[str, np.ndarray]]:
    """Multiply each tensor in `factors` before it is rounded. Return the additional inputs too."""
    writer, inputs = GraphWriter(source), {}
    for node in map(copy.deepcopy, source.node):
        if node.output and node.output[0] in factors:
            name = writer.create_name()
            inputs[name] = factors[node.output[0]]
            writer.add_input(name, inputs[name])
            node.input[0] = writer.emit_node("Mul", node.input[0], name)
        writer.graph.node.append(node)
    writer.set_outputs(output_names)
    return writer.graph, inputs
