"""Token generation: chunked prefill, prefix caching and the decode loop."""

from __future__ import annotations

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilery.base import ArgumentError
from tilery.llm.config import Config
from tilery.llm.kv_cache import PREFILL_CHUNK_SIZE, KVCache
from tilery.llm.sampling import Sampler, check_integer, create_rngs
from tilery.llm.text import Tokenizer
from tilery.llm.tokenizer_files import TokenizerFiles
from tilery.llm.weights import EmbeddingTable

if TYPE_CHECKING:
    from tilery.driver.models.model import CompiledModel

#: Values of `logits_indices`.
_NO_LOGITS, _FIRST_LOGITS = np.zeros(0, np.int64), np.zeros(1, np.int64)


class LanguageModel:
    """A compiled causal language model, as `load` returns it. Generations may run concurrently.

    `step` is the compiled forward pass, for `explain()` and `source()`. `config.context_limit` is
    the maximum sequence length, and `eos_token_ids` has the tokens that end a sequence.
    """

    def __init__(
        self,
        files: TokenizerFiles,
        config: Config,
        eos_token_ids: frozenset[int],
        embedding: EmbeddingTable,
        step: CompiledModel,
    ) -> None:
        self.directory, self.config, self.eos_token_ids = files.directory, config, eos_token_ids
        self._get_tokenizer = functools.cache(lambda: Tokenizer(files))
        self.step, self._embedding = step, embedding
        self._max_window = max(window or 0 for window in config.sliding_windows)
        #: The KV cache of the generation that ended last. A running generation owns its cache.
        self._idle_cache: deque[KVCache] = deque(maxlen=1)
        self._is_session = False

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's tokenizer, which is built on first use."""
        return self._get_tokenizer()

    def session(self) -> Self:
        """Return this model with a separate KV cache, from which it reuses every prefix token.

        A token's keys and values differ in their last bits with the chunk that it is computed in,
        so a session's results depend, by rounding, on its earlier calls. Outside a session only
        whole prefill chunks are reused, which are identical to recomputed ones.
        """
        session = copy.copy(self)
        session._idle_cache, session._is_session = deque(maxlen=1), True
        return session

    def generate(
        self, token_ids: Iterable[int], max_tokens: int | None = None, **options: Any
    ) -> Iterator[int]:
        """Return an iterator of up to `max_tokens` token ids that follow the prompt `token_ids`.

        `options` are the keyword arguments of `generate_batch`, such as `temperature`.
        """
        return (token for _, token in self.generate_batch([token_ids], max_tokens, **options))

    def generate_batch(
        self,
        prompts: Iterable[Iterable[int]],
        max_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] = (),
        ignore_end: bool = False,
    ) -> Iterator[tuple[int, int]]:
        """Return an iterator of (index in `prompts`, token id). Each decode step is one batch.

        Sampling applies `temperature` (0 is greedy), then `top_k`, then `top_p`. `seed` makes it
        repeatable, with a separate random stream for each prompt. A sequence ends after
        `max_tokens` tokens, after a token in `stop`, or, unless `ignore_end`, after one in
        `eos_token_ids`. One that exceeds `config.context_limit` raises a `TileryError`.
        """
        sampler = Sampler(temperature, top_k, top_p)
        check_integer("max_tokens", max_tokens, 0)
        check_integer("seed", seed, 0)
        arrays = list(map(self._convert_prompt, prompts))
        stop_ids = {*self._convert_token_ids(stop, "stop").tolist()}
        stop_ids.update(() if ignore_end else self.eos_token_ids)
        rngs = create_rngs(seed, len(arrays))
        samplers = [functools.partial(sampler.sample_token, rng=rng) for rng in rngs]
        if not arrays or max_tokens == 0:
            return iter(())
        return self._generate_tokens(arrays, samplers, stop_ids, max_tokens)

    def logits(self, token_ids: Iterable[int]) -> np.ndarray:
        """Return the next-token logits after each of `token_ids`: float32, [length, vocab_size]."""
        prompt, cache = self._convert_prompt(token_ids), self._create_cache(1)
        cache.reserve_capacity(len(prompt))
        logits = np.empty((len(prompt), self.config.vocab_size), np.float32)
        for start in range(0, len(prompt), PREFILL_CHUNK_SIZE):
            chunk = prompt[None, start : (end := start + PREFILL_CHUNK_SIZE)]
            indices = np.arange(chunk.size)
            logits[start:end] = self._run_step(chunk, np.array([start]), indices, cache.data)
        return logits

    def _create_cache(self, batch_size: int) -> KVCache:
        return KVCache(self.config, batch_size, self.step.inputs[-1].dtype)

    def _convert_token_ids(self, value: Iterable[int], name: str) -> np.ndarray:
        try:
            ids = np.array(value.tolist() if hasattr(value, "tolist") else list(value))
        except (TypeError, ValueError):
            ids = np.array(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ArgumentError(f"{name} must be a flat list of token ids, not {value!r:.60}.")
        size = self.config.vocab_size
        if len(invalid := ids[(ids < 0) | (ids >= size)]):
            raise ArgumentError(f"{name} contains {invalid[0]}, but vocab_size is {size}.")
        return ids.astype(np.int64)

    def _convert_prompt(self, token_ids: Iterable[int]) -> np.ndarray:
        if not len(prompt := self._convert_token_ids(token_ids, "The prompt")):
            raise ArgumentError("The prompt is empty.")
        self._check_length(len(prompt))
        return prompt

    def _check_length(self, length: int) -> None:
        if length > (limit := self.config.context_limit):
            raise ArgumentError(f"The sequence length ({length}) exceeds context_limit ({limit}).")

    def _generate_tokens(
        self,
        prompts: list[np.ndarray],
        samplers: Sequence[Callable[[np.ndarray], int]],
        stop_ids: set[int],
        max_tokens: int | None,
    ) -> Iterator[tuple[int, int]]:
        is_single, lengths = len(prompts) == 1, np.array(list(map(len, prompts)))
        try:
            cache = self._idle_cache.pop() if is_single else self._create_cache(len(prompts))
        except IndexError:
            cache = self._create_cache(1)
        try:
            cache.reserve_capacity(int(lengths.max()))
            logits = [self._run_prefill(prompt, cache, i) for i, prompt in enumerate(prompts)]
            prompt_indices = list(range(len(prompts)))
            for token_count in itertools.count(1):
                tokens = [samplers[index](row) for index, row in zip(prompt_indices, logits)]
                yield from zip(prompt_indices, tokens)
                unfinished = [i for i, token in enumerate(tokens) if token not in stop_ids]
                if token_count == max_tokens or not unfinished:
                    return
                if len(unfinished) < len(prompt_indices):
                    cache.select_sequences(unfinished)
                    prompt_indices = [prompt_indices[i] for i in unfinished]
                starts = lengths[prompt_indices] + (token_count - 1)
                self._check_length(length := int(starts.max()) + 1)
                cache.reserve_capacity(length)
                input_ids = np.array(tokens)[unfinished, None]
                logits = list(self._run_step(input_ids, starts, _FIRST_LOGITS, cache.data)[:, 0])
                if is_single and self._is_session:
                    cache.prefix_token_ids += tokens
        finally:
            if is_single:
                self._idle_cache.append(cache)

    def _run_prefill(self, prompt: np.ndarray, cache: KVCache, index: int) -> np.ndarray:
        """Prefill sequence `index` of `cache` with `prompt`, and return its last token's logits."""
        block_size = 1 if self._is_session else PREFILL_CHUNK_SIZE
        cached_length = 0 if index else cache.match_prefix(prompt) // block_size * block_size
        del cache.prefix_token_ids[cached_length:]
        kv = cache.data[:, index : index + 1]
        for start in range(cached_length, len(prompt), PREFILL_CHUNK_SIZE):
            chunk = prompt[None, start : (end := start + PREFILL_CHUNK_SIZE)]
            indices = _NO_LOGITS if end < len(prompt) else np.array([chunk.size - 1])
            logits = self._run_step(chunk, np.array([start]), indices, kv)
        cache.prefix_token_ids = prompt[: len(prompt) // block_size * block_size].tolist()
        return logits.ravel()

    def _run_step(
        self, input_ids: np.ndarray, starts: np.ndarray, logits_indices: np.ndarray, kv: np.ndarray
    ) -> np.ndarray:
        """Run `step` on [batch, length] `input_ids` at positions `starts`, with KV caches `kv`."""
        position_ids = starts[:, None] + np.arange(input_ids.shape[1])
        window_start = max(0, int(starts.min()) + 1 - self._max_window) if self._max_window else 0
        context = window_start, int(position_ids.max()) + 1 - window_start
        embeddings = self._embedding.gather_rows(input_ids)
        logits: np.ndarray = self.step(embeddings, position_ids, logits_indices, *context, *kv)
        return logits
