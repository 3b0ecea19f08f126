"""Fusion of stages into kernels: epilogues, contractions and attention."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from tilery.arith import is_same_size
from tilery.base import FLOAT32, INT32
from tilery.ir import (
    Const,
    Expr,
    Prim,
    Var,
    const,
    find,
    get_constant_int,
    reinterpret,
    structural_equal,
    substitute,
)
from tilery.lower.inlining import get_output_axes, get_reduce_axes, inline_stages
from tilery.lower.kernels import Attention, Contraction, Kernel, get_output_buffers
from tilery.lower.layout import choose_layouts
from tilery.lower.nest.analysis import (
    collect_loads,
    collect_symbols,
    estimate_size,
    preserves_order,
    simplify_indices,
)
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, RowwiseKernel
from tilery.lower.rows import count_outer_axes, fuse_rowwise_nests
from tilery.tensor import Alloc, Body, Buffer, Load, Stmt, ravel, unravel
from tilery.tensor.compute import Program, Stage

#: Below these sizes, packing is not profitable and plain loops are faster.
_MIN_N, _MIN_K, _MIN_M = 4, 3, 3


def fuse_stages(
    stages: Sequence[Stage | Program],
    outputs: Collection[Buffer],
    constants: Collection[Buffer],
    originals: dict[Buffer, Buffer],
) -> list[Kernel]:
    """Return the kernels that compute `outputs`, in execution order.

    An intermediate buffer may be replaced by one in a better layout; `originals` records that.
    """
    kernels = _fuse_epilogues(inline_stages(stages, outputs), outputs, constants)
    kernels = _fuse_attention(kernels, outputs, constants)
    return fuse_rowwise_nests(choose_layouts(kernels, outputs, constants, originals), outputs)


def _collect_readers(items: Iterable[Kernel | Stage]) -> dict[Buffer, list[int]]:
    readers = defaultdict(list)
    for index, item in enumerate(items):
        outputs = item.outputs if isinstance(item, Stage) else get_output_buffers(item)
        for symbol in collect_symbols(item):
            if isinstance(symbol, Buffer) and symbol not in outputs:
                readers[symbol].append(index)
    return readers


def _fuse_epilogues(
    stages: list[Stage | Program], outputs: Collection[Buffer], constants: Collection[Buffer]
) -> list[Kernel]:
    """Return kernels, with each reduction fused into its reader if it has one, a pointwise one."""
    readers = _collect_readers(stages)
    kernels: dict[int, Kernel] = {}
    for index, stage in reversed(list(enumerate(stages))):
        if isinstance(stage, Program):
            kernels[index] = stage
        elif stage.reduce_op is None:
            kernels[index] = LoopNest(stage.buffer, get_output_axes(stage), stage.value)
        else:
            users = readers[stage.buffer]
            is_private = len(users) == 1 and stage.buffer not in outputs
            epilogue = kernels.get(users[0]) if is_private else None
            if isinstance(epilogue, LoopNest) and _can_be_epilogue(stage, epilogue):
                index = users[0]
            else:
                epilogue = LoopNest(stage.buffer, get_output_axes(stage), stage.buffer[stage.axes])
            contraction = _match_contraction(stage, epilogue, constants)
            kernels[index] = contraction or _create_reduction_nest(stage, epilogue)
    return [kernels[index] for index in sorted(kernels)]


def _can_be_epilogue(stage: Stage, epilogue: LoopNest) -> bool:
    if epilogue.reduce_op or not (reads := collect_loads(epilogue.value, stage.buffer)):
        return False
    first, *others = reads
    return preserves_order(first, epilogue.axes) and all(structural_equal(first, x) for x in others)


def _create_reduction_nest(stage: Stage, epilogue: LoopNest) -> LoopNest:
    reads, axes = collect_loads(epilogue.value, stage.buffer), epilogue.axes
    accumulator, reduce_axes = Var("accumulator", stage.buffer.dtype), get_reduce_axes(stage)
    body = substitute(stage.value, dict(zip(stage.axes, reads[0].indices)))
    body = simplify_indices(body.astype(accumulator.dtype), axes + reduce_axes)
    value = substitute(epilogue.value, dict.fromkeys(reads, accumulator))
    return LoopNest(epilogue.buffer, axes, value, stage.reduce_op, reduce_axes, body, accumulator)


def is_constant(value: Expr, constants: Collection[Buffer], bound: IterationDomain) -> bool:
    """Return whether `value` depends only on `constants` and on static axes of `bound`."""
    known = {var for var, extent in bound.get_pairs() if get_constant_int(extent) is not None}
    return all(symbol in known or symbol in constants for symbol in collect_symbols(value))


def count_signed_bits(value: Expr) -> int:
    """Return the width of a signed integer that can hold `value`."""
    if isinstance(value, Const):
        return int(value.value).bit_length() + 1
    width = value.dtype.bits + (value.dtype.kind == "uint")
    if isinstance(value, Prim) and value.dtype.kind == "int":
        if value.op == "cast" and value.args[0].dtype.is_integer:
            return min(width, count_signed_bits(value.args[0]))
        if value.op in ("add", "sub", "select", "if_then_else"):
            return min(
                width, max(map(count_signed_bits, value.args[-2:])) + (value.op in ("add", "sub"))
            )
    return width


def _has_gemm_dtypes(multiply: Prim) -> bool:
    return multiply.dtype is FLOAT32 or (
        multiply.dtype is INT32 and max(map(count_signed_bits, multiply.args)) <= 16
    )


def _match_contraction(
    stage: Stage, epilogue: LoopNest, constants: Collection[Buffer]
) -> Contraction | None:
    reduce_body, axes, k_axes = stage.value, get_output_axes(stage), get_reduce_axes(stage)
    if not (stage.reduce_op == "add" and isinstance(reduce_body, Prim) and reduce_body.op == "mul"):
        return None
    if reduce_body.dtype is not stage.buffer.dtype or not _has_gemm_dtypes(reduce_body):
        return None
    nonunit = axes.drop_unit_axes()
    lhs, rhs = reduce_body.args
    is_const = [is_constant(operand, constants, axes + k_axes) for operand in reduce_body.args]
    in_lhs, in_rhs = collect_symbols(lhs), collect_symbols(rhs)
    unshared = [var for var in nonunit.variables if (var in in_lhs) != (var in in_rhs)]
    is_last_in_lhs = unshared and unshared[-1] in in_lhs
    if is_const[0] > is_const[1] or (is_const[0] == is_const[1] and is_last_in_lhs):
        lhs, rhs, in_lhs, in_rhs = rhs, lhs, in_rhs, in_lhs
    m_axes = nonunit.drop_axes(in_rhs)
    n_axes = nonunit.drop_axes({*m_axes.variables, *in_lhs})
    batch = nonunit.drop_axes({*m_axes.variables, *n_axes.variables})
    if estimate_size(n_axes.size) < _MIN_N or estimate_size(k_axes.size) < _MIN_K:
        return None
    if not any(is_const) and estimate_size(m_axes.size) < _MIN_M:
        return None
    index = [var if var in nonunit.variables else const(0) for var in stage.axes]
    output_index = unravel(ravel(index, axes.extents), epilogue.axes.extents)
    if len(index) == len(output_index) and all(
        map(is_same_size, axes.extents, epilogue.axes.extents)
    ):
        output_index = tuple(index)
    accumulator = Var("accumulator", reduce_body.dtype)
    if reduce_body.dtype is INT32:
        lhs, rhs = lhs.astype("int16"), rhs.astype("int16")
    reads = collect_loads(epilogue.value, stage.buffer)
    value = substitute(epilogue.value, dict.fromkeys(reads, accumulator))
    value = substitute(value, dict(zip(epilogue.axes.variables, output_index)))
    value = simplify_indices(value, nonunit)
    destination = simplify_indices(epilogue.buffer[output_index], nonunit)
    assert isinstance(destination, Load)
    k_axes = k_axes.drop_unit_axes()
    return Contraction(batch, m_axes, n_axes, k_axes, lhs, rhs, accumulator, value, destination)


def _fuse_attention(
    kernels: list[Kernel], outputs: Collection[Buffer], constants: Collection[Buffer]
) -> list[Kernel]:
    readers = _collect_readers(kernels)
    remaining: dict[int, Kernel] = dict(enumerate(kernels))
    for index, first in enumerate(kernels):
        if remaining.get(index) is not first or not isinstance(first, Contraction):
            continue
        if is_constant(first.rhs, constants, first.batch_axes + first.n_axes + first.k_axes):
            continue
        chain = _collect_chain(index, remaining, readers, outputs)
        if chain and (fused := _match_attention([remaining[m] for m in chain], constants)):
            for i in chain:
                del remaining[i]
            remaining[chain[-1]] = fused
    return [remaining[index] for index in sorted(remaining)]


def _collect_chain(
    start: int,
    kernels: dict[int, Kernel],
    readers: dict[Buffer, list[int]],
    outputs: Collection[Buffer],
) -> list[int]:
    """Return the indices of kernel `start`, its dependent nests, and the kernel that joins them."""
    chain, pending = list[int](), {start}
    while pending and len(chain) < 32:
        chain.append(index := min(pending))
        pending.remove(index)
        kernel = kernels.get(index)
        if index != start and not isinstance(kernel, LoopNest):
            return [] if pending or kernel is None else chain
        assert isinstance(kernel, LoopNest | Contraction)
        if kernel.buffer in outputs:
            break
        pending.update(readers[kernel.buffer])
    return []


def _match_attention(chain: list[Kernel], constants: Collection[Buffer]) -> Attention | None:
    first, second = chain[0], chain[-1]
    nests = tuple(nest for nest in chain if isinstance(nest, LoopNest))
    if not (isinstance(first, Contraction) and isinstance(second, Contraction)):
        return None
    if is_constant(second.rhs, constants, second.batch_axes + second.n_axes + second.k_axes):
        return None
    if INT32 in (first.accumulator.dtype, second.accumulator.dtype):
        return None
    domains = [p.batch_axes + p.m_axes for p in (first, second)]
    count = domains[0].size
    if not (
        is_same_size(count, domains[1].size) and is_same_size(first.m_axes.size, second.m_axes.size)
    ):
        return None
    outer_counts: dict[Buffer, int] = {}
    for buffer in (first.buffer, *(nest.buffer for nest in nests)):
        if (outer_count := count_outer_axes(buffer.shape, count)) is None:
            return None
        outer_counts[buffer] = outer_count
    users = list[tuple[object, IterationDomain]](zip((first.destination, second.lhs), domains))
    users += [((x.value, x.reduce_body), x.axes[: outer_counts[x.buffer]]) for x in nests]
    for user, domain in users:
        reads = (load for load in collect_loads(user) if load.buffer in outer_counts)
        if not all(preserves_order(load, domain, outer_counts[load.buffer]) for load in reads):
            return None
    if any(load.buffer in outer_counts for load in collect_loads((second.rhs, second.value))):
        return None
    counts = tuple(outer_counts[nest.buffer] for nest in nests)
    middle = RowwiseKernel(nests, counts, tuple(outer_counts)[1:])
    return Attention(first, outer_counts[first.buffer], middle, second)


def emit_fused_loops(
    stages: Sequence[Stage], outputs: Collection[Buffer], emit_loops: Callable[[Kernel], Body]
) -> Body:
    """Return statements that compute `outputs` from a user's stages, with their temporaries."""
    body: list[Stmt] = []
    for kernel in fuse_stages(_hide_scalars(stages), outputs, (), {}):
        body += [Alloc(buffer) for buffer in get_output_buffers(kernel) if buffer not in outputs]
        body += emit_loops(kernel)
    return tuple(body)


def _hide_scalars(stages: Sequence[Stage]) -> Sequence[Stage]:
    """Make scalars opaque: they may be negative, but fusion treats variables as sizes."""
    non_scalars = {var for stage in stages for var in stage.axes + stage.reduce_axes}
    non_scalars.update(find(find(stages, Buffer), Var))
    scalars = [var for var in find(stages, Var) if var not in non_scalars and var.dtype.is_integer]
    return substitute(tuple(stages), {var: reinterpret(var, var.dtype) for var in scalars})
