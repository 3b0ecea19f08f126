"""Tests of the decorators on live definitions, run by both the interpreter and the compiler."""

import inspect
import linecache
from typing import TypeVar

import numpy as np
import pytest

import tilery
from tilery.script import ScriptError
from tilery.script import ir as I
from tilery.script import relax as R
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx

n = TypeVar("n")
X = np.random.default_rng(0).uniform(-1, 1, (3, 8)).astype("float32")


@pytest.fixture(params=["interpret", "compile"])
def run(request):
    def run_program(program, *args):
        reparsed = tilery.parse(program.script(show_meta=True))
        tilery.assert_structural_equal(program, reparsed)
        return getattr(tilery, request.param)(reparsed)(*args)

    return run_program


def test_dynamic_dimension_syntaxes_are_equivalent():
    @T.prim_func
    def variable(A: T.Buffer((n, "n * 2"))):
        A[n - 1, 0] = 1

    @T.prim_func
    def quoted(A: T.Buffer(("m", "m * 2"), "float32")):
        m = T.int64()
        A[m - 1, 0] = 1

    @T.prim_func(s_tir=True)
    def matched(a: T.handle) -> None:
        m = T.int64(is_size_var=True)
        A = T.match_buffer(a, [m, m * T.int64(2)], dtype="float32")
        A[m - 1, 0] = 1

    @T.prim_func
    def by_shape(A: T.Buffer(("m", "m * 2"))):
        A[A.shape[0] - 1, 0] = 1

    for other in (quoted, matched, by_shape):
        tilery.assert_structural_equal(variable, other)


@pytest.mark.parametrize("relu", [False, True])
def test_template_captures_python_values(run, relu):
    def make_kernel(rows, columns, dtype):
        scale = 0.5

        @T.inline
        def apply_epilogue(element):
            if relu:
                T.store(element, T.max(element, 0))

        @T.prim_func
        def matmul(A: T.Buffer((rows, 8), dtype), C: T.Buffer((rows, columns), dtype)):
            for i, j in T.grid(*C.shape):
                for k in range(8):
                    with T.block("matmul"):
                        vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                        with T.init():
                            C[vi, vj] = 0
                        C[vi, vj] += A[vi, vk] * A[vj, vk] * scale
                apply_epilogue(C[i, j])

        return matmul

    out = np.empty((3, 2), "float32")
    run(make_kernel(3, 2, "float32"), X, out)
    expected = np.float64(X) @ X[:2].T / 2
    np.testing.assert_allclose(out, np.maximum(expected, 0) if relu else expected, rtol=1e-5)


def test_mutable_scalars(run):
    @T.prim_func
    def scan(A: T.Buffer((n, 8)), first: T.Buffer((n,), "int64"), best: T.Buffer((n,))):
        for i in T.parallel(n):
            index = 0
            while index < 8 and A[i, index] < 0.95:
                index += 1
            row_max = A[i, 0]
            for j in range(7, 0, -1):
                if A[i, j] > row_max:
                    row_max = A[i, j]
            first[i], best[i] = index, row_max

    first, best, data = np.empty(3, "int64"), np.empty(3, "float32"), X.copy()
    data[0, 5] = 0.96
    run(scan, data, first, best)
    assert first.tolist() == [5, 8, 8] and best.tolist() == data.max(1).tolist()


@pytest.mark.parametrize("step", [3, -3])
def test_swaps_and_loop_steps_match_python(run, step):
    def shuffle(A: T.Buffer((16,), "int64"), by: T.int64):
        a, b = 0, 1
        for i in range(8, 8 + by * 2 + 1, by):
            a, b = b, a + b
            A[i], A[0] = A[0] + b, A[i]

    expected, actual = np.arange(16), np.arange(16)
    shuffle(expected, step)
    run(T.prim_func(shuffle), actual, step)
    assert actual.tolist() == expected.tolist()


