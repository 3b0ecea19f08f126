"""Canonical index arithmetic: simplification, bounds and divisibility."""

from tilery.arith.analyzer import Analyzer, is_index
from tilery.arith.sizes import (
    define_size_function,
    get_shape_key,
    is_same_shape,
    is_same_size,
    product,
    simplify_size,
)

__all__ = [
    "Analyzer",
    "define_size_function",
    "get_shape_key",
    "is_index",
    "is_same_shape",
    "is_same_size",
    "product",
    "simplify_size",
]
