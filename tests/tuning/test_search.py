import math
import statistics
import sys

import numpy as np
import pytest

import tilery
from tilery.ir import IRModule, Var
from tilery.script import tirx as T
from tilery.tuning import EvolutionarySearch, Knob, RandomSearch
from tilery.tuning.sketch import apply_sketch
from tilery.tuning.space import ScheduleSpace


def create_knobs(count, values=(1, 2, 4, 8, 16, 32)):
    return [Knob(str(n), values, (2.0, *[1.0] * (len(values) - 1))) for n in range(count)]


@pytest.fixture(params=["with scikit-learn", "without scikit-learn"])
def optional_sklearn(request, monkeypatch):
    if request.param.startswith("without"):
        monkeypatch.setitem(sys.modules, "sklearn.ensemble", None)


@pytest.mark.usefixtures("optional_sklearn")
@pytest.mark.parametrize("kind", [RandomSearch, EvolutionarySearch])
def test_a_search_starts_from_the_default_and_visits_each_point_once(kind):
    search, seen = kind(create_knobs(2)), []
    while points := search.propose(5):
        seen += points
        for point in points:
            search.observe(point, math.inf if point[0] == 3 else 1 + sum(point))
    assert seen[0] == (0, 0) and len(seen) == len(set(seen)) == 36


@pytest.mark.usefixtures("optional_sklearn")
def test_evolutionary_search_beats_random_search_on_a_known_landscape():
    def compute_time(point):
        tile = abs(point[0] + point[1] - 7)
        return 1 + tile + sum(abs(x - best) for x, best in zip(point[2:], (4, 1, 5, 2)))

    def find_best_time(kind, seed):
        search = kind(create_knobs(6), seed)
        for _ in range(10):
            for point in search.propose(8):
                search.observe(point, compute_time(point))
        return min(search.seconds.values())

    learned, baseline = (
        statistics.mean(find_best_time(kind, seed) for seed in range(3))
        for kind in (EvolutionarySearch, RandomSearch)
    )
    assert learned < 0.6 * baseline


def test_each_sampling_step_of_a_users_space_is_a_knob(scaling):
    def tile_loop(sch):
        (i,) = sch.get_loops("B")
        _, inner = sch.split(i, sch.sample_perfect_tile(i, 2, max_innermost_factor=8))
        if sch.get(sch.sample_categorical([False, True], [1, 3])):
            sch.vectorize(inner)

    schedule_space = ScheduleSpace(IRModule({"main": scaling()}), tile_loop)
    tiles, flag = schedule_space.knobs
    assert (tiles.values, flag.default) == (((8, 8), (16, 4), (32, 2), (64, 1)), 1)
    assert "T.vectorized(4)" in schedule_space.instantiate_point((1, 1))[1].script()


def test_points_that_differ_only_in_an_inlined_block_are_equivalent(blur):
    space = ScheduleSpace(IRModule({"main": blur}), apply_sketch)
    search = RandomSearch(space.knobs)
    (default,) = search.propose(1)
    _, module, unused_knobs = space.instantiate_point(default)
    search.exclude_equivalents(default, unused_knobs)
    assert "T.alloc_buffer" not in module.script() and len(unused_knobs) >= 4
    for knob in range(len(default)):
        other = tuple(int(not at) if n == knob else at for n, at in enumerate(default))
        assert search.is_new(other) == (knob not in unused_knobs)
        assert knob not in unused_knobs or tilery.structural_equal(
            space.instantiate_point(other).module, module
        )


def create_convolution(n):
    @T.prim_func
    def main(A: T.Buffer((3, n + 2, 22)), W: T.Buffer((5, 3, 3, 3)), B: T.Buffer((5, n, 20))):
        C = T.alloc_buffer((5, n, 20))
        for f, y, x in T.grid(5, n, 20):
            C[f, y, x] = 0.0
            for c, r, s in T.grid(3, 3, 3):
                C[f, y, x] += A[c, y + r, x + s] * W[f, c, r, s]
        for f, y, x in T.grid(5, n, 20):
            B[f, y, x] = T.max(C[f, y, x], 0.0)

    return main, [(3, 9, 22), (5, 3, 3, 3), (5, 7, 20)]


def create_centering(n):
    @T.prim_func
    def main(A: T.Buffer((n, 37)), B: T.Buffer((n, 37))):
        X, S = T.alloc_buffer((n, 37)), T.alloc_buffer((n,))
        for i, j in T.grid(n, 37):
            X[i, j] = A[i, j] * A[i, j]
        for i in range(n):
            S[i] = 0.0
            for j in range(37):
                S[i] += X[i, j]
        for i, j in T.grid(n, 37):
            B[i, j] = X[i, j] - S[i]

    return main, [(7, 37), (7, 37)]


@pytest.mark.parametrize("program", [create_convolution, create_centering])
@pytest.mark.parametrize("size", [7, pytest.param(Var("n"), marks=pytest.mark.slow)])
def test_every_point_of_the_sketch_is_correct(program, size):
    func, shapes = program(size)
    space = ScheduleSpace(IRModule({"main": func}), apply_sketch)
    search, rng = RandomSearch(space.knobs), np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    expected = [array.copy() for array in arrays]
    tilery.interpret(func)(*expected)
    for point in search.propose(3):
        actual = [array.copy() for array in arrays]
        tilery.compile(space.instantiate_point(point)[1])(*actual)
        np.testing.assert_array_equal(actual[-1], expected[-1])
