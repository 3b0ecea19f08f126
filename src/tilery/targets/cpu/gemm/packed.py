"""The CPU's packed variants of `gemm`, and when each applies."""

from __future__ import annotations

from collections.abc import Callable

from tilery.base import FLOAT32, INT32, Target
from tilery.base.dtype import BYTE_DTYPES
from tilery.ir import Expr, get_constant_int
from tilery.lower.dispatch import DispatchContext, Predicate, predicate
from tilery.lower.nest.analysis import estimate_size
from tilery.targets.cpu.gemm import gemv  # noqa: F401 (registers its variants)
from tilery.targets.cpu.gemm.add_pipe import AddPipeFormat
from tilery.targets.cpu.gemm.blocks import BlockFormat
from tilery.targets.cpu.gemm.blocks_add_pipe import AddPipeBlockFormat
from tilery.targets.cpu.gemm.blocks_int8 import Int8BlockFormat
from tilery.targets.cpu.gemm.dot_product import has_int8_dot_product, has_quad_dot_product
from tilery.targets.cpu.gemm.equilibration import MAX_K
from tilery.targets.cpu.gemm.int8 import Int8Format, Int8MatrixFormat
from tilery.targets.cpu.gemm.int8_digits import Int8DigitFormat
from tilery.targets.cpu.gemm.int8_wide import Int8WideFormat
from tilery.targets.cpu.gemm.integers import (
    Int16Format,
    ScaledInt16AddPipeFormat,
    ScaledInt16Format,
)
from tilery.targets.cpu.gemm.panels import PanelFormat, SparseFormat
from tilery.targets.cpu.gemm.registration import get_regions, register_gemm_format
from tilery.targets.cpu.gemm.superblocks import SuperblockFormat
from tilery.targets.cpu.zero_points import narrow_weights
from tilery.tensor import Packed, TileCall
from tilery.tensor.quantized import QuantizedWeight

#: Up to this N or K, widening bytes to int16 is faster than splitting them into digits.
_MAX_WIDENED_SIZE = 32


def _has_dtypes(call: TileCall, context: DispatchContext, is_integer: bool) -> tuple[bool, str]:
    result, lhs, rhs = dtypes = [region.dtype for region in get_regions(call)[:3]]
    actual = f"A ({lhs}), B ({rhs}) and D ({result})"
    if is_integer:
        holds = {lhs, rhs} <= {"int8", "uint8", "int16"} and result is INT32
        return holds, f"{actual} must be int8, uint8 or int16 operands with an int32 result"
    holds = set(dtypes) <= {FLOAT32, "float16", "bfloat16"} and FLOAT32 in dtypes
    return holds, f"{actual} must be floats, of which the widest is float32"


def _get_k(call: TileCall) -> Expr:
    lhs = get_regions(call)[1]
    return lhs.shape[lhs.get_axes(2)[not call.config["transpose_A"]]]


def _is_preselected(call: TileCall) -> bool:
    """Return whether `dispatch=` or the layout of the rhs leaves no choice of variant."""
    return bool(call.dispatch or get_regions(call)[2].buffer.layout)


def _is_large_enough(
    call: TileCall, context: DispatchContext, minimum: tuple[int, int, int], constant_m: int = 0
) -> tuple[bool, str]:
    """Return whether M, N and K amortize packing. A constant rhs needs only M ≥ `constant_m`."""
    result, _, rhs = get_regions(call)[:3]
    m, n, k = map(
        estimate_size, (*(result.shape[axis] for axis in result.get_axes(2)), _get_k(call))
    )
    minimum = (constant_m, *minimum[1:]) if rhs.buffer in context.constants else minimum
    holds = _is_preselected(call) or all(size >= limit for size, limit in zip((m, n, k), minimum))
    return holds, f"M={m}, N={n}, K={k} is below this variant's minimum of {minimum}"


