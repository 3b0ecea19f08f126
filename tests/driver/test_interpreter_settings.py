"""What another thread observes of the process-wide interpreter settings during a compile."""

import contextlib
import gc
import sys
import threading

import numpy as np
import pytest

import tilery
from tilery.dispatch import defining_loops, register_dispatch, unregister_dispatch, variant_function
from tilery.ir import Var
from tilery.tensor import Buffer, Load, PrimFunc, Store


def get_settings():
    return sys.getrecursionlimit(), gc.get_threshold(), gc.isenabled(), sys.getswitchinterval()


@pytest.fixture
def observe_settings(monkeypatch):
    """A context manager that yields the set of the settings that a second thread has read."""
    monkeypatch.setenv("TILERY_CACHE_MB", "0")

    @contextlib.contextmanager
    def observe():
        observed, stop = {get_settings()}, threading.Event()

        def poll_settings():
            while not stop.wait(0.001):
                observed.add(get_settings())

        def record_call(setter):
            def call(*args):
                setter(*args)
                observed.add(get_settings())

            return call

        # Polling alone could miss a short change.
        monkeypatch.setattr(sys, "setrecursionlimit", record_call(sys.setrecursionlimit))
        monkeypatch.setattr(gc, "disable", record_call(gc.disable))
        thread = threading.Thread(target=poll_settings)
        thread.start()
        try:
            yield observed
        finally:
            stop.set()
            thread.join()

    return observe


def create_sum_kernel(term_count):
    """Return a kernel that stores one expression of depth `term_count`."""
    data, index = Buffer.create("data", (4,), "float32"), Var("index")
    value = element = Load(data, (index,))
    for _ in range(term_count - 1):
        value += element
    return PrimFunc((data, index), (Store(data, (index,), value),))


@pytest.mark.parametrize("kind", ["path", "proto", "kernel"])
def test_compile_changes_no_setting_under_another_thread(observe_settings, network, kind):
    import onnx

    sources = {"path": network.path, "proto": onnx.load(network.path)}
    source = sources.get(kind) or create_sum_kernel(10)
    with observe_settings() as observed:
        tilery.compile(source)
    assert observed == {get_settings()}


def test_deep_program_raises_only_the_recursion_limit(observe_settings):
    initial_settings, kernel = get_settings(), create_sum_kernel(600)
    with observe_settings() as observed:
        model = tilery.compile(kernel)
    model(data := np.ones(4, np.float32), 2)
    assert data.tolist() == [1, 1, 600, 1]
    assert {settings[1:] for settings in observed} == {initial_settings[1:]}
    assert len(observed) == 2 and get_settings() == initial_settings


def test_too_deep_program_is_rejected_under_another_thread(observe_settings):
    with observe_settings(), pytest.raises(tilery.TileryError, match="nests too deeply"):
        tilery.compile(create_sum_kernel(20_000))


def test_gc_is_paused_only_without_other_threads(run_python):
    code = """
        import gc, threading
        from tilery.ir.recursion import pause_gc

        for _ in range(2):
            with pause_gc():
                print(gc.isenabled())
            threading.Thread(target=threading.Event().wait, daemon=True).start()
    """
    assert run_python(code).split() == ["False", "True"]


def test_deep_variant_is_not_rejected_under_another_thread(observe_settings):
    def build_deep_variant(call, context, depth=1500):
        if depth:
            return build_deep_variant(call, context, depth - 1)
        return variant_function(call, defining_loops)

    kernel = tilery.parse("@T.prim_func\ndef main(A: T.Buffer((4,))):\n    Tx.zero(A)")
    register_dispatch("zero", "cpu", variant="deep", priority=100)(build_deep_variant)
    try:
        with observe_settings():
            explanation = str(tilery.compile(kernel).explain())
    finally:
        unregister_dispatch("zero", "cpu", "deep")
    assert "deep" in explanation and "RecursionError" not in explanation


def test_compile_without_other_threads_restores_the_switch_interval(run_python):
    code = """
        import sys, tilery

        sys.setswitchinterval(0.25)
        tilery.compile(tilery.parse("@T.prim_func\\ndef f(A: T.Buffer((3,))):\\n    A[2] = 0.25"))
        print(sys.getswitchinterval())
    """
    assert run_python(code, TILERY_CACHE_MB=0) == "0.25"


@pytest.mark.parametrize("threshold", [0, 123])
def test_compile_without_other_threads_restores_the_gc_threshold(run_python, threshold):
    code = """
        import gc, sys, tilery

        gc.set_threshold(int(sys.argv[1]))
        tilery.compile(tilery.parse("@T.prim_func\\ndef f(A: T.Buffer((3,))):\\n    A[2] = 0.5"))
        print(gc.get_threshold()[0])
    """
    assert int(run_python(code, threshold, TILERY_CACHE_MB=0)) == threshold
