"""The registry of ATen converters, and the context that they receive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tilery.base import DType, IRError
from tilery.frontends.common import get_dtype, get_rank, is_tensor
from tilery.graph import Constant, Operand, Value
from tilery.graph.registry import import_modules
from tilery.ir import Expr, const
from tilery.ops.common import widen_dtype

if TYPE_CHECKING:
    from tilery.frontends.torch.importer import Importer

#: The arguments, by their names in ATen's schemas, that take part in type promotion with `self`.
_PROMOTED_ARGUMENTS = ("other", "exponent", "min", "max")
_CONVERTERS: dict[str, Callable[..., Any]] = {}


def converter[Converter: Callable[..., Any]](names: str) -> Callable[[Converter], Converter]:
    """Register for each of `names`: "add" for all of ATen's overloads, "add.Tensor" for one, and
    "library::name" outside ATen.

    The function takes a `Context` and then the operator's arguments, with the defaults of its
    schema: operands for tensors, and expressions for symbolic numbers. It returns an operand or a
    list of them, which is cast to PyTorch's dtype and checked against PyTorch's shape.
    """

    def register(convert: Converter) -> Converter:
        if not convert.__module__.startswith("tilery."):
            get_converters()  # Load the built-in converters first, so they cannot replace this one.
        for name in names.split():
            _CONVERTERS[name if "::" in name else f"aten::{name}"] = convert
        return convert

    return register


@functools.cache
def get_converters() -> Mapping[str, Callable[..., Any]]:
    import_modules("tilery.frontends.torch.converters")
    return _CONVERTERS


def find_converter(target: Any, suffix: str = "") -> Callable[..., Any] | None:
    """Return the converter registered for the name of `target` without `suffix`, or None."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return get_converters().get(f"higher_order::{target.__name__}")
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name = target._schema.name.removesuffix(suffix)
    return get_converters().get(f"{name}.{target._overloadname}") or get_converters().get(name)


def is_mutation(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


class Context:
    """The node that is being converted. Calling it calls an operator of the graph IR."""

    def __init__(self, importer: Importer, node: torch.fx.Node) -> None:
        self.importer, self.node = importer, node

    def __call__(self, op: str, /, *args: Any, **attrs: Any) -> Value:
        return self.importer.builder.call(op, *args, **attrs)

    def unpack_tuple(self, x: Operand) -> list[Operand]:
        return self.importer.builder.unpack_tuple(x)

    @property
    def example(self) -> Any:
        """Return PyTorch's fake tensor for the result, or for the first of several."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @functools.cached_property
    def dtype(self) -> DType:
        """Return the result's dtype. An in-place operator computes in the promoted dtype of its
        operands, and the importer casts the result to the destination's."""
        dtype = self.example.dtype
        if is_mutation(self.node):
            names = (arg.name for arg in self.node.target._schema.arguments)  # type: ignore[union-attr]
            arguments = dict(zip(names, self.node.args)) | self.node.kwargs
            for source in map(arguments.get, _PROMOTED_ARGUMENTS):
                if isinstance(source, torch.fx.Node) and torch.is_tensor(source.meta["val"]):
                    promoted = torch.result_type(self.example, source.meta["val"])
                    dtype = torch.promote_types(dtype, promoted)
        return DType(dtype)

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(self.importer.sizes[size] for size in self.example.shape)

    def is_used(self, index: int) -> bool:
        """Return whether the node's result `index` has a user."""
        users = self.node.users
        return any(user.op == "output" or (user.args[1] == index and user.users) for user in users)

    def to_tensor(self, value: Any, dtype: str | None = None) -> Operand:
        """Return a tensor or a scalar as a tensor of `dtype`. That defaults to the result's compute
        dtype (PyTorch's opmath type), which is float32 for 16-bit floats.
        """
        target = widen_dtype(self.dtype) if dtype is None else DType(dtype)
        if is_tensor(value):
            return self.importer.cast(value, target)
        if isinstance(value, Expr):
            return self("sizes_to_tensor", sizes=[value], shape=[], dtype=target)
        if not isinstance(value, bool | int | float):
            raise IRError(f"The number {value!r} is not supported.")
        return Constant(np.array(const(value, target).value, target.numpy))  # type: ignore[attr-defined]

    def call_math(self, op: str, /, *args: Any, **attrs: Any) -> Value:
        """Call `op` on tensors and scalars, in the result's compute dtype."""
        return self(op, *map(self.to_tensor, args), **attrs)

    def promote_operands(self, *values: Any) -> list[Operand]:
        """Return two `values` as tensors of the dtype that PyTorch promotes them to."""

        def make_example(value: Any) -> Any:
            if is_tensor(value):
                dtype = getattr(torch, get_dtype(value))
                return torch.empty([1] * min(get_rank(value), 1), dtype=dtype, device="meta")
            if isinstance(value, Expr):
                return {"float": 0.0, "bool": False}.get(value.dtype.kind, 0)
            return value

        dtype = DType(torch.result_type(*map(make_example, values)))
        return [self.to_tensor(value, dtype) for value in values]

    def permute(self, x: Operand, axes: Sequence[int]) -> Operand:
        return self("permute_dims", x, axes=axes)

    def ensure_1d(self, x: Operand) -> Operand:
        """Reshape a tensor of rank 0 to rank 1, since PyTorch lets it have an axis 0."""
        return x if get_rank(x) else self("reshape", x, shape=[1])
