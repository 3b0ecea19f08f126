"""The result of each step, and the cases that it rejects."""

import itertools

import numpy as np
import pytest

import tilery
from tilery.base import Target
from tilery.base.precision import FLOAT32_POLICY
from tilery.ir import IRModule, find, get_constant_int
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.schedule import Schedule, ScheduleError
from tilery.script import tirx as T
from tilery.targets.cpu.auto.schedule import auto_schedule
from tilery.tensor import Alloc, Block, For, If, TileCall


def create_dense(m=12, n=20, k=10):
    @T.prim_func
    def main(A: T.Buffer((m, k)), B: T.Buffer((k, n)), D: T.Buffer((m, n))):
        C = T.alloc_buffer((m, n))
        for i, j in T.grid(m, n):
            C[i, j] = 0.0
            for r in range(k):
                C[i, j] += A[i, r] * B[r, j]
        for i, j in T.grid(m, n):
            D[i, j] = T.max(C[i, j], 0.0)

    return main


def check_dense(sch, m=12, n=20, k=10):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    for build in (tilery.interpret, tilery.compile):
        d = np.full((m, n), np.nan, np.float32)
        build(sch.mod)(a, b, d)
        np.testing.assert_allclose(d, np.maximum(np.float64(a) @ b, 0), atol=1e-5)


def create_dynamic_sizes():
    return [tilery.ir.Var(name) for name in "mnk"]


def get_alloc_shapes(sch):
    return {
        a.buffer.name: tuple(map(get_constant_int, a.buffer.shape)) for a in find(sch.mod, Alloc)
    }


def list_loop_kinds(sch):
    return [(loop.kind, get_constant_int(loop.extent)) for loop in find(sch.mod, For)]


def schedule_kernel(body):
    header = "@T.prim_func\ndef main(A: T.Buffer((8, 8)), B: T.Buffer((8, 8))):"
    return Schedule(tilery.parse(header + body))


def test_a_schedule_without_changes_is_its_function():
    func = create_dense()
    sch = Schedule(func)
    sch.get_loops(sch.get_sblock("C"))
    assert sch.mod["main"] is func


@pytest.mark.parametrize("sizes", [(16, 32, 8), (13, 21, 10), create_dynamic_sizes()])
def test_the_classic_matmul_schedule(sizes):
    sch = Schedule(create_dense(*sizes))
    i, j, k = sch.get_loops("C")
    i0, i1, i2 = sch.split(i, [None, 2, 4])
    j0, j1, j2 = sch.split(j, [None, 2, 8])
    k0, k1 = sch.split(k, [None, 4])
    sch.reorder(i0, j0, i1, j1, k0, k1, i2, j2)
    sch.reverse_compute_at("D", j1)
    packed = sch.cache_read("C", "B", "local")
    sch.compute_at(packed, k0)
    sch.parallel(sch.fuse(i0, j0, i1, j1))
    sch.unroll(i2)
    sch.vectorize(j2)
    sch.decompose_reduction("C", k0)
    if isinstance(sizes[0], int):
        assert get_alloc_shapes(sch) == {"C": (4, 8), "B_local": (4, 8)}
    check_dense(sch, *(sizes if isinstance(sizes[0], int) else (9, 17, 5)))


def test_full_tiles_of_a_schedule_with_tails_have_no_guards_or_checks():
    sch = Schedule(create_dense(*create_dynamic_sizes()))
    i, j, k = sch.get_loops("C")
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, 16])
    sch.reorder(i0, j0, k, i1, j1)
    sch.parallel(sch.fuse(i0, j0))
    sch.unroll(i1)
    sch.vectorize(j1)
    func = auto_schedule(
        sch.mod["main"], {}, CompileContext(Target.create("cpu"), FLOAT32_POLICY), Choices()
    )
    (choice,) = find(func, If)
    assert [find(arm, Block)[0].where is None for arm in (choice.then, choice.otherwise)] == [1, 0]
    assert "T.checked" not in func.script()
    check_dense(sch, 9, 37, 5)


