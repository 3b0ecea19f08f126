"""Slice, Range and Pad with operands near the limits of int64."""

import itertools
import random

import numpy as np
import pytest

import tilery

MIN, MAX = -(2**63), 2**63 - 1
BOUNDS = [MIN, MIN + 1, -(2**40), -(2**31), -3, -1, 0, 2, 2**31 - 1, 2**40 - 2, MAX - 1, MAX]
STEPS = [MIN, MIN + 1, -(2**31), -2, -1, 1, 1, 3, 2**31, 2**62, MAX]


def slice_like_onnx(x, start, end, step):
    """Slice as Python does, except that a backward slice starts at element 0 at the earliest."""
    return x[max(start, -len(x)) if step < 0 else start : end : step]


@pytest.mark.parametrize("length", ["n", 5])
def test_slices_with_constant_extremes(run, parse, length):
    rng = random.Random(str(length))
    cases = [(rng.choice(BOUNDS), rng.choice(BOUNDS), rng.choice(STEPS)) for _ in range(8)]
    cases += [(0, MAX, MAX), (MAX, MIN, MIN), (MIN, MAX, 1), (-1, MIN, -1)]
    body = "axes = Constant <value_ints = [0]> ()"
    for index, case in enumerate(cases):
        for name, value in zip("abc", case):
            body += f" {name}{index} = Constant <value_ints = [{value}]> ()"
        body += f" y{index} = Slice(x, a{index}, b{index}, axes, c{index})"
    outputs = ", ".join(f"y{index}" for index in range(len(cases)))
    model = parse(f"m (float[{length}] x) => ({outputs}) {{ {body} }}")
    for size in (0, 1, 5) if length == "n" else (5,):
        x = np.arange(size, dtype=np.float32)
        actual = {case: y.tolist() for case, y in zip(cases, run(model, {"x": x}))}
        assert actual == {case: slice_like_onnx(x, *case).tolist() for case in cases}


def test_slices_with_run_time_extremes(parse):
    model = tilery.compile(
        parse("""m (float[n] x, int64[1] a, int64[1] b, int64[1] c) => (y) {
            axes = Constant <value_ints = [0]> ()
            y = Slice(x, a, b, axes, c)
        }""")
    )
    x = np.arange(5, dtype=np.float32)
    for case in itertools.product(BOUNDS, BOUNDS, STEPS):
        actual = model(x, *(np.array([value]) for value in case))
        assert actual.tolist() == slice_like_onnx(x, *case).tolist(), case


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("int64", (MIN, MAX, 2**62)),
        ("int64", (MAX, MIN, MIN)),
        ("int64", (MAX, MIN, 1)),
        ("int64", (MAX - 3, MAX, 1)),
        ("int64", (0, 5, MAX)),
        ("int32", (-(2**31), 2**31 - 1, 2**30)),
    ],
)
def test_range_with_extremes(run, one_node, dtype, bounds, is_constant):
    operands = [np.array(bound, dtype) for bound in bounds]
    (actual,) = run(*one_node("Range", *([x] if is_constant else x for x in operands)))
    assert actual.tolist() == list(range(*bounds))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("pads", [(MAX, MAX), (MIN, MIN), (MAX, 1), (0, MIN)])
def test_pad_rejects_widths_whose_sum_overflows(compiled, one_node, pads, is_constant):
    widths = [np.array(pads)] if is_constant else np.array(pads)
    with pytest.raises(tilery.TileryError):
        compiled(*one_node("Pad", np.ones(4, np.float32), widths, symbolic=True))
