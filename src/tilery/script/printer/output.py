"""The printer's entry points."""

from __future__ import annotations

import base64
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilery import graph
from tilery.base import ArgumentError, DType, IRError
from tilery.ir import AccessPath, IRModule, Node, find_first_difference
from tilery.ir.recursion import pause_gc, raise_recursion_limit
from tilery.script.printer import graph as graph_handlers
from tilery.script.printer import tensor as tensor_handlers
from tilery.script.printer.docs import UNTRACKED, BlockDoc, Doc, LiteralDoc, StmtDoc, TupleDoc
from tilery.script.printer.render import render
from tilery.script.printer.state import RESERVED, Printer, to_identifier
from tilery.tensor import Buffer

_IMPORTS = (
    "from typing import TypeVar",
    "from tilery.script import ir as I, relax as R, tirx as T",
    "from tilery.script.tirx import tile as Tx",
    "",
)


def script(
    node: object,
    *,
    underline: Iterable[Node | AccessPath] = (),
    annotate: Mapping[Node | AccessPath, str] | None = None,
    line_numbers: bool = False,
    context_lines: int | None = None,
    name: str | None = None,
    module_alias: str = "cls",
    show_meta: bool = False,
    metadata: list[np.ndarray] | None = None,
) -> str:
    """Return `node` as script text.

    `underline` puts carets under nodes or paths, and `annotate` a comment beside them. With
    `context_lines`, only that many lines are kept around each. `name` names the module or function.
    Large constants are appended to `metadata`, and with `show_meta` are embedded in the text.
    """
    for option in (name, module_alias):
        if option and (option != to_identifier(option) or option in RESERVED):
            raise ArgumentError(f"{option!r} cannot be used as a name in a script.")
    marks = [underline] if isinstance(underline, Node | AccessPath) else list(underline)
    notes = annotate or {}
    nodes = [mark for mark in (*marks, *notes) if isinstance(mark, Node)]
    printer = Printer(name=name, module_alias=module_alias, marked=nodes)

    def get_paths(mark: Node | AccessPath) -> list[AccessPath]:
        return printer.marked[mark] if isinstance(mark, Node) else [mark]

    with raise_recursion_limit(IRError("This program nests too deeply to be printed.")), pause_gc():
        root = AccessPath() if marks or notes or isinstance(node, Buffer) else UNTRACKED
        doc = _print_root(node, root, printer, show_meta)
        underlined = [path for mark in marks for path in get_paths(mark)]
        comments = {path: note for mark, note in notes.items() for path in get_paths(mark)[:1]}
        text = render(doc, underlined, comments, line_numbers, context_lines)
    if metadata is not None:
        metadata += printer.constants
    return text


def _print_root(node: object, root: AccessPath, printer: Printer, show_meta: bool) -> Doc:
    """Return the Doc of `node`, preceded by its declarations unless it is an expression."""
    in_graph = type(node).__module__ == graph.nodes.__name__
    with printer.frame(graph_handlers.TOKEN if in_graph else tensor_handlers.TOKEN) as frame:
        doc: Doc = printer.doc(node, root)
    if not isinstance(doc, StmtDoc):
        return doc
    header = [StmtDoc(line) for line in _IMPORTS] if isinstance(node, IRModule) else []
    if show_meta and printer.constants:
        stored = [StmtDoc("    ", _encode_array(array), ",") for array in printer.constants]
        header += [StmtDoc("metadata = I.constants("), *stored, StmtDoc(")")]
    return BlockDoc([*header, *frame.declarations, doc])


def _encode_array(array: np.ndarray) -> Doc:
    shape = TupleDoc([LiteralDoc(size) for size in array.shape])
    data = base64.b64encode(array.tobytes()).decode()
    return TupleDoc([LiteralDoc(DType(array.dtype)), shape, Doc(f'"{data}"')])


def show(node: object, style: str | None = None, **options: Any) -> None:
    """Print `script(node, **options)`, highlighted with the Pygments `style` where supported."""
    from rich.console import Console
    from rich.syntax import Syntax

    text, console = script(node, **options), Console(soft_wrap=True)
    if not (console.is_terminal or console.is_jupyter):
        sys.stdout.write(text + "\n")
        return
    theme = style or ("default" if console.is_jupyter else "ansi_dark")
    highlighted = Syntax("", "python", theme=theme, background_color="default").highlight(text)
    highlighted.rstrip()
    console.print(highlighted)


class MismatchError(ArgumentError, AssertionError):
    """Two programs are not structurally equal. `path` locates the first difference."""

    path: AccessPath


def assert_structural_equal(a: object, b: object, map_free_vars: bool = False) -> None:
    """Raise an error that underlines the first difference, unless `a` and `b` are equal."""
    with raise_recursion_limit(IRError("These programs nest too deeply to be compared.")):
        path = find_first_difference(a, b, map_free_vars)
    if path is not None:
        lhs, rhs = (script(x, underline=[path], context_lines=8) for x in (a, b))
        message = f"The programs differ at {path}.\n\nFirst:\n{lhs}\n\nSecond:\n{rhs}"
        error = MismatchError(message)
        error.path = path
        raise error
