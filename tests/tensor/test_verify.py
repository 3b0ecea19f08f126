import pytest

from tilery.base import FLOAT32, IRError
from tilery.graph.verify import verify
from tilery.ir import IRModule, Prim, Var, const, intrinsic, ramp
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Buffer,
    Evaluate,
    If,
    Invoke,
    Jump,
    Load,
    PrimFunc,
    Store,
    TileCall,
    loop,
    store,
)

n, i, v = Var("n"), Var("i"), Var("v")
X, Y = Buffer.create("x", (n,), "float32"), Buffer.create("y", (4,), "float32")
ONE = const(1.0, "float32")


def test_variables_may_be_redefined_after_their_scope_ends():
    body = (loop(i, n, (Bind(v, i), store(X[v], 1))),) * 2 + (
        Alloc(Y),
        Invoke("f", (Y.as_region(),)),
    )
    verify(IRModule({"main": PrimFunc((X,), body), "f": PrimFunc((X,), ())}))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ((loop(i, n, ()), store(X[i], 1)), "'i' is not defined"),
        ((If(n > 0, (Alloc(Y),)), store(Y[0], 1)), "'y' is not defined"),
        ((loop(i, n, (loop(i, n, ()),)),), "'i' is defined twice"),
        ((Store(X, (n,), n),), "store a int64 to a float32 element"),
        ((Store(X, (n, n), ONE),), "takes 1 indices"),
        ((Store(X, (ONE,), ONE),), "index must be an integer"),
        ((Evaluate(Load(X, (ramp(0, 1, 4),), n > 0)),), "one bool for each lane"),
        ((Evaluate(Prim("add", (n, ONE), FLOAT32)),), r"add of \(int64, float32\)"),
        ((Evaluate(intrinsic("shuffle", "int64", n, n, 2)),), "operands of shuffle"),
        ((Bind(v, ONE),), "float32 is bound to a int64"),
        ((If(n, ()),), "condition must be a bool"),
        ((loop(i, n, (), "fast"),), "Loop kind 'fast' is not one of"),
        ((Jump("break"),), "outside any loop"),
        ((loop(i, n, (Jump("break"),), "parallel"),), "cannot leave a parallel"),
        ((Assert(n > 0, "{0.real}", (n,)),), "plain {} for each"),
        ((Alloc(Buffer.create("z", (-1,), "int8")),), "negative size"),
        ((Alloc(Buffer.create("z", (), "int8x4")),), "must hold scalars"),
        ((TileCall("zero", (X.as_region(),), {"fast": True}),), "Unknown config key 'fast'"),
        ((Invoke("g", ()),), "no tensor function 'g'"),
        ((Invoke("f", (X[:3],)),), "has a size of 4, not 3"),
        ((Invoke("f", (n,)),), "takes a buffer of float32"),
    ],
)
def test_ill_formed_ir_is_rejected(body, message):
    with pytest.raises(IRError, match=f"In 'main': .*{message}"):
        verify(IRModule({"main": PrimFunc((X,), body), "f": PrimFunc((Y,), ())}))


def test_error_location_is_underlined():
    with pytest.raises(IRError) as caught:
        verify(PrimFunc((X,), (store(X[0], 2), store(X[i], 1))))
    lines = str(caught.value).splitlines()
    assert lines[-2].strip().startswith("x[i] = ") and set(lines[-1].strip()) == {"^"}
