"""Winograd's F(m×m, 3×3): m² outputs from (m + 2)² multiplications, instead of 9m².

Patches and filters are evaluated, as polynomials, at 0, ±p for each of `_POINTS`, and infinity.
Each point is then one `gemm` over the channels.

Its error follows all that is in a patch, even what the filter's zeros ignore, and it spreads a NaN
over the tile. So it is for dense filters only, and a patch that is not finite, or that a few
elements dominate, is computed directly.

That leaves large inputs that only the small taps of a filter multiply, as beside an edge. One more
`gemm` finds those: the magnitude of each channel's patch times a *margin* for each filter, which
is negative if a tap is small. Where a column's margin is negative, its results must be large enough
to show that Σ|x||w| covers the error. Otherwise the tile is computed directly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from tilery.base import FLOAT32, Target
from tilery.ir import Expr, Var, ceildiv, const, get_constant_int, if_then_else, node, substitute
from tilery.lower.choices import Choices
from tilery.lower.kernels import Contraction
from tilery.lower.nest.analysis import estimate_size
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.loops import CpuMapping
from tilery.targets.cpu.operands import Operands, round_up
from tilery.targets.cpu.partition import choose_mc
from tilery.tensor import Body, Buffer, Load

#: By m. These err several times less than 1 and 2 would, and their powers are exact in float32.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
#: The minimum participation ratio ‖x‖₁² / ‖x‖₂² of a patch.
_MIN_PARTICIPATION = 8.0
_MIN_CHANNELS = 16
#: A filter's margin is negative if its norm is more than this many times its smallest tap.
_MAX_TAP_RATIO = 50.0
#: The error of a tile is at most this times 2⁻²⁴·‖patch‖₁·‖filter‖₂, summed over the channels.
_ERROR_FACTOR = 4.0
#: With this many tiles for each thread, a task runs all three steps whatever the channel count.
_MIN_FUSED_TILES = 20
_MIN_TASKS_PER_THREAD = 4


@node
class WinogradConv(Contraction):
    """A convolution by tiles of `tile_size`². `weights` holds a matrix for each point."""

    tile_size: int = 0
    #: The two M axes that the window slides along, and the two K axes that span it.
    spatial_axes: tuple[Var, ...] = ()
    taps: tuple[Var, ...] = ()
    #: The distance between taps, and so between the outputs of a tile.
    dilations: tuple[int, ...] = ()


def get_pointwise_gemm(conv: WinogradConv) -> Contraction:
    """Return the GEMM of tiles by channels at each point. Only its sizes are meaningful."""
    tiles = IterationDomain.from_pairs(
        (axis, ceildiv(conv.m_axes.get_extent(axis), conv.tile_size * dilation) * dilation)
        for axis, dilation in zip(conv.spatial_axes, conv.dilations)
    )
    rows = conv.m_axes.drop_axes(conv.spatial_axes) + tiles
    return conv.replace(m_axes=rows, k_axes=conv.k_axes.drop_axes(conv.taps))


def select_tile_size(conv: WinogradConv) -> int:
    """Return the tile size that is likely fastest, or 0 for direct convolution."""
    channels = estimate_size(conv.k_axes.drop_axes(conv.taps).size)
    columns = estimate_size(conv.n_axes.size)
    if min(channels, columns) < _MIN_CHANNELS:
        return 0

    def estimate_time(rows: int) -> float:
        """Return the time per weight. Loading it takes as long as using it on about 18 rows."""
        return math.hypot(rows, 18)

    times = {0: 0.8 * 9 * estimate_time(estimate_size(conv.m_axes.size))}
    for size in _POINTS:
        tiles = estimate_size(get_pointwise_gemm(conv.replace(tile_size=size)).m_axes.size)
        times[size] = (size + 2) ** 2 * (
            estimate_time(tiles) + tiles * (12 / columns + 6 / channels)
        )
    return min(times, key=times.__getitem__)


def is_dense(filters: np.ndarray) -> bool:
    """Return whether no tap of `filters`, by tap, tap, channel and column, is nearly zero."""
    magnitudes = np.abs(filters.reshape(9, *filters.shape[2:]))
    by_tap = magnitudes.sum(axis=1)
    is_filled = np.count_nonzero(magnitudes) >= 0.75 * 9 * np.count_nonzero(magnitudes.max(axis=0))
    is_balanced = (64 * by_tap.min(axis=0) >= by_tap.max(axis=0)).all()
    return bool(is_filled and by_tap.max() < 1e15 and is_balanced)


def transform_filters(filters: np.ndarray, size: int) -> np.ndarray:
    """Return `filters` by channel, point and column, with their margins as the last point.

    They also absorb the divisors of the interpolation.
    """
    points = [0.0, *(sign * p for p in _POINTS[size] for sign in (1, -1))]
    rows = [p ** np.arange(3) / math.prod(p - q for q in points if q != p) for p in points]
    transform = np.array([*rows, [0, 0, 1]])
    taps = filters.reshape(9, -1).astype(np.float64)
    norms = np.linalg.norm(taps, axis=0)
    margins = np.minimum(_MAX_TAP_RATIO * np.abs(taps).min(axis=0) - norms, norms)
    points_and_margins = np.vstack(
        [np.kron(transform, transform) @ taps, margins], dtype=np.float32
    )
    return points_and_margins.reshape(-1, *filters.shape[2:]).transpose(1, 0, 2)


def _sum_weighted(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = sorted(zip(map(float, weights), values), key=lambda term: term[0] != 1)
    result = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for weight, value in terms[1:]:
        result = result + value if weight == 1 else T.fma(value, weight, result)
    return result


def _to_points(x: Sequence[Expr], size: int) -> list[Expr]:
    """Evaluate `x` at the points. Opposite points share their even part and their odd part."""
    squares = [p * p for p in _POINTS[size]]
    values = [_sum_weighted(polyfromroots(squares).tolist(), x[0::2])]
    for p in _POINTS[size]:
        others = polyfromroots([square for square in squares if square != p * p]).tolist()
        even, odd = _sum_weighted(others, x[2::2]), _sum_weighted(others, x[1::2])
        values += [_sum_weighted([1, sign * p], [even, odd]) for sign in (1, -1)]
    return [*values, _sum_weighted(polyfromroots(squares).tolist(), x[1::2])]


def _from_points(x: Sequence[Expr], size: int) -> list[Expr]:
    pairs = list(zip(x[1:-1:2], x[2:-1:2]))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    ends = {0: [x[0]], size - 1: [x[-1]]}
    return [
        _sum_weighted([*(p**i for p in _POINTS[size]), 1], parts[i % 2] + ends.get(i, []))
        for i in range(size)
    ]


@dataclass(frozen=True)
class _Tile:
    """One tile of a convolution. `origin` holds the M indices of its first output."""

    conv: WinogradConv
    origin: Sequence[Expr]

    def _get_indices(
        self, offsets: Sequence[Expr | int], margin: int
    ) -> tuple[dict[Var, Expr], Expr]:
        """Return the M indices at `offsets`, and whether they exceed no extent + `margin`."""
        indices, inside = dict(zip(self.conv.m_axes.variables, self.origin)), const(True, "bool")
        for axis, offset, dilation in zip(self.conv.spatial_axes, offsets, self.conv.dilations):
            indices[axis] = indices[axis] + offset * dilation
            inside &= indices[axis] < self.conv.m_axes.get_extent(axis) + margin * dilation
        return indices, inside

    def _load_patch(self, i: int, j: Expr, channel: Expr) -> Expr:
        conv, (indices, inside) = self.conv, self._get_indices((i, j), 2)
        indices |= dict.fromkeys(conv.taps, const(0))
        indices |= conv.k_axes.drop_axes(conv.taps).unravel(channel)
        return if_then_else(inside, substitute(conv.lhs, indices), 0.0)

    @T.inline
    def transform_input(self, result: Buffer, is_accurate: Any) -> None:
        """Write the patch to `result` by point, point and channel, and then its magnitudes."""
        span, channels = self.conv.tile_size + 2, result.shape[2]
        half = T.alloc_buffer((span, span, channels))
        squares = T.alloc_buffer((channels,))
        for c in T.vectorized(channels):
            result[span, 0, c] = 0.0
            squares[c] = 0.0
        for j in T.serial(span):
            for c in T.vectorized(channels):
                x = [T.bind(self._load_patch(i, j, c)) for i in T.static_range(span)]
                result[span, 0, c] += _sum_weighted([1] * span, [T.abs(value) for value in x])
                squares[c] += _sum_weighted([1] * span, [value * value for value in x])
                for n, value in enumerate(_to_points(x, self.conv.tile_size)):
                    half[n, j, c] = value
        for i in T.serial(span):
            for c in T.vectorized(channels):
                x = [T.bind(half[i, j, c]) for j in T.static_range(span)]
                for n, value in enumerate(_to_points(x, self.conv.tile_size)):
                    result[i, n, c] = value
        norms = T.alloc_buffer((2,))
        for index in (0, 1):
            norms[index] = 0.0
        for c in T.vectorized(channels):
            norms[0] += result[span, 0, c]
            norms[1] += squares[c]
        l1_norm, square = T.meta_var(norms[0]), T.meta_var(norms[1])
        is_spread = l1_norm * l1_norm >= _MIN_PARTICIPATION * square
        T.store(is_accurate, is_spread & (square < 1e30) & ((square > 1e-30) | l1_norm.equal(0.0)))

    @T.inline
    def transform_output(self, result: Buffer, points: Buffer, width: Expr) -> None:
        size = self.conv.tile_size
        half = T.alloc_buffer((size, size + 2, result.shape[2]))
        for j in T.serial(size + 2):
            for c in T.vectorized(width):
                x = [T.bind(points[i, j, c]) for i in T.static_range(size + 2)]
                for n, value in enumerate(_from_points(x, size)):
                    half[n, j, c] = value
        for i in T.serial(size):
            for c in T.vectorized(width):
                x = [T.bind(half[i, j, c]) for j in T.static_range(size + 2)]
                for n, value in enumerate(_from_points(x, size)):
                    result[i, n, c] = value

    def _convolve_directly(
        self, result: Buffer, i: Expr, j: Expr, column_start: Expr, width: Expr
    ) -> Body:
        conv, column = self.conv, Var("column")
        term = conv.lhs * substitute(conv.rhs, conv.n_axes.unravel(column_start + column))
        axes = IterationDomain((column,), (width,))
        source = LoopNest(
            result, axes, conv.accumulator, "add", conv.k_axes, term, conv.accumulator
        )
        return CpuMapping(source, result[i, j, column], axes, conv.m_axes).emit_serial()

    @T.inline
    def _check_margins(
        self, outputs: Buffer, points: Buffer, width: Expr, is_accurate: Load
    ) -> None:
        """Clear `is_accurate` unless the results cover the negative margins in `points`."""
        size, negative_count = self.conv.tile_size, T.alloc_buffer((), "int32")
        negative_count[()] = 0
        for c in T.vectorized(width):
            negative_count[()] += (points[size + 2, 0, c] < 0.0).astype("int32")
        if negative_count[()] > 0:
            min_slack = T.alloc_buffer(())
            peaks = T.alloc_buffer((outputs.shape[2],))
            for c in T.vectorized(width):
                peaks[c] = 0.0
            for i, j in T.grid(size, size):
                if self._get_indices((i, j), 0)[1]:
                    for c in T.vectorized(width):
                        peaks[c] = T.max(peaks[c], T.abs(outputs[i, j, c]))
            min_slack[()] = 0.0
            budget = self.conv.k_axes.size.astype(FLOAT32) / _ERROR_FACTOR
            for c in T.vectorized(width):
                min_slack[()] = T.min(min_slack[()], points[size + 2, 0, c] + budget * peaks[c])
            T.store(is_accurate, min_slack[()] >= 0.0)

    @T.inline
    def store_outputs(
        self, points: Buffer, is_usable: Expr, column_start: Expr, padded: Expr, width: Expr
    ) -> None:
        conv = self.conv
        outputs = T.alloc_buffer((conv.tile_size, conv.tile_size, points.shape[2]))
        is_accurate = T.alloc_buffer((), "bool")
        is_accurate[()] = is_usable
        if is_usable:
            self.transform_output(outputs, points, padded)
            self._check_margins(outputs, points, padded, is_accurate[()])
        for i, j in T.grid(conv.tile_size, conv.tile_size):
            indices, inside = self._get_indices((i, j), 0)
            if inside:
                if ~is_accurate[()]:
                    substitute(self._convolve_directly(outputs, i, j, column_start, width), indices)
                for c in T.vectorized(width):
                    value = T.meta_var(substitute(conv.value, {conv.accumulator: outputs[i, j, c]}))
                    columns = conv.n_axes.unravel(column_start + c)
                    substitute(T.store(conv.destination, value), indices | columns)


def _get_origin(conv: WinogradConv, tiles: IterationDomain, tile: Expr) -> list[Expr]:
    """Return a tile's first M indices. Bind them, or their divisions will be in every index."""
    origin = tiles.unravel(T.max(tile, 0))
    for axis, dilation in zip(conv.spatial_axes, conv.dilations):  # Dilated tiles are interleaved.
        origin[axis] += origin[axis] // dilation * (dilation * (conv.tile_size - 1))
    return [origin[var] for var in conv.m_axes.variables]


