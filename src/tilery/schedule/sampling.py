"""Drawing the decisions of the sampling steps."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

from tilery.schedule.program import StepError

_MAX_FACTORS = 64


def sample_tile_factors(
    rng: random.Random,
    extent: int | None,
    count: int,
    innermost: int,
    decision: Sequence[object] | None,
) -> list[int | None]:
    """Return `count` factors whose product is `extent`. For a dynamic extent, the first is None."""
    if not 1 <= count <= _MAX_FACTORS or innermost < 1:
        expected = f"n ({count}) must be from 1 to {_MAX_FACTORS}"
        raise StepError(f"{expected}, and max_innermost_factor ({innermost}) positive")
    if decision is not None:
        inner = [factor for factor in decision[1:] if isinstance(factor, int) and factor > 0]
        if len(decision) != count or len(inner) != count - 1:
            raise StepError(f"the decision {list(decision)} is not {count} positive factors")
        # The outermost factor follows from the others, so that a decision fits other sizes.
        return [-(-extent // math.prod(inner)) if extent else None, *inner]
    remaining, factors = extent or 256, list[int]()
    for index in range(count - 1):
        max_factor = remaining if index else innermost
        factors.insert(0, rng.choice([d for d in list_divisors(remaining) if d <= max_factor]))
        remaining //= factors[0]
    return [remaining if extent else None, *factors]


def list_divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def sample_category(
    rng: random.Random, count: int, weights: Sequence[float] | None, decision: int | None
) -> int:
    """Return the index of one of `count` candidates."""
    weights = [1.0] * count if weights is None else weights
    are_valid = all(isinstance(weight, int | float) and weight >= 0 for weight in weights)
    if len(weights) != count or not are_valid or not 0 < sum(weights) < math.inf:
        raise StepError(f"probs must be {count} weights >= 0 with a positive sum, not {weights}")
    if decision is None:
        return rng.choices(range(count), weights)[0]
    if not 0 <= decision < count:
        raise StepError(f"the decision {decision} is not the index of one of {count} candidates")
    return decision
