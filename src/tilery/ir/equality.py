"""Structural equality and hashing, which ignore the names of variables."""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from tilery.ir.expr import Const, Prim
from tilery.ir.node import Node
from tilery.ir.path import AccessPath
from tilery.ir.recursion import raise_recursion_limit


def structural_equal(a: object, b: object, map_free_vars: bool = False) -> bool:
    """Return whether `a` and `b` are the same program, ignoring variable names.

    Floats and arrays must match bit for bit. With `map_free_vars`, free variables match too.
    """
    return find_first_difference(a, b, map_free_vars) is None


def find_first_difference(a: object, b: object, map_free_vars: bool = False) -> AccessPath | None:
    """Return the access path of the first difference between `a` and `b`, or None."""
    steps = _Comparison().compare_values(a, b, map_free_vars)
    return None if steps is None else AccessPath(tuple(reversed(steps)))


def compute_fingerprint(root: object) -> str:
    """Return a structural hash that ignores variable names and is stable across processes."""
    numbering = ValueNumbering()
    with raise_recursion_limit():
        text = "\0".join([numbering.get_label(root), *numbering.by_key])
    return xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))


class ValueNumbering:
    """Assigns one label to all structurally equal nodes, and a unique one to each variable.

    A node's key contains its children's labels, so a shared node is serialized only once.
    """

    def __init__(self) -> None:
        self.by_key: dict[str, str] = {}
        self._by_node: dict[Node, str] = {}

    def get_label(self, item: Any) -> str:
        if isinstance(item, Node):
            if (label := self._by_node.get(item)) is None:
                if (label := self.by_key.get(key := self._serialize_node(item))) is None:
                    label = self.by_key[key] = f"#{len(self.by_key)}"
                self._by_node[item] = label
            return label
        if isinstance(item, (tuple, list)):
            return f"({' '.join([self.get_label(x) for x in item])})"
        if isinstance(item, dict):
            return self.get_label(sorted(item.items()))
        if isinstance(item, np.ndarray):
            return f"{item.dtype}{item.shape}{xxhash.xxh3_128_hexdigest(_as_bytes(item).data)}"
        return repr(item)

    def _serialize_node(self, item: Node) -> str:
        if type(item) is Prim:
            return f"{item.op} {item.dtype} {' '.join([self.get_label(x) for x in item.args])}"
        if type(item) is Const:
            return f"Const {item.value!r} {item.dtype!r}"
        fields = " ".join(
            [self.get_label(getattr(item, name)) for name in _get_compared_fields(item)]
        )
        tag = item.fingerprint_tag or type(item).__name__
        return f"{tag}{len(self.by_key) if item.is_symbol else ''} {fields}"


def _get_compared_fields(item: Node) -> tuple[str, ...]:
    """Return all field names except a variable's hints, such as its name."""
    return item.field_names[1 : item.compared_field_end] if item.is_symbol else item.field_names


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class _Comparison:
    def __init__(self) -> None:
        self.lhs_to_rhs: dict[Node, Node] = {}
        self.rhs_to_lhs: dict[Node, Node] = {}
        #: Memoizes equal operations, so that a shared subexpression is compared once.
        self.equal_pairs: set[tuple[Node, Node]] = set()

    def compare_values(self, a: Any, b: Any, defining: bool) -> list[str | int] | None:
        """Return the steps to the first difference, innermost first, or None."""
        pairs: list[tuple[str | int, Any, Any]]
        if isinstance(a, Node):
            return self._compare_nodes(a, b, defining) if type(a) is type(b) else []
        if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
            pairs = [(index, *pair) for index, pair in enumerate(zip(a, b))]
            unmatched: list[str | int] = [len(pairs)] * (len(a) != len(b))
        elif isinstance(a, dict) and isinstance(b, dict):
            pairs = [(key, a[key], b[key]) for key in a if key in b]
            unmatched = sorted(a.keys() ^ b.keys())[:1]
        elif isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            is_same_type = a.dtype == b.dtype and a.shape == b.shape
            is_equal = is_same_type and (a is b or np.array_equal(_as_bytes(a), _as_bytes(b)))
            return None if is_equal else []
        else:
            return None if a is b or repr(a) == repr(b) else []
        for step, lhs, rhs in pairs:
            if (steps := self.compare_values(lhs, rhs, defining)) is not None:
                return [*steps, step]
        return unmatched or None

    def _compare_nodes(self, a: Node, b: Node, defining: bool) -> list[str | int] | None:
        if a.is_symbol:
            if a in self.lhs_to_rhs or b in self.rhs_to_lhs:
                return None if self.lhs_to_rhs.get(a) is b else []
            if not defining:
                return None if a is b else []
            self.lhs_to_rhs[a], self.rhs_to_lhs[b] = b, a
        elif (a, b) in self.equal_pairs:
            return None
        outer_count = len(self.lhs_to_rhs)
        for name in _get_compared_fields(a):
            defines = defining or name in a.defining_fields
            steps = self.compare_values(getattr(a, name), getattr(b, name), defines)
            if steps is not None:
                return [*steps, name]
        while a.is_scope and len(self.lhs_to_rhs) > outer_count:
            del self.rhs_to_lhs[self.lhs_to_rhs.popitem()[1]]
            self.equal_pairs.clear()
        if type(a) is Prim:
            self.equal_pairs.add((a, b))
        return None
