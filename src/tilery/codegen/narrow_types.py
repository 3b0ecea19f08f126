"""Operations on narrow types, as expressions of other types. The results equal ml_dtypes'.

LLVM sees a narrow value only as its byte, which it moves and selects.
"""

from __future__ import annotations

import math

from tilery.base import FLOAT32, INT32, UINT8, DType
from tilery.base.narrow_floats import NARROW_FLOATS, FloatEncoding
from tilery.ir import Expr, Prim, apply, const, maximum, minimum, reinterpret, select
from tilery.ir.expr import TYPED_BY_OPERANDS

#: The mantissa bits and the exponent bias of the floats that are encoded, by their width.
_SOURCE_FIELDS = {32: (23, 127), 64: (52, 1023)}


def expand_narrow_op(expr: Prim) -> Expr | None:
    """Return `expr` without a cast or arithmetic on a narrow type, or None if it is neither."""
    op, source, target = expr.op, expr.args[-1].dtype if expr.args else expr.dtype, expr.dtype
    if op == "cast" and source.is_narrow:
        return _decode_value(expr.args[0]).astype(target)
    if op == "cast" and target.is_narrow:
        return reinterpret(_encode_value(expr.args[0], target.scalar).astype(UINT8), target)
    is_arithmetic = op in TYPED_BY_OPERANDS and op not in ("select", "if_then_else")
    if not (source.is_narrow and (is_arithmetic or op in ("vector_reduce", "ramp"))):
        return None
    wide = source.scalar.compute_dtype
    args = tuple(x.astype(wide) if x.dtype.is_narrow else x for x in expr.args)
    return Prim(op, args, wide.with_lanes(target.lanes) if target.is_narrow else target).astype(
        target
    )


def _decode_value(value: Expr) -> Expr:
    """Return `value` in its `compute_dtype`."""
    dtype = value.dtype.scalar
    if dtype.is_float:
        return _decode_float(reinterpret(value, UINT8).astype(INT32), NARROW_FLOATS[dtype])
    padding_bits = 8 - dtype.value_bits
    return reinterpret(value, dtype.compute_dtype) << padding_bits >> padding_bits


def _encode_value(value: Expr, dtype: DType) -> Expr:
    """Return the code of `value` in `dtype`, in the low byte of an integer."""
    if dtype.is_float:
        source = value.astype(value.dtype.scalar.exact_float_dtype)
        encoding = NARROW_FLOATS[dtype]
        return (_encode_float if encoding.is_signed else _encode_exponent)(source, encoding)
    integer = value.astype(INT32)
    if value.dtype.is_float:
        integer = minimum(maximum(integer, dtype.limits[0]), dtype.limits[1])
    return integer & (1 << dtype.value_bits) - 1


def _decode_float(code: Expr, encoding: FloatEncoding) -> Expr:
    mantissa_bits, bias = encoding.mantissa_bits, encoding.bias
    magnitude_mask = (1 << encoding.exponent_bits + mantissa_bits) - 1
    magnitude = code & magnitude_mask
    value = reinterpret((magnitude << 23 - mantissa_bits) + (127 - bias << 23), FLOAT32)
    if encoding.is_signed:
        subnormal = magnitude.astype(FLOAT32) * 2.0 ** (1 - bias - mantissa_bits)
        value = select(magnitude < 1 << mantissa_bits, subnormal, value)
    else:
        value = select(magnitude.equal(0), 2.0**-bias, value)
    if encoding.max_code < magnitude_mask:
        value = select(magnitude > encoding.max_code, math.nan, value)
    elif encoding.nan_code is not None:
        value = select(code.equal(encoding.nan_code), math.nan, value)
    if encoding.has_infinity:
        value = select(magnitude.equal(encoding.max_code + 1), math.inf, value)
    return select(code > magnitude_mask, -value, value) if encoding.is_signed else value


def _encode_float(value: Expr, encoding: FloatEncoding) -> Expr:
    """Round to the nearest even code. An overflow is infinity, or else NaN, or else saturates."""
    source_bits, source_bias = _SOURCE_FIELDS[value.dtype.bits]
    word, shift = DType(f"int{value.dtype.bits}"), source_bits - encoding.mantissa_bits
    magnitude, min_normal = apply("abs", value), 2.0 ** (1 - encoding.bias)
    # After this addition, the source's ULP equals that of a subnormal.
    offset = const(min_normal * 2.0**shift, value.dtype)
    subnormal = reinterpret(magnitude + offset, word) - reinterpret(offset, word)
    bits = reinterpret(magnitude, word) - (source_bias - encoding.bias << source_bits)
    normal = bits + (bits >> shift & 1) + (2**shift // 2 - 1) >> shift
    code = select(magnitude < min_normal, subnormal, normal).astype(INT32)

    sign_bit, nan_code = 1 << encoding.bits - 1, encoding.nan_code
    sign, is_nan = (reinterpret(value, word) < 0).astype(INT32) * sign_bit, apply("isnan", value)
    if nan_code is None:  # A NaN becomes the zero of the opposite sign.
        return select(is_nan, sign ^ sign_bit, minimum(code, encoding.max_code) | sign)
    code = select(is_nan, nan_code, minimum(code, encoding.max_code + 1))
    return select(code.equal(0), code, code | sign) if nan_code == sign_bit else code | sign


def _encode_exponent(value: Expr, encoding: FloatEncoding) -> Expr:
    """Round to the nearest power of two, with ties up. Zero, negatives and overflows are NaN."""
    source_bits, source_bias = _SOURCE_FIELDS[value.dtype.bits]
    bits = reinterpret(value, f"int{value.dtype.bits}")
    code = (bits + 2**source_bits // 2 >> source_bits).astype(INT32) - (source_bias - encoding.bias)
    lowest, highest = encoding.finite_limits
    in_range = (value > 0.0) & (value < 1.5 * highest)
    return select(in_range, select(value < 1.5 * lowest, 0, code), encoding.max_code + 1)
