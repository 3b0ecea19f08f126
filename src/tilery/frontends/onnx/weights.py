"""Block-quantized constants as the rhs of a matmul."""

from __future__ import annotations

import numpy as np

from tilery.frontends.onnx.graph import Graph
from tilery.graph import Constant, Operand
from tilery.tensor.quantized import QuantizedWeight


def _widen_narrow(x: Constant) -> np.ndarray:
    dtype = x.type.dtype
    return x.array.astype(dtype.compute_dtype.numpy) if dtype.is_narrow else x.array


def record_quantized_weight(
    g: Graph,
    result: Operand,
    operands: tuple[Operand, Operand, Operand | None],
    axis: int,
    block_size: int,
    bits: int,
) -> None:
    """Record `result`, the DequantizeLinear of `operands`, if it is a matrix of constants."""
    arrays = [_widen_narrow(x) for x in operands if isinstance(x, Constant)]
    if len(arrays) < sum(x is not None for x in operands):
        return
    data, *params = arrays
    if data.ndim != 2 or not data.size:
        return
    if all(x.size == 1 for x in params):
        k_axes, block_size = [0, 1], 0
    else:
        k_axes = [axis % 2 if block_size else 1 - axis % 2]
    for k_axis in k_axes:
        oriented = (x.T if k_axis else x for x in arrays)
        weight = QuantizedWeight.from_affine(*oriented, group_size=block_size, bits=bits)
        g.quantized_weights[result, k_axis] = Constant(weight)


def find_quantized_weight(g: Graph, rhs: Operand) -> Constant | None:
    """Return the `QuantizedWeight` constant that equals `rhs`, a possibly transposed matrix."""
    k_axis = 0
    while permute := g.builder.get_producer(rhs, "permute_dims"):
        axes = permute.attrs.get("axes")
        k_axis ^= axes is None or (len(axes) == 2 and axes[0] % 2 == 1)
        assert permute.args[0] is not None
        rhs = permute.args[0]
    return g.quantized_weights.get((rhs, k_axis))
