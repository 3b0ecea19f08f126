"""Guarding a graph's assumption that the inputs that it mutates overlap no other input.

AOTAutograd turns each mutation into a copy at the end of the graph, according to how the example
inputs overlapped, and PyTorch does not check that later inputs overlap in the same way.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._functorch._aot_autograd import descriptors
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilery.backends.torch.weights import get_address
from tilery.frontends.torch.importer import get_span_size

#: The number of candidate solutions after which two strided tensors are assumed to overlap.
_MAX_OVERLAP_WORK = 10_000


def has_merged_inputs(module: GraphModule) -> bool:
    """Return whether overlapping inputs were traced as views of one base, at fixed offsets."""
    merged = descriptors.ViewBaseAOTInput | descriptors.SyntheticBaseAOTInput
    inputs = module.graph.find_nodes(op="placeholder")
    return any(isinstance(_unwrap_subclass(node.meta["desc"]), merged) for node in inputs)


def find_mutated_inputs(module: GraphModule) -> set[Node]:
    """Return the placeholders of `module` that are mutated after it returns."""
    outputs = map(_unwrap_subclass, module.graph.output_node().meta["desc"])
    mutated = {
        x.mutated_input for x in outputs if isinstance(x, descriptors.InputMutationAOTOutput)
    }
    inputs = module.graph.find_nodes(op="placeholder")
    return {node for node in inputs if _unwrap_subclass(node.meta["desc"]) in mutated}


def _unwrap_subclass(descriptor: Any) -> Any:
    """Return the descriptor of the tensor subclass that `descriptor` is a component of, if any."""
    component = descriptors.SubclassGetAttrAOTInput | descriptors.SubclassGetAttrAOTOutput
    while isinstance(descriptor, component):
        descriptor = descriptor.base
    return descriptor


class OverlapGuard:
    """Checks the arguments of a graph that mutates some of them."""

    def __init__(self, module: GraphModule, mutated: set[Node]) -> None:
        #: For each dense input: its index, its span size unless dynamic, and whether it is mutated.
        self._inputs: list[tuple[int, int | None, bool]] = []
        for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
            example = node.meta.get("val")
            if isinstance(example, torch.Tensor) and example.layout is torch.strided:
                size = None if free_symbols(example) else int(get_span_size(example))
                self._inputs.append((index, size, node in mutated))

    def has_overlap(self, args: Sequence[Any]) -> bool:
        """Return whether a mutated argument shares any byte with another of `args`."""
        spans = sorted(
            (get_address(args[index]), size or get_span_size(args[index]), is_mutated, index)
            for index, size, is_mutated in self._inputs
        )
        open_spans: list[tuple[int, bool, int]] = []
        for start, size, is_mutated, index in spans:
            open_spans = [span for span in open_spans if span[0] > start]
            for _, is_other_mutated, other in open_spans:
                if (is_mutated or is_other_mutated) and _has_shared_bytes(args[index], args[other]):
                    return True
            open_spans.append((start + size, is_mutated, index))
        return False


def _has_shared_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.numel() and second.numel()):
        return False
    try:
        arrays = _describe_layout(first), _describe_layout(second)
        return np.shares_memory(*arrays, max_work=_MAX_OVERLAP_WORK)
    except (np.exceptions.TooHardError, ValueError):  # A meta tensor's address is null.
        return True


def _describe_layout(tensor: torch.Tensor) -> np.ndarray:
    """Return an array with the addresses of `tensor`, on any device. It must not be read."""
    interface = {
        "version": 3,
        "data": (get_address(tensor), True),
        "typestr": f"|V{tensor.element_size()}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
