"""Docs: a tree of Python syntax whose nodes record the access paths of the IR that they show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tilery.ir import AccessPath

#: Operator precedence. Comparisons are non-associative, and the others left-associative.
_PRECEDENCE = {
    **{"or": 1, "and": 2, "not": 3},
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), 4),
    **{"|": 5, "^": 6, "&": 7, "<<": 8, ">>": 8, "+": 9, "-": 9},
    **dict.fromkeys(("*", "/", "//", "%"), 10),
}
_COMPARISON, _SIGN, _ATOM = 4, 11, 12


class _UntrackedPath(AccessPath):
    __slots__ = ()

    def __truediv__(self, step: str | int) -> AccessPath:
        return self


#: The path of every node when nothing is underlined or annotated, which is much faster.
UNTRACKED = _UntrackedPath(("untracked",))


class Doc:
    """A concatenation of strings and other Docs."""

    __slots__ = ("paths", "text", "tracked_children")

    def __init__(self, *parts: str | Doc) -> None:
        self.paths: tuple[AccessPath, ...] = ()
        #: The children that have paths, directly or nested, each with its start column.
        self.tracked_children: tuple[tuple[int, Doc], ...] = ()
        text = ""
        part: Any
        for part in parts:
            if type(part) is str:
                text += part
            else:
                if part.paths or part.tracked_children:
                    self.tracked_children += ((len(text), part),)
                text += part.text
        self.text: str = text

    def at(self, path: AccessPath) -> Self:
        """Associate this Doc with the IR at `path`, and return it."""
        if path is not UNTRACKED:
            self.paths += (path,)
        return self

    def __str__(self) -> str:
        return self.text


class ExprDoc(Doc):
    """An expression, which is part of one line."""

    __slots__ = ()
    precedence = _ATOM

    def attr(self, name: str) -> ExprDoc:
        """Return the Doc of `self.name`."""
        return ExprDoc(*_add_parentheses(self, _ATOM), ".", name)

    def call(self, /, *args: Doc, **keywords: Doc) -> ExprDoc:
        """Return the Doc of `self(*args, **keywords)`."""
        return ExprDoc(*_add_parentheses(self, _ATOM), *_format_arguments(args, keywords))

    def index(self, *keys: Doc) -> ExprDoc:
        """Return the Doc of `self[keys]`."""
        return ExprDoc(*_add_parentheses(self, _ATOM), "[", *(_insert_commas(keys) or ["()"]), "]")


class IdDoc(ExprDoc):
    """A name, which may be dotted."""

    __slots__ = ()

    def __init__(self, name: str) -> None:
        self.text, self.paths, self.tracked_children = name, (), ()


class LiteralDoc(ExprDoc):
    """None, a bool, a number, a string or bytes."""

    __slots__ = ("precedence",)

    def __init__(self, value: Any) -> None:
        text = str(value) if type(value) is int else _format_literal(value)
        self.text, self.paths, self.tracked_children = text, (), ()
        self.precedence = _SIGN if text[0] == "-" else _ATOM


def _format_literal(value: Any) -> str:
    if isinstance(value, str):
        text = repr(str(value))
        return text if '"' in value else f'"{text[1:-1]}"'
    if isinstance(value, float):
        text = repr(float(value))
        return f'float("{text}")' if text[-1].isalpha() else text
    return repr(value)


class OperationDoc(ExprDoc):
    """A unary or binary Python operator."""

    __slots__ = ("precedence",)

    def __init__(self, op: str, first: ExprDoc, second: ExprDoc | None = None) -> None:
        if second is None:
            self.precedence = level = _PRECEDENCE[op] if op == "not" else _SIGN
            super().__init__("not " if op == "not" else op, *_add_parentheses(first, level))
        else:
            self.precedence = level = _PRECEDENCE[op]
            lhs = _add_parentheses(first, level + (level == _COMPARISON))
            super().__init__(*lhs, f" {op} ", *_add_parentheses(second, level + 1))


class TupleDoc(ExprDoc):
    """A tuple display."""

    __slots__ = ()

    def __init__(self, items: Sequence[Doc]) -> None:
        super().__init__("(", *_insert_commas(items), ",)" if len(items) == 1 else ")")


class ListDoc(ExprDoc):
    """A list display."""

    __slots__ = ()

    def __init__(self, items: Sequence[Doc]) -> None:
        super().__init__("[", *_insert_commas(items), "]")


class DictDoc(ExprDoc):
    """A dict display with literal keys."""

    __slots__ = ()

    def __init__(self, items: Mapping[Any, Doc]) -> None:
        pairs = [Doc(LiteralDoc(key), ": ", value) for key, value in items.items()]
        super().__init__("{", *_insert_commas(pairs), "}")


class StmtDoc(Doc):
    """A statement on one line."""

    __slots__ = ()


class AssignDoc(StmtDoc):
    """An assignment, an annotation, or both."""

    __slots__ = ()

    def __init__(self, target: Doc, value: Doc | None, annotation: Doc | None = None) -> None:
        typed = (": ", annotation) if annotation else ()
        super().__init__(target, *typed, *((" = ", value) if value else ()))


class SuiteDoc(StmtDoc):
    """A line such as `for i in range(n)`, a colon, and an indented body."""

    __slots__ = ("body",)

    def __init__(self, *header: str | Doc, body: Sequence[StmtDoc]) -> None:
        super().__init__(*header, ":")
        self.body = body


class BlockDoc(StmtDoc):
    """Statements at one indentation level. If `main` is set, only it gets the block's paths."""

    __slots__ = ("body", "main")

    def __init__(self, body: Iterable[StmtDoc], main: StmtDoc | None = None) -> None:
        super().__init__()
        self.body, self.main = list(body), main

    def at(self, path: AccessPath) -> Self:
        for doc in [self.main] if self.main else self.body:
            doc.at(path)
        return super().at(path)


def print_call(function: str, /, *args: Doc, **keywords: Doc) -> ExprDoc:
    return ExprDoc(function, *_format_arguments(args, keywords))


def _format_arguments(args: Sequence[Doc], keywords: Mapping[str, Doc]) -> list[str | Doc]:
    parts: list[str | Doc] = []
    for arg in args:
        parts += ", ", arg
    for key, value in keywords.items():
        parts += ", ", f"{key}=", value
    parts[:1] = "("
    parts.append(")")
    return parts


def join_docs(items: Sequence[Doc]) -> ExprDoc:
    return ExprDoc(*_insert_commas(items))


def _insert_commas(items: Sequence[Doc]) -> list[str | Doc]:
    parts: list[str | Doc] = [", "] * (2 * len(items) - 1)
    parts[::2] = items
    return parts


def _add_parentheses(operand: ExprDoc, level: int) -> tuple[str | Doc, ...]:
    return (operand,) if operand.precedence >= level else ("(", operand, ")")
