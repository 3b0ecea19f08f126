"""Fusing consecutive nests that work on the same rows, as those of a norm or a softmax do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from tilery.arith import is_same_size, product
from tilery.ir import Expr, Node, Prim, Var, rewrite
from tilery.lower.kernels import Kernel
from tilery.lower.nest.analysis import (
    CanonicalNest,
    choose_vector_axis,
    collect_accesses,
    collect_loads,
    collect_symbols,
    estimate_size,
    preserves_order,
)
from tilery.lower.nest.loop_nest import LoopNest, RowwiseKernel
from tilery.tensor import Alloc, Body, Buffer, Load

#: The number of elements in a row that stays in cache, and the number of nests in one kernel.
_MAX_ROW_LENGTH, _MAX_NEST_COUNT = 1 << 16, 16

type RewriteRule = Callable[[Node], Node | None]


def count_outer_axes(shape: Sequence[Expr], row_count: Expr) -> int | None:
    """Return the largest number of outer axes of `shape` that enumerate `row_count` rows."""
    counts = range(len(shape), -1, -1)
    return next((n for n in counts if is_same_size(product(shape[:n]), row_count)), None)


def fuse_rowwise_nests(kernels: Sequence[Kernel], outputs: Collection[Buffer]) -> list[Kernel]:
    uses = Counter(symbol for kernel in kernels for symbol in collect_symbols(kernel))
    result: list[Kernel] = []
    start = 0
    while start < len(kernels):
        group = _find_longest_group(kernels[start : start + _MAX_NEST_COUNT])
        if len(group) > 1:
            inner_uses = Counter(symbol for nest in group for symbol in collect_symbols(nest))
            buffers = (nest.buffer for nest in group if nest.buffer not in outputs)
            private = tuple(buffer for buffer in buffers if inner_uses[buffer] == uses[buffer])
            result.append(RowwiseKernel(tuple(group), tuple(group.values()), private))
        else:
            result.append(kernels[start])
        start += max(1, len(group))
    return result


def _count_axes_outside_vector(nest: LoopNest) -> int:
    axis = choose_vector_axis(collect_accesses(nest, nest.destination), nest.axes, nest.reduce_axes)
    variables = nest.axes.variables
    return variables.index(axis) if axis in variables else len(variables)


def _is_filter(nest: LoopNest) -> bool:
    """Return whether adjacent rows reuse weights, which a register tile can exploit."""
    if not (isinstance(nest.reduce_body, Prim) and nest.reduce_body.op == "mul"):
        return False
    lhs, rhs = map(collect_symbols, nest.reduce_body.args)
    return bool(lhs & rhs & {*nest.reduce_axes.variables} and (lhs ^ rhs) & {*nest.axes.variables})


def _find_longest_group(kernels: Sequence[Kernel]) -> dict[LoopNest, int]:
    """Return a prefix of `kernels`, with the outer axis count of each nest.

    Each nest after the first reads an earlier one, and only in the same row.
    """
    first = kernels[0]
    if not isinstance(first, LoopNest) or first.buffer not in collect_symbols(kernels[1:2]):
        return {}
    if _is_filter(first):
        return {}
    best: dict[LoopNest, int] = {}
    for first_count in range(_count_axes_outside_vector(first), -1, -1):
        row_count, group = first.axes[:first_count].size, dict[LoopNest, int]()
        counts: dict[Buffer, int] = {}
        for nest in kernels:
            if not isinstance(nest, LoopNest):
                break
            loads = [x for x in collect_loads((nest.value, nest.reduce_body)) if x.buffer in counts]
            if (group and not loads) or (
                count := count_outer_axes(nest.buffer.shape, row_count)
            ) is None:
                break
            if not all(preserves_order(x, nest.axes[:count], counts[x.buffer]) for x in loads):
                break
            if estimate_size((nest.axes[count:] + nest.reduce_axes).size) > _MAX_ROW_LENGTH:
                break
            group[nest] = counts[nest.buffer] = count
        if len(group) > len(best) and (not best or estimate_size(row_count) >= 8):
            best = group
    return best


def allocate_rows(outer_axis_counts: Mapping[Buffer, int]) -> tuple[Body, RewriteRule]:
    """Return the allocation of one row of each buffer, and the rule that redirects its loads."""
    rows = {b: Buffer(b.name, b.shape[count:], b.dtype) for b, count in outer_axis_counts.items()}

    def redirect_load(item: Node) -> Node | None:
        if isinstance(item, Load) and item.buffer in rows:
            return Load(rows[item.buffer], item.indices[outer_axis_counts[item.buffer] :])
        return None

    return tuple(map(Alloc, rows.values())), redirect_load


def get_private_buffers(kernel: RowwiseKernel) -> dict[Buffer, int]:
    """Return the outer axis count of each private buffer."""
    pairs = zip(kernel.nests, kernel.outer_axis_counts)
    return {nest.buffer: count for nest, count in pairs if nest.buffer in kernel.private}


def map_row[NestMapping: CanonicalNest](
    kernel: RowwiseKernel, row: Expr, redirect_load: RewriteRule, mapping_type: type[NestMapping]
) -> Iterator[tuple[NestMapping, dict[Var, Expr]]]:
    """Yield a target's mapping of each nest on `row`, and the values of the nest's outer axes."""
    for nest, count in zip(kernel.nests, kernel.outer_axis_counts):
        row_nest, destination = rewrite((nest, nest.destination), redirect_load)
        outer_axes, axes = nest.axes[:count], nest.axes[count:]
        yield mapping_type(row_nest, destination, axes, outer_axes), outer_axes.unravel(row)
