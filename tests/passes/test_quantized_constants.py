"""Quantized constants in graph passes, scripts, the interpreter and both backends."""

import pickle

import numpy as np
import pytest

import tilery
from tilery.graph import Builder, Constant, TupleValue, constant, parameter
from tilery.ir import IRModule, Var, compute_fingerprint, find
from tilery.passes.simplify import simplify_module
from tilery.script import load, save
from tilery.tensor.quantized import QuantizedWeight

X = np.random.default_rng(9).standard_normal((3, 64), np.float32)


def make_weight(column_count=48, seed=0, bits=4, row_count=64):
    random, groups = np.random.default_rng(seed), (-(-row_count // 32), column_count)
    data = random.integers(0, 2**bits, (column_count, row_count), np.uint8).T
    zero_points = random.integers(0, 2**bits, groups, np.uint8)
    scales, offsets = (random.uniform(-0.1, 0.1, groups).astype(np.float16) for _ in range(2))
    return QuantizedWeight(data, scales, zero_points, 32, bits, offsets=offsets)


def to_float64(weight):
    zero_points, scales, offsets = (
        np.repeat(np.float64(x), 32, 0)[: len(weight)]
        for x in (weight.zero_points, weight.scales, weight.offsets)
    )
    return (weight.data - zero_points) * scales + offsets


def build_module(emit_body, shape=None):
    x, builder = parameter("x", shape or (Var("m"), 64), "float32"), Builder()
    return IRModule({"main": builder.function([x], emit_body(builder.call, x))})


def build_matmul(weight, shape=None):
    return build_module(lambda call, x: call("matmul", x, Constant(weight)), shape)


def list_matrices(module):
    """Return the bits and the column count of each constant matrix after the graph passes."""
    matrices = [c.data for c in find(simplify_module(module), Constant) if c.data.ndim == 2]
    return sorted((getattr(matrix, "bits", 32), matrix.shape[1]) for matrix in matrices)


def check_module(module, expected, x=X):
    for run in (tilery.interpret(module), tilery.compile(module)):
        np.testing.assert_allclose(run(x), expected, rtol=1e-5, atol=2e-5)


@pytest.fixture
def forbid_dequantize(monkeypatch):
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("dequantized"))
    return monkeypatch


def test_only_siblings_of_one_encoding_are_merged(forbid_dequantize):
    weights = [make_weight(48, 0), make_weight(16, 1), make_weight(8, 2, bits=6)]
    dense = np.random.default_rng(3).standard_normal((64, 5), np.float32)

    def emit_body(call, x):
        results = [call("matmul", x, Constant(weight)) for weight in (*weights, dense)]
        return call("concat", TupleValue(tuple(results)), axis=1)

    module = build_module(emit_body)
    assert list_matrices(module) == [(4, 64), (6, 8), (32, 5)]
    forbid_dequantize.undo()
    check_module(module, X @ np.hstack([*map(to_float64, weights), dense]))


@pytest.mark.parametrize("consumer", ["multiply", "strided_slice"])
def test_consumer_is_not_folded_into_a_quantized_weight(consumer, forbid_dequantize):
    weight, factors = make_weight(), np.linspace(1, 2, 48, dtype=np.float32)

    def emit_body(call, x):
        y = call("matmul", x, Constant(weight))
        if consumer == "multiply":
            return call("multiply", y, constant(factors))
        return call("strided_slice", y, axes=[1], begin=[2], end=[5])

    module, y = build_module(emit_body), X @ to_float64(weight)
    assert list_matrices(module) == [(4, 48)]
    forbid_dequantize.undo()
    check_module(module, y * factors if consumer == "multiply" else y[:, 2:5])


def test_other_uses_get_the_dequantized_matrix():
    weight, square = make_weight(64, row_count=3), make_weight(64)

    def emit_body(call, x):
        shared = Constant(square)
        y = call("linear", call("multiply", x, Constant(weight)), shared)
        folded = call("sum", shared, axis=0)
        return call("add", call("add", y, call("matmul", x, shared)), folded)

    matrix = to_float64(square)
    expected = (X * to_float64(weight)) @ matrix.T + X @ matrix + matrix.sum(0)
    check_module(build_module(emit_body, X.shape), expected)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 64, 48), (3, 64, 1), (3, 1, 48), (1, 1, 1)])
def test_matmul_with_a_size_of_one(m, k, n):
    weight, x = make_weight(n, row_count=k), X[:m, :k]
    check_module(build_matmul(weight, x.shape), x @ to_float64(weight), x)


