import numpy as np
import pytest

import tilery
from tilery.base import ArgumentError, IRError
from tilery.graph.verify import verify
from tilery.ir import IRModule, find
from tilery.lower.dispatch import register_dispatch, unregister_dispatch
from tilery.lower.tiles import lower_tiles
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.tensor import Alloc, For, Invoke, Load, Store, TileCall

m, n, stride = T.int64(), T.int64(), T.int64()
MATRIX = T.Buffer((m, n), "float32")


def lower_and_check(func):
    """Return the module without tile calls, after checking that it computes the same as `func`."""
    module, _ = lower_tiles(IRModule({"main": func}), "cpu")
    verify(module)
    assert not find(module, TileCall)
    results = []
    for program in (func, module):
        x, y = np.random.default_rng(0).normal(size=(2, 4, 10)).astype("float32")
        tilery.interpret(program)(x, y)
        results.append((x, y))
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)
    return module


@pytest.fixture
def register_copy():
    """Yield a decorator that registers a function as the variant "custom" of `copy`."""

    def register_function(func):
        register_dispatch("copy", "cpu", variant="custom")(lambda call, context: func)
        return func

    yield register_function
    unregister_dispatch("copy", "cpu", "custom")


def test_adjacent_calls_fuse_without_temporaries():
    @T.prim_func
    def kernel(x: MATRIX, y: MATRIX):
        for i in range(m):
            a = T.alloc_buffer((n,), "float32")
            Tx.silu(a, x[i, :])
            b = T.alloc_buffer((n,), "float32")
            Tx.mul(b, a, x[0, 0])
            Tx.add(y[i, :], a, b)
            Tx.exp(y[i, :])

    main = lower_and_check(kernel)["main"]
    assert [loop.kind for loop in find(main, For)] == ["serial", "vectorized"]
    assert not find(main, Alloc) and len(find(main, Store)) == 1
    assert {load.buffer.name for load in find(main, Load)} == {"x"}


def test_calls_with_cross_iteration_dependences_stay_correct():
    @T.prim_func
    def kernel(x: MATRIX, y: MATRIX):
        Tx.add(y[0, 1:], x[0, 1:], 1)
        Tx.add(x[1, 1:], y[0, : n - 1], 1)
        Tx.mul(y[2, :], x[2, :], 2)
        Tx.mul(y[3, :], x[3, :], y[2, n - 1])
        Tx.exp(y)
        Tx.sub(x, y, y[m - 1, :])

    lower_and_check(kernel)


def test_overlapping_operands_are_read_first():
    @T.prim_func
    def kernel(x: MATRIX, y: MATRIX):
        Tx.copy(x[:, 1:], x[:, : n - 1])
        Tx.fdiv(y, y, y[0, 0])
        Tx.sub(y, y, y[0, :])
        Tx.gemm(x[:, :m], x[:, :m], x[:, :m], dispatch="vectorized")

    lower_and_check(kernel)


def test_a_variant_is_inlined_with_its_sizes_solved(register_copy):
    @register_copy
    @T.prim_func
    def pairs(dst: T.Buffer((2 * n,), "float32"), src: T.Buffer((2 * n,), "float32")):
        for i in range(n):
            both = T.alloc_buffer((2,), "float32")
            Tx.add(both, src[2 * i : 2 * i + 2], 0)
            dst[T.ramp(2 * i, 1, 2)] = both[T.ramp(0, 1, 2)]

    @T.prim_func
    def kernel(x: MATRIX, y: MATRIX):
        Tx.copy(y[1, 2:], x[3, : n - 2], dispatch="custom")
        Tx.copy(y[2, :4], x[:4, 5], dispatch="custom")

    module = lower_and_check(kernel)
    with pytest.raises(ArgumentError, match="needs extent 0 of 'dst' to be 6"):
        tilery.interpret(module)(*np.ones((2, 4, 9), "float32"))


def test_noinline_variant_is_added_to_the_module_once(register_copy):
    @register_copy
    @T.prim_func
    def rows(
        dst: T.Buffer((m, n), strides=(stride, 1)), src: T.Buffer((m, n), strides=(stride, 1))
    ):
        T.func_attr({"noinline": True, "name": "rows"})
        Tx.add(dst, src, 0)

    @T.prim_func
    def kernel(x: MATRIX, y: MATRIX):
        Tx.copy(y[:2, :3], x[1:3, 2:5], dispatch="custom")
        Tx.copy(y[2:4, 1:], x[:2, 1:], dispatch="custom")

    module = lower_and_check(kernel)
    assert list(module.functions) == ["main", "rows"] and len(find(module, Invoke)) == 2


def test_error_names_a_mismatched_or_recursive_variant(register_copy):
    @register_copy
    @T.prim_func
    def eight(dst: T.Buffer((8,), "float32"), src: T.Buffer((8,), "float32")):
        Tx.copy(dst, src, dispatch="custom")

    @T.prim_func
    def four(x: MATRIX, y: MATRIX):
        Tx.copy(y[0, :4], x[0, :4], dispatch="custom")

    with pytest.raises(IRError, match=r"'custom' of Tx\.copy needs extent 0 of 'dst' to be 8"):
        lower_and_check(four)
    with pytest.raises(IRError, match="nest over 24 levels deep"):
        lower_and_check(eight)
