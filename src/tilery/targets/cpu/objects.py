"""Compilation of tensor functions to object code.

A shared microkernel, such as a `gemm` variant's function, is the same in every model. So it is
compiled separately, once, and cached. Each kernel of a model is a compilation unit too, cached by
its lowered IR, so that a model with other weights or with some equal kernels reuses the code.
"""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tilery.base import Target
from tilery.base.fork import ForkSafeLock
from tilery.base.threads import run_in_thread
from tilery.codegen.emitter import emit_llvm
from tilery.codegen.entry.frame import with_attrs
from tilery.codegen.entry.support import create_entry_support_module
from tilery.codegen.llvm import MAX_CONCURRENT_MODULES, compile_object
from tilery.codegen.writer import get_local_symbol
from tilery.ir import IRModule, Text, compute_fingerprint, walk
from tilery.lower.tiles import get_microkernel_symbol
from tilery.runtime import cache, keys
from tilery.runtime.artifact import Artifact
from tilery.runtime.jit import ObjectCode, link_support
from tilery.targets.cpu.support import create_support_module
from tilery.tensor import Invoke, PrimFunc

#: A module with fewer functions is one unit, which takes too little time to be worth caching.
_MIN_FUNCTIONS_TO_PARTITION = 8
_support_lock = ForkSafeLock()
#: Threads that emit at once only share the GIL, and LLVM would be idle until they all finish.
_emitter_lock = ForkSafeLock()


def compile_module(module: IRModule, target: Target) -> tuple[ObjectCode, tuple[str, ...]]:
    """Return the code and its LLVM modules. Emission and compilation are pipelined."""
    microkernels = {name: f for name, f in module.functions.items() if f.attrs.get("routine")}
    functions = {name: f for name, f in module.functions.items() if name not in microkernels}
    pending = [run_in_thread(_compile_microkernel, f, target) for f in microkernels.values()]
    symbols = {name: get_microkernel_symbol(kernel) for name, kernel in microkernels.items()}
    if len(functions) < _MIN_FUNCTIONS_TO_PARTITION:
        text = _emit_text(module, target, symbols)
        results = [(compile_object(text, target), text)]
    else:
        symbols |= {
            n: n if f.attrs.get("export") else get_local_symbol(n) for n, f in functions.items()
        }
        module = module.with_functions(with_attrs(functions, shared=True))
        results = _compile_units(_partition_module(module, symbols), target)
    images, texts = zip(*results, *(wait() for wait in pending))
    return ObjectCode(images, _list_exports(module)), texts


@dataclass(frozen=True)
class _Unit:
    """The complete input of one `emit_llvm`, and thus all that its cache key must cover."""

    module: IRModule
    #: The symbols of the functions of `module` that other units define.
    externals: dict[str, str]


def _partition_module(module: IRModule, symbols: Mapping[str, str]) -> Iterator[_Unit]:
    """Yield a unit for each kernel and each body of a public function, and one for the entries."""
    references: dict[str, list[str]] = {}
    declarations: dict[str, PrimFunc] = {}
    groups: dict[str, list[str]] = defaultdict(list)
    for name, function in module.functions.items():
        references[name], callees = [], []
        if not function.attrs.get("routine"):
            is_separate = function.attrs.get("private") or name.endswith(".body")
            groups[name if is_separate else ""].append(name)
            nodes = [x for x in walk(function.body) if isinstance(x, Invoke | Text)]
            callees = [x.callee for x in nodes if isinstance(x, Invoke)]
            texts = [x.value for x in nodes if isinstance(x, Text) and x.value in symbols]
            references[name] = callees + texts
        # A declaration keeps its callees, from which the emitter detects recursion.
        calls = tuple(Invoke(callee, ()) for callee in dict.fromkeys(callees))
        declarations[name] = function.replace(body=calls)
    for names in groups.values():
        functions, pending = {name: module[name] for name in names}, list(names)
        while pending:
            for name in references[pending.pop()]:
                if name not in functions:
                    functions[name] = declarations[name]
                    pending.append(name)
        yield _Unit(IRModule(functions), {n: symbols[n] for n in functions if n not in names})


def _compile_units(units: Iterable[_Unit], target: Target) -> list[tuple[bytes, str]]:
    """Return the object file and the LLVM text of each unit, from the cache if it is there."""
    entries: dict[str, Artifact | None] = {}
    pending: dict[str, Callable[[], Artifact]] = {}
    running: deque[Callable[[], Artifact]] = deque()
    for unit in units:
        key = keys.compute_key(compute_fingerprint(unit.module), unit.externals, target)
        entries[key] = cache.load_entry(key, Artifact.read)
        if not entries[key]:
            text = _emit_text(unit.module, target, unit.externals)
            if len(running) > MAX_CONCURRENT_MODULES:
                running.popleft()()
            pending[key] = run_in_thread(_create_entry, text, (), target)
            running.append(pending[key])
    created = {key: wait() for key, wait in pending.items()}
    size = sum(entry.size for entry in created.values())
    cache.store_entries({key: entry.write for key, entry in created.items()}, size)
    results = [entry or created[key] for key, entry in entries.items()]
    return [(entry.code.images[0], _get_llvm_text(entry)) for entry in results]


def _emit_text(module: IRModule, target: Target, externals: Mapping[str, str]) -> str:
    with _emitter_lock:
        return emit_llvm(module, target, externals)


def _create_entry(text: str, exports: tuple[str, ...], target: Target) -> Artifact:
    """Compile the LLVM module `text` to a cache entry, which holds the text as its details."""
    code, packed = ObjectCode((compile_object(text, target),), exports), text.encode()
    no_weights = np.empty(0, np.uint8)
    return Artifact(target, (), code, ObjectCode((), ()), zlib.compress(packed, 1), no_weights)


def _get_llvm_text(entry: Artifact) -> str:
    return zlib.decompress(entry.details).decode()


def compile_support_library(target: Target) -> ObjectCode:
    """Return the code that every model links against. Concurrent callers compile it once."""
    with _support_lock:
        return _compile_support_library(target)


def get_support_address(symbol: str) -> int:
    """Return the address of a function of the host's support library, for the interpreter."""
    return link_support(compile_support_library(Target.create("cpu"))).get_address(symbol)


@functools.cache
def _compile_support_library(target: Target) -> ObjectCode:
    def create_module() -> IRModule:
        return create_support_module(target).with_functions(create_entry_support_module().functions)

    return compile_cached("support", create_module, target)[0]


@functools.lru_cache(64)
def _compile_microkernel(kernel: PrimFunc, target: Target) -> tuple[bytes, str]:
    module = IRModule(with_attrs({get_microkernel_symbol(kernel): kernel}, export=True))
    code, text = compile_cached(get_microkernel_symbol(kernel), lambda: module, target)
    return code.images[0], text


def compile_cached(
    name: str, create_module: Callable[[], IRModule], target: Target
) -> tuple[ObjectCode, str]:
    """Return the code and the LLVM text of the module `name`, from the cache if it is there."""
    key = keys.compute_key(name, target)
    if not (entry := cache.load_entry(key, Artifact.read)):
        module = create_module()
        entry = _create_entry(_emit_text(module, target, {}), _list_exports(module), target)
        cache.store_entry(key, entry.write, entry.size)
    return entry.code, _get_llvm_text(entry)


def _list_exports(module: IRModule) -> tuple[str, ...]:
    return tuple(name for name, func in module.functions.items() if func.attrs.get("export"))
