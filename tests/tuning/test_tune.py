"""The full tuning loop. Candidates are built and checked, but their times are simulated."""

import ctypes
import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import tilery
from tilery.base import Target
from tilery.dispatch import register_dispatch, unregister_dispatch
from tilery.driver.compilation.details import Details
from tilery.driver.compilation.sources import import_module
from tilery.ir import find
from tilery.runtime.artifact import Artifact
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.tensor import For
from tilery.tuning import (
    Builder,
    BuilderResult,
    Database,
    LocalBuilder,
    LocalRunner,
    RandomSearch,
    Runner,
    RunnerResult,
    tuner,
    whole_model,
)
from tilery.tuning.sketch import apply_sketch
from tilery.tuning.tasks import extract_tasks
from tilery.tuning.workload import _generate_argument

pytestmark = pytest.mark.usefixtures("leak_check")
HOST = tilery.Target.create("cpu")


class FakeTimeRunner(LocalRunner):
    """The untuned kernel takes 1 ms in each case, and a correct candidate `get_times_ms()`."""

    def get_times_ms(self):
        return (0.5,)

    def run(self, inputs):
        results = super().run([dataclasses.replace(item, seconds=0) for item in inputs])
        for index, (item, result) in enumerate(zip(inputs, results)):
            if result.run_secs:
                untuned = item.artifact_path == item.workload.reference_path
                times = [1.0] if untuned else self.get_times_ms()
                count = len(result.run_secs)
                results[index] = RunnerResult(tuple(t / 1e3 for t in [*times] * count)[:count])
        return results


def create_split_space(*factors):
    def space(sch):
        _, inner = sch.split(sch.get_loops("B")[-1], [None, sch.sample_categorical(factors)])
        sch.vectorize(inner)

    return space


@pytest.fixture(scope="module")
def tune():
    """A function that tunes with two processes that the tests share."""

    def run(source, path, get_times_ms=lambda: (0.5,), **options):
        runner.get_times_ms = get_times_ms
        defaults = {
            "budget": 300,
            "space": create_split_space(4, 8),
            "builder": builder,
            "runner": runner,
        }
        return tilery.tune(source, database=path, **defaults | {"progress": False} | options)

    with LocalBuilder(1) as builder, FakeTimeRunner() as runner:
        builder.start()
        runner.start()
        yield run


def is_tuned(source, path, **options):
    return (
        tilery.compile(source, database=path, **options).source()
        != tilery.compile(source, **options).source()
    )


def test_best_record_is_compiled_and_correct_at_other_sizes(tune, blur, tmp_path, capsys):
    report = tune(blur, tmp_path / "db", sizes=[{"n": 8}, {"A": (18, 50)}], progress=True)
    assert report.trials == 2 and report.speedup == pytest.approx(2)
    assert "2.00×" in capsys.readouterr().err
    assert is_tuned(blur, tmp_path / "db")
    model = tilery.compile(blur, database=tmp_path / "db")
    for n in (0, 1, 13):
        a, b = (
            np.random.default_rng(n).random((n + 2, 50), np.float32),
            np.zeros((n, 48), np.float32),
        )
        model(a, b)
        windows = [a[i : i + n, j : j + 48] for i in range(3) for j in range(3)]
        np.testing.assert_allclose(b, sum(windows), rtol=1e-5)


@pytest.mark.parametrize(
    "times",
    [[(1.2, 1.2)], [(0.99, 0.99)], [(0.2, 1.1)], [(0.5, 0.5)] * 2 + [(1.0, 1.0)] * 99],
    ids=["slower", "within noise", "slower at one size", "lucky once"],
)
def test_candidate_without_a_clear_speedup_is_not_used(tune, blur, tmp_path, times):
    remaining = itertools.cycle(times)
    report = tune(blur, tmp_path / "db", lambda: next(remaining), sizes=[{"n": 8}, {"n": 9}])
    assert report.speedup == 1 and not is_tuned(blur, tmp_path / "db")


def test_second_run_repeats_no_trial_and_confirms_the_best_record_again(tune, scaling, tmp_path):
    space = create_split_space(2, 4, 8, 16, 32, 64)
    assert tune(scaling(), tmp_path / "db", space=space).trials == 6
    assert is_tuned(scaling(), tmp_path / "db")
    assert tune(scaling(), tmp_path / "db", lambda: (2,), space=space).trials == 0
    assert not is_tuned(scaling(), tmp_path / "db")


def test_tuning_works_without_scikit_learn(tune, scaling, tmp_path, monkeypatch):
    for name in ("sklearn", "sklearn.ensemble"):
        monkeypatch.setitem(sys.modules, name, None)
    report = tune(scaling(), tmp_path / "db", space=create_split_space(*range(2, 18)))
    assert report.trials == 16 and is_tuned(scaling(), tmp_path / "db")


