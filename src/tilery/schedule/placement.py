"""The steps that move a block: into another's loops, or into its expression."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilery.base import BOOL
from tilery.ir import Expr, Node, Prim, Var, const, find, rewrite, structural_equal, substitute
from tilery.schedule.bounding_boxes import compute_bounding_box, place_block
from tilery.schedule.legality import (
    Definition,
    analyze_definition,
    check_inputs_unchanged,
    check_known_domain,
    check_known_effects,
    check_no_carried_dependence,
    check_scalar_accesses,
    check_uses_only_axes,
    collect_writers,
    find_nest,
    find_span,
    list_inputs,
    list_outputs,
)
from tilery.schedule.program import (
    Path,
    Program,
    StepError,
    collect_blocks,
    collect_defined_vars,
    filter_unproved,
    get_loops,
    get_outer_guards,
    get_perfect_nest,
    split_conjunction,
)
from tilery.tensor import Axis, Block, Body, For, Load, Stmt
from tilery.tensor.access import collect_accesses, uses


def _analyze_producer(program: Program, name: str) -> tuple[Path, Definition, Stmt, list[Path]]:
    """Return the path, definition, `Alloc` and readers of an intermediate buffer's only writer."""
    path, block = program.find_block(name)
    producer = analyze_definition(block)
    check_known_domain(program, block)
    program.get_body(path[:-1])
    buffer = producer.buffer
    if (allocation := program.find_allocation(buffer)) is None:
        raise StepError(f"{name!r} writes {buffer.name!r}, which outlives the function", block)
    if not producer.overwrites or (producer.reduce_axes and not block.init):
        raise StepError(f"{name!r} reads the previous contents of {buffer.name!r}", block)
    readers, is_after_block = [], False
    access_by_stmt = {a.stmt: a for a in collect_accesses(program.func.body) if a.buffer is buffer}
    for site in program.walk_paths():
        is_after_block |= site[-1] is block
        if block not in site and (access := access_by_stmt.get(site[-1])):
            if access.is_write or not is_after_block:
                action = "also writes" if access.is_write else "comes earlier and reads"
                raise StepError(f"a statement outside {name!r} {action} {buffer.name!r}", site[-1])
            readers.append(site)
    return path, producer, allocation[-1], readers


def _list_producers(block: Block, body: Body) -> list[Block]:
    inputs = set(list_inputs(block))
    return [other for other in collect_blocks(body) if inputs.intersection(list_outputs(other))]


def compute_at(program: Program, name: str, var: Var, unit_loops: bool) -> Program:
    path, producer, allocation, readers = _analyze_producer(program, name)
    block, buffer = producer.block, producer.buffer
    site, target = program.find_loop(var)
    program.get_body(site)
    if not readers:
        raise StepError(f"nothing reads {buffer.name!r}", block)
    for reader in readers:
        if target not in reader[:-1]:
            raise StepError(f"{buffer.name!r} is also read outside the loop {var.name}", reader[-1])
    check_inputs_unchanged(block, find_span(program, find_nest(program, path, block), site)[1])
    guards = get_outer_guards(path, block)

    program = program.replace_nodes({block: (), allocation: ()})
    site, target = program.find_loop(var)
    first_use = next(i for i, stmt in enumerate(target.body) if uses(stmt, [buffer]))
    before, after = target.body[:first_use], target.body[first_use:]
    reads = [access for access in collect_accesses(target.body) if access.buffer is buffer]
    ranges = compute_bounding_box(program, reads, get_loops(site))
    box = {axis: interval for axis, interval in zip(producer.dimensions, ranges) if axis}
    nest = (
        place_block(program, block, box, get_loops(site), unit_loops).with_conditions(guards).body
    )
    new_loop = target.replace(body=(allocation, *before, *nest, *after))
    program = program.replace_nodes({target: new_loop})
    return program.with_block(name, covers_domain=False)


