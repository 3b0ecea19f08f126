"""An entry's stack frame, and helpers for macros that call C functions. Addresses are int64."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from tilery.base import HANDLE, INT32, INT64, DType
from tilery.ir import Expr, ExprLike, Var, as_expr, if_then_else
from tilery.script import tirx as T
from tilery.tensor import Body, Buffer, Declare, FunctionAttrs, PrimFunc

#: Word indices in a context: the error message, its first numeric argument, and 0 or the address
#: of an `abi.SignalState`.
MESSAGE, DETAILS, SIGNAL_STATE = 1, 2, 6


class Frame(enum.IntEnum):
    """The words of a frame. Its address is also that of the call's context."""

    CONTEXT = 0
    #: A context for the allocator of outputs, whose message has priority over its caller's.
    OUTPUT_CONTEXT = 8
    #: The address of the call's words, and the defaults for a caller that passes none.
    CALL = 16
    DEFAULT_CALL = 17
    #: The time at which to run signal handlers next, and whether one has raised an exception.
    SIGNAL_DEADLINE = 21
    IS_INTERRUPTED = 22
    #: One `Row` for each input and output.
    ROWS = 24


class Row(enum.IntEnum):
    #: The address of the `DLTensor`; 0 for a scalar, and for an output that was not passed.
    TENSOR = 0
    WRITTEN = 1
    #: The address of the first element.
    DATA = 2
    #: Memory from `malloc`: a fresh output if the row is written, else a copy of an input.
    OWNED = 3
    #: The address range of the elements.
    LOW = 4
    HIGH = 5


def get_row_word(index: ExprLike, field: Row) -> Expr:
    """Return the frame index of `field` for the argument `index`."""
    return as_expr(index) * len(Row) + (Frame.ROWS + field)


def declare_memory(name: str, address: Expr, length: ExprLike, dtype: str = INT64) -> Declare:
    return Declare(Buffer.create(name, (length,), dtype), address.astype(HANDLE))


def view_words(address: Expr, dtype: str = INT64) -> Buffer:
    """Return a view of the words at `address`. In a macro, assign the result to a name."""
    return T.decl_buffer((1,), dtype, address.astype(HANDLE))


class TensorView:
    """The fields of the `DLTensor` at an address, which may be used after `declarations`."""

    def __init__(self, address: Expr) -> None:
        words = declare_memory("tensor", address, 6)
        halves = declare_memory("halves", address, 6, "uint32")
        self.data = words.buffer[0] + words.buffer[5]
        self.device = words.buffer[1]
        self.rank = halves.buffer[4].astype(INT64)
        self.dtype = halves.buffer[5].astype(INT64)
        self.itemsize = (self.dtype >> 8 & 255) // 8 * (self.dtype >> 16)
        self.has_strides = words.buffer[4] > 0
        sizes = declare_memory("sizes", words.buffer[3], self.rank)
        strides = declare_memory("strides", words.buffer[4], self.rank)
        self.sizes, self._strides = sizes.buffer, strides.buffer
        self.declarations = (words, halves, sizes, strides)

    def get_stride(self, axis: ExprLike, contiguous: ExprLike) -> Expr:
        """Return the stride of `axis`. Before DLPack 1.2, a contiguous tensor may omit strides."""
        return if_then_else(self.has_strides, self._strides[axis], contiguous)


def call_int64(name: str, *args: ExprLike | str) -> Expr:
    return T.call_extern(INT64, name, *args)


def call_int32(name: str, *args: ExprLike | str) -> Expr:
    return T.call_extern(INT32, name, *args)


def call_weak(name: str, *args: ExprLike, returns: str = INT64) -> Expr:
    """Call a C function that need not exist when the code is linked, such as one of Python's."""
    return T.call_pointer(returns, T.function_address(name), *args)


def malloc(size: ExprLike) -> Expr:
    return T.call_extern(HANDLE, "malloc", size).astype(INT64)


def free(address: Expr) -> Expr:
    return call_int32("free", address.astype(HANDLE))


@T.inline
def read_clock(clock_id: int) -> Any:
    """Return the time of the POSIX clock `clock_id`, in nanoseconds."""
    time = T.alloc_local((2,), INT64)
    call_int32("clock_gettime", T.int32(clock_id), T.address_of(time))
    return time[0] * 1_000_000_000 + time[1]


def create_c_function(
    macro: Callable[..., Body], dtypes: Sequence[DType] | None = None, returns: DType = INT64
) -> PrimFunc:
    """Return `macro` as a C function. Without `dtypes`, each of its parameters is an int64."""
    dtypes = dtypes or [INT64] * len(inspect.signature(macro).parameters)
    params = tuple(Var("arg", dtype) for dtype in dtypes)
    return PrimFunc(params, macro(*params), {"abi": "c", "returns": returns})


def create_c_functions(prefix: str, **macros: Callable[..., Body]) -> dict[str, PrimFunc]:
    return {prefix + name: create_c_function(macro) for name, macro in macros.items()}


def with_attrs(
    functions: Mapping[str, PrimFunc], **attrs: Unpack[FunctionAttrs]
) -> dict[str, PrimFunc]:
    return {name: f.replace(attrs=f.attrs | attrs) for name, f in functions.items()}
