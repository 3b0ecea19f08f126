"""Floor division of polynomials. Divisors are assumed to be non-zero."""

from __future__ import annotations

from itertools import chain

from tilery.arith import polynomial as poly
from tilery.arith.atoms import AtomTable
from tilery.arith.polynomial import Poly

#: Normalization adds up to one divisor to a dividend, and multiplies the divisors of nested
#: quotients. It skips larger divisors, so that the result does not overflow int64.
_MAX_DIVISOR = 1 << 48


def divide(atoms: AtomTable, a: Poly, b: Poly) -> tuple[Poly, Poly]:
    """Return (a // b, a % b), with as many terms as possible moved out of the atoms."""
    if not b:
        return {}, {}
    if -_MAX_DIVISOR <= (poly.to_int(b) or 0) < 0:
        quotient, remainder = divide(atoms, poly.add({}, a, -1), poly.add({}, b, -1))
        return quotient, poly.add({}, remainder, -1)
    if (x := poly.to_int(a)) is not None and (y := poly.to_int(b)):
        return poly.from_int(x // y), poly.from_int(x % y)
    if atoms.get_interval(b)[0] < 0 and not atoms.is_nonnegative(b):
        return atoms.make_atom("floordiv", a, b), atoms.make_atom("floormod", a, b)
    leading_term = max(b.items(), key=lambda term: (len(term[0]), term[0]))
    exact = poly.split_by(a, leading_term)[0]
    rest = poly.add(a, poly.multiply(exact, b), -1)
    if len(rest) > len(a):
        exact, rest = {}, a
    if divisor := poly.to_int(b):
        low, high = atoms.get_interval(rest)
        is_constant = low // divisor == high // divisor  # False for infinities, which give NaN.
        carry = rest.get((), 0) // divisor if divisor <= _MAX_DIVISOR else 0
        carry = int(low // divisor) if is_constant else carry
        exact, rest = poly.add_int(exact, carry), poly.add_int(rest, -carry * divisor)
    quotient, remainder = _divide_residual(atoms, rest, b)
    return poly.add(exact, quotient), remainder


def _is_in_range(atoms: AtomTable, a: Poly, b: Poly) -> bool:
    """Return whether 0 ≤ a < b can be proved."""
    return not a or (atoms.is_nonnegative(a) and atoms.is_less(a, b))


def _divide_residual(atoms: AtomTable, a: Poly, b: Poly) -> tuple[Poly, Poly]:
    if _is_in_range(atoms, a, b):
        return {}, a
    if len(b) == 1:
        (divisor,) = b.items()
        # (g·high + low) // (g·c) is high // c where 0 ≤ low < g.
        factors = {poly.get_common_factor(term, divisor) for term in a.items()} - {((), 1), divisor}
        for factor in sorted(factors, key=lambda f: (len(f[0]), f[1], f[0]), reverse=True):
            g = dict([factor])
            high, low = poly.split_by(a, factor)
            if atoms.get_interval(g)[0] >= 0 and _is_in_range(atoms, low, g):
                quotient, remainder = divide(atoms, high, poly.split_by(b, factor)[0])
                return quotient, poly.add(poly.multiply(g, remainder), low)
        # (x % (b·c)) // b is (x // b) % c.
        if inner := atoms.match_atom(a, "floormod"):
            c, residual = poly.split_by(inner[1], divisor)
            if not residual and atoms.get_interval(c)[0] >= 0:
                quotient, remainder = divide(atoms, inner[0], b)
                return divide(atoms, quotient, c)[1], remainder
    inner = atoms.match_atom(a, "floordiv")
    if inner and atoms.get_interval(inner[1])[0] >= 0:
        merged = poly.multiply(inner[1], b)
        if max(map(abs, merged.values())) <= _MAX_DIVISOR:
            return divide(atoms, inner[0], merged)[0], atoms.make_atom("floormod", a, b)
    return atoms.make_atom("floordiv", a, b), atoms.make_atom("floormod", a, b)


def recombine(atoms: AtomTable, p: Poly) -> Poly:
    """Apply b·(a // b) + a % b = a wherever that removes a division."""
    if len(p) < 2 or not atoms.remainder_ids:
        return p
    for atom_id in sorted(atoms.remainder_ids.intersection(chain(*p)), reverse=True):
        a, b = atoms.entries[atom_id].operands
        coefficient, rest = poly.split_by(p, ((atom_id,), 1))
        expanded = poly.add(a, poly.multiply(b, divide(atoms, a, b)[0]), -1)
        candidate = poly.add(rest, poly.multiply(coefficient, expanded))
        if atoms.count_divisions(candidate) < atoms.count_divisions(p):
            return recombine(atoms, candidate)
    return p
