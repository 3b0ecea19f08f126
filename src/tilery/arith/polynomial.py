"""Polynomials with integer coefficients over interned atoms."""

from __future__ import annotations

import math
from collections import Counter

#: Sorted atom ids, repeated for powers.
type Monomial = tuple[int, ...]
#: No coefficient is zero. Polynomials are treated as immutable.
type Poly = dict[Monomial, int]
type Term = tuple[Monomial, int]
_MAX_TERMS, _MAX_DEGREE = 256, 16


def from_int(value: int) -> Poly:
    return {(): value} if value else {}


def to_int(p: Poly) -> int | None:
    return p.get(()) if len(p) == 1 else None if p else 0


def is_too_large(p: Poly) -> bool:
    """Return whether to stop expanding `p`: each squaring doubles its degree."""
    return len(p) > _MAX_TERMS or max(map(len, p), default=0) > _MAX_DEGREE


def add(p: Poly, q: Poly, scale: int = 1) -> Poly:
    """Return p + scale·q."""
    result = dict(p)
    for monomial, coefficient in q.items():
        if new := result.get(monomial, 0) + scale * coefficient:
            result[monomial] = new
        else:
            result.pop(monomial, None)
    return result


def add_int(p: Poly, value: int) -> Poly:
    return add(p, from_int(value))


def multiply(p: Poly, q: Poly) -> Poly:
    if len(q) == 1 and () in q:
        return {monomial: coefficient * q[()] for monomial, coefficient in p.items()}
    result: Poly = {}
    for lhs, a in p.items():
        for rhs, b in q.items():
            monomial = tuple(sorted(lhs + rhs))
            result[monomial] = result.get(monomial, 0) + a * b
    return {monomial: c for monomial, c in result.items() if c}


def split_by(p: Poly, divisor: Term) -> tuple[Poly, Poly]:
    """Return (q, r) with p = divisor·q + r, where `divisor` divides no term of r."""
    factors, scale = divisor
    quotient: Poly = {}
    remainder: Poly = {}
    for monomial, coefficient in p.items():
        reduced = None if coefficient % scale else _remove_factors(monomial, factors)
        if reduced is None:
            remainder[monomial] = coefficient
        else:
            quotient[reduced] = coefficient // scale
    return quotient, remainder


def _remove_factors(monomial: Monomial, factors: Monomial) -> Monomial | None:
    for factor in factors:
        if factor not in monomial:
            return None
        index = monomial.index(factor)
        monomial = monomial[:index] + monomial[index + 1 :]
    return monomial


def get_common_factor(a: Term, b: Term) -> Term:
    shared = (Counter(a[0]) & Counter(b[0])).elements() if a[0] and b[0] else ()
    return tuple(sorted(shared)), math.gcd(a[1], b[1])


def to_key(p: Poly) -> tuple[Term, ...]:
    return tuple(sorted(p.items()))
