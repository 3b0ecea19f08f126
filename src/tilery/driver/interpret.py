"""`tilery.interpret`: the reference, or a GPU's simulator."""

from __future__ import annotations

from typing import Any

from tilery.base import Target
from tilery.graph import interpreter
from tilery.ir.recursion import call_with_recursion_retry
from tilery.lower.backend import get_backend


def interpret(program: Any, target: Target | str | None = None, precision: str = "float32") -> Any:
    """Return a reference interpreter of a `PrimFunc`, `Function`, `IRModule` or `Schedule`.

    Every index is checked, and uninitialized memory holds NaN. With a CUDA `target`, `program` is
    any source that `compile` takes, and the kernels generated at `precision` are simulated.
    """
    device = None if target is None else Target.create(target)
    if device is None or "simulate" not in (backend := get_backend(device.kind)).features:
        return interpreter.interpret(program)
    from tilery.driver.compilation.pipeline import lower_module
    from tilery.driver.compilation.sources import import_module

    return call_with_recursion_retry(
        lambda: backend.simulate(lower_module(import_module(program), device, precision), device)
    )
