"""The reuse of kernels' object code between models, and its concurrent generation."""

import re
import threading

import numpy as np
import pytest

import tilery
from tilery import graph
from tilery.base import Target
from tilery.base.threads import run_in_thread
from tilery.codegen import llvm
from tilery.driver.compilation import build
from tilery.runtime import cache
from tilery.targets.cpu import objects


@pytest.fixture
def compiled_symbols(tmp_path, monkeypatch):
    """An empty cache, and a list of the functions of models that LLVM has compiled."""
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(objects, "_MIN_FUNCTIONS_TO_PARTITION", 1)
    symbols = []

    def compile_and_record(text, target):
        symbols.extend(re.findall(r'^define hidden .*? @"(.*?)\.local"', text, re.MULTILINE))
        return llvm.compile_object(text, target)

    monkeypatch.setattr(objects, "compile_object", compile_and_record)
    return symbols


@pytest.fixture
def compile_network(save_network, network, tmp_path):
    """A function that compiles the network with the weights of `seed`, and checks its results."""

    def compile_and_check(seed, **options):
        compute_expected = save_network(path := tmp_path / f"{seed}.onnx", seed)
        model, inputs = tilery.compile(path, **options), network.inputs()
        for actual, expected in zip(model(*inputs), compute_expected(*inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
        return model

    return compile_and_check


def test_other_weights_generate_no_code(compiled_symbols, compile_network, network, tmp_path):
    first = compile_network(1)
    assert {"softmax", "main.body"} <= set(compiled_symbols)
    compiled_symbols.clear()
    second, inputs = compile_network(2), network.inputs()
    assert not compiled_symbols
    assert (second.source(), second.explain()) == (first.source(), first.explain())
    assert "softmax" in str(second.profile(*inputs))
    second.export(tmp_path / "model.so")
    np.testing.assert_array_equal(tilery.load(tmp_path / "model.so")(*inputs), second(*inputs))


def test_other_weights_skip_the_dispatch(compiled_symbols, compile_network, monkeypatch):
    monkeypatch.setattr(build, "_MIN_BYTES_TO_CACHE_CODE", 1)
    first = compile_network(1)
    monkeypatch.delattr(build, "dispatch_tiles")
    second = compile_network(2)
    assert (second.source(), second.explain()) == (first.source(), first.explain())


def test_weights_with_another_storage_do_not_share_code(compiled_symbols):
    rng = np.random.default_rng(0)
    x, matrix = rng.standard_normal((5, 1024), np.float32), rng.random((1024, 1024), np.float32)
    sizes = set()
    for weight in (matrix, matrix.astype(np.float16).astype(np.float32), matrix[::-1]):
        builder, lhs = graph.Builder(), graph.parameter("x", x.shape, "float32")
        result = builder.call("matmul", lhs, graph.Constant(weight))
        model = tilery.compile(builder.function([lhs], result))
        np.testing.assert_allclose(model(x), x.astype(np.float64) @ weight, atol=1e-3)
        sizes.add(model.weight_bytes)
    assert len(sizes) == 1 + model.target.converts_float16


def test_the_target_is_part_of_the_key(compiled_symbols, compile_network, network):
    compile_network(1)
    expected = sorted(compiled_symbols)
    compiled_symbols.clear()
    tilery.compile(network.path, "cpu:x86-64-v2")
    assert sorted(compiled_symbols) == expected


def test_corrupt_kernels_are_compiled_again(compiled_symbols, compile_network):
    compile_network(1)
    expected = sorted(compiled_symbols)
    compiled_symbols.clear()
    for path in cache.get_directory().iterdir():
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    compile_network(2)
    assert sorted(compiled_symbols) == expected


def test_a_disabled_cache_stores_no_kernel(compiled_symbols, compile_network, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_MB", "0")
    compile_network(1)
    assert compiled_symbols and not cache.get_directory().exists()


def run_private_calls(increment, size):
    """Compile and run a module whose `main` calls seven private functions."""
    functions = "".join(
        f"""
    @T.prim_func(private=True)
    def step{index}(A: T.Buffer((1,), "float32")):
        A[0] = A[0] + T.float32({increment if index == 0 else 1})
"""
        for index in range(6)
    )
    calls = "".join(f"        Module.step{index}(A)\n" for index in range(6))
    module = tilery.parse(f"""
@I.ir_module
class Module:{functions}
    @T.prim_func(private=True)
    def scale(A: T.Buffer(({size!r},), "float32")):
        A[0] = A[0] * T.float32(3)

    @T.prim_func
    def main(A: T.Buffer((1,), "float32")):
{calls}        Module.scale(A)
""")
    tilery.compile(module)(data := np.zeros(1, np.float32))
    return data[0]


def test_only_changed_functions_are_compiled_again(compiled_symbols):
    assert run_private_calls(1, size=1) == 18
    compiled_symbols.clear()
    assert run_private_calls(2, size=1) == 21
    assert compiled_symbols == ["step0"]
    compiled_symbols.clear()
    # The caller's IR is the same, but it now passes the size.
    assert run_private_calls(2, size="n") == 21
    assert {"scale", "main.body"} <= set(compiled_symbols)


def test_llvm_runs_without_the_lock_of_llvmlite(monkeypatch):
    """Each thread waits for the other at the point where it would enter LLVM."""
    if llvm.get_thread_count(None) < 2:
        pytest.skip("There is one slot per CPU.")
    barrier, get_function = threading.Barrier(2, timeout=60), llvm._get_unlocked_function

    def get_synchronized_function(name):
        function = get_function(name)
        assert type(function) is not type(getattr(llvm.llvm.ffi.lib, name))
        return lambda *args: (barrier.wait(), function(*args))[1]

    text, target = "define i32 @f() { ret i32 7 }", Target.create("cpu")
    expected = llvm.compile_object(text, target)
    monkeypatch.setattr(llvm, "_get_unlocked_function", get_synchronized_function)
    pending = [run_in_thread(llvm.compile_object, text, target) for _ in range(2)]
    assert [wait() for wait in pending] == [expected] * 2
