"""The verifier of tensor functions."""

from __future__ import annotations

import string
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from tilery.base import BOOL, HANDLE, INT64, IRError
from tilery.ir import Expr, Node, Prim, SizeFunction, Text, Var, apply, find, get_constant_int, walk
from tilery.ir.expr import TYPED_BY_CALLER, TYPED_BY_OPERANDS
from tilery.tensor.buffer import Buffer, Load, Region
from tilery.tensor.stmt import (
    LOOP_KINDS,
    Alloc,
    Assert,
    Bind,
    Block,
    Body,
    Declare,
    Evaluate,
    For,
    If,
    Invoke,
    Jump,
    PrimFunc,
    Stmt,
    Store,
    TileCall,
    While,
)
from tilery.tensor.tiles import tile_call

_AXIS_KINDS = ("spatial", "reduce", "scan", "opaque")
_CONTEXT_LINES = 6


def make_underlined_error(message: str, root: Node, location: Node) -> IRError:
    """Return an error that shows `location` underlined within `root`."""
    try:
        lines = root.script(underline=[location]).splitlines()
    except Exception:  # Ill-formed IR may not be printable.
        return IRError(message)
    caret_lines = [index for index, line in enumerate(lines) if set(line.strip()) == {"^"}]
    first = caret_lines[0] if caret_lines else 0
    excerpt = lines[max(first - 1 - _CONTEXT_LINES, 0) : first + _CONTEXT_LINES]
    return IRError("\n".join([message, *excerpt]))


def verify(func: PrimFunc, functions: Mapping[str, Any] | None = None) -> None:
    """Raise `IRError`, with the location underlined, unless `func` is well formed.

    Its calls are checked against `functions`, those of its module.
    """
    verifier = _Verifier(func, functions)
    for param in func.params:
        verifier.define_symbol(param, param)
    verifier.scope.update(dict.fromkeys(find(func.params, Var)))
    for param in func.params:
        if isinstance(param, Buffer):
            verifier.check_buffer(param, param)
    verifier.check_body(func.body, None)


