"""Rendering chat templates, in the Jinja environment that `transformers` uses."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import numpy as np
from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tilery.base import ArgumentError

#: Synonyms for a message's reasoning, in order of precedence.
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
#: Appended to a message to find its end in the output. The space shows whether it was trimmed.
_END_MARKER = "END_OF_THE_CONTINUED_MESSAGE "


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders its body as is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line_number)


class _PublicNamespace(Namespace):
    """Rejects attributes such as `__html__`, which Jinja would call outside the sandbox."""

    def __init__(self, /, *args: Any, **attributes: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **attributes).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the namespace attribute {name!r} is unsafe")
        Namespace.__setitem__(self, name, value)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


def _dump_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Implement `tojson`. Jinja's own filter escapes HTML characters and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatTemplate:
    """A compiled template. `literals` has its plain text and its string constants."""

    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _dump_json
        environment.globals["raise_exception"] = _raise_template_error
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        environment.globals["namespace"] = _PublicNamespace
        tree = environment.parse(source)
        self.constants = {x.value for x in tree.find_all(nodes.Const) if isinstance(x.value, str)}
        self.literals = self.constants | {x.data for x in tree.find_all(nodes.TemplateData)}
        self._template = environment.from_string(source)

    def render(self, variables: dict[str, Any], continued_key: str | None = None) -> str:
        """Return the output, cut where the last message's `continued_key` ends if that is given."""
        if continued_key is None:
            return self._template.render(variables)
        *messages, last_message = variables["messages"]
        messages.append(_append_end_marker(last_message, continued_key))
        output = self._template.render(variables | {"messages": messages})
        text, marker, rest = output.rpartition(_END_MARKER.rstrip())
        if not marker:
            raise ArgumentError(
                f"continue_final_message: the template omits the last message's {continued_key!r}."
            )
        return text if rest.startswith(" ") else text.rstrip()


compile_template = functools.lru_cache(maxsize=16)(ChatTemplate)


def _append_end_marker(message: dict[str, Any], key: str) -> dict[str, Any]:
    value = message.get(key)
    if isinstance(value, str):
        keys = _REASONING_KEYS if key in _REASONING_KEYS else (key,)
        return message | {k: value + _END_MARKER for k in keys if message.get(k) == value}
    parts = list(value) if isinstance(value, list | tuple) else []
    for index, part in reversed(list(enumerate(parts))):
        if isinstance(part, dict) and "text" in part:
            parts[index] = _append_end_marker(part, "text")
            return message | {key: parts}
    raise ArgumentError(f"continue_final_message: the last message has no text in {key!r}.")


def normalize_variables(messages: Any, variables: dict[str, Any]) -> dict[str, Any]:
    """Return `variables` and "messages" as plain data, with the defaults that templates expect."""
    result: dict[str, Any] = {"tools": None, "documents": None, **variables, "messages": messages}
    for name, value in result.items():
        is_object_list = name in ("messages", "tools", "documents") and value is not None
        try:
            if is_object_list:
                value = [_convert_to_plain_data(item, strict=True) for item in value]
            result[name] = value if is_object_list else _convert_to_plain_data(value, strict=False)
        except (TypeError, RecursionError) as error:
            raise ArgumentError(f"{name} must be a list of plain data: {error}.") from None
        if is_object_list and not all(isinstance(item, dict) for item in value):
            raise ArgumentError(f"{name} must be a list of dicts, not {value!r:.60}.")
    if not result["messages"]:
        raise ArgumentError("messages must contain at least one message.")
    return result | {"messages": list(map(_normalize_message, result["messages"]))}


def _normalize_message(message: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys whose value is None, and store reasoning under the keys that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _convert_to_plain_data(value: Any, strict: bool) -> Any:
    """Return a copy of `value` in built-in types. If `strict`, raise for an unknown type."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, np.generic):
        return value.item()
    # These return an enum member's value, where `str()` would return its name.
    for kind, convert in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(value, kind):
            return convert(value)  # type: ignore[arg-type]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif callable(getattr(value, "model_dump", None)):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return dict(_convert_to_plain_data(pair, strict) for pair in value.items())
    if isinstance(value, list | tuple):
        items = [_convert_to_plain_data(item, strict) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if strict:
        raise TypeError(f"it contains a value of type {type(value).__name__}")
    return value
