"""The entry points into the table of CPU strategies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilery.arith import product
from tilery.ir import Node, Prim, Var, find, get_constant_int, rewrite, walk
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.fusion import emit_fused_loops
from tilery.lower.kernels import Attention, Contraction, Kernel
from tilery.lower.nest.analysis import (
    choose_vector_axis,
    collect_loads,
    collect_symbols,
    permute_items,
)
from tilery.lower.nest.loop_nest import LoopNest
from tilery.targets.cpu.float_sums import convert_to_float_sum
from tilery.targets.cpu.strategy import Request, emit_kernel, prepare_attention, select_strategies
from tilery.tensor import Bind, Body, Buffer, Load
from tilery.tensor.compute import Program, Stage


def prepare_kernel(kernel: Kernel, context: CompileContext, choices: Choices) -> Kernel:
    """Return a model's `kernel` with its constants arranged as its strategy will read them."""
    if isinstance(kernel, LoopNest) and kernel.reduce_op:
        return _transpose_constants(convert_to_float_sum(kernel, context), context)
    if isinstance(kernel, Attention):
        return prepare_attention(kernel, context, choices)
    if not isinstance(kernel, Contraction):
        return kernel
    request = Request(kernel, context, choices, has_constants=True)
    candidates = list(select_strategies(request))
    strategy = candidates[-1][0]
    prepared = (strategy.prepare and strategy.prepare(request)) or kernel
    # The selection depends on the original weights, which the prepared kernel no longer has.
    context.prepared_state[prepared] = candidates
    return prepared


def lower_kernel(kernel: Kernel, context: CompileContext, choices: Choices) -> Body:
    """Return the statements of a kernel that `prepare_kernel` returned."""
    request = Request(kernel, context, choices, has_constants=True)
    candidates = iter(context.prepared_state.get(kernel) or select_strategies(request))
    body = emit_kernel(request, candidates)
    return body if isinstance(kernel, Program) else _hoist_scalars(body, kernel)


def _hoist_scalars(body: Body, kernel: Kernel) -> Body:
    """Load each one-element input first. LLVM cannot, as it assumes that stores may alias it."""
    written = {item.buffer for item in walk(kernel) if isinstance(item, LoopNest | Contraction)}
    inputs = {x for x in collect_symbols(kernel) - written if isinstance(x, Buffer)}
    scalars = {x for x in inputs if get_constant_int(product(x.shape)) == 1 and not x.layout}
    if not scalars:
        return body
    scalars -= collect_symbols([x for x in find(body, Prim) if x.op == "address_of"])
    variables: dict[Buffer, Var] = {}

    def replace_load(item: Node) -> Node | None:
        if isinstance(item, Load) and item.buffer in scalars and item.dtype.lanes == 1:
            if all(get_constant_int(index) == 0 for index in item.indices):
                return variables.setdefault(item.buffer, Var(item.buffer.name, item.dtype))
        return None

    body = rewrite(body, replace_load)
    return *(Bind(var, buffer.get_first_element()) for buffer, var in variables.items()), *body


def lower_standalone_kernel(kernel: Kernel, context: CompileContext, choices: Choices) -> Body:
    """Return the statements of a kernel all of whose operands are supplied at run time."""
    return emit_kernel(Request(kernel, context, choices))


def lower_stages(
    stages: Sequence[Stage], outputs: Sequence[Buffer], context: CompileContext, choices: Choices
) -> Body:
    """Return the statements that fill `outputs` from the stages of a user's function."""

    def lower_fused_kernel(kernel: Kernel) -> Body:
        return emit_kernel(Request(kernel, context, choices, stages=stages, outputs=outputs))

    return emit_fused_loops(stages, outputs, lower_fused_kernel)


def _transpose_constants(nest: LoopNest, context: CompileContext) -> LoopNest:
    """Make constants, such as a depthwise filter, contiguous along the vector axis."""
    constants = context.constants
    loads = [load for load in collect_loads(nest.reduce_body) if load.buffer not in constants]
    vector_axis = choose_vector_axis(loads, nest.axes, nest.reduce_axes)

    def transpose_load(item: Node) -> Node | None:
        if not isinstance(item, Load) or item.buffer not in constants:
            return None
        old, is_inner = item.buffer, [vector_axis in collect_symbols(x) for x in item.indices]
        if is_inner == sorted(is_inner):
            return None
        order = tuple(sorted(range(len(is_inner)), key=is_inner.__getitem__))
        new = old.replace(shape=permute_items(old.shape, order))
        new = context.derived_constants.setdefault((old, order), new)
        constants[new] = np.asarray(constants[old]).transpose(order)
        return Load(new, permute_items(item.indices, order))

    return nest.replace(reduce_body=rewrite(nest.reduce_body, transpose_load))
