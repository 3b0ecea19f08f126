"""The atoms of index polynomials, with interval analysis and an inequality prover."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain

from tilery.arith import polynomial as poly
from tilery.arith.polynomial import Poly
from tilery.arith.samples import Sample
from tilery.ir import Expr

type Interval = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)
#: Limits of a proof. Substituting bounds into powers produces ever higher powers.
_MAX_PROOF_STEPS, _MAX_POWER = 200, 3
#: After this many steps, a proof looks for a counterexample at each of these sample offsets.
_STEPS_BEFORE_SAMPLING, _SAMPLE_OFFSETS = 6, (1000003, 0, 1, 2, 10)


@dataclass(slots=True)
class Atom:
    """A leaf (`op` is "leaf"), or "floordiv", "floormod", "min" or "max" of two polynomials."""

    op: str
    operands: tuple[Poly, ...] = ()
    leaf: Expr | None = None
    #: A leaf's inclusive bounds.
    lower: Poly | None = None
    upper: Poly | None = None
    #: For a division, 1 plus the divisions within its dividend. Otherwise 0.
    division_count: int = 0


class _RefutedError(Exception):
    """Ends the search for a proof of a goal that has a counterexample."""


class AtomTable:
    """Interns atoms, and bounds polynomials over them."""

    def __init__(self) -> None:
        self.entries: list[Atom] = []
        #: Polynomials known to be non-negative.
        self.facts: list[Poly] = []
        self.ids: dict[Hashable, int] = {}
        #: The ids of the "floormod" atoms.
        self.remainder_ids: set[int] = set()
        self._intervals: dict[int, Interval] = {}
        self._steps_left = self._sampling_step = 0
        self._goal: Poly = {}
        self._samples: list[Sample] = []

    def make_atom(self, op: str, a: Poly, b: Poly) -> Poly:
        """Return the polynomial that consists of the atom `op(a, b)`."""
        key = op, poly.to_key(a), poly.to_key(b)
        return {(self.ids[key] if key in self.ids else self.add_atom(key, Atom(op, (a, b))),): 1}

    def add_atom(self, key: Hashable, atom: Atom) -> int:
        atom_id = self.ids[key] = len(self.entries)
        self.entries.append(atom)
        if atom.op in ("floordiv", "floormod"):
            atom.division_count = 1 + self.count_divisions(atom.operands[0])
        if atom.op == "floormod":
            self.remainder_ids.add(atom_id)
        return atom_id

    def count_divisions(self, p: Poly) -> int:
        return sum(self.entries[atom_id].division_count for atom_id in set(chain(*p)))

    def match_atom(self, p: Poly, op: str) -> tuple[Poly, ...] | None:
        """Return the operands if `p` consists of one atom of `op`, or else None."""
        if len(p) != 1:
            return None
        ((monomial, coefficient),) = p.items()
        if coefficient == 1 and len(monomial) == 1 and self.entries[monomial[0]].op == op:
            return self.entries[monomial[0]].operands
        return None

    def set_bounds(self, atom_id: int, lower: Poly | None, upper: Poly | None) -> None:
        self.entries[atom_id].lower, self.entries[atom_id].upper = lower, upper
        self._samples.clear()
        if atom_id in self._intervals:  # Otherwise no cached interval depends on it.
            self._intervals.clear()

    def get_interval(self, p: Poly) -> Interval:
        low: float = 0
        high: float = 0
        for monomial, coefficient in p.items():
            lower: float = 1
            upper: float = 1
            for index, atom_id in enumerate(monomial):
                ends = self._intervals.get(atom_id) or self._get_atom_interval(atom_id)
                lower, upper = _multiply_intervals((lower, upper), ends) if index else ends
            if coefficient < 0:
                lower, upper = upper, lower
            low, high = low + coefficient * lower, high + coefficient * upper
        return low, high

    def _get_atom_interval(self, atom_id: int) -> Interval:
        if atom_id not in self._intervals:
            self._intervals[atom_id] = UNBOUNDED
            ends = self._compute_interval(self.entries[atom_id])
            self._intervals[atom_id] = min(ends), max(ends)  # Reversed if the range is empty.
        return self._intervals[atom_id]

    def _compute_interval(self, atom: Atom) -> Interval:
        if atom.op == "leaf":
            return (
                -math.inf if atom.lower is None else self.get_interval(atom.lower)[0],
                math.inf if atom.upper is None else self.get_interval(atom.upper)[1],
            )
        a, b = map(self.get_interval, atom.operands)
        if atom.op in ("min", "max"):
            extremum = min if atom.op == "min" else max
            return extremum(a[0], b[0]), extremum(a[1], b[1])
        if b[0] < 0:
            return UNBOUNDED
        if atom.op == "floormod":
            return 0, max(0, min(b[1] - 1, a[1] if a[0] >= 0 else math.inf))
        min_divisor, max_divisor = max(b[0], 1), max(b[1], 1)
        low = _divide_bounds(a[0], max_divisor if a[0] >= 0 else min_divisor)
        return low, _divide_bounds(a[1], min_divisor if a[1] >= 0 else max_divisor)

    def is_nonnegative(self, p: Poly) -> bool:
        """Return whether p ≥ 0 can be proved."""
        self._steps_left = _MAX_PROOF_STEPS
        residuals = (poly.add(p, fact, -1) for fact in self.facts)
        return self._prove_goal(p) or any(map(self._prove_goal, residuals))

    def _prove_goal(self, goal: Poly) -> bool:
        self._goal, self._sampling_step = goal, self._steps_left - _STEPS_BEFORE_SAMPLING
        try:
            return self._prove_by_elimination(goal)
        except _RefutedError:
            return False

    def _has_counterexample(self, goal: Poly) -> bool:
        self._samples = self._samples or [Sample(self.entries, x) for x in _SAMPLE_OFFSETS]
        return any((sample.evaluate(goal) or 0) < 0 for sample in self._samples)

    def is_less(self, a: Poly, b: Poly) -> bool:
        return self.is_nonnegative(poly.add_int(poly.add(b, a, -1), -1))

    def _prove_by_elimination(self, p: Poly) -> bool:
        """Substitute the newest atom's worst-case value until the interval of `p` is decisive."""
        low, high = self.get_interval(p)
        self._steps_left -= 1
        if low >= 0 or high < 0 or self._steps_left < 0:
            return low >= 0
        if self._steps_left < self._sampling_step:
            self._sampling_step = -1
            if self._has_counterexample(self._goal):
                raise _RefutedError
        newest = max(monomial[-1] for monomial in p if monomial)
        coefficient, rest = poly.split_by(p, ((newest,), 1))
        low, high = self.get_interval(coefficient)
        if low < 0 < high or any(monomial.count(newest) > _MAX_POWER for monomial in p):
            return False
        is_increasing = low >= 0
        atom = self.entries[newest]

        def prove_at(value: Poly) -> bool:
            return self._prove_by_elimination(poly.add(rest, poly.multiply(coefficient, value)))

        if atom.op == "leaf":
            worst = atom.lower if is_increasing else atom.upper
            return worst is not None and prove_at(worst)
        a, b = atom.operands
        if atom.op in ("min", "max"):
            return (all if (atom.op == "min") == is_increasing else any)(map(prove_at, (a, b)))
        if self.get_interval(b)[0] < 0:
            return False
        if atom.op == "floormod":
            if is_increasing:
                return prove_at({})
            return prove_at(poly.add_int(b, -1)) or (self.get_interval(a)[0] >= 0 and prove_at(a))
        # a − b + 1 ≤ b·(a // b) ≤ a; and an integer p ≥ 0 iff b·p + b − 1 ≥ 0.
        worst = poly.add_int(poly.add(a, b, -1), 1) if is_increasing else a
        scaled = poly.add(poly.multiply(rest, b), poly.multiply(coefficient, worst))
        if len(b) == 1 and not (parts := poly.split_by(coefficient, next(iter(b.items()))))[1]:
            if self._prove_by_elimination(poly.add(rest, poly.multiply(parts[0], worst))):
                return True
        if self._prove_by_elimination(poly.add_int(poly.add(scaled, b), -1)):
            return True
        extreme = self._get_atom_interval(newest)[0 if is_increasing else 1]
        return math.isfinite(extreme) and prove_at(poly.from_int(int(extreme)))


def _multiply_intervals(a: Interval, b: Interval) -> Interval:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return min(ends), max(ends)


def _divide_bounds(a: float, b: float) -> float:
    if a in UNBOUNDED:
        return a
    return -(a < 0) if b == math.inf else a // b
