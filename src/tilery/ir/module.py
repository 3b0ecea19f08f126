"""Modules: collections of named graph and tensor functions."""

from __future__ import annotations

from dataclasses import field
from typing import Any

from tilery.base import ArgumentError, format_suggestion
from tilery.ir.node import Node, node


@node
class IRModule(Node):
    """Graph functions and tensor functions, which call each other by name."""

    functions: dict[str, Any]
    attrs: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if name not in self.functions:
            hint = format_suggestion(name, self.functions)
            raise ArgumentError(f"The module has no function {name!r}.{hint}")
        return self.functions[name]

    def with_functions(self, functions: dict[str, Any]) -> IRModule:
        """Return a copy of this module with `functions` added or replaced."""
        return IRModule(self.functions | functions, self.attrs)
