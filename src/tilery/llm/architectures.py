"""The Llama family and GPT-2, as graph functions."""

from __future__ import annotations

import numpy as np

from tilery.graph import Constant, Function, Operand, Value, constant
from tilery.llm.decoder import DecoderBuilder


def build_llama(b: DecoderBuilder) -> Function:
    """Build Llama, Mistral, Qwen2 or Qwen3, which differ in biases, sliding windows and QK norm."""
    c, call = b.config, b.call
    hidden_size, intermediate_size, head_dim = c.hidden_size, c.intermediate_size, c.head_dim

    def emit_linear(x: Operand, name: str, in_features: int, out_features: int) -> Value:
        has_bias = name.endswith(c.biased_projections)
        return b.emit_projection(x, name, in_features, out_features, has_bias)

    def emit_norm(x: Operand, name: str, size: int = hidden_size) -> Value:
        return call("nn.rms_norm", x, b.load_vector(f"{name}.weight", size), epsilon=c.norm_eps)

    positions = call("astype", b.emit_reshape(b.position_ids, 1, 1), dtype="float32")
    angles = call("multiply", positions, constant(np.tile(c.rope_inv_freq, 2), "float32"))
    sin_scales = np.repeat([-c.rope_scale, c.rope_scale], head_dim // 2)
    cos = call("multiply", call("cos", angles), constant(c.rope_scale, "float32"))
    sin = call("multiply", call("sin", angles), constant(sin_scales, "float32"))

    def emit_heads(x: Operand, prefix: str, kind: str) -> Value:
        """Emit the query, key or value heads for a `kind` of "q", "k" or "v", with RoPE."""
        head_count = c.num_heads if kind == "q" else c.num_kv_heads
        y = emit_linear(x, f"{prefix}.{kind}_proj", hidden_size, head_count * head_dim)
        y = b.emit_reshape(y, head_count, head_dim)
        if kind == "v":
            return y
        if c.model_type == "qwen3":
            y = emit_norm(y, f"{prefix}.{kind}_norm", head_dim)
        halves = b.unpack_tuple(call("split", y, indices_or_sections=2, axis=3))
        rotated = call("concat", halves[::-1], axis=3)
        return call("add", call("multiply", y, cos), call("multiply", rotated, sin))

    x = b.inputs_embeds
    for layer in range(c.num_layers):
        attention, mlp = f"layers.{layer}.self_attn", f"layers.{layer}.mlp"
        y = emit_norm(x, f"layers.{layer}.input_layernorm")
        y = b.emit_attention(layer, *(emit_heads(y, attention, kind) for kind in "qkv"))
        x, y = b.drop_unused_tokens(layer, x, y)
        x = call(
            "add", x, emit_linear(y, f"{attention}.o_proj", c.num_heads * head_dim, hidden_size)
        )
        y = emit_norm(x, f"layers.{layer}.post_attention_layernorm")
        gate = emit_linear(y, f"{mlp}.gate_proj", hidden_size, intermediate_size)
        up = emit_linear(y, f"{mlp}.up_proj", hidden_size, intermediate_size)
        y = call("multiply", call(c.activation, gate), up)
        x = call("add", x, emit_linear(y, f"{mlp}.down_proj", intermediate_size, hidden_size))
    return b.build_function(emit_norm(x, "norm"))


def build_gpt2(b: DecoderBuilder) -> Function:
    c, call = b.config, b.call
    hidden_size, intermediate_size = c.hidden_size, c.intermediate_size

    def emit_linear(x: Operand, name: str, *shape: int) -> Value:
        return b.emit_linear(x, b.load_weight(f"{name}.weight", *shape), f"{name}.bias")

    def emit_norm(x: Operand, name: str) -> Value:
        weight, bias = (b.load_vector(f"{name}.{key}", hidden_size) for key in ("weight", "bias"))
        return call("nn.layer_norm", x, weight, bias, axes=-1, epsilon=c.norm_eps)

    table = Constant(b.load_weight("wpe.weight", c.context_limit, hidden_size))
    position_embeds = call("take", table, b.position_ids, axis=0)
    x = call("add", b.inputs_embeds, call("astype", position_embeds, dtype="float32"))
    for layer in range(c.num_layers):
        y = emit_norm(x, f"h.{layer}.ln_1")
        y = emit_linear(y, f"h.{layer}.attn.c_attn", hidden_size, 3 * hidden_size)
        y = b.emit_reshape(y, 3 * c.num_heads, c.head_dim)
        y = b.emit_attention(
            layer, *b.unpack_tuple(call("split", y, indices_or_sections=3, axis=2))
        )
        x, y = b.drop_unused_tokens(layer, x, y)
        x = call("add", x, emit_linear(y, f"h.{layer}.attn.c_proj", hidden_size, hidden_size))
        y = emit_norm(x, f"h.{layer}.ln_2")
        y = emit_linear(y, f"h.{layer}.mlp.c_fc", hidden_size, intermediate_size)
        y = call(c.activation, y)
        x = call("add", x, emit_linear(y, f"h.{layer}.mlp.c_proj", intermediate_size, hidden_size))
    return b.build_function(emit_norm(x, "ln_f"))
