"""The ordered table of CPU strategies, for the kernels of models and of users alike.

A kernel gets the first strategy whose requirement holds. A requirement on dynamic sizes becomes a
run-time branch, whose other arm continues with the rest of the table. `explain` prints each
strategy that was considered.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilery.arith import Analyzer, is_same_shape
from tilery.base import FLOAT32, PrecisionPolicy
from tilery.base.precision import FLOAT32_POLICY
from tilery.ir import Expr, Prim, Var, as_expr, const, find, get_constant_int
from tilery.ir.expr import FLOAT_FUNCTIONS
from tilery.lower.choices import Choices, Decision
from tilery.lower.context import CompileContext
from tilery.lower.dispatch import Variant
from tilery.lower.fusion import emit_fused_loops
from tilery.lower.kernels import Attention, Contraction, Kernel
from tilery.lower.layout import MAX_DIRECT_FILTERS, is_column_major, prefers_channels_first
from tilery.lower.nest.analysis import (
    TYPICAL_LANE_COUNT,
    collect_loads,
    collect_symbols,
    estimate_size,
    get_stride_along,
    get_strides,
)
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, RowwiseKernel
from tilery.lower.softmax import Softmax, find_softmax
from tilery.targets.cpu.blocked_tile import MIN_DEEP_K, BlockedTile
from tilery.targets.cpu.contraction import ContractionPlanner
from tilery.targets.cpu.dot_tile import DotTile
from tilery.targets.cpu.gemm import equilibration
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.loops import (
    REDUCTION_CHUNK_LENGTH,
    STREAMING_BLOCK_WIDTH,
    CpuMapping,
    emit_split_reduction,
)
from tilery.targets.cpu.operands import Operands
from tilery.targets.cpu.register_tile import MIN_WINDOW_MR, WindowTile
from tilery.targets.cpu.rows import emit_rowwise_loops
from tilery.targets.cpu.templates import conv_winograd as winograd
from tilery.targets.cpu.templates.attention import emit_attention
from tilery.targets.cpu.templates.attention_decode import (
    check_decode_attention,
    emit_decode_attention,
)
from tilery.targets.cpu.templates.attention_online import emit_online_attention
from tilery.targets.cpu.templates.conv_direct import DirectConv
from tilery.targets.cpu.templates.matmul import emit_matmul
from tilery.tensor import Alloc, Body, Buffer, If, Load
from tilery.tensor.access import refresh_variables
from tilery.tensor.compute import Program, Stage
from tilery.tensor.quantized import QuantizedWeight
from tilery.tensor.tiles import tile_call

#: M, N and K must all reach this to amortize packing at run time: in plain float32, and otherwise.
_MIN_FLOAT32_PACKED_SIZE, _MIN_PACKED_SIZE = 400, 32
#: Up to this N, Aᵀ·B is computed with vectors along M.
_MAX_TRANSPOSED_N = 12
#: Up to this M and N, a model's GEMM with a deep K is split along it.
_MAX_SPLIT_K_SIZE = 64
#: The values of the choice "way", as tuning databases store them.
_BY_SIZE, _ALWAYS_DIRECT, _AS_IN_A_MODEL = "by size", "direct", "as in a model"


def get_min_packed_size(are_plain_float32: bool, policy: PrecisionPolicy) -> int:
    """Return the M, N and K from which a GEMM amortizes packing both operands at run time."""
    is_exact = are_plain_float32 and not policy.rounds_operands
    return _MIN_FLOAT32_PACKED_SIZE if is_exact else _MIN_PACKED_SIZE


@dataclass(frozen=True)
class Request[K: Kernel]:
    """A kernel to be lowered. The analyses that several strategies need are computed once."""

    kernel: K
    context: CompileContext
    choices: Choices
    #: Whether the kernel is a model's, whose constant operands can be rearranged at compile time.
    has_constants: bool = False
    #: For a kernel of a user's function, all stages of which it is a part, and their outputs.
    stages: Sequence[Stage] = ()
    outputs: Sequence[Buffer] = ()
    #: The contraction that `kernel` is the loop nest of, if `small_k` was chosen for it.
    unpacked_gemm: Contraction | None = None
    level: int = 0

    @property
    def planner(self) -> ContractionPlanner:
        return ContractionPlanner(self.context)

    @property
    def is_untuned(self) -> bool:
        """Whether this is a model's kernel without tuned choices, which split-K would ignore."""
        return self.has_constants and not self.choices.overrides

    @cached_property
    def sizes(self) -> dict[str, Expr]:
        kernel: Kernel = self.unpacked_gemm or self.kernel
        kernel = kernel.first if isinstance(kernel, Attention) else kernel
        if isinstance(kernel, Contraction):
            return {"M": kernel.m_axes.size, "N": kernel.n_axes.size, "K": kernel.k_axes.size}
        assert isinstance(kernel, LoopNest)
        return {"outputs": kernel.axes.size, "K": kernel.reduce_axes.size}

    @cached_property
    def mode(self) -> str:
        """Whether the size rules for users' kernels apply. Any tuned choice disables them."""
        if not self.stages:
            return _AS_IN_A_MODEL
        modes = [_ALWAYS_DIRECT, _AS_IN_A_MODEL]
        if self.blocked_tile and self.choices.choose("way", _BY_SIZE, modes) == _ALWAYS_DIRECT:
            return _ALWAYS_DIRECT
        has_user_variant = isinstance(self.kernel, Contraction) and not self.variant.is_builtin
        return _AS_IN_A_MODEL if self.choices.overrides or has_user_variant else _BY_SIZE

    @cached_property
    def variant(self) -> Variant:
        """The `gemm` variant for the sizes of the contraction. A user's is never bypassed."""
        assert isinstance(self.kernel, Contraction)
        return self.planner.choose_variant(self.kernel)

    @cached_property
    def large_variant(self) -> Variant:
        """The `gemm` variant if every dynamic size turns out to be large."""
        assert isinstance(self.kernel, Contraction)
        sizes = (const(get_constant_int(size, 1024)) for size in self.sizes.values())
        m, n, k = (IterationDomain((Var("i"),), (size,)) for size in sizes)
        return self.planner.choose_variant(self.kernel.replace(m_axes=m, n_axes=n, k_axes=k))

    @cached_property
    def winograd_kernel(self) -> Contraction | None:
        assert isinstance(self.kernel, Contraction)
        return self.planner.prepare_winograd(self.kernel, self.choices)

    @cached_property
    def attention(self) -> tuple[Attention, Operands, Operands]:
        """The prepared kernel, and the operands of its two GEMMs."""
        kernel: Kernel = self.kernel
        assert isinstance(kernel, Attention)
        if not self.has_constants:
            kernel = prepare_attention(kernel, self.context, self.choices)
        return kernel, Operands(kernel.first), Operands(kernel.second)

    @cached_property
    def softmax(self) -> Softmax | None:
        return find_softmax(self.attention[0])

    @cached_property
    def mapping(self) -> CpuMapping:
        assert isinstance(self.kernel, LoopNest)
        if gemm := self.unpacked_gemm:
            axes = gemm.m_axes + gemm.batch_axes + gemm.n_axes
            return CpuMapping(self.kernel, gemm.destination, axes, vectorizes_last_axis=True)
        return CpuMapping.from_nest(self.kernel)

    @cached_property
    def nest(self) -> LoopNest:
        kernel = self.kernel
        assert isinstance(kernel, LoopNest | Contraction)
        return kernel if isinstance(kernel, LoopNest) else kernel.to_loop_nest()

    @property
    def destination(self) -> Load:
        kernel = self.unpacked_gemm or self.kernel
        assert isinstance(kernel, LoopNest | Contraction)
        return kernel.destination

    @cached_property
    def dot_tile(self) -> DotTile | None:
        return DotTile.find_tile(self.nest, self.destination)

    @cached_property
    def direct_conv(self) -> DirectConv | None:
        return DirectConv.find_conv(self.nest, self.destination)

    @cached_property
    def transposed_tile(self) -> BlockedTile | None:
        """The tile with vectors along the M of `blocked_tile`, as for Aᵀ·B with a small N."""
        if not (tile := self.blocked_tile) or len(self.nest.reduce_axes.variables) > 1:
            return None
        axes = tile.batch_axes + tile.n_axes + tile.m_axes
        other = BlockedTile.find_tile(self.nest.replace(axes=axes), self.destination)
        return other if other and other.m_axes.variables == tile.n_axes.variables else None

    @cached_property
    def blocked_tile(self) -> BlockedTile | None:
        nest = self.nest
        if not (gemm := self.unpacked_gemm):
            may_transpose = bool(self.stages) or isinstance(self.kernel, Contraction)
            return BlockedTile.find_tile(nest, self.destination, may_transpose)
        if len(gemm.k_axes.variables) > 1 or not is_column_major(gemm):
            return None
        nest = nest.replace(axes=gemm.batch_axes + gemm.n_axes + gemm.m_axes)
        tile = BlockedTile.find_tile(nest, gemm.destination, may_transpose=True)
        return tile if tile and tile.n_axes.variables == gemm.m_axes.variables[-1:] else None

    @cached_property
    def window_tile(self) -> WindowTile | None:
        return WindowTile.find_tile(self.mapping, self.context.target)


