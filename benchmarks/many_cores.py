"""Simulate a model on more threads than this machine has, from measured task times.

One core runs each parallel loop as the model partitions it for the thread count, and times every
chunk, with the work that each thread repeats. The pool's policy is then replayed: a thread runs its
own range and then steals, and a stolen chunk takes the time that it took with nothing packed yet.
Each loop pays for a barrier. Everything outside the loops is serial, Python's part of a call too.

Efficiency is the real time on one thread / (threads × simulated time). The simulation leaves out
contention for memory bandwidth, and the transfers of activations between cores' caches.
"""

import argparse
import collections
import heapq
import math
import statistics
import time

import numpy as np
from cases import MODEL_DIRECTORY, SETS, Case

import tilery
from tilery.driver.inspection.tasks import TaskRecorder
from tilery.runtime.host import get_thread_count

#: Claiming a chunk from another thread's range moves a cache line.
STEAL_SECONDS = 0.1e-6
#: The first half of a round is a warm-up: a worker that has just woken may share its caller's core.
ROUND_SECONDS = 0.1


def simulate_loop(ranges, stolen_ranges):
    """Return the time at which the last thread finishes."""
    count, end = len(ranges), 0.0
    cursors = [0] * count
    # Each thread's time, its rank, the range that it claims from, and its last chunk there.
    threads = [(0.0, rank, rank, -1) for rank in range(count)]
    while threads:
        now, rank, last_owner, last_index = heapq.heappop(threads)
        owners = ((rank + step) % count for step in range(count))
        if (owner := next((x for x in owners if cursors[x] < len(ranges[x])), None)) is None:
            end = now
            continue
        index = cursors[owner]
        cursors[owner] += 1
        seconds = ranges[owner][index]
        if owner != rank:
            is_consecutive = (owner, index - 1) == (last_owner, last_index)
            seconds = max(seconds, 0 if is_consecutive else stolen_ranges[owner][index])
            seconds += STEAL_SECONDS
        heapq.heappush(threads, (now + seconds, rank, owner, index))
    return end


def compute_median_loops(kernel_runs):
    """Return the loops of one kernel call, with each chunk's median over the runs."""
    return [
        [np.median(runs, axis=0).tolist() for runs in zip(*loop_runs, strict=True)]
        for loop_runs in zip(*(kernel.loops for kernel in kernel_runs), strict=True)
    ]


def simulate_kernels(runs, isolated_runs, barrier_seconds):
    """Return for each kernel its simulated time, and the sum of all its tasks' times."""
    times, work = collections.Counter(), collections.Counter()
    for kernel_runs, isolated in zip(zip(*runs), zip(*isolated_runs), strict=True):
        name, serial = kernel_runs[0].name, statistics.median(x.serial for x in kernel_runs)
        times[name] += serial
        work[name] += serial
        for ranges, stolen in zip(*map(compute_median_loops, (kernel_runs, isolated))):
            times[name] += simulate_loop(ranges, stolen) + barrier_seconds * (len(ranges) > 1)
            work[name] += sum(map(sum, ranges))
    return times, work


def time_calls(model, inputs):
    """Return the median time of a call, after a warm-up."""
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 2:
        model(**inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 2 :])


def measure_call_overhead(model, inputs):
    """Return the time of a call outside its kernels."""
    timings = np.zeros(sum(kernel["calls"] for kernel in model.explain().kernels), np.int64)
    timed, overheads = model._with_timings(timings), []
    for _ in range(4):
        timings[:], start = 0, time.perf_counter()
        timed(**inputs)
        overheads.append(time.perf_counter() - start - timings.sum() * 1e-9)
    return statistics.median(overheads[1:])


def simulate_case(case, options):
    """Return the real seconds by thread count, the simulated seconds, and each kernel's times."""
    path, inputs = case.ensure_onnx_file(options.models), case.create_inputs()
    models = {
        threads: tilery.compile(path, options.target, options.precision, threads)
        for threads in (1, get_thread_count(None))
    }
    thread_counts = sorted({*models, *options.threads})
    recorders = {threads: TaskRecorder(models[1], threads) for threads in thread_counts}
    real, runs = collections.defaultdict(list), collections.defaultdict(list)
    for _ in range(options.rounds):
        for threads, model in models.items():
            real[threads].append(time_calls(model, inputs))
        for threads, recorder in recorders.items():
            for is_isolated in (True, False):
                runs[threads, is_isolated].append(recorder.record_call(inputs, is_isolated)[1])
    kernels = {
        x: simulate_kernels(runs[x, False], runs[x, True], options.barrier * 1e-6 * math.log2(x))
        for x in thread_counts
    }
    overhead = measure_call_overhead(models[1], inputs)
    simulated = {threads: overhead + times.total() for threads, (times, _) in kernels.items()}
    return {threads: statistics.median(x) for threads, x in real.items()}, simulated, kernels


def print_kernels(kernels, threads):
    """Print the kernels that lose most. Their work above that of one thread is repeated."""
    (single, _), (times, work) = kernels[1], kernels[threads]
    for name in sorted(times, key=lambda x: single[x] / threads - times[x])[:12]:
        print(
            f"    {name:44.44} {times[name] * 1e6:8.1f} µs on {threads} threads, efficiency "
            f"{single[name] / threads / times[name]:4.0%}, work {work[name] / single[name]:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["suite"], help="as for suite.py")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument(
        "--barrier", type=float, default=0.5, help="µs, times log2(threads); default: %(default)s"
    )
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--models", default=MODEL_DIRECTORY, help="where the ONNX files are kept")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--kernels", action="store_true", help="list the kernels that lose most")
    options = parser.parse_args()
    cores = get_thread_count(None)
    barriers = (f"{options.barrier * math.log2(x):.2g} µs on {x}" for x in options.threads)
    print(f"A barrier costs {', '.join(barriers)} threads.\n")
    columns = " | ".join(f"{threads} threads: ms (efficiency)" for threads in options.threads)
    print(f"| case | 1 thread: ms | {cores} threads: real, simulated ms | {columns} |")
    print("|---" * (3 + len(options.threads)) + "|")
    efficiencies = collections.defaultdict(list)
    for text in (text for name in options.cases for text in SETS.get(name, [name])):
        real, simulated, kernels = simulate_case(case := Case.parse(text), options)
        cells = [f"{real[1] * 1e3:.2f}", f"{real[cores] * 1e3:.2f}, {simulated[cores] * 1e3:.2f}"]
        for threads in options.threads:
            efficiencies[threads].append(real[1] / threads / simulated[threads])
            cells.append(f"{simulated[threads] * 1e3:.3f} ({efficiencies[threads][-1]:.0%})")
        print(f"| {case!s:13} | {' | '.join(cells)} |", flush=True)
        for threads in options.threads if options.kernels else ():
            print_kernels(kernels, threads)
    means = (f"{statistics.geometric_mean(x):.0%} on {n}" for n, x in efficiencies.items())
    print(f"\nGeometric mean of the efficiency: {', '.join(means)} threads.")


if __name__ == "__main__":
    main()
