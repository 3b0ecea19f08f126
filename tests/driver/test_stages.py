"""Compiling a module that `lower_to_stage` returned."""

import numpy as np
import pytest

import tilery
from tilery.base import ArgumentError, IRError
from tilery.driver.compilation.stages import lower_to_stage
from tilery.graph import Builder, Constant, parameter
from tilery.ir import Var
from tilery.script import tirx as T

HOST_STAGES = ("memory", "dispatch")


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def build_function(emit_body, *shape):
    x, builder = parameter("x", shape, "float32"), Builder()
    return builder.function([x], emit_body(builder.call, x))


def build_matmul(weight):
    return build_function(
        lambda call, x: call("matmul", x, Constant(weight)), Var("n"), len(weight)
    )


def emit_attention(call, x):
    scores = call("matmul", x, call("permute_dims", x, axes=(0, 2, 1)))
    return call("matmul", call("nn.softmax", scores), x)


def compile_stage(stage, source, precision="float32", via_script=True):
    module = lower_to_stage(stage, source, "cpu", precision, None, None)
    module = tilery.parse(module.script(show_meta=True)) if via_script else module
    return tilery.compile(module, precision=precision)


@pytest.mark.parametrize("precision", ["float32", "int4"])
def test_kernels_of_matmul_with_dynamic_batch_compile(precision):
    source = build_matmul(sample_normal(70, 40))
    model = compile_stage("kernels", source, precision)
    expected = tilery.compile(source, precision=precision)
    for row_count in (0, 1, 7, 130):
        x = sample_normal(row_count, 70)
        np.testing.assert_array_equal(model(x), expected(x))


@pytest.mark.parametrize("stage", ["kernels", *HOST_STAGES])
def test_kernels_that_access_padding_compile_without_weights(stage):
    source = build_function(emit_attention, 2, Var("n"), 32)
    model = compile_stage(stage, source)
    for length in (1, 7, 50):
        x = sample_normal(2, length, 32) / 4
        np.testing.assert_allclose(model(x), tilery.interpret(source)(x), atol=1e-5)


@pytest.mark.parametrize("via_script", [False, True])
@pytest.mark.parametrize("stage", HOST_STAGES)
def test_host_function_that_reads_weights_is_rejected(stage, via_script):
    with pytest.raises(IRError, match=r"'main'.*'weights'.*Compile the stage 'kernels'"):
        compile_stage(stage, build_matmul(sample_normal(8, 8)), via_script=via_script)


def test_host_function_cannot_be_profiled():
    model = compile_stage("memory", build_function(lambda call, x: call("exp", x), 8))
    with pytest.raises(ArgumentError, match=r"Cannot profile 'main'.*'kernels'"):
        model.profile(sample_normal(8))


def test_size_of_worker_buffer_may_be_bound_in_its_loop():
    @T.prim_func
    def reverse_rows(x: T.Buffer(("m", "n"), "float32"), y: T.Buffer(("m", "n"), "float32")):
        for row in T.parallel(x.shape[0]):
            capacity = T.bind(T.max(x.shape[1], 16))
            scratch = T.alloc_buffer((capacity,), "float32", scope="worker")
            for column in range(x.shape[1]):
                scratch[column] = x[row, column]
            for column in range(x.shape[1]):
                y[row, column] = scratch[x.shape[1] - 1 - column]

    x, y = sample_normal(9, 20), np.empty((9, 20), np.float32)
    tilery.compile(reverse_rows)(x, y)
    np.testing.assert_array_equal(y, x[:, ::-1])
