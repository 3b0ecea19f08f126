"""Compiled control flow and aliasing, compared with the interpreter and NumPy."""

import numpy as np
import pytest

import tilery
from tilery.graph import Builder, Loop, MatchCast, TensorType, TupleValue, constant, parameter
from tilery.graph.builder import infer_loop_type
from tilery.ir import Var, const

n = Var("n")
X, FLAG = parameter("x", (n, 4), "float32"), parameter("flag", (), "bool")
COUNT = parameter("count", (), "int64")


def create_rows(count):
    """Return integer values, whose sums are exact in any order."""
    return np.random.default_rng(count).integers(-9, 9, (count, 4)).astype("float32")


def assert_matches_interpreter(function, *calls):
    """Compare each call with the interpreter, and return the last call's results."""
    compiled, reference = tilery.compile(function), tilery.interpret(function)
    for args in calls:
        args = tuple(map(np.asarray, args))
        results = compiled(*args)
        for actual, expected in zip(results, reference(*args), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    return results


def emit_loop(b: Builder, count, initial, params, run_step):
    """Emit a loop whose `run_step(index, *params)` returns the next state and scan outputs."""
    running, index = parameter("running", (), "bool"), parameter("index", (), "int64")
    zero = constant(0, "int64")

    def build_body():
        next_index = b.call("add", index, constant(1, "int64"))
        return TupleValue(
            (b.call("less", next_index, count), next_index, *run_step(index, *params))
        )

    first = (b.call("less", zero, count), zero, *initial)
    loop = Loop(first, (running, index, *params), b.build_nested(build_body))
    return b.unpack_tuple(b.emit(loop, infer_loop_type(loop)))[2:]


def test_loop_swaps_state_and_stacks_scan_outputs():
    b = Builder()
    state = [parameter(name, (n, 4), "float32") for name in "pqr"]

    def run_step(index, p, q, r):
        updated = b.call("add", b.call("abs", b.call("subtract", p, q)), r)
        return q, updated, r, updated, index, p, X

    results = emit_loop(b, COUNT, [X, b.call("negative", X), X], state, run_step)
    calls = [(create_rows(size), count) for size in (0, 3, 2000) for count in (0, 1, 2, 37)]
    *_, indices, _, _ = assert_matches_interpreter(
        b.function([X, COUNT], TupleValue(tuple(results))), *calls
    )
    assert indices.tolist() == list(range(37))


def test_state_that_grows_through_a_branch_and_an_inner_loop():
    b = Builder()

    def run_step(index, grown):
        inner = parameter("inner", (n, 4), "float32")
        (added,) = emit_loop(b, index, [X], [inner], lambda _, y: [b.call("add", y, X)])
        odd = b.call("astype", b.call("bitwise_and", index, constant(1, "int64")), dtype="bool")
        return [b.emit_branch(odd, lambda: b.call("concat", [grown, added]), lambda: grown)]

    (grown,) = emit_loop(b, COUNT, [X], [parameter("grown", (Var("m"), 4), "float32")], run_step)
    function = b.function([X, COUNT], TupleValue((grown, b.call("sum", grown, axis=0))))
    grown, _ = assert_matches_interpreter(
        function, (create_rows(1), 0), (create_rows(1), 30), (create_rows(300), 6)
    )
    np.testing.assert_allclose(
        grown, np.concatenate([k * create_rows(300) for k in (1, 2, 4, 6)]), 1e-6
    )


def test_failed_check_in_a_loop_leaves_the_model_usable():
    b = Builder()
    picked = emit_loop(b, COUNT, [], [], lambda index: [b.call("take", X, index, axis=0)])
    model = tilery.compile(b.function([X, COUNT], picked[0]))
    with pytest.raises(tilery.TileryError, match="5"):
        model(create_rows(5), np.array(9))
    assert np.array_equal(model(create_rows(5), np.array(5)), create_rows(5))


def test_branch_arms_return_outer_values_of_different_shapes():
    b = Builder()
    before = b.call("negative", X)
    selected = b.emit_branch(
        FLAG,
        lambda: TupleValue((before, before, constant(create_rows(2)))),
        lambda: TupleValue((twice := b.call("concat", [X, before]), twice, X)),
    )
    after = [b.call("cumsum", b.call("abs", item), axis=0) for item in b.unpack_tuple(selected)]
    function = b.function([X, FLAG], TupleValue((*after, *b.unpack_tuple(selected), before)))
    assert_matches_interpreter(
        function, *((create_rows(size), flag) for size in (0, 1, 3000) for flag in (True, False))
    )


def test_alias_extends_lifetime_and_outputs_do_not_share_memory():
    b = Builder()
    early = b.call("cumsum", X, axis=0)
    alias = b.emit(MatchCast(early), TensorType((Var("m"), const(4)), X.type.dtype))
    later = X
    for _ in range(3):
        later = b.call("cumsum", later, axis=1)
    function = b.function([X], TupleValue((b.call("negative", alias), later, later, X, alias)))
    results = assert_matches_interpreter(function, (x := create_rows(7),))
    assert not any(np.shares_memory(p, q) for p in results for q in (x, *results) if p is not q)


def test_match_cast_checks_sizes():
    b = Builder()
    cast = b.emit(MatchCast(X), parameter("even", (2 * Var("half"), 4), "float32").type, "even")
    model = tilery.compile(b.function([X], b.call("negative", cast)))
    assert np.array_equal(model(create_rows(6)), -create_rows(6))
    with pytest.raises(tilery.TileryError, match="'even' has a size of 5 where 4"):
        model(create_rows(5))


def test_interleaved_items_of_two_tuples():
    b = Builder()
    selected = b.emit_branch(
        FLAG, lambda: TupleValue((X, X)), lambda: TupleValue((b.call("negative", X), X))
    )
    halves = b.call("split", X, indices_or_sections=2, axis=1)
    items = b.get_item(halves, 0), b.get_item(selected, 0), b.get_item(halves, 1)
    assert_matches_interpreter(b.function([X, FLAG], TupleValue(items)), (create_rows(3), False))