#: Whether a strategy can be used, and what that needs, in terms of `Request.sizes`.
type Requirement = tuple[Expr | bool, str]


@dataclass(frozen=True)
class Strategy[K: Kernel]:
    name: str
    kernel_type: type[K] | tuple[type[K], ...]
    #: Returns None if the strategy does not apply to this kind of kernel, which is not reported.
    check: Callable[[Request[K]], Requirement | None]
    emit: Callable[[Request[K]], Body]
    #: Returns the kernel that `emit` gets, with its `gemm` variant and its rearranged constants.
    prepare: Callable[[Request[K]], K | None] | None = None


def _accept_all(request: Request[Any]) -> Requirement:
    return True, ""


def _require_small_size(request: Request[Contraction], limit: int) -> Requirement:
    is_small = functools.reduce(operator.or_, (size < limit for size in request.sizes.values()))
    return is_small, f"min(M, N, K) < {limit}"


def _emit_rowwise(request: Request[RowwiseKernel]) -> Body:
    return emit_rowwise_loops(request.kernel, request.choices)


def prepare_attention(kernel: Attention, context: CompileContext, choices: Choices) -> Attention:
    # The operands are packed in float32. Online attention rounds them to int16 by itself.
    planner = ContractionPlanner(replace(context, policy=FLOAT32_POLICY))
    if find_softmax(kernel) and planner.choose_variant(kernel.first).is_builtin:
        choices = replace(choices, overrides={"gemm": PanelFormat.variant, **choices.overrides})
    first, second = (planner.prepare_gemm(x, None, choices) for x in (kernel.first, kernel.second))
    return kernel.replace(first=first, second=second)


