"""Proving that memory is unmodified without reading it, on Linux 6.7 and later.

A page that is registered with userfaultfd in asynchronous write-protect mode stays writable: the
kernel resolves the write fault itself, with no signal and no `EFAULT`, and marks the page as
written. `PAGEMAP_SCAN` reports those marks.

Memory that can change without a write fault in this process gets no proof: shared mappings, pinned
pages, and private mappings of a file whose change time is unreliable.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import struct
import sys
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from tilery.base.fork import ForkSafeLock

#: How long a range must stay unmodified to get a token. It exceeds the coarsest resolution of a
#: file's change time, lets direct I/O in flight complete, and limits the rate of write faults.
MIN_UNMODIFIED_SECONDS = 1.1
#: Each range adds up to two mappings, and the default `vm.max_map_count` is 65530.
_MAX_RANGE_COUNT = 4096
#: File systems that update the change time on each write(2) and on each write to a clean page.
_RELIABLE_FILE_SYSTEMS = (b"ext4", b"xfs")
_BYTES_PER_PAGE_TABLE = mmap.PAGESIZE * (mmap.PAGESIZE // 8)

# From <asm/unistd.h> and <linux/userfaultfd.h>.
_USERFAULTFD_SYSCALLS = {"x86_64": 323, "aarch64": 282}
_UFFD_USER_MODE_ONLY, _UFFD_API, _UFFDIO_REGISTER_MODE_WP = 1, 0xAA, 2
_UFFD_FEATURE_WP_UNPOPULATED, _UFFD_FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_UFFDIO_WRITEPROTECT, _UFFDIO_WRITEPROTECT_MODE_WP = 0xC018AA06, 1
# From <linux/fs.h>.
_PAGEMAP_SCAN, _PM_SCAN_CHECK_WPASYNC = 0xC0606610, 2
_PAGE_IS_WRITTEN, _PAGE_IS_FILE, _PAGE_IS_PRESENT, _PAGE_IS_SWAPPED = 2, 4, 8, 16
#: The one `struct page_region` that every scan fills. Only the number of matches is used.
_SCAN_OUTPUT = (ctypes.c_uint64 * 3)()


def track_pages(start: int, end: int) -> PageRange | None:
    """Return the range between two page-aligned addresses, or None if tracking is unavailable."""
    with _lock:
        if _open_descriptors() is None or len(_ranges) >= _MAX_RANGE_COUNT:
            return None
        return _ranges.get((start, end)) or _ranges.setdefault((start, end), PageRange(start, end))


def poll_tokens(ranges: Iterable[PageRange]) -> list[object | None]:
    """Return a token for each of `ranges`, which must be mapped, or None where there is no proof.

    If two polls return the same token, the range was not modified between them.
    """
    process = _ProcessSnapshot()
    with _lock:
        return [pages.poll_token(process) for pages in ranges]


class PageRange:
    """The pages from address `start` to `end`."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self._written_query = self._build_query(required=_PAGE_IS_WRITTEN)
        self._memory = memoryview((ctypes.c_char * (end - start)).from_address(start)).cast("B")
        self._is_trackable = True
        self._file_path: bytes | None = None
        self._file_version: tuple[int, ...] = ()
        self.invalidate()
        weakref.finalize(self, _unregister_pages, start, end).atexit = False

    def invalidate(self) -> None:
        """Revoke the token, and make the next poll write-protect the pages again."""
        self._token: object | None = None
        self._is_protected = False
        self._next_poll_time = 0.0

    def poll_token(self, process: _ProcessSnapshot) -> object | None:
        """Return this range's result for `poll_tokens`. The caller holds `_lock`."""
        if not self._is_trackable or (not self._token and time.monotonic() < self._next_poll_time):
            return None
        try:
            if not self._is_protected or self._has_written_pages() or self._is_file_newer(process):
                self._protect_pages(process)
            elif self._token is None:
                self._issue_token(process)
        except OSError:
            self._is_trackable, self._token = False, None
        return self._token

    def _protect_pages(self, process: _ProcessSnapshot) -> None:
        self.invalidate()
        self._file_path = process.find_mapped_file(self.start, self.end)
        if self._file_path:
            self._file_version = process.get_file_version(self._file_path)
        if self._has_written_pages():
            # Protecting a page clears its written mark for every range that contains it.
            for other in list(_ranges.values()):
                if other.start < self.end and self.start < other.end:
                    other.invalidate()
            userfaultfd, span = _get_descriptors()[0], (self.start, self.end - self.start)
            _call_ioctl(userfaultfd, _UFFDIO_REGISTER, *span, _UFFDIO_REGISTER_MODE_WP, 0)
            _call_ioctl(userfaultfd, _UFFDIO_WRITEPROTECT, *span, _UFFDIO_WRITEPROTECT_MODE_WP)
        self._next_poll_time = time.monotonic() + MIN_UNMODIFIED_SECONDS
        self._is_protected = True

    def _issue_token(self, process: _ProcessSnapshot) -> None:
        # Only earlier pins matter: pinning a protected page for writing marks it as written.
        if process.has_pinned_pages:
            self._next_poll_time = time.monotonic() + MIN_UNMODIFIED_SECONDS
            return
        if self._file_path:
            # Map every page, as a protected page that is absent is reported as swapped.
            self._memory[:: mmap.PAGESIZE].tobytes()
            resident = _PAGE_IS_PRESENT | _PAGE_IS_SWAPPED
            if self._scan_pages(self._build_query(excluded=_PAGE_IS_FILE, any_of=resident)):
                raise OSError("madvise can revert a private copy of a page without marking it.")
            process.sync_file(self._file_path)
        self._token = object()

    def _has_written_pages(self) -> bool:
        # A scan can skip a page table that MADV_DONTNEED freed. A read allocates it, unprotected.
        if self._file_path is None:
            self._memory[::_BYTES_PER_PAGE_TABLE].tobytes()
            self._memory[-1:].tobytes()
        try:
            return self._scan_pages(self._written_query)
        except OSError as error:
            if error.errno != errno.EPERM:
                raise
            return True  # The pages are unregistered: they are new, or were mapped again.

    def _is_file_newer(self, process: _ProcessSnapshot) -> bool:
        path = self._file_path
        return path is not None and process.get_file_version(path) != self._file_version

    def _build_query(self, required: int = 0, excluded: int = 0, any_of: int = 0) -> bytearray:
        """Return a `struct pm_scan_arg` for the first page that matches the category masks."""
        span = (self.start, self.end, 0)
        output = (ctypes.addressof(_SCAN_OUTPUT), 1, 1)
        masks = (excluded, required | excluded, any_of, required | any_of)
        return bytearray(struct.pack("12Q", 96, _PM_SCAN_CHECK_WPASYNC, *span, *output, *masks))

    def _scan_pages(self, query: bytearray) -> bool:
        return bool(fcntl.ioctl(_get_descriptors()[1], _PAGEMAP_SCAN, query))


