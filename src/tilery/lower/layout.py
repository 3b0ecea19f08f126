"""Choosing the axis order of the intermediate buffers between kernels."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tilery.base import FLOAT32
from tilery.ir import Expr, Node, Var, get_constant_int, rewrite, substitute
from tilery.lower.kernels import Attention, Contraction, Kernel
from tilery.lower.nest.analysis import (
    TYPICAL_LANE_COUNT,
    choose_vector_axis,
    collect_loads,
    collect_symbols,
    estimate_size,
    permute_items,
)
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest
from tilery.tensor import Buffer, Load
from tilery.tensor.compute import Program, make_index_vars

#: Up to this many filters, a convolution to a channels-first result is computed in that layout.
MAX_DIRECT_FILTERS = 64


def choose_layouts(
    kernels: Sequence[Kernel],
    outputs: Collection[Buffer],
    constants: Collection[Buffer],
    originals: dict[Buffer, Buffer],
) -> list[Kernel]:
    """Store a contraction's result with N innermost, and a nest's with its vector axis innermost.

    Add each new buffer to `originals`, with the buffer that it replaces.
    """
    fixed = {*outputs, *(x for k in kernels if isinstance(k, Program) for x in collect_symbols(k))}
    permuted: dict[Buffer, tuple[Buffer, list[int]]] = {}

    def permute_load(item: Node) -> Node | None:
        if isinstance(item, Load) and item.buffer in permuted:
            buffer, order = permuted[item.buffer]
            return Load(buffer, permute_items(item.indices, order))
        return None

    result: list[Kernel] = []
    copies: dict[tuple[Buffer, int], LoopNest] = {}
    for kernel in kernels:
        if any(symbol in permuted for symbol in collect_symbols(kernel)):
            kernel = rewrite(kernel, permute_load)
        if (
            isinstance(kernel, Contraction)
            and (key := _find_channels_first(kernel, constants))
            and not (kernel.buffer in fixed and prefers_channels_first(kernel))
        ):
            if key not in copies:
                result.append(copies.setdefault(key, _copy_to_channels_last(*key)))
                originals[copies[key].buffer] = kernel.buffer
            (load,) = collect_loads(kernel.lhs)
            element = copies[key].buffer[_move_to_end(load.indices, key[1])]
            kernel = kernel.replace(lhs=substitute(kernel.lhs, {load: element}))
        if isinstance(kernel, LoopNest | Contraction | Attention) and kernel.buffer not in fixed:
            old, order = kernel.buffer, _choose_axis_order(kernel, constants)
            non_unit_axes = [axis for axis in order if get_constant_int(old.shape[axis]) != 1]
            if non_unit_axes != sorted(non_unit_axes):
                new = old.replace(shape=permute_items(old.shape, order))
                permuted[old], originals[new] = (new, order), old
                kernel = rewrite(kernel, permute_load)
                if isinstance(kernel, LoopNest):
                    pairs = (kernel.axes.get_pairs()[axis] for axis in order)
                    kernel = kernel.replace(buffer=new, axes=IterationDomain.from_pairs(pairs))
        if isinstance(kernel, Contraction) and len(kernel.k_axes.variables) > 1:
            loads, outer_axes = collect_loads(kernel.lhs), kernel.batch_axes + kernel.m_axes
            vector_axis = choose_vector_axis(loads, kernel.k_axes, outer_axes=outer_axes)
            kernel = kernel.replace(k_axes=kernel.k_axes.move_innermost(vector_axis))
        result.append(kernel)
    return result


def _find_channels_first(
    contraction: Contraction, constants: Collection[Buffer]
) -> tuple[Buffer, int] | None:
    """Return the lhs buffer and its channel axis, if windows would gather it repeatedly."""
    loads, k_axes = collect_loads(contraction.lhs), contraction.k_axes
    if len(loads) != 1 or loads[0].buffer in constants or len(k_axes.variables) < 2:
        return None
    channel, extent = max(k_axes.get_pairs(), key=lambda pair: estimate_size(pair[1]))
    buffer, indices = loads[0].buffer, loads[0].indices
    if channel not in indices or estimate_size(extent) < 2 * TYPICAL_LANE_COUNT:
        return None
    axis, gather_count = indices.index(channel), estimate_size((contraction.m_axes + k_axes).size)
    is_last = all(get_constant_int(size) == 1 for size in buffer.shape[axis + 1 :])
    is_reused = gather_count >= 2 * math.prod(map(estimate_size, buffer.shape))
    return (buffer, axis) if is_reused and not is_last and buffer.strides is None else None


def prefers_channels_first(conv: Contraction) -> bool:
    """Return whether `conv` has long rows and few filters; very few if Winograd could apply."""
    is_3x3 = [get_constant_int(extent) for extent in conv.k_axes.extents].count(3) >= 2
    has_few_filters = estimate_size(conv.n_axes.size) <= (16 if is_3x3 else MAX_DIRECT_FILTERS)
    has_long_rows = estimate_size(conv.m_axes[-1:].size) >= 2 * TYPICAL_LANE_COUNT
    is_plain = conv.accumulator.dtype is FLOAT32 and not conv.batch_axes.variables
    return is_plain and has_few_filters and has_long_rows and is_column_major(conv)


def _move_to_end(items: Sequence[Expr], axis: int) -> tuple[Expr, ...]:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _copy_to_channels_last(source: Buffer, axis: int) -> LoopNest:
    copy = source.replace(shape=_move_to_end(source.shape, axis))
    variables = make_index_vars(len(copy.shape))
    value = source[*variables[:axis], variables[-1], *variables[axis:-1]]
    return LoopNest(copy, IterationDomain(variables, copy.shape), value)


def _choose_axis_order(
    kernel: LoopNest | Contraction | Attention, constants: Collection[Buffer]
) -> list[int]:
    if isinstance(kernel, Attention):
        kernel = kernel.second
    innermost: Collection[Var | None]
    if isinstance(kernel, Contraction):
        innermost = kernel.n_axes.variables
    else:
        loads = collect_loads((kernel.value, kernel.reduce_body))
        loads = [load for load in loads if load.buffer not in constants]
        innermost = [choose_vector_axis(loads, kernel.axes, kernel.reduce_axes)]
    is_inner = [not collect_symbols(x).isdisjoint(innermost) for x in kernel.destination.indices]
    return sorted(range(len(is_inner)), key=is_inner.__getitem__)


def is_column_major(contraction: Contraction) -> bool:
    """Return whether the result is contiguous along M, as a channels-first image is."""
    m_axes, n_axes = contraction.m_axes, contraction.n_axes
    candidates, outer_axes = m_axes[-1:] + n_axes[-1:], contraction.batch_axes + m_axes + n_axes
    axis = choose_vector_axis([contraction.destination], candidates, outer_axes=outer_axes)
    return axis in m_axes.variables
