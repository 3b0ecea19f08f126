"""Compiled arithmetic against float64 and Python's integers, in full vectors and in tails."""

import itertools
import math

import numpy as np
import pytest

import tilery
from tilery.base import DType
from tilery.ir import Var, apply
from tilery.tensor import Buffer, PrimFunc, loop, store

f32, f64, INF, NAN = np.float32, np.float64, math.inf, math.nan
EDGES = [0, 1e-45, 1e-39, 1e-20, 0.5, 1, 2, 3, 87.5, 88.7, 89.4, 104, 2**24 - 1, 1e20, 3.4e38, INF]
EDGES = f32([*EDGES, *(-x for x in f32(EDGES)), NAN])
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]

#: Operation → the function in float64, and the maximum error in ULPs.
UNARY = {
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 2),
    "expm1": (np.expm1, 4),
    "log": (np.log, 2),
    "log2": (np.log2, 2),
    "log10": (np.log10, 3),
    "log1p": (np.log1p, 3),
    "sqrt": (np.sqrt, 0.5),
    "erf": (np.vectorize(math.erf), 7),
    "tanh": (np.tanh, 7),
    # Where exp(-x) is past float32, the result is 0 and not a subnormal.
    "sigmoid": (lambda x: 1 / (1 + np.where(np.isinf(np.exp(-x).astype(f32)), INF, np.exp(-x))), 3),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "tan": (np.tan, 5),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "atan": (np.arctan, 3),
    "sinh": (np.sinh, 6),
    "cosh": (np.cosh, 5),
    "asinh": (np.arcsinh, 4),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 4),
    "floor": (np.floor, 0),
    "ceil": (np.ceil, 0),
    "trunc": (np.trunc, 0),
    "nearbyint": (np.rint, 0),
    "round": (lambda x: np.trunc(x + np.copysign(0.5, x)), 0),
}
BINARY = {
    "pow": (np.power, 2),
    "atan2": (np.arctan2, 3),
    "min": (np.minimum, 0),
    "max": (np.maximum, 0),
    "mod": (np.fmod, 0),
    "floormod": (np.mod, 0.5),
}


@pytest.fixture(autouse=True)
def silenced_numpy_errors():
    with np.errstate(all="ignore"):
        yield


def build_elementwise_kernel(formula, arrays, kind="vectorized"):
    """Return a kernel that applies `formula` elementwise to such `arrays`, and its outputs."""
    n, i = Var("n"), Var("i")
    inputs = [Buffer(f"x{index}", (n,), DType(x.dtype)) for index, x in enumerate(arrays)]
    values = formula(*(x[i] for x in inputs))
    outputs = [Buffer(f"y{index}", (n,), value.dtype) for index, value in enumerate(values)]
    body = loop(i, n, tuple(store(y[i], value) for y, value in zip(outputs, values)), kind)
    return PrimFunc((*inputs, *outputs), (body,), {"tirx.is_scheduled": True}), outputs


def run_elementwise(formula, *arrays, kind="vectorized", target="cpu"):
    function, outputs = build_elementwise_kernel(formula, arrays, kind)
    results = [np.empty(len(arrays[0]), y.dtype.numpy) for y in outputs]
    tilery.compile(function, target)(*arrays, *results)
    return results


def sample_floats(seed, count=30_000):
    """Return floats of every exponent, of typical magnitudes, and close to 1."""
    random = np.random.default_rng(seed)
    any_bits = random.integers(0, 1 << 32, count, np.uint32).view(f32)
    typical = [random.uniform(-size, size, count) for size in (1, 10, 110, 1e6)]
    near_one = 1 + random.standard_normal(count) * 10 ** random.uniform(-7, 0, count)
    return f32(np.concatenate([any_bits, *typical, near_one]))


