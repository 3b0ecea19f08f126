"""A packed weight format from outside the package: float16 panels of eight columns."""

from dataclasses import dataclass

import numpy as np

import tilery
from tilery.dispatch import GemmFormat, Packed, predicate, register_gemm_format, unregister_dispatch
from tilery.script import relax as R
from tilery.script import tirx as T

WIDTH = 8
k, m, n, ldc, lda, row_stride, column_stride = (T.int64() for _ in range(7))


@dataclass(frozen=True)
class HalfPanels(GemmFormat):
    """Each panel holds `WIDTH` columns of the rhs, row by row. The lhs stays row-major."""

    tile_shape = (1, WIDTH)

    def rhs_layout(self, k):
        return Packed(self, axis=1, group=WIDTH, record=k * WIDTH * 2)

    def pack_rhs(self, dtype, source_dtype):
        @T.prim_func
        def pack_panels(
            packed: T.Buffer((k, n), dtype, layout=self.rhs_layout(k)),
            source: T.Buffer((k, n), source_dtype, strides=(row_stride, column_stride)),
        ):
            for panel in range(T.ceildiv(n, WIDTH)):
                values = T.decl_buffer(
                    (k, WIDTH), "float16", data=T.address_of(packed[0, panel * WIDTH])
                )
                for row, lane in T.grid(k, WIDTH):
                    column = panel * WIDTH + lane
                    values[row, lane] = T.if_then_else(column < n, source[row, column], 0)

        return pack_panels

    def emit_microkernel(self, dtype, lhs_dtype, rhs_dtype):
        @T.prim_func
        def multiply_panels(
            result: T.Buffer((m, n), dtype, strides=(ldc, 1)),
            lhs: T.Buffer((m, k), lhs_dtype, strides=(lda, 1)),
            rhs: T.Buffer((k, n), rhs_dtype, layout=self.rhs_layout(k)),
        ):
            for panel, row in T.grid(n // WIDTH, m):
                values = T.decl_buffer(
                    (k, WIDTH), "float16", data=T.address_of(rhs[0, panel * WIDTH])
                )
                for lane in T.vectorized(WIDTH):
                    accumulator = T.alloc_buffer((), dtype)
                    accumulator[()] = 0
                    for step in range(k):
                        accumulator[()] += lhs[row, step] * values[step, lane]
                    result[row, panel * WIDTH + lane] = accumulator[()]

        return multiply_panels


def may_round(call, context):
    return context.policy.rounds_operands, "the precision does not allow float16 weights"


register_gemm_format(
    "half_panels",
    lambda target: HalfPanels(),
    priority=50,
    when=[predicate("precision", may_round)],
)

random = np.random.default_rng(0)
weights = random.standard_normal((200, 100), np.float32)


@R.function
def layer(x: R.Tensor(("rows", 200), "float32")):
    return R.nn.relu(R.matmul(x, R.const(weights)))


@R.function
def multiply_inputs(a: R.Tensor((9, 200), "float32"), b: R.Tensor((200, 100), "float32")):
    return R.nn.relu(R.matmul(a, b))


x = random.standard_normal((9, 200), np.float32)
expected = np.maximum(np.float64(x) @ weights.astype(np.float16), 0)

# Constant weights are packed at compile time, and other operands at each call.
model = tilery.compile(layer, precision="fast")
print(f"{weights.nbytes} bytes of weights are stored in {model.weight_bytes}.")
assert model.weight_bytes == 200 * 104 * 2
np.testing.assert_allclose(model(x), expected, atol=1e-4)
model = tilery.compile(multiply_inputs, precision="fast")
np.testing.assert_allclose(model(x, weights), expected, atol=1e-4)
assert tilery.compile(layer).weight_bytes >= weights.nbytes

unregister_dispatch("gemm", "cpu", "half_panels")
