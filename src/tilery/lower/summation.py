"""Keeping the rounding error of long floating-point accumulations independent of their length.

This pass runs on flat functions, so it serves models, users' loops and tile calls on every target.
It has two methods.

**Blocks.** The loop is strip-mined. Between blocks, an error-free addition moves the accumulator to
a second variable, and the rounding error of that addition starts the next block. The inner loop
stays as it was, and its accumulator never holds more than one block of terms.

**A float64 copy.** Where blocks do not apply, `summation_float64` computes each update in float64.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial, reduce

from tilery.arith import Analyzer, is_index
from tilery.ir import (
    Expr,
    ExprLike,
    Prim,
    Var,
    apply,
    ceildiv,
    const,
    find,
    get_constant_int,
    maximum,
    minimum,
    ramp,
    select,
    substitute,
    walk,
)
from tilery.lower.accumulators import (
    LoopAnalysis,
    OtherAccesses,
    Update,
    collect_statements,
    inline_temporaries,
    is_concurrent,
    may_accumulate,
)
from tilery.lower.summation_float64 import widen_updates
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Invoke,
    Load,
    PrimFunc,
    Stmt,
    Store,
    While,
    loop,
    store,
)
from tilery.tensor.access import has_early_exit, has_effects, map_bodies, refresh_variables

#: The maximum number of consecutive terms in one accumulator.
BLOCK_LENGTH = 256
#: A dot product whose length is known not to exceed this keeps its loop, as a GEMM microkernel's
#: must. So does a 16-bit accumulator below the other limit.
MAX_PLAIN_DOT_LENGTH, _MAX_PLAIN_16_BIT_LENGTH = 4096, 4
#: The maximum size of a private buffer that is flushed whole.
_MAX_FLUSHED_ELEMENTS = 256
_MAX_UNROLLED_FLUSHES, _MAX_DUPLICATED_NODES = 64, 48

#: Takes an accumulator and its element of the second buffer, and returns statements on the two.
_Action = Callable[[Load, Load], Body]


def bound_rounding_errors(function: PrimFunc, max_elements: int | None = None) -> PrimFunc:
    """Return the flat `function` with its long accumulations rewritten.

    With `max_elements`, each buffer that this adds has a constant size of at most that.
    """
    if function.attrs.get("preserve_sum_order"):
        return function
    rewriter = _Rewriter(function, max_elements)
    body = inline_temporaries(function.body, lambda x: x in rewriter.get_aliased_buffers())
    return function.replace(body=rewriter.rewrite_body(body, set()))


def flush_accumulator(accumulator: Load, shadow: Load) -> Body:
    """Add `accumulator` to `shadow`, and leave the rounding error in it (Knuth's TwoSum)."""
    a, b, rounded, error = (Var(name, shadow.dtype) for name in ("a", "b", "rounded", "error"))
    rounded_b = rounded - a
    return (
        Bind(a, shadow),
        Bind(b, accumulator),
        Bind(rounded, a + b),
        Bind(error, (a - (rounded - rounded_b)) + (b - rounded_b)),
        store(shadow, rounded),
        store(accumulator, select(apply("isfinite", error), error, 0.0)),
    )


@dataclass(frozen=True)
class _Shadow:
    """A second buffer for some accumulators. `apply_action` visits each pair of elements."""

    buffer: Buffer
    apply_action: Callable[[_Action], Body]


@dataclass
class _Plan:
    """The rewrites to apply to one loop."""

    #: The shadows of blocked updates, by the key of the update or by the buffer flushed whole.
    shadows: dict[object, _Shadow] = field(default_factory=dict)
    #: For each blocked update, its terms per iteration.
    term_counts: list[Expr] = field(default_factory=list)
    #: Reads of partial results in buffers that are flushed whole. They must add the shadow.
    reads: list[Load] = field(default_factory=list)
    widened: list[Update] = field(default_factory=list)


class _Rewriter:
    def __init__(self, function: PrimFunc, max_elements: int | None) -> None:
        self.function, self.analyzer = function, Analyzer()
        self.max_elements = max_elements
        self.may_accumulate = cache(may_accumulate)
        #: Stores that an outer loop has rewritten.
        self.rewritten: set[Store] = set()
        #: Buffers that the emitted code may also reach through an address.
        self.get_aliased_buffers = cache(self._collect_aliased_buffers)

    def _collect_aliased_buffers(self) -> set[Buffer]:
        body = self.function.body
        addresses = [x.args[0] for x in find(body, Prim) if x.op == "address_of"]
        views = {x.buffer for x in find(body, Declare) if x.address not in self.function.params}
        return views | {x.buffer for x in addresses if isinstance(x, Load)}

    def _is_candidate(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Store) and stmt not in self.rewritten and self.may_accumulate(stmt)

    def _has_candidates(self, body: Body) -> bool:
        return any(self._is_candidate(site.stmt) for site in collect_statements(body))

    def rewrite_body(self, body: Body, private: set[Buffer]) -> Body:
        """Rewrite the loops of `body`, outermost first. No other thread uses `private` buffers."""
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Alloc) and stmt.buffer.scope in ("global", "local", "worker"):
                private = private | {stmt.buffer}
            elif isinstance(stmt, Bind) and stmt.var.dtype.kind == "int" and is_index(stmt.value):
                self.analyzer.bind(stmt.var, stmt.value, stmt.value)
            if isinstance(stmt, If):
                result.append(map_bodies(stmt, partial(self.rewrite_body, private=private)))
            elif isinstance(stmt, For | While) and self._has_candidates(stmt.body):
                result += self._rewrite_loop(stmt, private)
            else:
                result.append(stmt)
        return tuple(result)

    def _rewrite_loop(self, source: For | While, private: set[Buffer]) -> Body:
        if isinstance(source, For):
            last = source.extent - 1 if is_index(source.extent) else None
            self.analyzer.bind(source.var, 0, last)
        if is_concurrent(source):
            return (source.replace(body=self.rewrite_body(source.body, set())),)
        analysis = LoopAnalysis(source, self.analyzer, self.max_elements)
        plan = self._plan_loop(analysis, private)
        prologue, replacements = widen_updates(plan.widened, analysis)
        self.rewritten.update(replacements)
        corrected = {x: x + x.replace(buffer=plan.shadows[x.buffer].buffer) for x in plan.reads}
        body = substitute(substitute(source.body, replacements), corrected)
        source = source.replace(body=self.rewrite_body(body, private))
        if isinstance(source, For) and plan.shadows:
            return (*prologue, *_split_into_blocks(source, plan))
        return (*prologue, source)

    def _plan_loop(self, analysis: LoopAnalysis, private: set[Buffer]) -> _Plan:
        plan, updates = _Plan(), analysis.collect_updates(self._is_candidate)
        max_extent = analysis.get_max_extent(analysis.loop)
        store_counts = Counter(update.key for update in updates)
        for update in updates:
            inner = math.prod(map(analysis.get_max_extent, update.carrying_loops))
            if max_extent * inner * store_counts[update.key] > _get_max_plain_length(update):
                others = analysis.classify_accesses(update, updates)
                self._plan_update(plan, update, others, analysis, update.store.buffer in private)
        return plan

    def _plan_update(
        self,
        plan: _Plan,
        update: Update,
        others: OtherAccesses,
        analysis: LoopAnalysis,
        is_private: bool,
    ) -> None:
        """Add `update` to `plan` with the first method that applies, if any does."""
        if update.kind != "scan" and analysis.depends_on_other_accesses(update, others):
            return
        buffer = update.store.buffer
        is_aliased = buffer in self.get_aliased_buffers()
        if is_aliased and buffer.scope == "local":
            return  # A view of a register tile, whose other views are not analyzed.
        if not is_aliased and _plan_blocks(plan, update, others, analysis, is_private):
            return
        # A matrix multiplication has its own error bound, and float64 would halve its speed.
        is_matmul = update.is_dot_product and update.kind == "reduction" and not others.readers
        is_matmul &= is_aliased or bool(update.element_loops) or update.element.dtype.lanes > 1
        if buffer.dtype.bits < 64 and not is_matmul:
            plan.widened.append(update)


