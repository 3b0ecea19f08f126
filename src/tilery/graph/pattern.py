"""Pattern matching on the calls of a graph.

    x = capture("x")
    silu = match_call("multiply", x, match_call("sigmoid", x))
    captures = next(silu.find_matches(builder, binding.operation), None)  # {"x": ...}

A pattern finds the call that defines an operand through `Builder.operations`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.graph.builder import Builder
from tilery.graph.nodes import Call, Constant, Operation, Value

#: The operand or call that each name in a pattern has captured.
type Captures = dict[str, Any]
type Subject = Operation | None

_COMMUTATIVE = ("add", "multiply")


@dataclass(frozen=True, slots=True)
class Pattern:
    """`search` yields the given captures, extended by each match of the subject."""

    search: Callable[[Builder, Subject, Captures], Iterator[Captures]]

    def find_matches(self, builder: Builder, subject: Subject) -> Iterator[Captures]:
        return self.search(builder, subject, {})

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(lambda *args: itertools.chain(self.search(*args), other.search(*args)))


def capture(name: str, kind: type = object) -> Pattern:
    """Match any operand of type `kind`. A repeated `name` must match the same operand."""

    def search_subject(_: Builder, subject: Subject, captures: Captures) -> Iterator[Captures]:
        if isinstance(subject, kind) and captures.get(name, subject) is subject:
            yield captures | {name: subject}

    return Pattern(search_subject)


def match_call(name: str, *args: Pattern, call: str | None = None) -> Pattern:
    """Match a call whose first operands match `args`, in either order if it is commutative.

    The `Call` itself, for its attributes, is captured under the name `call`.
    """
    orders = (args, args[::-1]) if name in _COMMUTATIVE else (args,)

    def search_subject(
        builder: Builder, subject: Subject, captures: Captures
    ) -> Iterator[Captures]:
        node = builder.operations.get(subject) if isinstance(subject, Value) else subject
        if isinstance(node, Call) and node.op == name and len(node.args) >= len(args):
            if call is None or captures.get(call, node) is node:
                captures = captures if call is None else captures | {call: node}
                for patterns in orders:
                    yield from _match_all(builder, patterns, node.args, captures)

    return Pattern(search_subject)


def match_scalar(value: float, tolerance: float = 0.0) -> Pattern:
    """Match a one-element constant: `value` rounded to its dtype, within `tolerance`."""

    def search_subject(_: Builder, subject: Subject, captures: Captures) -> Iterator[Captures]:
        if isinstance(subject, Constant) and (actual := get_scalar_value(subject)) is not None:
            rounds = tolerance and subject.type.dtype.is_float
            expected = float(subject.data.dtype.type(value)) if rounds else value
            if math.isclose(actual, expected, rel_tol=tolerance):
                yield captures

    return Pattern(search_subject)


def get_scalar_value(subject: Subject) -> float | None:
    """Return the value of a one-element constant, or None for any other `subject`."""
    if isinstance(subject, Constant) and subject.data.size == 1:
        return float(np.ravel(subject.data)[0])
    return None


def _match_all(
    builder: Builder, patterns: Sequence[Pattern], subjects: Sequence[Subject], captures: Captures
) -> Iterator[Captures]:
    if not patterns:
        yield captures
        return
    for extended in patterns[0].search(builder, subjects[0], captures):
        yield from _match_all(builder, patterns[1:], subjects[1:], extended)
