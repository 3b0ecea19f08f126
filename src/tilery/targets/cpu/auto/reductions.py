"""The parallel variant of the reductions over an outermost axis."""

from __future__ import annotations

from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.dispatch import DispatchContext, fail, predicate, register_dispatch
from tilery.lower.lift import lift_to_stages
from tilery.lower.tiles_inline import variant_function
from tilery.targets.cpu.elementwise import PLAIN
from tilery.targets.cpu.kernels import lower_stages
from tilery.tensor import Buffer, PrimFunc, Region, TileCall
from tilery.tensor.formula import get_nonunit_axes
from tilery.tensor.tiles import defining_loops


def reduces_rows(call: TileCall) -> bool:
    """Return whether `call` reduces the outermost axis of its source."""
    source, axes = call.operands[-1], call.config.get("axes", ())
    return isinstance(source, Region) and any(axis in axes for axis in get_nonunit_axes(source)[:1])


def _is_top_level(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    holds = call.dispatch is not None or (context.in_loop is False and reduces_rows(call))
    return holds, "it is for a call outside any loop, over the outermost axis"


def _build_threaded(call: TileCall, context: DispatchContext) -> PrimFunc:
    func = variant_function(call, defining_loops)
    stages = lift_to_stages(func) or fail("its operands are not plain tensors")
    outputs = [param for param in func.params if isinstance(param, Buffer)]
    compile_context = CompileContext(context.target, context.policy)
    return func.replace(body=lower_stages(stages, outputs, compile_context, Choices()))


_PREDICATES = [*PLAIN, predicate("position", _is_top_level)]
for _op in ("sum", "max", "min"):
    register_dispatch(_op, "cpu", variant="threaded", priority=1, when=_PREDICATES)(_build_threaded)
