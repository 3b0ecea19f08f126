"""The text of LLVM modules and functions: types, constants, blocks and declarations."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilery.base import BOOL, DType, Target


class Value(NamedTuple):
    """An LLVM operand. Bools are `i1`. 16-bit floats and narrow types are held as their bits."""

    text: str
    dtype: DType

    def __str__(self) -> str:
        return f"{format_type(self.dtype)} {self.text}"


def _format_scalar(dtype: DType) -> str:
    special = {"bool": "i1", "handle": "ptr", "float32": "float", "float64": "double"}
    return special.get(dtype.scalar, f"i{dtype.bits}")


def format_vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@functools.cache
def format_type(dtype: DType) -> str:
    return format_vector_type(_format_scalar(dtype), dtype.lanes)


def mangle_type(dtype: DType) -> str:
    """Return the suffix for `dtype` in the name of an overloaded intrinsic."""
    name = _format_scalar(dtype)
    scalar = {"float": "f32", "double": "f64", "ptr": "p0"}.get(name, name)
    return scalar if dtype.lanes == 1 else f"v{dtype.lanes}{scalar}"


def to_literal(number: float, dtype: DType) -> Value:
    """Return the constant that has `number` in every lane."""
    if dtype.kind == "handle":
        text = f"inttoptr (i64 {int(number)} to ptr)" if number else "null"
    elif dtype.is_narrow:
        text = str(np.array(number).astype(dtype.numpy).view(np.int8))
    elif not dtype.is_float:
        text = str(int(number))
    elif dtype.bits == 16:
        text = str(np.array(number, dtype.numpy).view(np.int16))
    else:
        text = "0x" + struct.pack(">d", number).hex()
    return Value(text if dtype.lanes == 1 else f"splat ({_format_scalar(dtype)} {text})", dtype)


def quote_text(text: str) -> str:
    """Return `text` as an LLVM string or name."""
    data = text.encode(errors="backslashreplace")
    safe = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(safe)}"'


def get_local_symbol(name: str) -> str:
    """Return the symbol of a function that is not exported, which no C function can have."""
    return f"{name}.local"


class ModuleWriter:
    def __init__(
        self, target: Target, defined: Mapping[str, bool], externals: Mapping[str, str] = {}
    ) -> None:
        """Map `defined` functions to whether they are exported, and `externals` to symbols."""
        self.target, self._externals = target, externals
        self.symbols = {n: n if public else get_local_symbol(n) for n, public in defined.items()}
        self.declarations: dict[str, str] = {}
        self.globals: list[str] = []
        self._strings: dict[str, str] = {}

    def add_global(self, definition: str) -> str:
        name = f"@.g{len(self.globals)}"
        self.globals.append(f"{name} = {definition}")
        return name

    def intern_string(self, text: str) -> str:
        if text not in self._strings:
            size = len(text.encode(errors="backslashreplace")) + 1
            data = quote_text(text + "\0")
            self._strings[text] = self.add_global(f"private constant [{size} x i8] c{data}")
        return self._strings[text]

    def get_callee(self, name: str, returns: str, params: Sequence[str], weak: bool = False) -> str:
        """Return the symbol of `name`, declaring it if needed. "libc.f" is the external `f`."""
        if name in self.symbols:
            return "@" + quote_text(self.symbols[name])
        symbol = "@" + quote_text(name := self._externals.get(name, name.removeprefix("libc.")))
        if self.symbols.get(name) != name and (weak or name not in self.declarations):
            linkage = "extern_weak " if weak else ""
            self.declarations[name] = f"declare {linkage}{returns} {symbol}({', '.join(params)})"
        return symbol


class FunctionWriter:
    """Appends instructions to the current block of one function."""

    def __init__(self, module: ModuleWriter) -> None:
        self.module = module
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.block = "start"
        self._numbers = itertools.count()

    def make_name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit_line(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def emit_named(self, instruction: str) -> str:
        name = self.make_name()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def emit_value(self, instruction: str, dtype: DType) -> Value:
        return Value(self.emit_named(instruction), dtype)

    def emit_cast(self, opcode: str, operand: Value, dtype: DType) -> Value:
        return self.emit_value(f"{opcode} {operand} to {format_type(dtype)}", dtype)

    def emit_binary(self, opcode: str, lhs: Value, rhs: Value) -> Value:
        return self.emit_value(f"{opcode} {lhs}, {rhs.text}", lhs.dtype)

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def end_block(self, instruction: str) -> None:
        """Emit the terminator `instruction`. Whatever follows is unreachable."""
        self.emit_line(instruction)
        self.start_block(self.make_name("dead"))

    def emit_call(self, name: str, dtype: DType, *args: Value) -> Value:
        returns = format_type(dtype)
        symbol = self.module.get_callee(name, returns, [format_type(arg.dtype) for arg in args])
        return self.emit_value(f"call {returns} {symbol}({', '.join(map(str, args))})", dtype)

    def emit_void_call(self, name: str, *args: Value) -> None:
        symbol = self.module.get_callee(name, "void", [format_type(arg.dtype) for arg in args])
        self.emit_line(f"call void {symbol}({', '.join(map(str, args))})")

    @contextmanager
    def emit_if(self, condition: Value, unlikely: bool = False) -> Iterator[None]:
        taken, after = self.make_name("then"), self.make_name("after")
        self.emit_line(f"br {condition}, label %{taken}, label %{after}" + ", !prof !0" * unlikely)
        self.start_block(taken)
        yield
        self.emit_line(f"br label %{after}")
        self.start_block(after)

    def extract_lane(self, vector: Value, index: int) -> Value:
        if vector.dtype.lanes == 1:
            return vector
        return self.emit_value(f"extractelement {vector}, i32 {index}", vector.dtype.scalar)

    def build_vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        result = Value("poison", lanes[0].dtype.with_lanes(len(lanes)))
        for index, lane in enumerate(lanes):
            result = self.emit_value(f"insertelement {result}, {lane}, i32 {index}", result.dtype)
        return result

    def emit_shuffle(self, a: Value, b: Value, indices: Sequence[int]) -> Value:
        if a.dtype.lanes == 1 or len(indices) == 1:
            width = a.dtype.lanes
            return self.build_vector(
                [self.extract_lane((a, b)[i // width], i % width) for i in indices]
            )
        order = f"<{len(indices)} x i32> <{', '.join(f'i32 {i}' for i in indices)}>"
        return self.emit_value(f"shufflevector {a}, {b}, {order}", a.dtype.with_lanes(len(indices)))

    def emit_splat(self, scalar: Value, lanes: int) -> Value:
        dtype = scalar.dtype.with_lanes(lanes)
        one = self.emit_value(f"insertelement {format_type(dtype)} poison, {scalar}, i32 0", dtype)
        return self.emit_value(
            f"shufflevector {one}, {one}, <{lanes} x i32> zeroinitializer", dtype
        )

    def reduce_any(self, mask: Value) -> Value:
        if mask.dtype.lanes == 1:
            return mask
        return self.emit_call(f"llvm.vector.reduce.or.{mangle_type(mask.dtype)}", BOOL, mask)
