"""Converting the nodes of a model, its subgraphs and its functions."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from tilery.base import TileryError
from tilery.frontends.common import is_tensor
from tilery.frontends.onnx import functions
from tilery.frontends.onnx.errors import NeedsInputs, OnnxError
from tilery.frontends.onnx.graph import Graph
from tilery.frontends.onnx.inputs import Shapes, create_parameters
from tilery.frontends.onnx.loading import ModelFile
from tilery.frontends.onnx.registry import Converter, get_converters
from tilery.graph import Constant, TupleValue
from tilery.ir import IRModule
from tilery.passes.dce import eliminate_dead_code

#: The maximum node count after function expansion and loop unrolling, and their nesting depth.
MAX_NODE_COUNT, MAX_NESTING_DEPTH = 200_000, 32


def import_onnx(
    source: str | os.PathLike[str] | ModelProto | ModelFile,
    shapes: Shapes | None = None,
    values: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    overridden: Collection[str] = (),
) -> IRModule:
    """Return a model as a module with the function "main".

    `shapes` specializes an input's shape or a named dimension. `values` makes inputs constant, and
    `outputs` names the tensors to return instead of the model's outputs. An input that has an
    initializer is a constant unless it is in `overridden`. The module's attribute "external_files"
    lists the files that were read, relative to the model's directory.
    """
    file = source if isinstance(source, ModelFile) else ModelFile(source)
    model = file.proto
    functions.check_operators_supported(model, model.graph)
    weights = file.main_initializers
    params, fixed = create_parameters(model.graph, shapes or {}, values or {}, overridden)
    constants = _create_constants(weights | fixed)
    scope = _Scope(ChainMap(constants | {x.name: x for x in params}), functions.get_opsets(model))
    importer = _Importer(file, Graph(params))
    importer.convert_nodes(functions.sort_topologically(model.graph.node), scope)
    names = tuple([x.name for x in model.graph.output] if outputs is None else outputs)
    results = [scope.get_value(name) for name in names]
    if not names or not all(isinstance(name, str) for name in names):
        raise OnnxError("The model has no outputs, or their names are not UTF-8.")
    for name, result in zip(names, results):
        if not is_tensor(result):
            raise OnnxError(f"The output {name!r} is not a tensor, and only tensors are supported.")
    result = results[0] if len(results) == 1 else TupleValue(tuple(results))
    main = importer.graph.builder.function(params, result, output_names=names)
    importer.graph.__dict__.clear()  # It refers to the importer, and so to the proto.
    attrs = {"external_files": tuple(file.external)} if file.external else {}
    return eliminate_dead_code(IRModule({"main": main}, attrs))


def _create_constants(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: Constant(x) for name, x in tensors.items()}


@dataclass(frozen=True)
class _Scope:
    """The visible values, and the attributes of the function call that is being expanded."""

    values: ChainMap[str, Any]
    opsets: functions.Opsets
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0

    def get_value(self, name: str) -> Any:
        if name not in self.values:
            raise OnnxError(f"No input, initializer or earlier node defines {name!r}.")
        return self.values[name]


class _Importer:
    def __init__(self, file: ModelFile, graph: Graph) -> None:
        self.file, self.graph = file, graph
        self.functions = functions.get_local_functions(file.proto)
        self.node_count = 0

    def convert_nodes(self, nodes: Iterable[NodeProto], scope: _Scope) -> None:
        if scope.depth > MAX_NESTING_DEPTH:
            raise OnnxError(f"Functions and subgraphs nest over {MAX_NESTING_DEPTH} levels.")
        self.node_count += 1
        for node in nodes:
            self.node_count += 1
            if self.node_count > MAX_NODE_COUNT:
                raise OnnxError(f"The model expands to more than {MAX_NODE_COUNT} nodes.")
            try:
                results = self.convert_named_node(node, scope)
                if any(node.output[len(results) :]):
                    raise OnnxError(f"It has {len(results)} outputs, not {len(node.output)}.")
            except NeedsInputs as error:
                error.args = (f"{functions.describe_node(node)}: {error}",)
                raise
            except TileryError as error:
                raise OnnxError(f"{functions.describe_node(node)}: {error}") from None
            except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
                cause = f"Its inputs or attributes are not valid ({error!r})."
                raise OnnxError(f"{functions.describe_node(node)}: {cause}") from error
            scope.values.update(zip(node.output, results))

    def convert_named_node(self, node: NodeProto, scope: _Scope) -> Sequence[Any]:
        """Give its values the name of `node`, after that of any function call or loop around it."""
        builder, name = self.graph.builder, str(node.name or next(iter(node.output), ""))
        outer_sources = builder.sources
        builder.sources = ("/".join((*outer_sources, name)),)
        try:
            return self.convert_node(node, scope)
        finally:
            builder.sources = outer_sources

    def convert_node(self, node: NodeProto, scope: _Scope) -> Sequence[Any]:
        inputs = [scope.get_value(name) if name else None for name in node.input]
        attributes = {
            a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.attributes
        }
        key = functions.get_operator_key(node)
        if key in self.functions and key[:2] not in get_converters():
            return self.inline_function(self.functions[key], inputs, attributes, scope)
        version = scope.opsets.get(key[0], 0)
        if not key[0]:
            _check_against_schema(node, attributes, version, key[:2] in get_converters())
        if converter := get_converters().get(key[:2]):
            self.graph.opset, self.graph.outputs = version, list(node.output)
            self.graph.import_subgraph = partial(self.import_subgraph, scope)
            return self.call_converter(converter, inputs, attributes)
        if key[0] or not functions.has_body(functions.find_schema(node.op_type, version)):
            raise OnnxError("The operator is not supported.")
        resolved = helper.make_node(node.op_type, node.input, node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        body = functions.build_function_body(resolved, version, inputs)
        return self.inline_function(body, inputs, attributes, scope)

    def call_converter(
        self, converter: Converter, inputs: list[Any], attributes: Mapping[str, AttributeProto]
    ) -> Sequence[Any]:
        if unknown := [name for name in attributes if name not in converter.attributes]:
            raise OnnxError(f"The attribute {unknown[0]!r} is not supported.")
        while inputs and inputs[-1] is None:
            inputs.pop()
        options = {name: self.decode_attribute(attribute) for name, attribute in attributes.items()}
        try:
            converter.signature.bind(self.graph, *inputs, **options)
        except TypeError as error:
            raise OnnxError(f"Its inputs and attributes do not bind: {error}.") from None
        results = converter.convert(self.graph, *inputs, **options)
        return results if isinstance(results, tuple) else (results,)

    def decode_attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self.file.load_tensor(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.file.load_sparse_tensor(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in attribute.strings]
        return helper.get_attribute_value(attribute)

    def inline_function(
        self,
        function: FunctionProto,
        inputs: list[Any],
        attributes: Mapping[str, AttributeProto],
        outer: _Scope,
    ) -> list[Any]:
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        if len(inputs) > len(function.input):
            raise OnnxError(f"It takes {len(function.input)} inputs, not {len(inputs)}.")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        opsets = {**outer.opsets, **functions.get_opsets(function)}
        scope = _Scope(ChainMap(values), opsets, {**defaults, **attributes}, outer.depth + 1)
        self.convert_nodes(function.node, scope)
        return [values.get(name) for name in function.output]

    def import_subgraph(self, outer: _Scope, graph: GraphProto, *inputs: Any) -> list[Any]:
        weights = _create_constants(self.file.load_initializers(graph))
        names = [x.name for x in graph.input]
        if len(inputs) > len(names) or any(name not in weights for name in names[len(inputs) :]):
            raise OnnxError(f"Its subgraph takes {len(names)} inputs, but gets {len(inputs)}.")
        values = outer.values.new_child(weights | dict(zip(names, inputs)))
        scope = replace(outer, values=values, depth=outer.depth + 1)
        saved_state = self.graph.opset, self.graph.outputs, self.graph.import_subgraph
        try:
            self.convert_nodes(functions.sort_topologically(graph.node), scope)
        finally:
            self.graph.opset, self.graph.outputs, self.graph.import_subgraph = saved_state
        return [scope.get_value(x.name) for x in graph.output]


def _check_against_schema(
    node: NodeProto, attributes: Mapping[str, AttributeProto], version: int, is_converted: bool
) -> None:
    """Reject inputs and attributes of other opsets, since one converter serves all opsets."""
    schema = functions.find_schema(node.op_type, version)
    if schema is None:
        if is_converted and functions.find_schema(node.op_type, 1 << 30):
            raise OnnxError(f"Opset {version} has no such operator.")
        return
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise OnnxError(f"In opset {version} it cannot have {len(node.input)} inputs.")
    declared: Mapping[str, Any] = schema.attributes if attributes else {}
    for name, attribute in attributes.items():
        if name not in declared:
            raise OnnxError(f"In opset {version} it has no attribute {name!r}.")
        if attribute.type != int(declared[name].type):
            raise OnnxError(f"The attribute {name!r} must be of type {declared[name].type.name}.")
