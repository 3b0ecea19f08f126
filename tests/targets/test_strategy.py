"""The strategy that each shape gets on named CPU targets, as `explain` reports it."""

import numpy as np
import pytest

import tilery
from tilery.script import tirx as T

AVX2, AVX512, NEON = "cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:neoverse-n1"


def build_model(expression, shape, weight_shape=(1,)):
    """Return a graph function of the input `x` and the constant `w`."""
    weights = np.random.default_rng(0).uniform(0.5, 1, weight_shape).astype("float32")
    script = f"""
@R.function
def main(x: R.Tensor({shape!r}, "float32")):
    w = metadata["relax.expr.Constant"][0]
    return {expression}
"""
    return tilery.parse(script, metadata=[weights])


def build_conv(shape, filter_shape, **options):
    keywords = "".join(f", {name}={value}" for name, value in options.items())
    return build_model(f"R.nn.conv2d(x, w{keywords})", shape, filter_shape)


def build_attention(m, n):
    return tilery.parse(f"""
@R.function
def main(q: R.Tensor(({m!r}, 32), "float32"), x: R.Tensor(({n!r}, 32), "float32")):
    return R.matmul(R.nn.softmax(R.matmul(q, R.permute_dims(x))), x)
""")


def build_kernel(body, **shapes):
    params = ", ".join(f"{name}: T.Buffer({shape!r})" for name, shape in shapes.items())
    return tilery.parse(f"@T.prim_func\ndef main({params}):\n    {body}")


def build_matmul_loops(m, n, k, transposes_rhs=False):
    rhs, rhs_shape = ("B[j, p]", (n, k)) if transposes_rhs else ("B[p, j]", (k, n))
    body = f"for i, j, p in T.grid(*C.shape, A.shape[1]): C[i, j] += A[i, p] * {rhs}"
    return build_kernel(body, A=(m, k), B=rhs_shape, C=(m, n))


def build_sum_loops(index, shape, result_shape):
    body = f"for i, j in T.grid(*A.shape): C[{index}] += A[i, j]"
    return build_kernel(body, A=shape, C=result_shape)


def get_strategies(model):
    """Return the strategies of all kernels. "?" marks one that each call tests."""
    decisions = [x for kernel in model.explain().kernels for x in kernel["strategies"]]
    suffixes = {"chosen": "", "conditional": "?"}
    return " ".join(
        decision["strategy"] + suffixes[decision["outcome"]]
        for decision in decisions
        if decision["outcome"] != "rejected"
    )