def test_views_vectors_and_tile_calls(run):
    @T.prim_func
    def mixed(A: T.Buffer((3, 8)), B: T.Buffer((3, 8))):
        Tx.exp(B, A)
        tail = T.decl_buffer((8,), data=A.data, elem_offset=16)
        stride = T.int64()
        column = T.match_buffer(A[0:3, 1], (3,), strides=(stride,))
        B[0, 0:4] = tail[4:8] * T.sqrt(B[1, 0:4]) + column[2] + stride

    out, expected = np.empty_like(X), np.exp(np.float64(X))
    expected[0, :4] = X[2, 4:] * np.sqrt(expected[1, :4]) + X[2, 1] + 8
    run(mixed, X, out)
    np.testing.assert_allclose(out, expected, rtol=1e-5)


@pytest.mark.parametrize("flag", [False, True])
def test_module_with_branches_and_calls(run, flag):
    weight, layers = X.T @ X, 2

    def apply_residual(x):
        hidden = R.nn.relu(R.matmul(x, weight))
        return R.add(hidden, R.multiply(hidden, x))

    @I.ir_module
    class Network:
        @R.function
        def main(x: R.Tensor((n, 8), "float32"), flag: R.Tensor((), "bool")):
            cls = Network
            with R.dataflow():
                for _ in range(layers):
                    x = apply_residual(x) / 4
                left, right = cls.halves(x)
                R.output(left, right)
            if flag:
                picked = R.call_tir(cls.negate, (left,), R.Tensor((n, 4), "float32"))
            else:
                picked = R.concat([right, right])
            rows = T.int64()
            known = R.match_cast(picked, R.Tensor((rows, 4), "float32"))
            return R.reshape(known, R.shape([2, rows * 2])), R.astype(x > 0, "int8")

        @R.function(private=True)
        def halves(x: R.Tensor(("m", 8), "float32")):
            return R.split(x, 2, 1)

        @T.prim_func(private=True)
        def negate(A: T.Buffer((n, 4)), B: T.Buffer((n, 4))):
            for i in range(n):
                Network.negate_row(A[i, 0:4], B[i, 0:4])

        @T.prim_func(private=True)
        def negate_row(A: T.Buffer((4,)), B: T.Buffer((4,))):
            for j in T.vectorized(4):
                B[j] = -A[j]

    x = np.float64(X)
    for _ in range(layers):
        x = np.maximum(x @ weight, 0) * (1 + x) / 4
    picked, signs = run(Network, X, np.array(flag))
    expected = -x[:, :4] if flag else np.tile(x[:, 4:], (2, 1))
    np.testing.assert_allclose(picked, expected.reshape(2, -1), rtol=1e-5)
    np.testing.assert_array_equal(signs, np.int8(x > 0), strict=True)


def test_function_defined_in_notebook_cell(monkeypatch):
    cell = "@T.prim_func\ndef fill(A: T.Buffer((2,))):\n    A[0] = value\n"
    code, names = compile(cell, "<cell 1>", "exec"), {"T": T, "value": 3.0}
    with pytest.raises(ScriptError, match="source of 'fill' is not available"):
        exec(code, names)
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(True), ""))
    exec(code, names)
    assert names["fill"].script().endswith("A[0] = T.float32(3.0)")


def test_error_reports_source_location():
    with pytest.raises(ScriptError, match=r"test_live.py:\d+:20: ZeroDivisionError") as caught:

        @T.prim_func
        def broken(A: T.Buffer((2,))):
            A[0] = 1 // 0

    assert str(caught.value).endswith("A[0] = 1 // 0\n" + " " * 23 + "^^^^^^")
    assert len(caught.traceback) == 2


def test_macro_error_names_its_caller():
    @T.inline
    def clear(A):
        A[0, 0] = 0

    with pytest.raises(ScriptError, match=r"takes 1 indices(.|\n)*Called from .*test_live.py"):

        @T.prim_func
        def broken(A: T.Buffer((2,))):
            clear(A)


