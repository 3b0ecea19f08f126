"""Attention as matmul, mask, softmax and matmul, which the compiler fuses."""

from __future__ import annotations

from tilery.graph import operator
from tilery.ir import Expr, apply, select
from tilery.ops.broadcasting import broadcast_tensor
from tilery.ops.common import check_choice, check_rank, check_shape, get_common_dtype, widen_dtype
from tilery.ops.elementwise import astype
from tilery.ops.linear import matmul
from tilery.ops.movement import permute_dims, repeat
from tilery.ops.normalization import softmax
from tilery.tensor.compute import Index, Tensor, compute, require


@operator("nn.attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: int | None = None,
) -> Tensor:
    """Compute scaled dot-product attention on operands of [batch, length, heads, head_dim].

    `bias` is [batch, heads, queries, keys], and `key` may have fewer heads than `query`.
    `causal_mask` is aligned "TopLeft" or "BottomRight", with a sliding window of `window_size`.
    """
    dtype = get_common_dtype(query, key, value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_rank(x, 4, name)
    check_choice(causal_mask or "TopLeft", ("TopLeft", "BottomRight"), "causal_mask")
    (batch, queries, num_heads, head_dim), (_, keys, num_kv_heads, _) = query.shape, key.shape
    check_shape(key, (batch, keys, num_kv_heads, head_dim), "key")
    check_shape(value, (batch, keys, num_kv_heads, value.shape[3]), "value")
    message = "num_heads ({}) must be divisible by num_kv_heads ({})."
    require((num_heads % num_kv_heads).equal(0), message, num_heads, num_kv_heads)
    key, value = (repeat(x, repeats=num_heads // num_kv_heads, axis=2) for x in (key, value))
    wide = widen_dtype(dtype)
    q, k = permute_dims(query, axes=(0, 2, 1, 3)), permute_dims(key, axes=(0, 2, 3, 1))
    scores = matmul(q, k, out_dtype=wide)
    factor = 1 / apply("sqrt", head_dim.astype(wide)) if scale is None else scale
    full_bias = bias and broadcast_tensor(astype(bias, dtype=wide), scores.shape)

    def mask_score(i: Index) -> Expr:
        score = scores[i] * factor + full_bias[i] if full_bias else scores[i] * factor
        if causal_mask is None:
            return score
        distance = i[2] - i[3] + (keys - queries if causal_mask == "BottomRight" else 0)
        is_visible = distance >= 0
        if window_size is not None:
            is_visible &= distance < window_size
        return select(is_visible, score, float("-inf"))

    probabilities = softmax(compute(scores.shape, mask_score))
    output = matmul(probabilities, permute_dims(value, axes=(0, 2, 1, 3)), out_dtype=wide)
    return astype(permute_dims(output, axes=(0, 2, 1, 3)), dtype=dtype)


operator("nn.attention_bias")(attention)
