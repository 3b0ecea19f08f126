"""Converting an FX graph of ATen operators."""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from tilery.arith import is_same_shape, simplify_size
from tilery.base import FLOAT32, FLOAT64, INT32, INT64, DType, IRError, TileryError
from tilery.base.narrow_floats import NARROW_FLOATS
from tilery.frontends.common import get_dtype, get_rank, get_shape, is_tensor
from tilery.frontends.torch.aliasing import mutates_unaliased_tensor
from tilery.frontends.torch.registry import Context, find_converter, is_mutation
from tilery.frontends.torch.sizes import SymbolTable, apply_python_operator, to_sympy
from tilery.graph import Builder, Constant, Operand, TupleValue, Value, constant, parameter
from tilery.ir import (
    Expr,
    ExprLike,
    IRModule,
    Var,
    apply,
    escape_braces,
    get_constant_int,
    reinterpret,
)
from tilery.ops.common import check

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
TRACED_TYPES = (torch.Tensor, *SYMBOLIC_TYPES)
#: Options that affect only how a result is stored, and not its value.
_STORAGE_OPTIONS = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
#: The value of a node that could not be converted, and of the nodes that depend on it.
_MISSING = object()
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_get_signature = functools.cache(inspect.signature)


class UnsupportedError(IRError):
    """Some nodes of a graph cannot be compiled. `reasons` has all of them."""

    def __init__(self, reasons: dict[Node, str], detail: str = "") -> None:
        summary = f"Cannot compile these parts of the PyTorch program:{format_reasons(reasons)}"
        super().__init__(f"{summary}\n{detail}" if detail else summary)
        self.reasons = reasons


def format_reasons(reasons: dict[Node, str]) -> str:
    """Return an indented line for the first node of each operator and reason."""
    first: dict[tuple[Any, str], Node] = {}
    for node, reason in reasons.items():
        first.setdefault((node.target, reason), node)
    return "".join(f"\n  {describe_node(node)}: {reason}" for (_, reason), node in first.items())


def describe_node(node: Node) -> str:
    """Return the operator of `node`, and its source location in the model."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    user_frames = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    location = ":".join(user_frames[-1]) if user_frames else f"node {node.name!r}"
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return f"{node.target if is_op else getattr(node.target, '__name__', node.target)} ({location})"


def _get_source_name(node: Node) -> str:
    """Return the name of `node`, after the path of the module that ran it."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    return "/".join([*paths[-1:], node.name])


