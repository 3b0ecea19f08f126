"""Tests of the simplifier and the prover against brute-force evaluation."""

import itertools
import operator
import random

import numpy as np
import pytest

from tilery.arith import Analyzer, is_same_size
from tilery.ir import Const, Var, apply, as_expr, ceildiv, minimum, structural_equal
from tilery.tensor import ravel, unravel
from tilery.tensor.evaluate import evaluate as evaluate_with_numpy

OPS = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "lt", "le", "eq")
    },
    "floormod": operator.mod,
    "div": lambda a, b: int(a / b),
    "mod": lambda a, b: a - b * int(a / b),
    "min": min,
    "max": max,
}


def evaluate_with_python(expr, values):
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Var):
        return values[expr]
    return OPS[expr.op](*(evaluate_with_python(arg, values) for arg in expr.args))


def make_random_index(rng, variables, depth):
    if depth == 0:
        return rng.choice([*variables, *variables, as_expr(rng.randint(-4, 9))])
    op = rng.choice(["add", "add", "sub", "mul", "floordiv", "floormod", "min", "max", "div"])
    lhs = make_random_index(rng, variables, depth - 1)
    if op in ("mul", "floordiv", "floormod", "div"):
        n = variables[0]
        return apply(op, lhs, rng.choice([2, 3, 4, 6, 8, 12, -3, n, n * 2, n + 1]))
    return apply(op, lhs, make_random_index(rng, variables, rng.randrange(depth)))


@pytest.mark.parametrize("seed", range(8))
def test_simplify_and_bounds_match_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(150):
        n, i, j = variables = Var("n"), Var("i"), Var("j")
        start, extent = rng.choice([0, 0, -3]), rng.choice([2, 4, 7, 13])
        analyzer = Analyzer()
        analyzer.bind(n, 1)
        analyzer.bind_range(i, extent, start)
        analyzer.bind_range(j, n)
        index, other = make_random_index(rng, variables, 4), make_random_index(rng, variables, 2)
        condition = apply(rng.choice(["lt", "le", "eq"]), index, other)
        simplified, simplified_test = (
            analyzer.simplify(index, seed % 2 == 0),
            analyzer.simplify(condition),
        )
        low, high = analyzer.bounds(index)
        for size, first in itertools.product((1, 2, 5), range(start, start + extent)):
            for second in range(size):
                values = {n: size, i: first, j: second}
                assert (
                    low
                    <= evaluate_with_python(index, values)
                    == evaluate_with_python(simplified, values)
                    <= high
                )
                assert evaluate_with_python(condition, values) == evaluate_with_python(
                    simplified_test, values
                )


def test_ravel_of_unravel_simplifies():
    batch, length, row, column = map(Var, ("batch", "length", "row", "column"))
    analyzer = Analyzer(sizes=True)
    analyzer.bind_range(row, batch * length)
    analyzer.bind_range(column, 768)
    shape = (batch, length, 12, 64)
    index = unravel(row * 768 + column, shape)
    assert structural_equal(analyzer.simplify(ravel(index, shape)), row * 768 + column)
    assert structural_equal(analyzer.simplify(index[0]), row // length)
    assert is_same_size(batch * length * 768 // (length * 64), batch * 12)


def test_prover_bounds_tail_tiles():
    n, tile, lane = map(Var, ("n", "tile", "lane"))
    analyzer = Analyzer(sizes=True)
    analyzer.bind_range(tile, ceildiv(n, 8))
    analyzer.bind_range(lane, 8)
    assert analyzer.can_prove(tile * 8 < n)
    assert not analyzer.can_prove(tile * 8 + lane < n)
    with analyzer.assume_condition(tile * 8 + lane < n):
        assert analyzer.can_prove(tile * 8 + lane <= n)
    analyzer.bind_range(lane, minimum(8, n - tile * 8))
    assert analyzer.can_prove(tile * 8 + lane < n)


def test_rebinding_a_variable_invalidates_cached_results():
    analyzer, i = Analyzer(), Var("i")
    analyzer.bind(i, 0, 9)
    assert analyzer.simplify(half := i // 2, truncating=True).op == "div"
    with analyzer.assume_condition(i < 8):
        analyzer.bind(i, -9, 9)
    assert analyzer.simplify(half, truncating=True).op == "floordiv"


@pytest.mark.parametrize(
    "step", [lambda x: (x * x + x) % 1009, lambda x: x * x, lambda x: x ^ x >> 1]
)
def test_recurrence_is_not_expanded_exponentially(step):
    analyzer, value = Analyzer(), Var("i")
    analyzer.bind_range(i := value, 4)
    for _ in range(30):
        value = step(value)
    simplified, points = analyzer.simplify(value % 4), {i: np.arange(4)}
    assert (
        evaluate_with_numpy(simplified, points).tolist()
        == evaluate_with_numpy(value % 4, points).tolist()
    )