def _run_in_python(A, B, n, small):
    for i, j in T.grid(4, 4):
        if (i, j) == (1, 2) or [i, j] == [3, 0]:
            B[i, j] += 1
        if (i, j) != (0, 0) and i in (0, A[0] + 1) and j not in [1]:
            B[i, j] += 2
        if i in range(3, 0, -2) and A.shape == (4,) and 2 in (j, 7):
            B[i, j] += 4
    sign, left = 1, A[1]
    if A[0] > 0:
        sign = -1
    else:
        left = 0
    while n > 1:
        n = n // 2
        B[3, 3] += sign * left
    for k in range(5, small):
        B[3, 2] += k
    for _ in range(0, small + 251, 8):
        B[3, 1] += 1
    before = [A[0], A[1]]
    A[0] = 9
    before[1] = A[2]
    A[2] = 8
    B[0, 0] = before[0] + 10 * before[1]
    for k in range(A[3], 4, 2):
        A[3] = 0
        B[k, 1] += 8


def test_comparisons_lists_and_loop_steps_match_python(run, monkeypatch):
    header = '@T.prim_func\ndef f(A: T.Buffer((4,), "int64"), B: T.Buffer((4, 4), "int64"), '
    header += "n: T.int64, small: T.uint8):\n"
    kernel = tilery.parse(header + inspect.getsource(_run_in_python).partition("\n")[2])
    actual, expected = ([np.array([1, 5, 3, 1]), np.zeros((4, 4), "int64")] for _ in range(2))
    run(kernel, *actual, 9, 2)
    monkeypatch.setattr(T, "grid", np.ndindex)
    _run_in_python(*expected, 9, 2)
    assert [x.tolist() for x in actual] == [x.tolist() for x in expected]


def test_slices_compare_as_vectors(run):
    @T.prim_func
    def kernel(A: T.Buffer((4,))):
        A[0:4] = T.Select(A[0:4] == 0, 1.0, A[0:4])

    run(kernel, a := np.float32([0, 2, 0, 3]))
    assert a.tolist() == [1, 2, 1, 3]


def test_out_of_scope_name_does_not_resolve_to_a_global():
    with pytest.raises(ScriptError, match="'X' is not defined here: its loop or branch has ended"):

        @T.prim_func
        def kernel(A: T.Buffer((2,))):
            if A[0] > 0:
                X = A[1]
            A[0] = X


def test_return_in_macro_is_rejected():
    @T.inline
    def clear(A, enabled):
        if not enabled:
            return
        A[0] = 0

    with pytest.raises(ScriptError, match="would end the whole kernel"):

        @T.prim_func
        def kernel(A: T.Buffer((2,))):
            clear(A, False)


def test_int32_multiply_wraps_in_index_and_condition(run):
    @T.prim_func
    def kernel(keys: T.Buffer((2,), "int32"), counts: T.Buffer((1000,), "int32")):
        for i in range(2):
            key = keys[i]
            counts[key * 65599 % 1000] += T.Select(key * 65599 < 0, -1, 1)

    run(kernel, keys := np.int32([123456789, 40000]), counts := np.zeros(1000, "int32"))
    assert counts[keys * 65599 % 1000].tolist() == np.sign(keys * 65599).tolist()


@pytest.mark.parametrize("load", [tilery.interpret, tilery.compile])
def test_long_sum_runs_and_excessive_nesting_is_rejected(load):
    def make_kernel(count):
        @T.prim_func
        def sum_elements(A: T.Buffer((count,))):
            A[0] = sum(A[i] for i in range(count))

        return sum_elements

    load(make_kernel(600))(a := np.ones(600, "float32"))
    assert a[0] == 600
    with pytest.raises(tilery.TileryError, match="nests too deeply"):
        load(make_kernel(9000))(np.ones(9000, "float32"))


@pytest.mark.parametrize("flag", [0, 1])
def test_logical_operators_skip_side_effects_as_python_does(run, flag):
    @T.prim_func
    def count_evaluations(counts: T.Buffer((4,), "int64"), condition: T.int64):
        first = T.address_of(counts[0])
        second = T.address_of(counts[1])
        third = T.address_of(counts[2])
        is_set = condition > 0
        if is_set or T.atomic_add(first, T.int64(1)) < 0:
            counts[3] += 1
        if is_set and T.atomic_add(second, T.int64(1)) < 0:
            counts[3] += 10
        if is_set | (T.atomic_add(third, T.int64(1)) < 0):
            counts[3] += 100

    run(count_evaluations, counts := np.zeros(4, np.int64), flag)
    assert counts.tolist() == [1 - flag, flag, 1, 101 * flag]