def _plan_blocks(
    plan: _Plan, update: Update, others: OtherAccesses, analysis: LoopAnalysis, is_private: bool
) -> bool:
    """Add `update` to the blocked updates of `plan`. Return whether that was possible."""
    source, buffer = analysis.loop, update.store.buffer
    is_plain_sum = update.reduce_op == "add" and update in others.peers
    is_wide_enough = buffer.dtype.bits >= 32 or update.is_dot_product
    if not (isinstance(source, For) and is_plain_sum and is_wide_enough):
        return False
    key: object = (update.key, *update.site.path)
    is_exclusive = not others.readers and not others.writers
    shadow = _create_shadow(update, analysis, is_private) if is_exclusive else None
    if shadow is None and is_private and others.are_plain_reads:
        key, shadow = buffer, _create_whole_shadow(buffer, update.element.dtype.lanes)
    if shadow is None or any(map(has_early_exit, source.body)):
        return False
    plan.shadows.setdefault(key, shadow)
    count = analysis.count_inner_iterations(update)
    store_count = sum(peer.key == update.key for peer in others.peers)
    plan.term_counts.append(const(BLOCK_LENGTH) if count is None else count * store_count)
    plan.reads += others.reads if key is buffer else ()
    return True


def _create_shadow(update: Update, analysis: LoopAnalysis, is_private: bool) -> _Shadow | None:
    """Return a shadow for only the elements of `update`, if loops can enumerate those."""
    site, element, loops = update.site, update.element, update.element_loops
    conditions = [*site.conditions, *([] if element.mask is None else [element.mask])]
    if update.kind != "reduction" or update.is_shared_by_threads:
        return None
    if not all(analysis.is_invariant(condition, loops) for condition in conditions):
        return None
    # A call or a barrier could let other code see the accumulator.
    if not is_private and (has_effects(analysis.loop) or find(analysis.loop, Invoke)):
        return None
    shadow = analysis.create_shadow_element(update, update.store.buffer.dtype)
    if shadow is None or analysis.count_inner_iterations(update) is None:
        return None

    def apply_action(action: _Action) -> Body:
        body = action(element, shadow)
        for item in reversed(site.path):
            if isinstance(item, Expr):
                body = (If(analysis.inline_bindings(item), body),)
            elif isinstance(item, For) and item in loops:
                body = (loop(item.var, analysis.inline_bindings(item.extent), body),)
            elif isinstance(item, For) and get_constant_int(item.extent) is None:
                body = (If(analysis.inline_bindings(item.extent) > 0, body),)
        return refresh_variables(body)

    return _Shadow(shadow.buffer, apply_action)


