"""Threads, forks, idle CPU use and memory use in a long-running server."""

import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilery
from tilery.runtime import host
from tilery.script import tirx as T


@pytest.fixture(scope="module")
def wide(save_network, tmp_path_factory):
    """A network with enough work to use its threads."""
    path = tmp_path_factory.mktemp("wide") / "wide.onnx"
    return path, save_network(path, width=256)


def test_many_threads_share_one_model(wide, network):
    model = tilery.compile(wide[0], threads=2)

    def call_and_check(index):
        inputs = network.inputs(1 + index % 3, 1 + index * 7 % 90)
        if index % 5 == 0:
            with pytest.raises(tilery.TileryError, match=str(1000 + index)):
                model(np.full_like(inputs[0], 1000 + index), inputs[1])
        np.testing.assert_allclose(model(*inputs)[1], wide[1](*inputs)[1], atol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call_and_check, range(300)))


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_the_gil_is_released(kind):
    @T.prim_func
    def handshake(flags: T.Buffer((2,), "int64"), iteration_count: T.int64):
        T.atomic_store(T.address_of(flags[0]), 1)
        for _ in range(iteration_count):
            if T.atomic_load("int64", T.address_of(flags[1])) > 0:
                T.atomic_store(T.address_of(flags[0]), 2)
                break

    kernel, flags = tilery.compile(handshake), np.zeros(2, np.int64)
    tensor = pytest.importorskip("torch").from_numpy(flags) if kind == "torch" else flags
    kernel(tensor, 0)
    flags[0] = 0
    thread = threading.Thread(target=kernel, args=(tensor, 10**10))
    thread.start()
    while not flags[0]:
        time.sleep(0.001)
    flags[1] = 1
    thread.join()
    assert flags[0] == 2


PRELUDE = """
        import gc, os, sys, threading, time, numpy as np, tilery
        model = tilery.compile(sys.argv[1], threads=2)

        def call_model(model, batch=4, length=64):
            return model(np.ones((batch, length), np.int64), np.ones((batch, length, 1), "f4"))[0]

        def get_resident_mb():
            gc.collect()
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE") / 1e6
"""


def test_a_forked_child_works_even_if_a_call_was_running(wide, run_python):
    code = """
        expected, stop = call_model(model), []

        def call_repeatedly():
            while not stop:
                call_model(model)

        threading.Thread(target=call_repeatedly).start()
        for _ in range(10):
            if not (child := os.fork()):
                __import__("signal").alarm(60)
                is_correct = np.array_equal(call_model(model), expected)
                new_model = tilery.compile(sys.argv[1], threads=2)
                is_correct &= np.array_equal(call_model(new_model), expected)
                has_workers = len(os.listdir("/proc/self/task")) > 1
                os._exit(0 if is_correct and has_workers else 1)
            print(os.waitpid(child, 0)[1], end="")
        stop.append(True)
    """
    assert run_python(PRELUDE + code, wide[0], OPENBLAS_NUM_THREADS=1) == "0" * 10


def test_a_thread_that_outlives_the_main_one_can_compile(wide, run_python):
    code = """
        import sys, threading, tilery

        def serve():
            threading.main_thread().join()
            print(tilery.compile(sys.argv[1])([[1]], [[[1.0]]])[1].sum().round(3))

        threading.Thread(target=serve).start()
    """
    assert run_python(code, wide[0], TILERY_CACHE_MB=0) == "1.0"


def test_an_idle_model_uses_no_cpu(wide, run_python):
    code = """
        call_model(model)
        time.sleep(0.3)
        start = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - start)
    """
    assert float(run_python(PRELUDE + code, wide[0], OPENBLAS_NUM_THREADS=1)) < 0.005


def test_out_of_memory_raises(wide, run_python):
    code = """
        import resource
        expected = call_model(model)
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + 300_000_000,) * 2)
        for batch in (400, 200, 120):
            try:
                call_model(model, batch, 2000)
            except tilery.TileryError:
                print("raised")
        print(np.array_equal(call_model(model), expected))
    """
    assert run_python(PRELUDE + code, wide[0]).split() == ["raised"] * 3 + ["True"]


@pytest.mark.parametrize("external", [False, True])
def test_compile_does_not_duplicate_weights_in_memory(network, run_python, tmp_path, external):
    import onnx.parser

    layers = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(10))
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[n, 1600] x0) => (float[n, 1600] x10) {{ {layers} }}""")
    for i, weight in enumerate(np.random.default_rng(0).random((10, 1600, 1600), np.float32)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=external)
    code = """
        before = get_resident_mb()
        tilery.compile(sys.argv[2])
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3 - before)
    """
    peak_growth = run_python(
        PRELUDE + code, network.path, tmp_path / "model.onnx", TILERY_CACHE_MB=0
    )
    assert float(peak_growth) < 1.5 * 10 * 1600**2 * 4e-6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's allocator")
def test_repeated_large_outputs_cause_no_page_faults(wide, run_python):
    code = """
        import resource

        def count_faults(length):
            for _ in range(20):
                call_model(model, 1, length)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

        print(max(-count_faults(length) + count_faults(length) for length in (2000, 9000)))
    """
    assert int(run_python(PRELUDE + code, wide[0])) < 1000


def test_threads_follow_the_affinity(network, run_python):
    code = "import os, sys, tilery; os.sched_setaffinity(0, [int(sys.argv[2])])\n"
    code += "print(tilery.compile(sys.argv[1]).threads)"
    assert run_python(code, network.path, min(os.sched_getaffinity(0))) == "1"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "300000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/gone", {}, 64),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, groups, files, expected):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quotas = list(host.read_cpu_quotas(tmp_path))
    monkeypatch.setattr(host, "read_cpu_quotas", lambda: quotas)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert host.get_thread_count(None) == expected


@pytest.mark.slow
def test_memory_is_constant_over_many_calls(wide, run_python):
    code = """
        random = np.random.default_rng(0)

        def run_calls(count):
            for batch, length in random.integers(1, (4, 20), (count, 2)):
                call_model(model, batch, length)
                if length == 7:
                    try:
                        model([[50]], [[[1.0]]])
                    except tilery.TileryError:
                        pass
            for _ in range(count // 100):
                thread = threading.Thread(target=call_model, args=(model,))
                thread.start()
                thread.join()
            return get_resident_mb()

        print(-run_calls(10_000) + run_calls(100_000))
    """
    assert float(run_python(PRELUDE + code, wide[0])) < 3


@pytest.mark.slow
def test_memory_is_constant_over_loading_and_discarding(wide, run_python):
    code = """
        def run_rounds(count):
            for _ in range(count):
                call_model(tilery.compile(sys.argv[1], threads=2))
            return get_resident_mb()

        print(-run_rounds(20) + run_rounds(200))
    """
    assert float(run_python(PRELUDE + code, wide[0])) < 5


@pytest.mark.slow
def test_memory_is_constant_over_compiling_and_discarding(wide, run_python):
    code = """
        import onnx.parser

        def run_rounds(sizes):
            for n in sizes:
                source = onnx.parser.parse_model(f'''<ir_version: 9, opset_import: ["": 18]>
                    g (float[m, {n}] x) => (float[m, {n}] y) {{ y = Add(x, w) }}''')
                ones = np.ones((1, n), np.float32)
                source.graph.initializer.append(onnx.numpy_helper.from_array(ones, "w"))
                assert tilery.compile(source)(ones).sum() == 2 * n
            return get_resident_mb()

        print(-run_rounds(range(50_000, 50_020)) + run_rounds(range(40_000, 40_200)))
    """
    assert float(run_python(PRELUDE + code, wide[0])) < 5
