"""The assembly that tells an exported library's `tilery_check_cpu` what to check."""

from __future__ import annotations

from tilery.base import Target
from tilery.base.cpu_features import ARM_PROBES, X86_PROBES, XGETBV_LEAF, Probe
from tilery.runtime.abi import CPU_PROBES_SYMBOL, READ_CPU_WORD_SYMBOL

#: The bodies of `int64_t read(leaf, subleaf, register)`. llvmlite assembles only for its own
#: architecture, and the linker's assembler for any.
_X86_READER = f"""
    push %rbx
    mov %rdx, %r8
    mov %edi, %eax
    mov %esi, %ecx
    cmp ${XGETBV_LEAF}, %rdi
    je 1f
    cpuid
    jmp 2f
1:  xgetbv
2:  mov %eax, -16(%rsp)
    mov %ebx, -12(%rsp)
    mov %ecx, -8(%rsp)
    mov %edx, -4(%rsp)
    mov -16(%rsp, %r8, 4), %eax
    pop %rbx
    ret
"""
_ARM_READER = "    b getauxval"


def emit_cpu_probes(target: Target) -> str:
    """Return the reader, and a table of each `Probe` and its message that ends with a zero row."""
    features_by_probe: dict[Probe, str] = {}
    for feature, probes in (X86_PROBES if target.is_x86 else ARM_PROBES).items():
        if feature in target.features:
            for probe in probes:
                features_by_probe.setdefault(probe, feature)
    lines = [".text", *_define_symbol(READ_CPU_WORD_SYMBOL)]
    lines += [_X86_READER if target.is_x86 else _ARM_READER, '.section .data.rel.ro,"aw"']
    lines += _define_symbol(CPU_PROBES_SYMBOL)
    for index, probe in enumerate(features_by_probe):
        lines.append(f".quad {', '.join(map(str, probe))}, .Lmessage{index}")
    lines.append(f".zero {8 * (len(Probe._fields) + 1)}")
    for index, feature in enumerate(features_by_probe.values()):
        lines.append(f'.Lmessage{index}: .asciz "This CPU lacks {feature}."')
    return "\n".join(lines)


def _define_symbol(symbol: str) -> list[str]:
    return [".balign 8", f".globl {symbol}", f".hidden {symbol}", f"{symbol}:"]
