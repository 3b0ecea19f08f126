"""Checking a quantized ONNX model whose outputs are not within the tolerance of a reference.

A last-bit difference before a rounding node changes an integer by one, and later layers amplify
that. So the model is compiled again with every quantized tensor as an output (the trace), and the
reference computes each segment between rounding nodes from the trace's integers. Errors then cannot
accumulate: each integer must be within half a step of the unrounded reference, plus the tolerance.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto

from tilery.base import TileryError
from tilery.cli.quantized import graphs
from tilery.cli.quantized.definitions import expand_quantized_operators
from tilery.cli.quantized.rounding import compare_rounding
from tilery.cli.reference import (
    compute_relative_error,
    detect_onnxruntime_saturation,
    run_compiled_graph,
    run_reference_graph,
)
from tilery.cli.sources import ModelSpec
from tilery.frontends.onnx.functions import describe_node, iterate_nodes
from tilery.frontends.onnx.loading import ModelFile

type Values = Mapping[str, np.ndarray]

#: The multiple of the measured sensitivity by which two correct executions may differ.
SENSITIVITY_MARGIN = 2.0
_QUANTIZED_OPERATORS = {
    *("DequantizeLinear", "MatMulNBits", "DynamicQuantizeMatMul", "QGemm"),
    *("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat"),
}


@dataclass
class QuantizationReport:
    tensor_count: int = 0
    element_count: int = 0
    #: The elements that were rounded to the other side of a tie, in the tensors that passed.
    flip_count: int = 0
    #: The maximum distance of such an element's unrounded value from the tie, in steps.
    max_tie_distance: float = 0.0
    #: The relative error of each output, given the quantized tensors.
    segment_errors: dict[str, float] = field(default_factory=dict)
    #: The relative difference of each output from the trace's.
    trace_errors: dict[str, float] = field(default_factory=dict)
    #: The relative difference that rounding flips cause, measured if a trace error requires it.
    sensitivity: dict[str, float] = field(default_factory=dict)
    first_difference: str | None = None
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def format_lines(self) -> list[str]:
        lines = [
            f"Compared {self.tensor_count} quantized tensors ({self.element_count:,} elements), "
            f"each from the same quantized inputs: {self.flip_count:,} rounding flips, at most "
            f"{self.max_tie_distance:.2g} steps from a tie."
        ] * bool(self.tensor_count)
        for name, error in self.segment_errors.items():
            lines.append(f"{name}: relative error {error:.2g} from the same quantized inputs")
        for name, sensitivity in self.sensitivity.items():
            lines.append(
                f"{name}: differs by {self.trace_errors[name]:.2g} from the build that was "
                f"compared, which stores every quantized tensor. Rounding flips cause "
                f"{sensitivity:.2g}, so a smaller fault in fused code is not detected."
            )
        omitted_count = len(self.failures) - 3
        omitted = [f"{omitted_count} more results are wrong."] * (omitted_count > 0)
        return [*lines, *self.notes, *self.failures[:3], *omitted]


def is_quantized(file: ModelFile) -> bool:
    nodes = iterate_nodes(file.proto.graph.node)
    return any(x.op_type in _QUANTIZED_OPERATORS or graphs.is_rounding_node(x) for x in nodes)


def trace_model(spec: ModelSpec, inputs: Values) -> dict[str, np.ndarray]:
    """Return the outputs and the quantized tensors of the compiled model."""
    file = ModelFile(spec.path)
    return run_compiled_graph(spec, file, graphs.expose_quantized_tensors(file.proto.graph), inputs)


def _compute_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative error, which a rounding flip must not make infinite for integers."""
    return compute_relative_error(actual.astype(np.float64), expected.astype(np.float64))


