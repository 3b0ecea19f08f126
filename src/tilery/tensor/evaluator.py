"""Vectorized evaluation of expressions with NumPy, over whole index ranges."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilery.arith import Analyzer
from tilery.base import ArgumentError, IRError
from tilery.ir import Const, Expr, Prim, Text, Var, const, expand_size_call, find, walk
from tilery.ir.expr import TYPED_BY_OPERANDS
from tilery.tensor.buffer import Buffer, Load
from tilery.tensor.compute import get_identity
from tilery.tensor.numpy_ops import apply_op, cast_values, get_ufunc

#: The target size of an intermediate array.
MAX_CHUNK_ELEMENTS = 1 << 22
#: Longer dot products accumulate in float64.
_MAX_FLOAT32_DOT_LENGTH = 4096
#: An affine index: its value at the grid's origin, and its stride along each grid axis.
type Affine = tuple[int, tuple[int, ...]]
type Grid = Mapping[Var, range]


class Evaluator:
    """Evaluates expressions at all the points of a `grid`, which has an axis for each variable.

    A value is an array that broadcasts to the grid. A vector has its lanes on one more axis, the
    first. `effect` is called for operations that need a running program, such as "address_of".
    """

    def __init__(
        self,
        variables: Mapping[Var, Any],
        buffers: Mapping[Buffer, np.ndarray],
        grid: Grid | None = None,
        effect: Callable[[Evaluator, Prim | Text], Any] | None = None,
    ) -> None:
        self.variables, self.buffers, self.effect = variables, buffers, effect
        self.grid = dict(grid or {})
        self.rank = len(self.grid)
        #: The mask of active points. Elsewhere values are undefined, and no check fails.
        self.active: Any = True
        self._values: dict[Expr, Any] = {}
        self._size_calls: dict[Hashable, Expr] = {}

    def __call__(self, expr: Expr) -> Any:
        value = self._values.get(expr)
        if value is None:
            value = self._values[expr] = self._evaluate_node(expr)
        return value

    def with_grid(self, grid: Grid) -> Evaluator:
        return Evaluator(self.variables, self.buffers, grid, self.effect)

    def with_mask(self, condition: Any) -> Self:
        """Return an evaluator that is active only where `condition` holds."""
        inner = copy.copy(self)
        inner.active, inner._values = self.active & condition, dict(self._values)
        return inner

    def _evaluate_node(self, expr: Expr) -> Any:
        if isinstance(expr, Const):
            return expr.dtype.numpy.type(expr.value)
        if isinstance(expr, Var):
            if (span := self.grid.get(expr)) is not None:
                shape = [len(span) if var is expr else 1 for var in self.grid]
                return np.arange(span.start, span.stop, dtype=expr.dtype.numpy).reshape(shape)
            if expr not in self.variables:
                raise IRError(f"The variable {expr.name!r} has no value here.")
            return np.asarray(self.variables[expr], expr.dtype.numpy)[()]
        if isinstance(expr, Load):
            return self._evaluate_load(expr)
        assert isinstance(expr, Prim | Text)
        if isinstance(expr, Prim) and (value := self._evaluate_pure(expr)) is not None:
            return value
        if self.effect is None:
            raise IRError(f"{getattr(expr, 'op', 'A string')} has no value outside a program.")
        return self.effect(self, expr)

    def _evaluate_pure(self, expr: Prim) -> Any:
        op, args = expr.op, expr.args
        if op == "select":
            return np.where(*map(self, args))
        if op == "if_then_else":
            condition = self(args[0])
            if condition.all() or not condition.any():
                return self(args[1 if condition.all() else 2])
            then, otherwise = self.with_mask(condition), self.with_mask(~condition)
            return np.where(condition, then(args[1]), otherwise(args[2]))
        if op in TYPED_BY_OPERANDS:
            return apply_op(op, [self(arg) for arg in args], args[0].dtype, expr.dtype)
        if op == "cast":
            return cast_values(self(args[0]), args[0].dtype, expr.dtype)
        if op == "call_size":
            return self(expand_size_call(expr, self._size_calls, self._cache_value))
        if op == "checked":
            failed = ~self(args[1]) & self.active
            if failed.any():
                message = args[2].value if isinstance(args[2], Text) else ""
                details = _get_first_failure(failed, [*map(self, args[3:])])
                raise ArgumentError(message.format(*details))
            return self(args[0])
        if op == "broadcast":
            return self._with_lanes(self(args[0]), expr.dtype.lanes)
        if op == "ramp":
            lanes = np.arange(expr.dtype.lanes).reshape(-1, *[1] * self.rank)
            return self(args[0]) + self(args[1]) * lanes.astype(expr.dtype.numpy)
        is_cross_lane = op in ("reinterpret", "shuffle", "vector_reduce")
        return self._evaluate_cross_lane(expr) if is_cross_lane else None

    def _cache_value(self, expr: Expr) -> Expr:
        """Cache the value of `expr`, so that evaluating its users does not recurse into it."""
        self(expr)
        return expr

    def _with_lanes(self, value: Any, lanes: int) -> Any:
        return expand_to(value, (lanes, *[1] * self.rank))

    def _evaluate_cross_lane(self, expr: Prim) -> Any:
        inner = self
        if np.ndim(self.active) > self.rank:
            inner = self.with_mask(True)
            inner.active = self.active.any(axis=0)

        def get_lanes(arg: Expr) -> Any:
            return self._with_lanes(inner(arg), arg.dtype.lanes)

        first = expr.args[0]
        if isinstance(first, Text):
            dtype = (expr.dtype.compute_dtype if expr.dtype.is_narrow else expr.dtype).numpy
            total = get_ufunc(first.value).reduce(get_lanes(expr.args[1]), 0, dtype=dtype)
            return total.astype(expr.dtype.numpy)
        if expr.op == "shuffle":
            concatenated = np.broadcast_arrays(*get_lanes(first), *get_lanes(expr.args[1]))
            value = np.stack([concatenated[self(lane)] for lane in expr.args[2:]])
        else:
            lanes_last = np.ascontiguousarray(np.moveaxis(get_lanes(first), 0, -1))
            value = np.moveaxis(lanes_last.view(expr.dtype.numpy), -1, 0)
        return value if expr.dtype.lanes > 1 else value[0]

    def get_array(self, buffer: Buffer) -> np.ndarray:
        if buffer not in self.buffers:
            raise IRError(f"The buffer {buffer.name!r} is not bound to an array.")
        return self.buffers[buffer]

    def _evaluate_load(self, load: Load) -> Any:
        if self.grid and load.mask is None and (view := self.get_view(load)) is not None:
            return view
        array, mask = self.get_array(load.buffer), None if load.mask is None else self(load.mask)
        masked = self if mask is None else self.with_mask(mask)
        indices = masked.evaluate_indices(load.buffer, load.indices)
        zero = array.dtype.type(0)
        value = array[indices] if array.size else zero
        return value if mask is None else np.where(mask, value, zero)

    def evaluate_indices(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Any, ...]:
        """Evaluate `indices`, check bounds at the active points, and zero any other outliers."""
        shape, values, safe = self.get_array(buffer).shape, [self(index) for index in indices], []
        for value, size in zip(values, shape, strict=True):
            outside = (value < 0) | (value >= size)
            if outside.any() if outside.ndim else outside:
                if (failed := outside & self.active).any():
                    raise make_bounds_error(buffer, _get_first_failure(failed, values), shape)
                value = np.where(outside, 0, value)
            safe.append(value)
        return tuple(safe)

    def write_elements(self, buffer: Buffer, indices: Sequence[Expr], value: Any) -> None:
        """Store `value` at the active points."""
        array = self.get_array(buffer)
        if not array.flags.writeable:
            raise ArgumentError(f"{buffer.name!r} is written to, but is read-only.")
        if np.all(self.active):
            view = self.get_view(Load(buffer, tuple(indices))) if self.grid else None
            if view is not None and np.broadcast_shapes(view.shape, value.shape) == view.shape:
                view[...] = value
                return
        checked = self.evaluate_indices(buffer, indices)
        mask, value, *axes = np.broadcast_arrays(self.active, value, *checked)
        if mask.any():
            array[tuple(axis[mask] for axis in axes)] = value[mask] if axes else value[mask][-1]

    def get_view(self, load: Load) -> np.ndarray | None:
        """Return the elements that `load` reads as a view, if they are strided and in bounds."""
        array = self.get_array(load.buffer)
        forms = [form for index in load.indices if (form := self._match_affine(index))]
        if len(forms) < array.ndim:
            return self._get_reshaped_view(array, load.indices)
        for (base, coeffs), size in zip(forms, array.shape):
            spans = [coeff * (len(span) - 1) for coeff, span in zip(coeffs, self.grid.values())]
            low, high = sum(min(r, 0) for r in spans), sum(max(r, 0) for r in spans)
            if base + low < 0 or base + high >= size:
                return None
        strides = [
            sum(coeffs[axis] * stride for (_, coeffs), stride in zip(forms, array.strides))
            for axis in range(self.rank)
        ]
        return self._make_strided_view(array, [base for base, _ in forms], strides)

    def _get_reshaped_view(self, array: np.ndarray, indices: Sequence[Expr]) -> np.ndarray | None:
        """Return a view if the flat offset of `indices` is affine despite their divisions."""
        if not array.size or not all(map(is_plain_index, indices)):
            return None
        analyzer = self.make_analyzer(indices)
        offset = const(0)
        for index, size, stride in zip(indices, array.shape, array.strides):
            low, high = analyzer.bounds(index)
            if low < 0 or high >= size:
                return None
            offset += index.astype("int64") * stride
        if (form := self._match_affine(analyzer.simplify(offset))) is None:
            return None
        origin = self.with_grid({var: span[:1] for var, span in self.grid.items()})
        return self._make_strided_view(array, [origin(index).item() for index in indices], form[1])

    def _make_strided_view(
        self, array: np.ndarray, origin: list[int], strides: Sequence[int]
    ) -> np.ndarray:
        shape = [len(span) if stride else 1 for span, stride in zip(self.grid.values(), strides)]
        start = slice_array(array, origin, [1] * len(origin))
        return as_strided(start.view(f"u{array.itemsize}"), shape, strides).view(array.dtype)

    def make_analyzer(self, root: object) -> Analyzer:
        """Return an analyzer that knows the grid's ranges and the integer variables of `root`."""
        analyzer = Analyzer()
        for var, span in self.grid.items():
            analyzer.bind_range(var, len(span), span.start)
            if len(span) == 1:
                analyzer.define(var, span.start)
        for var in find(root, Var):
            if var not in self.grid and var.dtype.is_integer and var in self.variables:
                if np.ndim(self.variables[var]) == 0:
                    analyzer.define(var, int(self.variables[var]))
        return analyzer

    def _match_affine(self, index: Expr) -> Affine | None:
        if isinstance(index, Var) and index in self.grid:
            return self.grid[index].start, tuple(int(var is index) for var in self.grid)
        if isinstance(index, Prim) and index.dtype.kind == "int" and index.dtype.bits >= 32:
            if index.op == "cast" and index.args[0].dtype == "int32":
                return self._match_affine(index.args[0])
            if index.op in ("add", "sub", "mul"):
                a, b = self._match_affine(index.args[0]), self._match_affine(index.args[1])
                if a is None or b is None or (index.op == "mul" and any(a[1]) and any(b[1])):
                    return None
                if index.op == "mul":
                    return a[0] * b[0], tuple(x * b[0] + y * a[0] for x, y in zip(a[1], b[1]))
                sign = 1 if index.op == "add" else -1
                return a[0] + sign * b[0], tuple(x + sign * y for x, y in zip(a[1], b[1]))
        if any(len(self.grid[var]) > 1 for var in find(index, Var) if var in self.grid):
            return None
        value = self(index)
        return (int(value.item()), (0,) * self.rank) if value.size == 1 else None

    def reduce_over(self, reduce_op: str, body: Expr, axes: Sequence[Var]) -> np.ndarray:
        """Reduce `body` over the grid `axes`, which remain in the result with length 1."""
        if not all(self.grid.values()):
            shape = tuple(0 if not self.grid[var] and var not in axes else 1 for var in self.grid)
            return np.full(shape, self(get_identity(reduce_op, body.dtype)))
        if body.dtype.is_narrow:
            wide = self.reduce_over(reduce_op, body.astype(body.dtype.compute_dtype), axes)
            return wide.astype(body.dtype.numpy)
        is_sum = reduce_op == "add" and body.dtype.kind != "bool"
        factors = _split_factors(body) if is_sum else [body]
        lengths = {var: len(span) for var, span in self.grid.items()}
        used_vars = [[v for v in find(operand, Var) if v in lengths] for operand in factors]
        largest = max(used_vars, key=lambda used: math.prod(lengths[var] for var in used))
        if math.prod(lengths[var] for var in largest) > MAX_CHUNK_ELEMENTS:
            var = max(largest, key=lambda v: (lengths[v] > 1, v not in axes, lengths[v]))
            return self._reduce_halves(reduce_op, body, axes, var)
        sizes = list(lengths.values())
        reduced = tuple(axis for axis, var in enumerate(self.grid) if var in axes)
        values = [expand_to(self(operand), [1] * self.rank) for operand in factors]
        shape = np.broadcast_shapes(*(value.shape for value in values))
        unused = [sizes[a] if a in reduced and shape[a] == 1 else 1 for a in range(self.rank)]
        values[0] = expand_to(values[0], unused)
        if len(values) == 1:
            acc_dtype = np.float64 if body.dtype.is_float and is_sum else values[0].dtype
            result: np.ndarray = get_ufunc(reduce_op).reduce(
                values[0], reduced, acc_dtype, keepdims=True
            )
            return result
        operands: list[Any] = []
        is_long = math.prod(sizes[axis] for axis in reduced) > _MAX_FLOAT32_DOT_LENGTH
        dtype = np.float64 if is_long or body.dtype.bits == 64 else np.float32
        for value in values:
            labels = [axis for axis, size in enumerate(value.shape) if size != 1]
            operand = value.astype(dtype, copy=False) if body.dtype.is_float else value
            operands += [operand.squeeze(), labels]
        out_axes = [axis for axis in range(self.rank) if axis not in reduced and shape[axis] != 1]
        result = np.asarray(np.einsum(*operands, out_axes, optimize=True))
        return result.reshape([sizes[axis] if axis in out_axes else 1 for axis in range(self.rank)])

    def _reduce_halves(
        self, reduce_op: str, body: Expr, axes: Sequence[Var], var: Var
    ) -> np.ndarray:
        """Reduce each half of the range of `var` separately, to limit temporary memory."""
        span, axis = self.grid[var], list(self.grid).index(var)
        halves = span[: len(span) // 2], span[len(span) // 2 :]
        evaluators = [self.with_grid(self.grid | {var: half}) for half in halves]
        partials = [evaluator.reduce_over(reduce_op, body, axes) for evaluator in evaluators]
        if var in axes:
            return np.asarray(get_ufunc(reduce_op)(*partials))
        shape = np.broadcast_shapes(*(partial.take([0], axis).shape for partial in partials))
        shapes = [(*shape[:axis], len(half), *shape[axis + 1 :]) for half in halves]
        return np.concatenate(list(map(np.broadcast_to, partials, shapes)), axis)


def expand_to(value: Any, shape: Sequence[int]) -> np.ndarray:
    """Broadcast `value` to the common shape of itself and `shape`."""
    return np.broadcast_to(value, np.broadcast_shapes(value.shape, tuple(shape)))


def slice_array(array: np.ndarray, starts: Sequence[int], extents: Sequence[int]) -> np.ndarray:
    """Return a view of `array`, also at rank 0."""
    key: Any = (*(slice(start, start + extent) for start, extent in zip(starts, extents)), ...)
    view: np.ndarray = array[key]
    return view


def make_bounds_error(
    buffer: Buffer, indices: Sequence[int], shape: Sequence[int]
) -> ArgumentError:
    return ArgumentError(
        f"The index {list(indices)} is out of bounds for {buffer.name!r}, of shape {tuple(shape)}."
    )


def _get_first_failure(failed: Any, values: list[Any]) -> list[int]:
    failed, *values = np.broadcast_arrays(failed, *values)
    index = np.unravel_index(failed.argmax(), failed.shape)
    return [int(value[index]) for value in values]


def is_plain_index(index: Expr) -> bool:
    """Return whether the analyzer can evaluate `index`: it has no loads, checks or vectors."""
    return all(isinstance(x, Var | Const | Prim) and x.dtype.lanes == 1 for x in walk(index))


def _split_factors(expr: Expr) -> list[Expr]:
    """Split `expr` into at most four factors, since einsum's order search is slow for more."""
    factors = [expr]
    while len(factors) < 4:
        multiply = next((f for f in factors if isinstance(f, Prim) and f.op == "mul"), None)
        if multiply is None:
            break
        factors.remove(multiply)
        factors += multiply.args
    return factors
