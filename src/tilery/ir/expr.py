"""Scalar and vector expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from tilery.base import BOOL, FLOAT32, HANDLE, INT64, DType, IRError, format_suggestion
from tilery.ir.node import Node, node

type ExprLike = Expr | int | float | bool


def _overload(op: str) -> tuple[Callable[[Expr, ExprLike], Expr], Callable[[Expr, ExprLike], Expr]]:
    return (lambda self, other: fold(op, self, other)), (lambda self, other: fold(op, other, self))


class Expr(Node):
    """A run-time value. Operators build expressions, except `==` and `!=`: use `equal`."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes a NumPy scalar lhs defer to the reflected operators.
    if TYPE_CHECKING:

        @property
        def dtype(self) -> DType: ...

    __add__, __radd__ = _overload("add")
    __sub__, __rsub__ = _overload("sub")
    __mul__, __rmul__ = _overload("mul")
    __truediv__, __rtruediv__ = _overload("div")
    __floordiv__, __rfloordiv__ = _overload("floordiv")
    __mod__, __rmod__ = _overload("floormod")
    __and__, __rand__ = _overload("and")
    __or__, __ror__ = _overload("or")
    __xor__, __rxor__ = _overload("xor")
    __lshift__, __rlshift__ = _overload("shift_left")
    __rshift__, __rrshift__ = _overload("shift_right")
    __lt__, __le__ = _overload("lt")[0], _overload("le")[0]
    __gt__, __ge__ = _overload("gt")[0], _overload("ge")[0]

    def __neg__(self) -> Expr:
        return fold("neg", self)

    def __invert__(self) -> Expr:
        return fold("not", self)

    def __bool__(self) -> bool:
        raise IRError("An expression has no truth value until run time.")

    def equal(self, other: ExprLike) -> Expr:
        """Return the expression `self == other`."""
        return fold("eq", self, other)

    def astype(self, dtype: str) -> Expr:
        """Convert this value to `dtype`. A scalar `dtype` preserves the lane count."""
        if dtype is self.dtype:
            return self
        target = DType(dtype)
        if target.lanes == 1:
            target = target.with_lanes(self.dtype.lanes)
        if target.scalar is self.dtype.scalar:
            return broadcast(self, target.lanes)
        if isinstance(self, Const) and (target.is_float or not self.dtype.is_float):
            return const(self.value, target)
        return broadcast(Prim("cast", (self,), target.with_lanes(self.dtype.lanes)), target.lanes)


@node
class Var(Expr):
    name: str
    dtype: DType = INT64
    is_symbol = True


@node
class Const(Expr):
    """A scalar constant. Create one with `const`, which rounds the value to its dtype."""

    value: int | float
    dtype: DType


@node
class Text(Expr):
    """The address of a constant, zero-terminated string."""

    value: str
    dtype: DType = HANDLE


