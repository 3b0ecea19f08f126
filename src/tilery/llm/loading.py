"""Loading a checkpoint as a compiled model. With a warm cache, the compiler is not imported."""

from __future__ import annotations

import dataclasses
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tilery.base import PrecisionPolicy, Target
from tilery.base.threads import run_in_thread
from tilery.driver.compilation.artifacts import build_cached
from tilery.driver.models.model import CompiledModel
from tilery.llm.config import Config, read_config, read_eos_token_ids
from tilery.llm.files import import_dependency, is_gguf_path
from tilery.llm.hub import is_template_unverified, locate_checkpoint
from tilery.llm.model import LanguageModel
from tilery.llm.tokenizer_files import TokenizerFiles
from tilery.llm.weights import SafetensorsWeights, Weights
from tilery.runtime.host import get_thread_count
from tilery.runtime.memory import release_heap

if TYPE_CHECKING:
    from tilery.ir import IRModule

#: The hyperparameters, the EOS token ids, the tokenizer's definition and the tensors.
_Checkpoint = tuple[Config, frozenset[int], TokenizerFiles, Weights]


def load(
    source: str | os.PathLike[str],
    target: Target | str = "cpu",
    precision: str = "float32",
    threads: int | None = None,
) -> LanguageModel:
    """Compile the checkpoint `source`: a directory, a GGUF file, or a Hugging Face model id.

    `target`, `precision` and `threads` are those of `tilery.compile`; all but "float32" also store
    the KV cache in float16. A model that was downloaded before loads without network access. An
    unsupported architecture or setting, or a missing or unused weight, raises a `TileryError`.
    """
    target, threads = Target.create(target), get_thread_count(threads)
    PrecisionPolicy.create(precision)
    # The model keeps no reference to the checkpoint's files, which may be overwritten later.
    open_checkpoint = _open_gguf if is_gguf_path(source) else _open_directory
    config, eos_token_ids, files, weights = open_checkpoint(source)
    wait_for_embedding = run_in_thread(weights.get_embeddings(config)[0].spill_embedding)
    contents = dataclasses.astuple(config), weights.compute_hashes()
    create_module = partial(build_module, config, weights, precision)
    artifact = build_cached(contents, create_module, target, precision)
    step = CompiledModel(artifact, precision, threads)
    model = LanguageModel(files, config, eos_token_ids, wait_for_embedding(), step)
    release_heap()
    return model


def _open_directory(source: str | os.PathLike[str]) -> _Checkpoint:
    directory = locate_checkpoint(source)
    config, eos_token_ids = read_config(directory), read_eos_token_ids(directory)
    is_from_hub = directory != Path(source).expanduser()
    files = TokenizerFiles(directory, is_from_hub and is_template_unverified(directory))
    if config.quantization is None:
        return config, eos_token_ids, files, SafetensorsWeights(directory)
    from tilery.llm.quantized_weights import QuantizedSafetensorsWeights

    return config, eos_token_ids, files, QuantizedSafetensorsWeights(directory, config.quantization)


def _open_gguf(source: str | os.PathLike[str]) -> _Checkpoint:
    import_dependency("gguf")
    from tilery.llm.gguf.config import parse_config
    from tilery.llm.gguf.container import GGUFFile
    from tilery.llm.gguf.vocabulary import GGUFVocabulary
    from tilery.llm.gguf.weights import GGUFWeights

    file = GGUFFile(Path(source).expanduser())
    config, vocabulary = parse_config(file), GGUFVocabulary(file)
    return config, vocabulary.find_eos_token_ids(), vocabulary, GGUFWeights(file, config)


def build_module(config: Config, weights: Weights, precision: str) -> IRModule:
    from tilery.ir import IRModule
    from tilery.llm.architectures import build_gpt2, build_llama
    from tilery.llm.decoder import DecoderBuilder

    build = build_gpt2 if config.model_type == "gpt2" else build_llama
    cache_dtype = PrecisionPolicy.create(precision).kv_cache_dtype
    return IRModule({"main": build(DecoderBuilder(config, weights, cache_dtype))})
