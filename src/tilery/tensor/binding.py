"""Inference of dynamic dimensions from the shapes of a function's arguments."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from tilery.arith import Analyzer
from tilery.ir import Expr, Var, const, find, get_constant_int, substitute


def solve_sizes(pairs: Sequence[tuple[Expr, Expr]], known: Container[Var] = ()) -> dict[Var, Expr]:
    """Solve the (pattern, actual) `pairs` for the patterns' variables that are not `known`.

    A variable is either a whole pattern, or solved from a pattern that is linear in it. The caller
    must check that all pairs then agree.
    """
    solved: dict[Var, Expr] = {}
    for pattern, actual in pairs:
        if isinstance(pattern, Var) and pattern not in known:
            solved.setdefault(pattern, actual.astype(pattern.dtype))
    compound = [(p, x) for p, x in pairs if not isinstance(p, Var) and get_constant_int(p) is None]
    for _ in compound:
        count = len(solved)
        for pattern, actual in compound:
            unknown = [var for var in find(pattern, Var) if var not in solved and var not in known]
            analyzer = Analyzer(sizes=True)
            if len(unknown) == 1 and (form := analyzer.match_linear(pattern, unknown[0])):
                stride, base = substitute(form, solved)
                if not analyzer.can_prove_equal(stride, 0):
                    value = analyzer.simplify((actual - base) // stride)
                    solved[unknown[0]] = value.astype(unknown[0].dtype)
        if len(solved) == count:
            break
    return solved


def solve_constant_sizes(
    pairs: Sequence[tuple[Expr, int]], known: Mapping[Var, object]
) -> dict[Var, int]:
    """Run `solve_sizes` on integer sizes, with the `known` variables replaced by their values."""
    used = [var for var in find([pattern for pattern, _ in pairs], Var) if var in known]
    values = {var: const(known[var], var.dtype) for var in used}
    solved = solve_sizes([(substitute(pattern, values), const(size)) for pattern, size in pairs])
    return {var: get_constant_int(value, 0) for var, value in solved.items()}
