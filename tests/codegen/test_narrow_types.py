"""Integers below 8 bits and floats below 16, against ml_dtypes."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tilery
from tilery.base import DType
from tilery.base.narrow_floats import NARROW_FLOATS
from tilery.graph import Builder, Constant, TupleValue, parameter
from tilery.ir import IRModule, Var

FLOATS, INTEGERS = list(NARROW_FLOATS), ["int4", "uint4", "int2", "uint2"]
BYTES = np.arange(256, dtype=np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


@pytest.fixture(params=["interpreter", "cpu", "simulator"])
def build(request):
    """Return a function from a program to a callable."""
    if request.param == "cpu":
        return tilery.compile
    target = "cuda:sm_90a" if request.param == "simulator" else None
    return lambda program: tilery.interpret(program, target)


def list_values(dtype):
    return BYTES[: 1 << DType(dtype).value_bits].view(getattr(ml_dtypes, dtype))


def build_module(emit_results, *dtypes):
    params = [parameter(f"x{i}", (Var(f"n{i}"),), dtype) for i, dtype in enumerate(dtypes)]
    builder = Builder()
    results = TupleValue(tuple(emit_results(builder.call, *params)))
    return IRModule({"main": builder.function(params, results)})


def build_casts(source, targets):
    return build_module(lambda call, x: [call("astype", x, dtype=t) for t in targets], source)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8), str(actual.dtype))


def assert_same_values(actual, expected):
    """Compare all but the bits of NaNs."""
    assert actual.dtype == expected.dtype
    actual, expected = np.float64(actual), np.float64(expected)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_limits(dtype):
    values = np.float64(list_values(dtype))
    assert DType(dtype).limits == (np.nanmin(values), np.nanmax(values))
    assert DType(values.astype(dtype).dtype) is DType(dtype)


def test_every_byte_is_decoded(build):
    dtypes, targets = FLOATS + INTEGERS, ("float32", "float64", "bool")

    def emit_results(call, *params):
        return [call("astype", x, dtype=target) for x in params for target in targets]

    inputs = [BYTES.view(DType(dtype).numpy) for dtype in dtypes]
    expected = [np.float32(x).astype(target) for x in inputs for target in targets]
    for pair in zip(build(build_module(emit_results, *dtypes))(*inputs), expected, strict=True):
        assert_same_values(*pair)


def list_rounding_boundaries(dtype):
    """Return every float of `dtype` whose low bits are 0, which includes all ties, ± 1 ULP."""
    shift = 8 * np.dtype(dtype).itemsize - (18 if dtype == "float64" else 16)
    codes = np.arange(
        1 << 8 * np.dtype(dtype).itemsize - shift, dtype=f"u{np.dtype(dtype).itemsize}"
    )
    codes <<= shift
    return np.concatenate([codes - 1, codes, codes + 1]).view(dtype)


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_casts_round_to_nearest_even(build, source):
    x = list_rounding_boundaries(source)
    for actual, dtype in zip(build(build_casts(source, FLOATS))(x), FLOATS, strict=True):
        assert_same_bits(actual, x.astype(DType(dtype).numpy))


@pytest.mark.slow
def test_every_float32_in_range_is_rounded():
    """Cover 2⁻¹⁹ to 2¹⁷. Other floats underflow or overflow all signed types."""
    model = tilery.compile(build_casts("float32", FLOATS))
    for exponent in range(127 - 19, 127 + 17):
        x = np.arange(exponent << 23, exponent + 1 << 23, dtype=np.uint32).view(np.float32)
        for actual in model(x):
            assert_same_bits(actual, x.astype(actual.dtype))


@pytest.mark.parametrize("source", ["float16", "bfloat16", "int16", "float8_e5m2", "int4"])
def test_casts_from_every_value(source):
    x = np.arange(1 << 16, dtype=np.uint16).view(DType(source).numpy)
    module, exact = build_casts(source, FLOATS + INTEGERS), np.float64(x)
    for run in (tilery.compile(module), tilery.interpret(module)):
        for actual in run(x):
            dtype = DType(actual.dtype)
            if dtype.is_float:
                # A type without NaN turns it into a zero whose sign depends on the NaN's.
                defined = ~np.isnan(exact) | dtype.startswith("float8")
                assert_same_values(actual[defined], exact.astype(actual.dtype)[defined])
            elif DType(source).is_float:
                saturated = np.nan_to_num(exact).clip(*dtype.limits)
                assert_same_bits(actual, saturated.astype(np.int8).astype(actual.dtype))
            else:
                assert_same_values(actual, exact.astype(np.int64).astype(actual.dtype))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "int4"])
def test_arithmetic_is_rounded_once(build, dtype):
    values, ops = list_values(dtype), ("add", "multiply", "maximum", "less")
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    module = build_module(lambda call, *params: [call(op, *params) for op in ops], dtype, dtype)
    wide = np.float32 if DType(dtype).is_float else np.int8
    for actual, op in zip(build(module)(x, y), ops, strict=True):
        expected = getattr(np, op)(wide(x), wide(y)).astype(bool if op == "less" else x.dtype)
        np.testing.assert_array_equal(np.float64(actual), np.float64(expected))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e8m0fnu", "uint4"])
def test_reductions_and_matmul(build, dtype):
    matrix = np.random.default_rng(0).uniform(1, 8, (64, 16)).astype(DType(dtype).numpy)
    wide = "float32" if DType(dtype).is_float else "int32"

    def emit_results(call, x):
        y = call("matmul", call("reshape", x, shape=(-1, 64)), Constant(matrix), out_dtype=wide)
        return call("max", x), call("min", x), call("argmax", x), call("sort", x), y

    x, exact = matrix.ravel(), np.float64(matrix)
    expected = exact.max(), exact.min(), exact.argmax(), np.sort(exact, None)
    expected += (exact.reshape(-1, 64) @ exact,)
    for actual, reference in zip(build(build_module(emit_results, dtype))(x), expected):
        np.testing.assert_allclose(np.float64(actual), reference, 1e-6)


KERNEL = """
@T.prim_func
def main(A: T.Buffer((40,), "{0}"), scale: T.{0}, B: T.Buffer((40,), "{0}")):
    for i in range(40):
        B[i] = T.max(A[i] * scale, T.{0}(1))
