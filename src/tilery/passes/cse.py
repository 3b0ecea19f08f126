"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tilery.graph import Binding, Builder, Call, Function, GetItem, Operand, Value, rewrite_bindings
from tilery.ir import Expr, Node
from tilery.ir.equality import ValueNumbering
from tilery.passes.folding import is_random
from tilery.passes.traversal import create_function_pass

#: Constants of up to this many elements are compared by content, and larger ones by address.
_MAX_COMPARED_ELEMENTS = 1024


@create_function_pass
def eliminate_common_subexpressions(function: Function) -> Function:
    """Replace each operation by the first equal one in the same body."""
    seen: dict[Hashable, tuple[Value, object]] = {}
    labels = ValueNumbering()

    def find_duplicate(builder: Builder, binding: Binding) -> Operand | None:
        operation = binding.operation
        is_pure_call = isinstance(operation, Call) and not is_random(operation)
        if not is_pure_call and not isinstance(operation, GetItem):
            return None
        # An entry keeps its body alive, so that no later body can get the same id.
        body = builder.bindings
        key = id(body), _compute_key(operation, labels)
        first, _ = seen.setdefault(key, (binding.value, body))
        return None if first is binding.value else first

    return rewrite_bindings(function, find_duplicate)


def _compute_key(item: object, labels: ValueNumbering) -> Hashable:
    """Return a key for structural equality. `repr` distinguishes 0.0 from -0.0, and 1 from True."""
    if isinstance(item, Expr):
        return Expr, labels.get_label(item)
    if isinstance(item, Node):
        if item.is_symbol:
            return item
        return type(item), *(_compute_key(getattr(item, name), labels) for name in item.field_names)
    if isinstance(item, tuple):
        return tuple(_compute_key(child, labels) for child in item)
    if isinstance(item, dict):
        return frozenset((name, _compute_key(value, labels)) for name, value in item.items())
    if isinstance(item, np.ndarray):
        is_small = item.size <= _MAX_COMPARED_ELEMENTS
        content = item.tobytes() if is_small else (item.ctypes.data, item.strides)
        return item.dtype, item.shape, content
    return repr(item)
