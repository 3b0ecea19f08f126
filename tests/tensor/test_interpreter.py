import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilery
from tilery.base import ArgumentError, IRError
from tilery.ir import Var, const, maximum
from tilery.script import ir as I
from tilery.script import tirx as T
from tilery.tensor import Axis, Block, Buffer, PrimFunc, nest, store
from tilery.tensor.interpreter import Machine

n, step = T.int64(), T.int64()
VECTOR = T.Buffer((n,), "int64")


def run_kernel(func, *args):
    arrays = [np.array(arg) if isinstance(arg, list) else arg for arg in args]
    tilery.interpret(func)(*arrays)
    return arrays[0].tolist()


def test_control_flow():
    @T.prim_func
    def collatz(x: VECTOR):
        for i in range(n):
            if x[i] == 0:
                continue
            if x[i] < 0:
                return
            value: T.int64 = x[i]
            x[i] = 0
            while True:
                if value == 1:
                    break
                value = T.Select(value % 2 == 0, value // 2, 3 * value + 1)
                x[i] += 1

    assert run_kernel(collatz, [6, 0, 27, -1, 6]) == [8, 0, 111, -1, 6]


def test_masked_vectors_and_scatters():
    @T.prim_func
    def kernel(x: VECTOR, y: VECTOR):
        lanes = T.meta_var(T.ramp(0, 1, 4))
        T.store(x[n - 1 - lanes], T.load(y[lanes], lanes < 2) + 1, lanes < n)

    assert run_kernel(kernel, [0, 0, 0], [10, 20, 30]) == [1, 21, 11]


def test_addresses_and_calls():
    @I.ir_module
    class Module:
        @T.prim_func
        def bump(column: T.Buffer((n,), "int64", strides=(step,))):
            T.evaluate(T.atomic_add(T.address_of(column[n - 1]), T.int64(step)))

        @T.prim_func
        def main(x: T.Buffer((2, 3), "int64"), at: T.int64):
            T.invoke("bump", x[:, 1])
            bytes = T.decl_buffer((100,), "uint8", T.address_of(x[1, 0]))
            bytes[at] = T.call_extern("int32", "abs", T.int32(-7))

    assert run_kernel(Module, [[0] * 3] * 2, 17) == [[0, 0, 0], [0, 3, 7 * 256]]
    with pytest.raises(ArgumentError, match=r"\[24\] is out of bounds for 'bytes'"):
        run_kernel(Module, [[0] * 3] * 2, 24)


def test_uninitialized_memory_is_nan_and_torch_tensors_are_written():
    @T.prim_func
    def kernel(x: T.Buffer((2,), "bfloat16")):
        fresh = T.alloc_buffer((2,), "bfloat16")
        fresh[0] = 3
        for i in range(2):
            x[i] = fresh[i]

    x = torch.zeros(2, dtype=torch.bfloat16)
    tilery.interpret(kernel)(x=x)
    assert x[0] == 3 and x[1].isnan()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.zeros(4, "int64"),), r"Expected the inputs \['y'\]"),
        ((np.zeros(4, "int64"), np.zeros(2)), "'y' must be int64 of rank 1"),
        ((np.zeros(5, "int64"), np.zeros(2, "int64")), r"'x' must have the shape \(4,\)"),
        ((np.zeros(8, "int64")[::2], np.zeros(2, "int64")), r"'x' must have the strides \(1,\)"),
        ((np.broadcast_to(np.zeros(4, "int64"), 4), np.zeros(2, "int64")), "read-only"),
        ((np.zeros(4, "int64"), np.array([0, -1])), r"\[-1\] is out of bounds for 'x'"),
    ],
)
def test_bad_arguments(args, message):
    @T.prim_func
    def kernel(x: T.Buffer((2 * n,), "int64"), y: VECTOR):
        for i in range(n):
            x[y[i]] = 1

    with pytest.raises(ArgumentError, match=message):
        tilery.interpret(kernel)(*args)


def test_llvm_intrinsics_are_rejected():
    @T.prim_func
    def kernel(x: VECTOR):
        x[0] = T.call_llvm_intrin("int64", "llvm.readcyclecounter")

    with pytest.raises(IRError, match="cannot run call_llvm_intrin"):
        run_kernel(kernel, [0])


@st.composite
def draw_loop_nest(draw):
    x, y = (Buffer.create(name, (40, 40), "int64") for name in "xy")
    loop_vars = [Var(name) for name in "ijk"]

    def draw_index():
        a, b = draw(st.sampled_from(loop_vars)), draw(st.sampled_from(loop_vars))
        return draw(st.sampled_from([a, a, a + 1, 3 - a, a * 4 + b, a + b, a // 2, const(0)]))

    target = x[draw_index(), draw_index()]
    term = (
        draw(st.sampled_from([y, y, y, x]))[draw_index(), draw_index()]
        * y[draw_index(), draw_index()]
    )
    value = draw(st.sampled_from([term, target + term, target - term, maximum(term, target)]))
    body = (store(target, value), *draw(st.sampled_from([(), (), (store(target, target * 2),)])))
    axes = (Axis(Var("r"), "reduce", const(0), const(4), draw_index()),)
    init = draw(st.sampled_from([(), (store(target, 5),)]))
    where = draw(st.sampled_from([None, draw_index() < draw_index(), draw_index() < 3]))
    extents = [draw(st.integers(1, 4)) for _ in loop_vars]
    return PrimFunc((x, y), nest(loop_vars, extents, (Block("b", axes, body, init, where),)))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(draw_loop_nest())
def test_vectorized_nest_matches_serial_execution(func):
    results = []
    for vectorize in (True, False):
        x, y = np.random.default_rng(0).integers(-9, 9, (2, 40, 40))
        Machine(vectorize_nests=vectorize).call_function(func, [x, y])
        results.append(x)
    assert np.array_equal(*results)
