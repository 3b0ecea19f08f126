"""A memoized type is reused only for a call that its definition cannot tell from the first."""

import pytest

from tilery.base import DType, IRError
from tilery.graph import Call, TensorType, Value, infer_type, registry
from tilery.ir import Var, const


def create_value(name, *sizes, dtype="float32"):
    shape = tuple(size if isinstance(size, Var) else const(size) for size in sizes)
    return Value(name, TensorType(shape, DType(dtype)))


def test_equal_calls_are_traced_once(monkeypatch):
    traced = []

    def define(x, *, option):
        traced.append(option)
        return x

    monkeypatch.setitem(registry.get_operators(), "probe", registry.Operator("probe", define))
    options = [0, False, 0.0, -0.0, "0", (0,), None]
    for option in options * 2:
        infer_type(Call("probe", (create_value("x", 3),), {"option": option}))
    assert repr(traced) == repr(options)


def test_size_variables_of_one_name_and_dtypes_are_distinguished():
    first, second = Var("n"), Var("n")
    for size, dtype in [(first, "float32"), (second, "float32"), (second, "int32")]:
        x = create_value("x", size, dtype=dtype)
        result = infer_type(Call("add", (x, x), {}))
        assert result.shape[0] is size and result.dtype == dtype


def test_an_invalid_call_raises_every_time():
    for _ in range(2):
        with pytest.raises(IRError, match="add"):
            infer_type(Call("add", (create_value("x", 3), create_value("y", 4)), {}))
