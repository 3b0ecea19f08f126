"""Check real ONNX models of many kinds against ONNX Runtime, and time them beside it.

Beyond the models of `cases.py` these are decoders from PyTorch's older exporter, and files as their
publishers exported them: a quantized model and a speech synthesizer.
"""

import argparse
import multiprocessing
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cases import MODEL_DIRECTORY, RECIPES, SETS, Case
from suite import MAX_ERROR, compute_speedup, measure_cases

from tilery.runtime.host import get_thread_count


def create_token_ids(length, low=1000, high=20000):
    return np.random.default_rng(0).integers(low, high, (1, length))


def sample_normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Model:
    """`source` is a file of the repository, or the class in `transformers` whose decoder it is."""

    name: str
    repository: str
    source: str
    create_inputs: Callable[[], dict]
    max_error: float = MAX_ERROR["float32"]

    def __str__(self):
        return self.name

    def ensure_onnx_file(self, directory):
        path = Path(directory) / f"{self.name}.onnx"
        if not path.exists():
            print(f"Exporting {path}", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            exporter = multiprocessing.get_context("spawn").Process(
                target=export_onnx, args=(path,)
            )
            exporter.start()
            exporter.join()
            if exporter.exitcode:
                sys.exit(f"Could not export {path}.")
        return path


def export_onnx(path):
    model = MODELS[path.stem]
    if model.source.endswith(".onnx"):
        from huggingface_hub import hf_hub_download

        path.unlink(missing_ok=True)
        path.symlink_to(hf_hub_download(model.repository, model.source))
        return

    import torch
    import transformers

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            loader = getattr(transformers, model.source)
            self.whole = loader.from_pretrained(model.repository, attn_implementation="eager")

        def forward(self, ids, encoded):
            arguments = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
            return self.whole(**arguments, encoder_outputs=(encoded,), use_cache=False)[0]

    inputs, temporary_path = model.create_inputs(), path.with_suffix(".part")
    torch.onnx.export(
        Decoder().eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        temporary_path,
        input_names=list(inputs),
        dynamic_axes={name: {0: "batch", 1: f"{name}_length"} for name in inputs},
        dynamo=False,
    )
    temporary_path.replace(path)


MODELS = {
    model.name: model
    for model in (
        Model(
            "whisper-decoder",
            "openai/whisper-tiny",
            "WhisperForConditionalGeneration",
            lambda: {"ids": create_token_ids(32), "encoded": sample_normal(1, 1500, 384)},
        ),
        Model(
            "t5-decoder",
            "google-t5/t5-small",
            "T5ForConditionalGeneration",
            lambda: {"ids": create_token_ids(32), "encoded": sample_normal(1, 128, 512) / 8},
        ),
        # An activation near a rounding boundary may differ by a whole quantization step.
        Model(
            "minilm-quantized",
            "Xenova/all-MiniLM-L6-v2",
            "onnx/model_quantized.onnx",
            Case("minilm").create_inputs,
            max_error=MAX_ERROR["int8"],
        ),
        # With its noise scaled to 0, so that two engines can agree. Its flows magnify rounding.
        Model(
            "piper",
            "rhasspy/piper-voices",
            "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
            lambda: {
                "input": create_token_ids(60, 14, 60),
                "input_lengths": np.int64([60]),
                "scales": np.float32([0, 1, 0]),
            },
            max_error=1e-4,
        ),
    )
}
# Exporting the mobile models needs timm, which is not a development dependency.
MODELS |= {name: Case(name) for name in RECIPES if name not in SETS["mobile"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=get_thread_count(None))
    parser.add_argument("--models", default=MODEL_DIRECTORY, help="where the ONNX files are kept")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each engine in each round")
    parser.set_defaults(precision="float32", target="cpu")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"Unknown models: {', '.join(unknown)}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Leave no stopped worker behind.
    print("| model | error | Tilery ms | ONNX Runtime ms | speedup |\n|---|---|---|---|---|")
    failures = []
    for name in options.names:
        for model, result in measure_cases([MODELS[name]], ["tilery", "onnxruntime"], options):
            error = result["tilery"]["error"]
            times = " | ".join(f"{figures['ms']:.1f}" for figures in result.values())
            print(f"| {name} | {error:.0e} | {times} | {compute_speedup(result):.2f} |", flush=True)
            failures += [name] * (not error < getattr(model, "max_error", MAX_ERROR["float32"]))
    if failures:
        sys.exit(f"The results differ for {', '.join(failures)}.")


if __name__ == "__main__":
    main()
