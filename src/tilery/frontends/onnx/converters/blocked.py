"""The `com.microsoft` operators on block-quantized weights."""

from __future__ import annotations

import numpy as np

from tilery.base.bits import pack_bits, unpack_bits
from tilery.frontends.common import count_elements, get_dtype, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.onnx.converters.quantized import (
    MICROSOFT_DOMAIN,
    expand_params,
)
from tilery.graph import Constant, Operand, constant
from tilery.ops.common import check, normalize_axis
from tilery.tensor.quantized import QuantizedWeight, sort_by_group


def _check_bits(bits: int) -> None:
    check(bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {bits}.")


def _load_matrix(g: Graph, x: Operand, name: str, row_count: int, column_count: int) -> np.ndarray:
    """Return the constant input `name` as a matrix. Older models store it flat."""
    array = g.evaluate_static(x, f"The input {name}")
    is_valid = array.size == row_count * column_count and (
        array.ndim < 2 or len(array) == row_count
    )
    check(is_valid, f"{name} has the shape {array.shape}, expected {row_count} × {column_count}.")
    return array.reshape(row_count, column_count)


@converter("MatMulNBits", domain=MICROSOFT_DOMAIN)
def convert_matmul_nbits(
    g: Graph,
    a: Operand,
    b: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    g_idx: Operand | None = None,
    bias: Operand | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Operand:
    """Multiply in float32, which meets every `accuracy_level`: each is a minimum precision."""
    _check_bits(bits)
    check(not weight_prepacked, f"weight_prepacked must be 0, not {weight_prepacked}.")
    check(0 <= accuracy_level <= 4, f"accuracy_level must be from 0 to 4, not {accuracy_level}.")
    check(min(K, N) > 0, f"K ({K}) and N ({N}) must be positive.")
    is_valid = block_size >= 16 and block_size.bit_count() == 1
    check(is_valid, f"block_size must be a power of 2 and at least 16, not {block_size}.")
    dtype = get_dtype(a)
    check(dtype.is_float and dtype.bits <= 32, f"A must hold 16- or 32-bit floats, not {dtype}.")
    check(get_dtype(b) == "uint8", f"B must be uint8, not {get_dtype(b)}.")
    check(get_dtype(scales) == dtype, f"scales must be {dtype}, not {get_dtype(scales)}.")
    if bias is not None:
        count = count_elements(bias)
        check(count in (None, N), f"bias must have N ({N}) elements, not {count}.")
        bias = g.reshape(bias, N)
    if count_elements(b) == 0:  # An empty B stands for an omitted projection.
        shape = (*get_shape(a)[:-1], N)
        return g.call("broadcast_to", bias or g.make_scalar(0, a), shape=shape)

    block_count = -(-K // block_size)
    packed = _load_matrix(g, b, "B", N, block_count * block_size * bits // 8)
    data, zeros = unpack_bits(packed, bits)[:, :K].T, None
    if zero_points is None:
        data -= 1 << bits - 1
        data = data.view(np.int8)
    elif get_dtype(zero_points) == "uint8":
        packed = _load_matrix(g, zero_points, "zero_points", N, -(-block_count * bits // 8))
        zeros = unpack_bits(packed, bits)[:, :block_count].T
    else:
        actual = get_dtype(zero_points)
        check(actual == dtype, f"zero_points must be uint8 or {dtype}, not {actual}.")
        zeros = _load_matrix(g, zero_points, "zero_points", N, block_count).T
    if g_idx is not None:
        groups = np.array(g.get_static_ints(g_idx, "The input g_idx")[:K])
        if (order := sort_by_group(groups, K, block_size, "g_idx")) is not None:
            a = g.reshape(a, *get_shape(a)[:-1], K)  # Checks K, which the gather would hide.
            a, data = g.call("take", a, constant(order), axis=-1), data[order]
    scale_matrix = _load_matrix(g, scales, "scales", N, block_count).T
    weight = QuantizedWeight.from_affine(
        data, scale_matrix, zeros, group_size=block_size, bits=bits
    )
    y = g.call("matmul", g.cast(a, "float32"), Constant(weight))
    y = y if bias is None else g.call("add", y, g.cast(bias, "float32"))
    return g.cast(y, dtype)


def _load_zero_points(g: Graph, zero_points: Operand, shape: tuple[int, ...], bits: int) -> Operand:
    """Return one zero point per element of `shape`. Those in uint8 are packed by rows."""
    array = g.evaluate_static(zero_points, "The input zero_points")
    is_packed = not get_dtype(zero_points).is_narrow
    expected = (*shape[:-1], -(-shape[-1] * bits // 8)) if is_packed else shape
    check(array.shape == expected, f"zero_points has the shape {array.shape}, expected {expected}.")
    return Constant(unpack_bits(array, bits)[..., : shape[-1]] if is_packed else array)


@converter("GatherBlockQuantized", domain=MICROSOFT_DOMAIN)
def convert_gather_block_quantized(
    g: Graph,
    data: Operand,
    indices: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Operand:
    """Keep `data` packed, and decode only the gathered elements."""
    data_dtype, packed = get_dtype(data), g.evaluate_static(data, "The input data")
    is_float = data_dtype.is_float
    if data_dtype.is_narrow:
        shape, bits = packed.shape, 8 // (8 // data_dtype.value_bits)
        packed = pack_bits(packed.reshape(-1).view(np.uint8), bits)
    else:
        _check_bits(bits)
        check(data_dtype == "uint8", f"data must be uint8 or a narrow type, not {data_dtype}.")
        shape = (*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    axis, block_axis = (normalize_axis(x, len(shape)) for x in (gather_axis, quantize_axis))
    if data_dtype == "uint8":
        check(axis == 0, f"gather_axis must be 0 for uint8 data, not {gather_axis}.")
        is_valid = block_axis == len(shape) - 1
        check(is_valid, f"quantize_axis must be the last axis of uint8 data, not {quantize_axis}.")
    block_size = block_size or is_float * shape[block_axis]
    check(block_size > 0, f"block_size must be positive, not {block_size}.")
    check(get_dtype(scales).is_float, f"scales must hold floats, not {get_dtype(scales)}.")

    expected = (*shape[:block_axis], -(-shape[block_axis] // block_size), *shape[block_axis + 1 :])
    scale_array = g.evaluate_static(scales, "The input scales")
    is_valid = scale_array.ndim == len(shape) and all(
        actual == size or (is_float and actual == 1 and index != block_axis)
        for index, (actual, size) in enumerate(zip(scale_array.shape, expected))
    )
    check(is_valid, f"scales has the shape {scale_array.shape}, expected {expected}.")

    def gather_params(params: Operand) -> Operand:
        """Return the scale or the zero point of each gathered element, as float32."""
        if axis == block_axis:
            rows = g.call("floor_mod", g.cast(indices, "int64"), constant(shape[axis], "int64"))
            blocks = g.call("floor_divide", rows, g.make_scalar(block_size, rows))
            return g.cast(g.call("take", params, blocks, axis=axis), "float32")
        mode = "clip" if scale_array.shape[axis] < shape[axis] else "fast"
        gathered = g.cast(g.call("take", params, indices, axis=axis, mode=mode), "float32")
        result_axis = block_axis + (get_rank(indices) - 1) * (block_axis > axis)
        return expand_params(g, gathered, codes, result_axis, block_size)

    table = Constant(packed.reshape(-1))
    values = codes = g.call("take_packed", table, indices, shape=shape, bits=bits, axis=axis)
    if is_float:
        elements = np.arange(1 << bits, dtype=np.uint8).view(data_dtype.numpy)
        values = g.call("take", Constant(elements.astype(np.float32)), g.cast(codes, "int32"))
    elif data_dtype.is_narrow:
        values = g.cast(codes, data_dtype)
    values = g.cast(values, "float32")
    if zero_points is not None:
        check(not is_float, f"zero_points must be omitted for {data_dtype} data.")
        actual = get_dtype(zero_points)
        check(actual == data_dtype, f"zero_points must be {data_dtype}, not {actual}.")
        zeros = _load_zero_points(g, zero_points, expected, bits)
        values = g.call("subtract", values, gather_params(zeros))
    elif data_dtype == "uint8":
        values = g.call("subtract", values, g.make_scalar(1 << bits - 1, values))
    return g.cast(g.call("multiply", values, gather_params(scales)), get_dtype(scales))
