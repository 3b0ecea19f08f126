"""The suite's models with random weights, which need no network and no files."""

import torch
import transformers

NAMES = ("minilm", "bert", "vit", "resnet")


class Features(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, data, mask=None):
        return (self.inner(data) if mask is None else self.inner(data, mask))[0]


def create_model(name, shallow=False):
    """Return a model and its inputs, of batch 1. A shallow one has few layers of every kind."""
    torch.manual_seed(0)
    if name == "resnet":
        config = transformers.ResNetConfig(**{"depths": [2] * 4} if shallow else {})
    elif name == "vit":
        config = transformers.ViTConfig(num_hidden_layers=1 if shallow else 12)
    else:
        width, layers = (384, 6) if name == "minilm" else (768, 12)
        config = transformers.BertConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=1 if shallow else layers,
        )
    model = Features(transformers.AutoModel.from_config(config)).eval()
    if name in ("vit", "resnet"):
        return model, (torch.randn(1, 3, 224, 224),)
    return model, (torch.randint(1000, 20000, (1, 128)), torch.ones(1, 128, dtype=torch.int64))
