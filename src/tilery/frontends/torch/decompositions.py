"""Decomposing the ATen operators that have no converter."""

from __future__ import annotations

import copy
import functools
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.nn import functional

from tilery.frontends.torch.aliasing import (
    DECLARED_VIEWS,
    find_undeclared_views,
    iterate_nodes,
    prepare_mutable_state,
)
from tilery.frontends.torch.registry import find_converter

aten = torch.ops.aten


def build_decomposition_table(
    defaults: Mapping[Any, Any], rejected: Collection[Any] = ()
) -> dict[Any, Any]:
    """Return the rules in `defaults` for operators without a converter, and any for `rejected`."""
    table = {op: rule for op, rule in defaults.items() if op in rejected or not find_converter(op)}
    scatter_rule = {aten.as_strided_scatter.default: _decompose_strided_scatter}
    all_rules = torch._decomp.decomposition_table | scatter_rule
    return {op: all_rules[op] for op in rejected if op in all_rules} | table | _CUSTOM_RULES


def decompose_program(program: ExportedProgram, rejected: Collection[Any]) -> ExportedProgram:
    """Return `program` functionalized, with the `rejected` operators decomposed where possible."""
    module = copy.deepcopy(program.graph_module)
    for node, original in zip(module.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # Copying renames a node that shadows a builtin, like `input`.
    for node in list(iterate_nodes(module)):
        if node.target is aten._assert_tensor_metadata.default:
            node.graph.erase_node(node)  # It may assert a dtype that a custom rule corrects.
        else:
            node.target = DECLARED_VIEWS.get(node.target, node.target)
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            submodule.recompile()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        operators = {*rejected, *find_undeclared_views(module)}
        table = build_decomposition_table(torch.export.default_decompositions(), operators)
        signature, state_dict, constants = prepare_mutable_state(program)
        copied = program._update(module, signature, state_dict=state_dict, constants=constants)
        return cast(ExportedProgram, copied.run_decompositions(table))


def _decompose_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden_size: int,
    num_heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Mask the scores where `mask` is nonzero. A mask of type 1 has one row per sequence."""
    q, k, v = (
        torch.unflatten(functional.linear(*operands), -1, (num_heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    scores = q @ k.mT * (hidden_size // num_heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average else weights) if need_weights else None


def _decompose_encoder_layer(x: Tensor, hidden_size: int, num_heads: int, *rest: Any) -> Tensor:
    """Decompose the fused operator that `nn.TransformerEncoderLayer` calls in inference."""
    projections, (gelu, norm_first, epsilon) = rest[:4], rest[4:7]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def apply_attention(y: Tensor) -> Tensor:
        operands: Any = (*projections, mask, False, False, mask_type)
        return _decompose_attention(y, y, y, hidden_size, num_heads, *operands)[0]

    def apply_feed_forward(y: Tensor) -> Tensor:
        hidden = functional.linear(y, *rest[11:13])
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *rest[13:15])

    for block, (scale, shift) in ((apply_attention, rest[7:9]), (apply_feed_forward, rest[9:11])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [hidden_size], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [hidden_size], scale, shift, epsilon)
    return x


def _decompose_searchsorted(
    bounds: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Run a binary search that determines one bit of the index per step."""
    bounds = bounds if sorter is None else bounds.gather(-1, sorter)
    count = bounds.shape[-1]
    if not isinstance(count, int):
        return NotImplemented
    index = torch.zeros(getattr(values, "shape", ()), dtype=torch.int64)
    for bit in reversed(range(count.bit_length())):
        last = (index + (2**bit - 1)).clamp(max=count - 1)
        bound = bounds[last] if bounds.ndim == 1 else bounds.gather(-1, last)
        is_past = bound > values if right or side == "right" else bound >= values
        index = index.where(is_past, last + 1)
    return index.int() if out_int32 else index


def _decompose_median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Return the lower median, or NaN, which sorts last, if there is one."""
    values, indices = x.sort(dim=dim, stable=True)
    has_nan, middle = values.narrow(dim, -1, 1).isnan(), (x.shape[dim] - 1) // 2
    pair = values, indices
    results = (y.narrow(dim, -1, 1).where(has_nan, y.narrow(dim, middle, 1)) for y in pair)
    return tuple(y if keepdim else y.squeeze(dim) for y in results)


def _decompose_round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result = (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale
    return result.to(x.dtype)


def _decompose_diagonal_scatter(x: Tensor, source: Tensor, *args: int) -> Tensor:
    indices = torch.arange(x.numel()).view(x.shape).diagonal(*args)
    return x.flatten().index_put([indices], source.to(x.dtype)).view(x.shape)


def _decompose_strided_scatter(
    x: Tensor, source: Tensor, shape: Any, strides: Any, offset: int | None = None
) -> Any:
    """Decompose `as_strided_scatter`, which is how a mutation through `as_strided` is recorded."""
    if not x.is_contiguous() or x.storage_offset():
        return NotImplemented
    indices = torch.arange(x.numel()).as_strided(shape, strides, offset)
    return x.flatten().index_put([indices], source.to(x.dtype)).view(x.shape)


def _decompose_trilinear(x: Tensor, y: Tensor, z: Tensor, *missing: Any) -> Tensor:
    """Return an einsum. `missing` has the axes that are absent from each operand and the result."""
    axes = range(x.ndim + len(missing[0]))
    a, b, c, out = ([axis for axis in axes if axis not in lacks] for lacks in missing[:4])
    return torch.einsum(x, a, y, b, z, c, out)


def _decompose_loss(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the loss in the dtype of `x`, as eager mode does. PyTorch's decomposition promotes."""
    loss: Tensor = torch._decomp.decomposition_table[op](x, *args, **kwargs)
    return loss.to(x.dtype)


def _decompose_addr(x: Tensor, lhs: Tensor, rhs: Tensor, **factors: Any) -> Tensor:
    """Promote all three operands, as eager mode does. PyTorch's decomposition may omit `x`."""
    dtype = torch.promote_types(x.dtype, torch.promote_types(lhs.dtype, rhs.dtype))
    operands = (operand.to(dtype) for operand in (x, lhs, rhs))
    return cast(Tensor, torch._decomp.decomposition_table[aten.addr.default](*operands, **factors))


def _decompose_mixed_dtype_norm(op: Any, x: Tensor, *args: Any) -> Any:
    """Return float32 statistics for a 16-bit `x` with float32 parameters, as eager mode does."""
    if all(arg.dtype == x.dtype for arg in args if isinstance(arg, Tensor)):
        return NotImplemented
    operands = (arg.float() if isinstance(arg, Tensor) else arg for arg in (x, *args))
    result, *statistics = op(*operands)
    return result.to(x.dtype), *statistics


_LOSSES = aten.binary_cross_entropy, aten.huber_loss, aten.soft_margin_loss
_NORMS = (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit.no_stats,
)
_CUSTOM_RULES = {
    **{op.default: functools.partial(_decompose_loss, op.default) for op in _LOSSES},
    **{op: functools.partial(_decompose_mixed_dtype_norm, op) for op in _NORMS},
    aten.addr.default: _decompose_addr,
    aten.searchsorted.Tensor: _decompose_searchsorted,
    aten.searchsorted.Scalar: _decompose_searchsorted,
    aten.bucketize.Tensor: lambda x, bounds, **options: _decompose_searchsorted(
        bounds, x, **options
    ),
    aten.median.dim: lambda x, *args: _decompose_median(x, *args) if x.ndim else NotImplemented,
    aten.median.default: lambda x: (
        _decompose_median(x.flatten(), 0)[0] if x.numel() else NotImplemented
    ),
    aten.round.decimals: _decompose_round,
    aten.take.default: lambda x, indices: x.flatten()[indices],
    aten.diagonal_scatter.default: _decompose_diagonal_scatter,
    aten._trilinear.default: _decompose_trilinear,
    aten._native_multi_head_attention.default: _decompose_attention,
    aten._transformer_encoder_layer_fwd.default: _decompose_encoder_layer,
}
