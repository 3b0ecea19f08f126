"""The steps that decompose or factor a reduction."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import Expr, Var, apply, const, if_then_else, maximum, substitute
from tilery.schedule.bounding_boxes import place_block
from tilery.schedule.buffers import replace_and_allocate
from tilery.schedule.legality import (
    analyze_definition,
    check_inputs_unchanged,
    check_known_domain,
    check_uses_only_axes,
    collect_writers,
    find_nest,
    find_reduction_loops,
)
from tilery.schedule.program import (
    Program,
    StepError,
    filter_unproved,
    get_loops,
    get_outer_guards,
    get_perfect_nest,
    join_conditions,
    split_conjunction,
    wrap_in_loops,
)
from tilery.tensor import Axis, Block, Body, Buffer, For, If, Load, Store, store
from tilery.tensor.access import collect_accesses, match_reduction, uses
from tilery.tensor.compute import get_identity
from tilery.tensor.independence import find_conflict


def decompose_reduction(program: Program, name: str, var: Var) -> tuple[Program, str]:
    path, block = program.find_block(name)
    site, outermost = program.find_loop(var)
    if not block.init:
        raise StepError(f"the block {name!r} has no `init`", block)
    if outermost not in path:
        raise StepError(f"the loop {var.name} is not around {name!r}", outermost, block)
    defined = analyze_definition(block)
    inner = get_loops(path[len(site) - 1 :])
    if len(inner) < len(path) - len(site):
        raise StepError(f"a statement other than a loop is between {var.name} and {name!r}", block)
    reduce_loops = find_reduction_loops(program, path, block)
    for loop in reduce_loops:
        if loop not in inner:
            raise StepError(f"the reduction loop {loop.var.name} is outside {var.name}", loop)
    init_only = Block(name, (), block.init)
    check_inputs_unchanged(init_only, (outermost,))
    nest_accesses = collect_accesses((outermost,))
    buffer = defined.buffer
    conflicts = [a.stmt for a in nest_accesses if a.buffer is buffer and a.block is not block]
    conflicts += [s for s in collect_writers((outermost,), [buffer]) if not isinstance(s, Store)]
    for stmt in conflicts:
        raise StepError(f"{defined.buffer.name!r} is also used inside the loop {var.name}", stmt)
    spatial_loops = [loop for loop in inner if loop not in reduce_loops]
    for loop in inner:
        if uses((loop.start, loop.extent), [other.var for other in inner]):
            raise StepError(f"the bounds of {loop.var.name} depend on another loop", loop)
    for loop in spatial_loops:
        distinct = name in program.full_blocks and uses(block.axes, [loop.var])
        if not distinct and find_conflict(
            nest_accesses, defined.buffer, loop.var, get_loops(site[:-1])
        ):
            raise StepError(f"the loop {loop.var.name} may run a reduction twice", loop)

    names = {loop.var: Var(f"{loop.var.name}_init") for loop in spatial_loops}
    names |= {axis.var: Var(axis.var.name) for axis in defined.spatial_axes}
    at_start: dict[Var, Expr] = {loop.var: const(0) for loop in reduce_loops}
    at_start |= {axis.var: axis.start for axis in defined.reduce_axes}
    # The `init` of an empty reduction does not run.
    conditions = [*split_conjunction(block.where), *(loop.extent > 0 for loop in reduce_loops)]
    analyzer = program.create_analyzer(get_loops(path))
    where = join_conditions(filter_unproved(analyzer, substitute(tuple(conditions), at_start)))
    init_name = program.create_block_name(f"{name}_init")
    init_block = Block(init_name, tuple(defined.spatial_axes), block.init, where=where)
    nest = substitute(wrap_in_loops(spatial_loops, (init_block,)), names | at_start)
    update = substitute(outermost, {block: block.replace(init=())})
    marked = {names[loop.var] for loop in spatial_loops if loop.var in program.concurrent_loops}
    program = program.replace_nodes({outermost: (*nest, update)})
    program = replace(program, concurrent_loops=program.concurrent_loops | marked)
    if name in program.full_blocks:
        program = program.with_block(init_name, covers_domain=True)
    return program, init_name


def rfactor(program: Program, var: Var, factor_axis: int) -> tuple[Program, str]:
    """Make the loop `var` spatial in a new block, whose partial results the old block reduces."""
    _, factored = program.find_loop(var)
    block = get_perfect_nest(factored)[-1].body[0]
    if not isinstance(block, Block):
        raise StepError(f"the loop {var.name} must contain exactly one block", factored)
    path = program.find_block(block.name)[0]
    defined = analyze_definition(block)
    check_known_domain(program, block, must_be_full=True)
    reduce_loops = find_reduction_loops(program, path, block)
    update = match_reduction(defined.store)
    if factored not in reduce_loops or update is None:
        raise StepError(f"the loop {var.name} is not a reduction loop", factored)
    site = find_nest(program, path, block)
    outermost, rank = site[-1], len(defined.buffer.shape)
    if not isinstance(outermost, For) or get_perfect_nest(outermost)[-1].body != (block,):
        raise StepError(f"the block {block.name!r} must be alone in its loops", outermost)
    check_uses_only_axes(block, (outermost,))
    if not -rank - 1 <= factor_axis <= rank:
        raise StepError(f"factor_axis must be from {-rank - 1} to {rank}, but is {factor_axis}")
    factor_index = factor_axis % (rank + 1)

    def insert_factor(items: tuple[Expr, ...], item: Expr) -> tuple[Expr, ...]:
        return (*items[:factor_index], item, *items[factor_index:])

    analyzer = program.create_analyzer()
    reduce_op, reduce_body = update
    count = analyzer.simplify(maximum(factored.extent, 0))
    buffer = defined.buffer
    partials = Buffer(f"{buffer.name}_rf", insert_factor(buffer.shape, count), buffer.dtype)
    lane = Var(f"v{var.name}")
    partial = Load(partials, insert_factor(defined.store.indices, lane))
    axes = {
        loop.var: Axis(Var(f"v{loop.var.name}"), "reduce", const(0), loop.extent, loop.var)
        for loop in reduce_loops
    }
    axes[var] = Axis(lane, "spatial", const(0), factored.extent, var)
    renamed = {loop_var: axis.var for loop_var, axis in axes.items()}
    reduced = {axis.var: substitute(axis.value, renamed) for axis in defined.reduce_axes}

    # A partial reduction may be empty, so its `init` must not be under these conditions.
    conditions = split_conjunction(block.where)
    reduce_conditions = [condition for condition in conditions if uses(condition, renamed)]
    guards = [stmt.condition for stmt in block.body if isinstance(stmt, If)]
    guard = join_conditions(substitute((*reduce_conditions, *guards), renamed | reduced))
    reduce_body = substitute(reduce_body, reduced)
    identity_value = get_identity(reduce_op, buffer.dtype)
    init: Body = ()
    if len(reduce_loops) == 1:
        value = reduce_body if guard is None else if_then_else(guard, reduce_body, identity_value)
        body: Body = (store(partial, value),)
    else:
        init = (store(partial, identity_value),)
        body = (store(partial, apply(reduce_op, partial, reduce_body)),)
        body = body if guard is None else (If(guard, body),)
    where = join_conditions(
        condition for condition in conditions if condition not in reduce_conditions
    )
    name = program.create_block_name(f"{block.name}_rf")
    all_axes = (*defined.spatial_axes, *axes.values())
    partial_block = Block(name, all_axes, body, init, where, attrs=block.attrs)
    new_vars = {axis.var: Var(axis.var.name) for axis in (*defined.spatial_axes, axes[var])}
    partial_nest = substitute(outermost, {block: substitute(partial_block, new_vars)})

    element = Load(buffer, defined.store.indices)
    final_block = Block(
        block.name,
        (*defined.spatial_axes, axes[var].replace(kind="reduce")),
        (store(element, apply(reduce_op, element, partial)),),
        substitute(block.init, {axis.var: axis.start for axis in defined.reduce_axes}),
    )
    nonempty = filter_unproved(analyzer, [axis.extent > 0 for axis in defined.reduce_axes])
    placed = place_block(program, final_block, {}, get_loops(site[:-1]))
    final_nest = placed.with_conditions([*get_outer_guards(path, block), *nonempty]).body
    program = replace_and_allocate(program, site, partials, (partial_nest, *final_nest))
    return program.with_block(name, covers_domain=True), name
