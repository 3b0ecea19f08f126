"""Fixtures that build and run small ONNX models."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilery
from tilery.driver.inspection.locate import import_for_inputs
from tilery.frontends.onnx.loading import ModelFile
from tilery.graph.verify import verify


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _run_interpreted(model, feeds):
    module, rest = import_for_inputs(ModelFile(model), feeds, None)
    verify(module)
    return _as_tuple(tilery.interpret(module)(*rest.values()))


def _run_compiled(model, feeds):
    return _as_tuple(tilery.compile(model)(**feeds))


@pytest.fixture(params=[_run_interpreted, _run_compiled], ids=["interpreted", "compiled"])
def run(request):
    """Return a function from a model and its feeds to a tuple of outputs."""
    return request.param


@pytest.fixture(scope="session")
def interpreted():
    return _run_interpreted


@pytest.fixture(scope="session")
def compiled():
    return _run_compiled


@pytest.fixture(scope="session")
def onnxruntime():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def run_session(model, feeds):
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)

    return run_session


@pytest.fixture(scope="session")
def parse():
    """Return a function that parses the text of a graph and its functions into a model."""

    def parse_model(text, opset=21, domains=""):
        header = f'<ir_version: 10, opset_import: ["": {opset}{domains}]>'
        return onnx.parser.parse_model(f"{header} {text}")

    return parse_model


@pytest.fixture(scope="session")
def one_node():
    """Return a function that builds a one-node model and its feeds.

    An input in a list is a constant, and None is omitted. With `symbolic`, the first input has
    dynamic dimensions.
    """

    def make_model(op, *inputs, outputs=1, opset=21, symbolic=False, **attributes):
        names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
        operands = dict(zip(names, inputs))
        feeds = {name: x for name, x in operands.items() if isinstance(x, np.ndarray)}
        input_infos = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [f"n{axis}" for axis in range(x.ndim)] if symbolic and name == "in0" else x.shape,
            )
            for name, x in feeds.items()
        ]
        weights = [
            numpy_helper.from_array(np.asarray(x[0]), name)
            for name, x in operands.items()
            if isinstance(x, list)
        ]
        results = [onnx.ValueInfoProto(name=f"out{i}") for i in range(outputs)]
        node = helper.make_node(op, names, [result.name for result in results], **attributes)
        graph = helper.make_graph([node], op, input_infos, results, weights)
        opsets = [helper.make_opsetid("", opset)]
        opsets += [helper.make_opsetid(node.domain, 1)] if node.domain else []
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds

    return make_model
