"""Keeping wraparound semantics for arithmetic on a user's integer scalars.

The analyzer assumes that integers do not overflow. That holds for sizes and loop variables, but a
scalar parameter or a loaded value may have any value of its dtype.
"""

from __future__ import annotations

from tilery.arith import is_index
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Var,
    const,
    find,
    map_fields,
    map_nodes,
    reinterpret,
    rewrite,
    substitute,
    walk,
)
from tilery.ir.expr import COMPARISONS
from tilery.tensor import Axis, Bind, Body, Buffer, For, Load, PrimFunc, Region, Store
from tilery.tensor.access import collect_data_scalars

_NEVER_OVERFLOWING = frozenset((*COMPARISONS, "and", "or", "not", "select", "min", "max"))


def preserve_wraparound(func: PrimFunc) -> PrimFunc:
    """Make the arithmetic on data scalars in conditions, bindings and remainders opaque.

    Other address arithmetic, and the loop guards on its variables, stay transparent: bounds
    checks and vectorization depend on them.
    """
    bindings = find(func.body, Bind)
    scalars = {var for var in collect_data_scalars(func.params, bindings) if var.dtype.is_integer}
    varying = {x.var for x in walk(func.body) if isinstance(x, For | Axis | Bind)} - scalars

    def hide_dividend(item: Node) -> Node | None:
        """Make a dividend opaque, since no bounds check would detect a wrong remainder."""
        if not (isinstance(item, Prim) and item.op in ("mod", "floormod")):
            return None
        dividend, divisor = item.args
        if dividend.dtype.kind != "int" or isinstance(dividend, Load) or dividend in func.params:
            return None
        loads = find(dividend, Load)
        variables = find(substitute(dividend, dict.fromkeys(loads, const(0))), Var)
        if not varying.isdisjoint(variables) or (not loads and scalars.isdisjoint(variables)):
            return None
        return item.replace(args=(reinterpret(dividend, dividend.dtype), divisor))

    body = rewrite(func.body, hide_dividend, {buffer: buffer for buffer in find(func, Buffer)})
    address_variables = _collect_address_variables(body) if scalars else set()
    visited: dict[Node, Node] = {}

    def hide_variables(value: Expr, variables: set[Var]) -> Expr:
        operations = [item for item in find(value, Prim) if _may_overflow(item)]
        operands = variables.intersection(find(operations, Var))
        return substitute(value, {var: reinterpret(var, var.dtype) for var in operands})

    def visit_node(item: Node) -> Node:
        if item.is_symbol or isinstance(item, Load | Region):
            return item
        if item not in visited:
            if isinstance(item, Bind) and is_index(item.value):
                variables = set() if item.var in address_variables else scalars
                value = hide_variables(item.value, variables)
                visited[item] = item if value is item.value else item.replace(value=value)
            elif isinstance(item, Prim) and item.op in COMPARISONS and is_index(item):
                is_guard = not varying.isdisjoint(find(item, Var))
                variables = scalars - address_variables if is_guard else scalars
                visited[item] = hide_variables(item, variables)
            else:
                visited[item] = map_fields(item, visit_node)
        return visited[item]

    body = map_nodes(body, visit_node) if scalars else body
    return func if body is func.body else func.replace(body=body)


def _may_overflow(operation: Prim) -> bool:
    if operation.op == "cast":
        return operation.args[0].dtype.value_bits > operation.dtype.value_bits
    return operation.op not in _NEVER_OVERFLOWING


def _collect_address_variables(body: Body) -> set[Var]:
    """Return the variables that indices, regions, loop bounds and buffer shapes depend on."""
    bitcasts = [item for item in find(body, Prim) if item.op == "reinterpret"]
    hidden = {item: const(0, item.dtype) for item in bitcasts if item.dtype is item.args[0].dtype}
    nodes = list(walk(substitute(body, hidden), into_symbols=False))
    roots: list[object] = []
    for item in nodes:
        if isinstance(item, Load | Store):
            roots.append(item.indices)
        elif isinstance(item, For):
            roots.append((item.start, item.extent))
        elif isinstance(item, Region | Axis | Buffer):
            roots.append(item)
    variables = set(find(roots, Var))
    for binding in reversed(nodes):
        if isinstance(binding, Bind) and binding.var in variables:
            variables.update(find(binding.value, Var))
    return variables
