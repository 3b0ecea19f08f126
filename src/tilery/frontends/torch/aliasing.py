"""Analysis of in-place operators, and of results that share storage with an operand."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import GraphModule, Node

from tilery.frontends.torch.registry import find_converter, is_mutation

aten = torch.ops.aten
#: Composite operators, whose schemas prove nothing, that never return an alias of an operand.
_NEVER_ALIASING = re.compile(r"aten::(linear|matmul|conv\w*|(batch|layer|group)_norm)")
#: Views whose schemas declare no alias → the equivalent operators whose schemas do.
DECLARED_VIEWS: dict[Any, Any] = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


def iterate_nodes(module: GraphModule) -> Iterator[Node]:
    """Yield the nodes of `module` and of its subgraphs, such as `torch.no_grad()` regions."""
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            yield from submodule.graph.nodes


def mutates_unaliased_tensor(writer: Node) -> bool:
    """Return whether `writer` mutates only an intermediate tensor that no other node can read."""
    schema, source = writer.target._schema, writer.args[0]  # type: ignore[union-attr]
    if any(arg.alias_info for arg in schema.arguments[1:]) or not isinstance(source, Node):
        return False
    if len(source.users) != 1 or not isinstance(producer := source.target, OpOverload):
        return False
    if is_mutation(source):  # The importer has applied this same check to `source`.
        return True
    if producer._can_decompose():
        return bool(_NEVER_ALIASING.fullmatch(producer._schema.name))
    return not producer.is_view and producer not in DECLARED_VIEWS


def find_undeclared_views(module: GraphModule) -> set[OpOverload]:
    """Return the composite operators that must be decomposed for a mutation to reach every alias.

    Functionalization trusts the schema of an operator that is not decomposed, and a composite one
    such as `type_as` or `einsum` may return a view although its schema declares a new tensor.
    """
    nodes = list(iterate_nodes(module))
    if not any(map(is_mutation, nodes)):
        return set()
    return {
        node.target
        for node in nodes
        if isinstance(node.target, OpOverload)
        and node.target._can_decompose()
        and find_converter(node.target)
        and not _NEVER_ALIASING.fullmatch(node.target._schema.name)
        and _may_return_alias(node)
    }


def prepare_mutable_state(
    program: ExportedProgram,
) -> tuple[ExportGraphSignature, dict[str, Any], dict[str, Any]]:
    """Return a signature, state dict and constants under which PyTorch functionalizes `program`.

    It rejects a mutation of a plain tensor attribute, so those become buffers. It also rejects a
    mutation of a tensor that has two names, of which the graph reads one, so the other is untied.
    """
    signature = copy.deepcopy(program.graph_signature)
    state_dict, constants = dict(program.state_dict), dict(program.constants)
    if not any(map(is_mutation, iterate_nodes(program.graph_module))):
        return signature, state_dict, constants
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs):
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and not node.users:
            tensors = state_dict if spec.target in state_dict else constants
            unused = torch.empty_like(tensors[spec.target])
            is_parameter = spec.kind is InputKind.PARAMETER
            tensors[spec.target] = torch.nn.Parameter(unused, False) if is_parameter else unused
    return signature, state_dict, constants


def _may_return_alias(node: Node) -> bool:
    """Call the operator of `node` on meta tensors, and compare the storages."""
    try:
        examples: Any = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        args, kwargs = pytree.tree_map(_make_meta_operand, examples)
        results = node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:  # Decomposing the operator is correct whether or not it aliases.
        return True
    return not _collect_storages(results).isdisjoint(_collect_storages((args, kwargs)))


def _make_meta_operand(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        shape = [_make_meta_operand(size) for size in example.shape]
        return torch.empty(shape, dtype=example.dtype, device="meta")
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
        return example.node.pytype(2) if example.node.hint is None else example.node.hint
    return example


def _collect_storages(tree: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in pytree.tree_leaves(tree) if torch.is_tensor(x)}
