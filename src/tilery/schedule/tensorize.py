"""Replacing loops with a call of a tile primitive.

Candidate calls are built from the operands of the loops' expression, and one is accepted if its
defining formula equals that expression.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tilery.arith import Analyzer, is_index
from tilery.base import IRError, format_suggestion
from tilery.ir import (
    Expr,
    Prim,
    Var,
    const,
    find,
    get_constant_int,
    minimum,
    structural_equal,
    substitute,
)
from tilery.schedule.legality import check_known_effects, find_reduction_loops, get_single_store
from tilery.schedule.program import (
    Program,
    StepError,
    filter_unproved,
    get_loops,
    get_perfect_nest,
    join_conditions,
    split_conjunction,
)
from tilery.tensor import Block, Body, For, If, Load, Range, Region, Store, TileCall
from tilery.tensor.access import get_init_condition, match_reduction, uses
from tilery.tensor.compute import get_identity
from tilery.tensor.formula import build_formula, get_nonunit_axes
from tilery.tensor.primitives import PRIMITIVES
from tilery.tensor.tiles import tile_call

_MAX_OPERANDS = 6
#: The operands, the options and the reduced variables of a call to try.
_Candidate = tuple[list[Any], dict[str, Any], list[Var]]


def tensorize(program: Program, var: Var, op: str, dispatch: str | None) -> Program:
    if op not in PRIMITIVES:
        hint = format_suggestion(op, PRIMITIVES)
        raise StepError(f"there is no tile primitive {op!r}.{hint}".rstrip("."))
    site, outermost = program.find_loop(var)
    chain = get_perfect_nest(outermost)
    block = chain[-1].body[0]
    if len(chain[-1].body) != 1 or not isinstance(block, Block):
        raise StepError(f"the loop {var.name} must be a perfect nest around one block", outermost)
    check_known_effects((block,))
    if any(isinstance(stmt, If) for stmt in block.body):
        raise StepError(f"the block {block.name!r} is not a single assignment", block)
    units = {loop.var: const(0) for loop in chain if get_constant_int(loop.extent) == 1}
    values = units | {axis.var: substitute(axis.value, units) for axis in block.axes}
    analyzer = program.create_analyzer(get_loops(site[:-1]))
    nonunit = [loop for loop in chain if loop.var not in units]
    conditions = split_conjunction(substitute(block.where, units))
    extents, conditions = _clip_extents(nonunit, conditions, analyzer)
    tile = _Tile(substitute(get_single_store(block, block.body), values), extents, analyzer, block)

    before: Body = ()
    accumulates = True
    if block.init:
        find_reduction_loops(program, program.find_block(block.name)[0], block)
        start = substitute(get_single_store(block, block.init), values)
        is_same_element = _is_equivalent(_to_load(start), _to_load(tile.store), analyzer)
        if uses(start.value, extents) or not is_same_element:
            raise StepError("its `init` is not one value: use decompose_reduction first", block)
        is_first = substitute(get_init_condition(block), values)
        is_first = analyzer.simplify(substitute(is_first, dict.fromkeys(extents, const(0))))
        update = match_reduction(tile.store)
        is_identity = update and structural_equal(
            start.value, get_identity(update[0], start.value.dtype)
        )
        if get_constant_int(is_first) and is_identity and PRIMITIVES[op].kind in ("gemm", "reduce"):
            accumulates = False
        else:
            before = (tile_call("fill", tile.result, start.value),)
            before = before if get_constant_int(is_first) else (If(is_first, before),)
    call = tile.match_call(op, accumulates).replace(dispatch=dispatch)
    conditions += filter_unproved(analyzer, (extent > 0 for extent in extents.values()))
    where = join_conditions(conditions)
    folded = Block(block.name, (), (*before, call), where=where, attrs=block.attrs)
    return program.replace_nodes({outermost: folded}).remove_block(block.name)


def _clip_extents(
    loops: Sequence[For], conditions: Sequence[Expr], analyzer: Analyzer
) -> tuple[dict[Var, Expr], list[Expr]]:
    """Return the loop extents clipped by upper-bound conditions, and the other conditions."""
    extents = {loop.var: loop.extent for loop in loops}
    for loop in loops:
        starts_at_zero = get_constant_int(loop.start) == 0
        if not starts_at_zero or not is_index(loop.extent) or uses(loop.extent, extents):
            raise StepError(f"the bounds of the loop {loop.var.name} are not rectangular", loop)
    others = []
    for condition in conditions:
        inner = [var for var in extents if uses(condition, [var])]
        if not inner:
            others.append(condition)
            continue
        is_bound = isinstance(condition, Prim) and condition.op == "lt" and len(inner) == 1
        slack = (
            condition.args[1] - condition.args[0] if isinstance(condition, Prim) and is_bound else 0
        )
        form = analyzer.match_linear(slack, inner[0])
        if form is None or get_constant_int(form[0]) != -1 or not is_index(condition):
            raise StepError("the block's `where` is not a rectangular bound", condition)
        extents[inner[0]] = analyzer.simplify(minimum(extents[inner[0]], form[1]))
    return extents, others


def _to_load(store: Store) -> Load:
    return Load(store.buffer, store.indices)


class _Tile:
    """An assignment, over a box of loop variables."""

    def __init__(
        self, store: Store, extents: Mapping[Var, Expr], analyzer: Analyzer, block: Block
    ) -> None:
        self.store, self.extents, self.analyzer, self.block = store, extents, analyzer, block
        self.result, self.result_vars = self.compute_region(_to_load(store))
        self.reduce_vars = [var for var in extents if var not in self.result_vars]
        for load in find(store.value, Load):
            if load.buffer is store.buffer and not _is_equivalent(load, _to_load(store), analyzer):
                raise StepError(f"it reads other elements of {store.buffer.name!r}", block)

    def compute_region(self, load: Load) -> tuple[Region, list[Var]]:
        """Return the region that `load` reads, and the loop variable of each non-unit axis."""
        ranges, axis_vars = [], []
        for index in load.indices:
            used_vars = [var for var in self.extents if uses(index, [var])]
            form = self.analyzer.match_linear(index, used_vars[0]) if len(used_vars) == 1 else None
            if not used_vars:
                ranges.append(Range(index, const(1)))
            elif form is None or get_constant_int(form[0]) != 1 or used_vars[0] in axis_vars:
                reason = f"each index of {load.buffer.name!r} must have stride 1 in a distinct loop"
                raise StepError(reason, self.block)
            else:
                ranges.append(Range(form[1], self.extents[used_vars[0]]))
                axis_vars += used_vars if get_constant_int(ranges[-1].extent) != 1 else []
        return Region(load.buffer, tuple(ranges)), axis_vars

    def match_call(self, op: str, accumulates: bool) -> TileCall:
        reduces = PRIMITIVES[op].kind in ("gemm", "reduce")
        update = match_reduction(self.store)
        if reduces and update:
            reduce_op, expected = update
            attempts = self._enumerate_reductions(op, expected, accumulates)
        elif not reduces and all(
            get_constant_int(self.extents[var]) == 1 for var in self.reduce_vars
        ):
            expected, attempts = self.store.value, self._enumerate_pointwise(op)
        else:
            action = "do not reduce" if reduces else "reduce"
            raise StepError(f"the loops {action}, unlike Tx.{op}", self.block)
        units = {var: const(0) for var, size in self.extents.items() if get_constant_int(size) == 1}
        expected = substitute(expected, units)
        for operands, config, inner in attempts:
            with suppress(IRError):
                call = tile_call(op, self.result, *operands, **config)
                semantics = build_formula(call)
                names = dict.fromkeys(semantics.reduce_axes, const(0))
                names |= dict(zip(semantics.axes + semantics.reduce_axes, self.result_vars + inner))
                if semantics.reduce_body is None:
                    value = semantics.value
                elif semantics.reduce_op == reduce_op and {*inner, *units} >= {*self.reduce_vars}:
                    value = semantics.reduce_body
                else:
                    continue
                fits = all(self.analyzer.can_prove_equal(a, b) for a, b in semantics.must_match)
                if fits and _is_equivalent(substitute(value, names), expected, self.analyzer):
                    return call
        raise StepError(f"the loops do not compute what Tx.{op} does", self.block)

    def _enumerate_reductions(
        self, op: str, reduce_body: Expr, accumulates: bool
    ) -> Iterator[_Candidate]:
        regions = [self.compute_region(load) for load in find(reduce_body, Load)[:_MAX_OPERANDS]]
        if PRIMITIVES[op].kind == "reduce":
            for region, axis_vars in regions:
                inner = [var for var in axis_vars if var in self.reduce_vars]
                axes = [
                    axis for axis, var in zip(get_nonunit_axes(region), axis_vars) if var in inner
                ]
                yield [region], {"axes": axes, "accum": accumulates}, inner
            return
        transpose_keys = list(PRIMITIVES[op].config)[:2]
        accumulate_key = "beta" if op == "gemm" else "accum"
        for (a, axis_vars), (b, _) in itertools.product(regions, repeat=2):
            for transposes in itertools.product((False, True), repeat=2):
                config = {**dict(zip(transpose_keys, transposes)), accumulate_key: accumulates}
                yield [a, b], config, [var for var in axis_vars if var in self.reduce_vars][:1]

    def _enumerate_pointwise(self, op: str) -> Iterator[_Candidate]:
        leaves = list(itertools.islice(self._collect_operands(self.store.value), _MAX_OPERANDS))
        for count in range(len(PRIMITIVES[op].operands)):
            for operands in itertools.product(leaves, repeat=count):
                yield list(operands), {}, []

    def _collect_operands(self, value: Expr) -> Iterator[Region | Expr]:
        """Yield the regions and scalars at the leaves of `value`."""
        if isinstance(value, Load):
            yield self.compute_region(value)[0]
        elif not uses(value, self.extents):
            yield value
        elif isinstance(value, Prim):
            for arg in value.args:
                yield from self._collect_operands(arg)


def _is_equivalent(a: Expr, b: Expr, analyzer: Analyzer) -> bool:
    """Return whether `a` equals `b`, up to index simplification and commutativity."""
    if isinstance(a, Load) and isinstance(b, Load):
        return a.buffer is b.buffer and all(map(analyzer.can_prove_equal, a.indices, b.indices))
    if isinstance(a, Prim) and isinstance(b, Prim) and (a.op, a.dtype) == (b.op, b.dtype):
        orders = [b.args, b.args[::-1]] if a.op in ("add", "mul", "min", "max") else [b.args]
        is_equal = functools.partial(_is_equivalent, analyzer=analyzer)
        return any(all(map(is_equal, a.args, args)) for args in orders)
    return structural_equal(a, b)