def _split_into_blocks(source: For, plan: _Plan) -> Body:
    def apply_action(action: _Action) -> Body:
        return tuple(stmt for x in plan.shadows.values() for stmt in x.apply_action(action))

    term_count = maximum(reduce(maximum, plan.term_counts), 1)
    block, offset = Var("block"), Var(source.var.name)
    length = maximum(BLOCK_LENGTH // term_count, 1)
    bindings: Body = ()
    if get_constant_int(length) is None:
        bindings = (Bind(variable := Var("length"), length),)
        length = variable
    extent = minimum(length, source.extent - block * length)
    body = (Bind(source.var, block * length + offset), *source.body)
    inner = source.replace(var=offset, extent=extent, body=body)
    is_long = source.extent > length
    allocations = tuple(Alloc(shadow.buffer) for shadow in plan.shadows.values())
    clear = apply_action(lambda _, shadow: (store(shadow, 0.0),))
    flush = If(block > 0, apply_action(flush_accumulator))
    blocks = loop(block, ceildiv(source.extent, length), (flush, inner))
    add_shadows = apply_action(lambda element, shadow: (store(element, element + shadow),))
    if plan.reads:
        return (*bindings, *allocations, *clear, blocks, If(is_long, add_shadows))
    is_small = sum(1 for _ in walk(source.body, into_symbols=False)) <= _MAX_DUPLICATED_NODES
    if is_small and get_constant_int(is_long) is None:
        # The loop over blocks would cost as much as a short run of so small a body.
        long_version = (*allocations, *clear, blocks, *add_shadows)
        return (*bindings, If(is_long, long_version, refresh_variables((source,))))
    return (*bindings, *allocations, If(is_long, clear), blocks, If(is_long, add_shadows))


def _get_max_plain_length(update: Update) -> float:
    if update.has_wider_accumulator:
        return math.inf
    if update.is_dot_product:
        return MAX_PLAIN_DOT_LENGTH
    return BLOCK_LENGTH if update.store.buffer.dtype.bits >= 32 else _MAX_PLAIN_16_BIT_LENGTH


def _create_whole_shadow(buffer: Buffer, lanes: int) -> _Shadow | None:
    """Return a shadow for every element of a small `buffer`, in vectors of up to `lanes`."""
    size = get_constant_int(buffer.shape[0])
    if size is None or size > _MAX_FLUSHED_ELEMENTS:
        return None
    shadow = Buffer.create("shadow", [size], buffer.dtype, scope="local")
    lanes = math.gcd(size, lanes)

    def apply_action(action: _Action) -> Body:
        def apply_at(vector: ExprLike) -> Body:
            index = ramp(vector * lanes, 1, lanes)
            return action(buffer[index], shadow[index])

        if size <= _MAX_UNROLLED_FLUSHES * lanes:  # Constant indices keep both in registers.
            return tuple(stmt for vector in range(size // lanes) for stmt in apply_at(vector))
        return (loop(vector := Var("vector"), size // lanes, apply_at(vector)),)

    return _Shadow(shadow, apply_action)
