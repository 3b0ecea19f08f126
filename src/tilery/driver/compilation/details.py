"""The results of a compilation that `explain`, `profile` and `source` need."""

from __future__ import annotations

import pickle
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilery.ir import Expr, Var
from tilery.lower.choices import Decision
from tilery.lower.kernels import KernelOrigin
from tilery.tensor import Buffer, TileCall

if TYPE_CHECKING:
    from tilery.driver.compilation.pipeline import LoweringResult


@dataclass(frozen=True)
class KernelStep:
    """One kernel call of a graph function. Its work is an expression of the function's sizes."""

    kernel: str
    fused: tuple[str, ...]
    flops: Expr
    bytes: Expr
    origin: KernelOrigin


@dataclass(frozen=True)
class DispatchRecord:
    """The dispatch of one tile call in the function `kernel`."""

    kernel: str
    call: TileCall
    variant: str
    table: str


@dataclass(frozen=True)
class Details:
    #: The LLVM modules, starting with the model's.
    llvm: tuple[str, ...]
    dispatches: list[DispatchRecord]
    #: For each graph function, its kernel calls; and its inputs and outputs.
    steps: dict[str, list[KernelStep]]
    tensors: dict[str, tuple[tuple[Buffer | Var, ...], tuple[Buffer, ...]]]
    #: For each kernel and each tensor function of the user, the strategies that were considered.
    decisions: dict[str, list[Decision]]

    @staticmethod
    def from_lowered(lowered: LoweringResult, llvm: tuple[str, ...]) -> Details:
        dispatches = [
            DispatchRecord(report.function, report.call, report.chosen.name, report.table())
            for report in lowered.reports
            if report.chosen
        ]
        steps = {
            name: [KernelStep(c.kernel, tuple(c.fused), c.flops, c.bytes, c.origin) for c in calls]
            for name, calls in lowered.calls.items()
        }
        graphs = {name: lowered.module[name] for name in steps}
        tensors = {name: (graph.params, graph.attrs["outputs"]) for name, graph in graphs.items()}
        decisions = {name: x.decisions for name, x in lowered.choices.items() if x.decisions}
        for calls in lowered.calls.values():
            decisions |= {call.kernel: call.decisions for call in calls if call.decisions}
        return Details(llvm, dispatches, steps, tensors, decisions)

    def to_bytes(self) -> bytes:
        return zlib.compress(pickle.dumps(self), 1)

    @staticmethod
    def from_bytes(data: bytes) -> Details:
        """Unpickle `data`, which comes from this process or its private cache, as its code does."""
        details: Details = pickle.loads(zlib.decompress(data))
        return details
