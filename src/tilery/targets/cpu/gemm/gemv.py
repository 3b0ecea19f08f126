"""The variants of `gemm` for a few rows, which stream the rhs from where it is stored.

They serve decode attention and recurrent layers. A call selects them with `dispatch=`, or with a
`prefetch` hint that is not 0: the distance in bytes at which they prefetch ahead of their reads.
"""

from __future__ import annotations

import functools
import math

from tilery.base import FLOAT32, FLOAT64, DType, Target
from tilery.ir import Expr, ExprLike, Var, as_expr, get_constant_int, ramp
from tilery.lower.dispatch import DispatchContext, predicate, register_dispatch
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.elementwise import PLAIN
from tilery.targets.cpu.gemm.registration import get_regions
from tilery.tensor import Buffer, PrimFunc, TileCall
from tilery.tensor.primitives import equals_constant

#: The limits of M, and of the length of a stored row of the rhs. Both loops are unrolled.
_MAX_M, _MAX_ROW_LENGTH = 4, 256


def _get_lanes(row_length: int, dtype: DType, target: Target) -> int:
    """Return the lanes of the widest vector that divides `row_length`."""
    return math.gcd(row_length, target.vector_bits // dtype.bits)


@T.inline
def _prefetch_row(rhs: Buffer, row: Expr, length: int, distance: ExprLike) -> None:
    """Prefetch `distance` bytes ahead of `row`, unless that is within the same cache line."""
    itemsize = rhs.dtype.itemsize
    if get_constant_int(as_expr(distance), CACHE_LINE) >= CACHE_LINE:
        for column in T.static_range(0, length, CACHE_LINE // itemsize):
            T.prefetch(rhs[row, column + distance // itemsize].address())


@T.inline
def _emit_dot_products(
    result: Buffer, lhs: Buffer, rhs: Buffer, m: int, k: int, distance: ExprLike, target: Target
) -> None:
    """Multiply by a transposed rhs: each of its rows yields one column of `result`."""
    lanes = _get_lanes(k, result.dtype, target)
    tile = T.alloc_buffer((m, lanes), result.dtype)
    accumulators = [tile[row, ramp(0, 1, lanes)] for row in T.static_range(m)]
    for column in T.serial(rhs.shape[0]):
        _prefetch_row(rhs, column, k, distance)
        for accumulator in accumulators:
            T.store(accumulator, 0.0)
        for span in [ramp(start, 1, lanes) for start in T.static_range(0, k, lanes)]:
            b = T.bind(rhs[column, span].astype(result.dtype))
            for row, accumulator in enumerate(accumulators):
                T.store(accumulator, T.fma(lhs[row, span], b, accumulator))
        for row, accumulator in enumerate(accumulators):
            result[row, column] = T.vector_reduce("add", accumulator) if lanes > 1 else accumulator


@T.inline
def _emit_weighted_sums(
    result: Buffer, lhs: Buffer, rhs: Buffer, m: int, n: int, distance: ExprLike, target: Target
) -> None:
    """Sum the rows of `rhs`, in as many passes over K as it takes to fit in the registers."""
    lanes, length, rows = _get_lanes(n, result.dtype, target), rhs.shape[0], T.static_range(m)
    all_spans = [ramp(start, 1, lanes) for start in T.static_range(0, n, lanes)]
    pass_count = -(-len(all_spans) // (target.vector_registers * 3 // 4 // m))
    step = -(-len(all_spans) // pass_count)
    for index in T.static_range(pass_count):
        spans = all_spans[index * step : (index + 1) * step]
        tile = T.alloc_buffer((m, n), result.dtype)
        positions = [(row, span) for row in rows for span in spans]
        for position in positions:
            tile[position] = 0.0
        for k in T.serial(length):
            # The passes share the prefetching, so that it spreads evenly over time.
            _prefetch_row(rhs, index * length // pass_count + k // pass_count, n, distance)
            a = [T.bind(lhs[row, k]) for row in rows]
            for span in spans:
                b = T.bind(rhs[k, span].astype(result.dtype))
                for row in rows:
                    tile[row, span] = T.fma(a[row], b, tile[row, span])
        for position in positions:
            result[position] = tile[position]


def _get_unrolled_sizes(call: TileCall) -> tuple[int, int]:
    """Return M and the length of a stored row of the rhs, with 0 for a dynamic one."""
    result, _, rhs = get_regions(call)[:3]
    m, row_length = result.shape[result.get_axes(2)[0]], rhs.shape[rhs.get_axes(2)[1]]
    return get_constant_int(m, 0), get_constant_int(row_length, 0)


def _is_gemv(call: TileCall, context: DispatchContext, transposed: bool) -> tuple[bool, str]:
    config, (result, lhs, rhs) = call.config, get_regions(call)[:3]
    if not call.dispatch and equals_constant(config["prefetch"], 0):
        return False, "prefetch is 0"
    expected = {"transpose_A": False, "transpose_B": transposed, "alpha": 1, "beta": 0}
    if not all(equals_constant(config[key], value) for key, value in expected.items()):
        return False, f"the options must be {expected}"
    dtype = result.dtype
    if dtype not in (FLOAT32, FLOAT64) or lhs.dtype is not dtype or rhs.dtype.bits > dtype.bits:
        return False, f"D ({dtype}) and A ({lhs.dtype}) must be float32 or float64, and B no wider"
    strides = (x.buffer.get_strides()[x.get_axes(2)[1]] for x in (result, lhs, rhs))
    if any(get_constant_int(stride) != 1 for stride in strides):
        return False, "the rows of D, A and B must be contiguous"
    m, row_length = _get_unrolled_sizes(call)
    actual = f"M ({m or 'dynamic'}) and the row length of B ({row_length or 'dynamic'})"
    holds = 0 < m <= _MAX_M and 0 < row_length <= _MAX_ROW_LENGTH
    return holds, f"{actual} must be constants of at most {_MAX_M} and {_MAX_ROW_LENGTH}"


def _build_gemv(call: TileCall, context: DispatchContext) -> PrimFunc:
    options = call.config["transpose_B"], call.config["prefetch"], context.target
    dtypes = (region.dtype for region in get_regions(call)[1:3])
    return _create_function(*_get_unrolled_sizes(call), *dtypes, *options)


@functools.lru_cache(32)
def _create_function(
    m: int,
    row_length: int,
    dtype: DType,
    rhs_dtype: DType,
    transposed: bool,
    distance: ExprLike,
    target: Target,
) -> PrimFunc:
    rhs_shape = Var("row_count"), row_length
    k, n = rhs_shape[::-1] if transposed else rhs_shape
    result = Buffer.create("result", (m, n), dtype, strides=(Var("ldc"), 1))
    lhs = Buffer.create("lhs", (m, k), dtype, strides=(Var("lda"), 1))
    rhs = Buffer.create("rhs", rhs_shape, rhs_dtype, strides=(Var("ldb"), 1))
    emit = _emit_dot_products if transposed else _emit_weighted_sums
    return PrimFunc((result, lhs, rhs), emit(result, lhs, rhs, m, row_length, distance, target))


for _name, _transposed in (("gemv", False), ("gemv_transposed", True)):
    _when = [*PLAIN, predicate("gemv", _is_gemv, transposed=_transposed)]
    register_dispatch("gemm", "cpu", variant=_name, priority=16, when=_when)(_build_gemv)
