"""The tensor alignments at which a kernel is timed.

Tilery aligns its arena and weights to a cache line, as PyTorch does its tensors. NumPy guarantees
only 16 bytes, and a vector access that straddles two cache lines is slower. A tensor is external
if a caller can allocate it: an input, or an output passed as `out=`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilery.graph import Binding, Branch, CallKernel, Function, Loop, TensorType, TupleType, Value
from tilery.ir import find

#: For each tensor of a kernel, inputs first, its address modulo the cache line size.
Alignment = tuple[int, ...]
#: The search uses this many of a kernel's alignments. The confirmation uses all of them.
SEARCH_ALIGNMENT_COUNT = 2
#: A large NumPy array has the first offset, and a PyTorch tensor the second.
_LINE_OFFSETS = 16, 0, 32, 48
_MAX_MIXED_ALIGNMENTS = 3


def list_alignments(external_sizes: Sequence[int]) -> list[Alignment]:
    """Return the alignments for tensors of `external_sizes` elements; 0 marks an internal one.

    All external tensors get each offset together. Then each of the largest is misaligned alone.
    """
    alignments = [tuple(offset * bool(size) for size in external_sizes) for offset in _LINE_OFFSETS]
    indices = range(len(external_sizes))
    largest = sorted(indices, key=external_sizes.__getitem__, reverse=True)[:_MAX_MIXED_ALIGNMENTS]
    alignments += [tuple(alignments[0][i] * (i == index) for i in indices) for index in largest]
    return list(dict.fromkeys(alignments))


def find_external_values(graph: Function) -> set[Value]:
    """Return the values that may alias a parameter or a result of `graph`."""
    aliases: dict[Value, list[Value]] = defaultdict(list)
    for binding in find(graph, Binding):
        match operation := binding.operation:
            case CallKernel():
                continue
            case Branch():
                sources = _find_tensors((operation.then.result, operation.otherwise.result))
            case Loop():
                sources = _find_tensors((operation.initial, operation.params))
            case _:
                sources = _find_tensors(operation)
        for target in _find_tensors(binding.value):
            for source in sources:
                aliases[source].append(target)
                aliases[target].append(source)
    external: set[Value] = set()
    pending = _find_tensors((graph.params, graph.body.result))
    while pending:
        if (value := pending.pop()) not in external:
            external.add(value)
            pending += aliases[value]
    return external


def _find_tensors(root: object) -> list[Value]:
    return [value for value in find(root, Value) if isinstance(value.type, TensorType | TupleType)]
