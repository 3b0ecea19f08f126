"""The base parser of function bodies: scopes, and Python that runs at parse time."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.base import IRError
from tilery.ir import Node, Var
from tilery.script.parser.evaluator import OUT_OF_SCOPE, USER_ERRORS, Evaluator
from tilery.script.parser.source import Source
from tilery.script.parser.values import Effect
from tilery.tensor import Buffer


class LoopExit(BaseException):
    """A `break` or a `continue` of a loop that is being unrolled."""


@dataclass(frozen=True, slots=True)
class WithContext:
    """The value of a script's `with` item. `parse(parser, statements)` handles the body."""

    parse: Callable[[Any, list[ast.stmt]], None]
    parser_type: type

    def __enter__(self) -> None:
        raise IRError("This `with` statement is only valid in a script.")

    def __exit__(self, *_: object) -> None: ...


@dataclass(frozen=True, slots=True)
class Named:
    name: str
    annotation: Any


def normalize_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `attrs`, and convert lists to tuples."""

    def normalize_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(normalize_value, value))
        if isinstance(value, dict):
            return normalize_attributes(value)
        if type(value) is Named and isinstance(value.annotation, Buffer):
            return value.annotation.replace(name=value.name)
        if value is None or isinstance(value, Node | str | bytes | int | float | np.ndarray):
            return value
        raise IRError(f"An attribute cannot be a {type(value).__name__}.")

    if not isinstance(attrs, Mapping) or not all(isinstance(key, str) for key in attrs):
        raise IRError(f"Attributes must be a dict with string keys, not {attrs!r}.")
    return {key: normalize_value(value) for key, value in attrs.items()}


def set_attributes(attrs: Mapping[str, Any]) -> Any:
    """Add `attrs` to the attributes of the enclosing function or module."""
    return Effect(lambda parser: parser.attrs.update(normalize_attributes(attrs)))


class Parser(Evaluator):
    """Parses a statement of the class `ast.X` with the method `on_x`."""

    def __init__(self, source: Source, captured: Mapping[str, Any]) -> None:
        super().__init__(source, captured)
        #: The name that the value being evaluated will get.
        self.name_hint = ""
        self.attrs: dict[str, Any] = {}
        #: For each open scope, the previous value of each name that it defines.
        self.scopes: list[dict[str, Any]] = [{}]
        #: The outer names that the most recently closed scope redefined.
        self.shadowed: list[str] = []
        #: For each open loop, its scope depth if it is being unrolled.
        self.loops: list[int | None] = []

    def parse_statements(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            kind = type(node).__name__
            try:
                method = getattr(self, "on_" + kind.lower(), None)
                if method is None:
                    raise IRError(f"Python's {kind} statement cannot be used here.")
                method(node)
            except USER_ERRORS as error:
                raise self.add_location(error, node) from error.__cause__

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        self.scopes.append({})
        self.increase_depth(1)
        yield
        self.depth -= 1
        previous = self.scopes.pop()
        self.shadowed = [name for name, old in previous.items() if old is not OUT_OF_SCOPE]
        self.names.update(previous)

    def define_name(self, name: str, value: Any) -> None:
        self.scopes[-1].setdefault(name, self.names.get(name, OUT_OF_SCOPE))
        self.names[name] = value

    def call_function(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        return self.run_effect(super().call_function(function, args, keywords))

    def run_effect(self, value: Any) -> Any:
        if type(value) is not Effect:
            return value
        if not isinstance(self, value.parser_type):
            raise IRError(f"This belongs in {value.context_name}.")
        return value.run(self)

    def declare_sizes(self, node: ast.FunctionDef) -> None:
        """Parse declarations such as `n = T.int64()` first, since the signature may use them."""
        for line in node.body:
            if isinstance(line, ast.Assign):
                calls = line.value.elts if isinstance(line.value, ast.Tuple) else [line.value]
                if calls and all(map(_is_size_declaration, calls)):
                    self.parse_statements([line])

    def parse_parameters(self, node: ast.FunctionDef) -> list[ast.arg]:
        args = node.args
        for extra in (*args.posonlyargs, args.vararg, *args.kwonlyargs, args.kwarg, *args.defaults):
            if extra:
                raise self.source.make_error(extra, "Expected plain parameters without defaults.")
        for variable in getattr(node, "type_params", ()):
            self.define_name(variable.name, self.get_size_variable(variable.name))
        if len({arg.arg for arg in args.args}) < len(args.args):
            raise IRError("Two parameters have the same name.")
        return args.args

    def parse_annotation(self, arg: ast.arg) -> tuple[str, Any]:
        """Return the name of the parameter `arg`, and the value of its annotation."""
        if arg.annotation is None:
            raise self.source.make_error(arg, f"The parameter {arg.arg!r} needs a type.")
        value = self.evaluate(arg.annotation)
        name, value = (value.name, value.annotation) if type(value) is Named else (arg.arg, value)
        with self.locate_errors(arg.annotation):
            return name, self.run_effect(value)

    def assign_to(self, target: ast.expr, value: Any) -> None:
        self.define_name(self.get_target_name(target), value)

    def evaluate_named(self, target: ast.expr, node: ast.expr) -> Any:
        """Evaluate `node`, with `target` as the name of any buffer or variable that it declares."""
        if isinstance(target, ast.Tuple) and isinstance(node, ast.Tuple):
            is_flat = not any(isinstance(item, ast.Starred) for item in target.elts + node.elts)
            if is_flat and len(target.elts) == len(node.elts):
                return tuple(map(self.evaluate_named, target.elts, node.elts))
        self.name_hint = target.id if isinstance(target, ast.Name) else ""
        value = self.evaluate(node)
        if type(value) is Var and self.name_hint and _is_size_declaration(node):
            value = self.get_size_variable(self.name_hint, value.dtype)
        self.name_hint = ""
        return value

    def unroll_loop(self, node: ast.For, items: Any) -> None:
        self.loops.append(len(self.scopes))
        for item in items:
            for target, value in self.unpack_target(node.target, item):
                self.define_name(self.get_target_name(target), value)
            try:
                self.parse_statements(node.body)
            except LoopExit as jump:
                if jump.args == ("break",):
                    break
        self.loops.pop()

    def exit_loop(self, kind: str) -> None:
        if not self.loops:
            raise IRError(f"This `{kind}` is not in a loop.")
        if self.loops[-1] != len(self.scopes):
            raise IRError(f"In an unrolled loop, `{kind}` cannot be in a run-time branch.")
        raise LoopExit(kind)

    def on_pass(self, node: ast.Pass) -> None:
        pass

    def on_break(self, node: ast.Break) -> None:
        self.exit_loop("break")

    def on_continue(self, node: ast.Continue) -> None:
        self.exit_loop("continue")

    def on_augassign(self, node: ast.AugAssign) -> None:
        operands = self.evaluate_all([node.target, node.value])
        self.assign_to(node.target, self.apply_binary(node.op, *operands))

    def on_with(self, node: ast.With) -> None:
        item, *others = node.items
        context = self.evaluate(item.context_expr)
        if not isinstance(context, WithContext) or not isinstance(self, context.parser_type):
            raise self.source.make_error(item.context_expr, "This is not a valid `with` item here.")
        if item.optional_vars or others:
            raise IRError("A `with` statement takes one item, and no `as`.")
        context.parse(self, node.body)

    def on_assign(self, node: ast.Assign) -> None:
        value = self.evaluate_named(node.targets[0], node.value)
        for pattern in node.targets:
            for target, item in self.unpack_target(pattern, value):
                self.assign_to(target, item)


def _is_size_declaration(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call) or node.args or not isinstance(node.func, ast.Attribute):
        return False
    return bool(re.fullmatch(r"(u?int|b?float|bool|handle)[0-9x]*", node.func.attr))
