"""The record of a schedule's steps: plain data that prints as Python, saves and replays."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilery.base import ArgumentError, IRError, TileryError
from tilery.base.files import replace_atomically
from tilery.ir import Const, Expr, ExprLike, Prim, Var, as_expr, fold

FORMAT, VERSION = "tilery-trace", 1
_MAX_BYTES, _MAX_NESTING = 1 << 24, 64
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "floormod": "%"}
#: The names of the `Schedule` methods that a trace may call.
STEPS: set[str] = set()


@dataclass(frozen=True, eq=False)
class Handle:
    """The result of a step, which later steps take. `label` names it in the trace."""

    label: str

    def __repr__(self) -> str:
        return self.label


@dataclass(frozen=True)
class IndexMap:
    """New indices as terms over `rank` old ones: a number, ["index", n], or [operation, a, b]."""

    rank: int
    terms: list[Any]

    @staticmethod
    def from_function(function: Callable[..., Sequence[ExprLike]], rank: int) -> IndexMap:
        old = [Var(f"i{axis}") for axis in range(rank)]

        def encode_term(index: Expr) -> Any:
            if isinstance(index, Const) and index.dtype.is_integer:
                return index.value
            if isinstance(index, Var) and index in old:
                return ["index", old.index(index)]
            if isinstance(index, Prim) and index.op in _SYMBOLS:
                return [index.op, *map(encode_term, index.args)]
            raise IRError("index_map may use only its indices, integers, and + - * // %.")

        try:
            new = function(*old)
        except TypeError as error:
            raise IRError(f"index_map must take {rank} indices: {error}") from None
        indices = new if isinstance(new, Sequence) else [new]
        return IndexMap(rank, [encode_term(as_expr(index)) for index in indices])

    def __call__(self, *old: Expr) -> tuple[Expr, ...]:
        def decode_term(term: Any) -> Expr:
            match term:
                case int():
                    return as_expr(term)
                case ["index", int(axis)] if 0 <= axis < len(old):
                    return old[axis]
                case [str(op), a, b] if op in _SYMBOLS:
                    return fold(op, decode_term(a), decode_term(b))
            raise ArgumentError(f"{term!r} is not a term of an index map of {len(old)} indices.")

        return tuple(map(decode_term, self.terms))

    def __repr__(self) -> str:
        def format_term(term: Any, outermost: bool = False) -> str:
            if isinstance(term, int):
                return str(term)
            if term[0] == "index":
                return f"i{term[1]}"
            infix = f"{format_term(term[1])} {_SYMBOLS[term[0]]} {format_term(term[2])}"
            return infix if outermost else f"({infix})"

        names = ", ".join(f"i{axis}" for axis in range(self.rank))
        return f"lambda {names}: [{', '.join(format_term(term, True) for term in self.terms)}]"


@dataclass(frozen=True)
class Step:
    """A call of the method `name`. `outputs` is None, a handle, or a list of handles."""

    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    outputs: Handle | list[Handle] | None = None

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.options.items())]
        call = f"sch.{self.name}({', '.join(arguments)})"
        if isinstance(self.outputs, list) and len(self.outputs) > 1:
            return f"{', '.join(map(repr, self.outputs))} = {call}"
        return f"{self.outputs!r} = {call}" if self.outputs else call


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...] = ()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __str__(self) -> str:
        """Return a Python function that applies the same steps."""
        lines = [f"    {step}" for step in self.steps] or ["    pass"]
        return "\n".join(["def apply_trace(sch):", *lines])

    def show(self) -> None:
        print(self)

    def with_decision(self, step: Step, decision: Any) -> Trace:
        """Return this trace with `decision` as the outcome of the sampling step `step`."""
        if not any(step is other for other in self.steps) or "decision" not in step.options:
            raise ArgumentError(f"`{step}` is not a sampling step of this trace.")
        changed = replace(step, options=step.options | {"decision": decision})
        return Trace(tuple(changed if other is step else other for other in self.steps))

    def apply_to_schedule(self, schedule: object) -> None:
        """Replay the steps on the `Schedule` `schedule`, with all of their checks."""
        handles: dict[str, Any] = {}

        def resolve_handle(handle: Handle) -> Any:
            if handle.label not in handles:
                raise ArgumentError(f"The trace uses {handle.label} before a step defines it.")
            return handles[handle.label]

        for step in self.steps:
            args, options = _map_instances([step.args, step.options], Handle, resolve_handle)
            try:
                actual = getattr(schedule, step.name)(*args, **options)
            except TypeError as error:
                raise ArgumentError(f"The step `{step}` is malformed: {error}") from None
            expected, actual = _as_list(step.outputs), _as_list(actual)
            if len(expected) != len(actual):
                raise ArgumentError(
                    f"The trace does not fit this function: `{step}` has {len(actual)} results."
                )
            handles.update(zip((handle.label for handle in expected), actual))

    def as_json(self) -> dict[str, Any]:
        steps = [[s.name, *_encode_value([s.args, s.options, s.outputs])] for s in self.steps]
        return {"format": FORMAT, "version": VERSION, "steps": steps}

    @staticmethod
    def from_json(data: Any) -> Trace:
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ArgumentError("This is not a Tilery trace.")
        if (version := data.get("version")) != VERSION:
            raise ArgumentError(f"The trace has format version {version!r}; this reads {VERSION}.")
        if not isinstance(data.get("steps"), list):
            raise ArgumentError("The trace has no list of steps.")
        return Trace(tuple(map(_decode_step, data["steps"])))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace to `path` as JSON, atomically."""
        try:
            with replace_atomically(Path(os.path.realpath(path))) as temporary_path:
                temporary_path.write_text(json.dumps(self.as_json()) + "\n", encoding="utf-8")
        except OSError as error:
            raise ArgumentError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Trace:
        """Read a trace that `save` wrote. No code from the file is run."""
        try:
            if Path(path).stat().st_size > _MAX_BYTES:
                raise ArgumentError(f"It is larger than {_MAX_BYTES >> 20} MB.")
            return Trace.from_json(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError, RecursionError, TileryError) as error:
            raise ArgumentError(f"Cannot read the trace {os.fspath(path)!r}: {error}") from None