class _ProcessSnapshot:
    """The process's mappings and files, each read at most once in a poll."""

    def __init__(self) -> None:
        self._file_versions: dict[bytes, tuple[int, ...]] = {}
        self._synced_paths: set[bytes] = set()

    @functools.cached_property
    def has_pinned_pages(self) -> bool:
        """Return whether a device may write to some pages directly, as with RDMA or io_uring."""
        if _read_status_field(b"VmPin"):
            return True
        # Some kernels leave a privileged process's io_uring buffers out of VmPin.
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):  # The descriptor was closed meanwhile.
                is_io_uring = os.readlink(f"/proc/self/fd/{name}") == "anon_inode:[io_uring]"
                if is_io_uring and b"UserBufs:\t0" not in _read_lines(f"/proc/self/fdinfo/{name}"):
                    return True
        return False

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, int, list[bytes]]]:
        rows = [line.split(maxsplit=5) for line in _read_lines("/proc/self/maps")]
        spans = [row[0].split(b"-") for row in rows]
        return [(int(start, 16), int(end, 16), row) for (start, end), row in zip(spans, rows)]

    @functools.cached_property
    def _reliable_devices(self) -> set[int]:
        mounts = [line.partition(b" - ") for line in _read_lines("/proc/self/mountinfo")]
        return {
            os.makedev(*map(int, mount.split()[2].split(b":")))
            for mount, _, source in mounts
            if source.split()[0] in _RELIABLE_FILE_SYSTEMS
        }

    def find_mapped_file(self, start: int, end: int) -> bytes | None:
        """Return the path that is mapped from `start` to `end`, or None for anonymous memory.

        Raise OSError if the memory can change with neither a write fault nor a new file version.
        """
        rows = [row for low, high, row in self._mappings if low < end and start < high]
        backings = {(row[1].endswith(b"p"), row[3], int(row[4])) for row in rows}
        if len(backings) == 1:
            ((is_private, device_name, inode),) = backings
            if is_private and inode == 0:
                return None
            device = os.makedev(*(int(number, 16) for number in device_name.split(b":")))
            if is_private and device in self._reliable_devices:
                path = rows[0][5]
                if self.get_file_version(path)[:2] == (device, inode):
                    return path
        raise OSError(f"Writes to the mapping at {start:#x} cannot be tracked.")

    def get_file_version(self, path: bytes) -> tuple[int, ...]:
        """Return the device, inode and change time of `path`, or () if it is inaccessible."""
        if (version := self._file_versions.get(path)) is None:
            try:
                status = os.stat(path)
                version = (status.st_dev, status.st_ino, status.st_ctime_ns)
            except OSError:
                version = ()
            self._file_versions[path] = version
        return version

    def sync_file(self, path: bytes) -> None:
        """Ensure that any later modification of `path` updates its change time."""
        if path not in self._synced_paths:
            with open(path, "rb", buffering=0) as file:
                # write(2) sets the time first and then copies, under the inode's lock. Wait for
                # that lock, which ext4 takes to seek and XFS takes to read.
                file.seek(0, os.SEEK_DATA)
                file.read(1)
                # A write through a shared mapping sets the time only if its page is clean.
                os.fsync(file.fileno())
            self._synced_paths.add(path)


