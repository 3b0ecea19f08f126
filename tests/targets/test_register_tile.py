"""Reductions in register tiles, at sizes on both sides of each change of strategy.

The data are small integers, so the results are exact in any order of summation.
"""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilery
from tilery.ir import Var, const
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.register_tile import unroll_and_jam
from tilery.tensor import Buffer, If, loop, store

m, n, k, c = (T.int64() for _ in range(4))
EDGE_CASES = [
    (0, 5, 3),
    (5, 0, 3),
    (5, 3, 0),
    (1, 1, 1),
    (1, 1, 70),
    (9, 1, 70),
    (2, 3, 1),
    (6, 16, 4),
]
SMALL_M = [(1, 1100, 30), (7, 1031, 25), (12, 47, 300), (44, 531, 70)]
COPIED_RHS = [(49, 141, 400), (391, 33, 385), (25, 7, 2000), (50, 47, 1100), (20, 128, 99)]
NARROW = [(301, 1, 70), (1, 99, 70), (37, 2, 4100), (50, 4, 99), (5, 50, 1300), (61, 11, 300)]
DEEP = [(4, 4, 9001), (1, 3, 20000), (33, 35, 4099), (70, 130, 4200), (1, 1, 20000)]


def build_matmul(layout, sizes=(m, n, k), dtype="float32"):
    """Return C = 2·C + A·B for a batch of 2. A "t" in `layout` marks a transposed operand."""
    m_size, n_size, k_size = sizes
    lhs_shape = (2, k_size, m_size) if layout[0] == "t" else (2, m_size, k_size)
    rhs_shape = (2, n_size, k_size) if layout[1] == "t" else (2, k_size, n_size)

    @T.prim_func
    def kernel(
        A: T.Buffer(lhs_shape, dtype),
        B: T.Buffer(rhs_shape, dtype),
        C: T.Buffer((2, m_size, n_size), dtype),
    ):
        for b, i, j in T.grid(2, m_size, n_size):
            C[b, i, j] *= 2
            for p in range(k_size):
                lhs = A[b, p, i] if layout[0] == "t" else A[b, i, p]
                C[b, i, j] += lhs * (B[b, j, p] if layout[1] == "t" else B[b, p, j])

    return kernel


def check_matmul(compiled, layout, m_size, n_size, k_size, dtype="float32"):
    a, b = (make_integers(2, *x, dtype=dtype) for x in ((m_size, k_size), (k_size, n_size)))
    result, intact = add_guard_bands(old := make_integers(2, m_size, n_size, dtype=dtype))
    compiled(*((x.mT if key == "t" else x).copy() for x, key in zip((a, b), layout)), result)
    np.testing.assert_array_equal(result, 2 * old + np.float64(a) @ b)
    assert intact()


def make_integers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def add_guard_bands(array):
    """Return a copy of `array` between guard bands, and a function that checks the bands."""
    memory = np.full(array.size + 128, 99, array.dtype)
    inside = memory[63 : 63 + array.size].reshape(array.shape)
    inside[...] = array
    return inside, lambda: (memory[:63] == 99).all() and (memory[-65:] == 99).all()


def test_unroll_and_jam_shares_loops_and_invariant_guards():
    row, step = Var("row"), Var("step")
    update = store(Buffer.create("accumulators", (2,), "int64")[row], step)
    body = (loop(step, n, (If(step < m, (update,)), If(row < m, (update,)))),)
    (jammed,) = unroll_and_jam(body, [{row: const(0)}, {row: const(1)}])
    rows = [[stmt.indices[0].value for stmt in branch.then] for branch in jammed.body]
    assert rows == [[0, 1], [0], [1]]


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", pytest.param("int32", marks=pytest.mark.slow)]
)
def test_matmul_accumulates_into_its_output(dtype):
    @T.prim_func
    def kernel(A: T.Buffer((m, k), dtype), B: T.Buffer((k, n), dtype), C: T.Buffer((m, n), dtype)):
        for i, p, j in T.grid(m, k, n):
            C[i, j] += A[i, p] * B[p, j]

    compiled = tilery.compile(kernel, threads=3)
    for m_size, n_size, k_size in [*EDGE_CASES, *SMALL_M, *COPIED_RHS, (401, 403, 405)]:
        a, b = (
            make_integers(m_size, k_size, dtype=dtype),
            make_integers(k_size, n_size, dtype=dtype),
        )
        result, intact = add_guard_bands(old := make_integers(m_size, n_size, dtype=dtype))
        compiled(a, b, result)
        np.testing.assert_array_equal(result, old + np.float64(a) @ b)
        assert intact()


