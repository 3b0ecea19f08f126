"""The dispatcher: it selects the variant for a tile call, and reports why others were rejected."""

from __future__ import annotations

import functools
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from tilery.arith import Analyzer
from tilery.base import ArgumentError, PrecisionPolicy, Target, TileryError, format_suggestion
from tilery.base.fork import ForkSafeLock
from tilery.ir import Expr
from tilery.ir.recursion import should_retry
from tilery.lower.backend import (
    EXTERNAL_BACKENDS,
    check_target_kind,
    get_backend,
    list_target_kinds,
)
from tilery.lower.tiles_inline import variant_function
from tilery.tensor import Buffer, PrimFunc, TileCall
from tilery.tensor.primitives import find_primitive


class DispatchFail(TileryError, RuntimeError):
    """Raised by a variant or a predicate to decline a call. Its message is the reason."""


class DispatchError(TileryError, RuntimeError):
    """Raised if no variant accepts a call, or if the variant that a call names does not exist.

    `report` has the outcome and the reasons for each variant, or is None if there was none to try.
    The error is chained to the last unexpected exception of a variant or predicate.
    """

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def fail(reason: str) -> NoReturn:
    """Decline the current call with `reason`, from a variant or a predicate, via `DispatchFail`."""
    raise DispatchFail(reason)


