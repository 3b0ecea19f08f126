"""Decomposition into simpler operations: vectorizable float32 math functions, and others.

The coefficients are minimax fits of the relative error. Every function has the correct limit at the
infinities, propagates NaN, and has an error of a few ULPs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilery.base import FLOAT32, DType
from tilery.base.dtype import ROUNDING_BIAS
from tilery.ir import (
    Const,
    Expr,
    Prim,
    Var,
    apply,
    const,
    intrinsic,
    reinterpret,
    select,
    structural_equal,
)

_SCALE_BIAS = ROUNDING_BIAS + 254  # The same, with the biases of two exponents added.
_LN2_HIGH = 0.693359375  # Has few bits, so multiplying it by an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10
_EXPM1 = (0.5, 0.16666578, 0.041666858, 0.008363153, 0.0013900794)
_SIN = (-0.16666666, 0.00833324, -0.0001982243, 2.6339208e-06)
_ATAN = (
    *(-0.33333153, 0.19993773, -0.14211053, 0.10665991),
    *(-0.07552185, 0.04321151, -0.016367706, 0.0029206357),
)
_LOG2_ERFC = (
    *(-1.6279074, -0.9184245, -0.14850567, 0.028450564),
    *(-0.0011491623, -0.0011844463, 0.00033314762, -3.0047902e-05),
)
_LOG2_TAIL = (
    *(-1.1511052, -0.4592082, -0.05249621, 0.0070634703),
    *(-0.0001369776, -0.00018616223, 3.937373e-05, -2.83457e-06),
)
_EXP2 = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
_EXP2_CUBIC = (1.0, 0.6932829, 0.24221097, 0.055008933)
_EXP2M1 = (0.6931472, 0.24022649, 0.055503573, 0.009618238, 0.0013390753, 0.00015403534)
_TANH = (
    (1.0, 0.1337972, 0.0034940362, 2.0583508e-05, 1.3319105e-08),
    (1.0, 0.46713033, 0.02587108, 0.00032830954, 7.7620336e-07),
)


def _fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return apply("fma", a, b, c)


def evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(result, x, coefficient)
    return result


def _evaluate_estrin(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial with an even coefficient count, with half of Horner's latency."""
    square, pairs = x * x, zip(coefficients[-2::-2], coefficients[::-2])
    terms = [_fma(x, odd, even) for even, odd in pairs]
    return functools.reduce(lambda result, term: _fma(result, square, term), terms)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _scale_by_exp2(x: Expr, rounded: Expr) -> Expr:
    """Return x·2ⁿ, where `rounded` is n + _SCALE_BIAS. Two steps reach subnormals and infinity.

    The minimum n, −254, makes both factors 0. So a result that underflows has no subnormal
    intermediate, which would be slow on some cores.
    """
    bits = reinterpret(rounded, "int32")
    half = bits >> 1 << 23
    return x * reinterpret(half, FLOAT32) * reinterpret((bits << 23) - half, FLOAT32)


def _expm1_reduced(r: Expr) -> Expr:
    return _fma(r * r, evaluate_polynomial(r, _EXPM1), r)


def _reduce_range(x: Expr, bias: float, sign: int = 1) -> tuple[Expr, Expr]:
    """Return r and n + `bias`, where x = r + `sign`·n·log 2."""
    rounded = _fma(x, sign / math.log(2), bias)
    n = rounded - bias
    return _fma(n, -sign * _LN2_LOW, _fma(n, -sign * _LN2_HIGH, x)), rounded


def _exp(x: Expr) -> Expr:
    r, rounded = _reduce_range(_clamp(x, -176.0, 89.0), _SCALE_BIAS)
    return _scale_by_exp2(evaluate_polynomial(r, (1.0, 1.0, *_EXPM1)), rounded)


def exp_nonpositive(x: Expr, is_exact: bool = True, keeps_nan: bool = False) -> Expr:
    """Return eˣ for a float32 x ≤ 0; 0 below 2⁻¹²⁶, and for NaN unless `keeps_nan`.

    The relative error is 2e-7 + |x|·2⁻²⁵, or 1e-4 unless `is_exact`.
    """
    x = apply("max", x, -88.0) if keeps_nan else select(x > -88.0, x, -88.0)
    bias = ROUNDING_BIAS + 127
    rounded = _fma(x, math.log2(math.e), bias)
    f = _fma(x, math.log2(math.e), bias - rounded)
    scale = reinterpret(reinterpret(rounded, "int32") << 23, FLOAT32)
    return evaluate_polynomial(f, _EXP2 if is_exact else _EXP2_CUBIC) * scale


