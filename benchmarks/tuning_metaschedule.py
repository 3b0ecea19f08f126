"""The peer of `tuning.py`: Apache TVM's MetaSchedule. Run it with TVM's own Python.

    tuning_metaschedule.py tune DIR [NAME...]   256 trials a kernel; keeps libraries and costs
    tuning_metaschedule.py time DIR NAME        prints the median seconds of a call

TVM needs xgboost, scipy, psutil, cloudpickle and tornado for this. A trial's time is that of its
fastest call. On a machine that does other work, tune with TVM_NUM_THREADS=1 to keep that steady.
"""

import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tvm
from tuning_kernels import KERNELS
from tvm.s_tir import meta_schedule

TRIALS = 256
CORES = len(os.sched_getaffinity(0))


def get_cpu_seconds():
    kinds = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return sum(sum(resource.getrusage(kind)[:2]) for kind in kinds)


def time_fastest_call(library, device, _config, repeated_args):
    (arrays,), times, end = repeated_args, [], time.monotonic() + 0.1
    timer = library.time_evaluator(library.entry_name, device, number=1, repeat=3)
    while time.monotonic() < end:
        times += timer(*arrays).results
    return [min(times)]


def tune_kernels(directory, names):
    model = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": model, "num-cores": CORES})
    threads = int(os.environ["TVM_NUM_THREADS"])
    directory.mkdir(parents=True, exist_ok=True)
    for name in names or KERNELS:
        if (directory / f"{name}.json").exists():
            continue
        func = tvm.script.from_source(KERNELS[name])
        start, used = time.monotonic(), get_cpu_seconds()
        with tempfile.TemporaryDirectory() as work_directory:
            builder = meta_schedule.builder.LocalBuilder(max_workers=threads, timeout_sec=300)
            runner = meta_schedule.runner.LocalRunner(120, f_run_evaluator=time_fastest_call)
            database = meta_schedule.tune_tir(
                *(func, target, work_directory, TRIALS),
                builder=builder,
                runner=runner,
                num_tuning_cores=threads,
                seed=1,
            )
            del builder, runner  # Their processes end, so that their time is counted.
            cost = {"seconds": time.monotonic() - start, "cpu_seconds": get_cpu_seconds() - used}
            cost["trials"] = len(database.get_all_tuning_records())
            schedule = meta_schedule.tir_integration.compile_tir(database, func, target)
        tvm.compile(schedule.mod, target).export_library(str(directory / f"{name}.so"))
        (directory / f"{name}.json").write_text(json.dumps(cost))


def time_kernel(directory, name):
    func = tvm.script.from_source(KERNELS[name])
    shapes = [[int(size) for size in param.shape] for param in func.params]
    random = np.random.default_rng(0)
    arrays = [tvm.runtime.tensor(random.random(shape, np.float32)) for shape in shapes]
    library = tvm.runtime.load_module(str(directory / f"{name}.so"))
    timer = library.time_evaluator("main", tvm.cpu(), number=10, repeat=40)
    return statistics.median(timer(*arrays).results)


if __name__ == "__main__":
    os.environ.setdefault("TVM_NUM_THREADS", str(CORES))
    if sys.argv[1] == "tune":
        tune_kernels(Path(sys.argv[2]), sys.argv[3:])
    else:
        print(time_kernel(Path(sys.argv[2]), sys.argv[3]))
