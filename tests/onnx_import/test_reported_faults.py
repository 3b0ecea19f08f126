"""Small ONNX models that compilers and runtimes have been reported to get wrong.

``CASES[name]()`` returns ``(model, feeds, expected)``. ``expected`` follows the order of the
graph outputs and comes from plain NumPy, never from an ONNX runtime.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

Arrays = dict[str, np.ndarray]
Case = tuple[onnx.ModelProto, Arrays, list[np.ndarray]]

CASES: dict[str, Callable[[], Case]] = {}

#: (rtol, atol) for floating-point outputs. Cases not listed here must match exactly.
TOLERANCES: dict[str, tuple[float, float]] = {}

OPSET = 21

#: Two primes, so that any vector or tile width leaves a tail on both axes.
PRIME_SHAPE = (67, 131)

NAN, INF = math.nan, math.inf
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def assert_matches(name: str, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    """Check dtype, shape and values. NaN and infinities must agree; the sign of zero need not."""
    rtol, atol = TOLERANCES.get(name, (0.0, 0.0))
    assert len(actual) == len(expected), f"{name}: {len(actual)} outputs, expected {len(expected)}"
    for position, (result, reference) in enumerate(zip(actual, expected)):
        where = f"{name}, output {position}"
        assert result.dtype == reference.dtype, (
            f"{where}: dtype {result.dtype}, expected {reference.dtype}"
        )
        assert result.shape == reference.shape, (
            f"{where}: shape {result.shape}, expected {reference.shape}"
        )
        if reference.dtype.kind == "f":
            np.testing.assert_allclose(result, reference, rtol=rtol, atol=atol, err_msg=where)
        else:
            np.testing.assert_array_equal(result, reference, err_msg=where)


# --- Building blocks -------------------------------------------------------------------------


def _register_case(rtol: float = 0.0, atol: float = 0.0):
    def register(make: Callable[[], Case]) -> Callable[[], Case]:
        name = make.__name__.removeprefix("make_")
        CASES[name] = make
        if rtol or atol:
            TOLERANCES[name] = (rtol, atol)
        return make

    return register


def _f32(values) -> np.ndarray:
    return np.array(values, dtype=np.float32)


def _i64(values) -> np.ndarray:
    return np.array(values, dtype=np.int64)


def _make_ramp(*shape: int) -> np.ndarray:
    """Return 1, 2, 3, ...: all distinct and non-zero, so that a misplaced read shows."""
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def _make_noise(seed: int, *shape: int) -> np.ndarray:
    """Return uniform values in [-1, 1), from NumPy's version-stable generator."""
    return _f32(np.random.RandomState(seed).uniform(-1, 1, shape))


def _repeat_values(values, shape: tuple[int, ...] = PRIME_SHAPE) -> np.ndarray:
    """Repeat `values` to fill `shape`. An odd count takes each value through every vector lane."""
    return np.resize(_f32(values), shape)


