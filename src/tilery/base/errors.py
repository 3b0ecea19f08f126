"""The errors that a user's mistake raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class TileryError(Exception):
    """Base of every error raised for a user's mistake."""


class ArgumentError(TileryError, ValueError):
    """A value passed to Tilery, or to a compiled function, is not one that it accepts."""


class IRError(TileryError):
    """A program is ill-formed, or asks for something that cannot be compiled."""


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" with the name in `known` closest to `name`, or "" if none is."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
