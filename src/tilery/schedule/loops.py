"""The steps that reshape loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilery.arith import is_index
from tilery.ir import (
    Expr,
    Prim,
    Var,
    as_expr,
    ceildiv,
    const,
    find,
    get_constant_int,
    maximum,
    structural_equal,
    substitute,
)
from tilery.schedule.legality import check_known_effects, find_reduction_loops, is_spatial
from tilery.schedule.program import (
    Path,
    Program,
    StepError,
    get_loops,
    get_perfect_nest,
    join_conditions,
    split_conjunction,
    walk_paths,
    wrap_in_loops,
)
from tilery.tensor import Alloc, Block, Body, For, If, Jump, Stmt, Store, loop, ravel, unravel
from tilery.tensor.access import Access, collect_accesses, match_reduction, uses
from tilery.tensor.independence import find_conflict


def split(program: Program, var: Var, factors: Sequence[int | None]) -> tuple[Program, list[Var]]:
    path, old = program.find_loop(var)
    _check_serial_and_affine(old)
    constants = [factor for factor in factors if factor is not None]
    if not factors or len(constants) < len(factors) - 1 or min(constants, default=1) < 1:
        raise StepError(f"factors must be positive, with at most one None, but are {list(factors)}")
    if math.prod(constants) >= 1 << 60:
        raise StepError(f"the factors {constants} make more iterations than an index can count")
    analyzer = program.create_analyzer(get_loops(path[:-1]))
    size = _multiply_extents(map(as_expr, constants))
    inferred = analyzer.simplify(ceildiv(old.extent, size))
    extents = [inferred if factor is None else const(factor) for factor in factors]
    if len(constants) == len(factors) and not analyzer.can_prove(old.extent <= size):
        raise StepError(f"the factors {constants} may not cover {var.name}: make one None", old)
    loop_vars = [Var(f"{var.name}_{index}") for index in range(len(factors))]
    value = ravel(loop_vars, extents)
    body = substitute(old.body, {var: value})
    if not analyzer.can_prove_equal(_multiply_extents(extents), old.extent):
        body = _guard_body(body, value < old.extent)
    headers = [loop(counter, extent, ()) for counter, extent in zip(loop_vars, extents)]
    headers[0] = headers[0].replace(annotations=old.annotations)
    return program.replace_nodes({old: wrap_in_loops(headers, body)}), loop_vars


def _multiply_extents(sizes: Iterable[Expr]) -> Expr:
    return math.prod(sizes, start=const(1))


def _guard_body(body: Body, condition: Expr) -> Body:
    """Return `body` under `condition`, tested in blocks if possible to keep loop nests perfect."""
    result: list[Stmt] = []
    for index, stmt in enumerate(body):
        if isinstance(stmt, For) and is_index(stmt.start) and is_index(stmt.extent):
            result.append(stmt.replace(body=_guard_body(stmt.body, condition)))
        elif isinstance(stmt, Block) and all(
            map(is_index, [*split_conjunction(stmt.where), *(axis.value for axis in stmt.axes)])
        ):
            result.append(
                stmt.replace(where=join_conditions([*split_conjunction(stmt.where), condition]))
            )
        elif isinstance(stmt, Alloc) and not uses(stmt.buffer.shape, _get_split_vars(condition)):
            result.append(stmt)
        else:
            return (*result, If(condition, body[index:]))
    return tuple(result)


def _get_split_vars(condition: Expr) -> list[Var]:
    """Return the new loop variables in the `value < extent` condition of a split."""
    assert isinstance(condition, Prim)
    return [var for var in find(condition.args[0], Var) if not uses(condition.args[1], [var])]


def _check_serial_and_affine(node: For) -> None:
    if node.kind != "serial":
        raise StepError(f"the loop {node.var.name} is already {node.kind}", node)
    if get_constant_int(node.start) != 0 or not is_index(node.extent):
        raise StepError(f"the bounds of the loop {node.var.name} are read from memory", node)
    for jump in find(node, Jump):
        raise StepError(f"the loop {node.var.name} contains a `{jump.kind}`", jump)


def fuse(program: Program, variables: Sequence[Var]) -> tuple[Program, Var]:
    if not variables:
        raise StepError("there are no loops to fuse")
    path, first = program.find_loop(variables[0])
    chain = get_perfect_nest(first)[: len(variables)]
    requested = [program.find_loop(var)[1] for var in variables]
    if chain != requested:
        raise StepError("each loop must be the whole body of the one before it", *requested)
    analyzer = program.create_analyzer(get_loops(path[:-1]))
    for node in chain:
        _check_serial_and_affine(node)
        if uses(node.extent, variables):
            raise StepError(f"the extent of {node.var.name} depends on a loop to be fused", node)
    fused = Var("_".join(var.name for var in variables) + "_fused")
    nonunit = [node for node in chain if get_constant_int(node.extent) != 1]
    extents = [node.extent for node in nonunit]
    extents = [size if analyzer.can_prove(size >= 0) else maximum(size, 0) for size in extents]
    values: dict[Var, Expr] = dict.fromkeys(variables, const(0))
    values.update(zip((node.var for node in nonunit), unravel(fused, extents)))
    annotations = {key: value for node in chain for key, value in node.annotations.items()}
    body = substitute(chain[-1].body, values)
    result = For(fused, const(0), _multiply_extents(extents), body, annotations=annotations)
    return program.replace_nodes({first: result}), fused


def reorder(program: Program, variables: Sequence[Var]) -> Program:
    if len(set(variables)) < len(variables):
        raise StepError(f"the loops {[var.name for var in variables]} contain a duplicate")
    if len(variables) < 2:
        return program
    sites = [program.find_loop(var) for var in variables]
    path, outermost = min(sites, key=lambda site: len(site[0]))
    requested = [node for _, node in sites]
    chain = get_perfect_nest(outermost)
    if not set(requested) <= set(chain):
        raise StepError("the loops must be perfectly nested", *requested)
    chain = chain[: max(map(chain.index, requested)) + 1]
    remaining = iter(requested)
    order = [next(remaining) if node in requested else node for node in chain]
    if order == chain:
        return program
    for depth, node in enumerate(order):
        if uses((node.start, node.extent), [inner.var for inner in order[depth:]]):
            raise StepError(f"the bounds of {node.var.name} depend on a loop inside it", node)
        if not (is_index(node.start) and is_index(node.extent)):
            raise StepError(f"the bounds of the loop {node.var.name} are read from memory", node)
    _check_interchange(program, path, chain, order)
    return program.replace_nodes({outermost: wrap_in_loops(order, chain[-1].body)})


def _check_interchange(program: Program, path: Path, old: list[For], new: list[For]) -> None:
    """Raise if conflicting iterations may differ in both loops of an interchanged pair."""
    outermost, outer = old[0], get_loops(path[:-1])
    check_known_effects((outermost,))
    swapped = [(a, b) for a, b in itertools.combinations(old, 2) if new.index(a) > new.index(b)]
    nest_accesses = collect_accesses((outermost,))
    private = {a.buffer for a in find(outermost, Alloc) if program.find_allocation(a.buffer)}
    outputs = [a.buffer for a in nest_accesses if a.is_write and a.buffer not in private]
    for buffer in dict.fromkeys(outputs):
        group = [access for access in nest_accesses if access.buffer is buffer]
        if _is_accumulation(group):
            continue
        involved = {node for pair in swapped for node in pair if get_constant_int(node.extent) != 1}
        involved = {node for node in involved if not is_spatial(program, node)}
        carrying = {
            node for node in involved if find_conflict(nest_accesses, buffer, node.var, outer)
        }
        for a, b in swapped:
            if {a, b} <= carrying and not _is_reduction(program, group, carrying, path):
                raise StepError(
                    f"iterations that differ in both {a.var.name} and {b.var.name} may access the "
                    f"same element of {buffer.name!r}, and would run in another order",
                    *(access.stmt for access in group if access.is_write),
                )


def _is_accumulation(group: Sequence[Access]) -> bool:
    """Return whether all accesses belong to commutative updates with the same reduce_op."""
    reduce_ops = set()
    for access in group:
        stmt = access.stmt
        update = isinstance(stmt, Store) and stmt.buffer is access.buffer and match_reduction(stmt)
        if not update or uses((access.indices, access.conditions), [access.buffer]):
            return False
        reduce_ops.add(update[0])
    return len(reduce_ops) == 1


def _is_reduction(program: Program, group: list[Access], carrying: set[For], nest: Path) -> bool:
    """Return whether `group` is one block's reduction, with conflicts only in reduction loops."""
    block = group[0].block
    if block is None or any(access.block is not block for access in group):
        return False
    path = next(path for path in walk_paths(nest[-1:], nest[:-1]) if path[-1] is block)
    in_init = {inner[-1] for inner in walk_paths(block.init)}
    return (
        len(path) > len(nest)
        and all(structural_equal(access.indices, group[0].indices) for access in group)
        and _is_accumulation([access for access in group if access.stmt not in in_init])
        and carrying <= set(find_reduction_loops(program, path, block))
    )


def set_kind(program: Program, var: Var, kind: str, thread: str | None = None) -> Program:
    """Set the kind of a loop. Its independence is checked when the step is committed."""
    _, old = program.find_loop(var)
    if old.kind != "serial":
        raise StepError(f"the loop {var.name} is already {old.kind}", old)
    if kind == "unroll" and get_constant_int(old.extent) is None:
        raise StepError(f"the extent of {var.name} is not a constant: split it first", old)
    program = program.replace_nodes({old: old.replace(kind=kind, thread=thread)})
    concurrent_loops = program.concurrent_loops | (set() if kind == "unroll" else {var})
    return replace(program, concurrent_loops=concurrent_loops)
