"""Derived sizes are variables within kernels, and broadcast correctly."""

import numpy as np

import tilery
from tilery.graph import Builder, constant, parameter
from tilery.ir import IRModule, Var
from tilery.ops.movement import MAX_SIZE

RANDOM = np.random.default_rng(0)


def slice_with_stride(builder, x, step):
    return builder.call("strided_slice", x, axes=[0], begin=[0], end=[MAX_SIZE], strides=[step])


def compile_graph(builder, x, result):
    return tilery.compile(IRModule({"main": builder.function([x], result)}))


def test_attention_over_a_subsampled_dimension_is_fused():
    b, x = Builder(), parameter("x", [Var("n"), 16], "float32")
    subsampled = slice_with_stride(b, x, 64)
    weights = b.call("nn.softmax", b.call("matmul", subsampled, b.call("permute_dims", subsampled)))
    model = compile_graph(b, x, b.call("matmul", weights, subsampled))
    assert "matmul_softmax" in str(model.explain())
    for n in (1, 64, 700):
        data = RANDOM.standard_normal((n, 16), np.float32) / 2
        scores = np.exp(np.float64(data[::64]) @ data[::64].T)
        np.testing.assert_allclose(
            model(data), scores @ data[::64] / scores.sum(1)[:, None], atol=1e-5
        )


def test_one_kernel_serves_two_resolutions():
    b, x = Builder(), parameter("x", [Var("n"), 8], "float32")
    y, matrices = x, RANDOM.standard_normal((3, 8, 8), np.float32)
    for matrix in matrices:
        y = b.call("nn.softmax", b.call("matmul", slice_with_stride(b, y, 2), constant(matrix)))
    model, data = compile_graph(b, x, y), RANDOM.standard_normal((37, 8), np.float32)
    expected = np.float64(data)
    for matrix in matrices:
        expected = np.exp(expected[::2] @ matrix)
        expected /= expected.sum(1, keepdims=True)
    np.testing.assert_allclose(model(data), expected, atol=1e-5)
    assert max(kernel.calls for kernel in model.profile(data).kernels) > 1


def test_the_last_row_broadcasts_over_all_rows():
    b, x = Builder(), parameter("x", [n := Var("n"), 2], "float32")
    y = b.call("subtract", x, b.call("strided_slice", x, axes=[0], begin=[-1], end=[MAX_SIZE]))
    assert y.type.shape[0] is n
    model = compile_graph(b, x, y)
    for rows in (0, 1, 5):
        data = RANDOM.standard_normal((rows, 2), np.float32)
        np.testing.assert_array_equal(model(data), data - data[-1:])
