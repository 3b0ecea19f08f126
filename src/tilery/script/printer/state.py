"""The printer's state: its frames, their names, and the constants that it has referenced."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilery.base import IRError
from tilery.ir import AccessPath, Node
from tilery.script.printer.docs import UNTRACKED, AssignDoc, ExprDoc, IdDoc, LiteralDoc, StmtDoc
from tilery.script.printer.handlers import DEFAULT_TOKEN, HandlerTable, table

RESERVED = frozenset(
    (*keyword.kwlist, "I", "R", "T", "Tx", "TypeVar", "metadata", "range", "float", "tvm")
)
_MAX_NAME_LENGTH = 80


def to_identifier(name: str) -> str:
    """Return `name` as an identifier that Python reads back unchanged. It may be a keyword."""
    if name.isascii() and name.isidentifier() and name[0] != "_" and len(name) <= _MAX_NAME_LENGTH:
        return name
    sanitized = re.sub(r"\W", "_", name[:_MAX_NAME_LENGTH], flags=re.ASCII)
    return sanitized if re.match("_?[A-Za-z]", sanitized) else "v" + sanitized


@dataclass
class Frame:
    """A scope of names. `declarations` are the lines that go before its statements."""

    token: str
    declarations: list[StmtDoc] = field(default_factory=list)
    #: Each key defined here, with its name, the outer name that it shadows, and the name's stem.
    defined: list[tuple[Hashable, str, str | None, str]] = field(default_factory=list)


class Printer:
    """Converts nodes to Docs. Each handler receives it as its third argument."""

    def __init__(
        self,
        handlers: HandlerTable = table,
        *,
        name: str | None = None,
        module_alias: str = "cls",
        marked: Iterable[Node] = (),
    ) -> None:
        self.handlers, self.root_name, self.module_alias = handlers, name, module_alias
        self.frames: list[Frame] = []
        self.token = DEFAULT_TOKEN
        #: The paths at which each marked node was printed.
        self.marked: dict[Node, list[AccessPath]] = {item: [] for item in marked}
        self.constants: list[np.ndarray] = []
        #: The identifier of each function of the module, and that of the module.
        self.siblings: dict[str, str] = {}
        self.module_name = ""
        #: The name of the module's function that is being printed.
        self.function_name = ""
        #: Scratch state that a dialect's handlers share between nodes.
        self.state: dict[Any, Any] = {}
        self._names: dict[Hashable, str] = {}
        self._used_names = {*RESERVED, module_alias, name or "Module"}
        #: The function's out-of-scope names, which would shadow a free variable declared later.
        self._expired_names: set[str] = set()
        self._suffixes: dict[str, int] = {}
        self._constant_indices: dict[int, int] = {}
        self._function: Frame | None = None

    def doc(self, value: Any, path: AccessPath) -> Any:
        """Return the Doc for `value`, whose access path is `path`."""
        doc = self.handlers.find(type(value), self.token)(value, path, self)
        if self.marked:
            self.mark(value, path)
        return doc if path is UNTRACKED else doc.at(path)

    def docs(self, values: Sequence[Any], path: AccessPath) -> list[Any]:
        """Return the Doc for each item of `values`, whose access path is `path`."""
        return [self.doc(value, path / index) for index, value in enumerate(values)]

    def mark(self, value: Any, path: AccessPath) -> None:
        """Record the path of a node that a handler prints without calling `doc`."""
        if self.marked and isinstance(value, Node) and value in self.marked:
            self.marked[value].append(path)

    @contextmanager
    def frame(self, token: str | None = None) -> Iterator[Frame]:
        """Open a scope for names. If `token` is set, handlers are looked up with it."""
        outer = self.token
        self.token = outer if token is None else token
        self.frames.append(Frame(self.token))
        try:
            yield self.frames[-1]
        finally:
            for key, name, shadowed, stem in reversed(self.frames.pop().defined):
                self._used_names.discard(name)
                self._expired_names.add(name)
                self._suffixes[stem] = max(0, self._suffixes[stem] - 1)
                if shadowed is None:
                    del self._names[key]
                else:
                    self._names[key] = shadowed
            self.token = outer

    @contextmanager
    def function_frame(self, token: str) -> Iterator[Frame]:
        """Open the outermost scope of a function."""
        with self.frame(token) as self._function:
            yield self._function
        self._function = None
        self._expired_names.clear()

    def define(
        self, key: Hashable, hint: str, path: AccessPath | None = None, frame: Frame | None = None
    ) -> IdDoc:
        """Assign a unique name to a variable, in `frame` or else in the innermost one."""
        if not self.frames:
            raise IRError(f"The variable {hint!r} has no frame to be defined in.")
        name = stem = to_identifier(hint)
        count = self._suffixes.get(stem, 0)
        while name in self._used_names or (frame and name in self._expired_names):
            name, count = f"{stem}_{max(count, 1)}", max(count, 1) + 1
        self._suffixes[stem] = max(count, 1)
        self._used_names.add(name)
        (frame or self.frames[-1]).defined.append((key, name, self._names.get(key), stem))
        self._names[key] = name
        if path is None:
            return IdDoc(name)
        self.mark(key, path)
        return IdDoc(name).at(path)

    def known(self, key: Hashable) -> IdDoc | None:
        """Return the name of a variable, or None if it is not defined."""
        return IdDoc(self._names[key]) if key in self._names else None

    def declare(self, key: Hashable, hint: str, line: Callable[[IdDoc], StmtDoc]) -> IdDoc:
        """Define a free variable in the outermost frame, where `line` declares it."""
        declaration = line(self.define(key, hint, frame=self.frames[0] if self.frames else None))
        self.frames[0].declarations.append(declaration)
        return IdDoc(self._names[key])

    def is_free(self, key: Hashable) -> bool:
        """Return whether a variable is, or will be, declared in the outermost frame."""
        return all(entry[0] is not key for frame in self.frames[1:] for entry in frame.defined)

    def callee(self, name: str, path: AccessPath) -> ExprDoc:
        """Return a reference to the function `name`, declaring it if it is not in the module."""
        if name not in self.siblings or self._function is None:
            key, value = (AssignDoc, name), IdDoc("I.GlobalVar").call(LiteralDoc(name))
            doc = self.known(key) or self.declare(key, name, lambda doc: AssignDoc(doc, value))
            return doc.at(path)
        if self.module_alias and not self._function.declarations:
            alias = AssignDoc(IdDoc(self.module_alias), IdDoc(self.module_name))
            self._function.declarations.append(alias)
        return IdDoc(self.module_alias or self.module_name).attr(self.siblings[name]).at(path)

    def get_constant_index(self, array: np.ndarray) -> int:
        """Return the index of `array` in the script's `metadata`, adding it on first use."""
        if id(array) not in self._constant_indices:
            self._constant_indices[id(array)] = len(self.constants)
            self.constants.append(array)
        return self._constant_indices[id(array)]
