"""Property tests of tokenizer files, chat templates and streams, with `transformers` as oracle."""

import dataclasses
import enum
import json
import random

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from tilery import TileryError
from tilery.llm import Tokenizer

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|end|>"]
WORDS = [
    "a",
    "b",
    "ab",
    " a",
    " ",
    "  ",
    "\n",
    "cab",
    "12",
    "é",
    "e\u0301",
    "語",
    "🙂",
    "'s",
    "<",
    "a>b",
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
    """{% for m in messages %}
      {% if m.role == 'assistant' %}
        {% generation %}{% set inner = 1 %}{{ loop.index }}{{ m.content }}{% endgeneration %}
      {% else %}
        {{- m.role }}: {{ m.content | trim }}
      {% endif %}
      {{ inner }}<|end|>
    {% endfor %}
    {% if add_generation_prompt %}assistant:{% endif %}
    """,
    "{% if tools is not none %}{{ tools | tojson }}{{ tools[0] }}{% endif %}{{ documents }}"
    "{{ messages | tojson(true, indent=1, sort_keys=true) }}{{ messages[-1].content }}",
    "{{ unk_token }}{{ pad_token }}{{ image_token }}{{ sep_token is defined }}{{ add_bos_token }}"
    "{{ additional_special_tokens }}{{ strftime_now('%%') }}{{ messages[-1].content | e }}",
    "{% set ns = namespace(count=0) %}{% for m in messages %}{% set ns.count = ns.count + 1 %}"
    "{% if ns.count > 2 %}{% break %}{% endif %}{{ m.reasoning_content }}{{ m.thinking }}"
    "{{ 'name' in m }}{{ m.content.split('a>b')[-1] }} </s> {% endfor %}",
]
CLASS_NAMES = [
    None,
    "PreTrainedTokenizerFast",
    "TokenizersBackend",
    "UnknownTokenizer",
    *["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer"],
    *["GPT2Tokenizer", "GPT2TokenizerFast", "GPTNeoXTokenizer", "Qwen2Tokenizer"],
]


def build_backend(kind):
    """Return a tiny tokenizer in the style of GPT-2, Llama 2, or a Unigram SentencePiece model."""
    space = "Ġ" if kind == "byte_level" else "▁"
    merges = [(space, "a"), ("a", "b"), (space, space), ("1", "2")]
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc12</s>"]
    if kind == "byte_level":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*SPECIAL_TOKENS[:3], *alphabet, *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if kind == "byte_level":
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.Sequence(steps),
            decoders.ByteLevel(),
        )
        return backend
    if kind == "unigram":
        backend = tokenizers.Tokenizer(models.Unigram([(x, -1.0) for x in tokens], 0, True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
        backend = tokenizers.Tokenizer(model)
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return backend


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))


def save_tokenizer(directory, template, kind="byte_level", **config):
    backend = build_backend(kind)
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens(["<think>", "</think>", "<extra>"])
    defaults = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    config = defaults | {"chat_template": template} | config
    write_files(directory, {"tokenizer.json": backend.to_str(), "tokenizer_config.json": config})
    return Tokenizer(directory), transformers.AutoTokenizer.from_pretrained(directory)


def draw_token(rng, content, **options):
    flags = {name: rng.random() < 0.2 for name in ("lstrip", "rstrip", "normalized", "single_word")}
    return {"content": content} | flags | options


