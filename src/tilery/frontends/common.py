"""Operand queries and graph fragments that the ONNX and PyTorch importers share."""

from collections.abc import Callable, Sequence

from tilery.arith import product
from tilery.base import DType
from tilery.graph import Constant, Operand, Value, get_tensor_type
from tilery.ir import Expr, ExprLike, get_constant_int
from tilery.ops.common import widen_dtype


def is_tensor(value: object) -> bool:
    return isinstance(value, Value | Constant)


def get_shape(x: Operand) -> tuple[Expr, ...]:
    return get_tensor_type(x).shape


def get_rank(x: Operand) -> int:
    return len(get_shape(x))


def get_dtype(x: Operand) -> DType:
    return get_tensor_type(x).dtype


def count_elements(x: Operand) -> int | None:
    """Return the element count of `x`, or None if it is dynamic."""
    return get_constant_int(product(get_shape(x)))


def get_out_dtype(dtype: DType) -> str | None:
    """Return the `out_dtype` that keeps a matmul or convolution unrounded until its bias."""
    return None if widen_dtype(dtype) is dtype else str(widen_dtype(dtype))


def split_padding(widths: Sequence[ExprLike], is_upper: bool = True) -> list[ExprLike]:
    """Halve each axis's padding into all starts, then all ends. `is_upper` rounds the ends up."""
    lower = [width // 2 for width in widths]
    upper = [width - half for width, half in zip(widths, lower)]
    return [*lower, *upper] if is_upper else [*upper, *lower]


def slice_axis(
    call: Callable[..., Operand], x: Operand, axis: int, start: ExprLike, count: ExprLike
) -> Operand:
    """Emit a bounds-checked slice of `count` elements from the non-negative index `start`."""
    end = start + count
    return call("strided_slice", x, axes=[axis], begin=[start], end=[end], assume_inbound=True)
