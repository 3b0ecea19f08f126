"""Whole architectures against PyTorch: small random ones, and published ones."""

import pytest
import torch
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves

import tilery

pytestmark = pytest.mark.slow

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "vocab_size": 100,
    "pad_token_id": 0,
}
#: Model type → its kind of input, and what its configuration needs.
ARCHITECTURES = {
    "llama": ("text", SMALL | {"num_key_value_heads": 2}),
    "mpnet": ("text", SMALL),
    "deberta-v2": ("text", SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "convnext": ("image", {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}),
    "mobilenet_v2": ("image", {"depth_multiplier": 0.1}),
    "swin": ("image", {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}),
}
PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": "text",
    "distilbert/distilgpt2": "text",
    "google-t5/t5-small": "translation",
    "openai/whisper-tiny": "speech",
}


def make_inputs(kind, batch, length):
    """Return the inputs by name, and their dynamic dimensions."""
    ids, text = torch.randint(3, 100, (batch, length)), {0: Dim.AUTO, 1: Dim.AUTO}
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    inputs = {
        "input_ids": (ids, text),
        "attention_mask": (mask, text),
        "decoder_input_ids": (torch.randint(3, 100, (batch, length // 2 + 1)), text),
        "input_features": (torch.randn(batch, 80, 3000), {0: Dim.AUTO}),
        "pixel_values": (torch.randn(batch, 3, 32, 32), {0: Dim.AUTO}),
    }
    names = {
        "text": ["input_ids", "attention_mask"],
        "translation": ["input_ids", "attention_mask", "decoder_input_ids"],
        "speech": ["input_features", "decoder_input_ids"],
        "image": ["pixel_values"],
    }[kind]
    return ({name: inputs[name][i] for name in names} for i in (0, 1))


def assert_near(actual, expected):
    assert type(actual) is type(expected)
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert a.shape == b.shape
        assert (a - b).double().norm() <= 2e-5 * b.double().norm()


def check_module(module, kind):
    torch.manual_seed(0)
    for submodule in module.eval().modules():
        if hasattr(submodule, "config"):
            submodule.config.use_cache = False
    inputs, shapes = make_inputs(kind, 2, 9)
    with torch.no_grad():
        model = tilery.compile(export(module, (), inputs, dynamic_shapes=shapes))
        for batch, length in [(1, 5), (3, 21)]:
            inputs, _ = make_inputs(kind, batch, length)
            assert_near(model(**inputs), module(**inputs))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_small_random_models(name):
    from transformers import AutoConfig, AutoModel

    kind, options = ARCHITECTURES[name]
    check_module(AutoModel.from_config(AutoConfig.for_model(name, **options)), kind)


def test_classifier_through_torch_compile(caplog):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    torch.manual_seed(0)
    config = AutoConfig.for_model("bert", initializer_range=0.2, **SMALL)
    module = AutoModelForSequenceClassification.from_config(config).eval()
    compiled = torch.compile(module, backend="tilery", fullgraph=True)
    with torch.no_grad():
        for batch, length in [(2, 9), (3, 70)]:
            inputs, _ = make_inputs("text", batch, length)
            assert_near(compiled(**inputs), module(**inputs))
    assert "Tilery leaves" not in caplog.text


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(name):
    from transformers import AutoModel

    check_module(AutoModel.from_pretrained(name), PUBLISHED[name])
