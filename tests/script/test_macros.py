import runpy

import pytest

import tilery
from tilery.base import IRError
from tilery.ir import Var, const, find, fold, ramp, structural_equal
from tilery.script import tirx as T
from tilery.tensor import Alloc, Bind, Buffer, Declare, For, If, Jump, Store, While, loop, store

A = Buffer.create("A", (16,), "float32")
B = Buffer.create("B", (16,), "float32")


def test_macro_returns_statements_of_its_body():
    @T.inline
    def scale(source, target, by=2.0, *, count):
        """Check that a docstring emits no statement."""
        for i in range(count):
            target[i] += source[i] * by

    i = Var("i")
    assert structural_equal(scale(A, B, count=16), (loop(i, 16, (store(B[i], B[i] + A[i] * 2),)),))


def test_python_values_are_evaluated_at_parse_time():
    class Template:
        rows = (0, 1, 2, 3)

        @T.inline
        def emit(self, epilogue):
            accumulators = [T.alloc_buffer((), "float32", scope=f"lo{'cal'}") for _ in self.rows]
            for row, accumulator in zip(self.rows, accumulators):
                if row == 1:
                    continue
                if row > 2:
                    break
                accumulator[()] = A[row]
                epilogue(*(row, accumulator[()]), twice=lambda x: x + x)

    body = Template().emit(lambda row, value, twice: (store(B[row], twice(value)),))
    assert [type(stmt) for stmt in body] == [Alloc] * 4 + [Store] * 4
    assert body[0].buffer.scope == "local"
    assert [stmt.indices[0].value for stmt in body[5::2]] == [0, 2]


def test_conditions_on_expressions_emit_run_time_branches():
    @T.inline
    def search(n):
        index = T.alloc_buffer((), "int64")
        while True:
            current = index[()]
            if current == n or not 0 <= current < 16:
                break
            index[()] += 1 if A[current] != 0 else 2

    n = Var("n")
    (_, repeat) = search(n)
    bind, branch, _ = repeat.body
    assert (type(repeat), type(bind), type(branch)) == (While, Bind, If)
    inside = fold("le", 0, bind.var) & (bind.var < 16)
    assert structural_equal(branch, If(bind.var.equal(n) | ~inside, (Jump("break"),)))


def test_vectors_masks_and_views():
    @T.inline
    def tail(n):
        view = T.decl_buffer((2, 4), "float32", data=T.address_of(A[8]), strides=(4, 1))
        T.store(B[T.ramp(0, 1, 4)], T.load(view[1, T.ramp(0, 1, 4)], n > 0), T.ramp(0, 1, 4) < n)

    n = Var("n")
    declare, written = tail(n)
    assert isinstance(declare, Declare) and declare.buffer.name == "view"
    assert structural_equal(written.mask, ramp(0, 1, 4) < n)
    assert written.value.mask.dtype == "boolx4"


def test_grids_and_steps():
    @T.inline
    def fill(shape):
        for index in T.grid(*shape):
            A[index] = 0
        for i in range(14, 0, -4):
            B[i] = 1

    grid, stepped = fill([16])
    assert isinstance(grid, For) and structural_equal(stepped.extent, const(4))
    assert structural_equal(find(stepped, Store)[0].indices, (14 + stepped.var * -4,))


def test_reassigning_outer_name_in_loop_is_rejected():
    @T.inline
    def sum_elements():
        result = A[0]
        for i in range(16):
            result = result + A[i]

    with pytest.raises(IRError, match=r"test_macros.py:\d+:13: 'result' was defined outside"):
        sum_elements()


def test_macro_is_unaffected_by_later_file_changes(tmp_path):
    text = "from tilery.script import tirx as T\n@T.inline\ndef mark():\n    T.evaluate({})\n"
    (path := tmp_path / "macros.py").write_text(text.format(1))
    mark = runpy.run_path(str(path))["mark"]
    path.write_text(text.format(1000))
    assert [stmt.value.value for stmt in mark()] == [1]


def test_static_range_unrolls_in_a_live_function_only():
    @T.prim_func
    def unrolled(A: T.Buffer((4,))):
        for index in T.static_range(1, 4, 2):
            A[index] = index

    header = "@T.prim_func\ndef unrolled(A: T.Buffer((4,))):\n    "
    tilery.assert_structural_equal(unrolled, tilery.parse(f"{header}A[1] = 1; A[3] = 3"))
    with pytest.raises(tilery.TileryError, match="static_range"):
        tilery.parse(f"{header}for index in T.static_range(4): A[index] = 0")