@pytest.mark.slow
def test_batched_matmul_with_transposed_rhs():
    @T.prim_func
    def kernel(A: T.Buffer((c, m, k)), B: T.Buffer((c, n, k)), C: T.Buffer((c, m, n))):
        for b, i, j in T.grid(c, m, n):
            C[b, i, j] = 0
            for p in range(k):
                C[b, i, j] += A[b, i, p] * B[b, j, p]

    compiled = tilery.compile(kernel)
    for m_size, n_size, k_size in [*EDGE_CASES, (1, 50, 70), (201, 203, 205)]:
        a, b, result = (
            make_integers(2, m_size, k_size),
            make_integers(2, n_size, k_size),
            make_integers(2, m_size, n_size),
        )
        compiled(a, b, result)
        np.testing.assert_array_equal(result, np.float64(a) @ b.transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("nt", "float64"),
        *(pytest.param(x, "float32", marks=pytest.mark.slow) for x in ("nn", "tn", "tt")),
    ],
)
def test_matmul_in_each_layout(layout, dtype):
    compiled = tilery.compile(build_matmul(layout, dtype=dtype), threads=3)
    for sizes in [*EDGE_CASES, *SMALL_M, *COPIED_RHS, *NARROW, *DEEP, (70, 75, 5)]:
        check_matmul(compiled, layout, *sizes, dtype)


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [("nn", (37, 2, 4100)), ("nt", (1, 99, 70)), ("tn", (61, 11, 300)), ("nn", (5, 3, 9001))],
)
def test_static_narrow_matmul(layout, sizes):
    check_matmul(tilery.compile(build_matmul(layout, sizes), threads=3), layout, *sizes)


@pytest.mark.parametrize("transposes_rhs", [False, True])
def test_split_k_in_a_model_is_accurate_and_independent_of_the_thread_count(transposes_rhs):
    rhs, rhs_shape = ("R.permute_dims(b)", '5, "k"') if transposes_rhs else ("b", '"k", 5')
    module = tilery.parse(f"""
@R.function
def main(a: R.Tensor((7, "k"), "float32"), b: R.Tensor(({rhs_shape}), "float32")):
    return R.sqrt(R.matmul(a, {rhs}))
""")
    models = [tilery.compile(module, threads=count) for count in (1, 3)]
    assert "strategy split_k" in models[0].explain()
    for k_size in (0, 9, 1_000_003):
        a, b = (np.random.default_rng(x).random((x, k_size), "float32") for x in (7, 5))
        results = [model(a, b if transposes_rhs else b.T) for model in models]
        np.testing.assert_array_equal(*results)
        np.testing.assert_allclose(results[0], np.sqrt(np.float64(a) @ b.T), rtol=1e-6)


def test_min_plus_matmul():
    @T.prim_func
    def kernel(A: T.Buffer((c, k, m)), B: T.Buffer((c, k, n)), C: T.Buffer((c, m, n))):
        for b, i, j in T.grid(c, m, n):
            C[b, i, j] = 0
            for p in range(k):
                C[b, i, j] = T.min(C[b, i, j], A[b, p, i] + B[b, p, j])

    compiled = tilery.compile(kernel)
    for m_size, n_size, k_size in [*EDGE_CASES, *SMALL_M, COPIED_RHS[0]]:
        a, b = (np.random.default_rng(x).normal(size=(2, k_size, x)) for x in (m_size, n_size))
        a, b, result = np.float32(a), np.float32(b), make_integers(2, m_size, n_size)
        compiled(a, b, result)
        np.testing.assert_array_equal(result, (a[..., None] + b[:, :, None]).min(1, initial=0))


