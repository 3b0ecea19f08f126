"""The tokens, special tokens and chat templates in a GGUF file's metadata."""

from __future__ import annotations

from typing import Any

import numpy as np
from gguf import TokenType

from tilery.llm.config import Settings
from tilery.llm.gguf.container import GGUFFile, StringArray
from tilery.llm.tokenizer_files import TokenizerFiles

#: A file has one EOS token id where generation_config.json has several, so, as in llama.cpp,
#: these control tokens end a sequence too.
_EOS_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
_ABSENT_TOKEN_IDS = None, -1, 2**32 - 1
_TOKENS_KEY, _TEMPLATE_KEY = "tokenizer.ggml.tokens", "tokenizer.chat_template"


class GGUFVocabulary(TokenizerFiles):
    """A copy of the metadata of `file`, whose path is `directory`."""

    def __init__(self, file: GGUFFile) -> None:
        self.directory, self.is_template_unverified = file.path, False
        self.contents, self.error = {}, None
        self.metadata = Settings(file.path, file.metadata)

    def read_strings(self, key: str) -> list[str]:
        if not isinstance(strings := self.metadata.get(key), StringArray):
            self.metadata.reject_setting(key, "is not an array of strings")
        return list(strings)

    def read_tokens(self) -> tuple[list[str], list[int]]:
        """Return the text and the `TokenType` of each token."""
        tokens = self.read_strings(_TOKENS_KEY)
        default_types = np.full(len(tokens), TokenType.NORMAL)
        return tokens, self.read_token_attribute("tokenizer.ggml.token_type", default_types)

    def read_token_attribute(self, key: str, default: np.ndarray | None = None) -> list[Any]:
        values, token_count = self.metadata.get(key, default), len(self.metadata.get(_TOKENS_KEY))
        if not isinstance(values, np.ndarray) or len(values) != token_count:
            self.metadata.reject_setting(key, f"is not an array of {token_count} numbers")
        return list(values.tolist())

    def get_token_id(self, role: str) -> int | None:
        """Return the id of the token with a `role` such as "bos", if there is one."""
        token_id = self.metadata.get(key := f"tokenizer.ggml.{role}_token_id")
        if isinstance(token_id, int | None) and token_id in _ABSENT_TOKEN_IDS:
            return None
        tokens = self.metadata.get(_TOKENS_KEY)
        limit = len(tokens) if isinstance(tokens, StringArray) else 2**32
        if type(token_id) is not int or not 0 <= token_id < limit:
            self.metadata.reject_setting(key, f"is not a token id below {limit}")
        return token_id

    def find_eos_token_ids(self) -> frozenset[int]:
        token_ids = {self.get_token_id(role) for role in ("eos", "eot", "eom")}
        if _TOKENS_KEY in self.metadata.values:
            token_ids.update(
                token_id
                for token_id, (token, token_type) in enumerate(zip(*self.read_tokens()))
                if token in _EOS_TOKENS and token_type == TokenType.CONTROL
            )
        return frozenset(token_id for token_id in token_ids if token_id is not None)

    def build_backend(self) -> tuple[Any, dict[str, str]]:
        from tilery.llm.gguf.tokenizer import build_backend

        return build_backend(self)

    def read_chat_template(self) -> str | dict[str, str] | None:
        templates = {}
        for key, source in self.metadata.values.items():
            if f"{key}.".startswith(f"{_TEMPLATE_KEY}."):
                if not isinstance(source, str):
                    self.metadata.reject_setting(key, "is not a string")
                templates[key[len(_TEMPLATE_KEY) + 1 :] or "default"] = source
        return templates.get("default") if templates.keys() <= {"default"} else templates
