"""A compiled function's inputs and outputs, which are serialized by field name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilery.base import DType


@dataclass(frozen=True, slots=True)
class Parameter:
    """A tensor, or a scalar if `shape` is None. A dynamic dimension is its name or expression."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    written: bool = False

    def __repr__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {self.dtype}{sizes}"

    @staticmethod
    def from_json(data: dict[str, Any]) -> Parameter:
        shape = None if data["shape"] is None else tuple(data["shape"])
        return Parameter(data["name"], DType(data["dtype"]), shape, data["written"])


@dataclass(frozen=True, slots=True)
class Signature:
    """A graph function returns its outputs. A kernel has none: it writes to its inputs."""

    name: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    is_graph: bool

    @property
    def accepts_out(self) -> bool:
        """Whether the keyword `out` of a call passes the output tensors, and not an input."""
        return self.is_graph and all(parameter.name != "out" for parameter in self.inputs)

    def __str__(self) -> str:
        result = f" -> ({', '.join(map(repr, self.outputs))})" if self.is_graph else ""
        return f"{self.name}({', '.join(map(repr, self.inputs))}){result}"

    @staticmethod
    def from_json(data: dict[str, Any]) -> Signature:
        inputs, outputs = (tuple(map(Parameter.from_json, data[k])) for k in ("inputs", "outputs"))
        return Signature(data["name"], inputs, outputs, data["is_graph"])