"""


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_kernel_round_trips_and_runs(dtype):
    kernel = tilery.parse(KERNEL.format(dtype))
    tilery.assert_structural_equal(tilery.parse(kernel.script()), kernel)
    a = np.resize(list_values(dtype)[::-3], 40)
    for run in (tilery.compile(kernel), tilery.interpret(kernel)):
        run(a, 1, b := np.zeros_like(a))
        assert_same_values(b, np.maximum(np.float32(a), 1).astype(a.dtype))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_constants_round_trip(dtype, tmp_path):
    values = list_values(dtype)
    arrays = [values, np.resize(values, (40, 40)), *(values[i : i + 4] for i in range(0, 256, 4))]
    module = build_module(lambda _: map(Constant, arrays))
    tilery.script.save(module, tmp_path / "module.zip")
    tilery.assert_structural_equal(tilery.script.load(tmp_path / "module.zip"), module)
    tilery.assert_structural_equal(tilery.parse(module.script(show_meta=True)), module)


def test_ptx_has_no_undefined_function():
    dtypes = FLOATS + INTEGERS

    def emit_results(call, x):
        return [call("square", call("astype", x, dtype=dtype)) for dtype in dtypes]

    ptx = tilery.compile(build_module(emit_results, "float32"), "cuda:sm_80").source("ptx")
    assert ".entry" in ptx and ".extern .func" not in ptx


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fn", "int4"])
def test_arguments_are_checked(dtype):
    model, x = tilery.compile(build_casts(dtype, ["float32"])), list_values(dtype)
    assert_same_values(model(x[::-2]), np.float32(x[::-2]))
    assert_same_values(model([1, -2]), np.float32([1, -2]))
    for other in ("int8", "uint4", "float4_e2m1fn", "float8_e4m3fnuz"):
        with pytest.raises(tilery.TileryError, match=f"expected {dtype}, got {other}"):
            model(x.view(DType(other).numpy))


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    model = tilery.compile(build_casts("float8_e4m3fn", ["float8_e5m2", "float32"]))
    x = torch.arange(-20, 20).to(torch.float8_e4m3fn)
    for view in (x, x, x[::2]):
        narrow, wide = model(view)
        assert narrow.dtype is torch.float8_e5m2 and torch.equal(wide, view.float())
        assert torch.equal(narrow.float(), wide.to(torch.float8_e5m2).float())
    sub_byte = tilery.compile(build_casts("float32", ["float4_e2m1fn"]))(torch.ones(3))
    assert_same_bits(sub_byte, np.ones(3, ml_dtypes.float4_e2m1fn))
    with pytest.raises(tilery.TileryError, match=r"a NumPy array of ml_dtypes\.int4"):
        tilery.compile(build_casts("int4", ["float32"]))(torch.ones(3, dtype=torch.int8))


@pytest.mark.parametrize("name", [name for name in FLOATS if name.startswith("float8")])
def test_casts_of_pytorch_programs(name):
    torch = pytest.importorskip("torch")

    class RoundTrip(torch.nn.Module):
        def forward(self, x):
            narrow = x.to(getattr(torch, name))
            return narrow, narrow.float() * self.weight.float()

    module, x = RoundTrip(), torch.from_numpy(list_rounding_boundaries("float32"))
    module.register_buffer("weight", torch.tensor([2.0]).to(getattr(torch, name)))
    for actual, expected in zip(tilery.compile(torch.export.export(module, (x,)))(x), module(x)):
        assert actual.dtype is expected.dtype
        np.testing.assert_array_equal(actual.float(), expected.float())


def test_narrow_intermediates_do_not_import_ml_dtypes(tmp_path):
    def emit_results(call, x):
        return [call("astype", call("astype", x, dtype="float8_e4m3fn"), dtype="float32")]

    tilery.compile(build_module(emit_results, "float32")).export(tmp_path / "model.so")
    code = (
        "import sys, tilery; assert tilery.load(sys.argv[1])([17.0]) == 16; "
        "assert 'ml_dtypes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.so"], check=True)


@pytest.mark.parametrize("dtype", ["float8_e5m2", "int4"])
def test_command_line_reads_what_it_writes(dtype, tmp_path):
    values, source, array_path = list_values(dtype), tmp_path / "model.py", tmp_path / "x.npy"
    source.write_text(build_module(lambda call, x: [call("flip", x, axis=0)], dtype).script())
    np.save(array_path, values.view("V1"))
    command = [sys.executable, "-m", "tilery", "run", source, array_path, "--output", array_path]
    subprocess.run(command, check=True, capture_output=True)
    assert_same_bits(np.load(array_path).view(values.dtype), values[::-1])
