"""Printer handlers for plain values and modules, and the logic shared by all functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilery.base import DType
from tilery.ir import AccessPath, Const, Expr, IRModule, Var, find
from tilery.script.parser.metadata import CONSTANT_KEYS
from tilery.script.printer.docs import (
    BlockDoc,
    DictDoc,
    Doc,
    ExprDoc,
    IdDoc,
    ListDoc,
    LiteralDoc,
    StmtDoc,
    SuiteDoc,
    TupleDoc,
    join_docs,
    print_call,
)
from tilery.script.printer.handlers import table
from tilery.script.printer.state import RESERVED, Printer, to_identifier
from tilery.tensor import Buffer

#: Larger constants are printed as references to `metadata`.
MAX_INLINE_ELEMENTS = 16


def _print_literal(value: Any, path: AccessPath, p: Printer) -> Doc:
    return LiteralDoc(value.item() if isinstance(value, np.generic) else value)


for _kind in (type(None), int, float, str, bytes, np.number, np.bool_):
    table.register(_kind)(_print_literal)


def print_typed(value: Any, path: AccessPath, p: Printer) -> ExprDoc:
    """Print `value` with an explicit dtype, where a literal would parse as a Python value."""
    if isinstance(value, Const):
        p.mark(value, path)
        return print_typed_constant(value).at(path)
    doc: ExprDoc = p.doc(value, path)
    return doc


def print_typed_constant(node: Const) -> ExprDoc:
    value: Any = shorten_float(node.value, node.dtype) if node.dtype.is_float else node.value
    finite = not node.dtype.is_float or np.isfinite(value)
    return print_call(f"T.{node.dtype}", LiteralDoc(value if finite else repr(value)))


def shorten_float(value: float, dtype: DType) -> float:
    """Return a float64 with few digits that rounds to `value` in `dtype`."""
    if dtype.bits == 64 or not np.isfinite(value):
        return float(value)
    scalar_type = dtype.numpy.type
    candidate = float(str(scalar_type(value)))
    with np.errstate(over="ignore"):
        return candidate if float(scalar_type(candidate)) == value else float(value)


@table.register(tuple)
@table.register(list)
def _print_sequence(items: Sequence[Any], path: AccessPath, p: Printer) -> Doc:
    docs = [print_typed(item, path / index, p) for index, item in enumerate(items)]
    if docs and isinstance(docs[0], StmtDoc):
        return BlockDoc(docs)  # type: ignore[arg-type]
    return TupleDoc(docs)


@table.register(dict)
def _print_mapping(items: dict[str, Any], path: AccessPath, p: Printer) -> Doc:
    return DictDoc({key: print_typed(value, path / key, p) for key, value in items.items()})


def print_array_constant(data: np.ndarray, path: AccessPath, p: Printer) -> ExprDoc:
    """Print `data` inline if it is small and round-trips exactly, or else as `metadata[…]`."""
    dtype = DType(data.dtype)
    if data.size <= MAX_INLINE_ELEMENTS:
        flat = data.reshape(-1).tolist()
        if dtype.is_float:
            flat = [float(repr(shorten_float(value, dtype))) for value in flat]
        if np.array(flat, data.dtype).tobytes() == data.tobytes():
            if not flat:
                empty = TupleDoc([LiteralDoc(size) for size in data.shape])
                return print_call("R.const", ListDoc([]), LiteralDoc(dtype), shape=empty)
            nested = _print_nested(np.array(flat, object).reshape(data.shape).tolist())
            return print_call("R.const", nested, LiteralDoc(dtype))
    index = p.get_constant_index(data)
    return IdDoc("metadata").index(LiteralDoc(CONSTANT_KEYS[0])).index(LiteralDoc(index))


def _print_nested(value: Any) -> Doc:
    return ListDoc([*map(_print_nested, value)]) if isinstance(value, list) else LiteralDoc(value)


@table.register(np.ndarray)
def _print_array(data: np.ndarray, path: AccessPath, p: Printer) -> Doc:
    return print_array_constant(data, path, p).attr("data")


def print_sizes(values: Sequence[Expr], path: AccessPath, p: Printer) -> list[Doc]:
    return [print_size(value, path / axis, p) for axis, value in enumerate(values)]


def print_size(value: Expr, path: AccessPath, p: Printer) -> Doc:
    """Print a size. In a signature, quote it unless Python can evaluate it."""
    doc: Doc = p.doc(value, path)
    if type(value) is not Const and p.state.get("in signature"):
        if not isinstance(value, Var) or not p.is_free(value):
            return LiteralDoc(str(doc)).at(path)
    return doc


def print_attrs(
    function: str, attrs: dict[str, Any], path: AccessPath, p: Printer
) -> list[StmtDoc]:
    p.state["in attributes"] = True
    lines = [StmtDoc(print_call(function, p.doc(attrs, path))).at(path)] if attrs else []
    p.state["in attributes"] = False
    return lines


def print_function(
    node: Any,
    path: AccessPath,
    p: Printer,
    dialect: tuple[str, str],
    print_annotation: Callable[[Any, AccessPath], Doc],
    print_body: Callable[[], tuple[list[StmtDoc], Doc | None]],
) -> Doc:
    """Print a `def`. `dialect` is a token and a decorator name.

    `print_body` returns the statements and the result type.
    """
    token, decorator = dialect
    options: dict[str, Doc] = {}
    name = python_name = to_identifier(p.root_name or "main")
    if p.siblings:
        name, python_name = p.function_name, p.siblings[p.function_name]
    if python_name != name:
        options["name"] = LiteralDoc(name)
    attrs = dict(node.attrs)
    if attrs.get("private") is True:
        options["private"] = LiteralDoc(attrs.pop("private")).at(path / "attrs" / "private")
    with p.function_frame(token) as frame:
        params = _print_parameters(node.params, path / "params", p, print_annotation)
        # A tensor function's attributes may refer to buffers that its body defines.
        keys = [key for key in attrs if token == "tirx" and find(attrs[key], Buffer)]
        trailing = {key: attrs.pop(key) for key in keys}
        leading = print_attrs(f"{decorator[0]}.func_attr", attrs, path / "attrs", p)
        statements, result = print_body()
        statements += print_attrs("T.func_attr", trailing, path / "attrs", p)
    returns = (" -> ", result) if result else ()
    lines = [*leading, *frame.declarations, *statements]
    header = SuiteDoc(f"def {python_name}(", params, ")", *returns, body=lines)
    decorator_doc = print_call(decorator, **options) if options else IdDoc(decorator)
    return BlockDoc([StmtDoc("@", decorator_doc), header], header)


def _print_parameters(
    params: Sequence[Any], path: AccessPath, p: Printer, print_annotation: Callable[..., Doc]
) -> Doc:
    names = [p.define(param, param.name, path / index) for index, param in enumerate(params)]
    docs, seen = [], {""}
    p.state["in signature"] = True
    for index, (param, name) in enumerate(zip(params, names)):
        annotation = print_annotation(param, path / index)
        if str(name) != param.name and param.name not in seen:
            annotation = print_call("I.named", LiteralDoc(param.name), annotation)
        seen.add(param.name)
        docs.append(Doc(name, ": ", annotation))
    p.state["in signature"] = False
    return join_docs(docs).at(path)


@table.register(IRModule)
def _print_module(module: IRModule, path: AccessPath, p: Printer) -> Doc:
    p.module_name = to_identifier(p.root_name or "Module")
    used_names = {*RESERVED, *module.functions}
    for name in module.functions:
        python_name = to_identifier(name)
        if python_name != name or name in RESERVED:
            stem, count = python_name, len(p.siblings)
            while python_name in used_names:
                python_name, count = f"{stem}_{count}", count + 1
            used_names.add(python_name)
        p.siblings[name] = python_name
    lines = print_attrs("I.module_attrs", module.attrs, path / "attrs", p)
    for name, function in module.functions.items():
        p.function_name = name
        lines += [StmtDoc()] * bool(lines) + [p.doc(function, path / "functions" / name)]
    p.siblings = {}
    header = SuiteDoc(f"class {p.module_name}", body=lines)
    return BlockDoc([StmtDoc("@I.ir_module"), header], header)
