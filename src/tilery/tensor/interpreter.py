"""The reference interpreter of the tensor IR. Loops of every kind run serially."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilery.base import ArgumentError, DType, IRError
from tilery.ir import Expr, Prim, Text, Var
from tilery.ir.recursion import raise_recursion_limit
from tilery.tensor.access import get_init_condition
from tilery.tensor.binding import solve_constant_sizes
from tilery.tensor.buffer import Buffer, Load, Region
from tilery.tensor.evaluate import evaluate_shape
from tilery.tensor.evaluator import Evaluator, make_bounds_error, slice_array
from tilery.tensor.formula import build_formula, get_mismatch_message
from tilery.tensor.memory import Memory
from tilery.tensor.nests import PerfectNest
from tilery.tensor.stmt import (
    Alloc,
    Assert,
    Bind,
    Block,
    Body,
    Declare,
    Evaluate,
    For,
    If,
    Invoke,
    Jump,
    PrimFunc,
    Stmt,
    Store,
    TileCall,
    While,
)


@dataclass
class Machine:
    """The state that persists across calls: the callees of `Invoke`, and static buffers."""

    functions: Mapping[str, Any] = field(default_factory=dict)
    #: Whether perfect nests may run as array operations, which reorders their sums.
    vectorize_nests: bool = True
    memory: Memory = field(default_factory=Memory)
    statics: dict[Buffer, np.ndarray] = field(default_factory=dict)
    nests: dict[For, PerfectNest | None] = field(default_factory=dict)

    def call_function(self, func: PrimFunc, args: Sequence[Any]) -> Any:
        """Run `func` on arrays, in place, and scalars. A handle is an array or an address."""
        if len(args) != len(func.params):
            names = ", ".join(param.name for param in func.params)
            raise ArgumentError(f"The function takes ({names}), but got {len(args)} arguments.")
        frame = Frame(self, {}, {})
        for param, arg in zip(func.params, args):
            if isinstance(param, Buffer):
                frame.buffers[param] = arg
            else:
                frame.variables[param] = self._convert_scalar(param, arg)
        bind_arrays(frame.buffers, frame.variables)
        for buffer, array in frame.buffers.items():
            _check_strides(buffer, array, frame.variables)
        with raise_recursion_limit():
            return frame.run_function(func.body)

    def _convert_scalar(self, param: Var, arg: Any) -> Any:
        if param.dtype.kind == "handle":
            self.memory.has_external_pointers |= bool(isinstance(arg, int) and arg)
            return self.memory.get_address(arg) if isinstance(arg, np.ndarray) else arg or 0
        kinds = "biuf" if param.dtype.is_float else "biu"
        if np.ndim(arg) != (param.dtype.lanes > 1) or np.asarray(arg).dtype.kind not in kinds + "V":
            raise ArgumentError(f"{param.name!r} must be a {param.dtype}, but is {arg!r}.")
        if param.dtype.is_integer and isinstance(arg, int | np.integer):
            if not param.dtype.limits[0] <= int(arg) <= param.dtype.limits[1]:
                raise ArgumentError(f"{param.name!r} must fit in {param.dtype}, but is {arg}.")
        return arg


def bind_arrays(arrays: Mapping[Buffer, Any], sizes: dict[Var, Any]) -> None:
    """Check `arrays` against their buffers, and add the inferred dimensions to `sizes`."""
    pairs: list[tuple[Expr, int]] = []
    unused_strides: list[tuple[Expr, int]] = []
    for buffer, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ArgumentError(f"{buffer.name!r} must be a tensor, not a {type(array).__name__}.")
        if array.dtype != buffer.dtype.numpy or array.ndim != len(buffer.shape):
            raise ArgumentError(
                f"{buffer.name!r} must be {buffer.dtype} of rank {len(buffer.shape)}, "
                f"but is {array.dtype} of shape {array.shape}."
            )
        pairs += zip(buffer.shape, array.shape)
        for stride, byte_stride, size in zip(buffer.strides or (), array.strides, array.shape):
            is_used = size > 1 and array.size
            (pairs if is_used else unused_strides).append((stride, byte_stride // array.itemsize))
    sizes.update(solve_constant_sizes(pairs, sizes))
    sizes.update(solve_constant_sizes(unused_strides, sizes))
    for buffer, array in arrays.items():
        if (shape := evaluate_shape(buffer.shape, sizes)) != array.shape:
            raise ArgumentError(f"{buffer.name!r} must have the shape {shape}, not {array.shape}.")


def _check_strides(buffer: Buffer, array: np.ndarray, sizes: Mapping[Var, Any]) -> None:
    expected = evaluate_shape(buffer.get_strides(), sizes)
    actual = tuple(byte_stride // array.itemsize for byte_stride in array.strides)
    if array.size and buffer.layout is None:
        if any(a != b and size > 1 for a, b, size in zip(expected, actual, array.shape)):
            raise ArgumentError(f"{buffer.name!r} must have the strides {expected}, not {actual}.")


def allocate_poisoned(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """Return an array of NaN or a sentinel integer, which exposes uninitialized reads."""
    if min(shape, default=0) < 0:
        raise ArgumentError(f"A buffer cannot have the shape {tuple(shape)}.")
    try:
        return np.full(shape, np.array(np.nan if DType(dtype).is_float else 85).astype(dtype))
    except (MemoryError, ValueError):
        raise ArgumentError(f"Cannot allocate a buffer of shape {tuple(shape)}.") from None


@dataclass
class Frame:
    """The stack frame of one call."""

    machine: Machine
    variables: dict[Var, Any]
    buffers: dict[Buffer, np.ndarray]
    #: The "worker" buffers of the parallel loops that are running.
    workers: dict[Buffer, np.ndarray] = field(default_factory=dict)

    def run_function(self, body: Body) -> Any:
        """Execute `body`, and return the value of its `return` statement."""
        with np.errstate(all="ignore"):
            jump = self._run_body(body)
            return None if jump is None or jump.value is None else self._evaluate(jump.value)

    def _make_evaluator(self) -> Evaluator:
        return Evaluator(self.variables, self.buffers, effect=self._evaluate_effect)

    def _evaluate(self, expr: Expr) -> Any:
        return self._make_evaluator()(expr)

    def _evaluate_ints(self, sizes: Sequence[Expr]) -> list[int]:
        return [int(size) for size in map(self._make_evaluator(), sizes)]

    def _run_body(self, body: Body) -> Jump | None:
        for stmt in body:
            if (jump := self._run_statement(stmt)) is not None:
                return jump
        return None

    def _run_statement(self, stmt: Stmt) -> Jump | None:
        match stmt:
            case Store():
                self._run_store(stmt)
            case Bind():
                self.variables[stmt.var] = np.array(self._evaluate(stmt.value))[()]
            case For():
                return self._run_loop(stmt)
            case If():
                return self._run_body(
                    stmt.then if self._evaluate(stmt.condition) else stmt.otherwise
                )
            case Block():
                if stmt.where is None or self._evaluate(stmt.where):
                    for axis in stmt.axes:
                        self.variables[axis.var] = self._evaluate(axis.value)
                    runs_init = stmt.init and self._evaluate(get_init_condition(stmt))
                    return self._run_body(stmt.init + stmt.body if runs_init else stmt.body)
            case While():
                while self._evaluate(stmt.condition):
                    if (jump := self._run_body(stmt.body)) and jump.kind != "continue":
                        return jump if jump.kind == "return" else None
            case Jump():
                return stmt
            case Alloc() | Declare() if stmt.buffer.dtype.lanes > 1:
                raise IRError(f"{stmt.buffer.name!r} must hold scalars, not {stmt.buffer.dtype}.")
            case Alloc():
                self.buffers[stmt.buffer] = self._allocate_buffer(stmt.buffer)
            case Declare(buffer=buffer):
                shape, strides = map(self._evaluate_ints, (buffer.shape, buffer.get_strides()))
                address, memory = int(self._evaluate(stmt.address)), self.machine.memory
                self.buffers[buffer] = memory.declare_array(address, buffer.dtype, shape, strides)
            case Evaluate():
                self._evaluate(stmt.value)
            case Assert():
                if not np.all(self._evaluate(stmt.condition)):
                    raise ArgumentError(stmt.message.format(*self._evaluate_ints(stmt.details)))
            case TileCall():
                self._run_tile_call(stmt)
            case Invoke():
                self._run_invoke(stmt)
        return None

    def _run_store(self, stmt: Store) -> None:
        evaluator, array = self._make_evaluator(), self.buffers.get(stmt.buffer)
        value = evaluator(stmt.value)
        if stmt.mask is None and not value.ndim and array is not None and array.flags.writeable:
            array[evaluator.evaluate_indices(stmt.buffer, stmt.indices)] = value
        else:
            masked = evaluator if stmt.mask is None else evaluator.with_mask(evaluator(stmt.mask))
            masked.write_elements(stmt.buffer, stmt.indices, value)

    def _run_loop(self, stmt: For) -> Jump | None:
        nests = self.machine.nests
        if self.machine.vectorize_nests:
            if stmt not in nests:
                nests[stmt] = PerfectNest.from_loop(stmt)
            if (nest := nests[stmt]) and nest.try_run(self._make_evaluator()):
                return None
        for item in stmt.body:
            if isinstance(item, Alloc):
                self.workers.pop(item.buffer, None)
        start, extent = self._evaluate_ints((stmt.start, stmt.extent))
        for index in range(start, start + extent):
            self.variables[stmt.var] = index
            if (jump := self._run_body(stmt.body)) and jump.kind != "continue":
                return jump if jump.kind == "return" else None
        return None

    def _allocate_buffer(self, buffer: Buffer) -> np.ndarray:
        persistent = {"static": self.machine.statics, "worker": self.workers}.get(buffer.scope, {})
        if buffer not in persistent:
            shape = self._evaluate_ints(buffer.shape)
            strides = self._evaluate_ints(buffer.strides or ())
            count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
            array = allocate_poisoned(
                [count] if strides and all(shape) else shape, buffer.dtype.numpy
            )
            if buffer.scope == "static" or (buffer.scope == "worker" and not shape):
                array[...] = 0
            byte_strides = [stride * array.itemsize for stride in strides]
            if byte_strides:
                array = np.ndarray(shape, array.dtype, array, 0, byte_strides)
            persistent[buffer] = array
        return persistent[buffer]

    def _view_region(self, region: Region) -> np.ndarray:
        array = self._make_evaluator().get_array(region.buffer)
        starts = self._evaluate_ints([r.start for r in region.ranges])
        extents = self._evaluate_ints(region.shape)
        if min(extents, default=1) <= 0:
            return np.empty([max(extent, 0) for extent in extents], array.dtype)
        for point in (starts, [start + extent - 1 for start, extent in zip(starts, extents)]):
            if not all(0 <= index < size for index, size in zip(point, array.shape)):
                raise make_bounds_error(region.buffer, point, array.shape)
        return slice_array(array, starts, extents)

    def _run_tile_call(self, call: TileCall) -> None:
        f = build_formula(call)
        for pair in f.must_match:
            if len(set(sizes := [max(size, 0) for size in self._evaluate_ints(pair)])) > 1:
                raise ArgumentError(get_mismatch_message(call).format(*sizes))
        grid = dict(zip(f.axes, map(range, self._evaluate_ints(f.extents))))
        if not all(grid.values()):
            return
        evaluator = self._make_evaluator().with_grid(grid)
        if f.accumulator is not None and f.reduce_body is not None:
            inner = dict(zip(f.reduce_axes, map(range, self._evaluate_ints(f.reduce_extents))))
            reducer = evaluator.with_grid(grid | inner)
            reduced = reducer.reduce_over(f.reduce_op, f.reduce_body, f.reduce_axes)
            self.variables[f.accumulator] = reduced.reshape(reduced.shape[: len(grid)])
        evaluator.write_elements(f.element.buffer, f.element.indices, evaluator(f.value))
        self.variables.pop(f.accumulator, None)  # type: ignore[arg-type]

    def _run_invoke(self, stmt: Invoke) -> None:
        callee = self.machine.functions.get(stmt.callee)
        if not isinstance(callee, PrimFunc):
            raise IRError(f"There is no tensor function {stmt.callee!r} to call.")
        args: list[Any] = []
        for param, arg in zip(callee.params, stmt.args, strict=True):
            if isinstance(arg, Region) and isinstance(param, Buffer):
                view, axes = self._view_region(arg), arg.get_axes(len(param.shape))
                args.append(view.squeeze(tuple(a for a in range(view.ndim) if a not in axes)))
            else:
                args.append(arg if isinstance(arg, Region) else self._evaluate(arg))
        self.machine.call_function(callee, args)

    def _evaluate_effect(self, evaluator: Evaluator, expr: Prim | Text) -> Any:
        memory, scalar_type = self.machine.memory, expr.dtype.numpy.type
        if isinstance(expr, Text):
            text = np.frombuffer(expr.value.encode() + b"\0", np.uint8)
            return scalar_type(memory.get_address(text))
        op, args = expr.op, expr.args
        if op == "address_of" and isinstance(load := args[0], Load):
            array = evaluator.get_array(load.buffer)
            address = memory.get_address(array, self._evaluate_ints(load.indices))
            return scalar_type(address % 2**64)
        if op in ("prefetch", "thread_count"):
            return scalar_type(op == "thread_count")
        if op == "context":
            return scalar_type(memory.get_address(memory.context))
        if op.startswith("atomic_"):
            dtype = args[-1].dtype if args[1:] else expr.dtype
            element = memory.declare_array(int(evaluator(args[0])), dtype, (), ())
            old = element[()]
            if op != "atomic_load":
                element[()] = old + evaluator(args[1]) if op == "atomic_add" else evaluator(args[1])
            return old
        if op in ("call_extern", "call_pointer") and not evaluator.grid:
            callee = args[0].value if isinstance(args[0], Text) else int(evaluator(args[0]))
            return memory.call_extern(callee, expr.dtype, [evaluator(arg) for arg in args[1:]])
        raise IRError(f"The interpreter cannot run {op}, which is specific to a target.")
