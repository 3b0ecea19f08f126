"""The sequential part of recurrent layers. The input projection is a plain matmul."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from tilery.arith import product
from tilery.base import INT64
from tilery.graph import operator
from tilery.ir import Expr, apply, ceildiv, const, get_constant_int, select
from tilery.ops.common import check, check_choice, check_rank, check_shape, get_common_dtype
from tilery.ops.elementwise import clamp, elu, hard_sigmoid, leaky_relu, softplus
from tilery.ops.indexing import load_sequence_length
from tilery.ops.movement import make_view, pad
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.tensor import Buffer, unravel
from tilery.tensor.compute import Tensor, materialize, program

#: The outputs per panel of the recurrent weights, and the accumulators of one `gemm` call.
PANEL = 64
#: How many sequences of a batch share one pass over the weights.
_ROWS = 4
#: With so many recurrent weights, threads that have no sequences parallelize each step.
_MIN_LARGE_WEIGHTS = 1 << 17
#: How many rows of a panel ahead such weights, which exceed the L2 cache, are prefetched.
_PREFETCH_ROWS = 16
GATES = {"rnn": 1, "gru": 3, "lstm": 4}

#: Name → the function of a value, alpha and beta; and the defaults of those that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (lambda x: apply("max", x, 0), ()),
    "tanh": (lambda x: apply("tanh", x), ()),
    "sigmoid": (lambda x: apply("sigmoid", x), ()),
    "softsign": (lambda x: x / (apply("abs", x) + 1), ()),
    "softplus": (softplus, ()),
    "leakyrelu": (leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, a: select(x <= a, 0, x), (1.0,)),
    "elu": (elu, (1.0,)),
    "affine": (lambda x, a, b: x * a + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: apply("tanh", x * b) * a, (1.0, 1.0)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Layer:
    inputs: Tensor
    weights: Tensor
    hidden: Tensor
    memory: Tensor | None
    extra: Tensor | None
    lengths: Tensor | None
    cell: str
    reverse: Sequence[bool]
    activations: Sequence[Sequence[object]]
    clip: float | None
    coupled: bool

    @property
    def is_large(self) -> bool:
        return get_constant_int(product(self.weights.shape[1:]), 0) >= _MIN_LARGE_WEIGHTS

    def apply_activation(self, index: int, x: Expr, clipped: bool = True) -> Expr:
        name, *parameters = self.activations[index]
        x = clamp(x, -self.clip, self.clip) if clipped and self.clip is not None else x
        return ACTIVATIONS[str(name)][0](x, *parameters)

    @T.inline
    def emit_projections(
        self, projections: Buffer, state: Buffer, d: Expr, row_count: Expr, gates: range
    ) -> None:
        """Compute `projections[row, gate] = state[row] @ weights[d, gate]`."""
        if row_count.equal(_ROWS):
            self.emit_projection_tiles(projections, state, d, slice(0, _ROWS), _ROWS, gates)
        else:
            for row in T.serial(row_count):
                self.emit_projection_tiles(projections, state, d, slice(row, row + 1), 1, gates)

    @T.inline
    def emit_projection_tiles(
        self, projections: Buffer, state: Buffer, d: Expr, rows: slice, m: int, gates: range
    ) -> None:
        weights, n = cast(Buffer, self.weights.buffer), PANEL // m
        # Any hint selects a CPU's GEMV. One below a cache line does so without prefetching.
        distance = _PREFETCH_ROWS * PANEL * weights.dtype.itemsize if self.is_large else 1
        for tile in T.parallel(len(gates) * weights.shape[2] * m):
            index, panel, block = unravel(tile, [len(gates), weights.shape[2], m])
            gate, start = index + gates.start, block * n
            column = T.meta_var(panel * PANEL + start)
            result = projections[rows, gate, column : column + n]
            rhs = weights[d, gate, panel, :, start : start + n]
            Tx.gemm(result, state[rows, :], rhs, prefetch=distance)

    @T.inline
    def emit_tasks(self, *results: Buffer) -> None:
        """Parallelize over tasks, or else over tiles: only the outermost parallel loop counts."""
        directions, batch, _ = self.hidden.shape
        tasks = directions * ceildiv(batch, _ROWS)
        if self.is_large and tasks < T.thread_count():
            for task in T.serial(tasks):
                self.emit_sequences(task, *results)
        else:
            for task in T.parallel(tasks):
                self.emit_sequences(task, *results)

    @T.inline
    def emit_sequences(
        self, task: Expr, outputs: Buffer, last_hidden: Buffer, last_memory: Buffer
    ) -> None:
        """Emit every step of one direction, for a group of rows of the batch."""
        steps, _, batch, size = outputs.shape
        gates, groups, dtype = GATES[self.cell], ceildiv(batch, _ROWS), outputs.dtype
        resets_first = self.cell == "gru" and self.extra is None
        d, start = task // groups, task % groups * _ROWS
        rows = batch if get_constant_int(groups) == 1 else T.min(batch - start, _ROWS)
        is_reversed = T.select(d.equal(0), self.reverse[0], self.reverse[-1])
        h, c = T.alloc_buffer((_ROWS, size), dtype), T.alloc_buffer((_ROWS, size), dtype)
        projections = T.alloc_buffer((_ROWS, gates, self.weights.shape[2] * PANEL), dtype)
        lengths = T.alloc_local(_ROWS, INT64)
        for row in T.serial(rows):
            limits = self.lengths
            lengths[row] = load_sequence_length(limits, start + row, steps) if limits else steps
            for j in T.vectorized(size):
                h[row, j] = self.hidden[d, start + row, j]
                c[row, j] = self.memory[d, start + row, j] if self.memory else 0
        for step in T.serial(steps):
            self.emit_projections(projections, h, d, rows, range(2 if resets_first else gates))
            if resets_first:
                for row in T.serial(rows):
                    if step < lengths[row]:
                        t = T.select(is_reversed, lengths[row] - 1 - step, step)
                        for j in T.vectorized(size):
                            reset = projections[row, 1, j] + self.inputs[t, start + row, d, 1, j]
                            c[row, j] = self.apply_activation(0, reset) * h[row, j]
                self.emit_projections(projections, c, d, rows, range(2, 3))
            for row in T.serial(rows):
                if step < lengths[row]:
                    t = T.select(is_reversed, lengths[row] - 1 - step, step)
                    for j in T.vectorized(size):
                        x = [self.inputs[t, start + row, d, n, j] for n in range(gates)]
                        r = [projections[row, n, j] for n in range(gates)]
                        state = self.compute_next_state(x, r, h[row, j], c[row, j], d, j)
                        hidden, memory = T.bind(state[0]), T.bind(state[1])
                        h[row, j] = hidden
                        c[row, j] = memory
                        outputs[t, d, start + row, j] = hidden
                else:
                    for j in T.vectorized(size):
                        outputs[step, d, start + row, j] = 0
        for row in T.serial(rows):
            for j in T.vectorized(size):
                last_hidden[d, start + row, j] = h[row, j]
                last_memory[d, start + row, j] = c[row, j]

    def compute_next_state(
        self, x: Sequence[Expr], r: Sequence[Expr], h: Expr, c: Expr, d: Expr, j: Expr
    ) -> tuple[Expr, Expr]:
        """Return the next state, from each gate's projections of the input and of the state."""
        z = [a + b for a, b in zip(x, r)]
        if self.cell == "rnn":
            return self.apply_activation(0, z[0]), c
        if self.cell == "gru":
            if self.extra:
                z[2] = x[2] + self.apply_activation(0, z[1]) * (r[2] + self.extra[d, 0, j])
            update = self.apply_activation(0, z[0])
            return (1 - update) * self.apply_activation(1, z[2]) + update * h, c

        def compute_gate(n: int, memory: Expr) -> Expr:
            value = z[n] + self.extra[d, n, j] * memory if self.extra else z[n]
            return self.apply_activation(0, value)

        input_gate = compute_gate(0, c)
        forget_gate = 1 - input_gate if self.coupled else compute_gate(2, c)
        memory = forget_gate * c + input_gate * self.apply_activation(1, z[3])
        output_gate = compute_gate(1, memory)
        return output_gate * self.apply_activation(2, memory, clipped=False), memory


