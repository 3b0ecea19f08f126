"""GEMM variants with accumulators in registers: `mma.sync` on tensor cores, and SIMT FMAs."""

from __future__ import annotations

from dataclasses import dataclass

from tilery.base import FLOAT32, INT32
from tilery.ir import Expr, ExprLike, Var, get_constant_int, ramp, reinterpret
from tilery.lower.dispatch import DispatchContext, fail, predicate
from tilery.script import tirx as T
from tilery.script.tirx import cuda
from tilery.targets.cuda.copies import is_aligned_vector
from tilery.targets.cuda.scopes import declare_fragment, get_regions, is_spread, register_variant
from tilery.targets.cuda.threads import ThreadGroup
from tilery.tensor import Body, Buffer, Declare, Load, Region, TileCall
from tilery.tensor.layouts import WARP_SIZE, Spread
from tilery.tensor.primitives import get_gemm_options

HALF_DTYPES = ("bfloat16", "float16")
_GEMM_OPS = ("gemm", "gemm_async")


@dataclass(frozen=True)
class TileOperand:
    """The A or B operand of a tile GEMM, indexed by (M or N, K)."""

    region: Region
    k_first: bool

    @property
    def shape(self) -> tuple[int, int]:
        first, second = (get_constant_int(self.region.shape[i], 0) for i in self.region.get_axes(2))
        return (second, first) if self.k_first else (first, second)

    def load_element(self, outer: ExprLike, k: ExprLike) -> Load:
        return self.region.at(*((k, outer) if self.k_first else (outer, k)))

    def load_vector(self, outer: ExprLike, k: ExprLike, count: int) -> Load:
        """Return `count` elements from (`outer`, `k`) on, along the last axis of the buffer."""
        *leading, last = self.load_element(outer, k).indices
        return Load(self.region.buffer, (*leading, ramp(last, 1, count)))

    @property
    def is_row_major(self) -> bool:
        """Whether the second axis of the matrix is the last axis of its buffer."""
        return self.region.get_axes(2)[1] == len(self.region.ranges) - 1


