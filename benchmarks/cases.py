"""The benchmark models, how each is exported from its published weights, and their inputs.

A case is a model's name, or that and its sizes: `vit`, `resnet:8` (batch), `bert:4x127` (batch and
length). Text models keep both dimensions dynamic; the others are exported for each batch.
"""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODEL_DIRECTORY = Path(__file__).parent.parent / "build" / "models"
TEXT = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Recipe:
    repository: str
    #: The class in `transformers` to export, or None for a repository that has an ONNX file. With
    #: "torchvision", `repository` names a model of that package, which gets random weights.
    loader: str | None
    inputs: tuple[str, ...]
    #: The shape of one sample of the only input; None for text.
    sample: tuple[int, ...] | None = None
    encoder_only: bool = False
    attention: str | None = None


def _create_vision_recipe(repository, loader="AutoModelForImageClassification"):
    return Recipe(repository, loader, ("pixel_values",), (3, 224, 224))


def _create_torchvision_recipe(name):
    return Recipe(name, "torchvision", ("x",), (3, 224, 224))


RECIPES = {
    "minilm": Recipe("Xenova/all-MiniLM-L6-v2", None, TEXT),
    "bert": Recipe("google-bert/bert-base-uncased", "AutoModel", TEXT),
    "vit": _create_vision_recipe("google/vit-base-patch16-224"),
    "resnet": _create_vision_recipe("microsoft/resnet-50"),
    "mobilenet": _create_vision_recipe("timm/mobilenetv2_100.ra_in1k"),
    "mobilenetv3": _create_torchvision_recipe("mobilenet_v3_large"),
    "efficientnet": _create_torchvision_recipe("efficientnet_b0"),
    "convnext": _create_torchvision_recipe("convnext_tiny"),
    "gpt2": Recipe("distilbert/distilgpt2", "AutoModel", TEXT[:2]),
    "t5": Recipe("google-t5/t5-small", "T5EncoderModel", TEXT[:2], attention="eager"),
    "whisper": Recipe("openai/whisper-tiny", "AutoModel", ("input_features",), (80, 3000), True),
    "wav2vec2": Recipe(
        "facebook/wav2vec2-base-960h", "AutoModelForCTC", ("input_values",), (32000,)
    ),
    "dinov2": _create_vision_recipe("facebook/dinov2-small", "AutoModel"),
}
SETS = {
    "suite": ["minilm:1x16", "minilm:1x128", "bert:1x128", "vit", "resnet"],
    "others": ["gpt2:1x128", "t5:1x128", "whisper", "wav2vec2", "dinov2"],
    # Exporting these needs `pip install timm`, which includes torchvision.
    "mobile": ["mobilenet", "mobilenetv3", "efficientnet", "convnext"],
    "batches": ["minilm:8x128", "minilm:32x64", "bert:8x128", "resnet:8", "resnet:32"],
    "primes": ["minilm:1x7", "minilm:3x61", "minilm:1x509", "bert:1x37", "bert:1x257"],
}


@dataclass(frozen=True)
class Case:
    model: str
    batch: int = 1
    length: int = 128

    @staticmethod
    def parse(text):
        model, _, sizes = text.partition(":")
        if model not in RECIPES:
            sys.exit(
                f"Unknown case {text!r}. Models: {', '.join(RECIPES)}. Sets: {', '.join(SETS)}."
            )
        return Case(model, *(int(size) for size in sizes.split("x") if size))

    @property
    def recipe(self):
        return RECIPES[self.model]

    def __str__(self):
        return f"{self.model}:{self.batch}" + ("" if self.recipe.sample else f"x{self.length}")

    def create_inputs(self):
        random = np.random.default_rng(0)
        if self.recipe.sample:
            data = random.standard_normal((self.batch, *self.recipe.sample), np.float32)
            return {self.recipe.inputs[0]: data}
        ids = random.integers(1000, 20000, (self.batch, self.length))
        return dict(zip(self.recipe.inputs, (ids, np.ones_like(ids), np.zeros_like(ids))))

    def get_file_name(self):
        fixed = self.recipe.sample and self.batch != 1
        return f"{self.model}-{self.batch}.onnx" if fixed else f"{self.model}.onnx"

    def ensure_onnx_file(self, directory=MODEL_DIRECTORY):
        """Return the ONNX file's path. A missing file is exported in a subprocess, which keeps
        torch out of this one.
        """
        path = Path(directory) / self.get_file_name()
        if not path.exists():
            print(f"Exporting {path}", file=sys.stderr)
            subprocess.run([sys.executable, __file__, str(self), directory], check=True)
        return path

    def load_torch_model(self):
        if self.recipe.loader == "torchvision":
            return create_random_model(self.recipe)

        import transformers

        loader = getattr(transformers, self.recipe.loader)
        model = loader.from_pretrained(
            self.recipe.repository, attn_implementation=self.recipe.attention
        ).eval()
        model.config.use_cache = False
        return model.get_encoder() if self.recipe.encoder_only else model


def create_random_model(recipe):
    """Return a model whose batch norms are calibrated, so that its activations do not vanish."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(recipe.repository)
    torch.optim.swa_utils.update_bn([torch.randn(2, *recipe.sample)], model)
    return model.eval()


def export_onnx(case, directory):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / case.get_file_name()
    if case.recipe.loader is None:
        from huggingface_hub import hf_hub_download

        path.unlink(missing_ok=True)
        path.symlink_to(hf_hub_download(case.recipe.repository, "onnx/model.onnx"))
        return

    import torch

    sizes = None
    if not case.recipe.sample:
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
        case, sizes = Case(case.model, 2, 16), dict.fromkeys(case.recipe.inputs, axes)
    inputs = {name: torch.from_numpy(data) for name, data in case.create_inputs().items()}
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        model = case.load_torch_model()
        torch.onnx.export(
            model, (), temporary_path, kwargs=inputs, dynamic_shapes=sizes, verbose=False
        )
        for file in sorted(
            Path(temporary_directory).iterdir(), reverse=True
        ):  # The data before the model.
            file.replace(directory / file.name)


if __name__ == "__main__":
    export_onnx(Case.parse(sys.argv[1]), Path(sys.argv[2]))
