"""Lowering of register and swizzled layouts to addresses, and allocation of shared memory."""

from __future__ import annotations

import math

from tilery.arith import Analyzer
from tilery.base import UINT8, IRError, Target
from tilery.ir import Expr, Node, Prim, const, find, get_constant_int, ramp, rewrite, walk
from tilery.tensor import Alloc, Body, Buffer, Declare, Load, PrimFunc, Store
from tilery.tensor.layouts import Spread, Swizzled

#: The period in bytes of the widest swizzle pattern: 8 rows of 128 bytes.
SHARED_ALIGNMENT = 1024
#: Scopes that mark a buffer's layout after flattening. A strided access may exceed its shape.
_SWIZZLED, STRIDED = "shared.swizzled", "global.strided"


def lower_layouts(kernel: PrimFunc) -> PrimFunc:
    """Replace `Spread` buffers by registers and `Swizzled` ones by panels, before flattening."""
    body, buffers = kernel.body, find(kernel, Buffer)
    lowered = {b: _lower_buffer(b) for b in buffers if isinstance(b.layout, Spread | Swizzled)}
    lowered |= {b: b.replace(scope=STRIDED) for b in buffers if b.strides and b.scope == "global"}
    if not lowered:
        return kernel
    starts = {x.args[0] for x in find(body, Prim) if x.op == "address_of"}
    for item in walk(body, into_symbols=False):
        if isinstance(item, Load | Store) and isinstance(item.buffer.layout, Spread):
            if item not in starts or any(get_constant_int(index) != 0 for index in item.indices):
                raise IRError(
                    f"{item.buffer.name!r} is spread over threads, so only tile calls reach its "
                    "elements. T.decl_buffer on its `data` returns a thread's own registers."
                )
    panels = {new: new.shape[-1] for new in lowered.values() if new.scope.startswith(_SWIZZLED)}

    def index_panel(item: Node) -> Node | None:
        if not isinstance(item, Load | Store) or item.buffer not in panels:
            return None
        (*leading, row, column), width = item.indices, panels[item.buffer]
        panel, within = column // width, column % width
        if (first := _get_aligned_base(column, item.buffer)) is not None:
            panel, within = first // width, ramp(first % width, 1, column.dtype.lanes)
        return item.replace(indices=(*leading, panel, row, within))

    return rewrite(kernel, index_panel, lowered)


def _lower_buffer(buffer: Buffer) -> Buffer:
    layout, shape = buffer.layout, tuple(map(get_constant_int, buffer.shape))
    if isinstance(layout, Spread):
        if shape != layout.shape or buffer.scope != "local":
            raise IRError(f"The layout of {buffer.name!r} is for a local buffer of {layout.shape}.")
        return Buffer.create(buffer.name, layout.registers, buffer.dtype, scope="local")
    assert isinstance(layout, Swizzled)
    width = layout.width // buffer.dtype.itemsize
    *leading, rows, columns = (size or 0 for size in (1, 1, *shape))
    if buffer.scope != "shared" or None in shape or rows % 8 or columns % width:
        raise IRError(
            f"To be swizzled, {buffer.name!r} must be shared, with a multiple of 8 rows and of "
            f"{width} columns."
        )
    sizes = (*leading[2:], columns // width, rows, width)
    return Buffer.create(buffer.name, sizes, buffer.dtype, scope=f"{_SWIZZLED}{layout.width}")


def _get_aligned_base(index: Expr, buffer: Buffer) -> Expr | None:
    """Return the base of the ramp `index` if it stays within 16 aligned bytes, and else None."""
    if isinstance(index, Prim) and index.op == "ramp" and get_constant_int(index.args[1]) == 1:
        lanes = index.dtype.lanes
        if 16 % (lanes * buffer.dtype.itemsize) == 0 and Analyzer().divisible(index.args[0], lanes):
            return index.args[0]
    return None


def _swizzle_offset(offset: Expr, buffer: Buffer) -> Expr:
    """Return `offset` plus a delta, so that multiples of the period stay constant offsets."""
    size, width = buffer.dtype.itemsize, int(buffer.scope.removeprefix(_SWIZZLED))
    chunk = offset // (16 // size) % (width // 2)
    chunk = Analyzer().simplify(chunk) if offset.dtype.lanes == 1 else chunk
    return offset + ((chunk ^ chunk >> 3) - chunk) * (16 // size)


def plan_shared_memory(body: Body, target: Target) -> tuple[Body, int]:
    """Return the flat `body` with its shared buffers in one arena, and the arena's size."""
    offsets: dict[Buffer, int] = {}
    end = 0
    for buffer in (a.buffer for a in find(body, Alloc) if a.buffer.scope.startswith("shared")):
        if (count := get_constant_int(buffer.shape[0])) is None:
            raise IRError(f"The size of the shared buffer {buffer.name!r} must be a constant.")
        size = count * buffer.dtype.itemsize
        alignment = SHARED_ALIGNMENT if size >= 256 else 16
        offsets[buffer] = math.ceil(end / alignment) * alignment
        end = offsets[buffer] + size
    if end > target.shared_bytes:
        limit = target.shared_bytes
        raise IRError(f"A kernel needs {end} bytes of shared memory, but {target} has {limit}.")
    if not offsets:
        return body, 0
    arena = Buffer("shared", (const(end),), UINT8, "shared")

    def assign_address(item: Node) -> Node | None:
        if isinstance(item, Alloc) and item.buffer in offsets:
            return Declare(item.buffer, arena[offsets[item.buffer]].address())
        if isinstance(item, Load | Store) and item.buffer.scope.startswith(_SWIZZLED):
            (index,) = item.indices
            if (first := _get_aligned_base(index, item.buffer)) is not None:
                index = ramp(_swizzle_offset(first, item.buffer), 1, index.dtype.lanes)
                return item.replace(indices=(index,))
            return item.replace(indices=(_swizzle_offset(index, item.buffer),))
        return None

    return (Alloc(arena), *rewrite(body, assign_address)), end
