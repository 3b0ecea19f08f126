"""The layout of a module's constants in one block of memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from tilery.graph import Constant
from tilery.ir import get_constant_int
from tilery.tensor import Layout, Packed

_ALIGNMENT = 64


@dataclass(frozen=True)
class Allocation:
    constant: Constant
    layout: Packed | None
    offset: int
    size: int


@dataclass
class WeightLayout:
    """Constants in the order of their first use, so that prefetching can run on to the next."""

    #: By constant and format.
    allocations: dict[tuple[Constant, Hashable], Allocation] = field(default_factory=dict)
    size: int = 0
    #: Returns the packed block, if `Backend.start_packing` has started to fill it.
    wait_for_block: Callable[[], np.ndarray] | None = None

    def allocate_constant(self, constant: Constant, layout: Layout | None) -> int:
        """Return the offset of `constant` in `layout`, and allocate it on first use."""
        packed, data = layout if isinstance(layout, Packed) else None, constant.data
        key = constant, packed and packed.format
        if key not in self.allocations:
            size = get_constant_int(packed.count_bytes(data.shape), 0) if packed else data.nbytes
            self.allocations[key] = Allocation(constant, packed, self.size, size)
            self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self.allocations[key].offset
