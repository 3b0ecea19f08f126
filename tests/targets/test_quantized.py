"""`QuantizedWeight`, and the GEMMs that are packed from one, against float64 dequantization."""

from dataclasses import dataclass

import numpy as np
import pytest

import tilery
from tilery.base import FLOAT32, ArgumentError, PrecisionPolicy, Target
from tilery.base.precision import WeightFormat
from tilery.dispatch import GemmFormat, Packed, register_gemm_format, unregister_dispatch
from tilery.graph import Builder, Constant, parameter
from tilery.ir import Var
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.integers import ScaledInt16Format
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.tensor.quantized import QuantizedWeight

k, m, n, ldc, lda = (T.int64() for _ in range(5))


def dequantize_in_float64(weight):
    def expand_groups(array):
        return np.repeat(np.float64(array), weight.group_size, axis=0)[: len(weight.data)]

    zero_points = 0 if weight.zero_points is None else expand_groups(weight.zero_points)
    channel_scales = 1 if weight.channel_scales is None else weight.channel_scales
    return (weight.data - zero_points) * expand_groups(weight.scales) * channel_scales


def make_uint4_weight(row_count, column_count):
    random, groups = np.random.default_rng(0), (-(-row_count // 32), column_count)
    data, zero_points = (
        random.integers(0, 16, s, np.uint8) for s in ((row_count, groups[1]), groups)
    )
    return QuantizedWeight(data, random.random(groups, np.float32), zero_points, 32, 4)


def compile_matmul(weights, precision="float32"):
    x, builder = parameter("x", (Var("m"), weights.shape[0]), "float32"), Builder()
    function = builder.function([x], builder.call("matmul", x, Constant(weights)))
    return tilery.compile(function, precision=precision)


def test_dequantize_with_zero_points_and_a_short_last_group():
    weight = make_uint4_weight(70, 9).replace(channel_scales=np.arange(9, dtype=np.float32))
    expected = dequantize_in_float64(weight)
    np.testing.assert_allclose(np.asarray(weight), expected, rtol=2e-7)
    padded = weight.pad_columns(3).dequantize()
    np.testing.assert_allclose(padded, np.pad(expected, [(0, 0), (0, 3)]), rtol=2e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": 16}, r"scales has the shape \(3, 9\), expected \(5, 9\)"),
        ({"group_size": 0}, r"group_size \(0\)"),
        ({"bits": 9}, "bits=9"),
        ({"data": np.zeros((70, 9))}, "float64"),
        ({"channel_scales": np.ones(8)}, r"channel_scales has the shape \(8,\)"),
    ],
)
def test_inconsistent_fields_are_rejected(changes, message):
    with pytest.raises(ArgumentError, match=message):
        make_uint4_weight(70, 9).replace(**changes)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(200, 96), (1030, 2080)])
def test_int8_model_computes_what_its_quantized_weight_means(shape, order):
    """One-hot rows, which 16 bits hold exactly, read the weights back through the microkernel."""
    matrix = np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32, order)
    policy = PrecisionPolicy.create("int8")
    format = ScaledInt16Format.create(Target.create("cpu")).specialize(matrix, policy, 1)
    weight = format.create_quantizer(FLOAT32)(matrix)
    assert WeightFormat(weight.bits, weight.group_size) == policy.weight_format
    expected = dequantize_in_float64(weight)
    steps = np.repeat(weight.scales, 16, axis=0)[: shape[0]] * weight.channel_scales
    assert (np.abs(expected - matrix) <= 0.501 * steps).all()
    model, identity = compile_matmul(matrix, "int8"), np.eye(shape[0], dtype=np.float32)
    np.testing.assert_allclose(model(identity), expected, rtol=1e-6)
    np.testing.assert_allclose(model(identity[-1:]), expected[-1:], rtol=1e-6)


@dataclass(frozen=True)
class Uint4Columns(GemmFormat):
    """A panel is one column. Each group of 32 has a float32 scale and zero point, and 16 bytes."""

    tile_shape = (1, 1)
    weight_format = WeightFormat(bits=4, group_size=32)

    def rhs_layout(self, k):
        return Packed(self, axis=1, group=1, record=k // 32 * 24)

    def can_pack(self, weight):
        return WeightFormat(weight.bits, weight.group_size) == self.weight_format

    def pack_quantized_rhs(self, panels, weight):
        groups = panels.view([("scale", "f4"), ("zero_point", "f4"), ("nibbles", "u1", 16)])
        groups["scale"], groups["zero_point"] = weight.scales.T, weight.zero_points.T
        nibbles = weight.data[0::2] | weight.data[1::2] << 4
        groups["nibbles"] = nibbles.T.reshape(*groups.shape, 16)

    def emit_microkernel(self, dtype, lhs_dtype, rhs_dtype):
        @T.prim_func
        def multiply(
            result: T.Buffer((m, n), dtype, strides=(ldc, 1)),
            lhs: T.Buffer((m, k), lhs_dtype, strides=(lda, 1)),
            rhs: T.Buffer((k, n), rhs_dtype, layout=self.rhs_layout(k)),
        ):
            for i, j in T.grid(m, n):
                floats = T.decl_buffer((k // 32, 6), data=T.address_of(rhs[0, j]))
                octets = T.decl_buffer((k // 32, 24), "uint8", data=T.address_of(rhs[0, j]))
                result[i, j] = 0
                for group, index in T.grid(k // 32, 32):
                    nibble = T.int64(octets[group, 8 + index // 2]) >> index % 2 * 4 & 15
                    value = (T.float32(nibble) - floats[group, 1]) * floats[group, 0]
                    result[i, j] += lhs[i, group * 32 + index] * value

        return multiply


def check_quantized_matmul(weight):
    """Return the bytes of the model's weights."""
    model = compile_matmul(weight)
    x = np.random.default_rng(2).standard_normal((5, weight.shape[0]), np.float32)
    np.testing.assert_allclose(model(x), x @ dequantize_in_float64(weight), atol=2e-4)
    return model.weight_bytes


def test_quantized_constant_stays_packed_in_a_format_that_accepts_it():
    register_gemm_format("uint4", lambda target: Uint4Columns(), priority=50)
    try:
        assert check_quantized_matmul(make_uint4_weight(128, 50)) == 4 * 24 * 50
    finally:
        unregister_dispatch("gemm", "cpu", "uint4")


def test_quantized_constant_is_dequantized_for_other_formats():
    register_gemm_format("dense", lambda target: PanelFormat.create(target), priority=50)
    try:
        assert check_quantized_matmul(make_uint4_weight(70, 50)) >= 70 * 50 * 4
    finally:
        unregister_dispatch("gemm", "cpu", "dense")
