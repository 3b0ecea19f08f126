"""Quantizing the float weights of matmuls to the `block_weight_format` of a precision policy."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict

import numpy as np

from tilery.base import FLOAT32, PrecisionPolicy
from tilery.base.precision import WeightFormat
from tilery.graph import (
    Binding,
    Builder,
    Call,
    Constant,
    Function,
    Operand,
    Value,
    collect_used_values,
    get_tensor_type,
    rewrite_bindings,
)
from tilery.ir import IRModule
from tilery.passes.algebra import simplify_algebra
from tilery.passes.constant_propagation import propagate_float_constants
from tilery.passes.cse import eliminate_common_subexpressions
from tilery.passes.dce import eliminate_dead_code
from tilery.passes.inline import inline_calls
from tilery.passes.traversal import create_function_pass, walk_bindings
from tilery.runtime.memory import release_mapping
from tilery.targets.cpu.quantizer import compute_row_energies, quantize_matrix

#: The minimum K and N. In a smaller matrix, padding takes what fewer bits would save.
_MIN_K, _MIN_N = 64, 32
#: The bits of an output layer, such as an LM head, whose errors no later layer averages out.
_OUTPUT_LAYER_BITS = 6
#: The least norm of a row, relative to the median.
_MIN_NORM = 1e-12
#: The largest relative error of a quantized matrix, about twice that of normal weights in 4 bits.
_MAX_ERROR = 0.15
#: The range of a matrix's largest scale. Below it, products with the scales of activations may
#: underflow. Above it, no block encoding applies, to the matrix or to the siblings merged with it.
_MIN_SCALE, _MAX_SCALE = 2.0**-80, 2.0**60
_DTYPES = ("float32", "float16", "bfloat16")


def quantize_weights(module: IRModule, policy: PrecisionPolicy) -> IRModule:
    """Replace each `x @ w` by `(x * norms) @ quantize(w / norms)`, with one norm per row of `w`.

    A group's rows share a scale, so without this equilibration a small row would be rounded to
    zero. This runs before `PASSES`, which fold the weights that arrive quantized to floats.
    """
    if (format := policy.block_weight_format) is None:
        return module
    for run_pass in (
        inline_calls,
        propagate_float_constants,
        simplify_algebra,
        eliminate_common_subexpressions,
        eliminate_dead_code,
    ):
        module = run_pass(module)
    return create_function_pass(_WeightQuantizer(format).rewrite_function)(module)


class _WeightQuantizer:
    def __init__(self, format: WeightFormat) -> None:
        self.format = format
        self.quantize_siblings = functools.cache(_quantize_siblings)  # Layers may share weights.

    def rewrite_function(self, function: Function) -> Function:
        bindings = list(walk_bindings(function.body))
        operands = {b.value: pair for b in bindings if (pair := _match_matmul(b))}
        output_layers = _find_output_layers(bindings, set(operands))
        # The matmuls of one lhs share their norms, so that `merge_projections` can merge them.
        siblings: dict[tuple[Value, bool], list[Constant]] = defaultdict(list)
        for value, (lhs, weight) in operands.items():
            siblings[lhs, value in output_layers].append(weight)

        def rewrite_matmul(builder: Builder, binding: Binding) -> Operand | None:
            if (value := binding.value) not in operands:
                return None
            (source, weight), is_output_layer = operands[value], value in output_layers
            weights = tuple(dict.fromkeys(siblings[source, is_output_layer]))
            norms, quantized = self.quantize_siblings(weights, self.format, is_output_layer)
            if weight not in quantized:  # The norms of its siblings may be the cause.
                norms, quantized = self.quantize_siblings((weight,), self.format, is_output_layer)
            if weight not in quantized:
                return None
            assert isinstance(binding.operation, Call)
            lhs = builder.call("astype", binding.operation.args[0], dtype=FLOAT32)
            result = builder.call("matmul", builder.call("multiply", lhs, norms), quantized[weight])
            return builder.call("astype", result, dtype=get_tensor_type(value).dtype)

        return rewrite_bindings(function, rewrite_matmul)


def _match_matmul(binding: Binding) -> tuple[Value, Constant] | None:
    """Return the operands of a float matmul whose weight is worth quantizing."""
    match binding.operation:
        case Call("matmul", (Value() as lhs, Constant(np.ndarray() as matrix) as weight)):
            is_float = all(get_tensor_type(x).dtype in _DTYPES for x in (weight, binding.value))
            if is_float and matrix.ndim == 2:
                k, n = matrix.shape
                return (lhs, weight) if k >= _MIN_K and n >= _MIN_N else None
    return None


def _find_output_layers(bindings: list[Binding], layers: set[Value]) -> set[Value]:
    """Return the `layers` that depend on another one, and that no other one depends on."""
    operands = {binding.value: collect_used_values(binding.operation) for binding in bindings}
    successors, predecessors = set[Value](), set[Value]()
    for value, used in operands.items():
        if any(x in layers or x in successors for x in used):
            successors.add(value)
    for value, used in reversed(operands.items()):
        if value in layers or value in predecessors:
            predecessors.update(used)
    return (layers & successors) - predecessors


def _quantize_siblings(
    weights: tuple[Constant, ...], format: WeightFormat, is_output_layer: bool
) -> tuple[Constant, dict[Constant, Constant]]:
    """Return the joint row norms of `weights`, and each quantized weight that is accurate."""
    norms = np.sqrt(sum(compute_row_energies(weight.array) for weight in weights))
    median = np.median(norms[norms > 0]) if norms.any() else 1.0
    # The square of a row that is much smaller than the others may have underflowed.
    norms = np.maximum(norms / median, np.float32(_MIN_NORM))
    if is_output_layer:
        # Its large rows hold what all logits share, so dividing them would only add to the error.
        norms, format = np.minimum(norms, 1), dataclasses.replace(format, bits=_OUTPUT_LAYER_BITS)
    accepted = {}
    for weight in weights:
        quantized, error = quantize_matrix(weight.array, 1 / norms, format)
        release_mapping(weight.array)
        if error <= _MAX_ERROR and _MIN_SCALE <= np.abs(quantized.scales).max() <= _MAX_SCALE:
            accepted[weight] = quantized.pack_data()
    factor = _choose_scale_factor([x.scales for x in accepted.values()])
    scaled = {weight: x.replace(scales=x.scales * factor) for weight, x in accepted.items()}
    return Constant(norms / factor), {w: Constant(x) for w, x in scaled.items()}


def _choose_scale_factor(scales: list[np.ndarray]) -> np.float32:
    """Return the power of two that lifts the largest of `scales` to 2¹⁰, in float16's range."""
    peak = max((np.abs(x).max() for x in scales), default=0)
    return np.float32(2.0 ** min(max(10 - math.frexp(peak)[1], 0), 30))
