"""`R`, the dialect of graph functions. Every registered operator is one of its attributes."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery import graph
from tilery.arith import product
from tilery.base import INT64, DType, IRError
from tilery.graph import Function, ShapeType, TensorType, TupleType, get_operators, get_type
from tilery.ir import Expr, Var, as_expr, get_constant_int
from tilery.script.parser.evaluator import Evaluator
from tilery.script.parser.graph import GraphParser
from tilery.script.parser.module import Decorator
from tilery.script.parser.operators import call_operator
from tilery.script.parser.ranges import make_range as Range
from tilery.script.parser.statements import WithContext, set_attributes
from tilery.script.parser.types import PartialType, as_type, compare_types, complete_type, get_sizes
from tilery.script.parser.untrusted import Namespace
from tilery.script.parser.values import Effect, GlobalVar
from tilery.tensor.quantized import QuantizedWeight

__all__ = [  # noqa: RUF022
    "function", "func_attr", "dataflow", "output", "Tensor", "Shape", "Tuple", "Prim", "Range",
    "const", "shape", "tuple", "prim_value", "str", "dtype", "call_tir", "match_cast", "shape_of",
    "tensor_to_shape", "call", "quantized_const",
]  # fmt: skip

function = Decorator(Function)
func_attr = set_attributes


def _make_effect(run: Callable[[GraphParser], Any]) -> Any:
    return Effect(run, GraphParser, "a graph function")


def dataflow() -> WithContext:
    """Open a dataflow block, as in `with R.dataflow():`."""
    return WithContext(GraphParser.parse_dataflow, GraphParser)


def output(*values: Any) -> None:
    """List the values that a dataflow block exposes. This only documents them."""


def _parse_sizes(parser: Evaluator, value: Any, signed: bool = False) -> builtins.tuple[Expr, ...]:
    if isinstance(value, graph.Value | graph.ShapeValue) and isinstance(value.type, ShapeType):
        return value.type.sizes
    if not isinstance(value, builtins.tuple | list):
        raise IRError(f"Expected a tuple of sizes, but got a {type(value).__name__}.")
    return builtins.tuple([parser.parse_size(size, signed).astype(INT64) for size in value])


def Tensor(
    shape: Any = None, dtype: builtins.str | None = None, vdevice: Any = None, ndim: int = -1
) -> Any:
    """Return a tensor type. Pass either a `shape`, or its rank as `ndim`."""
    if isinstance(shape, builtins.str) and dtype is None:
        shape, dtype = None, shape

    def parse_type(parser: Evaluator) -> graph.Type:
        if vdevice is not None:
            raise IRError("The `vdevice` of a tensor is not supported.")
        sizes = None if shape is None else _parse_sizes(parser, shape)
        element = DType(dtype) if dtype else None
        if element and (element.lanes > 1 or element.kind == "handle"):
            raise IRError(f"A tensor cannot hold {element}.")
        if sizes is None or element is None:
            return PartialType(TensorType, _check_rank(ndim), element, sizes)
        return TensorType(sizes, element)

    return Effect(parse_type)


def Shape(values: Any = None, ndim: int = -1) -> Any:
    """Return a shape type with the dimensions `values`, or of rank `ndim`."""
    if values is None:
        return PartialType(ShapeType, _check_rank(ndim))
    return Effect(lambda parser: ShapeType(_parse_sizes(parser, values, signed=True)))


def _check_rank(ndim: int) -> int:
    if not -1 <= ndim <= 64:
        raise IRError(f"The rank {ndim} is not between 0 and 64.")
    return ndim


def Tuple(*fields: Any) -> Any:
    """Return the tuple type of `fields`."""
    items = fields[0] if len(fields) == 1 and isinstance(fields[0], list) else fields
    return Effect(lambda parser: TupleType(builtins.tuple(as_type(parser, x) for x in items)))


def Prim(dtype: builtins.str) -> graph.Type:
    """Return the scalar type `dtype`."""
    return graph.ScalarType(DType(dtype))


def const(
    value: Any, dtype: builtins.str | None = None, shape: Sequence[int] | None = None
) -> graph.Constant:
    """Return a constant tensor. Python numbers default to float32 and int32, as in TVM."""
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        dtype = {"f": "float32", "i": "int32", "b": "bool"}.get(np.asarray(value).dtype.kind)
    with np.errstate(over="ignore"):
        data = np.array(value, None if dtype is None else DType(dtype).numpy)
    DType(data.dtype)
    return graph.Constant(data if shape is None else data.reshape(shape))


def quantized_const(
    data: graph.Constant,
    scales: graph.Constant,
    *,
    group_size: int,
    bits: int,
    zero_points: graph.Constant | None = None,
    offsets: graph.Constant | None = None,
    channel_scales: graph.Constant | None = None,
    scale_factors: graph.Constant | None = None,
    offset_factors: graph.Constant | None = None,
    codebook: Any = (),
) -> graph.Constant:
    """Return the float32 matrix `((data - zero_points) * scales + offsets) * channel_scales`.

    `data` has integers of `bits` bits, and each `group_size` of its rows share a row of `scales`.
    The other parameters are the fields of `tilery.dispatch.QuantizedWeight`.
    """

    def get_array(name: builtins.str, value: Any) -> np.ndarray:
        if not isinstance(value, graph.Constant) or value.quantized is not None:
            raise IRError(f"{name} must be a constant such as R.const(...), written inline.")
        return value.array

    if type(group_size) is not int or type(bits) is not int:
        raise IRError(f"group_size ({group_size!r}) and bits ({bits!r}) must be integers.")
    optional = {"zero_points": zero_points, "offsets": offsets, "channel_scales": channel_scales}
    optional |= {"scale_factors": scale_factors, "offset_factors": offset_factors}
    arrays = {name: None if x is None else get_array(name, x) for name, x in optional.items()}
    arrays |= {"data": get_array("data", data), "scales": get_array("scales", scales)}
    fields: dict[builtins.str, Any] = {"group_size": group_size, "bits": bits, **arrays}
    if not isinstance(codebook, builtins.tuple | list):
        raise IRError(f"codebook ({codebook!r}) must be a tuple of integers.")
    return graph.Constant(QuantizedWeight(**fields, codebook=(*codebook,)))


def shape(sizes: Any) -> Any:
    """Return a shape value with the dimensions `sizes`."""
    return Effect(lambda parser: graph.ShapeValue(_parse_sizes(parser, sizes, signed=True)))


def tuple(*fields: Any) -> Any:
    """Return a tuple of `fields`."""
    return _make_effect(lambda parser: parser.to_operand(fields))


def prim_value(value: Any) -> Expr:
    """Return `value` as a scalar expression. A Python float is a float64."""
    return as_expr(value, DType("float64") if isinstance(value, float) else None)


def str(value: builtins.str) -> builtins.str:
    """Return the string `value` unchanged, as TVM's printer wraps strings in this call."""
    return value


