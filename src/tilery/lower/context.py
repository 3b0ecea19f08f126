"""The settings and the state that one compilation passes down."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilery.base import PrecisionPolicy, Target
from tilery.lower.choices import Choices
from tilery.tensor import Buffer
from tilery.tensor.quantized import QuantizedWeight


@dataclass(frozen=True)
class CompileContext:
    target: Target
    policy: PrecisionPolicy
    #: The tuner's choices, by a kernel's key or a tensor function's name.
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The contents of the buffers that are known at compile time. A backend adds those it derives.
    constants: dict[Buffer, np.ndarray | QuantizedWeight] = field(default_factory=dict)
    #: The constants that a backend derived, by what they derive from, so that kernels share them.
    derived_constants: dict[Hashable, Any] = field(default_factory=dict)
    #: What `prepare_kernel` passes on to `lower_kernel`, by the prepared kernel.
    prepared_state: dict[Hashable, Any] = field(default_factory=dict)

    def create_choices(self, key: str) -> Choices:
        """Return the choices of the kernel or function `key`, with the tuner's overrides."""
        return Choices(self.overrides.get(key, {}))
