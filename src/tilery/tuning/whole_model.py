"""Timing a whole model with and without its best records, in this process."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import Any

from tilery.base import TileryError
from tilery.driver.compilation.artifacts import compile_artifact
from tilery.driver.inspection.timing import measure_calls
from tilery.runtime.host import get_thread_count
from tilery.runtime.model import Model
from tilery.tuning.study import Study, TuningContext
from tilery.tuning.workers import WorkerError
from tilery.tuning.workload import Argument, Case

#: Compiling a model with and without records takes this many times as long as extracting its tasks.
_COMPILE_TIME_FACTOR = 5
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS_PER_ROUND = 3, 21, 0.03


def estimate_comparison_seconds(extraction_seconds: float) -> float:
    return _COMPILE_TIME_FACTOR * extraction_seconds + 2 * _MAX_ROUNDS * _SECONDS_PER_ROUND


def confirm_records(
    source: Any,
    shapes: Any,
    cases: Sequence[Sequence[Argument]],
    studies: Sequence[Study],
    context: TuningContext,
    deadline: float,
) -> float | None:
    """Return the speedup of "main", or None if it rejects random inputs. At 1 or less, revoke."""
    options, threads = (context.target, context.precision, shapes), context.threads
    artifacts = (compile_artifact(source, *options, x) for x in (None, context.database.path))
    try:
        models = [Model(artifact.load_program(get_thread_count(threads))) for artifact in artifacts]
        inputs = [Case(arguments, models[0], context.precision) for arguments in cases]
    except (TileryError, WorkerError):
        return None

    def measure_ratio(case: Case) -> float:
        calls = (measure_calls(case.bind_call(model), _SECONDS_PER_ROUND) for model in models)
        untuned, tuned = map(statistics.median, calls)
        return untuned / tuned

    ratios: list[float] = []
    while len(ratios) < (_MAX_ROUNDS if time.monotonic() < deadline else _MIN_ROUNDS):
        ratios.append(statistics.geometric_mean(map(measure_ratio, inputs)))
    if (speedup := statistics.median(ratios)) <= 1:
        _revoke_records(studies, context)
    return speedup


def _revoke_records(studies: Sequence[Study], context: TuningContext) -> None:
    """Make `compile` use the untuned kernel of each of `studies`."""
    records = context.database.get_best_records(context.target, context.precision)
    for study in studies:
        context.database.add_speedups(
            study.key, [(x, 1.0) for x in records.get(study.task.key, ())]
        )
        study.report.tuned_seconds = study.report.untuned_seconds
