import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilery
from tilery.base import ArgumentError, IRError
from tilery.graph.verify import verify
from tilery.ir import Prim, Var, const, find, if_then_else, maximum, minimum
from tilery.lower.bounds import check_bounds
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.tensor import Assert, Buffer, For, If, Jump, PrimFunc, loop, store

m, n = T.int64(), T.int64()
M, N = T.Buffer((m,), "float32"), T.Buffer((n,), "float32")
CHECKED = "is out of bounds for axis"


def find_inline_checks(func):
    return [item for item in find(func, Prim) if item.op == "checked"]


def make_ones(*sizes):
    return [np.ones(size, "float32") for size in sizes]


def test_proved_accesses_get_no_checks():
    @T.prim_func
    def kernel(x: N, y: N, table: T.Buffer((8,), "float32"), ids: T.Buffer((n,), "int32")):
        for t in range(T.ceildiv(n, 8)):
            Tx.copy(y[t * 8 : T.min(t * 8 + 8, n)], x[t * 8 : T.min(t * 8 + 8, n)])
            for i in range(T.min(8, n - t * 8)):
                y[t * 8 + i] = table[i] + table[ids[t] % 8]
        for i in range(n):
            y[i] = T.if_then_else(i > 0, x[i - 1], 0.0)
            if i + 1 < n:
                y[i] += x[i + 1]

    assert check_bounds(kernel) is kernel


def test_size_check_is_hoisted_out_of_all_loops():
    @T.prim_func
    def kernel(x: M, y: N):
        for i, j in T.grid(n, 3):
            y[i] += x[2 * i + j]

    safe = check_bounds(kernel)
    assert [type(stmt) for stmt in safe.body] == [Assert, For] and safe.body[1] is kernel.body[0]
    tilery.interpret(safe)(*make_ones(9, 4))
    tilery.interpret(safe)(*make_ones(0, 0))
    with pytest.raises(ArgumentError, match=f"The index 8 {CHECKED} 0 of 'x', of size 8"):
        tilery.interpret(safe)(*make_ones(8, 4))


def test_a_gathered_row_is_checked_once():
    @T.prim_func
    def kernel(ids: T.Buffer((2,), "int64"), x: T.Buffer((m, n)), y: T.Buffer((2, n))):
        for t, j in T.grid(2, n):
            y[t, j] = x[ids[t], j]

    safe = check_bounds(kernel)
    assert [type(stmt) for stmt in safe.body[0].body] == [Assert, For] and not find_inline_checks(
        safe
    )
    for bad in (-1, 3, 2**63 - 1):
        with pytest.raises(ArgumentError, match=f"{bad} {CHECKED}"):
            tilery.interpret(safe)(np.array([0, bad]), *make_ones((3, 4), (2, 4)))


def test_condition_on_mutable_memory_proves_nothing():
    @T.prim_func
    def kernel(p: T.Buffer((1,), "int64"), y: N):
        if p[0] >= 0 and p[0] < n:
            p[0] += 1
            y[p[0]] = 1

    with pytest.raises(ArgumentError, match=CHECKED):
        tilery.interpret(check_bounds(kernel))(np.array([1]), *make_ones(2))


def test_a_remainder_by_zero_proves_nothing():
    @T.prim_func
    def kernel(x: M, y: N):
        for i in range(n):
            y[i] = x[i % m]

    with pytest.raises(ArgumentError, match=CHECKED):
        tilery.interpret(check_bounds(kernel))(*make_ones(0, 2))


def test_extents_of_tile_calls_and_views():
    @T.prim_func
    def copy(x: M, y: N):
        Tx.copy(y, x)

    @T.prim_func
    def view(x: M, y: N):
        z = T.decl_buffer((n,), "float32", x.data, elem_offset=1)
        for i in range(n):
            y[i] = z[i]

    assert isinstance(check_bounds(copy).body[0], Assert)
    with pytest.raises(ArgumentError, match="the extents 2 and 3 do not agree"):
        tilery.interpret(check_bounds(copy))(*make_ones(2, 3))
    tilery.interpret(check_bounds(view))(*make_ones(4, 3))
    with pytest.raises(ArgumentError, match="'z' is out of bounds of 'x'"):
        tilery.interpret(check_bounds(view))(*make_ones(3, 3))


def test_unconditional_violation_is_reported_at_compile_time():
    @T.prim_func
    def kernel(x: T.Buffer((8,), "float32")):
        for i in range(8):
            x[i] = x[i + 1]

    with pytest.raises(IRError, match=r"(?s)index 8 is out of bounds.*\^\^\^"):
        check_bounds(kernel)


@st.composite
def generate_programs(draw):
    size, count = Var("size"), Var("count")
    x, ids = Buffer.create("x", (size,), "float32"), Buffer.create("ids", (count,), "int64")
    small = st.integers(-2, 4)

    def draw_index(variables, depth=2):
        leaf = draw(st.sampled_from([*variables, *variables, size, count, const(draw(small))]))
        if not depth:
            return leaf
        a, b, c = draw_index(variables, depth - 1), draw_index(variables, 0), draw(small)
        odd = 2 * b - 1
        options = [leaf, a + b, a - b, a * c, a * b, a // (c or 2), a % odd, a // odd, ids[a]]
        return draw(st.sampled_from([*options, minimum(a, b), maximum(a, b)]))

    def draw_body(variables, depth):
        kind = draw(st.sampled_from(["loop", "loop", "if", "break"])) if depth else "store"
        test = draw_index(variables, 1) < draw_index(variables, 1)
        if kind == "loop" or not variables:
            var, extent = Var("i"), minimum(draw_index(variables, 1), 5)
            return (loop(var, extent, draw_body([*variables, var], depth - 1)),)
        if kind == "if":
            return (If(test, draw_body(variables, depth - 1)),)
        if kind == "break":
            return (If(test, (Jump("break"),)), *draw_body(variables, depth - 1))
        value = if_then_else(test, x[draw_index(variables)], 1.0) if draw(st.booleans()) else 1.0
        return (store(x[draw_index(variables)], value),)

    return PrimFunc((x, ids), draw_body([], draw(st.integers(1, 3))))


def get_outcome(func, size, ids):
    x = np.zeros(size, "float32")
    try:
        tilery.interpret(func)(x, np.array(ids, "int64"))
    except ArgumentError as error:
        return "checked" if CHECKED in str(error) else "out of bounds"
    return x.tolist()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(generate_programs(), st.integers(0, 9), st.lists(st.integers(-1, 5), max_size=6))
def test_checks_fail_exactly_when_an_access_is_out_of_bounds(func, size, ids):
    expected = get_outcome(func, size, ids)
    try:
        safe = check_bounds(func)
    except IRError:
        assert expected == "out of bounds"
        return
    verify(safe)
    assert get_outcome(safe, size, ids) == ("checked" if expected == "out of bounds" else expected)
