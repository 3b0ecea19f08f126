import contextlib
import sqlite3
import subprocess
import sys

import numpy as np
import pytest

import tilery
from tilery.driver.compilation.tuning_records import compute_tuning_key
from tilery.driver.database import Database, Trial

HOST = tilery.Target.create("cpu")
KEY = "kernel", str(HOST), "float32"
WRITER = """
import sys
from tilery.driver.database import Database, Trial
database = Database(sys.argv[1])
for n in range(int(sys.argv[3])):
    database.add_trials(("kernel", "cpu", "float32"), "", [Trial({sys.argv[2]: n}, None, 1.0)])
    print(n, flush=True)
"""


def start_writer(path, name, count):
    command = [sys.executable, "-c", WRITER, path, name, str(count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(statement)


def test_concurrent_writers_lose_nothing(tmp_path):
    writers = [start_writer(tmp_path / "db", name, 25) for name in "abcd"]
    for process in writers:
        process.communicate()
    assert [process.returncode for process in writers] == [0] * 4
    assert len(Database(tmp_path / "db").trials()) == 100


def test_committed_trials_survive_sigkill(tmp_path):
    with start_writer(tmp_path / "db", "a", 10**6) as process:
        for _ in range(20):
            process.stdout.readline()
        process.kill()
    assert len(Database(tmp_path / "db", create=False).trials()) >= 20


def test_merge_keeps_the_newer_of_two_records(tmp_path):
    local, remote = Database(tmp_path / "local"), Database(tmp_path / "remote")
    remote.add_speedups(KEY, [({"a": 1}, 3.0), ({"b": 1}, 1.5)])
    local.add_speedups(KEY, [({"a": 1}, 0.9), ({"c": 1}, 1.2), ({"d": 1}, 4.0)])
    remote.add_speedups(KEY, [({"d": 1}, 1.0)])
    remote.add_trials(KEY, "", [Trial({"b": 1}, None, 0.5)])
    for source in (remote, remote, local):
        local.merge(source)
    assert local.get_best_records(HOST, "float32") == {"kernel": [{"b": 1}, {"c": 1}]}
    assert local.trials() == [Trial({"b": 1}, None, 0.5)]


def test_best_records_are_keyed_by_target_precision_and_release(tmp_path, monkeypatch):
    database = Database(tmp_path / "db")
    database.add_speedups(KEY, [({"a": 1}, 2.0)])
    assert not database.get_best_records(HOST, "fast")
    assert not database.get_best_records(tilery.Target.create("cpu:x86-64-v2"), "float32")
    monkeypatch.setattr(tilery, "__version__", "99")
    assert not database.get_best_records(HOST, "float32")
    assert database.get_best_records(HOST, "float32", any_release=True)


@pytest.mark.parametrize("kind", ["text", "foreign", "newer", "truncated"])
def test_foreign_file_is_rejected_and_not_modified(kind, tmp_path, scaling):
    path = tmp_path / "db"
    if kind == "text":
        path.write_text("notes")
    elif kind == "foreign":
        execute_sql(path, "PRAGMA journal_mode = WAL; CREATE TABLE trials (name);")
    else:
        Database(path)
        execute_sql(path, "PRAGMA user_version = 2" if kind == "newer" else "")
        path.write_bytes(path.read_bytes()[: 5000 if kind == "truncated" else None])
    before = path.read_bytes()
    for use in (Database, lambda p: tilery.compile(scaling(), database=p)):
        with pytest.raises(tilery.TileryError, match=str(path)):
            use(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def replace_bytes(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: replace_bytes(path, b"TABLE verdicts", b"T\xc1BLE verdicts"),
        lambda path: replace_bytes(path, b"seconds REAL", b"sec\xffnds REAL"),
        lambda path: replace_bytes(path, b"speedup REAL", b"speedup TEXT"),
        lambda path: execute_sql(path, "DROP TABLE trials"),
        lambda path: execute_sql(path, "ALTER TABLE verdicts ADD COLUMN extra"),
    ],
    ids=["syntax", "column name", "column type", "missing table", "extra column"],
)
def test_corrupt_schema_raises_a_tilery_error(corrupt, tmp_path, scaling):
    corrupt(path := Database(tmp_path / "db").path)
    merge = Database(tmp_path / "other").merge
    for use in (Database, merge, lambda p: tilery.compile(scaling(), database=p)):
        with pytest.raises(tilery.TileryError, match=str(path)):
            use(path)


def test_random_corruption_raises_only_tilery_errors(tmp_path):
    original, path = Database(tmp_path / "original"), tmp_path / "corrupt"
    original.add_speedups(KEY, [({"choices": {"tile": n}}, 1.5) for n in range(60)])
    original.add_trials(KEY, "", [Trial({"tile": n}, ["space", [n]], 0.5) for n in range(60)])
    data, random = np.fromfile(original.path, np.uint8), np.random.default_rng(0)
    operations = [
        lambda: Database(path, create=False).get_best_records(HOST, "float32"),
        lambda: Database(path, create=False).trials(KEY, ""),
        lambda: Database(path).add_speedups(KEY, [({}, 2.0)]),
        lambda: original.merge(path),
    ]
    error_count = 0
    for index in range(150):
        # Every other iteration targets the first page, which holds the header and the schema.
        offsets = random.choice(np.flatnonzero(data[: 4096 if index % 2 else None]), 3)
        corrupt = data.copy()
        corrupt[offsets] = random.integers(0, 256, 3)
        corrupt.tofile(path)
        for operation in operations:
            try:
                operation()
            except tilery.TileryError as error:
                assert str(tmp_path) in str(error)
                error_count += 1
    assert error_count > 200


def test_corrupt_index_is_detected_before_any_write(tmp_path):
    database = Database(tmp_path / "db")
    database.add_speedups(KEY, [({"tile": 1}, 2.0)])
    data = database.path.read_bytes().replace(b'"tile":1', b'"tile":2', 1)
    database.path.write_bytes(data)
    for use in (Database, Database(tmp_path / "other").merge):
        with pytest.raises(tilery.TileryError, match="is corrupt"):
            use(database.path)
    assert database.path.read_bytes() == data


def test_records_with_values_of_the_wrong_type_are_skipped(tmp_path):
    database = Database(tmp_path / "db")
    database.add_speedups(KEY, [({"a": 1}, "text"), ({"b": 1}, b"blob"), ({"c": 1}, 2)])
    values = [("text", None), (float("inf"), None), (None, b"blob"), (0.5, None)]
    database.add_trials(KEY, "", [Trial({"n": n}, None, *pair) for n, pair in enumerate(values)])
    assert database.get_best_records(HOST, "float32") == {"kernel": [{"c": 1}]}
    assert database.trials() == [Trial({"n": 3}, None, 0.5)]


def test_compile_needs_the_file_and_writes_nothing(tmp_path, scaling):
    with pytest.raises(tilery.TileryError, match="No such file"):
        tilery.compile(scaling(), database=tmp_path / "db")
    (tmp_path / "db").touch()
    tilery.compile(scaling(), database=tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == b""


def test_inapplicable_records_are_skipped_but_not_deleted(tmp_path, scaling):
    sch = tilery.Schedule(scaling())
    sch.unroll(sch.get_loops("B")[0])
    good = sch.trace.as_json()
    stale = [
        {"trace": good | {"version": 99}},
        {"trace": good | {"steps": [["get_loops", ["gone"], {}, None]]}},
        {"trace": good | {"steps": [["__import__", ["os"], {}, None]]}},
        {"variants": {"0": "gone"}},
        {"choices": 3},
        {"future": {}},
    ]
    database, key = Database(tmp_path / "db"), (compute_tuning_key(scaling()), *KEY[1:])
    database.add_speedups(key, [({"trace": good}, 1.5), *((record, 2.0) for record in stale)])
    execute_sql(
        database,
        "INSERT INTO verdicts SELECT kernel, target, precision, '{', 9, release, 0 "
        "FROM verdicts LIMIT 1",
    )
    before = database.path.read_bytes()
    model = tilery.compile(scaling(), database=database)
    assert model.source() == tilery.compile(sch).source() != tilery.compile(scaling()).source()
    assert database.path.read_bytes() == before
    a, b = np.ones((2, 64), np.float32)
    model(a, b)
    assert (b == 2).all()
