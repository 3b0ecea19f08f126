"""Constant propagation.

Constants, sizes and branches determine one another, so one walk in program order folds all
three.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilery.arith import is_same_size, simplify_size
from tilery.base import INT64
from tilery.graph import (
    Binding,
    Branch,
    Builder,
    Call,
    Constant,
    Function,
    GetItem,
    Loop,
    MatchCast,
    Operand,
    Operation,
    ReadSizes,
    Sequence,
    ShapeValue,
    TupleValue,
    Type,
    Value,
    collect_used_values,
    get_type,
)
from tilery.graph.nodes import zip_sizes
from tilery.graph.registry import find_operator
from tilery.ir import (
    Expr,
    Node,
    Var,
    const,
    find,
    get_constant_int,
    map_fields,
    map_nodes,
    substitute,
)
from tilery.passes.folding import fold_call, is_dequantization
from tilery.passes.traversal import create_function_pass


@create_function_pass
def propagate_constants(function: Function) -> Function:
    """Fold constants, and remove the aliases, tuples, casts and branches that are static."""
    return _Propagator(function, fold_call).rewrite_function()


@create_function_pass
def propagate_float_constants(function: Function) -> Function:
    """Run `propagate_constants`, but leave each call that dequantizes a constant unfolded."""

    def fold_float_call(call: Call, result: Type) -> Operand | None:
        return None if is_dequantization(call, result) else fold_call(call, result)

    return _Propagator(function, fold_float_call).rewrite_function()


class _Propagator:
    def __init__(self, function: Function, fold: Callable[[Call, Type], Operand | None]) -> None:
        self.function, self.fold_call, self.builder = function, fold, Builder()
        self.values: dict[Value, Operand] = {}
        #: Each size variable in scope, mapped to its known value or to itself.
        self.sizes: dict[Var, Expr] = {var: var for var in find(function.params, Var)}
        self.any_size_known = False
        self.uses_left = Counter(collect_used_values(function.body))

    def rewrite_function(self) -> Function:
        result = self.visit_body(self.function.body)
        return self.function.replace(body=self.builder.build_sequence(result))

    def visit_body(self, body: Sequence) -> Operand:
        for binding in body.iterate_bindings():
            if (replacement := self._visit_binding(binding)) is not binding.value:
                self.values[binding.value] = replacement
        result: Operand = self._substitute_known(body.result)
        return result

    def _visit_nested(self, body: Sequence, params: tuple[Value, ...] = ()) -> Sequence:
        """Rebuild a nested `body`. Its size variables, and those of `params`, are local to it."""
        outer_count = len(self.sizes)
        for var in find(params, Var):
            self.sizes.setdefault(var, var)
        rebuilt = self.builder.build_nested(partial(self.visit_body, body))
        while len(self.sizes) > outer_count:
            self.sizes.popitem()
        return rebuilt

    def _visit_binding(self, binding: Binding) -> Operand:
        value, old = binding.value, binding.operation
        if isinstance(old, Branch):
            condition = self._substitute_known(old.condition)
            if (taken := _evaluate_condition(condition)) is not None:
                return self._cast_to(self.visit_body(old.then if taken else old.otherwise), value)
            arms = map(self._visit_nested, (old.then, old.otherwise))
            return self._emit_binding(value, Branch(condition, *arms))
        if isinstance(old, Loop):
            initial = self._substitute_known(old.initial)
            params = tuple(Value(p.name, self._substitute_known(p.type)) for p in old.params)
            self.values.update(zip(old.params, params))
            body = self._visit_nested(old.body, params)
            return self._emit_binding(value, Loop(initial, params, body))
        operation = self._substitute_known(old)
        match operation:
            case Value() | Constant() | TupleValue() | ShapeValue() | Expr():
                return self._cast_to(operation, value)
            case MatchCast(source):
                return self._cast_to(source, value)
            case GetItem(TupleValue(fields), index):
                return self._cast_to(fields[index], value)
            case ReadSizes(Constant(np.ndarray() as data)) if (data >= 0).all():
                return self._cast_to(ShapeValue(tuple(map(const, data.flat))), value)
            case Call(op, args, attrs):
                if attrs is not old.attrs:  # type: ignore[union-attr]
                    operation = find_operator(op).create_call(*args, **attrs)
                folded = self.fold_call(operation, self._substitute_known(value.type))
                if folded is not None:
                    return folded
        return self._emit_binding(value, operation)

    def _emit_binding(self, value: Value, operation: Operation) -> Value:
        if (known := self._substitute_known(value.type)) is not value.type:
            value = value.replace(type=known)
        if not isinstance(operation, Call):
            for var in find(known, Var):
                self.sizes.setdefault(var, var)
        return self.builder.add_binding(Binding(value, operation))

    def _cast_to(self, source: Operand, value: Value) -> Operand:
        """Return `source` as `value`, and bind the new size variables of `value`'s type."""
        if (pairs := zip_sizes(get_type(source), value.type)) is None:
            return self._emit_binding(value, MatchCast(source))
        for size, expected in pairs:
            if isinstance(expected, Var) and expected not in self.sizes:
                self.sizes[expected], self.any_size_known = size, True
        if all(is_same_size(size, self._substitute_known(expected)) for size, expected in pairs):
            return source
        return self._emit_binding(value, MatchCast(source))

    def _substitute_known(self, root: Any) -> Any:
        """Return `root` in terms of the new values and the known sizes."""
        return map_nodes(root, self._visit_node)

    def _visit_node(self, item: Node) -> Node:
        if isinstance(item, Value):
            replacement = self.values.get(item, item)
            self.uses_left[item] -= 1
            if not self.uses_left[item]:  # Frees the intermediates in a chain of folded weights.
                self.values.pop(item, None)
            return replacement
        if isinstance(item, Expr):
            if not self.any_size_known:
                return item
            known = {v: self.sizes[v] for v in find(item, Var) if self.sizes.get(v, v) is not v}
            changed = substitute(item, known)
            return simplify_size(changed) if known and changed.dtype is INT64 else changed
        if isinstance(item, Constant) or (isinstance(item, Type) and not self.any_size_known):
            return item
        return map_fields(item, self._visit_node)


def _evaluate_condition(condition: Operand) -> bool | None:
    if isinstance(condition, Constant):
        return bool(condition.array.item()) if condition.data.size == 1 else None
    known = get_constant_int(simplify_size(condition)) if isinstance(condition, Expr) else None
    return None if known is None else bool(known)
