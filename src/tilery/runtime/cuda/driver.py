"""A GPU, through the CUDA driver. No toolkit is needed, as the driver assembles PTX itself."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int64
from typing import Any

import numpy as np

from tilery.base import Target, TileryError
from tilery.runtime.cuda.image import Image, Launch, TensorMap

_NO_DEVICE_HINT = 'A named target such as "cuda:sm_90a" compiles without one, and can be simulated.'


class DriverError(TileryError):
    """The CUDA driver is missing, or a driver call failed."""


@functools.cache
def _load_api() -> Any:
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise DriverError("Running on a GPU needs `pip install 'tilery[cuda]'`.") from None
    try:
        (status,) = api.cuInit(0)
    except RuntimeError:
        raise DriverError(f"This machine has no NVIDIA driver. {_NO_DEVICE_HINT}") from None
    if status:
        raise DriverError(f"cuInit found no usable GPU: {status.name}. {_NO_DEVICE_HINT}")
    return api


def _call_api(name: str, *args: Any) -> Any:
    """Call the driver function `name` and check its status. All driver calls go through this."""
    status, *results = getattr(_load_api(), name)(*args)
    if status:
        raise DriverError(f"{name} failed with {status.name}.")
    return results[0] if results else None


def _get_compute_capability(device: Any) -> int:
    names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{suffix}" for suffix in ("MAJOR", "MINOR"))
    attributes = (getattr(_load_api().CUdevice_attribute, name) for name in names)
    major, minor = (_call_api("cuDeviceGetAttribute", x, device) for x in attributes)
    return int(10 * major + minor)


def get_current_device() -> int:
    """Return the index of PyTorch's current device if CUDA is initialized, or else 0."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def get_current_target() -> str:
    """Return the current GPU's target. One newer than sm_90 runs the PTX of sm_89.

    That is the older target that requests the least shared memory.
    """
    capability = _get_compute_capability(_call_api("cuDeviceGet", get_current_device()))
    if capability < 80:
        raise DriverError(f"Tilery needs a GPU of sm_80 or newer, not sm_{capability}.")
    default = "sm_89" if capability >= 89 else "sm_86"
    return "cuda:" + {80: "sm_80", 90: "sm_90a"}.get(capability, default)


