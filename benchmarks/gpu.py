"""Run the CUDA tests on this machine's GPU, then time Tilery beside PyTorch, and print a table.

    python benchmarks/gpu.py

It needs the extras `cuda` and `dev` with a CUDA build of PyTorch, but no network or model files.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from architectures import create_model
from torch.nn import functional

import tilery

DEVICE = "cuda"
TEST_SECONDS = 240


def measure_seconds(run):
    """Return the median time per call over five rounds, with one synchronization per round."""
    for _ in range(5):
        run()
    rounds = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            run()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / 20)
    return statistics.median(rounds)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def check_result(model, inputs, expected, is_float32):
    for _ in range(3):  # The later calls are replays.
        error = (model(*inputs).float() - expected.float()).norm() / expected.float().norm()
        if not error <= (1e-4 if is_float32 else 2e-2):
            raise AssertionError(f"the relative error is {error:.2g}")


def time_kernel(function, shapes, dtype, target, peer=None):
    """Return Tilery's time, and PyTorch's for the same function or for `peer`."""
    examples = tuple(torch.randn(shape, dtype=dtype) for shape in shapes)
    compiled = tilery.compile(torch.export.export(Function(function), examples), target)
    inputs = [x.to(DEVICE) for x in examples]
    check_result(compiled, inputs, function(*inputs), dtype is torch.float32)
    peer_seconds = peer(*inputs) if peer else measure_seconds(lambda: function(*inputs))
    return measure_seconds(lambda: compiled(*inputs)), peer_seconds


def time_best_attention(*inputs):
    times, kinds = [], torch.nn.attention.SDPBackend
    for kind in (kinds.FLASH_ATTENTION, kinds.CUDNN_ATTENTION, kinds.EFFICIENT_ATTENTION):
        try:
            with torch.nn.attention.sdpa_kernel(kind):
                times.append(
                    measure_seconds(lambda: functional.scaled_dot_product_attention(*inputs))
                )
        except RuntimeError:  # Not every GPU has every one.
            continue
    return min(times)


def time_copy(x):
    destination = torch.empty_like(x)
    return measure_seconds(lambda: destination.copy_(x))


def time_model(name, precision, target):
    """Return both engines' times, synchronizing after each call as a caller at batch 1 does."""
    network, examples = create_model(name)
    program = torch.export.export(network, examples)
    compiled = tilery.compile(program, target, precision)
    inputs = [x.to(DEVICE) for x in examples]
    with torch.no_grad():
        check_result(compiled, inputs, network.to(DEVICE)(*inputs), precision == "float32")
        network = network if precision == "float32" else network.bfloat16()
        peer = torch.compile(network, mode="reduce-overhead")
        return [
            measure_seconds(lambda run=run: (run(*inputs), torch.cuda.synchronize()))
            for run in (compiled, peer)
        ]


def list_cases(target):
    """Yield each case's name, peer, target speedup, timing function and its arguments."""
    half, attend = torch.bfloat16, functional.scaled_dot_product_attention
    for gemm_target in [target, *[f"{target}+wgmma"] * target.endswith("90a")]:
        args = torch.matmul, [(4096, 4096)] * 2, half, gemm_target
        yield f"matmul 4096³ bfloat16, {gemm_target}", "cuBLAS", 0.95, time_kernel, args
    args = attend, [(4, 16, 2048, 64)] * 3, half, target, time_best_attention
    yield "attention 4×16×2048×64 bfloat16", "PyTorch's best", 0.9, time_kernel, args
    for name, function in [
        ("GELU", functional.gelu),
        ("softmax", lambda x: x.softmax(-1)),
        ("layer norm", lambda x: functional.layer_norm(x, x.shape[-1:])),
    ]:
        args = function, [(16384, 4096)], torch.float32, target, time_copy
        yield f"{name} 16384×4096 float32", "a copy", 0.85, time_kernel, args
    for name in ("minilm", "bert"):
        for precision in ("fast", "float32"):
            yield (
                f"{name} 1×128 {precision}",
                "torch.compile",
                2,
                time_model,
                (name, precision, target),
            )


def main():
    target = str(tilery.Target.create("cuda"))
    torch.backends.cuda.matmul.allow_tf32 = False
    tests = [sys.executable, "-m", "pytest", "-q", "-n", "8", "-m", "", "tests/cuda"]
    settings = {"cwd": Path(__file__).parent.parent, "env": os.environ | {"TILERY_TEST_GPU": "1"}}
    failed = bool(subprocess.run(["timeout", str(TEST_SECONDS), *tests], **settings).returncode)
    print(
        f"\n{torch.cuda.get_device_name()}, {target}: the tests {'FAILED' if failed else 'pass'}\n"
    )
    print(f"{'':44}{'Tilery µs':>10}{'peer µs':>10}{'ratio':>7}{'goal':>6}  peer")
    for name, peer, goal, measure, args in list_cases(target):
        try:
            tilery_seconds, peer_seconds = measure(*args)
            figures = f"{tilery_seconds * 1e6:10.1f}{peer_seconds * 1e6:10.1f}"
            figures += f"{peer_seconds / tilery_seconds:7.2f}{goal:6.2f}  {peer}"
        except (AssertionError, RuntimeError, tilery.TileryError) as error:
            failed, figures = True, f"  FAILED: {str(error).splitlines()[0]}"
        print(f"{name:44}{figures}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
