"""Merging the matmuls of one input."""

from .graphs import (
    f32,
    sample_normal,
    simplify_and_check,
)


def test_projections_merge_with_the_biases_that_they_have():
    def build_graph(b, x):
        q, k, v, u = (b.call("matmul", x, f32(sample_normal(n, 4).T)) for n in (3, 5, 2, 6))
        q, v = b.call("add", q, f32(sample_normal(3))), b.call("add", f32(sample_normal(1, 2)), v)
        return [q, k, v, u, b.call("add", u, f32(sample_normal(6)))]

    assert simplify_and_check(build_graph, sample_normal(2, 7, 4)) == {
        "matmul": 1,
        "add": 2,
        "strided_slice": 4,
    }


def test_a_bias_per_row_stays_outside_merged_projections():
    def build_graph(b, x):
        q, k = (b.call("matmul", x, f32(sample_normal(4, 3, seed=seed))) for seed in (1, 2))
        return [b.call("add", q, f32(sample_normal(3, 1))), k]

    assert simplify_and_check(build_graph, sample_normal(2, 3, 4)) == {
        "matmul": 1,
        "add": 1,
        "strided_slice": 2,
    }
