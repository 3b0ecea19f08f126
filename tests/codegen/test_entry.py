"""The native checks of a kernel's arguments."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import tilery
from tilery import TileryError
from tilery.match import SymbolicSize, TensorMatcher
from tilery.script import ir as I
from tilery.script import tirx as T


@I.ir_module
class Kernels:
    @T.prim_func
    def add(A: T.Buffer(("n", 3)), B: T.Buffer(("n", 3)), C: T.Buffer(("n", 3))):
        for i, j in T.grid(A.shape[0], 3):
            C[i, j] = A[i, j] + B[i, j]

    @T.prim_func
    def pairs(A: T.Buffer(("2 * n + 1",)), B: T.Buffer(("3 * n",))):
        for i in range(B.shape[0] // 3):
            B[3 * i] = A[2 * i] + A[2 * i + 2]

    @T.prim_func
    def flip(
        A: T.Buffer(("m", "n"), strides=("a0", "a1")), B: T.Buffer(("m", "n"), strides=("b0", "b1"))
    ):
        for i, j in T.grid(*A.shape):
            B[i, j] = A[A.shape[0] - 1 - i, A.shape[1] - 1 - j]

    @T.prim_func
    def mark(
        A: T.Buffer(("m", "n"), strides=("a0", "a1")), B: T.Buffer(("m", "n"), strides=("b0", "b1"))
    ):
        for i, j in T.grid(*A.shape):
            A[i, j] = 1.0
            B[i, j] = 2.0

    @T.prim_func
    def scalars(A: T.Buffer(("n",), "float64"), n: T.int32, x: T.float32, on: T.bool, u: T.uint64):
        A[n - 1] = T.select(on, T.cast(x, "float64"), T.cast(u, "float64"))

    @T.prim_func
    def widen(A: T.Buffer((2,), "bfloat16"), B: T.Buffer((2,))):
        view = T.match_buffer(B[1:2], (1,))
        view[0] = T.cast(A[1], "float32")

    @T.prim_func
    def assert_less(a: T.int64, b: T.int64):
        T.Assert(a < b, "{{é}} {} is not below {}", a, b)


@pytest.fixture(scope="module")
def kernels():
    return tilery.compile(Kernels)


def make_range(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def test_module_without_main_requires_a_function_name(kernels):
    assert kernels.functions[:2] == ("add", "pairs")
    with pytest.raises(TileryError, match="Pick with model"):
        kernels()
    assert [p.written for p in kernels["add"].inputs] == [False, False, True]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    "invalid",
    [
        make_range(3, 3),
        make_range(2, 4),
        make_range(6),
        make_range(2, 3, 1),
        make_range(2, 6)[:, :3],
        make_range(3, 2).T,
        *(
            make_range(2, 3, dtype=name)
            for name in ("int32", "uint8", "float16", "bool", "complex64")
        ),
    ],
)
def test_entry_and_matcher_reject_with_the_same_message(kernels, invalid, wrap):
    add, valid, invalid = kernels["add"], wrap(make_range(2, 3)), wrap(invalid)
    add(valid, valid, wrap(make_range(2, 3)))  # Torch tensors take the fast-call path from now on.
    matcher = TensorMatcher([SymbolicSize("n"), 3]).with_dtype("float32").verify(valid)
    messages = []
    for call in (matcher.verify, lambda tensor: add(valid, tensor, valid)):
        with pytest.raises(TileryError) as caught:
            call(invalid)
        assert f"  at {__file__}:" in str(caught.value)
        messages.append(caught.value.description.split(": ", 1))
    assert messages[1] == ["Argument 'B'", messages[0][1]]


def test_torch_and_numpy_arguments_mix(kernels):
    add, out = kernels["add"], torch.zeros(2, 3)
    read_only = np.broadcast_to(make_range(2, 3), (2, 3))
    for second in (
        torch.tensor(make_range(2, 3), requires_grad=True),
        read_only,
        torch.tensor(make_range(2, 3)),
    ):
        add(torch.ones(2, 3), second, out.zero_())
        np.testing.assert_array_equal(out, make_range(2, 3) + 1)
    for args, message in [
        ((out, out, read_only), "'C': it is read-only"),
        ((out, out), "Missing inputs: 'C'"),
        ((out, 1, out), "'B': expected a tensor"),
        ((out, None, out), "'B': expected a tensor"),
        ((out, object(), out), "'B': expected a tensor"),
        ((out, out.to("meta"), out), "'B': "),
    ]:
        with pytest.raises(TileryError, match=message):
            add(*args)


def test_empty_offset_and_single_row_views_pass(kernels):
    kernels["add"](*[torch.zeros(3, 0).T] * 3)
    array = make_range(4, 8)
    kernels["add"](array[1:2, 2:5], array[2:3, 1:4], array[3:, :3])
    assert array[3, :4].tolist() == [27, 29, 31, 27]


def test_sizes_are_solved(kernels):
    out = np.zeros(6, np.float32)
    kernels["pairs"](make_range(5), out)
    assert out.tolist() == [2, 0, 0, 6, 0, 0]
    for sizes, message in [
        ((6, 6), "'A': wrong size of dimension 0 (2 * n + 1): expected 5, got 6"),
        ((5, 9), "'B': wrong size of dimension 0 (3 * n): expected 6, got 9"),
        ((0, 0), "'A': wrong size of dimension 0: 0 is too small for 2 * n + 1"),
    ]:
        with pytest.raises(TileryError, match=re.escape(message)):
            kernels["pairs"](*map(make_range, sizes))


def test_sizes_without_a_name_get_one():
    m, n = T.int64(), T.int64()

    @T.prim_func
    def kernel(A: T.Buffer((m, n)), B: T.Buffer((2 * n,))):
        B[0] = A[0, 0]

    model = tilery.compile(kernel)
    assert [p.shape for p in model.inputs] == [("size0", "size1"), ("2 * size1",)]
    with pytest.raises(TileryError, match=r"\(2 \* size1\): expected 6, got 7"):
        model(make_range(1, 3), make_range(7))


def test_unsolvable_sizes_are_rejected_at_compile_time():
    @T.prim_func
    def kernel(A: T.Buffer(("m * n",))):
        A[0] = 1.0

    with pytest.raises(TileryError, match=r"solve m \* n\. Pass m as a scalar"):
        tilery.compile(kernel)


def test_scalars(kernels):
    scalars, out = kernels["scalars"], np.zeros(2)
    for args, expected in [((1.5, True, 0), 1.5), ((3, np.True_, 0), 3), ((0, 0, 2**63), 2.0**63)]:
        scalars(out, np.int8(2), *args)
        assert out[1] == expected
    for args, message in [
        ((3, 0, 0, 0), r"'A': wrong size of dimension 0 \(n\): expected 3, got 2"),
        ((2**32 + 2, 0, 0, 0), "'n': the value is 4294967298, which does not fit in int32"),
        ((2.0, 0, 0, 0), "'n': expected an integer"),
        ((2, "x", 0, 0), "'x': expected a number"),
        ((2, 0, 0.5, 0), "'on': expected a bool"),
        ((2, 0, 0, -1), "'u': expected an integer of type uint64"),
        ((2, 0, 0, 2**64), "'u': .* does not fit in 64 bits"),
    ]:
        with pytest.raises(TileryError, match=message):
            scalars(out, *args)


def test_bfloat16_and_writes_through_a_view(kernels):
    out = make_range(2)
    kernels["widen"](np.array([0, 2.5], ml_dtypes.bfloat16), out)
    assert out.tolist() == [0, 2.5]
    assert [p.written for p in kernels["widen"].inputs] == [False, True]


@pytest.mark.parametrize(("a", "b"), [(0, 0), (10, -1), (2**63 - 1, -(2**63))])
def test_messages_are_formatted_as_python_would(kernels, a, b):
    with pytest.raises(TileryError) as caught:
        kernels["assert_less"](a, b)
    assert caught.value.description == f"{{é}} {a} is not below {b}"


sizes, steps = st.integers(0, 4), st.integers(-9, 9)
layouts = st.tuples(st.integers(60, 70), steps, steps)


def create_views(shape, *layouts):
    memory = make_range(140)
    return memory, [as_strided(memory[offset:], shape, (4 * a, 4 * b)) for offset, a, b in layouts]


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.tuples(sizes, sizes), layouts, layouts)
def test_output_that_overlaps_its_input_is_correct_or_rejected(kernels, shape, source, target):
    memory, (a, b) = create_views(shape, source, target)
    expected, (_, expected_view) = create_views(shape, source, target)
    distinct = len(np.unique(b)) == b.size
    expected_view[...] = a[::-1, ::-1].copy()
    try:
        kernels["flip"](a, b)
    except TileryError as error:
        assert "'B': it is written, but its own elements may overlap" in str(error)
        np.testing.assert_array_equal(memory, make_range(140))
    else:
        assert distinct
        np.testing.assert_array_equal(memory, expected)


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.tuples(sizes, sizes), layouts, layouts)
def test_overlapping_outputs_are_rejected(kernels, shape, first, second):
    _, (a, b) = create_views(shape, first, second)
    if np.shares_memory(a, b):
        with pytest.raises(TileryError, match="overlap"):
            kernels["mark"](a, b)


def test_disjoint_views_of_one_array_are_accepted(kernels):
    array = np.zeros((4, 6), np.float32)
    for a, b in [
        (array[:, :3], array[:, 3:]),
        (array[::-2], array[::2]),
        (array.T[1::2], array.T[::2]),
    ]:
        kernels["mark"](a, b)
        assert (a == 1).all() and (b == 2).all()
    square = make_range(4, 6)
    kernels["flip"](square, square)
    np.testing.assert_array_equal(square, make_range(4, 6)[::-1, ::-1])
