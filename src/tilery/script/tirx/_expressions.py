"""The expressions of `T`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilery import ir
from tilery.arith import define_size_function
from tilery.base import BOOL, FLOAT64, HANDLE, INT32, INT64, DType, IRError, format_suggestion
from tilery.ir import Expr, ExprLike, Prim, Text, Var, as_expr, ceildiv, intrinsic, ramp
from tilery.tensor import Buffer, Load

__all__ = [  # noqa: RUF022
    "bool", "handle", "bfloat16", "float16", "float32", "float64", "int8", "int16", "int32",
    "int64", "uint8", "uint16", "uint32", "uint64", "int2", "int4", "uint2", "uint4",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "dtype", "const", "min_value", "max_value",
    "infinity", "StringImm", "Cast", "cast", "reinterpret", "Broadcast", "broadcast", "Ramp",
    "ramp", "Shuffle", "shuffle", "vector_reduce",
    "Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max", "EQ", "NE", "LT",
    "LE", "GT", "GE", "And", "Or", "Not", "Neg", "Select", "IfThenElse",
    "min", "max", "div", "truncdiv", "truncmod", "fmod", "floordiv", "floormod", "ceildiv",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "shift_left", "shift_right",
    "select", "if_then_else", "likely", "abs", "fabs", "popcount", "clz", "fma", "pow", "atan2",
    "copysign", "isnan", "isinf", "isfinite", "exp", "exp2", "exp10", "expm1", "log", "log2",
    "log10", "log1p", "sqrt", "rsqrt", "erf", "sigmoid", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "trunc", "round",
    "nearbyint", "round_away", "hypot", "ldexp", "clamp",
    "load", "masked_load", "address_of", "checked", "prefetch", "thread_count",
    "context", "function_address", "call_extern", "call_pure_extern", "call_llvm_intrin",
    "call_llvm_pure_intrin", "call_pointer", "inline_asm", "atomic_load", "atomic_store",
    "atomic_add", "atomic_exchange", "prim", "size_function",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Scalar:
    """A dtype annotation. A call converts its argument, or without one declares a variable."""

    dtype: DType

    def __call__(self, value: ExprLike | str | None = None, *, is_size_var: Any = False) -> Expr:
        if value is None:
            return Var("", self.dtype)
        if self.dtype is HANDLE and isinstance(value, str):  # TVM's typed pointer.
            return Var("", HANDLE)
        if isinstance(value, Expr):
            return value.astype(self.dtype)
        return ir.const(value, self.dtype)


def dtype(name: str) -> Scalar:
    """Return the annotation of the dtype `name`: `T.dtype("float32")` is `T.float32`."""
    return Scalar(DType(name))


bool, handle = dtype("bool"), dtype("handle")
bfloat16, float16 = dtype("bfloat16"), dtype("float16")
float32, float64 = dtype("float32"), dtype("float64")
int8, int16, int32, int64 = map(dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(dtype, ("uint8", "uint16", "uint32", "uint64"))
int2, int4, uint2, uint4 = map(dtype, ("int2", "int4", "uint2", "uint4"))
float8_e4m3fn, float8_e4m3fnuz = dtype("float8_e4m3fn"), dtype("float8_e4m3fnuz")
float8_e5m2, float8_e5m2fnuz = dtype("float8_e5m2"), dtype("float8_e5m2fnuz")
float8_e8m0fnu, float4_e2m1fn = dtype("float8_e8m0fnu"), dtype("float4_e2m1fn")
float6_e2m3fn, float6_e3m2fn = dtype("float6_e2m3fn"), dtype("float6_e3m2fn")


def const(value: ExprLike, dtype: str) -> Expr:
    """Return `value` as a constant of `dtype`."""
    return Scalar(DType(dtype))(value)


def min_value(dtype: str) -> Expr:
    """Return the lowest finite value of `dtype`."""
    return ir.const(_get_finite_limits(DType(dtype))[0], dtype)


def max_value(dtype: str) -> Expr:
    """Return the highest finite value of `dtype`."""
    return ir.const(_get_finite_limits(DType(dtype))[1], dtype)


def _get_finite_limits(dtype: DType) -> tuple[float, float]:
    if not dtype.is_float:
        return dtype.limits
    import ml_dtypes  # Slow to import, and seldom needed.

    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    return float(info.min), float(info.max)


def infinity(dtype: str) -> Expr:
    """Return positive infinity in `dtype`."""
    return ir.const("inf", dtype)


def StringImm(value: str) -> Expr:
    """Return the address of a constant, zero-terminated string."""
    return Text(str(value))


def Cast(dtype: str, value: ExprLike) -> Expr:
    """Convert `value` to `dtype`, without constant folding."""
    source = as_expr(value)
    return Prim("cast", (source,), DType(dtype).with_lanes(source.dtype.lanes))


def cast(value: ExprLike, dtype: str) -> Expr:
    """Convert `value` to `dtype`, folding constants."""
    return as_expr(value, FLOAT64 if isinstance(value, float) else None).astype(dtype)


def reinterpret(dtype: str, value: ExprLike) -> Expr:
    """Return the bits of `value` as `dtype`."""
    return ir.reinterpret(as_expr(value), dtype)


def broadcast(value: ExprLike, lanes: int) -> Expr:
    """Return a vector that repeats `value` in each of `lanes` lanes."""
    return ir.broadcast(as_expr(value), lanes)


def shuffle(a: ExprLike, b: ExprLike, lanes: Sequence[ExprLike]) -> Expr:
    """Select `lanes` from the concatenation of the vectors `a` and `b`."""
    return intrinsic("shuffle", as_expr(a).dtype.with_lanes(len(lanes)), a, b, *lanes)


def Shuffle(vectors: Sequence[Expr], lanes: Sequence[ExprLike]) -> Expr:
    """Select `lanes` from the concatenation of one or two `vectors`."""
    if not 1 <= len(vectors) <= 2:
        raise IRError(f"T.Shuffle takes one or two vectors, but got {len(vectors)}.")
    return shuffle(vectors[0], vectors[-1], lanes)


def vector_reduce(op: str, vector: Expr) -> Expr:
    """Reduce the lanes of `vector` with the binary operation `op`, such as "add" or "max"."""
    return intrinsic("vector_reduce", vector.dtype.scalar, op, vector)


def _wrap_apply(*ops: str) -> list[Callable[..., Expr]]:
    return [functools.partial(ir.apply, op) for op in ops]


def _wrap_fold(*ops: str) -> list[Callable[..., Expr]]:
    return [functools.partial(ir.fold, op) for op in ops]


Broadcast, Ramp = broadcast, ramp

# The capitalized forms build exactly what is written; the others fold integer constants.
Add, Sub, Mul, Div, Mod, Neg = _wrap_apply("add", "sub", "mul", "div", "mod", "neg")
FloorDiv, FloorMod, Min, Max = _wrap_apply("floordiv", "floormod", "min", "max")
EQ, NE, LT, LE, GT, GE = _wrap_apply("eq", "ne", "lt", "le", "gt", "ge")
And, Or, Not, Select, IfThenElse = _wrap_apply("and", "or", "not", "select", "if_then_else")

min, max, floordiv, floormod = _wrap_fold("min", "max", "floordiv", "floormod")
div, truncdiv, truncmod, fmod = _wrap_fold("div", "div", "mod", "mod")
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = _wrap_fold("and", "or", "xor", "not")
shift_left, shift_right, popcount, clz = _wrap_fold("shift_left", "shift_right", "popcount", "clz")
select, if_then_else, abs, fabs = _wrap_fold("select", "if_then_else", "abs", "abs")
fma, clamp, pow, atan2, copysign = _wrap_fold("fma", "clamp", "pow", "atan2", "copysign")
isnan, isinf, isfinite = _wrap_fold("isnan", "isinf", "isfinite")
exp, exp2, expm1, sqrt, erf, sigmoid = _wrap_fold("exp", "exp2", "expm1", "sqrt", "erf", "sigmoid")
log, log2, log10, log1p = _wrap_fold("log", "log2", "log10", "log1p")
sin, cos, tan, asin, acos, atan = _wrap_fold("sin", "cos", "tan", "asin", "acos", "atan")
sinh, cosh, tanh, asinh, acosh, atanh = _wrap_fold(
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"
)
floor, ceil, trunc, nearbyint = _wrap_fold("floor", "ceil", "trunc", "nearbyint")
# As in TVM, `T.round` rounds ties to even.
round, round_away = _wrap_fold("nearbyint", "round")


def rsqrt(x: ExprLike) -> Expr:
    """Return 1 / √x."""
    return 1 / sqrt(x)


def exp10(x: ExprLike) -> Expr:
    """Return 10 raised to `x`."""
    return pow(10.0, x)


def hypot(x: ExprLike, y: ExprLike) -> Expr:
    """Return √(x² + y²), scaled so that the squares do not overflow."""
    large, small = max(abs(x), abs(y)), min(abs(x), abs(y))
    ratio = select(large.equal(small), 1.0, small / large)
    return large * sqrt(1 + ratio * ratio)


def ldexp(x: ExprLike, exponent: ExprLike) -> Expr:
    """Return x · 2^exponent, in two steps, since the power alone may be out of range."""
    value, half = as_expr(x), as_expr(exponent) // 2
    return value * exp2(half.astype(value.dtype)) * exp2((exponent - half).astype(value.dtype))


def likely(condition: ExprLike) -> Expr:
    """Return `condition` unchanged. TVM's branch hint has no effect."""
    return as_expr(condition)


