"""The verifier of graph functions and modules."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping
from typing import Any, NoReturn

from tilery.arith import is_same_size, product
from tilery.base import BOOL, IRError
from tilery.graph.builder import infer_loop_type
from tilery.graph.nodes import (
    Binding,
    Branch,
    Call,
    CallFunction,
    CallKernel,
    Function,
    GetItem,
    Loop,
    MatchCast,
    Operand,
    ReadSizes,
    ScalarType,
    Sequence,
    ShapeType,
    TensorType,
    TupleType,
    Type,
    Value,
    flatten_type,
    get_type,
    zip_sizes,
)
from tilery.graph.registry import find_operator, infer_type
from tilery.ir import IRModule, Node, Var, find, get_constant_int, walk
from tilery.tensor import Buffer, PrimFunc
from tilery.tensor import verify as tensor


def verify(program: IRModule | Function | PrimFunc) -> None:
    """Raise `IRError`, with the invalid node underlined, unless `program` is well formed."""
    if not isinstance(program, IRModule):
        _verify_function(program, None)
        return
    for name, function in program.functions.items():
        try:
            _verify_function(function, program.functions)
        except IRError as error:
            raise IRError(f"In {name!r}: {error}") from None
    calls = {
        name: [call.callee for call in find(function, CallFunction)]
        for name, function in program.functions.items()
        if isinstance(function, Function)
    }
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        raise IRError(f"Graph functions cannot recur: {' → '.join(error.args[1])}.") from None


def _verify_function(function: object, functions: Mapping[str, Any] | None) -> None:
    if isinstance(function, PrimFunc):
        tensor.verify(function, functions)
    elif isinstance(function, Function):
        checker = _Verifier(function, functions)
        for param in function.params:
            checker.define_value(param, True)
        _check_state(function, checker.check_sequence(function.body))
    else:
        raise IRError(f"A {type(function).__name__} is not a function.")


def _check_state(function: Function, result: Type) -> None:
    names, leaves = function.attrs.get("state", ()), flatten_type(result)
    tensors = [param.name for param in function.params if isinstance(param.type, TensorType)]
    is_valid = isinstance(names, tuple | list) and all(tensors.count(name) == 1 for name in names)
    if not is_valid or len(set(names)) < len(names):
        raise IRError(f'"state" must list distinct tensor parameters by name, not {names!r}.')
    state = TupleType(tuple(param.type for param in function.state))
    if not is_compatible(state, TupleType(tuple(leaves[len(leaves) - len(names) :])), strict=True):
        raise IRError(f"The result must end with new contents for the state: {', '.join(names)}.")


def is_compatible(expected: Type, actual: Type, strict: bool) -> bool:
    """Return whether the types match. Unless `strict`, a dynamic size matches any size."""
    pairs = zip_sizes(expected, actual)
    return pairs is not None and all(
        (not strict and None in (get_constant_int(a), get_constant_int(b))) or is_same_size(a, b)
        for a, b in pairs
    )


class _Verifier:
    def __init__(self, root: Function, functions: Mapping[str, Any] | None) -> None:
        self.root, self.functions = root, functions
        self.scope: dict[Value | Var, None] = {}
        self.bound: set[Value] = set()

    def raise_error(self, node: Node, message: str) -> NoReturn:
        raise tensor.make_underlined_error(message, self.root, node)

    def define_value(self, value: Value, new_sizes: bool) -> None:
        if value in self.bound:
            self.raise_error(value, f"{value.name!r} is defined twice.")
        self.bound.add(value)
        if new_sizes:
            self.scope.update(dict.fromkeys(find(value.type, Var)))
        self.check_defined(value.type, value)
        for leaf in flatten_type(value.type):
            for size in leaf.shape if isinstance(leaf, TensorType) else ():
                if not size.dtype.is_integer or get_constant_int(size, 0) < 0:
                    self.raise_error(value, f"{value.name!r} has a negative or non-integer size.")
        self.scope[value] = None

    def check_defined(self, root: object, node: Node) -> None:
        for item in walk(root, into_symbols=False):
            if isinstance(item, Value | Var) and item not in self.scope:
                self.raise_error(node, f"{item.name!r} is not defined here.")

    def check_sequence(self, body: Sequence) -> Type:
        outer = len(self.scope)
        for block in body.blocks:
            for binding in block.bindings:
                if block.dataflow and isinstance(binding.operation, Branch | Loop):
                    self.raise_error(binding, "A dataflow block cannot hold a branch or a loop.")
                self.check_binding(binding)
        self.check_defined(body.result, body.result)
        while len(self.scope) > outer:
            self.scope.popitem()
        return get_type(body.result)

    def check_binding(self, binding: Binding) -> None:
        operation, declared = binding.operation, binding.value.type
        if isinstance(operation, Loop):
            return self.check_loop(operation, binding)
        if isinstance(operation, Branch):
            self.check_defined(operation.condition, binding)
            self.check_condition(operation.condition, binding)
            results = [self.check_sequence(arm) for arm in (operation.then, operation.otherwise)]
        else:
            self.check_defined(operation, binding)
            try:
                results = [self.infer_result(binding)]
            except IRError as error:
                self.raise_error(binding, str(error))
        new_sizes = isinstance(operation, MatchCast | ReadSizes | Branch | CallFunction)
        for result in results:
            if not is_compatible(declared, result, strict=not new_sizes):
                text = result.script().strip().splitlines()[-1]
                self.raise_error(binding.value, f"{binding.value.name!r} is bound to a {text}.")
        self.define_value(binding.value, new_sizes)

    def check_loop(self, loop: Loop, binding: Binding) -> None:
        self.check_defined(loop.initial, binding)
        if not loop.params or not is_compatible(TensorType((), BOOL), loop.params[0].type, True):
            self.raise_error(binding, "The state of a loop must start with a bool of rank 0.")
        outer = dict(self.scope)
        for param in loop.params:
            self.define_value(param, True)
        next_state = getattr(self.check_sequence(loop.body), "fields", ())
        self.scope = outer
        state = TupleType(tuple(param.type for param in loop.params))
        for types in (tuple(map(get_type, loop.initial)), next_state[: len(loop.params)]):
            if not is_compatible(state, TupleType(types), strict=False):
                self.raise_error(binding, "The state of this loop changes its type.")
        self.check_defined(next_state[len(loop.params) :], binding)
        if not is_compatible(binding.value.type, infer_loop_type(loop), strict=False):
            self.raise_error(binding.value, f"{binding.value.name!r} differs from its loop's type.")
        self.define_value(binding.value, True)

    def check_condition(self, operand: Operand, node: Node) -> None:
        kind = get_type(operand)
        single = isinstance(kind, TensorType) and get_constant_int(product(kind.shape)) == 1
        if not (single or isinstance(kind, ScalarType)) or getattr(kind, "dtype", None) is not BOOL:
            self.raise_error(node, "A condition must be a single bool.")

    def infer_result(self, binding: Binding) -> Type:
        declared = binding.value.type
        match operation := binding.operation:
            case Call():
                find_operator(operation.op).create_call(*operation.args, **operation.attrs)
                return infer_type(operation)
            case GetItem():
                kind = get_type(operation.source)
                if not isinstance(kind, TupleType) or not 0 <= operation.index < len(kind.fields):
                    raise IRError(f"The source has no item {operation.index}.")
                return kind.fields[operation.index]
            case MatchCast():
                return get_type(operation.source)
            case ReadSizes():
                source = get_type(operation.source)
                if not isinstance(source, TensorType) or not source.dtype.is_integer:
                    raise IRError("Sizes can only be read from an integer tensor.")
                count = get_constant_int(product(source.shape))
                if not isinstance(declared, ShapeType) or len(declared.sizes) != count:
                    raise IRError(f"The binding must have {count} sizes, one for each element.")
                return declared
            case CallFunction() | CallKernel():
                return declared if self.functions is None else self.check_call(operation, declared)
            case Branch() | Loop():
                raise AssertionError("Branches and loops are checked in a nested scope.")
            case _:
                return get_type(operation)

    def check_call(self, call: CallFunction | CallKernel, declared: Type) -> Type:
        callee, types = (self.functions or {}).get(call.callee), [*map(get_type, call.args)]
        if isinstance(call, CallFunction) and isinstance(callee, Function):
            expected = [(param.name, param.type) for param in callee.params]
            result = get_type(callee.body.result)
        elif isinstance(call, CallKernel) and isinstance(callee, PrimFunc):
            buffers = [param for param in callee.params if isinstance(param, Buffer)]
            expected = [(b.name, TensorType(b.shape, b.dtype)) for b in buffers]
            leaves = flatten_type(TupleType((*types, declared)))
            types, result = [kind for kind in leaves if isinstance(kind, TensorType)], declared
            others = [kind for kind in leaves if not isinstance(kind, TensorType)]
            scalars = sum(len(kind.sizes) if isinstance(kind, ShapeType) else 1 for kind in others)
            if scalars != len(callee.params) - len(buffers):
                raise IRError(f"{call.callee!r} takes {len(callee.params) - len(buffers)} scalars.")
        else:
            kind_name = "graph" if isinstance(call, CallFunction) else "tensor"
            raise IRError(f"The module has no {kind_name} function {call.callee!r}.")
        if len(expected) != len(types):
            raise IRError(f"{call.callee!r} takes {len(expected)} tensors, but got {len(types)}.")
        for (name, kind), actual in zip(expected, types):
            if not is_compatible(kind, actual, strict=False):
                raise IRError(f"The argument {name!r} of {call.callee!r} has the wrong type.")
        return result
