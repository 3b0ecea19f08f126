import random

import numpy as np

from tilery.base import FLOAT32
from tilery.ir import Var, apply, compute_fingerprint, const, structural_equal


def make_random_expr(seed, variables):
    rng = random.Random(seed)

    def draw_expr(depth):
        if depth == 0:
            return rng.choice([*variables, const(0.0, "float32"), const(-0.0, "float32")])
        return apply(
            rng.choice(["add", "mul"]), draw_expr(depth - 1), draw_expr(rng.randrange(depth))
        )

    return draw_expr(2)


def test_fingerprints_match_iff_structurally_equal():
    values = [make_random_expr(seed % 50, [Var(x, FLOAT32) for x in "xy"]) for seed in range(80)]
    values += [(1,), (True,), (1.0,), ((1,),), ("1",), {"a": 1}, np.ones(2), np.ones((2, 1))]
    fingerprints = list(map(compute_fingerprint, values))
    for a, first in zip(values, fingerprints):
        for b, second in zip(values, fingerprints):
            assert (first == second) == structural_equal(a, b, map_free_vars=True)


def test_shared_subexpression_equals_its_copies_and_is_visited_once():
    x = Var("x", FLOAT32)
    assert compute_fingerprint((square := x * x) + square) == compute_fingerprint(x * x + x * x)
    a, b = x, Var("y", FLOAT32)
    for _ in range(60):
        a, b = a * a, b * b
    assert compute_fingerprint(a) == compute_fingerprint(b)
    assert structural_equal(a, b, map_free_vars=True)
    assert not structural_equal(a, b)
