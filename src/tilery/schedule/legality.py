"""The legality checks for moving and reordering statements."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tilery.ir import (
    Const,
    Expr,
    Prim,
    Var,
    const,
    find,
    get_constant_int,
    structural_equal,
    substitute,
    walk,
)
from tilery.schedule.program import (
    Path,
    Program,
    StepError,
    collect_defined_vars,
    collect_vars,
    get_loops,
    get_perfect_nest,
    walk_paths,
)
from tilery.tensor import (
    Alloc,
    Axis,
    Bind,
    Block,
    Body,
    Buffer,
    For,
    If,
    Load,
    Region,
    Stmt,
    Store,
    TileCall,
)
from tilery.tensor.access import Access, collect_accesses, match_reduction, uses
from tilery.tensor.independence import (
    find_carried_dependence,
    find_conflict,
    find_unknown_effects,
    may_overlap,
)


@dataclass(frozen=True)
class Definition:
    """A block that defines each element of a buffer independently: `buffer[axes] = …`."""

    block: Block
    #: The block's assignment, with the variables that it binds replaced by their values.
    store: Store
    #: For each dimension of the buffer, the axis that runs along it, or None for a constant.
    dimensions: tuple[Axis | None, ...]

    @property
    def buffer(self) -> Buffer:
        return self.store.buffer

    @property
    def spatial_axes(self) -> list[Axis]:
        return [axis for axis in self.block.axes if axis.kind != "reduce"]

    @property
    def reduce_axes(self) -> list[Axis]:
        return [axis for axis in self.block.axes if axis.kind == "reduce"]

    @property
    def overwrites(self) -> bool:
        """Whether the result is independent of the buffer's previous contents."""
        return not uses([s.value for s in self.first_stores], [self.buffer])

    @property
    def first_stores(self) -> list[Store]:
        return [get_single_store(self.block, self.block.init)] if self.block.init else [self.store]


def get_single_store(block: Block, body: Body) -> Store:
    """Return the only assignment in `body`, which is a part of `block`."""
    if block.init and len(body) == 1 and isinstance(body[0], If) and not body[0].otherwise:
        body = body[0].then
    values: dict[Var, Expr] = {}
    for stmt in body:
        if isinstance(stmt, Bind):
            values[stmt.var] = substitute(stmt.value, values)
        elif isinstance(stmt, Store) and stmt is body[-1] and stmt.mask is None:
            return substitute(stmt, values)
        else:
            break
    raise StepError(f"the block {block.name!r} is not a single assignment", block)


def analyze_definition(block: Block) -> Definition:
    store = get_single_store(block, block.body)
    check_known_effects((block,))
    spatial = {axis.var: axis for axis in block.axes if axis.kind != "reduce"}
    dimensions = tuple(spatial.get(i) if isinstance(i, Var) else None for i in store.indices)
    indexed_axes = [axis for axis in dimensions if axis is not None]
    constants = [index for index in store.indices if isinstance(index, Const)]
    variable_count = len(store.indices) - len(constants)
    if not len(set(indexed_axes)) == len(indexed_axes) == len(spatial) == variable_count:
        reason = f"does not write {store.buffer.name!r} at exactly its spatial axes"
        raise StepError(f"the block {block.name!r} {reason}", block)
    result = Definition(block, store, dimensions)
    for assignment in {store, *result.first_stores}:
        self_loads = [load for load in find(assignment.value, Load) if load.buffer is store.buffer]
        elements: list[Load | Store] = [assignment, *self_loads]
        if assignment.buffer is not store.buffer or not all(
            structural_equal(element.indices, store.indices) for element in elements
        ):
            raise StepError(f"the block {block.name!r} uses more than the defined element", block)
    if result.reduce_axes and not match_reduction(store):
        raise StepError(f"the block {block.name!r} is not a sum, product, min or max", block)
    return result


def check_known_effects(body: Body) -> None:
    for stmt in body:
        if reason := find_unknown_effects((stmt,)):
            raise StepError(f"an intervening statement cannot be analyzed: {reason}", stmt)


def check_known_domain(program: Program, block: Block, must_be_full: bool = False) -> None:
    """Raise unless the iteration domain of `block` is known, and also full if `must_be_full`."""
    is_partial = block.name in program.partial_blocks
    if block.name in program.full_blocks or (is_partial and not must_be_full):
        return
    if is_partial:
        raise StepError(f"the block {block.name!r} computes only what its consumers read", block)
    raise StepError(f"the block {block.name!r} is not in plain loops over its axis ranges", block)


def find_nest(program: Program, path: Path, block: Block) -> Path:
    """Return the path of the outermost statement that contains one complete run of `block`."""
    loop_vars = collect_vars(([axis.value for axis in block.axes], block.where))
    depths = [d for d, stmt in enumerate(path) if isinstance(stmt, For) and stmt.var in loop_vars]
    depth = min(depths, default=len(path) - 1)
    if block.name in program.partial_blocks:
        allocation = program.find_allocation(get_single_store(block, block.body).buffer)
        depth = max(depth, len(allocation) - 1 if allocation else 0)
    return path[: depth + 1]


def find_span(program: Program, *sites: Path) -> tuple[Path, Body]:
    """Return the ancestors and the statements of the shortest range that contains `sites`."""
    depth = 0
    while all(depth + 1 < len(site) and site[depth] is sites[0][depth] for site in sites):
        depth += 1
    body = program.get_body(sites[0][:depth])
    indices = [body.index(site[depth]) for site in sites]
    return sites[0][:depth], body[min(indices) : max(indices) + 1]


