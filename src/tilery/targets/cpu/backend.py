"""The backend for CPUs."""

from __future__ import annotations

import importlib

from tilery.base import Target
from tilery.base.threads import run_in_thread
from tilery.codegen.emitter import emit_llvm
from tilery.codegen.entry.functions import add_entries
from tilery.codegen.user_intrinsics import compile_in_subprocess
from tilery.lower.backend import Backend, LoweredModule
from tilery.lower.weights import WeightLayout
from tilery.runtime.artifact import Artifact
from tilery.targets.cpu.auto.schedule import auto_schedule
from tilery.targets.cpu.kernels import lower_kernel, prepare_kernel
from tilery.targets.cpu.objects import compile_module, compile_support_library
from tilery.targets.cpu.weights import pack_weights


class CpuBackend(Backend):
    kind = "cpu"
    features = frozenset(("export", "profile", "tune"))

    def register_variants(self) -> None:
        for name in ("elementwise", "auto.reductions", "gemm.packed", "gemm.unpacked"):
            importlib.import_module(f"{__package__}.{name}")

    prepare_kernel = staticmethod(prepare_kernel)
    lower_kernel = staticmethod(lower_kernel)
    auto_schedule = staticmethod(auto_schedule)

    def start_build(self, target: Target) -> None:
        run_in_thread(compile_support_library, target.host)

    def start_packing(self, weights: WeightLayout, target: Target) -> None:
        weights.wait_for_block = run_in_thread(pack_weights, weights, target.host)

    def build_artifact(
        self, lowered: LoweredModule, target: Target
    ) -> tuple[Artifact, tuple[str, ...]]:
        """Generate code for `target.host`, while another thread packs the weights."""
        host, entries = target.host, add_entries(lowered.module, lowered.signatures)
        if lowered.has_user_intrinsics:
            compile_in_subprocess(emit_llvm(entries, host), host)
        layout = lowered.weights
        wait_for_block = layout.wait_for_block or run_in_thread(pack_weights, layout, host)
        code, texts = compile_module(entries, host)
        weights, support = wait_for_block(), compile_support_library(host)
        return Artifact(target, lowered.signatures, code, support, b"", weights), texts


BACKEND = CpuBackend()
