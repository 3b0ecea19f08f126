import math

import numpy as np
import pytest

from tilery.base import ArgumentError, DType
from tilery.ir import Var, apply, checked, const, if_then_else, intrinsic, ramp, reinterpret
from tilery.tensor import Buffer, Load, ravel, unravel
from tilery.tensor.compute import Stage, make_index_vars
from tilery.tensor.evaluate import evaluate, evaluate_stage

RNG = np.random.default_rng(0)


def run_stage(shape, element, *arrays, reduce_op=None, extents=()):
    buffers = {Buffer.create("x", a.shape, a.dtype): a for a in arrays}
    axes, reduce_axes = make_index_vars(len(shape)), make_index_vars(len(extents))
    value = element(*buffers, *axes, *reduce_axes)
    out = Buffer.create("out", shape, value.dtype)
    stage = Stage(out, axes, value, reduce_op, reduce_axes, tuple(map(const, extents)))
    return evaluate_stage(stage, buffers)


def evaluate_scalar(op, dtype, *operands):
    return evaluate(apply(op, *(const(number, dtype) for number in operands)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda x, i, j: x[j, i], lambda x: x.T),
        (lambda x, i, j: x[5 - 2 * i, j + 1], lambda x: x[5::-2, 1:]),
        (lambda x, i, j: x[unravel(ravel((i, j), (8, 3)), (6, 4))], lambda x: x.reshape(8, 3)),
        (lambda x, i: x[unravel(i, (6, 4))], lambda x: x.reshape(24)),
        (lambda x, i, j, k: x[k, i * 2 + j], lambda x: x.T.reshape(2, 2, 6)),
        (lambda x, i, j: x[2, j], lambda x: np.broadcast_to(x[2], (7, 4))),
    ],
)
def test_data_movement_returns_a_view(element, expected, dtype):
    x = RNG.integers(0, 9, (6, 4)).astype(DType(dtype).numpy)
    result = run_stage(expected(x).shape, element, x)
    assert np.array_equal(result, expected(x)) and np.shares_memory(result, x)


def test_reshape_of_transposed_array():
    x = RNG.normal(size=(6, 4)).T
    for shape in [(24,), (8, 3), (2, 12)]:
        result = run_stage(shape, lambda x, *i, s=shape: x[unravel(ravel(i, s), (4, 6))], x)
        assert np.array_equal(result, x.reshape(shape))


def test_dynamic_reshape_returns_a_view():
    n, m, i = Var("n"), Var("m"), Var("i")
    x, data = Buffer.create("x", (n, m), "float64"), RNG.normal(size=(3, 5))
    stage = Stage(Buffer.create("y", (n * m,), "float64"), (i,), x[i // m, i % m])
    result = evaluate_stage(stage, {x: data}, {n: 3, m: 5})
    assert np.array_equal(result, data.ravel()) and np.shares_memory(result, data)


@pytest.mark.parametrize("chunk", [1 << 22, 7])
def test_reductions_and_chunks(chunk, monkeypatch):
    for module in ("evaluate", "evaluator"):
        monkeypatch.setattr(f"tilery.tensor.{module}.MAX_CHUNK_ELEMENTS", chunk)
    a, b = RNG.normal(size=(3, 5, 9)), RNG.normal(size=(9, 4))
    options = {"reduce_op": "add", "extents": (9,)}
    matmul = run_stage(
        (3, 5, 4), lambda a, b, n, i, j, k: a[n, i, k] * b[k, j] * 2.0, a, b, **options
    )
    np.testing.assert_allclose(matmul, 2 * a @ b)
    unused = run_stage((4,), lambda b, j, k: b[0, j] * b[1, j], b, **options)
    np.testing.assert_allclose(unused, 9 * b[0] * b[1])
    largest = run_stage((5,), lambda a, i, n, k: a[n, i, k] + 1, a, reduce_op="max", extents=(3, 9))
    assert np.array_equal(largest, a.max((0, 2)) + 1)
    pointwise = run_stage((3, 5, 4), lambda a, b, n, i, j: a[n, i, j] - b[i, j], a, b)
    assert np.array_equal(pointwise, a[:, :, :4] - b[:5])
    assert (
        run_stage((2,), lambda a, i, k: a[i, k, 0], a, reduce_op="max", extents=(0,))[0] == -np.inf
    )


def test_only_the_selected_branch_is_bounds_checked():
    x = np.arange(1.0, 4.0)
    padded = run_stage((5,), lambda x, i: if_then_else((i > 0) & (i < 4), x[i - 1], 0.0), x)
    assert padded.tolist() == [0, 1, 2, 3, 0]
    with pytest.raises(ArgumentError, match=r"\[-1\] is out of bounds for 'x'"):
        run_stage((3,), lambda x, i: x[i - 1], x)
    with pytest.raises(ArgumentError, match="bad 2"):
        run_stage((3,), lambda x, i: x[checked(i, i < 2, "bad {}", i)], x)


@pytest.mark.parametrize(
    ("op", "dtype", "operands", "expected"),
    [
        *[(op, "int32", (7, 0), 0) for op in ("div", "mod", "floordiv", "floormod")],
        ("div", "int64", (-7, 2), -3),
        ("mod", "int64", (-7, 2), -1),
        ("floordiv", "int64", (-7, 2), -4),
        ("div", "int64", (2**62 + 1, 1), 2**62 + 1),
        ("add", "int8", (127, 1), -128),
        ("shift_left", "int8", (1, 8), 0),
        ("shift_right", "int8", (-4, 9), -1),
        ("pow", "int32", (-1, -3), -1),
        ("pow", "int32", (2, -1), 0),
        ("clz", "int32", (5,), 29),
        ("popcount", "int8", (-1,), 8),
        ("round", "float32", (-2.5,), -3),
        ("round", "float32", (0.49999997,), 0),
        ("nearbyint", "float32", (2.5,), 2),
        ("sigmoid", "float32", (-200,), 0),
        ("erf", "float64", (0.3,), math.erf(0.3)),
        ("max", "float16", (1, math.nan), math.nan),
    ],
)
def test_primitive_operation_edge_cases(op, dtype, operands, expected):
    result = evaluate_scalar(op, dtype, *operands)
    np.testing.assert_equal(result, expected)
    assert result.dtype == dtype


def test_casts_saturate():
    x = Var("x", DType("float32"))
    data = np.array([np.nan, 1e30, -1e30, -2.9], "float32")
    assert evaluate(x.astype("int64"), {x: data}).tolist() == [0, 2**63 - 1, -(2**63), -2]
    assert evaluate(x.astype("uint8"), {x: data}).tolist() == [0, 255, 0, 0]


def test_vectors():
    x, data = Buffer.create("x", (3,), "int32"), np.array([1, 2, 3], "int32")
    lanes = ramp(1, 1, 4)
    loaded = Load(x, (lanes,), lanes < 3)
    assert evaluate(loaded, {}, {x: data}).tolist() == [2, 3, 0, 0]
    assert evaluate(intrinsic("vector_reduce", "int32", "add", loaded), {}, {x: data}) == 5
    shuffled = intrinsic("shuffle", "int32x2", loaded, const(9, "int32x4"), 5, 1)
    assert evaluate(shuffled, {}, {x: data}).tolist() == [9, 3]
    assert evaluate(reinterpret(shuffled, "int64"), {}, {x: data}) == 9 + (3 << 32)
