"""Native code that formats the message of a failed check.

A message has Python's format syntax, with `{}` for a number. An entry's messages also have
`{:dtype}` and `{:device}`, for DLPack's codes. Each `_write` function takes the address to write
at, and returns the address of the terminating zero.
"""

from __future__ import annotations

from typing import Any

from tilery.base import HANDLE, INT64, UINT8
from tilery.codegen.entry.frame import (
    DETAILS,
    MESSAGE,
    call_int32,
    call_int64,
    create_c_functions,
    malloc,
)
from tilery.ir import Expr
from tilery.runtime import abi
from tilery.script import tirx as T
from tilery.tensor import PrimFunc

DTYPE_FIELD, DEVICE_FIELD = "{:dtype}", "{:device}"
#: Only at the start of a message. Its number is the address of a zero-terminated string.
PREFIX_FIELD = "{:text}"
_MAX_DETAILS, _FIELD_BYTES = 4, 48


def create_message_functions() -> dict[str, PrimFunc]:
    return create_c_functions(
        "entry.",
        write_number=_write_number,
        write_dtype=_write_dtype,
        write_device=_write_device,
        format_message=_format_message,
    )


def _write_text(cursor: Expr, text: Expr | str) -> Expr:
    return T.call_extern(HANDLE, "stpcpy", cursor.astype(HANDLE), text).astype(INT64)


@T.inline
def _append_name(end: Any, code: Expr, names: dict[int, str]) -> Any:
    """Append the name of `code` at the address in `end`."""
    name_address = T.alloc_local((), INT64)
    name_address[()] = T.StringImm("unknown").astype(INT64)
    for candidate, name in names.items():
        if code.equal(candidate):
            name_address[()] = T.StringImm(name).astype(INT64)
    text = name_address[()].astype(HANDLE)
    end[()] = _write_text(end[()], text)


@T.inline
def _write_number(cursor: Expr, value: Expr) -> Any:
    if value < 0:
        _write_text(cursor, "-")
    start = cursor + (value < 0).astype(INT64)
    quotient = T.abs(T.truncdiv(value, 10))
    end = call_int64("entry.write_number", start, quotient) if quotient > 0 else start
    digit = T.decl_buffer((2,), UINT8, end.astype(HANDLE))
    digit[0] = T.abs(T.truncmod(value, 10)) + ord("0")
    digit[1] = 0
    return end + 1


@T.inline
def _write_dtype(cursor: Expr, word: Expr) -> Any:
    end = T.alloc_local((), INT64)
    end[()] = cursor
    _append_name(end, word & 255, abi.TYPE_KINDS)
    for code in abi.SIZED_KINDS:
        if (word & 255).equal(code):
            end[()] = call_int64("entry.write_number", end[()], word >> 8 & 255)
    if (word >> 16).equal(1):
        return end[()]
    return call_int64("entry.write_number", _write_text(end[()], "x"), word >> 16)


@T.inline
def _write_device(cursor: Expr, word: Expr) -> Any:
    end = T.alloc_local((), INT64)
    end[()] = cursor
    _append_name(end, word & 0xFFFFFFFF, abi.DEVICE_KINDS)
    if (word & 0xFFFFFFFF).equal(abi.CPU):
        return end[()]
    return call_int64("entry.write_number", _write_text(end[()], ":"), word >> 32)


@T.inline
def _format_message(address: Expr) -> Any:
    """Return the message of the context at `address`, in memory from `malloc`; or 0."""
    context = T.decl_buffer((8,), INT64, address.astype(HANDLE))
    if context[MESSAGE].equal(0):
        return 0
    length = call_int64("strlen", context[MESSAGE].astype(HANDLE))
    template = T.decl_buffer((length + 1,), UINT8, context[MESSAGE].astype(HANDLE))
    field = T.StringImm(PREFIX_FIELD)
    order = call_int32("strncmp", T.address_of(template), field, len(PREFIX_FIELD))
    prefix = T.select(order.equal(0), context[DETAILS], T.StringImm("").astype(INT64))
    capacity = length + call_int64("strlen", prefix.astype(HANDLE)) + _MAX_DETAILS * _FIELD_BYTES
    start = malloc(capacity)
    if start.equal(0):
        return 0
    text = T.decl_buffer((capacity,), UINT8, start.astype(HANDLE))
    read, written, fields = [T.alloc_local((), INT64) for _ in range(3)]
    for counter in (read, written, fields):
        counter[()] = 0
    while read[()] < length:
        offset = read[()]
        char, next_char = template[offset], template[offset + 1]
        is_escape = char.equal(next_char) and (char.equal(ord("{")) or char.equal(ord("}")))
        if char.equal(ord("{")) and not is_escape and fields[()] < _MAX_DETAILS:
            cursor, detail = start + written[()], context[DETAILS + fields[()]]
            fields[()] += 1
            while read[()] < length and not template[read[()]].equal(ord("}")):
                read[()] += 1
            read[()] += 1
            if offset.equal(0) and order.equal(0):
                written[()] = _write_text(cursor, prefix.astype(HANDLE)) - start
            elif (read[()] - offset).equal(len(DTYPE_FIELD)):
                written[()] = call_int64("entry.write_dtype", cursor, detail) - start
            elif (read[()] - offset).equal(len(DEVICE_FIELD)):
                written[()] = call_int64("entry.write_device", cursor, detail) - start
            else:
                written[()] = call_int64("entry.write_number", cursor, detail) - start
        else:
            text[written[()]] = char
            written[()] += 1
            read[()] += 1 + is_escape.astype(INT64)
    text[written[()]] = 0
    return start
