"""Printer handlers for graph functions and their types."""

from __future__ import annotations

import keyword
from typing import Any, cast

from tilery.base import BOOL, INT64, IRError
from tilery.graph import (
    Binding,
    BindingBlock,
    Branch,
    Call,
    CallFunction,
    CallKernel,
    Constant,
    Function,
    GetItem,
    Loop,
    MatchCast,
    ReadSizes,
    ScalarType,
    Sequence,
    ShapeType,
    ShapeValue,
    TensorType,
    TupleType,
    TupleValue,
    Value,
    collect_used_values,
    get_operators,
    get_type,
)
from tilery.ir import AccessPath, Const, Var
from tilery.script import relax
from tilery.script.parser.operators import is_default
from tilery.script.printer.common import (
    print_array_constant,
    print_function,
    print_sizes,
    print_typed,
    print_typed_constant,
)
from tilery.script.printer.docs import (
    AssignDoc,
    BlockDoc,
    Doc,
    ExprDoc,
    IdDoc,
    ListDoc,
    LiteralDoc,
    StmtDoc,
    SuiteDoc,
    TupleDoc,
    print_call,
)
from tilery.script.printer.expressions import print_range
from tilery.script.printer.handlers import table
from tilery.script.printer.state import Printer
from tilery.tensor import Range

TOKEN = "relax"


@table.register(Const, TOKEN)
def _print_scalar_constant(node: Const, path: AccessPath, p: Printer) -> Doc:
    return LiteralDoc(node.value) if node.dtype in (INT64, BOOL) else print_typed_constant(node)


@table.register(Range, TOKEN)
def _print_range(node: Range, path: AccessPath, p: Printer) -> Doc:
    return print_range(node, path, p, "R")


@table.register(Var, TOKEN)
def _print_size_variable(var: Var, path: AccessPath, p: Printer) -> Any:
    if var.dtype.lanes > 1:
        raise IRError(f"A graph function cannot hold a vector, but {var.name!r} is a {var.dtype}.")
    return p.handlers.find(Var)(var, path, p)


@table.register(TensorType)
def _print_tensor_type(node: TensorType, path: AccessPath, p: Printer) -> Doc:
    shape = TupleDoc(print_sizes(node.shape, path / "shape", p)).at(path / "shape")
    return print_call("R.Tensor", shape, dtype=LiteralDoc(node.dtype).at(path / "dtype"))


@table.register(ShapeType)
@table.register(ShapeValue)
def _print_shape(node: ShapeType | ShapeValue, path: AccessPath, p: Printer) -> Doc:
    name = "R.Shape" if isinstance(node, ShapeType) else "R.shape"
    return print_call(name, ListDoc(print_sizes(node.sizes, path / "sizes", p)))


@table.register(ScalarType)
def _print_scalar_type(node: ScalarType, path: AccessPath, p: Printer) -> Doc:
    if node.dtype.lanes > 1:
        raise IRError(f"A graph function cannot hold a vector, such as {node.dtype}.")
    return IdDoc(f"T.{node.dtype}")


@table.register(TupleType)
def _print_tuple_type(node: TupleType, path: AccessPath, p: Printer) -> Doc:
    return print_call("R.Tuple", *p.docs(node.fields, path / "fields"))


@table.register(Value)
def _print_value(node: Value, path: AccessPath, p: Printer) -> Doc:
    if name := p.known(node):
        return name
    return p.declare(node, node.name, lambda x: AssignDoc(x, None, p.doc(node.type, path / "type")))


@table.register(Constant)
def _print_constant(node: Constant, path: AccessPath, p: Printer) -> Doc:
    if (weight := node.quantized) is None:
        return print_array_constant(node.array, path, p)
    path /= "data"
    fields = {name: print_array_constant(x, path / name, p) for name, x in weight.arrays.items()}
    data, scales = fields.pop("data"), fields.pop("scales")
    sizes = {"group_size": LiteralDoc(weight.group_size), "bits": LiteralDoc(weight.bits)}
    if weight.codebook:
        fields["codebook"] = TupleDoc([LiteralDoc(value) for value in weight.codebook])
    return print_call("R.quantized_const", data, scales, **sizes, **fields)


