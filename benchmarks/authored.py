"""Time the kernels of examples/ beside PyTorch, and a matmul of three loops beside NumPy.

Each engine runs in its own process. They alternate, and the best round's median is reported. Every
result is checked against PyTorch's eager one, or NumPy's. "copy" moves as many bytes as a kernel
reads and writes.
"""

import argparse
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TypeVar

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

ROWS = [(1, 4096), (32, 1024), (256, 1024), (4096, 4096)]
SIZES = {
    **dict.fromkeys(("add_rms_norm", "softmax", "swiglu", "rotary", "kv_cache"), ROWS),
    "flash_attention": [(12, 128, 64), (12, 512, 64), (8, 2048, 128)],
    "matmul": [
        *[(n, n, n) for n in (48, 64, 128, 256, 512, 1024, 2048)],
        *[(97, 101, 103), (511, 257, 1023), (1, 1000, 1000), (1000, 1, 1000), (7, 3001, 769)],
        *[(32, 1000, 1000), (2000, 33, 17), (1000, 4, 1000), (4, 4, 10**6), (32, 32, 10**5)],
    ],
}
#: Whether each matmul's A and B are stored transposed, and its dtype.
MATMULS = {
    "matmul": (False, False, "float32"),
    "matmul_nt": (False, True, "float32"),
    "matmul_tn": (True, False, "float32"),
    "matmul_float64": (False, False, "float64"),
}
SIZES |= dict.fromkeys(MATMULS, SIZES["matmul"])
GROUPS = {"rows": list(SIZES)[:5], "attention": ["flash_attention"], **{x: [x] for x in MATMULS}}
ENGINES = {
    "rows": ["tilery", "eager", "compiled", "copy"],
    "attention": ["tilery", "eager"],
    **{name: ["tilery", "numpy"] for name in MATMULS},
}


def create_matmul_kernel(transposes_a, transposes_b, dtype):
    from tilery.script import tirx as T

    m, n, k = map(TypeVar, "mnk")
    a_shape, b_shape = (k, m) if transposes_a else (m, k), (n, k) if transposes_b else (k, n)

    @T.prim_func
    def matmul(
        A: T.Buffer(a_shape, dtype), B: T.Buffer(b_shape, dtype), C: T.Buffer((m, n), dtype)
    ):
        for i, j in T.grid(m, n):
            C[i, j] = 0
            for p in range(k):
                C[i, j] += (A[p, i] if transposes_a else A[i, p]) * (
                    B[j, p] if transposes_b else B[p, j]
                )

    return matmul


@functools.cache
def compile_kernel(name):
    import tilery

    return tilery.compile(
        create_matmul_kernel(*MATMULS[name])
        if name in MATMULS
        else importlib.import_module(name).kernel
    )


