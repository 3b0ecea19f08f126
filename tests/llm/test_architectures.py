"""Logits against `transformers` in float64, and the settings that are rejected."""

import json
import os
import shutil
import tempfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tilery import TileryError, llm
from tilery.llm import loading
from tilery.llm.config import read_config, read_eos_token_ids

IDS = np.random.default_rng(0).integers(3, 301, 150).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
MIXED_LAYER_TYPES = ["full_attention", "sliding_attention"]


def create_case(family, slow=False, **settings):
    name = "-".join([family, *settings])
    return pytest.param(family, settings, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        create_case(
            "llama", attention_bias=True, mlp_bias=True, rope_parameters=LLAMA3, shard="20KB"
        ),
        create_case("mistral", sliding_window=9, num_key_value_heads=1, dtype="float16"),
        create_case("qwen2", rope_parameters=YARN, tie_word_embeddings=True, **WINDOWS),
        create_case("qwen3", head_dim=32, dtype="bfloat16"),
        create_case("mistral", True, sliding_window=9, head_dim=8, layer_types=MIXED_LAYER_TYPES),
        create_case("gpt2", scale_attn_by_inverse_layer_idx=True),
        create_case("llama", True, head_dim=6, num_key_value_heads=6, hidden_act="gelu"),
        create_case("gpt2", True, n_inner=50, scale_attn_weights=False, tie_word_embeddings=False),
    ],
)
def test_logits_and_greedy_tokens(save_model, family, settings):
    saved = save_model(family, **settings)
    model = llm.load(saved.directory)
    tokens = list(model.generate(IDS, 12, ignore_end=True))
    expected = saved.compute_logits(IDS + tokens[:-1])
    np.testing.assert_allclose(model.logits(IDS + tokens[:-1]), expected, atol=2e-4)
    assert tokens == expected[-12:].argmax(1).tolist()


@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 5e-3), ("int8", 5e-2)])
def test_lower_precisions(checkpoint, precision, tolerance):
    model = llm.load(checkpoint.directory, precision=precision)
    for ids in (IDS, IDS[:129], IDS[:2]):
        expected = checkpoint.compute_logits(ids)[-1]
        assert np.linalg.norm(model.logits(ids)[-1] - expected) < tolerance * np.linalg.norm(
            expected
        )


def test_int4_weights(save_model):
    saved = save_model(hidden_size=192, intermediate_size=128, num_hidden_layers=1)
    model = llm.load(saved.directory, precision="int4")
    weight_count = (saved.directory / "model.safetensors").stat().st_size // 4
    assert model.step.weight_bytes < 0.6 * weight_count
    assert np.corrcoef(model.logits(IDS).ravel(), saved.compute_logits(IDS).ravel())[0, 1] > 0.9


@pytest.fixture
def copy_checkpoint(checkpoint, tmp_path):
    """Return a function that copies the checkpoint with other `settings`."""

    def copy_with_settings(**settings):
        directory = shutil.copytree(checkpoint.directory, tmp_path / "changed")
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(json.dumps(config | settings))
        return directory

    return copy_with_settings


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.5},
        {"rope_type": "dynamic", "factor": 2.0},
        LLAMA3,
        YARN | {"truncate": False, "beta_fast": 8},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"attention_factor": 0.9},
    ],
)
def test_legacy_rope_scaling_matches_transformers(copy_checkpoint, scaling):
    directory = copy_checkpoint(
        rope_parameters=None, rope_scaling=scaling, rope_theta=500, head_dim=64
    )
    actual = read_config(directory)
    expected = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(directory))
    np.testing.assert_allclose(actual.rope_inv_freq, expected.inv_freq, rtol=1e-6)
    assert actual.rope_scale == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type = 'longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks 'factor'"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "48"}, "hidden_size = '48'"),
        ({"intermediate_size": 70}, r"gate_proj.weight has shape \(72, 48\)"),
        ({"num_hidden_layers": 1}, "contain layers.1"),
        ({"attention_bias": True}, "lack layers.0.self_attn.q_proj.bias"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
    ],
)
def test_errors_name_the_unsupported_setting(copy_checkpoint, settings, message):
    with pytest.raises(TileryError, match=message):
        llm.load(copy_checkpoint(**settings))