def make_all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def assert_within(op, actual, exact, max_ulps, *operands):
    nearest = f32(exact)
    unit = np.spacing(np.minimum(np.abs(nearest), f32(3e38)))
    error = np.where(actual == nearest, 0, np.abs(actual - exact) / unit)
    error = np.where(np.isnan(actual) | np.isnan(exact), INF, error)
    error[np.isnan(actual) & np.isnan(exact)] = 0
    if op not in ("min", "max"):
        error[(exact == 0) & (np.signbit(actual) != np.signbit(exact))] = INF
    index = np.nan_to_num(error, nan=INF).argmax()
    arguments = [float(x[index]) for x in operands]
    assert error[index] <= max_ulps, (
        f"{op}{arguments} is {actual[index]}, not {exact[index]}: {error[index]} ulps"
    )


@pytest.mark.parametrize("op", UNARY)
def test_unary_function_error_is_bounded(op):
    x, (exact, max_ulps) = np.concatenate([sample_floats(0), EDGES]), UNARY[op]
    (actual,) = run_elementwise(lambda x: [apply(op, x)], x)
    assert_within(op, actual, exact(f64(x)), max_ulps, x)


@pytest.mark.parametrize("op", BINARY)
def test_binary_function_error_is_bounded(op):
    x, y, (exact, max_ulps) = sample_floats(1), sample_floats(2), BINARY[op]
    x, y = map(np.concatenate, zip((x, y), (x, y[::-1]), (x, np.rint(y)), make_all_pairs(EDGES)))
    x, y = (np.where(np.isnan(v), f32(NAN), v) for v in (x, y))  # No signaling NaNs.
    (actual,) = run_elementwise(lambda x, y: [apply(op, x, y)], x, y)
    assert_within(op, actual, exact(f64(x), f64(y)), max_ulps, x, y)


@pytest.mark.slow
def test_result_does_not_depend_on_its_lane_or_neighbors():
    x = np.concatenate([np.random.default_rng(0).permutation(sample_floats(3, 50)), EDGES])
    results = [
        run_elementwise(lambda x: [apply(op, x) for op in UNARY], x, kind=kind)
        for kind in ("serial", "vectorized")
    ]
    for op, scalar, vector in zip(UNARY, *results):
        np.testing.assert_array_equal(scalar, vector, op)


@pytest.mark.slow
def test_functions_on_other_targets():
    """Allow one more ULP without FMA. Targets that cannot run here are only compiled."""
    x = np.concatenate([sample_floats(4, 20_000), EDGES])

    def apply_all(x):
        return [*(apply(op, x) for op in UNARY), *(x.astype(dtype) for dtype in INTEGERS)]

    for target in ("cpu:x86-64-v4", "cpu:neoverse-n1"):
        assert "sqrt" in tilery.compile(build_elementwise_kernel(apply_all, [x])[0], target).source(
            "asm"
        )
    if tilery.Target.create("cpu").is_x86:
        for op, actual in zip(UNARY, run_elementwise(apply_all, x, target="cpu:x86-64-v2")):
            exact, max_ulps = UNARY[op]
            assert_within(op, actual, exact(f64(x)), max_ulps + 1, x)


def test_functions_in_float64():
    x = np.concatenate([np.linspace(-30, 30, 601), EDGES])
    x = x[~((x < -88) & (x > -800))]
    results = run_elementwise(lambda x: [apply(op, x) for op in UNARY], x)
    for (op, (exact, _)), actual in zip(UNARY.items(), results):
        np.testing.assert_allclose(actual, exact(x), 1e-13, err_msg=op)


