"""Access paths, which locate a value in a tree of nodes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class AccessPath:
    """The steps from a root: a string is a field name or a dict key, an integer a tuple index."""

    steps: tuple[str | int, ...] = ()

    def __truediv__(self, step: str | int) -> AccessPath:
        return AccessPath((*self.steps, step))

    def __str__(self) -> str:
        return "<root>" + "".join(f".{s}" if isinstance(s, str) else f"[{s}]" for s in self.steps)
