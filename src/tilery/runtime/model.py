"""Calling a compiled function."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import itertools
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from tilery.base import ArgumentError, TileryError, format_suggestion
from tilery.runtime import abi
from tilery.runtime.abi import CallField, Tag
from tilery.runtime.arguments import bind_arguments, encode_scalar, make_contiguous, unpack_out
from tilery.runtime.dlpack import (
    CONVERSION_ERRORS,
    TensorInfo,
    as_numpy,
    as_torch,
    borrow_tensor,
    increment_versions,
    is_torch,
)
from tilery.runtime.fast_call import FastCall, create_fast_call, skip_fast_call
from tilery.runtime.memory import adopt_allocation, free
from tilery.runtime.rules import create_call_error, format_argument_prefix
from tilery.runtime.signals import SIGNAL_STATE_ADDRESS, pop_handler_exception
from tilery.runtime.signature import Parameter, Signature

Entry = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int32, ctypes.c_void_p
)
_DLTENSOR, _OUTPUTS = int(Tag.DLTENSOR), int(CallField.OUTPUTS)


@dataclass(frozen=True)
class Program:
    """The functions of one module. It keeps their code and weights alive."""

    signatures: dict[str, Signature]
    #: Returns a symbol's address. Raises `KeyError`, or `TileryError` if the host cannot run it.
    get_address: Callable[[str], int]
    weights: np.ndarray | None
    threads: int
    #: For a GPU, runs a function on positional and keyword arguments.
    call_device: Callable[[Signature, Sequence[Any], dict[str, Any]], Any] | None = None
    #: The function and arguments that reload it when unpickled, as addresses are per process.
    reload_call: tuple[Callable[..., Program], tuple[Any, ...]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reload_call is None:
            raise TileryError("This model cannot be pickled.")
        return self.reload_call


class Model:
    """A compiled function, as `tilery.compile` and `tilery.load` return it.

    It is the module's function "main", or its only one. Any number of threads may call it at once,
    and it can be pickled.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        names = list(program.signatures)
        self._select_function("main" if "main" in names else names[0] if len(names) == 1 else None)

    def _select_function(self, name: str | None) -> None:
        self._name = name
        self._caller: _EntryCaller | None = None
        self._fast_call: FastCall = skip_fast_call
        self._timings: np.ndarray | None = None

    def __getitem__(self, name: str) -> Self:
        """Return the function `name` of the same module, which shares its code and weights."""
        if name not in self.functions:
            hint = format_suggestion(str(name), self.functions)
            raise ArgumentError(f"The model has no function {name!r}.{hint}")
        other = copy.copy(self)
        other._select_function(name)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_caller": None, "_fast_call": skip_fast_call}

    def __repr__(self) -> str:
        return f"<tilery.Model {self.signature if self._name else ', '.join(self.functions)}>"

    @property
    def functions(self) -> tuple[str, ...]:
        """The names of the module's functions."""
        return tuple(self._program.signatures)

    @property
    def threads(self) -> int:
        """The maximum number of threads that one call uses."""
        return self._program.threads

    @property
    def signature(self) -> Signature:
        """The function's name, inputs and outputs."""
        if self._name is None:
            names = ", ".join(map(repr, self.functions))
            raise ArgumentError(f"No function is named 'main'. Pick with model[name]: {names}.")
        return self._program.signatures[self._name]

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        """The `name`, `dtype` and `shape` of each input. A dynamic dimension is a string."""
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        """The outputs, in the form of `inputs`. A kernel has none."""
        return self.signature.outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function on inputs passed by position in `args`, or by name in `kwargs`.

        A graph function returns a single output, or a tuple of several: new tensors of the inputs'
        library (NumPy or PyTorch), or those passed as `out=`. A kernel writes to its arguments and
        returns None. Invalid arguments raise a `TileryError`.
        """
        result = self._fast_call(args, kwargs)
        if type(result) is not int:
            return result
        if result != abi.NOT_HANDLED:
            values = bind_arguments(self.signature, args, kwargs)
            raise create_entry_error(result, self.inputs, values)
        return self._call_slow_path(args, kwargs)

    def _call_slow_path(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call that the fast-call path does not handle."""
        if self._program.call_device:
            return self._program.call_device(self.signature, args, kwargs)
        caller = self._caller
        if caller is None or caller.has_torch != ("torch" in sys.modules):
            caller = self._create_caller()
        if caller.signature.is_graph:
            return caller.call_graph(args, kwargs)
        caller.call_entry(caller.signature.inputs, bind_arguments(caller.signature, args, kwargs))
        return None

    def _create_caller(self) -> _EntryCaller:
        caller = _EntryCaller(self._program, self.signature, self._timings)
        self._caller, self._fast_call = caller, caller.fast_call
        return caller

    def _with_timings(self, timings: np.ndarray) -> Model:
        """Return a plain `Model` that adds each kernel call's nanoseconds to int64 `timings`."""
        other = Model(self._program)[self.signature.name]
        other._timings = timings
        return other


