"""Recording the task times of a model's parallel loops, as partitioned for any thread count."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.base import ArgumentError
from tilery.driver.compilation.details import Details
from tilery.runtime import jit
from tilery.runtime.host import get_thread_count
from tilery.runtime.model import Model, Program
from tilery.targets.cpu.objects import compile_cached
from tilery.targets.cpu.recording import Event, LogField, create_recording_module

if TYPE_CHECKING:
    from tilery.driver.models.model import CompiledModel

_INITIAL_CAPACITY = 1 << 12


@dataclass(frozen=True)
class KernelTimes:
    """One kernel call, in seconds."""

    name: str
    #: The time outside its parallel loops, since the end of the call before it.
    serial: float
    #: For each parallel loop and each of its threads, the chunks of that thread's range.
    loops: list[list[list[float]]]


class TaskRecorder:
    """Runs a graph function on the calling thread, with the tasks that it has for `threads`."""

    def __init__(self, model: CompiledModel, threads: int) -> None:
        artifact, name = model._artifact, model.signature.name
        self._steps = Details.from_bytes(artifact.details).steps.get(name, [])
        if not self._steps or artifact.target.kind != "cpu":
            raise ArgumentError(f"Cannot record {name!r}: it is not a graph of CPU kernel calls.")
        recording = compile_cached("recording", create_recording_module, artifact.target)[0]
        self._recorder = jit.link_code(recording, artifact.support)
        imports = self._recorder.addresses
        replacements = {x.removeprefix("record."): imports[x] for x in recording.symbols}
        get_address = jit.LinkedCode(artifact.code, imports | replacements).get_address
        signatures = {name: model.signature}
        program = Program(signatures, get_address, artifact.weights, get_thread_count(threads))
        self._model = Model(program)
        self._allocate_log(_INITIAL_CAPACITY)

    def _allocate_log(self, capacity: int) -> None:
        self._log = np.full(LogField.EVENTS + 3 * capacity, capacity, np.int64)
        self._model = self._model._with_timings(self._log)

    def record_call(
        self, inputs: Mapping[str, Any], isolates_chunks: bool = False
    ) -> tuple[Any, list[KernelTimes]]:
        """Return the outputs for `inputs`, and the times. A call that fills the log is repeated.

        With `isolates_chunks`, each chunk starts without the worker buffers of the one before.
        """
        log = self._log
        log[LogField.LENGTH], log[LogField.ISOLATES_CHUNKS] = 0, isolates_chunks
        outputs = self._model(**inputs)
        if (length := int(log[LogField.LENGTH])) > log[LogField.CAPACITY]:
            self._allocate_log(length)
            return self.record_call(inputs, isolates_chunks)
        events = log[LogField.EVENTS :].reshape(-1, 3)[:length]
        kernels: list[KernelTimes] = []
        loops: list[list[list[float]]] = []
        serial, durations = 0.0, np.diff(events[:, 2]) * 1e-9
        for (event, value), seconds in zip(events[1:, :2].tolist(), durations.tolist()):
            if event == Event.CHUNK:
                loops[-1][value].append(seconds)
            elif event == Event.LOOP:
                loops.append([[] for _ in range(value)])
                serial += seconds
            else:
                kernels.append(KernelTimes(self._steps[value].kernel, serial + seconds, loops))
                loops, serial = [], 0.0
        return outputs, kernels
