"""Split-K: the partial results of tasks that each reduce one range of K, and their reduction."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilery.ir import Expr, Var, get_constant_int, select
from tilery.lower.choices import Choices
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, Reduction
from tilery.targets.cpu.loops import CpuMapping
from tilery.tensor import Alloc, Body, Buffer, If, ravel
from tilery.tensor.access import refresh_variables


@dataclass(frozen=True)
class SplitK:
    """`reduction` in `count` ranges of K. With a `count` of 1, the tasks apply the epilogue.

    The partial results are reduced in order, so the bits do not depend on the thread schedule.
    """

    reduction: Reduction
    #: The batch, M and N axes.
    domains: tuple[IterationDomain, IterationDomain, IterationDomain]
    count: Expr

    @cached_property
    def partial_results(self) -> Buffer:
        """The results by range of K, and by the flat index of each of `domains`."""
        is_split = self.count > 1
        shape = self.count, *(select(is_split, domain.size, 0) for domain in self.domains)
        return Buffer("partial_results", shape, self.reduction.dtype)

    @property
    def may_split(self) -> bool:
        return get_constant_int(self.count) != 1

    def emit_allocation(self) -> Body:
        return (Alloc(self.partial_results),) if self.may_split else ()

    def emit_reduction(self) -> Body:
        """Emit the loops that reduce the partial results and apply the epilogue."""
        if not self.may_split:
            return ()
        reduction, axes = self.reduction, sum(self.domains, IterationDomain())
        splits = IterationDomain((Var("split"),), (self.count,))
        indices = (ravel(x.variables, x.extents) for x in (splits, *self.domains))
        term, epilogue = self.partial_results[tuple(indices)], reduction.epilogue
        nest = LoopNest(
            epilogue.buffer, axes, epilogue.value, reduction.op, splits, term, reduction.result
        )
        body = CpuMapping(nest, reduction.destination, axes).emit_parallel(Choices())
        return (If(self.count > 1, refresh_variables(body)),)
