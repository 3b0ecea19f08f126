"""Running LLVM on the emitter's text.

llvmlite holds one global lock during each call. LLVM itself is thread-safe if threads share no
context and no target machine, so optimization and code generation bypass that lock.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import queue
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import binding as llvm

from tilery.base import Target
from tilery.base.fork import ForkSafeLock
from tilery.runtime.host import get_thread_count

PTX_TRIPLE = "nvptx64-nvidia-cuda"
MAX_CONCURRENT_MODULES = 16
#: A thread holds one while it is in LLVM. It guards the target machines of that slot.
_SLOT_LOCKS = tuple(ForkSafeLock(blocks_fork=True) for _ in range(MAX_CONCURRENT_MODULES))


@functools.cache
def _get_free_slots(process_id: int) -> queue.LifoQueue[int]:
    """Return a queue of one slot per CPU. A forked child has another `process_id`, and queue."""
    slots = queue.LifoQueue[int]()
    for slot in reversed(range(min(get_thread_count(None), MAX_CONCURRENT_MODULES))):
        slots.put(slot)
    return slots


@contextlib.contextmanager
def _acquire_target_machine(target: Target) -> Iterator[Any]:
    """Wait for a free slot, and yield a target machine that no other thread is using."""
    slots = _get_free_slots(os.getpid())
    slot = slots.get()
    try:
        with _SLOT_LOCKS[slot]:
            yield _get_target_machine(target, slot)
    finally:
        slots.put(slot)


def _get_unlocked_function(name: str) -> Any:
    """Return the function `name` of llvmlite's C library, without the wrapper that locks."""
    wrapper = getattr(llvm.ffi.lib, name)
    return getattr(wrapper, "_cfn", wrapper)


@functools.cache
def _shorten_shared_pointers() -> None:
    """Use 32-bit pointers to shared memory, which saves registers. This affects only PTX."""
    llvm.set_option("tilery", "-nvptx-short-ptr")


@functools.cache
def _get_target_machine(target: Target, slot: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if target.kind == "cuda":
        _shorten_shared_pointers()
        ptx = llvm.Target.from_triple(PTX_TRIPLE)
        return ptx.create_target_machine(cpu=target.model, features="+ptx80", opt=2)
    features = [f"+{name}" for name in sorted(target.features)]
    if target.is_x86:
        features.append("+fast-dpwssd")  # There are enough accumulators to hide its latency.
    # A model's name would enable features that no check covers, and that a VM may lack. The
    # emitter passes it as "tune-cpu" instead.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.baseline_model,
        features=",".join(features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _optimize_module(text: str, machine: Any) -> Any:
    """Parse and optimize `text`. Its loops are already vectorized and unrolled."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()  # An error in a later stage would abort the process.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    options.slp_vectorization = False
    with llvm.create_pass_builder(machine, options) as builder:
        passes = builder.getModulePassManager()
        _get_unlocked_function("LLVMPY_RunNewModulePassManager")(passes, module, builder)
        # Its `close` frees nothing in llvmlite 0.50, where another base class hides this method.
        llvm.newpassmanagers.NewPassManager._dispose(passes)
        passes.detach()
    return module


def _generate_code(text: str, target: Target, is_object: bool) -> bytes:
    emit, library = _get_unlocked_function("LLVMPY_TargetMachineEmitToMemory"), llvm.ffi.lib
    with _acquire_target_machine(target) as machine, llvm.ffi.OutputString() as error:
        if not (buffer := emit(machine, _optimize_module(text, machine), int(is_object), error)):
            raise RuntimeError(str(error))
    try:
        size = library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def compile_object(text: str, target: Target) -> bytes:
    return _generate_code(text, target, is_object=True)


def compile_assembly(text: str, target: Target) -> str:
    return _generate_code(text, target, is_object=False).decode()


def link_modules(texts: Sequence[str]) -> str:
    if len(texts) == 1:
        return texts[0]
    context = llvm.create_context()
    linked, *others = (llvm.parse_assembly(text, context) for text in texts)
    for other in others:
        linked.link_in(other)
    return str(linked)