def test_loop_kinds_and_annotations_show_in_the_result():
    sch = Schedule(create_dense())
    i, j = sch.get_loops("D")
    j0, j1 = sch.split(j, [None, 8])
    sch.bind(i, "blockIdx.x")
    sch.unroll(j0)
    sch.vectorize(j1)
    sch.annotate(j0, "note", [1, "a"])
    sch.annotate("C", "gone", 1)
    sch.unannotate("C", "gone")
    assert list_loop_kinds(sch)[-3:] == [("thread_binding", 12), ("unroll", 3), ("vectorized", 8)]
    assert sch.get(j0).annotations == {"note": (1, "a")}
    assert sch.get(sch.get_block("C")).attrs == {}
    assert "T.where(" in sch.mod.script()
    check_dense(sch)


def test_block_queries():
    sch = Schedule(create_dense())
    assert [sch.get(b).name for b in sch.get_consumers("C")] == ["D"]
    assert [sch.get(b).name for b in sch.get_producers("D")] == ["C"]
    assert [sch.get(b).name for b in sch.get_child_blocks(sch.get_loops("C")[0])] == ["C"]


def test_cache_write_and_layout():
    sch = Schedule(create_dense())
    write_back = sch.cache_write("C", 0, "local")
    sch.reverse_compute_inline("D")
    sch.reverse_compute_at(write_back, sch.get_loops("C")[0])
    packed = sch.cache_read("C", 1, "global")
    sch.transform_layout(packed, ("write", 0), lambda k, j: [j // 8, k, j % 8])
    sch.set_scope(packed, 0, "shared")
    assert get_alloc_shapes(sch) == {"C_local": (1, 20), "B_global": (3, 10, 8)}
    assert {a.buffer.scope for a in find(sch.mod, Alloc)} == {"local", "shared"}
    check_dense(sch)


def test_compute_inline_removes_the_buffer():
    sch = Schedule(create_dense())
    sch.compute_inline(sch.cache_read("C", 0, "local"))
    assert [block.name for block in find(sch.mod, Block)] == ["C", "D"]
    assert get_alloc_shapes(sch) == {"C": (12, 20)}


@pytest.mark.parametrize("k", [16, 10, 3])
def test_rfactor_makes_a_reduction_loop_a_vector(k):
    sch = Schedule(create_dense(k=k))
    _, lanes = sch.split(sch.get_loops("C")[2], [None, 4])
    with pytest.raises(ScheduleError, match="rfactor"):
        sch.parallel(lanes)
    sch.rfactor(lanes, -1)
    sch.vectorize(lanes)
    assert get_alloc_shapes(sch)["C_rf"] == (12, 20, 4)
    check_dense(sch, k=k)


@pytest.mark.parametrize("sizes", [(16, 32, 8), (13, 21, 10), create_dynamic_sizes()])
@pytest.mark.parametrize("k_tile", [4, 64])
def test_tensorize_onto_gemm(sizes, k_tile):
    sch = Schedule(create_dense(*sizes))
    (i0, i1), (j0, j1), (k0, k1) = (
        sch.split(loop, [None, size]) for loop, size in zip(sch.get_loops("C"), (4, 16, k_tile))
    )
    sch.reorder(i0, j0, k0, i1, j1, k1)
    sch.reverse_compute_at("D", j0)
    sch.tensorize(i1, "gemm")
    sch.tensorize("D", "maximum")
    sch.parallel(i0)
    assert [call.op for call in find(sch.mod, TileCall)][-2:] == ["gemm", "maximum"]
    check_dense(sch, *(sizes if isinstance(sizes[0], int) else (9, 17, 5)))


@pytest.mark.parametrize(
    ("statement", "op"),
    [
        ("B[i, j] = A[i, j]", "copy"),
        ("B[i, j] = 3.0", "fill"),
        ("B[i, j] = 0.0", "zero"),
        ("B[i, j] = A[i, 0] - A[i, j]", "sub"),
        ("B[i, j] = T.exp(A[i, j])", "exp"),
        ("B[i, j] = B[i, j] * 2.0 + A[0, j]", "fma"),
        ("B[i, 0] += A[i, j]", "sum"),
        ("B[0, j] = T.max(B[0, j], A[i, j])", "max"),
        ("B[i, j] += A[2, i] * A[j, 3]", "gemm"),
    ],
)
def test_tensorize_onto_other_primitives(statement, op):
    sch = schedule_kernel(f"\n    for i, j in T.grid(8, 8):\n        {statement}")
    before = sch.mod
    sch.tensorize("B", op)
    assert [call.op for call in find(sch.mod, TileCall)] == [op]
    a, b = np.random.default_rng(0).random((2, 8, 8), np.float32)
    expected = b.copy()
    tilery.interpret(before)(a, expected)
    tilery.interpret(sch.mod)(a, b)
    np.testing.assert_allclose(b, expected, rtol=1e-6)


def list_illegal_steps():
    def move_into_reduction(sch, i, j, k):
        sch.reverse_compute_at("D", k)

    def decompose_inside_reduction(sch, i, j, k):
        sch.reorder(k, i)
        sch.decompose_reduction("C", i)

    def mix_spatial_and_reduce_axes(sch, i, j, k):
        sch.reorder(*sch.split(sch.fuse(j, k), [None, 3])[::-1])

    def use_stale_loop(sch, i, j, k):
        sch.split(i, [None, 2])
        sch.parallel(i)

    def split_parallel_loop(sch, i, j, k):
        sch.parallel(i)
        sch.split(i, [None, 2])

    return [
        (move_into_reduction, "different iterations of r may access the same element of 'C'"),
        (decompose_inside_reduction, "reduction loop r is outside i"),
        (mix_spatial_and_reduce_axes, "mixes spatial and reduce axes"),
        (use_stale_loop, "an earlier step replaced it"),
        (split_parallel_loop, "already parallel"),
        (lambda sch, i, j, k: sch.parallel(k), "not independent"),
        (lambda sch, i, j, k: sch.vectorize(k), "decompose_reduction"),
        (lambda sch, i, j, k: sch.split(i, [2, 3]), "may not cover"),
        (lambda sch, i, j, k: sch.split(i, [None, 0]), "must be positive"),
        (lambda sch, i, j, k: sch.split(i, 4), "expected a list"),
        (lambda sch, i, j, k: sch.split("C", [None, 4]), "expected a loop"),
        (lambda sch, i, j, k: sch.fuse(i, k), "whole body"),
        (lambda sch, i, j, k: sch.compute_inline("C"), "is a reduction"),
        (lambda sch, i, j, k: sch.compute_inline("D"), "outlives the function"),
        (lambda sch, i, j, k: sch.reverse_compute_inline("D"), "is a reduction"),
        (lambda sch, i, j, k: sch.compute_at("C", i), "also read outside"),
        (lambda sch, i, j, k: sch.rfactor(j, 0), "not a reduction loop"),
        (lambda sch, i, j, k: sch.cache_read("C", 2, "local"), "0 is 'A', 1 is 'B'"),
        (lambda sch, i, j, k: sch.cache_read("C", 0, "cloud"), "not one of"),
        (lambda sch, i, j, k: sch.bind(i, "thread.x"), "not a thread axis"),
        (lambda sch, i, j, k: sch.set_scope("D", 0, "local"), "not allocated by the function"),
        (lambda sch, i, j, k: sch.transform_layout("C", "C", lambda i, j: [i + j]), "one index"),
        (lambda sch, i, j, k: sch.transform_layout("C", "C", lambda i, j: [i - 1, j]), "negative"),
        (lambda sch, i, j, k: sch.tensorize(i, "sum"), "do not compute what Tx.sum does"),
        (lambda sch, i, j, k: sch.tensorize(i, "gem"), "Did you mean 'gemm'"),
        (lambda sch, i, j, k: sch.get_block("E"), "Blocks: C, D"),
        (lambda sch, i, j, k: sch.parallel(Schedule(create_dense()).get_loops("C")[0]), "another"),
    ]


@pytest.mark.parametrize(("steps", "reason"), list_illegal_steps())
def test_rejected_step_reports_the_reason_and_leaves_a_valid_schedule(steps, reason):
    sch = Schedule(create_dense())
    with pytest.raises(ScheduleError, match=reason):
        steps(sch, *sch.get_loops("C"))
    replayed = Schedule(create_dense())
    sch.trace.apply_to_schedule(replayed)
    tilery.assert_structural_equal(replayed.mod, sch.mod)


def test_rejected_step_underlines_the_statement():
    sch = schedule_kernel("""
    for i, j in T.grid(7, 7):
        B[i + 1, j] = B[i, j + 1]""")
    with pytest.raises(tilery.TileryError, match="would run in another order") as caught:
        sch.reorder(*sch.get_loops("B")[::-1])
    lines = str(caught.value).splitlines()
    marked = [above.strip() for above, line in itertools.pairwise(lines) if "^^^" in line]
    assert marked == ["B[vi + 1, vj] = B[vi, vj + 1]"]


def test_a_step_may_not_break_an_earlier_parallel_loop():
    sch = schedule_kernel("""
    for i, j in T.grid(4, 4):
        B[0, i + j] += A[i, j]""")
    i, j = sch.get_loops("B")
    sch.parallel(j)
    with pytest.raises(ScheduleError, match="loop j is not independent"):
        sch.reorder(j, i)


def test_a_consumer_is_not_moved_where_it_would_leave_outputs_unwritten():
    sch = schedule_kernel("""
    for i, j in T.grid(4, 8):
        A[i, j] = 1.0
    for i, j in T.grid(8, 8):
        B[i, j] = A[i, j]""")
    with pytest.raises(ScheduleError, match="would not be run for them"):
        sch.reverse_compute_at("B", sch.get_loops("A")[0])


@pytest.mark.parametrize("inline", [False, True])
def test_a_producer_is_not_moved_past_a_write_of_its_input(inline):
    sch = schedule_kernel("""
    X = T.alloc_buffer((8, 8))
    for i, j in T.grid(8, 8):
        X[i, j] = A[i, j]
    for i, j in T.grid(8, 8):
        A[i, j] = 0.0
    for i, j in T.grid(8, 8):
        B[i, j] = X[i, j]""")
    with pytest.raises(ScheduleError, match="reads 'A', which is written between"):
        sch.compute_inline("X") if inline else sch.compute_at("X", sch.get_loops("B")[0])


def test_narrow_loop_variables_keep_their_arithmetic():
    @T.prim_func
    def main(A: T.Buffer((6,), "int32")):
        for i in T.serial(T.int32(1), T.int32(6)):
            A[i] = i * T.int32(2**30) // T.int32(2)

    sch = Schedule(main)
    sch.parallel(sch.split(sch.get_loops("A")[0], [None, 2])[0])
    a = np.zeros(6, np.int32)
    tilery.interpret(sch.mod)(a)
    np.testing.assert_array_equal(a, np.arange(6, dtype=np.int32) * np.int32(2**30) // 2)


def test_functions_of_a_module_are_scheduled_separately():
    sch = Schedule(IRModule({"first": create_dense(), "second": create_dense(4, 4, 4)}))
    with pytest.raises(ScheduleError, match="work_on"):
        sch.get_block("C")
    sch.parallel(sch.get_loops(sch.get_block("C", "first"))[0])
    sch.work_on("second")
    sch.unroll(sch.get_loops("C")[0])
    assert [find(sch.mod[name], For)[0].kind for name in sch.mod.functions] == [
        "parallel",
        "unroll",
    ]


def test_copy_is_independent():
    sch = Schedule(create_dense())
    i = sch.get_loops("C")[0]
    clone = sch.copy()
    clone.parallel(i)
    sch.unroll(i)
    assert (list_loop_kinds(sch)[0], list_loop_kinds(clone)[0]) == (
        ("unroll", 12),
        ("parallel", 12),
    )


def test_a_hash_in_32_bits_still_wraps_once_it_is_scheduled():
    @T.prim_func
    def look_up(table: T.Buffer((1000,)), keys: T.Buffer((4,), "int32"), out: T.Buffer((4,))):
        for i in range(T.int32(4)):
            key = keys[i]
            out[i] = table[(key * 65599 + i * 2) % 1000]

    schedule = tilery.Schedule(look_up)
    schedule.split(*schedule.get_loops("out"), [2, 2])
    keys, out = np.int32([1, 40000, 123456789, -7]), np.empty(4, "float32")
    tilery.interpret(schedule)(np.arange(1000, dtype="float32"), keys, out)
    assert out.tolist() == ((keys * 65599 + np.arange(0, 8, 2)) % 1000).tolist()
