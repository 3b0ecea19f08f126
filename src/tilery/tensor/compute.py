"""Symbolic tensors: the language in which an operator is defined.

A definition runs within a `Trace`. `compute` only composes index expressions, which is how
operators fuse; `reduce`, `materialize` and `program` add a stage, whose result is a buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

from tilery.arith import simplify_size
from tilery.base import INT64, DType, IRError
from tilery.ir import Expr, ExprLike, Node, Var, as_expr, const, fold, get_constant_int, node
from tilery.tensor.buffer import Buffer
from tilery.tensor.stmt import Alloc, Assert, Axis, Block, Body, Stmt, nest, store

type Index = tuple[Expr, ...]


class Tensor:
    """A shape and a function from an index to the element at that index.

    `label` names the tensor's origin in error messages, such as "input 'ids'". `buffer` is set if
    the tensor is a plain load from that buffer.
    """

    __slots__ = ("_dtype", "_element", "buffer", "label", "shape")

    def __init__(
        self,
        shape: Sequence[ExprLike],
        element: Callable[[Index], ExprLike],
        dtype: DType | None = None,
        label: str = "a tensor",
    ) -> None:
        self.shape: Index = tuple(map(simplify_size, shape))
        self.label = label
        self.buffer: Buffer | None = None
        self._element = element
        self._dtype = dtype

    @staticmethod
    def from_buffer(buffer: Buffer, label: str = "a tensor") -> Tensor:
        tensor = Tensor(buffer.shape, buffer.__getitem__, buffer.dtype, label)
        tensor.buffer = buffer
        return tensor

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        if self._dtype is None:
            self._dtype = self[make_index_vars(self.ndim)].dtype
        return self._dtype

    def __getitem__(self, key: ExprLike | Sequence[ExprLike]) -> Expr:
        indices = tuple(map(as_expr, key if isinstance(key, Sequence) else (key,)))
        if len(indices) != self.ndim:
            raise IRError(f"A tensor of rank {self.ndim} cannot take {len(indices)} indices.")
        return as_expr(self._element(indices))


@node
class Stage(Node):
    """`buffer[axes] = value`; or, with a `reduce_op`, `value` reduced over `reduce_axes`."""

    buffer: Buffer
    axes: tuple[Var, ...]
    value: Expr
    reduce_op: str | None = None
    reduce_axes: tuple[Var, ...] = ()
    reduce_extents: tuple[Expr, ...] = ()

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.buffer,)

    def to_statements(self) -> Body:
        """Return the stage as serial loops around one block."""
        kinds = ["spatial"] * len(self.axes) + ["reduce"] * len(self.reduce_axes)
        variables, extents = self.axes + self.reduce_axes, self.buffer.shape + self.reduce_extents
        loop_vars = [Var(var.name) for var in variables]
        axes = tuple(map(Axis, variables, kinds, [const(0)] * len(kinds), extents, loop_vars))
        element = self.buffer[self.axes]
        if self.reduce_op is None:
            block = Block(self.buffer.name, axes, (store(element, self.value),))
            return nest(loop_vars, extents, (block,))
        init = (store(element, get_identity(self.reduce_op, self.value.dtype)),)
        update = (store(element, fold(self.reduce_op, element, self.value)),)
        if all(get_constant_int(extent) for extent in self.reduce_extents):
            return nest(loop_vars, extents, (Block(self.buffer.name, axes, update, init),))
        # The reduction may be empty, and then a block's `init` would never run.
        fresh = make_index_vars(len(self.axes))
        fill = Stage(self.buffer, fresh, init[0].value).to_statements()
        return fill + nest(loop_vars, extents, (Block(self.buffer.name, axes, update),))


@node
class Program(Node):
    """A stage written as statements, for computations that index expressions cannot express."""

    outputs: tuple[Buffer, ...]
    body: Body

    def to_statements(self) -> Body:
        return self.body


@dataclass
class Trace:
    """Collects the stages and the checks of the definitions that run within `with`."""

    stages: list[Stage | Program] = field(default_factory=list)
    checks: list[Assert] = field(default_factory=list)

    def __enter__(self) -> Self:
        self._token = _TRACE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _TRACE.reset(self._token)

    def to_statements(self, outputs: Sequence[Buffer]) -> Body:
        """Return the checks, the allocations of all but `outputs`, and the stages' loops."""
        results = [buffer for stage in self.stages for buffer in stage.outputs]
        body: list[Stmt] = [*self.checks, *(Alloc(b) for b in results if b not in outputs)]
        return (*body, *(stmt for stage in self.stages for stmt in stage.to_statements()))


