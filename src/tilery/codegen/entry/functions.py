"""Entries: the functions that check a call's arguments, solve its sizes and run its body.

For a public function `f` there are `__tvm_ffi_f`, which has tvm-ffi's signature and holds the
frame; `f.check`; and for a graph function, the allocator of its outputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from tilery.base import FLOAT64, HANDLE, INT32, INT64, DType, IRError
from tilery.codegen.entry.checks import CheckEmitter
from tilery.codegen.entry.frame import (
    Frame,
    Row,
    TensorView,
    call_int64,
    declare_memory,
    get_row_word,
)
from tilery.codegen.entry.signature import format_size
from tilery.codegen.entry.support import NO_MEMORY, OVERLAPS_ITSELF
from tilery.ir import (
    Expr,
    ExprLike,
    IRModule,
    Text,
    Var,
    as_expr,
    const,
    escape_braces,
    find,
    get_constant_int,
    select,
)
from tilery.runtime import abi
from tilery.runtime.abi import CallField
from tilery.runtime.rules import format_argument_prefix, format_mismatch
from tilery.runtime.signature import Signature
from tilery.script import tirx as T
from tilery.tensor import (
    Alloc,
    Bind,
    Body,
    Buffer,
    Declare,
    FunctionAttrs,
    If,
    Invoke,
    Jump,
    PrimFunc,
    store,
)

_MAX_OUTPUT_BYTES = float(1 << 56)
#: With more inputs and outputs, arguments of one type share the code that checks them.
_MAX_INLINE_ROWS = 8


def add_entries(module: IRModule, signatures: Iterable[Signature]) -> IRModule:
    """Return `module` with an entry for each of `signatures`."""
    functions = dict(module.functions)
    callers = [function for function in functions.values() if not function.attrs.get("routine")]
    invoked = {stmt.callee for stmt in find(callers, Invoke)}
    for signature in signatures:
        functions |= _EntryBuilder(signature, module[signature.name]).create_functions()
        if signature.name not in invoked:
            del functions[signature.name]
    return IRModule(functions, module.attrs)


class _EntryBuilder:
    def __init__(self, signature: Signature, function: PrimFunc) -> None:
        self.signature, self.function, self.name = signature, function, signature.name
        self.inputs = function.params[: len(signature.inputs)]
        self.outputs: tuple[Buffer, ...] = function.attrs["outputs"] if signature.is_graph else ()
        self.row_count = len(self.inputs) + len(self.outputs)
        self.shared: dict[Hashable, tuple[str, PrimFunc]] = {}
        buffers = [param for param in self.inputs if isinstance(param, Buffer)]
        for buffer in buffers:
            if buffer.layout is not None:
                raise IRError(f"{self.name!r} cannot be called: {buffer.name!r} has a layout.")
        self.sizes = tuple(var for var in find(buffers, Var) if var not in self.inputs)

    def create_functions(self) -> dict[str, PrimFunc]:
        functions = {
            f"{self.name}.body": self.function.replace(params=self.sizes + self.function.params),
            f"{self.name}.check": self.create_check_function(),
            abi.ENTRY_PREFIX + self.name: self.create_exported_function(),
        }
        if self.signature.is_graph:
            functions[f"{self.name}.output"] = self.create_output_function()
            functions[f"{self.name}.allocate"] = self.create_allocator()
        return functions | dict(self.shared.values())

    def create_exported_function(self) -> PrimFunc:
        call_words, args, result = Var("call"), Var("args"), Var("result")
        count, length = Var("count", INT32), get_row_word(self.row_count, Row.TENSOR)
        frame = Buffer.create("frame", (length,), INT64, scope="local")
        address, check = T.address_of(frame), T.function_address(f"{self.name}.check")
        operands = (address, const(self.row_count), check, call_words, args, count, result)
        status = call_int64("tilery_enter", *(operand.astype(INT64) for operand in operands))
        body = (Alloc(frame), Jump("return", status.astype(INT32)))
        attrs: FunctionAttrs = {"abi": "c", "returns": INT32, "export": True, "baseline_isa": True}
        return PrimFunc((call_words, args, count, result), body, attrs)

    def create_check_function(self) -> PrimFunc:
        """Create the function that checks the arguments and calls the body."""
        address, count = Var("args"), Var("count")
        checks = CheckEmitter(self.row_count)
        frame = checks.frame
        words = checks.declare_view(declare_memory("call", frame[Frame.CALL], CallField.OUTPUTS))
        args = checks.declare_view(declare_memory("args", address, 2 * count))
        names = escape_braces(
            ", ".join(p.name for p in self.signature.inputs + self.signature.outputs)
        )
        allocates = ~frame[Frame.CALL].equal(checks.frame_address + 8 * Frame.DEFAULT_CALL)
        is_count_valid = count.equal(self.row_count) | (count.equal(len(self.inputs)) & allocates)
        message = f"Expected {self.row_count} arguments ({names}), got {{}}."
        checks.emit_assert(is_count_valid, message, count)

        # Scalars first, as sizes may refer to them.
        for index, param in sorted(enumerate(self.inputs), key=lambda p: type(p[1]) is Buffer):
            declared = self.signature.inputs[index]
            checks.prefix = format_argument_prefix(declared.name)
            if isinstance(param, Var):
                checks.check_scalar(args, index, param)
            else:
                self.check_tensor(checks, args, index, param, param.shape, declared.written)
        checks.solve_deferred(self.name)
        input_checks = checks.take_body()

        for index, output in enumerate(self.outputs, len(self.inputs)):
            checks.prefix = format_argument_prefix(output.name)
            # Its sizes are compared when it is allocated, as the data may decide them.
            self.check_tensor(checks, args, index, output, [None] * len(output.shape), True)
        writes_inputs = any(parameter.written for parameter in self.signature.inputs)
        if not writes_inputs:  # Then nothing can overlap unless outputs are passed.
            self.check_overlaps(checks)
        output_checks = If(count > len(self.inputs), checks.take_body())
        if writes_inputs:
            self.check_overlaps(checks)
        body = (*input_checks, output_checks, *checks.take_body())
        body += self.emit_body_call(checks, words)
        return PrimFunc((address, count), body)

    def emit_body_call(self, checks: CheckEmitter, words: Buffer) -> Body:
        buffers = [
            Declare(param, checks.frame[get_row_word(index, Row.DATA)].astype(HANDLE))
            for index, param in enumerate(self.inputs)
            if isinstance(param, Buffer)
        ]
        params = self.sizes + self.inputs
        operands: list[Any] = [p.as_region() if isinstance(p, Buffer) else p for p in params]
        if self.signature.is_graph:
            linked_weights = T.function_address(abi.WEIGHTS_SYMBOL).astype(INT64)
            weights = select(words[CallField.WEIGHTS] > 0, words[CallField.WEIGHTS], linked_weights)
            allocate = T.function_address(f"{self.name}.allocate")
            extras = (weights, allocate, checks.frame_address, words[CallField.TIMINGS])
            operands += [extra.astype(HANDLE) for extra in extras]
        return (*buffers, Invoke(f"{self.name}.body", tuple(operands)))

    def emit_shared(
        self, checks: CheckEmitter, key: Hashable, emit: Callable[..., None], *args: ExprLike | str
    ) -> None:
        """Add the statements of `emit(checks, *args)` to `checks`.

        In a long signature they become a call of one function for each `key`, which gets `args`
        as int64 variables, strings by address. This keeps the code small for each argument.
        """
        if self.row_count <= _MAX_INLINE_ROWS:
            emit(checks, *args)
            return
        if key not in self.shared:
            callee = CheckEmitter(self.row_count, checks.offset)
            params = tuple(Var("arg") for _ in args)
            emit(callee, *params)
            name = f"{self.name}.shared{len(self.shared)}"
            self.shared[key] = name, PrimFunc(params, callee.take_body())
        operands = (Text(x) if isinstance(x, str) else as_expr(x) for x in args)
        checks.body.append(Invoke(self.shared[key][0], tuple(x.astype(INT64) for x in operands)))

    def check_tensor(
        self,
        checks: CheckEmitter,
        args: Buffer,
        index: int,
        buffer: Buffer,
        shape: Sequence[Expr | None],
        written: bool,
    ) -> None:
        """Check the tensor argument `index`. A size of None in `shape` matches any size."""
        dynamic = {
            i: x for i, x in enumerate(shape) if x is not None and get_constant_int(x) is None
        }
        unbound = {i: x for i, x in dynamic.items() if isinstance(x, Var) and x not in checks.bound}
        bound = {axis: size for axis, size in dynamic.items() if axis not in unbound}
        are_distinct = len(set(unbound.values())) == len(unbound)
        is_simple = are_distinct and checks.bound >= set(find(bound, Var))
        if self.row_count <= _MAX_INLINE_ROWS or buffer.strides is not None or not is_simple:
            sizes = [Var("size") if size is None else size for size in shape]
            checks.check_tensor(args, index, buffer, sizes, written)
            return
        constants = tuple(None if size is None else get_constant_int(size) for size in shape)
        symbols = {axis: format_size(size) for axis, size in bound.items()}

        def emit_check(
            callee: CheckEmitter, address: Var, argument_index: Var, prefix: Var, *values: Var
        ) -> None:
            callee.prefix = prefix
            variables = {axis: Var(symbol) for axis, symbol in symbols.items()}
            for var, value in zip(variables.values(), values):
                callee.define_variable(var, value, "the size")
            sizes = [
                variables.get(axis, Var("size")) if size is None else const(size)
                for axis, size in enumerate(constants)
            ]
            arguments = callee.declare_view(declare_memory("args", address, 2 * self.row_count))
            callee.check_tensor(arguments, argument_index, buffer, sizes, written)

        key = buffer.dtype, written, constants, tuple(symbols.items())
        operands = (T.address_of(args), index, checks.prefix, *bound.values())
        self.emit_shared(checks, key, emit_check, *operands)
        for axis, var in unbound.items():
            view = TensorView(checks.frame[get_row_word(index, Row.TENSOR)])
            checks.body += view.declarations
            checks.define_variable(var, view.sizes[axis], f"the size of dimension {axis}")

    def check_overlaps(self, checks: CheckEmitter) -> None:
        compute_ranges = call_int64("tilery_measure", checks.frame_address, self.row_count)
        checks.body.append(T.evaluate(compute_ranges))
        for index, parameter in enumerate(self.signature.inputs + self.signature.outputs):
            if parameter.written:
                prefix = format_argument_prefix(parameter.name)
                self.emit_shared(checks, "isolate", self.check_overlap, index, prefix)

    def check_overlap(self, checks: CheckEmitter, index: ExprLike, prefix: str | Expr) -> None:
        checks.prefix = prefix
        call = call_int64("tilery_isolate", checks.frame_address, self.row_count, index)
        status = checks.bind_value("status", call)
        overlaps_itself, has_memory = status.equal(OVERLAPS_ITSELF), ~status.equal(NO_MEMORY)
        checks.emit_assert(~overlaps_itself, "it is written, but its own elements may overlap")
        checks.emit_assert(has_memory, "out of memory for a copy of an input that it overlaps")
        message = "it overlaps argument number {}, and both are written"
        checks.emit_assert(status.equal(0), message, status)

    def create_output_function(self) -> PrimFunc:
        """Create the function that checks a passed output's sizes, or allocates the output."""
        index, address = Var("output"), Var("sizes")
        checks = CheckEmitter(self.row_count, Frame.OUTPUT_CONTEXT)
        body, word = list(checks.take_body()), int(CallField.OUTPUTS)
        for output_index, output in enumerate(self.outputs):
            symbols = tuple(
                escape_braces(format_size(x)) if find(x, Var) else None for x in output.shape
            )
            prefixes = format_argument_prefix(output.name), f"Output {output.name!r}: "
            emit = functools.partial(_provide_output, output.dtype, symbols)
            operands = (address, len(self.inputs) + output_index, word, *prefixes)
            self.emit_shared(checks, (output.dtype, symbols), emit, *operands)
            body.append(If(index.equal(output_index), checks.take_body()))
            word += 1 + len(output.shape)
        return PrimFunc((index, address), tuple(body))

    def create_allocator(self) -> PrimFunc:
        state, index, sizes, status = Var("state"), Var("output"), Var("sizes"), Var("ok", INT32)
        frame = declare_memory("frame", state, get_row_word(self.row_count, Row.TENSOR))
        context = (state + 8 * Frame.OUTPUT_CONTEXT).astype(HANDLE)
        # An empty output that was passed may have no memory, but null would mean failure.
        data = frame.buffer[get_row_word(index + len(self.inputs), Row.DATA)]
        body = (
            frame,
            Bind(status, T.call_extern(INT32, f"{self.name}.output", context, index, sizes)),
            Jump("return", select(status.equal(0), select(data > 0, data, state), 0)),
        )
        return PrimFunc((state, index, sizes), body, {"abi": "c", "returns": INT64})


