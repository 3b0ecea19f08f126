"""The KV cache of a batch of sequences."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilery.llm.config import Config
from tilery.runtime.memory import allocate_huge_pages

PREFILL_CHUNK_SIZE = 128


class KVCache:
    """`data` is [layers, batch, 2 * num_kv_heads, capacity, head_dim], with keys before values."""

    def __init__(self, config: Config, batch_size: int, dtype: str) -> None:
        self._context_limit = config.context_limit
        shape = config.num_layers, batch_size, 2 * config.num_kv_heads, 0, config.head_dim
        self.data = np.empty(shape, dtype)
        #: The prefix of the first sequence that a later prompt may reuse.
        self.prefix_token_ids: list[int] = []

    def reserve_capacity(self, length: int) -> None:
        """Grow to at least `length` positions. New ones are zeros, since a batch reads them."""
        if length > (capacity := self.data.shape[3]):
            capacity = max(length + PREFILL_CHUNK_SIZE, capacity + capacity // 2)
            self._resize_data(range(self.data.shape[1]), min(self._context_limit, capacity))

    def select_sequences(self, indices: Sequence[int]) -> None:
        """Keep only the sequences at `indices`."""
        self._resize_data(indices, self.data.shape[3])

    def _resize_data(self, indices: Sequence[int], capacity: int) -> None:
        old = self.data
        shape = len(old), len(indices), old.shape[2], capacity, old.shape[4]
        self.data = (
            allocate_huge_pages(old.itemsize * math.prod(shape)).view(old.dtype).reshape(shape)
        )
        for new_index, old_index in enumerate(indices):
            self.data[:, new_index, :, : old.shape[3]] = old[:, old_index]

    def match_prefix(self, prompt: np.ndarray) -> int:
        """Return the length of the cached prefix of `prompt`, which excludes its last token."""
        length = min(len(self.prefix_token_ids), len(prompt) - 1)
        mismatches = np.flatnonzero(prompt[:length] != self.prefix_token_ids[:length])
        return int(mismatches[0] if len(mismatches) else length)
