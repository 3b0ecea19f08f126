"""The loop-free part of a recurrent layer, which the ONNX and PyTorch front ends share.

It consists of graph operators, so that weight transforms are folded, and the input projection is
packed and fused like any other matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery.graph import Operand, get_tensor_type


def build_recurrence_operands(
    call: Callable[..., Operand],
    x: Operand,
    on_input: Operand,
    on_hidden: Operand,
    biases: Sequence[Operand],
    resets_last: bool,
) -> tuple[Operand, Operand, Operand | None]:
    """Build `inputs`, `weights` and `extra` of the operator "recurrence" with `call`.

    `x` is [steps, batch, features]. Both weights are [directions, gates, hidden_size, K].
    `biases` has one [directions, gates, hidden_size] for each of them, or is empty. A GRU that
    `resets_last` resets after its recurrent matmul, so the bias of that matmul stays separate.
    """
    steps, batch, features = get_tensor_type(x).shape
    directions, gates, size, _ = get_tensor_type(on_hidden).shape
    columns = call("reshape", on_input, shape=[directions * gates * size, features])
    inputs, extra = call("matmul", x, call("permute_dims", columns)), None
    if biases:
        input_bias, hidden_bias = biases
        if resets_last:
            extra = call("strided_slice", hidden_bias, axes=[1], begin=[2], end=[3])
            hidden_bias = call("strided_slice", hidden_bias, axes=[1], begin=[0], end=[2])
            hidden_bias = call("nn.pad", hidden_bias, pad_width=[0, 0, 0, 1, 0, 0])
        inputs = call("add", inputs, call("flatten", call("add", input_bias, hidden_bias)))
    elif resets_last:
        extra = call("zeros", shape=[directions, 1, size], dtype=get_tensor_type(x).dtype)
    inputs = call("reshape", inputs, shape=[steps, batch, directions, gates, size])
    return inputs, call("recurrent_panels", on_hidden), extra
