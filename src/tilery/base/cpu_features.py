"""How to detect each CPU feature that LLVM may select instructions from, by LLVM's name.

Features that only an explicit intrinsic can use, such as AES, are not listed.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple


class Probe(NamedTuple):
    """A condition on one word that describes the CPU: `word & mask >= minimum`.

    On x86 the word is `register` (0 to 3 for EAX to EDX) after `cpuid` with `leaf` and `subleaf`,
    or after `xgetbv` if `leaf` is `XGETBV_LEAF`. On Arm it is `getauxval(leaf)`.
    """

    leaf: int
    subleaf: int
    register: int
    mask: int
    minimum: int


XGETBV_LEAF = -1
_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED_LEAVES = 0x80000000
_AT_HWCAP, _AT_HWCAP2 = 16, 26
#: Bits of XCR0, which say which registers the operating system saves.
_YMM, _ZMM, _TILES, _APX = 0x6, 0xE6, 0x60000, 0x80000


def _probe_cpuid(
    leaf: int, subleaf: int, register: int, bits: dict[str, int], saved_state: int = 0
) -> dict[str, tuple[Probe, ...]]:
    """Return each feature's probes. They must run in order, as each makes the next one valid."""
    guards = [Probe(leaf & _EXTENDED_LEAVES, 0, _EAX, 0xFFFFFFFF, leaf)]
    if saved_state:
        has_xgetbv = Probe(1, 0, _ECX, 1 << 27, 1 << 27)
        guards += [has_xgetbv, Probe(XGETBV_LEAF, 0, _EAX, saved_state, saved_state)]
    return {
        name: (*guards, Probe(leaf, subleaf, register, 1 << bit, 1 << bit))
        for name, bit in bits.items()
    }


def _probe_hwcap(entry: int, bits: dict[str, int]) -> dict[str, tuple[Probe, ...]]:
    return {name: (Probe(entry, 0, 0, 1 << bit, 1 << bit),) for name, bit in bits.items()}


_APX_FEATURES = ("egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu")
#: Older features come first, so that an error names the oldest one that is missing.
X86_PROBES = {
    **_probe_cpuid(1, 0, _ECX, {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "crc32": 20}),
    **_probe_cpuid(1, 0, _ECX, {"popcnt": 23, "cx16": 13}),
    **_probe_cpuid(1, 0, _ECX, {"avx": 28, "f16c": 29, "fma": 12}, _YMM),
    **_probe_cpuid(7, 0, _EBX, {"avx2": 5}, _YMM),
    **_probe_cpuid(7, 0, _EBX, {"bmi": 3, "bmi2": 8}),
    **_probe_cpuid(1, 0, _ECX, {"movbe": 22}),
    **_probe_cpuid(0x80000001, 0, _ECX, {"sahf": 0, "lzcnt": 5, "sse4a": 6, "prfchw": 8}),
    **_probe_cpuid(0x80000001, 0, _ECX, {"tbm": 21}),
    **_probe_cpuid(0x80000001, 0, _ECX, {"xop": 11, "fma4": 16}, _YMM),
    **_probe_cpuid(7, 0, _EBX, {"avx512f": 16, "avx512dq": 17, "avx512ifma": 21}, _ZMM),
    **_probe_cpuid(7, 0, _EBX, {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31}, _ZMM),
    **_probe_cpuid(7, 0, _ECX, {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11}, _ZMM),
    **_probe_cpuid(7, 0, _ECX, {"avx512bitalg": 12, "avx512vpopcntdq": 14}, _ZMM),
    **_probe_cpuid(7, 0, _ECX, {"gfni": 8}),
    **_probe_cpuid(7, 0, _EDX, {"avx512fp16": 23}, _ZMM),
    **_probe_cpuid(7, 0, _EDX, {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25}, _TILES),
    **_probe_cpuid(7, 1, _EAX, {"avx512bf16": 5}, _ZMM),
    **_probe_cpuid(7, 1, _EAX, {"avxvnni": 4, "avxifma": 23}, _YMM),
    **_probe_cpuid(7, 1, _EAX, {"raoint": 3}),
    **_probe_cpuid(7, 1, _EDX, {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10}, _YMM),
    **_probe_cpuid(7, 1, _EDX, {"avx10.1": 19}, _ZMM),
    **_probe_cpuid(7, 1, _EDX, dict.fromkeys(_APX_FEATURES, 21), _APX),
}
#: The low byte of EBX in leaf 0x24 is the version of AVX10.
X86_PROBES["avx10.2"] = (*X86_PROBES["avx10.1"], Probe(0x24, 0, _EBX, 0xFF, 2))

ARM_PROBES = {
    **_probe_hwcap(_AT_HWCAP, {"neon": 1, "crc": 7, "lse": 8, "fullfp16": 10, "rdm": 12}),
    **_probe_hwcap(_AT_HWCAP, {"complxnum": 14, "rcpc": 15, "sha3": 17, "dotprod": 20}),
    **_probe_hwcap(_AT_HWCAP, {"sve": 22, "fp16fml": 23}),
    **_probe_hwcap(_AT_HWCAP2, {"sve2": 1, "sve2-bitperm": 4, "sve2-sha3": 5}),
    **_probe_hwcap(_AT_HWCAP2, {"i8mm": 13, "bf16": 14}),
}


def detect_arm_features() -> frozenset[str]:
    """Return the features of this Arm Linux machine. LLVM's own detection omits most of them."""
    read_word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return frozenset(
        name
        for name, probes in ARM_PROBES.items()
        if all(read_word(probe.leaf) & probe.mask >= probe.minimum for probe in probes)
    )