def reverse_compute_at(program: Program, name: str, var: Var, unit_loops: bool) -> Program:
    """Move the consumer `name` into the loop `var` of its producer.

    Each element is in the box of the iteration that defines it, so the consumer's boxes cover its
    domain. They are disjoint and hold only final values if there is no loop-carried dependence,
    which is checked on the result.
    """
    path, block = program.find_block(name)
    analyze_definition(block)
    check_known_domain(program, block, must_be_full=True)
    site, target = program.find_loop(var)
    program.get_body(site)
    program.get_body(path[:-1])
    if not (sources := _list_producers(block, target.body)):
        raise StepError(f"nothing in the loop {var.name} writes what {name!r} reads", target, block)
    source_path, source = program.find_block(sources[-1].name)
    check_known_domain(program, source, must_be_full=True)
    producer = analyze_definition(source)
    nests = (find_nest(program, source_path, source), find_nest(program, path, block))
    ancestors, within = find_span(program, site, *nests)
    check_known_effects(within)
    check_uses_only_axes(block, within)
    for buffer in list_inputs(block) + list_outputs(block):
        if (allocation := program.find_allocation(buffer)) and set(allocation) & set(within):
            raise StepError(f"{buffer.name!r} exists only inside other loops", allocation[-1])

    write = next(
        a for a in reversed(collect_accesses(target.body)) if a.block is source and a.is_write
    )
    ranges = compute_bounding_box(program, [write], get_loops(site))
    followed = _match_axes(program, block, producer)
    box = {axis: ranges[dimension] for dimension, axis in followed.items()}
    placed = place_block(program, block, box, get_loops(site), unit_loops)
    values = {
        write.indices[d]: placed.block.axes[block.axes.index(a)].value for d, a in followed.items()
    }
    inner = collect_defined_vars(target.body)
    conditions = [*_translate_conditions(program, source_path, source, values, inner)]
    conditions = _drop_implied_conditions(program, site, placed.loops, placed.block, conditions)
    nest = placed.with_conditions([*conditions, *get_outer_guards(path, block)]).body

    other_stmts = substitute(target.body, {block: ()})
    moved = program.replace_nodes({block: (), target: target.replace(body=other_stmts + nest)})
    depth = len(ancestors)
    if _compute_access_order(program, name, depth) != _compute_access_order(moved, name, depth):
        raise StepError(f"{name!r} would move before a statement that uses the same memory", block)
    return moved


def _match_axes(program: Program, consumer: Block, producer: Definition) -> dict[int, Axis]:
    """Return the consumer's axis that indexes each dimension of the producer's buffer."""
    loads = [load for load in find(consumer, Load) if load.buffer is producer.buffer]
    axes = {axis.var: axis for axis in consumer.axes}
    analyzer = program.create_analyzer()
    followed: dict[int, Axis] = {}
    for dimension, producer_axis in enumerate(producer.dimensions):
        index = loads[0].indices[dimension] if loads else None
        axis = axes.get(index) if isinstance(index, Var) else None
        if producer_axis is None or axis is None or axis in followed.values():
            continue
        end, producer_end = axis.start + axis.extent, producer_axis.start + producer_axis.extent
        if filter_unproved(analyzer, [axis.start >= producer_axis.start, end <= producer_end]):
            raise StepError(
                f"{consumer.name!r} reads parts of {producer.buffer.name!r} that "
                f"{producer.block.name!r} does not write, and would not be run for them",
                consumer,
            )
        followed[dimension] = axis
    return followed


def _translate_conditions(
    program: Program, path: Path, source: Block, values: dict[Expr, Expr], inner: set[Var]
) -> Iterator[Expr]:
    """Yield the producer's conditions in the consumer's indices, to which `values` maps."""
    analyzer = program.create_analyzer()
    invariant = get_outer_guards(path, source)
    for condition in split_conjunction(source.where):
        if condition in invariant:
            continue
        if not uses(condition, inner):
            yield condition
        elif isinstance(condition, Prim) and condition.op in ("lt", "ge"):
            lhs, rhs = condition.args
            for index, value in values.items():
                if not uses((offset := analyzer.simplify(lhs - index), rhs), inner):
                    yield condition.replace(args=(analyzer.simplify(value + offset), rhs))


def _drop_implied_conditions(
    program: Program, site: Path, loops: list[For], block: Block, conditions: list[Expr]
) -> list[Expr]:
    analyzer = program.create_analyzer([*get_loops(site), *loops])
    with analyzer.assume_condition(const(True, BOOL) if block.where is None else block.where):
        return filter_unproved(analyzer, conditions)