def get_span_size(tensor: torch.Tensor) -> int:
    """Return the number of bytes from the first element of `tensor` to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a read-only view. Unlike `numpy()`, this does not mark `tensor` as writable."""
    if type(tensor.detach()) is not torch.Tensor or tensor.is_meta:
        raise IRError(f"A {type(tensor).__name__} on {tensor.device} has no plain data.")
    dtype, tensor = _get_supported_dtype(tensor).numpy, tensor.detach().cpu().resolve_neg()
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    memory = (ctypes.c_char * get_span_size(tensor)).from_address(tensor.const_data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return np.ndarray(tensor.shape, dtype, memoryview(memory).toreadonly(), strides=strides)


class Importer:
    """Builds one graph function: call `add_parameters`, `convert_graph`, then `build_module`."""

    def __init__(self) -> None:
        self.builder, self.sizes = Builder(), SymbolTable()
        self.params: list[Value] = []
        #: Tensor functions that converters call.
        self.kernels: dict[str, Any] = {}
        self.failures: dict[Node, str] = {}
        #: The run-time assertions of the current body, each with its message.
        self.conditions: list[tuple[Expr | Operand, str]] = []
        #: The nodes whose values are Python floats that depend on the elements of a tensor.
        self.data_floats: set[Node] = set()

    def add_parameters(self, examples: dict[str, Any]) -> list[Any]:
        """Add a parameter for each tensor in `examples`, and one of rank 0 for each SymInt."""
        tensors = {name: x for name, x in examples.items() if isinstance(x, torch.Tensor)}
        sizes = {
            (name, axis): to_sympy(size)
            for name, tensor in tensors.items()
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        }
        for (name, axis), term in sizes.items():
            if term.is_Symbol:
                self.sizes.bindings.setdefault(term, Var(f"{name}_{axis}"))
        # A size such as 2·s, where no input has s itself, gets a variable that determines s.
        derived = {
            key: Var("{}_{}".format(*key)) for key, t in sizes.items() if self.sizes.find_unbound(t)
        }
        values: dict[str, Any] = {}
        for name, example in examples.items():
            try:
                if name in tensors:
                    shape = [
                        derived[name, axis] if (name, axis) in derived else self.sizes[size]
                        for axis, size in enumerate(example.shape)
                    ]
                    values[name] = parameter(name, shape, _get_supported_dtype(example))
                elif isinstance(example, torch.SymInt):
                    values[name] = parameter(name, (), INT64)
                else:
                    raise IRError(f"Expected a tensor or an integer, not {example!r}.")
            except TileryError as error:
                raise IRError(f"Input {name!r}: {error}") from None
        self.params += values.values()
        for name in examples:
            if name not in tensors:
                values[name] = self.read_integer(values[name], to_sympy(examples[name]), repr(name))
        for key, var in derived.items():
            self.sizes.bind_symbol(sizes[key], var)
        for (name, axis), var in derived.items():
            message = f"Axis {axis} of input {name!r} must have a size of {sizes[name, axis]}."
            self.add_assertion(self.sizes.convert_term(sizes[name, axis]).equal(var), message)
            # Checked here too, so that this error precedes any that the wrong size causes.
            values[name] = self._emit_checks(values[name], self.conditions)
        return [
            self.match_example(values[n], x) if n in tensors else values[n]
            for n, x in examples.items()
        ]

    def read_integer(self, x: Operand, term: Any, subject: str) -> Expr:
        """Return the one element of `x`, and bind PyTorch's `term` to it."""
        x = self.builder.call("astype", x, dtype=INT64)
        value = self.builder.read_sizes(x)[0] if term.is_nonnegative else self._read_int64(x)
        self.sizes.bind_symbol(term, value)
        self.add_assertion(self.sizes.convert_term(term).equal(value), f"{subject} must be {term}.")
        return self.sizes.convert_term(term)

    def read_float(self, x: Operand, node: Node) -> Expr:
        """Return the one element of `x` as a float64 expression, which is the value of `node`."""
        call = self.builder.call
        bits = call("bitcast", call("astype", x, dtype=FLOAT64), dtype=INT64)
        value = reinterpret(self._read_int64(bits), FLOAT64)
        self.data_floats.add(node)
        if (term := to_sympy(node.meta["val"])).is_Symbol:
            self.sizes.bindings[term] = value
        return value

    def _read_int64(self, x: Operand) -> Expr:
        """Read the one element of `x` as two 32-bit words, since a size variable has no sign."""
        call = self.builder.call
        words = call("right_shift", call("reshape", x, shape=[1]), constant([32, 0]))
        high, low = self.builder.read_sizes(call("bitwise_and", words, constant(0xFFFFFFFF)))
        return high << 32 | low

    def add_assertion(self, condition: ExprLike | Operand, message: str) -> None:
        if isinstance(condition, Value | Constant):
            self.conditions.append((condition, message))
        elif get_constant_int(test := simplify_size(condition)) != 1:  # type: ignore[arg-type]
            self.conditions.append((test, message))

    def apply_assertions(self, results: list[Operand]) -> list[Operand]:
        """Return `results`, with the first made dependent on the pending assertions."""
        conditions, self.conditions = self.conditions, []
        return [self._emit_checks(results[0], conditions), *results[1:]]

    def _emit_checks(self, x: Operand, conditions: list[tuple[Expr | Operand, str]]) -> Operand:
        for condition, message in conditions:
            if isinstance(condition, Expr):
                attrs = {"condition": condition, "message": escape_braces(message)}
                x = self.builder.call("check_sizes", x, **attrs)
            else:
                x = self.builder.call("check", x, condition, message=escape_braces(message))
        return x

    def build_module(self, results: dict[str, Any]) -> IRModule:
        """Return the module whose outputs are `results`, with scalars as tensors of rank 0."""
        if self.failures:
            raise UnsupportedError(self.failures)
        check(results, "The PyTorch program neither returns a tensor nor mutates one.")
        outputs = self.apply_assertions([self.as_tensor(value) for value in results.values()])
        result = outputs[0] if len(outputs) == 1 else TupleValue(tuple(outputs))
        main = self.builder.function(self.params, result, output_names=tuple(results))
        return IRModule({"main": main} | self.kernels)

    def as_tensor(self, value: Any) -> Operand:
        if isinstance(value, Expr):
            return self.builder.call("sizes_to_tensor", sizes=[value], shape=[], dtype=value.dtype)
        return value if is_tensor(value) else constant(value)

    def convert_graph(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """Return the values of the graph's outputs, and record unsupported nodes in `failures`."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                values[node] = self.convert_node(module, node, values)
        results = torch.fx.map_arg(module.graph.output_node().args[0], values.__getitem__)
        return list(results) if isinstance(results, tuple | list) else [results]

    def convert_node(self, module: GraphModule, node: Node, values: dict[Node, Any]) -> Any:
        example, outer_sources = node.meta.get("val"), self.builder.sources
        self.builder.sources = (_get_source_name(node),)
        try:
            if node.op == "get_attr":
                attribute = operator.attrgetter(str(node.target))(module)
                return Constant(as_array(attribute)) if torch.is_tensor(attribute) else attribute
            return self._convert_call(node, values)
        except TileryError as error:
            # Continue from a placeholder, so that all unsupported nodes are reported at once.
            if not any(values[source] is _MISSING for source in node.all_input_nodes):
                self.failures[node] = str(error)
            return self.make_placeholder(example)
        finally:
            self.builder.sources = outer_sources

    def make_placeholder(self, example: Any) -> Any:
        """Return an unbound value of the type of `example`."""
        if isinstance(example, tuple | list):
            return list(map(self.make_placeholder, example))
        sizes = [example] if isinstance(example, SYMBOLIC_TYPES) else getattr(example, "shape", [])
        terms = map(to_sympy, sizes)
        for symbol in (symbol for term in terms for symbol in self.sizes.find_unbound(term)):
            self.sizes.bindings[symbol] = Var("size")
        try:
            if isinstance(example, torch.Tensor):
                shape = [self.sizes[size] for size in example.shape]
                return parameter("missing", shape, _get_supported_dtype(example))
            return self.sizes[example] if isinstance(example, SYMBOLIC_TYPES) else example
        except TileryError:
            return _MISSING

    def _convert_call(self, node: Node, values: dict[Node, Any]) -> Any:
        example, target = node.meta.get("val"), node.target
        if is_size_node(node):
            return self._convert_scalar(node, values)
        if any(values[source] is _MISSING for source in node.all_input_nodes):
            raise IRError("An operand is not supported.")
        arguments: Any = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        args, options = arguments
        if target is operator.getitem:
            return args[0][args[1]]
        in_place = is_mutation(node)
        if (convert := find_converter(target, "_" * in_place)) is None:
            raise IRError("There is no converter for it.")
        if in_place and not mutates_unaliased_tensor(node):
            raise IRError("It writes to a tensor that may be read elsewhere.")
        for tensor in torch.utils._pytree.tree_leaves(example):
            if isinstance(tensor, torch.Tensor):
                _get_supported_dtype(tensor)
        if isinstance(target, torch._ops.OpOverload):
            args, options = _fill_defaults(target, args, options)
        context = Context(self, node)
        try:
            _get_signature(convert).bind(context, *args, **options)
        except TypeError:
            raise IRError("There is no converter for this overload.") from None
        result = convert(context, *args, **options)
        if not isinstance(example, tuple | list):
            return self.match_example(result, example)
        for index, item in enumerate(result):
            if item is None and context.is_used(index):
                raise IRError(f"Its result {index} is not supported.")
        return list(map(self.match_example, result, example))

    def _convert_scalar(self, node: Node, values: dict[Node, Any]) -> Any:
        """Return the value of a node for which `is_size_node` holds.

        SymPy simplifies as if floats were real numbers, so an operation on a float that was read
        from a tensor is converted from the node's operands, not from its formula.
        """
        example, sources = node.meta["val"], node.all_input_nodes
        is_data_dependent = not self.data_floats.isdisjoint(sources)
        operands: Any = torch.fx.map_arg(node.args, values.get)
        if node.target in _DIVISIONS and isinstance(operands[1], Expr):
            self.add_assertion(~operands[1].equal(0), f"Division by zero in {describe_node(node)}.")
        if not is_data_dependent:
            return self.sizes[example] if isinstance(example, SYMBOLIC_TYPES) else example
        result = apply_python_operator(getattr(node.target, "__name__", ""), operands)
        if result.dtype.is_float:
            self.data_floats.add(node)
        elif result.dtype is INT64:
            message = f"The operand of {describe_node(node)} must be within the range of int64."
            self.add_assertion(apply("abs", operands[0]) < 2.0**63, message)
        if (term := to_sympy(example)).free_symbols:
            self.sizes.bindings.setdefault(term, result)
        return result

    def match_example(self, x: Any, example: Any) -> Any:
        """Return `x` with the dtype and shape of `example`, which later nodes were traced with."""
        if not is_tensor(x) or not isinstance(example, torch.Tensor):
            return x
        x = self.cast(x, DType(example.dtype))
        for size, actual in zip(example.shape, get_shape(x)):
            if isinstance(size, torch.SymInt) and self.sizes.find_unbound(to_sympy(size)):
                self.sizes.bind_symbol(to_sympy(size), actual)
        return self.ensure_shape(x, [self.sizes[size] for size in example.shape])

    def cast(self, x: Operand, dtype: DType) -> Operand:
        """Cast as PyTorch does: a float wraps around in an 8-bit or 16-bit integer."""
        if get_dtype(x).is_float and dtype.is_integer and dtype.bits < 32:
            x = self.builder.call("astype", x, dtype=INT32)
        elif dtype in NARROW_FLOATS and get_dtype(x) is not dtype:
            x = self._clip_to_float8(self.cast(x, FLOAT32), dtype)
        return x if get_dtype(x) is dtype else self.builder.call("astype", x, dtype=dtype)

    def _clip_to_float8(self, x: Operand, dtype: DType) -> Operand:
        """Apply the steps in which PyTorch's cast of the float32 `x` differs from `astype`."""
        lowest, highest = (encoding := NARROW_FLOATS[dtype]).finite_limits
        if not encoding.is_signed:
            return self.builder.call("clip", self.builder.call("abs", x), min=lowest, max=math.inf)
        # Whether a cast saturates depends on the version of PyTorch.
        with unset_fake_temporarily():
            saturates = torch.tensor(math.inf).to(getattr(torch, dtype)).item() == highest
        return self.builder.call("clip", x, min=lowest, max=highest) if saturates else x

    def ensure_shape(self, x: Operand, shape: Sequence[Expr]) -> Operand:
        """Return `x` checked against `shape`, or reshaped to it if their ranks differ."""
        if is_same_shape(get_shape(x), shape):
            return x
        same_rank = get_rank(x) == len(shape)
        return self.builder.call("check_shape" if same_rank else "reshape", x, shape=shape)


def is_size_node(node: Node) -> bool:
    """Return whether `node` computes a scalar from sizes, without reading a tensor."""
    if not isinstance(node.meta.get("val"), (*SYMBOLIC_TYPES, int, float)):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.name.startswith("aten::sym_")
    return node.target is not operator.getitem


def _get_supported_dtype(example: torch.Tensor) -> DType:
    if example.layout is not torch.strided or example.is_nested:
        raise IRError(f"Nested and sparse tensors ({example.layout}) are not supported.")
    try:
        return DType(example.dtype)
    except TileryError:
        raise IRError(f"Tensors of {example.dtype} are not supported.") from None


def _fill_defaults(target: Any, args: Sequence[Any], options: Any) -> tuple[list[Any], Any]:
    """Return every argument of the schema, positionally unless it is keyword-only."""
    positional, named = [], {}
    for index, formal in enumerate(target._schema.arguments):
        value = args[index] if index < len(args) else options.get(formal.name, formal.default_value)
        if not formal.kwarg_only:
            positional.append(value)
        elif formal.name not in _STORAGE_OPTIONS:
            named[formal.name] = value
    return positional, named
