"""Checking a variant against the defining loops of its primitive."""

from __future__ import annotations

import itertools
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilery.base import ArgumentError, DType, Target, TileryError
from tilery.ir import IRModule, Var, const, find
from tilery.lower.dispatch import DispatchError, format_call
from tilery.lower.tiles import lower_tiles
from tilery.tensor import Buffer, PrimFunc, Range, Region, TileCall
from tilery.tensor.evaluate import evaluate_shape
from tilery.tensor.interpreter import Machine
from tilery.tensor.primitives import find_primitive
from tilery.tensor.tiles import tile_call

#: Values for dynamic dimensions: empty, small, near the vector widths, and with remainders.
_SIZES = (0, 1, 2, 3, 7, 8, 16, 17, 33, 70)
_SAMPLE_COUNT = 6
_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


class VariantError(TileryError, AssertionError):
    """Raised by `check_variant` if a variant fails, or disagrees with the defining loops.

    The message has the call, the sizes, and the first element that differs.
    """


def sample_calls(op: str, dtype: str = "float32") -> Iterator[TileCall]:
    """Yield calls of `op` with dynamic and static shapes, on whole buffers and on subregions."""
    names = itertools.cycle(string.ascii_uppercase)
    dynamic = (Var("m"), Var("n"), Var("k"))
    for sizes, margin in ((dynamic, 0), (dynamic, 2), ((16, 64, 32), 0), ((5, 19, 3), 2)):

        def create_region(*shape: Any, dtype: str = dtype, margin: int = margin) -> Region:
            buffer = Buffer.create(next(names), [size + margin for size in shape], dtype)
            ranges = (Range(const(margin // 2), const(0) + size) for size in shape)
            return Region(buffer, tuple(ranges))

        for args, config in _generate_arguments(op, create_region, *sizes):
            yield tile_call(op, *args, **config)


def _generate_arguments(
    op: str, region: Callable[..., Region], m: Any, n: Any, k: Any
) -> Iterator[tuple[Sequence[Any], dict[str, Any]]]:
    primitive, dst = find_primitive(op), region(m, n)
    if primitive.kind == "gemm":
        accumulator = {"dtype": "int32"} if dst.dtype.is_integer and dst.dtype.bits < 32 else {}
        dst = region(m, n, **accumulator)
        for trans_a, trans_b in itertools.product((False, True), repeat=2):
            a, b = region(*(m, k)[:: 1 - 2 * trans_a]), region(*(k, n)[:: 1 - 2 * trans_b])
            if op == "gemm_async":
                yield (dst, a, b), {"transA": trans_a, "transB": not trans_b, "accum": trans_a}
                continue
            transposes = {"transpose_A": trans_a, "transpose_B": trans_b}
            yield (dst, a, b), transposes
            addends = dst, *(region(*s, **accumulator) for s in ((m, n), (n,), (m, 1)))
            addend = addends[2 * trans_a + trans_b]
            yield (dst, a, b, addend), transposes | {"alpha": 1 + trans_b, "beta": 1 + trans_a}
    elif primitive.kind == "reduce":
        yield (region(1), region(n)), {}
        yield (region(m), region(m, n)), {}
        yield (region(1, n), region(m, n)), {"axes": 0, "accum": True}
        yield (region(n), region(m, n, k)), {"axes": (0, 2)}
    elif op == "cast":
        yield from (((region(m, n, dtype=to), dst), {}) for to in ("float16", "float64", "int32"))
    else:
        names = primitive.operands[1:]
        for shapes, count in (
            ([(m, n)], primitive.required_count - 1),
            ([(n,), (m, 1)], len(names)),
        ):
            kinds = [{"dtype": "bool"} if name == "pred" else {} for name in names[: max(count, 1)]]
            sources = [region(*s, **kind) for s, kind in zip(itertools.cycle(shapes), kinds)]
            yield (dst, *sources), {}
        yield [region(n) for _ in range(max(primitive.required_count, 2))], {}
        yield (dst, dst, *[3] * len(names[1:])), {}
        if primitive.scalars:
            rest = [3 if name in primitive.scalars else region(n) for name in names]
            yield (region(n), *rest), {}


def compare_variant(
    calls: Iterable[TileCall],
    variant: str,
    target: Target,
    precision: str,
    build: Callable[[IRModule], Callable[..., Any]],
    tolerance: float | None,
) -> int:
    """Check those `calls` that `variant` accepts, compiled by `build`, and return their count."""
    count, rejection = 0, None
    random = np.random.default_rng(0)
    for call in calls:
        forced = call.replace(dispatch=variant)
        sizes = find(call, Var)
        func = PrimFunc((*find(call, Buffer), *sizes), (forced,))
        try:
            lower_tiles(IRModule({"main": func}), target, precision)
        except DispatchError as error:
            if error.report is None or error.report.error is not None:
                raise
            rejection = error
            continue
        run, count = build(IRModule({"main": func})), count + 1
        for sample in range(_SAMPLE_COUNT if sizes else 1):
            values = {var: _sample_value(var, random, sample) for var in sizes}
            _compare_results(func, run, values, random, tolerance)
    if not count:
        raise ArgumentError(f"The variant {variant!r} accepted none of the calls.") from rejection
    return count


def _sample_value(var: Var, random: np.random.Generator, sample: int) -> Any:
    if not var.dtype.is_integer:
        return _sample_array((), var.dtype, random).item()
    return int(random.choice(_SIZES if sample else _SIZES[-3:]))


def _sample_array(shape: Sequence[int], dtype: DType, random: np.random.Generator) -> np.ndarray:
    if dtype.is_float:
        return np.asarray(random.normal(size=shape)).astype(dtype.numpy)
    low, high = map(int, dtype.limits)
    return np.asarray(random.integers(max(low, -9), min(high, 9) + 1, shape), dtype.numpy)


def _compare_results(
    func: PrimFunc,
    run: Callable[..., Any],
    values: Mapping[Var, Any],
    random: np.random.Generator,
    tolerance: float | None,
) -> None:
    """Compare every buffer with the interpreter's, to detect writes outside the destination too."""
    buffers = [param for param in func.params if isinstance(param, Buffer)]
    inputs = [_sample_array(evaluate_shape(b.shape, values), b.dtype, random) for b in buffers]
    expected, actual = [x.copy() for x in inputs], [x.copy() for x in inputs]
    Machine().call_function(func, [*expected, *values.values()])
    (call,) = func.body
    assert isinstance(call, TileCall)
    sizes = "".join(f", {var.name} = {value}" for var, value in values.items())
    try:
        run(*actual, *values.values())
    except TileryError as error:
        raise VariantError(f"{format_call(call)}{sizes}: {error}") from error
    for buffer, reference, result in zip(buffers, expected, actual):
        if buffer.dtype.is_float:
            limit = tolerance if tolerance is not None else _TOLERANCES.get(buffer.dtype, 0)
            reference, result = reference.astype(np.float64), result.astype(np.float64)
            is_reduction = find_primitive(call.op).kind in ("gemm", "reduce")
            scale = max(np.abs(reference[np.isfinite(reference)]).max(initial=0) * is_reduction, 1)
            matches = np.isclose(result, reference, limit, limit * scale, equal_nan=True)
        else:
            matches = result == reference
        if not matches.all():
            index = tuple(map(int, np.argwhere(~matches)[0]))
            raise VariantError(
                f"{format_call(call)}{sizes}: {buffer.name}{list(index)} is {result[index]}, "
                f"but the defining loops give {reference[index]}. "
                f"{(~matches).sum()} of {matches.size} elements differ."
            )
