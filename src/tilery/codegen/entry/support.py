"""The native code that all entries share: call setup and cleanup, and overlap detection."""

from __future__ import annotations

from typing import Any

from tilery.base import HANDLE, INT32, INT64
from tilery.codegen.entry.fast_call import create_fast_call_functions
from tilery.codegen.entry.frame import (
    MESSAGE,
    SIGNAL_STATE,
    Frame,
    Row,
    TensorView,
    call_int32,
    call_int64,
    call_weak,
    create_c_function,
    create_c_functions,
    free,
    get_row_word,
    malloc,
    view_words,
    with_attrs,
)
from tilery.codegen.entry.messages import create_message_functions
from tilery.codegen.entry.polling import create_polling_functions
from tilery.ir import Expr, IRModule
from tilery.runtime import abi
from tilery.runtime.abi import INTERRUPTED_MESSAGE, CallField
from tilery.runtime.memory import CACHE_LINE, HUGE_PAGE, MADV_HUGEPAGE
from tilery.script import tirx as T

#: Error codes of `tilery_isolate`. It also returns 0, or the 1-based index of a written tensor.
OVERLAPS_ITSELF, NO_MEMORY = -1, -2
_MASK_WORDS, _PROBE_WORDS = 64, 6
_MIN_ALIGNED_BYTES = 4096
#: Just under the size from which glibc always maps a block by itself.
_MAX_HEAP_BYTES = 31 << 20


def create_entry_support_module() -> IRModule:
    # These run on a CPU that lacks the target's features, up to the error that reports it.
    startup = {"tilery_enter": create_c_function(_run_entry)}
    startup[abi.CHECK_CPU_SYMBOL] = create_c_function(_check_cpu)
    portable = with_attrs(startup, export=True)
    portable |= create_c_functions("entry.", report_error=_report_error)
    functions = with_attrs(portable | create_message_functions(), baseline_isa=True)
    public = create_c_functions("tilery_", measure=_compute_ranges, isolate=_resolve_overlaps)
    public["tilery_allocate"] = create_c_function(_allocate_output)
    functions |= with_attrs(public, export=True)
    functions |= create_c_functions(
        "entry.", count_cpus=_count_cpus, get_span=_get_span, are_interleaved=_are_interleaved
    )
    return IRModule(functions | create_polling_functions() | create_fast_call_functions())


@T.inline
def _check_cpu() -> Any:
    """Return the message of the first failing row of the exported CPU check table, or 0."""
    has_passed = T.alloc_buffer((), INT64, scope="static")
    address = T.alloc_local((), INT64)
    address[()] = T.function_address(abi.CPU_PROBES_SYMBOL).astype(INT64)
    while address[()] > 0 and has_passed[()].equal(0):
        words = view_words(address[()])
        leaf, subleaf, register, mask, minimum, message = [words[i] for i in range(_PROBE_WORDS)]
        if message.equal(0):
            has_passed[()] = 1
        elif (call_weak(abi.READ_CPU_WORD_SYMBOL, leaf, subleaf, register) & mask) < minimum:
            return message
        address[()] += 8 * _PROBE_WORDS
    return 0


@T.inline
def _allocate_output(size: Expr) -> Any:
    """Return memory for an output, to be freed with `free`; or 0.

    Page faults can cost more than the work that fills the pages. glibc retains freed memory only in
    proportion to the largest block that was freed, so this allocates and frees a larger one.
    """
    if size < _MIN_ALIGNED_BYTES:
        return malloc(size + 1)
    max_freed = T.alloc_buffer((), INT64, scope="static")
    if size > max_freed[()] and size < _MAX_HEAP_BYTES:
        max_freed[()] = size
        free(malloc(T.min(4 * size, _MAX_HEAP_BYTES)))
    align = T.select(size < _MAX_HEAP_BYTES, CACHE_LINE, HUGE_PAGE)
    padded_size = T.ceildiv(size, align) * align
    data = call_int64("aligned_alloc", align, padded_size)
    if size >= 2 * HUGE_PAGE and data > 0:
        first = T.ceildiv(data, HUGE_PAGE) * HUGE_PAGE
        end = (data + padded_size) // HUGE_PAGE * HUGE_PAGE
        call_int32("madvise", first, end - first, T.int32(MADV_HUGEPAGE))
    return data


