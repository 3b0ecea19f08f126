"""The parser of tensor functions: their parameters and mutable scalars."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from tilery.base import FLOAT64, HANDLE, DType, IRError
from tilery.ir import (
    Expr,
    ExprLike,
    Var,
    apply,
    as_expr,
    ceildiv,
    ceildiv_exactly,
    const,
    find,
    fold,
    substitute,
)
from tilery.script.parser.evaluator import OUT_OF_SCOPE
from tilery.script.parser.mutation import find_mutable_scalars
from tilery.script.parser.ranges import as_vector
from tilery.script.parser.source import Source
from tilery.script.parser.tensor import TensorParser
from tilery.script.parser.values import Slot
from tilery.tensor import Alloc, Axis, Bind, Body, Buffer, FunctionAttrs, PrimFunc, Stmt, store
from tilery.tensor.access import collect_data_scalars, has_early_exit

_SCALARS = (Expr, int, float)


@dataclass(frozen=True, slots=True)
class Let:
    """The annotation of a name that is bound once."""

    dtype: DType | None = None

    def __getitem__(self, kind: Any) -> Let:
        return Let(kind.dtype)


class KernelParser(TensorParser):
    def __init__(self, source: Source, captured: Mapping[str, Any]) -> None:
        super().__init__(source, captured)
        self.params: list[Buffer | Var] = []
        #: The variables passed as `elem_offset`. `data` is a buffer's first element, so they are 0.
        self.offsets: list[Var] = []
        self.mutable_scalars: set[ast.AST] = set()
        #: For each open scope: its statements so far, and its run-time loop depth.
        self.open_scopes: list[tuple[list[Stmt], int]] = [(self.statements, 0)]

    def parse_function(self, node: ast.FunctionDef, attrs: dict[str, Any]) -> PrimFunc:
        self.attrs, self.mutable_scalars = attrs, find_mutable_scalars(node)
        self.declare_sizes(node)
        args = self.parse_parameters(node)
        # Scalars come first, since the shape of a buffer may use a later one.
        order = sorted(args, key=lambda arg: "Buffer" in ast.unparse(_get_callee(arg.annotation)))
        params = {arg.arg: self._parse_parameter(arg) for arg in order}
        self.params = [params[arg.arg] for arg in args]
        returns = self.evaluate(node.returns) if node.returns else None
        if returns is not None:
            attrs["returns"] = self._get_dtype(returns, node.returns or node)
        for arg, param in zip(args, self.params):
            if isinstance(param, Var) and arg in self.mutable_scalars:
                self.emit_store(self._allocate_slot(arg.arg, param.dtype, "annotation"), param)
        self.parse_statements(node.body)
        if not all(map(self.is_unbound, self.offsets)):
            raise IRError("An `elem_offset` with a value is only supported in T.decl_buffer.")
        zeros = {var: const(0, var.dtype) for var in self.offsets}
        body = substitute(tuple(self.statements), zeros)
        return PrimFunc(tuple(self.params), body, cast(FunctionAttrs, attrs))

    def _parse_parameter(self, arg: ast.arg) -> Buffer | Var:
        name, annotation = self.parse_annotation(arg)
        if isinstance(annotation, Buffer):
            param: Buffer | Var = annotation.replace(name=name)
        else:
            param = Var(name, self._get_dtype(annotation, arg.annotation or arg))
        self.define_name(arg.arg, param)
        return param

    def _get_dtype(self, annotation: Any, node: ast.AST) -> DType:
        dtype = getattr(annotation, "dtype", None)
        if not isinstance(dtype, DType):
            raise self.source.make_error(node, "Expected a type, such as T.int64 or T.Buffer(...).")
        return dtype

    def match_parameter(self, handle: Any, buffer: Buffer) -> None:
        if handle not in self.params or handle.dtype is not HANDLE or len(self.scopes) > 1:
            raise IRError("Expected a region, or a T.handle parameter that is not matched yet.")
        self.params[self.params.index(handle)] = buffer
        self.names[handle.name] = self.get_pointer(buffer)

    def is_unbound(self, size: Expr) -> bool:
        """Return whether `size` is a declared variable that no parameter defines."""
        declared = size in self.sizes.values() or size in self.captured.values()
        return declared and size not in find(self.params, Var)

    def apply_binary(self, op: ast.AST, lhs: Any, rhs: Any) -> Any:
        if not isinstance(op, ast.BitAnd | ast.BitOr | ast.BitXor):
            _check_literal(lhs, rhs)
        return super().apply_binary(op, lhs, rhs)

    def call_function(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if getattr(function, "func", None) in (apply, fold) and len(args) > 1:
            _check_literal(*args[-2:])
        if function is ceildiv and not keywords and self._depends_on_data(args):
            function = ceildiv_exactly
        return super().call_function(function, args, keywords)

    def _depends_on_data(self, args: list[Any]) -> bool:
        """Return whether `args` use a scalar of a kernel that may have any value of its dtype."""
        if not self.params:
            return False
        bindings = [s for body, _ in self.open_scopes for s in body if isinstance(s, Bind)]
        return not collect_data_scalars(self.params, bindings).isdisjoint(find(args, Var))

    def get_item(self, base: Any, key: Any) -> Any:
        for item in key if type(key) is tuple else (key,):
            if type(base) is Buffer and type(item) is slice and item.step is None:
                if any(type(end) is int and end < 0 for end in (item.start, item.stop)):
                    raise IRError("A slice of a buffer cannot count from the end: use its size.")
        return super().get_item(base, key)

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        self.open_scopes.append((self.statements, self.loops.count(None)))
        with super().enter_scope():
            yield
        self.open_scopes.pop()

    def parse_body(self, nodes: list[ast.stmt], names: Mapping[str, Any] = {}) -> Body:
        """Parse a nested body. An outer name that it shadowed is out of scope afterwards."""
        statements = super().parse_body(nodes, names)
        self.names.update(dict.fromkeys(self.shadowed, OUT_OF_SCOPE))
        return statements

    def emit_statement(self, value: Any) -> None:
        if isinstance(value, Stmt) and has_early_exit(value, ["return"]):
            raise IRError("A `return` in this macro would end the whole kernel: use an `else`.")
        super().emit_statement(value)

    def emit_store(self, element: Any, value: Any) -> None:
        _check_literal(element, value)
        super().emit_store(element, value)

    def assign_to(self, target: ast.expr, value: Any) -> None:
        if any(isinstance(item, Stmt) for item in (value if type(value) is tuple else [value])):
            raise IRError("This is a statement, which has no value and runs on a line of its own.")
        if isinstance(target, ast.Name):
            self._assign_name(target, value)
        elif isinstance(target, ast.Subscript) and self._is_python_item(target):
            super().assign_to(target, self.bind_loads(value, "item"))
        else:
            super().assign_to(target, value)

    def _is_python_item(self, target: ast.Subscript) -> bool:
        name = getattr(target.value, "id", "")
        if not isinstance(self.names.get(name), list | dict):
            return False
        if name not in self.scopes[-1]:
            raise IRError(f"{name!r} cannot change in a loop or a branch: use T.alloc_buffer.")
        return True

    def _assign_name(self, target: ast.Name, value: Any) -> None:
        name = target.id
        if type(value) is not Axis and (slot := self._get_slot(name)):
            _check_representable(name, slot, as_expr(as_vector(value), slot.value.dtype))
            self.emit_store(slot.value, value)
        elif isinstance(value, _SCALARS) and target in self.mutable_scalars:
            element = self._allocate_slot(name, as_expr(value).dtype, _get_origin(value))
            self.emit_store(element, value)
        else:
            is_sequence = type(value) in (tuple, list)
            super().assign_to(target, self.bind_loads(value, name) if is_sequence else value)

    def _allocate_slot(self, name: str, dtype: Any, origin: str) -> Expr:
        buffer = Buffer(name, (), dtype, "local")
        self.statements.append(Alloc(buffer))
        self.define_name(name, Slot(buffer[()], origin))
        return buffer[()]

    def _get_slot(self, name: str) -> Slot | None:
        """Return the slot of `name`, allocating one if a branch assigns to an outer scalar."""
        previous = self.names.get(name)
        if isinstance(previous, _SCALARS) and name not in self.scopes[-1] and name != "_":
            scope_index = max(depth for depth, names in enumerate(self.scopes) if name in names)
            statements, loop_depth = self.open_scopes[scope_index]
            if loop_depth == self.loops.count(None):  # Else a loop's earlier reads would be stale.
                element = Buffer(name, (), as_expr(previous).dtype, "local")[()]
                statements += (Alloc(element.buffer), store(element, previous))
                previous = self.names[name] = Slot(element, _get_origin(previous))
        return previous if type(previous) is Slot else None

    def on_annassign(self, node: ast.AnnAssign) -> None:
        annotation = self.evaluate(node.annotation)
        is_let = isinstance(annotation, Let)
        dtype = annotation.dtype if is_let else self._get_dtype(annotation, node.annotation)
        if not isinstance(node.target, ast.Name) or (node.value is None and is_let):
            raise IRError("Expected `name: type = value`.")
        name = node.target.id
        if node.value is None:
            self._allocate_slot(name, dtype, "annotation")
            return
        value = as_expr(as_vector(self.evaluate(node.value)), dtype and dtype.scalar)
        value = value.astype(dtype or value.dtype)
        if type(previous := self.names.get(name)) is Slot and not is_let:
            self.emit_store(previous.value, value)
        elif node.target in self.mutable_scalars and not is_let:
            self.emit_store(self._allocate_slot(name, value.dtype, "annotation"), value)
        else:
            self.define_name(name, self.emit_bind(name, value))


def _get_origin(initial: ExprLike) -> str:
    return "value" if isinstance(initial, Expr) else "number"


def _check_representable(name: str, slot: Slot, value: Expr) -> None:
    """Reject an assignment that would silently truncate, such as a float after `total = 0`."""
    old, new = slot.value.dtype, value.dtype
    loses_kind = (new.is_float and not old.is_float) or (old.kind == "bool" and new.kind != "bool")
    loses_bits = slot.origin == "number" and new is FLOAT64
    if slot.origin != "annotation" and (loses_kind or loses_bits):
        raise IRError(
            f"{name!r} began as {old}, which cannot hold this {new}. "
            f"Annotate its first assignment: `{name}: T.{new} = …`."
        )


def _check_literal(a: Any, b: Any) -> None:
    """Reject an integer literal that would wrap in the dtype of the other operand."""
    literal, other = (a, b) if type(a) is int else (b, a)
    if type(literal) is int and isinstance(other, Expr) and other.dtype.is_integer:
        lowest, highest = other.dtype.limits
        if not lowest <= literal <= highest:
            raise IRError(f"{literal} does not fit in {other.dtype}: cast the other operand.")


def _get_callee(annotation: ast.expr | None) -> ast.expr:
    """Return the function that `annotation` calls, looking through `I.named`."""
    while isinstance(annotation, ast.Call):
        is_named = getattr(annotation.func, "attr", "") == "named" and annotation.args
        annotation = annotation.args[-1] if is_named else annotation.func
    return annotation or ast.Constant(None)
