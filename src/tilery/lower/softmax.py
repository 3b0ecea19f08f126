"""Recognizing the stages between the two matmuls of attention as a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilery.base import FLOAT32
from tilery.ir import (
    Const,
    Expr,
    Node,
    Prim,
    Var,
    apply,
    const,
    find,
    get_constant_int,
    rewrite,
    select,
    structural_equal,
    substitute,
)
from tilery.lower.kernels import Attention
from tilery.lower.nest.analysis import collect_symbols, simplify_indices
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest
from tilery.tensor import Load, ravel

#: A smaller factor stays in the score, as it could make the queries underflow.
_MIN_EXTRACTED_SCALE = 2.0**-10
#: Maps an exponential function, a score and the row maximum to an unnormalized probability.
Term = Callable[[Callable[[Expr], Expr], Expr, Expr], Expr]


def _exponentiate_unless_masked(exp: Callable[[Expr], Expr], score: Expr, row_max: Expr) -> Expr:
    return exp(score - select(row_max.equal(-math.inf), 0, row_max))


def _exponentiate_if_finite(exp: Callable[[Expr], Expr], score: Expr, row_max: Expr) -> Expr:
    return select(apply("isfinite", row_max), exp(score - row_max), 0)


#: With the previous maximum as the score, each also returns the online softmax's rescale factor.
_TERMS: tuple[Term, ...] = (_exponentiate_unless_masked, _exponentiate_if_finite)


@dataclass(frozen=True)
class Softmax:
    """A key's probability is `term` times `scale`, which uses `row_sum`, the sum of terms.

    `score` uses `product`, the first matmul's accumulator, and the axes of `domain`: batch, row and
    key.
    """

    domain: IterationDomain
    product: Var
    score: Expr
    term: Term
    row_sum: Var
    scale: Expr

    def bind_score(self, *indices: Expr) -> Expr:
        """Return `score` at a batch, a row and, if given, a key."""
        return substitute(self.score, dict(zip(self.domain.variables, indices)))

    def _replace_all(self, old: Prim, new: Expr) -> Expr:
        matches = (x for x in find(self.score, Prim) if structural_equal(x, old))
        return substitute(self.score, dict.fromkeys(matches, new))

    def _find_only_use(self, variable: Var, op: str) -> tuple[Prim, Const] | None:
        """Return `op` of `variable` and a constant, if the score uses `variable` only in that."""
        for item in find(self.score, Prim):
            if item.op == op and item.args[0] is variable and isinstance(item.args[1], Const):
                if variable not in collect_symbols(self._replace_all(item, item.args[1])):
                    return item, item.args[1]
        return None

    def extract_scale(self) -> tuple[Softmax, Expr]:
        """Return the softmax without a moderate constant factor of `product`, and that factor."""
        use = self._find_only_use(self.product, "mul")
        if not use or not _MIN_EXTRACTED_SCALE <= abs(use[1].value) <= 1:
            return self, const(1, FLOAT32)
        return replace(self, score=self._replace_all(use[0], self.product)), use[1]

    def get_mask_index(self, batch: Expr) -> Expr:
        """Return an index that differs between batches unless their `score` is the same."""
        if self.domain.variables[0] not in collect_symbols(self.score):
            return const(0)
        use = self._find_only_use(self.domain.variables[0], "floordiv")
        return batch // use[1] if use else batch

    def get_max_slope(self) -> Expr | None:
        """Return a bound, maybe infinite, of the score's slope; or None if it is not affine."""
        return self._bound_slope(self.score)

    def _bound_slope(self, value: Expr) -> Expr | None:
        if value is self.product or self.product not in collect_symbols(value):
            return const(value is self.product, FLOAT32)
        if not isinstance(value, Prim):
            return None
        slopes = [self._bound_slope(x) for x in value.args if self.product in collect_symbols(x)]
        others = [x for x in value.args if self.product not in collect_symbols(x)]
        if (slope := slopes[0]) is None or slopes[-1] is None:
            return None
        if value.op in ("select", "if_then_else") and value.args[0] in others:
            return apply("max", slope, slopes[-1])
        if len(slopes) > 1:
            return None
        if value.op == "mul" or (value.op == "div" and value.args[1] is others[0]):
            is_uniform = collect_symbols(others[0]).isdisjoint(self.domain.variables)
            factor = apply("abs", others[0]).astype(FLOAT32)
            return apply(value.op, slope, factor) if is_uniform else const(math.inf, FLOAT32)
        is_cast = value.op == "cast" and value.dtype.is_float
        return slope if is_cast or value.op in ("add", "sub", "neg") else None


