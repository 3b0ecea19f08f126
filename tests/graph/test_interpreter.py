import numpy as np
import pytest
import torch

import tilery
from tilery.base import ArgumentError, IRError
from tilery.graph import (
    Binding,
    BindingBlock,
    Builder,
    CallFunction,
    CallKernel,
    Function,
    GetItem,
    MatchCast,
    Sequence,
    TupleValue,
    constant,
    find_operator,
    parameter,
)
from tilery.graph.interpreter import evaluate_call
from tilery.graph.verify import verify
from tilery.ir import IRModule, Var
from tilery.script import tirx as T

n, m = Var("n"), Var("m")
X = parameter("x", (n, 4), "float32")
DATA = np.arange(12, dtype="float32").reshape(3, 4)


@T.prim_func
def double(x: T.Buffer((m, 4)), y: T.Buffer((m, 4))):
    for i, j in T.grid(m, 4):
        y[i, j] = 2 * x[i, j]


def build_module():
    inner, b = Builder(), Builder()
    rows = parameter("rows", (m, 4), "float32")
    square = inner.function([rows], inner.call("multiply", rows, rows))
    flag, sizes = parameter("flag", (), "bool"), parameter("sizes", (2,), "int64")
    doubled = b.emit(CallKernel("double", (X,)), X.type)
    selected = b.emit_branch(
        flag, lambda: b.emit(CallFunction("square", (doubled,)), X.type), lambda: X
    )
    shaped = b.call("reshape", selected, shape=b.read_sizes(sizes))
    main = b.function([X, flag, sizes], TupleValue((shaped, X)))
    return IRModule({"double": double, "square": square, "main": main})


@pytest.mark.parametrize(("flag", "expected"), [(True, 4 * DATA**2), (False, DATA)])
def test_calls_branches_and_data_dependent_shapes(flag, expected):
    verify(build_module())
    run = tilery.interpret(build_module())
    shaped, same = run(np.asfortranarray(DATA), sizes=np.array([2, 6]), flag=np.array(flag))
    assert np.array_equal(shaped, expected.reshape(2, 6))
    assert np.array_equal(same, DATA) and same.flags.owndata
    assert torch.equal(run["square"](torch.from_numpy(DATA)), torch.from_numpy(DATA**2))


def test_invalid_arguments_are_rejected():
    run, flag = tilery.interpret(build_module()), np.array(True)
    with pytest.raises(ArgumentError, match=r"'x' must have the shape \(4, 4\)"):
        run(DATA.T, flag, np.array([2, 6]))
    with pytest.raises(ArgumentError, match="must not be negative"):
        run(DATA, flag, np.array([-2, -6]))
    with pytest.raises(ArgumentError, match="Did you mean 'square'"):
        run["squar"]


def test_folded_permutation_is_a_view():
    result = evaluate_call(find_operator("permute_dims").create_call(constant(DATA)))
    assert np.array_equal(result, DATA.T) and np.shares_memory(result, DATA)


Y, WIDE = parameter("y", (n, 4), "float32"), parameter("wide", (n, 5), "float32")
EXP = find_operator("exp").create_call(X)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ([], "'y' is not defined"),
        ([(Y, EXP), (Y, EXP)], "'y' is defined twice"),
        ([(WIDE, EXP)], "'wide' is bound to a "),
        ([(WIDE, MatchCast(X))], "'wide' is bound to a "),
        ([(Y, GetItem(X, 0))], "no item 0"),
        ([(Y, EXP.replace(op="exq"))], "Unknown operator 'exq'"),
        ([(Y, EXP.replace(attrs={"base": 2}))], "unexpected keyword argument 'base'"),
        ([(parameter("z", (m, 4), "float32"), CallKernel("double", (X,)))], "'m' is not defined"),
        ([(WIDE, CallKernel("double", (X,)))], "argument 'y' of 'double' has the wrong type"),
        ([(Y, CallKernel("main", (X,)))], "no tensor function 'main'"),
        ([(Y, CallFunction("main", (X,)))], "cannot recur: main → main"),
    ],
)
def test_verifier_rejects_malformed_bindings(bindings, message):
    body = Sequence((BindingBlock(tuple(Binding(*pair) for pair in bindings)),), Y)
    with pytest.raises(IRError, match=message):
        verify(IRModule({"double": double, "main": Function((X,), body)}))