def test_a_guarded_convolution_never_multiplies_its_padding():
    @T.prim_func
    def kernel(x: T.Buffer((c, m, n)), w: T.Buffer((k, c, 3, 3)), y: T.Buffer((k, m, n))):
        for o, i, j in T.grid(k, m, n):
            y[o, i, j] = 0
            for channel, p, q in T.grid(c, 3, 3):
                if 1 <= i + p <= m and 1 <= j + q <= n:
                    y[o, i, j] += x[channel, i + p - 1, j + q - 1] * w[o, channel, p, q]

    compiled = tilery.compile(kernel)
    for outputs, channels, height, width in [(1, 2, 1, 1), (7, 3, 5, 19), (14, 50, 3, 41)]:
        x, w = make_integers(channels, height, width), make_integers(outputs, channels, 3, 3)
        windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
        expected, y = (
            np.einsum("chwpq,ocpq->ohw", windows, w),
            make_integers(outputs, height, width),
        )
        compiled(x, w, y)
        np.testing.assert_array_equal(y, expected)
        w[0, 0, 0, 0] = np.nan
        compiled(x, w, y)
        expected[0, 1:, 1:] = np.nan
        np.testing.assert_array_equal(y, expected)


def test_a_tile_in_a_loop_is_not_packed():
    @T.prim_func
    def kernel(A: T.Buffer((m, k)), B: T.Buffer((k, n)), C: T.Buffer((m, n))):
        for block in range(T.ceildiv(n, 40)):
            part = slice(block * 40, T.min(block * 40 + 40, n))
            Tx.gemm(C[:, part], A, B[:, part], alpha=2, beta=-1)

    compiled = tilery.compile(kernel)
    assert "permute_layout" not in compiled.explain()
    for m_size, n_size, k_size in [*EDGE_CASES, *COPIED_RHS]:
        a, b, old = (
            make_integers(m_size, k_size),
            make_integers(k_size, n_size),
            make_integers(m_size, n_size),
        )
        compiled(a, b, result := old.copy())
        np.testing.assert_array_equal(result, 2 * np.float64(a) @ b - old)


@pytest.mark.parametrize("sizes", [pytest.param((m, n, k), marks=pytest.mark.slow), (20, 50, 40)])
def test_packed_gemm_in_a_parallel_loop(sizes):
    m_size, n_size, k_size = sizes

    @T.prim_func
    def kernel(
        A: T.Buffer((c, m_size, k_size)),
        B: T.Buffer((c, n_size, k_size)),
        C: T.Buffer((c, m_size, n_size)),
    ):
        for b in T.parallel(c):
            Tx.gemm(C[b, :, :], A[b, :, :], B[b, :, :], transpose_B=True)

    a, b, result = make_integers(9, 20, 40), make_integers(9, 50, 40), make_integers(9, 20, 50)
    tilery.compile(kernel)(a, b, result)
    np.testing.assert_array_equal(result, np.float64(a) @ b.transpose(0, 2, 1))


def test_gemm_with_negative_extents_is_empty():
    @T.prim_func
    def kernel(A: T.Buffer((m, m), "float64"), C: T.Buffer((m, m), "float64"), end: T.int64):
        Tx.gemm(C[40:end, 40:end], A[40:end, :], A[:, 40:end], dispatch="direct")

    compiled, a = tilery.compile(kernel), make_integers(50, 50, dtype="float64")
    for end in (0, 37, 40, 45):
        result, expected = np.zeros((2, 50, 50))
        expected[40:end, 40:end] = a[40:end] @ a[:, 40:end]
        compiled(a, result, end)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pairwise_distances(dtype):
    @T.prim_func
    def kernel(
        A: T.Buffer((37, k), dtype), B: T.Buffer((n, k), dtype), C: T.Buffer((37, n), dtype)
    ):
        for i, j in T.grid(37, n):
            C[i, j] = 0
            for p in range(k):
                C[i, j] += (A[i, p] - B[j, p]) * (A[i, p] - B[j, p])

    compiled = tilery.compile(kernel, threads=3)
    for n_size, k_size in [(0, 3), (5, 0), (1, 1), (23, 19), (141, 403)]:
        a, b = make_integers(37, k_size, dtype=dtype), make_integers(n_size, k_size, dtype=dtype)
        result, intact = add_guard_bands(make_integers(37, n_size, dtype=dtype))
        compiled(a, b, result)
        np.testing.assert_array_equal(result, ((a[:, None] - b) ** 2).sum(-1))
        assert intact()