def _sigmoid(x: Expr) -> Expr:
    """Return the sigmoid. e⁻ˣ is added to 1, so it needs no subnormals and one scale, 2ⁿ⁻¹."""
    r, rounded = _reduce_range(_clamp(x, -89.0, 80.0), ROUNDING_BIAS + 126, sign=-1)
    twice = evaluate_polynomial(r, [2 * (-1) ** n * c for n, c in enumerate((1, 1, *_EXPM1))])
    return 1.0 / _fma(twice, reinterpret(reinterpret(rounded, "int32") << 23, FLOAT32), 1.0)


def _exp2(x: Expr) -> Expr:
    """Return 2ˣ in float32. `x` may be float64."""
    x = _clamp(x, -254.0, 129.0)
    n = apply("nearbyint", x)
    r = ((x - n) * math.log(2)).astype(FLOAT32)
    return _scale_by_exp2(_expm1_reduced(r) + 1.0, n.astype(FLOAT32) + _SCALE_BIAS)


def _expm1(x: Expr) -> Expr:
    small = apply("copysign", _expm1_reduced(x), x)
    return select(apply("abs", x) < 0.3465, small, _exp(x) - 1.0)


def _build_logarithm(x: Expr, combine: Callable[[Expr, Expr], Expr], dtype: str = FLOAT32) -> Expr:
    """Return `combine(n, log m)` in `dtype`, where x = 2ⁿ·m and m is within √2 of 1."""
    is_subnormal = x < 2.0**-126
    bits = reinterpret(select(is_subnormal, x * 2.0**24, x), "int32")
    n = bits - 0x3F3504F3 >> 23
    f = (reinterpret(bits - (n << 23), FLOAT32) - 1.0).astype(dtype)
    s = f / (f + 2.0)
    terms = [2 / odd for odd in range(3, 11 if dtype == FLOAT32 else 13, 2)]
    exponent = n.astype(FLOAT32) - select(is_subnormal, 24.0, 0.0)
    result = combine(
        exponent.astype(dtype), _fma(s, s * s * evaluate_polynomial(s * s, terms) - f, f)
    )
    special = select(x < 0.0, math.nan, select(x.equal(0.0), -math.inf, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def _log2(x: Expr, dtype: str = FLOAT32) -> Expr:
    return _build_logarithm(x, lambda n, rest: _fma(rest, 1 / math.log(2), n), dtype)


def _log(x: Expr) -> Expr:
    return _build_logarithm(x, lambda n, rest: _fma(n, _LN2_HIGH, _fma(n, _LN2_LOW, rest)))


def _log1p(x: Expr) -> Expr:
    u = x + 1.0
    return select(u.equal(1.0) | u.equal(math.inf), x, _log(u) * (x / (u - 1.0)))


def _power(x: Expr, y: Expr) -> Expr:
    """Return xʸ. The exponent is computed in float64, since a large one magnifies any error."""
    magnitude = apply("abs", x)
    result = select(magnitude.equal(1.0) & y.equal(y), 1.0, _exp2(_log2(magnitude, "float64") * y))
    is_integer, is_even = apply("floor", y).equal(y), apply("floor", y * 0.5).equal(y * 0.5)
    result = select(is_integer & ~is_even, apply("copysign", result, x), result)
    result = select(~is_integer & (x < 0.0) & (magnitude < math.inf), math.nan, result)
    return select(x.equal(1.0) | y.equal(0.0), 1.0, result)


def _erf(x: Expr) -> Expr:
    """Return 1 − erfc as 1 − 2ⁿ·2ᶠ, summed to be accurate near 0 and near 1, as GELU needs."""
    magnitude = apply("min", apply("abs", x), 4.0)
    slope = _evaluate_estrin(magnitude, _LOG2_ERFC)
    rounded = _fma(magnitude, slope, ROUNDING_BIAS + 127)
    f = _fma(magnitude, slope, ROUNDING_BIAS + 127 - rounded)
    scale = reinterpret(reinterpret(rounded, "int32") << 23, FLOAT32)
    return apply("copysign", _fma(-scale, f * _evaluate_estrin(f, _EXP2M1), 1.0 - scale), x)


def _gelu(x: Expr) -> Expr:
    """Return x·Φ(x), with Φ(−|x|) as 2ⁿ·2ᶠ. That is 0 from |x| = 9.955 on, where n is −127."""
    magnitude = select(apply("abs", x) < 9.955, apply("abs", x), 9.955)
    slope = _evaluate_estrin(magnitude, _LOG2_TAIL)
    rounded = _fma(magnitude, slope, ROUNDING_BIAS + 126)
    f = _fma(magnitude, slope, ROUNDING_BIAS + 126 - rounded)
    tail = _evaluate_estrin(f, _EXP2) * reinterpret(reinterpret(rounded, "int32") << 23, FLOAT32)
    return x * select(reinterpret(x, "int32") < 0, tail, 1.0 - tail)


def match_gelu(expr: Prim) -> Expr | None:
    """Return x if `expr` is `x * 0.5 * (erf(x * √½) + 1)` in float32."""
    match expr:
        case Prim("mul", (Prim("mul", (x, half)), Prim("add", (Prim("erf", (scaled,)), one)))):
            if isinstance(scaled, Prim) and scaled.op == "mul" and x.dtype.scalar is FLOAT32:
                constants = tuple(map(get_splat_constant, (half, one, scaled.args[1])))
                is_gelu = constants == (
                    0.5,
                    1.0,
                    get_splat_constant(const(math.sqrt(0.5), FLOAT32)),
                )
                return x if is_gelu and structural_equal(x, scaled.args[0]) else None
    return None


def _tanh(x: Expr) -> Expr:
    """Return tanh as an odd rational function, which exceeds ±1 at ±12 and is clamped."""
    x = _clamp(x, -12.0, 12.0)
    return _clamp(
        x * evaluate_polynomial(x * x, _TANH[0]) / evaluate_polynomial(x * x, _TANH[1]), -1.0, 1.0
    )


def _combine_exponentials(x: Expr, sign: float) -> Expr:
    """Return (e^|x| + sign·e^−|x|) / 2, without overflowing as early as e^|x| does."""
    root = _exp(apply("abs", x) * 0.5)
    return _fma(root * 0.5, root, sign * 0.5 / (root * root))


def _sinh(x: Expr) -> Expr:
    series = evaluate_polynomial(x * x, [1 / math.factorial(odd) for odd in range(1, 11, 2)])
    large = apply("copysign", _combine_exponentials(x, -1), x)
    return select(apply("abs", x) < 1.0, x * series, large)


def _log1p_or_log2x(x: Expr, offset: Expr) -> Expr:
    """Return log(1 + `offset`), which for a large `x` is log 2x."""
    large = x > 1e9
    return _log1p(select(large, x, offset)) + select(large, math.log(2), 0.0)


def _asinh(x: Expr) -> Expr:
    magnitude = apply("abs", x)
    offset = magnitude + x * x / (apply("sqrt", _fma(x, x, 1.0)) + 1.0)
    return apply("copysign", _log1p_or_log2x(magnitude, offset), x)


def _acosh(x: Expr) -> Expr:
    above = x - 1.0
    return select(x < 1.0, math.nan, _log1p_or_log2x(x, above + apply("sqrt", above * (x + 1.0))))


def _atanh(x: Expr) -> Expr:
    magnitude = apply("abs", x)
    area = _log1p(magnitude * 2.0 / (1.0 - magnitude)) * 0.5
    return select(magnitude > 1.0, math.nan, apply("copysign", area, x))


def _atan2(y: Expr, x: Expr) -> Expr:
    rise, run = apply("abs", y), apply("abs", x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.equal(run), apply("ne", run, 0.0).astype(FLOAT32), slope)
    angle = _fma(slope * slope * slope, evaluate_polynomial(slope * slope, _ATAN), slope)
    angle = select(steep, math.pi / 2 - angle, angle)
    return apply("copysign", select(reinterpret(x, "int32") < 0, math.pi - angle, angle), y)


def _compute_cosine(sine: Expr) -> Expr:
    return apply("sqrt", (1.0 - sine) * (1.0 + sine))


def _compute_sin_or_cos(x: Expr, name: str) -> Expr:
    """Compute the function `name`, by range reduction in float64 up to 10⁶, and else by libm."""
    wide, phase = x.astype("float64"), 0.5 if name == "cos" else 0.0
    n = apply("nearbyint", _fma(wide, 1 / math.pi, phase))
    half_periods = n - phase
    r = _fma(half_periods, -_PI_LOW, _fma(half_periods, -_PI_HIGH, wide)).astype(FLOAT32)
    odd = reinterpret(n.astype(FLOAT32) + ROUNDING_BIAS, "int32") << 31
    r = reinterpret(reinterpret(r, "int32") ^ odd, FLOAT32)
    result = select(r.equal(0.0), r, _fma(r * r * r, evaluate_polynomial(r * r, _SIN), r))
    return _fall_back_to_libm(apply("abs", x) > 1e6, _clamp(result, -1.0, 1.0), name, x)


def _remainder(a: Expr, b: Expr) -> Expr:
    """Return fmod. In float64 a quotient below 2²⁸ truncates exactly, and so does its multiple."""
    wide = a.astype("float64")
    quotient = wide / b
    remainder = apply("copysign", (wide - apply("trunc", quotient) * b).astype(FLOAT32), a)
    is_exact = (apply("abs", quotient) < 2.0**28) & apply("isfinite", b)
    return _fall_back_to_libm(~is_exact, remainder, "fmod", a, b)


def _fall_back_to_libm(mask: Expr, result: Expr, name: str, *operands: Expr) -> Expr:
    """Return `result`, but libm's function `name` for the lanes of `mask`."""
    fallback = select(mask, Prim("libm." + name, operands, result.dtype), result)
    if mask.dtype.lanes > 1:
        mask = intrinsic("vector_reduce", "bool", "or", mask)
    return apply("if_then_else", mask, fallback, result)


_FLOAT32: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "log1p": _log1p,
    "pow": _power,
    "mod": _remainder,
    "erf": _erf,
    "gelu": _gelu,
    "sigmoid": _sigmoid,
    "sin": lambda x: _compute_sin_or_cos(x, "sin"),
    "cos": lambda x: _compute_sin_or_cos(x, "cos"),
    "tan": lambda x: _compute_sin_or_cos(x, "sin") / _compute_sin_or_cos(x, "cos"),
    "asin": lambda x: _atan2(x, _compute_cosine(x)),
    "acos": lambda x: _atan2(_compute_cosine(x), x),
    "atan": lambda x: _atan2(x, const(1, x.dtype)),
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": lambda x: _combine_exponentials(x, 1),
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}


def _decompose_floor_division(op: str, a: Expr, b: Expr) -> Expr:
    remainder = apply("mod", a, b)
    signs_differ = apply("ne", remainder, 0) & apply("ne", remainder < 0, b < 0)
    if op == "floormod":
        result = select(signs_differ, remainder + b, remainder)
        return apply("copysign", result, b) if a.dtype.is_float else result
    if not a.dtype.is_float:
        return apply("div", a, b) - signs_differ.astype(a.dtype)
    quotient = apply("nearbyint", (a - remainder) / b) - signs_differ.astype(a.dtype)
    return select(b.equal(0), a / b, quotient)


def _decompose_integer_power(base: Expr, exponent: Expr) -> Expr:
    """Exponentiate by squaring. A negative power is 0, unless the base is ±1."""
    result, square = const(1, base.dtype), base
    for bit in range(base.dtype.bits - (base.dtype.kind == "int")):
        result, square = select((exponent >> bit & 1) > 0, result * square, result), square * square
    if base.dtype.kind != "int":
        return result
    return select((exponent < 0) & apply("ne", apply("abs", base), 1), 0, result)


def _decompose_op(op: str, args: Sequence[Expr]) -> Expr | None:
    x = args[0]
    if x.dtype.scalar is FLOAT32 and op in _FLOAT32:
        return _FLOAT32[op](*args)
    match op:
        case "sigmoid":
            return 1.0 / (1.0 + apply("exp", -x))
        case "isnan":
            return apply("ne", x, x)
        case "isinf":
            return apply("abs", x).equal(math.inf)
        case "isfinite":
            return apply("abs", x) < math.inf
        case "floordiv" | "floormod":
            return _decompose_floor_division(op, *args)
        case "pow" if not x.dtype.is_float:
            return _decompose_integer_power(*args)
    return None


@functools.cache
def get_decomposition(op: str, dtype: DType, count: int) -> tuple[tuple[Var, ...], Expr] | None:
    """Return `count` variables of `dtype` and the decomposition of `op` on them, or None."""
    operands = tuple(Var("x", dtype) for _ in range(count))
    result = _decompose_op(op, operands)
    return None if result is None else (operands, result)


def get_splat_constant(value: Expr) -> float | None:
    """Return the constant that `value` has in every lane, if there is one."""
    if isinstance(value, Prim) and value.op == "broadcast":
        value = value.args[0]
    return value.value if isinstance(value, Const) else None
