"""The graph IR, in A-normal form: each operation is bound to a value and takes only operands."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import field
from typing import Any

import numpy as np

from tilery.base import DType, IRError
from tilery.ir import Expr, Node, const, node
from tilery.tensor.attributes import FunctionAttrs
from tilery.tensor.quantized import QuantizedWeight

#: The name of a value that has none.
DEFAULT_NAME = "lv"


class Type(Node):
    __slots__ = ()


@node
class TensorType(Type):
    """A tensor whose sizes are int64 expressions of size variables."""

    shape: tuple[Expr, ...]
    dtype: DType


@node
class ShapeType(Type):
    """A tuple of sizes."""

    sizes: tuple[Expr, ...]


@node
class ScalarType(Type):
    dtype: DType


@node
class TupleType(Type):
    fields: tuple[Type, ...]


@node
class Value(Node):
    """A parameter, or the result of a binding."""

    name: str
    type: Type
    #: The names of the nodes that it computes in the imported model, for `profile`.
    sources: tuple[str, ...] = ()
    is_symbol, compared_field_end = True, 2

    def get_sources(self) -> tuple[str, ...]:
        """Return `sources`, or else the name that a script gave the value."""
        return self.sources or (() if self.name == DEFAULT_NAME else (self.name,))


Value.child_fields = ("type",)


#: Formatting the name of a NumPy dtype is slow.
_convert_dtype = functools.lru_cache(64, typed=True)(DType)


@node
class Constant(Node):
    """An immutable array with any strides, or a `QuantizedWeight` in its stead.

    After constant folding, a quantized one is only the rhs of a matmul or a kernel argument.
    """

    data: np.ndarray | QuantizedWeight

    @property
    def array(self) -> np.ndarray:
        """The elements. For a quantized constant, each access dequantizes a new copy."""
        return np.asarray(self.data)

    @property
    def quantized(self) -> QuantizedWeight | None:
        return self.data if isinstance(self.data, QuantizedWeight) else None

    @property
    def stored_bytes(self) -> int:
        """The size of `data`, and for a quantized one that of its packed form."""
        data = self.data
        return data.packed_bytes if isinstance(data, QuantizedWeight) else data.nbytes

    @property
    def type(self) -> TensorType:
        return TensorType(tuple(map(const, self.data.shape)), _convert_dtype(self.data.dtype))


@node
class ShapeValue(Node):
    sizes: tuple[Expr, ...]

    @property
    def type(self) -> ShapeType:
        return ShapeType(self.sizes)


@node
class TupleValue(Node):
    fields: tuple[Operand, ...]

    @property
    def type(self) -> TupleType:
        return TupleType(tuple(map(get_type, self.fields)))


type Operand = Value | Constant | ShapeValue | TupleValue | Expr


@node
class Call(Node):
    """A registered operator. None in `args` is an omitted optional input.

    `attrs` holds every keyword of the definition; sizes among them may be expressions.
    """

    op: str
    args: tuple[Operand | None, ...]
    attrs: dict[str, Any] = field(default_factory=dict)


@node
class CallKernel(Node):
    """A tensor function, called with `args` and then a new buffer for each result tensor.

    If the function has the attribute "in_place", its single result starts as its first argument.
    """

    callee: str
    args: tuple[Operand, ...]


@node
class CallFunction(Node):
    callee: str
    args: tuple[Operand, ...]


@node
class GetItem(Node):
    source: Operand
    index: int


@node
class MatchCast(Node):
    """`source` cast to its binding's type, which defines new size variables and checks others."""

    source: Operand


@node
class ReadSizes(Node):
    """The elements of an integer tensor, which must not be negative, as new size variables.

    Its binding has a `ShapeType` of those variables. Data-dependent shapes are defined this way.
    """

    source: Operand


@node
class Branch(Node):
    """A conditional. Its binding has new size variables where the sizes of its arms differ."""

    condition: Operand
    then: Sequence
    otherwise: Sequence


@node
class Loop(Node):
    """A loop that runs `body` while the first state tensor, a bool of rank 0, is true.

    The state tensors start as `initial`, and are `params` within the body. The body returns a tuple
    of the next state and any number of scan outputs. The binding is a tuple of the final state and
    each scan output, stacked along a new first axis whose size is a new variable.

    Where a size of the state may change, `params` and the binding each have a new variable for it.
    A scan output has the same shape in every iteration.
    """

    initial: tuple[Operand, ...]
    params: tuple[Value, ...]
    body: Sequence
    defining_fields = ("params",)


type Operation = (
    Operand | Call | CallKernel | CallFunction | GetItem | MatchCast | ReadSizes | Branch | Loop
)


@node
class Binding(Node):
    value: Value
    operation: Operation
    defining_fields = ("value",)


@node
class BindingBlock(Node):
    """Bindings in order. Those of a `dataflow` block have no branches or loops."""

    bindings: tuple[Binding, ...]
    dataflow: bool = True


@node
class Sequence(Node):
    blocks: tuple[BindingBlock, ...]
    result: Operand

    def iterate_bindings(self) -> Iterator[Binding]:
        return (binding for block in self.blocks for binding in block.bindings)


@node
class Function(Node):
    """A graph function. Its parameters' types define its size variables.

    The attribute "output_names" names the tensors of the result, in order. "state" names
    tensor parameters that a call updates: the last items of the result are their new contents,
    which are written to the caller's tensors instead of being returned.
    """

    params: tuple[Value, ...]
    body: Sequence
    attrs: FunctionAttrs = field(default_factory=lambda: FunctionAttrs())
    defining_fields = ("params",)
    is_scope = True

    @property
    def state(self) -> list[Value]:
        named = {param.name: param for param in self.params}
        return [named[name] for name in self.attrs.get("state", ())]


def get_type(operand: Operand) -> Type:
    return ScalarType(operand.dtype) if isinstance(operand, Expr) else operand.type


def get_tensor_type(operand: Operand | None) -> TensorType:
    actual = None if operand is None else get_type(operand)
    if not isinstance(actual, TensorType):
        raise IRError(f"Expected a tensor, but got {type(actual).__name__}.")
    return actual


def flatten_type(kind: Type) -> list[Type]:
    """Return the leaves of a nested tuple type, or `[kind]` for any other type."""
    if isinstance(kind, TupleType):
        return [leaf for item in kind.fields for leaf in flatten_type(item)]
    return [kind]


def zip_sizes(first: Type, second: Type) -> list[tuple[Expr, Expr]] | None:
    """Return the pairs of corresponding sizes, or None if the types differ in structure."""
    match first, second:
        case TupleType(a), TupleType(b) if len(a) == len(b):
            fields = list(map(zip_sizes, a, b))
            return None if None in fields else [pair for pairs in fields for pair in pairs or ()]
        case TensorType(left, x), TensorType(right, y) if x is y and len(left) == len(right):
            return list(zip(left, right))
        case ShapeType(left), ShapeType(right) if len(left) == len(right):
            return list(zip(left, right))
        case ScalarType(x), ScalarType(y) if x is y:
            return []
    return None
