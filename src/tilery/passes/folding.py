"""Constant folding, which runs the operator's own definition."""

from __future__ import annotations

import numpy as np

from tilery.arith import product, simplify_size
from tilery.base import TileryError
from tilery.graph import (
    Call,
    Constant,
    Operand,
    TensorType,
    TupleValue,
    Type,
    Value,
    expand_call,
    flatten_type,
)
from tilery.graph.interpreter import evaluate_call
from tilery.ir import Var, get_constant_int, walk
from tilery.tensor.compute import Program, Trace

#: A result is folded if it has at most this many elements, or twice as many as its operands.
_MAX_SMALL_RESULT = 1 << 16
#: Sorts and scans are interpreted element by element, so only short ones are folded.
_MAX_INTERPRETED_ELEMENTS = 1 << 12


def is_random(call: Call) -> bool:
    """Return whether `call` is nondeterministic. Such operators are named "random.*"."""
    return call.op.startswith("random")


def is_dequantization(call: Call, result: Type) -> bool:
    """Return whether `call` reads a quantized constant, or widens quantized elements to floats."""
    match call, result:
        case Call("astype", (Constant(np.ndarray()) as source,)), TensorType(_, dtype):
            is_quantized = source.type.dtype.is_integer or source.type.dtype.is_narrow
            return dtype.is_float and is_quantized
        case Call("dequantize"), _:
            return True
    return any(isinstance(arg, Constant) and arg.quantized is not None for arg in call.args)


def fold_call(call: Call, result: Type) -> Operand | None:
    """Return the value of `call`, if it is constant and small enough. Views share their data."""
    if any(isinstance(arg, Value) for arg in call.args) or is_random(call):
        return None
    input_size = 0
    for item in walk(call, into_symbols=False):
        if isinstance(item, Value | Var):
            return None
        input_size += item.data.size if isinstance(item, Constant) else 0
    kinds = (kind for kind in flatten_type(result) if isinstance(kind, TensorType))
    output_size = get_constant_int(simplify_size(sum(product(kind.shape) for kind in kinds)))
    if output_size is None or output_size > max(_MAX_SMALL_RESULT, 2 * input_size):
        return None
    try:
        if max(input_size, output_size) > _MAX_INTERPRETED_ELEMENTS and _has_program(call):
            return None
        value = evaluate_call(call)
    except TileryError:  # A failed check is an error only if the program gets here when it runs.
        return None
    return TupleValue(tuple(map(Constant, value))) if isinstance(value, tuple) else Constant(value)


def _has_program(call: Call) -> bool:
    with Trace() as trace:
        expand_call(call)
    return any(isinstance(stage, Program) for stage in trace.stages)
