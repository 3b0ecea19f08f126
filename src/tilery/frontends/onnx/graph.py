"""The graph builder that ONNX converters receive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilery.arith import is_same_size, simplify_size
from tilery.base import FLOAT32, FLOAT64, INT64, DType, TileryError
from tilery.frontends.common import count_elements, get_dtype, get_rank, get_shape, is_tensor
from tilery.frontends.onnx.errors import NeedsInputs, OnnxError
from tilery.frontends.onnx.folding import MAX_SIZE_COUNT, fold_sizes, get_static_shape
from tilery.graph import (
    Binding,
    Builder,
    Call,
    Constant,
    Loop,
    Operand,
    TensorType,
    TupleValue,
    Value,
    collect_used_values,
    constant,
    find_operator,
    flatten_type,
    get_tensor_type,
    infer_type,
)
from tilery.graph.builder import infer_loop_type
from tilery.graph.interpreter import evaluate_call, interpret
from tilery.ir import Const, Expr, ExprLike, Var, as_expr, find, reinterpret, walk
from tilery.passes.folding import is_random
from tilery.passes.integer_ops import is_weight_dequantization

#: Constants of up to this many elements are folded on import, and larger ones by graph passes.
_MAX_FOLDED_ELEMENTS = 1024
#: Operators that only move elements, so their operands' known elements need no run-time read.
_DATA_MOVEMENT_OPS = ("concat", "expand_dims", "squeeze", "reshape")
#: Operators whose float16 result easily overflows, as the square in a decomposed norm does.
_OVERFLOWING_OPS = frozenset({"power", "square", "multiply", "exp", "sum", "prod"})
#: Operators that read such a result before it is rounded, and leave their own unrounded too.
_UNROUNDED_CONSUMERS = _OVERFLOWING_OPS | {
    *("add", "subtract", "divide", "negative", "abs", "maximum", "minimum", "clip", "nn.relu"),
    *("sqrt", "reciprocal", "log", "log1p", "tanh", "mean", "max", "min"),
    *("reshape", "expand_dims", "squeeze"),
}


class Graph:
    """Builds the graph IR of one model, and tracks the known elements of shape tensors."""

    #: The current node's opset, its output names, and a function that imports a subgraph.
    opset: int
    outputs: Sequence[str] = ()
    import_subgraph: Callable[..., list[Any]]

    def __init__(self, params: Sequence[Value]) -> None:
        self.builder = Builder()
        self._params = params
        self._elements: dict[Value, np.ndarray] = {}
        self._runtime_elements: dict[Value, np.ndarray] = {}
        #: The binding that defines each size variable which is not an input's.
        self._origins: dict[Var, Value] = {}
        #: The float32 value that each float16 result of `cast_result` was rounded from.
        self._unrounded: dict[Value, Operand] = {}
        #: The `QuantizedWeight` constant for a dequantized matrix, by the matrix and its K axis.
        self.quantized_weights: dict[tuple[Operand, int], Constant] = {}

    def call(self, op: str, *args: Operand | Sequence[Operand] | None, **attrs: Any) -> Operand:
        """Call an operator that has one result."""
        tensors = [x for x in args if isinstance(x, Value | Constant) and get_dtype(x) == "float16"]
        if op in _UNROUNDED_CONSUMERS and tensors and len(tensors) == len(args):
            if op in _OVERFLOWING_OPS or self._unrounded.keys() & collect_used_values(args):
                widened = [self.cast_operand(x, FLOAT32) for x in tensors]
                return self.cast_result(self.call(op, *widened, **attrs), "float16")
        return self.call_tuple(op, *args, **attrs)[0]

    def cast_operand(self, x: Operand, to: str) -> Operand:
        """Cast `x` for arithmetic, from the value that `cast_result` rounded it from, if any."""
        return self.cast(self._unrounded.get(x, x) if isinstance(x, Value) else x, to)

    def cast_result(self, result: Operand, to: str) -> Operand:
        """Cast `result`. A chain of float16 arithmetic stays unrounded, as in ONNX Runtime."""
        rounded = self.cast(result, to)
        if to == "float16" and isinstance(rounded, Value) and rounded is not result:
            self._unrounded[rounded] = result
        return rounded

    def call_tuple(
        self, op: str, *args: Operand | Sequence[Operand] | None, **attrs: Any
    ) -> tuple[Operand, ...]:
        """Call an operator, and return all of its results."""
        operands = [TupleValue(tuple(a)) if isinstance(a, Sequence) else a for a in args]
        call = find_operator(op).create_call(*operands, **attrs)
        result_type = infer_type(call)
        types = [t for t in flatten_type(result_type) if isinstance(t, TensorType)]
        if folded := self._fold_call(call, types):
            return folded
        name = self.outputs[0] if self.outputs and isinstance(self.outputs[0], str) else "lv"
        return tuple(self.builder.unpack_tuple(self.builder.emit(call, result_type, name or "lv")))

    def _fold_call(self, call: Call, types: list[TensorType]) -> tuple[Operand, ...] | None:
        values = collect_used_values(call.args)
        if any(value not in self._elements for value in values) or is_random(call):
            return None
        if not values and not find(call.attrs, Var):
            is_small = all(c.data.size <= _MAX_FOLDED_ELEMENTS for c in find(call.args, Constant))
            if is_weight_dequantization(call):
                return None
            if not is_small or None in [get_static_shape(t, _MAX_FOLDED_ELEMENTS) for t in types]:
                return None
            try:
                arrays = evaluate_call(call)
            except TileryError:  # The call may be in a branch that is never taken.
                return None
            return tuple(map(constant, arrays if isinstance(arrays, tuple) else [arrays]))
        shapes = [s for t in types if (s := get_static_shape(t, MAX_SIZE_COUNT)) is not None]
        results = fold_sizes(call, self._get_known_elements) if len(shapes) == len(types) else None
        if results is None:
            return None
        return tuple(map(self.from_sizes, results, shapes, [t.dtype for t in types]))

    def _get_known_elements(self, operand: Operand) -> np.ndarray:
        assert isinstance(operand, Constant | Value)
        return operand.array if isinstance(operand, Constant) else self._elements[operand]

    def is_known(self, operand: Operand) -> bool:
        """Return whether the elements of `operand` are constants or size expressions."""
        return isinstance(operand, Constant) or operand in self._elements

    def from_sizes(
        self, sizes: Sequence[ExprLike], shape: Sequence[int] | None = None, dtype: DType = INT64
    ) -> Operand:
        """Return a tensor of `sizes`, constants or expressions, flat unless it has a `shape`."""
        shape = (len(sizes),) if shape is None else shape
        items = [as_expr(size, dtype).astype(dtype) for size in sizes]
        constants = [item.value for item in items if isinstance(item, Const)]
        if len(constants) == len(items):
            return Constant(np.array(constants, dtype.numpy).reshape(shape))
        value = self.builder.call("sizes_to_tensor", sizes=items, shape=tuple(shape), dtype=dtype)
        self._elements[value] = np.array(items, object).reshape(shape)
        return value

    def make_scalar(self, number: float, like: Operand) -> Constant:
        return constant(number, get_dtype(like))

    def cast(self, x: Operand, to: str) -> Operand:
        return x if get_dtype(x) == to else self.call("astype", x, dtype=str(to))

    def reshape(self, x: Operand, *sizes: ExprLike) -> Operand:
        return self.call("reshape", x, shape=sizes)

    def permute(self, x: Operand, *axes: int) -> Operand:
        return self.call("permute_dims", x, axes=axes)

    def split_in_half(self, x: Operand, axis: int) -> tuple[Operand, ...]:
        return self.call_tuple("split", x, indices_or_sections=2, axis=axis)

    def emit_branch(
        self, condition: Operand, then: Callable[[], list[Any]], otherwise: Callable[[], list[Any]]
    ) -> tuple[Operand, ...]:
        """Emit a run-time branch whose arms `then` and `otherwise` build."""
        arms = (partial(self._build_body, build) for build in (then, otherwise))
        return self._unpack_results(self.builder.emit_branch(condition, *arms))

    def emit_loop(
        self, initial: Sequence[Operand], build_body: Callable[..., list[Any]]
    ) -> tuple[Operand, ...]:
        """Emit a `Loop` and return its results. `build_body` returns the next state and the scan
        outputs.

        Each size of the state is assumed to be loop-invariant until the body shows otherwise.
        """
        types = list(map(get_tensor_type, initial))
        varying: set[Expr] = set()
        while True:
            params = tuple(Value("state", state_type) for state_type in types)
            body = self.builder.build_nested(
                partial(self._build_body, partial(build_body, *params))
            )
            assert isinstance(body.result, TupleValue)
            count = len(varying)
            for index, updated in enumerate(body.result.fields[: len(params)]):
                sizes = list(types[index].shape)
                if get_rank(updated) != len(sizes) or get_dtype(updated) != types[index].dtype:
                    raise OnnxError(f"Loop-carried value {index} must keep its rank and dtype.")
                for axis, size in enumerate(get_shape(updated)):
                    if sizes[axis] not in varying and not is_same_size(size, sizes[axis]):
                        sizes[axis] = Var("size")
                        varying.add(sizes[axis])
                types[index] = TensorType(tuple(sizes), types[index].dtype)
            if len(varying) == count:
                break
        values = {binding.value for binding in body.iterate_bindings()}
        inner = {var for var, origin in self._origins.items() if origin in values} | varying
        if inner & set(find(body.result.type.fields[len(params) :], Var)):
            raise OnnxError("A loop's scan outputs must have the same shape in every iteration.")
        loop = Loop(tuple(initial), params, body)
        return self._unpack_results(self.builder.emit(loop, infer_loop_type(loop)))

    def _build_body(self, build: Callable[[], list[Any]]) -> Operand:
        outer = dict(self._runtime_elements)
        try:
            results = build()
        finally:
            self._runtime_elements = outer
        if not all(is_tensor(x) for x in results):
            raise OnnxError("A run-time branch or loop can only return tensors.")
        return TupleValue(tuple(results))

    def _unpack_results(self, result: Value) -> tuple[Operand, ...]:
        for var in set(find(result.type, Var)).difference(self._origins, find(self._params, Var)):
            self._origins[var] = result
        return tuple(self.builder.unpack_tuple(result))

    def get_sizes(self, operand: Operand) -> list[Expr]:
        """Return the flat elements of a small tensor, none of which may be negative."""
        return list(map(as_expr, self.get_elements(operand, signed=False)))

    def get_elements(self, operand: Operand, signed: bool = True) -> list[Any]:
        """Return the flat elements of a small tensor, as constants or else as expressions."""
        flat = self._get_element_array(operand, signed).reshape(-1).tolist()
        return [item.value if isinstance(item, Const) else item for item in flat]

    def get_scalar(self, operand: Operand) -> Any:
        elements = self.get_elements(operand)
        if len(elements) != 1:
            raise OnnxError(f"Expected one element, but got {len(elements)}.")
        return elements[0]

    def _get_element_array(self, operand: Operand, signed: bool) -> np.ndarray:
        if self.is_known(operand):
            return self._get_known_elements(operand)
        assert isinstance(operand, Value)
        if operand in self._runtime_elements:
            return self._runtime_elements[operand]
        extents = [self.get_static_size(n, "The length of a list") for n in get_shape(operand)]
        if np.prod(extents, dtype=float) > _MAX_FOLDED_ELEMENTS:
            raise OnnxError(f"A list of sizes ({extents}) exceeds {_MAX_FOLDED_ELEMENTS} elements.")
        producer = self.builder.get_producer(operand, *_DATA_MOVEMENT_OPS)
        folded = producer and fold_sizes(producer, lambda x: self._get_element_array(x, signed))
        flat = folded[0] if folded else self._read_at_run_time(operand, signed)
        return self._runtime_elements.setdefault(operand, np.array(flat, object).reshape(extents))

    def _read_at_run_time(self, operand: Operand, signed: bool) -> list[Expr]:
        """Read the elements into size variables. A float or a signed integer needs two."""
        dtype = get_dtype(operand)
        if not signed and dtype.is_integer:
            return list(self.read_sizes(operand))
        words = self.read_sizes(self.call("to_size_pairs", operand))
        pairs = list(zip(words[::2], words[1::2]))
        if dtype.is_float:
            return [reinterpret(high << 32 | low, FLOAT64).astype(dtype) for high, low in pairs]
        return [positive - negative for positive, negative in pairs]

    def read_sizes(self, operand: Operand) -> tuple[Expr, ...]:
        """Return the elements of an integer tensor as new size variables."""
        if isinstance(operand, Constant):
            return tuple(self.get_sizes(operand))
        sizes = self.builder.read_sizes(operand)
        self._origins |= dict.fromkeys(find(sizes, Var), self.builder.bindings[-1].value)
        return sizes

    def bind_sizes(self, sizes: Sequence[ExprLike]) -> list[Expr]:
        """Return `sizes`, with a new variable for each that is not a plain product of sizes."""

        def is_monomial(size: Expr) -> bool:
            return all(getattr(item, "op", "mul") == "mul" for item in walk(size))

        simplified = list(map(simplify_size, sizes))
        compound = [size for size in simplified if not is_monomial(size)]
        variables = iter(self.read_sizes(self.from_sizes(compound)))
        return [size if is_monomial(size) else next(variables) for size in simplified]

    def evaluate_static(self, operand: Operand, subject: str) -> np.ndarray:
        """Return the compile-time value of `operand`. `subject` names it in errors."""
        if isinstance(operand, Constant):
            return operand.array

        def is_random_value(value: Value) -> bool:
            return (call := self.builder.get_producer(value)) is not None and is_random(call)

        upstream, values, shapes = self._collect_dependencies(operand)
        if any(get_rank(x) > 1 or (count_elements(x) or 0) > MAX_SIZE_COUNT for x in values):
            names = ", ".join(repr(x.name) for x in values)
            raise OnnxError(f"{subject} must be static, but depends on data in {names}.")
        if values or shapes:
            raise NeedsInputs(subject, [x.name for x in values], [x.name for x in shapes])
        if any(x not in self.builder.operations or is_random_value(x) for x in upstream):
            raise OnnxError(f"{subject} must be static, but is random or loop-carried.")
        builder = Builder()
        operations = self.builder.operations.items()
        builder.bindings = [Binding(value, op) for value, op in operations if value in upstream]
        return np.asarray(interpret(builder.function([], operand))())

    def get_static_ints(self, operand: Operand, subject: str) -> list[int]:
        if not get_dtype(operand).is_integer:
            raise OnnxError(f"{subject} must hold integers, not {get_dtype(operand)}.")
        return list(self.evaluate_static(operand, subject).reshape(-1).tolist())

    def get_static_size(self, size: ExprLike, subject: str) -> int:
        return int(self.evaluate_static(self.from_sizes([simplify_size(size)], ()), subject))

    def _collect_dependencies(
        self, operand: Operand
    ) -> tuple[set[Value], list[Value], list[Value]]:
        """Return the values upstream of `operand`, and the inputs whose data or shapes it uses."""
        seen: set[Value] = set()
        sizes: set[Var] = set()
        pending = collect_used_values(operand)
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                operation = self.builder.operations.get(value)
                used = find(operation.attrs if isinstance(operation, Call) else operation, Var)
                sizes.update(used)
                pending += collect_used_values(
                    (operation, *(self._origins.get(var) for var in used))
                )
        values = [x for x in self._params if x in seen]
        shapes = [x for x in self._params if x not in seen and sizes & set(find(x.type, Var))]
        return seen, values, shapes
