"""The binary interface between a caller and a compiled function's entry.

An entry is tvm-ffi's `int entry(void *call, const TVMFFIAny *args, int32_t count, TVMFFIAny *)`.
`call` is an array of 64-bit words, indexed by `CallField`. If it is null, as from tvm-ffi, outputs
must be passed and errors go to tvm-ffi. Otherwise the last argument is null or a `SignalState`.
"""

from __future__ import annotations

import enum

from tilery.base import DType

ENTRY_PREFIX = "__tvm_ffi_"
#: In an exported library, the symbol of the packed weights.
WEIGHTS_SYMBOL = "tilery_weights"
#: `int (int64_t cpu_count)`: limits the CPUs that the thread pool divides between callers.
CPU_QUOTA_SYMBOL = "tilery_set_cpu_quota"
#: The function that returns null, or a message that names a feature which this CPU lacks. It
#: checks only in an exported library, which defines the other two symbols.
CHECK_CPU_SYMBOL = "tilery_check_cpu"
CPU_PROBES_SYMBOL, READ_CPU_WORD_SYMBOL = "tilery_cpu_probes", "tilery_read_cpu_word"
#: The first bytes of a serialized `Artifact`.
ARTIFACT_MAGIC = b"tilery"
#: The support library's CPython fast-call function, and its result for unsupported arguments.
#: The symbol changes with `FastCallField` or with any function of the support library, since stored
#: files contain the support library of their own release.
FAST_CALL_SYMBOL, NOT_HANDLED = "tilery_from_python_2", -1
#: The message of a call that failed because a signal handler raised an exception.
INTERRUPTED_MESSAGE = "The call was interrupted."


class CallField(enum.IntEnum):
    """The indices of a call's words. A word of 0 selects its default."""

    #: By default, one for each CPU that the process may run on.
    THREADS = 0
    #: By default, those in the exported library.
    WEIGHTS = 1
    #: The address of one int64 per kernel call, to which its nanoseconds are added.
    TIMINGS = 2
    #: After a failure, its message, for the caller to free.
    ERROR = 3
    #: For each output: its address, for the caller to free, if it was not passed; then its sizes.
    OUTPUTS = 4


class SignalState(enum.IntEnum):
    """The indices of the words through which a long call runs Python's signal handlers."""

    #: The `pthread_t` of Python's main thread.
    THREAD_ID = 0
    #: A Python list, to which the exception of a handler is appended.
    EXCEPTIONS = 1


class FastCallField(enum.IntEnum):
    """The words that describe one entry to the fast-call path. Python objects are addresses."""

    #: The words before this one are the initial values of each call's first fields.
    ENTRY = CallField.OUTPUTS
    INPUT_COUNT = enum.auto()
    OUTPUT_COUNT = enum.auto()
    #: The number of words in a call, and the sum of the inputs' ranks.
    CALL_WORDS = enum.auto()
    TOTAL_RANK = enum.auto()
    #: Whether non-contiguous tensors take the slow path.
    REQUIRES_CONTIGUOUS = enum.auto()
    SIGNAL_STATE = enum.auto()
    NONE = enum.auto()
    FALSE = enum.auto()
    INT_TYPE = enum.auto()
    FLOAT_TYPE = enum.auto()
    ARRAY_TYPE = enum.auto()
    #: NumPy's table of C functions.
    NUMPY_API = enum.auto()
    #: These five are 0 until PyTorch is imported. The last is its `DLPackExchangeAPI`.
    TENSOR_TYPE = enum.auto()
    PARAMETER_TYPE = enum.auto()
    IS_NEGATED = enum.auto()
    INCREMENT_VERSION = enum.auto()
    EXCHANGE_API = enum.auto()
    #: The words of `ParameterField` for each input and output.
    PARAMETERS = enum.auto()


class ParameterField(enum.IntEnum):
    NAME = 0
    #: -1 for a scalar.
    RANK = 1
    WRITTEN = 2
    #: The dtype as a `DLDataType`, and as a NumPy object.
    DTYPE = 3
    NUMPY_DTYPE = 4


class Tag(enum.IntEnum):
    """The `type_index` of a `TVMFFIAny`."""

    NONE = 0
    INT = 1
    BOOL = 2
    FLOAT = 3
    POINTER = 4
    DLTENSOR = 7
    TENSOR_OBJECT = 70


#: The words of a `DLPackExchangeAPI` with `managed_tensor_to_py_object_no_sync`, and with
#: `dltensor_from_py_object_no_sync`, which may be null.
EXCHANGE_TO_OBJECT, EXCHANGE_FROM_OBJECT = 4, 5
#: The bytes from the start of a tvm-ffi tensor object to its `DLTensor`.
OBJECT_HEADER_BYTES = 24
#: DLPack's `DLDataTypeCode` and `DLDeviceType`.
TYPE_KINDS = {0: "int", 1: "uint", 2: "float", 3: "handle", 4: "bfloat", 5: "complex", 6: "bool"}
DEVICE_KINDS = {
    **{1: "cpu", 2: "cuda", 3: "cuda_host", 4: "opencl", 7: "vulkan", 8: "metal", 9: "vpi"},
    **{10: "rocm", 11: "rocm_host", 12: "ext_dev", 13: "cuda_managed", 14: "oneapi", 15: "webgpu"},
    **{16: "hexagon", 17: "maia", 18: "trn", 19: "tpu", 20: "tpu_host", 21: "ascend"},
}
CPU = 1
#: DLPack's types whose code is their whole name, from code 7 on.
_SMALL_FLOATS = (
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn"),
    "float4_e2m1fn",
)
TYPE_KINDS.update(enumerate(_SMALL_FLOATS, 7))
#: The codes whose name is followed by the number of bits.
SIZED_KINDS = (0, 1, 2, 4, 5)
#: The dtypes that `TensorMatcher` supports, whether or not compiled code does.
MATCHER_DTYPES = ("complex32", "complex64", "complex128", "float4_e2m1fnx2", *_SMALL_FLOATS)


def encode_dtype(dtype: DType) -> int:
    """Return the `DLDataType` of `dtype` as one little-endian word: code, bits, lanes."""
    kind = "bfloat" if dtype.scalar == "bfloat16" else dtype.kind
    kind = dtype.scalar if dtype.scalar in _SMALL_FLOATS else kind
    code = next(code for code, name in TYPE_KINDS.items() if name == kind)
    return code | dtype.value_bits << 8 | dtype.lanes << 16


def decode_dtype(word: int) -> str:
    code, bits, lanes = word & 255, word >> 8 & 255, word >> 16
    kind = TYPE_KINDS.get(code, "unknown")
    suffix = bits if code in SIZED_KINDS else ""
    return f"{kind}{suffix}" + (f"x{lanes}" if lanes != 1 else "")


def decode_device(word: int) -> str:
    """Return the name of the `DLDevice` in the little-endian `word`: device type, index."""
    code, index = word & 0xFFFFFFFF, word >> 32
    return "cpu" if code == CPU else f"{DEVICE_KINDS.get(code, 'unknown')}:{index}"
