"""Scratch memory: a stack of blocks for each thread, retained between calls.

Retaining them avoids the page faults of new memory. A block that has been oversized for many
allocations is freed, as are a thread's blocks when it exits.
"""

from __future__ import annotations

from typing import Any

from tilery.base import HANDLE, INT32, INT64
from tilery.codegen.entry.frame import call_int32, call_int64, create_c_function, view_words
from tilery.ir import Expr
from tilery.runtime.memory import HUGE_PAGE, MADV_HUGEPAGE
from tilery.script import tirx as T
from tilery.tensor import Buffer, PrimFunc

_MAX_BYTES = 1 << 46
_MAX_SLACK_BYTES, _MAX_OVERSIZED_USES = 32 << 20, 200

# A thread's stack is a linked list of levels. The head's _BLOCK points to the top level.
_NEXT, _BLOCK, _SIZE, _OVERSIZED_USES, _WORDS = range(5)


def _allocate_level() -> Expr:
    return call_int64("calloc", _WORDS, 8)


@T.inline
def _get_stack() -> Any:
    """Return the head of the calling thread's stack."""
    once = T.alloc_buffer((3,), INT64, scope="static")
    begun, ready, key = (once[word].address() for word in (0, 1, 2))
    while T.atomic_load(INT64, ready).equal(0):
        # A child that was forked during the initialization repeats it.
        process_id = call_int32("getpid").astype(INT64)
        if ~T.atomic_exchange(begun, process_id).equal(process_id):
            call_int32("pthread_key_create", key, T.function_address("tilery_drop"))
            T.atomic_store(ready, T.int64(1))
    existing = call_int64("pthread_getspecific", once[2])
    if existing > 0:
        return existing
    address = _allocate_level()
    head = view_words(address)
    head[_BLOCK] = address
    call_int32("pthread_setspecific", once[2], address)
    return address


@T.inline
def _get_mark() -> Any:
    head = view_words(call_int64("tilery_stack"))
    return head[_BLOCK]


@T.inline
def _release_to_mark(mark: Expr) -> None:
    head = view_words(call_int64("tilery_stack"))
    head[_BLOCK] = mark


@T.inline
def _replace_block(level: Buffer, size: Expr) -> None:
    call_int32("free", level[_BLOCK])
    align = T.select(size >= HUGE_PAGE, HUGE_PAGE, 128)
    padded_size = T.ceildiv(size + 1, align) * align
    level[_BLOCK] = call_int64("aligned_alloc", align, padded_size)
    level[_SIZE] = T.select(level[_BLOCK] > 0, padded_size, 0)
    if level[_SIZE] > HUGE_PAGE:
        call_int32("madvise", level[_BLOCK], padded_size, T.int32(MADV_HUGEPAGE))


@T.inline
def _push_block(count: Expr, itemsize: Expr) -> Any:
    """Return a block for `count` items, valid until an earlier mark is released; or null."""
    if (count < 0) | (count > _MAX_BYTES):
        return 0
    size = count * itemsize
    head = view_words(call_int64("tilery_stack"))
    top = view_words(head[_BLOCK])
    if top[_NEXT].equal(0):
        top[_NEXT] = _allocate_level()
        if top[_NEXT].equal(0):
            return 0
    head[_BLOCK] = top[_NEXT]
    level = view_words(top[_NEXT])
    level[_OVERSIZED_USES] = T.select(
        level[_SIZE] > 4 * size + _MAX_SLACK_BYTES, level[_OVERSIZED_USES] + 1, 0
    )
    if (level[_SIZE] <= size) | (level[_OVERSIZED_USES] > _MAX_OVERSIZED_USES):
        _replace_block(level, size)
    return level[_BLOCK]


@T.inline
def _free_above(address: Expr) -> None:
    base = view_words(address)
    while base[_NEXT] > 0:
        first = T.bind(base[_NEXT])
        level = view_words(first)
        base[_NEXT] = level[_NEXT]
        call_int32("free", level[_BLOCK])
        call_int32("free", first)


@T.inline
def _free_stack(head: Expr) -> None:
    _free_above(head)
    call_int32("free", head)


@T.inline
def _trim_stack() -> None:
    """Free the calling thread's blocks that are not in use."""
    _free_above(call_int64("tilery_mark"))


def create_scratch_functions() -> dict[str, PrimFunc]:
    return {
        "tilery_stack": create_c_function(_get_stack),
        "tilery_mark": create_c_function(_get_mark),
        "tilery_release": create_c_function(_release_to_mark, returns=INT32),
        "tilery_push": create_c_function(_push_block, returns=HANDLE),
        "tilery_drop": create_c_function(_free_stack, returns=INT32),
        "tilery_trim": create_c_function(_trim_stack, returns=INT32),
    }
