"""Import-time folding of shape tensors, whose elements are constants or size expressions.

It evaluates the same operator definitions as the kernels use, which turns a chain of Shape, Gather,
arithmetic and Concat into symbolic sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from tilery.arith import simplify_size
from tilery.base import BOOL, INT32, INT64
from tilery.graph import Call, Operand, TensorType, expand_call, get_tensor_type
from tilery.ir import Const, Expr, Prim, Var, const, get_constant_int, walk
from tilery.tensor.compute import Index, Tensor, Trace
from tilery.tensor.evaluate import evaluate

#: The maximum element count of a shape tensor, and node count of one of its expressions.
MAX_SIZE_COUNT, _MAX_NODE_COUNT = 64, 400


def get_static_shape(tensor: TensorType, max_count: float = math.inf) -> tuple[int, ...] | None:
    """Return the shape if it is static and has at most `max_count` elements, or else None."""
    sizes = tuple(size for size in map(get_constant_int, tensor.shape) if size is not None)
    return sizes if len(sizes) == len(tensor.shape) and math.prod(sizes) <= max_count else None


def fold_sizes(
    call: Call, get_elements: Callable[[Operand], np.ndarray]
) -> list[list[Expr]] | None:
    """Return the flat elements of each result of `call`, or None if they cannot be folded."""
    placeholders: set[Var] = set()

    def make_tensor(operand: Operand) -> Tensor:
        table, operand_type = get_elements(operand), get_tensor_type(operand)

        def load_element(index: Index) -> Expr:
            constants = map(get_constant_int, map(simplify_size, index))
            coordinates = [j for j in constants if j is not None]
            if len(coordinates) < len(index):
                placeholders.add(var := Var("unknown", operand_type.dtype))
                return var
            if not all(0 <= j < size for j, size in zip(coordinates, table.shape)):
                return const(0, operand_type.dtype)  # In the untaken arm of a select.
            value = table[tuple(coordinates)]
            return value if isinstance(value, Expr) else const(value, operand_type.dtype)

        return Tensor(operand_type.shape, load_element, operand_type.dtype)

    with Trace() as trace:
        result = expand_call(call, make_tensor)
    if trace.stages or trace.checks:
        return None
    results = []
    for tensor in [result] if isinstance(result, Tensor) else result:
        indices = itertools.product(*(range(get_constant_int(size, 0)) for size in tensor.shape))
        results.append([_simplify_element(tensor[index]) for index in indices])
        for value in results[-1]:
            for count, item in enumerate(walk(value)):
                is_check = isinstance(item, Prim) and item.op == "checked"
                if count > _MAX_NODE_COUNT or is_check or item in placeholders:
                    return None
    return results


def _simplify_element(value: Expr) -> Expr:
    if isinstance(value, Const | Var):
        return value
    if all(
        isinstance(x, Const) or (isinstance(x, Prim) and x.op != "checked") for x in walk(value)
    ):
        return const(evaluate(value, {}), value.dtype)
    is_size = value.dtype in (BOOL, INT32, INT64)
    return simplify_size(value).astype(value.dtype) if is_size else value
