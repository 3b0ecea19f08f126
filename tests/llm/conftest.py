"""Tiny random checkpoints, with the `transformers` models that they were saved from."""

import functools
import types

import gguf
import pytest
import torch
import transformers

from tilery import llm

SIZES = {
    "vocab_size": 301,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
}
GPT2_SIZES = {"vocab_size": 301, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 400}


@pytest.fixture(scope="session")
def save_model(tmp_path_factory):
    def save_checkpoint(family="llama", dtype="float32", shard="1GB", **settings):
        sizes = (GPT2_SIZES if family == "gpt2" else SIZES) | settings
        config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **sizes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            is_norm_weight = weight.ndim == 1 and name.endswith("weight")
            weight.data.normal_(float(is_norm_weight), 0.2)
        directory = tmp_path_factory.mktemp(family)
        model.to(getattr(torch, dtype)).save_pretrained(directory, max_shard_size=shard)

        @functools.cache
        def load_reference():
            return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float64)

        def compute_logits(ids):
            with torch.no_grad():
                return load_reference()(torch.tensor(ids)[None]).logits[0].numpy()

        return types.SimpleNamespace(directory=directory, compute_logits=compute_logits)

    return save_checkpoint


@pytest.fixture(scope="session")
def checkpoint(save_model):
    return save_model(dtype="bfloat16", tie_word_embeddings=True)


@pytest.fixture(scope="session")
def model(checkpoint):
    return llm.load(checkpoint.directory)


@pytest.fixture
def write_gguf(tmp_path):
    def write_file(metadata, tensors=None):
        """Write the `metadata` values that are not None, and `tensors` of (data, block type)."""
        path, metadata = tmp_path / "model.gguf", dict(metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"))
        for key, value in metadata.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, block_type) in (tensors or {}).items():
            writer.add_tensor(name, data, raw_dtype=block_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write_file
