"""The parse-time values of script expressions that are neither IR nor plain Python."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilery.base import IRError
from tilery.ir import Expr


@dataclass(frozen=True, slots=True, eq=False)
class Effect:
    """The result of a dialect function that acts on the program being parsed.

    The parser replaces it with `run(parser)`. The parser must be an instance of `parser_type`,
    which `context_name` describes in error messages.
    """

    run: Callable[[Any], Any]
    parser_type: type = object
    context_name: str = ""


@dataclass(frozen=True, slots=True)
class Slot:
    """The rank-0 buffer element that stores a mutable scalar.

    `origin` is the source of its dtype: an "annotation", a literal "number" or a "value".
    """

    value: Expr
    origin: str


@dataclass(frozen=True, slots=True)
class GlobalVar:
    """A reference to a function of a module, by name."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise IRError(f"The name of a function must be a string, not {self.name!r}.")
