"""Operand validation and index helpers for operator definitions."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from tilery.arith import is_same_size, simplify_size
from tilery.base import BOOL, FLOAT32, INT64, DType, IRError
from tilery.ir import Expr, ExprLike, as_expr, checked, const, escape_braces, select
from tilery.tensor.compute import Index, Tensor, require

type Axes = int | Sequence[int] | None
type Ints = int | Sequence[int]
type Sizes = Sequence[ExprLike]


def check(condition: object, message: str) -> None:
    """Raise `IRError` at compile time unless `condition` holds. `require` can defer a check."""
    if not condition:
        raise IRError(message)


def check_choice(value: str, choices: Collection[str], name: str) -> None:
    check(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_rank(x: Tensor, rank: int, name: str) -> None:
    check(x.ndim == rank, f"{name} must have rank {rank}, not {x.ndim}.")


def check_float(x: Tensor) -> None:
    check(x.dtype.is_float, f"Expected floats, but got {x.dtype}.")


def check_integer(x: Tensor) -> None:
    check(x.dtype.is_integer, f"Expected integers, but got {x.dtype}.")


def check_equal(a: ExprLike, b: ExprLike, name: str) -> None:
    if not is_same_size(a, b):
        require(as_expr(a).equal(b), f"{name} must be equal, but are {{}} and {{}}.", a, b)


def check_shape(x: Tensor, shape: Sizes, name: str) -> None:
    check_rank(x, len(shape), name)
    for axis, (size, expected) in enumerate(zip(x.shape, shape)):
        if not is_same_size(size, expected):
            message = f"Axis {axis} of {name} has size {{}}, but must have {{}}."
            require(size.equal(expected), message, size, expected)


def get_common_dtype(*tensors: Tensor) -> DType:
    names = list(dict.fromkeys(x.dtype for x in tensors))
    check(len(names) == 1, f"The operands must have one dtype, but have {' and '.join(names)}.")
    return names[0]


def get_group_size(channels: Expr, groups: int) -> Expr:
    check(groups > 0, f"groups must be positive, not {groups}.")
    message = "channels ({}) must be divisible by groups ({})."
    require((channels % groups).equal(0), message, channels, groups)
    return simplify_size(channels // groups)


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index."""
    is_valid = isinstance(axis, int) and -rank <= axis < rank
    check(is_valid, f"Axis {axis} is out of range for rank {rank}.")
    return axis % rank


def normalize_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Return `axes` as distinct non-negative indices. None selects all axes."""
    if axes is None:
        return tuple(range(rank))
    result = tuple(normalize_axis(a, rank) for a in ([axes] if isinstance(axes, int) else axes))
    check(len(set(result)) == len(result), f"The axes {axes} contain a duplicate.")
    return result


def replace_axis[Item](items: Sequence[Item], axis: int, *new: Item) -> tuple[Item, ...]:
    """Return `items` with the item at `axis` replaced by any number of `new` items."""
    return (*items[:axis], *new, *items[axis + 1 :])


def replace_axes[Item](
    items: Sequence[Item], axes: Iterable[int], new: Iterable[Item]
) -> tuple[Item, ...]:
    """Return `items` with the item at each of `axes` replaced by one of `new`."""
    changes = dict(zip(axes, new, strict=True))
    return tuple(changes.get(axis, item) for axis, item in enumerate(items))


def invert_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def widen_dtype(dtype: DType) -> DType:
    """Return the dtype in which arithmetic on `dtype` is computed."""
    return FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


def widen(value: Expr) -> Expr:
    return value.astype(widen_dtype(value.dtype))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, const(True, BOOL))


def load_index(indices: Tensor, index: Sequence[ExprLike], size: Expr) -> Expr:
    """Load an index into an axis of `size`. Negative indices wrap; out-of-range ones raise."""
    raw = indices[index].astype(INT64)
    message = (
        f"The index {{}} from {escape_braces(indices.label)} is out of range for a size of {{}}."
    )
    if indices.dtype.kind == "uint":
        return checked(raw, (raw >= 0) & (raw < size), message, raw, size)
    inside = (raw >= -size) & (raw < size)
    return checked(select(raw < 0, raw + size, raw), inside, message, raw, size)


def make_zero_index(rank: int) -> Index:
    return (const(0),) * rank
