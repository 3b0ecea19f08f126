"""The Hopper variants, `wgmma` and TMA. They are selected only by an explicit `dispatch=`."""

from __future__ import annotations

from tilery.base import INT64
from tilery.ir import Expr, ExprLike, get_constant_int, ramp
from tilery.lower.dispatch import DispatchContext, Predicate, fail, predicate
from tilery.script import tirx as T
from tilery.script.tirx import cuda
from tilery.targets.cuda.gemm import HALF_OPERANDS, REGISTER_ACCUMULATORS, GemmOperands, TileOperand
from tilery.targets.cuda.scopes import get_regions, register_variant
from tilery.targets.cuda.threads import SCOPE_SIZES, ThreadGroup
from tilery.tensor import Body, If, Region, TileCall
from tilery.tensor.layouts import Swizzled

_WARPGROUP_SIZE = SCOPE_SIZES["wg"]
_FORCED = predicate(
    "forced", lambda call, _: (call.dispatch is not None, "it has not been checked on hardware")
)


def _require_model(*models: str) -> Predicate:
    reason = f"it needs {' or '.join(models)}"
    return predicate("target", lambda _, context: (context.target.model in models, reason))


def _get_swizzle_width(region: Region, context: DispatchContext) -> int:
    """Return the swizzle width in bytes, or fail unless `region` is aligned to the pattern."""
    layout, name = region.buffer.layout, region.buffer.name
    if not isinstance(layout, Swizzled) or region.get_axes(2)[0] != len(region.ranges) - 2:
        fail(f"{name} must be swizzled, in its buffer's last axes")
    for span, multiple in zip(region.ranges[-2:], (8, layout.width // region.dtype.itemsize)):
        if not all(context.analyzer.divisible(x, multiple) for x in (span.start, span.extent)):
            fail(f"the region of {name} must be whole panels, in multiples of 8 rows")
    return layout.width


def _make_descriptor(operand: TileOperand, width: int, outer: ExprLike, k: ExprLike) -> Expr:
    """Return the `wgmma` matrix descriptor of `operand` at (`outer`, `k`).

    The stride offset separates groups of 8 rows, and the leading offset separates panels. No
    instruction crosses a panel boundary along K.
    """
    panel = get_constant_int(operand.region.buffer.shape[-2], 0) * width
    leading, mode = panel if operand.k_first else 16, {128: 1, 64: 2, 32: 3}[width]
    start = cuda.shared_offset(operand.load_element(outer, k)).astype(INT64)
    return start >> 4 & 0x3FFF | leading >> 4 << 16 | 8 * width >> 4 << 32 | mode << 62


_REQUIRES_WGMMA, _REQUIRES_TMA = _require_model("sm_90a"), _require_model("sm_90", "sm_90a")


@register_variant(
    ["gemm_async"], "wgmma", 30, _FORCED, _REQUIRES_WGMMA, REGISTER_ACCUMULATORS, HALF_OPERANDS
)
def emit_wgmma_gemm(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    """Emit `wgmma` on 64 rows per warpgroup. It commits one group, which the caller waits for."""
    gemm, warpgroups = GemmOperands.from_call(call, group), group.size // _WARPGROUP_SIZE
    (m, k), n = gemm.lhs.shape, gemm.rhs.shape[0]
    if (
        gemm.get_warp_grid(group) != (4 * warpgroups, 1)
        or m != 64 * warpgroups
        or n > 256
        or k % 16
    ):
        got = f"M={m}, N={n}, K={k} for {warpgroups} warpgroups"
        fail(f"wgmma needs M = 64 per warpgroup, N <= 256 and K divisible by 16; got {got}")
    widths = [_get_swizzle_width(operand.region, context) for operand in (gemm.lhs, gemm.rhs)]
    return (*gemm.prologue, *_emit_wgmma_loop(gemm, group, *widths))


@T.inline
def _emit_wgmma_loop(
    gemm: GemmOperands, group: ThreadGroup, a_swizzle: int, b_swizzle: int
) -> None:
    """Emit the K loop. The instruction's registers alternate between two rows, a pair at a time."""
    count = 2 * gemm.layout.registers[1]
    registers = gemm.accumulators
    flat = T.decl_buffer((count,), registers.dtype, data=T.address_of(registers), scope="local")
    c = T.meta_var(flat[ramp(0, 1, count)])
    order = [n // 2 % 2 * count // 2 + n // 4 * 2 + n % 2 for n in range(count)]
    dtype, transposed = gemm.lhs.region.dtype, (gemm.lhs.k_first, gemm.rhs.k_first)
    if not gemm.accumulates:
        for n in T.unroll(count):
            flat[n] = cuda.pinned(flat[n])
    cuda.wgmma_fence()
    for k in T.unroll(gemm.lhs.shape[1] // 16):
        a = _make_descriptor(gemm.lhs, a_swizzle, group.thread_rank // _WARPGROUP_SIZE * 64, 16 * k)
        b = _make_descriptor(gemm.rhs, b_swizzle, 0, 16 * k)
        d = T.meta_var(cuda.wgmma(dtype, T.shuffle(c, c, order), a, b, *transposed))
        T.store(c, T.shuffle(d, d, [order.index(n) for n in range(count)]))
    cuda.wgmma_commit()


@register_variant(["copy_async"], "tma", 30, _FORCED, _REQUIRES_TMA)
def emit_tma_copy(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    """Emit a TMA load. One thread arrives at the workspace "mbarrier" with the tile's size."""
    destination, source = get_regions(call)
    matrix, itemsize = source.buffer, source.dtype.itemsize
    if "mbarrier" not in call.workspace:
        fail('it needs the workspace "mbarrier"')
    if len(matrix.shape) != 2 or matrix.scope != "global":
        fail(f"{matrix.name} must be a matrix in global memory")
    row_stride, column_stride = matrix.get_strides()
    is_aligned = context.analyzer.divisible(row_stride * itemsize, 16)
    if get_constant_int(column_stride) != 1 or not is_aligned:
        fail(f"the rows of {matrix.name} must be contiguous, and a multiple of 16 bytes apart")
    width = _get_swizzle_width(destination, context)
    rows, columns = (get_constant_int(extent, 0) for extent in destination.shape[-2:])
    source_shape = tuple(map(get_constant_int, source.shape))
    if not (0 < rows <= 256 and columns) or source_shape != (rows, columns):
        fail(f"the tile must have a constant shape with up to 256 rows; got {source_shape}")
    barrier = call.workspace["mbarrier"].get_first_element()
    tensor_map = cuda.tensor_map(matrix, rows, width // itemsize, width)
    row, first_column = (span.start for span in source.ranges)
    copies = (
        cuda.tensor_copy(destination.at(0, column), tensor_map, row, first_column + column, barrier)
        for column in range(0, columns, width // itemsize)
    )
    expect = cuda.mbarrier_expect(barrier, rows * columns * itemsize)
    return (If(group.thread_rank.equal(0), (expect, *copies)),)
