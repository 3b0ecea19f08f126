"""Linear algebra: matmul, einsum and other contractions, and the determinant."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence

from tilery.arith import product
from tilery.base import FLOAT64, INT64, DType
from tilery.graph import operator
from tilery.ir import Expr, const
from tilery.ops.broadcasting import (
    broadcast_index,
    broadcast_shape,
    broadcast_size,
    get_broadcast_stride,
)
from tilery.ops.common import (
    Sizes,
    check,
    check_equal,
    check_float,
    check_rank,
    get_common_dtype,
    widen_dtype,
)
from tilery.ops.elementwise import NUMBERS, apply_formula, astype
from tilery.ops.movement import permute_dims, reshape
from tilery.script import tirx as T
from tilery.tensor import Buffer
from tilery.tensor.compute import Index, Tensor, compute, program, reduce

OperandLoader = Callable[[Index, Index], Expr]


def get_result_dtype(a: Tensor, b: Tensor, out_dtype: str | None) -> DType:
    dtype = get_common_dtype(a, b) if out_dtype in (None, "void") else DType(out_dtype)
    check(dtype.kind in NUMBERS, f"A contraction needs a numeric dtype, not {dtype}.")
    return dtype


def emit_contraction(
    shape: Sizes, k_extents: Sizes, lhs: OperandLoader, rhs: OperandLoader, dtype: DType
) -> Tensor:
    """Sum `lhs` times `rhs` over `k_extents`, and round to `dtype` only at the end."""
    wide = widen_dtype(dtype)

    def multiply_operands(i: Index, k: Index) -> Expr:
        return lhs(i, k).astype(wide) * rhs(i, k).astype(wide)

    return astype(reduce("add", shape, k_extents, multiply_operands), dtype=dtype)


@operator("matmul")
def matmul(x1: Tensor, x2: Tensor, *, out_dtype: str | None = None) -> Tensor:
    """Multiply as NumPy does: leading axes broadcast, and a vector is one row or column."""
    check(x1.ndim and x2.ndim, f"Operands cannot be scalars; got ranks {x1.ndim} and {x2.ndim}.")
    rows, columns = x1.shape[-2:-1], x2.shape[-1:] if x2.ndim > 1 else ()
    k_size = x1.shape[-1]
    check_equal(k_size, x2.shape[-1 - len(columns)], "The inner sizes")
    batch = broadcast_shape(x1.shape[:-2], x2.shape[:-2])
    lhs_index, rhs_index = (broadcast_index(x.shape[:-2], batch) for x in (x1, x2))
    b, m = len(batch), len(batch) + len(rows)
    return emit_contraction(
        batch + rows + columns,
        [k_size],
        lambda i, k: x1[lhs_index(i[:b]) + i[b:m] + k],
        lambda i, k: x2[rhs_index(i[:b]) + k + i[m:]],
        get_result_dtype(x1, x2, out_dtype),
    )


@operator("linear")
def linear(
    data: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: str | None = None
) -> Tensor:
    check(weight.ndim in (1, 2), f"weight must have rank 1 or 2, not {weight.ndim}.")
    result = matmul(data, permute_dims(weight), out_dtype=out_dtype)
    return result if bias is None else apply_formula(lambda a, b: a + b, NUMBERS, result, bias)


@operator("outer")
def outer(x1: Tensor, x2: Tensor) -> Tensor:
    check_rank(x1, 1, "x1")
    check_rank(x2, 1, "x2")
    return einsum([x1, x2], subscripts="i,j->ij")


def _parse_labels(term: str, rank: int) -> list[str]:
    """Return one label per axis. The axes of an ellipsis are numbered from the right."""
    check(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term), f"{term!r} is not an einsum term.")
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    check(hidden >= 0 if dots else hidden == 0, f"{term!r} does not fit a rank of {rank}.")
    return [*before, *(f"...{n}" for n in reversed(range(hidden))), *after]


def _parse_subscripts(subscripts: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    check(inputs.count(",") + 1 == len(ranks), f"{subscripts!r} must have {len(ranks)} terms.")
    terms = list(map(_parse_labels, inputs.split(","), ranks))
    uses = Counter(label for term in terms for label in term)
    if not arrow:
        result = "..." + "".join(sorted(x for x, n in uses.items() if n == 1 and len(x) == 1))
    hidden = sum(len(label) > 1 for label in uses) if "..." in result else 0
    output = _parse_labels(result, len(result.replace("...", "")) + hidden)
    valid = len(set(output)) == len(output) and set(output) <= set(uses)
    check(valid, f"The output of {subscripts!r} repeats a label, or has a new one.")
    return terms, output


@operator("einsum")
def einsum(operands: Sequence[Tensor], *, subscripts: str) -> Tensor:
    """Contract `operands` in pairs from the left, and sum each label as early as possible."""
    terms, output = _parse_subscripts(subscripts, [x.ndim for x in operands])
    dtype = get_common_dtype(*operands)
    sizes: dict[str, Expr] = {}
    for x, term in zip(operands, terms):
        for label, size in zip(term, x.shape):
            sizes[label] = broadcast_size(sizes.get(label, const(1)), size)

    def contract_group(group: list[tuple[Tensor, list[str]]], free: list[str]) -> Tensor:
        summed = list(dict.fromkeys(x for _, term in group for x in term if x not in free))

        def multiply_group(i: Index, k: Index) -> Expr:
            index = dict(zip(free + summed, i + k))
            values = [
                x[[index[a] * get_broadcast_stride(n, sizes[a]) for a, n in zip(term, x.shape)]]
                for x, term in group
            ]
            first, *others = (value.astype(widen_dtype(dtype)) for value in values)
            return first * others[0] if others else first

        shape = [sizes[label] for label in free]
        if not summed:
            return compute(shape, lambda i: multiply_group(i, ()))
        return reduce("add", shape, [sizes[label] for label in summed], multiply_group)

    pending = list(zip(operands, terms))
    while len(pending) > 2:
        needed = {*output, *(label for _, term in pending[2:] for label in term)}
        free = list(dict.fromkeys(x for _, term in pending[:2] for x in term if x in needed))
        pending[:2] = [(contract_group(pending[:2], free), free)]
    return astype(contract_group(pending, output), dtype=dtype)


@T.inline
def _emit_elimination(out: Buffer, x: Tensor) -> None:
    """Emit Gaussian elimination with partial pivoting, and multiply the pivots into `out`."""
    count, size, _ = x.shape
    for item in T.parallel(count):
        a, pivot = T.alloc_buffer((size, size), out.dtype), T.alloc_local((), INT64)
        for i, j in T.grid(size, size):
            a[i, j] = x[item, i, j]
        out[item] = 1
        for k in T.serial(size):
            pivot[()] = k
            for i in T.serial(k + 1, size):
                if T.abs(a[i, k]) > T.abs(a[pivot[()], k]):
                    pivot[()] = i
            for j in T.serial(k, size):
                swapped = a[k, j]
                a[k, j] = a[pivot[()], j]
                a[pivot[()], j] = swapped
            out[item] *= T.select(pivot[()].equal(k), a[k, k], -a[k, k])
            for i in T.serial(k + 1, size):
                factor = T.select(a[i, k].equal(0), a[i, k], a[i, k] / a[k, k])
                for j in T.vectorized(k + 1, size):
                    a[i, j] -= factor * a[k, j]


@operator("det")
def det(x: Tensor) -> Tensor:
    check_float(x)
    check(x.ndim >= 2, f"x must have rank 2 or more, not {x.ndim}.")
    *batch, rows, columns = x.shape
    check_equal(rows, columns, "The row and column counts")
    matrices = reshape(x, shape=[product(batch), rows, columns])
    (result,) = program([([product(batch)], FLOAT64)], lambda out: _emit_elimination(out, matrices))
    return astype(reshape(result, shape=batch), dtype=x.dtype)
