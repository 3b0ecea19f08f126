"""The `generate` command."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilery.base.errors import ArgumentError
from tilery.cli.options import AsJson, Precision, TargetName, Threads
from tilery.cli.output import print_result, show_progress

if TYPE_CHECKING:
    from tilery.llm import LanguageModel

_SamplingOption = partial(Option, rich_help_panel="Sampling")


def generate_text(
    source: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face id, a directory, or a GGUF file.")
    ],
    prompt: Annotated[
        str | None, Argument(help="Default: chat, with one message per line of standard input.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="The maximum tokens per response.")] = 512,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    temperature: Annotated[float, _SamplingOption(help="0 selects greedy decoding.")] = 0.0,
    top_k: Annotated[int | None, _SamplingOption(help="Sample the K most probable tokens.")] = None,
    top_p: Annotated[float, _SamplingOption(help="The threshold of nucleus sampling.")] = 1.0,
    seed: Annotated[int | None, _SamplingOption(help="Default: random.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
    target: TargetName = "cpu",
    precision: Precision = "float32",
) -> None:
    """Stream a language model's response, and report its prefill and decode speed."""
    from tilery import llm

    with show_progress(f"Loading {source}"):
        model = llm.load(source, target, precision, threads).session()
    is_chat = not raw and bool(model.tokenizer.chat_template)
    if system is not None and not is_chat:
        raise ArgumentError("--system requires a model with a chat template, and no --raw.")
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    messages = [] if system is None else [{"role": "system", "content": system}]
    for text in _read_lines() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": text})
        ids = model.tokenizer.chat(messages) if is_chat else model.tokenizer.encode(text)
        response = _stream_response(model, ids, is_chat, as_json, max_tokens=max_tokens, **options)
        messages.append({"role": "assistant", "content": response})


def _read_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.removeprefix("\ufeff").rstrip("\r\n")


def _stream_response(
    model: LanguageModel, prompt: list[int], is_chat: bool, as_json: bool, **options: Any
) -> str:
    """Print and return the text that follows `prompt`, and print the timings."""
    times, tokens, text = [time.perf_counter()], [], ""

    def record_tokens(source: Iterable[int]) -> Iterator[int]:
        for token in source:
            times.append(time.perf_counter())
            tokens.append(token)
            yield token

    generated = record_tokens(model.generate(prompt, **options))
    try:
        for chunk in model.tokenizer.stream(generated, () if is_chat else prompt):
            text += chunk
            if not as_json:
                print(chunk, end="", flush=True)
    finally:
        if text and not as_json:
            print(flush=True)
    prefill_seconds = times[1] - times[0]
    rate = (len(tokens) - 1) / (times[-1] - times[1]) if tokens[1:] else 0.0
    if as_json:
        data = {"text": text, "tokens": tokens, "prompt_tokens": len(prompt)}
        timings = {"prompt_seconds": prefill_seconds, "tokens_per_second": rate}
        print_result(True, data | timings, "")
    else:
        prefill = f"Prefill: {len(prompt)} tokens in {prefill_seconds:.2f} s."
        print(f"{prefill} Decode: {len(tokens)} tokens, {rate:.1f} tokens/s.", file=sys.stderr)
    return text
