"""Signal handlers run during long native calls, and their exceptions end those calls."""

import contextlib
import signal
import threading
import time

import numpy as np
import onnx.parser
import pytest

import tilery
from tilery.script import ir as I
from tilery.script import tirx as T

ONNX_HEADER = '<ir_version: 10, opset_import: ["": 21]>'
ENDLESS_COUNT = 1 << 62


@I.ir_module
class Kernels:
    """Each public kernel adds `count` to the elements of `A`, in time that grows with `count`."""

    @T.prim_func
    def while_loop(A: T.Buffer((2,), "float64"), count: T.int64):
        target = T.bind(A[0] + T.cast(count, "float64"))
        while A[0] < target:
            A[0] += 1.0
            A[1] += 1.0
            continue

    @T.prim_func
    def counted_loop(A: T.Buffer((2,), "float64"), count: T.int64):
        for i in range(2 * T.min(count, 1 << 60)):
            A[i % 2] += 1.0

    @T.prim_func
    def parallel_loop(A: T.Buffer((2,), "float64"), count: T.int64):
        for i in T.parallel(2):
            for _ in range(count):
                A[i] += 1.0

    @T.prim_func(private=True)
    def add_power_of_two(A: T.Buffer((2,), "float64"), exponent: T.int64):
        if exponent > 0:
            Kernels.add_power_of_two(A, exponent - 1)
            Kernels.add_power_of_two(A, exponent - 1)
        else:
            A[0] += 1.0
            A[1] += 1.0

    @T.prim_func
    def recursion(A: T.Buffer((2,), "float64"), count: T.int64):
        Kernels.add_power_of_two(A, T.popcount(count - 1))


@pytest.fixture(scope="module")
def kernels():
    return tilery.compile(Kernels, threads=2)


@contextlib.contextmanager
def handle_signal_after(seconds, handler, interval=0.0):
    """Run `handler` as the handler of a timer's signal."""
    previous_handler = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def check_is_interrupted(model, *args, **kwargs):
    with pytest.raises(KeyboardInterrupt), handle_signal_after(0.1, signal.default_int_handler):
        model(*args, **kwargs)


@pytest.mark.parametrize("name", ["while_loop", "counted_loop", "parallel_loop", "recursion"])
def test_kernel_is_interrupted_and_stays_usable(kernels, name):
    kernel = kernels[name]
    for _ in range(2):  # Only the second call takes the fast-call path.
        check_is_interrupted(kernel, np.zeros(2), ENDLESS_COUNT)
    kernel(values := np.zeros(2), 1 << 18)
    assert values.tolist() == [1 << 18] * 2


def test_loop_nest_over_tensors_is_interrupted():
    @T.prim_func
    def sum_distances(X: T.Buffer(("n",)), Y: T.Buffer(("n",))):
        for i, j in T.grid(X.shape[0], X.shape[0]):
            Y[i] += T.abs(X[i] - X[j])

    kernel, (x, y) = tilery.compile(sum_distances), np.ones((2, 4_000_000), np.float32)
    check_is_interrupted(kernel, x, y)


def test_loop_on_a_worker_thread_is_interrupted():
    @T.prim_func
    def spin(flags: T.Buffer((2,), "int64")):
        for i in T.parallel(2):
            if i == 0:  # The calling thread finishes once a worker has taken the other iteration.
                while T.atomic_load("int64", T.address_of(flags[1])) == 0:
                    T.atomic_add(T.address_of(flags[0]), 1)
            else:
                while T.atomic_add(T.address_of(flags[1]), 1) >= 0:
                    pass

    check_is_interrupted(tilery.compile(spin, threads=2), np.zeros(2, np.int64))


def compile_onnx_loop():
    return tilery.compile(
        onnx.parser.parse_model(f"""{ONNX_HEADER}
            m (int64 count, float[n] x) => (y) {{
                y = Loop(count, "", x) <body = b (int64 i, bool c, float[n] s)
                    => (bool d, float[n] t) {{ d = Identity(c) t = Neg(s) }}>
            }}""")
    )


