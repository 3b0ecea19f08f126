"""Users' prefix sums and argmax loops keep their meaning where they are vectorized."""

import textwrap

import numpy as np
import pytest

import tilery
from tilery.base import Target
from tilery.base.precision import FLOAT32_POLICY
from tilery.ir import find
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.targets.cpu.auto.schedule import auto_schedule
from tilery.tensor import For

SUMS = {
    "inclusive": "s = T.float32(1)\nfor j in range(n):\n  s += A[i, j]\n  B[i, j] = s\nI[i] = s",
    "exclusive": "s = T.float32(0)\nfor j in range(n):\n  B[i, j] = 2 * s\n  s -= A[i, j]",
    "reversed": "s = T.int32(0)\nfor j in range(n):\n  s += 3\n  B[i, n - 1 - j] = s + A[i, j]",
    "recurrence": "for j in range(1, n):\n  B[i, j] = A[i, j] + B[i, j - 1]",
    "in place": "for j in range(2, n):\n  A[i, j] += A[i, j - 1]",
}
ARGMAX = "s = T.float32({})\nfor j in range({}):\n  v = A[i, j]\n  if {}:\n    s = v\n    I[i] = j"
EXTREMES = {
    "first maximum": ARGMAX.format("'-inf'", "n", "v > s") + "\nB[i, 0] = s",
    "last maximum": ARGMAX.format("'-inf'", "n", "s <= v"),
    "last minimum": ARGMAX.format("A[i, 0]", "1, n", "v <= s"),
}
SCALAR = {
    "two steps back": "for j in range(2, n):\n  B[i, j] = A[i, j] + B[i, j - 2]",
    "feedback": "s = T.float32(0)\nfor j in range(1, n):\n  s += B[i, j - 1]\n  B[i, j] = s % 3",
    "count of records": ARGMAX.format(0, "n", "v > s").replace("= j", "+= 1"),
    "marks": ARGMAX.format(0, "n", "v > s").replace("I[i]", "B[i, j]"),
}


@pytest.mark.parametrize("name", SUMS | EXTREMES | SCALAR)
def test_loop_matches_the_interpreter(name):
    body = textwrap.indent((SUMS | EXTREMES | SCALAR)[name], "    ")
    function = tilery.parse(f"""
@T.prim_func
def main(A: T.Buffer((6, "n")), B: T.Buffer((6, "n")), I: T.Buffer((6,))):
  n = A.shape[1]
  for i in range(6):
{body}
""")
    compiled, context = (
        tilery.compile(function),
        CompileContext(Target.create("cpu"), FLOAT32_POLICY),
    )
    kinds = {loop.kind for loop in find(auto_schedule(function, {}, context, Choices()), For)}
    assert ("vectorized" in kinds) == (name not in SCALAR)
    for length in (1, 31, 34, 531):
        a, b = np.random.default_rng(length).integers(-90, 90, (2, 6, length)).astype("float32")
        a[0], a[1], a[2, ::7], a[3, -1], a[4, length // 2] = np.nan, -np.inf, np.nan, 99, np.inf
        actual, expected = ([a.copy(), b.copy(), np.full(6, -1, "float32")] for _ in range(2))
        compiled(*actual)
        tilery.interpret(function)(*expected)
        for actual_array, expected_array in zip(actual, expected):
            np.testing.assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("shape", [(1, 1 << 22), (1 << 17, 32)])
def test_long_prefix_sum_is_accurate(shape):
    function = tilery.parse(f"""
@T.prim_func
def main(A: T.Buffer({shape}), B: T.Buffer({shape})):
  s = T.float32(0)
  for i, j in T.grid(*A.shape):
    s += A[i, j]
    B[i, j] = s
""")
    a, b = np.full((2, *shape), 0.1, "float32")
    tilery.compile(function)(a, b)
    np.testing.assert_allclose(b.ravel(), a.cumsum(dtype="float64"), rtol=1e-5)
