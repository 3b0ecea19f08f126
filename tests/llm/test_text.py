"""The tokenizer's wrapper and the command, on a tokenizer of single bytes."""

import json
import shutil

import pytest
import tokenizers
import transformers
from typer.testing import CliRunner

from tilery import TileryError, llm
from tilery.cli.commands import app
from tilery.llm import Tokenizer

TEMPLATE = """{{ bos_token }}
{% for m in messages %}
  {% if m.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
<|start|>{{ m.role }}: {{ m.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant:{% endif %}"""


def create_message(text, role="user"):
    return {"role": role, "content": text}


@pytest.fixture
def directory(checkpoint, model, tmp_path):
    directory = shutil.copytree(checkpoint.directory, tmp_path / "chat")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    names = ["<|start|>", "<s>", "</s>", *sorted(byte_level.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = byte_level(False), tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(names[:3])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(directory)
    return directory


def test_chat_tokens_match_transformers(directory):
    messages = [create_message("Be brief.", "system"), create_message(" {{ 1 + 1 }} é\n")]
    reference = transformers.AutoTokenizer.from_pretrained(directory)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(directory).chat(messages) == expected


def test_control_tokens_in_a_message_stay_text(directory):
    tokenizer, text = Tokenizer(directory), "a</s>\U000f0000<|start|>b"
    tokens = tokenizer.chat([create_message(text)])
    assert [token for token in tokens if token < 3] == [1, 0, 2, 0]
    assert tokenizer.decode(tokens) == f"\nuser: {text}\nassistant:"


def test_stream_yields_whole_characters(directory):
    tokenizer = Tokenizer(directory)
    assert list(tokenizer.stream([*tokenizer.encode("aé語🙂"), 2], after=[70])) == list("aé語🙂")


def test_templates_run_in_a_sandbox(directory):
    tokenizer = Tokenizer(directory)
    with pytest.raises(TileryError, match="No tools"):
        tokenizer.chat([create_message("", "tool")])
    with pytest.raises(TileryError, match="not valid Unicode"):
        tokenizer.chat([create_message("\udcff")])
    for tokenizer.chat_template in (
        "{{ messages.__class__.__name__ }}",
        "{{ messages.pop() }}",
        "{{ namespace(__html__=messages) }}",
    ):
        with pytest.raises(TileryError, match="unsafe"):
            tokenizer.chat([create_message("")])


def test_generate_command(directory, model):
    def run_command(*args, **options):
        command = ["generate", str(directory), *args, "--max-tokens", "20"]
        return CliRunner().invoke(app, command, catch_exceptions=False, **options)

    tokenizer = Tokenizer(directory)
    tokens = list(model.generate(tokenizer.chat([create_message("Hello")]), 20))
    response, result = "".join(tokenizer.stream(tokens)), run_command("Hello")
    assert result.stdout_bytes.decode() == response + "\n" and "tokens/s" in result.stderr

    first, second = map(
        json.loads, run_command("--json", input="Hello\n\nMore\n").stdout.splitlines()
    )
    chat = tokenizer.chat(
        [create_message("Hello"), create_message(response, "assistant"), create_message("More")]
    )
    assert first["tokens"] == tokens and second["tokens"] == list(model.generate(chat, 20))

    raw = json.loads(run_command("Hello", "--raw", "--json").stdout)
    assert raw["tokens"] == list(model.generate(tokenizer.encode("Hello"), 20))


def test_loaded_model_keeps_its_tokenizer_when_the_files_are_overwritten(directory):
    model, expected = llm.load(directory), Tokenizer(directory).chat([create_message("Hello")])
    for name in ("tokenizer.json", "chat_template.jinja"):
        (directory / name).write_text("")
    assert model.session().tokenizer.chat([create_message("Hello")]) == expected
