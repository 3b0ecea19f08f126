"""Inlining pointwise stages into the stages that read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from tilery.arith import Analyzer, is_index, product
from tilery.base.dtype import BYTE_DTYPES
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
    structural_equal,
    substitute,
)
from tilery.lower.nest.analysis import (
    collect_loads,
    collect_symbols,
    estimate_size,
    preserves_order,
    simplify_indices,
    strip_casts,
)
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.tensor import Buffer, Load
from tilery.tensor.compute import Program, Stage

#: Limits on one expression, which keep compile time linear and recursion shallow.
_MAX_NODES, _MAX_DEPTH = 600, 60


def get_output_axes(stage: Stage) -> IterationDomain:
    return IterationDomain(stage.axes, stage.buffer.shape)


def get_reduce_axes(stage: Stage) -> IterationDomain:
    return IterationDomain(stage.reduce_axes, stage.reduce_extents)


def inline_stages(
    stages: Sequence[Stage | Program], outputs: Collection[Buffer]
) -> list[Stage | Program]:
    """Return the stages that remain after removing unused ones and inlining pointwise ones.

    A view is inlined everywhere. Another stage is inlined only where that repeats no work; and if
    it could be the epilogue of a reduction, only into a stage that could be one too.
    """
    current = [_remove_unit_axes(s) if isinstance(s, Stage) else s for s in stages]
    epilogue_buffers = _collect_epilogue_buffers(current)
    reductions = {s.buffer for s in current if isinstance(s, Stage) and s.reduce_op}
    readers: dict[Buffer, set[int]] = defaultdict(set)
    remaining: list[int] = []
    for index in reversed(range(len(current))):
        stage = current[index]
        users = {user for buffer in stage.outputs for user in readers[buffer]}
        is_output = any(buffer in outputs for buffer in stage.outputs)
        if not users and not is_output:
            continue
        merged = None
        if isinstance(stage, Stage) and stage.reduce_op is None and not is_output:
            consumers, is_epilogue = [current[i] for i in users], stage.buffer in epilogue_buffers
            if not (is_epilogue and _should_store_bytes(stage, consumers, reductions)):
                merged = _try_inline(stage, consumers, is_epilogue)
        if merged is None:
            remaining.append(index)
        for user, new in zip(users, merged or ()):
            current[user] = new
        for buffer in collect_symbols(stage):
            if isinstance(buffer, Buffer):
                readers[buffer] |= {index} if merged is None else users
    return [current[index] for index in reversed(remaining)]


def _remove_unit_axes(stage: Stage) -> Stage:
    domain = get_output_axes(stage) + get_reduce_axes(stage)
    units = {var: const(0) for var, extent in domain.get_pairs() if get_constant_int(extent) == 1}
    return stage.replace(value=simplify_indices(substitute(stage.value, units), domain))


def _collect_epilogue_buffers(stages: Sequence[Stage | Program]) -> set[Buffer]:
    """Return the results of reductions, and of the stages that read those elementwise."""
    buffers: set[Buffer] = set()
    for stage in stages:
        if isinstance(stage, Stage):
            sources = (load for load in collect_loads(stage.value) if load.buffer in buffers)
            if stage.reduce_op or any(
                preserves_order(load, get_output_axes(stage)) for load in sources
            ):
                buffers.add(stage.buffer)
    return buffers


def _should_store_bytes(stage: Stage, users: list[Stage | Program], sums: set[Buffer]) -> bool:
    """Return whether `stage` narrows to bytes for the epilogue of another of the `sums`.

    If it were inlined, its own reduction would have no epilogue, and store its wider result.
    """
    is_narrowing = stage.buffer.dtype in BYTE_DTYPES and not _is_view(stage.value)
    return is_narrowing and any(load.buffer in sums for load in collect_loads(users))


def _is_dequantization(value: Expr) -> bool:
    """Return whether `value` subtracts a zero point from bytes or scales them, and nothing else.

    Each reader repeats that, as it costs less than storing and loading the wider result.
    """
    if not (isinstance(value, Prim) and value.op in ("sub", "mul")):
        return False
    data, param = map(strip_casts, value.args)
    if not (isinstance(param, Const) or (isinstance(param, Load) and _is_view(param))):
        return False
    if isinstance(data, Load) and data.dtype in BYTE_DTYPES and _is_view(data):
        is_smaller = not isinstance(param, Load) or len(find(param, Var)) < len(find(data, Var))
        return is_smaller and value.dtype.bits > 8
    return value.op == "mul" and _is_dequantization(data)


def _is_view(value: Expr) -> bool:
    if isinstance(value, Prim) and value.op == "cast":
        return isinstance(value.args[0], Const) or is_index(value.args[0])
    if isinstance(value, Load):
        return all(map(is_index, value.indices))
    return isinstance(value, Const) or is_index(value)


def _try_inline(
    stage: Stage, users: list[Stage | Program], is_epilogue: bool
) -> list[Stage] | None:
    """Return `users` with `stage` inlined, or None if that is not profitable."""
    readers = [user for user in users if isinstance(user, Stage)]
    if len(readers) < len(users):
        return None
    if not (_is_view(stage.value) or _is_dequantization(stage.value)):
        if len(users) != 1 or not _is_profitable(stage, readers[0], is_epilogue):
            return None
    merged = [_inline_stage(stage, reader) for reader in readers]
    return merged if all(_is_small(reader.value) for reader in merged) else None


def _is_profitable(stage: Stage, user: Stage, is_epilogue: bool) -> bool:
    first, *others = collect_loads(user.value, stage.buffer)
    if not all(structural_equal(first, other) for other in others):
        return False
    if is_epilogue:
        return user.reduce_op is None and preserves_order(first, get_output_axes(user))
    domain = get_output_axes(user) + get_reduce_axes(user)
    if user.reduce_op == "add" and isinstance(user.value, Prim) and user.value.op == "mul":
        # The operands of a GEMM are packed once, however often they are then used.
        domain = domain.drop_axes({*domain.variables} - collect_symbols(first))
    elif user.reduce_op is None and _is_shifted(first, domain):
        return True
    return estimate_size(domain.size) <= estimate_size(product(stage.buffer.shape))


def _is_shifted(load: Load, domain: IterationDomain) -> bool:
    """Return whether each point of `domain` reads a distinct element, as in a concatenation."""
    analyzer, axes = Analyzer(), set(domain.variables)
    indices = [(index, collect_symbols(index) & axes) for index in load.indices if is_index(index)]
    lines = [
        (var, analyzer.match_linear(x, var)) for x, used in indices for var in axes if used == {var}
    ]
    shifted = {var for var, line in lines if line and get_constant_int(line[0]) == 1}
    return shifted.issuperset(domain.drop_unit_axes().variables)


def _inline_stage(stage: Stage, user: Stage) -> Stage:
    domain = get_output_axes(user) + get_reduce_axes(user)

    def inline_load(item: Node) -> Node | None:
        if not (isinstance(item, Load) and item.buffer is stage.buffer):
            return None
        value = substitute(stage.value, dict(zip(stage.axes, item.indices)))
        return simplify_indices(value, domain).astype(item.dtype)

    return user.replace(value=rewrite(user.value, inline_load))


def _is_small(root: Expr) -> bool:
    sizes: dict[Expr, tuple[int, int]] = {}

    def measure_tree(expr: Expr) -> tuple[int, int]:
        """Return the node count of `expr` without sharing, and its depth."""
        if expr not in sizes:
            children = expr.args if isinstance(expr, Prim) else getattr(expr, "indices", ())
            inner = [measure_tree(child) for child in children]
            sizes[expr] = 1 + sum(n for n, _ in inner), 1 + max((d for _, d in inner), default=0)
        return sizes[expr]

    nodes, depth = measure_tree(root)
    return nodes <= _MAX_NODES and depth <= _MAX_DEPTH
