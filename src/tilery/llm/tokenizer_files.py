"""The files of a checkpoint that define its tokenizer and its chat templates."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tilery.llm.files import CheckpointError, parse_json, read_bytes, read_json

CONFIG_FILE, TEMPLATE_FILE = "tokenizer_config.json", "chat_template.jinja"
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/([^/]+)\.jinja")
_VERSIONED_TOKENIZER = re.compile(r"tokenizer\.(\d+(?:\.\d+)*)\.json")
#: The release of `transformers` whose behavior this package follows.
_TRANSFORMERS_VERSION = 5, 27, 1


def iterate_tokenizer_files(directory: Path, listing: Iterable[str]) -> Iterator[str]:
    """Yield the name of each file that the tokenizer reads if it exists.

    Later names depend on the earlier files in `directory`, so a downloader must fetch each before
    it takes the next. `listing` has the paths among which named templates are looked for.
    """
    yield from (CONFIG_FILE, TEMPLATE_FILE)
    yield from filter(_NAMED_TEMPLATE.fullmatch, listing)
    config = read_json(directory / CONFIG_FILE, optional=True)
    yield (name := select_tokenizer_file(config))
    if not (directory / name).exists():
        yield from ("vocab.json", "merges.txt")
    if "added_tokens_decoder" not in config:
        yield from ("special_tokens_map.json", "added_tokens.json")


def select_tokenizer_file(config: dict[str, Any]) -> str:
    """Return the newest applicable name in `config["fast_tokenizer_files"]`, or the default."""
    names = config.get("fast_tokenizer_files")
    versions = {(0,): "tokenizer.json"} | {
        tuple(map(int, match[1].split("."))): match[0]
        for name in (names if isinstance(names, list) else ())
        if (match := _VERSIONED_TOKENIZER.fullmatch(str(name)))
    }
    return versions[max(version for version in versions if version <= _TRANSFORMERS_VERSION)]


class TokenizerFiles:
    """A copy of the files' contents, which later writes to `directory` do not affect.

    `is_template_unverified` says that a download may have omitted the chat template.
    """

    def __init__(self, directory: Path, is_template_unverified: bool = False) -> None:
        self.directory, self.is_template_unverified = directory, is_template_unverified
        paths = directory.glob("additional_chat_templates/*")
        listing = (f"{path.parent.name}/{path.name}" for path in paths)
        self.contents: dict[str, bytes] = {}
        #: Generating token ids needs no tokenizer, so a read error is raised on first use.
        self.error: str | None = None
        try:
            for name in ("config.json", *iterate_tokenizer_files(directory, listing)):
                if (directory / name).is_file():
                    self.contents[name] = read_bytes(directory / name)
        except CheckpointError as error:
            self.error = str(error)

    def build_backend(self) -> tuple[Any, dict[str, str]]:
        """Return the `tokenizers.Tokenizer`, and its special tokens by name."""
        from tilery.llm.tokenizer_classes import build_backend

        return build_backend(self)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in the file `name`, or an empty one if there is no such file."""
        return parse_json(self.contents.get(name, b"{}"), self.directory / name)

    def read_text(self, name: str) -> str:
        try:
            return self.contents[name].decode()
        except UnicodeDecodeError as error:
            raise CheckpointError(f"Cannot read {self.directory / name}: {error}.") from None

    def read_chat_template(self) -> str | dict[str, str] | None:
        """Return the chat template, or the templates by name. Files override the config's."""
        templates = {
            match[1]: self.read_text(name)
            for name in self.contents
            if (match := _NAMED_TEMPLATE.fullmatch(name))
        }
        if TEMPLATE_FILE in self.contents:
            templates = {"default": self.read_text(TEMPLATE_FILE)} | templates
        if templates:
            return templates["default"] if templates.keys() == {"default"} else templates
        value = self.read_json(CONFIG_FILE).get("chat_template")
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            value = {str(item.get("name")): item.get("template") for item in value}
        if not isinstance(value, dict) or not all(isinstance(x, str) for x in value.values()):
            raise CheckpointError(
                f"{self.directory / CONFIG_FILE}: chat_template must be a string, or a list of "
                'objects with the strings "name" and "template".'
            )
        return value
