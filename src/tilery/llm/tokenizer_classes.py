"""Building the `tokenizers.Tokenizer` that `transformers.AutoTokenizer` would use.

`transformers` uses tokenizer.json unchanged only for its generic class. A model-specific class
takes the vocabulary, merges and post-processor from that file, and defines the rest itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from tilery.llm.files import CheckpointError
from tilery.llm.tokenizer_files import CONFIG_FILE, TokenizerFiles, select_tokenizer_file

#: Tokens that the vocabulary lacks get their ids in this order.
_STANDARD_TOKEN_NAMES = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA_TOKENS, _CUSTOM_TOKENS = "extra_special_tokens", "model_specific_special_tokens"
QWEN2_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _configure_gpt2(backend: Any, config: dict[str, Any]) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def _configure_gpt_neox(backend: Any, config: dict[str, Any]) -> None:
    _configure_gpt2(backend, config)
    backend.normalizer, backend.post_processor = normalizers.NFC(), None


def _configure_qwen2(backend: Any, config: dict[str, Any]) -> None:
    to_bytes = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=False)
    split = pre_tokenizers.Split(Regex(QWEN2_SPLIT_PATTERN), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()


def configure_llama(backend: Any, config: dict[str, Any], always_strip: bool = False) -> None:
    has_prefix = config.get("add_prefix_space") in (None, True)
    scheme = "never" if not has_prefix else "always" if config.get("legacy") else "first"
    backend.model.byte_fallback = backend.model.fuse_unk = True
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
    steps: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix or always_strip:
        steps.append(decoders.Strip(" ", 1))
    backend.decoder = decoders.Sequence(steps)


def _configure_code_llama(backend: Any, config: dict[str, Any]) -> None:
    configure_llama(backend, config | {"legacy": False}, always_strip=True)
    backend.model.unk_token, backend.post_processor = str(_parse_token(config["unk_token"])), None


_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN2_TOKENS = _GPT2_TOKENS | {"bos_token": None, "pad_token": "<|endoftext|>"}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_CODE_LLAMA_DEFAULTS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
    "add_bos_token": True,
}
#: For each model-specific class, the function that configures a backend and the default settings.
_CLASSES: dict[str, tuple[Callable[[Any, dict[str, Any]], None], dict[str, Any]]] = {
    "GPT2Tokenizer": (_configure_gpt2, _GPT2_TOKENS | {"pad_token": None}),
    "GPTNeoXTokenizer": (_configure_gpt_neox, _GPT2_TOKENS | {"pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": (_configure_qwen2, _QWEN2_TOKENS),
    "LlamaTokenizer": (configure_llama, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": (_configure_code_llama, _LLAMA_TOKENS | _CODE_LLAMA_DEFAULTS),
}
_CLASS_OF_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "mistral": "TokenizersBackend",
}


def _select_class_name(files: TokenizerFiles, config: dict[str, Any], serialized: bytes) -> str:
    """Return the tokenizer class's name. The model type overrides some declared classes."""
    model_config = files.read_json("config.json")
    model_type = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = str(declared or _CLASS_OF_MODEL_TYPE.get(model_type)).removesuffix("Fast")
    remote_code = config.get("auto_map")
    if remote_code.get("AutoTokenizer") if isinstance(remote_code, dict) else remote_code:
        return name
    if model_type in ("qwen2", "mistral"):
        return _CLASS_OF_MODEL_TYPE[model_type]
    is_mislabeled = name == "LlamaTokenizer" and b'"ByteLevel"' in serialized
    return "TokenizersBackend" if is_mislabeled else name


def build_backend(files: TokenizerFiles) -> tuple[Any, dict[str, str]]:
    """Return the tokenizer in `files`, and its special tokens by name, such as "eos_token"."""
    config = files.read_json(CONFIG_FILE)
    file_name = select_tokenizer_file(config)
    serialized = files.contents.get(file_name, b"")
    class_name = _select_class_name(files, config, serialized)
    configure, defaults = _CLASSES.get(class_name, (None, {}))
    if file_name in files.contents:
        backend: Any = Tokenizer.from_buffer(serialized)
        # These two have an effect only if there is no serialized tokenizer.
        config = {k: v for k, v in config.items() if k not in ("add_bos_token", "add_eos_token")}
    elif configure and files.contents.keys() >= {"vocab.json", "merges.txt"}:
        lines = files.read_text("merges.txt").replace("\r\n", "\n").split("\n")
        merges: Any = [tuple(x.split(" ")) for x in lines if x and not x.startswith("#version")]
        backend = Tokenizer(models.BPE(files.read_json("vocab.json"), merges))
    else:
        raise CheckpointError(f"{files.directory / file_name} is missing.")

    config = _merge_special_tokens(files, config)
    added_tokens = _read_added_tokens(files, config, backend)
    config = defaults | config
    if backend.padding:
        config.setdefault("pad_token", backend.padding["pad_token"])
    backend.no_truncation()
    backend.no_padding()
    if configure and isinstance(backend.model, models.BPE):
        backend = _reset_pipeline(backend)
        configure(backend, config)

    named_tokens, unnamed_tokens = _collect_special_tokens(config)
    _add_tokens(backend, added_tokens, list(named_tokens.values()), unnamed_tokens)
    special_tokens = {name: token.content for name, token in named_tokens.items()}
    if class_name == "Qwen2Tokenizer":  # It resets its special tokens' matching options.
        contents = dict.fromkeys(map(str, [*named_tokens.values(), *unnamed_tokens]))
        backend.add_tokens([AddedToken(content, special=True) for content in contents])
    if backend.post_processor is None:
        backend.post_processor = build_post_processor(backend, config, special_tokens)
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return backend, special_tokens