def list_edge_values(dtype):
    low, high = DType(dtype).limits
    near = {low, low + 1, high // 2 + 1, high - 1, high, -7, -2, -1, 0, 1, 2, 3, 8, 31, 64}
    return np.array(sorted(x for x in near if low <= x <= high), dtype)


@pytest.mark.parametrize(
    "dtype", [pytest.param(t, marks=[pytest.mark.slow] * (t[-2:] in "16 32")) for t in INTEGERS]
)
def test_integers_wrap_and_never_trap(dtype):
    bits = DType(dtype).bits

    def divide_truncating(a, b):
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else 0

    exact = {
        "add": lambda a, b: a + b,
        "mul": lambda a, b: a * b,
        "div": divide_truncating,
        "mod": lambda a, b: a - b * divide_truncating(a, b) if b else 0,
        "floordiv": lambda a, b: a // b if b else 0,
        "floormod": lambda a, b: a % b if b else 0,
        "min": min,
        "lt": lambda a, b: a < b,
        "shift_left": lambda a, b: a << b if 0 <= b < bits else 0,
        "shift_right": lambda a, b: a >> (b if 0 <= b < bits else bits),
        "pow": lambda a, b: pow(a, abs(b), 1 << bits) if b >= 0 or abs(a) == 1 else 0,
    }
    divisors = [d for d in (0, -1, 1, 4, 7, -4) if d >= DType(dtype).limits[0]]
    cases = [*itertools.product(exact, [None])]
    cases += itertools.product(("div", "mod", "floordiv", "floormod"), divisors)
    x, y = make_all_pairs(list_edge_values(dtype))
    results = run_elementwise(
        lambda a, b: [apply(op, a, b if d is None else d) for op, d in cases], x, y
    )
    for (op, d), actual in zip(cases, results):
        expected = [exact[op](a, b if d is None else d) for a, b in zip(x.tolist(), y.tolist())]
        wrapped = np.uint64([value % (1 << 64) for value in expected]).astype(actual.dtype)
        np.testing.assert_array_equal(actual, wrapped, f"{op} {d}")


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("kind", ["serial", "vectorized"])
def test_floats_saturate_to_integers(source, kind):
    near = [sign * (2.0**n + d) for sign in (1, -1) for n in range(65) for d in (-128, -0.5, 0)]
    x = np.concatenate([near, EDGES]).astype(DType(source).numpy)
    results = run_elementwise(lambda x: [x.astype(dtype) for dtype in INTEGERS], x, kind=kind)
    for dtype, actual in zip(INTEGERS, results):
        low, high = DType(dtype).limits
        expected = [int(min(max(v, low), high)) if v == v else 0 for v in f64(x).tolist()]
        assert actual.tolist() == expected, dtype


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v2"])
def test_half_types_round_once_to_even(target):
    if target != "cpu" and not tilery.Target.create("cpu").is_x86:
        pytest.skip("The target without F16C is an x86.")
    for name in ("float16", "bfloat16"):
        half = DType(name).numpy
        every = np.arange(1 << 16, dtype=np.uint16).view(half)
        (wide,) = run_elementwise(lambda x: [x.astype("float32")], every, target=target)
        np.testing.assert_array_equal(wide, f32(every))
        ties = (f64(wide[1:]) + wide[:-1]) / 2
        step, dtype = (1e-12, f64) if name == "float16" else (2e-7, f32)
        x = dtype(np.concatenate([ties * (1 - step), ties, ties * (1 + step), EDGES, [65520]]))
        (narrow,) = run_elementwise(lambda x, name=name: [x.astype(name)], x, target=target)
        np.testing.assert_array_equal(f32(narrow), f32(x.astype(half)))


@pytest.mark.parametrize("kind", ["vectorized", "serial"])
def test_gelu_is_one_function_with_an_accurate_tail(kind):
    def compute_gelu(x):
        return [x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)]

    x = np.concatenate([np.linspace(-15, 15, 100_001, dtype=f32), EDGES])
    (actual,) = run_elementwise(compute_gelu, x, kind=kind)
    expected = f64(x) * 0.5 * np.vectorize(math.erfc)(f64(x) * -math.sqrt(0.5))
    is_finite = np.isfinite(x)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (np.abs(actual - expected) <= 1.3e-7 * np.abs(f64(x)) + 1e-45)[is_finite].all()
    assert (np.signbit(actual) == np.signbit(x))[is_finite].all()
    assert not actual[is_finite & (x < -10)].any()
    in_tail = (x > -5) & (x < -3)  # There, 1 + erf in float32 errs by up to 10%.
    np.testing.assert_allclose(actual[in_tail], expected[in_tail], rtol=0.02)
