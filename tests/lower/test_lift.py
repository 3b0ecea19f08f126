import numpy as np
import pytest

import tilery
from tilery.graph.verify import verify
from tilery.lower.lift import lift_to_stages
from tilery.script import tirx as T
from tilery.tensor import Buffer
from tilery.tensor.compute import Trace
from tilery.tensor.evaluate import evaluate_shape

m, n, k = T.int64(), T.int64(), T.int64()
MK, KN, MN = (T.Buffer(shape, "float32") for shape in ((m, k), (k, n), (m, n)))


@T.prim_func
def three_loops(A: MK, B: KN, C: MN):
    for i, j in T.grid(m, n):
        C[i, j] = 0
        for p in range(k):
            C[i, j] += A[i, p] * B[p, j]


@T.prim_func
def block(A: MK, B: KN, C: MN):
    for p, i, j in T.grid(k, m, n):
        with T.sblock("C"):
            vp, vi, vj = T.axis.remap("RSS", [p, i, j])
            with T.init():
                C[vi, vj] = 0
            C[vi, vj] += A[vi, vp] * B[vp, vj]


@T.prim_func
def accumulator(A: MK, B: KN, C: MN):
    for i, j in T.grid(m, n):
        accumulator_value: T.float32 = 0
        for p in range(k):
            accumulator_value = T.fma(A[i, p], B[p, j], accumulator_value)
        C[i, j] = T.max(accumulator_value, 0)


@T.prim_func
def in_place(A: MK, B: KN, C: MN):
    for i in range(m):
        for j in range(n):
            C[i, j] *= 0.5
        for p, j in T.grid(k, n):
            C[i, j] -= A[i, p] * B[p, j]


@T.prim_func
def conditions(A: MK, B: KN, C: MN):
    for i, j in T.grid(m, n):
        if i < j:
            C[i, j] = 1
        else:
            C[i, j] = 2
        for p in range(1, k):
            if A[i, p] > 0:
                C[i, j] = T.max(C[i, j], B[p - 1, j])


@T.prim_func
def old_value(A: MK, B: KN, C: MN):
    for i, j in T.grid(m, n):
        C[i, j] = i
        before = C[i, j]
        C[i, j] = j
        C[i, j] += 10 * before


@T.prim_func
def running_sum(A: MK, B: KN, C: MN):
    for i in range(m):
        accumulator_value: T.float32 = 0
        for j in range(n):
            accumulator_value += A[i, 0]
            C[i, j] = accumulator_value


@T.prim_func
def recurrence(A: MK, B: KN, C: MN):
    for i, j in T.grid(m, n):
        C[i, j] = C[i, T.max(j - 1, 0)] + 1


@T.prim_func
def partial_write(A: MK, B: KN, C: MN):
    for i, j in T.grid(m, n // 2):
        C[i, j] = 1


@T.prim_func
def reads_later_iteration(A: MK, B: KN, C: MN):
    D = T.alloc_buffer((m, n), "float32")
    for i, j in T.grid(m, n):
        D[i, j] = 0
    for i, j in T.grid(m, n):
        D[i, j] = 1
        C[i, j] = D[m - 1 - i, j]


@T.prim_func
def overwrites_its_input(A: MK, B: KN, C: MN):
    D = T.alloc_buffer((m, n), "float32")
    for i, j in T.grid(m, n):
        D[i, j] = C[m - 1 - i, j]
    for i, j in T.grid(m, n):
        C[i, j] = D[i, j]


def compute_result(func):
    rng, sizes = np.random.default_rng(0), {m: 5, n: 7, k: 3}
    arrays = [rng.normal(size=evaluate_shape(p.shape, sizes)).astype("f") for p in func.params]
    tilery.interpret(func)(*arrays)
    return arrays[-1]


@pytest.mark.parametrize(
    ("func", "reduce_ops"),
    [
        (three_loops, ["add"]),
        (block, ["add"]),
        (accumulator, ["add", None]),
        (in_place, ["add", None]),
        (conditions, ["max", None]),
        (old_value, [None, None, None]),
    ],
)
def test_lifted_stages_match_the_loops(func, reduce_ops):
    stages = lift_to_stages(func)
    assert [stage.reduce_op for stage in stages] == reduce_ops
    assert len({stage.buffer for stage in stages}) == len(stages)
    outputs = [param for param in func.params if isinstance(param, Buffer)]
    lifted = func.replace(body=Trace(stages).to_statements(outputs))
    verify(lifted)
    np.testing.assert_allclose(compute_result(lifted), compute_result(func), atol=1e-6)


@pytest.mark.parametrize(
    "func", [running_sum, recurrence, partial_write, reads_later_iteration, overwrites_its_input]
)
def test_unliftable_function_returns_none(func):
    assert lift_to_stages(func) is None
