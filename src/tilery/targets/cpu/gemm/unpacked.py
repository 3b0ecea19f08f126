"""The variants of `gemm` that pack nothing."""

from __future__ import annotations

from tilery.base import FLOAT32
from tilery.ir import get_constant_int
from tilery.lower.dispatch import DispatchContext, fail, predicate, register_dispatch
from tilery.lower.nest.loop_nest import LoopNest
from tilery.lower.tiles_inline import variant_function
from tilery.targets.cpu.blocked_tile import BlockedTile
from tilery.targets.cpu.elementwise import PLAIN
from tilery.targets.cpu.strategy import get_min_packed_size
from tilery.tensor import Body, PrimFunc, TileCall
from tilery.tensor.formula import build_formula

#: Up to this N, the operands of a `gemm` in a loop are assumed to stay in cache.
_MAX_CACHED_N = 128


def _find_tile(call: TileCall) -> BlockedTile | None:
    definition = build_formula(call)
    return BlockedTile.find_tile(LoopNest.from_formula(definition), definition.element)


def _is_dense(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    return _find_tile(call) is not None, "no operand is contiguous along an M or N of at least 4"


def _is_small(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    """Reject the calls for which a packed variant is faster."""
    if call.dispatch is not None:
        return True, ""
    definition = build_formula(call)
    assert definition.accumulator is not None
    if context.in_loop is None or definition.accumulator.dtype is not FLOAT32:
        return False, "it is for float32 accumulators and operands that no template packs"
    can_prove, sizes = context.analyzer.can_prove, definition.extents + definition.reduce_extents
    limit = get_min_packed_size(all(x.dtype is FLOAT32 for x in call.operands), context.policy)
    is_small = len(sizes) < 3 or any(can_prove(size < limit) for size in sizes)
    is_cached = context.in_loop and all(can_prove(n <= _MAX_CACHED_N) for n in sizes[-2:-1])
    values = (f"{name}={get_constant_int(x, 'dynamic')}" for name, x in zip("MNK", sizes))
    return is_small or bool(is_cached), f"none of {', '.join(values)} is known to be below {limit}"


def _build_direct(call: TileCall, context: DispatchContext) -> PrimFunc:
    def emit_body(local_call: TileCall) -> Body:
        tile = _find_tile(local_call) or fail("its operands are not contiguous")
        return tile.emit_loops(context.target)

    return variant_function(call, emit_body)


_DENSE = [*PLAIN, predicate("dense", _is_dense)]
_SMALL = [*_DENSE, predicate("size", _is_small)]
register_dispatch("gemm", "cpu", variant="unpacked", priority=15, when=_SMALL)(_build_direct)
register_dispatch("gemm", "cpu", variant="direct", priority=5, when=_DENSE)(_build_direct)
