"""The libm functions that the emitter calls, for GPUs, which have no C library.

They compute in float64 with Taylor polynomials, and their error is a few ULP.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from itertools import pairwise

from tilery.base import FLOAT32, FLOAT64, INT64, DType
from tilery.codegen.math import evaluate_polynomial
from tilery.ir import Expr, Var, apply, const, reinterpret, select
from tilery.script import tirx as T
from tilery.tensor import Body, FunctionAttrs, Jump, PrimFunc

_UINT64 = DType("uint64")
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_fma, _abs, _sqrt, _exp, _expm1, _log, _log1p, _copysign = (
    functools.partial(apply, op)
    for op in ("fma", "abs", "sqrt", "exp", "expm1", "log", "log1p", "copysign")
)


def _compute_small_expm1(r: Expr) -> Expr:
    return _fma(r * r, evaluate_polynomial(r, [1 / math.factorial(n) for n in range(2, 17)]), r)


def _compute_exp(x: Expr, tail: Expr | float = 0.0) -> Expr:
    """Return exp(`x` + a small `tail`). Two scaling steps reach subnormals and infinity."""
    clamped = apply("min", apply("max", x, -750.0), 710.0)
    n = apply("nearbyint", clamped * (1 / math.log(2)))
    r = clamped - n * _LN2_HIGH - n * _LN2_LOW + select(clamped.equal(x), tail, const(0, FLOAT64))
    half = n.astype(INT64) >> 1
    first, second = (reinterpret(k + 1023 << 52, FLOAT64) for k in (half, n.astype(INT64) - half))
    return (_compute_small_expm1(r) + 1.0) * first * second


def _split_log(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return (n, high, low) such that a positive, finite `x` is 2ⁿ·exp(high + low)."""
    is_subnormal = x < 2.0**-1022
    bits = reinterpret(select(is_subnormal, x * 2.0**54, x), INT64)
    n = bits - 0x3FE6A09E667F3BCD >> 52
    f = reinterpret(bits - (n << 52), FLOAT64) - 1.0
    s = f / (f + 2.0)
    residual = _fma(-s, f, f - 2.0 * s) / (f + 2.0)
    series = s * s * s * evaluate_polynomial(s * s, [2 / k for k in range(3, 27, 2)])
    return (n - select(is_subnormal, 54, 0)).astype(FLOAT64), 2.0 * s, _fma(2.0, residual, series)