def _check_decode(request: Request[Attention]) -> Requirement:
    return check_decode_attention(*request.attention[1:])


def _emit_decode(request: Request[Attention]) -> Body:
    return emit_decode_attention(*request.attention, request.context.target)


def _check_online(request: Request[Attention]) -> Requirement:
    has_panels = all(type(x.format) is PanelFormat for x in request.attention[1:])
    return has_panels and request.softmax is not None, "a softmax, and the variant panels"


def _emit_online(request: Request[Attention]) -> Body:
    assert request.softmax
    _, qk, pv = request.attention
    return emit_online_attention(request.softmax, qk, pv, request.context, request.choices)


def _emit_attention(request: Request[Attention]) -> Body:
    return emit_attention(*request.attention, request.choices)


def _check_split_k(request: Request[Contraction]) -> Requirement | None:
    """Require a model's float32 GEMM whose result is too small to give each thread a tile."""
    gemm, policy = request.kernel, request.context.policy
    k = get_constant_int(gemm.k_axes.size, math.inf)
    if not request.is_untuned or k < MIN_DEEP_K or gemm.accumulator.dtype is not FLOAT32:
        return None
    operands = (gemm.lhs, gemm.m_axes), (gemm.rhs, gemm.n_axes)
    if not all(get_strides(x, (axes, gemm.k_axes), gemm.batch_axes) for x, axes in operands):
        return None
    weight = request.context.constants.get(collect_loads(gemm.rhs)[0].buffer)
    if weight is not None and (policy.rounds_operands or isinstance(weight, QuantizedWeight)):
        return None
    if len(gemm.k_axes.variables) > 1 or not request.variant.is_builtin:
        return None
    outputs = (estimate_size(gemm.m_axes.size), get_constant_int(gemm.n_axes.size, math.inf))
    holds = max(outputs) <= _MAX_SPLIT_K_SIZE and estimate_size(gemm.batch_axes.size) < 8
    description = f"M and a static N <= {_MAX_SPLIT_K_SIZE}, and a batch < 8"
    return holds and request.blocked_tile is not None, description


