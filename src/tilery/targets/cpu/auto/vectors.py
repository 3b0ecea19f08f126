"""The fallback's vectorization of independent loops."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.arith import Analyzer
from tilery.ir import Expr, Node, Prim, Var, const, find, get_constant_int, rewrite, walk
from tilery.ir.expr import FLOAT_FUNCTIONS
from tilery.lower.nest.analysis import TYPICAL_LANE_COUNT, get_exact_stride, remove_clamps
from tilery.lower.nest.loop_nest import accumulate_term
from tilery.tensor import Alloc, Bind, Block, Body, For, If, Load, Stmt, Store
from tilery.tensor.access import Access, collect_accesses, map_bodies, match_reduction, uses
from tilery.tensor.independence import find_carried_dependence


def mark_vectorized(body: Body, outer: Sequence[For] = ()) -> Body:
    """Vectorize the innermost loops of each nest, or an outer one that is more contiguous."""

    def visit_statement(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda inner: mark_vectorized(inner, outer))
        if stmt.kind == "vectorized":
            return stmt
        inner_result = stmt.replace(body=mark_vectorized(stmt.body, (*outer, stmt)))
        marked = [loop for loop in find(inner_result.body, For) if loop.kind == "vectorized"]
        score = _score_loop(stmt) if _can_vectorize(stmt) else 0
        if score <= 0 or any(score <= _score_loop(loop) for loop in marked):
            return inner_result
        if score < (1 if marked else 0.5 if find(stmt.body, For) else 0):
            return inner_result
        if find_carried_dependence(stmt, outer, reductions=True):
            return inner_result
        return rewrite(stmt, canonicalize_reduction).replace(kind="vectorized")

    return tuple(map(visit_statement, body))


def _can_vectorize(source: For) -> bool:
    if source.kind != "serial":
        return False
    varying = [source.var, *(bind.var for bind in find(source.body, Bind))]
    for item in walk(source.body, into_symbols=False):
        if isinstance(item, Stmt) and not isinstance(item, Store | Bind | Alloc | If | For | Block):
            return False
        if isinstance(item, For):
            if item.kind not in ("serial", "unroll") or uses((item.start, item.extent), varying):
                return False
        if isinstance(item, Alloc) and None in map(get_constant_int, item.buffer.shape):
            return False
        if isinstance(item, Expr) and item.dtype.lanes > 1:
            return False
    return True


def _score_loop(source: For) -> float:
    """Return a score up to 1, for a long loop whose innermost accesses have stride 0 or 1."""
    all_accesses = collect_accesses((source,))
    deepest = max((len(access.loops) for access in all_accesses), default=0)
    strides = [_get_interior_stride(x, source.var) for x in all_accesses if len(x.loops) == deepest]
    nonzero, density = [stride for stride in strides if stride != 0], float(bool(strides))
    if nonzero:
        is_slow = any(item.op in FLOAT_FUNCTIONS for item in find(source.body, Prim))
        density = (nonzero.count(1) + is_slow) / (len(nonzero) + is_slow)
    lane_count = min(get_constant_int(source.extent, TYPICAL_LANE_COUNT), TYPICAL_LANE_COUNT)
    return density * (lane_count - 1) / (TYPICAL_LANE_COUNT - 1)


def _get_interior_stride(access: Access, var: Var) -> int | None:
    """Return the stride of `access` along `var`, where no clamp takes effect."""
    if not uses(access.indices, [var]):
        return 0
    indices = (remove_clamps(x, var) if uses(x, [var]) else const(0) for x in access.indices)
    return get_exact_stride(Load(access.buffer, tuple(indices)), var, Analyzer())


def canonicalize_reduction(item: Node) -> Node | None:
    """Rewrite an accumulation as `x = x ∘ term` or an FMA, which the vectorizer recognizes."""
    if isinstance(item, Store) and item.mask is None and (reduction := match_reduction(item)):
        accumulator = Load(item.buffer, item.indices)
        return item.replace(value=accumulate_term(reduction[0], accumulator, reduction[1]))
    return None
