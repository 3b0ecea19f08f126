"""Folding scales and padding into the adjacent convolutions and matmuls."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tilery.graph import (
    Binding,
    Builder,
    Call,
    Constant,
    Function,
    GetItem,
    Operand,
    TensorType,
    Value,
    constant,
    get_tensor_type,
    rewrite_bindings,
)
from tilery.ir import get_constant_int
from tilery.ops.window import split_padding
from tilery.passes.traversal import (
    count_uses,
    create_call_pass,
    create_function_pass,
    get_operands,
    has_type,
)


@dataclass(frozen=True)
class _Affine:
    """`call · scale + shift`. Both are float64, and have an element for each output channel."""

    call: Call
    scale: np.ndarray
    shift: np.ndarray
    sources: tuple[str, ...]


@create_function_pass
def fold_scales(function: Function) -> Function:
    """Fold batch norms, and constant per-channel scales, into the preceding weights.

    The result and the weights must have no other use, so that neither is duplicated.
    """
    uses = count_uses(function)
    #: Layers and their biases, by the value that holds them.
    layers: dict[Operand | None, _Affine] = {}

    def fold_binding(builder: Builder, binding: Binding) -> Operand | None:
        value, call = binding.value, binding.operation
        if isinstance(call, GetItem) and call.index == 0 and isinstance(call.source, Value):
            norm = builder.get_producer(call.source, "nn.batch_norm")
            if norm is None or uses[call.source] != 1:
                return None
            call = norm
        elif not isinstance(call, Call) or call.op == "nn.batch_norm":
            return None
        if (channels := _count_channels(call)) is not None:
            if uses[value] == 1 and uses[call.args[1]] == 1:  # type: ignore[index]
                layers[value] = _Affine(
                    call, np.ones(channels), np.full(channels, -0.0), builder.sources
                )
            return None
        source = next((arg for arg in call.args if arg in layers), None)
        if source is None or not has_type(source, value.type):
            return None
        if (layer := _compose_affine(layers.pop(source), call, source)) is None:
            return None
        builder.sources = layer.sources + builder.sources
        layer = replace(layer, sources=builder.sources)
        result: Operand | None = value
        if (layer.scale != 1).any():
            result, layer = _emit_scaled_layer(builder, layer, get_tensor_type(value)) or (
                None,
                layer,
            )
        if result is not None and uses[value] == 1:
            layers[result] = layer
        return None if result is value else result

    return rewrite_bindings(function, fold_binding)


def _count_channels(call: Call) -> int | None:
    """Return the output channel count, if `call` has constant weights that can be scaled."""
    if call.op not in ("conv", "conv_transpose", "matmul") or call.attrs["out_dtype"] is not None:
        return None
    weight = call.args[1]
    if not isinstance(weight, Constant) or weight.type.dtype not in ("float32", "float64"):
        return None
    if weight.quantized is not None:
        return None
    shape: tuple[int, ...] = weight.data.shape
    if call.op == "matmul":
        return shape[1] if len(shape) == 2 else None
    return shape[0] if call.op == "conv" else shape[1] * int(call.attrs["groups"])


def _get_channel_axis(call: Call, rank: int) -> int:
    return rank - 1 if call.op == "matmul" else 1


def _compose_affine(layer: _Affine, call: Call, source: Operand) -> _Affine | None:
    """Return `layer` followed by `call`, if that is affine in each channel."""
    rank, count = len(get_tensor_type(source).shape), len(layer.scale)
    axis, is_lhs = _get_channel_axis(layer.call, rank), call.args[0] is source
    others = [arg for arg in call.args if arg is not source]
    constants = [arg.array for arg in others if isinstance(arg, Constant)]
    if not constants or len(constants) != len(others):
        return None
    with np.errstate(all="ignore"):
        if call.op == "nn.batch_norm":
            if call.attrs["axis"] % rank != axis or (terms := _get_norm_terms(call)) is None:
                return None
            mean, scale, beta = terms
            shift = beta - mean * scale
        elif call.op in ("add", "multiply") or (call.op in ("subtract", "divide") and is_lhs):
            shape = (1,) * (rank - constants[0].ndim) + constants[0].shape
            if constants[0].size != shape[axis]:
                return None
            c = constants[0].reshape(-1).astype(np.float64)
            scale = c if call.op == "multiply" else 1 / c if call.op == "divide" else np.ones(1)
            shift = c if call.op == "add" else -c if call.op == "subtract" else np.full(1, -0.0)
        else:
            return None
        scale = np.broadcast_to(scale, count)
        return replace(layer, scale=layer.scale * scale, shift=layer.shift * scale + shift)


def _emit_scaled_layer(
    builder: Builder, layer: _Affine, result: TensorType
) -> tuple[Operand, _Affine] | None:
    """Emit the layer with scaled weights, and its bias, unless a value would over- or underflow."""
    call, weight = layer.call, layer.call.args[1]
    assert isinstance(weight, Constant)
    data, rank = weight.data, len(result.shape)
    if call.op == "conv_transpose":  # Its weights are [groups · inputs, outputs per group, ...].
        groups = call.attrs["groups"]
        factors = np.repeat(layer.scale.reshape(groups, -1), len(data) // groups, axis=0)
    else:
        factors = layer.scale if call.op == "conv" else layer.scale[None]
    factors = factors.reshape(factors.shape + (1,) * (data.ndim - factors.ndim))
    if not (np.isfinite(layer.scale).all() and np.isfinite(layer.shift).all()):
        return None
    try:
        with np.errstate(all="raise"):
            scaled, shift = data * factors.astype(data.dtype), layer.shift.astype(data.dtype)
    except FloatingPointError:
        return None
    scaled_call = call.replace(args=(call.args[0], Constant(scaled)))
    value = builder.emit(scaled_call, result)
    if shift.any():
        trailing = (1,) * (rank - 1 - _get_channel_axis(call, rank))
        value = builder.call("add", value, Constant(shift.reshape(-1, *trailing)))
    return value, _Affine(scaled_call, np.ones_like(layer.scale), layer.shift, layer.sources)


@create_function_pass
def decompose_batch_norms(function: Function) -> Function:
    """Decompose each batch norm that was not folded into arithmetic with constants."""

    def decompose_binding(builder: Builder, binding: Binding) -> Operand | None:
        item = binding.operation
        if not isinstance(item, GetItem) or item.index != 0:
            return None
        call = builder.get_producer(item.source, "nn.batch_norm")
        if call is None or (terms := _get_norm_terms(call)) is None:
            return None
        x, result_type = get_operands(call)[0], get_tensor_type(binding.value)
        if result_type.dtype not in ("float32", "float64"):
            return None
        trailing = (1,) * (len(result_type.shape) - 1 - call.attrs["axis"] % len(result_type.shape))
        with np.errstate(over="ignore"):
            for op, term in zip(("subtract", "multiply", "add"), terms):
                x = builder.call(op, x, constant(term.reshape(-1, *trailing), result_type.dtype))
        return x

    return rewrite_bindings(function, decompose_binding)


def _get_norm_terms(call: Call) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the mean, scale and bias of a batch norm, if they are constant."""
    attrs, constants = call.attrs, [x.array for x in call.args[1:] if isinstance(x, Constant)]
    if attrs["training"] or len(constants) < 4:
        return None
    gamma, beta, mean, variance = (data.astype(np.float64) for data in constants)
    with np.errstate(all="ignore"):
        scale = (gamma if attrs["scale"] else 1) / np.sqrt(variance + attrs["epsilon"])
    return mean, scale, beta if attrs["center"] else np.full(1, -0.0)


def is_zero_padding(pad: Call) -> bool:
    """Return whether the `nn.pad` call `pad` fills with +0."""
    fill = pad.attrs["pad_value"]
    is_zero = isinstance(fill, int | float) and fill == 0 and math.copysign(1, fill) > 0
    return is_zero and pad.attrs["pad_mode"] == "constant"


def _merge_padding(builder: Builder, conv: Call, _: TensorType) -> Operand | None:
    """Merge a zero padding of the input of `conv` into its `padding` attribute."""
    pad = builder.get_producer(conv.args[0], "nn.pad")
    if pad is None or not is_zero_padding(pad):
        return None
    widths = [get_constant_int(w) for w in pad.attrs["pad_width"]]
    existing = sum(split_padding(conv.attrs["padding"], len(widths) // 2 - 2), ())
    all_widths = (*widths, *map(get_constant_int, existing))
    if any(widths[:4]) or any(width is None or width < 0 for width in all_widths):
        return None
    padding = [a + (b or 0) for a, b in zip(existing, widths[4::2] + widths[5::2])]
    return builder.call("conv", pad.args[0], conv.args[1], **conv.attrs | {"padding": padding})


fold_padding = create_call_pass({"conv": _merge_padding})