def load(element: Load, mask: ExprLike | None = None) -> Load:
    """Load `element` in the lanes where `mask` is true. The other lanes are 0."""
    if not isinstance(element, Load):
        raise IRError(f"Expected an element of a buffer, but got a {type(element).__name__}.")
    if mask is None:
        return element
    return element.replace(mask=as_expr(mask).astype(BOOL.with_lanes(element.dtype.lanes)))


def masked_load(dtype: str, buffer: Buffer, *indices_and_mask: ExprLike) -> Expr:
    """Load from `buffer` as `dtype`. The last argument is the mask, as in TVM."""
    return load(buffer[indices_and_mask[:-1]], indices_and_mask[-1]).astype(dtype)


def address_of(element: Load | Buffer) -> Expr:
    """Return the address of an element, or of a buffer's first element."""
    return (element if isinstance(element, Buffer) else load(element)).address()


def checked(value: ExprLike, condition: ExprLike, message: str, *details: ExprLike) -> Expr:
    """Return `value`, or fail the call with `message.format(*details)` unless `condition` holds."""
    return ir.checked(as_expr(value), as_expr(condition).astype(BOOL), str(message), *details)


def prefetch(address: Expr, locality: ExprLike = 3) -> Expr:
    """Prefetch `address`, with a `locality` from 0 (non-temporal) to 3 (L1 cache)."""
    return intrinsic("prefetch", INT32, address, locality)


