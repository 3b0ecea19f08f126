"""Buffers, their elements and their regions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, overload

from tilery.base import HANDLE, DType, IRError
from tilery.ir import (
    Expr,
    ExprLike,
    Node,
    Prim,
    as_expr,
    ceildiv,
    const,
    get_constant_int,
    node,
    structural_equal,
)


class Layout(Node):
    """A storage order that strides cannot express."""

    __slots__ = ()


@node
class Packed(Layout):
    """A matrix in the packed operand format of a `gemm` variant.

    Along `axis` (0 for rows, 1 for columns), each `group` of indices is stored as one panel of
    `record` bytes. Only `permute_layout` writes such a buffer and only `gemm` reads it, in regions
    that start at a panel and span the other axis. The interpreter treats it as an ordinary buffer.
    """

    #: The `GemmFormat`, or its name in a layout that was parsed or unpickled.
    format: Hashable
    axis: int
    group: int
    record: Expr

    def count_bytes(self, shape: Sequence[ExprLike]) -> Expr:
        """Return the size of a matrix of `shape` in this layout."""
        return ceildiv(as_expr(shape[self.axis]), self.group) * self.record


@node
class Buffer(Node):
    """An array in memory: row-major unless it has `strides` (in elements) or a `layout`.

    On a CPU, the scopes "global" and "local" are equivalent. A "worker" buffer, allocated directly
    in a parallel loop, is thread-local and persists across that thread's iterations. One of rank 0
    is initialized to zero.
    """

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: str = "global"
    strides: tuple[Expr, ...] | None = None
    layout: Layout | None = None
    is_symbol = True

    @staticmethod
    def create(name: str, shape: Sequence[ExprLike], dtype: str, **options: Any) -> Buffer:
        """Create a buffer from Python integers and a dtype name."""
        if options.get("strides") is not None:
            options["strides"] = tuple(map(as_expr, options["strides"]))
        return Buffer(name, tuple(map(as_expr, shape)), DType(dtype), **options)

    @overload
    def __getitem__(self, key: ExprLike | tuple[ExprLike, ...]) -> Load: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: slice | tuple[ExprLike | slice, ...]) -> Region: ...
    def __getitem__(self, key: Any) -> Load | Region:
        """Return an element, or a region if any index is a slice."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) != len(self.shape):
            rank = len(self.shape)
            raise IRError(f"Buffer {self.name!r} takes {rank} indices, but got {len(keys)}.")
        if any(isinstance(k, slice) for k in keys):
            return Region(self, tuple(map(_make_range, keys, self.shape)))
        return Load(self, tuple(map(as_expr, keys)))

    if TYPE_CHECKING:  # Assignments to elements are statements of the script language.

        def __setitem__(self, key: ExprLike | tuple[ExprLike, ...], value: ExprLike) -> None: ...

    def get_first_element(self) -> Load:
        return Load(self, (const(0),) * len(self.shape))

    def address(self) -> Expr:
        return self.get_first_element().address()

    def as_region(self) -> Region:
        return Region(self, tuple(Range(const(0), size) for size in self.shape))

    def get_strides(self) -> tuple[Expr, ...]:
        return self.strides if self.strides is not None else get_row_major_strides(self.shape)


@node
class Load(Expr):
    """An element. Vector indices load a vector, whose lanes are 0 where `mask` is false."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    mask: Expr | None = None

    @property
    def dtype(self) -> DType:
        for index in self.indices:
            if index.dtype.lanes > 1:
                return self.buffer.dtype.with_lanes(index.dtype.lanes)
        return self.buffer.dtype

    def address(self) -> Expr:
        return Prim("address_of", (self,), HANDLE)

    def as_region(self) -> Region:
        return Region(self.buffer, tuple([Range(index, const(1)) for index in self.indices]))


@node
class Range(Node):
    start: Expr
    extent: Expr


@node
class Region(Node):
    """A rectangular slice of a buffer. A single index is a range of extent 1."""

    buffer: Buffer
    ranges: tuple[Range, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple([r.extent for r in self.ranges])

    def get_axes(self, rank: int) -> tuple[int, ...]:
        """Return the `rank` axes that remain after dropping unit axes, leftmost first."""
        unit_axes = [axis for axis, size in enumerate(self.shape) if get_constant_int(size) == 1]
        drop_count = len(self.ranges) - rank
        if not 0 <= drop_count <= len(unit_axes):
            raise IRError(f"The region of {self.buffer.name!r} cannot be viewed with rank {rank}.")
        return tuple(axis for axis in range(len(self.ranges)) if axis not in unit_axes[:drop_count])

    def at(self, *indices: ExprLike) -> Load:
        """Return the element at `indices`, relative to the start of the region's trailing axes.

        The axes are those of `get_axes(len(indices))`.
        """
        absolute = [r.start for r in self.ranges]
        for axis, index in zip(self.get_axes(len(indices)), indices):
            absolute[axis] = absolute[axis] + index
        return Load(self.buffer, tuple(absolute))


def _make_range(key: ExprLike | slice, size: Expr) -> Range:
    if not isinstance(key, slice):
        return Range(as_expr(key), const(1))
    if key.step is not None:
        raise IRError("A region of a buffer cannot have a step.")
    start = as_expr(0 if key.start is None else key.start)
    stop = size if key.stop is None else as_expr(key.stop)
    if isinstance(stop, Prim) and stop.op == "add" and structural_equal(stop.args[0], start):
        return Range(start, stop.args[1])
    return Range(start, stop - start)


def get_row_major_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    strides = [const(1)] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def ravel(indices: Sequence[ExprLike], shape: Sequence[ExprLike]) -> Expr:
    """Return the row-major flat offset of `indices` in `shape`."""
    offset = const(0)
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        offset = (offset * size if axis else offset) + index
    return offset


def unravel(offset: ExprLike, shape: Sequence[ExprLike]) -> tuple[Expr, ...]:
    """Return the indices of the row-major flat `offset`, which must be within `shape`."""
    rest, indices = as_expr(offset), []
    for size in reversed(shape[1:]):
        indices.append(const(0) if get_constant_int(size) == 1 else rest % size)
        rest = rest // size
    return (rest, *reversed(indices)) if shape else ()
