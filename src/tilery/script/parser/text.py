"""`parse`: the entry point for script text."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.base import ArgumentError, IRError
from tilery.ir import IRModule, Var
from tilery.ir.recursion import pause_gc, raise_recursion_limit
from tilery.script import ir, relax, tirx
from tilery.script.parser.metadata import TVM, Metadata
from tilery.script.parser.module import ModuleParser
from tilery.script.parser.source import ScriptError, Source
from tilery.script.parser.untrusted import MAX_NESTING


def _make_type_variable(name: str, **_: Any) -> Var:
    return Var(str(name))


_PREDEFINED: dict[str, Any] = {
    "I": ir,
    "R": relax,
    "T": tirx,
    "Tx": tirx.tile,
    "TypeVar": _make_type_variable,
    "tvm": TVM,
    "__name__": "<script>",
    **{known.__name__: known for known in (range, float, int, len)},
}
_IMPORTS: dict[str, Any] = {
    "script.ir": ir,
    "script.relax": relax,
    "script.tirx": tirx,
    "script.tir": tirx,
    "script.tirx.tile": tirx.tile,
    "typing.TypeVar": _make_type_variable,
    # These imports are accepted and ignored.
    **dict.fromkeys(("tilery", "tvm", "script", "tirx.layout.Axis", "__future__.annotations")),
}


class _FileParser(ModuleParser):
    modules: tuple[IRModule, ...] = ()

    def on_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            key = re.sub(r"^(tilery|tvm)\.", "", path)
            if key not in _IMPORTS:
                raise IRError(f"Text is never run, so it cannot import {path}: only the dialects.")
            if _IMPORTS[key] is not None:
                self.define_name(alias.asname or alias.name, _IMPORTS[key])

    on_importfrom = on_import

    def on_classdef(self, node: ast.ClassDef) -> None:
        decorators = [getattr(x, "node_type", None) for x in self.evaluate_all(node.decorator_list)]
        if decorators != [IRModule] or node.bases or node.keywords:
            raise IRError("Expected a class with no bases, decorated with @I.ir_module.")
        if self.modules or self.definitions:
            raise IRError("A script holds one module, or else functions.")
        self.modules = (ModuleParser(self.source, self.visible, node.name).parse_module(node.body),)


def parse(
    text: str, *, metadata: Sequence[np.ndarray] | None = None, filename: str = "<script>"
) -> Any:
    """Parse script `text` into a module or a function. Several functions form a module.

    The text is never run as Python. `metadata` holds the large constants that it refers to.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"Expected the text of a script, but got a {type(text).__name__}.")
    source = Source(filename, re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), is_text=True)
    parser = _FileParser(source, {})
    parser.names |= _PREDEFINED | {"metadata": Metadata(metadata)}
    message = f"{filename}: The script nests more than {MAX_NESTING} levels deep."
    with raise_recursion_limit(ScriptError(message, filename)), pause_gc():
        module = parser.parse_module(_parse_python(source))
    if bool(parser.modules) == bool(module.functions):
        raise ScriptError(f"{filename}: A script holds one module, or else functions.", filename)
    if parser.modules:
        return parser.modules[0]
    return module if len(module.functions) > 1 else next(iter(module.functions.values()))


def _parse_python(source: Source) -> list[ast.stmt]:
    """Return the statements of `source`. Indented text is parsed as the body of an `if`."""
    first = re.search(r"^([ \t]*)[^\s#]", source.text, re.MULTILINE)
    shift = int(bool(first and first[1]))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("if 1:\n" * shift + source.text, source.filename)
    except SyntaxError as error:
        start = (error.offset or 1) - 1
        end = (error.end_offset or 0) - 1 if error.end_lineno == error.lineno else start
        line = max(1, (error.lineno or 1) - shift)
        raise source.make_error_at(line, start, end, error.msg) from None
    except MemoryError:  # Python's parser reports a stack overflow this way.
        raise RecursionError from None
    except ValueError as error:
        raise source.make_error_at(1, 0, 0, f"This is not the text of a script: {error}") from None
    return (ast.increment_lineno(tree, -1) if shift else tree).body
