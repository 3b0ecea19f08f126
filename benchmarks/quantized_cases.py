"""The quantized benchmark models, made by ONNX Runtime's quantizers, and their inputs.

A case is `MODEL-SCHEME`, such as `resnet-static`. Calibration and timing use disjoint samples:
English text from Python's documentation, and crops of the photographs in scikit-learn.
Creating the files of a vision model needs `pip install timm`, which includes Pillow.
"""

import logging
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from cases import MODEL_DIRECTORY, RECIPES, Case

CALIBRATION_SAMPLE_COUNT = 16
EVALUATION_SAMPLE_COUNT = 4
#: Below this opset, the quantizer writes per-channel nodes that no engine loads.
MIN_PER_CHANNEL_OPSET = 13


@dataclass(frozen=True)
class Scheme:
    #: "dynamic", "static" or "nbits".
    quantizer: str
    #: The arguments that differ from the quantizer's defaults. Enum members are given by name.
    options: dict = field(default_factory=dict)
    #: Tilery's precision: "int8" only where the file permits quantizing the activations.
    precision: str = "float32"
    #: The engines that cannot load the file.
    unsupported_engines: tuple[str, ...] = ()


_UINT8 = {"activation_type": "QUInt8"}
SCHEMES = {
    "dynamic": Scheme("dynamic", {"per_channel": True}),
    "static": Scheme("static", {"per_channel": True}),
    "qoperator": Scheme(
        "static",
        {"per_channel": True, "quant_format": "QOperator", **_UINT8},
        unsupported_engines=("openvino",),
    ),
    # The defaults also quantize residual streams and norms, which ruins a transformer's accuracy.
    "matmuls": Scheme("static", {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm"]}),
    "pertensor": Scheme("static", _UINT8),
    "reduced": Scheme("static", {"per_channel": True, "reduce_range": True}),
    "nbits0": Scheme("nbits", {"accuracy_level": 0}),
    "nbits4": Scheme("nbits", {"accuracy_level": 4}, "int8"),
}


def _list_names(models, schemes):
    return [f"{model}-{scheme}" for model in models for scheme in schemes]


_MODELS = ("minilm", "bert", "vit", "resnet", "mobilenet")
SETS = {
    "dynamic": _list_names(_MODELS, ["dynamic"]),
    "static": _list_names(_MODELS, ["static"]),
    "matmuls": _list_names(_MODELS[:3], ["matmuls"]),
    "nbits": _list_names(["minilm", "bert"], ["nbits0", "nbits4"]),
    "variants": _list_names(["minilm", "resnet"], ["qoperator", "pertensor", "reduced"]),
}
SETS["suite"] = SETS["dynamic"] + SETS["static"] + SETS["nbits"]


@dataclass(frozen=True)
class QuantizedCase:
    model: str
    scheme: str

    @staticmethod
    def parse(text):
        model, _, scheme = text.partition("-")
        if model not in RECIPES or scheme not in SCHEMES:
            sys.exit(
                f"Unknown case {text!r}. Models: {', '.join(RECIPES)}. "
                f"Schemes: {', '.join(SCHEMES)}. Sets: {', '.join(SETS)}."
            )
        return QuantizedCase(model, scheme)

    def __str__(self):
        return f"{self.model}-{self.scheme}"

    def get_samples_path(self, directory):
        return Path(directory, "quantized", f"{self.model}-samples.npz")

    def load_samples(self, directory=MODEL_DIRECTORY):
        """Return the calibration inputs and the evaluation inputs, as lists of batches of 1."""
        with np.load(self.get_samples_path(directory)) as file:
            arrays = dict(file)
        samples = [
            dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)
        ]
        return samples[:CALIBRATION_SAMPLE_COUNT], samples[CALIBRATION_SAMPLE_COUNT:]

    def get_onnx_path(self, directory):
        return Path(directory, "quantized", f"{self}.onnx")

    def ensure_onnx_file(self, directory=MODEL_DIRECTORY):
        """Return the quantized file's path. A missing file is created in a subprocess."""
        path = self.get_onnx_path(directory)
        if not (path.exists() and self.get_samples_path(directory).exists()):
            print(f"Quantizing {path}", file=sys.stderr)
            subprocess.run([sys.executable, __file__, str(self), directory], check=True)
        return path


def create_text_samples(case, sample_count):
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(case.recipe.repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(case.length)
    # Omit the headings, grammar rules and code, which are not prose.
    texts = (
        " ".join(line for line in text.splitlines() if line[:1].isalpha())
        for text in topics.values()
    )
    rows = [row for text in texts if len(row := tokenizer.encode(text).ids) == case.length]
    ids = np.array(rows[:sample_count], np.int64)[:, None]
    return dict(zip(case.recipe.inputs, (ids, np.ones_like(ids), np.zeros_like(ids))))


def create_image_samples(case, sample_count):
    """Return random square crops, resized and normalized as the model's publisher specifies."""
    from PIL import Image
    from sklearn.datasets import load_sample_images
    from transformers import AutoImageProcessor

    photographs, random, crops = load_sample_images().images, np.random.default_rng(0), []
    for index in range(sample_count):
        pixels = photographs[index % len(photographs)]
        side = random.integers(case.recipe.sample[-1], min(pixels.shape[:2]))
        top, left = (random.integers(extent - side) for extent in pixels.shape[:2])
        crops.append(Image.fromarray(pixels[top : top + side, left : left + side]))
    processor = AutoImageProcessor.from_pretrained(case.recipe.repository)
    images = processor(crops, return_tensors="pt")["pixel_values"]
    return {"pixel_values": images.contiguous().numpy()[:, None]}


def run_quantizer(scheme, source_path, output_path, calibration_samples):
    from onnxruntime import quantization

    if scheme.quantizer == "nbits":
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(source_path), **scheme.options)
        quantizer.process()
        quantizer.model.save_model_to_file(str(output_path))
        return
    enums = {**quantization.QuantType.__members__, **quantization.QuantFormat.__members__}
    options = {name: enums[x] if isinstance(x, str) else x for name, x in scheme.options.items()}
    if scheme.quantizer == "dynamic":
        quantization.quantize_dynamic(source_path, output_path, **options)
        return

    class SampleReader(quantization.CalibrationDataReader):
        samples = iter(calibration_samples)

        def get_next(self):
            return next(self.samples, None)

    quantization.quantize_static(source_path, output_path, SampleReader(), **options)


def preprocess_model(float_path, output_path):
    """Infer shapes and optimize, as the quantizer's documentation advises, and raise the opset."""
    import onnx
    from onnxruntime.quantization import quant_pre_process

    quant_pre_process(float_path, output_path, auto_merge=True)
    model = onnx.load(output_path)
    if next(x.version for x in model.opset_import if not x.domain) < MIN_PER_CHANNEL_OPSET:
        onnx.save(onnx.version_converter.convert_version(model, MIN_PER_CHANNEL_OPSET), output_path)


def quantize_model(case, directory):
    float_case, path = Case(case.model), case.get_onnx_path(directory)
    float_path = float_case.ensure_onnx_file(directory)
    path.parent.mkdir(exist_ok=True)
    if not case.get_samples_path(directory).exists():
        create_samples = create_image_samples if float_case.recipe.sample else create_text_samples
        samples = create_samples(float_case, CALIBRATION_SAMPLE_COUNT + EVALUATION_SAMPLE_COUNT)
        np.savez(case.get_samples_path(directory), **samples)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        source_path = Path(temporary_directory, "preprocessed.onnx")
        output_path = Path(temporary_directory, path.name)
        preprocess_model(float_path, source_path)
        calibration_samples, _ = case.load_samples(directory)
        run_quantizer(SCHEMES[case.scheme], source_path, output_path, calibration_samples)
        output_path.replace(path)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The quantizers log every node that they skip.
    quantize_model(QuantizedCase.parse(sys.argv[1]), Path(sys.argv[2]))