def _prepare_split_k(request: Request[Contraction]) -> Contraction:
    """Return the GEMM with a constant rhs contiguous along K, if its rows would not fill a tile."""
    gemm, planner = request.kernel, request.planner
    if not planner.has_constant_rhs(gemm):
        return gemm
    if estimate_size(gemm.n_axes.size) * FLOAT32.bits >= 2 * request.context.target.vector_bits:
        return planner.prepare_unpacked(gemm, gemm.k_axes)
    return _prepare_transposed_rhs(request)


def _prepare_transposed_rhs(request: Request[Any]) -> Contraction:
    """Return the GEMM with its rhs as a float32 array by batch, N and K, if that is constant."""
    gemm: Contraction = request.kernel
    if not (request.has_constants and request.planner.has_constant_rhs(gemm)):
        return gemm
    transposed = gemm.replace(n_axes=gemm.k_axes, k_axes=gemm.n_axes)
    return gemm.replace(rhs=request.planner.prepare_unpacked(transposed, gemm.n_axes).rhs)


def _emit_split_k(request: Request[Contraction]) -> Body:
    nested = replace(request, level=1)
    return emit_kernel(nested, select_strategies(nested, _SPLIT_K_STRATEGIES))


def _check_dot_tile(request: Request[Any]) -> Requirement | None:
    """Apply to users' kernels, within `split_k`, and to models' nests without a dynamic test."""
    is_nest = isinstance(request.kernel, LoopNest) and not request.unpacked_gemm
    is_in_model = request.is_untuned and (is_nest or request.level > 0)
    if not (request.mode == _BY_SIZE or is_in_model) or not (tile := request.dot_tile):
        return None
    holds = tile.is_profitable(request.context.target)
    if is_in_model and not request.level and not Analyzer(sizes=True).can_prove(holds):
        return None
    return holds, "an M or N under two vectors, and a K that amortizes summing their lanes"


def _emit_dot_tile(request: Request[Any]) -> Body:
    assert request.dot_tile
    return request.dot_tile.emit_loops(request.context.target)


def _check_transposed_tile(request: Request[Any]) -> Requirement | None:
    """Require an N that would leave vector lanes idle, if the lhs is contiguous along M."""
    if request.mode != _BY_SIZE or not (tile := request.transposed_tile):
        return None
    m, n = tile.n_axes.size, tile.m_axes.size
    return (n <= _MAX_TRANSPOSED_N) & (m > 2 * n), f"N <= {_MAX_TRANSPOSED_N} and M > 2 * N"


