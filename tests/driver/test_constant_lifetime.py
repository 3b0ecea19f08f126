"""Packing frees each constant as it goes, which needs every other reference to be gone."""

import gc

import numpy as np
import pytest

import tilery
from tilery import graph
from tilery.driver.compilation.pipeline import plan_module
from tilery.driver.compilation.sources import import_module


def create_projections():
    rng, builder = np.random.default_rng(0), graph.Builder()
    x = graph.parameter("x", (8, 64), "float32")
    weights = [graph.Constant(rng.standard_normal((64, 64), np.float32)) for _ in range(3)]
    query, key, value = (builder.call("matmul", x, weight) for weight in weights)
    scores = builder.call("matmul", query, builder.call("permute_dims", key))
    return builder.function([x], builder.call("matmul", builder.call("nn.softmax", scores), value))


@pytest.mark.parametrize("precision", ["float32", "fast", "int8", "int4"])
def test_passes_leave_no_reference_cycle_that_holds_constants(network, precision):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for create_source in (lambda: network.path, create_projections):
            target = tilery.Target.create("cpu")
            plan_module(import_module(create_source()), target, precision)
        gc.collect()
        referents = gc.get_referents(*gc.garbage)
        assert not [x.shape for x in referents if isinstance(x, np.ndarray) and x.size > 64]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