def _compute_log(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    n, high, low = _split_log(x)
    special = select(x < 0.0, math.nan, select(x.equal(0.0), -math.inf, x))
    return select((x > 0.0) & (x < math.inf), combine(n, high + low), special)


def _compute_pow(x: Expr, y: Expr) -> Expr:
    magnitude = _abs(x)
    n, high, low = _split_log(magnitude)
    head = n * _LN2_HIGH + high
    low = n * _LN2_HIGH - head + high + _fma(n, _LN2_LOW, low)
    high = head + low
    tail = _fma(y, head - high + low, _fma(y, high, -(y * high)))
    is_regular = (magnitude > 0.0) & (magnitude < math.inf)
    result = select(is_regular, _compute_exp(y * high, tail), _exp(y * _log(magnitude)))
    result = select(magnitude.equal(1.0), 1.0, result)
    is_integer, is_even = (apply("trunc", z).equal(z) for z in (y, y * 0.5))
    result = select(is_integer & ~is_even, _copysign(result, x), result)
    result = select(((x < 0.0) & is_regular & ~is_integer) | apply("isnan", y), math.nan, result)
    return select(y.equal(0.0) | x.equal(1.0), 1.0, result)


@functools.cache
def _compute_inverse_tau() -> list[int]:
    """Return 1/2π in 64-bit words, after two zero words. π comes from Machin's formula."""
    one = 1 << 1400

    def compute_arctan(inverse: int) -> int:
        return sum((-1) ** k * (one // inverse ** (2 * k + 1) // (2 * k + 1)) for k in range(310))

    bits = (one << 64 * 20) // (32 * compute_arctan(5) - 8 * compute_arctan(239))
    return [bits >> 64 * word & (1 << 64) - 1 for word in reversed(range(22))]


def _compute_sin(x: Expr, quadrants: int) -> Expr:
    """Return sin(`x` + `quadrants`·π/2). Payne-Hanek reduction in 128 bits allows any `x`."""
    bits = reinterpret(_abs(x), _UINT64)
    mantissa, shift = bits & (1 << 52) - 1 | 1 << 52, (bits >> 52) - (1075 - 128)
    words = [const(0, _UINT64)] * 3
    for n, word in enumerate(_compute_inverse_tau()):
        entry = const(word, _UINT64)
        words = [select(((shift >> 6) + k).equal(n), entry, old) for k, old in enumerate(words)]
    high, low = (a << (shift & 63) | b >> 64 - (shift & 63) for a, b in pairwise(words))
    (a, b), (c, d) = ((w >> 32, w & 0xFFFFFFFF) for w in (mantissa, low))
    middle = b * c + (b * d >> 32)
    phase = mantissa * high + a * c + (middle >> 32) + ((middle & 0xFFFFFFFF) + a * d >> 32)
    nearest = phase + (1 << 61) >> 62
    remainder = reinterpret(phase - (nearest << 62), INT64).astype(FLOAT64)
    r = _fma((mantissa * low).astype(FLOAT64), 2.0**-64, remainder) * (math.tau * 2.0**-64)
    small = _abs(x) < 0.75
    r, quadrant = select(small, _abs(x), r), select(small, 0, nearest) + quadrants
    even, odd = ([(-1) ** k / math.factorial(2 * k + n) for k in range(10)] for n in (0, 1))
    value = select(
        (quadrant & 1) > 0, evaluate_polynomial(r * r, even), r * evaluate_polynomial(r * r, odd)
    )
    value = select((quadrant & 2) > 0, -value, value)
    value = value if quadrants else value * _copysign(1.0, x)
    return select(apply("isfinite", x), value, math.nan)


def _compute_atan2(y: Expr, x: Expr) -> Expr:
    a, b = _abs(y), _abs(x)
    t = apply("min", a, b) / apply("max", a, b)
    t = half = select(a.equal(b), (a > 0.0).astype(FLOAT64), t)
    for _ in range(2):
        half = half / (1.0 + _sqrt(_fma(half, half, 1.0)))
    angle = (
        4.0 * half * evaluate_polynomial(half * half, [(-1) ** k / (2 * k + 1) for k in range(13)])
    )
    angle = select(t < 1e-9, t, angle)
    angle = select(a > b, math.pi / 2 - angle, angle)
    return _copysign(select(reinterpret(x, INT64) < 0, math.pi - angle, angle), y)


def _compute_sinh_cosh(x: Expr, is_sinh: bool) -> Expr:
    t, root = _expm1(_abs(x)), _exp(_abs(x) * 0.5)
    doubled = t + t / (t + 1.0) if is_sinh else t + 1.0 + 1.0 / (t + 1.0)
    magnitude = select(_abs(x) > 40.0, 0.5 * root * root, 0.5 * doubled)
    return _copysign(magnitude, x) if is_sinh else magnitude


def _compute_tanh(x: Expr) -> Expr:
    t = _expm1(-2.0 * _abs(x))
    return _copysign(-t / (t + 2.0), x)


def _compute_inverse_hyperbolic(x: Expr, argument: Expr) -> Expr:
    """Return log1p(`argument`), which is log 2x for a large `x`."""
    return select(x > 1e9, _log(x) + math.log(2), _log1p(argument))


def _compute_log1p(x: Expr) -> Expr:
    u = x + 1.0
    return select(u.equal(1.0) | u.equal(math.inf), x, _log(u) * (x / (u - 1.0)))


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "exp": _compute_exp,
    "exp2": lambda x: _compute_pow(const(2, FLOAT64), x),
    "expm1": lambda x: select(_abs(x) < 0.5, _copysign(_compute_small_expm1(x), x), _exp(x) - 1.0),
    "log": lambda x: _compute_log(x, lambda n, rest: _fma(n, _LN2_HIGH, _fma(n, _LN2_LOW, rest))),
    "log2": lambda x: _compute_log(x, lambda n, rest: _fma(rest, 1 / math.log(2), n)),
    "log10": lambda x: _log(x) / math.log(10),
    "log1p": _compute_log1p,
    "pow": _compute_pow,
    "sin": lambda x: _compute_sin(x, 0),
    "cos": lambda x: _compute_sin(x, 1),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan2": _compute_atan2,
    "atan": lambda x: apply("atan2", x, 1.0),
    "asin": lambda x: apply("atan2", x, _sqrt((1.0 - x) * (1.0 + x))),
    "acos": lambda x: apply("atan2", _sqrt((1.0 - x) * (1.0 + x)), x),
    "sinh": lambda x: _compute_sinh_cosh(x, True),
    "cosh": lambda x: _compute_sinh_cosh(x, False),
    "tanh": _compute_tanh,
    "asinh": lambda x: _copysign(
        _compute_inverse_hyperbolic(_abs(x), _abs(x) + x * x / (1.0 + _sqrt(x * x + 1.0))), x
    ),
    "acosh": lambda x: _compute_inverse_hyperbolic(x, x - 1.0 + _sqrt(x - 1.0) * _sqrt(x + 1.0)),
    "atanh": lambda x: _copysign(0.5 * _log1p(2.0 * _abs(x) / (1.0 - _abs(x))), x),
}


@T.inline
def _emit_erf(x: Expr) -> Expr:
    """Emit erf as a series of positive terms, times exp(-x²)."""
    square, series = x * x, T.alloc_local((), FLOAT64)
    series[()] = 1.0
    for step in T.serial(120):
        series[()] = _fma(series[()], square / (120.5 - step.astype(FLOAT64)), 1.0)
    result = x * series[()] * _exp(-square) * (2 / math.sqrt(math.pi))
    return _copysign(select(square > 36.0, 1.0, apply("min", _abs(result), 1.0)), x)


@T.inline
def _emit_fmod(x: Expr, y: Expr) -> Expr:
    """Emit fmod as long division, whose subtractions are exact."""
    remainder, divisor = T.alloc_local((), FLOAT64), T.alloc_local((), FLOAT64)
    remainder[()] = _abs(x)
    divisor[()] = _abs(y)
    if ~((remainder[()] < math.inf) & (divisor[()] > 0.0)):
        return const(math.nan, FLOAT64)
    while divisor[()] + divisor[()] <= remainder[()]:
        divisor[()] = divisor[()] + divisor[()]
    while remainder[()] >= _abs(y):
        remainder[()] = select(
            remainder[()] >= divisor[()], remainder[()] - divisor[()], remainder[()]
        )
        divisor[()] = divisor[()] * 0.5
    return _copysign(remainder[()], x)


_LOOPS: dict[str, Callable[..., Body]] = {"erf": _emit_erf, "fmod": _emit_fmod}
NAMES = {name + suffix for name in (*_FORMULAS, *_LOOPS) for suffix in ("", "f")}


@functools.cache
def build_function(name: str) -> PrimFunc:
    """Return the function `name`, one of `NAMES`. The float32 functions call the float64 ones."""
    stem = name if name in _FORMULAS or name in _LOOPS else name[:-1]
    dtype, count = FLOAT64 if stem == name else FLOAT32, 1 + (stem in ("pow", "atan2", "fmod"))
    params = tuple(Var("x", dtype) for _ in range(count))
    attrs: FunctionAttrs = {"abi": "c", "returns": dtype}
    if name in _LOOPS:
        return PrimFunc(params, _LOOPS[name](*params), attrs)
    formula = _FORMULAS.get(name) or functools.partial(apply, "mod" if stem == "fmod" else stem)
    return PrimFunc(params, (Jump("return", formula(*(x.astype(FLOAT64) for x in params))),), attrs)
