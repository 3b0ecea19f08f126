"""GGUF files, with the `gguf` package's dequantizer and `transformers` as oracles."""

import copy
import os
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tilery import TileryError, llm
from tilery.llm import loading
from tilery.llm.gguf.block_types import BLOCK_TYPES
from tilery.llm.gguf.container import GGUFFile

IDS = np.random.default_rng(0).integers(3, 101, 40).tolist()
SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
}
K_SIZES = {"hidden_size": 256, "intermediate_size": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def create_blocks(rng, type_name, shape):
    """Return random bytes that encode a matrix of `shape`."""
    byte_shape = gguf.quant_shape_to_byte_shape(shape, GGMLQuantizationType[type_name])
    return rng.integers(0, 256, byte_shape, np.uint8)


def encode_weight(rng, type_name, weight):
    """Quantize `weight`, or return random blocks for a type that the package cannot quantize."""
    block_type = GGMLQuantizationType[type_name]
    if not type_name.endswith(("_K", "_NL", "_XS")):
        return gguf.quantize(weight, block_type)
    rows = create_blocks(rng, type_name, weight.shape)
    blocks = rows.view(BLOCK_TYPES[type_name].layout)
    scale_names = [name for name in blocks.dtype.names if name in ("scale", "minimum")]
    blocks[scale_names] = 1
    blocks[scale_names] = weight.std() / gguf.dequantize(rows, block_type).std()
    return rows


def convert_model(family="llama", type_names=("Q8_0",), **settings):
    """Return a random model's metadata and tensors, and the dequantized model in float64."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | settings))
    model, rng = transformers.AutoModelForCausalLM.from_config(config), np.random.default_rng(0)
    architecture = "llama" if family == "mistral" else family
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    head_dim, tensors, matrix_count = model.model.layers[0].self_attn.head_dim, {}, 0
    for name, parameter in model.named_parameters():
        weight = rng.normal("norm" in name, 0.1, parameter.shape).astype(np.float32)
        type_name = type_names[matrix_count % len(type_names)] if weight.ndim == 2 else "F32"
        matrix_count += weight.ndim == 2
        data, block_type = encode_weight(rng, type_name, weight), GGMLQuantizationType[type_name]
        parameter.data = torch.tensor(gguf.dequantize(data, block_type))
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            data = data[np.arange(len(data)).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()]
        tensors[names.get_name(name, (".weight", ".bias"))] = data, block_type
    rope = config.rope_parameters
    values = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": head_dim,
    }
    if "head_dim" in settings:
        values |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
        factors = unscaled / LlamaRotaryEmbedding(config).inv_freq.numpy()
        tensors["rope_freqs.weight"] = factors.astype(np.float32), GGMLQuantizationType.F32
    elif rope["rope_type"] != "default":
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        values["rope.scaling.original_context_length"] = 100
    metadata = {f"{architecture}.{key}": value for key, value in values.items()}
    return metadata | {"general.architecture": architecture}, tensors, model.double()


@pytest.fixture(scope="module")
def llama():
    return convert_model(tie_word_embeddings=True)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_random_blocks_decode_exactly(type_name):
    rows = create_blocks(np.random.default_rng(1), type_name, (300, 768))
    weight = BLOCK_TYPES[type_name].decode_rows(rows)
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(rows, GGMLQuantizationType[type_name]).T
        actual = weight.dequantize()
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()
    arrays = [*weight.data.chunks, *weight.column_parameters.values()]
    assert sum(array.nbytes for array in arrays) <= 1.2 * rows.nbytes
    assert not any(np.shares_memory(array, rows) for array in arrays)


def create_case(family, type_names, slow=False, **settings):
    marks, name = [pytest.mark.slow] * slow, f"{family}-{type_names.replace(' ', '-')}"
    return pytest.param(family, type_names.split(), settings, id=name, marks=marks)


@pytest.mark.parametrize(
    ("family", "type_names", "settings"),
    [
        create_case(
            "llama",
            "Q4_0 Q4_1 BF16 Q5_0 Q5_1 IQ4_NL F16 F32",
            attention_bias=True,
            rope_parameters=LLAMA3,
        ),
        create_case("qwen3", "Q6_K Q4_K Q5_K Q2_K Q3_K IQ4_XS", head_dim=128, **K_SIZES),
        create_case("qwen2", "BF16 Q8_0", True, rope_parameters=YARN, tie_word_embeddings=True),
        create_case(
            "mistral",
            "F16 Q4_0 Q8_0",
            True,
            head_dim=32,
            num_hidden_layers=2,
            rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5},
        ),
    ],
)
def test_logits_match_the_dequantized_model(write_gguf, family, type_names, settings):
    metadata, tensors, reference = convert_model(family, type_names, **settings)
    model = llm.load(write_gguf(metadata, tensors))
    tokens = list(model.generate(IDS, 4))
    with torch.no_grad():
        expected = reference(torch.tensor([IDS + tokens[:-1]])).logits[0].numpy()
    np.testing.assert_allclose(model.logits(IDS + tokens[:-1]), expected, atol=2e-4)
    assert tokens == expected[-4:].argmax(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 5e-3), ("int8", 5e-2)])
def test_lower_precisions(write_gguf, llama, precision, tolerance):
    model = llm.load(write_gguf(*llama[:2]), precision=precision)
    for ids in (IDS, IDS[:1]):
        with torch.no_grad():
            expected = llama[2](torch.tensor([ids])).logits[0].numpy()
        assert np.linalg.norm(model.logits(ids) - expected) < tolerance * np.linalg.norm(expected)


def test_loaded_model_is_independent_of_its_file(write_gguf, llama):
    vocabulary = {"model": "gpt2", "pre": "unknown-name", "tokens": ["a"], "eos_token_id": 0}
    path = write_gguf(
        llama[0] | {f"tokenizer.ggml.{k}": v for k, v in vocabulary.items()}, llama[1]
    )
    model = llm.load(path)
    expected = model.logits(IDS)
    for modify in (
        lambda: path.write_bytes(bytes(path.stat().st_size)),
        lambda: os.truncate(path, 0),
    ):
        modify()
        np.testing.assert_array_equal(model.logits(IDS), expected)
    assert model.eos_token_ids == {0}
    with pytest.raises(TileryError, match="pre = 'unknown-name' is not supported"):
        model.tokenizer.encode("a")


def test_file_that_changes_during_load_is_rejected(write_gguf, llama, monkeypatch):
    path, build_module = (
        write_gguf(llama[0] | {"general.name": "a"}, llama[1]),
        loading.build_module,
    )

    def truncate_and_build(*args):
        os.truncate(path, 0)
        return build_module(*args)

    monkeypatch.setattr(loading, "build_module", truncate_and_build)
    with pytest.raises(TileryError, match="changed while it was being loaded"):
        llm.load(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "gemma3", "general.architecture = 'gemma3' is not supported"),
        ("split.count", 3, "split.count = 3"),
        ("llama.expert_count", 8, "llama.expert_count = 8 is not supported"),
        ("llama.logit_scale", 0.5, "llama.logit_scale = 0.5 is not supported"),
        ("llama.rope.dimension_count", 8, "dimension_count = 8 is not supported"),
        ("llama.rope.scaling.type", "longrope", "scaling.type = 'longrope' is not supported"),
        ("llama.rope.scaling.type", "linear", "lacks 'llama.rope.scaling.factor'"),
        ("llama.attention.head_count_kv", [2, 1], "head_count_kv = .* layers cannot differ"),
        ("llama.attention.head_count_kv", 3, "head_count_kv = 3 does not divide"),
        ("llama.block_count", None, "lacks 'llama.block_count'"),
        ("llama.block_count", 2, "lack blk.1.attn_norm.weight"),
        ("llama.feed_forward_length", 32, r"blk.0.ffn_gate.weight has shape \(96, 64\)"),
        ("tokenizer.ggml.eos_token_id", "a", "eos_token_id = 'a' is not a token id"),
    ],
)
def test_unsupported_metadata_is_named(write_gguf, llama, key, value, message):
    with pytest.raises(TileryError, match=message):
        llm.load(write_gguf(llama[0] | {key: value}, llama[1]))


@pytest.mark.parametrize(
    ("name", "type_name", "message"),
    [
        ("blk.0.ffn_up.weight", None, "lack blk.0.ffn_up.weight"),
        ("token_embd.weight", None, "lack token_embd.weight"),
        ("blk.0.extra.weight", "Q8_0", "contain blk.0.extra.weight, which"),
        ("blk.0.ffn_up.weight", "IQ2_XS", "ffn_up.weight has the block type IQ2_XS, which is not"),
    ],
)
def test_invalid_tensors_are_named(write_gguf, llama, name, type_name, message):
    tensors = {key: value for key, value in llama[1].items() if key != name}
    if type_name:
        blocks = create_blocks(np.random.default_rng(0), type_name, (2, 256))
        tensors[name] = blocks, GGMLQuantizationType[type_name]
    with pytest.raises(TileryError, match=message):
        llm.load(write_gguf(llama[0], tensors))


def test_corrupt_files_are_rejected(write_gguf, llama, tmp_path):
    path = write_gguf(llama[0] | {"tokenizer.ggml.tokens": ["a", "bc"]}, llama[1])
    data = path.read_bytes()
    type_offset = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    for contents, message in [
        (data[:-40], "is truncated: .* output_norm.weight needs"),
        *((data[:size], "is truncated: .* header") for size in range(1, type_offset, 7)),
        (data[:type_offset] + b"\xc8" + data[type_offset + 1 :], "embd.weight .* block type 200"),
        (b"GGUF" + struct.pack("<I", 9) + data[8:], "version 9"),
        (b"GGUF" + struct.pack(">I", 3) + data[8:], "big-endian"),
        (b"text", "is not a directory or a GGUF file"),
        (b"", "is not a directory or a GGUF file"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(TileryError, match=message):
            llm.load(path)
    with pytest.raises(TileryError, match=r"Cannot read .*absent.gguf"):
        llm.load(tmp_path / "absent.gguf")


def test_corrupt_header_bytes_raise_only_tilery_errors(write_gguf, llama):
    vocabulary = {"tokenizer.ggml.tokens": ["a", "bc"], "tokenizer.ggml.token_type": [1, 3]}
    path = write_gguf(llama[0] | vocabulary, llama[1])
    data, header_size = path.read_bytes(), GGUFFile(path).tensors["token_embd.weight"].start
    rng, error_count = np.random.default_rng(0), 0
    for offset in range(0, header_size, 3):
        path.write_bytes(data[:offset] + rng.bytes(1) + data[offset + 1 :])
        try:
            loading._open_gguf(path)
        except TileryError:
            error_count += 1
    assert error_count > header_size // 10
