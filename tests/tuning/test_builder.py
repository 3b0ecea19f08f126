import ctypes
import os
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest

import tilery
from tilery.script import relax as R
from tilery.tuning import Builder, BuilderInput, BuilderResult, LocalBuilder

pytestmark = pytest.mark.usefixtures("leak_check")


def run_artifact(built):
    a, b = np.ones(64, np.float32), np.zeros(64, np.float32)
    tilery.load(built.artifact_path)(a, b)
    return b[0]


def build_with_fault(mod, target, params):
    match params and params["fault"]:
        case "raise":
            raise KeyError("no such tile")
        case "hang":
            time.sleep(600)
        case "crash":
            ctypes.string_at(8)
        case "exit":
            os._exit(3)
    return tilery.compile(mod, target)


def test_results_come_in_order_and_load(scaling):
    with Builder.create("local", max_workers=2) as builder:
        results = builder.build([BuilderInput(scaling(float(f)), "cpu") for f in range(2, 7)])
        assert [run_artifact(built) for built in results] == [2, 3, 4, 5, 6]
        assert builder.build([]) == []


def test_fault_fails_only_its_input(scaling):
    faults = [None, "raise", "hang", None, "crash", "exit", None]
    inputs = [BuilderInput(scaling(), "cpu", fault and {"fault": fault}) for fault in faults]
    with LocalBuilder(2, timeout_sec=4, f_build=build_with_fault) as builder:
        results = builder.build(inputs)
        assert [run_artifact(r) for r, fault in zip(results, faults) if not fault] == [2, 2, 2]
    errors = [result.error_msg for result, fault in zip(results, faults) if fault]
    for error, reason in zip(
        errors, ["KeyError: 'no such tile'", "timed out", "SIGSEGV", "EXIT(3)"]
    ):
        assert reason in error


def test_workers_are_spawned_reused_and_initialized_once(scaling, tmp_path):
    def initializer():
        with (tmp_path / "starts").open("a") as file:
            print("pytest" in sys.modules, file=file)

    def export(built):
        (tmp_path / built).touch()
        return tmp_path / built

    with LocalBuilder(1, 30, lambda *_: str(os.getpid()), export, initializer) as builder:
        results = [builder.build([BuilderInput(scaling(), "cpu")])[0] for _ in range(3)]
    assert len({result.artifact_path for result in results}) == 1
    assert (tmp_path / "starts").read_text() == "False\n"


def test_a_failing_initializer_is_reported(scaling):
    with LocalBuilder(1, initializer=lambda: 1 / 0) as builder:
        assert "ZeroDivisionError" in builder.build([BuilderInput(scaling(), "cpu")])[0].error_msg


def test_params_become_constants():
    @R.function
    def main(x: R.Tensor((2, 8), "float32"), w: R.Tensor((8, 4), "float32")):
        y = R.matmul(x, w)
        return y

    x, w = np.ones((2, 8), np.float32), np.arange(32, dtype=np.float32).reshape(8, 4)
    with LocalBuilder(1) as builder:
        cases = [{"w": w}, {"v": w}, {"w": w.T}, {"w": np.float64(w)}]
        good, *bad = builder.build([BuilderInput(main, "cpu", params) for params in cases])
        np.testing.assert_array_equal(tilery.load(good.artifact_path)(x), x @ w)
    for result, reason in zip(bad, ["no input 'v'", "cannot have size", "float64"]):
        assert reason in result.error_msg


def test_bad_arguments():
    with pytest.raises(ValueError, match="'remote'"):
        Builder.create("remote")
    for fields in ((None, None), ("path", "error")):
        with pytest.raises(ValueError, match="exactly one"):
            BuilderResult(*fields)
    with pytest.raises(tilery.TileryError, match="max_workers"):
        LocalBuilder(0)


NOTEBOOK_CELL = """
import numpy as np
import tilery
from tilery.dispatch import register_dispatch
from tilery.graph.registry import operator
from tilery.script import relax as R, tirx as T
from tilery.script.tirx import tile as Tx
from tilery.tensor.compute import compute
from tilery.tuning import BuilderInput, LocalBuilder

@T.inline
def fill_sevens(dst):
    for i in range(8):
        dst[i] = 7.0

@T.prim_func
def kernel(A: T.Buffer((8,))):
    Tx.zero(A)

def run(builder):
    (built,) = builder.build([BuilderInput(kernel, "cpu")])
    assert built.artifact_path, built.error_msg
    a = np.ones(8, "float32")
    tilery.load(built.artifact_path)(a)
    print(a[0])

builder = LocalBuilder(1)
run(builder)

@register_dispatch("zero", "cpu", variant="mine", priority=1000)
def mine(call, context):
    @T.prim_func
    def body(dst: T.Buffer((8,))):
        fill_sevens(dst)
    return body

@operator("triple")
def triple(x):
    return compute(x.shape, lambda i: x[i] * 3.0)

@R.function
def graph(x: R.Tensor((2,), "float32")):
    y = R.triple(x)
    return y

run(builder)
(built,) = builder.build([BuilderInput(graph, "cpu")])
print(tilery.load(built.artifact_path)(np.ones(2, "float32"))[0])
"""
AS_IN_A_NOTEBOOK = """
import linecache, sys
text = open(sys.argv[1]).read()
linecache.cache["<cell 1>"] = (len(text), None, text.splitlines(True), "<cell 1>")
exec(compile(text, "<cell 1>", "exec"))
"""


@pytest.mark.parametrize("prefix", [[], ["-c", AS_IN_A_NOTEBOOK]], ids=["script", "notebook"])
def test_the_users_variants_and_operators_reach_the_workers(prefix, tmp_path):
    (tmp_path / "unguarded.py").write_text(NOTEBOOK_CELL)
    (tmp_path / "temporary").mkdir()
    process = subprocess.run(
        [sys.executable, *prefix, tmp_path / "unguarded.py"],
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
        capture_output=True,
        text=True,
    )
    assert (process.stdout.split(), process.stderr) == (["0.0", "7.0", "3.0"], "")
    assert not list((tmp_path / "temporary").iterdir())


def test_workers_and_files_do_not_outlive_a_killed_parent(tmp_path):
    code = """
        import os, time
        from tilery.tuning import BuilderInput, LocalBuilder
        def hang(*_):
            print(os.getpid(), flush=True)
            time.sleep(600)
        LocalBuilder(1, 600, hang).build([BuilderInput(None, "cpu")])
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        parent.stdout.read()  # Ends once no process holds the pipe.
    assert not worker.is_running() or worker.status() == "zombie"
    assert not list(tmp_path.iterdir())