def _make_node(op_type: str, inputs: str, output: str, **attributes) -> onnx.NodeProto:
    """Return a node. `inputs` is space-separated, with "_" for an omitted optional input."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op_type, names, [output], **attributes)


def _build_case(
    nodes: list[onnx.NodeProto],
    feeds: Arrays,
    expected: Arrays,
    constants: Arrays | None = None,
    symbolic: dict[str, list[int | str]] | None = None,
) -> Case:
    """Return a case whose tensors have their arrays' shapes, unless `symbolic` has another."""

    def make_value_info(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
        shape = (symbolic or {}).get(name, array.shape)
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, shape)

    graph = helper.make_graph(
        nodes,
        "case",
        [make_value_info(name, array) for name, array in feeds.items()],
        [make_value_info(name, array) for name, array in expected.items()],
        [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return model, feeds, list(expected.values())


def _divide_truncating(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _compute_pool(
    x: np.ndarray, reduce: Callable, kernel: int, stride: int, count: int
) -> np.ndarray:
    """Reduce `count` windows along each spatial axis of NCHW `x`, clipped to its bounds."""
    out = np.empty((*x.shape[:2], count, count), dtype=np.float32)
    for row, col in np.ndindex(count, count):
        row_start, column_start = row * stride, col * stride
        out[:, :, row, col] = reduce(
            x[:, :, row_start : row_start + kernel, column_start : column_start + kernel],
            axis=(2, 3),
        )
    return out


def _pad_spatial(x: np.ndarray, value: float) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=value)


def _compute_half_pixel(size: int, scale: float) -> np.ndarray:
    """Return the source coordinate of each output index of Resize, before any clamping."""
    return (np.arange(math.floor(size * scale)) + 0.5) / scale - 0.5


# --- Indexing --------------------------------------------------------------------------------


@_register_case()
def make_gather_negative_indices() -> Case:
    """Negative indices count from the end, whether they are fed or constant."""
    x, fed, fixed = _make_ramp(3, 5), _i64([[-1, 0], [-5, 3]]), _i64(-2)
    nodes = [
        _make_node("Gather", "x fed", "columns", axis=-1),
        _make_node("Gather", "x fixed", "row", axis=0),
    ]
    expected = {"columns": x[:, fed], "row": x[-2]}
    return _build_case(nodes, {"x": x, "fed": fed}, expected, {"fixed": fixed})


@_register_case()
def make_scatter_add_duplicate_indices() -> Case:
    """Many updates hit each element, so overwriting or a racing parallel loop loses some."""
    x, updates = _make_ramp(3, PRIME_SHAPE[1]), np.rint(8 * _make_noise(0, *PRIME_SHAPE))
    rows = _i64(np.random.RandomState(1).randint(-3, 3, PRIME_SHAPE))
    y = x.copy()
    np.add.at(y, (rows, np.arange(PRIME_SHAPE[1])), updates)
    nodes = [_make_node("ScatterElements", "x rows updates", "y", axis=0, reduction="add")]
    return _build_case(nodes, {"x": x, "rows": rows, "updates": updates}, {"y": y})


@_register_case()
def make_slice_negative_step() -> Case:
    """A backward slice may be empty, and INT64_MIN as its end means "through element 0"."""
    x = _make_ramp(7)
    nodes = [
        _make_node("Slice", "x two six axis back", "empty"),
        _make_node("Slice", "x highest lowest axis back", "reversed"),
    ]
    bounds = {"two": 2, "six": 6, "axis": 0, "back": -2, "highest": INT64_MAX, "lowest": INT64_MIN}
    constants = {name: _i64([value]) for name, value in bounds.items()}
    return _build_case(nodes, {"x": x}, {"empty": x[2:6:-2], "reversed": x[::-2]}, constants)


# --- Integers and casts ----------------------------------------------------------------------


@_register_case()
def make_integer_div_truncates() -> Case:
    """Div rounds toward zero, also when a power-of-two divisor invites a shift."""
    a, b, four = _i64([-9, 9, -9, 9, -1, -8, 0]), _i64([2, -2, -2, 2, 5, 4, -3]), _i64(4)
    nodes = [_make_node("Div", "a b", "by_fed"), _make_node("Div", "a four", "by_four")]
    expected = {"by_fed": _divide_truncating(a, b), "by_four": _divide_truncating(a, four)}
    return _build_case(nodes, {"a": a, "b": b}, expected, {"four": four})


@_register_case()
def make_int64_div_is_exact() -> Case:
    """Neither the kernel nor the constant folder may pass through int32 or a float."""
    a, b = _i64([2**62 + 3, -(2**53) - 5, 2**33 + 1, 2**31 - 3]), _i64([7, 1, -3, 13])
    nodes = [
        _make_node("Div", "a b", "fed"),
        _make_node("Div", "const_a const_b", "quotient"),
        _make_node("Sub", "quotient b", "folded"),
    ]
    quotient = _divide_truncating(a, b)
    expected = {"fed": quotient, "folded": quotient - b}
    return _build_case(nodes, {"a": a, "b": b}, expected, {"const_a": a, "const_b": b})


@_register_case()
def make_cast_to_bool() -> Case:
    """Only zero is false: NaN, fractions and integers with a zero low word are all true."""
    x, n = _f32([NAN, -0.0, 0.0, 0.25, -INF, 256.0]), _i64([0, -1, 256, 2**32])
    nodes = [
        _make_node("Cast", "x", "from_float", to=TensorProto.BOOL),
        _make_node("Cast", "n", "from_int", to=TensorProto.BOOL),
    ]
    return _build_case(nodes, {"x": x, "n": n}, {"from_float": x != 0, "from_int": n != 0})


# --- Floating point --------------------------------------------------------------------------


@_register_case()
def make_nan_through_max_min_relu_clip() -> Case:
    """NaN in either operand gives NaN. This is the NumPy convention; the spec does not say."""
    a, b = _repeat_values([NAN, -2, 3, 0.5, -INF]), _repeat_values([1, NAN, -1, INF, 0, 2, -4])
    nodes = [
        _make_node("Max", "a b", "max"),
        _make_node("Min", "a b", "min"),
        _make_node("Relu", "a", "relu"),
        _make_node("Clip", "a low high", "clip"),
    ]
    expected = {
        "max": np.maximum(a, b),
        "min": np.minimum(a, b),
        "relu": np.maximum(a, 0),
        "clip": np.clip(a, -1, 1),
    }
    return _build_case(nodes, {"a": a, "b": b}, expected, {"low": _f32(-1), "high": _f32(1)})


@_register_case()
def make_float_identities_keep_nan() -> Case:
    """x * 0, x - x and x == x are not constants when x may be infinite or NaN."""
    x = _f32([INF, 1.5, NAN, -INF, 0.0])
    nodes = [
        _make_node("Mul", "x zero", "times_zero"),
        _make_node("Sub", "x x", "minus_self"),
        _make_node("Equal", "x x", "equals_self"),
    ]
    zero_or_nan = _f32(np.where(np.isfinite(x), 0, NAN))
    expected = {"times_zero": zero_or_nan, "minus_self": zero_or_nan, "equals_self": ~np.isnan(x)}
    return _build_case(nodes, {"x": x}, expected, {"zero": _f32(0)})


@_register_case()
def make_round_half_to_even() -> Case:
    """Also holds the two inputs on which floor(x + 0.5) fails away from a tie."""
    x = _repeat_values(
        [-3.5, -2.5, -0.5, 0.5, 1.5, 6.5, 0.49999997, 2**23 + 1, 1e20], (PRIME_SHAPE[1],)
    )
    return _build_case([_make_node("Round", "x", "y")], {"x": x}, {"y": np.rint(x)})


@_register_case(rtol=1e-5, atol=1e-6)
def make_activations_saturate() -> Case:
    """Inputs on both sides of the points where exp(x) or exp(2x) overflows float32."""
    magnitudes = [0.5, 4, 11, 14, 46, 87, 90, 250, 1e4, 1e20]
    x = _repeat_values([0, *magnitudes, *(-m for m in magnitudes)])
    nodes = [
        _make_node("Tanh", "x", "tanh"),
        _make_node("Sigmoid", "x", "sigmoid"),
        _make_node("Softplus", "x", "softplus"),
        _make_node("Gelu", "x", "gelu", approximate="tanh"),
    ]
    v = x.astype(np.float64)
    expected = {
        "tanh": _f32(np.tanh(v)),
        "sigmoid": _f32(np.exp(-np.logaddexp(0, -v))),
        "softplus": _f32(np.logaddexp(0, v)),
        "gelu": _f32(v / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)))),
    }
    return _build_case(nodes, {"x": x}, expected)


