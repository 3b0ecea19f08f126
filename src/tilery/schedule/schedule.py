"""The steps of a schedule, under Apache TVM's names. docs/schedules.md describes each."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from tilery.ir import ExprLike, Var, get_constant_int
from tilery.schedule import buffers, loops, placement, reductions, sampling
from tilery.schedule.legality import list_inputs, list_outputs
from tilery.schedule.program import StepError, collect_blocks, get_loops, get_perfect_nest
from tilery.schedule.session import BlockHandle, LoopHandle, Sample, Session, record_step
from tilery.schedule.tensorize import tensorize
from tilery.schedule.trace import IndexMap
from tilery.tensor import Block, Buffer, For


class Schedule(Session):
    """Transforms the loops of a tensor function, one checked step at a time.

    A step either preserves the function's result, up to the order of a reduction, or raises
    `ScheduleError` and changes nothing. A block's name is accepted in place of its handle.
    """

    @record_step
    def work_on(self, func_name: str) -> None:
        """Look up blocks in the function `func_name` from now on."""
        self._function = func_name
        _ = self._program  # Rejects an unknown name.
        self._default_function = func_name

    @record_step
    def get_sblock(self, name: str, func_name: str | None = None) -> BlockHandle:
        """Return the block `name`, in the function `func_name` or else the current one."""
        self._function = func_name or self._default_function
        return self._create_block_handle(self._resolve_block_name(name))

    get_block = get_sblock

    @record_step
    def get_loops(self, block: BlockHandle | str) -> list[LoopHandle]:
        """Return the loops around a block, outermost first."""
        name = self._resolve_block_name(block)
        path, _ = self._program.find_block(name)
        return [self._create_loop_handle(node.var) for node in get_loops(path)]

    @record_step
    def get_child_blocks(self, block_or_loop: BlockHandle | LoopHandle | str) -> list[BlockHandle]:
        """Return the outermost blocks in a block, in a loop or, for "root", in the function."""
        is_root = block_or_loop == "root"
        parent = self._program.func if is_root else self._resolve_node(block_or_loop)
        inside = collect_blocks(parent.body)
        nested = {inner for block in inside for inner in collect_blocks(block.init + block.body)}
        return [self._create_block_handle(block.name) for block in inside if block not in nested]

    @record_step
    def get_producers(self, block: BlockHandle | str) -> list[BlockHandle]:
        """Return the earlier blocks that write what `block` reads."""
        return self._find_dependent_blocks(block, list_inputs, list_outputs, -1)

    @record_step
    def get_consumers(self, block: BlockHandle | str) -> list[BlockHandle]:
        """Return the later blocks that read what `block` writes."""
        return self._find_dependent_blocks(block, list_outputs, list_inputs, 1)

    def _find_dependent_blocks(
        self,
        block: BlockHandle | str,
        get_buffers: Callable[[Block], list[Buffer]],
        get_other_buffers: Callable[[Block], list[Buffer]],
        direction: int,
    ) -> list[BlockHandle]:
        node = self._resolve_block(block)
        blocks = collect_blocks(self._program.func.body)[::direction]
        others = blocks[blocks.index(node) + 1 :][::direction]
        names = [b.name for b in others if set(get_buffers(node)) & set(get_other_buffers(b))]
        return list(map(self._create_block_handle, names))

    @record_step
    def split(self, loop: LoopHandle, factors: Sequence[int | Sample | None]) -> list[LoopHandle]:
        """Split `loop` into one loop per factor, outermost first. A factor of None is inferred."""
        var = self._resolve_loop(loop)
        sizes = [None if f is None else self._resolve_int(f) for f in self._resolve_list(factors)]
        program, loop_vars = loops.split(self._program, var, sizes)
        self._commit(program)
        return list(map(self._create_loop_handle, loop_vars))

    @record_step
    def fuse(self, *nested: LoopHandle) -> LoopHandle:
        """Fuse perfectly nested loops into one, and return it."""
        variables = list(map(self._resolve_loop, nested))
        program, fused = loops.fuse(self._program, variables)
        self._commit(program)
        return self._create_loop_handle(fused)

    @record_step
    def reorder(self, *ordered: LoopHandle) -> None:
        """Permute the loops into this order. The other loops of the nest keep their positions."""
        variables = list(map(self._resolve_loop, ordered))
        self._commit(loops.reorder(self._program, variables))

    @record_step
    def parallel(self, loop: LoopHandle) -> None:
        """Run the iterations of `loop` on the thread pool."""
        self._set_kind(loop, "parallel")

    @record_step
    def vectorize(self, loop: LoopHandle) -> None:
        """Run the iterations of `loop` in vector lanes."""
        self._set_kind(loop, "vectorized")

    @record_step
    def unroll(self, loop: LoopHandle) -> None:
        """Unroll `loop`, whose extent must be constant."""
        self._set_kind(loop, "unroll")

    @record_step
    def bind(self, loop: LoopHandle, thread_axis: str) -> None:
        """Bind `loop` to a GPU thread axis, such as "threadIdx.x"."""
        if not re.fullmatch(r"(blockIdx|threadIdx|vthread)\.[xyz]", str(thread_axis)):
            raise StepError(f"{thread_axis!r} is not a thread axis, such as 'threadIdx.x'")
        self._set_kind(loop, "thread_binding", thread_axis)

    def _set_kind(self, loop: LoopHandle, kind: str, thread: str | None = None) -> None:
        var = self._resolve_loop(loop)
        program = loops.set_kind(self._program, var, kind, thread)
        self._commit(program, program.concurrent_loops & {var})

    @record_step
    def cache_read(
        self, block: BlockHandle | str, read_buffer_index: int | str, storage_scope: str
    ) -> BlockHandle:
        """Make `block` read a copy of one of its inputs. Return the block that copies."""
        name = self._resolve_block_name(block)
        buffer = self._resolve_buffer(block, ("read", read_buffer_index))
        program, copy = buffers.cache_read(self._program, name, buffer, storage_scope)
        self._commit(program)
        return self._create_block_handle(copy)

    @record_step
    def cache_write(
        self, block: BlockHandle | str, write_buffer_index: int | str, storage_scope: str
    ) -> BlockHandle:
        """Make `block` write to a new buffer. Return the block that copies it back."""
        name = self._resolve_block_name(block)
        self._resolve_buffer(block, ("write", write_buffer_index))
        program, copy = buffers.cache_write(self._program, name, storage_scope)
        self._commit(program)
        return self._create_block_handle(copy)

    @record_step
    def compute_at(
        self, block: BlockHandle | str, loop: LoopHandle, preserve_unit_loops: bool = False
    ) -> None:
        """Move a producer into a loop of its consumers, to compute what each iteration reads."""
        name, var = self._resolve_block_and_loop(block, loop)
        self._commit(placement.compute_at(self._program, name, var, preserve_unit_loops))

    @record_step
    def reverse_compute_at(
        self, block: BlockHandle | str, loop: LoopHandle, preserve_unit_loops: bool = False
    ) -> None:
        """Move a consumer into a loop of its producer, to consume what each iteration writes."""
        name, var = self._resolve_block_and_loop(block, loop)
        self._commit(placement.reverse_compute_at(self._program, name, var, preserve_unit_loops))

    @record_step
    def compute_inline(self, block: BlockHandle | str) -> None:
        """Inline a producer's expression wherever its result is read."""
        name = self._resolve_block_name(block)
        self._commit(placement.compute_inline(self._program, name))

    @record_step
    def reverse_compute_inline(self, block: BlockHandle | str) -> None:
        """Inline a consumer into its producer, which must have no other consumer."""
        name = self._resolve_block_name(block)
        self._commit(placement.reverse_compute_inline(self._program, name))

    @record_step
    def decompose_reduction(self, block: BlockHandle | str, loop: LoopHandle) -> BlockHandle:
        """Move a reduction's `init` into a new block before `loop`, and return that block."""
        name, var = self._resolve_block_and_loop(block, loop)
        program, start = reductions.decompose_reduction(self._program, name, var)
        self._commit(program)
        return self._create_block_handle(start)

    @record_step
    def rfactor(self, loop: LoopHandle, factor_axis: int) -> BlockHandle:
        """Compute a partial result per iteration of `loop` in a new block, and return it."""
        var = self._resolve_loop(loop)
        program, partial = reductions.rfactor(self._program, var, self._resolve_int(factor_axis))
        self._commit(program)
        return self._create_block_handle(partial)

    @record_step
    def transform_layout(
        self,
        block: BlockHandle | str,
        buffer: tuple[str, int] | str,
        index_map: Callable[..., Sequence[ExprLike]],
    ) -> None:
        """Store an intermediate buffer's element `indices` at `index_map(*indices)`."""
        resolved = self._resolve_buffer(block, buffer)
        old = [Var(f"i{index}") for index in range(len(resolved.shape))]
        mapping = IndexMap.from_function(index_map, len(old))
        self._commit(buffers.transform_layout(self._program, resolved, old, mapping(*old)))
        self._recorded_args["index_map"] = mapping

    @record_step
    def set_scope(
        self, block: BlockHandle | str, buffer_index: int | str, storage_scope: str
    ) -> None:
        """Set the storage scope of an intermediate buffer that `block` writes."""
        buffer = self._resolve_buffer(block, ("write", buffer_index))
        self._commit(buffers.set_scope(self._program, buffer, storage_scope))

    @record_step
    def annotate(
        self, block_or_loop: BlockHandle | LoopHandle | str, ann_key: str, ann_val: Any
    ) -> None:
        """Set the annotation `ann_key` of a block or a loop."""
        node = self._resolve_node(block_or_loop)
        if not isinstance(ann_key, str):
            raise StepError(f"ann_key must be a string, not {ann_key!r:.60}")
        value = self._resolve_value(ann_val)
        self._set_annotations(node, _get_annotations(node) | {ann_key: value})

    @record_step
    def unannotate(self, block_or_loop: BlockHandle | LoopHandle | str, ann_key: str) -> None:
        """Remove the annotation `ann_key` of a block or a loop."""
        node = self._resolve_node(block_or_loop)
        if not isinstance(ann_key, str) or ann_key not in _get_annotations(node):
            raise StepError(f"there is no annotation {ann_key!r}", node)
        annotations = {k: v for k, v in _get_annotations(node).items() if k != ann_key}
        self._set_annotations(node, annotations)

    def _set_annotations(self, node: Block | For, annotations: dict[str, Any]) -> None:
        field = "annotations" if isinstance(node, For) else "attrs"
        self._commit(self._program.replace_nodes({node: node.replace(**{field: annotations})}), ())

    @record_step
    def tensorize(
        self,
        block_or_loop: BlockHandle | LoopHandle | str,
        tensor_intrin: str,
        dispatch: str | None = None,
    ) -> None:
        """Replace a loop, or the loops that contain only this block, with a tile primitive."""
        node = self._resolve_node(block_or_loop)
        if isinstance(node, Block):
            around = get_loops(self._program.find_block(node.name)[0])
            exclusive_loops = [
                loop for loop in around if get_perfect_nest(loop)[-1].body == (node,)
            ]
            if not exclusive_loops:
                raise StepError(f"the block {node.name!r} shares each of its loops", node)
            node = exclusive_loops[0]
        dispatch = self._resolve_value(dispatch)
        self._commit(tensorize(self._program, node.var, str(tensor_intrin), dispatch))

    @record_step
    def sample_perfect_tile(
        self,
        loop: LoopHandle,
        n: int,
        max_innermost_factor: int = 16,
        decision: Sequence[int | None] | None = None,
    ) -> list[Sample]:
        """Sample `n` factors for `split` whose product is the loop's extent."""
        var = self._resolve_loop(loop)
        _, node = self._program.find_loop(var)
        extent = get_constant_int(self._program.create_analyzer().simplify(node.extent))
        fixed = None if decision is None else self._resolve_list(decision)
        sizes = self._resolve_int(n), self._resolve_int(max_innermost_factor)
        extent = extent if extent and extent > 0 else None
        factors = sampling.sample_tile_factors(self._rng, extent, *sizes, fixed)
        self._recorded_args["decision"] = factors
        return list(map(self._create_sample, factors))

    @record_step
    def sample_categorical(
        self,
        candidates: Sequence[Any],
        probs: Sequence[float] | None = None,
        decision: int | None = None,
    ) -> Sample:
        """Sample one of `candidates`. `decision` is its index."""
        values = self._resolve_list(candidates)
        weights = None if probs is None else self._resolve_list(probs)
        fixed = None if decision is None else self._resolve_int(decision)
        index = sampling.sample_category(self._rng, len(values), weights, fixed)
        self._recorded_args["decision"] = index
        return self._create_sample(values[index])

    def _resolve_list(self, values: Any) -> tuple[Any, ...]:
        if not isinstance(listed := self._resolve_value(values), tuple):
            raise StepError(f"expected a list, but got {values!r:.60}")
        return listed

    def _resolve_block(self, block: BlockHandle | str) -> Block:
        name = self._resolve_block_name(block)
        return self._program.find_block(name)[1]

    def _resolve_block_and_loop(
        self, block: BlockHandle | str, loop: LoopHandle
    ) -> tuple[str, Var]:
        var, function = self._resolve_loop(loop), self._function
        name = self._resolve_block_name(block)
        if function != self._function:
            raise StepError("the block and the loop are in different functions")
        return name, var

    def _resolve_buffer(self, block: BlockHandle | str, which: Sequence[Any] | str) -> Buffer:
        """Return the buffer `which`: a name, or "read" or "write" with a name or an index."""
        node = self._resolve_block(block)
        lists = {"read": list_inputs(node), "write": list_outputs(node)}
        match which:
            case str(key):
                verb, known = "use", lists["read"] + lists["write"]
            case ["read" | "write" as verb, key]:
                known = lists[verb]
            case _:
                raise StepError(f"expected a name, ('read', n) or ('write', n), but got {which!r}")
        for index, buffer in enumerate(known):
            if key in (index, buffer.name):
                return buffer
        listed = ", ".join(f"{i} is {buffer.name!r}" for i, buffer in enumerate(known)) or "none"
        raise StepError(f"{node.name!r} does not {verb} a buffer {key!r} ({listed})", node)


def _get_annotations(node: Block | For) -> dict[str, Any]:
    return node.annotations if isinstance(node, For) else node.attrs
