"""Concrete values of atoms, which refute a false inequality before a long search fails."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilery.arith.polynomial import Poly
from tilery.ir.expr import INTEGER_OPS

if TYPE_CHECKING:
    from tilery.arith.atoms import Atom


class Sample:
    """One point within all bounds. Each leaf is `offset` above its lower bound, if in range."""

    def __init__(self, atoms: Sequence[Atom], offset: int) -> None:
        self._atoms, self._offset = atoms, offset
        #: None for an atom that has no value: its range is empty, or it divides by zero.
        self.values: dict[int, int | None] = {}

    def evaluate(self, p: Poly) -> int | None:
        result = 0
        for monomial, term in p.items():
            for atom_id in monomial:
                if atom_id not in self.values:
                    self.values[atom_id] = None  # Bounds may be cyclic.
                    self.values[atom_id] = self._evaluate_atom(self._atoms[atom_id])
                if (value := self.values[atom_id]) is None:
                    return None
                term *= value
            result += term
        return result

    def _evaluate_atom(self, atom: Atom) -> int | None:
        if atom.op != "leaf":
            a, b = map(self.evaluate, atom.operands)
            if a is None or b is None or (b == 0 and atom.op.startswith("floor")):
                return None
            return INTEGER_OPS[atom.op](a, b)
        if (low := self.evaluate(atom.lower or {})) is None:
            return None
        if atom.upper is None:
            return low + self._offset
        if (high := self.evaluate(atom.upper)) is None or (atom.lower is not None and high < low):
            return None
        return min(low + self._offset, high)
