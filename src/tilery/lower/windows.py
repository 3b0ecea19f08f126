"""Finding the sliding windows of a contraction, which identify a convolution."""

from __future__ import annotations

from tilery.arith import Analyzer, is_index
from tilery.ir import Expr, Prim, Var, const, get_constant_int, substitute
from tilery.lower.kernels import Contraction
from tilery.lower.nest.analysis import collect_loads, collect_symbols
from tilery.tensor import Load


def find_sliding_axes(contraction: Contraction, tap_count: int) -> list[tuple[Var, Var, int]]:
    """Return each (m, k, dilation) for which the lhs uses m and k only as `m + dilation * k`.

    m is one of the M axes, and k a reduction axis whose extent is `tap_count`.
    """
    lhs, used = contraction.lhs, collect_symbols(contraction.lhs)
    return [
        (m, k, dilation)
        for m in contraction.m_axes.variables
        for k, extent in contraction.k_axes.get_pairs()
        if get_constant_int(extent) == tap_count and {m, k} <= used
        if (dilation := _guess_dilation(lhs, k)) > 0
        if _are_equivalent(lhs, substitute(lhs, {m: m + dilation * k, k: const(0)}))
    ]


def find_window_steps(value: Expr, position: Var, tap: Var) -> tuple[int, int] | None:
    """Return the stride and the dilation, if `value` uses the two variables only in their sum."""
    stride, dilation = _guess_dilation(value, position), _guess_dilation(value, tap)
    if min(stride, dilation) < 1 or not {position, tap} <= collect_symbols(value):
        return None
    shifts = {position: position + dilation}, {tap: tap + stride}
    return (stride, dilation) if _are_equivalent(*(substitute(value, x) for x in shifts)) else None


def _guess_dilation(value: Expr, tap: Var) -> int:
    """Return the coefficient of `tap` in the first index that is linear in it, or 1."""
    indices = (index for load in collect_loads(value) for index in load.indices if is_index(index))
    forms = (Analyzer().match_linear(index, tap) for index in indices)
    return next((slope for form in forms if form and (slope := get_constant_int(form[0]))), 1)


def _are_equivalent(a: Expr, b: Expr) -> bool:
    """Return whether `a` and `b` are provably equal for all values of their variables."""
    if a is b:
        return True
    if a.dtype.is_integer and is_index(a) and is_index(b):
        return Analyzer().can_prove_equal(a, b)
    if isinstance(a, Load) and isinstance(b, Load):
        return a.buffer is b.buffer and all(map(_are_equivalent, a.indices, b.indices))
    if isinstance(a, Prim) and isinstance(b, Prim) and a.op == b.op:
        return all(map(_are_equivalent, a.args, b.args))
    return False
