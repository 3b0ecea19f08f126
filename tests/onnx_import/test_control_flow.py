"""Branches, loops and functions, and the lifetimes of their values."""

import itertools

import numpy as np
import pytest

import tilery

f32, i64 = np.float32, np.int64


def make_ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=f32).reshape(shape) / 8


@pytest.fixture
def assert_matches_onnxruntime(parse, onnxruntime):
    """Return a function that compiles once, makes all calls, then compares with ONNX Runtime."""

    def check_calls(text, *calls, **options):
        model = parse(text, **options)
        compiled = tilery.compile(model)
        names = [x.name for x in model.graph.input]
        calls = [dict(zip(names, map(np.asarray, call))) for call in calls]
        for feeds, results in zip(calls, [compiled(**feeds) for feeds in calls]):
            results = results if isinstance(results, tuple) else (results,)
            for actual, expected in zip(results, onnxruntime(model, feeds), strict=True):
                np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)
                assert not any(np.shares_memory(actual, x) for x in feeds.values())
            assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(results, 2))

    return check_calls


def test_branches_of_different_sizes_preserve_outer_values(assert_matches_onnxruntime):
    text = """m (float[n, 4] x, bool c) => (float[?, 4] y, float[n, 4] z) {
        e = Exp(x)
        s = Softmax(e)
        r = If(c) <then_branch = t () => (float[?, 4] a) { a = Identity(s) },
                   else_branch = f () => (float[?, 4] b) {
                       p = Softmax <axis = 0> (s)
                       b = Concat <axis = 0> (p, e)
                   }>
        y = Softmax(r)
        z = Add(s, e)
    }"""
    assert_matches_onnxruntime(
        text,
        (make_ramp(3, 4), True),
        (make_ramp(5, 4), False),
        (make_ramp(0, 4), False),
        (make_ramp(1, 4), True),
    )


def test_branches_of_different_ranks(assert_matches_onnxruntime):
    text = """m (float[n, 4] x, bool c) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Relu(x) },
                   else_branch = f () => (b) { b = ReduceSum <keepdims = 0> (x) }>
    }"""
    assert_matches_onnxruntime(text, (make_ramp(3, 4), True), (make_ramp(3, 4), False))


def test_loop_swaps_its_state_and_exits_early(assert_matches_onnxruntime):
    text = """m (int64 count, float[n] x, float[n] y) => (float[n] p, float[n] q, float[?] norms)
        <bool yes = {1}, float limit = {50}> {
        p, q, norms = Loop(count, yes, x, y) <body = b (int64 i, bool c, float[n] u, float[n] v)
            => (bool d, float[n] w, float[n] t, float s) {
            w = Identity(v)
            t = Add(u, v)
            s = ReduceSum <keepdims = 0> (t)
            d = Less(s, limit)
        }>
    }"""
    assert_matches_onnxruntime(
        text,
        *(
            (i64(trip_count), make_ramp(n), make_ramp(n) * 2)
            for trip_count, n in [(0, 3), (3, 9), (500, 2)]
        ),
    )


def test_loop_state_grows_in_a_branch(assert_matches_onnxruntime):
    text = """m (int64 count, float[n] x) => (float[?] y) <bool yes = {1}, int64 two = {2}> {
        y = Loop(count, yes, x) <body = b (int64 i, bool c, float[?] u) => (bool d, float[?] v) {
            d = Identity(c)
            rest = Mod(i, two)
            odd = Cast <to = 9> (rest)
            v = If(odd) <then_branch = t () => (float[?] a) { a = Concat <axis = 0> (x, u) },
                         else_branch = f () => (float[?] e) { e = Sin(u) }>
        }>
    }"""
    assert_matches_onnxruntime(
        text, (i64(0), make_ramp(3)), (i64(1), make_ramp(1)), (i64(40), make_ramp(11))
    )


def test_sequence_built_in_a_loop(assert_matches_onnxruntime):
    text = """m (int64 count, float[2] x) => (float[?] y) <bool yes = {1}> {
        empty = SequenceEmpty()
        all = Loop(count, yes, empty) <body = b (int64 i, bool c, seq(float[2]) u)
            => (bool d, seq(float[2]) v) {
            d = Identity(c)
            f = Cast <to = 1> (i)
            item = Mul(x, f)
            v = SequenceInsert(u, item)
        }>
        y = ConcatFromSequence <axis = 0> (all)
    }"""
    assert_matches_onnxruntime(text, (i64(3), make_ramp(2)), (i64(1), make_ramp(2)))


def test_scan_backwards_along_other_axes(assert_matches_onnxruntime):
    text = """m (float[3] start, float[3, n] x) => (float[3] last, float[3, n] every) {
        last, every = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1],
            body = b (float[3] u, float[3] item) => (float[3] v, float[3] out) {
                t = Add(u, item)
                v = Tanh(t)
                out = Neg(t)
            }>
    }"""
    assert_matches_onnxruntime(
        text, (make_ramp(3), make_ramp(3, 1)), (make_ramp(3), -make_ramp(3, 20))
    )


def test_local_functions_forward_attributes(assert_matches_onnxruntime):
    text = """m (float[n] x) => (float[n] y, float[n] z) {
        y = f.Outer <slope = 0.25> (x)
        z = f.Inner(x)
    }
    <domain: "f", opset_import: ["": 21, "f": 1]>
    Outer <slope> (p) => (q) { q = f.Inner <alpha: float = @slope> (p) }
    <domain: "f", opset_import: ["": 21]>
    Inner <alpha: float = 0.5> (p) => (q) { q = LeakyRelu <alpha: float = @alpha> (p) }"""
    assert_matches_onnxruntime(text, (make_ramp(9) - 1,), domains=', "f": 1')


def test_view_outputs_do_not_alias(assert_matches_onnxruntime):
    text = """m (float[n, 2] x) => (float[n, 2] a, float[?] b, float[n, 2] c, float[n, 2] d, k)
        <int64[1] flat = {-1}> {
        a = Identity(x)
        b = Reshape(x, flat)
        c = Relu(x)
        d = Identity(c)
        k = Identity(flat)
    }"""
    assert_matches_onnxruntime(text, (make_ramp(3, 2),), (-make_ramp(3, 2),))


def test_scatter_preserves_its_operand_for_later_users(assert_matches_onnxruntime):
    text = """m (float[n] x, int64[2] at, float[2] new) => (float[n] y) {
        s = Softmax(x)
        t = ScatterElements(s, at, new)
        u = Softmax(t)
        y = Sub(u, s)
    }"""
    assert_matches_onnxruntime(text, (make_ramp(9), i64([1, -1]), make_ramp(2)))