class Gpu:
    """A `Device` in the primary context of a GPU, which PyTorch uses too."""

    def __init__(self, image: Image, target: Target, index: int) -> None:
        self.image, self.stream = image, 0
        self.device = _call_api("cuDeviceGet", index)
        capability = _get_compute_capability(self.device)
        required = int(target.model[3:].rstrip("a"))
        if capability < required or (capability > required and target.model.endswith("a")):
            raise DriverError(f"Code for {target} cannot run on cuda:{index}, an sm_{capability}.")
        self.context = _call_api("cuDevicePrimaryCtxRetain", self.device)
        self.module: Any = None
        self.functions: list[Any] = []
        self.addresses: set[int] = set()
        attribute_id = (
            _load_api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        )
        try:
            with self.use_stream(0):
                self.module = _call_api("cuModuleLoadData", image.ptx.encode() + b"\0")
                for kernel in image.kernels:
                    function = _call_api("cuModuleGetFunction", self.module, kernel.name.encode())
                    if kernel.shared_bytes > 48 << 10:
                        _call_api("cuFuncSetAttribute", function, attribute_id, kernel.shared_bytes)
                    self.functions.append(function)
        except DriverError:
            self.close()
            raise

    @contextmanager
    def use_stream(self, stream: int) -> Iterator[None]:
        _call_api("cuCtxPushCurrent", self.context)
        self.stream = stream
        try:
            yield
        finally:
            _call_api("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        self.addresses.add(address := int(_call_api("cuMemAlloc", size)))
        return address

    def free(self, address: int) -> None:
        _call_api("cuCtxSynchronize")
        self.addresses.remove(address)
        _call_api("cuMemFree", address)

    def upload(self, address: int, data: np.ndarray) -> None:
        """Copy `data` and wait: if it is page-locked, the stream reads it asynchronously."""
        _call_api("cuMemcpyHtoDAsync", address, data.ctypes.data, data.nbytes, self.stream)
        _call_api("cuStreamSynchronize", self.stream)

    def download(self, address: int, out: np.ndarray) -> None:
        _call_api("cuMemcpyDtoHAsync", out.ctypes.data, address, out.nbytes, self.stream)
        _call_api("cuStreamSynchronize", self.stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        _call_api("cuMemcpyDtoDAsync", destination, source, size, self.stream)

    def launch(self, launch: Launch) -> None:
        pointers, _values = _pack_arguments(launch.args)
        shape = (*launch.grid, *launch.block, self.image.kernels[launch.kernel].shared_bytes)
        function = self.functions[launch.kernel]
        _call_api("cuLaunchKernel", function, *shape, self.stream, ctypes.addressof(pointers), 0)

    def create_graph(self, launches: Sequence[Launch]) -> _Graph:
        return _Graph(self, launches)

    def close(self) -> None:
        with self.use_stream(0):
            for address in list(self.addresses):
                self.free(address)
            if self.module is not None:
                _call_api("cuCtxSynchronize")
                _call_api("cuModuleUnload", self.module)
        _call_api("cuDevicePrimaryCtxRelease", self.device)


class _Graph:
    def __init__(self, gpu: Gpu, launches: Sequence[Launch]) -> None:
        self.gpu, self.source = gpu, _call_api("cuGraphCreate", 0)
        self.nodes: list[Any] = []
        try:
            for launch in launches:
                (params, _owner), parents = self._create_node_params(launch), self.nodes[-1:]
                node = _call_api("cuGraphAddKernelNode", self.source, parents, len(parents), params)
                self.nodes.append(node)
            self.executable = _call_api("cuGraphInstantiate", self.source, 0)
        except DriverError:
            _call_api("cuGraphDestroy", self.source)
            raise

    def _create_node_params(self, launch: Launch) -> tuple[Any, object]:
        """Return a node's parameters, and an owner to keep until the driver has copied them."""
        params, owner = _load_api().CUDA_KERNEL_NODE_PARAMS(), _pack_arguments(launch.args)
        params.func = self.gpu.functions[launch.kernel]
        params.gridDimX, params.gridDimY, params.gridDimZ = launch.grid
        params.blockDimX, params.blockDimY, params.blockDimZ = launch.block
        params.sharedMemBytes = self.gpu.image.kernels[launch.kernel].shared_bytes
        params.kernelParams = ctypes.addressof(owner[0])
        return params, owner

    def update_launch(self, index: int, launch: Launch) -> None:
        params, _owner = self._create_node_params(launch)
        _call_api("cuGraphExecKernelNodeSetParams", self.executable, self.nodes[index], params)

    def run(self) -> None:
        _call_api("cuGraphLaunch", self.executable, self.gpu.stream)

    def close(self) -> None:
        _call_api("cuGraphExecDestroy", self.executable)
        _call_api("cuGraphDestroy", self.source)


def _pack_arguments(args: Sequence[int | TensorMap]) -> tuple[ctypes.Array[Any], list[Any]]:
    """Return a pointer to each argument, and the values. A narrow scalar is a word's low bytes."""
    values = [_encode_tensor_map(x) if isinstance(x, TensorMap) else c_int64(x) for x in args]
    addresses = (ctypes.addressof(x) if isinstance(x, c_int64) else x.getPtr() for x in values)
    return (ctypes.c_void_p * len(values))(*addresses), values


def _encode_tensor_map(tma: TensorMap) -> Any:
    """Return the `CUtensorMap` for `tma`. TMA only copies bits, so the dtype is set by size."""
    api = _load_api()
    kind = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tma.itemsize}"
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{f'{tma.swizzle}B' if tma.swizzle else 'NONE'}"
    return _call_api(
        "cuTensorMapEncodeTiled",
        getattr(api.CUtensorMapDataType, kind),
        2,
        tma.address,
        [api.cuuint64_t(tma.columns), api.cuuint64_t(tma.rows)],
        [api.cuuint64_t(tma.row_stride)],
        [api.cuuint32_t(tma.box_columns), api.cuuint32_t(tma.box_rows)],
        [api.cuuint32_t(1), api.cuuint32_t(1)],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, swizzle),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
