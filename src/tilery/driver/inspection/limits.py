"""The host's peak FLOP rate and memory bandwidth, measured with generated kernels."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.base import Target
from tilery.driver.compilation.artifacts import compile_artifact
from tilery.driver.inspection.timing import measure_calls
from tilery.ir import Var, ramp
from tilery.runtime.memory import allocate_huge_pages
from tilery.runtime.model import Model
from tilery.script import tirx as T
from tilery.tensor import Body, Buffer, FunctionAttrs, PrimFunc

_STREAMS, _SECONDS = 4, 0.15
_MIN_CPU_SHARE = 0.8
_MIN_BYTES, _MAX_BYTES, _READ_BYTES = 1 << 16, 1 << 29, 1 << 27


@dataclass(frozen=True)
class Limits:
    #: Of plain float32 multiply-adds. Kernels that need fewer multiplications can exceed it.
    gflops: float
    #: Of reading `working_set` bytes repeatedly, from whichever cache or memory holds them.
    gbps: float
    working_set: int
    #: The CPU time that the threads got during these measurements, over the elapsed time.
    cpu_share: float

    @property
    def are_valid(self) -> bool:
        """Whether the threads had their cores to themselves. Idle ones spin, and so count too."""
        return self.cpu_share >= _MIN_CPU_SHARE


@T.inline
def _emit_fma_loop(data: Buffer, iterations: Var, chains: int, lanes: int) -> Any:
    for worker in T.parallel(data.shape[0]):
        registers = T.alloc_buffer((chains, lanes))
        accumulators = [registers[chain, ramp(0, 1, lanes)] for chain in T.static_range(chains)]
        operand = T.bind(data[worker, 0, ramp(0, 1, lanes)])
        for chain, accumulator in enumerate(accumulators):
            T.store(accumulator, data[worker, chain, ramp(0, 1, lanes)])
        for _ in T.serial(iterations):
            for accumulator in accumulators:
                T.store(accumulator, T.fma(operand, operand, accumulator))
        for chain, accumulator in enumerate(accumulators):
            data[worker, chain, ramp(0, 1, lanes)] = accumulator * operand


@T.inline
def _emit_read_loop(data: Buffer, out: Buffer, iterations: Var, lanes: int) -> Any:
    for worker in T.parallel(data.shape[0]):
        registers = T.alloc_buffer((2 * _STREAMS, lanes))
        accumulators = [
            registers[index, ramp(0, 1, lanes)] for index in T.static_range(2 * _STREAMS)
        ]
        for accumulator in accumulators:
            T.store(accumulator, 0.0)
        for _, step in T.grid(iterations, data.shape[2]):
            for index, accumulator in enumerate(accumulators):
                span = T.meta_var(ramp(index % 2 * lanes, 1, lanes))
                T.store(accumulator, accumulator + data[worker, index // 2, step, span])
        out[worker, ramp(0, 1, lanes)] = sum(accumulators[1:], accumulators[0])


def measure_limits(target: Target, threads: int, working_set: int) -> Limits:
    lanes, chains = target.vector_bits // 32, target.vector_registers * 3 // 4
    workers, steps, iterations = Var("workers"), Var("steps"), Var("iterations")
    attrs: FunctionAttrs = {"tirx.is_scheduled": True, "trusted": True, "preserve_sum_order": True}

    def compile_kernel(params: tuple[Buffer | Var, ...], body: Body) -> Model:
        artifact = compile_artifact(PrimFunc(params, body, attrs), target, "float32")
        return Model(artifact.load_program(threads))

    cpu_shares = []

    def measure_best(run: Callable[[], object]) -> float:
        cpu_start, start = time.process_time(), time.perf_counter()
        seconds = min(measure_calls(run, _SECONDS))
        cpu_shares.append((time.process_time() - cpu_start) / (time.perf_counter() - start))
        return seconds

    values = Buffer.create("values", (workers, chains, lanes), "float32")
    run_fma = compile_kernel(
        (values, iterations), _emit_fma_loop(values, iterations, chains, lanes)
    )
    zeros, count = np.zeros((threads, chains, lanes), np.float32), 1 << 20
    gflops = 2e-9 * zeros.size * count / measure_best(lambda: run_fma(zeros, count))

    data = Buffer.create("data", (workers, _STREAMS, steps, 2 * lanes), "float32")
    out = Buffer.create("out", (workers, lanes), "float32")
    read = compile_kernel((data, out, iterations), _emit_read_loop(data, out, iterations, lanes))
    unit = threads * _STREAMS * 2 * lanes * 4
    size = -(-min(max(working_set, _MIN_BYTES), _MAX_BYTES) // unit) * unit
    ones = allocate_huge_pages(size).view(np.float32).reshape(threads, _STREAMS, -1, 2 * lanes)
    ones[...] = 1  # Pages that were never written would all be one page.
    accumulators, repeats = np.empty((threads, lanes), np.float32), max(1, _READ_BYTES // size)
    seconds = measure_best(lambda: read(ones, accumulators, repeats))
    return Limits(gflops, 1e-9 * size * repeats / seconds, size, min(cpu_shares) / threads)
