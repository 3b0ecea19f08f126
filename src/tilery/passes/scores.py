"""Canonicalizing the operations that an exporter emits around the softmax of attention."""

from __future__ import annotations

import math

from tilery.graph import (
    Binding,
    Builder,
    Call,
    Function,
    Operand,
    Value,
    collect_used_values,
    constant,
    get_tensor_type,
    rewrite_bindings,
)
from tilery.graph.pattern import capture, get_scalar_value, match_call, match_scalar
from tilery.ops.common import normalize_axes
from tilery.passes.traversal import (
    count_uses,
    create_function_pass,
    get_operands,
    has_type,
    walk_bindings,
)

_SOFTMAXES = ("nn.softmax", "nn.safe_softmax")
#: A scale is moved only if it is between this and its reciprocal.
_MAX_SCALE = 2.0**10

_X, _ZERO = capture("x"), capture("zero")
_SOFTMAX = match_call("nn.softmax", _X, call="softmax")
_ANY_UNMASKED = match_call(
    "max", match_call("logical_not", match_call("equal", _X, match_scalar(-math.inf))), call="any"
)
_MASKED_ROWS = match_call("where", match_call("logical_not", _ANY_UNMASKED), _ZERO, _SOFTMAX)
_NAN_ROWS = match_call("where", match_call("isnan", _SOFTMAX), _ZERO, _SOFTMAX)


@create_function_pass
def canonicalize_scores(function: Function) -> Function:
    """Scale the scores instead of the queries and keys, and guard rows instead of elements."""
    scores = _collect_scores(function)

    def rewrite_binding(builder: Builder, binding: Binding) -> Operand | None:
        value, call = binding.value, binding.operation
        if not isinstance(call, Call):
            return None
        if call.op == "where" and (guarded := _match_safe_softmax(builder, call, value)):
            return guarded
        if value not in scores or call.op == "where":
            return None
        x, y = get_operands(call)
        if call.op == "matmul":
            (x, first), (y, second) = _strip_scale(builder, x), _strip_scale(builder, y)
            if [x, y] != get_operands(call):
                matmul = builder.call("matmul", x, y, **call.attrs)
                return _emit_scale(builder, matmul, first * second)
        elif has_type(x, value.type) and (scalar := get_scalar_value(y)) is not None:
            if call.op == "add" and scalar == 0:  # A softmax ignores the sign of a zero.
                return x
            if call.op == "divide" and _is_moderate(scalar):
                return _emit_scale(builder, x, 1 / scalar)
        return None

    return rewrite_bindings(function, rewrite_binding)


def _collect_scores(function: Function) -> set[Value]:
    """Return the float32 and float64 values, back to a matmul, that only a softmax uses."""
    uses, reached, scores = count_uses(function), set[Value](), set[Value]()
    for binding in reversed(list(walk_bindings(function.body))):
        value, call = binding.value, binding.operation
        if not isinstance(call, Call):
            continue
        if call.op in _SOFTMAXES:
            reached.update(collect_used_values(call))
        elif value in reached and uses[value] == 1:
            if call.op in ("add", "multiply", "divide", "where", "matmul"):
                if all(get_tensor_type(x).dtype in ("float32", "float64") for x in call.args[-2:]):
                    scores.add(value)
                    reached.update(() if call.op == "matmul" else collect_used_values(call))
    return scores


def _is_moderate(scale: float) -> bool:
    return 1 / _MAX_SCALE <= scale <= _MAX_SCALE


def _strip_scale(builder: Builder, x: Operand) -> tuple[Operand, float]:
    if call := builder.get_producer(x, "multiply"):
        for source, other in (get_operands(call), get_operands(call)[::-1]):
            scale = get_scalar_value(other)
            if scale is not None and _is_moderate(scale) and has_type(source, get_tensor_type(x)):
                return source, scale
    return x, 1.0


def _emit_scale(builder: Builder, x: Operand, scale: float) -> Operand:
    return builder.call("multiply", x, constant(scale, get_tensor_type(x).dtype))


def _match_safe_softmax(builder: Builder, call: Call, result: Value) -> Operand | None:
    """Match a softmax whose NaN rows, or only its fully masked rows, are replaced by zeros."""
    for pattern in (_NAN_ROWS, _MASKED_ROWS):
        for match in pattern.find_matches(builder, call):
            x, zero, axis = (
                match["x"],
                get_scalar_value(match["zero"]),
                match["softmax"].attrs["axis"],
            )
            if zero != 0 or math.copysign(1, zero) < 0 or not has_type(x, result.type):
                continue
            if pattern is _NAN_ROWS:
                return builder.call("nn.safe_softmax", x, axis=axis, hide_nan=True)
            rank, attrs = len(get_tensor_type(x).shape), match["any"].attrs
            if attrs["keepdims"] and normalize_axes(attrs["axis"], rank) == normalize_axes(
                axis, rank
            ):
                return builder.call("nn.safe_softmax", x, axis=axis)
    return None
