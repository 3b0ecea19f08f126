"""LLVM instructions for arithmetic, comparisons and conversions."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.base import BOOL, FLOAT32, INT32, INT64, DType
from tilery.codegen.writer import (
    FunctionWriter,
    Value,
    format_type,
    format_vector_type,
    mangle_type,
    to_literal,
)
from tilery.ir.expr import COMPARISONS

_UINT32 = DType("uint32")
_FLOAT_INTRINSICS = {
    **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "round", "copysign")},
    **{"abs": "fabs", "nearbyint": "roundeven", "fma": "fmuladd"},
}


def is_half(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 16


def emit_op(
    out: FunctionWriter, op: str, args: Sequence[Value], constant: float | None = None
) -> Value:
    """Emit `op` on operands of one type. `constant` is the last operand's value, if known."""
    a, b, dtype = args[0], args[-1], args[0].dtype
    if op in COMPARISONS:
        return _emit_compare(out, op, a, b)
    if op == "clamp":  # On x86, each select is one instruction.
        raised = emit_select(out, _emit_compare(out, "gt", a, args[1]), a, args[1])
        return emit_select(out, _emit_compare(out, "lt", raised, b), raised, b)
    if dtype.is_float:
        return _emit_float_op(out, op, args, constant)
    if dtype.kind == "bool":
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    sign = "s" if dtype.kind == "int" else "u"
    match op:
        case "add" | "sub" | "mul" | "and" | "or" | "xor":
            return out.emit_binary(op, a, b)
        case "neg":
            return emit_op(out, "sub", [to_literal(0, dtype), a])
        case "not":
            return emit_op(out, "xor", [a, to_literal(1 if dtype.kind == "bool" else -1, dtype)])
        case "fma":
            return emit_op(out, "add", [emit_op(out, "mul", args[:2]), b])
        case "min" | "max":
            return out.emit_call(f"llvm.{sign}{op}.{mangle_type(dtype)}", dtype, a, b)
        case "abs" if sign == "u":
            return a
        case "abs" | "clz":
            name = "abs" if op == "abs" else "ctlz"
            return out.emit_call(f"llvm.{name}.{mangle_type(dtype)}", dtype, a, to_literal(0, BOOL))
        case "popcount":
            return out.emit_call(f"llvm.ctpop.{mangle_type(dtype)}", dtype, a)
        case "shift_left" | "shift_right":
            return _emit_shift(out, op, a, b, constant)
    return _emit_division(out, sign + {"div": "div", "mod": "rem"}[op], a, b, constant)


def emit_select(out: FunctionWriter, condition: Value, a: Value, b: Value) -> Value:
    return out.emit_value(f"select {condition}, {a}, {b}", a.dtype)


