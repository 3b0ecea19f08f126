"""The CPython fast-call path, which every call after the first tries."""

import ctypes
import pickle
import platform
import sys
import weakref

import numpy as np
import pytest
import torch

import tilery
from tilery.runtime import fast_call
from tilery.runtime.model import _EntryCaller
from tilery.script import tirx as T


@T.prim_func
def scale(A: T.Buffer(("n",), "int16", strides=("stride",)), by: T.float32, plus: T.int32):
    for i in range(A.shape[0]):
        A[i] = T.cast(T.cast(A[i], "float32") * by, "int16") + T.cast(plus, "int16")


@pytest.fixture
def require_fast_call(monkeypatch):
    """Return a function that calls a model once, and then fails any call on the slow path."""

    def warm_up(model, *args):
        model(*args)
        monkeypatch.setattr(_EntryCaller, "call_entry", lambda *_: pytest.fail("slow path"))
        return model

    return warm_up


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_plain_tensors_use_the_fast_call_path(require_fast_call, network, wrap):
    model = require_fast_call(tilery.compile(network.path), *network.inputs())
    for sizes in [(2, 5), (1, 1), (70, 500)]:
        inputs = pickle.loads(pickle.dumps(network.inputs(*sizes)))
        ids, factors = map(wrap, inputs)
        out = tuple(wrap(np.empty((*sizes, 32), np.float32)) for _ in "ab")
        for results in (model(ids, scale=factors), model(ids, factors, out=out)):
            assert [type(result) for result in results] == [type(ids)] * 2
            network.check(results, *inputs)
            results[0][...] = 0
    with pytest.raises(tilery.TileryError, match=r"'scale': wrong size.*\n  tensor: shape \[70, 1"):
        model(scale=wrap(np.ones((70, 1, 1), np.float32)), ids=ids)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_kernel_accepts_strides_and_scalars(require_fast_call, wrap):
    kernel = require_fast_call(tilery.compile(scale), np.zeros(1, np.int16), 1.0, 0)
    array = np.arange(6, dtype=np.int16)
    assert kernel(wrap(array[1::2]), 2.0, -1) is None
    kernel(array[::-5], plus=1, by=3)
    assert array.tolist() == [1, 1, 2, 5, 4, 28]


def test_negated_torch_view_is_resolved(network):
    model, (ids, factors) = tilery.compile(network.path), network.inputs()
    for _ in range(2):
        network.check(model(ids, torch._neg_view(torch.tensor(-factors))), ids, factors)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_reference_counts_are_unchanged(require_fast_call, network, wrap):
    """Counts are compared only in the same expression: CPython 3.14 borrows references."""
    inputs = list(map(wrap, network.inputs()))
    model = require_fast_call(tilery.compile(network.path), *inputs)
    out = model(*inputs)
    objects = [*inputs, *out, np.dtype("float32"), np.dtype("int64")]
    counts_before = list(map(sys.getrefcount, objects))
    for _ in range(1000):
        references = list(map(weakref.ref, model(*inputs)))
        assert [reference() for reference in references] == [None, None]
        model(*inputs, out=out)
    assert list(map(sys.getrefcount, objects)) == counts_before
    result_count, fresh_count = map(sys.getrefcount, [model(*inputs)[0], wrap(np.ones(1))])
    assert result_count == fresh_count


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It reads glibc's statistics.")
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_no_memory_is_leaked(require_fast_call, network, wrap):
    class MallocInfo(ctypes.Structure):
        _fields_ = (("other", ctypes.c_size_t * 7), ("used_bytes", ctypes.c_size_t * 3))

    get_malloc_info = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))
    inputs = list(map(wrap, network.inputs()))
    model = require_fast_call(tilery.compile(network.path), *inputs)
    out, call_count = model(*inputs), 5000

    def measure_memory_after_calls():
        for _ in range(call_count):
            model(*inputs)
            model(*inputs, out=out)
        return np.array([get_malloc_info().used_bytes[0], sys.getallocatedblocks()])

    before = measure_memory_after_calls()
    assert (measure_memory_after_calls() - before < call_count).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tilery.runtime.object_layout.NUMPY_ABI_VERSION", 0x03000000),
        ("tilery.runtime.object_layout.OBJECT_HEAD_BYTES", 32),
        ("tilery.runtime.object_layout.WRITEABLE_FLAG", 0x2000),
        ("numpy._core._multiarray_umath._ARRAY_API", None),
        ("sys.abiflags", "t"),
    ],
)
def test_unknown_object_layout_disables_the_fast_call_path(monkeypatch, name, value):
    kernel, values = tilery.compile(scale), np.ones(2, np.int16)
    monkeypatch.setattr(name, value)
    monkeypatch.setattr(fast_call, "get_numpy_api", fast_call.get_numpy_api.__wrapped__)
    for _ in range(2):
        kernel(values, 2.0, 1)
    assert values.tolist() == [7, 7]
    assert kernel._fast_call is fast_call.skip_fast_call


def test_python_exits_while_other_threads_call(network, run_python):
    code = """
        import sys, threading, numpy as np, tilery
        model, started = tilery.compile(sys.argv[1]), threading.Semaphore(0)

        def keep_calling(inputs=(np.ones((1, 9), "i8"), np.ones((1, 9, 1), "f4"))):
            while model(*inputs):
                started.release()

        for _ in range(4):
            threading.Thread(target=keep_calling, daemon=True).start()
        print(all(started.acquire() for _ in range(100)))
    """
    assert run_python(code, network.path) == "True"
