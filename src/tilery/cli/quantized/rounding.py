"""Comparing the integers that a compiled model produced with a reference's unrounded values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from tilery.cli.quantized.graphs import get_attributes


@dataclass(frozen=True)
class RoundingResult:
    """The comparison of one quantized tensor. Distances are in quantization steps."""

    element_count: int
    #: The elements that differ from the reference's rounded value.
    mismatch_count: int
    #: The maximum distance from the unrounded value, minus the half step that rounding explains.
    max_excess: float
    #: The excess that the tolerance permits: that fraction of the integer range.
    limit: float
    #: The element that has `max_excess`, with both values.
    description: str

    @property
    def passed(self) -> bool:
        return self.max_excess <= self.limit


def _compare_integers(
    actual: np.ndarray, unrounded: np.ndarray, tolerance: float, label: str
) -> RoundingResult:
    info = np.iinfo(actual.dtype)
    limit = tolerance * (info.max - info.min)
    if actual.shape != unrounded.shape and (actual.size, unrounded.size) != (1, 1):
        description = f"the shape is {actual.shape}, expected {unrounded.shape}"
        return RoundingResult(actual.size, actual.size, math.inf, limit, description)
    if not actual.size:
        return RoundingResult(0, 0, 0.0, limit, "")
    integers, expected = actual.ravel(), np.clip(unrounded.ravel(), info.min, info.max)
    expected = np.where(np.isnan(expected), integers, expected)  # ONNX does not define the result.
    distances = np.abs(integers - expected)
    worst = int(distances.argmax())
    index = list(map(int, np.unravel_index(worst, actual.shape)))
    description = f"{label}{index or ''} is {integers[worst]}, expected {expected[worst]:.3f}"
    excess = max(float(distances[worst]) - 0.5, 0.0)
    return RoundingResult(actual.size, int((distances > 0.5).sum()), excess, limit, description)


def _broadcast_params(params: np.ndarray, shape: tuple[int, ...], node: NodeProto) -> np.ndarray:
    """Return the scale or the zero point of the `QuantizeLinear` `node`, in float64."""
    attributes, params = get_attributes(node), params.astype(np.float64)
    if params.size == 1:
        return params.reshape(())
    axis = attributes.get("axis", 1) % len(shape)
    if block_size := attributes.get("block_size"):
        return np.asarray(params.take(np.arange(shape[axis]) // block_size, axis))
    return params.reshape(-1, *[1] * (len(shape) - 1 - axis))


def _compare_dynamic_quantization(
    x: np.ndarray, results: list[np.ndarray], tolerance: float
) -> RoundingResult:
    """Check the scale, then the zero point under that scale, then the integers under both."""
    integers, scale, zero = results
    low, high = x.min(initial=0), x.max(initial=0)
    expected_scale = (high - low) / 255
    if (
        0 < expected_scale < math.inf
        and not (error := abs(scale / expected_scale - 1)) <= tolerance
    ):
        description = f"the scale is {scale:.6g}, expected {expected_scale:.6g}"
        return RoundingResult(x.size, 0, float(error) * 255, tolerance * 255, description)
    result = _compare_integers(zero, np.asarray(-low / scale), tolerance, "the zero point")
    if not result.passed:
        return result
    return _compare_integers(integers, x / scale + zero, tolerance, "element")


@np.errstate(all="ignore")
def compare_rounding(
    node: NodeProto,
    actual: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    tolerance: float,
) -> RoundingResult:
    """Compare the `actual` outputs of a quantize `node` with its `expected` inputs."""
    x, *params = (expected[name] for name in node.input if name)
    if x.dtype == np.float16:  # ONNX divides in this type.
        tolerance += float(np.finfo(np.float16).eps)
    x, results = x.astype(np.float64), [actual[name] for name in node.output]
    if node.op_type == "DynamicQuantizeLinear":
        return _compare_dynamic_quantization(x, results, tolerance)
    scale, *zero = (_broadcast_params(values, x.shape, node) for values in params)
    return _compare_integers(results[0], np.asarray(x / scale + sum(zero)), tolerance, "element")
