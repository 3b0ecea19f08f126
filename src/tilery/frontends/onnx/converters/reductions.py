"""Reductions, and softmax."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from tilery.arith import product
from tilery.frontends.common import count_elements, get_dtype, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.shapes import Ints, resolve_axes, split_axis
from tilery.graph import Constant, Operand
from tilery.ops.common import check, normalize_axis, widen_dtype

_PAIRWISE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _register_reduction(op_type: str, op: str, before: str = "", after: str = "") -> None:
    @converter(op_type)
    def convert_reduce(
        g: Graph,
        x: Operand,
        axes_input: Operand | None = None,
        *,
        axes: Ints | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Operand:
        axes = resolve_axes(g, axes_input, axes) or ([] if noop_with_empty_axes else None)
        length = count_elements(x) if get_rank(x) == 1 and axes in (None, [0], [-1]) else None
        is_shape_tensor = g.is_known(x) and not isinstance(x, Constant)
        if length and is_shape_tensor and op in _PAIRWISE and not before and not after:
            result = reduce(partial(g.call, _PAIRWISE[op]), split_axis(g, x, 0, [1] * length))
            return result if keepdims else g.reshape(result)
        dtype = get_dtype(x)
        if not dtype.is_float and (after or op == "logsumexp"):
            x = g.cast(x, "float64")
        elif before or after:
            x = g.cast_operand(x, widen_dtype(dtype))
        y = g.call(op, g.call(before, x) if before else x, axis=axes, keepdims=bool(keepdims))
        return g.cast_result(g.call(after, y) if after else y, dtype)


for _name in ("Sum", "Prod", "Max", "Min", "Mean", "LogSumExp"):
    _register_reduction(f"Reduce{_name}", _name.lower())
_register_reduction("ReduceL1", "sum", before="abs")
_register_reduction("ReduceL2", "sum", before="square", after="sqrt")
_register_reduction("ReduceSumSquare", "sum", before="square")
_register_reduction("ReduceLogSum", "sum", after="log")


def _register_arg_reduction(op_type: str) -> None:
    @converter(op_type)
    def convert_arg_reduction(
        g: Graph, x: Operand, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Operand:
        last = bool(select_last_index)
        return g.call(op_type.lower(), x, axis=axis, keepdims=bool(keepdims), last=last)


_register_arg_reduction("ArgMax")
_register_arg_reduction("ArgMin")


def _register_rowwise(
    op_type: str, apply: Callable[[Graph, Operand, int], Operand]
) -> Callable[..., Operand]:
    @converter(op_type)
    def convert_rowwise(g: Graph, x: Operand, *, axis: int | None = None) -> Operand:
        """Apply the operator along `axis`, or before opset 13 over all axes from `axis` on."""
        axis = normalize_axis((-1 if g.opset >= 13 else 1) if axis is None else axis, get_rank(x))
        if g.opset >= 13 or axis == get_rank(x) - 1:
            return apply(g, x, axis)
        rows = g.reshape(x, *get_shape(x)[:axis], product(get_shape(x)[axis:]))
        return g.reshape(apply(g, rows, axis), *get_shape(x))

    return convert_rowwise


def _emit_hardmax(g: Graph, x: Operand, axis: int) -> Operand:
    best = g.call("argmax", x, axis=axis)
    on, off = g.make_scalar(1, x), g.make_scalar(0, x)
    return g.call("one_hot", best, on, off, depth=get_shape(x)[axis], axis=axis)


emit_softmax = _register_rowwise("Softmax", lambda g, x, axis: g.call("nn.softmax", x, axis=axis))
_register_rowwise("LogSoftmax", lambda g, x, axis: g.call("nn.log_softmax", x, axis=axis))
_register_rowwise("Hardmax", _emit_hardmax)


def emit_lp_norm(g: Graph, x: Operand, p: int, emit_sum: Callable[[Operand], Operand]) -> Operand:
    """Emit the `p`-norm, in float32 at least, over the elements that `emit_sum` sums."""
    check(p > 0, f"p must be positive, not {p}.")
    x = g.cast(x, widen_dtype(get_dtype(x)))
    if p <= 2:
        power_sum = emit_sum(g.call("abs" if p == 1 else "square", x))
        return power_sum if p == 1 else g.call("sqrt", power_sum)
    powers = g.call("power", g.call("abs", x), g.make_scalar(p, x))
    return g.call("power", emit_sum(powers), g.make_scalar(1 / p, x))


@converter("LpNormalization")
def convert_lp_normalization(g: Graph, x: Operand, *, axis: int = -1, p: int = 2) -> Operand:
    length = emit_lp_norm(g, x, p, lambda y: g.call("sum", y, axis=axis, keepdims=True))
    zero = g.make_scalar(0, length)
    scaled = g.call("divide", g.cast(x, get_dtype(length)), length)
    return g.cast(g.call("where", g.call("equal", length, zero), zero, scaled), get_dtype(x))


def _emit_global_pool(g: Graph, op: str, x: Operand) -> Operand:
    return g.call(op, x, axis=list(range(2, get_rank(x))), keepdims=True)


converter("GlobalAveragePool")(lambda g, x: _emit_global_pool(g, "mean", x))
converter("GlobalMaxPool")(lambda g, x: _emit_global_pool(g, "max", x))


@converter("GlobalLpPool")
def convert_global_lp_pool(g: Graph, x: Operand, *, p: int = 2) -> Operand:
    return g.cast(emit_lp_norm(g, x, p, partial(_emit_global_pool, g, "sum")), get_dtype(x))
