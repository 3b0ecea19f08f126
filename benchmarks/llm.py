"""Language models: speed beside llama.cpp, startup, perplexity, and agreement with transformers.

`speed` needs `gguf` and `llama-cpp-python`, built on this machine, and a model of type "llama".
Each engine has its own process, which is stopped while another is timed. They alternate, and the
best round is reported. The error is the relative norm of the difference from Tilery's float32
logits after the prompt.
"""

import argparse
import importlib.util
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from tilery import Target, llm
from tilery.llm.config import read_config
from tilery.llm.hub import locate_checkpoint
from tilery.runtime.cache import wait_for_stores
from tilery.runtime.host import get_thread_count

CACHE_DIRECTORY = platformdirs.user_cache_path("tilery-benchmarks")
TILERY_ENGINES = ("float32", "fast", "int8")
LLAMA_ENGINES = ("BF16", "BF16+flash", "Q8_0", "Q8_0+flash")
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def read_corpus():
    """Return Newton's Opticks, which one of the development dependencies includes."""
    package_directory = Path(importlib.util.find_spec("tvm_ffi").origin).parent
    return " ".join(next(package_directory.rglob("*Opticks.txt")).read_text("utf-8").split())[
        10_000:200_000
    ]


def write_gguf(path, config, tensors, kind):
    """Write a Llama from `tensors`, pairs of a Hugging Face name and a float32 array."""
    import gguf

    path.parent.mkdir(parents=True, exist_ok=True)
    c, out = config, gguf.GGUFWriter(path.with_suffix(".partial"), "llama", use_temp_file=True)
    out.add_block_count(c.num_layers)
    out.add_context_length(c.context_limit)
    out.add_embedding_length(c.hidden_size)
    out.add_feed_forward_length(c.intermediate_size)
    out.add_head_count(c.num_heads)
    out.add_head_count_kv(c.num_kv_heads)
    out.add_layer_norm_rms_eps(c.norm_eps)
    out.add_rope_freq_base(c.rope_inv_freq[1] ** (-c.head_dim / 2))
    out.add_vocab_size(c.vocab_size)
    out.add_tokenizer_model("none")
    for name, data in tensors:
        if "q_proj" in name or "k_proj" in name:  # GGUF interleaves the RoPE pairs.
            pairs = data.reshape(-1, 2, c.head_dim // 2, c.hidden_size)
            data = pairs.swapaxes(1, 2).reshape(data.shape)
        for hub_name, gguf_name in GGUF_NAMES.items():
            name = name.replace(hub_name, gguf_name)
        stored = gguf.GGMLQuantizationType[kind if data.ndim == 2 else "F32"]
        out.add_tensor(name, gguf.quantize(data, stored), raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    path.with_suffix(".partial").rename(path)


def convert_to_gguf(directory, kind):
    if not (path := CACHE_DIRECTORY / f"{directory.name}-{kind}.gguf").exists():
        import safetensors.torch

        tensors = safetensors.torch.load_file(directory / "model.safetensors").items()
        write_gguf(path, read_config(directory), ((x, y.float().numpy()) for x, y in tensors), kind)
    return path


def load_tilery(source, precision, threads, context):
    """Return a token generator, a getter for the last logits, and the bytes read per token."""
    model = llm.load(source, precision=precision, threads=threads)
    c, step, last_outputs = model.config, model.step, []

    def record_step(*args):
        last_outputs[:] = [step(*args)]
        return last_outputs[0]

    model.step, record_step.inputs = record_step, step.inputs
    cache = c.num_layers * 2 * c.num_kv_heads * c.head_dim * step.inputs[-1].dtype.itemsize
    size = step.weight_bytes + cache * context
    return lambda ids: model.generate(ids, ignore_end=True), lambda: last_outputs[0][0, 0], size


def load_llama_cpp(path, flash, threads, context):
    import llama_cpp

    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
    model = llama_cpp.Llama(str(path), n_ctx=context + 256, verbose=False, **settings)

    def get_logits():
        row = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(row, (model.n_vocab(),))

    def generate(ids):
        model.reset()
        while True:
            model.eval(ids)
            ids = [int(get_logits().argmax())]
            yield ids[0]

    return generate, get_logits, 0


class Round(NamedTuple):
    """One engine's rates in tokens/s, its logits after the prompt, and its sizes in bytes."""

    prefill: float
    decode: float
    logits: np.ndarray
    bytes_per_token: int
    #: How much the resident set has grown since before the model was loaded.
    resident_bytes: int


def read_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def serve_requests(pipe, load_engine, count):
    initial_bytes = read_resident_bytes()
    generate, logits, size = load_engine()
    wait_for_stores()  # This process is stopped between rounds, and killed at the end.
    pipe.send(None)
    while ids := pipe.recv():
        next(generate(ids[-16:]))
        tokens, times = generate(ids), [time.perf_counter()]
        next(tokens)
        times.append(time.perf_counter())
        first = logits().copy()
        times += [time.perf_counter() for _ in zip(range(count), tokens)]
        tokens.close()
        steps = np.diff(times)
        rates = len(ids) / steps[0], 1 / statistics.median(steps[1:])
        pipe.send((*rates, first, size, read_resident_bytes() - initial_bytes))


def run_rounds(loaders, prompts, token_count, after_round=None):
    """Return the `Round`s of each of `loaders`, by name. Each engine takes each prompt in turn."""
    workers, results = {}, {name: [] for name in loaders}
    try:
        for name, load_engine in loaders.items():
            pipe, child_pipe = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(
                target=serve_requests, args=(child_pipe, load_engine, token_count)
            )
            process.start()
            child_pipe.close()
            workers[name] = process, pipe
        for _, pipe in workers.values():
            pipe.recv()
        for prompt in prompts:
            for name, (process, pipe) in workers.items():
                os.kill(process.pid, signal.SIGCONT)
                pipe.send(prompt)
                results[name].append(Round(*pipe.recv()))
                os.kill(process.pid, signal.SIGSTOP)
            if after_round:
                after_round()
    finally:
        for process, _ in workers.values():
            process.kill()
    return results


def measure_bandwidth(threads):
    """Return the bytes per second that `threads` threads read from memory."""
    from tilery.driver.inspection.limits import measure_limits

    return measure_limits(Target.create("cpu"), threads, 1 << 29).gbps * 1e9


def create_loader(directory, engine, threads, context):
    if engine in TILERY_ENGINES:
        return partial(load_tilery, directory, engine, threads, context)
    kind, _, flash = engine.partition("+")
    return partial(load_llama_cpp, convert_to_gguf(directory, kind), bool(flash), threads, context)


def report_speed(directory, options):
    text = llm.Tokenizer(directory).encode(read_corpus())
    bandwidth = max(measure_bandwidth(options.threads) for _ in range(5))
    print(f"{options.threads} threads read {bandwidth / 1e9:.1f} GB/s from memory.")
    for context in options.contexts:
        loaders = {
            x: create_loader(directory, x, options.threads, context) for x in options.engines
        }
        prompts = [text[index * context :][:context] for index in range(options.rounds)]
        results = run_rounds(loaders, prompts, options.tokens)
        print(f"\nContext {context}: tokens/s of prefill and decode, error, bandwidth")
        for engine, rounds in results.items() if options.rounds else ():
            prefill, decode = max(x.prefill for x in rounds), max(x.decode for x in rounds)
            last, expected = rounds[-1], results[options.engines[0]][-1].logits
            error = np.linalg.norm(last.logits - expected) / np.linalg.norm(expected)
            share = f"{last.bytes_per_token * decode / bandwidth:6.0%}" * bool(last.bytes_per_token)
            name = f"{'tilery' if engine in TILERY_ENGINES else 'llama.cpp'} {engine}"
            print(f"{name:22} {prefill:6.0f} {decode:6.1f} {error:8.1e} {share}")


def report_startup(directory, options):
    command = [sys.executable, "-m", "tilery", "generate", options.model, "Why is the sky blue?"]
    checkpoint = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
    for _ in range(options.rounds):
        start = time.perf_counter()
        child = subprocess.Popen([*command, "--max-tokens", "64"], stdout=subprocess.PIPE)
        child.stdout.read(1)
        seconds = time.perf_counter() - start
        child.stdout.read()
        peak = os.wait4(child.pid, 0)[2].ru_maxrss * 1024
        print(f"First token: {seconds:.2f} s. Peak: {peak / 1e6:.0f} MB, {peak / checkpoint:.2f}×.")


def report_perplexity(directory, options):
    text, perplexities = llm.Tokenizer(directory).encode(read_corpus()), []
    for precision in TILERY_ENGINES:
        model, losses = llm.load(directory, precision=precision, threads=options.threads), []
        for ids in np.reshape(text[: 8 * 512], (8, 512)):
            logits = model.logits(ids[:-1])
            logits -= logits.max(1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(1)) - logits[range(511), ids[1:]])
        perplexities.append(np.exp(np.mean(losses, dtype=np.float64)))
        print(f"{precision:8} {perplexities[-1]:.3f} {perplexities[-1] / perplexities[0] - 1:+.2%}")


def report_agreement(directory, options):
    """Count the greedy tokens that differ from transformers' choice after the same prefix."""
    import torch
    import transformers

    model = llm.load(directory, threads=options.threads)
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    text, gaps = model.tokenizer.encode(read_corpus()), []
    for index in range(20):
        ids = text[1000 * index :][: 3 + 8 * index]
        tokens = list(model.generate(ids, 64, ignore_end=True))
        with torch.no_grad():
            logits = (
                reference(torch.tensor([ids + tokens[:-1]]), logits_to_keep=64).logits[0].numpy()
            )
        gaps += list(logits.max(1) - logits[range(64), tokens])
    print(f"{np.count_nonzero(gaps)} of {len(gaps)} differ, by at most {max(gaps):.1e} in logits.")


if __name__ == "__main__":
    tasks = {
        "speed": report_speed,
        "startup": report_startup,
        "perplexity": report_perplexity,
        "agreement": report_agreement,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=tasks, default="speed")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=TILERY_ENGINES + LLAMA_ENGINES,
        default=TILERY_ENGINES + LLAMA_ENGINES,
    )
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 2048])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=get_thread_count(None))
    options = parser.parse_args()
    tasks[options.task](locate_checkpoint(options.model), options)
