"""Small rewrites of single calls. None changes a NaN, an infinity or the sign of a zero."""

from __future__ import annotations

import math

import numpy as np

from tilery.arith import is_same_size, product
from tilery.graph import Builder, Call, Constant, Operand, TensorType, constant, get_tensor_type
from tilery.graph.pattern import get_scalar_value
from tilery.ir import get_constant_int
from tilery.ops.common import normalize_axes
from tilery.passes.traversal import CallRule, create_call_pass, get_operands, has_type

#: Operators that keep the elements in row-major order.
RESHAPES = ("reshape", "flatten", "nn.batch_flatten", "expand_dims", "squeeze")
#: Operator → its right identity. Adding +0.0 would turn -0.0 into +0.0.
_IDENTITIES = {"add": -0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0, "power": 1.0}
_CHANNELS_FIRST = {f"nn.conv{len(axes)}d": axes for axes in ("W", "HW", "DHW")}


def _remove_if_same_type(_: Builder, call: Call, result: TensorType) -> Operand | None:
    """Remove a call of an operator that is the identity whenever it preserves the type."""
    x = get_operands(call)[0]
    return x if has_type(x, result) else None


def _simplify_reshape(builder: Builder, call: Call, result: TensorType) -> Operand | None:
    x = get_operands(call)[0]
    if (inner := builder.get_producer(x, *RESHAPES)) and not has_type(x, result):
        # The inner reshape must have no run-time check of its element count.
        if is_same_size(
            product(get_tensor_type(inner.args[0]).shape), product(get_tensor_type(x).shape)
        ):
            x = get_operands(inner)[0]
            if not has_type(x, result):
                return builder.call("reshape", x, shape=result.shape)
    return x if has_type(x, result) else None


def get_permutation(call: Call) -> tuple[int, ...]:
    rank, axes = len(get_tensor_type(call.args[0]).shape), call.attrs["axes"]
    return tuple(reversed(range(rank))) if axes is None else normalize_axes(axes, rank)


def _simplify_permute(builder: Builder, call: Call, _: TensorType) -> Operand | None:
    x, order = get_operands(call)[0], get_permutation(call)
    if inner := builder.get_producer(x, "permute_dims"):
        x, order = get_operands(inner)[0], tuple(get_permutation(inner)[axis] for axis in order)
    if order == tuple(range(len(order))):
        return x
    return builder.call("permute_dims", x, axes=order) if inner else None


def _simplify_slice(builder: Builder, call: Call, result: TensorType) -> Operand | None:
    forward = all(get_constant_int(step, 0) > 0 for step in call.attrs["strides"] or ())
    checks = call.attrs["assume_inbound"]
    return _remove_if_same_type(builder, call, result) if forward and not checks else None


def _simplify_pad(_: Builder, call: Call, result: TensorType) -> Operand | None:
    is_identity = all(get_constant_int(width) == 0 for width in call.attrs["pad_width"])
    return get_operands(call)[0] if is_identity else None


def collapse_splat(x: Operand) -> Operand:
    """Return `x` with rank 0 if it is a constant whose elements all have the same bits."""
    if not isinstance(x, Constant) or x.quantized is not None or not (x.data.size and x.data.ndim):
        return x
    bits = x.array.view(f"u{x.array.itemsize}")
    first = bits.flat[0]
    if first != bits.flat[bits.size - 1] or not (bits == first).all():
        return x
    return Constant(np.array(first).view(x.data.dtype))


def _simplify_arithmetic(builder: Builder, call: Call, result: TensorType) -> Operand | None:
    x, y = get_operands(call)
    if call.op in ("add", "multiply") and isinstance(x, Constant):
        x, y = y, x
    if call.op == "multiply" and x is y:
        return builder.call("square", x)
    if not has_type(x, result) or (number := get_scalar_value(scalar := collapse_splat(y))) is None:
        return None
    identity = _IDENTITIES[call.op]
    same_sign = math.copysign(1, number) == math.copysign(1, identity)
    if number == identity and (same_sign or not result.dtype.is_float):
        return x
    if call.op == "power" and (power := _simplify_power(builder, x, number)) is not None:
        return power
    return None if scalar is y else builder.call(call.op, x, scalar)


def _simplify_power(builder: Builder, x: Operand, exponent: float) -> Operand | None:
    dtype = get_tensor_type(x).dtype
    if exponent == 2:
        return builder.call("square", x)
    if dtype.is_float and dtype.bits < 32:  # Each step would round.
        return None
    if exponent == 3:
        return builder.call("multiply", builder.call("square", x), x)
    if exponent == -1 and dtype.is_float:
        return builder.call("reciprocal", x)
    if abs(exponent) == 0.5:  # A power differs from a root at -0.0 and at -inf.
        special = builder.call("equal", x, constant(-math.inf, dtype))
        root = builder.call("abs", builder.call("sqrt" if exponent > 0 else "rsqrt", x))
        return builder.call("where", special, constant(math.inf**exponent, dtype), root)
    return None


def _decompose_linear(builder: Builder, call: Call, _: TensorType) -> Operand | None:
    """Decompose into a matmul and an addition, which the later passes match."""
    x, weight, bias = call.args
    if not isinstance(weight, Constant) or weight.quantized is not None:
        return None
    result = builder.call("matmul", x, Constant(weight.array.T), **call.attrs)
    return result if bias is None else builder.call("add", result, bias)


def _canonicalize_conv(builder: Builder, call: Call, _: TensorType) -> Operand | None:
    attrs, axes = dict(call.attrs), _CHANNELS_FIRST[call.op]
    data, kernel, out = (attrs.pop(f"{name}_layout") for name in ("data", "kernel", "out"))
    if (data, kernel, out or data) != (f"NC{axes}", f"OI{axes}", f"NC{axes}"):
        return None
    return builder.call("conv", *call.args, **attrs)


_RULES: dict[str, CallRule] = {
    **dict.fromkeys(("astype", "bitcast", "broadcast_to", "tile"), _remove_if_same_type),
    **dict.fromkeys(RESHAPES, _simplify_reshape),
    **dict.fromkeys(_IDENTITIES, _simplify_arithmetic),
    **dict.fromkeys(_CHANNELS_FIRST, _canonicalize_conv),
    "permute_dims": _simplify_permute,
    "strided_slice": _simplify_slice,
    "nn.pad": _simplify_pad,
    "linear": _decompose_linear,
}
simplify_algebra = create_call_pass(_RULES)