def test_onnx_loop_is_interrupted_and_stays_usable(tmp_path):
    model, x = compile_onnx_loop(), np.ones(4, np.float32)
    model.export(tmp_path / "loop.so")
    for instance in (model, tilery.load(tmp_path / "loop.so")):
        check_is_interrupted(instance, np.array(ENDLESS_COUNT), x)
        check_is_interrupted(instance, np.array(ENDLESS_COUNT), x)
        check_is_interrupted(instance, np.array(ENDLESS_COUNT), x, out=np.empty_like(x))
        assert instance(3, x).tolist() == [-1] * 4


def test_onnx_scan_is_interrupted():
    model = tilery.compile(
        onnx.parser.parse_model(f"""{ONNX_HEADER}
            m (float[n] x, float[length] steps) => (y) {{
                y = Scan(x, steps) <num_scan_inputs = 1, body = b (float[n] s, float step)
                    => (float[n] t) {{ t = Add(s, step) }}>
            }}""")
    )
    check_is_interrupted(model, *np.ones((2, 10_000_000), np.float32))
    assert model([1.0], [2.0, 3.0]).tolist() == [6]


def test_torch_while_loop_is_interrupted():
    import torch

    class Count(torch.nn.Module):
        def forward(self, i, limit):
            return torch.while_loop(lambda i: i < limit, lambda i: (i + 1,), (i,))[0]

    zero = torch.tensor(0)
    model = tilery.compile(torch.export.export(Count(), (zero, torch.tensor(3))))
    check_is_interrupted(model, zero, torch.tensor(ENDLESS_COUNT))
    assert model(zero, torch.tensor(5)) == 5


def test_handler_that_returns_lets_the_call_finish():
    """The handler runs during the call, and may itself call the model."""

    @T.prim_func
    def wait_for_flag(flag: T.Buffer((1,), "int64")):
        while T.atomic_load("int64", T.address_of(flag[0])) < 2:
            pass

    kernel, flag = tilery.compile(wait_for_flag), np.zeros(1, np.int64)

    def increment_flag(*_):
        kernel(np.array([2]))
        flag[0] += 1

    with handle_signal_after(0.05, increment_flag, interval=0.05):
        kernel(flag)
    assert flag[0] >= 2


def test_exception_of_a_handler_propagates_unchanged(kernels):
    error = TimeoutError("deadline")

    def raise_error(*_):
        raise error

    with pytest.raises(TimeoutError) as caught, handle_signal_after(0.05, raise_error):
        kernels["while_loop"](np.zeros(2), ENDLESS_COUNT)
    assert caught.value is error
    with pytest.raises(tilery.TileryError, match="wrong dtype"):
        kernels["while_loop"](np.zeros(2, np.float32), 1)


def test_interrupt_leaves_the_calls_of_other_threads_running(kernels):
    values, limit = np.zeros(2), float(ENDLESS_COUNT)
    thread = threading.Thread(
        target=kernels["while_loop"], args=(values, ENDLESS_COUNT), daemon=True
    )
    thread.start()
    check_is_interrupted(kernels["while_loop"], np.zeros(2), ENDLESS_COUNT)
    assert thread.is_alive()
    while thread.is_alive():
        values[0] = limit
        time.sleep(0.001)


def test_sigint_ends_a_process_in_an_endless_loop(run_python, tmp_path):
    compile_onnx_loop().export(tmp_path / "loop.so")
    code = """
        import os, signal, sys, threading, tilery
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = tilery.load(sys.argv[1])
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model(1 << 62, [1.0])
        except KeyboardInterrupt:
            print(model(1, [1.0]))
    """
    assert run_python(code, tmp_path / "loop.so") == "[-1.]"


def test_recursion_that_exhausts_the_stack_raises():
    module = tilery.parse("""
        @I.ir_module
        class Module:
            @T.prim_func
            def main(A: T.Buffer((1,), "int64"), depth: T.int64):
                if depth > 0:
                    Module.main(A, depth - 1)
                    A[0] += 1
    """)
    kernel, results = tilery.compile(module), []

    def recurse():
        with pytest.raises(tilery.TileryError, match="recursion is too deep"):
            kernel(np.zeros(1, np.int64), ENDLESS_COUNT)
        kernel(total := np.zeros(1, np.int64), 1000)
        results.append(total[0])

    recurse()
    (thread := threading.Thread(target=recurse)).start()
    thread.join()
    assert results == [1000, 1000]


def test_graph_without_loops_does_not_poll(network):
    assert "tilery_poll" not in tilery.compile(network.path).source("llvm")
