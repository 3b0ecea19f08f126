"""Parsing a model's config.json, with the defaults of `transformers`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tilery.llm.files import CheckpointError, read_json

if TYPE_CHECKING:
    from tilery.llm.quantization_config import Quantization

_ACTIVATIONS = {
    "silu": "nn.silu",
    "swish": "nn.silu",
    "relu": "nn.relu",
    "gelu": "nn.gelu",
    "gelu_new": "nn.gelu_tanh",
    "gelu_pytorch_tanh": "nn.gelu_tanh",
}
#: For each `model_type`, the classes with and without a language modeling head.
_CLASSES = {
    "llama": ("LlamaForCausalLM", "LlamaModel"),
    "mistral": ("MistralForCausalLM", "MistralModel"),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Model"),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Model"),
    "gpt2": ("GPT2LMHeadModel", "GPT2Model"),
}
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
#: The values of absent keys. An explicit null differs: `num_key_value_heads` is then one per head.
_DEFAULTS = {
    "llama": _LLAMA_DEFAULTS,
    "mistral": _LLAMA_DEFAULTS
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS,
}
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
#: Settings that change a model's meaning, and the only value of each that is implemented.
_FIXED_SETTINGS = {
    "per_layer_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "add_cross_attention": False,
    "is_causal": True,
}
_ROPE_TYPES = "default", "linear", "dynamic", "llama3", "yarn"
_YARN_DEFAULTS = ("beta_fast", 32), ("beta_slow", 1)
_MAX_LAYERS, _MAX_SIZE = 1024, 1 << 31


@dataclass(frozen=True)
class Config:
    """A model's hyperparameters. `context_limit` is the maximum sequence length."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_limit: int
    #: For each layer: the sliding window size, if any, and the scale of the attention scores.
    sliding_windows: tuple[int | None, ...]
    attention_scales: tuple[float, ...]
    activation: str
    norm_eps: float
    tie_word_embeddings: bool
    #: The projections that have a bias.
    biased_projections: tuple[str, ...] = ()
    #: RoPE: the radians per position of each pair of features, and the scale of cos and sin.
    rope_inv_freq: tuple[float, ...] = ()
    rope_scale: float = 1.0
    #: The `quantization_config` of config.json.
    quantization: Quantization | None = None

    @property
    def num_layers(self) -> int:
        return len(self.attention_scales)


@dataclass(frozen=True)
class Settings:
    """A JSON object, whose values are checked as they are read. Null stands for the default."""

    path: Path
    values: dict[str, Any]
    #: The key in the file, for each value that was renamed.
    stored_keys: Mapping[str, str] = field(default_factory=dict)
    #: For a nested object, the keys that lead to it, each followed by a dot.
    key_prefix: str = ""

    def reject_setting(self, name: str, reason: str) -> NoReturn:
        key = self.key_prefix + self.stored_keys.get(name, name)
        if name not in self.values:
            raise CheckpointError(f"{self.path} lacks {key!r}.")
        raise CheckpointError(f"{self.path}: {key} = {self.values[name]!r:.200} {reason}.")

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def get_size(self, name: str, default: int | None = None, maximum: int = _MAX_SIZE) -> int:
        if type(value := self.get(name, default)) is not int or not 0 < value <= maximum:
            self.reject_setting(name, f"is not an integer from 1 to {maximum}")
        return value

    def get_float(self, name: str, default: float | None = None) -> float:
        if type(value := self.get(name, default)) not in (int, float) or not 0 < value < 1e30:
            self.reject_setting(name, "is not a positive number")
        return float(value)

    def get_bool(self, name: str, default: bool = False) -> bool:
        return bool(self.get(name, default))

    def get_choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if not isinstance(value := self.get(name, default), str) or value not in choices:
            self.reject_setting(name, f"is not supported. Supported: {', '.join(choices)}")
        return value

    def get_section(self, name: str) -> Settings:
        if not isinstance(values := self.get(name, {}), dict):
            self.reject_setting(name, "is not a JSON object")
        return Settings(self.path, values, key_prefix=f"{self.key_prefix}{name}.")

    def check_fixed(self) -> None:
        for name, value in _FIXED_SETTINGS.items():
            if self.get(name, value) != value:
                self.reject_setting(name, "is not supported")


