"""Best records are valid at each alignment that callers use. All times here are simulated."""

import numpy as np
import pytest

import tilery
from tilery.driver.compilation.sources import import_module
from tilery.ir import find
from tilery.schedule import Trace
from tilery.script import relax as R
from tilery.tensor import For
from tilery.tuning import Builder, BuilderResult, Database, Runner, RunnerResult
from tilery.tuning.alignment import list_alignments
from tilery.tuning.sketch import apply_sketch
from tilery.tuning.tasks import extract_tasks

HOST = tilery.Target.create("cpu")


@pytest.fixture
def tune_simulated(scaling, tmp_path):
    """Return a function that tunes a vector width, and returns the speedup and the best widths.

    Its `get_time(width, alignment)` returns a candidate's time relative to the untuned kernel's.
    """

    def tune(get_time, widths=(4,)):
        class WidthBuilder(Builder):
            def build(self, inputs):
                return [BuilderResult(str(find(x.mod, For)[-1].extent.value)) for x in inputs]

            def discard(self, result):
                pass

        class SimulatedRunner(Runner):
            def run(self, inputs):
                pairs = [(int(item.artifact_path), item.alignment) for item in inputs]
                times = [1 if pair[0] == 64 else get_time(*pair) for pair in pairs]
                return [RunnerResult((time * 1e-3,)) for time in times]

        def split_loop(sch):
            sch.split(sch.get_loops("B")[0], [None, sch.sample_categorical(widths)])

        options = {"builder": WidthBuilder(), "runner": SimulatedRunner(), "space": split_loop}
        report = tilery.tune(scaling(), 300, tmp_path / "db", progress=False, **options)
        records = Database(tmp_path / "db").get_best_records(HOST, "float32").values()
        best_widths = []
        for candidates in records:
            sch = tilery.Schedule(scaling())
            Trace.from_json(candidates[0]["trace"]).apply_to_schedule(sch)
            best_widths.append(find(sch.mod, For)[-1].extent.value)
        return report.speedup, best_widths

    return tune


@pytest.mark.parametrize("slow_alignment", [(0, 0), (16, 16), (32, 32), (48, 48), (16, 0), (0, 16)])
def test_candidate_that_is_slower_at_one_alignment_is_rejected(tune_simulated, slow_alignment):
    result = tune_simulated(lambda _, alignment: 1.03 if alignment == slow_alignment else 0.5)
    assert result == (1, [])


def test_aligned_only_gains_do_not_displace_a_smaller_gain_at_every_alignment(tune_simulated):
    def get_time(width, alignment):
        return 0.9 if width == 32 else 1.25 if any(alignment) else 0.3

    assert tune_simulated(get_time, (2, 4, 8, 16, 32)) == (pytest.approx(1 / 0.9), [32])


def test_gain_on_misaligned_tensors_alone_is_used(tune_simulated):
    speedup, widths = tune_simulated(lambda _, alignment: 0.8 if any(alignment) else 1.0)
    assert widths == [4] and 1.2 < speedup < 1.25


def test_stored_record_is_revoked_if_it_is_slower_on_numpy_arrays(tune_simulated):
    assert tune_simulated(lambda *_: 0.5) == (pytest.approx(2), [4])
    assert tune_simulated(lambda _, alignment: 1.25 if any(alignment) else 0.5) == (1, [])


def test_only_inputs_and_outputs_of_a_model_are_misaligned():
    random = np.random.default_rng(0)
    weights = [random.random(shape, np.float32) for shape in [(32, 48), (48, 80), (80, 16)]]

    @R.function
    def model(x: R.Tensor(("n", 32), "float32")):
        first = R.nn.silu(R.matmul(x, R.const(weights[0])))
        second = R.nn.silu(R.matmul(first, R.const(weights[1])))
        third = R.matmul(second, R.const(weights[2]))
        return third

    tasks = extract_tasks(import_module(model), HOST, "float32", {"n": 64}, apply_sketch)
    alignments = {task.cases[0][-1].shape: list_alignments(task.external_sizes) for task in tasks}
    assert alignments == {
        (64, 32): [(16,), (0,), (32,), (48,)],
        (64, 48): [(0,)],
        (64, 80): [(0, 16), (0, 0), (0, 32), (0, 48)],
    }
