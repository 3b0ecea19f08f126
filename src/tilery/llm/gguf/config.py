"""Translating a GGUF file's metadata to a model's hyperparameters."""

from __future__ import annotations

import dataclasses

import numpy as np

from tilery.llm.config import Config, Settings, parse_llama_config
from tilery.llm.files import CheckpointError
from tilery.llm.gguf.container import GGUFFile
from tilery.llm.gguf.weights import GGUF_NAMES, ROPE_FACTORS, GGUFTensor

#: Mistral is stored as "llama".
_ARCHITECTURES = "llama", "qwen2", "qwen3"
#: The key of each setting of config.json. All keys here follow the architecture's name.
_MODEL_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
#: Keys that do not affect inference.
_IGNORED_KEYS = "rope.scaling.finetuned", "tensor_data_layout"
#: Keys that change a model's meaning, and the only value of each that is implemented.
_FIXED_VALUES = {
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "rope.scaling.attn_factor": 1,
}


def parse_config(file: GGUFFile) -> Config:
    metadata = Settings(file.path, file.metadata)
    architecture = metadata.get_choice("general.architecture", _ARCHITECTURES)
    config = parse_llama_config(_translate_settings(file, architecture), architecture)
    fixed_values = _FIXED_VALUES | dict.fromkeys(
        ("attention.value_length", "rope.dimension_count"), config.head_dim
    )
    for key, value in file.metadata.items():
        prefix, _, name = key.partition(".")
        if prefix != architecture or name in (*_MODEL_KEYS.values(), *_ROPE_KEYS.values()):
            continue
        is_implemented = name in fixed_values and np.array_equal(value, fixed_values[name])
        if not is_implemented and name not in _IGNORED_KEYS:
            metadata.reject_setting(key, "is not supported")
    biased = [
        name
        for name, stored_name in GGUF_NAMES.items()
        if name in config.biased_projections
        or (name.endswith("_proj") and f"blk.0.{stored_name}.bias" in file.tensors)
    ]
    return dataclasses.replace(
        config,
        tie_word_embeddings="output.weight" not in file.tensors,
        biased_projections=tuple(biased),
        rope_inv_freq=tuple((config.rope_inv_freq / _read_rope_factors(file, config)).tolist()),
    )


def _translate_settings(file: GGUFFile, architecture: str) -> Settings:
    """Return the equivalent of config.json, with llama.cpp's defaults."""
    keys = {name: f"{architecture}.{key}" for name, key in (_MODEL_KEYS | _ROPE_KEYS).items()}
    values = {name: file.metadata[key] for name, key in keys.items() if key in file.metadata}
    s = Settings(file.path, values, keys)
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            s.reject_setting(name, "is not supported: layers cannot differ in it")
    # These have defaults in config.json, but are required here.
    s.get_size("max_position_embeddings")
    s.get_float("rms_norm_eps")
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"The weights in {file.path} lack token_embd.weight.")
    values.setdefault("vocab_size", embedding.shape[0] if embedding.shape else None)
    values.setdefault("head_dim", s.get_size("hidden_size") // s.get_size("num_attention_heads"))
    default_type = "linear" if s.get("factor") else "none"
    rope_type = s.get_choice("rope_type", ("none", "linear", "yarn"), default_type)
    rope = {name: values.pop(name) for name in _ROPE_KEYS if name in values}
    values["rope_parameters"] = rope | {"rope_type": rope_type.replace("none", "default")}
    return s


def _read_rope_factors(file: GGUFFile, config: Config) -> np.ndarray:
    """Return the divisors of the RoPE frequencies, which hold Llama 3's scaling."""
    if ROPE_FACTORS not in file.tensors:
        return np.ones(config.head_dim // 2)
    tensor = GGUFTensor(file, ROPE_FACTORS, (config.head_dim // 2,))
    if not ((factors := tensor.read_array().astype(np.float64)) > 0).all():
        raise CheckpointError(f"{file.path}: {ROPE_FACTORS} has a value that is not positive.")
    return factors
