"""Canonicalizing attention scores, and shrinking masks."""

import math

import numpy as np
import pytest

from tilery.graph import (
    constant,
)
from tilery.passes.simplify import simplify_module

from .graphs import (
    assert_same_results,
    build_module,
    count_operations,
    emit_attention,
    emit_formula,
    f32,
    get_shapes,
    sample_normal,
    simplify_and_check,
)


def test_scores_are_scaled_and_not_queries_and_keys():
    after = simplify_module(before := build_module(emit_attention, sample_normal(2, 6, 4)))
    assert get_shapes(after, "multiply") == [(6, 6), (6, 6)]
    assert not count_operations(after).keys() & {"where", "isnan", "add", "divide"}
    assert_same_results(before, after, sample_normal(2, 6, 4))


def make_all_masked(x, axis):
    seen = ("logical_not", ("equal", x, -math.inf))
    return ("logical_not", ("max", seen, {"axis": [axis], "keepdims": True}))


@pytest.mark.parametrize(
    ("test", "fill", "is_recognized"),
    [
        (lambda x, weights: ("isnan", weights), 0.0, True),
        (lambda x, weights: ("isnan", weights), -0.0, False),
        (lambda x, weights: ("isnan", x), 0.0, False),
        (lambda x, weights: make_all_masked(x, 1), 0.0, True),
        (lambda x, weights: make_all_masked(x, 0), 0.0, False),
    ],
)
def test_guards_after_a_softmax_keep_their_semantics(test, fill, is_recognized):
    def build_graph(b, x):
        weights = b.call("nn.softmax", x)
        return emit_formula(b, ("where", test(x, weights), fill, weights))

    x = np.array([[1, 2], [-np.inf, 0], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]], np.float32)
    assert (
        simplify_and_check(build_graph, x, signs=True) == {"nn.safe_softmax": 1}
    ) == is_recognized


def test_a_padding_mask_is_not_stored_for_each_query():
    def build_graph(b, mask):
        n = mask.type.shape[0]
        rows = b.call("reshape", b.call("arange", start=n), shape=[n, 1, 1, 1])
        indices = [b.call("broadcast_to", x, shape=[n, 1, 3, 1]) for x in (rows, columns)]
        seen = b.call("gather_nd", mask, b.call("concat", indices, axis=-1))
        queries = b.call("expand_dims", b.call("arange", start=n), axis=1)
        always = b.call(
            "logical_and", constant(True), b.call("greater_equal", queries, constant(0))
        )
        return b.call("where", b.call("logical_and", always, seen), f32(0), f32(-1e9))

    columns, mask = constant([[2], [0], [1]]), sample_normal(4, 3) > 0
    after = simplify_module(before := build_module(build_graph, mask))
    assert get_shapes(after, "where") == [(1, 3)]
    assert not count_operations(after).keys() & {"concat", "logical_and", "greater_equal"}
    assert_same_results(before, after, mask)
