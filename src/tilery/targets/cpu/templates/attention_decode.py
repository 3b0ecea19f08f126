"""Attention of a few queries on many keys, as when a language model decodes.

It is bound by memory, so keys and values are read once, unpacked, and threads take them in chunks.
The chunks do not depend on the number of threads, and so neither does the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilery.base import FLOAT32, Target
from tilery.ir import Expr, const, get_constant_int, ramp
from tilery.lower.kernels import Attention
from tilery.lower.nest.analysis import collect_symbols, get_strides
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets.cpu.operands import Operands
from tilery.targets.cpu.rows import emit_row
from tilery.targets.cpu.templates.attention import allocate_row_buffers
from tilery.tensor import Body, Buffer
from tilery.tensor.access import refresh_variables

_MAX_DYNAMIC_M, _MAX_STATIC_M = 8, 16
#: The limits of the GEMV variants: the queries that share each load, and `head_dim`.
_MAX_MR, _MAX_HEAD_DIM = 4, 256
#: The positions in a task, which is also how far ahead values are prefetched; and that for keys.
_CHUNK, _KEY_PREFETCH_ROWS = 64, 16


@dataclass(frozen=True)
class _Rows:
    """The keys or the values: for each position, `head_dim` contiguous elements."""

    operands: Operands
    stride: Expr
    head_dim: int

    @staticmethod
    def create(operands: Operands, are_keys: bool) -> _Rows | None:
        op = operands.op
        domains = (op.n_axes, op.k_axes) if are_keys else (op.k_axes, op.n_axes)
        strides = get_strides(operands.stored_rhs, domains, op.batch_axes)
        head_dim = get_constant_int(domains[1].size, 0)
        if not (strides and get_constant_int(strides[1]) == 1 and op.accumulator.dtype is FLOAT32):
            return None
        is_supported = 0 < head_dim <= _MAX_HEAD_DIM and head_dim % 4 == 0
        return _Rows(operands, strides[0], head_dim) if is_supported else None

    @property
    def stride_bytes(self) -> Expr:
        return self.stride * self.operands.stored_rhs.dtype.itemsize

    def declare_chunk(self, batch: Expr, start: Expr) -> Buffer:
        """Return the rows from `start` on. In a macro, assign the result to a name."""
        rhs = self.operands.stored_rhs
        base = self.operands.get_base_address(rhs, batch, 0, 0).astype("int64")
        address, shape = (
            (base + start * self.stride_bytes).astype("handle"),
            (_CHUNK, self.head_dim),
        )
        return T.decl_buffer(shape, rhs.dtype, data=address, strides=(self.stride, 1))


def check_decode_attention(qk: Operands, pv: Operands) -> tuple[Expr | bool, str]:
    """Return the condition under which decode attention applies, and what that needs.

    Where the keys are as many as the queries, a small M costs little anyway.
    """
    m, length, static_m = qk.op.m_axes.size, qk.op.n_axes.size, _get_static_m(qk)
    if not (_Rows.create(qk, are_keys=True) and _Rows.create(pv, are_keys=False)):
        return False, f"contiguous heads of a static size, divisible by 4, up to {_MAX_HEAD_DIM}"
    if collect_symbols(length) <= collect_symbols(m) and get_constant_int(length, 0) <= _CHUNK:
        return False, f"N > {_CHUNK}, or a dynamic N that is independent of M"
    if get_constant_int(m) is not None or not 0 < static_m <= _MAX_STATIC_M:
        return 0 < static_m <= _MAX_STATIC_M, f"0 < M <= {_MAX_STATIC_M}"
    return m <= (limit := max(_MAX_DYNAMIC_M, static_m)), f"M <= {limit}"


def _get_static_m(qk: Operands) -> int:
    return math.prod(get_constant_int(extent, 1) for extent in qk.op.m_axes.extents)


def emit_decode_attention(kernel: Attention, qk: Operands, pv: Operands, target: Target) -> Body:
    keys, values = _Rows.create(qk, are_keys=True), _Rows.create(pv, are_keys=False)
    assert keys and values
    mr = max(count for count in range(1, _MAX_MR + 1) if _get_static_m(qk) % count == 0)
    lanes = math.gcd(values.head_dim, target.vector_bits // 32)
    body = _emit_decode(kernel, keys, values, mr, lanes)
    # With a dynamic M, the other arm of the branch defines the same variables.
    return refresh_variables(body) if get_constant_int(qk.op.m_axes.size) is None else body


@T.inline
def _emit_decode(kernel: Attention, keys: _Rows, values: _Rows, mr: int, lanes: int) -> None:
    qk, pv, op = keys.operands, values.operands, keys.operands.op
    batches, m, length = (T.meta_var(x.size) for x in (op.batch_axes, op.m_axes, op.n_axes))
    chunks = T.ceildiv(length, _CHUNK)
    queries = T.alloc_buffer((batches * m, keys.head_dim))
    # Each row of scores becomes one of probabilities. Threads never share a cache line in it.
    scores = T.alloc_buffer((batches * m, chunks * _CHUNK))
    partials = T.alloc_buffer((batches * chunks * m, values.head_dim))
    output = T.alloc_buffer((1, values.head_dim))
    for row in T.serial(batches * m):
        qk.compute_row(queries, row, row // m, row % m)

    for task in T.parallel(batches * chunks, annotations={"grain": 2}):
        batch, start = task // chunks, task % chunks * _CHUNK
        chunk, count = keys.declare_chunk(batch, start), T.min(_CHUNK, length - start)
        for block in T.serial(m // mr):
            i = batch * m + block * mr
            a = T.decl_buffer((mr, keys.head_dim), data=queries[i, 0].address())
            c = T.decl_buffer((mr, scores.shape[1]), data=scores[i, start].address())
            options = {"transpose_B": True, "prefetch": _KEY_PREFETCH_ROWS * keys.stride_bytes}
            Tx.gemm(c[:, 0:count], a, chunk[0:count, :], dispatch="gemv_transposed", **options)

    allocations, rule = allocate_row_buffers(kernel)
    for row in T.parallel(batches * m, annotations={"grain": 1024 // T.max(length, 1)}):
        allocations  # noqa: B018
        qk.apply_epilogue(scores, row, row // m, row % m, rule)
        emit_row(kernel.middle, row, rule)
        pv.compute_row(scores, row, row // m, row % m, rule)

    for task in T.parallel(batches * chunks, annotations={"grain": 2}):
        batch, start = task // chunks, task % chunks * _CHUNK
        chunk, count = values.declare_chunk(batch, start), T.min(_CHUNK, length - start)
        for block in T.serial(m // mr):
            i, distance = block * mr, T.meta_var(_CHUNK * values.stride_bytes)
            a = T.decl_buffer((mr, scores.shape[1]), data=scores[batch * m + i, start].address())
            c = T.decl_buffer((mr, values.head_dim), data=partials[task * m + i, 0].address())
            Tx.gemm(c, a[:, 0:count], chunk[0:count, :], dispatch="gemv", prefetch=distance)

    spans = [ramp(column, 1, lanes) for column in T.static_range(0, values.head_dim, lanes)]
    for row in T.serial(batches * m):
        for span in spans:
            output[0, span] = 0.0
        for index in T.serial(chunks):
            for span in spans:
                output[0, span] += partials[(row // m * chunks + index) * m + row % m, span]
        pv.apply_epilogue(output, const(0), row // m, row % m)
