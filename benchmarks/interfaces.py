"""Time the same workload through each interface of Tilery and ONNX Runtime; then each command.

The interfaces alternate, and the best round's median is reported. Results are checked against ONNX
Runtime's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx.parser
import torch
import transformers
from cases import MODEL_DIRECTORY, Case
from engines import ENGINES
from pytorch import load_module
from suite import MAX_ERROR, compute_relative_error
from torch.utils._pytree import tree_leaves

import tilery
from tilery.driver.inspection.timing import measure_calls
from tilery.runtime.host import get_thread_count

ROWS = (
    *("add:8", "add:3000017", "kernel:8", "minilm:1x7", "minilm:5x203"),
    *("minilm:1x7@int8", "minilm:5x203@fast", "resnet", "whisper"),
)
GRAPH = """<ir_version: 9, opset_import: ["": 18]>
    added (float[n] a, float[n] b) => (float[n] c) { c = Add(a, b) }"""
KERNEL = """
@T.prim_func
def main(a: T.Buffer(("n",)), b: T.Buffer(("n",)), c: T.Buffer(("n",))):
    for i in range(a.shape[0]):
        c[i] = a[i] + b[i]
"""
#: Prints the seconds that each call took, and leaves the first result in a file.
C_PROGRAM = r"""
#include <stdio.h>
#include <time.h>
#include "model.h"

static double now(void) {{
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}}
static void *input(const char *name, size_t bytes) {{
  void *data = malloc(bytes);
  return fread(data, bytes, 1, fopen(name, "rb")) ? data : NULL;
}}
int main(void) {{
  {inputs}
  for (double first = now(), calls = 0; calls < 5 || now() - first < {seconds}; calls++) {{
    double start = now();
    model_main_call call = {{{{{threads}}}}};
    if (model_main(&call, {arguments})) return 1;
    if (!calls) fwrite({result}, {result_bytes}, 1, fopen("result.bin", "wb"));
    {frees}
    printf("%g\n", now() - start);
  }}
}}
"""


@dataclass
class Workload:
    source: Path
    #: The workload as an ONNX file, and a function that creates it as a PyTorch module.
    onnx: Path
    module: Callable | None
    inputs: dict
    precision: str = "float32"


def create_workload(row, directory, models):
    text, _, precision = row.partition("@")
    kind, _, size = text.partition(":")
    if kind not in ("add", "kernel"):
        case = Case.parse(text)
        path = case.ensure_onnx_file(models).absolute()
        return Workload(
            path, path, lambda: load_module(case), case.create_inputs(), precision or "float32"
        )
    onnx.save(onnx.parser.parse_model(GRAPH), graph := directory / "added.onnx")
    a, b, c = (np.random.default_rng(seed).random(int(size), np.float32) for seed in range(3))
    if kind == "add":
        return Workload(graph, graph, lambda: lambda a, b: a + b, {"a": a, "b": b})
    (script := directory / "kernel.py").write_text(KERNEL)
    return Workload(script, graph, None, {"a": a, "b": b, "c": c})


def run_command(directory, *words):
    line = [sys.executable, "-m", "tilery", *map(str, words)]
    return subprocess.run(line, cwd=directory, check=True, stdout=subprocess.PIPE).stdout


def build_c_program(model, inputs, result_bytes, directory, options):
    declared = []
    for name, data in inputs.items():
        data.tofile(directory / f"{name}.bin")
        declared.append(f'void *{name} = input("{name}.bin", {data.nbytes});')
        declared.append(f"int64_t {name}_shape[] = {{{', '.join(map(str, data.shape))}}};")
    results = [f"call.out_{output.name}.data" for output in model.outputs]
    text = C_PROGRAM.format(
        inputs="\n  ".join(declared),
        arguments=", ".join(f"{name}, {name}_shape" for name in inputs),
        result=results[0] if results else [*inputs][-1],
        result_bytes=result_bytes,
        frees=" ".join(f"free({data});" for data in results),
        **vars(options),
    )
    (directory / "main.c").write_text(text)
    subprocess.run(["cc", "-O2", "main.c", "./model.so"], cwd=directory, check=True)


def create_timers(workload, directory, options):
    """Return a function per interface for its median seconds and first output, and the expected
    output.
    """
    arrays, seconds, threads = workload.inputs, options.seconds, options.threads
    tensors = {name: torch.from_numpy(data) for name, data in arrays.items()}
    peer = ENGINES["onnxruntime"](workload.onnx, threads)
    feed = {name: data for name, data in arrays.items() if name != "c"}
    expected = peer(feed)[0]

    def create_python_timer(run):
        def time_calls():
            measure_calls(run, seconds / 2)  # Until the previous interface's threads have stopped.
            median = statistics.median(measure_calls(run, seconds))
            written = arrays.get("c", np.empty(0))  # A kernel returns nothing.
            written.fill(0)
            return median, written if (outputs := run()) is None else tree_leaves(outputs)[0]

        return time_calls

    def time_command():
        arguments = (
            workload.source,
            "inputs.npz",
            "--precision",
            workload.precision,
            "--threads",
            threads,
        )
        timing = json.loads(
            run_command(directory, "bench", *arguments, "--seconds", seconds, "--json")
        )
        run_command(directory, "run", *arguments, "-o", "outputs.npz")
        return timing["median_ms"] / 1e3, next(iter(np.load(directory / "outputs.npz").values()))

    def time_c_program():
        times = subprocess.check_output(["./a.out"], cwd=directory).split()
        return statistics.median(map(float, times)), np.fromfile(directory / "result.bin", "f4")

    source = workload.source if workload.module else tilery.script.load(workload.source)
    model = tilery.compile(source, precision=workload.precision, threads=threads)
    model.export(directory / "model.so", directory / "model.h")
    library = tilery.load(directory / "model.so", threads)
    build_c_program(model, arrays, expected.nbytes, directory, options)
    np.savez(directory / "inputs.npz", **arrays)
    backend = None
    if workload.module:
        torch.compiler.reset()
        settings = {"precision": workload.precision, "threads": threads}
        module = torch.compile(workload.module(), backend="tilery", options=settings)
        backend = create_python_timer(lambda: module(**tensors))
    return {
        "NumPy": create_python_timer(lambda: model(**arrays)),
        "torch tensors": create_python_timer(lambda: model(**tensors)),
        "`torch.compile`": backend,
        "`tilery bench`": time_command,
        "library, Python": create_python_timer(lambda: library(**arrays)),
        "library, C": time_c_program,
        "ONNX Runtime": create_python_timer(lambda: peer(feed)),
    }, expected


def measure_interfaces(workload, directory, options):
    """Return each interface's seconds, or None if it does not support the workload."""
    timers, expected = create_timers(workload, directory, options)
    best = dict.fromkeys(timers)
    for name in [name for name in timers if timers[name]] * options.rounds:
        seconds, result = timers[name]()
        error = compute_relative_error([np.asarray(result).ravel()], [expected.ravel()])
        if not error < MAX_ERROR[workload.precision]:
            sys.exit(f"{name} errs by {error:.0e} on {workload.source.name}.")
        best[name] = min(seconds, best[name] or seconds)
    return best


