"""Type annotations of graph values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilery.arith import is_same_size, simplify_size
from tilery.base import DType, IRError
from tilery.graph import Function, ScalarType, ShapeType, TensorType, TupleType, Type
from tilery.ir import Expr, Var, find, get_constant_int, rewrite
from tilery.script.parser.evaluator import Evaluator
from tilery.script.parser.values import Effect


@dataclass(frozen=True, slots=True)
class PartialType(Type):
    """A tensor or shape type with an unspecified shape or dtype, possibly inside a tuple type."""

    kind: type
    ndim: int = -1
    dtype: DType | None = None
    shape: tuple[Expr, ...] | None = None


def as_type(parser: Evaluator, annotation: Any) -> Type:
    if callable(annotation) and getattr(annotation, "__name__", "") in ("Tensor", "Shape", "Tuple"):
        annotation = annotation()
    if isinstance(annotation, Effect):
        annotation = annotation.run(parser)
    if isinstance(annotation, Type):
        return annotation
    dtype = getattr(annotation, "dtype", None)
    if not isinstance(dtype, DType) or not callable(annotation):
        raise IRError('Expected a type, such as R.Tensor((n, 8), "float32").')
    if dtype.lanes > 1:
        raise IRError(f"A graph function cannot hold a vector, such as {dtype}.")
    return ScalarType(dtype)


def get_sizes(value_type: Type) -> tuple[Expr, ...]:
    if isinstance(value_type, TensorType):
        return value_type.shape
    return value_type.sizes if isinstance(value_type, ShapeType) else ()


def complete_type(partial: Type, inferred: Type | None = None) -> Type:
    """Fill the unspecified fields of `partial` from `inferred`, or with new size variables."""
    if isinstance(partial, TupleType):
        is_paired = isinstance(inferred, TupleType) and len(inferred.fields) == len(partial.fields)
        others = inferred.fields if is_paired else [None] * len(partial.fields)  # type: ignore[union-attr]
        return TupleType(tuple(map(complete_type, partial.fields, others)))
    if not isinstance(partial, PartialType):
        return partial
    shape, dtype = partial.shape, partial.dtype or getattr(inferred, "dtype", None)
    if shape is None and inferred is not None and partial.ndim in (-1, len(get_sizes(inferred))):
        shape = get_sizes(inferred)
    if shape is None and partial.ndim >= 0:
        shape = tuple(Var("size") for _ in range(partial.ndim))
    if shape is None or (partial.kind is TensorType and dtype is None):
        raise IRError("A type of unknown rank or dtype is not supported: specify both.")
    return TensorType(shape, dtype) if partial.kind is TensorType and dtype else ShapeType(shape)


def compare_types(a: Type, b: Type) -> bool | None:
    """Return whether two types are equal, or None if that depends on their size variables."""
    results: list[bool | None]
    if type(a) is not type(b) or getattr(a, "dtype", None) is not getattr(b, "dtype", None):
        return False
    if isinstance(a, TupleType) and isinstance(b, TupleType):
        results = [len(a.fields) == len(b.fields), *map(compare_types, a.fields, b.fields)]
    else:
        lhs, rhs = get_sizes(a), get_sizes(b)
        results = [len(lhs) == len(rhs), *map(_compare_sizes, lhs, rhs)]
    return False if False in results else None if None in results else True


def _compare_sizes(a: Expr, b: Expr) -> bool | None:
    if is_same_size(a, b):
        return True
    return None if get_constant_int(simplify_size(a - b)) is None else False


def infer_result_type(callee: Function, result: Type, args: list[Type]) -> Type:
    """Return `result`, a type within `callee`, in terms of the caller's size variables."""
    if len(args) != len(callee.params):
        raise IRError(f"This function takes {len(callee.params)} arguments, not {len(args)}.")
    sizes: dict[Expr, Expr] = {}

    def bind_sizes(expected: Type, actual: Type) -> None:
        if isinstance(expected, TupleType) and isinstance(actual, TupleType):
            for pair in zip(expected.fields, actual.fields):
                bind_sizes(*pair)
        for size, value in zip(get_sizes(expected), get_sizes(actual)):
            if isinstance(size, Var):
                sizes.setdefault(size, value)

    for param, actual in zip(callee.params, args):
        if compare_types(param.type, actual) is False:
            raise IRError(f"{param.name!r} is a {param.type.script()}, not a {actual.script()}.")
        bind_sizes(param.type, actual)
    fresh = {var: Var(var.name) for var in find(result, Var)}

    def simplify_shape(item: Any) -> Type | None:
        if isinstance(item, TensorType):
            return item.replace(shape=tuple(map(simplify_size, item.shape)))
        return None

    return rewrite(result, simplify_shape, {**fresh, **sizes})
