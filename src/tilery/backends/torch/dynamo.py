"""The `torch.compile` backend."""

from __future__ import annotations

import functools
import logging
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import Graph, GraphModule, Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tilery.backends.torch.aliasing import OverlapGuard, find_mutated_inputs, has_merged_inputs
from tilery.backends.torch.partition import find_unsupported_nodes, partition_graph
from tilery.backends.torch.segment import Segment, SegmentCompileError, find_integer_inputs
from tilery.base import ArgumentError, PrecisionPolicy, format_suggestion
from tilery.frontends.torch.decompositions import build_decomposition_table
from tilery.frontends.torch.importer import describe_node, format_reasons
from tilery.frontends.torch.registry import find_converter
from tilery.frontends.torch.sizes import to_sympy

log = logging.getLogger("tilery")
OPTIONS = ("precision", "threads", "database", "frozen_weights")
_NEEDS_GRADIENTS = "it needs gradients. For inference, call it under torch.no_grad()."
_INPUTS_OVERLAP = "it mutates an input that overlaps another."


class _EagerFallback(Exception):
    """Dynamo's graph must run in PyTorch as it is, for the reason in the message."""


def backend(
    module: GraphModule,
    example_inputs: Any,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compile what can be compiled, and log what stays in PyTorch and why.

    `options` may hold the keys in `OPTIONS`. `name` labels the graph in the log. `mode` selects
    Inductor's CUDA graphs and autotuning, and has no effect here.
    """
    _check_arguments(options or {}, mode)
    label = "a graph" if name is None else f"the graph {name!r}"

    @functools.cache
    def log_fallback(reason: str) -> None:
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        message = "Tilery leaves %s of %d operations, from %s on, in PyTorch: %s"
        start = describe_node(calls[0]) if calls else "its inputs"
        log.warning(message, label, len(calls), start, reason)

    try:
        compiled = _lower_graph(module, example_inputs, dict(options or {}), label)
    except _EagerFallback as fallback:
        log_fallback(str(fallback))
        return module.forward

    def run_graph(*args: Any) -> Any:
        try:
            return compiled(*args)
        except _EagerFallback as fallback:
            log_fallback(str(fallback))
        return module.forward(*args)

    return run_graph


def _check_arguments(options: Mapping[str, Any], mode: str | None) -> None:
    modes = () if mode is None else tuple(torch._inductor.list_mode_options())
    if mode is not None and mode not in modes:
        hint, known = format_suggestion(str(mode), modes), ", ".join(modes)
        raise ArgumentError(f"Unknown mode {mode!r}.{hint} Known: {known}.")
    for name in options.keys() - set(OPTIONS):
        hint, known = format_suggestion(str(name), OPTIONS), ", ".join(OPTIONS)
        raise ArgumentError(f"Unknown option {name!r}.{hint} Known: {known}.")
    PrecisionPolicy.create(options.get("precision", "float32"))


def _lower_graph(
    module: GraphModule, example_inputs: Any, options: Mapping[str, Any], label: str
) -> Callable[..., Any]:
    """Lower Dynamo's graph to functional ATen operators with AOTAutograd, and compile those."""
    examples = [x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes]
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples):
        raise _EagerFallback(_NEEDS_GRADIENTS)

    def reject_training_graph(*_: Any) -> Any:
        raise _EagerFallback(_NEEDS_GRADIENTS)

    lower = aot_autograd(
        inference_compiler=functools.partial(_compile_aten_graph, options=options, label=label),
        fw_compiler=reject_training_graph,
        decompositions=build_decomposition_table(core_aten_decompositions()),
    )
    try:
        with _preserve_resize_operators():
            compiled: Callable[..., Any] = lower(module, example_inputs)
    except AssertionError as error:
        # AOTAutograd asserts on overlapping inputs that it cannot merge, such as of two dtypes.
        if str(error).startswith("aot_autograd() does not yet handle"):
            raise _EagerFallback(_INPUTS_OVERLAP) from error
        raise
    return compiled


def _preserve_resize_operators() -> Any:
    """Keep the operators of `interpolate` whole while tracing, as `torch.export` does.

    PyTorch would replace them with index arithmetic that selects other pixels than its kernels.
    """
    overrides = dict.fromkeys(_find_resize_operators(), lambda *_, **__: NotImplemented)
    return _override_composite_implicit_decomp(overrides)


