"""The script language (TVMScript): parsing, printing, saving and loading programs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilery.script.archive import load, save
    from tilery.script.parser.source import ScriptError
    from tilery.script.parser.text import parse
    from tilery.script.printer.output import assert_structural_equal

__all__ = ["ScriptError", "assert_structural_equal", "load", "parse", "save"]

#: The module of each export. It is imported lazily, since compilation needs only the macros of `T`.
_MODULES = {
    "ScriptError": "parser.source",
    "assert_structural_equal": "printer.output",
    "load": "archive",
    "save": "archive",
    "parse": "parser.text",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
