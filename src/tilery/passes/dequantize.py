"""Dequantizing the quantized constants that no GEMM can read in their packed form."""

from __future__ import annotations

import functools

from tilery.graph import Call, CallKernel, Constant, Function, Value
from tilery.ir import Expr, Node, clear_closure, find, map_fields
from tilery.passes.traversal import create_function_pass


@create_function_pass
def dequantize_constants(function: Function) -> Function:
    """Replace each quantized constant by a float32 one, except for a matmul's rhs or a kernel."""
    if not any(constant.quantized is not None for constant in find(function, Constant)):
        return function

    @functools.cache
    def dequantize_constant(constant: Constant) -> Constant:
        return constant if constant.quantized is None else Constant(constant.quantized.dequantize())

    def visit_node(item: Node) -> Node:
        match item:
            case Constant():
                return dequantize_constant(item)
            case CallKernel():  # Its parameter may have a packed layout.
                return item
            case Call("matmul", (Node() as lhs, Constant() as rhs)):
                return item.replace(args=(visit_node(lhs), rhs))
        return item if isinstance(item, Expr | Value) else map_fields(item, visit_node)

    result = map_fields(function, visit_node)
    clear_closure(visit_node)
    return result