@functools.cache
def _find_resize_operators() -> list[Any]:
    pattern = re.compile(r"aten::(_?upsample_\w+)\.vec")
    matches = filter(None, map(pattern.fullmatch, torch._C._dispatch_get_all_op_names()))
    overloads = (getattr(torch.ops.aten, match[1]).vec for match in matches)
    return [overload for overload in overloads if find_converter(overload)]


def _compile_aten_graph(module: GraphModule, _: Any, options: Mapping[str, Any], label: str) -> Any:
    if has_merged_inputs(module):
        raise _EagerFallback(_INPUTS_OVERLAP)
    mutated = find_mutated_inputs(module)
    guard = OverlapGuard(module, mutated) if mutated else None
    rejected = find_unsupported_nodes(module)
    if rejected:
        reasons = format_reasons(rejected)
        log.warning("Tilery leaves these operations of %s in PyTorch:%s", label, reasons)
    current = _insert_segments(module, rejected, mutated, options).forward

    def run_graph(*args: Any) -> Any:
        nonlocal current
        if guard and guard.has_overlap(args):
            raise _EagerFallback(_INPUTS_OVERLAP)
        generator = torch.get_rng_state() if rejected else None
        try:
            return current(*args)
        except SegmentCompileError as error:
            cause = f"{type(error.__cause__).__name__}: {error.__cause__}"
            log.warning("Tilery leaves %s in PyTorch, as compiling failed. %s", label, cause)
        # The graph mutates only the random generator, so it can be rerun.
        if generator is not None:
            torch.set_rng_state(generator)
        module.recompile()
        current = module.forward
        return current(*args)

    return make_boxed_func(run_graph)


def _insert_segments(
    module: GraphModule,
    rejected: Mapping[Node, str],
    mutated: set[Node],
    options: Mapping[str, Any],
) -> GraphModule:
    """Return `module` with each compiled partition replaced by a call of a `Segment`."""
    partitions, graph = partition_graph(module, rejected), Graph()
    inputs = module.graph.find_nodes(op="placeholder")
    metadata = torch._guards.TracingContext.get().fw_metadata
    assert metadata is not None
    weights = {inputs[index] for index in metadata.static_input_indices} - mutated
    attributes = module.graph.find_nodes(op="get_attr")
    copies = {node: graph.node_copy(node) for node in (*inputs, *attributes)}
    # Dynamo passes the value of each symbol as an integer input.
    size_nodes = {term: copies[node] for term, node in find_integer_inputs(module).items()}
    live = {module.graph.output_node(), *(node for _, nodes in partitions for node in nodes)}
    for is_compiled, nodes in partitions:
        if not is_compiled:
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        others = live - set(nodes)
        outputs = [node for node in nodes if not others.isdisjoint(node.users)]
        segment = Segment(module, nodes, outputs, weights, options)
        examples = [node.meta["val"] for node in outputs]
        shapes = [[_emit_size(graph, size, size_nodes) for size in x.shape] for x in examples]
        call = graph.call_function(segment.run, (shapes, *(copies[x] for x in segment.inputs)))
        for index, node in enumerate(outputs):
            copies[node] = graph.call_function(operator.getitem, (call, index))
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    return GraphModule(module, graph)


def _emit_size(graph: Graph, size: int | torch.SymInt, size_nodes: dict[Any, Node]) -> int | Node:
    """Return `size` as an integer or as a node. `size_nodes` has the node of each known formula."""
    term = to_sympy(size)
    symbols = tuple(term.free_symbols)
    if not symbols:
        return int(term)
    if term not in size_nodes:
        if not size_nodes.keys() >= set(symbols):
            raise _EagerFallback(f"no input defines the size {size}.")

        @functools.lru_cache(maxsize=256)
        def evaluate_size(*values: int) -> int:
            return int(sympy_interp(PythonReferenceAnalysis, dict(zip(symbols, values)), term))

        size_nodes[term] = graph.call_function(evaluate_size, tuple(map(size_nodes.get, symbols)))
    return size_nodes[term]