def test_corrupt_checkpoints_are_rejected(copy_checkpoint, tmp_path):
    directory = copy_checkpoint()
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    for corrupt, message in [
        (lambda: None, "Cannot read .*model.safetensors"),
        (lambda: safetensors.numpy.save_file({"lm_head.weight": np.int8([1])}, weights), "is I8"),
        (weights.unlink, "model.safetensors is missing"),
        (lambda: (directory / "config.json").write_text("{"), "Cannot read .*config.json"),
    ]:
        corrupt()
        with pytest.raises(TileryError, match=message):
            llm.load(directory)
    with pytest.raises(TileryError, match="is not a directory"):
        llm.load(tmp_path / "absent")


def invert_weights(path):
    """Overwrite the tensors in `path` in place, and restore its modification time."""
    status, data = path.stat(), np.fromfile(path, np.uint8)
    data[8 + int(data[:8].view("<u8")[0]) :] ^= 0x81
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("has_temporary_directory", [True, False])
def test_loaded_model_is_independent_of_its_checkpoint(
    copy_checkpoint, model, has_temporary_directory, monkeypatch
):
    directory, expected = copy_checkpoint(), model.logits(IDS[:20])
    if not has_temporary_directory:
        monkeypatch.setattr(tempfile, "tempdir", str(directory / "absent"))
    loaded = llm.load(directory)
    for modify in (invert_weights, lambda path: os.truncate(path, 0), os.unlink):
        modify(directory / "model.safetensors")
        np.testing.assert_array_equal(loaded.logits(IDS[:20]), expected)


def test_checkpoint_that_changes_during_load_is_rejected(copy_checkpoint, monkeypatch):
    directory, build_module = copy_checkpoint(rms_norm_eps=3e-5), loading.build_module

    def overwrite_and_build(*args):
        invert_weights(directory / "model.safetensors")
        return build_module(*args)

    monkeypatch.setattr(loading, "build_module", overwrite_and_build)
    with pytest.raises(TileryError, match="changed while it was being loaded"):
        llm.load(directory)


def test_base_model_checkpoint_with_rotary_buffers_loads(copy_checkpoint, checkpoint):
    path = copy_checkpoint(architectures=["LlamaModel"]) / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    for name in ("inv_freq", "cos_cached"):
        tensors[f"layers.0.self_attn.rotary_emb.{name}"] = torch.ones(4)
    safetensors.torch.save_file(tensors, path)
    actual = llm.load(path.parent).logits(IDS[:9])
    np.testing.assert_allclose(actual, checkpoint.compute_logits(IDS[:9]), atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3", "gpt2")),
        {"model_type": "llama", "num_attention_heads": 64},
        {"model_type": "mistral", "num_attention_heads": 16, "sliding_window": None},
        {"model_type": "qwen2", "num_attention_heads": 64, "use_sliding_window": True},
        {"model_type": "qwen3", "num_attention_heads": 64, "num_key_value_heads": None},
        {"model_type": "gpt2", "hidden_size": 96, "num_hidden_layers": 3, "n_layer": 5},
    ],
    ids=lambda settings: "-".join([settings["model_type"], *list(settings)[1:]]),
)
def test_absent_settings_get_the_defaults_of_transformers(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    actual, expected = read_config(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    num_heads, hidden_size = expected.num_attention_heads, expected.hidden_size
    assert (actual.num_heads, actual.hidden_size) == (num_heads, hidden_size)
    assert actual.num_kv_heads == getattr(expected, "num_key_value_heads", num_heads)
    assert actual.head_dim == getattr(expected, "head_dim", hidden_size // num_heads)
    assert actual.intermediate_size == getattr(expected, "intermediate_size", 4 * hidden_size)
    assert actual.vocab_size == expected.vocab_size
    assert actual.context_limit == expected.max_position_embeddings
    assert actual.tie_word_embeddings == expected.tie_word_embeddings
    layer_types = getattr(expected, "layer_types", ["sliding"] * expected.num_hidden_layers)
    window = getattr(expected, "sliding_window", None)
    assert actual.sliding_windows == tuple(
        window if "sliding" in kind else None for kind in layer_types
    )


@pytest.mark.parametrize("generation_config", [None, {"top_k": 5}, {"eos_token_id": [7, 9]}])
def test_eos_token_ids_match_transformers(copy_checkpoint, generation_config):
    path = copy_checkpoint(eos_token_id=5) / "generation_config.json"
    path.unlink()
    if generation_config is not None:
        path.write_text(json.dumps(generation_config))
    reference = transformers.AutoModelForCausalLM.from_pretrained(path.parent)
    expected = np.atleast_1d(reference.generation_config.eos_token_id or [])
    assert read_eos_token_ids(path.parent) == set(expected.tolist())
