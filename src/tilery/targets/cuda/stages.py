"""Shared by matmul and attention: operands, multistage shared-memory buffers, the epilogue."""

from __future__ import annotations

from typing import Any

from tilery.arith import Analyzer, is_index
from tilery.base import FLOAT32, DType, PrecisionPolicy
from tilery.ir import (
    Expr,
    Prim,
    Var,
    ceildiv,
    const,
    find,
    get_constant_int,
    if_then_else,
    substitute,
)
from tilery.lower.kernels import Contraction, strip_float32_cast
from tilery.lower.nest.analysis import collect_loads, get_flat_offset, get_stride_along
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.script import tirx as T
from tilery.targets.cuda.copies import TileLoader
from tilery.targets.cuda.gemm import HALF_DTYPES
from tilery.targets.cuda.loops import emit_vector_loop
from tilery.targets.cuda.packed_weights import PACKED_VARIANT
from tilery.targets.cuda.threads import ThreadGroup
from tilery.tensor import Alloc, Body, Buffer, Declare, If, Load, store
from tilery.tensor.layouts import Spread, Swizzled
from tilery.tensor.tiles import tile_call

_STAGING_PADDING = 8


def strip_widening_cast(value: Expr) -> Expr:
    """Return `value` without its cast from 16 bits, if it has one, even inside zero padding."""
    if isinstance(value, Prim) and value.op == "if_then_else":
        condition, inner, other = value.args[0], strip_widening_cast(value.args[1]), value.args[2]
        if inner.dtype in HALF_DTYPES and str(getattr(other, "value", "")) == "0.0":
            return if_then_else(condition, inner, const(0, inner.dtype))
    return strip_float32_cast(value)


def choose_operand_dtype(policy: PrecisionPolicy, *operands: Expr) -> DType:
    """Return the operands' common 16-bit dtype; else bfloat16 if `policy` rounds, or float32."""
    first, *others = {strip_widening_cast(operand).dtype for operand in operands}
    if first in HALF_DTYPES and not others:
        return first
    return DType("bfloat16") if policy.rounds_operands else FLOAT32


class GlobalOperand:
    """A matmul operand in its memory order: [K, M or N] if `k_first`, and else [M or N, K]."""

    def __init__(self, matmul: Contraction, is_lhs: bool, batch: Var) -> None:
        value, outer = (matmul.lhs, matmul.m_axes) if is_lhs else (matmul.rhs, matmul.n_axes)
        self.matmul, self.batch, self.outer = matmul, batch, outer
        self.weights = None if is_lhs else matmul.weights
        self.value, loads = strip_widening_cast(value), collect_loads(value)
        self.batch_domain = IterationDomain((batch,), (matmul.batch_axes.size,))
        analyzer = (matmul.batch_axes + outer + matmul.k_axes).create_analyzer()

        def count_unit_strides(domain: IterationDomain) -> int:
            last = domain.variables[-1:]
            return sum(get_stride_along(x, var, analyzer) == 1 for x in loads for var in last)

        is_packed = not is_lhs and matmul.variant == PACKED_VARIANT  # A word runs along K.
        is_outer_contiguous = count_unit_strides(outer) > count_unit_strides(matmul.k_axes)
        self.k_first = is_outer_contiguous and not is_packed
        k = matmul.k_axes.size if self.weights is None else self.weights.shape[2]
        self.sizes = self.to_memory_order(outer.size, k)

    def to_memory_order(self, outer: Any, k: Any) -> tuple[Any, Any]:
        return (k, outer) if self.k_first else (outer, k)

    def load_element(self, row: Expr, column: Expr) -> Expr:
        outer, k = (column, row) if self.k_first else (row, column)
        if self.weights is not None:
            return self.weights[self.batch, outer, k]
        values = self.matmul.batch_axes.unravel(self.batch) | self.outer.unravel(outer)
        return substitute(self.value, values | self.matmul.k_axes.unravel(k))

    def declare_tma_view(self, dtype: DType) -> Declare | None:
        """Return a view for TMA, or None unless the operand is one aligned, non-empty matrix."""
        domain = IterationDomain((Var("row"), Var("column")), self.sizes)
        load = self.load_element(*domain.variables)
        if (
            not isinstance(load, Load)
            or load.dtype is not dtype
            or self.matmul.batch_axes.variables
        ):
            return None
        analyzer = (self.batch_domain + domain).create_analyzer()
        linears = [analyzer.match_linear(get_flat_offset(load), var) for var in domain.variables]
        stride, inner_stride = (get_constant_int(x[0]) if x else None for x in linears)
        origin = substitute(load, dict.fromkeys((self.batch, *domain.variables), const(0)))
        is_affine = get_constant_int(self.matmul.k_axes.size) and all(map(is_index, load.indices))
        if not (
            is_affine
            and inner_stride == 1
            and stride
            and analyzer.can_prove(self.sizes[1] <= stride)
        ):
            return None
        if stride % 8 or not analyzer.divisible(get_flat_offset(origin), 8):
            return None
        view = Buffer.create("matrix", self.sizes, dtype, strides=(stride, 1))
        return Declare(view, origin.address())


