"""TILERY_VERIFY_PASSES, which conftest.py sets, runs the verifier after every pass."""

import pytest

import tilery
from tilery.driver.compilation import pipeline
from tilery.driver.compilation.sources import import_module

KERNEL = "@T.prim_func\ndef main(A: T.Buffer((4,))):\n    A[0] = 1.0"


def remove_parameters(module):
    return module.with_functions({"main": module["main"].replace(params=())})


def lower_kernel():
    pipeline.lower_module(
        import_module(tilery.parse(KERNEL)), tilery.Target.create("cpu"), "float32"
    )


def test_invalid_ir_is_attributed_to_its_graph_pass(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", [("faulty", remove_parameters)])
    with pytest.raises(AssertionError, match="'faulty' produced invalid IR"):
        lower_kernel()


def test_last_stage_is_verified_only_on_request(monkeypatch):
    monkeypatch.setattr(pipeline, "lower_tiles", lambda module, *_: (remove_parameters(module), []))
    with pytest.raises(AssertionError, match="'dispatch' produced invalid IR"):
        lower_kernel()
    monkeypatch.delenv("TILERY_VERIFY_PASSES")
    lower_kernel()
