"""Fourier transforms as matmuls, with a Cooley-Tukey decomposition for long ones."""

from __future__ import annotations

import math

from tilery.frontends.common import get_dtype, get_rank, get_shape, slice_axis
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.loading import decode_dtype
from tilery.graph import Constant, Operand
from tilery.ir import Expr, ExprLike, as_expr, get_constant_int
from tilery.ops.common import check, invert_permutation, normalize_axis, replace_axis, widen_dtype

#: The maximum length that is transformed by one matmul, unless it has no small factor.
_MAX_DIRECT_LENGTH = 512
#: The maximum complex element count of a basis matrix that is precomputed.
_MAX_CONSTANT_BASIS = 1 << 21


def _emit_basis(
    g: Graph, rows: ExprLike, columns: ExprLike, period: ExprLike, inverse: bool, like: Operand
) -> Operand:
    sizes = {"rows": rows, "columns": columns, "period": period}
    basis = g.call("fourier_basis", inverse=inverse, dtype=str(get_dtype(like)), **sizes)
    is_small = 0 < get_constant_int(as_expr(rows) * columns, 0) <= _MAX_CONSTANT_BASIS
    is_constant = is_small and get_constant_int(period) is not None
    return Constant(g.evaluate_static(basis, "The basis")) if is_constant else basis


def _emit_fft(g: Graph, x: Operand, period: Expr, count: ExprLike, inverse: bool) -> Operand:
    """Emit the first `count` bins of `x` [..., length, 1 or 2], zero-padded to `period`."""
    *outer, length, parts = get_shape(x)
    n = get_constant_int(period, 0)
    radix = max((f for f in range(2, min(math.isqrt(n), 64) + 1) if n % f == 0), default=1)
    if n <= _MAX_DIRECT_LENGTH or radix == 1:
        basis = slice_axis(g.call, _emit_basis(g, length, count, period, inverse, x), 1, 0, parts)
        flat = g.reshape(x, *outer, length * parts), g.reshape(basis, length * parts, count * 2)
        return g.reshape(g.call("matmul", *flat), *outer, count, 2)
    quotient, outer_axes = n // radix, range(len(outer))
    swapped = (*outer_axes, len(outer) + 1, len(outer), len(outer) + 2)
    x = g.call("nn.pad", x, pad_width=[0, 0] * len(outer) + [0, period - length, 0, 0])
    x = g.permute(g.reshape(x, *outer, radix, quotient, parts), *swapped)
    x = _emit_fft(g, x, as_expr(radix), radix, inverse)
    twiddles = g.split_in_half(_emit_basis(g, quotient, radix, n, inverse, x), 1)
    terms = [
        g.call("multiply", component, g.reshape(twiddle, quotient, radix, 2))
        for component, twiddle in zip(g.split_in_half(x, -1), twiddles)
    ]
    x = g.permute(g.call("add", *terms), *swapped)
    x = _emit_fft(g, x, as_expr(quotient), quotient, inverse)
    return slice_axis(g.call, g.reshape(g.permute(x, *swapped), *outer, n, 2), -2, 0, count)


def _emit_dft(g: Graph, x: Operand, period: Expr, inverse: bool, onesided: bool) -> Operand:
    """Transform axis -2 of `x`, whose last axis has the real and imaginary parts."""
    dtype, x = get_dtype(x), g.cast(x, widen_dtype(get_dtype(x)))
    parts = g.get_static_size(get_shape(x)[-1], "Whether the signal is complex")
    check(parts in (1, 2), f"The last axis must have size 1 or 2, not {parts}.")
    half = period // 2 + 1
    length = half if inverse and onesided else period
    x = g.call("strided_slice", x, axes=[-2], begin=[0], end=[length])
    if inverse and onesided:  # Each bin but DC and Nyquist has a conjugate.
        twice = g.call("multiply", g.call("arange", start=get_shape(x)[-2]), g.from_sizes([2]))
        remainder = g.call("mod", twice, g.from_sizes([period]))
        is_unpaired = g.call("equal", remainder, g.from_sizes([0]))
        weights = g.call("where", is_unpaired, g.make_scalar(1, x), g.make_scalar(2, x))
        x = g.call("multiply", x, g.call("expand_dims", weights, axis=1))
    y = _emit_fft(g, x, period, half if onesided and not inverse else period, inverse)
    if inverse:
        y = slice_axis(g.call, y, -1, 0, 1) if onesided else y
        y = g.call("divide", y, g.from_sizes([period], (), get_dtype(y)))
    return g.cast(y, dtype)


@converter("DFT")
def convert_dft(
    g: Graph,
    x: Operand,
    length: Operand | None = None,
    axis_input: Operand | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Operand:
    if g.opset >= 20:
        (axis,) = [-2] if axis_input is None else g.get_static_ints(axis_input, "The axis")
    axis, last = normalize_axis(axis, get_rank(x)), get_rank(x) - 1
    check(axis < last, f"axis ({axis}) must precede the axis of real and imaginary parts.")
    size = get_shape(x)[axis]
    default_length = (size - 1) * 2 if inverse and onesided else size
    (period,) = g.get_sizes(length) if length else [default_length]
    order = [*replace_axis(range(last), axis), axis, last]
    y = _emit_dft(g, g.permute(x, *order), period, bool(inverse), bool(onesided))
    return g.permute(y, *invert_permutation(order))


@converter("STFT")
def convert_stft(
    g: Graph,
    signal: Operand,
    step: Operand,
    window: Operand | None = None,
    length: Operand | None = None,
    *,
    onesided: int = 1,
) -> Operand:
    signal = g.call("expand_dims", signal, axis=2) if get_rank(signal) == 2 else signal
    sizes = get_shape(window) if window else g.get_sizes(length) if length else None
    (size,) = get_shape(signal)[1:2] if sizes is None else sizes
    (hop,) = g.get_sizes(step)
    frames = g.call("unfold", signal, axis=1, size=size, step=hop)
    if window:
        (frame_length,) = g.get_sizes(length) if length else [size]
        checked = g.reshape(g.reshape(window, frame_length), size, 1)
        frames = g.call("multiply", frames, checked)
    return _emit_dft(g, frames, size, False, bool(onesided))


@converter("MelWeightMatrix")
def convert_mel_weight_matrix(g: Graph, *operands: Operand, output_datatype: int = 1) -> Operand:
    (bands,), (length,), (rate,) = map(g.get_sizes, operands[:3])
    low, high = map(g.get_scalar, operands[3:])
    options = {"low": low, "high": high, "dtype": str(decode_dtype(output_datatype))}
    return g.call("mel_weights", bands=bands, dft_length=length, sample_rate=rate, **options)