def time_commands(directory, options):
    """Print each command's time from start to exit, with a warm cache."""
    case = Case.parse("minilm:1x37")
    path = case.ensure_onnx_file(options.models).absolute()
    np.savez(directory / "inputs.npz", **case.create_inputs())
    print(f"\n| `tilery …` on {case} | seconds |\n|---|---|")
    for line in (
        *("--help", "run MODEL inputs.npz", "compile MODEL -o model.so", "run model.so inputs.npz"),
        *("check MODEL inputs.npz", "show MODEL", "explain MODEL", "profile MODEL inputs.npz"),
    ):
        words, times = [path if word == "MODEL" else word for word in line.split()], []
        for _ in range(options.rounds):
            start = time.perf_counter()
            run_command(directory, *words)
            times.append(time.perf_counter() - start)
        print(f"| `{line}` | {min(times):.2f} |", flush=True)


def format_seconds(seconds):
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.2g} µs" if seconds < 1e-4 else f"{seconds * 1e3:.3g} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usage = "CASE[@PRECISION] as for suite.py, add:SIZE, kernel:SIZE, or commands"
    parser.add_argument("rows", nargs="*", default=[*ROWS, "commands"], help=usage)
    parser.add_argument("--threads", type=int, default=get_thread_count(None))
    parser.add_argument("--models", default=MODEL_DIRECTORY, help="where the ONNX files are kept")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--seconds", type=float, default=0.25, help="for each interface in each round"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for row in options.rows:
        with tempfile.TemporaryDirectory() as name:
            if row == "commands":
                time_commands(Path(name), options)
                continue
            best = measure_interfaces(
                create_workload(row, Path(name), options.models), Path(name), options
            )
        if row == options.rows[0]:
            print(f"| | {' | '.join(best)} |\n{'|---' * (len(best) + 1)}|")
        print(f"| {row} | {' | '.join(map(format_seconds, best.values()))} |", flush=True)


if __name__ == "__main__":
    main()
