"""Partitioning a functional ATen graph between Tilery and PyTorch, into few partitions."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilery.frontends.torch.importer import TRACED_TYPES, Importer, is_size_node


def find_unsupported_nodes(module: GraphModule) -> dict[Node, str]:
    """Return the nodes that must stay in PyTorch, each with the reason."""
    importer, nodes = Importer(), list(module.graph.nodes)
    values = {node: importer.make_placeholder(node.meta.get("val")) for node in nodes}
    values |= {node: subgraph for node in nodes if (subgraph := _get_subgraph(node))}
    reasons: dict[Node, str] = {}
    for node in nodes:
        if node.op != "call_function" or node.target is operator.getitem or is_size_node(node):
            continue
        examples = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
        leaves = torch.utils._pytree.tree_leaves(examples)
        if any(isinstance(x, torch.Tensor) and x.device.type != "cpu" for x in leaves):
            reasons[node] = "It has a tensor that is not on the CPU."
        elif is_random(node):
            reasons[node] = "It draws from PyTorch's random generator."
        elif free_unbacked_symbols([x for x in leaves if isinstance(x, TRACED_TYPES)]):
            reasons[node] = "It has a size or a scalar that depends on data."
        elif not node.users:
            reasons[node] = "It has only side effects."
        else:
            failure_count = len(importer.failures)
            importer.convert_node(module, node, values)
            if len(importer.failures) > failure_count and node not in importer.failures:
                reasons[node] = "Its subgraph has an operation that cannot be compiled."
    return reasons | importer.failures


def _get_subgraph(node: Node) -> GraphModule | None:
    """Return the branch or loop body that `node` refers to, if it refers to one."""
    if node.op != "get_attr":
        return None
    attribute = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return attribute if isinstance(attribute, GraphModule) else None


def is_random(node: Node) -> bool:
    """Return whether `node`, or a node in one of its subgraphs, draws random numbers."""
    subgraphs = filter(None, map(_get_subgraph, node.all_input_nodes))
    if any(is_random(inner) for subgraph in subgraphs for inner in subgraph.graph.nodes):
        return True
    # Attention is tagged as random, but its converter rejects the dropout that makes it so.
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded and "scaled_dot_product" not in str(node.target)


def _get_producer(node: Node) -> Node:
    """Return the node that produces the tuple if `node` is a getitem, or else `node`."""
    source = node.args[0] if node.target is operator.getitem else node
    assert isinstance(source, Node)
    return source


def partition_graph(
    module: GraphModule, rejected: Collection[Node]
) -> list[tuple[bool, list[Node]]]:
    """Return the graph's calls as partitions in execution order, and whether each is compiled.

    A compiled partition has no size computations, since its function derives its sizes.
    """
    graph = module.graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    compiled = {x for x in calls if not (is_size_node(x) or _get_producer(x) in rejected)}
    _duplicate_views(module, compiled)

    # Schedule each node as late as possible. Levels count from the end; PyTorch runs even ones.
    levels: dict[Node, int] = {graph.output_node(): 0}
    latest_effect = 0
    for node in reversed(graph.nodes):
        if node.op != "call_function":
            continue
        users = [user for user in node.users if user in levels]
        if is_size_node(node):
            users = [user for user in users if user not in compiled]
        has_effect = node in rejected and (is_random(node) or node.is_impure() or not node.users)
        if users or has_effect:
            level = max([latest_effect * has_effect, *(levels[user] for user in users)])
            levels[node] = level + (level % 2 != (node in compiled))
            latest_effect = levels[node] if has_effect else latest_effect
    partitions = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function" and node in levels:
            partitions[levels[_get_producer(node)]].append(node)
    return [(level % 2 == 1, partitions[level]) for level in sorted(partitions, reverse=True)]


def _duplicate_views(module: GraphModule, compiled: set[Node]) -> None:
    """Copy views for PyTorch's nodes, so that they share memory and have the traced strides."""
    graph = module.graph
    copies: dict[Node, Node] = {}

    def get_eager_copy(node: Node) -> Node:
        if node not in compiled or not getattr(_get_producer(node).target, "is_view", False):
            return node
        if node not in copies:
            sources = {source: get_eager_copy(source) for source in node.all_input_nodes}
            with graph.inserting_before(node):
                copies[node] = graph.node_copy(node, sources.__getitem__)
        return copies[node]

    for node in [node for node in graph.nodes if node not in compiled]:
        for source in node.all_input_nodes:
            node.replace_input_with(source, get_eager_copy(source))