_lock = ForkSafeLock(blocks_fork=True)
_ranges = weakref.WeakValueDictionary[tuple[int, int], PageRange]()


@functools.cache
def _open_descriptors() -> tuple[int, int] | None:
    """Return this process's userfaultfd and pagemap descriptors, or None if unavailable."""
    syscall = _USERFAULTFD_SYSCALLS.get(os.uname().machine)
    if sys.platform != "linux" or syscall is None:
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        if _read_status_field(b"Seccomp"):  # A filter may kill the process for this system call.
            return None
        flags = os.O_CLOEXEC | _UFFD_USER_MODE_ONLY
        if (userfaultfd := ctypes.CDLL(None).syscall(syscall, flags)) < 0:
            return None
        cleanup.callback(os.close, userfaultfd)
        features = _UFFD_FEATURE_WP_ASYNC | _UFFD_FEATURE_WP_UNPOPULATED
        _call_ioctl(userfaultfd, _UFFDIO_API, _UFFD_API, features, 0)
        pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        cleanup.pop_all()
        return userfaultfd, pagemap
    return None


def _get_descriptors() -> tuple[int, int]:
    if (descriptors := _open_descriptors()) is None:
        raise OSError("userfaultfd is unavailable.")
    return descriptors


def _call_ioctl(descriptor: int, request: int, *fields: int) -> None:
    fcntl.ioctl(descriptor, request, bytearray(struct.pack(f"{len(fields)}Q", *fields)))


def _unregister_pages(start: int, end: int) -> None:
    with contextlib.suppress(OSError):  # The memory may be unmapped by now.
        _call_ioctl(_get_descriptors()[0], _UFFDIO_UNREGISTER, start, end - start)


def _read_lines(path: str) -> list[bytes]:
    return Path(path).read_bytes().rstrip(b"\n").split(b"\n")


def _read_status_field(name: bytes) -> int:
    rows = (line.split() for line in _read_lines("/proc/self/status"))
    return next((int(row[1]) for row in rows if row[0] == name + b":"), 0)


def _reset_after_fork() -> None:
    """Reset a child's state: it inherits no protection, and its descriptors are the parent's."""
    inherited = _open_descriptors() if _open_descriptors.cache_info().currsize else None
    _open_descriptors.cache_clear()
    for descriptor in inherited or ():
        os.close(descriptor)
    for pages in list(_ranges.values()):
        pages.invalidate()


os.register_at_fork(after_in_child=_reset_after_fork)
