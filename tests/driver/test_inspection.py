"""`profile`, `source` and `shapes`."""

import dataclasses
import os
import pickle
import subprocess

import numpy as np
import onnx.parser
import pytest
from llvmlite import binding as llvm

import tilery
from tilery.script import relax as R
from tilery.script import tirx as T


@T.prim_func
def increment(A: T.Buffer(("2 * n", "m"), "float32")):
    for i, j in T.grid(*A.shape):
        A[i, j] += 1.0


@R.function
def double(x: R.Tensor(("n", "m"), "float32")):
    return R.add(x, x)


def test_profile_reports_flops_and_bytes(network):
    profile = tilery.compile(network.path).profile(*network.inputs(8, 64))
    (matmul,) = [kernel for kernel in profile.kernels if "matmul" in kernel.fused]
    assert matmul.flops == pytest.approx(2 * 8 * 64 * 32 * 32, rel=0.2)
    assert matmul.bytes >= 8 * 64 * 32 * 4
    assert matmul.gflops == pytest.approx(matmul.flops / matmul.seconds / 1e9)
    assert all(kernel.seconds > 0 and kernel.name in str(profile) for kernel in profile.kernels)
    assert profile.limits.gflops > 0 and profile.limits.gbps > 0


def find_kernel(profile, operator):
    (kernel,) = [kernel for kernel in profile.kernels if operator in kernel.fused]
    return kernel


def test_profile_names_the_nodes_and_shapes_of_each_kernel(network):
    model = onnx.load(network.path)
    for name in ("dense", "a\x1b[2J\nb"):  # Only the name differs from the cached model's.
        model.graph.node[2].name = name
        profile = tilery.compile(model).profile(*network.inputs(2, 7))
        matmul = find_kernel(profile, "matmul")
        assert matmul.nodes[-2:] == (name, "hidden")
        assert matmul.shapes[0].endswith("-> [2, 7, 32] (M=14, N=32, K=32)")
        assert matmul.shapes[0] in str(profile) and repr(name)[1:-1] in str(profile)
        assert "\x1b" not in str(profile)


def test_profile_names_nodes_that_passes_have_merged():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        network (float[n, 16] x) => (float[n, 16] y, int64[2, count] indices) {
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            product = Mul(q, k)
            projected = MatMul(product, wo)
            y = Mul(projected, scale)
            indices = NonZero(y)
        }""")
    for name, shape in {"wq": (16, 16), "wk": (16, 16), "wo": (16, 16), "scale": (16,)}.items():
        data = np.random.default_rng(ord(name[1])).standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    kernels = tilery.compile(model).profile(np.ones((3, 16), np.float32)).kernels
    nodes = [set(kernel.nodes) for kernel in kernels]
    assert {"q", "k"} in nodes and any({"projected", "y"} <= names for names in nodes)
    assert all(kernel.shapes for kernel in kernels if "indices" in kernel.nodes)


def test_profile_names_the_modules_of_a_torch_program():
    import torch

    module, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh()), torch.ones(3, 8)
    profile = tilery.compile(torch.export.export(module, (x,))).profile(x)
    assert [name.split("/")[0] for name in find_kernel(profile, "tanh").nodes] == ["0", "1"]


def test_profile_says_when_its_threads_lack_cores():
    model = tilery.compile(increment, threads=2 * len(os.sched_getaffinity(0)))
    profile = model.profile(np.zeros((4, 5), np.float32))
    assert not profile.limits.are_valid and "The machine is busy" in str(profile)
    idle = dataclasses.replace(profile, limits=dataclasses.replace(profile.limits, cpu_share=0.98))
    assert "busy" not in str(idle)


def test_profiling_does_not_modify_arguments():
    array = np.zeros((4, 5), np.float32)
    (kernel,) = tilery.compile(increment).profile(array).kernels
    assert kernel.bytes == array.nbytes and not array.any()


def test_a_torch_program_is_profiled_as_it_is_called_and_keeps_its_state_when_pickled():
    import torch

    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, pair):
            return {"total": self.total.add_(pair[0] * pair[1]) + 0}

    pair = [torch.full((3,), 2.0), torch.full((3,), 3.0)]
    model = tilery.compile(torch.export.export(Running(), (pair,)))
    model(pair)
    assert all(kernel.bytes for kernel in model.profile(pair).kernels)
    for instance in (pickle.loads(pickle.dumps(model)), model):
        assert instance(pair)["total"].tolist() == [12] * 3


def test_each_source_is_one_module_that_its_assembler_accepts(network, tmp_path):
    model = tilery.compile(network.path)
    llvm.parse_assembly(model.source("llvm")).verify()
    (tmp_path / "model.s").write_text(model.source("asm"))
    subprocess.run(["cc", "-c", "model.s"], cwd=tmp_path, check=True)
    with pytest.raises(tilery.TileryError, match="'llvm' or 'asm'"):
        model.source("ptx")


@pytest.mark.parametrize(
    ("source", "shapes", "expected"),
    [
        (increment, {"n": 3}, (6, "m")),
        (increment, {"A": (8, None)}, (8, "m")),
        (double, {"x": (2, 5)}, (2, 5)),
        (double, {"m": 5}, ("n", 5)),
    ],
)
def test_shapes_specialize_dynamic_dimensions(source, shapes, expected):
    model = tilery.compile(source, shapes=shapes)
    assert model.inputs[0].shape == expected
    x = np.ones([size if isinstance(size, int) else 7 for size in expected], np.float32)
    assert ((model(x) if source is double else model(x) or x) == 2).all()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"k": 1}, "no input or size 'k'"),
        ({"A": (7, 1)}, "cannot have size 7"),
        ({"A": (2,)}, "has rank 2"),
        ({"n": -1}, "not a size"),
        ({"n": 1, "A": (4, 4)}, "cannot have size 4"),
    ],
)
def test_incompatible_shapes_are_rejected(shapes, message):
    with pytest.raises(tilery.TileryError, match=message):
        tilery.compile(increment, shapes=shapes)
