"""The IR of a source after a given pass."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilery.base import PrecisionPolicy, Target
from tilery.driver.compilation import pipeline
from tilery.driver.compilation.sources import import_module
from tilery.driver.compilation.tuning_records import apply_best_records
from tilery.driver.database import Database
from tilery.ir import IRModule

STAGES = tuple(name.replace(" ", "-") for name in ("source", *pipeline.STAGES))
#: The last stage at which kernels still have their tile calls.
KERNELS_STAGE = "kernels"


class _StageReached(Exception):
    """Ends the pipeline early."""


def lower_to_stage(
    stage: str,
    source: Any,
    target: Target | str,
    precision: str,
    shapes: Mapping[str, Any] | None,
    database: Path | None,
) -> IRModule:
    def stop_at_stage(name: str, module: IRModule) -> None:
        if name.replace(" ", "-") == stage:
            raise _StageReached(module)

    PrecisionPolicy.create(precision)
    device, module = Target.create(target), import_module(source, shapes)
    if database is not None:
        records = Database(database, create=False).get_best_records(device, precision)
        module = apply_best_records(module, records)
    try:
        stop_at_stage("source", module)
        return pipeline.lower_module(module, device, precision, stop_at_stage).module
    except _StageReached as reached:
        result: IRModule = reached.args[0]
        return result
