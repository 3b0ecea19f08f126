"""The host's CPU features and available threads."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tilery.base import ArgumentError
from tilery.base.threads import run_in_thread
from tilery.runtime.abi import CPU_QUOTA_SYMBOL

#: More threads than this add no memory bandwidth.
_MAX_MEMORY_THREADS = 8
#: The features that compiled code may use and that Linux reports: LLVM's name → Linux's.
REPORTED_FEATURES = {
    **{name: name for name in ("ssse3", "popcnt", "cx16", "movbe", "bmi2", "gfni", "fma", "f16c")},
    **{name: name for name in ("avx", "avx2", "sse4a", "sve", "sve2", "i8mm", "bf16")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl", "ifma", "vbmi")},
    **{
        f"avx512{n}": f"avx512_{n}"
        for n in ("vnni", "bf16", "fp16", "vbmi2", "bitalg", "vpopcntdq")
    },
    **{f"amx-{name}": f"amx_{name}" for name in ("tile", "bf16", "int8")},
    **{"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm"},
    **{"avxvnni": "avx_vnni", "neon": "asimd", "dotprod": "asimddp", "fullfp16": "asimdhp"},
    "lse": "atomics",
}


def find_missing_features(required: Iterable[str]) -> list[str]:
    """Return the `REPORTED_FEATURES` in `required` that this CPU lacks, without using LLVM."""
    with open("/proc/cpuinfo") as lines:
        flags = next((line.split() for line in lines if line.startswith(("flags", "Features"))), [])
    return [name for name in required if REPORTED_FEATURES.get(name) not in flags]


def get_thread_count(threads: int | None) -> int:
    """Return `threads`, or for None the count that the CPU affinity and cgroup quotas allow."""
    if threads is None:
        count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return max(1, min([count or 1, *map(math.floor, read_cpu_quotas())]))
    if not hasattr(threads, "__index__") or not 1 <= threads <= 1024:
        raise ArgumentError(f"threads must be None or an integer from 1 to 1024, not {threads!r}.")
    return int(threads)


def apply_cpu_quota(get_address: Callable[[str], int]) -> None:
    """Tell a support library's thread pool of any cgroup quota, which native code does not read."""
    if (quota := min(read_cpu_quotas(), default=None)) is not None:
        with contextlib.suppress(KeyError):  # The library is from an earlier release.
            prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)
            prototype(get_address(CPU_QUOTA_SYMBOL))(max(1, math.floor(quota)))


def read_cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """Yield the quota, in CPUs, of each control group that contains this process."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No such group here, or "max".
                fields = " ".join((mount / directory / file).read_text() for file in files).split()
                quota, period = map(int, fields)
                if quota > 0:
                    yield quota / period


def map_in_threads[X, V](function: Callable[[X], V], items: Sequence[X]) -> list[V]:
    """Return `function` of each of `items`. This suits memory-bound work that releases the GIL."""
    count = max(-(-len(items) // min(_MAX_MEMORY_THREADS, get_thread_count(None))), 1)
    results = [map(function, items[i : i + count]) for i in range(0, len(items), count)]
    futures = [run_in_thread(list[V], partition) for partition in results]
    return [result for wait_for_results in futures for result in wait_for_results()]
