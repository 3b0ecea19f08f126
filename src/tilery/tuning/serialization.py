"""Serializing the user's functions, variants and operators for worker processes."""

from __future__ import annotations

import functools
import io
import linecache
import marshal
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from tilery.base import ArgumentError
from tilery.graph.registry import get_operators, operator
from tilery.lower import dispatch

_INSTALL_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CachedFunction = type(functools.cache(int))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps what the script parser needs of a function: its file's name, and the text in it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        #: Entries for `linecache`, since a worker has no file for a notebook's cell.
        self.sources: dict[str, tuple[int, None, list[str], str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            name = value.co_filename
            self.sources[name] = 0, None, linecache.getlines(name), name
            return marshal.loads, (marshal.dumps(value),)
        # A cached function that cannot be found by its name, as a macro has, is cached anew.
        if isinstance(value, _CachedFunction):
            by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
            if "<locals>" in value.__qualname__ or value.__module__ in by_value:
                return functools.cache, (value.__wrapped__,)
        return super().reducer_override(value)


def _list_local_modules(functions: Iterable[Any]) -> list[ModuleType]:
    """Return the modules of `functions` that are not installed, which a worker may not find."""
    names = {getattr(getattr(f, "func", f), "__module__", None) or "" for f in functions}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules.get(name) for name in sorted(names) if not name.startswith("tilery.")]
    paths = _INSTALL_DIRECTORIES
    return [m for m in modules if m and not getattr(m, "__file__", paths[0]).startswith(paths)]


def serialize_hooks(*functions: Callable[..., Any] | None) -> bytes:
    """Serialize `functions` with this process's registered variants and operators."""
    variants = {
        (op, kind): dispatch.list_variants(op, kind)
        for op, kinds in dispatch.list_registered_schedules().items()
        for kind in kinds
    }
    builtins = {key: [v.name for v in group if v.is_builtin] for key, group in variants.items()}
    added = [(key, v) for key, group in variants.items() for v in group if not v.is_builtin]
    defined = {
        name: definition.define
        for name, definition in get_operators().items()
        if not definition.define.__module__.startswith("tilery.")
    }
    user_functions = [*filter(None, functions), *defined.values()]
    user_functions += [f for _, v in added for f in (v.build, *(test.test for test in v.when))]
    modules, file = _list_local_modules(user_functions), io.BytesIO()
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        (pickler := _Pickler(file)).dump((functions, builtins, added, defined))
    except (pickle.PicklingError, TypeError) as error:
        message = f"A function, variant or operator cannot be sent to the workers: {error}"
        raise ArgumentError(message) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return pickle.dumps((pickler.sources, file.getvalue()))


def deserialize_hooks(data: bytes) -> tuple[Any, ...]:
    """Register the variants and operators in `data`, and return its functions."""
    sources, pickled = pickle.loads(data)
    linecache.cache.update(sources)
    functions, builtins, added, defined = pickle.loads(pickled)
    for op, kinds in dispatch.list_registered_schedules().items():
        for kind, names in kinds.items():
            for name in set(names) - set(builtins.get((op, kind), ())):
                dispatch.unregister_dispatch(op, kind, name)
    for key, v in added:
        dispatch.register_dispatch(
            *key, variant=v.name, priority=v.priority, when=v.when, formats=v.formats
        )(v.build)
    for name in defined.keys() - get_operators().keys():
        operator(name)(defined[name])
    return tuple(functions)


def get_registry_state() -> tuple[object, ...]:
    """Return a value that changes whenever a variant or an operator is added or removed."""
    listed = dispatch.list_registered_schedules()
    variants = [dispatch.list_variants(op, kind) for op in listed for kind in listed[op]]
    return variants, list(get_operators())
