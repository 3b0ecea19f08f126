"""GGUF files at precision="int8", beside llama.cpp: speed, error and memory.

This needs `gguf` and `llama-cpp-python`, built on this machine, whose quantizer makes the files.
The engines alternate as in llm.py, and a ratio is the median of those of the rounds. llama.cpp runs
with and without flash attention, and the better result counts. The error is the relative norm of
the difference from the dequantized model's logits, over all prompts. The bandwidth share counts the
file's bytes for each token, against the best read rate after each round. "resident" is the growth
of the resident set from loading and running the model, minus the float16 keys and values of the
tokens in use, over the file's size. `--rounds 0` only creates and compiles the files; run it
first, or "resident" includes the compiler.
"""

import argparse
import ctypes
import statistics
from functools import partial
from types import SimpleNamespace

import numpy as np
from llm import (
    CACHE_DIRECTORY,
    convert_to_gguf,
    load_llama_cpp,
    load_tilery,
    measure_bandwidth,
    read_corpus,
    run_rounds,
    write_gguf,
)

from tilery import llm
from tilery.llm.gguf.config import parse_config
from tilery.llm.gguf.container import GGUFFile
from tilery.llm.hub import locate_checkpoint
from tilery.runtime.host import get_thread_count

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The sizes of Llama 3.2 1B, whose embedding is tied.
RANDOM_CONFIG = SimpleNamespace(
    num_layers=16,
    context_limit=4096,
    hidden_size=2048,
    intermediate_size=8192,
    num_heads=32,
    num_kv_heads=8,
    head_dim=64,
    norm_eps=1e-5,
    rope_inv_freq=5e5 ** (-np.arange(32) / 32),
    vocab_size=128256,
)


def generate_random_tensors(c):
    rng, hidden_size = np.random.default_rng(0), c.hidden_size

    def create_matrix(row_count, column_count):
        return rng.standard_normal((row_count, column_count), np.float32) * np.float32(0.02)

    yield "model.embed_tokens.weight", create_matrix(c.vocab_size, hidden_size)
    yield "model.norm.weight", np.ones(hidden_size, np.float32)
    shapes = {
        **{f"self_attn.{x}": (hidden_size, hidden_size) for x in "qo"},
        **{f"self_attn.{x}": (c.num_kv_heads * c.head_dim, hidden_size) for x in "kv"},
        **{f"mlp.{x}": (c.intermediate_size, hidden_size) for x in ("gate", "up")},
        "mlp.down": (hidden_size, c.intermediate_size),
    }
    for layer in range(c.num_layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{name}.weight", np.ones(hidden_size, np.float32)
        for name, shape in shapes.items():
            yield f"model.layers.{layer}.{name}_proj.weight", create_matrix(*shape)


def create_float_file(model):
    if model == "smollm2":
        return convert_to_gguf(locate_checkpoint(SMOLLM2), "BF16")
    if not (path := CACHE_DIRECTORY / f"{model}-F16.gguf").exists():
        write_gguf(path, RANDOM_CONFIG, generate_random_tensors(RANDOM_CONFIG), "F16")
    return path


def create_quantized_file(model, kind, threads):
    if not (path := CACHE_DIRECTORY / f"{model}-llama.cpp-{kind}.gguf").exists():
        import llama_cpp

        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), threads
        paths = create_float_file(model), path.with_suffix(".partial")
        if llama_cpp.llama_model_quantize(*map(bytes, paths), ctypes.byref(params)):
            raise SystemExit(f"llama.cpp cannot quantize {paths[0]} to {kind}.")
        paths[1].rename(path)
    return path


def compute_reference_logits(path, prompts, threads):
    """Return the logits after each of `prompts` at "float32", which computes the stored weights."""
    cache_path = path.with_suffix(f".{len(prompts[0])}.npy")
    if not cache_path.exists() or len(np.load(cache_path)) < len(prompts):
        loaders = {"float32": partial(load_tilery, path, "float32", threads, len(prompts[0]))}
        np.save(cache_path, [x.logits for x in run_rounds(loaders, prompts, 1)["float32"]])
    return np.load(cache_path)[: len(prompts)]


def report_file(path, prompts, options):
    settings = options.threads, options.context
    loaders = {
        "tilery": partial(load_tilery, path, "int8", *settings),
        "llama.cpp": partial(load_llama_cpp, path, False, *settings),
        "llama.cpp+flash": partial(load_llama_cpp, path, True, *settings),
    }
    bandwidths, size = [], path.stat().st_size
    results = run_rounds(
        loaders,
        prompts,
        options.tokens,
        lambda: bandwidths.append(measure_bandwidth(options.threads)),
    )
    if not prompts:
        return
    expected = compute_reference_logits(path, prompts, options.threads)
    bandwidth = statistics.median(bandwidths)
    c = parse_config(GGUFFile(path))
    cache_bytes = (
        4 * c.num_layers * c.num_kv_heads * c.head_dim * (options.context + options.tokens)
    )
    print(f"\n{path.name} ({size / 1e6:.0f} MB); memory reads at {bandwidth / 1e9:.1f} GB/s")
    print(f"{'':16} prefill decode    error bandwidth resident")
    for engine, rounds in results.items():
        prefill, decode = np.median([x[:2] for x in rounds], axis=0)
        error = np.linalg.norm([x.logits for x in rounds] - expected) / np.linalg.norm(expected)
        resident = (rounds[-1].resident_bytes - cache_bytes) / size
        shares = f"{size * decode / bandwidth:9.0%} {resident:7.2f}×"
        print(f"{engine:16} {prefill:7.0f} {decode:6.1f} {error:8.2e} {shares}")
    ours = results.pop("tilery")
    prefill, decode = (
        min(statistics.median(x[i] / y[i] for x, y in zip(ours, peer)) for peer in results.values())
        for i in (0, 1)
    )
    print(f"{'ratio':16} {prefill:6.2f}× {decode:5.2f}×")


if __name__ == "__main__":
    models = "smollm2", "random-1b"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--types", nargs="+", default=["Q4_K_M", "Q4_0", "Q8_0"])
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=get_thread_count(None))
    options = parser.parse_args()
    text = llm.Tokenizer(locate_checkpoint(SMOLLM2)).encode(read_corpus())
    prompts = [text[i * options.context :][: options.context] for i in range(options.rounds)]
    for model in options.models:
        for kind in options.types:
            report_file(create_quantized_file(model, kind, options.threads), prompts, options)
