"""Traces print, save and replay; sampling steps record their decisions."""

import json
import math

import pytest

import tilery
from tilery.schedule import Schedule, Trace
from tilery.script import tirx as T


def create_doubling_kernel(n=48):
    @T.prim_func
    def main(A: T.Buffer((n, 8)), B: T.Buffer((n, 8))):
        for i, j in T.grid(n, 8):
            B[i, j] = A[i, j] * 2.0

    return main


def create_sampled_schedule(seed=0, n=48):
    sch = Schedule(create_doubling_kernel(n), seed=seed)
    i, j = sch.get_loops("B")
    outer, _, _ = sch.split(i, sch.sample_perfect_tile(i, 3, max_innermost_factor=4))
    sch.annotate(j, "depth", sch.sample_categorical([16, 64, 512], [0.5, 0.5, 0]))
    copy = sch.cache_read("B", 0, "local")
    sch.compute_at(copy, outer)
    sch.transform_layout(copy, ("write", 0), lambda i, j: (j // 4, i, j % 4))
    return sch


def get_extents(sch):
    return [sch.get(loop).extent.value for loop in sch.get_loops("B")]


def test_samples_follow_the_seed_and_their_limits():
    tiles = {tuple(get_extents(create_sampled_schedule(seed))[:3]) for seed in range(12)}
    assert len(tiles) > 3
    assert all(math.prod(tile) == 48 and tile[-1] <= 4 for tile in tiles)
    assert str(create_sampled_schedule(5).trace) == str(create_sampled_schedule(5).trace)
    assert not any(
        '"depth": 512' in create_sampled_schedule(seed).mod.script() for seed in range(8)
    )


def test_the_printed_trace_is_python_that_takes_the_same_steps():
    sch, replayed, names = create_sampled_schedule(), Schedule(create_doubling_kernel()), {}
    exec(str(sch.trace), names)
    names["apply_trace"](replayed)
    tilery.assert_structural_equal(replayed.mod, sch.mod)


def test_a_saved_trace_replays(tmp_path):
    sch, replayed = create_sampled_schedule(), Schedule(create_doubling_kernel(), seed=99)
    sch.trace.save(tmp_path / "trace.json")
    Trace.load(tmp_path / "trace.json").apply_to_schedule(replayed)
    tilery.assert_structural_equal(replayed.mod, sch.mod)
    assert str(replayed.trace) == str(sch.trace)


def test_later_steps_follow_a_changed_decision_and_another_size():
    trace = create_sampled_schedule().trace
    tile = next(step for step in trace if step.name == "sample_perfect_tile")
    replayed = Schedule(create_doubling_kernel(50))
    trace.with_decision(tile, [2, 6, 4]).apply_to_schedule(replayed)
    assert get_extents(replayed) == [3, 6, 4, 8]


def create_trace_json(*listed):
    return {"format": "tilery-trace", "version": 1, "steps": list(listed)}


def create_nested_list(depth):
    return [create_nested_list(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "not a Tilery trace"),
        (create_trace_json() | {"version": 2}, "format version 2"),
        (create_trace_json(["__init__", [], {}, None]), "unknown step"),
        (create_trace_json(["show", [], {}, None]), "unknown step"),
        (create_trace_json(["split"]), "not a step"),
        (create_trace_json(["split", [], {}, None]), "malformed"),
        (create_trace_json(["parallel", [{"handle": "l9"}], {}, None]), "before a step defines it"),
        (create_trace_json(["parallel", [create_nested_list(100)], {}, None]), "nests deeper"),
        (create_trace_json(["get_loops", ["B"], {}, [{"handle": "l0"}]]), "does not fit"),
        (
            create_trace_json(
                ["transform_layout", ["B", "B", {"rank": 1, "terms": ["exit()"]}], {}, None]
            ),
            "term",
        ),
    ],
)
def test_invalid_traces_are_rejected(tmp_path, data, message):
    (tmp_path / "trace.json").write_text(json.dumps(data))
    with pytest.raises(tilery.TileryError, match=message):
        Trace.load(tmp_path / "trace.json").apply_to_schedule(Schedule(create_doubling_kernel()))


def test_a_file_that_is_not_json_is_named(tmp_path):
    (tmp_path / "trace.py").write_text(str(create_sampled_schedule().trace))
    with pytest.raises(tilery.TileryError, match=r"trace\.py"):
        Trace.load(tmp_path / "trace.py")
