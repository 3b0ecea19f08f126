"""The simulator's implementation of the `Device` protocol."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilery.ir import Expr, Prim, Var, find
from tilery.ir.recursion import raise_recursion_limit
from tilery.runtime.cuda.image import Launch, TensorMap
from tilery.targets.cuda.simulator.hopper import HopperInstructions
from tilery.targets.cuda.simulator.memory import Fault, Memory, SyncState
from tilery.targets.cuda.simulator.threads import OFFSET_BITS, CheckFailed, SimulatorError, Threads
from tilery.targets.cuda.split_host_device import DeviceModule
from tilery.tensor import Alloc, Buffer, Declare, Load, PrimFunc, Store
from tilery.tensor.layouts import WARP_SIZE
from tilery.tensor.verify import make_underlined_error

#: The approximate number of threads, and bytes of shared memory, in one simulated batch of blocks.
_BATCH_THREADS, _BATCH_SHARED_BYTES = 1 << 14, 4 << 20


class Simulator:
    """A simulated device. After a failed check it skips launches until the next download."""

    def __init__(self, module: DeviceModule) -> None:
        self.module = module
        self.output_params = list(map(_find_output_params, module.functions))
        self.memories: dict[int, Memory] = {}
        self.statics: dict[Buffer, int] = {}
        self.memory_ids = itertools.count(1)
        self.time, self.has_failed = 1, False
        for alloc in find(module.functions, Alloc):
            if (buffer := alloc.buffer).scope == "static":
                zeros = np.zeros(getattr(buffer.shape[0], "value", 0), buffer.dtype.numpy)
                self.upload(address := self.allocate(zeros.nbytes), zeros)
                self.statics[buffer] = address >> OFFSET_BITS

    def use_stream(self, stream: int) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def allocate(self, size: int) -> int:
        self.memories[memory_id := next(self.memory_ids)] = Memory("global", size)
        return memory_id << OFFSET_BITS

    def free(self, address: int) -> None:
        del self.memories[address >> OFFSET_BITS]

    def _get_bytes(self, address: int, size: int, is_written: bool = False) -> np.ndarray:
        memory_id, start = divmod(address, 1 << OFFSET_BITS)
        if memory_id not in self.memories or start + size > self.memories[memory_id].size:
            raise SimulatorError(f"{size} bytes at {address:#x} are not allocated device memory.")
        if is_written:
            self.memories[memory_id].record_host_write(start, size)
        return self.memories[memory_id].data[start : start + size]

    def upload(self, address: int, data: np.ndarray) -> None:
        self._get_bytes(address, data.nbytes, True)[:] = data.reshape(-1).view(np.uint8)

    def download(self, address: int, out: np.ndarray) -> None:
        self.has_failed = False
        out.reshape(-1).view(np.uint8)[:] = self._get_bytes(address, out.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._get_bytes(destination, size, True)[:] = self._get_bytes(source, size)

    def create_graph(self, launches: Sequence[Launch]) -> _Graph:
        return _Graph(self, list(launches))

    def close(self) -> None:
        self.memories.clear()

    def launch(self, launch: Launch) -> None:
        function, kernel = self.module.functions[launch.kernel], self.module.kernels[launch.kernel]
        block_size = math.ceil(math.prod(launch.block) / WARP_SIZE) * WARP_SIZE
        shared_limit = _BATCH_SHARED_BYTES // max(kernel.shared_bytes, 1)
        batch_size = max(1, min(_BATCH_THREADS // block_size, shared_limit))
        start_time, block_count = self.time + 1, 0 if self.has_failed else math.prod(launch.grid)
        maps = [arg for arg in launch.args if isinstance(arg, TensorMap)]
        words = [maps.index(arg) if isinstance(arg, TensorMap) else arg for arg in launch.args]
        values = {
            param: np.array([word], np.int64).view(param.dtype.numpy)[0]
            for param, word in zip(find(function.params, Var), words, strict=True)
        }
        outputs = [values[p] for p in values if p in self.output_params[launch.kernel]]
        read_only: set[Expr] = {param for param, value in values.items() if value not in outputs}
        for first in range(0, block_count, batch_size):
            blocks = range(first, min(first + batch_size, block_count))
            sync = SyncState(blocks, block_size, start_time, self.time + 1)
            threads = Threads(launch, blocks, sync, self.memories)
            threads.run_instruction = HopperInstructions(threads, maps)
            threads.variables.update(values)
            threads.statics, threads.read_only = self.statics, read_only
            try:
                with np.errstate(all="ignore"), raise_recursion_limit():
                    threads.run_body(function.body, threads.exists)
            except CheckFailed as failed:
                message, details = failed.args
                record = [words[-1], self.module.messages.index(message), *details]
                self.upload(words[-2], np.array(record, np.int64))
                self.has_failed = True
                return
            except Fault as fault:
                raise _create_error(fault, kernel.name, function, threads) from None
            finally:
                self.time = sync.now


def _find_output_params(function: PrimFunc) -> set[Expr]:
    """Return the addresses of the buffers that a kernel may write, excluding copy sources."""
    calls = find(function, Prim)
    sources = {x.args[3] for x in calls if x.op == "inline_asm" and x.args[4:]}
    addressed = [x.args[0] for x in calls if x.op == "address_of" and x not in sources]
    accesses = (*find(function, Store), *addressed)
    modified = {x.buffer for x in accesses if isinstance(x, Load | Store)}
    return {view.address for view in find(function, Declare) if view.buffer in modified}


def _create_error(fault: Fault, name: str, function: PrimFunc, threads: Threads) -> SimulatorError:
    location = ""
    if fault.thread is not None:
        rank = int(fault.thread) + threads.sync.first_thread
        block, thread = divmod(rank, threads.sync.block_size)
        location = f", for thread {thread} of block {block}"
    message = f"{fault.kind.capitalize()} in {name}{location}: {fault.text}."
    error = SimulatorError(str(make_underlined_error(message, function, threads.current_node)))
    error.kind = fault.kind
    return error


@dataclass
class _Graph:
    simulator: Simulator
    launches: list[Launch]

    def update_launch(self, index: int, launch: Launch) -> None:
        self.launches[index] = launch

    def run(self) -> None:
        for launch in self.launches:
            self.simulator.launch(launch)

    def close(self) -> None:
        self.launches.clear()