class MultistageBuffer:
    """`stage_count` tiles of an operand in shared memory. With a `tma_view`, TMA loads them."""

    def __init__(
        self,
        source: GlobalOperand,
        stage_count: int,
        tile: tuple[int, int],
        dtype: DType,
        tma_view: Declare | None = None,
    ) -> None:
        self.source, self.tma_view, self.tile = source, tma_view, source.to_memory_order(*tile)
        width = next(n for n in (128, 64, 32) if self.tile[1] * dtype.itemsize % n == 0)
        options = {"scope": "shared", "layout": Swizzled(width)}
        self.buffer = Buffer.create("tiles", (stage_count, *self.tile), dtype, **options)
        self.byte_count = stage_count * tile[0] * tile[1] * dtype.itemsize
        self.loader = TileLoader(
            source.load_element, source.sizes, self.tile, dtype, source.batch_domain
        )

    def allocate_registers(self, group: ThreadGroup) -> Body:
        return () if self.tma_view else self.loader.allocate_registers(group)

    def issue_load(
        self, stage: Any, outer: Any, k: Any, group: ThreadGroup, barrier: Buffer | None = None
    ) -> Body:
        row, column = self.source.to_memory_order(outer, k)
        if self.tma_view is None:
            return self.loader.issue_load(lambda *i: self.buffer[stage, *i], row, column, group)
        region = self.tma_view.buffer[row : row + self.tile[0], column : column + self.tile[1]]
        options: dict[str, Any] = {"dispatch": "tma", "workspace": {"mbarrier": barrier}}
        copy = tile_call("copy_async", self.buffer[stage, :, :], region, scope="cta", **options)
        return (If(k < self.source.matmul.k_axes.size, (copy,)),)

    def complete_load(self, stage: Any, group: ThreadGroup) -> Body:
        return self.loader.complete_load(lambda *indices: self.buffer[stage, *indices], group)


def create_simt_layout(
    rows: int, columns: int, threads: tuple[int, int], vectorize: bool
) -> Spread:
    """Return an accumulator layout that gives adjacent threads adjacent rows and columns."""
    threads_m, threads_n = threads
    width = min(4, columns // threads_n) if vectorize and columns // threads_n % 2 == 0 else 1
    width = 2 if columns // threads_n % width else width
    row_digits = [(rows // threads_m, 0), (threads_m, threads_n)]
    return Spread.from_digits(
        row_digits, [(columns // threads_n // width, 0), (threads_n, 1), (width, 0)]
    )


def can_fail(root: object) -> bool:
    return any(item.op == "checked" for item in find(root, Prim))


@T.inline
def emit_epilogue(matmul: Contraction, staging: Buffer, origin: Any, group: ThreadGroup) -> None:
    """Apply the epilogue to the `staging` tile at the (batch, row, column) `origin`, coalesced."""
    batch, row, column = origin
    width = get_constant_int(staging.shape[1], 0) - _STAGING_PADDING
    lane_count = 4 if Analyzer(sizes=True).divisible(matmul.n_axes[-1:].size, 4) else 1
    count = get_constant_int(staging.shape[0], 0) * width // lane_count
    lane = T.meta_var(Var("lane"))
    for step in T.serial(ceildiv(count, group.size)):
        slot = T.meta_var(step * group.size + group.thread_rank)
        i = T.meta_var(slot // (width // lane_count))
        j = T.meta_var(slot % (width // lane_count) * lane_count)
        if (slot < count) & (row + i < matmul.m_axes.size) & (column + j < matmul.n_axes.size):
            values = matmul.batch_axes.unravel(batch) | matmul.m_axes.unravel(row + i)
            values = values | matmul.n_axes.unravel(column + j + lane)
            values = values | {matmul.accumulator: staging[i, j + lane]}
            emit_vector_loop(
                lane, lane_count, (substitute(store(matmul.destination, matmul.value), values),)
            )


def create_staging_buffer(rows: int, columns: int) -> Buffer:
    """Return a shared buffer for accumulators, with rows padded against bank conflicts."""
    return Buffer.create("staging", (rows, columns + _STAGING_PADDING), FLOAT32, scope="shared")


def allocate_shared_storage(operands: list[MultistageBuffer], staging: Buffer) -> Body:
    """Allocate shared memory for `operands`, which `staging` reuses after the main loop."""
    size = get_constant_int(staging.shape[0] * staging.shape[1], 0) * staging.dtype.itemsize
    padded = [-(-operand.byte_count // 1024) * 1024 for operand in operands]
    memory = Buffer.create("memory", (max(sum(padded), size),), "uint8", scope="shared")
    views = (Declare(x.buffer, memory[sum(padded[:n])].address()) for n, x in enumerate(operands))
    return Alloc(memory), *views, Declare(staging, memory[0].address())