@T.inline
def _run_entry(
    address: Expr,
    row_count: Expr,
    check: Expr,
    call_words: Expr,
    args: Expr,
    count: Expr,
    signal_state: Expr,
) -> Any:
    """Set up the frame at `address`, run `check` on the arguments, and clean up. 0 is success."""
    frame = view_words(address)
    for word in T.serial(get_row_word(row_count, Row.TENSOR)):
        frame[word] = 0
    frame[Frame.CALL] = call_words if call_words > 0 else address + 8 * Frame.DEFAULT_CALL
    frame[SIGNAL_STATE] = signal_state if call_words > 0 else 0
    words = view_words(frame[Frame.CALL])
    status = T.alloc_local((), INT32)
    status[()] = 1
    frame[MESSAGE] = call_int64(abi.CHECK_CPU_SYMBOL)
    if frame[MESSAGE].equal(0):
        threads = words[CallField.THREADS]
        frame[Frame.CONTEXT] = threads if threads > 0 else call_int64("entry.count_cpus")
        status[()] = T.call_pointer(
            INT32, check.astype(HANDLE), address.astype(HANDLE), args, count
        )
    if frame[Frame.IS_INTERRUPTED] > 0:  # Another thread's error must not hide the exception.
        frame[MESSAGE] = T.StringImm(INTERRUPTED_MESSAGE).astype(INT64)
    failed = ~status[()].equal(0) | (frame[Frame.IS_INTERRUPTED] > 0)
    for index in T.serial(row_count):
        owned = frame[get_row_word(index, Row.OWNED)]
        if owned > 0 and (failed or frame[get_row_word(index, Row.WRITTEN)].equal(0)):
            free(owned)
    if not failed:
        return 0
    is_output_error = frame[Frame.OUTPUT_CONTEXT + MESSAGE] > 0
    message = call_int64(
        "entry.format_message", address + T.select(is_output_error, 8 * Frame.OUTPUT_CONTEXT, 0)
    )
    if call_words > 0:
        words[CallField.ERROR] = message
    else:
        call_int64("entry.report_error", message)
        free(message)
    return -1


@T.inline
def _report_error(message: Expr) -> Any:
    """Pass an error to tvm-ffi, which may have been loaded after this code was."""
    setter = T.call_extern(HANDLE, "dlsym", T.handle(0), "TVMFFIErrorSetRaisedFromCStr")
    if setter.astype(INT64) > 0:
        if message.equal(0):
            T.call_pointer(INT32, setter, T.StringImm("MemoryError"), T.StringImm("Out of memory."))
        else:
            T.call_pointer(INT32, setter, T.StringImm("ValueError"), message)
    return 0


@T.inline
def _count_cpus() -> Any:
    mask, count = T.alloc_local((_MASK_WORDS,), INT64), T.alloc_local((), INT64)
    count[()] = 0
    affinity = T.function_address("sched_getaffinity")
    if affinity.astype(INT64) > 0:
        status = T.call_pointer(INT32, affinity, T.int32(0), 8 * _MASK_WORDS, T.address_of(mask))
        if status.equal(0):
            for word in range(_MASK_WORDS):
                count[()] += T.popcount(mask[word])
    return T.max(count[()], 1)


@T.inline
def _get_span(address: Expr, period: Expr, sign: Expr) -> Any:
    """Return how many bytes a tensor extends above (`sign` 1) or below (-1) its first element.

    Dimensions whose stride is a multiple of a `period` that is not 0 are left out.
    """
    tensor = TensorView(address)
    tensor.declarations  # noqa: B018
    span, dense = T.alloc_local((), INT64), T.alloc_local((), INT64)
    span[()] = 0
    dense[()] = 1
    for reverse_axis in T.serial(tensor.rank):
        axis = tensor.rank - 1 - reverse_axis
        stride = tensor.get_stride(axis, dense[()]) * tensor.itemsize * sign
        if stride > 0 and (period.equal(0) or stride % period > 0):
            span[()] += stride * (tensor.sizes[axis] - 1)
        dense[()] *= tensor.sizes[axis]
    return span[()]


