"""Ranges in scripts, and the loops, regions and vectors built from them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tilery.base import INT64, DType, IRError
from tilery.ir import Expr, ExprLike, as_expr, ceildiv, const, get_constant_int, ramp
from tilery.tensor import Buffer, Load, Range, Region


def parse_slice(start: ExprLike, stop: ExprLike) -> Range:
    """Return the range of the slice `start:stop`. A literal takes the dtype of the other bound."""
    if type(start) is int and type(stop) is int:
        return Range(const(start), const(stop - start))
    dtype_hint = next((end.dtype for end in (stop, start) if isinstance(end, Expr)), INT64)
    first, last = as_expr(start, dtype_hint), as_expr(stop, dtype_hint)
    if get_constant_int(first) != 0:
        first, last = _widen_bound(first), _widen_bound(last)
    return Buffer("", (last,), INT64)[first:].ranges[0]


def _widen_bound(bound: Expr) -> Expr:
    """Return `bound` in a dtype in which the difference of two bounds does not wrap."""
    may_wrap = bound.dtype.kind == "uint" or (bound.dtype.kind == "int" and bound.dtype.bits < 32)
    return bound.astype(INT64) if may_wrap else bound


def make_range(start: ExprLike, stop: ExprLike = 0, *, extent: ExprLike | None = None) -> Range:
    """Return a range with an end or an `extent`, for use as a slice or as loop bounds."""
    return parse_slice(start, stop) if extent is None else Range(as_expr(start), as_expr(extent))


def as_region(value: Any) -> Region:
    if isinstance(value, Buffer):
        return value.as_region()
    if isinstance(value, Load):
        return value.as_region()
    if not isinstance(value, Region):
        raise IRError(f"Expected a region of a buffer, but got a {type(value).__name__}.")
    return value


def get_loop_dtype(span: Range) -> DType:
    return span.extent.dtype if span.extent.dtype is span.start.dtype else INT64


@dataclass(frozen=True, slots=True)
class LoopSpec:
    """The iterable of a run-time `for` statement: one loop, or a grid of them."""

    ranges: tuple[Range, ...]
    kind: str = "serial"
    thread: str | None = None
    annotations: dict[str, Any] = field(default_factory=dict)
    step: Expr | None = None
    is_grid: bool = False
    dtype: DType | None = None

    def __iter__(self) -> Iterator[Any]:
        raise IRError("Only a `for` statement in a script can iterate over a run-time loop.")

    @staticmethod
    def from_range(start: Any, stop: Any = None, step: Any = None, **options: Any) -> LoopSpec:
        """Create a loop from the arguments of `range`."""
        if isinstance(start, Range):
            span = start
        else:
            span = parse_slice(0, start) if stop is None else parse_slice(start, stop)
        if not span.extent.dtype.is_integer:
            raise IRError(f"The bounds of a loop must be integers, not {span.extent.dtype}.")
        step = _widen_bound(as_expr(1 if step is None else step))
        if not step.dtype.is_integer or get_constant_int(step) == 0:
            raise IRError("The step of a loop must be an integer other than 0.")
        if get_constant_int(step) == 1:
            return LoopSpec((span,), **options)
        first, length = _widen_bound(span.start), _widen_bound(span.extent)
        count = ceildiv(length, step) if get_constant_int(step, 0) > 0 else -(-length // step)
        return LoopSpec((Range(first, count),), step=step, **options)


def as_vector(value: Any) -> Any:
    """Convert a region with one slice of constant length to a vector load."""
    if type(value) is not Region:
        return value
    lanes = [get_constant_int(size) for size in value.shape]
    if not all(lanes) or sum(count != 1 for count in lanes) > 1:
        raise IRError("Only a region with one slice, of a known length, can be a vector.")
    indices = (ramp(r.start, 1, count or 1) for r, count in zip(value.ranges, lanes))
    return Load(value.buffer, tuple(indices))


def index_buffer(base: Buffer, key: Any) -> Load | Region:
    """Return `base[key]`, where `key` may also contain ranges, or slices with a step."""
    keys = key if isinstance(key, tuple) else (key,)
    if any(type(item) is Range for item in keys):
        rest = as_region(base[tuple(0 if type(item) is Range else item for item in keys)])
        pairs = zip(keys, rest.ranges)
        return Region(base, tuple(item if type(item) is Range else r for item, r in pairs))
    if any(type(item) is slice and item.step is not None for item in keys):
        keys = tuple(map(_to_vector_index, keys))
    result: Load | Region = base[keys]
    if type(result) is Load:
        for index in result.indices:
            if index.dtype.kind not in ("int", "uint"):
                raise IRError(f"An index must be an integer, not a {index.dtype}.")
    return result


def _to_vector_index(key: Any) -> Any:
    """Convert a slice with a step to a ramp."""
    if not isinstance(key, slice):
        return key
    span, step = parse_slice(0 if key.start is None else key.start, key.stop), key.step
    count = get_constant_int(ceildiv(span.extent, step)) if step is not None else None
    if count is None or count < 1:
        raise IRError("A slice with a step needs a constant length, and must be the only slice.")
    return ramp(span.start, step, count)
