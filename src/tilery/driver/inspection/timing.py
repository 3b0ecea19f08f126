"""Timing calls, and formatting tables of the results."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from tilery.runtime.cache import wait_for_stores


def measure_calls(
    function: Callable[[], object], seconds: float, max_calls: int = 1_000_000
) -> list[float]:
    """Return the duration of each call in `seconds`, for 3 to `max_calls` calls."""
    wait_for_stores()  # They would compete for the CPU.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < max_calls and ((start := time.perf_counter()) < end or len(times) < 3):
        function()
        times.append(time.perf_counter() - start)
    return times


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as text, with the first column left-aligned and the others right-aligned."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