def read_config(directory: Path) -> Config:
    path = directory / "config.json"
    values = read_json(path)
    model_type = Settings(path, values).get_choice("model_type", _CLASSES)
    if model_type == "gpt2":
        values |= {name: values[alias] for alias, name in _GPT2_ALIASES.items() if alias in values}
    s = Settings(path, _DEFAULTS.get(model_type, {}) | values)
    # A checkpoint of the base model loads too, if its head is tied to its embedding table.
    names = [name for pair in _CLASSES.values() for name in pair]
    architectures = s.get("architectures", [])
    if not isinstance(architectures, list) or not all(
        str(name).lower() in map(str.lower, names) for name in architectures
    ):
        s.reject_setting("architectures", f"is not supported. Supported: {', '.join(names)}")
    s.check_fixed()
    config = _parse_gpt2_config(s) if model_type == "gpt2" else parse_llama_config(s, model_type)
    if s.get("quantization_config") is None:
        return config
    if model_type == "gpt2":
        s.reject_setting("quantization_config", "is not supported for GPT-2")
    from tilery.llm.quantization_config import parse_quantization

    return replace(config, quantization=parse_quantization(s))


def read_eos_token_ids(directory: Path) -> frozenset[int]:
    """Return the `eos_token_id` values of generation_config.json, or else of config.json."""
    if not (path := directory / "generation_config.json").exists():
        path = directory / "config.json"
    s = Settings(path, read_json(path))
    value = s.get("eos_token_id", [])
    token_ids = value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in token_ids):
        s.reject_setting("eos_token_id", "is not a token id, or a list of them")
    return frozenset(token_ids)