class _EntryCaller:
    """Calls one function's entry through ctypes, and owns its fast-call functions."""

    def __init__(self, program: Program, signature: Signature, timings: np.ndarray | None) -> None:
        self.signature, self.has_torch = signature, "torch" in sys.modules
        address = program.get_address(abi.ENTRY_PREFIX + signature.name)
        self.entry = Entry(address)
        #: For each output: the start and end indices of its words in a call, and its dtype.
        self.output_layouts: list[tuple[int, int, np.dtype[Any]]] = []
        end = _OUTPUTS
        for output in signature.outputs:
            start, end = end, end + 1 + len(output.shape or ())
            self.output_layouts.append((start, end, output.dtype.numpy))
        self.words = (ctypes.c_int64 * end)()
        self.words[CallField.THREADS] = program.threads
        self.words[CallField.WEIGHTS] = (
            0 if program.weights is None else program.weights.ctypes.data
        )
        self.words[CallField.TIMINGS] = 0 if timings is None else timings.ctypes.data
        self.copy_words = type(self.words).from_buffer_copy
        self.accepts_out = signature.accepts_out
        try:
            fast_address = program.get_address(abi.FAST_CALL_SYMBOL)
        except KeyError:  # The code is from a release with another `FastCallField`.
            fast_address = None
        bind = partial(create_fast_call, fast_address, address, self.words, signature.is_graph)
        self.fast_call = bind(signature.inputs, signature.outputs)
        self.fast_call_with_out = bind(signature.inputs + signature.outputs, ())

    def call_graph(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = self.signature.inputs
        out = kwargs.pop("out", None) if kwargs and self.accepts_out else None
        if kwargs or len(args) != len(inputs):
            args = bind_arguments(self.signature, args, kwargs)
        if out is not None:
            all_args = (*args, *out) if type(out) is tuple else (*args, out)
            if (status := self.fast_call_with_out(all_args, {})) is None:
                return all_args[-1] if len(self.output_layouts) == 1 else out
            if status != abi.NOT_HANDLED:
                raise create_entry_error(status, inputs + self.signature.outputs, all_args)
        values, is_torch_call = list(args), False
        for index, value in enumerate(args):
            if type(value) is np.ndarray and value.flags.c_contiguous and value.dtype.isnative:
                continue
            if (parameter := inputs[index]).shape is not None:
                is_torch_call = is_torch_call or is_torch(value)
                if parameter.written:  # A copy would receive the update instead.
                    continue
                try:
                    values[index] = make_contiguous(value, parameter)
                except (*CONVERSION_ERRORS, MemoryError) as error:
                    raise create_call_error(
                        f"{format_argument_prefix(parameter.name)}{error}"
                    ) from None
        results = self.call_allocating(values) if out is None else self.call_with_out(values, out)
        if is_torch_call and out is None:
            results = list(map(as_torch, results))
        return results[0] if len(results) == 1 else tuple(results)

    def call_allocating(self, values: list[Any]) -> list[Any]:
        words = self.call_entry(self.signature.inputs, values)
        return [
            np.ndarray(words[start + 1 : end], dtype, adopt_allocation(words[start]))
            for start, end, dtype in self.output_layouts
        ]

    def call_with_out(self, values: list[Any], out: Any) -> list[Any]:
        """Write the outputs to `out`, through a staging buffer for each non-contiguous tensor."""
        outputs = self.signature.outputs
        targets = unpack_out(out, len(outputs))
        staged = list(map(_get_staging_buffer, targets))
        copied = [i for i, result in enumerate(staged) if result is not targets[i]]
        for i, other in itertools.product(copied, range(len(targets))):
            if other != i and np.shares_memory(as_numpy(targets[i]), as_numpy(targets[other])):
                cause = f"it overlaps {outputs[other].name!r}, and both are written"
                raise create_call_error(format_argument_prefix(outputs[i].name) + cause)
        self.call_entry(self.signature.inputs + outputs, values + staged)
        for i in copied:
            targets[i][...] = staged[i]
        return targets

    def call_entry(self, parameters: Sequence[Parameter], values: Sequence[Any]) -> Any:
        """Call the entry, and return the words of the call."""
        packed: list[int] = []
        owners = []
        try:
            for parameter, value in zip(parameters, values):
                if parameter.shape is None:
                    packed += encode_scalar(value)
                elif parameter.dtype.is_sub_byte and not isinstance(value, np.ndarray):
                    raise TypeError(f"expected a NumPy array of ml_dtypes.{parameter.dtype}")
                else:
                    owner, address = borrow_tensor(value, parameter.written)
                    owners.append(owner)
                    packed += (_DLTENSOR, address)
        except CONVERSION_ERRORS as error:
            message = f"{format_argument_prefix(parameter.name)}{error}"
            raise _create_detailed_error(message, parameters, values) from None
        words = self.copy_words(self.words)
        arguments = struct.pack(f"{len(packed)}q", *packed)
        try:
            status = self.entry(words, arguments, len(values), SIGNAL_STATE_ADDRESS)
        finally:  # A call that fails may have written too.
            if self.has_torch:
                increment_versions(v for p, v in zip(parameters, values) if p.written)
        if status:
            raise create_entry_error(words[CallField.ERROR], parameters, values)
        return words


def create_entry_error(
    address: int, parameters: Sequence[Parameter], values: Sequence[Any]
) -> BaseException:
    """Return the exception for the entry's error message at `address`, and free the message."""
    message = ctypes.string_at(address).decode(errors="replace") if address else "Out of memory."
    free(address)
    if message == abi.INTERRUPTED_MESSAGE and (exception := pop_handler_exception()) is not None:
        return exception
    return _create_detailed_error(message, parameters, values)


def _create_detailed_error(
    message: str, parameters: Sequence[Parameter], values: Sequence[Any]
) -> TileryError:
    """Return the error for `message`, with the metadata of the tensor that it names."""
    for parameter, value in zip(parameters, values):
        if message.startswith(format_argument_prefix(parameter.name)):
            with contextlib.suppress(*CONVERSION_ERRORS):
                return create_call_error(message, TensorInfo.from_tensor(value))
    return create_call_error(message)


def _get_staging_buffer(target: Any) -> Any:
    """Return a buffer for a non-contiguous `target`, or else `target` for the entry to check."""
    if isinstance(target, np.ndarray) and target.flags.writeable:
        return target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
    if is_torch(target) and 0 not in target.stride() and not target.requires_grad:
        return target if target.is_contiguous() else target.new_empty(target.shape)
    return target
