"""Progress and result output."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def show_progress(description: str) -> Iterator[None]:
    """Show a spinner and the elapsed time if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        progress.add_task(description)
        yield


def print_result(as_json: bool, data: dict[str, Any], text: str) -> None:
    """Print `data` as JSON if `as_json`, or else `text`. NaN and infinity become strings."""
    print(json.dumps(json.loads(json.dumps(data), parse_constant=str)) if as_json else text)
