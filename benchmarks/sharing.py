"""Measure the fraction of its throughput that a model keeps when another runs on the same cores."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from cases import MODEL_DIRECTORY, Case

import tilery

MIN_FRACTION = 0.4


def measure_throughput(path, inputs, start, seconds):
    model, count = tilery.compile(path), 0
    model(**inputs)
    time.sleep(start - time.time())
    while time.time() < start + seconds:
        model(**inputs)
        count += 1
    return count / (time.time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["minilm:1x16", "minilm:1x128"])
    parser.add_argument("--models", default=MODEL_DIRECTORY, help="where the ONNX files are kept")
    parser.add_argument("--seconds", type=float, default=2.0)
    options = parser.parse_args()
    pools = {
        "threads": ThreadPoolExecutor(2),
        "processes": ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    }
    print("| case | alone, calls/s | in two threads | in two processes |\n|---|---|---|---|")
    min_fraction = 1.0
    for case in map(Case.parse, options.cases):
        path = case.ensure_onnx_file(options.models)
        tilery.compile(path)

        def measure_concurrently(pool, count, path=path, case=case):
            job = path, case.create_inputs(), time.time() + 2, options.seconds
            return [
                f.result() for f in [pool.submit(measure_throughput, *job) for _ in range(count)]
            ]

        (alone,) = measure_concurrently(pools["threads"], 1)
        fractions = [
            [speed / alone for speed in measure_concurrently(pool, 2)] for pool in pools.values()
        ]
        min_fraction = min(min_fraction, *map(min, fractions))
        cells = " | ".join(f"{a:.0%}, {b:.0%}" for a, b in fractions)
        print(f"| {case} | {alone:.0f} | {cells} |", flush=True)
    sys.exit(f"A model kept less than {MIN_FRACTION:.0%}." if min_fraction < MIN_FRACTION else 0)


if __name__ == "__main__":
    main()
