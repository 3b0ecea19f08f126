"""The built-in backends, and what a program needs to add a kind of target."""

from tilery.base import PrecisionPolicy
from tilery.lower.backend import Backend, LoweredModule, get_backend
from tilery.lower.bounds import check_bounds
from tilery.lower.context import CompileContext
from tilery.lower.plain_loops import emit_plain_loops
from tilery.lower.registration import register_backend, unregister_backend

__all__ = [
    "Backend",
    "CompileContext",
    "LoweredModule",
    "PrecisionPolicy",
    "check_bounds",
    "emit_plain_loops",
    "get_backend",
    "register_backend",
    "unregister_backend",
]
