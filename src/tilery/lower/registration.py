"""Adding and removing target kinds that are defined outside the package."""

from collections.abc import Iterable

from tilery.base import ArgumentError, Target
from tilery.base.target import register_targets, unregister_targets
from tilery.lower.backend import EXTERNAL_BACKENDS, Backend, list_target_kinds
from tilery.lower.dispatch import remove_variants


def register_backend(backend: Backend, targets: Iterable[Target]) -> None:
    """Add the target kind `backend.kind`, or raise `ArgumentError` if it already exists.

    Each of `targets` must be of that kind, and gets the name "kind:model". The first is also named
    "kind". While a backend is registered, the disk cache is not used for models.
    """
    if backend.kind in list_target_kinds():
        raise ArgumentError(f"The target kind {backend.kind!r} already has a backend.")
    register_targets(backend.kind, list(targets))
    EXTERNAL_BACKENDS[backend.kind] = backend


def unregister_backend(kind: str) -> None:
    """Remove the backend of `kind`, its targets and all of its tile variants.

    Raise `ArgumentError` unless `register_backend` added `kind`.
    """
    if EXTERNAL_BACKENDS.pop(kind, None) is None:
        raise ArgumentError(f"No backend was registered for the target kind {kind!r}.")
    unregister_targets(kind)
    remove_variants(kind)
