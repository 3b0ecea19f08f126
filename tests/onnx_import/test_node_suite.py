"""ONNX's node tests, through the standard backend interface."""

import functools
import re
import warnings

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import tilery.backends.onnx as backend
from tilery import TileryError
from tilery.base import DType

RANDOM = re.compile("bernoulli|training_dropout(?!_zero_ratio)")
UNSUPPORTED = {"DequantizePacked", "ImageDecoder", "TfIdfVectorizer"}
#: The expected values count what `ceil_mode` adds as padding. ONNX Runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
#: The expected values carry more rounding error than their tolerance, so float64 is used.
INEXACT = re.compile("test_attention_4d_causal_fp16|test_dft_inverse")
SHARD_COUNT = 8


@functools.cache
def load_cases():
    """Return the deterministic cases of the standard domain that use only tensors of numbers."""

    def is_plain(x):
        return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biufV"

    def convert_tensors(values):
        return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in values]

    with warnings.catch_warnings(action="ignore"):
        all_cases = load_model_tests(kind="node")
    for case in all_cases:
        case.data_sets = [tuple(map(convert_tensors, sides)) for sides in case.data_sets]
    return [
        case
        for case in all_cases
        if all(opset.domain in ("", "ai.onnx") for opset in case.model.opset_import)
        and all(is_plain(x) for side in case.data_sets[0] for x in side)
        and not RANDOM.search(case.name)
    ]


def evaluate_in_float64(name, inputs):
    model = next(case.model for case in load_cases() if case.name == name)
    wide = [np.float64(x) if x.dtype.kind == "f" else x for x in inputs]
    feeds = dict(zip([x.name for x in model.graph.input], wide))
    return [y.astype(inputs[0].dtype) for y in ReferenceEvaluator(model).run(None, feeds)]


def check_case(case, onnxruntime):
    if unsupported := UNSUPPORTED & {node.op_type for node in case.model.graph.node}:
        with pytest.raises(TileryError, match=unsupported.pop()):
            backend.prepare(case.model)
        return
    prepared = backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        if case.name == DISPUTED:
            expected = onnxruntime(case.model, {"x": inputs[0]})
        if INEXACT.match(case.name):
            expected = evaluate_in_float64(case.name.removesuffix("_expanded"), inputs)
        for actual, reference in zip(prepared.run(inputs), expected, strict=True):
            assert (actual.dtype, actual.shape) == (reference.dtype, reference.shape)
            if reference.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, reference)
                continue
            if DType(reference.dtype).is_narrow:
                np.testing.assert_array_equal(np.float64(actual), np.float64(reference))
                continue
            # ONNX's runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if reference.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(np.float64(actual), np.float64(reference), rtol, case.atol)


def check_cases(cases, onnxruntime):
    failures = []
    for case in cases:
        try:
            check_case(case, onnxruntime)
        except (AssertionError, TileryError) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert cases and not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_every_node_test(shard, onnxruntime, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_MB", "0")
    assert len(load_cases()) >= 2133
    check_cases(load_cases()[shard::SHARD_COUNT], onnxruntime)
