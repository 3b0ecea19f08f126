"""Merging the matmuls of one input with several constant weights, such as Q, K and V."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tilery.graph import (
    Binding,
    Branch,
    Builder,
    Call,
    Constant,
    Function,
    Loop,
    Operand,
    Sequence,
    Value,
    rewrite_bindings,
)
from tilery.ir import clear_closure
from tilery.passes.traversal import count_uses, create_function_pass, has_type
from tilery.runtime.host import map_in_threads
from tilery.tensor.quantized import QuantizedWeight

#: Merged weights are a second copy while compiling, and larger matmuls gain nothing.
_MAX_MERGED_BYTES = 64 << 20


@dataclass
class _Projection:
    """`matmul` is `x @ weight`; `result` is that plus `bias`, or `matmul` itself."""

    weight: Constant
    matmul: Value
    result: Value
    bias: np.ndarray | None = None


@create_function_pass
def merge_projections(function: Function) -> Function:
    """Replace each group by one matmul, one bias addition and a slice for each result.

    The input is then read and packed once, and the threads synchronize once.
    """
    group_of = {item.matmul: group for group in _collect_groups(function) for item in group}
    if not group_of:
        return function
    slices: dict[Value, Operand] = {}
    # Layers may share their weights.
    keys = list(dict.fromkeys(tuple(item.weight for item in group) for group in group_of.values()))
    merged_weights = dict(zip(keys, map_in_threads(_concatenate_weights, keys)))

    def merge_binding(builder: Builder, binding: Binding) -> Operand | None:
        group, call = group_of.get(binding.value), binding.operation
        if group and binding.value is group[0].matmul:
            assert isinstance(call, Call)
            weights = tuple(item.weight for item in group)
            builder.sources = tuple(x for item in group for x in item.matmul.get_sources())
            merged = builder.call("matmul", call.args[0], merged_weights[weights], **call.attrs)
            if any(item.bias is not None for item in group):
                builder.sources = tuple(x for item in group for x in item.result.get_sources())
                merged = builder.call("add", merged, _concatenate_biases(group))
            builder.sources = ()
            offsets = [0, *accumulate(w.data.shape[1] for w in weights)]
            for item, start, end in zip(group, offsets, offsets[1:]):
                columns = builder.call("strided_slice", merged, axes=[-1], begin=[start], end=[end])
                slices[item.result] = columns
        return slices.get(binding.value)

    return rewrite_bindings(function, merge_binding)


def _concatenate_weights(weights: tuple[Constant, ...]) -> Constant:
    if quantized := [w.quantized for w in weights if w.quantized is not None]:
        return Constant(QuantizedWeight.concatenate_columns(quantized))
    return Constant(np.concatenate([w.data for w in weights], 1))


def _count_stored_bytes(weight: Constant) -> int:
    return weight.data.nbytes if weight.quantized is None else weight.quantized.size


def _concatenate_biases(group: list[_Projection]) -> Constant:
    """Concatenate the biases. A missing one is -0.0, the additive identity for floats."""
    zero = np.array(-0.0).astype(next(m.bias.dtype for m in group if m.bias is not None))
    biases = [zero if item.bias is None else item.bias for item in group]
    widths = [item.weight.data.shape[1] for item in group]
    return Constant(np.concatenate([*map(np.broadcast_to, biases, widths)]))


def _collect_groups(function: Function) -> list[list[_Projection]]:
    """Return the groups of projections that can be merged, in order. Each is within one body."""
    uses = count_uses(function)
    siblings: dict[object, list[_Projection]] = defaultdict(list)
    projections: dict[Operand | None, _Projection] = {}

    def visit_body(body: Sequence) -> None:
        for binding in body.iterate_bindings():
            value = binding.value
            match binding.operation:
                case Branch(_, then, otherwise):
                    visit_body(then)
                    visit_body(otherwise)
                case Loop(body=loop_body):
                    visit_body(loop_body)
                case Call("matmul", (Value() as x, Constant(data) as w), attrs) if data.ndim == 2:
                    projection = projections[value] = _Projection(w, value, value)
                    encoding = data.dtype if w.quantized is None else w.quantized.encoding
                    if attrs["out_dtype"] == "int32":  # Each needs its own scales in its epilogue.
                        continue
                    siblings[body, x, encoding, len(data), attrs["out_dtype"]].append(projection)
                case Call("add", (Value() as x, Constant(data)) | (Constant(data), Value() as x)):
                    per_column = data.size == (data.shape or (1,))[-1]
                    if x in projections and uses[x] == 1 and per_column and has_type(x, value.type):
                        projections[x].result, projections[x].bias = value, np.ravel(data)

    visit_body(function.body)
    groups = list(siblings.values())
    clear_closure(visit_body)
    return [
        group
        for group in groups
        if len(group) > 1
        if sum(_count_stored_bytes(item.weight) for item in group) <= _MAX_MERGED_BYTES
    ]
