"""Lowering fused kernels to GPU blocks and threads."""

from __future__ import annotations

import numpy as np

from tilery.base import FLOAT32
from tilery.ir import compute_fingerprint, const, get_constant_int, structural_equal
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.fusion import is_constant
from tilery.lower.kernels import Attention, Contraction, Kernel
from tilery.lower.nest.analysis import collect_loads
from tilery.lower.nest.loop_nest import LoopNest, RowwiseKernel
from tilery.targets.cuda.attention import emit_attention_kernels
from tilery.targets.cuda.loops import emit_nest_kernels, emit_rowwise_kernel
from tilery.targets.cuda.matmul import emit_matmul_kernels
from tilery.targets.cuda.packed_weights import PACKED_VARIANT, can_pack_weight, pack_weight
from tilery.targets.cuda.stages import choose_operand_dtype, strip_widening_cast
from tilery.tensor import Body, Buffer, Load
from tilery.tensor.compute import Stage
from tilery.tensor.evaluate import evaluate_stage
from tilery.tensor.quantized import QuantizedWeight


def _pack_quantized_rhs(kernel: Contraction, context: CompileContext) -> Contraction | None:
    """Return `kernel` with an rhs that decodes packed words, if its rhs is a quantized matrix."""
    if not isinstance(rhs := kernel.rhs, Load) or kernel.batch_axes.variables:
        return None
    weight, axes = context.constants.get(rhs.buffer), kernel.k_axes + kernel.n_axes
    if not isinstance(weight, QuantizedWeight) or not can_pack_weight(weight):
        return None
    if not structural_equal((rhs.indices, rhs.buffer.shape), (axes.variables, axes.extents)):
        return None
    if (key := (rhs.buffer, PACKED_VARIANT)) not in (cache := context.derived_constants):
        cache[key] = pack_weight(weight, context.constants)
    return kernel.replace(rhs=cache[key].decode_element(*rhs.indices), variant=PACKED_VARIANT)


def prepare_kernel(kernel: Kernel, context: CompileContext) -> Kernel:
    """Pack a quantized rhs. Store any other constant rhs as [batch, N, K], in whole vectors."""
    if not isinstance(kernel, Contraction) or kernel.accumulator.dtype is not FLOAT32:
        return kernel
    if packed := _pack_quantized_rhs(kernel, context):
        return packed
    axes = kernel.batch_axes + kernel.n_axes + kernel.k_axes
    sizes = [get_constant_int(x.size, 0) for x in (kernel.batch_axes, kernel.n_axes, kernel.k_axes)]
    if not all(sizes) or not is_constant(kernel.rhs, context.constants, axes):
        return kernel
    value = strip_widening_cast(kernel.rhs)
    if (dtype := choose_operand_dtype(context.policy, kernel.lhs, value)) is not FLOAT32:
        value = value.astype(dtype)
    key = (
        tuple(load.buffer for load in collect_loads(value)),
        compute_fingerprint((axes, value, sizes)),
    )
    if key not in (cache := context.derived_constants):
        stage = Stage(Buffer("rhs", axes.extents, value.dtype), axes.variables, value)
        arrays = {buffer: np.asarray(context.constants[buffer]) for buffer in key[0]}
        data = evaluate_stage(stage, arrays, {}).reshape(sizes)
        if padding := -sizes[2] % 8:
            data = np.concatenate([data, np.zeros((*sizes[:2], padding), data.dtype)], 2)
        cache[key] = Buffer.create("rhs", data.shape, value.dtype)
        context.constants[cache[key]] = data
    return kernel.replace(rhs=const(0, FLOAT32), weights=cache[key])


def lower_kernel(kernel: Kernel, context: CompileContext, choices: Choices) -> Body:
    """Return the statements of a prepared kernel. The fallback schedules a `Program` later."""
    match kernel:
        case LoopNest():
            return emit_nest_kernels(kernel)
        case RowwiseKernel():
            return emit_rowwise_kernel(kernel)
        case Contraction():
            return emit_matmul_kernels(kernel, context, choices)
        case Attention():
            return emit_attention_kernels(kernel, context, choices)
    return kernel.body
