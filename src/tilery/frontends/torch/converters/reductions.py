"""Reductions and softmax."""

from __future__ import annotations

import math
from typing import Any

from tilery.base import BOOL
from tilery.frontends.common import get_rank, get_shape
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Operand


def _emit_reduce(g: Context, op: str, x: Operand, axes: Any, **attrs: Any) -> Operand:
    """Reduce over `axes`, or over all if there are none. The result's rank determines keepdims."""
    is_full = axes is None or axes == [] or get_rank(x) == 0
    keepdims = len(g.shape) == get_rank(x)
    return g(op, x, axis=None if is_full else axes, keepdims=keepdims, **attrs)


def _register_reduction(names: str, op: str, logical: str | None = None) -> None:
    @converter(names)
    def convert_reduction(
        g: Context, x: Operand, axes: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Operand:
        x = g.to_tensor(x, g.dtype)
        return _emit_reduce(g, logical or op if g.dtype is BOOL else op, x, axes)


_register_reduction("sum", "sum", "max")
_register_reduction("prod", "prod", "min")
_register_reduction("mean", "mean")
_register_reduction("amax max.default", "max")
_register_reduction("amin min.default", "min")
_register_reduction("logsumexp", "logsumexp")


def _register_logical(name: str, op: str) -> None:
    @converter(name)
    def convert_any_all(g: Context, x: Operand, axes: Any = None, keepdim: bool = False) -> Operand:
        """Reduce over `axes`. Unlike in other reductions, an empty list reduces no axis."""
        x = g.to_tensor(x, BOOL)
        return x if axes == [] else _emit_reduce(g, op, x, axes)


_register_logical("any", "max")
_register_logical("all", "min")


def _register_extremum(op: str) -> None:
    @converter(f"arg{op}")
    def convert_arg_extremum(g: Context, x: Operand, axis: int | None, keepdim: bool) -> Operand:
        return _emit_reduce(g, f"arg{op}", x, axis)

    @converter(f"{op}.dim")
    def convert_extremum_dim(g: Context, x: Operand, axis: int, keepdim: bool) -> list[Operand]:
        return [_emit_reduce(g, op, x, axis), convert_arg_extremum(g, x, axis, keepdim)]


_register_extremum("max")
_register_extremum("min")


def _register_variance(name: str, op: str) -> None:
    @converter(f"{name}.correction")
    def convert_var_correction(
        g: Context, x: Operand, axes: Any, *, correction: Any, keepdim: bool
    ) -> Operand:
        return _emit_reduce(g, op, x, axes, correction=1 if correction is None else correction)

    @converter(f"{name}.dim")
    def convert_var_dim(
        g: Context, x: Operand, axes: Any, unbiased: bool, keepdim: bool
    ) -> Operand:
        return convert_var_correction(g, x, axes, correction=int(unbiased), keepdim=keepdim)

    @converter(f"{name}_mean.correction")
    def convert_var_mean(g: Context, x: Operand, axes: Any, **options: Any) -> list[Operand]:
        return [convert_var_correction(g, x, axes, **options), _emit_reduce(g, "mean", x, axes)]


_register_variance("var", "variance")
_register_variance("std", "std")


@converter("linalg_vector_norm")
def convert_vector_norm(
    g: Context, x: Operand, order: float, axes: Any, keepdim: bool = False, *, dtype: Any = None
) -> Operand:
    x = g.call_math("abs", x)
    if math.isinf(order):
        extreme = _emit_reduce(g, "max" if order > 0 else "min", x, axes)
        return g.call_math("maximum", extreme, 0)  # The norm of an empty tensor is 0.
    if order == 0:
        return _emit_reduce(g, "sum", g.to_tensor(g.call_math("not_equal", x, 0)), axes)
    power_sum = _emit_reduce(g, "sum", g.call_math("power", x, order), axes)
    return g("sqrt", power_sum) if order == 2 else g.call_math("power", power_sum, 1 / order)


@converter("_cdist_forward")
def convert_cdist(g: Context, x: Operand, y: Operand, order: float, mode: Any) -> Operand:
    deltas = g.call_math("subtract", g("expand_dims", x, axis=-2), g("expand_dims", y, axis=-3))
    return convert_vector_norm(g, deltas, order, [-1])


@converter("_pdist_forward")
def convert_pdist(g: Context, x: Operand, order: float) -> Operand:
    rows = get_shape(x)[0]
    above = g("triu", g("ones", shape=[rows, rows], dtype=BOOL), k=1)
    pairs = g("nonzero_positions", above, count=g.shape[0])
    first, second = g.unpack_tuple(g("coordinates", pairs, shape=[rows, rows]))
    deltas = g.call_math("subtract", g("take", x, first, axis=0), g("take", x, second, axis=0))
    return convert_vector_norm(g, deltas, order, [-1])


def _register_softmax(names: str, op: str) -> None:
    @converter(names)
    def convert_softmax(g: Context, x: Operand, axis: int, dtype: Any = None) -> Operand:
        return g(op, g.ensure_1d(g.to_tensor(x, g.dtype)), axis=axis)


_register_softmax("softmax.int _softmax", "nn.softmax")
_register_softmax("log_softmax.int _log_softmax", "nn.log_softmax")
_register_softmax("_safe_softmax", "nn.safe_softmax")
