"""`T.cuda`: layouts and instructions of NVIDIA GPUs. Each instruction is inline PTX.

In a kernel's inline assembly, a vector expands to one operand per lane, and an address with the
constraint "r" to its offset in shared memory. An instruction without "=" has no result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilery.base import FLOAT32, HANDLE, INT32, INT64, DType, IRError
from tilery.ir import AccessPath, Expr, ExprLike, as_expr, intrinsic, reinterpret
from tilery.script.printer import Doc, Printer, table
from tilery.script.printer.docs import print_call
from tilery.tensor import Buffer, Evaluate, Load, Stmt, layouts

__all__ = [  # noqa: RUF022
    "Swizzled", "Spread", "accumulators", "cta_sync", "warp_sync", "shuffle_xor", "exp2",
    "cp_async", "cp_async_commit", "cp_async_wait", "ldmatrix", "mma", "fence_proxy_async",
    "mbarrier_init", "mbarrier_expect", "mbarrier_try_wait", "tensor_map", "tensor_copy",
    "shared_offset", "pinned", "wgmma_fence", "wgmma", "wgmma_commit", "wgmma_wait",
]  # fmt: skip

#: The function whose call in a kernel becomes a parameter that the driver encodes.
TENSOR_MAP = "cuTensorMapEncodeTiled"
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def __dir__() -> list[str]:
    return __all__


def Swizzled(width: int = 128) -> layouts.Swizzled:
    """Return a shared-memory layout with a swizzle of `width` bytes."""
    return layouts.Swizzled(width)


def Spread(*axes: Iterable[Sequence[int]]) -> layouts.Spread:
    """Return a layout distributed over threads: (extent, thread stride) digits for each axis."""
    return layouts.Spread.from_digits(*axes)


def accumulators(rows: int, columns: int, warps: Sequence[int] = (1, 1)) -> layouts.Spread:
    """Return the layout of tensor-core accumulator fragments."""
    return layouts.Spread.for_mma(rows, columns, warps)


@table.register(layouts.Swizzled)
def _print_swizzled(layout: layouts.Swizzled, path: AccessPath, p: Printer) -> Doc:
    return print_call("T.cuda.Swizzled", p.doc(layout.width, path / "width"))


@table.register(layouts.Spread)
def _print_spread(layout: layouts.Spread, path: AccessPath, p: Printer) -> Doc:
    axes = (p.doc(axis, path / "axes" / index) for index, axis in enumerate(layout.axes))
    return print_call("T.cuda.Spread", *axes)


def _build_asm(dtype: str, text: str, constraints: str, *inputs: ExprLike) -> Expr:
    return intrinsic("inline_asm", dtype, text, constraints, *inputs)


def _emit_asm(text: str, constraints: str = "", *inputs: ExprLike) -> Stmt:
    return Evaluate(_build_asm(INT32, text, constraints, *inputs))


def _to_int32(value: ExprLike) -> Expr:
    return as_expr(value).astype(INT32)


def _list_operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def cta_sync() -> Stmt:
    """Synchronize the threads of a block."""
    return _emit_asm("bar.sync 0;")


def warp_sync() -> Stmt:
    """Synchronize the threads of a warp."""
    return _emit_asm("bar.warp.sync -1;")


def shuffle_xor(value: Expr, mask: int) -> Expr:
    """Return `value` from the lane with this lane's index XOR `mask`. All lanes must call it."""
    if value.dtype.itemsize == 8:
        bits = reinterpret(value, INT64)
        high, low = (shuffle_xor(_to_int32(x), mask).astype(INT64) for x in (bits >> 32, bits))
        return reinterpret(high << 32 | low & 0xFFFFFFFF, value.dtype)
    if value.dtype.itemsize < 4:
        wide = value.astype(FLOAT32 if value.dtype.is_float else INT32)
        return shuffle_xor(wide, mask).astype(value.dtype)
    constraint = "f" if value.dtype.is_float else "r"
    text = f"shfl.sync.bfly.b32 $0, $1, {int(mask)}, 31, -1;"
    return _build_asm(value.dtype, text, f"={constraint},{constraint}", value)


def exp2(x: Expr) -> Expr:
    """Return 2^x in one instruction, accurate to 2 ULP, with subnormals flushed to zero."""
    return _build_asm(FLOAT32, "ex2.approx.ftz.f32 $0, $1;", "=f,f", x.astype(FLOAT32))


def cp_async(to: Load, of: Load, size: int = 16, valid: ExprLike = True) -> Stmt:
    """Start copying 4, 8 or 16 aligned bytes to shared memory, or zeros unless `valid`."""
    if size not in (4, 8, 16):
        raise IRError(f"cp.async copies 4, 8 or 16 bytes, not {size}.")
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    return _emit_asm(text, "r,l,r", to.address(), of.address(), _to_int32(valid) * size)


def cp_async_commit() -> Stmt:
    """Commit this thread's outstanding asynchronous copies as one group."""
    return _emit_asm("cp.async.commit_group;")


