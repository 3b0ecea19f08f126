"""NumPy broadcasting of shapes with dynamic dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from tilery.arith import Analyzer, is_same_size, simplify_size
from tilery.ir import (
    Expr,
    ExprLike,
    Prim,
    Var,
    const,
    find,
    get_constant_int,
    inline_size_call,
    is_size_call,
    maximum,
    minimum,
    select,
)
from tilery.ops.common import check
from tilery.tensor.compute import Index, Tensor, require

_MISMATCH = "The sizes {} and {} do not broadcast."
#: The maximum number of operands of earlier broadcasts that one proof examines.
_MAX_BROADCAST_SOURCES = 16


def _split_broadcast(size: Expr) -> tuple[Expr, ...]:
    """Return the two sizes whose broadcast is `size`, or () for any other size."""
    match _inline_call(size):
        case Prim("max", args):
            for choice, zero in (args, args[::-1]):
                match _inline_call(choice):
                    case Prim("select", (Prim("eq", (tested, one)), other, first)):
                        constants = get_constant_int(zero), get_constant_int(one)
                        if constants == (0, 1) and is_same_size(tested, first):
                            return first, other
    return ()


def _inline_call(size: Expr) -> Expr:
    return inline_size_call(size) if is_size_call(size) else size


def _covers_size(size: Expr, other: Expr) -> bool:
    """Return whether every broadcast operand of `other` is also one of `size`."""
    if not set(find(size, Var)).issuperset(find(other, Var)):
        return False
    sources = [size]
    for source in sources:  # Breadth first: the list grows during the loop.
        if len(sources) < _MAX_BROADCAST_SOURCES:
            sources += _split_broadcast(source)
    pending = [other]
    for candidate in pending:
        if not any(is_same_size(source, candidate) for source in sources):
            operands = _split_broadcast(candidate) if len(pending) < _MAX_BROADCAST_SOURCES else ()
            if not operands:
                return False
            pending += operands
    return True


def _get_clamp_limit(clamped: Expr, size: Expr) -> int | None:
    """Return c if `clamped` is min(`size`, c), c > 0. For c > 1 they broadcast only if equal."""
    if isinstance(clamped, Prim) and clamped.op == "min":
        for inner, bound in (clamped.args, clamped.args[::-1]):
            if get_constant_int(bound, 0) > 0 and is_same_size(inner, size):
                return get_constant_int(bound)
    return None


def _is_never_one(size: Expr) -> bool:
    sizes = Analyzer(sizes=True)
    remainders = (get_constant_int(sizes.simplify(size % prime)) for prime in (2, 3, 5))
    return sizes.bounds(size)[0] > 1 or any(r not in (None, 1) for r in remainders)


def broadcast_size(a: Expr, b: Expr) -> Expr:
    if get_constant_int(b) == 1 or is_same_size(a, b):
        return a
    if get_constant_int(a) == 1:
        return b
    for size, other in ((b, a), (a, b)) if get_constant_int(b) is not None else ((a, b), (b, a)):
        if _is_never_one(size) or get_constant_int(size) is not None:
            require(other.equal(size) | other.equal(1), _MISMATCH, a, b)
            return size
        if (limit := _get_clamp_limit(other, size)) is not None:
            if limit > 1:
                require(size <= limit, "The size {} is more than the {} that fit.", size, limit)
            return size
    for size, other in ((a, b), (b, a)):
        if is_same_size(
            maximum(size, 0), other
        ):  # A crop clamps at 0; a convolution checks instead.
            return size
    require(a.equal(b) | a.equal(1) | b.equal(1), _MISMATCH, a, b)
    for size, other in ((a, b), (b, a)):
        if _covers_size(size, other):
            return size
    return simplify_size(maximum(select(a.equal(1), b, a), 0))


def broadcast_shape(*shapes: Sequence[Expr]) -> Index:
    rank = max(map(len, shapes))
    padded = [(const(1),) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(reduce(broadcast_size, sizes) for sizes in zip(*padded))


def get_broadcast_stride(size: Expr, target: Expr) -> Expr:
    """Return 0 if an axis of `size` is repeated to fill `target`, and else 1."""
    if get_constant_int(size) is not None:
        return const(get_constant_int(size) != 1)
    if (limit := _get_clamp_limit(size, target)) is not None:
        return const(int(limit != 1))
    if is_same_size(size, target) or _covers_size(size, target):
        return const(1)
    return const(1) if _is_never_one(size) else minimum(size - 1, 1)


def broadcast_index(shape: Sequence[Expr], target: Sequence[Expr]) -> Callable[[Index], Index]:
    """Return a map from indices of `target`, to which `shape` broadcasts, to those of `shape`."""
    added = len(target) - len(shape)
    steps = list(map(get_broadcast_stride, shape, target[added:]))
    return lambda index: tuple(
        step if get_constant_int(step) == 0 else i * step for i, step in zip(index[added:], steps)
    )


def broadcast_tensor(x: Tensor, shape: Sequence[ExprLike]) -> Tensor:
    """Broadcast `x` to exactly `shape`."""
    target = tuple(map(simplify_size, shape))
    check(x.ndim <= len(target), f"Cannot broadcast rank {x.ndim} to rank {len(target)}.")
    for size, expected in zip(reversed(x.shape), reversed(target)):
        if get_constant_int(size) != 1 and not is_same_size(size, expected):
            require(size.equal(expected) | size.equal(1), _MISMATCH, size, expected)
    inner = broadcast_index(x.shape, target)
    return Tensor(target, lambda i: x[inner(i)], x.dtype, x.label)


def map_elements(combine: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """Apply `combine` to the elements of `operands`, which are broadcast together."""
    shape = broadcast_shape(*(x.shape for x in operands))
    readers = [(x, broadcast_index(x.shape, shape)) for x in operands]
    label = next((x.label for x in operands if x.label.startswith("input")), operands[0].label)
    return Tensor(shape, lambda i: combine(*(x[inner(i)] for x, inner in readers)), label=label)