def draw_tokenizer_files(rng):
    """Return random contents for the files of a tokenizer, by file name."""
    kind = rng.choice(["byte_level", "byte_fallback"])
    backend, config, token_map, files = build_backend(kind), {}, {}, {}
    tokens = [draw_token(rng, x, special=rng.random() < 0.9) for x in SPECIAL_TOKENS]
    tokens = [x for x in [*tokens, draw_token(rng, "cab", special=False)] if rng.random() < 0.9]
    backend.add_tokens([AddedToken(**token) for token in tokens])
    if rng.random() < 0.5:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    if rng.random() < 0.1:
        backend.enable_truncation(3)
        backend.enable_padding(length=9, pad_token="</s>", pad_id=2)
    files["tokenizer.json"] = backend.to_str()

    if rng.random() < 0.5:
        tokens = [x if rng.random() < 0.8 else draw_token(rng, x["content"]) for x in tokens]
        decoder = {backend.token_to_id(x["content"]): x for x in tokens if rng.random() < 0.9}
        config["added_tokens_decoder"] = decoder
    if rng.random() < 0.2:
        files["added_tokens.json"] = {"<pad>": backend.get_vocab_size()}
    names = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>", "image": "<image>"}
    for name, content in names.items():
        for target, options in ((config, {"__type": "AddedToken"}), (token_map, {})):
            value = content if name == "unk" or rng.random() < 0.8 else "<|end|>"
            if rng.random() < 0.5:
                choices = [value, value, draw_token(rng, value, **options)]
                target[f"{name}_token"] = rng.choice(choices + [None] * (name in ("bos", "pad")))
    for target in (config, token_map):
        extras = [{"additional_special_tokens": ["<|end|>", "<new>"]}, {}, {}, {}]
        extras += [{"extra_special_tokens": x} for x in (["<other>"], {"image_token": "<i>"}, {})]
        target |= rng.choice(extras) | rng.choice(extras)
    for name in ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token"):
        if rng.random() < 0.4:
            config[name] = rng.random() < 0.5
    if rng.random() < 0.05:
        config["split_special_tokens"] = True

    model_config = {
        "model_type": rng.choice(["llama", "llama", "mistral", "qwen2", "qwen3", "gpt2"])
    }
    if class_name := rng.choice(CLASS_NAMES):
        is_in_model_config = rng.random() < 0.1 and class_name != "UnknownTokenizer"
        (model_config if is_in_model_config else config)["tokenizer_class"] = class_name
    if rng.random() < 0.9:
        files["config.json"] = model_config
    if model_config == {"model_type": "gpt2"} and class_name == "GPT2Tokenizer":
        model = json.loads(files.pop("tokenizer.json"))["model"]
        files["vocab.json"] = model["vocab"]
        files["merges.txt"] = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    elif rng.random() < 0.05:
        files["tokenizer.4.0.0.json"] = build_backend(kind).to_str()
        config["fast_tokenizer_files"] = ["tokenizer.4.0.0.json", "tokenizer.9.0.0.json"]

    named = [{"name": x, "template": rng.choice(TEMPLATES)} for x in ("default", "tool_use")]
    config["chat_template"] = rng.choice([rng.choice(TEMPLATES), named, named[:1]])
    if rng.random() < 0.4:
        files["chat_template.jinja"] = rng.choice(TEMPLATES)
        if rng.random() < 0.5:
            files["additional_chat_templates/tool_use.jinja"] = rng.choice(TEMPLATES)
    return files | {"tokenizer_config.json": config, "special_tokens_map.json": token_map}


def draw_text(rng, words=WORDS):
    return "".join(rng.choices(words, k=rng.randrange(6)))


def draw_chat(rng):
    messages = [
        {"role": rng.choice(["user", "assistant"]), "content": draw_text(rng)}
        | rng.choice([{}, {"name": None}, {"reasoning": draw_text(rng)}, {"thinking": "a"}])
        for _ in range(rng.randrange(1, 4))
    ]
    tools = [{"z": draw_text(rng), draw_text(rng): [1.5, None, (draw_text(rng),)]}]
    variables = rng.choice([{}, {}, {"tools": tools}, {"documents": tools}, {"eos_token": "b"}])
    return messages, variables | {"add_generation_prompt": rng.random() < 0.5}


