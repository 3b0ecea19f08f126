"""Selecting the `gemm` variant of a contraction, and laying out its constant operand."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilery.base import FLOAT32, INT32
from tilery.base.dtype import BYTE_DTYPES
from tilery.ir import (
    Expr,
    compute_fingerprint,
    const,
    get_constant_int,
    structural_equal,
    substitute,
)
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.lower.dispatch import (
    DispatchContext,
    Variant,
    accepts_call,
    choose_variant,
    list_variants,
)
from tilery.lower.fusion import is_constant
from tilery.lower.kernels import ROW_MAJOR, Contraction, strip_float32_cast
from tilery.lower.nest.analysis import collect_loads, estimate_size
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.lower.windows import find_sliding_axes
from tilery.runtime.memory import release_mapping, spill_to_file
from tilery.targets.cpu.gemm.equilibration import equilibrate_weights, index_channel, invert_scales
from tilery.targets.cpu.gemm.formats import get_gemm_format
from tilery.targets.cpu.gemm.int8 import Int8Format
from tilery.targets.cpu.templates import conv_winograd as winograd
from tilery.targets.cpu.zero_points import narrow_weights, split_zero_point, strip_widening
from tilery.tensor import Buffer, Load, TileCall, ravel
from tilery.tensor.compute import Stage
from tilery.tensor.evaluate import evaluate_stage
from tilery.tensor.gemm_format import GemmFormat
from tilery.tensor.quantized import QuantizedWeight
from tilery.tensor.tiles import tile_call

#: A constant rhs: an array by K, batch and N, or a quantized matrix if there are no batch axes.
type ConstantRhs = np.ndarray | QuantizedWeight


class ContractionPlanner:
    def __init__(self, context: CompileContext) -> None:
        self.context, self.target = context, context.target
        self.constants: dict[Buffer, Any] = context.constants

    def _create_gemm_call(
        self, op: Contraction, matrix: Any = None
    ) -> tuple[TileCall, DispatchContext]:
        """Return a plain call of the size of `op` with a constant rhs `matrix`, and its context."""
        m, n, k = op.m_axes.size, op.n_axes.size, op.k_axes.size
        result = Buffer("result", (m, n), op.accumulator.dtype)
        lhs, rhs = Buffer("lhs", (m, k), op.lhs.dtype), Buffer("rhs", (k, n), op.rhs.dtype)
        known = {} if matrix is None else {rhs: matrix}
        context = DispatchContext(self.target, precision=self.context.policy.name, constants=known)
        return tile_call("gemm", result, lhs, rhs), context

    def choose_variant(self, op: Contraction, matrix: Any = None) -> Variant:
        """Return the variant for a plain call of the size of `op`, with a constant rhs `matrix`."""
        return choose_variant(*self._create_gemm_call(op, matrix))[0]

    def _list_candidates(self, op: Contraction) -> list[Variant]:
        call, context = self._create_gemm_call(op)
        variants = (v for v in list_variants("gemm", "cpu") if v.formats and v.is_builtin)
        return [variant for variant in variants if accepts_call(variant, call, context)]

    def _can_pack(self, variant: Variant, weight: QuantizedWeight) -> bool:
        return bool(variant.formats and variant.formats(self.target).can_pack(weight))

    def has_constant_rhs(self, op: Contraction) -> bool:
        domain = op.k_axes + op.batch_axes + op.n_axes
        is_static = get_constant_int(domain.size) is not None
        return is_static and is_constant(op.rhs, self.constants, domain)

    def evaluate_rhs(self, op: Contraction) -> ConstantRhs | None:
        """Return the rhs in the dtype or the quantization that it came in, if it is constant."""
        if not self.has_constant_rhs(op):
            return None
        if isinstance(rhs := op.rhs, Load):
            weight, sizes = self.constants[rhs.buffer], (op.k_axes.size, op.n_axes.size)
            whole = op.k_axes.variables + op.n_axes.variables, sizes
            if isinstance(weight, QuantizedWeight) and not op.batch_axes.variables:
                if structural_equal((rhs.indices, rhs.buffer.shape), whole):
                    return weight
        return self._evaluate_array(op, op.k_axes)

    def _evaluate_array(self, op: Contraction, k_axes: IterationDomain) -> np.ndarray:
        """Return the constant rhs by K, batch and N, with K in the order of `k_axes`."""
        domain, value = k_axes + op.batch_axes + op.n_axes, strip_float32_cast(op.rhs)
        if (narrow := strip_widening(value)).dtype == "int8":
            value = narrow
        stage = Stage(Buffer("rhs", domain.extents, value.dtype), domain.variables, value)
        arrays = {x.buffer: np.asarray(self.constants[x.buffer]) for x in collect_loads(value)}
        shape = [get_constant_int(axes.size, 0) for axes in (k_axes, op.batch_axes, op.n_axes)]
        return evaluate_stage(stage, arrays, {}).reshape(shape)

    def _add_constant(self, name: str, data: Any, **options: Any) -> Buffer:
        self.constants[buffer := Buffer.create(name, data.shape, data.dtype.name, **options)] = data
        return buffer

    def prepare_winograd(self, op: Contraction, choices: Choices) -> Contraction | None:
        """Return `op` as a Winograd convolution, if that applies and is chosen."""
        sliding = find_sliding_axes(op, 3)[-2:]
        if len(sliding) < 2 or op.batch_axes.variables or op.accumulator.dtype is not FLOAT32:
            return None
        spatial, taps, dilations = zip(*sliding)
        conv = winograd.WinogradConv(*(getattr(op, name) for name in op.field_names))
        conv = conv.replace(spatial_axes=spatial, taps=taps, dilations=dilations)
        default = winograd.select_tile_size(conv)
        if not default or len({*spatial, *taps}) < 4 or not self.has_constant_rhs(conv):
            return None
        taps_first = sorted(conv.k_axes.get_pairs(), key=lambda p: (*taps, p[0]).index(p[0]))
        k_axes = IterationDomain.from_pairs(taps_first)
        filters = self._evaluate_array(conv, k_axes).astype(np.float32, copy=False)
        filters = filters.reshape(3, 3, -1, filters.shape[-1])
        if not (size := winograd.is_dense(filters) and choices.choose("tile", default, [0, 2, 4])):
            return None
        conv, matrices = conv.replace(tile_size=size), winograd.transform_filters(filters, size)
        gemm = self._choose_gemm(winograd.get_pointwise_gemm(conv), matrices, choices)
        gemm, scales = self._pack_weights(gemm, matrices)
        rhs = self.prepare_unpacked(conv, k_axes).rhs
        if scales is not None:  # Tiles that are computed directly read the scaled input too.
            inverses = self._add_constant("scales", invert_scales(self.constants[scales]))
            rhs = rhs * index_channel(inverses, gemm)
        return gemm.replace(m_axes=conv.m_axes, k_axes=conv.k_axes, rhs=rhs)

    def prepare_unpacked(self, op: Contraction, k_axes: IterationDomain) -> Contraction:
        """Return `op` with its constant rhs as a float32 array by batch, `k_axes` and N."""
        array = self._evaluate_array(op, k_axes).transpose(1, 0, 2).astype(np.float32, copy=False)
        indices = (ravel(x.variables, x.extents) for x in (op.batch_axes, k_axes, op.n_axes))
        return op.replace(rhs=self._add_constant("filters", array)[tuple(indices)])

    def prepare_gemm(
        self, op: Contraction, rhs: ConstantRhs | None, choices: Choices
    ) -> Contraction:
        """Return `op` with a variant and its format, and with any constant `rhs` as its weights."""
        if on_bytes := self._choose_int8_gemm(op, rhs, choices):
            op, rhs = on_bytes
        else:
            op = self._choose_gemm(op, rhs, choices)
        return op if rhs is None else self._pack_weights(op, rhs)[0]

    def _choose_int8_gemm(
        self, op: Contraction, rhs: ConstantRhs | None, choices: Choices
    ) -> tuple[Contraction, np.ndarray | None] | None:
        """Return `op` on bytes and its weights, with the lhs zero point applied in the epilogue."""
        if op.accumulator.dtype is not INT32 or not (lhs := split_zero_point(op.lhs, op.k_axes)):
            return None
        (data, zero_point), rhs_bytes = lhs, strip_widening(op.rhs)
        weights = None if rhs is None else narrow_weights(np.asarray(rhs))
        if weights is not None:
            rhs_bytes = op.rhs.astype(weights.dtype.name)
        elif rhs is not None or zero_point is not None or rhs_bytes.dtype not in BYTE_DTYPES:
            return None
        op = self._choose_gemm(op.replace(lhs=data, rhs=rhs_bytes), weights, choices)
        if not isinstance(op.format, Int8Format):
            return None
        format = op.format.specialize_operands(data.dtype, op.rhs.dtype, zero_point is not None)
        if weights is not None and zero_point is not None:
            op = self._subtract_column_sums(op, weights.sum(0, np.int32), zero_point)
        return op.replace(format=format), weights

    def _subtract_column_sums(self, op: Contraction, sums: np.ndarray, factor: Expr) -> Contraction:
        """Return `op` with `factor * sums`, by batch and N, subtracted from its accumulator."""
        if isinstance(factor, Load) and np.size(self.constants.get(factor.buffer, ())) == 1:
            sums, factor = sums * np.int32(self.constants[factor.buffer].item()), const(1)
        indices = tuple(ravel(x.variables, x.extents) for x in (op.batch_axes, op.n_axes))
        terms = self._add_constant("column_sums", sums)[indices] * factor.astype(INT32)
        return op.replace(value=substitute(op.value, {op.accumulator: op.accumulator - terms}))

    def _choose_gemm(
        self, op: Contraction, rhs: ConstantRhs | None, choices: Choices
    ) -> Contraction:
        default = self.choose_variant(op, rhs[:, 0] if isinstance(rhs, np.ndarray) else rhs)
        candidates = {v.name: v for v in self._list_candidates(op)}
        if isinstance(rhs, QuantizedWeight) and self._can_pack(default, rhs):
            candidates = {default.name: default}  # A tuned choice must not dequantize the weight.
        variant = candidates.get(choices.choose("gemm", default.name, list(candidates)), default)
        format = variant.formats(self.target) if variant.formats else ROW_MAJOR
        if rhs is not None:
            offered = format.list_tuning_options().items()
            options = {name: choices.choose(name, values[0], values) for name, values in offered}
            format = format.apply_tuning_options(**options)
        return op.replace(variant=variant.name, format=format)

    def _pack_weights(self, op: Contraction, rhs: ConstantRhs) -> tuple[Contraction, Buffer | None]:
        """Return `op` with `rhs` as its weights, and the scales that its lhs now has."""
        sources = tuple(load.buffer for load in collect_loads(op.rhs))
        domain, cache = op.k_axes + op.batch_axes + op.n_axes, self.context.derived_constants
        key = sources, compute_fingerprint((domain, op.rhs, rhs.shape)), op.variant, op.format
        if key not in cache:
            if isinstance(rhs, QuantizedWeight) and not op.format.can_pack(rhs):
                rhs = rhs.dequantize()[:, None]
            if isinstance(rhs, np.ndarray) and op.format.needs_equilibration:
                by_batch = rhs.reshape(
                    len(rhs), max(get_constant_int(op.batch_axes.size, 1), 1), -1
                )
                if equilibrated := equilibrate_weights(by_batch, self.context.policy):
                    release_mapping(rhs)
                    cache[key, "scales"] = self._add_constant("scales", equilibrated[1])
                    # The originals stay in memory during lowering, and copies would double that.
                    rhs = spill_to_file(equilibrated[0]).reshape(rhs.shape)
            matrix = _pad_to_panels(rhs, op.format)
            format = op.format.specialize(
                matrix, self.context.policy, estimate_size(op.m_axes.size)
            )
            cache[key] = self._add_constant("rhs", matrix, layout=format.rhs_layout(op.k_axes.size))
        weights, scales = cache[key], cache.get((key, "scales"))
        lhs = op.lhs if scales is None else op.lhs * index_channel(scales, op)
        format = get_gemm_format(weights.layout, self.target) or op.format
        op = op.replace(lhs=lhs, rhs=const(0, weights.dtype), weights=weights, format=format)
        return op, scales


def _pad_to_panels(rhs: ConstantRhs, format: GemmFormat) -> ConstantRhs:
    """Return the matrices of `rhs` side by side, each padded to whole panels."""
    extra = -rhs.shape[-1] % format.tile_shape[1]
    if isinstance(rhs, QuantizedWeight):
        return rhs.pad_columns(extra)
    return (np.pad(rhs, [(0, 0), (0, 0), (0, extra)]) if extra else rhs).reshape(len(rhs), -1)
