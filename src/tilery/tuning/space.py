"""Search spaces: the candidates for one kernel, each identified by a point."""

from __future__ import annotations

import abc
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilery.base import Target
from tilery.ir import IRModule, get_constant_int
from tilery.lower.choices import Choices
from tilery.lower.dispatch import list_variants
from tilery.schedule import LoopHandle, Sample, Schedule, sampling
from tilery.tensor import TileCall
from tilery.tuning.search import Knob, Point

Candidate = dict[str, Any]
#: Returns the module whose "main" is a candidate. The empty candidate is the untuned kernel.
ModuleFactory = Callable[[Candidate], IRModule]
_MAX_TILINGS = 200


class Instance(NamedTuple):
    candidate: Candidate
    module: IRModule
    #: The indices of the knobs that had no effect.
    unused_knobs: frozenset[int] = frozenset()


class Space(abc.ABC):
    name: str
    knobs: list[Knob]

    @abc.abstractmethod
    def instantiate_point(self, point: Point) -> Instance: ...


class ChoiceSpace(Space):
    """The parameters of the library's templates, and the variant of each tile call."""

    name = "choices"

    def __init__(
        self,
        make_module: ModuleFactory,
        choices: Choices,
        calls: Sequence[TileCall],
        target: Target,
    ) -> None:
        self.make_module, self.knobs = make_module, []
        self.kinds: list[str] = []
        for name, (default, values) in choices.offered.items():
            self._add_knob("choices", name, default, values)
        for index, call in enumerate(calls):
            if call.dispatch is None:
                names = [variant.name for variant in list_variants(call.op, target.kind)]
                self._add_knob("variants", str(index), None, [n for n in names if n != "loops"])

    def _add_knob(self, kind: str, name: str, default: Any, values: Sequence[Any]) -> None:
        listed = tuple(values) if default in values else (default, *values)
        if len(listed) > 1:
            self.knobs.append(Knob(name, listed, tuple(1 + 2.0 * (v == default) for v in listed)))
            self.kinds.append(kind)

    def instantiate_point(self, point: Point) -> Instance:
        candidate: Candidate = {}
        for kind, knob, index in zip(self.kinds, self.knobs, point):
            if index != knob.default:
                candidate.setdefault(kind, {})[knob.name] = knob.values[index]
        return Instance(candidate, self.make_module(candidate))


class ScheduleSpace(Space):
    """The schedules that a function makes. Each of its sampling steps is a knob.

    The function may return a list of the samples that it did not use.
    """

    name = "schedules"

    def __init__(self, module: IRModule, function: Callable[[Schedule], object]) -> None:
        self.module, self.function = module, function
        self.knobs = self._run_function(()).knobs

    def _run_function(self, point: Point) -> _GuidedSchedule:
        schedule = _GuidedSchedule(self.module, point)
        unused = self.function(schedule)
        if isinstance(unused, list):
            indices = schedule.knob_indices
            schedule.unused_knobs = frozenset(indices[s] for s in indices if s in unused)
        return schedule

    def instantiate_point(self, point: Point) -> Instance:
        schedule = self._run_function(point)
        return Instance({"trace": schedule.trace.as_json()}, schedule.mod, schedule.unused_knobs)


class _GuidedSchedule(Schedule):
    """A schedule whose decisions come from `point`, or are the defaults beyond its length."""

    def __init__(self, module: IRModule, point: Point) -> None:
        super().__init__(module, seed=0)
        self.point = point
        self.knobs: list[Knob] = []
        #: The knob of each categorical sample.
        self.knob_indices: dict[Sample, int] = {}
        self.unused_knobs: frozenset[int] = frozenset()

    def _add_decision(self, values: Sequence[Any], weights: Sequence[float] | None) -> int:
        index = len(self.knobs)
        knob = Knob(f"draw {index}", tuple(values), tuple(weights or [1.0] * len(values)))
        self.knobs.append(knob)
        return self.point[index] % len(values) if index < len(self.point) else knob.default

    def sample_categorical(
        self,
        candidates: Sequence[Any],
        probs: Sequence[float] | None = None,
        decision: int | None = None,
    ) -> Sample:
        if decision is not None or not candidates:
            return super().sample_categorical(candidates, probs, decision)
        decision = self._add_decision(self._resolve_list(candidates), probs)
        sample = super().sample_categorical(candidates, probs, decision)
        self.knob_indices[sample] = len(self.knobs) - 1
        return sample

    def sample_perfect_tile(
        self,
        loop: LoopHandle,
        n: int,
        max_innermost_factor: int = 16,
        decision: Sequence[int | None] | None = None,
    ) -> list[Sample]:
        if decision is None and min(n, max_innermost_factor) > 0:
            rng, extent = random.Random(0), get_constant_int(self.get(loop).extent)
            args = rng, extent, n, max_innermost_factor, None
            draws = (sampling.sample_tile_factors(*args) for _ in range(_MAX_TILINGS))
            tilings = sorted({tuple(factor or 1 for factor in factors) for factors in draws})
            decision = tilings[self._add_decision(tilings, None)]
        return super().sample_perfect_tile(loop, n, max_innermost_factor, decision)
