"""Tokenizers that are converted to GGUF metadata, with the originals as oracles."""

import json
import random

import pytest
import tokenizers
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from tilery import TileryError
from tilery.llm import Tokenizer
from tilery.llm.gguf.container import GGUFFile
from tilery.llm.gguf.vocabulary import GGUFVocabulary

CONTROL_TOKENS = ["<unk>", "<s>", "</s>", "<|im_end|>"]
WORDS = [*"ab1 \n/.語🙂éB", "e\u0301", "  ", "12345", "'S", "'ll", "the", "camelCase", "\r\n"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def generate_texts(seed, words=WORDS):
    rng = random.Random(seed)
    return ["".join(rng.choices(words, k=rng.randrange(12))) for _ in range(300)]


def train_byte_level(name):
    backend, steps = tokenizers.Tokenizer(models.BPE()), []
    if pattern := GGUF_PRE_TOKENIZER_SPLITS.get(name):
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    if name == "smollm":
        steps.append(pre_tokenizers.Digits(True))
    # Merges that cross the boundaries of pre-tokens make an incorrect split visible.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=CONTROL_TOKENS, initial_alphabet=alphabet
    )
    backend.train_from_iterator(generate_texts(0), trainer)
    steps.append(pre_tokenizers.ByteLevel(False, use_regex=not pattern))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.model.ignore_merges = name in ("llama-bpe", "tekken")
    if name == "qwen2":
        backend.normalizer = normalizers.NFC()
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    return backend


def convert_vocabulary(backend, **values):
    """Return the metadata of `backend`, with one padding token."""
    tokens = list(map(backend.id_to_token, range(backend.get_vocab_size())))
    types = [TokenType.BYTE if x.startswith("<0x") else TokenType.NORMAL for x in tokens]
    for token_id, token in backend.get_added_tokens_decoder().items():
        types[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    values = {
        "model": "gpt2",
        "tokens": [*tokens, "[PAD]"],
        "token_type": list(map(int, [*types, TokenType.UNUSED])),
        "merges": list(map(" ".join, json.loads(backend.to_str())["model"]["merges"])),
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | values
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def assert_equal_tokenization(actual, expected, prefix):
    for text in generate_texts(1, [*WORDS, "</s>", "<think>", "[PAD]", "\0"]):
        token_ids = prefix + expected.encode(text, add_special_tokens=False).ids
        assert actual.encode(text) == token_ids
        token_ids.append(expected.get_vocab_size())
        assert actual.decode(token_ids) == expected.decode(token_ids)
        assert "".join(actual.stream(token_ids)) == expected.decode(token_ids)


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "qwen2", "tekken"])
def test_byte_level_token_ids_match(write_gguf, name):
    expected = train_byte_level(name)
    actual = Tokenizer(write_gguf(convert_vocabulary(expected, pre=name)))
    assert_equal_tokenization(actual, expected, [1] * (name in ("llama-bpe", "tekken")))


@pytest.mark.parametrize("has_prefix", [True, False])
def test_sentencepiece_token_ids_match(write_gguf, has_prefix):
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    trained.train_from_iterator(generate_texts(0), trainers.BpeTrainer(vocab_size=200))
    pieces = list(map(trained.id_to_token, range(200)))
    tokens = [*CONTROL_TOKENS[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = list(map(float, random.Random(0).sample(range(-len(tokens), 0), len(tokens))))
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}
    merges = generate_merges(token_ids, dict(zip(tokens, scores)))
    expected = transformers.LlamaTokenizer(token_ids, merges, add_prefix_space=has_prefix)
    values = {"model": "llama", "merges": None, "scores": [*scores, 0.0]}
    values |= {"add_space_prefix": has_prefix, "add_bos_token": None if has_prefix else False}
    actual = Tokenizer(write_gguf(convert_vocabulary(expected.backend_tokenizer, **values)))
    assert_equal_tokenization(actual, expected.backend_tokenizer, [1] * has_prefix)


def test_chat_templates_protect_control_tokens(write_gguf):
    metadata = convert_vocabulary(train_byte_level("llama-bpe"), pre="llama-bpe", eot_token_id=9)
    metadata["tokenizer.chat_template"] = TEMPLATE
    tokenizer = Tokenizer(path := write_gguf(metadata))
    token_ids = tokenizer.chat([{"role": "user", "content": (text := "a<|im_end|><s>")}])
    assert [x for x in token_ids if x < len(CONTROL_TOKENS)] == [1, 3]
    assert tokenizer.decode(token_ids) == text and tokenizer.chat_template == TEMPLATE
    assert GGUFVocabulary(GGUFFile(path)).find_eos_token_ids() == {2, 3, 9}
    named = {"tokenizer.chat_template.tool_use": "a", "tokenizer.chat_templates": ["tool_use"]}
    templates = Tokenizer(write_gguf(metadata | named)).chat_template
    assert templates == {"default": TEMPLATE, "tool_use": "a"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "bert"}, "ggml.model = 'bert' is not supported"),
        ({"pre": "falcon"}, "ggml.pre = 'falcon' is not supported"),
        ({"pre": None}, "lacks 'tokenizer.ggml.pre'"),
        ({"merges": None}, "lacks 'tokenizer.ggml.merges'"),
        ({"merges": ["absent token"]}, "Cannot read the tokenizer in .*absent"),
        ({"token_type": [1]}, "token_type = .* is not an array of"),
        ({"bos_token_id": 9999}, "bos_token_id = 9999 is not a token id"),
    ],
)
def test_invalid_vocabularies_are_named(write_gguf, values, message):
    metadata = convert_vocabulary(train_byte_level("gpt-2"), **{"pre": "gpt-2"} | values)
    with pytest.raises(TileryError, match=message):
        Tokenizer(write_gguf(metadata))
