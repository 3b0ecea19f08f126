"""A child that is forked while other threads compile, load or call."""

import textwrap

import pytest

PRELUDE = """
import faulthandler, gc, itertools, os, signal, sys, threading, time, tilery

def compile_kernel(factor):
    return tilery.compile(tilery.parse(f'''
        @T.prim_func
        def scale(A: T.Buffer(("n",))):
            for i in T.parallel(A.shape[0]):
                A[i] = A[i] * {factor}'''))

def check_kernel(kernel, factor):
    import numpy as np
    kernel(values := np.ones(1000, np.float32))
    assert (values == factor).all()

def check_in_child(check):
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(60)
        try:
            check()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def start_thread(function):
    threading.Thread(target=function, daemon=True).start()
"""


@pytest.fixture
def run_scenario(run_python):
    def run_code(code, *args):
        # Exit without finalization, since the daemon threads are still running.
        ending = "\nprint('passed', flush=True)\nos._exit(0)"
        assert run_python(PRELUDE + textwrap.dedent(code) + ending, *args) == "passed"

    return run_code


def test_child_compiles_after_a_fork_during_a_call_of_llvm(run_scenario):
    run_scenario("""
        from llvmlite.binding import ffi

        def get_settings():
            return sys.getrecursionlimit(), gc.get_threshold(), gc.isenabled()

        def check():
            assert get_settings() == initial_settings
            check_kernel(compile_kernel(factor), factor)

        initial_settings = get_settings()
        compile_kernel(2)
        start_thread(lambda: [compile_kernel(factor) and None for factor in range(100, 10_000)])
        for factor in range(3, 7):
            while ffi.lib._lock._lock.acquire(blocking=False):
                ffi.lib._lock._lock.release()
                time.sleep(0.001)
            check_in_child(check)
    """)


@pytest.mark.parametrize("module", ["numpy", "tilery.driver.compilation.build"])
def test_child_compiles_after_a_fork_during_the_first_imports(run_scenario, module):
    code = """
        os.environ["TILERY_CACHE_MB"] = "0"
        start_thread(lambda: compile_kernel(2))
        while sys.argv[1] not in sys.modules:
            time.sleep(0.0005)
        check_in_child(lambda: check_kernel(compile_kernel(3), 3))
    """
    run_scenario(code, module)


def test_child_parses_after_a_fork_during_a_warning(run_scenario):
    """From Python 3.14 on, `warnings` holds a lock that `catch_warnings` also needs."""
    run_scenario("""
        import warnings

        def show_slowly(message, *_):
            if str(message) == "slow":
                is_showing.set()
                time.sleep(0.3)

        compile_kernel(2)
        is_showing, warnings.showwarning = threading.Event(), show_slowly
        start_thread(lambda: warnings.warn("slow"))
        is_showing.wait()
        check_in_child(lambda: check_kernel(compile_kernel(2), 2))
    """)


def test_child_restores_the_recursion_limit_that_another_thread_raised(run_scenario):
    run_scenario("""
        from tilery.ir.recursion import pause_gc, raise_recursion_limit

        def block_while_parsing():
            with raise_recursion_limit(), pause_gc():
                is_parsing.set()
                threading.Event().wait()

        def check():
            assert gc.isenabled() and sys.getrecursionlimit() == initial_limit

        initial_limit, is_parsing = sys.getrecursionlimit(), threading.Event()
        start_thread(block_while_parsing)
        is_parsing.wait()
        check_in_child(check)
        assert sys.getrecursionlimit() > initial_limit
    """)


def test_child_resets_only_the_locks_that_other_threads_hold(run_scenario):
    run_scenario("""
        import pickle
        from tilery.base.fork import ForkSafeLock

        def hold_lock():
            with other_lock:
                is_locked.set()
                threading.Event().wait()

        def check():
            forking_lock.lock.release()
            with other_lock, forking_lock:
                pass

        other_lock, forking_lock, is_locked = ForkSafeLock(), ForkSafeLock(), threading.Event()
        start_thread(hold_lock)
        is_locked.wait()
        with forking_lock, pickle.loads(pickle.dumps(other_lock)):
            check_in_child(check)
    """)


def test_child_does_not_resume_a_parallel_loop_of_its_parent(run_scenario):
    run_scenario("""
        import numpy as np

        kernel = tilery.compile(tilery.parse('''
            @T.prim_func
            def count(counts: T.Buffer(("n",), "int64"), repeat_count: T.int64):
                for i in T.parallel(counts.shape[0]):
                    for _ in range(repeat_count):
                        T.atomic_add(T.address_of(counts[i]), 1)'''), threads=32)

        def check():
            inherited = parent_counts.copy()
            kernel(counts := np.zeros(64, np.int64), 10)
            assert (counts == 10).all() and (parent_counts == inherited).all()

        parent_counts = np.zeros(4096, np.int64)
        start_thread(lambda: kernel(parent_counts, 10**7))
        while not parent_counts.any():
            time.sleep(0.001)
        for _ in range(20):
            check_in_child(check)
    """)


def test_child_loads_after_a_fork_during_a_load(run_scenario, tmp_path):
    code = """
        compile_kernel(2).export(sys.argv[1])

        def load_and_call():
            check_kernel(tilery.load(sys.argv[1]), 2)
            check_kernel(compile_kernel(2), 2)

        start_thread(lambda: [load_and_call() for _ in itertools.count()])
        for _ in range(10):
            check_in_child(load_and_call)
    """
    run_scenario(code, tmp_path / "kernel.so")


def test_child_uses_a_database_and_a_builder_of_its_parent(run_scenario, tmp_path):
    code = """
        from tilery.driver.database import Database, Trial
        from tilery.tuning import BuilderInput, LocalBuilder

        database, is_open = Database(sys.argv[1]), threading.Event()
        program = tilery.parse('@T.prim_func\\ndef f(A: T.Buffer((1,))):\\n    A[0] = 1.0')

        def hold_transaction():
            with database._connect() as connection:
                connection.execute("BEGIN EXCLUSIVE")
                is_open.set()
                time.sleep(0.3)

        def check():
            database.add_trials(("kernel", "cpu", "float32"), "", [Trial({}, None, 1.0)])
            assert builder.build([BuilderInput(program, "cpu")])[0].artifact_path
            builder.close()

        with LocalBuilder(max_workers=1) as builder:
            (result,) = builder.build([BuilderInput(program, "cpu")])
            start_thread(hold_transaction)
            is_open.wait()
            check_in_child(check)
            assert len(database.trials()) == 1 and os.path.exists(result.artifact_path)
    """
    run_scenario(code, tmp_path / "tuning.db")
