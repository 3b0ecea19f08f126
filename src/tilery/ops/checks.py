"""Identity operators that fail the call unless a condition holds."""

from __future__ import annotations

from tilery.base import BOOL
from tilery.graph import operator
from tilery.ir import ExprLike, checked
from tilery.ops.common import Sizes, check, check_shape
from tilery.ops.movement import make_view
from tilery.tensor.compute import Tensor, compute, require


@operator("check_shape")
def assert_shape(x: Tensor, *, shape: Sizes) -> Tensor:
    """Return `x` with `shape`, which must evaluate to the same sizes."""
    check_shape(x, shape, "a result")
    return make_view(x, shape, lambda i: i)


@operator("check_sizes")
def assert_sizes(x: Tensor, *, condition: ExprLike, message: str) -> Tensor:
    require(condition, message)
    return x


@operator("check")
def assert_condition(x: Tensor, condition: Tensor, *, message: str) -> Tensor:
    check(condition.ndim == 0 and condition.dtype is BOOL, "condition must be a bool of rank 0.")
    return compute(x.shape, lambda i: checked(x[i], condition[()], message))
