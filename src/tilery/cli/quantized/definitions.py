"""Rewriting quantized operators as their definitions, which any reference evaluates accurately.

A `QLinear*` operator becomes float operators and a `QuantizeLinear`, whose input is the unrounded
result. This does not use the importer's converters, so the check covers them too.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from tilery.cli.quantized.graphs import GraphWriter, get_attributes, get_input, is_rounding_node

#: The input indices of each 8-bit operand and of its zero point.
_INTEGER_OPERANDS = {
    "MatMulInteger": ((0, 2), (1, 3)),
    "ConvInteger": ((0, 2), (1, 3)),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "QGemm": ((0, 2), (3, 5)),
}


def _emit_float(writer: GraphWriter, name: str) -> str:
    return writer.emit_node("Cast", name, to=TensorProto.FLOAT)


def _emit_dequantize(writer: GraphWriter, node: NodeProto, index: int, by_row: bool = False) -> str:
    """Dequantize the input `index`, which its scale and zero point follow.

    Vector parameters apply along the last axis, or along the first if `by_row`.
    """

    def emit_transpose(name: str) -> str:
        return writer.emit_node("Transpose", name) if by_row else name

    names = node.input[index : index + 3]
    x, scale, *zero = (emit_transpose(_emit_float(writer, name)) for name in names if name)
    centered = writer.emit_node("Sub", x, *zero) if zero else x
    return emit_transpose(writer.emit_node("Mul", centered, scale))


def _emit_bias(writer: GraphWriter, node: NodeProto, index: int) -> list[str]:
    """Dequantize the optional int32 input `index`, whose scale is the accumulator's."""
    if not get_input(node, index):
        return []
    scale = writer.emit_node("Mul", node.input[1], node.input[4])
    return [writer.emit_node("Mul", _emit_float(writer, node.input[index]), scale)]


def _emit_permuted(
    writer: GraphWriter, op_type: str, x: str, order: list[int], **attributes: Any
) -> str:
    """Apply `op_type` to `x` with its axes in `order`, and restore their order."""
    y = writer.emit_node(op_type, writer.emit_node("Transpose", x, perm=order), **attributes)
    return writer.emit_node("Transpose", y, perm=np.argsort(order).tolist())


def _emit_softmax(writer: GraphWriter, x: str, rank: int, opset: int, axis: int = -1) -> str:
    if opset >= 13:  # On the last axis, Softmax has the same meaning in every opset.
        order = sorted(range(rank), key=lambda index: index == axis % rank)
        return _emit_permuted(writer, "Softmax", x, order, axis=rank - 1)
    rows = writer.emit_node("Softmax", writer.emit_node("Flatten", x, axis=axis % rank), axis=1)
    return writer.emit_node("Reshape", rows, writer.emit_node("Shape", x))


def _emit_pool(
    writer: GraphWriter, op_type: str, x: str, rank: int, channels_last: int = 0, **window: Any
) -> str:
    if window.get("ceil_mode") and window.get("count_include_pad"):
        # Unlike AveragePool, QLinearAveragePool counts the padding that `ceil_mode` adds.
        pads, strides = window.get("pads", [0] * (2 * rank - 4)), window.get("strides", [1] * rank)
        ends = [pad + stride - 1 for pad, stride in zip(pads[rank - 2 :], strides)]
        window |= {"ceil_mode": 0, "pads": pads[: rank - 2] + ends}
    order = [0, rank - 1, *range(1, rank - 1)] if channels_last else list(range(rank))
    return _emit_permuted(writer, op_type, x, order, **window)


def _emit_unrounded(writer: GraphWriter, node: NodeProto, rank: int) -> tuple[str, int]:
    """Return the float result of `node`, and the input index of that result's scale."""
    op_type, attributes = node.op_type.removeprefix("QLinear"), get_attributes(node)

    def emit_operand(index: int, by_row: bool = False) -> str:
        return _emit_dequantize(writer, node, index, by_row)

    match op_type:
        case "Conv":
            operands = [emit_operand(0), emit_operand(3, True), *_emit_bias(writer, node, 8)]
            return writer.emit_node("Conv", *operands, **attributes), 6
        case "QGemm":
            operands = [emit_operand(0), emit_operand(3, bool(attributes.get("transB")))]
            bias = _emit_bias(writer, node, 6) or [writer.emit_constant(np.float32(0))]
            beta = attributes.get("alpha", 1.0)
            return writer.emit_node("Gemm", *operands, *bias, beta=beta, **attributes), 7
        case "Add" | "Mul" | "MatMul":
            lhs = emit_operand(0, op_type == "MatMul")
            return writer.emit_node(op_type, lhs, emit_operand(3)), 6
        case "Where":
            return writer.emit_node("Where", node.input[0], emit_operand(1), emit_operand(4)), 7
        case "Concat":
            operands = list(map(emit_operand, range(2, len(node.input), 3)))
            return writer.emit_node("Concat", *operands, **attributes), 0
        case "Softmax":
            return _emit_softmax(writer, emit_operand(0), rank, **attributes), 3
        case "AveragePool" | "GlobalAveragePool":
            return _emit_pool(writer, op_type, emit_operand(0), rank, **attributes), 3
    return writer.emit_node(op_type, emit_operand(0), **attributes), 3


def _make_operands_unsigned(writer: GraphWriter, node: NodeProto, signed_names: set[str]) -> None:
    """Add 128 to int8 operands and their zero points. Unsigned kernels do not saturate on AVX2."""

    def emit_unsigned(name: str) -> str:
        if not name:
            return writer.emit_constant(np.uint8(128))
        offset = writer.emit_constant(np.float32(128))
        shifted = writer.emit_node("Add", _emit_float(writer, name), offset)
        return writer.emit_node("Cast", shifted, to=TensorProto.UINT8)

    for indices in _INTEGER_OPERANDS[node.op_type]:
        if any(get_input(node, index) in signed_names for index in indices):
            node.input.extend([""] * (indices[1] + 1 - len(node.input)))
            for index in indices:
                node.input[index] = emit_unsigned(node.input[index])


def expand_quantized_operators(source: GraphProto, values: Mapping[str, np.ndarray]) -> GraphProto:
    """Return `source` with `QuantizeLinear` and `DynamicQuantizeLinear` as its only rounding nodes.

    `values` has the inputs and the results of the rounding nodes, for their ranks and dtypes.
    """
    writer = GraphWriter(source)
    signed_names = {x.name for x in source.initializer if x.data_type == TensorProto.INT8}
    signed_names |= {name for name, value in values.items() if value.dtype == np.int8}
    vector_names = {x.name for x in source.initializer if math.prod(x.dims) > 1}
    for node in map(copy.deepcopy, source.node):
        if is_rounding_node(node) and not node.op_type.endswith("QuantizeLinear"):
            result = values[node.output[0]]
            unrounded, index = _emit_unrounded(writer, node, result.ndim)
            scale = _emit_float(writer, node.input[index])
            zero = get_input(node, index + 1) or writer.emit_constant(result.dtype.type(0))
            # Of these operators, only QLinearMatMul may have a result scale for each row.
            axis = -2 if node.input[index] in vector_names else None
            node = helper.make_node(
                "QuantizeLinear", [unrounded, scale, zero], node.output, axis=axis
            )
        elif node.op_type in _INTEGER_OPERANDS:
            _make_operands_unsigned(writer, node, signed_names)
        elif node.op_type == "MatMulNBits":
            for attribute in node.attribute:
                if attribute.name == "accuracy_level":  # Level 4 quantizes the activations.
                    attribute.i = 0
        writer.graph.node.append(node)
    return writer.graph