def test_hanging_crashing_and_wrong_candidates_are_recorded(tune, scaling, tmp_path):
    header = "@T.prim_func\ndef main(A: T.Buffer((64,)), B: T.Buffer((64,))):\n    "
    substitutes = {
        4: scaling(3.0),
        8: tilery.parse(header + "T.atomic_store(T.reinterpret('handle', T.int64(8)), 0)"),
        16: tilery.parse(
            header + "while A[0] < 5.0:\n        T.atomic_store(T.address_of(B[0]), 0)"
        ),
    }

    def build_faulty(mod, target, params):
        width = find(mod, For)[-1].extent.value
        if width == 2:
            ctypes.string_at(8)
        return tilery.compile(substitutes.get(width, mod), target)

    with LocalBuilder(1, f_build=build_faulty) as builder, FakeTimeRunner() as runner:
        space = create_split_space(2, 4, 8, 16, 32)
        report = tune(scaling(), tmp_path / "db", builder=builder, runner=runner, space=space)
    assert (report.trials, report.kernels[0].failures) == (5, 4)
    errors = sorted(t.error for t in Database(tmp_path / "db").trials() if t.error)
    reasons = [
        "build: The worker died",
        "run: It timed out",
        "run: Its result is wrong",
        "run: The worker died",
    ]
    assert all(error.startswith(reason) for error, reason in zip(errors, reasons, strict=True))
    a, b = np.ones((2, 64), np.float32)
    tilery.compile(scaling(), database=tmp_path / "db")(a, b)
    assert (b == 2).all() and is_tuned(scaling(), tmp_path / "db")


def test_the_variant_of_a_tile_call_is_searched(tune, tmp_path):
    @T.prim_func
    def main(A: T.Buffer((8,))):
        Tx.zero(A)

    @register_dispatch("zero", "cpu", variant="low_priority", priority=-5)
    def low_priority(call, context):
        @T.prim_func
        def body(dst: T.Buffer((8,))):
            for i in range(8):
                dst[i] = 0.0

        return body

    class VariantTimeRunner(LocalRunner):
        def run(self, inputs):
            return [RunnerResult((self.get_seconds(item.artifact_path),)) for item in inputs]

        def get_seconds(self, path):
            with open(path, "rb") as file:
                (choice,) = Details.from_bytes(Artifact.read(file).details).dispatches
            return 1e-4 if choice.variant == "low_priority" else 1e-3

    try:
        with VariantTimeRunner() as runner:
            tune(main, tmp_path / "db", runner=runner, space=lambda sch: None)
        choice = tilery.compile(main, database=tmp_path / "db").explain()
        assert "low_priority" in str(choice) and is_tuned(main, tmp_path / "db")
    finally:
        unregister_dispatch("zero", "cpu", "low_priority")
    assert not is_tuned(main, tmp_path / "db")


class ShortSearch(RandomSearch):
    def propose(self, count):
        return [] if self.tried else super().propose(3)


@pytest.mark.slow
@pytest.mark.parametrize("speedup", [0.8, 1.25])
def test_records_are_kept_only_if_the_whole_model_is_faster(
    tune, network, tmp_path, monkeypatch, speedup
):
    durations = itertools.cycle([speedup, 1.0])

    def measure_calls(call, seconds):
        call()
        return [next(durations)]

    monkeypatch.setattr(whole_model, "measure_calls", measure_calls)
    monkeypatch.setattr(tuner, "LocalRunner", FakeTimeRunner)
    sizes = {"batch": 2, "length": 16}
    report = tune(network.path, tmp_path / "db", search=ShortSearch, sizes=sizes)
    assert report.model_speedup == pytest.approx(speedup)
    assert f"the whole model measured {speedup:.2f}×" in repr(report)
    assert is_tuned(network.path, tmp_path / "db") == (report.speedup > 1) == (speedup > 1)


def test_model_kernels_are_tuned_and_stay_correct(tune, network, tmp_path):
    report = tune(
        network.path, tmp_path / "db", search=ShortSearch, sizes={"batch": 2, "length": 16}
    )
    assert sum(kernel.share for kernel in report.kernels) == pytest.approx(1)
    assert report.trials and not any(kernel.failures or kernel.error for kernel in report.kernels)
    assert is_tuned(network.path, tmp_path / "db")
    inputs = network.inputs(3, 7)
    network.check(tilery.compile(network.path, database=tmp_path / "db")(*inputs), *inputs)


