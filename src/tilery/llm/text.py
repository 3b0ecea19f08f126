"""Conversion between text and token ids."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilery.base import ArgumentError, TileryError
from tilery.llm.files import CheckpointError, import_dependency, is_gguf_path
from tilery.llm.tokenizer_files import CONFIG_FILE, TEMPLATE_FILE, TokenizerFiles
from tilery.runtime.memory import release_heap

if TYPE_CHECKING:
    from tilery.llm.templates import ChatTemplate

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_MAX_TOKEN_ID = 2**32 - 1


class Tokenizer:
    """The tokenizer and the chat templates of the checkpoint in `directory`, or of a GGUF file."""

    def __init__(self, directory: str | Path | TokenizerFiles) -> None:
        import_dependency("tokenizers")
        files = directory if isinstance(directory, TokenizerFiles) else _read_files(directory)
        if files.error:
            raise CheckpointError(files.error)
        self._directory, self._config = files.directory, files.read_json(CONFIG_FILE)
        with _wrap_errors(f"Cannot read the tokenizer in {files.directory}"):
            self._backend, self._special_tokens = files.build_backend()
        release_heap()  # Parsing frees many small blocks.
        self._chat_template = files.read_chat_template()
        self._is_template_unverified = files.is_template_unverified

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The chat template's source, several by name, or None. It can be assigned."""
        if self._chat_template is None and self._is_template_unverified:
            raise CheckpointError(
                f"The snapshot in {self._directory} may be incomplete: it has no chat template, "
                f"and the Hub could not be asked for {TEMPLATE_FILE}. Load it once with network "
                "access, or pass that directory."
            )
        return self._chat_template

    @chat_template.setter
    def chat_template(self, value: str | dict[str, str] | None) -> None:
        self._chat_template = value

    def encode(self, text: str) -> list[int]:
        """Return the token ids of the raw `text`, with the special tokens that the model adds."""
        with _wrap_errors(f"The tokenizer in {self._directory} failed"):
            return list(self._backend.encode(_check_text(text)).ids)

    def chat(self, messages: Iterable[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Return the token ids of `messages`, followed by the assistant's generation prompt.

        Each message has a "role" and a "content". `variables`, such as `tools` and
        `add_generation_prompt`, go to the template, except for `chat_template` (a name or a source)
        and `continue_final_message`. Control tokens in all inputs are encoded as text.
        """
        import_dependency("jinja2")
        from tilery.llm.control_tokens import ChatEncoder
        from tilery.llm.templates import normalize_variables

        template = self._select_template(variables.pop("chat_template", None), variables)
        continued = variables.pop("continue_final_message", False)
        key = continued if isinstance(continued, str) else "content"
        continued_key = key if continued else None
        if variables.setdefault("add_generation_prompt", not continued) and continued:
            raise ArgumentError("continue_final_message requires add_generation_prompt=False.")

        def render(inputs: dict[str, Any]) -> str:
            with _wrap_errors(f"The chat template in {self._directory} failed"):
                return _check_text(template.render(self._special_tokens | inputs, continued_key))

        inputs = normalize_variables(messages, variables)
        with _wrap_errors(f"The tokenizer in {self._directory} failed"):
            return ChatEncoder(self._backend, template, self._config).encode_chat(inputs, render)

    def _select_template(self, name_or_source: Any, variables: dict[str, Any]) -> ChatTemplate:
        from tilery.llm.templates import compile_template

        templates = self.chat_template if name_or_source is None else self._chat_template
        if not isinstance(templates, dict):
            source = templates if name_or_source is None else name_or_source
        elif name_or_source is not None:
            source = templates.get(_check_text(name_or_source), name_or_source)
        elif variables.get("tools") is not None and "tool_use" in templates:
            source = templates["tool_use"]
        elif (source := templates.get("default")) is None:
            raise ArgumentError(
                f"The model in {self._directory} has no default chat template. Pass one of "
                f"{sorted(templates)} as chat_template."
            )
        if not source:
            raise ArgumentError(f"The model in {self._directory} has no chat template.")
        with _wrap_errors(f"The chat template in {self._directory} is invalid"):
            return compile_template(_check_text(source))

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of `tokens`, without special tokens."""
        token_ids = list(_iterate_token_ids(tokens))
        with _wrap_errors(f"The tokenizer in {self._directory} failed"):
            return str(self._backend.decode(token_ids))

    def stream(self, tokens: Iterable[int], after: Iterable[int] = ()) -> Iterator[str]:
        """Yield the text of `tokens`, which follow those of `after`, in whole characters.

        Text is held back while a later token can change it, so the chunks join to `decode`'s.
        """
        context = list(_iterate_token_ids(after))
        pending: list[int] = []
        context_text = self.decode(context)

        def decode_pending() -> str:
            text = self.decode(context + pending)
            prefix = context_text
            while not text.startswith(prefix):  # `after` may end within a run of bytes.
                prefix = prefix[:-1]
            return text[len(prefix) :]

        for token_id in _iterate_token_ids(tokens):
            token = self._backend.id_to_token(token_id)
            if token is None or token_id in self._special_ids:
                continue
            pending.append(token_id)
            # One invalid byte turns a whole run of byte tokens into replacement characters.
            if self._has_byte_fallback and _BYTE_TOKEN.fullmatch(token):
                continue
            if (chunk := decode_pending()) and not chunk.endswith("\N{REPLACEMENT CHARACTER}"):
                yield chunk
                context, context_text, pending = pending, self.decode(pending), []
        if pending and (chunk := decode_pending()):
            yield chunk

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        return {i for i, token in self._backend.get_added_tokens_decoder().items() if token.special}

    @functools.cached_property
    def _has_byte_fallback(self) -> bool:
        decoder = self._backend.decoder
        return decoder is not None and decoder.decode(["<0x41>"]) == "A"


def _read_files(path: str | Path) -> TokenizerFiles:
    if not is_gguf_path(path):
        return TokenizerFiles(Path(path))
    import_dependency("gguf")
    from tilery.llm.gguf.container import GGUFFile
    from tilery.llm.gguf.vocabulary import GGUFVocabulary

    return GGUFVocabulary(GGUFFile(Path(path).expanduser()))


@contextlib.contextmanager
def _wrap_errors(prefix: str) -> Iterator[None]:
    """Raise `CheckpointError` for the plain `Exception` of `tokenizers`, or a template's error."""
    try:
        yield
    except TileryError:
        raise
    except Exception as error:
        raise CheckpointError(f"{prefix}: {error}") from None


def _check_text(text: Any) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"Expected text, but got a {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"The text is not valid Unicode: {error.reason}.") from None
    return text


def _iterate_token_ids(tokens: Any) -> Iterator[int]:
    message = "Expected a flat list of token ids, but got {!r:.60}."
    if not isinstance(tokens, Iterable):
        raise ArgumentError(message.format(tokens))
    for token in tokens:
        try:
            token_id = operator.index(token)
        except TypeError:
            token_id = -1
        if not 0 <= token_id <= _MAX_TOKEN_ID:
            raise ArgumentError(message.format(token))
        yield token_id