def _reset_pipeline(backend: Any) -> Any:
    """Return a tokenizer with only the vocabulary, merges and post-processor of `backend`."""
    model = backend.model
    model.dropout = model.unk_token = None
    model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.fuse_unk = model.byte_fallback = model.ignore_merges = False
    result: Any = Tokenizer(model)
    result.post_processor = backend.post_processor
    return result


def _parse_token(value: Any) -> Any:
    """Return the `AddedToken` for a serialized one. A plain string is a special token."""
    if isinstance(value, str):
        return AddedToken(value, special=True)
    if isinstance(value, AddedToken):
        return value
    return AddedToken(**{key: item for key, item in value.items() if key != "__type"})


def _merge_special_tokens(files: TokenizerFiles, config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with the entries of special_tokens_map.json, in a canonical form.

    The tokens that have a non-standard name and take precedence end up under `_CUSTOM_TOKENS`.
    """
    config = dict(config)
    if "additional_special_tokens" in config and not config.get(_EXTRA_TOKENS):
        config[_EXTRA_TOKENS] = config.pop("additional_special_tokens")
    custom_tokens = {
        name: config.pop(name)
        for name, value in list(config.items())
        if name.endswith("_token") and name not in _STANDARD_TOKEN_NAMES and isinstance(value, str)
    }
    if isinstance(config.get(_EXTRA_TOKENS), dict):
        custom_tokens |= config.pop(_EXTRA_TOKENS)
    custom_tokens = custom_tokens or config.get(_CUSTOM_TOKENS) or {}
    # The file is among `files` only if `config` has no "added_tokens_decoder".
    for name, value in files.read_json("special_tokens_map.json").items():
        if name != _EXTRA_TOKENS:
            is_serialized = isinstance(value, dict)
            config[name] = _parse_token(value | {"special": True}) if is_serialized else value
        elif isinstance(value, dict):
            custom_tokens = custom_tokens | value
            config.pop(name, None)
        else:
            config[name] = [*(config.get(name) or ()), *(value or ())]
    return config | {_CUSTOM_TOKENS: custom_tokens}


def _read_added_tokens(files: TokenizerFiles, config: dict[str, Any], backend: Any) -> list[Any]:
    """Return the added tokens in order of id. "added_tokens_decoder" replaces all other sources."""
    if "added_tokens_decoder" in config:
        tokens = {int(i): _parse_token(x) for i, x in config["added_tokens_decoder"].items()}
    else:
        values = [*map(config.get, _STANDARD_TOKEN_NAMES), *(config.get(_EXTRA_TOKENS) or ())]
        special_contents = {str(value) for value in values if isinstance(value, str | AddedToken)}
        tokens = {}
        for content, token_id in files.read_json("added_tokens.json").items():
            is_special = content in special_contents
            tokens[token_id] = AddedToken(content, special=is_special, normalized=not is_special)
        tokens |= backend.get_added_tokens_decoder()
    return [tokens[token_id] for token_id in sorted(tokens)]


def _collect_special_tokens(config: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return the special tokens of `config` that have a name, and those that do not."""
    named = {name: config.get(name) for name in _STANDARD_TOKEN_NAMES}
    named |= {
        name: value
        for name, value in config.items()
        if name.endswith("_token")
        and (isinstance(value, str | AddedToken) or (isinstance(value, dict) and "__type" in value))
    }
    named |= config[_CUSTOM_TOKENS]
    unnamed = config.get(_EXTRA_TOKENS, config.get("additional_special_tokens")) or ()
    tokens = {name: _parse_token(value) for name, value in named.items() if value is not None}
    return tokens, list(map(_parse_token, unnamed))


def _add_tokens(backend: Any, added: list[Any], named: list[Any], unnamed: list[Any]) -> None:
    """Add `added`, and the others that are new. Any with a `named` token's content is special."""
    known_contents = {x.content for x in (*backend.get_added_tokens_decoder().values(), *added)}
    tokens = added + [token for token in (*named, *unnamed) if token.content not in known_contents]
    named_contents = {token.content for token in named}
    for token in tokens:
        token.special = token.special or token.content in named_contents
    backend.add_tokens(tokens)


def build_post_processor(
    backend: Any, config: dict[str, Any], special_tokens: dict[str, str]
) -> Any:
    """Return the post-processor that applies "add_bos_token" and "add_eos_token"."""
    tokens = [
        {"id": name, "ids": [backend.token_to_id(content)], "tokens": [content]}
        for name in ("bos_token", "eos_token")
        if config.get(f"add_{name}") and (content := special_tokens.get(name))
    ]
    names = {token["id"] for token in tokens} | {"$A"}
    template = [name for name in ("bos_token", "$A", "eos_token") if name in names]
    return processors.TemplateProcessing(single=template, special_tokens=tokens)
