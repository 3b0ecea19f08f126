"""The whole pipeline of graph passes, on random graphs."""

import numpy as np
import pytest

from tilery.ir import structural_equal
from tilery.passes.simplify import PASSES

from .graphs import (
    ROWS,
    assert_same_results,
    build_module,
    emit_batch_norm,
    emit_formula,
    f32,
    make_tanh_gelu,
    sample_normal,
)


def build_random_graph(random, b, x):
    """Emit random calls on randomly shared values of the shape [n, 4, 4]."""

    def pick_scalar():
        return f32(random.choice([0.0, -0.0, 1, 2, 0.5, -1.5]))

    def pick_weights(*shape):
        return f32(sample_normal(*shape, seed=int(random.integers(3))) / 2)

    def pick(*options):
        return options[random.integers(len(options))]

    values = [x]
    for _ in range(14):
        y, z = pick(*values[-3:]), pick(*values)
        formula = pick(
            (pick("+", "-", "*"), y, pick(z, pick_scalar(), pick_weights(4), pick_weights(4, 1))),
            (pick("+", "*"), ("exp", pick_weights(4)), y),
            ("matmul", z, pick_weights(4, 4)),
            ("+", ("matmul", y, ("permute_dims", pick_weights(4, 4))), pick_weights(4)),
            ("conv", y, pick_weights(4, 4, 3), {"padding": 1}),
            ("permute_dims", y, {"axes": [0, 2, 1]}),
            ("reshape", ("flatten", y), {"shape": [-1, 4, 4]}),
            ("tanh", ("**", y, pick(1, 2, 3))),
            make_tanh_gelu(y),
            ("nn.softmax", ("matmul", ("*", y, pick_scalar()), z), {"axis": pick(1, 2)}),
            ("+", y, ("broadcast_to", ("mean", z, ROWS), {"shape": x.type.shape})),
            None,
        )
        values.append(
            emit_batch_norm(b, y, pick(1, 2), 1) if formula is None else emit_formula(b, formula)
        )
    axis, start = pick(0, 1, 2), pick(0, 1, -2)
    sliced = b.call("strided_slice", values[-1], axes=[axis], begin=[start], end=[start + 1])
    return [pick(values[-1], sliced, sliced), pick(*values)]


@pytest.mark.parametrize("seed", range(25))
def test_each_pass_keeps_the_results_of_random_graphs(seed):
    x = sample_normal(seed % 3, 4, 4) / 2
    module = before = build_module(
        lambda b, x: build_random_graph(np.random.default_rng(seed), b, x), x
    )
    for _, run in PASSES:
        previous, module = module, run(module)
        if not structural_equal(previous, module):
            assert_same_results(before, module, x)