@pytest.mark.parametrize("shape", [(64, 48), (2, 2)])
def test_script_archive_and_pickle_round_trip(shape, tmp_path, forbid_dequantize):
    module = build_matmul(make_weight(shape[1], row_count=shape[0]), (3, shape[0]))
    save(module, tmp_path / "module.zip")
    parsed = tilery.parse(module.script(show_meta=True))
    for copy in (parsed, load(tmp_path / "module.zip"), pickle.loads(pickle.dumps(module))):
        tilery.assert_structural_equal(copy, module)


def make_superblock_weight(column_count=5):
    weight = make_weight(column_count, row_count=300)
    factors = np.linspace(-1, 2, 2 * column_count, dtype=np.float16).reshape(2, -1)
    codebook = tuple(range(-120, 120, 15))
    return weight.replace(scale_factors=factors, offset_factors=factors[::-1], codebook=codebook)


def test_script_keeps_factors_and_codebook():
    weight = make_superblock_weight()
    text = build_matmul(weight.pack_data(), (3, 300)).script(show_meta=True)
    tilery.assert_structural_equal(tilery.parse(text), build_matmul(weight, (3, 300)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("bits", range(2, 9))
def test_packed_data_keeps_its_values(bits, dtype):
    weight = make_weight(7, bits=bits, row_count=70)
    data = (np.int16(weight.data) - (dtype == "int8") * 2 ** (bits - 1)).astype(dtype)
    packed = weight.replace(data=data).pack_data()
    assert sum(chunk.nbytes for chunk in packed.data.chunks) == 7 * 96 * bits // 8
    merged = QuantizedWeight.concatenate_columns([packed, packed]).pad_columns(2)
    expected = np.pad(np.tile(data, 2), [(0, 0), (0, 2)])
    np.testing.assert_array_equal(np.asarray(merged.data), expected, strict=True)


def test_data_outside_of_its_bits_is_not_packed():
    weight = make_weight(bits=5).replace(bits=4)
    assert weight.pack_data() is weight


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale_factors": np.ones((1, 5))}, r"scale_factors has the shape .* expected \(2, 5\)"),
        ({"offsets": None}, "offset_factors requires offsets"),
        ({"group_size": 30}, "group_size=30 must divide 256"),
        ({"codebook": (1, 2)}, "codebook requires unsigned data and 16 values"),
        ({"codebook": (200,) * 16}, "must hold integers from -128 to 127"),
        ({"data": np.full((300, 5), 16, np.uint8)}, "data has the index 16"),
    ],
)
def test_invalid_factors_and_codebooks_are_rejected(changes, message):
    with pytest.raises(tilery.TileryError, match=message):
        make_superblock_weight().replace(**changes)


def test_script_rejects_an_operand_that_is_not_a_constant():
    text = build_matmul(make_weight(2, row_count=2), (3, 2)).script()
    with pytest.raises(tilery.TileryError, match="channel_scales must be a constant"):
        tilery.parse(text.replace("bits=4", "bits=4, channel_scales=x"))


def test_fingerprint_covers_every_field(forbid_dequantize):
    weight = make_weight()
    weights = [weight, weight.replace(bits=5), weight.replace(offsets=None)]
    weights += [weight.replace(**{name: array[::-1]}) for name, array in weight.arrays.items()]
    fingerprints = {compute_fingerprint(build_matmul(x)) for x in [*weights, make_weight()]}
    assert len(fingerprints) == len(weights)


def test_cuda_computes_with_the_dequantized_values():
    weight = make_weight()
    result = tilery.interpret(build_matmul(weight, X.shape), target="cuda:sm_90a")(X)
    np.testing.assert_allclose(result, X @ to_float64(weight), rtol=1e-5, atol=2e-5)


def test_user_kernel_gets_the_dequantized_matrix():
    module = tilery.parse("""
@I.ir_module
class Module:
    @T.prim_func
    def add(A: T.Buffer((2, 2)), B: T.Buffer((2, 2)), C: T.Buffer((2, 2))):
        for i, j in T.grid(2, 2):
            C[i, j] = A[i, j] + B[j, i]

    @R.function
    def main(x: R.Tensor((2, 2), "float32")):
        weight = R.quantized_const(
            R.const([[1, 2], [3, 4]], "int8"), R.const([[0.5, 2.0]]), group_size=2, bits=4
        )
        return R.call_tir(Module.add, (x, weight), R.Tensor((2, 2), "float32"))
""")
    check_module(module, X[:2, :2] + [[0.5, 1.5], [4, 8]], X[:2, :2])
