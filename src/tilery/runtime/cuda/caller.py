"""Calling the functions of a module that was compiled for a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilery.base import TileryError
from tilery.runtime import abi
from tilery.runtime.abi import CallField, Tag
from tilery.runtime.arguments import bind_arguments, encode_scalar, unpack_out
from tilery.runtime.cuda import driver
from tilery.runtime.cuda.image import ALIGNMENT, Device, Image, Launch, Request, TensorMap
from tilery.runtime.cuda.queue import (
    INPUTS,
    OUTPUTS,
    STACK,
    WEIGHTS,
    LaunchPlan,
    LaunchQueue,
    get_virtual_address,
    resolve_address,
)
from tilery.runtime.cuda.tensors import Tensor, find_aliased_inputs, find_gpu_tensor, is_on_gpu
from tilery.runtime.dlpack import (
    CONVERSION_ERRORS,
    DLTensor,
    as_numpy,
    as_torch,
    increment_versions,
    is_torch,
)
from tilery.runtime.model import Entry, create_entry_error
from tilery.runtime.rules import create_call_error, format_argument_prefix, format_mismatch
from tilery.runtime.signature import Signature

#: The type of both callbacks: `serve`, and the allocator of a graph function's outputs.
_Callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class CudaCaller:
    """Runs a module on GPUs, which `open_device` opens by index. A lock serializes the calls."""

    def __init__(
        self,
        image: Image,
        weights: np.ndarray,
        get_address: Callable[[str], int],
        open_device: Callable[[int], Device],
    ) -> None:
        self.image, self.weights, self.get_address = image, weights, get_address
        self.open_device = open_device
        self.lock = threading.Lock()
        #: For each GPU: the device, and the address of the weights there.
        self.devices: dict[int, tuple[Device, int]] = {}
        self.queues: dict[tuple[int, int], LaunchQueue] = {}
        weakref.finalize(self, _close_devices, self.devices, self.queues).atexit = False

    def __call__(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = signature.inputs
        out = kwargs.pop("out", None) if kwargs and signature.accepts_out else None
        args = bind_arguments(signature, args, kwargs)
        tensors: dict[int, Tensor] = {}
        key: list[Any] = [signature.name]
        for index, (parameter, value) in enumerate(zip(inputs, args)):
            try:
                if parameter.shape is None:
                    key.append(encode_scalar(value))
                else:
                    tensors[index] = Tensor.from_value(value, parameter, signature.is_graph)
                    key.append(tensors[index][3:])
            except CONVERSION_ERRORS as error:
                raise create_call_error(
                    f"{format_argument_prefix(parameter.name)}{error}"
                ) from None
        gpu_tensor = find_gpu_tensor(tensors, inputs)
        if gpu_tensor and (gpu := gpu_tensor.gpu) is not None:
            stream = int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)
        else:
            gpu, stream = driver.get_current_device(), 0
        with self.lock:
            device, weights = self.devices.get(gpu) or self._initialize_device(gpu)
            with device.use_stream(stream):
                if (gpu, stream) not in self.queues:
                    self.queues[gpu, stream] = LaunchQueue(device, self.image, weights)
                call = _Call(self.queues[gpu, stream], signature, tensors, gpu_tensor)
                try:
                    results = call.run_function(tuple(key), args, self.get_address)
                finally:
                    increment_versions(x for p, x in zip(inputs, args) if p.written)
        if not signature.is_graph:
            return None
        if out is not None:
            results = _copy_to_out(signature, out, results)
            increment_versions(results)
        elif gpu_tensor is None and any(map(is_torch, args)):
            results = list(map(as_torch, results))
        return results[0] if len(results) == 1 else tuple(results)

    def _initialize_device(self, index: int) -> tuple[Device, int]:
        device = self.open_device(index)
        try:
            with device.use_stream(0):
                address = device.allocate(max(self.weights.size, ALIGNMENT))
                if self.weights.size:
                    device.upload(address, self.weights)
        except TileryError:
            device.close()
            raise
        return self.devices.setdefault(index, (device, address))


def _close_devices(
    devices: Mapping[int, tuple[Device, int]], queues: Mapping[Any, LaunchQueue]
) -> None:
    with contextlib.suppress(TileryError):  # After a fault, the driver fails even to free.
        for queue in queues.values():
            with queue.device.use_stream(0):
                queue.close()
        for device, _ in devices.values():
            device.close()


def _copy_to_out(signature: Signature, out: Any, results: list[Any]) -> list[Any]:
    targets = unpack_out(out, len(results))
    for parameter, target, result in zip(signature.outputs, targets, results):
        try:
            tensor = Tensor.from_value(target, parameter, False)
            expected = f"{parameter.dtype}{list(result.shape)}"
            if (actual := f"{tensor.dtype}{list(tensor.shape)}") != expected:
                raise TypeError(format_mismatch("type", None, expected, actual))
            if is_on_gpu(target):
                target.copy_(result if is_torch(result) else as_torch(result))
            else:
                tensor.value[...] = as_numpy(result.cpu() if is_torch(result) else result)
        except CONVERSION_ERRORS as error:
            raise create_call_error(f"{format_argument_prefix(parameter.name)}{error}") from None
    return targets


class _Call:
    """One call on one queue. Outputs go to the device of `gpu_tensor`, or else to the host."""

    def __init__(
        self,
        queue: LaunchQueue,
        signature: Signature,
        tensors: dict[int, Tensor],
        gpu_tensor: Tensor | None,
    ) -> None:
        self.queue, self.device, self.signature = queue, queue.device, signature
        self.tensors, self.gpu_tensor = tensors, gpu_tensor
        self.plan, self.stack_depth = LaunchPlan(), 0
        self.results: list[Any] = [None] * len(signature.outputs)
        #: An exception from a callback, which cannot propagate through native code.
        self.error: BaseException | None = None

    def run_function(
        self, key: tuple[Any, ...], args: Sequence[Any], get_address: Any
    ) -> list[Any]:
        queue, inputs = self.queue, self.signature.inputs
        aliased = find_aliased_inputs(self.tensors, inputs)
        staged = {n: t for n, t in self.tensors.items() if self._bind_input(n, t, n in aliased)}
        if plan := queue.plans.get(key):
            queue.plans.move_to_end(key)
            self.plan = plan
            for index, shape in plan.outputs.items():
                self._create_output(index, shape)
            queue.replay_plan(plan)
        else:
            try:
                self._run_host_code(get_address(abi.ENTRY_PREFIX + self.signature.name), key, args)
            except BaseException:
                queue.check_errors(self.plan)  # A kernel's earlier error must not outlast the call.
                raise
            if not self.plan.reads_device:
                queue.cache_plan(key, self.plan)
        queue.check_errors(self.plan)
        for index, tensor in staged.items():
            if inputs[index].written:
                self._copy_back(tensor, queue.slots[INPUTS + index])
        for index, result in enumerate(self.results):
            if self.gpu_tensor is None and result.size:
                self.device.download(queue.slots[OUTPUTS + index], result)
        return self.results

    def _bind_input(self, index: int, tensor: Tensor, is_aliased: bool) -> bool:
        """Assign an input's slot, and return whether it holds a staging copy."""
        if tensor.gpu is not None and not tensor.address % ALIGNMENT and not is_aliased:
            self.queue.slots[INPUTS + index] = tensor.address
            return False
        low, size = tensor.get_byte_range()
        offset = -(low // ALIGNMENT) * ALIGNMENT
        start = self.queue.reserve_slot(INPUTS + index, offset + low + size, offset) + low
        if size and tensor.gpu is None:
            self.device.upload(start, tensor.get_host_bytes())
        elif size:
            self.device.copy(start, tensor.address + low, size)
        return size > 0

    def _copy_back(self, tensor: Tensor, address: int) -> None:
        low, size = tensor.get_byte_range()
        if tensor.gpu is None:
            self.device.download(address + low, data := np.empty(size, np.uint8))
            tensor.assign_elements(data)
        else:
            self.device.copy(tensor.address + low, address + low, size)

    def _create_output(self, index: int, shape: tuple[int, ...]) -> None:
        dtype = self.signature.outputs[index].dtype
        if self.gpu_tensor is None:
            self.queue.reserve_slot(OUTPUTS + index, math.prod(shape) * dtype.itemsize)
            self.results[index] = np.empty(shape, dtype.numpy)
        elif dtype.is_sub_byte:
            raise create_call_error(f"PyTorch has no {dtype} for an output. Pass NumPy arrays.")
        else:
            torch_dtype = getattr(sys.modules["torch"], dtype)
            self.results[index] = self.gpu_tensor.value.new_empty(shape, dtype=torch_dtype)
            self.queue.slots[OUTPUTS + index] = self.results[index].data_ptr()

    def _run_host_code(self, address: int, key: tuple[Any, ...], args: Sequence[Any]) -> None:
        """Run the host code, whose entry checks the arguments as a CPU function's does."""
        packed: list[int] = []
        views = []
        for index in range(len(args)):
            if tensor := self.tensors.get(index):
                rank, code = len(tensor.shape), abi.encode_dtype(tensor.dtype)
                sizes = [(ctypes.c_int64 * rank)(*x) for x in (tensor.shape, tensor.strides)]
                data = get_virtual_address(INPUTS + index)
                views.append(DLTensor(data, abi.CPU, rank, code, *sizes))
                packed += (Tag.DLTENSOR, ctypes.addressof(views[-1]))
            else:
                packed += key[1 + index]
        callbacks = list(map(self._wrap_callback, (self._allocate_output, self._handle_request)))
        allocate, serve = (ctypes.cast(x, ctypes.c_void_p).value or 0 for x in callbacks)
        extras = [get_virtual_address(WEIGHTS), allocate, 0, 0] if self.signature.is_graph else []
        for extra in (*extras, serve):
            packed += (Tag.POINTER, extra)
        words = (ctypes.c_int64 * CallField.OUTPUTS)(1)
        if Entry(address)(words, struct.pack(f"{len(packed)}q", *packed), len(packed) // 2, None):
            error = create_entry_error(words[CallField.ERROR], self.signature.inputs, args)
            self.error = self.error or error
        if self.error:
            raise self.error

    def _wrap_callback(self, function: Callable[[int, int, int], int]) -> Any:
        def call_guarded(*words: int) -> int:
            try:
                return 0 if self.error else function(*words)
            except BaseException as error:
                self.error = error
                return 0

        return _Callback(call_guarded)

    def _allocate_output(self, state: int, index: int, sizes: int) -> int:
        shape = tuple(_read_words(sizes, len(self.signature.outputs[index].shape or ())))
        self._create_output(index, shape)
        self.plan.outputs[index] = shape
        return get_virtual_address(OUTPUTS + index)

    def _handle_request(self, request: int, a: int, b: int) -> int:
        """Handle a `Request`, which defines the meaning of the operands `a` and `b`."""
        if request == Request.LAUNCH:
            kinds = self.queue.image.kernels[a].params
            sizes = [len(TensorMap._fields) if kind == "map" else 1 for kind in kinds]
            words = iter(_read_words(b, 6 + sum(sizes)))
            grid, block, *groups = (tuple(next(words) for _ in range(n)) for n in (3, 3, *sizes))
            args = tuple(TensorMap(*group) if len(group) > 1 else group[0] for group in groups)
            self.queue.launch_kernel(self.plan, Launch(a, grid, block, args))
            return 1
        if request == Request.PUSH:
            slot, self.stack_depth = STACK + self.stack_depth, self.stack_depth + 1
            self.queue.reserve_slot(slot, a)
            self.plan.stack_sizes[slot] = max(a, self.plan.stack_sizes.get(slot, 0))
            return get_virtual_address(slot)
        if request == Request.READ:
            self.plan.reads_device = True
            self.queue.check_errors(self.plan)
            word = np.zeros(1, np.int64)
            self.device.download(resolve_address(a, self.queue.slots), word.view(np.uint8)[:b])
            return int(word[0])
        self.stack_depth = a if request == Request.RELEASE else self.stack_depth
        return self.stack_depth


def _read_words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))
