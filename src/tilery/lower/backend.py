"""The `Backend` protocol that each target kind implements, and the lookup of backends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from tilery.base import ArgumentError, Target
from tilery.base.plugins import load_plugin

if TYPE_CHECKING:
    from tilery.ir import IRModule
    from tilery.lower.choices import Choices
    from tilery.lower.context import CompileContext
    from tilery.lower.kernels import Kernel
    from tilery.lower.weights import WeightLayout
    from tilery.runtime.artifact import Artifact
    from tilery.runtime.model import Model
    from tilery.runtime.signature import Signature
    from tilery.tensor import Body, PrimFunc


@dataclass(frozen=True)
class LoweredModule:
    """The input of `Backend.build_artifact`.

    `module` has tensor functions without tile calls, and `signatures` describes the public ones,
    which keep their names. `weights` has the offset and layout of each constant.
    `has_user_intrinsics` is whether a user's kernel or variant has an intrinsic or inline assembly,
    on which LLVM may abort.
    """

    module: IRModule
    signatures: tuple[Signature, ...]
    weights: WeightLayout
    has_user_intrinsics: bool


class Backend(Protocol):
    """The compilation steps that depend on the target kind. Subclass it for `register_backend`.

    `kind` is the part of a target's name before the colon. `source_kinds` lists the arguments that
    `model.source` accepts, of which all but "llvm" return the assembly. `features` is the subset of
    "export", "profile", "tune" and "simulate" that the backend supports.
    """

    kind: str
    source_kinds: tuple[str, ...] = ("llvm", "asm")
    features: frozenset[str] = frozenset()

    def register_variants(self) -> None:
        """Register the tile variants with `register_dispatch`. It is called once, on first use."""

    def start_build(self, target: Target) -> None:
        """Optionally start, in threads, what `build_artifact` needs for every module."""
        return

    def start_packing(self, weights: WeightLayout, target: Target) -> None:
        """Optionally start packing in a thread, before dispatch, and set `weights.wait_for_block`.

        The code of a backend that does so is cached for other weights with the same layout.
        """
        return

    def prepare_kernel(self, kernel: Kernel, context: CompileContext, choices: Choices) -> Kernel:
        """Return `kernel` with its constants rearranged as its loops will read them. This runs for
        every fused kernel, but only once for equal attention kernels. By default it is `kernel`.
        """
        return kernel

    def lower_kernel(self, kernel: Kernel, context: CompileContext, choices: Choices) -> Body:
        """Return the statements of a prepared kernel. `choices` holds the tuner's overrides."""
        ...

    def auto_schedule(
        self,
        function: PrimFunc,
        functions: Mapping[str, Any],
        context: CompileContext,
        choices: Choices,
    ) -> PrimFunc:
        """Return a user's `function`, one of `functions`, with bounds checks and a schedule."""
        ...

    def build_artifact(
        self, lowered: LoweredModule, target: Target
    ) -> tuple[Artifact, tuple[str, ...]]:
        """Pack the weights and generate code. Return the artifact and its LLVM modules."""
        ...

    def simulate(self, lowered: LoweredModule, target: Target) -> Model:
        """Return a model that runs `lowered` without the device, if `features` has "simulate"."""
        raise ArgumentError(f"The target {target} has no simulator.")


#: Each is a plugin whose module defines `BACKEND`.
_BUILTIN_KINDS = ("cpu", "cuda")
EXTERNAL_BACKENDS: dict[str, Backend] = {}


def list_target_kinds() -> tuple[str, ...]:
    return (*_BUILTIN_KINDS, *EXTERNAL_BACKENDS)


def check_target_kind(kind: str) -> None:
    if kind not in list_target_kinds():
        raise ArgumentError(f"The target kind {kind!r} is not one of {list_target_kinds()}.")


def get_backend(kind: str) -> Backend:
    """Return the backend of `kind`: "cpu", "cuda" or a registered one, else `ArgumentError`."""
    check_target_kind(kind)
    return EXTERNAL_BACKENDS[kind] if kind in EXTERNAL_BACKENDS else load_plugin(kind).BACKEND


def check_feature(target: Target, feature: str) -> None:
    """Raise `ArgumentError` unless the backend of `target` supports `feature`."""
    if feature not in get_backend(target.kind).features:
        raise ArgumentError(f'{feature} is not supported for the target {target}; use "cpu".')
