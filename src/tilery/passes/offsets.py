"""Sharing one kernel among the many slices that a wide split or unbind makes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from tilery.ir import Expr, Prim, Var, compute_fingerprint, const, get_constant_int, substitute
from tilery.lower.kernels import Kernel
from tilery.lower.nest.analysis import collect_loads
from tilery.lower.nest.loop_nest import LoopNest

#: Smaller groups keep their constant offsets, which may give faster code.
_MIN_GROUP_SIZE = 16


def parameterize_offsets(kernels: Sequence[Kernel], bind: Callable[[Expr], Var]) -> list[Kernel]:
    """Return `kernels`, of which those that differ only in read offsets take them as parameters.

    `bind` returns a new size variable that has the given value.
    """
    groups = defaultdict(list)
    for index, kernel in enumerate(kernels if len(kernels) >= _MIN_GROUP_SIZE else ()):
        if isinstance(kernel, LoopNest) and kernel.reduce_op is None:
            generic = _replace_offsets(kernel, lambda _: Var("offset"))
            if generic is not kernel:
                groups[compute_fingerprint(generic)].append((index, kernel))
    result = list(kernels)
    for group in groups.values():
        if len({compute_fingerprint(kernel) for _, kernel in group}) >= _MIN_GROUP_SIZE:
            for index, kernel in group:
                result[index] = _replace_offsets(kernel, bind)
    return result


def _replace_offsets(kernel: LoopNest, replace: Callable[[Expr], Var]) -> LoopNest:
    def replace_offset(index: Expr) -> Expr:
        base, offset = const(0), index
        if isinstance(index, Prim) and index.op == "add":
            base, offset = index.args
        value = get_constant_int(offset, 0)
        return base + replace(const(value)) if value > 0 else index

    replacements = {}
    for load in collect_loads(kernel.value):
        if (indices := tuple(map(replace_offset, load.indices))) != load.indices:
            replacements[load] = load.replace(indices=indices)
    return substitute(kernel, replacements)
