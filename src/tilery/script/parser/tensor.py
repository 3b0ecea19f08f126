"""The parser of the bodies of tensor functions and macros."""

from __future__ import annotations

import ast
import builtins
import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilery.arith import product
from tilery.base import DType, IRError
from tilery.ir import (
    Const,
    Expr,
    ExprLike,
    Text,
    Var,
    as_expr,
    const,
    escape_braces,
    find,
    get_constant_int,
)
from tilery.script.parser.arithmetic import to_bool
from tilery.script.parser.evaluator import OUT_OF_SCOPE, bind_arguments
from tilery.script.parser.ranges import LoopSpec, as_region, as_vector, get_loop_dtype, index_buffer
from tilery.script.parser.source import Source
from tilery.script.parser.statements import Parser
from tilery.script.parser.values import GlobalVar, Slot
from tilery.tensor import (
    Assert,
    Axis,
    Bind,
    Block,
    Body,
    Buffer,
    Declare,
    Evaluate,
    For,
    If,
    Invoke,
    Jump,
    Load,
    Range,
    Region,
    Stmt,
    While,
    store,
)

_OBJECT_COMPARISONS = (ast.Is, ast.IsNot, ast.In, ast.NotIn)


def invoke(callee: str, *args: Buffer | Region | ExprLike) -> Stmt:
    """Call the module's tensor function `callee`. Buffer parameters take buffers or regions."""
    operands = (as_region(x) if isinstance(x, Buffer | Region) else as_expr(x) for x in args)
    return Invoke(str(callee), tuple(operands))


@dataclass(frozen=True, slots=True)
class Alias:
    """A named expression that is inlined at each use, without a `Bind`."""

    value: Expr


