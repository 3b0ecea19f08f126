"""Finding the floating-point accumulators that a flat loop carries between its iterations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilery.arith import Analyzer, is_index
from tilery.ir import (
    Const,
    Expr,
    Node,
    Prim,
    Var,
    compute_fingerprint,
    const,
    find,
    get_constant_int,
    maximum,
    ramp,
    rewrite,
    structural_equal,
    substitute,
)
from tilery.lower.nest.analysis import collect_loads, collect_symbols
from tilery.schedule.program import split_conjunction
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Load,
    Stmt,
    Store,
    While,
    ravel,
)
from tilery.tensor.access import has_effects, map_bodies

#: For each operation that can update an accumulator: its reduce_op, and the accumulator's possible
#: argument indices.
_UPDATE_OPS = {
    "add": ("add", (0, 1)),
    "sub": ("add", (0,)),
    "fma": ("add", (2,)),
    "mul": ("mul", (0, 1)),
    "div": ("mul", (0,)),
}

#: The maximum number of statements between a variable and the store that it is inlined into.
_MAX_LOOK_BACK = 8


def get_update_chain(value: Expr, previous: Sequence[Load]) -> list[Expr] | None:
    """Return the nodes on the paths from `value` to the loads in `previous`.

    Return None unless each of them is a load, a float cast, a select or one of `_UPDATE_OPS`, with
    the accumulator in one operand only.
    """
    if value in previous:
        return [value]
    if not isinstance(value, Prim) or not value.dtype.is_float:
        return None
    indices = [n for n, x in enumerate(value.args) if {*previous} & {*collect_loads(x)}]
    if value.op in ("select", "if_then_else"):
        is_valid = 0 not in indices
    elif value.op in _UPDATE_OPS:
        is_valid = len(indices) == 1 and indices[0] in _UPDATE_OPS[value.op][1]
    else:
        is_valid = value.op == "cast"
    chains = [get_update_chain(value.args[n], previous) for n in indices] if is_valid else [None]
    return None if None in chains else [value, *(x for chain in chains for x in chain or ())]


def get_first_lane(index: Expr) -> Expr:
    return index.args[0] if isinstance(index, Prim) and index.op == "ramp" else index


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement of a loop's body, with the inner loops and the conditions around it."""

    stmt: Stmt
    path: tuple[For | While | Expr, ...]

    @property
    def loops(self) -> list[For | While]:
        return [item for item in self.path if isinstance(item, For | While)]

    @property
    def conditions(self) -> list[Expr]:
        return [item for item in self.path if isinstance(item, Expr)]

    @property
    def operands(self) -> object:
        """The expressions that the statement itself evaluates."""
        match self.stmt:
            case For():
                return self.stmt.extent
            case If() | While():
                return self.stmt.condition
        return self.stmt


def collect_statements(
    body: Body, path: tuple[For | While | Expr, ...] = ()
) -> Iterator[Statement]:
    for stmt in body:
        yield Statement(stmt, path)
        if isinstance(stmt, For | While):
            yield from collect_statements(stmt.body, (*path, stmt))
        elif isinstance(stmt, If):
            yield from collect_statements(stmt.then, (*path, stmt.condition))
            if stmt.otherwise:
                yield from collect_statements(stmt.otherwise, (*path, ~stmt.condition))


