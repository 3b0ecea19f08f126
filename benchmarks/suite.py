"""Time Tilery beside ONNX Runtime and OpenVINO.

Each engine has its own process, which is stopped while another is timed. They alternate in
short rounds, as the machine's speed drifts within seconds, and the speedup is the median of the
rounds' ratios. The error is the relative norm of the difference from ONNX Runtime in float32, for
the worst output of the last timed call.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time

import numpy as np
from cases import MODEL_DIRECTORY, RECIPES, SETS, Case
from engines import AVX2_TARGETS, ENGINES

from tilery import Target
from tilery.runtime.cache import wait_for_stores
from tilery.runtime.host import get_thread_count

REFERENCE = "onnxruntime"
MAX_ERROR = {"float32": 2e-5, "fast": 2e-2, "int8": 1e-1}


def serve_requests(pipe, engine, *options):
    run = ENGINES[engine](*options)
    wait_for_stores()  # This process is stopped between rounds, and killed at the end.
    while True:
        inputs, seconds = pipe.recv()
        outputs, times = run(inputs), []
        warm = time.perf_counter() + seconds / 5
        while time.perf_counter() < warm:
            run(inputs)
        while seconds and (len(times) < 3 or sum(times) < seconds):
            start = time.perf_counter()
            outputs = run(inputs)
            times.append(time.perf_counter() - start)
        pipe.send((statistics.median(times or [0]), [np.array(output) for output in outputs]))


class Worker:
    def __init__(self, engine, *options):
        self.engine, context = engine, multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=serve_requests, args=(child_pipe, engine, *options))
        self.process.start()
        child_pipe.close()

    def time_calls(self, inputs, seconds):
        """Return the median seconds of a call, and the outputs."""
        try:
            os.kill(self.process.pid, signal.SIGCONT)
            self.pipe.send((inputs, seconds))
            result = self.pipe.recv()
        except (EOFError, OSError):
            sys.exit(f"{self.engine} failed.")
        os.kill(self.process.pid, signal.SIGSTOP)
        return result


def compute_relative_error(outputs, expected):
    pairs = zip(outputs, expected, strict=True)
    errors = [np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in pairs]
    return float(np.max(errors))


@contextlib.contextmanager
def start_workers(engines, *settings):
    workers = {name: Worker(name, *settings) for name in engines}
    try:
        yield workers
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.process.join()


def time_engines(workers, inputs, options):
    """Return each engine's milliseconds, and the outputs of its last call."""
    rounds = [
        {name: worker.time_calls(inputs, options.seconds) for name, worker in workers.items()}
        for _ in range(options.rounds)
    ]
    result = {}
    for name in workers:
        times = [times_by_engine[name][0] * 1e3 for times_by_engine in rounds]
        result[name] = {"ms": statistics.median(times), "rounds": times}
    return result, {name: outputs for name, (_, outputs) in rounds[-1].items()}


def measure_cases(cases, engines, options):
    """Yield each engine's milliseconds and error for each of `cases`, which share one file."""
    path = cases[0].ensure_onnx_file(options.models)
    settings = (path, options.threads, options.precision, options.target)
    with start_workers(dict.fromkeys([*engines, REFERENCE]), *settings) as workers:
        for case in cases:
            inputs = case.create_inputs()
            expected = {name: worker.time_calls(inputs, 0)[1] for name, worker in workers.items()}
            timed_workers = {name: workers[name] for name in engines}
            result, outputs = time_engines(timed_workers, inputs, options)
            for name in engines:
                result[name]["error"] = compute_relative_error(outputs[name], expected[REFERENCE])
            yield case, result


def compute_speedup(result):
    """Return Tilery's speedup over the fastest peer, or None if either was not timed."""
    peers = [figures["rounds"] for name, figures in result.items() if name != "tilery"]
    if not peers or "tilery" not in result:
        return None
    return float(np.median(np.divide(peers, result["tilery"]["rounds"]), axis=1).min())


def create_parser(description, cases_help):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=["suite"], help=cases_help)
    parser.add_argument("--engines", default=",".join(ENGINES), help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=get_thread_count(None))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--models", default=MODEL_DIRECTORY, help="where the ONNX files are kept")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each engine in each round")
    parser.add_argument("--json", help="a file to write the figures to")
    return parser


def select_engines(options):
    engines, host = options.engines.split(","), Target.create("cpu")
    if unknown := set(engines) - set(ENGINES):
        sys.exit(f"Unknown engines: {', '.join(unknown)}. Known: {', '.join(ENGINES)}.")
    if options.target in AVX2_TARGETS and host.vector_bits > 256 and REFERENCE in engines:
        print("ONNX Runtime cannot be limited to AVX2, so it is not timed.")
        engines.remove(REFERENCE)
    return engines


def print_table(measurements, engines, options, title):
    """Print each case as it is measured, then the geomean. Return the results by case name."""
    host = Target.create("cpu")
    print(f"{options.target} on {host.model}, {options.threads} threads, {title}\n")
    print(f"| case | {' | '.join(f'{name} ms (error)' for name in engines)} | speedup |")
    print("|---" * (len(engines) + 2) + "|")
    results = {}
    for case, result in measurements:
        results[str(case)] = result
        texts = {name: f"{x['ms']:8.2f} ({x['error']:.1e})" for name, x in result.items()}
        cells = [texts.get(name, "unsupported") for name in engines]
        speedup_text = f"{compute_speedup(result):.2f}" if compute_speedup(result) else "-"
        print(f"| {case!s:17} | {' | '.join(cells)} | {speedup_text} |", flush=True)
    if all(speedups := list(map(compute_speedup, results.values()))):
        print(f"\nOver the faster peer: geomean {statistics.geometric_mean(speedups):.2f}.")
    if options.json:
        with open(options.json, "w") as file:
            json.dump(results, file, indent=1)
    return results


def main():
    cases_help = f"sets ({', '.join(SETS)}), or MODEL[:BATCH[xLENGTH]] of {', '.join(RECIPES)}"
    parser = create_parser(__doc__, cases_help)
    parser.add_argument("--precision", default="float32", choices=MAX_ERROR)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Leave no stopped worker behind.
    engines, by_file = select_engines(options), {}
    for text in (text for name in options.cases for text in SETS.get(name, [name])):
        case = Case.parse(text)
        by_file.setdefault(case.ensure_onnx_file(options.models), []).append(case)
    measurements = (
        item for cases in by_file.values() for item in measure_cases(cases, engines, options)
    )
    results = print_table(measurements, engines, options, options.precision)
    max_error = MAX_ERROR[options.precision]
    if failures := [
        c for c, r in results.items() if "tilery" in r and not r["tilery"]["error"] < max_error
    ]:
        sys.exit(f"Tilery's error is above {max_error} on {', '.join(failures)}.")


if __name__ == "__main__":
    main()
