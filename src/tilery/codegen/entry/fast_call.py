"""The CPython fast-call path: native code that calls an entry on Python objects.

It reads a call plan that the runtime prepares. It accepts NumPy arrays, torch tensors, ints and
floats that need no conversion, and declines the rest. Python's functions are weak symbols, so a
library that contains this code still links without Python.
"""

from __future__ import annotations

from typing import Any

from tilery.base import FLOAT64, HANDLE, INT32, INT64, UINT8
from tilery.codegen.entry.frame import (
    call_int64,
    call_weak,
    create_c_function,
    free,
    malloc,
    view_words,
    with_attrs,
)
from tilery.ir import Expr, ExprLike
from tilery.runtime import abi
from tilery.runtime.abi import CallField, FastCallField, ParameterField, Tag
from tilery.runtime.object_layout import (
    ALIGNED_FLAG,
    OBJECT_HEAD_BYTES,
    TYPE_OFFSET,
    WRITEABLE_FLAG,
    ArrayField,
    NumpyFunction,
)
from tilery.script import tirx as T
from tilery.tensor import Buffer, PrimFunc

# The words of a `DLTensor`. Its rank and its dtype share one.
_DATA, _DEVICE, _RANK, _SHAPE, _STRIDES, _OFFSET, _TENSOR_WORDS = range(7)
# The words of a `DLManagedTensorVersioned`, and the version 1.2.
_VERSION, _CONTEXT, _DELETER, _FLAGS, _MANAGED = range(5)
_DLPACK_VERSION = 1 | 2 << 32
#: Bit flags for the kind of an argument. 0 declines it.
_PLAIN, _TORCH, _WRITTEN_TORCH = 1, 2, 4


def create_fast_call_functions() -> dict[str, PrimFunc]:
    macros = (_convert_args, _convert_scalar, _convert_tensor, _get_argument, _wrap_outputs)
    helpers = (*macros, _to_numpy, _to_torch, _increment_versions, _free_capsule, _free_managed)
    private = {f"fast_call.{macro.__name__[1:]}": create_c_function(macro) for macro in helpers}
    return private | with_attrs({abi.FAST_CALL_SYMBOL: create_c_function(_call_entry)}, export=True)


def _call_pointer(address: Expr, *args: ExprLike, returns: str = INT64) -> Expr:
    return T.call_pointer(returns, address.astype(HANDLE), *args)


def _read_slot(plan: Buffer, index: Expr, field: ParameterField) -> Expr:
    return plan[index * len(ParameterField) + (FastCallField.PARAMETERS + field)]


@T.inline
def _call_entry(state: Expr, pair: Expr, count: Expr) -> Any:
    """Call the entry, as `METH_FASTCALL`. `state` is a tuple whose first item is the plan."""
    address = call_weak("PyBytes_AsString", call_weak("PyTuple_GetItem", state, 0))
    plan = view_words(address)
    args = view_words(pair)
    # The call, then a `TVMFFIAny` for each input, then each tensor with its sizes and strides.
    length = (
        plan[FastCallField.CALL_WORDS]
        + (2 + _TENSOR_WORDS) * plan[FastCallField.INPUT_COUNT]
        + 2 * plan[FastCallField.TOTAL_RANK]
    )
    memory = malloc(8 * length)
    if memory.equal(0):
        return call_weak("PyErr_NoMemory")
    words = view_words(memory)
    for word in T.serial(int(CallField.OUTPUTS)):
        words[word] = plan[word]
    values = memory + 8 * plan[FastCallField.CALL_WORDS]
    kinds = call_int64("fast_call.convert_args", address, args[0], args[1], values)
    result = T.alloc_local((), INT64)
    if kinds.equal(0):
        result[()] = call_weak("PyLong_FromLongLong", abi.NOT_HANDLED)
    else:
        thread = call_weak("PyEval_SaveThread")
        operands = (
            memory,
            values,
            plan[FastCallField.INPUT_COUNT],
            plan[FastCallField.SIGNAL_STATE],
        )
        status = _call_pointer(plan[FastCallField.ENTRY], *operands, returns=INT32)
        call_weak("PyEval_RestoreThread", thread)
        if (kinds & _WRITTEN_TORCH) > 0:
            call_int64("fast_call.increment_versions", address, args[0], args[1])
        if status.equal(0):
            result[()] = call_int64("fast_call.wrap_outputs", address, memory, kinds & _TORCH)
        else:
            result[()] = call_weak("PyLong_FromLongLong", words[CallField.ERROR])
    free(memory)
    return result[()]


