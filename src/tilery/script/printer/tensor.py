"""Printer handlers for statements and tensor functions."""

from __future__ import annotations

import itertools
from typing import Any

from tilery.ir import AccessPath, Const, Expr, structural_equal, walk
from tilery.script.parser.ranges import get_loop_dtype
from tilery.script.printer.common import print_attrs, print_function, print_typed
from tilery.script.printer.docs import (
    AssignDoc,
    BlockDoc,
    Doc,
    IdDoc,
    ListDoc,
    LiteralDoc,
    StmtDoc,
    SuiteDoc,
    TupleDoc,
    join_docs,
    print_call,
)
from tilery.script.printer.expressions import (
    is_same_leaf,
    print_bounds,
    print_buffer_arguments,
    print_buffer_type,
    print_element,
    print_range_extent,
    print_region,
)
from tilery.script.printer.handlers import table
from tilery.script.printer.state import Printer
from tilery.tensor import (
    Alloc,
    Assert,
    Axis,
    Bind,
    Block,
    Body,
    Buffer,
    Declare,
    Evaluate,
    For,
    If,
    Invoke,
    Jump,
    PrimFunc,
    Range,
    Store,
    TileCall,
    While,
)
from tilery.tensor.primitives import PRIMITIVES

TOKEN = "tirx"


def _print_scoped_body(statements: Body, path: AccessPath, p: Printer) -> list[StmtDoc]:
    with p.frame():
        return p.docs(statements, path)


@table.register(PrimFunc)
def _print_prim_func(node: PrimFunc, path: AccessPath, p: Printer) -> Doc:
    def print_annotation(param: Any, subpath: AccessPath) -> Doc:
        if isinstance(param, Buffer):
            return print_buffer_type(param, subpath, p)
        return IdDoc(f"T.{param.dtype}").at(subpath / "dtype")

    def print_body() -> tuple[list[StmtDoc], None]:
        return p.docs(node.body, path / "body"), None

    return print_function(node, path, p, (TOKEN, "T.prim_func"), print_annotation, print_body)


@table.register(Store)
def _print_store(node: Store, path: AccessPath, p: Printer) -> Doc:
    target, value = print_element(node, path, p), p.doc(node.value, path / "value")
    if node.mask is None:
        return AssignDoc(target, value)
    return StmtDoc(print_call("T.store", target, value, p.doc(node.mask, path / "mask")))


@table.register(Bind)
def _print_bind(node: Bind, path: AccessPath, p: Printer) -> Doc:
    value = p.doc(node.value, path / "value")
    annotation = IdDoc("T.let").index(IdDoc(f"T.{node.var.dtype}").at(path / "var" / "dtype"))
    return AssignDoc(p.define(node.var, node.var.name, path / "var"), value, annotation)


@table.register(Alloc)
@table.register(Declare)
def _print_declaration(node: Alloc | Declare, path: AccessPath, p: Printer) -> Doc:
    args, options = print_buffer_arguments(node.buffer, path / "buffer", p)
    if isinstance(node, Alloc):
        doc = print_call("T.alloc_buffer", *args, **options)
    else:
        address = print_typed(node.address, path / "address", p)
        doc = print_call("T.decl_buffer", *args, data=address, **options)
    return AssignDoc(p.define(node.buffer, node.buffer.name, path / "buffer"), doc)


def _is_plain_loop(loop: Any) -> bool:
    """Return whether `loop` prints as `for var in range(extent)`."""
    if not isinstance(loop, For) or loop.kind != "serial" or loop.annotations:
        return False
    return _starts_at_zero(loop) and loop.var.dtype is loop.extent.dtype


def _starts_at_zero(span: For | Axis) -> bool:
    start = span.start
    return getattr(start, "value", None) == 0 and start.dtype is span.extent.dtype


def _collect_grid_loops(loop: For, path: AccessPath, p: Printer) -> list[tuple[For, AccessPath]]:
    """Return the loops that print as one `T.grid`. A marked loop gets its own line."""
    nest = [(loop, path)]
    while _is_plain_loop(loop) and len(loop.body) == 1 and _is_plain_loop(inner := loop.body[0]):
        assert isinstance(inner, For)
        used = [inner.var] if isinstance(inner.extent, Const) else [inner.var, *walk(inner.extent)]
        if loop in p.marked or inner in p.marked or any(outer.var in used for outer, _ in nest):
            break
        loop, path = inner, path / "body" / 0
        nest.append((loop, path))
    return nest


