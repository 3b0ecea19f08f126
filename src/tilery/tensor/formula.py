"""The semantics of a tile call, as an expression for each element of its destination."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilery.base import BOOL, FLOAT64, IRError
from tilery.ir import (
    Expr,
    Var,
    apply,
    as_expr,
    const,
    escape_braces,
    get_constant_int,
    structural_equal,
)
from tilery.tensor.buffer import Load, Packed, Region
from tilery.tensor.compute import format_size, make_index_vars
from tilery.tensor.primitives import (
    Primitive,
    equals_constant,
    find_primitive,
    get_compute_dtype,
    get_gemm_options,
)
from tilery.tensor.stmt import TileCall


@dataclass(frozen=True)
class Formula:
    """The semantics of a tile call: `element = value` for all `axes` within `extents`.

    If there is an `accumulator`, `value` uses that variable for `reduce_body` reduced over
    `reduce_axes`. Unit axes are omitted. `must_match` lists the pairs of extents whose equality
    needs a run-time check.
    """

    axes: tuple[Var, ...]
    extents: tuple[Expr, ...]
    element: Load
    value: Expr
    must_match: tuple[tuple[Expr, Expr], ...]
    accumulator: Var | None = None
    reduce_op: str = "add"
    reduce_body: Expr | None = None
    reduce_axes: tuple[Var, ...] = ()
    reduce_extents: tuple[Expr, ...] = ()


def get_mismatch_message(call: TileCall) -> str:
    """Return the error message for a failed check of a pair in `Formula.must_match`."""
    name = escape_braces(require_region(call.operands[0]).buffer.name)
    return f"Tx.{call.op} into {name!r}: the extents {{}} and {{}} do not agree."


def get_nonunit_axes(region: Region) -> list[int]:
    return [axis for axis, r in enumerate(region.ranges) if get_constant_int(r.extent) != 1]


def _load_element(region: Region, offsets: Mapping[int, Expr]) -> Load:
    starts = enumerate(r.start for r in region.ranges)
    return Load(region.buffer, tuple([x + offsets[a] if a in offsets else x for a, x in starts]))


def _describe(region: Region) -> str:
    return f"{region.buffer.name} ({' × '.join(str(format_size(x)) for x in region.shape)})"


def _may_match(a: Expr, b: Expr) -> bool:
    x, y = get_constant_int(a), get_constant_int(b)
    return x is None or y is None or x == y


def map_broadcast_axes(source: Region, target: Region) -> dict[int, int]:
    """Map each non-unit axis of `source` to the corresponding axis of `target`.

    NumPy's broadcasting rule applies. If it fails, unit axes, which single indices leave, are
    skipped.
    """
    source_axes, target_axes = get_nonunit_axes(source), get_nonunit_axes(target)
    rank, target_rank = len(source.ranges), len(target.ranges)
    source_squeezed = source.get_axes(max(min(rank, target_rank), len(source_axes)))
    target_squeezed = target.get_axes(max(min(rank, target_rank), len(target_axes)))
    candidates = [(source_squeezed, range(target_rank)), (source_squeezed, target_squeezed)]
    for lhs, rhs in (*candidates, (source_axes, target_axes)):
        pairs = dict(zip(reversed(lhs), reversed(rhs)))
        if all(
            pairs.get(axis) in target_axes
            and _may_match(source.shape[axis], target.shape[pairs[axis]])
            for axis in source_axes
        ) and (lhs is not source_axes or len(source_axes) == len(target_axes)):
            return {axis: pairs[axis] for axis in source_axes}
    raise IRError(f"{_describe(source)} does not broadcast to {_describe(target)}.")


def build_formula(call: TileCall) -> Formula:
    """Return the semantics of `call`. Raise `IRError` if its operands are incompatible."""
    primitive = find_primitive(call.op)
    _check_types(call)
    result: Formula = getattr(_FormulaBuilder(call, primitive), f"build_{primitive.kind}")()
    return result


class _FormulaBuilder:
    """Builds the formula of one call. It has a `build_` method for each kind of primitive."""

    def __init__(self, call: TileCall, primitive: Primitive) -> None:
        self.call, self.primitive = call, primitive
        self.dst = require_region(call.operands[0])
        dst_axes = get_nonunit_axes(self.dst)
        self.axes = make_index_vars(len(dst_axes))
        #: The variable of each non-unit axis of the destination.
        self.axis_vars = dict(zip(dst_axes, self.axes))
        self.extents = tuple(self.dst.shape[axis] for axis in dst_axes)
        self.element = _load_element(self.dst, self.axis_vars)
        self.must_match: list[tuple[Expr, Expr]] = []
        self.named_operands = list(zip(primitive.operands, call.operands))
        types = [operand.dtype for name, operand in self.named_operands if name != "pred"]
        self.dtype = get_compute_dtype(types, primitive.to_float)

    def match_extents(self, a: Expr, b: Expr, *regions: Region) -> None:
        if not _may_match(a, b):
            raise IRError(f"The extents of {' and '.join(map(_describe, regions))} do not agree.")
        if a is not b and not structural_equal(a, b):
            self.must_match.append((a, b))

    def read_operand(self, operand: Region | Expr) -> Expr:
        if not isinstance(operand, Region):
            return operand
        axis_map = map_broadcast_axes(operand, self.dst)
        for axis, dst_axis in axis_map.items():
            self.match_extents(operand.shape[axis], self.dst.shape[dst_axis])
        return _load_element(operand, {a: self.axis_vars[b] for a, b in axis_map.items()})

    def make_formula(self, value: Expr, *reduction: Any) -> Formula:
        stored, pairs = value.astype(self.dst.dtype), tuple(self.must_match)
        return Formula(self.axes, self.extents, self.element, stored, pairs, *reduction)

    def build_move(self) -> Formula:
        value = self.primitive.rule(*map(self.read_operand, self.call.operands[1:]))
        return self.make_formula(as_expr(value, self.dst.dtype))

    def build_elementwise(self) -> Formula:
        values = [
            self.read_operand(operand).astype(BOOL if name == "pred" else self.dtype)
            for name, operand in self.named_operands[1:]
        ]
        return self.make_formula(self.primitive.rule(*values))

    def build_reduce(self) -> Formula:
        src, dst, reduce_op = require_region(self.call.operands[1]), self.dst, self.primitive.rule
        options = {**self.primitive.config, **self.call.config}
        reduced = normalize_axes(options["axes"], len(src.ranges))
        spatial = [axis for axis in get_nonunit_axes(src) if axis not in reduced]
        reduction = [axis for axis in get_nonunit_axes(src) if axis in reduced]
        if len(spatial) != len(self.axes):
            raise IRError(f"{_describe(src)} over axes {reduced} does not match {_describe(dst)}.")
        for axis, extent in zip(spatial, self.extents):
            self.match_extents(src.shape[axis], extent, src, dst)
        reduce_axes, acc = make_index_vars(len(reduction), "k"), Var("total", self.dtype)
        element = _load_element(src, dict(zip(spatial + reduction, self.axes + reduce_axes)))
        old = self.element.astype(self.dtype)
        value = apply(reduce_op, old, acc) if options["accum"] else acc
        body, extents = element.astype(self.dtype), tuple(src.shape[a] for a in reduction)
        return self.make_formula(value, acc, reduce_op, body, reduce_axes, extents)

    def build_gemm(self) -> Formula:
        dst, options = self.dst, get_gemm_options(self.call)
        a, b, *addend = map(require_region, self.call.operands[1:])
        d_m, d_n = dst.get_axes(2)
        a_m, a_k = a.get_axes(2)[:: -1 if options["transpose_A"] else 1]
        b_k, b_n = b.get_axes(2)[:: -1 if options["transpose_B"] else 1]
        self.match_extents(a.shape[a_m], dst.shape[d_m], a, dst)
        self.match_extents(b.shape[b_n], dst.shape[d_n], b, dst)
        self.match_extents(a.shape[a_k], b.shape[b_k], a, b)
        k, acc = Var("k"), Var("total", self.dtype)
        lhs = _load_element(a, {a_m: self.axis_vars.get(d_m, const(0)), a_k: k})
        rhs = _load_element(b, {b_k: k, b_n: self.axis_vars.get(d_n, const(0))})
        value = _apply_scale(acc, options["alpha"])
        if not equals_constant(options["beta"], 0):
            old = self.read_operand(addend[0] if addend else dst)
            value += _apply_scale(old.astype(self.dtype), options["beta"])
        reduce_body = lhs.astype(self.dtype) * rhs.astype(self.dtype)
        return self.make_formula(value, acc, "add", reduce_body, (k,), (a.shape[a_k],))


def _apply_scale(value: Expr, scale: Expr | float) -> Expr:
    """Return `value * scale`. Integers are not converted to float32, which would round them."""
    if equals_constant(scale, 1):
        return value
    if value.dtype.is_float:
        return value * scale
    if isinstance(scale, Expr):
        return value * (scale.astype(FLOAT64) if scale.dtype.is_float else scale)
    return value * (int(scale) if float(scale).is_integer() else const(scale, FLOAT64))


def _check_types(call: TileCall) -> None:
    dst = call.operands[0]
    if call.op in ("copy", "copy_async") and call.operands[1].dtype is not dst.dtype:
        raise IRError(f"src is {call.operands[1].dtype} and dst {dst.dtype}: use Tx.cast.")
    packable = {"permute_layout": (0,), "gemm": (1, 2)}.get(call.op, ())
    for index, operand in enumerate(call.operands):
        if isinstance(operand, Region) and isinstance(operand.buffer.layout, Packed):
            if index not in packable:
                name = operand.buffer.name
                raise IRError(f"{name} is packed: permute_layout writes it and gemm reads it.")


def require_region(operand: Region | Expr) -> Region:
    if not isinstance(operand, Region):
        raise IRError(f"Expected a region as the operand, but got a {operand.dtype} scalar.")
    return operand


def normalize_axes(axes: Any, rank: int) -> tuple[int, ...]:
    listed = axes if isinstance(axes, tuple | list) else [axes]
    listed = [get_constant_int(as_expr(axis)) for axis in listed]
    distinct = {axis % rank for axis in listed if axis is not None and -rank <= axis < rank}
    if len(distinct) != len(listed):
        raise IRError(f"axes must be different axes of src, which has {rank}, but are {listed}.")
    return tuple(sorted(distinct))
