"""LLVM instructions for expressions: memory, checks and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import TypeGuard

from tilery.base import BOOL, FLOAT32, HANDLE, INT32, INT64, UINT8, DType, IRError, Target
from tilery.codegen import arithmetic, math
from tilery.codegen.arithmetic import emit_convert, is_half
from tilery.codegen.narrow_types import expand_narrow_op
from tilery.codegen.writer import (
    FunctionWriter,
    ModuleWriter,
    Value,
    format_type,
    mangle_type,
    quote_text,
    to_literal,
)
from tilery.ir import Const, Expr, Prim, Text, Var, get_constant_int, walk
from tilery.ir.expr import TYPED_BY_OPERANDS
from tilery.tensor import Buffer, Load

CONTEXT = Value("%context", HANDLE)
_VOID_RESULT = to_literal(0, INT32)


class ExpressionWriter(FunctionWriter):
    """Emits expressions. A failed check branches to the block "failed"."""

    def __init__(self, module: ModuleWriter) -> None:
        super().__init__(module)
        self.variables: dict[Var, Value] = {}
        self.addresses: dict[Buffer, Value] = {}
        self._emitted: dict[Expr, Value] = {}

    def emit_root(self, expr: Expr) -> Value:
        """Emit an expression of a new statement. Memory may have changed, so nothing is reused."""
        self._emitted = {}
        return self.emit_expr(expr)

    def emit_expr(self, expr: Expr) -> Value:
        if isinstance(expr, Var):
            if expr not in self.variables:
                raise IRError(f"The variable {expr.name!r} is used where it is not defined.")
            return self.variables[expr]
        if isinstance(expr, Const):
            return to_literal(expr.value, expr.dtype)
        if isinstance(expr, Text):
            return Value(self.module.intern_string(expr.value), HANDLE)
        if expr not in self._emitted:
            if isinstance(expr, Load):
                self._emitted[expr] = self._emit_load(expr)
            else:
                assert isinstance(expr, Prim)
                self._emitted[expr] = self._emit_prim(expr)
        return self._emitted[expr]

    def _emit_prim(self, expr: Prim) -> Value:
        op, args, dtype = expr.op, expr.args, expr.dtype
        if (expanded := expand_narrow_op(expr)) is not None:
            return self.emit_expr(expanded)
        if op == "if_then_else" and args[0].dtype.lanes == 1 and _needs_guard(args[1:]):
            arms = (lambda: self.emit_expr(args[1])), (lambda: self.emit_expr(args[2]))
            return self._emit_phi(self.emit_expr(args[0]), *arms)
        if op in ("select", "if_then_else"):
            return arithmetic.emit_select(self, *map(self.emit_expr, args))
        if op == "mul" and (operand := math.match_gelu(expr)) is not None:
            return self._emit_arithmetic("gelu", [self.emit_expr(operand)])
        if op in TYPED_BY_OPERANDS or op.startswith("libm."):
            constant = math.get_splat_constant(args[-1])
            return self._emit_arithmetic(op, [*map(self.emit_expr, args)], constant)
        match op:
            case "cast":
                return emit_convert(self, self.emit_expr(args[0]), dtype)
            case "reinterpret":
                return arithmetic.emit_bitcast(self, self.emit_expr(args[0]), dtype)
            case "broadcast" if isinstance(args[0], Const):
                return to_literal(args[0].value, dtype)
            case "broadcast":
                return self.emit_splat(self.emit_expr(args[0]), dtype.lanes)
            case "ramp":
                base, stride = (self.emit_splat(self.emit_expr(arg), dtype.lanes) for arg in args)
                counts = ", ".join(str(to_literal(n, dtype.scalar)) for n in range(dtype.lanes))
                return self._emit_arithmetic("fma", [stride, Value(f"<{counts}>", dtype), base])
            case "shuffle":
                indices = [get_constant_int(arg, 0) for arg in args[2:]]
                return self.emit_shuffle(self.emit_expr(args[0]), self.emit_expr(args[1]), indices)
            case "vector_reduce":
                return arithmetic.reduce_lanes(self, _get_text(args[0]), self.emit_expr(args[1]))
            case "checked":
                self.emit_check(args[1], _get_text(args[2]), args[3:])
                return self.emit_expr(args[0])
            case "address_of":
                assert isinstance(args[0], Load)
                return self._emit_gep(args[0].buffer, self.emit_expr(args[0].indices[0]))
        return self._emit_system_op(expr)

    def _emit_arithmetic(self, op: str, args: list[Value], constant: float | None = None) -> Value:
        dtype = args[0].dtype
        if is_half(dtype):
            wide = FLOAT32.with_lanes(dtype.lanes)
            result = self._emit_arithmetic(
                op, [emit_convert(self, arg, wide) for arg in args], constant
            )
            return emit_convert(self, result, dtype) if result.dtype is wide else result
        if op in ("floordiv", "floormod") and dtype.is_integer and constant:
            if (divisor := int(constant)) > 0 and divisor & divisor - 1 == 0:
                constant = divisor.bit_length() - 1 if op == "floordiv" else divisor - 1
                op = "shift_right" if op == "floordiv" else "and"
                args = [args[0], to_literal(constant, dtype)]
        if not (expansion := math.get_decomposition(op, dtype, len(args))):
            return arithmetic.emit_op(self, op, args, constant)
        outer, self._emitted = self._emitted, {}
        self.variables.update(zip(expansion[0], args))
        result = self.emit_expr(expansion[1])
        self._emitted = outer
        return result

    def _emit_system_op(self, expr: Prim) -> Value:
        op, args, dtype = expr.op, expr.args, expr.dtype
        if op == "function_address":
            return Value(self.module.get_callee(_get_text(args[0]), "void", [], weak=True), HANDLE)
        text_count = {"call_extern": 1, "call_llvm_intrin": 1, "inline_asm": 2}.get(op, 0)
        values = [self.emit_expr(arg) for arg in args[text_count:]]
        returns, size = format_type(dtype), dtype.itemsize
        match op:
            case "context":
                return CONTEXT
            case "thread_count":
                return self.emit_value(f"load i64, {CONTEXT}", INT64)
            case "call_extern" | "call_llvm_intrin":
                return self.emit_call(_get_text(args[0]), dtype, *values)
            case "call_pointer" | "inline_asm":
                if op == "call_pointer":
                    callee = values.pop(0).text
                elif self.module.target.is_x86 != Target.create("cpu").is_x86:
                    target = self.module.target
                    raise IRError(f"Inline assembly cannot be cross-compiled for {target}.")
                else:  # Assembly without inputs is used only for its side effect.
                    effect = "" if values else "sideeffect "
                    callee = f"asm {effect}" + ", ".join(quote_text(_get_text(x)) for x in args[:2])
                return self.emit_value(
                    f"call {returns} {callee}({', '.join(map(str, values))})", dtype
                )
            case "prefetch":
                hints = (
                    to_literal(number, INT32) for number in (0, get_constant_int(args[1], 0), 1)
                )
                self.emit_void_call("llvm.prefetch.p0", values[0], *hints)
                return _VOID_RESULT
            case "atomic_load":
                instruction = f"load atomic {returns}, {values[0]} seq_cst, align {size}"
                return self.emit_value(instruction, dtype)
            case "atomic_store":
                self.emit_line(f"store atomic {values[1]}, {values[0]} seq_cst, align {size}")
                return values[1]
            case "atomic_add" | "atomic_exchange":
                kind = "xchg" if op == "atomic_exchange" else "fadd" if dtype.is_float else "add"
                return self.emit_value(f"atomicrmw {kind} {values[0]}, {values[1]} seq_cst", dtype)
        raise IRError(f"The operation {op!r} is not supported on {self.module.target}.")

    def _emit_phi(
        self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        *labels, after = map(self.make_name, ("then", "else", "after"))
        outer = self._emitted
        self.emit_line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        sources = []
        for label, arm in zip(labels, (then, otherwise)):
            self.start_block(label)
            self._emitted = dict(outer)
            result = arm()
            sources.append(f"[{result.text}, %{self.block}]")
            self.emit_line(f"br label %{after}")
        self.start_block(after)
        self._emitted = outer
        return self.emit_value(
            f"phi {format_type(result.dtype)} {', '.join(sources)}", result.dtype
        )

    def emit_check(self, condition: Expr, message: str, details: Sequence[Expr]) -> None:
        """Fail unless `condition` is true in all lanes, and report the first failing lane."""
        failing, outer = arithmetic.emit_op(self, "not", [self.emit_expr(condition)]), self._emitted
        with self.emit_if(self.reduce_any(failing), unlikely=True):
            self._emitted = dict(outer)
            values, (*others, last) = [*map(self.emit_expr, details)], range(failing.dtype.lanes)
            numbers = [self.extract_lane(value, last) for value in values]
            for lane in reversed(others):
                is_failing = self.extract_lane(failing, lane)
                numbers = [
                    arithmetic.emit_select(self, is_failing, self.extract_lane(value, lane), number)
                    for value, number in zip(values, numbers)
                ]
            self.emit_failure(message, numbers)
        self._emitted = outer

    def emit_failure(self, message: str, numbers: Sequence[Value]) -> None:
        text = Value(self.module.intern_string(message), HANDLE)
        details = [*numbers, *[to_literal(0, INT64)] * 4][:4]
        self.emit_call("tilery_fail", INT32, CONTEXT, text, *details)
        self.end_block("br label %failed")

    def _emit_gep(self, buffer: Buffer, index: Value) -> Value:
        element = format_type(_get_storage_dtype(buffer.dtype))
        instruction = f"getelementptr {element}, {self.addresses[buffer]}, {index}"
        return self.emit_value(instruction, HANDLE.with_lanes(index.dtype.lanes))

    def get_alignment(self, buffer: Buffer, index: Expr) -> int:
        return buffer.dtype.itemsize

    def _emit_address(self, buffer: Buffer, index: Expr) -> Value:
        """Return one address if the elements are contiguous, and otherwise one per lane."""
        if isinstance(index, Prim) and index.op == "ramp" and not _is_strided(index):
            index = index.args[0]
        return self._emit_gep(buffer, self.emit_expr(index))

    def _emit_load(self, load: Load) -> Value:
        dtype, index = _get_storage_dtype(load.dtype), load.indices[0]
        align = self.get_alignment(load.buffer, index)

        def load_elements(addresses: Iterable[Value], dtype: DType) -> Value:
            loads = (
                f"load {format_type(dtype)}, {address}, align {align}" for address in addresses
            )
            return self.build_vector([self.emit_value(instruction, dtype) for instruction in loads])

        def load_unmasked(address: Value) -> Value:
            addresses = (self.extract_lane(address, lane) for lane in range(address.dtype.lanes))
            return load_elements(addresses, dtype if address.dtype.lanes == 1 else dtype.scalar)

        if load.mask is None and _is_strided(index):
            addresses = self._emit_lane_addresses(load.buffer, index)
            value = load_elements(addresses, _get_storage_dtype(load.buffer.dtype))
        elif load.mask is None:
            value = load_unmasked(self._emit_address(load.buffer, index))
        else:
            mask, address = self.emit_expr(load.mask), self._emit_address(load.buffer, index)
            zero = to_literal(0, dtype)
            if mask.dtype.lanes == 1:
                value = self._emit_phi(mask, lambda: load_unmasked(address), lambda: zero)
            else:
                kind = "load" if address.dtype.lanes == 1 else "gather"
                name = f"llvm.masked.{kind}.{mangle_type(dtype)}.{mangle_type(address.dtype)}"
                value = self.emit_call(name, dtype, address, to_literal(align, INT32), mask, zero)
        return emit_convert(self, value, load.dtype)

    def _emit_lane_addresses(self, buffer: Buffer, index: Prim) -> list[Value]:
        """Return scalar addresses for a ramp, which are cheaper than a vector of addresses."""
        base, stride = map(self.emit_expr, index.args)
        offsets = [base]
        for _ in range(index.dtype.lanes - 1):
            offsets.append(arithmetic.emit_op(self, "add", [offsets[-1], stride]))
        return [self._emit_gep(buffer, offset) for offset in offsets]

    def emit_store(self, buffer: Buffer, index: Expr, expr: Expr, condition: Expr | None) -> None:
        value = emit_convert(self, self.emit_root(expr), _get_storage_dtype(expr.dtype))
        align = self.get_alignment(buffer, index)
        if condition is None and _is_strided(index):
            for lane, address in enumerate(self._emit_lane_addresses(buffer, index)):
                self.emit_line(f"store {self.extract_lane(value, lane)}, {address}, align {align}")
            return
        address = self._emit_address(buffer, index)
        mask_dtype = BOOL.with_lanes(address.dtype.lanes)
        mask = to_literal(1, mask_dtype) if condition is None else self.emit_expr(condition)
        if mask.dtype.lanes > 1:
            kind = "store" if address.dtype.lanes == 1 else "scatter"
            name = f"llvm.masked.{kind}.{mangle_type(value.dtype)}.{mangle_type(address.dtype)}"
            self.emit_void_call(name, value, address, to_literal(align, INT32), mask)
        else:
            with nullcontext() if condition is None else self.emit_if(mask):
                self.emit_line(f"store {value}, {address}, align {align}")


def _is_strided(index: Expr) -> TypeGuard[Prim]:
    return isinstance(index, Prim) and index.op == "ramp" and get_constant_int(index.args[1]) != 1


def _get_storage_dtype(dtype: DType) -> DType:
    """Return the dtype that stores `dtype`: a bool takes a byte in memory."""
    return UINT8.with_lanes(dtype.lanes) if dtype.kind == "bool" else dtype


def _get_text(expr: Expr) -> str:
    if not isinstance(expr, Text):
        raise IRError(f"Expected a string constant, got a {type(expr).__name__}.")
    return expr.value


def _needs_guard(values: Sequence[Expr]) -> bool:
    """Return whether evaluating `values` speculatively could fail or be expensive."""
    safe_ops = (*TYPED_BY_OPERANDS, "cast", "broadcast")
    return any(
        isinstance(node, Load) or (isinstance(node, Prim) and node.op not in safe_ops)
        for node in walk(values, into_symbols=False)
    )
