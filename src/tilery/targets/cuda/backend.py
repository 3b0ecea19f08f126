"""The backend for NVIDIA GPUs: host code and kernels, for a device or for its simulator."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from tilery.base import HANDLE, Target
from tilery.codegen.entry.functions import add_entries
from tilery.codegen.llvm import compile_assembly
from tilery.codegen.user_intrinsics import compile_in_subprocess
from tilery.lower.backend import Backend, LoweredModule
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.kernels import Kernel
from tilery.runtime import jit
from tilery.runtime.artifact import Artifact
from tilery.runtime.cuda.caller import CudaCaller
from tilery.runtime.cuda.image import Image
from tilery.runtime.model import Model, Program
from tilery.runtime.signature import Parameter, Signature
from tilery.targets.cpu.objects import compile_module, compile_support_library
from tilery.targets.cpu.weights import pack_weights
from tilery.targets.cuda.auto import auto_schedule
from tilery.targets.cuda.emitter import emit_kernels
from tilery.targets.cuda.kernels import lower_kernel, prepare_kernel
from tilery.targets.cuda.split_host_device import DeviceModule, split_host_device
from tilery.tensor import Body, PrimFunc


class CudaBackend(Backend):
    kind = "cuda"
    source_kinds = ("llvm", "asm", "ptx")
    features = frozenset(("simulate",))

    def register_variants(self) -> None:
        importlib.import_module(f"{__package__}.variants")

    def prepare_kernel(self, kernel: Kernel, context: CompileContext, choices: Choices) -> Kernel:
        return prepare_kernel(kernel, context)

    def lower_kernel(self, kernel: Kernel, context: CompileContext, choices: Choices) -> Body:
        return lower_kernel(kernel, context, choices)

    def auto_schedule(
        self,
        function: PrimFunc,
        functions: Mapping[str, Any],
        context: CompileContext,
        choices: Choices,
    ) -> PrimFunc:
        return auto_schedule(function, functions, context, choices)

    def build_artifact(
        self, lowered: LoweredModule, target: Target
    ) -> tuple[Artifact, tuple[str, ...]]:
        signatures, module = lowered.signatures, split_host_device(lowered.module, target)
        text = emit_kernels(module, target)
        if lowered.has_user_intrinsics:
            compile_in_subprocess(text, target)
        image = Image(compile_assembly(text, target), module.kernels, module.messages).to_bytes()
        code = _compile_host_code(module, signatures, target)
        support = compile_support_library(target.host)
        weights = pack_weights(lowered.weights, target)
        return Artifact(target, signatures, code, support, b"", weights, image), (text,)

    def simulate(self, lowered: LoweredModule, target: Target) -> Model:
        """Return a model with the host code of `compile`, whose launches run on the simulator."""
        from tilery.targets.cuda.simulator.device import Simulator

        signatures, module = lowered.signatures, split_host_device(lowered.module, target)
        code = _compile_host_code(module, signatures, target)
        address_of = jit.link_code(code, compile_support_library(target.host)).get_address
        image = Image("", module.kernels, module.messages)
        weights = pack_weights(lowered.weights, target)
        caller = CudaCaller(image, weights, address_of, lambda _: Simulator(module))
        by_name = {signature.name: signature for signature in signatures}
        return Model(Program(by_name, address_of, None, 1, caller))


def _compile_host_code(
    module: DeviceModule, signatures: Sequence[Signature], target: Target
) -> jit.ObjectCode:
    """Compile each host function behind a kernel entry that takes its extra handle parameters."""
    entries = []
    for signature in signatures:
        extra_params = module.host[signature.name].params[len(signature.inputs) :]
        handles = (Parameter(param.name, HANDLE, None) for param in extra_params)
        entries.append(Signature(signature.name, (*signature.inputs, *handles), (), is_graph=False))
    return compile_module(add_entries(module.host, entries), target.host)[0]


BACKEND = CudaBackend()
