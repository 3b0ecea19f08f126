"""AWQ, GPTQ and compressed-tensors checkpoints, against the weights that they were packed from."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tilery import TileryError, llm
from tilery.llm.config import read_config
from tilery.llm.quantized_weights import QuantizedSafetensorsWeights

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
ACT_ORDER = GPTQ | {"desc_act": True}
MODULE = "layers.0.mlp.down_proj"


def create_compressed_config(group=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights} | (group or {})}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
        "sparsity_config": {},
    }


def pack_rows(matrix, bits):
    """Return each row as int32 words, with its first element in the lowest bits."""
    size = -(-matrix.shape[1] * bits // 32) * 4
    integers = [sum(x << i * bits for i, x in enumerate(row)) for row in matrix.tolist()]
    return np.array([np.frombuffer(x.to_bytes(size, "little"), "<i4") for x in integers])


def create_module(rng, config, k, n):
    """Return a random module's stored tensors, and the K × N matrix that they represent."""
    method = config["quant_method"]
    s = config["config_groups"]["group_0"]["weights"] if "config_groups" in config else config
    bits, group_size = s.get("num_bits") or s["bits"], max(s["group_size"] or 0, 0) or k
    groups = np.arange(k, dtype=np.int32) // group_size
    if is_reordered := s.get("desc_act") or s.get("actorder") == "group":
        rng.shuffle(groups)
    data, zeros = (rng.integers(0, 1 << bits, (rows, n)) for rows in (k, groups.max() + 1))
    scales = (rng.integers(64, 128, zeros.shape) / 256 / (1 << bits)).astype(np.float16)
    if method == "awq":
        order = np.arange(n).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
        tensors = {"qweight": pack_rows(data[:, order], 4), "qzeros": pack_rows(zeros[:, order], 4)}
        tensors["scales"] = scales
    elif method == "gptq":
        stored_zeros = (zeros - (s.get("checkpoint_format") != "gptq_v2")) % (1 << bits)
        tensors = {"qweight": pack_rows(data.T, bits).T, "qzeros": pack_rows(stored_zeros, bits)}
        tensors |= {"scales": scales, "g_idx": groups, "bias": np.zeros(n, np.float16)}
    else:
        tensors = {"weight_packed": pack_rows(data.T, bits), "weight_shape": np.array([n, k])}
        tensors |= {"weight_g_idx": groups} if is_reordered else {}
        tensors["weight_scale"] = torch.tensor(scales.T).bfloat16()
        if s.get("symmetric", True):
            zeros[:] = 1 << bits - 1
        else:
            tensors["weight_zero_point"] = pack_rows(zeros, bits).T
    return tensors, (data - zeros[groups]) * scales[groups].astype(np.float64)


def save_checkpoint(directory, quantization, **replacements):
    """Save a model with a float o_proj, and return it dequantized. `MODULE` gets `replacements`."""
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    model, rng = transformers.LlamaForCausalLM(config), np.random.default_rng(0)
    tensors = model.state_dict()
    for name, module in model.named_modules():
        if name.endswith("_proj") and not name.endswith("o_proj"):
            stored, matrix = create_module(rng, quantization, *module.weight.shape[::-1])
            stored |= replacements if name.endswith(MODULE) else {}
            del tensors[f"{name}.weight"]
            for key, value in stored.items():
                if value is not None:
                    tensors[f"{name}.{key}"] = torch.as_tensor(value).contiguous()
            module.weight.data = torch.tensor(matrix.T)
    safetensors.torch.save_file(tensors, directory / "model.safetensors")
    settings = config.to_dict() | {"quantization_config": quantization}
    (directory / "config.json").write_text(json.dumps(settings))
    return model.double()


@pytest.mark.parametrize(
    "quantization",
    [
        AWQ,
        *(GPTQ | {"bits": bits} for bits in (2, 3, 4, 8)),
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
        ACT_ORDER | {"group_size": 64},
        create_compressed_config(),
        create_compressed_config(symmetric=False, actorder="group"),
        create_compressed_config(num_bits=8, strategy="channel", group_size=None),
        create_compressed_config(num_bits=2, symmetric=False),
    ],
)
def test_projections_are_read_exactly(tmp_path, quantization):
    expected = save_checkpoint(tmp_path, quantization).model.get_submodule(MODULE).weight.data.T
    weights = QuantizedSafetensorsWeights(tmp_path, read_config(tmp_path).quantization)
    projection = weights.read_projection(MODULE, 96, 64)
    order = np.arange(96) if projection.input_order is None else projection.input_order
    np.testing.assert_array_equal(projection.matrix.dequantize(), expected.numpy()[order])


@pytest.mark.parametrize(
    "quantization",
    [
        ACT_ORDER,
        pytest.param(AWQ, marks=pytest.mark.slow),
        pytest.param(create_compressed_config(), marks=pytest.mark.slow),
    ],
)
def test_logits_match_the_dequantized_model(tmp_path, quantization):
    reference, token_ids = save_checkpoint(tmp_path, quantization), list(range(3, 30))
    with torch.no_grad():
        expected = reference(torch.tensor([token_ids])).logits[0].numpy()
    model = llm.load(tmp_path)
    np.testing.assert_allclose(model.logits(token_ids), expected, atol=2e-5)
    np.testing.assert_allclose(model.logits(token_ids[:1]), expected[:1], atol=2e-5)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantization_config.quant_method = 'bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "version = 'gemv' is not supported"),
        (AWQ | {"zero_point": False}, "zero_point = False is not supported"),
        (GPTQ | {"bits": 5}, "bits = 5 is not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin' is not supported"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic = .* is not supported"),
        (create_compressed_config() | {"format": "float-quantized"}, "format = 'float-quantized'"),
        (create_compressed_config() | {"config_groups": {}}, "must have one weight scheme"),
        (create_compressed_config(type="float"), "group_0.weights.type = 'float'"),
        (create_compressed_config({"input_activations": {"num_bits": 8}}), "input_activations ="),
    ],
)
def test_unsupported_settings_are_named(tmp_path, quantization, message):
    settings = {"model_type": "llama", "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(TileryError, match=message):
        llm.load(tmp_path)


@pytest.mark.parametrize(
    ("quantization", "replacements", "message"),
    [
        (ACT_ORDER, {"g_idx": None}, f"lack {MODULE}.g_idx"),
        (ACT_ORDER, {"g_idx": np.zeros(96, np.int32)}, "g_idx must assign group_size=32"),
        (AWQ, {"qweight": np.zeros((96, 8), np.float32)}, "qweight is F32, not one of I32"),
        (AWQ, {"qzeros": np.zeros((1, 8), np.int32)}, r"qzeros has shape \(1, 8\)"),
        (AWQ, {"extra": np.zeros(1)}, f"contain {MODULE}.extra"),
        (create_compressed_config(), {"weight_shape": np.array([64, 95])}, "weight_shape is"),
    ],
)
def test_invalid_tensors_are_named(tmp_path, quantization, replacements, message):
    save_checkpoint(tmp_path, quantization, **replacements)
    with pytest.raises(TileryError, match=message):
        llm.load(tmp_path)
