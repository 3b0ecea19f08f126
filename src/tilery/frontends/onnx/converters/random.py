"""Random numbers, and dropout."""

from __future__ import annotations

from typing import Any

import xxhash

from tilery.frontends.common import get_dtype, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.shapes import Ints
from tilery.frontends.onnx.loading import decode_dtype
from tilery.graph import Constant, Operand, constant
from tilery.ops.common import check


def _emit_random(
    g: Graph, kind: str, sizes: Any, dtype: str, seed: float | None, **attrs: float
) -> Operand:
    """Emit random numbers. Each node has a separate stream, even if two have the same `seed`."""
    stream = xxhash.xxh3_64_intdigest(f"{seed} {len(g.builder.operations)}".encode()) >> 1
    return g.call(f"random.{kind}", shape=sizes, dtype=str(dtype), seed=stream, **attrs)


def _resolve_type(like: Operand | None, sizes: Ints, dtype: int | None) -> tuple[Any, str]:
    result_dtype = get_dtype(like) if like and dtype is None else decode_dtype(dtype or 1)
    return get_shape(like) if like else sizes, result_dtype


def _register_distribution(op_type: str, distribution: str) -> None:
    @converter(op_type, f"{op_type}Like")
    def convert_random(
        g: Graph,
        like: Operand | None = None,
        *,
        dtype: int | None = None,
        high: float = 1.0,
        low: float = 0.0,
        mean: float = 0.0,
        scale: float = 1.0,
        seed: float | None = None,
        shape: Ints = (),
    ) -> Operand:
        attrs = {"uniform": {"low": low, "high": high}, "normal": {"mean": mean, "scale": scale}}
        sizes, result_dtype = _resolve_type(like, shape, dtype)
        return _emit_random(g, distribution, sizes, result_dtype, seed, **attrs[distribution])


_register_distribution("RandomUniform", "uniform")
_register_distribution("RandomNormal", "normal")


@converter("Bernoulli")
def convert_bernoulli(
    g: Graph, probability: Operand, *, dtype: int | None = None, seed: float | None = None
) -> Operand:
    sizes, result_dtype = _resolve_type(probability, (), dtype)
    samples = _emit_random(g, "uniform", sizes, "float64", seed)
    return g.cast(g.call("less", samples, g.cast(probability, "float64")), result_dtype)


@converter("Multinomial")
def convert_multinomial(
    g: Graph, logits: Operand, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Operand:
    check(get_rank(logits) == 2, f"input must have rank 2, not {get_rank(logits)}.")
    batch, classes = get_shape(logits)
    probabilities = g.call("nn.softmax", g.cast(logits, "float64"))
    cdf = g.reshape(g.call("cumsum", probabilities, axis=1), batch, 1, classes)
    samples = _emit_random(g, "uniform", [batch, sample_size, 1], "float64", seed)
    samples = g.call("multiply", samples, g.call("max", cdf, axis=2, keepdims=True))
    is_below = g.cast(g.call("less_equal", cdf, samples), decode_dtype(dtype))
    return g.call("sum", is_below, axis=2)


@converter("Dropout")
def convert_dropout(
    g: Graph,
    x: Operand,
    rate: Operand | None = None,
    training: Operand | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Operand, ...]:
    """Ignore `ratio`, which is an attribute only before opset 12, where there is no training."""
    if training is None or (isinstance(training, Constant) and not training.array.any()):
        return x, g.call("ones_like", x, dtype="bool" if g.opset >= 10 else None)
    probability = g.cast(g.reshape(rate), "float32") if rate else constant(0.5, "float32")
    probability = g.call("where", g.reshape(training), probability, g.make_scalar(0, probability))
    samples, dtype = _emit_random(g, "uniform", get_shape(x), "float32", seed), get_dtype(x)
    mask = g.call("greater_equal", samples, probability)
    keep_rate = g.cast(g.call("subtract", g.make_scalar(1, probability), probability), dtype)
    return g.call("multiply", g.call("divide", x, keep_rate), g.cast(mask, dtype)), mask
