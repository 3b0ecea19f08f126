"""Recurrent layers, as one loop for any length where a decomposition would unroll them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilery.base import IRError
from tilery.frontends.common import get_shape, slice_axis
from tilery.frontends.recurrent import build_recurrence_operands
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import Operand, constant

#: Name → the cell, its activations, and PyTorch's index of each of the cell's gates.
_CELLS = {
    "rnn_tanh": ("rnn", ["tanh"], [0]),
    "rnn_relu": ("rnn", ["relu"], [0]),
    "gru": ("gru", ["sigmoid", "tanh"], [1, 0, 2]),
    "lstm": ("lstm", ["sigmoid", "tanh", "tanh"], [0, 3, 1, 2]),
}


def _emit_layer(
    g: Context, name: str, x: Operand, states: list[Operand], weights: Sequence[Sequence[Operand]]
) -> list[Operand]:
    """Return one layer's outputs and final states. `weights` has those of each direction."""
    cell, activations, order = _CELLS[name]
    (steps, batch, _), (count, _, size) = get_shape(x), get_shape(states[0])

    def stack_gates(directions: Sequence[Operand]) -> Operand:
        stacked = g.to_tensor(g("stack", list(directions)))
        gates = g("reshape", stacked, shape=[count, len(order), size, *get_shape(stacked)[2:]])
        return g("take", gates, constant(order), axis=1)

    w_input, w_hidden, *biases = map(stack_gates, zip(*weights))
    inputs, packed, extra = build_recurrence_operands(
        g, x, w_input, w_hidden, biases, cell == "gru"
    )
    attrs = {"reverse": [False, True][: len(weights)], "activations": [[a] for a in activations]}
    hidden, cell_state = (*states, None)[:2]
    results = g("recurrence", inputs, packed, hidden, cell_state, extra, cell=cell, **attrs)
    y, *last = g.unpack_tuple(results)
    y = g("reshape", g.permute(y, [0, 2, 1, 3]), shape=[steps, batch, count * size])
    return [y, *last[: len(states)]]


def _register_cell(name: str) -> None:
    @converter(f"{name}.input")
    def convert_recurrent(
        g: Context, x: Operand, hx: Any, weights: Any, *options: Any
    ) -> list[Operand]:
        has_biases, layers, dropout, train, bidirectional, batch_first = options
        count, arity = 1 + bidirectional, 4 if has_biases else 2
        if (train and dropout) or len(weights) != layers * count * arity:
            raise IRError("dropout and proj_size are not supported in a recurrent layer.")
        states = [g.to_tensor(state) for state in (hx if name == "lstm" else [hx])]
        groups = [weights[i : i + arity] for i in range(0, len(weights), arity)]
        x, finals = g.to_tensor(g.permute(x, [1, 0, 2]) if batch_first else x), []
        for start in range(0, layers * count, count):
            initial = [slice_axis(g, state, 0, start, count) for state in states]
            x, *last = _emit_layer(g, name, x, initial, groups[start : start + count])
            finals.append(last)
        x = g.permute(x, [1, 0, 2]) if batch_first else x
        return [x, *(g("concat", list(chunks)) for chunks in zip(*finals))]


for _name in _CELLS:
    _register_cell(_name)
