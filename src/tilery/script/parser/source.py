"""Source text, and errors with source locations."""

from __future__ import annotations

import ast
import functools
import linecache
from dataclasses import dataclass
from types import CodeType
from typing import Any

from tilery.base import IRError

_MAX_WIDTH = 160


class ScriptError(IRError):
    """An error in a script. `line` and `column` are 1-based."""

    def __init__(self, message: str, filename: str = "", line: int = 0, column: int = 0) -> None:
        super().__init__(message)
        self.filename, self.line, self.column = filename, line, column


@dataclass(frozen=True, eq=False)
class Source:
    """Script source. `is_text` is true for the input of `parse`, and false for a live function."""

    filename: str
    text: str
    is_text: bool = False

    def make_error(self, node: Any, message: str) -> ScriptError:
        """Return an error with carets under the first line of the syntax tree `node`."""
        line = self._get_line(node.lineno).encode(errors="replace")
        end = node.end_col_offset if node.end_lineno == node.lineno else len(line)
        start, end = (len(line[:n].decode(errors="replace")) for n in (node.col_offset, end))
        return self.make_error_at(node.lineno, start, end, message)

    def make_error_at(self, line_number: int, start: int, end: int, message: str) -> ScriptError:
        line = self._get_line(line_number)
        first = max(0, start - _MAX_WIDTH // 2) if len(line) > _MAX_WIDTH else 0
        end = min(end, first + _MAX_WIDTH)
        left, right = (len(line[first:n].expandtabs(4)) for n in (start, end))
        excerpt = line[first : first + _MAX_WIDTH].expandtabs(4)
        carets = " " * left + "^" * max(1, right - left)
        text = f"{self.filename}:{line_number}:{start + 1}: {message}\n    {excerpt}\n    {carets}"
        return ScriptError(text, self.filename, line_number, start + 1)

    def _get_line(self, line_number: int) -> str:
        lines = self.text.split("\n")
        return lines[line_number - 1] if 0 < line_number <= len(lines) else ""


@dataclass(frozen=True)
class SourceFile:
    """A Python file or notebook cell, with its definitions keyed by their first line."""

    source: Source
    definitions: dict[int, ast.FunctionDef | ast.ClassDef]

    @staticmethod
    def from_code(code: CodeType, module_globals: dict[str, Any]) -> SourceFile:
        return SourceFile.from_lines(code, read_lines(code, module_globals))

    @staticmethod
    def from_lines(code: CodeType, lines: list[str]) -> SourceFile:
        if not lines:
            raise ScriptError(
                f"The source of {code.co_name!r} is not available from {code.co_filename}. "
                "Put it in a file or a notebook, or pass its text to tilery.parse."
            )
        return _parse_file(code.co_filename, "".join(lines))

    def find_function(self, code: CodeType) -> ast.FunctionDef:
        definition = self.definitions.get(code.co_firstlineno)
        if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
            raise ScriptError(
                f"There is no `def {code.co_name}` at {code.co_filename}:{code.co_firstlineno}. "
                "Has the file changed since it was imported?"
            )
        return definition

    def find_enclosing_class(self, name: str, line: int) -> ast.ClassDef | None:
        for first, definition in self.definitions.items():
            if isinstance(definition, ast.ClassDef) and definition.name == name:
                if first <= line <= (definition.end_lineno or first):
                    return definition
        return None


def read_lines(code: CodeType, module_globals: dict[str, Any]) -> list[str]:
    """Return the current lines of the file that defined `code`."""
    linecache.checkcache(code.co_filename)
    return linecache.getlines(code.co_filename, module_globals)


@functools.lru_cache(maxsize=64)
def _parse_file(filename: str, text: str) -> SourceFile:
    definitions: dict[int, ast.FunctionDef | ast.ClassDef] = {}
    stack: list[ast.AST] = [ast.parse(text, filename)]
    while stack:
        item = stack.pop()
        if isinstance(item, ast.FunctionDef | ast.ClassDef):
            definitions[min(node.lineno for node in (item, *item.decorator_list))] = item
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            stack.extend(getattr(item, field, ()))
    return SourceFile(Source(filename, text), definitions)
