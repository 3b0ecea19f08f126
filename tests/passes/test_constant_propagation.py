"""Constant propagation and folding, and the elimination of dead code around them."""

import tracemalloc

import numpy as np

from tilery.graph import (
    Constant,
    MatchCast,
    TensorType,
    constant,
)
from tilery.ir import const, find
from tilery.passes.simplify import simplify_module

from .graphs import (
    build_module,
    count_operations,
    f32,
    sample_normal,
    simplify_and_check,
)


def test_a_cast_that_may_fail_stays_even_if_it_is_unused():
    def build_graph(b, x):
        b.emit(MatchCast(x), TensorType((const(2), const(3)), x.type.dtype))
        return b.call("exp", x)

    assert simplify_and_check(build_graph, sample_normal(2, 3)) == {"MatchCast": 1, "exp": 1}


def test_constants_decide_branches_and_sizes():
    def build_graph(b, x):
        (size,) = b.read_sizes(b.call("add", constant([1]), constant([2])))
        known = b.call("equal", b.call("sizes_to_tensor", sizes=[size], shape=[]), constant(3))
        return b.emit_branch(
            known,
            lambda: b.call("tile", x, repeats=[size, 1]),
            lambda: b.call("take", f32([[1, 2, 3]]), constant([7]), axis=0),
        )

    assert simplify_and_check(build_graph, sample_normal(2, 3)) == {"tile": 1}


def test_a_failing_constant_in_an_arm_is_left_for_run_time():
    def build_graph(b, x):
        positive = b.call("greater", b.call("max", x), f32(0))
        return b.emit_branch(
            positive, lambda: x, lambda: b.call("take", f32([[1, 2, 3]]), constant([7]), axis=0)
        )

    assert simplify_and_check(build_graph, sample_normal(2, 3))["take"] == 1


def test_a_value_of_one_arm_is_not_used_outside_it():
    def build_graph(b, x):
        positive = b.call("greater", b.call("sum", x), f32(0))
        chosen = b.emit_branch(positive, lambda: b.call("exp", x), lambda: b.call("negative", x))
        return [chosen, b.call("exp", x)]

    for sign in (1, -1):
        assert simplify_and_check(build_graph, sign * sample_normal(2, 3))["exp"] == 2


def test_sizes_read_from_data_live_as_long_as_they_are_used():
    def build_graph(b, x):
        b.read_sizes(b.call("min", x, keepdims=True))
        return b.call("ones", shape=b.read_sizes(b.call("max", x, keepdims=True)), dtype="int8")

    assert simplify_and_check(build_graph, np.array([1, 4])) == {
        "max": 1,
        "ReadSizes": 1,
        "ones": 1,
    }


def test_views_of_weights_are_not_copied():
    weight = sample_normal(6, 8)

    def build_graph(b, x):
        transposed = b.call("permute_dims", b.call("reshape", Constant(weight), shape=[12, 4]))
        return b.call(
            "matmul", x, b.call("strided_slice", transposed, axes=[1], begin=[2], end=[9])
        )

    assert simplify_and_check(build_graph, sample_normal(2, 4)) == {"matmul": 1}
    (folded,) = find(simplify_module(build_module(build_graph, sample_normal(2, 4))), Constant)
    assert np.shares_memory(folded.data, weight)


def test_a_large_fill_is_not_stored():
    def build_graph(b, x):
        return b.call("add", b.call("eye", n=400), x)

    assert simplify_and_check(build_graph, sample_normal(1, 400, 400)) == {"eye": 1, "add": 1}


def test_chain_of_folds_frees_its_intermediates():
    weight = sample_normal(1024, 1024)

    def build_graph(b, x):
        w = Constant(weight)
        for _ in range(12):
            w = b.call("negative", w)
        return b.call("matmul", x, w)

    module = build_module(build_graph, sample_normal(1, 1024))
    tracemalloc.start()
    try:
        assert count_operations(simplify_module(module)) == {"matmul": 1}
        assert tracemalloc.get_traced_memory()[1] < 5 * weight.nbytes
    finally:
        tracemalloc.stop()