class _Checker:
    def __init__(
        self, engine: str, spec: ModelSpec, file: ModelFile, inputs: Values, tolerance: float
    ) -> None:
        self.engine, self.spec, self.file = engine, spec, file
        self.inputs, self.tolerance, self.report = dict(inputs), tolerance, QuantizationReport()
        self.output_names = [x.name for x in file.proto.graph.output]
        self.trace = trace_model(spec, inputs)
        self.source = graphs.expose_quantized_tensors(file.proto.graph)
        self.graph = expand_quantized_operators(self.source, self.inputs | self.trace)
        self.nodes = graphs.list_rounding_nodes(self.graph)
        #: The dtype in which each quantized tensor is computed before it is rounded.
        self.unrounded_dtypes: dict[str, np.dtype[Any]] = {}

    def run_reference(self, graph: GraphProto, inputs: Values) -> dict[str, np.ndarray]:
        all_inputs = {**self.inputs, **inputs}
        return run_reference_graph(self.engine, self.spec.path, self.file, graph, all_inputs)

    def check_segments(self) -> None:
        report = self.report
        quantized = {name: self.trace[name] for node in self.nodes for name in node.output}
        output_names = [name for name in self.output_names if name not in quantized]
        names = output_names + [name for node in self.nodes for name in node.input if name]
        graph = graphs.cut_at_quantized_tensors(self.graph, quantized, names)
        expected = self.run_reference(graph, quantized)
        labels = {x.output[0]: describe_node(x) for x in graphs.list_rounding_nodes(self.source)}
        for node in self.nodes:
            result = compare_rounding(node, quantized, expected, self.tolerance)
            self.unrounded_dtypes[node.output[0]] = expected[node.input[0]].dtype
            report.tensor_count += 1
            report.element_count += result.element_count
            if result.passed:
                report.flip_count += result.mismatch_count
                report.max_tie_distance = max(report.max_tie_distance, result.max_excess)
                continue
            label = labels[node.output[0]]
            report.first_difference = report.first_difference or label
            report.failures.append(
                f"Wrong at the {label}: {result.description}. "
                f"{result.mismatch_count:,} of {result.element_count:,} elements differ."
            )
        for name in output_names:
            error = compute_relative_error(self.trace[name], expected[name])
            report.segment_errors[name] = error
            if not error <= self.tolerance:
                report.failures.append(f"Wrong after the last quantized tensor before {name!r}.")

    def measure_sensitivity(self) -> dict[str, float]:
        """Return how far the outputs move if each unrounded value changes by the tolerance.

        The two runs have opposite signs, so every element near a tie flips in one of them.
        """
        sensitivity = dict.fromkeys(self.output_names, 0.0)
        for sign in (1, -1):
            random, factors = np.random.default_rng(0), {}
            for name, dtype in self.unrounded_dtypes.items():
                signs = random.choice([sign, -sign], self.trace[name].shape)
                factors[name] = np.asarray(1 + self.tolerance * signs, dtype)
            graph, inputs = graphs.perturb_before_rounding(self.graph, factors, self.output_names)
            for name, value in self.run_reference(graph, inputs).items():
                error = _compute_difference(value, self.trace[name])
                sensitivity[name] = max(sensitivity[name], error)
        return sensitivity

    def check_against_trace(self, outputs: Values) -> None:
        """Compare `outputs` with the trace's, whose additional outputs change operator fusion."""
        report = self.report
        errors = {x: _compute_difference(outputs[x], self.trace[x]) for x in self.output_names}
        report.trace_errors = errors
        names = [name for name, error in errors.items() if not error <= self.tolerance]
        if report.failures or not names:
            return
        sensitivity = self.measure_sensitivity()
        for name in names:
            limit = self.tolerance + SENSITIVITY_MARGIN * sensitivity[name]
            if errors[name] <= limit < np.inf:
                report.sensitivity[name] = sensitivity[name]
                continue
            report.failures.append(
                f"Wrong in fused code: {name!r} differs by {errors[name]:.2g} from the build that "
                f"stores every quantized tensor, and rounding flips cause {sensitivity[name]:.2g}."
            )

    def add_notes(self) -> None:
        model, notes = self.file.proto, self.report.notes
        nodes = [*model.graph.node, *(node for x in model.functions for node in x.node)]
        total_count = sum(map(graphs.is_rounding_node, iterate_nodes(nodes)))
        if count := total_count - len(graphs.list_rounding_nodes(model.graph)):
            notes.append(
                f"{count} rounding nodes are in subgraphs or functions, or have no 8- or 16-bit "
                "integer result. Their rounding flips count as errors."
            )
        if self.engine == "onnxruntime":
            saturation = ", which saturate on this CPU" * detect_onnxruntime_saturation()
            notes.append(
                f"For this comparison ONNX Runtime ran without its int8 kernels{saturation}."
            )


def check_quantized_model(
    engine: str, spec: ModelSpec, inputs: Values, outputs: Values, tolerance: float
) -> QuantizationReport | None:
    """Check the compiled model's `outputs`. Return None if the model is not quantized."""
    if not is_quantized(file := ModelFile(spec.path)):
        return None
    try:
        checker = _Checker(engine, spec, file, inputs, tolerance)
        checker.check_segments()
        checker.check_against_trace(outputs)
    except TileryError as error:
        return QuantizationReport(failures=[f"Cannot compare the quantized tensors: {error}"])
    checker.add_notes()
    return checker.report
