"""Operators that create a tensor from sizes and indices."""

from __future__ import annotations

from tilery.base import FLOAT32, FLOAT64, INT64, DType
from tilery.graph import operator
from tilery.ir import (
    Expr,
    ExprLike,
    apply,
    as_expr,
    checked,
    const,
    get_constant_int,
    maximum,
    reinterpret,
    select,
)
from tilery.ops.broadcasting import broadcast_tensor
from tilery.ops.common import Sizes, check, check_integer, check_rank
from tilery.ops.elementwise import astype, cast_scalar, clamp
from tilery.ops.movement import MAX_SIZE, check_sizes, concat, reshape
from tilery.tensor.compute import Index, Tensor, compute, require


def make_filled(shape: Sizes, value: ExprLike, dtype: str) -> Tensor:
    return Tensor(check_sizes(shape), lambda _: cast_scalar(value, DType(dtype)), DType(dtype))


@operator("full")
def full(fill_value: Tensor, *, shape: Sizes, dtype: str | None = None) -> Tensor:
    check_rank(fill_value, 0, "fill_value")
    return broadcast_tensor(astype(fill_value, dtype=dtype or fill_value.dtype), check_sizes(shape))


@operator("full_like")
def full_like(x: Tensor, fill_value: Tensor, *, dtype: str | None = None) -> Tensor:
    return full(fill_value, shape=x.shape, dtype=dtype or x.dtype)


def _register_constant(name: str, value: int) -> None:
    operator(name)(lambda *, shape, dtype: make_filled(shape, value, dtype))
    operator(f"{name}_like")(lambda x, *, dtype=None: make_filled(x.shape, value, dtype or x.dtype))


_register_constant("zeros", 0)
_register_constant("ones", 1)


@operator("sizes_to_tensor")
def sizes_to_tensor(*, sizes: Sizes, shape: Sizes | None = None, dtype: str = "int64") -> Tensor:
    """Return the expressions `sizes` as a tensor, which is flat unless `shape` is set."""
    flat = concat([make_filled([0], 0, dtype), *(make_filled([1], size, dtype) for size in sizes)])
    return flat if shape is None else reshape(flat, shape=shape)


@operator("to_size_pairs")
def to_size_pairs(x: Tensor) -> Tensor:
    """Encode each element as two sizes, so that size variables can hold any number.

    A float becomes the high and low words of its float64. An integer is clamped to ±`MAX_SIZE`,
    and becomes its positive and negative parts.
    """

    def get_element(i: Index) -> Expr:
        if x.dtype.is_float:
            bits = reinterpret(x[i[:-1]].astype(FLOAT64), INT64)
            return select(i[-1].equal(0), bits >> 32, bits) & 0xFFFFFFFF
        value = clamp(x[i[:-1]].astype(INT64), -MAX_SIZE, MAX_SIZE)
        return maximum(select(i[-1].equal(0), value, -value), 0)

    return compute((*x.shape, 2), get_element)


@operator("arange")
def arange(
    *, start: ExprLike, end: ExprLike | None = None, step: ExprLike = 1, dtype: str | None = None
) -> Tensor:
    bounds = (0, start, step) if end is None else (start, end, step)
    is_float = any(as_expr(bound).dtype.is_float for bound in bounds)
    result = DType(dtype or (FLOAT32 if is_float else INT64))
    index_dtype = FLOAT64 if is_float else INT64
    first, last, stride = (cast_scalar(bound, index_dtype) for bound in bounds)
    count: Expr
    if not is_float:
        require(~stride.equal(0), "A range cannot have a step of 0.")
        count = -((first - last) // stride)
        if None not in (constants := [get_constant_int(bound) for bound in (first, last, stride)]):
            low, high, increment = (bound or 0 for bound in constants)
            length = max(-((low - high) // increment), 0)
            check(length < 2**62, f"A range from {low} to {high} by {increment} is too long.")
            count = const(length)
    elif any(isinstance(bound, Expr) for bound in bounds):
        count = apply("ceil", (last - first) / stride).astype(INT64)
    else:
        a, b, c = map(float, bounds)  # type: ignore[arg-type]
        check(c and abs((b - a) / c) < 2**62, f"A range from {a} to {b} by {c} has no end.")
        count = const(-((a - b) / c // 1))
    shape = [maximum(count, 0)]
    return compute(shape, lambda i: (first + i[0].astype(index_dtype) * stride).astype(result))


@operator("range_length")
def range_length(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    """Return the number of elements in the range of three integer scalars."""
    for name, x in (("start", start), ("end", end), ("step", step)):
        check_rank(x, 0, name)
        check_integer(x)
    first, last, stride = (x[()].astype(INT64) for x in (start, end, step))
    stride = checked(stride, ~stride.equal(0), "A range cannot have a step of 0.")
    # `last - first` may overflow, so quotients and remainders are subtracted separately.
    count = last // stride - first // stride - (first % stride - last % stride) // stride
    return compute([], lambda _: select(select(stride > 0, first < last, first > last), count, 0))


@operator("eye")
def eye(
    *, n: ExprLike, m: ExprLike | None = None, k: ExprLike = 0, dtype: str = "float32"
) -> Tensor:
    shape = check_sizes([n, n if m is None else m])
    return compute(shape, lambda i: (i[0] + k).equal(i[1]).astype(dtype))


@operator("eye_like")
def eye_like(x: Tensor, *, k: ExprLike = 0, dtype: str | None = None) -> Tensor:
    check_rank(x, 2, "x")
    return eye(n=x.shape[0], m=x.shape[1], k=k, dtype=dtype or x.dtype)


def _register_triangle(name: str, comparison: str) -> None:
    @operator(name)
    def define_operator(x: Tensor, *, k: ExprLike = 0) -> Tensor:
        check(x.ndim >= 2, f"x must have rank 2 or more, not {x.ndim}.")
        zero = const(0, x.dtype)
        return compute(x.shape, lambda i: select(apply(comparison, i[-1] - i[-2], k), x[i], zero))


_register_triangle("tril", "le")
_register_triangle("triu", "ge")