@dataclass(frozen=True)
class GemmOperands:
    """A tile GEMM's operands. `prologue` zeroes the accumulators unless the call `accumulates`."""

    layout: Spread
    accumulators: Buffer
    accumulates: bool
    prologue: Body
    lhs: TileOperand
    rhs: TileOperand

    @staticmethod
    def from_call(call: TileCall, group: ThreadGroup) -> GemmOperands:
        (result, a, b, *addend), options = get_regions(call), get_gemm_options(call)
        lhs = TileOperand(a, options["transpose_A"])
        rhs = TileOperand(b, not options["transpose_B"])
        accumulates = options["beta"] == 1 and all(x.buffer is result.buffer for x in addend)
        if options["alpha"] != 1 or not (accumulates or options["beta"] == 0):
            got = f"alpha={options['alpha']}, beta={options['beta']}"
            fail(f"alpha must be 1, and beta 0, or 1 with the result as the addend; got {got}")
        if not all(all(x.shape) and x.is_row_major for x in (lhs, rhs)) or len(result.ranges) != 2:
            fail("the operands must be matrices of a constant size, in their buffers' last axes")
        layout, view = declare_fragment(result, group)
        prologue = (view, *(() if accumulates else _zero_accumulators(view.buffer)))
        return GemmOperands(layout, view.buffer, accumulates, prologue, lhs, rhs)

    def get_warp_grid(self, group: ThreadGroup) -> tuple[int, int]:
        """Return (warps_m, warps_n), or fail unless the accumulators have the `mma` layout."""
        rows, columns = self.layout.shape
        for warps_m in range(1, group.size // WARP_SIZE + 1):
            warps_n = group.size // WARP_SIZE // warps_m
            is_divisible = rows % (16 * warps_m) == 0 == columns % (16 * warps_n)
            if is_divisible and warps_m * warps_n * WARP_SIZE == group.size:
                if self.layout.axes == Spread.for_mma(rows, columns, (warps_m, warps_n)).axes:
                    return warps_m, warps_n
        fail("the result needs the layout T.cuda.accumulators, with at least 16 × 16 per warp")


@T.inline
def _zero_accumulators(accumulators: Buffer) -> None:
    for row in T.unroll(accumulators.shape[0]):
        accumulators[row, ramp(0, 1, get_constant_int(accumulators.shape[1], 0))] = 0


def _has_half_operands(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    c, a, b = (x.dtype for x in get_regions(call)[:3])
    is_supported = c is FLOAT32 and a in HALF_DTYPES and b is a
    return is_supported, f"it needs bfloat16 or float16 into float32; got {a} × {b} into {c}"


REGISTER_ACCUMULATORS = predicate(
    "layout", lambda call, _: (is_spread(get_regions(call)[0]), "the result is not spread")
)
HALF_OPERANDS = predicate("dtype", _has_half_operands)


def _check_ldmatrix_rows(operand: TileOperand, context: DispatchContext) -> None:
    lane, name = Var("lane"), operand.region.buffer.name
    element = operand.region.at(Var("row"), Var("vector") * 8 + lane)
    is_shared = element.buffer.scope == "shared"
    if not (is_shared and is_aligned_vector(element, lane, 8, context.analyzer)):
        fail(f"{name} must be in shared memory, in rows that are aligned to 16 bytes")


@register_variant(_GEMM_OPS, "mma", 20, REGISTER_ACCUMULATORS, HALF_OPERANDS)
def emit_mma_gemm(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    """Emit `ldmatrix` and `mma.sync`. A may be in registers, in the accumulator layout."""
    gemm = GemmOperands.from_call(call, group)
    warps_m, warps_n = gemm.get_warp_grid(group)
    if gemm.lhs.shape[1] % 16:
        fail(f"K={gemm.lhs.shape[1]} must be a multiple of 16")
    _check_ldmatrix_rows(gemm.rhs, context)
    if not is_spread(gemm.lhs.region):
        _check_ldmatrix_rows(gemm.lhs, context)
        return (*gemm.prologue, *_emit_mma_loop(gemm, None, group, warps_m, warps_n))
    layout, view = declare_fragment(gemm.lhs.region, group)
    expected = Spread.for_mma(*gemm.lhs.shape, (warps_m, 1))
    if warps_n > 1 or gemm.lhs.k_first or layout.axes != expected.axes:
        fail("an A operand in registers needs the accumulator layout, with one warp along N")
    return (*gemm.prologue, view, *_emit_mma_loop(gemm, view, group, warps_m, warps_n))


def _load_fragment(operand: TileOperand, outer: Expr, k: Expr, lane: Expr, is_a: bool) -> Expr:
    """Load 16 × 16 elements as four 8 × 8 matrices: in M-first order for A, and K-first for B."""
    first, second = lane // 8 % 2 * 8, lane // 16 * 8
    outer, k = (outer + first, k + second) if is_a else (outer + second, k + first)
    if operand.k_first:
        return cuda.ldmatrix(operand.load_element(outer, k + lane % 8), transposed=True)
    return cuda.ldmatrix(operand.load_element(outer + lane % 8, k))


def _get_fragment(registers: Buffer, row: Expr, column: Expr) -> Expr:
    """Return a thread's four registers of one 16 × 8 tile."""
    pair = ramp(column, 1, 2)
    return T.shuffle(registers[row, pair], registers[row + 1, pair], range(4))


@T.inline
def _emit_mma_loop(
    gemm: GemmOperands, a_view: Declare | None, group: ThreadGroup, warps_m: int, warps_n: int
) -> None:
    (tile_m, tile_k), tile_n = gemm.lhs.shape, gemm.rhs.shape[0]
    lane, warp = (
        T.meta_var(group.thread_rank % WARP_SIZE),
        T.meta_var(group.thread_rank // WARP_SIZE),
    )
    row_start = T.meta_var(warp // warps_n * (tile_m // warps_m))
    column_start = T.meta_var(warp % warps_n * (tile_n // warps_n))
    a_frag = T.alloc_local((tile_m // warps_m // 16, 4), INT32)
    for k in T.unroll(tile_k // 16):
        for i in T.unroll(tile_m // warps_m // 16):
            if a_view is None:
                row = T.meta_var(row_start + 16 * i)
                a_frag[i, ramp(0, 1, 4)] = _load_fragment(gemm.lhs, row, 16 * k, lane, True)
            else:
                for half in [0, 1]:
                    pairs = T.meta_var(_get_fragment(a_view.buffer, 2 * i, 4 * k + 2 * half))
                    a_frag[i, ramp(2 * half, 1, 2)] = reinterpret(pairs, INT32)
        for j in T.unroll(tile_n // warps_n // 16):
            b_frag = _load_fragment(gemm.rhs, column_start + 16 * j, 16 * k, lane, False)
            for i in T.unroll(tile_m // warps_m // 16):
                for half in [0, 1]:
                    column = T.meta_var(4 * j + 2 * half)
                    b = T.meta_var(T.shuffle(b_frag, b_frag, [2 * half, 2 * half + 1]))
                    c = T.meta_var(_get_fragment(gemm.accumulators, 2 * i, column))
                    d = cuda.mma(gemm.rhs.region.dtype, a_frag[i, ramp(0, 1, 4)], b, c)
                    gemm.accumulators[2 * i, ramp(column, 1, 2)] = T.shuffle(d, d, [0, 1])
                    gemm.accumulators[2 * i + 1, ramp(column, 1, 2)] = T.shuffle(d, d, [2, 3])


@register_variant(_GEMM_OPS, "fma", 10, REGISTER_ACCUMULATORS)
def emit_simt_gemm(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    """Emit FMA outer products, for accumulators in any layout and operands in memory."""
    gemm = GemmOperands.from_call(call, group)
    if is_spread(gemm.lhs.region) or is_spread(gemm.rhs.region):
        fail("the A and B operands must be in memory, not in registers")
    return (*gemm.prologue, *_emit_fma_loop(gemm, group, 4 if gemm.lhs.shape[1] % 4 == 0 else 1))


@T.inline
def _load_k_slice(
    fragment: Buffer, operand: TileOperand, layout: Spread, axis: int, group: ThreadGroup, k: Expr
) -> None:
    """Load a slice of K for a thread's rows or columns, vectorized along the contiguous axis."""
    steps, count = get_constant_int(fragment.shape[0], 0), layout.registers[axis]
    if operand.k_first:
        width = layout.get_run_length(axis) if layout.get_run_length(axis) <= 4 else 1
        for step in T.unroll(steps):
            for n in T.unroll(count // width):
                outer = T.meta_var(layout.get_element_index(axis, group.thread_rank, n * width))
                vector = T.meta_var(operand.load_vector(outer, k + step, width))
                fragment[step, ramp(n * width, 1, width)] = vector
    else:
        for n in T.unroll(count):
            outer = T.meta_var(layout.get_element_index(axis, group.thread_rank, n))
            fragment[ramp(0, 1, steps), n] = operand.load_vector(outer, k, steps)


@T.inline
def _emit_fma_loop(gemm: GemmOperands, group: ThreadGroup, steps: int) -> None:
    thread_m, thread_n = gemm.layout.registers
    a_frag = T.alloc_local((steps, thread_m), gemm.accumulators.dtype)
    b_frag = T.alloc_local((steps, thread_n), gemm.accumulators.dtype)
    for k in T.serial(gemm.lhs.shape[1] // steps):
        _load_k_slice(a_frag, gemm.lhs, gemm.layout, 0, group, k * steps)
        _load_k_slice(b_frag, gemm.rhs, gemm.layout, 1, group, k * steps)
        for step in T.unroll(steps):
            for i in T.unroll(thread_m):
                row = T.meta_var(gemm.accumulators[i, ramp(0, 1, thread_n)])
                T.store(row, T.fma(a_frag[step, i], b_frag[step, ramp(0, 1, thread_n)], row))
