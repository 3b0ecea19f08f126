"""The canonical loop nest, which every target maps to its own loops."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

from tilery.arith import Analyzer, product
from tilery.base import DType
from tilery.ir import Expr, Node, Prim, Var, apply, get_constant_int, node, substitute
from tilery.tensor import Alloc, Body, Buffer, Load, Store, nest, store, unravel
from tilery.tensor.compute import get_identity
from tilery.tensor.formula import Formula


@node
class IterationDomain(Node):
    """Loop variables and their extents, outermost first."""

    variables: tuple[Var, ...] = ()
    extents: tuple[Expr, ...] = ()
    fingerprint_tag = "Space"

    @staticmethod
    def from_pairs(pairs: Iterable[tuple[Var, Expr]]) -> IterationDomain:
        return IterationDomain(*zip(*pairs))

    def get_pairs(self) -> list[tuple[Var, Expr]]:
        return list(zip(self.variables, self.extents))

    def __add__(self, inner: IterationDomain) -> IterationDomain:
        return IterationDomain(self.variables + inner.variables, self.extents + inner.extents)

    def __getitem__(self, axes: slice) -> IterationDomain:
        return IterationDomain(self.variables[axes], self.extents[axes])

    def drop_axes(self, variables: Container[Node | None]) -> IterationDomain:
        return self.from_pairs(pair for pair in self.get_pairs() if pair[0] not in variables)

    def drop_unit_axes(self) -> IterationDomain:
        return self.from_pairs(pair for pair in self.get_pairs() if get_constant_int(pair[1]) != 1)

    def move_innermost(self, var: Var | None) -> IterationDomain:
        return self.from_pairs(sorted(self.get_pairs(), key=lambda pair: pair[0] is var))

    def get_extent(self, var: Var) -> Expr:
        return self.extents[self.variables.index(var)]

    @property
    def size(self) -> Expr:
        return product(self.extents)

    def unravel(self, flat_index: Expr) -> dict[Var, Expr]:
        """Return the value of each variable at the row-major `flat_index`."""
        return dict(zip(self.variables, unravel(flat_index, self.extents)))

    def create_analyzer(self) -> Analyzer:
        analyzer = Analyzer(sizes=True)
        for var, extent in self.get_pairs():
            if get_constant_int(extent) == 1:
                analyzer.define(var, 0)
            else:
                analyzer.bind_range(var, extent)
        return analyzer

    def emit_loops(self, body: Body) -> Body:
        """Return `body` in one serial loop for each axis."""
        return nest(self.variables, self.extents, body)


NO_AXES = IterationDomain()


@dataclass(frozen=True)
class Reduction:
    """The statements of a reduction: init, an update at each point of `axes`, and an epilogue.

    A scheduler decides only where each accumulator is stored and which loops surround them.
    """

    op: str
    axes: IterationDomain
    body: Expr
    #: The variable that stands for the reduced value in `epilogue`.
    result: Var
    epilogue: Store

    @property
    def dtype(self) -> DType:
        return self.result.dtype

    @property
    def destination(self) -> Load:
        return Load(self.epilogue.buffer, self.epilogue.indices)

    def create_accumulators(self, *shape: int, scope: str = "global") -> Buffer:
        return Buffer.create("accumulators", shape, self.dtype, scope=scope)

    def emit_init(self, accumulator: Load) -> Store:
        return store(accumulator, get_identity(self.op, self.dtype))

    def emit_update(self, accumulator: Load, term: Expr | None = None) -> Store:
        """Emit the update with `body`, or with `term`, which is `body` without some guard."""
        term = self.body if term is None else term
        return store(accumulator, accumulate_term(self.op, accumulator, term))

    def emit_epilogue(self, accumulator: Load) -> Store:
        return substitute(self.epilogue, {self.result: accumulator})

    def emit_element(self, emit_loops: Callable[[Body], Body]) -> Body:
        """Emit the reduction of one element. `emit_loops` wraps a body in loops over `axes`."""
        accumulator = self.create_accumulators()[()]
        loops, init = emit_loops((self.emit_update(accumulator),)), self.emit_init(accumulator)
        return Alloc(accumulator.buffer), init, *loops, self.emit_epilogue(accumulator)


@node
class LoopNest(Node):
    """`buffer[axes] = value`. With a `reduce_op`, `value` may use `accumulator`, which stands for
    `reduce_body` reduced over `reduce_axes`."""

    buffer: Buffer
    axes: IterationDomain
    value: Expr
    reduce_op: str | None = None
    reduce_axes: IterationDomain = NO_AXES
    reduce_body: Expr | None = None
    accumulator: Var | None = None
    fingerprint_tag = "Nest"

    @staticmethod
    def from_formula(formula: Formula) -> LoopNest:
        """Return the nest of a tile call. Its destination is `formula.element`."""
        axes = IterationDomain(formula.axes, formula.extents)
        reduce_axes = IterationDomain(formula.reduce_axes, formula.reduce_extents)
        op = None if formula.accumulator is None else formula.reduce_op
        buffer, body, accumulator = formula.element.buffer, formula.reduce_body, formula.accumulator
        return LoopNest(buffer, axes, formula.value, op, reduce_axes, body, accumulator)

    @property
    def destination(self) -> Load:
        return self.buffer[self.axes.variables]

    def get_reduction(self, destination: Load) -> Reduction | None:
        """Return the reduction whose epilogue stores to `destination`, if the nest has one."""
        if self.reduce_op is None or self.reduce_body is None or self.accumulator is None:
            return None
        op, epilogue = self.reduce_op, store(destination, self.value)
        return Reduction(op, self.reduce_axes, self.reduce_body, self.accumulator, epilogue)


@node
class RowwiseKernel(Node):
    """Nests that run one row at a time. The outer axes of each nest enumerate the same rows.

    No other kernel reads the buffers in `private`, so only one row of each is allocated.
    """

    nests: tuple[LoopNest, ...]
    outer_axis_counts: tuple[int, ...]
    private: tuple[Buffer, ...]
    fingerprint_tag = "Rows"

    @property
    def row_count(self) -> Expr:
        return self.nests[0].axes[: self.outer_axis_counts[0]].size

    @property
    def row_lengths(self) -> list[Expr]:
        """The number of iterations of each nest on one row."""
        pairs = zip(self.nests, self.outer_axis_counts)
        return [(source.axes[count:] + source.reduce_axes).size for source, count in pairs]


def accumulate_term(reduce_op: str, accumulator: Expr, term: Expr) -> Expr:
    """Return `accumulator` combined with `term`, as an FMA where that adds a multiplication."""
    if reduce_op == "add" and isinstance(term, Prim) and term.op == "mul":
        return apply("fma", *term.args, accumulator)
    return apply(reduce_op, accumulator, term)