@pytest.mark.parametrize(("activation", "zero_fractions"), [("relu", [0, 0.6]), ("silu", [0])])
def test_gemm_is_also_timed_on_sparse_relu_activations(activation, zero_fractions):
    model = tilery.parse(f"""
@R.function
def main(x: R.Tensor((64, 128), "float32"), w: R.Tensor((128, 128), "float32")):
    return R.matmul(R.nn.{activation}(R.matmul(x, w)), w)
""")
    task, *_ = extract_tasks(
        import_module(model), Target.create("cpu"), "float32", None, apply_sketch
    )
    inputs = [
        _generate_argument(case[0], np.random.default_rng(0), 1, signed=True) for case in task.cases
    ]
    assert [(x == 0).mean() for x in inputs] == pytest.approx(zero_fractions, abs=0.02)


def test_template_choices_of_a_plain_kernel_are_searched(tune, scaling, tmp_path):
    plain = scaling(n=1 << 16).replace(attrs={})
    assert tune(plain, tmp_path / "db", space=lambda sch: sch.get_loops("B")).trials > 1
    assert any("choices" in trial.candidate for trial in Database(tmp_path / "db").trials())


def test_a_kernel_that_a_graph_calls_is_tuned_at_its_sizes(tune, blur, tmp_path):
    graph = """
    @R.function
    def main(x: R.Tensor(("m + 2", 50), "float32")):
        m = T.int64()
        return R.call_tir(I.GlobalVar("blur"), (x,), out_ty=R.Tensor((m, 48), "float32"))
    """
    private = blur.replace(attrs=blur.attrs | {"private": True})
    module = tilery.ir.IRModule({"main": tilery.parse(textwrap.dedent(graph)), "blur": private})
    report = tune(module, tmp_path / "db", sizes={"m": 6})
    assert [(kernel.name, kernel.trials) for kernel in report.kernels] == [("blur", 2)]
    assert is_tuned(module, tmp_path / "db")
    result = tilery.compile(module, database=tmp_path / "db")(np.ones((5, 50), np.float32))
    np.testing.assert_array_equal(result, np.full((3, 48), 9))


def test_budget_is_met_and_divided_by_kernel_time(tune, scaling, tmp_path, monkeypatch):
    now, elapsed = [0.0], {64: 0.0, 128: 0.0}
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class SlowBuilder(Builder):
        def build(self, inputs):
            for item in inputs:
                now[0] += 0.5
                elapsed[item.mod["main"].params[0].shape[0].value] += 0.5
            return [BuilderResult("artifact")] * len(inputs)

    class SizeTimeRunner(Runner):
        def run(self, inputs):
            now[0] += 0.1 * len(inputs)
            return [
                RunnerResult((item.workload.cases[0][0].shape[0] ** 2 * 1e-7,)) for item in inputs
            ]

    module = tilery.ir.IRModule({"small": scaling(n=64), "large": scaling(n=128)})
    space = create_split_space(*range(1, 200))
    tune(
        module,
        tmp_path / "db",
        runner=SizeTimeRunner(),
        builder=SlowBuilder(),
        budget=100,
        space=space,
        search=RandomSearch,
    )
    assert 90 <= now[0] <= 104
    assert elapsed[128] / elapsed[64] == pytest.approx(4, rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name the sizes"),
        ({"sizes": {"m": 3}}, "no input or size 'm'"),
        ({"sizes": {"n": -1}}, "not a size"),
        ({"sizes": [4]}, "a dict"),
        ({"sizes": {"n": 4}, "budget": 0}, "budget"),
        ({"sizes": {"n": 4}, "builder": "local"}, "Builder"),
        ({"sizes": {"n": 4}, "target": "cuda:sm_90a"}, "tune is not supported for the target cuda"),
        (
            {"sizes": {"n": 4}, "target": "cpu:neoverse-v1" if HOST.is_x86 else "cpu:znver3"},
            "cannot",
        ),
    ],
)
def test_bad_arguments(blur, tmp_path, options, message):
    with pytest.raises(tilery.TileryError, match=message):
        tilery.tune(blur, database=tmp_path / "db", **options)


def start_command(tmp_path, *args):
    line = [sys.executable, "-c", "from tilery.cli import main; main()", "tune", *args]
    return subprocess.Popen(
        line,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
def test_interrupted_command_preserves_its_trials(blur, scaling, tmp_path):
    (tmp_path / "blur.py").write_text(blur.script())
    database, trial_count = Database(tmp_path / "tuning.db"), 0
    for send, stop in ((os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)):
        with start_command(tmp_path, "blur.py", "--size", "n=8,64", "--budget", "600") as process:
            while len(database.trials()) <= trial_count:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            send(process.pid, stop)
            errors = process.communicate()[1]
        trial_count = len(database.trials())
    assert process.returncode == 130 and "trials in" in errors and "Traceback" not in errors
    (tmp_path / "tiny.py").write_text(scaling(n=4).script())
    line = "tiny.py --budget 600 --database other.db --merge tuning.db --json"
    with start_command(tmp_path, *line.split()) as process:
        report = json.loads(process.communicate()[0])
    assert report["trials"] == len(Database(tmp_path / "other.db").trials()) - trial_count > 0
