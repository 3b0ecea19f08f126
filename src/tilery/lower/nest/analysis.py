"""Target-independent analysis of a loop nest's axes and memory accesses."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilery.arith import Analyzer, is_index, is_same_size, product
from tilery.ir import (
    Const,
    Expr,
    Node,
    Prim,
    Var,
    const,
    find,
    get_constant_int,
    rewrite,
    substitute,
    walk,
)
from tilery.lower.nest.loop_nest import NO_AXES, IterationDomain, LoopNest
from tilery.tensor import Buffer, Load, ravel

#: The estimate of a dynamic dimension, for decisions that only affect speed.
TYPICAL_SIZE = 32
#: The vector length that the cost model assumes on every target.
TYPICAL_LANE_COUNT = 8
#: The cost of one vector access, for the strides that need no gather or scatter.
_COST_BY_STRIDE: dict[int | None, float] = {0: 1, 1: 1, -1: 1.5, 2: 2.5}


def collect_loads(root: object, buffer: Buffer | None = None) -> list[Load]:
    nodes = walk(root, into_symbols=False)
    return [x for x in nodes if isinstance(x, Load) and (buffer is None or x.buffer is buffer)]


def collect_symbols(root: object) -> set[Node]:
    """Return the variables and buffers that `root` uses."""
    return {item for item in walk(root, into_symbols=False) if item.is_symbol}


def collect_index_guards(value: Expr | None) -> list[Prim]:
    """Return each `if_then_else` in `value` whose condition reads no memory, as for padding."""
    return [x for x in find(value, Prim) if x.op == "if_then_else" and is_index(x.args[0])]


def collect_accesses(nest: LoopNest, destination: Load) -> list[Load]:
    """Return the loads of `nest`, and `destination` unless a reduction makes its store rare."""
    return collect_loads((nest.value, nest.reduce_body)) + [destination] * (not nest.reduce_op)


@functools.lru_cache(256)
def estimate_size(size: Expr) -> int:
    if (value := get_constant_int(size)) is None:
        estimates = {var: const(TYPICAL_SIZE, var.dtype) for var in find(size, Var)}
        value = get_constant_int(Analyzer().simplify(substitute(size, estimates)))
    return TYPICAL_SIZE if value is None else value


def get_flat_offset(load: Load) -> Expr:
    """Return the offset of `load` from the start of its buffer, in elements."""
    pairs = zip(load.indices, load.buffer.get_strides())
    return sum((index * stride for index, stride in pairs), const(0))


def get_exact_stride(load: Load, var: Var, analyzer: Analyzer) -> int | None:
    """Return the stride of `load` along `var` in elements, or None unless it is a constant."""
    linear_form = analyzer.match_linear(get_flat_offset(load), var)
    return get_constant_int(linear_form[0]) if linear_form else None


def remove_clamps(index: Expr, var: Var) -> Expr:
    """Return `index` with each `min` and `max` replaced by its operand that uses `var`."""

    def remove_clamp(item: Node) -> Node | None:
        if isinstance(item, Prim) and item.op in ("min", "max"):
            return next((arg for arg in item.args if var in collect_symbols(arg)), None)
        return None

    return rewrite(index, remove_clamp)


def get_stride_along(load: Load, var: Var, analyzer: Analyzer) -> int | None:
    """Return the stride where no clamp applies; or 1 for another nonlinear contiguous index."""
    axes = [axis for axis, index in enumerate(load.indices) if var in collect_symbols(index)]
    if not axes:
        return 0
    if linear_form := analyzer.match_linear(get_flat_offset(load), var):
        return get_constant_int(linear_form[0])
    is_contiguous = get_constant_int(load.buffer.get_strides()[axes[-1]]) == 1
    if not (is_contiguous and is_index(index := load.indices[axes[-1]])):
        return None
    linear_form = analyzer.match_linear(remove_clamps(index, var), var)
    return max(get_constant_int(linear_form[0], 1), 1) if linear_form else 1


def preserves_order(load: Load, axes: IterationDomain, axis_count: int | None = None) -> bool:
    """Return whether the first `axis_count` indices of `load` have the flat index of `axes`."""
    indices, shape = load.indices[:axis_count], load.buffer.shape[:axis_count]
    if not is_same_size(product(shape), axes.size):
        return False
    if indices == axes.variables and all(map(is_same_size, shape, axes.extents)):
        return True
    return axes.create_analyzer().can_prove_equal(
        ravel(indices, shape), ravel(axes.variables, axes.extents)
    )


def simplify_indices(root: Expr, axes: IterationDomain) -> Expr:
    analyzer: Analyzer | None = None

    def simplify_load(item: Node) -> Node | None:
        nonlocal analyzer
        if not isinstance(item, Load) or all(isinstance(x, Var | Const) for x in item.indices):
            return None
        analyzer = analyzer or axes.create_analyzer()
        indices = (analyzer.simplify(x) if is_index(x) else x for x in item.indices)
        return Load(item.buffer, tuple(indices), item.mask)

    return rewrite(root, simplify_load)


def permute_items(items: Sequence[Expr], order: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(items[axis] for axis in order)


def choose_vector_axis(
    accesses: Sequence[Load],
    axes: IterationDomain,
    reduce_axes: IterationDomain = NO_AXES,
    outer_axes: IterationDomain = NO_AXES,
) -> Var | None:
    """Return the one of `axes` and `reduce_axes` along which `accesses` cost least per lane.

    A tie selects the innermost of `axes`. `outer_axes` give the ranges of the other variables.
    """
    domain = (axes + reduce_axes).drop_unit_axes()
    if len(domain.variables) < 2:
        return next(iter(domain.variables), None)
    analyzer = (outer_axes + axes + reduce_axes).create_analyzer()

    def estimate_cost(var: Var) -> tuple[float, bool]:
        extent = max(1, estimate_size(domain.get_extent(var)))
        lane_count, is_reduced = min(TYPICAL_LANE_COUNT, extent), var not in axes.variables
        strides = (get_stride_along(load, var, analyzer) for load in accesses)
        cost = 1 + sum(_COST_BY_STRIDE.get(stride, 1.5 * lane_count) for stride in strides)
        if is_reduced and axes.variables:
            cost += 6 * lane_count / extent  # The horizontal reduction of the lanes.
        return cost / lane_count, is_reduced

    return min(reversed(domain.variables), key=estimate_cost)


def merge_axes(
    domain: IterationDomain, roots: Sequence[object], outer_axes: IterationDomain
) -> tuple[IterationDomain, dict[Var, Expr]]:
    """Merge the adjacent axes that every access in `roots` traverses as one, and drop unit axes.

    Return the new axes, and the value of each old variable.
    """
    values = {var: const(0) for var, extent in domain.get_pairs() if get_constant_int(extent) == 1}
    analyzer = (outer_axes + domain).create_analyzer()
    accesses = collect_loads(roots)
    used_as_values = collect_symbols(substitute(tuple(roots), dict.fromkeys(accesses, const(0))))
    offsets = [get_flat_offset(load) for load in accesses]

    def can_merge(outer: Var, inner: Var, extent: Expr) -> bool:
        for offset in offsets:
            forms = analyzer.match_linear(offset, outer), analyzer.match_linear(offset, inner)
            if not (
                forms[0]
                and forms[1]
                and analyzer.can_prove_equal(forms[0][0], forms[1][0] * extent)
            ):
                return False
        return used_as_values.isdisjoint((outer, inner))

    groups: list[list[tuple[Var, Expr]]] = []
    for var, extent in domain.drop_unit_axes().get_pairs():
        if not (groups and can_merge(groups[-1][-1][0], var, extent)):
            groups.append([])
        groups[-1].append((var, extent))
    merged = [(Var(group[-1][0].name), IterationDomain.from_pairs(group)) for group in groups]
    for var, group in merged:
        values |= group.unravel(var)
    return IterationDomain.from_pairs((var, group.size) for var, group in merged), values


class CanonicalNest:
    """`destination = nest.value` over `axes`, with merged axes and a chosen vector axis.

    The CPU and GPU mappings derive from it. The caller defines the variables of `outer_axes`.
    """

    def __init__(
        self,
        nest: LoopNest,
        destination: Load,
        axes: IterationDomain,
        outer_axes: IterationDomain = NO_AXES,
        vectorizes_last_axis: bool = False,
    ) -> None:
        roots = (destination, nest.value, nest.reduce_body)
        self.axes, values = merge_axes(axes, roots, outer_axes + nest.reduce_axes)
        self.reduce_axes, inner_values = merge_axes(nest.reduce_axes, roots[2:], outer_axes + axes)
        self.destination, self.value, body = substitute(roots, values | inner_values)
        nest = nest.replace(value=self.value, reduce_axes=self.reduce_axes, reduce_body=body)
        self.reduction = nest.get_reduction(self.destination)
        self.accesses = collect_accesses(nest, self.destination)
        candidates = (self.axes, self.reduce_axes)
        if vectorizes_last_axis:
            candidates = (self.axes[-1:], NO_AXES)
        self.vector_axis = choose_vector_axis(self.accesses, *candidates, outer_axes)


def strip_casts(value: Expr) -> Expr:
    """Return the operand of the casts, if any, that `value` consists of."""
    while isinstance(value, Prim) and value.op == "cast":
        value = value.args[0]
    return value


def get_strides(
    value: Expr, domains: tuple[IterationDomain, ...], outer: IterationDomain
) -> tuple[Expr, ...] | None:
    """Return the stride of `value` along each of `domains`, if it is a strided load."""
    if not isinstance(value, Load) or not all(map(is_index, value.indices)):
        return None
    flat = IterationDomain.from_pairs((Var("flat"), domain.size) for domain in domains)
    offset = get_flat_offset(value)
    for var, domain in zip(flat.variables, domains):
        offset = substitute(offset, domain.unravel(var))
    analyzer, strides = (outer + flat).create_analyzer(), []
    for var in flat.variables:
        line = analyzer.match_linear(offset, var)
        if not line or not collect_symbols(line[0]).isdisjoint(flat.variables + outer.variables):
            return None
        strides.append(line[0])
    return tuple(strides)
