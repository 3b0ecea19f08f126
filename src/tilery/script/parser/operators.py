"""Calls of registered operators, with their arguments as TVM passes them."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from typing import TYPE_CHECKING, Any

from tilery.base import IRError, format_suggestion
from tilery.graph import (
    Constant,
    Operand,
    ShapeType,
    ShapeValue,
    TensorType,
    TupleType,
    TupleValue,
    Value,
    constant,
    find_operator,
    get_type,
    infer_type,
)
from tilery.ir import Const, Expr, structural_equal
from tilery.script.parser.tvm_semantics import DEFAULTS, TRANSLATORS

if TYPE_CHECKING:
    from tilery.script.parser.graph import GraphParser

BINARY: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "floor_mod",
    ast.Pow: "power",
    ast.MatMult: "matmul",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
UNARY: dict[type, str] = {ast.USub: "negative", ast.Invert: "bitwise_not", ast.Not: "logical_not"}

#: The operators for which TVM passes an attribute before an input.
_TVM_ORDER = {"full": ["shape", "fill_value", "dtype"]}
#: Operators whose scalar inputs do not take the dtype of the first tensor.
_INDEPENDENT_DTYPES = ("take", "one_hot")


@functools.cache
def _get_parameter_names(op: str) -> tuple[list[str], list[str]]:
    """Return the names of the inputs and of the attributes of `op`."""
    params = find_operator(op).signature.parameters.values()
    attrs = [p.name for p in params if p.kind is inspect.Parameter.KEYWORD_ONLY]
    return [p.name for p in params if p.name not in attrs], attrs


def call_operator(
    parser: GraphParser,
    op: str,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    follows_tvm: bool = False,
) -> Value:
    """Bind a call of `op`. Attributes may follow the inputs by position.

    With `follows_tvm`, the call has TVM's meaning unless the printer could have written it.
    """
    inputs, attrs = _get_parameter_names(op)
    translate = TRANSLATORS.get(op) if follows_tvm else None
    names = _TVM_ORDER[op] if op in _TVM_ORDER and len(args) > 1 else inputs + attrs
    if len(args) > len(names):
        raise IRError(f"R.{op} takes ({', '.join(names)}), but got {len(args)} arguments.")
    arguments = dict(zip(names, args))
    for key, value in keywords.items():
        if key not in names:
            raise IRError(f"R.{op} has no argument {key!r}.{format_suggestion(key, names)}")
        if key in arguments:
            raise IRError(f"R.{op} got {key!r} twice.")
        arguments[key] = value
    arguments = {key: parser.run_effect(value) for key, value in arguments.items()}
    tensor_types = (x.type for x in arguments.values() if isinstance(x, Value | Constant))
    tensor_type = None if op in _INDEPENDENT_DTYPES else next(tensor_types, None)
    converted = {
        key: _convert_input(parser, value, tensor_type)
        if key in inputs
        else _convert_attribute(parser, value)
        for key, value in arguments.items()
    }
    if translate is None:
        return _emit_call(parser, op, **converted)
    if parser.in_typed_binding and _has_printed_arguments(op, args, keywords):
        with contextlib.suppress(IRError):  # The printer writes no call that is invalid.
            return _emit_call(parser, op, **converted)
    call = find_operator(op).create_call(**DEFAULTS.get(op, {}) | converted)
    return translate(functools.partial(_emit_call, parser), *call.args, **call.attrs)


def _emit_call(parser: GraphParser, op: str, /, *args: Any, **attrs: Any) -> Value:
    call = find_operator(op).create_call(*args, **attrs)
    return parser.emit_op(call, infer_type(call))


def is_default(value: Any, param: inspect.Parameter) -> bool:
    return type(value) is type(param.default) and structural_equal(value, param.default)


def _has_printed_arguments(op: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Return whether inputs go by position and attributes by name, with no list and no default.

    Tilery's printer writes every call in this form. TVM's printer writes lists and defaults.
    """
    inputs, attrs = _get_parameter_names(op)
    parameters = find_operator(op).signature.parameters
    return len(args) == len(inputs) and not any(
        key not in attrs or isinstance(value, list) or is_default(value, parameters[key])
        for key, value in keywords.items()
    )


def _convert_input(parser: GraphParser, value: Any, tensor_type: object) -> Operand | None:
    """Convert an input. A scalar takes the dtype of `tensor_type` if that can represent it."""
    if value is None:
        return None
    if isinstance(value, Const):
        return constant(value.value, value.dtype)
    if isinstance(value, int | float):
        dtype = tensor_type.dtype if isinstance(tensor_type, TensorType) else None
        if dtype is None or dtype == "bool" or (isinstance(value, float) and not dtype.is_float):
            return constant(value, "float32" if isinstance(value, float) else None)
        return constant(value, dtype)
    operand = parser.to_operand(value)
    if isinstance(operand, Value) and isinstance(operand.type, TupleType):
        return TupleValue(parser.unpack_tuple(operand))
    return operand


def _convert_attribute(parser: GraphParser, value: Any) -> Any:
    if isinstance(value, Value | ShapeValue) and isinstance(ty := get_type(value), ShapeType):
        return ty.sizes
    if isinstance(value, Value | TupleValue) and isinstance(value.type, TupleType):
        value = parser.unpack_tuple(value)
    if isinstance(value, list | tuple):
        return tuple(_convert_attribute(parser, item) for item in value)
    if isinstance(value, Constant) and value.data.ndim == 0:
        return value.array.item()
    if isinstance(value, Const):
        return value.value
    if not (value is None or isinstance(value, Expr | str) or hasattr(value, "__float__")):
        raise IRError(f"An attribute must be a constant, not a {type(value).__name__}.")
    return None if isinstance(value, str) and value == "void" else value
