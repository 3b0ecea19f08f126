"""The reference interpreter of the graph IR, and `interpret`, which runs any program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from typing import Any

import numpy as np

from tilery.base import ArgumentError, IRError, Target, format_suggestion
from tilery.graph.builder import collect_used_values
from tilery.graph.nodes import (
    Binding,
    Branch,
    Call,
    CallFunction,
    CallKernel,
    Constant,
    Function,
    GetItem,
    Loop,
    MatchCast,
    Operand,
    ReadSizes,
    Sequence,
    ShapeType,
    ShapeValue,
    TensorType,
    TupleType,
    TupleValue,
    Type,
    Value,
    flatten_type,
    get_type,
)
from tilery.graph.registry import create_placeholder, expand_call
from tilery.ir import Expr, IRModule, Var
from tilery.runtime.dlpack import as_numpy, as_torch, increment_versions, is_torch
from tilery.tensor import Buffer, PrimFunc
from tilery.tensor.access import collect_accesses
from tilery.tensor.binding import solve_constant_sizes
from tilery.tensor.compute import Stage, Tensor, Trace, materialize
from tilery.tensor.evaluate import evaluate, evaluate_shape, evaluate_stage
from tilery.tensor.interpreter import Frame, Machine, allocate_poisoned, bind_arrays


def evaluate_call(
    call: Call, values: Mapping[Value, Any] | None = None, sizes: Mapping[Var, Any] | None = None
) -> np.ndarray | tuple[np.ndarray, ...]:
    """Evaluate `call`, whose operands are constants or have arrays in `values`.

    Results may be read-only views of the operands.
    """
    buffers: dict[Buffer, np.ndarray] = {}
    sizes = dict(sizes or {})

    def bind_operand(operand: Operand) -> Tensor:
        tensor = create_placeholder(operand)
        assert tensor.buffer is not None
        buffers[tensor.buffer] = _evaluate_operand(operand, values or {}, sizes)
        return tensor

    with Trace() as trace:
        result = expand_call(call, bind_operand)
        tensors = [result] if isinstance(result, Tensor) else result
        outputs = [materialize(tensor).buffer for tensor in tensors]
    frame = Frame(Machine(), sizes, buffers)
    frame.run_function(tuple(trace.checks))
    for stage in trace.stages:
        if isinstance(stage, Stage):
            buffers[stage.buffer] = evaluate_stage(stage, buffers, sizes)
        else:
            for buffer in stage.outputs:
                buffers[buffer] = allocate_poisoned(
                    evaluate_shape(buffer.shape, sizes), buffer.dtype.numpy
                )
            frame.run_function(stage.body)
    arrays = tuple(buffers[buffer] for buffer in outputs if buffer is not None)
    return arrays[0] if isinstance(result, Tensor) else arrays


def _evaluate_operand(
    operand: Operand, values: Mapping[Value, Any], sizes: Mapping[Var, Any]
) -> Any:
    """Return an array for a tensor, a tuple for a tuple or shape, or a NumPy scalar."""
    match operand:
        case Value():
            if operand not in values:
                raise IRError(f"The value {operand.name!r} is not defined here.")
            return values[operand]
        case Constant():
            return np.asarray(operand.data)
        case ShapeValue():
            return evaluate_shape(operand.sizes, sizes)
        case TupleValue():
            return tuple(_evaluate_operand(item, values, sizes) for item in operand.fields)
    return evaluate(operand, sizes)


def _bind_sizes(pairs: Items[tuple[str, Type, Any]], sizes: dict[Var, Any]) -> None:
    """Check named values against their types, and add the sizes they define to `sizes`."""
    arrays: dict[Buffer, Any] = {}
    shapes: list[tuple[str, tuple[Expr, ...], Any]] = []
    pending = list(pairs)
    for name, kind, value in pending:
        if isinstance(kind, TensorType):
            arrays[Buffer(name, kind.shape, kind.dtype)] = value
        elif isinstance(kind, TupleType | ShapeType):
            count = len(kind.fields if isinstance(kind, TupleType) else kind.sizes)
            if not isinstance(value, tuple) or len(value) != count:
                raise ArgumentError(f"{name!r} must be a tuple of length {count}.")
            if isinstance(kind, ShapeType):
                shapes.append((name, kind.sizes, value))
            else:
                pending += [(f"{name}[{i}]", *x) for i, x in enumerate(zip(kind.fields, value))]
    sizes |= solve_constant_sizes([pair for _, *both in shapes for pair in zip(*both)], sizes)
    bind_arrays(arrays, sizes)
    for name, shape, value in shapes:
        if (expected := evaluate_shape(shape, sizes)) != value:
            raise ArgumentError(f"{name!r} must be {expected}, but is {value}.")


class _GraphFrame:
    """The state of one call of a graph function."""

    def __init__(self, machine: Machine, function: Function, args: Items[Any]) -> None:
        if len(args) != len(function.params):
            names = ", ".join(param.name for param in function.params)
            raise ArgumentError(f"The function takes ({names}), but got {len(args)} arguments.")
        self.machine = machine
        self.values: dict[Value, Any] = dict(zip(function.params, args))
        self.sizes: dict[Var, Any] = {}
        _bind_sizes([(p.name, p.type, arg) for p, arg in self.values.items()], self.sizes)

    def evaluate(self, operand: Operand) -> Any:
        return _evaluate_operand(operand, self.values, self.sizes)

    def run_body(self, body: Sequence) -> Any:
        bindings = list(body.iterate_bindings())
        last_use = {value: b for b in bindings for value in collect_used_values(b)}
        temporaries = {b.value for b in bindings} - set(collect_used_values(body.result))
        for binding in bindings:
            value = self.values[binding.value] = self.evaluate_binding(binding)
            _bind_sizes([(binding.value.name, binding.value.type, value)], self.sizes)
            for used in collect_used_values(binding):
                if used in temporaries and last_use[used] is binding:
                    self.values.pop(used, None)
        return self.evaluate(body.result)

    def evaluate_binding(self, binding: Binding) -> Any:
        match operation := binding.operation:
            case Call():
                return evaluate_call(operation, self.values, self.sizes)
            case CallKernel():
                return self.call_kernel(operation, binding.value.type)
            case CallFunction():
                callee = self.get_callee(operation.callee, Function)
                args = [self.evaluate(arg) for arg in operation.args]
                return _GraphFrame(self.machine, callee, args).run_body(callee.body)
            case GetItem():
                return self.evaluate(operation.source)[operation.index]
            case MatchCast():
                return self.evaluate(operation.source)
            case ReadSizes():
                sizes = tuple(self.evaluate(operation.source).ravel().tolist())
                if min(sizes, default=0) < 0:
                    raise ArgumentError(f"Sizes must not be negative, but are {list(sizes)}.")
                return sizes
            case Branch():
                taken = np.asarray(self.evaluate(operation.condition)).item()
                return self.run_body(operation.then if taken else operation.otherwise)
            case Loop():
                return self.run_loop(operation)
            case _:
                return self.evaluate(operation)

    def run_loop(self, loop: Loop) -> tuple[np.ndarray, ...]:
        state, outer = tuple(map(self.evaluate, loop.initial)), self.sizes
        results = []
        while state[0]:
            self.sizes = dict(outer)
            self.values.update(zip(loop.params, state))
            _bind_sizes([(p.name, p.type, x) for p, x in zip(loop.params, state)], self.sizes)
            results.append(self.run_body(loop.body))
            state = results[-1][: len(state)]
        self.sizes = outer
        stacks = []
        for index, kind in enumerate(getattr(get_type(loop.body.result), "fields", ())):
            if index >= len(state):
                stack = np.array([result[index] for result in results], kind.dtype.numpy)
                stacks.append(stack.reshape(len(results), *evaluate_shape(kind.shape, outer)))
        return (*state, *stacks)

    def get_callee(self, name: str, kind: type) -> Any:
        if not isinstance(callee := self.machine.functions.get(name), kind):
            raise IRError(f"The module has no {kind.__name__} {name!r} to call.")
        return callee

    def call_kernel(self, call: CallKernel, result: Type) -> Any:
        """Call a `PrimFunc`. Outputs follow the tensor arguments; scalars keep their order."""
        callee = self.get_callee(call.callee, PrimFunc)
        outputs = [
            allocate_poisoned(evaluate_shape(kind.shape, self.sizes), kind.dtype.numpy)
            for kind in flatten_type(result)
            if isinstance(kind, TensorType)
        ]
        inputs = _flatten_tuples(tuple(self.evaluate(arg) for arg in call.args))
        tensors = [np.asarray(x, order="C") for x in inputs if isinstance(x, np.ndarray)] + outputs
        scalars = [x for x in inputs if not isinstance(x, np.ndarray)]
        if callee.attrs.get("in_place"):
            outputs[0][...] = tensors[0]
        queues = [tensors if isinstance(param, Buffer) else scalars for param in callee.params]
        args = [queue.pop(0) for queue in queues if queue]
        self.machine.call_function(callee, args + tensors + scalars)
        return tuple(outputs) if isinstance(result, TupleType) else outputs[0]


def _flatten_tuples(value: Any) -> list[Any]:
    return (
        [x for item in value for x in _flatten_tuples(item)]
        if isinstance(value, tuple)
        else [value]
    )


class Interpreted:
    """A program that runs on NumPy, with the call interface of a compiled model."""

    def __init__(self, functions: Mapping[str, Any], name: str | None = None) -> None:
        self._machine, self._name = Machine(functions), name

    def __getitem__(self, name: str) -> Interpreted:
        functions = self._machine.functions
        if name not in functions:
            hint = format_suggestion(name, functions)
            raise ArgumentError(f"The module has no function {name!r}.{hint}")
        return Interpreted(functions, name)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        functions = self._machine.functions
        name = self._name or ("main" if len(functions) != 1 else next(iter(functions)))
        if name not in functions:
            raise ArgumentError(f"Choose one of the functions: {', '.join(functions)}.")
        function = functions[name]
        remaining = [param.name for param in function.params[len(args) :]]
        if sorted(named) != sorted(remaining):
            raise ArgumentError(f"Expected the inputs {remaining} by name, but got {list(named)}.")
        args = (*args, *(named[key] for key in remaining))
        if isinstance(function, PrimFunc):
            written: set[object] = {a.buffer for a in collect_accesses(function.body) if a.is_write}
        else:
            written = set(function.state)
        written_args = [arg for param, arg in zip(function.params, args) if param in written]
        arrays = [_to_arrays(arg, any(arg is other for other in written_args)) for arg in args]
        try:
            return self._run_function(function, args, arrays)
        finally:
            increment_versions(written_args)

    def _run_function(
        self, function: PrimFunc | Function, args: Items[Any], arrays: list[Any]
    ) -> Any:
        if isinstance(function, PrimFunc):
            return self._machine.call_function(function, arrays)
        result = _GraphFrame(self._machine, function, arrays).run_body(function.body)
        if function.state:
            leaves, count = _flatten_tuples(_copy_result(result, np.asarray)), len(function.state)
            for param, contents in zip(function.state, leaves[-count:]):
                target = arrays[function.params.index(param)]
                if not target.flags.writeable:
                    raise ArgumentError(f"{param.name!r} is read-only, but the function writes it.")
                target[...] = contents
            result = tuple(leaves[:-count])
        return _copy_result(result, as_torch if any(map(is_torch, args)) else np.asarray)


def _to_arrays(arg: Any, writing: bool = False) -> Any:
    return tuple(map(_to_arrays, arg)) if isinstance(arg, tuple | list) else as_numpy(arg, writing)


def _copy_result(value: Any, convert: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(value, tuple):
        items = tuple(_copy_result(item, convert) for item in value)
        return items[0] if len(items) == 1 and isinstance(value[0], np.ndarray) else items
    return convert(np.array(value, order="C")) if isinstance(value, np.ndarray) else value


def interpret(program: Any, target: Target | str | None = None) -> Interpreted:
    """Return a reference interpreter for a `PrimFunc`, `Function`, `IRModule` or `Schedule`.

    Every index is checked, and uninitialized memory holds NaN.
    """
    if target is not None:
        Target.create(target)
    program = getattr(program, "mod", program)
    if isinstance(program, PrimFunc | Function):
        return Interpreted({"main": program})
    if not isinstance(program, IRModule):
        raise ArgumentError(f"Expected a function or a module, but got a {type(program).__name__}.")
    return Interpreted(program.functions)