class _Verifier:
    def __init__(self, root: PrimFunc, functions: Mapping[str, Any] | None) -> None:
        self.root, self.functions = root, functions
        self.scope: dict[Var | Buffer, None] = {}
        self.in_parallel = False

    def fail(self, location: Node, message: str) -> NoReturn:
        raise make_underlined_error(message, self.root, location)

    def define_symbol(self, symbol: Var | Buffer, location: Node) -> None:
        if symbol in self.scope:
            self.fail(location, f"{symbol.name!r} is defined twice.")
        self.scope[symbol] = None

    def check_body(
        self, body: Body, loop: For | While | None, defining: Iterable[Var] = ()
    ) -> None:
        outer_count = len(self.scope)
        for var in defining:
            self.define_symbol(var, var)
        for stmt in body:
            self.check_statement(stmt, loop)
        while len(self.scope) > outer_count:
            self.scope.popitem()

    def check_statement(self, stmt: Stmt, loop: For | While | None) -> None:
        match stmt:
            case Store():
                self.check_values((stmt.buffer, stmt.indices, stmt.value, stmt.mask), stmt)
                self.check_element(stmt)
                if stmt.value.dtype is not (expected := Load(stmt.buffer, stmt.indices).dtype):
                    self.fail(stmt, f"Cannot store a {stmt.value.dtype} to a {expected} element.")
            case Bind():
                self.check_values(stmt.value, stmt)
                if stmt.value.dtype is not stmt.var.dtype:
                    self.fail(stmt, f"A {stmt.value.dtype} is bound to a {stmt.var.dtype}.")
                self.define_symbol(stmt.var, stmt)
            case Alloc() | Declare():
                self.check_buffer(stmt.buffer, stmt)
                if isinstance(stmt, Declare):
                    self.check_dtype(stmt.address, HANDLE, "A buffer's address", stmt)
                self.define_symbol(stmt.buffer, stmt)
            case For():
                self.check_loop(stmt)
            case While():
                self.check_dtype(stmt.condition, BOOL, "A condition", stmt)
                self.check_body(stmt.body, stmt)
            case If():
                self.check_dtype(stmt.condition, BOOL, "A condition", stmt)
                self.check_body(stmt.then, loop)
                self.check_body(stmt.otherwise, loop)
            case Jump():
                self.check_jump(stmt, loop)
            case Evaluate():
                self.check_values(stmt.value, stmt)
            case Assert():
                self.check_dtype(stmt.condition, BOOL, "A condition", stmt)
                self.check_integers(stmt.details, "A detail of a message", stmt)
                self.check_message(stmt.message, len(stmt.details), stmt)
            case Block():
                self.check_block(stmt, loop)
            case TileCall():
                self.check_values((stmt.operands, stmt.config, stmt.workspace), stmt)
                try:
                    tile_call(stmt.op, *stmt.operands, scope=stmt.scope, **stmt.config)
                except IRError as error:
                    self.fail(stmt, str(error))
            case Invoke():
                self.check_values(stmt.args, stmt)
                if self.functions is not None:
                    self.check_invoke(stmt, self.functions.get(stmt.callee))
            case _:
                self.fail(self.root, f"Expected a statement, but got a {type(stmt).__name__}.")

    def check_loop(self, stmt: For) -> None:
        if stmt.kind not in LOOP_KINDS:
            self.fail(stmt, f"Loop kind {stmt.kind!r} is not one of {', '.join(LOOP_KINDS)}.")
        if (stmt.kind == "thread_binding") != (stmt.thread is not None):
            self.fail(stmt, f"A {stmt.kind} loop cannot have thread={stmt.thread!r}.")
        self.check_integers((stmt.start, stmt.extent), "A bound of a loop", stmt)
        if not stmt.var.dtype.is_integer:
            self.fail(stmt, f"A loop variable must be an integer, not a {stmt.var.dtype}.")
        outer = self.in_parallel
        self.in_parallel |= stmt.kind in ("parallel", "vectorized")
        self.check_body(stmt.body, stmt, [stmt.var])
        self.in_parallel = outer

    def check_jump(self, stmt: Jump, loop: For | While | None) -> None:
        self.check_values(stmt.value, stmt)
        if stmt.kind not in ("break", "continue", "return"):
            self.fail(stmt, f"Unknown jump {stmt.kind!r}.")
        if stmt.kind != "return" and loop is None:
            self.fail(stmt, f"This {stmt.kind} is outside any loop.")
        if stmt.value is not None and get_constant_int(stmt.value) != 0:
            if self.root.attrs.get("abi") != "c" and not self.root.attrs.get("trusted"):
                self.fail(stmt, "A kernel cannot return a value: store it in a buffer.")
        unordered = isinstance(loop, For) and loop.kind in ("parallel", "vectorized")
        if (stmt.kind == "break" and unordered) or (stmt.kind == "return" and self.in_parallel):
            self.fail(stmt, f"A {stmt.kind} cannot leave a parallel or vectorized loop.")

    def check_block(self, stmt: Block, loop: For | While | None) -> None:
        if stmt.where is not None:
            self.check_dtype(stmt.where, BOOL, "A block's condition", stmt)
        for axis in stmt.axes:
            if axis.kind not in _AXIS_KINDS:
                self.fail(axis.var, f"Axis kind {axis.kind!r} is not one of {_AXIS_KINDS}.")
            self.check_integers((axis.value,), "The value of an axis", stmt)
        for body in (stmt.init, stmt.body):
            self.check_body(body, loop, [axis.var for axis in stmt.axes])

    def check_invoke(self, stmt: Invoke, callee: object) -> None:
        if not isinstance(callee, PrimFunc):
            self.fail(stmt, f"The module has no tensor function {stmt.callee!r}.")
        if len(callee.params) != len(stmt.args):
            self.fail(stmt, f"{stmt.callee!r} takes {len(callee.params)} arguments.")
        for param, arg in zip(callee.params, stmt.args):
            kind = "a buffer" if isinstance(param, Buffer) else "a scalar"
            if isinstance(param, Buffer) != isinstance(arg, Region) or param.dtype is not arg.dtype:
                self.fail(arg, f"{stmt.callee!r} takes {kind} of {param.dtype} as {param.name!r}.")
            if isinstance(param, Buffer) and isinstance(arg, Region):
                try:
                    sizes = [arg.shape[axis] for axis in arg.get_axes(len(param.shape))]
                except IRError as error:
                    self.fail(arg, str(error))
                for pair in zip(map(get_constant_int, param.shape), map(get_constant_int, sizes)):
                    if None not in pair and pair[0] != pair[1]:
                        self.fail(arg, f"{param.name!r} has a size of {pair[0]}, not {pair[1]}.")

    def check_buffer(self, buffer: Buffer, location: Node) -> None:
        self.check_integers(buffer.shape + (buffer.strides or ()), "A size or a stride", location)
        self.check_values(buffer.layout, location)
        if buffer.dtype.lanes > 1:
            self.fail(
                location, f"{buffer.name!r} must hold scalars. T.ramp loads a vector of them."
            )
        if any(get_constant_int(size, 0) < 0 for size in buffer.shape):
            self.fail(location, f"{buffer.name!r} has a negative size.")
        if buffer.strides is not None and len(buffer.strides) != len(buffer.shape):
            self.fail(location, f"{buffer.name!r} needs one stride for each dimension.")

    def check_dtype(self, value: Expr, dtype: str, subject: str, location: Node) -> None:
        self.check_values(value, location)
        if value.dtype != dtype:
            self.fail(value, f"{subject} must be a {dtype}, not a {value.dtype}.")

    def check_integers(self, values: tuple[Expr, ...], subject: str, location: Node) -> None:
        self.check_values(values, location)
        for value in values:
            if not value.dtype.is_integer or value.dtype.lanes > 1:
                self.fail(value, f"{subject} must be an integer, not a {value.dtype}.")

    def check_message(self, text: str, count: int, location: Node) -> None:
        try:
            fields = [part[1:] for part in string.Formatter().parse(text) if part[1] is not None]
        except ValueError:
            self.fail(location, f"The message {text!r} has an unescaped brace.")
        if fields != [("", "", None)] * count or count > 4:
            self.fail(
                location, f"{text!r} needs a plain {{}} for each of {count} details, up to 4."
            )

    def check_values(self, root: object, location: Node) -> None:
        for item in walk(root, into_symbols=False):
            if isinstance(item, Var | Buffer):
                if item not in self.scope:
                    self.fail(location, f"{item.name!r} is not defined here.")
            elif isinstance(item, Load):
                self.check_element(item)
            elif isinstance(item, Region):
                if len(item.ranges) != len(item.buffer.shape):
                    self.fail(item, f"{item.buffer.name!r} takes {len(item.buffer.shape)} ranges.")
                if not all(x.dtype.is_integer for r in item.ranges for x in (r.start, r.extent)):
                    self.fail(item, "The bounds of a region must be integers.")
            elif isinstance(item, Prim):
                self.check_operation(item)

    def check_element(self, item: Load | Store) -> None:
        if len(item.indices) != len(item.buffer.shape):
            self.fail(item, f"{item.buffer.name!r} takes {len(item.buffer.shape)} indices.")
        for index in item.indices:
            if not index.dtype.is_integer:
                self.fail(index, f"An index must be an integer, not a {index.dtype}.")
        lanes = {index.dtype.lanes for index in item.indices} - {1}
        if len(lanes) > 1:
            self.fail(item, f"The vector indices have different lane counts: {sorted(lanes)}.")
        if item.mask is not None and item.mask.dtype is not BOOL.with_lanes(max(lanes, default=1)):
            self.fail(item.mask, f"A mask needs one bool for each lane, not {item.mask.dtype}.")

    def check_operation(self, item: Prim) -> None:
        if item.op in TYPED_BY_OPERANDS:
            try:
                rebuilt = apply(item.op, *item.args)
            except IRError as error:
                self.fail(item, str(error))
            assert isinstance(rebuilt, Prim)
            if rebuilt.dtype is not item.dtype or rebuilt.args != item.args:
                types = ", ".join(arg.dtype for arg in item.args)
                self.fail(item, f"{item.op} of ({types}) does not return a {item.dtype}.")
        elif item.op not in TYPED_BY_CALLER:
            self.fail(item, f"Unknown operation {item.op!r}.")
        elif not _has_valid_operands(item):
            self.fail(item, f"The operands of {item.op} are: {TYPED_BY_CALLER[item.op]}")
        elif item.op == "checked" and isinstance(text := item.args[2], Text):
            self.check_message(text.value, len(item.args) - 3, item)


