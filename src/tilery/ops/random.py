"""Counter-based random numbers: a hash of the seed, the call count and the element's offset."""

from __future__ import annotations

import math

from tilery.base import INT64, DType
from tilery.graph import operator
from tilery.ir import Expr, apply, const
from tilery.ops.common import Sizes, check, widen_dtype
from tilery.ops.movement import check_sizes
from tilery.script import tirx as T
from tilery.tensor import Buffer, ravel
from tilery.tensor.compute import Index, Tensor, compute, program

_UINT64 = DType("uint64")
_GOLDEN = 0x9E3779B97F4A7C15


def _mix_bits(x: Expr) -> Expr:
    """Apply the output function of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


@T.inline
def _emit_next_key(out: Buffer, seed: int) -> None:
    calls = T.alloc_buffer((), INT64, scope="static")
    earlier = T.atomic_add(T.address_of(calls), 1)
    base = T.meta_var(_mix_bits(const(seed, _UINT64) + _GOLDEN))
    out[()] = _mix_bits(base + earlier.astype(_UINT64) * _GOLDEN)


def _generate_words(shape: Sizes, seed: int, dtype: str) -> Tensor:
    is_wide_float = DType(dtype).is_float and not DType(dtype).is_narrow
    check(is_wide_float, f"dtype must be a float type of at least 16 bits, not {dtype}.")
    sizes = check_sizes(shape)
    (key,) = program([((), _UINT64)], lambda out: _emit_next_key(out, seed))
    return compute(sizes, lambda i: _mix_bits(key[()] + ravel(i, sizes).astype(_UINT64) * _GOLDEN))


def _to_unit_interval(word: Expr, skip: int, bits: int, dtype: DType) -> Expr:
    """Return a float in [0, 1) from the `bits` bits of `word` after the first `skip`."""
    integer = (word << skip >> 64 - bits).astype("int32" if bits < 32 else "int64")
    return integer.astype(widen_dtype(dtype)) * 2.0**-bits


@operator("random.uniform")
def uniform(
    *, shape: Sizes, dtype: str, low: float = 0.0, high: float = 1.0, seed: int = 0
) -> Tensor:
    words, kind = _generate_words(shape, seed, dtype), DType(dtype)
    bits = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}[kind]
    unit = compute(words.shape, lambda i: _to_unit_interval(words[i], 0, bits, kind))
    return compute(words.shape, lambda i: (unit[i] * (high - low) + low).astype(kind))


@operator("random.normal")
def normal(
    *, shape: Sizes, dtype: str, mean: float = 0.0, scale: float = 1.0, seed: int = 0
) -> Tensor:
    words, kind = _generate_words(shape, seed, dtype), DType(dtype)
    bits = 32 if kind.bits == 64 else 24

    def get_element(i: Index) -> Expr:  # The Box-Muller transform.
        word = words[i]
        radius = apply("sqrt", apply("log", 1 - _to_unit_interval(word, 0, bits, kind)) * -2)
        value = radius * apply("cos", _to_unit_interval(word, 32, bits, kind) * (2 * math.pi))
        return (value * scale + mean).astype(kind)

    return compute(words.shape, get_element)
