"""Construction and rewriting of graph functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Unpack

import numpy as np

from tilery.arith import is_same_size, product, simplify_size
from tilery.base import DType, IRError
from tilery.graph.nodes import (
    DEFAULT_NAME,
    Binding,
    BindingBlock,
    Branch,
    Call,
    Constant,
    Function,
    GetItem,
    Loop,
    Operand,
    Operation,
    ReadSizes,
    Sequence,
    ShapeType,
    TensorType,
    TupleType,
    TupleValue,
    Type,
    Value,
    get_tensor_type,
    get_type,
)
from tilery.graph.registry import find_operator, infer_type
from tilery.ir import (
    Expr,
    ExprLike,
    Node,
    Var,
    clear_closure,
    get_constant_int,
    map_fields,
    map_nodes,
)
from tilery.tensor import FunctionAttrs


def parameter(name: str, shape: Iterable[ExprLike], dtype: str) -> Value:
    return Value(name, TensorType(tuple(map(simplify_size, shape)), DType(dtype)))


def constant(data: Any, dtype: str | None = None) -> Constant:
    return Constant(np.asarray(data, None if dtype is None else DType(dtype).numpy))


class Builder:
    """A builder that collects bindings in order and infers their types."""

    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        #: The operation that defines each value, including the values of enclosing bodies.
        self.operations: dict[Value, Operation] = {}
        #: The `sources` of the values that are emitted next.
        self.sources: tuple[str, ...] = ()

    def add_binding(self, binding: Binding) -> Value:
        self.bindings.append(binding)
        self.operations[binding.value] = binding.operation
        return binding.value

    def emit(self, operation: Operation, type: Type, name: str = DEFAULT_NAME) -> Value:
        return self.add_binding(Binding(Value(name, type, self.sources), operation))

    def call(self, op: str, *args: Operand | list[Operand] | None, **attrs: Any) -> Value:
        """Call the operator `op`. A list of operands is passed as a tuple."""
        operands = [TupleValue(tuple(arg)) if isinstance(arg, list) else arg for arg in args]
        call = find_operator(op).create_call(*operands, **attrs)
        return self.emit(call, infer_type(call))

    def get_item(self, source: Operand, index: int) -> Operand:
        source_type = get_type(source)
        if not isinstance(source_type, TupleType) or not 0 <= index < len(source_type.fields):
            raise IRError(f"source must be a tuple with an item at index {index}.")
        if isinstance(source, TupleValue):
            return source.fields[index]
        return self.emit(GetItem(source, index), source_type.fields[index])

    def unpack_tuple(self, source: Operand) -> list[Operand]:
        """Return the fields of the tuple `source`, or `[source]` for any other type."""
        source_type = get_type(source)
        if not isinstance(source_type, TupleType):
            return [source]
        return [self.get_item(source, index) for index in range(len(source_type.fields))]

    def read_sizes(self, source: Operand) -> tuple[Expr, ...]:
        """Return the elements of a statically shaped integer tensor as new size variables."""
        count = get_constant_int(product(get_tensor_type(source).shape))
        if count is None or not get_tensor_type(source).dtype.is_integer:
            raise IRError("Sizes can only be read from an integer tensor of a static shape.")
        sizes = tuple(Var("size") for _ in range(count))
        self.emit(ReadSizes(source), ShapeType(sizes), "sizes")
        return sizes

    def emit_branch(
        self, condition: Operand, then: Callable[[], Operand], otherwise: Callable[[], Operand]
    ) -> Value:
        """Emit a `Branch`. `then` and `otherwise` each build an arm and return its result."""
        arms = self.build_nested(then), self.build_nested(otherwise)
        joined = join_types(get_type(arms[0].result), get_type(arms[1].result))
        return self.emit(Branch(condition, *arms), joined)

    def build_nested(self, build: Callable[[], Operand]) -> Sequence:
        """Return the bindings that `build` adds as a separate body."""
        outer, self.bindings = self.bindings, []
        try:
            return self.build_sequence(build())
        finally:
            self.bindings = outer

    def build_sequence(self, result: Operand) -> Sequence:
        runs = itertools.groupby(self.bindings, lambda b: isinstance(b.operation, Branch | Loop))
        blocks = (BindingBlock(tuple(run), not is_control) for is_control, run in runs)
        return Sequence(tuple(blocks), result)

    def function(
        self, params: Iterable[Value], result: Operand, **attrs: Unpack[FunctionAttrs]
    ) -> Function:
        return Function(tuple(params), self.build_sequence(result), attrs)

    def get_producer(self, operand: Operand | None, *ops: str) -> Call | None:
        """Return the call that defines `operand`, if it is one of `ops` or `ops` is empty."""
        call = self.operations.get(operand) if isinstance(operand, Value) else None
        return call if isinstance(call, Call) and (not ops or call.op in ops) else None


def join_types(a: Type, b: Type) -> Type:
    """Return the common type, with a new size variable wherever `a` and `b` may differ."""
    if isinstance(a, TupleType) and isinstance(b, TupleType) and len(a.fields) == len(b.fields):
        return TupleType(tuple(map(join_types, a.fields, b.fields)))
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if a.dtype is b.dtype and len(a.shape) == len(b.shape):
            sizes = (x if is_same_size(x, y) else Var("size") for x, y in zip(a.shape, b.shape))
            return TensorType(tuple(sizes), a.dtype)
    raise IRError("The arms of a branch must return tensors of the same dtypes and ranks.")


def infer_loop_type(loop: Loop) -> TupleType:
    """Return the type of a loop's binding, with fresh variables for its dynamic sizes."""
    body_type, count = get_type(loop.body.result), len(loop.params)
    if (
        not isinstance(body_type, TupleType)
        or len(body_type.fields) < count
        or len(loop.initial) != count
    ):
        raise IRError("A loop must have an initial and a next value for each state item.")
    fields: list[Type] = []
    for pair in zip(loop.initial, loop.params):
        initial, param = map(get_tensor_type, pair)
        sizes = (
            a if is_same_size(a, b) else Var("size") for a, b in zip(initial.shape, param.shape)
        )
        fields.append(TensorType(tuple(sizes), param.dtype))
    iterations = Var("iterations")
    for item in body_type.fields[count:]:
        if not isinstance(item, TensorType):
            raise IRError("A loop can only collect tensors.")
        fields.append(TensorType((iterations, *item.shape), item.dtype))
    return TupleType(tuple(fields))


