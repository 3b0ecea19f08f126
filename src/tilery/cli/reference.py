"""The reference results and the error metric of `tilery check`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tilery
from tilery.base import TileryError
from tilery.cli.sources import ModelSpec, read_source
from tilery.driver.compilation.sources import import_module
from tilery.ir import IRModule

if TYPE_CHECKING:
    from onnx import GraphProto

    from tilery.frontends.onnx.loading import ModelFile


def run_reference(engine: str, spec: ModelSpec, function: str, inputs: dict[str, Any]) -> Any:
    if engine == "onnxruntime":
        return _run_onnxruntime(spec.path, inputs)
    if not spec.is_onnx:
        module = import_module(read_source(spec.path), spec.shapes)
        return tilery.interpret(module)[function](*inputs.values())
    from tilery.driver.inspection.locate import import_for_inputs
    from tilery.frontends.onnx.loading import ModelFile

    module, feeds = import_for_inputs(ModelFile(spec.path), inputs, spec.shapes)
    return tilery.interpret(module)(*feeds.values())


def find_first_difference(
    engine: str, spec: ModelSpec, inputs: dict[str, Any], tolerance: float
) -> str | None:
    """Return the first node of an ONNX model whose result is not within `tolerance`."""
    from tilery.driver.inspection.locate import find_first_differing_node

    def is_close(names: Sequence[str], module: IRModule, feeds: dict[str, Any]) -> bool:
        model = _compile_module(spec, module)
        if engine == "interpreter":
            expected = tilery.interpret(module)(*feeds.values())
        else:
            expected = _run_onnxruntime(spec.path, inputs, outputs=names)
        results = (x if isinstance(x, tuple) else (x,) for x in (model(*feeds.values()), expected))
        return all(compute_relative_error(a, b) <= tolerance for a, b in zip(*results))

    return find_first_differing_node(spec.path, inputs, spec.shapes, is_close)


def _compile_module(spec: ModelSpec, module: IRModule) -> tilery.CompiledModel:
    options = spec.target, spec.precision, spec.threads
    return tilery.compile(module, *options, database=spec.database)


def _run_imported_graph(
    build: Callable[[IRModule], Any],
    file: ModelFile,
    graph: GraphProto,
    inputs: Mapping[str, Any],
    shapes: Mapping[str, Any] | None,
) -> dict[str, np.ndarray]:
    """Run `graph`, which has the initializers of `file`, as the callable that `build` returns."""
    from tilery.driver.inspection.locate import import_for_inputs

    file = copy.copy(file)
    file.proto = copy.deepcopy(file.proto)
    file.proto.graph.CopyFrom(graph)
    module, feeds = import_for_inputs(file, inputs, shapes)
    results = build(module)(*feeds.values())
    arrays = map(np.asarray, results if isinstance(results, tuple) else (results,))
    return dict(zip((x.name for x in graph.output), arrays))


def run_compiled_graph(
    spec: ModelSpec, file: ModelFile, graph: GraphProto, inputs: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Compile and run a variant of the graph in `file`, and return its outputs by name."""
    return _run_imported_graph(lambda x: _compile_module(spec, x), file, graph, inputs, spec.shapes)


def run_reference_graph(
    engine: str, path: Path, file: ModelFile, graph: GraphProto, inputs: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Run a variant of the graph in `file` node by node, and return its outputs by name."""
    if engine == "onnxruntime":
        names = [x.name for x in graph.output]
        return dict(zip(names, _run_onnxruntime(path, inputs, names, graph)))
    shapes = {name: np.shape(value) for name, value in inputs.items()}
    return _run_imported_graph(tilery.interpret, file, graph, inputs, shapes)


def _run_onnxruntime(
    path: Path,
    inputs: dict[str, Any],
    outputs: Sequence[str] | None = None,
    graph: GraphProto | None = None,
) -> Any:
    """Run the model for `outputs`. The nodes and inputs of `graph` replace its own, unoptimized."""
    try:
        import onnx
        import onnxruntime

        source: Path | bytes = path
        options = onnxruntime.SessionOptions()
        if outputs is not None:
            model = onnx.load(path, "protobuf", load_external_data=False)
            del model.graph.output[:]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
            if graph is not None:
                del model.graph.node[:], model.graph.input[:]
                model.graph.node.extend(graph.node)
                model.graph.input.extend(graph.input)
                levels = onnxruntime.GraphOptimizationLevel
                options.graph_optimization_level = levels.ORT_DISABLE_ALL
                options.log_severity_level = 3  # It warns of each unused initializer.
            source = model.SerializeToString()
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(path.parent))
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        return tuple(session.run(None, inputs))
    except Exception as error:
        raise TileryError(f"ONNX Runtime cannot run {path}: {error}") from None


def detect_onnxruntime_saturation() -> bool:
    """Return whether ONNX Runtime's uint8 × int8 GEMM saturates, as on x86 without VNNI."""
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["": 13]>
        probe (uint8[4, 4] a, int8[4, 4] b) => (int32[4, 4] y) { y = MatMulInteger(a, b) }""")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    inputs = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    return bool((session.run(None, inputs)[0] != 4 * 255 * 127).any())


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the norm of the difference, divided by the norm of `expected`.

    It is infinite unless shapes, integers, NaNs and infinities agree exactly.
    """
    expected = np.asarray(expected)
    if actual.shape != expected.shape or actual.dtype.kind in "biu":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    scale = np.abs(expected[finite]).max(initial=0)
    if not scale:
        return math.inf if actual[finite].any() else 0.0
    actual, expected = actual[finite] / scale, expected[finite] / scale
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
