"""Keeping masks small, by moving broadcasts after the elementwise operations that read them."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.arith import is_same_size
from tilery.base import BOOL
from tilery.graph import Builder, Call, Operand, TensorType, TupleValue, constant, get_tensor_type
from tilery.graph.pattern import get_scalar_value
from tilery.ir import ExprLike, const, get_constant_int
from tilery.passes.algebra import RESHAPES, collapse_splat
from tilery.passes.traversal import create_call_pass, get_operands, has_type

_LOGICAL_IDENTITIES = {"logical_and": 1, "bitwise_and": 1, "logical_or": 0, "bitwise_or": 0}
_POINTWISE = (
    *_LOGICAL_IDENTITIES,
    *("logical_not", "bitwise_not", "where", "astype", "add", "subtract", "multiply"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)


def _sink_broadcasts(builder: Builder, call: Call, result: TensorType) -> Operand | None:
    """Apply an elementwise `call` to its operands before they are broadcast."""
    if not all(_can_broadcast(get_tensor_type(x).shape, result) for x in call.args):
        return None
    args = [_strip_broadcasts(builder, x) for x in get_operands(call)]
    if (value := _fold_trivial(builder, call.op, args, result)) is None:
        if args == get_operands(call):
            return None
        value = builder.call(call.op, *args, **call.attrs)
    if has_type(value, result):
        return value
    return builder.call("broadcast_to", value, shape=result.shape)


def _can_broadcast(shape: Sequence[ExprLike], result: TensorType) -> bool:
    """Return whether `shape` broadcasts to `result` without a run-time check."""
    pairs = zip(shape[::-1], result.shape[::-1])
    return all(get_constant_int(a) == 1 or is_same_size(a, b) for a, b in pairs)


def _strip_broadcasts(builder: Builder, x: Operand) -> Operand:
    while call := builder.get_producer(x, "broadcast_to", "expand"):
        shapes = get_tensor_type(call.args[0]).shape, call.attrs["shape"]
        if not all(_can_broadcast(shape, get_tensor_type(x)) for shape in shapes):
            break
        x = get_operands(call)[0]
    return collapse_splat(x) if get_tensor_type(x).dtype is BOOL else x


def _fold_trivial(
    builder: Builder, op: str, args: list[Operand], result: TensorType
) -> Operand | None:
    """Return the result, up to broadcasting, if it needs no computation."""
    if op == "where" and (known := get_scalar_value(args[0])) is not None:
        return args[1 if known else 2]
    if op in _LOGICAL_IDENTITIES and result.dtype is BOOL:
        for x, other in (args, args[::-1]):
            if (
                get_scalar_value(other) == _LOGICAL_IDENTITIES[op]
                and get_tensor_type(x).dtype is BOOL
            ):
                return x
    if op == "greater_equal" and get_scalar_value(args[1]) == 0 and _is_iota(builder, args[0]):
        return constant(True)
    return None


def _is_iota(builder: Builder, x: Operand | None) -> bool:
    """Return whether `x` holds consecutive integers from 0."""
    while call := builder.get_producer(x, *RESHAPES):
        x = call.args[0]
    if not (call := builder.get_producer(x, "arange")) or get_tensor_type(x).dtype != "int64":
        return False
    from_zero = call.attrs["end"] is None or get_constant_int(call.attrs["start"]) == 0
    return from_zero and get_constant_int(call.attrs["step"]) == 1


def _split_gather_indices(builder: Builder, call: Call, _: TensorType) -> Operand | None:
    """Replace a "gather_nd" of concatenated indices, so that the concatenation is not stored."""
    data, indices = get_operands(call)
    shape = get_tensor_type(indices).shape[:-1]
    concat = builder.get_producer(indices, "concat")
    if not concat or call.attrs["batch_dims"] or concat.attrs["axis"] not in (-1, len(shape)):
        return None
    columns = concat.args[0]
    assert isinstance(columns, TupleValue)
    column = get_tensor_type(indices).replace(shape=(*shape, const(1)))
    if not all(has_type(x, column) for x in columns.fields):
        return None
    index_tensors: list[Operand] = [builder.call("squeeze", x, axis=-1) for x in columns.fields]
    return builder.call("index_tensor", data, index_tensors)


_RULES = dict.fromkeys(_POINTWISE, _sink_broadcasts) | {"gather_nd": _split_gather_indices}
shrink_masks = create_call_pass(_RULES)
