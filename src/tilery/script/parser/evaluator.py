"""Evaluation of script expressions: to a Python value if all operands are, or else to IR."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from tilery.base import INT64, ArgumentError, IRError, format_suggestion
from tilery.ir import Const, Expr, SizeFunction, Var, as_expr, get_constant_int, if_then_else
from tilery.script.parser import arithmetic, untrusted
from tilery.script.parser.source import ScriptError, Source
from tilery.script.parser.values import Slot

#: The exceptions that an invalid script may raise. They are reported with a source location.
USER_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, IRError)
_DIALECT_NAMES = {"ir": "I", "relax": "R", "tirx": "T", "tile": "Tx"}
_MAX_CALLER_NOTES = 8
MISSING: Any = object()
#: The value of a name after its loop or branch has ended. It still shadows a captured value.
OUT_OF_SCOPE: Any = object()


class Evaluator:
    """Evaluates expressions. Names are looked up in `names`, and then in `captured`."""

    _methods: ClassVar[dict[type, Callable[[Any, Any], Any]]]

    def __init__(self, source: Source, captured: Mapping[str, Any]) -> None:
        self.source = source
        self.captured = captured
        self.names: dict[str, Any] = {}
        #: The size variable of each name in a size string, and of each `TypeVar`.
        self.sizes: dict[object, Var] = {}
        self.depth = 0
        self._in_size_string = False

    def evaluate(self, node: ast.expr) -> Any:
        kind = type(node)
        if kind is ast.Constant:
            return node.value  # type: ignore[attr-defined]
        try:
            if kind is ast.Name:
                return self._evaluate_name(node)  # type: ignore[arg-type]
            if kind not in self._methods or (self.source.is_text and kind in untrusted.LIVE_ONLY):
                context = "text" if kind in self._methods else "a script"
                raise IRError(f"Python's {kind.__name__} expression cannot be used in {context}.")
            self.increase_depth(1)
            result = self._methods[kind](self, node)
            self.depth -= 1
            return result
        except USER_ERRORS as error:
            raise self.add_location(error, node) from error.__cause__

    def increase_depth(self, levels: int) -> None:
        self.depth += levels
        if self.depth > untrusted.MAX_NESTING and self.source.is_text:
            raise IRError(f"The script nests more than {untrusted.MAX_NESTING} levels deep.")

    @contextmanager
    def locate_errors(self, node: ast.AST) -> Iterator[None]:
        try:
            yield
        except USER_ERRORS as error:
            raise self.add_location(error, node) from error.__cause__

    def is_true(self, test: Any) -> bool:
        """Return the truth value of a parse-time value."""
        return bool(test)

    def add_location(self, error: Exception, node: ast.AST) -> Exception:
        """Return `error` as a `ScriptError` at `node`. Subclasses of `IRError` are unchanged."""
        if self._in_size_string or (isinstance(error, IRError) and type(error) is not IRError):
            return error
        is_descriptive = isinstance(error, IRError | ArgumentError)
        message = str(error) if is_descriptive else f"{type(error).__name__}: {error}"
        return self.source.make_error(node, message).with_traceback(error.__traceback__)

    def evaluate_all(self, nodes: list[ast.expr]) -> list[Any]:
        result: list[Any] = []
        for node in nodes:
            if type(node) is ast.Starred:
                result.extend(self.evaluate(node.value))
            else:
                result.append(self.evaluate(node))
        return result

    def parse_size(self, size: Any, signed: bool = False) -> Expr:
        """Convert an integer, expression, `TypeVar` or string to a size.

        Undefined names in a string become new size variables.
        """
        if type(size) is int and 0 <= size < 1 << 63:
            return Const(size, INT64)
        if isinstance(size, TypeVar):
            return self.get_size_variable(size)
        if isinstance(size, str):
            try:
                tree = ast.parse(size.strip(), mode="eval").body
            except (SyntaxError, MemoryError):
                raise IRError(f"The size {size!r} is not an expression.") from None
            outer, self._in_size_string = self._in_size_string, True
            try:
                size = self.evaluate(tree)
            finally:
                self._in_size_string = outer
        result = as_expr(size)
        if not result.dtype.is_integer or result.dtype.lanes > 1:
            raise IRError(f"A size must be an integer, not a {result.dtype}.")
        if not signed and get_constant_int(result, 0) < 0:
            raise IRError(f"A size cannot be {get_constant_int(result)}.")
        return result

    def get_size_variable(self, key: Any, dtype: Any = INT64) -> Var:
        """Return the variable for a name or a `TypeVar`, creating it on first use."""
        if key not in self.sizes:
            self.sizes[key] = Var(getattr(key, "__name__", key), dtype)
        return self.sizes[key]

    def unpack_target(self, target: ast.expr, value: Any) -> Iterator[tuple[ast.expr, Any]]:
        """Yield each simple target within `target`, with its item of `value`."""
        if not isinstance(target, ast.Tuple | ast.List):
            yield target, value
            return
        if not hasattr(value, "__iter__"):
            raise self.source.make_error(target, f"A {type(value).__name__} cannot be unpacked.")
        items, targets = list(value), list(target.elts)
        for index, element in enumerate(targets):
            if isinstance(element, ast.Starred) and len(items) >= len(targets) - 1:
                stop = index + len(items) - len(targets) + 1
                items[index:stop], targets[index] = [items[index:stop]], element.value
        if len(items) != len(targets):
            raise self.source.make_error(
                target, f"Expected {len(targets)} values, not {len(items)}."
            )
        for element, item in zip(targets, items):
            yield from self.unpack_target(element, item)

    def get_target_name(self, target: ast.expr) -> str:
        if not isinstance(target, ast.Name):
            raise self.source.make_error(target, "Expected a name.")
        return target.id

    def parse_signature(self, node: ast.arguments) -> inspect.Signature:
        parameter = inspect.Parameter
        positional = node.posonlyargs + node.args
        params = [parameter(arg.arg, parameter.POSITIONAL_OR_KEYWORD) for arg in positional]
        for index, default in enumerate(node.defaults, len(params) - len(node.defaults)):
            params[index] = params[index].replace(default=self.evaluate(default))
        if node.vararg:
            params.append(parameter(node.vararg.arg, parameter.VAR_POSITIONAL))
        for arg, default_node in zip(node.kwonlyargs, node.kw_defaults):
            value = self.evaluate(default_node) if default_node else parameter.empty
            params.append(parameter(arg.arg, parameter.KEYWORD_ONLY, default=value))
        if node.kwarg:
            params.append(parameter(node.kwarg.arg, parameter.VAR_KEYWORD))
        return inspect.Signature(params)

    def apply_binary(self, op: ast.AST, lhs: Any, rhs: Any) -> Any:
        if self.source.is_text:
            untrusted.check_arithmetic(op, lhs, rhs)
        return arithmetic.BINARY[type(op)](lhs, rhs)

    def apply_unary(self, op: ast.AST, operand: Any) -> Any:
        return arithmetic.UNARY[type(op)](operand)

    def get_attribute(self, base: Any, name: str) -> Any:
        result = getattr(base, name, MISSING)
        if result is MISSING:
            owner = getattr(base, "__name__", type(base).__name__)
            hint = format_suggestion(name, dir(base))
            if inspect.ismodule(base) and untrusted.is_dialect(base):
                owner = _DIALECT_NAMES.get(owner.rpartition(".")[2], owner)
            raise IRError(f"{owner}.{name} does not exist, or is not supported.{hint}")
        if self.source.is_text:
            untrusted.check_attribute(base, name)
        return result

    def get_item(self, base: Any, key: Any) -> Any:
        return base[key]

    def call_function(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if self.source.is_text:
            untrusted.check_call(args)
        return function(*args, **keywords)

    def _evaluate_name(self, node: ast.Name) -> Any:
        result = self.names.get(node.id, MISSING)
        if result is OUT_OF_SCOPE and not self._in_size_string:
            raise IRError(
                f"The name {node.id!r} is not defined here: its loop or branch has ended. "
                "To keep a value, assign it to another name that is defined before that."
            )
        if result is MISSING or result is OUT_OF_SCOPE:
            result = self.captured.get(node.id, MISSING)
            if self._in_size_string and not isinstance(result, Var | TypeVar | SizeFunction):
                result = result if untrusted.is_dialect(result) else MISSING
        if result is MISSING:
            if self._in_size_string or node.id in self.sizes:
                return self.get_size_variable(node.id)
            hint = format_suggestion(node.id, [*self.names, *self.captured])
            raise IRError(f"The name {node.id!r} is not defined here.{hint}")
        if type(result) is Slot:
            return result.value
        return self.get_size_variable(result) if type(result) is TypeVar else result

    def _evaluate_call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        args, keywords = self.evaluate_all(node.args), self.evaluate_keywords(node)
        try:
            return self.call_function(function, args, keywords)
        except ScriptError as error:  # From the body of a macro or a lambda.
            if len(getattr(error, "__notes__", ())) < _MAX_CALLER_NOTES:
                error.add_note(f"Called from {self.source.filename}:{node.lineno}.")
            raise

    def evaluate_keywords(self, node: ast.Call) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            result.update(value if keyword.arg is None else {keyword.arg: value})
        return result

    def _evaluate_binary(self, node: ast.BinOp) -> Any:
        chain = [node]  # Iterate over a left-associative chain, which bounds the recursion.
        while type(first := chain[-1].left) is ast.BinOp:
            chain.append(first)
        self.increase_depth(len(chain) - 1)
        result = self.evaluate(first)
        self.depth -= len(chain) - 1
        for link in reversed(chain):
            result = self.apply_binary(link.op, result, self.evaluate(link.right))
        return result

    def _evaluate_comparison(self, node: ast.Compare) -> Any:
        lhs, result = self.evaluate(node.left), True
        for op, other in zip(node.ops, node.comparators):
            if not isinstance(result, Expr) and not self.is_true(result):
                break
            test = self.apply_binary(op, lhs, lhs := self.evaluate(other))
            result = result & test if isinstance(result, Expr) else test
        return result

    def _evaluate_logical(self, node: ast.BoolOp) -> Any:
        op = "or" if isinstance(node.op, ast.Or) else "and"
        self.increase_depth(len(node.values) - 1)
        result = self.evaluate(node.values[0])
        self.depth -= len(node.values) - 1
        for other in node.values[1:]:
            if isinstance(result, Expr):
                result = arithmetic.build_logical(op, result, self.evaluate(other))
            elif self.is_true(result) == (op == "or"):
                break
            else:
                result = self.evaluate(other)
        return result

    def _evaluate_conditional(self, node: ast.IfExp) -> Any:
        test = self.evaluate(node.test)
        if isinstance(test, Expr):
            return if_then_else(test, self.evaluate(node.body), self.evaluate(node.orelse))
        return self.evaluate(node.body if self.is_true(test) else node.orelse)

    def _evaluate_slice(self, node: ast.Slice) -> slice:
        return slice(*(x and self.evaluate(x) for x in (node.lower, node.upper, node.step)))

    def _evaluate_dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            items = {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
            result.update(items)
        return result

    def _format_value(self, node: ast.FormattedValue) -> str:
        conversion = "" if node.conversion < 0 else "!" + chr(node.conversion)
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        return f"{{0{conversion}:{{1}}}}".format(self.evaluate(node.value), spec)

    def _evaluate_lambda(self, node: ast.Lambda) -> Callable[..., Any]:
        signature, names = self.parse_signature(node.args), dict(self.names)

        def call_lambda(*args: Any, **keywords: Any) -> Any:
            inner = Evaluator(self.source, self.captured)
            inner.names = names | bind_arguments(signature, args, keywords)
            return inner.evaluate(node.body)

        return call_lambda

    def _iterate(self, loops: list[ast.comprehension], item: Callable[[], Any]) -> list[Any]:
        if not loops:
            return [item()]
        items, outer = self.evaluate(loops[0].iter), self.names
        self.names, result = dict(outer), []
        for element in items:
            for target, value in self.unpack_target(loops[0].target, element):
                self.names[self.get_target_name(target)] = value
            if all(map(self.evaluate, loops[0].ifs)):
                result += self._iterate(loops[1:], item)
        self.names = outer
        return result

    def _evaluate_list(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp) -> list[Any]:
        return self._iterate(node.generators, functools.partial(self.evaluate, node.elt))


Evaluator._methods = {
    ast.Attribute: lambda self, node: self.get_attribute(self.evaluate(node.value), node.attr),
    ast.Subscript: lambda self, node: self.get_item(*map(self.evaluate, (node.value, node.slice))),
    ast.Call: Evaluator._evaluate_call,
    ast.BinOp: Evaluator._evaluate_binary,
    ast.UnaryOp: lambda self, node: self.apply_unary(node.op, self.evaluate(node.operand)),
    ast.Compare: Evaluator._evaluate_comparison,
    ast.BoolOp: Evaluator._evaluate_logical,
    ast.IfExp: Evaluator._evaluate_conditional,
    ast.Slice: Evaluator._evaluate_slice,
    ast.Tuple: lambda self, node: tuple(self.evaluate_all(node.elts)),
    ast.List: lambda self, node: self.evaluate_all(node.elts),
    ast.Dict: Evaluator._evaluate_dict,
    ast.Set: lambda self, node: set(self.evaluate_all(node.elts)),
    ast.JoinedStr: lambda self, node: "".join(self.evaluate_all(node.values)),
    ast.FormattedValue: Evaluator._format_value,
    ast.Lambda: Evaluator._evaluate_lambda,
    ast.ListComp: Evaluator._evaluate_list,
    ast.SetComp: lambda self, node: set(self._evaluate_list(node)),
    ast.GeneratorExp: lambda self, node: iter(self._evaluate_list(node)),
    ast.DictComp: lambda self, node: dict(
        self._iterate(node.generators, lambda: self.evaluate_all([node.key, node.value]))
    ),
}


def bind_arguments(
    signature: inspect.Signature, args: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    bound = signature.bind(*args, **keywords)
    bound.apply_defaults()
    return bound.arguments
