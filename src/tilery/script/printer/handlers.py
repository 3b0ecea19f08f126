"""The printer's dispatch table. Each handler converts one type of node to a Doc."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tilery.base import ArgumentError, IRError

#: Called with the node, its `AccessPath` and the `Printer`.
type Handler = Callable[[Any, Any, Any], Any]

DEFAULT_TOKEN = ""


class HandlerTable:
    """Handlers by dispatch token and node type. A class's handler also serves its subclasses."""

    def __init__(self) -> None:
        self._handlers: dict[tuple[str, type], Handler] = {}
        self._fallback: Handler | None = None
        self._cache: dict[tuple[str, type], Handler] = {}

    def register[H: Handler](self, kind: type, token: str = DEFAULT_TOKEN) -> Callable[[H], H]:
        """Return a decorator that registers a handler for the type `kind` under `token`."""

        def add_handler(handler: H) -> H:
            if (token, kind) in self._handlers:
                raise ArgumentError(f"{_describe_key(kind, token)} already has a handler.")
            self._handlers[token, kind] = handler
            self._cache.clear()
            return handler

        return add_handler

    def remove(self, kind: type, token: str = DEFAULT_TOKEN) -> None:
        """Remove the handler for the type `kind` under `token`."""
        if self._handlers.pop((token, kind), None) is None:
            raise ArgumentError(f"{_describe_key(kind, token)} has no handler to remove.")
        self._cache.clear()

    def set_fallback[H: Handler](self, handler: H) -> H:
        """Set the handler for all types that have no other."""
        if self._fallback is not None:
            raise ArgumentError("The table already has a fallback.")
        self._fallback = handler
        return handler

    def remove_fallback(self) -> None:
        """Remove the fallback handler, if there is one."""
        self._fallback = None

    def find(self, kind: type, token: str = DEFAULT_TOKEN) -> Handler:
        """Return the handler for `token`, or else for the default token, or else the fallback."""
        if cached := self._cache.get((token, kind)):
            return cached
        for key in itertools.product((token, DEFAULT_TOKEN), kind.__mro__):
            if key in self._handlers:
                return self._cache.setdefault((token, kind), self._handlers[key])
        if self._fallback is None:
            raise IRError(f"{_describe_key(kind, token)} has no handler in the printer's table.")
        return self._fallback


def _describe_key(kind: type, token: str) -> str:
    return f"The type {kind.__qualname__} with the dispatch token {token!r}"


table = HandlerTable()