class TensorParser(Parser):
    def __init__(self, source: Source, captured: Mapping[str, Any]) -> None:
        super().__init__(source, captured)
        self.statements: list[Stmt] = []
        self.ranges: dict[Expr, Range] = {}
        #: The buffer of each `buffer.data` expression, and the base address of each offset view.
        self.pointers: dict[Expr, Buffer] = {}
        self.bases: dict[Buffer, Expr] = {}
        self._block: dict[str, Any] | None = None

    def parse_body(self, nodes: list[ast.stmt], names: Mapping[str, Any] = {}) -> Body:
        """Parse `nodes` in a new scope that initially defines `names`."""
        outer = self.statements, self._block
        self.statements, self._block = [], None
        with self.enter_scope():
            for name, value in names.items():
                self.define_name(name, value)
            self.parse_statements(nodes)
        body = tuple(self.statements)
        self.statements, self._block = outer
        return body

    def parse_block(self, name: str, nodes: list[ast.stmt]) -> None:
        outer = self.statements, self._block
        fields: dict[str, Any] = {"axes": ()}
        self.statements, self._block = [], fields
        with self.enter_scope():
            self.parse_statements(nodes)
        block = Block(name, body=tuple(self.statements), **fields)
        self.statements, self._block = outer
        self.statements.append(block)

    def get_block_fields(self, subject: str) -> dict[str, Any]:
        if self._block is None:
            raise IRError(f"{subject} belongs directly in a `with T.sblock(...)`.")
        return self._block

    def emit_statement(self, value: Any) -> None:
        if isinstance(value, Stmt):
            self.statements.append(value)
        elif isinstance(value, tuple | list):
            for item in value:
                self.emit_statement(item)
        elif isinstance(value, Expr):
            self.statements.append(Evaluate(value))
        elif value is not None and value is not ...:
            raise IRError(f"A {type(value).__name__} is not a statement.")

    def call_function(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if function is builtins.range and any(isinstance(arg, Expr | Range) for arg in args):
            return LoopSpec.from_range(*args)
        if type(function) is GlobalVar and not keywords:
            return invoke(function.name, *(self.pointers.get(arg, arg) for arg in args))
        if Region in map(type, args) and is_expression_builder(function):
            args = list(map(as_vector, args))
        return super().call_function(function, args, keywords)

    def apply_binary(self, op: ast.AST, lhs: Any, rhs: Any) -> Any:
        if (type(lhs) is Region or type(rhs) is Region) and not isinstance(op, _OBJECT_COMPARISONS):
            lhs, rhs = as_vector(lhs), as_vector(rhs)
        if type(op) is ast.Div and _are_integers(lhs, rhs):
            raise IRError(
                "`/` of two integers is ambiguous: use `//`, or convert one, as in T.float32(x)."
            )
        return super().apply_binary(op, lhs, rhs)

    def get_attribute(self, base: Any, name: str) -> Any:
        if type(base) is Buffer and name == "data":
            return self.bases[base] if base in self.bases else self.get_pointer(base)
        if type(base) is Buffer and name == "view":
            return functools.partial(self._declare_view, base)
        return super().get_attribute(base, name)

    def _declare_view(self, source: Buffer, *args: Any) -> Buffer:
        """Declare a view of a row-major buffer. `args` is a new shape, or one dtype name."""
        if source.strides is not None or source.layout is not None:
            raise IRError("Only a row-major buffer has views: use T.decl_buffer.")
        if len(args) == 1 and isinstance(args[0], str):
            dtype = DType(args[0])
            last_extent = source.shape[-1] * source.dtype.itemsize // dtype.itemsize
            view = source.replace(shape=(*source.shape[:-1], last_extent), dtype=dtype)
        else:
            known = product(size for size in args if get_constant_int(size) != -1)
            inferred = product(source.shape) // known
            sizes = [inferred if get_constant_int(x) == -1 else self.parse_size(x) for x in args]
            view = source.replace(shape=tuple(sizes))
        view = view.replace(name=self.name_hint)
        self.statements.append(Declare(view, self.get_pointer(source)))
        return view

    def get_pointer(self, buffer: Buffer) -> Expr:
        self.pointers[address := buffer.address()] = buffer
        return address

    def get_item(self, base: Any, key: Any) -> Any:
        return index_buffer(base, key) if type(base) is Buffer else base[key]

    def assign_to(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Subscript):
            base, key = self.evaluate(target.value), self.evaluate(target.slice)
            if isinstance(base, list | dict):
                base[key] = value
            else:
                self.emit_store(self.get_item(base, key), value)
            return
        name = self.get_target_name(target)
        if type(value) is Axis:
            fields = self.get_block_fields("An axis")
            fields["axes"] += (value.replace(var=Var(name, value.var.dtype)),)
            self.define_name(name, fields["axes"][-1].var)
            return
        is_defined = self.names.get(name, OUT_OF_SCOPE) is not OUT_OF_SCOPE
        if is_defined and name not in self.scopes[-1] and name != "_":
            raise self.source.make_error(
                target,
                f"{name!r} was defined outside this loop or branch, and cannot change in it. "
                "Keep a value that changes in a buffer, or use another name.",
            )
        value = value.value if type(value) is Alias else self._bind_if_compound(value, name)
        self.define_name(name, value)

    def emit_bind(self, name: str, value: Expr) -> Var:
        var = Var(name, value.dtype)
        self.statements.append(Bind(var, value))
        return var

    def emit_store(self, element: Any, value: Any) -> None:
        element, value = as_vector(element), as_vector(value)
        if not isinstance(element, Load):
            raise IRError("Only one element of a buffer, or one vector, can be assigned to.")
        self.statements.append(store(element, value))

    def exit_loop(self, kind: str) -> None:
        if self.loops and self.loops[-1] is None:
            self.statements.append(Jump(kind))
        else:
            super().exit_loop(kind)

    def on_expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):
            self.emit_statement(self.evaluate(node.value))

    def on_assign(self, node: ast.Assign) -> None:
        """Evaluate all values before any store, so that `A[0], A[1] = A[1], A[0]` swaps."""
        value = self.evaluate_named(node.targets[0], node.value)
        pairs = [pair for pattern in node.targets for pair in self.unpack_target(pattern, value)]
        if len(pairs) > 1 and any(self._is_memory(target) for target, _ in pairs):
            pairs = [(target, self._bind_if_compound(as_vector(item))) for target, item in pairs]
        for target, item in pairs:
            self.assign_to(target, item)

    def _is_memory(self, target: ast.expr) -> bool:
        return not isinstance(target, ast.Name) or type(self.names.get(target.id)) is Slot

    def _bind_if_compound(self, value: Any, name: str = "value") -> Any:
        is_atomic = not isinstance(value, Expr) or isinstance(value, Var | Const | Text)
        return value if is_atomic else self.emit_bind(name, value)

    def bind_loads(self, value: Any, name: str) -> Any:
        """Bind each expression in `value` that loads, so that later stores do not affect it."""
        if type(value) in (tuple, list):
            items = [self.bind_loads(item, name) for item in value]
            return value if all(a is b for a, b in zip(items, value)) else type(value)(items)
        has_load = isinstance(value, Expr) and find(value, Load)
        return self.emit_bind(name, value) if has_load else value

    def on_annassign(self, node: ast.AnnAssign) -> None:
        """Ignore the annotation, which in a macro serves only the type checker."""
        if node.value:
            self.assign_to(node.target, self.evaluate_named(node.target, node.value))

    def on_for(self, node: ast.For) -> None:
        if node.orelse:
            raise IRError("A loop cannot have an `else`.")
        spec = self.evaluate(node.iter)
        if isinstance(spec, range):
            spec = LoopSpec.from_range(spec.start, spec.stop, spec.step)
        if not isinstance(spec, LoopSpec):
            if isinstance(spec, Buffer | Expr):
                raise self.source.make_error(node.iter, "Expected a loop, such as `range(n)`.")
            self.unroll_loop(node, spec)
            return
        variables, names = self._make_loop_vars(node, spec)
        ranges = spec.ranges
        if spec.step is not None:
            start, step = self.bind_loads((ranges[0].start, spec.step), "bound")
            names = {name: start + var * step for name, var in names.items()}
            ranges = (Range(const(0), ranges[0].extent),)
        self.ranges.update(zip(variables, ranges))
        self.loops.append(None)
        self.increase_depth(len(ranges) - 1)
        body = self.parse_body(node.body, names)
        self.depth -= len(ranges) - 1
        self.loops.pop()
        options = spec.kind, spec.thread, spec.annotations
        for var, span in zip(variables[::-1], ranges[::-1]):
            body = (For(var, span.start, span.extent, body, *options),)
        self.statements += body

    def _make_loop_vars(self, node: ast.For, spec: LoopSpec) -> tuple[list[Var], dict[str, Any]]:
        dtypes = [spec.dtype or get_loop_dtype(span) for span in spec.ranges]
        if isinstance(node.target, ast.Name):
            name = node.target.id
            has_starred_args = ast.Starred in map(type, getattr(node.iter, "args", ()))
            if len(dtypes) == 1 and not (spec.is_grid and has_starred_args):
                var = Var(name, dtypes[0])
                return [var], {name: var}
            variables = [Var(f"{name}{axis}", dtype) for axis, dtype in enumerate(dtypes)]
            return variables, {name: tuple(variables)}
        variables, names = [], dict[str, Any]()
        for target, item in self.unpack_target(node.target, dtypes):
            name = self.get_target_name(target)
            is_starred = isinstance(item, list)
            variables += (group := [Var(name, dtype) for dtype in (item if is_starred else [item])])
            names[name] = group if is_starred else group[0]
        return variables, names

    def on_while(self, node: ast.While) -> None:
        if node.orelse:
            raise IRError("A loop cannot have an `else`.")
        condition = to_bool(self.evaluate(node.test))
        self.loops.append(None)
        body = self.parse_body(node.body)
        self.loops.pop()
        self.statements.append(While(condition, body))

    def on_if(self, node: ast.If) -> None:
        test = self.evaluate(node.test)
        if isinstance(test, Expr):
            branch = If(to_bool(test), self.parse_body(node.body), self.parse_body(node.orelse))
            self.statements.append(branch)
        else:
            self.parse_statements(node.body if test else node.orelse)

    def on_return(self, node: ast.Return) -> None:
        value = self.evaluate(node.value) if node.value else None
        returns = DType(self.attrs["returns"]) if "returns" in self.attrs else None
        self.statements.append(Jump("return", None if value is None else as_expr(value, returns)))

    def on_assert(self, node: ast.Assert) -> None:
        test = self.evaluate(node.test)
        if isinstance(test, Expr) or not test:
            message = self.evaluate(node.msg) if node.msg else f"Expected {ast.unparse(node.test)}."
            if isinstance(message, tuple) and len(message) == 2 and isinstance(message[1], list):
                message = "".join(message[1])  # TVM's ("ValueError", ["parts"]).
            if not isinstance(message, str):
                raise IRError("The message of an `assert` is a string. See T.Assert for details.")
            if not isinstance(test, Expr):
                raise IRError(message)
            self.statements.append(Assert(to_bool(test), escape_braces(message)))

    def on_functiondef(self, node: ast.FunctionDef) -> None:
        if [getattr(self.evaluate(d), "__name__", "") for d in node.decorator_list] != ["inline"]:
            raise IRError("A function within a script must be a macro: decorate it with T.inline.")
        self.define_name(node.name, self.define_macro(node))

    def define_macro(self, node: ast.FunctionDef) -> Callable[..., Body]:
        signature, names = self.parse_signature(node.args), dict(self.names)

        def expand_macro(*args: Any, **keywords: Any) -> Body:
            parser = TensorParser(self.source, self.captured)
            return parser.parse_body(node.body, names | bind_arguments(signature, args, keywords))

        names[node.name] = expand_macro
        return expand_macro


def _are_integers(lhs: Any, rhs: Any) -> bool:
    """Return whether both operands are integers, and at least one is an IR expression."""
    expressions = [x for x in (lhs, rhs) if isinstance(x, Expr)]
    literals = [x for x in (lhs, rhs) if isinstance(x, numbers.Integral)]
    has_float = any(x.dtype.is_float for x in expressions)
    return len(literals) < len(literals + expressions) == 2 and not has_float


def is_expression_builder(function: Any) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", "")
    return module in ("tilery.ir.expr", "tilery.script.tirx._expressions")