class _NotSoftmax(Exception):
    pass


class _Inliner:
    """Rewrites a load of the middle stages in terms of a key's score and the row's reductions."""

    def __init__(self, kernel: Attention) -> None:
        self.kernel, first = kernel, kernel.first
        sizes = (first.batch_axes.size, first.m_axes.size, first.n_axes.size)
        self.domain = IterationDomain((Var("batch"), Var("row"), Var("key")), sizes)
        self.analyzer = self.domain.create_analyzer()
        pairs = zip(kernel.middle.nests, kernel.middle.outer_axis_counts)
        self.nests = {nest.buffer: (nest, count) for nest, count in pairs}
        self.terms: dict[LoopNest, tuple[Var, Expr]] = {}

    def map_axes(
        self, outer: IterationDomain, inner: IterationDomain | None = None
    ) -> dict[Var, Expr]:
        batch, row, key = self.domain.variables
        values = outer.unravel(batch * self.domain.extents[1] + row)
        values |= inner.unravel(key) if inner else {}
        return {var: self.analyzer.simplify(value) for var, value in values.items()}

    def check_key_index(self, load: Load, outer_count: int) -> None:
        key = ravel(load.indices[outer_count:], load.buffer.shape[outer_count:])
        if not self.analyzer.can_prove_equal(key, self.domain.variables[2]):
            raise _NotSoftmax

    def inline_load(self, item: Node) -> Node | None:
        first = self.kernel.first
        if isinstance(item, Load) and item.buffer is first.buffer:
            values = self.map_axes(first.batch_axes + first.m_axes, first.n_axes)
            for load in (item, substitute(first.destination, values)):
                self.check_key_index(load, self.kernel.outer_axis_count)
            return substitute(first.value, values)
        if not isinstance(item, Load) or item.buffer not in self.nests:
            return None
        nest, outer_count = self.nests[item.buffer]
        values = self.map_axes(nest.axes[:outer_count])
        values.update(zip(nest.axes.variables[outer_count:], item.indices[outer_count:]))
        if nest.reduce_body is not None and nest.accumulator is not None:
            covers_row = self.analyzer.can_prove_equal(
                nest.reduce_axes.size, self.domain.extents[2]
            )
            if get_constant_int(nest.axes[outer_count:].size) != 1 or not covers_row:
                raise _NotSoftmax
            if nest not in self.terms:
                key_values = self.map_axes(nest.axes[:outer_count], nest.reduce_axes)
                term = self.inline_expr(nest.reduce_body, values | key_values)
                self.terms[nest] = Var("accumulator", nest.accumulator.dtype), term
            values[nest.accumulator] = self.terms[nest][0]
        return self.inline_expr(nest.value, values)

    def inline_expr(self, value: Expr, values: dict[Var, Expr]) -> Expr:
        return simplify_indices(rewrite(substitute(value, values), self.inline_load), self.domain)


def find_softmax(kernel: Attention) -> Softmax | None:
    inliner, second = _Inliner(kernel), kernel.second
    values = inliner.map_axes(second.batch_axes + second.m_axes, second.k_axes)
    try:
        weight = inliner.inline_expr(second.lhs, values)
    except _NotSoftmax:
        return None
    if [nest.reduce_op for nest in inliner.terms] != ["max", "add"]:
        return None
    (row_max, score), (row_sum, term) = inliner.terms.values()
    while isinstance(weight, Prim) and weight.op == "cast" and weight.args[0].dtype.is_float:
        weight = weight.args[0]
    if not (isinstance(weight, Prim) and weight.op in ("mul", "div") and score.dtype is FLOAT32):
        return None
    exponential, other = weight.args
    scale = other if weight.op == "mul" else 1.0 / other
    if not structural_equal(exponential, term) or collect_symbols(scale) != {row_sum}:
        return None
    exp = partial(apply, "exp")
    if structural_equal((term, scale), (exp(score - row_max), 1.0 / row_sum)):
        # A row of -inf still results in NaN: 0 times 1 / 0.
        term = _exponentiate_unless_masked(exp, score, row_max)
    rules = (rule for rule in _TERMS if structural_equal(term, rule(exp, score, row_max)))
    product = kernel.first.accumulator
    return next((Softmax(inliner.domain, product, score, x, row_sum, scale) for x in rules), None)