def prepare_matmul_case(name, engine, m, n, k):
    random, (transposes_a, transposes_b, dtype) = np.random.default_rng(0), MATMULS[name]
    a, b, c = (random.standard_normal(shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    a, b = a.copy("F" if transposes_a else "C"), b.copy("F" if transposes_b else "C")
    if engine == "numpy":
        run = functools.partial(np.matmul, a, b, c)
    else:
        stored = a.T if transposes_a else a, b.T if transposes_b else b
        run = functools.partial(compile_kernel(name), *stored, c)
    run()
    expected = np.einsum("mk,kn->mn", a[::37], b, dtype="float64")  # It wakes no threads of BLAS.
    np.testing.assert_allclose(c[::37], expected, atol=1e-5 * k)
    return run


def create_inputs(name, size):
    import torch

    torch.manual_seed(0)
    rows, width = size[:2]
    first, second = torch.randn(size), torch.randn(size)
    if name == "rotary":
        angles = torch.outer(torch.arange(rows), 10000 ** -(torch.arange(64) / 64))
        return first.view(rows, -1, 128), torch.arange(rows), angles.cos(), angles.sin()
    if name == "kv_cache":
        caches = (torch.zeros(2 * rows, width) for _ in range(2))
        return first, second, torch.randperm(2 * rows)[:rows], *caches
    if name == "flash_attention":
        return first, second, torch.randn(size)
    return {"softmax": (first,), "swiglu": (first, second)}.get(name) or (
        first,
        second,
        torch.randn(width),
    )


def prepare_torch_case(name, engine, size):
    import torch

    inputs, reference = create_inputs(name, size), importlib.import_module(name).compute_reference
    if engine == "copy":
        element_count = {"softmax": 2, "rotary": 2, "kv_cache": 4}.get(name, 3) * inputs[0].numel()
        return functools.partial(
            torch.empty(element_count // 2).copy_, torch.randn(element_count // 2)
        )
    if engine == "eager":
        return functools.partial(reference, *inputs)
    expected = reference(*(x.clone() for x in inputs) if name == "kv_cache" else inputs)
    if engine == "tilery":
        outputs = () if name == "kv_cache" else (torch.empty_like(inputs[0]),)
        (run := functools.partial(compile_kernel(name), *inputs, *outputs))()
        result = outputs[0] if outputs else inputs[-2:]
    else:
        torch.compiler.reset()
        result = (run := functools.partial(torch.compile(reference, dynamic=False), *inputs))()
    for actual, expected_part in (
        zip(result, expected) if name == "kv_cache" else [(result, expected)]
    ):
        torch.testing.assert_close(actual[::7], expected_part[::7], rtol=1e-4, atol=1e-5)
    return run


def measure_microseconds(run, seconds):
    def time_batch(count):
        start = time.perf_counter()
        for _ in range(count):
            run()
        return (time.perf_counter() - start) / count

    count, times = max(1, int(1e-3 / time_batch(2))), []
    end = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        times.append(time_batch(count))
    return statistics.median(times) * 1e6


def list_cases(group):
    return [(name, size) for name in GROUPS.get(group, [group]) for size in SIZES[name]]


def measure_group(engine, group, seconds):
    if group == "compile":
        import torch

        example, inputs = (
            importlib.import_module("add_rms_norm"),
            create_inputs("add_rms_norm", (32, 1024)),
        )
        start = time.perf_counter()
        if engine == "tilery":
            compile_kernel("add_rms_norm")(*inputs, torch.empty_like(inputs[0]))
        else:
            torch.compile(example.compute_reference)(*inputs)
        return time.perf_counter() - start
    runs = (
        prepare_matmul_case(name, engine, *size)
        if name in MATMULS
        else prepare_torch_case(name, engine, size)
        for name, size in list_cases(group)
    )
    return [measure_microseconds(run, seconds) for run in runs]


def measure_in_subprocess(engine, group, seconds, **settings):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")} | settings
    command = [sys.executable, __file__, group, "--serve", engine, "--seconds", str(seconds)]
    return json.loads(subprocess.check_output(command, env=environment))


def report_group(group, options):
    engines = options.engines.split(",") if options.engines else ENGINES.get(group, ENGINES["rows"])
    rounds = [
        [measure_in_subprocess(e, group, options.seconds) for e in engines]
        for _ in range(options.rounds)
    ]
    best = dict(zip(engines, np.min(rounds, axis=0)))
    peers = [best[engine] for engine in engines if engine not in ("tilery", "copy")]
    columns = {f"{engine}, µs": times for engine, times in best.items()}
    if peers and "tilery" in best:
        columns["speedup"] = np.min(peers, axis=0) / best["tilery"]
    if {"copy", "tilery"} <= best.keys():
        columns["of copy"] = best["copy"] / best["tilery"]
    print(f"| kernel | size | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for row, (name, size) in enumerate(list_cases(group)):
        figures = (f"{x[row]:.0f}" if x[row] >= 100 else f"{x[row]:.3g}" for x in columns.values())
        print(f"| {name} | {'×'.join(map(str, size))} | {' | '.join(figures)} |")
    if "speedup" in columns:
        mean = statistics.geometric_mean(columns["speedup"])
        print(f"\nGeometric mean of the speedups: {mean:.2f}\n")


def report_compile_time():
    for engine in ("tilery", "compiled"):
        with tempfile.TemporaryDirectory() as cache_directory:
            caches = {
                "TILERY_CACHE_DIR": cache_directory,
                "TORCHINDUCTOR_CACHE_DIR": cache_directory,
            }
            seconds = measure_in_subprocess(engine, "compile", 0, **caches)
        print(f"add_rms_norm to its first result, with an empty cache, {engine}: {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*GROUPS, "compile", *GROUPS["rows"]]
    parser.add_argument("groups", nargs="*", default=[*known[:3], "compile"], help=", ".join(known))
    parser.add_argument("--engines", help="default: all that apply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each case in each round")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for group in options.groups:
        if group not in known:
            parser.error(f"Unknown group {group!r}.")
        if options.serve:
            print(json.dumps(measure_group(options.serve, group, options.seconds)))
        elif group == "compile":
            report_compile_time()
        else:
            report_group(group, options)


if __name__ == "__main__":
    main()
