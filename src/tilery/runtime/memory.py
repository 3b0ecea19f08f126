"""Memory for weights and results."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tilery.base import TileryError

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
_MIN_SPILLED_BYTES = 1 << 20
#: Linux's value, which generated code passes to `madvise`.
MADV_HUGEPAGE = 14

_libc = ctypes.CDLL(None)
free = _libc.free
free.argtypes, free.restype = (ctypes.c_void_p,), None


def allocate_huge_pages(size: int) -> np.ndarray:
    """Return `size` zero bytes, on huge pages if available. Pages are committed on first use."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE else 1
    try:
        pages = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise TileryError(f"Cannot allocate {size} bytes.") from None
    if size >= HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    start = -array.ctypes.data % alignment
    return array[start : start + size]


def move_to_huge_pages(data: np.ndarray) -> np.ndarray:
    """Return `data` if it starts on a huge page boundary, or else a copy on huge pages."""
    if data.ctypes.data % HUGE_PAGE == 0:
        return data
    copy = allocate_huge_pages(data.size)
    copy[:] = data
    return copy


def release_heap() -> None:
    """Return the C heap's free pages to the system, which glibc does not do by itself."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def release_mapping(array: np.ndarray) -> None:
    """Drop the resident pages of `array` if it is a view of a read-only file mapping."""
    owner: Any = array
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        owner = base
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
        with contextlib.suppress(OSError):  # They may be locked.
            owner.madvise(mmap.MADV_DONTNEED)


@contextlib.contextmanager
def open_spill_file(chunks: Iterable[memoryview]) -> Iterator[int]:
    """Write `chunks` to an unnamed temporary file and yield its descriptor, or raise `OSError`.

    The file outlives the context only through a mapping or a duplicate of the descriptor.
    """
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.flush()
        yield file.fileno()


def spill_to_file(array: np.ndarray) -> np.ndarray:
    """Return a read-only copy of the dense `array` that takes no memory until it is read.

    `array` itself is returned if it is small, or if the spill file cannot be written.
    """
    # Python 3.12 keeps a descriptor for each mapping, and a model has hundreds of matrices.
    if array.nbytes >= _MIN_SPILLED_BYTES and sys.version_info >= (3, 13):
        data = array.ravel("K").view(np.uint8).data
        with contextlib.suppress(OSError), open_spill_file([data]) as descriptor:
            pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ, trackfd=False)
            return np.ndarray(array.shape, array.dtype, pages, strides=array.strides)
    return array


class _Allocation(ctypes.Array):  # type: ignore[type-arg]
    """Memory from `malloc`, as the buffer of an array that frees it. The array knows its length."""

    _type_ = ctypes.c_char
    _length_ = 1 << 56

    def __del__(self, free=free, addressof=ctypes.addressof):  # type: ignore[no-untyped-def]
        free(addressof(self))  # The defaults outlive this module when Python exits.


#: Returns a buffer that owns the `malloc` allocation at an address.
adopt_allocation: Callable[[int], Any] = _Allocation.from_address