def _emit_transposed_tile(request: Request[Any]) -> Body:
    assert request.transposed_tile
    return request.transposed_tile.emit_loops(request.context.target)


def _check_direct_gemm(request: Request[Contraction]) -> Requirement | None:
    if request.mode == _AS_IN_A_MODEL:
        return None
    if not (tile := request.blocked_tile):
        return False, "an operand contiguous along M, N or K"
    if request.mode == _ALWAYS_DIRECT:
        return True, ""
    gemm = request.kernel
    if len(gemm.n_axes.variables) > 1:  # As in a convolution, for which packing has to gather.
        holds = (tile.n_axes.size >= 8) & (not tile.has_inner_guard)
        return holds, "a contiguous output axis >= 8, and no guard in the inner loop"
    are_plain = all(isinstance(x, Load) and x.dtype is FLOAT32 for x in (gemm.lhs, gemm.rhs))
    return _require_small_size(request, get_min_packed_size(are_plain, request.context.policy))


def _emit_direct_gemm(request: Request[Contraction]) -> Body:
    """Emit a GEMM of whole static matrices as a tile call, which the dispatcher explains."""
    gemm = request.kernel
    m, n, k = gemm.m_axes, gemm.n_axes, gemm.k_axes
    regions = [
        load.buffer.as_region()
        for load, axes in ((gemm.destination, m + n), (gemm.lhs, m + k), (gemm.rhs, k + n))
        if isinstance(load, Load) and len(load.indices) == 2 and load.indices == axes.variables
        if is_same_shape(load.buffer.shape, axes.extents)
    ]
    is_plain = len(regions) == 3 and gemm.value is gemm.accumulator and gemm.value.dtype is FLOAT32
    if is_plain and request.mode == _BY_SIZE and get_constant_int((m + n + k).size) is not None:
        return (tile_call("gemm", *regions),)
    return _emit_blocked_tile(request)


def _check_direct_conv(request: Request[Any]) -> Requirement | None:
    if not (request.is_untuned and (conv := request.direct_conv)):
        return None
    has_user_variant = False
    if isinstance(request.kernel, Contraction):
        if conv.gathers and not prefers_channels_first(request.kernel):
            return None
        has_user_variant = not request.variant.is_builtin
    is_grouped = not collect_symbols(conv.weight).isdisjoint(conv.outer_axes.variables)
    limit = TYPICAL_LANE_COUNT - 1 if is_grouped else MAX_DIRECT_FILTERS
    holds = estimate_size(conv.filters.size) <= limit and not has_user_variant
    return holds, f"at most {limit} filters"


def _emit_direct_conv(request: Request[Any]) -> Body:
    assert request.direct_conv
    return request.direct_conv.emit_loops(request.context.target, request.choices)


def _check_small_k(request: Request[Contraction]) -> Requirement | None:
    """Require so few channels that packing the lhs would cost more than the GEMM saves."""
    gemm = request.kernel
    if not (request.has_constants and gemm.accumulator.dtype is FLOAT32):
        return None
    if estimate_size(gemm.m_axes[-1:].size) < 4 or not request.planner.has_constant_rhs(gemm):
        return None
    if not request.variant.is_builtin:
        return None
    axes = gemm.m_axes, gemm.n_axes, gemm.k_axes, gemm.k_axes[-1:]
    m, n, k, inner_k = (estimate_size(domain.size) for domain in axes)
    is_large_m = get_constant_int(gemm.m_axes[-1:].size) is not None and m >= 256
    holds = is_large_m and (k <= 48 or (k <= 256 and n <= 32))
    description = "a static M >= 256 with K <= 48, or with K <= 256 and N <= 32"
    if len(gemm.k_axes.variables) > 1:
        holds |= n <= 16 or (inner_k < 16 and k <= 256 and n <= 64)
        description += "; or N <= 16; or K <= 256 and N <= 64 with under 16 input channels"
    lhs_ops = {x.op for x in find(gemm.lhs, Prim) if x.dtype.is_float}
    if lhs_ops & {"div", *FLOAT_FUNCTIONS}:
        holds, description = False, "an lhs that is cheap to compute again for each register tile"
    if request.choices.choose("thin", holds, [False, True]) != holds:
        return not holds, "the tuner's choice, which overrides the sizes"
    return holds, description


