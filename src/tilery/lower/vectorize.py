"""Lowering a vectorized loop of flat statements to full vectors and a tail."""

from __future__ import annotations

from tilery.arith import Analyzer
from tilery.base import Target
from tilery.base.dtype import BYTE_DTYPES
from tilery.ir import Expr, Node, Prim, Var, const, find, get_constant_int, ramp, substitute, walk
from tilery.lower.widen import Reduction, Unvectorizable, Widener, match_reduction
from tilery.tensor import Alloc, Bind, Body, Buffer, For, If, Load, Stmt, Store, loop, store
from tilery.tensor.compute import get_identity

#: Operations whose dependency chain is longer than a core's out-of-order window.
_HIGH_LATENCY_OPS = ("exp", "exp2", "sigmoid", "tanh", "erf")


def vectorize_loop(source: For, analyzer: Analyzer, target: Target) -> Body:
    """Return `source`, which starts at 0, as vector statements, or else as a serial loop."""
    nodes = list(walk(source.body, into_symbols=False))
    try:
        if any(isinstance(item, Expr) and item.dtype.lanes > 1 for item in nodes):
            raise Unvectorizable
        reductions = _collect_reductions(source, nodes)
        lanes = source.annotations.get("lanes")
        lanes = lanes or _choose_lanes(source, nodes, bool(reductions), target)
        return _strip_mine(source, lanes, reductions, analyzer)
    except Unvectorizable:
        return (source.replace(kind="serial"),)


def _choose_lanes(source: For, nodes: list[Node], reduces: bool, target: Target) -> int:
    """Return the vector length: several registers if each lane has a long dependency chain.

    The annotation "multiple_of" gives a dynamic extent the length of that static one.
    """
    native, count = target.vector_bits // 32, get_constant_int(source.extent)
    count = source.annotations.get("multiple_of") if count is None else count
    has_chains = reduces or any(isinstance(item, For) for item in nodes)
    has_chains |= any(isinstance(item, Prim) and item.op in _HIGH_LATENCY_OPS for item in nodes)
    if count is None:
        return native * (2 if has_chains and native < 16 else 1)
    types = [item.dtype for item in nodes if isinstance(item, Expr)]
    types = [t for t in types if t.is_float] + [x.dtype for x in nodes if isinstance(x, Buffer)]
    widest = max((t.bits for t in types), default=32)
    # Four registers of words are narrowed to one of bytes faster than one at a time.
    stores_bytes = any(
        isinstance(item, Store) and item.value.dtype in BYTE_DTYPES for item in nodes
    )
    lanes = native
    max_lanes = 4 * native if has_chains or stores_bytes else target.vector_bits // widest
    while lanes < max_lanes and (count % (2 * lanes) == 0 or count >= 16 * lanes):
        lanes *= 2
    return max(1, min(lanes, count))


def _collect_reductions(source: For, nodes: list[Node]) -> dict[Store, Reduction]:
    """Return the reductions into a loop-invariant element that can be finished after the loop."""
    local: set[object] = {source.var}
    local.update(item.var for item in nodes if isinstance(item, For | Bind))
    local.update(item.buffer for item in nodes if isinstance(item, Alloc))
    guarded = set(find([item for item in nodes if isinstance(item, If)], Store))
    updates = {item: match_reduction(item) for item in nodes if isinstance(item, Store)}
    reduce_ops: dict[Buffer, set[str | None]] = {update.buffer: set() for update in updates}
    for update, reduction in updates.items():
        reduce_ops[update.buffer].add(reduction and reduction.reduce_op)
    reductions = {
        update: reduction
        for update, reduction in updates.items()
        if reduction and len(reduce_ops[update.buffer]) == 1
        if local.isdisjoint(walk((update.buffer, update.indices)))
        # A condition may be all that keeps the index in bounds.
        if update not in guarded or _is_in_bounds(update)
    }
    remainder = substitute(source.body, {update: x.terms for update, x in reductions.items()})
    if {update.buffer for update in reductions} & {load.buffer for load in find(remainder, Load)}:
        raise Unvectorizable  # The loop reads a partial result.
    return reductions


def _is_in_bounds(update: Store) -> bool:
    index, size = get_constant_int(update.indices[0]), get_constant_int(update.buffer.shape[0])
    return index is not None and size is not None and 0 <= index < size


def _strip_mine(
    source: For, lanes: int, reductions: dict[Store, Reduction], analyzer: Analyzer
) -> Body:
    lane, vector_index = Var("lane"), Var(source.var.name)
    prologue: list[Stmt] = []
    epilogue: list[Stmt] = []
    updates: dict[Store, Store] = {}
    for update, reduction in reductions.items():
        partial = Buffer.create("partial", [lanes], update.value.dtype)
        updates[update] = store(partial[lane], reduction.apply_to(partial[lane]))
        vector, element = partial[ramp(0, 1, lanes)], Load(update.buffer, update.indices)
        prologue += [
            Alloc(partial),
            store(vector, get_identity(reduction.reduce_op, partial.dtype)),
        ]
        epilogue.append(reduction.store_reduced(element, vector))
    body = substitute(source.body, updates)
    registers = {update.buffer for update in updates.values()}

    def widen_iteration(iteration: Expr, width: int, mask: Expr | None) -> Body:
        analyzer.bind_range(lane, width)
        widener = Widener(lane, width, analyzer, registers)
        statements = substitute(body, {source.var: iteration * lanes + lane})
        return widener.widen_body(statements, mask, False)

    vector_count = analyzer.simplify(source.extent // lanes, truncating=True)
    remainder = analyzer.simplify(source.extent % lanes, truncating=True)
    main: Body = ()
    if get_constant_int(vector_count) == 1:
        main = widen_iteration(const(0), lanes, None)
    elif get_constant_int(vector_count) != 0:
        analyzer.bind_range(vector_index, vector_count)
        main = (loop(vector_index, vector_count, widen_iteration(vector_index, lanes, None)),)
    tail: Body = ()
    if (count := get_constant_int(remainder)) is None:
        tail_length, tail_index = Var("tail_length"), Var("tail_index")
        analyzer.bind(tail_index, 0)
        mask = ramp(const(0, "int32"), 1, lanes) < tail_length.astype("int32")
        bindings = Bind(tail_length, remainder), Bind(tail_index, vector_count)
        masked = (*bindings, *widen_iteration(tail_index, lanes, mask))
        tail = (If(analyzer.simplify((remainder > 0) & (source.extent > 0), True), masked),)
    elif count:
        tail = widen_iteration(vector_count, count, None)
        if get_constant_int(vector_count) is None:
            tail = (If(source.extent > 0, tail),)
    if epilogue and get_constant_int(vector_count) is None:
        epilogue = [If(source.extent > 0, tuple(epilogue))]
    return (*prologue, *main, *tail, *epilogue)