_TRACE: ContextVar[Trace] = ContextVar("trace")


def make_index_vars(count: int, prefix: str = "i") -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{axis}") for axis in range(count))


def get_identity(reduce_op: str, dtype: DType) -> Expr:
    """Return the identity element of `reduce_op`: "add", "mul", "max" or "min"."""
    lowest, highest = dtype.limits
    return const({"add": 0, "mul": 1, "max": lowest, "min": highest}[reduce_op], dtype)


def format_size(size: Expr) -> int | str:
    """Return `size` for an error message: its value if it is constant, or else its script."""
    return size.script() if (value := get_constant_int(size)) is None else value


def compute(shape: Sequence[ExprLike], element: Callable[[Index], ExprLike]) -> Tensor:
    """Return the tensor whose element at `index` is `element(index)`."""
    return Tensor(shape, element)


def reduce(
    reduce_op: str,
    shape: Sequence[ExprLike],
    extents: Sequence[ExprLike],
    reduce_body: Callable[[Index, Index], ExprLike],
) -> Tensor:
    """Reduce `reduce_body(index, k)` over all `k` within `extents`.

    `reduce_op` is "add", "mul", "max" or "min".
    """
    axes, reduce_axes = make_index_vars(len(shape)), make_index_vars(len(extents), "k")
    value = as_expr(reduce_body(axes, reduce_axes))
    buffer = Buffer(reduce_op, tuple(map(simplify_size, shape)), value.dtype)
    sizes = tuple(map(simplify_size, extents))
    _TRACE.get().stages.append(Stage(buffer, axes, value, reduce_op, reduce_axes, sizes))
    return Tensor.from_buffer(buffer)


def materialize(tensor: Tensor, into: Buffer | None = None) -> Tensor:
    """Store `tensor` in a buffer, so that it is computed once however often it is read."""
    if tensor.buffer is not None and into is None:
        return tensor
    axes = make_index_vars(tensor.ndim)
    value = tensor[axes]
    buffer = into or Buffer("values", tensor.shape, value.dtype)
    _TRACE.get().stages.append(Stage(buffer, axes, value))
    return Tensor.from_buffer(buffer, tensor.label)


def program(
    outputs: Sequence[tuple[Sequence[ExprLike], str]], write: Callable[..., Body]
) -> tuple[Tensor, ...]:
    """Return tensors of the (shape, dtype) `outputs`, which the body `write(*buffers)` fills."""
    buffers = tuple(Buffer.create("result", [*map(simplify_size, s)], t) for s, t in outputs)
    _TRACE.get().stages.append(Program(buffers, write(*buffers)))
    return tuple(map(Tensor.from_buffer, buffers))


def require(condition: ExprLike, message: str, *details: ExprLike) -> None:
    """Check a condition on sizes: at compile time if it is decidable, or else at run time.

    `message` has a `{}` for each of up to four `details`.
    """
    test = simplify_size(as_expr(condition))
    if get_constant_int(test) == 0:
        raise IRError(message.format(*(format_size(simplify_size(x)) for x in details)))
    if get_constant_int(test) is None:
        integers = tuple(as_expr(detail).astype(INT64) for detail in details)
        _TRACE.get().checks.append(Assert(test, message, integers))