@node
class Prim(Expr):
    """A primitive operation: one of `TYPED_BY_OPERANDS` or of `TYPED_BY_CALLER`."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
FLOAT_TESTS = ("isnan", "isinf", "isfinite")
FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "floor", "ceil", "trunc", "round", "nearbyint"),
)
_BITWISE = {"and": 2, "or": 2, "xor": 2, "not": 1, "shift_left": 2, "shift_right": 2}

#: Operation → operand count. The operands share one dtype, except for a select's condition.
#:
#: Integers wrap, and division by zero returns zero. "div" and "mod" truncate. "min" and "max"
#: propagate NaN. "round" rounds ties away from zero, "nearbyint" to even. "and", "or", "xor" and
#: "not" are bitwise, hence logical on bools. A shift by at least the width shifts out all bits.
#: "clamp" limits its first operand to the range of the other two, and maps NaN to the low end.
#: "select" evaluates both values, "if_then_else" only the selected one.
TYPED_BY_OPERANDS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "mod", "floordiv", "floormod"), 2),
    **dict.fromkeys(("min", "max", "pow", "atan2", "copysign", *COMPARISONS), 2),
    **dict.fromkeys(("neg", "abs", "popcount", "clz", *FLOAT_TESTS, *FLOAT_FUNCTIONS), 1),
    **dict.fromkeys(("fma", "clamp", "select", "if_then_else"), 3),
    **_BITWISE,
}

#: Operation → description of its operands, for those whose dtype the caller specifies.
TYPED_BY_CALLER = {
    "cast": "value. To an integer, a float saturates and NaN is 0; to bool, only 0 is false.",
    "reinterpret": "value, of the same number of bits",
    "broadcast": "scalar",
    "ramp": "first, step",
    "shuffle": "vector, vector, then one constant index per lane into their concatenation",
    "vector_reduce": "name of a binary operation as Text, vector",
    "checked": "value, condition, message as Text, then up to four integers for its {}. It "
    "returns the value if the condition holds, and otherwise fails the call with that message.",
    "call_size": "size function, then its arguments",
    "address_of": "load",
    "prefetch": "address, and a constant locality from 0 (non-temporal) to 3 (L1 cache)",
    "thread_count": "none. The number of threads available to a parallel loop.",
    "call_extern": "name of a C function as Text, then its arguments",
    "call_llvm_intrin": "full name of an LLVM intrinsic as Text, then its arguments",
    "call_pointer": "address of a C function, then its arguments",
    "function_address": "name of a function as Text",
    "context": "none. The address of the running call's context.",
    "inline_asm": "assembly as Text, LLVM constraints as Text, then the inputs",
    "atomic_load": "address",
    "atomic_store": "address, value",
    "atomic_add": "address, value. Returns the old value.",
    "atomic_exchange": "address, value. Returns the old value.",
}

INTEGER_OPS: dict[str, Callable[..., int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", *COMPARISONS)},
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}
_INDEX_OPS = frozenset(("add", "sub", "mul", "floordiv", "floormod", "min", "max"))
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


def const(value: Any, dtype: str = INT64) -> Expr:
    """Return `value` as a constant of `dtype`: floats round, integers wrap, vectors broadcast."""
    if dtype is INT64 and type(value) is int and -(1 << 63) <= value < 1 << 63:
        return Const(value, INT64)
    target = DType(dtype)
    if target.lanes > 1:
        return broadcast(const(value, target.scalar), target.lanes)
    if target.is_float:
        with np.errstate(over="ignore"):
            return Const(float(target.numpy.type(float(value))), target)
    if target is BOOL:
        return Const(bool(value), target)
    min_value = -(1 << target.value_bits - 1) if target.kind == "int" else 0
    return Const((int(value) - min_value) % (1 << target.value_bits) + min_value, target)


def as_expr(value: ExprLike, dtype_hint: DType | None = None) -> Expr:
    """Return an expression unchanged, or a number as a constant.

    The constant has `dtype_hint` if that can represent its kind (bool, integer or float).
    """
    if isinstance(value, Expr):
        return value
    if isinstance(value, (bool, np.bool_)):
        return const(value, dtype_hint or BOOL)
    if isinstance(value, (int, np.integer)):
        return const(value, dtype_hint if dtype_hint and dtype_hint.kind != "bool" else INT64)
    if isinstance(value, float | np.floating):
        return const(value, dtype_hint if dtype_hint and dtype_hint.is_float else FLOAT32)
    raise IRError(f"Expected a number or an expression, but got a {type(value).__name__}.")


@overload
def get_constant_int(value: ExprLike) -> int | None: ...
@overload
def get_constant_int[Default](value: ExprLike, default: Default) -> int | Default: ...
def get_constant_int(value: ExprLike, default: object = None) -> object:
    """Return `value` if it is a constant integer or bool, and `default` otherwise."""
    if isinstance(value, Const):
        return default if value.dtype.is_float else int(value.value)
    return default if isinstance(value, Expr) else int(value)


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.dtype.lanes == lanes:
        return value
    if value.dtype.lanes != 1:
        raise IRError(f"Cannot broadcast a {value.dtype} vector to {lanes} lanes.")
    return Prim("broadcast", (value,), value.dtype.with_lanes(lanes))


def ramp(first: ExprLike, step: ExprLike, lanes: int) -> Expr:
    """Return the vector `first + step * lane` with `lanes` lanes."""
    start = as_expr(first)
    stride = as_expr(step, start.dtype).astype(start.dtype)
    return Prim("ramp", (start, stride), start.dtype.with_lanes(lanes)) if lanes > 1 else start


def promote_types(types: Sequence[DType]) -> DType:
    """Return the promoted dtype: by kind (float, integer, bool), then width, then unsignedness."""
    if types.count(types[0]) == len(types):
        return types[0]
    scalar = max(
        types, key=lambda t: (t.is_float, t.kind != "bool", t.value_bits, t.kind == "uint")
    )
    if len({t.scalar for t in types if t.is_float and t.bits == scalar.bits}) > 1:
        scalar = FLOAT32  # Of two floats of one width, neither can represent the other.
    return scalar.with_lanes(max(t.lanes for t in types))


def apply(op: str, *operands: ExprLike) -> Expr:
    """Build the operation `op` without folding, on operands converted to a common dtype."""
    if TYPED_BY_OPERANDS.get(op) != len(operands):
        if op not in TYPED_BY_OPERANDS:
            raise IRError(f"Unknown operation {op!r}.{format_suggestion(op, TYPED_BY_OPERANDS)}")
        raise IRError(f"{op} takes {TYPED_BY_OPERANDS[op]} operands, not {len(operands)}.")
    condition: tuple[Expr, ...] = ()
    if op in ("select", "if_then_else"):
        condition, operands = (as_expr(operands[0]).astype(BOOL),), operands[1:]
    types = [x.dtype for x in operands if isinstance(x, Expr)]
    dtype_hint = promote_types(types).scalar if 0 < len(types) < len(operands) else None
    args = [as_expr(x, dtype_hint) for x in operands]
    dtype = promote_types([arg.dtype for arg in args])
    if condition and condition[0].dtype.lanes > 1:
        dtype = dtype.with_lanes(condition[0].dtype.lanes)
    if not dtype.is_float and (op in FLOAT_FUNCTIONS or op in ("atan2", "copysign", *FLOAT_TESTS)):
        dtype = FLOAT32.with_lanes(dtype.lanes)
    if dtype.is_float and (op in _BITWISE or op in ("popcount", "clz")):
        raise IRError(f"{op} takes integers, not {dtype}.")
    args = [arg.astype(dtype) for arg in args]
    is_predicate = op in COMPARISONS or op in FLOAT_TESTS
    return Prim(op, (*condition, *args), BOOL.with_lanes(dtype.lanes) if is_predicate else dtype)


def _fold_indices(op: str, a: ExprLike, b: ExprLike) -> Expr | None:
    """Fold int64 arithmetic, the most frequent case. Return None for other dtypes."""
    x = a.value if type(a) is Const and a.dtype is INT64 else a
    y = b.value if type(b) is Const and b.dtype is INT64 else b
    if type(y) is int:
        if type(x) is int:
            return const(INTEGER_OPS[op](x, y))
        if isinstance(a, Expr) and a.dtype is INT64:
            return a if y == _RIGHT_IDENTITY.get(op) else Prim(op, (a, as_expr(b)), INT64)
    elif isinstance(b, Expr) and b.dtype is INT64:
        if type(x) is int:
            is_identity = op in ("add", "mul") and x == _RIGHT_IDENTITY[op]
            return b if is_identity else Prim(op, (as_expr(a), b), INT64)
        if isinstance(a, Expr) and a.dtype is INT64:
            return Prim(op, (a, b), INT64)
    return None


def fold(op: str, *operands: ExprLike) -> Expr:
    """Build the operation `op`, folding integer and bool constants and identities."""
    if op in _INDEX_OPS and len(operands) == 2:
        if (index := _fold_indices(op, *operands)) is not None:
            return index
    result = apply(op, *operands)
    assert isinstance(result, Prim)
    args = result.args
    constants = [get_constant_int(arg) for arg in args]
    if op in ("select", "if_then_else"):
        return result if constants[0] is None else args[1 if constants[0] else 2]
    if None not in constants and op in INTEGER_OPS:
        return const(INTEGER_OPS[op](*constants), result.dtype)
    if result.dtype is BOOL and op == "not" and constants[0] is not None:
        return const(not constants[0], BOOL)
    identity = int(op == "and") if result.dtype is BOOL and op in ("and", "or") else None
    if (identity := _RIGHT_IDENTITY.get(op, identity)) is not None:
        if constants[1] == identity:
            return args[0]
        if constants[0] == identity and op not in ("sub", "floordiv"):
            return args[1]
    return result


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return fold("min", a, b)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return fold("max", a, b)


def select(condition: ExprLike, true_value: ExprLike, false_value: ExprLike) -> Expr:
    return fold("select", condition, true_value, false_value)


def if_then_else(condition: ExprLike, true_value: ExprLike, false_value: ExprLike) -> Expr:
    return fold("if_then_else", condition, true_value, false_value)


def reinterpret(value: Expr, dtype: str) -> Expr:
    """Return the bits of `value` as `dtype`, with as many lanes as they fill."""
    scalar = DType(dtype).scalar
    lanes, remainder = divmod(value.dtype.itemsize, scalar.itemsize)
    if remainder:
        raise IRError(f"Cannot reinterpret {value.dtype} as {dtype}: their sizes differ.")
    return Prim("reinterpret", (value,), scalar.with_lanes(lanes))


def checked(value: Expr, condition: Expr, message: str, *details: ExprLike) -> Expr:
    """Return `value`, with a run-time check that raises `message.format(*details)`."""
    if get_constant_int(condition):
        return value
    integers = [as_expr(detail).astype(INT64) for detail in details]
    return Prim("checked", (value, condition, Text(message), *integers), value.dtype)


def escape_braces(text: str) -> str:
    """Escape `text` so that it is literal in the format string of a run-time check."""
    return text.replace("{", "{{").replace("}", "}}")


def intrinsic(op: str, dtype: str, *operands: ExprLike | str) -> Expr:
    """Build an operation of `TYPED_BY_CALLER`. String operands become `Text`."""
    args = tuple(Text(x) if isinstance(x, str) else as_expr(x) for x in operands)
    return Prim(op, args, DType(dtype))
