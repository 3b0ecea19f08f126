"""Random tile calls, which may overlap, broadcast and fuse, against the interpreter."""

import random

import numpy as np
import pytest

import tilery
from tilery.ir import Var, const, find
from tilery.tensor import Alloc, Buffer, For, PrimFunc, Range, Region, loop
from tilery.tensor.tiles import tile_call


def generate_program(seed):
    """Return a function on integer values, so that the order of operations barely matters."""
    pick = random.Random(seed).choice
    size, row = Var("size"), Var("row")
    dtypes = pick([("float32",), ("float32", "float16", "int32"), ("float64", "int16", "int64")])
    x, y, z, temporary = (
        Buffer.create(name, (size + 1, size + 1), pick(dtypes)) for name in "xyzt"
    )
    by_rows, shifts = pick([False, True]), pick([(0,), (0, 0, 1)])

    def pick_region(buffer, rows=True, columns=True):
        row_range = (
            Range(row + pick(shifts), const(1)) if by_rows else Range(const(pick(shifts)), size)
        )
        column_range = Range(const(pick(shifts)), size if columns else const(1))
        return Region(buffer, (row_range if rows else Range(const(0), const(1)), column_range))

    def pick_source():
        return pick_region(pick([x, y, z, temporary]), pick([1, 1, 1, 0]), pick([1, 1, 1, 0]))

    def pick_call():
        dst, kind = (
            pick([y, z, temporary]),
            pick(["binary", "binary", "cast", "fill", "reduce", "gemm"]),
        )
        if kind == "binary":
            other = pick([pick_source(), pick_source(), 2, pick([x, y])[0, 0]])
            return tile_call(
                pick(["add", "sub", "maximum"]), pick_region(dst), pick_source(), other
            )
        if kind == "reduce":
            axis = 1 if by_rows else pick([0, 1])
            op, result = pick(["sum", "max", "min"]), pick_region(dst, axis, not axis)
            return tile_call(
                op, result, pick_region(pick([x, y, temporary])), axes=axis, accum=pick([0, 1])
            )
        if kind == "gemm" and seed % 4 == 0:
            square = x[1 : size + 1, 0:size]
            options = {"transpose_B": pick([False, True]), "beta": pick([0, 1])}
            return tile_call("gemm", pick_region(dst), pick_region(x), square, **options)
        return tile_call(
            *(
                ("fill", pick_region(dst), 1)
                if kind == "fill"
                else ("cast", pick_region(dst), pick_source())
            )
        )

    calls = tuple(pick_call() for _ in range(pick([2, 3, 4, 5])))
    body = (loop(row, size, calls),) if by_rows else calls
    return PrimFunc((x, y, z), (Alloc(temporary), tile_call("cast", temporary, x), *body))


@pytest.mark.parametrize(
    "seeds", [range(1, 12, 2), pytest.param(range(12, 70), marks=pytest.mark.slow)]
)
def test_compiled_calls_match_the_interpreter(seeds):
    for seed in seeds:
        compiled = tilery.compile(func := generate_program(seed))
        for size in (1, 5, 19 if find(func, For) else 201):
            rng = np.random.default_rng(size)
            actual = [
                rng.integers(-1, 2, (size + 1,) * 2).astype(p.dtype.numpy) for p in func.params
            ]
            expected = [array.copy() for array in actual]
            compiled(*actual)
            tilery.interpret(func)(*expected)
            for a, b in zip(actual, expected):
                np.testing.assert_allclose(a, b, rtol=1e-3, err_msg=f"{seed}: {func.script()}")
