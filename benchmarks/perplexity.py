"""The perplexity of a model at `precision="int4"`, beside files from llama.cpp's quantizer.

    llama-quantize model-BF16.gguf model-Q4_0.gguf Q4_0
    python benchmarks/perplexity.py model-BF16.gguf model-Q4_0.gguf

The first model is the baseline, and the one that "int4" quantizes. The others run at "float32",
which is exactly what their weights mean; llama.cpp also rounds activations, as "int4" does. The
text is the Python language reference that comes with `pydoc`, in evenly spaced windows. Each
standard error is that of the paired differences between windows.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from tilery import llm


def split_windows(tokenizer, path, window_count, length):
    text = path.read_text("utf-8") if path else " ".join(topics[name] for name in sorted(topics))
    text = " ".join(text.split())
    starts = np.linspace(0, len(text), window_count, endpoint=False, dtype=int)
    return [np.array(tokenizer.encode(text[start:][: 16 * length])[:length]) for start in starts]


def compute_log_probabilities(model, token_ids):
    logits = model.logits(token_ids[:-1])
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits


def report_perplexity(options):
    runs = [(options.model, "float32"), (options.model, "int4")]
    runs += [(path, "float32") for path in options.quantized]
    models = [
        llm.load(path, precision=precision, threads=options.threads) for path, precision in runs
    ]
    windows = split_windows(models[0].tokenizer, options.text, options.windows, options.length)
    losses, divergences = np.zeros((2, len(runs), len(windows)))
    for window, token_ids in enumerate(windows):
        for run, model in enumerate(models):
            actual = compute_log_probabilities(model, token_ids)
            if run == 0:
                expected, probabilities = actual, np.exp(actual)
            losses[run, window] = -actual[range(len(actual)), token_ids[1:]].mean()
            divergences[run, window] = np.einsum(
                "tv,tv->t", probabilities, expected - actual
            ).mean()
    print(f"{len(windows)} windows of {options.length} tokens")
    print("perplexity  increase        KL  weights MB  precision  model")
    for (path, precision), model, loss, divergence in zip(runs, models, losses, divergences):
        increase = loss - losses[0]
        error = increase.std(ddof=1) / np.sqrt(len(windows))
        megabytes = model.step.weight_bytes / 1e6
        print(
            f"{np.exp(loss.mean()):10.3f}  {np.expm1(increase.mean()):5.1%} ± {error:4.1%}"
            f"  {divergence.mean():.3f}  {megabytes:10.1f}  {precision:9}  {path}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a float checkpoint: a directory, a GGUF file or a model id")
    parser.add_argument("quantized", nargs="*", help="quantized checkpoints of the same model")
    parser.add_argument("--text", type=Path, help="a text file to use instead")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--threads", type=int)
    report_perplexity(parser.parse_args())