def _parse_gpt2_config(s: Settings) -> Config:
    hidden_size, num_heads = s.get_size("n_embd", 768), s.get_size("n_head", 12)
    if hidden_size % num_heads:
        s.reject_setting("n_head", f"does not divide n_embd={hidden_size}")
    layers = range(s.get_size("n_layer", 12, _MAX_LAYERS))
    scale = (hidden_size // num_heads) ** -0.5 if s.get_bool("scale_attn_weights", True) else 1.0
    is_per_layer = s.get_bool("scale_attn_by_inverse_layer_idx")
    return Config(
        model_type="gpt2",
        vocab_size=s.get_size("vocab_size", 50257),
        hidden_size=hidden_size,
        intermediate_size=s.get_size("n_inner", 4 * hidden_size),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=hidden_size // num_heads,
        context_limit=s.get_size("n_positions", 1024),
        sliding_windows=(None,) * len(layers),
        attention_scales=tuple(scale / (layer + 1) if is_per_layer else scale for layer in layers),
        activation=_ACTIVATIONS[s.get_choice("activation_function", _ACTIVATIONS, "gelu_new")],
        norm_eps=s.get_float("layer_norm_epsilon", 1e-5),
        tie_word_embeddings=s.get_bool("tie_word_embeddings", True),
    )


def parse_llama_config(s: Settings, model_type: str) -> Config:
    hidden_size, num_heads = s.get_size("hidden_size"), s.get_size("num_attention_heads")
    num_kv_heads = s.get_size("num_key_value_heads", num_heads)
    num_layers = s.get_size("num_hidden_layers", None, _MAX_LAYERS)
    default_head_dim = 128 if model_type == "qwen3" else hidden_size // num_heads
    head_dim = s.get_size("head_dim", default_head_dim, 1 << 16)
    if num_heads % num_kv_heads:
        s.reject_setting("num_key_value_heads", f"does not divide num_attention_heads={num_heads}")
    if head_dim % 2:
        name = "head_dim" if s.get("head_dim") else "hidden_size"
        s.reject_setting(name, f"makes head_dim {head_dim}, but RoPE requires an even one")
    biased = ["q_proj", "k_proj", "v_proj"] * (model_type == "qwen2")
    if model_type in ("llama", "qwen3") and s.get_bool("attention_bias"):
        biased += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if model_type == "llama" and s.get_bool("mlp_bias"):
        biased += ["gate_proj", "up_proj", "down_proj"]
    limit = s.get_size("max_position_embeddings", _DEFAULTS[model_type]["max_position_embeddings"])
    inv_freq, rope_scale, context_limit = _parse_rope(s, head_dim, limit)
    return Config(
        model_type=model_type,
        vocab_size=s.get_size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=s.get_size("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        context_limit=context_limit,
        sliding_windows=_parse_windows(s, model_type, num_layers),
        attention_scales=(head_dim**-0.5,) * num_layers,
        activation=_ACTIVATIONS[s.get_choice("hidden_act", _ACTIVATIONS, "silu")],
        norm_eps=s.get_float("rms_norm_eps", 1e-6),
        tie_word_embeddings=s.get_bool("tie_word_embeddings"),
        biased_projections=tuple(biased),
        rope_inv_freq=tuple(inv_freq.tolist()),
        rope_scale=rope_scale,
    )


def _parse_windows(s: Settings, model_type: str, num_layers: int) -> tuple[int | None, ...]:
    is_qwen = model_type.startswith("qwen")
    is_enabled = model_type == "mistral" or (is_qwen and s.get_bool("use_sliding_window"))
    has_window = is_enabled and s.values.get("sliding_window", 4096) is not None
    window = s.get_size("sliding_window", 4096) if has_window else None
    first_layer = s.get("max_window_layers", 28) if is_qwen and window else 0
    if type(first_layer) is not int:
        s.reject_setting("max_window_layers", "is not an integer")
    supported = ("full_attention", "sliding_attention")
    default_types = [supported[bool(window) and i >= first_layer] for i in range(num_layers)]
    layer_types = s.get("layer_types", default_types)
    is_configurable = window and isinstance(layer_types, list) and len(layer_types) == num_layers
    is_supported = is_configurable and all(kind in supported for kind in layer_types)
    if layer_types != default_types and not is_supported:
        s.reject_setting("layer_types", "is not supported")
    return tuple(window if kind == supported[1] else None for kind in layer_types)


def _parse_rope(settings: Settings, head_dim: int, limit: int) -> tuple[np.ndarray, float, int]:
    """Return the RoPE inverse frequencies, the scale of cos and sin, and the context limit."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(parameters := settings.get(name, {}), dict):
        settings.reject_setting(name, "is not a JSON object")
    legacy = {"rope_theta": settings.get("rope_theta"), "rope_type": parameters.get("type")}
    s = replace(settings, values=legacy | parameters)
    s.check_fixed()
    if any(isinstance(value, dict) for value in parameters.values()):
        settings.reject_setting(name, "is not supported: layers cannot differ in it")
    rope_type = s.get_choice("rope_type", _ROPE_TYPES, "default")
    theta, pairs = s.get_float("rope_theta", 10000), np.arange(head_dim // 2)
    inv_freq = theta ** (-2 * pairs / head_dim)
    if rope_type in ("default", "dynamic"):  # Dynamic scaling only starts past the limit.
        return inv_freq, 1.0, limit
    if rope_type == "linear":
        return inv_freq / s.get_float("factor"), 1.0, limit

    # Both interpolate the frequencies that complete few rotations within the original context.
    key, scale = "original_max_position_embeddings", 1.0
    original_limit = settings.get_size(key, s.get_size(key, limit))
    factor = s.get_float("factor", limit / original_limit if rope_type == "yarn" else None)
    if rope_type == "llama3":
        low, high = s.get_float("low_freq_factor"), s.get_float("high_freq_factor")
        ramp = (high - inv_freq * original_limit / math.tau) / max(high - low, 1e-9)
    else:
        betas = np.array([s.get_float(key) if s.get(key) else x for key, x in _YARN_DEFAULTS])
        log_theta = math.log(theta) or 1e-9
        low, high = head_dim / 2 * np.log(original_limit / math.tau / betas) / log_theta
        if s.get_bool("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_dim - 1)
        ramp = (pairs - low) / (high - low or 0.001)
        gain = 0.1 * math.log(max(factor, 1))
        scale = 1 + gain
        if s.get("mscale") and s.get("mscale_all_dim"):
            scale = (1 + gain * s.get_float("mscale")) / (1 + gain * s.get_float("mscale_all_dim"))
        scale = s.get_float("attention_factor", scale)
        limit = max(limit, int(original_limit * factor))
    ramp = np.clip(ramp, 0, 1)
    return inv_freq * (1 - ramp + ramp / factor), scale, limit
