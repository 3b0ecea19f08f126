"""Printer handlers for expressions, buffers and regions.

A short form is printed only where it parses back to the same node.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilery.base import INT64, TileryError
from tilery.ir import (
    AccessPath,
    Const,
    Expr,
    Prim,
    SizeFunction,
    Text,
    Var,
    apply,
    find,
    fold,
    get_constant_int,
)
from tilery.ir.expr import TYPED_BY_OPERANDS
from tilery.script import tirx
from tilery.script.parser.arithmetic import needs_short_circuit
from tilery.script.parser.ranges import parse_slice
from tilery.script.printer.common import print_size, print_sizes, print_typed, print_typed_constant
from tilery.script.printer.docs import (
    AssignDoc,
    Doc,
    ExprDoc,
    IdDoc,
    ListDoc,
    LiteralDoc,
    OperationDoc,
    TupleDoc,
    print_call,
)
from tilery.script.printer.handlers import table
from tilery.script.printer.state import Printer
from tilery.tensor import Buffer, Load, Packed, Range, Region

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "floormod": "%", "neg": "-"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"and": "&", "or": "|", "xor": "^", "not": "~", "shift_left": "<<", "shift_right": ">>"},
}
_FUNCTIONS = {"div": "truncdiv", "mod": "truncmod", "select": "Select", "xor": "bitwise_xor"}
_FUNCTIONS["round"] = "round_away"
_UNFOLDED_NAMES = {
    **{op: op.title() for op in ("add", "sub", "mul", "min", "max", "and", "or", "not", "neg")},
    **{op: op.upper() for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"floordiv": "FloorDiv", "floormod": "FloorMod", "select": "Select"},
    "if_then_else": "IfThenElse",
}
#: The operations whose function in `T` has another name, or takes the dtype first or lanes last.
_INTRINSIC_NAMES = {"cast": "Cast", "broadcast": "Broadcast", "ramp": "Ramp"}
_DTYPE_FIRST = (
    *("cast", "reinterpret", "call_extern", "call_llvm_intrin", "call_pointer", "inline_asm"),
    "atomic_load",
)
_TYPED_LITERAL_OPS = ("atomic_store", "atomic_add", "atomic_exchange", "vector_reduce")


@table.register(Var)
def _print_variable(var: Var, path: AccessPath, p: Printer) -> Doc:
    return p.known(var) or p.declare(var, var.name, functools.partial(_declare_variable, var))


def _declare_variable(var: Var, name: IdDoc) -> AssignDoc:
    if var.dtype is INT64:
        return AssignDoc(name, print_call("TypeVar", LiteralDoc(var.name or str(name))))
    return AssignDoc(name, print_call(f"T.{var.dtype}"))


@table.register(Const)
def _print_constant(node: Const, path: AccessPath, p: Printer) -> Doc:
    return LiteralDoc(node.value) if node.dtype is INT64 else print_typed_constant(node)


@table.register(SizeFunction)
def _print_size_function(root: SizeFunction, path: AccessPath, p: Printer) -> Doc:
    """Declare `root` at the top of the script, after its callees, and return its name."""
    stack = [root]
    while (name := p.known((SizeFunction, root.digest))) is None:
        callees = find(stack[-1].body, SizeFunction)
        if missing := [f for f in callees if not p.known((SizeFunction, f.digest))]:
            stack.append(missing[0])
            continue
        function = stack.pop()
        params = TupleDoc(p.docs(function.params, path / "params"))
        value = print_call("T.size_function", params, p.doc(function.body, path / "body"))
        line = functools.partial(AssignDoc, value=value)
        p.declare((SizeFunction, function.digest), function.name, line)
    return name


@table.register(Text)
def _print_text(node: Text, path: AccessPath, p: Printer) -> Doc:
    return print_call("T.StringImm", LiteralDoc(node.value))


def _is_rebuilt_by(node: Prim, build: Callable[..., Any], *args: Any) -> bool:
    try:
        rebuilt = build(*args)
    except (TileryError, TypeError, AttributeError):
        return False
    if type(rebuilt) is not Prim or rebuilt.op != node.op or rebuilt.dtype is not node.dtype:
        return False
    old, new = node.args, rebuilt.args
    return new == old or (len(new) == len(old) and all(map(is_same_leaf, new, old)))


def is_same_leaf(a: Expr, b: Expr) -> bool:
    if a is b or not isinstance(a, (Const, Text)) or not isinstance(b, (Const, Text)):
        return a is b
    return a.dtype is b.dtype and a.value == b.value


@table.register(Prim)
def _print_primitive(node: Prim, path: AccessPath, p: Printer) -> Doc:
    op, args = node.op, node.args
    if op == "call_size" and args and isinstance(args[0], SizeFunction):
        return ExprDoc.call(*p.docs(args, path / "args"))
    if op not in TYPED_BY_OPERANDS:
        return _print_intrinsic(node, path, p)
    survives_folding = _is_rebuilt_by(node, fold, op, *args)
    if not survives_folding and not _is_rebuilt_by(node, apply, op, *args):
        return _print_intrinsic(node, path, p)
    docs = p.docs(args, path / "args")
    is_constant = [type(arg) is Const for arg in args]
    is_logical = node.dtype.kind == "bool" and op in ("and", "or", "not")
    is_logical = is_logical and (op == "not" or not needs_short_circuit(args[1]))
    # Python itself would evaluate an operator on literals.
    python_folds = any(is_constant) if is_logical else all(is_constant)
    if op in _UNFOLDED_NAMES and (python_folds or not survives_folding):
        return print_call(f"T.{_UNFOLDED_NAMES[op]}", *docs)
    if op == "div" and node.dtype.is_float:
        return OperationDoc("/", *docs)
    if op in _OPERATORS and not python_folds:
        return OperationDoc(op if is_logical else _OPERATORS[op], *docs)
    return IdDoc(f"T.{_FUNCTIONS.get(op, op)}").at(path / "op").call(*docs)


def _print_intrinsic(node: Prim, path: AccessPath, p: Printer) -> Doc:
    op = node.op
    values: list[Any] = [arg.value if isinstance(arg, Text) else arg for arg in node.args]
    operand_doc = functools.partial(print_typed, p=p) if op in _TYPED_LITERAL_OPS else p.doc
    docs: list[Doc] = [operand_doc(x, path / "args" / index) for index, x in enumerate(values)]
    dtype = LiteralDoc(node.dtype).at(path / "dtype")
    name, args, arg_docs = _INTRINSIC_NAMES.get(op, op), values, docs
    if op in _DTYPE_FIRST:
        args, arg_docs = [node.dtype, *values], [dtype, *docs]
    elif op in ("broadcast", "ramp"):
        args, arg_docs = [*values, node.dtype.lanes], [*docs, LiteralDoc(node.dtype.lanes)]
    elif op == "shuffle":
        args, arg_docs = [*values[:2], values[2:]], [*docs[:2], ListDoc(docs[2:])]
    if op not in TYPED_BY_OPERANDS and _is_rebuilt_by(node, getattr(tirx, name, str), *args):
        return print_call(f"T.{name}", *arg_docs)
    return print_call("T.prim", LiteralDoc(op).at(path / "op"), dtype, *docs)


def print_buffer_arguments(
    buffer: Buffer, path: AccessPath, p: Printer
) -> tuple[list[Doc], dict[str, Doc]]:
    shape = TupleDoc(print_sizes(buffer.shape, path / "shape", p)).at(path / "shape")
    options: dict[str, Doc] = {}
    if buffer.scope != "global":
        options["scope"] = LiteralDoc(buffer.scope).at(path / "scope")
    if buffer.strides is not None:
        strides_path = path / "strides"
        options["strides"] = TupleDoc(print_sizes(buffer.strides, strides_path, p)).at(strides_path)
    if buffer.layout is not None:
        options["layout"] = p.doc(buffer.layout, path / "layout")
    return [shape, LiteralDoc(buffer.dtype).at(path / "dtype")], options


def print_buffer_type(buffer: Buffer, path: AccessPath, p: Printer) -> Doc:
    args, options = print_buffer_arguments(buffer, path, p)
    return print_call("T.Buffer", *args, **options)


@table.register(Buffer)
def _print_buffer(buffer: Buffer, path: AccessPath, p: Printer) -> Doc:
    if not path.steps:
        return print_buffer_type(buffer, path, p)
    if name := p.known(buffer):
        return name
    if p.state.get("in attributes"):
        return print_call("I.named", LiteralDoc(buffer.name), print_buffer_type(buffer, path, p))
    return p.declare(
        buffer, buffer.name, lambda x: AssignDoc(x, print_buffer_type(buffer, path, p))
    )


@table.register(Packed)
def _print_packed(layout: Packed, path: AccessPath, p: Printer) -> Doc:
    values = {"format": str(layout.format), "axis": layout.axis, "group": layout.group}
    fields = [p.doc(value, path / name) for name, value in values.items()]
    return print_call("T.Packed", *fields, print_size(layout.record, path / "record", p))


def print_element(node: Any, path: AccessPath, p: Printer) -> ExprDoc:
    buffer: ExprDoc = p.doc(node.buffer, path / "buffer")
    return buffer.index(*p.docs(node.indices, path / "indices")).at(path / "indices")


@table.register(Load)
def _print_load(node: Load, path: AccessPath, p: Printer) -> Doc:
    if node.mask is None:
        return print_element(node, path, p)
    return print_call("T.load", print_element(node, path, p), p.doc(node.mask, path / "mask"))


def _to_literal(value: Expr) -> Any:
    """Return `value` as the parser first evaluates it: an int64 constant as a Python integer."""
    return value.value if isinstance(value, Const) and value.dtype is INT64 else value


def print_bounds(start: Expr, extent: Expr, path: AccessPath, p: Printer) -> tuple[Doc, Doc] | None:
    """Print the start and end of a range, or return None if they would not round-trip."""
    first, count = _to_literal(start), _to_literal(extent)
    if isinstance(first, int) and isinstance(count, int):
        if not INT64.limits[0] <= first + count <= INT64.limits[1]:
            return None
        return p.doc(start, path / "start"), LiteralDoc(first + count).at(path / "extent")
    if start.dtype is not extent.dtype:
        return None
    constants = get_constant_int(start), get_constant_int(extent)
    if constants[0] == 0 or None not in constants:
        stop = start + extent
    else:
        stop = Prim("add", (start, extent), start.dtype)
    reparsed = parse_slice(first, _to_literal(stop))
    if not (is_same_leaf(reparsed.start, start) and is_same_leaf(reparsed.extent, extent)):
        return None
    if not isinstance(stop, Prim) or stop is extent:
        return p.doc(start, path / "start"), p.doc(stop, path / "extent")
    if constants[1] == 0:
        return None
    end = OperationDoc("+", p.doc(start, path / "start"), p.doc(extent, path / "extent"))
    return p.doc(start, path / "start"), end


def print_range_extent(
    start: Expr, extent: Expr, path: AccessPath, p: Printer, dialect: str = "T"
) -> Doc:
    first, count = p.doc(start, path / "start"), p.doc(extent, path / "extent")
    return print_call(f"{dialect}.Range", first, extent=count)


@table.register(Range)
def print_range(node: Range, path: AccessPath, p: Printer, dialect: str = "T") -> Doc:
    if ends := print_bounds(node.start, node.extent, path, p):
        return print_call(f"{dialect}.Range", *ends)
    return print_range_extent(node.start, node.extent, path, p, dialect)


def is_int64(value: Expr, expected: int) -> bool:
    return isinstance(value, Const) and value.dtype is INT64 and value.value == expected


def _is_negative(span: Range) -> bool:
    """Return whether `span` has a bound that a Python slice would count from the end."""
    start, extent = get_constant_int(span.start), get_constant_int(span.extent)
    return start is not None and min(start, start + (extent or 0)) < 0


@table.register(Region)
def print_region(
    node: Region, path: AccessPath, p: Printer, may_be_element: bool = False
) -> ExprDoc:
    """Print a region. A unit axis prints as an index if the result still parses as a region."""
    buffer: ExprDoc = p.doc(node.buffer, path / "buffer")
    pairs = zip(node.ranges, node.buffer.shape, strict=True)
    is_whole = (is_int64(r.start, 0) and is_same_leaf(r.extent, n) for r, n in pairs)
    if not may_be_element and all(is_whole):
        return buffer
    is_unit = [is_int64(span.extent, 1) for span in node.ranges]
    if is_unit and all(is_unit) and not may_be_element:
        is_unit[-1] = False
    keys: list[Doc] = []
    for axis, (span, is_index) in enumerate(zip(node.ranges, is_unit)):
        subpath = path / "ranges" / axis
        p.mark(span, subpath)
        if is_index:
            keys.append(p.doc(span.start, subpath / "start").at(subpath))
        elif not _is_negative(span) and (ends := print_bounds(span.start, span.extent, subpath, p)):
            keys.append(Doc(ends[0], ":", ends[1]).at(subpath))
        else:
            keys.append(print_range_extent(span.start, span.extent, subpath, p).at(subpath))
    return buffer.index(*keys)
