"""Functions that update their parameters."""

import numpy as np
import pytest

import tilery
from tilery.driver.compilation.pipeline import lower_module
from tilery.graph import Builder, TupleValue, constant, parameter
from tilery.ir import IRModule, Var, find
from tilery.tensor import Alloc, Store

n, k = Var("n"), Var("k")
LOG, OTHER = parameter("log", (n, 4), "int64"), parameter("other", (n, 4), "int64")
INDICES, NEW = parameter("indices", (k,), "int64"), parameter("new", (k, 4), "int64")


def build_stateful(build):
    """Build a function in which `build(b, put)` returns the outputs, then the new state."""
    b = Builder()
    results = build(b, lambda old, new=NEW: b.call("index_put", old, [INDICES], new))
    return b.function([LOG, OTHER, INDICES, NEW], TupleValue(results), state=("log", "other"))


def create_arguments():
    log = np.arange(20).reshape(5, 4)
    return log, 100 + log, np.array([3, 0]), -np.arange(1, 9).reshape(2, 4)


def append_twice(b: Builder, put):
    log = put(put(LOG), b.call("add", NEW, NEW))
    return b.call("sum", log, axis=0), log, OTHER


def test_scatter_writes_to_the_callers_tensor():
    function = build_stateful(append_twice)
    for run in (tilery.compile(function), tilery.interpret(function)):
        (log, other, indices, new), (expected, *_) = create_arguments(), create_arguments()
        expected[indices] = 2 * new
        assert np.array_equal(run(log, other, indices, new), expected.sum(0))
        assert np.array_equal(log, expected) and np.array_equal(other, create_arguments()[1])


def test_state_is_neither_allocated_nor_copied():
    module = IRModule({"main": build_stateful(append_twice)})
    host = lower_module(module, tilery.Target.create("cpu"), "float32").module["main"]
    assert {stmt.buffer.name for stmt in find(host, Store)} == {"sizes"}
    assert {stmt.buffer.name for stmt in find(host, Alloc)} <= {"sizes", "arena"}


@pytest.mark.parametrize(
    "build",
    [
        lambda b, put: (b.call("subtract", log := put(LOG), LOG), LOG, log, OTHER),
        lambda b, put: (put(LOG), log := put(LOG, b.call("negative", NEW)), log, log),
        lambda b, put: (OTHER, NEW, OTHER, put(LOG)),
        lambda b, put: (
            INDICES,
            NEW,
            put(LOG, b.call("take", LOG, b.call("flip", INDICES, axis=0), axis=0)),
            LOG,
        ),
        lambda b, put: (INDICES, NEW, b.call("add", LOG, constant(1, "int64")), put(OTHER)),
    ],
    ids=["read later", "two updates", "swapped", "reads itself", "rewritten"],
)
def test_old_state_stays_valid_until_its_last_use(build):
    function = build_stateful(build)
    *expected, log, other = tilery.interpret(function.replace(attrs={}))(*create_arguments())
    args = create_arguments()
    outputs = tilery.compile(function)(*args)
    for actual, reference in zip((*outputs, *args[:2]), (*expected, log, other), strict=True):
        assert np.array_equal(actual, reference)


def test_state_must_be_writable_in_place():
    model, (log, other, indices, new) = (
        tilery.compile(build_stateful(append_twice)),
        create_arguments(),
    )
    for bad, cause in [
        (np.broadcast_to(log, log.shape), "read-only"),
        (np.asfortranarray(log), "stride"),
        (log.tolist(), "tensor"),
        (other, "overlaps"),
    ]:
        with pytest.raises(tilery.TileryError, match=cause):
            model(bad, other, indices, new)
    expected = log.copy()
    expected[indices] = 2 * log[2:4]
    model(log, other, indices, log[2:4])
    assert np.array_equal(log, expected)


@pytest.mark.parametrize(
    ("state", "cause"), [(("lag",), "by name"), ("log", "by name"), (("new",), "new contents")]
)
def test_state_attribute_is_verified(state, cause):
    with pytest.raises(tilery.TileryError, match=cause):
        tilery.compile(build_stateful(append_twice).replace(attrs={"state": state}))
