"""The search for one kernel: its batches of trials, and the final comparison."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilery.base import Target, TileryError
from tilery.driver.database import Database, Trial, serialize_candidate
from tilery.ir import IRModule, compute_fingerprint
from tilery.tuning.alignment import SEARCH_ALIGNMENT_COUNT, Alignment, list_alignments
from tilery.tuning.builder import Builder, BuilderInput, BuilderResult
from tilery.tuning.prefetch import prefetch_batches
from tilery.tuning.report import KernelReport
from tilery.tuning.runner import Runner, RunnerInput
from tilery.tuning.search import Knob, Point, Search
from tilery.tuning.space import Candidate, Space
from tilery.tuning.tasks import Task
from tilery.tuning.workload import Workload

_FINALISTS, _ROUNDS, _MIN_ROUNDS = 3, 7, 3
#: The minimum speedup of a best record, overall and (with a noise margin) in each case.
_MIN_SPEEDUP, _MIN_CASE_SPEEDUP = 1.03, 0.99
#: The minimum time of a space, as a fraction of that of the space with the best candidate.
_MIN_TIME_SHARE = 0.1
_MAX_PROPOSAL_ROUNDS = 4
#: A trial whose time ratio to the untuned kernel exceeds this at any alignment is ranked by it.
_MAX_TRIAL_SLOWDOWN = 1.05
#: The timing duration at one alignment, and the minimum cost of that run with its result check.
_SECONDS_PER_RUN, _MIN_RUN_COST = 0.01, 0.015

_Times = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class TuningContext:
    """The state that all the studies of one run share."""

    builder: Builder
    runner: Runner
    database: Database
    search: Callable[[Sequence[Knob], int], Search]
    target: Target
    precision: str
    threads: int | None
    seed: int
    start_time: float

    def create_builder_input(self, module: IRModule | None, deadline: float) -> BuilderInput:
        return BuilderInput(module, self.target, precision=self.precision, deadline=deadline)


@dataclass(eq=False)
class _SpaceSearch:
    """A space and its search."""

    space: Space
    search: Search
    #: A hash of the knobs, so that the stored points of a different space are ignored.
    space_id: str
    elapsed: float = 0.0
    best: float = math.inf
    is_exhausted: bool = False
    #: The seconds of each module that was built, by fingerprint: many points share one.
    built: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False)
class _Entry:
    candidate: Candidate
    #: Only until it is built, as it may hold weights.
    module: IRModule | None = None
    point: Any = None
    result: BuilderResult | None = None
    #: For each alignment of the search, the time of each case. Empty after a failure.
    times: _Times = ()
    #: The time that ranks the entry.
    seconds: float = math.inf


class Study:
    def __init__(self, task: Task, context: TuningContext) -> None:
        self.task, self.context, self.report = task, context, KernelReport(task.name)
        self.key = task.key, str(context.target), context.precision
        self.setting = compute_fingerprint(repr((task.cases, context.threads)))
        self.alignments = list_alignments(task.external_sizes)
        self.search_alignments = self.alignments[:SEARCH_ALIGNMENT_COUNT]
        self.untuned = _Entry({})
        self.searches: list[_SpaceSearch] = []
        self.finalists: list[_Entry] = []
        #: The stored best records, which remain only if they are confirmed again.
        self.incumbents: list[_Entry] = []
        #: Seconds of the budget: in all, and for building and running one candidate.
        self.elapsed = self.build_cost = self.run_cost = 0.0

    def measure_baseline(self, built: BuilderResult, deadline: float) -> None:
        """Create the workload and time the untuned kernel, whose build result is `built`."""
        self.untuned.result, self.report.error = built, built.error_msg
        if built.artifact_path is None:
            return
        task, context = self.task, self.context
        key = f"{self.key} {self.setting} {task.model_bytes}"
        options = context.target, context.precision, context.threads, task.model_bytes
        self.workload = Workload(key, built.artifact_path, task.cases, *options, task.index_limits)
        self.report.error = self._time_untuned(deadline)

    def _time_untuned(self, deadline: float) -> str | None:
        """Time the untuned kernel. Keep its minimum, so that noise does not favor candidates."""
        untuned = self.untuned
        times, errors = self._measure_all([untuned], self.search_alignments, deadline)
        if untuned in times:
            pairs = zip(times[untuned], untuned.times or times[untuned])
            untuned.times = tuple(tuple(map(min, *pair)) for pair in pairs)
            untuned.seconds = self.report.untuned_seconds = _average_times(untuned.times)
            self._record_improvement(untuned.seconds)
        return errors.get(untuned)

    @property
    def is_active(self) -> bool:
        return bool(self.untuned.times) and (not self.searches or self._select_search() is not None)

    def run_batch(self, count: int, deadline: float) -> None:
        """Try a batch of about `count` candidates."""
        start = time.monotonic()
        if not self.searches:
            self._resume_from_database(deadline)
        elif state := self._select_search():
            self._search_space(state, count, deadline)
            state.elapsed += time.monotonic() - start
        self.elapsed += time.monotonic() - start

    def _select_search(self) -> _SpaceSearch | None:
        states = [state for state in self.searches if not state.is_exhausted]
        best = min([self.untuned.seconds, *(state.best for state in states)])

        def get_weighted_time(state: _SpaceSearch) -> float:
            return state.elapsed / max((best / state.best) ** 2, _MIN_TIME_SHARE)

        return min(states, key=get_weighted_time, default=None)

    def _resume_from_database(self, deadline: float) -> None:
        """Load the stored trials into the searches, and time the best of them again."""
        context = self.context
        trials = context.database.trials(self.key, self.setting)
        for space in self.task.create_spaces():
            space_id = f"{space.name} {compute_fingerprint(repr(space.knobs))}"
            search = context.search(space.knobs, context.seed + len(trials))
            state = _SpaceSearch(space, search, space_id)
            self.searches.append(state)
            for trial in trials:
                if (point := _decode_point(trial.point, state)) is not None:
                    _observe_point(state, point, trial.seconds or math.inf)
        database = context.database
        records = database.get_best_records(context.target, context.precision, any_release=True)
        best_records = records.get(self.task.key, [])
        timed = sorted((t for t in trials if t.seconds), key=lambda trial: trial.seconds or 0)
        points = {serialize_candidate(trial.candidate): trial.point for trial in trials}
        fastest = [trial.candidate for trial in timed[:_FINALISTS]]
        candidates = {serialize_candidate(c): c for c in (*best_records, *fastest)}
        entries = []
        for text, candidate in candidates.items():
            try:
                module = self.task.make_module(candidate)
            except TileryError:
                continue
            entries.append(_Entry(candidate, module, points.get(text)))
        self.incumbents = [entry for entry in entries if entry.candidate in best_records]
        self._build_entries(entries, deadline)
        self._evaluate_entries(entries, deadline)
        self.report.trials = self.report.failures = 0  # Those were not new.

    def _search_space(self, state: _SpaceSearch, count: int, deadline: float) -> None:
        start = time.monotonic()
        entries: dict[str, _Entry] = {}
        points: list[tuple[Point, str]] = []

        def generate_entries() -> Iterator[_Entry]:
            for _ in range(_MAX_PROPOSAL_ROUNDS):
                if len(entries) > count // 2 or state.is_exhausted:
                    return
                state.is_exhausted = not (proposed := state.search.propose(count - len(entries)))
                for point in proposed:
                    if time.monotonic() > deadline:
                        return
                    try:
                        candidate, module, unused_knobs = state.space.instantiate_point(point)
                    except TileryError:
                        _observe_point(state, point, math.inf)
                        continue
                    state.search.exclude_equivalents(point, unused_knobs)
                    points.append((point, digest := compute_fingerprint(module)))
                    if not candidate:
                        state.built[digest] = self.untuned.seconds
                    elif digest not in state.built and digest not in entries:
                        entries[digest] = _Entry(candidate, module, [state.space_id, point])
                        yield entries[digest]

        # Scheduling takes about as long as building, so the two are overlapped.
        with contextlib.closing(prefetch_batches(generate_entries())) as groups:
            for group in groups:
                self._build_entries(group, deadline)
        self._evaluate_entries(list(entries.values()), deadline)
        state.built |= {digest: entry.seconds for digest, entry in entries.items()}
        for point, digest in points:
            _observe_point(state, point, state.built[digest])
        if entries:
            self.build_cost = (time.monotonic() - start) / len(entries) - self.run_cost

    def _build_entries(self, entries: list[_Entry], deadline: float) -> None:
        inputs = [self.context.create_builder_input(entry.module, deadline) for entry in entries]
        results = self.context.builder.build(inputs) if inputs else []
        for entry, built in zip(entries, results, strict=True):
            entry.result, entry.module = built, None

    def _evaluate_entries(self, entries: list[_Entry], deadline: float) -> None:
        """Check, time and record `entries`, which were built, and keep the best of them."""
        context, trials = self.context, []
        errors = {
            entry: f"build: {entry.result.error_msg}"
            for entry in entries
            if entry.result and entry.result.error_msg is not None
        }
        runnable = [entry for entry in entries if entry not in errors]
        if runnable:
            self._time_untuned(deadline)
        best = min([self.untuned, *self.finalists], key=lambda entry: entry.seconds)
        start = time.monotonic()
        times, run_errors = self._measure_all(
            runnable, self.search_alignments, deadline, best.times
        )
        if len(runnable) > 1 and not run_errors:
            self.run_cost = (time.monotonic() - start) / len(runnable)
        errors |= {entry: f"run: {error}" for entry, error in run_errors.items()}
        for entry in times:
            entry.times = times[entry]
            entry.seconds = _score_trial(entry.times, self.untuned.times)
        for entry in entries:
            error = errors.get(entry)
            # A timeout at the end of the budget is not a failure of the candidate.
            if error and "timed out" in error and time.monotonic() >= deadline:
                self.incumbents = [other for other in self.incumbents if other is not entry]
            else:
                seconds = None if error else entry.seconds
                trials.append(Trial(entry.candidate, entry.point, seconds, error))
        context.database.add_trials(self.key, self.setting, trials)
        self.report.trials += len(trials)
        self.report.failures += sum(trial.error is not None for trial in trials)
        ranked = sorted([*self.finalists, *entries], key=lambda entry: entry.seconds)
        self.finalists = [e for e in ranked[:_FINALISTS] if e.seconds < 0.99 * self.untuned.seconds]
        for entry in ranked:
            if entry.result and entry not in self.finalists + self.incumbents:
                context.builder.discard(entry.result)
        if ranked:
            self._record_improvement(ranked[0].seconds)

    def _record_improvement(self, seconds: float) -> None:
        if seconds < 0.995 * (self.report.tuned_seconds or math.inf):
            self.report.tuned_seconds = seconds
            self.report.history.append((time.monotonic() - self.context.start_time, seconds))

    def _measure_all(
        self,
        entries: Sequence[_Entry],
        alignments: Sequence[Alignment],
        deadline: float,
        best: _Times | None = None,
        placement: int = 0,
    ) -> tuple[dict[_Entry, _Times], dict[_Entry, str]]:
        """Return the times of the entries that ran at all `alignments`, and the others' errors."""
        times: dict[_Entry, _Times] = dict.fromkeys(entries, ())
        errors: dict[_Entry, str] = {}
        seconds = _SECONDS_PER_RUN * max(1, SEARCH_ALIGNMENT_COUNT / len(alignments))
        for index, alignment in enumerate(alignments):
            options = seconds, best[index] if best else None, deadline, placement, alignment
            paths = [str(entry.result and entry.result.artifact_path) for entry in times]
            inputs = [RunnerInput(path, self.workload, *options) for path in paths]
            results = self.context.runner.run(inputs) if inputs else []
            for entry, result in zip(list(times), results, strict=True):
                if result.run_secs:
                    times[entry] += (result.run_secs,)
                else:
                    errors[entry] = str(result.error_msg)
                    del times[entry]
        return times, errors

    @property
    def candidates_to_confirm(self) -> list[_Entry]:
        return [entry for entry in dict.fromkeys(self.finalists + self.incumbents) if entry.times]

    @property
    def confirmation_cost(self) -> float:
        """The estimated duration of `confirm_candidates`."""
        if not self.candidates_to_confirm:
            return 0.0
        return (_ROUNDS + 0.5) * (1 + len(self.candidates_to_confirm)) * self._estimate_round_cost()

    def _estimate_round_cost(self) -> float:
        """Return the seconds that one entry takes in one round of the confirmation."""
        run_cost = max(self.run_cost / len(self.search_alignments), 5 * sum(self.untuned.times[0]))
        count = len(self.alignments)
        return max(count * run_cost, max(count, SEARCH_ALIGNMENT_COUNT) * _MIN_RUN_COST)

    def confirm_candidates(self, deadline: float) -> None:
        """Time the finalists alternately with the untuned kernel, and store their speedups."""
        self.report.tuned_seconds = self.report.untuned_seconds
        speedups = {entry: 0.0 for entry in self.incumbents if not entry.times}
        candidates = self.candidates_to_confirm
        if candidates:  # Fewer candidates are confirmed if the deadline would leave too few rounds.
            count = (deadline - time.monotonic()) / (_MIN_ROUNDS * self._estimate_round_cost())
            candidates = sorted(candidates, key=lambda entry: entry not in self.incumbents)
            del candidates[max(1, int(count) - 1) :]
        rounds: list[dict[_Entry, _Times]] = []

        def list_ratios(entry: _Entry) -> list[list[float]]:
            return [_divide_times(times[self.untuned], times[entry]) for times in rounds]

        while candidates and len(rounds) < _ROUNDS:
            entries = [self.untuned, *candidates][:: -1 if len(rounds) % 2 else 1]
            placement = len(rounds) if len(rounds) % 3 else 0
            times, errors = self._measure_all(
                entries, self.alignments, deadline, placement=placement
            )
            if time.monotonic() >= deadline or self.untuned in errors:
                break
            rounds.append(times)
            for entry in candidates:
                if entry in errors:
                    speedups[entry] = 0.0
                elif _is_eliminated(list_ratios(entry)):
                    speedups[entry] = min(_compute_speedup(list_ratios(entry)), 1.0)
            candidates = [entry for entry in candidates if entry not in speedups]
        if len(rounds) >= _MIN_ROUNDS:
            speedups |= {entry: _compute_speedup(list_ratios(entry)) for entry in candidates}
            seconds = statistics.median(_average_times(times[self.untuned]) for times in rounds)
            self.report.untuned_seconds = seconds
            self.report.tuned_seconds = seconds / max(1, *speedups.values())
        records = [(entry.candidate, speedup) for entry, speedup in speedups.items()]
        self.context.database.add_speedups(self.key, records)

    def discard_artifacts(self) -> None:
        for entry in {self.untuned, *self.finalists, *self.incumbents}:
            if entry.result:
                self.context.builder.discard(entry.result)


