"""Applying tuning records to a module.

A candidate may hold a schedule's "trace", the "variants" of a function's tile calls by index,
and the "choices" of the library's templates by name.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from tilery.base import ArgumentError, TileryError
from tilery.driver.compilation.pipeline import collect_reachable_functions
from tilery.driver.database import BestRecords
from tilery.ir import IRModule, compute_fingerprint, find, substitute
from tilery.lower.dispatch import list_registered_schedules
from tilery.schedule import Schedule, Trace
from tilery.tensor import Invoke, PrimFunc, TileCall


def compute_tuning_key(func: PrimFunc) -> str:
    """Return a structural hash of `func` that ignores its name and visibility."""
    return compute_fingerprint(_strip_visibility(func))


def _strip_visibility(func: PrimFunc) -> PrimFunc:
    attrs = {k: v for k, v in func.attrs.items() if k not in ("private", "global_symbol")}
    return func.replace(attrs=attrs)


def extract_function(module: IRModule, name: str) -> IRModule:
    """Return a module with the tensor function `name` as "main", and its callees."""
    names = collect_reachable_functions(module, (c.callee for c in find(module[name], Invoke)))
    callees = {n: module[n].replace(attrs=module[n].attrs | {"private": True}) for n in names}
    return IRModule(callees | {"main": _strip_visibility(module[name])})


def apply_best_records(module: IRModule, records: BestRecords) -> IRModule:
    """Return `module` with each kernel's first record that is still applicable."""
    keys = {
        n: compute_tuning_key(f) for n, f in module.functions.items() if isinstance(f, PrimFunc)
    }
    for name, key in keys.items():
        for candidate in records.get(key, ()):
            with contextlib.suppress(TileryError):
                module = apply_candidate(module, name, candidate)
                break
    if len(keys) == len(module.functions):
        return module
    # A graph's kernels do not exist yet, so the module carries all choices for a later lookup.
    choices = {
        key: candidate["choices"]
        for key, candidates in records.items()
        for candidate in reversed(candidates)
        if isinstance(candidate.get("choices"), dict)
    }
    return _add_choices(module, choices)


def apply_candidate(module: IRModule, name: str, candidate: Mapping[str, Any]) -> IRModule:
    """Return `module` with `candidate` applied to its tensor function `name`."""
    kinds = {"choices", "variants", "trace"}
    if candidate.keys() - kinds or not all(isinstance(value, dict) for value in candidate.values()):
        raise ArgumentError(f"The record {candidate!r:.80} is not valid for the kernel {name!r}.")
    func = module[name]
    if "variants" in candidate:
        func = _force_variants(func, candidate["variants"])
    if "trace" in candidate:
        schedule = Schedule(extract_function(module.with_functions({name: func}), name))
        Trace.from_json(candidate["trace"]).apply_to_schedule(schedule)
        func = schedule.mod["main"].replace(attrs=func.attrs | schedule.mod["main"].attrs)
    module = module.with_functions({name: func})
    return _add_choices(module, {name: candidate["choices"]}) if "choices" in candidate else module


def _add_choices(module: IRModule, choices: dict[str, Any]) -> IRModule:
    """Merge `choices` into the module attribute that the pass pipeline reads."""
    merged = module.attrs.get("choices", {}) | choices
    return module.replace(attrs=module.attrs | {"choices": merged})


def _force_variants(func: PrimFunc, variants: Mapping[str, Any]) -> PrimFunc:
    calls = {str(index): call for index, call in enumerate(find(func, TileCall))}
    known = list_registered_schedules()
    for index, variant in variants.items():
        call = calls.get(index)
        if call is None or not any(variant in names for names in known.get(call.op, {}).values()):
            raise ArgumentError(f"There is no variant {variant!r} for the tile call {index}.")
    return substitute(func, {calls[p]: calls[p].replace(dispatch=v) for p, v in variants.items()})