def _prepare_small_k(request: Request[Contraction]) -> Contraction:
    return request.planner.prepare_unpacked(request.kernel, request.kernel.k_axes)


def _emit_small_k(request: Request[Contraction]) -> Body:
    nest, gemm = request.kernel.to_loop_nest(), request.kernel
    return emit_kernel(Request(nest, request.context, request.choices, unpacked_gemm=gemm, level=1))


def _check_winograd(request: Request[Contraction]) -> Requirement | None:
    k_extents = [get_constant_int(extent) for extent in request.kernel.k_axes.extents]
    if not request.has_constants or k_extents.count(3) < 2:
        return None
    description = "stride 1, a dense constant filter, and M, N and K at which it is cheaper"
    return request.winograd_kernel is not None, description


def _emit_winograd(request: Request[Contraction]) -> Body:
    kernel = request.kernel
    assert isinstance(kernel, winograd.WinogradConv)
    operands = Operands(winograd.get_pointwise_gemm(kernel))
    return winograd.emit_winograd_conv(kernel, operands, request.context.target, request.choices)


def _needs_large_variant(request: Request[Contraction]) -> bool:
    return request.mode == _BY_SIZE and request.large_variant is not request.variant


def _check_small_gemm(request: Request[Contraction]) -> Requirement | None:
    """Keep the default variant for the sizes at which the large one would be slower."""
    if not _needs_large_variant(request) or request.blocked_tile:
        return None
    return _require_small_size(request, _MIN_FLOAT32_PACKED_SIZE // 2)


def _prepare_small_gemm(request: Request[Contraction]) -> Contraction:
    return request.planner.prepare_gemm(request.kernel, None, request.choices)


def _prepare_gemm(request: Request[Contraction]) -> Contraction:
    choices = request.choices
    if _needs_large_variant(request):
        choices = replace(choices, overrides={"gemm": request.large_variant.name})
    weights = request.planner.evaluate_rhs(request.kernel) if request.has_constants else None
    return request.planner.prepare_gemm(request.kernel, weights, choices)


def _emit_gemm(request: Request[Contraction]) -> Body:
    gemm, target = request.kernel, request.context.target
    operands = Operands(gemm)
    if not operands.format.needs_equilibration or gemm.weights is not None:
        return emit_matmul(operands, target, request.choices)
    # The rhs of this fixed-point GEMM is known only at run time, and so are its scales.
    stages, scales, scaled_gemm = equilibration.equilibrate_operands(gemm)

    def emit_float32(kernel: Kernel) -> Body:
        return emit_kernel(Request(kernel, CompileContext(target, FLOAT32_POLICY), Choices()))

    body = (
        *map(Alloc, scales),
        *emit_fused_loops(stages, scales, emit_float32),
        *emit_matmul(Operands(scaled_gemm), target, request.choices),
    )
    if get_constant_int(gemm.k_axes.size) is not None:
        return body
    return (If(gemm.k_axes.size <= equilibration.MAX_K, body, emit_float32(gemm)),)


def _check_split(request: Request[Any]) -> Requirement | None:
    """Require one output. Only a GEMM tests for it in each call."""
    if not request.nest.reduce_op or request.mode != _BY_SIZE:
        return None
    output_count, k = request.nest.axes.size, request.nest.reduce_axes.size
    holds = get_constant_int(k, math.inf) > REDUCTION_CHUNK_LENGTH
    if get_constant_int(output_count) is None and (request.dot_tile or request.transposed_tile):
        is_one = functools.reduce(operator.and_, (x.equal(1) for x in request.nest.axes.extents))
        return is_one & holds, "one output"
    if isinstance(request.kernel, Contraction):
        return None
    description = f"outputs == 1, and a dynamic K or K > {REDUCTION_CHUNK_LENGTH}"
    return holds and get_constant_int(output_count) == 1, description


def _emit_split(request: Request[Any]) -> Body:
    return emit_split_reduction(request.nest, request.destination)


def _check_blocked_tile(request: Request[LoopNest]) -> Requirement | None:
    """Require loads to reuse or to stream, and a K that amortizes the setup of the accumulators."""
    nest = request.kernel
    if not nest.reduce_op:
        return None
    tile = request.blocked_tile
    if request.unpacked_gemm:
        return tile is not None, "one K axis, and data contiguous along M"
    if not tile or (tile.transposes_rhs and request.mode == _AS_IN_A_MODEL):
        return False, "an output axis >= 4 along which every load has stride 0 or 1"
    if request.mode == _ALWAYS_DIRECT:
        return True, ""
    if tile.has_inner_guard:
        return False, "no guard in the inner loop"
    min_k = 10 if tile.m_axes.variables else 50
    holds = get_constant_int(nest.reduce_axes.size, math.inf) >= min_k
    if tile.transposes_rhs and not request.dot_tile:
        description = f"a dynamic K or K >= {min_k}, and M >= {_MIN_PACKED_SIZE} to transpose"
        return (tile.m_axes.size >= _MIN_PACKED_SIZE) & holds, description
    if request.mode == _BY_SIZE:
        return holds, f"a dynamic K or K >= {min_k}"
    is_deep = estimate_size(nest.reduce_axes[:1].size) >= MIN_DEEP_K
    if is_deep and request.is_untuned and estimate_size(nest.axes.size) <= _MAX_SPLIT_K_SIZE:
        return True, ""
    holds &= bool(tile.m_axes.variables) and estimate_size(nest.reduce_axes[-1:].size) >= 32
    return holds, "rows that reuse the loads and an innermost K axis >= 32, or a K to split"


def _emit_blocked_tile(request: Request[Any]) -> Body:
    assert request.blocked_tile
    return request.blocked_tile.emit_loops(request.context.target)


def _check_window_tile(request: Request[LoopNest]) -> Requirement | None:
    if not (request.kernel.reduce_op and request.mapping.vectorizes_outputs):
        return None
    if not (tile := request.window_tile):
        description = f"a second output axis >= {MIN_WINDOW_MR} that reuses a load"
        return False, f"{description}, and no guard along the vector axis"
    return tile.extent >= tile.mr, f"an unrolled output axis >= {tile.mr}"


def _emit_window_tile(request: Request[LoopNest]) -> Body:
    assert request.window_tile
    return request.window_tile.emit_loops(request.context.target, request.choices)


def _check_row_streaming(request: Request[LoopNest]) -> Requirement | None:
    mapping = request.mapping
    if not (mapping.reduction and mapping.vectorizes_outputs) or request.window_tile:
        return None
    k_axis, loads = mapping.reduce_axes[-1:], collect_loads(mapping.reduction.body)
    strides = (get_stride_along(x, k, mapping.analyzer) for x in loads for k in k_axis.variables)
    is_strided = any(stride is None or stride >= STREAMING_BLOCK_WIDTH for stride in strides)
    description = f"an innermost K axis >= 16 with a stride >= {STREAMING_BLOCK_WIDTH}"
    return is_strided and estimate_size(k_axis.size) >= 16, description


def _emit_row_streaming(request: Request[LoopNest]) -> Body:
    return request.mapping.emit_row_streaming(request.choices)


def _emit_vector_loops(request: Request[LoopNest]) -> Body:
    body = request.mapping.emit_parallel(request.choices)
    # If this is the other arm of a window tile's branch, that defines the same variables.
    return refresh_variables(body) if request.window_tile else body


_REDUCTIONS = Contraction, LoopNest
_DOT_TILE = Strategy[Any]("dot_tile", _REDUCTIONS, _check_dot_tile, _emit_dot_tile)
_SPLIT_K_STRATEGIES = (
    _DOT_TILE,
    Strategy("blocked_tile", Contraction, _accept_all, _emit_blocked_tile),
)
STRATEGIES: tuple[Strategy[Any], ...] = (
    Strategy("as_written", Program, _accept_all, lambda request: request.kernel.body),
    Strategy("rowwise", RowwiseKernel, _accept_all, _emit_rowwise),
    Strategy("decode_attention", Attention, _check_decode, _emit_decode),
    Strategy("online_attention", Attention, _check_online, _emit_online),
    Strategy("attention", Attention, _accept_all, _emit_attention),
    Strategy("split_k", Contraction, _check_split_k, _emit_split_k, _prepare_split_k),
    Strategy("split_reduction", _REDUCTIONS, _check_split, _emit_split),
    _DOT_TILE,
    Strategy("transposed_tile", _REDUCTIONS, _check_transposed_tile, _emit_transposed_tile),
    Strategy("direct_gemm", Contraction, _check_direct_gemm, _emit_direct_gemm),
    Strategy(
        "direct_conv", _REDUCTIONS, _check_direct_conv, _emit_direct_conv, _prepare_transposed_rhs
    ),
    Strategy("small_k", Contraction, _check_small_k, _emit_small_k, _prepare_small_k),
    Strategy("winograd", Contraction, _check_winograd, _emit_winograd, lambda r: r.winograd_kernel),
    Strategy("small_gemm", Contraction, _check_small_gemm, _emit_gemm, _prepare_small_gemm),
    Strategy("packed_gemm", Contraction, _accept_all, _emit_gemm, _prepare_gemm),
    Strategy("blocked_tile", LoopNest, _check_blocked_tile, _emit_blocked_tile),
    Strategy("window_tile", LoopNest, _check_window_tile, _emit_window_tile),
    Strategy("row_streaming", LoopNest, _check_row_streaming, _emit_row_streaming),
    Strategy("vector_loops", LoopNest, _accept_all, _emit_vector_loops),
)

#: A strategy, the outcome of its check, and the condition that the outcome stands for.
type Candidate = tuple[Strategy[Any], Decision, Expr]


def select_strategies(
    request: Request[Any], strategies: Sequence[Strategy[Any]] = STRATEGIES
) -> Iterator[Candidate]:
    """Yield the strategies that apply to `request`, up to the first that is chosen."""
    for strategy in strategies:
        if isinstance(request.kernel, strategy.kernel_type) and (result := strategy.check(request)):
            condition, description = Analyzer(sizes=True).simplify(as_expr(result[0])), result[1]
            outcome = {1: "chosen", 0: "rejected", None: "conditional"}[get_constant_int(condition)]
            sizes = request.sizes if description else {}
            decision = Decision(strategy.name, outcome, description, sizes, request.level)
            yield strategy, decision, condition
            if outcome == "chosen":
                return


def emit_kernel(request: Request[Any], candidates: Iterator[Candidate] | None = None) -> Body:
    """Emit the kernel by `candidates`, which default to its selection, and record each decision.

    A kernel that `has_constants` must already be prepared.
    """
    candidates = candidates or select_strategies(request)
    strategy, decision, condition = next(candidates)
    request.choices.decisions.append(decision)
    if decision.outcome == "rejected":
        return emit_kernel(request, candidates)
    if strategy.prepare and not request.has_constants:
        body = strategy.emit(replace(request, kernel=strategy.prepare(request)))
    else:
        body = strategy.emit(request)
    if decision.outcome == "chosen":
        return body
    return (If(condition, body, emit_kernel(request, candidates)),)
