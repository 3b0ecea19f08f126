"""The operator registry. An operator is one function from symbolic tensors to tensors."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.arith import get_shape_key
from tilery.base import IRError, format_suggestion
from tilery.base.plugins import load_plugin
from tilery.graph.nodes import (
    Call,
    Operand,
    TensorType,
    TupleType,
    TupleValue,
    Type,
    get_tensor_type,
    get_type,
)
from tilery.ir import Const, Node, get_constant_int
from tilery.tensor import Buffer
from tilery.tensor.compute import Tensor, Trace


@dataclass(frozen=True)
class Operator:
    """A definition's positional parameters are tensors, and its keyword-only ones attributes.

    A tensor parameter may also be optional, or take a sequence of tensors. The result is a tensor
    or a tuple of them. A definition raises `IRError` for operands that it does not accept.
    """

    name: str
    define: Callable[..., Tensor | tuple[Tensor, ...]]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.define)

    def create_call(self, *args: Operand | None, **attrs: Any) -> Call:
        """Return a call with all defaults filled in and its attributes in canonical form."""
        try:
            bound = self.signature.bind(*args, **attrs)
        except TypeError as error:
            raise IRError(f"{self.name}: {error}.") from None
        bound.apply_defaults()
        return Call(self.name, bound.args, {k: _canonicalize(v) for k, v in bound.kwargs.items()})


_OPERATORS: dict[str, Operator] = {}
_MAX_INFERRED_TYPES = 1024
_inferred_types: dict[Hashable, Type] = {}


def operator[Definition: Callable[..., Any]](name: str) -> Callable[[Definition], Definition]:
    """Register the decorated definition as `name`. Other definitions can still call it."""

    def register_definition(define: Definition) -> Definition:
        if name in (_OPERATORS if define.__module__.startswith("tilery.") else get_operators()):
            raise IRError(f"The operator {name!r} is already registered.")
        _OPERATORS[name] = Operator(name, define)
        return define

    return register_definition


def import_modules(package: str) -> None:
    """Import every module of `package`, so that its registrations run."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


@functools.cache
def get_operators() -> Mapping[str, Operator]:
    """Return all operators by name. The built-in ones are imported on the first call."""
    import_modules(load_plugin("operators").__name__)
    return _OPERATORS


def find_operator(name: str) -> Operator:
    if name not in get_operators():
        raise IRError(f"Unknown operator {name!r}.{format_suggestion(name, get_operators())}")
    return get_operators()[name]


def create_placeholder(operand: Operand) -> Tensor:
    """Return a tensor of the type of `operand`, in a new buffer."""
    operand_type = get_tensor_type(operand)
    name = getattr(operand, "name", "constant")
    return Tensor.from_buffer(Buffer(name, operand_type.shape, operand_type.dtype), repr(name))


def expand_call(
    call: Call, to_tensor: Callable[[Operand], Tensor] = create_placeholder
) -> Tensor | tuple[Tensor, ...]:
    """Run the definition of `call` in the current `Trace`. `to_tensor` converts each operand."""
    args = (_convert_operand(arg, to_tensor) for arg in call.args)
    return find_operator(call.op).define(*args, **call.attrs)


def _convert_operand(operand: Operand | None, to_tensor: Callable[[Operand], Tensor]) -> Any:
    if isinstance(operand, TupleValue):
        return [_convert_operand(field, to_tensor) for field in operand.fields]
    return None if operand is None else to_tensor(operand)


def infer_type(call: Call) -> Type:
    """Return the type of `call`. The layers of a model repeat calls, so the result is memoized."""
    key = find_operator(call.op), _get_operand_key(call.args), _get_attribute_key(call.attrs)
    if (result := _inferred_types.get(key)) is None:
        if len(_inferred_types) >= _MAX_INFERRED_TYPES:
            _inferred_types.clear()
        result = _inferred_types[key] = _trace_type(call)
    return result


def _get_operand_key(operands: Iterable[Operand | None]) -> Hashable:
    """Return all that a definition sees of `operands`, except for their names."""
    keys: list[Hashable] = []
    for operand in operands:
        if isinstance(operand, TupleValue):
            keys.append(("tuple", _get_operand_key(operand.fields)))
        elif operand is not None and isinstance(kind := get_type(operand), TensorType):
            keys.append((kind.dtype, get_shape_key(kind.shape)))
        else:
            keys.append(operand)
    return tuple(keys)


def _get_attribute_key(value: Any) -> Hashable:
    """Return a key that distinguishes 1 from 1.0 and True, and that compares nodes by identity."""
    if isinstance(value, dict):
        return _get_attribute_key(tuple(value.items()))
    if isinstance(value, tuple):
        return tuple(map(_get_attribute_key, value))
    if value is None or isinstance(value, str | int | float):
        return type(value).__name__, value.hex() if isinstance(value, float) else value
    return value if isinstance(value, Node) else object()


def _trace_type(call: Call) -> Type:
    with Trace():
        try:
            result = expand_call(call)
            if isinstance(result, Tensor):
                return TensorType(result.shape, result.dtype)
            return TupleType(tuple(TensorType(item.shape, item.dtype) for item in result))
        except IRError as error:
            raise IRError(f"{call.op}: {error}") from None


def _canonicalize(value: Any) -> Any:
    """Convert sequences to tuples, and constant numbers to Python numbers."""
    if isinstance(value, list | tuple):
        return tuple(map(_canonicalize, value))
    if isinstance(value, Const) and value.dtype.is_integer:
        return get_constant_int(value)
    return value.item() if isinstance(value, np.generic) else value
