"""Emission of LLVM modules from tensor functions."""

from __future__ import annotations

from collections.abc import Mapping

from tilery.base import BOOL, HANDLE, INT32, INT64, DType, Target
from tilery.codegen.arithmetic import emit_convert, emit_op
from tilery.codegen.expressions import CONTEXT, ExpressionWriter
from tilery.codegen.interrupts import insert_polls
from tilery.codegen.writer import ModuleWriter, Value, format_type, quote_text, to_literal
from tilery.ir import Expr, IRModule, Var, get_constant_int
from tilery.lower.flatten import flatten_function
from tilery.lower.parallel import outline_parallel_loops
from tilery.lower.summation import bound_rounding_errors
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Body,
    Buffer,
    Declare,
    Evaluate,
    For,
    If,
    Invoke,
    Jump,
    PrimFunc,
    Stmt,
    Store,
    While,
)

_MAX_STACK_BUFFER_BYTES, _MAX_FRAME_BYTES = 16 << 10, 64 << 10
#: A buffer up to this size may be a register tile, so it has a reserve that larger ones cannot use.
_MAX_REGISTER_TILE_BYTES, _RESERVED_FRAME_BYTES = 2 << 10, 16 << 10
#: A longer graph function only calls kernels, so LLVM does not optimize it.
_MAX_OPTIMIZED_STATEMENTS = 300


def emit_llvm(module: IRModule, target: Target, externals: Mapping[str, str] = {}) -> str:
    """Return one LLVM module for the tensor functions of `module`, which has no tile calls.

    `externals` maps functions that are only declared to their symbols. Other modules may call
    functions with the attribute "shared" by their local symbol. Functions with "baseline_isa" use
    none of the target's features, so that they can run before the CPU is checked.
    """
    functions: dict[str, PrimFunc] = {}
    for name, function in module.functions.items():
        if name not in externals:
            flat = bound_rounding_errors(flatten_function(function, module.functions, target))
            functions |= outline_parallel_loops(name, insert_polls(name, flat, module.functions))
    exported = {name: bool(function.attrs.get("export")) for name, function in functions.items()}
    writer, all_functions = ModuleWriter(target, exported, externals), module.functions | functions
    bodies = [FunctionEmitter(writer, all_functions, name).emit_function() for name in functions]
    width = target.vector_bits
    vectors = f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
    tuning = f'"tune-cpu"={quote_text(target.model)}'
    common = f'nounwind "no-builtins" {tuning} {vectors if target.is_x86 else ""}'
    baseline = f'"target-cpu"="{target.baseline_model}" "target-features"=""'
    return "\n".join(
        [
            f'target triple = "{target.triple}"',
            *writer.globals,
            *bodies,
            *writer.declarations.values(),
            f"attributes #0 = {{ noinline {common} }}",
            f"attributes #1 = {{ noinline optnone {common} }}",
            f'attributes #2 = {{ noinline nounwind "no-builtins" {baseline} }}',
            '!0 = !{!"branch_weights", i32 1, i32 2000}\n',
        ]
    )


