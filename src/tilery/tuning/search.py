"""Searches: which point of a space to try next."""

from __future__ import annotations

import abc
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

#: For each knob of a space, the index of one of its values.
Point = tuple[int, ...]
_MAX_DRAWS = 500


@dataclass(frozen=True)
class Knob:
    """One tunable parameter. `weights` are the prior probabilities of its values, unnormalized."""

    name: str
    values: tuple[Any, ...]
    weights: tuple[float, ...]

    @property
    def default(self) -> int:
        return self.weights.index(max(self.weights))


class Search(abc.ABC):
    """Proposes each point at most once, the default first."""

    def __init__(self, knobs: Sequence[Knob], seed: int = 0) -> None:
        self.knobs, self.rng = list(knobs), random.Random(seed)
        self.default: Point = tuple(knob.default for knob in knobs)
        #: The seconds of each point that was timed; infinite if it failed.
        self.seconds: dict[Point, float] = {}
        self.tried: set[Point] = set()
        self._equivalents: dict[frozenset[int], set[Point]] = {}

    def observe(self, point: Point, seconds: float) -> None:
        self.tried.add(point)
        self.seconds[point] = seconds

    def exclude_equivalents(self, point: Point, unused_knobs: frozenset[int]) -> None:
        """Exclude the points that differ from `point` only in `unused_knobs`."""
        self._equivalents.setdefault(unused_knobs, set()).add(_drop_knobs(point, unused_knobs))

    def is_new(self, point: Point) -> bool:
        is_equivalent = (_drop_knobs(point, knobs) in x for knobs, x in self._equivalents.items())
        return point not in self.tried and not any(is_equivalent)

    def propose(self, count: int) -> list[Point]:
        """Return up to `count` new points, or none if the space is exhausted."""
        possible = [[i for i, weight in enumerate(k.weights) if weight] for k in self.knobs]
        drawn = (self.draw_point() for _ in range(_MAX_DRAWS))
        listed = itertools.islice(itertools.product(*possible), len(self.tried) + _MAX_DRAWS)
        new_points: list[Point] = []
        for point in itertools.chain([self.default], self.suggest(count), drawn, listed):
            if len(new_points) == count:
                break
            if self.is_new(point):
                new_points.append(point)
                self.tried.add(point)
        return new_points

    @abc.abstractmethod
    def suggest(self, count: int) -> list[Point]:
        """Return the points to try next, the best first. Random points fill any shortfall."""

    def draw_point(self) -> Point:
        return tuple(self.rng.choices(range(len(k.values)), k.weights)[0] for k in self.knobs)


def _drop_knobs(point: Point, unused_knobs: frozenset[int]) -> Point:
    return tuple(value for knob, value in enumerate(point) if knob not in unused_knobs)


class RandomSearch(Search):
    def suggest(self, count: int) -> list[Point]:
        return []


class EvolutionarySearch(Search):
    """Mutates and crosses the fastest points, and ranks the offspring with a learned cost model."""

    _OFFSPRING, _PARENTS, _MIN_TRAINING_POINTS = 400, 6, 8

    def suggest(self, count: int) -> list[Point]:
        ranked = [p for p, seconds in self.seconds.items() if seconds < math.inf]
        ranked.sort(key=self.seconds.__getitem__)
        if len(self.seconds) < self._MIN_TRAINING_POINTS or not ranked:
            parents = ranked[:1] or [self.default]
            return [self._mutate_point(parents[0]) for _ in range(count // 2)]
        parents = ranked[: self._PARENTS]
        parent_weights = [1 / (rank + 1) for rank in range(len(parents))]
        offspring = []
        for _ in range(self._OFFSPRING):
            first, second = self.rng.choices(parents, parent_weights, k=2)
            crossed = self.rng.random() < 0.3
            child = tuple(map(self.rng.choice, zip(first, second))) if crossed else first
            offspring.append(self._mutate_point(child))
        offspring += [self.draw_point() for _ in range(self._OFFSPRING // 4)]
        new_points = list(filter(self.is_new, dict.fromkeys(offspring)))
        if not new_points:
            return []
        order = np.argsort(-self.predict_scores(new_points))
        # Half have the best scores. The others come from further down, for diversity.
        picks = [*range(count // 2), *(count * 2**n for n in range(count - count // 2))]
        return [new_points[order[pick % len(new_points)]] for pick in picks]

    def predict_scores(self, points: Sequence[Point]) -> np.ndarray:
        """Return each point's predicted speed plus half of the trees' standard deviation.

        Without scikit-learn there is no cost model, and the ratings keep the order of `points`.
        """
        try:
            from sklearn.ensemble import ExtraTreesRegressor
        except ImportError:
            return -np.arange(len(points))

        known, times = list(self.seconds), np.array(list(self.seconds.values()))
        forest = ExtraTreesRegressor(24, max_features=0.7, random_state=self.rng.randrange(1 << 30))
        forest.fit(self.compute_features(known), times.min() / times)
        rows = self.compute_features(points)
        scores = np.array([tree.predict(rows, check_input=False) for tree in forest.estimators_])
        rating: np.ndarray = scores.mean(axis=0) + 0.5 * scores.std(axis=0)
        return rating

    def compute_features(self, points: Sequence[Point]) -> np.ndarray:
        """Return each knob's index, the logarithms of the sizes, and their pairwise sums."""
        indices = np.array(points, np.int64).reshape(len(points), len(self.knobs))
        sizes = []
        for knob, column in zip(self.knobs, indices.T):
            rows = [value if isinstance(value, tuple) else (value,) for value in knob.values]
            are_sizes = all(type(x) is int and x > 0 for row in rows for x in row)
            if are_sizes and len(set(map(len, rows))) == 1:
                sizes += list(np.log2(np.array(rows, np.float64))[column].T)
        log_products = [a + b for a, b in itertools.combinations(sizes[:8], 2)]
        return np.ascontiguousarray(np.column_stack([indices, *sizes, *log_products]), np.float32)

    def _mutate_point(self, point: Point) -> Point:
        changed = list(point)
        free = [i for i, knob in enumerate(self.knobs) if len(knob.values) > 1]
        for i in self.rng.choices(free, k=self.rng.choice((1, 1, 2))) if free else ():
            weights = [math.sqrt(w) * (p != point[i]) for p, w in enumerate(self.knobs[i].weights)]
            if any(weights):
                changed[i] = self.rng.choices(range(len(weights)), weights)[0]
        return tuple(changed)