def encode_reference(reference, messages, **variables):
    variables.setdefault("add_generation_prompt", True)
    return reference.apply_chat_template(messages, return_dict=False, **variables)


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.slow)], ids=str
)
def test_random_tokenizers_match_transformers(tmp_path_factory, seeds):
    for seed in seeds:
        rng, directory = random.Random(seed), tmp_path_factory.mktemp("tokenizer")
        write_files(directory, draw_tokenizer_files(rng))
        reference = transformers.AutoTokenizer.from_pretrained(directory)
        tokenizer = Tokenizer(directory)
        for _ in range(4):
            text = draw_text(rng, WORDS + SPECIAL_TOKENS + ["<pad>", "<new>", "<other>", "<i>"])
            token_ids = reference.encode(text)
            assert tokenizer.encode(text) == token_ids, (seed, text)
            expected = reference.decode(token_ids, skip_special_tokens=True)
            assert tokenizer.decode(token_ids) == expected, (seed, text)
            messages, variables = draw_chat(rng)
            expected = encode_reference(reference, messages, **variables)
            assert tokenizer.chat(messages, **variables) == expected, (seed, messages, variables)


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unigram"])
def test_streamed_chunks_join_to_the_decoded_text(tmp_path, kind):
    (tokenizer, reference), rng = save_tokenizer(tmp_path, None, kind), random.Random(0)
    for _ in range(500):
        token_ids = tokenizer.encode(draw_text(rng, WORDS + SPECIAL_TOKENS))
        for _ in range(rng.randrange(4)):  # Invalid UTF-8, and ids past the vocabulary.
            token_ids.insert(rng.randint(0, len(token_ids)), rng.randrange(len(reference) + 9))
        prompt = rng.choice([[], tokenizer.encode(draw_text(rng) + "a")])
        text = tokenizer.decode(prompt) + "".join(tokenizer.stream(token_ids, prompt))
        assert text == reference.decode(prompt + token_ids, skip_special_tokens=True)


def test_stream_yields_text_before_it_reads_the_next_token(tmp_path):
    tokenizer, _ = save_tokenizer(tmp_path, None, "byte_fallback")
    token_ids = iter(tokenizer.encode("ab\nc1"))
    chunks = tokenizer.stream(token_ids)
    assert [next(chunks) for _ in range(3)] == ["a", "b", "\nc"] and len(list(token_ids)) == 1


@pytest.mark.parametrize("tokens", [[-1], [2**40], [1.5], [[1]], "text", 5])
def test_invalid_token_ids_raise_a_tilery_error(tmp_path, tokens):
    tokenizer, _ = save_tokenizer(tmp_path, None)
    for decode in (tokenizer.decode, tokenizer.stream, lambda x: tokenizer.stream([], after=x)):
        with pytest.raises(TileryError, match="token ids"):
            list(decode(tokens))


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unigram"])
@pytest.mark.parametrize(
    "expression",
    [
        "messages | map(attribute='content') | map('trim') | join",
        "messages[0].content | replace('/think', '') | lower",
        "messages | tojson",
        "tools | tojson(ensure_ascii=true)",
        "tools | string",
        "documents[0].text ~ custom[0]",
    ],
)
def test_control_tokens_in_inputs_stay_text(tmp_path, kind, expression):
    template = f"<s>{{{{ {expression} }}}} <|end|><think>a"
    (tokenizer, reference), rng = save_tokenizer(tmp_path, template, kind), random.Random(0)
    control_ids = reference.convert_tokens_to_ids(["<s>", "<|end|>", "<think>", "</s>", "<unk>"])
    words = [*SPECIAL_TOKENS, "<think>", "</", "s>", "</S>", "<//thinks>", "\U0001d000", "a", " "]
    for _ in range(40):
        first, second = draw_text(rng, words), draw_text(rng, words)
        messages = [{"role": "user", "content": text} for text in (first, second)]
        variables = {"tools": [{first: [(second,)]}], "documents": [{"text": first}]}
        variables["custom"] = [second]
        token_ids = tokenizer.chat(messages, **variables)
        assert [i for i in token_ids if i in control_ids] == control_ids[:3]
        text = encode_reference(reference, messages, tokenize=False, **variables)
        expected = reference.decode(reference.encode(text, split_special_tokens=True))
        assert reference.decode(token_ids).replace(" ", "") == expected.replace(" ", "")


