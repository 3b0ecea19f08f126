"""Rebuilding the `tokenizers.Tokenizer` that a GGUF file's vocabulary was converted from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tilery.llm.tokenizer_classes import QWEN2_SPLIT_PATTERN, build_post_processor, configure_llama

if TYPE_CHECKING:
    from tilery.llm.gguf.vocabulary import GGUFVocabulary

_MERGES_KEY = "tokenizer.ggml.merges"
_TOKEN_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
_SPECIAL_TYPES = TokenType.CONTROL, TokenType.UNKNOWN


@dataclass(frozen=True)
class _ByteLevelOptions:
    """What a pre-tokenizer's name implies. Without a `split_pattern`, GPT-2's applies."""

    split_pattern: str | None = None
    split_digits: bool = False
    normalize_nfc: bool = False
    ignore_merges: bool = False
    add_bos_token: bool = False


_LLAMA3_PATTERN = QWEN2_SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPERCASE, _LOWERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN_PATTERN = (
    rf"{_WORD_PREFIX}{_UPPERCASE}*{_LOWERCASE}+|{_WORD_PREFIX}{_UPPERCASE}+{_LOWERCASE}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    "gpt-2": _ByteLevelOptions(),
    "tekken": _ByteLevelOptions(_TEKKEN_PATTERN, ignore_merges=True, add_bos_token=True),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _ByteLevelOptions(split_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        _ByteLevelOptions(_LLAMA3_PATTERN, ignore_merges=True, add_bos_token=True),
    ),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), _ByteLevelOptions(QWEN2_SPLIT_PATTERN, normalize_nfc=True)
    ),
}


def build_backend(vocabulary: GGUFVocabulary) -> tuple[Any, dict[str, str]]:
    """Return the tokenizer, and its special tokens by name, such as "eos_token"."""
    metadata = vocabulary.metadata
    model_name = metadata.get_choice("tokenizer.ggml.model", ("gpt2", "llama"))
    tokens, types = vocabulary.read_tokens()
    # Unused tokens pad the vocabulary to the size of the embedding table.
    token_ids = {token: i for i, token in enumerate(tokens) if types[i] != TokenType.UNUSED}
    special_tokens = {
        name: tokens[token_id]
        for name, role in _TOKEN_ROLES.items()
        if (token_id := vocabulary.get_token_id(role)) is not None and tokens[token_id] in token_ids
    }
    if model_name == "gpt2":
        options = _PRE_TOKENIZERS[metadata.get_choice("tokenizer.ggml.pre", _PRE_TOKENIZERS)]
        backend = _build_byte_level(token_ids, _read_merges(vocabulary), options)
        add_bos_token = options.add_bos_token
    else:
        backend, add_bos_token = _build_sentencepiece(vocabulary, token_ids, types), True
        special_tokens = _find_default_tokens(token_ids) | special_tokens
        backend.model.unk_token = special_tokens.get("unk_token")
    special_ids = {i for i, token_type in enumerate(types) if token_type in _SPECIAL_TYPES}
    special_ids.update(token_ids[token] for token in special_tokens.values())
    backend.add_tokens(
        [
            AddedToken(token, special=i in special_ids, normalized=False)
            for token, i in token_ids.items()
            if i in special_ids or types[i] == TokenType.USER_DEFINED
        ]
    )
    config = {
        "add_bos_token": metadata.get_bool("tokenizer.ggml.add_bos_token", add_bos_token),
        "add_eos_token": metadata.get_bool("tokenizer.ggml.add_eos_token"),
    }
    backend.post_processor = build_post_processor(backend, config, special_tokens)
    return backend, special_tokens


def _read_merges(vocabulary: GGUFVocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.read_strings(_MERGES_KEY)]


def _find_default_tokens(token_ids: dict[str, int]) -> dict[str, str]:
    """Return SentencePiece's default special tokens, whose ids a file may omit."""
    defaults = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return {name: token for name, token in defaults.items() if token in token_ids}


def _build_byte_level(
    token_ids: dict[str, int], merges: list[tuple[str, str]], options: _ByteLevelOptions
) -> Any:
    backend: Any = Tokenizer(models.BPE(token_ids, merges, ignore_merges=options.ignore_merges))
    steps: list[Any] = []
    if options.split_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if options.split_pattern:
        steps.append(pre_tokenizers.Split(Regex(options.split_pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(False, use_regex=not options.split_pattern))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if options.normalize_nfc:
        backend.normalizer = normalizers.NFC()
    return backend


def _build_sentencepiece(
    vocabulary: GGUFVocabulary, token_ids: dict[str, int], types: list[int]
) -> Any:
    """Build SentencePiece's BPE, which merges the pair whose result has the highest score."""
    metadata = vocabulary.metadata
    metadata.get_choice("tokenizer.ggml.pre", ["default"], "default")
    if _MERGES_KEY in metadata.values:
        merges = _read_merges(vocabulary)
    else:
        scores = vocabulary.read_token_attribute("tokenizer.ggml.scores")
        pieces = {
            token: scores[i] for token, i in token_ids.items() if types[i] == TokenType.NORMAL
        }
        merges = [
            (piece[:length], piece[length:])
            for piece in sorted(pieces, key=pieces.__getitem__, reverse=True)
            for length in range(len(piece) - 1, 0, -1)
            if piece[:length] in pieces and piece[length:] in pieces
        ]
    backend = Tokenizer(models.BPE(token_ids, merges))
    has_prefix = metadata.get_bool("tokenizer.ggml.add_space_prefix", True)
    configure_llama(backend, {"add_prefix_space": has_prefix})
    return backend
