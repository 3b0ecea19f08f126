"""Helpers of the CUDA tile variants: registration, thread groups and register fragments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilery.ir import get_constant_int
from tilery.lower.dispatch import DispatchContext, Predicate, fail, predicate, register_dispatch
from tilery.lower.tiles_inline import variant_function
from tilery.targets.cuda.threads import ThreadGroup, get_block_size
from tilery.tensor import Body, Buffer, Declare, PrimFunc, Region, TileCall
from tilery.tensor.layouts import Spread

Emit = Callable[[TileCall, DispatchContext, ThreadGroup], Body]


def _has_full_groups(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    size, block = ThreadGroup.get_size(call.scope, context.launch), get_block_size(context.launch)
    reason = f"a block of {block} threads would leave a {call.scope} of {size} partly active"
    return size > 0 and block % size == 0, reason


def register_variant(
    ops: Any, name: str, priority: int, *when: Predicate
) -> Callable[[Emit], Emit]:
    """Register a variant in which each thread of the scope runs `emit(call, context, group)`."""

    def register_emitter(emit: Emit) -> Emit:
        def build_variant(call: TileCall, context: DispatchContext) -> PrimFunc:
            body = ThreadGroup.emit_in_scope(
                call.scope, context.launch, partial(emit, call, context)
            )
            return variant_function(call, lambda _: body)

        predicates = [predicate("scope", _has_full_groups), *when]
        for op in ops:
            decorate = register_dispatch(
                op, "cuda", variant=name, priority=priority, when=predicates
            )
            decorate(build_variant)
        return emit

    return register_emitter


def get_regions(call: TileCall) -> list[Region]:
    return [operand for operand in call.operands if isinstance(operand, Region)]


def is_spread(region: Region) -> bool:
    return isinstance(region.buffer.layout, Spread)


def declare_fragment(region: Region, group: ThreadGroup) -> tuple[Spread, Declare]:
    """Return the layout of a tile in registers, and a view of this thread's fragment."""
    buffer, layout = region.buffer, region.buffer.layout
    assert isinstance(layout, Spread)
    if tuple(map(get_constant_int, region.shape)) != layout.shape:
        fail(f"{buffer.name} is spread over threads, so a call must take all of it")
    if group.size % layout.threads:
        fail(f"{buffer.name} is spread over {layout.threads} threads, not {group.size}")
    fragment = Buffer.create(buffer.name, layout.registers, buffer.dtype, scope="local")
    return layout, Declare(fragment, buffer.address())