@operator("recurrent_panels")
def recurrent_panels(weights: Tensor) -> Tensor:
    """Pack [directions, gates, outputs, inputs] into the panels that "recurrence" reads."""
    check_rank(weights, 4, "The weights")
    directions, gates, outputs, inputs = weights.shape
    panels = ceildiv(outputs, PANEL)
    padded = pad(weights, pad_width=[0, 0, 0, 0, 0, panels * PANEL - outputs, 0, 0])
    shape = directions, gates, panels, inputs, PANEL
    return make_view(padded, shape, lambda i: (i[0], i[1], i[2] * PANEL + i[4], i[3]))


@operator("recurrence")
def recurrence(
    inputs: Tensor,
    weights: Tensor,
    hidden: Tensor,
    memory: Tensor | None = None,
    extra: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    cell: str,
    reverse: Sequence[bool],
    activations: Sequence[Sequence[object]],
    clip: float | None = None,
    coupled: bool = False,
) -> tuple[Tensor, ...]:
    """Return all hidden states [steps, directions, batch, size], and the last hidden and memory.

    `inputs` is [steps, batch, directions, gates, size], with biases added and gates in ONNX's
    order. `weights` is what "recurrent_panels" returns. `extra` is [directions, n, size]:
    an LSTM's three peepholes, or the one bias of a GRU that resets after its matmul.
    """
    check_choice(cell, GATES, "cell")
    check_rank(inputs, 5, "The inputs")
    steps, batch, directions, gates, size = inputs.shape
    dtype = get_common_dtype(*(x for x in (inputs, weights, hidden, memory, extra) if x))
    check(dtype.is_float and dtype.bits >= 32, f"The dtype ({dtype}) must be float32 or float64.")
    count = max(GATES[cell] - 1, 1)
    check(len(activations) == count, f"{cell=} takes {count} activations, not {activations}.")
    check(len(reverse) in (1, 2), f"reverse ({reverse}) must list one direction or two.")
    check_shape(inputs, (steps, batch, len(reverse), GATES[cell], size), "the inputs")
    check_shape(weights, (directions, gates, ceildiv(size, PANEL), size, PANEL), "the weights")
    state = (directions, batch, size)
    expected = [state, state, (directions, const(3 if cell == "lstm" else 1), size), (batch,)]
    for x, shape in zip((hidden, memory, extra, lengths), expected):
        if x:
            check_shape(x, shape, x.label)
    tensors = materialize(inputs), materialize(weights), hidden, memory, extra, lengths
    layer = _Layer(*tensors, cell, reverse, activations, clip, coupled)
    return program([((steps, *state), dtype), (state, dtype), (state, dtype)], layer.emit_tasks)
