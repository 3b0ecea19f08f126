"""Affine quantization: a real number is `(q - zero_point) * scale`."""

from __future__ import annotations

from tilery.base import FLOAT32, INT32, DType
from tilery.base.dtype import ROUNDING_BIAS
from tilery.graph import operator
from tilery.ir import Expr, apply, const, reinterpret
from tilery.ops.broadcasting import map_elements
from tilery.ops.common import check, check_float, normalize_axis, widen_dtype
from tilery.ops.movement import reshape
from tilery.tensor.compute import Tensor

#: `ROUNDING_BIAS` as the bits of a float32.
_ROUNDING_BIAS_BITS = 0x4B400000


def _align_params(data: Tensor, axis: int, *params: Tensor | None) -> list[Tensor]:
    """Return the `params` that are not None, with those of rank 1 broadcasting along `axis`."""

    def align_vector(x: Tensor) -> Tensor:
        trailing = data.ndim - 1 - normalize_axis(axis, data.ndim)
        return reshape(x, shape=(*x.shape, *[1] * trailing)) if trailing else x

    return [align_vector(x) if x.ndim == 1 else x for x in params if x is not None]


def _check_integer(x: Tensor | None, name: str) -> None:
    check(x is None or x.dtype.is_integer, f"{name} must be an integer, not {x and x.dtype}.")


def _subtract_widened(x: Expr, zero_point: Expr | None, dtype: str) -> Expr:
    return x if zero_point is None else x.astype(dtype) - zero_point.astype(dtype)


@operator("quantize")
def quantize(
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = -1,
    out_dtype: str = "int8",
) -> Tensor:
    """Round `data / scale` half to even, add `zero_point`, and saturate. NaN maps to the minimum.

    A `scale` or `zero_point` of rank 1 applies along `axis`. Other ranks broadcast.
    """
    dtype = DType(out_dtype)
    check(dtype.is_integer and dtype.bits <= 16, f"out_dtype must have 8 or 16 bits, not {dtype}.")
    check_float(data)
    check_float(scale)
    _check_integer(zero_point, "zero_point")

    def quantize_element(x: Expr, step: Expr, zero: Expr | None = None) -> Expr:
        offset = const(0, INT32) if zero is None else zero.astype(INT32)
        low, high = ((limit - offset).astype(FLOAT32) for limit in dtype.limits)
        ratio = apply("clamp", x.astype(FLOAT32) / step.astype(FLOAT32), low, high)
        bits = reinterpret(ratio + ROUNDING_BIAS, INT32)
        return (bits + (offset - _ROUNDING_BIAS_BITS)).astype(dtype)

    return map_elements(quantize_element, data, *_align_params(data, axis, scale, zero_point))


@operator("dequantize")
def dequantize(
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = -1,
    out_dtype: str = "float32",
) -> Tensor:
    """Return `(data - zero_point) * scale`. The parameters broadcast as in `quantize`."""
    dtype = DType(out_dtype)
    check(dtype.is_float, f"out_dtype must be a float, not {dtype}.")
    check_float(scale)
    _check_integer(data, "data")
    _check_integer(zero_point, "zero_point")
    integer_dtype, float_dtype = "int32" if data.dtype.bits < 32 else "int64", widen_dtype(dtype)

    def dequantize_element(x: Expr, step: Expr, zero: Expr | None = None) -> Expr:
        centered = _subtract_widened(x, zero, integer_dtype).astype(float_dtype)
        return (centered * step.astype(float_dtype)).astype(dtype)

    return map_elements(dequantize_element, data, *_align_params(data, axis, scale, zero_point))


@operator("subtract_zero_point")
def subtract_zero_point(data: Tensor, zero_point: Tensor) -> Tensor:
    """Return `data - zero_point` as a signed integer of twice the width, up to 64 bits."""
    _check_integer(data, "data")
    _check_integer(zero_point, "zero_point")
    dtype = f"int{min(data.dtype.bits * 2, 64)}"
    return map_elements(lambda x, zero: _subtract_widened(x, zero, dtype), data, zero_point)