@T.inline
def _convert_args(address: Expr, positional: Expr, keywords: Expr, values: Expr) -> Any:
    """Write the arguments to `values` as `TVMFFIAny`s. Return their kinds, or 0 to decline."""
    plan = view_words(address)
    count = call_weak("PyTuple_Size", positional)
    if not (count + call_weak("PyDict_Size", keywords)).equal(plan[FastCallField.INPUT_COUNT]):
        return 0
    pairs = view_words(values)
    kinds, tensor, item, kind = [T.alloc_local((), INT64) for _ in range(4)]
    kinds[()] = _PLAIN
    tensor[()] = values + 16 * plan[FastCallField.INPUT_COUNT]
    for index in T.serial(plan[FastCallField.INPUT_COUNT]):
        item[()] = call_int64("fast_call.get_argument", address, positional, keywords, index)
        if item[()].equal(0):
            return 0
        rank = _read_slot(plan, index, ParameterField.RANK)
        if rank < 0:
            value = values + 16 * index
            kind[()] = call_int64("fast_call.convert_scalar", address, item[()], value)
        else:
            kind[()] = call_int64("fast_call.convert_tensor", address, item[()], index, tensor[()])
            pairs[2 * index] = Tag.DLTENSOR
            pairs[2 * index + 1] = tensor[()]
            tensor[()] += 8 * (_TENSOR_WORDS + 2 * rank)
        if kind[()].equal(0):
            return 0
        kinds[()] = kinds[()] | kind[()]
    return kinds[()]


@T.inline
def _get_argument(address: Expr, positional: Expr, keywords: Expr, index: Expr) -> Any:
    """Return a borrowed reference to the argument `index`, or 0 if it is missing."""
    plan = view_words(address)
    if index < call_weak("PyTuple_Size", positional):
        return call_weak("PyTuple_GetItem", positional, index)
    return call_weak("PyDict_GetItem", keywords, _read_slot(plan, index, ParameterField.NAME))


@T.inline
def _increment_versions(address: Expr, positional: Expr, keywords: Expr) -> Any:
    """Increment autograd's version counter of each torch tensor that the call may have written."""
    plan = view_words(address)
    for index in T.serial(plan[FastCallField.INPUT_COUNT]):
        if _read_slot(plan, index, ParameterField.WRITTEN) > 0:
            item = call_int64("fast_call.get_argument", address, positional, keywords, index)
            header = view_words(item + TYPE_OFFSET)
            if not header[0].equal(plan[FastCallField.ARRAY_TYPE]):
                tensors = call_weak("PyTuple_New", 1)
                if tensors > 0:
                    call_weak("Py_IncRef", item)
                    call_weak("PyTuple_SetItem", tensors, 0, item)
                    function = plan[FastCallField.INCREMENT_VERSION]
                    call_weak("Py_DecRef", call_weak("PyObject_CallOneArg", function, tensors))
                    call_weak("Py_DecRef", tensors)
                if call_weak("PyErr_Occurred") > 0:
                    call_weak("PyErr_WriteUnraisable", item)
    return 0


@T.inline
def _convert_scalar(address: Expr, item: Expr, value: Expr) -> Any:
    plan = view_words(address)
    fields = view_words(item + TYPE_OFFSET)
    pair = view_words(value)
    if fields[0].equal(plan[FastCallField.FLOAT_TYPE]):
        pair[0] = Tag.FLOAT
        pair[1] = T.reinterpret(INT64, call_weak("PyFloat_AsDouble", item, returns=FLOAT64))
        return _PLAIN
    if not fields[0].equal(plan[FastCallField.INT_TYPE]):
        return 0
    overflow = T.alloc_local((), INT32)
    pair[0] = Tag.INT
    pair[1] = call_weak("PyLong_AsLongLongAndOverflow", item, T.address_of(overflow))
    return T.select(overflow[()].equal(0), _PLAIN, 0)


