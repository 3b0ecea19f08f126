"""Reshape, whose target may hold a 0 or a -1 that is only known at run time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilery.arith import Analyzer, is_same_size, product, simplify_size
from tilery.frontends.common import get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.graph import Operand
from tilery.ir import Const, Expr, Prim, get_constant_int, select, structural_equal
from tilery.ops.common import check


def _list_spans(count: int) -> list[slice]:
    """Return every non-empty contiguous range of `count` axes, shortest first."""
    bounds = sorted(itertools.combinations(range(count + 1), 2), key=lambda x: x[1] - x[0])
    return [slice(start, stop) for start, stop in bounds]


def _collect_factors(size: Expr) -> list[Expr]:
    """Return the factors of `size`, other than positive constants."""
    if isinstance(size, Prim) and size.op == "mul":
        return [factor for operand in size.args for factor in _collect_factors(operand)]
    return [] if get_constant_int(size, 0) > 0 else [size]


class _ElementCount:
    """The product of some sizes, also as a fraction in which each `n // constant` is exact."""

    def __init__(self, sizes: Sequence[Expr], is_division_exact: bool = True) -> None:
        numerators, self.denominator = [], 1
        for size in sizes:
            match size:
                case Prim(op="floordiv", args=(numerator, Const(value=int(divisor)))) if (
                    is_division_exact
                ):
                    size, self.denominator = numerator, self.denominator * divisor
            numerators.append(size)
        self.value, self.numerator = product(sizes), product(numerators)

    def matches(self, other: _ElementCount) -> bool:
        return is_same_size(self.value, other.value) or (
            self.denominator * other.denominator > 1
            and is_same_size(self.numerator * other.denominator, other.numerator * self.denominator)
        )


def _find_unresolved_axes(sizes: Sequence[Expr], input_sizes: Sequence[Expr]) -> list[int]:
    """Return the axes of the dynamic `sizes` that do not merely merge or split input axes.

    A size that does is never -1, and a valid reshape of a non-empty input cannot make it 0.
    """
    input_factors = [factor for size in input_sizes for factor in _collect_factors(size)]
    for factor in list(input_factors):  # An inferred size is a quotient, and 0 if its numerator is.
        match factor:
            case Prim("floordiv", (numerator, divisor)) if get_constant_int(divisor) is None:
                input_factors += _collect_factors(numerator)

    def is_input_factor(factor: Expr) -> bool:
        return any(structural_equal(factor, other) for other in input_factors)

    axes = [
        axis
        for axis, size in enumerate(sizes)
        if get_constant_int(size) is None and not all(map(is_input_factor, _collect_factors(size)))
    ]
    if not axes:
        return []
    input_counts = [_ElementCount(input_sizes[span]) for span in _list_spans(len(input_sizes))]
    for span in _list_spans(len(sizes)):
        remaining = [axis for axis in axes if not span.start <= axis < span.stop]
        if remaining == axes:
            continue
        # Beside a -1, a quotient that rounds to 0 and so copies a size is still a valid target.
        count = _ElementCount(sizes[span], is_division_exact=-1 not in map(get_constant_int, sizes))
        if any(map(count.matches, input_counts)):
            axes = remaining
    return axes


@converter("Reshape")
def convert_reshape(g: Graph, x: Operand, target: Operand, *, allowzero: int = 0) -> Operand:
    """Resolve 0 and -1 at run time only where needed, since that hides the formulas of sizes."""
    sizes, input_sizes = list(map(simplify_size, g.get_elements(target))), get_shape(x)
    for axis, size in enumerate(sizes):
        if not allowzero and get_constant_int(size) == 0:
            check(axis < len(input_sizes), f"The 0 at index {axis} has no input size to copy.")
            sizes[axis] = input_sizes[axis]
    axes = _find_unresolved_axes(sizes, input_sizes)
    analyzer, resolved = Analyzer(sizes=True), list(sizes)
    for axis in axes:
        if not allowzero and axis < len(input_sizes) and not analyzer.can_prove(sizes[axis] > 0):
            resolved[axis] = select(sizes[axis].equal(0), input_sizes[axis], sizes[axis])
    signed_axes = [axis for axis in axes if not analyzer.can_prove(sizes[axis] >= 0)]
    # A second -1 is rejected as a negative size.
    if signed_axes and -1 not in map(get_constant_int, sizes):
        divisors = list(resolved)
        for axis in signed_axes:
            divisors[axis] = select(sizes[axis].equal(-1), 1, resolved[axis])
        quotient = product(input_sizes) // product(divisors)
        for axis in signed_axes:
            resolved[axis] = select(sizes[axis].equal(-1), quotient, resolved[axis])
    changed_axes = [axis for axis in axes if resolved[axis] is not sizes[axis]]
    for axis, size in zip(changed_axes, g.bind_sizes([resolved[axis] for axis in changed_axes])):
        sizes[axis] = size
    return g.reshape(x, *sizes)