@table.register(TupleValue)
def _print_tuple(node: TupleValue, path: AccessPath, p: Printer) -> Doc:
    return TupleDoc(p.docs(node.fields, path / "fields")) if node.fields else print_call("R.tuple")


@table.register(GetItem)
def _print_get_item(node: GetItem, path: AccessPath, p: Printer) -> Doc:
    source: ExprDoc
    if isinstance(node.source, TupleValue):
        source = print_call("R.tuple", *p.docs(node.source.fields, path / "source" / "fields"))
    else:
        source = p.doc(node.source, path / "source")
    return source.index(p.doc(node.index, path / "index"))


@table.register(Call)
def _print_operator_call(node: Call, path: AccessPath, p: Printer) -> Doc:
    """Print a call, omitting the inputs and attributes that have their default values."""
    operator = get_operators().get(node.op)
    params = dict(operator.signature.parameters) if operator else {}
    args = list(node.args)
    defaults = [param.default for param in params.values()]
    while args and args[-1] is None and defaults[len(args) - 1 : len(args)] == [None]:
        args.pop()
    attrs = {
        key: print_typed(value, path / "attrs" / key, p)
        for key, value in node.attrs.items()
        if key not in params or not is_default(value, params[key])
    }
    docs = p.docs(args, path / "args")
    components = node.op.split(".")
    if components[0] in relax.__all__ or not all(map(_is_attribute, components)):
        return print_call("R.call", LiteralDoc(node.op).at(path / "op"), *docs, **attrs)
    return IdDoc(f"R.{node.op}").at(path / "op").call(*docs, **attrs)