# --- Reductions, normalization and attention -------------------------------------------------


@_register_case(rtol=1e-5)
def make_log_sum_exp_extremes() -> Case:
    """Unless the row maximum is taken out first, one row overflows and one underflows."""
    x = _f32([[150, 149, 20], [-300, -301, -302], [0, -INF, 1]])
    y = _f32(np.logaddexp.reduce(x.astype(np.float64), axis=1))
    nodes = [_make_node("ReduceLogSumExp", "x axes", "y", keepdims=0)]
    return _build_case(nodes, {"x": x}, {"y": y}, {"axes": _i64([1])})


@_register_case()
def make_reduce_max_min_identity() -> Case:
    """Neither the starting value nor an unused vector lane may affect the result."""
    x = _make_noise(2, *PRIME_SHAPE) - 2
    x[0], x[1, -1] = -INF, -0.5
    small = np.random.RandomState(3).randint(5, 128, PRIME_SHAPE).astype(np.int8)
    small[1, -1] = 2
    nodes = [
        _make_node("ReduceMax", "x axes", "max", keepdims=0),
        _make_node("ReduceMin", "small axes", "min", keepdims=0),
    ]
    expected = {"max": x.max(axis=1), "min": small.min(axis=1)}
    return _build_case(nodes, {"x": x, "small": small}, expected, {"axes": _i64([1])})


