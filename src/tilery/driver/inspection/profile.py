"""Per-kernel timing of a compiled function."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.base import ArgumentError
from tilery.driver.compilation.details import Details, KernelStep
from tilery.driver.inspection.limits import Limits, measure_limits
from tilery.driver.inspection.timing import format_table, measure_calls
from tilery.ir import Expr, Var, find
from tilery.lower.kernels import KernelOrigin
from tilery.runtime.arguments import bind_arguments
from tilery.runtime.artifact import Artifact
from tilery.runtime.dlpack import as_numpy
from tilery.runtime.model import Model
from tilery.tensor import Buffer
from tilery.tensor.binding import solve_constant_sizes
from tilery.tensor.evaluate import evaluate

_SECONDS, _MAX_RUNS = 0.5, 2000
_MAX_LINE_LENGTH = 84


@dataclass(frozen=True)
class KernelProfile:
    """All calls of one kernel in one run. Its work is None where that is not known."""

    name: str
    fused: tuple[str, ...]
    calls: int
    seconds: float
    flops: float | None
    bytes: float | None
    #: The names of its source nodes in the model, for all calls in order.
    nodes: tuple[str, ...] = ()
    #: For each distinct call, the shapes of its inputs and outputs and any GEMM's M, N and K.
    shapes: tuple[str, ...] = ()

    @property
    def gflops(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None

    @property
    def gbps(self) -> float | None:
        return self.bytes / self.seconds / 1e9 if self.bytes and self.seconds else None

    def describe_origin(self) -> list[str]:
        """Return a line that abbreviates `nodes` and one for `shapes`, unless they are empty."""
        names = [name if name.isprintable() else repr(name) for name in self.nodes]
        lines = _abbreviate_list(names, ", "), _abbreviate_list(self.shapes, "; ")
        return [line for line in lines if line]


def _abbreviate_list(items: Sequence[str], separator: str) -> str:
    """Join the first of `items`, and as many others as fit in `_MAX_LINE_LENGTH`."""
    ends = itertools.accumulate(len(item + separator) for item in items)
    count = max(1, sum(end <= _MAX_LINE_LENGTH for end in ends))
    omitted = f" and {len(items) - count} more" if len(items) > count else ""
    return separator.join(items[:count]) + omitted


@dataclass(frozen=True, repr=False)
class Profile:
    """Medians over `runs` calls. The kernels that take longest come first."""

    title: str
    seconds: float
    runs: int
    limits: Limits
    kernels: list[KernelProfile]

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for row, kernel in zip(data["kernels"], self.kernels):
            row |= {"gflops": kernel.gflops, "gbps": kernel.gbps}
        return data

    def summary(self) -> str:
        kernel_seconds = sum(kernel.seconds for kernel in self.kernels)
        summary = (
            f"{self.seconds * 1e3:.3f} ms a call, {kernel_seconds * 1e3:.3f} ms of it in kernels. "
            f"Limits: {self.limits.gflops:.0f} GFLOP/s of float32 FMA, {self.limits.gbps:.0f} GB/s "
            f"reading {self.limits.working_set / 1e6:.1f} MB."
        )
        if self.limits.are_valid:
            return summary
        share = f"the threads ran for only {self.limits.cpu_share:.0%} of the time"
        return f"{summary} The machine is busy: {share}, so these figures are unreliable."

    def table(self) -> list[list[str]]:
        """Return a header row, and one row for each kernel."""

        def format_rate(value: float | None, limit: float) -> list[str]:
            return ["-", "-"] if value is None else [f"{value:.1f}", f"{value / limit:.0%}"]

        total_seconds = sum(kernel.seconds for kernel in self.kernels) or 1
        return [["kernel", "calls", "ms", "share", "GFLOP/s", "of limit", "GB/s", "of limit"]] + [
            [
                *(
                    k.name,
                    str(k.calls),
                    f"{k.seconds * 1e3:.3f}",
                    f"{k.seconds / total_seconds:.1%}",
                ),
                *format_rate(k.gflops, self.limits.gflops),
                *format_rate(k.gbps, self.limits.gbps),
            ]
            for k in self.kernels
        ]

    def __repr__(self) -> str:
        header, *rows = format_table(self.table()).split("\n")
        lines = [self.title, self.summary(), "", header]
        for row, kernel in zip(rows, self.kernels):
            lines += [row, *(f"  {line}" for line in kernel.describe_origin())]
        return "\n".join(lines)


def profile_model(
    model: Model, artifact: Artifact, precision: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Profile:
    signature, details = model.signature, Details.from_bytes(artifact.details)
    if signature.is_graph and signature.name not in details.tensors:
        raise ArgumentError(
            f"Cannot profile {signature.name!r}: a module of the stage 'memory' or 'dispatch' has "
            "no list of kernel calls. Compile the stage 'kernels' or an earlier one."
        )
    values = bind_arguments(signature, args, kwargs)
    for index, parameter in enumerate(signature.inputs):
        if parameter.written:  # Many runs in place must not modify the caller's tensor.
            values[index] = _copy_with_strides(values[index])
    steps = details.steps.get(signature.name, [])
    timings = np.zeros(len(steps), np.int64)
    timed = model._with_timings(timings)
    result = timed(*values)
    snapshots = [timings.copy()]

    def run_once() -> None:
        timed(*values)
        snapshots.append(timings.copy())

    wall_times = measure_calls(run_once, _SECONDS, _MAX_RUNS)
    seconds = float(np.median(wall_times))

    results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    tensor_bytes = sum(getattr(value, "nbytes", 0) for value in values + results)
    if signature.is_graph:
        inputs, outputs = details.tensors[signature.name]
        sizes = _bind_sizes([*zip(inputs, values), *zip(outputs, results)])
        step_seconds = np.median(np.diff(snapshots, axis=0), axis=0) * 1e-9
        kernels = _group_by_kernel(steps, step_seconds, sizes)
    else:
        kernels = [KernelProfile(signature.name, (), 1, seconds, None, tensor_bytes)]
    limits = measure_limits(artifact.target, model.threads, artifact.weights.size + tensor_bytes)
    title = f"{signature.name} on {artifact.target}, {precision}, {model.threads} threads"
    return Profile(title, seconds, len(wall_times), limits, kernels)


def _copy_with_strides(tensor: Any) -> Any:
    tensor = as_numpy(tensor)
    if not isinstance(tensor, np.ndarray) or not tensor.size:
        return tensor
    low, high = np.lib.array_utils.byte_bounds(tensor)
    memory, start = bytearray(high - low), tensor.ctypes.data - low
    copy: np.ndarray = np.ndarray(tensor.shape, tensor.dtype, memory, start, tensor.strides)
    copy[...] = tensor
    return copy


def _bind_sizes(pairs: Sequence[tuple[Buffer | Var, Any]]) -> dict[Var, Any]:
    scalars = {param: value for param, value in pairs if isinstance(param, Var)}
    dimensions = [
        (size, int(actual))
        for param, value in pairs
        if isinstance(param, Buffer)
        for size, actual in zip(param.shape, np.shape(value))
    ]
    return scalars | solve_constant_sizes(dimensions, scalars)


def _format_shapes(origin: KernelOrigin, sizes: dict[Var, Any]) -> str:
    """Return text such as "[2, 8] -> [2, 4] (M=2, N=4, K=8)". A data-dependent size is "?"."""

    def format_size(size: Expr) -> str:
        return str(int(evaluate(size, sizes, {}))) if sizes.keys() >= {*find(size, Var)} else "?"

    inputs, outputs = (
        ", ".join(f"[{', '.join(map(format_size, shape))}]" for shape in shapes)
        for shapes in (origin.input_shapes, origin.output_shapes)
    )
    gemm = ", ".join(f"{name}={format_size(x)}" for name, x in zip("MNK", origin.gemm_sizes))
    return outputs and f"{inputs} -> {outputs}".lstrip() + (gemm and f" ({gemm})")


def _group_by_kernel(
    steps: list[KernelStep], seconds: np.ndarray, sizes: dict[Var, Any]
) -> list[KernelProfile]:
    def evaluate_sum(amounts: list[Expr]) -> float | None:
        """Return the sum, or None if it depends on a data-dependent size."""
        if not sizes.keys() >= set(find(amounts, Var)):
            return None
        return sum(float(evaluate(amount, sizes, {})) for amount in amounts)

    groups: dict[str, list[tuple[KernelStep, float]]] = {}
    for step, elapsed in zip(steps, seconds):
        if elapsed:  # Otherwise it is in a branch that was not taken.
            groups.setdefault(step.kernel, []).append((step, float(elapsed)))
    kernels = [
        KernelProfile(
            name,
            group[0][0].fused,
            len(group),
            sum(elapsed for _, elapsed in group),
            evaluate_sum([step.flops for step, _ in group]),
            evaluate_sum([step.bytes for step, _ in group]),
            tuple(dict.fromkeys(name for step, _ in group for name in step.origin.nodes)),
            tuple(filter(None, dict.fromkeys(_format_shapes(x.origin, sizes) for x, _ in group))),
        )
        for name, group in groups.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.seconds)
