"""The parser of modules, and the decorators that parse live functions and classes."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any, overload

from tilery.base import IRError, format_suggestion
from tilery.graph import Function
from tilery.ir import IRModule
from tilery.script.parser.graph import GraphParser
from tilery.script.parser.kernel import KernelParser
from tilery.script.parser.macro import get_captured_values
from tilery.script.parser.source import ScriptError, Source, SourceFile
from tilery.script.parser.statements import Parser
from tilery.script.parser.untrusted import Namespace
from tilery.script.parser.values import GlobalVar
from tilery.tensor import PrimFunc

#: All but the first two are TVM's, and are accepted without effect.
_OPTIONS = ("name", "private", "s_tir", "pure", "check_well_formed")


@dataclass(frozen=True)
class Decorator[Result: (PrimFunc, Function, IRModule)]:
    """Parses the decorated definition. A call with only options returns a new decorator.

    The option `name` is the function's name in its module, if that is no Python identifier.
    """

    node_type: type[Result]
    options: dict[str, Any] = field(default_factory=dict)

    @overload
    def __call__(self, definition: Callable[..., object], /) -> Result: ...
    @overload
    def __call__(self, /, **options: Any) -> Decorator[Result]: ...
    def __call__(self, definition: Any = None, /, **options: Any) -> Any:
        for key in options:
            if key not in _OPTIONS:
                raise IRError(
                    f"The option {key!r} is not supported.{format_suggestion(key, _OPTIONS)}"
                )
        if definition is None:
            return Decorator(self.node_type, options)
        if not (inspect.isclass if self.node_type is IRModule else inspect.isfunction)(definition):
            kind = type(definition).__name__
            raise IRError(f"A {kind} cannot be parsed as a {self.node_type.__name__}.")
        try:
            return _parse_live(self, definition, sys._getframe(1))
        except ScriptError as error:
            raise error.with_traceback(_filter_traceback(error.__traceback__)) from error.__cause__


class ModuleNamespace(Namespace):
    """The module as its functions see it. `_names` maps their identifiers to their names."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._names: dict[str, str] = {}

    def __getattr__(self, identifier: str) -> GlobalVar:
        if identifier not in self._names:
            raise AttributeError(identifier)
        return GlobalVar(self._names[identifier])

    def __dir__(self) -> list[str]:
        return list(self._names)


class ModuleParser(Parser):
    """Parses the body of a class, or any other list of definitions."""

    def __init__(self, source: Source, captured: Mapping[str, Any], name: str = "") -> None:
        super().__init__(source, captured)
        self.siblings = ModuleNamespace(name)
        self.definitions: dict[str, tuple[ast.FunctionDef, Decorator[Any]] | None] = {}
        self.functions: dict[str, Any] = {}
        self.visible: Mapping[str, Any] = ChainMap(self.names, captured)  # type: ignore[arg-type]
        if name:
            self.names[name] = self.siblings

    def parse_module(self, body: list[ast.stmt]) -> IRModule:
        self.parse_statements(body)
        return IRModule({name: self.get_function(name) for name in self.definitions}, self.attrs)

    def get_function(self, name: str) -> Any:
        """Return the function `name`, parsed on first use, or None while it is being parsed."""
        if name not in self.functions and (definition := self.definitions.get(name)):
            self.functions[name] = None
            self.functions[name] = self.parse_function(*definition)
        return self.functions.get(name)

    def parse_function(self, node: ast.FunctionDef, decorator: Decorator[Any]) -> Any:
        parser: KernelParser | GraphParser
        if decorator.node_type is PrimFunc:
            parser = KernelParser(self.source, self.visible)
        else:
            parser = GraphParser(self.source, self.visible, self.get_function)
        parser.sizes = {key: var for key, var in self.sizes.items() if not isinstance(key, str)}
        attrs = {"private": True} if decorator.options.get("private") else {}
        with self.locate_errors(node):
            function = parser.parse_function(node, attrs)
        self.sizes |= {key: var for key, var in parser.sizes.items() if not isinstance(key, str)}
        return function

    def _add_definition(self, identifier: str, name: str, definition: Any) -> None:
        if name in self.definitions or identifier in self.siblings._names:
            raise IRError(f"There is already a function {name!r}.")
        self.definitions[name], self.siblings._names[identifier] = definition, name

    def on_functiondef(self, node: ast.FunctionDef) -> None:
        decorators = self.evaluate_all(node.decorator_list)
        if [getattr(x, "__name__", "") for x in decorators] == ["inline"]:
            self.define_name(node.name, KernelParser(self.source, self.visible).define_macro(node))
            return
        if [getattr(x, "node_type", None) for x in decorators] not in ([PrimFunc], [Function]):
            raise IRError("Expected one decorator: @T.prim_func, @R.function or @T.inline.")
        name = GlobalVar(decorators[0].options.get("name", node.name)).name
        self._add_definition(node.name, name, (node, decorators[0]))

    def on_expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant) and self.evaluate(node.value) is not None:
            raise IRError("This expression has no effect outside a function.")

    def on_if(self, node: ast.If) -> None:
        self.parse_statements(node.body if self.evaluate(node.test) else node.orelse)

    def assign_to(self, target: ast.expr, value: Any) -> None:
        if isinstance(value, PrimFunc | Function):
            name = self.get_target_name(target)
            self._add_definition(name, name, None)
            self.functions[name] = value
        super().assign_to(target, value)


def _parse_live(decorator: Decorator[Any], definition: Any, frame: FrameType) -> Any:
    if decorator.node_type is IRModule:
        file = SourceFile.from_code(frame.f_code, frame.f_globals)
        node = file.find_enclosing_class(definition.__name__, frame.f_lineno)
        if node is None:
            raise IRError("I.ir_module must be used as the decorator of a class.")
        methods = filter(inspect.isfunction, vars(definition).values())
        closures = [get_captured_values(method).maps[0] for method in methods]
        outer = [*closures, *_collect_locals(definition, frame), frame.f_globals, vars(builtins)]
        return ModuleParser(file.source, ChainMap(*outer), node.name).parse_module(node.body)
    file = SourceFile.from_code(definition.__code__, definition.__globals__)
    owner = file.find_enclosing_class(frame.f_code.co_name, frame.f_lineno)
    if owner and any("ir_module" in ast.unparse(item) for item in owner.decorator_list):
        return definition  # It is parsed with its siblings.
    closure, *rest = get_captured_values(definition).maps
    captured = ChainMap(closure, *_collect_locals(definition, frame), *rest)
    parser = ModuleParser(file.source, captured)
    return parser.parse_function(file.find_function(definition.__code__), decorator)


def _filter_traceback(original: TracebackType | None) -> TracebackType | None:
    """Return `original` with only the frames of the user's Python functions."""
    import traceback  # It is slow to import.

    filtered = None
    for frame, line in reversed(list(traceback.walk_tb(original))):
        if not frame.f_globals.get("__name__", "").startswith(("tilery.", "contextlib")):
            filtered = TracebackType(filtered, frame, frame.f_lasti, line)
    return filtered


def _collect_locals(definition: Any, frame: FrameType | None) -> list[dict[str, Any]]:
    """Return the locals of the running functions around `definition`, for its annotations."""
    scopes, qualname = [], definition.__qualname__
    while frame and "." in qualname:
        if qualname.startswith(frame.f_code.co_qualname + "."):
            qualname = frame.f_code.co_qualname
            scopes.append(dict(frame.f_locals))
        frame = frame.f_back
    return scopes