@dataclass(frozen=True)
class DispatchContext:
    """The compile-time information at a tile call, which predicates and variants receive.

    - `target`: a `Target`, or its name.
    - `scope`: the execution scope of the call.
    - `launch`: the extents of the enclosing thread bindings, by tag, such as "threadIdx.x".
    - `analyzer`: knows the ranges of the enclosing loops, and the enclosing conditions.
    - `in_loop`: whether the call is in a loop; None when a template asks which format to pack for.
    - `precision`: the name that was passed to `compile`.
    - `constants`: the contents of the buffers that are known at compile time.
    """

    target: Target
    scope: str = "thread"
    launch: Mapping[str, Expr] = field(default_factory=dict)
    analyzer: Analyzer = field(default_factory=Analyzer)
    in_loop: bool | None = None
    precision: str = "float32"
    constants: Mapping[Buffer, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", Target.create(self.target))

    @property
    def policy(self) -> PrecisionPolicy:
        """The `PrecisionPolicy` that `precision` names."""
        return PrecisionPolicy.create(self.precision)


@dataclass(frozen=True)
class Predicate:
    name: str
    test: Callable[[TileCall, DispatchContext], Any]

    def evaluate(
        self,
        call: TileCall,
        context: DispatchContext,
        on_error: Callable[[Exception], None] | None = None,
    ) -> tuple[bool, str | None]:
        """Return whether the condition holds and, if it does not, the reason or None.

        An exception is a rejection. `on_error` receives each one that is not a `DispatchFail`.
        """
        try:
            result = self.test(call, context)
            holds, reason = result if isinstance(result, tuple) else (result, None)
            return (True, None) if holds else (False, None if reason is None else str(reason))
        except DispatchFail as error:
            return False, str(error)
        except Exception as error:
            if should_retry(error):
                raise
            if on_error is not None:
                on_error(error)
            return False, f"raised {type(error).__name__}: {error}"


def predicate(name: str, fn: Callable[..., Any], **kwargs: Any) -> Predicate:
    """Return a condition for `register_dispatch(when=…)`, which reports list under `name`.

    `fn(call, context, **kwargs)` returns a bool or `(bool, reason)`, or calls `fail`. Any other
    exception is a rejection that names it. The result's `evaluate(call, context)` runs `fn` and
    returns `(bool, reason)`.
    """
    return Predicate(name, functools.partial(fn, **kwargs))


@dataclass(frozen=True, eq=False)
class Variant:
    """One implementation of a primitive. `formats` describes its operands to templates."""

    name: str
    priority: int
    when: tuple[Predicate, ...]
    build: Callable[[TileCall, DispatchContext], PrimFunc | None]
    formats: Any = None
    is_builtin: bool = False


@dataclass
class Attempt:
    """The outcome for a variant: "chosen", "rejected", "declined", "raised" or "not tried"."""

    variant: Variant
    outcome: str = "not tried"
    reasons: list[str] = field(default_factory=list)


@dataclass
class Report:
    """The attempts of one dispatch. `function` names the function that contains the call."""

    call: TileCall
    attempts: list[Attempt]
    function: str = ""
    #: The last exception that a predicate or a variant raised unexpectedly.
    error: Exception | None = None

    @property
    def chosen(self) -> Variant | None:
        return next((a.variant for a in self.attempts if a.outcome == "chosen"), None)

    def table(self) -> str:
        width = max(len("variant"), *(len(attempt.variant.name) for attempt in self.attempts))
        lines = [f"{'variant':{width}}  priority  outcome"]
        for attempt in self.attempts:
            variant = attempt.variant
            lines.append(f"{variant.name:{width}}  {variant.priority:8}  {attempt.outcome}")
            lines += [textwrap.indent(reason, " " * (width + 14)) for reason in attempt.reasons]
        return "\n".join(lines)

    def __str__(self) -> str:
        return f"{format_call(self.call)}\n{textwrap.indent(self.table(), '  ')}"


def format_call(call: TileCall) -> str:
    """Return `call` as script, without the declarations that the printer puts before it."""
    text = call.script().strip()
    return text[max(text.rfind("\nTx."), 0) :].strip()


_VARIANTS: dict[tuple[str, str], list[Variant]] = {}
#: The target kinds whose backend has registered its variants, and those that lost a built-in one.
_LOADED_KINDS: set[str] = set()
_MODIFIED_KINDS: set[str] = set()
_loading_lock = ForkSafeLock(blocks_fork=True)


def _load_builtins(kind: str) -> None:
    """Register the variants of the backend of `kind`, once."""
    with _loading_lock:
        if kind not in _LOADED_KINDS:
            _LOADED_KINDS.add(kind)  # First, since `register_dispatch` calls this function.
            try:
                get_backend(kind).register_variants()
            except BaseException:
                _LOADED_KINDS.remove(kind)
                raise


def register_dispatch[Build: Callable[..., PrimFunc | None]](
    op: str,
    target_kind: str,
    *,
    variant: str,
    priority: int = 0,
    when: Iterable[Predicate] | None = None,
    formats: Any = None,
) -> Callable[[Build], Build]:
    """Return a decorator that registers `(call, context) -> PrimFunc` as a variant of `Tx.op`.

    `variant` is its name, unique for `op` and `target_kind`; defining the same function again
    replaces it. Variants are tried by descending `priority`, then by name, and only if all
    predicates in `when` hold. `formats` is stored on the variant for templates to read.

    The function declines by calling `fail` or returning None. The parameters of its result bind to
    `call.operands` in order; a result without parameters captures the operands.
    """
    find_primitive(op)
    check_target_kind(target_kind)
    if not isinstance(variant, str) or not isinstance(priority, int):
        raise ArgumentError(f"variant={variant!r} must be a str, and priority={priority!r} an int.")
    predicates = tuple(when) if isinstance(when, Iterable) else () if when is None else None
    if predicates is None or not all(isinstance(item, Predicate) for item in predicates):
        raise ArgumentError(f"when must be a list of results of predicate(name, fn), got {when!r}.")

    def register_variant(build: Build) -> Build:
        is_builtin = _get_qualified_name(build)[0].startswith("tilery.")
        if not is_builtin:
            _load_builtins(target_kind)
        variants = _VARIANTS.setdefault((op, target_kind), [])
        if old := next((other for other in variants if other.name == variant), None):
            if _get_qualified_name(old.build) != _get_qualified_name(build):
                raise ArgumentError(f"Tx.{op} already has a {target_kind} variant {variant!r}.")
            variants.remove(old)
        variants.append(Variant(variant, priority, predicates, build, formats, is_builtin))
        variants.sort(key=lambda item: (-item.priority, item.name))
        return build

    return register_variant


def _get_qualified_name(build: Any) -> tuple[str, str]:
    build = build.func if isinstance(build, functools.partial) else build
    return getattr(build, "__module__", None) or "", getattr(build, "__qualname__", "")


def unregister_dispatch(op: str, target_kind: str, variant: str) -> Variant:
    """Remove and return the variant of `op` for `target_kind` that is named `variant`.

    Raise `DispatchError` if there is none. Built-in variants can be removed too.
    """
    (removed,) = _list_candidates(op, target_kind, variant)
    _VARIANTS[op, target_kind].remove(removed)
    if removed.is_builtin:
        _MODIFIED_KINDS.add(target_kind)
    return removed


def remove_variants(target_kind: str) -> None:
    """Remove all variants of `target_kind`, so that a later backend of that kind has none."""
    with _loading_lock:
        for key in [key for key in _VARIANTS if key[1] == target_kind]:
            del _VARIANTS[key]
        _LOADED_KINDS.discard(target_kind)
        _MODIFIED_KINDS.discard(target_kind)


def is_customized() -> bool:
    """Return whether a backend or variant was added, or a built-in variant was removed."""
    are_builtin = all(variant.is_builtin for group in _VARIANTS.values() for variant in group)
    return bool(_MODIFIED_KINDS or EXTERNAL_BACKENDS) or not are_builtin


def list_registered_schedules() -> dict[str, dict[str, list[str]]]:
    """Return `{primitive: {target kind: [variant name]}}`, with the names in dispatch order."""
    for kind in list_target_kinds():
        _load_builtins(kind)
    names_by_op: dict[str, dict[str, list[str]]] = {}
    for (op, kind), variants in sorted(_VARIANTS.items()):
        if variants:
            names_by_op.setdefault(op, {})[kind] = [variant.name for variant in variants]
    return names_by_op


def list_variants(op: str, target_kind: str) -> list[Variant]:
    """Return the variants of `op` in dispatch order."""
    _load_builtins(target_kind)
    return list(_VARIANTS.get((op, target_kind), ()))


def _list_candidates(op: str, kind: str, forced: str | None) -> list[Variant]:
    _load_builtins(kind)
    variants = _VARIANTS.get((op, kind))
    if not variants:
        names_by_op = list_registered_schedules()
        others = "; ".join(f"{k}: {', '.join(v)}" for k, v in names_by_op.get(op, {}).items())
        supported = ", ".join(name for name, kinds in names_by_op.items() if kind in kinds)
        raise DispatchError(
            f"Tx.{op} has no variants for {kind}. Variants for other targets: {others or 'none'}. "
            f"Primitives with variants for {kind}: {supported or 'none'}."
        )
    names = [variant.name for variant in variants]
    if forced is not None and forced not in names:
        raise DispatchError(
            f"Tx.{op} has no {kind} variant {forced!r}.{format_suggestion(str(forced), names)} "
            f"Its variants: {', '.join(names)}."
        )
    return [variant for variant in variants if forced in (None, variant.name)]


def _format_traceback(error: Exception) -> str:
    import traceback  # It is slow to import.

    return "".join(traceback.format_exception(error))


def _record_exception(report: Report, variant: Variant, error: Exception) -> None:
    report.error = error
    if variant.is_builtin:
        trace = _format_traceback(error)
        message = f"Tilery's own variant {variant.name!r} of Tx.{report.call.op} raised:\n{trace}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _is_applicable(attempt: Attempt, report: Report, context: DispatchContext) -> bool:
    on_error = functools.partial(_record_exception, report, attempt.variant)
    for test in attempt.variant.when:
        holds, reason = test.evaluate(report.call, context, on_error)
        if not holds:
            attempt.outcome = "rejected"
            attempt.reasons.append(f"{test.name}: {reason or 'does not hold'}")
    return not attempt.reasons


def _build_variant(attempt: Attempt, report: Report, context: DispatchContext) -> PrimFunc | None:
    try:
        func = attempt.variant.build(report.call, context)
        if func is None:
            fail("it returned None")
        if not isinstance(func, PrimFunc):
            raise TypeError(f"A variant must return a PrimFunc, got a {type(func).__name__}.")
        if func.params:
            return func
        # As in TVM, a function without parameters has captured the operands of the call.
        return variant_function(report.call, lambda _: func.body, **func.attrs)
    except DispatchFail as error:
        attempt.outcome = "declined"
        attempt.reasons.append(str(error))
    except Exception as error:
        if should_retry(error):
            raise
        attempt.outcome = "raised"
        attempt.reasons.append(_format_traceback(error).rstrip())
        _record_exception(report, attempt.variant, error)
    return None


def _search_variants[Result](
    call: TileCall,
    context: DispatchContext,
    accept: Callable[[Attempt, Report, DispatchContext], Result | None],
) -> tuple[Result, Report]:
    """Return the first result of `accept` for a variant whose predicates hold, and the report."""
    forced = call.dispatch
    report = Report(call, [*map(Attempt, _list_candidates(call.op, context.target.kind, forced))])
    for attempt in report.attempts:
        if _is_applicable(attempt, report, context) and (
            result := accept(attempt, report, context)
        ):
            attempt.outcome = "chosen"
            return result, report
    cause = "No variant accepts" if forced is None else f"The forced variant {forced!r} rejects"
    message = f"{cause} this call on {context.target}:\n{report}"
    raise DispatchError(message, report) from report.error


def choose_variant(call: TileCall, context: DispatchContext) -> tuple[Variant, Report]:
    """Return the first variant whose predicates hold, without building it, and the report.

    The variant has `name`, `priority` and `formats`. Printing the report shows each variant's
    outcome and reasons. Raise `DispatchError` if all are rejected.
    """
    return _search_variants(call, context, lambda attempt, *_: attempt.variant)


def accepts_call(variant: Variant, call: TileCall, context: DispatchContext) -> bool:
    """Return whether all predicates of `variant` hold for `call`, if it forces that variant."""
    report = Report(call.replace(dispatch=variant.name), [])
    on_error = functools.partial(_record_exception, report, variant)
    return all(test.evaluate(report.call, context, on_error)[0] for test in variant.when)


def dispatch_with_report(call: TileCall, context: DispatchContext) -> tuple[PrimFunc, Report]:
    return _search_variants(call, context, _build_variant)


def run_dispatch(call: TileCall, context: DispatchContext) -> PrimFunc:
    """Return the `PrimFunc` of the first variant that accepts `call`, or raise `DispatchError`.

    Its parameters bind to `call.operands` in order. If `call.dispatch` names a variant, only that
    one is tried, and its predicates still apply.
    """
    return dispatch_with_report(call, context)[0]
