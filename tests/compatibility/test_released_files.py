"""The files that a released commit wrote, with `write_fixtures.py`, open without loss."""

import contextlib
import json
import platform
import shutil
import sqlite3
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilery
from tilery.driver.database import Database
from tilery.schedule import Trace

FIXTURES = Path(__file__).parent / "4b59cd8"
TUNING_TARGET = "cpu:x86-64-v3"
TUNED_PROGRAMS = json.loads((FIXTURES / "tuned_programs.json").read_text())
requires_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="The code is for x86-64.")


def make_array(shape):
    """Return the values that `write_fixtures.make_array` returns."""
    indices = np.arange(np.prod(shape)).reshape(shape)
    return np.float32((indices * indices * 31 + indices * 17) % 251 / 125.5 - 1)


def compute_softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_convolution(x, filters):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, filters, optimize=True)


#: Each tuned program as a function of its arguments and then its constants.
REFERENCES = {
    "matmul": lambda x, weights: np.maximum(x @ weights, 0),
    "convolution": compute_convolution,
    "attention": lambda q, k, v: compute_softmax(q @ k) @ v,
    "dynamic_sum": lambda x: (x * x).sum(1),
    "long_mean": lambda x: x.mean(0),
    "dense_loops": lambda a, b, _: np.maximum(a @ b, 0),
    "sum_loops": lambda a, _: a.sum(1),
    "tile_call": lambda a, b, _: a @ b,
}


def check_module(model):
    """Compare each function of the fixture module with NumPy, at several dynamic sizes."""
    assert sorted(model.functions) == ["embed", "main", "scale"]
    assert str(model.inputs) == "(x: float32[n, 8],)"
    for row_count in (0, 1, 5, 300):
        x = make_array((row_count, 8))
        hidden = np.maximum(np.float64(x) @ make_array((8, 12)) + 0.25, 0)
        np.testing.assert_allclose(model(x), (hidden, compute_softmax(hidden)), atol=1e-5)

    table, ids = make_array((10, 3)), np.arange(10)[::-1]
    rows = np.float64(table.astype(ml_dtypes.bfloat16)) * [1.5, -2.0, 0.1] + np.int8(table * 100)
    np.testing.assert_allclose(model["embed"](ids), rows[ids], rtol=1e-6)
    with pytest.raises(tilery.TileryError, match="10"):
        model["embed"](np.array([10]))

    values = np.arange(6, dtype=np.float32)
    for _ in range(2):  # Only the second call takes the fast-call path.
        model["scale"](values[::2], 2.0)
    assert values.tolist() == [0, 1, 8, 3, 16, 5]


def check_results_are_identical(model):
    with np.load(FIXTURES / "results.npz") as results:
        hidden, probabilities = model(results["x"])
        np.testing.assert_array_equal(hidden, results["hidden"])
        np.testing.assert_array_equal(probabilities, results["probabilities"])
        np.testing.assert_array_equal(model["embed"](results["ids"]), results["embedded"])


@requires_x86
@pytest.mark.parametrize("name", ["library.so", "artifact.tilery"])
def test_native_code_returns_the_released_results(name):
    model = tilery.load(FIXTURES / name, threads=2)
    check_module(model)
    check_results_are_identical(model)


@requires_x86
@pytest.mark.parametrize("name", ["library.so", "artifact.tilery"])
def test_native_code_accepts_torch_tensors(name):
    import torch

    model, values = tilery.load(FIXTURES / name), torch.ones(3)
    for _ in range(3):
        model["scale"](values, 2.0)
        hidden, _ = model(torch.from_numpy(make_array((5, 8))))
        np.testing.assert_array_equal(hidden.numpy(), model(make_array((5, 8)))[0])
    assert (values.tolist(), values._version) == ([8, 8, 8], 3)


@requires_x86
def test_artifact_that_loads_first_does_not_affect_a_later_compile(run_python):
    """An artifact holds the support library of its release, which newer code cannot link to."""
    code = """
        import sys, numpy as np, tilery
        released = tilery.load(sys.argv[1] + "/artifact.tilery")
        current = tilery.compile(tilery.script.load(sys.argv[1] + "/module.zip"))
        x = np.ones((300, 8), np.float32)
        print(all(np.allclose(released(x), current(x), atol=1e-5) for _ in range(2)))
    """
    assert run_python(code, FIXTURES) == "True"


def test_saved_scripts_keep_their_constants():
    archive, text = (tilery.script.load(FIXTURES / name) for name in ("module.zip", "module.txt"))
    tilery.assert_structural_equal(archive, text)
    check_module(tilery.compile(archive))


def test_trace_replays_to_the_released_schedule():
    trace = Trace.load(FIXTURES / "trace.json")
    assert trace.as_json() == json.loads((FIXTURES / "trace.json").read_text())
    schedule = tilery.Schedule(tilery.script.load(FIXTURES / "trace_input.txt"))
    trace.apply_to_schedule(schedule)
    tilery.assert_structural_equal(schedule.mod, tilery.script.load(FIXTURES / "trace_output.txt"))
    a, b, result = map(make_array, [(50, 32), (32, 48), (50, 48)])
    tilery.compile(schedule)(a, b, result)
    np.testing.assert_allclose(result, np.maximum(np.float64(a) @ b, 0), atol=1e-5)


@pytest.fixture
def database_path(tmp_path):
    return Path(shutil.copy(FIXTURES / "tuning.db", tmp_path))


def execute_sql(path, statement, *parameters):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def check_record_is_applied(name, database_path):
    """Check that the database changes the code of the program `name`, and not its result."""
    entry = TUNED_PROGRAMS[name]
    constants = list(map(make_array, entry["constant_shapes"]))
    program = tilery.parse(entry["script"], metadata=constants)
    model = tilery.compile(program, TUNING_TARGET, database=database_path)
    assert model.source() != tilery.compile(program, TUNING_TARGET).source()
    if tilery.Target.create(TUNING_TARGET).features <= tilery.Target.create("cpu").features:
        arguments = list(map(make_array, entry["argument_shapes"]))
        expected = REFERENCES[name](*map(np.float64, arguments + constants))
        result = model(*arguments)
        actual = arguments[-1] if result is None else result
        assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def test_database_keeps_every_record(database_path, tmp_path):
    merged = Database(tmp_path / "merged.db")
    merged.merge(database_path)
    for database in (Database(database_path), merged):
        trials = execute_sql(FIXTURES / "tuning.db", "SELECT candidate FROM trials")
        assert len(database.trials()) == len(trials) > 0
        records = database.get_best_records(tilery.Target.create(TUNING_TARGET), "float32")
        actual = [(key, record) for key in records for record in records[key]]
        rows = execute_sql(FIXTURES / "tuning.db", "SELECT kernel, candidate FROM verdicts")
        assert sorted(actual, key=str) == sorted(((k, json.loads(c)) for k, c in rows), key=str)
        assert records.keys() == {k for e in TUNED_PROGRAMS.values() for k in e["kernel_keys"]}


@pytest.mark.parametrize("name", TUNED_PROGRAMS)
def test_compile_applies_the_best_record(name, database_path):
    check_record_is_applied(name, database_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNED_PROGRAMS)
def test_compile_applies_each_record(name, database_path):
    for key in TUNED_PROGRAMS[name]["kernel_keys"]:
        rows = execute_sql(database_path, "SELECT rowid FROM verdicts WHERE kernel = ?", key)
        for (row_id,) in rows:
            execute_sql(database_path, "UPDATE verdicts SET speedup = 1 + (rowid = ?)", row_id)
            check_record_is_applied(name, database_path)