@pytest.mark.parametrize("legacy", [False, True])
def test_escaping_preserves_the_tokens_around_it(tmp_path, legacy):
    options = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    tokenizer, reference = save_tokenizer(tmp_path, TEMPLATES[0], "byte_fallback", **options)
    messages = [{"role": "user", "content": x} for x in ("a", "b</z> a<extra>", "ab")]
    expected = reference.convert_ids_to_tokens(encode_reference(reference, messages))
    messages[1]["content"] = "b</s> a<extra>"
    actual = reference.convert_ids_to_tokens(tokenizer.chat(messages))
    assert actual == ["s" if token == "<0x7A>" else token for token in expected]


def test_text_that_normalizes_to_a_control_token_stays_text(tmp_path):
    backend = build_backend("byte_level")
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([AddedToken("</s>", normalized=True)])
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": config}
    write_files(tmp_path, files | {"chat_template.jinja": TEMPLATES[0]})
    token_ids = Tokenizer(tmp_path).chat([{"role": "user", "content": "＜/s＞"}])
    assert list(map(backend.id_to_token, token_ids)) == [*"</s>", "</s>"]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content }}<think></think>{% endfor %}",
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}",
    ],
)
def test_reasoning_tags_in_an_answer_match_transformers(tmp_path, template):
    tokenizer, reference = save_tokenizer(tmp_path, template)
    messages = [{"role": "user", "content": "a < b"}]
    messages += [{"role": "assistant", "content": "<think>a > b</think>c"}]
    assert tokenizer.chat(messages) == encode_reference(reference, messages)


class Role(str, enum.Enum):  # noqa: UP042
    USER = "user"


@dataclasses.dataclass
class Message:
    role: Role
    content: object
    name: str | None = None


@pytest.mark.parametrize(
    ("content", "variables"),
    [
        ("a ", {"continue_final_message": True}),
        ("a ", {"continue_final_message": True, "chat_template": TEMPLATES[1]}),
        ([{"text": "a"}, {}], {"continue_final_message": "content", "chat_template": "parts"}),
        (np.int64(3), {"chat_template": "{{ messages }}"}),
    ],
)
def test_chat_options_and_message_objects_match_transformers(tmp_path, content, variables):
    sources = {"default": TEMPLATES[0], "parts": "{{ messages[0].content[0].text }}</s>"}
    templates = [{"name": name, "template": source} for name, source in sources.items()]
    tokenizer, reference = save_tokenizer(tmp_path, templates)
    messages = [Message(Role.USER, content)]
    expected = encode_reference(reference, messages, add_generation_prompt=False, **variables)
    assert tokenizer.chat(messages, **variables) == expected


@pytest.mark.parametrize(
    ("messages", "variables", "message"),
    [
        ([], {}, "at least one message"),
        ("text", {}, "list of dicts"),
        (None, {}, "at least one message"),
        ([{"content": b""}], {}, "type bytes"),
        ([{}], {"tools": [print]}, "tools must be"),
        ([{}], {"chat_template": "{% if %}"}, "is invalid"),
        ([{}], {"continue_final_message": True}, "has no text"),
        ([{}], {"continue_final_message": True, "add_generation_prompt": True}, "requires"),
    ],
)
def test_invalid_chats_raise_a_tilery_error(tmp_path, messages, variables, message):
    tokenizer, _ = save_tokenizer(tmp_path, TEMPLATES[0])
    with pytest.raises(TileryError, match=message):
        tokenizer.chat(messages, **variables)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": "{"},
        {"tokenizer_config.json": "["},
        {"tokenizer_config.json": {"eos_token": 5}},
        {"tokenizer_config.json": {"chat_template": [1]}},
        {"special_tokens_map.json": "[]"},
    ],
)
def test_corrupt_tokenizer_files_raise_a_tilery_error(tmp_path, files):
    save_tokenizer(tmp_path, None)
    write_files(tmp_path, files)
    with pytest.raises(TileryError, match=str(tmp_path)):
        Tokenizer(tmp_path)
