"""The parser of graph functions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from tilery.base import IRError
from tilery.graph import (
    Binding,
    BindingBlock,
    Branch,
    CallFunction,
    Constant,
    Function,
    GetItem,
    Loop,
    Operand,
    Operation,
    ReadSizes,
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
from tilery.graph.builder import infer_loop_type, join_types
from tilery.ir import Expr, as_expr, structural_equal
from tilery.script.parser.operators import BINARY, UNARY, call_operator
from tilery.script.parser.source import Source
from tilery.script.parser.statements import Parser
from tilery.script.parser.types import as_type, compare_types, complete_type, infer_result_type
from tilery.script.parser.values import Effect, GlobalVar
from tilery.tensor import FunctionAttrs

_OPERANDS = (Value, Constant, ShapeValue, TupleValue)


class GraphParser(Parser):
    """Parses one graph function.

    `get_sibling` returns another function of the module, or None while that is being parsed.
    """

    def __init__(
        self, source: Source, captured: Mapping[str, Any], get_sibling: Callable[[str], Any]
    ) -> None:
        super().__init__(source, captured)
        self.get_sibling = get_sibling
        self.blocks: list[BindingBlock] = []
        self.bindings: list[Binding] = []
        self.in_dataflow = False
        #: Whether the call being bound is in `name: type = call(names)`, in a function that has a
        #: return annotation. The printer writes every call in that form.
        self.in_typed_binding = False
        self._has_return_type = False
        self.tuples: dict[Value, TupleValue] = {}
        self.result: Operand | None = None
        #: The value of the last operation, until it is assigned to a name.
        self._unnamed: Value | None = None
        self._effects: dict[Effect, Any] = {}
        #: The name that the last statement assigned to, and its annotation.
        self._last_assignment: tuple[str, Type | None] | None = None

    def parse_function(self, node: ast.FunctionDef, attrs: dict[str, Any]) -> Function:
        self.attrs = attrs
        self._has_return_type = node.returns is not None
        self.declare_sizes(node)
        params = []
        for arg in self.parse_parameters(node):
            name, annotation = self.parse_annotation(arg)
            with self.locate_errors(arg):
                params.append(Value(name, complete_type(as_type(self, annotation))))
        for arg, param in zip(node.args.args, params):
            self.define_name(arg.arg, param)
        self.parse_statements(node.body)
        if self.result is None:
            raise self.source.make_error(node, f"{node.name} must end with a `return`.")
        if node.returns:
            with self.locate_errors(node.returns):
                annotation = as_type(self, self.evaluate(node.returns))
                self._check_annotation(annotation, get_type(self.result))
        self._close_block()
        body = Sequence(tuple(self.blocks), self.result)
        return Function(tuple(params), body, cast(FunctionAttrs, attrs))

    def emit_op(self, operation: Operation, type: Type) -> Value:
        self._unnamed = Value("lv", type)
        self.bindings.append(Binding(self._unnamed, operation))
        return self._unnamed

    def run_effect(self, value: Any) -> Any:
        """Run each effect once, since a Python helper may use an operator's result many times."""
        if type(value) is not Effect:
            return value
        if value not in self._effects:
            self._effects[value] = super().run_effect(value)
        return self._effects[value]

    def to_operand(self, value: Any) -> Operand:
        value = self.run_effect(value)
        if isinstance(value, _OPERANDS):
            return value
        if isinstance(value, tuple | list):
            return TupleValue(tuple(map(self.to_operand, value)))
        if isinstance(value, np.ndarray):
            return Constant(value.copy())
        if not isinstance(value, Expr | int | float):
            raise IRError(f"Expected a tensor, a tuple or a number, not a {type(value).__name__}.")
        if (scalar := as_expr(value)).dtype.lanes > 1:
            raise IRError(f"A graph function cannot hold a vector, such as {scalar.dtype}.")
        return scalar

    def unpack_tuple(self, operand: Operand) -> tuple[Operand, ...]:
        resolved = self.tuples.get(operand, operand) if isinstance(operand, Value) else operand
        if isinstance(resolved, TupleValue):
            return resolved.fields
        ty = get_type(operand)
        if not isinstance(ty, TupleType):
            raise IRError(f"Expected a tuple, but got a {ty.script()}.")
        return tuple(self.emit_op(GetItem(operand, i), item) for i, item in enumerate(ty.fields))

    def parse_dataflow(self, nodes: list[ast.stmt]) -> None:
        if self.in_dataflow:
            raise IRError("Dataflow blocks cannot nest.")
        self._close_block()
        self.in_dataflow = True
        self.parse_statements(nodes)
        self._close_block()
        self.in_dataflow = False

    def _close_block(self) -> None:
        if self.bindings or self.in_dataflow:
            self.blocks.append(BindingBlock(tuple(self.bindings), self.in_dataflow))
        self.bindings, self._unnamed = [], None

    def _check_annotation(self, annotation: Type, inferred: Type) -> Type:
        """Check `annotation`. Return it if it provably equals `inferred`, or else `inferred`."""
        expected = complete_type(annotation, inferred)
        is_equal = compare_types(expected, inferred)
        if is_equal is False:
            raise IRError(f"This is a {inferred.script()}, not a {expected.script()}.")
        return expected if is_equal else inferred

    def get_attribute(self, base: Any, name: str) -> Any:
        if isinstance(base, Value | Constant) and isinstance(ty := base.type, TensorType):
            if name == "astype":
                return lambda dtype: call_operator(self, "astype", (base,), {"dtype": dtype})
            if name in ("shape", "dtype", "ndim"):
                return len(ty.shape) if name == "ndim" else getattr(ty, name)
        return super().get_attribute(base, name)

    def get_item(self, base: Any, key: Any) -> Any:
        if not isinstance(base, _OPERANDS):
            return super().get_item(base, key)
        ty = base.type
        if isinstance(ty, ShapeType):
            return ty.sizes[key]
        if not isinstance(ty, TupleType) or type(key) is not int:
            raise IRError("Only a tuple or a shape can be indexed, by a plain integer.")
        if not -len(ty.fields) <= key < len(ty.fields):
            raise IRError(f"The tuple has {len(ty.fields)} items, so index {key} is invalid.")
        return self.emit_op(GetItem(base, key % len(ty.fields)), ty.fields[key])

    def apply_binary(self, op: ast.AST, lhs: Any, rhs: Any) -> Any:
        has_tensor = isinstance(lhs, Value | Constant) or isinstance(rhs, Value | Constant)
        if has_tensor and type(op) in BINARY:
            return call_operator(self, BINARY[type(op)], (lhs, rhs), {})
        return super().apply_binary(op, lhs, rhs)

    def apply_unary(self, op: ast.AST, operand: Any) -> Any:
        if isinstance(operand, Value | Constant) and type(op) in UNARY:
            return call_operator(self, UNARY[type(op)], (operand,), {})
        return super().apply_unary(op, operand)

    def is_true(self, test: Any) -> bool:
        if isinstance(test, _OPERANDS):
            raise IRError("A tensor has no truth value here: use an `if` statement, or R.where.")
        return bool(test)

    def call_function(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if type(function) is GlobalVar:
            return self._call_global(function.name, args, keywords, None)
        return super().call_function(function, args, keywords)

    def _call_global(
        self, name: str, args: list[Any], keywords: dict[str, Any], annotation: Type | None
    ) -> Value:
        if keywords:
            raise IRError("A function of the module takes its arguments by position.")
        operands, callee = tuple(map(self.to_operand, args)), self.get_sibling(name)
        if isinstance(callee, Function):
            ty = infer_result_type(callee, get_type(callee.body.result), [*map(get_type, operands)])
            if annotation is not None:
                self._check_annotation(annotation, ty)
                ty = complete_type(annotation, ty)
        elif callee is not None:
            raise IRError(f"{name} is a tensor function: call it with R.call_tir.")
        elif annotation is None:
            raise IRError(f"The result of {name} is not known yet: annotate this call's type.")
        else:
            ty = complete_type(annotation)
        return self.emit_op(CallFunction(name, operands), ty)

    def unpack_target(self, target: ast.expr, value: Any) -> Any:
        if isinstance(target, ast.Tuple | ast.List) and isinstance(value, _OPERANDS):
            ty = value.type
            value = ty.sizes if isinstance(ty, ShapeType) else self.unpack_tuple(value)
        return super().unpack_target(target, value)

    def assign_to(self, target: ast.expr, value: Any, annotation: Type | None = None) -> None:
        name = self.get_target_name(target)
        if annotation is not None or _is_graph_value(value):
            operation: Operation = self.to_operand(value)
            ty = get_type(operation)  # type: ignore[arg-type]
            if operation is self._unnamed:
                operation = self.bindings.pop().operation
            if annotation is not None:
                checked = self._check_annotation(annotation, ty)
                defines = isinstance(operation, ReadSizes | CallFunction)
                ty = complete_type(annotation, ty) if defines else checked
            value = Value(name, ty)
            self.bindings.append(Binding(value, operation))
            if isinstance(operation, TupleValue):
                self.tuples[value] = operation
            self._last_assignment = name, annotation
        self._unnamed, self._effects = None, {}
        self.define_name(name, value)

    def parse_statements(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            if self.result is not None:
                raise self.source.make_error(node, "This statement comes after the `return`.")
            self._unnamed, self._effects = None, {}
            super().parse_statements([node])

    def on_assign(self, node: ast.Assign) -> None:
        if len(node.targets) > 1:
            raise IRError("A value of a graph function is bound to one name at a time.")
        super().on_assign(node)

    def on_annassign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            raise IRError("Expected `name: type = value`.")
        annotation = as_type(self, self.evaluate(node.annotation))
        self.assign_to(node.target, self._evaluate_annotated(node.value, annotation), annotation)

    def _evaluate_annotated(self, node: ast.expr, annotation: Type) -> Any:
        """Evaluate `node`. A call of a function that is not parsed yet has type `annotation`."""
        if not isinstance(node, ast.Call):
            return self.evaluate(node)
        function = self.evaluate(node.func)
        args, keywords = self.evaluate_all(node.args), self.evaluate_keywords(node)
        with self.locate_errors(node):
            if type(function) is GlobalVar:
                return self._call_global(function.name, args, keywords, annotation)
            self.in_typed_binding = self._has_return_type
            try:
                return self.call_function(function, args, keywords)
            finally:
                self.in_typed_binding = False

    def on_expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def on_for(self, node: ast.For) -> None:
        match node.iter, node.target:
            case ast.Call(ast.Attribute(_, "loop"), args, []), ast.Tuple(names) if not node.orelse:
                return self._parse_loop(names, self.evaluate_all(args), node.body)
        if self.source.is_text or node.orelse:
            raise IRError("Only a live graph function can hold a loop, over Python values.")
        self.unroll_loop(node, self.evaluate(node.iter))

    def _parse_loop(self, names: list[ast.expr], initial: list[Any], nodes: list[ast.stmt]) -> None:
        """Parse `for state in R.loop(*initial)`: the state's types, and then the body."""
        if self.in_dataflow:
            raise IRError("A loop cannot be in a dataflow block.")
        operands, params = tuple(map(self.to_operand, initial)), []
        *body, last = nodes[len(names) :] or [ast.Pass()]
        if not isinstance(last, ast.Assign | ast.AnnAssign):
            raise IRError("A loop must end by assigning its next state to a name.")
        with self.enter_scope():
            for name, line in zip(map(self.get_target_name, names), nodes):
                if not isinstance(line, ast.AnnAssign) or self.get_target_name(line.target) != name:
                    raise self.source.make_error(line, f"Expected `{name}: type`.")
                state_type = as_type(self, self.evaluate(line.annotation))
                params.append(Value(name, complete_type(state_type)))
                self.define_name(name, params[-1])
            annotation = None
            if isinstance(last, ast.AnnAssign) and last.value:  # It is the type of the whole loop.
                annotation = as_type(self, self.evaluate(last.annotation))
                last = ast.copy_location(ast.Assign([last.target], last.value), last)
            iteration, name, _ = self._parse_arm([*body, last])
        ty: Type = infer_loop_type(loop := Loop(operands, tuple(params), iteration))
        ty = ty if annotation is None else complete_type(annotation, ty)
        self.assign_to(ast.Name(name), self.emit_op(loop, ty))

    def on_return(self, node: ast.Return) -> None:
        if len(self.scopes) > 1 or node.value is None:
            raise IRError("A graph function returns one value, at its end.")
        self.result = self.to_operand(self.evaluate(node.value))

    def on_if(self, node: ast.If) -> None:
        test = self.evaluate(node.test)
        if not isinstance(test, Value | Constant | Expr):
            self.parse_statements(node.body if test else node.orelse)
            return
        if self.in_dataflow:
            raise IRError("An `if` cannot be in a dataflow block.")
        then, name, annotation = self._parse_arm(node.body)
        otherwise, other_name, other_annotation = self._parse_arm(node.orelse)
        if name != other_name:
            raise IRError(f"Both arms must end by assigning one name, not {name} and {other_name}.")
        results = get_type(then.result), get_type(otherwise.result)
        ty = results[0] if compare_types(*results) else join_types(*results)
        if annotation is not None and structural_equal(annotation, other_annotation):
            ty = complete_type(annotation, ty)
        self.assign_to(ast.Name(name), self.emit_op(Branch(test, then, otherwise), ty))

    def _parse_arm(self, nodes: list[ast.stmt]) -> tuple[Sequence, str, Type | None]:
        outer = self.blocks, self.bindings
        self.blocks, self.bindings, self._last_assignment = [], [], None
        with self.enter_scope():
            self.parse_statements(nodes)
            if self._last_assignment is None:
                raise IRError("Both arms of an `if` must end by assigning to the same name.")
            name, annotation = self._last_assignment
            result = self.names[name]
        if self.bindings and self.bindings[-1].value is result:
            if isinstance(self.bindings[-1].operation, (*_OPERANDS, Expr)):
                result = self.bindings.pop().operation
        for other in self.shadowed:
            if other != name and isinstance(self.names.get(other), Value):
                raise IRError(f"An `if` defines only {name!r}, so it cannot change {other!r}.")
        self._close_block()
        arm = Sequence(tuple(self.blocks), result)
        self.blocks, self.bindings = outer
        return arm, name, annotation


def _is_graph_value(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_graph_value, value))
    return isinstance(value, (*_OPERANDS, Effect))