class FunctionEmitter(ExpressionWriter):
    """Emits one function. Large buffers are on the thread's scratch stack, released on exit."""

    def __init__(self, module: ModuleWriter, functions: Mapping[str, PrimFunc], name: str) -> None:
        super().__init__(module)
        self.functions, self.symbol = functions, module.symbols[name]
        self.function = functions[name]
        self.is_c = self.function.attrs.get("abi") == "c"
        self.returns = DType(self.function.attrs.get("returns", INT32))
        #: The labels that "continue" and "break" go to, for each enclosing loop.
        self.loops: list[dict[str, str]] = []
        self.stack_bytes = self.push_count = 0

    def emit_function(self) -> str:
        params = [] if self.is_c else [CONTEXT]
        for param in self.function.params:
            assert isinstance(param, Var)
            params.append(Value(self.make_name("%p"), param.dtype))
            self.variables[param] = params[-1]
        returns, zero = format_type(self.returns), to_literal(0, self.returns)
        self.start_block("start")
        self.emit_body(self.function.body)
        self.emit_line("br label %exit")
        self.start_block("failed")
        self.emit_line(f"store {to_literal(1, self.returns)}, ptr %result")
        self.emit_line("br label %exit")
        self.start_block("exit")
        prologue = [f"  %result = alloca {returns}", f"  store {zero}, ptr %result"]
        if self.is_c:
            prologue.append("  %context = alloca [8 x i64]")
            prologue.append(f"  store <8 x i64> <i64 1{', i64 0' * 7}>, ptr %context, align 8")
        if self.push_count:
            get_mark = self.module.get_callee("tilery_mark", "i64", [])
            prologue.append(f"  %mark = call i64 {get_mark}()")
            self.emit_call("tilery_release", INT32, Value("%mark", INT64))
        self.emit_line(f"ret {self.emit_value(f'load {returns}, ptr %result', self.returns)}")
        linkage = "hidden " if self.function.attrs.get("shared") else "internal "
        linkage = "" if self.function.attrs.get("export") else linkage
        attrs = self.function.attrs
        is_long = attrs.get("graph") and len(self.function.body) > _MAX_OPTIMIZED_STATEMENTS
        signature = f"{linkage}{returns} @{quote_text(self.symbol)}({', '.join(map(str, params))})"
        lines = [*self.allocas, *prologue, "  br label %start", *self.lines]
        group = 2 if self.function.attrs.get("baseline_isa") else int(bool(is_long))
        return "\n".join([f"define {signature} #{group} {{", *lines, "}"])

    def emit_body(self, body: Body) -> None:
        for stmt in body:
            self.emit_statement(stmt)

    def emit_statement(self, stmt: Stmt) -> None:
        match stmt:
            case Store():
                self.emit_store(stmt.buffer, stmt.indices[0], stmt.value, stmt.mask)
            case Bind():
                self.variables[stmt.var] = self.emit_root(stmt.value)
            case Alloc():
                self.addresses[stmt.buffer] = self.emit_allocation(stmt.buffer)
            case Declare():
                self.addresses[stmt.buffer] = self.emit_root(stmt.address)
            case Evaluate():
                self.emit_root(stmt.value)
            case For():
                self.emit_for_loop(stmt)
            case While():
                self.emit_while_loop(stmt)
            case If():
                condition = self.emit_root(stmt.condition)
                labels = [self.make_name(prefix) for prefix in ("then", "else", "after")]
                self.emit_line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
                for label, arm in zip(labels, (stmt.then, stmt.otherwise)):
                    self.start_block(label)
                    self.emit_body(arm)
                    self.emit_line(f"br label %{labels[2]}")
                self.start_block(labels[2])
            case Assert():
                self.emit_root(stmt.condition)
                self.emit_check(stmt.condition, stmt.message, stmt.details)
            case Jump(kind="return"):
                if stmt.value is not None:
                    result = emit_convert(self, self.emit_root(stmt.value), self.returns)
                    self.emit_line(f"store {result}, ptr %result")
                self.end_block("br label %exit")
            case Jump():
                self.end_block(f"br label %{self.loops[-1][stmt.kind]}")
            case Invoke():
                self.emit_invoke(stmt)

    def emit_invoke(self, call: Invoke) -> None:
        args = [self.emit_root(arg) for arg in call.args if isinstance(arg, Expr)]
        attrs = self.functions[call.callee].attrs
        if attrs.get("abi") == "c":
            self.emit_call(call.callee, DType(attrs.get("returns", INT32)), *args)
            return
        status = self.emit_call(call.callee, INT32, CONTEXT, *args)
        with self.emit_if(emit_convert(self, status, BOOL), unlikely=True):
            self.end_block("br label %failed")

    def emit_allocation(self, buffer: Buffer) -> Value:
        constant_count = get_constant_int(buffer.shape[0])
        size = max(constant_count or 1, 1) * buffer.dtype.itemsize
        if buffer.scope == "static":
            definition = f"internal global [{size} x i8] zeroinitializer, align 128"
            return Value(self.module.add_global(definition), HANDLE)
        reserve = _RESERVED_FRAME_BYTES if size <= _MAX_REGISTER_TILE_BYTES else 0
        fits_frame = size <= 256 or self.stack_bytes + size <= _MAX_FRAME_BYTES + reserve
        if constant_count is not None and size <= _MAX_STACK_BUFFER_BYTES and fits_frame:
            self.stack_bytes += size
            address, align = Value(self.make_name(), HANDLE), 64 if size >= 32 else 8
            self.allocas.append(f"  {address.text} = alloca [{size} x i8], align {align}")
            if buffer.scope == "worker" and size <= 8:
                self.emit_line(f"store i{8 * size} 0, {address}, align 1")
            return address
        self.push_count += 1
        count = self.emit_root(buffer.shape[0])
        itemsize = to_literal(buffer.dtype.itemsize, INT64)
        address = self.emit_call("tilery_push", HANDLE, count, itemsize)
        with self.emit_if(emit_op(self, "eq", [address, to_literal(0, HANDLE)]), unlikely=True):
            self.emit_failure(
                f"Cannot allocate memory for {{}} elements of {buffer.dtype}.", [count]
            )
        return address

    def emit_for_loop(self, source: For) -> None:
        extent = self.emit_root(source.extent)
        header, latch, after = (self.make_name(prefix) for prefix in ("loop", "latch", "after"))
        counter, incremented = Value(self.make_name(), INT64), self.make_name()
        preheader_line, preheader = len(self.lines), self.block
        entered = self.emit_named(f"icmp sgt {extent}, 0")
        self.emit_line(f"br i1 {entered}, label %{header}, label %{after}")
        self.start_block(header)
        self.emit_line(f"{counter.text} = phi i64 [0, %{preheader}], [{incremented}, %{latch}]")
        self.variables[source.var] = counter
        self.emit_iteration(source.body, latch, after, preheader_line)
        self.emit_line(f"{incremented} = add nuw nsw {counter}, 1")
        continues = self.emit_named(f"icmp ne {extent}, {incremented}")
        self.emit_line(f"br i1 {continues}, label %{header}, label %{after}")
        self.start_block(after)

    def emit_while_loop(self, source: While) -> None:
        header, body, latch, after = (self.make_name(p) for p in ("loop", "body", "latch", "after"))
        preheader_line = len(self.lines)
        self.emit_line(f"br label %{header}")
        self.start_block(header)
        self.emit_line(f"br {self.emit_root(source.condition)}, label %{body}, label %{after}")
        self.start_block(body)
        self.emit_iteration(source.body, latch, after, preheader_line)
        self.emit_line(f"br label %{header}")
        self.start_block(after)

    def emit_iteration(self, body: Body, latch: str, after: str, preheader_line: int) -> None:
        """Emit a loop's body and the start of its latch, which frees the iteration's scratch."""
        push_count = self.push_count
        self.loops.append({"continue": latch, "break": after})
        self.emit_body(body)
        self.loops.pop()
        self.emit_line(f"br label %{latch}")
        self.start_block(latch)
        if self.push_count > push_count:
            mark, function = self.make_name(), self.module.get_callee("tilery_mark", "i64", [])
            self.lines.insert(preheader_line, f"  {mark} = call i64 {function}()")
            self.emit_call("tilery_release", INT32, Value(mark, INT64))