def collect_writers(body: Body, buffers: Iterable[Buffer]) -> list[Stmt]:
    """Return the statements in `body` that write or allocate one of `buffers`."""
    targets = set(buffers)
    allocs = [
        p[-1] for p in walk_paths(body) if isinstance(p[-1], Alloc) and p[-1].buffer in targets
    ]
    return [a.stmt for a in collect_accesses(body) if a.is_write and a.buffer in targets] + allocs


def list_inputs(block: Block) -> list[Buffer]:
    """Return the buffers that `block` reads and does not write, in order."""
    block_accesses = collect_accesses((block,))
    output_buffers = list_outputs(block)
    return list(dict.fromkeys(a.buffer for a in block_accesses if a.buffer not in output_buffers))


def list_outputs(block: Block) -> list[Buffer]:
    return list(dict.fromkeys(a.buffer for a in collect_accesses((block,)) if a.is_write))


def check_inputs_unchanged(block: Block, within: Body) -> None:
    """Raise unless `block` would read the same values anywhere in `within`."""
    check_known_effects(within)
    for buffer in list_inputs(block):
        for stmt in collect_writers(within, [buffer]):
            reason = f"{block.name!r} reads {buffer.name!r}, which is written between the positions"
            raise StepError(f"{reason} (move consumers before their producers)", stmt)
    check_uses_only_axes(block, within)


def check_uses_only_axes(block: Block, within: Body) -> None:
    outside = collect_defined_vars(within) - collect_defined_vars((block,))
    for var in collect_vars((block.init, block.body)) & outside:
        raise StepError(f"the block {block.name!r} uses {var.name}, which is not its axis", block)


def find_reduction_loops(program: Program, path: Path, block: Block) -> list[For]:
    """Return the reduction loops around `block`, whose first iteration runs its `init`."""
    reduced = [axis for axis in block.axes if axis.kind == "reduce"]
    values = tuple(axis.value for axis in reduced)
    loops = [loop for loop in get_loops(path) if uses(values, [loop.var])]
    spatial_values = [axis.value for axis in block.axes if axis.kind != "reduce"]
    loop_vars = [loop.var for loop in loops]
    for loop in loops:
        if uses(spatial_values, [loop.var]):
            raise StepError(f"the loop {loop.var.name} mixes spatial and reduce axes", loop)
    if block.name in program.full_blocks | program.partial_blocks:
        analyzer = program.create_analyzer(loop for loop in get_loops(path) if loop not in loops)
    else:
        analyzer = program.create_analyzer()
        where = () if block.where is None else (block.where,)
        point = Access(Buffer("", (), const(0).dtype), values, True, block, tuple(loops), where)
        if any(may_overlap(point, point, var) for var in loop_vars):
            raise StepError(f"the reduction of {block.name!r} may start more than once", block)
    zeros = dict.fromkeys(loop_vars, const(0))
    at_zero = all(get_constant_int(loop.start) == 0 for loop in loops) and all(
        analyzer.can_prove_equal(substitute(axis.value, zeros), axis.start) for axis in reduced
    )
    if not at_zero:
        raise StepError(f"the reduction of {block.name!r} does not start with its loops", block)
    return loops


def check_no_carried_dependence(program: Program, path: Path, buffer: Buffer, hint: str) -> None:
    """Raise if different iterations of the loop at `path` may conflict in `buffer`."""
    *outer, loop = get_loops(path)
    if pair := find_conflict(collect_accesses((loop,)), buffer, loop.var, outer):
        raise StepError(
            f"different iterations of {loop.var.name} may access the same element of "
            f"{buffer.name!r}, {hint}",
            loop,
            *(access.stmt for access in pair),
            func=program.func,
        )


def is_spatial(program: Program, loop: For) -> bool:
    """Return whether `loop` contains one full-domain definition, and binds only spatial axes.

    Its iterations then access different elements, however complex its index arithmetic is.
    """
    block, *others = get_perfect_nest(loop)[-1].body
    if others or not isinstance(block, Block) or block.name not in program.full_blocks:
        return False
    kinds = {axis.kind == "reduce" for axis in block.axes if uses(axis.value, [loop.var])}
    try:
        return kinds == {False} and analyze_definition(block).buffer.strides is None
    except StepError:
        return False


def check_independent(program: Program, variables: Collection[Var]) -> None:
    """Raise unless the loops of `variables` can run in parallel or in vector lanes, as marked."""
    for path in program.walk_paths() if variables else ():
        loop = path[-1]
        if isinstance(loop, For) and loop.var in variables:
            if get_constant_int(loop.extent) == 1 or is_spatial(program, loop):
                continue
            vector = loop.kind == "vectorized"
            if reason := find_carried_dependence(loop, get_loops(path[:-1]), reductions=vector):
                reduce_values = [axis.value for axis in find(loop, Axis) if axis.kind == "reduce"]
                reduces = uses(reduce_values, [loop.var])
                step = "decompose_reduction or rfactor" if vector else "rfactor"
                hint = f" (it is a reduction loop: see {step})" if reduces else ""
                message = f"the loop {loop.var.name} is not independent: {reason}{hint}"
                raise StepError(message, loop, func=program.func)


def check_scalar_accesses(program: Program, buffer: Buffer) -> None:
    """Raise unless `buffer` is accessed only by scalar loads and stores."""
    for item in walk(program.func.body, into_symbols=False):
        if isinstance(item, Load | Store) and item.buffer is buffer:
            is_scalar = item.mask is None and all(index.dtype.lanes == 1 for index in item.indices)
        elif isinstance(item, Prim) and item.op == "address_of":
            is_scalar = not uses(item, [buffer])
        elif isinstance(item, TileCall):
            is_scalar = buffer not in item.workspace.values()
        else:
            is_scalar = not (isinstance(item, Region) and item.buffer is buffer)
        if not is_scalar:
            raise StepError(f"{buffer.name!r} is not only used element by element", item)
