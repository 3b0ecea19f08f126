"""Loading object code into this process."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llvmlite import binding as llvm

from tilery.base import TileryError
from tilery.runtime.host import apply_cpu_quota

_ELF_SYMBOL, _GLOBAL = struct.Struct("<IBxH16x"), 1


@dataclass(frozen=True)
class ObjectCode:
    #: Object files, which may call each other.
    images: tuple[bytes, ...]
    #: The symbols that it exports.
    symbols: tuple[str, ...]


class LinkedCode:
    """Code in memory, freed with this object. Each has its own JIT: a shared one never shrinks."""

    def __init__(self, code: ObjectCode, imports: Mapping[str, int]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in code.images:
            builder.add_object_img(image)
        for symbol, address in imports.items():
            builder.import_symbol(symbol, address)
        for symbol in code.symbols:
            builder.export_symbol(symbol)
        jit = llvm.create_lljit_compiler(use_jit_link=True)
        try:
            tracker = builder.link(jit, "code")
        except RuntimeError as error:
            missing = ", ".join(sorted(_find_undefined_symbols(code) - imports.keys()))
            cause = f"it calls {missing}, which this process lacks" if missing else error
            raise TileryError(f"Cannot load the compiled code: {cause}.") from None
        self.addresses = {**imports, **{symbol: int(tracker[symbol]) for symbol in code.symbols}}
        # Not at exit, when other threads may still be running it.
        weakref.finalize(self, _unload_code, tracker, jit).atexit = False

    def get_address(self, symbol: str) -> int:
        return self.addresses[symbol]


def _find_undefined_symbols(code: ObjectCode) -> set[str]:
    """Return the symbols that `code` references and that neither it nor the process defines."""
    referenced, defined = set[str](), set[str]()
    for image in code.images:
        sections = {s.name(): s.data() for s in llvm.ObjectFileRef.from_data(image).sections()}
        for start, kind, section in _ELF_SYMBOL.iter_unpack(sections.get(b".symtab", b"")):
            if kind >> 4 == _GLOBAL:
                name = sections[b".strtab"][start:].partition(b"\0")[0].decode()
                (defined if section else referenced).add(name)
    return {name for name in referenced - defined if not hasattr(ctypes.CDLL(None), name)}


def _unload_code(tracker: Any, jit: Any) -> None:
    tracker.close()
    jit.close()
    # This thread's cached scratch memory was probably sized for the unloaded code.
    for support in list(_support_libraries.values()):
        ctypes.CFUNCTYPE(None)(support.get_address("tilery_trim"))()


#: For each interface, the first support library that was loaded with those symbols. Its threads
#: and its memory outlive models. An artifact of another release has another interface.
_support_libraries: dict[frozenset[str], LinkedCode] = {}


def link_support(support: ObjectCode) -> LinkedCode:
    if (interface := frozenset(support.symbols)) not in _support_libraries:
        library = _support_libraries.setdefault(interface, LinkedCode(support, {}))
        apply_cpu_quota(library.get_address)
    return _support_libraries[interface]


def link_code(code: ObjectCode, support: ObjectCode) -> LinkedCode:
    return LinkedCode(code, link_support(support).addresses)
