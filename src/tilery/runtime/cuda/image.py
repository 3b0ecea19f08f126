"""The interface between a module's host code and the device that runs its kernels.

Host code is compiled for the CPU. Its last parameter is `int64 serve(int64 request, int64, int64)`,
through which it sends each `Request` to the device.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import NamedTuple, Protocol

import numpy as np

#: The alignment that kernels assume of whole tensors.
ALIGNMENT = 16
#: The error record: the failed launch's id (0 for none), a message index, four format arguments.
ERROR_RECORD_WORDS = 6


class Request(enum.IntEnum):
    """The operations of `serve`. A result of 0 from `LAUNCH` or `PUSH` means failure."""

    #: Takes a kernel index and the address of words: the grid, the block, the arguments.
    LAUNCH = 0
    #: Takes a size in bytes, pushes an allocation on the device memory stack, returns its address.
    PUSH = 1
    #: Returns the depth of that stack, which `RELEASE` takes and restores.
    MARK = 2
    RELEASE = 3
    #: Takes an address and a size of up to 8 bytes. Synchronizes, and returns those bytes.
    READ = 4


class TensorMap(NamedTuple):
    """A 2D TMA descriptor, as consecutive words of a launch. `row_stride` is in bytes."""

    address: int
    itemsize: int
    columns: int
    rows: int
    row_stride: int
    box_columns: int
    box_rows: int
    swizzle: int


@dataclass(frozen=True)
class Kernel:
    """Each of `params` is "scalar", "address", "aligned" (an address too) or "map".

    `reports` is "fails" if it has checks, "looks" if it only exits after another's failure, or "".
    With either it has two more parameters: the error record's address, and the launch id.
    """

    name: str
    params: Sequence[str]
    shared_bytes: int
    reports: str


@dataclass(frozen=True)
class Image:
    """A module's kernels, and the messages of their checks."""

    ptx: str
    kernels: Sequence[Kernel]
    messages: Sequence[str]

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        fields = json.loads(data)
        return Image(**fields | {"kernels": [Kernel(**kernel) for kernel in fields["kernels"]]})


class Launch(NamedTuple):
    """A kernel launch. Scalars in `args` are bit patterns."""

    kernel: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[int | TensorMap, ...]


class Graph(Protocol):
    """A CUDA graph of sequential launches."""

    def update_launch(self, index: int, launch: Launch) -> None: ...
    def run(self) -> None: ...
    def close(self) -> None: ...


class Device(Protocol):
    """A GPU with one image loaded, or its simulator. Work is enqueued within `use_stream`."""

    def use_stream(self, stream: int) -> AbstractContextManager[None]: ...
    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None:
        """Free `address` after all enqueued work has finished."""

    def upload(self, address: int, data: np.ndarray) -> None: ...
    def download(self, address: int, out: np.ndarray) -> None:
        """Copy from `address` after all enqueued work has finished."""

    def copy(self, destination: int, source: int, size: int) -> None: ...
    def launch(self, launch: Launch) -> None: ...
    def create_graph(self, launches: Sequence[Launch]) -> Graph: ...
    def close(self) -> None:
        """Free all remaining resources."""