IMAGE, MATMUL = (1, 64, 28, 28), "R.matmul(x, w)"
DEPTHWISE = "R.nn.conv2d(R.permute_dims(x, [0, 3, 1, 2]), w, padding=1, groups=32)"
STEM = "R.permute_dims(R.nn.conv2d(x, w), [0, 2, 3, 1])"
COLUMN_SCAN = "for i, j in T.grid(63, 64): A[i + 1, j] += A[i, j]"
MODEL_CASES = {
    "linear": (lambda: build_model(MATMUL, (256, 257), (257, 32)), "packed_gemm"),
    "linear, K=48": (lambda: build_model(MATMUL, (256, 48), (48, 64)), "small_k window_tile"),
    "linear, K=49": (lambda: build_model(MATMUL, (256, 49), (49, 64)), "packed_gemm"),
    "linear after GELU": (
        lambda: build_model("R.matmul(R.nn.gelu(x), w)", (256, 48), (48, 64)),
        "packed_gemm",
    ),
    "linear, M=255": (lambda: build_model(MATMUL, (255, 48), (48, 64)), "packed_gemm"),
    "linear, dynamic M": (lambda: build_model(MATMUL, ("m", 48), (48, 64)), "packed_gemm"),
    "linear, K=4096": (lambda: build_model(MATMUL, (4, 4096), (4096, 64)), "split_k blocked_tile"),
    "linear, N=7": (lambda: build_model(MATMUL, (4, 4096), (4096, 7)), "split_k dot_tile"),
    "linear, N=65": (lambda: build_model(MATMUL, (4, 4096), (4096, 65)), "packed_gemm"),
    "stem": (
        lambda: build_model(STEM, (1, 3, 32, 32), (32, 3, 3, 3)),
        "small_k window_tile vector_loops",
    ),
    "channels-first": (lambda: build_conv((1, 16, 32, 32), (16, 16, 3, 3)), "direct_conv"),
    "pointwise": (lambda: build_conv((1, 16, 28, 28), (24, 16, 1, 1)), "small_k blocked_tile"),
    "3x3": (lambda: build_conv(IMAGE, (64, 64, 3, 3), padding=1), "vector_loops winograd"),
    "3x3, stride 2": (lambda: build_conv(IMAGE, (64, 64, 3, 3), strides=2), "packed_gemm"),
    "depthwise": (lambda: build_model(DEPTHWISE, (1, 8, 8, 32), (32, 1, 3, 3)), "window_tile"),
    "depthwise, dynamic": (
        lambda: build_model(DEPTHWISE, (1, "h", "w_", 32), (32, 1, 3, 3)),
        "window_tile? vector_loops",
    ),
    "pooling": (lambda: build_model("R.nn.max_pool2d(x, pool_size=2)", IMAGE), "vector_loops"),
    "column sum": (lambda: build_model("R.sum(x, axis=0)", (16, 256)), "row_streaming"),
    "column sum, N=255": (lambda: build_model("R.sum(x, axis=0)", (16, 255)), "vector_loops"),
    "transpose": (lambda: build_model("R.permute_dims(x)", (64, 64)), "vector_loops"),
    "softmax": (lambda: build_model("R.nn.softmax(x)", ("m", 64)), "rowwise"),
    "attention": (lambda: build_attention(64, 64), "online_attention"),
    "decode, M=16": (lambda: build_attention(16, "n"), "decode_attention"),
    "decode, M=17": (lambda: build_attention(17, "n"), "online_attention"),
    "decode, dynamic": (lambda: build_attention("m", "n"), "decode_attention? online_attention"),
    "scan": (lambda: build_model("R.cumsum(x, axis=1)", (8, 64)), "as_written"),
}
KERNEL_CASES = {
    "matmul, K=399": (lambda: build_matmul_loops(400, 400, 399), "direct_gemm"),
    "matmul, K=400": (lambda: build_matmul_loops(400, 400, 400), "packed_gemm"),
    "matmul, dynamic": (
        lambda: build_matmul_loops("m", "n", "k"),
        "split_reduction? dot_tile? direct_gemm? packed_gemm",
    ),
    "A·Bᵀ": (lambda: build_matmul_loops(31, 64, 64, True), "direct_gemm"),
    "A·Bᵀ, M=3": (lambda: build_matmul_loops(3, 64, 256, True), "dot_tile"),
    "A·Bᵀ, dynamic": (
        lambda: build_matmul_loops("m", "n", "k", True),
        "split_reduction? dot_tile? direct_gemm? packed_gemm",
    ),
    "GEMV": (lambda: build_matmul_loops(100, 1, 100), "dot_tile"),
    "column sum, K=49": (lambda: build_sum_loops("j", (49, 64), (64,)), "vector_loops"),
    "column sum, K=50": (lambda: build_sum_loops("j", (50, 64), (64,)), "blocked_tile"),
    "sum, K=16384": (lambda: build_sum_loops("0", (128, 128), (1,)), "vector_loops"),
    "sum, K=16512": (lambda: build_sum_loops("0", (129, 128), (1,)), "split_reduction"),
    "scan": (lambda: build_kernel(COLUMN_SCAN, A=(64, 64)), "fallback"),
}
TARGETS = [AVX2, *(pytest.param(x, marks=pytest.mark.slow) for x in (AVX512, NEON))]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("build", "expected"), MODEL_CASES.values(), ids=MODEL_CASES)
def test_strategy_of_model_kernel(build, expected, target):
    assert get_strategies(tilery.compile(build(), target)) == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("build", "expected"), KERNEL_CASES.values(), ids=KERNEL_CASES)
def test_strategy_of_user_kernel(build, expected, target):
    assert get_strategies(tilery.compile(build(), target)) == expected


def test_explain_names_the_sizes_and_the_limit():
    lines = tilery.compile(build_matmul_loops(400, 400, 400), AVX2).explain().splitlines()
    rejection = "rejected for M=400, N=400, K=400: needs min(M, N, K) < 400"
    assert lines[5:7] == [f"  strategy direct_gemm {rejection}", "  strategy packed_gemm"]
    text = tilery.compile(build_matmul_loops("m", "n", "k"), AVX2).explain()
    assert "  strategy direct_gemm in calls where min(M, N, K) < 400, with M=m, N=n, K=k\n" in text


def test_scheduled_function_reports_its_schedule():
    function = build_kernel(COLUMN_SCAN, A=(64, 64)).replace(attrs={"tirx.is_scheduled": True})
    assert get_strategies(tilery.compile(function, AVX2)) == "user_schedule"


@pytest.mark.parametrize(
    ("size", "choices", "expected"),
    [
        (400, {"way": "direct"}, "direct_gemm"),
        (64, {"way": "as in a model"}, "packed_gemm"),
        (64, {"rows": 48}, "packed_gemm"),
    ],
)
def test_stored_choice_overrides_the_sizes(size, choices, expected):
    functions = {"main": build_matmul_loops(size, size, size)}
    module = tilery.ir.IRModule(functions, {"choices": {"main": choices}})
    assert get_strategies(tilery.compile(module, AVX2)) == expected


def test_kernel_whose_rhs_reads_no_buffer_is_packed_at_run_time():
    @T.prim_func
    def kernel(A: T.Buffer((40, 50)), C: T.Buffer((40, 60))):
        for i, j, p in T.grid(40, 60, 50):
            C[i, j] += A[i, p] * T.cast((p + j) % 3, "float32")

    a, actual = np.float32(np.arange(2000).reshape(40, 50) % 7), np.zeros((40, 60), "float32")
    (model := tilery.compile(kernel))(a, actual)
    assert get_strategies(model) == "packed_gemm"
    np.testing.assert_array_equal(actual, a @ (np.add.outer(range(50), range(60)) % 3))
