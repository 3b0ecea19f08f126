"""Sampling a token from logits."""

from __future__ import annotations

import math
import numbers
import random
from dataclasses import dataclass

import numpy as np

from tilery.base import ArgumentError, TileryError


def check_integer(name: str, value: object, minimum: int) -> None:
    """Raise unless `value` is None or an integer of at least `minimum`."""
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= minimum):
        raise ArgumentError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def create_rngs(seed: int | None, count: int) -> list[random.Random]:
    """Return `count` independent streams. `numpy.random` would load OpenSSL, and take 7 MB."""
    return [random.Random(None if seed is None else f"{seed}:{index}") for index in range(count)]


@dataclass(frozen=True)
class Sampler:
    """Applies temperature, then top-k, then top-p. A temperature of 0 is greedy."""

    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, 1)
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < math.inf):
            raise ArgumentError(f"temperature must be 0 or more, not {self.temperature!r}.")
        if not (isinstance(self.top_p, numbers.Real) and 0 < self.top_p <= 1):
            raise ArgumentError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def sample_token(self, logits: np.ndarray, rng: random.Random) -> int:
        best = int(logits.argmax())  # A NaN counts as the largest.
        if not math.isfinite(logits[best]):
            raise TileryError(f"The model returned a logit of {logits[best]}.")
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        tokens = np.arange(len(weights))
        if self.top_k is not None and self.top_k < len(tokens):
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        if self.top_p < 1:
            mass = weights[tokens].sum()
            # Tokens below this threshold sum to less than top-p excludes, so they need no sorting.
            tokens = tokens[weights[tokens] >= (1 - self.top_p) * mass / len(tokens) / 2]
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), self.top_p * mass) + 1]
        cumulative = weights[tokens].cumsum()
        return int(tokens[np.searchsorted(cumulative[:-1], rng.random() * cumulative[-1], "right")])
