"""The `gemm` formats meet their error bounds, against NumPy in float64."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilery
from tilery.base import DType, Target
from tilery.graph import Builder, Constant, parameter
from tilery.ir import IRModule, Var, const, get_constant_int
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.gemm.add_pipe import AddPipeFormat
from tilery.targets.cpu.gemm.integers import (
    Int16Format,
    ScaledInt16AddPipeFormat,
    ScaledInt16Format,
)
from tilery.targets.cpu.gemm.panels import PanelFormat, SparseFormat
from tilery.targets.cpu.gemm.storage import BFloat16Storage, Float16Storage, Int8Storage, Storage
from tilery.tensor import Buffer, PrimFunc

#: The bits of a vector and the registers of AVX2, AVX-512 and NEON. Any of them runs anywhere.
MACHINES = [(256, 16), (512, 32), (128, 32)]
f32 = np.float32


@T.inline
def pack_and_multiply(format, a, b, c):
    """Multiply in `format`. If that is quantized, `b` holds the bytes of the packed panels."""
    (m, k), n = a.shape, c.shape[1]
    lhs = T.alloc_buffer((m, k), a.dtype, layout=format.lhs_layout(k))
    T.invoke("pack_lhs", lhs[:, :], a[:, :])
    if format.weight_format:
        rhs = T.decl_buffer((k, n), a.dtype, data=b.data, layout=format.rhs_layout(k))
    else:
        rhs = T.alloc_buffer((k, n), a.dtype, layout=format.rhs_layout(k))
        T.invoke("pack_rhs", rhs[:, 0 : b.shape[1]], b[:, :])
    T.invoke("multiply", c[:, :], lhs[:, :], rhs[:, :])


def get_gemm(format_type, machine=MACHINES[0], storage=Storage):
    """Return a function that computes `a @ b` in one format, whatever this machine would choose."""
    return compile_gemm(format_type, machine, storage)


@functools.cache
def compile_gemm(format_type, machine, storage):
    (mr, vector_count), lanes = format_type.register_tiles[machine], machine[0] // 32
    format = format_type(Target.create("cpu"), mr, vector_count * lanes, lanes, 192, storage)
    dtype, result_dtype = (
        ("int16", "int32") if format_type is Int16Format else ("float32", "float32")
    )
    m, k, n, padded_n, b_rows, *strides = (Var(f"size{index}") for index in range(7))
    a, c = Buffer.create("a", (m, k), dtype), Buffer.create("c", (m, padded_n), result_dtype)
    callees = {
        "pack_lhs": format.pack_lhs(a.dtype, 0),
        "multiply": format.emit_microkernel(c.dtype, a.dtype, a.dtype),
    }
    if format.weight_format:
        b = Buffer.create("b", (b_rows, n), "uint8")
    else:
        b = Buffer.create("b", (k, n), dtype, strides=strides)
        callees["pack_rhs"] = format.pack_rhs(a.dtype, a.dtype)
    attrs = {"private": True, "trusted": True, "preserve_sum_order": True}
    callees = {name: f.replace(attrs=attrs) for name, f in callees.items()}
    main = PrimFunc((a, b, c), pack_and_multiply(format, a, b, c), {"trusted": True})
    kernel = tilery.compile(IRModule(callees | {"main": main}))

    def run_gemm(a, b):
        (k, n), rhs = b.shape, b.astype(dtype, order="K")
        c = np.full((len(a), n + -n % format.nr), 77, result_dtype)
        if format.weight_format:
            quantize = format.create_quantizer(DType(dtype))
            weight = quantize(np.pad(rhs, [(0, 0), (0, -n % format.nr)]))
            panel_bytes = get_constant_int(format.rhs_layout(const(k)).record)
            rhs = np.zeros((c.shape[1] // format.nr, panel_bytes), np.uint8)
            format.pack_quantized_rhs(rhs, weight)
        kernel(np.ascontiguousarray(a, dtype), rhs, c)
        return c[:, :n]

    return run_gemm


def check_error_bound(actual, a, b):
    a, b = np.float64(f32(a)), np.float64(f32(b))
    with np.errstate(all="ignore"):
        terms = a[:, :, None] * b
        expected, magnitudes = terms.sum(axis=1), np.abs(terms).sum(axis=1)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    is_checked = finite & (magnitudes < 3e38)
    bound = max(1e-5, len(b) * 2.0**-24) * magnitudes[is_checked] + len(b) * 2.0**-149
    assert (np.abs(actual[is_checked] - expected[is_checked]) <= bound).all()


def generate_operands(seed):
    random = np.random.default_rng(seed)
    shapes = zip(range(1, 28), random.integers(1, 90, 27), random.integers(1, 70, 27))
    for m, k, n in [*shapes, (1, 900, 100), (7, 1100, 40), (31, 0, 5), (0, 4, 4)]:
        a, b = random.standard_normal((m, k), f32), random.standard_normal((k, n), f32)
        yield a, np.asfortranarray(b) if m % 2 else b


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("format_type", [PanelFormat, AddPipeFormat])
def test_float32_on_sizes_with_tails(format_type, machine):
    for a, b in generate_operands(0):
        check_error_bound(get_gemm(format_type, machine)(a, b), a, b)


@pytest.mark.parametrize(
    ("format_type", "storage"), [(PanelFormat, Float16Storage), (AddPipeFormat, BFloat16Storage)]
)
def test_narrow_storage_is_lossless(format_type, storage):
    for a, b in generate_operands(1):
        b = f32(b.astype(DType(storage.name).numpy))
        check_error_bound(get_gemm(format_type, storage=storage)(a, b), a, b)


def generate_ill_conditioned_operands(random, m, k, n):
    """Yield operands on which the Winograd inner product alone would exceed the error bound."""

    def sample_normal(*shape):
        return random.standard_normal(shape)

    def set_random_element(x, value):
        x[tuple(random.integers(x.shape))] = value
        return x

    units = 10.0 ** random.integers(-6, 7, k)
    ignored = sample_normal(k, n) * (np.arange(k)[:, None] + np.arange(n) % 2 > 0)
    yield sample_normal(m, k), np.eye(k, n)
    yield sample_normal(m, k), sample_normal(k, n) * (random.random((k, n)) < 0.05)
    yield (
        sample_normal(m, k) * (np.arange(k) < k // 2),
        sample_normal(k, n) * (np.arange(k) >= k // 2)[:, None],
    )
    yield (
        sample_normal(m, k),
        sample_normal(k, n) * (np.arange(k)[:, None] * 4 // k == np.arange(n) * 4 // n),
    )
    yield np.eye(m, k) * (np.arange(m) % 3 > 0)[:, None], sample_normal(k, n)
    yield sample_normal(m, k) * units, sample_normal(k, n) / units[:, None]
    yield np.column_stack([np.full(m, 1e12), sample_normal(m, k - 1)]), ignored
    yield np.full((m, k), 0.7), np.full((k, n), 1.3)
    early = np.arange(k) < k // 12
    for small in (0.002, 0.01, 0.03):  # Equal terms, which all round the same way.
        rows = np.where(early, 1, small) * random.uniform(1, 2, (m, 1))
        yield rows, np.where(early, small, 1)[:, None] * random.uniform(1, 2, n)
    for lhs_exponent, rhs_exponent in [
        (30, -30),
        (-30, 30),
        (30, 0),
        (0, -30),
        (-15, -15),
        (18, 18),
        (-6, 32),
    ]:
        yield sample_normal(m, k) * 10.0**lhs_exponent, sample_normal(k, n) * 10.0**rhs_exponent
    for value in (np.inf, -np.inf, np.nan, 3e38):
        yield set_random_element(sample_normal(m, k), value), sample_normal(k, n) / 9
        yield (
            sample_normal(m, k) * (np.arange(m) > 0)[:, None] / 9,
            set_random_element(sample_normal(k, n), value),
        )


@pytest.mark.parametrize("machine", MACHINES[:2])
@pytest.mark.parametrize("shape", [(1, 200, 40), (23, 96, 48), (12, 1000, 33)])
def test_winograd_gemm_falls_back_to_fma_on_ill_conditioned_inputs(machine, shape):
    for a, b in generate_ill_conditioned_operands(np.random.default_rng(2), *shape):
        check_error_bound(get_gemm(AddPipeFormat, machine)(a, b), a, b)


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(
    st.integers(0, 2**32), st.sampled_from([16, 96, 160, 384, 1000]), st.sampled_from(MACHINES[:2])
)
def test_error_bound_holds_near_the_density_threshold(seed, k, machine):
    """Rows are large where columns are small, and signs or values may all be equal."""
    random = np.random.default_rng(seed)

    def sample_values(*shape):
        x = random.standard_normal(shape) ** random.choice([1, 1, 2, 3])
        distributions = [
            x,
            x,
            np.abs(x),
            random.random(shape),
            np.sign(x),
            1 + x * 1e-3,
            np.ones(shape),
        ]
        return [*distributions, np.round(x * 4)][random.integers(8)]

    marked = random.random(k) < random.random() ** 2
    if random.random() < 0.5:
        marked = np.sort(marked)[:: random.choice([1, -1])]
    a = (
        sample_values(10, k)
        * np.where(marked, 1, 10 ** -random.uniform(0, random.choice([2, 7])))
        * random.uniform(1, 2, (10, 1))
    )
    b = (
        sample_values(k, 32)
        * np.where(marked, 10 ** -random.uniform(0, random.choice([2, 7])), 1)[:, None]
        * random.uniform(1, 2, 32)
    )
    check_error_bound(get_gemm(AddPipeFormat, machine)(a, b), a, b)


def make_drifting_operands(random, k):
    """Return rows that are large and then nearly zero, and columns with a periodic pattern."""
    steps, period = np.arange(k), random.choice([1, 2, 3, 5, 6, 8, 12, 16, 32])
    patterns = [
        (random.uniform(0.5, 2, period) * random.choice([-1, 1], period))[steps % period],
        np.sin(steps * random.uniform(0, 3)),
        random.choice([-1, 1], k) * random.uniform(0.5, 1.5, k),
        random.standard_normal(k),
    ]
    column, length = patterns[random.integers(4)], random.uniform(0.04, 0.7) * k
    signs = [np.sign(column), 1]
    bursts = random.normal(1, 0.1, (45, k)) * signs[random.integers(2)]
    floors = 10 ** random.uniform(-8, -2, (45, 1)) * signs[random.integers(2)]
    a = np.where(steps < np.linspace(length, 0.6 * length, 45)[:, None], bursts, floors)
    column = column * np.where(steps < length, random.choice([1, 0.3, 0.05]), 1)
    return a, np.outer(column, random.uniform(1, 2, 32))


@pytest.mark.parametrize("machine", MACHINES[:2])
@pytest.mark.parametrize("k", [96, 160, 384, 768])
def test_add_pipe_meets_the_error_bound_when_roundings_do_not_cancel(k, machine):
    random = np.random.default_rng(k)
    for _ in range(300):
        a, b = (np.float64(f32(x)) for x in make_drifting_operands(random, k))
        bound = max(1e-5, k * 2.0**-24) * (np.abs(a) @ np.abs(b))
        assert (np.abs(get_gemm(AddPipeFormat, machine)(a, b) - a @ b) <= bound).all()


@pytest.mark.parametrize("machine", MACHINES[:2], ids=str)
@pytest.mark.parametrize("k", [160, 384, 1536])
def test_add_pipe_meets_the_error_bound_for_rows_with_outliers(k, machine):
    """The outliers meet the smallest weights, and may have one sign or be adjacent."""
    random, run = np.random.default_rng(k), get_gemm(AddPipeFormat, machine)
    for _ in range(300):
        a, b = make_drifting_operands(random, k)
        if random.random() < 0.7:
            a, b = random.standard_normal(a.shape), random.standard_normal(b.shape)
        outliers = np.flatnonzero(random.random(k) < 10 ** random.uniform(-2.5, -0.7))
        outliers = outliers if random.random() < 0.5 else np.arange(len(outliers))
        a, b = np.array(a, np.float64), np.array(b, np.float64)
        a[:, outliers] *= 10 ** random.uniform(0.5, 2)
        a[:, outliers] = abs(a[:, outliers]) if random.random() < 0.5 else a[:, outliers]
        b[outliers] *= 10 ** -random.uniform(0, 7)
        a, b = np.float64(f32(a)), np.float64(f32(b))
        bound = max(1e-5, k * 2.0**-24) * (np.abs(a) @ np.abs(b))
        assert (np.abs(run(a, b) - a @ b) <= bound).all()


@pytest.mark.parametrize(
    ("machine", "storage"), [(MACHINES[0], Int8Storage), (MACHINES[2], Storage)]
)
def test_integers_are_exact(machine, storage):
    for a, b in generate_operands(3):
        a, b = np.int64(a * 99), np.clip(np.int64(b * 99), -128, 127)
        np.testing.assert_array_equal(get_gemm(Int16Format, machine, storage)(a, b), a @ b)


def get_relative_error(actual, a, b):
    expected = np.float64(a) @ np.float64(b)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("format_type", "machine"),
    [(ScaledInt16Format, MACHINES[0]), *((ScaledInt16AddPipeFormat, m) for m in MACHINES[:2])],
)
def test_scaled_int16_is_more_accurate_than_bfloat16(format_type, machine):
    run, random = get_gemm(format_type, machine), np.random.default_rng(4)
    regular = [(a, b) for a, b in generate_operands(4) if a.size and len(a) * b.shape[1] > 20]
    x, y = random.standard_normal((9, 3000), f32), random.standard_normal((3000, 20), f32)
    for a, b in [*regular, (x * 1e30, y * 1e-30), (x * 1e-25, y), (abs(x) + 9.3, abs(y) + 9.3)]:
        rounded = [np.float64(x.astype(ml_dtypes.bfloat16)) for x in (a, b)]
        limit = max(get_relative_error(rounded[0] @ rounded[1], a, b), 2e-4)
        assert get_relative_error(run(a, b), a, b) < limit
    for value in (np.inf, np.nan):
        x[2, 5] = y[7, 3] = value
        np.testing.assert_array_equal(np.isfinite(run(x, y)), np.isfinite(x @ y))


def test_int8_weights_have_only_their_rounding_error():
    for a, b in generate_operands(5):
        if a.size and len(a) * b.shape[1] > 20:
            assert (
                get_relative_error(get_gemm(ScaledInt16Format, storage=Int8Storage)(a, b), a, b)
                < 0.008
            )


@pytest.mark.parametrize("variant", ["panels", "add_pipe"])
def test_forced_variant_accepts_unpacked_operands(variant):
    @T.prim_func
    def kernel(A: T.Buffer(("m", "k")), B: T.Buffer(("n", "k")), C: T.Buffer(("m", "n"))):
        Tx.gemm(C, A, B, transpose_B=True, dispatch=variant)

    compiled, random = tilery.compile(kernel), np.random.default_rng(6)
    assert f"gemm_{variant}" in compiled.source("llvm")
    for m, k, n in [(1, 5, 3), (100, 37, 130), (800, 20, 70)]:
        a, b = random.standard_normal((m, k), f32), random.standard_normal((n, k), f32)
        compiled(a, b, c := np.empty((m, n), f32))
        check_error_bound(c, a, b.T)


@pytest.mark.parametrize(
    ("format_type", "machine", "storage"),
    [
        (SparseFormat, MACHINES[2], Storage),
        (AddPipeFormat, MACHINES[0], Storage),
        (AddPipeFormat, MACHINES[1], Storage),
        (AddPipeFormat, MACHINES[0], BFloat16Storage),
    ],
)
def test_sparse_activations_meet_the_error_bound(format_type, machine, storage):
    run, random = get_gemm(format_type, machine, storage), np.random.default_rng(7)
    for m, k, n, density in [(2, 64, 128, 0), (13, 200, 300, 0.3), (30, 77, 130, 0.1)]:
        a = random.standard_normal((m, k)) * (random.random((m, k)) < density) + 0.0
        b = f32(random.standard_normal((k, n)).astype(ml_dtypes.bfloat16))
        check_error_bound(run(a, b), a, b)
        a[1, :70] = 1
        check_error_bound(run(a, b), a, b)
        for value in (np.nan, np.inf, 1e37):
            x, y = a.copy(), b.copy()
            x[0, 9] = y[5, 70] = f32(ml_dtypes.bfloat16(value))
            check_error_bound(run(x, b), x, b)
            check_error_bound(run(a, y), a, y)


def test_sparse_activations_in_scaled_int16():
    random = np.random.default_rng(8)
    a, b = np.maximum(random.standard_normal((11, 300)) - 1, 0), random.standard_normal((300, 140))
    assert get_relative_error(get_gemm(ScaledInt16AddPipeFormat)(a, b), a, b) < 2e-3
    assert get_relative_error(get_gemm(ScaledInt16Format, storage=Int8Storage)(a, b), a, b) < 8e-3


@pytest.mark.parametrize(
    ("dtype", "precision", "bytes_per_weight", "limit"),
    [("float16", "float32", 2, 1e-6), ("float32", "fast", 4, 2e-3), ("float32", "int8", 1.1, 8e-3)],
)
def test_model_stores_weights_in_a_narrow_format(dtype, precision, bytes_per_weight, limit):
    random = np.random.default_rng(9)
    weights = f32(random.standard_normal((512, 320)).astype(dtype))
    x, builder = parameter("x", (Var("rows"), 512), "float32"), Builder()
    function = builder.function([x], builder.call("matmul", x, Constant(weights)))
    model = tilery.compile(function, precision=precision)
    assert model.weight_bytes < 1.05 * bytes_per_weight * weights.size
    for rows in (1, 2, 100):
        a = random.standard_normal((rows, 512), f32)
        assert get_relative_error(model(a), a, weights) < limit