def _compute_access_order(program: Program, name: str, depth: int) -> list[bool]:
    """Return whether each access that may conflict with the block `name` precedes it.

    Textual order is execution order, as no loop from `depth` inward may carry a dependence.
    """
    path, block = program.find_block(name)
    output_buffers = set(list_outputs(block))
    used = [*list_inputs(block), *output_buffers]
    for end in range(depth + 1, len(path)):
        if get_perfect_nest(get_loops(path[:end])[-1])[-1].body != (block,):
            for buffer in used:
                check_no_carried_dependence(program, path[:end], buffer, f"so {name!r} cannot move")
    all_accesses = collect_accesses(program.func.body)
    first_index = next(index for index, access in enumerate(all_accesses) if access.block is block)
    return [
        index < first_index
        for index, access in enumerate(all_accesses)
        if access.block is not block
        and (access.buffer in output_buffers or (access.is_write and access.buffer in used))
    ]


def compute_inline(program: Program, name: str) -> Program:
    path, producer, allocation, readers = _analyze_producer(program, name)
    _check_pointwise(producer)
    block, buffer = producer.block, producer.buffer
    check_scalar_accesses(program, buffer)
    check_inputs_unchanged(block, find_span(program, find_nest(program, path, block), *readers)[1])

    def inline_load(item: Node) -> Expr | None:
        if not isinstance(item, Load) or item.buffer is not buffer:
            return None
        indices = {axis.var: i for axis, i in zip(producer.dimensions, item.indices) if axis}
        return substitute(producer.store.value, indices)

    program = program.replace_nodes({block: (), allocation: ()})
    return replace(program, func=rewrite(program.func, inline_load)).remove_block(name)


def _check_pointwise(producer: Definition) -> None:
    if producer.reduce_axes or producer.block.init:
        raise StepError(f"the block {producer.block.name!r} is a reduction", producer.block)


def reverse_compute_inline(program: Program, name: str) -> Program:
    path, block = program.find_block(name)
    consumer = analyze_definition(block)
    _check_pointwise(consumer)
    check_known_domain(program, block, must_be_full=True)
    if not (sources := _list_producers(block, program.func.body)):
        raise StepError(f"no block writes what {name!r} reads", block)
    source_path, producer, allocation, readers = _analyze_producer(program, sources[-1].name)
    source, buffer = producer.block, producer.buffer
    _check_pointwise(producer)
    check_known_domain(program, source, must_be_full=True)
    check_scalar_accesses(program, buffer)
    for reader in readers:
        if block not in reader:
            raise StepError(f"{buffer.name!r} is also read outside {name!r}", reader[-1])
    followed = _match_axes(program, block, producer)
    analyzer = program.create_analyzer()
    loads = [load for load in find(consumer.store, Load) if load.buffer is buffer]
    pairs = [(axis, other) for i, axis in followed.items() if (other := producer.dimensions[i])]
    renamed = {axis.var: other.var for axis, other in pairs}
    if not (
        len(renamed) == len(block.axes) == len(source.axes)
        and all(
            structural_equal(substitute(x.indices, renamed), producer.store.indices) for x in loads
        )
        and all(analyzer.can_prove_equal(axis.extent, other.extent) for axis, other in pairs)
        and not get_outer_guards(path, block) + get_outer_guards(source_path, source)
    ):
        raise StepError(f"{name!r} does not read each element of {buffer.name!r} just once", block)
    nests = (find_nest(program, source_path, source), find_nest(program, path, block))
    within = find_span(program, *nests)[1]
    check_known_effects(within)
    check_uses_only_axes(block, within)
    conflicts = collect_writers(within, set(list_inputs(block)) - {buffer})
    conflicts += [
        a.stmt
        for a in collect_accesses(within)
        if a.buffer is consumer.buffer and a.block is not block
    ]
    for stmt in conflicts:
        raise StepError(f"{name!r} would move before a statement that uses the same memory", stmt)
    store = substitute(consumer.store, renamed | dict.fromkeys(loads, producer.store.value))
    changes = {block: (), allocation: (), source: source.replace(body=(store,))}
    return program.replace_nodes(changes).remove_block(name)
