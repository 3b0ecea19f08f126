"""Lowering a graph function of kernel calls to one tensor function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tilery.arith import is_same_size, product
from tilery.base import BOOL, HANDLE, INT32, INT64, IRError
from tilery.codegen.entry.signature import GRAPH_EXTRA_PARAM_COUNT
from tilery.graph import (
    Binding,
    Branch,
    CallKernel,
    Constant,
    Function,
    GetItem,
    Loop,
    MatchCast,
    Operand,
    ReadSizes,
    ScalarType,
    Sequence,
    ShapeType,
    ShapeValue,
    TensorType,
    TupleType,
    TupleValue,
    Type,
    Value,
    get_type,
)
from tilery.ir import Expr, IRModule, Var, const, escape_braces, find, intrinsic, maximum
from tilery.lower.weights import WeightLayout
from tilery.passes.memory import LoopSlot, TensorSlot, get_base_address, plan_memory
from tilery.passes.state import find_in_place_calls
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Buffer,
    Declare,
    Evaluate,
    FunctionAttrs,
    If,
    Invoke,
    Jump,
    PrimFunc,
    Stmt,
    While,
    loop,
    store,
    unravel,
)
from tilery.tensor.access import uses
from tilery.tensor.binding import solve_sizes

#: A value at run time: a tensor's buffer, a scalar, or a tuple of those. A shape is a tuple too.
type RuntimeValue = Buffer | Expr | tuple[RuntimeValue, ...]


def _flatten_value(value: RuntimeValue) -> list[Buffer | Expr]:
    return [x for v in value for x in _flatten_value(v)] if isinstance(value, tuple) else [value]


def _flatten_tensors(value: RuntimeValue, name: str) -> list[Buffer]:
    tensors = [leaf for leaf in _flatten_value(value) if isinstance(leaf, Buffer)]
    if len(tensors) < len(_flatten_value(value)):
        raise IRError(f"{name!r}: expected only tensors, got a scalar or a shape.")
    return tensors


def _declare_flat_view(buffer: Buffer) -> Declare:
    view = Buffer(buffer.name, (product(buffer.shape),), buffer.dtype)
    return Declare(view, get_base_address(buffer))


def check_host_functions(module: IRModule) -> None:
    """Raise `IRError` if `module` has a result of `HostBuilder` that reads the weights."""
    for name, function in module.functions.items():
        if isinstance(function, PrimFunc) and function.attrs.get("graph"):
            if uses(function.body, function.params[-GRAPH_EXTRA_PARAM_COUNT:][:1]):
                raise IRError(
                    f"Cannot compile {name!r}: it reads constants through its parameter 'weights', "
                    "and a module of the stage 'memory' or 'dispatch' does not contain their "
                    "values. Compile the stage 'kernels' or an earlier one."
                )


class HostBuilder:
    """Builds the tensor function of a graph function. `calls` lists its timed kernel calls."""

    def __init__(
        self, graph: Function, functions: Mapping[str, Any], weights: WeightLayout
    ) -> None:
        self.graph, self.functions, self.weights = graph, functions, weights
        self.base, self.allocate, self.state, self.timings = (
            Var(name, HANDLE) for name in ("weights", "allocate", "state", "timings")
        )
        self.body: list[Stmt] = []
        self.values: dict[Value, RuntimeValue] = {}
        self.sizes: set[Var] = set(find(graph.params, Var))
        self.calls: list[CallKernel] = []
        self.in_place_calls = find_in_place_calls(graph, functions) if graph.state else set()

    def build_function(self) -> PrimFunc:
        params = _flatten_value(tuple(map(self.lower_parameter, self.graph.params)))
        self.body.append(self.emit_tick(-1))
        results = _flatten_value(self.lower_sequence(self.graph.body))
        state = _flatten_tensors(tuple(map(self.lower_operand, self.graph.state)), "state")
        count = len(results) - len(state)
        results, contents = results[:count], results[count:]
        names = self.graph.attrs.get("output_names") or [f"output{n}" for n in range(len(results))]
        outputs = tuple(map(self.emit_output, range(len(results)), names, results))
        self.write_back(state, contents)
        signature = (*params, self.base, self.allocate, self.state, self.timings)
        attrs: FunctionAttrs = {"graph": True, "outputs": outputs, "state_params": tuple(state)}
        return PrimFunc(signature, plan_memory(tuple(self.body)), attrs)  # type: ignore[arg-type]

    def lower_parameter(self, param: Value) -> RuntimeValue:
        if isinstance(param.type, TensorType):
            self.values[param] = Buffer(param.name, param.type.shape, param.type.dtype)
        elif isinstance(param.type, ScalarType):
            self.values[param] = Var(param.name, param.type.dtype)
        elif isinstance(param.type, TupleType):
            fields = (Value(f"{param.name}{n}", t) for n, t in enumerate(param.type.fields))
            self.values[param] = tuple(map(self.lower_parameter, fields))
        else:
            assert isinstance(param.type, ShapeType)
            if not all(isinstance(size, Var) for size in param.type.sizes):
                raise IRError(f"The sizes of the shape parameter {param.name!r} must be variables.")
            self.values[param] = param.type.sizes
        return self.values[param]

    def emit_output(self, index: int, name: str, result: Buffer | Expr) -> Buffer:
        shape = result.shape if isinstance(result, Buffer) else ()
        sizes, address = Buffer.create("sizes", [max(1, len(shape))], INT64), Var(name, HANDLE)
        args = self.allocate, self.state, index, get_base_address(sizes)
        allocation = [
            Alloc(sizes),
            *(store(sizes[axis], size) for axis, size in enumerate(shape)),
            Bind(address, intrinsic("call_pointer", HANDLE, *args)),
            Assert(~address.equal(0), f"Cannot allocate the output {escape_braces(repr(name))}."),
        ]
        self.store_result(result, allocation, address)
        return Buffer(name, shape, result.dtype)

    def write_back(self, state: list[Buffer], contents: list[Buffer | Expr]) -> None:
        """Write the new state through temporaries, since it may alias other old state."""
        changed = [(old, new) for old, new in zip(state, contents) if new is not old]
        temporaries = [old.replace(scope="arena") for old, _ in changed]
        for buffer, (_, new) in zip(temporaries, changed):
            self.body.append(Alloc(buffer))
            self.emit_copy(buffer, new)
        for buffer, (old, _) in zip(temporaries, changed):
            self.emit_copy(old, buffer)

    def store_result(self, result: Buffer | Expr, allocation: list[Stmt], address: Expr) -> None:
        """Store `result` at `address`: by a copy, unless a kernel of this body writes it."""
        for index, stmt in enumerate(self.body):
            if isinstance(stmt, Alloc) and stmt.buffer is result:
                self.body[index : index + 1] = [*allocation, Declare(stmt.buffer, address)]
                return
        shape = result.shape if isinstance(result, Buffer) else ()
        destination = Buffer("copy", shape, result.dtype)
        self.body += [*allocation, Declare(destination, address)]
        self.emit_copy(destination, result)

    def store_in_slot(self, result: Buffer, slot: TensorSlot) -> None:
        self.store_result(result, slot.emit_allocation(result.shape, result.dtype), slot.address)

    def emit_copy(self, destination: Buffer, source: Buffer | Expr) -> None:
        if isinstance(source, Expr):
            self.body.append(store(destination[()], source))
            return
        dst, src, index = _declare_flat_view(destination), _declare_flat_view(source), Var("i")
        move = store(dst.buffer[index], src.buffer[index])
        self.body += [dst, src, loop(index, dst.buffer.shape[0], (move,), "vectorized")]

    def lower_sequence(self, body: Sequence) -> RuntimeValue:
        for binding in body.iterate_bindings():
            self.values[binding.value] = self.lower_binding(binding)
        return self.lower_operand(body.result)

    def lower_operand(self, operand: Operand, param: Buffer | None = None) -> RuntimeValue:
        """Return the run-time value of `operand`. A constant is stored in the layout of `param`."""
        match operand:
            case Value():
                return self.values[operand]
            case TupleValue():
                return tuple(map(self.lower_operand, operand.fields))
            case ShapeValue():
                return operand.sizes
            case Constant():
                layout = param.layout if param else None
                buffer = Buffer("constant", operand.type.shape, operand.type.dtype, layout=layout)
                offset = self.weights.allocate_constant(operand, layout)
                self.body.append(Declare(buffer, (self.base.astype(INT64) + offset).astype(HANDLE)))
                return buffer
        return operand

    def lower_binding(self, binding: Binding) -> RuntimeValue:
        value, operation = binding.value, binding.operation
        match operation:
            case CallKernel():
                return self.lower_call(operation, value)
            case GetItem():
                source = self.lower_operand(operation.source)
                assert isinstance(source, tuple)
                return source[operation.index]
            case MatchCast():
                source = self.lower_operand(operation.source)
                return self.lower_match_cast(source, value.type, value.name)
            case ReadSizes():
                return self.read_sizes(operation, value)
            case Branch():
                return self.lower_branch(operation, value)
            case Loop():
                return self.lower_loop(operation, value)
            case Value() | Constant() | ShapeValue() | TupleValue() | Expr():
                return self.lower_operand(operation)
        raise IRError(f"{value.name!r}: a {type(operation).__name__} cannot be compiled here.")

    def allocate_result(self, kind: Type, name: str) -> RuntimeValue:
        if isinstance(kind, TupleType):
            return tuple(self.allocate_result(field, name) for field in kind.fields)
        if not isinstance(kind, TensorType):
            raise IRError(f"{name!r}: a kernel must return tensors, got a {type(kind).__name__}.")
        self.body.append(Alloc(buffer := Buffer(name, kind.shape, kind.dtype, "arena")))
        return buffer

    def lower_call(self, call: CallKernel, value: Value) -> RuntimeValue:
        params = self.functions[call.callee].params
        buffer_params = iter([param for param in params if isinstance(param, Buffer)])
        values: list[Buffer | Expr] = []
        for arg in call.args:
            is_tensor = isinstance(getattr(arg, "type", None), TensorType)
            param = next(buffer_params, None) if is_tensor else None
            values += _flatten_value(self.lower_operand(arg, param))
        is_in_place = value in self.in_place_calls
        results = values[0] if is_in_place else self.allocate_result(value.type, value.name)
        if self.functions[call.callee].attrs.get("in_place") and results is not values[0]:
            assert isinstance(results, Buffer)
            self.emit_copy(results, values[0])
        values += _flatten_value(results)
        buffers = iter([item.as_region() for item in values if isinstance(item, Buffer)])
        scalars = iter([item for item in values if isinstance(item, Expr)])
        args = [next(buffers) if isinstance(p, Buffer) else next(scalars) for p in params]
        self.body += [Invoke(call.callee, tuple(args)), self.emit_tick(len(self.calls))]
        self.calls.append(call)
        return results

    def emit_tick(self, call_index: int) -> Stmt:
        """Return a statement that adds the time since the last tick to `call_index`, unless -1."""
        context = intrinsic("context", HANDLE)
        args = context, self.timings, call_index
        return Evaluate(intrinsic("call_extern", INT32, "tilery_tick", *args))

    def declare_view(
        self, kind: TensorType, name: str, sizes: Iterable[Expr], address: Expr
    ) -> Buffer:
        self.bind_sizes(kind.shape, sizes, name)
        self.body.append(Declare(view := Buffer(name, kind.shape, kind.dtype), address))
        return view

    def bind_sizes(self, shape: Iterable[Expr], sizes: Iterable[Expr], name: str) -> None:
        """Bind the new variables of `shape` to `sizes`, and check its other dimensions."""
        pairs = list(zip(shape, sizes))
        for var, size in solve_sizes(pairs, self.sizes).items():
            self.body.append(Bind(var, size))
            self.sizes.add(var)
        message = f"{escape_braces(repr(name))} has a size of {{}} where {{}} is expected."
        for expected, actual in pairs:
            if not is_same_size(expected, actual):
                details = actual.astype(INT64), expected.astype(INT64)
                self.body.append(Assert(expected.equal(actual), message, details))

    def lower_match_cast(self, value: RuntimeValue, kind: Type, name: str) -> RuntimeValue:
        if isinstance(value, Buffer) and isinstance(kind, TensorType):
            return self.declare_view(kind, name, value.shape, get_base_address(value))
        if isinstance(value, tuple) and isinstance(kind, TupleType):
            return tuple(self.lower_match_cast(*pair, name) for pair in zip(value, kind.fields))
        if isinstance(kind, ShapeType):
            sizes = [x for x in _flatten_value(value) if isinstance(x, Expr)]
            self.bind_sizes(kind.sizes, sizes, name)
        return value

    def read_sizes(self, read: ReadSizes, value: Value) -> RuntimeValue:
        source = self.lower_operand(read.source)
        assert isinstance(source, Buffer) and isinstance(value.type, ShapeType)
        numbers = [Var("size") for _ in value.type.sizes]
        for index, number in enumerate(numbers):
            self.body.append(Bind(number, source[unravel(index, source.shape)].astype(INT64)))
            fits = (number >= 0) & (number < 1 << 40)
            self.body.append(Assert(fits, "{} cannot be the size of a tensor.", (number,)))
        self.bind_sizes(value.type.sizes, numbers, value.name)
        return value.type.sizes

    @contextmanager
    def enter_scope(self) -> Iterator[list[Stmt]]:
        outer, sizes = self.body, set(self.sizes)
        self.body = []
        yield self.body
        self.body, self.sizes = outer, sizes

    def lower_condition(self, operand: Operand) -> Expr:
        value = self.lower_operand(operand)
        assert not isinstance(value, tuple)
        return (value[(0,) * len(value.shape)] if isinstance(value, Buffer) else value).astype(BOOL)

    def lower_branch(self, branch: Branch, value: Value) -> RuntimeValue:
        """Lower a branch. Each arm allocates its results, and stores their addresses and sizes."""
        condition, arms = self.lower_condition(branch.condition), []
        slots: list[TensorSlot] = []
        for arm in (branch.then, branch.otherwise):
            with self.enter_scope() as body:
                results = _flatten_tensors(self.lower_sequence(arm), value.name)
                slots = slots or [TensorSlot(len(result.shape)) for result in results]
                for slot, result in zip(slots, results):
                    self.store_in_slot(result, slot)
            arms.append(plan_memory(tuple(body)))
        self.body += [*(Alloc(slot.words) for slot in slots), If(condition, *arms)]
        return self.read_slots(iter(slots), value.type, value.name)

    def lower_loop(self, source: Loop, value: Value) -> RuntimeValue:
        """Lower a loop. Each state tensor, and each stack of scan outputs, has a `LoopSlot`."""
        iteration = Buffer.create("iteration", (), INT64)
        self.body += [Alloc(iteration), store(iteration[()], 0)]
        assert isinstance(value.type, TupleType)
        kinds = [kind for kind in value.type.fields if isinstance(kind, TensorType)]
        slots, count = [LoopSlot(len(kind.shape)) for kind in kinds], len(source.params)
        for slot in slots:
            self.body += slot.reserve_levels()
        initial = _flatten_tensors(tuple(map(self.lower_operand, source.initial)), value.name)
        for slot, first in zip(slots, initial):
            self.body += slot.emit_allocation(first.shape, first.dtype)
            self.body.append(Declare(state := first.replace(scope="global"), slot.address))
            self.emit_copy(state, first)

        with self.enter_scope() as body:
            for slot, param in zip(slots, source.params):
                self.values[param] = self.read_slots(iter([slot]), param.type, param.name)
            self.body.append(If(~self.lower_condition(source.params[0]), (Jump("break"),)))
            results = _flatten_tensors(self.lower_sequence(source.body), value.name)
            for slot, param, result in zip(slots, source.params, results):
                if result is not self.values[param]:
                    self.store_in_slot(result, slot)
            for slot, result in zip(slots[count:], results[count:]):
                self.append_scan_output(slot, result, iteration[()])
            self.body.append(store(iteration[()], iteration[()] + 1))
        self.body.append(While(const(True, BOOL), plan_memory(tuple(body))))

        collected = getattr(get_type(source.body.result), "fields", ())[count:]
        for slot, kind in zip(slots[count:], collected):
            self.body += slot.store_shape((iteration[()], *kind.shape))
        return self.read_slots(iter(slots), value.type, value.name)

    def append_scan_output(self, slot: LoopSlot, item: Buffer, length: Expr) -> None:
        """Append `item` to a stack of `length` others, whose capacity doubles when it is full."""
        self.body.append(Bind(count := Var("count"), length))
        with self.enter_scope() as growth:
            old, new = (Buffer("stack", (count, *item.shape), item.dtype) for _ in range(2))
            self.body.append(Declare(old, slot.address))
            self.body += slot.emit_allocation((maximum(2 * count, 1), *item.shape), item.dtype)
            self.body.append(Declare(new, slot.address))
            self.emit_copy(new, old)
        self.body.append(If((count & (count - 1)).equal(0), tuple(growth)))
        offset = count * product(item.shape) * item.dtype.itemsize
        top = item.replace(scope="global")
        self.body.append(Declare(top, (slot.address.astype(INT64) + offset).astype(HANDLE)))
        self.emit_copy(top, item)

    def read_slots(self, slots: Iterator[TensorSlot], kind: Type, name: str) -> RuntimeValue:
        if isinstance(kind, TupleType):
            return tuple(self.read_slots(slots, field, name) for field in kind.fields)
        assert isinstance(kind, TensorType)
        slot = next(slots)
        return self.declare_view(kind, name, slot.sizes, slot.address)