def cp_async_wait(pending: int = 0) -> Stmt:
    """Wait until at most `pending` of this thread's groups remain. Others need a barrier."""
    return _emit_asm(f"cp.async.wait_group {int(pending)};")


def ldmatrix(row: Load, transposed: bool = False) -> Expr:
    """Load four 8 × 8 matrices of 16-bit elements. Each lane passes the start of one row."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list_operands(0, 4)}"
    return _build_asm("int32x4", f"{text}, [$4];", "=r,=r,=r,=r,r", row.address())


def mma(dtype: str, a: Expr, b: Expr, c: Expr) -> Expr:
    """Return `a @ b + c` for the fragments `a` (int32x4), `b` (int32x2) and `c` (float32x4)."""
    kind = _PTX_TYPES[DType(dtype)]
    operands = ", ".join(map(_list_operands, (0, 4, 8, 10), (4, 4, 2, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    return _build_asm(c.dtype, text, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", a, b, c)


def fence_proxy_async() -> Stmt:
    """Make this thread's shared-memory writes visible to `wgmma`. Call it before a barrier."""
    return _emit_asm("fence.proxy.async.shared::cta;")


def mbarrier_init(barrier: Load, count: ExprLike = 1) -> Stmt:
    """Initialize `barrier`, 64 bits of shared memory, for `count` arrivals per phase."""
    text = "mbarrier.init.shared::cta.b64 [$0], $1;"
    return _emit_asm(text, "r,r", barrier.address(), _to_int32(count))


def mbarrier_expect(barrier: Load, size: ExprLike) -> Stmt:
    """Arrive at `barrier`, and make its phase wait for `size` more bytes of TMA copies."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    return _emit_asm(text, "r,r", barrier.address(), _to_int32(size))


def mbarrier_try_wait(barrier: Load, parity: ExprLike) -> Expr:
    """Return whether the phase of `barrier` with this `parity` is complete. Poll it."""
    test = "mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;"
    text = f"{{ .reg .pred p; {test} selp.b32 $0, 1, 0, p; }}"
    return _build_asm(INT32, text, "=r,r,r", barrier.address(), _to_int32(parity)) > 0


def tensor_map(matrix: Buffer, rows: int, columns: int, swizzle: int = 0) -> Expr:
    """Return a TMA descriptor for tiles of `matrix`. The host encodes it at each launch."""
    size = matrix.dtype.itemsize
    sizes = (matrix.shape[1], matrix.shape[0], matrix.get_strides()[0] * size)
    box = (columns, rows, swizzle)
    return intrinsic("call_extern", HANDLE, TENSOR_MAP, matrix[0, 0].address(), size, *sizes, *box)


def tensor_copy(to: Load, boxes: Expr, row: ExprLike, column: ExprLike, barrier: Load) -> Stmt:
    """Start a TMA copy of the tile at (`row`, `column`), zero-filled out of bounds."""
    name = "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    inputs = (to.address(), boxes, _to_int32(column), _to_int32(row), barrier.address())
    return _emit_asm(f"{name} [$0], [$1, {{$2, $3}}], [$4];", "r,l,r,r,r", *inputs)


def shared_offset(element: Load) -> Expr:
    """Return the byte offset of `element` in shared memory."""
    return _build_asm(INT32, "mov.b32 $0, $1;", "=r,r", element.address())


def pinned(x: Expr) -> Expr:
    """Return the float32 `x`, materialized here so that LLVM cannot sink it."""
    return _build_asm(FLOAT32, "mov.f32 $0, $1;", "=f,f", x)


def wgmma_fence() -> Stmt:
    """Order register accesses before the first `wgmma`, and after other accumulator uses."""
    return _emit_asm("wgmma.fence.sync.aligned;")


def wgmma(dtype: str, sums: Expr, a: Expr, b: Expr, flip_a: bool, flip_b: bool) -> Expr:
    """Start an MMA with K=16 into the accumulators `sums`. The result must be stored back.

    `a` and `b` are matrix descriptors. `flip_a` and `flip_b` mark an operand that is not
    K-major.
    """
    kind, count = _PTX_TYPES[DType(dtype)], sums.dtype.lanes
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind}"
    rest = f"${2 * count}, ${2 * count + 1}, 1, 1, 1, {int(flip_a)}, {int(flip_b)}"
    constraints = ",".join(["=f"] * count + [*map(str, range(count)), "l", "l"])
    text = f"{name} {_list_operands(0, count)}, {rest};"
    return _build_asm(sums.dtype, text, constraints, sums, a, b)


def wgmma_commit() -> Stmt:
    """Commit the outstanding `wgmma` operations as one group."""
    return _emit_asm("wgmma.commit_group.sync.aligned;")


def wgmma_wait(pending: int = 0) -> Stmt:
    """Wait until at most `pending` groups of `wgmma` operations remain."""
    return _emit_asm(f"wgmma.wait_group.sync.aligned {int(pending)};")
