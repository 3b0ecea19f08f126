import numpy as np
import pytest

import tilery
from tilery.base import IRError
from tilery.ir import structural_equal
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.tensor import Buffer, PrimFunc
from tilery.tensor.interpreter import Machine
from tilery.tensor.primitives import PRIMITIVES
from tilery.tensor.tiles import defining_loops, tile_call

RNG = np.random.default_rng(0)
D, A, B = RNG.uniform(0.5, 2, (3, 4, 4))
ROW, COLUMN = RNG.uniform(0.5, 2, 4), RNG.uniform(0.5, 2, (4, 1))
CASES = [
    *[(op, (ROW,), {}, ROW + 0 * D) for op in ("copy", "copy_async", "permute_layout", "cast")],
    ("fill", (0.1,), {}, 0.1 + 0 * D),
    ("zero", (), {}, 0 * D),
    ("add", (A, ROW), {}, A + ROW),
    ("sub", (0.1, COLUMN), {}, 0.1 - COLUMN + 0 * D),
    ("mul", (COLUMN, ROW), {}, COLUMN * ROW),
    ("fdiv", (A, 3), {}, A / 3),
    ("maximum", (A, B), {}, np.maximum(A, B)),
    ("minimum", (A, 1), {}, np.minimum(A, 1)),
    ("fma", (A, ROW, 2), {}, A * ROW + 2),
    ("select", (A, -1, A > B), {}, np.where(A > B, A, -1)),
    ("sqrt", (), {}, np.sqrt(D)),
    ("exp", (A, COLUMN, 2), {}, np.exp(2 * A + COLUMN)),
    ("exp2", (A,), {"scale": 3}, 2 ** (3 * A)),
    ("log2", (A,), {"bias": 1}, np.log2(A + 1)),
    ("reciprocal", (A,), {}, 1 / A),
    ("silu", (A,), {}, A / (1 + np.exp(-A))),
    ("sum", (np.stack([A, B]),), {"axes": 0, "accum": True}, D + A + B),
    ("max", (np.stack([A, B], -1),), {}, np.maximum(A, B)),
    ("min", (np.stack([A, B], 1),), {"axes": (1,)}, np.minimum(A, B)),
    ("gemm", (A, B), {"transpose_A": True, "alpha": 0.1}, 0.1 * A.T @ B),
    ("gemm", (A, B, ROW), {"transpose_B": True, "beta": 2}, A @ B.T + 2 * ROW),
    ("gemm", (A, B), {"beta": 1}, A @ B + D),
    ("gemm", (A, B, A * np.nan), {}, A @ B),
    ("gemm_async", (A, B), {"accum": True}, A @ B.T + D),
]


def make_buffer(*shape, dtype="float32"):
    return Buffer.create("x", shape, dtype)


def test_every_primitive_has_a_case():
    assert {case[0] for case in CASES} == set(PRIMITIVES)


@pytest.mark.parametrize(("op", "sources", "config", "expected"), CASES)
def test_tile_call_and_defining_loops_match_numpy(op, sources, config, expected):
    arrays = [x for x in sources if isinstance(x, np.ndarray)]
    params = [make_buffer(*x.shape, dtype=x.dtype) for x in (D, *arrays)]
    rest = iter(params[1:])
    operands = [next(rest) if isinstance(x, np.ndarray) else x for x in sources]
    call = tile_call(op, params[0], *operands, **config)
    assert structural_equal(call, tile_call(op, *call.operands, **call.config))
    for body in ((call,), defining_loops(call)):
        result = D.copy()
        Machine(vectorize_nests=False).call_function(
            PrimFunc(tuple(params), body), [result, *arrays]
        )
        np.testing.assert_allclose(result, expected, rtol=1e-14)


def test_broadcasting_skips_unit_axes():
    @T.prim_func
    def kernel(x: T.Buffer((2, 4, 3, 5)), y: T.Buffer((4, 5)), s: T.Buffer((4, 1))):
        Tx.sum(s, x[1, :, 2, :])
        Tx.mul(x[0, :, 1, :], y, s)
        Tx.select(y, y, 0, lambda i, j: j <= i)

    x, y = RNG.normal(size=(2, 4, 3, 5)).astype("f"), RNG.normal(size=(4, 5)).astype("f")
    before = y.copy()
    tilery.interpret(kernel)(x, y, np.zeros((4, 1), "f"))
    np.testing.assert_allclose(x[0, :, 1], before * x[1, :, 2].sum(1, keepdims=True), rtol=1e-5)
    assert np.array_equal(y, np.tril(before))


def test_float16_sum_accumulates_in_float32():
    x, out = make_buffer(4096, dtype="float16"), make_buffer(1, dtype="float16")
    result = np.zeros(1, "float16")
    func = PrimFunc((x, out), defining_loops(tile_call("sum", out, x)))
    tilery.interpret(func)(np.ones(4096, "float16"), result)
    assert result[0] == 4096


@pytest.mark.parametrize(
    ("op", "args", "config", "message"),
    [
        ("gem", (), {}, "Did you mean 'gemm'"),
        (
            "sum",
            (make_buffer(2), make_buffer(2, 3)),
            {"axis": 1},
            "config key 'axis'. Did you mean 'axes'",
        ),
        ("sum", (make_buffer(2), make_buffer(2, 3)), {"axes": 2}, "axes must be different axes"),
        ("sum", (make_buffer(3), make_buffer(2, 3)), {}, "do not agree"),
        (
            "add",
            (make_buffer(2, 3), make_buffer(2), 1),
            {},
            r"x \(2\) does not broadcast to x \(2 × 3\)",
        ),
        ("add", (make_buffer(2), make_buffer(2)), {}, "src2 is missing"),
        ("copy", (make_buffer(2), 1.0), {}, "src must be a buffer or a region"),
        ("copy", (make_buffer(2), make_buffer(2, dtype="int8")), {}, "use Tx.cast"),
        ("gemm", (make_buffer(2, 2), make_buffer(2, 3), make_buffer(2, 2)), {}, "do not agree"),
        ("zero", (make_buffer(2),), {"scope": "grid"}, "scope 'grid'"),
    ],
)
def test_invalid_tile_call_reports_its_error(op, args, config, message):
    with pytest.raises(IRError, match=message):
        tile_call(op, *args, **config)


@pytest.mark.parametrize("run", [tilery.interpret, tilery.compile])
def test_scaled_integer_gemm_is_exact(run):
    @T.prim_func
    def kernel(D: T.Buffer((2, 2), "int64"), A: T.Buffer((2, 2), "int64")):
        Tx.gemm(D, A, A, alpha=3, beta=-2)

    a = np.array([[1 << 29, 3], [5, 7]]) + 1
    run(kernel)(d := a * a + 1, a)
    assert d.tolist() == (3 * a @ a - 2 * (a * a + 1)).tolist()
