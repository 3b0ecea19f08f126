"""Everything that compiles for a CPU: each operator family, control flow and user kernels."""

import functools
import re
import warnings
from itertools import chain

import numpy as np
import onnx.parser
import pytest
from onnx.backend.test.loader import load_model_tests

import tilery
from tilery.driver.inspection.locate import import_for_inputs
from tilery.frontends.onnx.loading import ModelFile
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx

m, n = T.int64(), T.int64()
#: For each family of operators, ONNX nodes from x and y to z.
FAMILIES = {
    "elementwise": "t = Mod<fmod=1>(x, y) u = Sin(t) z = Pow(u, y)",
    "movement": """
        t = Transpose<perm=[0,3,1,2]>(x) p = Constant<value_ints=[0,1,0,2,0,0,1,0]>()
        z = Pad<mode="reflect">(t, p)
    """,
    "creation": "s = Shape(x) t = ConstantOfShape(s) u = Trilu(x) z = Add(t, u)",
    "indexing": "i = ArgMax<axis=3>(y) z = GatherElements<axis=3>(x, i)",
    "scatter": """
        i = ArgMin<axis=2>(y) u = GatherElements<axis=2>(y, i)
        z = ScatterElements<axis=2, reduction="add">(x, i, u)
    """,
    "reductions": "a = Constant<value_ints=[1,3]>() z = ReduceLogSumExp(x, a)",
    "normalization": "t = LRN<size=3>(x) z = LogSoftmax<axis=1>(t)",
    "linear": 'z = Einsum<equation="abij,abkj->aik">(x, y)',
    "convolution": "t = Transpose<perm=[1,0,2,3]>(y) z = ConvTranspose<strides=[2,1]>(x, t)",
    "pooling": "z = AveragePool<kernel_shape=[2,3], pads=[1,1,0,1], strides=[2,2]>(x)",
    "resize": 's = Constant<value_floats=[1.0,1.0,1.5,0.6]>() z = Resize<mode="cubic">(x, , s)',
    "sampling": """
        i = Constant<value_ints=[0,1]>() g = Gather<axis=3>(y, i) z = GridSample(x, g)
    """,
    "scans": "a = Constant<value_int=2>() z = CumSum<reverse=1>(x, a)",
    "sorting": "k = Constant<value_ints=[3]>() z, i = TopK(x, k)",
    "data-dependent shapes": "b = Greater(x, y) i = NonZero(b) z = Cast<to=1>(i)",
    "determinant": "t = Transpose<perm=[0,1,3,2]>(y) p = MatMul(x, t) z = Det(p)",
    "signal": "s = Constant<value_ints=[-1,7,1]>() t = Reshape(x, s) z = DFT(t)",
    "recurrent": """
        s = Constant<value_ints=[-1,2,7]>() t = Reshape(x, s)
        w = Constant<value=float[1,2,7]{1,0,1,0,1,0,1,0,1,1,0,0,1,0}>()
        r = Constant<value=float[1,2,2]{0.5,-1,1,0.25}>() z = RNN<hidden_size=2>(t, w, r)
    """,
    "quantized": """
        q, s, o = DynamicQuantizeLinear(x) t = Transpose<perm=[0,1,3,2]>(q)
        p = MatMulInteger(q, t, o, o) z = Cast<to=1>(p)
    """,
    "detection": """
        s = Constant<value_ints=[1,-1,4]>() r = Constant<value_ints=[1,1,-1]>()
        b = Reshape(x, s) c = Reshape(b, s) a = Constant<value_ints=[2]>() p = ReduceMax(c, a)
        q = Reshape(p, r) k = Constant<value_ints=[5]>() h = Constant<value_floats=[0.3]>()
        i = NonMaxSuppression(b, q, k, h) z = Cast<to=1>(i)
    """,
    "branch": """
        t = ReduceSum<keepdims=0>(x) u = ReduceSum<keepdims=0>(y) c = Less(t, u)
        z = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q =
        Exp(y) }>
    """,
    "loop": """
        k = Constant<value_int=5>()
        l, z = Loop(k, , x) <body = b (int64 i, bool c, v) => (d, w, o) { d = Identity(c)
        w = Mul(v, y) o = Neg(w) }>
    """,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_operator_family_matches_the_reference_and_assembles(family, gpu, assemble, normal):
    header = (
        '<ir_version: 10, opset_import: ["": 21]> g (float[2,2,h,7] x, float[2,2,h,7] y) => (z)'
    )
    model = onnx.parser.parse_model(f"{header} {{ {FAMILIES[family]} }}")
    feeds = {"x": normal(2, 2, 5, 7), "y": normal(2, 2, 5, 7)}
    module, _ = import_for_inputs(ModelFile(model), feeds, None)
    expected = tilery.interpret(module)(**feeds)
    assert expected.size
    np.testing.assert_allclose(gpu(module)(**feeds), expected, rtol=1e-4, atol=1e-4)
    assemble(module, "cuda:sm_80")


def test_random_numbers_match_the_cpu_and_change_with_each_call(gpu, normal):
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (z)'
    model = onnx.parser.parse_model(f"{header} {{ z = RandomUniformLike<seed=3.0>(x) }}")
    on_gpu, on_cpu = gpu(model), tilery.compile(model)
    draws = [[run(normal(77)) for _ in range(3)] for run in (on_gpu, on_cpu)]
    np.testing.assert_array_equal(*draws)
    assert (draws[0][1] != draws[0][2]).all()


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_every_float_operation_assembles(dtype, gpu, assemble):
    ops = tilery.ir.expr.TYPED_BY_OPERANDS
    skipped = ("and", "or", "xor", "not", "shift_left", "shift_right", "popcount", "clz")
    ops = {op: count for op, count in ops.items() if op not in skipped}

    @T.prim_func
    def kernel(A: T.Buffer((3, 8), dtype), B: T.Buffer((len(ops) + 2, 8), dtype)):
        for i in T.thread_binding(8, "threadIdx.x"):
            for row, (op, count) in enumerate(ops.items()):
                B[row, i] = tilery.ir.apply(op, *[A[k, i] for k in range(count)])
            B[len(ops), i] = A[0, i].astype("int64")
            B[len(ops) + 1, i] = A[0, i].astype("uint8")

    a = np.linspace(-1.7, 3.1, 24).reshape(8, 3).T.astype(tilery.base.DType(dtype).numpy, order="C")
    actual, expected = np.empty((2, len(ops) + 2, 8), a.dtype)
    gpu(kernel)(a, actual)
    tilery.interpret(kernel)(a, expected)
    rtol = {8: 1e-14, 4: 1e-5, 2: 1e-2}[a.itemsize]
    np.testing.assert_allclose(np.float64(actual), np.float64(expected), rtol)
    assemble(kernel, "cuda:sm_80")


@T.prim_func
def dense(A: T.Buffer((m, n)), B: T.Buffer((m, m))):
    for i, j in T.grid(m, m):
        acc: T.float32 = 0
        for k in range(n):
            acc += A[i, k] * A[j, k]
        B[i, j] = T.max(acc, 0)


@T.prim_func
def tile_calls(A: T.Buffer((m, n)), B: T.Buffer((m, m))):
    for i in range(m):
        row = T.alloc_buffer((n,))
        Tx.exp(row, A[i, :])
        Tx.mul(B[i, :], A[:, 0], row[n - 1])


@T.prim_func
def serial_dependences(A: T.Buffer((m, n)), B: T.Buffer((m, m))):
    B[0, 0] = A[0, 0]
    for j in range(1, m):
        B[0, j] = B[0, j - 1] + A[j, 0]
    for i in range(1, m):
        for j in range(m):
            B[i, j] = B[i - 1, m - 1 - j] / 2
    if A[0, 0] > 100:
        return
    while B[0, 0] < 9:
        B[0, 0] += 1


@T.prim_func
def strided(A: T.Buffer((m, n), strides=("a", "b")), B: T.Buffer((m, m), strides=("c", "d"))):
    for i in T.parallel(m):
        if A[i, 0] < 0:
            continue
        for j in range(n):
            if A[i, j] < 0:
                break
            B[i, j % m] += A[i, j]


@T.prim_func
def implicit_barriers(A: T.Buffer((9, 13)), B: T.Buffer((9, 9))):
    for i in T.thread_binding(9, "blockIdx.x"):
        row = T.alloc_buffer((13,))
        B[i, 0] += 1
        for j in T.thread_binding(13, "threadIdx.x"):
            row[j] = A[i, j] + B[i, 0]
        for j in T.thread_binding(8, "threadIdx.y"):
            B[i, j + 1] += row[12 - j]


def create_schedule():
    @T.prim_func
    def add_reversed(A: T.Buffer((9, 13)), B: T.Buffer((9, 9))):
        for i, j in T.grid(9, 9):
            with T.sblock("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = A[vi, 12 - vj] + A[vi, vj]

    schedule = tilery.Schedule(add_reversed)
    block = schedule.get_sblock("B")
    i, j = schedule.get_loops(block)
    schedule.compute_at(copy := schedule.cache_read(block, 0, "shared"), i)
    schedule.bind(i, "blockIdx.x")
    schedule.bind(j, "threadIdx.x")
    schedule.bind(schedule.get_loops(copy)[-1], "threadIdx.x")
    return schedule


@pytest.mark.parametrize(
    "kernel", [dense, tile_calls, serial_dependences, strided, implicit_barriers, create_schedule]
)
def test_user_kernel_matches_the_reference(kernel, gpu, assemble, normal):
    program, a = kernel() if kernel is create_schedule else kernel, normal(9, 13)
    memory = np.zeros((2, 18, 9), "float32")
    actual, expected = memory[:, ::-2] if kernel is strided else memory[:, :9]
    gpu(program)(a[::-1] if kernel is strided else a, actual)
    tilery.interpret(program)(a[::-1] if kernel is strided else a, expected)
    assert expected.any()
    np.testing.assert_allclose(*memory, atol=1e-5)
    assemble(program, "cuda:sm_80")


def test_out_of_bounds_index_raises_and_atomics_accumulate(gpu, assemble):
    @T.prim_func
    def count(
        ids: T.Buffer((n,), "int32"), table: T.Buffer((4,), "int32"), counter: T.Buffer((), "int32")
    ):
        for block in T.thread_binding((n + 63) // 64, "blockIdx.x"):
            for thread in T.thread_binding(64, "threadIdx.x"):
                if block * 64 + thread < n:
                    T.atomic_add(T.address_of(counter), table[ids[block * 64 + thread]])

    run, ids = gpu(count), np.arange(150, dtype="int32") % 4
    table, counter = np.array([1, 10, 100, 1000], "int32"), np.zeros((), "int32")
    with pytest.raises(tilery.TileryError, match="index 4 is out of bounds"):
        run(ids + 1, table, counter)
    run(ids, table, counter)
    assert counter == table[ids].sum()
    assemble(count, "cuda:sm_80")


def test_out_is_filled(gpu, graph, normal):
    run, x, out = gpu(graph("x + x", x=("n", 3))), normal(5, 3), np.zeros((3, 5), "float32").T
    assert run(x, out=out) is out
    np.testing.assert_array_equal(out, x + x)
    with pytest.raises(tilery.TileryError, match=r"expected float32\[5, 3\], got float32\[3, 5\]"):
        run(x, out=out.T)


@functools.cache
def load_node_tests():
    """Return the first ONNX node test on numeric tensors for each operator."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    first = {}
    for case in cases:
        (node, *others), data = case.model.graph.node, chain(*case.data_sets[0])
        is_numeric = all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in data)
        skipped = re.search("bernoulli|training|image_decoder|tfidf|packed|^test_dft", case.name)
        if is_numeric and not (others or node.domain or skipped):
            first.setdefault(node.op_type, case)
    return list(first.values())


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(4))
def test_onnx_node_tests(shard, gpu, assemble):
    assert len(load_node_tests()) > 150
    for case in load_node_tests()[shard::4]:
        inputs, outputs = case.data_sets[0]
        feeds = dict(zip([x.name for x in case.model.graph.input], inputs))
        module, remaining = import_for_inputs(ModelFile(case.model), feeds, None)
        results = gpu(module)(*remaining.values())
        for actual, expected in zip(results if type(results) is tuple else [results], outputs):
            np.testing.assert_allclose(
                actual, expected, case.rtol, case.atol, True, case.name, strict=True
            )
        assemble(module, "cuda:sm_80")


def test_kernel_over_the_ptx_parameter_limit_is_rejected():
    parameters = ", ".join(f"x{n}: T.Buffer((2,))" for n in range(551))
    stores = "; ".join(f"x{n}[i] = 0" for n in range(551))
    loop = f'for i in T.thread_binding(2, "threadIdx.x"): {stores}'
    kernel = tilery.parse(f"@T.prim_func\ndef main({parameters}):\n    {loop}")
    with pytest.raises(tilery.TileryError, match="551 tensors and sizes: too many for a GPU"):
        tilery.compile(kernel, "cuda:sm_80")
