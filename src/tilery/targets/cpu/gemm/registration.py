"""Registering a `GemmFormat` as a variant of `gemm`, and its packers for `permute_layout`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from tilery.arith import Analyzer
from tilery.base import Target
from tilery.ir import Var
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.dispatch import DispatchContext, Predicate, fail, predicate, register_dispatch
from tilery.lower.fusion import emit_fused_loops
from tilery.lower.lift import lift_to_stages
from tilery.lower.tiles_inline import variant_function
from tilery.targets.cpu.elementwise import ONE_THREAD
from tilery.targets.cpu.gemm.formats import get_gemm_format
from tilery.targets.cpu.kernels import lower_standalone_kernel
from tilery.tensor import Buffer, Packed, PrimFunc, Region, TileCall
from tilery.tensor.gemm_format import GemmFormat
from tilery.tensor.tiles import defining_loops


def get_regions(call: TileCall) -> list[Region]:
    return [operand for operand in call.operands if isinstance(operand, Region)]


def _has_matching_layouts(
    call: TileCall, context: DispatchContext, create_format: Callable[[Target], GemmFormat]
) -> tuple[bool, str]:
    """Return whether neither operand is packed, or both are as a format of this variant says."""
    lhs, rhs = (get_gemm_format(x.buffer.layout, context.target) for x in get_regions(call)[1:3])
    expected = rhs.lhs_layout(Var("k")) if rhs else None
    holds = rhs is None or type(rhs) is type(create_format(context.target))
    holds = holds and lhs == get_gemm_format(expected, context.target)
    return holds, f"the formats of A ({lhs}) and B ({rhs}) are not those of this variant"


def register_gemm_format(
    name: str,
    create_format: Callable[[Target], GemmFormat],
    *,
    priority: int = 0,
    when: Iterable[Predicate] = (),
) -> None:
    """Register the CPU variant `name` of `gemm`, which packs its operands as its format says."""

    def build_gemm(call: TileCall, context: DispatchContext) -> PrimFunc:
        result, lhs, rhs = get_regions(call)[:3]
        if format := get_gemm_format(rhs.buffer.layout, context.target):
            return format.emit_microkernel(result.dtype, lhs.dtype, rhs.dtype)
        plain = variant_function(call, defining_loops)
        stages = lift_to_stages(plain) or fail("its operands are not plain matrices")
        outputs = [param for param in plain.params if isinstance(param, Buffer)]
        settings, choices = CompileContext(context.target, context.policy), Choices({"gemm": name})
        lower_kernel = partial(lower_standalone_kernel, context=settings, choices=choices)
        return plain.replace(body=emit_fused_loops(stages, outputs, lower_kernel))

    # The dispatcher distinguishes built-in variants from a user's by their module.
    origin = create_format.func if isinstance(create_format, partial) else create_format
    build_gemm.__module__ = origin.__module__
    has_layouts = predicate("format", _has_matching_layouts, create_format=create_format)
    predicates = [ONE_THREAD, has_layouts, *when]
    register_dispatch(
        "gemm", "cpu", variant=name, priority=priority, when=predicates, formats=create_format
    )(build_gemm)


def _has_packed_destination(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    buffer = get_regions(call)[0].buffer
    return bool(get_gemm_format(buffer.layout, context.target)), f"{buffer.name} is not packed"


_PACKED = [ONE_THREAD, predicate("format", _has_packed_destination)]


@register_dispatch("permute_layout", "cpu", variant="panels", priority=10, when=_PACKED)
def _build_packer(call: TileCall, context: DispatchContext) -> PrimFunc:
    packed, source = get_regions(call)
    layout, start = packed.buffer.layout, packed.ranges[0].start
    format = get_gemm_format(layout, context.target)
    assert isinstance(layout, Packed) and format
    if layout.axis:
        return format.pack_rhs(packed.dtype, source.dtype)
    row_offset = 0 if Analyzer().divisible(start, layout.group) else start % layout.group
    return format.pack_lhs(packed.dtype, row_offset)