@T.inline
def _convert_tensor(address: Expr, item: Expr, index: Expr, destination: Expr) -> Any:
    """Fill in a `DLTensor`. Sizes and strides are copied: another thread may change them later."""
    plan = view_words(address)
    header = view_words(item + TYPE_OFFSET)
    tensor = view_words(destination)
    rank, dtype = (
        _read_slot(plan, index, ParameterField.RANK),
        _read_slot(plan, index, ParameterField.DTYPE),
    )
    is_array = header[0].equal(plan[FastCallField.ARRAY_TYPE])
    if is_array:
        array = view_words(item + OBJECT_HEAD_BYTES)
        numpy = view_words(plan[FastCallField.NUMPY_API])
        flags = ALIGNED_FLAG + WRITEABLE_FLAG * _read_slot(plan, index, ParameterField.WRITTEN)
        expected = _read_slot(plan, index, ParameterField.NUMPY_DTYPE)
        same = _call_pointer(
            numpy[NumpyFunction.EQUIV_TYPES], array[ArrayField.DTYPE], expected, returns=UINT8
        )
        if same.equal(0) or not (array[ArrayField.FLAGS] & flags).equal(flags):
            return 0
        tensor[_DATA] = array[ArrayField.DATA]
        tensor[_DEVICE] = abi.CPU
        tensor[_RANK] = array[ArrayField.RANK] & 0xFFFFFFFF | dtype << 32
        tensor[_SHAPE] = array[ArrayField.SHAPE]
        tensor[_STRIDES] = array[ArrayField.STRIDES]
        tensor[_OFFSET] = 0
    elif header[0].equal(plan[FastCallField.TENSOR_TYPE]) or header[0].equal(
        plan[FastCallField.PARAMETER_TYPE]
    ):
        negated = call_weak("PyObject_CallOneArg", plan[FastCallField.IS_NEGATED], item)
        call_weak("Py_DecRef", negated)
        exchange = view_words(plan[FastCallField.EXCHANGE_API])
        if (
            not negated.equal(plan[FastCallField.FALSE])
            or _call_pointer(exchange[abi.EXCHANGE_FROM_OBJECT], item, destination, returns=INT32)
            < 0
        ):
            call_weak("PyErr_Clear")
            return 0
    else:
        return 0
    if not (tensor[_RANK].equal(rank | dtype << 32) and (tensor[_DEVICE] & 255).equal(abi.CPU)):
        return 0
    sizes = view_words(tensor[_SHAPE])
    strides = view_words(tensor[_STRIDES])
    # NumPy's strides count bytes.
    shift = T.select(is_array, T.popcount((dtype >> 11 & 31) - 1), 0)
    dense_stride = T.alloc_local((), INT64)
    dense_stride[()] = 1
    for reverse_axis in T.serial(rank):
        axis = rank - 1 - reverse_axis
        stride = strides[axis] >> shift
        if (
            plan[FastCallField.REQUIRES_CONTIGUOUS] > 0
            and sizes[axis] > 1
            and not stride.equal(dense_stride[()])
        ):
            return 0
        dense_stride[()] *= sizes[axis]
        tensor[_TENSOR_WORDS + axis] = sizes[axis]
        tensor[_TENSOR_WORDS + rank + axis] = stride
    tensor[_SHAPE] = destination + 8 * _TENSOR_WORDS
    tensor[_STRIDES] = destination + 8 * (_TENSOR_WORDS + rank)
    return T.select(
        is_array, _PLAIN, _TORCH + _WRITTEN_TORCH * _read_slot(plan, index, ParameterField.WRITTEN)
    )


