"""The steps that add buffers, or change where and how one is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilery.ir import Expr, Node, Var, const, maximum, rewrite, substitute
from tilery.schedule.bounding_boxes import compute_bounding_box, place_block
from tilery.schedule.legality import (
    analyze_definition,
    check_known_domain,
    check_known_effects,
    check_scalar_accesses,
    collect_writers,
    find_nest,
)
from tilery.schedule.program import (
    Path,
    Program,
    StepError,
    collect_defined_vars,
    filter_unproved,
    get_loops,
    get_outer_guards,
)
from tilery.tensor import Alloc, Axis, Block, Body, Buffer, Load, Stmt, Store, loop
from tilery.tensor.access import Access, collect_accesses, uses
from tilery.tensor.footprint import infer_index_range
from tilery.tensor.independence import may_overlap

STORAGE_SCOPES = ("global", "local", "shared")


def _create_cache_buffer(program: Program, buffer: Buffer, scope: str) -> Buffer:
    _check_scope(scope)
    if buffer.layout is not None:
        raise StepError(f"{buffer.name!r} has a private layout")
    if uses(buffer.shape, collect_defined_vars(program.func.body)):
        raise StepError(f"the shape of {buffer.name!r} changes as the function runs")
    return Buffer(f"{buffer.name}_{scope}", buffer.shape, buffer.dtype, scope)


def _check_scope(scope: str) -> None:
    if scope not in STORAGE_SCOPES:
        raise StepError(f"the scope {scope!r} is not one of {', '.join(STORAGE_SCOPES)}")


def replace_and_allocate(program: Program, site: Path, buffer: Buffer, stmts: Body) -> Program:
    """Replace the statement at `site` with `stmts`, and allocate `buffer` in its body."""
    first = program.get_body(site[:-1])[0]
    changes: dict[Stmt, Body] = {site[-1]: stmts}
    changes[first] = (Alloc(buffer), *changes.get(first, (first,)))
    return program.replace_nodes(changes)


def cache_read(program: Program, name: str, buffer: Buffer, scope: str) -> tuple[Program, str]:
    """Insert the copy at the outermost level at which `buffer` is not written."""
    path, block = program.find_block(name)
    cache = _create_cache_buffer(program, buffer, scope)
    depth = next(d for d in range(len(path)) if not collect_writers(path[d : d + 1], [buffer]))
    site, outer = path[: depth + 1], get_loops(path[:depth])
    check_known_effects(site[-1:])
    axes = tuple(
        Axis(Var(f"v{dimension}"), "spatial", const(0), size.astype("int64"), const(0))
        for dimension, size in enumerate(buffer.shape)
    )
    indices = tuple(axis.var for axis in axes)
    store = Store(cache, indices, Load(buffer, indices))
    copy = Block(program.create_block_name(cache.name), axes, (store,))
    box = {}
    if outer:
        reads = [a for a in collect_accesses(site[-1:]) if a.buffer is buffer]
        box = dict(zip(axes, compute_bounding_box(program, reads, outer)))
    placed = place_block(program, copy, box, outer)
    rewritten = substitute(site[-1], {block: substitute(block, {buffer: cache})})
    program = replace_and_allocate(program, site, cache, (*placed.body, rewritten))
    return program.with_block(copy.name, placed.covers_domain), copy.name


def cache_write(program: Program, name: str, scope: str) -> tuple[Program, str]:
    path, block = program.find_block(name)
    defined = analyze_definition(block)
    check_known_domain(program, block)
    buffer, covers_domain = defined.buffer, name in program.full_blocks
    cache = _create_cache_buffer(program, buffer, scope)
    if not defined.overwrites:
        raise StepError(f"{name!r} reads the previous contents of {buffer.name!r}", block)
    site = find_nest(program, path, block)
    program.get_body(path[:-1])
    check_known_effects(site[-1:])
    outer = get_loops(site[:-1])
    buffer_accesses = [access for access in collect_accesses(site[-1:]) if access.buffer is buffer]
    for access in buffer_accesses:
        if access.block is not block:
            raise StepError(f"{buffer.name!r} is used before {name!r} completes", access.stmt)
    writer_count = len(collect_writers(program.func.body, [buffer]))
    if not covers_domain and writer_count > 2 + bool(block.init):
        raise StepError(f"{name!r} is not the only writer of {buffer.name!r}", block)
    axes = tuple(axis.replace(var=Var(axis.var.name)) for axis in defined.spatial_axes)
    copy_axes = dict(zip(defined.spatial_axes, axes))
    indices = substitute(defined.store.indices, {a.var: b.var for a, b in copy_axes.items()})
    store = Store(buffer, indices, Load(cache, indices))
    copy = Block(program.create_block_name(cache.name), axes, (store,))
    ranges = () if covers_domain else compute_bounding_box(program, buffer_accesses, outer)
    box = {copy_axes[axis]: interval for axis, interval in zip(defined.dimensions, ranges) if axis}
    # A block with an empty reduction writes nothing, so nothing must be copied.
    analyzer = program.create_analyzer()
    nonempty = filter_unproved(analyzer, [axis.extent > 0 for axis in defined.reduce_axes])
    placed = place_block(program, copy, box, outer)
    placed = placed.with_conditions([*get_outer_guards(path, block), *nonempty])
    rewritten = substitute(site[-1], {block: substitute(block, {buffer: cache})})
    program = replace_and_allocate(program, site, cache, (rewritten, *placed.body))
    return program.with_block(copy.name, covers_domain), copy.name


def _check_intermediate(program: Program, buffer: Buffer) -> None:
    if program.find_allocation(buffer) is None:
        raise StepError(
            f"{buffer.name!r} is not allocated by the function: change a copy of it, "
            "made by cache_read or cache_write"
        )


def set_scope(program: Program, buffer: Buffer, scope: str) -> Program:
    _check_scope(scope)
    _check_intermediate(program, buffer)
    return program.replace_nodes({buffer: buffer.replace(scope=scope)})


def transform_layout(
    program: Program, buffer: Buffer, old: Sequence[Var], new: tuple[Expr, ...]
) -> Program:
    """Store the element at `old` at the indices `new`."""
    _check_intermediate(program, buffer)
    check_scalar_accesses(program, buffer)
    if len(old) != len(buffer.shape):
        raise StepError(f"{buffer.name!r} has rank {len(buffer.shape)}, and index_map {len(old)}")
    loops = tuple(loop(var, size.astype("int64"), ()) for var, size in zip(old, buffer.shape))
    sized = Buffer(buffer.name, buffer.shape, buffer.dtype)
    point = Access(sized, new, True, Alloc(buffer), loops)
    if any(may_overlap(point, point, var) for var in old):
        raise StepError(f"index_map may send two elements of {buffer.name!r} to one index")
    analyzer = program.create_analyzer(loops)
    shape = []
    for index in new:
        bounds = infer_index_range(index, loops, analyzer)
        if bounds is None or not analyzer.can_prove(index >= 0):
            raise StepError(f"index_map may return a negative index for {buffer.name!r}")
        shape.append(program.create_analyzer().simplify(maximum(bounds[1] + 1, 0)))
    stored = Buffer(buffer.name, tuple(shape), buffer.dtype, buffer.scope)

    def remap_indices(item: Node) -> Node | None:
        if isinstance(item, Load | Store) and item.buffer is stored:
            indices = {var: index.astype("int64") for var, index in zip(old, item.indices)}
            return item.replace(indices=substitute(new, indices))
        return None

    return replace(program, func=rewrite(program.func, remap_indices, {buffer: stored}))