@table.register(For)
def _print_for(node: For, path: AccessPath, p: Printer) -> Doc:
    nest = _collect_grid_loops(node, path, p)
    if len(nest) > 1:
        extents = [p.doc(loop.extent, subpath / "extent").at(subpath) for loop, subpath in nest]
        iterable: Doc = print_call("T.grid", *extents)
    else:
        iterable = _print_loop_iterable(node, path, p)
    with p.frame():
        names = [p.define(loop.var, loop.var.name, subpath / "var") for loop, subpath in nest]
        p.state.update({loop.var: loop for loop, _ in nest})
        innermost, subpath = nest[-1]
        body = p.docs(innermost.body, subpath / "body")
    return SuiteDoc("for ", join_docs(names), " in ", iterable, body=body)


def _print_span(node: For | Axis, path: AccessPath, p: Printer) -> tuple[Doc, ...]:
    """Print an extent alone, or a start and an end, or a `T.Range`."""
    ends = print_bounds(node.start, node.extent, path, p)
    if ends is None:
        return (print_range_extent(node.start, node.extent, path, p),)
    return ends[1:] if _starts_at_zero(node) else ends


def _print_loop_iterable(node: For, path: AccessPath, p: Printer) -> Doc:
    span = _print_span(node, path, p)
    options: dict[str, Doc] = {}
    for name in ("thread", "annotations"):
        if getattr(node, name):
            options[name] = p.doc(getattr(node, name), path / name)
    if node.var.dtype is not get_loop_dtype(Range(node.start, node.extent)):
        options["dtype"] = LiteralDoc(node.var.dtype).at(path / "var" / "dtype")
    builtin = node.kind == "serial" and not options and node.start.dtype is node.extent.dtype
    name = "range" if builtin else f"T.{node.kind}"
    return IdDoc(name).at(path / "kind").call(*span, **options)


@table.register(While)
def _print_while(node: While, path: AccessPath, p: Printer) -> Doc:
    condition = print_typed(node.condition, path / "condition", p)
    return SuiteDoc("while ", condition, body=_print_scoped_body(node.body, path / "body", p))


@table.register(If)
def _print_if(node: If, path: AccessPath, p: Printer) -> Doc:
    arms: list[StmtDoc] = []
    while True:
        condition = print_typed(node.condition, path / "condition", p)
        then = _print_scoped_body(node.then, path / "then", p)
        arms.append(SuiteDoc("elif " if arms else "if ", condition, body=then).at(path))
        path = path / "otherwise"
        if len(node.otherwise) != 1 or not isinstance(node.otherwise[0], If):
            break
        node, path = node.otherwise[0], path / 0
        p.mark(node, path)
    if node.otherwise:
        arms.append(SuiteDoc("else", body=_print_scoped_body(node.otherwise, path, p)).at(path))
    return BlockDoc(arms, arms[0])


@table.register(Jump)
def _print_jump(node: Jump, path: AccessPath, p: Printer) -> Doc:
    if node.value is None:
        return StmtDoc(node.kind)
    return StmtDoc(node.kind, " ", print_typed(node.value, path / "value", p))


@table.register(Evaluate)
def _print_evaluate(node: Evaluate, path: AccessPath, p: Printer) -> Doc:
    return StmtDoc(print_call("T.evaluate", p.doc(node.value, path / "value")))


@table.register(Assert)
def _print_assert(node: Assert, path: AccessPath, p: Printer) -> Doc:
    condition = print_typed(node.condition, path / "condition", p)
    message = LiteralDoc(node.message).at(path / "message")
    if node.details or "{" in node.message or "}" in node.message:
        details = p.docs(node.details, path / "details")
        return StmtDoc(print_call("T.Assert", condition, message, *details))
    return StmtDoc("assert ", condition, ", ", message)


