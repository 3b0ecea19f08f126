"""The pass pipeline, from an imported module to the tensor functions that the emitter takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tilery.base import IRError, PrecisionPolicy, Target
from tilery.codegen.entry.signature import create_signature
from tilery.codegen.user_intrinsics import has_user_intrinsics
from tilery.graph import CallKernel, Function
from tilery.graph.verify import verify
from tilery.ir import IRModule, find
from tilery.lower.backend import LoweredModule
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.dispatch import Report
from tilery.lower.tiles import lower_tiles
from tilery.lower.weights import WeightLayout
from tilery.passes.host import HostBuilder, check_host_functions
from tilery.passes.kernels import KernelBuilder, KernelCall
from tilery.passes.quantize import quantize_weights
from tilery.passes.simplify import PASSES
from tilery.tensor import Invoke, PrimFunc

STAGES = ("quantize weights", *(name for name, _ in PASSES), "kernels", "memory", "dispatch")

type _Observer = Callable[[str, IRModule], None] | None


@dataclass(frozen=True)
class LoweringResult(LoweredModule):
    """A lowered module, with what `explain`, `profile` and the tuner need."""

    #: For each public graph function, its kernel calls in the order of their timings.
    calls: dict[str, list[KernelCall]]
    reports: list[Report]
    #: What the templates chose, by the key of the kernel.
    choices: dict[str, Choices]


def lower_module(
    module: IRModule, target: Target, precision: str, observe: _Observer = None
) -> LoweringResult:
    """Run all passes, and call `observe` with the module after each of `STAGES`.

    The module's attribute "choices" overrides the templates', by a kernel's key or a tensor
    function's name. With TILERY_VERIFY_PASSES=1, the verifier runs after each stage.
    """
    planned = plan_module(module, target, precision, observe)
    return dispatch_tiles(planned, target, precision, observe)


def plan_module(
    module: IRModule, target: Target, precision: str, observe: _Observer = None
) -> LoweringResult:
    """Run the stages before "dispatch". Only the result's `weights` refer to the constants."""

    def finish_stage(stage: str, result: IRModule) -> IRModule:
        return _finish_stage(stage, module, result, observe)

    verify(module)
    check_host_functions(module)
    # It omits the graphs, so that the constants that a pass replaces are freed.
    source = IRModule({n: f for n, f in module.functions.items() if isinstance(f, PrimFunc)})
    policy = PrecisionPolicy.create(precision)
    context = CompileContext(target, policy, module.attrs.get("choices", {}))
    module = finish_stage("quantize weights", quantize_weights(module, policy))
    for name, run_pass in PASSES:
        module = finish_stage(name, run_pass(module))
    maker = KernelBuilder(module, context)
    public = {n: f for n, f in module.functions.items() if _is_public(f)}
    graphs = {n: maker.lower_function(f) for n, f in public.items() if isinstance(f, Function)}
    roots = [name for name in public if name not in graphs]
    roots += [call.callee for call in find(tuple(graphs.values()), CallKernel)]
    called = set(collect_reachable_functions(module, roots))
    kernels = {n: f for n, f in module.functions.items() if n in called}
    for name, function in kernels.items():
        if not function.attrs.get("trusted"):
            choices = maker.choices[name] = context.create_choices(name)
            kernels[name] = maker.backend.auto_schedule(
                function, module.functions, context, choices
            )
    tensor_functions = kernels | maker.functions
    finish_stage("kernels", IRModule(tensor_functions | graphs, module.attrs))

    weights = WeightLayout()
    hosts = {name: HostBuilder(graph, tensor_functions, weights) for name, graph in graphs.items()}
    tensor_functions |= {name: host.build_function() for name, host in hosts.items()}
    module = finish_stage("memory", IRModule(tensor_functions, module.attrs))
    calls = {
        name: [maker.calls.get(call) or KernelCall(call.callee) for call in host.calls]
        for name, host in hosts.items()
    }
    signatures = tuple(create_signature(name, module[name], source) for name in public)
    if not signatures:
        raise IRError("The module has no public function.")
    user_functions = [f for f in source.functions.values() if not f.attrs.get("trusted")]
    has_intrinsics = has_user_intrinsics(user_functions)
    return LoweringResult(module, signatures, weights, has_intrinsics, calls, [], maker.choices)


def dispatch_tiles(
    planned: LoweringResult, target: Target, precision: str, observe: _Observer = None
) -> LoweringResult:
    """Run the last stage on the result of `plan_module`."""
    module, reports = lower_tiles(planned.module, target, precision)
    _finish_stage("dispatch", planned.module, module, observe)
    if any(report.chosen and not report.chosen.is_builtin for report in reports):
        planned = replace(planned, has_user_intrinsics=has_user_intrinsics(module))
    return replace(planned, module=module, reports=reports)


def _finish_stage(stage: str, module: IRModule, result: IRModule, observe: _Observer) -> IRModule:
    """Verify and observe `result`, which `stage` made of `module`, and return it."""
    # Most graph passes return most modules unchanged.
    if result is not module and os.environ.get("TILERY_VERIFY_PASSES") == "1":
        try:
            verify(result)
        except IRError as error:
            raise AssertionError(f"The pass {stage!r} produced invalid IR. {error}") from None
    if observe:
        observe(stage, result)
    return result


def _is_public(function: Function | PrimFunc) -> bool:
    return not (function.attrs.get("private") or function.attrs.get("routine"))


def collect_reachable_functions(module: IRModule, roots: Iterable[str]) -> list[str]:
    """Return the names in `roots` and of their transitive callees that `module` defines."""
    pending, reachable = list(roots), dict[str, None]()
    while pending:
        if (name := pending.pop()) not in reachable and name in module.functions:
            reachable[name] = None
            pending += [call.callee for call in find(module[name].body, Invoke)]
    return list(reachable)