def _declare_tile(
    by_point: Buffer, row: Expr, span: int, width: Expr, start: Expr | int = 0
) -> Buffer:
    """Return one row of each point's matrix, from column `start`; the margins' is at [span, 0].

    In a macro, assign the result to a name.
    """
    stride = by_point.shape[1]
    address = by_point[0, row * width + start].address()
    return T.decl_buffer((span + 1, span, width), data=address, strides=(span * stride, stride, 1))


@T.inline
def emit_winograd_conv(
    conv: WinogradConv, operands: Operands, target: Target, choices: Choices
) -> None:
    """Emit tasks of mc tiles that run all three steps: input transform, GEMMs, output transform.

    Where each thread would read all the weights for a few tiles, the loop runs once for each step
    instead, on shared buffers. The GEMMs are then split by point, and nothing is computed twice.
    """
    gemm, nr, span = operands.op, operands.nr, conv.tile_size + 2
    assert conv.weights is not None
    tiles, channels, padded = gemm.m_axes.size, gemm.k_axes.size, operands.padded_n
    point_count, threads = span * span + 1, T.max(T.thread_count(), 1)
    bytes_per_tile = 4 * span * span * estimate_size(gemm.k_axes.size + gemm.n_axes.size)
    default_mc = max(30, min(96, target.l2_bytes // bytes_per_tile))
    min_blocks = T.ceildiv(tiles, choices.choose("tiles", default_mc, [12, 18, 30, 60, 120]))
    # A tile's points would move between cores, which costs as much as reading 3 times their size.
    min_fused_tiles = T.min(channels * padded // (3 * (channels + padded)), _MIN_FUSED_TILES)
    is_staged = (threads > 1) & (tiles < threads * min_fused_tiles)
    max_blocks = T.select(is_staged, min_blocks, round_up(min_blocks, threads))
    mc = choose_mc(tiles, max_blocks, operands.format.tile_shape[0])
    # An extra cache line keeps the points' matrices from mapping to the same cache sets.
    buffer_rows = T.select(is_staged, tiles, mc)
    strides = [T.bind(round_up(buffer_rows * x, 32) + 16) for x in (channels, padded)]
    buffer_size = point_count * (strides[0] + strides[1]) + buffer_rows
    shared_buffer = T.alloc_buffer((T.select(is_staged, buffer_size, 0),))
    for step in T.serial(T.select(is_staged, 3, 1)):
        runs_step = [T.bind(~is_staged | step.equal(index)) for index in T.static_range(3)]
        rows_per_task = T.max(T.select(runs_step[1], mc, 1), 1)
        point_blocks = T.select(runs_step[1] & is_staged, point_count, 1)
        m_blocks = T.bind(T.ceildiv(tiles, rows_per_task))
        # Tasks are split along N until their number balances the threads.
        splits = T.ceildiv(threads * _MIN_TASKS_PER_THREAD, T.max(point_blocks * m_blocks, 1))
        nc = round_up(T.ceildiv(padded, T.max(T.select(runs_step[0], 1, splits), 1)), 2 * nr)
        n_blocks = T.max(T.ceildiv(padded, T.max(nc, 1)), 1)
        for task in T.parallel(point_blocks * m_blocks * n_blocks):
            local_buffer = T.alloc_buffer((T.select(is_staged, 0, buffer_size),), scope="worker")
            lhs = T.alloc_buffer(**operands.describe_lhs(mc))
            cached_block = T.alloc_buffer((), "int64", scope="worker")
            address = T.select(is_staged, shared_buffer.address(), local_buffer.address())
            inputs = T.decl_buffer((point_count, strides[0]), data=address)
            points = T.decl_buffer((point_count, strides[1]), data=inputs[point_count, 0].address())
            is_accurate = T.decl_buffer((buffer_rows,), "bool", points[point_count, 0].address())
            block, column_start = task // n_blocks, task % n_blocks * nc
            first_point = block // T.max(m_blocks, 1)
            row_start = (block - first_point * m_blocks) * rows_per_task
            count, first = (
                T.min(rows_per_task, tiles - row_start),
                T.select(is_staged, row_start, 0),
            )
            # Written as a multiple, so that the analyzer proves that its loops have no tails.
            width = T.bind(T.max(T.min(nc, padded - column_start), 0) // nr) * nr
            is_whole = get_constant_int(padded) == get_constant_int(conv.n_axes.size)
            column_count = width if is_whole else T.min(nc, conv.n_axes.size - column_start)
            for row in T.serial(T.select(runs_step[0], count, 0)):
                patch = _declare_tile(inputs, first + row, span, channels)
                origin = [T.bind(x) for x in _get_origin(conv, gemm.m_axes, row_start + row)]
                _Tile(conv, origin).transform_input(patch, is_accurate[first + row])
            points_per_task = T.select(runs_step[1], T.select(is_staged, 1, point_count), 0)
            for point in T.serial(first_point, first_point + points_per_task):
                source_address = inputs[point, first * channels].address()
                source = T.decl_buffer((count, channels), data=source_address)
                result_address = points[point, first * padded + column_start].address()
                result = T.decl_buffer((count, width), data=result_address, strides=(padded, 1))
                start = point * padded + column_start
                if ~(is_staged & cached_block[()].equal(block + 1)):
                    cached_block[()] = block + 1
                    Tx.permute_layout(lhs[0:count, :], source[:, :])
                Tx.gemm(result[:, :], lhs[0:count, :], conv.weights[:, start : start + width])
            for row in T.serial(T.select(runs_step[2], count, 0)):
                tile_points = _declare_tile(points, first + row, span, padded, column_start)
                origin = [T.bind(x) for x in _get_origin(conv, gemm.m_axes, row_start + row)]
                _Tile(conv, origin).store_outputs(
                    tile_points, T.bind(is_accurate[first + row]), column_start, width, column_count
                )
