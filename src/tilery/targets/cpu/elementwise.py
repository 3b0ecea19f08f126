"""The variants that every primitive has on a CPU: its defining loops, vectorized or serial."""

from __future__ import annotations

from tilery.ir import Node, Var, const, find, get_constant_int, rewrite
from tilery.lower.dispatch import DispatchContext, predicate, register_dispatch
from tilery.lower.nest.analysis import TYPICAL_SIZE, choose_vector_axis
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.lower.tiles_inline import variant_function
from tilery.tensor import Body, For, Load, PrimFunc, Region, Store, TileCall
from tilery.tensor.formula import get_nonunit_axes
from tilery.tensor.primitives import PRIMITIVES, get_gemm_options
from tilery.tensor.tiles import defining_loops, tile_call


def _is_single_threaded(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    tags = [
        tag for tag, n in context.launch.items() if "threadIdx" in tag and get_constant_int(n) != 1
    ]
    reason = f"a CPU runs the threads of {', '.join(tags)} serially, so they cannot share a call"
    return call.scope == "thread" or not tags, reason


def _is_strided(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    names = [x.buffer.name for x in call.operands if isinstance(x, Region) and x.buffer.layout]
    return not names, f"strides cannot express the layout of {', '.join(names)}"


#: The predicates that every CPU variant requires.
ONE_THREAD = predicate("scope", _is_single_threaded)
PLAIN = [ONE_THREAD, predicate("layout", _is_strided)]


def _emit_vectorized_loops(call: TileCall) -> Body:
    """Vectorize elementwise work for its destination, and a reduction for its last source."""
    body, kind = defining_loops(call), PRIMITIVES[call.op].kind
    operand = call.operands[{"reduce": 1, "gemm": 2}.get(kind, 0)]
    assert isinstance(operand, Region)
    accesses: list[Load | Store] = [*find(body, Store), *find(body, Load)]
    indices = next(access.indices for access in accesses if access.buffer is operand.buffer)
    # Only strides decide, because the extents of a tile depend on loops that are unknown here.
    axes = IterationDomain.from_pairs(
        (x, const(TYPICAL_SIZE)) for x in indices if isinstance(x, Var)
    )
    var = choose_vector_axis([Load(operand.buffer, indices)], axes)

    def mark_loop(item: Node) -> Node | None:
        is_chosen = isinstance(item, For) and item.var is var
        return item.replace(kind="vectorized") if is_chosen else None

    return rewrite(body, mark_loop)


def _build_vectorized(call: TileCall, context: DispatchContext) -> PrimFunc:
    kind, dst = PRIMITIVES[call.op].kind, call.operands[0]
    is_full_reduction = kind == "reduce" and isinstance(dst, Region) and not get_nonunit_axes(dst)
    elementwise = is_full_reduction or kind in ("move", "elementwise")
    return variant_function(call, _emit_vectorized_loops, elementwise=elementwise)


def _build_loops(call: TileCall, context: DispatchContext) -> PrimFunc:
    return variant_function(call, defining_loops)


for _op in PRIMITIVES:
    register_dispatch(_op, "cpu", variant="vectorized", when=PLAIN)(_build_vectorized)
    register_dispatch(_op, "cpu", variant="loops", priority=-100, when=PLAIN)(_build_loops)


@register_dispatch("gemm_async", "cpu", variant="gemm", priority=10, when=PLAIN)
def _build_synchronous(call: TileCall, context: DispatchContext) -> PrimFunc:
    options = get_gemm_options(call)
    return variant_function(call, lambda inner: (tile_call("gemm", *inner.operands, **options),))
