"""Sequences and optional values, which exist only at import time, as lists and None."""

from __future__ import annotations

from typing import Any

from onnx import GraphProto

from tilery.frontends.common import get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.shapes import split_axis
from tilery.graph import Operand, constant
from tilery.ops.common import check, normalize_axis

#: The maximum length of the sequence that SplitToSequence returns.
MAX_LENGTH = 4096


def _resolve_index(g: Graph, items: list[Operand], position: Operand, extra: int = 0) -> int:
    (index,) = g.get_static_ints(position, "The position")
    is_valid = -len(items) <= index < len(items) + extra
    check(is_valid, f"position {index} is out of range for length {len(items)}.")
    return index + len(items) if index < 0 else index


@converter("SequenceEmpty")
def convert_sequence_empty(g: Graph, *, dtype: int = 1) -> list[Operand]:
    return []


@converter("SequenceConstruct")
def convert_sequence_construct(g: Graph, *items: Operand) -> list[Operand]:
    return list(items)


@converter("SequenceLength")
def convert_sequence_length(g: Graph, items: list[Operand]) -> Operand:
    return constant(len(items), "int64")


@converter("SequenceAt")
def convert_sequence_at(g: Graph, items: list[Operand], position: Operand) -> Operand:
    return items[_resolve_index(g, items, position)]


@converter("SequenceInsert")
def convert_sequence_insert(
    g: Graph, items: list[Operand], item: Operand, position: Operand | None = None
) -> list[Operand]:
    index = len(items) if position is None else _resolve_index(g, items, position, extra=1)
    return [*items[:index], item, *items[index:]]


@converter("SequenceErase")
def convert_sequence_erase(
    g: Graph, items: list[Operand], position: Operand | None = None
) -> list[Operand]:
    index = _resolve_index(g, items, position or constant(-1))
    return items[:index] + items[index + 1 :]


@converter("SequenceMap")
def convert_sequence_map(g: Graph, *inputs: Any, body: GraphProto) -> tuple[list[Operand], ...]:
    columns = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    rows = [g.import_subgraph(body, *row) for row in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(body.output)))


@converter("ConcatFromSequence")
def convert_concat_from_sequence(
    g: Graph, items: list[Operand], *, axis: int, new_axis: int = 0
) -> Operand:
    return g.call("stack" if new_axis else "concat", items, axis=axis)


@converter("SplitToSequence")
def convert_split_to_sequence(
    g: Graph, x: Operand, split: Operand | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Operand]:
    if split is not None and get_rank(split) > 0:
        return list(split_axis(g, x, axis, g.get_sizes(split)))
    (step,) = [1] if split is None else g.get_static_ints(split, "The chunk size")
    size = g.get_static_size(
        get_shape(x)[normalize_axis(axis, get_rank(x))], "The length of the sequence"
    )
    is_valid = step > 0 and size <= step * MAX_LENGTH
    check(is_valid, f"split ({step}) must be positive and yield at most {MAX_LENGTH} chunks.")
    chunks = split_axis(g, x, axis, [min(step, size - start) for start in range(0, size, step)])
    return [chunk if keepdims or split else g.call("squeeze", chunk, axis=axis) for chunk in chunks]


@converter("Optional")
def convert_optional(g: Graph, value: Any = None, *, type: Any = None) -> Any:
    return value


@converter("OptionalHasElement")
def convert_optional_has_element(g: Graph, value: Any = None) -> Operand:
    return constant(value is not None)


@converter("OptionalGetElement")
def convert_optional_get_element(g: Graph, value: Any = None) -> Any:
    check(value is not None, "The optional value is empty.")
    return value
