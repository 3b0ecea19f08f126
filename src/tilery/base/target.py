"""Devices, described as data."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass

from tilery.base.errors import ArgumentError, format_suggestion
from tilery.base.plugins import load_plugin

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ICELAKE = _V4 | {"avx512vnni", "avx512vbmi"}
_NEOVERSE = frozenset({"neon", "dotprod", "lse", "fullfp16"})
#: For each named CPU, its triple, its features, and the KiB of L1 and of L2 cache to tune for.
_NAMED_CPUS = {
    "x86-64-v2": (_X86, _V2, 32, 1024),
    "x86-64-v3": (_X86, _V3, 32, 512),
    "x86-64-v4": (_X86, _V4, 32, 1024),
    "haswell": (_X86, _V3, 32, 512),
    "skylake-avx512": (_X86, _V4, 32, 1024),
    "icelake-server": (_X86, _ICELAKE, 48, 1024),
    "znver3": (_X86, _V3, 32, 512),
    "znver4": (_X86, _ICELAKE | {"avx512bf16"}, 32, 1024),
    "znver5": (_X86, _ICELAKE | {"avx512bf16", "avxvnni"}, 48, 1024),
    "neoverse-n1": (_ARM, _NEOVERSE, 64, 1024),
    "neoverse-v1": (_ARM, _NEOVERSE | {"sve", "i8mm", "bf16"}, 64, 1024),
}
#: For each named GPU, the KiB of shared memory per block. "+wgmma" forces Hopper's instructions.
_NAMED_GPUS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_90a": 227}
_NAMED_GPUS["sm_90a+wgmma"] = _NAMED_GPUS["sm_90a"]


@dataclass(frozen=True, slots=True)
class Target:
    """What the compiler may assume of a device. `model` and `features` use LLVM's names.

    Code for a CPU uses only `features`, and is tuned for `model`.
    The `triple` of a GPU is that of the machine that drives it.
    """

    kind: str
    model: str
    triple: str
    features: frozenset[str]
    #: For a CPU, one core's share of the L2 cache.
    l2_bytes: int = 1 << 20
    #: For a GPU, the maximum shared memory per block.
    shared_bytes: int = 0
    #: For a CPU, the L1 data cache of a core.
    l1_bytes: int = 32 << 10

    @staticmethod
    def create(target: Target | str) -> Target:
        """Return the target with a name such as "cpu" (the host), "cpu:znver3" or "cuda:sm_80"."""
        if isinstance(target, Target):
            return target
        if target == "cpu":
            return _detect_host()
        if target == "cuda":
            target = load_plugin("cuda_driver").get_current_target()
        targets = _BUILTIN_TARGETS | _external_targets
        if not isinstance(target, str) or target not in targets:
            names = sorted(["cpu", "cuda", *targets])
            hint = format_suggestion(str(target), names)
            raise ArgumentError(f"Unknown target {target!r}.{hint} Known: {', '.join(names)}.")
        return targets[target]

    def __str__(self) -> str:
        return f"{self.kind}:{self.model}" + "+wgmma" * ("wgmma" in self.features)

    @property
    def is_x86(self) -> bool:
        return self.kind == "cpu" and self.triple.startswith("x86_64")

    @property
    def baseline_model(self) -> str:
        """LLVM's name for a CPU with only the features that every machine of the triple has."""
        return "x86-64" if self.is_x86 else "apple-m1" if "darwin" in self.triple else "generic"

    @property
    def host(self) -> Target:
        """The CPU that runs entries, computes sizes and launches kernels."""
        if self.kind == "cpu":
            return self
        model = "x86-64-v2" if self.triple.startswith("x86_64") else "neoverse-n1"
        return _BUILTIN_TARGETS[f"cpu:{model}"]

    @property
    def vector_bits(self) -> int:
        return 512 if "avx512f" in self.features else 256 if "avx2" in self.features else 128

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def converts_float16(self) -> bool:
        """Whether one instruction converts between float16 and float32."""
        return not self.is_x86 or "f16c" in self.features

    @property
    def has_add_pipes(self) -> bool:
        """Whether vector additions have execution units that multiplications do not use."""
        return self.model.startswith("znver") and self.model not in ("znver1", "znver2")


def _create_gpu_target(name: str) -> Target:
    model, *features = name.split("+")
    triple = _X86 if os.uname().machine == "x86_64" else _ARM
    return Target("cuda", model, triple, frozenset(features), shared_bytes=_NAMED_GPUS[name] << 10)


_BUILTIN_TARGETS = {
    f"cpu:{model}": Target("cpu", model, triple, features, l2_kib << 10, l1_bytes=l1_kib << 10)
    for model, (triple, features, l1_kib, l2_kib) in _NAMED_CPUS.items()
} | {f"cuda:{name}": _create_gpu_target(name) for name in _NAMED_GPUS}
_external_targets: dict[str, Target] = {}


@functools.cache
def _detect_host() -> Target:
    from llvmlite import binding as llvm

    features = frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    triple = llvm.get_process_triple()
    if triple.startswith("aarch64") and "linux" in triple:
        from tilery.base.cpu_features import detect_arm_features

        features |= detect_arm_features()
    caches = {"l1_bytes": read_cache_bytes(1), "l2_bytes": read_cache_bytes(2)}
    return Target("cpu", llvm.get_host_cpu_name(), triple, features, **caches)


def read_cache_bytes(level: int, cpu_directory: str = "/sys/devices/system/cpu/cpu0") -> int:
    """Return one core's share of the data cache `level`, or a default if Linux reports none."""

    def read_file(name: str) -> str:
        with open(f"{cpu_directory}/{name}") as file:
            return file.read().strip()

    def count_cpus(name: str) -> int:
        return int(read_file(name).replace(",", ""), 16).bit_count()

    def is_data_cache(cache: str) -> bool:
        has_level = read_file(f"{cache}/level") == str(level)
        return has_level and (level > 1 or read_file(f"{cache}/type") != "Instruction")

    with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
        cache = next(filter(is_data_cache, (f"cache/index{n}" for n in range(4))), None)
        size = int(read_file(f"{cache}/size").removesuffix("K")) << 10
        sharing_count = count_cpus(f"{cache}/shared_cpu_map")
        return min(size, size * count_cpus("topology/thread_siblings") // sharing_count)
    return (32 if level == 1 else 512) << 10


def register_targets(kind: str, targets: list[Target]) -> None:
    """Register each of `targets` as "kind:model", and the first one also as "kind"."""
    if not targets or any(target.kind != kind for target in targets):
        raise ArgumentError(f"targets must hold at least one Target, all of the kind {kind!r}.")
    _external_targets.update({kind: targets[0]} | {str(target): target for target in targets})


def unregister_targets(kind: str) -> None:
    for name in [name for name, target in _external_targets.items() if target.kind == kind]:
        del _external_targets[name]
