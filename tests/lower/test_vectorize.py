"""Vectorized loops against the same loops in the interpreter, at every length of tail."""

import ctypes
import mmap

import numpy as np
import pytest

import tilery
from tilery.arith import simplify_size
from tilery.codegen.emitter import emit_llvm
from tilery.codegen.llvm import compile_assembly
from tilery.ir import IRModule, Var, const, find, substitute
from tilery.lower.flatten import flatten_function
from tilery.script import tirx as T
from tilery.tensor import Load

n = T.int64()
Row, Long, Words = (
    T.Buffer((n,), "float32"),
    T.Buffer((3 * n,), "float32"),
    T.Buffer((n,), "int64"),
)
KERNELS = {}


def register_kernel(function):
    KERNELS[function.__name__] = T.prim_func(function).replace(attrs={"tirx.is_scheduled": True})


@register_kernel
def strides(y: Row, x: Long, z: Long):
    for i in T.vectorized(n):
        y[i] = x[n - 1 - i] + x[2 * i + n + 1] * 3 + x[3 * i + 2] * 5 + x[3 * n - 1 - 2 * i] * 7
        z[3 * i + 1] = x[i // 2] + x[i % 3] * 3 + x[i * 2 // 3] * 5


@register_kernel
def wrapping(y: Long, x: Row):
    for i in T.vectorized(3 * n):
        y[i] = x[i % n] + x[i // n % n] * 3 + x[T.min(T.max(i - 5, 5 - i), n - 1)] * 5
        y[i] += T.if_then_else(i % 2 == 0, x[(i + 3) % n], x[i % 11 % n])


@register_kernel
def dynamic_stride(y: Row, x: Long):
    for step in range(3):
        for i in T.vectorized(n):
            y[i] += x[i * step]


@register_kernel
def padding(y: Row, x: Row):
    for i in T.vectorized(n):
        y[i] = T.if_then_else(i >= 3, x[i - 3], -1.0) + T.if_then_else(
            2 * i - 1 >= 0 and 2 * i - 1 < n, x[2 * i - 1], 5.0
        )


@register_kernel
def guards(y: Row, x: Row):
    for i in T.vectorized(n + 5):
        if i < n:
            if x[i] > 0:
                y[i] = x[i]
            else:
                y[i] += x[n - 1]


@register_kernel
def reductions(x: Row, y: Row, out: T.Buffer((4,), "float32")):
    for i in T.vectorized(n):
        out[0] += x[i] * y[i]
        out[1] += x[i]
    for i in T.vectorized(n):
        out[2] = T.max(out[2], x[i] - 9)
    for i in T.vectorized(n):
        if x[i] > 0:
            out[3] = T.min(x[i], out[3])


@register_kernel
def guarded_reduction(x: Row, out: Row):
    for row in range(n + 1):
        for i in T.vectorized(n):
            if row < n and x[i] < 5:
                out[row] += x[i]


@register_kernel
def prefix_sum(x: Row, y: Row, accumulator: T.Buffer((1,), "float32")):
    for i in T.vectorized(n):
        accumulator[0] += x[i]
        y[i] = accumulator[0]


@register_kernel
def inner_loop(y: Row, x: Long):
    for i in T.vectorized(n):
        best = T.alloc_buffer((1,), "float32")
        best[0] = -100.0
        for k in range(3):
            best[0] = T.max(best[0], x[k * n + i])
        y[i] = best[0]


@register_kernel
def gather(y: Row, ids: Words, x: Row):
    for i in T.vectorized(n):
        y[i] = T.if_then_else(ids[i] >= 0 and ids[i] < n, x[ids[i]], 0.5)


@register_kernel
def narrow(x: T.Buffer((n,), "int8"), y: T.Buffer((n,), "int8"), flags: T.Buffer((n,), "bool")):
    for i in T.vectorized(n):
        y[i] = x[i] * x[n - 1 - i]
        flags[i] = x[i] > 2


def copy_with_guard_pages(array, at_end):
    """Return a copy that ends or starts at a guard page, so that an overrun kills the process."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = page + at_end * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype)
    copy[:] = array
    return copy


def get_size_variable(function):
    return find(function.params, Var)[0]


def check_against_interpreter(function, compiled, length):
    random = np.random.default_rng(length)
    shapes = substitute(function.params, {var: const(length) for var in find(function.params, Var)})
    sizes = [simplify_size(buffer.shape[0]).value for buffer in shapes]
    inputs = [random.integers(-9, 9, size).astype(p.dtype.numpy) for size, p in zip(sizes, shapes)]
    expected = [array.copy() for array in inputs]
    tilery.interpret(function)(*expected)
    for at_end in (False, True):
        actual = [copy_with_guard_pages(array, at_end) for array in inputs]
        compiled(*actual)
        for result, reference in zip(actual, expected):
            np.testing.assert_array_equal(result, reference, f"n = {length}")


@pytest.mark.parametrize("name", KERNELS)
def test_dynamic_length(name):
    compiled = tilery.compile(KERNELS[name])
    for length in [*range(19), 31, 32, 33, 49]:
        check_against_interpreter(KERNELS[name], compiled, length)


@pytest.mark.parametrize(
    "length", [77, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 64))]
)
@pytest.mark.parametrize("name", KERNELS)
def test_static_length(name, length):
    function = substitute(KERNELS[name], {get_size_variable(KERNELS[name]): const(length)})
    check_against_interpreter(function, tilery.compile(function), length)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(KERNELS.keys() - {"prefix_sum"}))
@pytest.mark.parametrize("target", ["cpu:x86-64-v4", "cpu:neoverse-n1"])
def test_other_targets_get_vectors(name, target):
    exported = KERNELS[name].replace(attrs={"export": True})
    flat = flatten_function(exported, {}, tilery.Target.create(target))
    assert max(load.dtype.lanes for load in find(flat.body, Load)) >= 4
    target = tilery.Target.create(target)
    assert "kernel:" in compile_assembly(emit_llvm(IRModule({"kernel": exported}), target), target)
