"""The memory, launches and CUDA graph replay of one module on one stream.

Host code sees only virtual addresses: a slot and an offset in it. The launches recorded for one set
of sizes can therefore be replayed for any later call with those sizes, at any addresses.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tilery.base import TileryError
from tilery.runtime.cuda.image import (
    ALIGNMENT,
    ERROR_RECORD_WORDS,
    Device,
    Graph,
    Image,
    Launch,
    TensorMap,
)
from tilery.runtime.rules import create_call_error

_VIRTUAL, _SLOT_BITS = 1 << 62, 44
#: The first slot of each kind.
WEIGHTS, INPUTS, OUTPUTS, STACK = 0, 1, 1 << 14, 1 << 15
_MAX_PLANS = 64
_GRID_LIMITS = ((1 << 31) - 1, 65535, 65535)


def get_virtual_address(slot: int) -> int:
    """Return the base address of `slot`. Offsets from it may be negative, as strides may be."""
    return _VIRTUAL + (slot << _SLOT_BITS)


def _get_slot(address: int) -> int | None:
    """Return the slot of a virtual `address`, or None for a raw address passed as a scalar."""
    slot = (address - _VIRTUAL + (1 << _SLOT_BITS - 1)) >> _SLOT_BITS
    return slot if slot >= 0 else None


def resolve_address(address: int, slots: Mapping[int, int]) -> int:
    slot = _get_slot(address)
    return address if slot is None else slots[slot] + address - get_virtual_address(slot)


@dataclass
class LaunchPlan:
    """The recorded requests of one call. They can be replayed unless one read device memory."""

    launches: list[Launch] = field(default_factory=list)
    outputs: dict[int, tuple[int, ...]] = field(default_factory=dict)
    #: By slot: the maximum size of each stack allocation, and the indices of the launches using it.
    stack_sizes: dict[int, int] = field(default_factory=dict)
    launches_by_slot: dict[int, set[int]] = field(default_factory=dict)
    launch_count: int = 0
    reads_device: bool = False
    can_fail: bool = False
    graph: Graph | None = None
    #: The address of each slot that `graph` is currently bound to.
    addresses: dict[int, int] = field(default_factory=dict)


class LaunchQueue:
    """Memory grows to the largest size requested. Stream ordering makes its reuse safe."""

    def __init__(self, device: Device, image: Image, weights: int) -> None:
        self.device, self.image = device, image
        #: The address and the size of the memory that this queue owns, by slot.
        self.blocks: dict[int, tuple[int, int]] = {}
        #: The address of each slot in the current call.
        self.slots = {WEIGHTS: weights}
        self.plans: OrderedDict[Hashable, LaunchPlan] = OrderedDict()
        self.error_record = device.allocate(8 * ERROR_RECORD_WORDS)
        device.upload(self.error_record, np.zeros(ERROR_RECORD_WORDS, np.int64))

    def reserve_slot(self, slot: int, size: int, offset: int = 0) -> int:
        """Bind `slot` to `offset` in an allocation of at least `size` bytes, and return that."""
        if not 0 <= size < 1 << _SLOT_BITS - 1:
            raise create_call_error(f"Cannot allocate {size} bytes on the GPU.")
        if slot in self.blocks and self.blocks[slot][1] < size:
            self.device.free(self.blocks.pop(slot)[0])
        if slot not in self.blocks:
            self.blocks[slot] = self.device.allocate(max(size, ALIGNMENT)), size
        self.slots[slot] = self.blocks[slot][0] + offset
        return self.slots[slot]

    def launch_kernel(self, plan: LaunchPlan, launch: Launch) -> None:
        """Enqueue `launch`, and record it in `plan`."""
        kernel = self.image.kernels[launch.kernel]
        if min(launch.grid) <= 0:
            return
        if any(size > limit for size, limit in zip(launch.grid, _GRID_LIMITS)):
            raise create_call_error(
                f"The grid {launch.grid} of {kernel.name} exceeds {_GRID_LIMITS}."
            )
        for kind, arg in zip(kernel.params, launch.args):
            address = arg.address if isinstance(arg, TensorMap) else arg
            if kind in ("aligned", "map") and address % ALIGNMENT:
                raise TileryError(f"{kernel.name} needs tensors aligned to {ALIGNMENT} bytes.")
            slot = None if kind == "scalar" else _get_slot(address)
            if slot is not None and not plan.reads_device:
                plan.launches_by_slot.setdefault(slot, set()).add(plan.launch_count)
        plan.launch_count += 1
        if kernel.reports:
            launch = launch._replace(args=(*launch.args, self.error_record, plan.launch_count))
            plan.can_fail |= kernel.reports == "fails"
        if not plan.reads_device:
            plan.launches.append(launch)
        self.device.launch(self._resolve_launch(launch))

    def _resolve_launch(self, launch: Launch) -> Launch:
        args = list(launch.args)
        for index, (kind, arg) in enumerate(zip(self.image.kernels[launch.kernel].params, args)):
            if isinstance(arg, TensorMap):
                args[index] = arg._replace(address=resolve_address(arg.address, self.slots))
            elif kind != "scalar":
                args[index] = resolve_address(arg, self.slots)
        return launch._replace(args=tuple(args))

    def cache_plan(self, key: Hashable, plan: LaunchPlan) -> None:
        self.plans[key] = plan
        if len(self.plans) > _MAX_PLANS and (old := self.plans.popitem(last=False)[1].graph):
            old.close()

    def replay_plan(self, plan: LaunchPlan) -> None:
        """Run `plan` as one CUDA graph, updating only the launches whose addresses changed."""
        for slot, size in plan.stack_sizes.items():
            self.reserve_slot(slot, size)
        if len(plan.launches) < 2:
            for launch in plan.launches:
                self.device.launch(self._resolve_launch(launch))
            return
        addresses = {slot: self.slots[slot] for slot in plan.launches_by_slot}
        if plan.graph is None:
            plan.graph = self.device.create_graph([*map(self._resolve_launch, plan.launches)])
        elif addresses != plan.addresses:
            changes = addresses.items() - plan.addresses.items()
            moved = [plan.launches_by_slot[slot] for slot, _ in changes]
            plan.addresses = {}
            for index in sorted(set().union(*moved)):
                plan.graph.update_launch(index, self._resolve_launch(plan.launches[index]))
        plan.addresses = addresses
        plan.graph.run()

    def check_errors(self, plan: LaunchPlan) -> None:
        """Synchronize if a kernel of `plan` can fail, and raise the error that it recorded."""
        if plan.can_fail:
            self.device.download(
                self.error_record, record := np.empty(ERROR_RECORD_WORDS, np.int64)
            )
            if record[0]:
                self.device.upload(self.error_record, np.zeros_like(record))
                raise create_call_error(self.image.messages[record[1]].format(*record[2:].tolist()))

    def close(self) -> None:
        for plan in self.plans.values():
            if plan.graph:
                plan.graph.close()