def _has_valid_operands(item: Prim) -> bool:
    dtype = item.dtype
    match item.op, item.args:
        case "cast", (value,):
            return value.dtype.lanes == dtype.lanes
        case "reinterpret", (value,):
            return value.dtype.itemsize == dtype.itemsize
        case "broadcast", (value,):
            return value.dtype is dtype.scalar
        case "ramp", (first, step):
            return first.dtype is step.dtype is dtype.scalar
        case "shuffle", (a, b, *indices):
            lanes = range(a.dtype.lanes + b.dtype.lanes)
            return len(indices) == dtype.lanes and all(
                get_constant_int(x) in lanes for x in indices
            )
        case "vector_reduce", (Text(value=op), vector):
            return TYPED_BY_OPERANDS.get(op) == 2 and vector.dtype.scalar is dtype
        case "call_size", (SizeFunction(params=params), *args):
            return dtype is INT64 and [x.dtype for x in args] == [x.dtype for x in params]
        case "checked", (value, condition, Text(), *_):
            return value.dtype is dtype and condition.dtype.scalar is BOOL
        case ("address_of", (Load(),)) | ("function_address", (Text(),)):
            return dtype is HANDLE
        case "prefetch", (address, level):
            return address.dtype is HANDLE and get_constant_int(level) in range(4)
        case ("atomic_load", (address,)) | ("call_pointer", (address, *_)):
            return address.dtype is HANDLE
        case "atomic_store" | "atomic_add" | "atomic_exchange", (address, _):
            return address.dtype is HANDLE
        case ("call_extern" | "call_llvm_intrin", (Text(), *_)) | ("thread_count" | "context", ()):
            return True
        case "inline_asm", (Text(), Text(), *_):
            return True
    return False
