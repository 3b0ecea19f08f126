"""What a candidate is run on, and how it is checked and timed. This runs in a runner's process."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilery.base import DType, Target, TileryError
from tilery.runtime.library import load
from tilery.runtime.memory import CACHE_LINE, allocate_huge_pages
from tilery.runtime.model import Model
from tilery.tuning.workers import WorkerError

#: Rotating through this many bytes of weights evicts almost any last-level cache.
_MAX_COLD_BYTES = 96 << 20
_MAX_WEIGHT_COPIES = 200
_PAGE = 4096
#: A candidate that is this many times slower than the best is not timed further.
_EARLY_STOP_RATIO = 1.5
_TOLERANCES = {"float32": 1e-4, "fast": 2e-2, "int8": 5e-2, "int4": 5e-2}


@dataclass(frozen=True)
class Argument:
    """A tensor to generate, with its `strides` in elements; or, without a shape, a scalar."""

    dtype: DType
    shape: tuple[int, ...] | None
    strides: tuple[int, ...] | None = None
    value: int | float = 0
    #: Whether most of a tensor of floats is zeros, as after a ReLU.
    is_rectified: bool = False


@dataclass(frozen=True)
class Workload:
    """A kernel's untuned artifact, and its arguments in each of the cases that it is tuned for.

    `key` is the same for equal workloads. `model_bytes` is the size of all the weights of the
    model that the kernel is part of, which pass through the caches between two of its calls.
    """

    key: str
    reference_path: str
    cases: tuple[tuple[Argument, ...], ...]
    target: Target
    precision: str = "float32"
    threads: int | None = None
    model_bytes: int = 0
    #: Sizes of the kernel's tables, one of which may be the limit of an integer input.
    index_limits: tuple[int, ...] = ()


class Case:
    """Random arguments that the untuned kernel accepts, and its results for them."""

    def __init__(
        self,
        arguments: Sequence[Argument],
        reference: Model,
        precision: str,
        index_limits: Sequence[int] = (),
    ) -> None:
        self.tolerance = _TOLERANCES[precision]
        self.arguments, self.placement = arguments, 0
        self.alignment: Sequence[int] = ()
        sizes = {size for a in arguments for size in a.shape or ()} | {*index_limits, 2, 1}
        indexed = any(a.shape is not None and a.dtype.is_integer for a in arguments)
        error = None
        # The kernel checks its own indices, so the widest range that it accepts is a valid one.
        for limit in sorted(sizes - {0}, reverse=True) if indexed else [1]:
            try:
                self._generate_inputs(arguments, reference, limit, signed=True)
                if not all(np.isfinite(x).all() for x in self.expected):
                    self._generate_inputs(arguments, reference, limit, signed=False)
                break
            except TileryError as rejection:
                error = rejection
        else:
            raise WorkerError(f"The untuned kernel fails on random inputs: {error}")
        #: Whether a call changes what the next one reads.
        self.is_stateful = False
        self.bind_call(reference)()
        self.is_stateful = self.find_difference() is not None

    def _generate_inputs(
        self, arguments: Sequence[Argument], model: Model, limit: int, signed: bool
    ) -> None:
        random = np.random.default_rng(0)
        self.values = [_generate_argument(x, random, limit, signed) for x in arguments]
        self.tensors = [value for value in self.values if isinstance(value, np.ndarray)]
        self.initial = [tensor.copy() for tensor in self.tensors]
        returned = model(*self.values)
        listed = () if returned is None else returned
        listed = listed if isinstance(listed, tuple) else (listed,)
        self.outputs = [_allocate_array(x.dtype, x.shape, None) for x in listed]
        self.expected = [x.copy() for x in (*self.tensors, *listed)]
        self.is_written = [not np.array_equal(a, b) for a, b in zip(self.initial, self.tensors)]

    def allocate_tensors(self, placement: int, alignment: Sequence[int]) -> None:
        """Reallocate the tensors, uninitialized. See `RunnerInput` for the parameters.

        Placement 0 uses the page offsets of large allocations: 64 bytes in PyTorch, 16 in NumPy.
        The others are random, since cache set conflicts can slow one schedule by a third.
        """
        if (placement, alignment) == (self.placement, self.alignment):
            return
        random = np.random.default_rng(placement)
        line_offsets = itertools.chain(alignment, itertools.repeat(0))

        def allocate_like(tensor: np.ndarray, strides: tuple[int, ...] | None) -> np.ndarray:
            offset = next(line_offsets) or CACHE_LINE
            if placement:
                offset += CACHE_LINE * int(random.integers(_PAGE // CACHE_LINE))
            return _allocate_array(tensor.dtype, tensor.shape, strides, offset)

        self.values = [
            value if argument.shape is None else allocate_like(value, argument.strides)
            for value, argument in zip(self.values, self.arguments)
        ]
        self.tensors = [value for value in self.values if isinstance(value, np.ndarray)]
        self.outputs = [allocate_like(output, None) for output in self.outputs]
        self.placement, self.alignment = placement, alignment

    def reset_tensors(self, include_all: bool = True) -> None:
        """Restore the inputs. Outputs hold noise or poison, so that a missing write is detected."""
        for tensor, initial, is_written in zip(self.tensors, self.initial, self.is_written):
            if is_written or include_all:
                tensor[...] = initial
        for output in self.outputs if include_all else ():
            output.reshape(-1).view(np.uint8)[...] = 0xFF

    def bind_call(self, model: Model) -> Callable[[], object]:
        kwargs = {"out": self.outputs} if self.outputs else {}
        return lambda: model(*self.values, **kwargs)

    def find_difference(self) -> str | None:
        """Describe the first difference from the expected results that exceeds the tolerance."""
        pairs = zip((*self.tensors, *self.outputs), self.expected)
        for index, (actual, expected) in enumerate(pairs):
            if np.array_equal(actual, expected):
                continue
            mismatches = actual != expected
            if (dtype := DType(expected.dtype)).is_float:
                wide = np.float64 if dtype.bits == 64 else np.float32
                tolerances = {16: max(self.tolerance, 2e-2), 32: self.tolerance, 64: 1e-9}
                actual, expected = actual.astype(wide), expected.astype(wide)
                size = np.abs(expected)
                typical = size.mean(where=np.isfinite(size)) if np.isfinite(size).any() else 0
                with np.errstate(invalid="ignore"):
                    bound = tolerances[dtype.bits] * (size + typical)
                    mismatches &= ~(np.abs(actual - expected) <= bound)
                mismatches |= np.isinf(expected) & (actual != expected)
                mismatches &= ~(np.isnan(actual) & np.isnan(expected))
            if mismatches.any():
                element = tuple(map(int, np.argwhere(mismatches)[0]))
                value = f"{actual[element]} at {list(element)}"
                return f"tensor {index} has {value}, not {expected[element]}"
        return None


def _allocate_array(
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    page_offset: int = CACHE_LINE,
) -> np.ndarray:
    """Allocate a zeroed array that starts `page_offset` bytes after a page boundary."""
    size = np.dtype(dtype).itemsize
    count = int(np.prod(shape))
    if strides is not None and count:
        count = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
    memory = np.zeros(count * size + _PAGE, np.uint8)
    start = (page_offset - memory.ctypes.data) % _PAGE
    flat: np.ndarray = memory[start : start + count * size].view(dtype)
    if strides is None:
        return flat.reshape(shape)
    return as_strided(flat, shape, [stride * size for stride in strides])


def _generate_argument(
    argument: Argument, random: np.random.Generator, limit: int, signed: bool
) -> Any:
    dtype, shape = argument.dtype, argument.shape
    if shape is None:
        return argument.value
    array = _allocate_array(dtype.numpy, shape, argument.strides)
    if not dtype.is_float:
        end = 2 if dtype == "bool" else min(limit, int(dtype.limits[1]) + 1)
        array[...] = random.integers(0, end, shape)
    else:
        values = random.random(shape, np.float32)
        values = values * 2 - 1 if signed else values + 0.01
        array[...] = np.maximum(values - 0.2, 0) if signed and argument.is_rectified else values
    return array


class Benchmark:
    """A prepared workload, on which candidates are measured."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        reference = load(workload.reference_path, workload.threads)
        options = reference, workload.precision, workload.index_limits
        self.cases = [Case(arguments, *options) for arguments in workload.cases]
        self._arena: np.ndarray | None = None
        self.seconds = sum(min(self._time_calls(case, [reference], 0, None)) for case in self.cases)

    def measure_artifact(
        self,
        path: str,
        seconds: float,
        best: Sequence[float] | None,
        placement: int = 0,
        alignment: Sequence[int] = (),
    ) -> list[float]:
        """Return the time of one call in each case. Raise `WorkerError` if a result is wrong."""
        model = load(path, self.workload.threads)
        for case in self.cases:
            case.allocate_tensors(placement, alignment)
            case.reset_tensors()
            case.bind_call(model)()
            if difference := case.find_difference():
                raise WorkerError(f"Its result is wrong: {difference}.")
        copies = self._create_cold_copies(model)
        limits = [None] * len(self.cases) if best is None else [t * _EARLY_STOP_RATIO for t in best]
        times = [
            self._time_calls(case, copies, seconds / len(self.cases), limit)
            for case, limit in zip(self.cases, limits)
        ]
        # Other work on the machine only ever adds time, so the lower quartile is more stable.
        return [sorted(samples)[len(samples) // 4] for samples in times]

    def _create_cold_copies(self, model: Model) -> list[Model]:
        """Return `model` on enough copies of its weights that each is evicted between uses."""
        weights = model._program.weights
        total_bytes = min(self.workload.model_bytes, _MAX_COLD_BYTES)
        if weights is None or not weights.size or total_bytes < 2 * weights.size:
            return [model]
        if self._arena is None:
            self._arena = allocate_huge_pages(total_bytes)
        stride = -(-weights.size // _PAGE) * _PAGE
        starts = range(0, total_bytes - stride + 1, stride)[:_MAX_WEIGHT_COPIES]
        copies = []
        for start in starts:
            slot = self._arena[start : start + weights.size]
            slot[...] = weights
            copies.append(Model(dataclasses.replace(model._program, weights=slot)))
            copies[-1]._create_caller()  # Keep this out of the first timed call.
        self._arena[len(starts) * stride :].fill(0)
        return copies or [model]

    def _time_calls(
        self, case: Case, models: Sequence[Model], seconds: float, limit: float | None
    ) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        for model in itertools.cycle(models):
            if case.is_stateful:
                case.reset_tensors(include_all=False)
            call = case.bind_call(model)
            start = time.perf_counter()
            call()
            times.append((now := time.perf_counter()) - start)
            is_too_slow = limit is not None and min(times) > limit * (1 if len(times) >= 3 else 3)
            if is_too_slow or (now > end and len(times) >= 3):
                break
        return times


_current_benchmark: list[Benchmark] = []


def prepare_workload(workload: Workload) -> float:
    """Generate the inputs and the expected results. Return the untuned kernel's time."""
    if not _current_benchmark or _current_benchmark[0].workload.key != workload.key:
        _current_benchmark.clear()
        _current_benchmark.append(Benchmark(workload))
    return _current_benchmark[0].seconds


def measure_candidate(workload: Workload, *args: Any) -> list[float]:
    """Call `Benchmark.measure_artifact` with `args`, after preparing `workload`."""
    prepare_workload(workload)
    return _current_benchmark[0].measure_artifact(*args)