def _is_attribute(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name[0] != "_"


@table.register(CallFunction)
def _print_function_call(node: CallFunction, path: AccessPath, p: Printer) -> Doc:
    return p.callee(node.callee, path / "callee").call(*p.docs(node.args, path / "args"))


@table.register(CallKernel)
def _print_kernel_call(node: CallKernel, path: AccessPath, p: Printer, **out_ty: Doc) -> Doc:
    args = TupleDoc(p.docs(node.args, path / "args")).at(path / "args")
    return print_call("R.call_tir", p.callee(node.callee, path / "callee"), args, **out_ty)


@table.register(MatchCast)
def _print_match_cast(node: MatchCast, path: AccessPath, p: Printer, *annotation: Doc) -> Doc:
    return print_call("R.match_cast", p.doc(node.source, path / "source"), *annotation)


@table.register(ReadSizes)
def _print_read_sizes(node: ReadSizes, path: AccessPath, p: Printer) -> Doc:
    return print_call("R.tensor_to_shape", p.doc(node.source, path / "source"))


@table.register(Binding)
def _print_binding(node: Binding, path: AccessPath, p: Printer) -> Doc:
    operation, subpath, value = node.operation, path / "operation", node.value
    p.mark(operation, subpath)
    type_path = path / "value" / "type"
    if isinstance(operation, Branch | Loop):
        handler: Any = _print_branch if isinstance(operation, Branch) else _print_loop
        name = p.define(value, value.name, path / "value")
        return cast(Doc, handler(operation, subpath, p, str(name), (value.type, type_path)))
    annotation = p.doc(value.type, type_path)
    if isinstance(operation, CallKernel):
        doc = _print_kernel_call(operation, subpath, p, out_ty=annotation).at(subpath)
        annotation = None
    elif isinstance(operation, MatchCast):
        doc, annotation = (_print_match_cast(operation, subpath, p, annotation).at(subpath), None)
    else:
        doc = p.doc(operation, subpath)
    return AssignDoc(p.define(value, value.name, path / "value"), doc, annotation)


@table.register(Branch)
def _print_branch(
    node: Branch, path: AccessPath, p: Printer, name: str = "result", annotation: Any = None
) -> Doc:
    """Print an `if`. `annotation` is the type of the result, with its path."""
    arms: list[StmtDoc] = []
    for field, header in (("then", "if "), ("otherwise", "else")):
        arm: Sequence = getattr(node, field)
        condition = [] if arms else [print_typed(node.condition, path / "condition", p)]
        with p.frame():
            lines = _print_blocks(arm, path / field, p)
            result = p.doc(arm.result, path / field / "result")
            lines.append(AssignDoc(IdDoc(name), result, annotation and p.doc(*annotation)))
        arms.append(SuiteDoc(header, *condition, body=lines).at(path / field))
    return BlockDoc(arms, arms[0].at(path))


@table.register(Loop)
def _print_loop(
    node: Loop, path: AccessPath, p: Printer, name: str = "result", annotation: Any = None
) -> Doc:
    """Print a loop: the state's types, the body, and its result with the loop's type."""
    start = print_call("R.loop", *p.docs(node.initial, path / "initial"))
    with p.frame():
        paths = [path / "params" / index for index in range(len(node.params))]
        names = [p.define(param, param.name, subpath) for param, subpath in zip(node.params, paths)]
        lines: list[StmtDoc] = [
            AssignDoc(IdDoc(str(item)), None, p.doc(param.type, subpath / "type"))
            for item, param, subpath in zip(names, node.params, paths)
        ]
        lines += _print_blocks(node.body, path / "body", p)
        result = p.doc(node.body.result, path / "body" / "result")
        lines.append(AssignDoc(IdDoc(name), result, annotation and p.doc(*annotation)))
    return SuiteDoc("for ", TupleDoc(names), " in ", start, body=lines).at(path)


@table.register(BindingBlock)
def _print_block(node: BindingBlock, path: AccessPath, p: Printer, used: Any = None) -> StmtDoc:
    """Print a block. `used` holds the values that are live after it."""
    lines = p.docs(node.bindings, path / "bindings")
    if not node.dataflow:
        return BlockDoc(lines)
    values = [binding.value for binding in node.bindings]
    outputs = [_print_value(value, path, p) for value in values if used is None or value in used]
    return SuiteDoc("with R.dataflow()", body=[*lines, StmtDoc(print_call("R.output", *outputs))])


def _print_blocks(body: Sequence, path: AccessPath, p: Printer) -> list[StmtDoc]:
    #: The last block that uses each value; the result counts as one past them all.
    last_use = {
        x: i for i, block in enumerate(body.blocks) if i for x in collect_used_values(block)
    }
    last_use |= dict.fromkeys(collect_used_values(body.result), len(body.blocks))
    lines = []
    for index, block in enumerate(body.blocks):
        subpath = path / "blocks" / index
        p.mark(block, subpath)
        used = {b.value for b in block.bindings if last_use.get(b.value, index) > index}
        lines.append(_print_block(block, subpath, p, used).at(subpath))
    return lines


@table.register(Sequence)
def _print_sequence(node: Sequence, path: AccessPath, p: Printer) -> Doc:
    lines = _print_blocks(node, path, p)
    last = StmtDoc("return ", p.doc(node.result, path / "result"))
    return BlockDoc([*lines, last], last)


@table.register(Function)
def _print_graph_function(node: Function, path: AccessPath, p: Printer) -> Doc:
    def print_body() -> tuple[list[StmtDoc], Doc]:
        lines = [p.doc(node.body, path / "body")]
        p.state["in signature"] = True
        result = p.doc(get_type(node.body.result), path / "result type")
        p.state["in signature"] = False
        return lines, result

    def print_annotation(param: Value, subpath: AccessPath) -> Any:
        return p.doc(param.type, subpath / "type")

    return print_function(node, path, p, (TOKEN, "R.function"), print_annotation, print_body)
