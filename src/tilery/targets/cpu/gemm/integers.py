"""GEMMs on 16-bit integers, two steps of K per word, with exact int32 accumulators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from tilery.base import FLOAT32, INT32, UINT8, DType
from tilery.base.precision import INT8_WEIGHTS, PrecisionPolicy, WeightFormat
from tilery.ir import Expr, Var, const, ramp
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.dot_product import dot_int16_pairs, pin_register
from tilery.targets.cpu.gemm.packing import gather_panel
from tilery.targets.cpu.gemm.panels import REGISTER_TILES, PanelFormat
from tilery.targets.cpu.gemm.storage import CHUNK, Int8Storage, is_representable, round_to_low_bits
from tilery.targets.cpu.gemm.tile import Headers, Tile, get_row_vectors, pad_k, visit_vectors
from tilery.targets.cpu.weights import compile_for_host
from tilery.tensor import Body, Buffer, Load, PrimFunc
from tilery.tensor.quantized import QuantizedWeight

#: The dot product of two vectors of this norm fits in int32, and two such elements' sum in int16.
MAX_NORM, MAX_MAGNITUDE = 45000.0, 16000.0
# The header fields: the inverse scale, and Σx₀x₁ over the even pairs and over the odd pairs.
_INVERSE_SCALE, _PAIR_SUMS = 0, 1


def _multiply_halves(a: Expr, b: Expr) -> Expr:
    """Return the dot product of the two int16 halves of each word."""
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


class Int16Format(PanelFormat):
    """For operands that are integers already."""

    variant, word_dtype, k_per_word = "int16", INT32, 2
    narrow_storages: ClassVar = (Int8Storage,)

    def specialize(self, weights: Any, policy: PrecisionPolicy, m: int) -> Self:
        return self.list_specializations()[0] if is_representable("int8", weights) else self

    @property
    def weight_format(self) -> WeightFormat | None:
        return self.storage_type.weight_format

    @functools.lru_cache(32)  # noqa: B019
    def create_quantizer(self, source_dtype: DType) -> Callable[[np.ndarray], QuantizedWeight]:
        k, n, group_size = Var("k"), Var("n"), INT8_WEIGHTS.group_size
        params = (
            Buffer("source", (k, n), source_dtype, strides=(Var("k_stride"), Var("n_stride"))),
            Buffer.create("data", (Var("padded_k"), n), "int8"),
            Buffer("scales", (Var("group_count"), n), UINT8),
            Buffer("channel_scales", (n,), FLOAT32),
        )
        attrs: Any = {"trusted": True, "preserve_sum_order": True}
        kernel = compile_for_host(main=PrimFunc(params, self._quantize_panels(*params), attrs))

        def quantize_matrix(matrix: np.ndarray) -> QuantizedWeight:
            scales = np.empty((-(-len(matrix) // group_size), matrix.shape[1]), np.uint8)
            data = np.empty((len(scales) * group_size, matrix.shape[1]), np.int8)
            channel_scales = np.ones(matrix.shape[1], np.float32)
            kernel(np.require(matrix, requirements="A"), data, scales, channel_scales)
            return QuantizedWeight(data[: len(matrix)], scales, None, group_size, 8, channel_scales)

        return quantize_matrix

    @T.inline
    def _quantize_panels(
        self, source: Buffer, data: Buffer, scales: Buffer, channel_scales: Buffer
    ) -> None:
        """Scale each column as for 16 bits, then divide each group by an integer to fit in 8."""
        (k, n), nr, group_size = source.shape, self.nr, INT8_WEIGHTS.group_size
        for panel in T.parallel(n // nr):
            header = T.decl_buffer((1, nr), data=channel_scales[panel * nr].address())
            scratch, ratios = T.alloc_buffer((pad_k(k), nr)), T.alloc_buffer((nr,))
            values = T.decl_buffer((k, nr), data=scratch.address())
            gather_panel(values, source, panel * nr, const(nr), nr)
            self.prepare_panel(header, values)
            lanes, columns = ramp(0, 1, nr), ramp(panel * nr, 1, nr)
            for group in T.serial(scales.shape[0]):
                ratios[lanes] = 1.0
                for row in T.serial(group * group_size, group * group_size + group_size):
                    x = values[row, lanes]
                    ratios[lanes] = T.max(ratios[lanes], T.max(x / 127.0, x / -128.0))
                scale = T.ceil(ratios[lanes])
                scales[group, columns] = round_to_low_bits(scale).astype(UINT8)
                for row in T.serial(group * group_size, group * group_size + group_size):
                    data[row, columns] = round_to_low_bits(values[row, lanes] / scale)

    def pack_quantized_rhs(self, panels: np.ndarray, weight: QuantizedWeight) -> None:
        header_bytes, storage = 4 * self.rhs_data_offset, self.storage
        assert isinstance(storage, Int8Storage) and weight.channel_scales is not None
        if header_bytes:
            panels[:, :header_bytes] = weight.channel_scales.reshape(-1, self.nr).view(np.uint8)
        storage.store_weight(panels[:, header_bytes:], weight)

    def multiply_add(self, a: Expr, b: Expr, accumulator: Expr) -> Expr:
        is_native = self.target.is_x86 and self.lanes * 32 == self.target.vector_bits
        if not is_native or (self.lanes == 16 and "avx512bw" not in self.target.features):
            return accumulator + _multiply_halves(a, b)
        return accumulator + dot_int16_pairs(a, b)

    def multiply_add_in_place(self, a: Expr, b: Expr, accumulator: Expr) -> Expr:
        result = self.multiply_add(a, b, accumulator)
        is_native = self.lanes * 32 == self.target.vector_bits
        return pin_register(self.target, result) if is_native else result

    def add_words(self, a: Expr, b: Expr) -> Expr:
        return T.reinterpret(INT32, T.reinterpret("int16", a) + T.reinterpret("int16", b))

    def store_words(self, panel: Buffer, row: Expr, k: Expr, words: Expr) -> Body:
        return super().store_words(panel, row, k, T.reinterpret(INT32, words))


def _compute_scale(peak: Expr, squares: Expr, k: Expr) -> tuple[Expr, Expr]:
    """Return the scale and its inverse. A non-finite operand gets the inverse NaN."""
    in_range = (squares > 1e-30) & (squares < math.inf)
    upper_bound = peak * (T.sqrt(k.astype(FLOAT32)) / MAX_NORM)
    by_norm = T.select(in_range, T.sqrt(squares) * (1 / MAX_NORM), upper_bound)
    inverse = T.max(T.max(peak * (1 / MAX_MAGNITUDE), by_norm), 1e-38)
    is_finite = (peak < math.inf) & squares.equal(squares)
    return T.select(is_finite, 1.0 / inverse, 0.0), T.select(is_finite, inverse, math.nan)


@T.inline
def _measure_vector(statistics: list[Load], loaded: Expr) -> None:
    """Update both statistics. The select is one instruction, and a NaN shows in `squares`."""
    x = T.bind(loaded)
    peaks, squares, magnitude = (T.meta_var(value) for value in (*statistics, T.abs(x)))
    T.store(peaks, T.select(magnitude > peaks, magnitude, peaks))
    T.store(squares, T.fma(x, x, squares))


class ScaledInt16Format(Int16Format):
    """For floats: each row and column is scaled to fill 16 bits as far as is safe, and rounded."""

    variant, lhs_header_words, rhs_header_words = "scaled_int16", 1, 1
    skips_zeros = needs_equilibration = True

    def specialize(self, weights: Any, policy: PrecisionPolicy, m: int) -> Self:
        formats = self.list_specializations()
        return next((x for x in formats if x.weight_format == policy.weight_format), self)

    @T.inline
    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> None:
        statistics = get_row_vectors(T.alloc_buffer((2, 16)))
        for accumulator in statistics:
            T.store(accumulator, 0.0)
        visit_vectors(source, k, lambda _, x: _measure_vector(statistics, x))
        peak, square = T.vector_reduce("max", statistics[0]), T.vector_reduce("add", statistics[1])
        scale, inverse = _compute_scale(peak, square, k)
        panel[row * self.lhs_header_words + _INVERSE_SCALE] = inverse

        @T.inline
        def store_rounded(offset: Expr, x: Expr) -> None:
            self.store_words(panel, row, offset, round_to_low_bits(x * scale).astype("int16"))

        visit_vectors(source, k, store_rounded)

    @T.inline
    def prepare_panel(self, header: Buffer, values: Buffer) -> None:
        length, columns = values.shape[0], ramp(0, 1, self.nr)
        statistics = get_row_vectors(T.alloc_buffer((2, self.nr)))
        for accumulator in statistics:
            T.store(accumulator, 0.0)
        for k in T.serial(length):
            _measure_vector(statistics, values[k, columns])
        scale, inverse = _compute_scale(statistics[0], statistics[1], length)
        header[_INVERSE_SCALE, columns] = inverse
        for k in T.serial(length):
            values[k, columns] = T.select(scale > 0.0, values[k, columns] * scale, 0.0)

    def finalize_result(self, headers: Headers, row: int, vector: int, value: Expr) -> Expr:
        """Apply the smaller scale first, so that only a result out of range overflows."""
        a, b = headers.load_columns(vector, _INVERSE_SCALE), headers.load_row(row, _INVERSE_SCALE)
        return value.astype(FLOAT32) * T.select(a < b, a, b) * T.select(b > a, b, a)


class ScaledInt16AddPipeFormat(ScaledInt16Format):
    """With the Winograd inner product of `AddPipeFormat`, which is exact in integers."""

    variant = "scaled_int16_add_pipe"
    lhs_header_words, rhs_header_words, pair_sums_field = 3, 3, _PAIR_SUMS
    register_tiles: ClassVar = REGISTER_TILES | {(512, 32): (9, 2), (256, 16): (4, 2)}

    def uses_winograd(self, row: int, vector: int, pair: int) -> bool:
        """Select the whole tile without VNNI, where each multiplication needs its own addition."""
        return "avx512vnni" not in self.target.features or super().uses_winograd(row, vector, pair)

    @T.inline
    def pack_row(self, panel: Buffer, row: Expr, source: Buffer, k: Expr) -> None:
        ScaledInt16Format.pack_row(self, panel, row, source, k)
        start = self.lhs_data_offset + row * CHUNK
        pair_sums = T.alloc_buffer((CHUNK,), INT32)
        lanes, swapped_lanes = ramp(0, 1, CHUNK), [lane ^ 1 for lane in T.static_range(CHUNK)]
        pair_sums[lanes] = 0
        for index in T.serial(pad_k(k) // (2 * CHUNK)):
            x = T.reinterpret(INT32, panel[ramp(start + index * (CHUNK * self.mr), 1, CHUNK)])
            pair_sums[lanes] += _multiply_halves(x, T.shuffle(x, x, swapped_lanes))
        for parity in (0, 1):
            term = pair_sums[2 * parity] + pair_sums[2 * parity + 4]
            panel[row * self.lhs_header_words + _PAIR_SUMS + parity] = T.reinterpret(FLOAT32, term)

    @T.inline
    def prepare_panel(self, header: Buffer, values: Buffer) -> None:
        ScaledInt16Format.prepare_panel(self, header, values)
        columns = ramp(0, 1, self.nr)
        pair_sums = T.alloc_buffer((self.nr,), INT32)
        for parity in (0, 1):
            pair_sums[columns] = 0
            for block, half in T.grid(pad_k(values.shape[0]) // 8, 2):
                k = block * 8 + parity * 4 + half
                pair = [round_to_low_bits(values[k + i, columns]) << 16 >> 16 for i in (0, 2)]
                pair_sums[columns] += pair[0] * pair[1]
            header[_PAIR_SUMS + parity, columns] = T.reinterpret(FLOAT32, pair_sums[columns])

    def list_tiles(self, headers: Headers, row_count: Expr) -> list[Tile]:
        plain = [Tile(count, self.multiply_chunk, self.finalize_result) for count in (2, 1)]
        return [*self.list_winograd_tiles(), *plain]
