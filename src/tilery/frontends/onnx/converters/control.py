"""Branches and loops. Those with static conditions are inlined or unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx import GraphProto

from tilery.base import TileryError
from tilery.frontends.common import get_rank, get_shape, is_tensor
from tilery.frontends.onnx import Graph, NeedsInputs, OnnxError, converter
from tilery.frontends.onnx.converters.shapes import Ints
from tilery.graph import Constant, Operand, constant
from tilery.ops.common import check, invert_permutation, normalize_axis, replace_axis

#: The maximum trip count of a loop that is unrolled because a sequence or a rank changes in it.
MAX_UNROLL = 1024


@converter("If")
def convert_if(
    g: Graph, condition: Operand, *, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Any, ...]:
    flag = g.reshape(condition)
    if not isinstance(flag, Constant):
        try:
            arms = (partial(g.import_subgraph, arm) for arm in (then_branch, else_branch))
            return g.emit_branch(flag, *arms)
        except NeedsInputs:
            raise
        except TileryError as error:  # The arms differ in rank, or one rejects these shapes.
            flag = Constant(g.evaluate_static(flag, f"{error} So the condition"))
    return tuple(g.import_subgraph(then_branch if flag.data else else_branch))


def _emit_loop(
    g: Graph,
    max_count: Operand | None,
    condition: Operand,
    state: Sequence[Any],
    build_body: Callable[..., Any],
) -> tuple[Any, ...]:
    """Emit or unroll a loop, and return the final state and the scan outputs.

    `build_body` maps the index and the state to the condition, the next state and the scan
    outputs.
    """

    def emit_condition(index: Operand, flag: Operand) -> Operand:
        flag = g.reshape(flag)
        return g.call("logical_and", flag, g.call("less", index, max_count)) if max_count else flag

    def emit_iteration(_: Operand, index: Operand, *carried: Any) -> list[Any]:
        flag, *results = build_body(index, *carried)
        next_index = g.call("add", index, constant(1, "int64"))
        return [emit_condition(next_index, flag), next_index, *results]

    zero = constant(0, "int64")
    current = [emit_condition(zero, condition), zero, *state]
    cause = "It carries a sequence."
    if all(map(is_tensor, state)):
        try:
            return g.emit_loop(current, emit_iteration)[2:]
        except NeedsInputs:
            raise
        except TileryError as error:
            cause = str(error)
    rows: list[list[Any]] = []
    while g.evaluate_static(current[0], f"{cause} So the trip count"):
        check(len(rows) < MAX_UNROLL, f"{cause} So its trip count is limited to {MAX_UNROLL}.")
        results = emit_iteration(*current)
        current = results[: len(current)]
        rows.append(results[len(current) :])
    if not rows and any(g.outputs[len(state) :]):
        raise OnnxError(f"{cause} So its trip count must be at least 1, not 0.")
    return *current[2:], *(g.call("stack", column) for column in zip(*rows))


@converter("Loop")
def convert_loop(
    g: Graph,
    max_count: Operand | None = None,
    condition: Operand | None = None,
    *state: Any,
    body: GraphProto,
) -> tuple[Any, ...]:
    check(max_count or condition, "It has neither M nor cond, so it would never terminate.")
    true = constant(True)

    def build_body(index: Operand, *carried: Any) -> list[Any]:
        flag, *results = g.import_subgraph(body, index, true, *carried)
        return [flag if condition else true, *results]

    return _emit_loop(g, max_count and g.reshape(max_count), condition or true, state, build_body)


def _emit_scan(
    g: Graph, state: Sequence[Operand], inputs: Sequence[Operand], body: Callable[..., list[Any]]
) -> tuple[Any, ...]:
    """Emit a scan along axis 0 of `inputs`."""
    length, true = get_shape(inputs[0])[0], constant(True)
    inputs = [g.reshape(x, length, *get_shape(x)[1:]) for x in inputs]  # Checks that lengths agree.

    def build_body(index: Operand, *carried: Operand) -> list[Any]:
        return [true, *body(*carried, *(g.call("take", x, index, axis=0) for x in inputs))]

    results = _emit_loop(g, g.from_sizes([length], ()), true, state, build_body)
    stacks = (g.reshape(x, length, *get_shape(x)[1:]) for x in results[len(state) :])
    return *results[: len(state)], *stacks


@converter("Scan")
def convert_scan(
    g: Graph,
    *operands: Any,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Any, ...]:
    if g.opset < 9:
        lengths, *operands = operands  # type: ignore[assignment]
        check(lengths is None, "sequence_lens, which only opset 8 has, is not supported.")
    count = len(operands) - num_scan_inputs
    check(0 <= count < len(operands), f"num_scan_inputs ({num_scan_inputs}) is out of range.")

    def move_axes(
        xs: Sequence[Operand], axes: Ints, reverse: Ints, is_input: bool
    ) -> list[Operand]:
        """Move the scanned axis of each of `xs` from `axes` to 0 if `is_input`, or else back."""
        results, zeros = [], [0] * len(xs)
        for x, axis, is_reversed in zip(xs, axes or zeros, reverse or zeros, strict=True):
            order = [
                axis := normalize_axis(axis, get_rank(x)),
                *replace_axis(range(get_rank(x)), axis),
            ]
            x = g.permute(x, *order) if is_input else x
            x = g.call("flip", x, axis=0) if is_reversed else x
            results.append(x if is_input else g.permute(x, *invert_permutation(order)))
        return results

    def scan_sequence(*items: Operand) -> list[Any]:
        reverse = scan_input_directions or directions
        inputs = move_axes(items[count:], scan_input_axes, reverse, True)
        results = _emit_scan(g, items[:count], inputs, lambda *xs: g.import_subgraph(body, *xs))
        stacks = move_axes(results[count:], scan_output_axes, scan_output_directions, False)
        return [*results[:count], *stacks]

    if g.opset < 9:
        return _emit_scan(g, [], operands, scan_sequence)
    return tuple(scan_sequence(*operands))
