"""ptxas accepts the kernels and does not spill their registers."""

import runpy
from pathlib import Path

import pytest
import torch

WGMMA = "cuda:sm_90a+wgmma"


@pytest.mark.parametrize(
    ("target", "dtype", "instructions"),
    [
        ("cuda:sm_80", "float32", ["cp.async.cg", "fma.rn.f32", "ld.shared.v4"]),
        ("cuda:sm_80", "bfloat16", ["cp.async.cg", "ldmatrix", "mma.sync"]),
        (WGMMA, "bfloat16", ["cp.async.bulk.tensor", "wgmma.mma_async.sync.aligned.m64n256k16"]),
    ],
)
def test_large_matmul_uses_expected_instructions_without_spills(
    target, dtype, instructions, assemble, graph
):
    ptx, stacks = assemble(graph("R.matmul(a, b)", dtype, a=(4096, 4096), b=(4096, 4096)), target)
    assert stacks == [0] and all(text in ptx for text in instructions)


@pytest.mark.parametrize("width", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_attention_assembles_without_spills(width, assemble, graph):
    shapes = dict.fromkeys("qkv", (4, "n", 16, width))
    ptx, stacks = assemble(graph("R.nn.attention(q, k, v)", "bfloat16", **shapes), "cuda:sm_90a")
    assert not any(stacks) and "shfl.sync" in ptx and "ldmatrix.sync.aligned.m8n8.x4.trans" in ptx


@pytest.mark.parametrize("call", ["R.nn.gelu(x)", "R.nn.softmax(x)"])
def test_global_accesses_are_16_byte_vectors(call, assemble, graph):
    ptx, _ = assemble(graph(call, x=("n", 4096)), "cuda:sm_80")
    accesses = {word for word in ptx.split() if word.startswith(("ld.global", "st.global"))}
    assert accesses and all(word.endswith(("v4.b32", "v2.b64")) for word in accesses)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "bert", "vit", "resnet"])
def test_benchmark_models_assemble_without_spills(name, assemble):
    source = Path(__file__).parents[2] / "benchmarks" / "architectures.py"
    network, inputs = runpy.run_path(source)["create_model"](name, shallow=True)
    sizes = None
    if name == "minilm":  # A dynamic length generates every tiling.
        sizes = [{1: torch.export.Dim("length", max=512)}] * 2
    program = torch.export.export(network, inputs, dynamic_shapes=sizes)
    for target, precision in [("cuda:sm_80", "float32"), ("cuda:sm_90a", "fast")]:
        ptx, stacks = assemble(program, target, precision)
        assert len(stacks) > 5 and not any(stacks)
        assert ("ex2.approx" in ptx) == (name != "resnet")  # Attention is one kernel.
