"""A mutation in an exported program reaches exactly the tensors that it reaches in eager mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import export
from torch.testing import assert_close

import tilery
from tilery.frontends.torch import UnsupportedError, get_converters, import_program
from tilery.frontends.torch.aliasing import mutates_unaliased_tensor
from tilery.frontends.torch.registry import find_converter

aten = torch.ops.aten
IMAGE = torch.arange(1.0, 17).view(1, 1, 4, 4)


def call_by_rank(name, *args):
    """Return calls of the 1D, 2D and 3D variants of the operator `name`, on `IMAGE`."""

    def call(rank):
        arguments = [arg * rank if isinstance(arg, list) else arg for arg in args]
        return lambda x: getattr(aten, name.format(rank))(expand_rank(x, rank), *arguments)

    return [call(rank) for rank in (1, 2, 3)]


def expand_rank(image, spatial_rank):
    return [image[0], image, image[None]][spatial_rank - 1]


def call_convolution(name, rank):
    filters = torch.ones([1] * (rank + 2))
    return lambda x: getattr(aten, name.format(rank))(expand_rank(x, rank)[:, :1], filters)


def call_recurrent(name, gate_count):
    weights, state = [torch.eye(4).repeat(gate_count, 1) / 16] * 2, torch.zeros(1, 4, 4)
    options = False, 1, 0.0, False, False, False
    states = [state, state] if name == "lstm" else state
    return lambda x: getattr(aten, name)(x[0], states, weights, *options)


#: Calls that return their operand or a view of it.
ALIASING_CALLS = [
    *(aten.alias, aten.detach, aten.positive, aten.resolve_conj, aten.resolve_neg),
    *(aten.contiguous, aten.flatten, aten.squeeze, aten.unbind),
    *(torch.atleast_2d, torch.conj_physical, torch.Tensor.to_dense),
    lambda x: x.type_as(x),
    lambda x: x.to(torch.float32),
    lambda x: x.to(x),
    lambda x: x.sum_to_size(x.shape),
    lambda x: torch.einsum("abij->abji", x),
    lambda x: torch.einsum("abii->i", x),
    lambda x: aten.dropout(x, 0.5, False),
    lambda x: aten.dropout(input=x, p=0.0, train=True),
    lambda x: aten.feature_dropout(x, 0.5, False),
    lambda x: aten.alpha_dropout(x, 0.5, False),
    lambda x: x.view(16),
    lambda x: x.view_as(x),
    lambda x: x.reshape(2, 8),
    lambda x: x.reshape_as(x),
    lambda x: aten._reshape_alias(x, [16], [1]),
    lambda x: aten._unsafe_view(x, [16]),
    lambda x: x.unflatten(2, (2, 2)),
    lambda x: x.unsqueeze(0),
    lambda x: x.expand(1, 1, 4, 4),
    lambda x: x.expand_as(x),
    lambda x: x.broadcast_to(x.shape),
    lambda x: x.permute(3, 2, 1, 0),
    lambda x: x.transpose(2, 3),
    lambda x: x.swapaxes(2, 3),
    lambda x: x.swapdims(2, 3),
    lambda x: x[0, 0].t(),
    lambda x: x[..., 1:3],
    lambda x: x.narrow(2, -3, 2),
    lambda x: x.diagonal(0, 2, 3),
    lambda x: x.unfold(3, 2, 2),
    lambda x: x.as_strided((2, 3), (7, 2), 1),
    lambda x: x.split(2, 2),
    lambda x: x.split([1, 3], 2),
    lambda x: x.chunk(2, 2),
    lambda x: x.unsafe_split(2, 2),
    lambda x: x.unsafe_split_with_sizes([1, 3], 2),
    lambda x: x.unsafe_chunk(2, 2),
]
#: Calls that return a new tensor, though most have arguments with which they change no value.
COPYING_CALLS = [
    *(torch.clone, torch.square, torch.isfinite, F.relu6, F.selu),
    lambda x: x.type_as(IMAGE.double()),
    lambda x: x.to(torch.float32, copy=True),
    lambda x: x.mT.contiguous(),
    lambda x: x.mT.reshape(16),
    lambda x: torch.einsum("abij->j", x),
    lambda x: F.pad(x, (0, 0)),
    lambda x: F.pad(x, (0, 0, 0, 0), "circular"),
    lambda x: F.pad(x, (-1, 0)),
    lambda x: torch.concat([x]),
    lambda x: torch.concatenate([x]),
    lambda x: x.repeat_interleave(1, 0),
    lambda x: x.clip(0),
    lambda x: x.true_divide(1),
    lambda x: torch.max(x, x),
    lambda x: torch.min(x, x),
    lambda x: torch.where(x > 0, x, 0.0),
    lambda x: (x > 4) & (x > 2) | (x < 2) ^ (x > 9),
    lambda x: x * x.max().item(),
    lambda x: x.softmax(0),
    lambda x: x.log_softmax(0),
    lambda x: x.var(3, True),
    lambda x: x.std(3, True),
    lambda x: x @ torch.eye(4),
    lambda x: F.linear(x, torch.eye(4)),
    lambda x: F.prelu(x, torch.ones(1)),
    lambda x: F.layer_norm(x, [4]),
    lambda x: F.rms_norm(x, [4]),
    lambda x: F.group_norm(x, 1),
    lambda x: F.batch_norm(x, torch.zeros(1), torch.ones(1)),
    lambda x: F.scaled_dot_product_attention(x, x, x),
    lambda x: F.grid_sample(x, torch.zeros(1, 1, 1, 2), align_corners=True),
    lambda x: F.interpolate(x, (4, 4), mode="bicubic"),
    lambda x: F.interpolate(x, (4, 4), mode="bicubic", antialias=True),
    lambda x: F.interpolate(x, (4, 4), mode="bilinear", antialias=True),
    lambda x: F.interpolate(x, (4, 4), mode="lanczos", antialias=True),
    lambda x: F.interpolate(x[0], 4, mode="linear"),
    lambda x: F.interpolate(x, (4, 4), mode="bilinear"),
    lambda x: F.interpolate(x[None], (1, 4, 4), mode="trilinear"),
    lambda x: aten.avg_pool1d(x[0], [1]),
    lambda x: aten.adaptive_max_pool1d(x[0], [4])[0],
    lambda x: aten.max_pool1d_with_indices(x[0], [1]),
    *call_by_rank("max_pool{}d", [1]),
    *call_by_rank("adaptive_avg_pool{}d", [4]),
    *call_by_rank("upsample_nearest{}d", None, [1.0]),
    *call_by_rank("_upsample_nearest_exact{}d", None, [1.0]),
    *(call_convolution(name, r) for name in ("conv{}d", "conv_transpose{}d") for r in (1, 2, 3)),
    *map(call_recurrent, ("rnn_tanh", "rnn_relu", "gru", "lstm"), (1, 1, 3, 4)),
]


def get_first_tensor(result):
    return result if torch.is_tensor(result) else result[0]


def mutate_result_and_operand(calls):
    def function(x):
        outputs = []
        for call in calls:
            operand = x.clone()
            result = get_first_tensor(call(operand))
            result.mul_(True if result.dtype is torch.bool else 3)
            outputs.append(operand.clone())
            operand.add_(1)
            outputs.append(result.clone())
        return tuple(outputs)

    return function


@pytest.mark.parametrize(
    "calls",
    [ALIASING_CALLS, pytest.param(COPYING_CALLS, marks=pytest.mark.slow)],
    ids=["aliasing", "copying"],
)
def test_mutations_propagate_between_operand_and_result_as_in_eager_mode(calls, interpret_function):
    function = mutate_result_and_operand(calls)
    assert_close(interpret_function(function, IMAGE)(IMAGE), function(IMAGE), rtol=1e-5, atol=1e-4)


def test_mutation_of_an_alias_is_never_converted_without_functionalization(export_function):
    def function(x):
        return [get_first_tensor(call(x + 1)).mul_(3) for call in ALIASING_CALLS]

    graph = export_function(function, IMAGE).graph
    writers = graph.find_nodes(op="call_function", target=aten.mul_.Tensor)
    aliases = [node for node in writers if node.args[0].target is not aten.add.Tensor]
    assert len(aliases) > 40
    assert not any(map(mutates_unaliased_tensor, aliases))


@pytest.mark.slow
def test_calls_cover_every_converted_operator_that_may_alias(export_function):
    def function(x):
        return [call(x) for call in ALIASING_CALLS + COPYING_CALLS]

    targets = {node.target for node in export_function(function, IMAGE).graph.nodes}
    covered = {target._schema.name for target in targets if hasattr(target, "_schema")}
    names = {name.partition(".")[0] for name in get_converters() if name.startswith("aten::")}
    packets = [getattr(aten, name.removeprefix("aten::")) for name in names]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    candidates = {
        op._schema.name
        for op in overloads
        if torch._C._dispatch_has_kernel(op.name())  # Other overloads exist in TorchScript only.
        and find_converter(op)
        and not op._schema.is_mutable
        and (op.is_view or op._can_decompose())
    }
    assert candidates - covered == {"aten::lift_fresh"}  # Exporting records it as a copy.


def test_mutation_through_type_as_in_a_subgraph_reaches_the_input(export_function):
    def function(x):
        with torch.no_grad():
            x.type_as(x).mul_(3)
        return x + 1

    actual, expected = IMAGE.clone(), IMAGE.clone()
    model = tilery.compile(export_function(function, IMAGE))
    assert_close([model(actual), actual], [function(expected), expected])


class Accumulator(nn.Module):
    def __init__(self, is_buffer, make_alias):
        super().__init__()
        register = self.register_buffer if is_buffer else self.__setattr__
        register("total", torch.zeros(4))
        register("alias", make_alias(self.total))

    def forward(self, x):
        self.total.add_(x)
        return self.alias * 2


@pytest.mark.parametrize("is_buffer", [True, False])
def test_mutation_of_a_tensor_with_two_names_persists(is_buffer):
    module, x = Accumulator(is_buffer, lambda total: total), torch.arange(4.0)
    model = tilery.compile(export(module, (x,)))
    for _ in range(3):
        assert_close(model(x), module(x))


def test_mutation_of_overlapping_buffers_is_rejected():
    program = export(Accumulator(True, lambda total: total[:2]), (torch.ones(4),))
    with pytest.raises(UnsupportedError, match="Decomposing the program failed"):
        import_program(program)