@_register_case(atol=1e-2)
def make_layer_norm_large_mean() -> Case:
    """The tolerance admits a float32 mean; E[x^2] - E[x]^2 misses it by far."""
    width = PRIME_SHAPE[1]
    x = _make_noise(4, 5, width) * 4 + _f32([[0], [3e3], [1e4], [-1e4], [0]])
    x[-1] = 4096  # No variance at all: the result is the bias.
    scale, bias = 1 + _make_noise(5, width) / 2, _make_noise(6, width)
    centered = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    y = centered / np.sqrt((centered**2).mean(axis=1, keepdims=True) + 1e-2) * scale + bias
    nodes = [_make_node("LayerNormalization", "x scale bias", "y", axis=-1, epsilon=1e-2)]
    return _build_case(nodes, {"x": x}, {"y": _f32(y)}, {"scale": scale, "bias": bias})


@_register_case(rtol=1e-4, atol=1e-5)
def make_attention_masked_rows() -> Case:
    """A fully masked row is NaN after Softmax, and zero only where the graph asks for zero."""
    queries, keys = PRIME_SHAPE
    q, kt, v = _make_noise(7, queries, 8), _make_noise(8, 8, keys), _make_noise(9, keys, 8)
    keep = _make_noise(10, queries, keys) > -0.5
    keep[0] = False
    keep[1] = np.arange(keys) == keys - 1  # An online softmax sees only -inf until the tail.
    nodes = [
        _make_node("MatMul", "q kt", "scores"),
        _make_node("Where", "keep scores minus_inf", "masked"),
        _make_node("Softmax", "masked", "weights", axis=-1),
        _make_node("MatMul", "weights v", "plain"),
        _make_node("IsNaN", "weights", "undefined"),
        _make_node("Where", "undefined zero weights", "cleaned"),
        _make_node("MatMul", "cleaned v", "guarded"),
    ]
    weights = np.exp(q.astype(np.float64) @ kt) * keep
    with np.errstate(invalid="ignore"):
        plain = _f32(weights / weights.sum(axis=1, keepdims=True) @ v)
    return _build_case(
        nodes,
        {"q": q, "kt": kt, "v": v, "keep": keep},
        {"plain": plain, "guarded": np.nan_to_num(plain)},
        {"minus_inf": _f32(-INF), "zero": _f32(0)},
    )


# --- Empty tensors ---------------------------------------------------------------------------


@_register_case()
def make_reshape_zero_in_shape() -> Case:
    """A 0 in the target copies the input extent, unless allowzero makes it literal."""
    empty, x, table = _make_ramp(3, 0), _make_ramp(4, 6), _make_ramp(4, 2, 3)
    nodes = [
        _make_node("Reshape", "empty zero_five", "literal", allowzero=1),
        _make_node("Reshape", "table zero_rest", "folded"),
        _make_node("Add", "x folded", "copied"),
    ]
    expected = {"literal": _make_ramp(0, 5), "copied": x + table.reshape(4, 6)}
    constants = {"table": table, "zero_five": _i64([0, 5]), "zero_rest": _i64([0, -1])}
    return _build_case(nodes, {"empty": empty, "x": x}, expected, constants)