def _has_add_pipes(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    holds = context.target.has_add_pipes or _is_preselected(call)
    return holds, f"{context.target.model} has no vector add pipes apart from its FMA pipes"


def _may_round(call: TileCall, context: DispatchContext, can_quantize: bool) -> tuple[bool, str]:
    policy = context.policy
    if not policy.rounds_operands or (policy.weight_format and not can_quantize):
        return False, f"it does not apply to precision={policy.name!r}"
    if policy.weight_format:  # Smaller weights are the goal, on any target and for any K.
        return True, ""
    if not (context.target.is_x86 or call.dispatch):
        return False, f"on {context.target.model}, 16-bit GEMMs are no faster"
    k = get_constant_int(_get_k(call), 0)
    return k <= MAX_K, f"K={k} is above {MAX_K}, where 16-bit integers may err more than bfloat16"


def _has_quantized_rhs(
    call: TileCall, context: DispatchContext, format: type[BlockFormat]
) -> tuple[bool, str]:
    rhs = get_regions(call)[2].buffer
    if isinstance(rhs.layout, Packed):
        return True, ""
    weight: object = context.constants.get(rhs)
    if not isinstance(weight, QuantizedWeight):
        return False, "B is not a quantized constant"
    encoding = f"bits={weight.bits} and group_size={weight.group_size}"
    return format.create(context.target).can_pack(weight), f"B ({encoding}) cannot be packed"


def _may_quantize_lhs(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    if not context.policy.quantizes_activations:
        return False, f"it does not apply to precision={context.policy.name!r}"
    target = context.target
    return has_int8_dot_product(target), f"it has no 8-bit dot product for {target.model}"


def _has_bytes(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    lhs, rhs = get_regions(call)[1:3]
    holds = rhs.dtype in BYTE_DTYPES or isinstance(rhs.buffer.layout, Packed)
    if rhs.dtype == "int16" and (weights := context.constants.get(rhs.buffer)) is not None:
        holds = narrow_weights(weights) is not None
    return holds and lhs.dtype in BYTE_DTYPES, f"A ({lhs.dtype}) and B ({rhs.dtype}) must be bytes"


def _has_instruction(
    call: TileCall, context: DispatchContext, is_supported: Callable[[Target], bool], label: str
) -> tuple[bool, str]:
    return is_supported(context.target), f"{context.target.model} lacks {label}"


def _has_byte_pairs(target: Target) -> bool:
    return target.is_x86 and has_int8_dot_product(target)


def _has_small_rhs(call: TileCall, context: DispatchContext) -> tuple[bool, str]:
    result = get_regions(call)[0]
    n, k = map(estimate_size, (result.shape[result.get_axes(2)[1]], _get_k(call)))
    holds = _is_preselected(call) or min(n, k) <= _MAX_WIDENED_SIZE
    return holds, f"N={n} and K={k} are both above {_MAX_WIDENED_SIZE}"


def _register_int8_format(
    format: type[Int8Format],
    priority: int,
    name: str,
    is_supported: Callable[[Target], bool],
    *when: Predicate,
) -> None:
    instruction = predicate("instruction", _has_instruction, is_supported=is_supported, label=name)
    _register_format(format, priority, instruction, predicate("bytes", _has_bytes), *when)


def _register_format(format: type[PanelFormat], priority: int, *when: Predicate) -> None:
    is_integer = format is Int16Format or issubclass(format, Int8Format)
    predicates = [predicate("dtype", _has_dtypes, is_integer=is_integer), *when]
    register_gemm_format(format.variant, format.create, priority=priority, when=predicates)


def _require_size(m: int, n: int, k: int, constant_m: int = 0) -> Predicate:
    return predicate("size", _is_large_enough, minimum=(m, n, k), constant_m=constant_m)


def _require_weights(format: type[BlockFormat]) -> Predicate:
    return predicate("weights", _has_quantized_rhs, format=format)


_ADD_PIPES = predicate("pipes", _has_add_pipes)
_FAST = predicate("precision", _may_round, can_quantize=False)
_FAST_OR_INT8 = predicate("precision", _may_round, can_quantize=True)
_register_format(PanelFormat, 10)
_register_format(Int16Format, 10)
_register_int8_format(Int8DigitFormat, 14, "vpmaddubsw", _has_byte_pairs)
_register_int8_format(
    Int8WideFormat, 15, "vpmaddubsw", _has_byte_pairs, predicate("size", _has_small_rhs)
)
_register_int8_format(Int8Format, 16, "VNNI or sdot", has_quad_dot_product)
_register_int8_format(Int8MatrixFormat, 18, "i8mm", lambda target: "i8mm" in target.features)
_register_format(SparseFormat, 12, _require_size(1024, 64, 32))
_register_format(AddPipeFormat, 20, _ADD_PIPES, _require_size(192, 96, 96, constant_m=3))
_register_format(ScaledInt16Format, 30, _FAST_OR_INT8, _require_size(128, 32, 48))
_register_format(ScaledInt16AddPipeFormat, 40, _FAST, _ADD_PIPES, _require_size(256, 256, 128))
_QUANTIZED, _WHOLE_BLOCKS = _require_weights(BlockFormat), _require_weights(AddPipeBlockFormat)
_register_format(BlockFormat, 42, _QUANTIZED)
_register_format(AddPipeBlockFormat, 43, _ADD_PIPES, _require_size(0, 96, 96, 5), _WHOLE_BLOCKS)
_INT8_LHS = predicate("precision", _may_quantize_lhs)
_register_format(Int8BlockFormat, 44, _INT8_LHS, _QUANTIZED)
_register_format(SuperblockFormat, 45, _INT8_LHS, _require_weights(SuperblockFormat))
