"""The tunable parameters of a kernel, and the record of how its strategy was selected."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilery.ir import Expr


@dataclass(frozen=True)
class Decision:
    """A strategy's outcome: "chosen", "rejected", or "conditional" on a test in each call."""

    strategy: str
    outcome: str = "chosen"
    requirement: str = ""
    #: The sizes that `requirement` refers to, such as M, N and K.
    sizes: Mapping[str, Expr] = field(default_factory=dict)
    #: The number of strategies that this one is nested in.
    level: int = 0


@dataclass
class Choices:
    """The choices of one kernel. An override that is not among the candidates is ignored."""

    overrides: Mapping[str, Any] = field(default_factory=dict)
    #: For each choice that was made, its default and its candidates.
    offered: dict[str, tuple[Any, tuple[Any, ...]]] = field(default_factory=dict)
    #: The strategies that were considered, in order, which `explain` prints.
    decisions: list[Decision] = field(default_factory=list)

    def choose[Option](self, name: str, default: Option, candidates: Sequence[Option]) -> Option:
        options = tuple(dict.fromkeys([default, *candidates]))
        self.offered.setdefault(name, (default, options))
        override = self.overrides.get(name, default)
        return next((option for option in options if option == override), default)
