import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilery
from tilery.base import ArgumentError, Target
from tilery.base.precision import FLOAT32_POLICY
from tilery.dispatch import fail, register_dispatch, unregister_dispatch
from tilery.graph.verify import verify
from tilery.ir import Prim, Var, const, find, maximum, minimum, rewrite, substitute
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.auto.schedule import auto_schedule
from tilery.tensor import Alloc, Bind, Buffer, For, If, PrimFunc, loop, store
from tilery.tensor.access import uses
from tilery.tensor.evaluate import evaluate_shape
from tilery.tensor.interpreter import Machine

m, n, k = T.int64(), T.int64(), T.int64()
MK, KN, MN = (T.Buffer(shape, "float32") for shape in ((m, k), (k, n), (m, n)))


def schedule_function(func):
    result = auto_schedule(
        func, {}, CompileContext(Target.create("cpu"), FLOAT32_POLICY), Choices()
    )
    verify(result)
    return result


def get_loop_kinds(func):
    return [x.kind[0] for x in find(schedule_function(func), For)]


def assert_matches_interpreter(func, sizes):
    compiled, rng = tilery.compile(func), np.random.default_rng(0)
    for values in sizes:
        shapes = [evaluate_shape(p.shape, dict(zip((m, n, k), values))) for p in func.params]
        actual = [rng.normal(size=s).astype(p.dtype.numpy) for s, p in zip(shapes, func.params)]
        expected = [array.copy() for array in actual]
        compiled(*actual)
        tilery.interpret(func)(*expected)
        for actual_array, expected_array in zip(actual, expected):
            np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=1e-4)
    return compiled


@T.prim_func
def three_loops(A: MK, B: KN, C: MN):
    for i, j in T.grid(m, n):
        C[i, j] = 0
        for p in range(k):
            C[i, j] += A[i, p] * B[p, j]


@T.prim_func
def block(A: MK, B: KN, C: MN):
    for i, j, p in T.grid(m, n, k):
        with T.sblock("C"):
            vi, vj, vp = T.axis.remap("SSR", [i, j, p])
            with T.init():
                C[vi, vj] = 0
            C[vi, vj] += A[vi, vp] * B[vp, vj]


@T.prim_func
def matmul_with_accumulator(A: MK, B: T.Buffer((n, k)), C: MN):
    for i, j in T.grid(m, n):
        accumulator: T.float32 = 0
        for p in range(k):
            accumulator += A[i, p] * B[j, p]
        C[i, j] = 0.5 * C[i, j] + accumulator


@T.prim_func
def gemm_call(A: T.Buffer((k, m)), B: KN, bias: T.Buffer((n,)), C: MN):
    Tx.gemm(C, A, B, bias, transpose_A=True, alpha=2, beta=1)
    Tx.maximum(C, C, 0)


@T.prim_func
def matmul_then_scan(A: MK, B: KN, C: MN):
    D = T.alloc_buffer((m, n))
    for i, j in T.grid(m, n):
        D[i, j] = 0
    for i, p, j in T.grid(m, k, n):
        D[i, j] += A[i, p] * B[p, j]
    for i, j in T.grid(m, n):
        C[i, j] = D[i, j] + T.if_then_else(i > 0, C[i - 1, j] / 2, 0.0)


@pytest.mark.parametrize(
    "func",
    [
        three_loops,
        gemm_call,
        *(
            pytest.param(f, marks=pytest.mark.slow)
            for f in (block, matmul_with_accumulator, matmul_then_scan)
        ),
    ],
)
def test_matmul_loops_are_lowered_to_gemm(func):
    compiled = assert_matches_interpreter(func, [(1, 1, 1), (5, 3, 0), (0, 3, 2), (37, 50, 19)])
    assert "Tx.gemm" in compiled.explain()


@pytest.mark.slow
def test_matmul_loops_skip_a_variant_that_declines():
    register_dispatch("gemm", "cpu", variant="declining", priority=99)(
        lambda *_: fail("unsupported call")
    )
    try:
        assert (
            "unsupported call" in assert_matches_interpreter(three_loops, [(37, 50, 19)]).explain()
        )
    finally:
        unregister_dispatch("gemm", "cpu", "declining")


@T.prim_func
def shared_scratch(x: MN, y: MN):
    row, accumulator = T.alloc_buffer((n,)), T.alloc_buffer((1,))
    for i in range(m):
        accumulator[0] = 0
        for j in range(n):
            row[j] = T.exp(x[i, j])
            accumulator[0] -= row[j]
        for j in range(n):
            y[i, j] = row[j] / accumulator[0]


