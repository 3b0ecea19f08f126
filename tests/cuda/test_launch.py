"""The CUDA driver calls of a model, against a fake driver that records and simulates them."""

import contextlib
import ctypes
import gc
import types

import numpy as np
import pytest
import torch
from cuda.bindings import driver as api

import tilery
from tilery.driver.compilation.pipeline import lower_module
from tilery.driver.compilation.sources import import_module
from tilery.runtime.cuda import driver
from tilery.runtime.cuda.image import Launch, TensorMap
from tilery.targets.cuda.simulator.device import Simulator
from tilery.targets.cuda.split_host_device import split_host_device

try:
    HAS_DRIVER = bool(api.cuInit(0))
except RuntimeError:
    HAS_DRIVER = False
_OUTSIDE_CONTEXTS = ("cuDevice", "cuCtxPush")


class FakeDriver:
    """The driver API on the simulator, with assertions for its documented preconditions."""

    def __init__(self, program, target, capability):
        device = tilery.Target.create(target)
        self.module = split_host_device(
            lower_module(import_module(program), device, "float32").module, device
        )
        self.simulator, self.capability = Simulator(self.module), capability
        self.calls, self.failing, self.context_depth = [], None, 0
        self.live, self.limits, self.maps, self.graphs = set(), {}, {}, {}

    def __getattr__(self, name):
        if not hasattr(type(self), f"on_{name}"):
            assert not name[2].isupper() or name.startswith("CU"), f"{name} is not faked"
            return getattr(api, name)

        def call(*args):
            if not HAS_DRIVER:  # The real binding checks argument types before loading libcuda.
                with contextlib.suppress(RuntimeError):
                    getattr(api, name)(*args)
            assert self.context_depth or name.startswith(_OUTSIDE_CONTEXTS), (
                f"{name} needs a context"
            )
            self.calls.append((name, *args))
            if name == self.failing:
                return api.CUresult.CUDA_ERROR_UNKNOWN, None
            result = getattr(self, f"on_{name}")(*args)
            return (api.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return call

    def take_call_names(self):
        """Return the names of the recorded calls, and clear the record."""
        names, self.calls = [name for name, *_ in self.calls], []
        return names

    def create_handle(self, kind, number=None):
        self.live.add((kind, number := number or len(self.graphs) + 1))
        return kind(number)

    def on_cuDeviceGet(self, index):
        return api.CUdevice(index)

    def on_cuDeviceGetAttribute(self, attribute, device):
        return divmod(self.capability, 10)[attribute.name.endswith("MINOR")]

    def on_cuDevicePrimaryCtxRetain(self, device):
        return self.create_handle(api.CUcontext, 1)

    def on_cuDevicePrimaryCtxRelease(self, device):
        self.live.remove((api.CUcontext, 1))

    def on_cuCtxPushCurrent(self, context):
        self.context_depth += 1

    def on_cuCtxPopCurrent(self):
        self.context_depth -= 1
        return api.CUcontext(1)

    def on_cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        self.ptx = image.decode()
        return self.create_handle(api.CUmodule, 1)

    def on_cuModuleUnload(self, module):
        self.live.remove((api.CUmodule, 1))

    def on_cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in self.ptx
        return api.CUfunction(1 + [k.name for k in self.module.kernels].index(name.decode()))

    def on_cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        self.limits[int(function)] = value

    def on_cuMemAlloc(self, size):
        assert size > 0
        return self.create_handle(api.CUdeviceptr, self.simulator.allocate(size))

    def on_cuMemFree(self, address):
        self.live.remove((api.CUdeviceptr, address))
        self.simulator.free(address)

    def on_cuMemcpyHtoDAsync(self, destination, source, size, stream):
        self.simulator.upload(destination, view_bytes(source, size))

    def on_cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self.simulator.download(source, view_bytes(destination, size))

    def on_cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self.simulator.copy(destination, source, size)

    def on_cuStreamSynchronize(self, stream):
        pass

    def on_cuCtxSynchronize(self):
        pass

    def on_cuTensorMapEncodeTiled(
        self, kind, rank, address, sizes, strides, box, element_strides, *modes
    ):
        itemsize, width = (
            int(kind.name.split("UINT")[1]) // 8,
            int(modes[1].name.split("_")[-1][:-1]),
        )
        fields = [int(x) for x in (*sizes, *strides, *box)]
        assert rank == 2 and address % 16 == 0 == fields[2] % 16 and min(fields) > 0
        assert max(fields[3:]) <= 256 and fields[3] * itemsize <= width
        tensor_map = api.CUtensorMap()
        self.maps[tensor_map.getPtr()] = TensorMap(address, itemsize, *fields, width)
        return tensor_map

    def decode_launch(self, function, shape, shared, pointers):
        """Copy the arguments of a launch, with the types that the kernel's PTX declares."""
        kernel = self.module.kernels[int(function) - 1]
        assert min(shape) > 0 and kernel.shared_bytes == shared
        assert shared <= self.limits.get(int(function), 48 << 10)
        declared = self.ptx.split(f".entry {kernel.name}(")[1].split(")")[0].split(".param")[1:]
        addresses = (ctypes.c_void_p * len(declared)).from_address(pointers)
        args = [
            self.maps[address] if "[128]" in kind else ctypes.c_int64.from_address(address).value
            for kind, address in zip(declared, addresses)
        ]
        return Launch(int(function) - 1, tuple(shape[:3]), tuple(shape[3:]), tuple(args))

    def decode_node(self, params):
        shape = [
            getattr(params, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"
        ]
        return self.decode_launch(params.func, shape, params.sharedMemBytes, params.kernelParams)

    def on_cuLaunchKernel(self, function, *rest):
        *shape, shared, _stream, pointers, _extra = rest
        self.simulator.launch(self.decode_launch(function, shape, shared, pointers))

    def on_cuGraphCreate(self, flags):
        graph = self.create_handle(api.CUgraph)
        self.graphs[int(graph)] = []
        return graph

    def on_cuGraphAddKernelNode(self, graph, dependencies, count, params):
        nodes = self.graphs[int(graph)]
        assert [int(node) for node in dependencies] == [len(nodes)][: len(nodes)] and count == len(
            dependencies
        )
        nodes.append(self.decode_node(params))
        return api.CUgraphNode(len(nodes))

    def on_cuGraphInstantiate(self, graph, flags):
        return self.create_handle(api.CUgraphExec, int(graph))

    def on_cuGraphExecKernelNodeSetParams(self, executable, node, params):
        assert (api.CUgraph, int(executable)) in self.live
        self.graphs[int(executable)][int(node) - 1] = self.decode_node(params)

    def on_cuGraphLaunch(self, executable, stream):
        assert (api.CUgraphExec, int(executable)) in self.live
        self.simulator.create_graph(self.graphs[int(executable)]).run()

    def on_cuGraphExecDestroy(self, executable):
        self.live.remove((api.CUgraphExec, int(executable)))

    def on_cuGraphDestroy(self, graph):
        self.live.remove((api.CUgraph, int(graph)))


def view_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class FakeCudaTensor(torch.Tensor):
    """A tensor with the metadata of a CUDA tensor, in the fake driver's memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    device = property(lambda self: torch.device("cuda", self.index))

    @staticmethod
    def create(fake, array, offset=0, index=0):
        tensor = torch.from_numpy(array).to("meta").as_subclass(FakeCudaTensor)
        tensor.fake, tensor.index = fake, index
        tensor.address = fake.simulator.allocate(array.nbytes + offset) + offset
        fake.simulator.upload(tensor.address, array)
        return tensor

    def data_ptr(self):
        return self.address

    def new_empty(self, shape, dtype):
        return FakeCudaTensor.create(self.fake, torch.full(shape, 7, dtype=dtype).numpy())

    def to_numpy(self):
        self.fake.simulator.download(self.address, array := np.empty(self.shape, "float32"))
        return array


@pytest.fixture
def compile_with_fake(monkeypatch):
    """Return a function that returns a compiled model and its fake driver, and check for leaks."""
    fakes = []

    def compile_program(program, target="cuda:sm_80", capability=80):
        fakes.append(fake := FakeDriver(program, target, capability))
        monkeypatch.setattr(driver, "_load_api", lambda: fake)
        return tilery.compile(program, target), fake

    stream = types.SimpleNamespace(cuda_stream=77)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(driver, "get_current_device", lambda: 0)
    yield compile_program
    gc.collect()
    assert [(fake.live, fake.context_depth) for fake in fakes] == [(set(), 0)] * len(fakes)


@pytest.fixture
def chain(graph):
    """Three kernels, of which only the second accesses no input or output."""
    function = graph("R.sum(R.sum(R.cumsum(R.sum(x, axis=2), axis=1), axis=1))", x=("n", 3, 4))
    return function, lambda x: x.sum(2).cumsum(1).sum()


def test_host_arrays_are_copied_and_cached_shapes_replay_as_a_graph(
    compile_with_fake, chain, normal
):
    model, fake = compile_with_fake(chain[0])
    seen = []
    for n in (2, 2, 2, 50, 2):
        x = normal(3, n, 4).swapaxes(0, 1)
        np.testing.assert_allclose(model(x), chain[1](x), rtol=1e-4)
        seen.append(
            {name for name in fake.take_call_names() if "Launch" in name or "Graph" in name}
        )
    assert seen[0] == seen[3] == {"cuLaunchKernel"} and seen[2] == {"cuGraphLaunch"}
    assert "cuGraphInstantiate" in seen[1]
    assert seen[4] == {"cuGraphExecKernelNodeSetParams", "cuGraphLaunch"}  # Its arena has grown.


def test_gpu_tensors_are_used_in_place_on_the_current_stream(compile_with_fake, chain, normal):
    model, fake = compile_with_fake(chain[0])
    for _ in range(3):
        fake.take_call_names()
        y = model(FakeCudaTensor.create(fake, x := normal(5, 3, 4)))
        np.testing.assert_allclose(y.to_numpy(), chain[1](x), rtol=1e-4)
    assert fake.calls[-2][0] == "cuGraphLaunch" and fake.calls[-2][-1] == 77
    work = [name for name in fake.take_call_names() if not name.startswith("cuCtxP")]
    assert work == ["cuGraphExecKernelNodeSetParams"] * 2 + ["cuGraphLaunch"]


SHIFT = """
@T.prim_func
def main(A: T.Buffer((8,)), B: T.Buffer((8,)), scale: T.float32, less: T.int8):
    for i in T.thread_binding(8, "threadIdx.x"):
        B[i] = A[7 - i] * scale - less
"""


def test_misaligned_and_overlapping_tensors_go_through_a_copy(compile_with_fake, normal):
    model, fake = compile_with_fake(tilery.parse(SHIFT))
    a, b = (
        FakeCudaTensor.create(fake, x := normal(8), offset=4),
        FakeCudaTensor.create(fake, normal(8), offset=8),
    )
    model(a, b, 2.0, -3)
    np.testing.assert_allclose(b.to_numpy(), x[::-1] * 2 + 3)
    both = FakeCudaTensor.create(fake, x)
    model(both, both, 1.0, 0)
    np.testing.assert_array_equal(both.to_numpy(), x[::-1])


def test_invalid_argument_errors_name_the_parameter(compile_with_fake, normal):
    model, fake = compile_with_fake(tilery.parse(SHIFT))
    good = FakeCudaTensor.create(fake, normal(8))
    for b, cause in [
        (
            FakeCudaTensor.create(fake, normal(8), index=1),
            "wrong device: expected cuda:0, got cuda:1",
        ),
        (FakeCudaTensor.create(fake, normal(9)), "wrong size of dimension 0: expected 8, got 9"),
        (np.zeros(8), "wrong dtype: expected float32, got float64"),
        (np.zeros(16, "float32")[::2], "wrong contiguous stride"),
        (np.broadcast_to(normal(8), 8), "it is read-only"),
        (torch.empty(8, device="meta"), ""),
        ("text", "expected a tensor"),
    ]:
        with pytest.raises(tilery.TileryError, match=f"Argument 'B': {cause}"):
            model(good, b, 1.0, 0)
    assert "cuLaunchKernel" not in fake.take_call_names()


def test_tensor_maps_and_large_shared_memory(compile_with_fake, graph, normal):
    function = graph('R.matmul(a, b, out_dtype="float32")', "float16", a=("n", 72), b=(72, 40))
    model, fake = compile_with_fake(function, "cuda:sm_90a+wgmma", 90)
    a, b = normal(9, 72, dtype="float16"), normal(72, 40, dtype="float16")
    np.testing.assert_allclose(model(a, b), np.float64(a) @ b, atol=1e-4)
    assert {"cuTensorMapEncodeTiled", "cuFuncSetAttribute"} <= set(fake.take_call_names())


def test_every_driver_status_is_checked(compile_with_fake, chain, normal):
    model, fake = compile_with_fake(chain[0])
    x = normal(2, 3, 4)
    for _ in range(2):
        model(x)
    names = set(fake.take_call_names()) - {"cuCtxPopCurrent", "cuCtxPushCurrent"}
    assert len(names) > 12
    for name in sorted(names):
        del model
        gc.collect()
        model, fake.failing = tilery.compile(chain[0], "cuda:sm_80"), name
        with pytest.raises(tilery.TileryError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
            model(x), model(x)
        fake.failing = None
        np.testing.assert_allclose(model(x), chain[1](x), rtol=1e-4)


def test_cached_shapes_still_run_after_out_of_memory(compile_with_fake, chain, normal):
    model, fake = compile_with_fake(chain[0])
    small, large = (FakeCudaTensor.create(fake, normal(n, 3, 4)) for n in (2, 99))
    expected = model(small).to_numpy()
    fake.failing = "cuMemAlloc"
    with pytest.raises(tilery.TileryError, match="cuMemAlloc failed"):
        model(large)
    fake.failing = None
    assert model(small).to_numpy() == expected


def test_old_graphs_are_evicted(compile_with_fake, chain, normal):
    model, fake = compile_with_fake(chain[0])
    for n in [1, 1, *range(2, 66)]:
        model(normal(n, 3, 4))
    assert fake.take_call_names().count("cuGraphExecDestroy") == 1


@pytest.mark.parametrize(
    ("capability", "target"), [(80, "sm_80"), (87, "sm_86"), (90, "sm_90a"), (120, "sm_89")]
)
def test_target_is_detected_from_compute_capability(capability, target, compile_with_fake, chain):
    compile_with_fake(chain[0], capability=capability)
    assert str(tilery.Target.create("cuda")) == f"cuda:{target}"


@pytest.mark.parametrize("capability", [89, 100])
def test_incompatible_gpu_is_rejected(capability, compile_with_fake, chain, normal):
    model, _ = compile_with_fake(chain[0], "cuda:sm_90a", capability)
    with pytest.raises(tilery.TileryError, match=f"cannot run on cuda:0, an sm_{capability}"):
        model(normal(1, 3, 4))


@pytest.mark.skipif(HAS_DRIVER, reason="this machine has a driver")
def test_named_target_compiles_without_a_driver_and_running_reports_it(chain, normal):
    model = tilery.compile(chain[0], "cuda:sm_90a")
    assert ".target sm_90a" in model.source("ptx") and "sum" in model.explain()
    for attempt in (lambda: model(normal(1, 3, 4)), lambda: tilery.compile(chain[0], "cuda")):
        with pytest.raises(tilery.TileryError, match="no NVIDIA driver"):
            attempt()


def test_cpu_compilation_imports_no_cuda_module(run_python, network):
    code = """
        import sys, tilery
        tilery.compile(sys.argv[1])
        print([name for name in sys.modules if "cuda" in name])
    """
    assert run_python(code, network.path, TILERY_CACHE_MB=0) == "[]"


def test_tensors_on_a_real_gpu(gpu, graph):
    run = gpu(graph("R.nn.softmax(R.matmul(x, x))", x=("n", "n")))
    if not isinstance(run, tilery.CompiledModel):
        pytest.skip("needs a GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            x = torch.randn(70, 70, device="cuda").T / 4
            torch.testing.assert_close(run(x), (x.double() @ x.double()).softmax(-1).float())