def _provide_output(
    dtype: DType,
    symbols: Sequence[str | None],
    checks: CheckEmitter,
    sizes_address: Expr,
    index: ExprLike,
    word: ExprLike,
    passed_prefix: str | Expr,
    allocated_prefix: str | Expr,
) -> None:
    """Check or allocate one output. `symbols` has the formula of each dynamic dimension."""
    frame, rank = checks.frame, len(symbols)
    size_words = checks.declare_view(declare_memory("sizes", sizes_address, rank))
    sizes, prologue = [size_words[axis] for axis in range(rank)], checks.take_body()

    checks.prefix = passed_prefix
    view = TensorView(frame[get_row_word(index, Row.TENSOR)])
    checks.body += view.declarations
    for axis, (size, symbol) in enumerate(zip(sizes, symbols)):
        cause = format_mismatch(f"size of dimension {axis}", symbol, "{}", "{}")
        checks.emit_assert(view.sizes[axis].equal(size), cause, size, view.sizes[axis])
    passed = checks.take_body()

    checks.prefix = allocated_prefix
    for size in sizes:
        checks.emit_assert(size >= 0, "the size {} is negative", size)
    element_count = math.prod((size.astype(FLOAT64) for size in sizes), start=const(1, FLOAT64))
    checks.emit_assert(element_count * dtype.itemsize < _MAX_OUTPUT_BYTES, "it is too large")
    length = checks.bind_value("length", math.prod(sizes, start=const(dtype.itemsize)))
    data = checks.bind_value("data", call_int64("tilery_allocate", length))
    checks.emit_assert(data > 0, "cannot allocate its {} bytes", length)
    words = checks.declare_view(declare_memory("call", frame[Frame.CALL], word + 1 + rank))
    checks.body += [store(words[word + offset], x) for offset, x in enumerate([data, *sizes])]
    for field, value in ((Row.DATA, data), (Row.OWNED, data), (Row.WRITTEN, const(1))):
        checks.body.append(store(frame[get_row_word(index, field)], value))
    choice = If(frame[get_row_word(index, Row.TENSOR)] > 0, passed, checks.take_body())
    checks.body += (*prologue, choice)