# --- Pooling and resizing --------------------------------------------------------------------


@_register_case(rtol=1e-6)
def make_average_pool_ceil_divisor() -> Case:
    """count_include_pad counts declared padding, but not the overhang that ceil_mode adds.

    This follows PyTorch and onnxruntime. The ONNX reference evaluator counts the overhang.
    """
    x = _make_ramp(1, 2, 6, 6)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    nodes = [
        _make_node("AveragePool", "x", "with_pad", count_include_pad=1, **window),
        _make_node("AveragePool", "x", "without_pad", count_include_pad=0, **window),
    ]
    expected = {
        "with_pad": _compute_pool(_pad_spatial(x, 0), np.mean, kernel=3, stride=2, count=4),
        "without_pad": _compute_pool(_pad_spatial(x, NAN), np.nanmean, kernel=3, stride=2, count=4),
    }
    return _build_case(nodes, {"x": x}, expected)


@_register_case()
def make_max_pool_ceil_drops_padding_window() -> Case:
    """The ceiling formula gives 4 windows, but the last would start in the padding.

    The spec drops that window only from opset 22. Before that ONNX shape inference says 4 and
    onnxruntime and PyTorch give 3, so the output extents are left symbolic.
    """
    x = -_make_ramp(1, 1, 5, 5)
    y = _compute_pool(_pad_spatial(x, -INF), np.max, kernel=2, stride=2, count=3)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    nodes = [_make_node("MaxPool", "x", "y", **window)]
    return _build_case(nodes, {"x": x}, {"y": y}, symbolic={"y": [1, 1, "height", "width"]})


@_register_case()
def make_resize_nearest_modes() -> Case:
    """Doubling steps outside both borders; halving puts every coordinate on an exact tie."""
    x = _make_ramp(1, 1, 3, 6)
    rows, cols = _compute_half_pixel(3, 2), _compute_half_pixel(6, 0.5)
    modes = {
        "floor": np.floor,
        "ceil": np.ceil,
        "round_prefer_floor": lambda c: np.ceil(c - 0.5),
        "round_prefer_ceil": lambda c: np.floor(c + 0.5),
    }
    nodes = [
        _make_node("Resize", "x _ scales", mode, mode="nearest", nearest_mode=mode)
        for mode in modes
    ]
    expected = {
        mode: x.take(_i64(pick(rows)), 2, mode="clip").take(_i64(pick(cols)), 3, mode="clip")
        for mode, pick in modes.items()
    }
    return _build_case(nodes, {"x": x}, expected, {"scales": _f32([1, 1, 2, 0.5])})


# --- Graph rewrites, index arithmetic and memory planning ------------------------------------


@_register_case()
def make_reblock_channels() -> Case:
    """Fusing this change of channel block from 4 to 6 nests floor division and modulo."""
    x = _make_ramp(3, 5, 4)
    nodes = [
        _make_node("Transpose", "x", "channels_first", perm=[0, 2, 1]),
        _make_node("Reshape", "channels_first shape", "regrouped"),
        _make_node("Transpose", "regrouped", "y", perm=[0, 2, 1]),
    ]
    y = x.transpose(0, 2, 1).reshape(2, 6, 5).transpose(0, 2, 1).copy()
    return _build_case(nodes, {"x": x}, {"y": y}, {"shape": _i64([2, 6, 5])})


# --- The tests -------------------------------------------------------------------------------


@pytest.mark.parametrize("name", CASES)
def test_case_matches_numpy(name, run):
    model, feeds, expected = CASES[name]()
    assert_matches(name, run(model, feeds), expected)


@pytest.mark.parametrize("name", CASES)
def test_constant_folding_matches_numpy(name, compiled):
    model, feeds, expected = CASES[name]()
    model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in feeds.items())
    assert_matches(name, compiled(model, {}), expected)