def thread_count() -> Expr:
    """Return the number of threads available to a parallel loop."""
    return intrinsic("thread_count", INT64)


def context() -> Expr:
    """Return the address of the running call's context."""
    return intrinsic("context", HANDLE)


def function_address(name: str) -> Expr:
    """Return the address of the function `name`."""
    return intrinsic("function_address", HANDLE, name)


def call_extern(dtype: str, name: str, *args: ExprLike | str) -> Expr:
    """Call the C function `name`, which returns `dtype`."""
    return intrinsic("call_extern", dtype, name, *args)


def call_llvm_intrin(dtype: str, name: str, *args: ExprLike) -> Expr:
    """Call the LLVM intrinsic with the full name `name`, which returns `dtype`."""
    return intrinsic("call_llvm_intrin", dtype, name, *args)


call_pure_extern, call_llvm_pure_intrin = call_extern, call_llvm_intrin


def call_pointer(dtype: str, address: Expr, *args: ExprLike) -> Expr:
    """Call the C function at `address`, which returns `dtype`."""
    return intrinsic("call_pointer", dtype, address, *args)


def inline_asm(dtype: str, assembly: str, constraints: str, *inputs: ExprLike) -> Expr:
    """Emit inline `assembly` with LLVM `constraints`, which returns `dtype`."""
    return intrinsic("inline_asm", dtype, assembly, constraints, *inputs)


def atomic_load(dtype: str, address: Expr) -> Expr:
    """Load a `dtype` value from `address` atomically."""
    return intrinsic("atomic_load", dtype, address)


def _make_atomic(op: str) -> Callable[[Expr, ExprLike], Expr]:

    def build_atomic(address: Expr, value: ExprLike) -> Expr:
        """Update `address` atomically. A literal `value` takes the addressed element's dtype."""
        is_element = isinstance(address, Prim) and address.op == "address_of"
        stored = as_expr(value, address.args[0].dtype if is_element else None)  # type: ignore[attr-defined]
        return intrinsic(op, stored.dtype, address, stored)

    return build_atomic


atomic_store, atomic_add = _make_atomic("atomic_store"), _make_atomic("atomic_add")
atomic_exchange = _make_atomic("atomic_exchange")


def size_function(params: Sequence[Var], body: ExprLike) -> ir.SizeFunction:
    """Define a function of sizes. The printer uses these for subexpressions that are shared."""
    return define_size_function(params, body)


def prim(op: str, dtype: str, *operands: ExprLike | str) -> Expr:
    """Build any primitive operation, with exactly the specified `dtype` and `operands`."""
    known = ir.expr.TYPED_BY_OPERANDS | ir.expr.TYPED_BY_CALLER
    if op not in known:
        raise IRError(f"Unknown operation {op!r}.{format_suggestion(op, known)}")
    return intrinsic(op, dtype, *operands)