@T.inline
def _wrap_outputs(address: Expr, memory: Expr, for_torch: Expr) -> Any:
    """Return None, a tensor or a tuple; or 0, with Python's error set and all memory freed."""
    plan = view_words(address)
    count = plan[FastCallField.OUTPUT_COUNT]
    result, entry, wrapped = [T.alloc_local((), INT64) for _ in range(3)]
    result[()] = plan[FastCallField.NONE]
    if count.equal(0):
        call_weak("Py_IncRef", result[()])
    elif count > 1:
        result[()] = call_weak("PyTuple_New", count)
    entry[()] = memory + 8 * CallField.OUTPUTS
    for output_index in T.serial(count):
        index = plan[FastCallField.INPUT_COUNT] + output_index
        output = view_words(entry[()])
        if result[()].equal(0):
            free(output[0])
        else:
            if for_torch > 0:
                wrapped[()] = call_int64("fast_call.to_torch", address, index, entry[()])
            else:
                wrapped[()] = call_int64("fast_call.to_numpy", address, index, entry[()])
            if count.equal(1):
                return wrapped[()]
            if wrapped[()].equal(0):
                call_weak("Py_DecRef", result[()])
                result[()] = 0
            else:
                call_weak("PyTuple_SetItem", result[()], output_index, wrapped[()])
        entry[()] += 8 * (1 + _read_slot(plan, index, ParameterField.RANK))
    return result[()]


@T.inline
def _to_numpy(address: Expr, index: Expr, entry: Expr) -> Any:
    """Return an array that owns the output whose address and sizes are stored at `entry`."""
    plan = view_words(address)
    numpy = view_words(plan[FastCallField.NUMPY_API])
    output = view_words(entry)
    owner = call_weak("PyCapsule_New", output[0], 0, T.function_address("fast_call.free_capsule"))
    if owner.equal(0):
        free(output[0])
        return 0
    dtype, rank = (
        _read_slot(plan, index, ParameterField.NUMPY_DTYPE),
        _read_slot(plan, index, ParameterField.RANK),
    )
    call_weak("Py_IncRef", dtype)
    layout = (rank, entry + 8, 0, output[0], WRITEABLE_FLAG)
    array = _call_pointer(
        numpy[NumpyFunction.NEW_FROM_DESCR], plan[FastCallField.ARRAY_TYPE], dtype, *layout, 0
    )
    if array.equal(0):
        call_weak("Py_DecRef", owner)
    else:
        _call_pointer(numpy[NumpyFunction.SET_BASE_OBJECT], array, owner)
    return array


@T.inline
def _free_capsule(capsule: Expr) -> Any:
    free(call_weak("PyCapsule_GetPointer", capsule, 0))


@T.inline
def _to_torch(address: Expr, index: Expr, entry: Expr) -> Any:
    plan = view_words(address)
    output = view_words(entry)
    rank = _read_slot(plan, index, ParameterField.RANK)
    start = malloc(8 * (_MANAGED + _TENSOR_WORDS + 2 * rank))
    if start.equal(0):
        free(output[0])
        return call_weak("PyErr_NoMemory")
    managed = view_words(start)
    managed[_VERSION] = _DLPACK_VERSION
    managed[_CONTEXT] = output[0]
    managed[_DELETER] = T.function_address("fast_call.free_managed").astype(INT64)
    managed[_FLAGS] = 0
    tensor = view_words(start + 8 * _MANAGED)
    tensor[_DATA] = output[0]
    tensor[_DEVICE] = abi.CPU
    tensor[_RANK] = rank | _read_slot(plan, index, ParameterField.DTYPE) << 32
    tensor[_SHAPE] = start + 8 * (_MANAGED + _TENSOR_WORDS)
    tensor[_STRIDES] = tensor[_SHAPE] + 8 * rank
    tensor[_OFFSET] = 0
    dense_stride, wrapped = [T.alloc_local((), INT64) for _ in range(2)]
    dense_stride[()] = 1
    for reverse_axis in T.serial(rank):
        axis = rank - 1 - reverse_axis
        tensor[_TENSOR_WORDS + axis] = output[1 + axis]
        tensor[_TENSOR_WORDS + rank + axis] = dense_stride[()]
        dense_stride[()] *= T.max(output[1 + axis], 1)
    exchange = view_words(plan[FastCallField.EXCHANGE_API])
    status = _call_pointer(
        exchange[abi.EXCHANGE_TO_OBJECT], start, T.address_of(wrapped), returns=INT32
    )
    return T.select(status.equal(0), wrapped[()], 0)


@T.inline
def _free_managed(start: Expr) -> Any:
    managed = view_words(start)
    free(managed[_CONTEXT])
    free(start)