def _as_list(outputs: Any) -> list[Any]:
    return outputs if isinstance(outputs, list) else [] if outputs is None else [outputs]


def _map_instances(value: Any, kind: type, transform: Callable[[Any], Any]) -> Any:
    """Return `value` with `transform` applied to each instance of `kind` in its lists and dicts."""
    if isinstance(value, kind):
        return transform(value)
    if isinstance(value, tuple | list):
        return [_map_instances(item, kind, transform) for item in value]
    if isinstance(value, dict):
        return {key: _map_instances(item, kind, transform) for key, item in value.items()}
    return value


def _encode_value(value: Any) -> Any:
    value = _map_instances(value, Handle, lambda handle: {"handle": handle.label})
    return _map_instances(value, IndexMap, lambda m: {"rank": m.rank, "terms": m.terms})


def _decode_value(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_NESTING:
        raise ArgumentError(f"The trace nests deeper than {_MAX_NESTING} levels.")
    match value:
        case {"handle": str(label)} if label.isidentifier():
            return Handle(label)
        case {"rank": int(rank), "terms": list(terms)} if 0 <= rank <= _MAX_NESTING:
            index_map = IndexMap(rank, _decode_value(terms, depth + 1))
            index_map(*[Var("i")] * rank)
            return index_map
        case list():
            return [_decode_value(item, depth + 1) for item in value]
        case None | bool() | int() | float() | str():
            return value
    raise ArgumentError(f"The trace holds {value!r:.80}, which is not a valid step argument.")


def _decode_step(data: Any) -> Step:
    match data:
        case [str(name), list(args), dict(options), outputs]:
            if name not in STEPS:
                raise ArgumentError(f"The trace has an unknown step, {name!r}.")
            outputs = _decode_value(outputs)
            has_valid_keys = all(str(key).isidentifier() for key in options)
            if has_valid_keys and all(isinstance(output, Handle) for output in _as_list(outputs)):
                options = {key: _decode_value(value) for key, value in options.items()}
                return Step(name, tuple(_decode_value(args)), options, outputs)
    raise ArgumentError(f"The trace holds {data!r:.80}, which is not a step.")
