"""Encoding a chat so that only the template can produce control tokens.

The template is rendered a second time, with mask characters in place of the delimiters in its
inputs. A control token that survives this comes from the template. Masking delimiters, and not
just whole tokens, also covers tokens that the template assembles from several strings or by
editing one.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tilery.base import ArgumentError
from tilery.llm.templates import ChatTemplate


class ChatEncoder:
    """Encodes the chats of one template. `config` is the content of tokenizer_config.json.

    As in `transformers`, the control tokens are the special tokens, and the other added tokens that
    are in "chat_control_tokens" or, by default, in the template. Those others, such as `<think>`,
    are part of an answer's decoded text, so they remain tokens in an assistant's message.
    """

    def __init__(self, backend: Any, template: ChatTemplate, config: dict[str, Any]) -> None:
        self._backend, self._template = backend, template
        self._added_tokens = backend.get_added_tokens_decoder()
        listed = config.get("chat_control_tokens")
        literal_text = "\0".join(template.literals)
        self._control_tokens = {
            token_id: token
            for token_id, token in self._added_tokens.items()
            if token.special
            or (
                token.content in listed
                if isinstance(listed, list)
                else token.content in literal_text and not token.content.isspace()
            )
        }
        self._contents = {token.content for token in self._control_tokens.values()}
        self._answer_contents = {
            token.content
            for token in self._control_tokens.values()
            if not token.special and not config.get("sanitize_control_tokens")
        }
        self._delimiters = {
            char
            for content in self._contents
            for char in (content.strip()[:1], content.strip()[-1:])
            if char and not char.isalnum()
        }
        # The template may search its inputs for its constants, so those are not masked.
        joined_contents = "\0".join(self._contents)
        self._constants = {text for text in template.constants if text not in joined_contents}

    def encode_chat(
        self, variables: dict[str, Any], render: Callable[[dict[str, Any]], str]
    ) -> list[int]:
        """Return the token ids of `render(variables)`, with control tokens in inputs as text."""
        text = render(variables)
        encoding = self._backend.encode(text, add_special_tokens=False)
        masks = _Masks(text)
        masked_variables = self._mask_variables(variables, masks)
        if masks.originals:
            masked_text = render(masked_variables)
            masked_encoding = self._backend.encode(masked_text, add_special_tokens=False)
            matches = self._find_control_tokens(masked_text, masked_encoding)
            if self._list_control_ids(text, encoding) != [token_id for token_id, _ in matches]:
                return self._encode_masked(masked_text, matches, masks)
        return list(encoding.ids)

    def _mask_variables(self, variables: dict[str, Any], masks: _Masks) -> dict[str, Any]:
        """Return `variables` with masked strings. Those that name a special token are trusted."""
        mask_input = self._create_masker(self._contents, self._constants, masks)
        mask_answer = self._create_masker(
            self._contents - self._answer_contents, self._constants | self._answer_contents, masks
        )
        inputs = {
            name: value if name.endswith("_token") else _map_strings(value, mask_input)
            for name, value in variables.items()
            if name != "messages"
        }
        messages = [
            _map_strings(message, mask_answer if message.get("role") == "assistant" else mask_input)
            for message in variables["messages"]
        ]
        return inputs | {"messages": messages}

    def _create_masker(
        self, contents: Collection[str], exempt: Collection[str], masks: _Masks
    ) -> Callable[[str], str]:
        """Return a function that masks `contents`, and then delimiters outside `exempt` strings."""
        normalizer = self._backend.normalizer
        is_normalized = normalizer and any(x.normalized for x in self._control_tokens.values())

        def mask_string(text: str) -> str:
            for content in contents:
                if content in text:
                    text = text.replace(content, masks.get_mask(content[0]) + content[1:])
            delimiters = self._delimiters.intersection(text)
            if is_normalized:  # NFKC, for example, maps fullwidth brackets to ASCII ones.
                delimiters |= {
                    char
                    for char in set(text) - masks.originals.keys()
                    if self._delimiters.intersection(normalizer.normalize_str(char)[-1:])
                }
            if not delimiters:
                return text
            skipped = [x for x in exempt if x in text and delimiters.intersection(x)]
            alternatives = sorted([*skipped, *delimiters], key=len, reverse=True)
            pattern = re.compile("|".join(map(re.escape, alternatives)))
            return pattern.sub(lambda m: m[0] if m[0] in skipped else masks.get_mask(m[0]), text)

        return mask_string

    def _list_control_ids(self, text: str, encoding: Any) -> list[int]:
        """Return the control tokens in `encoding`, except unknown tokens for ordinary text."""
        normalize = self._backend.normalizer.normalize_str if self._backend.normalizer else str
        return [
            token_id
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets)
            if (token := self._control_tokens.get(token_id))
            and (
                token.content.strip() in (span := text[start:end])
                or normalize(token.content) in normalize(span)
            )
        ]

    def _find_control_tokens(self, text: str, encoding: Any) -> list[tuple[int, int]]:
        """Return the id and the character offset of each control token that occurs in `text`."""
        return [
            (token_id, offset)
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets)
            if (token := self._control_tokens.get(token_id))
            # A post-processor may have trimmed whitespace from the offsets.
            and (offset := text.find(token.content.strip(), start, end)) >= 0
        ]

    def _encode_masked(self, text: str, matches: list[tuple[int, int]], masks: _Masks) -> list[int]:
        """Encode the unmasked `text`, with control tokens only at `matches`.

        Each match becomes an alias in a tokenizer that lacks the control tokens. Encoding the text
        in one call preserves context-dependent behavior, such as prefix spaces.
        """
        aliases = {token_id: masks.allocate_char() for token_id in dict(matches)}
        segments, end = [], 0
        for token_id, offset in matches:
            content = self._control_tokens[token_id].content
            start = offset - len(content) + len(content.lstrip())
            segments += [masks.unmask_text(text[end:start]), aliases[token_id]]
            end = start + len(content)
        segments.append(masks.unmask_text(text[end:]))

        tokens = {i: x for i, x in self._added_tokens.items() if i not in self._control_tokens}
        for token_id, alias in aliases.items():
            token = self._control_tokens[token_id]
            options = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
            tokens[token_id] = AddedToken(alias, **options)
        plain: Any = Tokenizer(self._backend.model)
        plain.normalizer = self._backend.normalizer
        plain.pre_tokenizer = self._backend.pre_tokenizer
        plain.add_tokens(list(tokens.values()))
        original_ids = {plain.token_to_id(token.content): i for i, token in tokens.items()}

        plain_text, token_ids = "".join(segments), []
        encoding = plain.encode(plain_text)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets):
            control = None if token_id in original_ids else self._control_tokens.get(token_id)
            if control and control.content in plain_text[start:end]:
                # The model itself can produce this token, as a Unigram model does.
                token_ids += [x.id for char in control.content for x in plain.model.tokenize(char)]
            else:
                token_ids.append(original_ids.get(token_id, token_id))
        return token_ids


class _Masks:
    """Substitutes for characters. None occurs in `text`, and `repr` escapes none."""

    def __init__(self, text: str) -> None:
        #: The original character for each mask.
        self.originals: dict[str, str] = {}
        self._masks: dict[str, str] = {}
        self._unused_chars = _iterate_unused_chars(text)

    def allocate_char(self) -> str:
        for char in self._unused_chars:
            return char
        raise ArgumentError("The chat has too many distinct characters to escape control tokens.")

    def get_mask(self, char: str) -> str:
        if char not in self._masks:
            self._masks[char] = mask = self.allocate_char()
            self.originals[mask] = char
        return self._masks[char]

    def unmask_text(self, text: str) -> str:
        """Undo the masking, also where `tojson(ensure_ascii=true)` has escaped a mask."""
        for mask, char in reversed(self.originals.items()):
            text = text.replace(mask, char).replace(_escape_json(mask), _escape_json(char))
        return text


def _escape_json(char: str) -> str:
    return json.dumps(char)[1:-1]


def _iterate_unused_chars(text: str) -> Iterator[str]:
    """Yield printable characters that `text` lacks, starting with the musical symbols."""
    used_chars = set(text)
    escapes = set(re.findall(r"\\ud[89ab]..\\ud...", text))
    chars = filter(str.isprintable, map(chr, range(0x1D000, 0x32000)))
    return (char for char in chars if char not in used_chars and _escape_json(char) not in escapes)


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """Return a copy of `value` with `function` applied to every string in it, keys included."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return dict(_map_strings(pair, function) for pair in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_map_strings(item, function) for item in value)
    return value
