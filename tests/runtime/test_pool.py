"""Concurrent callers share the thread pool. Each scenario runs in a process of its own."""

import shutil
import textwrap

import pytest

PRELUDE = '''
import faulthandler, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, numpy.random, tilery

faulthandler.register(signal.SIGALRM, chain=True)
signal.alarm(120)
module = tilery.parse("""
    @I.ir_module
    class Kernels:
        @T.prim_func
        def identify(ids: T.Buffer(("n",), "int64"), is_done: T.Buffer((1,), "int64")):
            for i in T.parallel(ids.shape[0], annotations={"grain": 1}):
                T.atomic_store(T.address_of(ids[i]), T.call_extern("int64", "pthread_self"))
                if T.atomic_load("int64", T.address_of(is_done[0])) == 0:
                    T.call_extern("int32", "usleep", T.int32(200))

        @T.prim_func
        def count(counts: T.Buffer(("n",), "int64")):
            for i in T.parallel(counts.shape[0], annotations={"grain": 1}):
                T.atomic_add(T.address_of(counts[i]), 1)

        @T.prim_func
        def nest(ids: T.Buffer(("m", "n"), "int64"), is_done: T.Buffer((1,), "int64")):
            for i in T.parallel(ids.shape[0], annotations={"grain": 1}):
                row = T.decl_buffer((ids.shape[1],), "int64", data=T.address_of(ids[i, 0]))
                Kernels.identify(row, is_done)
""")

def wait_until(is_met):
    while not is_met():
        time.sleep(0.005)

class LongCall:
    """A call that runs until it is stopped, and records the thread of each iteration."""

    def __init__(self, threads):
        self.ids, self.is_done = np.zeros(1 << 12, np.int64), np.zeros(1, np.int64)
        self.kernel = tilery.compile(module, threads=threads)["identify"]
        self.thread = threading.Thread(target=self.call_repeatedly, daemon=True)
        self.thread.start()

    def call_repeatedly(self):
        while not self.is_done[0]:
            self.kernel(self.ids, self.is_done)

    def count_active_threads(self):
        self.ids[:] = 0
        time.sleep(0.03)
        return len(set(self.ids.tolist()) - {0})

    def wait_for_threads(self, expected):
        wait_until(lambda: self.count_active_threads() == expected)

    def stop(self):
        self.is_done[0] = 1
        self.thread.join()

def check_counts(kernel, seed, call_count):
    for length in np.random.default_rng(seed).integers(0, 300, call_count):
        kernel(counts := np.zeros(length, np.int64))
        assert (counts == 1).all()
'''
#: Under either limit, the pool's capacity is the largest `threads` of the callers.
CPU_LIMITS = {
    "affinity": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n",
    "quota": "from tilery.runtime import host\nhost.read_cpu_quotas = lambda: [1.5]\n",
}


@pytest.fixture
def run_scenario(run_python):
    def run_code(code, *args, setup=""):
        text = PRELUDE + setup + textwrap.dedent(code) + "\nprint('passed')"
        assert run_python(text, *args) == "passed"

    return run_code


@pytest.mark.parametrize("limit", CPU_LIMITS)
def test_workers_move_between_callers_during_their_loops(run_scenario, limit):
    code = """
        first = LongCall(8)
        first.wait_for_threads(8)
        second = LongCall(8)
        for call in (first, second):
            call.wait_for_threads(4)
        first.stop()
        second.wait_for_threads(8)
        third = LongCall(2)
        third.wait_for_threads(2)
        second.wait_for_threads(6)
        second.stop(), third.stop()
    """
    run_scenario(code, setup=CPU_LIMITS[limit])


def test_nested_loop_runs_on_the_thread_of_its_outer_iteration(run_scenario):
    run_scenario("""
        ids = np.zeros((8, 16), np.int64)
        tilery.compile(module, threads=4)["nest"](ids, np.zeros(1, np.int64))
        assert (ids == ids[:, :1]).all() and 1 <= len(set(ids[:, 0])) <= 4 and ids.all()
    """)


def test_more_callers_than_slots_finish(run_scenario):
    run_scenario("""
        kernel, barrier = tilery.compile(module, threads=3)["identify"], threading.Barrier(80)

        def call(_):
            barrier.wait()
            kernel(ids := np.zeros(300, np.int64), np.zeros(1, np.int64))
            return ids.all()

        with ThreadPoolExecutor(80) as executor:
            assert all(executor.map(call, range(80)))
    """)


@pytest.mark.parametrize("is_exported", [False, True])
def test_each_iteration_runs_once_under_contention_and_after_forks(
    run_scenario, tmp_path, is_exported
):
    if is_exported and not shutil.which("cc"):
        pytest.skip("needs a linker")
    code = """
        models = [tilery.compile(module, threads=threads) for threads in (2, 5, 12)]
        if sys.argv[2] == "True":
            models[0].export(sys.argv[1])
            models = [tilery.load(sys.argv[1], model.threads) for model in models]

        def submit_checks(executor, call_count):
            kernels = (models[seed % 3]["count"] for seed in range(6))
            return [executor.submit(check_counts, x, i, call_count) for i, x in enumerate(kernels)]

        with ThreadPoolExecutor(6) as executor:
            futures = submit_checks(executor, 3000)
            for _ in range(5):
                if (child := os.fork()) == 0:
                    signal.alarm(60)
                    results = submit_checks(ThreadPoolExecutor(6), 50)
                    os._exit(any(future.exception() for future in results))
                assert os.waitpid(child, 0)[1] == 0
            for future in futures:
                future.result()
    """
    run_scenario(code, tmp_path / "kernels.so", is_exported)
