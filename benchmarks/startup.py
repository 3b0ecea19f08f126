"""Time and memory from the start of a process to a model's first result.

Each row is the fastest of several new processes. "load" includes the engine's imports, except for
`torch.compile`, where it is the first call alone. Memory is resident, in MB. The row
"other-weights" compiles a copy with perturbed weights, when the cache holds only other copies.
Tilery's sources are compiled to bytecode first, as an installer does. "to exit" includes the
background write of its cache entry, and five more runs.
"""

import argparse
import compileall
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cases import MODEL_DIRECTORY, Case
from engines import ENGINES


def read_memory_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure_child(engine, case, path, threads):
    case = Case.parse(case)
    inputs = case.create_inputs()
    if engine == "torch":
        import torch

        model = torch.compile(case.load_torch_model())
        inputs = {name: torch.from_numpy(data) for name, data in inputs.items()}
        run = torch.no_grad()(lambda inputs: model(**inputs))
        start = time.perf_counter()
        run(inputs)
    else:
        start = time.perf_counter()
        run = ENGINES[engine](path, int(threads))
    load = time.perf_counter() - start
    run(inputs)
    first = time.time()
    for _ in range(5):
        run(inputs)
    print(json.dumps([load, first, read_memory_mb("VmHWM"), read_memory_mb("VmRSS")]))


def start_once(engine, case, path, threads, cache):
    caches = {"TILERY_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
    command = [sys.executable, __file__, "--child", engine, str(case), path, str(threads)]
    start = time.time()
    output = subprocess.check_output(command, env=os.environ | caches, text=True)
    load, first, peak, running = json.loads(output.splitlines()[-1])
    return first - start, load, time.time() - start, peak, running


def save_perturbed_copy(source, destination, seed):
    """Save the model with each element of its float32 weights scaled by a factor near 1."""
    import numpy as np
    import onnx

    model, random = onnx.load(source), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 16:
            data = onnx.numpy_helper.to_array(tensor)
            data = data * (0.99 + 0.02 * random.random(data.shape, np.float32))
            tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))
    (data_path := destination.with_suffix(".data")).unlink(missing_ok=True)
    onnx.save(model, destination, save_as_external_data=True, location=data_path.name)


def main():
    import tilery
    from tilery.runtime.host import get_thread_count

    rows = ["cold", "other-weights", "warm", "exported", "onnxruntime", "openvino", "torch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="bert")
    parser.add_argument("--rows", default=",".join(rows), help="default: %(default)s")
    parser.add_argument("--models", default=MODEL_DIRECTORY, help="where the ONNX files are kept")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(Path(tilery.__file__).parent, quiet=2)
    case, threads = Case.parse(options.case), get_thread_count(None)
    model = case.ensure_onnx_file(options.models)
    size = sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*")) / 1e6
    print(f"{case}, {size:.0f} MB, {threads} threads\n")
    print("| | to first result, s | load, s | to exit, s | peak MB | running MB |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as warm_cache:
        for row in options.rows.split(","):
            if row == "torch" and not case.recipe.loader:
                continue
            engine, path = "tilery" if row in rows[:4] else row, model
            if row == "exported":
                path = Path(warm_cache, "model.so")
                command = [sys.executable, "-m", "tilery", "compile", model, "-o", path]
                environment = os.environ | {"TILERY_CACHE_DIR": warm_cache}
                subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            if row == "other-weights":
                start_once(engine, case, model, threads, warm_cache)
                path = Path(warm_cache, "perturbed.onnx")
            results = []
            for index in range(options.rounds + (row == "warm")):
                if row == "other-weights":
                    save_perturbed_copy(model, path, seed=index)
                with tempfile.TemporaryDirectory() as empty_cache:
                    cache = warm_cache if row in ("warm", "other-weights") else empty_cache
                    results.append(start_once(engine, case, path, threads, cache))
            name = {"tilery": f"tilery, {row}", "torch": "torch.compile, cold"}.get(engine, engine)
            print(
                "| {} | {:.2f} | {:.2f} | {:.2f} | {:.0f} | {:.0f} |".format(name, *min(results)),
                flush=True,
            )


if __name__ == "__main__":
    measure_child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