def _emit_compare(out: FunctionWriter, op: str, a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        opcode = "fcmp une" if op == "ne" else f"fcmp o{op}"
    else:
        sign = "" if op in ("eq", "ne") else "s" if a.dtype.kind == "int" else "u"
        opcode = f"icmp {sign}{op}"
    return out.emit_value(f"{opcode} {a}, {b.text}", BOOL.with_lanes(a.dtype.lanes))


def _emit_float_op(
    out: FunctionWriter, op: str, args: Sequence[Value], constant: float | None
) -> Value:
    a, b, dtype = args[0], args[-1], args[0].dtype
    if op in ("add", "sub", "mul", "div"):
        return out.emit_binary(f"f{op}", a, b)
    if op == "neg":
        return out.emit_value(f"fneg {a}", dtype)
    if op in _FLOAT_INTRINSICS:
        return out.emit_call(f"llvm.{_FLOAT_INTRINSICS[op]}.{mangle_type(dtype)}", dtype, *args)
    if op in ("min", "max"):
        if not out.module.target.is_x86:
            return out.emit_call(f"llvm.{op}imum.{mangle_type(dtype)}", dtype, a, b)
        # This is one instruction, which propagates a NaN in `a`. A NaN in `b` needs its own test.
        selected = emit_select(out, _emit_compare(out, "lt" if op == "min" else "gt", b, a), b, a)
        if constant is not None and constant == constant:
            return selected
        # The all-ones pattern is a NaN too, and is cheaper than a blend.
        bits = DType(f"int{dtype.bits}").with_lanes(dtype.lanes)
        is_nan = out.emit_cast("sext", _emit_compare(out, "ne", b, b), bits)
        merged = emit_op(out, "or", [emit_bitcast(out, selected, bits), is_nan])
        return emit_bitcast(out, merged, dtype)
    name = {"mod": "fmod"}.get(op, op.removeprefix("libm.")) + "f" * (dtype.bits == 32)
    lanes = ([out.extract_lane(arg, lane) for arg in args] for lane in range(dtype.lanes))
    return out.build_vector([out.emit_call(f"libc.{name}", dtype.scalar, *lane) for lane in lanes])


def _emit_shift(out: FunctionWriter, op: str, a: Value, b: Value, constant: float | None) -> Value:
    dtype = a.dtype
    name = "shl" if op == "shift_left" else "ashr" if dtype.kind == "int" else "lshr"
    shifted = out.emit_binary(name, a, b)
    if constant is not None and 0 <= constant < dtype.bits:
        return shifted
    limit = to_literal(dtype.bits, dtype)
    is_in_range = out.emit_value(f"icmp ult {b}, {limit.text}", BOOL.with_lanes(dtype.lanes))
    fill = to_literal(0, dtype)
    if name == "ashr":
        fill = out.emit_binary(name, a, to_literal(dtype.bits - 1, dtype))
    return emit_select(out, is_in_range, shifted, fill)


def _emit_division(
    out: FunctionWriter, name: str, a: Value, b: Value, constant: float | None
) -> Value:
    """Emit a division. The divisors 0 and −1 can trap, so they return a·b, or a remainder of 0."""
    dtype = a.dtype
    if constant not in (None, 0, -1):
        return out.emit_binary(name, a, b)
    traps = _emit_compare(out, "eq", b, to_literal(0, dtype))
    if dtype.kind == "int":
        traps = emit_op(out, "or", [traps, _emit_compare(out, "eq", b, to_literal(-1, dtype))])
    result = out.emit_binary(name, a, emit_select(out, traps, to_literal(1, dtype), b))
    if name.endswith("rem"):
        return result
    return emit_select(out, traps, emit_op(out, "mul", [a, b]), result)


def emit_convert(out: FunctionWriter, value: Value, dtype: DType) -> Value:
    source, lanes = value.dtype, dtype.lanes
    if source is dtype:
        return value
    if is_half(source):
        return emit_convert(out, _widen_half(out, value), dtype)
    if is_half(dtype):
        single = emit_convert(out, value, FLOAT32.with_lanes(lanes))
        if (source.scalar, dtype.scalar) == ("float64", "float16"):
            single = _round_to_odd(out, single, value)
        return _narrow_half(out, single, dtype)
    if dtype.kind == "bool":
        return _emit_compare(out, "ne", value, to_literal(0, source))
    if source.is_float and not dtype.is_float:
        return _convert_saturating(out, value, dtype)
    if "handle" in (source.kind, dtype.kind):
        name = "ptrtoint" if source.kind == "handle" else "inttoptr"
    elif source.is_float:
        name = "fpext" if dtype.bits > source.bits else "fptrunc"
    elif dtype.is_float:
        name = "sitofp" if source.kind == "int" else "uitofp"
    elif source.kind == "bool" or dtype.bits > source.bits:
        name = "sext" if source.kind == "int" else "zext"
    else:
        name = "trunc" if dtype.bits < source.bits else "bitcast"
    return out.emit_cast(name, value, dtype)


def _convert_saturating(out: FunctionWriter, value: Value, dtype: DType) -> Value:
    """Convert floats to integers with saturation. On x86, LLVM's intrinsic would be scalarized."""
    source = value.dtype
    if not (out.module.target.is_x86 and dtype.lanes > 1 and dtype.limits[1] < 1 << 31):
        name = "fptosi" if dtype.kind == "int" else "fptoui"
        overload = f"{mangle_type(dtype)}.{mangle_type(source)}"
        return out.emit_call(f"llvm.{name}.sat.{overload}", dtype, value)
    min_value, max_value = dtype.limits
    # For 32 bits, this is the nearest float32 below 2³¹.
    max_float = max_value - 127 if dtype.bits == source.bits else max_value
    clamped = emit_select(out, _emit_compare(out, "ne", value, value), to_literal(0, source), value)
    clamped = _emit_steps(out, clamped, ("max", min_value), ("min", max_float))
    words = INT32.with_lanes(dtype.lanes)
    integer = emit_convert(out, out.emit_cast("fptosi", clamped, words), dtype)
    if max_float == max_value:
        return integer
    above = _emit_compare(out, "gt", value, to_literal(max_float, source))
    return emit_select(out, above, to_literal(max_value, dtype), integer)


def _round_to_odd(out: FunctionWriter, single: Value, exact: Value) -> Value:
    """Return the odd float32 next to `exact`, which avoids a double-rounding error."""
    widened, words = emit_convert(out, single, exact.dtype), INT32.with_lanes(single.dtype.lanes)
    is_above = _emit_compare(out, "gt", *(emit_op(out, "abs", [x]) for x in (widened, exact)))
    bits = emit_op(
        out, "sub", [emit_bitcast(out, single, words), emit_convert(out, is_above, words)]
    )
    inexact = emit_convert(out, _emit_compare(out, "ne", widened, exact), words)
    return emit_bitcast(out, emit_op(out, "or", [bits, inexact]), single.dtype)


def emit_bitcast(out: FunctionWriter, value: Value, dtype: DType) -> Value:
    if "handle" in (value.dtype.kind, dtype.kind):
        word = emit_convert(out, value, INT64) if value.dtype.kind == "handle" else value
        word = emit_bitcast(out, word, INT64 if dtype.kind == "handle" else dtype)
        return emit_convert(out, word, dtype)
    if value.dtype.kind == "bool":
        value = emit_convert(out, value, DType("uint8").with_lanes(value.dtype.lanes))
    if dtype.kind == "bool":
        return emit_convert(
            out, emit_bitcast(out, value, DType("uint8").with_lanes(dtype.lanes)), dtype
        )
    return out.emit_cast("bitcast", value, dtype)


def _has_float16(out: FunctionWriter, dtype: DType) -> bool:
    """Return whether `dtype` is float16 and has hardware conversion. LLVM's needs a library."""
    target = out.module.target
    return dtype.scalar == "float16" and target.converts_float16


def _emit_steps(out: FunctionWriter, value: Value, *steps: tuple[str, float]) -> Value:
    """Emit a sequence of operations that each have a constant rhs."""
    for op, number in steps:
        value = emit_op(out, op, [value, to_literal(number, value.dtype)], number)
    return value


def _widen_half(out: FunctionWriter, value: Value) -> Value:
    lanes = value.dtype.lanes
    single, word = FLOAT32.with_lanes(lanes), _UINT32.with_lanes(lanes)
    if _has_float16(out, value.dtype):
        half = format_vector_type("half", lanes)
        typed = out.emit_named(f"bitcast {value} to {half}")
        return out.emit_value(f"fpext {half} {typed} to {format_type(single)}", single)
    bits = out.emit_cast("zext", value, word)
    signed = emit_bitcast(out, _emit_steps(out, bits, ("shift_left", 16)), single)
    if value.dtype.scalar == "bfloat16":
        return signed
    shifted = _emit_steps(out, bits, ("and", 0x7FFF), ("shift_left", 13))
    finite = _emit_steps(out, emit_bitcast(out, shifted, single), ("mul", 2.0**112))
    special = emit_bitcast(out, _emit_steps(out, shifted, ("or", 0x7F800000)), single)
    magnitude = emit_select(out, _emit_steps(out, finite, ("ge", 65536.0)), special, finite)
    return emit_op(out, "copysign", [magnitude, signed])


def _narrow_half(out: FunctionWriter, value: Value, dtype: DType) -> Value:
    if _has_float16(out, dtype):
        half = format_vector_type("half", dtype.lanes)
        typed = out.emit_named(f"fptrunc {value} to {half}")
        return out.emit_value(f"bitcast {half} {typed} to {format_type(dtype)}", dtype)
    word = _UINT32.with_lanes(dtype.lanes)

    def round_mantissa(exact: Value, shift: int) -> Value:
        bits = emit_bitcast(out, exact, word)
        bias = _emit_steps(
            out, bits, ("shift_right", shift), ("and", 1), ("add", 2**shift // 2 - 1)
        )
        return _emit_steps(out, emit_op(out, "add", [bits, bias]), ("shift_right", shift))

    if dtype.scalar == "bfloat16":
        bits = round_mantissa(value, 16)
    else:  # After adding 0.5, the ULP of a float32 equals that of a subnormal float16.
        magnitude = _emit_steps(out, emit_op(out, "abs", [value]), ("min", 65536.0))
        biased = emit_bitcast(out, _emit_steps(out, magnitude, ("add", 0.5)), word)
        subnormal = _emit_steps(out, biased, ("and", 0xFFFF))
        normal = _emit_steps(out, round_mantissa(magnitude, 13), ("sub", 112 << 10))
        sign = emit_bitcast(out, value, word)
        sign = _emit_steps(out, sign, ("shift_right", 16), ("and", 0x8000))
        bits = emit_select(out, _emit_steps(out, magnitude, ("lt", 2.0**-14)), subnormal, normal)
        bits = emit_op(out, "or", [bits, sign])
    result = emit_select(
        out, _emit_compare(out, "ne", value, value), to_literal(0x7FC0, word), bits
    )
    return out.emit_cast("trunc", result, dtype)


def reduce_lanes(out: FunctionWriter, op: str, vector: Value) -> Value:
    """Reduce the lanes of `vector` with `op`, as a binary tree."""
    count = vector.dtype.lanes
    if count == 1:
        return vector
    if is_half(vector.dtype):
        wide = reduce_lanes(out, op, emit_convert(out, vector, FLOAT32.with_lanes(count)))
        return emit_convert(out, wide, vector.dtype.scalar)
    if op == "or" and vector.dtype.kind == "bool":
        return out.reduce_any(vector)
    half = count // 2
    halves = [out.emit_shuffle(vector, vector, range(start, start + half)) for start in (0, half)]
    result = reduce_lanes(out, op, emit_op(out, op, halves))
    return emit_op(out, op, [result, out.extract_lane(vector, count - 1)]) if count % 2 else result
