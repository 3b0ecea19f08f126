"""Fixtures that run kernels in the simulator, or on the GPU if TILERY_TEST_GPU is set."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilery

ON_GPU = bool(os.environ.get("TILERY_TEST_GPU"))


def pytest_collection_modifyitems(items):
    """On a GPU, select only the tests that use the `gpu` fixture."""
    if ON_GPU:
        items[:] = [item for item in items if "gpu" in getattr(item, "fixturenames", ())]


@pytest.fixture(scope="session")
def gpu():
    """Return a function that loads a program. `hopper_target` is a target that requires Hopper."""

    def load_program(program, precision="float32", hopper_target=None):
        if not ON_GPU:
            return tilery.interpret(program, hopper_target or "cuda:sm_80", precision)
        if hopper_target and tilery.Target.create("cuda").model != "sm_90a":
            pytest.skip("needs Hopper")
        return tilery.compile(program, hopper_target or "cuda", precision)

    return load_program


@pytest.fixture(scope="session")
def graph():
    """Return a builder of graph functions from a result and each parameter's shape or (shape,
    dtype).
    """

    def parse_graph(result, dtype="float32", **shapes):
        types = {k: x if x and isinstance(x[0], tuple) else (x, dtype) for k, x in shapes.items()}
        params = ", ".join(f"{name}: R.Tensor{kind!r}" for name, kind in types.items())
        return tilery.parse(f"@R.function\ndef main({params}):\n    return {result}")

    return parse_graph


@pytest.fixture
def normal():
    random = np.random.default_rng(0)

    def sample_normal(*shape, dtype="float32"):
        return random.standard_normal(shape).astype(tilery.base.DType(dtype).numpy)

    return sample_normal


@pytest.fixture(scope="session")
def assemble(tmp_path_factory):
    """Return a function that runs ptxas and returns the PTX and each kernel's stack frame size."""
    package = importlib.util.find_spec("nvidia")
    directories = package.submodule_search_locations if package else ()
    candidates = [path for directory in directories for path in Path(directory).glob("*/bin/ptxas")]
    ptxas = candidates[0] if candidates else shutil.which("ptxas")
    assert ptxas, "These tests need ptxas: pip install nvidia-cuda-nvcc"
    directory = tmp_path_factory.mktemp("ptx")

    def run_ptxas(program, target, precision="float32"):
        model = tilery.compile(program, target, precision)
        (directory / "in.ptx").write_text(ptx := model.source("ptx"))
        command = [ptxas, "-v", f"-arch={model.target.model}", "in.ptx", "-o", "out.cubin"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        # ptxas notes C7509 to C7515 report serialized wgmma instructions.
        assert not re.search(r"warning|C75\d\d|Performance Loss", process.stderr), process.stderr
        return ptx, [int(size) for size in re.findall(r"(\d+) bytes stack frame", process.stderr)]

    return run_ptxas