def _average_times(times: _Times) -> float:
    return statistics.geometric_mean(itertools.chain(*times))


def _divide_times(dividends: _Times, divisors: _Times) -> list[float]:
    return [a / b for a, b in zip(itertools.chain(*dividends), itertools.chain(*divisors))]


def _score_trial(times: _Times, untuned: _Times) -> float:
    """Return the time that ranks a trial. A gain at one alignment offsets no loss at another."""
    mean = statistics.geometric_mean
    slowdown = max(mean(a) / mean(b) for a, b in zip(times, untuned))
    if slowdown > _MAX_TRIAL_SLOWDOWN:
        return slowdown * _average_times(untuned)
    return _average_times(times)


def _is_eliminated(ratios: Sequence[Sequence[float]]) -> bool:
    """Return whether `_compute_speedup` rejects `ratios` whatever the remaining rounds measure."""
    lost_round_count = sum(statistics.geometric_mean(row) <= 1 for row in ratios)
    loss_count = max(sum(ratio < _MIN_CASE_SPEEDUP for ratio in column) for column in zip(*ratios))
    return lost_round_count > _ROUNDS // 5 or loss_count > _ROUNDS // 2


def _compute_speedup(ratios: Sequence[Sequence[float]]) -> float:
    """Return the speedup, capped at 1 unless it is consistent.

    `ratios` has a row for each round, with the speedup at each alignment in each case.
    """
    gains = sorted(map(statistics.geometric_mean, ratios))
    gain = statistics.median(gains)
    is_consistent = gains[len(gains) // 5] > 1
    has_no_regression = min(map(statistics.median, zip(*ratios))) >= _MIN_CASE_SPEEDUP
    return gain if gain >= _MIN_SPEEDUP and is_consistent and has_no_regression else min(gain, 1.0)


def _observe_point(state: _SpaceSearch, point: Point, seconds: float) -> None:
    state.search.observe(point, seconds)
    state.best = min(state.best, seconds)


def _decode_point(stored: Any, state: _SpaceSearch) -> Point | None:
    match stored:
        case [state.space_id, list(point)] if len(point) == len(state.space.knobs):
            knobs = state.space.knobs
            if all(type(i) is int and 0 <= i < len(k.values) for i, k in zip(point, knobs)):
                return tuple(point)
    return None
