import numpy as np
import pytest

import tilery
from tilery import llm
from tilery.llm.loading import build_module
from tilery.llm.weights import SafetensorsWeights


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_generation_in_the_simulator(save_model, family):
    saved = save_model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 1})
    model = llm.load(saved.directory, target="cuda:sm_90a")
    assert ".entry" in model.step.source("ptx")
    module = build_module(model.config, SafetensorsWeights(saved.directory), "float32")
    model.step = tilery.interpret(module, "cuda:sm_90a")
    ids = [5, 17, 200]
    tokens = list(model.generate(ids, 3, ignore_end=True))
    expected = saved.compute_logits(ids + tokens[:-1])
    assert tokens == expected[-3:].argmax(1).tolist()
    np.testing.assert_allclose(model.logits(ids + tokens[:-1]), expected, atol=2e-4)