@T.prim_func
def carried_scratch(x: MN, y: MN):
    accumulator = T.alloc_buffer((1,))
    accumulator[0] = 0
    for i in range(m):
        for j in range(n):
            y[i, j] = accumulator[0]
        for j in range(n):
            accumulator[0] = T.max(accumulator[0], x[i, j])


@T.prim_func
def column_scan(x: MN, y: MN):
    for j in range(n):
        accumulator: T.float32 = 0
        for i in range(m):
            accumulator += x[i, j]
            y[i, j] = accumulator


@T.prim_func
def user_parallel_loop(x: MN, y: MN):
    for i in range(m):
        for j in T.parallel(n):
            y[i, j] = x[i, j]


@T.prim_func
def whole_tensors(x: MN, y: MN, row_sums: T.Buffer((m, 1))):
    Tx.sum(row_sums, x)
    Tx.sub(y, x, row_sums)


@T.prim_func
def across_rows(x: MN, y: MN):
    Tx.exp(y, x)
    Tx.sub(x, y, y[m - 1, :])


@pytest.mark.parametrize(
    ("func", "expected"),
    [
        (shared_scratch, "pvv"),
        (carried_scratch, "spvv"),
        (column_scan, "pvs"),
        (user_parallel_loop, "sp"),
        (whole_tensors, "p"),
        (across_rows, ""),
    ],
)
def test_loops_are_marked_where_they_are_independent(func, expected):
    assert "".join(get_loop_kinds(func)) == expected
    assert_matches_interpreter(func, [(1, 1), (3, 0), (7, 19), (40, 701)])


@T.prim_func
def clamped(x: MN, y: MN):
    for i, j in T.grid(m, n):
        accumulator: T.float32 = 0
        for p, q in T.grid(3, 5):
            column = j + q - 2
            accumulator += x[T.min(T.max(i + p - 1, 0), m - 1), T.max(0, T.min(n - 1, column))]
        y[i, j] = accumulator


@T.prim_func
def guarded(x: MN, y: MN):
    for i, j in T.grid(m, n):
        if j < 1 or n - j <= 2:
            y[i, j] = x[i, T.max(n - j - 3, 0)]
        else:
            y[i, j] = x[i, j - 1] - x[i, j + 2]


@pytest.mark.parametrize("func", [clamped, guarded])
def test_stencil_interior_has_no_clamps_or_guards(func):
    *_, interior = (x for x in find(schedule_function(func), For) if x.kind == "vectorized")
    tests = [x for x in find(interior.body, Prim) if x.op in ("min", "max", "lt", "le")]
    assert not uses(tests, [interior.var])
    assert_matches_interpreter(func, [(2, 0), (1, 1), (2, 2), (3, 4), (3, 5), (4, 41)])


def test_split_reduction_is_independent_of_the_thread_count():
    @T.prim_func
    def kernel(x: MN, y: T.Buffer((1,))):
        Tx.sum(y, x, axes=(0, 1), accum=True)

    compiled = [tilery.compile(kernel, threads=threads) for threads in (1, 3)]
    assert "tilery_parallel" in compiled[0].source("llvm")
    for shape in [(0, 4), (4, 0), (1, 1), (1001, 999), (3, 20_000)]:
        x, results = np.random.default_rng(0).random(shape, "float32"), np.ones((2, 1), "float32")
        for run, y in zip(compiled, results):
            run(x, y)
        assert results[0] == results[1] == pytest.approx(1 + x.sum(dtype="float64"), rel=1e-6)


def test_bindings_stay_in_scope_after_lifted_loops():
    @T.prim_func
    def kernel(x: MN, y: MN):
        half, first = n // 2, x[0, 0]
        for i, j in T.grid(m, n):
            x[i, j] = y[i, j] * first
        for j in range(1, half):
            y[0, j] += y[0, j - 1] * first

    assert_matches_interpreter(kernel, [(1, 1), (3, 9)])


def test_a_call_outside_any_loop_is_explained():
    @T.prim_func
    def kernel(A: T.Buffer((4, k)), B: KN, C: T.Buffer((4, n)), D: T.Buffer((n,))):
        Tx.gemm(C, A, B)
        Tx.sum(D, B, axes=0)

    explained = assert_matches_interpreter(kernel, [(0, 5, 0), (0, 70, 33)]).explain()
    assert re.findall(r"(\w+) +\d+  chosen", explained) == ["unpacked", "threaded"]


def test_a_scatter_keeps_its_order_and_is_checked():
    @T.prim_func
    def scatter(ids: T.Buffer((m,), "int64"), x: MN, y: KN):
        for i, j in T.grid(m, n):
            y[ids[i], j] += x[i, j]

    compiled, ids = tilery.compile(scatter), np.arange(3000) % 3
    x, y = np.ones((3000, 50), "float32"), np.zeros((3, 50), "float32")
    compiled(ids, x, y)
    assert (y == 1000).all()
    for bad in (3, -1, 2**62):
        ids[7] = bad
        with pytest.raises(ArgumentError, match=f"index {bad} is out of bounds for axis 0 of 'y'"):
            compiled(ids, x, y)


