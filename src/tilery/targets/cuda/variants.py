"""CUDA variants of copies, elementwise calls and reductions. Importing registers every variant."""

from __future__ import annotations

from functools import partial

from tilery.ir import Expr, Node, Var, apply, const, get_constant_int, rewrite, substitute
from tilery.lower.dispatch import DispatchContext, fail, predicate
from tilery.lower.nest.analysis import collect_loads
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest
from tilery.targets.cuda import gemm, hopper
from tilery.targets.cuda.copies import TileLoader, is_aligned_vector
from tilery.targets.cuda.loops import GpuMapping, emit_butterfly_reduction, emit_vector_loop
from tilery.targets.cuda.scopes import declare_fragment, get_regions, is_spread, register_variant
from tilery.targets.cuda.threads import ThreadGroup
from tilery.tensor import Alloc, Body, Buffer, Declare, If, Load, Store, TileCall, loop, store
from tilery.tensor.compute import get_identity
from tilery.tensor.formula import Formula, build_formula
from tilery.tensor.layouts import WARP_SIZE, Spread
from tilery.tensor.primitives import PRIMITIVES

__all__ = ["gemm", "hopper"]


def _list_primitives(*kinds: str) -> list[str]:
    return [op for op, primitive in PRIMITIVES.items() if primitive.kind in kinds]


