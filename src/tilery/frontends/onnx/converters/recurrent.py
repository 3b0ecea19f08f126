"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilery.frontends.common import get_dtype, get_rank, get_shape
from tilery.frontends.onnx import Graph, converter
from tilery.frontends.recurrent import build_recurrence_operands
from tilery.graph import Operand
from tilery.ops.common import check, check_choice, widen_dtype
from tilery.ops.recurrent import ACTIVATIONS, GATES

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _parse_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[tuple[Any, ...]]:
    """Return each activation's name, with the next of `alphas` and `betas` if it takes them."""
    queues, results = (iter(alphas), iter(betas)), []
    for name in map(str.lower, names):
        check_choice(name, ACTIVATIONS, "An activation")
        results.append((name, *map(next, queues, ACTIVATIONS[name][1])))
    return results


def _register_layer(op_type: str, defaults: tuple[str, ...]) -> None:
    cell, gates = op_type.lower(), GATES[op_type.lower()]

    @converter(op_type)
    def convert_recurrent(
        g: Graph,
        x: Operand,
        w: Operand,
        r: Operand,
        b: Operand | None = None,
        lengths: Operand | None = None,
        hidden: Operand | None = None,
        cell_state: Operand | None = None,
        peepholes: Operand | None = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Operand, ...]:
        check_choice(direction, _DIRECTIONS, "direction")
        ranks = [get_rank(operand) for operand in (x, w, r)]
        check(ranks == [3, 3, 3], f"X, W and R must have rank 3, but have {ranks}.")
        reverse, dtype, wide = _DIRECTIONS[direction], get_dtype(x), widen_dtype(get_dtype(x))
        count, size = len(reverse), get_shape(r)[2] if hidden_size is None else hidden_size

        def convert_layout(y: Operand) -> Operand:
            return g.cast(g.permute(y, 1, 0, 2) if layout else y, wide)

        def reshape_weight(y: Operand, *sizes: Any) -> Operand:
            return g.reshape(g.cast(y, wide), count, *sizes)

        x = convert_layout(x)
        _, batch, features = get_shape(x)
        biases = g.split_in_half(reshape_weight(b, 2 * gates, size), 1) if b else ()
        w, r = reshape_weight(w, gates, size, features), reshape_weight(r, gates, size, size)
        resets_last = linear_before_reset != 0
        inputs, weights, extra = build_recurrence_operands(g.call, x, w, r, biases, resets_last)
        extra = reshape_weight(peepholes, 3, size) if peepholes else extra
        zeros = {"shape": [count, batch, size], "dtype": str(wide)}
        hidden = convert_layout(hidden) if hidden else g.call("zeros", **zeros)
        operands = [inputs, weights, hidden, cell_state and convert_layout(cell_state), extra]
        names = activations or defaults * count
        parsed = _parse_activations(names, activation_alpha, activation_beta)
        per_direction = [parsed[i * len(defaults) : (i + 1) * len(defaults)] for i in range(count)]
        options = {"cell": cell, "clip": clip, "coupled": bool(input_forget)}
        y, *last_states = _emit_recurrence(g, operands, lengths, reverse, per_direction, options)
        if layout:
            y = g.permute(y, 2, 0, 1, 3)
        return tuple(g.cast(result, dtype) for result in (y, *map(convert_layout, last_states)))


def _emit_recurrence(
    g: Graph,
    operands: list[Operand | None],
    lengths: Operand | None,
    reverse: tuple[bool, ...],
    activations: list[Any],
    options: dict[str, Any],
) -> tuple[Operand, ...]:
    """Emit one recurrence for both directions, or one for each if their activations differ."""
    if activations[0] == activations[-1]:
        options = options | {"reverse": reverse, "activations": activations[0]}
        return g.call_tuple("recurrence", *operands, lengths, **options)
    axes = [2] + [0] * (len(operands) - 1)
    halves = [g.split_in_half(x, axis) if x else (None, None) for x, axis in zip(operands, axes)]
    results = [
        _emit_recurrence(g, list(half), lengths, (is_reversed,), [functions], options)
        for half, is_reversed, functions in zip(zip(*halves), reverse, activations)
    ]
    return tuple(g.call("concat", pair, axis=axis) for axis, *pair in zip((1, 0, 0), *results))


_register_layer("RNN", ("Tanh",))
_register_layer("GRU", ("Sigmoid", "Tanh"))
_register_layer("LSTM", ("Sigmoid", "Tanh", "Tanh"))