def _replace_values(root: Any, replacements: dict[Value, Operand]) -> Any:
    """Substitute values. Unlike `substitute`, this skips types and expressions."""
    if isinstance(root, Value):
        return replacements.get(root, root)
    if isinstance(root, (Expr, Constant)) or not replacements:
        return root
    if type(root) is Call and replacements.keys().isdisjoint(collect_used_values(root)):
        return root
    replace = partial(_replace_values, replacements=replacements)
    return map_fields(root, replace) if isinstance(root, Node) else map_nodes(root, replace)


def rewrite_bindings(
    function: Function, rule: Callable[[Builder, Binding], Operand | None]
) -> Function:
    """Rebuild `function` in one pass, including the bodies of branches and loops.

    `rule` receives each binding with its operands already replaced. It returns None to keep the
    binding, or a replacement operand of the same type that it has emitted with the builder.
    """
    builder = Builder()
    replaced: dict[Value, Operand] = {}

    def rebuild_body(body: Sequence) -> Operand:
        for binding in body.iterate_bindings():
            old = binding.operation
            new: Operation
            if isinstance(old, Branch):
                bodies = (old.then, old.otherwise)
                arms = [builder.build_nested(partial(rebuild_body, arm)) for arm in bodies]
                new = Branch(_replace_values(old.condition, replaced), *arms)
            elif isinstance(old, Loop):
                loop_body = builder.build_nested(partial(rebuild_body, old.body))
                new = Loop(_replace_values(old.initial, replaced), old.params, loop_body)
            else:
                new = _replace_values(old, replaced)
            current = binding if new is old else Binding(binding.value, new)
            builder.sources = binding.value.get_sources()
            if (result := rule(builder, current)) is None:
                builder.add_binding(current)
            else:
                replaced[binding.value] = result
        final: Operand = _replace_values(body.result, replaced)
        return final

    body = builder.build_sequence(rebuild_body(function.body))
    clear_closure(rebuild_body)
    return function.replace(body=body)


def collect_used_values(root: Any) -> list[Value]:
    """Return the values that an operation or a body uses, once per use."""
    values: list[Value] = []
    stack = [root]
    while stack:
        item = stack.pop()
        if isinstance(item, Value):
            values.append(item)
        elif type(item) is Call:
            stack += item.args[::-1]
        elif type(item) is tuple:
            stack += item[::-1]
        elif isinstance(item, Binding):
            stack.append(item.operation)
        elif isinstance(item, Node) and not isinstance(item, (Expr, Constant)):
            stack += [getattr(item, name) for name in item.child_fields[::-1]]
    return values
