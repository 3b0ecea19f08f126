"""`precision="fast"` is no less accurate than bfloat16, with outlier channels too."""

import ml_dtypes
import numpy as np
import pytest

import tilery
from tilery.graph import Builder, Constant, parameter
from tilery.ir import Var, const
from tilery.lower.kernels import Contraction
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.targets.cpu.gemm.equilibration import compute_row_norms, equilibrate_operands
from tilery.tensor import Buffer
from tilery.tensor.evaluate import evaluate_stage


def compile_matmul(weights, precision):
    x, builder = (
        parameter("x", (*weights.shape[:-2], Var("m"), weights.shape[-2]), "float32"),
        Builder(),
    )
    rhs = builder.call("astype", Constant(weights), dtype="float32")
    return tilery.compile(
        builder.function([x], builder.call("matmul", x, rhs)), precision=precision
    )


def round_to_bfloat16(x):
    return np.float64(x.astype(ml_dtypes.bfloat16))


def check_against_bfloat16(actual, a, b, factor=1):
    """Compare the norms of the errors, as they are and relative to each column of `b`."""
    expected = np.float64(a) @ np.float64(b)
    errors = [x - expected for x in (actual, round_to_bfloat16(a) @ round_to_bfloat16(b))]
    for scales in (1, np.linalg.norm(np.float64(b), axis=-2, keepdims=True)):
        actual_error, bfloat16_error = (np.linalg.norm(error / scales) for error in errors)
        assert actual_error <= factor * bfloat16_error


def make_operands(kind, m, k, n, batch=()):
    random = np.random.default_rng(k)
    a = random.standard_normal((*batch, m, k), np.float32)
    b = random.standard_normal((*batch, k, n), np.float32) * 0.02
    outliers = random.choice(k, 4, replace=False)
    if kind == "large activations, small weights":
        a[..., outliers] *= 1000
        b[..., outliers, :] /= 100
    elif kind == "small activations, large weights":
        a[..., outliers] /= 100
        b[..., outliers, :] *= 1000
    elif kind == "large activation, zero weights":
        a[..., outliers[0]] *= 1e9
        b[..., outliers[0], :] = 0
    elif kind == "large activation":
        a[..., outliers[0]] *= 1000
    elif kind == "large output channel":
        b[..., 3] *= 1000
    elif kind == "mixed units":
        units = np.float32(10.0 ** random.integers(-9, 10, (*batch, k)))
        a, b = a * units[..., None, :], b / units[..., None]
    return a, b


KINDS = [
    "large activations, small weights",
    "small activations, large weights",
    "large activation, zero weights",
    "large activation",
    "large output channel",
    "mixed units",
]


@pytest.mark.parametrize("k", [320, 4096])
@pytest.mark.parametrize("kind", KINDS)
def test_constant_weights(kind, k):
    a, b = make_operands(kind, 64, k, 256)
    model = compile_matmul(b, "fast")
    assert "scaled_int16" in model.source("llvm") or not model.target.is_x86
    check_against_bfloat16(model(a), a, b)
    check_against_bfloat16(model(a[:1]), a[:1], b)


@pytest.mark.parametrize("precision", ["fast", "int8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_batched_weights_by_dtype(dtype, precision):
    """8-bit weights err about twice as much as bfloat16 does, and must not err more here."""
    a, b = make_operands(KINDS[0], 16, 1024, 72, (2,))
    b = b.astype(dtype)
    factor = 4 if precision == "int8" else 1
    check_against_bfloat16(compile_matmul(b, precision)(a), a, np.float32(b), factor)


def test_large_transposed_weights():
    """Their rescaled copy goes through a temporary file, which must keep its strides."""
    a, b = make_operands(KINDS[0], 16, 2048, 300)
    check_against_bfloat16(compile_matmul(np.asfortranarray(b), "fast")(a), a, b)


def test_non_finite_weights_affect_only_their_column():
    a, b = make_operands(KINDS[0], 8, 128, 64)
    b[5, 7], b[9, 11] = np.inf, np.nan
    np.testing.assert_array_equal(np.isfinite(compile_matmul(b, "fast")(a)), np.isfinite(a @ b))


def test_operands_that_are_both_inputs():
    kernel = tilery.parse("""
@T.prim_func
def matmul(A: T.Buffer(("m", "k")), B: T.Buffer(("k", "n")), C: T.Buffer(("m", "n"))):
    Tx.gemm(C, A, B)
""")
    model = tilery.compile(kernel, precision="fast")
    assert "scaled_int16" in model.source("llvm") or not model.target.is_x86
    for kind, k in [*((kind, 1000) for kind in KINDS), ("large activation", 70000)]:
        a, b = make_operands(kind, 40, k, 70)
        model(a, b, c := np.empty((40, 70), np.float32))
        check_against_bfloat16(c, a, b)


def evaluate_row_norms(matrix):
    """Return the norms that the stages of a run-time rhs compute."""
    k_axes, n_axes = (IterationDomain((Var("i"),), (const(size),)) for size in matrix.shape)
    buffer, no_axes = Buffer.create("rhs", matrix.shape, "float32"), IterationDomain()
    rhs, accumulator = buffer[k_axes.variables + n_axes.variables], Var("sum", buffer.dtype)
    op = Contraction(no_axes, no_axes, n_axes, k_axes, rhs, rhs, accumulator, accumulator, rhs)
    stages, (norms, _), _ = equilibrate_operands(op)
    arrays = {buffer: matrix}
    for stage in stages:
        arrays[stage.buffer] = evaluate_stage(stage, arrays)
    return arrays[norms][0]


@pytest.mark.parametrize("kind", KINDS)
def test_compile_time_and_run_time_row_norms_agree(kind):
    _, b = make_operands(kind, 1, 70, 50)
    b[5, 7], b[9, 11] = np.inf, np.nan
    np.testing.assert_allclose(compute_row_norms(b), evaluate_row_norms(b), rtol=1e-5)
