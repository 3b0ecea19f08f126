"""The layouts of tiles on a GPU: in the registers of many threads, and in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilery.base import IRError
from tilery.ir import Expr, ExprLike, as_expr, const, node
from tilery.tensor.buffer import Layout

WARP_SIZE = 32
#: (extent, step): a digit of an index, and how many threads apart its values are; 0 in one thread.
Digit = tuple[int, int]


@node
class Swizzled(Layout):
    """Shared memory in the layout that the tensor cores and TMA use, free of bank conflicts.

    The last two axes are stored as panels of columns, each `width` bytes wide. In the offset that
    this gives a byte, bits 4 to 6 are XORed with bits 7 to 9, as far as they count within a panel.
    """

    width: int

    def __post_init__(self) -> None:
        if self.width not in (32, 64, 128):
            raise IRError(f"A swizzle's width ({self.width}) must be 32, 64 or 128 bytes.")


@node
class Spread(Layout):
    """A tile in the registers of the threads of a scope. Only tile calls access its elements.

    Each index is a number in the digits of its axis, the most significant first. Threads that no
    digit distinguishes hold copies. A thread's elements form an array of the shape `registers`.
    """

    axes: tuple[tuple[Digit, ...], ...]

    @staticmethod
    def from_digits(*axes: Iterable[Sequence[int]]) -> Spread:
        digits = tuple(tuple((int(n), int(step)) for n, step in axis if n != 1) for axis in axes)
        thread_count = 1
        for step, extent in sorted((step, n) for axis in digits for n, step in axis):
            if extent < 1 or step < 0 or step % thread_count:
                raise IRError(f"axes ({digits}) must map elements to disjoint sets of threads.")
            thread_count = step * extent or 1
        return Spread(digits)

    @staticmethod
    def for_mma(rows: int, columns: int, warps: Sequence[int] = (1, 1)) -> Spread:
        """Return the layout of tensor core accumulators, with a grid of `warps` over the tile."""
        warps_m, warps_n = warps
        if min(warps) < 1 or rows % (16 * warps_m) or columns % (8 * warps_n):
            raise IRError(f"{rows=}, {columns=} do not split into 16 × 8 tiles for {warps=}.")
        return Spread.from_digits(
            [(warps_m, WARP_SIZE * warps_n), (rows // warps_m // 8, 0), (8, 4)],
            [(warps_n, WARP_SIZE), (columns // warps_n // 8, 0), (4, 1), (2, 0)],
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(extent for extent, _ in axis) for axis in self.axes)

    @property
    def registers(self) -> tuple[int, ...]:
        return tuple(math.prod(extent for extent, step in axis if not step) for axis in self.axes)

    @property
    def threads(self) -> int:
        """The minimum number of threads."""
        return max((extent * step for axis in self.axes for extent, step in axis), default=1) or 1

    def get_run_length(self, axis: int) -> int:
        """Return how many consecutive registers along `axis` hold consecutive elements."""
        extent, step = self.axes[axis][-1] if self.axes[axis] else (1, 0)
        return 1 if step else extent

    def get_element_index(self, axis: int, thread: Expr, register: ExprLike) -> Expr:
        """Return the index along `axis` of the element in `register` of `thread`."""
        index, stride = const(0), self.registers[axis]
        for extent, step in self.axes[axis]:
            stride //= 1 if step else extent
            digit = thread // step if step else as_expr(register) // stride
            index = index * extent + digit % extent
        return index

    def is_first_replica(self, thread: Expr) -> Expr:
        """Return whether `thread` is the first of those that hold the same elements."""
        digits = [digit for axis in self.axes for digit in axis if digit[1]]
        return thread.equal(sum((thread // step % n * step for n, step in digits), const(0)))