@dataclass(frozen=True, eq=False)
class Update:
    """A store that combines a term with the value that an earlier iteration stored.

    `kind` is "reduction" if the index is the same in every iteration, "scan" if the store reads the
    element of the previous iteration, and "scatter" if the index is data.
    """

    site: Statement
    store: Store
    kind: str
    reduce_op: str
    #: The nodes from the stored value to the loads of the previous value.
    chain: list[Expr]
    #: The element, in terms of loop variables and of what is defined outside the loop.
    element: Load
    #: The inner loops that select the element, and those that update it repeatedly.
    element_loops: list[For]
    carrying_loops: list[For | While]

    @cached_property
    def key(self) -> object:
        return (
            self.store.buffer,
            compute_fingerprint(self.element.indices),
            *find(self.element, Var),
        )

    @cached_property
    def is_dot_product(self) -> bool:
        """Whether the term is the product of two different variable operands."""
        links = [x for x in self.chain if isinstance(x, Prim) and x.op in ("add", "sub", "fma")]
        terms = [x if x.op == "fma" else arg for x in links for arg in x.args]
        return any(
            isinstance(term, Prim)
            and term.op in ("mul", "fma")
            and not structural_equal(term.args[0], term.args[1])
            and not any(isinstance(_get_scalar(arg), Const) for arg in term.args[:2])
            for term in terms
        )

    @property
    def has_wider_accumulator(self) -> bool:
        """Whether the terms are narrower floats that are accumulated in float64."""
        terms = [x for link in self.chain if isinstance(link, Prim) for x in link.args]
        terms = [x for x in terms if x not in self.chain and x.dtype.is_float]
        casts = [x.args[0] for x in terms if isinstance(x, Prim) and x.op == "cast"]
        is_narrow = len(casts) == len(terms) and all(x.dtype.bits < 64 for x in casts)
        return self.store.buffer.dtype.bits == 64 and is_narrow

    @property
    def is_shared_by_threads(self) -> bool:
        return any(map(is_concurrent, self.carrying_loops))

    @property
    def may_restart(self) -> bool:
        """Whether a select can discard the previous value."""
        selects = (x for x in self.chain if isinstance(x, Prim) and len(x.args) == 3)
        return any(x.op != "fma" and not set(self.chain).issuperset(x.args[1:]) for x in selects)


@dataclass(frozen=True)
class OtherAccesses:
    """The accesses that a loop makes to the buffer of one update, apart from that update."""

    #: The updates, including this one, that have its reduce_op and are neither scans nor restarts.
    peers: list[Update]
    #: The loads that are not a peer's own read of its previous value.
    reads: list[Load]
    #: Whether nothing but peers and initializers writes, and `reads` are neither indirect nor
    #: shared with a peer.
    are_plain_reads: bool
    #: The statements that may read or write the update's element.
    readers: list[Statement]
    writers: list[Statement]


def is_concurrent(loop: For | While) -> bool:
    """Return whether the iterations of `loop` run on different CPU or GPU threads."""
    return isinstance(loop, For) and (loop.kind == "parallel" or "tag" in loop.annotations)


def _get_scalar(value: Expr) -> Expr:
    return value.args[0] if isinstance(value, Prim) and value.op == "broadcast" else value


def may_accumulate(stmt: Store) -> bool:
    """Return whether `stmt` stores a float that is computed from its own buffer."""
    return stmt.buffer.dtype.is_float and bool(collect_loads(stmt.value, stmt.buffer))


def inline_temporaries(body: Body, is_aliased: Callable[[Buffer], bool]) -> Body:
    """Return `body` with each update that goes through a variable written as a single store.

    `t = s + x; s = t` becomes `s = s + x; t = s`, and `t = s; s = t + x` becomes `s = s + x`.
    """
    result: list[Stmt] = []
    for stmt in body:
        result.append(stmt := map_bodies(stmt, lambda x: inline_temporaries(x, is_aliased)))
        if not (isinstance(stmt, Store) and stmt.buffer.dtype.is_float and stmt.mask is None):
            continue
        operands = stmt.value.args if isinstance(stmt.value, Prim) else (stmt.value,)
        if not any(isinstance(operand, Var) for operand in operands):
            continue
        # Look back through plain statements, up to the latest one that uses the buffer.
        defined: set[Node] = {stmt.buffer}
        for index in range(len(result) - 2, max(len(result) - 2 - _MAX_LOOK_BACK, -1), -1):
            if not isinstance(earlier := result[index], Bind | Store):
                break
            defined.add(earlier.var if isinstance(earlier, Bind) else earlier.buffer)
            if stmt.buffer not in collect_symbols(earlier):
                continue
            is_operand = isinstance(earlier, Bind) and earlier.var in operands
            if isinstance(earlier, Bind) and is_operand and not is_aliased(stmt.buffer):
                element, value = Load(stmt.buffer, stmt.indices), earlier.value
                if stmt.value is earlier.var and defined.isdisjoint(collect_symbols(stmt.indices)):
                    update = stmt.replace(value=value), earlier.replace(value=element)
                    result[index:] = *update, *result[index + 1 : -1]
                elif isinstance(value, Load) and not collect_loads((value.indices, value.mask)):
                    result[-1] = substitute(stmt, {earlier.var: value.replace()})
            break
    return tuple(result)


