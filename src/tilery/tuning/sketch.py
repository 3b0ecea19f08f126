"""The default schedule space for a tensor function on a CPU.

Every decision is sampled first, even if it ends up unused, so that each has a fixed index in a
point of the space. A step that is rejected is skipped.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilery.ir import find, get_constant_int
from tilery.schedule import BlockHandle, LoopHandle, Sample, Schedule, ScheduleError
from tilery.schedule.sampling import list_divisors
from tilery.tensor import Axis, Block, Load, Store
from tilery.tensor.access import uses

_FULL_EXTENT = 0
#: The longest reduction loop that is unrolled, and the maximum number of copies of a statement.
_MAX_UNROLL, _MAX_UNROLLED_COPIES = 9, 18


class _Plan:
    """The decisions about one block, by name:

    location    "inline", "tile" (in its consumer's) or "root"
    rows, width the rows that are unrolled, and the columns that make one vector statement
    0, 1, ...   a tile's size along each spatial axis; the last two in units of rows and width
    vector_k    whether the reduction axis is vectorized
    unroll      whether short reduction loops are unrolled
    parallel    whether the loop over tiles is parallel
    """

    def __init__(self, sch: Schedule, weights: Mapping[str | int, Mapping[Any, float]]) -> None:
        self.unused_samples = {
            name: sch.sample_categorical(list(options), list(options.values()))
            for name, options in weights.items()
            if len(options) > 1
        }
        self._values = {name: next(iter(options)) for name, options in weights.items()}
        self._values |= {name: sample.value for name, sample in self.unused_samples.items()}

    def __getitem__(self, name: str | int) -> Any:
        self.unused_samples.pop(name, None)
        return self._values[name]


def apply_sketch(sch: Schedule) -> list[Sample]:
    """Tile and parallelize the output blocks, and inline, fuse or keep each producer.

    Return the samples that were not used.
    """
    blocks = sch.get_child_blocks("root")
    drawn = [_sample_plan(sch, block) for block in blocks]
    plans = dict(zip(blocks, drawn))
    for block in blocks:
        if plans[block]["location"] == "inline" and _try_step(sch.compute_inline, block):
            del plans[block]
    #: For each block, the outer loops of the tile that contains it.
    tiles: dict[str, list[LoopHandle]] = {}
    roots = []
    for block, plan in reversed(plans.items()):
        consumer_tiles = [tiles.get(sch.get(other).name) for other in sch.get_consumers(block)]
        tile_loops = consumer_tiles[0] if consumer_tiles and plan["location"] != "root" else None
        if not (tile_loops and _try_step(sch.compute_at, block, tile_loops[-1], True)):
            tile_loops = _tile_block(sch, block, plan)
            roots.append((tile_loops, plan))
        tiles[sch.get(block).name] = tile_loops
    deferred_steps = []
    for block, plan in plans.items():
        deferred_steps += _create_register_tile(sch, block, plan)
    for outer, plan in roots:
        with contextlib.suppress(ScheduleError):
            if outer and plan["parallel"]:
                sch.parallel(sch.fuse(*outer))
    for deferred_step, loop in deferred_steps:
        _try_step(deferred_step, loop)
    return [sample for plan in drawn for sample in plan.unused_samples.values()]


def _try_step(step: Any, *args: Any) -> Any:
    """Return the result of `step`, True if it has none, or None if it is rejected."""
    try:
        return step(*args) or True
    except ScheduleError:
        return None


def _sample_plan(sch: Schedule, handle: BlockHandle) -> _Plan:
    block: Block = sch.get(handle)
    spatial = [axis for axis in block.axes if axis.kind != "reduce"]
    reduced = [axis for axis in block.axes if axis.kind == "reduce"]
    locations: dict[str, float] = {"root": 1}
    if sch.get_consumers(handle):
        locations |= {"tile": 4} if reduced else {"inline": 4, "tile": 3}
    contiguous = _find_contiguous_axes(block)
    vector_k = bool(reduced) and (
        not spatial or (reduced[-1] in contiguous and spatial[-1] not in contiguous)
    )
    extents = [get_constant_int(axis.extent) for axis in spatial]
    reuses = bool(reduced) and not vector_k
    tile = [_weigh_sizes(extent, (1, 2, 4), 1) for extent in extents[:-2]]
    counts = (1, 2, 4, 8, 16, 32)
    tile += [_weigh_sizes(extent, counts, 8) for extent in extents[-2:-1]]
    tile += [
        _weigh_sizes(e, counts, 4) | ({_FULL_EXTENT: 9} if len(spatial) > 1 else {})
        for e in extents[-1:]
    ]
    rows = (
        _weigh_sizes(extents[-2], (1, 2, 3, 4, 6), 4 if reuses else 1)
        if len(spatial) > 1
        else {1: 1}
    )
    widths = (
        _weigh_sizes(extents[-1], (8, 16, 24, 32, 64), 16 if reuses else 32) if spatial else {1: 1}
    )
    short = [axis for axis in reduced if get_constant_int(axis.extent, math.inf) <= _MAX_UNROLL]
    weights: dict[str | int, Mapping[Any, float]] = {
        "location": locations,
        "rows": rows,
        "width": widths | ({1: 9} if vector_k else {}),
        "vector_k": {vector_k: 6, not vector_k: 1} if reduced and spatial else {vector_k: 1},
        "unroll": {True: 3, False: 1} if short else {False: 1},
        "parallel": {True: 6, False: 1},
    }
    weights.update(enumerate(tile))
    return _Plan(sch, weights)


def _find_contiguous_axes(block: Block) -> list[Axis]:
    """Return the axes along which the block's inputs are contiguous."""
    output_buffers = {store.buffer for store in find(block, Store)}
    last_indices = [x.indices[-1:] for x in find(block, Load) if x.buffer not in output_buffers]
    return [axis for axis in block.axes if uses(last_indices, [axis.var])]


def _weigh_sizes(extent: int | None, defaults: Sequence[int], preferred: int) -> dict[int, float]:
    """Return weights for `defaults`, and for the divisors of `extent` in their range."""
    exact = [d for d in list_divisors(extent) if defaults[0] <= d <= defaults[-1]] if extent else []
    sizes = sorted({n for n in (*defaults, *exact) if n <= (extent or n)} or {extent or 1})
    weights = {size: 4 * min(size / preferred, preferred / size) ** 0.5 for size in sizes}
    return {size: weights[size] / (2 if extent and extent % size else 1) for size in sizes}


def _get_innermost_loops(
    sch: Schedule, block: BlockHandle
) -> tuple[list[LoopHandle], list[LoopHandle]]:
    """Return the innermost loop of each spatial axis, and of each reduce axis."""
    loops = {sch.get(loop).var: loop for loop in sch.get_loops(block)}
    spatial: list[LoopHandle] = []
    reduced: list[LoopHandle] = []
    for axis in sch.get(block).axes:
        bound_loops = [loop for var, loop in loops.items() if uses(axis.value, [var])]
        if bound_loops and bound_loops[-1] not in spatial + reduced:
            (reduced if axis.kind == "reduce" else spatial).append(bound_loops[-1])
    return spatial, reduced


def _tile_block(sch: Schedule, block: BlockHandle, plan: _Plan) -> list[LoopHandle]:
    """Tile the spatial loops, and return the loops over the tiles."""
    spatial, reduced = _get_innermost_loops(sch, block)
    units = dict(zip((len(spatial) - 2, len(spatial) - 1), ("rows", "width")))
    outer: list[LoopHandle] = []
    inner: list[LoopHandle] = []
    for axis, loop in enumerate(spatial):
        extent = get_constant_int(sch.get(loop).extent)
        if len(sch.get_child_blocks(loop)) > 1:  # The loop contains other blocks too.
            return outer or [loop]
        size = plan[axis] and plan[axis] * (plan[units[axis]] if axis in units else 1)
        if size == _FULL_EXTENT or size >= (extent or size + 1):
            inner.append(loop)
        elif split_loops := _try_step(sch.split, loop, [None, size]):
            outer.append(split_loops[0])
            inner.append(split_loops[1])
    return outer if _try_step(sch.reorder, *outer, *inner, *reduced) else outer[:1]


def _create_register_tile(
    sch: Schedule, block: BlockHandle, plan: _Plan
) -> list[tuple[Any, LoopHandle]]:
    """Split the innermost loops into a register tile. Return the steps to apply last."""
    spatial, reduced = _get_innermost_loops(sch, block)
    if plan["vector_k"] and reduced:
        _try_step(sch.decompose_reduction, block, reduced[0])
        return [(sch.vectorize, reduced[-1])]
    if not spatial or (not reduced and plan["rows"] == 1):
        return [(sch.vectorize, loop) for loop in spatial[-1:]]
    write_back = _try_step(sch.cache_write, block, 0, "local") if reduced else None
    outer, inner = spatial[:-2], []
    for loop, size in zip(spatial[-2:], [plan["rows"], plan["width"]][-len(spatial[-2:]) :]):
        if split_loops := _try_step(sch.split, loop, [None, size]):
            outer.append(split_loops[0])
            inner.append(split_loops[1])
    _try_step(sch.reorder, *outer, *reduced, *inner)
    others = [write_back] if write_back else []
    if write_back and outer:
        _try_step(sch.reverse_compute_at, write_back, outer[-1], True)
    if reduced and (start := _try_step(sch.decompose_reduction, block, reduced[0])):
        others.append(start)

    def vectorize_fully(loop: LoopHandle) -> None:
        """Emit one statement for the full width, so that the accumulators stay in registers."""
        sch.vectorize(loop)
        if lanes := get_constant_int(sch.get(loop).extent):
            sch.annotate(loop, "lanes", min(lanes, plan["width"]))

    deferred_steps: list[tuple[Any, LoopHandle]] = []
    for loops in (inner, *(sch.get_loops(other)[-len(inner) :] for other in others)):
        for loop in loops[:-1]:
            if get_constant_int(sch.get(loop).extent, math.inf) <= plan["rows"]:
                deferred_steps.append((sch.unroll, loop))
        deferred_steps += [(vectorize_fully, loop) for loop in loops[-1:]]
    copies = plan["rows"]
    for loop in reversed(reduced) if plan["unroll"] else ():
        unrolled_copies = copies * get_constant_int(sch.get(loop).extent, math.inf)
        if unrolled_copies <= _MAX_UNROLLED_COPIES:
            copies = unrolled_copies
            deferred_steps.append((sch.unroll, loop))
    return deferred_steps
