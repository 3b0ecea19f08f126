"""The auto-tuner: builders, runners, searches and their database."""

from tilery.driver.database import Database
from tilery.tuning import builder, cluster, runner
from tilery.tuning.builder import Builder, BuilderInput, BuilderResult, LocalBuilder
from tilery.tuning.report import KernelReport, TuningReport
from tilery.tuning.runner import LocalRunner, Runner, RunnerInput, RunnerResult
from tilery.tuning.search import EvolutionarySearch, Knob, RandomSearch, Search
from tilery.tuning.tuner import tune
from tilery.tuning.workload import Argument, Workload

builder.BUILDER_CLASSES.update(local=LocalBuilder, dask=cluster.DaskBuilder)
runner.RUNNER_CLASSES.update(local=LocalRunner, dask=cluster.DaskRunner)

__all__ = [
    "Argument",
    "Builder",
    "BuilderInput",
    "BuilderResult",
    "Database",
    "EvolutionarySearch",
    "KernelReport",
    "Knob",
    "LocalBuilder",
    "LocalRunner",
    "RandomSearch",
    "Runner",
    "RunnerInput",
    "RunnerResult",
    "Search",
    "TuningReport",
    "Workload",
    "tune",
]
