"""The `tune` command."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tilery
from tilery.base.errors import ArgumentError
from tilery.cli import options
from tilery.cli.options import parse_sizes
from tilery.cli.output import print_result
from tilery.cli.sources import read_source

_SIZE_HELP = "The values of a dynamic dimension to tune for. Several lists are zipped."


def tune_model(
    path: Annotated[Path | None, Argument(metavar="MODEL", help=options.SOURCE_HELP)] = None,
    budget: Annotated[float, Option(help="The total tuning time in seconds.")] = 60,
    database: Annotated[Path, Option(help="The tuning database to update.")] = Path("tuning.db"),
    sizes: Annotated[
        list[str] | None, Option("--size", metavar="NAME=N[,N...]", help=_SIZE_HELP)
    ] = None,
    merge: Annotated[
        list[Path] | None, Option(metavar="DATABASE", help="Merge another database first.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="The scheduler of a dask cluster to tune on.")
    ] = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
    target: options.TargetName = "cpu",
    precision: options.Precision = "float32",
    static_sizes: options.StaticSizes = None,
) -> None:
    """Autotune a model's kernels. Other commands apply the results with --database."""
    from tilery.tuning import Builder, Database, Runner

    if path is None and not merge:
        raise ArgumentError("Pass a MODEL to tune, or a database to --merge.")
    cases, shapes = _parse_cases(sizes or []), parse_sizes(static_sizes) or None
    for other in merge or ():
        Database(other, create=False)  # Fail on a mistyped path before `database` is created.
        Database(database).merge(other)
    if path is None:
        return
    source = read_source(path)
    with contextlib.ExitStack() as stack:
        builder = stack.enter_context(Builder.create("dask", cluster)) if cluster else None
        runner = stack.enter_context(Runner.create("dask", cluster)) if cluster else None
        result = tilery.tune(
            *(source, budget, database),
            target=target,
            precision=precision,
            shapes=shapes,
            sizes=cases,
            threads=threads,
            builder=builder,
            runner=runner,
        )
    print_result(as_json, result.to_json(), f"Apply the results with --database {database}")


def _parse_cases(items: list[str]) -> list[dict[str, Any]]:
    """Parse the values of `--size`: `b=1 n=16,128` is two cases, with b=1 in both."""
    lists = [
        [f"{name}={value}" for value in values.split(",")]
        for name, _, values in (item.rpartition("=") for item in items)
    ]
    count = max(map(len, lists), default=1)
    if any(len(values) not in (1, count) for values in lists):
        raise ArgumentError(f"Each --size must have one value or {count}, but got {items}.")
    return [parse_sizes([values[i % len(values)] for values in lists]) for i in range(count)]
