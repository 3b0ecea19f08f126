"""`check_variant`: a variant, compiled or interpreted, against its primitive's defining loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tilery.base import Target
from tilery.driver.compilation.artifacts import compile_artifact
from tilery.graph.interpreter import interpret
from tilery.ir import IRModule
from tilery.lower.dispatch_check import compare_variant, sample_calls
from tilery.lower.tiles import lower_tiles
from tilery.runtime.host import get_thread_count
from tilery.runtime.model import Model
from tilery.tensor import TileCall


def check_variant(
    op: str,
    variant: str,
    calls: Iterable[TileCall] | None = None,
    *,
    dtype: str = "float32",
    target: Target | str = "cpu",
    precision: str = "float32",
    tolerance: float | None = None,
    compiled: bool = True,
) -> int:
    """Raise `VariantError` unless `variant` computes what the defining loops of `op` do.

    It runs on `calls`, or else on sample calls with `dtype`, with random data and dynamic
    dimensions that leave tails. Calls that it rejects are skipped, and the number that it accepted
    is returned. Unless `compiled`, it runs in the interpreter, which checks every index.
    """
    device = Target.create(target)

    def build_callable(module: IRModule) -> Callable[..., Any]:
        if compiled:
            return Model(
                compile_artifact(module, device, precision).load_program(get_thread_count(None))
            )
        return interpret(lower_tiles(module, device, precision)[0])["main"]

    test_calls = sample_calls(op, dtype) if calls is None else calls
    return compare_variant(test_calls, variant, device, precision, build_callable, tolerance)
