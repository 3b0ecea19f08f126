import re

import numpy as np
import pytest

import tilery
from tilery.base import DType, Target
from tilery.runtime.library import load
from tilery.script import relax as R
from tilery.script import tirx as T
from tilery.tuning import Argument, LocalRunner, Runner, RunnerInput, Workload
from tilery.tuning.workers import WorkerError
from tilery.tuning.workload import Benchmark

VECTOR = Argument(DType("float32"), (64,))


@pytest.fixture
def save_artifact(tmp_path):
    def compile_and_save(source):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        with path.open("wb") as file:
            tilery.compile(source)._artifact.write(file)
        return str(path)

    return compile_and_save


def create_workload(path, *arguments, **options):
    return Workload(path, path, (arguments,), Target.create("cpu"), **options)


def parse_kernel(body):
    return tilery.parse(f"@T.prim_func\ndef main(A: T.Buffer((64,)), B: T.Buffer((64,))):{body}")


FAULTS = {
    "timed out": "\n    while A[0] < 5.0:\n        T.atomic_store(T.address_of(B[0]), 0)",
    "SIGSEGV": "\n    T.atomic_store(T.reinterpret('handle', T.int64(8)), 0)",
    "wrong: tensor 1 has .* at .63.": "\n    for i in range(63):\n        B[i] = A[i] * 2.0",
    "wrong: tensor 1": "\n    for i in range(64):\n        B[i] = A[i] * 2.01",
    "wrong: tensor 0": "\n    for i in range(64):\n        A[i] *= 2.0\n        B[i] = A[i]",
}


@pytest.mark.slow
@pytest.mark.usefixtures("leak_check")
def test_hanging_crashing_and_wrong_candidates_are_survived(save_artifact, scaling):
    work = create_workload(save_artifact(scaling()), VECTOR, VECTOR)
    paths = [
        *(save_artifact(parse_kernel(body)) for body in FAULTS.values()),
        "missing",
        work.reference_path,
    ]
    with Runner.create("local") as runner:
        *bad, good = runner.run([RunnerInput(path, work) for path in paths])
    for result, reason in zip(bad, [*FAULTS, "Cannot load"], strict=True):
        assert result.run_secs is None
        assert re.search(reason, result.error_msg)
    assert len(good.run_secs) == 1 and good.run_secs[0] > 0


def test_an_unknown_kind_is_named():
    with pytest.raises(ValueError, match="'rpc'"):
        Runner.create("rpc")
    assert isinstance(Runner.create(), LocalRunner)


def test_index_inputs_get_the_widest_valid_range(save_artifact):
    @T.prim_func
    def main(table: T.Buffer((10,)), ids: T.Buffer((500,), "int64"), out: T.Buffer((500,))):
        for i in range(500):
            out[i] = table[ids[i]]

    arguments = [
        Argument(DType(t), (n,)) for t, n in (("float32", 10), ("int64", 500), ("float32", 500))
    ]
    (case,) = Benchmark(create_workload(save_artifact(main), *arguments)).cases
    assert set(case.values[1]) == set(range(10))


def test_kernel_that_returns_nan_on_negative_inputs_is_still_checked(save_artifact):
    root = (
        "\n    for i in range(64):\n        B[i] = T.sqrt(A[i] - T.abs(A[0] - T.abs(A[0])) * 9.0)"
    )
    (case,) = Benchmark(create_workload(save_artifact(parse_kernel(root)), VECTOR, VECTOR)).cases
    assert np.isfinite(case.expected[1]).all()


def test_in_place_kernel_starts_every_call_from_the_same_values(save_artifact):
    path = save_artifact(parse_kernel("\n    for i in range(64):\n        B[i] = B[i] * 0.5"))
    benchmark = Benchmark(create_workload(path, VECTOR, VECTOR))
    benchmark.measure_artifact(path, 0.01, None)
    np.testing.assert_array_equal(benchmark.cases[0].values[1], benchmark.cases[0].initial[1] * 0.5)


def test_slow_candidate_is_stopped_early(save_artifact, scaling):
    path = save_artifact(scaling())
    benchmark = Benchmark(create_workload(path, VECTOR, VECTOR))
    assert (
        len(benchmark._time_calls(benchmark.cases[0], [load(path)], seconds=600, limit=1e-12)) == 1
    )


def test_weights_rotate_through_as_much_memory_as_the_model_has(save_artifact):
    w = np.random.default_rng(0).random((64, 64), np.float32)

    def save_matmul(weights):
        @R.function
        def main(x: R.Tensor((1, 64), "float32")):
            y = R.matmul(x, R.const(weights))
            return y

        return save_artifact(main)

    path = save_matmul(w)
    benchmark = Benchmark(
        create_workload(path, Argument(DType("float32"), (1, 64)), model_bytes=1 << 20)
    )
    copies = benchmark._create_cold_copies(load(path))
    assert sum(copy._program.weights.size for copy in copies) > 0.7 * (1 << 20)
    np.testing.assert_allclose(copies[-1](w[:1]), w[:1] @ w, rtol=1e-5)
    with pytest.raises(WorkerError, match="wrong"):
        benchmark.measure_artifact(save_matmul(w.T), 0.01, None)


def test_tensors_are_moved_within_their_pages_and_keep_their_values(save_artifact, scaling):
    benchmark = Benchmark(create_workload(path := save_artifact(scaling()), VECTOR, VECTOR))
    page_offsets = []
    for placement in (0, 1, 2, 0):
        benchmark.measure_artifact(path, 0, None, placement)
        page_offsets.append(tuple(x.ctypes.data % 4096 for x in benchmark.cases[0].tensors))
    assert page_offsets[0] == page_offsets[3] == (64, 64) and len(set(page_offsets)) == 3


@pytest.mark.parametrize("placement", [0, 1])
def test_inputs_and_outputs_get_the_requested_alignment(save_artifact, placement):
    @R.function
    def main(x: R.Tensor((64,), "float32"), y: R.Tensor((64,), "float32")):
        result = R.add(x, y)
        return result

    benchmark = Benchmark(create_workload(path := save_artifact(main), VECTOR, VECTOR))
    (case,) = benchmark.cases
    for alignment in [(16, 16, 16), (0, 48, 32), (32,), ()]:
        benchmark.measure_artifact(path, 0, None, placement, alignment)
        offsets = tuple(x.ctypes.data % 64 for x in (*case.tensors, *case.outputs))
        assert offsets == (*alignment, 0, 0, 0)[:3]
