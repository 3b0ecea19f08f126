"""The tuning report, and the progress display."""

from __future__ import annotations

import dataclasses
import sys
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tilery.driver.inspection.timing import format_table
from tilery.tuning.builder import Closeable


@dataclass
class KernelReport:
    """One kernel's search. Times are those of one call, a geometric mean over the tuned sizes."""

    name: str
    #: Its fraction of the untuned model's time.
    share: float = 0.0
    untuned_seconds: float | None = None
    #: The best time so far. After tuning, the time confirmed against the untuned kernel.
    tuned_seconds: float | None = None
    trials: int = 0
    failures: int = 0
    #: Why the kernel could not be tuned, if so.
    error: str | None = None
    #: (seconds since the start, time of a call) for the untuned kernel and each improvement.
    history: list[tuple[float, float]] = field(default_factory=list)

    @property
    def speedup(self) -> float:
        if self.untuned_seconds and self.tuned_seconds:
            return self.untuned_seconds / self.tuned_seconds
        return 1.0

    def format_row(self) -> list[str]:
        times = [f"{t * 1e6:.1f}" if t else "-" for t in (self.untuned_seconds, self.tuned_seconds)]
        counts = str(self.trials), str(self.failures)
        return [self.name, f"{self.share:.0%}", *counts, *times, f"{self.speedup:.2f}×"]


@dataclass(repr=False)
class TuningReport:
    kernels: list[KernelReport] = field(default_factory=list)
    seconds: float = 0.0
    #: The measured speedup of the whole model, if it was timed. At 1 or less, no record was kept.
    model_speedup: float | None = None

    @property
    def trials(self) -> int:
        return sum(kernel.trials for kernel in self.kernels)

    @property
    def speedup(self) -> float:
        """The overall speedup, as predicted from the kernel times."""
        return 1 / (1 - sum(kernel.share * (1 - 1 / kernel.speedup) for kernel in self.kernels))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"trials": self.trials, "speedup": self.speedup}

    def __repr__(self) -> str:
        rows = [["kernel", "share", "trials", "failed", "untuned µs", "tuned µs", "speedup"]]
        rows += [kernel.format_row() for kernel in self.kernels]
        errors = [f"{kernel.name}: {kernel.error}" for kernel in self.kernels if kernel.error]
        summary = f"{self.trials} trials in {self.seconds:.1f} s: {self.speedup:.2f}×"
        if self.model_speedup is not None:
            summary += f"; the whole model measured {self.model_speedup:.2f}×"
        return "\n".join([format_table(rows), *errors, summary])


class Progress(Closeable):
    """On standard error: a live table on a terminal, and otherwise a line for each improvement."""

    def __init__(self, report: TuningReport, is_enabled: bool) -> None:
        self.report, self.is_enabled = report, is_enabled
        self._live: Live | None = None
        self._printed_counts: dict[str, int] = {}
        if is_enabled and (console := Console(stderr=True)).is_terminal:
            # It is drawn between batches only, so that it takes no time from a measurement.
            self._live = Live(console=console, auto_refresh=False, transient=True)
            self._live.start()

    def update(self) -> None:
        if self._live:
            self._live.update(Text(repr(self.report)), refresh=True)
        for kernel in self.report.kernels if self.is_enabled and not self._live else ():
            if len(kernel.history) > self._printed_counts.get(kernel.name, 0):
                self._printed_counts[kernel.name] = len(kernel.history)
                elapsed, seconds = kernel.history[-1]
                line = f"{kernel.name}: {seconds * 1e6:.1f} µs after {kernel.trials} trials"
                print(f"[{elapsed:5.1f} s] {line}", file=sys.stderr)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        if self.is_enabled and self.report.kernels:
            print(self.report, file=sys.stderr)