def test_an_index_that_divides_by_zero_is_an_error():
    @T.prim_func
    def spread(x: MN, y: T.Buffer((k,))):
        for i in range(k):
            column = i % n
            y[i] = x[0, column]

    with pytest.raises(ArgumentError, match="out of bounds"):
        tilery.compile(spread)(np.ones((1, 0), "float32"), np.ones(9, "float32"))


def test_a_gather_is_checked_in_every_lane():
    @T.prim_func
    def gather(ids: T.Buffer((m,), "int32"), x: T.Buffer((n,)), y: T.Buffer((m,))):
        for i in range(m):
            y[i] = T.if_then_else(ids[i] >= 0, x[ids[i]], 0.0)

    compiled, ids = tilery.compile(gather), np.arange(-5, 30, dtype="int32")
    x, y = np.arange(30, dtype="float32"), np.empty(35, "float32")
    compiled(ids, x, y)
    assert np.array_equal(y, np.maximum(ids, 0))
    with pytest.raises(ArgumentError, match="out of bounds for axis 0 of 'x'"):
        compiled(ids, x[:29], y)


@st.composite
def generate_programs(draw):
    """Draw loops over small integers, with arbitrary dependences."""
    size = Var("size")
    x, y = (Buffer.create(name, (size, size), "int64") for name in "xy")
    row, scalar = Buffer.create("row", (size,), "int64"), Buffer.create("cell", (), "int64")

    def draw_option(*options):
        return draw(st.sampled_from(options))

    def clamp_neighbor(index):
        return minimum(maximum(index + draw_option(-2, 1), 0), size - 1)

    def draw_element(variables, *buffers):
        buffer = draw_option(*buffers)
        recent = [*[const(0)] * 2, *variables][-len(buffer.shape) :][:: draw_option(1, 1, -1)]
        indices = [
            draw_option(v, v, v, size - 1 - v, v // 2, draw_option(*variables), clamp_neighbor(v))
            for v in recent
        ]
        return buffer[tuple(indices[: len(buffer.shape)])]

    def draw_statement(variables, depth):
        kind = draw_option("loop", "loop", "store", "if", "bind") if depth else "store"
        if kind == "loop" or not variables:
            var = Var("i")
            return (loop(var, size, draw_body([*variables, var], depth - 1)),)
        read = draw_element(variables, x, x, y, row, scalar)
        if kind == "if":
            last = variables[-1]
            return (
                If(
                    draw_option(read > draw_option(0, *variables), last >= 2, last + 1 >= size),
                    draw_body(variables, depth - 1),
                ),
            )
        target = draw_element(variables, y, y, row, scalar)
        if kind == "bind":
            old = Var("old")
            return (Bind(old, read), *draw_body(variables, depth - 1), store(target, old))
        term = draw_option(read, read + variables[-1], const(0), read * draw_element(variables, x))
        return (
            store(
                target, draw_option(term, term, target + term, target - term, maximum(target, term))
            ),
        )

    def draw_body(variables, depth):
        return sum((draw_statement(variables, depth) for _ in range(draw_option(1, 1, 2))), ())

    i = Var("i")
    start = (Alloc(row), Alloc(scalar), store(scalar[()], 1), loop(i, size, (store(row[i], i),)))
    return PrimFunc((x, y), start + draw_body([], draw_option(1, 2, 2, 3)))


def reverse_marked_loop(item):
    if isinstance(item, For) and item.kind in ("parallel", "vectorized"):
        flipped = 2 * item.start + item.extent - 1 - item.var
        return item.replace(body=substitute(item.body, {item.var: flipped}))
    return None


def compute_result(run, size):
    x, y = np.random.default_rng(size).integers(-3, 4, (2, size, size))
    run(x, y)
    return y.tolist()


def create_interpreter(func):
    return lambda *args: Machine(vectorize_nests=False).call_function(func, args)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(generate_programs())
def test_marked_loops_may_run_in_any_order(func):
    flipped = rewrite(schedule_function(func), reverse_marked_loop)
    assert compute_result(create_interpreter(flipped), 3) == compute_result(
        create_interpreter(func), 3
    )


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(generate_programs())
def test_random_programs_match_the_interpreter(func):
    compiled = tilery.compile(func)
    for size in (1, 11):
        assert compute_result(compiled, size) == compute_result(create_interpreter(func), size)
