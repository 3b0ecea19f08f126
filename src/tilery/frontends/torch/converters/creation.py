"""Operators that create a tensor, with the shape and dtype that PyTorch inferred."""

from __future__ import annotations

from typing import Any

from tilery.base import BOOL, FLOAT32, FLOAT64, INT64
from tilery.frontends.common import is_tensor
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Operand
from tilery.ir import as_expr, maximum
from tilery.ops.common import widen_dtype


def _emit_fill(g: Context, value: Any) -> Operand:
    return g("broadcast_to", g.to_tensor(value, g.dtype), shape=g.shape)


@converter(
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided "
    "empty_permuted"
)
def convert_zeros(g: Context, *shape: Any, dtype: Any = None) -> Operand:
    return _emit_fill(g, 0)


@converter("ones ones_like new_ones")
def convert_ones(g: Context, *shape: Any, dtype: Any = None) -> Operand:
    return _emit_fill(g, 1)


@converter("full full_like new_full scalar_tensor fill")
def convert_full(g: Context, *shape_and_value: Any, dtype: Any = None) -> Operand:
    return _emit_fill(g, shape_and_value[-1])


@converter("copy")
def convert_copy(g: Context, _: Operand, source: Any, non_blocking: bool) -> Operand:
    return _emit_fill(g, source)


@converter("arange")
def convert_arange(g: Context, *bounds: Any, dtype: Any = None) -> Operand:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_float = any(is_tensor(x) or as_expr(x).dtype.is_float for x in (start, step))
    compute_dtype = FLOAT64 if is_float and g.dtype.is_float else INT64
    steps = g("arange", start=0, end=g.shape[0], dtype=compute_dtype)
    offsets = g("multiply", steps, g.to_tensor(step, compute_dtype))
    return g("add", offsets, g.to_tensor(start, compute_dtype))


@converter("linspace")
def convert_linspace(g: Context, start: Any, end: Any, count: Any, *, dtype: Any) -> Operand:
    """Step from the nearer bound, as PyTorch does, after converting both bounds to the dtype."""
    work_dtype = widen_dtype(g.dtype) if g.dtype.is_float else FLOAT64
    start, end = (g.to_tensor(g.to_tensor(bound, g.dtype), work_dtype) for bound in (start, end))
    step = g("divide", g("subtract", end, start), g.to_tensor(maximum(count - 1, 1), work_dtype))
    indices = g("arange", start=count)
    is_first_half = g("less", indices, g.to_tensor(maximum(count // 2, 1), INT64))
    from_end = g("subtract", indices, g.to_tensor(count - 1, INT64))
    offsets = g("where", is_first_half, indices, from_end)
    distances = g("multiply", step, g.to_tensor(offsets, work_dtype))
    return g("add", g("where", is_first_half, start, end), distances)


@converter("prims::iota")
def convert_iota(g: Context, length: Any, *, start: Any, step: Any, **storage: Any) -> Operand:
    return convert_arange(g, start, length, step)


@converter("eye")
def convert_eye(g: Context, *shape: Any, dtype: Any = None) -> Operand:
    return g("eye", n=g.shape[0], m=g.shape[1], dtype=g.dtype)


converter("tril")(lambda g, x, diagonal: g("tril", x, k=diagonal))
converter("triu")(lambda g, x, diagonal: g("triu", x, k=diagonal))


def _emit_random(g: Context, distribution: str, shape: Any, dtype: str) -> Operand:
    """Emit random numbers from a per-node stream, independent of PyTorch's generator."""
    seed = len(g.importer.builder.operations)
    return g(f"random.{distribution}", shape=shape, dtype=dtype, seed=seed)


def _register_random(names: str, distribution: str) -> None:
    @converter(names)
    def convert_random(g: Context, _: Any, *, dtype: Any) -> Operand:
        return _emit_random(g, distribution, g.shape, g.dtype)


_register_random("rand.default rand_like.default", "uniform")
_register_random("randn.default randn_like.default", "normal")


@converter("randperm.default")
def convert_randperm(g: Context, _: Any, *, dtype: Any) -> Operand:
    return g("argsort", _emit_random(g, "uniform", g.shape, FLOAT64), dtype=INT64)


@converter("native_dropout")
def convert_native_dropout(g: Context, x: Operand, p: float, train: bool | None) -> list[Operand]:
    if train is False:
        return [x, g("ones_like", x, dtype=BOOL)]
    mask = g("greater_equal", _emit_random(g, "uniform", g.shape, FLOAT32), g.to_tensor(p, FLOAT32))
    factors = g.call_math("multiply", mask, 0 if p == 1 else 1 / (1 - p))
    return [g.call_math("multiply", x, factors), mask]
