"""`tilery.tune`: dividing a time budget among a source's kernels."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilery.base import ArgumentError, PrecisionPolicy, Target, TileryError
from tilery.driver.compilation.sources import import_module
from tilery.driver.database import Database
from tilery.lower.backend import check_feature
from tilery.runtime.host import get_thread_count
from tilery.schedule import Schedule
from tilery.tuning import whole_model
from tilery.tuning.builder import Builder, LocalBuilder, check_duration
from tilery.tuning.report import Progress, TuningReport
from tilery.tuning.runner import LocalRunner, Runner
from tilery.tuning.search import EvolutionarySearch, Knob, Search
from tilery.tuning.sketch import apply_sketch
from tilery.tuning.study import Study, TuningContext
from tilery.tuning.tasks import extract_tasks, list_main_arguments

#: The maximum fractions of the budget for the confirmation, and for timing the untuned kernels.
_MAX_CONFIRMATION_SHARE, _MAX_BASELINE_SHARE = 0.35, 0.4
#: The whole model is timed only if that takes at most this fraction of the budget.
_MAX_MODEL_SHARE = 0.3
#: How long the confirmation may continue after Ctrl-C.
_INTERRUPT_GRACE_SECONDS = 5.0
_MIN_BATCH_SIZE = 8


def tune(
    source: Any,
    budget: float = 60,
    database: str | os.PathLike[str] | Database = "tuning.db",
    *,
    target: Target | str = "cpu",
    precision: str = "float32",
    shapes: Mapping[str, Any] | None = None,
    sizes: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    threads: int | None = None,
    builder: Builder | None = None,
    runner: Runner | None = None,
    space: Callable[[Schedule], object] = apply_sketch,
    search: Callable[[Sequence[Knob], int], Search] = EvolutionarySearch,
    seed: int = 0,
    progress: bool = True,
) -> TuningReport:
    """Search for faster kernels for `budget` seconds, for `tilery.compile(database=…)` to use.

    `source`, `target`, `precision` and `shapes` are the arguments that `compile` will get. `sizes`
    has the values of the dynamic dimensions to tune for: one dict, or a list of them. `space`
    schedules a tensor function, and each of its sampling steps is searched.
    """
    start_time, budget = time.monotonic(), check_duration("budget", budget)
    device = Target.create(target)
    PrecisionPolicy.create(precision)
    get_thread_count(threads)
    check_feature(device, "tune")
    for component, kind in ((builder, Builder), (runner, Runner)):
        if component is not None and not isinstance(component, kind):
            name = kind.__name__
            raise ArgumentError(f"{name.lower()} must be a {name}, not {component!r}.")
    with contextlib.ExitStack() as stack:
        builder = builder or stack.enter_context(LocalBuilder(timeout_sec=max(10, budget / 4)))
        runner = runner or stack.enter_context(LocalRunner(max(30, budget / 4)))
        for component in (builder, runner):
            if isinstance(component, LocalBuilder | LocalRunner):
                component.start()
        module = import_module(source, shapes)
        tasks = extract_tasks(module, device, precision, sizes, space)
        model_seconds = whole_model.estimate_comparison_seconds(time.monotonic() - start_time)
        # Another runner may time on another machine.
        has_model = type(runner) is LocalRunner and len(tasks) > 1 and "main" in module.functions
        if not has_model or model_seconds > budget * _MAX_MODEL_SHARE:
            model_seconds = 0.0
        records = database if isinstance(database, Database) else Database(database)
        context = TuningContext(
            builder, runner, records, search, device, precision, threads, seed, start_time
        )
        studies = [Study(task, context) for task in tasks]
        report = TuningReport([study.report for study in studies])
        display = stack.enter_context(Progress(report, progress))
        for study in studies:
            stack.callback(study.discard_artifacts)

        def refresh_report() -> None:
            _update_shares(studies)
            report.seconds = time.monotonic() - start_time
            display.update()

        end = start_time + budget - model_seconds
        try:
            _measure_baselines(studies, context, budget, end)
            _run_searches(studies, context, budget, end, refresh_report)
        except KeyboardInterrupt:
            _confirm_all(studies, time.monotonic() + _INTERRUPT_GRACE_SECONDS)
            raise
        else:
            _confirm_all(studies, end + budget * 0.04)
            if model_seconds and any(study.report.speedup > 1 for study in studies):
                # A path has the cache entries that the user's `compile` has written or will read.
                if not isinstance(source, str | os.PathLike):
                    source, shapes = module, None
                cases = list_main_arguments(module, sizes)
                report.model_speedup = whole_model.confirm_records(
                    source, shapes, cases, studies, context, start_time + budget
                )
        finally:
            refresh_report()
    return report


def _get_batch_size(builder: Builder) -> int:
    return max(_MIN_BATCH_SIZE, 2 * getattr(builder, "max_workers", 1))


def _measure_baselines(
    studies: list[Study], context: TuningContext, budget: float, end: float
) -> None:
    """Time the untuned kernels, the most expensive first."""
    baseline_deadline = time.monotonic() + budget * _MAX_BASELINE_SHARE
    size = _get_batch_size(context.builder) // 2
    for offset in range(0, len(studies), size):
        group = studies[offset : offset + size]
        if offset and time.monotonic() > baseline_deadline:
            break
        inputs = [context.create_builder_input(study.task.make_module({}), end) for study in group]
        for study, built in zip(group, context.builder.build(inputs), strict=True):
            study.measure_baseline(built, end)
    errors = [study.report.error for study in studies if study.report.error]
    if errors and time.monotonic() < end and not any(study.untuned.times for study in studies):
        raise TileryError(f"The untuned kernel cannot be timed. {errors[0]}")
    for study in studies:
        if not study.untuned.times and (not study.report.error or time.monotonic() >= end):
            study.report.error = "The budget ran out before it was timed."


def _update_shares(studies: list[Study]) -> None:
    weights = [study.task.calls * (study.report.untuned_seconds or 0) for study in studies]
    for study, weight in zip(studies, weights):
        study.report.share = weight / (sum(weights) or 1)


def _run_searches(
    studies: list[Study],
    context: TuningContext,
    budget: float,
    end: float,
    refresh_report: Callable[[], None],
) -> None:
    size = _get_batch_size(context.builder)
    while active := [study for study in studies if study.is_active]:
        refresh_report()
        study = min(active, key=lambda s: (s.elapsed + 0.1) / s.report.share)
        confirmation_cost = sum(other.confirmation_cost for other in studies)
        reserved = min(max(confirmation_cost, 0.05 * budget), budget * _MAX_CONFIRMATION_SHARE)
        deadline = end - reserved
        cost = max(study.build_cost + study.run_cost, 0.01)
        if (count := min(size, int((deadline - time.monotonic()) / cost))) < 1:
            return
        study.run_batch(count if study.build_cost else min(count, size // 2), deadline)


def _confirm_all(studies: list[Study], deadline: float) -> None:
    """Confirm the studies in order of predicted gain, in case `deadline` passes."""
    for study in sorted(studies, key=lambda s: s.report.share * (1 / s.report.speedup - 1)):
        study.confirm_candidates(deadline)
