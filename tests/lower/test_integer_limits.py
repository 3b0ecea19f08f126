"""Integer arithmetic near the limits of each dtype, against Python integers."""

import itertools
import random

import numpy as np
import pytest

import tilery
from tilery.arith import Analyzer, simplify_size
from tilery.ir import Var, ceildiv
from tilery.tensor.evaluate import evaluate


def divide_truncating(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


OPERATIONS = {
    "({} + {})": lambda a, b: a + b,
    "({} - {})": lambda a, b: a - b,
    "({} * {})": lambda a, b: a * b,
    "T.min({}, {})": min,
    "T.max({}, {})": max,
    "T.abs({})": lambda a, b: abs(a),
}
DIVISIONS = {
    "({} // {})": lambda a, b: a // b,
    "({} % {})": lambda a, b: a % b,
    "T.ceildiv({}, {})": lambda a, b: -(-a // b),
    "T.truncdiv({}, {})": divide_truncating,
    "T.truncmod({}, {})": lambda a, b: a - b * divide_truncating(a, b),
}


def generate_expression(rng, dtype, depth):
    """Return the text of an expression of x and y, and a function that evaluates it."""
    limits = np.iinfo(dtype)
    if depth == 0:
        name = rng.choice("xxy")
        return name, lambda values: values[name]
    template, operation = rng.choice([*OPERATIONS.items(), *DIVISIONS.items()])
    lhs_text, evaluate_lhs = generate_expression(rng, dtype, depth - 1)
    constant = rng.choice([1, 2, 3, 12, 100, limits.max, *([-1, -7] if limits.min else [])])
    rhs_text, evaluate_rhs = f"T.{dtype}({constant})", lambda values: constant
    if rng.random() < 0.3:
        rhs_text, evaluate_rhs = generate_expression(rng, dtype, depth - 1)

    def evaluate_wrapping(values):
        a, b = evaluate_lhs(values), evaluate_rhs(values)
        exact = 0 if template in DIVISIONS and b == 0 else operation(a, b)
        return (exact - limits.min) % (1 << limits.bits) + limits.min

    return template.format(lhs_text, rhs_text), evaluate_wrapping


@pytest.mark.parametrize("source", ["parameter", "load"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_scalar_arithmetic_wraps_in_values_bindings_and_conditions(dtype, source):
    rng, limits = random.Random(dtype + source), np.iinfo(dtype)
    expressions = [generate_expression(rng, dtype, rng.randint(1, 3)) for _ in range(20)]
    params = f"x: T.{dtype}, y: T.{dtype}"
    lines = []
    if source == "load":
        params, lines = f'A: T.Buffer((2,), "{dtype}")', ["x = A[0]", "y = A[1]"]
    for index, (text, _) in enumerate(expressions):
        lines += [
            f"B[{index}, 0] = {text}",
            f"bound{index} = {text}",
            f"B[{index}, 1] = bound{index}",
            f"if {text} > x:",
            f"    B[{index}, 2] = 1",
        ]
    header = f'def main({params}, B: T.Buffer(({len(expressions)}, 3), "{dtype}")):'
    kernel = tilery.parse("\n    ".join([f"@T.prim_func\n{header}", *lines]))
    model, interpreter = tilery.compile(kernel), tilery.interpret(kernel)
    extremes = {limits.min, limits.min + 1, 0, 5, limits.max - 1, limits.max}
    for x, y in itertools.product(extremes, (limits.min, 3, limits.max)):
        results = [evaluate_at({"x": x, "y": y}) for _, evaluate_at in expressions]
        expected = {text: [r, r, int(r > x)] for (text, _), r in zip(expressions, results)}
        for run in (model, interpreter) if y == 3 else (model,):
            output = np.zeros((len(expressions), 3), dtype)
            run(*([np.array([x, y], dtype)] if source == "load" else [x, y]), output)
            actual = {text: row for (text, _), row in zip(expressions, output.tolist())}
            assert actual == expected, (x, y)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("divisor", [12, -12])
def test_ceildiv_of_elements_does_not_overflow(dtype, divisor):
    model = tilery.compile(
        tilery.parse(f"""
        @T.prim_func
        def main(A: T.Buffer(("n",), "{dtype}"), B: T.Buffer(("n",), "{dtype}")):
            for i in range(A.shape[0]):
                B[i] = T.ceildiv(A[i], {divisor})""")
    )
    values = [25, 24, 0, -13, np.iinfo(dtype).min, np.iinfo(dtype).max] * 5
    model(np.array(values, dtype), output := np.zeros(len(values), dtype))
    assert output.tolist() == [-(-value // divisor) for value in values]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_remainders_in_indices_wrap(dtype):
    model = tilery.compile(
        tilery.parse(f"""
        @T.prim_func
        def main(x: T.{dtype}, K: T.Buffer((1,), "{dtype}"), A: T.Buffer((12,)), B: T.Buffer((4,))):
            quotient = (x - 1) // 12
            B[0] = A[(x - 1) % 12]
            B[1] = A[(K[0] - 1) % 12]
            B[2] = A[(K[0] * 31 + 7) % 5]
            B[3] = A[quotient % 7]""")
    )
    for value in (np.iinfo(dtype).min, -5, np.iinfo(dtype).max):
        keys, output = np.array([value], dtype), np.zeros(4, np.float32)
        model(value, keys, np.arange(12, dtype=np.float32), output)
        expected = [(keys - 1) % 12, (keys - 1) % 12, (keys * 31 + 7) % 5, (keys - 1) // 12 % 7]
        assert output.tolist() == np.concatenate(expected).tolist()


def test_tiles_counted_by_an_int32_ceildiv_are_provably_in_bounds():
    size, tile, analyzer = Var("n", tilery.base.INT32), Var("tile"), Analyzer(sizes=True)
    analyzer.bind_range(tile, ceildiv(size, 8))
    assert analyzer.can_prove(tile * 8 < size)


def test_nested_quotients_do_not_overflow_their_divisor():
    size = variable = Var("n")
    for _ in range(130):
        size = simplify_size(ceildiv(size, 2))
    assert [evaluate(size, {variable: n}) for n in (0, 1, 2**40)] == [0, 1, 1]
