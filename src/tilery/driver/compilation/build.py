"""From a module to an artifact: the whole compiler."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilery.base import Target
from tilery.driver.compilation.details import Details
from tilery.driver.compilation.pipeline import LoweringResult, dispatch_tiles, plan_module
from tilery.driver.compilation.sources import hash_module
from tilery.ir import IRModule
from tilery.ir.recursion import raise_recursion_limit
from tilery.lower.backend import get_backend
from tilery.passes.simplify import PASSES
from tilery.runtime import cache, keys
from tilery.runtime.artifact import Artifact

#: The code of a module with fewer bytes of weights is unlikely to serve other weights.
_MIN_BYTES_TO_CACHE_CODE = 1 << 20


def build_artifact(module: IRModule, target: Target, precision: str) -> Artifact:
    """Compile `module`. Its constants are freed early if the caller keeps no reference."""
    backend, modules = get_backend(target.kind), [module]
    del module  # `pop` passes on the only reference.

    def start_after_passes(stage: str, _: IRModule) -> None:
        if stage == PASSES[-1][0]:  # Any earlier, LLVM would add to the peak memory of the passes.
            backend.start_build(target)

    with raise_recursion_limit():
        planned = plan_module(modules.pop(), target, precision, start_after_passes)
        backend.start_packing(planned.weights, target)
        key, wait_for_block = None, planned.weights.wait_for_block
        if wait_for_block and (key := _compute_code_key(planned, target, precision)):
            if cached := cache.load_entry(key, Artifact.read):
                old = Details.from_bytes(cached.details)
                new = replace(Details.from_lowered(planned, old.llvm), dispatches=old.dispatches)
                return replace(cached, details=new.to_bytes(), weights=wait_for_block())
        lowered = dispatch_tiles(planned, target, precision)
        artifact, texts = backend.build_artifact(lowered, target)
        artifact = replace(artifact, details=Details.from_lowered(lowered, texts).to_bytes())
        if key:
            code = replace(artifact, weights=np.empty(0, np.uint8))
            cache.store_entry(key, code.write, code.size)
        return artifact


def _compute_code_key(planned: LoweringResult, target: Target, precision: str) -> str | None:
    """Return the cache key of the code, which covers the weights' layout and not their values.

    Everything that the values decide, such as a narrower storage, is part of `planned.module`.
    """
    if planned.weights.size < _MIN_BYTES_TO_CACHE_CODE or keys.is_customized():
        return None
    functions = hash_module(IRModule(planned.module.functions))
    return keys.compute_key("code", functions, repr(planned.signatures), target, precision)