def _can_remap(axis: Axis, p: Printer) -> bool:
    loop = p.state.get(axis.value)
    if loop is None or axis.kind not in ("spatial", "reduce") or axis in p.marked:
        return False
    pairs = (loop.start, axis.start), (loop.extent, axis.extent)
    is_same_range = all(is_same_leaf(a, b) or structural_equal(a, b) for a, b in pairs)
    return is_same_range and axis.var.dtype is axis.value.dtype


@table.register(Axis)
def _print_axis(axis: Axis, path: AccessPath, p: Printer) -> Doc:
    span = _print_span(axis, path, p)
    args = TupleDoc(span) if len(span) > 1 else span[0], p.doc(axis.value, path / "value")
    typed = {} if axis.var.dtype is axis.value.dtype else {"dtype": LiteralDoc(axis.var.dtype)}
    doc = IdDoc(f"T.axis.{axis.kind}").at(path / "kind").call(*args, **typed)
    return AssignDoc(p.define(axis.var, axis.var.name, path / "var"), doc)


def _print_axes(axes: tuple[Axis, ...], path: AccessPath, p: Printer) -> list[StmtDoc]:
    lines: list[StmtDoc] = []
    for is_remapped, run in itertools.groupby(enumerate(axes), lambda x: _can_remap(x[1], p)):
        group = [(axis, path / index) for index, axis in run]
        if not is_remapped or len(group) == 1:
            lines += [p.doc(axis, subpath) for axis, subpath in group]
            continue
        kinds = LiteralDoc("".join(axis.kind[0].upper() for axis, _ in group))
        values = ListDoc([p.doc(axis.value, subpath / "value") for axis, subpath in group])
        names = [p.define(x.var, x.var.name, subpath / "var").at(subpath) for x, subpath in group]
        lines.append(AssignDoc(join_docs(names), print_call("T.axis.remap", kinds, values)))
    return lines


@table.register(Block)
def _print_block(node: Block, path: AccessPath, p: Printer) -> Doc:
    with p.frame():
        lines = _print_axes(node.axes, path / "axes", p)
        if node.where is not None:
            lines.append(StmtDoc(print_call("T.where", p.doc(node.where, path / "where"))))
        for name, regions in (("reads", node.reads), ("writes", node.writes)):
            if regions is not None:
                located = [(item, path / name / index) for index, item in enumerate(regions)]
                for item, subpath in located:
                    p.mark(item, subpath)
                docs = [print_region(x, subpath, p, True).at(subpath) for x, subpath in located]
                lines.append(StmtDoc(print_call(f"T.{name}", *docs)).at(path / name))
        lines += print_attrs("T.sblock_attr", node.attrs, path / "attrs", p)
        if node.init:
            init = _print_scoped_body(node.init, path / "init", p)
            lines.append(SuiteDoc("with T.init()", body=init).at(path / "init"))
        lines += p.docs(node.body, path / "body")
    return SuiteDoc("with ", print_call("T.sblock", p.doc(node.name, path / "name")), body=lines)


@table.register(TileCall)
def _print_tile_call(node: TileCall, path: AccessPath, p: Printer) -> Doc:
    defaults = PRIMITIVES[node.op].config if node.op in PRIMITIVES else {}
    options: dict[str, Doc] = {
        key: print_typed(value, path / "config" / key, p)
        for key, value in node.config.items()
        if isinstance(value, Expr) or key not in defaults or repr(value) != repr(defaults[key])
    }
    for name in ("workspace", "dispatch"):
        if getattr(node, name):
            options[name] = p.doc(getattr(node, name), path / name)
    scope = "" if node.scope == "thread" else f"{node.scope}."
    callee = IdDoc(f"Tx.{scope}{node.op}").at(path / "op").at(path / "scope")
    operands = [print_typed(x, path / "operands" / i, p) for i, x in enumerate(node.operands)]
    return StmtDoc(callee.call(*operands, **options))


@table.register(Invoke)
def _print_invoke(node: Invoke, path: AccessPath, p: Printer) -> Doc:
    return StmtDoc(p.callee(node.callee, path / "callee").call(*p.docs(node.args, path / "args")))