def _is_in_memory(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    """Require operands that every thread of the group can address."""
    private_scopes = ("local",) if call.scope != "thread" else ()
    private = [
        x.buffer.name for x in get_regions(call) if is_spread(x) or x.buffer.scope in private_scopes
    ]
    return not private, f"{', '.join(private)} must be in shared or global memory"


_IN_MEMORY = predicate("memory", _is_in_memory)
_IN_REGISTERS = predicate(
    "layout", lambda call, _: (any(map(is_spread, get_regions(call))), "no operand is spread")
)


@register_variant(PRIMITIVES, "threads", 0, _IN_MEMORY)
def emit_cooperative(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    """Emit coalesced vector accesses. A contiguous reduction uses shuffles and shared memory."""
    formula = build_formula(call)
    nest = LoopNest.from_formula(formula)
    return GpuMapping(nest, formula.element, nest.axes).emit_for_group(group)


def _is_global_to_shared(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    scopes = [x.buffer.scope for x in get_regions(call)]
    return scopes == ["shared", "global"], "it copies from global to shared memory"


@register_variant(["copy_async"], "cp.async", 20, predicate("memory", _is_global_to_shared))
def emit_cp_async(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    """Emit `cp.async` copies. The caller commits, waits and synchronizes."""
    f, lane = build_formula(call), Var("lane")
    *_, rows, columns = 1, 1, *map(get_constant_int, f.extents)
    if rows is None or columns is None or len(f.axes) > 2:
        fail("the tile must be a matrix of a constant size")

    def index_element(element: Expr, row: Expr, column: Expr) -> Expr:
        return substitute(element, dict(zip(f.axes[::-1], (column, row))))

    sizes, source = (const(rows), const(columns)), partial(index_element, f.value)
    loader = TileLoader(source, sizes, (rows, columns), f.value.dtype, IterationDomain())
    destination = index_element(f.element, Var("row"), Var("vector") * loader.width + lane)
    is_aligned = is_aligned_vector(
        collect_loads(destination)[0], lane, loader.width, context.analyzer
    )
    if not (loader.is_async and is_aligned):
        fail("its rows are not provably aligned vectors of 4, 8 or 16 bytes")
    return loader.issue_load(partial(index_element, f.element), 0, 0, group)


class _Fragments:
    """A call's formula on one thread's fragments. `slots` has the register index of each axis."""

    def __init__(self, call: TileCall, f: Formula, group: ThreadGroup) -> None:
        self.views: dict[Buffer, Declare] = {}
        self.slots: dict[Expr, tuple[Var, Spread, int]] = {}
        for region in filter(is_spread, get_regions(call)):
            self.views.setdefault(region.buffer, declare_fragment(region, group)[1])
        for load in collect_loads((f.element, f.value, f.reduce_body)):
            if isinstance(layout := load.buffer.layout, Spread):
                for axis, index in enumerate(load.indices):
                    if isinstance(index, Var):
                        _, first, first_axis = self.slots.setdefault(
                            index, (Var("slot"), layout, axis)
                        )
                        if first.axes[first_axis] != layout.axes[axis]:
                            fail(f"{load.buffer.name} and another operand have different layouts")
        if len(self.slots) < len(f.axes + f.reduce_axes):
            fail("each axis must be spread in some operand")
        self.group = group

    def localize_accesses(self, stmt: Store) -> Body:
        def localize_access(item: Node) -> Node | None:
            if not isinstance(item, Load | Store) or not (view := self.views.get(item.buffer)):
                return None
            indices = (self.slots[i][0] if i in self.slots else i for i in item.indices)
            return item.replace(buffer=view.buffer, indices=tuple(indices))

        coordinates = {
            var: layout.get_element_index(axis, self.group.thread_rank, slot)
            for var, (slot, layout, axis) in self.slots.items()
        }
        return substitute(rewrite((stmt,), localize_access), coordinates)

    def emit_loops(self, axes: tuple[Var, ...], body: Body, vectorize: bool = False) -> Body:
        for var in reversed(axes):
            slot, layout, axis = self.slots[var]
            count, width = layout.registers[axis], layout.get_run_length(axis) if vectorize else 1
            if 1 < width <= 8:
                step, lane = Var("step"), Var("lane")
                body = (
                    emit_vector_loop(lane, width, substitute(body, {slot: step * width + lane})),
                )
                slot, count = step, count // width
            body, vectorize = (loop(slot, count, body, "unroll"),), False
        return body

    def guard_store(self, f: Formula, body: Body) -> Body:
        """Restrict the store to one of the threads that hold the same result."""
        if f.element.buffer in self.views:
            return body
        layout = Spread(tuple(self.slots[var][1].axes[self.slots[var][2]] for var in f.axes))
        if f.element.buffer.scope != "local":
            return (If(layout.is_first_replica(self.group.thread_rank), body),)
        if layout.threads > 1:
            fail(f"{f.element.buffer.name} is local, so it must be spread as the source is")
        return body


@register_variant(_list_primitives("move", "elementwise"), "registers", 10, _IN_REGISTERS)
def emit_in_registers(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    f = build_formula(call)
    fragments = _Fragments(call, f, group)
    body = fragments.localize_accesses(store(f.element, f.value))
    body = fragments.emit_loops(f.axes, body, vectorize=True)
    return (*fragments.views.values(), *fragments.guard_store(f, body))


@register_variant(_list_primitives("reduce"), "shuffle", 10, _IN_REGISTERS)
def emit_shuffle_reduction(call: TileCall, context: DispatchContext, group: ThreadGroup) -> Body:
    """Reduce each thread's registers, and then across the lanes of a warp with shuffles."""
    f = build_formula(call)
    assert f.accumulator is not None and f.reduce_body is not None
    fragments, masks = _Fragments(call, f, group), []
    for _, layout, axis in (fragments.slots[var] for var in f.reduce_axes):
        for extent, step in (digit for digit in layout.axes[axis] if digit[1]):
            if WARP_SIZE % (extent * step) or group.size % WARP_SIZE:
                fail("the threads of a reduced axis must be a power of two, within a whole warp")
            masks += [step << bit for bit in range(extent.bit_length() - 1)]
    accumulator = Buffer("accumulator", (), f.accumulator.dtype, "local")[()]
    update = fragments.localize_accesses(
        store(accumulator, apply(f.reduce_op, accumulator, f.reduce_body))
    )
    value = substitute(f.value, {f.accumulator: accumulator})
    result = fragments.localize_accesses(store(f.element, value))
    body = (
        Alloc(accumulator.buffer),
        store(accumulator, get_identity(f.reduce_op, accumulator.dtype)),
        *fragments.emit_loops(f.reduce_axes, update),
        *emit_butterfly_reduction(accumulator, f.reduce_op, masks),
        *fragments.guard_store(f, result),
    )
    return (*fragments.views.values(), *fragments.emit_loops(f.axes, body))