def test_guarded_channels_last_convolution():
    @T.prim_func
    def kernel(X: T.Buffer((m, n, c)), W: T.Buffer((3, 3, c, k)), Y: T.Buffer((m, n, k))):
        for y, x, f in T.grid(m, n, k):
            Y[y, x, f] = 0
            for r, s, p in T.grid(3, 3, c):
                if 0 < y + r <= m and 0 < x + s <= n:
                    Y[y, x, f] += X[y + r - 1, x + s - 1, p] * W[r, s, p, f]

    compiled = tilery.compile(kernel)
    for height, width, channels, filters in [(1, 1, 1, 1), (2, 7, 5, 16), (5, 20, 33, 43)]:
        x, w = make_integers(height, width, channels), make_integers(3, 3, channels, filters)
        compiled(x, w, y := np.empty((height, width, filters), "float32"))
        windows = sliding_window_view(np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
        np.testing.assert_array_equal(y, np.einsum("yxcrs,rscf->yxf", windows, w))


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8"])
def test_model_matmul_in_a_dtype_without_a_packed_format(dtype):
    model = tilery.compile(
        tilery.parse(f"""
@R.function
def main(a: R.Tensor(("m", "k"), "{dtype}"), b: R.Tensor(("k", "n"), "{dtype}")):
    return R.matmul(a, b)
""")
    )
    for m_size, n_size, k_size in [*EDGE_CASES, *SMALL_M, *COPIED_RHS]:
        a, b = (
            make_integers(m_size, k_size, dtype=dtype),
            make_integers(k_size, n_size, dtype=dtype),
        )
        np.testing.assert_array_equal(model(a, b), a @ b)


def test_window_tile_prefetches_a_large_image():
    model = tilery.compile(
        tilery.parse("""
@R.function
def main(x: R.Tensor((1, 300, 301, 44), "float32"), w: R.Tensor((44, 1, 3, 3), "float32")):
    y = R.nn.conv2d(R.permute_dims(x, [0, 3, 1, 2]), w, strides=2, groups=44)
    return R.permute_dims(y, [0, 2, 3, 1])
""")
    )
    x, w = make_integers(1, 300, 301, 44), make_integers(44, 1, 3, 3)
    windows = sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2]
    assert "llvm.prefetch" in model.source("llvm")
    np.testing.assert_array_equal(model(x, w), np.einsum("nhwcrs,crs->nhwc", windows, w[:, 0]))


@pytest.mark.parametrize(("size", "strategy"), [(1, "blocked_tile"), (3, "direct_conv")])
def test_convolution_from_channels_last_to_channels_first(size, strategy):
    model = tilery.compile(
        tilery.parse(
            f"""
@R.function
def main(x: R.Tensor((2, 19, 21, 27), "float32")):
    w = metadata["relax.expr.Constant"][0]
    return R.nn.conv2d(R.permute_dims(x, [0, 3, 1, 2]), w, padding={size // 2})
""",
            metadata=[w := make_integers(13, 27, size, size)],
        )
    )
    x, padding = make_integers(2, 19, 21, 27), [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)]
    windows = sliding_window_view(np.pad(x, padding), (size, size), (1, 2))
    assert str(model.explain()).endswith(f"strategy {strategy}")
    np.testing.assert_array_equal(model(x), np.einsum("nhwcrs,fcrs->nfhw", windows, w))
