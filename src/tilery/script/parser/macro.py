"""Macros, and the Python values that live functions capture."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from tilery.script.parser.evaluator import bind_arguments
from tilery.script.parser.source import Source, SourceFile, read_lines
from tilery.script.parser.tensor import TensorParser
from tilery.tensor import Body


def get_captured_values(function: Any) -> ChainMap[str, Any]:
    """Return the current closure, global and builtin values of a Python function."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            cells[name] = cell.cell_contents
    return ChainMap(cells, function.__globals__, vars(builtins))


def inline[**P](function: Callable[P, object]) -> Callable[P, Body]:
    """Define a macro. A call from Python or from a script returns the statements of its body.

    Its arguments may be any Python values, and its annotations are ignored.
    """
    # The file may change before the first call, as it does when a package is upgraded.
    lines = read_lines(function.__code__, function.__globals__)

    @functools.cache
    def read_definition() -> tuple[Source, ast.FunctionDef, inspect.Signature]:
        file = SourceFile.from_lines(function.__code__, lines)
        return file.source, file.find_function(function.__code__), inspect.signature(function)

    @functools.wraps(function)
    def expand_macro(*args: P.args, **keywords: P.kwargs) -> Body:
        source, node, signature = read_definition()
        parser = TensorParser(source, get_captured_values(function))
        return parser.parse_body(node.body, bind_arguments(signature, args, keywords))

    return expand_macro