dtype = str


def call_tir(
    callee: Any, args: Any, out_ty: Any = None, tir_vars: Any = None, *, out_sinfo: Any = None
) -> Any:
    """Call a tensor function with `args`, followed by new output buffers of type `out_ty`."""
    outputs = out_sinfo if out_ty is None else out_ty

    def emit_call(parser: GraphParser) -> graph.Value:
        if not isinstance(callee, GlobalVar):
            raise IRError("R.call_tir takes a function of the module, such as `cls.add`.")
        if tir_vars is not None:
            raise IRError("`tir_vars` is not supported: pass sizes among the arguments.")
        if isinstance(outputs, list) and len(outputs) != 1:
            result_type = as_type(parser, Tuple(outputs))
        else:
            result_type = as_type(parser, outputs[0] if isinstance(outputs, list) else outputs)
        inputs = args if isinstance(args, builtins.tuple | list | graph.TupleValue) else (args,)
        operands = parser.unpack_tuple(parser.to_operand(inputs))
        return parser.emit_op(graph.CallKernel(callee.name, operands), complete_type(result_type))

    return _make_effect(emit_call)


def match_cast(value: Any, annotation: Any) -> Any:
    """Cast `value` to `annotation`, defining its new size variables and checking the others."""

    def emit_cast(parser: GraphParser) -> graph.Value:
        source = parser.to_operand(value)
        actual = get_type(source)
        expected = complete_type(as_type(parser, annotation), actual)
        if compare_types(expected, actual) is False:
            raise IRError(f"A {actual.script()} can never be a {expected.script()}.")
        return parser.emit_op(graph.MatchCast(source), expected)

    return _make_effect(emit_cast)


def shape_of(value: Any) -> Any:
    """Return the shape of the tensor `value`."""
    return _make_effect(
        lambda p: graph.ShapeValue(graph.get_tensor_type(p.to_operand(value)).shape)
    )


def tensor_to_shape(value: Any) -> Any:
    """Read the elements of an integer tensor into a shape of new size variables."""

    def emit_read(parser: GraphParser) -> graph.Value:
        source = parser.to_operand(value)
        source_type = graph.get_tensor_type(source)
        count = get_constant_int(product(get_sizes(source_type)))
        if count is None or not source_type.dtype.is_integer:
            raise IRError("Sizes can only be read from an integer tensor of a known length.")
        sizes = builtins.tuple(Var("size") for _ in range(_check_rank(count)))
        return parser.emit_op(graph.ReadSizes(source), ShapeType(sizes))

    return _make_effect(emit_read)


def call(op: builtins.str, /, *args: Any, **attrs: Any) -> Any:
    """Call an operator by its name in the registry."""
    return _make_effect(lambda parser: call_operator(parser, op, args, attrs))


def _call_as_in_tvm(op: builtins.str, /, *args: Any, **attrs: Any) -> Any:
    return _make_effect(lambda parser: call_operator(parser, op, args, attrs, follows_tvm=True))


@dataclass(frozen=True)
class _Operators(Namespace):
    """The operators whose names start with `_prefix`."""

    _prefix: builtins.str

    def __getattr__(self, name: builtins.str) -> Any:
        op = self._prefix + name
        if op in get_operators():
            return functools.partial(_call_as_in_tvm, op)
        if name == "__name__":
            return f"R.{self._prefix}".rstrip(".")
        if not any(registered.startswith(op + ".") for registered in get_operators()):
            raise AttributeError(f"There is no operator R.{op}.")
        return _Operators(op + ".")

    def __dir__(self) -> list[builtins.str]:
        names = (
            op.removeprefix(self._prefix) for op in get_operators() if op.startswith(self._prefix)
        )
        return sorted({name.partition(".")[0] for name in names})


def __getattr__(name: builtins.str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_Operators(""), name)


def __dir__() -> list[builtins.str]:
    return [*__all__, *dir(_Operators(""))]