@T.inline
def _compute_ranges(frame_address: Expr, row_count: Expr) -> Any:
    """Fill in `Row.LOW` and `Row.HIGH`. They stay 0 for an empty tensor."""
    frame = view_words(frame_address)
    elements = T.alloc_local((), INT64)
    for index in T.serial(row_count):
        address = frame[get_row_word(index, Row.TENSOR)]
        if address > 0:
            tensor = TensorView(address)
            tensor.declarations  # noqa: B018
            elements[()] = 1
            for axis in T.serial(tensor.rank):
                elements[()] *= tensor.sizes[axis]
            if elements[()] > 0:
                above = call_int64("entry.get_span", address, 0, 1) + tensor.itemsize
                frame[get_row_word(index, Row.LOW)] = tensor.data - call_int64(
                    "entry.get_span", address, 0, -1
                )
                frame[get_row_word(index, Row.HIGH)] = tensor.data + above
    return 0


@T.inline
def _are_interleaved(first: Expr, second: Expr) -> Any:
    """Return 1 if two tensors use disjoint parts of some stride, as a matrix's columns do."""
    a, b = TensorView(first), TensorView(second)
    (a.declarations, b.declarations)  # noqa: B018
    for axis in T.serial(a.rank):
        period = T.abs(a.get_stride(axis, 0)) * a.itemsize
        if period > 0:
            low_a = a.data - call_int64("entry.get_span", first, period, -1)
            low_b = b.data - call_int64("entry.get_span", second, period, -1)
            width_a = a.data + call_int64("entry.get_span", first, period, 1) + a.itemsize - low_a
            width_b = b.data + call_int64("entry.get_span", second, period, 1) + b.itemsize - low_b
            distance = (low_b - low_a) % period
            if width_a <= distance and distance + width_b <= period:
                return 1
    return 0


@T.inline
def _resolve_overlaps(frame_address: Expr, row_count: Expr, written: Expr) -> Any:
    """Check that nothing overlaps the tensor `written`. An input that does is copied."""
    frame = view_words(frame_address)
    low, high = frame[get_row_word(written, Row.LOW)], frame[get_row_word(written, Row.HIGH)]
    if high.equal(0):
        return 0
    address = frame[get_row_word(written, Row.TENSOR)]
    tensor = TensorView(address)
    tensor.declarations  # noqa: B018
    if tensor.has_strides:
        # Each stride must exceed the span of the dimensions with smaller strides.
        covered = T.alloc_local((), INT64)
        for axis in T.serial(tensor.rank):
            stride = T.abs(tensor.get_stride(axis, 0))
            covered[()] = 0
            for inner in T.serial(tensor.rank):
                smaller = T.abs(tensor.get_stride(inner, 0))
                if smaller <= stride and not inner.equal(axis):
                    covered[()] += smaller * (tensor.sizes[inner] - 1)
            if tensor.sizes[axis] > 1 and stride <= covered[()]:
                return OVERLAPS_ITSELF
    for other in T.serial(row_count):
        start, end = frame[get_row_word(other, Row.LOW)], frame[get_row_word(other, Row.HIGH)]
        if start < high and low < end and not other.equal(written):
            if call_int64(
                "entry.are_interleaved", address, frame[get_row_word(other, Row.TENSOR)]
            ).equal(0):
                if frame[get_row_word(other, Row.WRITTEN)] > 0:
                    return other + 1
                copy = malloc(end - start)
                if copy.equal(0):
                    return NO_MEMORY
                source = start.astype(HANDLE)
                T.call_extern(HANDLE, "memcpy", copy.astype(HANDLE), source, end - start)
                frame[get_row_word(other, Row.OWNED)] = copy
                frame[get_row_word(other, Row.DATA)] += copy - start
                frame[get_row_word(other, Row.HIGH)] = 0
    return 0
