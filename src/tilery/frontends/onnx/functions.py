"""Resolving a node to a converter, a model-local function, or its ONNX function body."""

from __future__ import annotations

import contextlib
import functools
import graphlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from tilery.frontends.common import get_dtype, get_shape
from tilery.frontends.onnx.errors import OnnxError
from tilery.frontends.onnx.loading import encode_dtype
from tilery.frontends.onnx.registry import get_converters, normalize_domain
from tilery.graph import Constant, Value
from tilery.ir import get_constant_int

Opsets = Mapping[str, int]


def get_opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {normalize_domain(entry.domain): entry.version for entry in owner.opset_import}


def get_local_functions(model: ModelProto) -> dict[tuple[str, str, str], FunctionProto]:
    return {(normalize_domain(f.domain), f.name, f.overload): f for f in model.functions}


def get_operator_key(node: NodeProto) -> tuple[str, str, str]:
    return normalize_domain(node.domain), node.op_type, node.overload


def describe_node(node: NodeProto) -> str:
    return f"{_get_qualified_name(node)} node {node.name or next(iter(node.output), '')!r}"


def _get_qualified_name(node: NodeProto) -> str:
    name = f"{node.domain}.{node.op_type}" if normalize_domain(node.domain) else str(node.op_type)
    return name if name.isprintable() else repr(name)


@functools.lru_cache(maxsize=4096)
def find_schema(op_type: str, version: int) -> onnx.defs.OpSchema | None:
    """Return the schema of a standard-domain operator in opset `version`, or None."""
    try:
        return onnx.defs.get_schema(op_type, version, "")
    except (onnx.defs.SchemaError, TypeError):  # The latter for a name that is not UTF-8.
        return None


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))  # type: ignore[attr-defined]


def build_function_body(node: NodeProto, version: int, inputs: Sequence[Any]) -> FunctionProto:
    """Return the function body by which ONNX defines `node`, specialized for `inputs`."""
    schema: Any = find_schema(node.op_type, version)
    if schema.has_function:
        body_version = _select_version(schema.function_opset_versions, version)
        data = schema.get_function_with_opset_version(body_version)
    else:
        body_version = _select_version(schema.context_dependent_function_opset_versions, version)
        types = [_make_type_proto(x).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            body_version, node.SerializeToString(), types
        )
    if not data:
        raise OnnxError("ONNX has no function body for these inputs and attributes.")
    body: FunctionProto = FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.type)
    if not body.opset_import:
        body.opset_import.add(version=body_version)
    return body


def _select_version(versions: Sequence[int], version: int) -> int:
    return max((v for v in versions if v <= version), default=min(versions))


def _make_type_proto(operand: object) -> onnx.TypeProto:
    if isinstance(operand, list) and operand:
        return helper.make_sequence_type_proto(_make_type_proto(operand[0]))
    if not isinstance(operand, Value | Constant):
        return onnx.TypeProto()
    sizes = list(map(get_constant_int, get_shape(operand)))
    return helper.make_tensor_type_proto(encode_dtype(get_dtype(operand)), sizes)


def iterate_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` and the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from iterate_nodes(attribute.g.node)


def sort_topologically(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Return `nodes` with producers before consumers. Model editors often append new nodes."""
    producers = {name: i for i, node in reversed(list(enumerate(nodes))) for name in node.output}
    producers.pop("", None)
    inputs = [[name for inner in iterate_nodes([node]) for name in inner.input] for node in nodes]
    sources = {i: [producers[x] for x in names if x in producers] for i, names in enumerate(inputs)}
    if any(source > i for i in sources for source in sources[i]):
        with contextlib.suppress(graphlib.CycleError):  # The importer then names the missing input.
            return [nodes[i] for i in graphlib.TopologicalSorter(sources).static_order()]
    return nodes


def check_operators_supported(model: ModelProto, graph: GraphProto) -> None:
    """Raise one error that lists every operator without a converter or a function body."""
    opsets, functions = get_opsets(model), get_local_functions(model)
    if not 0 < opsets.get("", 1) <= (newest := onnx.defs.onnx_opset_version()):
        raise OnnxError(f"The model has opset {opsets['']}; the maximum supported is {newest}.")
    missing: dict[str, list[str]] = defaultdict(list)
    pending, seen = [(graph.node, opsets)], set()
    for nodes, versions in pending:
        for node in iterate_nodes(nodes):
            key = get_operator_key(node)
            if key[:2] in get_converters() or key in seen:
                continue
            if key in functions:
                seen.add(key)
                pending.append((functions[key].node, opsets | get_opsets(functions[key])))
            elif key[0] or not has_body(find_schema(node.op_type, versions.get("", 0))):
                missing[_get_qualified_name(node)].append(node.name or next(iter(node.output), ""))
    if missing:
        lines = [
            f"\n  {op}: node {names[0]!r}" + f" and {len(names) - 1} more" * (len(names) > 1)
            for op, names in sorted(missing.items())
        ]
        raise OnnxError(f"The model has operators that are not supported:{''.join(lines)}")