class LoopAnalysis:
    """The accumulators of one serial loop.

    `analyzer` knows the enclosing variables. `max_elements` limits the size of new buffers.
    """

    def __init__(self, loop: For | While, analyzer: Analyzer, max_elements: int | None) -> None:
        self.loop, self.analyzer, self.max_elements = loop, analyzer, max_elements
        self.statements = list(collect_statements(loop.body))
        stmts = [site.stmt for site in self.statements]
        self.bindings = {stmt.var: stmt.value for stmt in stmts if isinstance(stmt, Bind)}
        self.inner_variables = {stmt.var for stmt in stmts if isinstance(stmt, For)}
        self.inner_buffers = {stmt.buffer for stmt in stmts if isinstance(stmt, Alloc | Declare)}
        self.varying: set[Node] = {stmt.buffer for stmt in stmts if isinstance(stmt, Store)}
        self.varying |= self.inner_buffers | ({loop.var} if isinstance(loop, For) else set())
        self._inlined: dict[Expr, Expr] = {}

    def inline_bindings(self, value: Expr) -> Expr:
        """Return `value` with the variables that the loop's body binds replaced by their values."""
        if value not in self._inlined:
            symbols = collect_symbols(value)
            bound = self.bindings.keys() & symbols
            known = {x: self.inline_bindings(self.bindings[x]) for x in bound}
            buffers = {x: x for x in symbols if isinstance(x, Buffer)}
            self._inlined[value] = rewrite(value, replacements=known | buffers) if known else value
        return self._inlined[value]

    def is_invariant(self, value: Expr, allowed: Sequence[For] | None = None) -> bool:
        """Return whether `value` is the same in all iterations, for fixed inner loop variables.

        If `allowed` is given, `value` may use the variables of those inner loops only.
        """
        symbols = collect_symbols(resolved := self.inline_bindings(value))
        inner = set() if allowed is None else self.inner_variables - {x.var for x in allowed}
        return symbols.isdisjoint(self.varying | inner) and not has_effects(resolved)

    def collect_updates(self, is_candidate: Callable[[Store], bool]) -> list[Update]:
        updates = []
        for site in self.statements:
            store = site.stmt
            if isinstance(store, Store) and store.buffer not in self.inner_buffers:
                if is_candidate(store) and (update := self._match_update(site, store)):
                    updates.append(update)
        return updates

    def _match_update(self, site: Statement, store: Store) -> Update | None:
        index = self.inline_bindings(store.indices[0])
        reads = collect_loads(store.value, store.buffer)
        if self.is_invariant(index) or collect_loads(index):
            kind = "reduction" if self.is_invariant(index) else "scatter"
            previous = [
                x for x in reads if structural_equal(self.inline_bindings(x.indices[0]), index)
            ]
        else:
            kind, previous = "scan", [x for x in reads if self._is_previous_element(x, index)]
        chain = get_update_chain(store.value, previous) if previous else None
        ops = {x.op for x in chain or () if isinstance(x, Prim)} & _UPDATE_OPS.keys()
        reduce_ops = {_UPDATE_OPS[op][0] for op in ops}
        if chain is None or len(reduce_ops) != 1:
            return None
        symbols = collect_symbols(index) if kind != "scatter" else set()
        element_loops = [x for x in site.loops if isinstance(x, For) and x.var in symbols]
        carrying_loops = [x for x in site.loops if x not in element_loops]
        mask = None if store.mask is None else self.inline_bindings(store.mask)
        element = Load(store.buffer, (index,), mask)
        reduce_op = reduce_ops.pop()
        return Update(site, store, kind, reduce_op, chain, element, element_loops, carrying_loops)

    def _is_previous_element(self, load: Load, index: Expr) -> bool:
        first, read = map(get_first_lane, (index, self.inline_bindings(load.indices[0])))
        if not (isinstance(self.loop, For) and is_index(first) and is_index(read)):
            return False
        return self.analyzer.can_prove_equal(
            substitute(first, {self.loop.var: self.loop.var - 1}), read
        )

    def get_max_extent(self, loop: For | While) -> float:
        if isinstance(loop, While) or not is_index(extent := self.inline_bindings(loop.extent)):
            return math.inf
        return max(1, get_constant_int(extent, self.analyzer.bounds(extent)[1]))

    def count_inner_iterations(self, update: Update) -> Expr | None:
        """Return how often `update` runs for one element in one iteration, if that is invariant."""
        count = const(1)
        for loop in update.carrying_loops:
            if isinstance(loop, While) or not self.is_invariant(loop.extent, allowed=()):
                return None
            count = count * self.inline_bindings(loop.extent)
        return count

    def can_allocate(self, size: Expr) -> bool:
        return self.max_elements is None or get_constant_int(size, math.inf) <= self.max_elements

    def create_shadow_element(self, update: Update, dtype: str) -> Load | None:
        """Return the element of a new buffer that has one for each accumulator of `update`."""
        loops, lanes = update.element_loops, update.element.dtype.lanes
        if not all(self.is_invariant(x.extent, allowed=()) for x in loops):
            return None
        extents = [maximum(self.inline_bindings(x.extent), 0) for x in loops]
        if not self.can_allocate(size := math.prod(extents, start=const(lanes))):
            return None
        buffer = Buffer.create("shadow", [size], dtype, scope="local")
        return buffer[ramp(ravel([x.var for x in loops], extents) * lanes, 1, lanes)]

    def classify_accesses(self, update: Update, updates: Sequence[Update]) -> OtherAccesses:
        buffer = update.store.buffer
        peers = [x for x in updates if x.store.buffer is buffer and x.reduce_op == update.reduce_op]
        peers = [x for x in peers if x.kind != "scan" and not x.may_restart]
        peer_sites = {x.site for x in (update, *peers)}
        chains = {link for x in (update, *peers) for link in x.chain}
        reads = [
            (site, load)
            for site in self.statements
            for load in collect_loads(site.operands, buffer)
            if load not in chains or site not in peer_sites
        ]
        writes = [
            (site, site.stmt)
            for site in self.statements
            if isinstance(site.stmt, Store) and site.stmt.buffer is buffer
            if site not in peer_sites and not self.runs_in_first_iteration_only(site)
        ]
        readers = [site for site, x in reads if self.may_overlap(x.indices[0], update)]
        writers = [site for site, x in writes if self.may_overlap(x.indices[0], update)]
        loads = [load for _, load in reads]
        are_plain = not writes and not any(x in chains or collect_loads(x.indices) for x in loads)
        return OtherAccesses(peers, loads, are_plain, readers, writers)

    def depends_on_other_accesses(self, update: Update, others: OtherAccesses) -> bool:
        """Return whether `others` reset the accumulator in each iteration, or feed its term."""
        is_reset = any(self.runs_whenever(site, update) for site in others.writers)
        readers = others.readers
        return is_reset or update.site in readers or self.has_feedback(update, readers)

    def may_overlap(self, index: Expr, update: Update) -> bool:
        """Return whether an access at `index` may touch an element that `update` accumulates."""
        indices = self.inline_bindings(index), update.element.indices[0]
        if update.kind != "reduction" or update.element_loops or not all(map(is_index, indices)):
            return True
        return any(x.dtype.lanes > 1 for x in indices) or not self.analyzer.can_prove_unequal(
            *indices
        )

    def runs_in_first_iteration_only(self, site: Statement) -> bool:
        """Return whether `site` is guarded as a block's `init` is."""
        if not isinstance(self.loop, For):
            return False
        for loop in site.loops:
            if isinstance(loop, For):
                self.analyzer.bind(loop.var, 0)
        tests = [
            test for x in site.conditions for test in split_conjunction(self.inline_bindings(x))
        ]
        with self.analyzer.assume_condition(self.loop.var > 0):
            return any(is_index(test) and self.analyzer.can_prove(~test) for test in tests)

    def runs_whenever(self, site: Statement, update: Update) -> bool:
        """Return whether `site` runs in every iteration in which `update` does, or in none."""
        return all(x in update.site.path or self.is_invariant(x) for x in site.conditions)

    def has_feedback(self, update: Update, readers: Sequence[Statement]) -> bool:
        """Return whether what `readers` read reaches the term, as in a user's own Kahan sum."""
        tainted: set[Node] = set()
        pending = list(readers)
        while pending:
            for stmt in (site.stmt for site in pending):
                if isinstance(stmt, Bind):
                    tainted.add(stmt.var)
                elif isinstance(stmt, Store) and self.is_invariant(stmt.indices[0]):
                    tainted.add(stmt.buffer)
            tainted.discard(update.store.buffer)
            readers = [*readers, *pending]
            others = (site for site in self.statements if site not in readers)
            pending = [x for x in others if not tainted.isdisjoint(collect_symbols(x.operands))]
        return not tainted.isdisjoint(collect_symbols(update.store.value))
