"""A partition of ATen nodes as one compiled function, with its weights as constants."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilery.backends.torch.weights import WeightChangeDetector, copy_weight, get_address
from tilery.base.fork import ForkSafeLock
from tilery.driver.compiler import compile
from tilery.driver.models.model import CompiledModel
from tilery.frontends.torch.importer import TRACED_TYPES, Importer, as_array
from tilery.frontends.torch.sizes import to_sympy
from tilery.graph import Constant

#: How many weight changes are recompiled. After that, weights that change become inputs.
_MAX_RECOMPILATIONS = 2
_CPU = torch.device("cpu")


class SegmentCompileError(Exception):
    """Compiling a segment failed. `__cause__` has the original error."""


@dataclass
class _Version:
    """The function compiled for one set of weights, and the arguments that it takes and embeds."""

    model: CompiledModel
    constant_indices: list[int]
    input_indices: list[int]
    detector: WeightChangeDetector | None
    call_count: int = 0


class Segment:
    """`run` takes the values of `inputs`, and returns those of `outputs`.

    PyTorch shares a graph between modules of the same structure, so there is a version for each
    live module. Its key identifies its first weight, or all of its weights if they are frozen.
    """

    def __init__(
        self,
        module: GraphModule,
        nodes: list[Node],
        outputs: list[Node],
        weights: Collection[Node],
        options: Mapping[str, Any],
    ) -> None:
        self._module, self._nodes, self.outputs = module, nodes, outputs
        self._options = dict(options)
        self._is_frozen = self._options.pop("frozen_weights", False)
        node_set = set(nodes)
        used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in node_set)
        self._static_nodes = [x for x in used if x.op == "get_attr" or not _is_tensor(x)]
        tensors = [x for x in used if x.op != "get_attr" and _is_tensor(x)]
        self.inputs = tensors + _find_required_integers(module, [*nodes, *used], tensors)
        self._weights = [
            i for i, x in enumerate(tensors) if x in weights and _is_packing_profitable(x, node_set)
        ]
        self._key_indices = self._weights if self._is_frozen else self._weights[:1]
        self._orders = [_get_dim_order(node.meta["val"]) for node in outputs]
        self._dtypes = [node.meta["val"].dtype for node in outputs]
        self._versions: dict[tuple[int, ...], _Version] = {}
        self._change_count = 0
        self._evicted_key: tuple[int, ...] | None = None
        self._mutex = ForkSafeLock()

    def run(self, output_shapes: Sequence[Sequence[int]], *args: Any) -> list[torch.Tensor]:
        """Compute the outputs in tensors that PyTorch allocates, and so can resize and share."""
        with self._mutex:
            version = self._select_version(args)
            version.call_count += 1
        results, contiguous_views = [], []
        for shape, dtype, order in zip(output_shapes, self._dtypes, self._orders):
            if order is None:
                result = torch.empty(shape, dtype=dtype, device=_CPU)
            else:
                result = torch.empty_permuted(shape, order, dtype=dtype, device=_CPU)
            results.append(result)
            contiguous_views.append(result if order is None else result.permute(order))
        inputs = (args[index] for index in version.input_indices)
        tensors = [np.array(x, np.int64) if type(x) is int else x for x in inputs]
        version.model(*tensors, out=tuple(contiguous_views))
        return results

    def _select_version(self, args: Sequence[Any]) -> _Version:
        """Return a version whose constants equal the weights in `args`, compiling it if needed."""
        # An object's id may be reused, which is harmless only if the values are compared.
        identify = get_address if self._is_frozen else id
        key = tuple([identify(args[index]) for index in self._key_indices])
        if key == self._evicted_key:  # The tensor outlived its storage: its data was replaced.
            self._change_count, self._evicted_key = self._change_count + 1, None
        if key not in self._versions and self._change_count > _MAX_RECOMPILATIONS:
            key = ()
        if (version := self._versions.get(key)) is None:
            indices = self._weights if key else []
            version = self._versions[key] = self._compile_version(args, indices)
            for index in self._key_indices if key else ():
                # `swap_tensors` rejects a tensor that has a weak reference.
                storage = args[index].untyped_storage()
                weakref.finalize(storage, Segment._evict_version, weakref.ref(self), key)
        elif version.detector:
            indices = version.constant_indices
            if changed := version.detector.find_changed_indices([args[i] for i in indices]):
                self._change_count += 1
                if self._change_count > _MAX_RECOMPILATIONS:
                    indices = [index for i, index in enumerate(indices) if i not in changed]
                version = self._versions[key] = self._compile_version(args, indices)
        return version

    @staticmethod
    def _evict_version(reference: weakref.ref[Segment], key: tuple[int, ...]) -> None:
        """Drop a version whose weights were freed. Weights used only once count as a change."""
        if (segment := reference()) and (version := segment._versions.pop(key, None)):
            if version.call_count == 1:
                segment._change_count += 1
            else:
                segment._evicted_key = key

    def _compile_version(self, args: Sequence[Any], constant_indices: list[int]) -> _Version:
        options: dict[str, Any] = {"threads": torch.get_num_threads()} | self._options
        input_indices = sorted(set(range(len(args))) - set(constant_indices))
        constants = weights = [args[index] for index in constant_indices]
        detector = None
        try:
            if weights and not self._is_frozen:
                # Another thread or process may write meanwhile. With copies, the checksums, the
                # cache key and the packed weights still describe the same values.
                constants = list(map(copy_weight, weights))
                detector = WeightChangeDetector(weights, constants, options["threads"] or 1)
            importer, inputs = Importer(), [self.inputs[index] for index in input_indices]
            examples = {node.name: node.meta["val"] for node in inputs}
            values = dict(zip(inputs, importer.add_parameters(examples)))
            for index, tensor in zip(constant_indices, constants):
                values[self.inputs[index]] = Constant(as_array(tensor))
            for node in self._static_nodes + self._nodes:
                values[node] = importer.convert_node(self._module, node, values)
            results = {}
            for node, order in zip(self.outputs, self._orders):
                x = values[node]
                results[node.name] = (
                    importer.builder.call("permute_dims", x, axes=order) if order else x
                )
            model = compile(importer.build_module(results), **options)
        except Exception as error:
            raise SegmentCompileError from error
        return _Version(model, constant_indices, input_indices, detector)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_packing_profitable(weight: Node, nodes: set[Node]) -> bool:
    """Return False for a dynamic `weight` or an embedding table, which are read in place."""
    targets = {user.target for user in weight.users if user in nodes}
    is_table = targets <= {torch.ops.aten.embedding.default}
    return not is_table and not free_symbols(weight.meta["val"])


def _find_required_integers(
    module: GraphModule, nodes: list[Node], tensors: list[Node]
) -> list[Node]:
    """Return the graph's integer inputs that `nodes` use and that no size of `tensors` defines."""
    examples = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in nodes])
    symbols = {s for x in examples if isinstance(x, TRACED_TYPES) for s in free_symbols(x)}
    symbols -= {to_sympy(size) for node in tensors for size in node.meta["val"].shape}
    return [node for term, node in find_integer_inputs(module).items() if term in symbols]


def find_integer_inputs(module: GraphModule) -> dict[Any, Node]:
    """Return the symbolic integer placeholders of `module`, by their SymPy expressions."""
    inputs = module.graph.find_nodes(op="placeholder")
    examples = {node: node.meta.get("val") for node in inputs}
    return {to_sympy(x): node for node, x in examples.items() if isinstance(x, torch.SymInt)}


def _get_dim_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """Return the axes by descending stride, or None if they are already in that order.

    Later views in PyTorch, and the user, rely on the strides that eager mode would return.
    """
    sizes, strides = (
        [x.node.hint if isinstance(x, torch.SymInt) else x for x in xs]
        for xs in (example.shape, example.stride())
    )
    nontrivial = [stride for size, stride in zip(sizes, strides) if size != 1]
    if nontrivial == sorted(nontrivial, reverse=True):
        return None
    return tuple(sorted(range(len(sizes)), key=lambda axis: -strides[axis]))
