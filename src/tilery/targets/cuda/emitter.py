"""The LLVM emitter of CUDA kernels: their signature, memory, runtime checks and inline PTX."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.arith import Analyzer
from tilery.base import BOOL, FLOAT32, HANDLE, INT32, INT64, Target
from tilery.codegen.arithmetic import emit_convert
from tilery.codegen.emitter import FunctionEmitter
from tilery.codegen.llvm import PTX_TRIPLE
from tilery.codegen.writer import (
    ModuleWriter,
    Value,
    format_type,
    format_vector_type,
    quote_text,
    to_literal,
)
from tilery.ir import Expr, Prim, Text, Var, find, get_constant_int
from tilery.lower.flatten import flatten_function
from tilery.runtime.cuda.image import ALIGNMENT, Kernel
from tilery.targets.cuda import libm
from tilery.targets.cuda.split_host_device import DeviceModule
from tilery.targets.cuda.storage import SHARED_ALIGNMENT
from tilery.tensor import Buffer, Declare, Load, PrimFunc, Stmt

_SHARED = "@shared_memory"
_PARAMETER_TYPES = {
    "aligned": f"ptr align {ALIGNMENT}",
    "map": 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"',
}


def emit_kernels(module: DeviceModule, target: Target) -> str:
    """Return one LLVM module with the kernels and the libm functions that they call."""
    writer = ModuleWriter(target, {})
    pairs = zip(module.kernels, module.functions)
    bodies = [_KernelEmitter(writer, *pair, module.messages).emit_function() for pair in pairs]
    defined: set[str] = set()
    while missing := sorted(libm.NAMES & writer.declarations.keys() - defined):
        for name in missing:
            flat = {name: flatten_function(libm.build_function(name), {}, target)}
            writer.symbols[name], writer.declarations[name] = name, ""
            bodies.append(FunctionEmitter(writer, flat, name).emit_function())
            defined.add(name)
    return "\n".join(
        [
            f'target triple = "{PTX_TRIPLE}"',
            f"{_SHARED} = external addrspace(3) global [0 x i8], align {SHARED_ALIGNMENT}",
            *writer.globals,
            *bodies,
            *writer.declarations.values(),
            'attributes #0 = { nounwind "no-builtins" }',
            '!0 = !{!"branch_weights", i32 1, i32 2000}\n',
        ]
    )


class _KernelEmitter(FunctionEmitter):
    def __init__(
        self, module: ModuleWriter, kernel: Kernel, function: PrimFunc, messages: Sequence[str]
    ) -> None:
        module.symbols[kernel.name] = kernel.name
        super().__init__(module, {kernel.name: function}, kernel.name)
        self.kernel, self.messages = kernel, messages
        #: The shared buffers that are aligned to `ALIGNMENT`. LLVM infers that for other scopes.
        self.aligned: set[Buffer] = set()
        self.analyzer = Analyzer()

    def emit_function(self) -> str:
        params = []
        for param, kind in zip(self.function.params, [*self.kernel.params, "", ""]):
            assert isinstance(param, Var)
            value = self.variables[param] = Value(self.make_name("%p"), param.dtype)
            params.append(f"{_PARAMETER_TYPES.get(kind, format_type(param.dtype))} {value.text}")
        self.start_block("start")
        self.emit_body(self.function.body)
        self.emit_line("br label %exit")
        self.start_block("exit")
        self.emit_line("ret void")
        threads, min_blocks = (self.function.attrs[name] for name in ("threads", "resident"))
        bounds = f'"nvvm.maxntid"="{threads}"'
        bounds += f' "nvvm.minctasm"="{min_blocks}"' if min_blocks else ""
        signature = f"ptx_kernel void @{self.symbol}({', '.join(params)}) #0 convergent {bounds}"
        return "\n".join(
            [f"define {signature} {{", *self.allocas, "  br label %start", *self.lines, "}"]
        )

    def emit_statement(self, stmt: Stmt) -> None:
        match stmt:
            case Declare(address=Prim(op="address_of", args=(Load() as start,))):
                if self._is_aligned(start.buffer, start.indices[0], ALIGNMENT):
                    self.aligned.add(stmt.buffer)
        super().emit_statement(stmt)

    def _is_aligned(self, buffer: Buffer, index: Expr, size: int) -> bool:
        byte_offset = index * buffer.dtype.itemsize
        return buffer in self.aligned and self.analyzer.divisible(byte_offset, size)

    def get_alignment(self, buffer: Buffer, index: Expr) -> int:
        if isinstance(index, Prim) and index.op == "ramp" and get_constant_int(index.args[1]) == 1:
            size = math.gcd(index.dtype.lanes * buffer.dtype.itemsize, ALIGNMENT)
            if self._is_aligned(buffer, index.args[0], size):
                return size
        return buffer.dtype.itemsize

    def emit_allocation(self, buffer: Buffer) -> Value:
        if buffer.scope == "shared":
            self.aligned.add(buffer)
            return self.emit_value(f"addrspacecast ptr addrspace(3) {_SHARED} to ptr", HANDLE)
        if buffer.scope == "static":
            return super().emit_allocation(buffer)
        size = max(get_constant_int(buffer.shape[0], 1), 1) * buffer.dtype.itemsize
        name = self.make_name()
        self.allocas.append(f"  {name} = alloca [{size} x i8], align {ALIGNMENT}")
        return Value(name, HANDLE)

    def emit_failure(self, message: str, numbers: Sequence[Value]) -> None:
        """Exit the failing thread. The first thread to fail fills the error record."""
        record, launch = (self.variables[p] for p in find(self.function.params, Var)[-2:])
        claim = self.emit_named(f"cmpxchg {record}, i64 0, {launch} monotonic monotonic")
        with self.emit_if(self.emit_value(f"extractvalue {{i64, i1}} {claim}, 1", BOOL)):
            for word, number in enumerate(
                [to_literal(self.messages.index(message), INT64), *numbers]
            ):
                address = self.emit_value(f"getelementptr i64, {record}, i64 {word + 1}", HANDLE)
                self.emit_line(f"store {number}, {address}")
        self.end_block("br label %exit")

    def _emit_prim(self, expr: Prim) -> Value:
        types = expr.args[0].dtype.scalar, expr.dtype.scalar
        if expr.op == "cast" and types == (FLOAT32, "bfloat16"):
            narrow = format_vector_type("bfloat", expr.dtype.lanes)
            rounded = self.emit_named(f"fptrunc {self.emit_expr(expr.args[0])} to {narrow}")
            return self.emit_value(
                f"bitcast {narrow} {rounded} to {format_type(expr.dtype)}", expr.dtype
            )
        return self._emit_inline_asm(expr) if expr.op == "inline_asm" else super()._emit_prim(expr)

    def _emit_inline_asm(self, expr: Prim) -> Value:
        text, constraints = (item.value for item in expr.args[:2] if isinstance(item, Text))
        kinds = [kind for kind in constraints.split(",") if kind]
        count, dtype = sum(kind.startswith("=") for kind in kinds), expr.dtype.scalar
        values = [*map(self.emit_expr, expr.args[2:])]
        inputs = [
            self.extract_lane(value, lane) for value in values for lane in range(value.dtype.lanes)
        ]
        for index, (kind, value) in enumerate(zip(kinds[count:], inputs)):
            if value.dtype is HANDLE and kind == "r":
                shared = self.emit_named(f"addrspacecast {value} to ptr addrspace(3)")
                offset = self.emit_value(f"ptrtoint ptr addrspace(3) {shared} to i64", INT64)
                inputs[index] = emit_convert(self, offset, INT32)
        returns = format_type(dtype) if count else "void"
        returns = f"{{{', '.join([returns] * count)}}}" if count > 1 else returns
        callee = f"asm sideeffect {quote_text(text)}, {quote_text(','.join([*kinds, '~{memory}']))}"
        call = f"call {returns} {callee}({', '.join(map(str, inputs))}) convergent"
        if not count:
            self.emit_line(call)
            return to_literal(0, expr.dtype)
        if count == 1:
            return self.emit_value(call, dtype)
        aggregate = self.emit_named(call)
        outputs = (f"extractvalue {returns} {aggregate}, {n}" for n in range(count))
        return self.build_vector([self.emit_value(output, dtype) for output in outputs])
