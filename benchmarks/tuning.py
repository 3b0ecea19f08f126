"""What tuning gains, what its learned search gains over a random one, and against MetaSchedule.

    tuning.py kernels [NAME...] [--budget 20] [--metaschedule DIRECTORY]
    tuning.py models [CASE...] [--budget 60] [--models DIRECTORY] [--target T] [--cache-kib L1 L2]

`--metaschedule` names the output of `tuning_metaschedule.py tune`; `$TVM_PYTHON` times it.
Databases are temporary, unless `--keep` names a directory in which to keep and reuse them.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cases import MODEL_DIRECTORY, SETS, Case
from tuning_kernels import KERNELS

import tilery
from tilery.driver.inspection.timing import measure_calls
from tilery.tuning import Database, EvolutionarySearch, RandomSearch

SEARCHES = {"learned": EvolutionarySearch, "random": RandomSearch}


def tune_and_compile(source, stem, options, target="cpu", **settings):
    """Return the tuned model and the report, which is saved beside the database."""
    database, saved = stem.with_suffix(".db"), stem.with_suffix(".json")
    if not saved.exists():
        report = tilery.tune(
            source, options.budget, database, target=target, progress=False, **settings
        )
        saved.write_text(json.dumps(report.to_json()))
    return tilery.compile(source, target, database=database), json.loads(saved.read_text())


def get_best_schedule_seconds(database):
    """Return the tuner's time for the best schedule that uses none of the library's templates."""
    trials = Database(database).trials()
    return min((t.seconds for t in trials if t.seconds and "trace" in t.candidate), default=np.nan)


def time_alternately(timers, count):
    """Return the best round's median for each of `timers`."""
    rounds = []
    for _ in range(count):
        rounds.append([])
        for timer in timers.values():
            time.sleep(0.05)  # For the threads of the previous engine to stop spinning.
            rounds[-1].append(timer())
    return dict(zip(timers, map(min, zip(*rounds))))


def create_timer(model, arrays, seconds):
    return lambda: statistics.median(measure_calls(lambda: model(*arrays), seconds))


def create_aligned_array(shape, random):
    memory = random.random(int(np.prod(shape)) + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: int(np.prod(shape))].reshape(shape)


def report_kernel(name, directory, options):
    func = tilery.parse(KERNELS[name])
    models, reports = {"untuned": tilery.compile(func)}, {}
    for kind, search in SEARCHES.items():
        models[kind], reports[kind] = tune_and_compile(
            func, directory / f"{name} {kind}", options, search=search
        )
    arrays = [
        create_aligned_array(p.shape, np.random.default_rng(0)) for p in models["untuned"].inputs
    ]
    expected = [array.copy() for array in arrays]
    tilery.interpret(func)(*expected)
    for model in models.values():
        arrays[-1][...] = np.nan
        model(*arrays)
        np.testing.assert_allclose(arrays[-1], expected[-1], rtol=1e-4)
    timers = {kind: create_timer(model, arrays, 0.2) for kind, model in models.items()}
    peer = options.metaschedule
    has_peer = peer and (peer / f"{name}.json").exists()
    if has_peer:
        script = Path(__file__).with_name("tuning_metaschedule.py")
        command = [os.environ.get("TVM_PYTHON", sys.executable), script, "time", peer, name]
        timers["MetaSchedule"] = lambda: float(subprocess.check_output(command))
    times, report = time_alternately(timers, 3), reports["learned"]
    line = f"{name:16}" + "".join(f"  {kind} {t * 1e6:.1f} µs" for kind, t in times.items())
    for kind in SEARCHES:
        best_seconds = get_best_schedule_seconds(directory / f"{name} {kind}.db")
        line += f"  {kind}'s best schedule {best_seconds * 1e6:.1f} µs"
    line += f"  {report['trials'] / report['seconds']:.1f} trials/s in {report['seconds']:.1f} s"
    if has_peer:
        cost = json.loads((peer / f"{name}.json").read_text())
        # The history's times, as fractions of its untuned time, apply to the untuned time here.
        history = report["kernels"][0]["history"]
        goal = times["MetaSchedule"] / times["untuned"] * history[0][1]
        reached = [at for at, seconds in history if seconds <= goal]
        if min(times["learned"], times["untuned"]) > times["MetaSchedule"] or not reached:
            line += "  MetaSchedule's speed not reached"
        else:
            line += f"  MetaSchedule's speed after {reached[0]:.1f} s"
        line += f" ({cost['trials']} trials, {cost['seconds']:.0f} s)"
    print(line, flush=True)


def report_model(case, directory, options):
    path, inputs = case.ensure_onnx_file(options.models), case.create_inputs()
    sizes = {name: array.shape for name, array in inputs.items()}
    target, models = tilery.Target.create(options.target), {}
    if options.cache_kib:
        models["default"] = tilery.compile(path, target)
        l1_bytes, l2_bytes = (size << 10 for size in options.cache_kib)
        target = dataclasses.replace(target, l1_bytes=l1_bytes, l2_bytes=l2_bytes)
    models["untuned"], stem = tilery.compile(path, target), directory / str(case)
    models["tuned"], report = tune_and_compile(path, stem, options, target, sizes=sizes)
    arrays = [inputs[parameter.name] for parameter in models["untuned"].inputs]
    results = [models[kind](*arrays) for kind in ("untuned", "tuned")]
    for expected, actual in zip(*(r if isinstance(r, tuple) else (r,) for r in results)):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
    times = time_alternately(
        {kind: create_timer(compiled, arrays, 0.2) for kind, compiled in models.items()}, 15
    )
    print(
        f"{case!s:14}",
        *(f" {kind} {seconds * 1e3:.2f} ms" for kind, seconds in times.items()),
        f" ({report['trials']} trials in {report['seconds']:.0f} s predicted "
        f"{report['speedup']:.2f}×)",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["kernels", "models"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--budget", type=float)
    parser.add_argument("--metaschedule", type=Path)
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY)
    parser.add_argument("--target", default="cpu", help="the target of `models`")
    parser.add_argument("--cache-kib", type=int, nargs=2, help="wrong L1 and L2 sizes for it")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    options.budget = options.budget or (20 if options.what == "kernels" else 60)
    with tempfile.TemporaryDirectory() as scratch:
        directory = options.keep or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        if options.what == "kernels":
            for name in options.names or KERNELS:
                report_kernel(name, directory, options)
        else:
            for name in options.names or SETS["suite"]:
                report_model(Case.parse(name), directory, options)


if __name__ == "__main__":
    main()
