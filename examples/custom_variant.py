"""A variant registered from outside: `exp` as a repeated squaring, for short float32 rows."""

from typing import TypeVar

import numpy as np

import tilery
from tilery.dispatch import check_variant, predicate, register_dispatch
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx

n = TypeVar("n")
Row = T.Buffer((n,), "float32")


def is_float32_row(call, context):
    dst, *sources = call.operands
    fits = len(dst.shape) == len(sources) == 1 and dst.dtype == sources[0].dtype == "float32"
    return fits, "it takes one float32 row, without bias or scale"


def is_short(call, context, max_length):
    length = call.operands[0].shape[-1]
    return context.analyzer.can_prove(
        length <= max_length
    ), f"the row may be longer than {max_length}"


@register_dispatch(
    "exp",
    "cpu",
    variant="squaring",
    priority=10,
    when=[predicate("row", is_float32_row), predicate("short", is_short, max_length=64)],
)
def exp_by_squaring(call, context):
    @T.prim_func
    def implementation(dst: Row, src: Row):
        for i in T.vectorized(n):
            root = T.exp(src[i] / 2)
            dst[i] = root * root

    return implementation


@T.prim_func
def kernel(x: Row, y: Row):
    Tx.exp(y, x)
    for block in range(T.ceildiv(n, 64)):
        Tx.exp(y[block * 64 : T.min(block * 64 + 64, n)])


if __name__ == "__main__":
    print(
        "The variant agrees with the defining loops on", check_variant("exp", "squaring"), "calls."
    )
    compiled = tilery.compile(kernel)
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 1000)).astype("float32")
    compiled(x, y)
    np.testing.assert_allclose(y, np.exp(np.exp(x)), rtol=1e-5)
    print(compiled.explain())
