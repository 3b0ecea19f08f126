"""Emission of the statements that check an entry's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilery.base import BOOL, FLOAT64, HANDLE, INT64, IRError
from tilery.codegen.entry.frame import Row, TensorView, declare_memory, get_row_word
from tilery.codegen.entry.messages import DEVICE_FIELD, DTYPE_FIELD, PREFIX_FIELD
from tilery.codegen.entry.signature import format_size
from tilery.ir import Expr, ExprLike, Var, as_expr, const, escape_braces, find, select
from tilery.runtime import abi
from tilery.runtime.abi import Tag
from tilery.runtime.rules import apply_rules, format_mismatch, get_contiguous_strides
from tilery.script import tirx as T
from tilery.tensor import Bind, Body, Buffer, Declare, Stmt, store
from tilery.tensor.binding import solve_sizes


@dataclass(frozen=True)
class _TensorFields:
    rank: Expr
    dtype: Expr
    device: Expr
    shape: Sequence[Expr]
    strides: Sequence[Expr]


@dataclass(frozen=True)
class _Comparison:
    prefix: str | Expr
    field: str
    expected: Expr
    actual: Expr
    exempt: Any


class CheckEmitter:
    """Emits argument checks, as the judge that `runtime.rules` applies its rules with.

    The emitted function's context is `offset` words after the start of a frame.
    """

    def __init__(self, row_count: int, offset: int = 0) -> None:
        self.offset = offset
        self.frame_address = T.context().astype(INT64) - 8 * offset
        self.body: list[Stmt] = []
        length = get_row_word(row_count, Row.TENSOR)
        self.frame = self.declare_view(declare_memory("frame", self.frame_address, length))
        #: The start of each message: a string, or the address of one at run time.
        self.prefix: str | Expr = ""
        self.bound: set[Var] = set()
        self.deferred: list[_Comparison] = []

    def take_body(self) -> Body:
        """Return and clear the statements emitted so far."""
        body, self.body = tuple(self.body), []
        return body

    def declare_view(self, view: Declare) -> Buffer:
        self.body.append(view)
        return view.buffer

    def bind_value(self, name: str, value: Expr) -> Var:
        self.body.append(Bind(var := Var(name, value.dtype), value))
        return var

    def emit_assert(self, condition: Expr, message: str, *details: ExprLike) -> None:
        if isinstance(self.prefix, str):
            self.body.append(T.Assert(condition, escape_braces(self.prefix) + message, *details))
        else:
            self.body.append(T.Assert(condition, PREFIX_FIELD + message, self.prefix, *details))

    def define_variable(self, var: Var, value: Expr, subject: str) -> None:
        """Bind `var` to the int64 `value`, after checking that it fits."""
        if var.dtype.is_integer and var.dtype.bits < 64:
            min_value, max_value = map(int, var.dtype.limits)
            message = f"{subject} is {{}}, which does not fit in {var.dtype}"
            self.emit_assert((value >= min_value) & (value <= max_value), message, value)
        self.body.append(Bind(var, value.astype(var.dtype)))
        self.bound.add(var)

    def match(self, subject: str, expected: Any, actual: Expr, exempt: Any = False) -> None:
        if subject in ("dtype", "device"):
            code = abi.encode_dtype(expected) if subject == "dtype" else abi.CPU
            # All CPUs are one device, whatever their index.
            is_equal = (actual if subject == "dtype" else actual & 0xFFFFFFFF).equal(code)
            field = DTYPE_FIELD if subject == "dtype" else DEVICE_FIELD
            self.emit_assert(is_equal, format_mismatch(subject, None, expected, field), actual)
        elif isinstance(expected, Var) and expected not in self.bound:
            self.define_variable(expected, actual, f"the {subject}")
        else:
            comparison = _Comparison(self.prefix, subject, as_expr(expected), actual, exempt)
            if self.bound.issuperset(find(comparison.expected, Var)):
                self.emit_comparison(comparison)
            else:
                self.deferred.append(comparison)

    def emit_comparison(self, check: _Comparison) -> None:
        has_symbol = find(check.expected, Var) and not check.field.startswith("contiguous")
        symbol = escape_braces(format_size(check.expected)) if has_symbol else None
        is_equal = check.actual.equal(check.expected.astype(INT64)) | check.exempt
        self.prefix = check.prefix
        message = format_mismatch(check.field, symbol, "{}", "{}")
        self.emit_assert(is_equal, message, check.expected, check.actual)

    def solve_deferred(self, function: str) -> None:
        """Solve for the variables that occur only in formulas, and emit the deferred checks."""
        solved = solve_sizes([(x.expected, x.actual) for x in self.deferred], self.bound)
        self.body += [Bind(var, value) for var, value in solved.items()]
        for check in self.deferred:
            for var in find(check.expected, Var):
                formula = format_size(check.expected)
                if var not in solved and var not in self.bound:
                    raise IRError(
                        f"{function!r} cannot infer {var.name} from its arguments: it would have "
                        f"to solve {formula}. Pass {var.name} as a scalar parameter."
                    )
                if var in solved and check.field.startswith("size"):
                    self.prefix = check.prefix
                    cause = f"wrong {check.field}: {{}} is too small for {escape_braces(formula)}"
                    self.emit_assert(var >= 0, cause, check.actual)
            self.emit_comparison(check)

    def _check_dltensor(self, address: Expr, buffer: Buffer, shape: Sequence[Any]) -> Expr:
        """Check the `DLTensor` at `address`, and return the address of its data."""
        view = TensorView(address)
        self.body += view.declarations
        sizes: list[Expr] = [view.sizes[axis] for axis in range(len(shape))]
        strides = [*map(view.get_stride, range(len(shape)), get_contiguous_strides(sizes))]
        fields = _TensorFields(view.rank, view.dtype, view.device, sizes, strides)
        apply_rules(self, fields, shape, buffer.strides, buffer.dtype, "cpu")
        self.emit_assert((view.data > 0) | (math.prod(sizes) <= 0), "its data pointer is null")
        return view.data

    def check_tensor(
        self, args: Buffer, index: ExprLike, buffer: Buffer, shape: Sequence[Any], written: bool
    ) -> None:
        """Check the `TVMFFIAny` at `index` of `args`, and fill in its row of the frame."""
        tag, value = _read_tagged_value(args, index)
        is_dltensor = tag.equal(Tag.DLTENSOR)
        self.emit_assert(is_dltensor | tag.equal(Tag.TENSOR_OBJECT), "expected a tensor")
        if buffer.dtype.is_sub_byte:  # tvm-ffi's tensors pack several elements in a byte.
            self.emit_assert(is_dltensor, "expected a DLTensor with one element per byte")
        header_bytes = select(tag.equal(Tag.DLTENSOR), 0, abi.OBJECT_HEADER_BYTES)
        address = self.bind_value("tensor", value + header_bytes)
        data = self._check_dltensor(address, buffer, shape)
        for field, word in ((Row.TENSOR, address), (Row.DATA, data), (Row.WRITTEN, const(written))):
            self.body.append(store(self.frame[get_row_word(index, field)], word))

    def check_scalar(self, args: Buffer, index: int, param: Var) -> None:
        tag, value = _read_tagged_value(args, index)
        is_integer = tag.equal(Tag.INT) | tag.equal(Tag.BOOL)
        if param.dtype.is_float:
            self.emit_assert(is_integer | tag.equal(Tag.FLOAT), "expected a number")
            number = select(is_integer, value.astype(FLOAT64), T.reinterpret(FLOAT64, value))
            self.body.append(Bind(param, number.astype(param.dtype)))
            return
        if param.dtype is HANDLE:
            is_integer = is_integer | tag.equal(Tag.POINTER) | tag.equal(Tag.NONE)
        elif param.dtype == "uint64":
            is_integer = (is_integer & (value >= 0)) | tag.equal(Tag.POINTER)
        kind = "a bool" if param.dtype is BOOL else f"an integer of type {param.dtype}"
        self.emit_assert(is_integer, f"expected {kind}")
        self.define_variable(param, value, "the value")


def _read_tagged_value(args: Buffer, index: ExprLike) -> tuple[Expr, Expr]:
    return args[2 * index] & 0xFFFFFFFF, args[2 * index + 1]
